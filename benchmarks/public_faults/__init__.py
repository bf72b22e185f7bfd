"""Faults from public reports, rebuilt small. The code is our own, and the labels are a model's."""
