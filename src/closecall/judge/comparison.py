"""The order of a comparison: plain runs, shadows, then only the passes that doubt calls for."""

import dataclasses
from dataclasses import dataclass

from closecall.judge import blame, summary
from closecall.judge.accuracy import judge_accuracy
from closecall.judge.asks import CANDIDATE, REFERENCE, Ask, Inquiry, observe
from closecall.judge.blind import judge_blind
from closecall.judge.evidence import Evidence, Ruling
from closecall.judge.links import Relation, link_states
from closecall.judge.maths import judge_maths
from closecall.judge.names import Names
from closecall.judge.pairs import Pair, Pairing, pair_results
from closecall.judge.repeats import judge_repeats
from closecall.judge.state_changes import damaged_links, finer_values
from closecall.model.bits import same_bits
from closecall.model.errors import Error
from closecall.model.finding import Finding, Verdict
from closecall.model.trace import Kind, RunRequest, Trace


@dataclass(frozen=True, kw_only=True)
class Options:
    backward: bool | None = None
    names: Names | None = None
    min_effect: float = 0.0


def judge_pair(options: Options) -> Inquiry[Finding]:
    finding, remembers = yield from _judge(options, warm=False)
    if remembers and finding.verdict.safe:
        # A cache or a counter changes the candidate's next result, so that call is judged too.
        later, _ = yield from _judge(options, warm=True)
        if later.verdict.severity > finding.verdict.severity:
            note = "this is the second call, after a first one that left state in the modules"
            return dataclasses.replace(later, notes=(note, *later.notes))
    return finding


def _judge(options: Options, *, warm: bool) -> Inquiry[tuple[Finding, bool]]:
    request = RunRequest(backward=options.backward is not False, warm=warm)
    reference = yield Ask(REFERENCE, request, "plain run")
    names = tuple(key.name for key in reference.results if key.kind is Kind.OUTPUT)
    request = dataclasses.replace(request, output_names=names)
    candidate = yield Ask(
        CANDIDATE,
        dataclasses.replace(request, backward=reference.backward or bool(options.backward)),
        "plain run",
    )
    if options.backward and not (reference.backward or candidate.backward):
        raise Error(
            "backward=True, but no result requires a gradient. "
            "Call requires_grad_() on an input or a parameter, or leave backward out."
        )
    traces = reference, candidate
    if mismatch := summary.unlike_results(traces, gradients_required=bool(options.backward)):
        return mismatch, False
    request = dataclasses.replace(request, backward=reference.backward and candidate.backward)
    pairing = pair_results(*traces, link_states(*traces, options.names))

    remembers = False
    if candidate.remembers and not warm:
        second = yield Ask(CANDIDATE, dataclasses.replace(request, warm=True), "second call")
        remembers = not _repeats(candidate, second)
    if _all_bits_equal(pairing, traces):
        second = yield Ask(CANDIDATE, request, "second call")
        if _repeats(candidate, second):
            return summary.identical(pairing, traces), remembers
        pairing.notes.append("the candidate matches at its first call, but does not repeat itself")
        if mismatch := summary.unlike_results((reference, second), gradients_required=False):
            return mismatch, False
        traces = reference, second
        pairing = dataclasses.replace(pair_results(*traces, pairing.links), notes=pairing.notes)

    sides = []
    for side, plain in enumerate(traces):
        seeded = dataclasses.replace(request, seeds=finer_values(side, pairing.links, traces))
        sides.append((yield from observe(side, seeded, plain)))
    evidence = Evidence(pairing, (sides[REFERENCE], sides[CANDIDATE]))
    if (yield from judge_repeats(evidence)):
        return summary.unrepeatable(evidence), False
    damaged = yield from damaged_links(evidence)
    yield from _rule(evidence, damaged=bool(damaged))
    verdict, found = yield from blame.assign(evidence, damaged)
    return summary.conclude(evidence, verdict, found, damaged, options.min_effect), remembers


def _repeats(first: Trace, second: Trace) -> bool:
    def compared(trace: Trace) -> set[object]:
        return {key for key in trace.results if key.kind is not Kind.GRADIENT or second.backward}

    return compared(first) == compared(second) and all(
        same_bits(first.results[key].real, result.real) for key, result in second.results.items()
    )


def _all_bits_equal(pairing: Pairing, traces: tuple[Trace, Trace]) -> bool:
    same_state = all(link.relation is Relation.EQUAL and link.settled for link in pairing.links)
    return same_state and all(pair.same_bits(*enumerate(traces)) for pair in pairing.pairs)


def _rule(evidence: Evidence, *, damaged: bool) -> Inquiry[None]:
    pairs, sides = evidence.pairing.pairs, evidence.sides
    if damaged:
        # Damaged tensors are no constants to make allowance for.
        links = [
            dataclasses.replace(link, relation=Relation.EQUAL, suspect=False)
            for link in evidence.pairing.links
        ]
        measured = dataclasses.replace(evidence, pairing=Pairing(links, pairs))
    else:
        measured = evidence
    tainted = [pair for pair in pairs if any(evidence.tainted(pair, side) for side in (0, 1))]
    seen = [pair for pair in pairs if pair not in tainted]
    yield from judge_maths(measured, seen)
    evidence.sides, evidence.loose_constants = measured.sides, measured.loose_constants
    evidence.loose_scalars = measured.loose_scalars

    def unchanged(pair: Pair) -> bool:
        return pair.same_bits(*((runs.side, runs.plain) for runs in sides))

    def watched(pair: Pair) -> bool:
        """Whether the observed run gave the bits that the plain one did."""
        return all(pair.same_bits((r.side, r.plain), (r.side, r.pinned)) for r in sides)

    for pair in tainted:
        evidence.rulings[pair] = Ruling(
            Verdict.IDENTICAL if unchanged(pair) else Verdict.INCONCLUSIVE, blind=True
        )
    if damaged or evidence.ruled(Verdict.DIFFERENT):
        return
    same_maths = [pair for pair in evidence.ruled(Verdict.ROUNDING) if not unchanged(pair)]
    foreign = any(runs.foreign for runs in sides)
    yield from judge_accuracy(evidence, [] if foreign else same_maths)
    unwatched = [
        pair
        for pair in evidence.ruled(Verdict.ROUNDING)
        if not (unchanged(pair) or (watched(pair) and not foreign))
    ]
    yield from judge_blind(evidence, unwatched + [pair for pair in tainted if not unchanged(pair)])
