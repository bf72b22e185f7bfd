"""The caller's handle on a worker: starting it, calling it, and making sure that it ends."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle

from closecall.types.errors import Error, SideError
from closecall.workers import bootstrap, pipes, server
from closecall.workers.packing import pack_message, unpack_message
from closecall.workers.spec import Process

# Time for exit handlers to remove temporary files, and for the keeper to clear up.
_SECONDS_TO_EXIT = 3
# Enough for a Python traceback and the library's message before it.
_LINES_SHOWN, _BYTES_SHOWN = 30, 6000
# These would show another interpreter this one's packages.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME")
_PACKAGE = Path(__file__).parents[1]
# The worker imports these from here, so it need not have them installed.
_LENT = (Path(cloudpickle.__file__).parent, _PACKAGE)
# Blank lines, and the parts of a stack dump that say nothing about the user's code.
_CLUTTER = re.compile(rf'\s*$|Extension modules: |  File "{re.escape(str(_PACKAGE))}.*line \d+ in ')


class WorkerDied(Error):
    """It crashed or exited before it answered."""


class WorkerHung(Error):
    """It gave no answer in time, and was stopped."""


@contextlib.contextmanager
def start_worker(role: str, spec: Process) -> Iterator["Worker"]:
    if os.name != "posix":
        raise Error(f"{spec!r} needs Linux or macOS. On Windows, run it under WSL.")
    if server.loading_target:
        raise Error(
            "The target file starts a comparison as it loads. "
            'Put that under `if __name__ == "__main__":`.'
        )
    with contextlib.ExitStack() as stack:
        # A file, because a pipe that fills up would stall a talkative worker.
        log = stack.enter_context(tempfile.TemporaryFile())
        with contextlib.ExitStack() as workers_ends:
            worker_reads, requests = _pipe(workers_ends, stack)
            replies, worker_writes = _pipe(stack, workers_ends)
            keeper = _launch(spec, (worker_reads.fileno(), worker_writes.fileno()), log)
            stack.callback(_stop, keeper, bootstrap.STOP)
        os.set_blocking(requests.fileno(), False)
        yield Worker(role, spec, keeper, (requests, replies), log)
        requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            keeper.wait(_SECONDS_TO_EXIT)


class Worker:
    def __init__(
        self,
        role: str,
        spec: Process,
        keeper: subprocess.Popen[bytes],
        channel: tuple[IO[bytes], IO[bytes]],
        log: IO[bytes],
    ) -> None:
        self._title = f"The {role}, {spec!r},"
        self.timeout, self._as_arrays = spec.timeout, spec.arrays == "numpy"
        self._keeper, self._log = keeper, log
        self._requests, self._replies = channel

    def call(self, method: str, *arguments: object) -> Any:
        """A dead worker is no `SideError`, which the judge would take for a refused run."""
        deadline = self.deadline()
        self.post(pack_message((method, arguments), as_arrays=self._as_arrays), deadline)
        return self.collect(deadline)

    def deadline(self) -> float | None:
        return None if self.timeout is None else time.monotonic() + self.timeout

    def post(self, message: list[bytes | memoryview], deadline: float | None) -> None:
        with self._explained():
            pipes.send(self._requests.fileno(), message, deadline)

    def collect(self, deadline: float | None) -> Any:
        with self._explained():
            answer = pipes.receive(self.fileno(), deadline)
        try:
            reply = unpack_message(answer)
        except Exception as error:
            raise Error(f"{self._title} sent what cannot be read here: {error}") from error
        if isinstance(reply, server.Failure):
            raise (SideError if reply.from_side else Error)(reply.message + self._output())
        return reply

    def fileno(self) -> int:
        """Readable once there is an answer, or the worker has ended."""
        return self._replies.fileno()

    def dismiss(self) -> None:
        """Let it begin to exit."""
        self._requests.close()

    def stop_hung(self) -> WorkerHung:
        _stop(self._keeper, bootstrap.STOP_HUNG)
        problem = f"gave no answer in {self.timeout:g} s. If it is only slow, raise timeout=."
        return WorkerHung(f"{self._title} {problem}{self._output()}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise self.stop_hung() from None
        except (EOFError, BrokenPipeError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(_SECONDS_TO_EXIT)
            _stop(self._keeper, bootstrap.STOP)
            ending = _ending(self._keeper.returncode)
            raise WorkerDied(
                f"{self._title} {ending} before it answered.{self._output()}"
            ) from None

    def _output(self) -> str:
        # pread leaves alone the file position, which the worker shares.
        log = self._log.fileno()
        tail = os.pread(log, _BYTES_SHOWN, max(os.fstat(log).st_size - _BYTES_SHOWN, 0))
        lines = tail.decode(errors="replace").splitlines()
        lines = [line for line in lines if not _CLUTTER.match(line)]
        text = textwrap.indent("\n".join(lines[-_LINES_SHOWN:]), "  ")
        return f"\nThe worker's last output:\n{text}" if text else ""


def _pipe(
    reader: contextlib.ExitStack, writer: contextlib.ExitStack
) -> tuple[IO[bytes], IO[bytes]]:
    """Each end closes with its stack."""
    ends = os.pipe()
    return (
        reader.enter_context(os.fdopen(ends[0], "rb", 0)),
        writer.enter_context(os.fdopen(ends[1], "wb", 0)),
    )


def _launch(spec: Process, channel: tuple[int, int], log: IO[bytes]) -> subprocess.Popen[bytes]:
    hidden = () if spec.python == sys.executable else _NOT_INHERITED
    env = {**os.environ, **dict.fromkeys(hidden), **spec.env}
    try:
        return subprocess.Popen(
            [spec.python, "-u", bootstrap.__file__, *map(str, (*channel, *_LENT))],
            env={name: value for name, value in env.items() if value is not None},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=channel,
            # Ctrl-C must not reach the keeper, which has the clearing up to do.
            start_new_session=True,
        )
    except OSError as error:
        raise Error(f"Cannot start {spec.python}: {error.strerror}. Check python=.") from error


def _stop(keeper: subprocess.Popen[bytes], order: bytes) -> None:
    assert keeper.stdin is not None
    if not keeper.stdin.closed:
        with contextlib.suppress(BrokenPipeError), keeper.stdin:
            keeper.stdin.write(order)
    try:
        keeper.wait(_SECONDS_TO_EXIT)
    except subprocess.TimeoutExpired:
        # The program never got as far as being a keeper.
        os.killpg(keeper.pid, signal.SIGKILL)
        keeper.wait()


def _ending(code: int) -> str:
    try:
        killer = signal.Signals(-code if code < 0 else code - 128)
    except ValueError:
        return f"exited with code {code}"
    hint = " (out of memory?)" if killer is signal.SIGKILL else ""
    return f"was killed by {killer.name}{hint}"
