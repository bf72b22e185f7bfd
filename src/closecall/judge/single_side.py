"""The coverage of a study that has one side. The rules are those of a comparison."""

from closecall.align.results import pair_results
from closecall.align.weights import match_weights
from closecall.judge import coverage, gradients
from closecall.types.finding import Finding
from closecall.types.trace import Side, Trace


def accounted_alone(finding: Finding, side: Side, plain: Trace, backward: bool | None) -> Finding:
    """The finding, with the gaps and the scope that the side's plain run has against itself."""
    traces = plain, plain
    pairing = pair_results(*traces, match_weights(*traces, None))
    finding = finding.covering(coverage.of_results(pairing, traces))
    if plain.differentiable:
        return finding
    asked = gradients.Asked((side, side), backward)
    return gradients.accounted(finding, pairing, traces, None, asked)
