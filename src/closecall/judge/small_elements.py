"""Elements far below their tensor's noise, such as the tail of a softmax.

A floor or an epsilon changes them many times over, which a logarithm or a division then shows.
"""

import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.observed import Sides
from closecall.measure import sizes
from closecall.types.bits import blocks_of
from closecall.types.trace import Kind
from closecall.types.wording import count, size

# Noise is never this close to its own float64 form, so such an element stands for a true value.
_ACCURATE = 0.01
# Far beyond what two such values of one function can be apart.
_FACTOR = 2


def unlike_small_elements(pair: Pair, sides: Sides) -> str | None:
    """Words for those that each side computes accurately, and that are nonetheless far apart."""
    # A float64 run errs as its shadow does. Gradients would double the judge's time.
    if pair.kind is not Kind.OUTPUT or any(runs.precision.is_double for runs in sides):
        return None
    exacts = [pair.exact(runs.side, runs.exact) for runs in sides]
    reals = [pair.real(runs.side, runs.exact) for runs in sides]
    if not all(real.is_floating_point() and real.dtype is not torch.float64 for real in reals):
        return None
    found, example = 0, ""
    for blocks in blocks_of(*exacts, *reals):
        reference, candidate = (sizes.wide(block, blocks[0]) for block in blocks[:2])
        # A zero is left out: it is what a sum makes of a term too small for float64.
        apart = (candidate / reference).abs_().log_().abs_().nan_to_num_(0, 0) > math.log(_FACTOR)
        if not apart.any():
            continue
        apart &= _is_accurate(blocks[2], reference) & _is_accurate(blocks[3], candidate)
        if (number := int(apart.count_nonzero())) and not found:
            values = (size(float(own[apart][0].abs())) for own in (reference, candidate))
            example = "{} in the reference and {} in the candidate".format(*values)
        found += number
    return f"{count(found, 'small element')} far apart, such as {example}" if found else None


def _is_accurate(real: Tensor, exact: Tensor) -> Tensor:
    return (sizes.wide(real, exact) - exact).abs_() <= _ACCURATE * exact.abs()
