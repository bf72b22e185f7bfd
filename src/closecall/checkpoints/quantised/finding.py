"""The verdict on quantised weights, from their values alone."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from torch import Size, Tensor

from closecall.align.names import Names, pair_names
from closecall.align.weights import Relation, relate
from closecall.checkpoints.objects import RUN_THEM
from closecall.checkpoints.parts import Part
from closecall.checkpoints.quantised.unpacking import Weights
from closecall.checkpoints.readers.contents import Keys
from closecall.quantisation.cancelling import cancelled
from closecall.quantisation.grid import Quantised
from closecall.quantisation.smoothing import Scales, check_smoothed
from closecall.quantisation.soundness import check_weight, summary_of
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.wording import count, some

_Tensors = tuple[dict[Keys, Tensor], dict[Keys, Tensor]]

# Estimated scales move a few values off their nearest codes, but add less than this to the error.
_ESTIMATED = 1.25
# What a missing library, or parts that do not fit each other, make a dequantiser raise.
_DAMAGED = Error, ImportError, RuntimeError, ValueError, LookupError, ArithmeticError


@dataclasses.dataclass
class _Checked:
    """`row` is for the weight as it is. With `scales`, it is sound if a neighbour undoes them."""

    row: TensorFinding
    calibrated: bool = False
    scales: Scales | None = None


def quantised_finding(
    parts: tuple[Part, Part], weights: tuple[Weights, Weights], names: Names | None
) -> Finding:
    """What it has judged is made equal on both sides, which leaves the rest to be compared."""
    pairs, _ = pair_names(list(parts[0].tensors), list(parts[1].tensors), names)
    tensors = parts[0].contents.tensors, parts[1].contents.tensors
    places = {old: (parts[0].tensors[old], parts[1].tensors[new]) for new, old in pairs.items()}
    checked: dict[str, _Checked] = {}
    unread: dict[str, list[str]] = {}
    # By name, for each weight that is not square: whether the original is stored transposed.
    transposed: dict[str, bool] = {}
    for name in sorted(places, key=lambda name: any(map(_is_square, _at(places[name], tensors)))):
        keys = places[name]
        found = (side.pop(own, None) for side, own in zip(weights, keys, strict=True))
        readers = [stored and stored.read for stored in found]
        # The side whose quantisation is in question. A quantised reference stands for its values.
        side = 1 if readers[1] else 0
        if not (read := readers[side]):
            continue
        read_other, original = readers[1 - side], tensors[1 - side][keys[1 - side]]
        try:
            coarse = read_other(original.shape) if read_other else None
            original = coarse.values if coarse else original
            weight = read(original.shape)
            oriented = _oriented(name, original, weight.values.shape, transposed)
            checked[name] = _check(name, oriented, weight, coarse)
        except _DAMAGED as error:
            unread.setdefault(str(error), []).append(name)
        tensors[0][keys[0]] = tensors[1][keys[1]] = original
    checked = {name: checked[name] for name in places if name in checked}
    gaps = [
        Gap(f"{some(own)} could not be dequantised: {why}", RUN_THEM) for why, own in unread.items()
    ]
    for left, part in zip(weights, parts, strict=True):
        if lone := [".".join(keys) for keys in left if part.within(keys) or not part.chosen]:
            what = f"{some(lone)} are quantised, and the other side has no weight of that name"
            gaps.append(Gap(what, "Pair renamed modules with names=, or choose a part with --key."))
    return _concluded(checked, _smoothing(checked, places, tensors) | Coverage(gaps=tuple(gaps)))


def _at(keys: tuple[Keys, Keys], tensors: _Tensors) -> tuple[Tensor, Tensor]:
    return tensors[0][keys[0]], tensors[1][keys[1]]


def _is_square(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor) == tensor.shape[1]


def _oriented(name: str, original: Tensor, shape: Size, transposed: dict[str, bool]) -> Tensor:
    """With a row for each output channel, where GPT-2's Conv1D has a column.

    A square weight is taken to be stored like the nearest ones whose shapes tell. Its own values
    cannot decide, or a weight that was transposed by mistake would pass.
    """
    if original.ndim != 2:
        return original
    if not _is_square(original):
        transposed[name] = original.shape[::-1] == shape
        return original.T if transposed[name] else original
    votes, parent = list[bool](), name
    while parent and not votes:
        parent = parent.rpartition(".")[0]
        prefix = f"{parent}." if parent else ""
        votes = [vote for other, vote in transposed.items() if other.startswith(prefix)]
    return original.T if 2 * sum(votes) > len(votes) else original


def _check(name: str, original: Tensor, weight: Quantised, coarse: Quantised | None) -> _Checked:
    shape = weight.values.shape
    row = TensorFinding(
        name=name,
        kind="state",
        verdict=Verdict.IDENTICAL,
        shape=tuple(shape),
        dtype=str(weight.grid),
    )
    if original.shape != shape:
        detail = f"its shape is {list(shape)}, not {list(original.shape)}"
        return _Checked(dataclasses.replace(row, verdict=Verdict.DIFFERENT, detail=detail))
    if relate(original, weight.values) is Relation.EQUAL:
        return _Checked(row)
    weight = weight.blurred_by(coarse) if coarse else weight
    sound, scales = check_weight(original, weight), None
    calibrated = sound.calibrated
    if sound.verdict is Verdict.DIFFERENT and (smoothed := check_smoothed(original, weight)):
        scales, again = smoothed
        calibrated = again.calibrated and again.error > _ESTIMATED * again.expected
    row = dataclasses.replace(
        row, verdict=sound.verdict, difference=sound.error, detail=sound.cause
    )
    return _Checked(row, calibrated, scales)


def _smoothing(
    checked: dict[str, _Checked],
    places: Mapping[str, tuple[Keys, Keys]],
    tensors: _Tensors,
) -> Coverage:
    """Clears the weights and the norms whose scales cancel each other."""
    scales = {name: item.scales for name, item in checked.items() if item.scales}
    if not scales:
        return Coverage()
    both = {name: _at(keys, tensors) for name, keys in places.items()}
    vectors = {
        name: (old, new)
        for name, (old, new) in both.items()
        if old.ndim == 1 and old.shape == new.shape and relate(old, new) is Relation.DIFFERS
    }
    cleared = cancelled(scales, vectors)
    if not cleared:
        return Coverage()
    for name in scales:
        verdict = Verdict.ROUNDING if name in cleared else Verdict.INCONCLUSIVE
        detail = "scales were moved into it"
        checked[name].row = dataclasses.replace(checked[name].row, verdict=verdict, detail=detail)
    left = [name for name in (*scales, *vectors) if name not in cleared]
    # While a weight's scales are unaccounted for, any changed norm may hold them.
    for name in vectors if scales.keys() - cleared else cleared & vectors.keys():
        tensors[1][places[name][1]] = vectors[name][0]
    gap = Gap(f"the scales that were moved into {some(left)} are not seen to cancel", RUN_THEM)
    assumed = "Assumes that the code multiplies by its norms' weights as the smoothing expects."
    return Coverage(scope=(assumed,), gaps=(gap,) if scales.keys() - cleared else ())


def _concluded(checked: dict[str, _Checked], coverage: Coverage) -> Finding:
    rows = [item.row for item in checked.values()]
    formats = Counter(row.dtype for row in rows)
    calibrated = Counter(
        item.row.dtype for item in checked.values() if item.calibrated or item.scales
    )
    off = [item.row for item in checked.values() if item.calibrated and item.row.verdict.safe]
    coverage |= Coverage(
        checked=(count(len(rows), "quantised weight"),),
        scope=("Quantised activations and kernels are not checked.",),
    )
    if few := [row.name for row in off if 2 * calibrated[row.dtype] <= formats[row.dtype]]:
        what = f"only {some(few)} are off their nearest codes, as after calibration or a fault"
        coverage |= Coverage(gaps=(Gap(what, RUN_THEM),))
    elif off:
        assumed = (
            f"Assumes a calibrated method such as GPTQ: {count(len(off), 'weight')} are off "
            "their nearest codes, without the pattern of a known mistake."
        )
        coverage |= Coverage(scope=(assumed,))
    faults = [row for row in rows if row.verdict in (Verdict.IMPRECISE, Verdict.DIFFERENT)]
    finding = Finding(
        verdict=Verdict.ROUNDING,
        summary=f"Each quantised weight is sound: {some(str(name) for name in formats)}.",
        tensors=tuple(rows),
    )
    if fault := max(faults, key=lambda row: row.verdict.severity, default=None):
        finding = dataclasses.replace(
            finding,
            verdict=fault.verdict,
            summary=summary_of(fault.verdict),
            culprit=Culprit(phase="state", tensor=fault.name),
            cause=f"{fault.name}: {fault.detail}.",
        )
    return finding.covering(coverage)
