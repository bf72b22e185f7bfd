"""A distributed side as the judge knows it: how its tensors lie, and which replicas differ."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor

from closecall.align.names import unwrapped
from closecall.align.ranks.layouts import infer_layout, is_equal
from closecall.judge.asks import Ask, Inquiry
from closecall.types.bits import same_bits
from closecall.types.errors import SideError
from closecall.types.pieces import on_rank
from closecall.types.ranks import holders_of, laid_out, result_keys, same_result, whole_result
from closecall.types.trace import Key, Kind, Result, RunRequest, Side, State, Trace, Watch
from closecall.types.wording import some


class Sharding:
    def __init__(self, trace: Trace, other: Trace, name_pairs: Mapping[str, str]) -> None:
        """From the first plain runs. `name_pairs` maps its names to the other side's."""
        self.count = len(trace.ranks)
        # The ranks that hold a replica unlike that of every earlier rank.
        self.unlike: set[int] = set()
        self._unlike_keys: dict[Key, None] = {}
        self._ranks, self._other_tensors = trace.ranks, other.state.tensors
        self._name_pairs = {n: t for n, t in name_pairs.items() if holders_of(trace.ranks, n)}
        self._layout = infer_layout(trace, other, self._name_pairs)
        self._state: tuple[list[State], State] | None = None

    def find_idle_copies(self, side: Side) -> Inquiry[None]:
        """One rank alone may add a bias. The others' copies then rightly get no gradient."""
        lone: dict[Key, int] = {}
        for key in (key for key in result_keys(self._ranks) if key.kind is Kind.GRADIENT):
            holders = holders_of(self._ranks, key.name)
            plain = not any(self._layout.piece(self._ranks, key, rank) for rank in holders)
            if len(holders) > 1 and plain and key.name not in self._layout.own:
                results = {rank: self._ranks[rank].results.get(key) for rank in holders}
                trained = [rank for rank, found in results.items() if found and found.real.any()]
                lone |= {key: trained[0]} if len(trained) == 1 else {}
        if lone:
            request = RunRequest(watch=Watch.PINNED, backward=False, fingerprints=False)
            trace = yield Ask(side, request, "the ranks (weights in use)")
            read = {(node.name, node.place.rank) for node in trace.nodes}
            users = {
                key.name: user
                for key, user in lone.items()
                if [r for r in range(self.count) if (key.name, r) in read] == [user]
            }
            self._layout = dataclasses.replace(self._layout, users=users)

    def seen_from(self, rank: int, trace: Trace, request: RunRequest) -> Trace:
        if not (request.perturbation or request.input_perturbation):
            self._compare_replicas(trace.ranks)
        layout = dataclasses.replace(self._layout, rank=min(rank, self.count - 1))
        states, (before, state) = [own.state for own in trace.ranks], self._state or ([], None)
        known = list(map(id, states)) == list(map(id, before))
        trace = laid_out(trace, layout, state if known else None)
        self._state = states, trace.state
        return trace

    def for_ranks(self, request: RunRequest) -> RunRequest:
        """Each rank gets its part of an exact override, under its own name for the tensor."""
        sharded = self._layout.pieces or self._layout.own or any(t.pieces for t in self._ranks)
        if sharded and request.input_perturbation and request.input_perturbation.weights:
            raise SideError("Sharded weights cannot be perturbed as whole ones are.")
        overrides: dict[str | int, Tensor] = {}
        for name, exact in request.exact_overrides.items():
            holders = holders_of(self._ranks, name) if isinstance(name, str) else []
            if isinstance(name, int) or not holders or name in self._layout.own:
                overrides[name] = exact
            else:
                overrides |= {
                    on_rank(name, rank): self._part(name, rank, exact) for rank in holders
                }
        return dataclasses.replace(request, exact_overrides=overrides)

    def unlike_names(self) -> list[str]:
        results = (
            "the gradient of " * (key.kind is Kind.GRADIENT) + unwrapped(key.name)
            for key in self._unlike_keys
        )
        return list(dict.fromkeys((*map(unwrapped, self._layout.holders), *results)))

    def allowances(self) -> Iterator[str]:
        """Notes on gradients that are whole only over all ranks, or on one."""
        keys = (Key(Kind.GRADIENT, name) for name in self._ranks[0].inputs)
        if inputs := [key.name for key in keys if key in self._layout.pieces]:
            yield f"each rank has only its own share of the gradient of {some(inputs)}"
        if idle := list(map(unwrapped, self._layout.users)):
            yield f"only one rank uses {some(idle)}; the other copies get no gradient"

    def damage(self, tensor: str | None) -> tuple[int, str | None] | None:
        """The first rank that holds wrong values for a state tensor, and what the others hold."""
        names = [n for n, other in self._name_pairs.items() if tensor in (other, n)]
        if not names or names[0] in self._layout.own:
            return None
        name, whole = names[0], self._other_tensors[self._name_pairs[names[0]]]
        parts = {r: self._ranks[r].state.tensors[name] for r in holders_of(self._ranks, name)}
        pieces = [self._layout.piece(self._ranks, name, rank) for rank in parts]
        if any(piece and piece.shape != whole.shape for piece in pieces):
            return None
        due = {rank: self._part(name, rank, whole) for rank in parts}
        wrong = [rank for rank in parts if not is_equal(due[rank], parts[rank])]
        wrong = wrong or [rank for rank in parts if rank == self._layout.holders.get(name)]
        if not wrong:
            return None
        first, held = wrong[0], "shard" if any(pieces) else "copy"
        owners = [r for r in parts if r != first and any(pieces) and is_equal(due[r], parts[first])]
        if owners:
            return first, f"rank {first} holds the shard that belongs on rank {owners[0]}"
        if right := [rank for rank in parts if rank not in wrong]:
            return first, f"the {held} on rank {first} is wrong, that on rank {right[0]} right"
        alike = any(pieces) or all(same_bits(parts[first], part) for part in parts.values())
        return first, None if alike else "each rank holds other values"

    def _part(self, name: str, rank: int, whole: Tensor) -> Tensor:
        piece = self._layout.piece(self._ranks, name, rank)
        if piece is None:
            return whole
        part = piece.take(whole)
        terms = {
            own.term
            for member in piece.group
            if (own := self._layout.piece(self._ranks, name, member))
            and self._ranks[member].state.tensors[name].any()
        }
        if any(piece.positions) or not terms:
            return part
        return part.double() * (piece.divisor / len(terms) if piece.term in terms else 0)

    def _compare_replicas(self, ranks: tuple[Trace, ...]) -> None:
        layout = self._layout
        for key in (key for key in result_keys(ranks) if key.name not in layout.own):
            holders = layout.sources(ranks, key)
            distinct: list[Result | None] = []
            for rank in holders or range(self.count):
                piece = layout.piece(ranks, key, rank)
                if piece and (rank != piece.group[0] or len(piece.group) == self.count):
                    continue
                result = whole_result(ranks, layout, key, rank)
                if not any(same_result(result, other) for other in distinct):
                    if distinct:
                        self.unlike.add(rank)
                        self._unlike_keys[key] = None
                    distinct.append(result)
        self.unlike |= {rank for rank, own in enumerate(ranks) if own.labels != ranks[0].labels}
