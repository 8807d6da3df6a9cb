"""What can be done with a stored run: load, render, compare and review it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.formatting import format_count
from voirdire.core.records import QUEUE_NAMES, Queue
from voirdire.core.storage import (
    DECISIONS_FILE,
    INCOMPLETE_RESULT_FILE,
    REPORT_FILE,
    RESULT_FILE,
    Manifest,
    StrPath,
    copy_file,
    render_csv,
    write_export,
    write_rows,
)
from voirdire.data.eval_logs import is_log, read_log
from voirdire.report import regression
from voirdire.report.regression import RunComparison
from voirdire.report.result import Result
from voirdire.report.run_directory import (
    generate_json_chunks,
    load_result,
    locate_run_directory,
    resolve_output_path,
    save_result,
)
from voirdire.report.text import render_junit, render_markdown
from voirdire.review.apply import apply_decisions, load_current_result, refresh_result
from voirdire.review.session import ReviewSession, export_questions, import_decisions
from voirdire.review.store import get_default_reviewer
from voirdire.runner.execution import run_sync

Format = Literal["html", "markdown", "junit", "csv", "json"]
Run = Result | StrPath

_RENDERERS: dict[str, Callable[[Result], str]] = {
    "html": lambda result: _render_page(result),
    "markdown": render_markdown,
    "junit": render_junit,
    "csv": lambda result: render_csv(result.rows()),
    "json": lambda result: b"".join(generate_json_chunks(result)).decode(),
}
_SUFFIXES: dict[str, Format] = {
    ".html": "html",
    ".htm": "html",
    ".md": "markdown",
    ".xml": "junit",
    ".csv": "csv",
    ".json": "json",
}
_OTHER_SHEETS = (".xlsx", ".tsv", ".jsonl")
_EARLIER_RESULT = "This is an earlier result: the latest run (%s) failed."

_logger = logging.getLogger(__name__)


def load_run(run: StrPath) -> Result:
    """Return the typed result of `run`, a run directory or graded file, with every decision.

    If a later run in that directory failed, the result is marked as incomplete.
    """
    run_directory = _locate_run(run)
    result = load_current_result(run_directory)
    if not (run_directory / INCOMPLETE_RESULT_FILE).exists():
        return result
    reason = _EARLIER_RESULT % INCOMPLETE_RESULT_FILE
    return result.model_copy(update={"incomplete": [*result.incomplete, reason]})


def refresh_run(run: StrPath) -> Result:
    """Render the report and sheets of the stored `run` again, and return its result."""
    return refresh_result(_locate_run(run))


def render_run(run: Run, format: Format = "html") -> str:
    """Return a run as text.

    Args:
        run: A result, a run directory or a graded file.
        format: "html", "markdown", "junit", "csv" or "json".
    """
    if format not in _RENDERERS:
        raise InvalidInputError(
            f"there is no format '{format}'. {suggest_name(format, _RENDERERS)}"
        )
    return _RENDERERS[format](_get_result(run))


def write_run(run: Run, out: StrPath, format: Format | None = None) -> Path:
    """Write a run to a file or a directory, and return the path of the file or page.

    Args:
        run: A result, a run directory or a graded file.
        out: A file, or a directory for the whole run. Only unedited output is replaced.
        format: As for `render_run`. The default follows the suffix of `out`.
    """
    result, path = _get_result(run), Path(out)
    suffix = path.suffix.lower()
    if path.is_dir() and format:
        raise InvalidInputError("is a directory, and `format` writes one file", file=path)
    if path.is_dir() or not (format or suffix):
        _refuse_another_run(result, path)
        save_result(result, path)
        _copy_attachments(result, path)
        return path / REPORT_FILE
    if path.name == RESULT_FILE:
        _refuse_another_run(result, path.parent)
    if format := format or _SUFFIXES.get(suffix):
        write_export(path, _RENDERERS[format](result))
    elif suffix in _OTHER_SHEETS:
        write_rows(path, result.rows(), manifest=Manifest(path.parent))
    else:
        suffixes = ", ".join([*_SUFFIXES, *_OTHER_SHEETS])
        cause = f"has a suffix that names no format. Give `format`, or {suffixes}"
        raise InvalidInputError(cause, file=path)
    return path


def compare_runs(new: Run, old: Run, *, strict: bool = False) -> RunComparison:
    """Pair two runs by item. A regression sets `exit_code` to 1.

    Args:
        new: A result, a run directory, a graded file, or an Inspect AI or promptfoo log.
        old: The baseline, in any of the same forms.
        strict: Count any item that got worse as a regression, not only a significant fall.
    """
    return regression.compare_runs(_load_side(new), _load_side(old), strict=strict)


def _load_side(run: Run) -> regression.RunScores:
    if isinstance(run, Result):
        return regression.RunScores.from_result(
            _get_result(run), str(run.get_run_directory() or run.study)
        )
    if is_log(run):
        return regression.RunScores.from_log(read_log(run), str(run))
    return regression.RunScores.from_result(load_run(run), str(run))


def _render_page(result: Result) -> str:
    from voirdire.report.html import render_page  # Jinja is slow to import

    return render_page(result, result.get_run_directory())


def _get_result(run: Run) -> Result:
    if not isinstance(run, Result):
        return load_run(run)
    run_directory = run.get_run_directory()
    return apply_decisions(run, run_directory) if run_directory else run


def _locate_run(run: StrPath) -> Path:
    if is_log(run):
        hint = "Give it to `voirdire report RUN --against OLD` or `voirdire agree`"
        raise InvalidInputError(f"is another tool's log. {hint}", file=run)
    run_directory = locate_run_directory(run)
    if (incomplete_path := run_directory / INCOMPLETE_RESULT_FILE).exists():
        _logger.warning(_EARLIER_RESULT, incomplete_path)
    return run_directory


def _copy_attachments(result: Result, destination: Path) -> None:
    """Copy the decisions and the files that `result` reads, so that its copy is self-contained."""
    if (run_directory := result.get_run_directory()) is None:
        return
    for name in [DECISIONS_FILE, *result.list_attachments()]:
        source = resolve_output_path(run_directory, name)
        if source.is_file() and not (destination / name).exists():
            copy_file(source, destination / name)


def _refuse_another_run(result: Result, path: Path) -> None:
    if (path / RESULT_FILE).exists():
        existing = load_result(path)
        run_directory = result.get_run_directory()
        is_same = run_directory and run_directory.resolve() == path.resolve()
        if not (is_same or existing.study == result.study == "against"):
            raise InvalidInputError("holds another run, which this would overwrite", file=path)


@dataclass(frozen=True)
class ReviewStatus:
    """The number of questions that are pending for one reviewer."""

    total: int
    by_queue: dict[Queue, int]
    where: str | None = None
    """The page's URL, or the spreadsheet's path."""

    def __str__(self) -> str:
        if not self.total:
            return "This run has nothing for a person to decide."
        kinds = ", ".join(
            f"{QUEUE_NAMES[queue].lower()}: {count:,}" for queue, count in self.by_queue.items()
        )
        pending = (
            f"{sum(self.by_queue.values()):,} of {format_count(self.total, 'question')} waiting"
        )
        return f"{pending} ({kinds})." if kinds else f"{pending}."


def review_run(
    run: StrPath,
    *,
    who: str | None = None,
    second_opinion: bool = False,
    port: int = 0,
    ready: Callable[[ReviewStatus], None] = lambda status: print(status, status.where or ""),
) -> Result:
    """Serve the review page until interrupted, and return the result with its decisions.

    Args:
        run: A run directory, or a graded file.
        who: The reviewer's name. The default is the login name.
        second_opinion: Also ask the questions that only other reviewers have decided.
        port: The port on 127.0.0.1; 0 selects a free one.
        ready: Called with the page's URL once the server is listening.
    """
    from voirdire.review.server import serve_page  # aiohttp's server is slow to import

    session = _open_session(run, who, second_opinion)

    async def serve() -> None:
        async with serve_page(session, port=port) as url:
            ready(_get_status(session, url))
            await asyncio.Event().wait()

    if (status := _get_status(session, None)).total:
        with suppress(KeyboardInterrupt):
            run_sync(serve())
    else:
        ready(status)
    return refresh_result(session.run_directory)


def export_review(
    run: StrPath, file: StrPath, *, who: str | None = None, second_opinion: bool = False
) -> ReviewStatus:
    """Write the pending questions to a spreadsheet. With none pending, nothing is written.

    Args:
        run: A run directory, or a graded file.
        file: A new .xlsx, .csv, .tsv, .jsonl or .json file.
        who: The reviewer's name. The default is the login name.
        second_opinion: Also export the questions that only other reviewers have decided.
    """
    session = _open_session(run, who, second_opinion)
    return _get_status(session, str(file) if export_questions(session, Path(file)) else None)


def import_review(run: StrPath, file: StrPath, *, who: str | None = None) -> Result:
    """Store a spreadsheet's decisions, and return the result with them.

    Args:
        run: A run directory, or a graded file.
        file: An exported sheet with its `decision` column filled in.
        who: The reviewer of rows whose `who` cell is blank. The default is the login name.
    """
    session = _open_session(run, who, second_opinion=False)
    import_decisions(session, Path(file))
    return refresh_result(session.run_directory)


def _get_status(session: ReviewSession, location: str | None) -> ReviewStatus:
    queue = session.load_queue()
    return ReviewStatus(len(queue.questions), queue.count_pending(), location)


def _open_session(run: StrPath, reviewer: str | None, second_opinion: bool) -> ReviewSession:
    run_directory = locate_run_directory(run)
    reviewer = (reviewer or "").strip() or get_default_reviewer()
    load_current_result(run_directory)  # imports decisions typed into a graded file
    return ReviewSession(run_directory, reviewer, second_opinion=second_opinion)
