"""Sparse and nested tensors keep their numbers in an ordinary tensor, which has a shadow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import decisions, families, private, rules
from closecall.shadow.call import Call, tensors_in
from closecall.shadow.memory import ShadowMemory, UnshadowedOp
from closecall.shadow.places import Places
from closecall.shadow.unshadowed import UnshadowedCode
from closecall.types.graph import Origin
from closecall.types.precision import is_float


class StructuredOps:
    def __init__(self, memory: ShadowMemory, places: Places, unshadowed: UnshadowedCode) -> None:
        self._memory, self._places, self._unshadowed = memory, places, unshadowed

    def exact(self, tensor: Tensor) -> Tensor:
        """The same structure around the exact numbers."""
        return private.with_numbers(tensor, self._memory.exact(private.numbers_of(tensor)))

    def dense(self, tensor: Tensor) -> Tensor:
        exact = self.exact(tensor)
        if exact.is_nested:
            return torch.cat([part.flatten() for part in exact.unbind()])
        return exact if exact.layout is torch.strided else exact.to_dense()

    def compute(self, call: Call, run: Callable[[], Any]) -> Any:
        """`run` makes the real call, or hands over the result if that has been made."""
        memory = self._memory
        if all(tensor.is_meta for tensor in call.tensors()) and call.tensors():
            return run()
        if call.plan.seeded or not (call.plan.builtin and _have_numbers(call.tensors())):
            return self._unshadowed.run(call.plan.label, call.operands(), call.written(), run)
        maker = self._unshadowed.maker(call.plan.label, call.operands())
        for numbers in map(private.numbers_of, call.written()):
            memory.about_to_write(numbers, maker.place)
        try:
            wide = call.widened(self._operand(call))
        except RuntimeError:
            wide = None
        returned = run()
        outputs = call.outputs(returned)
        if all(map(private.is_placeholder, outputs)) and outputs:
            return returned
        exacts = _evaluate(call, wide, returned) if wide and _have_numbers(outputs) else None
        if exacts is None:
            self._unshadowed.restart(outputs, maker)
            return returned
        written = call.written()
        for real, exact in zip(outputs, exacts, strict=True):
            self._record(call, maker, real, exact, any(real is other for other in written))
        return returned

    def _operand(self, call: Call) -> Callable[[Tensor], Tensor]:
        """Integers are shared with the real run, so the shadow must not write to them."""
        written = call.written()

        def exact(tensor: Tensor) -> Tensor:
            shared = not private.has_storage(tensor) or not is_float(tensor)
            found = self.exact(tensor)
            return found.clone() if shared and any(tensor is t for t in written) else found

        return exact

    def _record(
        self, call: Call, maker: UnshadowedOp, real: Tensor, exact: Tensor | None, written: bool
    ) -> None:
        memory, numbers = self._memory, private.numbers_of(real)
        if memory.knows(numbers) and not written:
            return
        shadow = memory.shadow_of(numbers) if memory.knows(numbers) else memory.start(numbers)
        moved = call.plan.family in families.MOVES
        if exact is not None and is_float(real):
            values = private.numbers_of(exact)
            if memory.perturber and not moved:
                live = any(memory.nodes[parent].live for parent in maker.parents)
                values = memory.perturber.result(values, real.dtype, live)
            shadow.write(numbers, values)
        origin = Origin.MOVED if moved else Origin.COMPUTED
        memory.written(
            numbers, maker.label, origin, maker.place, maker.parents, settings=call.settings()
        )


def _have_numbers(tensors: list[Tensor]) -> bool:
    return all(map(private.has_numbers, tensors))


def _evaluate(call: Call, wide: Call, returned: Any) -> list[Tensor | None] | None:
    """None unless both runs keep the same elements and make the same choices: nothing is pinned."""
    if not call.outputs(returned):
        return []
    if not any(map(is_float, [*call.tensors(), *tensors_in(returned)])):
        return [None] * len(call.outputs(returned))
    try:
        exacts = rules.aligned(call, returned, wide, rules.evaluate(wide, call))
        pairs = zip(call.outputs(returned), exacts, strict=True)
        agree = all(exact is None or _same_choices(real, exact) for real, exact in pairs)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    return exacts if agree and not decisions.may_decide(call) else None


def _same_choices(real: Tensor, exact: Tensor) -> bool:
    numbers = private.numbers_of(real), private.numbers_of(exact)
    pairs = [*zip(private.structure_of(real), private.structure_of(exact), strict=True)]
    if not is_float(real):
        pairs.append(numbers)
    return numbers[0].shape == numbers[1].shape and all(a.equal(b) for a, b in pairs)
