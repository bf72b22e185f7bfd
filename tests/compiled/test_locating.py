"""A backend with a planted fault: is the fault put in the right backend, module, op and line?"""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall
from closecall.backends.compile import bench
from closecall.backends.compile.places import narrow
from tests.compiled.planted import Net, gelu_with_half_the_gradient, swapping, tanh_gelu, twins

WRONG_GELU = swapping(F.gelu, tanh_gelu)


def line_of(culprit):
    file, _, number = culprit.source.rpartition(":")
    return linecache.getline(file, int(number))


def whole(model):
    return torch.compile(model, backend=WRONG_GELU, fullgraph=True)


def nested(model):
    model.gate = torch.compile(model.gate, backend=WRONG_GELU)
    return model


def in_place(model):
    model.gate.compile(backend=WRONG_GELU)
    return model


def in_a_closure(model):
    step = torch.compile(lambda x: model(x), backend=WRONG_GELU)
    return lambda x: step(x)


def with_dynamic_shapes(model):
    return torch.compile(model, backend=WRONG_GELU, dynamic=True)


@pytest.mark.parametrize("compiled", [whole, nested, in_place, in_a_closure, with_dynamic_shapes])
@pytest.mark.slow
def test_the_op_is_found_however_the_side_was_compiled(compiled):
    model, twin, x = twins()
    report = closecall.compare(model, compiled(twin), (x,))
    culprit = report.culprit
    assert report.verdict == "different"
    assert (culprit.phase, culprit.module, culprit.op) == ("forward", "gate", "gelu")
    assert "F.gelu(gate)" in line_of(culprit)
    assert "swapper backend miscompiles the candidate (right: eager, aot_eager" in cause(report)


def cause(report):
    return report.to_dict()["cause"]


@pytest.mark.slow
def test_the_fault_may_be_in_the_reference():
    model, twin, x = twins()
    report = closecall.compare(whole(model), torch.compile(twin, backend="aot_eager"), (x,))
    assert report.culprit.op == "gelu"
    assert "miscompiles the reference" in cause(report)


def test_a_fault_in_backward_is_put_on_its_forward_line():
    model, twin, x = twins()
    backend = swapping(F.gelu, gelu_with_half_the_gradient)
    culprit = closecall.compare(model, torch.compile(twin, backend=backend), (x,)).culprit
    assert (culprit.phase, culprit.module, culprit.op) == ("backward", "gate", "gelu")


@pytest.mark.slow
def test_a_fault_after_a_graph_break():
    class Broken(Net):
        def forward(self, x):
            hidden = self.embed(x).sin()
            torch._dynamo.graph_break()
            return self.head(self.gate(hidden))

    model, twin, x = twins(Broken)
    culprit = closecall.compare(model, torch.compile(twin, backend=WRONG_GELU), (x,)).culprit
    assert (culprit.module, culprit.op) == ("gate", "gelu")


@pytest.mark.slow
def test_a_fault_inside_an_autocast_block():
    class Mixed(Net):
        def forward(self, x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return super().forward(x)

    def through_autograd(graph, inputs):
        wrong = swapping(F.gelu, F.relu)(graph, inputs)
        return torch._dynamo.lookup_backend("aot_eager")(wrong, inputs)

    model, twin, x = twins(Mixed)
    compiled = torch.compile(twin, backend=through_autograd)
    assert closecall.compare(model, compiled, (x,), backward=False).culprit.op == "gelu"


@pytest.mark.slow
def test_of_a_fault_in_every_layer_the_first_is_named():
    def stack():
        return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(6, 6), nn.GELU())))

    model, twin, x = twins(stack)
    backend = swapping(F.gelu, lambda x, approximate: tanh_gelu(x))
    assert (
        closecall.compare(model, torch.compile(twin, backend=backend), (x,)).culprit.module == "1"
    )


@pytest.mark.slow
def test_another_epsilon_is_other_maths_not_lost_digits():
    def stack():
        return nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 64), nn.LayerNorm(64))

    model, twin, x = twins(stack)
    backend = swapping(F.layer_norm, lambda *args: F.layer_norm(*args[:-1], 1e-2))
    report = closecall.compare(model, torch.compile(twin, backend=backend), (x,), backward=False)
    assert report.verdict == "different"


def test_a_fault_of_the_source_is_not_put_on_the_compiler():
    model, twin, x = twins()
    twin.mix.forward = lambda h: F.linear(h, twin.mix.weight, -twin.mix.bias)
    report = closecall.compare(model, torch.compile(twin, backend="aot_eager"), (x,))
    assert (report.verdict, report.culprit.module) == ("different", "mix")
    assert "backend" not in (cause(report) or "")


@pytest.mark.slow
def test_a_fault_that_any_cut_removes_is_not_pinned_on_an_op():
    def only_when_whole(graph, inputs):
        linears = [node for node in graph.graph.nodes if node.target is F.linear]
        return WRONG_GELU(graph, inputs) if len(linears) == 3 else graph

    model, twin, x = twins()
    report = closecall.compare(model, torch.compile(twin, backend=only_when_whole), (x,))
    assert report.verdict == "different"
    assert (report.culprit.module, report.culprit.op) == (None, None)


def test_an_experiment_that_raises_is_listed_and_proves_nothing():
    def picky(graph, inputs):
        if sum(node.target is F.linear for node in graph.graph.nodes) < 3:
            raise RuntimeError("too small")
        return WRONG_GELU(graph, inputs)

    model, twin, x = twins()
    report = closecall.compare(model, torch.compile(twin, backend=picky), (x,))
    assert report.culprit.op is None
    assert any(note.startswith("could not be tried") for note in report.notes)


def test_out_of_time_the_verdict_stands_and_the_rest_is_listed(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS_ALLOWED", 0)
    model, twin, x = twins()
    report = closecall.compare(model, whole(twin), (x,))
    assert (report.verdict, report.culprit.op) == ("different", None)
    assert "stale" not in cause(report)
    assert any("not tried" in note and "a fresh compile" in note for note in report.notes)


def test_narrowing_finds_every_stretch():
    steps = list(range(11))
    for first in steps:
        for last in steps[first:]:
            found = narrow(steps, lambda part, ends=(first, last): set(ends) <= set(part))
            assert found == steps[first : last + 1]
