"""What a result of `agree` stores, so that labels from review can update its metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from random import Random
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from voirdire.data.table import encode_values
from voirdire.judges.scales import BinaryScale, ChoiceScale, NumericScale, Scale
from voirdire.judges.table import JudgmentTable, ScoreColumn
from voirdire.report.result import Expectation, Record
from voirdire.stats.agreement import Codes, Floats, encode_clusters
from voirdire.stats.label_model import Hashes, count_earlier_repeats, mix_hashes
from voirdire.stats.paired import Difference, Direction, decide_directions, paired_difference
from voirdire.stats.rates import Rate, TrustVerdict, decide_threshold, decide_trust
from voirdire.studies.agree.dataset import AgreeDataset
from voirdire.studies.agree.metrics import (
    AgreementMetrics,
    AgreeSettings,
    LabelOrigin,
    classify_rows,
    compare_ratings,
    compute_metrics,
    get_comparison_scale,
)
from voirdire.studies.tables import RowText, convert_to_list

MAX_LISTED_DISAGREEMENTS = 1000
MAX_LISTED_PER_CLASS = 100
_MAX_FAILURE_KINDS = 10
_MAX_FAILURE_LENGTH = 200

Ratings = list[float | None]
StoredScale = Annotated[BinaryScale | NumericScale | ChoiceScale, Field(discriminator="kind")]


@dataclass(frozen=True, slots=True)
class ReviewSample:
    rows: list[int]
    """A random sample of the unlabelled rows, in the order in which to label them."""
    other_decided_rows: list[int]
    """Rows outside the sample that were labelled in review."""


@dataclass(frozen=True, kw_only=True)
class StoredColumn:
    """The ratings of a judge other than the first."""

    name: str
    scale: StoredScale
    ratings: Ratings
    probabilities: Ratings | None = None
    swapped: Ratings | None = None

    @classmethod
    def from_table(cls, table: JudgmentTable, name: str) -> Self:
        column, swapped = table.get_column(name), table.find_column(name, is_swapped=True)
        return cls(
            name=name,
            scale=column.scale,
            ratings=convert_to_list(column.values),
            probabilities=convert_to_list(column.probabilities) or None,
            swapped=convert_to_list(swapped.values) if swapped else None,
        )

    def build_score_columns(self) -> list[ScoreColumn]:
        probabilities = np.array(self.probabilities, float) if self.probabilities else None
        build = partial(ScoreColumn, judge=self.name, scale=self.scale)
        columns = [build(values=np.array(self.ratings, float), probabilities=probabilities)]
        if self.swapped:
            columns.append(build(values=np.array(self.swapped, float), is_swapped=True))
        return columns


@dataclass(frozen=True, kw_only=True)
class StoredTable:
    """Columns of equal length. None is a failed call in `judge`, and no label in `labels`."""

    scale: StoredScale
    """The labels' scale."""
    judge_scale: StoredScale | None = None
    """None if it is the same as `scale`."""
    ids: list[str]
    has_ids: bool = True
    """False if `ids` are row numbers."""
    judge_name: str = "judge"
    judge: Ratings
    probabilities: Ratings | None = None
    labels: Ratings
    raters: dict[str, Ratings] = field(default_factory=dict)
    swapped: Ratings | None = None
    """The picks with the order reversed, under the outputs' original names."""
    other_judges: list[StoredColumn] = field(default_factory=list)
    lengths: Ratings | None = None
    clusters: list[int] | list[str] | None = None
    cluster_columns: list[str] = field(default_factory=list)
    groups: list[str] | None = None
    text_hashes: list[int] | None = None
    """Of the task and the outputs, so that two runs pair only rows whose text is the same."""
    task_hashes: list[int] | None = None
    shown: dict[int, RowText] = field(default_factory=dict)
    """By row index: the rows that the report lists or that review offers."""
    explanations: dict[int, str] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    """The most common reasons for a missing rating, with their counts."""
    first_unscored_cell: str = ""
    calls: dict[int, Sequence[str]] = field(default_factory=dict)
    """The keys in the call log, by row index."""

    @classmethod
    def from_dataset(cls, dataset: AgreeDataset, review_texts: Mapping[int, RowText]) -> Self:
        """Return the columns of `dataset`, with `review_texts` and the text of the listed rows."""
        table, judge = dataset.judgments, dataset.judgments.get_column()
        first, *others = (StoredColumn.from_table(table, name) for name in table.judge_names)
        listed_rows = select_listed_rows(table) if dataset.outputs else []
        texts = {row: dataset.get_row_text(row) for row in listed_rows} | dict(review_texts)
        failures = Counter(reason[:_MAX_FAILURE_LENGTH] for reason in judge.failures.values())
        stored = cls(
            scale=table.label_scale,
            judge_scale=None if judge.scale == table.label_scale else judge.scale,
            ids=list(table.case_ids),
            has_ids=dataset.table.find_column("id") is not None,
            judge_name=first.name,
            judge=first.ratings,
            probabilities=first.probabilities,
            labels=convert_to_list(table.labels),
            raters={name: convert_to_list(labels) for name, labels in table.raters.items()},
            swapped=first.swapped,
            other_judges=others,
            lengths=convert_to_list(dataset.lengths) or None,
            clusters=None if table.clusters is None else table.clusters.tolist(),
            cluster_columns=dataset.cluster_columns,
            groups=dataset.groups,
            text_hashes=None if dataset.text_hashes is None else dataset.text_hashes.tolist(),
            task_hashes=None if dataset.task_hashes is None else dataset.task_hashes.tolist(),
            shown=dict(sorted(texts.items())),
            explanations={r: judge.explanations[r] for r in texts if r in judge.explanations},
            unreadable=dict(failures.most_common(_MAX_FAILURE_KINDS)),
            first_unscored_cell=dataset.first_unscored_cell,
            calls=dict(table.call_keys),
        )
        vars(stored)["judgments"] = table  # fills the cache, which saves a conversion
        return stored

    @cached_property
    def judgments(self) -> JudgmentTable:
        """The same columns as arrays."""
        first = StoredColumn(
            name=self.judge_name,
            scale=self.judge_scale or self.scale,
            ratings=self.judge,
            probabilities=self.probabilities,
            swapped=self.swapped,
        )
        columns = [c for judge in (first, *self.other_judges) for c in judge.build_score_columns()]
        return JudgmentTable(
            case_ids=self.ids,
            columns=columns,
            labels=np.array(self.labels, float),
            label_scale=self.scale,
            raters={name: np.array(labels, float) for name, labels in self.raters.items()},
            clusters=encode_clusters(self.clusters, len(self.ids)) if self.clusters else None,
        )


class JudgeMetrics(AgreementMetrics):
    """One of several judges, all measured on the same rows."""

    verdict: TrustVerdict
    cost_per_item: float | None
    difference: Difference | None
    """Its agreement minus the first judge's, paired by row."""
    comparison: Direction | None
    """Whether it is better than the first judge, corrected for the number of judges."""


class JudgeCosts(Record):
    unit: str
    per_item: dict[str, float]


class AgreeAnalysis(AgreementMetrics):
    """The first judge's metrics, with the ratings that they were computed from."""

    verdict: TrustVerdict
    groups: dict[str, AgreementMetrics]
    judges: dict[str, JudgeMetrics] = {}
    """Every judge, if there are several."""
    costs: JudgeCosts | None = None
    is_recorded: bool = False
    """True if the ratings were read from the table."""
    settings: AgreeSettings
    to_label: list[int]
    """Rows drawn at random from the unlabelled ones, in the order drawn."""
    labelled_outside_sample: list[int] = []
    """Further rows that review has labelled, which count in agreement only."""
    labelled_in_review: dict[int, float]
    table: StoredTable

    @property
    def judgments(self) -> JudgmentTable:
        """The ratings as arrays, with the labels from review filled in."""
        return _add_labels(self.table.judgments, self.labelled_in_review)

    @property
    def trust_rates(self) -> dict[str, Rate]:
        """The rates that must reach `settings.bar` for the verdict `trust`."""
        return _get_trust_rates(self, self.table.scale)


def analyze_table(
    stored: StoredTable,
    settings: AgreeSettings,
    costs: JudgeCosts | None,
    review_labels: dict[int, float],
    sample: ReviewSample,
) -> dict[str, Any]:
    """Return the fields of the result that depend on the labels."""
    all_judges = _add_labels(stored.judgments, review_labels)
    tables = {name: all_judges.select_judge(name) for name in all_judges.judge_names}
    table = tables[stored.judge_name]
    origins = _find_label_origins(stored, review_labels, sample)
    lengths = np.array(stored.lengths, float) if stored.lengths else None
    metrics = {name: compute_metrics(t, settings, origins, lengths) for name, t in tables.items()}
    groups = {}
    codes, names = encode_values(stored.groups or [])
    for code, name in enumerate(names):
        rows = np.flatnonzero(codes == code)
        group = table.select_rows(rows)
        if group.clusters is not None and not np.ptp(group.clusters):
            group = replace(group, clusters=None)  # its metrics are conditional on that cluster
        group_lengths = None if lengths is None else lengths[rows]
        groups[name] = compute_metrics(group, settings, origins[rows], group_lengths)
    verdicts, expectations = {}, []
    for name, judge_metrics in metrics.items():
        rates = _get_trust_rates(judge_metrics, stored.scale)
        verdicts[name] = decide_trust(
            decide_threshold(r, at_least=settings.bar) for r in rates.values()
        )
        expectations.append(
            Expectation(
                name=f"{name if stored.other_judges else 'the judge'} can be trusted",
                held=verdicts[name] == "trust",
                detail="; ".join(f"{rate_name} {rate}" for rate_name, rate in rates.items()),
            )
        )
    differences = _compare_judges(tables) if stored.other_judges else {}
    comparisons = decide_directions(differences)
    judges = {
        name: JudgeMetrics(
            **dict(metrics[name]),
            verdict=verdicts[name],
            cost_per_item=costs.per_item.get(name) if costs else None,
            difference=differences.get(name),
            comparison=comparisons.get(name),
        )
        for name in (tables if stored.other_judges else ())
    }
    return dict(
        metrics[stored.judge_name],
        verdict=verdicts[stored.judge_name],
        groups=groups,
        judges=judges,
        expectations=expectations if settings.expect_trust else [],
        labelled_in_review=review_labels,
    )


def _compare_judges(tables: Mapping[str, JudgmentTable]) -> dict[str, Difference]:
    """Return each later judge's agreement minus the first one's, over the labelled rows."""
    first_name, first = next(iter(tables.items()))
    rows = np.flatnonzero(~np.isnan(first.labels))
    clusters = None if first.clusters is None else first.clusters[rows].tolist()
    # Agreement on levels is harder than on verdicts, so a mixture is compared on verdicts.
    is_mixed = len({get_comparison_scale(table).kind for table in tables.values()}) > 1
    outcomes = {}
    for name, table in tables.items():
        judge = table.get_column()
        passes = (
            table.label_scale.compute_passes(table.labels),
            judge.scale.compute_passes(judge.values),
        )
        outcomes[name] = convert_to_list(
            compare_ratings(*(passes if is_mixed else classify_rows(table)))[rows]
        )
    baseline = outcomes.pop(first_name)
    return {
        name: paired_difference(outcomes[name], baseline, clusters=clusters) for name in outcomes
    }


def _find_label_origins(
    stored: StoredTable, review_labels: Mapping[int, float], sample: ReviewSample
) -> Codes:
    table = stored.judgments
    has_label = ~np.isnan(table.labels)
    origins = np.where(has_label, LabelOrigin.TABLE, LabelOrigin.UNLABELED)
    origins[list(review_labels)] = LabelOrigin.OUTSIDE_SAMPLE
    # The review has covered the sample up to its last labelled row.
    labeled_indices = (index for index, row in enumerate(sample.rows) if row in review_labels)
    for row in sample.rows[: max(labeled_indices, default=-1) + 1]:
        origins[row] = LabelOrigin.SAMPLE if row in review_labels else LabelOrigin.MISSING
    for ratings in table.raters.values():
        is_tied = ~np.isnan(ratings) & ~has_label
        origins[is_tied & (origins == LabelOrigin.UNLABELED)] = LabelOrigin.MISSING
    return origins


def _get_trust_rates(metrics: AgreementMetrics, scale: Scale) -> dict[str, Rate]:
    if scale.kind == "pick":  # A and B are arbitrary names, so one rate serves for both
        return {"agreement": metrics.agreement}
    return {"sensitivity": metrics.sensitivity, "specificity": metrics.specificity}


def _add_labels(table: JudgmentTable, labels_by_row: Mapping[int, float]) -> JudgmentTable:
    labels = table.labels.copy()
    labels[list(labels_by_row)] = list(labels_by_row.values())
    return replace(table, labels=labels)


def select_listed_rows(table: JudgmentTable) -> list[int]:
    """Return the rows that a report lists: disagreements, then some of every other matrix cell.

    The largest disagreements come first, alternating between overrated and underrated rows.
    """
    labeled_rows = np.flatnonzero(~np.isnan(table.labels))
    table = table.select_rows(labeled_rows)
    labels, ratings = classify_rows(table)
    judge = table.get_column()
    gaps = judge.scale.normalize_ratings(judge.values) - table.label_scale.normalize_ratings(
        table.labels
    )
    sides = [
        _sort_by_gap(np.flatnonzero(side), gaps) for side in (ratings > labels, ratings < labels)
    ]
    ranked = sorted(pair for side in sides for pair in enumerate(side))
    rows = [row for _, row in ranked[:MAX_LISTED_DISAGREEMENTS]]
    for label in np.unique(labels):
        for is_in_cell in (ratings == label, np.isnan(ratings)):
            rows += np.flatnonzero((labels == label) & is_in_cell)[:MAX_LISTED_PER_CLASS].tolist()
    listed_rows: list[int] = labeled_rows[rows].tolist()
    return listed_rows


def _sort_by_gap(rows: Codes, gaps: Floats) -> list[int]:
    order = np.argsort(-np.abs(gaps[rows]), kind="stable")[:MAX_LISTED_DISAGREEMENTS]
    indices: list[int] = rows[order].tolist()
    return indices


def draw_sample(
    candidates: Codes, hashes: Hashes, decided_rows: Set[int], *, size: int, seed: int
) -> ReviewSample:
    """Draw the rows to offer for review.

    Rows are ordered by a seeded hash of their text. Any prefix of that order is a random sample of
    the current table, and adding or removing a row moves no other row within the order.

    Args:
        candidates: The rows that have no label in the table, in ascending order.
        hashes: `hash_texts` of every row of the table.
        decided_rows: The candidates that have a decision from an earlier review.
        size: The minimum size. The sample extends beyond it over rows that are mostly decided.
        seed: Selects the order.
    """
    # The count of repeats makes the draws of equal texts independent.
    keys = hashes[candidates] | count_earlier_repeats(hashes[candidates]).astype(np.uint64) << 32
    priorities = mix_hashes(keys + np.uint64(Random(seed).getrandbits(64)))
    order = candidates[np.argsort(priorities, kind="stable")]
    size = min(size, len(order))
    if not decided_rows:
        return ReviewSample(order[:size].tolist(), [])
    decided = np.array(sorted(decided_rows))
    # Format 1 drew by position. Its decisions stay a sample for as long as the rows are the same.
    by_position = np.array(Random(seed).sample(candidates.tolist(), size), dtype=np.intp)
    positions, ranks = (np.flatnonzero(np.isin(rows, decided)) for rows in (by_position, order))
    if len(positions) == len(decided) and positions[-1] < ranks[-1]:
        order = by_position
    # Extend while there are two decided rows for each new one to label.
    gains = np.where(np.isin(order[size:], decided), 1, -2).cumsum()
    rows = order[: size + int(np.concatenate([[0], gains]).argmax())].tolist()
    return ReviewSample(rows, sorted(decided_rows - set(rows)))
