"""Chart layout in percent of the plot area, so that labels keep their size on a phone."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from voirdire.core.formatting import format_number
from voirdire.report.shapes import DendrogramChart, IntervalChart, LineChart, format_compact_percent

# In percent of the smallest plot, which is a phone's.
LABEL_HEIGHT = 6.5
LABEL_GAP = 4.0
LETTER_WIDTH = 2.6


@dataclass(frozen=True, slots=True)
class Axis:
    ticks: list[float]
    is_logarithmic: bool = False

    @classmethod
    def fit_logarithmic(cls, values: Iterable[float]) -> Axis:
        """Return an axis of powers of ten that covers `values`, with room at the left for zero."""
        values = list(values)
        if not (positive := [value for value in values if 0 < value < math.inf]):
            return cls.fit_values(values)
        first = math.floor(math.log10(min(positive))) - (0 in values)
        last = max(math.ceil(math.log10(max(positive))), first + 1)
        step = math.ceil((last - first) / 5)
        return cls([10.0**power for power in range(first, last + step, step)], is_logarithmic=True)

    @classmethod
    def fit_values(cls, values: Iterable[float]) -> Axis:
        """Return an axis with about five round ticks that covers `values`."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        approximate_step = ((high - low) or abs(high) or 1) / 5
        power = 10.0 ** math.floor(math.log10(approximate_step))
        step = next(
            power * factor for factor in (1, 2, 5, 10) if power * factor >= approximate_step * 0.999
        )
        if high > 1 and all(value == int(value) for value in finite):
            step = max(step, 1)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([index * step for index in range(first, max(last, first + 1) + 1)])

    def get_offset(self, value: float) -> float:
        """Return the position of `value` in percent of the axis's length, clamped to it."""
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        if self.is_logarithmic:
            value, low, high = map(math.log10, (value, low, high))
        return round(100 * (value - low) / (high - low), 2)


def build_interval_axis(chart: IntervalChart) -> Axis:
    """Return the axis that every panel of `chart` shares."""
    return Axis.fit_values(chart.axis) if chart.axis else Axis([0, 0.25, 0.5, 0.75, 1])


@dataclass(frozen=True, slots=True)
class ChartMarker:
    x: float
    y: float
    whisker: tuple[float, float] | None
    tooltip: str


@dataclass(frozen=True, slots=True)
class Label:
    y: float
    leftward: bool


@dataclass(frozen=True, slots=True)
class LineChartLayout:
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    series: dict[str, list[ChartMarker]]
    labels: dict[str, Label]  # for each series of one point
    x_offsets: dict[str, float]  # pixels sideways, so that equal series do not hide each other


def build_line_chart_layout(chart: LineChart) -> LineChartLayout:
    """Return the positions of the ticks, markers and labels of `chart`."""
    points = [point for series in chart.series.values() for point in series]
    x_axis = (Axis.fit_logarithmic if chart.log_x else Axis.fit_values)(p.x for p in points)
    y_axis = Axis.fit_values(y for p in points for y in (p.y, p.low, p.high) if y is not None)
    if chart.diagonal:
        x_axis = y_axis = Axis.fit_values([0.0, 1.0])
    format_value = format_compact_percent if chart.percent or chart.diagonal else format_number
    format_x = format_compact_percent if chart.diagonal else format_number
    x_ticks = {x_axis.get_offset(tick): format_x(tick) for tick in x_axis.ticks}
    if x_axis.is_logarithmic and any(point.x == 0 for point in points):
        x_ticks[0] = "0"

    series: dict[str, list[ChartMarker]] = {}
    for name, members in chart.series.items():
        for point in members:
            tooltip = f"{name}: {format_value(point.y)}"
            whisker = None
            if point.low is not None and point.high is not None:
                whisker = (100 - y_axis.get_offset(point.low), 100 - y_axis.get_offset(point.high))
                tooltip += f" ({format_value(point.low)} to {format_value(point.high)})"
            tooltip += f"; {chart.x_label}: {format_x(point.x)}"
            tooltip += f"; {point.note}" if point.note else ""
            marker = ChartMarker(
                x_axis.get_offset(point.x), 100 - y_axis.get_offset(point.y), whisker, tooltip
            )
            series.setdefault(name, []).append(marker)
    return LineChartLayout(
        x_ticks=x_ticks,
        y_ticks={100 - y_axis.get_offset(tick): format_value(tick) for tick in y_axis.ticks},
        series=series,
        labels=_compute_label_positions(series),
        x_offsets=_compute_offsets(series),
    )


def _compute_offsets(series: dict[str, list[ChartMarker]]) -> dict[str, float]:
    """Return horizontal offsets that separate lines, and markers that share an x."""
    names_by_x = defaultdict(list)
    for name, markers in series.items():
        names_by_x[markers[0].x if len(markers) == 1 else None].append(name)
    return {
        name: min(5, 24 / len(names)) * (index - (len(names) - 1) / 2)
        for names in names_by_x.values()
        for index, name in enumerate(names)
    }


def _compute_label_positions(series: dict[str, list[ChartMarker]]) -> dict[str, Label]:
    """Label each series of one point, at the nearest position that overlaps no marker or label."""
    occupied = [(point.x - 1, point.x + 1, point.y) for line in series.values() for point in line]
    markers = {name: line[0] for name, line in series.items() if len(line) == 1}
    labels = {}
    for name, marker in markers.items():
        length = LABEL_GAP + LETTER_WIDTH * len(name)
        sides = {
            False: (marker.x + LABEL_GAP, marker.x + length),
            True: (marker.x - length, marker.x - LABEL_GAP),
        }
        candidates = [
            Label(marker.y + rows * LABEL_HEIGHT, leftward)
            for rows in sorted(range(-8, 9), key=abs)
            for leftward, (start, end) in sides.items()
            if start > 0 and end < 104 and -3 < marker.y + rows * LABEL_HEIGHT < 100
        ]
        available = (
            p
            for p in candidates
            if not any(_has_overlap((*sides[p.leftward], p.y), t) for t in occupied)
        )
        labels[name] = label = next(available, Label(marker.y, marker.x > 50))
        occupied.append((*sides[label.leftward], label.y))
    return labels


def _has_overlap(first: tuple[float, float, float], second: tuple[float, float, float]) -> bool:
    """Return True if two boxes, each given as (left, right, y), overlap."""
    in_line = abs(first[2] - second[2]) < 0.9 * LABEL_HEIGHT
    return in_line and first[0] < second[1] and second[0] < first[1]


@dataclass(frozen=True, slots=True)
class DendrogramLayout:
    """A horizontal dendrogram: `x` in percent, `y` in rows."""

    leaves: list[str]
    lines: list[tuple[float, float, float, float]]
    cuts: dict[float, str]
    ticks: dict[float, str]


def build_dendrogram_layout(chart: DendrogramChart) -> DendrogramLayout:
    """Return the leaf order and line segments of `chart`."""
    # Each merge joins its two groups of leaves, which gives an order in which no branches cross.
    leaf_groups = {leaf: [leaf] for leaf in range(len(chart.leaves))}
    for node, (left, right, _) in enumerate(chart.merges, len(chart.leaves)):
        leaf_groups[node] = leaf_groups.pop(left) + leaf_groups.pop(right)
    order = [leaf for leaf_group in sorted(leaf_groups.values(), key=min) for leaf in leaf_group]

    axis = Axis.fit_values([0, *chart.cuts, *(height for _, _, height in chart.merges)])
    node_positions = {leaf: (axis.get_offset(0), row + 0.5) for row, leaf in enumerate(order)}
    lines = []
    for node, (left, right, height) in enumerate(chart.merges, len(chart.leaves)):
        (x1, y1), (x2, y2), x = (
            node_positions.pop(left),
            node_positions.pop(right),
            axis.get_offset(height),
        )
        lines += [(x1, y1, x, y1), (x2, y2, x, y2), (x, y1, x, y2)]
        node_positions[node] = (x, (y1 + y2) / 2)
    lines += [(x, y, 100.0, y) for x, y in node_positions.values()]
    return DendrogramLayout(
        leaves=[chart.leaves[leaf] for leaf in order],
        lines=lines,
        cuts={axis.get_offset(cut): format_number(cut) for cut in chart.cuts},
        ticks={axis.get_offset(tick): format_number(tick) for tick in axis.ticks},
    )
