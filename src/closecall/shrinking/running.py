"""Running a snippet as its script would. `trials` calls these functions in a worker process."""

import contextlib
import functools
import importlib
import io
import linecache
import logging
import operator
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.trial import Trial
from closecall.host.global_state import seeded_and_restored
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.comparison import Options
from closecall.shadow.call import plan_for
from closecall.shrinking import assertion, launches, source
from closecall.shrinking.snippet import Snippet
from closecall.types.errors import Error
from closecall.types.finding import Verdict
from closecall.types.precision import EQUAL_IN_FLOAT64, FLOAT32, FLOAT64, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES

# With this much noise, a gap stands out just where the judge's exact test sees one.
FLOAT64_NOISE = EQUAL_IN_FLOAT64 / IMPRECISE
# A looser assertion would pass a repair that leaves a visible error.
_LOOSEST_TOLERANCE = 0.01


@dataclass(frozen=True)
class Outcome:
    snippet: Snippet
    expected: Tensor
    actual: Tensor
    # The reference's own rounding error.
    noise: float

    @functools.cached_property
    def gap(self) -> float:
        return assertion.gap(self.expected, self.actual)

    @property
    def fails(self) -> bool:
        """Whether an assertion can tell the gap from the noise. Only then is the judge asked."""
        return self.expected.shape == self.actual.shape and self.gap > IMPRECISE * self.noise

    @property
    def tolerance(self) -> float:
        """Well under the fault, and well over the noise."""
        return max(min(self.gap / 10, _LOOSEST_TOLERANCE), self.noise * IMPRECISE / 3)


@contextlib.contextmanager
def arithmetic(*, wide: bool) -> Iterator[None]:
    """As a script runs; the caller's random streams and flags are put back afterwards."""
    with seeded_and_restored(0), warnings.catch_warnings(action="ignore"):
        torch.set_grad_enabled(True)
        if wide:
            torch.set_default_dtype(torch.float64)
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Exporters and compilers say the same again at each of many attempts."""
    earlier = logging.root.manager.disable
    try:
        logging.disable(logging.CRITICAL)
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def run_snippet(snippet: Snippet, refit: Callable[[Snippet], Snippet] | None) -> Outcome | None:
    """None if it raises, as most wrong guesses at a shape do."""
    try:
        with arithmetic(wide=snippet.wide):
            snippet = (refit(snippet) if refit else snippet).tidied()
            names = _defined(snippet)
            with _quietly():
                exec(source.calls(snippet), names)
        expected, actual = names["expected"].detach(), names["actual"].detach()
        return Outcome(snippet, expected, actual, _noise(snippet, expected))
    except Exception:
        return None


def judge_snippet(snippet: Snippet) -> Verdict:
    """What `compare` says of the two programs."""
    with arithmetic(wide=snippet.wide), _quietly(), tempfile.TemporaryDirectory() as folder:
        names, inputs = _defined(snippet), tuple(snippet.tensors().values())
        candidate: object = _side(names, snippet, CANDIDATE)
        if snippet.runner and snippet.runner.kind == "onnx":
            candidate = file = Path(folder) / "model.onnx"
            torch.onnx.export(names["Model"]().eval(), inputs, file, dynamo=True, verbose=False)
        if not _is_faithful(snippet, names):
            return Verdict.INCONCLUSIVE
        # Autograd stays on, as in the script, whose programs may take a gradient themselves.
        job = Job(args=inputs, kwargs={}, needs_grad=True)
        sides = _side(names, snippet, REFERENCE), candidate
        try:
            return Trial(sides, job, Options(backward=False)).judge().verdict
        except Error:
            return Verdict.INCONCLUSIVE


def _is_faithful(snippet: Snippet, names: dict[str, Any]) -> bool:
    """A script's kernels may run in Triton's own interpreter, whose faults must not fail it."""
    if not any(launches.is_launch(s.op) for program in snippet.programs for s in program.steps):
        return True

    def results() -> list[Tensor]:
        inputs = snippet.tensors().values()
        return [_side(names, snippet, side)(*inputs) for side in (REFERENCE, CANDIDATE)]

    in_script = results()
    with launches.interpreting():
        true = results()
    return IMPRECISE * max(map(assertion.gap, true, in_script)) < assertion.gap(*true)


def warm_up() -> None:
    """Importing this takes seconds, which the first trial should not be timed for."""
    importlib.import_module("torch._dynamo")


def register_op(op: str, code: str) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        # Triton reads a kernel's source.
        file = f"<{op}>"
        linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file
        exec(compile(code, file, "exec"), {"__name__": "reproducer", "torch": torch})
        operator.attrgetter(op)(torch.ops)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _defined(snippet: Snippet) -> dict[str, Any]:
    names = {"__name__": "reproducer", "torch": torch, "aten": torch.ops.aten}
    names |= {"partial": functools.partial, **snippet.tensors()}
    exec(source.definitions(snippet), names)
    return names


def _side(names: dict[str, Any], snippet: Snippet, side: int) -> Callable[..., Any]:
    """A function of all the inputs, of which the side's program may read only some."""
    function, inputs = names[ROLES[side]], list(snippet.inputs)
    read = [inputs.index(name) for name in snippet.parameters(side)]
    # Copies, because what a program leaves in its inputs is not part of the assertion.
    return lambda *given: function(*(given[position].clone() for position in read))


def _in_float64(snippet: Snippet) -> Tensor:
    with arithmetic(wide=True):
        result: Tensor = _side(_defined(snippet), snippet, REFERENCE)(*snippet.tensors().values())
    return result


def _perturbed(snippet: Snippet) -> Snippet:
    """With the inputs moved by a few last places, which shows float64's own noise."""
    generator = torch.Generator().manual_seed(0)
    steps = functools.partial(torch.randint, -4, 5, generator=generator, device="cpu")
    moved = {
        name: t * (1 + 2 * FLOAT64.roundoff * steps(t.shape).to(t))
        for name, t in snippet.tensors().items()
        if t.is_floating_point()
    }
    return snippet.with_inputs(moved)


def _noise(snippet: Snippet, expected: Tensor) -> float:
    if snippet.wide:
        steps = (step for program in snippet.programs for step in program.steps)
        # A custom kernel may take float64 and still compute in float32.
        builtin = all(plan_for(step.op).builtin for step in steps)
        return max(
            FLOAT64_NOISE if builtin else FLOAT32.roundoff,
            assertion.gap(expected, _in_float64(_perturbed(snippet))),
        )
    floor = max(precision_of(expected.dtype).roundoff, FLOAT64_NOISE)
    try:
        result = _in_float64(snippet.in_float64())
    except RuntimeError:
        # No float64 kernel: allow what a long sum makes of the roundoff.
        return floor * IMPRECISE
    return max(floor, assertion.gap(result, expected))
