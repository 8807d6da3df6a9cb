import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from voirdire.stats.power import compute_zero_event_bound, compute_zero_event_sample_size
from voirdire.stats.rates import (
    BoundedSample,
    estimate_additional_sample_size,
    mean_rate,
    rate,
    sum_by_cluster,
)

seeded = settings(derandomize=True, deadline=None, max_examples=60)
counts = st.integers(1, 300).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


def test_wilson_matches_the_published_interval():
    result = rate(13, 16)
    assert (result.low, result.high) == pytest.approx((0.5699, 0.9341), abs=5e-5)
    assert str(result) == "81.2% (57.0% to 93.4%; 13/16)"


@seeded
@given(counts)
def test_the_closed_form_and_the_general_test_both_match_statsmodels(example):
    count, n = example
    expected = pytest.approx(proportion_confint(count, n, method="wilson"), abs=1e-9)
    outcomes = [True] * count + [False] * (n - count)
    sample = BoundedSample.from_totals(sum_by_cluster(outcomes, None))
    assert (rate(count, n).low, rate(count, n).high) == expected
    assert (sample.compute_lower_bound(), sample.compute_upper_bound()) == expected
    assert mean_rate(outcomes, clusters=range(n)) == rate(count, n)


def test_unscored_items_are_counted_outside_the_denominator():
    result = mean_rate([True, True, False, None])
    assert (result.n, result.unscored, result.worst, result.best) == (3, 1, 0.5, 0.75)
    assert "1 unscored" in str(result)


def test_nothing_scored_is_undefined_not_zero():
    result = mean_rate([None], clusters=["a"], undefined="the judge was down")
    assert (result.value, result.low, result.high) == (None, None, None)
    assert str(result) == "undefined (the judge was down; 1 unscored)"


def test_forty_variants_of_two_drafts_count_as_two_items():
    result = mean_rate([True] * 40, clusters="ab" * 20)
    assert (result.count, result.n) == (40, 40)
    assert result.low == pytest.approx(rate(2, 2).low)


def test_clusters_that_behave_alike_count_as_more_than_one_item_each():
    clusters = [i // 10 for i in range(400)]
    homogeneous = mean_rate([i % 2 for i in range(400)], clusters=clusters)
    all_or_nothing = mean_rate([cluster % 2 for cluster in clusters], clusters=clusters)
    assert all_or_nothing.low == pytest.approx(rate(20, 40).low)
    assert homogeneous.low > 0.45


def test_a_few_equal_scores_are_not_certainty():
    result = mean_rate([0.5] * 8)
    assert result.low < 0.35 and result.high > 0.65


@seeded
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 5)), min_size=1, max_size=30))
def test_an_interval_holds_its_value_and_stays_on_the_scale(items):
    scores, clusters = zip(*items, strict=True)
    result = mean_rate(scores, clusters=clusters)
    assert 0 <= result.low <= result.value <= result.high <= 1


@pytest.mark.parametrize("score", [float("nan"), -0.1, 3])
def test_a_failure_cannot_be_slipped_in_as_a_number(score):
    with pytest.raises(ValueError, match="not a score"):
        mean_rate([1, score])


@pytest.mark.parametrize(("count", "n"), [(0, 0), (5, 5), (15, 15)])
def test_more_needed_is_exact_while_nothing_goes_wrong(count, n):
    total = n + estimate_additional_sample_size(rate(count, n), at_least=0.8)
    assert rate(total, total).low >= 0.8 > rate(total - 1, total - 1).low
    assert n + estimate_additional_sample_size(rate(0, n), at_most=0.2) == total


def test_more_needed_on_the_wrong_side_and_once_decided():
    assert estimate_additional_sample_size(rate(3, 5), at_least=0.8) == 11
    assert (
        estimate_additional_sample_size(rate(1, 10), at_least=0.8)
        == estimate_additional_sample_size(rate(50, 50), at_least=0.8)
        == 0
    )


def test_more_needed_counts_clusters():
    assert (
        estimate_additional_sample_size(mean_rate([True] * 40, clusters="ab" * 20), at_least=0.8)
        == 14
    )


@seeded
@given(counts, st.sampled_from([0, 0.2, 0.5, 0.8, 1]))
def test_more_needed_is_positive_exactly_while_the_threshold_is_inside(example, threshold):
    result = rate(*example)
    assert (estimate_additional_sample_size(result, at_least=threshold) > 0) == (
        result.low < threshold <= result.high
    )


@pytest.mark.parametrize(("ceiling", "trials"), [(0.05, 59), (0.01, 299)])
def test_clean_trials_bound_a_rate_as_published(ceiling, trials):
    assert compute_zero_event_sample_size(ceiling) == trials
    assert compute_zero_event_bound(trials) < ceiling < compute_zero_event_bound(trials - 1)
