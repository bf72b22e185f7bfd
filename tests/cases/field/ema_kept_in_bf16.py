"""A moving average of bfloat16 weights held in float32, against one held in the weights' own dtype,
where nearly every update is rounded away and the average stays at its start."""

import torch
from diffusers.training_utils import EMAModel

SOURCE = "https://github.com/d8ahazard/sd_dreambooth_extension/pull/1415"
VERDICT = "imprecise"
WHERE = ["step", "average_in_place"]
PHASE = "forward"


def run(history, dtype):
    weight = torch.nn.Parameter(history[0].clone())
    ema = EMAModel([weight], decay=0.999, min_decay=0.999)
    ema.to(dtype=dtype)
    for value in history[1:]:
        weight.data.copy_(value)
        ema.step([weight])
    return ema.shadow_params[0].to(history.dtype)


def average_in_float32(history):
    return run(history, torch.float32)


def average_in_place(history):
    return run(history, history.dtype)


def case(dtype=torch.bfloat16):
    torch.manual_seed(0)
    start, drift = 0.05 * torch.randn(24, 24), 0.03 * torch.randn(24, 24)
    history = start + torch.linspace(0, 1, 600)[:, None, None] * drift
    return {
        "reference": average_in_float32,
        "candidate": average_in_place,
        "args": (history.bfloat16().to(dtype),),
    }
