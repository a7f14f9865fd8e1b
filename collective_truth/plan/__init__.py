"""What to run: plans, arms, cases and suites. Never imports torch."""
