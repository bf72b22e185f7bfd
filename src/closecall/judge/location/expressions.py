"""A stretch of each side's ops, written as one short expression with its source lines."""

from collections.abc import Sequence

from closecall.align.alignment import Alignment
from closecall.align.structure import NodePair, is_copy
from closecall.judge.location.op_words import SIZES, number, op_name, setting_value, with_scalar
from closecall.judge.location.operand_names import OperandNames, identity
from closecall.types.explanation import Computation
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES

# Two lines of a terminal. Deeper operands are left out until an expression fits.
_LONGEST = 160
_DEEPEST = 24
# With both sides' lines, the report still fits one screen.
_LINES_SHOWN = 3
# A longer list of operands is that of a loop's results.
_OPERANDS_SHOWN = 5
# An operand that only one side starts from is written out, for this many ops.
_STEPS_BACK = 3

_SUM, _PRODUCT, _POWER, _ATOM = range(1, 5)
_INFIX = {
    **dict.fromkeys(("add", "add_any"), ("+", _SUM)),
    "sub": ("-", _SUM),
    "rsub": ("-", _SUM),
    "pow": ("**", _POWER),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), ("@", _PRODUCT)),
    "lt": ("<", 0),
    "le": ("<=", 0),
    "gt": (">", 0),
    "ge": (">=", 0),
    "eq": ("==", 0),
    "ne": ("!=", 0),
    "bitwise_and": ("&", 0),
    "bitwise_or": ("|", 0),
}
# Ports often get these wrong, and neither of their values is a plain default.
_TELLING_IF_OFF = ("align_corners", "correction", "count_include_pad")
_SCALARS = ("other", "exponent", "self")
# What torch does with views, these libraries do with ops.
_LIKE_VIEWS = (
    *(f"jax.{op}" for op in ("broadcast_in_dim", "copy", "reshape", "squeeze", "transpose")),
    *(f"onnx.{op}" for op in ("Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")),
)
_Text = tuple[str, int]


class Writer:
    def __init__(
        self,
        alignment: Alignment,
        steps: tuple[Sequence[int], Sequence[int]],
        *,
        views: bool = False,
        casts: bool = False,
    ) -> None:
        """Views that keep every element, and casts, are written only if they are asked for."""
        self._unmatched = [set(own) for own in steps]
        steps = _back_to_shared_values(alignment, steps)
        self._nodes, self._steps = alignment.nodes, steps
        self._views, self._casts = views, casts
        self._members = [set(own) for own in steps]
        self._settings = [
            {(nodes[index].op, *setting) for index in own for setting in nodes[index].settings}
            for nodes, own in zip(self._nodes, steps, strict=True)
        ]
        self._names = OperandNames(alignment, steps)

    def computations(self, ends: NodePair | None, blamed: Node) -> tuple[Computation, ...]:
        """A side without steps is given by its value among `ends`."""
        return tuple(
            Computation(
                role=role,
                expression=self.expression(side, own[-1] if own else ends[side] if ends else 0),
                sources=self._sources(side, blamed),
            )
            for side, (role, own) in enumerate(zip(ROLES, self._steps, strict=True))
            if own or ends
        )

    def expression(self, side: int, end: int) -> str:
        text = ""
        for depth in range(1, _DEEPEST):
            deeper = self._text(side, end, depth, {})[0]
            if text and (len(deeper) > _LONGEST or "…" not in text):
                break
            text = deeper
        return self._names.with_letters(text)

    def _text(self, side: int, index: int, depth: int, known: dict[object, _Text]) -> _Text:
        nodes = self._nodes[side]
        while index in self._members[side] and self._is_silent(nodes, index):
            index = nodes[index].parents[0]
        if index not in self._members[side] or nodes[index].origin.stored:
            return self._names.of(side, index), _ATOM
        if not depth:
            return "…", _ATOM
        if (index, depth) not in known:
            parents = nodes[index].parents
            if nodes[index].partial and nodes[index].origin is Origin.COMPUTED:
                # The last is the rest of the storage that it wrote into.
                parents = parents[:-1]
            is_list = nodes[index].origin is Origin.MOVED and len(parents) > _OPERANDS_SHOWN
            shown = parents[:1] if is_list else parents
            operands = [self._text(side, parent, depth - 1, known) for parent in shown]
            if len(shown) < len(parents):
                operands.append((f"and {len(parents) - 1:,} more", _ATOM))
            known[index, depth] = self._written(side, nodes[index], operands)
        return known[index, depth]

    def _is_silent(self, nodes: list[Node], index: int) -> bool:
        node = nodes[index]
        if is_copy(nodes, index) or (op_name(node.op) == "to" and node.precision.rounds):
            return bool(node.parents) and not (
                self._casts and node.dtype != nodes[node.parents[0]].dtype
            )
        if node.op in _LIKE_VIEWS:
            return bool(node.parents) and not self._views
        if node.kernel and node.origin is Origin.MOVED and node.parents:
            # A kernel's casts and stores, and its loads of a whole tensor.
            whole = node.fingerprint.numel >= nodes[node.parents[0]].fingerprint.numel
            return whole or node.op != "tl.load"
        if node.origin is not Origin.VIEW or not node.parents:
            return node.replayed and bool(node.parents)
        base = nodes[node.parents[0]]
        return base.partial or (
            node.fingerprint.numel >= base.fingerprint.numel and not self._views
        )

    def _written(self, side: int, node: Node, operands: list[_Text]) -> _Text:
        name, settings = op_name(node.op), dict(node.settings)
        arguments = [
            f"{key}={setting_value(node.op, key, value)}"
            for key, value in node.settings
            if key not in _SCALARS and self._is_telling(side, node, key, value)
        ]
        # In JAX, a number that had to be rounded is both a setting and an operand.
        for key in (k for k in _SCALARS if settings.get(k) is not None and len(operands) < 2):
            scalar = number(settings[key]), _ATOM
            operands.insert(0 if key == "self" else len(operands), scalar)
        if name == "addmm" and len(operands) == 3 and not arguments:
            return _infix("+", _SUM, _infix("@", _PRODUCT, *operands[1:]), operands[0])
        if name in _INFIX and len(operands) == 2 and not arguments:
            return _infix(*_INFIX[name], *operands[:: -1 if name == "rsub" else 1])
        if name == "to":
            arguments = [node.dtype]
        elif node.origin is Origin.VIEW:
            nodes = self._nodes[side]
            if node.fingerprint.numel < nodes[node.parents[0]].fingerprint.numel:
                parts = [n for n in nodes if n.parents == node.parents and n.shape == node.shape]
                turn = f" {[n is node for n in parts].index(True) + 1}" * (len(parts) > 1)
                base, level = operands[0]
                base = base.removesuffix("[part]") if level == _ATOM else base
                return f"{base if level == _ATOM else f'({base})'}[part{turn}]", _ATOM
            arguments = [f"to {list(node.shape)}"]
        return f"{name}({', '.join([*(text for text, _ in operands), *arguments])})", _ATOM

    def _is_telling(self, side: int, node: Node, name: str, value: object) -> bool:
        """Settings that both sides have are left out, so that those which differ stand out."""
        if value is None or name in SIZES or (node.op, name, value) in self._settings[1 - side]:
            return False
        if any(op == node.op for op, _, _ in self._settings[1 - side]):
            return name not in ("alpha", "beta") or value != 1
        return (bool(value) or name in _TELLING_IF_OFF) and not (
            name in ("alpha", "beta", "keepdim") and value == 1
        )

    def _sources(self, side: int, blamed: Node) -> tuple[str, ...]:
        """The culprit's line, and then those with ops that the other side does not run."""
        shared = {with_scalar(self._nodes[1 - side][index]) for index in self._steps[1 - side]}
        written = (i for i in self._steps[side] if not self._is_silent(self._nodes[side], i))
        nodes = [self._nodes[side][index] for index in written]
        nodes = [node for node in nodes if node.place.source and not node.origin.stored]
        if not self._views:
            nodes = [node for node in nodes if node is blamed or node.origin is not Origin.VIEW]
        unmatched = {self._nodes[side][index].place.source for index in self._unmatched[side]}

        def dullness(node: Node) -> tuple[bool, ...]:
            passes_on = node.origin is Origin.VIEW or op_name(node.op) in ("to", "clone")
            added = node.place.source not in unmatched
            return node is not blamed, added, passes_on, with_scalar(node) in shared, not node.live

        chosen = list(dict.fromkeys(n.place.source for n in sorted(nodes, key=dullness)))
        in_order = dict.fromkeys(node.place.source for node in nodes)
        return tuple(line for line in in_order if line and line in chosen[:_LINES_SHOWN])


def _back_to_shared_values(
    alignment: Alignment, steps: tuple[Sequence[int], Sequence[int]]
) -> tuple[Sequence[int], Sequence[int]]:
    """A letter that only one expression has would tell nothing, so its own ops are added."""
    if not all(steps):
        return steps
    members = [set(own) for own in steps]
    paired = [
        {pair[side] for pair in alignment.by_structure if _is_resized(alignment, pair)}
        for side in (0, 1)
    ]
    for _ in range(_STEPS_BACK):
        starts = [
            {parent for index in own for parent in nodes[index].parents} - own
            for nodes, own in zip(alignment.nodes, members, strict=True)
        ]
        known = [
            {identity(nodes[index]) for index in own | more}
            for nodes, own, more in zip(alignment.nodes, members, starts, strict=True)
        ]
        for side, nodes in enumerate(alignment.nodes):
            here = {nodes[index].place[:2] for index in steps[side]}
            members[side] |= {
                index
                for index in starts[side] - paired[side]
                if identity(nodes[index]) not in known[1 - side] and not nodes[index].origin.stored
                if nodes[index].place[:2] in here or nodes[index].origin is Origin.VIEW
            }
    return sorted(members[REFERENCE]), sorted(members[CANDIDATE])


def _is_resized(alignment: Alignment, pair: NodePair) -> bool:
    reference, candidate = alignment.structure.at(pair)
    return (
        reference.op == candidate.op and reference.fingerprint.numel != candidate.fingerprint.numel
    )


def _infix(symbol: str, level: int, left: _Text, right: _Text) -> _Text:
    first = left[0] if left[1] >= level + (level == _POWER) else f"({left[0]})"
    second = right[0] if right[1] > level else f"({right[0]})"
    return f"{first} {symbol} {second}", level
