"""A measured error can be small by luck. Rounding every op again shows the typical one."""

from closecall.align.results import Pair
from closecall.judge.accuracy import ACCURACY, IMPRECISE, WITHIN_NOISE, as_if
from closecall.judge.end_to_end import END_TO_END, anchor_and_subject
from closecall.judge.evidence import Evidence
from closecall.judge.moves import Rerun
from closecall.judge.noise.source import Perturbed
from closecall.judge.observed import Observed
from closecall.types.trace import Capability, Perturbation, Watch


def _for_accuracy(evidence: Evidence, failing: list[Pair]) -> list[Rerun]:
    reference, candidate = evidence.sides

    def rounded_again(runs: Observed) -> Rerun:
        stand_in = as_if(runs, candidate)
        float64 = runs.precision.is_double and not stand_in
        perturbation = Perturbation(rounding=0 if float64 else 1, float64=float64, as_if=stand_in)
        watch = Watch.PINNED if runs.error_run is runs.pinned else Watch.EXACT
        return Rerun(runs, watch, perturbation)

    # A float64 candidate has no measured error at all.
    return list(
        map(rounded_again, evidence.sides if candidate.precision.is_double else [reference])
    )


def _for_end_to_end(evidence: Evidence, failing: list[Pair]) -> list[Rerun]:
    anchor, subject = anchor_and_subject(evidence, failing[0])
    perturbation = Perturbation(
        rounding=1,
        as_if=as_if(anchor, subject),
        constants=evidence.loose[anchor.side].tensors,
        unshadowed=any(anchor.unshadowed),
    )
    return [Rerun(anchor, Watch.EXACT, perturbation)]


LUCKY_REFERENCE = Perturbed(
    name="rounding noise",
    test=ACCURACY,
    needs=Capability.EXACT_VALUES,
    reruns=_for_accuracy,
    harmless=IMPRECISE,
)
LUCKY_ANCHOR = Perturbed(
    name="rounding noise", test=END_TO_END, reruns=_for_end_to_end, harmless=WITHIN_NOISE
)
