"""The graphs that dynamo makes of a side, to be run with any stretch compiled in any way.

Dynamo traces the side once more. Every experiment then swaps what stands behind those graphs, so
the caller's own compiled code is never touched.
"""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from closecall.backends.compile import private
from closecall.backends.compile.private import Backend, Compiled


@dataclass(eq=False)
class Graph:
    module: fx.GraphModule
    # What the caller compiled it with.
    backend: Backend
    # The module that was running when the graph was traced.
    owner: nn.Module | None


class FxOp(NamedTuple):
    """One op, with the nodes that unpack its results."""

    graph: Graph
    nodes: tuple[fx.Node, ...]


@dataclass(frozen=True)
class Plan:
    """The steps to compile. The others run one by one, as under the eager backend."""

    steps: Sequence[FxOp] = ()
    # From the caller's backend to the one to use.
    backend: Callable[[Backend], Backend] = lambda own: own
    static: bool = False
    # Called with every value of the steps that run one by one.
    on_value: Callable[[Graph, fx.Node, Any], None] | None = None


class Recompiler:
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self._diversion = private.Diversion(self._stand_in)
        self._plan: Plan | None = None
        self._built: dict[object, Compiled] = {}

    @contextlib.contextmanager
    def following(self, plan: Plan | None) -> Iterator[None]:
        """Without a plan, each graph is compiled as it is traced, just as the caller's was."""
        self._plan, self._built = plan, {}
        with self._diversion.active(), private.without_graph_caches():
            yield

    def steps(self) -> list[FxOp]:
        steps: list[FxOp] = []
        for graph in self.graphs:
            for node in filter(_computes, graph.module.graph.nodes):
                if steps and _unpacks(node) and node.args[0] in steps[-1].nodes:
                    steps[-1] = FxOp(graph, (*steps[-1].nodes, node))
                else:
                    steps.append(FxOp(graph, (node,)))
        return steps

    def close(self) -> None:
        """Dynamo keeps its trace for good; that must not keep the side's modules alive."""
        for graph in self.graphs:
            graph.owner = None
        self._plan, self._built = None, {}

    def _stand_in(self, own: Backend) -> Backend:
        def closecall_recompile(module: fx.GraphModule, examples: list[Any]) -> Compiled:
            # Backends change the graph that they are given.
            copied = fx.Graph()
            copied.output(copied.graph_copy(module.graph, {}))
            graph = Graph(fx.GraphModule(module, copied), own, _running_module())
            self._built[graph] = own(module, examples) if self._plan is None else module
            self.graphs.append(graph)
            return lambda *values: self._run(graph, values)

        return closecall_recompile

    def _run(self, graph: Graph, values: tuple[Any, ...]) -> Any:
        if self._plan is None:
            return self._built[graph](*values)
        return _Partly(graph, self._plan, self._built).run(*values)


class _Partly(fx.Interpreter):
    def __init__(self, graph: Graph, plan: Plan, built: dict[object, Compiled]) -> None:
        super().__init__(graph.module)
        self._whole, self._plan, self._built = graph, plan, built
        pieces = _pieces(
            [node for step in plan.steps if step.graph is graph for node in step.nodes]
        )
        self._starting_at = {piece[0]: piece for piece in pieces}
        self._results: dict[fx.Node, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        if piece := self._starting_at.get(n):
            self._results = dict.fromkeys(piece) | self._run_compiled(piece)
        if n in self._results:
            return self._results.pop(n)
        value = super().run_node(n)
        if self._plan.on_value and _computes(n):
            self._plan.on_value(self._whole, n, value)
        return value

    def _run_compiled(self, piece: list[fx.Node]) -> dict[fx.Node, Any]:
        inside, plan = dict.fromkeys(piece), self._plan
        needed = {source for node in inside for source in node.all_input_nodes} - inside.keys()
        outside = [node for node in self.graph.nodes if node in needed]
        inputs = [node for node in outside if node.op != "get_attr"]
        outputs = [node for node in inside if node.users.keys() - inside.keys()]
        values = [self.env[node] for node in inputs]
        # Repeated blocks share one graph, and need not share their shapes.
        key = piece[0], *map(_signature, values)
        if key not in self._built:
            part = fx.Graph()
            copies = {node: part.placeholder(node.name) for node in inputs}
            for node, placeholder in copies.items():
                placeholder.meta = dict(node.meta)
            for node in (*outside, *inside):
                if node not in copies:
                    copies[node] = part.node_copy(node, copies.__getitem__)
                    # These symbols belong to dynamo's trace, and the compiler makes its own.
                    copies[node].meta.pop("unbacked_bindings", None)
            part.output(tuple(copies[node] for node in outputs))
            traced = values if plan.static else [traced_value(node) for node in inputs]
            self._built[key] = private.compile_alone(
                plan.backend(self._whole.backend), fx.GraphModule(self.module, part), values, traced
            )
        return dict(zip(outputs, self._built[key](*values), strict=True))


def _pieces(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """A block such as autocast cannot be entered in compiled code and left outside it."""
    inside = set(nodes)

    def is_cut_block(node: fx.Node) -> bool:
        is_handle = _computes(node) and traced_value(node) is None
        return is_handle and bool(node.users) and not inside >= {node, *node.users}

    def compiles(node: fx.Node) -> bool:
        return not any(map(is_cut_block, (node, *node.all_input_nodes)))

    return [list(piece) for kept, piece in itertools.groupby(nodes, compiles) if kept]


def traced_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _computes(node: fx.Node) -> bool:
    return node.op.startswith("call_")


def _unpacks(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and not isinstance(traced_value(source), Tensor)


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return value if isinstance(value, int | float) else type(value)


def _running_module() -> nn.Module | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            module: nn.Module = frame.f_locals["self"]
            return module
        frame = frame.f_back
    return None
