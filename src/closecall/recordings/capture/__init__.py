"""Observing whatever runs inside a block or a script, once."""
