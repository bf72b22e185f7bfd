"""A jaxpr, run equation by equation: once as it was traced, and once in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from torch import Tensor

from closecall.backends.jax import primitives, refs
from closecall.backends.jax.trees import dtype_of, holds_numbers
from closecall.backends.recorder import Recorder, Value
from closecall.shadow.call import widen
from closecall.types.arrays import to_tensor
from closecall.types.finding import Phase
from closecall.types.graph import Place
from closecall.types.precision import is_float

# Primitive -> the parameter that holds the function which it merely calls.
_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

# A `Value`, or what has no numbers to shadow, such as a random key, as JAX holds it.
Item = Any


class Interpreter:
    def __init__(self, recorder: Recorder, phase: Phase, constants: dict[int, Any]) -> None:
        """`constants` lives as long as the jaxprs do, so each is converted only once."""
        self._recorder, self._phase, self._constants = recorder, phase, constants

    def call(self, function: ClosedJaxpr | Jaxpr, inputs: Sequence[Item], at: Place) -> list[Item]:
        jaxpr = function.jaxpr if isinstance(function, ClosedJaxpr) else function
        consts = function.consts if isinstance(function, ClosedJaxpr) else ()
        stored = dict(zip(jaxpr.constvars, consts, strict=True))
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        last_use = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
        kept = set(map(id, jaxpr.outvars))

        def read(atom: Any) -> Item:
            if isinstance(atom, Literal):
                return self._stored(atom.val, atom)
            return self._stored(stored[atom], atom) if atom in stored else values[atom]

        for eqn in jaxpr.eqns:
            # The real run has made the prints and callbacks. A write to a Ref has no result either.
            if not (eqn.outvars or any(map(refs.is_ref, eqn.invars))):
                continue
            place = primitives.place_of(eqn, at, self._phase)
            results = self._equation(eqn, list(map(read, eqn.invars)), place)
            values.update(zip(eqn.outvars, results, strict=True))
            for atom in eqn.invars:
                if (
                    not isinstance(atom, Literal)
                    and last_use[id(atom)] is eqn
                    and id(atom) not in kept
                ):
                    values.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _stored(self, array: Any, atom: Any) -> Item:
        if refs.is_ref(atom):
            return refs.Ref(self._stored(array[...], atom=None), closed_over=True)
        if not holds_numbers(dtype := array.dtype if atom is None else dtype_of(atom)):
            return array
        if id(array) not in self._constants:
            self._constants[id(array)] = array, to_tensor(np.asarray(array, dtype))
        tensor = self._constants[id(array)][1]
        if not is_float(tensor):
            return Value(tensor, tensor, None)
        if tensor.numel() == 1:
            return self._recorder.number(tensor)
        return self._recorder.constant(tensor, weight=True)

    def _equation(self, eqn: JaxprEqn, operands: list[Item], place: Place) -> list[Item]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self.call(params[_CALLS[name]], operands, place)
        if name == "cond":
            return self.call(
                params["branches"][int(self._choice(operands[0]))], operands[1:], place
            )
        if name == "while":
            return self._while(params, operands, place)
        if name == "scan" and params["length"]:
            return self._scan(params, operands, place)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            given = operands[start : start + lengths.solve] + operands[sum(lengths) :]
            return self.call(params["jaxprs"].solve, given, place)
        if name in refs.PRIMITIVES:
            return refs.apply(eqn, operands, functools.partial(self.combined, f"jax.{name}", place))
        if name in primitives.PLACEMENTS:
            return operands
        return self._primitive(eqn, operands, place)

    def _choice(self, item: Item) -> Tensor:
        """The value on which a branch or a loop decides."""
        real: Tensor = item.real
        return real

    def _while(self, params: dict[str, Any], operands: list[Item], place: Place) -> list[Item]:
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        carry = operands[end:]
        while True:
            going = self._choice(
                self.call(params["cond_jaxpr"], operands[:middle] + carry, place)[0]
            )
            if not going.any():
                return carry
            later = self.call(params["body_jaxpr"], operands[middle:end] + carry, place)
            # Under `vmap` each row has its own condition, and keeps its carry once that fails.
            pairs = zip(later, carry, strict=True)
            carry = later if going.all() else [self._where(going, *pair, place) for pair in pairs]

    def _where(self, rows: Tensor, chosen: Item, otherwise: Item, place: Place) -> Item:
        rank = (chosen.real if isinstance(chosen, Value) else chosen).ndim
        rows = rows.reshape(*rows.shape, *[1] * (rank - rows.ndim))
        if not isinstance(chosen, Value):
            return jax.numpy.where(rows.numpy(), chosen, otherwise)
        return self.combined(
            "jax.while", place, [chosen, otherwise], lambda p: p[0].where(rows, p[1])
        )

    def _scan(self, params: dict[str, Any], operands: list[Item], place: Place) -> list[Item]:
        if "ft_in" in params:  # From JAX 0.11 on.
            start, carried, _ = map(len, params["ft_in"].unpack())
        else:
            start, carried = params["num_consts"], params["num_carry"]
        carry, sequences = operands[start : start + carried], operands[start + carried :]
        order = -1 if params["reverse"] else 1
        rounds = []
        for index in range(params["length"])[::order]:
            slices = [self._slice(sequence, index, place) for sequence in sequences]
            results = self.call(params["jaxpr"], operands[:start] + carry + slices, place)
            carry = results[:carried]
            rounds.append(results[carried:])
        return carry + [self._stack(parts, place) for parts in zip(*rounds[::order], strict=True)]

    def _slice(self, whole: Item, index: int, place: Place) -> Item:
        if not isinstance(whole, Value):
            return whole[index]
        return self.combined("jax.scan", place, [whole], lambda parts: parts[0][index])

    def _stack(self, parts: Sequence[Item], place: Place) -> Item:
        if not isinstance(parts[0], Value):
            return jax.numpy.stack(parts)
        return self.combined("jax.scan", place, parts, torch.stack)

    def combined(
        self,
        op: str,
        place: Place,
        parents: Sequence[Value],
        function: Callable[[list[Tensor]], Tensor],
        moved: bool = True,
    ) -> Value:
        """A step that torch can make, on the real values and on the exact ones."""
        real, exact = function([p.real for p in parents]), function([p.exact for p in parents])
        return self._recorder.step(op, place, parents, exact, real, moved=moved)

    def _primitive(self, eqn: JaxprEqn, operands: list[Item], place: Place) -> list[Item]:
        recorder, name = self._recorder, eqn.primitive.name
        label, parents = f"jax.{name}", [item for item in operands if isinstance(item, Value)]
        reals = primitives.real_results(eqn, _picked(operands, lambda value: value.real))
        reads_floats = any(is_float(parent.real) for parent in parents)
        makes_floats = any(isinstance(real, Tensor) and is_float(real) for real in reals)
        exacts: list[Any] | None = reals
        # A float that is put together from bits, as a random draw is, has not been rounded.
        if reads_floats or (makes_floats and name != "bitcast_convert_type"):
            wide = recorder.terms if name in primitives.SUMS else lambda value: value.exact
            exacts = primitives.exact_results(eqn, _picked(operands, wide))

        def record(index: int, real: Tensor) -> Value:
            if exacts is None:
                return recorder.unshadowed(label, place, parents, real)
            exact = widen(exacts[index])
            if name in primitives.STEPS or (reads_floats and not is_float(real)):
                recorder.decided()
            if not is_float(real):
                # The real values take the shadow's side of every near-tie, as the program does.
                real = exact = exact.to(real.dtype)
            unchanged = name == "convert_element_type" and real.dtype == parents[0].real.dtype
            return recorder.step(
                *(label, place, parents, exact, real),
                moved=name in primitives.MOVES or unchanged,
                settings=_settings(eqn),
                output=index,
            )

        return [
            record(i, real) if isinstance(real, Tensor) else real for i, real in enumerate(reals)
        ]


def _settings(eqn: JaxprEqn) -> tuple[tuple[str, object], ...]:
    found = {name: v for name, v in eqn.params.items() if isinstance(v, int | float | str)}
    if eqn.primitive.name == "integer_pow":
        found["exponent"] = found.pop("y")
    # As in torch's schemas. Where the order does not matter, a number counts as the second.
    names = "other" if eqn.primitive.name in primitives.COMMUTES else "self", "other"
    for name, atom in zip(names, eqn.invars, strict=True) if len(eqn.invars) == 2 else ():
        if isinstance(atom, Literal) and (number := np.asarray(atom.val)).dtype.kind == "f":
            # The shortest decimal that rounds to it is most likely what was typed.
            found[name] = float(str(number)) if number.ndim == 0 else "an array"
    return tuple(found.items())


def _picked(operands: list[Item], pick: Callable[[Value], Tensor]) -> list[Any]:
    return [pick(item) if isinstance(item, Value) else item for item in operands]
