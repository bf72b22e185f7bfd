"""The order of a comparison: plain runs, shadows, rulings, the place, and what was covered."""

import contextlib
import dataclasses
from dataclasses import dataclass

from closecall.align.names import Names
from closecall.align.results import Pairing, pair_results
from closecall.align.weights import match_weights
from closecall.judge import coverage, footprint, gradients, plain_runs, steps, summary
from closecall.judge.asks import Inquiry, Traces
from closecall.judge.evidence import Evidence
from closecall.judge.generation import find_fork
from closecall.judge.location.blame import assign_blame
from closecall.judge.observed import Sides, observe, side_by_side
from closecall.judge.pictures import illustrated
from closecall.judge.ranks.causes import blame_ranks
from closecall.judge.ranks.views import across_ranks
from closecall.judge.repeats import judge_repeats
from closecall.judge.rulings import rule
from closecall.judge.state import find_damage, finer_values
from closecall.judge.steps.wording import undeclared
from closecall.types.coverage import Coverage
from closecall.types.errors import Error, SideError
from closecall.types.faults import MemoryFault
from closecall.types.finding import Finding, Verdict
from closecall.types.graph import Origin
from closecall.types.precision import Precision, coarsest
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Capability, RunRequest, Side, Trace


@dataclass(frozen=True, kw_only=True)
class Options:
    backward: bool | None = None
    names: Names | None = None
    min_effect: float = 0.0
    # What the user says that the candidate computes in, where that cannot be read from it.
    precision: Precision | None = None


@dataclass(frozen=True)
class _Declared:
    """A side that is entitled to the error of a precision that its tensors do not show."""

    side: Side
    precision: Precision

    @property
    def capabilities(self) -> Capability:
        return self.side.capabilities

    def run(self, request: RunRequest) -> Trace:
        trace = self.side.run(request)
        trace.precision = coarsest((trace.precision, self.precision))
        return trace


def judge_pair(sides: tuple[Side, Side], options: Options) -> Inquiry[Finding]:
    if options.precision:
        sides = sides[REFERENCE], _Declared(sides[CANDIDATE], options.precision)
    try:
        return (
            yield from across_ranks(
                lambda views: _judge_calls(views, options), sides, options.backward, options.names
            )
        )
    except MemoryFault as fault:
        return fault.finding


def _judge_calls(sides: tuple[Side, Side], options: Options) -> Inquiry[Finding]:
    finding, second_calls = yield from _judge_call(sides, options, plain_runs.FIRST_CALL)
    # A cache or a counter changes a side's next result, so that call is judged too.
    for call in second_calls:
        if not finding.verdict.safe:
            break
        # Autograd cannot go back through state that a later call has overwritten.
        own = dataclasses.replace(options, backward=False) if call.twice else options
        later, _ = yield from _judge_call(sides, own, call)
        if later.verdict.severity > finding.verdict.severity:
            note = "this is the second call, after a first one that left state in the modules"
            finding = dataclasses.replace(later, notes=(note, *later.notes))
    return finding


def _judge_call(
    sides: tuple[Side, Side], options: Options, call: RunRequest
) -> Inquiry[tuple[Finding, list[RunRequest]]]:
    """The finding, and the second calls that could give other results."""
    backward, able = options.backward, sides[CANDIDATE].capabilities
    steps_first = steps.can_step(sides) and Capability.SHADOW_FIRST not in able
    if steps_first and Capability.GRADIENTS not in able:
        backward = bool(backward)
    request, traces = yield from plain_runs.first_runs(sides, backward, call)
    gradients.require_some(options.backward, *traces)
    if steps_first:
        finding = yield from steps.judge_steps(sides, request, traces, options.precision)
        # The steps are those of the forward pass. Gradients are left to the other tests.
        if not (finding.passed and traces[CANDIDATE].backward):
            return gradients.forward_only(finding, traces, options.backward), []
    elif Capability.RERUNS not in able:
        raise Error("A dump is judged against torch code. Pass the torch model as the reference.")
    if mismatch := summary.unlike_results(traces):
        return mismatch, []
    request = dataclasses.replace(request, backward=all(trace.backward for trace in traces))
    pairing = pair_results(*traces, match_weights(*traces, options.names))
    finding, evidence = yield from _judge_results(sides, request, pairing, traces, options)
    if evidence and not options.precision and _may_hide_half_precision(finding, evidence, sides):
        with contextlib.suppress(SideError):
            if fit := (yield from steps.fit_of_outputs(sides[REFERENCE], request, evidence)):
                finding = undeclared(finding, fit)
    has_holes = evidence and any(evidence.sides[CANDIDATE].unshadowed)
    # What the steps add lies within the noise, and `min_effect=1` accepts that much.
    if has_holes and steps.can_step(sides) and not steps_first and options.min_effect < 1:
        finding = yield from steps.sharpened(finding, sides, request, traces, options.precision)
    finding = finding.covering(coverage.of_results(pairing, traces))
    if evidence:
        scope = tuple(sentence for runs in evidence.sides for sentence in runs.pinned.scope)
        finding = finding.covering(Coverage(scope=scope)).covering(coverage.of_draws(evidence))
    asked = gradients.Asked(sides, options.backward)
    finding = gradients.accounted(finding, pairing, traces, evidence, asked)
    if call is not plain_runs.FIRST_CALL or not finding.verdict.safe:
        return finding, []
    return finding, (yield from plain_runs.second_calls(sides, request, traces))


def _may_hide_half_precision(
    finding: Finding, evidence: Evidence, sides: tuple[Side, Side]
) -> bool:
    """The candidate has failed, and nothing of its arithmetic could be seen."""
    nodes = evidence.sides[CANDIDATE].pinned.nodes
    return (
        not (finding.passed or evidence.damaged)
        and Capability.FORCING in sides[REFERENCE].capabilities
        and any(node.origin is Origin.UNSHADOWED for node in nodes)
        and not any(node.origin is Origin.COMPUTED and node.live for node in nodes)
    )


def _judge_results(
    sides: tuple[Side, Side],
    request: RunRequest,
    pairing: Pairing,
    traces: Traces,
    options: Options,
) -> Inquiry[tuple[Finding, Evidence | None]]:
    notes: tuple[str, ...] = ()
    if equal := plain_runs.all_bits_equal(pairing, traces):
        second, same_program = yield from plain_runs.second_look(sides, request, traces)
        if not (equal := plain_runs.repeats(traces[CANDIDATE], second)):
            notes = ("the candidate matches at its first call, but does not repeat itself",)
            traces = traces[REFERENCE], second
            if mismatch := summary.unlike_results(traces):
                return mismatch, None
            pairing = pair_results(*traces, pairing.matches)
        elif same_program and pairing.matches_all(traces):
            return summary.identical(pairing, traces, "both sides ran the same ops"), None
    try:
        observed = yield from _observe(sides, request, pairing, traces)
    except SideError as error:
        if not equal or isinstance(error, MemoryFault):
            raise
        return summary.identical(pairing, traces).covering(coverage.unobserved(error)), None
    evidence, unrepeatable = yield from judge_repeats(Evidence(pairing, observed, notes=notes))
    if unrepeatable:
        return unrepeatable, evidence
    evidence = yield from find_damage(evidence)
    evidence = yield from rule(evidence)
    blame = blame_ranks(evidence, (yield from assign_blame(evidence)))
    finding = summary.conclude(evidence, blame, options.min_effect)
    if finding.verdict is Verdict.ROUNDING and plain_runs.all_bits_equal(pairing, evidence.plain):
        return summary.identical(pairing, traces, *coverage.of_shadows(evidence)), evidence
    finding = dataclasses.replace(finding, fork=(yield from find_fork(evidence)))
    return illustrated(finding, evidence), evidence


def _observe(
    sides: tuple[Side, Side], request: RunRequest, pairing: Pairing, traces: Traces
) -> Inquiry[Sides]:
    observed, shared = [], footprint.plan(sides, traces)
    for side, source in enumerate(sides):
        overrides = finer_values(side, pairing.matches, traces)
        own = dataclasses.replace(request, exact_overrides=overrides)
        runs = yield from observe(side, source, own, traces[side], shared[side])
        observed.append((yield from plain_runs.on_poisoned_memory(runs, pairing, traces[1 - side])))
    return side_by_side(*observed)
