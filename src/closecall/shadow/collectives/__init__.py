"""Shadows on torch.distributed: through its collectives, and inside its DTensors."""
