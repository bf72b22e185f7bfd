"""From a recording to its file. Every field is named here, so the records may change freely."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.recordings.files.container import pack
from closecall.recordings.records import ORIGIN_NAMES, Numbers, Recording, Value
from closecall.types.graph import Node, Origin, Place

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
        flags = {
            "partial": node.partial,
            "live": node.live,
            "from_input": node.from_input,
            "kernel_wrong": node.kernel_wrong,
            "jumps": index in recording.jumps,
            "flipped": index in recording.flipped,
        }
        nodes.append(
            _node(node)
            | {"place": places.setdefault(node.place, len(places)), "sample": len(sample) // 8}
            | {"flags": [flag for flag, is_set in flags.items() if is_set]}
        )
    sums = [
        (*node.fingerprint[1:4], node.ordering, node.error, node.kernel_error)
        for node in recording.nodes
    ]
    tensors = {
        "nodes.sums": torch.tensor(sums, dtype=torch.float64, device="cpu").reshape(-1, 6),
        "nodes.samples": torch.from_numpy(np.frombuffer(samples, np.float64).copy()),
    }
    manifest = {
        "environment": dict(recording.environment),
        "declared": recording.declared,
        "training": dict(recording.training),
        "uncompiled": recording.uncompiled,
        "other_threads": recording.other_threads,
        "notes": recording.notes,
        "rank": recording.rank.number,
        "world_size": recording.rank.world_size,
        "launch": recording.rank.launch,
        "steps": [
            {"end": step.end, "optimizer": step.optimizer, "settings": dict(step.settings)}
            for step in recording.steps
        ],
        "reads": [{"node": read.node, "time": read.time} for read in recording.reads],
        "sources": [
            {"name": source.name, "role": source.role.value, "node": source.node}
            | {"trainable": source.trainable}
            | _value(f"sources.{index}", source.value, tensors)
            for index, source in enumerate(recording.sources)
        ],
        "results": [
            {"name": result.name, "kind": result.kind.value, "node": result.node}
            | {"step": result.step}
            | _value(f"results.{index}", result.value, tensors)
            for index, result in enumerate(recording.outcomes)
        ],
        "places": [_place(place) for place in places],
        "nodes": nodes,
    }
    pack(path, manifest, tensors)


def _node(node: Node) -> dict[str, Any]:
    return {
        "op": node.op,
        "origin": ORIGIN_NAMES[node.origin],
        "parents": node.parents,
        "shape": node.shape,
        "strides": node.strides,
        "dtype": node.dtype,
        "numel": node.fingerprint.numel,
        "extremes": node.fingerprint.extremes,
        "bits": f"{node.bits:016x}",
        "settings": {name: _setting(value) for name, value in node.settings},
        "output": node.output,
        "name": node.name,
        "forward_index": node.forward_index,
        "overwrites": node.overwrites,
        "flips": node.flips,
    }


def _setting(value: object) -> object:
    if isinstance(value, tuple):
        return [_setting(part) for part in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"number": repr(value)}
    return value


def _place(place: Place) -> dict[str, Any]:
    return {
        "phase": place.phase,
        "module": place.module,
        "function": place.function,
        "source": place.source and _portable(place.source),
        "autograd_node": place.autograd_node,
    }


def _portable(source: str) -> str:
    """Recordings are shared and committed, and the start of a path names its user."""
    _, packaged, inside = source.rpartition(f"site-packages{os.sep}")
    if packaged:
        return inside
    with contextlib.suppress(OSError):
        source = source.removeprefix(os.getcwd() + os.sep)
    home = os.path.expanduser("~") + os.sep
    return f"~{os.sep}{source.removeprefix(home)}" if source.startswith(home) else source


def _value(prefix: str, value: Value, tensors: dict[str, Tensor]) -> dict[str, Any]:
    for form, numbers in (("whole", value.whole), ("sketch", value.sketch)):
        for part, tensor in zip(Numbers._fields, numbers or (), strict=False):
            if tensor is not None:
                stored = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                tensors[f"{prefix}.{form}.{part}"] = stored
    return {
        "shape": value.shape,
        "dtype": value.dtype,
        "digest": value.digest,
        "group": value.group,
    }
