"""What is kept of one observed run, so that it can be compared with a run made elsewhere."""

from __future__ import annotations

import bisect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from closecall.types.coverage import Gap
from closecall.types.finding import Verdict
from closecall.types.graph import Fingerprint, Node, Origin, Place, Read
from closecall.types.trace import Kind

if TYPE_CHECKING:
    from torch import Tensor

# Of the file format.
VERSION = 2
# A sketch has this many numbers in each of its bands. A tensor that has no more is kept whole.
SKETCH_WIDTH = 256
SKETCH_BANDS = 3
# The name in a file of a tensor that no variable or module holds.
UNNAMED = "an unnamed tensor"
MADE_IN_PYTHON = "a number or array made in Python"
# As the file format spells them.
ORIGIN_NAMES = {origin: origin.name.lower() for origin in Origin} | {Origin.UNSHADOWED: "opaque"}


class Numbers(NamedTuple):
    real: Tensor
    # None where the real values are exact.
    exact: Tensor | None = None


@dataclass(frozen=True)
class Value:
    """A tensor: whole, as a sketch, or both."""

    shape: tuple[int, ...]
    dtype: str
    # Of the real elements, in row-major order.
    digest: str
    whole: Numbers | None = None
    sketch: Numbers | None = None
    # Of an output that is too large to keep whole: one weighted sum per sample, or per token.
    # Unlike sketches, those of several batches can be joined.
    positions: Numbers | None = None
    # For part of a DTensor, laid into zeros: the ranks whose values add up to the whole.
    group: tuple[int, ...] = ()


class Role(StrEnum):
    INPUT = "input"
    # A parameter or a buffer.
    WEIGHT = "weight"
    DRAW = "draw"
    # Any other tensor that the run read and did not make.
    CONSTANT = "constant"


class _Named:
    name: str

    @property
    def stem(self) -> str:
        """The name without the number that tells repeats apart, as in `x #3` or `x (3rd)`."""
        return re.sub(r" (#\d+|\(\d+(st|nd|rd|th)\))$", "", self.name)


@dataclass(frozen=True)
class Source(_Named):
    """A tensor that the run started from."""

    name: str
    role: Role
    node: int
    value: Value
    trainable: bool = False
    rank: int = 0
    # The step that first read it. A loader may have made it earlier.
    step: int = 0
    # It was given to a model call that training did not depend on.
    evaluation: bool = False


@dataclass(frozen=True)
class Outcome(_Named):
    """A result. A gradient or a changed tensor has the name of its source."""

    kind: Kind
    name: str
    step: int
    node: int
    value: Value
    rank: int = 0
    # It came from a model call that training did not depend on.
    evaluation: bool = False


@dataclass(frozen=True, eq=False)
class Schedule:
    """What an optimizer's schedulers will do to its learning rates."""

    kind: str
    settings: Mapping[str, str]
    # [step, parameter group]: the recorded rates, followed by a forecast.
    rates: Tensor
    # It did not advance while recording, as when it runs once an epoch. `rates` then has a row
    # for each of the scheduler's steps, not the optimizer's.
    idle: bool = False


class Step(NamedTuple):
    # How many nodes there were when it ended.
    end: int
    optimizer: str | None = None
    settings: Mapping[str, str] = {}
    # The names of the weights in each parameter group.
    groups: tuple[tuple[str, ...], ...] = ()
    # Before the step: the size of each kind of optimizer state, such as "exp_avg" or "step".
    state: Mapping[str, float] = {}
    schedule: Schedule | None = None
    # This step's row in the schedule's rates.
    position: int = 0


class CompilerFault(NamedTuple):
    """Compiled code that disagreed with its source program."""

    verdict: Verdict
    step: int
    in_backward: bool
    function: str


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1
    # Equal among the ranks of one launch.
    launch: str = ""


@dataclass(kw_only=True, eq=False)
class Recording:
    environment: Mapping[str, str]
    nodes: list[Node]
    sources: list[Source]
    outcomes: list[Outcome]
    steps: list[Step]
    # Nodes whose op can jump, and those where it did or where it sits on an exact tie.
    jumps: frozenset[int] = frozenset()
    flipped: frozenset[int] = frozenset()
    # Node -> at how many near-ties its shadow took the exact side and the real run the other.
    diverged: Mapping[int, int] = field(default_factory=dict)
    reads: tuple[Read, ...] = ()
    # Each node that `backward` was called on -> its step.
    losses: Mapping[int, int] = field(default_factory=dict)
    # How many steps were skipped before the first recorded one.
    first_step: int = 0
    # The script would have gone on after the last step.
    stopped: bool = False
    # What the run did that could not be recorded.
    gaps: tuple[Gap, ...] = ()
    # The coarsest dtype among weights, inputs and autocast.
    declared: str = "float32"
    # Module name -> whether it was in training mode at its first call.
    training: Mapping[str, bool] = field(default_factory=dict)
    # Compiled code ran as its source program only, and was never checked against that.
    uncompiled: bool = False
    # How many calls of compiled code were checked, and the first that failed.
    compiled_calls: int = 0
    compiler_fault: CompilerFault | None = None
    # A module or an optimizer ran on a thread that the observer was not on.
    other_threads: bool = False
    notes: tuple[str, ...] = ()
    # Of merged recordings: the first rank's.
    rank: Rank = field(default_factory=Rank)
    version: int = VERSION


Recordings = tuple[Recording, Recording]


def step_of(steps: list[Step], node: int) -> int:
    return bisect.bisect_right(steps, node, key=lambda step: step.end)


def gathered(nodes: list[Node], parts: list[int], op: str) -> int:
    """Adds a node for a value joined from parts. It matches nothing, so blame passes through."""
    last = nodes[max(parts)]
    nodes.append(
        Node(
            *(op, Origin.MOVED, Place(last.place.phase), tuple(parts), (), ()),
            *(last.precision, Fingerprint(0, 0.0, 0.0, 0.0, 0)),
            from_input=last.from_input,
            live=last.live,
        )
    )
    return len(nodes) - 1
