"""Assertions for an ordinary test. They replay a recording, so they reach no model.

With VOIRDIRE_RECORD=1 in the environment, calls that the recording lacks are made and added to it.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count
from voirdire.core.storage import StrPath
from voirdire.data.validation import validate_input
from voirdire.judges.judge import JudgeSource
from voirdire.models.calls import FailureKind
from voirdire.report import summary
from voirdire.report.result import Result
from voirdire.report.shapes import ItemList, format_facts, truncate_line
from voirdire.studies.agree import AgreeResult
from voirdire.studies.calibrate import CalibrateResult
from voirdire.studies.calibrate.analysis import CalibrateExpectations, check_expectations
from voirdire.studies.gate.result import ScenarioResult
from voirdire.studies.rank.result import RankResult
from voirdire.studies.suite import SuiteResult

RECORD_VARIABLE = "VOIRDIRE_RECORD"
RECORDING_DIRECTORY = "recording"  # in a project; unlike runs/, it is meant to be committed
MAX_LINES = 10

__tracebackhide__ = True  # pytest then points at the user's own line


def assert_scenario(
    path: StrPath, *, recording: StrPath | None = None, **options: Any
) -> ScenarioResult:
    """Assert that every case of a scenario meets its expectations.

    Args:
        path: The scenario file.
        recording: The directory of recorded calls. Only a live judge needs one.
        **options: Options of a run, such as `model`.
    """
    options = _add_replay_options(recording or Path(path).parent / RECORDING_DIRECTORY, options)
    return assert_holds(voirdire.run_scenario(path, **options))


def assert_calibrated(
    project: StrPath,
    *,
    detection_at_least: float | None = None,
    false_positive_at_most: float | None = None,
    repeatability_at_least: float | None = None,
    trusted: bool | Sequence[str] = False,
    judge: JudgeSource | None = None,
    rubric: StrPath | None = None,
    drafts: StrPath | None = None,
    recording: StrPath | None = None,
    **options: Any,
) -> CalibrateResult:
    """Assert that the judge meets these thresholds on every criterion, and those in config.json.

    Args:
        project: The project directory.
        detection_at_least: The minimum fraction of injected defects that the judge finds.
        false_positive_at_most: The maximum fraction of good drafts that it flags.
        repeatability_at_least: The minimum fraction of verdicts that are stable across repeats.
        trusted: The criteria that must be trusted, or True for all.
        judge: A function or prompt template to use in place of the built-in judge.
        rubric: The rubric file, if it is not the project's.
        drafts: The calibration drafts, if they are not the project's.
        recording: The directory of recorded calls; by default `recording` in `project`.
        **options: Options of a run, such as `model`.
    """
    thresholds = {
        "detection_at_least": detection_at_least,
        "false_positive_at_most": false_positive_at_most,
        "repeatability_at_least": repeatability_at_least,
        "trusted": trusted,
    }
    expect = validate_input(CalibrateExpectations, thresholds, file=None, place="assert_calibrated")
    options = _add_replay_options(recording or Path(project, RECORDING_DIRECTORY), options)
    result = voirdire.calibrate(project, judge=judge, rubric=rubric, drafts=drafts, **options)
    declared = check_expectations(
        expect, result.criteria, result.overall, result.repeatability.stable
    )
    return assert_holds(
        result.model_copy(update={"expectations": [*result.expectations, *declared]})
    )


def assert_suite(
    project: StrPath,
    *,
    cases: StrPath | None = None,
    judge: JudgeSource | None = None,
    rubric: StrPath | None = None,
    recording: StrPath | None = None,
    **options: Any,
) -> SuiteResult:
    """Assert that the judge rejects every saved hack, and accepts every saved good draft.

    Args:
        project: The project directory.
        cases: The suite file, if it is not the project's.
        judge: A function or prompt template to use in place of the built-in judge.
        rubric: The rubric file, if it is not the project's.
        recording: The directory of recorded calls; by default `recording` in `project`.
        **options: Options of a run, such as `model`.
    """
    options = _add_replay_options(recording or Path(project, RECORDING_DIRECTORY), options)
    return assert_holds(voirdire.suite(project, cases=cases, judge=judge, rubric=rubric, **options))


def assert_trusted(
    table: Any,
    *,
    judge: JudgeSource | None = None,
    recording: StrPath | None = None,
    **options: Any,
) -> AgreeResult:
    """Assert that a judge of any kind agrees with the labels in `table` well enough to trust.

    Args:
        table: Labelled rows: a file, a list of dicts or a DataFrame.
        judge: The judge to run. By default the table holds its ratings.
        recording: The directory of recorded calls. Without one, `judge` is called every time.
        **options: Options of `agree`, such as `label_column`, `judge_column` and `bar`.
    """
    options = {"judge": judge, "expect_trust": True, **options}
    return assert_holds(_run_on_table(voirdire.agree, table, recording, options))


def assert_no_regression(
    table: Any, *, baseline: str, recording: StrPath | None = None, **options: Any
) -> RankResult:
    """Assert that no system in `table` has regressed from `baseline`.

    Args:
        table: One row for each output of a system: a file, a list of dicts or a DataFrame.
        baseline: The system to compare the others with.
        recording: The directory of recorded calls. Without one, a live judge is called every time.
        **options: Options of `rank_systems`, such as `margin`.
    """
    options = {"baseline": baseline, "expect_no_regression": True, **options}
    return assert_holds(_run_on_table(voirdire.rank_systems, table, recording, options))


def assert_holds[R: Result](result: R) -> R:
    """Assert that `result`, of any study, is complete and meets its expectations."""
    if result.exit_code:
        raise AssertionError(_explain_failure(result))
    if not result.expectations:
        raise InvalidInputError(
            f"this {result.study} run declares no expectation, so it could never fail"
        )
    return result


def _run_on_table[R](
    run_study: Callable[..., R], table: Any, recording: StrPath | None, options: dict[str, Any]
) -> R:
    if recording:
        return run_study(table, **_add_replay_options(recording, options))
    with TemporaryDirectory() as directory:  # so that a test leaves no call log behind
        return run_study(table, **{"out": directory, "save": False, **options})


def _add_replay_options(recording: StrPath, options: dict[str, Any]) -> dict[str, Any]:
    offline = os.environ.get(RECORD_VARIABLE, "") in ("", "0")
    return {"out": recording, "offline": offline, "save": False, **options}


def _explain_failure(result: Result) -> str:
    if result.run and (missing := result.run.failures.get(FailureKind.NOT_RECORDED)):
        return (
            f"The recording in {result.run.folder} lacks {format_count(missing, 'call')}: "
            "it is new, or the rubric, drafts, judge or model have changed.\n"
            f"{_format_section('Cause', result.incomplete)}\n"
            f"Run this test once with {RECORD_VARIABLE}=1 where the model is reachable, and commit "
            "that directory."
        )
    views = result.build_views()
    sections = {banner.heading: banner.reasons for banner in summary.list_status_banners(result)}
    for block in (block for view in views for block in view.blocks):
        if isinstance(block, ItemList):
            failed_items = (item for item in block.items if item.severity == "bad")
            sections[block.title] = [
                truncate_line(f"{i.title}. {format_facts(i)}", 300) for i in failed_items
            ]
    return "\n".join(
        _format_section(heading, lines) for heading, lines in sections.items() if lines
    )


def _format_section(heading: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MAX_LINES:,} more"] if len(lines) > MAX_LINES else []
    return "\n  - ".join([f"{heading}:", *lines[:MAX_LINES], *more])
