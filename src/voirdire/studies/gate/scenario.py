"""Scenario files, with each case's expected verdict and route, and their recorded fixtures."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, StrictBool, model_validator

from voirdire.answers.decision import Reason, Verdict
from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.data.documents import read_document
from voirdire.data.validation import StrictModel, validate_input
from voirdire.grading.fallback import AnswerExtractor
from voirdire.grading.records import (
    JUDGE_FAILURES,
    ExtractedAnswer,
    ExtractionFailure,
    GradingCase,
    GradingOptions,
    JudgeReason,
    Route,
)

_GoldText = Annotated[str, Field(pattern=r"\S")]
_Golds = _GoldText | Annotated[list[_GoldText], Field(min_length=1)]

_REASONS = [str(reason) for reason in (*JudgeReason, *Reason)]


class AuthoritySettings(StrictModel):
    canonical: _Golds | None = None
    """The gold of every case that has none of its own."""
    question: str | None = None
    numeric_tolerance: str | None = None
    relative_tolerance: str | None = None
    locale: str | None = None
    kind: str | None = None
    """The kind of every gold; inferred if omitted."""
    literal: bool = True
    """Number words and hedged answers go to the judge. False routes them as `grade` does."""

    @property
    def rules(self) -> GradingOptions:
        # grounded-judge-gate compares exactly by default, and so rejects a rounded value.
        tolerance = self.numeric_tolerance or ("0" if self.literal else None)
        return GradingOptions(
            tolerance, self.relative_tolerance, self.locale, self.literal, self.kind
        )

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        try:
            self.rules.validate()
        except InvalidInputError as error:
            raise ValueError(str(error)) from None
        return self


class JudgeSettings(StrictModel):
    enabled: bool = True
    adapter: Literal["recorded", "live"] = "recorded"
    fixture: str | None = None
    """The recorded replies, relative to the scenario file."""

    @model_validator(mode="after")
    def _validate_fixture(self) -> Self:
        if self.enabled and self.adapter == "recorded" and not self.fixture:
            raise ValueError("a recorded judge needs a 'fixture'")
        return self


class CaseExpectation(StrictModel):
    verdict: Verdict
    route: Route
    grounded: str | None = None
    """The value that the judge proposed. Left out, the judge must have proposed none."""
    reason: str | None = None

    @model_validator(mode="after")
    def _validate_reason(self) -> Self:
        if self.reason is not None:
            _check_name("reason", self.reason, _REASONS)
        return self


class ScenarioCase(StrictModel):
    id: Annotated[str, Field(min_length=1)]
    answer: str
    expect: CaseExpectation
    gold: _Golds | None = None
    question: str | None = None
    label: bool | None = None
    """Whether the answer is truly right; without one, whether the contract accepts it."""
    note: str = ""

    @property
    def is_correct(self) -> bool:
        return self.expect.verdict is Verdict.ACCEPT if self.label is None else self.label


class TotalsExpectation(StrictModel):
    route_min: dict[str, NonNegativeInt] = Field(default_factory=dict)
    reason_max: dict[str, NonNegativeInt] = Field(default_factory=dict)

    @property
    def reason_limits(self) -> dict[str, int]:
        return {str(reason): 0 for reason in JUDGE_FAILURES} | self.reason_max

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        # A limit on a misspelt name could never fire.
        for name in self.route_min:
            _check_name("route", name, list(Route))
        for name in self.reason_max:
            _check_name("reason", name, _REASONS)
        return self


class Scenario(StrictModel):
    version: Literal["1", 1] = 1
    scenario: str
    description: str = ""
    authority: AuthoritySettings = Field(default_factory=AuthoritySettings)
    judge: JudgeSettings = Field(default_factory=lambda: JudgeSettings(enabled=False))
    cases: Annotated[list[ScenarioCase], Field(min_length=1)]
    expect_totals: TotalsExpectation = Field(default_factory=TotalsExpectation)

    def build_grading_case(self, case: ScenarioCase) -> GradingCase:
        """Return `case` with the gold and the question that it inherits from the scenario."""
        gold = case.gold or self.authority.canonical or ""
        return GradingCase(case.answer, gold, case.question or self.authority.question)

    @model_validator(mode="after")
    def _validate_cases(self) -> Self:
        [(most_common_id, count)] = Counter(case.id for case in self.cases).most_common(1)
        if count > 1:
            raise ValueError(f"{count} cases have the id '{most_common_id}'")
        for case in self.cases:
            if not self.build_grading_case(case).gold:
                raise ValueError(f"case '{case.id}' has no 'gold', and 'authority' no 'canonical'")
        return self


def read_scenario(path: Path) -> Scenario:
    return validate_input(Scenario, read_document(path), file=path)


def _check_name(kind: str, name: str, valid_names: list[str]) -> None:
    if name not in valid_names:
        raise ValueError(f"has the unknown {kind} '{name}'. {suggest_name(name, valid_names)}")


# Fixtures: a judge's recorded extractions, so that a scenario runs with no model


class _FixtureEntry(StrictModel):
    model_config = ConfigDict(extra="ignore")  # people keep notes in their fixtures

    equivalent: StrictBool
    extracted: str | None = None
    span: str | None = None
    answer_sha256: str | None = None


def read_fixture(path: Path) -> Mapping[str, Any]:
    fixture = read_document(path)
    if not isinstance(fixture, dict):
        raise InvalidInputError(
            "should be an object that maps each case's id to a reply", file=path
        )
    return fixture


def create_recorded_extractor(entry: object) -> AnswerExtractor:
    """Return an extractor that replays `entry`. An invalid entry is a failure, never a decline."""

    async def extract_answer(
        response: str, question: str | None
    ) -> ExtractedAnswer | ExtractionFailure:
        match entry:
            case None:
                return ExtractionFailure(
                    JudgeReason.ERROR, "the fixture has no entry for this case"
                )
            case {"timeout": True}:
                return ExtractionFailure(JudgeReason.TIMEOUT, "the recorded call timed out")
            case {"timeout": timeout} if timeout not in (False, None):
                return ExtractionFailure(
                    JudgeReason.ERROR, "its 'timeout' is neither true nor false"
                )
            case {"error": error} if error:
                return ExtractionFailure(JudgeReason.ERROR, f"the recorded call failed ({error})")
        try:
            parsed = validate_input(_FixtureEntry, entry, file="the fixture's entry")
        except InvalidInputError as error:
            return ExtractionFailure(JudgeReason.ERROR, str(error))
        if parsed.answer_sha256 not in (None, _compute_digest(response, question)):
            detail = "the answer or question was edited after this was recorded; record it again"
            return ExtractionFailure(JudgeReason.ERROR, detail)
        return ExtractedAnswer(
            parsed.equivalent, parsed.extracted, parsed.span, bool(parsed.answer_sha256)
        )

    return extract_answer


def is_stale(entry: object, case: GradingCase) -> bool:
    """Return True if `entry` was recorded for another text. A hand-written one has no digest."""
    digest = entry.get("answer_sha256") if isinstance(entry, dict) else None
    return digest not in (None, _compute_digest(case.response, case.question))


def build_fixture_entry(extraction: ExtractedAnswer, case: GradingCase) -> dict[str, Any]:
    return {
        "equivalent": extraction.is_claimed,
        "extracted": extraction.value,
        "span": extraction.quote,
        "answer_sha256": _compute_digest(case.response, case.question),
    }


def _compute_digest(response: str, question: str | None) -> str:
    return hashlib.sha256(json.dumps([question, response]).encode()).hexdigest()
