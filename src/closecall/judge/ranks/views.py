"""A comparison sees one rank's replicas at a time. Each rank whose replicas differ gets its own."""

import dataclasses
from collections.abc import Callable

from closecall.align.names import Names, pair_by_name
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.ranks.spread import Spread
from closecall.types.coverage import Coverage
from closecall.types.errors import SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind, Trace
from closecall.types.wording import count, some

# A fault in an earlier phase explains those in later ones.
_PHASES = (None, "update", "backward", "forward", "state")
# No other rank can show a graver fault, as the state is the same in every view.
_SETTLED = True, Verdict.DIFFERENT.severity, _PHASES.index("forward")


def across_ranks(judge: Callable[[], Inquiry[Finding]], names: Names | None) -> Inquiry[Finding]:
    """What `judge` finds; for distributed sides, the worst that it finds on any rank."""
    views = _Views(names)
    findings = {0: (yield from views.seen_from(0, judge()))}
    if not views.spreads:
        return findings[0]
    while ranks := sorted({r for s in views.spreads.values() for r in s.unlike} - findings.keys()):
        if max(map(_gravity, findings.values())) >= _SETTLED:
            break
        findings[ranks[0]] = yield from views.seen_from(ranks[0], judge())
    rank = max(findings, key=lambda rank: _gravity(findings[rank]))
    return _with_ranks(findings[rank], rank, views.spreads)


def _gravity(finding: Finding) -> tuple[bool, int, int]:
    phase = _PHASES.index(finding.culprit and finding.culprit.phase)
    return not finding.passed, finding.verdict.severity, phase


def _with_ranks(finding: Finding, rank: int, spreads: dict[int, Spread]) -> Finding:
    checked, notes = list[str](), list(finding.notes)
    for side, spread in spreads.items():
        ranks = f"{count(spread.count, 'rank')} of the {ROLES[side]}"
        if unlike := spread.unlike_names():
            checked.append(ranks)
            drift = "; in training, such copies drift apart" if finding.verdict.safe else ""
            notes.append(f"the {ROLES[side]}'s ranks hold unequal copies of {some(unlike)}{drift}")
        else:
            checked.append(f"{ranks}, whose replicas agree bit for bit")
        notes += spread.allowances()
    culprit, cause = finding.culprit, finding.cause
    if culprit and culprit.rank is None and not finding.verdict.safe:
        spread = spreads.get(CANDIDATE) or spreads[REFERENCE]
        found = spread.damage(culprit.tensor) if culprit.phase == "state" else None
        rank, story = found or (rank, None)
        if found or rank or CANDIDATE in spreads:
            culprit = dataclasses.replace(culprit, rank=rank)
        cause = "; ".join(filter(None, (story, cause))) or None
    return dataclasses.replace(
        finding,
        culprit=culprit,
        cause=cause,
        coverage=finding.coverage | Coverage(checked=tuple(checked)),
        notes=tuple(notes),
    )


class _Views:
    def __init__(self, names: Names | None) -> None:
        self.spreads: dict[int, Spread] = {}
        self._names = names
        # The first run of each side, until both are known.
        self._first: dict[int, Trace] | None = {}
        self._early: tuple[Ask, Trace] | None = None

    def seen_from(self, rank: int, inquiry: Inquiry[Finding]) -> Inquiry[Finding]:
        try:
            ask = next(inquiry)
            while True:
                try:
                    answer = [(yield from self._answer(ask, rank))]
                except SideError as error:
                    ask = inquiry.throw(error)
                else:
                    # A trace can be large, and only the judge knows when it is done with it.
                    ask = inquiry.send(answer.pop())
        except StopIteration as finished:
            finding: Finding = finished.value
            return finding

    def _answer(self, ask: Ask, rank: int) -> Inquiry[Trace]:
        early, self._early = self._early, None
        if early and early[0] == ask:
            trace = early[1]
        elif spread := self.spreads.get(ask.side):
            trace = yield ask._replace(request=spread.for_ranks(ask.request))
        else:
            trace = yield ask
        if self._first is not None:
            self._first[ask.side] = trace
            if trace.ranks and len(self._first) == 1:
                # The reference's shards cannot be put together without the candidate's tensors.
                outputs = tuple(k.name for k in trace.ranks[0].results if k.kind is Kind.OUTPUT)
                request = dataclasses.replace(
                    ask.request, output_names=outputs, backward=trace.backward
                )
                further = ask._replace(side=CANDIDATE, request=request)
                self._first[CANDIDATE] = yield further
                self._early = further, self._first[CANDIDATE]
            if len(self._first) == len(ROLES):
                self._lay_out(self._first[REFERENCE], self._first[CANDIDATE])
                self._first = None
                for side, found in self.spreads.items():
                    yield from found.find_idle_copies(side)
        spread = self.spreads.get(ask.side)
        return spread.seen_from(rank, trace, ask.request) if spread else trace

    def _lay_out(self, reference: Trace, candidate: Trace) -> None:
        if not (reference.ranks or candidate.ranks):
            return
        pairs = pair_by_name(reference.state.tensors, candidate.state.tensors, self._names)
        if reference.ranks:
            namesakes = {theirs: ours for ours, theirs in pairs.items()}
            self.spreads[REFERENCE] = Spread(reference, candidate, namesakes)
        if candidate.ranks:
            self.spreads[CANDIDATE] = Spread(candidate, reference, pairs)
