"""A steady error in gradients that have no shadow, each of which passes for rounding."""

import pytest
import torch

from closecall.training.bias import Bias
from closecall.types.finding import TensorFinding, Verdict
from closecall.types.trace import Key, Kind

NOISE = 3e-3


@pytest.mark.parametrize(
    ("factor", "exact_difference", "found"),
    [(1.01, None, True), (1, None, False), (1.01, 0, False)],
)
def test_a_steady_factor_is_no_pass(factor, exact_difference, found):
    bias = Bias()
    tensor = TensorFinding(
        name="up.weight",
        kind="gradient",
        verdict=Verdict.ROUNDING,
        exact_difference=exact_difference,
        reference_error=NOISE,
        candidate_error=0.01,
    )
    for step in range(10):
        ours = torch.randn(64)
        theirs = ours * factor + NOISE * torch.randn(64)
        bias.add_gradients({Key(Kind.GRADIENT, "up.weight"): (ours, theirs)}, [tensor], step)
    finding = bias.finding()
    place = finding and (finding.verdict, finding.culprit.phase, finding.culprit.module)
    assert place == (("inconclusive", "backward", "up") if found else None)
