"""Loads, stores and atomics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from closecall.shadow.triton.arithmetic import Arithmetic
from closecall.shadow.triton.buffers import Access, Memory
from closecall.shadow.triton.sites import Site
from closecall.shadow.triton.values import Array, Value, numpy_dtype, rounded
from closecall.types.graph import Origin

# The new value, from the one in memory and the operands.
ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


class Accesses:
    def __init__(self, memory: Memory, arithmetic: Arithmetic) -> None:
        self._memory, self._arithmetic = memory, arithmetic
        self._sites, self._shadowed = arithmetic.sites, arithmetic.shadowed

    def load(self, pointers: Value, mask: Value | None, other: Value | None) -> Value:
        lanes = self._lanes(pointers, mask)
        value = self._blank(pointers, other)
        given = [operand for operand in (pointers, mask, other) if operand is not None]
        value.after(given, lanewise=False)
        value.valid = (
            pointers.valid if lanes.all() else lanes & pointers.lanes(pointers.valid, True)
        )
        for access in self._memory.accesses("tl.load", pointers, lanes):
            if (hazard := self._memory.read(access)) is not None:
                value.hazard = value.lanes(value.hazard, 0).copy()
                value.hazard[access.lanes] = hazard
            self._fetch(value, access)
            if self._shadowed:
                self._trace_load(value, access)
        return value

    def store(self, pointers: Value, value: Value, mask: Value | None) -> None:
        lanes = self._lanes(pointers, mask)
        self._memory.used(value, lanes)
        for access in self._memory.accesses("tl.store", pointers, lanes):
            real = value.data[access.lanes].astype(access.argument.buffer.real.dtype)
            self._memory.write(access, real, value.wide[access.lanes])
            self._trace_store("tl.store", Origin.MOVED, access, value, pointers, mask)

    def atomic(self, name: str, pointers: Value, mask: Value | None, *operands: Value) -> Value:
        """Returns what was in memory. Lanes that point at one element take turns."""
        op, lanes = f"tl.atomic_{name}", self._lanes(pointers, mask)
        for operand in operands:
            self._memory.used(operand, lanes)
        old = self._blank(pointers, None).after([pointers])
        for access in self._memory.accesses(op, pointers, lanes):
            self._memory.update(op, access, accumulates=name != "xchg")
            for turn in _turns(access):
                self._arithmetic.spend(len(turn.elements))
                self._fetch(old, turn)
                new = Value(
                    ATOMICS[name](*(v.data[turn.lanes] for v in (old, *operands))), old.dtype
                )
                if old.dtype.is_floating():
                    new.data = rounded(new.data, old.dtype)
                    new.exact = ATOMICS[name](*(v.wide[turn.lanes] for v in (old, *operands)))
                    new.exact = self._arithmetic.perturbed(new.after(operands, lanewise=False))
                access.argument.buffer.write(turn.elements, new.data, new.wide)
            site = self._trace_store(op, Origin.COMPUTED, access, *operands, pointers, mask)
            site.parents |= access.argument.site.bit
            old.sources |= site.parents
        return old

    def _lanes(self, pointers: Value, mask: Value | None) -> Array:
        # Finding and checking the elements costs as much as a few ops.
        self._arithmetic.spend(4 * pointers.data.size)
        if mask is None:
            return np.ones(pointers.data.shape, bool)
        self._memory.used(mask)
        return np.broadcast_to(mask.data.astype(bool), pointers.data.shape)

    def _blank(self, pointers: Value, fill: Value | None) -> Value:
        dtype, shape = pointers.get_element_ty(), pointers.data.shape
        value = Value(np.full(shape, 0 if fill is None else fill.data, numpy_dtype(dtype)), dtype)
        if self._shadowed and dtype.is_floating():
            value.exact = np.full(shape, 0 if fill is None else fill.wide, np.float64)
        return value

    def _fetch(self, value: Value, access: Access) -> None:
        buffer = access.argument.buffer
        value.data[access.lanes] = buffer.real[access.elements]
        if value.exact is not None and buffer.exact is not None:
            value.exact[access.lanes] = buffer.exact[access.elements]

    def _trace_load(self, value: Value, access: Access) -> None:
        """A load stands for the elements that it reads, however often it reads each."""
        argument, _, elements = access
        buffer, sources = argument.buffer, argument.site.bit
        if buffer.stores and (buffer.writers[elements] & buffer.updaters[elements] != -1).any():
            for store in buffer.stores:
                sources |= store.parents
            value.sources |= sources
        else:
            site = self._sites.here("tl.load", Origin.MOVED, value.dtype, argument.site.bit)
            site.parents |= value.sources & ~site.bit | sources
            value.sources = site.bit
            if self._sites.measuring:
                if site not in argument.footprints:
                    argument.footprints[site] = np.zeros(len(buffer.real), bool)
                argument.footprints[site][elements] = True
        value.ancestry |= value.sources | sources

    def _trace_store(self, op: str, origin: Origin, access: Access, *given: Any) -> Site:
        site = self._sites.here(op, origin, given[0].dtype, access.argument.site.bit)
        site.operands = site.operands or [given[0].sources]
        for operand in given:
            site.parents |= 0 if operand is None else operand.sources
        access.argument.buffer.stores[site] = None
        return site


def _turns(access: Access) -> list[Access]:
    """The access in parts, in each of which no element is named twice."""
    order = np.argsort(access.elements, kind="stable")
    ascending = access.elements[order]
    turn_of = np.empty_like(order)
    turn_of[order] = np.arange(len(order)) - np.searchsorted(ascending, ascending)
    turns = []
    for turn in range(int(turn_of.max()) + 1):
        lanes = np.zeros_like(access.lanes)
        lanes[access.lanes] = turn_of == turn
        turns.append(Access(access.argument, lanes, access.elements[turn_of == turn]))
    return turns
