"""`gate`: run a scenario against its contracts, record its judge, or calibrate on labels."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath, check_export, get_format_suffix, write_export, write_text
from voirdire.data.documents import YAML_FORMATS, read_document
from voirdire.data.project import Project
from voirdire.data.responses import read_responses
from voirdire.grading.batch import build_grading_case
from voirdire.grading.fallback import (
    LIVE,
    AnswerExtractor,
    GradingOutcome,
    GradingRequest,
    Live,
    count_judge_calls,
    grade_requests,
)
from voirdire.grading.records import ExtractedAnswer, GradingOptions
from voirdire.models.client import ModelClient
from voirdire.report.result import Result
from voirdire.runner.execution import run_sync
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import Study, create_function
from voirdire.studies.gate.result import Recording, ScenarioResult
from voirdire.studies.gate.scenario import (
    Scenario,
    build_fixture_entry,
    create_recorded_extractor,
    is_stale,
    read_fixture,
    read_scenario,
)
from voirdire.studies.gate_calibration import GateCalibration, LabeledAnswer
from voirdire.studies.grade.study import AnswerTableOptions


class GateOptions(RunOptions):
    path: Annotated[StrPath, Flag("SCENARIO")] = positional()
    """The scenario's file."""
    project: Annotated[StrPath | None, Flag("DIR")] = None
    """A project whose config.json sets up the model."""
    out: Annotated[StrPath | None, Flag("RUN")] = None
    """The run directory. [none, or runs/gate with a live judge]"""

    @property
    def has_model(self) -> bool:
        """A live judge needs an option that names a model; config.json is not enough."""
        return bool(self.model or self.roles)


class ScenarioOptions(GateOptions):
    report: Annotated[StrPath | None, Flag("PATH")] = None
    """Write a Markdown report."""
    junit: Annotated[StrPath | None, Flag("PATH")] = None
    """Write JUnit XML."""


class RecordingOptions(GateOptions):
    fixture: Annotated[StrPath | None, Flag("FILE")] = None
    """The file to write. [the scenario's fixture]"""
    overwrite: Annotated[bool, Flag()] = False
    """Also replace entries whose answer has not been edited."""


class GateCalibrationOptions(GateOptions, AnswerTableOptions):
    path: Annotated[StrPath, Flag("FILE")] = positional()
    """A scenario, or a table to grade with a label column."""
    label_column: Annotated[str, Flag("NAME")] = "label"
    """The column that says whether a reply is correct."""
    literal: bool = False
    """Route a table as a scenario would: number words and hedges go to the judge."""


class _GateStudy[O: GateOptions, R: Result](Study[O, R]):
    def find_project_directory(self, options: O) -> StrPath | None:
        return options.project

    def build_job(
        self,
        requests: Sequence[GradingRequest],
        build_result: Callable[[Sequence[GradingOutcome]], R],
    ) -> Job[R]:
        """Without a live judge or `out`, the job writes no run directory."""

        async def run(client: ModelClient | None) -> R:
            return build_result(await grade_requests(client, requests))

        if any(request.extractor == LIVE for request in requests):
            return Job(self.name, run, count_judge_calls(requests), roles=["judge"])
        return Job(self.name, run, 0, in_memory=True, compute=lambda: run_sync(run(None)))


class ScenarioStudy(_GateStudy[ScenarioOptions, ScenarioResult]):
    """Check each case's verdict, route and grounded value, then the totals.

    Exits 1 if any differs. With `model`, a live judge replaces the recorded one.
    """

    name = "gate"
    options_type = ScenarioOptions
    output_patterns = ("cases.csv",)

    def plan_job(self, project: Project, options: ScenarioOptions) -> Job[ScenarioResult]:
        scenario = read_scenario(path := Path(options.path))
        requests = _build_requests(scenario, path, is_live=options.has_model)
        for export_path in filter(None, [options.report, options.junit]):
            check_export(export_path)
        return self.build_job(requests, partial(ScenarioResult.from_outcomes, scenario))

    def export_result(self, result: ScenarioResult, options: ScenarioOptions) -> None:
        from voirdire.report.text import render_junit, render_markdown  # rich is slow to import

        if options.report is not None:
            write_export(options.report, render_markdown(result, whole=True))
        if options.junit is not None:
            write_export(options.junit, render_junit(result))

    def format_summary(self, result: ScenarioResult) -> list[str]:
        return result.format_lines()


class RecordingStudy(_GateStudy[RecordingOptions, ScenarioResult]):
    """Record a live judge into a fixture, so that the scenario runs with no model."""

    name = "gate"
    options_type = RecordingOptions
    output_patterns = ("cases.csv",)

    def plan_job(self, project: Project, options: RecordingOptions) -> Job[ScenarioResult]:
        scenario = read_scenario(path := Path(options.path))
        fixture_path = _resolve_fixture_path(scenario, path, options.fixture)
        entries = dict(read_fixture(fixture_path)) if fixture_path.exists() else {}
        requests = _build_requests(scenario, path, is_live=True)
        for index, (case, request) in enumerate(zip(scenario.cases, requests, strict=True)):
            is_current = case.id in entries and not is_stale(entries[case.id], request.case)
            if is_current and not options.overwrite:
                requests[index] = request._replace(
                    extractor=create_recorded_extractor(entries[case.id])
                )

        def save_fixture(outcomes: Sequence[GradingOutcome]) -> ScenarioResult:
            new_entries = {
                case.id: build_fixture_entry(outcome.extraction, request.case)
                for case, request, outcome in zip(scenario.cases, requests, outcomes, strict=True)
                if request.extractor == LIVE and isinstance(outcome.extraction, ExtractedAnswer)
            }
            if new_entries or not fixture_path.exists():
                text = json.dumps(entries | new_entries, indent=2, ensure_ascii=False)
                write_text(fixture_path, text + "\n")
            recording = Recording(
                fixture=str(fixture_path),
                recorded=list(new_entries),
                kept=len(entries.keys() - new_entries.keys()),
            )
            result = ScenarioResult.from_outcomes(scenario, outcomes)
            return result.model_copy(update={"recording": recording, "expectations": []})

        return self.build_job(requests, save_fixture)

    def format_summary(self, result: ScenarioResult) -> list[str]:
        return result.format_lines()


class GateCalibrationStudy(_GateStudy[GateCalibrationOptions, GateCalibration]):
    """Measure the judge against labels and, separately, the gate's routes and review rate."""

    name = "gate-calibrate"
    options_type = GateCalibrationOptions

    def plan_job(self, project: Project, options: GateCalibrationOptions) -> Job[GateCalibration]:
        path, columns, is_live = Path(options.path), options.column_overrides, options.has_model
        grading_options = options.grading_options._replace(literal=options.literal)
        grading_options.validate()
        if _is_scenario(path):
            if columns or grading_options != GradingOptions():
                raise InvalidInputError(
                    "is a scenario, which sets its own tolerance and locale", file=path
                )
            scenario = read_scenario(path)
            grading_options = scenario.authority.rules
            requests = _build_requests(scenario, path, is_live=is_live)
            answers = [
                LabeledAnswer(c.id, scenario.build_grading_case(c), c.is_correct)
                for c in scenario.cases
            ]
        else:
            rows = read_responses(
                path, columns=columns, labelled=True, locale=options.locale, kind=options.kind
            )
            answers = [
                LabeledAnswer(str(row.id), build_grading_case(row), row.label) for row in rows
            ]
            requests = [
                GradingRequest(answer.case, grading_options, LIVE if is_live else None)
                for answer in answers
            ]
        return self.build_job(
            requests, partial(GateCalibration.from_outcomes, path.name, answers, grading_options)
        )


run_scenario = create_function(ScenarioStudy(), ScenarioOptions, name="run_scenario")
record_scenario = create_function(RecordingStudy(), RecordingOptions, name="record_scenario")
calibrate_gate = create_function(
    GateCalibrationStudy(), GateCalibrationOptions, name="calibrate_gate"
)


def _build_requests(scenario: Scenario, path: Path, *, is_live: bool) -> list[GradingRequest]:
    settings = scenario.judge
    if is_live and not settings.enabled:
        raise InvalidInputError("turns its judge off, so no model would be asked", file=path)
    judges: list[AnswerExtractor | Live | None] = [LIVE if settings.enabled else None] * len(
        scenario.cases
    )
    if settings.enabled and settings.adapter == "recorded" and not is_live:
        entries = read_fixture(path.parent / str(settings.fixture))
        judges = [create_recorded_extractor(entries.get(case.id)) for case in scenario.cases]
    return [
        GradingRequest(scenario.build_grading_case(case), scenario.authority.rules, judge)
        for case, judge in zip(scenario.cases, judges, strict=True)
    ]


def _resolve_fixture_path(scenario: Scenario, path: Path, override: StrPath | None) -> Path:
    if override is None and not scenario.judge.fixture:
        raise InvalidInputError(
            "names no 'fixture' under 'judge'; name one, or give `fixture`", file=path
        )
    target = path.parent / str(scenario.judge.fixture) if override is None else Path(override)
    if target.suffix.lower() != ".json" or target.resolve() == path.resolve():
        raise InvalidInputError(
            "cannot be a fixture, which is a .json file of its own", file=target
        )
    return target


def _is_scenario(path: Path) -> bool:
    if get_format_suffix(path) in (*YAML_FORMATS, ".json"):
        with suppress(
            InvalidInputError
        ):  # the table's reader will say what is wrong, or read JSON Lines
            document = read_document(path)
            return isinstance(document, dict) and not {"scenario", "cases"}.isdisjoint(document)
    return False


RESULT = ScenarioResult
