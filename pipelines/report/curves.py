"""Training logs to the coordinates of SVG line charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Log = Sequence[Mapping[str, Any]]

_MOST_POINTS = 200  # a longer curve is averaged in equal stretches

# Title, stage, kind of log entry, its value, and the factor by which that is shown.
_CHARTS = (
    ("Cross-entropy: training loss", "xe", "train", "loss", 1),
    ("Cross-entropy: validation CIDEr-D", "xe", "val", "CIDEr", 100),
    ("Self-critical: training reward", "scst", "train", "reward", 100),
    ("Self-critical: validation CIDEr-D", "scst", "val", "CIDEr", 100),
)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[int, list[tuple[float, float]]]  # by run; in percent, from the top left corner
    x_ticks: dict[str, float]  # each label's place, in percent
    y_ticks: dict[str, float]


def chart_runs(logs: Sequence[Log]) -> list[Chart]:
    """A chart for each quantity that any of the runs has logged."""
    charts = []
    for title, stage, kind, name, factor in _CHARTS:
        series = {}
        for run, log in enumerate(logs):
            entries = [e for e in log if (e["stage"], e["kind"]) == (stage, kind) and name in e]
            points = [(e["epoch"], factor * e[name]) for e in entries if math.isfinite(e[name])]
            if points:
                stretches = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
                series[run] = np.array([stretch.mean(0) for stretch in stretches])
        if series:
            charts.append(_chart(title, series))
    return charts


def round_ticks(low: float, high: float) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-9):
        high = low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _chart(title: str, series: Mapping[int, np.ndarray]) -> Chart:
    """Each series is [points, 2]: epoch and value."""
    epochs, values = np.concatenate(list(series.values())).T
    across, up = round_ticks(0, epochs.max()), round_ticks(values.min(), values.max())

    def x(epoch: float) -> float:
        return round(float(100 * epoch / across[-1]), 2)

    def y(value: float) -> float:
        return round(float(100 * (up[-1] - value) / (up[-1] - up[0])), 2)

    lines = {run: [(x(epoch), y(value)) for epoch, value in line] for run, line in series.items()}
    return Chart(title, lines, {f"{t:g}": x(t) for t in across}, {f"{t:g}": y(t) for t in up})
