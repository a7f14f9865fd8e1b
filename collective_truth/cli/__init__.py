"""Argument handling only. Commands import what they need when called, so that --help stays fast."""
