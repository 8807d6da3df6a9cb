"""Sample sizes, for planning before any call is made."""

from math import ceil, log, sqrt

from voirdire.stats.paired import NORMAL, POWER
from voirdire.stats.rates import ALPHA, Z


def compute_sample_size(gain: float, *, discordant: float = 0.2, power: float = POWER) -> int:
    """Return the number of pass-or-fail pairs needed to detect a true gain.

    Args:
        gain: The true difference between the arms, as a proportion.
        discordant: The proportion of items on which the arms differ.
        power: The required probability of detecting the gain.
    """
    if not 0 < gain <= discordant <= 1:
        raise ValueError(f"expected 0 < gain <= discordant <= 1, got {gain=} and {discordant=}")
    deviation = Z * sqrt(discordant) + NORMAL.inv_cdf(power) * sqrt(discordant - gain**2)
    return ceil((deviation / gain) ** 2)


def compute_zero_event_bound(trial_count: int) -> float:
    """Return the exact one-sided 95% bound on a rate after no event in `trial_count` trials."""
    return 1 - ALPHA ** (1 / trial_count) if trial_count else 1.0


def compute_zero_event_sample_size(upper_bound: float) -> int:
    """Return the number of trials with no event that bound its rate below `upper_bound`."""
    return ceil(log(ALPHA) / log(1 - upper_bound))
