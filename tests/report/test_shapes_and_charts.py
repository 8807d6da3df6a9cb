from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.core.formatting import format_cost, format_duration
from voirdire.report.charts import (
    LABEL_HEIGHT,
    Axis,
    build_dendrogram_layout,
    build_interval_axis,
    build_line_chart_layout,
)
from voirdire.report.shapes import (
    AnnotatedCell,
    DendrogramChart,
    IntervalChart,
    LineChart,
    Point,
    TableBlock,
    build_legend,
    format_cell,
    format_compact_percent,
)
from voirdire.stats.paired import paired_difference
from voirdire.stats.rates import Rate, rate


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (rate(19, 20), "95% (76.4–99.1%, 19/20)"),
        (rate(1, 2, unscored=2), "50% (9.5–90.5%, 1/2; 2 unscored: 25–75%)"),
        (rate(0, 0, unscored=3), "undefined (3 unscored)"),
        (Rate(0.4, 0.3, 0.5, 100), "40% (30–50%, n=100)"),
        (paired_difference([None], [True]), "undefined (1 unscored)"),
        (AnnotatedCell(1234567), "1,234,567"),
        (0.12345, "0.123"),
        (99.96, "100"),
        (False, "no"),
        (0, "0"),
        (None, "–"),
    ],
)
def test_values_are_formatted_with_interval_and_counts(cell, expected):
    assert str(format_cell(cell)) == expected


def test_rounding_never_claims_all_none_or_free():
    assert [format_compact_percent(p) for p in (0, 0.0001, 0.9999, 1)] == [
        "0%",
        "<0.1%",
        ">99.9%",
        "100%",
    ]
    assert [format_cost(c) for c in (0, 0.00001, 0.0125)] == ["$0.00", "under $0.0001", "$0.0125"]


def test_durations():
    assert [format_duration(s) for s in (1.25, 119.7, 3725)] == ["1.2 s", "2 min 0 s", "1 h 2 min"]


def test_a_table_gives_the_reason_for_an_undefined_rate():
    table = TableBlock(
        "", ["", ""], [["C1", AnnotatedCell(rate(0, 0, undefined="no draft lacks C1"))]]
    )
    assert build_legend(table) == "Undefined: no draft lacks C1."


@settings(derandomize=True, max_examples=150)
@given(st.lists(st.integers(-(10**9), 10**9).map(lambda n: n / 1000), max_size=5))
def test_an_axis_holds_its_values_with_a_few_ticks(values):
    axis = Axis.fit_values(values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.get_offset(value) <= 100 for value in values)


def test_rounds_get_whole_ticks():
    assert Axis.fit_values([1, 2]).ticks == [1, 2]


def test_an_interval_chart_of_scores_has_round_ticks():
    assert build_interval_axis(IntervalChart("", {}, axis=(1, 4.86))).ticks == [1, 2, 3, 4, 5]


def test_arms_with_the_same_cost_and_score_can_all_be_seen():
    series = {name: [Point(6, 0.5)] for name in ("vote", "debate", "judge", "tool")}
    layout = build_line_chart_layout(
        LineChart("", "", "", series | {"single": [Point(1, 0.2)], "far": [Point(12, 1)]})
    )
    for first, second in combinations(series, 2):
        a, b = layout.labels[first], layout.labels[second]
        assert a.leftward != b.leftward or abs(a.y - b.y) >= LABEL_HEIGHT - 0.01
        assert layout.x_offsets[first] != layout.x_offsets[second]


def test_merged_leaves_are_drawn_side_by_side_and_lone_ones_are_kept():
    layout = build_dendrogram_layout(DendrogramChart("", list("abcde"), [(0, 3, 0.1), (2, 5, 0.5)]))
    assert layout.leaves == list("cadbe")
    assert (20, 1.5, 20, 2.5) in layout.lines


def test_a_cost_axis_is_logarithmic_and_shows_a_free_point():
    series = {name: [Point(x, 0.5)] for name, x in {"free": 0, "small": 0.01, "large": 1}.items()}
    layout = build_line_chart_layout(LineChart("", "", "", series, log_x=True))
    assert [markers[0].x for markers in layout.series.values()] == [0, 33.33, 100]
    assert list(layout.x_ticks.values()) == ["0", "0.01", "0.1", "1"]


def test_a_calibration_plot_spans_both_axes():
    chart = LineChart("", "", "", {"judge": [Point(0.4, 0.3, note="12 rows")]}, diagonal=True)
    (marker,) = build_line_chart_layout(chart).series["judge"]
    assert (marker.x, marker.y, marker.tooltip.endswith("40%; 12 rows")) == (40, 70, True)
