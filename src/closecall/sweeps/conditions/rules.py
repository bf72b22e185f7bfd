"""Rules: tests on a cell's values, joined by `and` and `or`, and their text in Python."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from closecall.sweeps.conditions.axes import Axis, Spot

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
    "<=": operator.le,
    ">": operator.gt,
}
_OPPOSITES = {">=": "<", "<=": ">", "==": "!=", "in": "not in"}
_OPPOSITES |= {opposite: sign for sign, opposite in _OPPOSITES.items()}


@dataclass(frozen=True, eq=False)
class Quantity:
    """Something that is computed from a cell: `size`, `size % 8`, `rows * columns`."""

    text: str
    axes: tuple[int, ...]
    of: Callable[[Spot], Any]
    # How much a test of it complicates a rule, where a plain threshold is 1.
    cost: float = 1.0
    # For the difference of two axes, whose tests against 0 read `rows >= columns`.
    other: str | None = None


@dataclass(frozen=True)
class Atom:
    quantity: Quantity
    sign: str
    constant: Any

    def holds(self, spot: Spot) -> bool:
        return bool(_OPERATORS[self.sign](self.quantity.of(spot), self.constant))

    @property
    def is_threshold(self) -> bool:
        return self.sign in (">=", "<=", ">", "<") and self.quantity.other is None

    @property
    def cost(self) -> float:
        """Breaks ties between rules that fit alike: a range is likelier than a list of values."""
        if "in" in self.sign:
            return self.quantity.cost + 0.3 * len(self.constant) + 0.05 * (self.sign != "in")
        return self.quantity.cost + {"==": 0.05, "!=": 0.1}.get(self.sign, 0.0)

    def negated(self) -> "Atom":
        return dataclasses.replace(self, sign=_OPPOSITES[self.sign])

    def __str__(self) -> str:
        subject, equal = self.quantity.text, self.sign == "=="
        if self.constant is None:
            return f"{subject} is None" if equal else f"{subject} is not None"
        return f"{subject} {self.sign} {self.quantity.other or repr(self.constant)}"


Term = tuple[Atom, ...]


@dataclass(frozen=True)
class Rule:
    """Holds where one of `terms` does, and none of `unless`."""

    terms: tuple[Term, ...]
    unless: tuple[Term, ...] = ()

    def holds(self, spot: Spot) -> bool:
        return _any_holds(self.terms, spot) and not _any_holds(self.unless, spot)

    @property
    def cost(self) -> float:
        return sum(map(term_cost, (*self.terms, *self.unless)))

    def text(self, axes: Sequence[Axis]) -> str:
        own = _either(self.terms, axes)
        if not self.unless:
            return own
        excluded = f"not ({_either(self.unless, axes)})"
        if self.terms == ((),):
            return excluded
        return f"{own} and {excluded}" if len(self.terms) == 1 else f"({own}) and {excluded}"


def term_cost(term: Term) -> float:
    return sum(atom.cost for atom in term)


def all_hold(term: Sequence[Atom], spot: Spot) -> bool:
    return all(atom.holds(spot) for atom in term)


def listing(axes: Sequence[Axis], spots: Sequence[Spot]) -> str:
    """The condition that holds at just these cells."""
    varied = [(index, axis) for index, axis in enumerate(axes) if len(axis) > 1]
    rows = [tuple(axis.keys[spot[index]] for index, axis in varied) for spot in sorted(spots)]
    if len(varied) == 1:
        return f"{varied[0][1].subject} in {[row[0] for row in rows]!r}"
    return f"({', '.join(axis.subject for _, axis in varied)}) in {rows!r}"


def _any_holds(terms: Sequence[Term], spot: Spot) -> bool:
    return any(all_hold(term, spot) for term in terms)


def _either(terms: Sequence[Term], axes: Sequence[Axis]) -> str:
    """What all the terms have in common is said once."""
    ordered = sorted(terms, key=lambda term: sorted(map(_order, term)))
    written = [[_written(atom, axes) for atom in sorted(term, key=_order)] for term in ordered]
    shared = [test for test in written[0] if all(test in tests for tests in written)]
    own = [[test for test in tests if test not in shared] for tests in written]
    if not all(own):
        return " and ".join(shared) or "True"
    either = " or ".join(f"({' and '.join(tests)})" if tests[1:] else tests[0] for tests in own)
    return " and ".join([*shared, f"({either})"]) if shared else either


def _order(atom: Atom) -> tuple[tuple[int, ...], str, bool]:
    return atom.quantity.axes, atom.quantity.text, not atom.sign.startswith(">")


def _written(atom: Atom, axes: Sequence[Axis]) -> str:
    axis = axes[atom.quantity.axes[0]]
    if atom.quantity.text == axis.subject and all(type(key) is bool for key in axis.keys):
        return axis.subject if atom.constant == (atom.sign == "==") else f"not {axis.subject}"
    return str(atom)
