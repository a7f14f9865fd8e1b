"""The run folder: writing, reading, fingerprints and redaction. Never imports torch."""
