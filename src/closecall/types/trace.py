"""The side protocol: a side answers a `RunRequest` with a `Trace`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, StrEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from closecall.types.coverage import Gap
from closecall.types.graph import Node
from closecall.types.pieces import Piece
from closecall.types.precision import FLOAT32, Precision
from closecall.types.steps import Forcing, Intermediates, Site, StepNode

if TYPE_CHECKING:
    from torch import Tensor


class Kind(StrEnum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    # An input or a state tensor as the call left it.
    AFTER = "after"


class Key(NamedTuple):
    kind: Kind
    name: str


def is_argument(name: str) -> bool:
    return name.startswith(("args[", "kwargs"))


class Attribute(str):
    """A label from inside an object. It is compared only with one of the same name."""


class Watch(Enum):
    # Unobserved: the results that the user really gets.
    PLAIN = auto()
    # The shadow takes the real run's side at every near-tie, so real minus exact is pure rounding.
    PINNED = auto()
    # The program takes the shadow's side at every near-tie, so the shadow is the exact function.
    EXACT = auto()


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    """Seeded noise in the shadow. How far the results move measures what that noise explains."""

    seed: int = 0
    # Round every op again, this many times as coarsely as its real dtype would.
    rounding: float = 0.0
    # Round again only the ops that build tables and masks.
    tables: bool = False
    # Ops in the first dtype round as if they ran in the second.
    as_if: tuple[Precision, Precision] | None = None
    # Jitter every op's operands in the last place of float64.
    float64: bool = False
    # Stored tensors, by `Node.bits`, and Python scalars that are known only to their last place.
    constants: frozenset[int] = frozenset()
    scalars: frozenset[float] = frozenset()
    # Move what unshadowed code returns by the error that it may carry.
    unshadowed: bool = False


@dataclass(frozen=True, kw_only=True)
class InputPerturbation:
    """A change to the real values that a run starts from."""

    # Seeds a move of the inputs by a few last places; of the weights, if no input is a float.
    jitter: int | None = None
    # Replace values with small whole numbers, whose sums and products are exact.
    integers: bool = False
    # Run in the next wider dtype.
    wider: bool = False
    # Whether `jitter` and `integers` may change the weights.
    weights: bool = False


@dataclass(frozen=True)
class Inspection:
    """Values to take out of an observed run, and to put into it. Nodes are an earlier run's."""

    # Their exact values go into `Trace.kept`, as they were before any patch.
    keep: frozenset[int]
    # Below 1, only about this share of the elements is kept, chosen by their values.
    share: float = 1.0
    # What to write over a node's real and exact values, as soon as it has been made.
    patches: Mapping[int, Tensor] = field(default_factory=dict)


class Shared(NamedTuple):
    """Float64 work that one side's observed run leaves for the other side's."""

    work: dict[object, list[Any]]
    # The bytes of results that the run may add. With none, it takes results over instead.
    room: int = 0

    def left_over(self) -> Shared:
        """What no run has taken over yet, for one more that leaves it in place."""
        return Shared({key: list(entries) for key, entries in self.work.items()})


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    watch: Watch = Watch.PLAIN
    backward: bool = True
    # Make a plain call first, and keep what it leaves in plain attributes, such as a cache.
    warm: bool = False
    # With `warm`: also keep what the first call did to buffers and to the modules' own generators.
    carry: bool = False
    # Call twice within the one run, so that the shadow follows state that is written in place.
    twice: bool = False
    # Fill fresh memory with junk, so that a read of what nothing wrote cannot be right by luck.
    poison: bool = False
    # With `PINNED`: where a near-tie can move only gradients, as a ReLU's, the program takes the
    # shadow's side. If nothing else flips, the one run is both pinned and exact.
    follow: bool = False
    # With `PLAIN`: take the route that an observed run takes, but with no shadow.
    dispatched: bool = False
    # With `dispatched`: fill in `Trace.program`.
    list_ops: bool = False
    # The other side's output names. Outputs that line up with them take those names.
    output_names: tuple[str, ...] | None = None
    # Numbers among the `Attribute` labels that are to be returned as outputs, as they may round.
    attributes: frozenset[str] = frozenset()
    # Parts of the result that are not to be looked into, by name.
    left_out: frozenset[str] = frozenset()
    input_perturbation: InputPerturbation | None = None
    # Exact values for stored tensors, by name or `Node.bits`, in place of their own.
    exact_overrides: Mapping[str | int, Tensor] = field(default_factory=dict)
    # Values, by `Node.bits`, that the other side has stored: their shadow is their real value.
    stored_bits: frozenset[int] = frozenset()
    # Move the shadow of every stored value off exact ties.
    off_ties: bool = False
    perturbation: Perturbation | None = None
    # Nodes whose op is to be replayed alone, in float64, on its real inputs.
    check_kernels: frozenset[int] = frozenset()
    # If false, no torch op is evaluated in float64, and no exact value holds. For `check_kernels`.
    shadows: bool = True
    # Fingerprint every value. Location needs that; measuring noise does not.
    fingerprints: bool = True
    # With `PLAIN`: fill in `Trace.intermediates`. This is the other side's state, against which a
    # runtime holds its quantised weights.
    intermediates: State | None = None
    forcing: Forcing | None = None
    inspection: Inspection | None = None
    shared: Shared | None = None


@dataclass(frozen=True)
class Result:
    real: Tensor
    # None for integers, and in a plain run.
    exact: Tensor | None = None
    node: int | None = None


@dataclass(frozen=True, kw_only=True)
class State:
    """What a side holds before the call. A tied tensor appears under each of its names."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    parameters: frozenset[str] = frozenset()
    # The tensors that require a gradient.
    trainable: frozenset[str] = frozenset()
    # The side is a module, so these tensors are its own, and not merely within its reach.
    is_module: bool = False
    ties: tuple[tuple[str, ...], ...] = ()
    # Module name -> whether it is in training mode.
    training: Mapping[str, bool] = field(default_factory=dict)
    # Tensors of which the ranks hold unequal copies. No rounding excuses that.
    drifted: frozenset[str] = frozenset()


@dataclass(kw_only=True, eq=False)
class Trace:
    # Of inputs and state, only what the call changed is here, as `Kind.AFTER`.
    results: dict[Key, Result]
    state: State = field(default_factory=State)
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    # Outputs that are not numbers, as text.
    labels: Mapping[str, str] = field(default_factory=dict)
    # The class of each cache in the result, such as that of attention's keys and values.
    caches: Mapping[str, str] = field(default_factory=dict)
    # Whether a backward pass could run, and whether it did.
    differentiable: bool = False
    backward: bool = False
    # The caller gave `loss`, or an input that requires a gradient.
    gradient_wanted: bool = False
    autograd_off: bool = False
    # Whether the call left something in a module's plain attributes.
    remembers: bool = False
    # Whether it wrote to state tensors that its next call may read.
    writes_state: bool = False
    # Outputs that it wrote into memory that it keeps, so that its next call overwrites them.
    reused: frozenset[str] = frozenset()
    # The shapes, before and after, of the tensors there that the call replaced.
    cached: Mapping[str, tuple[tuple[int, ...] | None, tuple[int, ...]]] = field(
        default_factory=dict
    )
    # Plain values in the arguments that the call set, as text, or removed. None if unknown.
    edits: Mapping[str, str | None] | None = None
    # Whether the call left torch's global random streams further on. None where that is unknown.
    advanced_streams: bool | None = None
    notes: list[str] = field(default_factory=list)
    # What this run did not show, such as an output that cannot be read. Each rules out a pass.
    gaps: list[Gap] = field(default_factory=list)
    # Sentences that narrow any verdict on this run. They join the report's first line.
    scope: list[str] = field(default_factory=list)
    # It called code that torch.compile wraps. Only a plain run really runs the compiled form.
    compiled: bool = False
    # A digest of its ops and their scalars. None unless it was asked for and all of them were seen.
    program: bytes | None = None
    # For one rank: what its state tensors, by name, and its results are pieces of.
    pieces: Mapping[str | Key, Piece] = field(default_factory=dict)
    # For a distributed side: each rank's own results and state.
    ranks: tuple[Trace, ...] = ()
    intermediates: Intermediates | None = None
    # Under a `Forcing`: its ops, and what it made of each value before that was replaced.
    step_nodes: list[StepNode] = field(default_factory=list)
    unforced: Mapping[Site, Tensor] = field(default_factory=dict)
    # The rest is known only to an observed run.
    nodes: list[Node] = field(default_factory=list)
    # Exact values by node, as `RunRequest.inspection` asks.
    kept: Mapping[int, Tensor] = field(default_factory=dict)
    # The nodes that the backward pass started from.
    cotangents: tuple[int, ...] = ()
    # Float tensors that the run read and that are not part of `state`, by `Node.bits`.
    constants: Mapping[int, Tensor] = field(default_factory=dict)
    # The coarsest dtype among parameters, inputs and autocast.
    precision: Precision = FLOAT32
    # Near-ties, and numbers read into Python, on which real and exact arithmetic disagree.
    flips: int = 0
    reads: int = 0
    # Those of the flips at which the program took the shadow's side, as `follow` asks.
    followed: int = 0
    # Whether any op could jump at all.
    decides: bool = False
    # Some decision sits on a tie that float64's own rounding settles.
    fragile: bool = False


class Capability(Flag):
    """The evidence that a side can give, beyond its outputs. The judge asks for no other."""

    NONE = 0
    GRADIENTS = auto()
    # A float64 shadow, for at least some of its ops.
    EXACT_VALUES = auto()
    # Further runs, under any `RunRequest`.
    RERUNS = auto()
    # A run in the next wider dtype.
    WIDER_DTYPE = auto()
    # `Trace.ranks`, which the judge must put together.
    RANKS = auto()
    # Real intermediate values, for the step-by-step test.
    INTERMEDIATES = auto()
    # A run under a `Forcing`, which that test needs of the reference.
    FORCING = auto()
    # It runs in this process, and so can use `RunRequest.shared`.
    SHARING = auto()
    # Its shadow is the sharper evidence. The intermediates serve where that has holes.
    SHADOW_FIRST = auto()

    # What torch code gives.
    TORCH = GRADIENTS | EXACT_VALUES | RERUNS | WIDER_DTYPE


class Side(Protocol):
    @property
    def capabilities(self) -> Capability: ...

    def run(self, request: RunRequest) -> Trace:
        """Run from the same state and inputs as every other time, and leave no trace of it."""
