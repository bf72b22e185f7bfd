"""Every part of a result is compared, or named as not compared."""

import array
import collections
import datetime
import enum
import itertools
import threading
import types
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import closecall
from closecall import compare

Colour = enum.Enum("Colour", "RED BLUE")


class Result:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class PortedResult(Result):
    pass


def beside(reference, candidate):
    return compare(lambda x: (x, reference), lambda x: (x, candidate), torch.randn(4))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: collections.deque([t]),
        lambda t: collections.UserList([t]),
        lambda t: {"a": t}.values(),
        lambda t: {"a": t}.items(),
        lambda t: {t, t.cos(), t.exp()},
        lambda t: frozenset(t.round().int().tolist()),
        lambda t: (t + n for n in range(2)),
        lambda t: map(torch.sin, [t]),
        lambda t: types.MappingProxyType({"a": t}),
        lambda t: array.array("f", t.tolist()),
        lambda t: np.ma.masked_less(t.numpy(), 0),
        lambda t: np.array([*["same"] * 600, str(t[0].round()), *["same"] * 600]),
        lambda t: Result(rows=collections.deque([t])),
        lambda t: Result(score=t.sum().item()),
        lambda t: Result(_score=t.sum().item()),
        lambda t: Result(label=f"class {int(t[0])}"),
        lambda t: Result(ids=list(range(int(t[0])))),
    ],
)
def test_a_container_is_read(wrap):
    x = torch.arange(1.0, 9.0) * 1.1

    def side(factor):
        return lambda x: (x, wrap(x * factor))

    assert compare(side(2), side(3), x).verdict == "different"
    assert compare(side(2), side(2), x).verdict == "identical"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Colour.RED, Colour.BLUE),
        (torch.float32, torch.float16),
        (torch.device("cpu"), torch.device("meta")),
        (np.dtype("f4"), np.dtype("f8")),
        (range(3), range(4)),
        (slice(1), slice(2)),
        (Decimal("1." + "0" * 40 + "1"), Decimal(1)),
        (Fraction(1, 3), Fraction(1, 4)),
        (Path("a"), Path("b")),
        (datetime.date(2000, 1, 1), datetime.date(2000, 1, 2)),
        (2**70, 2**70 + 1),
        (int, float),
        (None, "text"),
        (None, 0),
        ({"cat", "dog"}, {"cat", "fox"}),
        ({Colour.RED}, {Colour.BLUE}),
        (Result(colour=Colour.RED), PortedResult(colour=Colour.BLUE)),
        (Result(count=1), PortedResult(count=2)),
    ],
)
def test_a_plain_value_is_compared(first, second):
    assert beside(first, first).verdict == "identical"
    assert beside(first, second).verdict == "different"
    assert beside(second, first).verdict == "different"


def test_none_counts_only_where_both_sides_return_it():
    x = torch.randn(4)
    assert compare(lambda x: (x, None, -x), lambda x: (x, -x), x).passed
    assert not compare(lambda x: (x, None, -x), lambda x: (x, -x, None), x).passed


def test_a_float_in_an_object_may_round():
    def side(score):
        return lambda x: Result(values=x, score=score(x).item())

    x = torch.randn(1000)
    report = compare(side(torch.sum), side(lambda x: (x / 3).flip(0).sum() * 3), x)
    assert report.verdict == "rounding"
    assert "output.score" in [tensor.name for tensor in report.tensors]


def test_an_object_of_numbers_alone_is_compared():
    report = compare(lambda x: Result(n=len(x)), lambda x: Result(n=len(x) + 1), torch.ones(2))
    assert report.verdict == "different"


def test_caches_of_two_classes_keep_their_own_counters():
    def reference(x):
        return Result(keys=x, _seen=4, dtype=torch.float32, limit=None, lock=threading.Lock())

    def candidate(x):
        return PortedResult(keys=x, _seen=0, dtype=torch.float16, limit=64)

    report = compare(reference, candidate, torch.randn(4))
    assert report.passed
    assert "output.limit" in str(report)


@pytest.mark.slow
def test_the_caches_of_transformers_raise_no_alarm():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()

    def side(cache):
        return lambda ids: model(ids, past_key_values=cache())

    plain = side(transformers.DynamicCache)
    configured = side(lambda: transformers.DynamicCache(config=config))
    assert compare(plain, configured, torch.randint(32, (1, 6))).verdict == "identical"


@pytest.mark.parametrize(
    "make",
    [
        torch.futures.Future,
        itertools.count,
        lambda: lambda: 1,
        lambda: Result(f=torch.futures.Future()),
    ],
)
def test_what_cannot_be_looked_into_is_no_pass(make):
    report = compare(lambda x: (x, make()), lambda x: (x, make()), torch.randn(4))
    assert report.verdict == "inconclusive"
    assert "output[1]" in str(report)


def test_the_callers_generator_is_not_used_up():
    batches = (n for n in range(5))
    next(batches)
    assert beside(batches, batches).verdict == "inconclusive"
    assert next(batches) == 1


def test_an_argument_in_a_deque_is_an_input():
    def side(scale):
        return lambda rows: (rows[0] * scale + (rows[0] * (1 - scale)).detach()).sum()

    rows = collections.deque([torch.ones(4, requires_grad=True)])
    assert compare(side(1), side(2), (rows,)).verdict == "different"


def test_arguments_that_cannot_be_copied_are_refused_by_name():
    cyclic = {"x": [torch.ones(2)]}
    cyclic["x"].append(cyclic)
    deep = torch.ones(2)
    for _ in range(2000):
        deep = [deep]
    for argument, told in (
        (cyclic, r"args\[0\]\.x\[1\] is args\[0\] again.* 32 deep"),
        (deep, r"args\[0\].* more than 32 deep"),
        ((n for n in range(2)), r"args\[0\] is a generator"),
    ):
        with pytest.raises(closecall.Error, match=told):
            compare(len, len, (argument,))
