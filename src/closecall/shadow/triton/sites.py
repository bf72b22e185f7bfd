"""The graph of a launch. Each op in a kernel's source is one node, however many programs run it."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from closecall.measure.fingerprints import UNMEASURED, Measure, measure
from closecall.shadow.triton.values import Array, Value, torch_dtype
from closecall.types.graph import Fingerprint, Origin

# A global of every interpreted function that a user wrote. It holds the function's name.
FUNCTION_NAME = "__closecall_function__"
# A site's values are measured and dropped once it holds this many: 4 MB with their shadows.
_HELD_ELEMENTS = 2**18


class Line(NamedTuple):
    function: str
    source: str


def user_frame() -> FrameType:
    """The innermost frame of the kernel, or of a function of the user's that it has called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and FUNCTION_NAME not in frame.f_globals:
        frame = frame.f_back
    return frame or sys._getframe(1)


def current_line() -> Line:
    frame = user_frame()
    name = frame.f_globals.get(FUNCTION_NAME, frame.f_code.co_name)
    return Line(name, f"{frame.f_code.co_filename}:{frame.f_lineno}")


@dataclass(eq=False)
class Site:
    key: object
    op: str
    origin: Origin
    line: Line
    dtype: torch.dtype
    bit: int
    # One bit for each site whose values it reads.
    parents: int = 0
    # The same for each operand of its first run, which gives their order.
    operands: list[int] = field(default_factory=list)
    settings: tuple[tuple[str, object], ...] = ()
    # The longest chain of runs in which it worked on its own result, as an accumulator does.
    steps: int = 1
    flips: int = 0
    tf32: bool = False
    _chain: int = 0
    _held: list[Value] = field(default_factory=list)
    _elements: int = 0
    _measures: list[Measure] = field(default_factory=list)

    def hold(self, value: Value) -> None:
        """Of a chain only the last value counts: that is the one that torch code would have."""
        if value.ancestry & self.bit and self._held:
            earlier = self._held.pop()
            if value.valid is not None and earlier.data.shape == value.data.shape:
                value.valid = None if earlier.valid is None else value.valid | earlier.valid
            self._chain += 1
            self.steps = max(self.steps, self._chain)
        else:
            if self._elements > _HELD_ELEMENTS:
                self._measure_held()
            self._chain, self._elements = 1, self._elements + value.data.size
        self._held.append(value)

    def measured(self) -> Measure:
        self._measure_held()
        if not (parts := self._measures):
            return UNMEASURED
        sums = Fingerprint(*map(sum, zip(*(part.fingerprint for part in parts), strict=True)))
        squares = sum(p.error**2 * (p.fingerprint.numel - p.fingerprint.extremes) for p in parts)
        error = math.sqrt(squares / (sums.numel - sums.extremes or 1)) if len(parts) > 1 else None
        return parts[0]._replace(
            fingerprint=sums,
            bits=sum(part.bits for part in parts) % 2**64,
            error=parts[0].error if error is None else error,
        )

    def _measure_held(self) -> None:
        def joined(lanes: Iterator[Array]) -> torch.Tensor:
            parts = [
                part.ravel() if value.valid is None else part[value.lanes(value.valid, True)]
                for part, value in zip(lanes, self._held, strict=True)
            ]
            return torch.from_numpy(np.concatenate(parts))

        if self._held and len(real := joined(value.data for value in self._held)):
            exact = joined(value.wide for value in self._held)
            self._measures.append(measure(real.to(self.dtype), exact))
        self._held, self._elements = [], 0


class Sites:
    def __init__(self, *, measuring: bool, taken_as_exact: frozenset[object] = frozenset()) -> None:
        self.all: list[Site] = []
        self.measuring = measuring
        # The calls that led to the running function.
        self.path: tuple[int, ...] = ()
        # Inside a function of Triton's own, such as `tl.sigmoid`, which counts as one op.
        self.muted = False
        self._taken_as_exact = taken_as_exact
        self._by_key: dict[object, Site] = {}

    def argument(self, name: str, dtype: torch.dtype) -> Site:
        return self._add(name, name, Origin.INPUT, dtype)

    def here(self, op: str, origin: Origin, dtype: Any, output: int = 0) -> Site:
        frame = user_frame()
        key = self.path, id(frame.f_code), frame.f_lasti, op, dtype.name, output
        return self._by_key.get(key) or self._add(key, op, origin, torch_dtype(dtype))

    def record(
        self, value: Value, op: str, origin: Origin, operands: Sequence[Value], output: int = 0
    ) -> Site | None:
        """`value` is new, and from here on it comes from this site."""
        if self.muted and origin is not Origin.UNSHADOWED:
            return None
        site = self.here(op, origin, value.dtype, output)
        site.parents |= value.sources & ~site.bit
        if not site.operands:
            site.operands = [operand.sources for operand in operands]
            numbers = ((i, v.number) for i, v in enumerate(operands) if v.number is not None)
            site.settings = tuple(("other" if i else "self", number) for i, number in numbers)
        if self._taken_as_exact and site.key in self._taken_as_exact:
            value.exact = value.data
        if self.measuring:
            site.hold(value)
        value.sources, value.ancestry = site.bit, value.ancestry | site.bit
        return site

    def holding(self, hashes: frozenset[int]) -> frozenset[object]:
        """The keys of the sites whose rounded values have one of these `Node.bits`."""
        measures = ((site, site.measured()) for site in self.all if hashes)
        return frozenset(site.key for site, m in measures if m.error and m.bits in hashes)

    def named(self, bits: int) -> list[Site]:
        return [site for site in self.all if site.bit & bits]

    def _add(self, key: object, op: str, origin: Origin, dtype: torch.dtype) -> Site:
        site = self._by_key[key] = Site(key, op, origin, current_line(), dtype, 1 << len(self.all))
        self.all.append(site)
        return site
