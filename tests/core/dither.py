import torch

from closecall.judge.exact import EXACT
from closecall.judge.noise.source import Removed


def _without_dither(evidence, side):
    runs = evidence.sides[side]
    if (dither := runs.plain.state.tensors.get("dither")) is None:
        return {}
    overrides = {**runs.request.exact_overrides, "dither": torch.zeros_like(dither)}
    return {"exact_overrides": overrides}


DITHER = Removed(name="dither", test=EXACT, changes=_without_dither, note="dither was left out")
