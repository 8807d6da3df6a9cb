import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.inter_rater import cohens_kappa

from voirdire.stats.agreement import (
    compute_alpha,
    compute_kappa,
    compute_partial_correlation,
    compute_t_critical_value,
    compute_t_tail,
)
from voirdire.stats.voters import estimate_effective_voters


def expand_table(table):
    cells = [(a, b) for (a, b), count in np.ndenumerate(table) for _ in range(count)]
    return zip(*cells, strict=True)


def parse_ratings(*raters):
    return [[None if mark == "*" else int(mark) for mark in m] for m in zip(*raters, strict=True)]


@pytest.mark.parametrize(
    ("table", "value"), [([[40, 9], [6, 45]], 0.70), ([[80, 10], [5, 5]], 0.32)]
)
def test_kappa_matches_the_published_values(table, value):
    assert compute_kappa(*expand_table(table)).value == pytest.approx(value, abs=0.005)


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
def test_kappa_matches_scikit_learn_and_its_interval_nears_statsmodels(weights):
    table = np.random.default_rng(0).integers(0, 100, (5, 5)) + 300 * np.eye(5, dtype=int)
    first, second = expand_table(table)
    result = compute_kappa(first, second, weights=weights or "nominal")
    peer = cohens_kappa(table, wt=weights)
    assert result.value == pytest.approx(cohen_kappa_score(first, second, weights=weights))
    assert (result.low, result.high) == pytest.approx((peer.kappa_low, peer.kappa_upp), abs=0.003)


@pytest.mark.parametrize("weights", ["linear", "quadratic"])
@pytest.mark.parametrize(("level_count", "error_rate"), [(5, 0.2), (10, 0.6), (100, 0.9)])
def test_weighted_kappa_of_a_close_judge_is_about_as_wide_as_the_bootstrap(
    weights, level_count, error_rate
):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, level_count, 100)
    judge = labels + (rng.random(100) < error_rate) * rng.choice([-1, 1], 100)
    resamples = [
        compute_kappa(labels[i], judge[i], weights=weights).value
        for i in rng.integers(0, 100, (200, 100))
    ]
    result = compute_kappa(labels, judge, weights=weights)
    assert 0.75 < (result.high - result.low) / np.ptp(np.percentile(resamples, [2.5, 97.5])) < 1.5


def test_kappa_is_undefined_with_a_reason():
    assert "same" in compute_kappa([1, 1], [1, 1]).reason
    assert compute_kappa([1, None], [None, 1]).value is None
    assert compute_kappa([], []).value is None


def test_perfect_agreement_on_ten_items_is_not_certainty():
    result = compute_kappa([0, 1] * 5, [0, 1] * 5)
    assert (result.value, result.high) == (1, 1)
    assert result.low < 0.5


def test_copies_in_one_cluster_add_no_certainty():
    first, second = expand_table([[40, 9], [6, 45]])
    once, copied = (
        compute_kappa(first, second),
        compute_kappa(first * 5, second * 5, clusters=[*range(100)] * 5),
    )
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize(("level", "value"), [("nominal", 0.691358), ("interval", 0.810845)])
def test_alpha_matches_the_published_values(level, value):
    rated = parse_ratings("*****34121133*3", "1*213343*******", "**21344*21133*4")
    assert compute_alpha(rated, level=level).value == pytest.approx(value, abs=1e-6)


def test_ordinal_alpha_sees_only_the_order():
    rated = parse_ratings("11223344", "12123443")
    rescaled = [[10**level for level in item] for item in rated]
    assert compute_alpha(rescaled, level="ordinal") == compute_alpha(rated, level="ordinal")
    assert compute_alpha(rated, level="ordinal").value == pytest.approx(
        compute_alpha(rated, level="interval").value
    )


def test_alpha_needs_an_item_rated_twice():
    assert compute_alpha(parse_ratings("1*", "*2")).value is compute_alpha([]).value is None


def test_the_effective_voter_count_is_between_one_and_the_panel_size():
    rng = np.random.default_rng(0)
    independent_correct, shared = rng.random((4000, 5)) < 0.7, rng.random((4000, 1)) < 0.7
    assert estimate_effective_voters(independent_correct).value == pytest.approx(5, abs=0.2)
    assert estimate_effective_voters(shared.repeat(5, axis=1)).value == 1
    quarter_correlated = estimate_effective_voters(
        np.where(rng.random((4000, 5)) < 0.5, shared, independent_correct)
    )
    assert quarter_correlated.low < 5 / (1 + 4 * 0.25) < quarter_correlated.high
    assert "every answer was right" in estimate_effective_voters([[True, True]] * 3).reason


def test_a_judge_is_not_blamed_for_length_that_the_labels_also_prefer():
    rng = np.random.default_rng(0)
    label = rng.random(500) < 0.5
    length = rng.normal(100 + 50 * label, 20)
    unbiased = compute_partial_correlation(
        label ^ (rng.random(500) < 0.1), length, given=label.tolist()
    )
    biased = compute_partial_correlation(length > 125, length, given=label.tolist())
    assert unbiased.low < 0 < unbiased.high
    assert biased.low > 0.3
    assert compute_partial_correlation(label, length, given=label.tolist()).value is None


def test_students_t_matches_scipy():
    freedom = np.array([1, 1.3, 2, 4.5, 30, 1e3, 1e7])
    for statistic in (-2, 0, 0.3, 1, 2.8, 8, 20):
        expected = stats.t.sf(statistic, freedom)
        assert compute_t_tail(statistic, freedom) == pytest.approx(expected, rel=1e-6, abs=1e-30)
    for alpha in (0.05, 1e-4):
        expected = stats.t.isf(alpha / 2, freedom)
        assert compute_t_critical_value(freedom, alpha) == pytest.approx(expected, rel=1e-6)
