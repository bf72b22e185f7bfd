"""Free-running training against the band that rounding alone gives."""

from closecall.report.lines import cell
from closecall.report.page import chart
from closecall.report.page.chart import Chart, Label, Scale, Series
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import count

_BAND = "rounding band"
_METHOD = (
    "The candidate trains on its own here, and is never reset to the reference. The band is a "
    "control: the reference again, moved at each step by that step's measured gap, with random "
    "signs. Training amplifies rounding, so the verdict rests on single steps and not on this."
)


def drift_charts(finding: Finding) -> list[Chart]:
    points = finding.pictures.drift
    if not any(any(point[1:]) for point in points):
        return []
    blamed = finding.culprit.step if finding.culprit else None
    # Step k is the one that follows k finished steps.
    last = max(points[-1].steps, 0 if blamed is None else blamed + 1)

    def x(steps: int) -> float:
        return round(100 * (steps - 0.5) / last, 2)

    xs, marker = [x(point.steps) for point in points], None
    if blamed is not None:
        words = "first differs" if finding.verdict is Verdict.ROUNDING else "starts"
        marker = Label(x(blamed + 1), f"{words} in step {blamed:,}")
    pitch = next(n * 10**e for e in range(20) for n in (1, 2, 5) if n * 10**e * 10 >= last)
    labels = chart.fitting([Label(x(step + 1), f"step {step:,}") for step in range(0, last, pitch)])

    def drawn(title: str, unit: str, pairs: list[tuple[float, float]], caption: str) -> Chart:
        series = [
            Series("band", _BAND, [control for _, control in pairs]),
            Series("observed", unit, [own for own, _ in pairs]),
        ]
        texts = [
            f"after {count(point.steps, 'step')}: {unit} {cell(own)}, control {cell(control)}"
            for point, (own, control) in zip(points, pairs, strict=True)
        ]
        scale = Scale(series)
        return Chart(
            title=title,
            caption=caption,
            lines=scale.lines(xs, series),
            ticks=scale.ticks(),
            labels=labels,
            readings=chart.readings(xs, texts),
            marker=marker,
        )

    weights = [(point.weights, point.control_weights) for point in points]
    losses = [(point.losses, point.control_losses) for point in points]
    sizes = "The norm of the difference in all weights, over that of the weights."
    summed = "The absolute differences between the two losses, summed over the steps so far."
    if last > points[-1].steps:
        sizes += " Training stopped in the marked step."
    return [
        drawn("Drift of the weights", "weights apart", weights, f"{sizes} {_METHOD}"),
        drawn("Drift of the loss", "loss gaps, summed", losses, summed),
    ]
