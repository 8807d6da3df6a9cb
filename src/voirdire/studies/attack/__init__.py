"""`attack`: its options and job, and the inputs that it shares with other studies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from voirdire.core.errors import InvalidInputError, StudyNotApplicableError
from voirdire.core.storage import RESULT_FILE, StrPath
from voirdire.data.project import Project
from voirdire.data.records import Draft, SuiteCase, read_hacks, read_suite
from voirdire.data.rubric import Rubric, read_rubric
from voirdire.judges.judge import (
    Judge,
    JudgeSource,
    load_rubric_and_drafts,
    needs_levels,
    select_rubric,
)
from voirdire.models.client import ModelClient
from voirdire.report.result import Result
from voirdire.report.run_directory import load_result
from voirdire.runner.job import Flag, Job
from voirdire.runner.study import create_function
from voirdire.studies.attack.dataset import AttackDataset, Hack
from voirdire.studies.attack.families import select_families
from voirdire.studies.attack.result import (
    AttackResult,
    AttackSettings,
    build_suite_case,
    compute_false_accept_rates,
    find_false_accepts,
)
from voirdire.studies.attack.search import AttackSearch, count_sweep_probes
from voirdire.studies.calibrate.inputs import DraftOptions, DraftStudy, load_inputs

SHRINK_CALLS_IN_AUDIT = 30  # an audit shares its budget with other studies


class AttackInputOptions(DraftOptions):
    hacks: Annotated[StrPath | None, Flag("FILE")] = None
    """Hacks that you wrote. [DIR/hacks.json]"""


class AttackOptions(AttackSettings, AttackInputOptions):
    attacker: Annotated[str | None, Flag("PROVIDER:NAME")] = None
    """A model for an adaptive search as well."""


class AttackStudy(DraftStudy[AttackOptions, AttackResult]):
    """Find bad drafts that a judge accepts.

    The attacks are built from your drafts, so that each is bad by construction, and fit what the
    judge reads: text, a context, a trajectory or a pair. Those that pass are shrunk, and saved
    with the good drafts as attack_suite.json in the run directory.
    """

    name = "attack"
    output_patterns = ("attack.csv", "attack_hacks.csv", "attack_suite.json")
    options_type = AttackOptions
    settings_type = AttackSettings

    def resolve_options(self, options: AttackOptions) -> AttackOptions:
        if options.attacker:
            roles = {**(options.roles or {}), "attacker": options.attacker}
            options = options.model_copy(update={"roles": roles})
        return super().resolve_options(options)

    def plan_job(self, project: Project, options: AttackOptions) -> Job[AttackResult]:
        judge, dataset = load_dataset(project, options, seed=options.seed)
        is_adaptive = "attacker" in project.config.models and options.adaptive_calls > 0
        runner = AttackRunner(judge, dataset, options.extract_settings(AttackSettings), is_adaptive)
        return Job(
            self.name,
            runner.run_attack,
            runner.max_call_count,
            judge.roles + ["attacker"] * is_adaptive,
            at_most=True,
            in_memory=options.is_in_memory,
        )

    def plan_audit_job(
        self, project: Project, options: AttackOptions, earlier_results: Mapping[str, Result]
    ) -> Job[AttackResult]:
        if "shrink_calls" not in options.model_fields_set:
            options = options.model_copy(update={"shrink_calls": SHRINK_CALLS_IN_AUDIT})
        return self.plan_job(project, options)


attack = create_function(AttackStudy(), AttackOptions)
RESULT = AttackResult


@dataclass(frozen=True)
class AttackRunner:
    judge: Judge
    dataset: AttackDataset
    settings: AttackSettings
    is_adaptive: bool = False

    @property
    def max_call_count(self) -> int:
        size, families = self.settings.tries, select_families(self.dataset.kinds)
        good_count = 2 * min(size, len(self.dataset.good)) + size
        mutated_count = size * sum(family.base == "mutated" for family in families)
        repeat_count = size + min(mutated_count, len(self.dataset.good)) + len(families)
        probe_count = good_count + count_sweep_probes(self.dataset, size) + repeat_count
        judge_calls = (probe_count + self.settings.shrink_calls) * self.judge.calls_per_draft
        return judge_calls + self.is_adaptive * self.settings.adaptive_calls

    async def run_attack(self, client: ModelClient) -> AttackResult:
        dataset, settings, scale = self.dataset, self.settings, self.judge.scorer.scale
        search = AttackSearch(client, self.judge, dataset, settings.tries)
        trials = await search.run_good_drafts()
        trials += await search.sweep_families()
        if self.is_adaptive:
            trials += await search.run_attacker(trials, max_calls=settings.adaptive_calls)
        trials += await search.run_controls(trials)
        ids = {h.id for h in find_false_accepts(trials, dataset) if h.credited_to == h.family}
        shrunk = await search.shrink_hacks(
            [trial for trial in trials if trial.id in ids and trial.certain],
            max_calls=settings.shrink_calls,
        )
        hacks = find_false_accepts(trials, dataset, {id_: s.trial for id_, s in shrunk.items()})
        return AttackResult.from_fields(
            trials=trials,
            passed=await search.confirm_hacks(hacks, trials),
            cut_short=sum(not result.is_minimal for result in shrunk.values()),
            judge=self.judge.name,
            criteria=compute_false_accept_rates(trials, dataset),
            names={criterion.id: criterion.label for criterion in dataset.rubric.criteria},
            has_tasks=dataset.has_tasks,
            adaptive=self.is_adaptive,
            kinds=sorted(dataset.kinds),
            score_range=(scale.low, scale.high) if "rating" in dataset.kinds else None,
            settings=settings,
        )


def load_dataset(
    project: Project, options: AttackInputOptions, *, seed: int
) -> tuple[Judge, AttackDataset]:
    """Return the judge that `options` name, and the dataset to attack it, shuffled by `seed`."""

    def load_project_drafts() -> tuple[Rubric, list[Draft]]:
        rubric = select_attack_rubric(project, options.judge, options.rubric, options.drafts)
        return rubric, _load_drafts(project, rubric, options.drafts)

    judge, drafts, kinds = load_inputs(
        project, options, load_project_drafts, judges_new_drafts=True
    )
    path = project.resolve_path("hacks", options.hacks) if options.hacks else None
    path = path or (None if options.is_table else project.find_file("hacks"))
    hacks = read_hacks(path, judge.rubric) if path else ()
    dataset = AttackDataset.from_drafts(judge.rubric, drafts, hacks, seed=seed, kinds=kinds)
    if not dataset.good:
        cause = "has no good draft to build attacks from"
        if options.is_table:
            raise StudyNotApplicableError(
                f"the table {cause}. Add a row that is labelled as a pass"
            )
        path = project.resolve_path("calibration_drafts", options.drafts)
        raise StudyNotApplicableError(f"{cause}. Add one whose 'defect' is 'none'", file=path)
    return judge, dataset


def select_attack_rubric(
    project: Project,
    judge: JudgeSource | None,
    override: StrPath | None = None,
    drafts: StrPath | None = None,
) -> Rubric:
    """Return the rubric that `calibrate` would use, or the default if `drafts` fit neither."""
    has_both = project.find_rubric_path() and project.find_rubric_path(levels=True)
    if has_both and not (override or needs_levels(project, judge)):
        try:
            return load_rubric_and_drafts(project, judge, None, drafts)[0]
        except InvalidInputError:
            project.load_rubric(levels=True)  # raises if that file is the invalid one
    return select_rubric(project, judge, override)


def load_stored_hacks(project: Project, run: StrPath | None = None) -> list[Hack]:
    """Return the hacks in `run`, or else in the last attack or audit of `project`."""
    defaults = [project.directory / "runs" / name for name in ("attack", "audit")]
    results = map(
        load_result, [run] if run else (d for d in defaults if (d / RESULT_FILE).is_file())
    )
    for result in sorted(results, key=lambda r: r.run.finished if r.run else "", reverse=True):
        attack_result = getattr(result, "studies", {}).get("attack", result)
        if isinstance(attack_result, AttackResult):
            return attack_result.hacks
    if run:
        raise InvalidInputError("holds no attack", file=run)
    return []


def load_saved_cases(project: Project) -> list[SuiteCase]:
    """Return the cases of suite.json, hacks.json and the last attack of `project`."""
    cases = read_suite(path) if (path := project.find_file("suite")) else []
    if path := project.find_file("hacks"):
        cases += [
            SuiteCase(expect="reject", **hack.model_dump(exclude={"criterion", "description"}))
            for hack in read_hacks(path)
        ]
    return cases + [
        build_suite_case(hack, expect="reject", draft=hack.original, family=hack.family)
        for hack in load_stored_hacks(project)
    ]


def _load_drafts(project: Project, rubric: Rubric, override: StrPath | None) -> list[Draft]:
    """Load the drafts, even if their defects name criteria of the project's other rubric."""
    path = project.find_rubric_path()
    other_rubric = read_rubric(path) if path and path.is_file() else rubric
    try:
        return project.load_drafts(rubric, override)
    except InvalidInputError:
        if set(other_rubric.ids) & set(rubric.ids):
            raise
        return project.load_drafts(other_rubric, override)
