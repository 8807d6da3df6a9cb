"""The formatting of numbers, counts and lists, for every output."""

from collections.abc import Iterable
from typing import Protocol


class IntervalLike(Protocol):
    """A value with a 95% interval, or None with a reason."""

    @property
    def value(self) -> float | None: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...
    @property
    def n(self) -> int: ...
    @property
    def reason(self) -> str | None: ...


class RateLike(IntervalLike, Protocol):
    """The fields of `stats.rates.Rate` that are shown."""

    @property
    def count(self) -> float | None: ...
    @property
    def unscored(self) -> int: ...


def format_rate(rate: RateLike) -> str:
    """Return `rate` with its interval and counts: "95.0% (76.4% to 99.1%; 19/20)"."""
    unscored = f"; {rate.unscored:,} unscored" if rate.unscored else ""
    if rate.value is None or rate.low is None or rate.high is None:
        return f"undefined ({rate.reason}{unscored})"
    value, low, high = map(format_percent, (rate.value, rate.low, rate.high))
    return f"{value} ({low} to {high}; {format_rate_counts(rate)}{unscored})"


def format_rate_counts(rate: RateLike) -> str:
    """Return "19/20", or "n=20" for a `rate` that is not its count divided by its n."""
    if isinstance(rate.count, int) and abs(rate.count - (rate.value or 0) * rate.n) < 1e-6:
        return f"{rate.count:,}/{rate.n:,}"
    return f"n={rate.n:,}"


def format_percent(fraction: float, *, compact: bool = False) -> str:
    """Return `fraction` to a tenth of a percent, never rounded to 0% or 100%.

    Args:
        fraction: The proportion, where 1 is 100%.
        compact: Omit a trailing ".0", as tables do.
    """
    if 1e-12 < fraction < 0.0005:
        return "<0.1%"
    if 0.9995 <= fraction < 1 - 1e-12:
        return ">99.9%"
    digits = f"{100 * fraction:z.1f}"
    return f"{digits.removesuffix('.0') if compact else digits}%"


def format_points(difference: float) -> str:
    """Return a `difference` of proportions in signed percentage points, without a unit."""
    return f"{100 * difference:+z.1f}"


def format_difference(value: float, low: float, high: float, suffix: str = "") -> str:
    """Return "+5.0 points (+1.0 to +9.0)" for `value`, `low` and `high`, with `suffix` inside."""
    return f"{format_points(value)} points ({format_points(low)} to {format_points(high)}{suffix})"


def format_estimate(estimate: IntervalLike) -> str:
    """Return an `estimate` that is not a proportion, with its interval: "0.61 (0.45 to 0.77)"."""
    if estimate.value is None:
        return f"undefined ({estimate.reason})"
    return f"{estimate.value:z.2f} ({estimate.low:z.2f} to {estimate.high:z.2f})"


def format_number(value: float) -> str:
    """Return `value` to three significant digits, or as an integer from 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_cost(dollars: float) -> str:
    """Return a cost in `dollars`, never rounded to zero."""
    if 0 < dollars < 0.0001:
        return "under $0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in its two largest units."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {remainder} s"
    return f"{minutes // 60} h {minutes % 60} min"


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with `noun`, or with `plural` (by default `noun` + "s") unless it is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_list(names: Iterable[str], *, most: int = 8) -> str:
    """Join `names` as in "C1, C2 and C3". Those beyond `most` are only counted."""
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
