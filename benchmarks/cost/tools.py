"""Ways of running both sides of a pair, forward and backward."""

import copy
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.cost.pairs import Case

ROLES = ("reference", "candidate")


def plain(case: Case) -> list[list[Tensor]]:
    results = []
    for role in ROLES:
        loss = case["select"](case[role](**case["kwargs"]))
        loss.backward()
        results.append([loss.detach(), *(weight.grad for weight in case[role].parameters())])
        case[role].zero_grad()
    return results


def in_float64(case: Case) -> Case:
    kwargs = {k: v.double() if v.is_floating_point() else v for k, v in case["kwargs"].items()}
    return case | {role: copy.deepcopy(case[role]).double() for role in ROLES} | {"kwargs": kwargs}


def by_hand(case: Case) -> list[bool]:
    """Run both as they are and in float64, and hold each pair of results against a tolerance."""
    return [
        torch.allclose(theirs, ours)
        for form in (case, in_float64(case))
        for theirs, ours in zip(*plain(form), strict=True)
    ]


def debug_mode(case: Case) -> None:
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes():
        plain(case)


def torchlens(case: Case) -> None:
    import torchlens

    for role in ROLES:
        log = torchlens.trace(
            case[role],
            [],
            case["kwargs"],
            capture=torchlens.options.CaptureOptions(save_grads=True),
        )
        log.log_backward(log[log.output_layers[0]].out.sum())
        case[role].zero_grad()


def others() -> dict[str, Callable[[Case], object]]:
    found: dict[str, Callable[[Case], object]] = {
        "By hand: plain, float64, `allclose`": by_hand,
        "DebugMode with hashes, capture only": debug_mode,
    }
    if importlib.util.find_spec("torchlens"):
        found["torchlens, capture only"] = torchlens
    return found
