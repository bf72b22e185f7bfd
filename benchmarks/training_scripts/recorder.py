"""Makes many recordings cheaply, by forking each run from a process that has the libraries.

Ranks are forked too, with the variables that torchrun would set.
"""

import gc
import importlib
import json
import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from closecall.cli import app

_SCRIPTS = Path(__file__).with_name("scripts")
_LIBRARIES = {
    "trainer": ("peft", "transformers.trainer", "transformers.models.llama.modeling_llama"),
    "classifier": ("lightning",),
    "ranks": ("torch.distributed.fsdp",),
}


class Run(NamedTuple):
    script: str
    options: str
    # The recording. The script runs in its folder, where checkpoints are shared.
    path: str


def _record(run: Run, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    os.chdir(Path(run.path).parent)
    log = os.open(f"{run.path}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    words = run.options.split()
    flags = [word for word in words if word.startswith("--")]
    own = [word for word in words if word not in flags]
    app(["record", "-o", run.path, *flags, str(_SCRIPTS / f"{run.script}.py"), *own])


def _launch(run: Run) -> list[dict[str, str]]:
    """The environment of each rank."""
    ranks = int(dict(word.split("=") for word in run.options.split()).get("ranks", 1))
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [
        shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(ranks)
    ]


def record_all(runs: list[Run], jobs: int) -> None:
    libraries = {name for run in runs for name in _LIBRARIES[run.script]}
    for name in ("closecall.recordings", "torch._dynamo", *sorted(libraries)):
        importlib.import_module(name)
    gc.freeze()
    fork, running = multiprocessing.get_context("fork"), []
    # Runs that resume need the checkpoints of the others.
    for resumes in (False, True):
        for run in (run for run in runs if ("resume=" in run.options) == resumes):
            while len(running := [process for process in running if process.is_alive()]) >= jobs:
                wait([process.sentinel for process in running])
            for variables in _launch(run):
                running.append(fork.Process(target=_record, args=(run, variables)))
                running[-1].start()
        for process in running:
            process.join()


if __name__ == "__main__":
    record_all([Run(*fields) for fields in json.load(sys.stdin)], int(sys.argv[1]))
