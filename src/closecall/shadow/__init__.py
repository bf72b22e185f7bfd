"""Running torch code with a float64 shadow of every value."""
