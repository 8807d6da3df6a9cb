"""The result of `gate run` and `gate record`."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self

from voirdire.grading.fallback import GradingOutcome
from voirdire.grading.records import DeferredAnswer, Graded, Route
from voirdire.report.result import Expectation, Record, Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Cell,
    Finding,
    ItemList,
    MessageTemplate,
    TableBlock,
    View,
    render_findings,
)
from voirdire.stats.clusters import Observation, compute_digest
from voirdire.studies.gate.scenario import (
    CaseExpectation,
    Scenario,
    ScenarioCase,
    TotalsExpectation,
)
from voirdire.studies.grade.result import build_answer_item

MESSAGES = {
    "cases": MessageTemplate(
        "answers", "{passed_count} of {case_count} cases matched their contract."
    ),
    "violation": MessageTemplate("answers", "Coverage: {detail}."),
    "totals_met": MessageTemplate("answers", "Every route minimum and reason maximum was met."),
}


class CaseResult(Record):
    expected: CaseExpectation
    got: DeferredAnswer
    breaches: list[str]


class Recording(Record):
    fixture: str
    recorded: list[str]
    """The ids of the cases whose entries were written."""
    kept: int


class ScenarioResult(Result):
    study: Literal["gate"] = "gate"
    scenario: str
    cases: list[CaseResult]
    routes: dict[str, int]
    """How many cases entered each route, whether or not it decided them."""
    reasons: dict[str, int]
    violations: list[str]
    """The limits on totals that were violated."""
    recording: Recording | None = None

    @classmethod
    def from_outcomes(cls, scenario: Scenario, outcomes: Sequence[GradingOutcome]) -> Self:
        cases = [
            _check_case(case, scenario, outcome)
            for case, outcome in zip(scenario.cases, outcomes, strict=True)
        ]
        routes = Counter(dict.fromkeys(map(str, Route), 0))
        routes.update(case.got.route for case in cases)
        reasons = Counter(case.got.reason for case in cases)
        coverage = _check_totals(scenario.expect_totals, routes, reasons)
        contracts = [
            Expectation(
                name=f"case {case.got.id}",
                held=not case.breaches,
                detail=" ".join([*(f"{b}." for b in case.breaches), case.got.explanation]),
            )
            for case in cases
        ]
        return cls(
            scenario=scenario.scenario,
            cases=cases,
            routes=routes,
            reasons=reasons,
            violations=[limit.detail for limit in coverage if not limit.held],
            expectations=[*contracts, *coverage],
        )

    @property
    def exit_code(self) -> int:
        """1 for a violated expectation, which takes precedence over an incomplete run."""
        return (
            super().exit_code if all(expectation.held for expectation in self.expectations) else 1
        )

    def format_lines(self) -> list[str]:
        """Return the summary in grounded-judge-gate's format, which CI scripts match on."""
        final_routes = Counter("review" if c.got.is_deferred else c.got.route for c in self.cases)
        failed_cases = [case for case in self.cases if case.breaches]
        score = f"{len(self.cases) - len(failed_cases)}/{len(self.cases)}"
        outcome, matched = (
            "FAIL" if failed_cases else "PASS",
            "verdict+route+grounding matched contract",
        )
        lines = [
            f"scenario: {self.scenario}   cases: {len(self.cases)}",
            f"route=authority: {final_routes[Route.AUTHORITY]}   "
            f"route=judge: {final_routes[Route.JUDGE]}   manual_review: {final_routes['review']}",
            f"{outcome} {'cases    ' * bool(self.violations)}{score} ({matched})",
        ]
        for case in failed_cases:
            lines += [f"  {case.got.id}: {'; '.join(case.breaches)}", f"    {case.got.explanation}"]
        if self.violations:
            lines.append(f"FAIL coverage {len(self.violations)} aggregate violation(s)")
        lines += [f"  {violation}" for violation in self.violations]
        if recording := self.recording:
            lines.append(
                f"recorded: {len(recording.recorded)}   kept: {recording.kept}   "
                f"in {recording.fixture}"
            )
        return lines

    def list_observations(self) -> dict[str, list[Observation]]:
        observations = [
            Observation(case.got.id, float(not case.breaches), compute_digest(case.got.response))
            for case in self.cases
        ]
        return {"contract held": observations}

    def sheets(self) -> dict[str, list[Row]]:
        rows: list[Row] = [
            {
                "id": case.got.id,
                "answer": case.got.response,
                "held": not case.breaches,
                **{name: getattr(case.got, name) for name in CaseExpectation.model_fields},
                **{f"expected_{k}": v for k, v in case.expected.model_dump(mode="json").items()},
            }
            for case in self.cases
        ]
        return {"cases": rows}

    def list_findings(self) -> list[Finding]:
        passed_count = sum(not case.breaches for case in self.cases)
        counts = {"passed_count": passed_count, "case_count": len(self.cases)}
        totals = [Finding("violation", "bad", {"detail": detail}) for detail in self.violations]
        return [
            Finding("cases", "good" if passed_count == len(self.cases) else "bad", counts),
            *(totals or [Finding("totals_met", "good")]),
        ]

    def build_views(self) -> list[View]:
        findings = render_findings(self.list_findings(), MESSAGES)
        columns = ("Case", "Answer", "Verdict", "Route", "Reason", "Grounded", "Contract")
        blocks = [
            TableBlock("Cases", columns, [_build_cells(case) for case in self.cases]),
            TableBlock("Routes entered", ("Route", "Cases"), list(self.routes.items())),
            TableBlock("Reasons", ("Reason", "Cases"), list(self.reasons.items())),
        ]
        items = ItemList(
            "Answers", [build_answer_item(case.got, case.got.id) for case in self.cases]
        )
        return [View(f"Scenario {self.scenario}", findings, blocks, [items])]


def _build_cells(case: CaseResult) -> list[Cell]:
    got = case.got
    outcome = f"FAIL: {'; '.join(case.breaches)}" if case.breaches else "PASS"
    expectation = AnnotatedCell(outcome, [got.id], "bad" if case.breaches else "good")
    return [
        got.id,
        got.response,
        got.verdict,
        got.route,
        got.reason,
        got.grounded or "",
        expectation,
    ]


def _check_case(case: ScenarioCase, scenario: Scenario, outcome: GradingOutcome) -> CaseResult:
    got = DeferredAnswer.from_grade(
        case.id, scenario.build_grading_case(case), outcome.graded, outcome.calls
    )
    return CaseResult(
        expected=case.expect, got=got, breaches=_find_violations(case.expect, outcome.graded)
    )


def _find_violations(expectation: CaseExpectation, graded: Graded) -> list[str]:
    pairs: dict[str, tuple[str | None, str | None]] = {
        "verdict": (expectation.verdict, graded.verdict),
        "route": (expectation.route, graded.route),
        "grounded": (expectation.grounded, graded.grounded),
        "reason": (expectation.reason or graded.reason, graded.reason),
    }
    return [
        f"{name} is {_format_value(got)}, expected {_format_value(expected)}"
        for name, (expected, got) in pairs.items()
        if _format_value(expected) != _format_value(got)
    ]


def _format_value(value: str | None) -> str:
    return f"'{value.strip()}'" if value and value.strip() else "absent"


def _check_totals(
    totals: TotalsExpectation, routes: Counter[str], reasons: Counter[str]
) -> list[Expectation]:
    minimums = [
        Expectation(
            name=f"route_min {route}",
            held=routes[route] >= minimum,
            detail=f"route '{route}' taken by {routes[route]} case(s), contract requires at least "
            f"{minimum}{'' if routes[route] else ': that branch was not exercised'}",
        )
        for route, minimum in totals.route_min.items()
    ]
    return minimums + [
        Expectation(
            name=f"reason_max {reason}",
            held=reasons[reason] <= maximum,
            detail=f"reason '{reason}' given for {reasons[reason]} case(s), contract allows at "
            f"most {maximum}",
        )
        for reason, maximum in totals.reason_limits.items()
    ]
