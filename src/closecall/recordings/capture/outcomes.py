"""Collecting the results of a recorded run: kept tensors, outputs, gradients and changed state."""

import functools
from collections import Counter
from contextlib import ExitStack
from enum import IntEnum, auto
from types import FrameType

import torch
from torch import Tensor

from closecall.recordings.capture.sources import Sources
from closecall.recordings.capture.tensors import is_readable, local
from closecall.recordings.records import Outcome, Step, step_of
from closecall.shadow import private, pytrees
from closecall.shadow.memory import UnshadowedOp
from closecall.types.errors import Error
from closecall.types.graph import Place
from closecall.types.trace import Kind

# Outputs are kept whole while they fit into this many elements, which take 3 MB in float32.
_WHOLE_ELEMENTS = 2**18
_CLEARING = ("aten.zero_", "aten._foreach_zero_")


class _Claim(IntEnum):
    """To be a result. Only outputs with the highest claim are."""

    # Such as a transform in a data set.
    OTHER = auto()
    MODEL = auto()
    KEPT = auto()


class Outcomes:
    def __init__(self, frame: FrameType | None, cleanup: ExitStack) -> None:
        self.sources = Sources(frame, self._watch)
        self.steps: list[Step] = []
        self._cleanup = cleanup
        self._witness, self._memory = self.sources.witness, self.sources.witness.memory
        self._read = self.sources.reader.read
        self._outputs: list[Outcome] = []
        self._claim = _Claim.OTHER
        self._room = _WHOLE_ELEMENTS
        self._uses: Counter[tuple[str, int]] = Counter()
        # Leaves that have got a gradient in this step, and that gradient: `zero_grad` drops it.
        self._pending: dict[str, tuple[Tensor, Tensor]] = {}
        self._of_sources: dict[tuple[Kind, str, int], Outcome] = {}
        self._last_nodes: dict[str, int] = {}

    @property
    def found(self) -> list[Outcome]:
        return [*self._outputs, *self._of_sources.values()]

    def keep(self, name: str, value: object) -> None:
        tensors = {label: self._kept(label, leaf) for label, leaf in pytrees.leaves(value, name)}
        if not tensors:
            raise Error(
                f"keep({name}=...) got a {type(value).__name__} with no tensors, arrays or numbers "
                "inside. Pass the values that should agree."
            )
        self._outrank(_Claim.KEPT)
        for label, tensor in tensors.items():
            self._add_output(label, tensor)

    def returned(self, name: str, value: object, *, by_a_model: bool) -> None:
        for label, leaf in () if self._claim is _Claim.KEPT else pytrees.leaves(value, name):
            if not is_readable(leaf):
                continue
            self._witness.introduce(leaf)
            node = self._memory.nodes[self._memory.node_of(local(leaf), Place("forward"))]
            if self._outrank(_Claim.MODEL if by_a_model or node.live else _Claim.OTHER):
                self._add_output(label, leaf)

    def take_gradients(self) -> None:
        for name, (leaf, accumulated) in self._pending.items():
            value, node = self._read(accumulated if leaf.grad is None else leaf.grad)
            if self._memory.nodes[node].op not in _CLEARING:
                self._put(Outcome(Kind.GRADIENT, name, len(self.steps), node, value))
        self._pending.clear()

    def end_step(self, optimizer: str | None, settings: dict[str, str]) -> None:
        self.take_gradients()
        last = {source.name: source.node for source in self.sources.found} | self._last_nodes
        for name, tensor in self.sources.current().items():
            if name not in last or not is_readable(tensor):
                continue
            if self._memory.node_of(local(tensor), Place("forward")) != last[name]:
                value, self._last_nodes[name] = self._read(tensor)
                self._put(Outcome(Kind.AFTER, name, len(self.steps), self._last_nodes[name], value))
        self.steps.append(Step(len(self._memory.nodes), optimizer, settings))

    def _outrank(self, claim: _Claim) -> bool:
        """Drops outputs with a lesser claim, and says whether this one counts."""
        if claim > self._claim:
            self._claim, self._outputs, self._room = claim, [], _WHOLE_ELEMENTS
            self._uses.clear()
        return claim is self._claim

    def _put(self, outcome: Outcome) -> None:
        self._of_sources[outcome.kind, outcome.name, outcome.step] = outcome

    def _add_output(self, name: str, tensor: Tensor) -> None:
        self._witness.introduce(tensor)
        whole = tensor.numel() <= self._room
        self._room -= tensor.numel() * whole
        value, node = self._read(tensor, whole=whole)
        # A loss that is kept after the optimizer's step belongs to the step that computed it.
        step = step_of(self.steps, node)
        self._uses[name, step] += 1
        name += f" #{self._uses[name, step]}" * (self._uses[name, step] > 1)
        self._outputs.append(Outcome(Kind.OUTPUT, name, step, node, value))

    def _kept(self, name: str, leaf: object) -> Tensor:
        if isinstance(leaf, Tensor):
            if leaf.is_meta or private.is_subclass(local(leaf)):
                raise Error(f"{name} has no plain values to keep. Turn it into an ordinary tensor.")
            return leaf
        if isinstance(leaf, str | bytes):
            text = leaf.encode() if isinstance(leaf, str) else leaf
            tensor: Tensor | None = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
        else:
            tensor = pytrees.as_tensor(leaf)
        if tensor is None:
            raise Error(f"{name} is a {type(leaf).__name__}. Keep tensors, arrays or numbers.")
        self._memory.start(tensor)
        # It may have come from any value that was read so far.
        read_nodes = tuple(read.node for read in self._witness.reads[-1:])
        behind = self._memory.latest_unshadowed.parents if self._memory.latest_unshadowed else ()
        maker = UnshadowedOp(
            "a number or array made in Python", Place("forward"), read_nodes + behind
        )
        self._memory.restart(tensor, maker)
        return tensor

    def _watch(self, name: str, leaf: Tensor) -> None:
        hook = functools.partial(self._accumulated, name)
        self._cleanup.callback(leaf.register_post_accumulate_grad_hook(hook).remove)

    def _accumulated(self, name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            self._pending[name] = leaf, leaf.grad
