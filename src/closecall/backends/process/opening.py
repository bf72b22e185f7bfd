"""From a `Process` to a side: start the worker, and send it the job."""

import contextlib
import dataclasses
import sys

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.process.array_runtime import ArrayRuntime
from closecall.backends.runtime_side import RuntimeSide
from closecall.host.flags import PLACEMENT, changed_flags
from closecall.types.errors import Error
from closecall.types.trace import Capability, RunRequest, Side, State, Trace
from closecall.workers.packing import by_value, own_modules, pack
from closecall.workers.server import Greeting
from closecall.workers.spec import Process
from closecall.workers.worker import Worker, start_worker


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if not isinstance(given, Process):
        return None
    worker = stack.enter_context(start_worker(role, given))
    # A `Process` stands for another set-up, so it starts from torch's defaults.
    greeting = load_target(worker, given, with_flags=False)
    return start_side(role, given, with_tensors(job), worker, greeting)


def load_target(worker: Worker, spec: Process, *, with_flags: bool = True) -> Greeting:
    path = sys.path if spec.python == sys.executable else []
    flags = callers_flags() if with_flags and spec.arrays == "torch" else None
    greeting: Greeting = worker.call("load", spec.target, spec.arrays, path, flags)
    return greeting


def callers_flags() -> bytes:
    """For a worker that stands in for this process: a rank, or a cell of a sweep."""
    return pack({name: value for name, value in changed_flags().items() if name not in PLACEMENT})


def start_side(role: str, spec: Process, job: Job, worker: Worker, greeting: Greeting) -> Side:
    abilities = worker.call("start", role, *payloads(role, spec, job, greeting))
    if spec.arrays == "numpy":
        return RuntimeSide(role, ArrayRuntime(worker, abilities), job)
    return RemoteSide(worker, abilities)


def payloads(role: str, spec: Process, job: Job, greeting: Greeting) -> list[bytes]:
    """The factory's options, then what the worker's host is built from."""
    packer = _Packer(role, greeting, as_arrays=spec.arrays == "numpy")
    options = packer.data("options", spec.options)
    if spec.arrays == "numpy":
        return [options, pack(job.seed)]
    data = packer.data("arguments", dataclasses.replace(job, loss=None, select=None))
    return [options, data, packer.code("loss", job.loss), packer.code("select", job.select)]


class RemoteSide:
    def __init__(self, worker: Worker, capabilities: Capability) -> None:
        self.capabilities = capabilities
        self._worker, self._state = worker, State()

    def run(self, request: RunRequest) -> Trace:
        answer: tuple[Trace, bool] = self._worker.call("run", request)
        trace, same_state = answer
        self._state = trace.state = self._state if same_state else trace.state
        return trace


class _Packer:
    """Packs the user's objects, whose modules the worker may be unable to import."""

    def __init__(self, role: str, greeting: Greeting, *, as_arrays: bool) -> None:
        self._role, self._as_arrays, self._loaded = role, as_arrays, greeting.modules
        self._bytecode = greeting.python == sys.version_info[:2]
        self._own = own_modules() if self._bytecode else {}

    def data(self, what: str, value: object) -> bytes:
        """A class that the worker has loaded too goes by name, so that `isinstance` holds."""
        absent = [name for name, file in self._own.items() if self._loaded.get(name) != file]
        return self._pack(what, value, absent)

    def code(self, what: str, value: object) -> bytes:
        """By value, because an import there would compute its globals anew, such as labels."""
        return self._pack(what, value, list(self._own))

    def _pack(self, what: str, value: object, whole: list[str]) -> bytes:
        try:
            with by_value(whole):
                return pack(
                    value, as_arrays=self._as_arrays, bytecode=self._bytecode, file_names=True
                )
        except Error:
            raise
        except Exception as error:
            if whole:
                # A module may hold what cannot be packed, and still be there to import.
                return self._pack(what, value, [])
            raise Error(f"Cannot send the {what} to the {self._role}: {error}.") from error
