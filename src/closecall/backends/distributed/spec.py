"""The user's description of a side on torch.distributed."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal

from closecall.types.errors import Error
from closecall.workers.spec import TIMEOUT, Process

_COMBINES = ("replicated", "cat", "sum", "mean")


class Distributed(Process):
    """A side that runs on several ranks of torch.distributed, on this machine.

        sharded = closecall.Distributed("model.py:build", world_size=2, options={"state": state})

    Nothing starts until a comparison needs it, and the ranks end with the comparison.
    Every rank gets the whole arguments.

    Args:
        target: "file.py:name", a factory that returns the side. Each rank calls it once the
            process group is up.
        world_size: The number of ranks.
        options: The factory's keyword arguments. They travel by value, so pass weights here.
        combine: How the ranks' results make the whole: each is the whole ("replicated"), or some
            of its rows ("cat"), or a term of a "sum" or a "mean". DTensors say it themselves.
            Under "cat" and "mean" the ranks are to average their gradients, as DDP does.
        timeout: Seconds to wait for each answer. None waits for ever.
    """

    def __init__(
        self,
        target: str,
        *,
        world_size: int,
        options: Mapping[str, Any] | None = None,
        combine: Literal["replicated", "cat", "sum", "mean"] = "replicated",
        timeout: float | None = TIMEOUT,
    ) -> None:
        whole = isinstance(world_size, numbers.Integral) and not isinstance(world_size, bool)
        if not whole or world_size < 1:
            raise Error(f"world_size is {world_size!r}. Give the number of ranks, from 1 up.")
        if not isinstance(combine, str) or combine not in _COMBINES:
            raise Error(f"combine is {combine!r}. Choose from: {', '.join(_COMBINES)}.")
        super().__init__(target, options=options, timeout=timeout)
        self.world_size, self.combine = int(world_size), combine

    def __repr__(self) -> str:
        return f"Distributed({self._file.name}:{self._name})"
