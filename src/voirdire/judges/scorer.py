"""The one interface of every judge: a `Scorer` turns a `Case` into a `Judgment`.

The module also derives a rubric's verdict from scores, and defines how results store a judgment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, Self, runtime_checkable

from pydantic import BeforeValidator, PlainSerializer

from voirdire.data.rubric import Criterion, Rubric
from voirdire.judges.words import QuoteFound, find_quote
from voirdire.models.calls import Failure, FailureKind

if TYPE_CHECKING:
    from voirdire.judges.scales import Scale
    from voirdire.models.client import ModelClient

ABSTENTION = "needs_manual_review"
"""The `Score.value` of a judge that leaves the case to a person. An analysis has it as unscored."""

WHOLE_DRAFT = "whole_draft"
"""The criterion id under which a result has the verdicts on whole drafts."""

# Unvalidated, because building the validators at import takes 20 ms.
DEFAULT_RUBRIC = Rubric.model_construct(
    criteria=[Criterion.model_construct(id="overall", descriptor="The draft is acceptable.")]
)
"""What a function or a prompt is given as the rubric of a case that has none."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """What a judge is shown. It holds no label, so that a judge cannot read one."""

    id: str = ""
    input: str = ""
    """The task or question."""
    outputs: tuple[str, ...] = ()
    """The text to judge; two texts for a pairwise judge."""
    context: tuple[str, ...] = ()
    """Retrieved passages."""
    messages: tuple[Mapping[str, Any], ...] = ()
    """A chat trajectory, with its tool calls."""
    reference: str | None = None
    metadata: Mapping[str, object] = field(default_factory=dict)
    """The table's other columns that the judge reads, and `context` and `reference` unconverted."""
    rubric: Rubric | None = None
    criteria: Sequence[Criterion] = ()
    """The criteria of `rubric` to score: those that no check has decided."""

    @property
    def draft(self) -> str:
        """The first output; empty for a case that has only `messages`."""
        return self.outputs[0] if self.outputs else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """A judge's rating of a case, or of one criterion."""

    value: bool | float | str
    """True or False on a binary scale, a number on a numeric one, or `A`, `B` or `tie`."""
    probability: float | None = None
    """The probability of a pass, if the judge gives one."""
    explanation: str = ""
    """The judge's reason. For an unmet criterion, the instruction for a revision."""
    level: int | None = None
    """For a criterion with levels, the level from which `value` was derived."""
    rating: float | None = None
    """For a verdict that a threshold derived from a number, that number."""
    quote: str = ""
    quote_found: QuoteFound | None = None
    is_from_check: bool = False
    """True if a check in code, and not the judge, decided the criterion."""

    @property
    def number(self) -> float | None:
        """The judge's score if it gives numbers, and otherwise its probability, if any."""
        if not isinstance(self.value, bool | str):
            return self.value
        return self.probability if self.rating is None else self.rating

    @property
    def is_met(self) -> bool | None:
        """Whether the criterion is met; None for an abstention."""
        return None if self.value == ABSTENTION else bool(self.value)


UNSCORED = Score(value=ABSTENTION)

type CriterionScores = Mapping[str, Score | Failure]


@dataclass(frozen=True, slots=True, kw_only=True)
class Judgment:
    """A judge's answer for one case. What it could not score is a `Failure`, never a number."""

    overall: Score | Failure
    criteria: CriterionScores = field(default_factory=dict)
    """By criterion id. Empty for a judge that scores only the whole case."""
    unattributed_issues: Sequence[str] = ()
    """The judge's remarks that name no criterion."""
    call_keys: tuple[str, ...] = ()
    """The keys of its calls in the call log."""

    @classmethod
    def from_failure(cls, failure: Failure, case: Case) -> Self:
        """Return the judgment in which `case` and each of its criteria is `failure`."""
        return cls(
            overall=failure,
            criteria={criterion.id: failure for criterion in case.criteria},
            call_keys=(failure.key,) if failure.key else (),
        )

    @property
    def failure(self) -> Failure | None:
        """The first failure, which a criterion may have even if `overall` is a score."""
        scores = (*self.criteria.values(), self.overall)
        return next((score for score in scores if isinstance(score, Failure)), None)

    @property
    def failure_text(self) -> str:
        """`failure` as a message, with its kind if a call failed; empty if there is none."""
        if (failure := self.failure) is None:
            return ""
        return str(failure) if failure.key else failure.detail

    @property
    def accepted(self) -> bool | None:
        """Whether the case passes; None if `overall` is a failure or is not a verdict."""
        value = self.overall.value if isinstance(self.overall, Score) else None
        return value if isinstance(value, bool) else None

    @property
    def verdict(self) -> Literal["accept", "revise"] | None:
        """`accepted` as a word."""
        return None if self.accepted is None else "accept" if self.accepted else "revise"

    @property
    def rating(self) -> float | None:
        """The number behind the verdict: a scoring judge's score, or the probability of a pass."""
        return self.overall.number if isinstance(self.overall, Score) else None

    @property
    def scores(self) -> dict[str, Score]:
        """`criteria`, with an abstention in place of each failure."""
        return {id_: s if isinstance(s, Score) else UNSCORED for id_, s in self.criteria.items()}

    @property
    def met(self) -> list[str]:
        """The ids of the criteria that are met."""
        return [id_ for id_, score in self.scores.items() if score.is_met]

    @property
    def unmet(self) -> list[str]:
        """The ids of the criteria that are not met. An unscored one is neither met nor unmet."""
        return [id_ for id_, score in self.scores.items() if score.is_met is False]

    def compute_score(self, rubric: Rubric) -> float | None:
        """Return the share of the weight of `rubric` that is met; None if any is unscored."""
        if self.accepted is None or any(s.is_met is None for s in self.scores.values()):
            return None
        if len(self.criteria) < len(rubric.criteria):
            return float(self.accepted)
        return rubric.compute_weight_share(set(self.met))


@runtime_checkable
class Scorer(Protocol):
    """A judge of any kind. Implement it as a frozen dataclass, so that `copy.replace` works."""

    @property
    def name(self) -> str:
        """The judge's name in tables and reports."""

    @property
    def scale(self) -> Scale:
        """The scale of `Judgment.overall`."""

    @property
    def required_fields(self) -> frozenset[str]:
        """What it reads from a case, such as `draft`, `context` or a column's name."""

    @property
    def roles(self) -> Sequence[str]:
        """The roles whose models it calls, so that a missing model is refused before any call."""

    def estimate_calls(self, case: Case) -> int:
        """Return the most calls that `score_case` makes for `case`, retries aside."""

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        """Judge `case`. A failed call is a `Failure` in the result, and raises nothing.

        Args:
            client: Makes and logs every call.
            case: What to judge.
            repeat_index: Calls with the same index are replayed. Another index asks again.
        """


def build_score(rating: float, scale: Scale, explanation: str = "") -> Score:
    """Return the score for a `rating` on `scale`. It is the inverse of `Scale.encode_value`."""
    if scale.kind == "verdict":
        probability = None if rating in (0, 1) else rating
        passes = rating >= scale.pass_from
        return Score(value=passes, probability=probability, explanation=explanation)
    return Score(value=scale.format_rating(rating), explanation=explanation)


def create_parse_failure(detail: str) -> Failure:
    """Return the failure for an answer that arrived but gives no score."""
    return Failure(FailureKind.PARSE_ERROR, detail)


def build_binary_score(
    criterion: Criterion, *, is_met: bool, fix: str = "", probability: float | None = None
) -> Score:
    """Return the score of a criterion without levels. Without a `fix`, its requirement is one."""
    explanation = "" if is_met else fix.strip() or criterion.requirement
    return Score(value=is_met, explanation=explanation, probability=probability)


def build_level_score(
    criterion: Criterion, draft: str, *, level: int, quote: str, fix: str
) -> Score | Failure:
    """Return the score for `level`, which meets the criterion only if `quote` is in `draft`."""
    if level not in (criterion.levels or (0, 1)):
        return create_parse_failure(f"the judge gave no level on the scale for {criterion.id}")
    quote_found = find_quote(quote, draft)
    is_met = level >= criterion.passing_level and quote_found != "absent"
    explanation = "" if is_met else fix.strip() or criterion.requirement
    return Score(
        value=is_met, explanation=explanation, level=level, quote=quote, quote_found=quote_found
    )


def derive_overall_score(rubric: Rubric, scores: CriterionScores) -> Score | Failure:
    """Return the verdict of `rubric` on `scores`; a failure if one of them leaves it open."""
    is_met = {id_: s.is_met if isinstance(s, Score) else None for id_, s in scores.items()}
    is_accepted = rubric.accepts({id_ for id_, value in is_met.items() if value})
    possibly_met = {id_ for id_ in rubric.ids if is_met.get(id_) is not False}
    if not is_accepted and rubric.accepts(possibly_met):
        failures = (score for score in scores.values() if isinstance(score, Failure))
        return next(failures, create_parse_failure("not every criterion was scored"))
    reasons = [
        format_reason(criterion, score)
        for criterion in rubric.criteria
        if isinstance(score := scores.get(criterion.id), Score) and score.explanation
    ]
    probability = _derive_probability(rubric, scores)
    return Score(value=is_accepted, probability=probability, explanation="\n".join(reasons))


def format_reason(criterion: Criterion, score: Score) -> str:
    """Return the judge's own words on `criterion`, or else only that it is not met."""
    is_default = score.explanation == criterion.requirement
    return f"{criterion.label} is not met." if is_default else score.explanation


def build_judgment(case: Case, scores: CriterionScores, call_keys: Sequence[str] = ()) -> Judgment:
    """Return the judgment of `case` whose verdict follows from the criteria's `scores`."""
    overall = derive_overall_score(case.rubric or DEFAULT_RUBRIC, scores)
    return Judgment(overall=overall, criteria=scores, call_keys=tuple(call_keys))


def _derive_probability(rubric: Rubric, scores: CriterionScores) -> float | None:
    """Return the highest cutoff on the criteria's probabilities at which `rubric` accepts.

    If it needs every criterion, that is the lowest probability. A check counts as 0 or 1.
    """
    if not any(isinstance(s, Score) and s.probability is not None for s in scores.values()):
        return None
    probabilities = {}
    for id_, score in scores.items():
        if isinstance(score, Failure) or (score.probability is None and not score.is_from_check):
            return None
        probabilities[id_] = float(score.value if score.probability is None else score.probability)
    for cutoff in sorted(probabilities.values(), reverse=True):
        if rubric.accepts({id_ for id_, value in probabilities.items() if value >= cutoff}):
            return cutoff
    return None


# The attribute of `Score` under each key of a criterion in result.json.
_STORED_ATTRIBUTES = {
    "met": "is_met",
    "fix": "explanation",
    "level": "level",
    "quote": "quote",
    "quote_found": "quote_found",
    "by_code": "is_from_check",
    "probability": "probability",
}


def _encode_score(score: Score) -> dict[str, Any]:
    return {key: getattr(score, name) for key, name in _STORED_ATTRIBUTES.items()}


def _decode_score(stored: Any) -> Any:
    match stored:
        case {"met": None}:
            return UNSCORED
        case {"met": is_met}:
            fields = {
                name: stored[key] for key, name in _STORED_ATTRIBUTES.items() if key in stored
            }
            return fields | {"value": is_met}
    return stored


def _encode_judgment(judgment: Judgment) -> dict[str, Any]:
    return {
        "verdict": judgment.verdict,
        "marks": {id_: _encode_score(score) for id_, score in judgment.scores.items()},
        "failure": judgment.failure_text,
        "unattributed": list(judgment.unattributed_issues),
        "calls": list(judgment.call_keys),
        "rating": judgment.rating,
    }


def _decode_judgment(stored: Any) -> Any:
    """Only the first failure's message is stored, so every unscored criterion gets that one."""
    match stored:
        case {"verdict": "accept" | "revise" | None, "marks": {**marks}, "failure": str(text)}:
            kinds = (kind for kind in FailureKind if text.startswith(str(Failure(kind, ""))))
            failure = Failure(next(kinds, FailureKind.PARSE_ERROR), text)
            overall = {"value": stored["verdict"] == "accept", "rating": stored.get("rating")}
            scores = {id_: _decode_score(score) for id_, score in marks.items()}
            return {
                "overall": overall if stored["verdict"] else failure,
                "criteria": {id_: failure if s is UNSCORED else s for id_, s in scores.items()},
                "unattributed_issues": stored.get("unattributed"),
                "call_keys": stored.get("calls"),
            }
    return stored


StoredScore = Annotated[Score, BeforeValidator(_decode_score), PlainSerializer(_encode_score)]
StoredJudgment = Annotated[
    Judgment, BeforeValidator(_decode_judgment), PlainSerializer(_encode_judgment)
]
"""The types of a result's fields. They keep the keys that result.json has in format 1."""
