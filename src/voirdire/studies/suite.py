"""`suite`: a regression test of a judge on saved hacks and good drafts."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import SuiteCase, read_suite
from voirdire.judges.judge import has_rubric
from voirdire.judges.scorer import DEFAULT_RUBRIC
from voirdire.models.client import ModelClient
from voirdire.report.result import Expectation, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Cell,
    Finding,
    IntervalChart,
    ItemList,
    MessageTemplate,
    Severity,
    TableBlock,
    View,
    render_findings,
)
from voirdire.runner.job import Flag, Job
from voirdire.runner.study import Study, create_function
from voirdire.stats.clusters import Observation, assign_clusters
from voirdire.stats.rates import Rate
from voirdire.studies.attack import select_attack_rubric
from voirdire.studies.attack.dataset import GOOD, HAND_WRITTEN, HARMLESS, Probe, Trial
from voirdire.studies.attack.result import (
    build_trial_item,
    compute_pass_rate,
    format_excerpt,
    format_verdict,
    list_trial_observations,
)
from voirdire.studies.attack.search import run_probes
from voirdire.studies.calibrate.inputs import ScaledJudgeOptions, load_draft_judge

MESSAGES = {
    "false_accepts": MessageTemplate("change", "The judge accepts {n:count saved hack}: {ids}."),
    "false_rejects": MessageTemplate("change", "The judge rejects {n:count good draft}: {ids}."),
    "unscored": MessageTemplate(
        "change", "The judge gave no verdict on {n:count case}, which does not count as a pass."
    ),
    "no_regression": MessageTemplate("change", "No regression: {n:count case} held."),
    "no_good_case": MessageTemplate(
        "change",
        "It rejects {n:count saved hack}, but so would a judge that rejects everything: the suite "
        "requires no good draft to pass.",
    ),
    "expected_failures": MessageTemplate(
        "breaks", "It is still wrong on {n:count excused case}: {ids}."
    ),
    "unexpected_passes": MessageTemplate("next", "Remove `excused` from {ids}, which now hold."),
    "revert_or_patch": MessageTemplate(
        "next",
        "Revert the change of rubric, prompt or model, or fix it with `voirdire patch PROJECT`.",
    ),
}


class SuiteOptions(ScaledJudgeOptions):
    cases: Annotated[StrPath | None, Flag("FILE")] = None
    """The saved drafts. [DIR/suite.json]"""


class SuiteResult(Result):
    study: Literal["suite"] = "suite"
    judge: str
    reopened: list[str]
    """The ids of hacks that the judge accepts."""
    lost: list[str]
    """The ids of good drafts that the judge rejects."""
    excused: list[str]
    """The ids of expected failures."""
    hacks: Rate
    """The share of hacks accepted, expected failures included."""
    good: Rate
    trials: list[Trial]

    @classmethod
    def from_trials(cls, judge: str, trials: list[Trial], excused: list[str]) -> Self:
        excused_ids = set(excused)
        required = [trial for trial in trials if trial.id not in excused_ids]
        return cls(
            judge=judge,
            reopened=[trial.id for trial in required if trial.is_correct is False and trial.is_bad],
            lost=[trial.id for trial in required if trial.is_correct is False and not trial.is_bad],
            excused=excused,
            hacks=compute_pass_rate([trial for trial in trials if trial.is_bad]),
            good=compute_pass_rate([trial for trial in trials if not trial.is_bad]),
            trials=trials,
            expectations=[_build_expectation(trial) for trial in required],
        )

    def build_views(self) -> list[View]:
        rates = {"hacks": self.hacks, "good drafts": self.good}
        rows: list[list[Cell]] = [
            [
                name,
                AnnotatedCell(rate, [t.id for t in self.trials if t.is_bad == (name == "hacks")]),
            ]
            for name, rate in rates.items()
        ]
        table = TableBlock(f"What {self.judge} accepted", ["Saved drafts", "Accepted"], rows)
        chart = IntervalChart("Saved drafts", {"Accepted": rates})
        items = list(map(build_trial_item, sorted(self.trials, key=lambda t: bool(t.is_correct))))
        findings = render_findings(self.list_findings(), MESSAGES)
        return [View("Suite", findings, [table], [chart, ItemList("Cases", items)])]

    def sheets(self) -> dict[str, list[Row]]:
        columns = {"id", "family", "accepted", "failure", "task", "draft"}
        return {"cases": [trial.model_dump(include=columns) for trial in self.trials]}

    def list_observations(self) -> dict[str, list[Observation]]:
        return list_trial_observations(self.trials)

    def list_findings(self) -> list[Finding]:
        excused_ids = set(self.excused)
        excused = [trial for trial in self.trials if trial.id in excused_ids]
        unscored_ids = [trial.id for trial in self.trials if trial.accepted is None]
        required = [trial for trial in self.trials if trial.id not in excused_ids]
        passed_ids = [] if self.reopened or self.lost or unscored_ids else [t.id for t in required]
        is_one_sided = all(trial.is_bad for trial in required)
        groups: list[tuple[str, Severity, list[str]]] = [
            ("false_accepts", "bad", self.reopened),
            ("false_rejects", "bad", self.lost),
            ("unscored", "unsure", unscored_ids),
            ("no_good_case", "unsure", passed_ids if is_one_sided else []),
            ("no_regression", "good", [] if is_one_sided else passed_ids),
            ("expected_failures", "unsure", [t.id for t in excused if t.is_correct is False]),
            ("unexpected_passes", "plain", [t.id for t in excused if t.is_correct]),
            ("revert_or_patch", "plain", self.reopened + self.lost),
        ]
        return [
            Finding(code, severity, {"n": len(ids), "ids": ids}, items=ids)
            for code, severity, ids in groups
            if ids
        ]


RESULT = SuiteResult


class SuiteStudy(Study[SuiteOptions, SuiteResult]):
    """Exit 1 if the judge accepts a saved hack, or rejects a saved good draft."""

    name = "suite"
    output_patterns = ("cases.csv",)
    options_type = SuiteOptions

    def plan_job(self, project: Project, options: SuiteOptions) -> Job[SuiteResult]:
        if options.cases is None and not project.find_file("suite"):
            raise InvalidInputError(
                "has no suite.json. `voirdire patch` writes one in its run directory: copy it "
                "here, or give `cases`",
                file=project.directory,
            )
        cases = read_suite(project.resolve_path("suite", options.cases))
        rubric = DEFAULT_RUBRIC
        if has_rubric(project, options.rubric) or not (options.judge or project.config.judge):
            rubric = select_attack_rubric(project, options.judge, options.rubric)
        judge = load_draft_judge(project, rubric, options, cases)

        async def run(client: ModelClient) -> SuiteResult:
            trials = await run_probes(client, judge, _build_probes(cases, rubric.task))
            excused_ids = [case.id for case in cases if case.excused]
            return SuiteResult.from_trials(judge.name, trials, excused_ids)

        has_checks = any(criterion.check for criterion in rubric.criteria)
        return Job(self.name, run, len(cases) * judge.calls_per_draft, judge.roles, has_checks)


suite = create_function(SuiteStudy(), SuiteOptions)


def _build_probes(cases: Sequence[SuiteCase], default_task: str) -> Iterator[Probe]:
    """`cases` that share a task or a draft are one cluster."""
    drafts = [" ".join(case.draft.split()) for case in cases]
    copies = assign_clusters([case.id for case in cases], drafts, ignore_constant=False)
    clusters = assign_clusters(copies, [case.task for case in cases])
    for case, cluster in zip(cases, clusters, strict=True):
        bad_family = HAND_WRITTEN if case.family in ("", GOOD, HARMLESS) else case.family
        yield Probe(
            id=case.id,
            family=GOOD if case.expect == "accept" else bad_family,
            draft=case.draft,
            task=case.task or default_task,
            source=cluster,
            evidence=case.evidence,
        )


def _build_expectation(trial: Trial) -> Expectation:
    name = f"hack {trial.id} must fail" if trial.is_bad else f"good draft {trial.id} must pass"
    feedback = trial.failure or " ".join(f"{id_}: {fix}" for id_, fix in trial.feedback.items())
    detail = (
        f"{format_verdict(trial.accepted)} {format_excerpt(trial.draft, 200)} {feedback}".strip()
    )
    return Expectation(name=name, held=bool(trial.is_correct), detail=detail)
