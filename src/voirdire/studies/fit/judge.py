"""A judge fitted to labels: the data in `judge.json`, and the scorer that applies it.

A threshold, a panel and a cascade are all a list of stages. Each stage is a logistic model of some
judges' ratings, and the first stage that is confident enough decides.
"""

import ast
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from math import isnan, nan
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr, field_serializer, model_validator

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath
from voirdire.data.documents import read_document
from voirdire.data.project import CriticDesign, Project
from voirdire.data.rubric import Rubric
from voirdire.data.table import encode_values, is_file_source
from voirdire.data.validation import StrictModel, validate_input
from voirdire.judges.custom import PromptScorer
from voirdire.judges.judge import (
    ScorerContext,
    find_scorer_kind,
    load_member_scorer,
    load_scorer,
    load_source_function,
    select_rubric,
    takes_rubric,
)
from voirdire.judges.scales import (
    BINARY_SCALE,
    CHOICE_SCALE,
    UNKNOWN_SCALE,
    Scale,
    parse_cell,
    parse_level,
)
from voirdire.judges.scorer import ABSTENTION, Case, Judgment, Score, Scorer
from voirdire.judges.table import split_passages
from voirdire.judges.verdicts import normalize_token
from voirdire.models.calls import Failure, FailureKind
from voirdire.models.client import ModelClient
from voirdire.models.dependencies import WRITTEN, hash_file, list_local_files
from voirdire.models.registry import HOSTED_PROVIDERS, NATIVE_PROVIDERS, ModelRegistry
from voirdire.stats.agreement import Floats
from voirdire.stats.label_model import find_missing_codes
from voirdire.studies.tables import record_failure_code, remove_thousands_separators

GRADER_SOURCE = "grader"
"""The name under which the rule-based grader is one of the judges."""

_MIN_PROBABILITY = 1e-6  # Bounds the logit of a probability of 0 or 1.
_MIN_SCALE_CHECK_COUNT = 10

type Transform = Literal["identity", "logit"]


class ColumnMember(StrictModel):
    """A judge whose ratings are recorded in the table's column of the same name."""

    kind: Literal["column"] = "column"
    minimum: float
    maximum: float
    """A number outside this range is a failed judgment."""
    words: dict[str, float] = {}
    """Ratings of the column's own words, beyond the usual ones for a verdict or a pick."""
    has_large_integers: bool = False
    """If True, "2,890" is 2890 and not 2.89."""

    def parse_cell(self, cell: object, scale: Scale) -> float:
        """Return the rating in `cell`, or NaN. `scale` is that of the fitted judge."""
        rating: float | None
        cell = remove_thousands_separators(cell) if self.has_large_integers else cell
        if isinstance(cell, int | float) and not self.words:
            rating = cell
        elif (token := normalize_token(cell)) in self.words:
            return self.words[token]
        elif (rating := parse_level(token)[0]) is None:
            rating = parse_cell(token, scale)
        return nan if rating is None or not self.minimum <= rating <= self.maximum else rating


class LiveMember(StrictModel):
    """A judge that is run. The server's address and key come from the run, and are not stored."""

    kind: Literal["live"] = "live"
    source: str | None = None
    """FILE.py:FUNCTION, module:function or `grader`. None with no `template` is the built-in."""
    digest: str | None = None
    """The hash of a function's code when it was fitted. None skips the comparison."""
    files: dict[str, str] | None = None
    """The hash of each data file that the function read, by path from the working directory."""
    fitted: FittedJudge | None = None
    """A copy of a fitted judge, since a later run may overwrite its file."""
    template: str | None = None
    rubric: Rubric | None = None
    # The weights hold only for the model and settings that they were fitted to.
    model: str | None = None
    needs_base_url: bool | None = None
    critic_design: CriticDesign | None = None
    critic_temp: float | None = None

    @field_serializer("rubric")
    def _serialize_rubric(self, rubric: Rubric | None) -> dict[str, Any] | None:
        return None if rubric is None else rubric.to_dict()


class Term(StrictModel):
    """One rating's contribution to a stage's log-odds."""

    judge: str
    part: str = ""
    """A criterion's id, or `swapped` for a pair in reverse order. Empty for the overall rating."""
    low: float
    high: float
    """A rating is clipped to the range that was seen in fitting."""
    transform: Transform = "identity"
    weight: float
    if_failed: float
    """The contribution when the judge gives no rating."""


class Stage(StrictModel):
    """Log-odds of a pass (or of A): `intercept` plus each term's contribution."""

    intercept: float
    terms: list[Term] = Field(min_length=1)
    min_log_odds: float = 0.0
    """It decides only where the absolute log-odds reach this."""
    tie_log_odds: float = 0.0
    """For pairs, absolute log-odds below this are a tie."""

    @property
    def judges(self) -> list[str]:
        return list(dict.fromkeys(term.judge for term in self.terms))

    def compute_cut(self) -> float | None:
        """Return the rating at which the verdict changes, if the stage reads only one."""
        [term, *others] = self.terms
        if others or not term.weight:
            return None
        cut = -self.intercept / term.weight
        return float(convert_to_probability(cut)) if term.transform == "logit" else cut


class FittedJudge(StrictModel):
    """The content of `judge.json`. Any `judge` option accepts it."""

    kind: Literal["fitted_judge"] = "fitted_judge"
    judge_format: Literal[1] = 1
    method: Literal["threshold", "panel", "cascade", "prompt"]
    is_pairwise: bool = False
    judges: dict[str, Annotated[ColumnMember | LiveMember, Field(discriminator="kind")]]
    stages: list[Stage]
    """A stage is skipped if all its judges fail. A case that no stage decides goes to a person."""
    _scorers: dict[str, Scorer] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _validate_judge_names(self) -> Self:
        for name in {name for stage in self.stages for name in stage.judges} - self.judges.keys():
            raise ValueError(f"has a term for '{name}', which is not in 'judges'")
        return self

    @property
    def scale(self) -> Scale:
        return CHOICE_SCALE if self.is_pairwise else BINARY_SCALE

    def get_rating_ranges(self) -> dict[str, tuple[float, float]]:
        """Return each judge's lowest and highest overall rating on the training rows."""
        terms = (term for stage in self.stages for term in stage.terms)
        return {term.judge: (term.low, term.high) for term in terms if not term.part}

    def attach_scorers(self, scorers: Mapping[str, Scorer]) -> Self:
        """Return a copy that runs `scorers` as its live judges, which need not be importable."""
        judge = self.model_copy()
        judge._scorers = dict(scorers)
        return judge


def convert_to_probability(log_odds: Floats | float) -> Floats:
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)


def apply_transform(ratings: Floats, transform: Transform) -> Floats:
    if transform == "identity":
        return ratings
    probabilities = np.clip(ratings, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.asarray(np.log(probabilities / (1 - probabilities)))


class StageArrays:
    """A stage's terms as arrays, to score one case or a whole table."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.keys = [(term.judge, term.part) for term in stage.terms]
        self._low, self._high, self._weights, self._if_failed, self._is_logit = np.array(
            [(t.low, t.high, t.weight, t.if_failed, t.transform == "logit") for t in stage.terms]
        ).T

    def compute_log_odds(self, ratings: Floats) -> Floats:
        """Return each row's log-odds from its ratings of `keys`; NaN if all of them are NaN."""
        values = np.minimum(np.maximum(ratings, self._low), self._high)
        if self._is_logit.any():
            values = np.where(self._is_logit, apply_transform(values, "logit"), values)
        is_failed = np.isnan(ratings)
        total = np.where(is_failed, self._if_failed, values * self._weights).sum(axis=-1)
        return np.asarray(np.where(is_failed.all(axis=-1), nan, self.stage.intercept + total))


def classify_log_odds(log_odds: Floats, tie_log_odds: float) -> Floats:
    """Return 1 for a pass or A, 0 for a fail or B, and 0.5 for a tie."""
    return np.where(np.abs(log_odds) < tie_log_odds, 0.5, log_odds > 0)


@dataclass(frozen=True, kw_only=True)
class MemberRatings:
    """What one judge said about one case."""

    values: dict[str, float]
    """By `Term.part`. A probability where the judge gives one. A failed part is left out."""
    judgments: Sequence[Judgment] = ()


async def collect_member_ratings(
    client: ModelClient, scorer: Scorer, case: Case, *, repeat_index: int = 0
) -> MemberRatings:
    """Run a live judge on `case`, and a pairwise one in both orders."""
    judgments = [await scorer.score_case(client, case, repeat_index=repeat_index)]
    scores = {"": judgments[0].overall}
    if len(judgments[0].criteria) > 1:
        scores |= judgments[0].criteria
    if scorer.scale.kind == "pick":
        swapped = replace(case, outputs=case.outputs[::-1])
        judgments.append(await scorer.score_case(client, swapped, repeat_index=repeat_index))
        scores["swapped"] = judgments[1].overall
    values = {}
    for part, score in scores.items():
        if isinstance(score, Score) and score.value != ABSTENTION:
            value = scorer.scale.encode_value(score.value) if score.number is None else score.number
            values[part] = 1 - value if part == "swapped" and len(judgments) == 2 else value
    return MemberRatings(values=values, judgments=judgments)


def estimate_member_calls(scorer: Scorer, case: Case) -> int:
    """Return the most calls that `collect_member_ratings` makes."""
    return scorer.estimate_calls(case) * (2 if scorer.scale.kind == "pick" else 1)


class GraderScorer:
    """The rule-based grader, with the case's reference as the gold answer."""

    name = GRADER_SOURCE
    scale = BINARY_SCALE
    required_fields = frozenset({"draft", "reference"})
    roles = ()

    def estimate_calls(self, case: Case) -> int:
        return 0

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        from voirdire.grading.rules import grade  # slow to import, and rarely a member

        if not (golds := list(split_passages(case.metadata.get("reference", case.reference)))):
            return Judgment(overall=Score(value=ABSTENTION))
        graded = grade(case.draft, golds, case.input)
        value = graded.verdict == "accept" if graded.is_decided_by_rules else ABSTENTION
        return Judgment(overall=Score(value=value, explanation=graded.explanation))


@dataclass(frozen=True, kw_only=True)
class FittedScorer:
    """Applies a `FittedJudge`. A live judge is called only when a stage needs it."""

    judge: FittedJudge
    scorers: Mapping[str, Scorer]
    """The live judges, by name."""
    stages: Sequence[StageArrays]

    @property
    def name(self) -> str:
        return f"fitted {self.judge.method}"

    @property
    def scale(self) -> Scale:
        return self.judge.scale

    @property
    def required_fields(self) -> frozenset[str]:
        fields = {field for scorer in self.scorers.values() for field in scorer.required_fields}
        columns = self.judge.judges.keys() - self.scorers.keys()
        return frozenset(fields | columns)

    @property
    def roles(self) -> list[str]:
        return sorted({role for scorer in self.scorers.values() for role in scorer.roles})

    @cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        return self.judge.get_rating_ranges()

    def estimate_calls(self, case: Case) -> int:
        return sum(estimate_member_calls(scorer, case) for scorer in self.scorers.values())

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        # Each live judge has the rubric that it was fitted with.
        case = replace(case, rubric=None, criteria=())
        ratings: dict[str, MemberRatings] = {}
        score = None
        for arrays in self.stages:
            for name in arrays.stage.judges:
                if name not in ratings:
                    ratings[name] = await self._rate_case(client, name, case, repeat_index)
            values = np.array([ratings[name].values.get(part, nan) for name, part in arrays.keys])
            log_odds = arrays.compute_log_odds(values)
            if abs(log_odds) >= arrays.stage.min_log_odds:
                unrated = [name for name in arrays.stage.judges if not ratings[name].values]
                score = self._build_score(log_odds, arrays.stage, unrated)
                break
        judgments = [judgment for rated in ratings.values() for judgment in rated.judgments]
        call_keys = tuple(key for judgment in judgments for key in judgment.call_keys)
        if score is None:
            failures = [judgment.failure for judgment in judgments if judgment.failure]
            is_unrated = ratings and not any(rated.values for rated in ratings.values())
            if is_unrated and (failures or not judgments):
                empty = Failure(FailureKind.PARSE_ERROR, f"no rating in {', '.join(ratings)}")
                return Judgment(overall=next(iter(failures), empty), call_keys=call_keys)
            score = Score(value=ABSTENTION, explanation="No stage is confident enough.")
        return Judgment(overall=score, call_keys=call_keys)

    async def _rate_case(
        self, client: ModelClient, name: str, case: Case, repeat_index: int
    ) -> MemberRatings:
        member = self.judge.judges[name]
        if isinstance(member, LiveMember):
            scorer = self.scorers[name]
            rated = await collect_member_ratings(client, scorer, case, repeat_index=repeat_index)
            rating, fitted_range = rated.values.get("", nan), self._ranges.get(name, ())
            if not find_missing_codes(np.array([*fitted_range, rating]))[-1]:
                return rated
            judgment = replace(rated.judgments[0], overall=record_failure_code(client, rating))
            return MemberRatings(values={}, judgments=[judgment])
        if name not in case.metadata:
            raise InvalidInputError(
                f"the fitted judge reads the column '{name}', which these cases do not have. "
                "A judge fitted on recorded ratings cannot judge new drafts"
            )
        rating = member.parse_cell(case.metadata[name], self.scale)
        return MemberRatings(values={} if isnan(rating) else {"": rating})

    def _build_score(self, log_odds: Floats, stage: Stage, unrated: Sequence[str]) -> Score:
        rating = float(classify_log_odds(log_odds, stage.tie_log_odds))
        return Score(
            value=CHOICE_SCALE.get_class_name(rating) if self.judge.is_pairwise else bool(rating),
            probability=float(convert_to_probability(log_odds)),
            explanation=f"No valid rating from {', '.join(unrated)}." if unrated else "",
        )


def load_fitted_scorer(source: Any, context: ScorerContext) -> FittedScorer:
    """Return the scorer of a fitted judge.

    Args:
        source: A `FittedJudge`, or the path of a `judge.json`.
        context: The project and the table in which its live judges are loaded.
    """
    if isinstance(source, FittedJudge):
        return _build_fitted_scorer(source, context)
    judge = _read_fitted_judge(source, context.project)
    try:
        return _build_fitted_scorer(judge, context)
    except InvalidInputError as error:
        raise InvalidInputError(str(error), file=str(source)) from None


def _read_fitted_judge(source: StrPath, project: Project) -> FittedJudge:
    path = project.resolve_path("judge", str(source))
    judge = validate_input(FittedJudge, read_document(path), file=path)
    for member in judge.judges.values():
        if isinstance(member, LiveMember) and Path(member.source or "").resolve() == path.resolve():
            raise InvalidInputError("has itself as a source. Fit the original judge", file=path)
    return judge


def _build_fitted_scorer(judge: FittedJudge, context: ScorerContext) -> FittedScorer:
    for name, member in judge.judges.items():
        if context.judges_new_drafts and isinstance(member, ColumnMember):
            raise InvalidInputError(
                f"the fitted judge reads the recorded column '{name}', which has no ratings of "
                "new drafts. Fit it with judges that run"
            )
    for name, fitted_range in judge.get_rating_ranges().items():
        cells = context.table.find_column(name) if context.table else None
        if cells and isinstance(member := judge.judges[name], ColumnMember):
            codes, values = encode_values(cells)
            ratings = np.array([member.parse_cell(value, judge.scale) for value in values])[codes]
            _check_column_scale(name, ratings[~np.isnan(ratings)], *fitted_range)
    scorers = {
        name: judge._scorers.get(name)
        or load_live_member(member, context, is_pairwise=judge.is_pairwise)
        for name, member in judge.judges.items()
        if isinstance(member, LiveMember)
    }
    return FittedScorer(judge=judge, scorers=scorers, stages=list(map(StageArrays, judge.stages)))


def _check_column_scale(name: str, ratings: Floats, low: float, high: float) -> None:
    """Raise `InvalidInputError` if `ratings` are on another scale than `low` to `high`.

    One cell cannot show that: 0.9 is a valid rating from 0 to 100, and 7 is near 1 to 5.
    """
    if not (len(ratings) and low >= 0 and 3 <= high <= 100):
        return
    maximum = ratings.max()
    is_conclusive = len(ratings) >= _MIN_SCALE_CHECK_COUNT and len(np.unique(ratings)) > 2
    is_smaller = maximum <= max(1, high / 10)
    is_larger = high <= 10 and not (ratings % 1).any() and np.mean(ratings > high + 1) > 0.25
    if (is_conclusive and (is_smaller or is_larger)) or 0 < maximum < 1 <= low:
        raise InvalidInputError(
            f"the judge was fitted on ratings from {low:g} to {high:g}, but the column '{name}' "
            f"runs from {ratings.min():g} to {maximum:g}. Convert it to that scale, or fit again"
        )


def describe_member(
    source: Any, context: ScorerContext, rubric_path: StrPath | None, *, is_pairwise: bool
) -> LiveMember:
    """Return all that `judge.json` needs to run the judge `source` again."""
    project = context.project
    if source == GRADER_SOURCE:
        return LiveMember(source=GRADER_SOURCE)
    if find_scorer_kind(source) == "fitted":
        is_loaded = isinstance(source, FittedJudge)
        return LiveMember(fitted=source if is_loaded else _read_fitted_judge(source, project))
    model, role = _find_judge_model(project), "judge"
    if isinstance(source, str) and source.partition(":")[0] in NATIVE_PROVIDERS + HOSTED_PROVIDERS:
        model, role, source = source, source, None
    kind = find_scorer_kind(source)
    uses_rubric = not is_pairwise and takes_rubric(project, source, rubric_path)
    template, reference = None, None
    if kind == "prompt":
        scorer = load_scorer(source, replace(context, scale=UNKNOWN_SCALE))
        assert isinstance(scorer, PromptScorer)
        template = scorer.template
    elif source is not None:
        reference = _locate_source(source, project)
    return LiveMember(
        source=reference,
        digest=_compute_source_digest(source, project) if kind == "function" else None,
        template=template,
        rubric=select_rubric(project, source, rubric_path) if uses_rubric else None,
        model=model,
        needs_base_url=_has_base_url(project, role) if model else None,
        critic_design=project.config.critic_design,
        critic_temp=project.config.critic_temp,
    )


def _locate_source(source: Any, project: Project) -> str:
    """Return `source` as FILE.py:FUNCTION, with a path from the working directory."""
    if not is_file_source(source):
        if not inspect.isfunction(source):
            return f"<{type(source).__name__} object>"
        return f"{os.path.relpath(source.__code__.co_filename)}:{source.__qualname__}"
    location, _, name = str(source).rpartition(":")
    is_in_project = (
        location and not Path(location).exists() and (project.directory / location).is_file()
    )
    return f"{project.directory / location}:{name}" if is_in_project else str(source)


def load_live_member(
    member: LiveMember, context: ScorerContext, *, is_pairwise: bool, source: Any = None
) -> Scorer:
    """Return the scorer of `member`, or of a callable `source` with the member's settings."""
    if member.source == GRADER_SOURCE:
        return GraderScorer()
    if member.fitted:
        return _build_fitted_scorer(member.fitted, context)
    project = context.project
    if member.digest and source is None and (change := _find_change(member, project)):
        raise InvalidInputError(
            f"{change} changed after the judge was fitted. Run `fit` again or, if its ratings are "
            "the same, delete its `digest` from judge.json"
        )
    settings = member.model_dump(include={"critic_design", "critic_temp"}, exclude_none=True)
    changed = {
        key: value for key, value in settings.items() if value != getattr(project.config, key)
    }
    context = replace(
        context,
        project=replace(project, config=project.config.model_copy(update=changed)),
        scale=CHOICE_SCALE if is_pairwise else UNKNOWN_SCALE,
        role=_select_role(member, project),
    )
    return load_member_scorer(context, source or member.template or member.source, member.rubric)


def _find_change(member: LiveMember, project: Project) -> str | None:
    """Describe the code or data file of the function `member` that differs from its stored hash."""
    if _compute_source_digest(member.source, project) != member.digest:
        return f"the code of {member.source}"
    for path, digest in (member.files or {}).items():
        if hash_file(Path(path)) != digest:
            return f"the file {path}, which {member.source} reads,"
    return None


def record_data_files(member: LiveMember, source: Any, project: Project) -> LiveMember:
    """Return `member` with the digests of the files that its function, `source`, has read.

    Code has its own digest. Outputs and hidden files, such as `.env`, are omitted.
    """
    if member.digest is None:
        return member
    opened_files = load_source_function(source, project).opened_files
    paths = {Path(os.path.relpath(file)): digest for file, digest in opened_files.items()}
    files = {
        path.as_posix(): digest
        for path, digest in sorted(paths.items())
        if digest != WRITTEN
        and path.suffix != ".py"
        and path.is_file()
        and not any(part.startswith(".") and part != ".." for part in path.parts)
    }
    return member.model_copy(update={"files": files or None})


def _compute_source_digest(source: Any, project: Project) -> str | None:
    """Hash a judge function's file and its local imports, ignoring comments and formatting."""
    files = list_local_files(load_source_function(source, project).function)
    codes = sorted(
        ast.unparse(ast.parse(file.read_bytes())) for file in files if file.suffix == ".py"
    )
    return sha256("\0".join(codes).encode()).hexdigest()[:16] if codes else None


def _select_role(member: LiveMember, project: Project) -> str:
    """Return the role or model name that reaches the model to which `member` was fitted."""
    role = member.model if member.model and member.model != _find_judge_model(project) else "judge"
    # Without this check, drafts meant for a private server would go to the provider's public one.
    if member.needs_base_url and not _has_base_url(project, role):
        raise InvalidInputError(
            f"the judge was fitted with {member.model} on a server of your own. "
            f"Give that `model`, and the server's `base_url`"
        )
    return role


def _has_base_url(project: Project, role: str) -> bool:
    """Return True if the options or the config give a server for `role`, or for a model name."""
    return bool(ModelRegistry.from_project(project).get_settings(role).urls)


def _find_judge_model(project: Project) -> str | None:
    """Return the name of the model that has the role `judge`, if one is configured."""
    with suppress(InvalidInputError):
        return str(ModelRegistry.from_project(project)["judge"])
    return None
