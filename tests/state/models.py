"""Small models and states that the tests of `compare_state` share."""

import torch
from torch import nn


class Net(nn.Module):
    """A tie, a non-persistent buffer, running statistics and an integer buffer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.hidden = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("phase", torch.linspace(0, 1, 8), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embed(tokens) + self.phase)))


def net(seed=0):
    torch.manual_seed(seed)
    return Net().eval()


def weights(seed=0, rows=8, columns=12, dtype=torch.float32, layers=3):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layers.{layer}.{name}": torch.randn(shape, generator=generator).to(dtype)
        for layer in range(layers)
        for name, shape in (("weight", (rows, columns)), ("bias", (columns,)))
    }


def cloned(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def explanations(report):
    return {tensor.name: tensor.detail for tensor in report.tensors if tensor.detail}
