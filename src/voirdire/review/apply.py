"""Applying stored decisions to a result, and keeping a run's files up to date with them.

Decisions flow both ways between the store and a decision table, such as a graded file.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from voirdire.core.errors import InvalidInputError, StorageError
from voirdire.core.records import DecisionTable, ReviewDecision, ReviewQuestion, ReviewRecord
from voirdire.core.storage import (
    DECISIONS_FILE,
    LOCK_FILE,
    Manifest,
    StrPath,
    compute_checksum,
    get_format_suffix,
    remove_incomplete_result,
    write_rows,
)
from voirdire.data.rows import read_rows
from voirdire.report.result import Result
from voirdire.report.run_directory import (
    adopt_format_1_files,
    check_run_directory,
    has_better_result,
    load_previous_result,
    load_result,
    publish_staged_files,
    save_incomplete,
    save_result,
)
from voirdire.review import store
from voirdire.review.store import Action, History, NewEvent, get_default_reviewer, match_choice

TableRow = Mapping[str, Any]

_logger = logging.getLogger(__name__)


def find_decisions(
    questions: Iterable[ReviewQuestion], run_directory: StrPath
) -> dict[str, list[ReviewDecision]]:
    """Return the stored decisions on `questions`, by `Question.id`.

    Args:
        questions: Candidates, matched by content. Not consumed if nothing was ever decided.
        run_directory: The directory that holds the decisions. It need not exist.
    """
    states = History(Path(run_directory), questions).states.values()
    return {
        state.question.id: decisions for state in states if (decisions := state.list_decisions())
    }


def apply_decisions[R: Result](result: R, run_directory: StrPath) -> R:
    """Return `result` with the decisions that are stored in `run_directory`."""
    if not Path(run_directory, DECISIONS_FILE).exists():
        return result
    states = History(Path(run_directory), _list_questions(result)).states.values()
    rulings = []
    for state in states:
        question, counted_votes = state.question, state.list_counted_votes()
        for vote in dict.fromkeys([*counted_votes, *state.votes.values()]):
            ruling = ReviewRecord(
                question.queue,
                question.subject,
                question.machine,
                vote.decision,
                superseded=vote not in counted_votes,
                unblinded=question.blind and not vote.decision.blind,
            )
            rulings.append((vote.position, ruling))
    rulings.sort(key=lambda pair: pair[0])
    decisions = {state.question.id: state.list_decisions() for state in states}
    return result.apply_decisions(decisions).model_copy(
        update={"rulings": [ruling for _, ruling in rulings]}
    )


def load_current_result(run_directory: Path) -> Result:
    """Return the result in `run_directory` with every decision made so far.

    This writes only if the graded file has decisions that are not stored yet.
    """
    result = load_result(run_directory)
    if table := result.get_decision_table():
        edits = _find_table_edits(table, Manifest(run_directory))
        if edits.decisions:
            return refresh_result(run_directory)
        if edits.has_other_edits:
            _logger.warning("%s has edits other than decisions; they are ignored.", table.path)
    return apply_decisions(result, run_directory)


def prepare_run_directory(run_directory: Path, output_patterns: Sequence[str]) -> None:
    """Check that a run can be saved in `run_directory`. Call it before any model call.

    Raises:
        InvalidInputError: The run would overwrite a file that is edited or is not voirdire's.
    """
    check_run_directory(run_directory, output_patterns)
    has_unlinked_events = any(not event.content_id for event in store.read_events(run_directory))
    if has_unlinked_events and (previous := load_previous_result(run_directory)):
        _link_format_1_events(previous, run_directory)


def publish_result[R: Result](result: R, run_directory: Path) -> R:
    """Save a new `result` with the decisions in `run_directory`, and return what was saved.

    An incomplete result is saved under other names if it would replace a better one.
    """
    with lock_run_directory(run_directory):
        _link_format_1_events(result, run_directory)
        result = apply_decisions(result, run_directory)
        if has_better_result(run_directory, result):
            return save_incomplete(result, run_directory)
        save_result(result, run_directory)
        publish_staged_files(run_directory)
        remove_incomplete_result(run_directory)
    return result


def refresh_result(run_directory: Path) -> Result:
    """Rewrite the files in `run_directory` with the current decisions, and return its result.

    A file that somebody has edited is left as it is, with a warning.
    """
    # Loaded under the lock, so as not to overwrite a newer run or another reviewer's refresh.
    with lock_run_directory(run_directory):
        stored = load_result(run_directory)
        adopt_format_1_files(run_directory)
        _link_format_1_events(stored, run_directory)
        manifest = Manifest(run_directory)
        table = stored.get_decision_table()
        is_table_writable = table is not None and _import_table_edits(table, manifest)
        result = apply_decisions(stored, run_directory)
        skipped = save_result(result, run_directory, skip_conflicts=True)
        if table and is_table_writable and (run_directory / DECISIONS_FILE).exists():
            rows = (result.get_decision_table() or table).iterate_rows()
            write_rows(table.path, (row for row, _ in rows), manifest=manifest)
        if table and not is_table_writable:
            skipped.append(table.path)
    for path in skipped:
        _logger.warning("%s has been edited, so it was not updated.", path)
    return result


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Exclude other writers of the result in `run_directory` for the duration of the block."""
    try:
        with FileLock(run_directory / LOCK_FILE):
            yield
    except OSError as error:
        raise StorageError(f"{run_directory}: cannot be written ({error.strerror})") from error


def _list_questions(result: Result) -> list[ReviewQuestion]:
    return [*result.list_questions(), *result.list_unsampled_questions()]


def _link_format_1_events(result: Result, run_directory: Path) -> None:
    """Migrate format 1 events, whose key includes the row id, to the content ids of `result`."""
    if events := [event for event in store.read_events(run_directory) if not event.content_id]:
        questions = {question.id: question for question in _list_questions(result)}
        content_ids = {
            event.position: questions[event.question_id].content_id
            for event in events
            if event.question_id in questions
        }
        if content_ids:
            store.link_content(run_directory, content_ids)


@dataclass(frozen=True)
class _TableEdits:
    """What a person changed in the file of a `DecisionTable`."""

    decisions: list[NewEvent] = field(default_factory=list)
    """Typed decisions that are not stored yet."""
    has_other_edits: bool = False
    """Whether rewriting the file would lose anything else."""


def _find_table_edits(table: DecisionTable, manifest: Manifest) -> _TableEdits:
    """Compare the file of `table` with what voirdire last wrote to it.

    Args:
        table: The table of the stored result, before newer decisions are applied.
        manifest: The manifest of the run directory, which also holds the decisions.
    """
    if not manifest.find_conflicts([table.path]):
        return _TableEdits()
    try:
        typed_choices, has_other_edits = _compare_rows(table)
    except InvalidInputError:  # no longer readable as a table
        return _TableEdits(has_other_edits=True)
    history = _load_history(table, manifest)
    decisions = []
    for question, choice in typed_choices:
        state, reviewer = history.get_state(question), get_default_reviewer()
        # A file with other edits is not rewritten, so its cells can repeat superseded decisions.
        if not (has_other_edits and choice in state.past_choices):
            # The cell showed the outcome of any other votes, so the edit overrides them.
            action: Action = "break_tie" if state.votes.keys() - {reviewer} else "decide"
            note = f"Typed into {table.path.name}"
            decisions.append(NewEvent(question, action, reviewer, choice, note))
    return _TableEdits(decisions, has_other_edits)


def _import_table_edits(table: DecisionTable, manifest: Manifest) -> bool:
    """Store the decisions that `_find_table_edits(table, manifest)` finds.

    Returns:
        True if rewriting the file now loses nothing.
    """
    checksum = compute_checksum(table.path)
    edits = _find_table_edits(table, manifest)
    if edits.decisions:
        _load_history(table, manifest).append_events(edits.decisions)
    if not edits.has_other_edits:
        manifest.record(table.path, checksum)
    return not edits.has_other_edits


def _load_history(table: DecisionTable, manifest: Manifest) -> History:
    return History(
        manifest.directory, (question for _, question in table.iterate_rows() if question)
    )


def _compare_rows(table: DecisionTable) -> tuple[list[tuple[ReviewQuestion, str]], bool]:
    """Return the choices typed into the file of `table`, and whether it has any other edit."""
    expected_rows = list(table.iterate_rows())
    columns = list(expected_rows[0][0])
    actual_rows = [
        row for _, row in read_rows(table.path, optional=columns, default_format=".jsonl")
    ]
    has_other_edits = (
        len(actual_rows) != len(expected_rows)
        or any(_format_cell(row[name]) for row in actual_rows for name in row.keys() - columns)
        or _has_annotations(table.path)
    )

    key_columns = [name for name in columns if name != table.column]
    expected_keys = [_build_row_key(row, key_columns) for row, _ in expected_rows]
    actual_keys = [_build_row_key(row, key_columns) for row in actual_rows]
    matches: Sequence[TableRow | None] = actual_rows
    if actual_keys != expected_keys:  # people sort the sheet to find the rows to decide
        counts = Counter(expected_keys) | Counter(actual_keys)
        by_key = dict(zip(actual_keys, actual_rows, strict=True))
        matches = [by_key.get(key) if counts[key] == 1 else None for key in expected_keys]

    choices: dict[str, tuple[ReviewQuestion, str]] = {}
    for (expected, question), actual in zip(expected_rows, matches, strict=True):
        if actual is None:
            has_other_edits = True
        elif (text := _format_cell(actual.get(table.column))) == expected[table.column]:
            continue
        elif question and (choice := match_choice(text, question)):
            has_other_edits |= choices.setdefault(question.id, (question, choice))[1] != choice
        else:
            # Format 1 left the machine's verdict in the cell after a decision.
            has_other_edits |= not (question and text and text in expected.values())
    return list(choices.values()), has_other_edits


def _build_row_key(row: TableRow, columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(_format_cell(row.get(name)) for name in columns)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value)


def _has_annotations(path: Path) -> bool:
    """Return True for a workbook with content that its rows do not hold."""
    if get_format_suffix(path) != ".xlsx":
        return False
    from openpyxl import load_workbook

    sheet, *other_sheets = load_workbook(path).worksheets
    cells = (cell for row in sheet.iter_rows() for cell in row)
    return bool(other_sheets) or any(cell.comment or cell.fill.fill_type for cell in cells)
