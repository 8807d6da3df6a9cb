"""Systems' mean labels and their paired differences, from judges on all rows and labels on some.

Each mean is the mean predicted label plus the inverse-probability-weighted mean residual of the
labelled rows (prediction-powered inference). The residual term removes the judges' bias for that
system, whatever the predictions are. Variances sum each item's influence, so they hold for paired
and repeated items. Verdicts hold over many pairs and over repeated looks.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from voirdire.stats.agreement import Floats, Indices, Mask, compute_t_critical_value, compute_t_tail
from voirdire.stats.label_model import SystemRows, average_judges, divide_or_zero
from voirdire.stats.paired import NORMAL, compute_holm_levels
from voirdire.stats.rates import ALPHA

type Pairs = tuple[Indices, Indices]

MIN_VERDICT_ITEMS = 5
"""The labelled items that each system of a pair needs for a verdict."""

_PRIOR_ITEM_COUNT = 2.0  # The weight of the pooled residual variance, in labelled items.
# A sample without errors must allow for 3 of them (the rule of three), or (3 / 2)² in variance.
_UNSEEN_ERROR_COUNT = 2.25
_UNSEEN_ERROR_DECAY = 3.5  # That allowance falls by a factor of e with this many observed errors.
_MAX_BINARY_FREEDOM_FACTOR = 10
_CHUNK_CELL_COUNT = 200_000

# The schedule of looks that the boundary allows for: the larger of these two steps.
_LABELS_BETWEEN_LOOKS = 10
_GROWTH_BETWEEN_LOOKS = 0.1
_FIRST_LOOK_LABELS = 20
# No look can follow the one at a fully labelled table, so it gets this share of the error rate.
_FINAL_LOOK_SHARE = 0.3


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """Arrays of one shape. `value` is NaN where the estimate is undefined."""

    value: Floats
    variance: Floats
    freedom: Floats
    """Degrees of freedom of `variance`."""
    item_count: Floats
    labelled_item_count: Floats
    """For a difference, the smaller of the two systems' counts."""
    residual_variance: Floats
    """The part of `variance` that is inversely proportional to the number of labels."""

    def compute_interval(self, alpha: float = ALPHA) -> tuple[Floats, Floats]:
        """Return the two-sided Student t interval at level `alpha`."""
        margin = compute_t_critical_value(self.freedom, alpha) * np.sqrt(self.variance)
        return self.value - margin, self.value + margin

    def compute_rate_interval(self) -> tuple[Floats, Floats]:
        """Return Wilson's interval, at the number of binary trials that has this variance."""
        rate = np.clip(self.value, 0, 1)
        spread = rate * (1 - rate)
        squared_critical = compute_t_critical_value(self.freedom, ALPHA) ** 2
        squared_margin = squared_critical * self.variance
        # `ratio` is z² / n, from Wilson's equation for the margin. It is finite at rates 0 and 1.
        ratio = divide_or_zero(2 * squared_margin, spread + np.sqrt(spread**2 + squared_margin))
        # The sample is worth no fewer trials than it has labels; a constant one, no more either.
        max_ratio = squared_critical / np.maximum(self.freedom - _PRIOR_ITEM_COUNT, 0.5)
        is_constant = self.variance < 1e-20  # 0, apart from rounding error
        ratio = np.where(is_constant | (ratio > max_ratio), max_ratio, ratio)
        centre = (rate + ratio / 2) / (1 + ratio)
        margin = np.sqrt(ratio * spread + ratio**2 / 4) / (1 + ratio)
        return np.clip(centre - margin, 0, rate), np.clip(centre + margin, rate, 1)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Arrays with one entry per pair of systems, for the first minus the second."""

    pairs: Pairs
    differences: Estimates
    is_paired: Mask
    """True if computed on the shared items; False if on each system's own items."""
    row_count: Floats
    label_count: Floats

    def orient_against(self, baseline: int) -> Self:
        """Return the same pairs, with the system `baseline` second in each pair that has it."""
        first, second = self.pairs
        is_reversed = first == baseline
        value = np.where(is_reversed, -self.differences.value, self.differences.value)
        return replace(
            self,
            pairs=(np.where(is_reversed, second, first), np.where(is_reversed, first, second)),
            differences=replace(self.differences, value=value),
        )


@dataclass(frozen=True, kw_only=True)
class SystemScores:
    """Arrays with one entry per system."""

    corrected: Estimates
    raw: Estimates
    """The mean of the judges, over the rows that any of them scored."""
    bias: Estimates
    """Raw minus corrected."""


def estimate_scores(rows: SystemRows, predictions: Floats) -> SystemScores:
    """Estimate each system's mean label over its own items, given the `predictions` of labels."""
    residuals = np.nan_to_num(rows.labels - predictions)
    predicted = _SystemMeans.compute(rows, predictions, rows.row_weights)
    correction = _SystemMeans.compute(rows, residuals, rows.label_weights)
    consensus = average_judges(rows.judge_values)
    raw = _SystemMeans.compute(
        rows, np.nan_to_num(consensus), rows.row_weights * ~np.isnan(consensus)
    )
    cell_systems = _get_cell_values(rows, rows.systems)

    def sum_squares(cell_values: Floats) -> Floats:
        return np.bincount(cell_systems, cell_values**2).astype(float)

    residual_variance = sum_squares(correction.influence)
    extra_variance, freedom = _correct_small_sample(
        residual_variance, sum_squares(correction.shares)[None], _find_label_step(rows)
    )
    influence = predicted.influence + correction.influence
    corrected = Estimates(
        value=predicted.value + correction.value,
        variance=sum_squares(influence) + extra_variance,
        freedom=freedom,
        item_count=np.bincount(cell_systems).astype(float),
        labelled_item_count=sum_squares(np.sign(correction.shares)),
        residual_variance=residual_variance + extra_variance,
    )
    scored_item_count = sum_squares(np.sign(raw.shares))
    raw_freedom = np.maximum(scored_item_count - 1, 1)
    return SystemScores(
        corrected=corrected,
        raw=replace(
            corrected,
            value=raw.value,
            variance=sum_squares(raw.influence) * scored_item_count / raw_freedom,
            freedom=raw_freedom,
            item_count=scored_item_count,
            residual_variance=np.zeros(rows.system_count),
        ),
        bias=replace(
            corrected,
            value=raw.value - corrected.value,
            variance=sum_squares(raw.influence - influence) + extra_variance,
        ),
    )


@dataclass(frozen=True)
class _SystemMeans:
    """A weighted mean per system, with each cell's share of the weight and its influence."""

    value: Floats
    shares: Floats
    influence: Floats

    @classmethod
    def compute(cls, rows: SystemRows, values: Floats, weights: Floats) -> Self:
        totals = rows.sum_by_system(weights)
        shares = divide_or_zero(weights, totals[rows.systems])
        means = rows.sum_by_system(shares * values)
        return cls(
            np.where(totals > 0, means, np.nan),
            np.bincount(rows.cells, shares).astype(float),
            np.bincount(rows.cells, shares * (values - means[rows.systems])).astype(float),
        )


def _get_cell_values(rows: SystemRows, row_values: Indices) -> Indices:
    cell_values = np.empty(rows.cells.max() + 1, dtype=np.intp)
    cell_values[rows.cells] = row_values
    return cell_values


def _find_label_step(rows: SystemRows) -> float:
    """Return the size of an error that a small sample may have missed: 1 for pass/fail labels."""
    levels = np.unique(rows.labels[rows.is_labelled])
    if len(levels) < 2 or set(levels) <= {0, 0.5, 1}:
        return float(np.abs(levels).max(initial=1.0))
    return float(np.median(np.diff(levels)))


def _correct_small_sample(
    residual_variance: Floats, unit_variances: Floats, step: float
) -> tuple[Floats, Floats]:
    """Return the variance to add to each estimate, and its degrees of freedom.

    A small sample may show too little residual variance. It is raised toward the variance pooled
    over all the estimates, and by an allowance for errors of the judge that it has not shown.

    Args:
        residual_variance: The sum of squared influences of the labelled items' residuals.
        unit_variances: For each system of the estimate (one row, or two for a difference), the sum
            of its labelled items' squared shares. The inverse is Kish's effective sample size.
        step: The distance between adjacent labels.
    """
    unit_variance = unit_variances.sum(axis=0)
    size = divide_or_zero(np.sign(unit_variances.min(axis=0)), unit_variances.max(axis=0))
    freedom = np.maximum(size - 1, 0)
    variance = residual_variance * size / np.maximum(freedom, 0.1)

    pooled = freedom @ divide_or_zero(variance, unit_variance) / max(freedom.sum(), 1e-9)
    pooled_share = _PRIOR_ITEM_COUNT / (freedom + _PRIOR_ITEM_COUNT)
    variance += pooled_share**2 * np.maximum(pooled * unit_variance - variance, 0)

    error_variance = (step * unit_variances.max(axis=0)) ** 2
    error_count = divide_or_zero(variance, error_variance)
    allowance = _UNSEEN_ERROR_COUNT * error_variance * np.exp(-error_count / _UNSEEN_ERROR_DECAY)
    # No allowance is needed once the residuals vary as much as a fair coin for each system.
    coin_variance = step**2 / 4 * unit_variance
    shortfall = np.maximum(1 - divide_or_zero(variance, coin_variance), 0)
    variance += allowance * shortfall ** len(unit_variances)

    borrowed_freedom = np.minimum(freedom.sum() - freedom, _PRIOR_ITEM_COUNT)
    return variance - residual_variance, np.maximum(freedom + borrowed_freedom, 1)


# A cell's influence on a pair's difference is linear in these per-cell totals.
_PRESENT, _PREDICTION, _WEIGHT, _RESIDUAL = range(4)
_TERM_COUNT = 4


def _sum_products(rows: SystemRows, terms: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Sum products of the cells' `terms` over the items that systems a and b share.

    Returns:
        `within[a, b, k, l]`, a's term k times a's term l; `cross[a, b, k, l]`, a's term k times b's
        term l; `totals[a, b, k]`, a's term k; and `counts[a, b, k]`, the number of items on which
        that term is positive.
    """
    count = rows.system_count
    systems, items = _get_cell_values(rows, rows.systems), _get_cell_values(rows, rows.items)
    within = np.zeros((_TERM_COUNT, _TERM_COUNT, count, count))
    cross = np.zeros((_TERM_COUNT * count, _TERM_COUNT * count))
    totals, counts = np.zeros((2, _TERM_COUNT, count, count))
    chunk_size = max(_CHUNK_CELL_COUNT // count, 1)
    for first_item in range(0, items[-1] + 1, chunk_size):
        cells = slice(*np.searchsorted(items, [first_item, first_item + chunk_size]))
        dense = np.zeros((_TERM_COUNT, count, min(chunk_size, items[-1] + 1 - first_item)))
        dense[:, systems[cells], items[cells] - first_item] = terms[:, cells]
        flat = dense.reshape(_TERM_COUNT * count, -1)
        cross += flat @ flat.T
        present = np.sign(dense[_PRESENT]).T
        totals += dense @ present
        counts += np.maximum(np.sign(dense), 0) @ present
        for term in range(_TERM_COUNT):
            within[term, term:] += (dense[term] * dense[term:]) @ present
            within[term:, term] = within[term, term:]
    blocks = cross.reshape(_TERM_COUNT, count, _TERM_COUNT, count)
    return (
        within.transpose(2, 3, 0, 1),
        blocks.transpose(1, 3, 0, 2),
        totals.transpose(1, 2, 0),
        counts.transpose(1, 2, 0),
    )


def compare_systems(rows: SystemRows, predictions: Floats) -> Comparison:
    """Compare each pair on its shared items, so that a system gains nothing by skipping items."""
    residuals = np.nan_to_num(rows.labels - predictions)
    row_terms = (
        rows.row_weights,
        rows.row_weights * (predictions - predictions.mean()),
        rows.label_weights,
        rows.label_weights * residuals,
    )
    terms = np.array([np.bincount(rows.cells, term) for term in row_terms])
    within, cross, totals, counts = _sum_products(rows, terms)

    diagonal = np.arange(rows.system_count)
    all_labelled = counts[diagonal, diagonal, _WEIGHT][:, None]
    has_shared_labels = counts[..., _WEIGHT] >= np.minimum(all_labelled, MIN_VERDICT_ITEMS)
    is_paired = has_shared_labels & has_shared_labels.T & (counts[..., _PRESENT] > 0)
    within = np.where(is_paired[..., None, None], within, within[diagonal, diagonal][:, None])
    totals, counts = (
        np.where(is_paired[..., None], sums, sums[diagonal, diagonal][:, None])
        for sums in (totals, counts)
    )
    item_count, labelled = counts[..., _PRESENT], counts[..., _WEIGHT]

    item_weight, prediction_sum, weight_sum, residual_sum = totals.transpose(2, 0, 1)
    mean_prediction = prediction_sum / item_weight
    inverse_weight = divide_or_zero(np.ones(1), weight_sum)
    mean_residual = residual_sum * inverse_weight
    means = np.where(weight_sum > 0, mean_prediction + mean_residual, np.nan)
    coefficients = np.stack(
        [
            -mean_prediction / item_weight,
            1 / item_weight,
            -mean_residual * inverse_weight,
            inverse_weight,
        ],
        axis=-1,
    )

    def compute_variance(included: slice) -> Floats:
        first = coefficients[..., included]
        variance = np.einsum("abk,abkl,abl->ab", first, within[..., included, included], first)
        covariance = np.einsum("abk,abkl,bal->ab", first, cross[..., included, included], first)
        return np.asarray(np.maximum(variance + variance.T - 2 * covariance, 0))

    pairs = np.tril_indices(rows.system_count, -1)
    residual_variance = compute_variance(slice(_WEIGHT, None))[pairs]
    unit_variance = within[..., _WEIGHT, _WEIGHT] * inverse_weight**2
    extra_variance, freedom = _correct_small_sample(
        residual_variance,
        np.array([unit_variance[pairs], unit_variance.T[pairs]]),
        _find_label_step(rows),
    )
    if rows.has_binary_labels:
        # Bounded residuals need less than Student's correction once there are a few dozen.
        freedom = freedom * np.clip(freedom / 10, 1, _MAX_BINARY_FREEDOM_FACTOR)
    row_counts = np.bincount(rows.systems).astype(float)
    label_counts = rows.sum_by_system(rows.is_labelled)
    return Comparison(
        pairs=pairs,
        differences=Estimates(
            value=(means - means.T)[pairs],
            variance=compute_variance(slice(None))[pairs] + extra_variance,
            freedom=freedom,
            item_count=np.minimum(item_count, item_count.T)[pairs],
            labelled_item_count=np.minimum(labelled, labelled.T)[pairs],
            residual_variance=residual_variance + extra_variance,
        ),
        is_paired=is_paired[pairs],
        row_count=np.add.outer(row_counts, row_counts)[pairs],
        label_count=np.add.outer(label_counts, label_counts)[pairs],
    )


def compare_matchups(rows: SystemRows, predictions: Floats, pairs: Pairs) -> Comparison:
    """Estimate wins minus losses from head-to-head judgments.

    Args:
        rows: Judgments in which `systems` indexes `pairs`, and 1 is a win for the pair's first.
        predictions: The predicted label of each row.
        pairs: The two systems of each matchup.
    """
    win_rates = estimate_scores(rows, predictions).corrected
    return Comparison(
        pairs=pairs,
        differences=replace(
            win_rates,
            value=2 * win_rates.value - 1,
            variance=4 * win_rates.variance,
            residual_variance=4 * win_rates.residual_variance,
        ),
        is_paired=np.ones(rows.system_count, dtype=bool),
        row_count=np.bincount(rows.systems).astype(float),
        label_count=rows.sum_by_system(rows.is_labelled),
    )


@dataclass(frozen=True, kw_only=True)
class PairDecisions:
    """Arrays with one entry per pair of a `Comparison`."""

    signs: Indices
    """1 if the first system is better, -1 if it is worse, 0 if undecided or not tested."""
    additional_labels: Floats
    """Labels that would decide the pair if its estimate held; NaN if the table has too few rows."""


def decide_pairs(
    comparison: Comparison, is_tested: Mask, *, max_looks: int | None = None
) -> PairDecisions:
    """Test pairs as one family (Holm), at a boundary that allows stopping once decided.

    Args:
        comparison: The pairs' differences.
        is_tested: Which pairs belong to the family.
        max_looks: How often the verdicts are read as labels accumulate. None allows a look after
            every 10 labels or 10% until the table is fully labelled.
    """
    differences = comparison.differences
    value = np.nan_to_num(differences.value)
    z_grid, error_rates = _tabulate_boundary(int(comparison.row_count.max()), max_looks)
    statistic = divide_or_zero(np.abs(value), np.sqrt(differences.variance))
    tails = np.maximum(compute_t_tail(statistic, differences.freedom), 1e-300)
    tails[differences.labelled_item_count < MIN_VERDICT_ITEMS] = 0.5
    z = -np.array(list(map(NORMAL.inv_cdf, tails.tolist())))
    p_values = np.exp(np.interp(z, z_grid, np.log(error_rates)))
    if (comparison.label_count == comparison.row_count).all():
        p_values = np.minimum(p_values, 2 * tails / _FINAL_LOOK_SHARE)

    levels = np.zeros(len(value))
    levels[is_tested] = [
        *compute_holm_levels(dict(enumerate(p_values[is_tested].tolist()))).values()
    ]
    is_decided = p_values < levels
    level = levels[is_tested & ~is_decided].min(initial=ALPHA)
    boundary = float(np.interp(-np.log(level), -np.log(error_rates), z_grid))
    return PairDecisions(
        signs=np.where(is_decided, np.sign(value), 0).astype(np.intp),
        additional_labels=np.where(
            is_decided, 0, _estimate_additional_labels(comparison, boundary)
        ),
    )


def _estimate_additional_labels(comparison: Comparison, boundary: float) -> Floats:
    """Return the further labels at which each difference would be `boundary` standard errors."""
    differences = comparison.differences
    fixed_variance = np.maximum(differences.variance - differences.residual_variance, 0)
    allowed_variance = (differences.value / boundary) ** 2 - fixed_variance
    growth = np.maximum(
        differences.residual_variance / np.where(allowed_variance > 0, allowed_variance, np.nan),
        MIN_VERDICT_ITEMS / np.maximum(differences.labelled_item_count, 1),
    )
    additional = np.maximum(np.ceil((growth - 1) * comparison.label_count), _LABELS_BETWEEN_LOOKS)
    is_available = comparison.label_count + additional <= comparison.row_count
    return np.where(is_available, additional, np.nan)


def _tabulate_boundary(row_count: int, max_looks: int | None) -> tuple[Floats, Floats]:
    """Return z values, and the probability that |Z| of equal systems exceeds each at any look.

    This is Siegmund's approximation for a repeated significance test, with his correction for
    discrete looks, or Bonferroni's bound for `max_looks` looks where that is smaller.
    """
    z = np.linspace(1, 9, 161)
    counts = np.geomspace(_FIRST_LOOK_LABELS, max(row_count, _FIRST_LOOK_LABELS), 24)
    growth = np.maximum(_LABELS_BETWEEN_LOOKS / counts, _GROWTH_BETWEEN_LOOKS)
    overshoot = np.exp(-0.583 * np.outer(z, np.sqrt(growth)))
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    single_look = 2 * np.array(list(map(NORMAL.cdf, -z)))
    error_rates = single_look + z * density * np.trapezoid(overshoot, np.log(counts))
    if max_looks is not None:
        error_rates = np.minimum(error_rates, max_looks * single_look)
    return z, error_rates


def compute_rank_ranges(system_count: int, pairs: Pairs, signs: Indices) -> tuple[Indices, Indices]:
    """Return each system's best and worst rank (1 is best) that the decided `pairs` allow."""
    wins = np.zeros((system_count, system_count), dtype=np.intp)
    wins[pairs], wins[pairs[::-1]] = signs > 0, signs < 0
    worst = system_count - wins.sum(axis=1)
    return np.minimum(1 + wins.sum(axis=0), worst), worst
