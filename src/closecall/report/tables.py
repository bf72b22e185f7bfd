"""The tables that Markdown and HTML add to the terminal's answer."""

from collections.abc import Iterable

from closecall.types.finding import Table, TensorFinding
from closecall.types.pictures import Environments

_TENSOR_COLUMNS = (
    *("tensor", "kind", "verdict", "shape", "dtype"),
    *("observed", "exact", "reference error", "candidate error", "detail"),
)


def tensor_table(tensors: Iterable[TensorFinding]) -> Table:
    """The worst verdict first, and no column that is empty."""
    rows = [
        (
            *(tensor.name, tensor.kind, tensor.verdict),
            None if tensor.shape is None else str(list(tensor.shape)),
            *(tensor.dtype, tensor.difference, tensor.exact_difference),
            *(tensor.reference_error, tensor.candidate_error, tensor.detail),
        )
        for tensor in sorted(tensors, key=lambda tensor: -tensor.verdict.severity)
    ]
    kept = [i for i in range(len(_TENSOR_COLUMNS)) if any(row[i] is not None for row in rows)]
    return Table(
        title="All tensors",
        columns=tuple(_TENSOR_COLUMNS[i] for i in kept),
        rows=tuple(tuple(row[i] for i in kept) for row in rows),
    )


def environment_table(environments: Environments) -> Table:
    names = dict.fromkeys(name for settings in environments.values() for name in settings)
    rows = ((name, *(settings.get(name) for settings in environments.values())) for name in names)
    return Table(title="Environment", columns=("", *environments), rows=tuple(rows))
