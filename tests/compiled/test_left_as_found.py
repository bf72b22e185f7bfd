"""What is judged is the compiled code, and it is still there afterwards."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo import eval_frame

import closecall
from tests.compiled.planted import Counting, Net, twins


def settings():
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
    return [c.get_config_copy() for c in configs], eval_frame._callback_from_stance


def still_compiled(compiled, backend, x):
    calls, compiles = backend.calls, backend.compiles
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
    return (backend.calls, backend.compiles) == (calls + 1, compiles)


@pytest.mark.parametrize(("called_before", "fullgraph"), [(False, True), (True, False)])
def test_the_callers_graph_is_judged_and_kept(called_before, fullgraph):
    model, twin, x = twins()
    backend = Counting()
    compiled = torch.compile(twin, backend=backend, fullgraph=fullgraph)
    if called_before:
        compiled(x)
    before = settings()
    # The source is right, so an eager fallback would have passed.
    assert closecall.compare(model, compiled, (x,)).culprit.op == "gelu"
    assert still_compiled(compiled, backend, x)
    assert settings() == before


@pytest.mark.skipif(
    not hasattr(eval_frame, "_next_isolate_recompiles_id"), reason="dynamo has one shared limit"
)
@pytest.mark.slow
def test_diagnoses_use_up_none_of_the_recompile_limit():
    model, twin, x = twins()
    backend = Counting()
    compiled = torch.compile(twin, backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(3):
            assert closecall.compare(model, compiled, (x,)).culprit.op == "gelu"
        assert len(eval_frame._get_cache_entries_for_region(Net.forward, -1)) == 1
        compiles = backend.compiles
        compiled(x[:2])
    assert backend.compiles == compiles + 1


def test_an_interrupt_leaves_it_compiled():
    model, twin, x = twins()
    backend = Counting()

    def interrupted(graph, inputs):
        if backend.compiles == 3:
            raise KeyboardInterrupt
        return backend(graph, inputs)

    compiled = torch.compile(twin, backend=interrupted)
    compiled(x)
    before = settings()
    with pytest.raises(KeyboardInterrupt):
        closecall.compare(model, compiled, (x,))
    assert still_compiled(compiled, backend, x)
    assert settings() == before


def test_a_side_past_its_recompile_limit_is_not_passed_off_as_compiled():
    model, twin, x = twins()
    compiled = torch.compile(twin, backend=Counting(), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(x[:2])
        report = closecall.compare(model, compiled, (x,))
    assert report.verdict == "inconclusive"
    assert "uncompiled" in str(report)


def test_an_input_marked_dynamic_reaches_the_callers_graph():
    model, twin, x = twins()
    torch._dynamo.mark_dynamic(x, 0)
    shapes = []

    def noting(graph, inputs):
        shapes.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    closecall.compare(model, torch.compile(twin, backend=noting), (x,))
    assert shapes == [True]
