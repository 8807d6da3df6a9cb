import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep

from voirdire.stats.paired import (
    compute_holm_levels,
    compute_unpaired_difference,
    decide_directions,
    paired_difference,
    verdicts,
)
from voirdire.stats.power import compute_sample_size
from voirdire.stats.rates import rate
from voirdire.stats.sequential import EarlyStop

seeded = settings(derandomize=True, deadline=None, max_examples=100)
scores = st.sampled_from([None, 0, 0.25, 1 / 3, 0.5, 0.9, 1])
pairs = st.lists(st.tuples(scores, scores), min_size=1, max_size=25)


def build_difference(wins, losses, ties=0, unscored=0):
    arm = [True] * wins + [False] * losses + [True] * ties + [None] * unscored
    return paired_difference(arm, [False] * wins + [True] * (losses + ties + unscored))


def decide_gain(difference, **options):
    return verdicts({"arm": difference}, **options)["arm"]


def test_tango_matches_the_published_interval():
    result = build_difference(6, 16, ties=59 + 80)
    assert (result.low, result.high) == pytest.approx((-0.1240, -0.0054), abs=5e-5)
    assert result.z == pytest.approx(-10 / 22**0.5)  # McNemar's statistic
    assert str(result) == "-6.2 points (-12.4 to -0.5; 6 better, 16 worse of 161)"


@seeded
@given(pairs)
def test_swapping_the_arms_mirrors_the_result_and_the_test_agrees_with_the_interval(items):
    arm, baseline = zip(*items, strict=True)
    forward, reverse = paired_difference(arm, baseline), paired_difference(baseline, arm)
    assert (forward.wins, forward.losses, forward.n) == (reverse.losses, reverse.wins, reverse.n)
    assert decide_gain(forward).why
    if forward.n:
        assert (forward.low, forward.high) == pytest.approx((-reverse.high, -reverse.low))
        assert -1 <= forward.low <= forward.value <= forward.high <= 1
        assert (forward.p_value < 0.05) == (forward.low > 0 or forward.high < 0)


@pytest.mark.parametrize(
    ("difference", "verdict", "reason"),
    [
        (build_difference(8, 0), "earned", "more than chance"),
        (build_difference(3, 0), "undecided", "1 more item would"),
        (build_difference(0, 0, ties=10), "undecided", "115 more items"),
        (build_difference(0, 0, ties=125), "not_earned", "under the 3 points"),
        (build_difference(1, 12, ties=20), "not_earned", "worse"),
        (build_difference(15, 1, ties=2000), "not_earned", "the gain is real"),
        (build_difference(8, 0, unscored=5), "undecided", "5 unscored could overturn"),
        (build_difference(30, 0, unscored=2), "earned", "more than chance"),
        (build_difference(0, 0, unscored=3), "undecided", "no item was scored"),
        (paired_difference([1] * 8, [0.5] * 8), "earned", "more than chance"),
        (paired_difference([1] * 8, [0.9] * 8), "undecided", "more items"),
        (paired_difference([1] * 40, [0] * 40, clusters="ab" * 20), "undecided", "2 more items"),
        (paired_difference([1] * 200 + [None] * 20, [1] * 200 + [0] * 20), "undecided", "overturn"),
    ],
)
def test_verdicts(difference, verdict, reason):
    assert decide_gain(difference).verdict == verdict
    assert reason in decide_gain(difference).why


def test_the_smallest_worthwhile_gain_is_a_setting():
    assert decide_gain(build_difference(2, 2, ties=60)).verdict == "undecided"
    assert decide_gain(build_difference(2, 2, ties=60), min_gain=0.1).verdict == "not_earned"
    assert decide_gain(build_difference(15, 1, ties=2000), min_gain=0).verdict == "earned"
    assert decide_gain(build_difference(0, 0, ties=9), min_gain=0).more_needed is None


def test_holm_asks_more_of_a_gain_that_is_one_of_several_tries():
    marginal, clear, none = build_difference(4, 0), build_difference(20, 0), build_difference(2, 2)
    assert verdicts({1: marginal, 2: none})[1].verdict == "undecided"
    assert verdicts({1: marginal, 2: clear})[1].verdict == "earned"
    assert {r.verdict for r in verdicts({1: marginal, 2: marginal}).values()} == {"undecided"}


@pytest.mark.parametrize(("gain", "published_count"), [(0.1, 170), (0.05, 660), (0.03, 1800)])
def test_items_needed_are_near_the_published_sizes(gain, published_count):
    assert compute_sample_size(gain) == pytest.approx(published_count, rel=0.1)


def test_an_undecided_verdict_asks_for_the_planned_size():
    assert 20 + decide_gain(build_difference(3, 1, ties=16)).more_needed == compute_sample_size(0.1)


def run_sequential_test(pair, times, **options):
    test = EarlyStop(**options)
    for _ in range(times):
        test.add_pair(*pair)
    return test


def test_early_stop_decides_in_each_direction_and_stays_decided():
    winner = run_sequential_test((True, False), 50)
    assert (winner.verdict, winner.n) == ("earned", 9)
    assert "after 9 items" in winner.decision.why
    assert run_sequential_test((True, False), 50, comparison_count=3).n > winner.n
    assert run_sequential_test((False, True), 50).verdict == "not_earned"
    assert run_sequential_test((True, True), 500).verdict == "not_earned"


@pytest.mark.parametrize("pair", [(None, False), (True, None), (None, None)])
def test_failures_never_settle_an_experiment(pair):
    assert not run_sequential_test(pair, 500).is_decided


@seeded
@given(st.lists(st.floats(0, 0.06).map(lambda p: round(p, 4) + 1e-6), min_size=1, max_size=4))
def test_holm_rejects_what_statsmodels_rejects(p_values):
    levels = compute_holm_levels(dict(enumerate(p_values)))
    rejected = [p < level for p, level in zip(p_values, levels.values(), strict=True)]
    assert rejected == multipletests(p_values, method="holm")[0].tolist()


def test_a_direction_holds_for_any_values_of_the_unscored():
    family = {
        "better": build_difference(20, 0),
        "worse": build_difference(0, 20),
        "undecided": build_difference(20, 0, unscored=15),
    }
    assert decide_directions(family) == {key: key for key in family}


def test_an_unpaired_difference_matches_newcombes_interval():
    result = compute_unpaired_difference(rate(56, 70), rate(48, 80))
    expected = confint_proportions_2indep(56, 70, 48, 80, method="newcomb")
    assert (result.low, result.high) == pytest.approx(expected)
    assert compute_unpaired_difference(rate(0, 0), rate(1, 2)).value is None
