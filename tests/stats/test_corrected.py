import numpy as np
import pytest

from voirdire.stats.corrected import estimate_ppi_rate, estimate_rogan_gladen_rate
from voirdire.stats.rates import rate


def simulate_study(labels, total=20_000):
    """Three in ten truly pass, and a lenient judge passes about half."""
    rng = np.random.default_rng(1)
    truth = rng.random(total) < 0.3
    judge = rng.random(total) < np.where(truth, 0.95, 0.3)
    return judge.tolist(), truth[:labels].tolist() + [None] * (total - labels), truth


def test_ppi_removes_the_judges_bias_and_beats_the_labels_alone():
    judge, labels, truth = simulate_study(300)
    result, labels_only_rate = (
        estimate_ppi_rate(judge, labels).rate,
        rate(int(truth[:300].sum()), 300),
    )
    assert result.low < 0.3 < result.high < np.mean(judge)
    assert result.high - result.low < 0.85 * (labels_only_rate.high - labels_only_rate.low)


def test_ppi_on_verdicts_weights_each_verdicts_labels_by_its_share():
    judge = [1] * 10 + [0] * 10 + [1] * 70 + [0] * 10
    labels = [1] * 8 + [0] * 2 + [1] + [0] * 9 + [None] * 80
    assert estimate_ppi_rate(judge, labels).rate.value == pytest.approx(0.8 * 0.8 + 0.2 * 0.1)


@pytest.mark.parametrize("verdict", [True, None])
def test_a_constant_or_absent_judge_gives_the_labels_only_rate(verdict):
    labels = [True] * 13 + [False] * 3 + [None] * 84
    assert estimate_ppi_rate([verdict] * 100, labels).rate == rate(13, 16)


def test_failures_on_bad_items_do_not_raise_the_rate():
    judge, labels, truth = simulate_study(2000)
    judge = [
        v if good or i % 3 == 0 else None
        for i, (v, good) in enumerate(zip(judge, truth, strict=True))
    ]
    assert estimate_ppi_rate(judge, labels).rate.value == pytest.approx(0.3, abs=0.025)


def test_no_labels_no_rate():
    result = estimate_ppi_rate([True], [None])
    assert (result.rate.value, result.estimate_additional_labels(0.05)) == (None, None)


def test_the_recommended_label_count_reaches_the_margin():
    first = estimate_ppi_rate(*simulate_study(100)[:2])
    later = estimate_ppi_rate(
        *simulate_study(100 + first.estimate_additional_labels(0.03))[:2]
    ).rate
    assert (later.high - later.low) / 2 == pytest.approx(0.03, abs=0.004)
    assert first.estimate_additional_labels(0.5) == 0
    assert first.estimate_additional_labels(0.001) is None


def test_rogan_gladen_inverts_the_error_rates_and_carries_both_samples_error():
    def estimate_rate(items, labels):
        return estimate_rogan_gladen_rate(
            rate(items * 62 // 100, items),
            sensitivity=rate(labels * 9 // 10, labels),
            specificity=rate(labels * 8 // 10, labels),
        ).rate

    large_sample = estimate_rate(10_000, 10_000)
    assert large_sample.value == pytest.approx(0.6)
    assert estimate_rate(100, 10_000).low < large_sample.low > estimate_rate(10_000, 100).low


@pytest.mark.parametrize(
    ("passed", "sensitivity", "reason"),
    [
        (rate(5, 10), rate(10, 100), "no better than chance"),
        (rate(5, 10), rate(0, 0), "both classes"),
        (rate(0, 0), rate(90, 100), "no unlabelled item"),
        (rate(0, 1000), rate(90, 100), "errs differently"),
    ],
)
def test_rogan_gladen_says_when_it_cannot_tell(passed, sensitivity, reason):
    result = estimate_rogan_gladen_rate(
        passed, sensitivity=sensitivity, specificity=rate(80, 100)
    ).rate
    assert result.value is None
    assert reason in result.reason
