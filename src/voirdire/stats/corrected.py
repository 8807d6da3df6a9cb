"""The true pass rate, from a fallible judge on every item and labels on some."""

from dataclasses import dataclass
from math import ceil, hypot, sqrt

import numpy as np

from voirdire.stats.agreement import (
    Clusters,
    Column,
    compute_array_rate,
    compute_cluster_variance,
    compute_effective_size,
    compute_proportion_interval,
    encode_clusters,
)
from voirdire.stats.rates import Rate, Z, bisect_predicate


@dataclass(frozen=True, slots=True)
class Correction:
    rate: Rate
    label_count: int
    fixed_margin: float = 0.0
    """The part of the interval's half-width that only more items, not more labels, can remove."""

    def estimate_additional_labels(self, margin: float) -> int | None:
        """Estimate how many more labels give a half-width of `margin`; None if no number would."""
        if self.rate.low is None or self.rate.high is None:
            return None
        half_width = (self.rate.high - self.rate.low) / 2
        if half_width <= margin:
            return 0
        if margin <= self.fixed_margin:
            return None
        # Wilson's half-width falls as 1 / sqrt(n + Z^2).
        growth = (half_width**2 - margin**2) / (margin**2 - self.fixed_margin**2)
        return ceil((self.label_count + Z**2) * growth)


def estimate_ppi_rate(
    judge: Column,
    labels: Column,
    *,
    clusters: Clusters = None,
) -> Correction:
    """Estimate the true rate by PPI++, which is valid if the labelled items are a random sample.

    The labels' mean is shifted by the difference between the judge's mean on all items and on the
    labelled ones, times the slope of label on judge. An uninformative judge leaves it unchanged.

    Args:
        judge: The judge's prediction for every item; None where it failed.
        labels: The true outcome of every item; None where it is unlabelled.
        clusters: Each item's cluster. None means independent items.
    """
    predictions, truths = np.asarray(judge, dtype=float), np.asarray(labels, dtype=float)
    is_labelled, row_count = ~np.isnan(truths), len(truths)
    label_count, codes = int(is_labelled.sum()), encode_clusters(clusters, row_count)
    if not label_count:
        return Correction(Rate(None, None, None, row_count, reason="no item has a label"), 0)
    # Any prediction keeps the estimate unbiased, so a failed call predicts the mean. Dropping it
    # would bias the rate whenever failures correlate with the label.
    if (is_failed := np.isnan(predictions)).any():
        fill = 0.0 if is_failed.all() else predictions[~is_failed].mean()
        predictions = np.where(is_failed, fill, predictions)
    x, y = predictions[is_labelled], truths[is_labelled]
    centered = x - x.mean()
    covariance = float(centered @ (y - y.mean()))
    if covariance <= 1e-12 or label_count == row_count:
        return Correction(compute_array_rate(y, clusters=codes[is_labelled]), label_count)
    slope = covariance / float(centered @ centered)
    value = float(np.clip(y.mean() + slope * (predictions.mean() - x.mean()), 0, 1))
    explained = slope * (predictions - predictions.mean()) / row_count
    influence = explained.copy()
    influence[is_labelled] += (y - y.mean() - slope * centered) / label_count
    low, high = compute_proportion_interval(
        value,
        compute_cluster_variance(influence, codes),
        compute_effective_size(codes[is_labelled]),
    )
    fixed_margin = Z * sqrt(compute_cluster_variance(explained, codes))
    estimate = Rate(value, low, high, row_count, value * row_count)
    return Correction(estimate, label_count, fixed_margin)


def estimate_rogan_gladen_rate(passed: Rate, *, sensitivity: Rate, specificity: Rate) -> Correction:
    """Estimate the true rate by Rogan-Gladen, which is valid if labels were sampled by true class.

    The interval holds each true rate at which the judge's pass rate is explained by its error
    rates, within the three intervals combined (Fieller's method, by MOVER).

    Args:
        passed: The judge's pass rate on the unlabelled items.
        sensitivity: Its true positive rate on the labelled items.
        specificity: Its true negative rate on the labelled items.
    """
    label_count = sensitivity.n + specificity.n

    def build_undefined(reason: str) -> Correction:
        estimate = Rate(None, None, None, passed.n, 0, passed.unscored, reason=reason)
        return Correction(estimate, label_count)

    observed, tpr, tnr = (_Margins.from_rate(rate) for rate in (passed, sensitivity, specificity))
    if observed is None:
        return build_undefined("the judge scored no unlabelled item")
    if tpr is None or tnr is None:
        return build_undefined("it takes labels of both classes")
    youden_index = tpr.value + tnr.value - 1
    if youden_index <= 1e-12:
        return build_undefined("the judge is no better than chance")

    def is_consistent(truth: float) -> bool:
        excess = observed.value - truth * tpr.value - (1 - truth) * (1 - tnr.value)
        if excess > 0:
            return excess <= hypot(observed.lower, truth * tpr.upper, (1 - truth) * tnr.lower)
        return -excess <= hypot(observed.upper, truth * tpr.lower, (1 - truth) * tnr.upper)

    value = min(1.0, max(0.0, (observed.value + tnr.value - 1) / youden_index))
    if not is_consistent(value):
        return build_undefined("the judge errs differently on the labelled items than on the rest")
    low = 0.0 if is_consistent(0) else bisect_predicate(is_consistent, 0, value)
    high = 1.0 if is_consistent(1) else bisect_predicate(lambda x: not is_consistent(x), value, 1)
    count, row_count = value * passed.n, passed.n + passed.unscored
    best, worst = (count + passed.unscored) / row_count, count / row_count
    estimate = Rate(value, low, high, passed.n, count, passed.unscored, best, worst)
    return Correction(estimate, label_count, (observed.lower + observed.upper) / 2 / youden_index)


@dataclass(frozen=True, slots=True)
class _Margins:
    """A rate, and the distances from it to the ends of its interval."""

    value: float
    lower: float
    upper: float

    @classmethod
    def from_rate(cls, rate: Rate) -> _Margins | None:
        if rate.value is None or rate.low is None or rate.high is None:
            return None
        return cls(rate.value, rate.value - rate.low, rate.high - rate.value)
