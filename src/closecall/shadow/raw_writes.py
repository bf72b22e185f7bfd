"""Noticing writes through raw pointers, which pass the dispatcher and leave `_version` alone."""

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow.storage import ShadowStorage, whole
from closecall.types import devices


class RawWrites:
    """Copies of the real values show what such a write has changed.

    Checksums cost less and only show that there was one, so the run must then be made again.
    """

    def __init__(self, *, keeps_copies: bool) -> None:
        self._keeps_copies = keeps_copies
        self._unfollowed: list[bool | Tensor] = []
        self._at_start: dict[UntypedStorage, ShadowStorage] = {}

    def remember(self, tensor: Tensor, shadow: ShadowStorage) -> None:
        (shadow.remember if self._keeps_copies else shadow.remember_checksum)(tensor)

    def happened(self, tensor: Tensor, shadow: ShadowStorage) -> bool:
        """Whether there was one since `remember`. Without copies, no accelerator is waited for."""
        answer = shadow.was_overwritten(tensor)
        if self._keeps_copies or answer is False:
            return bool(answer)
        if answer is not True or (shadow.snapshot is None and shadow.exact is not None):
            self._unfollowed.append(answer)
        return answer is True

    def remember_start(self, storage: UntypedStorage) -> None:
        """For a storage that may be written to before any op has read it."""
        self._at_start[storage] = ShadowStorage(torch.uint8)
        self.remember(whole(storage, torch.uint8), self._at_start[storage])

    def copy_from_start(self, storage: UntypedStorage) -> UntypedStorage | None:
        """Call this once, as the storage is first read."""
        start = self._at_start.pop(storage, None)
        if start and start.snapshot is None:
            self._unfollowed.append(start.was_overwritten(whole(storage, torch.uint8)))
        return start.snapshot if start else None

    def needed_copies(self) -> bool:
        """Whether a write could not be followed. Ask once the run is over."""
        late = [answer for answer in self._unfollowed if isinstance(answer, Tensor)]
        return any(answer is True for answer in self._unfollowed) or any(devices.fetched(late))
