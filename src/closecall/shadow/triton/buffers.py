"""The memory that a launch can reach. Every access is checked, and goes to a copy."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from closecall.shadow.storage import whole
from closecall.shadow.triton.sites import Line, Site, current_line
from closecall.shadow.triton.values import Array, Unsupported, Value, torch_dtype

# Each argument gets addresses of its own, this many bits apart. A stray pointer then still says
# which argument it came from, and is never mistaken for a pointer into the next one.
_SPACING = 48
_NOBODY, _SEVERAL = -1, -2


class Violation(Exception):
    """An access whose result is undefined. The message completes "The kernel ..."."""

    def __init__(self, op: str, message: str) -> None:
        super().__init__(message)
        self.op, self.line = op, current_line()


def host_copy(tensor: Tensor) -> Array:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", torch.uint8 if dtype is torch.bool else dtype, copy=True).numpy()


class Buffer:
    """One storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = whole(tensor.untyped_storage(), tensor.dtype)
        self.real = host_copy(self.tensor)
        self.exact: Array | None = None
        # True where nothing has been written since the storage was allocated. None if nowhere.
        self.unwritten: Array | None = None
        # The values at the launch.
        self.before: tuple[Array, Array | None] | None = None
        # For each element: the program that has read it, written it, and updated it atomically.
        self.readers, self.writers, self.updaters = (
            np.full(len(self.real), _NOBODY, np.int32) for _ in range(3)
        )
        # The sites that have written here, the latest last.
        self.stores: dict[Site, None] = {}

    @property
    def written(self) -> Array:
        changed: Array = (self.writers != _NOBODY) | (self.updaters != _NOBODY)
        return changed

    def write(self, index: Array, real: Array, exact: Array) -> None:
        if self.before is None:
            self.before = self.real.copy(), None if self.exact is None else self.exact.copy()
        self.real[index] = real
        if self.exact is not None:
            self.exact[index] = exact
        if self.unwritten is not None:
            self.unwritten[index] = False


@dataclass(eq=False)
class Argument:
    name: str
    tensor: Tensor
    buffer: Buffer
    # Stands for the tensor in the graph.
    site: Site
    # For each load: the elements that it has read.
    footprints: dict[Site, Array] = field(default_factory=dict)


class Access(NamedTuple):
    argument: Argument
    # The lanes that point into it, and the elements that they point at.
    lanes: Array
    elements: Array


class Memory:
    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        # Reads of undefined values. They are faults only once such a value is used.
        self.hazards: list[Violation] = []
        self._program = 0
        self._ordered = False

    def address(self, argument: Argument) -> int:
        self.arguments.append(argument)
        offset = int(argument.tensor.storage_offset()) * argument.tensor.element_size()
        return (len(self.arguments) << _SPACING) + (1 << _SPACING - 1) + offset

    def start_program(self, number: int) -> None:
        self._program, self._ordered = number, False

    def used(self, value: Value, lanes: Array | None = None) -> None:
        if value.hazard is not None:
            marks = value.lanes(value.hazard, 0)
            if worst := int((marks if lanes is None else marks[lanes]).max(initial=0)):
                raise self.hazards[worst - 1]

    def accesses(self, op: str, pointers: Value, lanes: Array) -> Iterator[Access]:
        self.used(pointers, lanes)
        addresses = pointers.data[lanes].view(np.int64)
        if not len(addresses):
            return
        slots = addresses >> _SPACING
        single = slots.min() == slots.max()
        for slot in slots[:1] if single else np.unique(slots):
            if not 0 < slot <= len(self.arguments):
                raise Unsupported("follows a pointer that is not among its arguments")
            argument = self.arguments[slot - 1]
            held, asked = argument.tensor.dtype, torch_dtype(pointers.get_element_ty())
            floats = held.is_floating_point or asked.is_floating_point
            if held.itemsize != asked.itemsize or (floats and held != asked):
                raise Unsupported(f"reinterprets the bytes of {argument.name}")
            own = lanes if single else lanes & (pointers.data >> np.uint64(_SPACING) == slot)
            start = (slot << _SPACING) + (1 << _SPACING - 1)
            elements = (
                (addresses if single else addresses[slots == slot]) - start
            ) // held.itemsize
            if elements.min() < 0 or elements.max() >= len(argument.buffer.real):
                raise _out_of_bounds(op, argument, elements)
            yield Access(argument, own, elements)

    def read(self, access: Access) -> Array | None:
        """The hazard of each element that is read, if any has one."""
        argument, _, elements = access
        buffer, name = argument.buffer, argument.name
        if (hazard := self._never_written("tl.load", access)) is not None or self._ordered:
            return hazard
        self._mark(buffer.readers, elements)
        if not buffer.stores:
            return None
        racing = self._others(buffer.writers, elements) | self._others(buffer.updaters, elements)
        where = _at(next(reversed(buffer.stores)).line)
        what = f"reads elements of {name} that another of its programs writes {where}{_UNORDERED}"
        return self._hazard("tl.load", racing, what)

    def write(self, access: Access, real: Array, exact: Array) -> None:
        """Writing the value that is there already races with nothing."""
        argument, _, elements = access
        buffer, name = argument.buffer, argument.name
        changed = elements[_unequal(buffer.real[elements], real)]
        if not self._ordered:
            if self._others(buffer.writers, changed).any():
                what = f"writes different values to one element of {name} from two programs"
                raise Violation("tl.store", f"{what}, without an atomic")
            if self._others(buffer.updaters, changed).any():
                what = f"overwrites elements of {name} that another of its programs adds to"
                raise Violation("tl.store", what + _UNORDERED)
            if self._others(buffer.readers, changed).any():
                what = f"overwrites elements of {name} that another of its programs reads"
                raise Violation("tl.store", what + _UNORDERED)
        buffer.write(elements, real, exact)
        buffer.writers[elements] = self._program
        if _unequal(buffer.real[elements], real).any():
            what = f"writes different values to one element of {name} in a single store"
            raise Violation("tl.store", f"{what}, without an atomic")

    def update(self, op: str, access: Access, *, accumulates: bool) -> None:
        """An atomic on integers may be a lock or a counter, which orders what follows it."""
        argument, _, elements = access
        buffer = argument.buffer
        if accumulates and (hazard := self._never_written(op, access)) is not None:
            raise self.hazards[hazard.max() - 1]
        if not self._ordered and self._others(buffer.writers, elements).any():
            what = f"updates elements of {argument.name} that another of its programs overwrites"
            raise Violation(op, what + _UNORDERED)
        self._mark(buffer.updaters, elements)
        self._ordered |= not argument.tensor.is_floating_point()

    def _never_written(self, op: str, access: Access) -> Array | None:
        if (unwritten := access.argument.buffer.unwritten) is None:
            return None
        what = f"reads elements of {access.argument.name} that nothing has written"
        return self._hazard(op, unwritten[access.elements], f"{what} since it was allocated")

    def _hazard(self, op: str, affected: Array, message: str) -> Array | None:
        if not affected.any():
            return None
        self.hazards.append(Violation(op, message))
        return affected * len(self.hazards)

    def _others(self, programs: Array, elements: Array) -> Array:
        found = programs[elements]
        others: Array = (found != _NOBODY) & (found != self._program)
        return others

    def _mark(self, programs: Array, elements: Array) -> None:
        programs[elements] = np.where(self._others(programs, elements), _SEVERAL, self._program)


_UNORDERED = ", and programs run in no fixed order"


def _at(line: Line) -> str:
    return f"at line {line.source.rpartition(':')[2]}"


def _unequal(first: Array, second: Array) -> Array:
    unequal: Array = (first != second) & ((first == first) | (second == second))
    return unequal


def _out_of_bounds(op: str, argument: Argument, elements: Array) -> Violation:
    start, length = int(argument.tensor.storage_offset()), len(argument.buffer.real)
    stray = int(elements[(elements < 0) | (elements >= length)][0]) - start
    verb = "reads" if op == "tl.load" else "writes"
    return Violation(
        op,
        f"{verb} out of bounds: offset {stray:,} from {argument.name}, whose memory has "
        f"{length - start:,} element{'s' * (length - start != 1)} from there on",
    )
