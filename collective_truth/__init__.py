"""Tells you whether a collective library silently corrupts data."""
