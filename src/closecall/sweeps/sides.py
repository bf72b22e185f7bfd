"""The two sides of a cell, each under its own switches and in its own environment."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.process.opening import load_target, start_side
from closecall.backends.registry import open_side
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.side import TorchSide
from closecall.comparison.arguments import make_job
from closecall.comparison.cases import bind_case
from closecall.host.global_state import seeded_and_restored
from closecall.sweeps import payload
from closecall.sweeps.conditions.axes import Spot
from closecall.sweeps.conditions.outcomes import Remarks
from closecall.sweeps.payload import Setup
from closecall.sweeps.pool import leased
from closecall.sweeps.switches import Settings, SwitchedSide, flag_switches, switched_job
from closecall.types.coverage import Gap
from closecall.types.errors import SideError
from closecall.types.precision import ONE_SEED_ROUNDOFFS
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.trace import Capability, RunRequest, Side, Trace
from closecall.workers.spec import Process
from closecall.workers.worker import Worker

_ROLE = ROLES[CANDIDATE]


@contextlib.contextmanager
def build_case(setup: Setup, spot: Spot) -> Iterator[object]:
    """Seeded, so that a cell is the same wherever it runs; flags that it sets end with it."""
    arguments = setup.grid.arguments(spot)
    seed = setup.grid.point(spot)["seed"] if setup.grid.seeded else 0
    with seeded_and_restored(seed % 2**63 if isinstance(seed, int) else 0):
        try:
            case = setup.case(**arguments)
        except (Exception, SystemExit) as error:
            raise SideError(f"case() raised {type(error).__name__}: {error}") from error
        yield case


def job_of(arguments: dict[str, Any]) -> Job:
    options = {name: arguments[name] for name in ("loss", "select", "backward", "seed")}
    return make_job(arguments["args"], arguments["kwargs"], **options)


@contextlib.contextmanager
def open_here(
    setup: Setup, role: str, given: object, job: Job, settings: Settings, remarks: Remarks
) -> Iterator[Side]:
    job = switched_job(job, settings, remarks.skipped)
    opening = _kept(setup, role, given, job) if type(given) is Process else None
    with opening or open_side(role, given, job) as side:
        gaps = []
        names = flag_switches(settings, setup.grid.settings(None))
        if names and not isinstance(side, TorchSide):
            what = f"{', '.join(names)} cannot reach the {role}, which runs outside torch"
            gaps.append(Gap(what, "vary that runtime's own settings, in the case or with env="))
        yield SwitchedSide(side, settings, tuple(gaps)) if settings else side


@contextlib.contextmanager
def _kept(setup: Setup, role: str, spec: Process, job: Job) -> Iterator[Side]:
    with leased(setup.token, role, spec, lambda worker: load_target(worker, spec)) as lease:
        lease.worker.timeout = spec.timeout
        yield start_side(role, spec, with_tensors(job), lease.worker, lease.prepared)


@contextlib.contextmanager
def open_candidate(
    setup: Setup, spot: Spot, given: object, job: Job, remarks: Remarks
) -> Iterator[Side]:
    env = setup.grid.env(spot)
    if type(given) is Process:
        given = copy.copy(given)
        given.env = given.env | env
    elif env != setup.grid.env(None):
        with payload.worker_with(payload.received[0], _ROLE, env) as lease:
            lease.worker.timeout = setup.timeout
            inputs, held = (job.args, job.kwargs), _held(given, job)
            there: Remarks = lease.worker.call("apply", _open_there, spot, inputs, held)
            remarks.notes += there.notes
            remarks.skipped += there.skipped
            yield _WorkerSide(lease.worker, lease.worker.call("apply", _capabilities_there))
            lease.worker.call("apply", _close_there)
        return
    with open_here(setup, _ROLE, given, job, setup.grid.settings(spot), remarks) as side:
        yield side


@dataclass(frozen=True)
class _WorkerSide:
    worker: Worker
    capabilities: Capability

    def run(self, request: RunRequest) -> Trace:
        trace: Trace = self.worker.call("apply", _run_there, request)
        return trace


# In the candidate's worker: its side, for as long as the cell lasts.
_open: list[Side] = []
_stack = contextlib.ExitStack()


def _open_there(spot: Spot, inputs: tuple[Any, Any], held: dict[str, Tensor]) -> Remarks:
    """The case is built anew, since it may read the environment. Its inputs are the reference's."""
    _close_there()
    payload.forget_compiled_code()
    setup, remarks = payload.received[1], Remarks()
    arguments = bind_case(_stack.enter_context(build_case(setup, spot)))[2]
    given = arguments["candidate"]
    job = dataclasses.replace(job_of(arguments), args=inputs[0], kwargs=inputs[1])
    for name, tensor in _held(given, job).items():
        if name in held and _drawn_alike(tensor, held[name]):
            tensor.detach().copy_(held[name])
            remarks.notes = [
                "weights that were built a few last places apart were made equal first"
            ]
    settings = setup.grid.settings(spot)
    _open.append(_stack.enter_context(open_here(setup, _ROLE, given, job, settings, remarks)))
    return remarks


def _capabilities_there() -> Capability:
    return _open[0].capabilities


def _run_there(request: RunRequest) -> Trace:
    return _open[0].run(request)


def _close_there() -> None:
    _open.clear()
    _stack.close()


def _held(side: Any, job: Job) -> dict[str, Tensor]:
    found = {}
    side = side.module() if isinstance(side, torch.export.ExportedProgram) else side
    for owner, function in (("side", side), ("loss", job.loss), ("select", job.select)):
        holdings = Holdings(find_roots(function) if callable(function) else {})
        for name, tensor in (
            *holdings.state().tensors.items(),
            *holdings.attribute_tensors().items(),
        ):
            plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            if plain and (tensor.is_floating_point() or tensor.is_complex()):
                found[f"{owner} {name}"] = tensor.detach()
    return found


def _drawn_alike(candidate: Tensor, reference: Tensor) -> bool:
    """Whether they differ, but by no more than two draws from one seed do."""
    if (candidate.shape, candidate.dtype) != (
        reference.shape,
        reference.dtype,
    ) or not candidate.numel():
        return False
    wide = torch.complex128 if candidate.is_complex() else torch.float64
    one, other = candidate.to("cpu", wide), reference.to("cpu", wide)
    # Narrower values are drawn in float32 and then rounded, which few of them notice.
    roundoffs = ONE_SEED_ROUNDOFFS if candidate.dtype.itemsize > 2 else 2
    return bool(
        0 < (one - other).norm() <= roundoffs * torch.finfo(candidate.dtype).eps / 2 * other.norm()
    )
