"""The sweep that a case file describes, here or on a Dask cluster."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from closecall.comparison.cases import load_case_file
from closecall.sweeps import sweep
from closecall.sweeps.result import Sweep
from closecall.types.errors import Error

# A scheduler that is up answers at once; a cluster that is scaling up may take a while.
_SECONDS_TO_CONNECT, _SECONDS_FOR_A_WORKER = 10, 600
_SCHEMES = ("", "tcp", "tls", "ucx", "ws", "wss")


def sweep_case_file(path: Path, *, scheduler: str | None, **options: Any) -> Sweep:
    """`options` are those of `sweep`."""
    module = load_case_file(path)
    case = getattr(module, "case", None)
    if not callable(case):
        raise Error(f"{path} defines no case(). Add one that takes each of its AXES by keyword.")
    axes, env = getattr(module, "AXES", None), getattr(module, "ENV", None)
    with cluster(scheduler) if scheduler else contextlib.nullcontext() as executor:
        return sweep(case, axes, env=env, executor=executor, **options)


@contextlib.contextmanager
def cluster(address: str) -> Iterator[Executor]:
    scheme, _, place = address.rpartition("://")
    if scheme not in _SCHEMES or not place:
        raise Error(f"--scheduler is {address!r}. Give an address like tcp://host:8786.")
    try:
        from distributed import Client
    except ImportError as error:
        raise Error('--scheduler needs Dask. Run: pip install "closecall[dask]"') from error
    with contextlib.ExitStack() as stack:
        try:
            client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
            stack.callback(client.close)
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except (OSError, ValueError) as error:
            raise Error(
                f"Cannot use the Dask scheduler at {address}: {error}. "
                "Give the address that `dask scheduler` prints, and start a worker."
            ) from error
        yield client.get_executor()
