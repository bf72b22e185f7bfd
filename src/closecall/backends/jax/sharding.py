"""`shard_map`: its body runs once for each device, in step, with the collectives in between."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jax.extend.core import JaxprEqn, jaxprs_in_params
from torch import Tensor

from closecall.backends.jax.interpreter import Interpreter, Item
from closecall.backends.recorder import Value
from closecall.types.graph import Place

Params = Mapping[str, Any]
# From the parts that a group's devices hold, and one device's rank in the group, to its result.
Collective = Callable[[Params, int, list[Tensor]], Tensor]


def _sum(p: Params, rank: int, parts: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)


def _gather(p: Params, rank: int, parts: list[Tensor]) -> Tensor:
    return (torch.cat if p.get("tiled", True) else torch.stack)(parts, p["all_gather_dimension"])


def _reduce_scatter(p: Params, rank: int, parts: list[Tensor]) -> Tensor:
    own = _sum(p, rank, parts).chunk(len(parts), p["scatter_dimension"])[rank]
    return own if p["tiled"] else own.squeeze(p["scatter_dimension"])


def _all_to_all(p: Params, rank: int, parts: list[Tensor]) -> Tensor:
    return torch.cat([t.chunk(len(parts), p["split_axis"])[rank] for t in parts], p["concat_axis"])


def _permute(p: Params, rank: int, parts: list[Tensor]) -> Tensor:
    sources = (parts[source] for source, target in p["perm"] if target == rank)
    return next(sources, torch.zeros_like(parts[0]))


_SUMS = ("psum", "psum_invariant", "reduce_scatter")
_COLLECTIVES: dict[str, Collective] = {
    "all_gather": _gather,
    "all_gather_invariant": _gather,
    "all_to_all": _all_to_all,
    "pmax": lambda p, rank, parts: functools.reduce(torch.maximum, parts),
    "pmin": lambda p, rank, parts: functools.reduce(torch.minimum, parts),
    "ppermute": _permute,
    "psum": _sum,
    "psum_invariant": _sum,
    "reduce_scatter": _reduce_scatter,
}


class ShardingInterpreter(Interpreter):
    def _equation(self, eqn: JaxprEqn, operands: list[Item], place: Place) -> list[Item]:
        if eqn.primitive.name != "shard_map":
            return super()._equation(eqn, operands, place)
        params = eqn.params
        devices = _Devices(self, dict(params["mesh"].shape), _manual_axes(params))
        specs = zip(operands, params["in_specs"], strict=True)
        results = devices.call(params["jaxpr"], [devices.split(*s, place) for s in specs], place)
        return [devices.join(*s, place) for s in zip(results, params["out_specs"], strict=True)]


def _manual_axes(params: Params) -> frozenset[str]:
    return frozenset(params.get("newly_manual_axes") or params["manual_axes"])


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _communicates(eqn: JaxprEqn) -> bool:
    inner = (step for jaxpr in jaxprs_in_params(eqn.params) for step in jaxpr.eqns)
    return eqn.primitive.name in (*_COLLECTIVES, "axis_index") or any(map(_communicates, inner))


class _Devices(Interpreter):
    """Each item is a list, with one entry for each device."""

    def __init__(self, single: Interpreter, sizes: dict[str, int], manual: frozenset[str]) -> None:
        self._single, self._phase = single, single._phase
        self._sizes = {axis: size for axis, size in sizes.items() if axis in manual}
        points = itertools.product(*map(range, self._sizes.values()))
        self._devices = [dict(zip(self._sizes, point, strict=True)) for point in points]

    def split(self, whole: Item, spec: Sequence[Any], place: Place) -> list[Item]:
        def shard(device: dict[str, int], parts: list[Tensor]) -> Tensor:
            return parts[0][self._block(device, spec, parts[0].shape, whole=True)]

        if not any(spec):
            return [whole] * len(self._devices)
        return [
            self._single.combined("jax.shard_map", place, [whole], functools.partial(shard, device))
            for device in self._devices
        ]

    def join(self, shards: list[Item], spec: Sequence[Any], place: Place) -> Item:
        def whole(parts: list[Tensor]) -> Tensor:
            shape = itertools.zip_longest(parts[0].shape, spec)
            joined = parts[0].new_empty([size * self._count(_names(axes)) for size, axes in shape])
            # Where devices hold copies, the first one's counts.
            for device, part in reversed(list(zip(self._devices, parts, strict=True))):
                joined[self._block(device, spec, part.shape, whole=False)] = part
            return joined

        return (
            self._single.combined("jax.shard_map", place, shards, whole) if any(spec) else shards[0]
        )

    def _block(
        self, device: dict[str, int], spec: Sequence[Any], shape: Sequence[int], *, whole: bool
    ) -> tuple[slice, ...]:
        """Where a device's shard lies. `shape` is that of the whole array, or of a shard."""
        block = []
        for size, axes in zip(shape, map(_names, spec), strict=False):
            length, rank = size // self._count(axes) if whole else size, self._rank(device, axes)
            block.append(slice(rank * length, (rank + 1) * length))
        return tuple(block)

    def _count(self, axes: tuple[str, ...]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)

    def _rank(self, device: dict[str, int], axes: tuple[str, ...]) -> int:
        return functools.reduce(lambda rank, axis: rank * self._sizes[axis] + device[axis], axes, 0)

    def _equation(self, eqn: JaxprEqn, operands: list[Item], place: Place) -> list[Item]:
        name = eqn.primitive.name
        if not _communicates(eqn):
            results = [
                self._single._equation(eqn, [operand[index] for operand in operands], place)
                for index in range(len(self._devices))
            ]
            return list(map(list, zip(*results, strict=True)))
        axes = _names(eqn.params.get("axes", eqn.params.get("axis_name")))
        if name == "axis_index":
            ranks = torch.tensor([self._rank(d, axes) for d in self._devices], device="cpu").int()
            return [[Value(rank, rank, None) for rank in ranks]]
        if name in _COLLECTIVES and not eqn.params.get("axis_index_groups"):
            return [self._collective(eqn, axes, operand, place) for operand in operands]
        return super()._equation(eqn, operands, place)

    def _collective(
        self, eqn: JaxprEqn, axes: tuple[str, ...], held: list[Value], place: Place
    ) -> list[Value]:
        name, results = eqn.primitive.name, []
        for device in self._devices:
            group = {
                self._rank(other, axes): value
                for other, value in zip(self._devices, held, strict=True)
                if all(other[axis] == device[axis] for axis in self._sizes if axis not in axes)
            }
            function = functools.partial(_COLLECTIVES[name], eqn.params, self._rank(device, axes))
            parents = [group[rank] for rank in sorted(group)]
            moved = name not in _SUMS
            results.append(self._single.combined(f"jax.{name}", place, parents, function, moved))
        return results

    def _primitive(self, eqn: JaxprEqn, operands: list[Item], place: Place) -> list[Item]:
        raise NotImplementedError(f"{eqn.primitive.name} across devices")

    def _stored(self, array: Any, atom: Any) -> Item:
        return [self._single._stored(array, atom)] * len(self._devices)

    def _choice(self, item: Item) -> Tensor:
        first: Tensor = item[0].real
        if first.ndim or not all(value.real.equal(first) for value in item):
            raise NotImplementedError("a collective in a branch that only some devices take")
        return first

    def _slice(self, whole: Item, index: int, place: Place) -> Item:
        return [self._single._slice(own, index, place) for own in whole]

    def _stack(self, parts: Sequence[Item], place: Place) -> Item:
        return [self._single._stack(own, place) for own in zip(*parts, strict=True)]
