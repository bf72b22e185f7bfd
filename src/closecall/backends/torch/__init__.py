"""A module or any other callable that runs on torch, in this process."""
