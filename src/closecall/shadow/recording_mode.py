"""The observer of a recording, which sees a run once and finds its tensors as they are used."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from closecall.shadow import private
from closecall.shadow.call import Call, tensors_in, widen
from closecall.shadow.draws import Draw
from closecall.shadow.exact_backward import ExactChoices, ExactInBackward, in_backward
from closecall.shadow.unshadowed import UnshadowedCode
from closecall.types.graph import Node, Origin, Place, Read
from closecall.types.precision import is_float
from closecall.types.trace import RunRequest, Watch

# A script may join a process group at any time.
if TYPE_CHECKING or torch.distributed.is_available():
    from closecall.shadow.collectives.observer import RankObserver as Observer
else:
    from closecall.shadow.observer import Observer


class RecordingMode(Observer):
    """Dispatch mode for `record()`; never changes results."""

    def __init__(
        self,
        module_names: Mapping[int, str],
        is_new: Callable[[Tensor], bool],
        meet: Callable[[Tensor, Place], None],
        drawn: Callable[[Tensor, int], None],
    ) -> None:
        """`meet` gets each tensor that `is_new` before an op reads it, and `drawn` each draw."""
        super().__init__(RunRequest(watch=Watch.PINNED), (), module_names)
        self.decisions: ExactInBackward = ExactInBackward(self._request)
        self.choices = ExactChoices()
        self.awake = True
        self._process = os.getpid()
        # These three are as in `Recording`.
        self.jumps: set[int] = set()
        self.flipped: set[int] = set()
        self.diverged: dict[int, int] = {}
        self.reads: list[Read] = []
        # The nodes that `backward` was called on.
        self.losses: list[int] = []
        self._is_new, self._meet, self._drawn = is_new, meet, drawn
        self._unshadowed = _Escapes(self)

    @property
    def forked(self) -> bool:
        """A DataLoader's workers inherit the dispatch mode and the hooks."""
        return os.getpid() != self._process

    def settle(self) -> None:
        """Call this once watching is over."""
        if torch.distributed.is_available():
            self.exchanges.settle()

    def introduce(self, tensor: Tensor) -> None:
        if private.has_storage(tensor) and self._is_new(tensor):
            self._meet(tensor, self.places.here(len(self.memory.nodes))[0])

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        lazy = bool(args) and nn.parameter.is_lazy(args[0])
        if not self.awake or self.forked or lazy:
            return func(*args, **kwargs)
        call = Call(func, args, kwargs) if isinstance(func, private.Op) else None
        operands = call.operands() if call else list(tensors_in([args, list(kwargs.values())]))
        for tensor in operands:
            self.introduce(tensor)
        nodes, decisions = self.memory.nodes, self.decisions
        first, flips = len(nodes), decisions.flips
        decisions.taken, decisions.fragile, decisions.diverged = False, False, 0

        returned = super().__torch_dispatch__(func, types, args, kwargs)

        if call is None or returned is NotImplemented:
            return returned
        made = {i for i in range(first, len(nodes)) if nodes[i].op == call.plan.label}
        if call.plan.view:
            # Without these, two slices of one shape would be the same step of a program.
            views = list(filter(private.has_storage, tensors_in(returned)))
            for part, view in enumerate(views) if made else ():
                index = self.memory.node_of(view, Place("forward"), verify=False)
                if index in made:
                    nodes[index].settings = call.settings() + (("part", part),) * (len(views) > 1)
        elif call.plan.seeded:
            for index in filter(lambda index: _is_pure_draw(nodes[index]), sorted(made)):
                self._drawn(call.outputs(returned)[nodes[index].output], index)
        if call.plan.family == "ones_like" and _is_loss(args[0]) and self.memory.knows(args[0]):
            self.losses.append(self.memory.node_of(args[0], Place("forward"), verify=False))
        if isinstance(returned, bool | int | float | complex) and call.plan.reads_values:
            for tensor in filter(private.has_storage, operands):
                self.reads.append(Read(self.memory.node_of(tensor, Place("forward")), len(nodes)))
        if decisions.taken:
            # The values of max or topk are continuous; only their indices jump.
            jumping = {index for index in made if not nodes[index].roundoff} or made
            self.jumps.update(jumping)
            if decisions.flips > flips + decisions.diverged or decisions.fragile:
                self.flipped.update(jumping)
            elif decisions.diverged:
                self.diverged |= dict.fromkeys(jumping, decisions.diverged)
        return returned

    def _shadow(
        self,
        call: Call,
        before: Call,
        returned: Any,
        scratch: dict[int, Tensor],
        draw: Draw | None,
        live: bool,
    ) -> tuple[Any, list[Tensor | None] | None]:
        """In backward, with the exact indices and masks in place of the real ones."""
        choices, outputs, behind = self.choices, call.outputs(returned), set[int]()
        has_floats = any(map(is_float, (*outputs, *call.operands())))
        if choices.any_in(call):
            if in_backward() and _takes_any_choice(call, outputs, has_floats):
                behind = choices.decisions_behind(call)
            else:
                for tensor in call.tensors():
                    choices.follow(tensor)
        if behind and not has_floats:
            # The real op has run, so what it wrote to is taken from before.
            exact = call.map(lambda t: choices.exact(t, scratch.get(id(t), t)).clone())
            for real, result in zip(outputs, exact.outputs(exact.run()), strict=True):
                choices.store(real, result, behind)
            return returned, [None] * len(outputs)
        own = call.map(lambda tensor: choices.exact(tensor, tensor)) if behind else call
        returned, exacts = super()._shadow(own, before, returned, scratch, draw, live)
        for index, (real, found) in enumerate(zip(outputs, exacts or (), strict=False)):
            kept = not (draw or is_float(real) or call.plan.written or _shapes_by_values(call))
            if kept and found is not None and (flips := int((widen(real) != found).sum())):
                choices.store(real, found, {len(self.memory.nodes) + index} | behind)
                self.decisions.diverged += flips
        return returned, exacts


def _shapes_by_values(call: Call) -> bool:
    is_mask_index = call.plan.family.endswith("index_put") and call["values"].numel() > 1
    return is_mask_index or torch.Tag.dynamic_output_shape in call.op.tags


def _takes_any_choice(call: Call, outputs: list[Tensor], has_floats: bool) -> bool:
    """Whether the op can run on other indices and masks, and give results of the same shapes."""
    writes_integers = has_floats and not all(map(is_float, call.written()))
    return bool(outputs) and not (writes_integers or _shapes_by_values(call))


def _is_loss(tensor: Tensor) -> bool:
    """`backward` starts by making ones in the shape of its scalar."""
    return tensor.requires_grad and tensor.numel() == 1 and private.has_storage(tensor)


def _is_pure_draw(node: Node) -> bool:
    is_mask = node.op == "aten.native_dropout" and node.output == 1
    return node.origin is Origin.RANDOM and (is_mask or not node.parents)


class _Escapes(UnshadowedCode):
    def __init__(self, mode: RecordingMode) -> None:
        super().__init__(mode.memory, mode.places)
        self._mode = mode

    def escaped(self, tensor: Tensor, label: str) -> None:
        if self._watched:
            self._mode.introduce(tensor)
            super().escaped(tensor, label)

    def launched(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        if not self._watched:
            return run()
        with private.unwatched():
            for tensor in operands:
                self._mode.introduce(tensor)
        return super().launched(label, operands, run)

    @property
    def _watched(self) -> bool:
        return self._mode.awake and not self._mode.forked
