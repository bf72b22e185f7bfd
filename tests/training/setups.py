"""Small models, batches and optimizers that the training tests share."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import closecall


class SplitLinear(nn.Linear):
    """The same maths, summed in another order."""

    def forward(self, x):
        first, second = x.chunk(2, -1)
        left, right = self.weight.chunk(2, -1)
        return first @ left.T + self.bias + second @ right.T


def net(middle=None):
    layers = OrderedDict(up=nn.Linear(8, 16), act=middle or nn.Tanh(), down=nn.Linear(16, 4))
    return nn.Sequential(layers)


def rewritten(model, **layers):
    other = copy.deepcopy(model)
    other.up.__class__ = SplitLinear
    for name, layer in layers.items():
        setattr(other, name, layer)
    return other


def data(count=6, rows=12, dtype=torch.float32):
    return [(torch.randn(rows, 8).to(dtype), torch.randint(4, (rows,))) for _ in range(count)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def train(reference, candidate, batches=None, *, loss=classify, optimizer=sgd, **options):
    batches = data() if batches is None else batches
    return closecall.compare_training(
        reference, candidate, batches, loss=loss, optimizer=optimizer, **options
    )


def place(report):
    culprit = report.culprit
    return report.verdict, culprit.step, culprit.phase, culprit.module


class HandAdam(torch.optim.Optimizer):
    """Adam under other keys, with a Python step count. `scaled` keeps other multiples."""

    def __init__(self, parameters, lr=0.01, scaled=False, eps=1e-8, wrong_from=None):
        super().__init__(parameters, {"lr": lr})
        self.count, self.scaled, self.eps, self.wrong_from = 0, scaled, eps, wrong_from

    @torch.no_grad()
    def step(self):
        self.count += 1
        beta = 0.89 if self.wrong_from is not None and self.count > self.wrong_from else 0.9
        first, second = (1 - 0.9, 1 - 0.999) if self.scaled else (1, 1)
        for p in self.param_groups[0]["params"]:
            state, g = self.state[p], p.grad
            state["m"] = beta * state.get("m", 0) + (1 - 0.9) / first * g
            state["v"] = 0.999 * state.get("v", 0) + (1 - 0.999) / second * g * g
            m = first * state["m"] / (1 - 0.9**self.count)
            v = second * state["v"] / (1 - 0.999**self.count)
            p -= self.param_groups[0]["lr"] * m / (v.sqrt() + self.eps)


class MasterWeights:
    """No subclass of Optimizer: it steps float32 copies with an optimizer of its own."""

    def __init__(self, parameters, inner):
        self.parameters = list(parameters)
        self.masters = [p.detach().float().clone() for p in self.parameters]
        self.inner = inner(self.masters)

    @torch.no_grad()
    def step(self):
        for master, p in zip(self.masters, self.parameters, strict=True):
            master.grad = p.grad.float()
        self.inner.step()
        for master, p in zip(self.masters, self.parameters, strict=True):
            p.copy_(master)


class KahanSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            owed = self.state[p].setdefault("owed", torch.zeros_like(p))
            owed.add_(p.grad, alpha=-self.param_groups[0]["lr"])
            before = p.clone()
            p.add_(owed)
            owed.add_(before.sub_(p))
