"""A GGUF file against its original, or against another GGUF file.

The original is laid out as the converter would have it. Quantised tensors and settings get their
verdicts here, and all else is compared as any two checkpoints are.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from closecall.checkpoints.findings import combined, of_coverage
from closecall.checkpoints.gguf.layout import ARCHITECTURES, as_gguf
from closecall.checkpoints.gguf.settings import CONFIG, compare_config, read_config
from closecall.checkpoints.readers.contents import Contents, Keys, reading
from closecall.checkpoints.readers.gguf_files import GGUF
from closecall.quantisation.ggml import Packed
from closecall.quantisation.grid import as_matrix
from closecall.types.bits import same_bits
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding, Table, TensorFinding, Verdict
from closecall.types.wording import count, size

# Two sound forms of one original are at most this many times the usual error apart.
_TWO_FORMS = 2
_SETTINGS = f"the GGUF file's settings, or {CONFIG}"

Sides = tuple[Contents, Contents]


def compare_gguf(
    reference: Contents, candidate: Contents, compare_rest: Callable[[Sides], list[Finding]]
) -> Finding:
    if reference.format == candidate.format:
        return _compare_tensors(reference, candidate, compare_rest)
    file_first = reference.format == GGUF.name
    file, original = (reference, candidate) if file_first else (candidate, reference)
    settings = {keys[-1]: value for keys, value in file.values.items()}
    config = read_config(original)
    with reading(_SETTINGS):
        on_settings = compare_config(config, settings, file_first=file_first)
    finding = compare_with_original(original, file, config, compare_rest, file_first=file_first)
    return combined([finding, on_settings])


def compare_with_original(
    original: Contents,
    file: Contents,
    config: Mapping[str, Any],
    compare_rest: Callable[[Sides], list[Finding]],
    *,
    file_first: bool = False,
    left_out: Collection[Keys] = (),
) -> Finding:
    """The tensors alone. Those in `left_out` must be on both sides, and are not compared."""
    settings = {keys[-1]: value for keys, value in file.values.items()}
    with reading(_SETTINGS):
        original = as_gguf(original, file, settings, config)
    file = dataclasses.replace(file, values={}, tensors=dict(file.tensors))
    for keys in (keys for keys in left_out if keys in original.tensors):
        del original.tensors[keys], file.tensors[keys]
    sides = (file, original) if file_first else (original, file)
    finding = _compare_tensors(*sides, compare_rest)
    if (name := settings.get("general.architecture")) not in ARCHITECTURES and not finding.passed:
        what = f"tensors differ, but it is not known how the {name} architecture is converted"
        gap = Gap(what, "run both with compare(model, path, ids), which needs no such rules")
        finding = dataclasses.replace(of_coverage(Coverage(gaps=(gap,))), cause=finding.cause)
    return finding


def _compare_tensors(
    reference: Contents, candidate: Contents, compare_rest: Callable[[Sides], list[Finding]]
) -> Finding:
    sides = _copy(reference), _copy(candidate)
    quantised = list(_judge_quantised(*sides))
    if quantised and not any(side.tensors for side in sides):
        return quantised[0]
    on_floats, *others = compare_rest(sides)
    # Of two passes, that on the quantised tensors says more.
    order = [on_floats, *quantised]
    return combined(
        [
            *(order[::-1] if all(own.verdict is Verdict.ROUNDING for own in order) else order),
            *others,
        ]
    )


def _copy(side: Contents) -> Contents:
    return dataclasses.replace(side, tensors=dict(side.tensors))


def _judge_quantised(reference: Contents, candidate: Contents) -> Iterator[Finding]:
    """Takes the tensors that it rules on out of both sides."""
    tensors, rows = [], []
    for keys in {**reference.quantised, **candidate.quantised}:
        if not all(keys in side.tensors for side in (reference, candidate)):
            continue
        stored = [side.tensors.pop(keys) for side in (reference, candidate)]
        kinds = [side.quantised.get(keys) for side in (reference, candidate)]
        if kinds[0] == kinds[1] and same_bits(*stored):
            tensors.append(TensorFinding(name=keys[0], kind="state", verdict=Verdict.IDENTICAL))
            continue
        packed = [Packed(k, data) if k else None for k, data in zip(kinds, stored, strict=True)]
        values = [own.values() if own else data for own, data in zip(packed, stored, strict=True)]
        verdict, cause, error = Verdict.DIFFERENT, None, None
        # The side with fewer bytes is the quantised form of the other.
        coarser = int(not packed[0] or (bool(packed[1]) and stored[1].nbytes <= stored[0].nbytes))
        if values[0].shape != values[1].shape:
            cause = f"its shape is {list(values[1].shape)}, not {list(values[0].shape)}"
        elif weight := packed[coarser]:
            exact, held = (as_matrix(values[n].flatten(0, -2)) for n in (1 - coarser, coarser))
            found = weight.check(exact, held)
            verdict, cause, error = found.verdict, found.cause, found.error
            rows.append((keys[0], weight.kind, found.error, found.expected))
            if all(packed) and not verdict.safe and found.error < _TWO_FORMS * found.expected:
                verdict = Verdict.INCONCLUSIVE
                cause = "both sides are quantised, so compare each with the original instead"
        tensors.append(
            TensorFinding(
                name=keys[0], kind="state", verdict=verdict, difference=error, detail=cause
            )
        )
    if tensors:
        yield _concluded(tensors, sorted(rows, key=lambda row: -row[2]))


def _concluded(tensors: list[TensorFinding], rows: list[tuple[str, str, float, float]]) -> Finding:
    worst = max(tensors, key=lambda tensor: tensor.verdict.severity)
    coverage = Coverage(checked=(count(len(tensors), "quantised tensor"),))
    finding = dataclasses.replace(of_coverage(coverage), tensors=tuple(tensors))
    if worst.verdict is Verdict.IDENTICAL:
        return finding
    if worst.verdict.safe:
        columns = ("weight", "format", "error", "expected")
        return dataclasses.replace(
            finding,
            verdict=Verdict.ROUNDING,
            summary="The sides differ only by quantisation.",
            cause=f"Each quantised tensor is sound; the largest error is {size(rows[0][2])}.",
            tables=(Table(title="Quantised tensors", columns=columns, rows=tuple(rows)),),
        )
    unsound = sum(not tensor.verdict.safe for tensor in tensors)
    return dataclasses.replace(
        finding,
        verdict=worst.verdict,
        summary=f"{count(unsound, 'quantised tensor')} cannot be shown to be sound.",
        culprit=Culprit(phase="state", tensor=worst.name),
        cause=f"{worst.name}: {worst.detail}.",
    )
