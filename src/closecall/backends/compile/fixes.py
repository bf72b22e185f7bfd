"""Which backend first shows a fault, and which of inductor's passes or settings removes it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from closecall.backends.compile import private
from closecall.backends.compile.bench import Bench
from closecall.backends.compile.graphs import FxOp, Plan, Recompiler, traced_value
from closecall.backends.symptom import Outcome

# Each adds one stage of the compiler to the one before it.
_BACKENDS = ("eager", "aot_eager", "aot_eager_decomp_partition")

OWN_RANDOM_NUMBERS = {"fallback_random": True}
# Inductor's optimisations, switched off. The narrower ones come first, as they say more.
_SETTINGS: Mapping[str, Any] = {
    "triton.cudagraphs": False,
    "freezing": False,
    "layout_optimization": False,
    "cpp.simdlen": 1,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "comprehensive_padding": False,
    "split_reductions": False,
    "emulate_precision_casts": True,
    "joint_graph_constant_folding": False,
    "pattern_matcher": False,
    "max_fusion_size": 1,
}


class BackendsTried(NamedTuple):
    right: list[str]
    # The first backend that shows the fault; None for the caller's own.
    wrong: str | None


class Fix(NamedTuple):
    # As torch.compile takes it.
    argument: str
    options: Mapping[str, Any] = {}
    static: bool = False

    def plan(self, steps: Sequence[FxOp]) -> Plan:
        backend = functools.partial(private.with_options, options=self.options)
        return Plan(steps, backend, self.static)


def plan_with(backend: str | None, steps: Sequence[FxOp]) -> Plan:
    if backend is None:
        return Plan(steps)
    # Interpreting a graph is all that the eager backend does.
    return Plan(() if backend == "eager" else steps, lambda _: private.named_backend(backend))


def try_backends(bench: Bench, recompiler: Recompiler) -> BackendsTried:
    own = {private.backend_name(graph.backend) for graph in recompiler.graphs}
    right: list[str] = []
    for name in _BACKENDS:
        if own == {name}:
            return BackendsTried(right, name)
        plan = plan_with(name, recompiler.steps())
        if (trace := bench.run(f"the {name} backend", recompiler.following(plan))) is None:
            continue
        outcome = bench.symptom.outcome(trace)
        # Every backend builds on the eager one; a later one may have a fault of its own.
        if outcome is Outcome.SHOWS and (name == "eager" or bench.symptom.reproduces(trace)):
            return BackendsTried(right, name)
        if outcome is Outcome.GONE:
            right.append(name)
    return BackendsTried(right, None)


def find_fix(bench: Bench, recompiler: Recompiler, steps: Sequence[FxOp]) -> tuple[Fix | None, int]:
    """A fix for the whole side, and how many were tried. Each is first tried on `steps` alone."""
    passes: list[str] = []
    with private.noticing_passes(passes):
        again = bench.test("those ops again", recompiler.following(Plan(steps)))
    if again is not Outcome.SHOWS:
        return None, 0
    tried, everything = 0, recompiler.steps()
    for fix in _fixes(steps, passes):
        for part in (steps, everything) if len(steps) < len(everything) else (steps,):
            outcome = bench.test(fix.argument, recompiler.following(fix.plan(part)))
            if outcome is not Outcome.GONE:
                break
        else:
            return fix, tried + 1
        tried += outcome is Outcome.SHOWS
    return None, tried


def with_inductor(options: Mapping[str, Any]) -> Fix:
    return Fix(f"options={dict(options)!r}".replace("'", '"'), options)


def _fixes(steps: Sequence[FxOp], passes: Sequence[str]) -> Iterator[Fix]:
    if any(_is_symbolic(traced_value(node)) for step in steps for node in step.nodes):
        yield Fix("dynamic=False", static=True)
    chosen = private.inductor_options(steps[0].graph.backend)
    if chosen is None:
        return
    ambient = private.inductor_settings()
    current = {**ambient, **chosen}
    if "disabled_passes" in current:
        for name in passes:
            names = ",".join(filter(None, (current["disabled_passes"], name)))
            yield with_inductor({"disabled_passes": names})
    for name, value in ({name: ambient[name] for name in chosen} | dict(_SETTINGS)).items():
        if current.get(name, value) != value:
            yield with_inductor({name: value})


def _is_symbolic(value: object) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
    return any(isinstance(size, torch.SymInt) for size in sizes)
