"""The arguments of a call. Every run gets fresh copies, so a side can do to them what it likes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.job import Job
from closecall.shadow import pytrees
from closecall.types.bits import same_bits
from closecall.types.trace import Attribute, State
from closecall.types.wording import dtype_name

_FLOATS = (np.float16, np.float32, np.float64)
_GRAD = ".grad"
_ARRAY = "an array"


class Arguments:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._leaves = pytrees.argument_leaves(job.args, job.kwargs)
        # Code that takes parameters, as clipping and optimizers do, reads their gradients.
        self._leaves |= {
            name + _GRAD: leaf.grad
            for name, leaf in self._leaves.items()
            if isinstance(leaf, nn.Parameter) and leaf.grad is not None
        }
        self._tensors = {n: leaf for n, leaf in self._leaves.items() if isinstance(leaf, Tensor)}
        arrays = {name: pytrees.as_tensor(leaf) for name, leaf in self._leaves.items()}
        self.before = {
            name: pytrees.dense(t.detach()) for name, t in arrays.items() if t is not None
        }
        self._described = _described(job.args, job.kwargs)
        # What the inputs were turned into, if the side refused them as they are.
        self.adapted: str | None = None
        self._dtype: torch.dtype | None = None

    @property
    def arrays(self) -> list[Tensor]:
        """The values of the NumPy arrays that the side takes as they are."""
        return [values for name, values in self.before.items() if name not in self._tensors]

    def copies(self) -> dict[str, Tensor]:
        made = pytrees.copy_tensors(list(self._tensors.values()))
        return {name: made[id(tensor)] for name, tensor in self._tensors.items()}

    def array_copies(self) -> dict[str, Any]:
        """Of the float NumPy arrays that the side takes as they are."""
        return {
            name: leaf.copy(order="K")
            for name, leaf in self._leaves.items()
            if name not in self._tensors and type(leaf) is np.ndarray and leaf.dtype in _FLOATS
        }

    def bind(
        self, copies: Mapping[str, Tensor], arrays: Mapping[str, Any], state: State
    ) -> tuple[Any, Any]:
        """`args` and `kwargs` around the copies. Call it where the shadow can see any cast."""
        given = {tensor.device for tensor in self._tensors.values()}
        held = {tensor.device for tensor in state.tensors.values()}
        device = held.pop() if len(held) == 1 and not held & given else None
        passed = {id(self._leaves[name]): array for name, array in arrays.items()}
        for name, original in self._tensors.items():
            copy = copies[name] if device is None else copies[name].to(device)
            if self._dtype and copy.is_floating_point():
                copy = copy.to(self._dtype)
            # Autograd lets a side write to an input only if that is no leaf.
            passed[id(self._leaves[name])] = (
                copy.clone() if copy.is_leaf and not original.is_leaf else copy
            )
        for name in self._with_gradients():
            copies[name].grad = copies[name + _GRAD]
        args, kwargs = pytrees.rebuilt((self._job.args, dict(self._job.kwargs)), passed)
        return args, kwargs

    def adapt(self, state: State) -> bool:
        """For a side that refused the inputs. Returns whether there is another form to try.

        A cast model refuses its original's inputs, and a torch model those of a NumPy port.
        """
        if arrays := self._leaves.keys() - self._tensors.keys():
            for name in arrays:
                wanted = self._job.needs_grad and self.before[name].is_floating_point()
                self._tensors[name] = self.before[name].detach().requires_grad_(wanted)
            self.adapted = "tensors"
        parameters = [state.tensors[name] for name in state.parameters]
        held, given = (
            {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
            for tensors in (parameters, self._tensors.values())
        )
        if len(held) == 1 and given - held:
            self._dtype = held.pop()
            self.adapted = dtype_name(self._dtype)
        return self.adapted is not None

    def take_back(self, copies: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradients that came with the arguments, as the call has left them."""
        taken = {}
        for name in self._with_gradients():
            left, copies[name].grad = copies[name].grad, None
            taken[name + _GRAD] = torch.zeros_like(copies[name]) if left is None else left
        return taken

    def _with_gradients(self) -> list[str]:
        return [name for name in self._tensors if name + _GRAD in self._tensors]

    def changed(
        self, args: Any, kwargs: Any, gradients: dict[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        for name, leaf in (pytrees.argument_leaves(args, kwargs) | gradients).items():
            now, before = pytrees.as_tensor(leaf), self.before.get(name)
            if now is not None and (
                before is None or not same_bits(pytrees.dense(now), before.to(now.dtype))
            ):
                yield name, now

    def edits(self, args: Any, kwargs: Any, returned: Any) -> dict[str, str | None]:
        """What `changed` leaves out: plain values that the call set, and entries that it removed.

        An argument that the call hands back is compared as its result.
        """
        results = {id(returned), *map(id, returned if type(returned) is tuple else ())}
        named = {"args": args, "kwargs": kwargs}
        handed_back = tuple(
            root + suffix + part
            for root, values in named.items()
            for suffix, value in pytrees.children(values)
            for part in ".["
            if id(value) in results
        )
        now = _described(args, kwargs)
        return {
            name: now.get(name)
            for name in self._described | now
            if now.get(name) not in (self._described.get(name), _ARRAY)
            if not name.startswith(handed_back)
        }


def _leaves(args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    yield from pytrees.leaves(args, "args", attributes=True)
    yield from pytrees.leaves(kwargs, "kwargs", attributes=True)


def _described(args: Any, kwargs: Any) -> dict[str, str]:
    def describe(leaf: Any) -> str:
        if isinstance(leaf, Tensor | np.ndarray):
            return _ARRAY
        if isinstance(leaf, set | frozenset):
            return repr(sorted(describe(member) for _, member in pytrees.leaves(list(leaf), "")))
        return repr(leaf)

    leaves = _leaves(args, kwargs)
    return {name: describe(leaf) for name, leaf in leaves if not isinstance(leaf, Iterator)}


def counters(args: Any, kwargs: Any) -> dict[str, Attribute]:
    """The whole numbers in the arguments' fields after a call, such as a cache's position."""
    return {
        f"{name} after the call": Attribute(leaf)
        for name, leaf in _leaves(args, kwargs)
        if isinstance(leaf, int) and name.rpartition(".")[2].isidentifier()
        if name.count(".") > name.startswith("kwargs")
    }
