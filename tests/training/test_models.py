"""Faults and harmless differences in the forward and backward passes."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.training.setups import classify, data, net, place, rewritten, train


class Tanh(nn.Module):
    """Lets `fault(self, x, y)` spoil the result, and counts its calls."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, x):
        self.calls += 1
        return self.fault(self, x, x.tanh())


def test_a_copy_is_identical_with_dropout_and_batch_norm():
    model = net(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3)))
    report = train(model, copy.deepcopy(model))
    assert report.verdict == "identical"
    assert "6 steps" in str(report)


def test_a_rewrite_is_rounding_and_most_steps_are_cheap():
    model = net(nn.Sequential(nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3)))
    report = train(model, rewritten(model), steps=30)
    found = report.to_dict()
    assert report.verdict == "rounding"
    assert int(found["checked"][0].split(": ")[1].split()[0]) < 12
    assert 0 < found["detection_limit"] <= 5e-5
    assert [row[0] for row in found["tables"][0]["rows"]] == [1, 3, 10, 30]


def test_the_control_drifts_about_as_far_as_the_candidate():
    model = net()
    _, drift, control, *_ = train(model, rewritten(model), steps=20).to_dict()["tables"][0]["rows"][
        -1
    ]
    assert drift / 10 < control < drift * 10


def test_each_step_draws_other_dropout_masks():
    draws = []

    def loss(model, batch):
        draws.append(torch.rand(()).item())
        return classify(model, batch)

    model = net()
    train(model, copy.deepcopy(model), loss=loss)
    assert len(set(draws)) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_late_odd_batch_is_named(dtype):
    def skip_tail(_, x, y):
        return torch.cat([y[:-1], y[-1:] * 0.999]) if len(x) % 2 else y

    model = net().to(dtype)
    batches = [*data(7, dtype=dtype), *data(1, rows=5, dtype=dtype), *data(2, dtype=dtype)]
    report = train(model, rewritten(model, act=Tanh(skip_tail)), iter(batches))
    assert place(report) == ("different", 7, "forward", "act")


def test_a_fault_from_a_late_call_on_is_named_although_it_is_below_the_noise():
    model = net()
    late = Tanh(lambda self, x, y: y * (1 + 2**-30) if self.calls > 9 else y)
    report = train(model, rewritten(model, act=late), steps=12)
    assert place(report) == ("different", 9, "forward", "act")


def test_thorough_sees_a_fault_of_one_step_that_changes_no_op_and_no_scalar():
    model = net(Tanh(lambda self, x, y: y + (x > 1e9) * 2**-30))
    candidate = rewritten(model, act=Tanh(lambda self, x, y: y + (x > 1e3) * 2**-30))
    batches = data()
    batches[4][0][0] *= 1e6
    assert any("thorough=True" in note for note in train(model, candidate, data()).notes)
    assert place(train(model, candidate, batches, thorough=True))[:3] == ("different", 4, "forward")


def test_a_weight_cached_at_the_first_call_is_stale_at_the_second():
    class Cached(nn.Linear):
        cache = None

        def forward(self, x):
            if self.cache is None:
                self.cache = self.weight.detach().clone()
            return F.linear(x, self.cache + (self.weight - self.weight.detach()), self.bias)

    model = net()
    candidate = copy.deepcopy(model)
    candidate.down.__class__ = Cached
    assert place(train(model, candidate))[:2] == ("different", 1)


def test_a_leftover_outside_the_modules_is_not_hidden_by_repeating_the_step():
    class Leaky(nn.Module):
        last = None

        def forward(self, x):
            mean = x.detach().mean()
            stale, Leaky.last = mean if Leaky.last is None else Leaky.last, mean
            return x.tanh() + (stale - mean)

    model = net()
    candidate = copy.deepcopy(model)
    candidate.act = Leaky()
    batch = data(1)
    report = train(model, candidate, batch * 3 + data(2), optimizer=lambda p: torch.optim.SGD(p, 0))
    assert place(report) == ("different", 3, "forward", "act")


def test_a_wrong_gradient_of_the_batch_is_seen():
    class Halved(nn.Linear):
        def forward(self, x):
            return super().forward(x / 2 + x.detach() / 2)

    model = net()
    candidate = copy.deepcopy(model)
    candidate.up.__class__ = Halved
    batches = data()
    assert train(model, candidate, batches).verdict == "identical"
    batches[2][0].requires_grad_()
    assert place(train(model, candidate, batches)) == ("different", 2, "backward", "up")


def test_other_running_statistics_are_seen():
    model = net(nn.BatchNorm1d(16))
    report = train(model, rewritten(model, act=nn.BatchNorm1d(16, momentum=0.01)))
    assert place(report) == ("different", 0, "forward", "act")


def test_a_hidden_state_in_a_plain_attribute_is_shared():
    class Remembering(nn.Module):
        memory = 0

        def forward(self, x):
            y = (x + self.memory).tanh()
            self.memory = y.detach()
            return y

    model = net(Remembering())
    assert train(model, rewritten(model), thorough=True).verdict == "rounding"


def test_other_first_weights_are_a_fault_of_the_state():
    assert place(train(net(), net())) == ("different", 0, "state", "up")


def test_min_effect_accepts_other_maths_below_the_noise():
    model = net().bfloat16()
    candidate = rewritten(model, act=Tanh(lambda self, x, y: y * 1.0001))
    report = train(model, candidate, data(2, dtype=torch.bfloat16), min_effect=1)
    assert (report.verdict, report.passed) == ("different", True)


def test_a_parameter_frozen_on_one_side():
    model = net()
    candidate = copy.deepcopy(model)
    candidate.down.bias.requires_grad_(False)
    assert place(train(model, candidate)) == ("different", 0, "backward", "down")


def test_tied_weights_and_a_lost_tie():
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(8, 6), head=nn.Linear(6, 8)))
    model.head.weight = model.embed.weight
    batches = [(torch.randint(8, (9,)), torch.randint(8, (9,))) for _ in range(4)]
    candidate = copy.deepcopy(model)
    assert train(model, candidate, batches).verdict == "identical"
    candidate.head.weight = nn.Parameter(model.head.weight.detach().clone())
    report = train(model, candidate, batches)
    assert place(report)[:3] == ("different", 0, "backward")
    assert "one tensor" in report.cause


class Regrouped(nn.Module):
    """`net`, with its first layer in two halves and its last one transposed and renamed."""

    def __init__(self, model):
        super().__init__()
        self.halves = nn.ParameterList(w.clone() for w in model.up.weight.detach().chunk(2))
        self.shift = nn.Parameter(model.up.bias.detach().clone())
        self.out = nn.Parameter(model.down.weight.detach().T.contiguous())
        self.offset = nn.Parameter(model.down.bias.detach().clone())

    def forward(self, x):
        hidden = torch.cat([x @ half.T for half in self.halves], 1) + self.shift
        return hidden.tanh() @ self.out + self.offset


def test_renamed_split_and_transposed_parameters_train_alike():
    model = net()
    report = train(model, Regrouped(model), optimizer=lambda p: torch.optim.AdamW(p, 0.01))
    assert report.verdict in ("rounding", "identical")


def test_parameters_that_cannot_be_paired_are_no_pass():
    class Doubled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight + 0 * self.spare, self.bias)

    model = net()
    candidate = copy.deepcopy(model)
    candidate.up.__class__, candidate.up.spare = Doubled, nn.Parameter(torch.randn(1))
    report = train(model, candidate)
    assert report.verdict == "inconclusive"
    assert "up.spare" in report.cause


def test_autocast_in_a_plain_function_is_rounding():
    model = net()
    port = copy.deepcopy(model)

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return port(x)

    assert train(model, mixed).verdict == "rounding"


def test_a_teacher_in_the_loss_changes_no_name_and_comes_back_untouched():
    model, teacher = net(), net(nn.BatchNorm1d(16))
    report = train(
        model,
        rewritten(model, act=nn.Softsign()),
        loss=lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0])),
    )
    assert place(report) == ("different", 0, "forward", "act")
    assert teacher.act.num_batches_tracked == 0
    assert teacher.up.weight.grad is None


def test_a_diverging_reference_is_no_pass():
    model = net(nn.Identity())
    report = train(
        model,
        copy.deepcopy(model),
        loss=lambda model, batch: model(batch[0]).square().sum(),
        steps=50,
    )
    assert report.verdict == "inconclusive"
    assert "diverges" in str(report)
