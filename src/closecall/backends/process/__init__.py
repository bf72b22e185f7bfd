"""A side in another interpreter. A worker with only NumPy imports this, so it stays empty."""
