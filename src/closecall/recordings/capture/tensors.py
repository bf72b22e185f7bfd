"""Taking a tensor's real and exact values out of an observed run."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from closecall.recordings.capture.sketch import by_position, summarise
from closecall.recordings.records import Numbers, Value
from closecall.shadow import private, pytrees
from closecall.shadow.recording_mode import RecordingMode
from closecall.types.pieces import Piece, assemble

if TYPE_CHECKING or torch.distributed.is_available():
    from closecall.shadow.collectives import dtensors
    from closecall.shadow.collectives import private as distributed


def local(tensor: Tensor) -> Tensor:
    """Of a DTensor, the part that this rank holds."""
    return distributed.local(tensor) if torch.distributed.is_available() else tensor


def is_readable(value: object) -> bool:
    if not isinstance(value, Tensor) or not private.has_storage(tensor := local(value)):
        return False
    try:
        # FSDP frees the memory of the weights that it has gathered.
        return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()
    except (NotImplementedError, RuntimeError):
        # Inside `vmap` or `grad` a module is handed wrappers, which have no storage.
        return False


class Reader:
    def __init__(self, mode: RecordingMode) -> None:
        self._mode = mode
        self._pieces: dict[object, Piece] = {}

    def read(
        self, tensor: Tensor, *, whole: bool = False, positions: bool = False
    ) -> tuple[Value, int]:
        """The value and its node. The flags ask for those forms beside a sketch."""
        with private.unwatched(), torch.no_grad():
            self._mode.choices.follow(local(tensor))
            found = self._mode.result(local(tensor))
            assert found.node is not None
            real = pytrees.dense(found.real)
            exact = None if self._mode.memory.nodes[found.node].origin.stored else found.exact
            group: tuple[int, ...] = ()
            if (piece := self._piece(tensor)) is not None and len(piece.group) > 1:
                # Sketches are linear, so those of the parts, each laid into zeros, add up.
                exact = None if exact is None else assemble([(piece, exact)])
                real, group = assemble([(piece, real)]), piece.group
            value = summarise(real, exact, whole=whole)
            sums = by_position(Numbers(real, exact)) if positions and not value.whole else None
            return dataclasses.replace(value, group=group, positions=sums), found.node

    def _piece(self, tensor: Tensor) -> Piece | None:
        """Remembered, because a script may have closed its process group by the last read."""
        if not (torch.distributed.is_available() and distributed.is_dtensor(tensor)):
            return None
        key = tensor.device_mesh, tensor.placements, tensor.shape  # type: ignore[attr-defined]
        if key not in self._pieces:
            self._pieces[key] = dtensors.piece_of(tensor)
        return self._pieces[key]
