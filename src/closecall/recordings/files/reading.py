"""From a file to a recording. Nothing in the file is taken on trust."""

import math
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor

from closecall.recordings.files.container import Damage, unpack
from closecall.recordings.files.fields import Fields
from closecall.recordings.records import (
    ORIGIN_NAMES,
    SKETCH_BANDS,
    SKETCH_WIDTH,
    Numbers,
    Outcome,
    Rank,
    Recording,
    Role,
    Source,
    Step,
    Value,
)
from closecall.types.errors import Error
from closecall.types.finding import Phase
from closecall.types.graph import Fingerprint, Node, Origin, Place, Read
from closecall.types.precision import precision_of
from closecall.types.trace import Kind
from closecall.types.wording import dtype_name

_ORIGINS = {name: origin for origin, name in ORIGIN_NAMES.items()}

Tensors = dict[str, Tensor]


def read_recording(path: Path) -> Recording:
    try:
        manifest, tensors = unpack(path)
        return _recording(Fields(manifest, "the manifest"), tensors)
    except Damage as damage:
        raise Error(f"{path} is damaged: {damage}. Copy it again, or record it again.") from None


def _recording(top: Fields, tensors: Tensors) -> Recording:
    rows = top.records("nodes")
    nodes = _nodes(rows, [_place(f, i) for i, f in enumerate(top.records("places"))], tensors)
    steps = [
        Step(
            f.number("end", len(nodes) + 1),
            f.optional("optimizer", str),
            f.mapping("settings", str),
        )
        for f in top.records("steps")
    ]
    ends = [step.end for step in steps]
    if ends != sorted(ends) or ends[-1:] != [len(nodes)]:
        raise top.wrong("steps")
    sources = [
        Source(
            f.get("name", str),
            Role(f.choice("role", set(Role))),
            f.number("node", len(nodes)),
            _value(f, f"sources.{index}", tensors),
            f.get("trainable", bool),
        )
        for index, f in enumerate(top.records("sources"))
    ]
    outcomes = [
        Outcome(
            Kind(f.choice("kind", set(Kind))),
            f.get("name", str),
            f.number("step", len(steps)),
            f.number("node", len(nodes)),
            _value(f, f"results.{index}", tensors),
        )
        for index, f in enumerate(top.records("results"))
    ]
    names = {source.name for source in sources}
    if not outcomes or any(o.kind is not Kind.OUTPUT and o.name not in names for o in outcomes):
        raise top.wrong("results")
    if not precision_of(declared := top.get("declared", str)).roundoff:
        raise top.wrong("declared")
    world_size = top.number("world_size")
    return Recording(
        environment=top.mapping("environment", str),
        nodes=nodes,
        sources=sources,
        outcomes=outcomes,
        steps=steps,
        jumps=frozenset(i for i, row in enumerate(rows) if "jumps" in row.data["flags"]),
        flipped=frozenset(i for i, row in enumerate(rows) if "flipped" in row.data["flags"]),
        reads=tuple(
            Read(f.number("node", len(nodes)), f.number("time", len(nodes) + 1))
            for f in top.records("reads")
        ),
        declared=declared,
        training=top.mapping("training", bool),
        uncompiled=top.get("uncompiled", bool),
        other_threads=top.get("other_threads", bool),
        notes=top.several("notes", str),
        rank=Rank(top.number("rank", world_size), world_size, top.get("launch", str)),
    )


def _place(fields: Fields, index: int) -> Place:
    return Place(
        phase=cast(Phase, fields.choice("phase", get_args(Phase))),
        module=fields.optional("module", str),
        function=fields.optional("function", str),
        source=fields.optional("source", str),
        call_path=index,
        autograd_node=fields.optional("autograd_node", str),
    )


def _nodes(rows: list[Fields], places: list[Place], tensors: Tensors) -> list[Node]:
    sums = _tensor(tensors, "nodes.sums", torch.float64, (len(rows), 6))
    if (sums[:, [1, 2, 4]] < 0).any():
        raise Damage("a sum of magnitudes is negative")
    lengths = [row.number("sample") for row in rows]
    samples = _tensor(tensors, "nodes.samples", torch.float64, (sum(lengths),)).split(lengths)
    nodes: list[Node] = []
    for index, (row, measured) in enumerate(zip(rows, sums.tolist(), strict=True)):
        total, magnitude, energy, ordering, error, kernel_error = measured
        numel, flags = row.number("numel"), row.several("flags", str)
        node = Node(
            op=row.get("op", str),
            origin=_ORIGINS[row.choice("origin", _ORIGINS)],
            place=places[row.number("place", len(places))],
            parents=row.numbers("parents", index),
            shape=row.numbers("shape"),
            strides=row.numbers("strides"),
            precision=precision_of(row.get("dtype", str)),
            fingerprint=Fingerprint(
                numel, total, magnitude, energy, row.number("extremes", numel + 1)
            ),
            ordering=ordering,
            bits=int(row.hexadecimal("bits", 16), 16),
            error=error,
            sample=samples[index].numpy().tobytes(),
            settings=tuple((k, _setting(v, row)) for k, v in row.get("settings", dict).items()),
            output=row.number("output"),
            name=row.optional("name", str),
            forward_index=row.optional_number("forward_index", index + 1),
            overwrites=row.optional_number("overwrites", index),
            partial="partial" in flags,
            flips=row.number("flips"),
            kernel_error=kernel_error,
            kernel_wrong="kernel_wrong" in flags,
            from_input="from_input" in flags,
            live="live" in flags,
        )
        if node.origin is Origin.VIEW and not node.parents:
            raise row.wrong("parents")
        if node.origin is Origin.VIEW and nodes[node.parents[0]].fingerprint == node.fingerprint:
            node.sample = node.sample or nodes[node.parents[0]].sample
        if len(node.shape) != len(node.strides) or lengths[index] % 2:
            raise row.wrong("strides or sample")
        nodes.append(node)
    return nodes


def _setting(value: object, row: Fields, *, nested: bool = False) -> object:
    if isinstance(value, list) and not nested:
        return tuple(_setting(part, row, nested=True) for part in value)
    if not isinstance(value, dict | list):
        return value
    text = Fields(value, row.where).get("number", str)
    try:
        return complex(text) if "j" in text else float(text)
    except ValueError:
        raise row.wrong("settings") from None


def _value(fields: Fields, prefix: str, tensors: Tensors) -> Value:
    shape, dtype = fields.numbers("shape"), fields.dtype("dtype")

    def numbers(form: str, shape: tuple[int, ...], dtype: torch.dtype) -> Numbers:
        real, exact = (f"{prefix}.{form}.{part}" for part in Numbers._fields)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return Numbers(
            _tensor(tensors, real, dtype, shape),
            _tensor(tensors, exact, wide, shape) if exact in tensors else None,
        )

    small = math.prod(shape) <= SKETCH_WIDTH
    whole = numbers("whole", shape, dtype) if small or f"{prefix}.whole.real" in tensors else None
    found = tensors.get(f"{prefix}.sketch.real")
    bands = 1 if found is not None and found.numel() == SKETCH_WIDTH else SKETCH_BANDS
    sketch = None if small else numbers("sketch", (bands * SKETCH_WIDTH,), torch.float64)
    digest, group = fields.hexadecimal("digest", 64), fields.numbers("group")
    return Value(shape, dtype_name(dtype), digest, whole, sketch, group)


def _tensor(tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    stored = (dtype.to_real(), (*shape, 2)) if dtype.is_complex else (dtype, shape)
    if (tensor := tensors.get(name)) is None or (tensor.dtype, tensor.shape) != stored:
        raise Damage(f"its tensor {name} is missing, or has another shape or dtype")
    return torch.view_as_complex(tensor.clone()) if dtype.is_complex else tensor
