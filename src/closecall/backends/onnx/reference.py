"""One node on onnx's own reference evaluator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from closecall.types.arrays import to_numpy, to_tensor


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """An operand may be a sequence, or left out."""
    if isinstance(item, list):
        return list(map(change, item))
    return None if item is None else change(item)


def by_reference(
    op_type: str, opset: int, attributes: Mapping[str, Any], operands: Sequence[Any], outputs: int
) -> tuple[Any, ...]:
    node = onnx.helper.make_node(
        op_type,
        ["" if operand is None else f"input {index}" for index, operand in enumerate(operands)],
        [f"output {index}" for index in range(outputs)],
        **{name: value for name, value in attributes.items() if value != []},
    )
    graph = onnx.helper.make_graph([node], "node", [], [])
    op = ReferenceEvaluator(graph, opsets={"": opset}).rt_nodes_[0]
    for name, value in attributes.items():
        if isinstance(value, float):
            # It would hold them as float32, and pull the arithmetic on them down to that.
            setattr(op, name, value)
    with np.errstate(all="ignore"):
        results = op.run(*(mapped(to_numpy, operand) for operand in operands))
    return tuple(mapped(to_tensor, result) for result in results)
