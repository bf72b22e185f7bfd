"""The error that each quantised layer adds, against what its format leads one to expect."""

from closecall.report.lines import cell, clipped
from closecall.report.page import chart
from closecall.report.page.chart import Chart, Label, Scale, Series
from closecall.types.finding import Finding

_LONGEST_LABEL = 28
_CAPTION = (
    "Each point is one quantised layer on its own real input, in the order of the run, so errors "
    "do not add up from left to right. The band is what rounding to the best plain grid of the "
    "layer's format would give. Each size is an RMS over that of the layer's output."
)


def quantised_layers(finding: Finding) -> Chart | None:
    layers = finding.pictures.quantised_layers
    if not any(layer.measured for layer in layers):
        return None
    series = [
        Series("band", "expected error", [layer.expected for layer in layers]),
        Series("observed", "measured error", [layer.measured for layer in layers]),
    ]
    xs, scale = chart.spread(len(layers)), Scale(series)
    labels = {
        layer.layer: Label(x, clipped(layer.layer, _LONGEST_LABEL))
        for x, layer in zip(xs, layers, strict=True)
    }
    blamed = labels.get(finding.culprit.module or "") if finding.culprit else None
    texts = [
        f"{name} ({format}): measured {cell(measured)}, expected {cell(expected)}"
        for name, format, measured, expected in layers
    ]
    return Chart(
        title="Quantised layers",
        caption=_CAPTION,
        lines=scale.lines(xs, series),
        ticks=scale.ticks(),
        labels=chart.fitting(list(labels.values())),
        readings=chart.readings(xs, texts),
        marker=blamed and Label(blamed.x, f"starts in {blamed.text}"),
    )
