"""Allocates, fills and compares on a device. Knows no collective."""
