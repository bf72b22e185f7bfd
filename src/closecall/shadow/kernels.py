"""A torch op as the kernel audit sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.host import flags
from closecall.shadow import families, rules
from closecall.shadow.audit import Change, KernelCheck, audit_kernel
from closecall.shadow.call import Call
from closecall.types.precision import is_float, precision_of

# Sums of this many ones are exact in every float format.
_EXACT_TERMS = 64


def frozen(call: Call) -> Call:
    """The call with copies of what it writes to, so that it can be repeated."""
    written = call.written()
    return call.map(lambda t: t.clone() if any(t is other for other in written) else t)


def check_kernel(before: Call, returned: Any, outputs: list[Tensor]) -> list[KernelCheck]:
    """`before` is the call with its operands as they were."""
    return audit_kernel(_TorchKernel(before, returned, outputs), outputs)


def tf32_switch(call: Call) -> str | None:
    """The switch that lets this call use TF32, if one does."""
    backend = families.TF32_SWITCHES[call.plan.family]
    if not any(t.is_cuda and t.dtype is torch.float32 for t in call.tensors()):
        return None
    return flags.tf32_switch(backend, "rnn" if "rnn" in call.plan.family else "conv")


@dataclass(frozen=True)
class _TorchKernel:
    call: Call
    returned: Any
    outputs: list[Tensor]

    def run(self) -> list[Tensor]:
        call = frozen(self.call)
        return call.outputs(call.run())

    def in_float64(self, widened: Change) -> list[Tensor | None]:
        wide = self.call.widened(widened)
        exacts = rules.aligned(self.call, self.returned, wide, rules.evaluate(wide, self.call))
        # An index or an 8-bit float may fall either way at a near-tie.
        return [
            exact if precision_of(real.dtype).rounds else None
            for real, exact in zip(self.outputs, exacts, strict=False)
        ]

    def simplified(self) -> Iterator["_TorchKernel"]:
        if self.call.plan.pointwise:
            yield self
            return
        # Any operand may hold a long sum's terms: the first of a product, the last of a scatter.
        floats = [operand for operand in self.call.operands() if is_float(operand)]
        for chosen in (*floats[:1], *floats[1:][-1:]):
            yield _TorchKernel(_thinned(self.call, chosen), self.returned, self.outputs)


def _thinned(call: Call, chosen: Tensor) -> Call:
    """The call with a few ones, among zeros, in place of one operand."""
    flat = torch.zeros(chosen.numel(), dtype=chosen.dtype, device=chosen.device)
    flat[:: chosen.numel() // _EXACT_TERMS + 1] = 1
    ones = torch.empty_like(chosen).copy_(flat.view(chosen.shape))
    return call.map(lambda operand: ones if operand is chosen else operand)
