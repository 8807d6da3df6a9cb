"""Paired differences between two arms, and decisions on families of them (Holm)."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, hypot, sqrt
from statistics import NormalDist
from typing import Literal

from voirdire.core.formatting import format_difference
from voirdire.stats.rates import (
    ALPHA,
    BoundedSample,
    Outcome,
    Rate,
    Z,
    drop_unscored,
    sum_by_cluster,
    validate_scores,
)

GainVerdict = Literal["earned", "not_earned", "undecided"]
Direction = Literal["better", "worse", "undecided"]

MIN_GAIN = 0.03
"""The smallest gain worth having, unless the caller says otherwise."""

POWER = 0.8
NORMAL = NormalDist()


@dataclass(frozen=True, slots=True)
class Difference:
    """Arm minus baseline over `n` pairs that both have a score, with a 95% interval."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    unscored: int = 0  # pairs that lack a score on either side
    wins: int = 0
    losses: int = 0
    reason: str | None = None
    z: float = 0.0  # the score statistic that the interval inverts
    worst_z: float = 0.0  # `z` with every missing score counted against the arm
    best_high: float = 1.0  # `high` with every missing score counted for the arm
    variance: float = 0.0  # between clusters
    effective_n: float = 0.0
    best_z: float = 0.0  # `z` with every missing score counted for the arm

    @property
    def p_value(self) -> float:
        """Two-sided; under 0.05 exactly when the interval excludes zero."""
        return 2 * NORMAL.cdf(-abs(self.z))

    @property
    def worst_case_p_value(self) -> float:
        """The largest `p_value` over all values of the missing scores."""
        return 2 * NORMAL.cdf(-max(self.worst_z, -self.best_z, 0.0))

    def __str__(self) -> str:
        unscored = f"; {self.unscored:,} unscored" if self.unscored else ""
        if self.value is None or self.low is None or self.high is None:
            return f"undefined ({self.reason}{unscored})"
        counts = f"; {self.wins:,} better, {self.losses:,} worse of {self.n:,}{unscored}"
        return format_difference(self.value, self.low, self.high, counts)


@dataclass(frozen=True, slots=True)
class TestDecision:
    verdict: GainVerdict
    why: str  # a clause that can follow the verdict and a colon
    more_needed: int | None = None  # when undecided and more independent items would settle it


def paired_difference(
    arm: Sequence[Outcome],
    baseline: Sequence[Outcome],
    *,
    clusters: Sequence[Hashable] | None = None,
) -> Difference:
    """Return the mean of `arm` minus `baseline`, with Tango's interval or its analogue for scores.

    Args:
        arm: One outcome for each item; None is unscored.
        baseline: The outcomes of the same items, in the same order.
        clusters: Each item's cluster. None means independent items.
    """
    gains = [None if a is None or b is None else a - b for a, b in zip(arm, baseline, strict=True)]
    values, scored_clusters = drop_unscored(gains, clusters)
    unscored = len(gains) - len(values)
    if not values:
        return Difference(None, None, None, 0, unscored, reason="no item was scored in both arms")
    minimum, maximum = _compute_gain_range(arm, baseline, values)
    totals = sum_by_cluster(values, scored_clusters)
    sample = BoundedSample.from_totals(totals, minimum=minimum, maximum=maximum)
    worst_z = best_z = z = sample.compute_z_score()
    best_high = high = sample.compute_upper_bound()
    if unscored:
        worst, best = (_impute_gains(arm, baseline, clusters, fill) for fill in (0.0, 1.0))
        worst_z, best_z = min(z, worst.compute_z_score()), max(z, best.compute_z_score())
        best_high = max(high, best.compute_upper_bound())
    return Difference(
        value=sample.mean,
        low=sample.compute_lower_bound(),
        high=high,
        n=len(values),
        unscored=unscored,
        wins=sum(value > 1e-12 for value in values),
        losses=sum(value < -1e-12 for value in values),
        z=z,
        worst_z=worst_z,
        best_z=best_z,
        best_high=best_high,
        variance=sample.variance,
        effective_n=sample.effective_size,
    )


def compute_unpaired_difference(first: Rate, second: Rate) -> Difference:
    """Return `first` minus `second`, combining their intervals (Newcombe's method, or MOVER).

    It treats them as independent, which is conservative if they are measured on the same items.
    """
    n = min(first.n, second.n)
    match (first.value, first.low, first.high), (second.value, second.low, second.high):
        case (float(a), float(a_low), float(a_high)), (float(b), float(b_low), float(b_high)):
            value = a - b
            lower_margin, upper_margin = hypot(a - a_low, b_high - b), hypot(a_high - a, b - b_low)
        case _:
            return Difference(None, None, None, n, reason=first.reason or second.reason)
    z = Z * value / max(lower_margin if value > 0 else upper_margin, 1e-12)
    low, high = value - lower_margin, value + upper_margin
    return Difference(value, low, high, n, z=z, worst_z=z, best_z=z, best_high=high)


def compute_holm_levels[Key](p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Return the significance level that Holm's procedure applies to each of `p_values`.

    A hypothesis is rejected if its p-value is below its level. The chance of any false rejection
    is then at most `ALPHA`, however the tests depend on each other.
    """
    levels = {}
    remaining_count = len(p_values)
    for key in sorted(p_values, key=p_values.__getitem__):
        levels[key] = ALPHA / remaining_count
        if p_values[key] < levels[key]:
            remaining_count -= 1
    return {key: levels[key] for key in p_values}


def decide_directions[Key](family: Mapping[Key, Difference]) -> dict[Key, Direction]:
    """Decide which differences in `family` are above or below zero, with Holm's correction.

    "better" means above zero. A verdict holds for any values of the missing scores.
    """
    p_values = {key: difference.worst_case_p_value for key, difference in family.items()}
    directions: dict[Key, Direction] = dict.fromkeys(family, "undecided")
    for key, level in compute_holm_levels(p_values).items():
        if p_values[key] < level:
            directions[key] = "better" if family[key].z > 0 else "worse"
    return directions


def verdicts[Key](
    family: Mapping[Key, Difference], *, min_gain: float = MIN_GAIN
) -> dict[Key, TestDecision]:
    """Decide whether each arm earned its calls. A verdict holds for any values of missing scores.

    The verdict is "not_earned" if the interval excludes a gain of `min_gain`. Otherwise it is
    "earned" if the gain is above zero after Holm's correction.

    Args:
        family: The differences that are reported together.
        min_gain: The smallest gain worth having, as a proportion.
    """
    p_values = {key: 2 * NORMAL.cdf(-difference.worst_z) for key, difference in family.items()}
    return {
        key: _decide_gain(family[key], NORMAL.inv_cdf(1 - level / 2), min_gain)
        for key, level in compute_holm_levels(p_values).items()
    }


def _decide_gain(difference: Difference, critical_value: float, min_gain: float) -> TestDecision:
    value, high = difference.value, difference.high
    if value is None or high is None:
        return TestDecision("undecided", str(difference.reason))
    is_significant = difference.worst_z > critical_value
    if difference.best_z < -critical_value:
        return TestDecision("not_earned", "it does worse")
    if difference.best_high < min_gain:
        subject = "the gain is real, but" if is_significant else "any gain is"
        return TestDecision(
            "not_earned", f"{subject} under the {100 * min_gain:g} points worth having"
        )
    if is_significant:
        return TestDecision("earned", "the gain is more than chance")
    if difference.z > critical_value or high < min_gain:
        return TestDecision(
            "undecided", f"{difference.unscored:,} unscored could overturn the result"
        )
    size = _estimate_additional_size(difference, value, critical_value, min_gain)
    if size is None:
        return TestDecision("undecided", "no difference has shown yet")
    noun = "item" if size == 1 else "items"
    return TestDecision("undecided", f"about {size:,} more {noun} would settle it", size)


def _estimate_additional_size(
    difference: Difference, value: float, critical_value: float, min_gain: float
) -> int | None:
    """Return the further items for an 80% chance of the nearer verdict, if `value` is the truth."""
    power_term = NORMAL.inv_cdf(POWER) * sqrt(difference.variance)
    sizes = []
    if difference.z > 0:
        null_variance = difference.effective_n * (value / difference.z) ** 2
        sizes.append(((critical_value * sqrt(null_variance) + power_term) / value) ** 2)
    if (shortfall := min_gain - value) > 1e-12:
        # With little variance, rare gains of 1 could still make up the shortfall.
        null_variance = max(difference.variance + shortfall**2, shortfall * (1 - min_gain))
        sizes.append(((Z * sqrt(null_variance) + power_term) / shortfall) ** 2)
    return max(1, ceil(min(sizes) - difference.effective_n)) if sizes else None


def _compute_gain_range(
    arm: Sequence[Outcome], baseline: Sequence[Outcome], gains: Sequence[float]
) -> tuple[float, float]:
    """Return the range of an unseen item's gain, which is -1 to 1 for pass or fail.

    One arm may reach the end of the scale while the other stays in its observed range, or the
    largest observed gain may change sign. Letting both arms leave their ranges at once would make
    even a large, constant gain on eight items insignificant.
    """
    a, b = drop_unscored(arm, None)[0], drop_unscored(baseline, None)[0]
    validate_scores([*a, *b])
    largest = max(map(abs, gains))
    return -max(largest, max(b), 1 - min(a)), max(largest, max(a), 1 - min(b))


def _impute_gains(
    arm: Sequence[Outcome],
    baseline: Sequence[Outcome],
    clusters: Sequence[Hashable] | None,
    fill: float,
) -> BoundedSample:
    """Return the gains with a missing arm score as `fill`, and a missing baseline as 1 - `fill`."""
    gains = [
        (fill if a is None else a) - (1 - fill if b is None else b)
        for a, b in zip(arm, baseline, strict=True)
    ]
    return BoundedSample.from_totals(sum_by_cluster(gains, clusters), minimum=-1.0)
