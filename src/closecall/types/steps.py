"""For the step-by-step test: a runtime's own values, and the reference forced to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from closecall.types.finding import Verdict
from closecall.types.graph import Place
from closecall.types.precision import FLOAT32, Precision

if TYPE_CHECKING:
    from torch import Tensor


class Tap(NamedTuple):
    """One real intermediate value of a runtime."""

    name: str
    values: Tensor
    # What the op that made it computes in. None if the runtime does not say.
    precision: Precision | None = None
    # The positions of the taps that it was made from.
    inputs: tuple[int, ...] = ()
    # The stored tensors that it reads, under the runtime's names.
    reads: tuple[str, ...] = ()


class Substitute(NamedTuple):
    """A weight of the reference, as a quantised runtime holds it."""

    values: Tensor
    # Rounds an activation as the runtime does before it meets this weight.
    round_input: Callable[[Tensor], Tensor] | None = None
    # For a tied weight that the runtime holds twice: the copy that embeddings are looked up in.
    table: Tensor | None = None


class StoredWeight(NamedTuple):
    """The ruling on one quantised tensor of a runtime."""

    name: str
    # The reference's tensors that it holds.
    originals: tuple[str, ...]
    format: str
    verdict: Verdict
    cause: str | None
    # Relative: its own, and that of the best plain grid of its format.
    error: float
    expected: float


@dataclass(frozen=True, kw_only=True)
class Intermediates:
    taps: Sequence[Tap] = ()
    # By the reference's names. `controls` are its weights on the best plain grid of each format.
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)
    controls: Mapping[str, Substitute] = field(default_factory=dict)
    weights: Sequence[StoredWeight] = ()
    # The runtime gives one result, such as the logits, whatever else the reference returns.
    main_output_only: bool = False


class Rounding(NamedTuple):
    """How a control rounds, for a candidate that does not show its ops."""

    least: Precision = FLOAT32
    # Puts the weight of a product on a grid. It gets a matrix with a row for each output.
    quantise: Callable[[Tensor], Tensor] | None = None


class Site(NamedTuple):
    """One result of one op. It stays the same where a decision changes the ops around it."""

    module: str | None
    call_path: int
    op: str
    occurrence: int


class StepNode(NamedTuple):
    site: Site
    place: Place
    parents: tuple[int, ...]
    # The node whose elements these are. It is the node itself, unless this is a whole view.
    owner: int
    shape: tuple[int, ...]
    # The parameters that the op reads.
    weights: tuple[str, ...]
    # It adds up products, or jumps, as a top-k does.
    multiplies: bool
    jumps: bool
    # Copies and views do no arithmetic.
    moves: bool
    sample: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Forcing:
    """A run in one dtype, in which some values are replaced as soon as they are made."""

    float64: bool = False
    forced: Mapping[Site, Tensor] = field(default_factory=dict)
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)
    # Fills in `Trace.step_nodes`. It is shown each value, and says what to keep of it.
    sample: Callable[[Tensor], Tensor | None] | None = None
    # For a control: it seeds the noise. Each op's operands move as its precision would move them.
    seed: int | None = None
    precisions: Mapping[Site, Precision] = field(default_factory=dict)
    rounding: Rounding = field(default_factory=Rounding)
