"""Putting together the outputs that one side has in parts: over micro-batches, or over ranks."""

import hashlib
import itertools
import math
from functools import cached_property

import torch

from closecall.align.values import ancestors
from closecall.judge.asks import Traces
from closecall.measure import sizes
from closecall.recordings.capture.sketch import by_position
from closecall.recordings.judging import values
from closecall.recordings.judging.batches import Batches, rank_pairs
from closecall.recordings.judging.joins import Join, ways_to_join
from closecall.recordings.judging.tokens import find_tokens
from closecall.recordings.records import Numbers, Outcome, Recordings, Value, gathered
from closecall.types.coverage import Coverage, Gap
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind
from closecall.types.wording import some

_UNJOINED = "the sides split or pad it in different ways, and its parts cannot be joined"
_WEIGHTED = "it is no plain sum or mean of its parts, so the gradients stand for it"

Parts = tuple[list[Outcome], list[Outcome]]


class Joiner:
    def __init__(self, recordings: Recordings, batches: Batches, traces: Traces) -> None:
        self._recordings, self._batches, self._traces = recordings, batches, traces
        self._tokens = {step: find_tokens(found) for step, found in batches.arguments.items()}
        # How outputs were joined, or why not -> their names.
        self._told: dict[str, dict[str, None]] = {}
        self._missed: dict[str, None] = {}

    @property
    def coverage(self) -> Coverage:
        told = {how: f"{some(names)}: {how}" for how, names in self._told.items()}
        what = f"{some(self._missed)}: {_UNJOINED}"
        return Coverage(
            checked=tuple(text for how, text in told.items() if how not in (_UNJOINED, _WEIGHTED)),
            skipped=tuple(text for how, text in told.items() if how in (_UNJOINED, _WEIGHTED)),
            gaps=(Gap(what, "keep results that have the same shape in both runs"),)
            * bool(self._missed),
        )

    def take(self, outcomes: list[list[Outcome]]) -> list[tuple[Outcome, Outcome]]:
        """Removes from `outcomes` the outputs that are in parts, and pairs those that it can."""
        groups: dict[tuple[str, int], Parts] = {}
        for side, own in enumerate(outcomes):
            for output in (o for o in own if o.kind is Kind.OUTPUT and not o.evaluation):
                groups.setdefault((output.stem, output.step), ([], []))[side].append(output)
        found, taken = [], set()
        for (name, step), parts in groups.items():
            if not all(parts) or self._line_up(parts, step):
                continue
            regrouped, joined = step in self._batches.regrouped, self._nearest(parts, step)
            if joined is None and not regrouped:
                continue
            taken |= {id(part) for own in parts for part in own}
            trained = self._has_gradients(step)
            if joined is None and not trained:
                self._missed[name] = None
                continue
            how, both = joined or (_UNJOINED, None)
            if both and trained and self._is_weighted_loss(parts, both):
                how, both = _WEIGHTED, None
            self._told.setdefault(how, {})[name] = None
            if both:
                reference, candidate = (self._as_one(s, parts[s], both[s]) for s in (0, 1))
                found.append((reference, candidate))
        for own in outcomes:
            own[:] = [outcome for outcome in own if id(outcome) not in taken]
        return found

    def _line_up(self, parts: Parts, step: int) -> bool:
        """Then ranks hold replicas. To add those up would hide a missing all-reduce."""
        for ranks in rank_pairs(self._recordings):
            shapes = [[o.value.shape for o in parts[s] if o.rank == ranks[s]] for s in (0, 1)]
            if shapes[REFERENCE] != shapes[CANDIDATE]:
                return False
        if not _are_scalars(parts):
            return not (self._batches.is_padded(step) and self._fits_tokens(parts, step))
        first, second = sorted(parts, key=len)
        return len(first) == len(second) or len({o.value.digest for o in second}) <= len(first)

    def _fits_tokens(self, parts: Parts, step: int) -> bool:
        tokens = self._tokens.get(step)
        shapes = [[o.value.shape[:1] for o in own] for own in parts]
        return tokens is not None and shapes == [[m.shape[:1] for m in t.masks] for t in tokens]

    def _nearest(self, parts: Parts, step: int) -> tuple[str, list[Numbers]] | None:
        """Of all the ways to join each side's parts, the two that agree best."""
        if (numbers := _stored(parts)) is None:
            return None
        tokens, options = self._tokens.get(step), []
        for side, own in enumerate(numbers):
            ways = ways_to_join(parts[side], tokens and tokens[side], scalars=_are_scalars(parts))
            options.append([(how, j) for how, join in ways if (j := _joined(join, own))])
        fitting = [
            (first, second)
            for first, second in itertools.product(*options)
            if first[1].real.shape == second[1].real.shape
        ]
        if not fitting:
            return None
        best = min(fitting, key=lambda ways: _gap(ways[0][1], ways[1][1]))
        return best[len(parts[CANDIDATE]) >= len(parts[REFERENCE])][0], [way[1] for way in best]

    def _has_gradients(self, step: int) -> bool:
        return all(
            any((o.kind, o.step) == (Kind.GRADIENT, step) for o in recording.outcomes)
            for recording in self._recordings
        )

    def _is_weighted_loss(self, parts: Parts, both: list[Numbers]) -> bool:
        """A loop may weigh each micro-batch's loss by its tokens after the model returned it."""
        if not _are_scalars(parts) or _gap(*both) <= EQUAL_IN_FLOAT64:
            return False
        several = [side for side in (REFERENCE, CANDIDATE) if len(parts[side]) > 1]
        return all(part.node in self._trained[side] for side in several for part in parts[side])

    @cached_property
    def _trained(self) -> list[set[int]]:
        return [ancestors(r.nodes, list(r.losses)) for r in self._recordings]

    def _as_one(self, side: int, parts: list[Outcome], numbers: Numbers) -> Outcome:
        node, first = parts[0].node, parts[0]
        if len(parts) > 1:
            op = "aten.cat" if numbers.real.numel() > 1 else "the joining of parts"
            node = gathered(self._traces[side].nodes, [part.node for part in parts], op)
        data = numbers.real.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        shape, digest = tuple(numbers.real.shape), hashlib.sha256(data).hexdigest()
        value = Value(shape, first.value.dtype, digest, numbers)
        return Outcome(Kind.OUTPUT, first.stem, first.step, node, value)


def _are_scalars(parts: Parts) -> bool:
    held = [part.value for own in parts for part in own]
    return all(math.prod(value.shape) == 1 and values.holds_floats(value) for value in held)


def _stored(parts: Parts) -> list[list[Numbers]] | None:
    """Every part whole if all are, and otherwise as its sums by position."""
    if any(len({part.value.dtype for part in own}) > 1 for own in parts):
        return None
    held = [[part.value for part in own] for own in parts]
    forms = [[value.whole for value in own] for own in held]
    if not all(map(all, forms)):
        forms = [[v.positions or (v.whole and by_position(v.whole)) for v in own] for own in held]
    found = [[numbers for numbers in own if numbers is not None] for own in forms]
    return found if list(map(len, found)) == list(map(len, parts)) else None


def _joined(join: Join, parts: list[Numbers]) -> Numbers | None:
    if (real := join([part.real for part in parts])) is None:
        return None
    if any(part.exact is None for part in parts):
        return Numbers(real)
    return Numbers(real, join([values.exact_of(part) for part in parts]))


def _gap(first: Numbers, second: Numbers) -> float:
    target = values.exact_of(first)
    return sizes.relative(sizes.distance(target, values.exact_of(second)), target)
