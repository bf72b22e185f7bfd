"""Finding a tensor among thousands by a few of its elements, whatever it was cast to."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import section

Array = np.ndarray[Any, Any]

# So many leading elements, and as many from all over, stand for a tensor.
_SAMPLED = 32
# Float16 overflows beyond this, so larger values count as equal.
_LARGEST = 6e4


def numbers(tensor: Tensor) -> Array:
    """Flat, finite and real: good for a look-up, though not for a verdict."""
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    values = (tensor.real if tensor.is_complex() else tensor).double().numpy().ravel()
    bounded: Array = np.fmin(np.maximum(values, -_LARGEST), _LARGEST)
    return bounded


def spread(tensor: Tensor, count: int = _SAMPLED) -> Array:
    """Elements from all over, taken from the same places in any tensor of this size."""
    if tensor.numel() <= count:
        return numbers(tensor)
    # Multiples of the golden ratio do not keep step with rows.
    places = (np.arange(count) * 0.6180339887498949 % 1 * tensor.numel()).astype(np.int64)
    return elements_at(tensor, places)


def elements_at(tensor: Tensor, places: Array) -> Array:
    """By their positions in reading order."""
    tensor = torch.atleast_1d(tensor)
    return numbers(tensor[tuple(map(torch.from_numpy, np.unravel_index(places, tensor.shape)))])


class Tolerance(NamedTuple):
    """Wide enough to let every cast through. `relate` has the last word."""

    share: float
    floor: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype]) -> "Tolerance":
        floats = {torch.float16, torch.bfloat16, *(d for d in dtypes if d.is_floating_point)}
        limits = [torch.finfo(dtype) for dtype in floats]
        return cls(max(2 * each.eps for each in limits), max(e.tiny * e.eps for e in limits))

    def reach(self, values: Array) -> Array:
        reach: Array = self.share * np.abs(values) + self.floor
        return reach

    def allows(self, first: Array, second: Array) -> bool:
        return bool((np.abs(first - second) <= self.reach(first)).all())


class Hit(NamedTuple):
    # Tensors of one size whose samples are equal, in their stored order.
    names: Iterator[str]
    numel: int
    # How many leading elements match. All of them, if all that were sampled do.
    matching: int


class Index:
    """Hits are likely matches, which the caller confirms. Only samples are read."""

    def __init__(self, tensors: Mapping[str, Tensor], others: Iterable[Tensor] = ()) -> None:
        """`others` are those that will be looked up, which may have coarser dtypes."""
        self.tolerance = Tolerance.of({t.dtype for t in (*tensors.values(), *others)})
        # Fresh norm layers have thousands of equals, which share a row here.
        rows: dict[tuple[int, bytes], OrderedDict[str, None]] = {}
        for name, tensor in tensors.items():
            if tensor.numel():
                key = tensor.numel(), _sample(tensor).tobytes()
                rows.setdefault(key, OrderedDict())[name] = None
        samples = np.frombuffer(b"".join(data for _, data in rows)).reshape(-1, 2 * _SAMPLED)
        by_first = np.argsort(samples[:, 0], kind="stable")
        self._rows, self._names = rows, list(rows.values())
        self._positions, self._samples = by_first, samples[by_first]
        self._firsts = np.ascontiguousarray(self._samples[:, 0])
        self._numels = np.array([numel for numel, _ in rows], np.int64)[by_first]
        self.sizes = {numel for numel, _ in rows}

    def equal_to(self, tensor: Tensor, free: Container[str], slack: float = 0.0) -> Iterator[str]:
        """Those that may hold these elements in this order, the closest first."""
        sample = _sample(tensor)
        yield from _still_free(
            same := self._rows.get((tensor.numel(), sample.tobytes()), OrderedDict()), free
        )
        reach = self.tolerance.reach(sample) + slack
        rows = self._starting_with(sample[0], reach[0])
        rows = rows[self._numels[rows] == tensor.numel()]
        # Few tensors pass a second and a third element, so the rest is seldom read.
        for column in (1, _SAMPLED + 1):
            rows = rows[np.abs(self._samples[rows, column] - sample[column]) <= reach[column]]
        gaps = np.abs(self._samples[rows] - sample)
        close = (gaps <= reach).all(1)
        for row in rows[close][np.argsort(gaps[close].sum(1), kind="stable")]:
            if (names := self._names[self._positions[row]]) is not same:
                yield from _still_free(names, free)

    def starting_like(self, tensor: Tensor, free: Container[str]) -> Iterator[str]:
        """Those of this size that have this first element, the closest first."""
        (first,) = head = numbers(section(tensor, 0, 1))
        rows = self._starting_with(first, self.tolerance.reach(head)[0])
        rows = rows[self._numels[rows] == tensor.numel()]
        for row in rows[np.argsort(np.abs(self._firsts[rows] - first), kind="stable")]:
            yield from _still_free(self._names[self._positions[row]], free)

    def parts_at(self, whole: Tensor, start: int, free: Container[str]) -> Iterator[Hit]:
        """Those that may begin at this element of the whole, the longest match first."""
        head = _padded(numbers(section(whole, start, start + _SAMPLED)))
        reach = self.tolerance.reach(head)
        rows = self._starting_with(head[0], reach[0])
        rows = rows[self._numels[rows] < whole.numel()]
        numels = self._numels[rows]
        gaps = np.abs(self._samples[rows, :_SAMPLED] - head)
        leading = np.logical_and.accumulate(gaps <= reach, 1)
        leading &= np.arange(_SAMPLED) < numels[:, None]
        lengths = leading.sum(1)
        for at in np.lexsort((self._positions[rows], (gaps * leading).sum(1), -lengths)):
            names = _still_free(self._names[self._positions[rows[at]]], free)
            matching = numels[at] if lengths[at] == _SAMPLED else lengths[at]
            if (first := next(names, None)) is not None:
                yield Hit(itertools.chain([first], names), int(numels[at]), int(matching))

    def _starting_with(self, value: float, reach: float) -> Array:
        low = np.searchsorted(self._firsts, value - reach)
        return np.arange(low, np.searchsorted(self._firsts, value + reach, "right"))


def find_copies(
    originals: Mapping[str, Tensor],
    copies: Mapping[str, Tensor],
    same: Callable[[Tensor, Tensor], bool],
) -> dict[str, str]:
    """Copy -> an original of its shape that passes the test. Several copies may have one."""
    index, found = Index(originals, copies.values()), {}
    for name, tensor in copies.items():
        peak = sizes.peak(tensor)
        # A test may allow for rounding at the scale of the whole tensor.
        by_value = index.equal_to(tensor, originals, index.tolerance.share * peak)
        # All zeros are alike by chance, unless the name is the same too.
        for other in itertools.chain([name] * (name in originals), by_value if peak else ()):
            if originals[other].shape == tensor.shape and same(originals[other], tensor):
                found[name] = other
                break
    return found


def _sample(tensor: Tensor) -> Array:
    head = numbers(section(tensor, 0, _SAMPLED))
    return np.concatenate([_padded(head), _padded(spread(tensor))])


def _padded(values: Array) -> Array:
    return np.concatenate([values, np.zeros(_SAMPLED - len(values))])


def _still_free(names: OrderedDict[str, None], free: Container[str]) -> Iterator[str]:
    # Equal tensors are mostly taken in order. Dropping them keeps the next look-up short.
    while names and next(iter(names)) not in free:
        names.popitem(last=False)
    return (name for name in names if name in free)
