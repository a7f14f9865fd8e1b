"""The `inspect` command: what somebody else's log proves."""
