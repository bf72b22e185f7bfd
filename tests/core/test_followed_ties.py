"""Near-ties that move only gradients cost no second shadow run, and hide nothing."""

import pytest
import torch
from torch.nn import functional

import closecall
from closecall.backends.torch.side import TorchSide
from closecall.types.trace import Watch

# In float32 the sum rounds to 1, so the real value is 0 where the exact one is not.
TINY = 2.0**-30
ENDINGS = {
    "relu": lambda z: z.relu(),
    "leaky_relu": functional.leaky_relu,
    "clamp": lambda z: z.clamp(max=0),
    "max_pool": lambda z: functional.max_pool2d(z[None], 2),
}


def near_ties():
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    x[:2, :4] = torch.arange(1, 9).view(2, 4) * TINY
    return x.requires_grad_()


def rounded_away(x):
    return ((x + 1) - 1) / 3


def kept(x):
    return x * (1 / 3)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


@pytest.fixture
def requests(monkeypatch):
    seen, run = [], TorchSide.run
    monkeypatch.setattr(TorchSide, "run", lambda side, ask: (seen.append(ask), run(side, ask))[1])
    return seen


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_one_shadow_run_of_each_side_is_enough(ending, requests):
    report = closecall.compare(
        lambda x: ending(kept(x)), lambda x: ending(rounded_away(x)), near_ties()
    )
    assert report.verdict == "rounding"
    assert any("near-tie" in note for note in report.notes)
    assert [ask.watch for ask in requests if ask.watch is not Watch.PLAIN] == [Watch.PINNED] * 2
    assert any("the flips move the gradient of args[0]" in note for note in report.notes)
    gradient = report.tensors[-1]
    assert gradient.difference > 1e-3
    assert gradient.candidate_error < 1e-6


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize(
    ("change", "verdict"),
    [(lambda g: g * (1 + 1e-6), "different"), (lambda g: g.half().float(), "imprecise")],
    ids=["scaled", "downcast"],
)
def test_a_fault_far_smaller_than_the_flip_is_seen(ending, change, verdict):
    report = closecall.compare(
        lambda x: ending(rounded_away(x)),
        lambda x: ending(rounded_away(Backward.apply(x, change))),
        near_ties(),
    )
    assert (report.verdict, report.culprit.phase) == (verdict, "backward")


def test_a_gradient_that_is_wrong_only_when_unobserved_is_seen():
    def when_unobserved(gradient):
        return gradient if torch._C._len_torch_dispatch_stack() else gradient * 2

    report = closecall.compare(
        lambda x: kept(x).relu(),
        lambda x: rounded_away(Backward.apply(x, when_unobserved)).relu(),
        near_ties(),
    )
    assert report.verdict == "different"


def test_positions_that_are_returned_stay_the_real_ones():
    def pooled(z):
        return functional.max_pool2d(z[None], 2, return_indices=True)

    report = closecall.compare(
        lambda x: pooled(kept(x)), lambda x: pooled(rounded_away(x)), near_ties()
    )
    assert report.verdict == "rounding"
    assert "2 of 256 integers differ" in [tensor.detail for tensor in report.tensors]
    assert not any("from one call to the next" in note for note in report.notes)
