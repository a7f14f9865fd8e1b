#!/usr/bin/env python3
"""Checks the docs' numbers, tables and figures against the raw logs. See docs/figures.md."""

import sys
from pathlib import Path

from collective_truth.cli.claims import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent.parent))
