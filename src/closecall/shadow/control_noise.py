"""How a control imitates the rounding of a runtime. The control itself computes in float32."""

import torch
from torch import Tensor

from closecall.types.precision import FLOAT32, Precision

# Each value moves by this share of its roundoff, up or down. Real rounding has an RMS of 0.4, and
# a fixed size leaves no room for luck where one large value rules a sum.
_MOVE = 0.5
# A float32 table, such as rotary frequencies, differs by a few last places between two formulas.
_TABLE_ROUNDOFFS = 4
# Primes, so that the signs do not repeat along any axis.
_SIGNS, _STRIDE = 262_139, 7_919


class ControlNoise:
    def __init__(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        bits = torch.randint(2, (_SIGNS,), generator=generator, device="cpu")
        self._signs, self._start = (bits * 2.0 - 1).float().repeat(2), 0
        # The first control has float32's own rounding. Later ones must differ from it.
        self._least = 2 * FLOAT32.roundoff if seed else 0.0

    def operand(self, values: Tensor, precision: Precision) -> Tensor:
        return self._moved(values, _MOVE * precision.roundoff if precision.is_half else self._least)

    def table(self, values: Tensor, stored: Precision) -> Tensor:
        return self._moved(
            values, max(_MOVE * stored.roundoff, _TABLE_ROUNDOFFS * FLOAT32.roundoff)
        )

    def weight(self, values: Tensor, precision: Precision) -> Tensor:
        """Really rounded: every row meets the same error, and some weights have none."""
        if not precision.is_half or values.is_complex():
            return values
        return values.to(getattr(torch, precision.name)).to(values.dtype)

    def _moved(self, values: Tensor, size: float) -> Tensor:
        if not size:
            return values
        self._start = (self._start + _STRIDE) % _SIGNS
        signs, wanted = self._signs[self._start : self._start + _SIGNS], values.numel()
        signs = signs.repeat(-(-wanted // _SIGNS)) if wanted > _SIGNS else signs
        factors = signs[:wanted].view(values.shape).to(values.device) * size + 1
        moved = values * factors
        # Masks hold the lowest number there is, which must not overflow.
        return moved if moved.sum().isfinite() else moved.where(moved.isfinite(), values)
