"""A module or any other callable that runs in this process."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.compile.fallbacks import Compilation, noticing_fallbacks
from closecall.backends.job import Job
from closecall.backends.torch.arguments import Arguments, counters
from closecall.backends.torch.backward import differentiate, take_left_gradients
from closecall.backends.torch.call_checks import CallChecks
from closecall.backends.torch.discovery import Holdings, Root, find_roots, used_roots
from closecall.backends.torch.perturbations import perturb_inputs
from closecall.backends.torch.reach import reach_of
from closecall.backends.torch.run import LOSS, Run
from closecall.backends.torch.snapshot import Snapshot
from closecall.host.global_state import seeded_and_restored
from closecall.host.poison import poisoned_memory
from closecall.shadow import private, pytrees
from closecall.shadow.escapes import uncompiled
from closecall.shadow.forcing import Forcer
from closecall.shadow.memory import Named
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.shadow.provenance import Prior, Provenance, Suspicion, note_existing
from closecall.shadow.triton import Kernels
from closecall.types.errors import Error, SideError
from closecall.types.faults import MemoryFault
from closecall.types.graph import Origin
from closecall.types.precision import is_float
from closecall.types.trace import Capability, Key, Kind, RunRequest, State, Trace, Watch

# TorchScript profiles its first call and optimises at the second, and then does so for backward.
_PROFILING_CALLS = 2
# Two suffice, unless another thread keeps drawing random numbers.
_MOST_ATTEMPTS = 6

# While a batch norm updates its statistics it does not use them, so one call shows all.
_WRITE_ONLY = ("running_mean", "running_var", "num_batches_tracked")


class TorchSide:
    capabilities = Capability.TORCH | Capability.FORCING | Capability.SHARING
    observer_class: type[Observer] = Observer
    # Whether a call that cannot be trusted may be made again.
    may_repeat = True
    clears_gradients = True

    def __init__(
        self,
        role: str,
        function: Callable[..., Any],
        job: Job,
        roots: dict[str, Root] | None = None,
    ) -> None:
        """`roots` says what the side holds. Without it that is found out, optimizers included."""
        self._role, self._function, self._job = role, function, job
        self._arguments = Arguments(job)
        self._has_run = False
        self._reach = reach_of(function, job.loss, job.select)
        self._surroundings = Snapshot((), (), self._reach.stateful if roots is None else ())
        self._checks, self._provenance = CallChecks(), Provenance(Prior())
        self._hold(Holdings(find_roots(function) if roots is None else roots))
        if roots is None and len(self._holdings.roots) > 1:
            self._hold(Holdings(used_roots(self._holdings.roots, self._storages_read())))

    def run(self, request: RunRequest) -> Trace:
        try:
            return self._run(request)
        except SideError as error:
            if self._has_run or not self._arguments.adapt(self._state):
                raise
            try:
                return self._run(request)
            except SideError:
                raise error from error.__cause__

    def _run(self, request: RunRequest) -> Trace:
        if self._reach.has_torchscript and not self._has_run:
            for _ in range(_PROFILING_CALLS):
                self._attempt(RunRequest(backward=request.backward))
        note_existing(self._reach.tensors)
        for _ in range(_MOST_ATTEMPTS):
            trace = self._attempt(request)
            if self._checks.accept(trace, self._provenance) or not self.may_repeat:
                break
        self._has_run = True
        return trace

    def _attempt(self, request: RunRequest) -> Trace:
        try:
            if request.warm:
                self._call(RunRequest(backward=request.backward))
                if not request.carry:
                    self._snapshot.restore_tensors()
                    self._surroundings.restore()
                note_existing(reach_of(self._function).tensors)
            with poisoned_memory() if request.poison else contextlib.nullcontext():
                return self._call(request)
        finally:
            self._snapshot.restore()
            self._surroundings.restore()

    def _hold(self, holdings: Holdings) -> None:
        self._holdings, self._state = holdings, holdings.state()
        for name, tensor in self._state.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Error(
                    f"{name} of the {self._role} has no values yet. "
                    "Load the weights, or call a lazy module once, before comparing."
                )
            if private.is_subclass(tensor) and not _can_be_read(tensor):
                raise Error(
                    f"{name} of the {self._role} is a {type(tensor).__name__}, whose values cannot "
                    "be read. Dequantise it, or use compare, which opens the known quantised kinds."
                )
        modules = [module for _, module in holdings.modules()]
        self._module_names = {id(module): name for name, module in reversed(holdings.modules())}
        self._snapshot = Snapshot(modules, self._state.tensors.values())

    def _storages_read(self) -> set[object]:
        function, found = self._function, set[object]()

        def rehearsal(*args: Any, **kwargs: Any) -> Any:
            with uncompiled(), private.reading_storages() as read:
                returned = function(*args, **kwargs)
            found.update(read)
            return returned

        self._function = rehearsal
        # The judge's first run meets such a fault again, and reports it.
        with contextlib.suppress(MemoryFault):
            self.run(RunRequest(backward=False))
        self._function = function
        return found

    def _call(self, request: RunRequest) -> Trace:
        job, inputs, arrays = self._job, self._arguments.copies(), self._arguments.array_copies()
        self._provenance = Provenance(self._prior())
        if request.input_perturbation:
            given = (*inputs.values(), *map(torch.from_numpy, arrays.values()))
            perturb_inputs(request.input_perturbation, given, self._state.tensors.values())
        observer, held = self._observer(request, inputs), self._attributes()
        versions = [(tensor, private.version(tensor)) for tensor in held.values()]
        run = Run(
            self._role,
            observer,
            self._kernels(request, observer),
            request.input_perturbation,
            request.dispatched,
            OpList(inputs, self._state.tensors, self._provenance) if request.list_ops else None,
            self._provenance,
        )
        if request.forcing:
            run.forcer = Forcer(request.forcing, inputs, self._state, self._module_names)
        trace = Trace(results={}, state=self._state_before(), inputs=self._arguments.before)
        trace.gradient_wanted = job.gradient_wanted
        trace.autograd_off = not job.needs_grad or torch.is_inference_mode_enabled()
        if self.clears_gradients:
            self._snapshot.clear_gradients()
        first_own_node = private.next_sequence_number()
        with seeded_and_restored(job.seed), torch.set_grad_enabled(job.needs_grad):
            self._checks.note_seeded()
            noticing = (
                contextlib.nullcontext(Compilation())
                if run.observer or run.dispatched or run.forcer
                else noticing_fallbacks(self._role)
            )
            with noticing as compilation, self._snapshot.lending_gradients(self._reach.stateful):
                with run.user_code("raised"):
                    for _ in range(1 + request.twice):
                        args, kwargs = self._arguments.bind(inputs, arrays, self._state)
                        returned = self._function(*args, **kwargs)
                outputs = run.outputs(returned, job, request, trace, self._module_names)
            for name, output in outputs.items():
                trace.results[Key(Kind.OUTPUT, name)] = run.result(output)
            ends = {LOSS: outputs[LOSS]} if job.loss else outputs
            roots = {name: end for name, end in ends.items() if end.requires_grad}
            trace.differentiable = bool(roots)
            known, left = inputs | dict(self._state.tensors), self._arguments.take_back(inputs)
            if request.backward and roots:
                differentiate(run, trace, roots, known, job, first_own_node)
            elif request.backward:
                take_left_gradients(run, trace, known)
            trace.advanced_streams = self._checks.note_random_streams()
        written = {name: t for name, t in self._attributes().items() if t is not held.get(name)}
        trace.cached = {
            n: (held[n].shape if n in held else None, t.shape) for n, t in written.items()
        }
        # Such as an auxiliary loss. Other tensors are caches, which the next call puts to the test.
        kept = [(n, t) for n, t in written.items() if t.grad_fn or (is_float(t) and not t.ndim)]
        state = self._changed_state()
        trace.writes_state = any(not name.endswith(_WRITE_ONLY) for name, _ in state)
        trace.writes_state |= self._snapshot.attributes_written()
        trace.reused = self._reused(outputs, state, versions)
        for name, tensor in (*self._arguments.changed(args, kwargs, left), *state, *kept):
            trace.results[Key(Kind.AFTER, name)] = run.result(tensor)
        trace.labels = {**trace.labels, **counters(args, kwargs)}
        trace.edits = self._arguments.edits(args, kwargs, returned)
        trace.remembers = self._snapshot.attributes_changed()
        if adapted := self._arguments.adapted:
            trace.notes.append(f"the inputs were turned into {adapted} for the {self._role}")
        trace.compiled = compilation.entered
        trace.gaps += filter(None, [compilation.gap])
        self._checks.missed_the_compiler = compilation.unwatched
        run.describe(trace)
        self._checks.needed_copies = bool(observer and observer.memory.raw_writes.needed_copies())
        return trace

    def _prior(self) -> Prior:
        given = self._arguments.arrays
        at_least = Suspicion.INPUTS_READ if given else Suspicion.NONE
        suspicion = max(self._checks.suspicion, at_least)
        return Prior([*given, *self._reach.arrays], suspicion, self.may_repeat)

    def _kernels(self, request: RunRequest, observer: Observer | None) -> Kernels:
        return Kernels(self._role, request, observer, self._module_names)

    def _observer(self, request: RunRequest, inputs: Mapping[str, Tensor]) -> Observer | None:
        if request.watch is Watch.PLAIN:
            return None
        named = [Named(name, Origin.INPUT, tensor) for name, tensor in inputs.items()]
        for name, tensor in (
            *self._state.tensors.items(),
            *self._holdings.attribute_tensors().items(),
        ):
            origin = Origin.PARAMETER if name in self._state.parameters else Origin.CONSTANT
            named.append(Named(name, origin, tensor))
        copies = self._checks.writes_raw or not self.may_repeat
        observer = self.observer_class(request, named, self._module_names, keeps_copies=copies)
        observer.memory.provenance = self._provenance
        return observer

    def _state_before(self) -> State:
        values = {
            n: pytrees.dense(self._snapshot.before(t)) for n, t in self._state.tensors.items()
        }
        return dataclasses.replace(self._state, tensors=values)

    def _changed_state(self) -> list[tuple[str, Tensor]]:
        before = self._state.tensors
        return [
            (name, tensor)
            for name, tensor in self._holdings.state().tensors.items()
            if name not in before or self._snapshot.changed(tensor, before[name])
        ]

    def _reused(
        self,
        outputs: Mapping[str, Tensor],
        changed: list[tuple[str, Tensor]],
        versions: list[tuple[Tensor, int | None]],
    ) -> frozenset[str]:
        """Outputs that lie in a buffer or an attribute which the call has written in place."""
        before, weights = self._state.tensors, self._state.parameters
        written = [t for name, t in changed if t is before.get(name) and name not in weights]
        written += [tensor for tensor, version in versions if private.version(tensor) != version]
        storages = {tensor.untyped_storage() for tensor in filter(private.has_storage, written)}
        stored = {name: t for name, t in outputs.items() if private.has_storage(t)}
        return frozenset(name for name, t in stored.items() if t.untyped_storage() in storages)

    def _attributes(self) -> dict[str, Tensor]:
        """None of a function, which may call its module often and leave the last call's values."""
        tensors = (
            self._holdings.attribute_tensors() if isinstance(self._function, nn.Module) else {}
        )
        return {name: tensor for name, tensor in tensors.items() if private.has_storage(tensor)}


def _can_be_read(subclass: Tensor) -> bool:
    try:
        subclass.detach().clone().neg()
    except (NotImplementedError, RuntimeError, TypeError, AssertionError):
        return False
    return True
