import copy

import pytest
import torch
from torch import nn

from closecall import Error, compare_many
from closecall.spellings.derivatives import definitions
from tests.core.models import batch, mlp


def rows(report, title):
    (table,) = (t for t in report.to_dict()["tables"] if t["title"].startswith(title))
    return [tuple(row) for row in table["rows"]]


def test_copies_make_one_group():
    model = mlp()
    sides = {"a": model, "b": copy.deepcopy(model), "c": lambda x: model(x)}
    report = compare_many(sides, batch())
    assert (report.verdict, report.groups) == ("identical", [["a", "b", "c"]])


def test_sides_that_differ_from_the_reference_are_grouped_with_each_other():
    sides = {
        "left": lambda a, b, c: (a @ b) @ c,
        "right": lambda a, b, c: a @ (b @ c),
        "left again": lambda a, b, c: a.mm(b).mm(c),
        "right again": lambda a, b, c: a.mm(b.mm(c)),
    }
    report = compare_many(sides, (torch.randn(8, 9), torch.randn(9, 10), torch.randn(10, 11)))
    assert report.verdict == "rounding"
    assert report.groups == [["left", "left again"], ["right", "right again"]]
    assert report.culprit.op == "aten.mm"
    assert ("right, right again", "forward", "mm -> float32[9, 11]", None) in rows(report, "Ops")


def test_the_worst_side_gives_the_verdict_and_each_has_its_own():
    sides = {
        "var": lambda x: x.var(1, correction=0),
        "two passes": lambda x: (x - x.mean(1, True)).square().mean(1),
        "one pass": lambda x: x.square().mean(1) - x.mean(1).square(),
        "unbiased": lambda x: x.var(1),
    }
    report = compare_many(sides, torch.randn(32, 64) + 100)
    verdicts = {row[0]: row[2] for row in rows(report, "Sides")}
    assert list(verdicts.values()) == ["reference", "rounding", "imprecise", "different"]
    assert report.verdict == "different"
    assert "unbiased" in str(report).splitlines()[0]


def test_the_side_nearest_to_exact_is_named():
    sides = {"loop": lambda x: sum(x.unbind()), "wide": lambda x: x.double().sum(0).float()}
    report = compare_many(sides, torch.randn(64, 32))
    loop, wide = (row[3] for row in rows(report, "Sides"))
    assert wide < loop
    assert any("nearest to exact on these inputs: wide" in note for note in report.notes)


def test_a_reference_that_stands_alone_is_suspected():
    sides = {"odd": torch.sigmoid, "a": torch.tanh, "b": nn.Tanh()}
    assert any("may be the one at fault" in note for note in compare_many(sides, batch()).notes)


def test_other_state_other_structure_or_a_changed_input_splits_a_group():
    model = nn.Embedding(4, 3)
    damaged = copy.deepcopy(model)
    damaged.weight.data[3] = 0
    sides = {
        "model": model,
        "unused row": damaged,
        "pair": lambda i: (model(i), i),
        "overwrites": lambda i: (model(i.clone()), i.zero_())[0],
    }
    report = compare_many(sides, torch.tensor([1, 2]))
    assert report.groups == [[name] for name in sides]


def test_one_mapping_of_names_serves_sides_that_need_it_and_sides_that_do_not():
    model = nn.Sequential(nn.Linear(16, 4))
    renamed = nn.Sequential()
    renamed.head = copy.deepcopy(model[0])
    sides = {"model": model, "copy": copy.deepcopy(model), "renamed": renamed}
    assert compare_many(sides, batch(), names={"head": "0"}).verdict == "identical"
    with pytest.raises(Error, match="haed"):
        compare_many(sides, batch(), names={"haed": "0"})


def test_min_effect_passes_only_if_it_covers_every_side():
    sides = {"a": lambda x: x.exp(), "b": lambda x: x.exp() * (1 + 1e-9)}
    assert compare_many(sides, batch(), min_effect=1).passed
    assert not compare_many(sides | {"c": torch.sin}, batch(), min_effect=1).passed


def test_a_custom_backward_is_cited_by_its_own_line():
    class Third(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x / 3)
        backward = staticmethod(lambda ctx, grad: grad * (1 / 3))

    report = compare_many({"plain": lambda x: x / 3, "custom": Third.apply}, batch())
    cited = {row[1]: row[3] for row in rows(report, "Ops")}
    assert cited["ThirdBackward"].startswith("test_many.py:")
    assert cited["DivBackward0"].startswith("derivatives.yaml:")


def test_every_definition_is_a_node_of_torch_and_overloads_are_counted_as_torch_does():
    assert set(definitions()) <= set(dir(torch._C._functions))
    x = batch()
    for result, formula in ((x.sum(), "expand_symint"), (x.sum(0), "sum_backward")):
        assert formula in definitions()[result.grad_fn.name()].formula


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ([torch.sin, torch.cos], "must map names"),
        ({1: torch.sin, 2: torch.cos}, "must map names"),
        ({"a": torch.sin}, "two entries"),
        ({"a": torch.sin, "b": 3}, "side 'b' is a int"),
        ({"a": torch.sin, "b": torch.sin, "c": lambda x: 1 / 0}, "side 'c' raised"),
    ],
)
def test_bad_sides_are_refused_by_name(sides, message):
    with pytest.raises(Error, match=message):
        compare_many(sides, batch())
