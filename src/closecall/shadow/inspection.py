"""Copying chosen values out of an observed run, and putting others in their place."""

import torch
from torch import Tensor

from closecall.shadow.storage import ShadowStorage
from closecall.types.precision import is_float
from closecall.types.trace import Inspection

# Elements are sampled by their exponent and the top 20 bits of their mantissa, rounded.
_DROPPED_BITS = 32
# An odd multiplier that spreads neighbouring words apart, and the bits of the product that count.
_MIX, _HASH_BITS = 0x2545F4914F6CDD1D, 24


class Inspector:
    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self.kept: dict[int, Tensor] = {}

    def visit(self, index: int, real: Tensor, shadow: ShadowStorage) -> None:
        """`real` is the value that node `index` has just been made for."""
        inspection = self._inspection
        if index in inspection.keep:
            exact = shadow.read(real).detach()
            whole = inspection.share >= 1
            self.kept[index] = exact.clone() if whole else _sample(exact, inspection.share)
        patch = inspection.patches.get(index)
        if patch is not None and patch.shape == real.shape and is_float(patch) == is_float(real):
            if is_float(real):
                shadow.write(real, patch)
            real.detach().copy_(patch)
            shadow.remember(real)


def _sample(values: Tensor, share: float) -> Tensor:
    """Chosen by value, so that both sides keep an element that they share, wherever it lies."""
    flat = (values.abs() if values.is_complex() else values).double().flatten()
    words = (flat.abs().view(torch.int64) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS
    hashes = (words * _MIX >> 64 - _HASH_BITS) & (1 << _HASH_BITS) - 1
    return flat[hashes < share * 2**_HASH_BITS]
