"""The result of `rank`: its figures, their computation from a `RankTable`, and their view."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import isnan
from typing import Literal, Self

import numpy as np

from voirdire.core.formatting import format_difference
from voirdire.core.records import ReviewDecision, ReviewQuestion, get_majority_choice
from voirdire.core.storage import DECISIONS_FILE
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Finding,
    IntervalChart,
    Item,
    ItemList,
    MessageTemplate,
    Severity,
    TableBlock,
    Value,
    View,
    render_findings,
)
from voirdire.stats.agreement import Floats, Mask
from voirdire.stats.label_model import SystemRows, predict_labels
from voirdire.stats.paired import Difference, Direction
from voirdire.stats.ranking import (
    MIN_VERDICT_ITEMS,
    Comparison,
    Estimates,
    compare_matchups,
    compare_systems,
    compute_rank_ranges,
    decide_pairs,
    estimate_scores,
)
from voirdire.stats.rates import ALPHA, Estimate, Rate
from voirdire.studies.rank.table import DisplayedRow, RankTable, ReviewQueue
from voirdire.studies.tables import RowLabel, build_label_question

_VERDICTS: dict[int, Direction] = {1: "better", -1: "worse", 0: "undecided"}
_MAX_PAIR_FINDINGS = 6
_VERDICT_SEVERITIES: dict[str, Severity] = {"better": "good", "worse": "bad", "undecided": "unsure"}

_LOOKS_CAVEAT = ", which is within chance once every pair and repeated looks are allowed for"
_COMMAND = (
    "voirdire rank $table $system_column $item_column $opponent_column $judge_columns $judge "
    "$label_column $task_column $text_columns $scale $label_scale $max_looks $seed "
    "$model $base_url $roles --out RUN"
)
_GATE_OPTIONS = "$baseline $expect_no_regression $margin"

MESSAGES = {
    "no_labels": MessageTemplate(
        "ranking",
        "No verdict: no row has a label, so the order {systems} is the judge's alone, and "
        "includes any bias that it has toward a system.",
    ),
    "decided": MessageTemplate("ranking", "{system} is {verdict} than {baseline}: {difference}."),
    "needs_labels": MessageTemplate(
        "ranking",
        "Undecided: {system} against {baseline} is {difference}{caveat}. At this difference, about "
        "{count:count more label} would decide it.",
    ),
    "needs_items": MessageTemplate(
        "ranking",
        "Undecided: {system} against {baseline} is {difference}{caveat}. At this difference, "
        "labels on every row would not decide it: that takes more items.",
    ),
    "pair_summary": MessageTemplate(
        "ranking",
        "{decided:,} of {total:count pair} are decided. The first rank may belong to {systems}.",
    ),
    "too_few_labels": MessageTemplate(
        "ranking",
        "No verdict for {systems}: a system needs {minimum} labelled items, because the judge's "
        "bias can differ for each.",
    ),
    "partial_overlap": MessageTemplate(
        "ranking",
        "The systems do not all have the same items. A score covers the system's own items, and a "
        "difference covers those that both systems have.",
    ),
    "unpaired": MessageTemplate(
        "ranking",
        "Too few labelled items are shared to pair {pairs}. Each system is measured on its own "
        "items, which is valid only if they are equally difficult.",
    ),
    "raw_order_differs": MessageTemplate(
        "trust",
        "The judge alone orders the systems differently: it "
        "reverses {count:count pair}, and puts {pairs}.",
    ),
    "bias": MessageTemplate("trust", "The judge {direction} {system}: its bias is {bias}."),
    "failed_judgments": MessageTemplate(
        "trust",
        "No judge scored {count:count row}. The corrected scores include those rows through the "
        "labels; the judge's own scores leave them out.",
    ),
    "pending_labels": MessageTemplate(
        "next",
        "Label the {count:count selected row} still without a label. Skipped rows count as a "
        "random subset, so do not skip by difficulty or by position.",
    ),
    "review": MessageTemplate(
        "next",
        "Label up to {count:count selected row}, blind and in order, until there is a verdict: "
        "`voirdire review RUN`.",
    ),
    "select_more": MessageTemplate(
        "next", f"Select more rows for review: `{_COMMAND} --sample {{count}} {_GATE_OPTIONS}`."
    ),
    "add_labels": MessageTemplate(
        "next",
        f"Label more rows at random, or add items, then run: `{_COMMAND} $sample {_GATE_OPTIONS}`.",
    ),
    "gate": MessageTemplate(
        "next",
        "Fail CI on a regression{requirement}: "
        f"`{_COMMAND} $sample --baseline {{baseline}} --expect-no-regression`.",
    ),
}


class SystemFigures(Record):
    score: Estimate
    """The mean label, corrected for the judges' errors. `n` counts items."""
    rank_low: int
    """The best rank that the verdicts on all pairs allow; 1 is best."""
    rank_high: int
    raw_score: Estimate
    """The mean of the judges."""
    raw_rank: int | None
    bias: Estimate
    """`raw_score` minus `score`."""
    row_count: int
    label_count: int
    labelled_item_count: int
    failed_count: int
    """Rows that no judge scored."""


class SystemDifference(Record):
    system: str
    baseline: str
    difference: Estimate
    """The score of `system` minus that of `baseline`. Its interval is for this pair alone."""
    verdict: Direction
    """Corrected for the number of pairs and for repeated looks."""
    additional_labels: int | None
    """About how many more labels would decide it; None if the table's rows would not suffice."""
    is_paired: bool
    """False if the two systems share too few labelled items to be compared on those alone."""
    labelled_item_count: int
    """The smaller of the two systems' counts."""


class RankSettings(Record):
    baseline: str | None = None
    max_looks: int | None = None
    expect_no_regression: bool = False
    margin: float | None = None


class RankFigures(Record):
    systems: dict[str, SystemFigures]
    """Best first."""
    differences: list[SystemDifference]
    judges: list[str]
    label_count: int
    is_proportion: bool
    """True if the labels, or without labels the judges, are from 0 to 1."""
    is_pairwise: bool
    pending_count: int
    """Selected rows that have no label yet."""
    expectations: list[Expectation] = []

    @property
    def has_common_scale(self) -> bool:
        """True if the judges' values are known to be on the labels' scale."""
        return any(system.bias.value is not None for system in self.systems.values())


class RankResult(RankFigures, Result):
    study: Literal["rank"] = "rank"
    settings: RankSettings
    disagreements: list[DisplayedRow] = []
    """The table's labelled rows on which the judges are furthest from the label."""
    review_queue: ReviewQueue | None = None

    @property
    def queued_rows(self) -> list[DisplayedRow]:
        return self.review_queue.rows if self.review_queue else []

    def list_findings(self) -> list[Finding]:
        return _list_findings(self)

    def build_views(self) -> list[View]:
        return [_build_view(self)]

    def sheets(self) -> dict[str, list[Row]]:
        return {
            "ranking": [{"system": name, **_flatten(row)} for name, row in self.systems.items()],
            "differences": [_flatten(difference) for difference in self.differences],
        }

    def list_labels(self) -> list[RowLabel | None]:
        """Return each row's label from review, or None. The list is empty without a queue."""
        if (queue := self.review_queue) is None:
            return []
        picks = {value: name for name, value in queue.choices.items() if "tie" in queue.choices}
        labels = {
            row.index: RowLabel(picks.get(row.label, row.label), row.passages)
            for row in queue.rows
            if row.label is not None
        }
        return list(map(labels.get, range(len(queue.labels))))

    def list_questions(self) -> list[ReviewQuestion]:
        choices = self.review_queue.choices if self.review_queue else {}
        return [build_label_question(row.title, row.passages, choices) for row in self.queued_rows]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        if (queue := self.review_queue) is None:
            return self
        choices = (
            get_majority_choice(decisions.get(question.id, ()))
            for question in self.list_questions()
        )
        rows = [
            replace(row, label=None if choice is None else queue.choices[choice])
            for row, choice in zip(queue.rows, choices, strict=True)
        ]
        new_labels = {row.index: row.label for row in rows if row.label is not None}
        figures = analyze_table(queue.build_table(self.judges, new_labels), self.settings)
        review_queue = queue.model_copy(update={"rows": rows})
        return self.model_copy(update={**dict(figures), "review_queue": review_queue})


def _flatten(record: Record) -> Row:
    """Return the fields of `record`, with three columns for each estimate."""
    row: Row = {}
    for name, value in record:
        if isinstance(value, Estimate):
            row |= {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
        else:
            row[name] = value
    return row


def analyze_table(table: RankTable, settings: RankSettings) -> RankFigures:
    """Compute every system's score, and the verdict on each pair that `settings` asks for."""
    rows = table.build_rows()
    predictions = predict_labels(rows)
    if table.opponents is None:
        comparison = compare_systems(rows, predictions)
    else:
        comparison = compare_matchups(rows, predictions, table.find_matchups()[1])
        rows = table.build_win_rows(rows.probabilities)
        predictions = predict_labels(rows)
    label_count = int(np.count_nonzero(~np.isnan(table.labels)))
    ratings = table.labels if label_count else table.judge_values
    is_proportion = not ((ratings < 0) | (ratings > 1)).any()
    differences, expectations = _build_differences(table, comparison, settings, is_proportion)
    is_selected = False if table.batch is None else table.batch.is_selected
    return RankFigures(
        systems=_build_systems(table, rows, predictions, comparison, settings, is_proportion),
        differences=differences,
        judges=table.judge_names,
        label_count=label_count,
        is_proportion=is_proportion,
        is_pairwise=table.opponents is not None,
        pending_count=int(np.count_nonzero(is_selected & np.isnan(table.labels))),
        expectations=expectations,
    )


def _build_systems(
    table: RankTable,
    rows: SystemRows,
    predictions: Floats,
    comparison: Comparison,
    settings: RankSettings,
    is_proportion: bool,
) -> dict[str, SystemFigures]:
    scores = estimate_scores(rows, predictions)
    all_pairs = np.ones_like(comparison.is_paired)
    signs = decide_pairs(comparison, all_pairs, max_looks=settings.max_looks).signs
    best, worst = compute_rank_ranges(rows.system_count, comparison.pairs, signs)

    bounds = (0, 1) if is_proportion else (-np.inf, np.inf)
    interval = scores.corrected.compute_rate_interval() if is_proportion else None
    corrected = _list_estimates(scores.corrected, "it has no labels", bounds, interval)
    is_raw_proportion = not ((rows.judge_values < 0) | (rows.judge_values > 1)).any()
    interval = scores.raw.compute_rate_interval() if is_raw_proportion else None
    raw = _list_estimates(scores.raw, "no judge scored it", interval=interval)
    biases = _list_estimates(scores.bias, "it needs both labels and judgments")
    if not _is_on_label_scale(rows, is_proportion):
        biases = [
            Estimate.build_undefined("the judges and the labels have different scales")
        ] * len(raw)

    raw_values = scores.raw.value
    raw_ranks = 1 + (raw_values[None, :] > raw_values[:, None] + 1e-12).sum(axis=1)
    row_counts = np.bincount(rows.systems)
    label_counts = rows.sum_by_system(rows.is_labelled)
    failed_counts = rows.sum_by_system(np.isnan(rows.judge_values).all(axis=1))
    return {
        table.system_names[index]: SystemFigures(
            score=corrected[index],
            rank_low=int(best[index]),
            rank_high=int(worst[index]),
            raw_score=raw[index],
            raw_rank=None if isnan(raw_values[index]) else int(raw_ranks[index]),
            bias=biases[index],
            row_count=int(row_counts[index]),
            label_count=int(label_counts[index]),
            labelled_item_count=int(scores.corrected.labelled_item_count[index]),
            failed_count=int(failed_counts[index]),
        )
        for index in np.lexsort((-raw_values, -scores.corrected.value))
    }


def _is_on_label_scale(rows: SystemRows, is_proportion: bool) -> bool:
    """Return True if the judges' values can be subtracted from the labels."""
    labels = rows.labels[rows.is_labelled]
    if not len(labels):
        return True
    low, high = (0, 1) if is_proportion else (labels.min(), labels.max())
    scored_columns = (column[~np.isnan(column)] for column in rows.judge_values.T)
    # A sample of labels may miss the ends of its scale.
    slack = 0 if is_proportion else (high - low) / 2
    return all(
        low - slack <= column.mean() <= high + slack and (is_proportion or column.max() > 1)
        for column in scored_columns
        if len(column)
    )


def _list_estimates(
    estimates: Estimates,
    reason: str,
    bounds: tuple[float, float] = (-np.inf, np.inf),
    interval: tuple[Floats, Floats] | None = None,
) -> list[Estimate]:
    """Convert arrays to records, with `reason` where an estimate is undefined."""
    values = np.clip([estimates.value, *(interval or estimates.compute_interval())], *bounds)
    return [
        Estimate.build_undefined(reason, int(n))
        if isnan(value)
        else Estimate(value, low, high, int(n))
        for (value, low, high), n in zip(values.T.tolist(), estimates.item_count, strict=True)
    ]


def _build_differences(
    table: RankTable, comparison: Comparison, settings: RankSettings, is_proportion: bool
) -> tuple[list[SystemDifference], list[Expectation]]:
    names = table.system_names
    is_tested = np.ones_like(comparison.is_paired)
    if settings.baseline is not None:
        comparison = comparison.orient_against(names.index(settings.baseline))
        is_tested = comparison.pairs[1] == names.index(settings.baseline)
    decisions = decide_pairs(comparison, is_tested, max_looks=settings.max_looks)
    bounds = (-1, 1) if is_proportion else (-np.inf, np.inf)
    estimates = _list_estimates(comparison.differences, "a system has no labels", bounds)
    additional = decisions.additional_labels
    differences = [
        SystemDifference(
            system=names[comparison.pairs[0][index]],
            baseline=names[comparison.pairs[1][index]],
            difference=estimates[index],
            verdict=_VERDICTS[decisions.signs[index]],
            additional_labels=None if isnan(additional[index]) else int(additional[index]),
            is_paired=bool(comparison.is_paired[index]),
            labelled_item_count=int(comparison.differences.labelled_item_count[index]),
        )
        for index in np.flatnonzero(is_tested)
    ]
    if not settings.expect_no_regression:
        return differences, []
    compared = {settings.baseline, *(pair.system for pair in differences)}
    unmatched = [
        Expectation(name=f"{name} is compared", held=False, detail="it never faces the baseline")
        for name in names
        if name not in compared
    ]
    checked = _check_regressions(comparison, is_tested, differences, settings.margin, is_proportion)
    return differences, checked + unmatched


def _check_regressions(
    comparison: Comparison,
    is_tested: Mask,
    differences: list[SystemDifference],
    margin: float | None,
    is_proportion: bool,
) -> list[Expectation]:
    """Return an expectation for each difference, from intervals corrected for their number.

    A missed regression costs more than a false alarm, so this does not wait for the stricter
    boundary of the verdicts.
    """
    lows, highs = comparison.differences.compute_interval(ALPHA / len(differences))
    expectations = []
    for pair, low, high in zip(differences, lows[is_tested], highs[is_tested], strict=True):
        passed = pair.verdict != "worse" and (high >= 0 if margin is None else low > -margin)
        detail = f"the difference is between {low:+.2f} and {high:+.2f}"
        if is_proportion:
            detail = f"the difference is between {100 * low:+.1f} and {100 * high:+.1f} points"
        if pair.labelled_item_count < MIN_VERDICT_ITEMS:
            passed = False
            detail = (
                f"each needs {MIN_VERDICT_ITEMS} labelled items, "
                f"and one has {pair.labelled_item_count}"
            )
        claim = "shows no regression from" if margin is None else f"is within {margin:g} of"
        name = f"{pair.system} {claim} {pair.baseline}"
        expectations.append(Expectation(name=name, held=bool(passed), detail=detail))
    return expectations


def _list_findings(figures: RankResult) -> list[Finding]:
    if figures.label_count:
        findings = [*_list_verdict_findings(figures), *_list_design_findings(figures)]
    else:
        findings = [Finding("no_labels", "unsure", {"systems": ", ".join(figures.systems)})]
    findings += _list_judge_findings(figures)
    review_count = sum(row.label is None for row in figures.queued_rows)
    is_undecided = any(pair.verdict == "undecided" for pair in figures.differences)
    if review_count and is_undecided:
        findings.append(Finding("review", values={"count": review_count}))
    elif figures.pending_count and not review_count:
        findings.append(Finding("pending_labels", "unsure", {"count": figures.pending_count}))
    elif figures.run and is_undecided and _has_unselected_rows(figures.review_queue):
        findings.append(Finding("select_more", values={"count": str(2 * len(figures.queued_rows))}))
    elif figures.run and is_undecided:
        findings.append(Finding("add_labels"))
    elif figures.run and not figures.settings.expect_no_regression:
        baseline = figures.settings.baseline or next(iter(figures.systems))
        has_review_labels = review_count < len(figures.queued_rows)
        requirement = f" (CI needs the labels in this run's {DECISIONS_FILE})" * has_review_labels
        values = {"baseline": shlex.quote(baseline), "requirement": requirement}
        findings.append(Finding("gate", values=values))
    return findings


def _has_unselected_rows(queue: ReviewQueue | None) -> bool:
    return queue is not None and queue.labels.count(None) > len(queue.rows)


def _list_verdict_findings(figures: RankFigures) -> Iterator[Finding]:
    pairs = [pair for pair in figures.differences if pair.labelled_item_count >= MIN_VERDICT_ITEMS]
    if len(pairs) > _MAX_PAIR_FINDINGS:
        leaders = [name for name, system in figures.systems.items() if system.rank_low == 1]
        decided_count = sum(pair.verdict != "undecided" for pair in pairs)
        counts = {"decided": decided_count, "total": len(figures.differences)}
        yield Finding(
            "pair_summary", "unsure" if leaders[1:] else "good", {**counts, "systems": leaders}
        )
        return
    for pair in pairs:
        code = "needs_labels" if pair.additional_labels else "needs_items"
        values = {
            **dict(pair),
            "difference": _format_difference(pair.difference, figures),
            "count": pair.additional_labels,
            "caveat": _LOOKS_CAVEAT if _excludes_zero(pair.difference) else "",
        }
        is_decided = pair.verdict != "undecided"
        yield Finding("decided" if is_decided else code, _VERDICT_SEVERITIES[pair.verdict], values)


def _list_design_findings(figures: RankFigures) -> Iterator[Finding]:
    systems = figures.systems
    names = [name for name in systems if systems[name].labelled_item_count < MIN_VERDICT_ITEMS]
    if names:
        yield Finding("too_few_labels", "unsure", {"systems": names, "minimum": MIN_VERDICT_ITEMS})
    if figures.is_pairwise:
        return
    unpaired = [pair for pair in figures.differences if not pair.is_paired]
    if unpaired:
        pairs = [f"{pair.system} with {pair.baseline}" for pair in unpaired]
        yield Finding("unpaired", "unsure", {"pairs": pairs})
    elif any(
        pair.difference.n < max(systems[pair.system].score.n, systems[pair.baseline].score.n)
        for pair in figures.differences
    ):
        yield Finding("partial_overlap")


def _list_judge_findings(figures: RankFigures) -> Iterator[Finding]:
    ranked = [
        (name, system.raw_rank)
        for name, system in figures.systems.items()
        if system.score.value is not None and system.raw_rank is not None
    ]
    inversions = [
        (lower, higher)
        for (higher, higher_rank), (lower, lower_rank) in combinations(ranked, 2)
        if lower_rank < higher_rank
    ]
    if inversions:
        decided = {
            frozenset((pair.system, pair.baseline))
            for pair in figures.differences
            if pair.verdict != "undecided"
        }
        severity: Severity = "bad" if decided & set(map(frozenset, inversions)) else "unsure"
        pairs = [f"{lower} above {higher}" for lower, higher in inversions[:2]]
        yield Finding("raw_order_differs", severity, {"count": len(inversions), "pairs": pairs})
    biases = {name: s.bias for name, s in figures.systems.items() if _excludes_zero(s.bias)}
    for name, bias in sorted(biases.items(), key=lambda item: -abs(item[1].value or 0))[:2]:
        direction = "overrates" if (bias.value or 0) > 0 else "underrates"
        values = {"system": name, "direction": direction, "bias": _format_difference(bias, figures)}
        yield Finding("bias", "bad", values)
    if failed_count := sum(system.failed_count for system in figures.systems.values()):
        count = failed_count // 2 if figures.is_pairwise else failed_count
        yield Finding("failed_judgments", "unsure", {"count": count})


def _excludes_zero(estimate: Estimate) -> bool:
    return (estimate.low or 0) * (estimate.high or 0) > 0


def _format_difference(estimate: Estimate, figures: RankFigures) -> str:
    if not figures.is_proportion:
        return str(estimate)
    return format_difference(estimate.value or 0, estimate.low or 0, estimate.high or 0)


def _build_view(figures: RankResult) -> View:
    reviewed = [
        row for row in figures.queued_rows if row.is_disagreement and figures.has_common_scale
    ]
    disagreements = [
        Item(
            str(row.index + 1),
            row.title,
            "bad",
            {"label": row.label, "judge": row.judge_value},
            row.passages,
        )
        for row in (*figures.disagreements, *reviewed)
    ]
    differences = TableBlock(
        "Differences",
        ["System", "Baseline", "Difference", "Verdict", "More labels"],
        [_build_difference_row(pair, figures) for pair in figures.differences],
        note="An interval is for its pair alone. A verdict also allows for the number of pairs "
        "and for repeated looks, so it can be undecided where the interval excludes 0.",
    )
    is_short = bool(figures.label_count) and len(figures.differences) <= len(figures.systems)
    return View(
        "Ranking",
        render_findings(_list_findings(figures), MESSAGES),
        blocks=[_build_system_table(figures), *[differences] * is_short],
        details=[
            *_build_forest_plots(figures),
            *[differences] * (not is_short),
            ItemList("Disagreements between the judge and the labels", disagreements),
        ],
    )


def _build_system_table(figures: RankFigures) -> TableBlock:
    rows = [
        [
            name,
            " to ".join(map(str, dict.fromkeys([system.rank_low, system.rank_high]))),
            _convert_score(system.score, figures),
            _convert_score(system.raw_score, figures),
            _convert_difference(system.bias, figures),
            system.label_count,
        ]
        for name, system in figures.systems.items()
    ]
    score_title = "Win rate" if figures.is_pairwise else "Score"
    return TableBlock(
        "Systems", ["System", "Rank", score_title, "Judge alone", "Bias", "Labels"], rows
    )


def _build_difference_row(
    pair: SystemDifference, figures: RankFigures
) -> list[Value | AnnotatedCell]:
    return [
        pair.system,
        pair.baseline,
        _convert_difference(pair.difference, figures),
        AnnotatedCell(pair.verdict, severity=_VERDICT_SEVERITIES[pair.verdict]),
        pair.additional_labels or None,
    ]


def _build_forest_plots(figures: RankFigures) -> list[IntervalChart]:
    """Return one chart, or one for each series if the judges' scale is not the labels'."""
    series = {
        "Corrected": {name: system.score for name, system in figures.systems.items()},
        "Judge alone": {name: system.raw_score for name, system in figures.systems.items()},
    }
    charts = []
    for names in [list(series)] if figures.has_common_scale else [[name] for name in series]:
        estimates = [estimate for name in names for estimate in series[name].values()]
        bounds = [bound for e in estimates for bound in (e.low, e.high) if bound is not None]
        if not bounds:
            continue
        axis = min(bounds), max(bounds)
        if figures.is_proportion and axis[0] >= 0 and axis[1] <= 1:
            rates = {
                name: {system: _convert_score(e, figures) for system, e in series[name].items()}
                for name in names
            }
            charts.append(IntervalChart("Scores", rates))
        else:
            charts.append(
                IntervalChart("Scores", {name: series[name] for name in names}, axis=axis)
            )
    return charts


def _convert_score(estimate: Estimate, figures: RankFigures) -> Rate | Estimate:
    """Return a proportion as a `Rate`, which reports show as a percentage."""
    if not (figures.is_proportion and (estimate.low or 0) >= 0 and (estimate.high or 0) <= 1):
        return estimate
    value, n = estimate.value, estimate.n
    return Rate(value, estimate.low, estimate.high, n, (value or 0.0) * n, reason=estimate.reason)


def _convert_difference(estimate: Estimate, figures: RankFigures) -> Difference | Estimate:
    """Return a difference of proportions as a `Difference`, which reports show in points."""
    if not figures.is_proportion:
        return estimate
    return Difference(estimate.value, estimate.low, estimate.high, estimate.n)
