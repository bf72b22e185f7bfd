"""One call of a torch side, plain or observed: entering user code, and taking its results."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.shadow import pytrees
from closecall.shadow.call import widen
from closecall.shadow.escapes import dispatched
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.shadow.triton import Kernels
from closecall.types.errors import Error, SideError
from closecall.types.graph import Origin
from closecall.types.precision import coarsest, is_float, precision_of
from closecall.types.trace import InputPerturbation, Result, Trace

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

    @contextlib.contextmanager
    def user_code(self, failure: str) -> Iterator[None]:
        unobserved = dispatched if self.dispatched else contextlib.nullcontext
        unobserved = self.ops.listing if self.ops else unobserved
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
        self, returned: Any, job: Job, like: tuple[str, ...] | None
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The numbers and the text in what a side returned."""
        with self.user_code("returned a result on which select= raised"):
            selected = job.select(returned) if job.select else returned
        tensors, labels = pytrees.split_results(
            selected, like and tuple(n for n in like if n != LOSS)
        )
        if jagged := {name: t for name, t in tensors.items() if t.layout is torch.jagged}:
            with self.user_code("returned a nested tensor that cannot be read"):
                tensors |= {name: tensor.values() for name, tensor in jagged.items()}
        if self.observer and pytrees.holds_arrays(selected):
            self.observer.expect_unshadowed("NumPy code")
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
                found = (
                    f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                )
                raise Error(f"loss= returned {found}. It must return a tensor of one element.")
            tensors[LOSS] = loss
        return tensors, labels

    def result(self, tensor: Tensor) -> Result:
        """A copy, because backward, a later call or the restoring of state may write there."""
        found = self._read(tensor)
        exact = None if found.exact is None else found.exact.clone()
        return Result(found.real.clone(), exact, found.node)

    def nodes_of(self, tensors: list[Tensor]) -> tuple[int, ...]:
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
        if not self.observer:
            return
        nodes, decisions = self.observer.memory.measured_nodes(), self.observer.decisions
        trace.nodes, trace.compiled = nodes, self.observer.places.compiled
        trace.constants = self.observer.memory.constants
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

    def _read(self, tensor: Tensor) -> Result:
        if self.ops:
            self.ops.returned(tensor)
        if not self.observer:
            return Result(pytrees.dense(tensor.detach()))
        with torch.no_grad():
            found = self.observer.result(tensor)
        real = pytrees.dense(found.real)
        exact = widen(real) if found.exact is None and is_float(real) else found.exact
        return Result(real, exact, found.node)
