"""Harmless reasons why two results differ. Each is tried in turn on what fails its test."""

import pkgutil

from closecall.judge.noise.source import NoiseSource

_SOURCES = (
    "constants:SHARED_CONSTANTS",
    "ties:EXACT_TIES",
    "float64:FLOAT64_ROUNDING",
    "constants:ROUNDED_CONSTANTS",
    "rounding:LUCKY_REFERENCE",
    "rounding:LUCKY_ANCHOR",
    "inputs:INPUT_DEPENDENT_ROUNDING",
    "kernels:LOSSY_KERNEL",
)
NOISE_SOURCES: tuple[NoiseSource, ...] = tuple(
    pkgutil.resolve_name(f"{__name__}.{name}") for name in _SOURCES
)
