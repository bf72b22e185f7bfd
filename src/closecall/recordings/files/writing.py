"""From a recording to its file."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from closecall.recordings.files import manifest as rows
from closecall.recordings.files.container import pack
from closecall.recordings.records import ORIGIN_NAMES, Numbers, Outcome, Recording, Source
from closecall.types.graph import Origin, Place

# Samples serve only the report's picture, which shows the start of a long run.
_SAMPLE_BYTES = 2**21


def write_recording(path: Path, recording: Recording) -> None:
    places: dict[Place, int] = {}
    nodes, samples = [], bytearray()
    for index, node in enumerate(recording.nodes):
        repeated = (
            node.origin is Origin.VIEW and node.sample == recording.nodes[node.parents[0]].sample
        )
        sample = b"" if repeated or len(samples) >= _SAMPLE_BYTES else node.sample
        samples += sample
        place = places.setdefault(node.place, len(places))
        nodes.append(_node(recording, index, place, len(sample) // 8))
    sums = [
        (*node.fingerprint[1:4], node.ordering, node.error, node.kernel_error)
        for node in recording.nodes
    ]
    schedules = list(dict.fromkeys(step.schedule for step in recording.steps if step.schedule))
    tensors = {
        "nodes.sums": torch.tensor(sums, dtype=torch.float64, device="cpu").reshape(-1, 6),
        "nodes.samples": torch.from_numpy(np.frombuffer(samples, np.float64).copy()),
        **{f"schedules.{index}.rates": schedule.rates for index, schedule in enumerate(schedules)},
    }
    fault = recording.compiler_fault
    manifest = rows.Manifest(
        environment=dict(recording.environment),
        declared=recording.declared,
        training=dict(recording.training),
        uncompiled=recording.uncompiled,
        other_threads=recording.other_threads,
        notes=recording.notes,
        rank=recording.rank.number,
        world_size=recording.rank.world_size,
        launch=recording.rank.launch,
        steps=[
            rows.StepRow(
                *(step.end, step.optimizer, dict(step.settings), step.groups, dict(step.state)),
                schedule=schedules.index(step.schedule) if step.schedule else None,
                position=step.position,
            )
            for step in recording.steps
        ],
        reads=[rows.ReadRow(*read) for read in recording.reads],
        sources=[
            rows.SourceRow(
                role=source.role,
                trainable=source.trainable,
                **_value(f"sources.{index}", source, tensors),
            )
            for index, source in enumerate(recording.sources)
        ],
        results=[
            rows.ResultRow(kind=result.kind, **_value(f"results.{index}", result, tensors))
            for index, result in enumerate(recording.outcomes)
        ],
        places=[_place(place) for place in places],
        nodes=nodes,
        schedules=tuple(rows.ScheduleRow(s.kind, dict(s.settings), s.idle) for s in schedules),
        gaps=tuple(rows.GapRow(*gap) for gap in recording.gaps),
        compiled_calls=recording.compiled_calls,
        compiler_fault=rows.CompilerFaultRow(*fault) if fault else None,
        losses=tuple(recording.losses),
        first_step=recording.first_step,
        stopped=recording.stopped,
        version=recording.version,
    )
    pack(path, msgspec.to_builtins(manifest), tensors)


def _node(recording: Recording, index: int, place: int, sample: int) -> rows.NodeRow:
    node = recording.nodes[index]
    flags = {
        "partial": node.partial,
        "live": node.live,
        "from_input": node.from_input,
        "kernel_wrong": node.kernel_wrong,
        "jumps": index in recording.jumps,
        "flipped": index in recording.flipped,
    }
    return rows.NodeRow(
        op=node.op,
        origin=ORIGIN_NAMES[node.origin],
        place=place,
        parents=node.parents,
        shape=tuple(node.shape),
        strides=node.strides,
        dtype=node.dtype,
        numel=node.fingerprint.numel,
        extremes=node.fingerprint.extremes,
        bits=f"{node.bits:016x}",
        settings={name: _setting(value) for name, value in node.settings},
        output=node.output,
        name=node.name,
        forward_index=node.forward_index,
        overwrites=node.overwrites,
        flips=node.flips,
        sample=sample,
        flags=tuple(flag for flag, is_set in flags.items() if is_set),
        diverged=recording.diverged.get(index, 0),
        tf32=node.tf32,
    )


def _setting(value: object) -> Any:
    if isinstance(value, tuple):
        return [_setting(part) for part in value]
    if isinstance(value, float):
        # It may be a subclass, such as NumPy's float64, which msgspec refuses.
        return float(value) if math.isfinite(value) else rows.Number(repr(float(value)))
    return rows.Number(repr(complex(value))) if isinstance(value, complex) else value


def _place(place: Place) -> rows.PlaceRow:
    source = place.source and _portable(place.source)
    return rows.PlaceRow(place.phase, place.module, place.function, source, place.autograd_node)


def _portable(source: str) -> str:
    """Recordings are shared and committed, and the start of a path names its user."""
    _, packaged, inside = source.rpartition(f"site-packages{os.sep}")
    if packaged:
        return inside
    with contextlib.suppress(OSError):
        source = source.removeprefix(os.getcwd() + os.sep)
    home = os.path.expanduser("~") + os.sep
    return f"~{os.sep}{source.removeprefix(home)}" if source.startswith(home) else source


def _value(prefix: str, entry: Source | Outcome, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Adds its numbers to `tensors`, and returns the fields that sources and results share."""
    value = entry.value
    forms = {"whole": value.whole, "sketch": value.sketch, "positions": value.positions}
    for form, numbers in forms.items():
        for part, tensor in zip(Numbers._fields, numbers or (), strict=False):
            if tensor is not None:
                stored = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                tensors[f"{prefix}.{form}.{part}"] = stored
    return {
        "name": entry.name,
        "node": entry.node,
        "step": entry.step,
        "evaluation": entry.evaluation,
        "shape": value.shape,
        "dtype": value.dtype,
        "digest": value.digest,
        "group": value.group,
    }
