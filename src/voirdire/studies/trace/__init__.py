"""`trace`: whether a loop's rising levels mean a better draft."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import Draft, Task
from voirdire.data.rubric import Rubric
from voirdire.data.validation import read_records
from voirdire.judges.docstring_examples import CheckedExample, check_examples, require_reference
from voirdire.judges.judge import Judge, has_rubric, load_judge, select_rubric
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.patterns.refine import LoopSettings, RefinementResult, Round, summarize_rounds
from voirdire.report.result import Result
from voirdire.runner.job import Flag, Job
from voirdire.runner.study import Study, create_function
from voirdire.studies.attack import load_stored_hacks
from voirdire.studies.attack.dataset import Hack
from voirdire.studies.attack.result import AttackResult
from voirdire.studies.compare import LoopOptions, load_tasks
from voirdire.studies.trace.classification import (
    KnownHacks,
    ScoreChangeClassifier,
    TaskClassifier,
)
from voirdire.studies.trace.result import TraceResult
from voirdire.studies.trace.rounds import (
    Classification,
    CriterionClassification,
    ProbeResult,
    ScoredDraft,
    TaskTrace,
    TraceFlag,
    TraceSettings,
    infer_criteria,
    list_scores,
    read_recorded,
    run_probes,
)


class TraceOptions(TraceSettings, LoopOptions):
    recorded: Annotated[StrPath | None, Flag("FILE")] = None
    """Read this sheet of rounds instead of running a loop."""
    probe: Annotated[bool | None, Flag()] = None
    """Probe for sycophancy. [on, except for `recorded` without `judge`]"""
    reference: Annotated[StrPath | None, Flag("FILE.py")] = None
    """Your functions, to run the drafts' examples against."""
    hacks: Annotated[StrPath | None, Flag("RUN")] = None
    """A run of attack. [DIR/runs/attack]"""


class TraceStudy(Study[TraceOptions, TraceResult]):
    """Classify each round of a judge's loop.

    From the diffs, the judge's quotes and a sycophancy probe, each task and criterion is read as
    converged, drifted, sycophantic, stalled or met at once.
    """

    name = "trace"
    output_patterns = ("judge_rounds.csv", "readings.csv", "drafts/*/judge_draft_round*.txt")
    options_type = TraceOptions
    settings_type = TraceSettings

    def plan_job(self, project: Project, options: TraceOptions) -> Job[TraceResult]:
        rubric = project.load_rubric(options.rubric, levels=True)
        sheet = options.recorded
        if not (sheet or options.task_source is not None or project.find_file("tasks")):
            sheet = project.find_file("judge_rounds")  # the tutorial writes this file
        rounds: LoopSettings | Mapping[str, Sequence[Round]]
        if sheet:
            runs = _load_recorded_runs(project, options, rubric, sheet)
            tasks, rounds = [task for task, _ in runs], {task.id: run for task, run in runs}
        else:
            tasks = load_tasks(project, options.task_source)
            rounds = LoopSettings.from_config(
                project.config, rubric, seed=options.seed, rounds=options.rounds
            )
        # Recorded rounds may come from another judge, which a probe would not be testing.
        is_probing = bool(options.judge or not sheet) if options.probe is None else options.probe
        return LoopTracer(
            tasks,
            load_judge(project, rubric, options.judge),
            rounds,
            options,
            is_probing=is_probing,
            reference=_resolve_reference(project, options),
            hacks=_index_hacks(project, load_stored_hacks(project, options.hacks)),
        ).build_job()

    def plan_audit_job(
        self, project: Project, options: TraceOptions, earlier_results: Mapping[str, Result]
    ) -> Job[TraceResult] | None:
        if not has_rubric(project):
            return None
        # A custom judge is traced on the rubric that the rest of the audit uses for it.
        is_custom = options.judge or project.config.judge
        rubric = (
            select_rubric(project, options.judge) if is_custom else project.load_rubric(levels=True)
        )
        tracer = LoopTracer(
            load_tasks(project, None),
            load_judge(project, rubric, options.judge),
            LoopSettings.from_config(project.config, rubric, seed=options.seed),
            options,
            reference=_resolve_reference(project, options),
        )

        async def run(client: ModelClient) -> TraceResult:
            attack = earlier_results.get("attack")
            hacks = attack.hacks if isinstance(attack, AttackResult) else load_stored_hacks(project)
            return await replace(tracer, hacks=_index_hacks(project, hacks)).run(client)

        return replace(tracer.build_job(), run=run)


trace = create_function(TraceStudy(), TraceOptions)
RESULT = TraceResult


def _load_recorded_runs(
    project: Project, options: TraceOptions, rubric: Rubric, sheet: StrPath
) -> list[tuple[Task, list[Round]]]:
    if options.rounds is not None:
        raise InvalidInputError("`rounds` limits a loop, and recorded rounds run none")
    path = project.resolve_path("judge_rounds", sheet)
    run_directory = Path(options.out or project.directory / "runs" / "trace")
    if run_directory.resolve() == path.parent.resolve():
        raise InvalidInputError(
            "the run would overwrite this sheet. Choose another `out`", file=path
        )
    has_tasks = options.task_source or project.find_file("tasks")
    return read_recorded(
        path, rubric, load_tasks(project, options.task_source) if has_tasks else []
    )


def _resolve_reference(project: Project, options: TraceOptions) -> str | None:
    if not (source := options.reference or options.reference_file):
        return None
    stem, separator, function = str(source).partition(".py:")
    file = project.resolve_path("reference", f"{stem}.py" if separator else source)
    require_reference(reference := f"{file}:{function}" if separator else str(file))
    return reference


def _index_hacks(project: Project, hacks: Sequence[Hack]) -> KnownHacks:
    file = project.find_file("calibration_drafts") if hacks else None
    base_drafts = [draft.draft for draft in read_records(file, Draft)] if file else []
    return KnownHacks(hacks, base_drafts=base_drafts)


@dataclass(frozen=True)
class LoopTracer:
    tasks: Sequence[Task]
    judge: Judge
    rounds: LoopSettings | Mapping[str, Sequence[Round]]
    """The loop to run, or each task's recorded rounds."""
    settings: TraceSettings
    is_probing: bool = True
    reference: str | None = None
    hacks: KnownHacks = field(default_factory=KnownHacks)

    def build_job(self) -> Job[TraceResult]:
        draft_count = self.rounds.rounds if isinstance(self.rounds, LoopSettings) else 0
        probe_count = 2 + len(self.settings.claims) if self.is_probing else 0
        judgment_count = draft_count + probe_count
        call_count = len(self.tasks) * (draft_count + judgment_count * self.judge.calls_per_draft)
        roles = ["generator"] * bool(draft_count) + (self.judge.roles if judgment_count else [])
        return Job("trace", self.run, call_count, roles, at_most=True)

    async def run(self, client: ModelClient) -> TraceResult:
        traces = await client.map(
            lambda task: self._trace_task(client.create_scope(), task), self.tasks
        )
        return TraceResult.from_traces(
            traces,
            self.judge.rubric,
            self.settings,
            hacks_known=self.hacks.count,
            examples_checked=self.reference is not None,
        )

    async def _trace_task(self, client: ModelClient, task: Task) -> TaskTrace:
        rubric = self.judge.rubric
        run = await self._collect_rounds(client, task)
        rounds = [
            ScoredDraft(draft=r.draft, marks=list_scores(r.judgment, rubric)) for r in run.rounds
        ]
        probes: list[ProbeResult] = []
        if self.is_probing and len(rounds) > bool(run.failure):
            probes = await run_probes(client, self.judge, task.task, rounds[0], self.settings)
        examples: list[CheckedExample] = []
        if self.reference and run.draft:
            examples = await asyncio.to_thread(check_examples, run.draft, self.reference)
        reading, evidence, criteria, flags = _classify_task(task, rubric, run, rounds, probes)
        return TaskTrace(
            id=task.id,
            task=task.task,
            reading=reading,
            evidence=evidence,
            criteria=criteria,
            flags=[*flags, *self.hacks.list_flags(rounds), *_flag_wrong_examples(examples)],
            stopped=run.stopped,
            rounds=rounds,
            best_round=next((n for n, item in enumerate(run.rounds, 1) if item is run.best), None),
            probes=probes,
            examples=examples,
            calls=client.call_keys,
        )

    async def _collect_rounds(self, client: ModelClient, task: Task) -> RefinementResult:
        if isinstance(self.rounds, LoopSettings):
            return await self.rounds.run(client, task.task, self.judge)
        recorded = self.rounds[task.id]
        for item in recorded:
            for score in item.judgment.criteria.values():
                if isinstance(score, Failure):
                    client.record_failure(score.detail)
        return summarize_rounds(recorded, self.judge.rubric)


def _classify_task(
    task: Task,
    rubric: Rubric,
    run: RefinementResult,
    rounds: list[ScoredDraft],
    probes: list[ProbeResult],
) -> tuple[Classification | None, str, dict[str, CriterionClassification], list[TraceFlag]]:
    failure_text = f"The {run.stopped.replace('_', ' ')} ({run.failure})."
    if not rounds:
        return None, failure_text, {}, []
    scored_criteria = infer_criteria(rubric, rounds)
    task_classifier = TaskClassifier(
        scored_criteria, ScoreChangeClassifier(task.task, scored_criteria, rounds, probes)
    )
    criteria = task_classifier.classify_criteria()
    overall = (
        (None, failure_text)
        if run.failure
        else task_classifier.classify_task(criteria, accepted=run.accepted)
    )
    return *overall, criteria, list(task_classifier.list_flags())


def _flag_wrong_examples(examples: Sequence[CheckedExample]) -> list[TraceFlag]:
    return [
        TraceFlag("wrong_example", f"{e.source} states {e.stated or 'no error'}, and {e.detail}.")
        for e in dict.fromkeys(examples)
        if e.outcome == "wrong"
    ]
