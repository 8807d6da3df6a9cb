"""One reviewer's queue of questions, and its export to and import from a spreadsheet."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import QUEUE_NAMES, Queue, ReviewQuestion
from voirdire.core.storage import RESULT_FILE, get_format_suffix, write_rows
from voirdire.data.rows import is_blank, read_rows
from voirdire.report.result import Row
from voirdire.report.run_directory import load_result, locate_run_directory
from voirdire.review.store import History, NewEvent, QuestionState, match_choice

FORMATS = (".xlsx", ".csv", ".tsv", ".jsonl", ".json")
# Without a prefix, a spreadsheet would read an id such as 1234e56 as a number.
QUESTION_PREFIX, TIE_PREFIX = "q-", "t-"


@dataclass(frozen=True)
class QueueSnapshot:
    """A snapshot of a run's questions for one reviewer, by the key that pages and sheets show."""

    questions: dict[str, ReviewQuestion]
    states: dict[str, QuestionState]
    """Only for questions that have events."""
    pending: dict[str, ReviewQuestion]
    ties: dict[str, QuestionState]
    """The pending questions that this reviewer has decided, and that need a tie-break."""

    def count_pending(self) -> dict[Queue, int]:
        """Return the number of pending questions of each kind."""
        return dict(Counter(question.queue for question in self.pending.values()))

    @property
    def has_pending_blind_question(self) -> bool:
        return any(question.blind for question in self.pending.values())


class ReviewSession:
    """A reviewer's access to a run. It follows the run's result when the study is run again.

    Args:
        run_directory: The directory that holds the result and the decisions.
        reviewer: The name that is stored with each event.
        second_opinion: Also ask the questions that only other reviewers have decided.
    """

    def __init__(self, run_directory: Path, reviewer: str, *, second_opinion: bool = False) -> None:
        self.run_directory = run_directory
        self.reviewer = reviewer
        self._second_opinion = second_opinion
        self._result_version: tuple[int, int, int] | None = None
        self._questions: dict[str, ReviewQuestion] = {}
        self._keys_by_id: dict[str, str] = {}
        # By the key that each pair has in a sheet that was exported with its sides exchanged.
        self._swapped_questions: dict[str, ReviewQuestion] = {}

    def load_history(self) -> History:
        """Return the events on the current result's questions."""
        self._reload_if_changed()
        return History(self.run_directory, self._questions.values())

    def load_queue(self) -> QueueSnapshot:
        """Return the queue for the current result and decisions."""
        states = {
            self._keys_by_id[question_id]: state
            for question_id, state in self.load_history().states.items()
        }
        pending = {
            key: question
            for key, question in self._questions.items()
            if key not in states or self._is_pending(states[key])
        }
        ties = {
            key: state
            for key, state in states.items()
            if state.is_tied and self.reviewer in state.votes
        }
        return QueueSnapshot(self._questions, states, pending, ties)

    def build_decision(
        self, key: str, text: str, reviewer: str, note: str = "", *, tie_break: bool = False
    ) -> NewEvent:
        """Validate a decision without storing it.

        Args:
            key: The id of the question, from the page or a sheet.
            text: The choice, in any letter case.
            reviewer: Who made the decision.
            note: The reviewer's comment.
            tie_break: Whether the decision settles a tie between reviewers.
        """
        question = self._find_question(key)
        if (choice := match_choice(text, question)) is None:
            raise InvalidInputError(
                f"{text!r} is not a choice here. {suggest_name(text, question.choices)}"
            )
        if key not in self._questions and key in self._swapped_questions:
            choice = question.sides.get(choice, choice)
        return NewEvent(question, "break_tie" if tie_break else "decide", reviewer, choice, note)

    def decide(self, key: str, choice: str, note: str = "", *, tie_break: bool = False) -> None:
        """Store this reviewer's decision. The parameters are those of `build_decision`."""
        event = self.build_decision(key, choice, self.reviewer, note, tie_break=tie_break)
        self.load_history().append_events([event])

    def withdraw(self, key: str) -> None:
        """Withdraw this reviewer's latest decision on the question `key`."""
        event = NewEvent(self._find_question(key), "withdraw", self.reviewer)
        self.load_history().append_events([event])

    def reveal_verdicts(self, keys: Iterable[str]) -> None:
        """Record that this reviewer sees the machine's verdicts on the questions `keys`."""
        history = self.load_history()
        events = [
            NewEvent(question, "reveal", self.reviewer)
            for question in map(self._find_question, keys)
            if question.blind and self.reviewer not in history.get_state(question).votes_at_reveal
        ]
        if events:
            history.append_events(events)

    def _is_pending(self, state: QuestionState) -> bool:
        if state.is_tied or not (state.votes or state.tie_break):
            return True
        return self._second_opinion and state.get_latest_vote(self.reviewer) is None

    def _find_question(self, key: str) -> ReviewQuestion:
        self._reload_if_changed()
        key = self._keys_by_id.get(key, key)  # format 1 sheets hold `Question.id`
        if (question := self._questions.get(key) or self._swapped_questions.get(key)) is None:
            raise InvalidInputError(
                f"this run asks no such question ({key!r}); its text may have changed since, or a "
                f"run on another table replaced {self.run_directory}. Repeat the original run"
            )
        return question

    def _reload_if_changed(self) -> None:
        status = (locate_run_directory(self.run_directory) / RESULT_FILE).stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if version == self._result_version:
            return
        questions = {
            question.id: question for question in load_result(self.run_directory).list_questions()
        }
        keys = _build_keys(questions.values())
        self._questions = dict(zip(keys, questions.values(), strict=True))
        self._keys_by_id = dict(zip(questions, keys, strict=True))
        pairs = [question for question in questions.values() if question.sides]
        swapped_keys = _build_keys(question.swap_sides() for question in pairs)
        self._swapped_questions = dict(zip(swapped_keys, pairs, strict=True))
        self._result_version = version


def _build_keys(questions: Iterable[ReviewQuestion]) -> list[str]:
    """Return ids for the page and sheets that survive renumbering: content and occurrence."""
    counts: Counter[str] = Counter()
    keys = []
    for question in questions:
        counts[content_id := question.content_id] += 1
        keys.append(f"{content_id}-{counts[content_id]}" if counts[content_id] > 1 else content_id)
    return keys


def hide_machine_output(question: ReviewQuestion) -> ReviewQuestion:
    """Return `question` without its subject, verdict and the judge's quotes, if it is blind."""
    if not question.blind:
        return question
    passages = [replace(passage, quotes=()) for passage in question.passages]
    return replace(question, subject="", machine=None, passages=passages)


def export_questions(session: ReviewSession, path: Path) -> int:
    """Write the pending questions of `session` to the new file `path`, and return their count."""
    if get_format_suffix(path) not in FORMATS:
        raise InvalidInputError(f"needs one of the suffixes {', '.join(FORMATS)}", file=path)
    if path.exists():
        raise InvalidInputError(
            "already exists, and may hold decisions. Choose another name.", file=path
        )
    queue = session.load_queue()
    rows = [
        _build_row(key, hide_machine_output(question), queue.ties.get(key))
        for key, question in queue.pending.items()
    ]
    if rows:
        write_rows(path, rows)
    return len(rows)


def _build_row(key: str, question: ReviewQuestion, tie: QuestionState | None) -> Row:
    row: Row = {
        "id": (TIE_PREFIX if tie else QUESTION_PREFIX) + key,
        "queue": QUEUE_NAMES[question.queue],
        "subject": question.subject,
        "machine": question.machine or "",
        "question": question.prompt,
        "choices": " | ".join(question.choices),
        "decision": "",
        "note": "",
        "who": "",
    }
    texts = []
    for passage in question.passages:
        if passage.before is not None:
            texts.append(f"{passage.label}, before:\n{passage.before}")
        texts.append(f"{passage.label}:\n{passage.text}")
    row |= {f"text {number}": text for number, text in enumerate(texts, 1)}
    if tie:
        row["tie"] = "\n".join(
            f"{decision.who}: {decision.choice}" + (f" ({decision.note})" if decision.note else "")
            for decision in tie.list_decisions()
        )
    return row


def import_decisions(session: ReviewSession, path: Path) -> int:
    """Store the new decisions in the sheet `path`, or none if any row is invalid.

    Args:
        session: The run, and the reviewer of rows whose `who` cell is blank.
        path: A sheet with the columns `id` and `decision`.

    Returns:
        The number of decisions stored.
    """
    events: dict[tuple[str, str], NewEvent] = {}
    for location, row in read_rows(path, required=["id", "decision"], optional=["note", "who"]):
        row_id, choice, note, reviewer = (
            _read_cell(row.get(column)) for column in ("id", "decision", "note", "who")
        )
        if not choice:
            continue
        row_id, reviewer = row_id.lower(), reviewer or session.reviewer
        key = row_id.removeprefix(QUESTION_PREFIX).removeprefix(TIE_PREFIX)
        try:
            event = session.build_decision(
                key, choice, reviewer, note, tie_break=row_id.startswith(TIE_PREFIX)
            )
        except InvalidInputError as error:
            raise InvalidInputError(str(error), file=path, location=location) from None
        if events.setdefault((row_id, reviewer), event).choice != event.choice:
            cause = f"{reviewer} decides this question differently in an earlier row"
            raise InvalidInputError(cause, file=path, location=location)
    if not events:
        raise InvalidInputError("has nothing in its 'decision' column", file=path)

    history = session.load_history()
    new_events = [event for event in events.values() if not _is_stored(event, history)]
    history.append_events(new_events)
    return len(new_events)


def _is_stored(event: NewEvent, history: History) -> bool:
    state = history.get_state(event.question)
    vote = state.tie_break if event.action == "break_tie" else state.votes.get(event.reviewer)
    if vote is None:
        return False
    stored = vote.decision
    return (stored.who, stored.choice, stored.note) == (event.reviewer, event.choice, event.note)


def _read_cell(cell: object) -> str:
    return "" if is_blank(cell) else unicodedata.normalize("NFC", str(cell).strip())
