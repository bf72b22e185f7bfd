"""The search for conditions, on outcomes that a known rule decides."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from closecall.sweeps.conditions.axes import every_spot, grid_size, make_axis
from closecall.sweeps.conditions.rules import listing
from closecall.sweeps.conditions.search import MOST_CELLS, search

GRID = {"size": range(1, 201), "bias": [True, False], "mode": ["a", "b", "c"]}


def point(axes, spot):
    return {axis.name: axis.values[at] for axis, at in zip(axes, spot, strict=True)}


def surveyed(values, outcome):
    axes = [make_axis(name, listed, list(values)) for name, listed in values.items()]
    if isinstance(outcome, str):
        code = compile(outcome, "<rule>", "eval")
        outcome = lambda **point: eval(code, point)  # noqa: E731
    survey = search(
        axes, lambda spots: [str(outcome(**point(axes, spot))) for spot in spots], lambda: False
    )
    texts = {label: rule and rule.text(axes) for label, rule in survey.rules.items()}
    return axes, survey, texts


def assert_exact(axes, texts, rule):
    """Over the whole grid, each condition that was found holds just where its outcome occurs."""
    truth = compile(rule, "<rule>", "eval")
    found = {label: compile(text, "<found>", "eval") for label, text in texts.items() if text}
    for spot in every_spot(axes):
        values = point(axes, spot)
        label = str(eval(truth, values))
        assert label in texts, (rule, spot)
        assert all(bool(eval(c, values)) == (k == label) for k, c in found.items()), (texts, spot)


@pytest.mark.parametrize(
    "rule",
    [
        "size >= 83 and not bias",
        "size % 32 == 1",
        "size % 32 == 1 and not bias and mode == 'c'",
        "size == 137",
        "size >= 65 and size % 8 != 0",
        "size >= 40 and size <= 90 and mode != 'a'",
        "(size >= 151 and bias) or (size % 8 == 3 and mode == 'b')",
        "size % 23 == 5",
        "not bias and ((size >= 125 and mode == 'b') or (size % 8 == 2 and mode == 'c'))",
    ],
)
def test_a_simple_rule_is_found_word_for_word_in_half_the_cells(rule):
    axes, survey, texts = surveyed(GRID, rule)
    assert texts["True"] == rule
    assert len(survey.outcomes) <= grid_size(axes) / 2
    assert_exact(axes, texts, rule)


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ({"n": range(1, 10**9), "flag": [True, False]}, "n >= 123456789 and flag"),
        ({"n": range(1, 10**5)}, "n % 32 == 1"),
        ({"h": range(1, 60), "w": range(1, 60)}, "h * w >= 1024"),
        ({"h": range(1, 60), "w": range(1, 60), "k": [1, 3, 5]}, "h > w and k == 3"),
        ({"eps": [1e-3, 1e-8, 1e-5, 1e-12]}, "eps <= 1e-08"),
        ({"pad": [None, 0, "same"]}, "pad is None"),
    ],
)
def test_long_axes_and_rules_of_two_axes(values, rule):
    _, survey, texts = surveyed(values, rule)
    assert texts["True"] == rule
    assert len(survey.outcomes) < 600


@pytest.mark.parametrize(
    "rule",
    [
        "2 if size > 120 and mode == 'a' else int(size > 30 and bias)",
        "size % 32 == 27 and bias and mode == 'b' or mode == 'c'",
        "size < 103 or not bias and mode != 'a' and size % 4 == 1 or bias and mode == 'b'",
    ],
)
def test_three_outcomes_and_terms_that_hide_each_others_edges(rule):
    axes, _, texts = surveyed(GRID, rule)
    assert all(texts.values())
    assert_exact(axes, texts, rule)


def test_every_value_and_every_unordered_pair_is_covered():
    values = {"n": range(300), "a": list("wxyz"), "b": list("pqr"), "c": [True, False]}
    _, survey, texts = surveyed(values, "False")
    assert texts == {"False": "True"}
    assert len({spot[0] for spot in survey.outcomes}) == 300
    for one, two in itertools.combinations((1, 2, 3), 2):
        pairs = {(spot[one], spot[two]) for spot in survey.outcomes}
        assert len(pairs) == len([*values.values()][one]) * len([*values.values()][two])


@pytest.mark.parametrize("length", [110, pytest.param(20_000, marks=pytest.mark.slow)])
def test_noise_gets_no_rule(length):
    chance = random.Random(1)
    values = {"size": range(length), "bias": [True, False]}
    axes, survey, texts = surveyed(values, lambda **_: chance.random() < 0.2)
    assert texts == {"True": None, "False": None}
    assert (len(survey.outcomes) == grid_size(axes)) == (grid_size(axes) <= MOST_CELLS)


@pytest.mark.parametrize(
    "values",
    [
        ["it's", 'say "hi"', "a\nb", "__import__('os').abort()", "\x1b[2J", ""],
        [torch.float32, torch.bfloat16, torch.float64],
        [torch.relu, torch.tanh, torch.nn.GELU],
        [torch.nn.ReLU(), torch.nn.GELU(), torch.nn.GELU("tanh")],
        [lambda: 1, lambda: 2, object()],
        [(3, 3), (1, 3), [3, 3], {"k": 3}],
        [1, True, 1.0, "1"],
        [float("nan"), float("inf"), 0.0, -0.0],
        [torch.zeros(2), torch.zeros(3)],
        [torch.zeros(200), torch.ones(200)],
    ],
)
@pytest.mark.parametrize("name", ["value", "str"])
def test_a_condition_is_python_whatever_the_values(values, name):
    for index, chosen in enumerate(values):
        axes, _, texts = surveyed({name: values}, lambda chosen=chosen, **p: p[name] is chosen)
        expected = [value is chosen for value in values]
        for text in (texts["True"], listing(axes, [(index,)])):
            assert [bool(eval(text, {name: value})) for value in values] == expected


@st.composite
def grids_and_rules(draw, longest, flags, most_terms):
    start, length = draw(st.integers(0, 20)), draw(st.integers(12, longest))
    values = {"n": range(start, start + length)}
    values |= {f"flag{i}": [True, False] for i in range(draw(st.integers(1, flags)))}
    values["mode"] = list("abcd")[: draw(st.integers(2, 4))]

    def test_of(name):
        if name == "mode":
            sign = draw(st.sampled_from(["==", "!="]))
            return f"mode {sign} {draw(st.sampled_from(values[name]))!r}"
        if name != "n":
            return draw(st.sampled_from([name, f"not {name}"]))
        period = draw(st.sampled_from([2, 3, 4, 8]))
        # A fault in one or two values of one line is beyond any sample.
        edge = draw(st.sampled_from(values["n"][length // 5 : -length // 5]))
        remainder = f"n % {period} {draw(st.sampled_from(['==', '!=']))} {edge % period}"
        return draw(st.sampled_from([f"n >= {edge}", f"n < {edge}", remainder]))

    names = st.lists(st.sampled_from(list(values)), min_size=1, max_size=3, unique=True)
    terms = draw(st.lists(names, min_size=1, max_size=most_terms))
    return values, " or ".join(" and ".join(map(test_of, term)) for term in terms)


@given(grids_and_rules(longest=24, flags=1, most_terms=4))
def test_on_small_grids_any_rule_is_exact_or_not_found(drawn):
    axes, _, texts = surveyed(*drawn)
    assert_exact(axes, texts, drawn[1])


@pytest.mark.slow
@settings(max_examples=30)
@given(grids_and_rules(longest=250, flags=2, most_terms=2))
def test_on_large_grids_any_rule_is_exact_or_not_found(drawn):
    axes, _, texts = surveyed(*drawn)
    assert_exact(axes, texts, drawn[1])
    assert " or " in drawn[1] or all(texts.values())
