"""One rank's processes, for the whole run."""
