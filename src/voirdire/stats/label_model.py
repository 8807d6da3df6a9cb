"""A regression of labels on judges, for estimators that stay valid when the regression is wrong.

A few dozen labels cannot fit one free weight per judge, so the weights are a Bayesian average over
three hypotheses: no judge is informative, one judge is, or all are with similar weights.

The same model steers the selection of rows to label. Every row keeps a positive, recorded
probability of selection, so a poor model costs precision, never validity.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from voirdire.stats.agreement import Floats, Indices, Mask

type Hashes = NDArray[np.uint64]

# Prior variances of coefficients, with features and labels standardized.
_MAIN_VARIANCE = 0.5
_JUDGE_DEVIATION_VARIANCES = (0.005, 0.1)
_AUXILIARY_VARIANCE = 0.01
_SYSTEM_SLOPE_VARIANCE = 0.03

_AUXILIARY_FEATURE_COUNT = 3
_MAX_STANDARD_SCORE = 5.0
_MAX_LEVERAGE = 0.8
_MIN_NOISE_VARIANCE = 0.01

_MISSING_VALUE_CODES = (-9999, 9999, -999, 999, -99, 99, -9, 9, -1)

_PRIOR_JUDGE_WEIGHT = 0.8  # The assumed slope of the label on the judges, before any label.
_PRIOR_LABEL_COUNT = 40  # The label count at which the fitted model and the prior weigh the same.
_MIN_PASS_PROBABILITY = 0.04  # Keeps the ratio of any two rows' priorities under 2.6.


@dataclass(frozen=True, kw_only=True)
class SystemRows:
    """Judged outputs of several systems, some of them labelled. A cell is one (system, item)."""

    systems: Indices
    """Each row's system. Every index from 0 to the maximum occurs."""
    items: Indices
    """Each row's item, the independent unit."""
    judge_values: Floats
    """Rows by judges; NaN for a failed judgment."""
    labels: Floats
    """NaN for an unlabelled row."""
    probabilities: Floats
    """Each row's probability of having a label."""
    original_items: Indices | None = None
    """If `items` merges copies, each row's item before that. Each of these has weight 1."""

    @cached_property
    def system_count(self) -> int:
        return int(self.systems.max()) + 1

    @cached_property
    def is_labelled(self) -> Mask:
        return ~np.isnan(self.labels)

    @cached_property
    def has_binary_labels(self) -> bool:
        labels = self.labels[self.is_labelled]
        return bool(((labels == 0) | (labels == 1)).all())

    @cached_property
    def cells(self) -> Indices:
        """Each row's cell. Cells are numbered in order of item, then system."""
        keys = self.items * self.system_count + self.systems
        return np.asarray(np.unique(keys, return_inverse=True)[1])

    @cached_property
    def row_weights(self) -> Floats:
        """Weights that sum to 1 for each system and original item, so that repeats count once."""
        cells = self.cells
        if self.original_items is not None:
            cells = replace(self, items=self.original_items).cells
        return 1 / np.bincount(cells)[cells]

    @cached_property
    def label_weights(self) -> Floats:
        """Inverse-probability weights: 0 if unlabelled, and 1 per labelled cell on average."""
        weights = np.zeros(len(self.labels))
        np.divide(self.row_weights, self.probabilities, out=weights, where=self.is_labelled)
        cell_shares = divide_or_zero(weights, np.bincount(self.cells, weights)[self.cells])
        scale = divide_or_zero(self.sum_by_system(cell_shares), self.sum_by_system(weights))
        return weights * scale[self.systems]

    def sum_by_system(self, values: Floats | Mask) -> Floats:
        return np.bincount(self.systems, values, self.system_count).astype(float)

    def average_other_systems(self, values: Floats) -> Floats:
        """Return the mean of `values` over the other systems on each row's item; 0 if none."""
        weighted = self.row_weights * values
        totals = np.bincount(self.items, weighted)[self.items]
        own_counts = np.bincount(self.cells, self.row_weights)[self.cells]
        other_counts = np.rint(np.bincount(self.items, self.row_weights)[self.items] - own_counts)
        return divide_or_zero(totals - np.bincount(self.cells, weighted)[self.cells], other_counts)


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Divide elementwise, with 0 where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def average_judges(judge_values: Floats) -> Floats:
    """Return each row's mean over the judges that scored it, or NaN if none did."""
    counts = (~np.isnan(judge_values)).sum(axis=1)
    return np.asarray(np.nansum(judge_values, axis=1) / np.where(counts, counts, np.nan))


def find_missing_codes(ratings: Floats) -> Mask:
    """Return where `ratings` has a conventional code for a missing value.

    The other ratings must have several levels. -1 is a code if none of them is negative, and a
    number such as 99 or -999 if it is at least 9 times as large as all of them.
    """
    is_code = np.zeros(len(ratings), dtype=bool)
    for code in _MISSING_VALUE_CODES:
        if not (is_equal := ratings == code).any():
            continue
        others = ratings[~(is_code | is_equal | np.isnan(ratings))]
        if not len(others) or others.min() == others.max():
            continue
        if others.min() >= 0 if code == -1 else np.abs(others).max() <= abs(code) / 9:
            is_code |= is_equal
    return is_code


def predict_labels(rows: SystemRows) -> Floats:
    """Predict every row's label. A labelled row's residual is scaled to undo overfitting (HC2)."""
    labelled = np.flatnonzero(rows.is_labelled)
    systems, weights = rows.systems[labelled], rows.label_weights[labelled]

    def sum_by_system(values: Floats) -> Floats:
        return np.bincount(systems, weights * values, rows.system_count).astype(float)

    system_weights = sum_by_system(np.ones(len(labelled)))

    def average_by_system(values: Floats) -> Floats:
        return divide_or_zero(sum_by_system(values), system_weights)

    # Each system has its own intercept, because a judge may favour one system.
    intercepts = average_by_system(rows.labels[labelled])
    targets = rows.labels[labelled] - intercepts[systems]
    freedom = weights.sum() - np.count_nonzero(system_weights)
    scale = np.sqrt(weights @ targets**2 / max(freedom, 1))
    if freedom < 3 or scale < 1e-12:
        return intercepts[rows.systems]
    targets /= scale

    features = _build_features(rows)
    centres = np.column_stack([average_by_system(column) for column in features[labelled].T])
    features -= centres[rows.systems]
    design = features[labelled]
    coefficients, sensitivity, noise = _fit_coefficients(design, targets, weights, freedom)
    pooled = features @ coefficients
    leverage = weights * ((design @ sensitivity) * design).sum(axis=1)

    # A judge may also track one system's labels more closely than another's.
    fitted = pooled[labelled]
    precision = sum_by_system(fitted**2) + noise / _SYSTEM_SLOPE_VARIANCE
    slopes = 1 + sum_by_system(fitted * (targets - fitted)) / precision
    leverage += weights * fitted**2 / precision[systems] * (1 - 1 / len(precision))
    predictions = pooled * slopes[rows.systems]

    cells = rows.cells[labelled]
    leverage = np.minimum(np.bincount(cells, leverage)[cells], _MAX_LEVERAGE)
    predictions[labelled] = targets - (targets - predictions[labelled]) / np.sqrt(1 - leverage)
    return np.asarray(intercepts[rows.systems] + scale * predictions)


def _build_features(rows: SystemRows) -> Floats:
    """Return the standardized judges, followed by the auxiliary features.

    These are the judges' mean on the item's other systems (its difficulty), the square of their
    mean on this row (curvature), and the share of judges that failed (which can be informative).
    """
    judges = np.column_stack([_standardize_column(column) for column in rows.judge_values.T])
    is_failed = np.isnan(judges)
    consensus = np.nan_to_num(average_judges(judges))
    judges = np.where(is_failed, consensus[:, None], judges)
    other_systems = rows.average_other_systems(consensus)
    consensus = _standardize_column(consensus)
    curvature = consensus**2 - np.mean(consensus**3) * consensus
    auxiliary = (other_systems, curvature, is_failed.mean(axis=1))
    return np.column_stack([judges, *map(_standardize_column, auxiliary)])


def _standardize_column(values: Floats) -> Floats:
    """Return clipped standard scores, all 0 if `values` is constant. NaN stays NaN."""
    present = values[~np.isnan(values)]
    if not len(present) or np.ptp(present) < 1e-9:
        return values * 0
    scores = (values - present.mean()) / present.std()
    return np.asarray(np.clip(scores, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE))


def _build_priors(judge_count: int) -> tuple[Floats, Floats]:
    """Return each hypothesis's prior covariance of the coefficients, and its prior probability."""
    identity = np.eye(judge_count)
    equal_weights = np.full_like(identity, _MAIN_VARIANCE / judge_count**2)
    blocks = [
        *(equal_weights + variance * identity for variance in _JUDGE_DEVIATION_VARIANCES),
        *(np.diag(_MAIN_VARIANCE * row) for row in identity),
    ]
    size = judge_count + _AUXILIARY_FEATURE_COUNT
    covariances = np.zeros((1 + 2 * len(blocks), size, size))
    covariances[1:, :judge_count, :judge_count] = blocks * 2
    auxiliary = np.arange(judge_count, size)
    covariances[1 + len(blocks) :, auxiliary, auxiliary] = _AUXILIARY_VARIANCE
    block_probabilities = [0.22, 0.02, *[0.11 / judge_count] * judge_count]
    return covariances, np.array([0.3, *block_probabilities * 2])


def _fit_coefficients(
    design: Floats, targets: Floats, weights: Floats, freedom: float
) -> tuple[Floats, Floats, float]:
    """Return the posterior mean, the posterior covariance over the noise variance, and the noise.

    The covariance includes the disagreement between hypotheses, so the leverage computed from it
    also accounts for choosing among them.
    """
    gram, moments = design.T @ (weights[:, None] * design), design.T @ (weights * targets)
    priors, prior_probabilities = _build_priors(design.shape[1] - _AUXILIARY_FEATURE_COUNT)
    identity = np.eye(len(gram))
    noise = 0.5
    for _ in range(2):  # The second pass uses the noise variance that the first estimates.
        systems = identity + priors @ gram / noise
        covariances = np.linalg.solve(systems, priors / noise)
        means = covariances @ moments
        residual_sums = np.maximum(freedom - means @ moments, _MIN_NOISE_VARIANCE * freedom)
        log_evidence = -(np.linalg.slogdet(systems)[1] + freedom * np.log(residual_sums)) / 2
        posterior = prior_probabilities * np.exp(log_evidence - log_evidence.max())
        posterior /= posterior.sum()
        noise = float(posterior @ residual_sums / freedom)
    mean = posterior @ means
    between = (means - mean).T @ (posterior[:, None] * (means - mean))
    return mean, np.tensordot(posterior, covariances, 1) + between / noise, noise


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One selection of rows to label. Each array has an entry per row."""

    is_selected: Mask
    previous_probabilities: Floats
    """The probability of having a label before this batch."""
    probabilities: Floats
    """The probability of having a label once this batch is labelled."""


def select_batch(
    rows: SystemRows, *, count: int, seed: int, item_seeds: Hashes | None = None
) -> Batch:
    """Select up to `count` unlabelled rows.

    Args:
        rows: The table. Its `probabilities` are those of `compute_label_probabilities`.
        count: The batch size.
        seed: Seeds the selection, together with the number of labels so far.
        item_seeds: A seed for each item, to select nearly the same rows after an edit to the table.
            They must be independent of those of earlier batches.
    """
    label_counts = rows.sum_by_system(rows.is_labelled)
    generator = np.random.default_rng([seed, int(label_counts.sum())])
    priorities = _estimate_residual_deviations(rows) * rows.row_weights
    quotas = _allocate_quotas(rows, priorities, count, generator)
    if item_seeds is None:
        item_seeds = generator.integers(2**64, size=rows.items.max() + 1, dtype=np.uint64)
    uniforms = _draw_item_uniforms(rows, item_seeds)

    is_selected = np.zeros(len(priorities), dtype=bool)
    probabilities = np.empty(len(priorities))
    order = np.argsort(rows.systems, kind="stable")
    for system, indices in enumerate(np.split(order, np.cumsum(np.bincount(rows.systems))[:-1])):
        previous = rows.probabilities[indices]
        total = label_counts[system] + quotas[system]
        probabilities[indices] = updated = _scale_to_total(priorities[indices], previous, total)
        # Pareto sampling (Rosén): a fixed size, at the probability given no earlier selection.
        odds = np.maximum(updated - previous, 1e-12) / np.maximum(1 - updated, 1e-12)
        keys = uniforms[indices] / (1 - uniforms[indices]) / odds
        keys[rows.is_labelled[indices]] = np.inf
        is_selected[indices[np.argsort(keys)[: quotas[system]]]] = True
    return Batch(
        is_selected=is_selected,
        previous_probabilities=rows.probabilities,
        probabilities=probabilities,
    )


def compute_label_probabilities(
    systems: Indices, items: Indices, is_labelled: Mask, batch: Batch | None = None
) -> Floats:
    """Return each row's probability of having a label.

    Rows of the latest `batch` that are still unlabelled count as skipped at random. Labels beyond
    those that the batches account for count as a random sample of their system's other rows.

    Without a batch, the labels are a sample of rows or of items (one repeat of each), whichever
    has the higher likelihood. The two differ only if some items have more repeats than others.
    """

    def sum_by_system(values: Floats | Mask) -> Floats:
        return np.asarray(np.bincount(systems, values).astype(float)[systems])

    if batch is None:
        keys = items * (systems.max() + 1) + systems
        _, cells, repeat_counts = np.unique(keys, return_inverse=True, return_counts=True)
        by_row, by_item = (
            np.minimum(weights * sum_by_system(is_labelled) / sum_by_system(weights), 1)
            for weights in (np.ones(len(systems)), 1 / repeat_counts[cells])
        )
        is_item_sample = np.log(by_item[is_labelled] / by_row[is_labelled]).sum() > 0
        return by_item if is_item_sample else by_row

    skipped_share = divide_or_zero(
        sum_by_system(batch.is_selected & ~is_labelled), sum_by_system(batch.is_selected)
    )
    increments = batch.probabilities - batch.previous_probabilities
    probabilities = batch.probabilities - skipped_share * increments
    surplus = np.maximum(sum_by_system(is_labelled) - sum_by_system(probabilities), 0)
    remaining = 1 - probabilities
    return probabilities + remaining * divide_or_zero(surplus, sum_by_system(remaining))


def _estimate_residual_deviations(rows: SystemRows) -> Floats:
    """Return each row's standard deviation of the label given the judges, up to a factor."""
    if not rows.has_binary_labels:
        return np.ones(len(rows.labels))
    consensus = average_judges(rows.judge_values)
    is_scored = ~np.isnan(consensus)
    pass_probabilities = np.full(len(consensus), 0.5)
    scored = consensus[is_scored]
    if len(scored) and scored.min() >= 0 and scored.max() <= 1:
        pass_probabilities[is_scored] = scored.mean() + _PRIOR_JUDGE_WEIGHT * (
            scored - scored.mean()
        )
    label_count = np.count_nonzero(rows.is_labelled)
    has_labels = rows.sum_by_system(rows.is_labelled) >= 10
    fitted_share = has_labels[rows.systems] * label_count / (label_count + _PRIOR_LABEL_COUNT)
    pass_probabilities += fitted_share * (predict_labels(rows) - pass_probabilities)
    clipped = np.clip(pass_probabilities, _MIN_PASS_PROBABILITY, 1 - _MIN_PASS_PROBABILITY)
    return np.asarray(np.sqrt(clipped * (1 - clipped)))


def _allocate_quotas(
    rows: SystemRows, priorities: Floats, count: int, generator: np.random.Generator
) -> Indices:
    """Split `count` among systems, toward totals proportional to their deviations (Neyman)."""
    deviations = rows.sum_by_system(priorities) / rows.sum_by_system(rows.row_weights)
    label_counts = rows.sum_by_system(rows.is_labelled)
    row_counts = np.bincount(rows.systems).astype(float)
    total = min(label_counts.sum() + count, row_counts.sum())
    shares = _scale_to_total(deviations, label_counts, total, row_counts) - label_counts
    quotas = np.floor(shares + 1e-6).astype(np.intp)
    remainders = shares - quotas + 1e-7 * generator.random(len(shares))
    quotas[np.argsort(-remainders)[: int(total - label_counts.sum()) - quotas.sum()]] += 1
    return quotas


def _scale_to_total(
    weights: Floats, lower: Floats | float, total: float, upper: Floats | float = 1.0
) -> Floats:
    """Return `clip(factor * weights, lower, upper)` for the factor at which it sums to `total`."""
    # The sum is piecewise linear in the factor, with a knot where an entry meets a bound.
    knots = np.concatenate(
        [divide_or_zero(bound + 0 * weights, weights) for bound in (lower, upper)]
    )
    order = np.argsort(knots)
    slopes = np.maximum(np.cumsum(np.concatenate([weights, -weights])[order]), 0)
    increments = np.concatenate([[0], slopes[:-1] * np.diff(knots[order])])
    sums = np.sum(lower + 0 * weights) + np.cumsum(increments)
    return np.asarray(np.clip(np.interp(total, sums, knots[order]) * weights, lower, upper))


def _draw_item_uniforms(rows: SystemRows, item_seeds: Hashes) -> Floats:
    """Draw one uniform number per item and repeat, shared by all systems.

    Systems then tend to be labelled on the same items, where item effects cancel in a difference.
    """
    # SplitMix64, with one stream per item, which NumPy's generators cannot vectorise.
    repeat_indices = count_earlier_repeats(rows.cells).astype(np.uint64)
    states = item_seeds[rows.items] + repeat_indices * 0x9E3779B97F4A7C15
    return np.asarray((mix_hashes(states) >> 11) / 2.0**53)


def count_earlier_repeats(keys: Indices | Hashes) -> Indices:
    """Return, for each of `keys`, the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    counts = np.empty(len(keys), dtype=np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return counts


def mix_hashes(states: Hashes) -> Hashes:
    """Return uniformly distributed bits for `states`, by the finalizer of SplitMix64."""
    states = (states ^ (states >> 30)) * 0xBF58476D1CE4E5B9
    states = (states ^ (states >> 27)) * 0x94D049BB133111EB
    return np.asarray(states ^ (states >> 31))
