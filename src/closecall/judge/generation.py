"""Where two generated sequences part, and whether that is a near-tie."""

from closecall.judge.accuracy import WITHIN_NOISE
from closecall.types.finding import Fork


def fork_of(step: int, tokens: tuple[int, int], margin: float, noise: float) -> Fork:
    near_tie = abs(margin) <= WITHIN_NOISE * noise
    return Fork(step=step + 1, tokens=tokens, margin=abs(margin), noise=noise, near_tie=near_tie)
