"""The verdicts of the rule-based grader, their reasons and their explanations."""

from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    ACCEPT = "accept"
    REJECT = "reject"
    NEEDS_MANUAL_REVIEW = "needs_manual_review"


class Reason(StrEnum):
    # Read and decided.
    MATCH = "match"
    WITHIN_TOLERANCE = "within_tolerance"
    ROUNDS_TO_GOLD = "rounds_to_gold"
    MISMATCH = "mismatch"
    # Wrong, whichever answer was meant.
    NONE_MATCHES = "none_matches"
    CALLED_UNSOLVABLE = "called_unsolvable"
    # Parsed, but the comparison is undecided. A judge could only read the same value again.
    AMBIGUOUS_FORM = "ambiguous_form"
    ROUNDED = "rounded"
    UNCLEAR_UNIT = "unclear_unit"
    UNPROVEN = "unproven"
    CONTESTED = "contested"
    TEXT_DIFFERS = "text_differs"
    EXTRA_CONTENT = "extra_content"
    COPIED_FROM_QUESTION = "copied_from_question"
    UNMARKED = "unmarked"
    UNKNOWN_LANGUAGE = "unknown_language"
    ERROR_MESSAGE = "error_message"
    UNREADABLE_GOLD = "unreadable_gold"
    OVER_LIMIT = "over_limit"
    # Not read.
    NO_ANSWER = "no_answer"
    UNFINISHED = "unfinished"
    NEGATED = "negated"
    HEDGED = "hedged"
    CROWDED = "crowded"
    SEVERAL_CANDIDATES = "several_candidates"
    RETRACTED = "retracted"

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS.get(self, Verdict.NEEDS_MANUAL_REVIEW)


_VERDICTS = {
    Reason.MATCH: Verdict.ACCEPT,
    Reason.WITHIN_TOLERANCE: Verdict.ACCEPT,
    Reason.ROUNDS_TO_GOLD: Verdict.ACCEPT,
    Reason.MISMATCH: Verdict.REJECT,
    Reason.NONE_MATCHES: Verdict.REJECT,
    Reason.CALLED_UNSOLVABLE: Verdict.REJECT,
}
_COMPARISON_EXPLANATIONS = {
    Reason.MATCH: "{value} equals the gold {gold}.",
    Reason.WITHIN_TOLERANCE: "{value} is within the tolerance of the gold {gold}.",
    Reason.MISMATCH: "{value} differs from the gold {gold}.",
    Reason.NONE_MATCHES: "The reply ends with several values, and none is the gold {gold}.",
    Reason.CALLED_UNSOLVABLE: "The reply says that the problem has no answer; the gold is {gold}.",
    Reason.AMBIGUOUS_FORM: "{value} equals the gold {gold} on one reading and not on another.",
    Reason.ROUNDED: "{value} and the gold {gold} differ only by rounding; set a tolerance.",
    Reason.UNCLEAR_UNIT: "Whether {value} equals the gold {gold} depends on the unit meant.",
    Reason.UNPROVEN: "{value} could not be shown to equal or to differ from the gold {gold}.",
    Reason.CONTESTED: "{value} was read as the answer, but the gold {gold} is stated beside it.",
    Reason.TEXT_DIFFERS: "{value} is not the gold {gold}, but may be another name for it.",
    Reason.ROUNDS_TO_GOLD: "{value} is more precise than the gold {gold}, and rounds to it.",
    Reason.EXTRA_CONTENT: "The answer contains {value}, with other content that may change it.",
    Reason.COPIED_FROM_QUESTION: "The answer repeats an expression of the question, unevaluated.",
    Reason.UNMARKED: "{value} is not marked as the final answer.",
    Reason.UNKNOWN_LANGUAGE: "The answer is in a sentence whose language the rules cannot read.",
    Reason.ERROR_MESSAGE: "The reply is the error message of a failed call.",
    Reason.UNREADABLE_GOLD: "The gold {gold} is a worked solution with no single marked answer.",
    Reason.OVER_LIMIT: "The reply, or the value in it, is past a size limit.",
}
_UNREADABLE_EXPLANATIONS = {
    Reason.NO_ANSWER: "No final answer of the gold's kind could be read.",
    Reason.UNFINISHED: "The reply stops before it gives a final answer.",
    Reason.NEGATED: "The reply only says what the answer is not.",
    Reason.HEDGED: "The reply does not commit to its answer.",
    Reason.CROWDED: "The reply closes with several values, and does not say which is its answer.",
    Reason.SEVERAL_CANDIDATES: "The reply offers more than one answer.",
    Reason.RETRACTED: "The reply takes its answer back and gives no other.",
}
_EXPLANATIONS = _COMPARISON_EXPLANATIONS | _UNREADABLE_EXPLANATIONS
_MAX_QUOTED_CHARACTERS = 60


class Span(NamedTuple):
    """A part of the original reply: `reply[start:end] == text`."""

    start: int
    end: int
    text: str


class Answer(NamedTuple):
    """A reply's final answer. Equal values have equal `value` text, so votes can count by it."""

    value: str
    span: Span


class RuleDecision(NamedTuple):
    verdict: Verdict
    reason: Reason
    explanation: str
    value: str | None
    span: Span | None

    @classmethod
    def from_reason(
        cls, reason: Reason, *, gold: str = "", value: str | None = None, span: Span | None = None
    ) -> RuleDecision:
        explanation = _EXPLANATIONS[reason].format(value=_quote(value or ""), gold=_quote(gold))
        return cls(reason.verdict, reason, explanation, value, span)

    @property
    def is_unreadable(self) -> bool:
        """Whether the rules found no value, the only case in which a judge may be called."""
        return self.reason in _UNREADABLE_EXPLANATIONS


def _quote(text: str) -> str:
    line = text if text.isalnum() else " ".join(text.split())
    return (
        f"'{line}'"
        if len(line) <= _MAX_QUOTED_CHARACTERS
        else f"'{line[:_MAX_QUOTED_CHARACTERS]}…'"
    )
