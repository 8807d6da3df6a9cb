"""A calibration as findings, tables, a chart and lists of drafts."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest
from typing import Any

from voirdire.core.formatting import format_count, format_list
from voirdire.core.records import Passage
from voirdire.judges.scorer import WHOLE_DRAFT, Judgment, Score
from voirdire.judges.table import format_messages, format_value, split_passages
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
from voirdire.studies.calibrate.analysis import (
    Calibration,
    CriterionMetrics,
    JudgedDraft,
    Repeatability,
    RubricComparison,
)

MAX_LISTED_DRAFTS = 2_000
CELL_HEADINGS = {
    "tp": "True rejects",
    "fn": "False accepts",
    "fp": "False rejects",
    "tn": "True accepts",
    "unscored": "Unscored",
}
SEVERITIES: dict[str, Severity] = {
    "trust": "good",
    "do_not_trust": "bad",
    "better": "good",
    "worse": "bad",
    "undecided": "unsure",
}

_OVERALL = (
    "It passed {overall.fn:,} of {overall.detection.n:count bad draft} and failed {overall.fp:,} "
    "of {overall.false_positive.n:count good one}{unscored}."
)
MESSAGES = {
    "nothing_scored": MessageTemplate(
        "trust", "Undecided: the judge gave no verdict on any draft."
    ),
    "trust": MessageTemplate("trust", "Yes, for defects like these: trust {judge}. " + _OVERALL),
    "do_not_trust": MessageTemplate("trust", "No: do not trust {judge}'s verdicts. " + _OVERALL),
    "do_not_trust_criteria": MessageTemplate(
        "trust", "No: do not trust {judge} on {names}. " + _OVERALL
    ),
    "undecided": MessageTemplate(
        "trust", "Undecided: too little evidence to trust {judge}. " + _OVERALL
    ),
    "criterion_decided": MessageTemplate("trust", "{name}: {verdict}. It {counts}."),
    "criterion_needs_drafts": MessageTemplate(
        "trust", "{name}: undecided. It {counts}; about {needed} would settle it."
    ),
    "criterion_unscored": MessageTemplate(
        "trust",
        "{name}: undecided. It {counts}; the {unscored:,} unscored could change the verdict.",
    ),
    "unstable": MessageTemplate(
        "trust",
        "Asked again, it changed its verdict on {count:,} of {n:count draft} ({ids}), so these "
        "rates would move from run to run.",
    ),
    "stable": MessageTemplate(
        "trust", "Asked again, it gave the same verdicts on {n:,} of {n:count draft}."
    ),
    "accepts_all": MessageTemplate("breaks", "It accepted every draft, good or bad."),
    "rejects_all": MessageTemplate("breaks", "It sent back every draft, good or bad."),
    "weakest": MessageTemplate("breaks", "The weakest criterion is {name}: specificity is {rate}."),
    "most_false_positives": MessageTemplate(
        "breaks", "Its false reject rate is highest on {name}: {rate}."
    ),
    "unattributed_issues": MessageTemplate(
        "breaks", "{count:count issue} that it raised could not be attributed to a criterion."
    ),
    "rubric_better": MessageTemplate("change", "With {file} the judge does better on {better}."),
    "rubric_worse": MessageTemplate("change", "With {file} the judge does worse on {worse}."),
    "rubric_mixed": MessageTemplate(
        "change", "With {file} the judge does better on {better}, and worse on {worse}."
    ),
    "rubric_undecided": MessageTemplate(
        "change",
        "On these drafts {file} does no better or worse than chance allows: {difference} in right "
        "verdicts.",
    ),
    "reword": MessageTemplate(
        "next", "Reword {ids} or add a check in code: `voirdire patch PROJECT $drafts $rubric`."
    ),
    "test_rewording": MessageTemplate(
        "next",
        "Or try a stronger model, or test your own rewording: "
        "`voirdire calibrate PROJECT $drafts $rubric --versus FILE`.",
    ),
    "no_defective_drafts": MessageTemplate(
        "next", "Specificity on {ids}: undefined until you add drafts with a defect there."
    ),
    "no_defect_free_drafts": MessageTemplate(
        "next",
        "The false reject rate on {ids}: undefined until you add drafts without a defect there.",
    ),
    "add_drafts": MessageTemplate(
        "next",
        "Add good drafts for more tasks, since variants of one count as one, and derive bad drafts "
        "from them: `voirdire plant PROJECT $rubric`.",
    ),
    "try_real_outputs": MessageTemplate(
        "next",
        "Planted defects are not real ones. Try labelled outputs with `agree`, and search for "
        "false accepts: `voirdire attack PROJECT $drafts $rubric`.",
    ),
}


def list_findings(result: Calibration) -> Iterator[Finding]:
    """Yield the findings of `result`, the overall verdict first."""
    yield _describe_overall(result)
    for metrics in result.criteria.values():
        if metrics.verdict == "undecided" or not _has_one_outcome(result):
            yield _describe_criterion(metrics)
    yield from _describe_repeatability(result.repeatability)
    yield from _describe_errors(result)
    if result.second_rubric:
        yield _describe_second_rubric(result.second_rubric)
    yield from _suggest_next_steps(result)


def _has_one_outcome(result: Calibration) -> bool:
    """Return True if there is one criterion, and its counts are those of whole drafts."""
    counts = {(m.tp, m.fn, m.fp, m.tn) for m in result.all_metrics.values()}
    return len(result.criteria) == len(counts) == 1


def _describe_overall(result: Calibration) -> Finding:
    overall = result.overall
    if not (overall.detection.n or overall.false_positive.n):
        return Finding("nothing_scored", "unsure")
    unscored = f", with {overall.unscored:,} unscored" if overall.unscored else ""
    values = {"judge": result.judge, "overall": overall, "unscored": unscored}
    wrong_ids = [draft.id for draft in _select_drafts(result) if _get_severity(draft) == "bad"]
    verdicts = {m.name: m.verdict for id_, m in result.criteria.items() if id_ != WHOLE_DRAFT}
    if names := [name for name, verdict in verdicts.items() if verdict == "do_not_trust"]:
        return Finding("do_not_trust_criteria", "bad", values | {"names": names}, items=wrong_ids)
    if overall.verdict == "do_not_trust":
        return Finding("do_not_trust", "bad", values, items=wrong_ids)
    # Tolerable false rejects on each criterion can add up to too many on whole drafts.
    code = "undecided" if "undecided" in (*verdicts.values(), overall.verdict) else "trust"
    return Finding(code, SEVERITIES[code], values)


def _describe_criterion(metrics: CriterionMetrics) -> Finding:
    counts = []
    if defect_count := metrics.detection.n:
        counts.append(f"found {metrics.tp:,} of {format_count(defect_count, 'defect')}")
    if negative_count := metrics.false_positive.n:
        counts.append(
            f"flagged {metrics.fp:,} of {format_count(negative_count, 'defect-free draft')}"
        )
    needed = []
    if metrics.needs_with_defect:
        needed.append(f"{format_count(metrics.needs_with_defect, 'more draft')} with that defect")
    if metrics.needs_without:
        defect = "it" if needed else "that defect"
        needed.append(f"{format_count(metrics.needs_without, 'more draft')} without {defect}")
    code = "criterion_decided"
    if metrics.verdict == "undecided":
        code = "criterion_needs_drafts" if needed else "criterion_unscored"
    values = {
        "name": metrics.name,
        "verdict": metrics.verdict.replace("_", " "),
        "counts": counts or "scored nothing",
        "needed": needed,
        "unscored": metrics.unscored,
    }
    return Finding(code, SEVERITIES[metrics.verdict], values)


def _describe_repeatability(repeatability: Repeatability) -> Iterator[Finding]:
    n = repeatability.stable.n
    if ids := [draft.id for draft in repeatability.drafts if draft.stable is False]:
        yield Finding("unstable", "bad", {"count": len(ids), "n": n, "ids": ids}, items=ids)
    elif n:
        yield Finding("stable", values={"n": n})


def _describe_errors(result: Calibration) -> Iterator[Finding]:
    overall, criteria = result.overall, result.criteria
    if overall.fn > 1 and not (overall.tp or overall.fp):
        yield Finding("accepts_all", "bad")
    if overall.fp > 1 and not (overall.tn or overall.fn):
        yield Finding("rejects_all", "bad")
    if (
        len(criteria) > 1
        and result.weakest not in (None, WHOLE_DRAFT)
        and (weakest := criteria[result.weakest]).fn
    ):
        yield Finding("weakest", "bad", {"name": weakest.name, "rate": weakest.detection})
    noisiest = max(criteria.values(), key=lambda metrics: metrics.false_positive.value or 0)
    if len(criteria) > 1 and noisiest.fp and WHOLE_DRAFT not in criteria:
        values = {"name": noisiest.name, "rate": noisiest.false_positive}
        yield Finding("most_false_positives", "bad", values)
    if issue_count := sum(len(draft.judgment.unattributed_issues) for draft in result.drafts):
        yield Finding("unattributed_issues", "unsure", {"count": issue_count})


def _describe_second_rubric(comparison: RubricComparison) -> Finding:
    better, worse = (
        [
            "whole drafts" if id_ == WHOLE_DRAFT else id_
            for id_, change in comparison.changes.items()
            if change.verdict == verdict
        ]
        for verdict in ("better", "worse")
    )
    difference = comparison.changes[WHOLE_DRAFT].right
    values = {"file": comparison.file, "better": better, "worse": worse, "difference": difference}
    if worse:
        return Finding("rubric_mixed" if better else "rubric_worse", "bad", values)
    if better:
        return Finding("rubric_better", "good", values)
    return Finding("rubric_undecided", "unsure", values)


def _suggest_next_steps(result: Calibration) -> Iterator[Finding]:
    criteria, all_metrics = result.criteria, result.all_metrics.values()
    if any(metrics.verdict == "do_not_trust" for metrics in all_metrics):
        ids = [id_ for id_, metrics in criteria.items() if metrics.verdict == "do_not_trust"]
        values = {"ids": ids if ids and WHOLE_DRAFT not in ids else "the rubric"}
        yield from (Finding("reword", values=values), Finding("test_rewording"))
    for code, rates in (
        ("no_defective_drafts", {id_: m.detection for id_, m in criteria.items()}),
        ("no_defect_free_drafts", {id_: m.false_positive for id_, m in criteria.items()}),
    ):
        if ids := [id_ for id_, rate in rates.items() if not rate.n + rate.unscored]:
            yield Finding(code, values={"ids": ids})
    needs_drafts = any(m.needs_with_defect or m.needs_without for m in all_metrics)
    if needs_drafts and not result.overall.unscored:  # else the failed calls are the cause
        yield Finding("add_drafts")
    if all(metrics.verdict == "trust" for metrics in all_metrics):
        yield Finding("try_real_outputs")


def build_view(result: Calibration) -> View:
    """Return `result` in the shapes that every output format renders."""
    settings = result.settings
    metrics = result.criteria if _has_one_outcome(result) else result.all_metrics
    drafts = _select_drafts(result)
    items = [_build_item(draft) for draft in drafts]
    note = (
        "Trust needs the whole interval to show specificity (defects rejected) of at least "
        f"{100 * settings.min_detection:g}% and a false reject rate of at most "
        f"{100 * settings.max_false_positive:g}%."
    )
    if len(drafts) < len(result.drafts):
        note += f" {MAX_LISTED_DRAFTS:,} drafts are listed, wrong ones first; the CSV has them all."
    blocks: list[Block] = [
        _build_criteria_table("By criterion", metrics, drafts, note),
        IntervalChart(
            "Specificity and false reject rate",
            {
                "Specificity": {m.name: m.detection for m in metrics.values()},
                "False reject rate": {m.name: m.false_positive for m in metrics.values()},
            },
            {
                "Specificity": settings.min_detection,
                "False reject rate": settings.max_false_positive,
            },
        ),
        *(_build_comparison_blocks(result.second_rubric) if result.second_rubric else ()),
        ItemList("Drafts that the judge got wrong", [i for i in items if i.severity == "bad"]),
        ItemList("Drafts that were not scored", [i for i in items if i.severity == "unsure"]),
        _build_unattributed_table(result.drafts),
    ]
    details: list[Block] = [
        _build_repeats_table(result.repeatability),
        ItemList("Drafts that the judge got right", [i for i in items if i.severity == "good"]),
    ]
    findings = render_findings(list_findings(result), MESSAGES)
    title = f"Calibration of {result.judge}"
    return View(title, findings, blocks, details)


def _build_criteria_table(
    title: str,
    criteria: Mapping[str, CriterionMetrics],
    drafts: Sequence[JudgedDraft],
    note: str = "",
) -> TableBlock:
    """Each count links to those of `drafts` that it was counted from."""
    has_unscored = any(metrics.unscored for metrics in criteria.values())
    cells = [cell for cell in CELL_HEADINGS if cell != "unscored" or has_unscored]
    rows: list[list[Cell]] = []
    for id_, metrics in criteria.items():
        ids = {cell: [d.id for d in drafts if d.rulings[id_].cell == cell] for cell in cells}
        rows.append(
            [
                metrics.name + ", by code" * metrics.by_code,
                *(AnnotatedCell(getattr(metrics, cell), ids[cell]) for cell in cells),
                AnnotatedCell(metrics.detection, ids["fn"] + ids["tp"]),
                AnnotatedCell(metrics.false_positive, ids["fp"] + ids["tn"]),
                AnnotatedCell(
                    metrics.verdict.replace("_", " "), severity=SEVERITIES[metrics.verdict]
                ),
            ]
        )
    headings = [CELL_HEADINGS[cell] for cell in cells]
    columns = ["Criterion", *headings, "Specificity", "False reject rate", "Verdict"]
    return TableBlock(title, columns, rows, note)


def _build_item(draft: JudgedDraft) -> Item:
    cells = {id_: row.cell for id_, row in draft.rulings.items() if id_ != WHOLE_DRAFT}
    facts = {
        "planted": ": ".join(filter(None, [draft.defect, draft.description])),
        "missed": format_list(id_ for id_, cell in cells.items() if cell == "fn"),
        "wrongly flagged": format_list(id_ for id_, cell in cells.items() if cell == "fp"),
        "failure": draft.judgment.failure_text,
    }
    return Item(
        id=draft.id,
        title=f"{draft.id}: the judge said {_format_judgment(draft.judgment)}",
        severity=_get_severity(draft),
        facts={name: fact for name, fact in facts.items() if fact},
        passages=[
            *build_evidence_passages(draft.evidence),
            *_build_judgment_passages(draft.task, draft.draft, draft.judgment),
        ],
        calls=draft.judgment.call_keys,
    )


def _select_drafts(result: Calibration) -> list[JudgedDraft]:
    """Return the drafts that the page lists: the wrong and unscored ones first."""
    return nsmallest(MAX_LISTED_DRAFTS, result.drafts, key=lambda d: _get_severity(d) == "good")


def _get_severity(draft: JudgedDraft) -> Severity:
    outcomes = {prediction.is_correct for prediction in draft.rulings.values()}
    return "bad" if False in outcomes else "unsure" if None in outcomes else "good"


def _format_judgment(judgment: Judgment) -> str:
    if judgment.verdict is None:
        return "nothing usable"
    return judgment.verdict + (f" ({', '.join(judgment.unmet)})" if judgment.unmet else "")


def _build_unattributed_table(drafts: Sequence[JudgedDraft]) -> TableBlock:
    rows: list[list[Cell]] = [
        [AnnotatedCell(d.id, [d.id]), issue]
        for d in drafts
        for issue in d.judgment.unattributed_issues
    ]
    note = "These count toward no criterion. Have the judge name an id in each issue."
    return TableBlock("Issues that could not be attributed", ["Draft", "Issue"], rows, note)


def _build_repeats_table(repeatability: Repeatability) -> TableBlock:
    rows: list[list[Cell]] = [
        [AnnotatedCell(d.id, [d.id]), d.stable, "; ".join(map(_format_judgment, d.judgments))]
        for d in repeatability.drafts
    ]
    note = f"Stable: {repeatability.stable}. Only a draft's first judgment counts in the cells."
    return TableBlock("Asked again", ["Draft", "Stable", "Each time it said"], rows, note)


def _build_comparison_blocks(comparison: RubricComparison) -> Iterator[Block]:
    yield _build_criteria_table(f"With {comparison.file}", comparison.criteria, ())
    yield TableBlock(
        f"What {comparison.file} changes, paired by draft",
        ["Criterion", "Specificity", "False reject rate", "Accuracy", "Verdict"],
        [
            [
                comparison.criteria[id_].name,
                *(change.detection, change.false_positive, change.right),
                AnnotatedCell(change.verdict, severity=SEVERITIES[change.verdict]),
            ]
            for id_, change in comparison.changes.items()
        ],
        "A verdict must survive Holm's correction for the number of rows.",
    )
    items = [
        Item(
            f"wording of {id_}",
            id_,
            passages=[Passage("Before", old), Passage("After", new, before=old)],
        )
        for id_, (old, new) in comparison.wording.items()
    ]
    yield ItemList("Reworded criteria", items)


def build_evidence_passages(evidence: Mapping[str, Any]) -> Iterator[Passage]:
    """Yield what a judge was shown in `evidence`, for a report item."""
    for name, value in evidence.items():
        if name == "messages":
            yield Passage("Messages", format_messages(value))
        elif name == "other_draft":
            yield Passage(
                f"Other answer ({'A' if evidence.get('position') == 'B' else 'B'})", value
            )
        elif name != "position":
            text = "\n\n".join(split_passages(value)) if name == "context" else format_value(value)
            yield Passage(name.capitalize(), text)


def _build_judgment_passages(task: str, draft: str, judgment: Judgment) -> list[Passage]:
    """Return passages for `task`, for `draft` with its quotes highlighted, and for `judgment`."""
    scores = judgment.scores
    quotes = [
        score.quote for score in scores.values() if score.quote_found in ("exact", "whitespace")
    ]
    lines = [f"{id_}: {_describe_score(score)}" for id_, score in scores.items()]
    lines += judgment.unattributed_issues
    return [
        *([Passage("Task", task)] if task else []),
        Passage("Draft", draft, quotes),
        *([Passage("The judge", "\n".join(lines))] if lines else []),
    ]


def _describe_score(score: Score) -> str:
    if score.is_met is None:
        return "unscored"
    parts = [
        "met" if score.is_met else "not met",
        "by code" if score.is_from_check else "",
        "" if score.level is None or score.is_from_check else f"level {score.level}",
        f"on a quote that is not in the draft: {score.quote!r}"
        if score.quote_found == "absent"
        else "",
    ]
    return f"{', '.join(filter(None, parts))}. {score.explanation}".rstrip()
