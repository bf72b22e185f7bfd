"""Aligning values that several ranks hold in shards."""
