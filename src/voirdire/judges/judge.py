"""The registry of every kind of judge, and the rubric judge that applies one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, NamedTuple, Self

from voirdire.core.errors import InvalidInputError, StudyNotApplicableError
from voirdire.core.storage import StrPath, get_format_suffix
from voirdire.data.documents import open_text
from voirdire.data.project import Project
from voirdire.data.records import Draft
from voirdire.data.rows import TABLE_FORMATS
from voirdire.data.rubric import Rubric
from voirdire.data.table import Table, is_file_source
from voirdire.judges.builtin import CriteriaScorer, PairwiseScorer
from voirdire.judges.custom import (
    FunctionScorer,
    PromptScorer,
    check_placeholders,
    check_template,
    find_placeholders,
    infer_template_scale,
    list_parameters,
    read_verdict_table,
)
from voirdire.judges.guards import CHECK_ARGUMENTS, run_check
from voirdire.judges.scales import BINARY_SCALE, CHOICE_SCALE, Scale, is_unknown_scale
from voirdire.judges.scorer import (
    Case,
    Judgment,
    Score,
    Scorer,
    build_judgment,
    create_parse_failure,
    derive_overall_score,
    format_reason,
)
from voirdire.judges.table import EVIDENCE_COLUMNS, STANDARD_FIELDS, is_hidden_column
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.models.functions import UserFunction, load_function
from voirdire.models.registry import ModelRegistry

JudgeSource = StrPath | Callable[..., Any] | Scorer
"""Anything that an entry of `SCORER_KINDS` matches."""

_METRIC_LIBRARIES = {"deepeval", "ragas", "pydantic_evals", "autoevals", "inspect_ai", "mlflow"}
TEMPLATE_FORMATS = (".txt", ".md", ".prompt", ".tmpl", ".j2", ".jinja")


@dataclass(frozen=True, kw_only=True)
class ScorerContext:
    """What a scorer is built from, besides its source."""

    project: Project
    scale: Scale = BINARY_SCALE
    role: str = "judge"
    rubric: Rubric | None = None
    drafts: Sequence[Draft] | None = None
    """The drafts that a table of verdicts names by id."""
    table: Table | None = None
    """The table whose columns a function or a prompt may take by name."""
    hidden_columns: Collection[str] = ()
    """The columns of `table` that it may not take, besides `label`."""
    has_tasks: bool = True
    """False if `table` gives its rows no task."""
    judges_new_drafts: bool = False
    """True if the study writes drafts, to which the ratings recorded in `table` do not apply."""

    def select_columns(self, names: Iterable[str], required: Collection[str]) -> list[str] | None:
        """Return those of `names` that are visible columns; None if there is no table.

        Raises:
            InvalidInputError: One of `required` is hidden or missing.
        """
        if (table := self.table) is None:
            if missing := [name for name in EVIDENCE_COLUMNS if name in required]:
                raise InvalidInputError(f"the judge reads '{missing[0]}', and no draft has one")
            return None
        columns = []
        for name in sorted(set(names) - (STANDARD_FIELDS - set(EVIDENCE_COLUMNS))):
            is_hidden = is_hidden_column(name, self.hidden_columns)
            if name in required and is_hidden:
                raise InvalidInputError(
                    f"a judge may not read the column '{name}'", file=table.name
                )
            if name in required:
                table.get_column(name, "the judge")
            if not is_hidden and table.find_column(name) is not None:
                columns.append(name)
        return columns

    @property
    def model_settings(self) -> dict[str, Any]:
        """The fields of a `ModelScorer`."""
        config = self.project.config
        return {"role": self.role, "temperature": config.critic_temp, "seed": config.critic_seed}


class ScorerKind(NamedTuple):
    matches_source: Callable[[Any], bool]
    build_scorer: Callable[[Any, ScorerContext], Scorer]


def find_scorer_kind(source: JudgeSource | None) -> str:
    """Return the key of the first entry of `SCORER_KINDS` that matches `source`."""
    return next(name for name, kind in SCORER_KINDS.items() if kind.matches_source(source))


def load_scorer(source: JudgeSource | None, context: ScorerContext) -> Scorer:
    """Return the scorer that `source` names, or the built-in one if `source` is None."""
    return SCORER_KINDS[find_scorer_kind(source)].build_scorer(source, context)


def _build_builtin(_source: None, context: ScorerContext) -> Scorer:
    if context.scale.kind == "pick":
        return PairwiseScorer(**context.model_settings)
    has_levels = context.rubric and context.rubric.has_levels
    name = "the per-criterion judge" if has_levels else "the built-in judge"
    design = context.project.config.critic_design
    return CriteriaScorer(name=name, design=design, **context.model_settings)


def load_source_function(source: Any, project: Project) -> UserFunction:
    """Return the function that a `source` of the kind "function" names."""
    return load_function(
        source if callable(source) else str(source),
        directory=project.directory,
        accepts=lambda value: callable(value) or _is_library_metric(value),
    )


def _build_prompt(source: StrPath, context: ScorerContext) -> Scorer:
    name, template = "prompt", str(source)
    if not _is_template_text(source):
        path = context.project.resolve_path("judge", str(source))
        with open_text(path) as file:
            name, template = path.name, file.read()
    placeholders = find_placeholders(template)
    scorer = PromptScorer(
        name=name,
        template=template,
        scale=infer_template_scale(template, context.scale),
        columns=context.select_columns(placeholders, placeholders & {*EVIDENCE_COLUMNS}) or (),
        **context.model_settings,
    )
    check_template(scorer)
    if context.table is not None:
        check_placeholders(scorer, context.table)
    if "task" in placeholders and not (context.has_tasks or context.rubric):
        cause = "the table has no column for {task}. Name it with `task_column`"
        raise InvalidInputError(cause, file=name)
    return scorer


def _build_verdict_table(source: StrPath, context: ScorerContext) -> Scorer:
    path = context.project.resolve_path("judge", str(source))
    if context.drafts is None or context.rubric is None:
        cause = "a table of verdicts cannot judge new drafts; only `calibrate` takes one"
        raise StudyNotApplicableError(cause, file=path)
    return read_verdict_table(path, context.rubric, context.drafts)


def _build_function(source: Any, context: ScorerContext) -> Scorer:
    function = load_source_function(source, context.project)
    if _is_library_metric(function.function):
        return SCORER_KINDS["library metric"].build_scorer(function, context)
    parameters = list_parameters(function)
    is_pairwise = is_unknown_scale(context.scale) and parameters.keys() & {"draft_a", "draft_b"}
    scorer = FunctionScorer(
        function=function,
        scale=CHOICE_SCALE if is_pairwise else context.scale,
        columns=context.select_columns(parameters, list(filter(parameters.get, parameters))),
    )
    if "config" not in scorer.required_fields:
        return scorer
    return replace(scorer, config=_build_function_config(context.project, context.role))


def _build_function_config(project: Project, role: str) -> Mapping[str, Any]:
    """Return the config as a judge function expects it, with the model, URL and key of `role`.

    The config is part of the function's call keys, so what only steers a study is left out.
    """
    run_keys = {"concurrency", "timeout", "max_failed_calls", "models"}
    study_keys = {"calibrate", "attack", "patch", "compare", "trace", "shootout"}
    config = project.config.model_dump(mode="json", exclude=run_keys | study_keys)
    if "critic_design" not in project.config.model_fields_set:
        config["critic_design"] = "together"  # the value in the keys of logged calls
    model_registry = ModelRegistry.from_project(project)
    settings = model_registry.get_settings(role)
    config["provider_url"] = next(iter(settings.urls), None)
    config["api_key"] = next(iter(settings.secrets), None)
    if settings.model:
        model = model_registry[role]
        config |= {"model": model.name, "api_key": model.api_key}
        if model.provider == "ollama":
            config["provider_url"] = f"{model.urls[0]}/api/chat"
    if "ollama_url" in config:
        config["ollama_url"] = config["provider_url"]
    return config


def _has_format(source: Any, formats: Collection[str]) -> bool:
    return is_file_source(source) and get_format_suffix(source) in formats


def _is_template_text(source: Any) -> bool:
    return isinstance(source, str) and bool(find_placeholders(source))


def _is_fitted_judge(source: Any) -> bool:
    """Tell a fitted judge's file from a table of verdicts by the key that it starts with."""
    if not _has_format(source, [".json"]):
        return hasattr(source, "judge_format")
    if not Path(source).is_file():
        return Path(source).name == "judge.json"
    with open_text(Path(source)) as file:
        return '"judge_format"' in file.read(4096)


def _is_library_metric(source: Any) -> bool:
    libraries = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    # An Inspect AI scorer is a plain function with registry metadata.
    return bool(libraries & _METRIC_LIBRARIES) or hasattr(source, "__registry_info__")


def _build_lazily(target: str) -> Callable[[Any, ScorerContext], Scorer]:
    """Return a builder that imports `target`, which is in a higher layer, on first use."""
    return lambda source, context: resolve_name(f"voirdire.{target}")(source, context)


# The first match wins. tests/judges/test_contract.py needs an example of each.
SCORER_KINDS = {
    "built-in": ScorerKind(lambda source: source is None, _build_builtin),
    "library metric": ScorerKind(
        _is_library_metric, _build_lazily("integrations.metrics:build_scorer")
    ),
    "scorer": ScorerKind(lambda source: isinstance(source, Scorer), lambda source, _: source),
    "prompt": ScorerKind(
        lambda source: _is_template_text(source) or _has_format(source, TEMPLATE_FORMATS),
        _build_prompt,
    ),
    "fitted": ScorerKind(_is_fitted_judge, _build_lazily("studies.fit:load_fitted_scorer")),
    "verdict table": ScorerKind(
        lambda source: _has_format(source, TABLE_FORMATS), _build_verdict_table
    ),
    "function": ScorerKind(lambda _: True, _build_function),
}


@dataclass(frozen=True)
class Judge:
    """A scorer that judges a draft against a rubric.

    Args:
        rubric: The criteria, their checks, and how many must be met.
        scorer: Scores the criteria that no check decides. By default, the built-in judge.
        name: The judge's name in reports.
        project_directory: Where the files of the rubric's check functions are looked for.
    """

    rubric: Rubric
    scorer: Scorer = field(default_factory=CriteriaScorer)
    name: str = "the built-in judge"
    project_directory: Path = Path()

    def __post_init__(self) -> None:
        for function in self._check_functions.values():
            function.select_parameters(CHECK_ARGUMENTS)

    @property
    def scale(self) -> Scale:
        """Pass or fail, unless the scale of `scorer` is unknown: then it may give numbers."""
        return self.scorer.scale if is_unknown_scale(self.scorer.scale) else BINARY_SCALE

    @property
    def required_fields(self) -> frozenset[str]:
        has_checks = any(criterion.check for criterion in self.rubric.criteria)
        return self.scorer.required_fields | ({"draft", "task"} if has_checks else set())

    @property
    def roles(self) -> list[str]:
        return list(self.scorer.roles) if self.calls_per_draft else []

    @property
    def calls_per_draft(self) -> int:
        """The most calls that one judgment makes."""
        return self.estimate_calls(Case())

    def estimate_calls(self, case: Case) -> int:
        criteria = [
            criterion for criterion in self.rubric.criteria if not criterion.decided_by_code
        ]
        case = replace(case, rubric=self.rubric, criteria=criteria)
        return self.scorer.estimate_calls(case) if criteria else 0

    def replace_rubric(self, rubric: Rubric) -> Self:
        return replace(self, rubric=rubric)

    def copy_with_checks_only(self) -> Self:
        """Return a judge that accepts whatever the rubric's checks accept, with no call."""
        return replace(self, scorer=_AcceptingScorer())

    async def __call__(
        self, client: ModelClient, draft: str, task: str | None = None, *, sample: int = 0
    ) -> Judgment:
        """Judge one draft.

        Args:
            client: Makes and logs the calls.
            draft: The text to judge.
            task: What the draft answers. By default, the rubric's task.
            sample: Calls with the same index are replayed. Another index asks again.
        """
        case = Case(input=task or "", outputs=(draft,))
        return await self.score_case(client, case, repeat_index=sample)

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        case = replace(case, input=case.input or self.rubric.task, rubric=self.rubric)
        check_scores = await self._run_checks(client, case)
        criteria = [c for c in self.rubric.criteria if c.id not in check_scores]
        if not criteria:
            return build_judgment(case, check_scores)
        case = replace(case, criteria=criteria)
        judgment = await self.scorer.score_case(client, case, repeat_index=repeat_index)
        judgment = self._convert_to_verdict(client, judgment)
        if not check_scores:
            return judgment
        if judgment.criteria:
            scores = {
                id_: check_scores.get(id_) or judgment.criteria[id_] for id_ in self.rubric.ids
            }
            overall = derive_overall_score(self.rubric, scores)
            return replace(judgment, overall=overall, criteria=scores)
        # A judge of whole drafts: its accept stands for every criterion that no check decides.
        overall = judgment.overall
        if isinstance(overall, Score) and not isinstance(overall.value, bool):
            checked = derive_overall_score(self.rubric, check_scores)
            overall = checked if isinstance(checked, Score) and not checked.value else overall
        elif isinstance(overall, Failure) or overall.value:
            scores = {criterion.id: overall for criterion in criteria} | check_scores
            number = overall.number if isinstance(overall, Score) else None
            overall = derive_overall_score(self.rubric, scores)
            if isinstance(overall, Score) and overall.value:
                overall = replace(overall, rating=number)
        return replace(judgment, overall=overall, criteria=check_scores)

    def _convert_to_verdict(self, client: ModelClient, judgment: Judgment) -> Judgment:
        """Apply the scorer's threshold to a number. Any other value is no verdict on a rubric."""
        overall, scale = judgment.overall, self.scorer.scale
        if isinstance(overall, Failure) or (isinstance(overall.value, bool) and judgment.criteria):
            return judgment
        issues = judgment.unattributed_issues or overall.explanation.splitlines()
        if is_unknown_scale(scale) and not isinstance(overall.value, bool):
            return judgment  # the caller decides what a number means
        if not isinstance(overall.value, bool | str):
            rating = float(overall.value)  # it may be a NumPy scalar
            overall = replace(overall, value=rating >= scale.pass_from, rating=rating)
        elif isinstance(overall.value, str):
            detail = f"the judge gave {overall.value!r}, which is not a verdict"
            overall = create_parse_failure(client.record_failure(detail))
        return replace(judgment, overall=overall, unattributed_issues=issues)

    async def _run_checks(self, client: ModelClient, case: Case) -> dict[str, Score | Failure]:
        """Return the scores of the criteria that their checks decide."""
        scores = {}
        for criterion in self.rubric.criteria:
            if check := criterion.check:
                score = await run_check(
                    criterion, check, self._check_functions.get(criterion.id), case
                )
                if isinstance(score, Failure):
                    score = replace(score, detail=client.record_failure(score.detail))
                if not (check.then_ask and isinstance(score, Score) and score.value):
                    scores[criterion.id] = score
        return scores

    @cached_property
    def _check_functions(self) -> dict[str, UserFunction]:
        return {
            criterion.id: load_function(criterion.check.function, directory=self.project_directory)
            for criterion in self.rubric.criteria
            if criterion.check and criterion.check.function
        }


class _AcceptingScorer:
    name = "checks only"
    scale = BINARY_SCALE
    required_fields = frozenset[str]()
    roles = ()

    def estimate_calls(self, case: Case) -> int:
        return 0

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        return Judgment(overall=Score(value=True))


@dataclass(frozen=True, kw_only=True)
class RubricRatingScorer:
    """Rates a case by a `Judge`'s verdict on one criterion, its mean level, or its score."""

    judge: Judge
    scale: Scale
    criterion: str | None = None
    """The id of the one criterion to use. None is all of them."""

    @property
    def name(self) -> str:
        return self.judge.name

    @property
    def required_fields(self) -> frozenset[str]:
        return self.judge.required_fields

    @property
    def roles(self) -> list[str]:
        return self.judge.roles

    def estimate_calls(self, case: Case) -> int:
        return self.judge.estimate_calls(case)

    async def score_case(
        self, client: ModelClient, case: Case, *, repeat_index: int = 0
    ) -> Judgment:
        judgment = await self.judge.score_case(client, case, repeat_index=repeat_index)
        if self.scale.kind != "level":
            overall = judgment.criteria.get(self.criterion or "", judgment.overall)
            for criterion in self.judge.rubric.criteria:
                if criterion.id == self.criterion and isinstance(overall, Score):
                    overall = replace(overall, explanation=format_reason(criterion, overall))
            has_threshold = self.scale.pass_from != BINARY_SCALE.pass_from
            if has_threshold and isinstance(overall, Score) and overall.probability is not None:
                overall = replace(overall, value=overall.probability >= self.scale.pass_from)
            return replace(judgment, overall=overall)
        if isinstance(judgment.overall, Score) and self.judge.scorer.scale.kind == "level":
            rating = judgment.overall.rating
            if not any(
                isinstance(s, Score) and not s.is_from_check for s in judgment.criteria.values()
            ):
                value = self.scale.low if rating is None else rating  # None: a check rejected it
                return replace(
                    judgment, overall=replace(judgment.overall, value=value, rating=None)
                )
        levels = [
            score.level if isinstance(score, Score) else None
            for id_, score in judgment.criteria.items()
            if self.criterion in (None, id_)
            and not (isinstance(score, Score) and score.is_from_check)
        ]
        if levels and None not in levels:
            return replace(judgment, overall=Score(value=fmean(level or 0 for level in levels)))
        failure = judgment.failure or create_parse_failure(
            client.record_failure("the judge gave no level")
        )
        return replace(judgment, overall=failure)


def load_judge(
    project: Project, rubric: Rubric, source: JudgeSource | None = None, *, role: str = "judge"
) -> Judge:
    """Return the judge that `source` names, for drafts that have only a task.

    Args:
        project: Supplies the config, and the directory of relative paths.
        rubric: What to judge against.
        source: By default, the config's judge, or else the built-in one.
        role: The role whose model it calls.
    """
    source = source or (project.config.judge if role == "judge" else None)
    scorer = load_scorer(source, ScorerContext(project=project, role=role, rubric=rubric))
    return Judge(rubric, scorer, scorer.name, project.directory)


def load_table_scorer(
    source: JudgeSource | None, context: ScorerContext, *, rubric_path: StrPath | None = None
) -> Scorer:
    """Return the scorer of a table's rows that `source` names. `read_cases` gives its cases.

    The built-in judge, a function and a prompt are applied through the rubric, if there is one and
    they give verdicts. Every other kind of judge is used as it is.

    Args:
        source: Anything that `load_scorer` takes.
        context: The project, the table and the declared scale, or `UNKNOWN_SCALE`.
        rubric_path: By default, the project's rubric, if it has one.
    """
    project, scale = context.project, context.scale
    if scale.kind == "pick" or not takes_rubric(project, source, rubric_path):
        return load_scorer(source, context)
    return load_member_scorer(context, source, select_rubric(project, source, rubric_path))


def load_member_scorer(
    context: ScorerContext, source: JudgeSource | None, rubric: Rubric | None = None
) -> Scorer:
    """Return the scorer that `source` names, applied through exactly `rubric`, or through none.

    On a numeric `context.scale`, a rubric with levels gives its mean level.
    """
    scorer = load_scorer(source, replace(context, rubric=rubric))
    if rubric is None or scorer.scale.kind == "pick":
        return scorer
    judge, scale = Judge(rubric, scorer, scorer.name, context.project.directory), context.scale
    if rubric.has_levels and scale.kind == "level" and not is_unknown_scale(scale):
        return RubricRatingScorer(judge=judge, scale=scale)
    return judge


def has_rubric(project: Project, path: StrPath | None = None) -> bool:
    """Return True if `path` names a rubric, or `project` has one of either kind."""
    return bool(path or project.find_rubric_path() or project.find_rubric_path(levels=True))


def takes_rubric(
    project: Project,
    source: JudgeSource | None,
    path: StrPath | None = None,
    *,
    names_criterion: bool = False,
) -> bool:
    """Return True if `source` is applied through a rubric.

    The built-in judge always is. A function or a prompt is if there is a rubric, or if the caller
    `names_criterion`, which requires one.
    """
    kind = find_scorer_kind(source)
    if kind in ("function", "prompt"):
        return names_criterion or has_rubric(project, path)
    return kind == "built-in"


def select_rubric(
    project: Project, source: JudgeSource | None, path: StrPath | None = None
) -> Rubric:
    """Return the rubric at `path`, or else the one of the project's that `source` takes."""
    return project.load_rubric(path, levels=needs_levels(project, source))


def load_rubric_and_drafts(
    project: Project,
    source: JudgeSource | None,
    rubric_path: StrPath | None = None,
    drafts_path: StrPath | None = None,
) -> tuple[Rubric, list[Draft]]:
    """Return the drafts, and the one of the project's two rubrics that their defects refer to."""
    has_levels = needs_levels(project, source)
    rubric = project.load_rubric(rubric_path, levels=has_levels)
    try:
        return rubric, project.load_drafts(rubric, drafts_path)
    except InvalidInputError as mismatch:
        try:
            other_rubric = project.load_rubric(rubric_path, levels=not has_levels)
            drafts = project.load_drafts(other_rubric, drafts_path)
        except InvalidInputError:
            raise mismatch from None
        if has_levels:
            raise StudyNotApplicableError(str(mismatch)) from None
        return other_rubric, drafts


def needs_levels(project: Project, source: JudgeSource | None) -> bool:
    """Return True if `source` is a function that takes `judge_rubric` and not `rubric`."""
    source = source or project.config.judge
    if find_scorer_kind(source) != "function":
        return False
    parameters = list_parameters(load_source_function(source, project))
    return "judge_rubric" in parameters and "rubric" not in parameters
