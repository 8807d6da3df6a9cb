"""The inputs, options and results of grading."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from voirdire.answers.authority import Gold
from voirdire.answers.decision import Reason, Span, Verdict
from voirdire.answers.reading import Tolerance, ToleranceValue, get_locale, parse_kind


class Route(StrEnum):
    """The stage that produced a verdict."""

    AUTHORITY = "authority"
    JUDGE = "judge"
    NONE = "none"


class JudgeReason(StrEnum):
    """The outcome for an answer that the rules could not read."""

    RESCUED = "grounded_rescue"
    DISABLED = "judge_disabled"
    DECLINED = "judge_declined"
    UNGROUNDED = "ungrounded_rescue"
    ERROR = "judge_error"
    TIMEOUT = "timeout"


JUDGE_FAILURES = (JudgeReason.ERROR, JudgeReason.TIMEOUT)


class GradingCase(NamedTuple):
    response: str
    gold: Gold
    question: str | None = None
    kind: str | None = None  # overrides `GradingOptions.kind`


class GradingOptions(NamedTuple):
    """How the rules parse and compare answers."""

    tolerance: ToleranceValue | None = None
    relative_tolerance: ToleranceValue | None = None
    locale: str | None = None
    literal: bool = False  # send number words and hedged answers to the judge
    kind: str | None = None  # the declared kind of every gold
    require_marker: bool = False  # accept only a marked final answer

    def validate(self) -> None:
        """Raise `InvalidInputError` for an invalid option, before any answer is graded."""
        Tolerance.parse(self.tolerance, self.relative_tolerance)
        get_locale(self.locale)
        parse_kind(self.kind)


class ExtractedAnswer(NamedTuple):
    """The value that a judge claims to have found in a reply. It is verified before use."""

    is_claimed: bool
    value: str | None = None
    quote: str | None = None
    is_blind: bool = True  # it never saw the gold, so it claims only to have found the answer


class ExtractionFailure(NamedTuple):
    reason: JudgeReason
    detail: str


class Graded(NamedTuple):
    verdict: Verdict
    route: Route
    reason: Reason | JudgeReason
    explanation: str
    value: str | None = None
    """What the answer was read as, in canonical form."""
    span: Span | None = None
    """Where in the answer that was read."""
    doubt: Reason | None = None
    """Why the rules could not read the answer."""
    grounded: str | None = None
    """The value that the judge proposed, whether or not it held."""

    @property
    def is_decided_by_rules(self) -> bool:
        """Whether code alone accepted or rejected the answer."""
        return self.route is Route.AUTHORITY and self.verdict is not Verdict.NEEDS_MANUAL_REVIEW

    def to_row(self) -> dict[str, Any]:
        """Return the columns of a graded file."""
        return {
            "verdict": str(self.verdict),
            "route": str(self.route),
            "reason": str(self.reason),
            "value": self.value,
            "span": self.span and self.span.text,
            "doubt": self.doubt and str(self.doubt),
            "grounded": self.grounded,
            "explanation": self.explanation,
        }


def truncate_start(text: str, characters: int) -> str:
    """Return the last `characters` of `text`, without unpaired surrogates."""
    kept = text if len(text) <= characters else "…" + text[-characters:]
    return kept.encode("utf-8", "replace").decode()


_MAX_STORED_CHARACTERS = 20_000


@dataclass(frozen=True)
class DeferredAnswer:
    """A graded answer as it is stored for reports and review."""

    id: str
    question: str | None
    response: str
    gold: list[str]
    verdict: str
    route: str
    reason: str
    cause: str
    """Why the rules could not decide, where `reason` is about the judge."""
    explanation: str
    span: str | None
    grounded: str | None
    calls: list[str]

    @classmethod
    def from_grade(
        cls, id: object, case: GradingCase, graded: Graded, calls: Sequence[str] = ()
    ) -> Self:
        golds = [case.gold] if isinstance(case.gold, str | int | float) else case.gold
        return cls(
            str(id),
            case.question and truncate_start(case.question, _MAX_STORED_CHARACTERS),
            truncate_start(case.response, _MAX_STORED_CHARACTERS),
            [str(gold) for gold in golds],
            str(graded.verdict),
            str(graded.route),
            str(graded.reason),
            str(graded.doubt or graded.reason),
            graded.explanation,
            graded.span.text if graded.span else None,
            graded.grounded,
            list(calls),
        )

    @property
    def is_deferred(self) -> bool:
        return self.verdict == Verdict.NEEDS_MANUAL_REVIEW
