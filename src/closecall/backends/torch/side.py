"""A module or any other callable that runs in this process."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.compile.private import Usage, noticing_compiled_code
from closecall.backends.job import Job
from closecall.backends.torch.arguments import Arguments
from closecall.backends.torch.backward import differentiate
from closecall.backends.torch.discovery import Holdings, Root, find_roots, used_roots
from closecall.backends.torch.perturbations import perturb_inputs
from closecall.backends.torch.run import LOSS, Run
from closecall.backends.torch.snapshot import Snapshot
from closecall.host.global_state import seeded_and_restored
from closecall.host.poison import poisoned_memory
from closecall.shadow import private, pytrees
from closecall.shadow.escapes import uncompiled
from closecall.shadow.memory import Named
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.shadow.triton import Kernels
from closecall.types.coverage import Gap
from closecall.types.errors import Error, SideError
from closecall.types.faults import MemoryFault
from closecall.types.graph import Origin
from closecall.types.trace import Capability, Key, Kind, RunRequest, State, Trace, Watch
from closecall.types.wording import some


class TorchSide:
    capabilities = Capability.TORCH
    observer_class: type[Observer] = Observer

    def __init__(
        self,
        role: str,
        function: Callable[..., Any],
        job: Job,
        roots: dict[str, Root] | None = None,
    ) -> None:
        """`roots` says what the side holds; otherwise that is found out."""
        self._role, self._function, self._job = role, function, job
        self._arguments = Arguments(job)
        self._has_run = False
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
        try:
            if request.warm:
                self._call(RunRequest(backward=request.backward))
                if not request.carry:
                    self._snapshot.restore_tensors()
            with poisoned_memory() if request.poison else contextlib.nullcontext():
                trace = self._call(request)
        finally:
            self._snapshot.restore()
        self._has_run = True
        return trace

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
        if request.input_perturbation:
            given = (*inputs.values(), *map(torch.from_numpy, arrays.values()))
            perturb_inputs(request.input_perturbation, given, self._state.tensors.values())
        observer = self._observer(request, inputs)
        run = Run(
            self._role,
            observer,
            Kernels(self._role, request, observer, self._module_names()),
            request.input_perturbation,
            request.dispatched,
            OpList(inputs, self._state.tensors) if request.list_ops else None,
        )
        trace = Trace(results={}, state=self._state_before(), inputs=self._arguments.before)
        trace.gradient_wanted = job.gradient_wanted
        trace.autograd_off = not job.needs_grad or torch.is_inference_mode_enabled()
        self._snapshot.clear_gradients()
        first_own_node = private.next_sequence_number()
        with seeded_and_restored(job.seed), torch.set_grad_enabled(job.needs_grad):
            noticing = (
                contextlib.nullcontext(Usage())
                if run.observer or run.dispatched
                else noticing_compiled_code()
            )
            with noticing as compiler, run.user_code("raised"):
                args, kwargs = self._arguments.bind(inputs, arrays, self._state)
                returned = self._function(*args, **kwargs)
            outputs, trace.labels = run.outputs(returned, job, request.output_names)
            for name, output in outputs.items():
                trace.results[Key(Kind.OUTPUT, name)] = run.result(output)
            ends = {LOSS: outputs[LOSS]} if job.loss else outputs
            roots = {name: end for name, end in ends.items() if end.requires_grad}
            trace.differentiable = bool(roots)
            if request.backward and roots:
                known = inputs | dict(self._state.tensors)
                differentiate(run, trace, roots, known, job, first_own_node)
        for name, tensor in (*self._arguments.changed(args, kwargs), *self._changed_state()):
            trace.results[Key(Kind.AFTER, name)] = run.result(tensor)
        trace.remembers = self._snapshot.attributes_changed()
        if adapted := self._arguments.adapted:
            trace.notes.append(f"the inputs were turned into {adapted} for the {self._role}")
        trace.compiled = compiler.entered
        if compiler.entered and not compiler.ran_a_graph:
            what = f"the {self._role} ran uncompiled: torch.compile made no graph for this call"
            advice = "look for suppress_errors, force_eager or a used-up recompile limit"
            trace.gaps.append(Gap(what, advice))
        if unread := [name for name, text in trace.labels.items() if text == pytrees.UNREAD]:
            what = f"{some(unread)} cannot be read: it is an iterator or a set"
            trace.gaps.append(Gap(what, "return a list, or leave it out with select="))
        run.describe(trace)
        return trace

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
        return self.observer_class(request, named, self._module_names())

    def _module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in reversed(self._holdings.modules())}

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


def _can_be_read(subclass: Tensor) -> bool:
    try:
        subclass.detach().clone().neg()
    except (NotImplementedError, RuntimeError, TypeError, AssertionError):
        return False
    return True
