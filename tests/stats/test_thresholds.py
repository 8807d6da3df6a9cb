from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.stats.rates import ThresholdDecision, decide_threshold, decide_trust, mean_rate, rate


@pytest.mark.parametrize(
    ("count", "n", "unscored", "verdict"),
    [
        (16, 16, 0, "met"),
        (15, 15, 0, "undecided"),
        (2, 10, 0, "not_met"),
        (20, 20, 180, "undecided"),
        (100, 100, 20, "undecided"),
        (100, 100, 5, "met"),
        (0, 5, 50, "undecided"),
        (0, 50, 5, "not_met"),
        (0, 0, 0, "undecided"),
        (0, 0, 9, "undecided"),
    ],
)
def test_lower_and_upper_thresholds_give_the_same_verdict(count, n, unscored, verdict):
    assert decide_threshold(rate(count, n, unscored=unscored), at_least=0.8).verdict == verdict
    assert decide_threshold(rate(n - count, n, unscored=unscored), at_most=0.2).verdict == verdict


def test_additional_sample_size_is_zero_if_only_unscored_items_prevent_a_verdict():
    assert decide_threshold(rate(10, 10), at_least=0.8).additional_sample_size == 6
    assert decide_threshold(rate(20, 20, unscored=180), at_least=0.8).additional_sample_size == 0


def test_an_observed_value_must_also_meet_the_threshold_in_the_worst_case():
    assert decide_threshold(rate(4, 5), at_least=0.8, use_interval=False).is_met
    assert not decide_threshold(rate(4, 5, unscored=1), at_least=0.8, use_interval=False).is_met


def test_exactly_one_threshold_is_required():
    with pytest.raises(ValueError, match="exactly one"):
        decide_threshold(rate(1, 2))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 3), st.integers(5, 40))
def test_a_verdict_holds_for_all_values_of_the_unscored(ones, zeros, unscored, cluster_count):
    scored = [True] * ones + [False] * zeros
    clusters = [row % cluster_count for row in range(len(scored) + unscored)]

    def decide_verdict(fill):
        return decide_threshold(
            mean_rate([*scored, *fill], clusters=clusters), at_least=0.5
        ).verdict

    verdict = decide_verdict([None] * unscored)
    completions = {decide_verdict(fill) for fill in product([False, True], repeat=unscored)}
    assert verdict == "undecided" or completions == {verdict}


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["met", "met"], "trust"),
        (["met", "undecided"], "undecided"),
        (["not_met", "undecided"], "do_not_trust"),
        ([], "undecided"),
    ],
)
def test_trust_requires_every_threshold(verdicts, expected):
    assert decide_trust(map(ThresholdDecision, verdicts)) == expected
