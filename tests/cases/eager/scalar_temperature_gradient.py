"""Softmax with a learnt temperature, built in and through logsumexp. The temperature's gradient is
one number, and on this input the reference's rounding errors happen to cancel in it."""

import torch

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


def built_in(x, temperature):
    return (x * temperature).softmax(-1)


def through_logsumexp(x, temperature):
    z = x * temperature
    return (z - z.logsumexp(-1, keepdim=True)).exp()


def case():
    torch.manual_seed(15)
    args = torch.randn(32, 16, requires_grad=True), torch.tensor(1.1, requires_grad=True)
    return {"reference": built_in, "candidate": through_logsumexp, "args": args}
