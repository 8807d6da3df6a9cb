from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri

from voirdire.stats.label_model import (
    SystemRows,
    compute_label_probabilities,
    predict_labels,
    select_batch,
)
from voirdire.stats.ranking import (
    compare_systems,
    compute_rank_ranges,
    decide_pairs,
    estimate_scores,
)


def simulate_rows(generator, rates, *, item_count=300, error_rates=(0.1,), leniency=0.0):
    """Return fully labelled rows. The judges pass `leniency` of the last system's failures."""
    shape = (item_count, len(rates))
    quality = 0.8 * generator.normal(size=(item_count, 1)) + 0.6 * generator.normal(size=shape)
    labels = (quality < ndtri(rates)).astype(float)
    is_error = generator.random((*shape, len(error_rates))) < error_rates
    judges = np.abs(labels[..., None] - is_error)
    judges[generator.random(item_count) < leniency, -1] = 1
    return SystemRows(
        systems=np.tile(np.arange(len(rates)), item_count),
        items=np.repeat(np.arange(item_count), len(rates)),
        judge_values=judges.reshape(labels.size, -1),
        labels=labels.ravel(),
        probabilities=np.ones(labels.size),
    )


def keep_labels(rows, is_labelled, batch=None):
    return replace(
        rows,
        labels=np.where(is_labelled, rows.labels, np.nan),
        probabilities=compute_label_probabilities(rows.systems, rows.items, is_labelled, batch),
    )


def select_indices(rows, indices):
    return SystemRows(
        **{
            name: getattr(rows, name)[indices]
            for name in SystemRows.__dataclass_fields__.keys() - {"original_items"}
        }
    )


def compare(rows):
    return compare_systems(rows, predict_labels(rows))


def count_decided(rows):
    comparison = compare(rows)
    return np.count_nonzero(decide_pairs(comparison, np.ones_like(comparison.is_paired)).signs)


def test_full_labels_give_the_paired_mean_and_its_variance():
    rows = simulate_rows(np.random.default_rng(0), [0.4, 0.6])
    gains = rows.labels[1::2] - rows.labels[::2]
    differences = compare(rows).differences
    assert differences.value == pytest.approx([gains.mean()])
    assert differences.variance == pytest.approx([gains.var(ddof=1) / len(gains)], rel=0.01)


@pytest.mark.parametrize(
    ("rates", "error_rate", "leniency"),
    [([0.5, 0.5], 0.1, 0.3), ([0.5, 0.6], 0.5, 0.0), ([0.95, 0.85], 0.03, 0.0)],
    ids=["biased judge", "useless judge", "rare failures"],
)
def test_intervals_cover_from_30_labels(rates, error_rate, leniency):
    generator = np.random.default_rng(1)
    covered = []
    for _ in range(300):
        rows = simulate_rows(generator, rates, error_rates=[error_rate], leniency=leniency)
        rows = keep_labels(rows, rows.items < 15)
        predictions = predict_labels(rows)
        low, high = np.hstack(
            [
                compare_systems(rows, predictions).differences.compute_interval(),
                estimate_scores(rows, predictions).corrected.compute_rate_interval(),
            ]
        )
        expected = np.array([rates[1] - rates[0], *rates])
        covered.append((low <= expected) & (expected <= high))
    assert np.mean(covered, axis=0).min() >= 0.92


@pytest.mark.parametrize(
    ("error_rates", "max_ratio"),
    [([0.05], 0.5), ([0.5, 0.05, 0.5, 0.5], 0.5), ([0.95], 0.5), ([0.5] * 4, 1.03)],
    ids=["good", "one good among useless", "inverted", "useless"],
)
def test_variance_relative_to_labels_alone(error_rates, max_ratio):
    generator = np.random.default_rng(2)
    ratios = []
    for _ in range(20):
        rows = simulate_rows(generator, [0.5, 0.5], item_count=1000, error_rates=error_rates)
        gains = rows.labels[1:200:2] - rows.labels[:200:2]
        variance = compare(keep_labels(rows, rows.items < 100)).differences.variance
        ratios.append(variance / (gains.var(ddof=1) / 100))
    assert np.mean(ratios) < max_ratio


def test_repeating_every_row_adds_no_precision():
    rows = simulate_rows(np.random.default_rng(3), [0.4, 0.6])
    rows = keep_labels(rows, rows.items < 50)
    once = compare(rows).differences
    repeated = compare(select_indices(rows, np.tile(np.arange(600), 5))).differences
    assert repeated.value == pytest.approx(once.value)
    assert repeated.variance == pytest.approx(once.variance)


def test_a_system_gains_nothing_by_skipping_difficult_items():
    rows = simulate_rows(np.random.default_rng(4), [0.5, 0.5])
    rows = replace(rows, labels=np.repeat(rows.labels[::2], 2))
    is_skipped = (rows.systems == 1) & (rows.labels == 0) & (rows.items % 4 > 0)
    comparison = compare(select_indices(rows, ~is_skipped))
    assert comparison.is_paired.all()
    assert comparison.differences.value == pytest.approx([0], abs=1e-9)


def test_systems_without_shared_items_add_their_variances():
    rows = simulate_rows(np.random.default_rng(5), [0.4, 0.6])
    rows = replace(rows, items=rows.items + 300 * rows.systems)
    comparison = compare(rows)
    scores = estimate_scores(rows, predict_labels(rows)).corrected
    assert not comparison.is_paired.any()
    assert comparison.differences.variance == pytest.approx([scores.variance.sum()], rel=0.01)


def test_chunked_sums_equal_unchunked_sums(monkeypatch):
    rows = simulate_rows(np.random.default_rng(6), [0.3, 0.5, 0.7])
    rows = keep_labels(rows, rows.items % 3 == 0)
    expected = compare(rows).differences.variance
    monkeypatch.setattr("voirdire.stats.ranking._CHUNK_CELL_COUNT", 100)
    assert compare(rows).differences.variance == pytest.approx(expected)


def test_repeated_looks_at_equal_systems_rarely_find_a_winner():
    generator = np.random.default_rng(7)
    winner_count = 0
    for _ in range(100):
        rows = simulate_rows(generator, [0.5, 0.5], leniency=0.3)
        looks = (keep_labels(rows, rows.items < count) for count in range(15, 200, 15))
        winner_count += any(map(count_decided, looks))
    assert winner_count <= 5


def test_many_equal_systems_rarely_have_a_winner():
    generator = np.random.default_rng(8)
    tables = (simulate_rows(generator, [0.5] * 10, item_count=100) for _ in range(100))
    assert sum(count_decided(keep_labels(rows, rows.items < 40)) > 0 for rows in tables) <= 5


def test_additional_labels_decide_about_half_of_the_time():
    generator = np.random.default_rng(9)
    outcomes = []
    for _ in range(60):
        rows = simulate_rows(generator, [0.45, 0.55], item_count=1500)
        comparison = compare(keep_labels(rows, rows.items < 60))
        [additional] = decide_pairs(comparison, comparison.is_paired).additional_labels
        if additional > 0:
            outcomes.append(count_decided(keep_labels(rows, rows.items < 60 + additional / 2)))
    assert 0.3 < np.mean(outcomes) < 0.8


def test_rank_ranges_count_decided_pairs():
    pairs = (np.array([1, 2, 2]), np.array([0, 0, 1]))
    best, worst = compute_rank_ranges(3, pairs, np.array([-1, -1, 0]))
    assert (best.tolist(), worst.tolist()) == ([1, 2, 2], [1, 3, 3])


def test_recorded_probabilities_match_the_frequency_of_selection():
    generator = np.random.default_rng(10)
    complete = simulate_rows(generator, [0.3, 0.3], error_rates=[0.1, 0.2])
    is_uncertain = complete.judge_values.sum(axis=1) == 1
    counts, expected_counts = [], []
    for seed in range(60):
        is_labelled, batch = np.zeros(600, dtype=bool), None
        for _ in range(3):
            batch = select_batch(keep_labels(complete, is_labelled, batch), count=40, seed=seed)
            assert batch.is_selected.sum() == 40
            assert not (batch.is_selected & is_labelled).any()
            is_labelled = is_labelled | batch.is_selected
        counts.append(is_labelled[is_uncertain].sum())
        expected_counts.append(batch.probabilities[is_uncertain].sum())
    assert np.mean(counts) == pytest.approx(np.mean(expected_counts), rel=0.05)
    assert np.mean(counts) / 120 > 1.2 * is_uncertain.mean()


def test_an_unlabelled_batch_leaves_the_probabilities_unchanged():
    rows = simulate_rows(np.random.default_rng(11), [0.3, 0.3], error_rates=[0.1, 0.2])
    rows = keep_labels(rows, rows.items < 30)
    batch = select_batch(rows, count=100, seed=0)
    probabilities = compute_label_probabilities(rows.systems, rows.items, rows.is_labelled, batch)
    assert probabilities == pytest.approx(rows.probabilities)
