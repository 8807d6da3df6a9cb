"""The findings of `agree`, and its result as tables."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from voirdire.core.errors import spell_options
from voirdire.core.formatting import format_count
from voirdire.judges.scales import Scale
from voirdire.judges.table import JudgmentTable
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    Finding,
    IntervalChart,
    Item,
    ItemList,
    LineChart,
    MessageTemplate,
    Point,
    TableBlock,
    Topic,
    View,
    render_findings,
)
from voirdire.runner.job import Flag
from voirdire.stats.rates import Rate, decide_threshold
from voirdire.studies.agree.analysis import (
    MAX_LISTED_DISAGREEMENTS,
    MAX_LISTED_PER_CLASS,
    AgreeAnalysis,
    StoredTable,
    select_listed_rows,
)
from voirdire.studies.agree.metrics import classify_rows, get_comparison_scale
from voirdire.studies.tables import MIN_CLASS_COUNT, MIN_CLUSTER_COUNT, MIN_LABEL_COUNT

_MIN_RELIABLE_ALPHA = 0.667  # Krippendorff's limit for tentative conclusions

_MESSAGES_BY_TOPIC: dict[Topic, dict[str, str]] = {
    "trust": {
        "no_labels": "Undecided: no row has both a label and a verdict.",
        "trusted": "Yes, to match these labels: it {rates}.",
        "not_trusted": "No: it {rates}, against a threshold of {bar:.0%}.",
        "too_few_labels": (
            "Undecided: it {rates}. Labels on about {sizes} would settle it against {bar:.0%}."
        ),
        "too_many_unscored": (
            "Undecided: it {rates}, but the verdict depends on {count:count labelled row} that it "
            "did not score."
        ),
        "pass_rate_unknown": "The true {name} is unknown: {reason}.",
        "pass_rate": "The true {name} is about {rate}{uncorrected}.",
        "missing_labels": (
            "The sample has {count:count row} without a label (raters tied, or not yet reviewed). "
            "The interval of the {name} holds for any labels there; label them to narrow it."
        ),
        "skewed_sample": (
            "The labelled rows do not look like a random sample: the judge rates them differently "
            "from the rest. If they were chosen by class or planted, give `drawn`."
        ),
        "noisy_labels": (
            "The raters agree poorly with each other, at alpha {alpha}, so the labels are noisy."
        ),
        "mean_score": "The true mean score is about {estimate}.",
        "replaces_rater": (
            "It passes the alt-test: it can replace {share:.0%} of the raters, and is at least as "
            "close to the others as a rater on {advantage:.0%} of rows."
        ),
        "cannot_replace_rater": (
            "It does not pass the alt-test: it is at least as close to the others as a rater on "
            "{advantage:.0%} of rows, which shows that it can replace {share:.0%} of the raters."
        ),
        "better_judges": "{names} agreed with the labels more often than {first}.",
        "no_better_judge": "No other judge is shown to agree with the labels more than {first}.",
        "clusters": (
            "Rows with the same {columns} are not independent, so the intervals rest on "
            "{count:count cluster}. To change that, give `cluster_column`."
        ),
    },
    "breaks": {
        "order_changes": "Swapping the order changed its pick on {count:,} of {total:,} pairs.",
        "position_bias": (
            "Swapping the order changed its pick on {count:,} of {total:,} pairs, mostly to the "
            "one shown {position}."
        ),
        "length_bias": (
            "Among rows with the same label it favours {length} text: correlation {correlation}."
        ),
        "unscored": (
            "It gave no usable rating on {count:,} of {total:,} rows. They count as neither pass "
            "nor fail.{example}"
        ),
    },
    "next": {
        "read_disagreements": "Read the disagreements, then reword the rubric or change the model.",
        "try_fit": (
            "Fit the judge to these labels, and measure the gain on held-out rows: `voirdire fit "
            "${source} $label_column{arguments} $judge $rubric $task_column $text_columns "
            "$cluster_column $pass_values $fail_values $project $model $base_url $roles`."
        ),
        "more_labels": (
            "About {count:count more label}{condition} would bring the pass rate to ±{points:g} "
            "points."
        ),
        "review_sample": "Label {count:count row}, drawn at random, with `voirdire review RUN`.",
    },
}
MESSAGES = {
    code: MessageTemplate(topic, text)
    for topic, texts in _MESSAGES_BY_TOPIC.items()
    for code, text in texts.items()
}
_RATE_CLAUSES = {
    "sensitivity": "has a sensitivity of {} on the rows labelled good",
    "specificity": "a specificity of {} on the rows labelled bad",
    "agreement": "matches the label on {} of pairs",
}
_RATE_UNITS = {"sensitivity": "good rows", "specificity": "bad rows", "agreement": "pairs"}
_SAMPLING_NOTES = {
    "random": "The labels were taken to be a random sample; if they are not, give `drawn`.",
    "by-class": "The labels were taken to be drawn by their true class.",
    "planted": "The file's labels were planted or chosen, so only labels from review count.",
}


def derive_findings(result: AgreeAnalysis, source_option: str) -> Iterator[Finding]:
    """Yield the conclusions of `result`, whose table is in the run's option `source_option`."""
    yield _describe_verdict(result)
    yield from _describe_comparisons(result)
    yield from _describe_pass_rate(result)
    yield from _describe_weaknesses(result)
    yield from _suggest_next_steps(result, source_option)


def build_view(result: AgreeAnalysis, findings: list[Finding]) -> View:
    table = result.judgments
    rows = np.array(select_listed_rows(table), dtype=np.intp)
    listed = table.select_rows(rows)
    cells = _get_cell_names(listed)
    items = [
        _build_item(result.table, row, label, cell)
        for row, label, cell in zip(rows.tolist(), listed.labels.tolist(), cells, strict=True)
    ]

    def filter_items(severity: str) -> list[Item]:
        return [item for item in items if item.severity == severity]

    blocks: list[Block] = [_build_pass_rate_table(result)]
    if result.labelled:
        confusion = _build_confusion_table(result, items, cells)
        blocks = [confusion, *blocks, _build_agreement_table(result)]
        blocks += [*_build_optional_tables(result), *_build_calibration_chart(result)]
        blocks = [*_build_judge_comparison(result), *blocks, _build_chart(result)]
    if failures := result.table.unreadable:
        blocks.append(
            TableBlock("Left unscored", ["The judge gave", "Rows"], list(failures.items()))
        )
    if count := result.agreement.n - result.agreement.count:
        note = (
            f"The widest {MAX_LISTED_DISAGREEMENTS:,} of {count:,}; agreement.csv marks them all."
        )
        is_truncated = count > MAX_LISTED_DISAGREEMENTS
        blocks.append(ItemList("Disagreements", filter_items("bad"), note if is_truncated else ""))
    agreeing_note = f"The first {MAX_LISTED_PER_CLASS} of each kind."
    details = [
        ItemList("Rows that agree", filter_items("good"), agreeing_note),
        ItemList("Labelled rows left unscored", filter_items("unsure")),
    ]
    name = result.table.judge_name if result.judges else "The judge"
    return View(f"{name} against labels", render_findings(findings, MESSAGES), blocks, details)


def _describe_verdict(result: AgreeAnalysis) -> Finding:
    if not result.n:
        return Finding("no_labels", "unsure")
    bar, rates = result.settings.bar, result.trust_rates
    clauses = [_RATE_CLAUSES[name].format(_format_share(rate)) for name, rate in rates.items()]
    values = {"rates": clauses, "bar": bar}
    if result.verdict == "trust":
        return Finding("trusted", "good", values)
    if result.verdict == "do_not_trust":
        return Finding("not_trusted", "bad", values)
    sizes = [
        f"{size:,} more {_RATE_UNITS[name]}"
        for name, rate in rates.items()
        if (size := decide_threshold(rate, at_least=bar).additional_sample_size)
    ]
    worst_cases = [
        rate.worst for rate in rates.values() if rate.unscored and rate.worst is not None
    ]
    if not sizes or min(worst_cases, default=1) < bar:
        return Finding(
            "too_many_unscored", "unsure", values | {"count": result.labelled - result.n}
        )
    return Finding("too_few_labels", "unsure", values | {"sizes": sizes})


def _describe_comparisons(result: AgreeAnalysis) -> Iterator[Finding]:
    if result.judges and result.n:
        names = [name for name, judge in result.judges.items() if judge.comparison == "better"]
        code = "better_judges" if names else "no_better_judge"
        yield Finding(code, values={"names": names, "first": result.table.judge_name})
    if (test := result.alt_test) and test.can_replace is not None:
        values = {"share": test.winning_rate, "advantage": test.advantage_probability}
        if test.can_replace:
            yield Finding("replaces_rater", "good", values)
        else:
            yield Finding("cannot_replace_rater", "unsure", values)


def _format_share(rate: Rate) -> str:
    if rate.value is None:
        return "an unknown share"
    return f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})"


def _describe_pass_rate(result: AgreeAnalysis) -> Iterator[Finding]:
    rate, judge_rate = result.pass_rate, result.judge_pass_rate.value
    name = "share of pairs that A wins" if result.table.scale.kind == "pick" else "pass rate"
    if rate.value is None:
        yield Finding("pass_rate_unknown", "unsure", {"name": name, "reason": rate.reason})
        return
    uncorrected = "" if judge_rate is None else f"; the judge alone says {judge_rate:.1%}"
    values = {"name": name, "rate": _format_share(rate), "uncorrected": uncorrected}
    yield Finding("pass_rate", values=values)
    if (
        result.table.scale.kind == "level"
        and result.mean_score
        and result.mean_score.value is not None
    ):
        yield Finding("mean_score", values={"estimate": result.mean_score})
    if result.missing_labels and result.method == "PPI++":
        yield Finding("missing_labels", "unsure", {"name": name, "count": result.missing_labels})
    if result.sample_is_skewed:
        yield Finding("skewed_sample", "bad")
    alpha = result.raters and result.raters.alpha
    if alpha and alpha.high is not None and alpha.high < _MIN_RELIABLE_ALPHA:
        yield Finding("noisy_labels", "unsure", {"alpha": alpha})
    if columns := result.table.cluster_columns:
        count = len(set(result.table.clusters or ()))
        yield Finding("clusters", values={"columns": " or ".join(columns), "count": count})


def _describe_weaknesses(result: AgreeAnalysis) -> Iterator[Finding]:
    if (order := result.order) and order.consistent.value is not None:
        total, first = order.consistent.n, order.first_shown
        values = {"count": total - order.consistent.count, "total": total}
        if first.low is not None and first.high is not None and not first.low < 0.5 < first.high:
            position = "first" if first.low >= 0.5 else "second"
            yield Finding("position_bias", "bad", {**values, "position": position})
        else:
            yield Finding("order_changes", values=values)
    bias = result.length_bias
    if bias and bias.low is not None and bias.high is not None and not bias.low <= 0 <= bias.high:
        length = "longer" if bias.low > 0 else "shorter"
        yield Finding("length_bias", "bad", {"length": length, "correlation": bias})
    if result.unscored:
        cell = result.table.first_unscored_cell
        example = f" For example, {cell}." if cell else ""
        yield Finding(
            "unscored",
            "unsure",
            {"count": result.unscored, "total": result.total, "example": example},
        )


def _suggest_next_steps(result: AgreeAnalysis, source_option: str) -> Iterator[Finding]:
    if result.n and result.verdict != "trust" and _has_enough_labels_to_fit(result.judgments):
        arguments = _format_fit_arguments(result)
        if source_option == "file" and (result.labelled_in_review or result.table.raters):
            arguments += " --labels-from RUN"
        yield Finding("try_fit", values={"source": source_option, "arguments": arguments})
    if result.verdict == "do_not_trust":
        yield Finding("read_disagreements")
    if result.more_labels:
        condition = ", on a table that grows in step," if result.needs_more_rows else ""
        points = 100 * result.settings.margin
        values = {"count": result.more_labels, "condition": condition, "points": points}
        yield Finding("more_labels", values=values)
    if pending := set(result.to_label) - result.labelled_in_review.keys():
        yield Finding("review_sample", values={"count": len(pending)})


def _has_enough_labels_to_fit(table: JudgmentTable) -> bool:
    rows = np.flatnonzero(~np.isnan(table.labels))
    labels, scale = table.labels[rows], table.label_scale
    classes = labels if scale.kind == "pick" else scale.compute_passes(labels)
    return bool(
        len(rows) >= MIN_LABEL_COUNT
        and min(np.count_nonzero(classes == value) for value in (0, 1)) >= MIN_CLASS_COUNT
        and (table.clusters is None or len(np.unique(table.clusters[rows])) >= MIN_CLUSTER_COUNT)
    )


def _format_fit_arguments(result: AgreeAnalysis) -> str:
    """Return the arguments that give `fit` the columns, scale and thresholds of `result`."""
    names = list(result.judges) or [result.table.judge_name]
    words = Flag("NAME").format_words("judge_column", names if result.is_recorded else [])
    if (scale := result.table.scale).kind == "level":
        words += Flag("RANGE").format_words("label_scale", f"{scale.low:g}..{scale.high:g}")
        words += Flag("LEVEL").format_words("pass_from", scale.pass_from)
    judge = result.judgments.get_column()
    has_scores = judge.scale.kind == "level" or ((judge.values > 0) & (judge.values < 1)).any()
    if judge.scale.kind != "pick" and (has_scores or judge.scale.pass_from != 0.5):
        words += Flag("SCORE").format_words("judge_pass_from", judge.scale.pass_from)
    return f" {shlex.join(words)}".rstrip()


def _get_cell_names(table: JudgmentTable) -> list[tuple[str, str]]:
    """Return each row's cell in the confusion matrix: its label's class, and its rating's."""
    names = {value: name for name, value in get_comparison_scale(table).classes.items()}
    labels, ratings = (classes.tolist() for classes in classify_rows(table))
    return [
        (names[label], names.get(rating, "unscored"))
        for label, rating in zip(labels, ratings, strict=True)
    ]


def _build_item(table: StoredTable, row: int, label: float, cell: tuple[str, str]) -> Item:
    judge_scale = table.judge_scale or table.scale
    facts = {
        name: _format_rating(labels[row], table.scale) for name, labels in table.raters.items()
    }
    if table.swapped:
        facts["judge, order swapped"] = _format_rating(table.swapped[row], judge_scale)
    if table.probabilities and (probability := table.probabilities[row]) is not None:
        facts["probability of a pass"] = f"{probability:.3g}"
    if explanation := table.explanations.get(row):
        facts["explanation"] = explanation
    rating = _format_rating(table.judge[row], judge_scale) or "nothing usable"
    return Item(
        id=table.ids[row],
        title=f"{table.ids[row]}: labelled {_format_rating(label, table.scale)}, judged {rating}",
        severity="unsure" if cell[1] == "unscored" else "good" if cell[0] == cell[1] else "bad",
        facts=facts,
        passages=table.shown[row].build_passages() if row in table.shown else (),
        calls=table.calls.get(row, ()),
    )


def _format_rating(rating: float | None, scale: Scale) -> str | None:
    if rating is None:
        return None
    value = scale.format_rating(rating)
    return value if isinstance(value, str) else f"{value:.3g}"


def _build_confusion_table(
    result: AgreeAnalysis, items: list[Item], cells: list[tuple[str, str]]
) -> TableBlock:
    ids_by_cell = defaultdict(list)
    for item, cell in zip(items, cells, strict=True):
        ids_by_cell[cell].append(item.id)
    ratings = [*result.confusion, *["unscored"] * (result.labelled > result.n)]
    rows: list[list[Cell]] = [
        [label, *(AnnotatedCell(counts[rating], ids_by_cell[label, rating]) for rating in ratings)]
        for label, counts in result.confusion.items()
    ]
    scales = {"Read": result.table.scale}
    if result.table.judge_scale:
        scales = {"Labels read": result.table.scale, "Ratings read": result.table.judge_scale}
    options = spell_options("`scale`, `pass_from`", keep_backticks=True)
    notes = [
        f"{subject} as levels from {scale.low:g} to {scale.high:g} that pass from "
        f"{scale.pass_from:g} ({options})."
        for subject, scale in scales.items()
        if scale.kind == "level"
    ]
    return TableBlock("Confusion matrix", ["Label \\ judge", *ratings], rows, " ".join(notes))


def _build_agreement_table(result: AgreeAnalysis) -> TableBlock:
    is_pairwise = result.table.scale.kind == "pick"
    rows: list[list[Cell]] = [
        ["Picks A when A is better" if is_pairwise else "Sensitivity", result.sensitivity],
        ["Avoids A when it is not" if is_pairwise else "Specificity", result.specificity],
        ["Agreement", result.agreement],
    ]
    if order := result.order:
        rows += [
            ["Same pick in both orders", order.consistent],
            ["Flips to the first shown", order.first_shown],
            ["Right in both orders", order.right_both_ways],
            ["Picks the one shown first", order.picks_first],
        ]
    estimates = {
        "Kappa": result.kappa_interval,
        "Kappa, linear weights": result.linear_kappa,
        "Kappa, quadratic weights": result.weighted_kappa,
        "Alpha, interval": result.alpha,
        "AUC": result.auc_interval if result.calibration else None,
        "Spearman": result.spearman_interval if result.calibration else None,
        "Correlation with length": result.length_bias,
    }
    rows += [[name, estimate] for name, estimate in estimates.items() if estimate]
    return TableBlock("Agreement", ["Measure", "Value"], rows)


def _build_pass_rate_table(result: AgreeAnalysis) -> TableBlock:
    rows: list[list[Cell]] = [
        ["The judge alone", result.judge_pass_rate],
        ["The labels alone", result.label_pass_rate],
    ]
    note = "Every row has a label, so there is nothing to correct."
    if result.labelled < result.total or result.settings.drawn != "random":
        rows.append([f"Corrected ({result.method})", result.pass_rate])
        note = spell_options(_SAMPLING_NOTES[result.settings.drawn], keep_backticks=True)
    title = "Pairs that A wins" if result.table.scale.kind == "pick" else "Pass rate"
    return TableBlock(title, ["By", "Rate"], rows, note)


def _build_optional_tables(result: AgreeAnalysis) -> Iterator[TableBlock]:
    if raters := result.raters:
        kappa_name = "Quadratic kappa" if result.table.scale.kind == "level" else "Kappa"
        pairs: list[list[Cell]] = [[f"{p.first} and {p.second}", p.kappa] for p in raters.pairs]
        note = f"Krippendorff's alpha among the raters: {raters.alpha}."
        yield TableBlock("Raters against each other", ["Pair", kappa_name], pairs, note)
    if result.groups:
        kappa_name = "Quadratic kappa" if result.weighted_kappa else "Kappa"
        rate_names = list(result.trust_rates)
        rows: list[list[Cell]] = [
            [
                group,
                *(getattr(metrics, name) for name in rate_names),
                metrics.weighted_kappa or metrics.kappa_interval,
            ]
            for group, metrics in result.groups.items()
        ]
        yield TableBlock("By group", ["Group", *map(str.capitalize, rate_names), kappa_name], rows)


def _build_calibration_chart(result: AgreeAnalysis) -> Iterator[LineChart]:
    points = [
        Point(item.prediction, rate.value, rate.low, rate.high, note=format_count(rate.n, "row"))
        for item in result.calibration
        if (rate := item.observed).value is not None
    ]
    if len(points) > 1:
        is_level = result.table.scale.kind == "level"
        y_label = "Mean label, as a share of its range" if is_level else "Share labelled pass"
        x_label = "The judge's rating, as a share of its range"
        yield LineChart("Calibration", x_label, y_label, {"judge": points}, diagonal=True)


def _build_judge_comparison(result: AgreeAnalysis) -> Iterator[Block]:
    if not result.judges:
        return
    rows: list[list[Cell]] = [
        [
            name,
            judge.verdict.replace("_", " "),
            judge.agreement,
            judge.kappa,
            judge.auc,
            judge.unscored,
            judge.difference,
            judge.comparison,
        ]
        for name, judge in result.judges.items()
    ]
    columns = [
        "Judge",
        "Verdict",
        "Agreement",
        "Kappa",
        "AUC",
        "Unscored",
        "Minus the first",
        "Comparison",
    ]
    yield TableBlock("Judges", columns, rows, "The rest of this report is about the first judge.")
    if result.costs is None:
        rates = {name: judge.agreement for name, judge in result.judges.items()}
        yield IntervalChart("Agreement by judge", {"Agreement": rates})
        return
    points = {
        name: [Point(judge.cost_per_item, rate.value, rate.low, rate.high)]
        for name, judge in result.judges.items()
        if judge.cost_per_item is not None and (rate := judge.agreement).value is not None
    }
    x_label = f"{result.costs.unit.capitalize()} per item"
    is_positive = all(point.x > 0 for (point,) in points.values())
    yield LineChart(
        "Agreement against cost", x_label, "Agreement", points, percent=True, log_x=is_positive
    )


def _build_chart(result: AgreeAnalysis) -> IntervalChart:
    rates = {name.capitalize(): rate for name, rate in result.trust_rates.items()}
    series = {"All rows": rates}
    if result.groups:
        subsets = {"all rows": result, **result.groups}
        series = {
            name: {group: getattr(metrics, name.lower()) for group, metrics in subsets.items()}
            for name in rates
        }
    thresholds = dict.fromkeys(series, result.settings.bar)
    return IntervalChart("Against the threshold", series, thresholds)
