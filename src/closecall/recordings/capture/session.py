"""One recording in progress."""

import contextlib
import dataclasses
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from closecall.backends.torch.run import Run
from closecall.host.environment import describe_environment
from closecall.recordings.capture.compiled import CompiledCalls
from closecall.recordings.capture.evaluation import ModelCall, with_evaluation_marked
from closecall.recordings.capture.launch import this_rank
from closecall.recordings.capture.optimizers import Optimizers
from closecall.recordings.capture.outcomes import Outcomes
from closecall.recordings.capture.sources import has_weights
from closecall.recordings.capture.tensors import is_readable, local
from closecall.recordings.records import Recording, step_of
from closecall.shadow import private, pytrees
from closecall.types.graph import Node
from closecall.types.precision import coarsest, precision_of
from closecall.types.trace import Key, Result, Trace
from closecall.types.wording import dtype_name


class Session:
    """The listener of `hooks.hooked`."""

    def __init__(self, frame: FrameType | None) -> None:
        """`frame` holds the variables whose names the tensors get."""
        self._cleanup = contextlib.ExitStack()
        self.outcomes = Outcomes(frame, self._cleanup)
        self._sources, self.mode = self.outcomes.sources, self.outcomes.sources.mode
        self._optimizers = Optimizers(self._sources.name_of_weight)
        self._compiled = CompiledCalls(self._is_watching, lambda: len(self.outcomes.steps))
        self._calls: list[ModelCall] = []
        self._call_start = 0, 0
        self._update_start = 0
        self._updates: list[range] = []
        self._dtypes: set[str] = set()
        self._called: set[tuple[int, bool]] = set()
        self._rank = this_rank()
        self._other_threads = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._cleanup, self.mode.watching(), self._compiled.noticing():
            yield

    def finish(self) -> Recording:
        """Call this once `watching` is over."""
        outcomes, mode = self.outcomes, self.mode
        mode.settle()
        if mode.awake or not outcomes.steps or outcomes.steps[-1].end < len(mode.memory.nodes):
            outcomes.end_step()
        trace = Trace(results={})
        for outcome in outcomes.found:
            like = torch.empty(0, dtype=getattr(torch, outcome.value.dtype), device="cpu")
            trace.results[Key(outcome.kind, outcome.name)] = Result(like)
        Run("recording", mode).describe(trace)
        recording = Recording(
            environment=describe_environment(),
            nodes=_with_updates(trace.nodes, self._updates),
            sources=self._sources.found,
            outcomes=outcomes.found,
            steps=self._optimizers.with_schedules(outcomes.steps),
            jumps=frozenset(mode.jumps),
            flipped=frozenset(mode.flipped | mode.choices.followed),
            diverged={i: n for i, n in mode.diverged.items() if i not in mode.choices.followed},
            reads=tuple(mode.reads),
            losses={index: step_of(outcomes.steps, index) for index in mode.losses},
            gaps=(*outcomes.gaps, *trace.gaps, *self._compiled.gaps),
            declared=coarsest((trace.precision, *map(precision_of, self._dtypes))).name,
            training=self._sources.training,
            uncompiled=trace.compiled and not (self._compiled.checked or self._compiled.gaps),
            compiled_calls=self._compiled.checked,
            compiler_fault=self._compiled.fault,
            other_threads=self._other_threads or self._sources.read_other_threads_work,
            rank=self._rank,
        )
        recording = with_evaluation_marked(recording, self._calls)
        sources = [s for i, s in enumerate(recording.sources) if i not in self._sources.replaced]
        return dataclasses.replace(recording, sources=sources)

    def on_other_thread(self) -> None:
        self._other_threads = True

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._is_watching():
            return
        with private.unwatched():
            self._sources.name_of(module)
            self._call_start = len(self.mode.memory.nodes), len(self._sources.found)
            if not has_weights(module):
                return
            if (first := (id(module), torch.is_grad_enabled())) not in self._called:
                self._called.add(first)
                # A script may have joined a process group by now.
                self._rank = max(self._rank, this_rank(), key=lambda rank: rank.world_size)
                self._dtypes |= {dtype_name(weight.dtype) for weight in module.parameters()}
                if torch.is_grad_enabled():
                    self._sources.note_modes(module)
            given = (*pytrees.leaves(args, "args"), *pytrees.leaves(kwargs, "kwargs"))
            self._sources.take_arguments({n: local(t) for n, t in given if is_readable(t)})

    def after_call(self, module: nn.Module, returned: Any) -> None:
        if not self._is_watching():
            return
        with private.unwatched():
            name = self._sources.name_of(module)
            outputs = self.outcomes.returned(
                f"{name}.output" if name else "output", returned, by_a_model=has_weights(module)
            )
        nodes, sources = self._call_start
        self._calls.append(
            ModelCall(
                range(nodes, len(self.mode.memory.nodes)),
                range(sources, len(self._sources.found)),
                outputs,
            )
        )

    def before_update(self, optimizer: Optimizer) -> None:
        with private.unwatched():
            self._optimizers.before_step(optimizer)
            self._sources.expect_state(optimizer.state)
            self.outcomes.take_gradients()
            # A fused kernel may write through a raw pointer.
            for group in optimizer.param_groups:
                self._sources.guard(group["params"])
        self._update_start = len(self.mode.memory.nodes)

    def after_update(self, optimizer: Optimizer) -> None:
        if self._is_watching():
            with private.unwatched():
                step = self._optimizers.after_step(optimizer, len(self.outcomes.steps))
                self.outcomes.end_step(step)
            self._updates.append(range(self._update_start, len(self.mode.memory.nodes)))

    def _is_watching(self) -> bool:
        return self.mode.awake and private.is_active(self.mode)


def _with_updates(nodes: list[Node], updates: list[range]) -> list[Node]:
    """An update is the optimizer's step, and before that whatever is done to the gradients."""
    nodes, start = list(nodes), 0
    for update in updates:
        backward = [i for i in range(start, update.stop) if nodes[i].place.phase == "backward"]
        # A closure runs the model inside the step.
        first = backward[-1] + 1 if backward else update.start
        for index in range(first, update.stop):
            node = nodes[index]
            fed = any(p >= start and nodes[p].place.phase != "forward" for p in node.parents)
            if index in update or fed:
                nodes[index] = dataclasses.replace(node, place=node.place._replace(phase="update"))
        start = update.stop
    return nodes
