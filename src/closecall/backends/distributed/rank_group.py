"""The workers of all ranks: calling them together, and telling which of them is at fault."""

import contextlib
import copy
import os
import selectors
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from closecall.backends.distributed import waiting
from closecall.backends.distributed.spec import Distributed
from closecall.types.errors import Error, SideError
from closecall.workers.packing import pack_message
from closecall.workers.worker import Worker, WorkerDied, WorkerHung, start_worker

_SECONDS_PER_POLL = 0.1
# A rank's death makes its peers raise within moments. Its own report may come a little later.
_SECONDS_FOR_PEERS = 3
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextlib.contextmanager
def start_ranks(role: str, spec: Distributed) -> Iterator["RankGroup"]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="closecall-ranks-")))
        workers = []
        for rank in range(spec.world_size):
            own = copy.copy(spec)
            own.env = _environment(rank, spec.world_size)
            workers.append(stack.enter_context(start_worker(f"{role} on rank {rank}", own)))
        yield RankGroup(role, workers, folder)
        for worker in workers:
            worker.dismiss()


def _environment(rank: int, count: int) -> dict[str, str | None]:
    threads = os.environ.get("OMP_NUM_THREADS", max(torch.get_num_threads() // count, 1))
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK),
        "OMP_NUM_THREADS": str(threads),
    }


class RankGroup:
    def __init__(self, role: str, workers: list[Worker], folder: Path) -> None:
        self._role, self._workers = role, workers
        # Where the ranks meet, and say what they are waiting for.
        self.folder = folder

    def __len__(self) -> int:
        return len(self._workers)

    def call(self, method: str, *arguments: object) -> list[Any]:
        return self.call_each(method, [arguments] * len(self))

    def call_each(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """A `SideError` only if all ranks raised. Otherwise they are out of step for good."""
        deadline = self._workers[0].deadline()
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.post(pack_message((method, own)), deadline)
        pending = {worker: rank for rank, worker in enumerate(self._workers)}
        answers: dict[int, Any] = {}
        failures: dict[int, Error] = {}
        last_news = time.monotonic()
        while pending:
            for worker in _with_answers(list(pending)):
                rank = pending.pop(worker)
                try:
                    answers[rank] = worker.collect(self._workers[0].deadline())
                except Error as error:
                    failures[rank] = error
                last_news = time.monotonic()
            if not failures:
                self._check_progress(list(pending.values()), last_news, deadline)
            elif time.monotonic() > last_news + _SECONDS_FOR_PEERS:
                break
        if failures:
            raise _first_cause(failures, len(self))
        return [answers[rank] for rank in range(len(self))]

    def _check_progress(self, pending: list[int], since: float, deadline: float | None) -> None:
        waits = {rank: waiting.read(self.folder, rank) for rank in pending}
        if pending and waiting.deadlocked(list(waits.values()), since):
            doings = (
                f"rank {rank} waits at {wait.where}"
                if (wait := waits.get(rank))
                else f"rank {rank} has finished"
                for rank in range(len(self))
            )
            raise WorkerHung(
                f"The {self._role}'s ranks hang in a collective: {'; '.join(doings)}. "
                "Every rank must call the same collectives in the same order."
            )
        if pending and deadline is not None and time.monotonic() > deadline:
            # The ranks that wait in a collective are only held up by the one that does not.
            raise self._workers[min(pending, key=lambda r: waits[r] is not None)].stop_hung()


def _with_answers(workers: list[Worker]) -> list[Worker]:
    """Not `select.select`, which refuses file descriptors from 1,024 up."""
    with selectors.DefaultSelector() as selector:
        for worker in workers:
            selector.register(worker, selectors.EVENT_READ, worker)
        return [key.data for key, _ in selector.select(_SECONDS_PER_POLL)]


def _first_cause(failures: dict[int, Error], count: int) -> Error:
    if dead := [error for error in failures.values() if isinstance(error, WorkerDied)]:
        return dead[0]
    if len(failures) == count and all(isinstance(e, SideError) for e in failures.values()):
        return failures[0]
    return Error(str(next(iter(failures.values()))))
