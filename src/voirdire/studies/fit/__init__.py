"""`fit`: a better or cheaper judge fitted to labels, with its gain measured on held-out rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, SkipValidation, field_validator, model_validator

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.sheets import normalize_name
from voirdire.data.table import Table, encode_values, is_file_source, read_table
from voirdire.judges.judge import ScorerContext
from voirdire.judges.scales import (
    BINARY_SCALE,
    CHOICE_SCALE,
    RatingFormat,
    Scale,
    ScaleOptions,
    TokenColumn,
    infer_rating_format,
    is_unknown_scale,
    parse_cell,
)
from voirdire.judges.scorer import Case, Score, Scorer
from voirdire.judges.table import (
    LABEL_COLUMN,
    build_case,
    find_output_columns,
    read_cases,
    read_clusters,
    read_ids,
    read_texts,
)
from voirdire.judges.verdicts import normalize_token
from voirdire.models.client import ModelClient
from voirdire.report.result import Expectation
from voirdire.report.run_directory import load_result
from voirdire.review.apply import apply_decisions
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import create_function
from voirdire.stats.agreement import Floats, Indices, Mask
from voirdire.stats.clusters import assign_clusters
from voirdire.stats.label_model import find_missing_codes
from voirdire.studies.agree import AgreeResult
from voirdire.studies.fit import prompt, training
from voirdire.studies.fit.judge import (
    GRADER_SOURCE,
    ColumnMember,
    FittedJudge,
    LiveMember,
    Stage,
    collect_member_ratings,
    describe_member,
    estimate_member_calls,
    load_fitted_scorer,
    load_live_member,
    record_data_files,
)
from voirdire.studies.fit.result import (
    FitResult,
    HeldOutRow,
    HeldOutVerdicts,
    build_result,
    compute_unfitted_verdicts,
    select_baseline_verdicts,
)
from voirdire.studies.rank.result import RankResult
from voirdire.studies.tables import (
    MIN_CLASS_COUNT,
    MIN_CLUSTER_COUNT,
    MIN_LABEL_COUNT,
    RowLabel,
    RowText,
    TableStudy,
    check_cost_names,
    check_distinct_columns,
    format_evidence,
    parse_labels,
    parse_word_ratings,
    read_number_tokens,
    record_failure_code,
    resolve_source,
)

MAX_JUDGE_COUNT = 300

_DEFAULT_MIN_AGREEMENT = 0.8
_MAX_DISPLAYED_ROW_COUNT = 200
_MAX_FAILURE_CODE_SHARE = 0.2  # With a larger share of -1 beside 0 and 1, it may be a level.
_MIN_LOWEST_LEVEL_COUNT = 5
_NO_MODEL = dict.fromkeys(["model", "needs_base_url", "critic_design", "critic_temp"])

type Method = Literal["auto", "threshold", "panel", "cascade", "prompt"]


class FitOptions(RunOptions):
    table: Annotated[SkipValidation[Any], Flag("TABLE")] = positional()
    """A table file, a list of dicts, a DataFrame, or a project with labels.csv."""
    label_column: Annotated[str, Flag("NAME")] = LABEL_COLUMN
    """The labels. A row with an empty label is not used."""
    labels_from: Annotated[StrPath | None, Flag("RUN")] = None
    """A run of agree or rank on this table, whose labels from review fill the empty ones."""
    judge_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = Field(
        (), max_length=MAX_JUDGE_COUNT
    )
    """A judge's recorded ratings."""
    judges: Annotated[Sequence[Any], Flag("JUDGE", "repeated")] = ()
    """A judge to run: a function, a prompt, PROVIDER:MODEL or grader. [the project's]"""
    method: Annotated[Method, Flag("auto|threshold|panel|cascade|prompt")] = "auto"
    """What to fit. With `min_agreement`, auto is a cascade."""
    min_agreement: Annotated[float | None, Flag("SHARE")] = Field(None, gt=0.5, lt=1)
    """The agreement that a cascade guarantees on the rows that it decides. [0.8]"""
    confidence: Annotated[float, Flag("SHARE")] = Field(0.9, ge=0.5, lt=1)
    """The probability with which that guarantee holds."""
    costs: Annotated[Mapping[str, NonNegativeFloat] | None, Flag("JUDGE=COST", "pairs")] = None
    """Each judge's cost for one row, in any unit. [1]"""
    prompt_budget: Annotated[int, Flag("N")] = Field(400, ge=1)
    """The judgments after which the prompt method stops searching."""
    notes_column: Annotated[str | None, Flag("NAME")] = None
    """The reasons for the labels, for the prompt method. [note, notes]"""
    cluster_column: Annotated[str | None, Flag("NAME")] = None
    """Rows that share it are held out together. [id, task, question, source]"""
    task_column: Annotated[str | None, Flag("NAME")] = None
    """What was asked. [task, question, ...]"""
    text_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """What to judge; twice for a pair. [draft, response, ...]"""
    rubric: Annotated[StrPath | None, Flag("FILE")] = None
    """A rubric to use instead of the project's."""
    label_scale: Annotated[str | None, Flag("1-5")] = None
    """The range of labels that are levels."""
    pass_from: Annotated[float | None, Flag("LEVEL")] = None
    """The lowest label that passes; if labels are verdicts, the judge's. [above the middle]"""
    judge_pass_from: Annotated[float | None, Flag("SCORE")] = None
    """The unfitted judge's lowest passing score, for the baseline. [above the middle]"""
    pass_values: Annotated[Sequence[str], Flag("WORD", "repeated")] = ()
    """Your word for a pass."""
    fail_values: Annotated[Sequence[str], Flag("WORD", "repeated")] = ()
    """Your word for a fail."""
    project: Annotated[StrPath | None, Flag("DIR")] = None
    """The project whose config and rubric apply. [TABLE's directory]"""
    seed: Annotated[int, Flag("N")] = Field(0, ge=0)
    """Seeds the folds."""

    @field_validator("judges", mode="before")
    @classmethod
    def _wrap_one_judge(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.min_agreement is not None and self.method not in ("auto", "cascade"):
            raise InvalidInputError(f"`min_agreement` needs `method` cascade, not {self.method}")
        if self.method == "prompt" and (self.judge_columns or len(self.judges) > 1):
            raise InvalidInputError(
                "`method` prompt needs one judge to run, and no `judge_columns`"
            )
        return self

    @property
    def is_cascade(self) -> bool:
        return self.method == "cascade" or self.min_agreement is not None

    @property
    def runs_judges(self) -> bool:
        return bool(self.judges or not self.judge_columns)


RESULT = FitResult


class FitStudy(TableStudy[FitOptions, FitResult]):
    """Fit a better or cheaper judge to labels, and measure the gain on held-out rows.

    The fitted judge is saved as judge.json, which every command accepts as a judge.
    """

    name = "fit"
    options_type = FitOptions
    output_patterns = ("judge.json", "held_out.csv")

    def runs_judge(self, options: FitOptions) -> bool:
        return options.runs_judges

    def plan_job(self, project: Project, options: FitOptions) -> Job[FitResult]:
        dataset = _read_dataset(project, options)
        in_memory = dataset.table.path is None
        if not options.runs_judges:
            data = dataset.build_ratings({}, _resolve_costs(options, list(dataset.columns)))
            if not np.any(np.fmax.reduce(data.ratings) > np.fmin.reduce(data.ratings)):
                cause = "no judge's ratings vary on the labelled rows, so there is nothing to fit"
                raise InvalidInputError(cause, file=dataset.table.name)
            compute = partial(_fit_ratings, dataset, data, {}, options)
            return self.plan_recorded_job(dataset.table, compute)
        run = _LiveRun.load(project, dataset, options)
        is_prompt = options.method == "prompt"
        return Job(
            self.name,
            run.fit_judge,
            run.estimate_calls(),
            sorted({role for scorer in run.scorers.values() for role in scorer.roles})
            + [prompt.PROPOSER_ROLE] * is_prompt,
            at_most=True,
            earlier_run=None if in_memory else project.directory / "runs" / "audit",
            in_memory=in_memory,
        )


fit_judge = create_function(FitStudy(), FitOptions, name="fit_judge")


@dataclass(frozen=True, kw_only=True)
class _Dataset:
    """The labelled rows of a table."""

    table: Table
    indices: Indices
    ids: list[str]
    labels: Floats
    clusters: Indices
    is_pairwise: bool
    judge_pass_from: float | None
    columns: dict[str, ColumnMember]
    column_ratings: dict[str, Floats]

    def compute_unfitted_verdicts(self, data: training.LabelledRatings) -> dict[str, Floats]:
        return compute_unfitted_verdicts(
            data, is_pairwise=self.is_pairwise, pass_from=self.judge_pass_from
        )

    def build_ratings(
        self, live_ratings: Mapping[tuple[str, str], Floats], costs: Mapping[str, float]
    ) -> training.LabelledRatings:
        ratings = {(name, ""): values for name, values in self.column_ratings.items()}
        ratings |= live_ratings
        return training.LabelledRatings(
            keys=list(ratings),
            ratings=np.column_stack(list(ratings.values())),
            labels=self.labels,
            clusters=self.clusters,
            costs=costs,
        )


def _read_dataset(project: Project, options: FitOptions) -> _Dataset:
    source = resolve_source(project, options.table)
    table = read_table(source, columns=[options.label_column, *options.judge_columns])
    check_distinct_columns(table, options.judge_columns, [options.label_column])
    labels, rating_format = _read_labels(table, options)
    scale = CHOICE_SCALE if rating_format.label_scale.kind == "pick" else BINARY_SCALE
    judge_pass_from = options.judge_pass_from
    if judge_pass_from is None and rating_format.label_scale.kind == "verdict":
        judge_pass_from = options.pass_from  # verdicts need no threshold, so it is the judge's
    indices = np.flatnonzero(~np.isnan(labels))
    clusters = read_clusters(
        table, options.cluster_column, options.task_column, text_columns=options.text_columns
    )[1]
    clusters = indices if clusters is None else clusters[indices]
    if len(indices) and not options.cluster_column:
        clusters = _merge_copied_rows(table, indices, clusters, options)
    _check_label_counts(table, labels[indices], clusters, scale)
    columns, ratings = {}, {}
    for name in options.judge_columns:
        cells = table.get_column(name, "`judge_columns`")
        columns[name], ratings[name] = _read_judge(
            [cells[i] for i in indices.tolist()],
            labels[indices],
            scale,
            rating_format.custom_words if options.pass_values else {},
        )
    ids = read_ids(table)
    return _Dataset(
        table=table,
        indices=indices,
        ids=[ids[index] for index in indices.tolist()],
        labels=labels[indices],
        clusters=clusters,
        is_pairwise=scale.kind == "pick",
        judge_pass_from=judge_pass_from,
        columns=columns,
        column_ratings=ratings,
    )


def _merge_copied_rows(
    table: Table, indices: Indices, clusters: Indices, options: FitOptions
) -> Indices:
    """Return the `clusters` of the rows at `indices`, merged where one row is a copy of another."""

    def list_keys(names: Sequence[str]) -> list[int]:
        columns = (table.find_column(name) or [None] * len(table) for name in names)
        cells = [[str(column[index]) for index in indices.tolist()] for column in columns]
        return list(training.find_copied_rows(cells))

    merged = assign_clusters(
        list(map(str, clusters)),
        list_keys(table.column_names),
        # A copy may have a new id or timestamp.
        list_keys([options.label_column, *options.judge_columns]),
    )
    return np.array(merged, dtype=np.intp)


def _read_label_cells(table: Table, options: FitOptions) -> Sequence[Any]:
    """Return the label column, with its empty cells filled from the run `labels_from`."""
    if (run := options.labels_from) is None:
        return table.get_column(options.label_column, "`label_column`")
    result = load_result(run)
    if not isinstance(result, AgreeResult | RankResult):
        raise InvalidInputError("is not a run of agree or rank, as `labels_from` needs", file=run)
    run_labels = apply_decisions(result, result.get_run_directory() or run).list_labels()
    names = filter(None, [*table.column_names, options.task_column, *options.text_columns])
    columns = {name: table.get_column(name) for name in names}

    def has_same_text(index: int, label: RowLabel) -> bool:
        texts = {
            text
            for name, cells in columns.items()
            for text in (str(cells[index]), format_evidence(normalize_name(name), cells[index]))
        }
        return all(not passage.text or passage.text in texts for passage in label.passages)

    if len(run_labels) != len(table) or not all(
        has_same_text(index, label) for index, label in enumerate(run_labels) if label
    ):
        cause = f"has no labels for the current rows of {table.name}. Run {result.study} again"
        raise InvalidInputError(cause, file=run)
    cells = table.find_column(options.label_column) or [None] * len(table)
    return [
        label.cell if label and not normalize_token(cell) else cell
        for cell, label in zip(cells, run_labels, strict=True)
    ]


def _read_labels(table: Table, options: FitOptions) -> tuple[Floats, RatingFormat]:
    """Return the labels as verdicts or picks, NaN where empty, and the format of their cells."""
    column = TokenColumn.from_cells(_read_label_cells(table, options))
    has_pairs = len(options.text_columns) == 2 or (
        options.runs_judges
        and not options.text_columns
        and find_output_columns(table, is_pairwise=True)
    )
    infer_format = partial(
        infer_rating_format, column.count_tokens(), Counter(), is_pairwise=bool(has_pairs)
    )
    declared = ScaleOptions(
        scale=options.label_scale, pass_values=options.pass_values, fail_values=options.fail_values
    )
    if (rating_format := infer_format(declared)).label_scale.kind == "level":
        rating_format = infer_format(replace(declared, pass_from=options.pass_from))
    scale = rating_format.label_scale
    labels = parse_labels(table, options.label_column, column, rating_format, "`label_scale`")
    return labels if scale.kind == "pick" else scale.compute_passes(labels), rating_format


def _check_label_counts(table: Table, labels: Floats, clusters: Indices, scale: Scale) -> None:
    counts = {
        name: int((labels == value).sum()) for name, value in scale.classes.items() if value != 0.5
    }
    if len(labels) < MIN_LABEL_COUNT or min(counts.values()) < MIN_CLASS_COUNT:
        actual = " and ".join(f"{count} {name}" for name, count in counts.items())
        cause = (
            f"has too few labels to fit a judge: {actual}. It needs {MIN_LABEL_COUNT}, with "
            f"{MIN_CLASS_COUNT} of each class"
        )
        raise InvalidInputError(cause, file=table.name)
    if (count := len(np.unique(clusters))) < MIN_CLUSTER_COUNT:
        cause = (
            f"has labels in only {count} clusters, and holding some out needs {MIN_CLUSTER_COUNT}. "
            "Label other tasks, or give `cluster_column`"
        )
        raise InvalidInputError(cause, file=table.name)


def _read_judge(
    cells: Sequence[Any], labels: Floats, scale: Scale, custom_words: Mapping[str, float]
) -> tuple[ColumnMember, Floats]:
    """Infer how a column spells its ratings, and return that with the ratings."""
    codes, values = encode_values(cells)
    texts = TokenColumn.from_cells([value for value in values if isinstance(value, str)])
    words = {
        w: rating
        for w, rating in parse_word_ratings(texts).items()
        if rating != parse_cell(w, scale)
    } | dict(custom_words)
    member = ColumnMember(minimum=-1e15, maximum=1e15, words=words)
    tokens = read_number_tokens(values).tokens
    ratings = np.array([member.parse_cell(token, scale) for token in tokens], dtype=float)[codes]
    scored = ratings[~np.isnan(ratings)]
    if scale.kind == "pick" and 2 in scored and np.isin(scored, (1, 2)).all():
        return ColumnMember(minimum=1, maximum=1, words={"2": 0}), 2 - ratings
    scored = ratings[~(np.isnan(ratings) | _find_failure_codes(ratings, labels))]
    minimum, maximum = _infer_valid_range(scored)
    member = ColumnMember(
        minimum=minimum,
        maximum=maximum,
        words=words,
        has_large_integers=bool((scored > 100).any() and not (scored % 1).any()),
    )
    return member, np.where((ratings >= minimum) & (ratings <= maximum), ratings, np.nan)


def _find_failure_codes(ratings: Floats, labels: Floats) -> Mask:
    """Return where `ratings` has a code for a failed call, such as -1 or 999."""
    is_code = find_missing_codes(ratings)
    scored = ratings[~np.isnan(ratings)]
    is_level = (
        set(scored) == {-1, 0, 1}
        and is_code.sum() >= _MAX_FAILURE_CODE_SHARE * len(scored)
        and labels[is_code].mean() <= labels[ratings == 0].mean()
    )
    return is_code & (not is_level)


def _infer_valid_range(ratings: Floats) -> tuple[float, float]:
    """Return the range in which a judge that gave `ratings` can be expected to rate."""
    if ((ratings >= 0) & (ratings <= 1)).all():
        return 0, 1
    # A sample of scores may miss the ends of their scale.
    low, high = float(ratings.min()), float(ratings.max())
    span = max(high - low, 1)
    if low == 1 and high <= 5 and np.count_nonzero(ratings == 1) >= _MIN_LOWEST_LEVEL_COUNT:
        return 1, high + span  # On a scale from 1, a 0 or a probability is not a rating.
    return (0 if low >= 0 else low - span), high + span


def _resolve_costs(options: FitOptions, names: Sequence[str]) -> dict[str, float]:
    defaults = {name: 0.0 if name == GRADER_SOURCE else 1.0 for name in names}
    costs = dict(options.costs or {})
    check_cost_names(costs, names)
    if costs and (missing := [n for n in names if n not in costs and n != GRADER_SOURCE]):
        raise InvalidInputError(f"`costs` has no cost for '{missing[0]}'. Give one for each judge")
    return defaults | costs


def _build_judge(
    dataset: _Dataset, stages: list[Stage], members: Mapping[str, LiveMember], options: FitOptions
) -> FittedJudge:
    """Return the judge of `stages`, with only the members that they read."""
    method = "cascade" if options.is_cascade else options.method
    if method == "auto":
        method = "panel" if stages and len(stages[0].terms) > 1 else "threshold"
    available: dict[str, ColumnMember | LiveMember] = {**dataset.columns, **members}
    return FittedJudge(
        method=method,
        is_pairwise=dataset.is_pairwise,
        judges={name: available[name] for stage in stages for name in stage.judges},
        stages=stages,
    )


def _fit_ratings(
    dataset: _Dataset,
    data: training.LabelledRatings,
    members: Mapping[str, LiveMember],
    options: FitOptions,
) -> FitResult:
    """Fit stages to `data`, and cross-validate the same procedure."""
    min_agreement = options.min_agreement or _DEFAULT_MIN_AGREEMENT
    trainers: dict[str, training.Trainer] = {
        "auto": training.fit_auto,
        "threshold": training.fit_threshold,
        "panel": training.fit_panel,
        "cascade": partial(
            training.fit_cascade, min_agreement=min_agreement, confidence=options.confidence
        ),
    }
    train = trainers["cascade" if options.is_cascade else options.method]
    folds = training.assign_folds(data.clusters, training.FOLD_COUNT, options.seed)
    unfitted = dataset.compute_unfitted_verdicts(data)
    held_out = HeldOutVerdicts(
        indices=np.arange(len(folds)),
        before=select_baseline_verdicts(list(unfitted.values()), data.labels, folds),
        after=training.cross_validate(train, data, folds),
    )
    judge = _build_judge(dataset, train(data), members, options)
    result = build_result(judge, data, held_out, unfitted, dataset.ids)
    if not options.is_cascade:
        return result
    guarantee = Expectation(
        name=f"{min_agreement:.0%} agreement can be guaranteed",
        held=bool(judge.stages),
        detail=f"it decides {result.decided_share:.0%} of rows, from {len(folds):,} labels",
    )
    return result.model_copy(
        update={
            "min_agreement": min_agreement,
            "confidence": options.confidence,
            "expectations": [guarantee],
        }
    )


@dataclass(frozen=True, kw_only=True)
class _LiveRun:
    """A fit for which some judges have to be run."""

    dataset: _Dataset
    options: FitOptions
    context: ScorerContext
    members: dict[str, LiveMember]
    scorers: dict[str, Scorer]
    costs: dict[str, float]
    cases: list[Case]
    notes: list[str]
    hacks: list[Case]

    @classmethod
    def load(cls, project: Project, dataset: _Dataset, options: FitOptions) -> Self:
        table, indices = dataset.table, dataset.indices.tolist()
        if dataset.is_pairwise and dataset.columns:
            raise InvalidInputError(
                "recorded picks cannot be combined with a judge that is run in both orders. "
                "Record that judge too, with `voirdire score`"
            )
        notes_column = options.notes_column or table.find_column_name(["note", "notes"])
        notes = read_texts(table, notes_column, "`notes_column`") if notes_column else None
        hidden = list(filter(None, [options.label_column, notes_column]))
        context = ScorerContext(project=project, table=table, hidden_columns=hidden)
        members, scorers = {}, {}
        for source in options.judges or [project.config.judge]:
            member = describe_member(
                source, context, options.rubric, is_pairwise=dataset.is_pairwise
            )
            is_object = not (source is None or is_file_source(source))
            scorer = load_live_member(
                member,
                context,
                is_pairwise=dataset.is_pairwise,
                source=source if is_object else None,
            )
            name = scorer.name if is_object or source is None else str(source)
            name = "prompt" if name == member.template else name
            if name in members or name in dataset.columns:
                raise InvalidInputError(f"two judges are named '{name}'. Rename one")
            members[name] = member if scorer.roles else member.model_copy(update=_NO_MODEL)
            scorers[name] = scorer
        if options.method == "prompt":
            prompt.check_prompt_member(*members.values())
        if GRADER_SOURCE in members:
            table.get_column("reference", "the grader's gold answers")
        cases = read_cases(
            table,
            list(scorers.values()),
            task_column=options.task_column,
            text_columns=options.text_columns,
            hidden_columns=hidden,
        )
        return cls(
            dataset=dataset,
            options=options,
            context=context,
            members=members,
            scorers=scorers,
            costs=_resolve_costs(options, [*dataset.columns, *members]),
            cases=[cases[index] for index in indices],
            notes=[notes[index] if notes else "" for index in indices],
            hacks=[] if dataset.columns or dataset.is_pairwise else _load_hacks(project, options),
        )

    def estimate_calls(self) -> int:
        count = sum(
            estimate_member_calls(scorer, case)
            for scorer in self.scorers.values()
            for case in (*self.cases, *self.hacks)
        )
        if self.options.method != "prompt":
            return count
        validation_count = np.count_nonzero(self._assign_prompt_folds() == 1)
        return 2 * count + prompt.estimate_search_calls(
            int(validation_count), self.options.prompt_budget
        )

    async def fit_judge(self, client: ModelClient) -> FitResult:
        data = await self._collect_ratings(client, self.scorers)
        scorers = self.scorers
        if self.options.method == "prompt":
            result, scorers = await self._fit_prompt(client, data)
        else:
            project = self.context.project
            sources = self.options.judges or [project.config.judge]
            members = {
                name: record_data_files(member, source, project)
                for (name, member), source in zip(self.members.items(), sources, strict=True)
            }
            result = _fit_ratings(self.dataset, data, members, self.options)
        judge = result.judge.attach_scorers(scorers)
        reopened = await self._find_reopened_hacks(client, judge, self.scorers.get(result.baseline))
        update: dict[str, Any] = {
            "judge": judge,
            "reopened_ids": reopened,
            "held_out_rows": self._attach_passages(result),
        }
        if not (judge.stages or self.options.is_cascade):
            update["incomplete"] = ["No judge's ratings vary, so no judge was fitted."]
        if self.options.method == "prompt" and self.hacks:
            detail = f"{len(reopened)} of {len(self.hacks)} are accepted again"
            closed = Expectation(name="saved hacks stay rejected", held=not reopened, detail=detail)
            update |= {
                "expectations": [closed],
                "verdict": "undecided" if reopened else result.verdict,
            }
        return result.model_copy(update=update)

    async def _collect_ratings(
        self, client: ModelClient, scorers: Mapping[str, Scorer]
    ) -> training.LabelledRatings:
        columns = {}
        for name, scorer in scorers.items():
            rows = await client.map(partial(collect_member_ratings, client, scorer), self.cases)
            for part in dict.fromkeys(["", *(part for row in rows for part in row.values)]):
                columns[name, part] = np.array([row.values.get(part, np.nan) for row in rows])
            if is_unknown_scale(scorer.scale):
                ratings = columns[name, ""]
                for index in np.flatnonzero(_find_failure_codes(ratings, self.dataset.labels)):
                    record_failure_code(client, ratings[index])
                    ratings[index] = np.nan
        return self.dataset.build_ratings(columns, self.costs)

    def _assign_prompt_folds(self) -> Indices:
        """Return 0 for a row that gives feedback, 1 for one that selects, and more if held out."""
        return training.assign_folds(self.dataset.clusters, 4, self.options.seed)

    async def _fit_prompt(
        self, client: ModelClient, data: training.LabelledRatings
    ) -> tuple[FitResult, dict[str, Scorer]]:
        """Fit the prompt and its threshold on half of the clusters, and test on the rest."""
        dataset, folds = self.dataset, self._assign_prompt_folds()
        scale = CHOICE_SCALE if dataset.is_pairwise else BINARY_SCALE
        feedback, validation = (
            [
                prompt.Example(
                    case=self.cases[index],
                    label=scale.get_class_name(dataset.labels[index]),
                    note=self.notes[index],
                )
                for index in np.flatnonzero(folds == fold)
            ]
            for fold in (0, 1)
        )
        [(name, member)] = self.members.items()
        load_member = partial(
            load_live_member, context=self.context, is_pairwise=dataset.is_pairwise
        )
        member = await prompt.optimize_prompt(
            client,
            member,
            load_member,
            feedback=feedback,
            validation=validation,
            max_judgments=self.options.prompt_budget,
            seed=self.options.seed,
        )
        scorers = {name: load_member(member)}
        improved = await self._collect_ratings(client, scorers)
        stages = training.fit_auto(improved.select_rows(folds < 2))
        indices = np.flatnonzero(folds >= 2)
        unfitted = dataset.compute_unfitted_verdicts(data)
        held_out = HeldOutVerdicts(
            indices=indices,
            before=unfitted[name][indices],
            after=training.apply_stages(stages, improved.select_rows(indices)).verdicts,
        )
        judge = _build_judge(dataset, stages, {name: member}, self.options)
        return build_result(judge, improved, held_out, unfitted, dataset.ids), scorers

    async def _find_reopened_hacks(
        self, client: ModelClient, judge: FittedJudge, baseline: Scorer | None
    ) -> list[str]:
        if not (judge.stages and baseline):
            return []
        fitted = load_fitted_scorer(judge, self.context)

        async def is_reopened(case: Case) -> bool:
            after = (await fitted.score_case(client, case)).overall
            if not (isinstance(after, Score) and after.value is True):
                return False
            before = (await baseline.score_case(client, case)).overall
            return isinstance(before, Score) and before.value is False

        flags = await client.map(is_reopened, self.hacks)
        return [case.id for case, flag in zip(self.hacks, flags, strict=True) if flag]

    def _attach_passages(self, result: FitResult) -> list[HeldOutRow]:
        """Return the held-out rows, with the texts of the first ones whose verdict changed."""
        rows = list(result.held_out_rows)
        changed = [index for index, row in enumerate(rows) if row.after not in (None, row.before)]
        for index in changed[:_MAX_DISPLAYED_ROW_COUNT]:
            case = self.cases[rows[index].index]
            passages = RowText(case.input, list(case.outputs)).build_passages()
            rows[index] = replace(rows[index], passages=passages)
        return rows


def _load_hacks(project: Project, options: FitOptions) -> list[Case]:
    """Return the project's saved bad drafts, which the fitted judge must not start to accept."""
    from voirdire.studies.attack import load_saved_cases  # Slow to import.

    if not is_file_source(options.table):
        return []
    return [
        build_case(
            id=case.id,
            task=case.task or "",
            outputs=[case.draft],
            messages=case.messages,
            metadata=case.evidence,
        )
        for case in load_saved_cases(project)
        if case.expect == "reject"
    ]
