"""How many hidden faults in Triton kernels `fuzz` finds, and how often it is wrong."""
