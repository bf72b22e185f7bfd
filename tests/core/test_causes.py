"""A placed fault comes with a cause, both computations, and a proof where one can be had."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import compare
from closecall.backends.torch.side import TorchSide
from closecall.judge.location import other_maths
from closecall.types.trace import Watch
from tests.core.models import Apply, named


def explanation(report):
    return report.to_dict()["explanation"]


def expressions(report):
    return [own["expression"] for own in explanation(report)["computations"]]


def between_layers(reference, candidate, shape=(2, 12, 8)):
    """The two functions as the middle module of one small model."""
    torch.manual_seed(0)
    model = named(up=nn.Linear(8, 8), step=Apply(reference), down=nn.Linear(8, 4))
    port = copy.deepcopy(model)
    port.step = Apply(candidate)
    return compare(model, port, torch.randn(shape))


def test_both_computations_are_given_with_their_lines():
    def capped(scores):
        return (torch.tanh(scores / 30) * 30).softmax(-1)

    def uncapped(scores):
        return scores.softmax(-1)

    report = between_layers(capped, uncapped)
    assert expressions(report) == ["tanh(up / 30) * 30", "up"]
    assert report.culprit.function.endswith("uncapped")
    assert "return (torch.tanh(scores / 30) * 30).softmax(-1)" in str(report)
    assert "return scores.softmax(-1)" in str(report)
    assert explanation(report)["proof"].endswith("the results agree")
    assert "Try" not in str(report)


def zero_the_end(h):
    out = torch.zeros_like(h)
    out[:, :8] = h[:, :8].sin()
    return out


RELATIONS = {
    "scaled by 1.25": (torch.sin, lambda h: h.sin() + h.sin() / 4),
    "with the other sign": (lambda h: h.sin() - h, lambda h: h - h.sin()),
    "moved 1 later along axis 1": (lambda h: h.cumsum(1), lambda h: h.cumsum(1) - h),
    "tiled (0 1 0 1)": (
        lambda h: h[..., :4].repeat_interleave(2, -1),
        lambda h: h[..., :4].repeat(1, 1, 2),
    ),
    "only at [:, 8:, :]": (torch.sin, zero_the_end),
    "only at [:, :, :, 0 and 11]": (
        lambda h: F.avg_pool1d(F.pad(h.mT, (1, 1), "reflect"), 3, 1).mT,
        lambda h: F.avg_pool1d(h.mT, 3, 1, 1).mT,
    ),
    "one offset for each index of axis 2": (torch.sin, lambda h: h.sin() + torch.arange(8)),
}


@pytest.mark.parametrize("words", RELATIONS)
def test_how_the_values_relate(words):
    report = between_layers(*RELATIONS[words])
    assert report.culprit.module == "step", report
    assert words in report.cause, report


def test_unrelated_values_get_no_pattern():
    report = between_layers(torch.sin, torch.tanh)
    assert report.cause == "the reference runs sin here, and the candidate tanh", report


@pytest.mark.parametrize(
    ("reference", "candidate", "cause"),
    [
        (
            lambda h: F.layer_norm(h, (8,), eps=1e-2),
            lambda h: F.layer_norm(h, (8,), eps=1e-3),
            "eps is 0.01 in the reference and 0.001 in the candidate",
        ),
        (
            torch.sin,
            lambda h: h.sin() / 0.7,
            "the candidate runs div(0.7) here, and the reference has no such step",
        ),
    ],
)
def test_what_a_cause_implies_is_left_out(reference, candidate, cause):
    assert between_layers(reference, candidate).cause == cause


def test_a_known_cause_still_says_where_the_values_differ():
    def pooled(counted):
        return lambda h: F.avg_pool1d(h.mT, 3, 1, 1, count_include_pad=counted).mT

    cause = between_layers(pooled(True), pooled(False)).cause
    assert cause.startswith("count_include_pad is True"), cause
    assert "differs only at [:, :, :, 0 and 11]" in cause


def test_one_element_that_agrees_by_chance_is_no_pattern():
    x = torch.randn(10, 10)
    x[3, 4] = 0
    assert "[3, 4]" not in compare(torch.sin, torch.tanh, x).cause


def test_a_side_without_steps_quotes_no_unrelated_line():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(8, 8)

        def forward(self, x):
            h = self.up(x)
            return h[..., :4].sin() + h[..., 4:]

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0.25

    model = Model()
    port = copy.deepcopy(model)
    port.up.__class__ = Shifted
    text = str(compare(model, port, torch.randn(6, 8)))
    assert "h = self.up(x)" in text
    assert "h[..., :4]" not in text


def test_fresh_weights_keep_their_own_names():
    torch.manual_seed(0)
    model = named(first=nn.LayerNorm(8), second=nn.LayerNorm(8))

    def port(x):
        return model.first(x).sin() * model.second.weight * model.first.weight

    report = compare(model, port, torch.randn(6, 8), backward=False)
    assert expressions(report)[1] == "sin(first) * second.weight * first.weight"


def test_a_chunk_that_takes_the_wrong_rows_of_a_table():
    def turned(x, start):
        return x.sin() * (start + torch.arange(len(x))[:, None]).div(torch.arange(1, 9)).cos()

    def in_chunks(x):
        return torch.cat([turned(x[at : at + 4], start) for at, start in ((0, 0), (4, 5), (8, 8))])

    report = compare(lambda x: turned(x, 0), in_chunks, torch.randn(12, 8))
    assert "lined up otherwise" in report.cause, report
    assert "[5:9, :]" in report.cause, report


def test_a_strided_reader_does_not_clear_the_rows_that_it_skips():
    def downsampled(h):
        return F.avg_pool1d(h.mT, 1, 2).mT + F.avg_pool1d(h.mT, 2).mT

    kept = torch.arange(12)[:, None] < 11
    report = between_layers(lambda h: downsampled(h.sin()), lambda h: downsampled(h.sin() * kept))
    assert report.culprit.op == "aten.mul", report


def test_a_random_loss_is_no_cause_of_a_lost_gradient():
    model, x = named(up=nn.Linear(8, 8), down=nn.Linear(8, 4)), torch.randn(6, 8)

    def loss(output):
        return (output * torch.rand(6, 4, generator=torch.Generator().manual_seed(0))).sum()

    report = compare(model, lambda x: model.down(model.up(x).detach()), x, loss=loss)
    assert "a gradient flows back through" in report.cause, report


def test_a_write_over_a_saved_tensor():
    class Reusing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.sin()
            ctx.slope = x.data.copy_(x.cos())
            return result

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.slope

    report = between_layers(lambda h: h.tanh().sin(), lambda h: Reusing.apply(h.tanh()))
    assert "aten.copy_ writes over a tensor that an earlier op had saved" in report.cause, report


def test_a_transposed_operand():
    report = between_layers(lambda h: h @ h.sin(), lambda h: h @ h.sin().mT, (2, 8, 8))
    assert report.culprit.op == "aten.transpose", report
    assert "transposed" in report.cause, report


def test_a_wrong_order_is_followed_back_through_an_activation():
    report = between_layers(
        lambda h: h[..., :2].repeat_interleave(4, -1).unflatten(-1, (2, 4)).sin().flatten(2),
        lambda h: h[..., :2].repeat(1, 1, 4).unflatten(-1, (2, 4)).sin().flatten(2),
    )
    assert report.culprit.op == "aten.repeat", report
    assert "axis 2 of [2, 12, 8] tiled" in report.cause, report


def test_enum_arguments_have_names():
    x, y = torch.randn(2, 9)
    report = compare(lambda x: F.mse_loss(x, y, reduction="sum"), lambda x: F.mse_loss(x, y), x)
    assert "reduction is sum in the reference and mean in the candidate" in report.cause


def test_a_resize_is_not_blamed_on_a_permute():
    def reference(h):
        image = h.permute(0, 3, 1, 2).contiguous()
        return F.interpolate(image, scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)

    def candidate(h):
        padded = F.pad(h, (0, 0, 0, 1), "constant").permute(0, 3, 1, 2)[..., :-1]
        return F.interpolate(padded, scale_factor=2, mode="bicubic").permute(0, 2, 3, 1)

    report = between_layers(reference, candidate, (2, 5, 5, 8))
    assert report.culprit.op == "aten.upsample_bicubic2d", report


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.act = nn.Conv1d(4, 8, 1), nn.GELU()
        self.norm, self.out = nn.GroupNorm(2, 8), nn.Conv1d(8, 4, 1)

    def forward(self, x):
        return self.out(self.norm(self.act(self.mix(x))))


@pytest.mark.parametrize("sampled", [False, True])
def test_padding_is_blamed_where_it_leaks(sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(other_maths, "_MOST_COMPARED", 400)
    torch.manual_seed(0)
    model, x = Frames(), torch.randn(1, 4, 40)
    report = compare(model, lambda x: model(F.pad(x, (0, 10)))[..., :40], x)
    assert report.culprit.module == "norm", report
    assert "[:, :, :40] of the candidate's" in report.cause, report


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(20, 8)
        self.scale, self.head = Apply(torch.tanh), nn.Linear(8, 5)

    def forward(self, ids):
        return self.head(self.scale(self.words(ids)) + self.places(torch.arange(ids.shape[1])))


def test_left_padding_that_shifts_positions():
    torch.manual_seed(0)
    model, ids = Positions(), torch.randperm(49)[None, :7] + 1
    report = compare(model, lambda ids: model(F.pad(ids, (5, 0)))[:, 5:], ids)
    assert report.culprit.function == "Positions.forward", report
    assert "lined up otherwise" in report.cause, report
    assert "[:, 5:, :]" in report.cause, report


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv = nn.Embedding(50, 8), nn.Linear(8, 24)

    def forward(self, ids):
        q, k, v = self.qkv(self.words(ids))[:, None].chunk(3, -1)
        angles = (torch.arange(ids.shape[1])[:, None] / torch.arange(1, 5)).repeat(1, 2)
        q, k = (
            t * angles.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin()
            for t in (q, k)
        )
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0].tanh()


def test_a_missing_mask_is_not_blamed_on_shifted_rotary_positions():
    torch.manual_seed(0)
    model, ids = Rotary(), torch.randperm(49)[None, :7] + 1
    report = compare(model, lambda ids: model(F.pad(ids, (5, 0)))[:, 5:], ids)
    assert "scaled_dot_product" in report.culprit.op, report
    assert "mixes in the positions that only the candidate has" in report.cause, report


def test_a_value_that_is_right_elsewhere_is_no_missing_step():
    def steps(first):
        return lambda h: sum((h * torch.full((8,), n)).sin() for n in (first, 3.0)) + h.cos()

    report = between_layers(steps(2.0), steps(3.0))
    assert "fill_value is 2.0 in the reference and 3.0 in the candidate" in report.cause, report


def test_a_cast_is_named_and_not_the_op_that_magnifies_its_error():
    def embed(x, t):
        return x + (t[:, None].float() / torch.arange(1, 9)).cos().to(x.dtype)

    x, t = torch.randn(6, 8).bfloat16(), 900 + 100 * torch.rand(6)
    report = compare(embed, lambda x, t: embed(x, t.to(x.dtype)), (x, t))
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten._to_copy"), report


def test_a_second_fault_is_found_behind_the_first():
    torch.manual_seed(0)
    model = named(a=nn.Linear(8, 8), f=nn.GELU(), b=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    port = copy.deepcopy(model)
    port.f, port.norm.eps = nn.SiLU(), 1e-6
    report = compare(model, port, torch.randn(6, 8))
    assert report.culprit.module == "f"
    assert explanation(report)["proof"] is None
    assert "norm" in explanation(report)["next_fault"], report
    assert "eps is 1e-05" in explanation(report)["next_fault"], report


def test_a_later_patch_hides_no_fault_before_it():
    torch.manual_seed(0)
    model = named(
        a=nn.Linear(8, 8), f=nn.GELU(), norm=nn.LayerNorm(8), g=nn.GELU(), b=nn.Linear(8, 8)
    )
    port, x = copy.deepcopy(model), torch.randn(6, 8)
    port.f, port.g = nn.GELU("tanh"), nn.GELU("tanh")
    assert "2 times in all, the results agree" in explanation(compare(model, port, x))["proof"]
    port.norm.eps = 1e-6
    report = compare(model, port, x)
    assert "eps is 1e-05" in explanation(report)["next_fault"], report


def test_the_proof_takes_two_forward_runs(monkeypatch):
    requests, run = [], TorchSide.run
    monkeypatch.setattr(TorchSide, "run", lambda s, asked: requests.append(asked) or run(s, asked))
    between_layers(torch.sin, torch.tanh)
    shadowed = [request for request in requests if request.watch is not Watch.PLAIN]
    assert [request.backward for request in shadowed] == [True, True, False, False]


def test_a_small_fault_in_a_table_is_blamed_there():
    class Table(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("rates", base ** -(torch.arange(8) / 8), persistent=False)

        def forward(self, x):
            return (torch.arange(len(x))[:, None] * self.rates).cos()

    class Ported(nn.Module):
        def forward(self, x):
            return (torch.arange(len(x))[:, None] / 1002 ** (torch.arange(8) / 8)).cos()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.a, self.b = Table(1000), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.b(x + 0.01 * self.a(x * self.table(x)))

    torch.manual_seed(0)
    model = Model()
    port = copy.deepcopy(model)
    port.table = Ported()
    assert compare(model, port, torch.randn(40, 8)).culprit.module == "table"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        chosen, out = self.gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[:, 0]
            out = out.index_add(0, rows, expert(x[rows]))
        return out.tanh()


class StackedExperts(nn.Module):
    def __init__(self, source, order):
        super().__init__()
        self.gate = source.gate
        self.weight = nn.Parameter(torch.stack([source.experts[i].weight for i in order]))
        self.bias = nn.Parameter(torch.stack([source.experts[i].bias for i in order]))

    def forward(self, x):
        chosen = self.gate(x).argmax(-1)
        return ((self.weight[chosen] @ x[..., None])[..., 0] + self.bias[chosen]).tanh()


@pytest.mark.parametrize("form", ["swapped", "renamed", "stacked"])
def test_swapped_experts(form):
    torch.manual_seed(0)
    model = named(moe=Experts(), head=nn.Linear(8, 2))
    port = copy.deepcopy(model)
    port.moe.experts[1], port.moe.experts[2] = port.moe.experts[2], port.moe.experts[1]
    if form == "renamed":
        port = named(sparse=port.moe, last=port.head)
    elif form == "stacked":
        port.moe = StackedExperts(port.moe, range(4))
    report = compare(model, port, torch.randn(60, 8))
    assert "experts.1" in report.cause, report
    assert "experts.2" in report.cause, report


def test_frozen_torchscript_is_placed_in_the_references_module():
    torch.manual_seed(0)
    model = named(a=nn.Linear(8, 8), act=nn.GELU(), b=nn.Linear(8, 8), out=nn.Tanh()).eval()
    port = copy.deepcopy(model)
    port.act = nn.GELU("tanh")
    frozen = torch.jit.freeze(torch.jit.script(port.eval()))
    report = compare(model, frozen, torch.randn(6, 8), backward=False)
    assert report.culprit.module == "act", report


class UntrackedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gate = x.sigmoid()
        ctx.save_for_backward(x)
        return x * ctx.gate

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.gate * (1 + ctx.saved_tensors[0] * (1 - ctx.gate))


def test_double_backward():
    def penalty(model):
        def run(x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

        return run

    torch.manual_seed(0)
    model = named(up=nn.Linear(8, 8), act=nn.SiLU(), down=nn.Linear(8, 1))
    port = copy.deepcopy(model)
    port.act = Apply(UntrackedGate.apply)
    report = compare(penalty(model), penalty(port), torch.randn(6, 8))
    assert (report.culprit.module, report.culprit.phase) == ("act", "backward"), report
    assert "second derivatives" in report.cause, report
    assert "gradgradcheck on UntrackedGate.apply" in str(report)


def test_updates_that_round_away():
    def average(history, dtype):
        mean = history[0].to(dtype, copy=True)
        for value in history[1:]:
            mean.sub_(0.002 * (mean - value))
        return mean.to(history.dtype)

    torch.manual_seed(0)
    history = torch.randn(64) + torch.linspace(0, 1, 150)[:, None] * torch.randn(64)
    report = compare(
        lambda h: average(h, torch.float32), lambda h: average(h, h.dtype), history.bfloat16()
    )
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten.sub_"), report
    assert "rounds away" in report.cause, report


def test_a_buffer_that_loses_the_digits_is_named():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", 7 + 0.05 * torch.rand(32))

        def forward(self, x):
            return (x.float().sigmoid() / 20 + self.offset).topk(4).indices.sort().values

    torch.manual_seed(0)
    model = Router()
    report = compare(model, copy.deepcopy(model).bfloat16(), torch.randn(64, 32).bfloat16())
    assert (report.verdict, report.culprit.tensor) == ("imprecise", "offset"), report
    assert "offset is stored in bfloat16" in report.cause, report


def test_the_effect_is_that_on_the_main_result():
    def model(scale):
        return lambda x: {"logits": x + scale * x.sin() / 100, "cache": [[scale * x.sin()]]}

    report = compare(model(1.5), model(2.5), torch.randn(20))
    assert report.to_dict()["worst"]["name"] == "output.logits"
