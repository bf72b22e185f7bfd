"""One recording in progress: torch's global hooks say when a model is called and a step ends."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from closecall.backends.torch.run import Run
from closecall.host.environment import describe_environment
from closecall.recordings.capture.launch import this_rank
from closecall.recordings.capture.outcomes import Outcomes
from closecall.recordings.capture.sources import has_weights
from closecall.recordings.capture.tensors import is_readable, local
from closecall.recordings.records import Recording
from closecall.shadow import private, pytrees
from closecall.shadow.observer import Observer
from closecall.types.errors import Error
from closecall.types.graph import Node
from closecall.types.precision import coarsest, precision_of
from closecall.types.trace import Key, Result, Trace
from closecall.types.wording import dtype_name

# The hooks and the patched Tensor methods are the whole process's.
_ONE_AT_A_TIME = threading.Lock()


class Session:
    def __init__(self, frame: FrameType | None) -> None:
        """`frame` holds the variables whose names the tensors get."""
        self._cleanup = contextlib.ExitStack()
        self.outcomes = Outcomes(frame, self._cleanup)
        self.witness = self.outcomes.sources.witness
        self.notes: list[str] = []
        self._depth = self._optimizer_depth = self._update_start = 0
        self._updates: list[range] = []
        self._dtypes: set[str] = set()
        self._called: set[int] = set()
        self._rank = this_rank()
        self._other_threads = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        observed = any(isinstance(mode, Observer) for mode in private.active_modes())
        if observed or not _ONE_AT_A_TIME.acquire(blocking=False):
            raise Error(
                "closecall is already observing this process. Make one recording at a time, and "
                "do not use record() inside a comparison or under `closecall record`."
            )
        with self._cleanup as cleanup:
            cleanup.callback(_ONE_AT_A_TIME.release)
            for handle in (
                module_hooks.register_module_forward_pre_hook(self._entering),
                module_hooks.register_module_forward_hook(self._leaving, always_call=True),
                optimizer_hooks.register_optimizer_step_pre_hook(self._before_update),
                optimizer_hooks.register_optimizer_step_post_hook(self._after_update),
            ):
                cleanup.callback(handle.remove)
            warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks on modules")
            cleanup.callback(_drop_filter, warnings.filters[0])
            with self.witness.watching():
                yield

    def finish(self) -> Recording:
        """Call this once `running` is over."""
        outcomes, witness = self.outcomes, self.witness
        witness.settle()
        if witness.awake:
            outcomes.end_step(None, {})
        trace = Trace(results={})
        for outcome in outcomes.found:
            like = torch.empty(0, dtype=getattr(torch, outcome.value.dtype), device="cpu")
            trace.results[Key(outcome.kind, outcome.name)] = Result(like)
        Run("recording", witness).describe(trace)
        return Recording(
            environment=describe_environment(),
            nodes=_with_updates(trace.nodes, self._updates),
            sources=outcomes.sources.found,
            outcomes=outcomes.found,
            steps=outcomes.steps,
            jumps=frozenset(witness.jumps),
            flipped=frozenset(witness.flipped),
            reads=tuple(witness.reads),
            declared=coarsest((trace.precision, *map(precision_of, self._dtypes))).name,
            training=outcomes.sources.training,
            uncompiled=trace.compiled,
            other_threads=self._other_threads,
            notes=tuple(dict.fromkeys(self.notes)),
            rank=self._rank,
        )

    def top_level_call(self, module: nn.Module) -> None:
        """For a subclass that decides when to start and stop."""

    def step_ended(self) -> None:
        """Likewise."""

    def _is_ours(self) -> bool:
        if self.witness.forked or private.running_backward_node() is not None:
            return False
        if not private.is_active(self.witness):
            self._other_threads = True
            return False
        return True

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_ours():
            return
        if self._depth:
            self._depth += 1
            return
        with private.unwatched():
            self.top_level_call(module)
            self._depth = 1
            self.outcomes.sources.name_of(module)
            if not has_weights(module):
                return
            if id(module) not in self._called:
                self._called.add(id(module))
                # A script may have joined a process group by now.
                self._rank = max(self._rank, this_rank(), key=lambda rank: rank.world_size)
                self._dtypes |= {dtype_name(weight.dtype) for weight in module.parameters()}
            kwargs = private.keywords_of_module_call()
            given = (*pytrees.leaves(args, "args"), *pytrees.leaves(kwargs, "kwargs"))
            self.outcomes.sources.take_arguments({n: local(t) for n, t in given if is_readable(t)})

    def _leaving(self, module: nn.Module, args: tuple[Any, ...], returned: Any) -> None:
        if not self._is_ours() or not self._depth:
            return
        self._depth -= 1
        if self.witness.awake and not self._depth:
            name = self.outcomes.sources.name_of(module)
            with private.unwatched():
                self.outcomes.returned(
                    f"{name}.output" if name else "output", returned, by_a_model=has_weights(module)
                )

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not (self._is_ours() and self.witness.awake):
            return
        self._optimizer_depth += 1
        if self._optimizer_depth > 1:
            return
        memory = self.witness.memory
        with private.unwatched():
            self.outcomes.take_gradients()
            for group in optimizer.param_groups:
                # A fused kernel may write through a raw pointer.
                for weight in filter(
                    memory.knows, map(local, filter(is_readable, group["params"]))
                ):
                    memory.shadow_of(weight).remember(weight)
        self._update_start = len(memory.nodes)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not (self._is_ours() and self._optimizer_depth):
            return
        self._optimizer_depth -= 1
        if not self._optimizer_depth:
            with private.unwatched():
                self.outcomes.end_step(type(optimizer).__name__, _settings(optimizer.param_groups))
            self._updates.append(range(self._update_start, len(self.witness.memory.nodes)))
            self.step_ended()


def _drop_filter(entry: object) -> None:
    """`catch_warnings` would also undo the filters that the recorded code has set."""
    warnings.filters = [other for other in warnings.filters if other is not entry]


def _with_updates(nodes: list[Node], updates: list[range]) -> list[Node]:
    """An update is the optimizer's step, and before that whatever is done to the gradients."""
    nodes, start = list(nodes), 0
    for update in updates:
        backward = [i for i in range(start, update.stop) if nodes[i].place.phase == "backward"]
        # A closure runs the model inside the step.
        for index in range(backward[-1] + 1 if backward else update.start, update.stop):
            node = nodes[index]
            fed = any(p >= start and nodes[p].place.phase != "forward" for p in node.parents)
            if index in update or fed:
                nodes[index] = dataclasses.replace(node, place=node.place._replace(phase="update"))
        start = update.stop
    return nodes


def _settings(groups: list[dict[str, Any]]) -> dict[str, str]:
    """Each group's plain numbers and switches."""

    def plain(group: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in group.items():
            parts = value if isinstance(value, tuple | list) else [value]
            if name != "params" and all(isinstance(part, int | float) for part in parts):
                yield name, repr(value)

    suffixes = [f" of group {index}" * (len(groups) > 1) for index in range(len(groups))]
    return {
        name + suffix: value
        for group, suffix in zip(groups, suffixes, strict=True)
        for name, value in plain(group)
    }
