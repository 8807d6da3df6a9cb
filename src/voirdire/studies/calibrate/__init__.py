"""`calibrate`: its options, the collection of judgments, and its result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Annotated

import numpy as np

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath
from voirdire.data.project import Project
from voirdire.data.records import Draft
from voirdire.data.rubric import Rubric
from voirdire.judges.custom import ColumnScorer, VerdictTableScorer
from voirdire.judges.judge import Judge, load_rubric_and_drafts
from voirdire.judges.scorer import WHOLE_DRAFT, Case, Judgment
from voirdire.judges.table import collect_judgments
from voirdire.models.client import ModelClient
from voirdire.report.result import Result, Row
from voirdire.report.shapes import Finding, View
from voirdire.runner.job import Flag, Job
from voirdire.runner.study import create_function
from voirdire.stats.agreement import Indices
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.studies.calibrate.analysis import (
    CalibrateSettings,
    Calibration,
    CriterionMetrics,
    DefectLabels,
    Flags,
    JudgedDraft,
    LabeledDraft,
    RubricComparison,
    attach_judgments,
    check_expectations,
    compare_flags,
    diff_rubrics,
    find_weakest_criterion,
    list_flags,
    measure_criteria,
    measure_repeatability,
)
from voirdire.studies.calibrate.inputs import (
    DraftOptions,
    DraftStudy,
    build_draft_case,
    load_inputs,
)
from voirdire.studies.calibrate.views import build_view, list_findings


class CalibrateOptions(CalibrateSettings, DraftOptions):
    versus: Annotated[StrPath | None, Flag("FILE")] = None
    """A second rubric to try on the same drafts."""


class CalibrateResult(Calibration, Result):
    study: str = "calibrate"

    def list_findings(self) -> list[Finding]:
        return list(list_findings(self))

    def build_views(self) -> list[View]:
        return [build_view(self)]

    def sheets(self) -> dict[str, Iterable[Row]]:
        probability_ids = dict.fromkeys(
            id_
            for draft in self.drafts
            for id_, score in draft.judgment.scores.items()
            if score.probability is not None
        )
        return {
            "calibration.csv": [_build_criterion_row(*entry) for entry in self.all_metrics.items()],
            "calibration_rulings.csv": (_build_draft_row(d, probability_ids) for d in self.drafts),
        }

    def list_observations(self) -> dict[str, list[Observation]]:
        digests = [
            compute_digest(draft.draft, draft.task, *map(str, draft.evidence.values()))
            for draft in self.drafts
        ]
        return {
            f"{id_} judged rightly": [
                Observation(draft.id, draft.rulings[id_].is_correct, digest, draft.cluster, digest)
                for draft, digest in zip(self.drafts, digests, strict=True)
            ]
            for id_ in self.all_metrics
        }


class CalibrateStudy(DraftStudy[CalibrateOptions, CalibrateResult]):
    """Test a judge on drafts whose defects are known.

    For each criterion: how often the judge finds a planted defect, how often it invents one, and
    whether that is enough to trust it. `judge` also takes a table of recorded verdicts.
    """

    name = "calibrate"
    output_patterns = ("calibration.csv", "calibration_rulings.csv")
    options_type = CalibrateOptions
    settings_type = CalibrateSettings

    def plan_job(self, project: Project, options: CalibrateOptions) -> Job[CalibrateResult]:
        judge, drafts, _ = load_inputs(
            project,
            options,
            lambda: load_rubric_and_drafts(project, options.judge, options.rubric, options.drafts),
            judges_new_drafts=False,
        )
        rubric = judge.rubric
        _validate_trusted_ids(project, options, rubric)
        judges, second_name = [judge], ""
        if options.versus:
            if isinstance(judge.scorer, VerdictTableScorer | ColumnScorer):
                raise InvalidInputError("recorded verdicts cannot judge the rubric `versus`")
            second_rubric = project.load_rubric(options.versus)
            if not set(second_rubric.ids) & set(rubric.ids):
                raise InvalidInputError(
                    "shares no criterion id with the first rubric", file=options.versus
                )
            judges.append(judge.replace_rubric(second_rubric))
            second_name = project.resolve_path("rubric", options.versus).name
        settings = options.extract_settings(CalibrateSettings)
        distinct_rows = _list_distinct_rows(drafts, rubric)
        repeats = _plan_repeats(judge, drafts, distinct_rows, settings)
        call_count = len(distinct_rows) * sum(judge.calls_per_draft for judge in judges)
        call_count += len(repeats) * judge.calls_per_draft
        labels = DefectLabels.from_drafts(drafts, rubric)
        runner = _CalibrationRunner(judges, labels, repeats, settings, second_name)
        roles = [role for judge in judges for role in judge.roles]
        criteria = (criterion for judge in judges for criterion in judge.rubric.criteria)
        can_skip_calls = any(c.check and c.check.then_ask for c in criteria)
        return Job(
            self.name,
            runner.run_study,
            call_count,
            roles,
            at_most=can_skip_calls,
            in_memory=options.is_in_memory,
        )


calibrate = create_function(CalibrateStudy(), CalibrateOptions)
RESULT = CalibrateResult


@dataclass(frozen=True)
class _CalibrationRunner:
    judges: Sequence[Judge]
    """The judge, and optionally the same judge with a second rubric."""
    labels: DefectLabels
    repeats: Sequence[tuple[int, int]]
    """The row index and the repeat index of each further judgment."""
    settings: CalibrateSettings
    second_rubric_name: str

    async def run_study(self, client: ModelClient) -> CalibrateResult:
        judge = self.judges[0]
        drafts, flags = await self._judge_drafts(client, judge)
        repeatability = measure_repeatability(drafts, await self._collect_repeats(client))
        criteria = measure_criteria(self.labels, flags, judge.rubric, self.settings)
        overall = criteria[WHOLE_DRAFT]
        if criteria.keys() >= set(judge.rubric.ids):
            del criteria[WHOLE_DRAFT]
        expectations = check_expectations(
            self.settings.expect, criteria, overall, repeatability.stable
        )
        return CalibrateResult(
            judge=judge.name,
            settings=self.settings,
            criteria=criteria,
            overall=overall,
            weakest=find_weakest_criterion(criteria),
            repeatability=repeatability,
            second_rubric=await self._compare_rubrics(client, flags),
            drafts=drafts,
            expectations=list(expectations),
        )

    async def _judge_drafts(
        self, client: ModelClient, judge: Judge
    ) -> tuple[list[JudgedDraft], Flags]:
        table = await collect_judgments(client, judge, map(_build_case, self.labels.drafts))
        flags = list_flags(table, judge.rubric, self.labels)
        return attach_judgments(self.labels, table.judgments, flags, judge.rubric.task), flags

    async def _collect_repeats(self, client: ModelClient) -> dict[int, list[Judgment]]:
        cases = (_build_case(self.labels.drafts[row]) for row, _ in self.repeats)
        indices = (repeat_index for _, repeat_index in self.repeats)
        table = await collect_judgments(client, self.judges[0], cases, repeat_indices=indices)
        judgments_by_row = defaultdict(list)
        for (row, _), judgment in zip(self.repeats, table.judgments, strict=True):
            judgments_by_row[row].append(judgment)
        return judgments_by_row

    async def _compare_rubrics(
        self, client: ModelClient, first_flags: Flags
    ) -> RubricComparison | None:
        if len(self.judges) == 1:
            return None
        first, second = self.judges
        drafts, flags = await self._judge_drafts(client, second)
        return RubricComparison(
            file=self.second_rubric_name,
            criteria=measure_criteria(self.labels, flags, second.rubric, self.settings),
            changes=compare_flags(self.labels, first_flags, flags),
            wording=diff_rubrics(first.rubric, second.rubric),
            drafts=drafts,
        )


def _build_case(draft: LabeledDraft) -> Case:
    return build_draft_case(draft.draft, draft.task, draft.evidence)


def _list_distinct_rows(drafts: Sequence[Draft], rubric: Rubric) -> Indices:
    """Return the first row of each distinct case in `drafts`. Equal cases share their calls."""
    keys = (hash((d.draft, d.task or rubric.task, str(d.evidence))) for d in drafts)
    _, rows = np.unique(np.fromiter(keys, np.int64), return_index=True)
    return np.sort(rows)


def _plan_repeats(
    judge: Judge, drafts: Sequence[Draft], rows: Indices, settings: CalibrateSettings
) -> list[tuple[int, int]]:
    """Return those of `rows` to judge again, each once for every further repeat index."""
    if isinstance(judge.scorer, VerdictTableScorer):
        keys = {row: (drafts[row].draft, drafts[row].task or judge.rubric.task) for row in rows}
        counts = {row: len(judge.scorer.rows.get(key, ())) for row, key in keys.items()}
    elif judge.calls_per_draft:
        is_good = np.array([drafts[row].is_good for row in rows])
        bad, good = (rows[mask][: settings.repeat_drafts] for mask in (~is_good, is_good))
        interleaved = [row for row in chain(*zip_longest(bad, good)) if row is not None]
        counts = dict.fromkeys(interleaved[: settings.repeat_drafts], settings.repeats)
    else:
        counts = {}
    return [(int(row), index) for row, count in counts.items() for index in range(1, count)]


def _validate_trusted_ids(project: Project, settings: CalibrateSettings, rubric: Rubric) -> None:
    trusted = settings.expect.trusted
    for id_ in trusted if isinstance(trusted, list) else ():
        if id_ not in rubric.ids:
            raise InvalidInputError(
                f"'{id_}' is not a criterion id. {suggest_name(id_, rubric.ids)}",
                file=project.find_file("config"),
                location="'calibrate', 'expect', 'trusted'",
            )


def _build_criterion_row(id_: str, metrics: CriterionMetrics) -> Row:
    rates = {"detection": metrics.detection, "false_positive": metrics.false_positive}
    row: Row = {"criterion": id_, **metrics.model_dump(exclude=set(rates))}
    for name, rate in rates.items():
        row |= {name: rate.value, f"{name}_low": rate.low, f"{name}_high": rate.high}
    return row


def _build_draft_row(draft: JudgedDraft, probability_ids: Iterable[str]) -> Row:
    probabilities = {id_: score.probability for id_, score in draft.judgment.scores.items()}
    return {
        "id": draft.id,
        "defect": draft.defect,
        "description": draft.description,
        "verdict": draft.judgment.verdict,
        **{f"cell_{id_}": prediction.cell for id_, prediction in draft.rulings.items()},
        "unattributed": " | ".join(draft.judgment.unattributed_issues),
        "failure": draft.judgment.failure_text,
        **{f"probability_met_{id_}": probabilities.get(id_) for id_ in probability_ids},
    }
