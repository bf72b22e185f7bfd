"""Near-ties and exact ties are rounding; a decision that is really another one is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import compare
from tests.core.models import SEEDS, Apply, batch, mlp, notes, rewritten

DECISIONS = {
    "relu": torch.relu,
    "in-place relu": nn.ReLU(inplace=True),
    "hardtanh": F.hardtanh,
    "abs": torch.abs,
    "top-k": lambda h: h * torch.zeros_like(h).scatter(-1, h.topk(4).indices, 1),
    "sort": lambda h: h.sort(-1).values,
    "amax": lambda h: h - h.amax(-1, keepdim=True),
    "max pool": lambda h: F.max_pool1d(h[None], 3, 1, 1)[0],
    "round": lambda h: h + ((4 * h).round() / 4 - h).detach(),
    "integer cast": lambda h: h * (3 * h).long(),
    "remainder": lambda h: h % 0.75,
    "item": lambda h: h / h.abs().max().item(),
    "mask": lambda h: h * h[h > 0.3].mean(),
    "branch": lambda h: h * sum(1 for value in h[:, 0] if value > 0.1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("decision", DECISIONS)
def test_flipped_decisions_are_rounding(decision, dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        model = mlp(dtype, Apply(DECISIONS[decision]))
        report = compare(model, rewritten(model), batch(dtype, 64))
        assert report.verdict == "rounding", f"seed {seed}\n{report}"


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_small_bug_is_seen_among_flips(decision):
    model = mlp(torch.bfloat16, Apply(DECISIONS[decision]))
    port = rewritten(model)
    port.norm.eps = 1e-4
    report = compare(model, port, batch(torch.bfloat16, 64))
    assert (report.verdict, report.culprit.module) == ("different", "norm"), report


def test_flips_are_reported():
    model = mlp(torch.bfloat16, nn.ReLU())
    assert "near-tie" in notes(compare(model, rewritten(model), batch(torch.bfloat16, 256)))


def test_a_flip_may_change_a_shape():
    model = mlp(torch.bfloat16)
    port, x = rewritten(model), batch(torch.bfloat16, 512)
    limit = next(t / 20 for t in range(20) if (model(x) > t / 20).sum() != (port(x) > t / 20).sum())
    report = compare(model, port, x, select=lambda y: y[y > limit])
    assert report.verdict == "rounding", report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exact_ties_are_rounding(dtype):
    def scale(w):
        return w.abs().amax(-1, keepdim=True) / 127

    for seed in SEEDS:
        torch.manual_seed(seed)
        report = compare(
            lambda w: (w / scale(w)).round() * scale(w),
            lambda w: (w * (1 / scale(w))).round() * scale(w),
            torch.randn(128, 128).to(dtype),
        )
        assert report.verdict == "rounding", report


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda x: x * (x >= 0.5), lambda x: x * (x > 0.5)),
        (lambda x: x.round(), lambda x: (x + 0.5).floor()),
        (lambda x: x.argmax(-1), lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1)),
        (lambda x: x.amax(-1), lambda x: x.max(-1).values),
        (lambda x: x.relu(), lambda x: torch.maximum(x, torch.zeros_like(x))),
    ],
)
def test_another_rule_for_true_ties_is_different(reference, candidate):
    x = (torch.randint(-4, 5, (16, 16)) / 4).requires_grad_()
    assert compare(reference, candidate, x).verdict == "different"


def test_a_downcast_that_only_moves_decisions_is_imprecise():
    weight = torch.randn(16, 200)
    report = compare(
        lambda x: (x @ weight).argmax(-1),
        lambda x: (x @ weight).bfloat16().argmax(-1),
        torch.randn(512, 16),
    )
    assert report.verdict == "imprecise", report
    assert "bfloat16" in report.cause


def test_float8_rounding_is_part_of_the_maths():
    def quantised(dtype):
        return Apply(lambda h: h.to(dtype).to(h.dtype))

    model = mlp(act=quantised(torch.float8_e4m3fn))
    port, x = rewritten(model), batch()
    assert compare(model, rewritten(port, "down"), x, backward=False).verdict == "rounding"
    for other in (quantised(torch.float8_e5m2), nn.Identity()):
        port.act = other
        assert compare(model, port, x, backward=False).verdict == "different"


def test_fake_quantisation_is_part_of_the_maths():
    def quantised(step):
        return Apply(lambda h: torch.fake_quantize_per_tensor_affine(h, step, 0, -128, 127))

    model = mlp(act=quantised(0.05))
    port, x = rewritten(model), batch()
    assert compare(model, port, x).verdict == "rounding"
    port.act = quantised(0.051)
    assert compare(model, port, x).verdict == "different"


def test_rounding_by_a_magic_number_is_rounding_to_integers():
    model = mlp(act=Apply(lambda h: (8 * h).round()))
    port = rewritten(model, "down")
    port.act = Apply(lambda h: (8 * h + 12582912.0) - 12582912.0)
    assert compare(model, port, batch(), backward=False).verdict == "rounding"


def test_a_bit_cast_is_named():
    model = mlp(act=Apply(torch.abs))
    port = rewritten(model)
    port.act = Apply(lambda h: (h.view(torch.int32) & 0x7FFFFFFF).view(torch.float32))
    report = compare(model, port, batch(), backward=False)
    assert report.verdict == "rounding"
    assert "bit cast" in str(report)
    port.act = Apply(lambda h: (h.view(torch.int32) & 0x7FFF0000).view(torch.float32))
    assert not compare(model, port, batch(), backward=False).passed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ids_that_pass_through_half_precision_are_imprecise(dtype):
    table = nn.Embedding(4096, 8).to(dtype)
    report = compare(table, lambda ids: table(ids.to(dtype).long()), torch.arange(4000))
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten._to_copy")


def test_a_causal_mask_from_bfloat16_positions_is_imprecise():
    def attend(dtype):
        at = lambda x: torch.arange(len(x), dtype=dtype)  # noqa: E731
        return lambda x: x.masked_fill(at(x)[:, None] < at(x), -torch.inf).softmax(-1)

    report = compare(attend(torch.int64), attend(torch.bfloat16), torch.randn(300, 300).bfloat16())
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten.arange")


def test_saturation_that_ruins_a_decision_is_imprecise():
    x = (torch.randn(64, 32) + 10).bfloat16()
    report = compare(lambda x: x.argmax(-1), lambda x: x.sigmoid().argmax(-1), x)
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten.sigmoid")


def test_one_flip_that_changes_all_later_tokens_is_rounding():
    def generate(model):
        def run(tokens):
            history = [tokens]
            for _ in range(20):
                history.append(model(history[-1]).argmax(-1))
            return torch.stack(history)

        return run

    for seed in SEEDS:
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(200, 16), mlp(), nn.Linear(8, 200)).bfloat16()
        assert compare(generate(model), generate(rewritten(model, "1.up")), torch.arange(6)).passed
