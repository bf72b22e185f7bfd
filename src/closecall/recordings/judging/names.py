"""The names under which two recordings' tensors are paired and shown. Files number repeats."""

import dataclasses
import re
from collections import Counter
from pathlib import PurePath

from closecall.recordings.records import UNNAMED, Outcome, Recording, Recordings, Role, Source
from closecall.types.coverage import Coverage
from closecall.types.roles import ROLES
from closecall.types.trace import Kind

_NUMBERED = re.compile(r" #(\d+)(?=\.|$)")
_ENDINGS = {1: "st", 2: "nd", 3: "rd"}


def with_plain_names(recordings: Recordings) -> tuple[Recordings, Coverage]:
    """Evaluation is named apart from training, and left out unless both sides do it alike."""
    marked = min(recording.version for recording in recordings) > 1
    evaluated = [
        [(o.stem, o.step, o.value.shape) for o in r.outcomes if o.evaluation and not o.rank]
        for r in recordings
    ]
    unlike = marked and evaluated[0] != evaluated[1]
    skipped = tuple(
        f"the {role}'s evaluation calls, which the other side does not make alike"
        for role, own in zip(ROLES, evaluated, strict=True)
        if own and unlike
    )
    reference, candidate = (
        _renamed(_without_evaluation(recording) if unlike else recording, marked)
        for recording in recordings
    )
    return (reference, candidate), Coverage(skipped=skipped)


def _without_evaluation(recording: Recording) -> Recording:
    dropped = {(source.rank, source.name) for source in recording.sources if source.evaluation}
    return dataclasses.replace(
        recording,
        sources=[source for source in recording.sources if not source.evaluation],
        outcomes=[
            o
            for o in recording.outcomes
            if not (o.evaluation if o.kind is Kind.OUTPUT else (o.rank, o.name) in dropped)
        ],
    )


def _renamed(recording: Recording, marked: bool) -> Recording:
    """The third `x` is `x (3rd)`, and a tensor without a name is known by the line that read it."""
    uses = Counter[object]()

    def numbered(entry: Source | Outcome, stem: str, among: object) -> str:
        stem = f"the evaluation's {stem}" if entry.evaluation and marked else stem
        uses[key := (among, entry.rank, stem)] += 1
        return _plain(stem if uses[key] == 1 else f"{stem} #{uses[key]}")

    def source_name(source: Source) -> str:
        if source.role is Role.WEIGHT:
            return _plain(source.name)
        line = recording.nodes[source.node].place.source
        constant = f"the constant at {PurePath(line).name}" if line else "a constant"
        return numbered(source, constant if source.stem == UNNAMED else source.stem, None)

    names = {(source.rank, source.name): source_name(source) for source in recording.sources}
    of_nodes = {source.node: names[source.rank, source.name] for source in recording.sources}

    def outcome_name(o: Outcome) -> str:
        return numbered(o, o.stem, o.step) if o.kind is Kind.OUTPUT else names[o.rank, o.name]

    return dataclasses.replace(
        recording,
        sources=[
            dataclasses.replace(s, name=names[s.rank, s.name], evaluation=s.evaluation and marked)
            for s in recording.sources
        ],
        outcomes=[
            dataclasses.replace(o, name=outcome_name(o), evaluation=o.evaluation and marked)
            for o in recording.outcomes
        ],
        nodes=[
            dataclasses.replace(node, name=of_nodes.get(index) or _plain(node.name))
            if node.name
            else node
            for index, node in enumerate(recording.nodes)
        ],
    )


def _plain(name: str) -> str:
    return _NUMBERED.sub(lambda found: f" ({_ordinal(int(found[1]))})", name)


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else _ENDINGS.get(number % 10, 'th')}"
