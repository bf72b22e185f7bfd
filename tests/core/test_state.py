"""State before the call, what the call changes, and finding the state of a plain callable."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import Error, compare
from tests.core.models import batch, mlp, named, notes, rewritten


def test_a_difference_that_this_input_never_reads_is_different():
    model = nn.Embedding(10, 4)
    port = copy.deepcopy(model)
    port.weight.data[9] = 0
    report = compare(model, port, torch.arange(5))
    assert (report.verdict, report.culprit.phase) == ("different", "state")
    assert report.culprit.tensor == "weight"


def test_the_first_damaged_tensor_is_named_with_its_story():
    model = mlp()
    port = copy.deepcopy(model)
    port.down.weight.data.zero_()
    port.norm.weight.data *= 2
    report = compare(model, port, batch())
    assert report.culprit.tensor == "norm.weight"
    assert "zero" in {t.name: t.detail for t in report.tensors if t.kind == "state"}["down.weight"]


def test_non_persistent_buffers_are_compared():
    model = mlp()
    model.register_buffer("unused", torch.randn(4), persistent=False)
    port = copy.deepcopy(model)
    port.unused += 1
    assert compare(model, port, batch()).culprit.tensor == "unused"


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(32)])
def test_a_module_left_in_training_mode(layer):
    model = mlp(act=layer).eval()
    port = copy.deepcopy(model)
    port.act.train()
    report = compare(model, port, batch())
    assert (report.verdict, report.culprit.phase) == ("different", "state")
    assert (report.culprit.module, "training mode" in report.cause) == ("act", True)


def test_a_mode_that_changes_nothing_is_a_note():
    model = mlp()
    report = compare(model, copy.deepcopy(model).eval(), batch())
    assert report.verdict == "identical"
    assert "in training mode only in the reference" in notes(report)


def test_a_lost_tie():
    model = named(first=nn.Linear(16, 16), act=nn.Tanh(), second=nn.Linear(16, 16))
    model.second.weight = model.first.weight
    port = copy.deepcopy(model)
    port.second.weight = nn.Parameter(port.first.weight.detach().clone())
    report = compare(model, port, batch())
    assert (report.verdict, report.culprit.tensor) == ("different", "first.weight")
    assert "one tensor" in notes(compare(model, port, batch(), backward=False))


class Transposed(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.weight = nn.Parameter(source.weight.detach().T.contiguous())
        self.bias = copy.deepcopy(source.bias)

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize("width", [16, 32])
def test_another_layout_that_the_code_expects_is_no_fault(width):
    model = mlp(width=width)
    port = copy.deepcopy(model)
    port.up = Transposed(model.up)
    report = compare(model, port, batch())
    assert report.passed, report
    assert "7 gradients" in str(report)


def test_a_weight_transposed_by_mistake():
    model = mlp(width=16)
    port = copy.deepcopy(model)
    port.up.weight.data = port.up.weight.data.T.contiguous()
    report = compare(model, port, batch())
    assert (report.verdict, report.culprit.tensor) == ("different", "up.weight")
    assert "transposed" in report.cause


def test_a_factor_that_equals_the_weight_does_not_share_its_gradient():
    model = named(layer=nn.Linear(16, 8))
    normed = copy.deepcopy(model)
    nn.utils.parametrizations.weight_norm(normed.layer)
    report = compare(normed, model, batch())
    assert report.passed, report
    assert "original1" in report.to_dict()["skipped"][0]


def test_buffers_after_the_call():
    model = mlp(act=nn.BatchNorm1d(32))
    port = copy.deepcopy(model)
    port.act.momentum = 0.01
    report = compare(model, port, batch())
    assert (report.verdict, report.culprit.module) == ("different", "act")
    assert "momentum" in report.cause


def test_a_side_that_changes_its_input():
    x = torch.randn(4, 4)
    before = x.clone()
    report = compare(torch.relu, torch.relu_, x)
    assert report.verdict == "different"
    assert "args[0] after the call" in str(report)
    assert compare(torch.relu_, lambda x: x.clamp_(min=0), x).passed
    assert torch.equal(x, before)


class Cached(nn.Module):
    def forward(self, x):
        self.total = getattr(self, "total", 0) + x
        return self.total.sin()


def test_state_that_spoils_the_second_call():
    report = compare(torch.sin, Cached(), torch.randn(8))
    assert report.verdict == "different"
    assert "second call" in notes(report)
    assert compare(Cached(), Cached(), torch.randn(8)).verdict == "identical"


def test_stale_memory_outside_any_module():
    calls = []

    def stale(x):
        calls.append(x)
        return x.sin() + (len(calls) > 1)

    assert compare(torch.sin, stale, torch.randn(8)).verdict == "different"


class Holder:
    def __init__(self, good, bad):
        self.good, self.bad = good, bad

    def first(self, x):
        return self.good(x)

    def second(self, x):
        return self.bad(x)


WRAPPERS = {
    "lambda": lambda model: lambda x: model(x),
    "default": lambda model: lambda x, inner=model: inner(x),
    "partial": lambda model: functools.partial(lambda inner, x: inner(x), model),
    "bound forward": lambda model: model.forward,
    "method": lambda model: Holder(model, mlp()).first,
    "in a dict": lambda model: (lambda parts: lambda x: parts["net"](x))({"net": model}),
    "decorated": lambda model: torch.enable_grad()(lambda x: model(x)),
    "data parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_is_judged_as_the_model_is(wrapper):
    model, x = mlp(), batch()
    port = rewritten(model)
    report = compare(model, WRAPPERS[wrapper](port), x)
    assert (report.verdict, report.notes) == ("rounding", ())
    assert "7 gradients" in str(report)
    port.norm.eps = 1e-6
    assert compare(model, WRAPPERS[wrapper](port), x).culprit.module == "norm"


def test_sides_that_can_reach_each_other():
    model = mlp()
    holder = Holder(model, rewritten(model))
    assert compare(holder.first, holder.second, batch()).verdict == "rounding"


def test_leaves_that_only_the_autograd_graph_knows():
    class Hidden:
        first = torch.randn(16, 4, requires_grad=True)
        second = first.detach().clone().requires_grad_()

    def wrong(x):
        return x @ (2 * Hidden.second - Hidden.second.detach())

    assert compare(lambda x: x @ Hidden.first, wrong, batch()).verdict == "different"
    assert Hidden.first.grad is None


@pytest.mark.parametrize("names", [{"0": "up", "1": "norm", "3": "down"}, None])
def test_damage_behind_other_names(names):
    model = mlp()
    port = nn.Sequential(*copy.deepcopy(model))
    port[3].bias.data += 1
    report = compare(model, port, batch(), names=names)
    assert (report.verdict, report.culprit.tensor) == ("different", "down.bias")


def test_names_must_exist():
    with pytest.raises(Error, match="'nowhere'"):
        compare(mlp(), mlp(), batch(), names={"nowhere": "up"})


def test_loss_replaces_the_random_cotangent():
    model, target = mlp(), torch.randint(8, (24,))
    report = compare(model, rewritten(model), batch(), loss=lambda y: F.cross_entropy(y, target))
    assert report.verdict == "rounding"
    assert "loss" in [tensor.name for tensor in report.tensors]


def test_ones_are_not_taken_for_the_rounding_of_a_slightly_wrong_weight():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    port = copy.deepcopy(model)
    port[0].weight.data *= 1.002
    report = compare(model, port, torch.randn(4, 8))
    assert (report.verdict, report.culprit.tensor) == ("different", "0.weight")


def test_a_small_change_to_weights_that_came_as_bfloat16_is_not_rounding():
    model = nn.Linear(8, 8).bfloat16().float()
    port = copy.deepcopy(model)
    port.weight.data *= 1.001
    report = compare(model, port, torch.randn(4, 8))
    assert (report.verdict, report.culprit.tensor) == ("inconclusive", "weight")
    assert "swap the two sides" in str(report)


@pytest.mark.parametrize("order", [1, -1])
def test_a_round_constant_is_not_taken_for_the_rounding_of_its_neighbour(order):
    one = torch.ones(())
    sides = [lambda x: x * one, lambda x: x * 1.002][::order]
    assert compare(*sides, torch.randn(50)).verdict == "different"
