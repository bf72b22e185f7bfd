"""Quantised weights against float ones, or against another format. Nothing is run."""

from closecall.checkpoints.quantised.finding import quantised_finding
from closecall.checkpoints.quantised.unpacking import describes_quantisation, unpack

__all__ = ["describes_quantisation", "quantised_finding", "unpack"]
