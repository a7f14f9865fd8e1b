"""Checks a write-up's numbers, tables and figures against raw logs. docs/figures.md describes the markers."""
