"""`rank`: systems ranked by an imperfect judge, corrected with a few labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, SkipValidation, model_validator

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import Passage
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.table import Table, TableSource, read_table
from voirdire.judges.judge import JudgeSource, ScorerContext, find_scorer_kind, load_table_scorer
from voirdire.judges.scales import (
    UNKNOWN_SCALE,
    RatingFormat,
    ScaleOptions,
    TokenColumn,
    infer_rating_format,
)
from voirdire.judges.scorer import Case, Scorer
from voirdire.judges.table import (
    EVIDENCE_COLUMNS,
    LABEL_COLUMN,
    TASK_COLUMNS,
    JudgmentTable,
    collect_judgments,
    estimate_collection_calls,
    find_output_columns,
    find_task_columns,
    read_cases,
    read_text_keys,
)
from voirdire.models.client import ModelClient
from voirdire.review.apply import find_decisions
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import create_function
from voirdire.stats.agreement import Floats, Indices
from voirdire.stats.label_model import average_judges, select_batch
from voirdire.studies.rank.result import RankResult, RankSettings, analyze_table
from voirdire.studies.rank.table import (
    MIN_DISAGREEMENT,
    DisplayedRow,
    RankTable,
    ReviewQueue,
    check_batch_coverage,
    format_batch_columns,
    parse_keys,
    parse_rank_table,
)
from voirdire.studies.tables import (
    TableStudy,
    build_label_question,
    convert_to_list,
    format_evidence,
)

_MAX_DISAGREEMENT_COUNT = 200
_ITEM_COLUMNS = ("item", "item_id", "task_id", "question_id", "prompt_id", *TASK_COLUMNS)


class RankOptions(RunOptions):
    table: Annotated[SkipValidation[Any], Flag("TABLE")] = positional()
    """One row for each output of a system: a table file, a list of dicts or a DataFrame."""
    system_column: Annotated[str, Flag("NAME")] = "system"
    """The system that produced the row."""
    item_column: Annotated[str | None, Flag("NAME")] = None
    """Systems are paired on it, and its repeats count once. [item, task_id, task, ...]"""
    judge_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """A judge's recorded ratings. Repeat it for several judges."""
    judge: Annotated[SkipValidation[JudgeSource | None], Flag("FILE.py:FUNCTION")] = None
    """A judge to run on every row: a function, a prompt template or judge.json."""
    label_column: Annotated[str | None, Flag("NAME")] = None
    """The labels, empty in an unlabelled row. [label]"""
    opponent_column: Annotated[str | None, Flag("NAME")] = None
    """For head-to-head judgments, system B. `system_column` is then system A."""
    baseline: Annotated[str | None, Flag("NAME")] = None
    """Compare each system with this one, instead of every pair."""
    expect_no_regression: Annotated[bool, Flag()] = False
    """Exit 1 if a system is shown to be worse than `baseline`, or has too few labels to tell."""
    margin: Annotated[PositiveFloat | None, Flag("DIFFERENCE")] = None
    """With `expect_no_regression`, also exit 1 unless a drop of this size is ruled out."""
    max_looks: Annotated[int | None, Flag("N")] = Field(None, ge=1)
    """How often you will read the verdicts as labels grow. 1 needs the fewest labels. [any]"""
    sample: Annotated[int, Flag("N")] = Field(100, ge=0)
    """Unlabelled rows to offer for review. Raise it for a further batch."""
    seed: Annotated[int, Flag("N")] = Field(0, ge=0)
    """Seeds the selection of those rows."""
    task_column: Annotated[str | None, Flag("NAME")] = None
    """What was asked. [task, question, ...]"""
    text_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = Field((), max_length=2)
    """The output; twice for a pair. [draft, response, ...]"""
    scale: Annotated[str | None, Flag("1-5")] = None
    """The range of `judge`'s ratings. [a function: any; else that of the labels]"""
    label_scale: Annotated[str | None, Flag("1-5")] = None
    """The range of the labels, and of reviewers' choices. [inferred; else pass or fail]"""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not (self.judge_columns or self.judge):
            raise InvalidInputError(
                "give `judge_columns` with recorded ratings, or a `judge` to run"
            )
        if self.expect_no_regression and self.baseline is None:
            raise InvalidInputError(
                "`expect_no_regression` needs `baseline`, the system to compare with"
            )
        if self.margin is not None and not self.expect_no_regression:
            raise InvalidInputError("`margin` applies only with `expect_no_regression`")
        return self


RESULT = RankResult


class RankStudy(TableStudy[RankOptions, RankResult]):
    """Rank systems from a judge's ratings of every row and people's labels on some."""

    name = "rank"
    options_type = RankOptions
    output_patterns = ("ranking.csv", "differences.csv")

    def runs_judge(self, options: RankOptions) -> bool:
        return options.judge is not None

    def plan_job(self, project: Project, options: RankOptions) -> Job[RankResult]:
        table, rank_table = _read_rank_table(options)
        check_batch_coverage(table, rank_table)
        names = rank_table.system_names
        if options.baseline is not None and options.baseline not in names:
            hint = suggest_name(options.baseline, names)
            raise InvalidInputError(f"`baseline` '{options.baseline}' is not a system. {hint}")

        texts = _find_texts(table, options)
        text_keys = read_text_keys(table, options.task_column, options.text_columns)
        rank_table = rank_table.cluster_copies(text_keys)
        if options.judge is None:
            return self.plan_recorded_job(table, lambda: _build_result(rank_table, texts, options))
        scorer, cases = _plan_collection(project, texts, options)

        async def run(client: ModelClient) -> RankResult:
            ratings = _average_orders(await collect_judgments(client, scorer, cases))
            return _build_result(rank_table.add_judge(scorer.name, ratings), texts, options)

        call_count = estimate_collection_calls(scorer, cases)
        return Job(self.name, run, call_count, scorer.roles, in_memory=table.path is None)


rank_systems = create_function(RankStudy(), RankOptions, name="rank_systems")


def select_rows_to_label(
    table: TableSource,
    *,
    count: int = 100,
    seed: int = 0,
    system_column: str = "system",
    item_column: str | None = None,
    judge_columns: Sequence[str],
    label_column: str | None = None,
    opponent_column: str | None = None,
    label_scale: str | None = None,
) -> Any:
    """Select the unlabelled rows whose labels narrow a ranking's intervals most.

    Fill in their labels, and pass the whole table to `rank_systems`, or to this function for
    another batch.

    Args:
        table: One row for each output of a system: a table file, a list of dicts or a DataFrame.
        count: The most rows to select.
        seed: Seeds the selection. The same value can be used for every batch.
        system_column: The system that produced the row.
        item_column: The task or question. By default `item`, or a column such as `task_id`.
        judge_columns: The judges' recorded ratings.
        label_column: The labels, empty in an unlabelled row. By default `label`, if it exists.
        opponent_column: For head-to-head judgments, system B. `system_column` is then system A.
        label_scale: The range of the labels, such as "1-5". A label outside it is an error.

    Returns:
        A copy of `table` in the same type (a list of dicts for a file). `selected` is true on the
        rows to label. `selection_probability` and `previous_selection_probability` keep the
        estimates unbiased, and must stay in the table.
    """
    if not isinstance(count, int | np.integer) or count < 0:
        raise InvalidInputError(f"`count` must be an integer of at least 0, not {count!r}")
    options = RankOptions.parse_arguments(
        {
            "table": table,
            "seed": seed,
            "system_column": system_column,
            "item_column": item_column,
            "judge_columns": judge_columns,
            "label_column": label_column,
            "opponent_column": opponent_column,
            "label_scale": label_scale,
        }
    )
    source_table, rank_table = _read_rank_table(options)
    batch = select_batch(rank_table.build_rows(), count=count, seed=options.seed)
    return source_table.with_columns(format_batch_columns(batch))


def _read_rank_table(options: RankOptions) -> tuple[Table, RankTable]:
    item_columns = [options.item_column] if options.item_column else _ITEM_COLUMNS
    table = read_table(
        options.table, columns=[options.system_column, *item_columns, *options.judge_columns]
    )
    return table, parse_rank_table(
        table,
        system_column=options.system_column,
        item_column=_find_item_column(table, options),
        judge_columns=options.judge_columns,
        label_column=_find_label_column(table, options),
        opponent_column=options.opponent_column,
        label_scale=options.label_scale,
    )


def _find_item_column(table: Table, options: RankOptions) -> str:
    return options.item_column or table.find_column_name(_ITEM_COLUMNS) or _ITEM_COLUMNS[0]


def _find_label_column(table: Table, options: RankOptions) -> str | None:
    return options.label_column or table.find_column_name([LABEL_COLUMN])


@dataclass(frozen=True, kw_only=True)
class _RowTexts:
    """The columns of a table that are shown to people."""

    table: Table
    item_column: str
    task_columns: Sequence[str]
    output_columns: Sequence[str]
    """None, one, or the two of a pair."""
    evidence_columns: Sequence[str]

    def list_rows(self, ratings: RankTable, indices: Indices) -> list[DisplayedRow]:
        """Return the rows at `indices`, with their `ratings`."""
        labels = ("A", "B") if len(self.output_columns) == 2 else ("Output",)
        columns = dict(zip(("Task", "Input", "Further input"), self.task_columns, strict=False))
        columns |= {name.capitalize(): name for name in self.evidence_columns}
        columns |= zip(labels, self.output_columns, strict=False)
        cells = {name: self.table.get_column(name) for name in columns.values()}

        def format_cell(name: str, index: int) -> str:
            if (cell := cells[name][index]) is None:
                return ""
            return format_evidence(name, cell) if name in self.evidence_columns else str(cell)

        items = self.table.get_column(self.item_column)
        return [
            DisplayedRow(
                index=index,
                title=f"{ratings.describe_systems(index)} on {items[index]}",
                label=label,
                judge_value=judge_value,
                passages=[
                    Passage(label, format_cell(name, index)) for label, name in columns.items()
                ],
            )
            for index, label, judge_value in zip(
                indices.tolist(),
                convert_to_list(ratings.labels[indices]),
                convert_to_list(average_judges(ratings.judge_values[indices])),
                strict=True,
            )
        ]


def _find_texts(table: Table, options: RankOptions) -> _RowTexts:
    for name in filter(None, [options.task_column, *options.text_columns]):
        table.get_column(name, "`task_column` or `text_columns`")
    single = () if options.opponent_column else find_output_columns(table, is_pairwise=False)
    tasks = [options.task_column] if options.task_column else find_task_columns(table)
    outputs = options.text_columns or single or find_output_columns(table, is_pairwise=True)
    used = {*tasks, *outputs, options.system_column, options.label_column, *options.judge_columns}
    return _RowTexts(
        table=table,
        item_column=_find_item_column(table, options),
        task_columns=tasks,
        output_columns=outputs,
        evidence_columns=[n for n in EVIDENCE_COLUMNS if table.find_column(n) and n not in used],
    )


def _infer_scales(texts: _RowTexts, options: RankOptions) -> RatingFormat:
    """Return the scales on which a live judge and the reviewers rate."""
    name = _find_label_column(texts.table, options)
    labels = TokenColumn.from_cells(texts.table.get_column(name) if name else [None])
    return infer_rating_format(
        labels.count_tokens(),
        Counter(),
        ScaleOptions(scale=options.scale, label_scale=options.label_scale),
        is_pairwise=len(texts.output_columns) == 2,
    )


def _plan_collection(
    project: Project, texts: _RowTexts, options: RankOptions
) -> tuple[Scorer, list[Case]]:
    table = texts.table
    columns = [options.system_column, options.opponent_column, _find_label_column(table, options)]
    hidden = list(filter(None, columns))
    scale = _infer_scales(texts, options).judge_scale
    # A prompt or a rubric's levels can follow the labels' scale, but a function has its own.
    is_function = find_scorer_kind(options.judge) == "function"
    has_fixed_scale = options.scale or scale.kind == "pick" or project.find_rubric_path(levels=True)
    if is_function and not has_fixed_scale:
        scale = UNKNOWN_SCALE
    context = ScorerContext(project=project, scale=scale, table=table, hidden_columns=hidden)
    scorer = load_table_scorer(options.judge, context)
    if options.opponent_column and scorer.scale.kind != "pick":
        cause = "has no pairs for `judge`. Give `text_columns` twice"
        raise InvalidInputError(cause, file=table.name)
    return scorer, read_cases(
        table,
        [scorer],
        task_column=options.task_column,
        text_columns=options.text_columns,
        hidden_columns=hidden,
    )


def _average_orders(judgments: JudgmentTable) -> Floats:
    """Return each row's overall rating; for a pair, the mean over the two orders."""
    columns = [column.values for column in judgments.columns if column.criterion is None]
    return average_judges(np.column_stack(columns))


def _build_result(table: RankTable, texts: _RowTexts, options: RankOptions) -> RankResult:
    settings = options.extract_settings(RankSettings)
    figures = analyze_table(table, settings)
    review_queue = None
    if texts.output_columns and options.out:  # Decisions are stored in the run directory.
        choices = _infer_scales(texts, options).label_scale.classes
        review_queue = _build_review_queue(
            table, texts, choices, options.out, count=options.sample, seed=options.seed
        )
    return RankResult(
        **dict(figures),
        settings=settings,
        disagreements=_list_disagreements(table, texts) if figures.has_common_scale else [],
        review_queue=review_queue,
    )


def _list_disagreements(table: RankTable, texts: _RowTexts) -> list[DisplayedRow]:
    """Return the labelled rows on which the judges disagree with the label, widest gap first."""
    gaps = np.abs(average_judges(table.judge_values) - table.labels)
    indices = np.flatnonzero(gaps >= MIN_DISAGREEMENT)
    widest = indices[np.argsort(-gaps[indices], kind="stable")]
    return texts.list_rows(table, widest[:_MAX_DISAGREEMENT_COUNT])


def _build_review_queue(
    table: RankTable,
    texts: _RowTexts,
    choices: dict[str, float],
    run_directory: StrPath,
    *,
    count: int,
    seed: int,
) -> ReviewQueue | None:
    """Select `count` rows for reviewers to label with `choices`; None if none is unlabelled."""
    item_names = parse_keys(texts.table, texts.item_column, "`item_column`")[1]
    # Seeding by name keeps most reviewed rows in the batch when rows or labels are added.
    digests = (
        blake2b(f"{seed}:{name}".encode(errors="replace"), digest_size=8).digest()
        for name in item_names
    )
    item_seeds = np.frombuffer(b"".join(digests), dtype="<u8")
    unclustered_rows = replace(table, clusters=None).build_rows()
    batch = select_batch(unclustered_rows, count=count, seed=seed, item_seeds=item_seeds)
    if not batch.is_selected.any():
        return None
    # In random order, the rows that a reviewer has reached are a random subset of the batch.
    indices = np.random.default_rng(seed).permutation(np.flatnonzero(batch.is_selected))
    rows = texts.list_rows(table, indices)
    if texts.evidence_columns:  # Earlier versions showed none, and stored decisions without it.
        plain_rows = replace(texts, evidence_columns=()).list_rows(table, indices)
        questions = [build_label_question(row.title, row.passages, choices) for row in plain_rows]
        decisions = find_decisions(questions, run_directory)
        rows = [
            plain_row if question.id in decisions else row
            for row, plain_row, question in zip(rows, plain_rows, questions, strict=True)
        ]
    return ReviewQueue.from_table(table, batch, rows, choices)
