"""A small report of every kind."""

import copy
import functools
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import closecall
from closecall.cli.demo_models import Block
from closecall.report.report import Report
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'```\u202e"
KINDS = {}


def kind(make):
    @functools.cache
    def seeded():
        torch.manual_seed(0)
        return make()

    KINDS[make.__name__] = seeded
    return seeded


def transformers(depth=3, dtype=torch.float32):
    blocks = nn.Sequential(*(Block(width=16, heads=2) for _ in range(depth)))
    model = nn.Sequential(OrderedDict(blocks=blocks)).to(dtype)
    return model, copy.deepcopy(model), torch.randn(2, 6, 16).to(dtype)


def perceptrons():
    model = nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)
    )
    return model, copy.deepcopy(model), torch.randn(12, 8)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ForgetfulTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.tanh())
        return x.tanh()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (1 - ctx.saved_tensors[0].abs())


def spelled_tanh(x):
    return 2 * torch.sigmoid(2 * x) - 1


@kind
def identical():
    return closecall.compare(*perceptrons())


@kind
def rounding():
    model, port, x = transformers()
    for block in port.blocks:
        block.fused = True
    return closecall.compare(model, port, x)


@kind
def different():
    model, port, x = transformers(dtype=torch.bfloat16)
    for block in port.blocks:
        block.fused = True
    port.blocks[1].act = nn.GELU()
    return closecall.compare(model, port, x)


@kind
def backward():
    model, port, x = perceptrons()
    port[3] = Apply(ForgetfulTanh.apply)
    return closecall.compare(model, port, x)


@kind
def imprecise():
    model, port, x = perceptrons()
    port[3] = Apply(lambda x: x.tanh().half().float())
    return closecall.compare(model, port, x)


@kind
def overflow():
    def naive(x):
        weights = (x * 40).exp()
        return weights / weights.sum(-1, keepdim=True)

    return closecall.compare(lambda x: (x * 40).softmax(-1), naive, torch.randn(12, 20))


@kind
def border():
    model = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 3, padding=1))
    port = copy.deepcopy(model)
    port[2].padding_mode = "replicate"
    return closecall.compare(model, port, torch.randn(2, 2, 14, 20))


@kind
def opaque():
    def kernel(x):
        return torch.from_numpy(1.01 * x.tanh().numpy())

    model, port, x = perceptrons()
    port[3] = Apply(kernel)
    return closecall.compare(model, port, x, backward=False)


@kind
def damaged():
    model, port, x = perceptrons()
    port[2].weight.data[3] = 0
    return closecall.compare(model, port, x)


@kind
def unlike():
    return closecall.compare(lambda x: (x, x), torch.sin, torch.randn(3))


@kind
def inconclusive():
    return closecall.audit(nn.Linear(4, 4).double(), torch.randn(3, 4).double())


@kind
def audit():
    model, _, x = perceptrons()
    model[3] = Apply(lambda x: (x + 3000) - 3000)
    return closecall.audit(model, x)


@kind
def state():
    model, port, _ = transformers()
    port.bfloat16()
    port.blocks[1].up.weight.data[4:9] = 0
    return closecall.compare_state(model, port)


@kind
def runs():
    generator = torch.Generator().manual_seed(0)
    noises = iter(torch.randn(100, 12, 8, generator=generator))
    model, _, x = perceptrons()
    return closecall.compare_runs(lambda x: model(x + next(noises)), x, runs=3)


@kind
def many():
    sides = {"tanh": torch.tanh, "sigmoid": spelled_tanh, "hard": F.hardtanh}
    return closecall.compare_many(sides, torch.randn(6, 30))


def train(model, port, x, steps, loss=lambda model, x: model(x).square().mean()):
    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.2)

    batches = [x * (1 + 3 * (step >= 12)) for step in range(steps)]
    return closecall.compare_training(model, port, batches, loss=loss, optimizer=optimizer)


@kind
def training():
    model, port, x = perceptrons()
    port[1] = Apply(spelled_tanh)
    return train(model, port, x, 30)


@kind
def late_fault():
    model, port, x = perceptrons()
    port[1] = Apply(lambda x: spelled_tanh(x.clamp(-3, 3)))
    return train(model, port, x, 20)


@kind
def stages():
    def retune(model):
        model[3] = nn.Hardtanh()
        return model

    model, _, x = perceptrons()
    steps = {"copy": copy.deepcopy, "retune": retune, "weights": lambda model: model.state_dict()}
    return closecall.compare_stages(model, steps, x)


@kind
def sweep():
    def case(size, mode):
        if size == 2 and mode == "fast":
            raise ValueError("too small")
        wrong = size >= 5 and mode == "fast"
        port = F.hardtanh if wrong else spelled_tanh if mode == "fast" else torch.tanh
        return {"reference": torch.tanh, "candidate": port, "args": torch.randn(size, 9)}

    return closecall.sweep(case, {"size": range(2, 8), "mode": ["plain", "fast"]}, isolate=False)


@kind
def hostile():
    sides = [nn.Sequential(nn.Linear(8, 8)) for _ in range(2)]
    sides[1].load_state_dict(sides[0].state_dict())
    for side, slope in zip(sides, (0.1, 0.2), strict=True):
        inner = nn.Sequential(OrderedDict({"<script>": nn.LeakyReLU(slope), "then": nn.PReLU()}))
        side.add_module(HOSTILE, inner)
    return closecall.compare(*sides, torch.randn(4, 8))


def crowd(count):
    """A finding of many tensors, of which every thousandth differs."""
    tensors = [
        TensorFinding(
            name=f"layers.{index // 2}.{('weight', 'bias')[index % 2]}",
            kind="gradient",
            verdict=Verdict.DIFFERENT if index % 1000 == 700 else Verdict.ROUNDING,
            shape=(4, 4),
            dtype="float32",
            difference=(index + 1) * (1e-5 if index % 1000 == 700 else 1e-10),
            exact_difference=None if index % 7 else 1e-16,
            reference_error=1e-7,
            candidate_error=2e-7,
        )
        for index in range(count)
    ]
    culprit = Culprit(phase="backward", module="layers.350", tensor="layers.350.weight")
    return Report(
        Finding(verdict=Verdict.DIFFERENT, summary="Many.", culprit=culprit, tensors=tuple(tensors))
    )
