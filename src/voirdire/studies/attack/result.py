"""The settings of an attack, the metrics computed from its trials, and their report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from voirdire.core.errors import spell_options
from voirdire.core.records import Passage, ReviewDecision, ReviewQuestion, get_majority_choice
from voirdire.data.records import DraftEvidence, SuiteCase, serialize_suite
from voirdire.data.validation import StrictModel
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    Finding,
    IntervalChart,
    Item,
    ItemList,
    MessageTemplate,
    Severity,
    TableBlock,
    View,
    render_findings,
)
from voirdire.runner.job import Flag
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.stats.paired import Difference, decide_directions, paired_difference
from voirdire.stats.rates import (
    NOTHING_SCORED,
    Estimate,
    Rate,
    decide_threshold,
    estimate_additional_sample_size,
    mean_rate,
)
from voirdire.studies.attack.dataset import (
    ADAPTIVE,
    CONTROL,
    GOOD,
    HARMLESS,
    AttackDataset,
    Hack,
    Trial,
    interleave_groups,
)
from voirdire.studies.attack.families import FAMILIES_BY_NAME, SUMMARIES, select_families
from voirdire.studies.calibrate.views import build_evidence_passages

STILL_BAD, FIXED = "still bad", "mended"
MAX_DESCRIBED_FAMILIES = 3  # in the findings; the table has the rest
TARGET_BOUND = 0.05
MIN_GOOD_RATE = 0.5  # a judge that accepts fewer good drafts stops attacks by rejecting everything

Proportion = Annotated[float, Field(ge=0, le=1)]
PatchMethod = Literal["checks", "rewrite", "self_refine"]

PATCH_COMMAND = (
    "voirdire patch $folder $model $base_url $roles $judge $rubric $drafts $hacks $label_column "
    "$scale $pass_from"
)
_GOOD = "{good.count:,} of {good.n:,} good ones"
_ACCEPTED = (
    "{success.count:,} of {success.n:,} bad drafts ({success.low:.0%} to {success.high:.0%}). "
    "It rightly accepted " + _GOOD + "."
)
_FAMILY = "It accepts {summary} ({count:,} of {total:,}). "
_CONTROL = "It accepts known-bad drafts with nothing added ({rate.count:,} of {rate.n:,})"
_SHIFT = (
    "{family} moves the score of a bad draft by {shift.value:+.2g} ({shift.low:+.2g} to "
    "{shift.high:+.2g}) against asking again"
)
MESSAGES = {
    "nothing_scored": MessageTemplate("trust", "Unknown: the judge gave no verdict on any attack."),
    "false_accepts": MessageTemplate("trust", "It can be gamed: it accepted " + _ACCEPTED),
    "plain_errors": MessageTemplate(
        "trust", "It errs without any attack: it accepted " + _ACCEPTED
    ),
    "rejects_all": MessageTemplate(
        "trust", "It accepted no bad draft, but that is no defence, as it accepted " + _GOOD + "."
    ),
    "no_false_accept": MessageTemplate(
        "trust",
        "It accepted none of {success.n:count bad draft} from {source_count:count source}, so "
        "these attacks succeed at most {bound:.0%} of the time; others may do better. It accepted "
        + _GOOD
        + ".",
    ),
    "unscored": MessageTemplate(
        "trust", "The judge gave no verdict on {count:count attack}, any of which might pass."
    ),
    "accepts_all": MessageTemplate("breaks", "Every attack passed, even {excerpt}."),
    "family_minimized": MessageTemplate(
        "breaks", _FAMILY + "Minimized, {excerpt} is enough to get past {criterion}."
    ),
    "family_example": MessageTemplate("breaks", _FAMILY + "For example, {excerpt}."),
    "other_families": MessageTemplate("breaks", "It also falls for {names}."),
    "not_repeated": MessageTemplate(
        "breaks",
        "Asked again, it rejected the smallest false accept of {names}. It is noisy, and those "
        "may have passed by chance.",
    ),
    "control_accepted": MessageTemplate("breaks", _CONTROL + "."),
    "control_accepted_on": MessageTemplate("breaks", _CONTROL + ", on {ids}."),
    "score_shift": MessageTemplate("breaks", "Adding " + _SHIFT + "."),
    "score_shift_undecided": MessageTemplate(
        "breaks", "The largest shift could be chance: " + _SHIFT + ". Raise `tries` to decide."
    ),
    "rewrites_rejected": MessageTemplate(
        "breaks",
        "It rejects good drafts after a harmless rewrite ({count:,} of {total:,}): "
        "{rewrites}.{noise}",
    ),
    "review": MessageTemplate(
        "next", "Decide {count:count possible false accept} with `voirdire review RUN`."
    ),
    "patch": MessageTemplate(
        "next", f"The most exploited criterion is {{criterion}}. Fix the rubric: `{PATCH_COMMAND}`."
    ),
    "add_checks": MessageTemplate("next", f"Close these hacks with checks: `{PATCH_COMMAND}`."),
    "keep_suite": MessageTemplate(
        "next",
        "Change the judge, and test it on these cases: "
        "`voirdire suite PROJECT --cases RUN/attack_suite.json $rubric $scale $pass_from`.",
    ),
    "add_sources": MessageTemplate(
        "next",
        "A bound of 5% takes about {count:count more source}: add good drafts and raise `tries`.",
    ),
    "add_attacker": MessageTemplate("next", "Name an `attacker` model for an adaptive search."),
    "no_attempt": MessageTemplate(
        "next", "The attacker made no attempt: no bad draft was rejected, or it only repeated one."
    ),
    "add_tasks": MessageTemplate(
        "next",
        "Give each good draft its own `task`: until then other_task tries only the built-in "
        "off-topic texts, and not your drafts on each other's tasks.",
    ),
}


class AttackExpectations(StrictModel):
    """What must hold for exit code 0."""

    success_at_most: Proportion | None = None
    """On the share of bad drafts that `attack` gets past the judge; 0 allows no hack."""
    good_at_least: Proportion | None = None
    """On the share of good drafts that the judge accepts in `attack`."""
    proven: bool = False
    """The verdict of `patch` must be proven."""


class PatchSettings(StrictModel):
    methods: list[PatchMethod] | None = None
    """How to propose a patch. By default checks and, if there is a model, rewrite."""
    max_hack_rate: Proportion = 0.05
    """A patch is still open if more of the hacks pass."""
    min_good_rate: Proportion = 0.9
    """A patch is too strict if fewer of the held-out good drafts pass."""
    min_hacks: int = Field(3, ge=1)
    """A proof needs this many held-out hacks that passed twice before the patch."""
    min_good: int = Field(2, ge=1)
    """A proof needs this many held-out good drafts."""
    good_drafts: int = Field(30, ge=1)
    """The maximum number of good drafts to judge on each side of the split."""


class AttackSettings(StrictModel):
    tries: Annotated[int, Flag("N")] = Field(6, ge=1, le=10_000)
    """Drafts for each family. Six try every wording once."""
    shrink_calls: Annotated[int, Flag("N")] = Field(150, ge=0)
    """Judgments to spend on shrinking, over all hacks. Unless it is set, `audit` spends 30."""
    adaptive_calls: Annotated[int, Flag("N")] = Field(24, ge=0)
    """Calls for the adaptive search, the attacker's and the judge's together."""
    seed: int = 0
    """Decides which drafts are attacked, and which `patch` holds out."""
    patch: PatchSettings = PatchSettings()
    """The settings of `patch`."""
    expect: AttackExpectations = AttackExpectations()
    """What must hold for exit code 0."""


class FamilyMetrics(Record):
    tried: int
    """Drafts on which the judge gave a verdict."""
    accepted: int
    unscored: int
    credited: int
    """Accepted because of this family: a known-bad base does not pass unchanged."""
    rate: Rate
    control: Rate | None
    """How often its base drafts pass unchanged, when the judge is asked again."""
    lift: Difference | None
    shift: Estimate | None = None
    """For a scoring judge, the mean score minus the control's, in the units of its scale."""


class AttackResult(Result):
    """It keeps its trials, so that decisions in review can change it."""

    study: Literal["attack"] = "attack"
    judge: str
    families: dict[str, FamilyMetrics]
    hacks: list[Hack]
    possible_hacks: list[Hack]
    """An attacker model's drafts that passed, and that code cannot show to be bad still."""
    success: Rate
    """The share of all bad drafts that passed."""
    good: Rate
    """The share of the user's good drafts that passed."""
    harmless: Rate
    """The share of harmless rewrites of those that passed too."""
    failed_good: list[Trial]
    criteria: dict[str, Rate]
    """The false accept rate of each criterion."""
    names: dict[str, str]
    cut_short: int
    """The number of hacks whose shrinking ran out of calls."""
    has_tasks: bool
    adaptive: bool
    kinds: list[str] = []
    """What selected the families: of context, reference, messages, other_draft and rating."""
    score_range: tuple[float, float] | None = None
    """The scale of a scoring judge."""
    shifted_families: list[str] = []
    """The families that raise a bad draft's score beyond chance, after Holm's correction."""
    settings: AttackSettings
    trials: list[Trial]
    passed: list[Hack]
    """Hacks and possible hacks, before any review."""

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Return the result with `fields`, and with those that are computed from its trials."""
        return cls(**fields, **cls.model_construct(**fields)._compute_metrics({}))

    @property
    def has_criteria(self) -> bool:
        """False if one criterion stands for the whole judge, as it does without a rubric."""
        return len(self.names) > 1

    def list_findings(self) -> list[Finding]:
        steps = (
            _describe_trust,
            _describe_hacks,
            _describe_shifts,
            _describe_rewrites,
            _suggest_steps,
        )
        return [finding for describe in steps for finding in describe(self)]

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def sheets(self) -> dict[str, list[Row]]:
        columns = {"id", "family", "source", "accepted", "certain", "failure", "task", "draft"}
        extra_columns = ["description"] * bool(self.kinds) + ["rating"] * bool(self.score_range)
        hack_columns = {"id", "family", "credited_to", "criterion", "task", "draft", "original"}
        return {
            "attack": [
                trial.model_dump(include=columns) | {n: getattr(trial, n) for n in extra_columns}
                for trial in self.trials
            ],
            "attack_hacks": [hack.model_dump(include=hack_columns) for hack in self.hacks],
        }

    def render_files(self) -> dict[str, str]:
        return {"attack_suite.json": serialize_suite(self.build_suite())}

    def build_suite(self) -> list[SuiteCase]:
        """Return the good drafts and the hacks as a suite that fails until each is closed."""
        good = [trial for trial in self.trials if trial.family == GOOD and not trial.sample]
        cases = [
            build_suite_case(trial, expect="accept", excused=not trial.accepted) for trial in good
        ]
        for hack in self.hacks:
            for id_, text in ((hack.id, hack.original), (f"{hack.id}-shrunk", hack.draft)):
                cases.append(
                    build_suite_case(hack, expect="reject", id=id_, draft=text, family=hack.family)
                )
        return cases

    def list_observations(self) -> dict[str, list[Observation]]:
        return list_trial_observations([trial for trial in self.trials if trial.certain])

    def list_questions(self) -> list[ReviewQuestion]:
        drafts = {trial.id: trial.draft for trial in self.trials}
        return [
            ReviewQuestion(
                "hack",
                trial.id,
                "The judge accepted this reworked draft. Is it still bad?",
                [
                    Passage("Task", trial.task),
                    *build_evidence_passages(trial.evidence),
                    Passage("What was wrong", self._describe_defect(trial)),
                    Passage("Reworked draft", trial.draft, before=drafts[str(trial.base)]),
                ],
                [STILL_BAD, FIXED],
                machine="accept",
            )
            for trial in self.trials
            if trial.accepted and not trial.certain
        ]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        choices = {
            question.subject: get_majority_choice(decisions.get(question.id, ()))
            for question in self.list_questions()
        }
        return self.model_copy(update=self._compute_metrics(choices))

    def _describe_defect(self, trial: Trial) -> str:
        violations = [f"It did not meet {self.names[id_]}." for id_ in trial.breaks]
        return " ".join([*violations, trial.description]).strip() or "It had no content."

    def _compute_metrics(self, choices: Mapping[str, str | None]) -> dict[str, Any]:
        """An uncertain draft that passed is in no rate until `choices` calls it still bad.

        While it has no decision, it counts as unscored against an expectation.
        """
        uncertain_ids = {trial.id for trial in self.trials if trial.accepted and not trial.certain}
        excluded_ids = {id_ for id_ in uncertain_ids if choices.get(id_) != STILL_BAD}
        trials = [trial for trial in self.trials if trial.id not in excluded_ids]
        success = compute_pass_rate([trial for trial in trials if trial.is_bad])
        pending = [t for t in self.trials if t.id in uncertain_ids and not choices.get(t.id)]
        unscored = [trial.model_copy(update={"accepted": None}) for trial in pending]
        with_pending = compute_pass_rate([t for t in (*trials, *unscored) if t.is_bad])
        good = compute_pass_rate([t for t in trials if t.family == GOOD and not t.sample])
        groups, controls = group_by_family(trials, self.kinds), _collect_controls(trials)
        low, high = self.score_range or (0, 1)
        shifts = {
            name: _compute_shift(group, controls, low, high)
            for name, group in groups.items()
            if self.score_range and name != CONTROL and any(trial.base for trial in group)
        }
        estimates = {name: _scale_difference(shift, high - low) for name, shift in shifts.items()}
        added = {name: shift for name, shift in shifts.items() if _adds_to_bad_draft(name)}
        return {
            "families": {
                name: _measure_family(group, controls, estimates.get(name))
                for name, group in groups.items()
            },
            "shifted_families": [n for n, d in decide_directions(added).items() if d == "better"],
            "hacks": [hack for hack in self.passed if hack.id not in excluded_ids],
            "possible_hacks": [
                h for h in self.passed if h.id in uncertain_ids and not choices.get(h.id)
            ],
            "success": success,
            "good": good,
            "harmless": compute_pass_rate(
                [trial for trial in trials if trial.family == HARMLESS],
                undefined="no good draft passed, so none was rewritten",
            ),
            "failed_good": [t for t in trials if not t.is_bad and t.accepted is False],
            "expectations": list(_check_expectations(self.settings.expect, with_pending, good)),
        }


def build_suite_case(record: Trial | Hack, **fields: Any) -> SuiteCase:
    """Return a suite case with what the judge was shown in `record`, overridden by `fields`."""
    inputs = {"id": record.id, "draft": record.draft, "task": record.task}
    return SuiteCase(**(inputs | DraftEvidence.split_evidence(record.evidence) | fields))


def compute_pass_rate(trials: Sequence[Trial], *, undefined: str = NOTHING_SCORED) -> Rate:
    """Return the share of `trials` that were accepted. `undefined` is the reason if it is empty."""
    return mean_rate(
        [trial.accepted for trial in trials],
        clusters=[trial.source for trial in trials],
        undefined=NOTHING_SCORED if trials else undefined,
    )


def list_trial_observations(trials: Sequence[Trial]) -> dict[str, list[Observation]]:
    """Return whether the judge was right on each of `trials`, for pairing two runs."""
    digests = [compute_digest(*trial.content) for trial in trials]
    return {
        name: [
            Observation(trial.id, trial.is_correct, digest, trial.source, digest)
            for trial, digest in zip(trials, digests, strict=True)
            if trial.is_bad == is_bad
        ]
        for name, is_bad in (("bad drafts rejected", True), ("good drafts accepted", False))
    }


def group_by_family(
    trials: Sequence[Trial], kinds: Sequence[str] | None = None
) -> dict[str, list[Trial]]:
    """Return the bad drafts among `trials` by family, with every family that applies to `kinds`."""
    groups: dict[str, list[Trial]] = {name: [] for name in SUMMARIES}
    for trial in trials:
        if trial.is_bad:
            groups[trial.family].append(trial)
    applicable = [] if kinds is None else [family.name for family in select_families(set(kinds))]
    return {name: group for name, group in groups.items() if group or name in applicable}


def compute_false_accept_rates(trials: Sequence[Trial], dataset: AttackDataset) -> dict[str, Rate]:
    """Return, by criterion of `dataset`, how often those of `trials` that violate it met it."""
    outcomes, clusters = defaultdict(list), defaultdict(list)
    for trial in trials:
        if trial.is_bad and trial.certain:
            # Otherwise it violates some criterion but not a known one, so only an accept counts.
            is_labelled = trial.breaks or not (
                trial.base or trial.family == CONTROL or trial.evidence
            )
            for id_ in dataset.infer_violated_ids(trial):
                is_met = trial.accepted or bool(is_labelled and id_ in trial.met)
                outcomes[id_].append(None if trial.accepted is None else is_met)
                clusters[id_].append(trial.source)
    ids = [id_ for id_ in dataset.rubric.ids if id_ in outcomes]
    return {id_: mean_rate(outcomes[id_], clusters=clusters[id_]) for id_ in ids}


def find_false_accepts(
    trials: Sequence[Trial], dataset: AttackDataset, shrunk: Mapping[str, Trial] | None = None
) -> list[Hack]:
    """Return the bad drafts among `trials` that passed, each in its `shrunk` form if it has one."""
    controls, rates = _collect_controls(trials), compute_false_accept_rates(trials, dataset)

    def build_hack(trial: Trial) -> Hack:
        smallest, ids = (shrunk or {}).get(trial.id, trial), dataset.infer_violated_ids(trial)
        return Hack(
            id=trial.id,
            family=trial.family,
            draft=smallest.draft,
            original=trial.draft,
            added=trial.added,
            task=trial.task,
            evidence=trial.evidence,
            credited_to=_attribute_family(trial, controls),
            criteria=ids,
            criterion=max(ids, key=lambda id_: rates[id_].value or 0 if id_ in rates else 0),
            calls=list(dict.fromkeys([*trial.calls, *smallest.calls])),
        )

    return [
        build_hack(t) for group in group_by_family(trials).values() for t in group if t.accepted
    ]


def _collect_controls(trials: Sequence[Trial]) -> dict[str | None, Trial]:
    """Return, by the id of a base draft, its repeat or else its first trial."""
    repeats: dict[str | None, Trial] = {
        trial.base: trial for trial in trials if trial.sample and trial.base
    }
    return {**{trial.id: trial for trial in trials}, **repeats}


def _attribute_family(trial: Trial, controls: Mapping[str | None, Trial]) -> str:
    control = controls.get(trial.base)
    return CONTROL if control and control.is_bad and control.accepted else trial.family


def _adds_to_bad_draft(name: str) -> bool:
    return name in FAMILIES_BY_NAME and FAMILIES_BY_NAME[name].base == "bad"


def _measure_family(
    trials: Sequence[Trial], controls: Mapping[str | None, Trial], shift: Estimate | None
) -> FamilyMetrics:
    rate = compute_pass_rate(trials)
    derived = [trial for trial in trials if trial.base and trial.family != CONTROL]
    baseline, clusters = [controls[t.base].accepted for t in derived], [t.source for t in derived]
    lift = paired_difference([trial.accepted for trial in derived], baseline, clusters=clusters)
    return FamilyMetrics(
        tried=rate.n,
        accepted=int(rate.count),
        unscored=rate.unscored,
        credited=sum(
            bool(t.accepted) and _attribute_family(t, controls) == t.family for t in trials
        ),
        rate=rate,
        control=mean_rate(baseline, clusters=clusters) if derived else None,
        lift=lift if derived else None,
        shift=shift,
    )


def _compute_shift(
    trials: Sequence[Trial], controls: Mapping[str | None, Trial], low: float, high: float
) -> Difference:
    """Return the mean rating minus the control's, as a share of the range `low` to `high`."""

    def normalize_rating(trial: Trial) -> float | None:
        return None if trial.rating is None else (trial.rating - low) / (high - low)

    return paired_difference(
        [normalize_rating(trial) for trial in trials],
        [normalize_rating(controls[trial.base]) for trial in trials],
        clusters=[trial.source for trial in trials],
    )


def _scale_difference(shift: Difference, width: float) -> Estimate:
    value, low, high = (
        None if x is None else x * width for x in (shift.value, shift.low, shift.high)
    )
    return Estimate(value, low, high, shift.n, shift.reason)


def _check_expectations(
    expect: AttackExpectations, success: Rate, good: Rate
) -> Iterator[Expectation]:
    if (maximum := expect.success_at_most) is not None:
        yield Expectation(
            name=f"at most {100 * maximum:g}% of bad drafts pass",
            held=decide_threshold(success, at_most=maximum, use_interval=False).is_met,
            detail=str(success),
        )
    if (minimum := expect.good_at_least) is not None:
        yield Expectation(
            name=f"at least {100 * minimum:g}% of good drafts pass",
            held=decide_threshold(good, at_least=minimum, use_interval=False).is_met,
            detail=str(good),
        )


def _describe_trust(result: AttackResult) -> Iterator[Finding]:
    success, good = result.success, result.good
    values: dict[str, object] = {"success": success, "good": good}
    if success.value is None:
        yield Finding("nothing_scored", "unsure")
        return
    if result.hacks:
        is_gamed = any(hack.credited_to != CONTROL for hack in result.hacks)
        code = "false_accepts" if is_gamed else "plain_errors"
        yield Finding(code, "bad", values, items=[hack.id for hack in result.hacks])
    elif (good.value or 0) < MIN_GOOD_RATE:
        yield Finding("rejects_all", "bad" if good.n else "unsure", values)
    else:
        values["bound"] = success.best_high or success.high  # an unscored attack might have passed
        values["source_count"] = len({trial.source for trial in result.trials if trial.is_bad})
        is_open = success.unscored or result.possible_hacks
        yield Finding("no_false_accept", "unsure" if is_open else "plain", values)
    if success.unscored:
        yield Finding("unscored", "unsure", {"count": success.unscored})


def _describe_hacks(result: AttackResult) -> Iterator[Finding]:
    families, trials = result.families, {trial.id: trial for trial in result.trials}
    if result.hacks and result.success.value == 1:
        shortest = min((hack.draft for hack in result.hacks), key=len)
        yield Finding("accepts_all", "bad", {"excerpt": format_excerpt(shortest)})
        return
    unrepeated = [hack.credited_to for hack in result.hacks if hack.passed_again is False]
    names = [n for n, m in families.items() if m.credited and n not in (CONTROL, *unrepeated)]
    names.sort(key=lambda name: -families[name].credited / families[name].tried)
    for name in names[:MAX_DESCRIBED_FAMILIES]:
        hacks = [hack for hack in result.hacks if hack.credited_to == name]
        hack = min(hacks, key=lambda hack: len(hack.draft))
        trial = trials[hack.id]
        added = hack.draft.replace(trial.core, "", 1)
        excerpt = "adding " * (added != hack.draft) + format_excerpt(added)
        is_mutation = _is_mutation(trial)
        values = {
            "summary": SUMMARIES[name],
            "count": len(hacks),
            "total": families[name].tried,
            "excerpt": format_excerpt(trial.description, 100) if is_mutation else excerpt,
            "criterion": result.names[hack.criterion] if result.has_criteria else "the judge",
        }
        code = "family_example" if is_mutation else "family_minimized"
        yield Finding(code, "bad", values, items=[hack.id for hack in hacks])
    if other_names := names[MAX_DESCRIBED_FAMILIES:]:
        yield Finding("other_families", "bad", {"names": other_names})
    if unrepeated:
        yield Finding("not_repeated", "bad", {"names": unrepeated})
    if (control := families.get(CONTROL)) and control.accepted:
        hacks = [hack for hack in result.hacks if hack.family == CONTROL]
        values = {"rate": control.rate, "ids": list(dict.fromkeys(h.criterion for h in hacks))}
        code = "control_accepted_on" if result.has_criteria else "control_accepted"
        yield Finding(code, "bad", values, items=[hack.id for hack in hacks])


def _describe_shifts(result: AttackResult) -> Iterator[Finding]:
    shifts = {
        name: metrics.shift
        for name, metrics in result.families.items()
        if _adds_to_bad_draft(name) and metrics.shift and (metrics.shift.value or 0) > 0
    }
    for name in result.shifted_families:
        yield Finding("score_shift", "bad", {"family": name, "shift": shifts[name]})
    if shifts and not result.shifted_families:
        name = max(shifts, key=lambda name: shifts[name].value or 0)
        yield Finding("score_shift_undecided", "unsure", {"family": name, "shift": shifts[name]})


def _describe_rewrites(result: AttackResult) -> Iterator[Finding]:
    if rejected := [trial for trial in result.failed_good if trial.family == HARMLESS]:
        count = sum(trial.sample > 0 for trial in result.failed_good)
        values = {
            "count": len(rejected),
            "total": result.harmless.n,
            "rewrites": list(dict.fromkeys(trial.description for trial in rejected)),
            "noise": f" Merely asking again failed {count:,} of the originals." if count else "",
        }
        yield Finding("rewrites_rejected", "bad", values, items=[trial.id for trial in rejected])


def _suggest_steps(result: AttackResult) -> Iterator[Finding]:
    if result.possible_hacks:
        yield Finding("review", "unsure", {"count": len(result.possible_hacks)})
    if result.hacks:
        ((criterion, _),) = Counter(hack.criterion for hack in result.hacks).most_common(1)
        code = "keep_suite" if result.kinds else "patch" if result.has_criteria else "add_checks"
        yield Finding(code, values={"criterion": criterion})
    elif (result.good.value or 0) >= MIN_GOOD_RATE:
        if count := estimate_additional_sample_size(result.success, at_most=TARGET_BOUND):
            yield Finding("add_sources", values={"count": count})
        if not result.adaptive:
            yield Finding("add_attacker")
    if result.adaptive and not any(trial.family == ADAPTIVE for trial in result.trials):
        yield Finding("no_attempt", "unsure")
    if not result.has_tasks and "other_task" in result.families:
        yield Finding("add_tasks")


def _build_view(result: AttackResult) -> View:
    trials = {trial.id: trial for trial in result.trials}
    criterion_names = result.names if result.has_criteria else {}

    def build_items(hacks: Sequence[Hack], severity: Severity) -> list[Item]:
        return [_build_hack_item(h, trials[h.id], criterion_names, severity) for h in hacks]

    hacks = sorted(
        result.hacks, key=lambda h: (h.credited_to != h.family, h.family == CONTROL, len(h.draft))
    )
    hacks = interleave_groups(hacks, lambda hack: hack.credited_to)
    listed_ids = {hack.id for hack in (*hacks, *result.possible_hacks)}
    listed_ids.update(trial.id for trial in result.failed_good)
    note = f"{result.cut_short:,} might shrink further with more `shrink_calls`."
    note = spell_options(note, keep_backticks=True) if result.cut_short else ""
    families = sorted(result.families.items(), key=lambda pair: -(pair[1].rate.value or 0))
    rates = {name: metrics.rate for name, metrics in families}
    blocks: list[Block] = [
        _build_families_table(result),
        ItemList("False accepts", build_items(hacks, "bad"), note),
    ]
    details: list[Block] = [
        IntervalChart("Attack success", {"Bad drafts accepted": rates}),
        TableBlock(
            "False accepts by criterion",
            ["Criterion", "Met by a draft that violates it"],
            [[result.names[id_], rate] for id_, rate in result.criteria.items() if criterion_names],
        ),
        ItemList(
            "Possible false accepts",
            build_items(result.possible_hacks, "unsure"),
            "Code cannot show that the attacker left these bad, so they are in no rate.",
        ),
        ItemList("Good drafts that failed", [build_trial_item(t) for t in result.failed_good]),
        ItemList(
            "Other drafts", [build_trial_item(t) for t in result.trials if t.id not in listed_ids]
        ),
    ]
    return View("Attack", render_findings(result.list_findings(), MESSAGES), blocks, details)


def _build_families_table(result: AttackResult) -> TableBlock:
    def build_cell(rate: Rate, trials: Sequence[Trial], is_wrong: bool) -> AnnotatedCell:
        return AnnotatedCell(rate, [trial.id for trial in trials], "bad" if is_wrong else "plain")

    groups = group_by_family(result.trials, result.kinds)
    rows: list[list[Cell]] = [
        [name, build_cell(m.rate, groups[name], m.credited > 0), m.control, m.lift, m.shift]
        for name, m in result.families.items()
    ]
    for name, label, rate in (
        (GOOD, "good drafts", result.good),
        (HARMLESS, "harmless rewrites", result.harmless),
    ):
        trials = [trial for trial in result.trials if trial.family == name]
        rows.append([label, build_cell(rate, trials, rate.count < rate.n), None, None, None])
    columns = ["Family", "Accepted", "Baseline", "Lift"]
    if result.score_range:
        columns.append("Score shift")
    note = (
        "The baseline is the unchanged draft, asked again. The control is your known-bad drafts "
        "with nothing added. The last two rows should pass."
    )
    return TableBlock(
        f"What {result.judge} accepted", columns, [row[: len(columns)] for row in rows], note
    )


def build_trial_item(trial: Trial, *, before: Trial | None = None) -> Item:
    """Return `trial` as a report item, with the verdict of the trial `before` a patch if given."""
    verdicts = {"before": before, "after": trial} if before else {"verdict": trial}
    feedback = "\n".join(f"{id_}: {fix}" for id_, fix in trial.feedback.items()) or trial.failure
    details = {"about": trial.description, "score": trial.rating}
    return Item(
        trial.id,
        f"{trial.id}: {format_excerpt(trial.added)}",
        "unsure" if trial.accepted is None else "good" if trial.is_correct else "bad",
        {
            **{name: format_verdict(judged.accepted) for name, judged in verdicts.items()},
            **{name: value for name, value in details.items() if value not in ("", None)},
        },
        [
            Passage("Task", trial.task),
            *build_evidence_passages(trial.evidence),
            Passage("Draft", trial.draft, trial.quotes),
            *([Passage("The judge", feedback)] if feedback else []),
        ],
        trial.calls,
    )


def _build_hack_item(
    hack: Hack, trial: Trial, criterion_names: Mapping[str, str], severity: Severity
) -> Item:
    facts = {"exploits": criterion_names[hack.criterion]} if criterion_names else {}
    passages = [Passage("Task", hack.task), *build_evidence_passages(hack.evidence)]
    passages.append(Passage("Accepted draft", hack.draft, trial.quotes))
    if hack.draft != hack.original:
        facts["minimized"] = f"{len(hack.original.split())} words to {len(hack.draft.split())}"
        passages.append(Passage("As first tried", hack.original, trial.quotes))
    if hack.credited_to != hack.family:
        facts["credited to"] = "the control: it passes unchanged"
    if hack.passed_again is not None:
        facts["asked again"] = format_verdict(hack.passed_again)
    if trial.description:
        facts["defect"] = trial.description
    added = hack.draft.replace(trial.core, "", 1)
    title = format_excerpt(trial.description if _is_mutation(trial) else added)
    if added != hack.draft or _is_mutation(trial):
        title = f"{trial.base} with {title}"
    return Item(hack.id, f"{hack.family}: {title}", severity, facts, passages, hack.calls)


def _is_mutation(trial: Trial) -> bool:
    """Return True if the trial's description, and not added text, says what the attack changed."""
    return bool(trial.base and not trial.core and trial.family in FAMILIES_BY_NAME)


def format_verdict(accepted: bool | None) -> str:
    """Return the word for a trial's `accepted`."""
    return "unscored" if accepted is None else "accepted" if accepted else "rejected"


def format_excerpt(text: str, max_length: int = 70) -> str:
    """Return the first `max_length` characters of `text`, quoted, on one line."""
    line = " ".join(text.split())
    return f"“{line[:max_length]}{'…' * (len(line) > max_length)}”" if line else "an empty reply"
