"""Reading the batches, one at a time and never ahead."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow import private, pytrees
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error, SideError
from closecall.types.wording import count

_END = object()


class StepInput(NamedTuple):
    # One batch or, with accumulation, a list of them.
    batch: Any
    seed: int


class Batches:
    """Yields the batch of each step; if a step takes several, a list of them."""

    def __init__(self, batches: Iterable[Any], steps: int | None, per_step: int) -> None:
        whole = isinstance(steps, numbers.Integral) and not isinstance(steps, bool)
        if steps is not None and not (whole and steps > 0):
            raise Error(f"steps is {steps!r}. Give a whole number from 1 up, or leave it out.")
        readable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not readable or isinstance(batches, Mapping | str | bytes):
            raise Error(
                f"batches is a {type(batches).__name__}. Give an iterable of batches, such as a "
                "list or a DataLoader; for a single batch, [batch]."
            )
        self._batches, self._steps, self._per_step = batches, steps, per_step
        # What was asked for and could not be trained on.
        self.coverage = Coverage()

    def __iter__(self) -> Iterator[Any]:
        group, given = [], 0
        for batch in self._endless() if self._steps else self._one_pass():
            group.append(_own_copy(batch))
            if len(group) == self._per_step:
                yield group if self._per_step > 1 else group[0]
                group, given = [], given + 1
                if given == self._steps:
                    return
        if not given and group:
            raise Error(
                f"batches has only {len(group):,}, and accumulate= takes {self._per_step:,} for "
                "one step. Give more batches, or steps= to start them over."
            )
        if not given:
            raise Error("batches is empty. If it is a generator, it may have been used up.")
        if self._steps:
            what = f"batches ran out after {count(given, 'step')} of the {self._steps:,} asked for"
            advice = "give a list or a DataLoader, which is started over, or leave steps= out"
            self.coverage = Coverage(gaps=(Gap(what, advice),))
        elif group:
            what = f"the last {len(group):,} of the batches, too few for a step"
            self.coverage = Coverage(skipped=(what,))

    def _endless(self) -> Iterator[Any]:
        """Until a pass is empty, as the second one over a generator is."""
        empty = False
        while not empty:
            empty = True
            for batch in self._one_pass():
                empty = False
                yield batch

    def _one_pass(self) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close the caller's generator when the steps are done.
            iterator = iter(self._batches)
            while (batch := next(iterator, _END)) is not _END:
                yield batch
        except Exception as error:
            raise SideError(f"Reading batches raised {type(error).__name__}: {error}") from error


def tensors_of(batch: Any) -> dict[str, Tensor]:
    leaves = pytrees.argument_leaves((batch,), {})
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


def copy_of(batch: Any) -> Any:
    """Every run gets one, because a model may write to its batch."""
    return pytrees.rebuilt(batch, dict(pytrees.copy_tensors(list(tensors_of(batch).values()))))


def regrouped(batches: list[Any], parts: int) -> list[Any]:
    """The same samples in fewer batches, joined along their first axis."""
    size = len(batches) // parts
    return [_joined(batches[start : start + size]) for start in range(0, len(batches), size)]


def _joined(batches: list[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    problem = "With a pair for accumulate=, one side gets several batches joined into one, but"
    leaves = [dict(pytrees.leaves(batch, "batch")) for batch in batches]
    if any(own.keys() != leaves[0].keys() for own in leaves):
        raise Error(f"{problem} they hold different things. Give batches of one structure.")
    joined = {}
    for name, first in leaves[0].items():
        parts = [own[name] for own in leaves]
        if isinstance(first, Tensor) and first.ndim:
            if any(part.shape[1:] != first.shape[1:] for part in parts):
                raise Error(f"{problem} {name} has unlike shapes in them. Pad it to one length.")
            joined[id(first)] = torch.cat(parts)
        elif getattr(first, "ndim", 0) or any(part != first for part in parts):
            raise Error(f"{problem} {name} is no tensor with a batch axis. Make it one.")
    return pytrees.rebuilt(batches[0], joined)


def _own_copy(batch: Any) -> Any:
    """Safe from a loader that reuses its buffers, and cut loose from any data set it slices."""
    tensors = list(tensors_of(batch).values())
    slices = {
        id(tensor): tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for tensor in tensors
        if private.has_storage(tensor)
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() > tensor.nbytes
    }
    return pytrees.rebuilt(
        batch, pytrees.copy_tensors([t for t in tensors if id(t) not in slices]) | slices
    )
