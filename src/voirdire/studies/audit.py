"""`audit`: every study that a project has files for, in one log and one report."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, SerializeAsAny

from voirdire.core.errors import (
    InvalidInputError,
    MissingExtraError,
    StudyNotApplicableError,
    suggest_name,
)
from voirdire.core.records import ReviewDecision, ReviewQuestion
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.models.client import ModelClient
from voirdire.report.result import Expectation, Result, Row, find_result_type
from voirdire.report.shapes import Finding, MessageTemplate, View, render_findings
from voirdire.runner.job import Flag, Job, ProjectOptions
from voirdire.runner.registry import STUDIES, Command
from voirdire.runner.study import Study, apply_config, create_function
from voirdire.stats.clusters import Observation
from voirdire.stats.rates import Rate

MESSAGES = {"study_skipped": MessageTemplate("next", "`{study}` was left out: {reason}")}

_COMMAND = re.compile(r"`voirdire (\w+)")
_EXPECTATION_KEYS = ("expect", "expect_earned", "require", "fail_on")  # in a study's config block


def _parse_result(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if (study_type := find_result_type(str(stored.get("study")))) is None:
        raise ValueError(f"this voirdire has no study called {stored.get('study')!r}")
    return study_type.model_validate(stored)


class AuditResult(Result):
    study: str = "audit"
    studies: dict[str, Annotated[SerializeAsAny[Result], BeforeValidator(_parse_result)]]
    left_out: dict[str, str] = {}
    """Studies that the project has files for and that could not be run, with the reason."""

    def list_findings(self) -> list[Finding]:
        return [
            Finding("study_skipped", values={"study": name, "reason": reason})
            for name, reason in self.left_out.items()
        ]

    def build_views(self) -> list[View]:
        views = [
            replace(view, name=name)
            for name, result in self.studies.items()
            for view in result.build_views()
        ]
        *others, last = _drop_repeated_steps(sorted(views, key=_has_labelled_verdict, reverse=True))
        notes = render_findings(self.list_findings(), MESSAGES)
        return [*others, replace(last, findings=[*last.findings, *notes])]

    def sheets(self) -> dict[str, Iterable[Row]]:
        return {name: rows for r in self.studies.values() for name, rows in r.sheets().items()}

    def render_files(self) -> dict[str, str]:
        results = self.studies.values()
        return {name: text for result in results for name, text in result.render_files().items()}

    def list_observations(self) -> dict[str, Sequence[Observation]]:
        return {
            f"{name}: {measure}": observations
            for name, result in self.studies.items()
            for measure, observations in result.list_observations().items()
        }

    def list_estimates(self) -> dict[str, Rate]:
        return {
            f"{name}: {measure}": rate
            for name, result in self.studies.items()
            for measure, rate in result.list_estimates().items()
        }

    def list_questions(self) -> list[ReviewQuestion]:
        results = self.studies.values()
        return [question for result in results for question in result.list_questions()]

    def list_unsampled_questions(self) -> list[ReviewQuestion]:
        results = self.studies.values()
        return [question for result in results for question in result.list_unsampled_questions()]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        studies = {name: result.apply_decisions(decisions) for name, result in self.studies.items()}
        expectations = _collect_expectations(studies)
        return self.model_copy(update={"studies": studies, "expectations": expectations})


def _has_labelled_verdict(view: View) -> bool:
    """Return True if `view` decides trust on the user's labels, which outrank planted defects."""
    return view.name == "agree" and any(f.severity in ("good", "bad") for f in view.findings[:1])


def _drop_repeated_steps(views: Iterable[View]) -> Iterator[View]:
    """Yield `views` without the next steps whose command an earlier view suggests."""
    suggested: set[str] = set()
    for view in views:
        commands = [
            _COMMAND.findall(f.text)[:1] if f.topic == "next" else [] for f in view.findings
        ]
        pairs = zip(view.findings, commands, strict=True)
        yield replace(view, findings=[f for f, names in pairs if suggested.isdisjoint(names)])
        suggested.update(*commands)


def _collect_expectations(studies: Mapping[str, Result]) -> list[Expectation]:
    return [expectation for result in studies.values() for expectation in result.expectations]


class AuditOptions(ProjectOptions):
    judge: Annotated[StrPath | Callable[..., Any] | None, Flag("FILE.py:FUNCTION")] = None
    """Your own judge instead of the built-in one: a function, or a prompt template."""
    only: Annotated[Sequence[str] | None, Flag("STUDY,...", "comma")] = None
    """These studies only, as in calibrate,attack."""


class AuditStudy(Study[AuditOptions, AuditResult]):
    """Run every study that the project has files for, into one report.

    The studies are calibrate, attack, agree, compare, trace, shootout and consensus. They share
    one log and one budget, so a call that two of them need is made once.
    """

    name = "audit"
    options_type = AuditOptions

    def resolve_options(self, options: AuditOptions) -> AuditOptions:
        run_directory = options.out or Path(options.folder, "runs", self.name)
        return options.model_copy(update={"out": run_directory})

    def plan_job(self, project: Project, options: AuditOptions) -> Job[AuditResult]:
        results: dict[str, Result] = {}
        jobs, errors = [], {}
        commands = _select_commands(options.only)
        for command in commands:
            try:
                if job := _plan_study(command, project, options, results):
                    _require_model(job, project, options)
                    jobs.append(job)
            except (MissingExtraError, StudyNotApplicableError) as error:
                errors[command.name] = error
        if not jobs:
            raise next(iter(errors.values()), None) or InvalidInputError(
                "has nothing to audit. It needs questions.json, or a rubric with "
                "calibration_drafts.json, labels.csv or tasks.json",
                file=project.directory,
            )

        async def run(client: ModelClient) -> AuditResult:
            for job in jobs:
                results[job.name] = await job.run(client)
            missing = [
                f"{command.name} was requested but did not run: "
                f"{errors.get(command.name, 'the project lacks its input files')}."
                for command in commands
                if command.name not in results
                if options.only or _declares_expectation(project, command.name)
            ]
            return AuditResult(
                studies=results,
                left_out={name: str(error) for name, error in errors.items()},
                expectations=_collect_expectations(results),
                incomplete=[*missing, *(text for r in results.values() for text in r.incomplete)],
            )

        roles = [role for job in jobs for role in job.roles]
        # Studies share calls, such as the judgments of the good drafts.
        is_upper_bound = len(jobs) > 1 or jobs[0].at_most
        call_count = sum(job.calls for job in jobs)
        patterns = [pattern for job in jobs for pattern in job.output_patterns]
        return Job(self.name, run, call_count, roles, is_upper_bound, output_patterns=patterns)


audit = create_function(AuditStudy(), AuditOptions)


def _select_commands(only: Sequence[str] | None) -> list[Command]:
    """Return the studies of an audit, or those of them in `only`."""
    commands = {command.name: command for command in STUDIES if command.audit_file}
    for name in set(only or ()) - commands.keys():
        raise InvalidInputError(f"an audit has no study '{name}'. {suggest_name(name, commands)}")
    return [command for name, command in commands.items() if not only or name in only]


def _declares_expectation(project: Project, name: str) -> bool:
    """Return True if config.json makes the exit code depend on the study `name`."""
    block = project.document.get(name)
    return isinstance(block, Mapping) and any(map(block.get, _EXPECTATION_KEYS))


def _plan_study(
    command: Command, project: Project, options: AuditOptions, results: Mapping[str, Result]
) -> Job[Any] | None:
    if not (command.audit_file and project.find_file(command.audit_file)):
        return None
    study: Study[Any, Any] = command.load_target()()
    arguments: dict[str, object] = {
        study.options_type.list_field_names()[0]: project.directory,
        "out": options.out,
        "save": options.save,
    }
    if "judge" in study.options_type.model_fields:
        arguments["judge"] = options.judge
    study_options = apply_config(study, project, study.options_type.parse_arguments(arguments))
    job = study.plan_audit_job(project, study_options, results)
    return job and replace(job, output_patterns=study.output_patterns)


def _require_model(job: Job[Any], project: Project, options: AuditOptions) -> None:
    """With only a custom judge given, a study that needs a model must not use the default one."""
    has_model = project.model or project.config.model or project.config.models
    if job.roles and options.judge and not has_model:
        raise StudyNotApplicableError(
            f"{job.name} needs a model. Name one in the options or in config.json"
        )


RESULT = AuditResult
