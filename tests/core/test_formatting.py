import pytest

from voirdire.core.formatting import format_difference, format_rate
from voirdire.stats.rates import Rate, rate


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (rate(19, 20), "95.0% (76.4% to 99.1%; 19/20)"),
        (rate(9999, 10_000, unscored=2), ">99.9% (99.9% to >99.9%; 9,999/10,000; 2 unscored)"),
        (Rate(0.4, 0.3, 0.5, 100), "40.0% (30.0% to 50.0%; n=100)"),
        (rate(0, 0, undefined="no rows"), "undefined (no rows)"),
    ],
)
def test_a_rate_has_its_interval_and_counts(value, expected):
    assert format_rate(value) == expected


def test_a_difference_has_no_negative_zero():
    assert format_difference(-0.0001, -0.05, 0.05) == "+0.0 points (-5.0 to +5.0)"
