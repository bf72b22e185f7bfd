"""Bugs to plant."""

from benchmarks.accuracy.faults import kernels, layers, weights  # noqa: F401  (they register)
from benchmarks.accuracy.faults.registry import FAULTS

__all__ = ["FAULTS"]
