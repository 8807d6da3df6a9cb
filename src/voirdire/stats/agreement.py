"""Statistics on arrays, with cluster-level intervals: rates, agreement and the confusion matrix.

Kappa and alpha are 1 - observed disagreement / disagreement expected by chance, under a distance.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from math import atanh, sqrt, tanh
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voirdire.stats.rates import (
    NOTHING_SCORED,
    ClusterTotals,
    Estimate,
    Rate,
    Z,
    compute_clustered_rate,
    compute_wilson_interval,
    validate_scores,
)

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Codes = NDArray[np.intp]
"""Each row's category, numbered from 0."""
Indices = NDArray[np.intp]

type Column = ArrayLike | Sequence[float | None]
"""One number for each row. None or NaN is a missing value."""

type Clusters = Sequence[Hashable] | Codes | None
"""Each row's cluster: a name, or a non-negative index. None means independent rows."""

Distance = Literal["nominal", "linear", "quadratic"]

# Chosen by simulating the coverage and width of weighted kappa's interval.
_PRIOR_DECAY, _TAIL_FACTOR = 0.7, 40

_NODE_COUNT = 48

_NO_PAIRS = "no item was rated twice"
_NO_VARIANCE = "every rating is the same, so chance alone explains the agreement"


def encode_clusters(clusters: Clusters, row_count: int) -> Codes:
    """Return an index for each of `clusters`. With None, each of `row_count` rows has its own."""
    if clusters is None:
        return np.arange(row_count)
    if len(clusters) != row_count:
        raise ValueError(f"got {len(clusters)} clusters for {row_count} rows")
    if isinstance(clusters, np.ndarray) and clusters.dtype == np.intp:
        return clusters
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(name, len(indices)) for name in clusters], dtype=np.intp)


def compute_array_rate(
    outcomes: Column, *, clusters: Clusters = None, undefined: str = NOTHING_SCORED
) -> Rate:
    """Return the mean of `outcomes` with its interval: `mean_rate`, vectorised.

    Args:
        outcomes: One score from 0 to 1 for each row. None or NaN is unscored.
        clusters: Each row's cluster.
        undefined: The rate's `reason` if no row is scored.
    """
    values = np.asarray(outcomes, dtype=float)
    codes = None if clusters is None else encode_clusters(clusters, len(values))
    is_scored = ~np.isnan(values)
    scores = values[is_scored]
    validate_scores([scores.min(initial=0), scores.max(initial=0)])
    imputed = None
    if len(scores) < len(values):
        worst, best = (np.where(is_scored, values, fill) for fill in (0.0, 1.0))
        imputed = _sum_array_by_cluster(worst, codes), _sum_array_by_cluster(best, codes)
    totals = _sum_array_by_cluster(scores, None if codes is None else codes[is_scored])
    rate = compute_clustered_rate(totals, imputed=imputed, undefined=undefined)
    return replace(rate, count=float(scores.sum())) if (scores % 1).any() else rate


def compute_effective_size(clusters: Codes) -> float:
    """Return the equivalent number of equally sized independent `clusters` (Kish)."""
    return float(len(clusters) ** 2 / np.square(np.bincount(clusters)).sum())


def compute_cluster_variance(influence: Floats, clusters: Codes) -> float:
    """Return the variance of a statistic whose error is the sum of `influence` over `clusters`."""
    return float(np.square(np.bincount(clusters, influence)).sum())


def compute_proportion_interval(
    proportion: float, variance: float, effective_size: float
) -> tuple[float, float]:
    """Return Wilson's interval at the number of Bernoulli trials that would give `variance`.

    A small sample can show little variance by chance, so that number is shrunk toward
    `effective_size`. The shrinkage decays as 1 / `effective_size`.
    """
    shrinkage = 2 / effective_size
    unbiased = variance * effective_size / max(effective_size - 2, 0.5)  # two fitted parameters
    trial_count = (proportion * (1 - proportion) + shrinkage) / (
        unbiased + shrinkage / effective_size
    )
    return compute_wilson_interval(proportion, trial_count)


def compute_t_tail(statistic: Floats | float, freedom: Floats | float) -> Floats:
    """Return the probability that Student's t with `freedom` of at least 1 exceeds `statistic`.

    SciPy has this, but importing it takes a third of a small ranking's time.
    """
    tail = _integrate_t_tail(np.asarray(statistic), np.asarray(freedom))[0]
    return np.where(np.less(statistic, 0), 1 - tail, tail)


def compute_t_critical_value(freedom: Floats, alpha: float) -> Floats:
    """Return the value that the absolute t with each of `freedom` exceeds with chance `alpha`."""
    distinct, codes = np.unique(freedom, return_inverse=True)
    values = np.full(len(distinct), Z)
    for _ in range(50):  # Newton's method on logarithms, in which the tail is concave
        tail, slope = _integrate_t_tail(values, distinct)
        steps = np.log(2 * tail / alpha) * tail / slope
        values *= np.exp(steps)
        if not (np.abs(steps) > 1e-7).any():
            break
    return np.asarray(values[codes])


def _integrate_t_tail(statistic: Floats, freedom: Floats) -> tuple[Floats, Floats]:
    """Return the tail beyond |t| by Craig's integral, and its decrease per unit of log |t|."""
    nodes = (np.arange(_NODE_COUNT) + 0.5) * np.pi / _NODE_COUNT
    # This substitution concentrates the angles near 0, where the integrand is not smooth.
    angles, weights = (nodes - np.sin(nodes)) / 2, (1 - np.cos(nodes)) / (2 * _NODE_COUNT)
    ratios = (statistic**2 / freedom)[..., None] / np.sin(angles) ** 2
    integrand = np.exp(-freedom[..., None] / 2 * np.log1p(ratios))
    return integrand @ weights, freedom * ((integrand * ratios / (1 + ratios)) @ weights)


def _sum_array_by_cluster(values: Floats, clusters: Codes | None) -> ClusterTotals:
    if clusters is None:
        distinct, counts = np.unique_counts(values)
        return {(x, 1): count for x, count in zip(distinct.tolist(), counts.tolist(), strict=True)}
    sizes, totals = np.bincount(clusters), np.bincount(clusters, values)
    # As one complex number, each (total, size) pair can be counted by a one-dimensional sort.
    pairs, counts = np.unique_counts((totals + 1j * sizes)[sizes > 0])
    return {
        (pair.real, int(pair.imag)): count
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True)
    }


def compute_kappa(
    first: Column,
    second: Column,
    *,
    weights: Distance = "nominal",
    clusters: Clusters = None,
) -> Estimate:
    """Return Cohen's kappa over the items that both raters rated.

    Args:
        first: One rater's ratings; None or NaN where there is none.
        second: The other rater's ratings.
        weights: The distance between two ratings, computed from their values and not their ranks.
        clusters: Each item's cluster. None means independent items.
    """
    pairs = np.array([first, second], dtype=float)
    is_paired = ~np.isnan(pairs).any(axis=0)
    n = int(is_paired.sum())
    if not n:
        return Estimate.build_undefined(_NO_PAIRS)
    if not np.ptp(pairs[:, is_paired]):
        return Estimate.build_undefined(_NO_VARIANCE, n)
    a, b = _scale_to_unit_range(pairs[:, is_paired])
    chance = (_compute_pool_distance(a, b, weights) + _compute_pool_distance(b, a, weights)) / 2
    codes = encode_clusters(clusters, len(is_paired))[is_paired]
    return _estimate_agreement(_compute_distance(a, b, weights), chance, codes, weights, n)


def compute_alpha(
    items: Sequence[Sequence[float | None]] | Floats,
    *,
    level: Literal["nominal", "ordinal", "interval"] = "nominal",
    clusters: Clusters = None,
) -> Estimate:
    """Return Krippendorff's alpha.

    Args:
        items: For each item, every rater's rating; None where there is none.
        level: The level of measurement, which selects the distance.
        clusters: Each item's cluster. None means independent items.
    """
    table = np.array(items, dtype=float, ndmin=2)
    is_pairable = (~np.isnan(table)).sum(axis=1) > 1
    table = table[is_pairable]
    is_rated, n = ~np.isnan(table), len(table)
    if not n:
        return Estimate.build_undefined(_NO_PAIRS)
    pool = table[is_rated]
    if not np.ptp(pool):
        return Estimate.build_undefined(_NO_VARIANCE, n)
    pool = _scale_to_unit_range(_compute_ranks(pool) if level == "ordinal" else pool)
    table[is_rated] = pool
    distance: Distance = "nominal" if level == "nominal" else "quadratic"
    peer_distances = sum(
        np.where(has_rating[:, None], _compute_distance(table, column[:, None], distance), 0)
        for column, has_rating in zip(table.T, is_rated.T, strict=True)
    )
    observed = (peer_distances / (is_rated.sum(axis=1, keepdims=True) - 1))[is_rated]
    chance = _compute_pool_distance(pool, pool, distance) * len(pool) / (len(pool) - 1)
    codes = encode_clusters(clusters, len(items))[is_pairable][np.nonzero(is_rated)[0]]
    return _estimate_agreement(observed, chance, codes, distance, n)


def compute_auc(passes: Floats, predictions: Floats, clusters: Codes | None) -> Estimate:
    """Return the area under the ROC curve, with an interval from DeLong's placements.

    Args:
        passes: 1 or 0 for each row.
        predictions: The judge's ratings. Rows with NaN are left out.
        clusters: Each row's cluster.
    """
    rows = ~np.isnan(predictions)
    is_pass, predictions = passes[rows] == 1, predictions[rows]
    pass_count, fail_count = int(is_pass.sum()), int((~is_pass).sum())
    if not (pass_count and fail_count):
        return Estimate.build_undefined("it takes scored rows of both classes", len(is_pass))
    ranks = _compute_ranks(predictions)
    above_fails = (ranks[is_pass] - _compute_ranks(predictions[is_pass])) / fail_count
    below_passes = 1 - (ranks[~is_pass] - _compute_ranks(predictions[~is_pass])) / pass_count
    auc = float(above_fails.mean())
    influence = np.empty(len(is_pass))
    influence[is_pass] = (above_fails - auc) / pass_count
    influence[~is_pass] = (below_passes - auc) / fail_count
    codes = encode_clusters(clusters, len(rows))[rows]
    size = min(compute_effective_size(codes[side]) for side in (is_pass, ~is_pass))
    low, high = compute_proportion_interval(auc, compute_cluster_variance(influence, codes), size)
    return Estimate(auc, low, high, len(is_pass))


def compute_spearman(labels: Floats, ratings: Floats, clusters: Codes | None) -> Estimate:
    """Return the rank correlation of the rows without NaN, with an interval on Fisher's scale."""
    rows = ~np.isnan(labels + ratings)
    count = int(rows.sum())
    if count < 2 or not (np.ptp(labels[rows]) and np.ptp(ratings[rows])):
        return Estimate.build_undefined("the labels or the ratings do not vary", count)
    ranks = [_compute_ranks(values[rows]) for values in (labels, ratings)]
    x, y = ((values - values.mean()) / values.std() for values in ranks)
    correlation = float(np.clip(np.mean(x * y), -1, 1))
    codes = encode_clusters(clusters, len(rows))[rows]
    if (size := compute_effective_size(codes)) <= 3:
        return Estimate(correlation, -1.0, 1.0, count)
    bounded = float(np.clip(correlation, -1 + 1 / count, 1 - 1 / count))
    influence = (x * y - correlation * (x**2 + y**2) / 2) / count
    robust = compute_cluster_variance(influence, codes) * size / (size - 3) / (1 - bounded**2) ** 2
    # Bonett and Wright's variance holds for independent rows without many ties.
    margin = Z * sqrt(max(robust, (1 + bounded**2 / 2) / (count - 3)))
    low, high = (tanh(atanh(bounded) + sign * margin) for sign in (-1, 1))
    return Estimate(correlation, min(low, correlation), max(high, correlation), count)


def compute_partial_correlation(
    scores: Sequence[float] | Floats,
    covariate: Sequence[float] | Floats,
    *,
    given: Sequence[Hashable] | Codes,
    clusters: Clusters = None,
) -> Estimate:
    """Return the correlation of `scores` with the rank of `covariate`, within strata.

    Args:
        scores: One score for each item.
        covariate: The variable to correlate with, such as length.
        given: Each item's stratum, such as its label.
        clusters: Each item's cluster. None means independent items.
    """
    n = len(scores)
    strata = encode_clusters(given, n)
    size = compute_effective_size(encode_clusters(clusters, n)) if n else 0
    degrees_of_freedom = size - np.count_nonzero(np.bincount(strata)) - 2
    if degrees_of_freedom <= 0:
        return Estimate.build_undefined("there are too few items", n)
    ranks = _compute_ranks(np.array(covariate, dtype=float))
    x, y = (
        values - (np.bincount(strata, values) / np.bincount(strata).clip(1))[strata]
        for values in (np.array(scores, dtype=float), ranks)
    )
    if min(x @ x, y @ y) < 1e-12:
        return Estimate.build_undefined("nothing varies among items with the same label", n)
    r = float(np.clip(x @ y / sqrt((x @ x) * (y @ y)), -1 + 1e-12, 1 - 1e-12))
    margin = Z / sqrt(degrees_of_freedom)
    return Estimate(r, tanh(atanh(r) - margin), tanh(atanh(r) + margin), n)


def _estimate_agreement(
    observed: Floats, chance: Floats, clusters: Codes, distance: Distance, n: int
) -> Estimate:
    """`observed` is each rating's mean distance to its peers, and `chance` to the whole pool."""
    disagreement, expected = float(observed.mean()), float(chance.mean())
    influence = observed - disagreement - 2 * disagreement / expected * (chance - expected)
    unit = 1.0 if distance == "nominal" else _estimate_unseen_distance(observed, expected, n)
    variance = compute_cluster_variance(influence / len(observed) / unit, clusters)
    size = compute_effective_size(clusters)
    low, high = compute_proportion_interval(disagreement / unit, variance, size)
    # A small sample often has too few agreements on a rare class, and then too little variance.
    # The upper bound allows for one more, which raises the disagreement expected by chance.
    max_expected = expected + (2 * max(1 - 2 * expected, 0) / size if distance == "nominal" else 0)
    return Estimate(
        1 - disagreement / expected,
        max(-1.0, 1 - high * unit / expected),
        1 - low * unit / max_expected,
        n,
    )


def _estimate_unseen_distance(observed: Floats, expected: float, n: int) -> float:
    """Return the size of the few unseen disagreements that a weighted interval allows for.

    Using the whole scale would make the interval of a judge that is never more than one level off
    several times too wide.
    """
    disagreements = observed[observed > 0]
    count = n * len(disagreements) / len(observed)
    # While few are observed, the next may be as large as a random guess.
    candidates = [3 * expected * _PRIOR_DECAY**count, 4 * float(observed.mean())]
    if len(disagreements):  # and if they vary in size, it may exceed the largest
        margin = float(np.ptp(disagreements)) * _TAIL_FACTOR / (count + 1)
        candidates.append(float(disagreements.max()) + margin)
    return min(1.0, max(candidates))


def _compute_distance(a: Floats, b: Floats, distance: Distance) -> Floats:
    difference: Floats = np.abs(a - b)
    if distance == "nominal":
        return (difference > 0).astype(float)
    return difference if distance == "linear" else np.square(difference)


def _compute_pool_distance(values: Floats, pool: Floats, distance: Distance) -> Floats:
    """Return each value's mean distance to `pool`, without forming every pair."""
    if distance == "quadratic":
        offsets: Floats = values - float(pool.mean())
        return np.square(offsets) + float(pool.var())
    sorted_pool = np.sort(pool)
    below = np.searchsorted(sorted_pool, values)
    if distance == "nominal":
        return 1 - (np.searchsorted(sorted_pool, values, side="right") - below) / len(pool)
    sums = np.concatenate([[0.0], sorted_pool.cumsum()])
    total: Floats = values * (2 * below - len(pool)) + sums[-1] - 2 * sums[below]
    return total / len(pool)


def _compute_ranks(values: Floats) -> Floats:
    """Return midranks: tied values share the mean of their ranks."""
    distinct, counts = np.unique_counts(values)
    ranks: Floats = (counts.cumsum() - counts / 2)[np.searchsorted(distinct, values)]
    return ranks


def _scale_to_unit_range(values: Floats) -> Floats:
    return (values - float(values.min())) / float(np.ptp(values))


class ConfusionMatrix:
    """Predictions against labels, for one positive class. Rates are computed on first use.

    Args:
        labels: Each row's true class, as a bool or a number. A row with None or NaN is excluded.
        predictions: Each row's predicted class. None or NaN is unscored.
        positive: The positive class. Every other value is negative.
        clusters: Each row's cluster, from `assign_clusters`. None means independent rows.
        positive_name: Describes a positive row in the `reason` of an undefined rate.
        negative_name: The same, for a negative row.
    """

    def __init__(
        self,
        labels: Column,
        predictions: Column,
        *,
        positive: bool | float,
        clusters: Clusters = None,
        positive_name: str = "labelled positive",
        negative_name: str = "labelled negative",
    ) -> None:
        actual, predicted = np.asarray(labels, dtype=float), np.asarray(predictions, dtype=float)
        if actual.shape != predicted.shape:
            raise ValueError(f"got {len(actual)} labels and {len(predicted)} predictions")
        is_labelled = ~np.isnan(actual)
        self._clusters = encode_clusters(clusters, len(actual))[is_labelled]
        self._is_positive: Mask = actual[is_labelled] == positive
        self._is_predicted_positive: Mask = predicted[is_labelled] == positive
        self._is_scored: Mask = ~np.isnan(predicted[is_labelled])
        self._positive_name, self._negative_name = positive_name, negative_name
        # Rows are the label and columns the prediction: negative, positive, unscored.
        columns = np.where(self._is_scored, self._is_predicted_positive, 2)
        counts: list[int] = np.bincount(3 * self._is_positive + columns, minlength=6).tolist()
        self.tn, self.fp, self.unscored_negative, self.fn, self.tp, self.unscored_positive = counts

    @property
    def n(self) -> int:
        """The number of rows with both a label and a prediction."""
        return self.tp + self.fn + self.fp + self.tn

    @property
    def unscored(self) -> int:
        """The number of rows with a label and no prediction."""
        return self.unscored_positive + self.unscored_negative

    @cached_property
    def sensitivity(self) -> Rate:
        """The true positive rate: tp / (tp + fn)."""
        rows = self._is_positive
        return self._compute_rate(self._is_predicted_positive, rows, self._positive_name)

    @cached_property
    def specificity(self) -> Rate:
        """The true negative rate: tn / (tn + fp)."""
        rows = ~self._is_positive
        return self._compute_rate(~self._is_predicted_positive, rows, self._negative_name)

    @cached_property
    def false_positive_rate(self) -> Rate:
        """The complement of specificity: fp / (tn + fp)."""
        rows = ~self._is_positive
        return self._compute_rate(self._is_predicted_positive, rows, self._negative_name)

    @cached_property
    def accuracy(self) -> Rate:
        """The rate of agreement: (tp + tn) / n."""
        is_correct = self._is_positive == self._is_predicted_positive
        return self._compute_rate(is_correct, np.ones_like(is_correct), "labelled")

    @cached_property
    def kappa(self) -> Estimate:
        """Cohen's kappa over the scored rows."""
        predictions = np.where(self._is_scored, self._is_predicted_positive, np.nan)
        return compute_kappa(self._is_positive, predictions, clusters=self._clusters)

    def _compute_rate(self, successes: Mask, rows: Mask, row_name: str) -> Rate:
        return compute_array_rate(
            np.where(self._is_scored, successes, np.nan)[rows],
            clusters=self._clusters[rows],
            undefined=f"no {'scored row' if rows.any() else 'row'} is {row_name}",
        )
