"""Every record and message, as a type."""
