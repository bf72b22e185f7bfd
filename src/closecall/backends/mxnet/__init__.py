"""An MXNet symbol. It runs in a worker that has no torch."""
