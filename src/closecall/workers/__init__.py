"""Subprocesses that run user code. A worker with only NumPy imports this, so it stays empty."""
