"""The whole sweep."""
