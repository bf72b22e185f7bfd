"""A module or any other callable that runs in this process."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from closecall.model.bits import same_bits
from closecall.model.errors import Error, SideError
from closecall.model.graph import Origin
from closecall.model.trace import Key, Kind, RunRequest, State, Trace, Watch
from closecall.model.wording import dtype_name
from closecall.shadow import private
from closecall.shadow.escapes import uncompiled
from closecall.shadow.ledger import Named
from closecall.shadow.observer import Observer
from closecall.sides import backward, nests
from closecall.sides.ambient import seeded_and_restored
from closecall.sides.discovery import Holdings, find_roots, used_roots
from closecall.sides.job import Job
from closecall.sides.probes import apply_probe
from closecall.sides.run import LOSS, Run
from closecall.sides.snapshot import Snapshot


class TorchSide:
    def __init__(self, role: str, function: Callable[..., Any], job: Job) -> None:
        self._role, self._function, self._job = role, function, job
        self._inputs = nests.argument_leaves(job.args, job.kwargs)
        self._input_dtype: torch.dtype | None = None
        self._hold(Holdings(find_roots(function)))
        if len(self._holdings.roots) > 1:
            self._hold(Holdings(used_roots(self._holdings.roots, self._storages_read())))

    def run(self, request: RunRequest) -> Trace:
        try:
            return self._run(request)
        except SideError as error:
            if self._input_dtype is not None or (dtype := self._other_dtype()) is None:
                raise
            # A model that was cast refuses its original's inputs; casting them is what was meant.
            self._input_dtype = dtype
            try:
                return self._run(request)
            except SideError:
                raise error from error.__cause__

    def _run(self, request: RunRequest) -> Trace:
        try:
            if request.warm:
                self._call(RunRequest(backward=request.backward))
                self._snapshot.restore_tensors()
            return self._call(request)
        finally:
            self._snapshot.restore()

    def _hold(self, holdings: Holdings) -> None:
        self._holdings, self._state = holdings, holdings.state()
        for name, tensor in self._state.tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Error(
                    f"{name} of the {self._role} has no values yet. "
                    "Load the weights, or call a lazy module once, before comparing."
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
        self.run(RunRequest(backward=False))
        self._function = function
        return found

    def _other_dtype(self) -> torch.dtype | None:
        held = {self._state.tensors[name].dtype for name in self._state.parameters}
        given = {leaf.dtype for leaf in self._inputs.values() if isinstance(leaf, Tensor)}
        held, given = ({d for d in found if d.is_floating_point} for found in (held, given))
        return held.pop() if len(held) == 1 and given - held else None

    def _call(self, request: RunRequest) -> Trace:
        job = self._job
        copies = nests.copy_tensors([t for t in self._inputs.values() if isinstance(t, Tensor)])
        inputs = {name: copies[id(t)] for name, t in self._inputs.items() if id(t) in copies}
        if request.probe:
            apply_probe(request.probe, copies.values(), self._state.tensors.values())
        run = Run(self._role, self._observer(request, inputs))
        trace = Trace(results={}, state=self._state_before(), inputs=self._inputs_before())
        self._snapshot.clear_gradients()
        first_own_node = private.next_sequence_number()
        with seeded_and_restored(job.seed), torch.set_grad_enabled(job.needs_grad):
            with run.user_code("raised"):
                passed: dict[int, Any] = {
                    id(t): self._adapted(copies[id(t)], t)
                    for t in self._inputs.values()
                    if id(t) in copies
                }
                args, kwargs = nests.rebuilt((job.args, dict(job.kwargs)), dict(passed))
                returned = self._function(*args, **kwargs)
            outputs, trace.labels = run.outputs(returned, job, request.output_names)
            for name, output in outputs.items():
                trace.results[Key(Kind.OUTPUT, name)] = run.result(output)
            roots = {
                n: t for n, t in outputs.items() if t.requires_grad and (not job.loss or n == LOSS)
            }
            if request.backward and roots:
                self._differentiate(run, trace, roots, inputs, first_own_node)
        self._note_changes(run, trace, nests.argument_leaves(args, kwargs))
        trace.remembers = self._snapshot.attributes_changed()
        if self._input_dtype:
            dtype = dtype_name(self._input_dtype)
            trace.notes.append(f"the inputs were cast to {dtype} for the {self._role}")
        run.describe(trace)
        return trace

    def _observer(self, request: RunRequest, inputs: Mapping[str, Tensor]) -> Observer | None:
        if request.watch is Watch.PLAIN:
            return None
        held = self._holdings.attribute_tensors() | dict(self._state.tensors)
        named = [Named(name, Origin.INPUT, tensor) for name, tensor in inputs.items()] + [
            Named(
                name,
                Origin.PARAMETER if name in self._state.parameters else Origin.CONSTANT,
                tensor,
            )
            for name, tensor in sorted(
                held.items(), key=lambda item: item[0] not in self._state.tensors
            )
        ]
        modules = {id(module): name for name, module in reversed(self._holdings.modules())}
        return Observer(request, named, modules)

    def _adapted(self, copy: Tensor, original: Tensor) -> Tensor:
        devices = {tensor.device for tensor in self._state.tensors.values()}
        given = {leaf.device for leaf in self._inputs.values() if isinstance(leaf, Tensor)}
        if len(devices) == 1 and not devices & given:
            copy = copy.to(devices.pop())
        if self._input_dtype and copy.is_floating_point():
            copy = copy.to(self._input_dtype)
        # Autograd lets a side write to an input only if that is no leaf.
        return copy.clone() if copy.is_leaf and not original.is_leaf else copy

    def _state_before(self) -> State:
        values = {n: nests.dense(self._snapshot.before(t)) for n, t in self._state.tensors.items()}
        return dataclasses.replace(self._state, tensors=values)

    def _inputs_before(self) -> dict[str, Tensor]:
        tensors = {name: nests.as_tensor(leaf) for name, leaf in self._inputs.items()}
        return {name: nests.dense(t.detach()) for name, t in tensors.items() if t is not None}

    def _differentiate(
        self,
        run: Run,
        trace: Trace,
        roots: dict[str, Tensor],
        inputs: dict[str, Tensor],
        start: int,
    ) -> None:
        graph = backward.survey(roots.values(), start)
        leaves = {
            n: t
            for n, t in (inputs | dict(self._state.tensors)).items()
            if t.requires_grad and t.is_leaf
        }
        known = set(map(id, leaves.values()))
        strangers = [leaf for leaf in graph.leaves if id(leaf) not in known]
        unnamed = {f"<{self._role} leaf {index}>": leaf for index, leaf in enumerate(strangers)}
        trace.state = dataclasses.replace(
            trace.state,
            tensors={
                **trace.state.tensors,
                **{n: nests.dense(t.detach()) for n, t in unnamed.items()},
            },
            parameters=trace.state.parameters | unnamed.keys(),
        )
        seeds = (
            [torch.ones(roots[LOSS].shape)]
            if self._job.loss
            else backward.cotangents(roots, self._job.seed)
        )
        with contextlib.ExitStack() as restore:
            for leaf in strangers:
                restore.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            trace.cotangents = run.nodes_of(seeds)
            with run.user_code("raised in backward (backward=False skips it)"):
                seeds = [
                    s.to(t.device, t.dtype) for s, t in zip(seeds, roots.values(), strict=True)
                ]
                torch.autograd.backward(list(roots.values()), seeds, retain_graph=graph.borrowed)
            for name, leaf in (leaves | unnamed).items():
                trace.results[Key(Kind.GRADIENT, name)] = run.gradient(leaf)
        trace.backward = True

    def _note_changes(self, run: Run, trace: Trace, inputs: dict[str, Any]) -> None:
        for name, leaf in inputs.items():
            now, before = nests.as_tensor(leaf), trace.inputs.get(name)
            if now is not None and (
                before is None or not same_bits(nests.dense(now), before.to(now.dtype))
            ):
                trace.results[Key(Kind.AFTER, name)] = run.result(now)
        for name, tensor in self._holdings.state().tensors.items():
            original = self._state.tensors.get(name)
            if original is None or self._snapshot.changed(tensor, original):
                trace.results[Key(Kind.AFTER, name)] = run.result(tensor)
