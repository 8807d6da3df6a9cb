"""`compare`: runs every arm on the same tasks at matched cost, and scores their drafts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Annotated, Any

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import UsageSummary
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import Task, read_tasks
from voirdire.judges.custom import FunctionScorer, PromptScorer
from voirdire.judges.judge import Judge, has_rubric, load_judge, select_rubric
from voirdire.judges.scorer import Case, Judgment
from voirdire.judges.table import collect_judgments
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.models.registry import ModelRegistry
from voirdire.patterns.refine import (
    MAX_DRAFTS_PER_ROUND,
    UNCACHED_SAMPLE_INDEX,
    LoopSettings,
    RefinementResult,
    Resampler,
    append_requirements,
    generate_draft,
    sample_within_budget,
)
from voirdire.report.result import Result
from voirdire.runner.job import Flag, Job, JudgeOptions
from voirdire.runner.study import Study, create_function
from voirdire.studies.arms import ArmSource, CustomArm, load_arms
from voirdire.studies.compare.result import (
    BASELINES,
    BEST_OF_N,
    BEST_OF_N_BY_TOKENS,
    BUILTIN_ARMS,
    LOOP,
    SINGLE,
    WITH_RUBRIC,
    ArmDraft,
    ComparedTask,
    CompareResult,
    CompareSettings,
    ScorerSummary,
    analyze_tasks,
)

TOKEN_MATCH_RATIO = 0.9
"""Best-of-N that has spent this share of the loop's tokens is matched on tokens as well."""


@dataclass
class _TaskState:
    task: Task
    client: ModelClient
    refined: RefinementResult
    resampler: Resampler
    drafts: dict[str, ArmDraft]


@dataclass(frozen=True)
class TaskRunner:
    """Runs the arms. Its client must have a call log, through which they share one first draft."""

    tasks: Sequence[Task]
    loop: LoopSettings
    critic: Judge
    scorer: Judge
    custom_arms: Sequence[CustomArm] = ()

    @property
    def max_calls(self) -> int:
        """An upper bound, without the calls that custom arms make."""
        draft_count = (1 + MAX_DRAFTS_PER_ROUND) * self.loop.rounds - 1
        scoring = (len(BUILTIN_ARMS) + len(self.custom_arms)) * self.scorer.calls_per_draft
        return len(self.tasks) * (draft_count * (1 + self.critic.calls_per_draft) + 1 + scoring)

    @property
    def roles(self) -> list[str]:
        return ["generator", *self.critic.roles, *self.scorer.roles]

    async def run_tasks(self, client: ModelClient) -> tuple[list[ComparedTask], ScorerSummary]:
        """Return every arm's scored draft on each task, and a description of the scorer."""
        states = await client.map(
            lambda task: self._run_arms(client.create_scope(), task), self.tasks
        )
        await self._match_cost(client, states)
        scoring_client = client.create_scope(label="scorer")
        tasks = await self._score_drafts(scoring_client, states)
        return tasks, ScorerSummary(
            name=_describe_scorer(self.scorer, client.model_registry),
            independent=_is_independent(self.scorer, self.critic, client.model_registry),
            spending=scoring_client.spending,
        )

    async def _run_arms(self, client: ModelClient, task: Task) -> _TaskState:
        loop_client = client.create_scope(label=LOOP)
        drafts = {SINGLE: await self._generate_draft(client.create_scope(label=SINGLE), task.task)}
        refined = await self.loop.run(loop_client, task.task, self.critic)
        drafts[LOOP] = _build_arm_draft(refined.draft, loop_client.spending, refined.failure)
        prompt = append_requirements(task.task, self.critic.rubric)
        drafts[WITH_RUBRIC] = await self._generate_draft(
            client.create_scope(label=WITH_RUBRIC), prompt
        )
        for arm in self.custom_arms:
            drafts[arm.name] = await self._run_custom_arm(client, arm, task.task)
        resampler = Resampler(
            client.create_scope(label=BEST_OF_N), task.task, self.critic, self.loop
        )
        await resampler.sample_draft()
        return _TaskState(task, client, refined, resampler, drafts)

    async def _generate_draft(self, client: ModelClient, prompt: str) -> ArmDraft:
        loop = self.loop
        reply = await generate_draft(
            client, prompt, temperature=loop.first_temperature, seed=loop.seed
        )
        if isinstance(reply, Failure):
            return _build_arm_draft(None, client.spending, str(reply))
        return _build_arm_draft(reply.text, client.spending)

    async def _run_custom_arm(self, client: ModelClient, arm: CustomArm, task: str) -> ArmDraft:
        output, usage, _ = await arm.generate_output(
            client, task=task, rubric=self.critic.rubric.to_dict(), judge=self.critic
        )
        if isinstance(output, str):
            return _build_arm_draft(output, usage)
        if isinstance(output, Failure):
            return _build_arm_draft(None, usage, str(output))
        failure = client.record_failure(f"the arm '{arm.name}' returned no draft")
        return _build_arm_draft(None, usage, failure)

    async def _match_cost(self, client: ModelClient, states: Sequence[_TaskState]) -> None:
        """A revision reads more tokens than a fresh draft, so calls and tokens are each matched."""
        resamplers = [state.resampler for state in states]
        loop_usage = UsageSummary.total(state.drafts[LOOP].spending for state in states)

        async def extend_arm(arm: str, get_cost: Callable[[UsageSummary], int]) -> None:
            await sample_within_budget(client, resamplers, get_cost(loop_usage), get_cost)
            for state in states:
                outcome, usage = state.resampler.outcome, state.resampler.client.spending
                state.drafts[arm] = _build_arm_draft(outcome.draft, usage, outcome.failure)

        await extend_arm(BEST_OF_N, lambda usage: usage.calls)
        tokens = UsageSummary.total(resampler.client.spending for resampler in resamplers).tokens
        is_cheaper = tokens and loop_usage.tokens and tokens < TOKEN_MATCH_RATIO * loop_usage.tokens
        if is_cheaper and any(resampler.needs_draft for resampler in resamplers):
            await extend_arm(BEST_OF_N_BY_TOKENS, lambda usage: usage.tokens or 0)

    async def _score_drafts(
        self, client: ModelClient, states: Sequence[_TaskState]
    ) -> list[ComparedTask]:
        """Score each distinct draft once, so that noise cannot separate arms that share it."""
        keys = dict.fromkeys(
            (state.task.task, arm.draft)
            for state in states
            for arm in state.drafts.values()
            if arm.draft is not None and not arm.failure
        )
        cases = (Case(input=task, outputs=(draft,)) for task, draft in keys)
        table = await collect_judgments(
            client, self.scorer, cases, repeat_indices=repeat(UNCACHED_SAMPLE_INDEX)
        )
        judgments = dict(zip(keys, table.judgments, strict=True))
        return [self._summarize_task(state, judgments) for state in states]

    def _summarize_task(
        self, state: _TaskState, judgments: Mapping[tuple[str, str], Judgment]
    ) -> ComparedTask:
        """`judgments` are the scorer's, by task and draft."""
        arms, call_keys = {}, list(state.client.call_keys)
        for name, arm in state.drafts.items():
            if arm.draft is not None and not arm.failure:
                judgment = judgments[state.task.task, arm.draft]
                score = judgment.compute_score(self.scorer.rubric)
                arm = replace(arm, score=score, unmet=judgment.unmet, failure=judgment.failure_text)
                call_keys += judgment.call_keys
            arms[name] = arm
        names = [*BUILTIN_ARMS, *(arm.name for arm in self.custom_arms)]
        refined, first_score, final_score = state.refined, None, None
        if refined.best:
            first_score = refined.rounds[0].judgment.compute_score(self.critic.rubric)
            final_score = refined.best.judgment.compute_score(self.critic.rubric)
        return ComparedTask(
            id=state.task.id,
            task=state.task.task,
            arms={name: arms[name] for name in names if name in arms},
            rounds=len(refined.rounds),
            stopped=refined.stopped,
            critique=refined.critique,
            critic_first=first_score,
            critic_final=final_score,
            calls=list(dict.fromkeys(call_keys)),
        )


def _build_arm_draft(draft: str | None, usage: UsageSummary, failure: str = "") -> ArmDraft:
    return ArmDraft(draft, usage, failure, interrupted=bool(failure))


def _is_independent(scorer: Judge, critic: Judge, models: ModelRegistry) -> bool:
    """Return True if no model is asked the same question twice, and `scorer` adds something.

    A check in code may be shared, as the loop cannot bias it, but it is not sufficient alone.
    """
    scorer_questions, critic_questions = _list_questions(scorer), _list_questions(critic)
    if (
        scorer_questions
        and critic_questions
        and _identify_judge(scorer, models) & _identify_judge(critic, models)
        and (scorer_questions & critic_questions or not all(map(_uses_rubric, (scorer, critic))))
    ):
        return False
    checks = [criterion.check for criterion in critic.rubric.criteria]
    return bool(scorer_questions) or any(c.check not in checks for c in scorer.rubric.criteria)


def _describe_scorer(scorer: Judge, models: ModelRegistry) -> str:
    if not _list_questions(scorer):
        return "checks in code"
    name = " ".join([scorer.name, *(f"on {models[role]}" for role in scorer.roles)])
    return f"{name}, with checks in code" if any(c.check for c in scorer.rubric.criteria) else name


def _list_questions(judge: Judge) -> set[str]:
    """Return the normalized requirement of each criterion that code does not decide."""
    return {
        " ".join(criterion.requirement.casefold().split()).rstrip(".")
        for criterion in judge.rubric.criteria
        if not criterion.decided_by_code
    }


def _identify_judge(judge: Judge, models: ModelRegistry) -> set[str]:
    """Return the names of its models, wherever they are served, and a function's source digest."""
    if isinstance(judge.scorer, FunctionScorer):
        return {judge.scorer.function.digest, judge.scorer.config.get("model") or ""} - {""}
    return {models[role].name.removesuffix(":latest") for role in judge.roles}


def _uses_rubric(judge: Judge) -> bool:
    """Return False if the judge never sees its rubric, so that another rubric changes nothing."""
    if isinstance(judge.scorer, FunctionScorer | PromptScorer):
        return not judge.scorer.required_fields.isdisjoint(("rubric", "judge_rubric", "criteria"))
    return True


TaskSource = StrPath | Sequence[str]
"""A file of tasks, or a list of their texts."""


class LoopOptions(JudgeOptions):
    """The options of a study that runs a refinement loop: this one, and `trace`."""

    tasks: Annotated[TaskSource | None, Flag("FILE")] = None
    """Tasks to use instead of the project's: a file or, in Python, a list of texts."""
    task: Annotated[Sequence[str] | None, Flag("TEXT", "repeated")] = None
    """The text of a task."""
    rounds: Annotated[int | None, Flag("N")] = None
    """The maximum number of drafts that a loop may write."""

    @property
    def task_source(self) -> TaskSource | None:
        if self.tasks and self.task:
            raise InvalidInputError("give `tasks` or `task`, not both")
        return self.task or self.tasks


def load_tasks(project: Project, source: TaskSource | None) -> list[Task]:
    """Return the tasks in `source`, or by default those of `project`."""
    if isinstance(source, Sequence) and not isinstance(source, str):
        if not (source and all(text.strip() for text in source)):
            raise InvalidInputError("a task cannot be empty")
        return [Task(id=str(number), task=text) for number, text in enumerate(source, 1)]
    if source is None and not project.find_file("tasks"):
        hint = 'Write one, as in ["Write a docstring for ...", "..."], or pass `task`'
        raise InvalidInputError(f"has no tasks.json. {hint}", file=project.directory)
    return read_tasks(project.resolve_path("tasks", source))


class CompareOptions(CompareSettings, LoopOptions):
    scorer: Annotated[StrPath | Callable[..., Any] | None, Flag("FILE.py:FUNCTION")] = None  # type: ignore[assignment]
    """Your own scorer, written like a judge."""
    scorer_rubric: Annotated[StrPath | None, Flag("FILE")] = None
    """The rubric for the final drafts. [scorer_rubric.json]"""
    arms: Annotated[
        Sequence[ArmSource] | Mapping[str, ArmSource], Flag("FILE.py:FUNCTION", "repeated")
    ] = ()  # type: ignore[assignment]
    """Your own pipeline as an arm."""


class CompareStudy(Study[CompareOptions, CompareResult]):
    """Ask whether a refinement loop earned its calls.

    The loop is compared with its own first draft, one call that is shown the rubric, and best-of-N
    at its own cost. It can win only under a scorer that is not its critic: another model (the role
    "scorer"), another rubric, your own function, or your blind ranks in a review.
    """

    name = "compare"
    output_patterns = ("comparison_results.csv",)
    options_type = CompareOptions
    settings_type = CompareSettings

    def plan_job(self, project: Project, options: CompareOptions) -> Job[CompareResult]:
        rubric = select_rubric(project, options.judge, options.rubric)
        critic = load_judge(project, rubric, options.judge)
        scorer = _load_scorer(project, critic, options)
        custom_arms = load_arms(
            options.arms,
            project_directory=project.directory,
            available_parameters=["task", "rubric", "judge"],
            reserved_names=BUILTIN_ARMS,
        )
        settings = _resolve_settings(project, options, [arm.name for arm in custom_arms])
        loop = LoopSettings.from_config(
            project.config, critic.rubric, seed=settings.seed, rounds=options.rounds
        )
        tasks = load_tasks(project, options.task_source)
        runner = TaskRunner(tasks, loop, critic, scorer, custom_arms)

        async def run(client: ModelClient) -> CompareResult:
            return analyze_tasks(*await runner.run_tasks(client), settings)

        return Job(self.name, run, runner.max_calls, runner.roles, at_most=not custom_arms)

    def plan_audit_job(
        self, project: Project, options: CompareOptions, earlier_results: Mapping[str, Result]
    ) -> Job[CompareResult] | None:
        return self.plan_job(project, options) if has_rubric(project) else None


compare = create_function(CompareStudy(), CompareOptions)
RESULT = CompareResult


def _resolve_settings(
    project: Project, options: CompareOptions, custom_names: Sequence[str]
) -> CompareSettings:
    """Return the settings to store, with `rank_against` expanded and validated."""
    names = [*BASELINES, *custom_names]
    rank_against = names if options.rank_against == ["all"] else options.rank_against
    for name in set(rank_against) - set(names):
        raise InvalidInputError(
            f"there is no arm '{name}' to rank against. {suggest_name(name, names)}"
        )
    # These options may be functions, which cannot be stored.
    configured = project.load_settings(CompareStudy.name, CompareSettings)
    update = {"scorer": configured.scorer, "arms": configured.arms, "rank_against": rank_against}
    return options.extract_settings(CompareSettings).model_copy(update=update)


def _load_scorer(project: Project, critic: Judge, options: CompareOptions) -> Judge:
    """Return `critic`, unless the options or the project name another judge, model or rubric."""
    source = options.scorer
    path = options.scorer_rubric or options.scorer_rubric_file or project.find_file("scorer_rubric")
    if not (source or path or "scorer" in project.config.models):
        return critic
    rubric = select_rubric(project, source, path) if path or source else critic.rubric
    return load_judge(project, rubric, source, role="scorer")
