"""The comparison of two runs, paired by item."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count
from voirdire.core.records import Passage
from voirdire.data.eval_logs import EvaluationLog
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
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
    truncate_line,
)
from voirdire.stats.clusters import Observation, PairedItem, Pairing, pair_observations
from voirdire.stats.paired import (
    Difference,
    compute_unpaired_difference,
    decide_directions,
    paired_difference,
)
from voirdire.stats.rates import Rate, mean_rate

ScorePair = tuple[float | None, float | None]
"""An item's score in the old run and in the new one."""

SEVERITIES: dict[str, Severity] = {
    "worse": "bad",
    "better": "good",
    "undecided": "unsure",
    "same": "plain",
}
MESSAGES = {
    "worse": MessageTemplate("change", "{name}: it got worse, {change}."),
    "better": MessageTemplate("change", "{name}: it got better, {change}."),
    "undecided": MessageTemplate("change", "{name}: no change beyond chance has shown, {change}."),
    "same": MessageTemplate("change", "No. Every item that both runs scored has the same score."),
    "unpaired": MessageTemplate(
        "change", "Left out: {count:count item} that only one of the runs has."
    ),
    "changed_inputs": MessageTemplate(
        "change", "Left out: {count:count item} whose question, task or draft has changed."
    ),
    "unshared": MessageTemplate("change", "Not compared, as the runs do not share them: {names}."),
    "export": MessageTemplate(
        "next",
        "List every item that changed: `voirdire report {new} --against {old} --out changes.csv`.",
    ),
}

MAX_ITEMS_WITH_TEXT = 2000
_TOLERANCE = 1e-12


class MeasureChange(Record):
    before: Rate
    now: Rate
    change: Difference
    regressed: bool = False
    improved: bool = False
    worse: dict[str, ScorePair] = {}
    better: dict[str, ScorePair] = {}
    lost: dict[str, ScorePair] = {}
    """Items that had a score before and have none now, or have more unscored repeats."""
    unpaired: int = 0
    """The number of items that only one of the runs has."""

    @property
    def verdict(self) -> str:
        """A key of `SEVERITIES`."""
        if self.regressed:
            return "worse"
        if self.improved:
            return "better"
        has_changes = self.worse or self.better or self.lost or self.change.value != 0
        return "undecided" if has_changes else "same"


class RunComparison(Result):
    study: str = "against"
    new: str
    old: str
    measures: dict[str, MeasureChange]
    unshared: list[str]
    """Measures that could not be compared, because the runs do not share them or their items."""
    changed_inputs: int = 0
    """The number of ids that were not paired because their question, task or draft differs."""
    passages: dict[str, list[Passage]]
    """By id, of the items whose score changed."""

    def list_findings(self) -> list[Finding]:
        measures = sorted(self.measures.items(), key=lambda entry: not entry[1].regressed)
        findings = [
            Finding(m.verdict, SEVERITIES[m.verdict], {"name": name, "change": m.change})
            for name, m in measures
            if m.verdict != "same"
        ] or [Finding("same", "good")]
        if unpaired_count := max(measure.unpaired for measure in self.measures.values()):
            findings.append(Finding("unpaired", "unsure", {"count": unpaired_count}))
        if self.changed_inputs:
            findings.append(Finding("changed_inputs", "unsure", {"count": self.changed_inputs}))
        if self.unshared:
            findings.append(Finding("unshared", "unsure", {"names": ", ".join(self.unshared)}))
        if any(measure.worse or measure.lost for measure in self.measures.values()):
            paths = {"new": shlex.quote(self.new), "old": shlex.quote(self.old)}
            findings.append(Finding("export", values=paths))
        return findings

    def build_views(self) -> list[View]:
        measures = self.measures.items()
        changes = TableBlock(
            f"{self.new} against {self.old}",
            ["Measure", "Change", "Worse", "Better", "Verdict"],
            [_build_row(name, measure) for name, measure in measures],
        )
        scores = TableBlock(
            "Scores on the paired items",
            ["Measure", "Before", "Now"],
            [[name, measure.before, measure.now] for name, measure in measures],
        )
        chart = IntervalChart(
            "Before and now", {name: {"before": m.before, "now": m.now} for name, m in measures}
        )
        worse = [item for n, m in measures for item in self._build_items(n, m.worse, "bad")]
        lost = [item for n, m in measures for item in self._build_items(n, m.lost, "unsure")]
        better = [item for n, m in measures for item in self._build_items(n, m.better, "good")]
        lists = [ItemList("Items that got worse", worse), ItemList("No longer scored", lost)]
        details = [ItemList("Items that got better", better)]
        findings = render_findings(self.list_findings(), MESSAGES)
        return [View("Two runs compared", findings, [changes, scores, chart, *lists], details)]

    def sheets(self) -> dict[str, list[Row]]:
        return {
            "changes.csv": [
                {"measure": name, "item": item, "before": before, "now": now}
                for name, measure in self.measures.items()
                for item, (before, now) in (measure.worse | measure.lost | measure.better).items()
            ]
        }

    def _build_items(
        self, name: str, pairs: Mapping[str, ScorePair], severity: Severity
    ) -> Iterator[Item]:
        # An item with repeats can be in two lists.
        suffix = "/unscored" if severity == "unsure" else ""
        for id_, (before, now) in pairs.items():
            facts = {"measure": name, "before": before, "now": now}
            yield Item(f"{name}/{id_}{suffix}", id_, severity, facts, self.passages.get(id_, ()))


def _build_row(name: str, measure: MeasureChange) -> list[Cell]:
    worse, better = ([f"{name}/{id_}" for id_ in ids] for ids in (measure.worse, measure.better))
    verdict = AnnotatedCell(measure.verdict, severity=SEVERITIES[measure.verdict])
    return [
        name,
        measure.change,
        AnnotatedCell(len(worse), worse),
        AnnotatedCell(len(better), better),
        verdict,
    ]


@dataclass(frozen=True, slots=True)
class RunScores:
    """The scores of one run. Higher is better in every measure."""

    name: str
    observations: Mapping[str, Sequence[Observation]]
    """By measure."""
    estimates: Mapping[str, Rate] = field(default_factory=dict)
    """Measures of the whole run that have no score by item, such as a corrected pass rate."""
    incomplete: Sequence[str] = ()
    passages: Mapping[str, Sequence[Passage]] = field(default_factory=dict)
    """By item id."""
    study: str | None = None
    """None for another tool's log."""

    @classmethod
    def from_result(cls, result: Result, name: str) -> RunScores:
        """Return the scores of `result`, which messages call `name`."""
        blocks = (block for view in result.build_views() for block in (*view.blocks, *view.details))
        items = (item for block in blocks if isinstance(block, ItemList) for item in block.items)
        return cls(
            name,
            result.list_observations(),
            result.list_estimates(),
            result.incomplete,
            {item.id: item.passages for item in items},
            result.study,
        )

    @classmethod
    def from_log(cls, log: EvaluationLog, name: str) -> RunScores:
        """Return the scores of another tool's `log`, which messages call `name`."""
        return cls(
            name,
            log.list_observations(),
            passages={
                sample.item_id: [Passage("Input", sample.input), Passage("Output", sample.output)]
                for sample in reversed(log.samples)
            },
        )

    @property
    def measure_names(self) -> list[str]:
        return [*self.observations, *self.estimates]


def compare_runs(new: RunScores, old: RunScores, *, strict: bool = False) -> RunComparison:
    """Test each measure of `new` against `old`, with Holm's correction across the measures.

    A regression is a significant fall or, with `strict`, any item that got worse.
    """
    old = _align_measure_name(old, new)
    pairings = _pair_measures(new, old)
    measures = {
        name: _compare_items(pairing) for name, pairing in pairings.items() if pairing.items
    }
    for name, estimate in new.estimates.items():
        if (baseline := old.estimates.get(name)) and baseline.value is not None:
            change = compute_unpaired_difference(estimate, baseline)
            measures[name] = MeasureChange(before=baseline, now=estimate, change=change)
    if not measures:
        raise _build_mismatch_error(new, old, pairings)

    changes = {name: measure.change for name, measure in measures.items()}
    directions = decide_directions(changes)
    # A failure is never a score, but it must not hide a regression either.
    worst_changes = {
        n: _compute_worst_change(pairings[n].items) for n in measures if measures[n].lost
    }
    worst_directions = decide_directions(changes | worst_changes)
    incomplete = [f"{side.name}: {reason}" for side in (new, old) for reason in side.incomplete]
    for name, measure in measures.items():
        regressed = directions[name] == "worse" or (strict and bool(measure.worse))
        update = {"regressed": regressed, "improved": directions[name] == "better"}
        measures[name] = measure.model_copy(update=update)
        could_regress = strict or not measure.change.n or worst_directions[name] == "worse"
        if measure.lost and could_regress and not regressed:
            incomplete.append(
                f"{name}: {format_count(len(measure.lost), 'item')} lost a score, which could "
                "hide a regression. Run it again, or decide them in review."
            )
        if not regressed and name in pairings and pairings[name].changed_count:
            by_id = pair_observations(
                old.observations[name], new.observations[name], use_digests=False
            )
            if decide_directions({name: _compare_items(by_id).change})[name] == "worse":
                incomplete.append(
                    f"{name}: the items whose text changed score lower, which could hide a "
                    "regression. Run the baseline on the new items."
                )
        if name in new.estimates and measure.now.value is None:
            incomplete.append(f"{name} is now {measure.now}, which could hide a regression.")
    if all(change.value is None for change in changes.values()):
        incomplete.append("No item has a score in both runs.")

    changed_items = [(name, id_) for name, m in measures.items() for id_ in m.worse | m.lost]
    changed_items += [(name, id_) for name, m in measures.items() for id_ in m.better]
    passages = {
        id_: _diff_passages(
            new.passages.get(id_, ()), old.passages.get(pairings[name].old_ids.get(id_, id_), ())
        )
        for name, id_ in changed_items[:MAX_ITEMS_WITH_TEXT]
    }
    return RunComparison(
        new=new.name,
        old=old.name,
        measures=measures,
        unshared=sorted({*new.measure_names, *old.measure_names} - {*measures}),
        changed_inputs=max((pairing.changed_count for pairing in pairings.values()), default=0),
        passages=passages,
        incomplete=incomplete,
        expectations=[
            Expectation(name=f"no regression in {name}", held=not m.regressed, detail=str(m.change))
            for name, m in measures.items()
        ],
    )


def _align_measure_name(old: RunScores, new: RunScores) -> RunScores:
    """Two tools name the same measure differently; with one on each side there is no ambiguity."""
    if (new.study and old.study) or not len(new.observations) == len(old.observations) == 1:
        return old
    observations = dict(zip(new.observations, old.observations.values(), strict=True))
    return replace(old, observations=observations)


def _pair_measures(new: RunScores, old: RunScores) -> dict[str, Pairing]:
    for side in (new, old):
        if not side.measure_names:
            raise InvalidInputError(
                "has no scores by item, so it cannot be compared", file=side.name
            )
    return {
        # Digests from different studies or tools cover different fields.
        name: pair_observations(old.observations[name], rows, use_digests=new.study == old.study)
        for name, rows in new.observations.items()
        if name in old.observations
    }


def _compare_items(pairing: Pairing) -> MeasureChange:
    items = pairing.items
    before, now = [item.old.mean for item in items], [item.new.mean for item in items]
    clusters = [item.cluster for item in items]
    worse: dict[str, ScorePair] = {}
    better: dict[str, ScorePair] = {}
    lost: dict[str, ScorePair] = {}
    for id_, _, old, new in items:
        if new.unscored_share > old.unscored_share:
            lost[id_] = old.mean, new.mean
        if old.mean is not None and new.mean is not None and abs(new.mean - old.mean) > _TOLERANCE:
            (worse if new.mean < old.mean else better)[id_] = old.mean, new.mean
    return MeasureChange(
        before=mean_rate(before, clusters=clusters),
        now=mean_rate(now, clusters=clusters),
        change=paired_difference(now, before, clusters=clusters),
        worse=worse,
        better=better,
        lost=lost,
        unpaired=pairing.unpaired_count,
    )


def _compute_worst_change(items: Sequence[PairedItem]) -> Difference:
    """Return the change on the items that had a score, with unscored repeats imputed as 0."""
    scored = [item for item in items if item.old.mean is not None]
    return paired_difference(
        [item.new.worst for item in scored],
        [item.old.worst for item in scored],
        clusters=[item.cluster for item in scored],
    )


def _diff_passages(new: Sequence[Passage], old: Sequence[Passage]) -> list[Passage]:
    """Return the item's current passages, each with its earlier text if that differs."""
    old_texts = {passage.label: passage.text for passage in old}
    return [
        passage
        if old_texts.get(passage.label, passage.text) == passage.text
        else replace(passage, before=old_texts[passage.label])
        for passage in new or old
    ]


def _build_mismatch_error(
    new: RunScores, old: RunScores, pairings: Mapping[str, Pairing]
) -> InvalidInputError:
    def describe_side(side: RunScores) -> str:
        rows = next(iter(side.observations.values()), ())
        ids = truncate_line(", ".join(row.id for row in rows[:3]), 80)
        return f"{truncate_line(', '.join(side.measure_names), 120)} (items {ids}, …)"

    if any(pairing.changed_count for pairing in pairings.values()):
        detail = "Under every shared id, the question, task or draft has changed"
    else:
        detail = f"It has {describe_side(new)}; the other has {describe_side(old)}"
    return InvalidInputError(f"shares no measure and item with {old.name}. {detail}", file=new.name)
