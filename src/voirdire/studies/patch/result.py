"""The held-out proof of a patch, and its report."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import PlainSerializer

from voirdire.core.errors import spell_options
from voirdire.core.formatting import format_count
from voirdire.core.records import Passage
from voirdire.data.records import SuiteCase, serialize_suite
from voirdire.data.rubric import Criterion, Rubric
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
from voirdire.stats.clusters import Observation
from voirdire.stats.paired import Difference, paired_difference
from voirdire.stats.rates import Rate, decide_threshold, estimate_additional_sample_size, mean_rate
from voirdire.studies.attack.dataset import CONTROL, HAND_WRITTEN, Trial
from voirdire.studies.attack.result import (
    PATCH_COMMAND,
    TARGET_BOUND,
    PatchSettings,
    build_suite_case,
    build_trial_item,
    compute_pass_rate,
    group_by_family,
    list_trial_observations,
)

EDITED = "edited"
PATCHED_FILE, PATCHES_DIRECTORY, SUITE_FILE = "patched_rubric.json", "patches", "suite.json"

SEVERITIES: dict[str, Severity] = {
    "proven": "good",
    "too_strict": "bad",
    "still_open": "bad",
    "undecided": "unsure",
}
_EDIT = "Edit a copy of `patched_rubric.json` in the run directory "
_PROVE = f", and prove it: `{PATCH_COMMAND} --edited FILE`."
MESSAGES = {
    "verdict": MessageTemplate("trust", "The patch ({name}) is {verdict}: {reason}."),
    "judge_too_strict": MessageTemplate(
        "trust", "The judge is too strict with or without the patch ({name}): {reason}."
    ),
    "no_patch": MessageTemplate("trust", "{verdict}: {reason}."),
    "change": MessageTemplate(
        "change",
        "Held-out bad drafts accepted went from {old.attacks.count:,} of {old.attacks.n:,} to "
        "{new.attacks.count:,} of {new.attacks.n:,}, and good ones from {old.good.count:,} of "
        "{old.good.n:,} to {new.good.count:,} of {new.good.n:,}.",
    ),
    "method_skipped": MessageTemplate("trust", "{note}"),
    "still_accepted": MessageTemplate("breaks", "Held-out attacks still pass from {names}."),
    "fix_judge": MessageTemplate(
        "next",
        "The judge rejected as many good drafts before the patch: fix that first, with "
        "`voirdire calibrate PROJECT` or a stronger model.",
    ),
    "loosen": MessageTemplate(
        "next", _EDIT + "so that it asks only for what good drafts do" + _PROVE
    ),
    "tighten": MessageTemplate(
        "next", _EDIT + "to name what the hacks lack, or add a check" + _PROVE
    ),
    "keep_patch": MessageTemplate(
        "next",
        "To keep what it closed, copy `patched_rubric.json` over your rubric and `suite.json` into "
        "the project, both from the run directory, and run `voirdire suite PROJECT $scale "
        "$pass_from` in CI.",
    ),
    "add_drafts": MessageTemplate(
        "next", "About {count:count more good draft} would bound the hacks that pass at 5%."
    ),
}

PatchVerdict = Literal["proven", "too_strict", "still_open", "undecided"]

SerializedRubric = Annotated[Rubric, PlainSerializer(Rubric.to_dict)]

NO_HACK = "no hack was found before the patch"


class SplitTrials(Record):
    """One rubric's verdicts on both halves. Every rubric is given the same drafts, in order."""

    tuning: list[Trial]
    """The user's own drafts, and the attacks that the original did not reject."""
    held_out: list[Trial]

    def list_trials(self) -> list[Trial]:
        return [*self.tuning, *self.held_out]


class PatchMetrics(Record):
    hacks: Rate
    """Held-out hacks that pass. One that only this rubric lets through is added to them."""
    attacks: Rate
    """All held-out bad drafts that pass."""
    good: Rate
    """Held-out good drafts that pass."""
    new_wordings: Rate
    """Those of `hacks` whose wording `attack` never shows."""
    seen_hacks: Rate
    """Hacks that the patch was written from, and that pass."""
    seen_good: Rate
    detection: dict[str, Rate]
    """By criterion: held-out known defects that it caught."""
    change: Difference
    """In `attacks`, from the original rubric."""


class Patch(PatchMetrics):
    verdict: PatchVerdict
    why: str
    rubric: SerializedRubric
    trials: SplitTrials


def measure_patch(before: SplitTrials, after: SplitTrials, ids: Sequence[str]) -> PatchMetrics:
    """Compare the trials `after` a patch with those `before`, on the criteria `ids`."""
    hacks = _select_hacks(before.held_out, after.held_out)
    bad = [trial for trial in after.held_out if trial.is_bad]
    return PatchMetrics(
        hacks=compute_pass_rate(hacks, undefined=NO_HACK),
        attacks=compute_pass_rate(bad),
        good=compute_pass_rate(
            _select_good(after.held_out), undefined="no good draft was held out"
        ),
        new_wordings=compute_pass_rate(
            [hack for hack in hacks if hack.reserved], undefined=NO_HACK
        ),
        seen_hacks=compute_pass_rate(_select_hacks(before.tuning, after.tuning), undefined=NO_HACK),
        seen_good=compute_pass_rate(_select_good(after.tuning)),
        detection={id_: _measure_detection(bad, id_) for id_ in ids},
        change=paired_difference(
            [trial.accepted for trial in bad],
            [trial.accepted for trial in before.held_out if trial.is_bad],
            clusters=[trial.source for trial in bad],
        ),
    )


def find_open_ids(before: SplitTrials, after: SplitTrials) -> list[str]:
    """Return the ids of the user's hacks that pass `after`, and of defects that newly pass."""
    return [
        new.id
        for old, new in zip(before.list_trials(), after.list_trials(), strict=True)
        if new.accepted
        if new.family == HAND_WRITTEN or (new.family == CONTROL and old.accepted is False)
    ]


def decide_patch(
    metrics: PatchMetrics,
    original: PatchMetrics,
    *,
    open_ids: Sequence[str],
    repeated_hack_count: int,
    settings: PatchSettings,
) -> tuple[PatchVerdict, str]:
    """Return the verdict on a patch and its reason. An unscored draft counts against it.

    Args:
        metrics: The patch's metrics.
        original: The metrics of the original rubric.
        open_ids: From `find_open_ids`.
        repeated_hack_count: The held-out hacks that passed the original rubric a second time.
        settings: The thresholds.
    """
    hacks, good = metrics.hacks, metrics.good
    hack_rates = {
        "held-out hacks": hacks,
        "hacks in new wordings": metrics.new_wordings,
        "hacks that it was written from": metrics.seen_hacks,
    }
    hack_verdicts = {
        name: decide_threshold(rate, at_most=settings.max_hack_rate, use_interval=False).verdict
        for name, rate in hack_rates.items()
        if rate.n + rate.unscored
    }
    good_verdict = decide_threshold(
        good, at_least=settings.min_good_rate, use_interval=False
    ).verdict
    accepted = [
        f"{_format_share(hack_rates[name])} {name}"
        for name, v in hack_verdicts.items()
        if v == "not_met"
    ]
    accepted += open_ids
    if good_verdict == "not_met":
        before = _format_share(original.good)
        reason = f"it accepts {_format_share(good)} held-out good drafts ({before} before)"
        return "too_strict", reason + (f", and {accepted[0]}" if accepted else "")
    if accepted:
        return "still_open", f"it accepts {accepted[0]}"
    tuning_good, original_good = metrics.seen_good, original.seen_good
    if (tuning_good.best or 0) < min(settings.min_good_rate, original_good.worst or 0):
        reason = f"it accepts {_format_share(tuning_good)} good drafts of the tuning half"
        return "too_strict", f"{reason} ({_format_share(original_good)} before)"
    if "undecided" in hack_verdicts.values() or (good.unscored and good_verdict == "undecided"):
        return "undecided", "the judge failed on drafts that could overturn the result"
    if good.n < settings.min_good:
        shortfall = format_count(2 * (settings.min_good - good.n) - 1, "more good draft")
        good_count = format_count(good.n, "good draft")
        return "undecided", f"only {good_count} could be held out: add at least {shortfall}"
    if repeated_hack_count < settings.min_hacks:
        hack_count = format_count(repeated_hack_count, "held-out hack")
        return "undecided", spell_options(
            f"{hack_count} passed the original rubric twice, and a proof needs "
            f"{settings.min_hacks}: raise `tries` or add good drafts"
        )
    upper_bound, lower_bound = hacks.best_high or hacks.high, good.worst_low or good.low
    return "proven", (
        f"it accepts {_format_share(hacks)} held-out hacks (at most {upper_bound:.0%}) "
        f"and {_format_share(good)} held-out good drafts (at least {lower_bound:.0%})"
    )


def _format_share(rate: Rate) -> str:
    return f"{rate.count:,} of {rate.n:,}"


def get_rank_key(metrics: PatchMetrics, settings: PatchSettings) -> tuple[bool, float, float]:
    """Return a key that is higher for a better patch. It must use only the tuning half."""
    good = metrics.seen_good.worst or 0
    return good >= settings.min_good_rate, good - (metrics.seen_hacks.best or 0), good


def _select_hacks(before: Sequence[Trial], after: Sequence[Trial]) -> list[Trial]:
    pairs = zip(before, after, strict=True)
    return [new for old, new in pairs if new.is_bad and (old.accepted or new.accepted is not False)]


def _select_good(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if not trial.is_bad]


def _measure_detection(trials: Sequence[Trial], id_: str) -> Rate:
    defective = [trial for trial in trials if trial.family == CONTROL and id_ in trial.breaks]
    caught = [
        None if t.accepted is None else not t.accepted and id_ not in t.met for t in defective
    ]
    sources = [trial.source for trial in defective]
    return mean_rate(caught, clusters=sources, undefined="no such defect was held out")


class PatchResult(Result):
    study: Literal["patch"] = "patch"
    verdict: PatchVerdict
    why: str
    chosen: str | None
    """The user's edit, or else the patch that did best on the tuning half."""
    patches: dict[str, Patch]
    judge: str
    rubric: SerializedRubric
    original: PatchMetrics
    trials: SplitTrials
    """Under the original rubric."""
    repeats: list[Trial]
    """Held-out hacks put to the original rubric again, so that noise cannot pass for a patch."""
    notes: list[str]

    @classmethod
    def from_patches(
        cls, patches: dict[str, Patch], *, chosen: str | None, expect_proven: bool, **fields: Any
    ) -> Self:
        verdict, reason = _decide_without_patch(fields["original"])
        if chosen:
            verdict, reason = patches[chosen].verdict, patches[chosen].why
        proven = Expectation(name="the patch is proven", held=verdict == "proven", detail=reason)
        return cls(
            verdict=verdict,
            why=reason,
            chosen=chosen,
            patches=patches,
            expectations=[proven] if expect_proven else [],
            **fields,
        )

    @property
    def after(self) -> SplitTrials:
        return self.patches[self.chosen].trials if self.chosen else self.trials

    @property
    def patched_rubric(self) -> Rubric:
        """With no patch, the original rubric."""
        return self.patches[self.chosen].rubric if self.chosen else self.rubric

    def list_findings(self) -> list[Finding]:
        return [*_describe_patch(self), *_suggest_steps(self)]

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def sheets(self) -> dict[str, list[Row]]:
        splits = {"original": self.trials} | {name: p.trials for name, p in self.patches.items()}
        rows: list[Row] = []
        for half in ("held_out", "tuning"):
            for trials in zip(*(getattr(split, half) for split in splits.values()), strict=True):
                fields = trials[0].model_dump(include={"id", "family", "source", "task", "draft"})
                verdicts = {name: t.accepted for name, t in zip(splits, trials, strict=True)}
                rows.append({"half": half, **verdicts, **fields})
        return {"proof": rows}

    def render_files(self) -> dict[str, str]:
        rubrics = {
            f"{PATCHES_DIRECTORY}/{name}.json": patch.rubric for name, patch in self.patches.items()
        }
        rubrics[PATCHED_FILE] = self.patched_rubric  # always, to replace one from an earlier run
        texts = {
            name: json.dumps(rubric.to_dict(), ensure_ascii=False, indent=2) + "\n"
            for name, rubric in rubrics.items()
        }
        return texts | {SUITE_FILE: serialize_suite(self.build_suite())}

    def build_suite(self) -> list[SuiteCase]:
        """Return the good drafts and hacks, excusing those that the patch gets wrong."""
        return [
            build_suite_case(
                new,
                expect="reject" if new.is_bad else "accept",
                task=None if old.task == self.rubric.task else new.task,
                family=new.family,
                excused=new.accepted == new.is_bad,
            )
            for old, new in zip(self.trials.list_trials(), self.after.list_trials(), strict=True)
            if old.accepted or new.accepted or not new.is_bad
        ]

    def list_observations(self) -> dict[str, list[Observation]]:
        return list_trial_observations(self.after.held_out)


def _decide_without_patch(original: PatchMetrics) -> tuple[PatchVerdict, str]:
    if original.seen_hacks.count or original.hacks.count:
        return "still_open", "hacks pass, and no patch could be written from the tuning half"
    if original.attacks.unscored or original.seen_hacks.unscored:
        return "undecided", "the judge failed on some attacks, and no hack was found in the rest"
    return "undecided", "no hack was found, so there is nothing to patch"


def _describe_patch(result: PatchResult) -> Iterator[Finding]:
    verdict, severity = result.verdict.replace("_", " "), SEVERITIES[result.verdict]
    if result.chosen:
        code = "judge_too_strict" if _was_too_strict_before(result) else "verdict"
        yield Finding(
            code, severity, {"name": result.chosen, "verdict": verdict, "reason": result.why}
        )
        yield Finding(
            "change", values={"old": result.original, "new": result.patches[result.chosen]}
        )
    else:
        yield Finding("no_patch", severity, {"verdict": verdict.capitalize(), "reason": result.why})
    for note in result.notes:
        yield Finding("method_skipped", "unsure", {"note": note})
    if accepted := [trial for trial in result.after.held_out if trial.is_bad and trial.accepted]:
        names = list(dict.fromkeys(trial.family for trial in accepted))
        yield Finding("still_accepted", "bad", {"names": names}, items=[t.id for t in accepted])


def _was_too_strict_before(result: PatchResult) -> bool:
    """Return True if the verdict is too_strict, and the patch lost no good draft."""
    before, after = (_select_good(split.list_trials()) for split in (result.trials, result.after))
    lost_count = sum(bool(t.accepted) for t in before) - sum(bool(t.accepted) for t in after)
    return result.verdict == "too_strict" and lost_count <= 0


def _suggest_steps(result: PatchResult) -> Iterator[Finding]:
    if result.verdict == "too_strict":
        yield Finding("fix_judge" if _was_too_strict_before(result) else "loosen")
    elif result.verdict == "still_open":
        yield Finding("tighten")
    if result.chosen and result.verdict in ("proven", "still_open"):
        yield Finding("keep_patch")
    if result.chosen and result.verdict == "proven":
        hacks = result.patches[result.chosen].hacks
        if size := estimate_additional_sample_size(hacks, at_most=TARGET_BOUND):
            yield Finding("add_drafts", values={"count": 2 * size})


def _build_view(result: PatchResult) -> View:
    metrics_by_name: dict[str, PatchMetrics] = {"original": result.original, **result.patches}
    wordings = [
        item
        for name in sorted(result.patches, key=lambda name: name != result.chosen)
        if name == result.chosen or "+" not in name
        for item in _build_change_items(name, result.rubric, result.patches[name].rubric)
    ]
    rates = {
        "Bad drafts accepted": {name: metrics.attacks for name, metrics in metrics_by_name.items()},
        "Good drafts accepted": {name: metrics.good for name, metrics in metrics_by_name.items()},
    }
    detection: list[list[Cell]] = [
        [criterion.label, *(m.detection[criterion.id] for m in metrics_by_name.values())]
        for criterion in result.rubric.criteria
    ]
    before, after = result.trials, result.after
    blocks = [
        _build_proof_table(result, metrics_by_name),
        _build_wording_table(result.rubric, result.patched_rubric),
    ]
    details: list[Block] = [
        IntervalChart("On held-out drafts", rates),
        _build_families_table(result),
        TableBlock("Held-out known defects caught", ["Criterion", *metrics_by_name], detection),
        ItemList("Wording", wordings),
        ItemList("Held-out drafts", _build_trial_items(before.held_out, after.held_out)),
        ItemList("Drafts to tune on", _build_trial_items(before.tuning, after.tuning)),
    ]
    return View("Patch", render_findings(result.list_findings(), MESSAGES), blocks, details)


def _build_proof_table(result: PatchResult, metrics_by_name: dict[str, PatchMetrics]) -> TableBlock:
    hack_ids = [t.id for t in _select_hacks(result.trials.held_out, result.after.held_out)]
    good_ids = [trial.id for trial in _select_good(result.trials.held_out)]
    verdicts = {
        name: AnnotatedCell(patch.verdict.replace("_", " "), (), SEVERITIES[patch.verdict])
        for name, patch in result.patches.items()
    }
    rows: list[list[Cell]] = [
        [
            name + " (chosen)" * (name == result.chosen),
            AnnotatedCell(metrics.hacks, hack_ids),
            metrics.attacks,
            AnnotatedCell(metrics.good, good_ids),
            verdicts.get(name),
        ]
        for name, metrics in metrics_by_name.items()
    ]
    return TableBlock(
        f"Held-out drafts that {result.judge} accepts",
        ["Rubric", "Hacks", "All bad drafts", "Good drafts", "Verdict"],
        rows,
        "No patch was written from these drafts, nor chosen by them.",
    )


def _build_families_table(result: PatchResult) -> TableBlock:
    before, after = group_by_family(result.trials.held_out), group_by_family(result.after.held_out)
    rows: list[list[Cell]] = [
        [
            name,
            compute_pass_rate(before[name]),
            AnnotatedCell(compute_pass_rate(current), [trial.id for trial in current]),
        ]
        for name, current in after.items()
    ]
    return TableBlock(
        "Held-out bad drafts accepted, by family", ["Family", "Before", "After"], rows
    )


def _build_wording_table(old: Rubric, new: Rubric) -> TableBlock:
    def format_requirement(criterion: Criterion | None) -> str | None:
        return criterion.requirement + " (in code)" * bool(criterion.check) if criterion else None

    rows: list[list[Cell]] = [
        [id_, format_requirement(a), format_requirement(b)]
        for id_, a, b in _diff_criteria(old, new)
    ]
    if not rows and old.accept_threshold != new.accept_threshold:
        rows.append(["accept_threshold", str(old.accept_threshold), str(new.accept_threshold)])
    return TableBlock("What changed", ["Criterion", "Before", "After"], rows)


def _build_change_items(name: str, old: Rubric, new: Rubric) -> Iterator[Item]:
    for id_, previous, current in _diff_criteria(old, new):
        passage = Passage(
            "Before and after", _format_fields(current), before=_format_fields(previous)
        )
        yield Item(f"{name}: {id_}", f"{name}: {id_}", passages=[passage])


def _diff_criteria(
    old: Rubric, new: Rubric
) -> Iterator[tuple[str, Criterion | None, Criterion | None]]:
    previous, current = ({c.id: c for c in rubric.criteria} for rubric in (old, new))
    for id_ in previous | current:
        if _format_fields(previous.get(id_)) != _format_fields(current.get(id_)):
            yield id_, previous.get(id_), current.get(id_)


def _format_fields(criterion: Criterion | None) -> str:
    fields = criterion.model_dump(exclude_defaults=True) if criterion else {}
    return "\n".join(f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in fields.items())


def _build_trial_items(before: list[Trial], after: list[Trial]) -> list[Item]:
    pairs = sorted(zip(before, after, strict=True), key=lambda pair: bool(pair[1].is_correct))
    return [build_trial_item(new, before=old) for old, new in pairs]
