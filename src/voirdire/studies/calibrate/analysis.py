"""The settings and records of a calibration, and the statistics computed from its judgments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from math import isnan
from operator import not_
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from voirdire.data.records import UNSPECIFIED_DEFECT, Draft, cluster_drafts
from voirdire.data.rubric import Criterion, Rubric
from voirdire.data.validation import StrictModel
from voirdire.judges.scorer import WHOLE_DRAFT, Judgment, StoredJudgment
from voirdire.judges.table import JudgmentTable
from voirdire.report.result import Expectation, Record
from voirdire.runner.job import Flag
from voirdire.stats.agreement import Codes, ConfusionMatrix, Floats, Mask, encode_clusters
from voirdire.stats.paired import Difference, Direction, decide_directions, paired_difference
from voirdire.stats.rates import Rate, TrustVerdict, decide_threshold, decide_trust, mean_rate

MatrixCell = Literal["tp", "fn", "fp", "tn", "unscored"]


class CalibrateExpectations(StrictModel):
    """What must hold for exit code 0."""

    trusted: bool | list[str] = False
    """The criteria whose verdict must be trust; true for all, and for whole drafts."""
    detection_at_least: float | None = Field(None, ge=0, le=1)
    """On the measured rate of every criterion, with unscored drafts counted against the judge."""
    false_positive_at_most: float | None = Field(None, ge=0, le=1)
    """On the measured rate of every criterion, in the same worst case."""
    repeatability_at_least: float | None = Field(None, ge=0, le=1)
    """On the share of repeated drafts whose judgments agreed."""


class CalibrateSettings(StrictModel):
    min_detection: float = Field(0.8, gt=0, lt=1)
    """Trust needs the whole interval of detection at or above this."""
    max_false_positive: float = Field(0.2, gt=0, lt=1)
    """Trust needs the whole interval of false positives at or below this."""
    repeats: Annotated[int, Flag("N")] = Field(3, ge=1, le=100)
    """Judgments of each repeated draft; 1 measures no repeatability."""
    repeat_drafts: int = Field(3, ge=1)
    """The number of drafts that are repeated."""
    expect: CalibrateExpectations = CalibrateExpectations()
    """What must hold for exit code 0."""


@dataclass(frozen=True, slots=True)
class LabeledPrediction:
    """Whether a draft has a defect on one criterion, and whether the judge flagged one."""

    planted: bool
    flagged: bool | None

    @property
    def is_correct(self) -> bool | None:
        return None if self.flagged is None else self.flagged == self.planted

    @property
    def cell(self) -> MatrixCell:
        if self.flagged is None:
            return "unscored"
        if self.planted:
            return "tp" if self.flagged else "fn"
        return "fp" if self.flagged else "tn"


@dataclass(frozen=True, slots=True, kw_only=True)
class LabeledDraft:
    """What a result keeps of a `Draft`, in a fifth of its memory."""

    id: str
    defect: str
    description: str
    cluster: str
    task: str
    draft: str
    evidence: Annotated[dict[str, Any], Field(exclude_if=not_)] = field(default_factory=dict)
    """What the judge is shown besides the task and the draft."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JudgedDraft(LabeledDraft):
    judgment: StoredJudgment
    rulings: dict[str, LabeledPrediction]
    """By criterion id, and last for `WHOLE_DRAFT`."""


class DefectLabels(NamedTuple):
    """The drafts of a calibration, with their known defects."""

    drafts: list[LabeledDraft]
    has_defect: dict[str, Mask]
    """By criterion id, unless a bad draft's label names no criterion; and for `WHOLE_DRAFT`."""
    clusters: Codes

    @classmethod
    def from_drafts(cls, drafts: Sequence[Draft], rubric: Rubric) -> Self:
        """Label `drafts`, whose defects name the criteria of `rubric`."""
        examples = {draft.defect: draft for draft in drafts}
        violated = {defect: draft.get_violated_ids(rubric) for defect, draft in examples.items()}
        defects_by_id = {
            id_: {defect for defect, ids in violated.items() if id_ in ids}
            for id_ in (() if UNSPECIFIED_DEFECT in violated else rubric.ids)
        }
        defects_by_id[WHOLE_DRAFT] = {
            defect for defect, ids in violated.items() if not rubric.accepts({*rubric.ids} - {*ids})
        }
        has_defect = {
            id_: np.array([draft.defect in defects for draft in drafts])
            for id_, defects in defects_by_id.items()
        }
        clusters, no_evidence = cluster_drafts(drafts), dict[str, Any]()
        labeled_drafts = [
            LabeledDraft(
                **draft.model_dump(include={"id", "defect", "description", "draft"}),
                cluster=cluster,
                task=draft.task or "",
                evidence=draft.evidence or no_evidence,
            )
            for draft, cluster in zip(drafts, clusters, strict=True)
        ]
        return cls(labeled_drafts, has_defect, encode_clusters(clusters, len(drafts)))


class CriterionMetrics(Record):
    """The judge's confusion matrix on one criterion. The positive class is "has the defect"."""

    name: str
    by_code: bool
    tp: int
    fn: int
    fp: int
    tn: int
    unscored: int
    detection: Rate
    false_positive: Rate
    verdict: TrustVerdict
    needs_with_defect: int = 0
    """If undecided, about how many more independent drafts with this defect would decide it."""
    needs_without: int = 0


class RepeatedDraft(Record):
    id: str
    judgments: list[StoredJudgment]
    stable: bool | None
    """Whether the verdict and the flagged criteria were the same each time."""


class Repeatability(Record):
    stable: Rate
    drafts: list[RepeatedDraft]


class CriterionChange(Record):
    """The second rubric minus the first, on one criterion."""

    detection: Difference
    false_positive: Difference
    right: Difference
    verdict: Direction


class RubricComparison(Record):
    file: str
    criteria: dict[str, CriterionMetrics]
    changes: dict[str, CriterionChange]
    wording: dict[str, tuple[str, str]]
    """Before and after, for the criteria that differ."""
    drafts: list[JudgedDraft]


class Calibration(Record):
    judge: str
    criteria: dict[str, CriterionMetrics]
    """By id. A judge that gives only a verdict has `whole_draft` instead."""
    overall: CriterionMetrics
    """Its verdicts on whole drafts."""
    weakest: str | None
    repeatability: Repeatability
    second_rubric: RubricComparison | None
    settings: CalibrateSettings
    drafts: list[JudgedDraft]

    @property
    def all_metrics(self) -> dict[str, CriterionMetrics]:
        return {**self.criteria, WHOLE_DRAFT: self.overall}


type Flags = Mapping[str, Floats]
"""By criterion id: 1 for each draft that the judge flagged, 0 if it did not, NaN if unscored."""


def list_flags(table: JudgmentTable, rubric: Rubric, labels: DefectLabels) -> Flags:
    """Return the flags in `table` on each criterion of `rubric` that has `labels`, and overall.

    A judge of whole drafts has flags only on the criteria that code decides.
    """
    judgments, rejected = table.judgments, 1 - table.get_column().values
    scores = (score for judgment in judgments for score in judgment.scores.values())
    is_per_criterion = any(s.is_met is not None and not s.is_from_check for s in scores) or all(
        len(judgment.criteria) >= len(rubric.criteria) for judgment in judgments
    )
    flags = {}
    for criterion in rubric.criteria:
        id_ = criterion.id
        if id_ not in labels.has_defect or not (is_per_criterion or criterion.decided_by_code):
            continue
        column = table.find_column(criterion=id_)
        flags[id_] = 1 - column.values if column else np.full(len(table), np.nan)
        # An overall accept implies each required criterion; an overall reject identifies none.
        if not rubric.accepts(set(rubric.ids) - {id_}):
            is_omitted = np.array([id_ not in judgment.criteria for judgment in judgments])
            flags[id_][is_omitted & (rejected == 0)] = 0
    return flags | {WHOLE_DRAFT: rejected}


def attach_judgments(
    labels: DefectLabels, judgments: Sequence[Judgment], flags: Flags, default_task: str
) -> list[JudgedDraft]:
    """Return each draft of `labels` with its judgment, and its `flags` beside its defects."""

    @cache  # there are few distinct rows, however many drafts
    def build_predictions(*row: tuple[bool, bool | None]) -> dict[str, LabeledPrediction]:
        return {id_: LabeledPrediction(*pair) for id_, pair in zip(flags, row, strict=True)}

    columns = [
        zip(map(bool, labels.has_defect[id_]), map(_convert_outcome, flagged), strict=True)
        for id_, flagged in flags.items()
    ]
    names = [column.name for column in fields(LabeledDraft) if column.name != "task"]
    return [
        JudgedDraft(
            **{name: getattr(draft, name) for name in names},
            task=draft.task or default_task,
            judgment=judgment,
            rulings=build_predictions(*row),
        )
        for draft, judgment, *row in zip(labels.drafts, judgments, *columns, strict=True)
    ]


def measure_criteria(
    labels: DefectLabels, flags: Flags, rubric: Rubric, settings: CalibrateSettings
) -> dict[str, CriterionMetrics]:
    """Return the metrics of `flags` against `labels`, by criterion id."""
    criteria = {criterion.id: criterion for criterion in rubric.criteria}
    metrics = {}
    for id_, flagged in flags.items():
        matrix = ConfusionMatrix(
            labels.has_defect[id_],
            flagged,
            positive=True,
            clusters=labels.clusters,
            positive_name="a draft with that defect",
            negative_name="a draft without that defect",
        )
        metrics[id_] = _summarize_matrix(matrix, criteria.get(id_), settings)
    return metrics


def find_weakest_criterion(criteria: Mapping[str, CriterionMetrics]) -> str | None:
    """Return the id with the lowest detection; among equals, with the most false positives."""
    sort_keys = {
        id_: (metrics.detection.value, -(metrics.false_positive.value or 0))
        for id_, metrics in criteria.items()
        if metrics.detection.value is not None
    }
    return min(sort_keys, key=sort_keys.__getitem__, default=None)


def measure_repeatability(
    drafts: Sequence[JudgedDraft], repeats: Mapping[int, Sequence[Judgment]]
) -> Repeatability:
    """Compare the first judgment of `drafts` with their further ones: `repeats`, by row index."""
    repeated = []
    for row, further_judgments in repeats.items():
        judgments = [drafts[row].judgment, *further_judgments]
        is_stable = _is_stable(judgments)
        repeated.append(RepeatedDraft(id=drafts[row].id, judgments=judgments, stable=is_stable))
    stable = mean_rate(
        [draft.stable for draft in repeated],
        clusters=[drafts[row].cluster for row in repeats],
        undefined="no draft was scored every time" if repeated else "no draft was judged twice",
    )
    return Repeatability(stable=stable, drafts=repeated)


def compare_flags(labels: DefectLabels, first: Flags, second: Flags) -> dict[str, CriterionChange]:
    """Return `second` minus `first` on each shared criterion, with Holm's correction."""

    def compute_difference(outcomes: Floats, rows: Mask | slice = slice(None)) -> Difference:
        before, after = (list(map(_convert_outcome, row)) for row in outcomes[:, rows])
        return paired_difference(after, before, clusters=labels.clusters[rows].tolist())

    flags = {id_: np.array([first[id_], second[id_]]) for id_ in first if id_ in second}
    accuracy_changes = {
        id_: compute_difference(np.where(labels.has_defect[id_], flagged, 1 - flagged))
        for id_, flagged in flags.items()
    }
    return {
        id_: CriterionChange(
            detection=compute_difference(flags[id_], labels.has_defect[id_]),
            false_positive=compute_difference(flags[id_], ~labels.has_defect[id_]),
            right=accuracy_changes[id_],
            verdict=direction,
        )
        for id_, direction in decide_directions(accuracy_changes).items()
    }


def diff_rubrics(first: Rubric, second: Rubric) -> dict[str, tuple[str, str]]:
    """Return the wording in `first` and in `second` of each criterion that `second` changes."""
    before = {criterion.id: _format_criterion(criterion) for criterion in first.criteria}
    pairs = {c.id: (before.get(c.id, ""), _format_criterion(c)) for c in second.criteria}
    return {id_: pair for id_, pair in pairs.items() if pair[0] != pair[1]}


def check_expectations(
    expect: CalibrateExpectations,
    criteria: Mapping[str, CriterionMetrics],
    overall: CriterionMetrics,
    stable: Rate,
) -> Iterator[Expectation]:
    """Yield the outcome of each of `expect`. Unscored drafts and undefined rates count against it.

    Args:
        expect: The declared expectations.
        criteria: The metrics by criterion id.
        overall: The metrics of the verdicts on whole drafts.
        stable: The rate of repeated drafts whose judgments agreed.
    """
    measured = {**criteria, WHOLE_DRAFT: overall}
    for id_ in measured if expect.trusted is True else expect.trusted or ():
        metrics = measured.get(id_)
        yield Expectation(
            name=f"{id_} is trusted",
            held=metrics is not None and metrics.verdict == "trust",
            detail=f"{metrics.verdict.replace('_', ' ')}, with detection {metrics.detection} "
            f"and false positives {metrics.false_positive}"
            if metrics
            else "this judge rules only on whole drafts",
        )
    yield from _check_rate("repeatability", stable, at_least=expect.repeatability_at_least)
    for id_, metrics in criteria.items():
        yield from _check_rate(
            f"{id_} detection", metrics.detection, at_least=expect.detection_at_least
        )
        yield from _check_rate(
            f"{id_} false positives", metrics.false_positive, at_most=expect.false_positive_at_most
        )


def _check_rate(
    name: str, rate: Rate, *, at_least: float | None = None, at_most: float | None = None
) -> Iterator[Expectation]:
    if (threshold := at_most if at_least is None else at_least) is not None:
        decision = decide_threshold(rate, at_least=at_least, at_most=at_most, use_interval=False)
        yield Expectation(
            name=f"{name} at {'most' if at_least is None else 'least'} {100 * threshold:g}%",
            held=decision.is_met,
            detail=f"it is {rate}",
        )


def _convert_outcome(value: float) -> bool | None:
    return None if isnan(value) else bool(value)


def _summarize_matrix(
    matrix: ConfusionMatrix, criterion: Criterion | None, settings: CalibrateSettings
) -> CriterionMetrics:
    detection, false_positive = matrix.sensitivity, matrix.false_positive_rate
    decisions = {
        "needs_with_defect": decide_threshold(detection, at_least=settings.min_detection),
        "needs_without": decide_threshold(false_positive, at_most=settings.max_false_positive),
    }
    verdict = decide_trust(decisions.values())
    sizes = {name: decision.additional_sample_size for name, decision in decisions.items()}
    is_failing = {
        "needs_with_defect": detection.n and (detection.value or 0) < settings.min_detection,
        "needs_without": (false_positive.value or 0) > settings.max_false_positive,
    }
    # Trust needs both rates decided, but one that is on the wrong side can decide it alone.
    if failing := [name for name in sizes if is_failing[name]]:
        nearest = min(failing, key=sizes.__getitem__)
        sizes = {nearest: sizes[nearest]}
    return CriterionMetrics(
        name=criterion.label if criterion else "Whole draft",
        by_code=bool(criterion and criterion.decided_by_code),
        tp=matrix.tp,
        fn=matrix.fn,
        fp=matrix.fp,
        tn=matrix.tn,
        unscored=matrix.unscored,
        detection=detection,
        false_positive=false_positive,
        verdict=verdict,
        **(sizes if verdict == "undecided" else {}),
    )


def _is_stable(judgments: Sequence[Judgment]) -> bool | None:
    if len({(j.verdict, *j.unmet) for j in judgments if not j.failure}) > 1:
        return False
    return None if any(judgment.failure for judgment in judgments) else True


def _format_criterion(criterion: Criterion) -> str:
    check = criterion.check.model_dump_json(exclude_defaults=True) if criterion.check else ""
    levels = (f"{level}: {text}" for level, text in sorted(criterion.levels.items()))
    return "\n".join(filter(None, [criterion.requirement, *levels, check]))
