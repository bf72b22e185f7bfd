"""Steps that consume the same samples in other batches: accumulation and padding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import closecall
from closecall.measure.fingerprints import measure
from closecall.recordings.judging.batches import gap_of_sums
from tests.recordings.programs import mlp

LENGTHS = (3, 9, 4, 7, 12, 2, 5, 6)


class Tagger(nn.Module):
    def __init__(self, classes, eps):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16, eps=eps)
        self.head = nn.Linear(16, classes)

    def forward(self, ids, mask):
        x = self.embed(ids)
        mean = (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
        return self.head(self.norm(x + mean))


def padded(rows, length, left):
    length = length or max(map(len, rows))
    sides = [(length - len(row), 0) if left else (0, length - len(row)) for row in rows]
    return torch.stack([nn.functional.pad(r, s) for r, s in zip(rows, sides, strict=True)])


def tagging(path, options):
    option = options.get
    model = Tagger(option("classes", 10), option("eps", 1e-5)).to(option("dtype", torch.float32))
    optimizer, size = torch.optim.AdamW(model.parameters()), 8 // option("parts", 1)
    data = [[torch.randint(1, 50, (n,)) for n in LENGTHS] for _ in range(2)]
    with closecall.record(path):
        for rows in data:
            rows = [rows[0], *rows[:-1]] if option("repeated") else rows
            for start in range(0, 8, size):
                ids = padded(rows[start : start + size], option("length"), option("left"))
                logits = model(ids, (ids > 0) | option("unmasked", False)).float()
                targets = (ids % 10).masked_fill(ids == 0, -100)
                reduction = "mean" if option("mean_of_means") else "sum"
                loss = nn.functional.cross_entropy(logits.mT, targets, reduction=reduction)
                (loss / (8 // size if option("mean_of_means") else sum(LENGTHS))).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("common", "change"),
    [
        ({}, {"parts": 4}),
        ({"dtype": torch.bfloat16}, {"parts": 4}),
        ({"parts": 2}, {"parts": 4, "length": 16}),
        ({"classes": 4000}, {"length": 16}),
        ({}, {"left": True}),
    ],
)
def test_the_same_samples_in_other_batches_are_rounding(both, common, change):
    report = both(tagging, common, common | change)
    assert report.passed, report
    assert sum(tensor.kind == "output" for tensor in report.tensors) == 2


@pytest.mark.slow
@pytest.mark.parametrize("common", [{"length": 12}, {"dtype": torch.bfloat16}])
def test_a_mean_of_means_is_placed_at_the_loss(both, common):
    report = both(tagging, common, common | {"parts": 4, "mean_of_means": True})
    assert (report.verdict, report.culprit.phase) == ("different", "forward"), report
    assert "nll_loss" in report.culprit.op
    assert "mean of means" in " ".join(str(report).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "place"),
    [({"eps": 1e-6}, "norm"), ({"repeated": True}, "rows[2]"), ({"unmasked": True}, "args[1]")],
)
def test_other_batches_hide_no_fault(both, fault, place):
    report = both(tagging, {}, {"parts": 4} | fault)
    assert report.verdict == "different", report
    assert place in (report.culprit.module, report.culprit.tensor), report


def regression(path, options):
    parts, weighted, dropout = options
    model = nn.Sequential(mlp(), nn.Dropout(dropout))
    x, y = torch.randn(12, 16), torch.randn(12, 4)
    with closecall.record(path) as run:
        for inputs, targets in zip(x.split(parts), y.split(parts), strict=True):
            loss = nn.functional.mse_loss(model(model[1](inputs)), targets)
            (loss * (len(inputs) / 12 if weighted else 1 / len(parts))).backward()
            run.keep(loss=loss)


@pytest.mark.parametrize(
    ("weighted", "dropout", "verdict"),
    [(True, 0, "rounding"), (False, 0, "different"), (True, 0.5, "inconclusive")],
)
def test_uneven_slices_of_one_tensor(both, weighted, dropout, verdict):
    report = both(regression, ([12], True, dropout), ([5, 5, 2], weighted, dropout))
    assert report.verdict == verdict, report
    assert weighted or report.culprit.op == "aten.mse_loss"


@settings(max_examples=30)
@given(st.lists(st.integers(1, 30_000), min_size=2), st.integers(-100, 60_000), st.integers(0, 40))
def test_sums_tell_padding_from_other_tokens(tokens, filler, extra):
    def sums(values):
        return measure(torch.tensor(values), None).fingerprint

    assert gap_of_sums(sums(tokens), sums([filler] * extra + tokens[::-1])) == 0
    assert gap_of_sums(sums(tokens), sums([*tokens, filler, filler + 2])) > 0


def test_a_batch_that_is_built_from_lists_a_step_early_is_an_input(both):
    def program(path, length):
        model, rows = nn.Embedding(50, 4), torch.randint(1, 50, (2, 3, 5)).tolist()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with closecall.record(path):
            batches = iter([torch.tensor([r + [0] * length for r in step]) for step in rows])
            for ids in batches:
                (model(ids) * (ids > 0)[..., None]).square().sum().backward()
                optimizer.step()

    assert both(program, 0, 3).passed


def test_a_wrong_loss_that_was_not_kept_is_placed_in_the_forward_pass(both):
    def program(path, smoothing):
        model, x, labels = mlp(), torch.randn(8, 16), torch.randint(4, (8,))
        with closecall.record(path):
            nn.functional.cross_entropy(model(x), labels, label_smoothing=smoothing).backward()

    report = both(program, 0.0, 0.01)
    assert (report.verdict, report.culprit.phase) == ("different", "forward"), report
