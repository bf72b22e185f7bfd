"""The ops in which the sides differ, side by side."""

import os
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from closecall.align.values import ancestors
from closecall.types.finding import Table
from closecall.types.trace import Trace
from closecall.types.wording import count, some

# Rows for all sides together, and the width of a formula: more would not fit one screen.
_ROWS = 12
_FORMULA_WIDTH = 34

Row = tuple[str | None, ...]
# How often each op runs within each autograd node.
Ops = Counter[tuple[str, str]]


class OpCall(NamedTuple):
    # "forward", or the autograd node that ran the op.
    within: str
    op: str
    shape: tuple[int, ...]
    dtype: str
    source: str | None


class Definition(NamedTuple):
    """The backward formula of an autograd node."""

    path: str
    line: int
    formula: str


Definitions = Callable[[], Mapping[str, Definition]]


def op_calls(trace: Trace) -> Counter[OpCall] | None:
    """None for compiled code and other runtimes: the ops seen there are not those that ran."""
    if trace.compiled or not trace.nodes or any(node.replayed for node in trace.nodes):
        return None
    results = [result.node for result in trace.results.values() if result.node is not None]
    nodes = (trace.nodes[index] for index in sorted(ancestors(trace.nodes, results)))
    return Counter(
        OpCall(n.place.autograd_node or n.place.phase, n.op, n.shape, n.dtype, n.place.source)
        for n in nodes
        if not n.origin.stored and n.op != "aten.detach"
    )


def side_by_side(
    sides: Mapping[str, Counter[OpCall]], definitions: Definitions
) -> tuple[Table | None, str | None]:
    """Each side against the first. Returns the table, and the path of the file that it cites."""
    own = _own_ops(sides)
    rows: list[Row] = []
    cited = None
    for names, left in own:
        side = some(names)
        lines: dict[str, list[str]] = {}
        for (within, op), times in left.items():
            lines.setdefault(within, []).append(op if times == 1 else f"{op} x{times:,}")
        shown = list(lines.items())[: max(_ROWS // len(own), 2)]
        for within, ops in shown:
            defined = definitions().get(within)
            cited = defined.path if defined else cited
            where = _cited(defined) if defined else _written_at(within, sides[names[0]])
            rows.append((side, within.rpartition("::")[2], some(ops), where))
        if len(lines) > len(shown):
            rows.append((side, count(len(lines) - len(shown), "more node"), None, None))
        elif not lines:
            rows.append((side, None, "nothing of its own", None))
    if not any(left for _, left in own):
        return None, None
    columns = ("side", "in", "ops", "defined at")
    return Table(title="Ops in which the sides differ", columns=columns, rows=tuple(rows)), cited


def _own_ops(sides: Mapping[str, Counter[OpCall]]) -> list[tuple[list[str], Ops]]:
    """What the first side runs and another does not, then the reverse. Equal sides share one."""
    alike: dict[object, list[str]] = {}
    for name, calls in sides.items():
        alike.setdefault(frozenset(_relabelled(calls, _detailed).items()), []).append(name)
    if not alike:
        return []
    first, *others = alike.values()
    left_out, own = Ops(), []
    for names in others:
        # Sides that run the same ops, as (ab)c and a(bc) do, differ in the shapes or dtypes.
        for label in (_plain, _detailed):
            reference, candidate = (_relabelled(sides[side[0]], label) for side in (first, names))
            if reference != candidate:
                break
        left_out |= reference - candidate
        own.append((names, candidate - reference))
    return [(first, left_out), *own]


def _plain(call: OpCall) -> str:
    return call.op.removeprefix("aten.")


def _detailed(call: OpCall) -> str:
    return f"{_plain(call)} -> {call.dtype}{list(call.shape)}"


def _relabelled(calls: Counter[OpCall], label: Callable[[OpCall], str]) -> Ops:
    counts = Ops()
    for call, times in calls.items():
        counts[call.within, label(call)] += times
    return counts


def _cited(defined: Definition) -> str:
    formula = defined.formula
    if len(formula) > _FORMULA_WIDTH:
        formula = textwrap.wrap(formula, _FORMULA_WIDTH - 3)[0] + "..."
    return f"{os.path.basename(defined.path)}:{defined.line} {formula}"


def _written_at(within: str, calls: Counter[OpCall]) -> str | None:
    """A custom Function's node is named after its class, with no overload number."""
    if not within.endswith("Backward"):
        return None
    source = next((call.source for call in calls if call.within == within and call.source), None)
    return source and os.path.basename(source)
