"""Holding a program's shadow against the same program run natively in float64."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.shadow.call import wide_dtype
from closecall.shadow.private import TorchDispatchMode, has_storage
from closecall.shadow.storage import laid_over, whole
from closecall.types.bits import same_bits
from closecall.types.graph import Origin
from closecall.types.precision import BFLOAT16, FLOAT32, is_float, precision_of
from closecall.types.trace import Perturbation, RunRequest, Trace, Watch

# One float32 rounding is 6e-8, so a shadow that took a single real value is far above this.
TOLERANCE = 1e-10

PERTURBATIONS = (
    Perturbation(seed=1, rounding=1.0),
    Perturbation(seed=2, rounding=1.0, as_if=(FLOAT32, BFLOAT16)),
    Perturbation(seed=3, tables=True, unshadowed=True),
    Perturbation(seed=4, float64=True),
    Perturbation(seed=5, scalars=frozenset({0.5, 1e-5})),
)


@dataclass
class Program:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    backward: bool = True

    def run(self, watch: Watch = Watch.PLAIN, **options: Any) -> Trace:
        job = Job(args=self.args, kwargs=self.kwargs, select=_with_next_draw)
        side = TorchSide("program", self.function, job)
        return side.run(RunRequest(watch=watch, backward=self.backward, **options))

    def native(self) -> Trace:
        wide = Program(*_widened((self.function, self.args, self.kwargs)), self.backward)
        with _default_dtype(torch.float64):
            return wide.run()


def _with_next_draw(output: Any) -> list[Any]:
    """The last result shows where the random stream stands."""
    return [output, torch.randint(2**62, ())]


def _widened(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).double()
    if isinstance(value, Tensor) and is_float(value):
        return _wide_tensor(value.detach()).requires_grad_(value.requires_grad)
    if isinstance(value, torch.dtype) and precision_of(value).rounds:
        return wide_dtype(value)
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, dict):
        return {name: _widened(item) for name, item in value.items()}
    return value


def _wide_tensor(tensor: Tensor) -> Tensor:
    """With the whole storage, which `as_strided` can reach."""
    dtype = wide_dtype(tensor.dtype)
    if not has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
        return tensor.to(dtype)
    storage = whole(tensor.untyped_storage(), tensor.dtype).to(dtype, copy=True)
    return laid_over(storage.untyped_storage(), tensor, dtype)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class EmptyMode(TorchDispatchMode):
    """PyTorch picks other formulas for a few ops under any mode, even this one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def unshadowed_ops(trace: Trace) -> list[str]:
    return sorted({node.op for node in trace.nodes if node.origin is Origin.UNSHADOWED})


def same_real(first: Trace, second: Trace) -> bool:
    return first.results.keys() == second.results.keys() and all(
        same_bits(result.real, second.results[key].real) for key, result in first.results.items()
    )


def gap(observed: Trace, other: Trace) -> float:
    """The largest distance of a shadow from the other's real result, over the largest result."""
    worst = scale = 0.0
    for key in observed.results.keys() & other.results.keys():
        result = observed.results[key]
        found = result.real if result.exact is None else result.exact
        wanted = other.results[key].real
        if found.shape != wanted.shape or not (is_float(found) or found.equal(wanted)):
            return float("inf")
        if is_float(found) and found.numel():
            wanted = wanted.to(found.dtype)
            alike = (found == wanted) | (found.isnan() & wanted.isnan())
            distance = (found - wanted).abs().nan_to_num(float("inf"), float("inf"))
            worst = max(worst, float(distance.where(~alike, 0).max()))
            scale = max(scale, float(wanted.abs().nan_to_num(0, 0).max()))
    return worst / max(scale, 1.0)


def assert_shadowed(program: Program) -> None:
    exact = program.run(Watch.EXACT)
    assert unshadowed_ops(exact) == []
    assert gap(exact, program.native()) < TOLERANCE
    assert same_real(program.run(Watch.PINNED), program.run())
