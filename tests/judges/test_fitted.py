"""A fitted judge in the studies and assertions that take any judge."""

import pytest

import voirdire
from voirdire import testing
from voirdire.core.errors import InvalidInputError

ROWS = [
    {"task": f"Question {n}?", "draft": f"The answer is {word}.", "label": label, "rating": rating}
    for n in range(40)
    for word, label, rating in [(f"right {n}", 1, 9), (f"unknown {n}", 0, 2)]
]


def rate_draft(draft):
    return 9 if "right" in draft else 2


def test_a_judge_fitted_on_a_function_is_calibrated_attacked_and_asserted():
    judge = voirdire.fit_judge(ROWS, judges=[rate_draft]).judge
    overall = voirdire.calibrate(ROWS, judge=judge, repeats=1).overall
    assert (overall.tp, overall.tn) == (40, 40)
    expected = voirdire.attack(ROWS[:4], judge=rate_draft, scale="1-10").success
    assert voirdire.attack(ROWS[:4], judge=judge).success.count == expected.count
    assert testing.assert_trusted(ROWS, judge=judge).n == 80


def test_a_judge_fitted_on_recorded_ratings_is_calibrated_but_not_attacked():
    judge = voirdire.fit_judge(ROWS, judge_columns=["rating"]).judge
    assert voirdire.calibrate(ROWS, judge=judge).overall.tp == 40
    with pytest.raises(InvalidInputError, match="new drafts"):
        voirdire.attack(ROWS, judge=judge)
