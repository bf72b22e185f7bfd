"""The results that the two sides have in common, and those that could not be paired."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from closecall.align.weights import Arrangement, Match, Relation
from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Key, Kind, Result, Trace
from closecall.types.wording import some


@dataclass(frozen=True)
class Pair:
    kind: Kind
    sides: tuple[Arrangement, Arrangement]

    @property
    def name(self) -> str:
        return " + ".join(self.sides[REFERENCE].names)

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


@dataclass
class Pairing:
    matches: list[Match]
    pairs: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def settling(self, matches: Container[Match]) -> "Pairing":
        """With these matches taken as equal, so that no allowance is made for their rounding."""
        equal = [
            Match(match.sides, Relation.EQUAL) if match in matches else match
            for match in self.matches
        ]
        return Pairing(equal, self.pairs, self.notes)

    def linked(self, side: int, *, settled: bool = False) -> set[str]:
        matches = (match for match in self.matches if match.settled or not settled)
        return {name for match in matches for name in match.sides[side].names}


def pair_results(reference: Trace, candidate: Trace, matches: list[Match]) -> Pairing:
    traces, pairing = (reference, candidate), Pairing(matches)
    own_names = [key.name for key in reference.results if key.kind is Kind.OUTPUT]
    pairing.pairs += [Pair(Kind.OUTPUT, _namesakes(name)) for name in own_names]
    changed = [key.name for trace in traces for key in trace.results if key.kind is Kind.AFTER]
    inputs = [n for n in (*reference.inputs, *changed) if n.startswith(("args[", "kwargs"))]
    shared = [_namesakes(name) for name in dict.fromkeys(inputs)]
    shared += [match.sides for match in matches if match.relation is not Relation.DIFFERS]
    factors = [match.sides for match in matches if _is_factor(match, pairing, traces)]
    for kind in (Kind.GRADIENT, Kind.AFTER):
        seen: set[tuple[tuple[str, ...], ...]] = set()
        for sides in (s for s in shared if kind is Kind.AFTER or s not in factors):
            pair = Pair(kind, sides)
            made = any(
                Key(kind, n) in t.results
                for s, t in zip(sides, traces, strict=True)
                for n in s.names
            )
            identity = tuple(_first_aliases(s, t) for s, t in zip(sides, traces, strict=True))
            if made and identity not in seen and all(map(pair.present, (0, 1), traces)):
                seen.add(identity)
                pairing.pairs.append(pair)
    pairing.notes += _unpaired(pairing, traces)
    return pairing


def _is_factor(match: Match, pairing: Pairing, traces: tuple[Trace, Trace]) -> bool:
    """Weight norm starts with a direction that equals the weight, but it has another gradient."""
    theirs, ours = (side.names[0].rpartition(".") for side in match.sides)
    if theirs[2] == ours[2]:
        return False
    for side, (owner, _, _) in enumerate((theirs, ours)):
        alone = traces[side].state.parameters - pairing.linked(side)
        if owner and any(name.rpartition(".")[0] == owner for name in alone):
            return True
    return False


def _namesakes(name: str) -> tuple[Arrangement, Arrangement]:
    return Arrangement((name,)), Arrangement((name,))


def _first_aliases(assembly: Arrangement, trace: Trace) -> tuple[str, ...]:
    first = {name: tie[0] for tie in trace.state.ties for name in tie}
    return tuple(first.get(name, name) for name in assembly.names)


def _unpaired(pairing: Pairing, traces: tuple[Trace, Trace]) -> Iterator[str]:
    matches = [match for match in pairing.matches if match.relation is Relation.DIFFERS]
    unequal = [{name for match in matches for name in match.sides[side].names} for side in (0, 1)]
    if skipped := [key.name for key in traces[REFERENCE].results if key.name in unequal[REFERENCE]]:
        names = some(dict.fromkeys(skipped))
        yield f"not compared, as it starts from other values: any gradient or change of {names}"
    for side in (REFERENCE, CANDIDATE):
        trace, role, linked = traces[side], ROLES[side], pairing.linked(side)
        linked |= {name for tie in trace.state.ties if linked & set(tie) for name in tie}
        if alone := [name for name in trace.state.tensors if name not in linked]:
            renamed = traces[1 - side].state.tensors.keys() - pairing.linked(1 - side)
            hint = "; names= pairs tensors that were renamed" * (len(renamed) == len(alone))
            yield f"only the {role} has {some(alone)}{hint}"
        compared = {
            Key(pair.kind, name)
            for pair in pairing.pairs
            for name in _first_aliases(pair.sides[side], trace)
        }
        left = [
            key
            for key in trace.results
            if Key(key.kind, _first_aliases(Arrangement((key.name,)), trace)[0]) not in compared
        ]
        left = [key for key in left if key.name not in unequal[side]]
        gradients = [key.name for key in left if key.kind is Kind.GRADIENT]
        if gradients and all(trace.backward for trace in traces):
            yield f"not compared, as only the {role} has it: the gradient of {some(gradients)}"
        if changes := [key.name for key in left if key.kind is Kind.AFTER]:
            yield f"not compared, as only the {role} has it: the change to {some(changes)}"
