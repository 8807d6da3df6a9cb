"""The append-only log of review events, and the current decisions that follow from it."""

import getpass
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from voirdire.core.errors import InvalidInputError, StorageError
from voirdire.core.records import ReviewDecision, ReviewQuestion, get_majority_choice
from voirdire.core.storage import DECISIONS_FILE

LOCK_TIMEOUT = 20  # seconds

Action = Literal["decide", "break_tie", "withdraw", "reveal"]

# Index N upgrades format N to format N + 1.
_MIGRATIONS = [
    [
        """CREATE TABLE decisions (
            position INTEGER PRIMARY KEY,
            question TEXT NOT NULL,
            queue TEXT NOT NULL,
            subject TEXT NOT NULL,
            machine TEXT,
            choice TEXT,
            who TEXT NOT NULL,
            decided_at TEXT NOT NULL,
            note TEXT NOT NULL
        )"""
    ],
    [
        "ALTER TABLE decisions ADD COLUMN content TEXT",
        "ALTER TABLE decisions ADD COLUMN action TEXT",
    ],
]
FORMAT = len(_MIGRATIONS)


@dataclass(frozen=True, slots=True)
class NewEvent:
    """A reviewer's action, to be appended to the log."""

    question: ReviewQuestion
    action: Action
    reviewer: str
    choice: str | None = None
    note: str = ""
    thread_id: str | None = None
    """The id that the question's earlier events are stored under. The default is its own."""


@dataclass(frozen=True, slots=True)
class Event:
    """A row of the log."""

    position: int
    question_id: str
    choice: str | None
    reviewer: str
    timestamp: str
    note: str
    content_id: str | None = None
    """None in a format 1 row until `link_content` finds its question."""
    action: Action | None = None
    """None in a format 1 row, which is a decision or, without a `choice`, a withdrawal."""


def get_default_reviewer() -> str:
    """Return the login name of the current user."""
    try:
        return getpass.getuser()
    except KeyError, OSError:
        raise InvalidInputError(
            "this account has no name to store decisions under: give `who`"
        ) from None


def match_choice(text: str, question: ReviewQuestion) -> str | None:
    """Return the choice of `question` that `text` spells, ignoring case and number format."""
    if text in question.choices:
        return text
    return {_normalize(choice): choice for choice in question.choices}.get(_normalize(text))


def _normalize(choice: str) -> str | float:
    words = " ".join(unicodedata.normalize("NFKC", choice).replace("_", " ").casefold().split())
    try:
        return float(words)  # pandas writes 4 as 4.0 in a column that has blanks
    except ValueError:
        return words


def append_events(run_directory: Path, events: Sequence[NewEvent]) -> None:
    """Store all of `events` or none. They are on disk when this returns."""
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    with _open_transaction(run_directory) as database:
        database.executemany(
            "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (_build_row(event, timestamp) for event in events),
        )


def read_events(run_directory: Path) -> list[Event]:
    """Return every event in `run_directory`, oldest first, without modifying the log."""
    if not (run_directory / DECISIONS_FILE).exists():
        return []
    with _open_database(run_directory) as database:
        if not (version := _get_format(database)):  # the first writer has not committed
            return []
        columns = "position, question, choice, who, decided_at, note"
        if version > 1:
            columns += ", content, action"
        rows = database.execute(f"SELECT {columns} FROM decisions ORDER BY position")
        return [Event(*row) for row in rows]


def link_content(run_directory: Path, content_ids: Mapping[int, str]) -> None:
    """Add content ids to format 1 rows. `content_ids` is keyed by `Event.position`."""
    with _open_transaction(run_directory) as database:
        database.executemany(
            "UPDATE decisions SET content = ?2 WHERE position = ?1", content_ids.items()
        )


def _build_row(event: NewEvent, timestamp: str) -> list[str | None]:
    question = event.question
    values = [event.thread_id or question.id, question.queue, question.subject, question.machine]
    values += [
        event.choice,
        event.reviewer,
        timestamp,
        event.note,
        question.content_id,
        event.action,
    ]
    return [value and value.encode("utf-8", "backslashreplace").decode() for value in values]


def _get_format(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def _open_transaction(run_directory: Path) -> Iterator[sqlite3.Connection]:
    with _open_database(run_directory) as database:
        database.execute("BEGIN IMMEDIATE")
        for migration in _MIGRATIONS[_get_format(database) :]:
            for statement in migration:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {FORMAT}")
        yield database
        database.execute("COMMIT")


@contextmanager
def _open_database(run_directory: Path) -> Iterator[sqlite3.Connection]:
    path = run_directory / DECISIONS_FILE
    try:
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT, isolation_level=None)) as database:
            if (version := _get_format(database)) > FORMAT:
                cause = f"is in format {version}, and this voirdire reads up to {FORMAT}"
                raise InvalidInputError(f"{cause}. Upgrade voirdire.", file=path)
            yield database
    except sqlite3.OperationalError as error:
        raise StorageError(f"{path}: {error}. Earlier decisions are untouched.") from error
    except sqlite3.DatabaseError as error:
        raise InvalidInputError(
            f"is damaged ({error}); restore it from a copy", file=path
        ) from error


class ReviewerVote(NamedTuple):
    """A decision with its position in the event log. Votes sort oldest first."""

    position: int
    decision: ReviewDecision


@dataclass
class QuestionState:
    """The outcome of all events on one question."""

    question: ReviewQuestion
    votes: dict[str, ReviewerVote] = field(default_factory=dict)
    """Each reviewer's latest decision that was not withdrawn."""
    votes_at_reveal: dict[str, ReviewerVote | None] = field(default_factory=dict)
    """For each reviewer who revealed the machine's verdict, their decision at that time."""
    tie_break: ReviewerVote | None = None
    past_choices: set[str] = field(default_factory=set)
    """Every choice that was ever made, including withdrawn ones."""

    def list_counted_votes(self) -> list[ReviewerVote]:
        """Return the votes that statistics use, oldest first, with any tie-break last.

        A blind decision stays counted after a reveal. Labels that are revised only where the
        judge disagrees would overstate its accuracy, and so would dropping those labels.
        """
        blind_votes = {name: vote for name, vote in self.votes_at_reveal.items() if vote}
        return [*sorted((self.votes | blind_votes).values()), *filter(None, [self.tie_break])]

    def list_decisions(self) -> list[ReviewDecision]:
        """Return the decisions of `list_counted_votes`."""
        return [vote.decision for vote in self.list_counted_votes()]

    def get_latest_vote(self, reviewer: str) -> ReviewerVote | None:
        """Return the vote that an undo by `reviewer` would withdraw."""
        if self.tie_break and self.tie_break.decision.who == reviewer:
            return self.tie_break
        return self.votes.get(reviewer)

    @property
    def is_tied(self) -> bool:
        # Spot checks are reported for each reviewer, so they need no majority.
        decisions = self.list_decisions()
        return (
            self.question.queue != "spot_check"
            and bool(decisions)
            and not get_majority_choice(decisions)
        )

    def apply_event(self, event: Event) -> None:
        """Update the state with the next `event` on this question."""
        reviewer, previous = event.reviewer, self.votes.get(event.reviewer)
        if event.action == "reveal":
            self.votes_at_reveal.setdefault(reviewer, previous)
            return
        if event.choice is None or event.choice not in self.question.choices:
            if self.tie_break and self.tie_break.decision.who == reviewer:
                self.tie_break = None
            else:
                self.votes.pop(reviewer, None)
            if event.action is None:  # the format 1 page revealed every verdict before an undo
                self.votes_at_reveal.setdefault(reviewer, None)
            return

        self.past_choices.add(event.choice)
        is_tie_break = event.action == "break_tie"
        is_blind = self.question.blind and reviewer not in self.votes_at_reveal
        if previous and not is_tie_break:
            # Revised without an undo, so in a spreadsheet, after an import printed the results.
            is_blind &= previous.decision.blind and previous.decision.choice == event.choice
        decision = ReviewDecision(
            self.question.id,
            event.choice,
            reviewer,
            event.timestamp,
            event.note,
            blind=is_blind,
            tie_break=is_tie_break,
        )
        if is_tie_break:
            self.tie_break = ReviewerVote(event.position, decision)
            return
        self.votes[reviewer] = ReviewerVote(event.position, decision)
        if not previous or previous.decision.choice != event.choice:
            self.tie_break = None  # it decided between the earlier votes


class History:
    """The review events of `run_directory`, matched to `questions` by content.

    Events form one thread for each question id that they were first stored under. A thread belongs
    to the question with that id or, once rows have been renumbered, to a question with the same
    content. Duplicate rows have separate threads, so a decision is never counted twice.
    """

    def __init__(self, run_directory: Path, questions: Iterable[ReviewQuestion]) -> None:
        self._run_directory = run_directory
        self.states: dict[str, QuestionState] = {}
        """By `Question.id`, for the questions that have events."""
        self._thread_ids: dict[str, str] = {}
        threads: dict[str, list[Event]] = defaultdict(list)
        for event in read_events(run_directory):
            threads[event.question_id].append(event)
        for question, thread_id in _match_threads(threads, questions) if threads else ():
            self._thread_ids[question.id] = thread_id
            state = self.states[question.id] = QuestionState(question)
            for event in threads[thread_id]:
                is_swapped = event.content_id not in (None, question.content_id)
                choice = event.choice and question.sides.get(event.choice, event.choice)
                state.apply_event(replace(event, choice=choice) if is_swapped else event)

    def get_state(self, question: ReviewQuestion) -> QuestionState:
        """Return the state of `question`, which is empty if it has no events."""
        return self.states.get(question.id) or QuestionState(question)

    def append_events(self, events: Iterable[NewEvent]) -> None:
        """Store `events`, each in the thread of its question. `states` is not updated."""
        append_events(
            self._run_directory,
            [replace(event, thread_id=self._thread_ids.get(event.question.id)) for event in events],
        )


def _match_threads(
    threads: Mapping[str, Sequence[Event]], questions: Iterable[ReviewQuestion]
) -> list[tuple[ReviewQuestion, str]]:
    """Pair each thread with at most one question: by id if possible, else by content in order."""
    threads_by_content_id: dict[str, dict[str, None]] = defaultdict(dict)
    for thread_id, events in threads.items():
        for event in events:
            if event.content_id:
                threads_by_content_id[event.content_id][thread_id] = None

    matches: dict[str, ReviewQuestion] = {}
    renumbered: dict[str, tuple[ReviewQuestion, list[str]]] = {}
    for question in questions:
        if (question_id := question.id) in threads:
            matches[question_id] = question
            continue
        thread_ids = list(threads_by_content_id.get(question.content_id, ()))
        if question.sides:
            thread_ids += threads_by_content_id.get(question.swap_sides().content_id, ())
        if thread_ids:
            renumbered[question_id] = question, thread_ids
    for question, thread_ids in renumbered.values():
        if free_id := next((id_ for id_ in thread_ids if id_ not in matches), None):
            matches[free_id] = question
    return [(question, thread_id) for thread_id, question in matches.items()]
