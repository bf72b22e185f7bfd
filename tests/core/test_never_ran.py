"""A compiler that ran the source instead was not tested."""

import contextlib

import pytest
import torch

from closecall import compare

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def broken(graph, inputs):
    raise RuntimeError("no compiler")


def compiled(function, backend="eager"):
    return torch.compile(function, backend=backend, dynamic=False)


def both(x):
    return x.sin().cos()


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("in_part", [False, True])
def test_a_suppressed_error(in_part, called_before):
    def second_graph_fails(graph, inputs):
        return broken(graph, inputs) if "cos" in graph.code or not in_part else graph.forward

    def source(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    candidate, x = compiled(source, second_graph_fails), torch.randn(8)
    with torch._dynamo.config.patch(suppress_errors=True):
        if called_before:
            candidate(x)
        report = compare(both, candidate, x)
    assert report.verdict == "inconclusive"
    assert "suppress_errors" in str(report)


def test_a_used_up_recompile_limit_in_one_of_two_regions():
    first, second = compiled(lambda x: x.sin()), compiled(lambda x: x.cos())
    with torch._dynamo.config.patch(recompile_limit=1):
        second(torch.randn(3)), second(torch.randn(4))
    report = compare(both, lambda x: second(first(x)), torch.randn(8))
    assert report.verdict == "inconclusive"
    assert "recompile limit" in str(report)
    assert compare(both, lambda x: second(first(x)), torch.randn(3)).passed
    assert compare(torch.sin, first, torch.randn(8)).passed


def test_many_shapes_are_all_compiled():
    def wrong_at_twelve(graph, inputs):
        return lambda x: [graph(x)[0] + (len(x) == 12)]

    candidate = compiled(lambda x: x.sin(), wrong_at_twelve)
    limit = torch._dynamo.config.recompile_limit
    assert all(compare(torch.sin, candidate, torch.randn(n)).passed for n in range(2, 12))
    assert compare(torch.sin, candidate, torch.randn(12)).verdict == "different"
    assert torch._dynamo.config.recompile_limit == limit


@contextlib.contextmanager
def disabled_by_variable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        yield


@pytest.mark.parametrize(
    ("switch", "named"),
    [
        (lambda: torch.compiler.set_stance("force_eager"), "force_eager"),
        (lambda: torch.compiler.set_stance("eager_on_recompile"), "stance"),
        (lambda: torch._dynamo.config.patch(disable=True), "config.disable"),
        (disabled_by_variable, "TORCHDYNAMO_DISABLE"),
    ],
)
def test_a_compiler_that_is_switched_off(switch, named):
    with switch():
        report = compare(torch.sin, compiled(lambda x: x.sin()), torch.randn(8))
    assert report.verdict == "inconclusive"
    assert named in str(report)


def test_a_reference_may_switch_the_compiler_off():
    candidate = compiled(both)

    def reference(x):
        with torch.compiler.set_stance("force_eager"):
            return candidate(x)

    assert compare(reference, candidate, torch.randn(8)).passed


def test_graph_breaks_are_no_fallback():
    def looped(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x

    def source(x):
        y = looped(x.sin())
        torch._dynamo.graph_break()
        return y.cos()

    assert compare(both, compiled(source), torch.randn(8)).passed


def test_torchscript_is_compared_once_it_has_optimised():
    def source(x):
        return x.sin() + x.sin()

    def candidate(x):
        result = scripted(x)
        graphs.append(str(torch.jit.last_executed_optimized_graph()))
        return result

    scripted, graphs = torch.jit.trace(source, torch.randn(8), check_trace=False), []
    assert compare(source, candidate, torch.randn(8)).passed
    assert "prim::profile" in graphs[0]
    assert "prim::profile" not in graphs[2]


def test_torchscript_that_is_switched_off(monkeypatch):
    """`torch.jit.script(both)` is then `both` itself."""
    monkeypatch.setenv("PYTORCH_JIT", "0")
    assert compare(both, both, torch.randn(8)).verdict == "inconclusive"
