"""Everything in a side's result, as tensors and as text. What cannot be read is named."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import inspect
import io
import itertools
import pathlib
import types
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.torch.discovery import from_torch
from closecall.shadow import private, pytrees
from closecall.types.trace import Attribute

# A generator of more items than this may never end.
MOST_ITEMS = 10_000
# Each result takes milliseconds to judge, so this many numbers in a list are judged as one.
_TABLE_FROM = 1000
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
# Values that their `repr` gives in full.
_PLAIN = (
    *(str, bytes, bytearray, range, slice, types.NoneType, types.EllipsisType, np.generic),
    *(datetime.date, datetime.time, datetime.timedelta, uuid.UUID, BaseException),
    *(torch.layout, torch.memory_format, torch.qscheme),
)
# In an object these say how its tensors are stored, which two sides may well do differently.
_STORAGE = (torch.dtype, torch.device, np.dtype)
_CODE = (nn.Module, types.ModuleType, torch.Generator, io.IOBase)
_MACHINERY = ("_thread", "threading", "logging", "weakref", "re")


class Table(NamedTuple):
    """Many single numbers in lists of equal lengths, as `tolist` gives. They are one result."""

    shape: tuple[int, ...]
    items: list[Any]

    def as_tensor(self) -> Tensor:
        if isinstance(self.items[0], Tensor):
            return torch.stack(self.items).reshape(self.shape)
        return torch.from_numpy(np.array(self.items).reshape(self.shape))


class Outputs:
    """`drain` lists an iterator's items. That runs the side's own code, so the side supplies it."""

    def __init__(
        self,
        value: Any,
        drain: Callable[[Iterator[Any]], list[Any]] | None,
        held: Container[int],
        left_out: Container[str] = (),
        *,
        tables: bool = True,
    ) -> None:
        """`held` has the ids of the side's modules, whose tensors are compared as its state."""
        # Tensors, arrays and numbers.
        self.numbers: dict[str, Any] = {}
        self.labels: dict[str, str] = {}
        # The numbers among an object's attributes. They are labels unless they are asked for.
        self.attributes: dict[str, Any] = {}
        self.unread: list[str] = []
        self.caches: dict[str, str] = {}
        self._drain, self._held, self._left_out = drain, held, left_out
        self._tables = tables
        self._visit(value, "output", (), None)

    def _visit(self, value: Any, name: str, trail: tuple[int, ...], owner: str | None) -> None:
        """`owner` is None outside objects. Below a private attribute it names the class."""
        if id(value) in trail or id(value) in self._held:
            return
        if any(kind.__name__.endswith("Cache") for kind in type(value).__mro__) and trail:
            self.caches[name] = type(value).__name__
            if name in self._left_out:
                return
        pytrees.check_depth(name, len(trail))
        trail = (*trail, id(value))
        if isinstance(value, Tensor) and value.is_meta:
            self.unread.append(name)
        elif isinstance(value, Tensor) or _is_numeric_array(value):
            self.numbers[name] = value
        elif (text := _as_text(value)) is not None:
            if (
                owner is None
                or (owner and not isinstance(value, _STORAGE))
                or not (value is None or isinstance(value, (type, *_STORAGE)))
            ):
                self._label(name, text, owner)
        elif isinstance(value, _NUMBERS):
            if owner is None:
                self.numbers[name] = value
            else:
                self._label(name, repr(np.asarray(value).item()), owner)
                self.attributes[name + owner] = value
        elif self._tables and owner is None and (table := _as_table(value)):
            self.numbers[name] = table
        elif (items := self._items(value, owner)) is not None:
            if owner is not None and not isinstance(value, Mapping):
                self._label(f"len({name})", f"{len(items)} items", owner)
            for suffix, item in items:
                self._visit(item, name + suffix, trail, owner)
        elif _is_code(value):
            self.unread += [name] * (owner is None)
        elif _is_array_like(value):
            self._visit(np.asarray(value), name, trail, owner)
        elif _has_only_attributes(value):
            if isinstance(value, torch.distributions.Distribution):
                # Two families may have parameters of the same names.
                family = next(kind for kind in type(value).__mro__ if from_torch(kind))
                self._label(f"type({name})", family.__name__, owner or "")
            for suffix, item in pytrees.children(value):
                hidden = suffix.startswith("._") and f" of {type(value).__name__}"
                self._visit(item, name + suffix, trail, owner or hidden or "")
        else:
            self.unread.append(name)

    def _label(self, name: str, text: str, owner: str | None) -> None:
        """A private attribute gets its class into its name, so it meets only its own kind."""
        self.labels[name + (owner or "")] = text if owner is None else Attribute(text)

    def _items(self, value: Any, owner: str | None) -> list[tuple[str, Any]] | None:
        """None for what is no container."""
        if isinstance(value, np.ma.MaskedArray):
            return [(".data", value.filled(0)), (".mask", np.ma.getmaskarray(value))]
        if isinstance(value, np.ndarray):
            # Such as bfloat16, which NumPy knows only as bytes.
            is_float = value.dtype.kind == "V" and np.can_cast(value.dtype, np.float32)
            return [("", value.astype(np.float32) if is_float else value.tolist())]
        if isinstance(value, pytrees.CONTAINERS) or dataclasses.is_dataclass(value):
            return pytrees.children(value)
        if isinstance(value, Set):
            with private.unwatched():
                return _numbered(sorted(value, key=_order_in_set))
        if self._drain and owner is None and _can_be_used_up(value):
            items = self._drain(itertools.islice(value, MOST_ITEMS + 1))
            return _numbered(items) if len(items) <= MOST_ITEMS else None
        return None


def _as_table(value: Any) -> Table | None:
    items, shape, seen = [value], [], set[int]()
    while items and all(type(item) in (list, tuple) for item in items):
        if len(set(map(len, items))) > 1 or not seen.isdisjoint(map(id, items)):
            return None
        seen.update(map(id, items))
        shape.append(len(items[0]))
        items = list(itertools.chain.from_iterable(items))
    if len(items) < _TABLE_FROM:
        return None
    if isinstance(first := items[0], Tensor):
        kind = 0, first.dtype, first.device
        fits = all(isinstance(t, Tensor) and (t.ndim, t.dtype, t.device) == kind for t in items)
    else:
        # Beside a float, a larger whole number would be rounded.
        fits = all(
            isinstance(n, _NUMBERS)
            and not (isinstance(n, int | np.integer) and abs(int(n)) > 2**53)
            for n in items
        )
    return Table(tuple(shape), items) if fits else None


def _numbered(items: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"[{index}]", item) for index, item in enumerate(items)]


def _is_numeric_array(value: Any) -> bool:
    plain = isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)
    return plain and value.dtype.kind in "biufc"


def _as_text(value: Any) -> str | None:
    if isinstance(value, enum.Enum) and not isinstance(value, _NUMBERS):
        return repr(value.value) if isinstance(value, str) else f"{value.name} ({value.value!r})"
    if isinstance(value, _NUMBERS):
        return repr(value) if isinstance(value, int) and abs(value) >= 2**63 else None
    if isinstance(value, decimal.Decimal):
        exact = decimal.Context(prec=decimal.MAX_PREC)
        return str(value.normalize(exact) if value.is_finite() else value)
    if isinstance(value, (fractions.Fraction, pathlib.PurePath, *_STORAGE)):
        return str(value)
    if isinstance(value, type):
        return f"the class {value.__qualname__}"
    if type(value) is object:
        return "object()"
    if isinstance(value, np.str_ | np.bytes_):
        return repr(value.item())
    return repr(value) if isinstance(value, _PLAIN) else None


def _order_in_set(item: Any) -> list[tuple[str, float]]:
    """A set of tensors is ordered by their addresses, so it is sorted by their values instead."""

    def key(leaf: Any) -> tuple[str, float]:
        if (tensor := pytrees.as_tensor(leaf)) is None:
            return repr(leaf), 0.0
        values = pytrees.dense(tensor.detach()).cpu().flatten().to(torch.complex128).real
        weights = torch.arange(1, len(values) + 1, device="cpu")
        return str(tuple(tensor.shape)), float((values.nan_to_num(0, 0, 0) * weights).sum())

    return [key(leaf) for _, leaf in pytrees.leaves(item, "")] or [(str(_as_text(item)), 0.0)]


def _can_be_used_up(value: Any) -> bool:
    """Not a data loader's iterator or a file, which the caller goes on using."""
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _is_code(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, _CODE) or inspect.isroutine(value) or package in _MACHINERY


def _is_array_like(value: Any) -> bool:
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return True
    try:
        memoryview(value)
    except TypeError:
        return False
    return True


def _has_only_attributes(value: Any) -> bool:
    """A class that is written in C has a constructor of its own, and keeps data out of sight."""
    makers = (vars(kind).get("__new__") for kind in type(value).__mro__[:-1])
    in_c = any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)
    return isinstance(value, types.SimpleNamespace) or not (in_c or isinstance(value, Iterator))


def lined_up(tensors: dict[str, Tensor], like: tuple[str, ...] | None) -> dict[str, Tensor]:
    """Under the other side's names, so that a tuple meets a dict by position."""
    if like is None or len(like) != len(tensors):
        return tensors
    # Where the sides share a field name, position would pair other fields by chance.
    if set(like) == set(tensors) or any("." in name for name in tensors.keys() & like):
        return tensors
    return dict(zip(like, tensors.values(), strict=True))
