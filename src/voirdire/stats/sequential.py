"""An anytime-valid paired test, for stopping an experiment as soon as it is decided.

It is a test by betting: under each null hypothesis the wealth is a non-negative supermartingale, so
the chance that it is ever multiplied by k is at most 1/k (Ville's inequality).
"""

from voirdire.stats.paired import MIN_GAIN, GainVerdict, TestDecision
from voirdire.stats.rates import ALPHA, Outcome

# The wealth is a uniform mixture over strategies that each bet a fixed fraction on every item.
_BET_FRACTIONS = (0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)


class EarlyStop:
    """A test that takes independent pairs, in an order that does not depend on their outcomes.

    It spends half of the 5% error rate and the fixed-sample test the other half, so an experiment
    that never stops can still be decided by that test.

    Args:
        comparison_count: The number of comparisons being monitored, for Bonferroni's correction.
        min_gain: The smallest gain worth having, as a proportion.
    """

    def __init__(self, *, comparison_count: int = 1, min_gain: float = MIN_GAIN) -> None:
        self.verdict: GainVerdict = "undecided"
        self.n = 0
        self._min_gain = min_gain
        self._threshold = comparison_count / (ALPHA / 2)
        self._gain_wealth = self._shortfall_wealth = [1 / len(_BET_FRACTIONS)] * len(_BET_FRACTIONS)

    @property
    def is_decided(self) -> bool:
        return self.verdict != "undecided"

    @property
    def decision(self) -> TestDecision:
        state = "settled" if self.is_decided else "had not settled"
        return TestDecision(
            self.verdict, f"an anytime-valid test {state} it after {self.n:,} items"
        )

    def add_pair(self, arm: Outcome, baseline: Outcome) -> None:
        """Add the scores of `arm` and `baseline` on one item. None counts against both verdicts."""
        if self.is_decided:
            return
        self.n += 1
        worst_gain = (0 if arm is None else arm) - (1 if baseline is None else baseline)
        best_gain = (1 if arm is None else arm) - (0 if baseline is None else baseline)
        shortfall = (self._min_gain - best_gain) / (1 - self._min_gain)
        self._gain_wealth = _update_wealth(self._gain_wealth, worst_gain)
        self._shortfall_wealth = _update_wealth(self._shortfall_wealth, shortfall)
        if sum(self._shortfall_wealth) >= self._threshold:
            self.verdict = "not_earned"
        elif sum(self._gain_wealth) >= self._threshold:
            self.verdict = "earned"


def _update_wealth(wealth: list[float], payoff: float) -> list[float]:
    pairs = zip(wealth, _BET_FRACTIONS, strict=True)
    return [amount * (1 + fraction * payoff) for amount, fraction in pairs]
