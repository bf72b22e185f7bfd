"""Taking a tensor's real and exact values out of an observed run."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from closecall.recordings.capture.sketch import summarise
from closecall.recordings.records import Value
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
    def __init__(self, witness: RecordingMode) -> None:
        self._witness = witness
        self._pieces: dict[object, Piece] = {}

    def read(self, tensor: Tensor, *, whole: bool = False) -> tuple[Value, int]:
        """The value and its node."""
        with private.unwatched(), torch.no_grad():
            found = self._witness.result(local(tensor))
            assert found.node is not None
            real = pytrees.dense(found.real)
            exact = None if self._witness.memory.nodes[found.node].origin.stored else found.exact
            if (piece := self._piece(tensor)) is None or len(piece.group) == 1:
                return summarise(real, exact, whole=whole), found.node
            # Sketches are linear, so those of the parts, each laid into zeros, add up.
            exact = None if exact is None else assemble([(piece, exact)])
            value = summarise(assemble([(piece, real)]), exact, whole=whole)
            return dataclasses.replace(value, group=piece.group), found.node

    def _piece(self, tensor: Tensor) -> Piece | None:
        """Remembered, because a script may have closed its process group by the last read."""
        if not (torch.distributed.is_available() and distributed.is_dtensor(tensor)):
            return None
        key = tensor.device_mesh, tensor.placements, tensor.shape  # type: ignore[attr-defined]
        if key not in self._pieces:
            self._pieces[key] = dtensors.piece_of(tensor)
        return self._pieces[key]
