"""Did a step consume the same samples on both sides, however they were batched or padded?

Sums over the elements do not depend on how those are split or ordered. If one side has more
elements, the sums also show whether all of the extra ones are the same padding value.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from closecall.measure import sizes
from closecall.recordings.records import Recordings, Role, Source
from closecall.types.graph import Fingerprint
from closecall.types.precision import EQUAL_IN_FLOAT64, FLOAT32, ONE_SEED_ROUNDOFFS, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE


class Argument(NamedTuple):
    """One argument of the model in one step: each side's tensors, over its calls and ranks."""

    sides: tuple[list[Source], list[Source]]
    # Between the sums, once padding is accounted for.
    gap: float
    same_samples: bool

    @property
    def is_padded(self) -> bool:
        return len({sum(math.prod(s.value.shape) for s in own) for own in self.sides}) > 1

    @property
    def has_same_shapes(self) -> bool:
        reference, candidate = ([(s.rank, s.value.shape) for s in own] for own in self.sides)
        return reference == candidate


@dataclasses.dataclass(frozen=True)
class Batches:
    # Step -> the arguments that the sides split, pad or order in different ways.
    arguments: dict[int, list[Argument]]
    # Steps in which the sides split the work in different ways, whether or not the inputs show it.
    regrouped: frozenset[int]

    def is_padded(self, step: int) -> bool:
        arguments = self.arguments.get(step, [])
        return any(a.same_samples and (a.is_padded or a.has_same_shapes) for a in arguments)


def rank_pairs(recordings: Recordings) -> list[tuple[int, int]]:
    """Which ranks are compared. A single process is compared with each rank of the other side."""
    reference, candidate = (recording.rank.world_size for recording in recordings)
    return [(rank % reference, rank % candidate) for rank in range(max(reference, candidate))]


def match_batches(recordings: Recordings) -> Batches:
    steps = range(min(len(recording.steps) for recording in recordings))
    arguments = {step: list(_arguments(recordings, step)) for step in steps}
    regrouped = frozenset(
        step
        for step in steps
        if any(argument.same_samples for argument in arguments[step])
        or _splits_the_loss(recordings, step)
    )
    for step in regrouped:
        # Equal streams of random numbers still land on other samples.
        draws = [
            [s for s in r.sources if (s.role, s.step) == (Role.DRAW, step)] for r in recordings
        ]
        if all(draws) and not _line_up(recordings, draws, "shape"):
            arguments[step].append(Argument((draws[0], draws[1]), math.inf, False))
    return Batches(arguments, regrouped)


def _splits_the_loss(recordings: Recordings, step: int) -> bool:
    counts = [list(recording.losses.values()).count(step) for recording in recordings]
    return all(counts) and counts[REFERENCE] != counts[CANDIDATE]


def _arguments(recordings: Recordings, step: int) -> Iterator[Argument]:
    groups: list[dict[str, list[Source]]] = [{}, {}]
    for named, recording in zip(groups, recordings, strict=True):
        for source in recording.sources:
            if (source.role, source.step) == (Role.INPUT, step) and not source.evaluation:
                named.setdefault(source.stem, []).append(source)
    for name in [name for name in groups[REFERENCE] if name in groups[CANDIDATE]]:
        both = [named.pop(name) for named in groups]
        argument = _argument(recordings, both[REFERENCE], both[CANDIDATE])
        if not _line_up(recordings, both, "shape"):
            yield argument
        elif not (argument.gap or _line_up(recordings, both, "digest")):
            # Padded on the other side, or shuffled. Only token ids are kept whole to show which.
            yield from [argument] * (not precision_of(both[0][0].value.dtype).rounds)
    # A loop over micro-batches has another name for them than the batch has.
    for reference in groups[REFERENCE].values():
        for name, candidate in groups[CANDIDATE].items():
            argument = _argument(recordings, reference, candidate)
            if argument.same_samples and not _line_up(recordings, [reference, candidate], "shape"):
                yield argument
                del groups[CANDIDATE][name]
                break


def _line_up(recordings: Recordings, both: list[list[Source]], field: str) -> bool:
    """Whether each pair of ranks has as many tensors, with that field of their values equal."""

    def of_rank(side: int, rank: int) -> list[object]:
        return [getattr(source.value, field) for source in both[side] if source.rank == rank]

    return all(of_rank(REFERENCE, a) == of_rank(CANDIDATE, b) for a, b in rank_pairs(recordings))


def _argument(recordings: Recordings, reference: list[Source], candidate: list[Source]) -> Argument:
    sides = reference, candidate
    units = [precision_of(own[0].value.dtype).roundoff for own in sides]
    # One seed gives other last places on another processor, and one side may cast its inputs.
    allowed = max(*units, ONE_SEED_ROUNDOFFS * FLOAT32.roundoff) if any(units) else 0.0

    def sums(side: int, rank: int | None) -> Fingerprint:
        nodes = recordings[side].nodes
        parts = [nodes[s.node].fingerprint for s in sides[side] if rank in (None, s.rank)]
        return Fingerprint.of_parts(parts or [Fingerprint(0, 0.0, 0.0, 0.0, 0)])

    # The ranks share out the samples, or else each of them has all.
    gap = min(gap_of_sums(sums(REFERENCE, rank), sums(CANDIDATE, rank)) for rank in (None, 0))
    gap = 0.0 if gap <= EQUAL_IN_FLOAT64 else gap
    return Argument(sides, gap, gap <= allowed)


def gap_of_sums(first: Fingerprint, second: Fingerprint, *, padding: bool = True) -> float:
    short, long = sorted((first, second), key=lambda sums: sums.numel)
    extra = (long.numel - long.extremes) - (short.numel - short.extremes)
    if not short.numel or (short.numel != long.numel and not padding):
        return math.inf
    # Padding is a whole number: zero, a token's id, or a label such as -100.
    mean = (long.total - short.total) / extra if extra else 0.0
    filler = round(mean) if math.isfinite(mean) else 0
    return max(
        sizes.ratio(abs(long.total - short.total - extra * filler), short.magnitude),
        sizes.ratio(abs(long.magnitude - short.magnitude - extra * abs(filler)), short.magnitude),
        sizes.ratio(abs(long.energy - short.energy - extra * filler**2), short.energy),
    )
