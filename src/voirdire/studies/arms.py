"""What the studies that compare patterns share: custom arms, costs, verdicts and their views.

`noun` is the study's word for an item, such as "question".
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voirdire.core.errors import InvalidInputError, VoirdireError
from voirdire.core.formatting import format_cost, format_difference, format_number
from voirdire.core.records import UsageSummary
from voirdire.models.calls import Failure, FailureKind, Reply
from voirdire.models.client import ModelClient
from voirdire.models.functions import UserFunction, format_exception, load_function
from voirdire.patterns.problem import Pattern, PatternResult, Problem, SampledAnswer, count_votes
from voirdire.report.result import Record
from voirdire.report.shapes import (
    AnnotatedCell,
    Cell,
    Finding,
    LineChart,
    MessageTemplate,
    Point,
    Severity,
    TableBlock,
)
from voirdire.stats.paired import MIN_GAIN, Difference, GainVerdict, TestDecision, verdicts
from voirdire.stats.rates import NOTHING_SCORED, Rate

ArmSource = str | Callable[..., Any]
"""A function, or `[NAME=]FILE.py:FUNCTION`."""

CLIENT_PARAMETER = "door"


class ArmOutput(NamedTuple):
    """What a custom arm returned for one item."""

    output: str | PatternResult | Failure | None
    usage: UsageSummary
    call_keys: Sequence[str]


@dataclass(frozen=True)
class CustomArm:
    name: str
    function: UserFunction
    parameter_names: Sequence[str]

    async def generate_output(self, client: ModelClient, **available_arguments: Any) -> ArmOutput:
        """Call the function with a scope of `client` and the `available_arguments` that it takes.

        An exception is a failure on this item, and leaves the run incomplete.
        """
        scoped_client = client.create_scope(label=self.name)
        available_arguments[CLIENT_PARAMETER] = scoped_client
        arguments = {name: available_arguments[name] for name in self.parameter_names}
        try:
            output = _normalize_output(await self.function.run(arguments))
        except VoirdireError:
            raise
        except (Exception, SystemExit) as error:
            message = client.record_failure(
                f"the arm '{self.name}' raised {format_exception(error)}"
            )
            output = Failure(FailureKind.RAISED, message)
        usage = scoped_client.spending
        if CLIENT_PARAMETER not in arguments:  # its calls bypass the client
            usage = replace(usage, tokens=None, cost=None)
        return ArmOutput(output, usage, scoped_client.call_keys)


@dataclass(frozen=True, slots=True)
class CustomResult(PatternResult):
    call_keys: Sequence[str] = ()


@dataclass(frozen=True)
class CustomPattern(Pattern[CustomResult]):
    """An arm that answers problems. Its output is read as one sample that has its whole cost."""

    arm: CustomArm

    def estimate_calls(self) -> int:
        return 0  # unknown

    async def generate_output(self, client: ModelClient, problem: Problem) -> CustomResult:
        # A copy has no samples, so those that another arm drew are still charged to this one.
        output, usage, call_keys = await self.arm.generate_output(
            client, question=problem.question, prompt=problem.prompt, problem=replace(problem)
        )
        match output:
            case PatternResult():
                texts, failure = [f"ANSWER: {answer}" for answer in output.leaders], output.failure
            case Failure():
                texts, failure = [], output
            case _:
                texts, failure = [output or ""], None
        votes = count_votes(problem.parse_reply(text).answer for text in texts)
        sample = SampledAnswer("\n".join(texts), votes.winner, spending=usage, failure=failure)
        return CustomResult(votes, [sample], None, call_keys)


def load_arms(
    sources: Sequence[ArmSource] | Mapping[str, ArmSource],
    *,
    project_directory: Path,
    available_parameters: Collection[str],
    reserved_names: Collection[str],
) -> list[CustomArm]:
    """Load the user's arms.

    Args:
        sources: The functions, optionally by name.
        project_directory: The directory that file names are relative to.
        available_parameters: What a function may take by name, besides `door`.
        reserved_names: The names of the built-in arms.
    """
    named_sources = sources.items() if isinstance(sources, Mapping) else map(_split_name, sources)
    arms: dict[str, CustomArm] = {}
    for explicit_name, source in named_sources:
        function = load_function(source, directory=project_directory)
        name = explicit_name or function.name.rpartition(":")[2]
        if name in reserved_names or name in arms:
            raise InvalidInputError(
                f"there is an arm named '{name}' already. Write NAME=FILE.py:FUNCTION"
            )
        parameter_names = function.select_parameters([CLIENT_PARAMETER, *available_parameters])
        arms[name] = CustomArm(name, function, parameter_names)
    return list(arms.values())


def _split_name(source: ArmSource) -> tuple[str, ArmSource]:
    if callable(source):
        return "", source
    name, separator, path = source.partition("=")
    return (name, path) if separator and name.replace("-", "_").isidentifier() else ("", source)


def _normalize_output(output: object) -> str | PatternResult | Failure | None:
    if output is None or isinstance(output, str | PatternResult | Failure):
        return output
    if isinstance(output, Reply):
        return output.text
    if isinstance(output, int | float):
        return str(output)
    raise TypeError(f"an arm must return text or a reply, not {type(output).__name__}")


ArmPair = tuple[str, str]
"""The names of an arm and of its baseline."""


class Arm(Record):
    """Costs are means per item, of what the arm would spend if run alone. None is unknown."""

    score: Rate
    calls: float
    tokens: float | None
    seconds: float
    cost: float | None
    """US dollars."""


class ArmComparison(Record):
    arm: str
    baseline: str
    verdict: GainVerdict
    why: str
    more_needed: int | None = None
    difference: Difference


def summarize_arm(score: Rate, usages: Sequence[UsageSummary], interrupted: Sequence[bool]) -> Arm:
    """Return `score` with the arm's mean cost over the items that it completed.

    Args:
        score: The arm's score.
        usages: The arm's usage on each item.
        interrupted: For each item, whether an outage or the budget stopped the arm. If all were
            interrupted, the mean is over those on which it made a call.
    """
    completed = [usage for usage, stopped in zip(usages, interrupted, strict=True) if not stopped]
    completed = completed or [usage for usage in usages if usage.calls] or list(usages)
    total, item_count = UsageSummary.total(completed), len(completed) or 1
    return Arm(
        score=score,
        calls=total.calls / item_count,
        tokens=None if total.tokens is None else total.tokens / item_count,
        seconds=total.seconds / item_count,
        cost=None if total.cost is None else total.cost / item_count,
    )


def decide_comparisons(
    differences: Mapping[ArmPair, Difference], *, min_gain: float = MIN_GAIN
) -> list[ArmComparison]:
    """Return a verdict on each of `differences`, corrected as one family, against `min_gain`."""
    return [
        ArmComparison(
            arm=arm,
            baseline=baseline,
            verdict=decision.verdict,
            why=decision.why + _format_caveat(decision, differences[arm, baseline], min_gain),
            more_needed=decision.more_needed,
            difference=differences[arm, baseline],
        )
        for (arm, baseline), decision in verdicts(differences, min_gain=min_gain).items()
    ]


def _format_caveat(decision: TestDecision, difference: Difference, min_gain: float) -> str:
    """More items narrow the interval, but not the range that unscored items leave open."""
    value, high = difference.value, difference.high
    if not (decision.more_needed and difference.unscored) or value is None or high is None:
        return ""
    best = difference.best_high - (high - value)
    return ", if none stay unscored" if difference.worst_z <= 0 and best >= min_gain else ""


SEVERITIES: dict[GainVerdict, Severity] = {
    "earned": "good",
    "not_earned": "bad",
    "undecided": "unsure",
}

_AGAINST = "against `{baseline}`: {reason}.{scores}"
ARM_MESSAGES = {
    "arm_earned": MessageTemplate("earned", "`{arm}` earned its calls " + _AGAINST),
    "arm_not_earned": MessageTemplate("earned", "`{arm}` did not earn its calls " + _AGAINST),
    "arm_undecided": MessageTemplate("earned", "`{arm}` is undecided " + _AGAINST),
}


def describe_comparison(
    comparison: ArmComparison, arms: Mapping[str, Arm], *, noun: str
) -> Finding:
    """Return the verdict of `comparison` with the cost of its two `arms`, for `ARM_MESSAGES`."""
    arm, baseline, change = comparison.arm, comparison.baseline, comparison.difference
    scores = ""
    if change.value is not None and change.low is not None and change.high is not None:
        scores = (
            f" The difference is {format_difference(change.value, change.low, change.high)},"
            f" for {arms[arm].calls:.3g} calls a {noun} against {arms[baseline].calls:.3g}."
        )
    reason = format_reason(comparison, noun)
    values = {"arm": arm, "baseline": baseline, "reason": reason, "scores": scores}
    return Finding(f"arm_{comparison.verdict}", SEVERITIES[comparison.verdict], values)


def format_reason(comparison: ArmComparison, noun: str) -> str:
    """Return the reason for the verdict of `comparison`, with `noun` for "item"."""
    return comparison.why.replace(" item", f" {noun}")


def build_arms_table(
    arms: Mapping[str, Arm],
    *,
    noun: str,
    missed_ids: Mapping[str, Sequence[str]],
    score_name: str = "Score",
    note: str = "",
) -> TableBlock:
    """Tabulate `arms`, each score linked to `missed_ids`. Time and cost show only if nonzero."""
    has_seconds = any(arm.seconds for arm in arms.values())
    has_cost = any(arm.cost for arm in arms.values())
    rows: list[list[Cell]] = [
        [
            name,
            AnnotatedCell(arm.score, missed_ids[name]),
            format_number(arm.calls),
            "unknown" if arm.tokens is None else round(arm.tokens),
            *([f"{arm.seconds:.2f}"] if has_seconds else []),
            *(["unknown" if arm.cost is None else format_cost(arm.cost)] if has_cost else []),
        ]
        for name, arm in arms.items()
    ]
    columns = ["Arm", score_name, "Calls", "Tokens"]
    columns += ["Seconds"] * has_seconds + ["Cost"] * has_cost
    note = f"Costs are per {noun}, as if each arm had run alone. {note}".rstrip()
    return TableBlock("Arms", columns, rows, note)


def build_comparisons_table(comparisons: Sequence[ArmComparison], *, noun: str) -> TableBlock:
    """Tabulate the difference and verdict of each of `comparisons`."""
    rows: list[list[Cell]] = [
        [
            f"{comparison.arm} against {comparison.baseline}",
            comparison.difference,
            AnnotatedCell(
                comparison.verdict.replace("_", " "), severity=SEVERITIES[comparison.verdict]
            ),
            format_reason(comparison, noun),
        ]
        for comparison in comparisons
    ]
    note = f"Paired by {noun}. A gain must survive Holm's correction for the number of comparisons."
    return TableBlock("Comparisons", ["Comparison", "Difference", "Verdict", "Reason"], rows, note)


def build_points(cost: float | None, score: Rate) -> list[Point]:
    """Return the chart point of `score` at `cost`, or no point if either is unknown.

    The error bar includes the unscored items. A withheld score is plotted at its worst case.
    """
    if cost is None or score.worst is None or score.best is None:
        return []
    if score.value is None or score.low is None or score.high is None:
        is_withheld = score.reason != NOTHING_SCORED
        return [Point(cost, score.worst, score.worst, score.best)] if is_withheld else []
    return [Point(cost, score.value, min(score.low, score.worst), max(score.high, score.best))]


def build_cost_chart(
    arms: Mapping[str, Arm],
    *,
    noun: str,
    score_name: str = "Score",
    by_tokens: bool = False,
    curves: Mapping[str, Sequence[Point]] | None = None,
) -> LineChart:
    """Plot each of `arms` against its calls, or its tokens if `by_tokens`, over any `curves`."""
    unit = "tokens" if by_tokens else "calls"
    markers = {
        name: build_points(arm.tokens if by_tokens else arm.calls, arm.score)
        for name, arm in arms.items()
    }
    series = {name: points for name, points in {**(curves or {}), **markers}.items() if points}
    title, x_label = f"{score_name} against {unit}", f"{unit.title()} per {noun}"
    return LineChart(title, x_label, score_name, series, percent=True)
