"""Values that are measured many at a time: small ones, and those on an accelerator.

One by one, the first would cost more than their ops, and the second a wait for the device each.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from closecall.host.checksums import memory_of
from closecall.measure import fingerprints
from closecall.measure.fingerprints import Measure, measure
from closecall.types import devices
from closecall.types.bits import CACHED_ELEMENTS, in_memory_order
from closecall.types.graph import Fingerprint, Node

_SMALL = CACHED_ELEMENTS // 8
_ARRAY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


class _Waiting(NamedTuple):
    node: Node
    real: bytes
    exact: bytes


class Backlog:
    """Until `settle`, a node that is waiting here knows only its number of elements."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, torch.dtype], list[_Waiting]] = {}
        self._views: list[tuple[Node, Node]] = []
        self._on_device: list[tuple[Node, Tensor]] = []
        self._elements = 0

    def add(self, node: Node, real: Tensor, exact: Tensor | None) -> None:
        """`exact` is None where it equals `real`."""
        numel = real.numel()
        if numel and devices.is_accelerator(real):
            node.fingerprint = Fingerprint(numel * (1 + real.is_complex()), 0.0, 0.0, 0.0, 0)
            self._on_device.append((node, fingerprints.packed(real, exact)))
            return
        if not (0 < numel <= _SMALL and real.is_floating_point()):
            fill(node, measure(real, exact))
            return
        held = real if real.dtype in _ARRAY_TYPES else real.float()
        exact = real if exact is None else exact
        wide = exact if exact.dtype is torch.float64 else exact.double()
        node.fingerprint = Fingerprint(numel, 0.0, 0.0, 0.0, 0)
        waiting = _Waiting(node, _bytes(held, real), _bytes(wide, real))
        self._groups.setdefault((numel, held.dtype), []).append(waiting)
        self._elements += numel
        if self._elements > CACHED_ELEMENTS:
            self.settle()

    def add_view(self, view: Node, base: Node) -> None:
        """It shows all of its base, whose sums need not be taken again."""
        view.fingerprint = base.fingerprint
        self._views.append((view, base))

    def settle(self) -> None:
        for (numel, dtype), group in self._groups.items():
            nodes, reals, exacts = zip(*group, strict=True)
            real = np.frombuffer(b"".join(reals), _ARRAY_TYPES[dtype]).reshape(-1, numel)
            exact = np.frombuffer(b"".join(exacts)).reshape(-1, numel)
            for node, found in zip(nodes, _measure_rows(real, exact), strict=True):
                fill(node, found)
        numbers = devices.fetched([numbers for _, numbers in self._on_device])
        for (node, _), own in zip(self._on_device, numbers, strict=True):
            fill(node, fingerprints.unpacked(own))
        for view, base in self._views:
            fill(view, Measure(base.fingerprint, base.ordering, base.bits, base.error, base.sample))
        self._groups, self._views, self._on_device, self._elements = {}, [], [], 0


def fill(node: Node, found: Measure) -> None:
    node.fingerprint, node.ordering, node.bits, node.error, node.sample = found


def _bytes(tensor: Tensor, like: Tensor) -> bytes:
    if tensor.is_neg() or not (like.is_contiguous() and tensor.is_contiguous()):
        tensor = in_memory_order(tensor, like).resolve_neg().contiguous()
    start = int(tensor.storage_offset()) * tensor.itemsize
    return memory_of(tensor.untyped_storage())[start : start + tensor.nbytes].tobytes()


def _measure_rows(real: NDArray[Any], exact: NDArray[Any]) -> list[Measure]:
    numel = real.shape[1]
    if real.itemsize == 8:
        words = real.view(np.int64) ^ (real.view(np.int64) >> fingerprints.FOLD)
    else:
        words = real.view(np.int32).astype(np.int64)
    with np.errstate(all="ignore"):
        error = real - exact
        columns = (
            exact.sum(1),
            abs(exact).sum(1),
            *(np.einsum("ij,ij->i", values, values) for values in (exact, error)),
            fingerprints.ordering(exact[:, :: numel // fingerprints.ORDER_SAMPLES + 1]),
            np.einsum("ij,ij->i", words, words).view(np.uint64),
        )
        step = numel // fingerprints.KEPT_SAMPLES + 1
        samples = np.hstack((real[:, ::step], exact[:, ::step]))
    found = []
    for row, sums in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        total, magnitude, energy, squared_error, ordering, bits = sums
        if energy < fingerprints.ORDINARY_ENERGY and squared_error < math.inf:
            fingerprint = Fingerprint(numel, total, magnitude, energy, 0)
            rms = math.sqrt(squared_error / numel)
            found.append(Measure(fingerprint, ordering, bits, rms, samples[row].tobytes()))
        else:
            found.append(measure(*(torch.from_numpy(rows[row].copy()) for rows in (real, exact))))
    return found
