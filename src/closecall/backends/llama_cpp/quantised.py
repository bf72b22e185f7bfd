"""A GGUF file's quantised weights: each is held against its original, and then takes its place.

So a step has only the rounding of its activations left, which is far less than that of its weight.
"""

import dataclasses
import functools
from pathlib import Path

from torch import Tensor

from closecall.align.weights.rows import RowFinder, Source
from closecall.checkpoints.readers import read_path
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


def with_quantised_weights(given: Intermediates, path: Path, reference: State) -> Intermediates:
    """Rows that are found nowhere replace nothing, so the step that reads them fails."""
    contents, finder = read_path(path), RowFinder(reference.tensors)
    filled: dict[tuple[Source, bool], _Filled] = {}
    rulings = []
    for (name,), kind in contents.quantised.items():
        packed = Packed(kind, contents.tensors[name,])
        values = packed.values().flatten(0, -2)
        for source, places in finder.find(values).items():
            own = (places >= 0).nonzero()[:, 0]
            if not len(own):
                continue
            places, held = places[own], values[own]
            found = packed.rows(own).check(source.rows[places].float(), held)
            rulings.append(
                StoredWeight(
                    name,
                    tuple(source.names),
                    kind,
                    found.verdict,
                    found.cause,
                    found.error,
                    found.expected,
                )
            )
            if (key := (source, name == _EMBEDDINGS)) not in filled:
                rows = source.rows.float()
                filled[key] = _Filled(rows.clone(), rows.clone(), packed.input_grid())
            filled[key].values[places], filled[key].control[places] = held, found.control
    has_head = ("output.weight",) in contents.tensors
    substitutes, controls = (_by_name(filled, part, has_head) for part in ("values", "control"))
    return dataclasses.replace(given, substitutes=substitutes, controls=controls, weights=rulings)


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
