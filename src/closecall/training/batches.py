"""Reading the batches, one at a time and never ahead."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from closecall.shadow import private, pytrees
from closecall.types.errors import Error, SideError
from closecall.types.wording import count

_END = object()


class Batches:
    def __init__(self, batches: Iterable[Any], steps: int | None) -> None:
        whole = isinstance(steps, numbers.Integral) and not isinstance(steps, bool)
        if steps is not None and not (whole and steps > 0):
            raise Error(f"steps is {steps!r}. Give a whole number from 1 up, or leave it out.")
        readable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not readable or isinstance(batches, Mapping | str | bytes):
            raise Error(
                f"batches is a {type(batches).__name__}. Give an iterable of batches, such as a "
                "list or a DataLoader; for a single batch, [batch]."
            )
        self._batches, self._steps = batches, steps
        # Set if the batches ran out before `steps`.
        self.shortfall: str | None = None

    def __iter__(self) -> Iterator[Any]:
        given = 0
        while True:
            earlier = given
            for batch in self._one_pass():
                given += 1
                yield _own_copy(batch)
                if given == self._steps:
                    return
            if not given:
                raise Error("batches is empty. If it is a generator, it may have been used up.")
            if self._steps is None:
                return
            if given == earlier:
                self.shortfall = (
                    f"batches ran out after {count(given, 'step')} of the {self._steps:,} asked "
                    "for; a list or a DataLoader would have been started over"
                )
                return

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
