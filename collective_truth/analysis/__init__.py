"""Pure functions from records to verdicts, bounds and differences. Never imports torch."""
