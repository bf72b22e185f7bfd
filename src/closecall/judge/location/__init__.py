"""Where a fault starts, and why."""
