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


def filled(like):
    """Values that come from no generator, which might change."""
    steps = torch.arange(like.numel()) * 37 % 101
    return ((steps - 50) / 128).view(like.shape)


def version_2(path, every=50):
    """What version-2.closecall holds."""
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    model.load_state_dict({name: filled(t) for name, t in model.state_dict().items()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, every, 0.5)
    batches = filled(torch.empty(2, 5, 4)).unbind()
    with closecall.record(path):
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            scheduler.step()


def version_1(path, eps=1e-5, lr=0.125):
    """What version-1.closecall holds."""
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
