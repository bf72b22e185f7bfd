"""Code that has no shadow. What it makes starts again from its real values, and is marked."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.call import Call, tensors_in, widen
from closecall.shadow.memory import ShadowMemory, UnshadowedOp
from closecall.shadow.places import Places
from closecall.shadow.storage import component
from closecall.types.precision import is_float

# A NumPy kernel takes a handful of operands; a loop that logs every step must not pile them up.
_ESCAPES_KEPT = 8


class UnshadowedCode:
    def __init__(self, memory: ShadowMemory, places: Places) -> None:
        self._memory, self._places = memory, places

    def restart(self, outputs: Iterable[Tensor], maker: UnshadowedOp) -> None:
        for tensor in outputs:
            if not private.has_numbers(tensor):
                self._memory.add_storageless(tensor, maker)
                continue
            tensor = private.numbers_of(tensor)
            if not self._memory.knows(tensor):
                self._memory.start(tensor)
            elif self._memory.shadow_of(tensor).dtype != component(tensor.dtype):
                self._memory.shadow_of(tensor).forget()
            elif is_float(tensor):
                self._memory.shadow_of(tensor).write(tensor, widen(tensor))
            self._memory.restart(tensor, maker)

    def maker(self, label: str, operands: Iterable[Tensor]) -> UnshadowedOp:
        memory = self._memory
        place, _ = self._places.here(len(memory.nodes))
        nodes = (
            memory.node_of(private.numbers_of(t), place)
            if private.has_numbers(t)
            else memory.storageless_node(t)
            for t in operands
        )
        return UnshadowedOp(label, place, tuple(nodes))

    def run(
        self, label: str, operands: list[Tensor], written: list[Tensor], run: Callable[[], Any]
    ) -> Any:
        maker = self.maker(label, operands)
        returned = run()
        self.restart([*tensors_in(returned), *written], maker)
        return returned

    def look_inside(self, call: Call, device: torch.device, mode: private.TorchDispatchMode) -> Any:
        """Torch code inside a custom op is shadowed; only the rest is out of sight."""
        memory, maker = self._memory, self.maker(call.plan.label, call.operands())
        for tensor in call.written():
            memory.about_to_write(tensor, maker.place)
            memory.shadow_of(tensor).remember(tensor)
        outer, memory.latest_unshadowed = memory.latest_unshadowed, maker
        try:
            with mode:
                returned = private.call_kernel(call.op, device, call.args, call.kwargs)
        finally:
            memory.latest_unshadowed = outer
        self._credit(maker, call.outputs(returned))
        return returned

    def launched(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        """A kernel that may write to any of its operands."""
        with private.unwatched():
            operands = [tensor.detach() for tensor in operands]
            maker = self.maker(label, operands)
            # Weights have no copy that would show a write, and an optimizer's kernel makes one.
            shadows = [(tensor, self._memory.shadow_of(tensor)) for tensor in operands]
            weights = [t for t, s in shadows if s.snapshot is None and s.checksum is None]
            for tensor, shadow in shadows:
                if shadow.snapshot is None:
                    shadow.remember(tensor)
            returned = run()
            self._credit(maker, operands)
            for weight in weights:
                self._memory.shadow_of(weight).snapshot = None
        return returned

    def replayed(self, label: str) -> None:
        """Recorded kernels, whose operands nobody tells. The latest value is the best guess."""
        memory = self._memory
        place, _ = self._places.here(len(memory.nodes))
        latest = tuple(range(len(memory.nodes))[-1:])
        memory.latest_unshadowed = UnshadowedOp(label, place, latest, anywhere=True)

    def escaped(self, tensor: Tensor, label: str) -> None:
        maker, earlier = self.maker(label, [tensor]), self._memory.latest_unshadowed
        inside_op = earlier if earlier and not earlier.handed_values else None
        self._memory.shadow_of(tensor).remember(tensor)
        if earlier and earlier.place[:3] == maker.place[:3]:
            maker = maker._replace(parents=(*earlier.parents[-_ESCAPES_KEPT:], *maker.parents))
        self._memory.latest_unshadowed = maker._replace(handed_values=inside_op is None)

    def read_out(self, tensor: Tensor | None) -> None:
        """Integers or a pointer have left torch. None stands for a tensor of another thread."""
        memory = self._memory
        if tensor is None or not (private.has_storage(tensor) and memory.knows(tensor)):
            memory.provenance.data_was_read = True
        else:
            self.nodes_read([memory.shadow_of(tensor).node])

    def nodes_read(self, indices: Iterable[int]) -> None:
        """Positions and sizes do not count: what Python makes of them is a constant."""
        for node in map(self._memory.nodes.__getitem__, indices):
            if node.from_input or node.live or node.origin.stored:
                self._memory.provenance.data_was_read = True

    def _credit(self, maker: UnshadowedOp, tensors: list[Tensor]) -> None:
        """Whatever is new or changed in these tensors came from `maker`."""
        memory = self._memory
        outer, memory.latest_unshadowed = memory.latest_unshadowed, maker
        try:
            for tensor in filter(private.has_storage, tensors):
                memory.node_of(tensor, maker.place)
        finally:
            memory.latest_unshadowed = outer
