"""`shootout`: single shot, vote and debate on the same questions, at matched cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import orjson
from pydantic import Field

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import Passage, ReviewDecision, ReviewQuestion, get_majority_choice
from voirdire.core.storage import StrPath, get_staging_path, open_atomic
from voirdire.data.project import Project
from voirdire.data.records import read_questions, read_recorded_samples
from voirdire.grading.records import GradingOptions
from voirdire.models.client import ModelClient
from voirdire.models.functions import load_function
from voirdire.models.registry import ModelRegistry
from voirdire.patterns.tools import Tool, calculator
from voirdire.report.result import Expectation, Result, Row
from voirdire.report.shapes import Finding, View
from voirdire.runner.job import Flag, Job, RunOptions, positional
from voirdire.runner.study import Study, create_function
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.studies.arms import ArmSource, load_arms
from voirdire.studies.shootout.analysis import (
    Grade,
    QuestionTrial,
    ShootoutAnalysis,
    analyze_trials,
)
from voirdire.studies.shootout.collection import (
    BUILTIN_ARMS,
    OPTIONAL_ARMS,
    ArmPlan,
    ShootoutSettings,
    build_debate_rules,
    replay_samples,
    run_questions,
)
from voirdire.studies.shootout.views import build_view, list_findings

TRANSCRIPTS_FILE = "transcripts.jsonl"

_REVIEW_CHOICES: dict[str, Grade] = {"accept": "right", "reject": "wrong"}
_LIVE_OPTIONS = (
    *("questions", "arms", "tools", "skip"),
    *("second_model", "vote_temperatures", "stop_early", "channel"),
)


class ShootoutOptions(ShootoutSettings, RunOptions):
    folder: Annotated[StrPath | None, Flag("DIR", default=".")] = positional(None)
    """The project directory, or a file of recorded samples."""
    questions: Annotated[StrPath | None, Flag("FILE")] = None
    """Questions to use instead of the project's."""
    limit: Annotated[int | None, Flag("N")] = Field(None, ge=1)
    """Only the first N questions."""
    arms: Annotated[Sequence[ArmSource], Flag("NAME", "repeated")] = ()  # type: ignore[assignment]
    """Add an arm: adaptive, judge, or your own FILE.py:FUNCTION."""
    tools: Annotated[Sequence[str | Callable[..., Any]], Flag("NAME", "repeated")] = ()  # type: ignore[assignment]
    """Add an arm that uses a tool: calculator or FILE.py:FUNCTION."""
    channel: Annotated[StrPath | None, Flag("CHANNEL")] = None
    """Take the debates from this finished channel."""
    logins: Annotated[Mapping[str, str] | None, Flag("SEAT=LOGIN", "pairs")] = None
    """The GitHub login of an agent. [the token's login]"""
    github_url: Annotated[str | None, Flag("URL")] = None
    """The URL of GitHub Enterprise's API."""

    @property
    def recorded_path(self) -> Path | None:
        is_file = self.folder is not None and Path(self.folder).is_file()
        return Path(str(self.folder)) if is_file else None


class ShootoutResult(ShootoutAnalysis, Result):
    study: str = "shootout"

    def list_findings(self) -> list[Finding]:
        return list(list_findings(self, is_complete=not self.incomplete))

    def build_views(self) -> list[View]:
        return [build_view(self, is_complete=not self.incomplete)]

    def sheets(self) -> dict[str, list[Row]]:
        failure_ids = set(self.correlated_failures)
        return {"shootout_results": [_build_row(t, t.id in failure_ids) for t in self.trials]}

    def list_observations(self) -> dict[str, list[Observation]]:
        digests = [compute_digest(trial.question, trial.gold) for trial in self.trials]
        return {
            arm: [
                Observation(
                    trial.id,
                    trial.score_arm(arm),
                    digest,
                    trial.group,
                    digest if trial.question else None,
                )
                for trial, digest in zip(self.trials, digests, strict=True)
            ]
            for arm in self.arms
        }

    def list_questions(self) -> list[ReviewQuestion]:
        return [question for trial in self.trials for _, question in self._list_deferred(trial)]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        trials = []
        for trial in self.trials:
            grades = trial.grades | self.deferred.get(trial.id, {})
            for answer, question in self._list_deferred(trial):
                choice = get_majority_choice(decisions.get(question.id, ()))
                grades[answer] = _REVIEW_CHOICES.get(choice or "", grades[answer])
            trials.append(replace(trial, grades=grades))
        fields = _build_result_fields(analyze_trials(trials, self.design))
        return self.model_copy(update=fields | {"deferred": self.deferred})

    def _list_deferred(self, trial: QuestionTrial) -> Iterator[tuple[str, ReviewQuestion]]:
        """Yield each deferred answer that some arm's score depends on, with its review question."""
        for answer in self.deferred.get(trial.id, ()):
            if any(answer in arm.leaders for arm in trial.arms.values()):
                texts = {"Question": trial.question, "Gold": trial.gold, "Answer": answer}
                question = ReviewQuestion(
                    "deferred",
                    trial.id,
                    "Is this answer right?",
                    [Passage(label, text) for label, text in texts.items() if text],
                    list(_REVIEW_CHOICES),
                    machine="needs_manual_review",
                )
                yield answer, question


class ShootoutStudy(Study[ShootoutOptions, ShootoutResult]):
    """Run single shot, vote and debate at matched cost, and say which earned its calls.

    With a file of recorded samples instead of a project, no model is called. `arms` and `tools`
    add to those of config.json; the other options replace its settings.
    """

    name = "shootout"
    output_patterns = ("shootout_results.csv", TRANSCRIPTS_FILE)
    options_type = ShootoutOptions
    settings_type = ShootoutSettings

    def resolve_options(self, options: ShootoutOptions) -> ShootoutOptions:
        if options.recorded_path is None:
            return options
        if any(getattr(options, name) for name in _LIVE_OPTIONS):
            message = "recorded samples take only `cap`, `limit`, `exact_text` and `require`"
            raise InvalidInputError(message, file=options.recorded_path)
        default_directory = options.recorded_path.parent / "runs" / self.name
        return options.model_copy(update={"out": options.out or default_directory})

    def find_project_directory(self, options: ShootoutOptions) -> StrPath | None:
        return None if options.recorded_path else options.folder

    def plan_job(self, project: Project, options: ShootoutOptions) -> Job[ShootoutResult]:
        if options.recorded_path:
            return self._plan_replay(project, options, options.recorded_path)
        arm_plan = _plan_arms(project, options)
        questions = read_questions(project.resolve_path("questions", options.questions))[
            : options.limit
        ]
        if options.channel is not None:
            if "debate" not in arm_plan.arms:
                raise InvalidInputError("`channel` supplies the debate arm, which is in `skip`")
            from voirdire.patterns.channels import Address
            from voirdire.studies.debate import load_channel_debater

            address = Address(str(options.channel), options.logins or {}, options.github_url)
            arm_plan = replace(arm_plan, debater=load_channel_debater(address, questions))
        _validate_required(options, [arm for arm, _ in arm_plan.main_pairs + arm_plan.check_pairs])
        run_directory = options.out or project.directory / "runs" / self.name

        async def run(client: ModelClient) -> ShootoutResult:
            if options.save:
                # Streamed, so that memory does not grow with the length of the replies.
                with open_atomic(get_staging_path(run_directory, TRANSCRIPTS_FILE)) as file:
                    analysis = await run_questions(
                        client, questions, arm_plan, lambda t: file.write(orjson.dumps(t) + b"\n")
                    )
            else:
                analysis = await run_questions(client, questions, arm_plan)
            return ShootoutResult(**_build_result_fields(analysis))

        return Job(
            self.name,
            run,
            arm_plan.max_calls * len(questions),
            arm_plan.roles,
            at_most=not arm_plan.custom_arms,
            note=arm_plan.describe_calls(),
        )

    def plan_audit_job(
        self, project: Project, options: ShootoutOptions, earlier_results: Mapping[str, Result]
    ) -> Job[ShootoutResult]:
        return self.plan_job(project, options.model_copy(update={"save": False}))

    def _plan_replay(
        self, project: Project, options: ShootoutOptions, path: Path
    ) -> Job[ShootoutResult]:
        _validate_required(options, ["vote", "adaptive"])
        rows = read_recorded_samples(path)[: options.limit]

        async def run(client: ModelClient) -> ShootoutResult:
            analysis = replay_samples(rows, project.config, options)
            return ShootoutResult(**_build_result_fields(analysis))

        return Job(self.name, run, 0)


shootout = create_function(ShootoutStudy(), ShootoutOptions)


def _plan_arms(project: Project, options: ShootoutOptions) -> ArmPlan:
    config, configured = project.config, project.load_settings("shootout", ShootoutSettings)
    GradingOptions(options.tolerance, options.relative_tolerance, options.locale).validate()
    sources = list(dict.fromkeys([*configured.arms, *options.arms]))
    optional_arms = [source for source in sources if isinstance(source, str) and ":" not in source]
    for name in optional_arms:
        if name not in OPTIONAL_ARMS:
            hint = suggest_name(name, OPTIONAL_ARMS)
            raise InvalidInputError(
                f"'{name}' is neither an optional arm nor FILE.py:FUNCTION. {hint}"
            )
    if "judge" in optional_arms and (
        "debate" in options.skip or config.debate.aggregate == "judge"
    ):
        raise InvalidInputError("the judge arm needs a debate that ends in a vote as its baseline")
    if options.second_model:
        if config.debate.num_agents < 2:
            raise InvalidInputError("`second_model` needs a debate of at least two agents")
        models = ModelRegistry.from_project(project)
        if models[options.second_model] is models[build_debate_rules(config).agents[0]]:
            raise InvalidInputError(
                f"the second model, {options.second_model}, is the same as the first"
            )
    custom_arms = load_arms(
        [source for source in sources if source not in optional_arms],
        project_directory=project.directory,
        available_parameters=("question", "prompt", "problem"),
        reserved_names=BUILTIN_ARMS,
    )
    tool_sources = dict.fromkeys([*configured.tools, *options.tools])
    tools = [_load_tool(source, project.directory) for source in tool_sources]
    return ArmPlan(config, options, optional_arms, custom_arms, tools)


def _load_tool(source: str | Tool, project_directory: Path) -> Tool:
    if source == "calculator":
        return calculator
    if isinstance(source, str) and ":" not in source:
        raise InvalidInputError(f"'{source}' is not a tool. Write calculator or FILE.py:FUNCTION")
    return load_function(source, directory=project_directory).function


def _validate_required(settings: ShootoutSettings, compared_arms: Sequence[str]) -> None:
    for name in settings.require:
        if name not in compared_arms:
            hint = suggest_name(name, dict.fromkeys(compared_arms))
            raise InvalidInputError(
                f"`require` names '{name}', which is not being compared. {hint}"
            )


def _build_result_fields(analysis: ShootoutAnalysis) -> dict[str, Any]:
    expectations = []
    for name in analysis.design.require:
        comparison = next(c for c in analysis.comparisons if c.arm == name)
        expectations.append(
            Expectation(
                name=f"{name} earns its calls against {comparison.baseline}",
                held=comparison.verdict == "earned",
                detail=f"{comparison.verdict.replace('_', ' ')}: {comparison.why}",
            )
        )
    return dict(analysis, expectations=expectations)


def _build_row(trial: QuestionTrial, is_correlated_failure: bool) -> Row:
    row: Row = {"id": trial.id, "question": trial.question, "gold": trial.gold}
    is_format_1 = trial.samples_accepted is None  # its sheets have no score for a missing answer
    for name, arm in trial.arms.items():
        row[f"{name}_answer"] = " | ".join(arm.leaders)
        row[f"{name}_result"] = trial.get_outcome(name)
        row[f"{name}_score"] = None if is_format_1 and not arm.leaders else trial.score_arm(name)
        row[f"{name}_calls"] = arm.spending.calls
        row[f"{name}_tokens"] = arm.spending.tokens
    row["correlated_failure"] = is_correlated_failure
    return row


RESULT = ShootoutResult
