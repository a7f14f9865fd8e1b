"""torchrun, cold processes and the watchdog."""
