"""An MXNet symbol's graph, run one node at a time so that each value can be seen."""

import ast
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import mxnet as mx

# A node's index, and which of its outputs.
Edge = tuple[int, int]
Rule = Callable[..., Any]

# MXNet ties gradients to training mode. These settings make that mode compute what evaluation does.
_EVALUATION = {
    "BatchNorm": {"use_global_stats": "True"},
    "Dropout": {"p": "0"},
    "RNN": {"p": "0"},
}


class GraphNode(NamedTuple):
    name: str
    # None for a variable.
    op: str | None
    attributes: dict[str, str]
    inputs: list[Edge]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: _parsed(text) for name, text in self.attributes.items()}


def in_evaluation_mode(symbol: Any) -> Any:
    graph = json.loads(symbol.tojson(remove_amp_cast=False))
    for node in graph["nodes"]:
        if node["op"] in _EVALUATION:
            node["attrs"] = node.get("attrs", {}) | _EVALUATION[node["op"]]
    return mx.sym.load_json(json.dumps(graph))


class Graph:
    def __init__(self, symbol: Any) -> None:
        graph = json.loads(symbol.tojson(remove_amp_cast=False))
        self.nodes = [
            GraphNode(
                node["name"],
                None if node["op"] == "null" else node["op"],
                {k: v for k, v in node.get("attrs", {}).items() if not k.startswith("__")},
                [(source, output) for source, output, *_ in node["inputs"]],
            )
            for node in graph["nodes"]
        ]
        self.heads: list[Edge] = [(source, output) for source, output, *_ in graph["heads"]]

    def evaluate(self, variables: Mapping[str, Any], rules: Mapping[str, Rule]) -> dict[Edge, Any]:
        """Every value, in the order in which they are made."""
        values: dict[Edge, Any] = {}
        for index, node in enumerate(self.nodes):
            operands = [values[edge] for edge in node.inputs]
            if node.op is None:
                made = variables[node.name]
            elif node.op in rules:
                made = rules[node.op](*operands, **node.settings)
            else:
                made = _operator(node.op)(*operands, **node.attributes)
            for output, value in enumerate(made if isinstance(made, list) else [made]):
                values[index, output] = value
        return values

    def intermediates(
        self, values: Mapping[Edge, Any], slots: Mapping[str, int | str]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """`slots` says how each variable was passed."""
        names: dict[Edge, int | str] = {}
        taken = set(slots)
        for (index, output), value in values.items():
            node = self.nodes[index]
            if node.op is None:
                names[index, output] = slots[node.name]
                continue
            name = f"{node.name}[{output}]" if output else node.name
            while name in taken:
                name += "'"
            taken.add(name)
            names[index, output] = name
            inputs = [names[edge] for edge in node.inputs]
            told = {"op": node.op, "inputs": inputs, "settings": node.settings}
            yield name, {"value": value.asnumpy(), **told}


def _operator(op: str) -> Rule:
    for home, name in (
        (mx.nd.op, op),
        (mx.nd._internal, op),
        (mx.nd.contrib, op.removeprefix("_contrib_")),
    ):
        if found := getattr(home, name, None):
            return found  # type: ignore[no-any-return]
    raise NotImplementedError(f"{op} cannot be run on its own")


def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
