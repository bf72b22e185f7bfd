"""The order of a comparison: plain runs, shadows, then only the passes that doubt calls for."""

import dataclasses
from dataclasses import dataclass

from closecall.align.names import Names
from closecall.align.results import Pairing, pair_results
from closecall.align.weights import Relation, match_weights
from closecall.judge import summary
from closecall.judge.accuracy import judge_accuracy
from closecall.judge.asks import Ask, Inquiry, observe
from closecall.judge.blind import judge_blind
from closecall.judge.evidence import Evidence, Ruling
from closecall.judge.location import blame
from closecall.judge.maths import judge_maths
from closecall.judge.pictures import illustrated
from closecall.judge.ranks.causes import blame_ranks
from closecall.judge.ranks.views import across_ranks
from closecall.judge.repeats import judge_repeats
from closecall.judge.state_changes import damaged_links, finer_values
from closecall.types.bits import same_bits
from closecall.types.errors import Error
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Key, Kind, RunRequest, Trace


@dataclass(frozen=True, kw_only=True)
class Options:
    backward: bool | None = None
    names: Names | None = None
    min_effect: float = 0.0


def judge_pair(options: Options) -> Inquiry[Finding]:
    return across_ranks(lambda: _judge_calls(options), options.names)


def _judge_calls(options: Options) -> Inquiry[Finding]:
    finding, remembers = yield from _judge(options, warm=False)
    if remembers and finding.verdict.safe:
        # A cache or a counter changes a side's next result, so that call is judged too.
        later, _ = yield from _judge(options, warm=True)
        if later.verdict.severity > finding.verdict.severity:
            note = "this is the second call, after a first one that left state in the modules"
            return dataclasses.replace(later, notes=(note, *later.notes))
    return finding


def require_gradients(backward: bool | None, *traces: Trace) -> None:
    if backward and not any(trace.backward for trace in traces):
        raise Error(
            "backward=True, but no result requires a gradient. "
            "Call requires_grad_() on an input or a parameter, or leave backward out."
        )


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
    require_gradients(options.backward, reference, candidate)
    traces = reference, candidate
    if mismatch := summary.unlike_results(traces, gradients_required=bool(options.backward)):
        return mismatch, False
    request = dataclasses.replace(request, backward=reference.backward and candidate.backward)
    pairing = pair_results(*traces, match_weights(*traces, options.names))
    if options.backward and (frozen := summary.frozen_on_one_side(pairing, traces)):
        return frozen, False

    remembers = False
    for side, trace in enumerate(traces):
        if trace.remembers and not (warm or remembers):
            second = yield Ask(side, dataclasses.replace(request, warm=True), "second call")
            remembers = not _repeats(trace, second)
    poisoned = dataclasses.replace(request, poison=True)
    if _all_bits_equal(pairing, traces):
        second = yield Ask(CANDIDATE, poisoned, "second call")
        if _repeats(candidate, second):
            return summary.identical(pairing, traces), remembers
        pairing.notes.append("the candidate matches at its first call, but does not repeat itself")
        if mismatch := summary.unlike_results((reference, second), gradients_required=False):
            return mismatch, False
        traces = reference, second
        pairing = dataclasses.replace(pair_results(*traces, pairing.matches), notes=pairing.notes)

    sides = []
    for side, plain in enumerate(traces):
        seeded = dataclasses.replace(
            request, exact_overrides=finer_values(side, pairing.matches, traces)
        )
        runs = yield from observe(side, seeded, plain)
        if any(runs.tainted):
            # Code that the shadow cannot see into may read memory that happened to be right.
            second = yield Ask(side, poisoned, "second call")
            if _results(second) == _results(plain, second.backward) and not _repeats(plain, second):
                runs = dataclasses.replace(
                    runs, plain=dataclasses.replace(plain, results=plain.results | second.results)
                )
        sides.append(runs)
    evidence = Evidence(
        pairing,
        (sides[REFERENCE].beside(sides[CANDIDATE]), sides[CANDIDATE].beside(sides[REFERENCE])),
    )
    if (yield from judge_repeats(evidence)):
        return summary.unrepeatable(evidence), False
    damaged = yield from damaged_links(evidence)
    yield from _rule(evidence, damaged=bool(damaged))
    verdict, found = yield from blame.assign(evidence, damaged)
    verdict, found = blame_ranks(evidence, verdict, found)
    finding = summary.conclude(evidence, verdict, found, damaged, options.min_effect)
    return illustrated(finding, evidence), remembers


def _results(trace: Trace, backward: bool = True) -> set[Key]:
    return {key for key in trace.results if backward or key.kind is not Kind.GRADIENT}


def _repeats(first: Trace, second: Trace) -> bool:
    return _results(first, second.backward) == _results(second) and all(
        same_bits(first.results[key].real, result.real) for key, result in second.results.items()
    )


def _all_bits_equal(pairing: Pairing, traces: tuple[Trace, Trace]) -> bool:
    same_state = all(
        match.relation is Relation.EQUAL and match.settled for match in pairing.matches
    )
    return same_state and all(pair.same_bits(*enumerate(traces)) for pair in pairing.pairs)


def _rule(evidence: Evidence, *, damaged: bool) -> Inquiry[None]:
    pairing = evidence.pairing
    unshadowed = [pair for pair in pairing.pairs if evidence.unshadowed(pair)]
    if damaged:
        evidence.pairing = pairing.settling(pairing.matches)
    yield from judge_maths(evidence, [pair for pair in pairing.pairs if pair not in unshadowed])
    evidence.pairing = pairing
    for pair in unshadowed:
        verdict = Verdict.IDENTICAL if evidence.unchanged(pair) else Verdict.INCONCLUSIVE
        evidence.rulings[pair] = Ruling(verdict, blind=True)
    unshadowed = [pair for pair in unshadowed if not evidence.unchanged(pair)]
    if damaged or (different := evidence.ruled(Verdict.DIFFERENT)):
        if not damaged and all(pair.kind is Kind.GRADIENT for pair in different):
            # The fault may start earlier, in outputs that have not been judged yet.
            yield from judge_blind(evidence, [p for p in unshadowed if p.kind is Kind.OUTPUT])
        return

    foreign = any(runs.foreign for runs in evidence.sides)
    same_maths = [pair for pair in evidence.ruled(Verdict.ROUNDING) if not evidence.unchanged(pair)]
    yield from judge_accuracy(evidence, [] if foreign else same_maths)
    unwatched = [
        pair
        for pair in same_maths
        if evidence.rulings[pair].verdict is Verdict.ROUNDING
        and (foreign or not all(evidence.watched(pair, side) for side in (REFERENCE, CANDIDATE)))
    ]
    yield from judge_blind(evidence, unwatched + unshadowed)
