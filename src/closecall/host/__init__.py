"""This process: its global state, its environment, its progress line and its files."""
