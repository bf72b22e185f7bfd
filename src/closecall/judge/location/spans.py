"""The first two values that stand for the same thing on both sides, and that differ."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cached_property
from typing import NamedTuple

from closecall.align.alignment import Alignment
from closecall.align.structure import NodePair, base_of, source_of
from closecall.judge.location.op_words import differing_settings, op_name
from closecall.judge.location.suspects import Suspects, only_moves
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE


class Span(NamedTuple):
    # The nodes that make the two values.
    ends: NodePair
    # The same values behind views or copies that give them one shape, if there are such.
    comparable: NodePair | None = None
    # A shape in which the program sees them, such as one with an axis for the heads.
    shape: tuple[int, ...] | None = None


class Spans:
    """Look-ups among the pairs that the alignment has found by structure."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._behind, self._at = alignment.by_structure, alignment.structure.at

    def at(self, pair: NodePair) -> Span:
        views = list(self._with_views(pair))
        for comparable in views:
            reference, candidate = self._at(comparable)
            if squeezed(reference.shape) == squeezed(candidate.shape):
                seen = [self._at(view)[CANDIDATE] for view in views]
                if _is_dense(reference):
                    nodes = self._alignment.nodes[REFERENCE]
                    seen.append(nodes[base_of(nodes, pair[REFERENCE])])
                alike = [n.shape for n in seen if _is_reshaped(n, candidate)] or [candidate.shape]
                return Span(pair, comparable, max(alike, key=lambda shape: len(squeezed(shape))))
        return Span(pair)

    def repeats(self, span: Span) -> list[NodePair]:
        """Where the same two lines meet, as once in each layer. The span itself is first."""
        both = self._alignment.nodes
        wanted = tuple(map(_line, both, span.ends))
        if span.ends in self._behind:
            pairs = [p for p in self._behind if _is_repeat(tuple(map(_line, both, p)), wanted)]
        else:
            runs = [
                [index for index in range(len(nodes)) if _line(nodes, index) == line]
                for nodes, line in zip(both, wanted, strict=True)
            ]
            pairs = list(zip(*runs, strict=True)) if len(runs[0]) == len(runs[1]) else []
        return [span.ends, *sorted(pair for pair in pairs if pair != span.ends)]

    def readers(self, pair: NodePair) -> list[NodePair]:
        """The ops, run by both sides, that read the two values."""
        users = (user for view in self._with_views(pair) for user in self._users[view])
        return [user for user in users if not self._passes_on(user)]

    @cached_property
    def _users(self) -> dict[NodePair, list[NodePair]]:
        users = defaultdict(list)
        for pair, operands in self._behind.items():
            for operand in operands:
                users[operand].append(pair)
        return users

    def _with_views(self, pair: NodePair) -> Iterator[NodePair]:
        found = [pair]
        for view in found:
            yield view
            found += (u for u in self._users[view] if self._passes_on(u) and u not in found)

    def _passes_on(self, pair: NodePair) -> bool:
        """Whether the pair shows all of the pair behind it."""
        step = self._alignment.structure.operands(pair)
        if not (step.copied or any(node.origin is Origin.VIEW for node in self._at(pair))):
            return False
        sizes = ([n.fingerprint.numel for n in self._at(p)] for p in (pair, *step.pairs))
        return len(set(map(tuple, sizes))) == 1


class SpanFinder(Spans):
    def __init__(
        self,
        alignment: Alignment,
        suspects: tuple[Suspects, Suspects],
        incomplete: tuple[Container[int], Container[int]] | None,
    ) -> None:
        """`incomplete` has the nodes whose elements the other side lacks, if that was measured."""
        super().__init__(alignment)
        self._suspects, self._incomplete = suspects, incomplete

    def first(self) -> Span | None:
        """The earliest in the main flow, or the table or mask through which it goes wrong."""
        ranks = [{index: rank for rank, index in enumerate(own.all, 1)} for own in self._suspects]
        reached = [
            own.descendants([] if own.first is None else [own.first]) for own in self._suspects
        ]

        def lateness(pair: NodePair) -> tuple[bool, float]:
            shares = (
                own.get(index, 0) / (len(own) or 1) for own, index in zip(ranks, pair, strict=True)
            )
            flows = any(own.in_flow(i) for own, i in zip(self._suspects, pair, strict=True))
            return not flows, sum(shares)

        differing = [
            pair
            for pair in self._behind
            if pair[REFERENCE] in reached[REFERENCE] or pair[CANDIDATE] in reached[CANDIDATE]
            if self._differs(pair)
        ]
        if not differing:
            return None
        pair = min(differing, key=lateness)
        while (earlier := self._source_of_difference(pair)) is not None:
            pair = earlier
        return self.at(pair)

    def suspects(self, span: Span, side: int) -> Suspects:
        """Those of one side that lead to its end of the span.

        An end may match some other value of the other side, and still be the wrong one. It is
        free of blame if the other side goes on from it.
        """
        end = span.ends[side]
        own, made = self._suspects[side].up_to(end), source_of(self._alignment.nodes[side], end)
        # Where one side's sum has a term more, the terms that meet need not correspond.
        is_term = any(op_name(self._at(p)[side].op) == "add" for p in self.readers(span.ends))
        if own.all or is_term or own.nodes[made].origin.stored:
            return own
        if self._suspects[1 - side].builds_on(span.ends[1 - side], end):
            return own
        chain = [end]
        while chain[-1] != made:
            chain.append(own.nodes[chain[-1]].parents[0])
        return own.only(chain[::-1])

    def _differs(self, pair: NodePair) -> bool:
        reference, candidate = self._at(pair)
        suspect = [index in own for own, index in zip(self._suspects, pair, strict=True)]
        if reference.place.phase != candidate.place.phase:
            # Checkpointing repeats a value in backward. A fault of the forward pass starts earlier.
            repeated = CANDIDATE if candidate.place.phase == "backward" else REFERENCE
            if not suspect[repeated]:
                return False
        elif candidate.place.phase == "backward":
            flows = [own.in_flow(index) for own, index in zip(self._suspects, pair, strict=True)]
            if flows[0] != flows[1] and not suspect[side := flows.index(False)]:
                # A right activation that checkpointing repeats stands for no gradient.
                node = self._at(pair)[side]
                if node.live and node.from_input:
                    return False
        elsewhere = reference.place.module != candidate.place.module
        if candidate.place.phase == "backward" and elsewhere and not all(suspect):
            # Where a gradient's term is missing, the next one takes its place in the sum.
            wrong = CANDIDATE if suspect[CANDIDATE] else REFERENCE
            if reference.op == candidate.op or (
                reference.place.phase == "backward"
                and not self._suspects[wrong].builds_on(pair[wrong], pair[1 - wrong])
            ):
                return False
        sliced = self._suspects[CANDIDATE].matching.sliced
        if reference.shape == candidate.shape and any(
            c in sliced and self._at((r, c))[0].shape != self._at((r, c))[1].shape
            for r, c in self._behind.get(pair, ())
        ):
            # A mean over a slice does not stand for the mean over the whole.
            return False
        if (
            reference.fingerprint.numel == candidate.fingerprint.numel
            or pair in self._alignment.results
        ):
            return any(suspect)
        # A padded value or a chunk has other sums, right or wrong.
        smaller = int(candidate.fingerprint.numel < reference.fingerprint.numel)
        if self._incomplete is None:
            return all(suspect) and not only_moves(candidate) and candidate.live
        made = base_of(self._alignment.nodes[smaller], pair[smaller])
        return all(suspect) and made in self._incomplete[smaller]

    def _source_of_difference(self, pair: NodePair) -> NodePair | None:
        """An operand that differs, if the op itself is the same on both sides."""
        reference, candidate = self._at(pair)
        if not self._passes_on(pair):
            # One side's value may be right, and the other side go on from it with one more step.
            further = any(
                pair[1 - side] not in self._suspects[1 - side]
                and own.builds_on(pair[side], pair[1 - side])
                for side, own in enumerate(self._suspects)
            )
            if further or differing_settings(reference, candidate):
                return None
        made = (
            operand
            for operand in self._behind[pair]
            if operand in self._behind and self._differs(operand)
            # A stored value has no line, so the op that reads it is named.
            if not any(
                nodes[base_of(nodes, index)].origin.stored and base_of(nodes, index) in own
                for nodes, index, own in zip(
                    self._alignment.nodes, operand, self._suspects, strict=True
                )
            )
        )
        return min(made, key=lambda operand: operand[CANDIDATE], default=None)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


class _Line(NamedTuple):
    ops: object
    sources: object


def _line(nodes: list[Node], index: int) -> _Line:
    """Of a view, also that of its base: every linear layer takes the same views."""
    view, base = nodes[index], nodes[base_of(nodes, index)]
    ops = [(n.place.phase, n.place.autograd_node, n.op) for n in (view, base)]
    return _Line((ops, base.settings), (view.place.source, base.place.source))


def _is_repeat(lines: tuple[_Line, ...], wanted: tuple[_Line, ...]) -> bool:
    """A module of torch's has the line of its caller, so one side's lines may vary."""
    both = list(zip(lines, wanted, strict=True))
    return all(a.ops == b.ops for a, b in both) and any(a.sources == b.sources for a, b in both)


def _is_reshaped(view: Node, base: Node) -> bool:
    return view.fingerprint.numel == base.fingerprint.numel and all(map(_is_dense, (view, base)))


def _is_dense(node: Node) -> bool:
    """In row-major order."""
    lengths = itertools.accumulate((1, *node.shape[:0:-1]), lambda a, b: a * b)
    axes = zip(node.shape[::-1], node.strides[::-1], lengths, strict=False)
    return all(length == 1 or stride == due for length, stride, due in axes)
