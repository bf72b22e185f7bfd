"""A side on torch.distributed. `import closecall` must not load torch, so this stays empty."""
