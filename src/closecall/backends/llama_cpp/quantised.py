"""A GGUF file's quantised weights: each is held against its original, and then takes its place.

So a step has only the rounding of its activations left, which is far less than that of its weight.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from closecall.align.weights.rows import RowFinder, Source
from closecall.checkpoints.readers import Contents
from closecall.quantisation.ggml import Packed
from closecall.quantisation.grid import Grid
from closecall.types.steps import Intermediates, StoredWeight, Substitute
from closecall.types.trace import State

# A tied weight may be stored twice, in two types. This copy is the one that is looked up.
_EMBEDDINGS = "token_embd.weight"


@dataclasses.dataclass
class _Filled:
    """A source's rows, with the quantised ones put in, and with those of the best plain grid."""

    values: Tensor
    control: Tensor
    inputs: Grid


def quantised_weights(contents: Contents, reference: State) -> Intermediates:
    """Rows that are found nowhere replace nothing, so the step that reads them fails."""
    finder, rulings = RowFinder(reference.tensors), []
    filled: dict[tuple[Source, bool], _Filled] = {}
    for (name,), kind in contents.quantised.items():
        packed = Packed(kind, contents.tensors[name,])
        values = packed.values().flatten(0, -2)
        for source, places in finder.find(values).items():
            if not len(placed := (places >= 0).nonzero()[:, 0]):
                continue
            own, there = _as_slice(placed), _as_slice(places[placed])
            held = values[own]
            found = packed.rows(own).check(source.rows[there].float(), held)
            ruling = found.verdict, found.cause, found.error, found.expected
            rulings.append(StoredWeight(name, tuple(source.names), kind, *ruling))
            key = source, name == _EMBEDDINGS
            if isinstance(there, slice) and len(held) == len(source.rows):
                filled[key] = _Filled(held, found.control, packed.input_grid())
                continue
            if key not in filled:
                rows = source.rows.float()
                filled[key] = _Filled(rows.clone(), rows.clone(), packed.input_grid())
            filled[key].values[there], filled[key].control[there] = held, found.control
    has_head = ("output.weight",) in contents.tensors
    substitutes, controls = (_by_name(filled, part, has_head) for part in ("values", "control"))
    return Intermediates(substitutes=substitutes, controls=controls, weights=rulings)


def _as_slice(rows: Tensor) -> Tensor | slice:
    """Rows that follow each other need no copy."""
    start, stop = int(rows[0]), int(rows[0]) + len(rows)
    return slice(start, stop) if rows.equal(torch.arange(start, stop, device="cpu")) else rows


def _by_name(
    filled: dict[tuple[Source, bool], _Filled], part: str, has_head: bool
) -> dict[str, Substitute]:
    substitutes: dict[str, Substitute] = {}
    for source in dict.fromkeys(source for source, _ in filled):
        product, table = filled.get((source, False)), filled.get((source, True))
        product = product or (None if has_head else table)
        values, looked_up = (
            source.from_rows(getattr(own, part)) if own else source.tensor
            for own in (product, table)
        )
        rounding = functools.partial(_on_grid, product.inputs) if product else None
        substitutes |= dict.fromkeys(source.names, Substitute(values, rounding, looked_up))
    return substitutes


def _on_grid(grid: Grid, activations: Tensor) -> Tensor:
    matrix = activations.reshape(-1, activations.shape[-1])
    return grid.nearest(matrix).view(activations.shape) if matrix.numel() else activations
