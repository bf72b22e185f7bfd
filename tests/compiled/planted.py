"""Models, and backends with a known fault, which compile in a fraction of a second."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Gate(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(6, 16)
        self.gate = Gate()
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.mix(self.gate(self.embed(x))).tanh())


def twins(kind=Net):
    torch.manual_seed(0)
    model = kind()
    return model, copy.deepcopy(model), torch.randn(5, 6, requires_grad=True)


def swapping(target, replacement):
    def swapper(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is target:
                node.target = replacement
        graph.recompile()
        return graph

    return swapper


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def gelu_with_half_the_gradient(x):
    y = F.gelu(x)
    return y.detach() + (y - y.detach()) / 2


class Counting:
    """A faulty backend that counts the calls of the first graph it compiled: the caller's."""

    def __init__(self):
        self.calls, self.compiles = 0, 0

    def __call__(self, graph, inputs):
        wrong, first = swapping(F.gelu, tanh_gelu)(graph, inputs), not self.compiles
        self.compiles += 1

        def run(*values):
            self.calls += first
            return wrong(*values)

        return run
