"""From a file to a recording. msgspec checks the types, and this checks that the parts fit."""

import math
from collections.abc import Iterable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from closecall.recordings.files.container import Damage, unpack
from closecall.recordings.files.manifest import Manifest, NodeRow, Number, Scalar, ValueRow
from closecall.recordings.records import (
    ORIGIN_NAMES,
    SKETCH_BANDS,
    SKETCH_WIDTH,
    CompilerFault,
    Numbers,
    Outcome,
    Rank,
    Recording,
    Schedule,
    Source,
    Step,
    Value,
    step_of,
)
from closecall.types.coverage import Gap
from closecall.types.errors import Error
from closecall.types.graph import Fingerprint, Node, Origin, Place, Read
from closecall.types.precision import precision_of
from closecall.types.trace import Kind
from closecall.types.wording import dtype_name

_ORIGINS = {name: origin for origin, name in ORIGIN_NAMES.items()}

Tensors = dict[str, Tensor]


def read_recording(path: Path) -> Recording:
    try:
        data, tensors = unpack(path)
        return _recording(msgspec.convert(data, Manifest), tensors)
    except (Damage, msgspec.ValidationError, UnicodeError) as damage:
        raise Error(f"{path} is damaged: {damage}. Copy it again, or record it again.") from None


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Damage(f"its {what} do not fit the rest")


def _require_below(indices: Iterable[int | None], limit: int, what: str) -> None:
    _require(all(index is None or index < limit for index in indices), what)


def _recording(manifest: Manifest, tensors: Tensors) -> Recording:
    nodes, steps = _nodes(manifest, tensors), _steps(manifest, tensors)
    held = (*manifest.sources, *manifest.results)
    _require_below((row.node for row in held), len(nodes), "sources or results")
    _require_below(
        [*(s.step for s in manifest.sources), *(r.step for r in manifest.results)],
        len(steps),
        "steps",
    )
    _require_below((*manifest.losses, *(r.node for r in manifest.reads)), len(nodes), "reads")
    _require_below((read.time for read in manifest.reads), len(nodes) + 1, "reads")
    _require_below([manifest.rank], manifest.world_size, "rank and world size")
    _require(precision_of(manifest.declared).rounds, "declared dtypes")
    names = {source.name for source in manifest.sources}
    _require(all(r.kind is Kind.OUTPUT or r.name in names for r in manifest.results), "results")
    fault = manifest.compiler_fault
    _require(not (fault and fault.verdict.safe), "verdicts on compiled code")
    return Recording(
        environment=manifest.environment,
        nodes=nodes,
        sources=[
            Source(
                *(row.name, row.role, row.node, _value(row, f"sources.{index}", tensors)),
                trainable=row.trainable,
                step=step_of(steps, row.node) if row.step is None else row.step,
                evaluation=row.evaluation,
            )
            for index, row in enumerate(manifest.sources)
        ],
        outcomes=[
            Outcome(
                *(row.kind, row.name, row.step, row.node, _value(row, f"results.{index}", tensors)),
                evaluation=row.evaluation,
            )
            for index, row in enumerate(manifest.results)
        ],
        steps=steps,
        jumps=frozenset(i for i, row in enumerate(manifest.nodes) if "jumps" in row.flags),
        flipped=frozenset(i for i, row in enumerate(manifest.nodes) if "flipped" in row.flags),
        diverged={i: row.diverged for i, row in enumerate(manifest.nodes) if row.diverged},
        reads=tuple(Read(row.node, row.time) for row in manifest.reads),
        losses={index: step_of(steps, index) for index in manifest.losses},
        compiled_calls=manifest.compiled_calls,
        compiler_fault=CompilerFault(*msgspec.structs.astuple(fault)) if fault else None,
        first_step=manifest.first_step,
        stopped=manifest.stopped,
        gaps=tuple(Gap(row.what, row.advice) for row in manifest.gaps),
        declared=manifest.declared,
        training=manifest.training,
        uncompiled=manifest.uncompiled,
        other_threads=manifest.other_threads,
        notes=manifest.notes,
        rank=Rank(manifest.rank, manifest.world_size, manifest.launch),
        version=manifest.version,
    )


def _steps(manifest: Manifest, tensors: Tensors) -> list[Step]:
    ends = [row.end for row in manifest.steps]
    _require(ends == sorted(ends) and ends[-1] == len(manifest.nodes), "steps")
    _require_below((row.schedule for row in manifest.steps), len(manifest.schedules), "schedules")
    schedules = []
    for index, entry in enumerate(manifest.schedules):
        rates = tensors.get(f"schedules.{index}.rates", torch.empty(0))
        _require(rates.ndim == 2 and rates.dtype is torch.float64, "learning rates")
        schedules.append(Schedule(entry.kind, entry.settings, rates, entry.idle))
    steps = []
    for row in manifest.steps:
        if schedule := None if row.schedule is None else schedules[row.schedule]:
            rows, columns = schedule.rates.shape
            _require(row.position < rows and columns == len(row.groups), "learning rates")
        steps.append(
            Step(
                row.end, row.optimizer, row.settings, row.groups, row.state, schedule, row.position
            )
        )
    return steps


def _nodes(manifest: Manifest, tensors: Tensors) -> list[Node]:
    rows = manifest.nodes
    places = [
        Place(row.phase, row.module, row.function, row.source, index, row.autograd_node)
        for index, row in enumerate(manifest.places)
    ]
    sums = _tensor(tensors, "nodes.sums", torch.float64, (len(rows), 6))
    if (sums[:, [1, 2, 4]] < 0).any():
        raise Damage("a sum of magnitudes is negative")
    lengths = [row.sample for row in rows]
    samples = _tensor(tensors, "nodes.samples", torch.float64, (sum(lengths),)).numpy()
    nodes: list[Node] = []
    start = 0
    for index, (row, measured) in enumerate(zip(rows, sums.tolist(), strict=True)):
        _require(_fits(row, index, len(places)), f"node {index}'s fields")
        total, magnitude, energy, ordering, error, kernel_error = measured
        node = Node(
            op=row.op,
            origin=_ORIGINS[row.origin],
            place=places[row.place],
            parents=row.parents,
            shape=row.shape,
            strides=row.strides,
            precision=precision_of(row.dtype),
            fingerprint=Fingerprint(row.numel, total, magnitude, energy, row.extremes),
            ordering=ordering,
            bits=int(row.bits, 16),
            error=error,
            sample=samples[start : (start := start + row.sample)].tobytes(),
            settings=tuple((name, _setting(value)) for name, value in row.settings.items()),
            output=row.output,
            name=row.name,
            forward_index=row.forward_index,
            overwrites=row.overwrites,
            partial="partial" in row.flags,
            flips=row.flips,
            kernel_error=kernel_error,
            kernel_wrong="kernel_wrong" in row.flags,
            tf32=row.tf32,
            from_input="from_input" in row.flags,
            live="live" in row.flags,
        )
        if node.origin is Origin.VIEW and nodes[node.parents[0]].fingerprint == node.fingerprint:
            node.sample = node.sample or nodes[node.parents[0]].sample
        nodes.append(node)
    return nodes


def _fits(row: NodeRow, index: int, places: int) -> bool:
    """A node may refer only to earlier ones."""
    earlier = row.parents if row.overwrites is None else (*row.parents, row.overwrites)
    return (
        row.origin in _ORIGINS
        and (_ORIGINS[row.origin] is not Origin.VIEW or bool(row.parents))
        and all(other < index for other in earlier)
        and (row.forward_index or 0) <= index
        and row.place < places
        and row.extremes <= row.numel
        and len(row.shape) == len(row.strides)
    )


def _setting(value: Scalar | list[Scalar]) -> object:
    if isinstance(value, list):
        return tuple(map(_setting, value))
    if not isinstance(value, Number):
        return value
    try:
        return complex(value.number) if "j" in value.number else float(value.number)
    except ValueError:
        raise Damage("an op's setting is no number") from None


def _value(row: ValueRow, prefix: str, tensors: Tensors) -> Value:
    if not isinstance(dtype := vars(torch).get(row.dtype), torch.dtype):
        raise Damage(f"{prefix} has an unknown dtype")

    def numbers(form: str, shape: tuple[int, ...], dtype: torch.dtype) -> Numbers:
        real, exact = (f"{prefix}.{form}.{part}" for part in Numbers._fields)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return Numbers(
            _tensor(tensors, real, dtype, shape),
            _tensor(tensors, exact, wide, shape) if exact in tensors else None,
        )

    shape, whole, sketch, positions = row.shape, None, None, None
    if math.prod(shape) <= SKETCH_WIDTH or f"{prefix}.whole.real" in tensors:
        whole = numbers("whole", shape, dtype)
    if math.prod(shape) > SKETCH_WIDTH:
        found = tensors.get(f"{prefix}.sketch.real")
        bands = 1 if found is not None and found.numel() == SKETCH_WIDTH else SKETCH_BANDS
        sketch = numbers("sketch", (bands * SKETCH_WIDTH,), torch.float64)
    if f"{prefix}.positions.real" in tensors:
        positions = numbers("positions", shape[:-1][:2], torch.float64)
    return Value(shape, dtype_name(dtype), row.digest, whole, sketch, positions, row.group)


def _tensor(tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    stored = (dtype.to_real(), (*shape, 2)) if dtype.is_complex else (dtype, shape)
    if (tensor := tensors.get(name)) is None or (tensor.dtype, tensor.shape) != stored:
        raise Damage(f"its tensor {name} is missing, or has another shape or dtype")
    return torch.view_as_complex(tensor.clone()) if dtype.is_complex else tensor
