"""The options of `grade`, and grading with a judge or a cluster."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import PositiveInt

from voirdire.answers.reading import ToleranceValue
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import Spool, StrPath
from voirdire.data.responses import Response, read_responses
from voirdire.grading.batch import GradedChunk, build_grading_case, grade_chunks
from voirdire.grading.records import ExtractedAnswer, ExtractionFailure, Graded, GradingOptions
from voirdire.grading.rules import mark_extraction_skipped, needs_extraction, verify_extraction
from voirdire.report.result import Result
from voirdire.report.run_directory import load_result
from voirdire.runner.job import Flag, Job, Plan, RunOptions, positional
from voirdire.studies.grade.result import GradeResult
from voirdire.studies.grade.writer import GradeSummary, GradeWriter

type _JudgeInput = tuple[str, str | None]  # a response and its question


class AnswerTableOptions(RunOptions):
    """The options of a command that grades a table of answers."""

    id_column: Annotated[str, Flag("NAME")] = "id"
    """The column of ids."""
    gold_column: Annotated[str, Flag("NAME")] = "gold"
    """The column of correct answers."""
    response_column: Annotated[str, Flag("NAME")] = "response"
    """The column of replies."""
    question_column: Annotated[str, Flag("NAME")] = "question"
    """The column of questions."""
    kind_column: Annotated[str, Flag("NAME")] = "kind"
    """The column that gives each gold's kind."""
    columns: Mapping[str, str] | None = None
    """The same names as a mapping, as in {"gold": "answer"}."""
    kind: Annotated[str | None, Flag("KIND")] = None
    """number, quantity, expression, choice, choice_set, text, literal or date. [inferred]"""
    tolerance: Annotated[ToleranceValue | None, Flag("AMOUNT")] = None
    """Accept a number within this much of the gold."""
    relative_tolerance: Annotated[ToleranceValue | None, Flag("SHARE")] = None
    """Accept a number within this share of the gold."""
    locale: Annotated[str | None, Flag("NAME")] = None
    """How to read 1.000 and 03/04/2021: de, en_US, ..."""

    @property
    def column_overrides(self) -> dict[str, str]:
        """The file's name for each column that does not have its default name."""
        overrides = {
            name.removesuffix("_column"): value
            for name, value in self
            if name.endswith("_column") and name != f"{value}_column"
        }
        return {**overrides, **(self.columns or {})}

    @property
    def grading_options(self) -> GradingOptions:
        return GradingOptions(self.tolerance, self.relative_tolerance, self.locale, kind=self.kind)


class GradeOptions(AnswerTableOptions):
    path: Annotated[StrPath, Flag("FILE")] = positional()
    """Rows of gold and response: JSONL, JSON, CSV, xlsx."""
    out: Annotated[StrPath | None, Flag("OUT")] = None
    """The file for the grades, which is required. The run is kept in OUT.run."""
    workers: Annotated[PositiveInt | None, Flag("N")] = None
    """Processes for a large file. [all cores]"""
    project: Annotated[StrPath | None, Flag("DIR")] = None
    """A project whose config.json sets up the model."""


def grade_file(
    path: StrPath,
    *,
    columns: Mapping[str, str] | None = None,
    tolerance: ToleranceValue | None = None,
    relative_tolerance: ToleranceValue | None = None,
    locale: str | None = None,
    kind: str | None = None,
    workers: int | None = 1,
    project: StrPath | None = None,
    **options: Any,
) -> GradeResult:
    """Grade every row of a table into the file `out`, and keep the run in `out`.run.

    Args:
        path: The table, with a `gold` and a `response` column.
        columns: The file's own names for id, gold, response, question or kind.
        tolerance: The largest accepted absolute error of a number.
        relative_tolerance: The largest accepted error as a fraction of the gold.
        locale: The convention for numbers and dates, such as "de".
        kind: What every gold is: number, quantity, expression, choice, choice_set, text,
            literal or date. By default it is inferred.
        workers: The number of processes; None uses all cores. On macOS and Windows, more than one
            needs an `if __name__ == "__main__"` guard in the calling script.
        project: A directory whose config.json sets up the judge.
        **options: The run options. With a `model`, a judge reads the replies that code cannot.
    """
    summary = run_grading(
        path=path,
        columns=columns,
        tolerance=tolerance,
        relative_tolerance=relative_tolerance,
        locale=locale,
        kind=kind,
        workers=workers,
        project=project,
        **options,
    )
    return cast(GradeResult, load_result(summary.run_directory, name=summary.result_file))


def run_grading(**arguments: Any) -> GradeSummary:
    """Grade a table of answers: accept, reject or defer.

    Code decides. With `model`, a judge is asked about the replies that code cannot read.
    """
    options = GradeOptions.parse_arguments(arguments)
    grading_options = options.grading_options
    grading_options.validate()
    if options.out is None:
        raise InvalidInputError("name the file for the grades with `out`")
    rows = read_responses(
        options.path, columns=options.column_overrides, locale=options.locale, kind=options.kind
    )
    with ExitStack() as stack:
        writer = stack.enter_context(closing(GradeWriter(Path(options.path), Path(options.out))))
        # Only an option enables the judge; a model in config.json is not enough.
        has_judge = bool(options.model or options.roles)
        if options.watcher and not has_judge:
            options.watcher.planned(Plan("grade", 0, False, {}, str(writer.run_directory), 0))
        executor, workers = None, options.workers or os.process_cpu_count() or 1
        if options.ray:
            from voirdire.models.cluster import open_ray_executor

            executor = stack.enter_context(open_ray_executor(options.ray))
            workers = executor.workers
        chunks = grade_chunks(rows, grading_options, workers=workers, executor=executor)
        stack.enter_context(closing(chunks))
        return (
            _grade_with_judge(chunks, writer, options) if has_judge else writer.save_chunks(chunks)
        )


def _grade_with_judge(
    chunks: Iterable[GradedChunk], writer: GradeWriter, options: GradeOptions
) -> GradeSummary:
    """Read the whole table, call the judge for the rows that need it, and save every grade."""
    # The model client is slow to import, and rule-based grading does not need it.
    from voirdire.grading.fallback import create_model_extractor
    from voirdire.models.client import ModelClient
    from voirdire.runner.execution import load_project, run_job

    project, grading_options = load_project(options.project, options), options.grading_options
    judge_inputs: dict[_JudgeInput, None] = {}
    extractions: dict[_JudgeInput, tuple[ExtractedAnswer | ExtractionFailure, list[str]]] = {}

    async def collect_extractions(client: ModelClient) -> Result:
        async def extract_answer(judge_input: _JudgeInput) -> None:
            scoped_client = client.create_scope()
            extraction = await create_model_extractor(scoped_client)(*judge_input)
            extractions[judge_input] = extraction, scoped_client.call_keys

        writer.check_destination()
        await client.map(extract_answer, judge_inputs)
        return Result(study="grade")

    def build_row(row: Response, rule_grade: Graded) -> dict[str, Any]:
        case = build_grading_case(row)
        if not needs_extraction(case, rule_grade, grading_options):
            return writer.add_grade(row, mark_extraction_skipped(rule_grade))
        extraction, call_keys = extractions[row.response, row.question]
        graded = verify_extraction(case, rule_grade, extraction, grading_options)
        return writer.add_grade(row, graded, call_keys)

    with closing(Spool[GradedChunk]()) as spool:
        for chunk in chunks:
            spool.add(chunk)
            judge_inputs |= {
                (row.response, row.question): None
                for row, rule_grade in chunk
                if needs_extraction(build_grading_case(row), rule_grade, grading_options)
            }
        job = Job(
            "grade",
            collect_extractions,
            len(judge_inputs),
            roles=["judge"],
            output_patterns=["referrals.csv"],
        )
        job_options = options.model_copy(update={"out": writer.run_directory, "save": False})
        writer.judge_result = run_job(job, project, job_options)
        return writer.save(build_row(*graded_row) for chunk in spool for graded_row in chunk)
