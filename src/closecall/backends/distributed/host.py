"""In a rank: its process group, and its side."""

import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from closecall.backends.distributed import waiting
from closecall.backends.distributed.shards import Shards
from closecall.backends.distributed.wholes import made_whole
from closecall.backends.job import Job
from closecall.backends.process import torch_host
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.reach import reach_of
from closecall.backends.torch.side import TorchSide
from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow import pytrees
from closecall.shadow.collectives.dtensors import in_pieces
from closecall.shadow.collectives.observer import RankObserver
from closecall.types.errors import Error
from closecall.types.trace import Capability, RunRequest, Side, Trace

# The caller decides when a rank has hung, and can then say which.
_NEVER = datetime.timedelta(days=7)
_own_groups: list[dist.ProcessGroup] = []


def join_group(folder: Path, rank: int, count: int) -> None:
    on_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= count
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
        store=dist.FileStore(str(folder / "store"), count),  # type: ignore[attr-defined]
        rank=rank,
        world_size=count,
        timeout=_NEVER,
    )
    _own_groups.append(dist.new_group(timeout=_NEVER))
    waiting.watch(folder, rank)


class Host(torch_host.Host):
    def __init__(self, role: str, side: object, combine: str, *job: Any) -> None:
        self._combine = combine
        super().__init__(role, side, *job)

    def _build(self, role: str, side: object, job: Job) -> Side:
        if not callable(side) or isinstance(side, type):
            raise Error(
                f"The {role} is a {type(side).__name__}. The factory of a Distributed must "
                "return a module or a function on tensors."
            )
        return _RankSide(role, side, job, self._combine)


class _RankSide:
    capabilities = Capability.TORCH

    def __init__(self, role: str, side: Callable[..., Any], job: Job, combine: str) -> None:
        holdings, observers = Holdings(find_roots(side)), list[RankObserver]()
        self._observers, self._shards = observers, Shards(holdings)

        def whole(*args: Any, **kwargs: Any) -> Any:
            with self._shards.calling():
                returned = made_whole(side(*args, **kwargs), combine, _own_groups[0])
            outputs = (leaf for _, leaf in pytrees.leaves(returned, ""))
            if not (self._backward and any(getattr(t, "requires_grad", False) for t in outputs)):
                self._shards.reshard()
            return returned

        class Listed(RankObserver):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                observers.append(self)

        self._backward = False
        self._surroundings = Snapshot((), (), reach_of(side).stateful)
        self._side = TorchSide(role, whole, job, holdings.roots)
        self._side.observer_class = Listed
        # The ranks must make the same calls, so none may decide on another by itself.
        self._side.may_repeat = False

    def run(self, request: RunRequest) -> Trace:
        self._backward = request.backward
        try:
            trace = self._side.run(request)
            for observer in self._observers:
                observer.exchanges.settle()
        finally:
            self._observers.clear()
            self._surroundings.restore()
            self._shards.restore()
        return in_pieces(self._shards.without_gathered_weights(trace))
