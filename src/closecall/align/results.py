"""The results that the two sides have in common, and those that could not be paired."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from closecall.align.names import unwrapped
from closecall.align.weights import Arrangement, Match, Relation, relate
from closecall.align.weights.arrangement import as_they_are
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.precision import coarsest, is_float, precision_of
from closecall.types.roles import REFERENCE
from closecall.types.trace import Key, Kind, Result, Trace, is_argument
from closecall.types.wording import tensor_title

Sides = tuple[Arrangement, Arrangement]


@dataclass(frozen=True)
class Pair:
    kind: Kind
    sides: Sides

    @property
    def name(self) -> str:
        return " + ".join(self.sides[REFERENCE].names)

    @property
    def title(self) -> str:
        return tensor_title(self.name, self.kind)

    def present(self, side: int, trace: Trace) -> bool:
        """Following exact decisions, a program can return fewer results than it did before."""
        names = self.sides[side].names
        if self.kind is Kind.GRADIENT:
            return any(Key(self.kind, name) in trace.results for name in names)
        return all(self._result(trace, name) is not None for name in names)

    def real(self, side: int, trace: Trace) -> Tensor:
        return self.sides[side].join(lambda name: self._required(trace, name).real)

    def exact(self, side: int, trace: Trace) -> Tensor:
        """Integers, and tensors that the call left alone, are their own exact values."""

        def get(name: str) -> Tensor:
            result = self._required(trace, name)
            return result.real if result.exact is None else result.exact

        return self.sides[side].join(get)

    def nodes(self, side: int, trace: Trace, gap: Tensor | None = None) -> list[int]:
        """With the gap between the sides, only those of the parts that have a share in it."""
        names = self.sides[side].names if gap is None else self.sides[side].sharing_in(gap)
        results = (self._result(trace, name) for name in names)
        return [result.node for result in results if result and result.node is not None]

    def same_bits(self, first: tuple[int, Trace], second: tuple[int, Trace]) -> bool:
        if not (self.present(*first) and self.present(*second)):
            return False
        one, other = self.real(*first), self.real(*second)
        if one.shape == other.shape and not any(map(is_float, (one, other))):
            return not sizes.distance(one, other).any()
        return same_bits(one, other)

    def _required(self, trace: Trace, name: str) -> Result:
        result = self._result(trace, name)
        # A frozen part of a split weight has no gradient, while the other parts do.
        return result or Result(torch.zeros_like(trace.state.tensors[name]))

    def _result(self, trace: Trace, name: str) -> Result | None:
        result = trace.results.get(Key(self.kind, name))
        if result is None and self.kind is Kind.AFTER:
            untouched = trace.inputs.get(name, trace.state.tensors.get(name))
            return None if untouched is None else Result(untouched)
        return result


@dataclass(frozen=True)
class Pairing:
    """The two sides' state tensors, and their results."""

    matches: list[Match]
    pairs: list[Pair]

    def matched(self, side: int, *, settled: bool = False) -> set[str]:
        matches = (match for match in self.matches if match.settled or not settled)
        return {name for match in matches for name in match.sides[side].names}

    def match_of(self, name: str, side: int) -> Match | None:
        return self._by_name.get((side, name))

    def unmatched(self, side: int, trace: Trace) -> list[str]:
        """State tensors that the other side does not have under any name."""
        matched = self.matched(side)
        matched |= {name for tie in trace.state.ties if matched & set(tie) for name in tie}
        return [name for name in trace.state.tensors if name not in matched]

    def matches_all(self, traces: tuple[Trace, Trace]) -> bool:
        return not any(self.unmatched(side, trace) for side, trace in enumerate(traces))

    def unpaired(self, kind: Kind, side: int, trace: Trace) -> list[str]:
        """The names of a side's results that are set against nothing."""
        first = _first_aliases(trace)
        pairs = (pair for pair in self.pairs if pair.kind is kind)
        paired = {first.get(name, name) for pair in pairs for name in pair.sides[side].names}
        names = (first.get(key.name, key.name) for key in trace.results if key.kind is kind)
        return [name for name in dict.fromkeys(names) if name not in paired]

    @cached_property
    def _by_name(self) -> dict[tuple[int, str], Match]:
        return {
            (side, name): match
            for match in self.matches
            for side, arrangement in enumerate(match.sides)
            for name in arrangement.names
        }


def pair_results(reference: Trace, candidate: Trace, matches: list[Match]) -> Pairing:
    traces, weights = (reference, candidate), Pairing(matches, [])
    outputs = (key.name for key in reference.results if key.kind is Kind.OUTPUT)
    pairs = [Pair(Kind.OUTPUT, as_they_are(name, name)) for name in outputs]
    changed = [key.name for trace in traces for key in trace.results if key.kind is Kind.AFTER]
    inputs = filter(is_argument, (*reference.inputs, *changed))
    shared = [as_they_are(name, name) for name in dict.fromkeys(inputs)]
    shared += [match.sides for match in matches if match.relation is not Relation.DIFFERS]
    extra = {Kind.GRADIENT: list(_with_equal_gradients(matches, traces)), Kind.AFTER: _new(traces)}
    alone = [
        {name.rpartition(".")[0] for name in trace.state.parameters - weights.matched(side)}
        for side, trace in enumerate(traces)
    ]
    # judge/gradients.py accounts for the gradients that are left out here.
    left_out = {m.sides for m in matches if _is_factor(m, alone) or any(frozen_parts(m, traces))}
    aliases = list(map(_first_aliases, traces))
    for kind in (Kind.GRADIENT, Kind.AFTER):
        seen: set[tuple[tuple[str, ...], ...]] = set()
        for sides in (
            s for s in (*shared, *extra[kind]) if kind is Kind.AFTER or s not in left_out
        ):
            pair, both = Pair(kind, sides), list(zip(sides, traces, aliases, strict=True))
            made = any(Key(kind, n) in trace.results for s, trace, _ in both for n in s.names)
            identity = tuple(tuple(first.get(n, n) for n in s.names) for s, _, first in both)
            if made and identity not in seen and all(map(pair.present, (0, 1), traces)):
                seen.add(identity)
                pairs.append(pair)
    return Pairing(matches, pairs)


def _new(traces: tuple[Trace, Trace]) -> list[Sides]:
    """Tensors that both calls leave in their modules, under a name that held none before."""
    reference, candidate = (
        {
            (unwrapped(key.name), result.real.shape): key.name
            for key, result in trace.results.items()
            if key.kind is Kind.AFTER and key.name not in trace.state.tensors
        }
        for trace in traces
    )
    return [
        as_they_are(name, candidate[key]) for key, name in reference.items() if key in candidate
    ]


def _with_equal_gradients(matches: list[Match], traces: tuple[Trace, Trace]) -> Iterator[Sides]:
    """Weights that differ, but whose gradients must not: one is padded, or is stored less one."""
    for match in (m for m in matches if m.relation is Relation.DIFFERS and m.is_single):
        names = [side.names[0] for side in match.sides]
        if not all(Key(Kind.GRADIENT, n) in t.results for n, t in zip(names, traces, strict=True)):
            continue
        old, new = (trace.state.tensors[n] for n, trace in zip(names, traces, strict=True))
        if old.ndim != new.ndim or not (old.is_floating_point() and new.is_floating_point()):
            continue
        common = tuple(map(min, old.shape, new.shape))
        if old.shape == new.shape:
            rounding = 4 * coarsest(precision_of(t.dtype) for t in (old, new)).roundoff
            gap = sizes.distance(old, new).sub_(1).abs_()
            if (gap <= rounding * (1 + sizes.wide(old).abs())).all():
                yield as_they_are(*names)
        elif common in (old.shape, new.shape):
            sides = Arrangement((names[0],), cut=common), Arrangement((names[1],), cut=common)
            parts = (
                s.join(t.state.tensors.__getitem__) for s, t in zip(sides, traces, strict=True)
            )
            if relate(*parts) is not Relation.DIFFERS:
                yield sides


def frozen_parts(match: Match, traces: tuple[Trace, Trace]) -> tuple[list[str], list[str]]:
    """For each side, its tensors that have no gradient where the other side has a nonzero one."""
    pair, found = Pair(Kind.GRADIENT, match.sides), (list[str](), list[str]())
    for side, (own, trace) in enumerate(zip(match.sides, traces, strict=True)):
        lacking = [name for name in own.names if Key(Kind.GRADIENT, name) not in trace.results]
        comparable = match.relation is not Relation.DIFFERS
        if lacking and comparable and pair.present(1 - side, traces[1 - side]):
            given = own.split(pair.real(1 - side, traces[1 - side]))
            found[side].extend(name for name in lacking if name not in given or given[name].any())
    return found


def _is_factor(match: Match, modules_with_unmatched: list[set[str]]) -> bool:
    """Weight norm starts with a direction that equals the weight, but it has another gradient."""
    reference, candidate = (side.names[0].rpartition(".") for side in match.sides)
    if reference[2] == candidate[2] or not match.is_single:
        return False
    both = zip((reference[0], candidate[0]), modules_with_unmatched, strict=True)
    return any(module and module in modules for module, modules in both)


def _first_aliases(trace: Trace) -> dict[str, str]:
    return {name: tie[0] for tie in trace.state.ties for name in tie}
