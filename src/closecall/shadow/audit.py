"""The audit of one kernel of any runtime: the op alone, on its real operands, against float64."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from closecall.shadow.call import widen
from closecall.types.precision import is_float, precision_of

# An op within this many roundoffs of its terms has only rounded.
SOUND_KERNEL = 4
# No rounding of a handful of terms costs this share of the result: it is 8 roundoffs of bfloat16.
_GROSS_ERROR = 1 / 32

# Applied to each of a kernel's operands.
Change = Callable[[Tensor], Tensor]


class Kernel(Protocol):
    """One op with its operands. Either method may raise `RuntimeError`."""

    def run(self) -> Sequence[Tensor]: ...

    def in_float64(self, widened: Change) -> Sequence[Tensor | None]:
        """None for a result that has no float64 form."""

    def simplified(self) -> Iterable["Kernel"]:
        """The same op on operands that leave next to nothing to round."""


class KernelCheck(NamedTuple):
    # RMS error in roundoffs of the terms summed, so a sum that merely cancels scores about 1.
    error: float = 0.0
    # On simplified operands it is still more than a rounding from exact; and even grossly so.
    persists: bool = False
    wrong: bool = False


def audit_kernel(kernel: Kernel, outputs: Sequence[Tensor]) -> list[KernelCheck]:
    """A check for each output. Lost digits vanish on simplified operands; other maths stays."""
    errors = _errors(kernel, outputs)
    if all(error.roundoffs <= SOUND_KERNEL for error in errors):
        return [KernelCheck(error.roundoffs) for error in errors]
    try:
        again = [_errors(simple, simple.run()) for simple in kernel.simplified()]
    except RuntimeError:
        return [KernelCheck(error.roundoffs) for error in errors]
    checks = []
    for error, *simple in zip(errors, *again, strict=False):
        suspect = error.roundoffs > SOUND_KERNEL
        persists = suspect and all(other.roundoffs > SOUND_KERNEL for other in simple)
        wrong = suspect and all(other.share > _GROSS_ERROR for other in simple)
        checks.append(KernelCheck(error.roundoffs, persists, wrong))
    return checks


def is_only_rounded(real: Tensor, exact: Tensor) -> bool:
    """A quick test that spares most values an audit."""
    return real.shape == exact.shape and _error(real, exact, exact).roundoffs <= SOUND_KERNEL


class _Error(NamedTuple):
    roundoffs: float = 0.0
    # Of the exact result. Overflow is left out: it is a loss of range, not other maths.
    share: float = 0.0


def _errors(kernel: Kernel, outputs: Sequence[Tensor]) -> list[_Error]:
    generator = torch.Generator().manual_seed(0)
    size = max((precision_of(tensor.dtype).roundoff for tensor in outputs), default=0.0)

    def wide_copy(operand: Tensor) -> Tensor:
        return widen(operand) if is_float(operand) else widen(operand).clone()

    def rounded_again(operand: Tensor) -> Tensor:
        wide = wide_copy(operand)
        if not is_float(operand):
            return wide
        signs = torch.randint(2, operand.shape, generator=generator, device="cpu") * 2 - 1
        return wide + wide * signs.to(wide.device) * size

    try:
        exacts, moved = kernel.in_float64(wide_copy), kernel.in_float64(rounded_again)
    except RuntimeError:
        # Operands that were moved, even by a last place, can leave an op's domain.
        return [_Error()] * len(outputs)
    return [
        _error(real, exact, other)
        if exact is not None and other is not None and real.shape == exact.shape == other.shape
        else _Error()
        for real, exact, other in zip(outputs, exacts, moved, strict=False)
    ]


def _error(real: Tensor, exact: Tensor, moved: Tensor) -> _Error:
    """`moved` is the exact result of operands that were rounded once more."""
    if not is_float(exact):
        real, exact, moved = real.double(), exact.double(), exact.double()

    def norm(values: Tensor) -> float:
        kept = values.abs().where(exact.isfinite(), 0)
        return float(kept.nan_to_num(math.inf, math.inf).norm())

    roundoff, real = precision_of(real.dtype).roundoff, widen(real)
    if not (error := norm(real - exact)):
        return _Error()
    size, in_range = norm(exact), norm((real - exact).where(real.isfinite(), 0))
    terms = size * roundoff + (0.0 if moved is exact else norm(moved - exact))
    share = in_range / size if size else math.inf if in_range else 0.0
    return _Error(error / terms if terms else math.inf, share)
