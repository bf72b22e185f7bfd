"""Ops whose meaning depends on the dtype. The shadow keeps the meaning that the real one has."""

from typing import Any

import torch

from closecall.shadow.call import Call, widen
from closecall.shadow.rules.table import rule


@rule("softplus", "softplus_backward")
def _softplus(wide: Call, real: Call) -> Any:
    """Its switch to a straight line at 20 is exact in float32; in float64 that takes 40."""
    return (wide.replace(threshold=40) if wide["threshold"] == 20 else wide).run()


@rule("nan_to_num")
def _nan_to_num(wide: Call, real: Call) -> Any:
    limits = torch.finfo(real["self"].dtype)
    defaults = {"posinf": limits.max, "neginf": limits.min}
    return wide.replace(**{k: v for k, v in defaults.items() if wide[k] is None}).run()


@rule("nextafter")
def _nextafter(wide: Call, real: Call) -> Any:
    dtype = torch.result_type(real["self"], real["other"])
    start = wide["self"].to(dtype)
    moved = widen(start.nextafter(wide["other"].to(dtype)))
    exact = (wide["self"] + (moved - widen(start))).where(start.isfinite(), moved)
    return wide.written()[0].copy_(exact) if wide.plan.written else exact


def _rank_cut(real: Call) -> float:
    """Singular values below this share of the largest count as zero."""
    matrix = real["self"]
    return torch.finfo(matrix.dtype).eps * int(max(matrix.shape[-2:]))


@rule("linalg_pinv")
def _pseudo_inverse(wide: Call, real: Call) -> Any:
    if wide["rtol"] is not None or "atol" not in wide.plan.arguments:
        return wide.run()
    # The default applies only where no absolute limit is given.
    atol = torch.as_tensor(0.0 if wide["atol"] is None else wide["atol"])
    rtol = (atol <= 0).to(wide["self"].device, torch.float64) * _rank_cut(real)
    return wide.replace(rtol=rtol).run()


@rule("linalg_lstsq")
def _least_squares(wide: Call, real: Call) -> Any:
    return (wide.replace(rcond=_rank_cut(real)) if wide["rcond"] is None else wide).run()
