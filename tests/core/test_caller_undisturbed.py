"""Optimizers and generators within a side's reach, other threads, and nested comparisons."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import closecall
from closecall import compare


def test_an_optimizer_scheduler_and_scaler_in_a_closure():
    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(loss := model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            return loss.detach()

        step(x)
        return step, lambda: repr([part.state_dict() for part in (optimizer, scheduler, scaler)])

    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    (first, state), (second, other_state) = trainer(copy.deepcopy(model)), trainer(model)
    before = state()
    assert compare(first, second, x).verdict == "identical"
    assert state() == other_state() == before


@pytest.mark.parametrize("home", ["parameter hook", "module hook", "attribute"])
def test_an_optimizer_that_steps_in_backward(home):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    if home == "parameter hook":
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    elif home == "module hook":
        model.register_full_backward_hook(lambda *_: optimizer.step())
    else:
        model.optimizer = optimizer
        model.weight.register_post_accumulate_grad_hook(lambda _: model.optimizer.step())
    optimizer.register_step_post_hook(lambda own, *_: own.param_groups[0].update(lr=0.5))
    assert compare(model, model, torch.randn(8, 4, requires_grad=True)).passed
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g).item()),
        (lambda: np.random.default_rng(1), lambda g: g.random()),
        (lambda: np.random.RandomState(1), lambda g: g.rand()),
        (lambda: random.Random(1), lambda g: g.random()),
    ],
)
def test_a_generator_in_a_closure(make, draw):
    generator = make()

    def noisy(x):
        return x + draw(generator)

    assert compare(noisy, noisy, torch.randn(4)).verdict == "identical"
    assert draw(generator) == draw(make())


def test_comparisons_in_two_threads():
    def verdict(_):
        # This draws while the other thread's side may be drawing too.
        model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout())
        return compare(model, copy.deepcopy(model), torch.randn(64, 16)).verdict

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(verdict, range(12))) == {"identical"}


def test_a_draw_of_another_thread_during_a_call():
    intrusions = [lambda: torch.rand(100)]

    def reference(x):
        if intrusions:
            pool.submit(intrusions.pop()).result()
        return torch.dropout(x, 0.5, True)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert compare(reference, nn.Dropout(), torch.ones(64)).verdict == "identical"


def test_two_threads_share_a_model_with_state():
    model, x = nn.BatchNorm1d(8), torch.randn(16, 8)
    ports = [copy.deepcopy(model) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda port: compare(model, port, x).passed, ports))
    assert model.num_batches_tracked == 0


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_nested_comparison(in_a_thread):
    def check(x):
        closecall.assert_same(torch.sin, lambda x: x.sin() / 3 * 3, x)

    def side(scale):
        def checked(x):
            pool.submit(check, x).result(timeout=120) if in_a_thread else check(x)
            return torch.dropout(x, 0.5, True) / 3 * scale

        return checked

    with ThreadPoolExecutor(1) as pool:
        sound, faulty = (compare(nn.Dropout(), side(s), torch.randn(64)) for s in (3, 3.00001))
    assert (sound.verdict, faulty.verdict) == ("rounding", "different")
    assert "every op has a float64 shadow" in str(sound)
