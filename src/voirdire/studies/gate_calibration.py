"""`gate calibrate`: the judge against labels and, separately, the routes of the whole grader."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal, NamedTuple, Self

from voirdire.answers.decision import Verdict
from voirdire.grading.fallback import GradingOutcome
from voirdire.grading.records import (
    DeferredAnswer,
    ExtractedAnswer,
    GradingCase,
    GradingOptions,
    JudgeReason,
    Route,
)
from voirdire.grading.rules import grade_extracted_value
from voirdire.report.result import Record, Result
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
    Cell,
    Finding,
    IntervalChart,
    ItemList,
    MessageTemplate,
    Severity,
    TableBlock,
    View,
    render_findings,
)
from voirdire.stats.agreement import ConfusionMatrix
from voirdire.stats.clusters import assign_clusters
from voirdire.stats.rates import Estimate, Rate, mean_rate
from voirdire.studies.grade.result import build_answer_item

_NOTHING_JUDGED = "the judge ruled on no labelled answer"


class LabeledAnswer(NamedTuple):
    id: str
    case: GradingCase
    label: bool | None
    """Whether the answer is truly right."""


class FallbackJudgeMetrics(Record):
    """What the judge would have passed if nothing checked it, on the answers that reached it."""

    tp: int
    fn: int
    fp: int
    tn: int
    agreement: Rate
    kappa: Estimate

    @classmethod
    def from_outcomes(
        cls, graded: Sequence[tuple[LabeledAnswer, GradingOutcome]], options: GradingOptions
    ) -> Self:
        matrix = ConfusionMatrix(
            [None if outcome.extraction is None else answer.label for answer, outcome in graded],
            [_predict_pass(answer.case, outcome, options) for answer, outcome in graded],
            positive=True,
            clusters=_cluster_answers(graded),
        )
        return cls(
            tp=matrix.tp,
            fn=matrix.fn,
            fp=matrix.fp,
            tn=matrix.tn,
            agreement=matrix.accuracy
            if matrix.n
            else replace(matrix.accuracy, reason=_NOTHING_JUDGED),
            kappa=matrix.kappa if matrix.n else Estimate.build_undefined(_NOTHING_JUDGED),
        )


class GateMetrics(Record):
    routes: dict[str, Rate]
    review_rate: Rate
    wrong_verdicts: Rate
    """Of the labelled answers that were accepted or rejected."""
    rescued: Rate
    """Of the answers that the judge ruled on."""
    wrong_rescues: Rate
    grounding_violations: Rate
    """Of the values that the judge vouched for, those that failed verification."""

    @classmethod
    def from_outcomes(cls, graded: Sequence[tuple[LabeledAnswer, GradingOutcome]]) -> Self:
        clusters = _cluster_answers(graded)
        grades = [outcome.graded for _, outcome in graded]
        extractions = [outcome.extraction for _, outcome in graded]
        errors = [is_wrong(answer, outcome) for answer, outcome in graded]
        is_checked = [
            answer.label is not None and outcome.graded.verdict is not Verdict.NEEDS_MANUAL_REVIEW
            for answer, outcome in graded
        ]

        def compute_rate(
            outcomes: Iterable[bool | None], mask: Sequence[bool], undefined: str
        ) -> Rate:
            selected = list(compress(clusters, mask))
            return mean_rate(list(compress(outcomes, mask)), clusters=selected, undefined=undefined)

        return cls(
            routes={r: mean_rate([g.route is r for g in grades], clusters=clusters) for r in Route},
            review_rate=mean_rate(
                [g.verdict is Verdict.NEEDS_MANUAL_REVIEW for g in grades], clusters=clusters
            ),
            wrong_verdicts=compute_rate(errors, is_checked, "no labelled answer was decided"),
            rescued=compute_rate(
                (
                    grade.verdict is Verdict.ACCEPT
                    if isinstance(extraction, ExtractedAnswer)
                    else None
                    for grade, extraction in zip(grades, extractions, strict=True)
                ),
                [extraction is not None for extraction in extractions],
                "the judge ruled on no answer",
            ),
            wrong_rescues=compute_rate(
                errors,
                [c and g.route is Route.JUDGE for c, g in zip(is_checked, grades, strict=True)],
                "no labelled answer was rescued",
            ),
            grounding_violations=compute_rate(
                (grade.reason is JudgeReason.UNGROUNDED for grade in grades),
                [grade.reason in (JudgeReason.UNGROUNDED, JudgeReason.RESCUED) for grade in grades],
                "the judge vouched for no value",
            ),
        )


def is_wrong(answer: LabeledAnswer, outcome: GradingOutcome) -> bool:
    verdicts = {True: Verdict.REJECT, False: Verdict.ACCEPT, None: None}
    return outcome.graded.verdict is verdicts[answer.label]


def _cluster_answers(graded: Sequence[tuple[LabeledAnswer, GradingOutcome]]) -> list[str]:
    answers = [answer for answer, _ in graded]
    return assign_clusters([a.id for a in answers], [a.case.question for a in answers])


def _predict_pass(
    case: GradingCase, outcome: GradingOutcome, options: GradingOptions
) -> bool | None:
    extraction = outcome.extraction
    if not isinstance(extraction, ExtractedAnswer):
        return None
    if extraction.is_claimed and extraction.is_blind:
        return grade_extracted_value(case, extraction, options).verdict is Verdict.ACCEPT
    return extraction.is_claimed


MAX_LISTED_ANSWERS = 500

MESSAGES = {
    "review_rate": MessageTemplate("answers", "The grader deferred {rate} to a person."),
    "wrong_verdicts": MessageTemplate(
        "answers", "Of the grader's verdicts, {rate} contradict the label."
    ),
    "judge_alone": MessageTemplate(
        "trust",
        "Without verification, the judge would accept {judge.tp} of {right} right answers and "
        "{judge.fp} of {wrong} wrong ones.",
    ),
    "rescues": MessageTemplate("trust", "With verification, {gate.rescued} were accepted."),
    "labelled_rescues": MessageTemplate(
        "trust",
        "With verification, {gate.rescued} were accepted, {gate.wrong_rescues.count} of them "
        "falsely.",
    ),
    "add_model": MessageTemplate(
        "next",
        "Measure a judge on the unread answers: `voirdire gate calibrate $path --model MODEL`.",
    ),
}


class GateCalibration(Result):
    study: Literal["gate_calibration"] = "gate_calibration"
    source: str
    judge: FallbackJudgeMetrics
    gate: GateMetrics
    wrong: list[DeferredAnswer]
    judged: list[DeferredAnswer]

    @classmethod
    def from_outcomes(
        cls,
        source: str,
        answers: Sequence[LabeledAnswer],
        options: GradingOptions,
        outcomes: Sequence[GradingOutcome],
    ) -> Self:
        """Measure the `outcomes` of grading `answers`, which are from the file `source`."""
        graded = list(zip(answers, outcomes, strict=True))
        wrong = [pair for pair in graded if is_wrong(*pair)]
        judged = [(answer, outcome) for answer, outcome in graded if outcome.extraction is not None]
        return cls(
            source=source,
            judge=FallbackJudgeMetrics.from_outcomes(graded, options),
            gate=GateMetrics.from_outcomes(graded),
            wrong=[
                DeferredAnswer.from_grade(a.id, a.case, o.graded, o.calls)
                for a, o in wrong[:MAX_LISTED_ANSWERS]
            ],
            judged=[
                DeferredAnswer.from_grade(a.id, a.case, o.graded, o.calls)
                for a, o in judged[:MAX_LISTED_ANSWERS]
            ],
        )

    def build_views(self) -> list[View]:
        wrong = [
            replace(build_answer_item(answer, f"wrong-{i}"), severity="bad")
            for i, answer in enumerate(self.wrong)
        ]
        judged = [build_answer_item(answer, f"judged-{i}") for i, answer in enumerate(self.judged)]
        rates = {"Wrong verdicts": self.gate.wrong_verdicts, "Deferred": self.gate.review_rate}
        blocks: list[Block] = [IntervalChart("Errors and deferrals", {"Rate": rates})]
        blocks += [self._build_judge_table(), self._build_gate_table()]
        blocks.append(ItemList("Verdicts that go against their label", wrong))
        details = [ItemList("Sent to the judge", judged)]
        findings = render_findings(self.list_findings(), MESSAGES)
        return [View(f"The gate on {self.source}", findings, blocks, details)]

    def list_findings(self) -> list[Finding]:
        judge, gate = self.judge, self.gate
        findings = []
        if gate.wrong_verdicts.n:
            severity: Severity = "bad" if self.wrong else "good"
            findings.append(Finding("wrong_verdicts", severity, {"rate": gate.wrong_verdicts}))
        findings.append(Finding("review_rate", values={"rate": gate.review_rate}))
        if judge.agreement.n:
            values = {"judge": judge, "right": judge.tp + judge.fn, "wrong": judge.fp + judge.tn}
            findings.append(Finding("judge_alone", "bad" if judge.fp else "plain", values))
        if gate.rescued.n:
            code = "labelled_rescues" if gate.wrong_rescues.n else "rescues"
            severity = "bad" if gate.wrong_rescues.count else "plain"
            findings.append(Finding(code, severity, {"gate": gate}))
        if gate.routes[Route.NONE].count and not self.judged:
            findings.append(Finding("add_model"))
        return findings

    def _find_judged_ids(self, reason: JudgeReason) -> list[str]:
        return [f"judged-{i}" for i, answer in enumerate(self.judged) if answer.reason == reason]

    def _build_judge_table(self) -> TableBlock:
        judge = self.judge
        undefined = judge.kappa.value is None
        rows: list[tuple[str, Cell]] = [
            ("Right answers passed", judge.tp),
            ("Right answers missed", judge.fn),
            (
                "Wrong answers passed",
                AnnotatedCell(judge.fp, severity="bad" if judge.fp else "plain"),
            ),
            ("Wrong answers held back", judge.tn),
            ("Agreement", judge.agreement),
            ("Cohen's kappa", "N/A" if undefined else judge.kappa),
        ]
        note = f"Kappa is N/A: {judge.kappa.reason}." if undefined and judge.kappa.n else ""
        return TableBlock("The judge alone, against the labels", ("Measure", "Value"), rows, note)

    def _build_gate_table(self) -> TableBlock:
        gate = self.gate
        violations = AnnotatedCell(
            gate.grounding_violations, self._find_judged_ids(JudgeReason.UNGROUNDED)
        )
        wrong = AnnotatedCell(gate.wrong_verdicts, [f"wrong-{i}" for i in range(len(self.wrong))])
        rows: list[tuple[str, Cell]] = [
            *((f"Route coverage: {route}", share) for route, share in gate.routes.items()),
            ("Manual review rate", gate.review_rate),
            ("Grounding violations, of the judge's claims", violations),
            (
                "Rescued, of those judged",
                AnnotatedCell(gate.rescued, self._find_judged_ids(JudgeReason.RESCUED)),
            ),
            ("Wrong, of those rescued", gate.wrong_rescues),
            ("Wrong, of all verdicts", wrong),
        ]
        note = "A grounding violation is a claim that failed verification and went to review."
        return TableBlock("The whole gate", ("Measure", "Value"), rows, note)


RESULT = GateCalibration
