"""Results as text, pages and figures. Never imports torch."""
