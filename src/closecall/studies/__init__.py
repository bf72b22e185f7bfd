"""The public verbs. Each builds sides, runs them as the judge asks, and returns a `Report`."""
