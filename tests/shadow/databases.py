"""PyTorch's OpInfo and ModuleInfo entries, as programs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as ops
from torch.testing._internal.common_modules import module_db

from tests.shadow.native import Program

# Samples come in runs of near twins, so those taken are spread over this many.
_SAMPLES_SEEN = 60


class Entry(NamedTuple):
    name: str
    # (dtype, how many) -> programs; none if the CPU lacks that dtype.
    programs: Callable[[torch.dtype, int], Iterable[Program]]


def op_entries() -> list[Entry]:
    return [Entry(op.full_name, functools.partial(_op_programs, op)) for op in ops.op_db]


def in_place_entries() -> list[Entry]:
    return [
        Entry(f"{op.full_name} in place", functools.partial(_op_programs, op, in_place=True))
        for op in ops.op_db
        if op.inplace_variant
    ]


def module_entries() -> list[Entry]:
    return [
        Entry(f"{info.name} {mode}", functools.partial(_module_programs, info, mode == "train"))
        for info in module_db
        for mode in (("train", "eval") if info.train_and_eval_differ else ("train",))
    ]


@contextlib.contextmanager
def unseeded() -> Iterator[None]:
    """The database's random ops put the generator back, which would hide a disturbed stream."""
    with mock.patch.object(ops, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        yield


def _spread(samples: Iterable[Any], count: int) -> list[Any]:
    torch.manual_seed(0)
    seen = list(itertools.islice(samples, _SAMPLES_SEEN))
    return seen[:: -max(len(seen) // count, 1)][:count]


def _op_programs(
    op: Any, dtype: torch.dtype, count: int, in_place: bool = False
) -> Iterator[Program]:
    supported = op.supported_dtypes("cpu")
    if dtype is torch.float32 and dtype not in supported:
        dtype = torch.complex64
    if dtype not in supported:
        return
    backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    backward &= op.supports_inplace_autograd or not in_place

    def function(first: Any, *args: Any, **kwargs: Any) -> Any:
        if in_place:
            return op.inplace_variant(first.clone(), *args, **kwargs)
        return op(first, *args, **kwargs)

    samples = op.sample_inputs("cpu", dtype, requires_grad=backward)
    for sample in _spread((s for s in samples if not (in_place and s.broadcasts_input)), count):
        sample = sample.transform(_leaf)
        yield Program(function, (sample.input, *sample.args), dict(sample.kwargs), backward)


def _leaf(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().requires_grad_(value.requires_grad)


def _module_programs(
    info: Any, training: bool, dtype: torch.dtype, count: int
) -> Iterator[Program]:
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=training
    )
    for sample in _spread((s for s in samples if s.forward_input), count):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        yield Program(module, given.args, given.kwargs)
