"""The fingerprint, and this machine's processes and settings."""
