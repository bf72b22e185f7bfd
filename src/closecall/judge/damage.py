"""What quantisation costs an output, beside what it costs a control."""

import dataclasses
import math

from torch import Tensor

from closecall.measure import sizes
from closecall.types.finding import Damage


def are_scores(name: str, result: Tensor) -> bool:
    return ("logits" in name or name == "output") and result.ndim in (2, 3) and result.shape[-1] > 1


def relative_error(values: Tensor, exact: Tensor) -> float:
    if values.shape != exact.shape:
        return math.inf
    return sizes.relative(sizes.distance(exact, values), exact)


def measure_damage(name: str, exact: Tensor, real: Tensor, control: Tensor) -> Damage:
    damage = Damage(
        output=name,
        error=relative_error(real, exact),
        expected_error=relative_error(control, exact),
    )
    if not (are_scores(name, exact) and exact.shape == real.shape == control.shape):
        return damage
    wanted = sizes.wide(exact).log_softmax(-1)

    def divergence(scores: Tensor) -> float:
        terms = wanted.exp() * (wanted - sizes.wide(scores, wanted).log_softmax(-1))
        return float(terms.nan_to_num(0.0, math.inf).sum(-1).mean())

    def agreement(scores: Tensor) -> float:
        return float((scores.argmax(-1).to(exact.device) == exact.argmax(-1)).float().mean())

    def log_ratio(scores: Tensor) -> float | None:
        """Over every token that could be sampled, so that no luck enters."""
        if exact.ndim < 3:
            return None
        own = sizes.wide(scores, wanted).log_softmax(-1)
        terms = own.exp() * (wanted - own).square()
        return math.sqrt(terms.nan_to_num(0.0, math.inf).sum(-1).mean())

    return dataclasses.replace(
        damage,
        kl=divergence(real),
        expected_kl=divergence(control),
        top1=agreement(real),
        expected_top1=agreement(control),
        log_ratio=log_ratio(real),
        expected_log_ratio=log_ratio(control),
    )
