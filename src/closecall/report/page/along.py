"""The main picture: differences and rounding noise along the model, or across its tensors."""

import itertools
import math
from collections.abc import Iterator, Sequence

from closecall.report.lines import cell, clipped
from closecall.report.page import chart
from closecall.report.page.chart import Chart, Label, Scale, Series
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.pictures import Curve, Point
from closecall.types.wording import count

# Beyond this many tensors, neighbours share a point.
_MOST_TENSORS = 300
# With fewer, the table says it as well.
_FEWEST_TENSORS = 3
_LONGEST_LABEL = 28
_UNITS = "Each size is an RMS over the value's own."
_REPLAYED = (
    "Only the results come from the compiled code or the other runtime as it really runs. The "
    "values before them come from its program, run op by op, and cannot show a compiler's fault."
)


def along_the_model(finding: Finding) -> Chart | None:
    if (curve := finding.pictures.curve) is None:
        return None
    points, culprit = curve.points, finding.culprit
    xs, series = chart.spread(len(points)), _series(points, finding.verdict)
    starts = [i for i, point in enumerate(points) if not i or points[i - 1].phase != point.phase]
    scale, edges = Scale(series), chart.edges(xs)
    if not any(any(one.values) for one in series):
        return None
    blocks = list(_blocks(points))
    labels = [
        Label((edges[start] + edges[stop]) / 2, clipped(name, _LONGEST_LABEL))
        for name, start, stop in sorted(blocks, key=lambda block: block[1] - block[2])
    ]
    marked = _marked(curve, culprit)
    updating = culprit is not None and culprit.phase == "update"
    return Chart(
        title=_title("update" if updating else "model", culprit or Culprit()),
        caption=" ".join(_caption(curve, series)),
        warning=_REPLAYED if curve.replayed else None,
        lines=scale.lines(xs, series, set(starts)),
        ticks=scale.ticks(),
        labels=chart.fitting(labels),
        readings=chart.readings(xs, list(map(_reading, points))),
        headings=[Label(edges[i], "update" if updating else points[i].phase) for i in starts],
        stripes=[(edges[a], round(edges[b] - edges[a], 2)) for _, a, b in blocks[1::2]],
        marker=None if marked is None else Label(xs[marked], _marker(finding)),
    )


def across_the_tensors(finding: Finding) -> Chart | None:
    """For a study that has seen no values inside the model."""
    points = [tensor.as_point(tensor.kind) for tensor in finding.tensors]
    if len(points) < _FEWEST_TENSORS or not any(p.difference or p.candidate_error for p in points):
        return None
    step, names = math.ceil(len(points) / _MOST_TENSORS), [t.name for t in finding.tensors]
    points = [
        max(points[start : start + step], key=lambda point: point.difference or 0.0)
        for start in range(0, len(points), step)
    ]
    xs, series = chart.spread(len(points)), _series(points, finding.verdict)
    scale, blamed = Scale(series), finding.culprit and finding.culprit.tensor
    caption = f"Each point is a whole tensor. {_UNITS}"
    if step > 1:
        caption += f" Of each {step:,} neighbours, the one that differs most is drawn."
    return Chart(
        title="Across the tensors",
        caption=caption,
        lines=scale.lines(xs, series, range(len(xs))),
        ticks=scale.ticks(),
        labels=chart.fitting(
            [Label(x, clipped(p.name, _LONGEST_LABEL)) for x, p in zip(xs, points, strict=True)]
        ),
        readings=chart.readings(xs, list(map(_reading, points))),
        marker=Label(xs[names.index(blamed) // step], _marker(finding))
        if blamed and blamed in names
        else None,
    )


def _title(subject: str, culprit: Culprit) -> str:
    parts = (("after stage", culprit.stage), ("in step", culprit.step))
    return " ".join([f"Along the {subject}", *(f"{a} {b}" for a, b in parts if b is not None)])


def _series(points: Sequence[Point], verdict: Verdict) -> list[Series]:
    reference, candidate = (
        [p.reference_error for p in points],
        [p.candidate_error for p in points],
    )
    series = [
        _differences("observed", [(p.difference, p.difference_at_least) for p in points]),
        _differences("exact", [(p.exact_difference, p.exact_at_least) for p in points]),
    ]
    if all(value is None for one in series for value in one.values):
        series = [Series("own", "error against exact arithmetic", candidate)]
    elif verdict is Verdict.IMPRECISE:
        # The candidate's error is the fault here, so it must not pass for noise.
        band = Series("band", "the reference's rounding noise", reference)
        series = [band, Series("own", "the candidate's error", candidate), *series]
    else:
        series.insert(0, Series("band", "rounding noise", [point.noise for point in points]))
    return [one for one in series if any(value is not None for value in one.values)]


def _differences(style: str, sizes: Sequence[tuple[float | None, bool]]) -> Series:
    """A lower bound below the size that was last measured would be drawn as a fall. It is none."""
    values: list[float | None] = []
    measured = 0.0
    for size, at_least in sizes:
        if size is not None and not at_least:
            measured = size
        values.append(None if size is None or size < measured else size)
    bounds = {i for i, (_, at_least) in enumerate(sizes) if at_least and values[i]}
    return Series(style, f"{style} difference", values, bounds)


def _marked(curve: Curve, culprit: Culprit | None) -> int | None:
    if culprit is None:
        return None
    op, module = curve.marked_as
    if op == culprit.op and (module == culprit.module or culprit.phase == "update"):
        return curve.marked
    inside = [
        index
        for index, point in enumerate(curve.points)
        if point.phase == culprit.phase and point.is_within(culprit.module)
    ]
    same_op = [index for index in inside if curve.points[index].name == culprit.op]
    return next(iter(same_op or inside), None)


def _marker(finding: Finding) -> str:
    culprit = finding.culprit or Culprit()
    op = (culprit.op or "").removeprefix("aten.")
    name = culprit.tensor or culprit.module or op or "this value"
    if name != op and op and len(f"{name}, {op}") <= _LONGEST_LABEL:
        name += f", {op}"
    name = clipped(name, _LONGEST_LABEL)
    return f"{'first differs' if finding.verdict is Verdict.ROUNDING else 'starts'} in {name}"


def _blocks(points: Sequence[Point]) -> Iterator[tuple[str, int, int]]:
    """Runs of points in one numbered block, or else one module or op, with their start and stop."""
    paths = [point.module.split(".") for point in points if point.module]
    numbered = [path[:-1] for path in map(_up_to_number, paths) if path[-1].isdecimal()]
    levels = zip(*(path[:-1] for path in numbered or paths), strict=False)
    shared = [parts[0] for parts in itertools.takewhile(lambda ps: len(set(ps)) == 1, levels)]

    def name(point: Point) -> tuple[str, str]:
        if point.is_result or not paths:
            return point.phase, point.name.removeprefix("aten.")
        path = _up_to_number((point.module or "").split("."))
        return point.phase, ".".join(path[len(shared) :] if path[: len(shared)] == shared else path)

    start = 0
    for (_, text), members in itertools.groupby(points, name):
        stop = start + len(list(members))
        yield text, start, stop
        start = stop


def _up_to_number(path: list[str]) -> list[str]:
    return path[: next((i + 1 for i, part in enumerate(path) if part.isdecimal()), len(path))]


def _reading(point: Point) -> str:
    place = ", ".join(filter(None, (point.module, point.name)))
    sizes = (
        ("observed at least" if point.difference_at_least else "observed", point.difference),
        ("exact at least" if point.exact_at_least else "exact", point.exact_difference),
        ("reference error", point.reference_error),
        ("candidate error", point.candidate_error),
    )
    told = ", ".join(f"{word} {cell(value)}" for word, value in sizes if value is not None)
    return f"{place} ({point.phase}): {told or 'not measured'}"


def _caption(curve: Curve, series: Sequence[Series]) -> Iterator[str]:
    shown, styles = count(curve.length, "value"), {one.style for one in series}
    if len(curve.points) < curve.length:
        shown = f"{len(curve.points):,} of the {shown}"
    yield f"{shown} on the longest chain of ops; each pass ends in a result. {_UNITS}"
    if "exact" in styles:
        yield "The exact difference is what remains when both sides run in float64."
    word = "Noise" if "band" in styles else "The error"
    yield f"{word} is a side against its own float64 values."
    if styles & {"observed", "exact"}:
        yield "Differences are taken over the whole of a result, and on a sample of other values."
    if any(one.bounds for one in series):
        yield "A ring is a lower bound, from sums over the value."
    if any(None in one.values for one in series if one.style in ("observed", "exact")):
        yield "Where a dot is missing, nothing comparable was measured."
