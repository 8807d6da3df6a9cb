"""Fitting a judge's stages to labels, and measuring the whole procedure by cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from voirdire.data.table import encode_values
from voirdire.judges.scales import parse_level
from voirdire.stats.agreement import Floats, Indices, Mask
from voirdire.stats.label_model import count_earlier_repeats
from voirdire.studies.fit.judge import (
    Stage,
    StageArrays,
    Term,
    apply_transform,
    classify_log_odds,
    convert_to_probability,
)

FOLD_COUNT = 10

# Prior variances of the weights of standardized ratings.
_DENSE_VARIANCES = (0.01, 0.04, 0.15, 0.6, 2.5)
_SPARSE_VARIANCES = (0.04, 0.25, 1.5)
_INTERCEPT_VARIANCE = 20.0
_FAILURE_VARIANCE = 0.15
_SINGLE_VARIANCE = 9.0
# The sparse priors have seen the labels, so their leave-out loss is optimistic. In nats.
_SPARSE_PENALTY = 1.0
# How much of the log-odds' standard deviation the dropped ratings may account for.
_MAX_DROPPED_SHARE = 0.15
# The test is exact only for stages fitted on other rows, so it keeps some of its level in reserve.
_SPENT_LEVEL_SHARE = 0.6
_EARLY_STAGE_MARGIN = 0.5
_NEWTON_TOLERANCE = 0.002
_MAX_STAGE_COUNT = 4
_MAX_THRESHOLD_COUNT = 100

_MAX_CHANCE_MATCH_COUNT = 0.02
# Correlated judges make a few rating patterns much more common than independence predicts.
_MAX_COPY_SHARE = 0.1
_MIN_PATTERN_COUNT = 16  # Fewer counts than this can have a common divisor by chance.
_MAX_LEVEL_COUNT = 11


@dataclass(frozen=True, kw_only=True)
class LabelledRatings:
    """Judges' ratings of labelled rows."""

    keys: Sequence[tuple[str, str]]
    """Each column's judge and part, as in `Term`."""
    ratings: Floats
    """Rows by keys; NaN for a failed judgment."""
    labels: Floats
    """1 for a pass or A, 0 for a fail or B, and 0.5 for a tie."""
    clusters: Indices
    costs: Mapping[str, float]
    """Each judge's cost for one row."""

    def select_rows(self, rows: Mask | Indices) -> Self:
        return replace(
            self, ratings=self.ratings[rows], labels=self.labels[rows], clusters=self.clusters[rows]
        )


type Trainer = Callable[[LabelledRatings], list[Stage]]


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """Arrays with an entry for each row."""

    verdicts: Floats
    """As the labels; NaN where no stage decides."""
    costs: Floats


def apply_stages(stages: Sequence[Stage], data: LabelledRatings) -> Predictions:
    """Return what a judge with `stages` decides for each row, and the cost of what it consults."""
    verdicts, costs = np.full(len(data.labels), np.nan), np.zeros(len(data.labels))
    index_by_key = {key: index for index, key in enumerate(data.keys)}
    consulted: set[str] = set()
    for stage in stages:
        is_open = np.isnan(verdicts)
        costs += is_open * sum(data.costs[name] for name in stage.judges if name not in consulted)
        consulted.update(stage.judges)
        arrays = StageArrays(stage)
        log_odds = arrays.compute_log_odds(data.ratings[:, [index_by_key[k] for k in arrays.keys]])
        is_decided = is_open & (np.abs(log_odds) >= stage.min_log_odds)
        verdicts[is_decided] = classify_log_odds(log_odds[is_decided], stage.tie_log_odds)
    return Predictions(verdicts=verdicts, costs=costs)


def find_copied_rows(columns: Sequence[Sequence[str]]) -> Indices:
    """Return a key for each row, which it shares with its copies, from each column's cells.

    Distinct outputs often get equal ratings. So equal rows are copies only if a match is improbable
    under independent columns, or if every row occurs a multiple of the same number of times.
    """
    # A duplicate column counts once, and one with many distinct texts, which is a key, twice.
    encoded = [encode_values(cells) for cells in dict.fromkeys(map(tuple, columns))]
    exponents = [1 + (sum(map(_is_text, values)) > _MAX_LEVEL_COUNT) for _, values in encoded]
    rows = np.column_stack([codes for codes, _ in encoded])
    patterns, groups, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    frequencies = np.array([np.bincount(column)[column] for column in patterns.T]) / len(patterns)
    log_probabilities = np.array(exponents) @ np.log(frequencies)
    is_copy = log_probabilities < np.log(_MAX_CHANCE_MATCH_COUNT / len(patterns))
    is_copy &= counts <= _MAX_COPY_SHARE * len(rows)
    divisor = np.gcd.reduce(counts) if len(patterns) >= _MIN_PATTERN_COUNT else 1
    ranks = count_earlier_repeats(groups)
    return np.asarray(groups * len(rows) + np.where(is_copy[groups], 0, ranks // divisor))


def _is_text(cell: str) -> bool:
    return parse_level(cell)[0] is None


def assign_folds(clusters: Indices, fold_count: int, seed: int) -> Indices:
    """Return each row's fold. A cluster stays in one fold, and folds have equally many."""
    distinct, codes = np.unique(clusters, return_inverse=True)
    return np.asarray(np.random.default_rng(seed).permutation(len(distinct))[codes] % fold_count)


def cross_validate(train: Trainer, data: LabelledRatings, folds: Indices) -> Floats:
    """Return each row's verdict from stages that were trained without its fold."""
    verdicts = np.empty(len(data.labels))
    for fold in np.unique(folds):
        stages = train(data.select_rows(folds != fold))
        verdicts[folds == fold] = apply_stages(stages, data.select_rows(folds == fold)).verdicts
    return verdicts


def fit_threshold(data: LabelledRatings) -> list[Stage]:
    """Return a cut and a calibrated probability for the one rating that predicts labels best."""
    features = _Features(data)
    candidates = features.usable[np.argsort(-features.correlations[features.usable])][:5]
    fits = [features.fit_weights(candidates[[index]]) for index in range(len(candidates))]
    return [min(fits, key=lambda fit: fit.loss).stage] if fits else []


def fit_panel(data: LabelledRatings) -> list[Stage]:
    """Return a regularised combination of the ratings, without those that add little."""
    features = _Features(data)
    if not len(features.usable):
        return []
    fit = features.fit_weights(features.usable, allows_sparse=True)
    order = np.argsort(fit.contributions.std(axis=0))
    spreads = np.cumsum(fit.contributions[:, order], axis=1).std(axis=0)
    is_dropped = np.logical_and.accumulate(spreads < _MAX_DROPPED_SHARE * spreads[-1])
    if is_dropped.any():
        fit = features.fit_weights(np.sort(features.usable[order[~is_dropped]]), allows_sparse=True)
    return [fit.stage]


def fit_auto(data: LabelledRatings) -> list[Stage]:
    """Return an average of models, from nearly one rating to all, weighted by leave-out fit.

    That is more accurate than choosing one of them. Duplicate ratings form a fallback stage.
    """
    features = _Features(data)
    groups = (features.usable, np.setdiff1d(features.varying, features.usable))
    return [features.fit_weights(group, allows_sparse=True).stage for group in groups if len(group)]


def fit_cascade(data: LabelledRatings, *, min_agreement: float, confidence: float) -> list[Stage]:
    """Return panels of ever more expensive judges, each deciding the rows that it is sure of.

    The confidence that a stage needs is lowered step by step, for as long as a binomial test shows
    agreement on the decided rows (fixed-sequence testing, which needs no correction).

    Args:
        data: The training rows.
        min_agreement: The least agreement with the labels on decided rows.
        confidence: The probability with which that must hold.

    Returns:
        No stage if even the most confident rows cannot show that agreement.
    """
    features = _Features(data)
    fits = [features.fit_weights(columns) for columns in features.list_cascade_columns()]
    if not fits:
        return []
    left_out = np.array([fit.left_out_log_odds for fit in fits])
    fitted = np.array([fit.log_odds for fit in fits])
    magnitudes = np.unique(np.abs(fitted[~np.isnan(fitted)]).round(9))
    cuts = np.concatenate([[0], (magnitudes[1:] + magnitudes[:-1]) / 2])
    cuts = cuts[np.unique(np.linspace(0, len(cuts) - 1, _MAX_THRESHOLD_COUNT).astype(int))][::-1]
    # A row that a cheap stage decides with low confidence uses up errors that a later one saves.
    target_log_odds = np.log(min_agreement / (1 - min_agreement))
    thresholds = np.tile(
        np.maximum(cuts, cuts + _EARLY_STAGE_MARGIN * (target_log_odds - cuts)), (len(fits), 1)
    )
    thresholds[-1] = cuts

    # Left-out log-odds are free of overfitting. Fitted ones keep equal ratings on the same side
    # of a threshold, as they will be on new rows. Both must pass.
    tests = [_test_agreement(z, thresholds, fits, data, min_agreement) for z in (left_out, fitted)]
    is_passed = np.maximum(tests[0][0], tests[1][0]) <= _SPENT_LEVEL_SHARE * (1 - confidence)
    start = int(np.argmax(tests[1][1]))
    passed_count = int(np.logical_and.accumulate(is_passed[start:]).sum())
    if not passed_count:
        return []
    stages = []
    for fit, threshold in zip(fits, thresholds[:, start + passed_count - 1], strict=True):
        stages.append(fit.stage.model_copy(update={"min_log_odds": float(threshold)}))
    return stages


def _test_agreement(
    log_odds: Floats,
    thresholds: Floats,
    fits: Sequence[_Fit],
    data: LabelledRatings,
    min_agreement: float,
) -> tuple[Floats, Floats]:
    """Return a p-value for each column of `thresholds`, and the z that the confidences predict.

    Args:
        log_odds: Stages by rows.
        thresholds: Stages by candidates.
        fits: The stages.
        data: The rows.
        min_agreement: The agreement under the null hypothesis.
    """
    from scipy.special import betainc  # Slow to import, and only a cascade needs it.

    clusters = np.unique(data.clusters, return_inverse=True)[1]
    is_correct = np.array(
        [
            classify_log_odds(values, fit.stage.tie_log_odds) == data.labels
            for values, fit in zip(log_odds, fits, strict=True)
        ]
    )
    magnitudes, rows = np.abs(log_odds), np.arange(len(clusters))
    p_values, expected_z = np.ones(thresholds.shape[1]), np.full(thresholds.shape[1], -np.inf)
    for index, candidate in enumerate(thresholds.T):
        is_confident = magnitudes >= candidate[:, None]
        is_decided = is_confident.any(axis=0)
        if not (count := int(is_decided.sum())):
            continue
        deciding = is_confident.argmax(axis=0)[is_decided], rows[is_decided]
        agreement = is_correct[deciding].mean()
        # The design effect of clusters; without any error to estimate it from, their size.
        deviations = is_correct[deciding] - (agreement if agreement < 1 else 0)
        cluster_sums = np.bincount(clusters[is_decided], deviations)
        size = count / max(cluster_sums @ cluster_sums / max(deviations @ deviations, 1e-9), 1)
        if agreement > min_agreement:
            p_values[index] = betainc(size * agreement, size * (1 - agreement) + 1, min_agreement)
        expected_z[index] = (
            convert_to_probability(magnitudes[deciding]).mean() - min_agreement
        ) * np.sqrt(count)
    return p_values, expected_z


@dataclass(frozen=True, kw_only=True)
class _Fit:
    stage: Stage
    log_odds: Floats
    """NaN where every rating failed."""
    left_out_log_odds: Floats
    """The same, from weights fitted without the row's cluster."""
    loss: float
    """The leave-out log loss."""
    contributions: Floats
    """Rows by ratings."""


class _Features:
    """Standardized ratings, each under the transform that correlates best with the labels."""

    def __init__(self, data: LabelledRatings) -> None:
        self.data = data
        self.is_failed = np.isnan(data.ratings)
        self.low = np.where(self.is_failed, np.inf, data.ratings).min(axis=0)
        self.high = np.where(self.is_failed, -np.inf, data.ratings).max(axis=0)
        linear = self._standardize_ratings(data.ratings)
        logit = self._standardize_ratings(apply_transform(data.ratings, "logit"))
        self.is_logit = (self.low >= 0) & (self.high <= 1) & (logit[-1] > linear[-1] + 1e-9)
        self.values, self.means, self.scales, self.correlations = (
            np.where(self.is_logit, *pair) for pair in zip(logit, linear, strict=True)
        )
        self.varying = np.flatnonzero(self.high > self.low)
        # Of identical columns, only the cheapest is usable.
        by_cost = sorted(self.varying.tolist(), key=lambda i: data.costs[data.keys[i][0]])
        distinct = {data.ratings[:, index].tobytes(): index for index in reversed(by_cost)}
        self.usable = np.array(sorted(distinct.values()), dtype=np.intp)

    def _standardize_ratings(self, ratings: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the values (0 where failed), means, scales and absolute label correlations."""
        counts = np.maximum((~self.is_failed).sum(axis=0), 1)
        means = np.nansum(ratings, axis=0) / counts
        centred = np.where(self.is_failed, 0, ratings - means)
        scales = np.maximum(np.sqrt((centred**2).sum(axis=0) / counts), 1e-12)
        labels = self.data.labels - self.data.labels.mean()
        norms = np.maximum(np.sqrt(counts * (labels @ labels)), 1e-12)
        return centred / scales, means, scales, np.abs(labels @ centred / scales) / norms

    def list_cascade_columns(self) -> list[Indices]:
        """Return each stage's ratings: those of the cheapest judges, then of more, up to all."""
        judges = [self.data.keys[index][0] for index in self.usable.tolist()]
        ranked = np.argsort(-self.correlations[self.usable], kind="stable")
        order = sorted(dict.fromkeys(judges[i] for i in ranked), key=self.data.costs.__getitem__)
        counts = list(range(1, len(order) + 1))
        if len(order) > _MAX_STAGE_COUNT:
            counts = sorted(set(map(round, np.geomspace(1, len(order), _MAX_STAGE_COUNT))))
        return [self.usable[np.isin(judges, order[:count])] for count in counts]

    def _build_priors(self, columns: Indices, allows_sparse: bool) -> tuple[Floats, Floats]:
        """Return prior covariances of the weights, and a penalty on each one's loss."""
        if len(columns) == 1:
            return np.full((1, 1, 1), _SINGLE_VARIANCE), np.zeros(1)
        values = self.values[:, columns]
        # Judges that agree with each other get similar weights.
        dense = np.eye(len(columns)) / 2 + values.T @ values / len(values) / 2
        priors = [variance * dense for variance in _DENSE_VARIANCES]
        if allows_sparse:
            relevance = self.correlations[columns] ** 4 + 1e-12
            sparse = np.diag(relevance / relevance.mean() + 1e-3)
            priors += [variance * sparse for variance in _SPARSE_VARIANCES]
        is_sparse = np.arange(len(priors)) >= len(_DENSE_VARIANCES)
        return np.array(priors), np.where(is_sparse, _SPARSE_PENALTY, 0.0)

    def fit_weights(self, columns: Indices, *, allows_sparse: bool = False) -> _Fit:
        """Average logistic regressions on `columns` over priors, by their leave-out likelihood."""
        labels, count = self.data.labels, len(columns)
        is_failed = self.is_failed[:, columns]
        has_failures = is_failed.any(axis=0)
        design = np.column_stack(
            [self.values[:, columns], is_failed[:, has_failures], np.ones(len(labels))]
        )
        priors, penalties = self._build_priors(columns, allows_sparse)
        diagonal = np.full(design.shape[1], 1 / _FAILURE_VARIANCE)
        diagonal[-1] = 1 / _INTERCEPT_VARIANCE
        precisions = np.tile(np.diag(diagonal), (len(priors), 1, 1))
        precisions[:, :count, :count] = np.linalg.inv(priors)
        weights, left_out = _fit_logistic(design, labels, self.data.clusters, precisions)
        losses = (np.logaddexp(0, left_out) - labels * left_out).sum(axis=1) + penalties
        shares = np.exp(losses.min() - losses)
        shares /= shares.sum()
        weights, left_out = shares @ weights, shares @ left_out

        failure_weights = np.zeros(count)
        failure_weights[has_failures] = weights[count:-1]
        slopes = weights[:count] / self.scales[columns]
        offsets = slopes * self.means[columns]
        terms = [
            Term.model_construct(
                judge=self.data.keys[column][0],
                part=self.data.keys[column][1],
                low=float(self.low[column]),
                high=float(self.high[column]),
                transform="logit" if self.is_logit[column] else "identity",
                weight=float(slope),
                if_failed=float(if_failed),
            )
            for column, slope, if_failed in zip(
                columns, slopes, offsets + failure_weights, strict=True
            )
        ]
        unrated = np.where(is_failed.all(axis=1), np.nan, 0)
        return _Fit(
            stage=Stage.model_construct(
                intercept=float(weights[-1] - offsets.sum()),
                terms=terms,
                tie_log_odds=_fit_tie_band(design @ weights, labels),
            ),
            log_odds=design @ weights + unrated,
            left_out_log_odds=left_out + unrated,
            loss=float(losses.min()),
            contributions=self.values[:, columns] * weights[:count] + is_failed * failure_weights,
        )


def _fit_logistic(
    design: Floats, labels: Floats, clusters: Indices, precisions: Floats
) -> tuple[Floats, Floats]:
    """Return, for each prior precision, the weights and each row's leave-cluster-out log-odds.

    The latter take one Newton step from the full fit, which costs far less than refitting.
    """
    order = np.argsort(clusters, kind="stable")
    _, starts, codes = np.unique(clusters[order], return_index=True, return_inverse=True)
    row_codes = codes[np.argsort(order)]

    def sum_by_cluster(values: Floats) -> Floats:
        has_repeats = len(starts) < len(order)
        return np.add.reduceat(values[order], starts)[row_codes] if has_repeats else values

    weights = np.zeros(design.shape[1])
    all_weights, left_out = [], []
    for precision in precisions:  # Each starts from the last solution, which saves iterations.
        weights, hessian = _maximize_posterior(design, labels, precision, weights)
        probabilities = convert_to_probability(design @ weights)
        projected = design @ np.linalg.inv(hessian)
        shifts, leverages = (
            np.vecdot(projected, sum_by_cluster(design * factors[:, None]))
            for factors in (labels - probabilities, probabilities * (1 - probabilities))
        )
        all_weights.append(weights)
        left_out.append(design @ weights - shifts / (1 - np.clip(leverages, 0, 0.9)))
    return np.array(all_weights), np.array(left_out)


def _maximize_posterior(
    design: Floats, labels: Floats, precision: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the weights and the Hessian at the optimum, by Newton's method from `weights`."""

    def compute_loss(weights: Floats) -> float:
        log_odds = design @ weights
        penalty = weights @ precision @ weights / 2
        return float(np.logaddexp(0, log_odds).sum() - labels @ log_odds + penalty)

    for _ in range(50):
        probabilities = convert_to_probability(design @ weights)
        scaled = design * np.sqrt(probabilities * (1 - probabilities))[:, None]
        hessian = scaled.T @ scaled + precision
        step = np.linalg.solve(hessian, (labels - probabilities) @ design - precision @ weights)
        if np.abs(step).max() < _NEWTON_TOLERANCE:
            return weights + step, hessian
        loss = compute_loss(weights)
        while compute_loss(weights + step) > loss + 1e-9:
            step /= 2
        weights = weights + step
    return weights, hessian


def _fit_tie_band(log_odds: Floats, labels: Floats) -> float:
    """Return the absolute log-odds below which calling a tie is most accurate; 0 for never."""
    if not (labels == 0.5).any():
        return 0.0
    magnitudes, codes = np.unique(np.abs(log_odds).round(9), return_inverse=True)
    gains = np.cumsum(np.bincount(codes, (labels == 0.5) * 1.0 - (labels == (log_odds > 0))))
    bounds = (magnitudes + np.append(magnitudes[1:], magnitudes[-1] + 1)) / 2
    return float(bounds[gains.argmax()]) if gains.max() > 0 else 0.0
