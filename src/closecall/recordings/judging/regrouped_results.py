"""The results of weights that pair only in another layout, as one result on each side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from closecall.align.weights import Match
from closecall.judge.asks import Traces
from closecall.recordings.judging import values
from closecall.recordings.judging.regrouped import Part, join
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Outcome, Source, gathered
from closecall.types.coverage import Coverage, Gap
from closecall.types.trace import Kind, Trace
from closecall.types.wording import some

_Held = dict[tuple[Kind, str, int], Outcome]


@dataclass
class Regrouped:
    traces: Traces
    # Weights whose results were compared by their sums, or not at all.
    incomplete: dict[str, None] = field(default_factory=dict)

    @property
    def coverage(self) -> Coverage:
        what = (
            f"the gradient or change of {some(self.incomplete)}: the sides hold those weights in "
            "other layouts, and the recordings have too little to compare them element by element"
        )
        advice = "run closecall.compare on the two models, or record them in one layout"
        return Coverage(gaps=(Gap(what, advice),) if self.incomplete else ())

    def take(
        self, outcomes: list[list[Outcome]], starts: list[Start], steps: int
    ) -> list[tuple[Outcome, Outcome]]:
        """Removes the outcomes that it pairs from `outcomes`."""
        sources: dict[Match, tuple[dict[str, Source], ...]] = {}
        for start in (start for start in starts if not start.match.is_plain):
            for own, source in zip(
                sources.setdefault(start.match, ({}, {})), start.sides, strict=True
            ):
                own[source.name] = source
        held = [{(o.kind, o.name, o.step): o for o in own} for own in outcomes]
        backward = [{o.step for o in own if o.kind is Kind.GRADIENT} for own in outcomes]
        found: list[tuple[Outcome, Outcome]] = []
        for match, named in sources.items():
            sides = [[own[n] for n in s.names] for own, s in zip(named, match.sides, strict=True)]
            for parts in _by_step(sides, held, steps, backward[0] & backward[1]):
                found += self._joined(match, parts)
        for listed, left in zip(outcomes, held, strict=True):
            listed[:] = [o for o in listed if (o.kind, o.name, o.step) in left]
        return found

    def _joined(
        self, match: Match, sides: list[list[Outcome]]
    ) -> Iterator[tuple[Outcome, Outcome]]:
        parts = [
            [Part(o.value, None if _is_missing(o, trace) else trace.nodes[o.node]) for o in own]
            for own, trace in zip(sides, self.traces, strict=True)
        ]
        joined = join(match, parts)
        if joined is None or not joined.complete:
            self.incomplete[match.name] = None
        if joined is None:
            return
        both = []
        for own, trace, value, suspects in zip(
            sides, self.traces, joined.values, joined.suspects, strict=True
        ):
            first, nodes = own[0], [own[at].node for at in suspects]
            node = nodes[0] if len(nodes) == 1 else gathered(trace.nodes, nodes, "aten.cat")
            both.append(Outcome(first.kind, match.name, first.step, node, value, first.rank))
        yield both[0], both[1]


def _by_step(
    sides: Sequence[list[Source]], held: list[_Held], steps: int, backward: set[int]
) -> Iterator[list[list[Outcome]]]:
    """A part that has no result has a zero gradient, or is as it was."""
    latest = [{source.name: (source.node, source.value) for source in own} for own in sides]
    both = [(side, source) for side, own in enumerate(sides) for source in own]
    for step in range(steps):
        for kind in (Kind.GRADIENT, Kind.AFTER) if step in backward else (Kind.AFTER,):
            if not any((kind, source.name, step) in held[side] for side, source in both):
                continue
            found: list[list[Outcome]] = [[], []]
            for side, source in both:
                key, zero = (
                    (kind, source.name, step),
                    (source.node, values.zeros_like(source.value)),
                )
                absent = zero if kind is Kind.GRADIENT else latest[side][source.name]
                outcome = held[side].pop(key, Outcome(*key, *absent, source.rank))
                if kind is Kind.AFTER:
                    latest[side][source.name] = outcome.node, outcome.value
                found[side].append(outcome)
            yield found


def _is_missing(outcome: Outcome, trace: Trace) -> bool:
    return outcome.kind is Kind.GRADIENT and trace.nodes[outcome.node].origin.stored
