"""The results that the two sides have in common, and those that could not be paired."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from closecall.align.weights import Arrangement, Match, Relation
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE
from closecall.types.trace import Key, Kind, Result, Trace
from closecall.types.wording import tensor_title


@dataclass(frozen=True)
class Pair:
    kind: Kind
    sides: tuple[Arrangement, Arrangement]

    @property
    def name(self) -> str:
        return " + ".join(self.sides[REFERENCE].names)

    @property
    def title(self) -> str:
        return tensor_title(self.name, self.kind)

    def present(self, side: int, trace: Trace) -> bool:
        """Following exact decisions, a program can return fewer results than it did before."""
        return all(self._result(trace, name) is not None for name in self.sides[side].names)

    def real(self, side: int, trace: Trace) -> Tensor:
        return self.sides[side].join(lambda name: self._required(trace, name).real)

    def exact(self, side: int, trace: Trace) -> Tensor:
        """Integers, and tensors that the call left alone, are their own exact values."""

        def get(name: str) -> Tensor:
            result = self._required(trace, name)
            return result.real if result.exact is None else result.exact

        return self.sides[side].join(get)

    def nodes(self, side: int, trace: Trace) -> list[int]:
        results = (self._result(trace, name) for name in self.sides[side].names)
        return [result.node for result in results if result and result.node is not None]

    def same_bits(self, first: tuple[int, Trace], second: tuple[int, Trace]) -> bool:
        if not (self.present(*first) and self.present(*second)):
            return False
        ours, theirs = self.real(*first), self.real(*second)
        if ours.shape == theirs.shape and not any(map(is_float, (ours, theirs))):
            return not sizes.distance(ours, theirs).any()
        return same_bits(ours, theirs)

    def _required(self, trace: Trace, name: str) -> Result:
        result = self._result(trace, name)
        assert result is not None
        return result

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
    pairs = [Pair(Kind.OUTPUT, _namesakes(name)) for name in outputs]
    changed = [key.name for trace in traces for key in trace.results if key.kind is Kind.AFTER]
    inputs = [n for n in (*reference.inputs, *changed) if n.startswith(("args[", "kwargs"))]
    shared = [_namesakes(name) for name in dict.fromkeys(inputs)]
    shared += [match.sides for match in matches if match.relation is not Relation.DIFFERS]
    factors = {match.sides for match in matches if _is_factor(match, weights, traces)}
    aliases = list(map(_first_aliases, traces))
    for kind in (Kind.GRADIENT, Kind.AFTER):
        seen: set[tuple[tuple[str, ...], ...]] = set()
        for sides in (s for s in shared if kind is Kind.AFTER or s not in factors):
            pair, both = Pair(kind, sides), list(zip(sides, traces, aliases, strict=True))
            made = any(Key(kind, n) in trace.results for s, trace, _ in both for n in s.names)
            identity = tuple(tuple(first.get(n, n) for n in s.names) for s, _, first in both)
            if made and identity not in seen and all(map(pair.present, (0, 1), traces)):
                seen.add(identity)
                pairs.append(pair)
    return Pairing(matches, pairs)


def _is_factor(match: Match, pairing: Pairing, traces: tuple[Trace, Trace]) -> bool:
    """Weight norm starts with a direction that equals the weight, but it has another gradient."""
    theirs, ours = (side.names[0].rpartition(".") for side in match.sides)
    if theirs[2] == ours[2]:
        return False
    for side, (owner, _, _) in enumerate((theirs, ours)):
        alone = traces[side].state.parameters - pairing.matched(side)
        if owner and any(name.rpartition(".")[0] == owner for name in alone):
            return True
    return False


def _namesakes(name: str) -> tuple[Arrangement, Arrangement]:
    return Arrangement((name,)), Arrangement((name,))


def _first_aliases(trace: Trace) -> dict[str, str]:
    return {name: tie[0] for tie in trace.state.ties for name in tie}
