import random

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.report.html import render_page
from voirdire.report.regression import RunScores, compare_runs
from voirdire.stats.clusters import Observation
from voirdire.stats.rates import rate


def build_side(scores, measure="right", **options):
    rows = [Observation(f"q{index}", score) for index, score in enumerate(scores)]
    return RunScores("run", {measure: rows}, **options)


def build_rows(*rows):
    return RunScores("run", {"right": [Observation(*row) for row in rows]})


ALL_RIGHT = build_side([1.0] * 40)


@pytest.mark.parametrize(
    ("scores", "verdict", "code", "strict_code"),
    [
        ([1.0] * 40, "same", 0, 0),
        ([0.0] + [1.0] * 39, "undecided", 0, 1),
        ([0.0] * 10 + [1.0] * 30, "worse", 1, 1),
        ([0.0] * 10 + [None] * 20 + [1.0] * 10, "worse", 1, 1),
        ([None] + [1.0] * 39, "undecided", 0, 3),
        ([None] * 10 + [1.0] * 30, "undecided", 3, 3),
        ([None] * 40, "undecided", 3, 3),
    ],
)
def test_exit_codes(scores, verdict, code, strict_code):
    comparison = compare_runs(build_side(scores), ALL_RIGHT)
    assert (comparison.measures["right"].verdict, comparison.exit_code) == (verdict, code)
    assert compare_runs(build_side(scores), ALL_RIGHT, strict=True).exit_code == strict_code
    assert "Did anything change?" in render_page(comparison)


def test_an_improvement_is_not_a_regression():
    comparison = compare_runs(ALL_RIGHT, build_side([0.0] * 10 + [1.0] * 30), strict=True)
    assert comparison.exit_code == 0
    assert comparison.measures["right"].improved
    assert comparison.measures["right"].change.value == 0.25


def test_items_pair_by_id_and_the_rest_are_counted():
    old = build_rows(("a", 1.0), ("b", 0.0), ("removed", 1.0))
    old.observations["dropped"] = [Observation("a", 1.0)]
    comparison = compare_runs(build_rows(("b", 0.0), ("added", 0.0), ("a", 0.5)), old)
    assert comparison.rows() == [{"measure": "right", "item": "a", "before": 1.0, "now": 0.5}]
    assert (comparison.measures["right"].unpaired, comparison.unshared) == (2, ["dropped"])


def test_repeats_of_an_id_are_averaged_whatever_their_order_and_number():
    def build_repeats(scores):
        return build_rows(*((str(id_), score) for id_ in range(20) for score in scores))

    old = build_repeats([1, 1, 0, 1])
    assert compare_runs(build_repeats([0, 0, 0, 1]), old).measures["right"].change.value == -0.5
    assert compare_runs(build_repeats([0, 0, 0, 1]), old).exit_code == 1
    assert compare_runs(build_repeats([1, 1, 1, 0] * 2), old, strict=True).exit_code == 0
    assert compare_runs(build_repeats([1, None, None, None]), old).exit_code == 3
    partly_unscored = build_repeats([1, None])
    assert compare_runs(partly_unscored, partly_unscored, strict=True).exit_code == 0


def test_an_item_whose_input_changed_is_not_paired():
    old = build_rows(("a", 1, 101), ("b", 1, 102), ("c", 1, None))
    comparison = compare_runs(
        build_rows(("a", 1, 101), ("b", 0, 999), ("c", 1, 3)), old, strict=True
    )
    assert (comparison.exit_code, comparison.measures["right"].change.n) == (0, 2)
    assert [finding.code for finding in comparison.list_findings()] == ["same", "changed_inputs"]
    with pytest.raises(InvalidInputError, match="has changed"):
        compare_runs(build_rows(("a", 0, 999)), old)


def test_a_fall_on_items_whose_input_changed_is_no_pass():
    old = build_rows(*((str(id_), 1, id_) for id_ in range(40)))
    new = build_rows(*((str(id_), id_ < 20, id_ + 100 * (id_ >= 20)) for id_ in range(40)))
    assert compare_runs(new, old).exit_code == 3


def test_one_id_with_different_inputs_is_paired_by_input():
    old = build_rows(("a", 1, 101), ("a", 0, 102))
    comparison = compare_runs(build_rows(("a", 1, 102), ("a", 0, 101)), old)
    assert (comparison.measures["right"].change.wins, len(comparison.rows())) == (1, 2)


@pytest.mark.parametrize(("cluster_count", "code"), [(2, 0), (20, 1)])
def test_variants_of_one_source_count_once(cluster_count, code):
    old, new = (
        build_rows(*((str(n), score, None, str(n % cluster_count)) for n in range(40)))
        for score in (1, 0)
    )
    assert compare_runs(new, old).exit_code == code


@pytest.mark.parametrize(
    ("pass_rate", "code"), [(rate(70, 200), 1), (rate(135, 200), 0), (rate(0, 0), 3)]
)
def test_an_estimate_of_the_whole_run_is_compared_unpaired(pass_rate, code):
    old = build_side([1.0] * 40, estimates={"pass rate": rate(140, 200)})
    comparison = compare_runs(build_side([1.0] * 40, estimates={"pass rate": pass_rate}), old)
    assert comparison.exit_code == code
    assert "pass rate" in render_page(comparison)


def test_two_tools_may_name_their_only_measure_differently():
    comparison = compare_runs(build_side([0.0] * 40, "match"), ALL_RIGHT)
    assert (comparison.exit_code, comparison.unshared) == (1, [])


def test_an_incomplete_run_cannot_pass():
    incomplete = build_side([1.0] * 40, incomplete=["budget spent"])
    assert compare_runs(incomplete, ALL_RIGHT).exit_code == 3


def test_runs_with_nothing_in_common_are_refused():
    with pytest.raises(InvalidInputError, match=r"shares no measure and item.*other.*q0"):
        compare_runs(build_rows(("other", 1.0)), ALL_RIGHT)
    with pytest.raises(InvalidInputError, match="no scores by item"):
        compare_runs(RunScores("new", {}), ALL_RIGHT)


def test_noise_over_several_measures_is_rarely_a_regression():
    rng = random.Random(0)

    def simulate_run():
        return RunScores(
            "", {m: [Observation(str(i), rng.random() < 0.7) for i in range(50)] for m in "abcd"}
        )

    assert sum(compare_runs(simulate_run(), simulate_run()).exit_code for _ in range(100)) <= 5
