"""Which of the reference's values each real intermediate of a runtime stands for.

Names are not used. Each tap goes to the value that is nearest to it, in any of the usual layouts.
Noise that has built up on the way is common to all rivals, so it does not change which is nearest.
A wrong match cannot make a bug pass: the steps between the matches still cover the whole program.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.steps import StepNode, Tap

# So many elements tell apart two values that differ by a twentieth of the noise in both.
_SAMPLE = 2048
# A short list is drawn up from the first few.
_FIRST_LOOK, _SHORT_LIST = 96, 48
# Squared distance over the two variances. Unrelated values score 1.
_RELATED = 0.3
# Scores within the first share are of copies of one value. Within the second, luck may decide.
_TIE, _CLOSE = 1e-4, 0.02
# Beyond this many axes, only the usual orders of images and heads would be worth trying.
_MOST_AXES = 5

Shape = tuple[int, ...]


class TapMatch(NamedTuple):
    tap: int
    node: int
    # The tap's values, in the node's shape and order.
    values: Tensor
    # Their squared distance, relative to their spread. Zero if no arithmetic lies between them.
    score: float
    # Another tap, or another value, fits almost as well.
    doubtful: bool


def sample(counts: Collection[int], value: Tensor) -> Tensor | None:
    """What `match_taps` needs of one of the reference's values, if a tap has as many elements."""
    if value.numel() not in counts:
        return None
    places = _node_samples(_squeezed(value.shape)).to(value.device)
    return value.take(places).to("cpu", torch.float32)


def usable(tap: Tap) -> bool:
    """A few numbers, or a constant, would match by chance."""
    values = tap.values
    return (
        values.is_floating_point()
        and values.numel() >= sizes.STEADY_FROM
        and bool((values != values.flatten()[0]).any())
    )


def match_taps(taps: Sequence[Tap], nodes: Sequence[StepNode], among: set[int]) -> list[TapMatch]:
    """In the reference's order, at most one for each value. `among` are the nodes to look at."""
    groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, tap in enumerate(taps):
        if usable(tap):
            groups[tap.values.numel()][0].append(index)
    for index, node in enumerate(nodes):
        if node.sample is not None and node.owner in among:
            groups[math.prod(node.shape)][1].append(index)
    claims: dict[int, list[_Fit]] = defaultdict(list)
    for own, others in groups.values():
        for fit in _best_fits(taps, nodes, own, others) if own and others else ():
            claims[nodes[fit.node].owner].append(fit)
    matches = []
    for fits in claims.values():
        best = min(fits, key=lambda fit: (fit.score, fit.tap))
        rivals = any(_is_close(fit.score, best.score) for fit in fits)
        while later := _with_its_weight(best, fits, taps):
            best, rivals = later, False
        values = _laid_out(taps[best.tap].values, nodes[best.node].shape, best)
        matches.append(TapMatch(best.tap, best.node, values, best.score, best.close or rivals))
    return sorted(matches, key=lambda match: match.node)


class _Fit(NamedTuple):
    score: float
    tap: int
    node: int
    tap_order: int
    node_order: int
    close: bool


def _best_fits(
    taps: Sequence[Tap], nodes: Sequence[StepNode], own: list[int], others: list[int]
) -> Iterator[_Fit]:
    samples = [sample for index in others if (sample := nodes[index].sample) is not None]
    rows = [(i, n) for i, found in zip(others, samples, strict=True) for n in range(len(found))]
    table = _tamed(torch.cat(samples))
    spreads, first = table.var(1), table[:, :_FIRST_LOOK].contiguous()
    lengths = first.square().sum(1)
    for index in own:
        values = taps[index].values
        orders = _tamed(values.take(_tap_samples(_squeezed(values.shape))).float())
        rough = torch.addmm(lengths, orders[:, :_FIRST_LOOK], first.T, alpha=-2)
        rough += orders[:, :_FIRST_LOOK].square().sum(1, keepdim=True)
        listed = rough.flatten().topk(min(_SHORT_LIST, rough.numel()), largest=False).indices
        order, row = listed // len(rows), listed % len(rows)
        squares = (orders[order] - table[row]).square_().mean(1)
        scores = (squares / (orders.var(1)[order] + spreads[row])).nan_to_num_(math.inf).tolist()
        if (best := min(scores)) > _RELATED:
            continue
        options = zip(scores, row.tolist(), order.tolist(), strict=True)
        # Of several copies of one value, the first is where it is made.
        ties = sorted((r, o) for score, r, o in options if score <= best * (1 + _TIE))
        # But a gain of 1 or a bias of 0 belongs to this step, unless the runtime says otherwise.
        if taps[index].reads or taps[index].precision is None:
            ties = [tie for tie in ties if nodes[rows[tie[0]][0]].weights] or ties
        place, turn = ties[0]
        node, node_order = rows[place]
        yield _Fit(best, index, node, turn, node_order, any(_is_close(s, best) for s in scores))


def _with_its_weight(fit: _Fit, fits: list[_Fit], taps: Sequence[Tap]) -> _Fit | None:
    """The same value after a gain or a bias, which is the one that the runtime goes on with.

    Where the right gain is 1, the value before a wrong one is the nearer, and would hide it.
    """
    later = (own for own in fits if taps[own.tap].reads and taps[own.tap].inputs == (fit.tap,))
    return next(later, None)


def _is_close(score: float, best: float) -> bool:
    return best * (1 + _TIE) < score < best * (1 + _CLOSE)


def _tamed(values: Tensor) -> Tensor:
    """Language models have a few values that are thousands of times the rest."""
    values = values.nan_to_num(0.0).clamp_(min=-sizes.SENTINEL, max=sizes.SENTINEL**2)
    return values.abs().sqrt_().copysign_(values)


def _laid_out(values: Tensor, shape: Shape, fit: _Fit) -> Tensor:
    turned = next(itertools.islice(_tap_orders(values.squeeze()), fit.tap_order, None))
    if not fit.node_order:
        return turned.reshape(shape)
    orders = _node_orders(_numbered(_squeezed(shape)))
    places = next(itertools.islice(orders, fit.node_order, None)).flatten()
    return values.new_empty(values.numel()).index_copy_(0, places, turned.flatten()).view(shape)


def _tap_orders(values: Tensor) -> Iterator[Tensor]:
    """Every order of the axes: heads first or last, channels first or last."""
    orders = itertools.permutations(range(values.ndim))
    return map(values.permute, itertools.islice(orders, math.factorial(_MOST_AXES)))


def _node_orders(values: Tensor) -> Iterator[Tensor]:
    """For a tap whose shape does not show the heads, or whose rotary pairs lie another way."""
    for turned in (values, values.transpose(-3, -2)) if values.ndim >= 3 else (values,):
        yield turned
        if values.ndim >= 2 and values.shape[-1] % 2 == 0 and values.shape[-1] > 2:
            yield from (turned.unflatten(-1, pairs).mT for pairs in ((2, -1), (-1, 2)))
    if values.ndim >= 3:
        yield values.movedim(-3, -1)


@functools.lru_cache(maxsize=256)
def _tap_samples(shape: Shape) -> Tensor:
    return _sampled(_tap_orders(_numbered(shape)))


@functools.lru_cache(maxsize=256)
def _node_samples(shape: Shape) -> Tensor:
    return _sampled(_node_orders(_numbered(shape)))


def _sampled(orders: Iterator[Tensor]) -> Tensor:
    return torch.stack([order.take(_positions(order.numel())) for order in orders])


@functools.lru_cache(maxsize=256)
def _positions(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if count <= _SAMPLE:
        return torch.randperm(count, generator=generator, device="cpu")
    return torch.randint(count, (_SAMPLE,), generator=generator, device="cpu")


def _numbered(shape: Shape) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(length for length in shape if length != 1)
