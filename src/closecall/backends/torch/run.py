"""One call of a torch side, plain or observed: entering user code, and taking its results."""

import contextlib
import inspect
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.torch.outputs import MOST_ITEMS, Outputs, Table, lined_up
from closecall.host.allocation import copy_of
from closecall.shadow import pytrees
from closecall.shadow.call import widen
from closecall.shadow.escapes import dispatched
from closecall.shadow.forcing import Forcer
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.shadow.provenance import Prior, Provenance
from closecall.shadow.triton import Kernels
from closecall.types.coverage import Gap
from closecall.types.errors import Error, SideError
from closecall.types.graph import Origin
from closecall.types.precision import coarsest, is_float, precision_of
from closecall.types.trace import InputPerturbation, Result, RunRequest, Trace
from closecall.types.wording import some

LOSS = "loss"


@dataclass
class Run:
    role: str
    observer: Observer | None
    # None where kernels must run as they always do, as in a recording.
    kernels: Kernels | None = None
    input_perturbation: InputPerturbation | None = None
    dispatched: bool = False
    ops: OpList | None = None
    provenance: Provenance = field(default_factory=lambda: Provenance(Prior()))
    forcer: Forcer | None = None

    @contextlib.contextmanager
    def user_code(self, failure: str) -> Iterator[None]:
        unobserved = dispatched if self.dispatched else contextlib.nullcontext
        unobserved = self.ops.listing if self.ops else unobserved
        unobserved = self.forcer.running if self.forcer else unobserved
        watching = self.observer.watching if self.observer else unobserved
        interpreting = self.kernels.interpreting if self.kernels else contextlib.nullcontext
        try:
            with interpreting(), watching():
                yield
        except Error:
            raise
        except (Exception, SystemExit) as error:
            when = " while closecall observed it" if self.observer else ""
            message = f"The {self.role} {failure}{when}: {type(error).__name__}: {error}"
            raise SideError(message) from error

    def outputs(
        self, returned: Any, job: Job, request: RunRequest, trace: Trace, held: Container[int]
    ) -> dict[str, Tensor]:
        """The numbers in what a side returned. Its text, and what is unread, go into `trace`."""
        with self.user_code("returned a result on which select= raised"):
            selected = job.select(returned) if job.select else returned
        if job.loss and inspect.isgenerator(selected):
            selected = self._drained(itertools.islice(selected, MOST_ITEMS + 1))
        # An iterator further inside is left for `loss` to use up.
        found = Outputs(selected, None if job.loss else self._drained, held, request.left_out)
        trace.caches = found.caches
        asked = request.attributes if found.numbers else found.attributes.keys()
        extra = {name: number for name, number in found.attributes.items() if name in asked}
        trace.labels = {name: text for name, text in found.labels.items() if name not in extra}
        if found.unread:
            what = f"{some(found.unread)} of the {self.role} cannot be looked into"
            trace.gaps.append(Gap(what, "turn it into tensors, or leave it out with select="))
        like = request.output_names and tuple(
            name for name in request.output_names if name != LOSS and name not in extra
        )
        tensors = lined_up(self._as_tensors(found.numbers), like) | self._as_tensors(extra)
        if jagged := {name: t for name, t in tensors.items() if t.layout is torch.jagged}:
            with self.user_code("returned a nested tensor that cannot be read"):
                tensors |= {name: tensor.values() for name, tensor in jagged.items()}
        if not tensors:
            source = "select= returned" if job.select else "it returned"
            raise Error(
                f"The {self.role} gave nothing to compare: {source} {type(selected).__name__} with "
                "no tensors, arrays or numbers inside. Return the values that should agree."
            )
        if job.loss:
            with self.user_code("returned a result on which loss= raised"):
                loss = job.loss(selected)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                given = (
                    f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                )
                raise Error(f"loss= returned {given}. It must return a tensor of one element.")
            tensors[LOSS] = loss
        return tensors

    def result(self, tensor: Tensor) -> Result:
        """A copy, because backward, a later call or the restoring of state may write there."""
        found = self._read(tensor)
        exact = found.exact
        if exact is not None and self.observer:
            exact = self.observer.lasting(tensor.detach(), exact)
        return Result(copy_of(found.real), exact, found.node)

    def constant_nodes(self, tensors: list[Tensor]) -> tuple[int, ...]:
        for tensor in tensors:
            self.provenance.declare_constant(tensor)
        nodes = (self._read(tensor).node for tensor in tensors if self.observer)
        return tuple(node for node in nodes if node is not None)

    def gradient(self, leaf: Tensor) -> Result:
        if leaf.grad is not None:
            return self._read(leaf.grad)
        zeros = torch.zeros((), dtype=leaf.dtype, device=leaf.device)
        exact = widen(zeros).expand(leaf.shape) if self.observer else None
        return Result(zeros.expand(leaf.shape), exact)

    def describe(self, trace: Trace) -> None:
        """Add what only an observed or a listed run knows."""
        if self.kernels:
            self.kernels.describe(trace)
        trace.program = self.ops.digest if self.ops else None
        if self.forcer:
            trace.step_nodes, trace.unforced = self.forcer.nodes, self.forcer.unforced
        if not self.observer:
            return
        nodes, decisions = self.observer.memory.measured_nodes(), self.observer.decisions
        trace.nodes, trace.compiled = nodes, self.observer.places.compiled
        trace.constants = self.observer.memory.constants
        if inspector := self.observer.memory.inspector:
            trace.kept = inspector.kept
        trace.decides, trace.fragile = decisions.taken, decisions.fragile
        trace.flips, trace.reads = decisions.flips, decisions.reads
        trace.followed = decisions.followed
        declared = [n.precision for n in nodes if n.origin in (Origin.INPUT, Origin.PARAMETER)]
        declared += map(precision_of, self.observer.autocast)
        stored = [node.precision for node in nodes if node.origin is Origin.CONSTANT]
        returned = [precision_of(result.real.dtype) for result in trace.results.values()]
        for precisions in (declared, returned, stored):
            if any(precision.rounds for precision in precisions):
                trace.precision = coarsest(precisions)
                break

    def _drained(self, iterator: Iterator[Any]) -> list[Any]:
        with self.user_code("returned an iterator that raised"):
            return list(iterator)

    def _as_tensors(self, numbers: dict[str, Any]) -> dict[str, Tensor]:
        tensors = {}
        for name, number in numbers.items():
            if isinstance(number, Table) and isinstance(number.items[0], Tensor):
                with self.user_code("returned tensors that cannot be stacked"):
                    number = number.as_tensor()
            given = number.as_tensor() if isinstance(number, Table) else number
            if (tensor := pytrees.as_tensor(given)) is None:
                raise Error(f"{name} of the {self.role} is a number that torch cannot hold.")
            if tensor is not number:
                self.provenance.made_from_python(tensor)
            if self.observer and isinstance(number, np.ndarray | np.floating):
                self.observer.expect_unshadowed("NumPy code")
            tensors[name] = tensor
        return tensors

    def _read(self, tensor: Tensor) -> Result:
        if self.ops:
            self.ops.returned(tensor)
        if not self.observer:
            node = self.forcer.node_of(tensor) if self.forcer else None
            return Result(pytrees.dense(tensor.detach()), node=node)
        with torch.no_grad():
            found = self.observer.result(tensor)
        real = pytrees.dense(found.real)
        exact = widen(real) if found.exact is None and is_float(real) else found.exact
        return Result(real, exact, found.node)
