"""The culprit is found by value, whatever the candidate calls its parts or how it cuts them."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from closecall import compare
from tests.core.models import DTYPES, Apply, batch, mlp, named, rewritten


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def merge(self, heads):
        return heads.transpose(0, 1).flatten(1)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (2, 8)).transpose(0, 1) for t in self.project(x))
        return x + self.out(self.merge((q @ k.mT / 8**0.5).softmax(-1) @ v))


class Fused(Attention):
    def __init__(self, source):
        nn.Module.__init__(self)
        self.qkv, self.out = nn.Linear(16, 48), copy.deepcopy(source.out)
        parts = source.q, source.k, source.v
        self.qkv.weight.data = torch.cat([part.weight.data for part in parts])
        self.qkv.bias.data = torch.cat([part.bias.data for part in parts])

    def project(self, x):
        return self.qkv(x).chunk(3, -1)


def transformer(dtype=torch.float32):
    return named(first=Attention(), norm=nn.LayerNorm(16), second=Attention(), head=mlp()).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_qkv(dtype):
    model, x = transformer(dtype), batch(dtype)
    port = copy.deepcopy(model)
    port.first, port.second = Fused(model.first), Fused(model.second)
    for sides in ((model, port), (port, model)):
        report = compare(*sides, x)
        assert report.passed, report
        assert "not compared" not in str(report)
    port.head.norm.eps = 1e-6
    report = compare(model, port, x)
    assert (report.verdict, report.culprit.module) == ("different", "head.norm")
    assert "eps is 1e-05 in the reference and 1e-06 in the candidate" in report.cause


def test_renamed_and_restructured_modules():
    model = mlp(torch.bfloat16)
    twin = rewritten(model)
    port = named(encoder=nn.Sequential(twin.up, twin.norm), decoder=named(f=twin.act, g=twin.down))
    report = compare(model, port, batch(torch.bfloat16))
    assert report.verdict == "rounding"
    assert "7 gradients" in str(report)
    port.decoder.f = nn.GELU("tanh")
    report = compare(model, port, batch(torch.bfloat16))
    assert report.culprit.module == "decoder.f"
    assert "erf form" in report.cause


def test_chunked_evaluation():
    model = named(first=mlp(), widen=nn.Linear(8, 16), second=mlp())
    port = copy.deepcopy(model)
    port.second.norm.eps = 1e-6

    def chunked(x):
        return torch.cat([port(part) for part in x.split(7)])

    assert compare(model, chunked, batch()).culprit.module == "second.norm"
    assert compare(chunked, model, batch()).culprit.module == "second.norm"


def test_results_written_slice_by_slice():
    def tiled(h):
        out = torch.empty_like(h)
        for start in range(0, len(h), 8):
            out[start : start + 8] = F.gelu(h[start : start + 8])
        return out

    model = named(first=mlp(), widen=nn.Linear(8, 16), second=mlp())
    port = copy.deepcopy(model)
    port.first.act, port.second.act = Apply(tiled), nn.SiLU()
    assert compare(model, port, batch()).culprit.module == "second.act"


def test_the_line_and_function_are_named():
    def leaky(h):
        return F.leaky_relu(h, 0.2)

    model = mlp(act=nn.LeakyReLU(0.1))
    port = rewritten(model)
    port.act = Apply(leaky)
    culprit = compare(model, port, batch()).culprit
    assert (culprit.phase, culprit.module, culprit.op) == ("forward", "act", "aten.leaky_relu")
    assert culprit.function.endswith("leaky")
    assert culprit.source == f"{__file__}:{inspect.getsourcelines(leaky)[1] + 1}"


def test_an_omitted_step_is_blamed_and_not_the_next_one():
    model = mlp()
    port = rewritten(model)
    port.act = nn.Identity()
    report = compare(model, port, batch())
    assert report.culprit.module == "act"
    assert "no such step" in report.cause


def test_a_wrong_rearrangement_is_blamed_and_not_its_consumer():
    class Scrambled(Attention):
        def merge(self, heads):
            return heads.reshape(-1, 16)

    model = transformer()
    port = copy.deepcopy(model)
    port.second.__class__ = Scrambled
    culprit = compare(model, port, batch()).culprit
    assert (culprit.module, culprit.function.rpartition(".")[2]) == ("second", "merge")


def test_a_wrong_sign_is_located():
    model = mlp(act=Apply(torch.tanh))
    port = rewritten(model)
    port.act = Apply(lambda h: -h.tanh())
    assert compare(model, port, batch()).culprit.module == "act"


class WrongTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.tanh()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (1 - 0.999 * ctx.saved_tensors[0].tanh() ** 2)


@pytest.mark.parametrize("recompute", [None, False, True])
def test_a_wrong_backward(recompute):
    model = mlp(torch.bfloat16, nn.Tanh())
    port = rewritten(model)
    port.act = Apply(WrongTanh.apply)
    side = port if recompute is None else lambda x: checkpoint(port, x, use_reentrant=recompute)
    culprit = compare(model, side, batch(torch.bfloat16)).culprit
    assert (culprit.phase, culprit.module) == ("backward", "act")
    assert culprit.function == "WrongTanh.backward"


@pytest.mark.parametrize("branch", ["q", "k", "v"])
def test_a_detached_branch(branch):
    class Detached(nn.Linear):
        def forward(self, x):
            return super().forward(x.detach())

    model = transformer()
    port = copy.deepcopy(model)
    getattr(port.second, branch).__class__ = Detached
    culprit = compare(model, port, batch()).culprit
    assert (culprit.phase, culprit.module) == ("backward", f"second.{branch}")


def test_a_missing_gradient_term_is_not_blamed_on_the_next_one():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16)

        def forward(self, x):
            return x + self.mix(self.norm(x))

    class Detached(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.detach())

    model = named(up=nn.Linear(16, 16), first=Block(), second=Block())
    port = copy.deepcopy(model)
    port.first.norm.__class__ = Detached
    assert compare(model, port, batch()).culprit.module == "first.norm"


def test_an_overwritten_saved_tensor():
    def in_place_scale(h):
        result = 2 * h
        h.data.mul_(2)
        return result

    model = named(up=nn.Linear(16, 8), act=nn.Tanh(), scale=Apply(lambda h: 2 * h))
    port = copy.deepcopy(model)
    port.scale = Apply(in_place_scale)
    report = compare(model, port, batch())
    assert report.culprit.module == "scale"
    assert "saved" in report.cause


def test_where_error_is_made_is_told_from_where_it_is_amplified():
    model = named(up=nn.Linear(16, 32), shift=Apply(lambda h: h + 40), norm=nn.LayerNorm(32))
    port = copy.deepcopy(model)
    port.shift = Apply(lambda h: (h + 40).half().float())
    report = compare(model, port, batch())
    assert (report.verdict, report.culprit.module) == ("imprecise", "shift")


def test_rounding_names_where_the_bits_part():
    model = mlp()
    assert compare(model, rewritten(model, "down"), batch()).culprit.module == "down"


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, torch.randn(24, 16)),
        lambda model: torch.export.export(model, (torch.randn(24, 16),)),
    ],
    ids=["scripted", "traced", "exported"],
)
def test_torchscript_and_exported_models(convert):
    model, x = mlp(), batch()
    assert compare(model, convert(copy.deepcopy(model)), x).verdict == "identical"
    port = copy.deepcopy(model)
    port.norm.eps = 1e-6
    report = compare(model, convert(port), x)
    assert (report.verdict, report.culprit.module) == ("different", "norm")


@pytest.mark.slow
def test_where_bits_part_is_not_guessed_from_the_source_of_compiled_code():
    def other_rounding(graph, inputs):
        return lambda x: tuple(y.float() for y in graph(x.double()))

    compiled = torch.compile(lambda x: x.sin().exp().cos() * (1 / 3), backend=other_rounding)
    report = compare(lambda x: x.sin().exp().cos() / 3, compiled, torch.randn(500))
    assert (report.verdict, report.culprit) == ("rounding", None)
