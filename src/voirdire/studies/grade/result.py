"""The result of `grade`: the counts, and the answers that the rules did not decide."""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Literal, Self

from voirdire.answers.decision import Verdict
from voirdire.core.errors import InvalidInputError
from voirdire.core.records import (
    DecisionTable,
    Passage,
    ReviewDecision,
    ReviewQuestion,
    get_majority_choice,
)
from voirdire.core.storage import REPORT_FILE, RESULT_FILE
from voirdire.data.rows import read_rows
from voirdire.grading.records import DeferredAnswer, Route
from voirdire.grading.totals import GradeTotals
from voirdire.report.result import Result, Row
from voirdire.report.shapes import (
    AnnotatedCell,
    Block,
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
from voirdire.stats.clusters import Observation, assign_clusters

MAX_LISTED_ANSWERS = 1000
RUN_SUFFIX = ".run"

_FORMAT_1_COLUMNS = (
    *("id", "verdict", "route", "reason", "value", "span", "doubt", "grounded", "explanation"),
    "final",
)

_SEVERITIES: dict[str, Severity] = {Verdict.ACCEPT: "good", Verdict.REJECT: "bad"}
_SCORES: dict[str, float] = {Verdict.ACCEPT: 1.0, Verdict.REJECT: 0.0}

MESSAGES = {
    # `GradeTotals` formats these, because the command prints them without importing this module.
    "totals": MessageTemplate("answers", "{sentence}"),
    "review": MessageTemplate(
        "next", "Decide the {count:,} still deferred: `voirdire review RUN`."
    ),
}


class GradeResult(Result):
    study: Literal["grade"] = "grade"
    source: str
    output: str
    """The graded file. It holds every row, and this result does not."""
    grades_file: str | None = None
    """The name of the run directory's own copy of the graded file. Format 1 has none."""
    digests_file: str | None = None
    """The name of the file with a checksum of each row's question and gold. Format 1 has none."""
    tally: GradeTotals
    referrals: list[DeferredAnswer] = []
    by_people: dict[int, str] = {}
    """Index in `referrals` -> the verdict that people settled on."""

    def relocate(self, run_directory: Path) -> Self:
        # The stored path is not reliable: after a copy it names the original's graded file.
        if (sibling := self._find_sibling(run_directory)) is not None:
            output = str(sibling)
        elif self.grades_file:
            output = str(run_directory.absolute() / self.grades_file)
        elif Path(self.output + RUN_SUFFIX, RESULT_FILE).exists():
            output = str(run_directory.absolute()).removesuffix(RUN_SUFFIX)
        else:
            output = self.output
        return super().relocate(run_directory).model_copy(update={"output": output})

    def list_attachments(self) -> list[str]:
        return [name for name in (self.grades_file, self.digests_file) if name]

    def get_decision_table(self) -> DecisionTable | None:
        if not (self.run and (path := self._find_sibling(Path(self.run.folder)))):
            return None
        return DecisionTable(path, "final", self._iterate_rows_with_questions)

    def rows(self) -> list[Row]:
        return [row for row, _ in self._iterate_rows()]

    def list_observations(self) -> dict[str, list[Observation]]:
        rows = [(str(row["id"]), _SCORES.get(str(row["final"]))) for row, _ in self._iterate_rows()]
        if not (self.run and self.digests_file):
            return {"accuracy": [Observation(*row) for row in rows]}
        path = Path(self.run.folder, self.digests_file)
        if not path.is_file():
            raise InvalidInputError("is missing; grade the table again to restore it", file=path)
        digests = array("Q", path.read_bytes())
        questions = [digest >> 32 or None for digest in digests]
        ids, scores = zip(*rows, strict=True)
        clusters = assign_clusters(ids, questions, ignore_constant=len(set(digests)) > 1)
        # Row numbers change when a table is reordered, so such rows pair by question and gold.
        is_numbered = all(id_ == str(number) for number, id_ in enumerate(ids, 1))
        text_digests = digests if is_numbered and all(questions) else [None] * len(ids)
        columns = (ids, scores, digests, clusters, text_digests)
        return {"accuracy": list(map(Observation, *columns, strict=True))}

    def sheets(self) -> dict[str, list[Row]]:
        rows: list[Row] = [
            {
                **asdict(answer),
                "gold": " | ".join(answer.gold),
                "calls": len(answer.calls),
                "final": self.by_people.get(index, answer.verdict),
            }
            for index, answer in enumerate(self.referrals)
        ]
        return {"referrals": rows}

    def list_questions(self) -> list[ReviewQuestion]:
        return [build_review_question(answer) for answer in self.referrals if answer.is_deferred]

    def apply_decisions(self, decisions: Mapping[str, Sequence[ReviewDecision]]) -> Self:
        by_people = {
            index: choice
            for index, answer in enumerate(self.referrals)
            if answer.is_deferred
            and (choice := get_majority_choice(decisions.get(build_review_question(answer).id, ())))
        }
        tally = self.tally.apply_review(by_people.values())
        return self.model_copy(update={"by_people": by_people, "tally": tally})

    def list_findings(self) -> list[Finding]:
        sentences = [self.tally.format_headline(), *self.tally.format_lines()]
        findings = [Finding("totals", values={"sentence": sentence}) for sentence in sentences]
        if self.tally.pending_count:
            findings.append(Finding("review", "unsure", {"count": self.tally.pending_count}))
        return findings

    def build_views(self) -> list[View]:
        tally = self.tally
        deferred, rescued = (
            self._select_referrals(deferred=True),
            self._select_referrals(deferred=False),
        )
        shares = {"Accepted": Verdict.ACCEPT, "Rejected": Verdict.REJECT}
        shares["Deferred"] = Verdict.NEEDS_MANUAL_REVIEW
        rates = {name: tally.estimate_rate(tally.verdicts[v]) for name, v in shares.items()}
        blocks: list[Block] = [
            IntervalChart("The rules' verdicts", {"Share of all answers": rates}),
            self._build_shares_table(
                "Verdicts", tally.verdicts, deferred, lambda answer: answer.verdict
            ),
            self._build_shares_table(
                "Causes of deferral", tally.deferred_for, deferred, lambda answer: answer.cause
            ),
            self._build_item_list("Deferred answers", deferred, tally.deferred),
        ]
        details: list[Block] = [
            self._build_item_list("Rescued by the judge", rescued, tally.fallback_accept_count),
            self._build_shares_table(
                "Reasons", tally.reasons, deferred | rescued, lambda answer: answer.reason
            ),
        ]
        return [
            View(
                f"Grades for {self.source}",
                render_findings(self.list_findings(), MESSAGES),
                blocks,
                details,
            )
        ]

    def _find_sibling(self, run_directory: Path) -> Path | None:
        """Return the graded file OUT if `run_directory` is OUT.run and this is its main result."""
        path = run_directory.absolute()
        is_main_result = self.run is None or self.run.report_file == REPORT_FILE
        if is_main_result and path.suffix == RUN_SUFFIX and path.with_suffix("").is_file():
            return path.with_suffix("")
        return None

    def _iterate_rows_with_questions(self) -> Iterator[tuple[Row, ReviewQuestion | None]]:
        for row, index in self._iterate_rows():
            yield row, None if index is None else build_review_question(self.referrals[index])

    def _iterate_rows(self) -> Iterator[tuple[Row, int | None]]:
        """Yield each row with its current `final`, and its index in `referrals` if deferred."""
        has_copy = bool(self.run and self.grades_file)
        path = Path(self.run.folder, self.grades_file) if self.run and self.grades_file else None
        path = path or Path(self.output)
        if not path.is_file():
            cause = "no longer holds this result's grades: it was moved, or graded again"
            raise InvalidInputError(cause, file=path)
        # The copy is in the original order. A format 1 file may have been sorted since.
        indexes: dict[str, deque[int]] = defaultdict(deque)
        for index, answer in enumerate(self.referrals):
            if answer.is_deferred:
                indexes["" if has_copy else answer.id].append(index)
        verdict_counts: Counter[str] = Counter()
        for _, stored_row in read_rows(path, default_format=".jsonl"):
            row = (
                stored_row if has_copy else {key: stored_row.get(key) for key in _FORMAT_1_COLUMNS}
            )
            verdict_counts[verdict := str(row.get("verdict"))] += 1
            candidates = indexes.get("" if has_copy else str(row["id"]))
            if verdict == Verdict.NEEDS_MANUAL_REVIEW and candidates:
                index = candidates.popleft()
                yield row | {"final": self.by_people.get(index, verdict)}, index
            else:
                yield row | {"final": verdict}, None
        if verdict_counts != Counter(self.tally.verdicts):
            raise InvalidInputError("does not hold the verdicts that this run counted", file=path)

    def _select_referrals(self, *, deferred: bool) -> dict[int, DeferredAnswer]:
        selected = (pair for pair in enumerate(self.referrals) if pair[1].is_deferred == deferred)
        return dict(islice(selected, MAX_LISTED_ANSWERS))

    def _build_shares_table(
        self,
        title: str,
        counts: Mapping[str, int],
        referrals: Mapping[int, DeferredAnswer],
        get_name: Callable[[DeferredAnswer], str],
    ) -> TableBlock:
        rows = []
        for name, count in counts.items():
            ids = [str(index) for index, answer in referrals.items() if get_name(answer) == name]
            rows.append(
                (name.replace("_", " "), AnnotatedCell(self.tally.estimate_rate(count), ids))
            )
        return TableBlock(title, ("", "Share of all answers"), rows)

    def _build_item_list(
        self, title: str, referrals: Mapping[int, DeferredAnswer], total: int
    ) -> ItemList:
        items = [
            build_answer_item(answer, str(i), self.by_people.get(i))
            for i, answer in referrals.items()
        ]
        note = f"The first {MAX_LISTED_ANSWERS:,} of {total:,}; referrals.csv has them all."
        return ItemList(title, items, note if total > MAX_LISTED_ANSWERS else "")


def build_review_question(answer: DeferredAnswer) -> ReviewQuestion:
    """Return the question that a person decides for a deferred `answer`."""
    choices = [str(Verdict.ACCEPT), str(Verdict.REJECT)]
    prompt = "Does the reply give the gold answer?"
    passages = _build_passages(answer)
    return ReviewQuestion("deferred", answer.id, prompt, passages, choices, answer.explanation)


def build_answer_item(answer: DeferredAnswer, item_id: str, decision: str | None = None) -> Item:
    """Return the report's item for `answer`, with a person's `decision` if there is one."""
    facts = {
        "verdict": None if answer.is_deferred else answer.verdict,
        "reason": answer.reason if answer.route == Route.JUDGE else answer.cause,
        "judge proposed": answer.grounded,
        "person decided": decision,
    }
    return Item(
        item_id,
        f"{answer.id}: {answer.explanation}",
        _SEVERITIES.get(decision or answer.verdict, "unsure"),
        {name: fact for name, fact in facts.items() if fact},
        _build_passages(answer),
        answer.calls,
    )


def _build_passages(answer: DeferredAnswer) -> list[Passage]:
    return [
        *([Passage("Question", answer.question)] if answer.question else []),
        Passage("Reply", answer.response, [answer.span] if answer.span else []),
        Passage("Gold", "\n".join(answer.gold)),
    ]
