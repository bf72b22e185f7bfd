"""Which sizes of the inputs must be equal, and the same inputs at other sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.fuzzing.example import Example, Role, role_of

# The subsets of this many equal sizes can all be tried. More stay tied.
_MOST_UNTIED = 8
# A smaller whole number among the arguments is an axis or a flag more often than a size.
_SMALLEST_SIZE_ARGUMENT = 8
# Values are drawn from the quantiles of a sample of this many.
_QUANTILES = 4096


class Slot(NamedTuple):
    input: str
    axis: int


class Dimension(NamedTuple):
    """Sizes that change together. Each is a whole multiple of `length`, the example's."""

    length: int
    slots: tuple[Slot, ...]
    # Whether arguments that equal `length`, as in `normalized_shape=(64,)`, change with it.
    with_numbers: bool = False


Sizes = Mapping[Dimension, int]


def find_dimensions(example: Example, accepts: Callable[[Sizes], bool]) -> Iterator[Dimension]:
    """Equal sizes may be tied, or equal by chance. The reference tells which."""
    by_length: dict[int, list[Slot]] = {}
    for name, tensor in example.inputs.items():
        for axis, length in enumerate(tensor.shape):
            by_length.setdefault(length, []).append(Slot(name, axis))

    def is_free(dimension: Dimension) -> bool:
        # Both ways: `gather` takes a source with more rows than its index has, but not fewer.
        n = dimension.length
        pairs = [(n + 1, n - 1), (2 * n, n // 2)] if n > 2 else [(n + 1,), (2 * n,)]
        return any(all(accepts({dimension: size}) for size in sizes) for sizes in pairs)

    # A size of 1 is there to be broadcast, unless it is the batch's.
    leading = tuple(slot for slot in by_length.pop(1, []) if slot.axis == 0)
    if leading and leading[0].input == next(iter(example.inputs)):
        rank = example.inputs[leading[0].input].ndim
        alike = tuple(slot for slot in leading if example.inputs[slot.input].ndim == rank)
        yield from itertools.islice(
            filter(is_free, (Dimension(1, leading), Dimension(1, alike))), 1
        )
    stuck: list[Slot] = []
    for length, slots in by_length.items():
        named = length in _numbers((example.job.args, example.job.kwargs))
        counts = [len(slots)] if named or len(slots) > _MOST_UNTIED else range(1, len(slots) + 1)
        for subset in (s for count in counts for s in itertools.combinations(tuple(slots), count)):
            if set(subset) <= set(slots):
                options = (Dimension(length, subset, numbers) for numbers in {named, False})
                if found := next(filter(is_free, sorted(options, reverse=True)), None):
                    slots = [slot for slot in slots if slot not in subset]
                    yield found
        stuck += slots
    # Sizes in a fixed ratio, such as those of a gate and of the projection that it is half of.
    lengths = {slot: example.inputs[slot.input].shape[slot.axis] for slot in stuck}
    if len(set(lengths.values())) > 1:
        unit = min(lengths.values())
        multiples = tuple(slot for slot, length in lengths.items() if length % unit == 0)
        yield from filter(is_free, [Dimension(unit, multiples)])


def resized(example: Example, sizes: Sizes, seed: int) -> Example:
    shapes = {name: list(tensor.shape) for name, tensor in example.inputs.items()}
    lengths = {length: length for shape in shapes.values() for length in shape}
    for dimension, size in sorted(sizes.items(), key=lambda item: -item[1]):
        for name, axis in dimension.slots:
            before = example.inputs[name].shape[axis]
            shapes[name][axis] = before // dimension.length * size
    for length in lengths:
        # Where equal sizes have parted, an index must fit the smallest.
        lengths[length] = min(
            after
            for name, tensor in example.inputs.items()
            for before, after in zip(tensor.shape, shapes[name], strict=True)
            if before == length
        )
    generator, changed = torch.Generator().manual_seed(seed), {}
    for name, tensor in example.inputs.items():
        values = tensor.detach().cpu()
        if role_of(values) is Role.INTEGERS:
            values = _integers(values, shapes[name], lengths, generator)
        else:
            values = _fitted(values, shapes[name], generator)
        if values.shape != tensor.shape or not torch.equal(values, tensor.detach().cpu()):
            changed[name] = laid_out_like(tensor, values)
    numbers = {d.length: size for d, size in sizes.items() if d.with_numbers}
    args, kwargs = _with_numbers((example.job.args, dict(example.job.kwargs)), numbers)
    return example.with_inputs(changed, args=args, kwargs=kwargs)


def laid_out_like(original: Tensor, values: Tensor) -> Tensor:
    """Dense, on the original's device, with its dimensions in the same order in memory."""
    order = list(range(original.ndim))
    if not original.is_contiguous() and 0 not in original.stride():
        order.sort(key=lambda axis: -original.stride()[axis])
    room = torch.empty_permuted(values.shape, order, dtype=original.dtype, device=original.device)
    return room.copy_(values)


def _fitted(values: Tensor, shape: list[int], generator: torch.Generator) -> Tensor:
    """The example's own values as far as they reach, and others like them beyond."""
    corner = tuple(slice(min(pair)) for pair in zip(values.shape, shape, strict=True))
    if list(values[corner].shape) == shape:
        return values[corner]
    flat = values.flatten()
    picks = torch.randint(len(flat), shape, generator=generator, device="cpu")
    filled = flat[picks]
    if role_of(values) is Role.DATA and not values.is_complex():
        # Between neighbours in value, because repeated values would make ties.
        known = flat[:: len(flat) // _QUANTILES + 1].double().sort().values
        at = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        at *= len(known) - 1
        between = torch.lerp(known[at.long()], known[at.ceil().long()], at.frac()).to(values.dtype)
        filled = between.where(between.isfinite() & (filled != 0), filled)
    filled[corner] = values[corner]
    if (
        role_of(values) is Role.MASK
        and values.ndim > 1
        and torch.equal(values, _triangle(values, values.shape))
    ):
        # A causal mask stays one.
        return _triangle(values, filled.shape)
    return filled


def _triangle(like: Tensor, shape: torch.Size) -> Tensor:
    below, above = like.flatten()[0], like[..., 0, -1].flatten()[0]
    return below.where(torch.ones(shape, dtype=torch.bool, device="cpu").tril(), above)


def index_bound(values: Tensor, lengths: Mapping[int, int]) -> int | None:
    """The size that these integers seem to index, or to give lengths within."""
    highest = int(values.max())
    return min((length for length in lengths if length > max(highest - 1, 1)), default=None)


def _integers(
    values: Tensor, shape: list[int], lengths: Mapping[int, int], generator: torch.Generator
) -> Tensor:
    fitted, before = _fitted(values, shape, generator).long(), index_bound(values, lengths)
    highest = int(values.max())
    # They may also index a size that has shrunk below them, whichever they were meant for.
    fitting = [after for length, after in lengths.items() if length > highest and after != length]
    after = min((lengths[before], *fitting)) if before else highest + 1
    if (before or after) == after and fitted.shape == values.shape:
        return values
    if values.numel() > 1 and values.unique().numel() == values.numel() and values.min() >= 0:
        if torch.equal(values.flatten(), torch.arange(values.numel(), device="cpu").to(values)):
            return torch.arange(fitted.numel(), device="cpu").view(shape).to(values.dtype)
        if fitted.numel() <= after and highest != before:
            order = torch.randperm(after, generator=generator, device="cpu")
            return order[: fitted.numel()].view(shape).to(values.dtype)
    if before and after != before:
        if highest == before:
            scaled = (fitted * after + before - 1) // before
        else:
            spread = torch.randint(after, shape, generator=generator, device="cpu")
            scaled = (fitted * after + spread) // before
            scaled = scaled.clamp(min=min(int(values.min()), 1, after - 1))
        fitted = scaled.where(fitted > 0, fitted)
    ascending = values.ndim and values.size(-1) > 2 and bool((values.diff() >= 0).all())
    return (fitted.sort().values if ascending else fitted).to(values.dtype)


def _numbers(value: Any, in_shape: bool = False) -> set[int]:
    if type(value) is int:
        return {value} if in_shape or value >= _SMALLEST_SIZE_ARGUMENT else set()
    items = value.values() if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping | tuple | list):
        return set()
    return set().union(*(_numbers(item, isinstance(value, torch.Size)) for item in items))


def _with_numbers(value: Any, numbers: Mapping[int, int]) -> Any:
    if type(value) is int:
        return numbers.get(value, value)
    if type(value) is dict:
        return {key: _with_numbers(item, numbers) for key, item in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_with_numbers(item, numbers) for item in value])
    return value
