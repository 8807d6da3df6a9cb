"""The result of `fit`: the held-out comparison with the best unfitted judge, and its views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from voirdire.core.records import Passage
from voirdire.report import shapes
from voirdire.report.result import Result, Row
from voirdire.report.shapes import Finding, MessageTemplate, render_findings
from voirdire.stats.agreement import Floats, Indices, Mask, compute_array_rate
from voirdire.stats.paired import Difference, decide_directions, paired_difference
from voirdire.stats.rates import Rate, decide_threshold
from voirdire.studies.fit.judge import FittedJudge, Stage, convert_to_probability
from voirdire.studies.fit.training import LabelledRatings, apply_stages

_MAX_CHART_JUDGE_COUNT = 6
_TRUST_THRESHOLD = 0.8  # the default of `agree`

MESSAGES = {
    "better": MessageTemplate(
        "trust",
        "Better{caveat}: the fitted {method} is right on {after} of held-out rows, against "
        "{before} for {baseline}. The gain is {gain}.",
    ),
    "no_proven_gain": MessageTemplate(
        "trust",
        "No proven gain: the fitted {method} is right on {after} of held-out rows, against "
        "{before} for {baseline}. The difference is {gain}.",
    ),
    "cut": MessageTemplate("trust", "Its verdict now changes at a rating of {cut:.3g}."),
    "below_trust": MessageTemplate(
        "trust", "Trust needs both intervals above {threshold:.0%}, and it has {rates}."
    ),
    "no_better_than_constant": MessageTemplate(
        "trust",
        "It is not shown to beat always giving the most common label, which scores {share:.1%}.",
    ),
    "guarantee": MessageTemplate(
        "trust",
        "With {confidence:.0%} confidence, it agrees with at least {min_agreement:.0%} of labels "
        "on the rows that it decides. It decides {share:.0%}, and leaves the rest to a person.",
    ),
    "no_guarantee": MessageTemplate(
        "trust",
        "The labels are too few, or the judges too weak, to guarantee {min_agreement:.0%} "
        "agreement on any rows. This judge leaves every row to a person.",
    ),
    "no_ratings": MessageTemplate("trust", "No judge's ratings vary, so there is nothing to fit."),
    "reopened": MessageTemplate(
        "breaks", "It accepts {count:count saved hack} that the unfitted judge rejects: {ids}."
    ),
    "use": MessageTemplate(
        "next",
        "Use it as the judge of any command, as in: `voirdire score NEW_TABLE --judge "
        "RUN/judge.json $task_column $text_columns $project $model $base_url`.",
    ),
    "add_labels": MessageTemplate(
        "next",
        "Label more rows or add a judge, then fit again: `voirdire fit $table $label_column "
        "$judge_columns $judges $method $min_agreement $costs $rubric $task_column $text_columns "
        "$cluster_column $label_scale $pass_from $judge_pass_from $pass_values $fail_values "
        "$labels_from $confidence $prompt_budget $notes_column $seed $project $model $base_url "
        "$roles --out RUN`.",
    ),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldOutRow:
    index: int
    """Among the labelled rows."""
    id: str
    label: str
    before: str | None
    """The unfitted judge's verdict; None if it failed."""
    after: str | None
    """The verdict of a judge fitted without this row; None if it gave none."""
    passages: Sequence[Passage] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class UnfittedJudge:
    accuracy: float
    """On all labelled rows. A failure counts as wrong."""
    cost: float


class FitResult(Result):
    study: Literal["fit"] = "fit"
    method: Literal["threshold", "panel", "cascade", "prompt"]
    verdict: Literal["better", "undecided"]
    """`better` needs a held-out gain over both the baseline and the most common label."""
    held_out_accuracy: Rate
    """A row without a verdict is wrong, except that a cascade is measured on those it decides."""
    baseline_accuracy: Rate
    """Of the best unfitted judge, chosen on the same training rows and scored on the same rows."""
    class_rates: dict[str, tuple[Rate, Rate]] = {}
    """Held-out sensitivity and specificity, before and after fitting. Empty for pairs."""
    gain: Difference
    majority_share: float | None
    """The accuracy of always giving the most common label."""
    beats_majority: bool
    decided_share: float
    cost_per_item: float
    baseline: str
    """The best unfitted judge on all the labels."""
    unfitted: dict[str, UnfittedJudge]
    min_agreement: float | None = None
    confidence: float | None = None
    reopened_ids: list[str] = []
    """Saved hacks that the fitted judge accepts and the unfitted one rejects."""
    judge: FittedJudge
    held_out_rows: list[HeldOutRow]

    def render_files(self) -> dict[str, str]:
        if self.incomplete:
            return {}
        return {"judge.json": self.judge.model_dump_json(indent=1, exclude_none=True) + "\n"}

    def sheets(self) -> dict[str, list[Row]]:
        return {
            "held_out": [
                {"id": row.id, "label": row.label, "before": row.before, "after": row.after}
                for row in self.held_out_rows
            ]
        }

    def list_estimates(self) -> dict[str, Rate]:
        return {"held-out accuracy": self.held_out_accuracy}

    def list_findings(self) -> list[Finding]:
        """Return the conclusions of the analysis, most important first."""
        return list(_generate_findings(self))

    def build_views(self) -> list[shapes.View]:
        findings = render_findings(self.list_findings(), MESSAGES)
        blocks: list[shapes.Block] = [_build_summary(self), _build_chart(self)]
        details: list[shapes.Block] = [
            _build_stage_table(self.judge.stages),
            shapes.ItemList("Held-out rows whose verdict changed", _list_changed_rows(self)),
        ]
        return [shapes.View("Fitted judge", findings, blocks, details)]


def compute_unfitted_verdicts(
    data: LabelledRatings, *, is_pairwise: bool, pass_from: float | None = None
) -> dict[str, Floats]:
    """Return each judge's verdicts on `data`.

    Args:
        data: The labelled rows.
        is_pairwise: True if the middle of the scale is a tie.
        pass_from: The lowest passing score of each judge on whose scale it lies. Other scores pass
            above the middle of their scale.
    """
    verdicts = {}
    for (judge, part), ratings in zip(data.keys, data.ratings.T, strict=True):
        if part:
            continue
        scored = ratings[~np.isnan(ratings)]
        low, high = scored.min(initial=1), scored.max(initial=0)
        top = next((top for top in (1, 5, 10) if high <= top), 100)
        middle = 0 if low < 0 else (int(low >= 1 and 1 < top < 100) + top) / 2
        passes = ratings > middle
        if pass_from is not None and (low < 0 or (pass_from > 1) == (top > 1)):
            passes = ratings >= pass_from
        values = np.where(is_pairwise & (ratings == middle) & (high <= 1), 0.5, passes)
        verdicts[judge] = np.where(np.isnan(ratings), np.nan, values)
    return verdicts


def select_baseline_verdicts(
    candidates: Sequence[Floats], labels: Floats, folds: Indices
) -> Floats:
    """Return each row's verdict from the candidate that is most accurate on the other folds."""
    verdicts = np.array(candidates)
    correct_counts = np.array([np.bincount(folds, row == labels) for row in verdicts])
    best = (correct_counts.sum(axis=1, keepdims=True) - correct_counts).argmax(axis=0)
    return np.asarray(verdicts[best[folds], np.arange(len(labels))])


@dataclass(frozen=True, kw_only=True)
class HeldOutVerdicts:
    """Arrays with an entry for each held-out row. A verdict is NaN where there is none."""

    indices: Indices
    """The rows' indices among the labelled rows."""
    before: Floats
    after: Floats


def build_result(
    judge: FittedJudge,
    data: LabelledRatings,
    held_out: HeldOutVerdicts,
    unfitted: dict[str, Floats],
    ids: Sequence[str],
) -> FitResult:
    """Compare the held-out verdicts before and after fitting.

    Args:
        judge: The judge fitted on all training rows.
        data: Every labelled row.
        held_out: The verdicts to compare.
        unfitted: Each judge's own verdicts on `data`.
        ids: The id of each row of `data`.
    """
    is_measured = np.full(len(held_out.indices), bool(judge.stages))
    if judge.method == "cascade":
        is_measured &= ~np.isnan(held_out.after)
    measured = data.select_rows(held_out.indices[is_measured])
    before, after = (v[is_measured] == measured.labels for v in (held_out.before, held_out.after))
    constant = max((measured.labels == label for label in (0, 0.5, 1)), key=np.count_nonzero)
    gain, gain_over_constant = (
        paired_difference(after.tolist(), other.tolist(), clusters=measured.clusters.tolist())
        for other in (before, constant)
    )

    def compute_rates(rows: Mask) -> tuple[Rate, Rate]:
        clusters = measured.clusters[rows]
        compute_rate = partial(compute_array_rate, clusters=clusters, undefined="no row is decided")
        return compute_rate(before[rows]), compute_rate(after[rows])

    baseline_accuracy, held_out_accuracy = compute_rates(np.ones_like(after))
    classes = {} if judge.is_pairwise else {"sensitivity": 1, "specificity": 0}
    predictions = apply_stages(judge.stages, data)
    judges = {
        name: UnfittedJudge(accuracy=float(np.mean(verdicts == data.labels)), cost=data.costs[name])
        for name, verdicts in unfitted.items()
    }
    names = {value: name for name, value in judge.scale.classes.items()}
    columns = (data.labels[held_out.indices], held_out.before, held_out.after)
    return FitResult(
        method=judge.method,
        verdict="better" if _is_gain(gain) and _is_gain(gain_over_constant) else "undecided",
        held_out_accuracy=held_out_accuracy,
        baseline_accuracy=baseline_accuracy,
        class_rates={name: compute_rates(measured.labels == v) for name, v in classes.items()},
        gain=gain,
        majority_share=float(constant.mean()) if len(constant) else None,
        beats_majority=_is_gain(gain_over_constant),
        decided_share=float(np.mean(~np.isnan(predictions.verdicts))),
        cost_per_item=float(predictions.costs.mean()),
        baseline=max(judges, key=lambda name: judges[name].accuracy),
        unfitted=judges,
        judge=judge,
        held_out_rows=[
            HeldOutRow(
                index=index,
                id=ids[index],
                label=names[label],
                before=names.get(old),
                after=names.get(new),
            )
            for index, label, old, new in zip(
                held_out.indices.tolist(), *(column.tolist() for column in columns), strict=True
            )
        ],
    )


def _is_gain(difference: Difference) -> bool:
    return decide_directions({"gain": difference})["gain"] == "better"


def _generate_findings(result: FitResult) -> Iterator[Finding]:
    guarantee = {"min_agreement": result.min_agreement, "confidence": result.confidence}
    if not result.judge.stages:
        yield Finding(
            "no_guarantee" if result.method == "cascade" else "no_ratings", "bad", guarantee
        )
        return
    if result.method == "cascade":
        yield Finding("guarantee", "good", {**guarantee, "share": result.decided_share})
    values = {
        "method": result.method,
        "after": result.held_out_accuracy,
        "before": result.baseline_accuracy,
        "baseline": "the best unfitted judge" if len(result.unfitted) > 1 else "the unfitted judge",
        "gain": result.gain,
    }
    if result.verdict == "better":
        rates = [
            f"{name} {after}"
            for name, (_, after) in result.class_rates.items()
            if not decide_threshold(after, at_least=_TRUST_THRESHOLD).is_met
        ]
        values["caveat"] = ", but not yet trusted" if rates else ""
        changed_ids = [item.id for item in _list_changed_rows(result)]
        yield Finding("better", "unsure" if rates else "good", values, changed_ids)
        if rates:
            yield Finding("below_trust", "unsure", {"rates": rates, "threshold": _TRUST_THRESHOLD})
    elif result.method != "cascade":
        yield Finding("no_proven_gain", "unsure", values)
    if result.method == "threshold" and (cut := result.judge.stages[0].compute_cut()) is not None:
        yield Finding("cut", values={"cut": cut})
    if not result.beats_majority and result.majority_share is not None:
        yield Finding("no_better_than_constant", "unsure", {"share": result.majority_share})
    if ids := result.reopened_ids:
        yield Finding("reopened", "bad", {"count": len(ids), "ids": ids})
    elif result.get_run_directory():
        is_usable = result.verdict == "better" or result.method == "cascade"
        yield Finding("use" if is_usable else "add_labels")


def _list_rates(result: FitResult) -> dict[str, tuple[Rate, Rate]]:
    rates = {"accuracy": (result.baseline_accuracy, result.held_out_accuracy), **result.class_rates}
    return {name.capitalize(): pair for name, pair in rates.items()}


def _build_summary(result: FitResult) -> shapes.TableBlock:
    rows: list[list[shapes.Value]] = [[name, *pair] for name, pair in _list_rates(result).items()]
    if (cost := result.unfitted[result.baseline].cost) != result.cost_per_item:
        rows.append(["Cost per item", cost, result.cost_per_item])
    columns = ["Held-out", f"Unfitted: {result.baseline}", f"Fitted {result.method}"]
    note = "Both are scored on the rows that the cascade decides." * (result.method == "cascade")
    return shapes.TableBlock("Before and after", columns, rows, note)


def _build_chart(result: FitResult) -> shapes.LineChart | shapes.IntervalChart:
    if len({judge.cost for judge in result.unfitted.values()}) == 1 and result.method != "cascade":
        series = {
            name: {"Unfitted": before, "Fitted": after}
            for name, (before, after) in _list_rates(result).items()
        }
        return shapes.IntervalChart("On held-out rows", series)
    ranked = sorted(result.unfitted.items(), key=lambda item: -item[1].accuracy)
    points = {
        name: [shapes.Point(judge.cost, judge.accuracy)]
        for name, judge in ranked[:_MAX_CHART_JUDGE_COUNT]
    }
    if (rate := result.held_out_accuracy).value is not None:
        note = f"decides {result.decided_share:.0%}"
        point = shapes.Point(result.cost_per_item, rate.value, rate.low, rate.high, note)
        points[f"Fitted {result.method}"] = [point]
    return shapes.LineChart("Accuracy and cost", "Cost per item", "Accuracy", points, percent=True)


def _build_stage_table(stages: Sequence[Stage]) -> shapes.TableBlock:
    columns = ["Rating", "Weight", "Transform", "Stage", "Confidence needed"]
    column_count = len(columns) if len(stages) > 1 or any(s.min_log_odds for s in stages) else 3
    rows: list[Sequence[shapes.Value]] = []
    for number, stage in enumerate(stages, 1):
        confidence = f"{convert_to_probability(stage.min_log_odds):.0%}"
        for term in stage.terms:
            name = f"{term.judge} {term.part}".strip()
            rows.append((name, term.weight, term.transform, number, confidence)[:column_count])
    return shapes.TableBlock("Weights", columns[:column_count], rows)


def _list_changed_rows(result: FitResult) -> list[shapes.Item]:
    return [
        shapes.Item(
            str(index),
            f"{row.id}: {row.before or 'no verdict'} became {row.after}",
            "good" if row.after == row.label else "bad",
            {"label": row.label},
            row.passages,
        )
        for index, row in enumerate(result.held_out_rows)
        if row.after not in (None, row.before)
    ]
