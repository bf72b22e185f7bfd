"""Ready-made axes: settings of torch that should not change a result, and sometimes do."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.host.flags import Flags, apply_flags
from closecall.host.global_state import seeded_and_restored
from closecall.shadow import pytrees
from closecall.types.coverage import Gap
from closecall.types.errors import Error
from closecall.types.trace import Capability, RunRequest, Side, Trace

Settings = Mapping[str, Any]

# The usual value comes first, because the reference keeps it.
_VALUES: dict[str, tuple[Any, ...]] = {
    "threads": (1, 2, *(count for count in (4, 8) if count <= (os.cpu_count() or 1))),
    "onednn": (True, False),
    "deterministic": (False, True),
    "channels_last": (False, True),
    "contiguous": (True, False),
    "grad_mode": ("grad", "no_grad", "inference"),
    "cudnn_benchmark": (False, True),
    "tf32": (False, True),
}
_GPU_ONLY = ("cudnn_benchmark", "tf32")
# Switch -> the flags of torch that a value of it stands for.
_AS_FLAGS: dict[str, Callable[[Any], Flags]] = {
    "threads": lambda count: {"threads": count},
    "onednn": lambda on: {"mkldnn": on},
    "deterministic": lambda on: {"deterministic algorithms": on},
    "cudnn_benchmark": lambda on: {"cudnn.benchmark": on},
    "tf32": lambda on: {
        "float32 matmul precision": "high" if on else "highest",
        "cudnn.allow_tf32": on,
    },
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Switch:
    """The values of an axis that the sweep applies itself, and does not pass to the case."""

    kind: str
    values: tuple[Any, ...]


def switches(*names: str, **values: Iterable[Any]) -> dict[str, Any]:
    """Axes for `sweep` that fit any pair. The reference keeps the first value of each.

        closecall.sweep(case, {"size": range(1, 201), **closecall.switches("threads", "onednn")})

    The names are threads, onednn, deterministic, channels_last, contiguous, grad_mode, and for
    a GPU cudnn_benchmark and tf32. No name means all. A keyword picks values: `threads=[1, 16]`.
    """
    if not names and not values:
        names = tuple(n for n in _VALUES if n not in _GPU_ONLY or torch.cuda.is_available())
    for name in (*names, *values):
        if not isinstance(name, str) or name not in _VALUES:
            raise Error(f"There is no switch {name!r}. Choose from: {', '.join(_VALUES)}.")
    chosen = {name: _VALUES[name] for name in names}
    chosen |= {name: _checked(name, given) for name, given in values.items()}
    return {name: Switch(name, listed) for name, listed in chosen.items()}


def _checked(name: str, given: Iterable[Any]) -> tuple[Any, ...]:
    listed = tuple(given) if isinstance(given, Iterable) else ()
    if name == "threads":
        if not listed or not all(type(count) is int and count > 0 for count in listed):
            raise Error(f"threads is {given!r}. Give a list of whole numbers from 1 up.")
    elif not listed or any(value not in _VALUES[name] for value in listed):
        raise Error(f"{name} is {given!r}. Give a list out of {list(_VALUES[name])}.")
    return listed if name in ("threads", "grad_mode") else tuple(map(bool, listed))


@contextlib.contextmanager
def switched(settings: Settings) -> Iterator[None]:
    with seeded_and_restored(0), contextlib.ExitStack() as stack:
        for name in settings.keys() & _AS_FLAGS.keys():
            apply_flags(_AS_FLAGS[name](settings[name]))
        if settings.get("grad_mode") == "inference":
            stack.enter_context(torch.inference_mode())
        elif "grad_mode" in settings:
            torch.set_grad_enabled(has_gradients(settings))
        yield


@dataclass(frozen=True)
class SwitchedSide:
    side: Side
    settings: Settings
    gaps: tuple[Gap, ...] = ()

    @property
    def capabilities(self) -> Capability:
        return self.side.capabilities

    def run(self, request: RunRequest) -> Trace:
        with switched(self.settings):
            trace = self.side.run(request)
        return dataclasses.replace(trace, gaps=[*trace.gaps, *self.gaps])


def has_gradients(settings: Settings) -> bool:
    return bool(settings.get("grad_mode", "grad") == "grad")


def flag_switches(settings: Settings, usual: Settings) -> list[str]:
    """The switches that differ from `usual` and are flags of this process's torch."""
    return [name for name in settings if name in _AS_FLAGS and settings[name] != usual[name]]


def switched_job(job: Job, settings: Settings, skipped: list[str]) -> Job:
    args, kwargs = laid_out((job.args, dict(job.kwargs)), settings, skipped)
    needs_grad = job.needs_grad and has_gradients(settings)
    return dataclasses.replace(job, args=args, kwargs=kwargs, needs_grad=needs_grad)


def laid_out(tree: Any, settings: Settings, skipped: list[str]) -> Any:
    """The same values in the layout that the settings ask for."""
    last, gaps = settings.get("channels_last", False), not settings.get("contiguous", True)
    if not last and not gaps:
        return tree
    tensors = [
        leaf
        for _, leaf in pytrees.leaves(tree, "args")
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
    ]
    if last and not any(tensor.dim() in _CHANNELS_LAST for tensor in tensors):
        skipped.append("channels_last changed nothing where no input tensor had 4 or 5 dimensions")
    if gaps and not any(tensor.numel() > 1 for tensor in tensors):
        skipped.append("contiguous changed nothing where no input tensor had two elements")
    return pytrees.rebuilt(tree, {id(tensor): _copy(tensor, last, gaps) for tensor in tensors})


def _copy(tensor: Tensor, last: bool, gaps: bool) -> Tensor:
    layout = _CHANNELS_LAST.get(tensor.dim() if last else 0, torch.contiguous_format)
    copy = torch.empty_like(tensor, memory_format=layout)
    if gaps:
        spaced = [2 * stride for stride in copy.stride()]
        copy = copy.new_zeros(2 * copy.numel()).as_strided(copy.shape, spaced).detach()
    copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
    with torch.enable_grad():
        return copy if tensor.is_leaf else copy[...]
