"""The JSON part of a recording's file. Fields with a default were added after version 1."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from closecall.recordings.records import Role
from closecall.types.finding import Verdict
from closecall.types.trace import Kind

# Sizes and counts are 64-bit integers in torch.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Counts = tuple[Count, ...]


class Number(Struct):
    """JSON has no infinity, NaN or complex numbers."""

    number: str


Scalar = None | bool | int | float | str | Number


class PlaceRow(Struct):
    phase: Literal["state", "forward", "backward", "update"]
    module: str | None
    function: str | None
    source: str | None
    autograd_node: str | None


class NodeRow(Struct, omit_defaults=True):
    op: str
    origin: str
    place: Count
    parents: Counts
    shape: Counts
    strides: Counts
    dtype: str
    numel: Count
    extremes: Count
    bits: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    settings: dict[str, Scalar | list[Scalar]]
    output: Count
    name: str | None
    forward_index: Count | None
    overwrites: Count | None
    flips: Count
    # How many numbers of `nodes.samples` are this node's.
    sample: Annotated[int, Meta(ge=0, le=2**63 - 1, multiple_of=2)]
    flags: tuple[str, ...]
    diverged: Count = 0
    tf32: str | None = None


class ValueRow(Struct, kw_only=True, omit_defaults=True):
    name: str
    node: Count
    shape: Counts
    dtype: str
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    group: Counts
    evaluation: bool = False


class SourceRow(ValueRow, kw_only=True):
    role: Role
    trainable: bool
    step: Count | None = None


class ResultRow(ValueRow, kw_only=True):
    kind: Kind
    step: Count


class StepRow(Struct):
    end: Count
    optimizer: str | None
    settings: dict[str, str]
    groups: tuple[tuple[str, ...], ...] = ()
    state: dict[str, float] = {}
    schedule: Count | None = None
    position: Count = 0


class ScheduleRow(Struct):
    kind: str
    settings: dict[str, str]
    idle: bool


class ReadRow(Struct):
    node: Count
    time: Count


class GapRow(Struct):
    what: str
    advice: str


class CompilerFaultRow(Struct):
    verdict: Verdict
    step: Count
    in_backward: bool
    function: str


class Manifest(Struct, kw_only=True):
    environment: dict[str, str]
    declared: str
    training: dict[str, bool]
    uncompiled: bool
    other_threads: bool
    notes: tuple[str, ...]
    rank: Count
    world_size: Count
    launch: str
    steps: Annotated[list[StepRow], Meta(min_length=1)]
    reads: list[ReadRow]
    sources: list[SourceRow]
    results: Annotated[list[ResultRow], Meta(min_length=1)]
    places: list[PlaceRow]
    nodes: list[NodeRow]
    schedules: tuple[ScheduleRow, ...] = ()
    gaps: tuple[GapRow, ...] = ()
    compiled_calls: Count = 0
    compiler_fault: CompilerFaultRow | None = None
    losses: Counts = ()
    first_step: Count = 0
    stopped: bool = False
    version: Count = 1
