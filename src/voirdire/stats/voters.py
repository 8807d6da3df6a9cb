"""The equivalent number of independent voters in a panel."""

from collections.abc import Sequence

from voirdire.stats.agreement import Clusters, compute_alpha
from voirdire.stats.rates import Estimate


def estimate_effective_voters(
    correct: Sequence[Sequence[bool | None]], *, clusters: Clusters = None
) -> Estimate:
    """Return a panel's size over its design effect, with alpha as the correlation between voters.

    The result runs from 1, if all voters err together, to the panel's size, if independently.

    Args:
        correct: For each question, whether each voter was right; None where it has no grade.
        clusters: Each question's cluster. None means independent questions.
    """
    correlation = compute_alpha(correct, clusters=clusters)
    value, low, high, n = correlation.value, correlation.low, correlation.high, correlation.n
    if value is None or low is None or high is None:
        reason = "every answer was right, or every answer wrong" if n else str(correlation.reason)
        return Estimate.build_undefined(reason, n)
    size = len(correct[0])
    value, low, high = (size / (1 + (size - 1) * max(0.0, x)) for x in (value, high, low))
    return Estimate(value, low, high, n)
