from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from voirdire.studies.fit import training


def simulate_ratings(generator, noises, row_count=3000, costs=None):
    """Return overconfident probabilities of judges whose errors have the deviations `noises`."""
    quality = generator.normal(size=row_count)
    errors = generator.normal(size=(row_count, len(noises))) * noises
    names = [f"judge_{index}" for index in range(len(noises))]
    return training.LabelledRatings(
        keys=[(name, "") for name in names],
        ratings=expit(3 * (quality[:, None] + errors)),
        labels=(quality + 0.6 * generator.normal(size=row_count) > 0).astype(float),
        clusters=np.arange(row_count),
        costs=dict(zip(names, costs or [1] * len(names), strict=True)),
    )


def split_rows(data, count):
    is_training = np.arange(len(data.labels)) < count
    return data.select_rows(is_training), data.select_rows(~is_training)


def compute_accuracy(stages, data):
    return np.mean(training.apply_stages(stages, data).verdicts == data.labels)


def test_a_threshold_finds_the_cut_among_extreme_probabilities():
    data = simulate_ratings(np.random.default_rng(0), [0.1])
    log_odds = np.log(data.ratings / (1 - data.ratings))
    [stage] = training.fit_threshold(replace(data, ratings=expit(log_odds / 3 + 7)))
    assert stage.terms[0].transform == "logit"
    assert 1 - stage.compute_cut() == pytest.approx(expit(-7), rel=0.1)


def test_auto_is_as_accurate_as_scikit_learn():
    generator, gains = np.random.default_rng(1), []
    for _ in range(15):
        train, test = split_rows(simulate_ratings(generator, [0.4, 0.8, 1, 2, 6, 6]), 200)
        reference = LogisticRegression().fit(train.ratings, train.labels)
        accuracy = compute_accuracy(training.fit_auto(train), test)
        gains.append(accuracy - reference.score(test.ratings, test.labels))
    assert np.mean(gains) > 0


def test_a_panel_drops_useless_constant_and_duplicate_judges():
    data = simulate_ratings(np.random.default_rng(2), [0.6, 0.6, 50, 1, 1], costs=[5, 1, 1, 1, 1])
    data.ratings[:, 3], data.ratings[:, 4] = 1, data.ratings[:, 0]
    [stage] = training.fit_panel(data)
    assert stage.judges == ["judge_1", "judge_4"]


def test_auto_falls_back_when_its_only_judge_fails():
    data = simulate_ratings(np.random.default_rng(3), [0.5, 0.5])
    data.ratings[:, 1] = data.ratings[:, 0]
    stages = training.fit_auto(data)
    expected = compute_accuracy(stages, data)
    data.ratings[:, 0] = np.nan
    assert compute_accuracy(stages, data) == pytest.approx(expected)


def test_left_out_log_odds_are_close_to_those_of_a_refit():
    data = simulate_ratings(np.random.default_rng(4), [0.5, 1], row_count=60)
    design = np.tile(np.column_stack([data.ratings, np.ones(60)]), (3, 1))
    labels, clusters = np.tile(data.labels, 3), np.tile(np.arange(60), 3)
    precision = np.eye(3)[None]
    _, [left_out] = training._fit_logistic(design, labels, clusters, precision)
    for cluster in range(10):
        rest = clusters != cluster
        [weights], _ = training._fit_logistic(design[rest], labels[rest], clusters[rest], precision)
        assert left_out[cluster] == pytest.approx(design[cluster] @ weights, abs=0.03)


def test_a_cascade_keeps_its_guarantee_and_rarely_consults_the_expensive_judge():
    generator, outcomes = np.random.default_rng(5), []
    for _ in range(60):
        data = simulate_ratings(generator, [0.8, 0.6, 0.3], costs=[1, 3, 30])
        train, test = split_rows(data, 300)
        stages = training.fit_cascade(train, min_agreement=0.8, confidence=0.9)
        predictions = training.apply_stages(stages, test)
        is_decided = ~np.isnan(predictions.verdicts)
        agreement = np.mean(predictions.verdicts[is_decided] == test.labels[is_decided])
        outcomes.append([agreement < 0.8, is_decided.mean(), predictions.costs.mean()])
    violation_share, decided_share, cost = np.mean(outcomes, axis=0)
    assert violation_share <= 0.1
    assert decided_share > 0.72
    assert cost < 15


def test_repeated_rows_do_not_earn_a_guarantee():
    data = simulate_ratings(np.random.default_rng(6), [0.1], row_count=20)
    repeated = data.select_rows(np.tile(np.arange(20), 30))
    assert training.fit_cascade(repeated, min_agreement=0.9, confidence=0.9) == []


def test_a_cluster_stays_in_one_fold():
    clusters = np.random.default_rng(7).integers(25, size=300)
    folds = training.assign_folds(clusters, 10, seed=0)
    assert len(set(zip(clusters, folds, strict=True))) == 25
    assert set(folds) == set(range(10))
