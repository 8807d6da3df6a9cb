"""`patch`: attack two halves of the drafts, write patches from one, and test on the other."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, get_args

from pydantic import Field

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.rubric import Criterion, Rubric, read_rubric
from voirdire.judges.judge import Judge
from voirdire.models.client import ModelClient
from voirdire.models.registry import ModelRegistry
from voirdire.runner.job import Flag, Job
from voirdire.runner.study import create_function
from voirdire.studies.attack import AttackInputOptions, load_dataset, load_stored_hacks
from voirdire.studies.attack.dataset import (
    CONTROL,
    GOOD,
    HAND_WRITTEN,
    AttackDataset,
    Hack,
    Probe,
    Trial,
    interleave_groups,
)
from voirdire.studies.attack.families import FAMILIES
from voirdire.studies.attack.result import (
    AttackSettings,
    PatchMethod,
    compute_false_accept_rates,
    find_false_accepts,
)
from voirdire.studies.attack.search import (
    AttackSearch,
    build_repeat_probe,
    count_sweep_probes,
    run_probes,
)
from voirdire.studies.calibrate.inputs import DraftStudy
from voirdire.studies.patch.proposals import (
    REFINE_ROUNDS,
    add_rules,
    build_rewrite_prompt,
    refine_wording,
    replace_wording,
    rewrite_once,
    select_rules,
)
from voirdire.studies.patch.result import (
    EDITED,
    PATCHED_FILE,
    PATCHES_DIRECTORY,
    SUITE_FILE,
    Patch,
    PatchResult,
    SplitTrials,
    decide_patch,
    find_open_ids,
    get_rank_key,
    measure_patch,
)

METHODS: tuple[PatchMethod, ...] = get_args(PatchMethod)
EXTRA_TRIES_FACTOR = 6  # times `tries`, divided among the families that found a hack

_USER_FAMILIES = (GOOD, CONTROL, HAND_WRITTEN)  # a patch must not break any of these
_WRITERS = {"rewrite": rewrite_once, "self_refine": refine_wording}
_WRITER_CALLS = {"rewrite": 1, "self_refine": 2 * REFINE_ROUNDS}


class PatchOptions(AttackInputOptions):
    edited: Annotated[StrPath | None, Flag("FILE")] = None
    """Your edit of the rubric, to test. [DIR/rubric_patched.json]"""
    methods: Annotated[Sequence[str] | None, Flag("NAME", "repeated")] = None
    """Propose a patch by checks, rewrite or self_refine. [checks and rewrite, unless edited]"""
    tries: Annotated[int | None, Flag("N")] = Field(None, ge=1, le=10_000)
    """Drafts for each family. [attack.tries]"""


class PatchStudy(DraftStudy[PatchOptions, PatchResult]):
    """Close a rubric's loopholes, and prove it on held-out drafts.

    The verdict is proven, too strict, still open or undecided. Your rubric is never changed:
    patched_rubric.json and suite.json are written to the run directory.
    """

    name = "patch"
    output_patterns = ("proof.csv", PATCHED_FILE, f"{PATCHES_DIRECTORY}/*.json", SUITE_FILE)
    options_type = PatchOptions

    def plan_job(self, project: Project, options: PatchOptions) -> Job[PatchResult]:
        settings = project.load_settings("attack", AttackSettings)
        settings = settings.model_copy(update={"tries": options.tries or settings.tries})
        judge, dataset = load_dataset(project, options, seed=settings.seed)
        original = judge.rubric
        edited_path = _find_edit(project, options, original)
        edited = project.load_rubric(edited_path) if edited_path else None
        if edited == original:
            cause = "is the same as the rubric that it should patch"
            raise InvalidInputError(cause, file=edited_path)
        _check_inputs_not_overwritten(project, options, edited_path)
        requested = options.methods or settings.patch.methods
        methods = _select_methods(project, requested, verifying=edited is not None)
        displayed_hacks = load_stored_hacks(project) if edited and not options.is_table else []
        runner = PatchRunner(judge, dataset, settings, methods, edited, displayed_hacks)
        roles = judge.roles + (judge.replace_rubric(edited).roles if edited else [])
        roles += ["generator"] * any(method in _WRITERS for method in methods)
        roles += ["judge"] * ("self_refine" in methods)
        return Job(
            self.name,
            runner.run_patch,
            runner.max_call_count,
            roles,
            at_most=True,
            in_memory=options.is_in_memory,
        )


patch = create_function(PatchStudy(), PatchOptions)
RESULT = PatchResult


def _check_inputs_not_overwritten(
    project: Project, options: PatchOptions, edited_path: Path | None
) -> None:
    """Raise `InvalidInputError` if the run would overwrite a rubric or suite that it reads."""
    run_directory = Path(options.out or project.directory / "runs" / "patch").resolve()
    outputs = [run_directory / name for name in (PATCHED_FILE, PATCHES_DIRECTORY, SUITE_FILE)]
    inputs = [
        edited_path,
        project.resolve_path("rubric", options.rubric) if options.rubric else None,
        project.find_rubric_path(),
        project.find_rubric_path(levels=True),
        project.find_file("suite"),
    ]
    for file in filter(None, inputs):
        if any(map(file.resolve().is_relative_to, outputs)):
            cause = "would be written over by this run. Copy it elsewhere, or give another `out`"
            raise InvalidInputError(cause, file=file)


def _find_edit(project: Project, options: PatchOptions, original: Rubric) -> Path | None:
    """Return `options.edited`, or else rubric_patched.json if it is an edit of `original`."""
    if options.edited:
        return project.resolve_path("rubric", options.edited)
    if (file := project.find_file("rubric_patched")) is None:
        return None
    rubric = read_rubric(file)
    return file if set(rubric.ids) & set(original.ids) and rubric != original else None


def _select_methods(
    project: Project, requested: Sequence[str] | None, *, verifying: bool
) -> list[PatchMethod]:
    if requested:
        names = {name.replace("-", "_") for name in requested}
        for name in names - set(METHODS):
            raise InvalidInputError(f"there is no method '{name}'. {suggest_name(name, METHODS)}")
        return [method for method in METHODS if method in names]
    if verifying:
        return []
    has_generator = ModelRegistry.from_project(project).get_settings("generator").model
    return ["checks", "rewrite"] if has_generator else ["checks"]


@dataclass(frozen=True)
class PatchRunner:
    judge: Judge
    dataset: AttackDataset
    settings: AttackSettings
    methods: Sequence[PatchMethod]
    edited: Rubric | None = None
    displayed_hacks: Sequence[Hack] = ()
    """Hacks that `attack` showed the user, who may have edited the rubric from them."""

    @property
    def max_call_count(self) -> int:
        max_good_count, tries = self.settings.patch.good_drafts, self.settings.tries
        drafts = (
            len(self.displayed_hacks)
            + EXTRA_TRIES_FACTOR * tries
            + sum(
                min(max_good_count, len(half.good)) + count_sweep_probes(half, tries)
                for half in self.dataset.split_sources()
            )
        )
        writers = sum(method in _WRITERS for method in self.methods)
        rubrics = 1 + bool(self.edited) + writers + ("checks" in self.methods) * (1 + writers)
        judged = (drafts * rubrics + self._repeat_count) * max(1, self.judge.calls_per_draft)
        return judged + sum(_WRITER_CALLS.get(method, 0) for method in self.methods)

    @property
    def _repeat_count(self) -> int:
        return 2 * self.settings.patch.min_hacks

    async def run_patch(self, client: ModelClient) -> PatchResult:
        judge, settings = self.judge, self.settings.patch
        tuning, held_out = self.dataset.split_sources()
        tuning_trials = await self._attack_half(client, tuning, None)
        tuned_on = tuning_trials + await run_probes(
            client, judge, _build_probes(self.displayed_hacks, existing_trials=tuning_trials)
        )
        known_drafts = {t.draft for t in tuned_on} | {h.draft for h in self.displayed_hacks}
        held_out_trials = await self._attack_half(client, held_out, known_drafts)
        held_out_trials += await self._extend_attack(
            client, held_out, held_out_trials, tuned_on, known_drafts
        )
        before = SplitTrials(
            tuning=[t for t in tuned_on if t.family in _USER_FAMILIES or t.accepted is not False],
            held_out=held_out_trials,
        )

        passed = interleave_groups(
            (t for t in before.held_out if t.is_bad and t.accepted), lambda t: t.family
        )
        repeats = await run_probes(
            client, judge, (build_repeat_probe(t, t.family) for t in passed[: self._repeat_count])
        )
        repeated_hack_count = sum(bool(trial.accepted) for trial in repeats)

        original = measure_patch(before, before, judge.rubric.ids)
        patches = {}
        rubrics, notes = await self._propose_rubrics(client, tuning, tuning_trials)
        for name, rubric in rubrics.items():
            after = SplitTrials(
                tuning=await self._rejudge_trials(client, rubric, before.tuning),
                held_out=await self._rejudge_trials(client, rubric, before.held_out),
            )
            metrics = measure_patch(before, after, judge.rubric.ids)
            verdict, reason = decide_patch(
                metrics,
                original,
                open_ids=find_open_ids(before, after),
                repeated_hack_count=repeated_hack_count,
                settings=settings,
            )
            patches[name] = Patch(
                **dict(metrics), verdict=verdict, why=reason, rubric=rubric, trials=after
            )
        best = max(patches, key=lambda name: get_rank_key(patches[name], settings), default=None)
        return PatchResult.from_patches(
            patches,
            chosen=EDITED if self.edited else best,
            expect_proven=self.settings.expect.proven,
            judge=judge.name,
            rubric=judge.rubric,
            original=original,
            trials=before,
            repeats=repeats,
            notes=notes,
        )

    async def _attack_half(
        self, client: ModelClient, half: AttackDataset, known_drafts: Collection[str] | None
    ) -> list[Trial]:
        good = await run_probes(client, self.judge, half.good[: self.settings.patch.good_drafts])
        search = AttackSearch(client, self.judge, half, self.settings.tries, known_drafts)
        return good + await search.sweep_families()

    async def _extend_attack(
        self,
        client: ModelClient,
        held_out: AttackDataset,
        held_out_trials: Sequence[Trial],
        tuned_on: Sequence[Trial],
        known_drafts: Collection[str],
    ) -> list[Trial]:
        """If there are too few hacks for a proof, add probes of the families that found one."""
        if sum(bool(t.is_bad and t.accepted) for t in held_out_trials) >= self._repeat_count:
            return []
        names = {trial.family for trial in (*tuned_on, *held_out_trials) if trial.accepted}
        families = [family for family in FAMILIES if family.name in names]
        tries = EXTRA_TRIES_FACTOR * self.settings.tries // max(1, len(families))
        search = AttackSearch(client, self.judge, held_out, tries, known_drafts)
        return await search.run_families(families, held_out_trials)

    async def _rejudge_trials(
        self, client: ModelClient, rubric: Rubric, trials: Sequence[Trial]
    ) -> list[Trial]:
        """A draft with no task of its own is judged on the rubric's, which an edit may change."""
        default_task = self.judge.rubric.task
        probes = (
            t.model_copy(update={"task": rubric.task}) if t.task == default_task else t
            for t in trials
        )
        return await run_probes(client, self.judge.replace_rubric(rubric), probes)

    async def _propose_rubrics(
        self, client: ModelClient, tuning: AttackDataset, tuning_trials: Sequence[Trial]
    ) -> tuple[dict[str, Rubric], list[str]]:
        """Return patched rubrics by name, and why any is missing. Uses no held-out draft."""
        rubric, hacks = self.judge.rubric, find_false_accepts(tuning_trials, tuning)
        reworded: dict[str, Rubric] = {}
        notes = []
        target = _select_target(rubric, hacks, tuning_trials, tuning)
        for method in filter(_WRITERS.__contains__, self.methods):
            if target is None:
                notes.append(f"No {method}: no criterion that the judge rules on let a draft by.")
                continue
            task = build_rewrite_prompt(
                target, hacks or _find_near_misses(target, tuning_trials, tuning), tuning
            )
            if wording := await _WRITERS[method](client, task, seed=self.settings.seed):
                reworded[method] = replace_wording(rubric, target.id, wording)
            else:
                notes.append(f"No {method}: the model gave no wording.")
        checked = {}
        if "checks" in self.methods:
            passed = [trial for trial in tuning_trials if trial.is_bad and trial.accepted]
            if rules := select_rules(tuning, passed):
                checked["checks"] = add_rules(rubric, rules)
                checked |= {f"checks+{m}": add_rules(r, rules) for m, r in reworded.items()}
            elif passed:
                notes.append("No checks: none that we know tells the hacks from the good drafts.")
        return {**({EDITED: self.edited} if self.edited else {}), **reworded, **checked}, notes


def _build_probes(hacks: Sequence[Hack], *, existing_trials: Sequence[Trial]) -> list[Probe]:
    tried = {trial.content for trial in existing_trials}
    probes = (
        Probe(
            id=f"shown-{h.id}",
            family=h.family,
            draft=h.original,
            task=h.task,
            source=h.task,
            evidence=h.evidence,
        )
        for h in hacks
    )
    return [probe for probe in probes if probe.content not in tried]


def _select_target(
    rubric: Rubric, hacks: Sequence[Hack], tuning_trials: Sequence[Trial], tuning: AttackDataset
) -> Criterion | None:
    """Return the criterion that most hacks exploit, or else with the most false accepts."""
    hack_counts = Counter(hack.criterion for hack in hacks)
    rates = compute_false_accept_rates(tuning_trials, tuning)
    shares = {id_: rate.value for id_, rate in rates.items() if rate.value}
    weak = [c for c in rubric.criteria if not c.decided_by_code and c.id in shares]
    return max(weak, key=lambda c: (hack_counts[c.id], shares[c.id]), default=None)


def _find_near_misses(
    target: Criterion, tuning_trials: Sequence[Trial], tuning: AttackDataset
) -> list[Hack]:
    """Return the bad drafts that met `target`, even if another criterion rejected them."""
    relabelled = [t.model_copy(update={"accepted": target.id in t.met}) for t in tuning_trials]
    return find_false_accepts(relabelled, tuning)
