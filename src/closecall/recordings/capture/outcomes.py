"""Collecting the results of a recorded run: kept tensors, outputs, gradients and changed state."""

import dataclasses
import functools
from collections import Counter
from contextlib import ExitStack
from enum import IntEnum, auto
from types import FrameType

import torch
from torch import Tensor

from closecall.backends.torch.outputs import Outputs
from closecall.recordings.capture.sources import Sources
from closecall.recordings.capture.tensors import is_readable, local
from closecall.recordings.records import MADE_IN_PYTHON, Outcome, Step, step_of
from closecall.shadow import private, pytrees
from closecall.shadow.memory import UnshadowedOp
from closecall.types.coverage import Gap
from closecall.types.errors import Error
from closecall.types.graph import Place
from closecall.types.trace import Attribute, Kind
from closecall.types.wording import some

# Outputs are kept whole while they fit into this many elements, which take 3 MB in float32.
_WHOLE_ELEMENTS = 2**18
_CLEARING = ("aten.zero_", "aten._foreach_zero_")


class _Priority(IntEnum):
    """Where an output came from. Only those of the highest priority are results."""

    # Such as a transform in a data set.
    OTHER = auto()
    MODEL = auto()
    KEPT = auto()


class Outcomes:
    def __init__(self, frame: FrameType | None, cleanup: ExitStack) -> None:
        self.sources = Sources(frame, self._watch)
        self.steps: list[Step] = []
        self._unreadable: dict[str, None] = {}
        self._cleanup = cleanup
        self._mode, self._memory = self.sources.mode, self.sources.mode.memory
        self._read = self.sources.reader.read
        self._outputs: list[Outcome] = []
        self._priority = _Priority.OTHER
        self._room = _WHOLE_ELEMENTS
        self._uses: Counter[tuple[str, int]] = Counter()
        # Leaves that have got a gradient in this step, and that gradient: `zero_grad` drops it.
        self._pending: dict[str, tuple[Tensor, Tensor]] = {}
        self._of_sources: dict[tuple[Kind, str, int], Outcome] = {}
        self._last_nodes: dict[str, int] = {}

    @property
    def found(self) -> list[Outcome]:
        return [*self._outputs, *self._of_sources.values()]

    @property
    def gaps(self) -> list[Gap]:
        what = f"{some(self._unreadable)} could not be read"
        advice = "turn the results into ordinary tensors, and pass them to keep()"
        return [Gap(what, advice)] if self._unreadable else []

    @property
    def has_gradients(self) -> bool:
        return bool(self._pending) or any(key[0] is Kind.GRADIENT for key in self._of_sources)

    def keep(self, name: str, value: object) -> None:
        tensors = {
            label: self._kept(label, leaf) for label, leaf in _leaves(value, name, kept=True)
        }
        if not tensors:
            raise Error(
                f"keep({name}=...) got a {type(value).__name__} with no tensors, arrays or numbers "
                "inside. Pass the values that should agree."
            )
        self._outrank(_Priority.KEPT)
        for label, tensor in tensors.items():
            self._add_output(label, tensor)

    def returned(self, name: str, value: object, *, by_a_model: bool) -> tuple[int, ...]:
        """Takes what a module returned. Returns the nodes of those values that are results."""
        nodes = []
        for label, leaf in (
            () if self._priority is _Priority.KEPT else _leaves(value, name, kept=False)
        ):
            live = False
            if isinstance(leaf, Tensor) and is_readable(leaf):
                self._mode.introduce(leaf)
                live = self._memory.nodes[self._memory.node_of(local(leaf), Place("forward"))].live
            if not self._outrank(_Priority.MODEL if by_a_model or live else _Priority.OTHER):
                continue
            if (tensor := self._as_tensor(leaf)) is None:
                self._unreadable[label] = None
            else:
                nodes.append(self._add_output(label, tensor))
        return tuple(nodes)

    def take_gradients(self) -> None:
        for name, (leaf, accumulated) in self._pending.items():
            value, node = self._read(accumulated if leaf.grad is None else leaf.grad)
            if self._memory.nodes[node].op not in _CLEARING:
                self._put(Outcome(Kind.GRADIENT, name, len(self.steps), node, value))
        self._pending.clear()

    def end_step(self, step: Step | None = None) -> None:
        """`step` describes the optimizer, if one ends it."""
        self.take_gradients()
        last = {source.name: source.node for source in self.sources.found} | self._last_nodes
        for name, tensor in self.sources.current().items():
            if name not in last or not is_readable(tensor):
                continue
            if self._memory.node_of(local(tensor), Place("forward")) != last[name]:
                value, self._last_nodes[name] = self._read(tensor)
                self._put(Outcome(Kind.AFTER, name, len(self.steps), self._last_nodes[name], value))
        self.steps.append((step or Step(0))._replace(end=len(self._memory.nodes)))
        self.sources.step = len(self.steps)

    def reopen(self) -> None:
        """The steps so far only evaluated. Make them the start of the first training step."""
        self.steps.clear()
        self.sources.step, self._room = 0, _WHOLE_ELEMENTS
        self.sources.found[:] = (dataclasses.replace(s, step=0) for s in self.sources.found)
        outputs, changes = self._outputs, list(self._of_sources.values())
        self._outputs, self._of_sources = [], {}
        self._uses.clear()
        for output in outputs:
            self._outputs.append(self._numbered(dataclasses.replace(output, step=0)))
        for change in changes:
            self._put(dataclasses.replace(change, step=0))

    def _outrank(self, priority: _Priority) -> bool:
        """Drops outputs of a lower priority, and says whether this one counts."""
        if priority > self._priority:
            self._priority, self._outputs, self._room = priority, [], _WHOLE_ELEMENTS
            self._uses.clear()
            self._unreadable.clear()
        return priority is self._priority

    def _put(self, outcome: Outcome) -> None:
        self._of_sources[outcome.kind, outcome.name, outcome.step] = outcome

    def _add_output(self, name: str, tensor: Tensor) -> int:
        self._mode.introduce(tensor)
        whole = tensor.numel() <= self._room
        self._room -= tensor.numel() * whole
        value, node = self._read(tensor, whole=whole, positions=True)
        # A loss that is kept after the optimizer's step belongs to the step that computed it.
        step = step_of(self.steps, node)
        self._outputs.append(self._numbered(Outcome(Kind.OUTPUT, name, step, node, value)))
        return node

    def _numbered(self, output: Outcome) -> Outcome:
        name = output.stem
        self._uses[name, output.step] += 1
        uses = self._uses[name, output.step]
        return dataclasses.replace(output, name=name + f" #{uses}" * (uses > 1))

    def _kept(self, name: str, leaf: object) -> Tensor:
        if (tensor := self._as_tensor(leaf)) is not None:
            return tensor
        if isinstance(leaf, Tensor):
            raise Error(f"{name} has no plain values to keep. Turn it into an ordinary tensor.")
        raise Error(f"{name} cannot be read. Keep tensors, arrays, numbers or text.")

    def _as_tensor(self, leaf: object) -> Tensor | None:
        """None if its values cannot be read."""
        if leaf is None:
            return None
        if isinstance(leaf, Tensor):
            inner = local(leaf)
            if inner.is_meta or private.is_subclass(inner):
                return None
            return leaf if is_readable(leaf) or not private.has_storage(inner) else None
        if isinstance(leaf, str | bytes):
            text = leaf.encode(errors="surrogatepass") if isinstance(leaf, str) else leaf
            tensor: Tensor | None = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
        else:
            tensor = pytrees.as_tensor(leaf)
        if tensor is None:
            return None
        self._memory.start(tensor)
        # It may have come from any value that was read so far.
        read_nodes = tuple(read.node for read in self._mode.reads[-1:])
        behind = self._memory.latest_unshadowed.parents if self._memory.latest_unshadowed else ()
        maker = UnshadowedOp(MADE_IN_PYTHON, Place("forward"), read_nodes + behind)
        self._memory.restart(tensor, maker)
        return tensor

    def _watch(self, name: str, leaf: Tensor) -> None:
        hook = functools.partial(self._accumulated, name)
        self._cleanup.callback(leaf.register_post_accumulate_grad_hook(hook).remove)

    def _accumulated(self, name: str, leaf: Tensor) -> None:
        # A check of compiled code makes gradients of its own, with the mode switched off.
        if leaf.grad is not None and private.is_active(self._mode):
            self._pending[name] = leaf, leaf.grad


def _leaves(value: object, name: str, *, kept: bool) -> list[tuple[str, object]]:
    """Tensors, numbers and text by name, and None for what cannot be read."""
    # Reading an iterator would take its items from the program.
    # Stored recordings name each number of a list, so no list is made one table.
    found = Outputs(value, None, (), tables=False)
    plain = {
        at: leaf for at, leaf in pytrees.leaves(value, "output") if isinstance(leaf, str | bytes)
    }
    labels = found.labels.items()
    text = {
        at: label for at, label in labels if label != "None" and not isinstance(label, Attribute)
    }
    leaves = (
        found.numbers
        | text
        | plain
        | (found.attributes if kept else {})
        | dict.fromkeys(found.unread)
    )
    return [(name + at.removeprefix("output"), leaf) for at, leaf in leaves.items()]
