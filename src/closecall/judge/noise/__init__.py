"""Harmless reasons why two results differ. Each is tried in turn on what fails its test."""

from closecall.judge.noise import constants, float64, inputs, kernels, rounding, ties
from closecall.judge.noise.source import NoiseSource

NOISE_SOURCES: tuple[NoiseSource, ...] = (
    constants.SHARED_CONSTANTS,
    ties.EXACT_TIES,
    float64.FLOAT64_ROUNDING,
    constants.ROUNDED_CONSTANTS,
    rounding.LUCKY_REFERENCE,
    rounding.LUCKY_ANCHOR,
    inputs.INPUT_DEPENDENT_ROUNDING,
    kernels.LOSSY_KERNEL,
)
