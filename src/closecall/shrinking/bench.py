"""Running pieces in this process, against the clock."""

import contextlib
import functools
import io
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.trial import Trial
from closecall.host.global_state import seeded_and_restored
from closecall.host.progress import Progress
from closecall.judge.comparison import Options
from closecall.shadow.call import plan_for
from closecall.shrinking import gaps, source
from closecall.shrinking.piece import Piece
from closecall.shrinking.program import Unshrinkable
from closecall.types.errors import Error
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT32, FLOAT64, precision_of
from closecall.types.roles import ROLES

# Harmless pairs stay within about 12 times the reference's own error; a fault must clear that.
ABOVE_NOISE = 30
# What a few hundred ops make of float64's 1e-16.
FLOAT64_NOISE = 1e-13
# A looser assertion would pass a repair that leaves a visible error.
_LOOSEST_TOLERANCE = 0.01
_JITTER = 2 * FLOAT64.roundoff


@dataclass(frozen=True)
class Outcome:
    piece: Piece
    expected: Tensor
    actual: Tensor
    # The reference's own rounding error.
    noise: float

    @functools.cached_property
    def gap(self) -> float:
        return gaps.gap(self.expected, self.actual)

    @property
    def fails(self) -> bool:
        return self.expected.shape == self.actual.shape and self.gap > ABOVE_NOISE * self.noise

    @property
    def tolerance(self) -> float:
        """Well under the fault, and well over the noise."""
        return max(min(self.gap / 10, _LOOSEST_TOLERANCE), self.noise * ABOVE_NOISE / 3)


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


class Bench:
    def __init__(self, seconds: float, progress: Progress) -> None:
        self._deadline, self.progress = time.monotonic() + seconds, progress
        self._last_took = 0.0
        self.ran_out = False

    def has_time(self) -> bool:
        """For one more run like the last."""
        self.ran_out |= time.monotonic() + self._last_took > self._deadline
        return not self.ran_out

    def run(self, piece: Piece) -> Outcome | None:
        """None if it raises, as most wrong guesses at a shape do."""
        self.progress.say(f"shrinking: {piece.ops} ops on {piece.elements:,} elements")
        started = time.monotonic()
        try:
            with arithmetic(wide=piece.wide):
                piece = piece.tidied()
                names = _defined(piece)
                with _quietly():
                    exec(source.calls(piece), names)
            expected, actual = names["expected"].detach(), names["actual"].detach()
            return Outcome(piece, expected, actual, _noise(piece, expected))
        except Unshrinkable:
            raise
        except Exception:
            return None
        finally:
            self._last_took = time.monotonic() - started

    def verdict(self, piece: Piece) -> Verdict:
        """What `compare` says of the two programs."""
        with arithmetic(wide=piece.wide):
            names = _defined(piece)
            job = Job(args=(), kwargs=piece.tensors(), needs_grad=False)
            sides = _by_name(names, piece, 0), _by_name(names, piece, 1)
            try:
                return Trial(sides, job, Options(backward=False)).judge().verdict
            except Error:
                return Verdict.INCONCLUSIVE


def _defined(piece: Piece) -> dict[str, Any]:
    names = {"__name__": "reproducer", "torch": torch, "aten": torch.ops.aten}
    names |= {"partial": functools.partial, **piece.tensors()}
    exec(source.definitions(piece), names)
    return names


def _by_name(names: dict[str, Any], piece: Piece, side: int) -> Callable[..., Any]:
    function, parameters = names[ROLES[side]], piece.parameters(side)
    # Copies, because what a program leaves in its inputs is not part of the assertion.
    return lambda **given: function(*(given[name].clone() for name in parameters))


def _exactly(piece: Piece) -> Tensor:
    with arithmetic(wide=True):
        result: Tensor = _by_name(_defined(piece), piece, 0)(**piece.tensors())
    return result


def _jittered(piece: Piece) -> Piece:
    """Nothing is wider than float64, so its noise shows in what a last place of the inputs does."""
    generator = torch.Generator().manual_seed(0)
    steps = functools.partial(torch.randint, -4, 5, generator=generator, device="cpu")
    moved = {
        name: t * (1 + _JITTER * steps(t.shape).to(t))
        for name, t in piece.tensors().items()
        if t.is_floating_point()
    }
    return piece.with_inputs(moved)


def _noise(piece: Piece, expected: Tensor) -> float:
    if piece.wide:
        steps = (step for program in piece.programs for step in program.steps)
        # A custom kernel may take float64 and still compute in float32.
        builtin = all(plan_for(step.op).builtin for step in steps)
        return max(
            FLOAT64_NOISE if builtin else FLOAT32.roundoff,
            gaps.gap(expected, _exactly(_jittered(piece))),
        )
    floor = max(precision_of(expected.dtype).roundoff, FLOAT64_NOISE)
    try:
        result = _exactly(piece.in_float64())
    except RuntimeError:
        # No float64 kernel: allow what a long sum makes of the roundoff.
        return floor * ABOVE_NOISE
    return max(floor, gaps.gap(result, expected))
