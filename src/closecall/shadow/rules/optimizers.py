"""Fused optimizers and the loss scaler, whose kernels insist on float32 for their counters."""

from typing import Any

from closecall.shadow.call import Call
from closecall.shadow.rules.table import rule


@rule("_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd")
def _fused_optimizer(wide: Call, real: Call) -> Any:
    narrow: dict[str, Any] = {
        name: wide[name].float() for name in ("grad_scale", "found_inf") if wide[name] is not None
    }
    if "state_steps" in wide.plan.arguments:
        narrow["state_steps"] = [count.float() for count in wide["state_steps"]]
    return wide.replace(**narrow).run()


@rule("_amp_foreach_non_finite_check_and_unscale")
def _unscale(wide: Call, real: Call) -> None:
    """Whether a gradient has overflowed is a fact about the real one."""
    if not wide.plan.written:
        raise NotImplementedError
    for gradient in wide["self"]:
        gradient.mul_(wide["inv_scale"])
    if not all(gradient.isfinite().all() for gradient in real["self"]):
        wide["found_inf"].fill_(1)


@rule("_amp_update_scale")
def _update_scale(wide: Call, real: Call) -> Any:
    if not wide.plan.written:
        raise NotImplementedError
    narrow = wide.replace(self=wide["self"].float(), found_inf=wide["found_inf"].float())
    return wide["self"].copy_(narrow.run())
