"""The size of a difference between tensors, absolute or against noise."""
