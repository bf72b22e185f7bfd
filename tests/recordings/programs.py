"""Small programs to record."""

import sys

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import closecall
from closecall.cli import app


def mlp(eps=1e-5, activation=nn.GELU):
    return nn.Sequential(
        nn.Linear(16, 32), nn.LayerNorm(32, eps=eps), activation(), nn.Linear(32, 4)
    )


def move_last_places(*tensors):
    """As another processor draws them from the same seed."""
    generator = torch.Generator().manual_seed(1)
    for tensor in tensors:
        tensor.data *= 1 + 2.0**-23 * torch.randint(-2, 3, tensor.shape, generator=generator)


def one_pass(path, model, x=None):
    x = torch.randn(24, 16) if x is None else x
    with closecall.record(path) as run:
        output = model(x)
        output.float().square().mean().backward()
        run.keep(output=output)


def train(path, model, optimizer, steps=2, between=lambda: None):
    batches = torch.randn(steps, 24, 16).to(model[0].weight.dtype).unbind()
    with closecall.record(path) as run:
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).float().square().mean()
            loss.backward()
            between()
            optimizer.step()
            run.keep(loss=loss)


def version_1(path, eps=1e-5, lr=0.125):
    """What version-1.closecall holds. Its values come from no generator, which might change."""

    def filled(like):
        steps = torch.arange(like.numel()) * 37 % 101
        return ((steps - 50) / 128).view(like.shape)

    model = mlp(eps)
    model.load_state_dict({name: filled(t) for name, t in model.state_dict().items()})
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    x = filled(torch.empty(5, 16))
    with closecall.record(path) as run:
        output = model(x)
        output.square().mean().backward()
        optimizer.step()
        run.keep(output=output)


def record(folder, name, *arguments):
    """`closecall record`, in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", [])
        patch.setattr(sys, "path", list(sys.path))
        return CliRunner().invoke(app, ["record", "-o", name, *arguments])
