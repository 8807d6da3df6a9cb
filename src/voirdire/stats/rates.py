"""Rates with confidence intervals, and threshold decisions that hold for any unscored outcomes.

One score test is behind every rate and difference. A null mean is tested against the variance of
the maximum-likelihood distribution that has that mean and stays within the bounds. It may put
weight on a bound that the sample lacks, so a small sample of equal values still has a wide
interval. On values in {0, 1} this is Wilson's interval, and on {-1, 0, 1} it is Tango's.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, copysign, fsum, sqrt
from typing import Literal, Self

from voirdire.core.formatting import format_estimate, format_rate

ALPHA = 0.05
"""Every interval is two-sided at this level, so a one-sided claim errs half as often."""

Z = 1.9599639845400536
"""The normal quantile of 1 - `ALPHA` / 2. `statistics` is too slow to import for `grade`."""

type ClusterTotals = Mapping[tuple[float, int], int]
"""(sum of a cluster's values, its row count) -> number of such clusters."""

# Values that agree to this many decimals are pooled at their mean, which bounds the solver's work.
_POOLING_DECIMALS = 3

Outcome = bool | float | None
"""Pass or fail, a score from 0 to 1, or None where the call failed and there is no score."""

NOTHING_SCORED = "nothing was scored"

TrustVerdict = Literal["trust", "do_not_trust", "undecided"]

# The bias from omitting deferred answers is tolerated up to the interval's margin, within these.
_MIN_BIAS_TOLERANCE, _MAX_BIAS_TOLERANCE = 0.03, 0.1 + 1e-9


@dataclass(frozen=True, slots=True)
class BoundedSample:
    """Independent values between `minimum` and `maximum`."""

    weighted_values: Sequence[tuple[float, float]]
    """(value, weight) pairs. The weights sum to 1."""
    mean: float
    effective_size: float
    """The equivalent number of equally weighted independent values (Kish)."""
    minimum: float
    maximum: float

    @classmethod
    def from_totals(
        cls, totals: ClusterTotals, *, minimum: float = 0.0, maximum: float = 1.0
    ) -> Self:
        """Build a sample in which each cluster is one value, its mean, weighted by its size."""
        row_counts: defaultdict[float, int] = defaultdict(int)
        sums: defaultdict[float, float] = defaultdict(float)
        for (total, size), cluster_count in totals.items():
            pool = round(total / size, _POOLING_DECIMALS)
            row_counts[pool] += size * cluster_count
            sums[pool] += total * cluster_count
        row_count = sum(row_counts.values())
        squared_sizes = sum(size**2 * count for (_, size), count in totals.items())
        return cls(
            weighted_values=[(sums[pool] / n, n / row_count) for pool, n in row_counts.items()],
            mean=fsum(sums.values()) / row_count,
            effective_size=row_count**2 / squared_sizes,
            minimum=minimum,
            maximum=maximum,
        )

    @property
    def variance(self) -> float:
        return sum(weight * (value - self.mean) ** 2 for value, weight in self.weighted_values)

    def compute_lower_bound(self) -> float:
        """Return the lowest mean that the test does not reject."""
        if self.mean <= self.minimum:
            return self.minimum
        # The maximum-likelihood distribution with a lower mean reweights each value by
        # 1 / (value - pole), for some pole <= minimum. The bound is the mean shrunk toward it.
        shrinkage = self.effective_size / (self.effective_size + Z**2)

        def exceeds_unit_weight(inverse_distance: float) -> bool:  # 1 / (mean - pole)
            total_weight = sum(
                weight / max(1 + inverse_distance * (value - self.mean), 1e-300)
                for value, weight in self.weighted_values
            )
            return total_weight * shrinkage > 1

        inverse_distance = bisect_predicate(exceeds_unit_weight, 0, 1 / (self.mean - self.minimum))
        return max(self.minimum, self.mean - (1 - shrinkage) / inverse_distance)

    def compute_upper_bound(self) -> float:
        """Return the highest mean that the test does not reject."""
        return 0.0 - self._negate_values().compute_lower_bound()

    def compute_z_score(self) -> float:
        """Return the score statistic against a mean of zero, which must be within the bounds."""
        sample = self if self.mean >= 0 else self._negate_values()

        def has_negative_mean(tilt: float) -> bool:
            pairs = sample.weighted_values
            return sum(weight * x / max(1 + tilt * x, 1e-300) for x, weight in pairs) < 0

        tilt = bisect_predicate(has_negative_mean, 0.0, -1 / sample.minimum)
        return copysign(sqrt(self.effective_size * tilt * sample.mean), self.mean)

    def _negate_values(self) -> BoundedSample:
        negated = [(-value, weight) for value, weight in self.weighted_values]
        return BoundedSample(negated, -self.mean, self.effective_size, -self.maximum, -self.minimum)


def sum_by_cluster(values: Sequence[float], clusters: Sequence[Hashable] | None) -> ClusterTotals:
    """Total `values` by cluster. With `clusters` None, each value is its own cluster."""
    if clusters is None:
        return {(value, 1): count for value, count in Counter(values).items()}
    sums: defaultdict[Hashable, float] = defaultdict(float)
    for value, cluster in zip(values, clusters, strict=True):
        sums[cluster] += value
    return Counter(zip(sums.values(), Counter(clusters).values(), strict=True))


def bisect_predicate(predicate: Callable[[float], bool], low: float, high: float) -> float:
    """Return the point at which a monotone `predicate` becomes true, or `high` if it never does."""
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value from `n` items with a 95% interval. Undefined is None, with a `reason`."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    reason: str | None = None

    @classmethod
    def build_undefined(cls, reason: str, n: int = 0) -> Estimate:
        """Return an estimate from `n` items that has no value, for `reason`."""
        return cls(None, None, None, n, reason)

    def __str__(self) -> str:
        return format_estimate(self)


@dataclass(frozen=True, slots=True)
class Rate:
    """`count` of `n` scored items, with a 95% interval. Undefined is None, with a `reason`."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    count: int | float = 0  # the sum of the scores, where they are not pass or fail
    unscored: int = 0  # not included in `n`
    best: float | None = None  # `value` with every unscored item imputed as 1
    worst: float | None = None  # `value` with every unscored item imputed as 0
    reason: str | None = None
    best_high: float | None = None  # the upper bound of `best`; None if nothing is unscored
    worst_low: float | None = None  # the lower bound of `worst`; None if nothing is unscored

    def __str__(self) -> str:
        return format_rate(self)


def compute_wilson_interval(proportion: float, n: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for `proportion` observed in `n` independent trials."""
    center = proportion + Z**2 / (2 * n)
    margin = Z * sqrt(proportion * (1 - proportion) / n + Z**2 / (4 * n**2))
    scale = 1 + Z**2 / n
    return (
        (center - margin) / scale if proportion > 0 else 0.0,
        (center + margin) / scale if proportion < 1 else 1.0,
    )


def rate(count: int, n: int, *, unscored: int = 0, undefined: str = NOTHING_SCORED) -> Rate:
    """Return the rate of `count` in `n` independent items, with Wilson's interval.

    Args:
        count: Number of successes.
        n: Number of scored items.
        unscored: Number of further items that have no score.
        undefined: The rate's `reason` if `n` is 0.
    """
    if not 0 <= count <= n:
        raise ValueError(f"count must be between 0 and n={n}, got {count}")

    def build_totals(ones: int, zeros: int) -> ClusterTotals:
        return {key: size for key, size in {(1.0, 1): ones, (0.0, 1): zeros}.items() if size}

    imputed = build_totals(count, n - count + unscored), build_totals(count + unscored, n - count)
    return compute_clustered_rate(
        build_totals(count, n - count), imputed=imputed, undefined=undefined
    )


def mean_rate(
    outcomes: Sequence[Outcome],
    *,
    clusters: Sequence[Hashable] | None = None,
    undefined: str = NOTHING_SCORED,
) -> Rate:
    """Return the mean of `outcomes`, with an interval at the level of the cluster.

    Args:
        outcomes: One outcome for each item; None is unscored.
        clusters: Each item's cluster, from `assign_clusters`. None means independent items.
        undefined: The rate's `reason` if no item is scored.
    """
    scores, scored_clusters = drop_unscored(outcomes, clusters)
    validate_scores(scores)

    def impute_unscored(fill: float) -> ClusterTotals:
        return sum_by_cluster([fill if x is None else float(x) for x in outcomes], clusters)

    has_unscored = len(scores) < len(outcomes)
    result = compute_clustered_rate(
        sum_by_cluster(scores, scored_clusters),
        imputed=(impute_unscored(0.0), impute_unscored(1.0)) if has_unscored else None,
        undefined=undefined,
    )
    return result if set(scores) <= {0, 1} else replace(result, count=fsum(scores))


def compute_clustered_rate(
    totals: ClusterTotals,
    *,
    imputed: tuple[ClusterTotals, ClusterTotals] | None = None,
    undefined: str = NOTHING_SCORED,
) -> Rate:
    """Return a rate from outcomes that are already totalled by cluster.

    Args:
        totals: The totals of the scored items.
        imputed: The totals of all items, with the unscored ones imputed as 0 and as 1.
        undefined: The rate's `reason` if `totals` is empty.
    """
    n = _count_rows(totals)
    score_sum = fsum(total * count for (total, _), count in totals.items())
    value = score_sum / n if n else None
    low, high = _compute_interval(totals) if n else (None, None)
    reason = None if n else undefined
    result = Rate(value, low, high, n, round(score_sum), best=value, worst=value, reason=reason)
    if imputed is None or not (unscored := _count_rows(imputed[0]) - n):
        return result
    return replace(
        result,
        unscored=unscored,
        best=(score_sum + unscored) / (n + unscored),
        worst=score_sum / (n + unscored),
        best_high=max(_compute_interval(imputed[1])[1], high or 0.0),
        worst_low=min(_compute_interval(imputed[0])[0], low or 0.0),
    )


def estimate_additional_sample_size(
    rate: Rate, *, at_least: float | None = None, at_most: float | None = None
) -> int:
    """Estimate how many more independent items would put the interval on one side of a threshold.

    Assumes that the observed rate holds. With nothing observed, assumes that every item succeeds;
    with a rate exactly on the threshold, that the true rate is slightly off it.

    Args:
        rate: The observed rate. The result is 0 if its interval excludes the threshold already.
        at_least: A lower threshold.
        at_most: An upper threshold.
    """
    sizes = [0]
    if at_least is not None:
        sizes.append(_estimate_additional_size(at_least, rate.value, rate.low, rate.high))
    if at_most is not None:
        complement = (None if x is None else 1 - x for x in (rate.value, rate.high, rate.low))
        sizes.append(_estimate_additional_size(1 - at_most, *complement))
    return max(sizes)


def drop_unscored(
    outcomes: Sequence[Outcome], clusters: Sequence[Hashable] | None
) -> tuple[list[float], list[Hashable] | None]:
    """Return the `outcomes` that are not None, and their `clusters`."""
    scores = [float(outcome) for outcome in outcomes if outcome is not None]
    if clusters is None:
        return scores, None
    return scores, [c for c, outcome in zip(clusters, outcomes, strict=True) if outcome is not None]


def validate_scores(scores: Sequence[float]) -> None:
    """Raise ValueError unless every one of `scores` is between 0 and 1."""
    for score in set(scores):
        if not 0 <= score <= 1:  # also true for NaN
            raise ValueError(f"{score} is not a score from 0 to 1; an unscored item is None")


def _count_rows(totals: ClusterTotals) -> int:
    return sum(size * count for (_, size), count in totals.items())


def _compute_interval(totals: ClusterTotals) -> tuple[float, float]:
    sample = BoundedSample.from_totals(totals)
    if all(total in (0, size) for total, size in totals):  # binary values have a closed form
        return compute_wilson_interval(sample.mean, sample.effective_size)
    return sample.compute_lower_bound(), sample.compute_upper_bound()


def _estimate_additional_size(
    threshold: float, value: float | None, low: float | None, high: float | None
) -> int:
    if value is None or low is None or high is None:
        return max(1, ceil(_invert_wilson_bound(1.0, min(threshold, 0.99))))
    if low >= threshold or high < threshold:
        return 0
    bound = low if value >= threshold else high
    if abs(value - threshold) < 1e-9:
        threshold = value - min(0.05, (value - low) / 2)
    # The current size is derived from the interval and not from n, which accounts for clusters.
    current_size = _invert_wilson_bound(value, bound)
    return max(1, ceil(_invert_wilson_bound(value, threshold) - current_size - 1e-9))


def _invert_wilson_bound(value: float, bound: float) -> float:
    """Return the sample size at which Wilson's interval around `value` ends at `bound`."""
    return Z**2 * bound * (1 - bound) / (value - bound) ** 2


@dataclass(frozen=True, slots=True)
class ThresholdDecision:
    verdict: Literal["met", "not_met", "undecided"]
    additional_sample_size: int = 0
    """If undecided, about how many more independent items would decide it.

    It is 0 if the scored items are decisive, and only the unscored ones leave it undecided.
    """

    @property
    def is_met(self) -> bool:
        return self.verdict == "met"


def decide_threshold(
    rate: Rate,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    use_interval: bool = True,
) -> ThresholdDecision:
    """Decide whether `rate` meets a threshold. Either verdict holds for any unscored outcomes.

    Args:
        rate: The observed rate. An undefined rate is undecided.
        at_least: The lowest acceptable rate.
        at_most: The highest acceptable rate. Pass exactly one of `at_least` and `at_most`.
        use_interval: True to test the 95% interval, for a claim about the population. False to
            test the observed value, for a declared expectation about these items.
    """
    if (at_least is None) == (at_most is None):
        raise ValueError(f"pass exactly one of {at_least=} and {at_most=}")
    if not use_interval:
        low, high = (rate.worst, rate.best) if rate.unscored else (rate.value, rate.value)
    else:
        low, high = (rate.worst_low, rate.best_high) if rate.unscored else (rate.low, rate.high)
    if rate.value is not None and low is not None and high is not None:
        minimum, maximum = at_least or 0.0, 1.0 if at_most is None else at_most
        if minimum <= low and high <= maximum:
            return ThresholdDecision("met")
        if high < minimum or low > maximum:
            return ThresholdDecision("not_met")
    return ThresholdDecision(
        "undecided", estimate_additional_sample_size(rate, at_least=at_least, at_most=at_most)
    )


def decide_trust(decisions: Iterable[ThresholdDecision]) -> TrustVerdict:
    """Return "trust" if all `decisions` are met, and "do_not_trust" if any is not met.

    Requiring all of them is an intersection-union test, so "trust" needs no correction for their
    number. With no decisions the verdict is "undecided".
    """
    verdicts = {decision.verdict for decision in decisions}
    if "not_met" in verdicts:
        return "do_not_trust"
    return "trust" if verdicts == {"met"} else "undecided"


def is_overstated(accuracy: Rate, worst: float, *, is_one_sided: bool) -> bool:
    """Return True if omitting the deferred answers inflates `accuracy` too much to report it.

    Args:
        accuracy: The rate among the decided answers, with the deferred ones as unscored.
        worst: The rate with the deferred answers counted as wrong.
        is_one_sided: Whether some were deferred by a comparison that can accept but never reject,
            as that of two texts. An accuracy of 100% then says nothing.
    """
    if not accuracy.unscored:
        return False
    if is_one_sided and accuracy.value == 1:
        return True
    if accuracy.value is None or accuracy.low is None or accuracy.unscored > accuracy.n:
        return True
    margin = accuracy.value - accuracy.low
    return accuracy.value - worst > min(_MAX_BIAS_TOLERANCE, max(_MIN_BIAS_TOLERANCE, margin))


def withhold_rate(accuracy: Rate) -> Rate:
    """Return `accuracy` with only its worst and best case, for one that is overstated."""
    reason = "the decided answers alone would overstate it, so it has a worst and best case"
    return replace(accuracy, value=None, low=None, high=None, reason=reason)
