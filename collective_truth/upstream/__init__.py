"""Somebody else's checking script: kept byte for byte, and run unmodified over our arms."""
