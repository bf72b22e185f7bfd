"""The one call that the user gave, and what each of its inputs seems to be."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_options
from closecall.judge.comparison import judge_pair
from closecall.judge.driver import drive
from closecall.shadow import private, pytrees
from closecall.sweeps.conditions.outcomes import Remarks
from closecall.sweeps.grid import Grid
from closecall.sweeps.payload import Setup
from closecall.sweeps.sides import job_of, open_here
from closecall.types.finding import Finding
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Side
from closecall.workers.spec import Process

# Additive masks hold zero and a number from here down.
_MASK_LEVEL = -1e4
NO_GRID = Grid((), {}, (), {})


class Role(Enum):
    DATA = auto()
    # Floats that are all the same, as a weight that was left at ones is.
    CONSTANT = auto()
    # Two values, one of which switches an element off.
    MASK = auto()
    # Labels, indices, lengths or positions.
    INTEGERS = auto()


def role_of(tensor: Tensor) -> Role:
    if tensor.is_complex():
        return Role.DATA
    if tensor.dtype is torch.bool:
        return Role.MASK
    wide = tensor.detach().cpu().double()
    low, high = float(wide.min()), float(wide.max())
    two_values = bool(((wide == low) | (wide == high)).all())
    if not tensor.is_floating_point():
        # Labels that happen to be 0 or 1 have one dimension.
        return Role.MASK if tensor.ndim > 1 and high == 1 and low >= 0 else Role.INTEGERS
    if low == high:
        return Role.CONSTANT if tensor.numel() > 1 or low in (0, 1) else Role.DATA
    is_mask = two_values and ((low, high) == (0, 1) or (high == 0 and low <= _MASK_LEVEL))
    return Role.MASK if is_mask else Role.DATA


@dataclass(frozen=True)
class Example:
    # Tells this search's workers from those of any other.
    token: str
    # The arguments of `compare`.
    case: Mapping[str, Any]

    @cached_property
    def job(self) -> Job:
        return job_of(dict(self.case))

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        """A tensor that is passed twice appears once, and stays one tensor in every variation."""
        leaves = pytrees.argument_leaves(self.job.args, self.job.kwargs)
        first_names = {id(leaf): name for name, leaf in reversed(leaves.items())}
        return {name: leaf for name, leaf in leaves.items() if first_names[id(leaf)] == name}

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors and arrays that can be varied."""
        found = {}
        for name, leaf in self._leaves.items():
            tensor = pytrees.as_tensor(leaf)
            plain = tensor is not None and private.has_storage(tensor) and tensor.numel()
            if tensor is not None and plain and isinstance(leaf, Tensor | np.ndarray):
                found[name] = tensor
        return found

    def with_inputs(self, changed: Mapping[str, Tensor], **others: Any) -> "Example":
        """`others` are further arguments of `compare`, or `args` and `kwargs` to start from."""
        replacements: dict[int, Any] = {}
        for name, tensor in changed.items():
            leaf = self._leaves[name]
            wanted = isinstance(leaf, Tensor) and leaf.requires_grad
            made = tensor.detach().requires_grad_(wanted)
            with torch.enable_grad():
                # A side may write to an input that is no leaf.
                made = made[...] if wanted and not leaf.is_leaf else made
            replacements[id(leaf)] = made if isinstance(leaf, Tensor) else made.numpy()
        case = {**self.case, "args": self.job.args, "kwargs": dict(self.job.kwargs), **others}
        case["args"], case["kwargs"] = pytrees.rebuilt((case["args"], case["kwargs"]), replacements)
        return dataclasses.replace(self, case=case)

    def judged(self) -> Finding:
        names = "backward", "names", "min_effect", "precision"
        options = make_options(**{name: self.case[name] for name in names})
        given = self.case[ROLES[REFERENCE]], self.case[ROLES[CANDIDATE]]
        if Process not in map(type, given):
            return Trial(given, self.job, options).judge()
        with self.side(REFERENCE) as reference, self.side(CANDIDATE) as candidate:
            return drive(judge_pair((reference, candidate), options))

    @contextlib.contextmanager
    def side(self, index: int) -> Iterator[Side]:
        """A side in another process keeps its worker from one trial to the next."""
        setup, role = Setup(self.token, dict, NO_GRID, None), ROLES[index]
        with open_here(setup, role, self.case[role], self.job, {}, Remarks()) as side:
            yield side
