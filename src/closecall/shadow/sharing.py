"""Float64 work that the second side takes over from the first, where their operands are equal.

Nothing but the values relates the two sides, so they need not run the same ops in the same order.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from closecall.host.checksums import host_checksum
from closecall.measure.fingerprints import Measure, measure
from closecall.shadow import private
from closecall.shadow.call import Call, widen
from closecall.shadow.storage import ShadowStorage, covers_storage, geometry
from closecall.types import devices
from closecall.types.bits import CACHED_ELEMENTS, block_length
from closecall.types.precision import FLOAT64, SAME_MATHS
from closecall.types.trace import Shared

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
# The sides mostly run their products in one order, so a few are enough to try.
_TRIED = 8
# A result that cancels is off by more last places the nearer it is to zero. Harmless differences
# of this kind add up to this many for each element about once in a thousand tensors.
_LAST_PLACES = 2**10
# An operand that is off by the least that the exact test can see moves its largest random sum about
# five times as far. So what is taken over hides no more than float64's noise does.
_TOLERANCE = 5 * SAME_MATHS * FLOAT64.roundoff

_Exacts = list[Tensor | None]


class _Sketch(NamedTuple):
    """Stands for an operand, which is not kept."""

    # A random weighted sum of each row and then of each column, and their norms.
    sums: Tensor
    norms: Tensor
    # The sum of the elements' bit patterns. It shows a change in an element however small that is.
    last_places: int
    numel: int

    def equals(self, other: "_Sketch") -> bool:
        # Without the sign bit, which tells zero from minus zero.
        apart = (self.last_places - other.last_places) % 2**63
        if min(apart, 2**63 - apart) > _LAST_PLACES * self.numel:
            return False
        gaps = (self.sums - other.sums).abs_()
        return bool((gaps <= _TOLERANCE * self.norms).all())


class _Key(NamedTuple):
    """Products that could be equal."""

    in_backward: bool
    op: str
    settings: Hashable
    weights: tuple[Hashable, ...]
    shapes: tuple[torch.Size, ...]


class _Product(NamedTuple):
    operands: list[_Sketch]
    exacts: _Exacts


class Sharing:
    def __init__(self, shared: Shared, shadows: Mapping[UntypedStorage, ShadowStorage]) -> None:
        self._work, self._room, self._shadows = shared.work, shared.room, shadows
        self._gives = shared.room > 0
        self._lent = weakref.WeakSet[UntypedStorage]()
        # The latest product of the forward pass had other operands than the other side's.
        self._parted = False

    def product(self, call: Call, outputs: list[Tensor], compute: Callable[[], _Exacts]) -> _Exacts:
        """The op's exact outputs: the other side's if it had the same operands, else computed."""
        size = 8 * sum(map(Tensor.numel, outputs))
        if not _is_costly(call, outputs) or (size > self._room if self._gives else not self._work):
            return compute()
        if (in_backward := private.running_backward_node() is not None) and self._parted:
            self._drop_gradients()
        operands = call.tensors()
        weights = tuple(map(self._identity_of_matrix, operands))
        shapes = tuple(t.shape for t in (*operands, *outputs))
        key = _Key(in_backward, call.plan.label, call.settings(), weights, shapes)
        if not (self._gives or self._work.get(key)):
            return compute()
        changing = (t for t, weight in zip(operands, weights, strict=True) if weight is None)
        sketches = [_sketch(self._shadow_of(t).peek(t), t) for t in changing]
        if self._gives:
            self._room -= size
            self._work.setdefault(key, []).append(_Product(sketches, exacts := compute()))
            return self._lending(exacts)
        for index, known in enumerate(itertools.islice(self._work[key], _TRIED)):
            if all(map(_Sketch.equals, known.operands, sketches)):
                self._parted = False
                return self._lending(self._work[key].pop(index).exacts)
        self._parted = not in_backward
        return compute()

    def has_lent(self, exact: Tensor) -> bool:
        """Such values must be copied before they are written to."""
        return exact.untyped_storage() in self._lent

    def measured(self, stored: Tensor) -> Measure | None:
        """A weight that both sides hold is measured once."""
        identity = self._identity_of_matrix(stored)
        if identity is None or self._shadow_of(stored).peek(stored) is not None:
            return None
        if identity not in self._work:
            self._work[identity] = [measure(stored, None)]
        found: Measure = self._work[identity][0]
        return found

    def _shadow_of(self, real: Tensor) -> ShadowStorage:
        return self._shadows[real.untyped_storage()]

    def _identity_of_matrix(self, real: Tensor) -> Hashable:
        """For a large matrix whose exact values are held in its own dtype, as a weight's are."""
        shadow = self._shadow_of(real)
        if shadow.exact is not None or real.ndim != 2 or real.numel() <= CACHED_ELEMENTS:
            return None
        held = real if (finer := shadow.peek(real)) is None else finer
        if devices.is_accelerator(held) or not covers_storage(held) or held.is_neg():
            return None
        return geometry(held), host_checksum(held.untyped_storage())

    def _drop_gradients(self) -> None:
        """After a forward pass that differs, no product of the backward pass will be equal."""
        for key in [key for key in self._work if isinstance(key, _Key) and key.in_backward]:
            del self._work[key]
        self._parted = False

    def _lending(self, exacts: _Exacts) -> _Exacts:
        self._lent.update(exact.untyped_storage() for exact in exacts if exact is not None)
        return list(exacts)


def _is_costly(call: Call, outputs: list[Tensor]) -> bool:
    """On an accelerator, to know whether operands are equal would mean waiting for it."""
    if call.plan.family not in _PRODUCTS or call.plan.written:
        return False
    tensors = (*call.tensors(), *outputs)
    on_host = all(t.is_floating_point() and not devices.is_accelerator(t) for t in tensors)
    return (
        on_host
        and all(map(Tensor.numel, tensors))
        and max(map(Tensor.numel, tensors)) > CACHED_ELEMENTS
    )


def _sketch(exact: Tensor | None, real: Tensor) -> _Sketch:
    values = (widen(real) if exact is None else exact.double()).resolve_neg()
    # An image's pixels make one row for each channel.
    matrices = values.flatten(2) if values.ndim > 3 else torch.atleast_2d(values)
    matrices = matrices.reshape(-1, *matrices.shape[-2:])
    turned = matrices.stride(1) < matrices.stride(2)
    rows, columns, last_places = _lines(matrices.mT if turned else matrices)
    sums, energies = torch.cat((columns, rows) if turned else (rows, columns), -1).flatten(1)
    return _Sketch(sums, energies.sqrt_(), last_places, values.numel())


def _lines(matrices: Tensor) -> tuple[Tensor, Tensor, int]:
    """The weighted sums and the energies of the rows and of the columns, and the sum of the bits.

    It goes a block at a time, so that each element comes from main memory once.
    """
    count, height, width = matrices.shape
    rows, columns = matrices.new_empty(2, count, height), matrices.new_zeros(2, count, width)
    step, last_places = max(block_length(matrices) // width, 1), 0
    room, ones = matrices.new_empty(min(step, height), width), matrices.new_ones(min(step, height))
    across, downs = _weights(width), _weights(height).split(step)
    for matrix, row, (sums, energies) in zip(
        matrices, rows.unbind(1), columns.unbind(1), strict=True
    ):
        for block, down, own in zip(matrix.split(step), downs, row.split(step, 1), strict=True):
            squares = torch.square(block, out=room[: len(down)])
            torch.mv(block, across, out=own[0])
            torch.sum(squares, 1, out=own[1])
            sums.addmv_(block.T, down)
            energies.addmv_(squares.T, ones[: len(down)])
            last_places += int(block.view(torch.int64).sum())
    return rows, columns, last_places


@functools.lru_cache(maxsize=64)
def _weights(length: int) -> Tensor:
    """Between 1 and 2 in size, so that no element counts for little."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(length, dtype=torch.float64, generator=generator, device="cpu") * 2 - 1
    return draws + draws.sign()
