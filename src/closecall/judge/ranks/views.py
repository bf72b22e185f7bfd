"""A comparison sees one rank's replicas at a time. Each rank whose replicas differ gets its own."""

import dataclasses
from collections.abc import Callable

from closecall.align.names import Names, pair_by_name
from closecall.judge import plain_runs
from closecall.judge.asks import Inquiry, Traces
from closecall.judge.ranks.sharding import Sharding
from closecall.types.coverage import Coverage
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Capability, RunRequest, Side, Trace
from closecall.types.wording import count, some

# A fault in an earlier phase explains those in later ones.
_PHASES = (None, "update", "backward", "forward", "state")
# No other rank can show a graver fault, as the state is the same in every view.
_SETTLED = True, Verdict.DIFFERENT.severity, _PHASES.index("forward")


def across_ranks(
    judge: Callable[[tuple[Side, Side]], Inquiry[Finding]],
    sides: tuple[Side, Side],
    backward: bool | None,
    names: Names | None,
) -> Inquiry[Finding]:
    """What `judge` finds; for distributed sides, the worst that it finds on any rank."""
    if not any(Capability.RANKS in side.capabilities for side in sides):
        return (yield from judge(sides))
    # One side's shards cannot be put together without the other side's tensors.
    request, traces = yield from plain_runs.first_runs(sides, backward)
    requests = RunRequest(backward=backward is not False), request
    shardings = _shardings(traces, names)
    for side, sharding in shardings.items():
        yield from sharding.find_idle_copies(sides[side])

    def seen_from(rank: int) -> tuple[Side, Side]:
        reference, candidate = (
            _View(sides[side], shardings.get(side), rank, requests[side], traces[side])
            for side in (REFERENCE, CANDIDATE)
        )
        return reference, candidate

    findings = {0: (yield from judge(seen_from(0)))}
    while ranks := sorted(
        {r for sharding in shardings.values() for r in sharding.unlike} - findings.keys()
    ):
        if max(map(_severity, findings.values())) >= _SETTLED:
            break
        findings[ranks[0]] = yield from judge(seen_from(ranks[0]))
    rank = max(findings, key=lambda rank: _severity(findings[rank]))
    return _with_ranks(findings[rank], rank, shardings)


class _View:
    """A side as one rank sees it: shards are put together, and replicas are that rank's."""

    def __init__(
        self, side: Side, sharding: Sharding | None, rank: int, asked: RunRequest, answer: Trace
    ) -> None:
        """The run that has been made already is used once."""
        self.capabilities = side.capabilities & ~Capability.RANKS
        self._side, self._sharding, self._rank = side, sharding, rank
        self._made: tuple[RunRequest, Trace] | None = asked, answer

    def run(self, request: RunRequest) -> Trace:
        (made, self._made), sharding = (self._made, None), self._sharding
        if made and made[0] == request:
            trace = made[1]
        else:
            trace = self._side.run(sharding.for_ranks(request) if sharding else request)
        return sharding.seen_from(self._rank, trace, request) if sharding else trace


def _shardings(traces: Traces, names: Names | None) -> dict[int, Sharding]:
    reference, candidate = traces
    pairs = pair_by_name(reference.state.tensors, candidate.state.tensors, names)
    name_pairs = {original: own for own, original in pairs.items()}, pairs
    return {
        side: Sharding(trace, traces[1 - side], name_pairs[side])
        for side, trace in enumerate(traces)
        if trace.ranks
    }


def _severity(finding: Finding) -> tuple[bool, int, int]:
    phase = _PHASES.index(finding.culprit and finding.culprit.phase)
    return not finding.passed, finding.verdict.severity, phase


def _with_ranks(finding: Finding, rank: int, shardings: dict[int, Sharding]) -> Finding:
    checked, notes = list[str](), list(finding.notes)
    for side, sharding in shardings.items():
        ranks = f"{count(sharding.count, 'rank')} of the {ROLES[side]}"
        if unlike := sharding.unlike_names():
            checked.append(ranks)
            drift = "; in training, such copies drift apart" if finding.verdict.safe else ""
            notes.append(f"the {ROLES[side]}'s ranks hold unequal copies of {some(unlike)}{drift}")
        else:
            checked.append(f"{ranks}, whose replicas agree bit for bit")
        notes += sharding.allowances()
    culprit, cause = finding.culprit, finding.cause
    if culprit and culprit.rank is None and not finding.verdict.safe:
        sharding = shardings.get(CANDIDATE) or shardings[REFERENCE]
        found = sharding.damage(culprit.tensor) if culprit.phase == "state" else None
        rank, damage = found or (rank, None)
        if found or rank or CANDIDATE in shardings:
            culprit = dataclasses.replace(culprit, rank=rank)
        cause = "; ".join(filter(None, (damage, cause))) or None
    return dataclasses.replace(
        finding,
        culprit=culprit,
        cause=cause,
        coverage=finding.coverage | Coverage(checked=tuple(checked)),
        notes=tuple(notes),
    )
