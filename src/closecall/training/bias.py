"""Errors that pass for rounding at every step, and add up because they keep their sign."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.judge.accuracy import IMPRECISE
from closecall.judge.location.culprits import tensor_culprit
from closecall.measure import sizes
from closecall.training.screen import PLAIN_LIMIT, Pairs
from closecall.types.finding import Culprit, Finding, Phase, TensorFinding, Verdict
from closecall.types.precision import coarsest, precision_of
from closecall.types.trace import Key, Kind
from closecall.types.wording import count, dtype_name, size, some

# Standard deviations. Chance goes beyond this once in three million tensors.
_SIGNIFICANT = 5
# Rounding to nearest loses 4% of updates that are typically one last place, and 20% at half of one.
_LOST = 0.25
# Losing less than this share of a weight is no loss: the noise in a gradient that is zero in
# theory moves it that far.
_STILL = 1e-5
# A mean over fewer steps than this has no standard deviation to speak of.
_FEWEST_STEPS = 8
# A sound kernel's steady error is at most its whole error, which is about the reference's.
_STEADY_ERRORS = 2


class Rounding(Enum):
    """What the candidate's optimizer does with the part of an update that a weight cannot hold."""

    DROPS = auto()
    # It may round at random, and so be right on average.
    UNKNOWN = auto()
    # It may also hold that part in a master copy or a compensation, and add it later.
    MAY_KEEP = auto()


class Move(NamedTuple):
    """One weight over one update, in the reference and in the candidate."""

    before: tuple[Tensor, Tensor]
    after: tuple[Tensor, Tensor]
    gradient: Tensor

    @property
    def changes(self) -> tuple[Tensor, Tensor]:
        reference, candidate = (
            new.to(old.device, torch.promote_types(old.dtype, torch.float32)) - old
            for old, new in zip(self.before, self.after, strict=True)
        )
        return reference, candidate.to(reference.device)


@dataclass
class _Weight:
    """Sums over the updates of one weight."""

    dtypes: tuple[torch.dtype, torch.dtype]
    # Element by element: the reference's moves, and the candidate's minus those.
    moved: Tensor
    gap: Tensor
    # The reference's way downhill, and what the candidate falls short of it.
    progress: float = 0.0
    shortfall: float = 0.0
    # The length of the reference's way, and how much further towards zero the candidate goes.
    travel: float = 0.0
    shrinkage: float = 0.0
    # Of either gap, if rounding had no favourite direction.
    variance: float = 0.0
    biased: bool = False
    since: int | None = None

    def add(self, move: Move, rounding: Rounding) -> None:
        reference, candidate = (sizes.finite(sizes.wide(change)) for change in move.changes)
        weight, gap = sizes.finite(sizes.wide(move.before[0])), candidate - reference
        last_place = weight.abs() * 2 * coarsest(map(precision_of, self.dtypes)).roundoff
        # The gradient gives a direction that owes nothing to either side's rounding.
        downhill = -sizes.finite(sizes.wide(move.gradient)).sign()
        self.moved += reference
        self.gap += gap
        self.progress += float((reference * downhill).sum())
        self.shortfall -= float((gap * downhill).sum())
        self.travel += float(reference.abs().sum())
        self.shrinkage -= float((gap * weight.sign()).sum())
        # Stochastic rounding may stand still for long, and then jump by a whole last place.
        jumps = reference.abs().minimum(last_place) * last_place * (rounding is not Rounding.DROPS)
        self.variance += float(gap.square().maximum(jumps).sum())
        still = bool(self.gap.abs().sum() <= _STILL * weight.abs().sum())
        self.biased = max(self.lost, self.shrunk) > _LOST and not still
        if self.biased and rounding is Rounding.MAY_KEEP:
            # Up to a last place of each weight may be only waiting.
            gone = (self.gap.abs() - last_place).clamp(min=0).sum()
            self.biased = self.lost > _LOST and bool(gone > sizes.FAR_OFF * self.moved.abs().sum())

    def share(self, part: float, whole: float) -> float:
        significant = abs(part) > _SIGNIFICANT * math.sqrt(self.variance)
        return part / max(abs(whole), abs(part)) if significant else 0.0

    @property
    def lost(self) -> float:
        return self.share(self.shortfall, self.progress)

    @property
    def shrunk(self) -> float:
        coarser = precision_of(self.dtypes[1]).roundoff >= precision_of(self.dtypes[0]).roundoff
        return self.share(self.shrinkage, self.travel) if coarser else 0.0


@dataclass
class _Gradient:
    """Sums, over steps, of how much longer the candidate's gradient is."""

    steps: int = 0
    total: float = 0.0
    squares: float = 0.0
    noise: float = 0.0
    since: int | None = None

    @property
    def steady(self) -> bool:
        spread = math.sqrt(max(self.squares - self.total**2 / self.steps, 0.0))
        floor = max(_SIGNIFICANT * spread, _STEADY_ERRORS * self.noise, PLAIN_LIMIT * self.steps)
        return self.steps >= _FEWEST_STEPS and abs(self.total) > floor


class Bias:
    def __init__(self) -> None:
        self._weights: dict[str, _Weight] = {}
        self._gradients: dict[str, _Gradient] = {}
        self._steps = 0

    def add_update(self, moves: Mapping[str, Move], step: int, rounding: Rounding) -> None:
        self._steps = step + 1
        for name, move in moves.items():
            if name not in self._weights:
                zeros = torch.zeros_like(sizes.wide(move.before[0]))
                dtypes = move.before[0].dtype, move.before[1].dtype
                self._weights[name] = _Weight(dtypes, zeros, zeros.clone())
            sums = self._weights[name]
            sums.add(move, rounding)
            if sums.biased and sums.since is None:
                sums.since = step

    def add_gradients(self, pairs: Pairs, tensors: Iterable[TensorFinding], step: int) -> None:
        """Only those without a shadow: a shadow has shown that the maths is the same."""
        for tensor in tensors:
            key, noise = Key(Kind.GRADIENT, tensor.name), tensor.reference_error or 0.0
            unshadowed = tensor.kind == Kind.GRADIENT and tensor.exact_difference is None
            comparable = (tensor.candidate_error or 0.0) < IMPRECISE * noise < math.inf
            if unshadowed and comparable and key in pairs:
                reference = sizes.finite(sizes.wide(pairs[key][0]))
                gap = sizes.finite(sizes.wide(pairs[key][1], reference)) - reference
                if energy := float(reference.square().sum()):
                    longer = float((gap * reference).sum()) / energy
                    sums = self._gradients.setdefault(tensor.name, _Gradient())
                    sums.steps, sums.noise = sums.steps + 1, sums.noise + noise
                    sums.total, sums.squares = sums.total + longer, sums.squares + longer**2
                    sums.since = (sums.since or step) if sums.steady else None

    def finding(self) -> Finding | None:
        return self._of_updates() or self._of_gradients()

    def notes(self) -> Iterator[str]:
        ahead = [name for name, w in self._weights.items() if w.lost < -_LOST and not w.biased]
        if ahead:
            yield f"it is the reference that loses updates to rounding, in {some(ahead)}"

    def _of_updates(self) -> Finding | None:
        since = {name: w.since or 0 for name, w in self._weights.items() if w.biased}
        if not since:
            return None
        name = min(since, key=since.__getitem__)
        sums, dtype = self._weights[name], dtype_name(self._weights[name].dtypes[1])
        if sums.lost >= sums.shrunk:
            cause = f"{sums.lost:.0%} of the reference's progress is lost in the {dtype} weights"
        else:
            cause = (
                f"rounding pulls it towards zero, by {sums.shrunk:.0%} of what the updates move it"
            )
        return Finding(
            verdict=Verdict.IMPRECISE,
            summary="Each update passes for rounding, but the errors keep their sign and add up.",
            culprit=_at(name, "update", since[name]),
            cause=f"{cause}, over {count(self._steps, 'step')}",
            notes=(f"the same holds for {some(n for n in since if n != name)}",) * (len(since) > 1),
            advice=("keep float32 master weights, or use Kahan summation or stochastic rounding",),
            tensors=tuple(
                TensorFinding(name=n, kind="state", verdict=Verdict.IMPRECISE) for n in since
            ),
        )

    def _of_gradients(self) -> Finding | None:
        for name, sums in self._gradients.items():
            if sums.since is not None:
                mean = sums.total / sums.steps
                return Finding(
                    verdict=Verdict.INCONCLUSIVE,
                    summary="Each gradient passes for rounding, but the errors keep their sign.",
                    culprit=_at(name, "backward", sums.since),
                    cause=f"it is {'larger' if mean > 0 else 'smaller'} in the candidate by "
                    f"{size(abs(mean))}, steadily over {count(sums.steps, 'step')}",
                    advice=("compare float32 copies, to tell a wrong factor from truncation",),
                )
        return None


def _at(name: str, phase: Phase, step: int) -> Culprit:
    return replace(tensor_culprit(name, phase), step=step)
