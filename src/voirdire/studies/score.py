"""`score`: run a judge over a table, and give one row of results for each of its rows."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PrivateAttr, SkipValidation, model_validator

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import (
    INCOMPLETE_REPORT_FILE,
    ColumnTable,
    Manifest,
    StrPath,
    check_export,
    get_format_suffix,
    write_rows,
)
from voirdire.data.project import Project
from voirdire.data.rows import TABLE_FORMATS
from voirdire.data.sheets import normalize_name
from voirdire.data.table import Table, create_dataframe, read_table
from voirdire.judges.custom import ColumnScorer
from voirdire.judges.judge import ScorerContext, load_table_scorer
from voirdire.judges.scales import (
    CHOICE_SCALE,
    UNKNOWN_SCALE,
    ScaleOptions,
    TokenColumn,
    declare_scale,
    infer_rating_format,
    is_unknown_scale,
    parse_level,
    parse_range,
)
from voirdire.judges.scorer import ABSTENTION, Judgment, Score, Scorer
from voirdire.judges.table import (
    CLUSTER_COLUMNS,
    EVIDENCE_COLUMNS,
    OUTPUT_COLUMNS,
    TASK_COLUMNS,
    find_output_columns,
    read_cases,
    read_clusters,
    read_tasks,
)
from voirdire.models.client import ModelClient
from voirdire.report import shapes
from voirdire.report.result import Result
from voirdire.report.shapes import Finding, MessageTemplate, render_findings
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import create_function
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.stats.label_model import find_missing_codes
from voirdire.stats.rates import Rate, mean_rate
from voirdire.studies.tables import RowText, TableStudy, read_number_tokens, record_failure_code

MESSAGES = {
    "scored": MessageTemplate("answers", "{judge} scored {count:,} of {total:count row}.{figure}"),
    "failures": MessageTemplate("breaks", "It failed on {count:count row}, which have no score."),
    "not_validated": MessageTemplate(
        "next",
        "These are the judge's scores, not the truth. Add a `label` column to some rows, and check "
        "it: `voirdire agree $table $judge $judge_column $rubric $task_column $text_columns $scale "
        "$pass_from $project $model $base_url $roles`.",
    ),
}
# These name a file, and would otherwise be taken for a run directory.
_UNSUPPORTED_FORMATS = (".parquet", ".arrow", ".feather", ".pkl", ".txt", ".xls", ".ods", ".html")
_LISTED_ROW_COUNT = 20
_MAX_FAILURE_KINDS = 10
_MAX_CELL_LENGTH = 120


class ScoreOptions(RunOptions):
    table: Annotated[SkipValidation[Any], Flag("TABLE")] = positional()
    """A table file, a list of dicts or a DataFrame."""
    judge: Annotated[SkipValidation[Any], Flag("JUDGE")] = None
    """FILE.py:FUNCTION, a prompt template, judge.json or a column. [the built-in judge]"""
    judge_column: Annotated[str | None, Flag("NAME")] = None
    """A column of recorded ratings, to read instead of running a judge."""
    rubric: Annotated[StrPath | None, Flag("FILE")] = None
    """The rubric to judge against."""
    task_column: Annotated[str | None, Flag("NAME")] = None
    """What was asked. [task, question, ...]"""
    text_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """What to judge; twice for a pair. [draft, response, ...]"""
    scale: Annotated[str | None, Flag("1-5")] = None
    """The range of the judge's scores. A score outside it is a failure."""
    pass_from: Annotated[float | None, Flag("SCORE")] = None
    """The lowest score or probability that passes. Without it, a score has no verdict."""
    project: Annotated[StrPath | None, Flag("DIR")] = None
    """The project whose config and rubric apply. [TABLE's directory]"""
    out: Annotated[StrPath | None, Flag("FILE")] = None
    """The table to write, with the run in FILE.run; or a run directory. [runs/score]"""
    output_file: StrPath | None = None
    """The table to write, if `out` is a run directory."""

    @model_validator(mode="after")
    def _check_one_judge(self) -> Self:
        if self.judge_column and (self.judge is not None or self.rubric):
            raise InvalidInputError("give `judge_column` or a judge to run; not both")
        return self


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredRow:
    id: str | int
    value: bool | float | str | None = None
    verdict: str | None = None
    """pass, fail, A, B, tie or needs_manual_review. None for a failure or a plain score."""
    probability: float | None = None
    explanation: str | None = None
    failure: str | None = None


class ScoreResult(Result):
    study: Literal["score"] = "score"
    judge: str
    total: int
    unscored: int
    verdicts: dict[str, int]
    """The number of rows with each verdict."""
    scores: list[ScoredRow]
    input_digests: list[int] | None = None
    """Of each row's task, so that two runs pair only the rows whose task is the same."""
    text_digests: list[int] | None = None
    """Of each row's task and outputs, if the ids are row numbers."""
    clusters: list[int] | None = None
    score_range: tuple[float, float] | None = None
    """The declared `scale`."""
    texts: dict[int, RowText] = {}
    """By row index, for the first rows and the first failures, as is `calls`."""
    calls: dict[int, Sequence[str]] = {}
    _table: Table | None = PrivateAttr(None)

    def sheets(self) -> dict[str, ColumnTable]:
        columns = {f.name: [getattr(row, f.name) for row in self.scores] for f in fields(ScoredRow)}
        return {"scores": ColumnTable(columns)}

    def to_dataframe(self) -> Any:
        """Return `rows()` as a DataFrame of the input's library, with a pandas input's index."""
        create = self._table.create_dataframe if self._table else create_dataframe
        return create(self.sheets()["scores"].columns)

    def _list_measures(self) -> dict[str, list[float | None]]:
        """Return each row's outcome from 0 to 1, by the name of the measure."""
        measures: dict[str, list[float | None]] = {}
        if not self.verdicts.keys().isdisjoint(("pass", "fail")):
            outcomes: dict[str | None, float] = {"pass": 1.0, "fail": 0.0}
            measures["judge's pass rate"] = [outcomes.get(row.verdict) for row in self.scores]
        values = [row.value if isinstance(row.value, float) else None for row in self.scores]
        low, high = self.score_range or (0, 1)
        numbers = [value for value in values if value is not None]
        if numbers and low <= min(numbers) and max(numbers) <= high:
            measures[f"judge's mean score, as a share of {low:g} to {high:g}"] = [
                None if value is None else (value - low) / (high - low) for value in values
            ]
        return measures

    def _compute_rates(self) -> dict[str, Rate]:
        return {
            name.removeprefix("judge's "): mean_rate(outcomes, clusters=self.clusters)
            for name, outcomes in self._list_measures().items()
        }

    def list_observations(self) -> dict[str, list[Observation]]:
        return {
            name: [self._build_observation(index, score) for index, score in enumerate(scores)]
            for name, scores in self._list_measures().items()
        }

    def _build_observation(self, index: int, score: float | None) -> Observation:
        return Observation(
            str(self.scores[index].id),
            score,
            self.input_digests[index] if self.input_digests else None,
            str(self.clusters[index]) if self.clusters else None,
            self.text_digests[index] if self.text_digests else None,
        )

    def list_findings(self) -> list[Finding]:
        values = {"judge": self.judge, "count": self.total - self.unscored, "total": self.total}
        figures = (f" Its {name} is {rate}." for name, rate in self._compute_rates().items())
        values["figure"] = next(figures, "")
        failures = [Finding("failures", "unsure", {"count": self.unscored})] * bool(self.unscored)
        return [Finding("scored", values=values), *failures, Finding("not_validated")]

    def build_views(self) -> list[shapes.View]:
        summary: list[tuple[str, shapes.Value]] = list(self.verdicts.items())
        if numbers := [row.value for row in self.scores if isinstance(row.value, float)]:
            summary.append((f"Mean of {len(numbers):,} scores", fmean(numbers)))
        failures = Counter(row.failure[:_MAX_CELL_LENGTH] for row in self.scores if row.failure)
        tables = [
            shapes.TableBlock("Summary", ["Result", "Value"], summary),
            shapes.TableBlock(
                "Failures", ["Reason", "Rows"], failures.most_common(_MAX_FAILURE_KINDS)
            ),
        ]
        blocks: list[shapes.Block] = [table for table in tables if table.rows]
        if rates := self._compute_rates():
            blocks.append(shapes.IntervalChart("Scores", {self.judge: rates}))
        items = shapes.ItemList("First rows and failures", list(map(self._build_item, self.texts)))
        findings = render_findings(self.list_findings(), MESSAGES)
        return [shapes.View("Scores", findings, [*blocks, items])]

    def _build_item(self, index: int) -> shapes.Item:
        row = self.scores[index]
        facts = {name: value for name, value in asdict(row).items() if value is not None}
        return shapes.Item(
            str(index + 1),
            f"{facts.pop('id')}: {row.verdict or facts.get('value', 'no score')}",
            "unsure" if row.failure else "plain",
            facts,
            self.texts[index].build_passages(),
            self.calls.get(index, ()),
        )


RESULT = ScoreResult


class ScoreStudy(TableStudy[ScoreOptions, ScoreResult]):
    """Run a judge over a table, and give each row its score, verdict and explanation.

    A failed call stays a failure, with no score. An unfinished run resumes.
    """

    name = "score"
    options_type = ScoreOptions
    output_patterns = ("scores.csv",)

    def resolve_options(self, options: ScoreOptions) -> ScoreOptions:
        if options.out and get_format_suffix(options.out) in TABLE_FORMATS:
            update = {"out": f"{options.out}.run", "output_file": options.out}
            return options.model_copy(update=update)
        if options.out and get_format_suffix(options.out) in _UNSUPPORTED_FORMATS:
            cause = f"cannot be written. Give `out` one of {', '.join(TABLE_FORMATS)}"
            raise InvalidInputError(cause, file=options.out)
        return super().resolve_options(options)

    def plan_job(self, project: Project, options: ScoreOptions) -> Job[ScoreResult]:
        names = ["id", *TASK_COLUMNS, *OUTPUT_COLUMNS, *EVIDENCE_COLUMNS, *options.text_columns]
        names += CLUSTER_COLUMNS
        table = read_table(options.table, columns=[*names, *filter(None, [options.judge_column])])
        scorer = _load_scorer(project, options, table)
        cases = read_cases(
            table, [scorer], task_column=options.task_column, text_columns=options.text_columns
        )
        id_cells = table.find_column("id") or [None] * len(table)
        clusters = read_clusters(
            table, task_column=options.task_column, text_columns=options.text_columns
        )[1]
        declared_scale = parse_range(options.scale)
        text_digests = [compute_digest(case.input, *case.outputs) for case in cases]
        has_tasks = any(case.input for case in cases)
        if options.output_file and options.save:
            check_export(Path(options.output_file))

        async def run(client: ModelClient) -> ScoreResult:
            judgments = await client.map(partial(scorer.score_case, client), cases)
            if is_unknown_scale(scorer.scale):
                judgments = _replace_failure_codes(client, judgments)
            rows = [
                _build_row(
                    id_cell if type(id_cell) is int else case.id, judgment, options.pass_from
                )
                for id_cell, case, judgment in zip(id_cells, cases, judgments, strict=True)
            ]
            failed = [index for index, row in enumerate(rows) if row.failure]
            listed = [*range(len(rows))[:_LISTED_ROW_COUNT], *failed[:_LISTED_ROW_COUNT]]
            result = ScoreResult(
                judge=scorer.name,
                total=len(rows),
                unscored=sum(row.failure is not None for row in rows),
                verdicts=Counter(row.verdict for row in rows if row.verdict),
                scores=rows,
                input_digests=[compute_digest(case.input) for case in cases] if has_tasks else None,
                text_digests=None if table.find_column("id") else text_digests,
                clusters=None if clusters is None else clusters.tolist(),
                score_range=(declared_scale.low, declared_scale.high) if declared_scale else None,
                texts={i: RowText(cases[i].input, list(cases[i].outputs)) for i in listed},
                calls={index: judgments[index].call_keys for index in listed},
            )
            result._table = table
            return result

        call_count = sum(map(scorer.estimate_calls, cases))
        return Job(self.name, run, call_count, scorer.roles, in_memory=table.path is None)

    def export_result(self, result: ScoreResult, options: ScoreOptions) -> None:
        if not (options.output_file and options.save):
            return
        path = Path(options.output_file)
        # The run directory has kept a more complete result, and so does the table.
        if result.run and result.run.report_file == INCOMPLETE_REPORT_FILE and path.exists():
            return
        columns = result.sheets()["scores"].columns
        if result._table is not None:
            columns = _append_input_columns(columns, result._table)
        write_rows(path, ColumnTable(columns), manifest=Manifest(path.parent))


score_table = create_function(ScoreStudy(), ScoreOptions, name="score_table")


def _append_input_columns(
    columns: Mapping[str, Sequence[Any]], table: Table
) -> dict[str, Sequence[Any]]:
    """Return `columns` followed by those of `table`. A name in use gets the prefix `input_`."""
    combined = dict(columns)
    for name in table.column_names:
        if normalize_name(name) == "id":
            continue
        output_name = name
        while normalize_name(output_name) in map(normalize_name, combined):
            output_name = f"input_{output_name}"
        combined[output_name] = list(map(_convert_to_json_value, table.get_column(name)))
    return combined


def _convert_to_json_value(cell: Any) -> Any:
    """Return `cell` with text in place of any value that JSON lacks, such as a timestamp."""
    if cell is None or isinstance(cell, str | int | float):
        return cell
    return json.loads(json.dumps(cell, default=str))


def _load_scorer(project: Project, options: ScoreOptions, table: Table) -> Scorer:
    is_column = isinstance(options.judge, str) and table.find_column(options.judge) is not None
    if name := options.judge if is_column else options.judge_column:
        return _load_column_scorer(name, options, table)
    source = project.config.judge if options.judge is None else options.judge
    has_pairs = len(options.text_columns) == 2 or (
        source is None and not options.text_columns and find_output_columns(table, is_pairwise=True)
    )
    scale = declare_scale(options.scale, options.pass_from, UNKNOWN_SCALE)
    context = ScorerContext(
        project=project,
        scale=CHOICE_SCALE if has_pairs else scale,
        table=table,
        has_tasks=read_tasks(table, options.task_column) is not None,
    )
    return load_table_scorer(source, context, rubric_path=options.rubric)


def _load_column_scorer(name: str, options: ScoreOptions, table: Table) -> ColumnScorer:
    cells = table.get_column(name, "`judge_column`")
    column = TokenColumn.from_cells(cells)
    tokens = column.count_tokens()
    has_pairs = len(options.text_columns) == 2 or find_output_columns(table, is_pairwise=True)
    numbers = {parse_level(token)[0] for token in tokens} - {None}
    is_pick = has_pairs and numbers <= {1, 2}
    if not (options.scale or is_pick or numbers <= {0, 1}):  # no labels constrain the range
        scorer = ColumnScorer(name=name, scale=UNKNOWN_SCALE)
    else:
        rating_format = infer_rating_format(Counter(), tokens, ScaleOptions(scale=options.scale))
        scorer = ColumnScorer.from_table(table, name, rating_format.judge_scale)
    grouped_numbers = {
        token: number
        for token, digits in zip(column.tokens, read_number_tokens(cells).tokens, strict=True)
        if token != digits and (number := scorer.scale.parse_token(digits)) is not None
    }
    return replace(scorer, custom_words={**scorer.custom_words, **grouped_numbers})


def _replace_failure_codes(client: ModelClient, judgments: Sequence[Judgment]) -> list[Judgment]:
    """Return `judgments` with a failure in place of each score that is a code, such as -1."""
    scores = (judgment.overall for judgment in judgments)
    ratings = np.array(
        [
            s.value if isinstance(s, Score) and not isinstance(s.value, str) else None
            for s in scores
        ],
        dtype=float,
    )
    is_code = find_missing_codes(ratings)
    if (ratings[~np.isnan(ratings)] == -1).all():  # every call failed
        is_code = ratings == -1
    return [
        replace(judgment, overall=record_failure_code(client, rating)) if is_failed else judgment
        for judgment, rating, is_failed in zip(judgments, ratings, is_code, strict=True)
    ]


def _build_row(row_id: str | int, judgment: Judgment, pass_from: float | None) -> ScoredRow:
    score = judgment.overall
    if not isinstance(score, Score):
        return ScoredRow(id=row_id, failure=str(score))
    verdict = score.value if isinstance(score.value, str) else None
    if verdict is None and pass_from is not None and score.number is not None:
        verdict = "pass" if score.number >= pass_from else "fail"
    elif isinstance(score.value, bool):
        verdict = "pass" if score.value else "fail"
    value = score.value if score.rating is None else score.rating
    if isinstance(value, bool):  # `pass_from` may have moved the threshold on its probability
        value = verdict == "pass"
    return ScoredRow(
        id=row_id,
        value=None if value == ABSTENTION else value,
        verdict=verdict,
        probability=score.probability,
        explanation=score.explanation or "\n".join(judgment.unattributed_issues) or None,
    )
