"""torch.compile: whether it ran, and which of its stages causes a fault."""
