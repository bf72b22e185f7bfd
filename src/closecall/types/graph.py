"""The record of an observed run: one small node per value, and no activations."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from closecall.types.finding import Phase
from closecall.types.precision import Precision

# `Node.op` for what a hand-written backward returns without having used its incoming gradient.
IGNORES_GRADIENT = "a gradient that ignores the incoming one"


class Origin(Enum):
    """How a value came to be."""

    INPUT = auto()
    PARAMETER = auto()
    # A buffer, or a tensor that no op of this run made.
    CONSTANT = auto()
    VIEW = auto()
    # Copied, gathered or cast, without arithmetic.
    MOVED = auto()
    COMPUTED = auto()
    RANDOM = auto()
    # Made by code that has no float64 shadow.
    UNSHADOWED = auto()

    @property
    def stored(self) -> bool:
        return self in (Origin.INPUT, Origin.PARAMETER, Origin.CONSTANT)


class Place(NamedTuple):
    """Where in the user's program an op ran."""

    phase: Phase
    module: str | None = None
    function: str | None = None
    source: str | None = None
    # Tells apart two calls on one line, and one helper called from two lines.
    call_path: int = 0
    # In backward, such as "ExpandBackward0".
    autograd_node: str | None = None
    # Set once the traces of several ranks have been merged.
    rank: int | None = None


class Fingerprint(NamedTuple):
    """Sums over an exact value. They ignore layout, and those of slices add up to the whole's."""

    numel: int
    total: float
    magnitude: float
    energy: float
    # Elements left out of the sums: masks, infinities and NaN.
    extremes: int

    @staticmethod
    def of_parts(parts: Iterable["Fingerprint"]) -> "Fingerprint":
        return Fingerprint(*map(sum, zip(*parts, strict=True)))


@dataclass(slots=True)
class Node:
    op: str
    origin: Origin
    place: Place
    parents: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    precision: Precision
    fingerprint: Fingerprint
    # A weighted sum in memory order, which tells permutations apart.
    ordering: float = 0.0
    # A hash of the real values that ignores layout.
    bits: int = 0
    # RMS of real minus exact; infinite where only one of them is finite.
    error: float = 0.0
    # Float64: a few evenly spaced real elements in memory order, then their exact values.
    sample: bytes = b""
    # The op's other arguments, by name.
    settings: tuple[tuple[str, object], ...] = ()
    output: int = 0
    # The name of a stored tensor.
    name: str | None = None
    # In backward: how many nodes existed when the matching forward op ran.
    forward_index: int | None = None
    # The node whose storage this op wrote into.
    overwrites: int | None = None
    # It wrote only part of that storage.
    partial: bool = False
    # Decisions taken on this value, and reads of it, on which real and exact arithmetic disagree.
    flips: int = 0
    # How far the op alone is from exact on its real inputs, in roundoffs of the terms it sums.
    kernel_error: float = 0.0
    # The op is wrong even on inputs that leave nothing to round.
    kernel_wrong: bool = False
    # For an op that was free to use TF32: what in `torch.backends` allows it, such as "cudnn".
    tf32: str | None = None
    # Its real value came from another runtime, whose near-ties the shadow could not follow.
    replayed: bool = False
    # The Triton kernel that it is a part of.
    kernel: str | None = None
    # In a kernel's loop: how many times in a row it worked on its own result.
    steps: int = 1
    # Depends on an input of any type.
    from_input: bool = False
    # Depends on a parameter or a float input. Masks and position tables do not.
    live: bool = False

    @property
    def dtype(self) -> str:
        return self.precision.name

    @property
    def roundoff(self) -> float:
        return self.precision.roundoff

    @property
    def scale(self) -> float:
        """RMS of the exact value."""
        counted = self.fingerprint.numel - self.fingerprint.extremes
        return float((self.fingerprint.energy / counted) ** 0.5) if counted else 0.0

    @property
    def relative_error(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.scale if self.scale else float("inf")


class Read(NamedTuple):
    """Python took a number out of a tensor, and may have done anything with it."""

    node: int
    # How many nodes there were by then.
    time: int
