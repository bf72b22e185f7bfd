"""One adapter per kind of side. Each answers a `RunRequest` with a `Trace`."""
