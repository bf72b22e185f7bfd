"""A run as a list of op calls with their real operands, so that any part can be run again."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow import families, private
from closecall.shadow.call import Call, map_tensors, tensors_in
from closecall.shadow.draws import draws
from closecall.shadow.places import Places
from closecall.shadow.private import Op, TorchDispatchMode
from closecall.shadow.storage import laid_over
from closecall.types.graph import Place

aten = torch.ops.aten


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor among an op's arguments."""

    value: int


@dataclass(frozen=True)
class TapeStep:
    op: Op
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[int, ...]
    place: Place
    # Where each output sits in what the op returns; None if it returns a bare tensor.
    slots: tuple[int, ...] | None = None
    # An earlier step that wrote into an operand through another view.
    after: int | None = None

    def operands(self) -> list[int]:
        return list(_refs([self.args, list(self.kwargs.values())]))

    def __reduce__(self) -> tuple[Any, ...]:
        """An op cannot be pickled, so it goes by its name."""
        return _unpickled, (vars(self) | {"op": str(self.op)},)


def _unpickled(fields: dict[str, Any]) -> TapeStep:
    return TapeStep(**fields | {"op": operator.attrgetter(fields["op"])(torch.ops)})


def _refs(value: Any) -> Iterator[int]:
    if isinstance(value, Ref):
        yield value.value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _refs(item)


@dataclass
class Value:
    real: Tensor
    # The step that made it. None for inputs, weights and random draws.
    step: int | None
    name: str | None = None
    # The first tensor seen in its storage.
    owner: bool = False
    overwritten: bool = False
    # What made it, if that was no op: a script cannot compute it again.
    unrecorded: str | None = None


@dataclass
class Tape:
    steps: list[TapeStep] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    # A float went to Python, so a later step may hold it as a constant.
    reads: bool = False


@dataclass
class _Memory:
    copy: UntypedStorage
    values: list[int] = field(default_factory=list)
    # Geometry -> the latest value that has it.
    views: dict[object, int] = field(default_factory=dict)
    writer: int | None = None


def _geometry(tensor: Tensor) -> object:
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.storage_offset(), flags


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, named: Mapping[str, Tensor], module_names: Mapping[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self._places = Places(module_names)
        self._memory: dict[UntypedStorage, _Memory] = {}
        self._unrecorded: str | None = None
        for name, tensor in named.items():
            if private.has_storage(tensor) and tensor.untyped_storage() not in self._memory:
                self.tape.values[self._add(tensor, None)].name = name

    def escaped(self, tensor: Tensor, label: str) -> None:
        self._unrecorded, self.tape.reads = label, True

    def launched(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        self._unrecorded = label
        return run()

    def replayed(self, label: str) -> None:
        self._unrecorded = label

    def value_of(self, tensor: Tensor) -> int:
        memory, values = self._memory.get(tensor.untyped_storage()), self.tape.values
        if memory is None or (memory.writer is None and _geometry(tensor) not in memory.views):
            index = self._add(tensor, None)
            values[index].unrecorded = self._unrecorded
            return index
        known = memory.views.get(_geometry(tensor))
        if known is not None and not values[known].overwritten:
            return known
        args: tuple[Any, ...] = (Ref(memory.values[0] if known is None else known),)
        if known is None:
            args += (list(tensor.shape), list(tensor.stride()), tensor.storage_offset())
        op = aten.as_strided.default if known is None else aten.alias.default
        index = self._add(tensor, len(self.tape.steps))
        self.tape.steps.append(
            TapeStep(op, args, {}, (index,), Place("forward"), after=memory.writer)
        )
        return index

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in([args, list(kwargs.values())]))
        if not isinstance(func, Op) or not all(map(private.has_storage, tensors)):
            self._unrecorded = func.name()
            return func(*args, **kwargs)
        call, place = Call(func, args, kwargs), self._places.here(0)[0]
        refs = map_tensors(lambda t: Ref(self.value_of(t)), (args, list(kwargs.values())))
        returned = call.run()
        self.tape.reads |= isinstance(returned, float | complex)
        results = list(tensors_in(returned))
        if not all(map(private.has_storage, results)):
            self._unrecorded = func.name()
            return returned
        index, written = len(self.tape.steps), [] if call.plan.view else call.written()
        if call.plan.family in families.RESIZES:
            written = tensors[:1]
        # A draw is kept as data, so that it stays the same in any dtype and at any size.
        drawn = draws(call) and not call.operands()
        for tensor in written:
            self._overwrite(tensor.untyped_storage(), None if drawn else index)
        outputs = tuple(self._add(tensor, None if drawn else index) for tensor in results)
        if drawn:
            for output in outputs:
                self.tape.values[output].name = "draw"
        elif outputs or written:
            keywords = dict(zip(kwargs, refs[1], strict=True))
            self.tape.steps.append(
                TapeStep(_out_of_place(call), refs[0], keywords, outputs, place, _slots(returned))
            )
        return returned

    def _overwrite(self, storage: UntypedStorage, writer: int | None) -> None:
        if writer is None or storage not in self._memory:
            self._memory.pop(storage, None)
            return
        memory = self._memory[storage]
        for index in memory.values:
            self.tape.values[index].overwritten = True
        memory.copy, memory.writer = storage.clone(), writer

    def _add(self, tensor: Tensor, step: int | None) -> int:
        storage, index = tensor.untyped_storage(), len(self.tape.values)
        if owner := storage not in self._memory:
            self._memory[storage] = _Memory(storage.clone())
        memory = self._memory[storage]
        real = private.with_lazy_bits_of(tensor, laid_over(memory.copy, tensor, tensor.dtype))
        self.tape.values.append(Value(real, step, owner=owner))
        memory.values.append(index)
        memory.views[_geometry(tensor)] = index
        return index


def _slots(returned: Any) -> tuple[int, ...] | None:
    if not isinstance(returned, list | tuple):
        return None
    return tuple(slot for slot, item in enumerate(returned) if isinstance(item, Tensor))


def _out_of_place(call: Call) -> Op:
    """`squeeze_` and its like would change the shape of a value that is already on the tape."""
    if not (call.plan.view and call.plan.written) or call.plan.family in families.RESIZES:
        return call.op
    overload = private.schema(call.op).overload_name or "default"
    op: Op = getattr(getattr(aten, call.plan.family, None), overload, call.op)
    return op
