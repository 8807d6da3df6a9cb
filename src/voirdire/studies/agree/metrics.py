"""The analysis of `agree`: pure, vectorised functions of a `JudgmentTable`."""

from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import combinations
from math import sqrt
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from voirdire.data.validation import StrictModel
from voirdire.judges.scales import BINARY_SCALE, Scale
from voirdire.judges.table import JudgmentTable, ScoreColumn
from voirdire.report.result import Record
from voirdire.runner.job import Flag
from voirdire.stats import agreement
from voirdire.stats.agreement import (
    Codes,
    ConfusionMatrix,
    Floats,
    Mask,
    compute_array_rate,
    compute_cluster_variance,
    compute_effective_size,
    encode_clusters,
)
from voirdire.stats.corrected import Correction, estimate_ppi_rate, estimate_rogan_gladen_rate
from voirdire.stats.rates import Estimate, Rate

_NO_VALID_CORRECTION = (
    "error rates on planted or chosen items need not carry over, so no correction is valid"
)


SamplingDesign = Literal["random", "by-class", "planted"]

_CALIBRATION_BIN_COUNT = 11
_MIN_ALT_TEST_ROWS = 30  # for each rater, as in the method's paper
_TOLERANCE = 1e-9


class AgreeSettings(StrictModel):
    """The options that a result stores, to recompute its metrics when labels arrive."""

    drawn: Annotated[SamplingDesign, Flag("random|by-class|planted")] = "random"
    """How the labelled rows were chosen, which decides the correction."""
    margin: Annotated[float, Flag("SHARE")] = Field(0.05, gt=0, lt=1)
    """The half-width to aim for in the pass rate's interval."""
    bar: Annotated[float, Flag("SHARE")] = Field(0.8, gt=0, lt=1)
    """The sensitivity and specificity that trust requires."""
    expect_trust: Annotated[bool, Flag()] = False
    """Exit 1 unless the verdict is trust."""
    sample: Annotated[NonNegativeInt, Flag("N")] = 100
    """Unlabelled rows to offer for review."""
    seed: Annotated[int, Flag("N")] = 0
    """Seeds that sample."""
    rater_margin: Annotated[float, Flag("SHARE")] = Field(0.1, ge=0, lt=1)
    """The alt-test's epsilon: how far the judge may trail a rater and still replace them."""


class LabelOrigin(IntEnum):
    """Where a row's label comes from, which decides its part in the corrected pass rate."""

    UNLABELED = 0
    TABLE = 1
    SAMPLE = 2
    """Labelled in review, as part of the random sample."""
    OUTSIDE_SAMPLE = 3
    """Labelled in review, but not part of the current random sample."""
    MISSING = 4
    """In the sample but without a label: its raters are tied, or the review passed over it."""


class RaterPair(Record):
    first: str
    second: str
    kappa: Estimate


class RaterAgreement(Record):
    """The raters' agreement with each other, which is the most that a judge can match."""

    alpha: Estimate
    pairs: list[RaterPair]
    """Each two raters, then the judge against each rater. Quadratic weights for levels."""


class AltTest(Record):
    """Whether the judge matches the other raters as well as each rater does (arXiv 2501.10970)."""

    advantage_probability: float
    """How often the judge is at least as close to the other raters, averaged over the raters."""
    advantage_by_rater: dict[str, float]
    winning_rate: float | None
    """The share of raters that the judge can replace. None if none has enough rows to test."""
    can_replace: bool | None


class CalibrationBin(Record):
    prediction: float
    """The judge's mean probability, or its mean rating as a share of its range."""
    observed: Rate
    """The mean label of those rows, as a share of its range."""


class OrderMetrics(Record):
    """A pairwise judge, asked in both orders."""

    consistent: Rate
    first_shown: Rate
    """Where the order changed the winner, how often the one shown first won."""
    right_both_ways: Rate
    picks_first: Rate | None = None
    """The position bias: over both orders, the share of picks for the one shown first."""


class AgreementMetrics(Record):
    total: int
    labelled: int
    n: int
    """Rows with both a label and the judge's rating."""
    unscored: int
    """Rows, labelled or not, where the judge gave nothing on the scale."""
    tp: int
    fn: int
    fp: int
    tn: int
    confusion: dict[str, dict[str, int]]
    """Label -> the judge's rating -> rows."""
    agreement: Rate
    sensitivity: Rate
    """Of the rows that the labels pass, those that the judge passes."""
    specificity: Rate
    kappa: float | None
    kappa_interval: Estimate
    weighted_kappa: Estimate | None
    """With quadratic weights; for levels only, as are the next two."""
    linear_kappa: Estimate | None
    alpha: Estimate | None
    """Krippendorff's, at the interval level, between the judge and the label."""
    raters: RaterAgreement | None
    order: OrderMetrics | None
    length_bias: Estimate | None
    """The correlation of the judge's rating with length, among rows with the same label."""
    judge_pass_rate: Rate
    label_pass_rate: Rate
    pass_rate: Rate
    """Corrected for the judge's errors."""
    method: str
    more_labels: int | None
    """To bring `pass_rate` within the requested margin."""
    needs_more_rows: bool
    """Labelling these rows is not enough: the table must grow in step with its labels."""
    sample_is_skewed: bool
    """The judge passes labelled and unlabelled rows at rates too far apart for a random sample."""
    missing_labels: int = 0
    """Sampled rows without a label. The interval of `pass_rate` holds whatever their labels are."""
    auc: float | None = None
    """The chance that the judge rates a passing row above a failing one. Ties count half."""
    auc_interval: Estimate | None = None
    spearman: float | None = None
    spearman_interval: Estimate | None = None
    mean_score: Estimate | None = None
    """The mean label of all rows, on the labels' scale, corrected like `pass_rate`."""
    calibration: list[CalibrationBin] = []
    advantage_probability: float | None = None
    alt_test: AltTest | None = None


def get_comparison_scale(table: JudgmentTable) -> Scale:
    """Return the scale on which the judge and the labels are compared.

    It is the labels' scale, unless only one of the two is numeric: then it is pass or fail.
    """
    is_same_kind = table.get_column().scale.kind == table.label_scale.kind
    return table.label_scale if is_same_kind else BINARY_SCALE


def convert_ratings(ratings: Floats, source: Scale, target: Scale) -> Floats:
    """Return `ratings` on the `target` scale: linearly between ranges, otherwise as verdicts."""
    if source == target:
        return ratings
    if source.kind != "level" or target.kind != "level":
        return source.compute_passes(ratings)
    return target.low + source.normalize_ratings(ratings) * (target.high - target.low)


def classify_rows(table: JudgmentTable) -> tuple[Floats, Floats]:
    """Return the class of each row's label and of its rating, on the comparison scale."""
    scale, judge = get_comparison_scale(table), table.get_column()
    return (
        scale.classify_ratings(convert_ratings(table.labels, table.label_scale, scale)),
        scale.classify_ratings(convert_ratings(judge.values, judge.scale, scale)),
    )


def compare_ratings(first: Floats, second: Floats) -> Floats:
    """Return 1 where the ratings are equal, 0 where they differ, and NaN where one is NaN."""
    return np.where(np.isnan(first + second), np.nan, first == second)


def compute_metrics(
    table: JudgmentTable, settings: AgreeSettings, origins: Codes, lengths: Floats | None = None
) -> AgreementMetrics:
    """Compare the first judge of `table` with its labels.

    Args:
        table: The ratings, and every label so far.
        settings: The sampling design and the margin to aim for.
        origins: Each row's `LabelOrigin`.
        lengths: Each row's text length, for the length bias.
    """
    judge, is_labeled = table.get_column(), ~np.isnan(table.labels)
    judge_passes = judge.scale.compute_passes(judge.values)
    compute_rate = partial(_compute_subset_rate, clusters=table.clusters)
    # Only labelled rows have a part in agreement, and they may be few of many.
    labeled = table.select_rows(np.flatnonzero(is_labeled))
    label_passes = labeled.label_scale.compute_passes(labeled.labels)
    label_classes, judge_classes = classify_rows(labeled)
    matrix = ConfusionMatrix(
        label_passes,
        judge_passes[is_labeled],
        positive=True,
        clusters=labeled.clusters,
        positive_name="labelled as passing",
        negative_name="labelled as failing",
    )
    kappa = agreement.compute_kappa(label_classes, judge_classes, clusters=labeled.clusters)
    linear_kappa, quadratic_kappa, alpha = _compute_level_agreement(labeled)

    is_unlabeled = origins == LabelOrigin.UNLABELED
    unlabeled_rate = compute_rate(judge_passes, is_unlabeled, "no unlabelled row was scored")
    method, correction = _estimate_pass_rate(table, origins, settings.drawn, matrix, unlabeled_rate)
    more_labels = correction.estimate_additional_labels(settings.margin)
    needs_more_rows = more_labels is None or more_labels > len(table) - len(labeled)
    if needs_more_rows:
        more_labels = replace(correction, fixed_margin=0).estimate_additional_labels(
            settings.margin
        )
    sampled_rate = compute_rate(
        judge_passes, ~is_unlabeled & (origins != LabelOrigin.OUTSIDE_SAMPLE), ""
    )
    is_pairwise = table.label_scale.kind == "pick"
    predictions = _get_predictions(labeled)
    auc = (
        None if is_pairwise else agreement.compute_auc(label_passes, predictions, labeled.clusters)
    )
    ratings = labeled.get_column().values if is_pairwise else predictions
    spearman = agreement.compute_spearman(labeled.labels, ratings, labeled.clusters)
    alt_test = compute_alt_test(table, settings.rater_margin)
    return AgreementMetrics(
        total=len(table),
        labelled=len(labeled),
        n=matrix.n,
        unscored=int(np.isnan(judge.values).sum()),
        tp=matrix.tp,
        fn=matrix.fn,
        fp=matrix.fp,
        tn=matrix.tn,
        confusion=_count_classes(label_classes, judge_classes, get_comparison_scale(table)),
        agreement=compute_array_rate(
            compare_ratings(label_classes, judge_classes),
            clusters=labeled.clusters,
            undefined="no labelled row was scored",
        ),
        sensitivity=matrix.sensitivity,
        specificity=matrix.specificity,
        kappa=kappa.value,
        kappa_interval=kappa,
        weighted_kappa=quadratic_kappa,
        linear_kappa=linear_kappa,
        alpha=alpha,
        raters=_compute_rater_agreement(table),
        order=_compute_order_metrics(table),
        length_bias=None if lengths is None else _compute_length_bias(labeled, lengths[is_labeled]),
        judge_pass_rate=compute_array_rate(judge_passes, clusters=table.clusters),
        label_pass_rate=compute_array_rate(
            label_passes, clusters=labeled.clusters, undefined="no row has a label"
        ),
        pass_rate=correction.rate,
        method=method,
        more_labels=more_labels,
        needs_more_rows=needs_more_rows and more_labels is not None,
        sample_is_skewed=settings.drawn == "random" and _are_disjoint(sampled_rate, unlabeled_rate),
        missing_labels=int((origins == LabelOrigin.MISSING).sum()),
        auc=auc.value if auc else None,
        auc_interval=auc,
        spearman=spearman.value,
        spearman_interval=spearman,
        mean_score=None
        if is_pairwise
        else _estimate_mean_score(table, origins, settings.drawn, correction.rate),
        calibration=[] if is_pairwise else _compute_calibration(labeled, predictions),
        advantage_probability=alt_test.advantage_probability if alt_test else None,
        alt_test=alt_test,
    )


def _estimate_pass_rate(
    table: JudgmentTable,
    origins: Codes,
    design: SamplingDesign,
    matrix: ConfusionMatrix,
    unlabeled_rate: Rate,
) -> tuple[str, Correction]:
    """Return the name of the correction that is valid for `design`, and its result."""
    if design == "by-class":
        return "Rogan-Gladen", estimate_rogan_gladen_rate(
            unlabeled_rate, sensitivity=matrix.sensitivity, specificity=matrix.specificity
        )
    if design == "planted" and not (origins == LabelOrigin.SAMPLE).any():
        undefined = Rate(None, None, None, len(table), reason=_NO_VALID_CORRECTION)
        return "none", Correction(undefined, 0)
    passes = table.label_scale.compute_passes(table.labels)
    return "PPI++", _estimate_mean(table, passes, origins, design)


def _estimate_mean_score(
    table: JudgmentTable, origins: Codes, design: SamplingDesign, pass_rate: Rate
) -> Estimate:
    scale, rate = table.label_scale, pass_rate
    if scale.kind == "level" and rate.value is not None:
        if design == "by-class":
            return Estimate.build_undefined("labels drawn by class correct only the pass rate")
        rate = _estimate_mean(table, scale.normalize_ratings(table.labels), origins, design).rate
    value, low, high = (
        None if share is None else scale.low + share * (scale.high - scale.low)
        for share in (rate.value, rate.low, rate.high)
    )
    return Estimate(value, low, high, rate.n, rate.reason)


def _estimate_mean(
    table: JudgmentTable, outcomes: Floats, origins: Codes, design: SamplingDesign
) -> Correction:
    """Estimate the mean of `outcomes`, from 0 to 1, over labelled and unlabelled rows by PPI++."""
    if design == "planted":
        rows = np.flatnonzero(origins != LabelOrigin.TABLE)  # planted rows are not the population
        table, outcomes, origins = table.select_rows(rows), outcomes[rows], origins[rows]
    estimate = partial(estimate_ppi_rate, _get_predictions(table), clusters=table.clusters)
    outcomes = np.where(origins == LabelOrigin.OUTSIDE_SAMPLE, np.nan, outcomes)
    correction = estimate(outcomes)
    is_missing = origins == LabelOrigin.MISSING
    if (value := correction.rate.value) is not None and is_missing.any():
        # Labels need not be missing at random, so the interval covers both extremes.
        worst, best = (estimate(np.where(is_missing, fill, outcomes)).rate for fill in (0, 1))
        low, high = min(value, worst.low or 0), max(value, best.high or 1)
        correction = replace(correction, rate=replace(correction.rate, low=low, high=high))
    return correction


def compute_alt_test(table: JudgmentTable, margin: float) -> AltTest | None:
    """Leave out each rater in turn, and test whether the judge is as close to the rest.

    Closeness is by RMSE for levels, and otherwise by accuracy. The tests are one-sided t-tests at
    the level of the cluster, with the Benjamini-Yekutieli correction. They count an unscored row
    against the judge; the advantage probability leaves it out.

    Args:
        table: The judge and at least two raters; otherwise the result is None.
        margin: The disadvantage that is tolerated because a judge is cheaper than a rater.
    """
    if len(table.raters) < 2:
        return None
    scale, column = get_comparison_scale(table), table.get_column()
    judge = convert_ratings(column.values, column.scale, scale)
    raters = convert_ratings(np.array(list(table.raters.values())), table.label_scale, scale)
    if scale.kind != "level":
        judge, raters = scale.classify_ratings(judge), scale.classify_ratings(raters)
    has_peer = np.count_nonzero(~np.isnan(raters), axis=0) > 1
    codes = encode_clusters(table.clusters, len(table))
    advantages, p_values = {}, {}
    for index, name in enumerate(table.raters):
        rows = has_peer & ~np.isnan(raters[index])
        others = np.delete(raters[:, rows], index, axis=0)
        errors = [np.square(others - ratings[rows]) for ratings in (judge, raters[index])]
        judge_error, rater_error = (
            np.nansum(error if scale.kind == "level" else np.sign(error), axis=0)
            for error in errors
        )
        is_scored = ~np.isnan(judge[rows])
        judge_wins = is_scored & (judge_error <= rater_error + _TOLERANCE)
        rater_wins = ~is_scored | (rater_error <= judge_error + _TOLERANCE)
        if is_scored.any():
            advantages[name] = float(judge_wins[is_scored].mean())
        if rows.sum() >= _MIN_ALT_TEST_ROWS:
            p_values[name] = _test_mean_below(
                rater_wins - judge_wins.astype(float), margin, codes[rows]
            )
    if not advantages:
        return None
    winning_rate = _count_discoveries(list(p_values.values())) / len(p_values) if p_values else None
    tested = [advantages[name] for name in p_values if name in advantages]
    return AltTest(
        advantage_probability=fmean(tested or advantages.values()),
        advantage_by_rater=advantages,
        winning_rate=winning_rate,
        can_replace=None if winning_rate is None else winning_rate >= 0.5,
    )


def _test_mean_below(values: Floats, limit: float, clusters: Codes) -> float:
    """Return the p-value of a cluster-level t-test that the mean of `values` is below `limit`."""
    if (size := compute_effective_size(clusters)) < 2:
        return 1.0
    variance = compute_cluster_variance((values - values.mean()) / len(values), clusters)
    standard_error = max(sqrt(variance * size / (size - 1)), _TOLERANCE)
    return float(agreement.compute_t_tail((limit - values.mean()) / standard_error, size - 1))


def _count_discoveries(p_values: list[float]) -> int:
    """Return how many of `p_values` the Benjamini-Yekutieli procedure rejects at 5%."""
    ranks = np.arange(1, len(p_values) + 1)
    limits = 0.05 * ranks / (len(ranks) * (1 / ranks).sum())
    return int(ranks[np.sort(p_values) <= limits].max(initial=0))


def _compute_calibration(labeled: JudgmentTable, predictions: Floats) -> list[CalibrationBin]:
    """Return a bin for each rating, or for each tenth of the range. Plain verdicts have none."""
    distinct = np.unique(predictions[~np.isnan(predictions)])
    if labeled.get_column().scale.kind == "verdict" and np.isin(distinct, (0, 1)).all():
        return []
    is_discrete = len(distinct) <= _CALIBRATION_BIN_COUNT
    bins = predictions if is_discrete else np.minimum(np.floor(10 * predictions), 9)
    observed = labeled.label_scale.normalize_ratings(labeled.labels)
    return [
        CalibrationBin(
            prediction=float(predictions[bins == value].mean()),
            observed=_compute_subset_rate(observed, bins == value, "", clusters=labeled.clusters),
        )
        for value in np.unique(bins[~np.isnan(bins)])
    ]


def _get_predictions(table: JudgmentTable) -> Floats:
    """Return the judge's best predictor of a pass: its probability, or its rating from 0 to 1."""
    judge = table.get_column()
    predictions = judge.scale.normalize_ratings(judge.values)
    if judge.probabilities is not None:
        predictions = np.where(np.isnan(judge.probabilities), predictions, judge.probabilities)
    if swapped := table.find_column(is_swapped=True):
        mean = (predictions + swapped.values) / 2
        predictions = np.where(np.isnan(swapped.values), predictions, mean)
    return predictions


def _count_classes(labels: Floats, ratings: Floats, scale: Scale) -> dict[str, dict[str, int]]:
    classes = scale.classes
    if scale.kind == "pick" and classes["tie"] not in np.concatenate([labels, ratings]):
        del classes["tie"]
    counts = {}
    for label_name, label in classes.items():
        row = ratings[labels == label]
        counts[label_name] = {name: int((row == value).sum()) for name, value in classes.items()}
        counts[label_name]["unscored"] = int(np.isnan(row).sum())
    return counts


def _compute_level_agreement(
    table: JudgmentTable,
) -> tuple[Estimate, Estimate, Estimate] | tuple[None, None, None]:
    """Return linear kappa, quadratic kappa and interval alpha, if both scales are numeric."""
    scale, judge = get_comparison_scale(table), table.get_column()
    if scale.kind != "level":
        return None, None, None
    columns = table.labels, convert_ratings(judge.values, judge.scale, scale)
    return (
        agreement.compute_kappa(*columns, weights="linear", clusters=table.clusters),
        agreement.compute_kappa(*columns, weights="quadratic", clusters=table.clusters),
        agreement.compute_alpha(
            np.column_stack(columns), level="interval", clusters=table.clusters
        ),
    )


def _compute_rater_agreement(table: JudgmentTable) -> RaterAgreement | None:
    if len(table.raters) < 2:
        return None

    def compute_pair(scale: Scale, *columns: ScoreColumn) -> RaterPair:
        ratings = [convert_ratings(column.values, column.scale, scale) for column in columns]
        if scale.kind == "level":
            kappa = agreement.compute_kappa(*ratings, weights="quadratic", clusters=table.clusters)
        else:
            kappa = agreement.compute_kappa(
                *map(scale.classify_ratings, ratings), clusters=table.clusters
            )
        return RaterPair(first=columns[0].judge, second=columns[1].judge, kappa=kappa)

    raters = [
        ScoreColumn(judge=name, scale=table.label_scale, values=labels)
        for name, labels in table.raters.items()
    ]
    judge = replace(table.get_column(), judge="the judge")
    return RaterAgreement(
        alpha=agreement.compute_alpha(
            np.column_stack(list(table.raters.values())),
            level="interval" if table.label_scale.kind == "level" else "nominal",
            clusters=table.clusters,
        ),
        pairs=[compute_pair(table.label_scale, *pair) for pair in combinations(raters, 2)]
        + [compute_pair(get_comparison_scale(table), judge, rater) for rater in raters],
    )


def _compute_order_metrics(table: JudgmentTable) -> OrderMetrics | None:
    if (swapped := table.find_column(is_swapped=True)) is None:
        return None
    picks = table.get_column().values
    consistent = compare_ratings(picks, swapped.values)
    compute_rate = partial(_compute_subset_rate, clusters=table.clusters)
    return OrderMetrics(
        consistent=compute_array_rate(consistent, clusters=table.clusters),
        first_shown=compute_rate(
            picks, np.abs(picks - swapped.values) == 1, "the order never mattered"
        ),
        right_both_ways=compute_rate(
            consistent * compare_ratings(picks, table.labels),
            ~np.isnan(table.labels),
            "no labelled pair was scored",
        ),
        picks_first=compute_array_rate((picks + 1 - swapped.values) / 2, clusters=table.clusters),
    )


def _compute_length_bias(labeled: JudgmentTable, lengths: Floats) -> Estimate:
    ratings = labeled.get_column().values
    rows = ~np.isnan(ratings + lengths)
    if not rows.any():
        return Estimate.build_undefined("no labelled row was scored")
    deciles = np.round(10 * labeled.label_scale.normalize_ratings(labeled.labels[rows]))
    return agreement.compute_partial_correlation(
        ratings[rows],
        lengths[rows],
        given=np.unique_inverse(deciles).inverse_indices,
        clusters=None if labeled.clusters is None else labeled.clusters[rows],
    )


def _compute_subset_rate(
    outcomes: Floats, rows: Mask, undefined: str, *, clusters: Codes | None
) -> Rate:
    subset_clusters = None if clusters is None else clusters[rows]
    return compute_array_rate(outcomes[rows], clusters=subset_clusters, undefined=undefined)


def _are_disjoint(first: Rate, second: Rate) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return False
    return first.high < second.low or second.high < first.low
