"""Judging a side that runs on several ranks."""
