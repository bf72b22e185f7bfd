"""What a call leaves behind, besides its result."""

import copy
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from closecall import compare, compare_training


def own_backward(layer, parts, share):
    def step(x):
        losses = [layer(part).square().mean() for part in x.chunk(parts)]
        for loss in losses if share else ():
            (loss * share).backward()
        return sum(losses).detach() / parts

    return step


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.5, "rounding"), (1, "different"), (None, "inconclusive")]
)
def test_the_gradients_of_a_call_that_runs_backward_itself(share, verdict):
    layer, x = nn.Linear(16, 4), torch.randn(8, 16)
    sides = own_backward(layer, 1, 1), own_backward(copy.deepcopy(layer), 2, share)
    assert compare(*sides, x).verdict == verdict
    assert layer.weight.grad is None


def test_a_step_may_clear_its_gradients_first_or_last():
    def stepping(layer, last):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := layer(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad() if last else None
            return loss.detach()

        return step

    layer = nn.Linear(16, 4)
    sides = stepping(layer, False), stepping(copy.deepcopy(layer), True)
    assert compare(*sides, torch.randn(8, 16)).passed
    assert compare(*sides[::-1], torch.randn(8, 16)).passed


def test_an_optimizer_steps_with_the_gradients_that_it_was_left():
    def stepping(rate):
        weight = nn.Parameter(torch.arange(4.0))
        weight.grad = torch.full((4,), 0.3)
        optimizer = torch.optim.SGD([weight], rate)
        return lambda: (optimizer.step(), weight.detach())[1]

    assert compare(stepping(0.1), stepping(0.1), ()).passed
    assert compare(stepping(0.1), stepping(0.2), ()).verdict == "different"


def test_parameters_bring_their_gradients():
    weight = nn.Parameter(torch.randn(4))
    weight.grad = torch.full((4,), 10.0)

    def clipping(norm):
        return lambda weights: nn.utils.clip_grad_norm_(weights, norm)

    assert compare(clipping(1), clipping(1), ([weight],)).verdict == "identical"
    assert compare(clipping(1), clipping(2), ([weight],)).verdict == "different"
    assert weight.grad.tolist() == [10] * 4


class Keeping(nn.Linear):
    def __init__(self, keep):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.keep, self.cache = keep, None
        self.register_buffer("largest", None)

    def forward(self, x):
        self.keep(self, y := super().forward(x))
        return y


def setting(name, value):
    return Keeping(lambda module, y: setattr(module, name, value(module.cache, y)))


@pytest.mark.parametrize(
    ("name", "first", "second", "verdict"),
    [
        ("aux_loss", lambda _, y: y.square().mean(), lambda _, y: (y * y).sum() / 24, "passed"),
        ("aux_loss", lambda _, y: y.square().mean(), lambda _, y: y.square().sum(), "different"),
        ("largest", lambda _, y: y.data.abs().amax(0), lambda _, y: y.data.amax(0), "different"),
        # A table may be laid out in any way. What counts is the result that is made with it.
        ("table", lambda *_: torch.arange(4.0), lambda *_: torch.arange(4.0).flip(0), "passed"),
        (
            "cache",
            lambda old, y: y.data if old is None else torch.cat([old, y.data]),
            lambda _, y: y.data,
            "inconclusive",
        ),
    ],
)
def test_what_a_module_keeps_in_its_attributes(name, first, second, verdict):
    report = compare(setting(name, first), setting(name, second), torch.randn(3, 8))
    assert report.passed if verdict == "passed" else report.verdict == verdict, report


def test_running_statistics_that_one_side_does_not_keep():
    sides = (nn.BatchNorm1d(4, track_running_stats=kept) for kept in (True, False))
    report = compare(*sides, torch.randn(8, 4))
    assert report.verdict == "inconclusive"
    assert "running statistics" in str(report)


@pytest.mark.parametrize(
    ("step", "verdict"), [(2, "identical"), (1, "different"), (0, "different")]
)
def test_a_position_in_an_argument(step, verdict):
    def advancing(by):
        def call(x, cache):
            cache.position += by
            return x * 2

        return call

    arguments = torch.randn(2, 4), SimpleNamespace(position=0)
    assert compare(advancing(2), advancing(step), arguments).verdict == verdict


@pytest.mark.parametrize(("times", "verdict"), [(1, "identical"), (0, None), (2, None)])
def test_an_entry_that_is_added_to_an_argument(times, verdict):
    def appending(times):
        return lambda x, cache: (cache.extend([x * 3] * times), x * 2)[1]

    report = compare(appending(1), appending(times), (torch.randn(4), []))
    assert report.verdict == (verdict or "inconclusive")
    assert verdict or "to its arguments" in str(report)


@pytest.mark.parametrize(
    ("argument", "edit"),
    [
        ([torch.ones(2), torch.zeros(2)], lambda cache: cache.pop()),
        ({"keys": torch.ones(2)}, lambda cache: cache.clear()),
        ({"keys": torch.ones(2)}, lambda cache: cache.update(keys=None)),
        ([5], lambda tokens: tokens.append(7)),
        ({5}, lambda seen: seen.add(7)),
        ({"lr": 0.1}, lambda group: group.update(lr=0.2)),
        (SimpleNamespace(phase="prefill"), lambda state: setattr(state, "phase", "decode")),
    ],
    ids=["pop", "clear", "none", "append", "set", "float", "text"],
)
def test_an_argument_that_one_side_edits(argument, edit):
    def editing(x, state):
        edit(state)
        return x * 2

    arguments = torch.randn(4), argument
    assert compare(editing, editing, arguments).verdict == "identical"
    for sides in permutations((editing, lambda x, state: x * 2)):
        report = compare(*sides, arguments)
        assert report.verdict == "inconclusive"
        assert "do not leave the same in args[1]" in str(report)


def test_an_entry_that_is_also_returned_needs_no_match():
    def in_place(features):
        features.update(doubled=features["x"] * 2, count=2)
        return features

    def anew(features):
        return features | {"doubled": features["x"] * 2, "count": 2}

    assert compare(in_place, anew, ({"x": torch.randn(4)},)).verdict == "identical"


class Forking(nn.Dropout):
    """From some call on, it draws the same mask every time."""

    def __init__(self, after=0):
        super().__init__()
        self.after = after
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        with torch.random.fork_rng(enabled=bool(self.calls > self.after)):
            return super().forward(x)


def test_a_side_that_puts_the_generator_back():
    x = torch.randn(8, 8)
    report = compare(Forking(after=100), Forking(), x)
    assert report.verdict == "inconclusive"
    assert "only the candidate leaves the global random generator" in str(report)
    assert compare(Forking(), Forking(), x).verdict == "identical"
    assert compare(lambda x: (torch.rand(()), x * 2)[1], lambda x: x * 2, x).verdict == "identical"


@pytest.mark.parametrize("after", [0, 5])
def test_a_training_run_that_puts_the_generator_back(after):
    def model(after):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), Forking(after))

    report = compare_training(
        model(100),
        model(after),
        [torch.randn(4, 8) for _ in range(8)],
        loss=lambda model, x: model(x).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
    )
    assert report.verdict == "inconclusive"
    assert "global random generator" in str(report)


def test_distributions_of_two_families():
    families = torch.distributions.Normal, torch.distributions.Laplace
    sides = (lambda x, family=family: family(x, x.exp()) for family in families)
    assert "Laplace in the candidate" in compare(*sides, torch.randn(4)).cause


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, factor):
        context.factor = factor
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


class Holding(nn.Module):
    def __init__(self, weight, use, factor=1):
        super().__init__()
        self.weight, self.use, self.factor = nn.Parameter(weight), use, factor

    def forward(self, x):
        return self.use(x, ScaledGradient.apply(self.weight, self.factor))


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (2, "different")])
def test_the_gradient_of_a_weight_that_is_stored_less_one_or_padded(factor, verdict):
    gain, x = 1 + torch.randn(16) / 5, torch.randn(8, 16)
    less_one = Holding(gain - 1, lambda x, weight: x * (1 + weight), factor)
    assert compare(Holding(gain, torch.mul), less_one, x).verdict == verdict
    table, ids = torch.randn(64, 8), torch.randint(50, (4, 5))
    short, padded = Holding(table[:50].clone(), F.embedding), Holding(table, F.embedding, factor)
    assert compare(short, padded, ids).verdict == verdict
    assert compare(padded, short, ids).verdict == verdict


class Cached(nn.Module):
    """Its positions go into a cache that was allocated in advance."""

    def __init__(self, buffers, *, restarts=False, respelt=False, room=16):
        super().__init__()
        self.restarts, self.respelt = restarts, respelt
        keep = self.register_buffer if buffers else self.__setattr__
        keep("keys", torch.zeros(room, 8))
        keep("filled", torch.tensor(0))

    def forward(self, x):
        own = torch.arange(len(x))
        turned = x * (own if self.restarts else self.filled + own)[:, None].cos()
        self.keys[self.filled + own] = turned * (1 / 3) if self.respelt else turned / 3
        self.filled += len(x)
        return x @ self.keys.T


@pytest.mark.parametrize("buffers", [True, False])
@pytest.mark.parametrize(("respelt", "verdict"), [(False, "identical"), (True, "rounding")])
def test_state_that_is_written_in_place_is_followed_into_a_second_call(buffers, respelt, verdict):
    x, reference = torch.randn(4, 8), Cached(buffers)
    assert compare(reference, Cached(buffers, respelt=respelt), x).verdict == verdict
    report = compare(reference, Cached(buffers, respelt=respelt, restarts=True), x)
    assert report.verdict == "different"
    assert "second call" in str(report)
    assert not reference.filled


def test_a_cache_with_room_for_one_call():
    sides = Cached(True, room=4), Cached(True, room=4, respelt=True)
    assert compare(*sides, torch.randn(4, 8)).verdict == "rounding"


class _ScaleWithWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, workspace, clears):
        ctx.save_for_backward(x, weight)
        ctx.workspace, ctx.clears = workspace, clears
        return x * weight

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        total = (ctx.workspace.zero_() if ctx.clears else ctx.workspace).add_((upstream * x).sum(0))
        return upstream * weight, total.clone(), None, None


@pytest.mark.parametrize("clears", [True, False])
def test_a_workspace_that_spoils_the_second_backward_pass(clears):
    workspace = torch.zeros(6)
    args = torch.randn(4, 6), torch.randn(6, requires_grad=True)
    report = compare(
        torch.mul, lambda x, w: _ScaleWithWorkspace.apply(x, w, workspace, clears), args
    )
    assert report.verdict == ("identical" if clears else "different")
    assert clears or report.culprit.phase == "backward"
    assert not workspace.any()
