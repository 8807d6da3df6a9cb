"""A run directory: the stored result, and the files that are rendered from it."""

import csv
import io
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import (
    INCOMPLETE_REPORT_FILE,
    INCOMPLETE_RESULT_FILE,
    REPORT_FILE,
    RESULT_FILE,
    STAGING_DIRECTORY,
    Manifest,
    StrPath,
    compute_checksum,
    copy_file,
    open_atomic,
    render_csv,
    write_rows,
    write_text,
)
from voirdire.data.documents import open_text
from voirdire.data.validation import validate_input
from voirdire.report.regression import RunComparison
from voirdire.report.result import RESULT_FORMAT, Result, Row, find_result_type

CHUNK_ITEM_COUNT = 1000
MAX_INDENTED_BYTES = 1_000_000

_logger = logging.getLogger(__name__)


def check_run_directory(run_directory: Path, output_patterns: Sequence[str]) -> None:
    """Raise `InvalidInputError` if a run would overwrite work in `run_directory`.

    Args:
        run_directory: The destination of the run.
        output_patterns: Globs of the study's sheets and files, besides its result and page.
    """
    adopt_format_1_files(run_directory)
    patterns = dict.fromkeys([RESULT_FILE, REPORT_FILE, *output_patterns])
    paths = [path for pattern in patterns for path in run_directory.glob(pattern)]
    Manifest(run_directory).check_replaceable(paths)


def save_result(
    result: Result, run_directory: StrPath, *, skip_conflicts: bool = False
) -> list[Path]:
    """Write `result` with its sheets, files and page.

    Args:
        result: The result to store.
        run_directory: The destination.
        skip_conflicts: Leave out the files that are edited or are not voirdire's. By default they
            raise `InvalidInputError` before anything is written.

    Returns:
        The files that were left out.
    """
    root = Path(run_directory)
    adopt_format_1_files(root)
    manifest = Manifest(root)
    sheets, texts = _list_sheets(result, root), _list_texts(result, root)
    result_path, report_path = root / RESULT_FILE, root / REPORT_FILE
    paths = [result_path, *sheets, *texts, report_path]
    if not skip_conflicts:
        manifest.check_replaceable(paths)
    skipped = manifest.find_conflicts(paths) if skip_conflicts else []
    if result_path not in skipped:  # first, since every other file can be rendered from it
        _write_result(result, result_path, manifest)
    for path in sheets.keys() - skipped:
        write_rows(path, sheets[path], manifest=manifest)
    for path in texts.keys() - skipped:
        write_text(path, texts[path], manifest=manifest)
    if report_path not in skipped:
        write_text(report_path, _generate_page(result, root), manifest=manifest)
    return skipped


def publish_staged_files(run_directory: Path) -> None:
    """Move the files that a job wrote to `get_staging_path` into `run_directory`."""
    manifest = Manifest(run_directory)
    for path in _list_staged_files(run_directory):
        copy_file(path, run_directory / path.name, manifest=manifest)
        path.unlink()
    with suppress(OSError):
        (run_directory / STAGING_DIRECTORY).rmdir()


def has_better_result(run_directory: Path, result: Result) -> bool:
    """Return True if `result` is incomplete, and the one in `run_directory` is more complete."""
    if not (result.incomplete and (previous := load_previous_result(run_directory))):
        return False
    return not previous.incomplete or _count_failures(previous) < _count_failures(result)


def save_incomplete[R: Result](result: R, run_directory: Path) -> R:
    """Write `result` and its page without replacing the main result, and return what was saved."""
    if result.run:
        run = result.run.model_copy(update={"report_file": INCOMPLETE_REPORT_FILE})
        result = result.model_copy(update={"run": run})
    manifest = Manifest(run_directory)
    _write_result(result, run_directory / INCOMPLETE_RESULT_FILE, manifest)
    for path in _list_staged_files(run_directory):
        copy_file(path, run_directory / f"{path.stem}.incomplete{path.suffix}", manifest=manifest)
        path.unlink()
    page = _generate_page(result, run_directory)
    write_text(run_directory / INCOMPLETE_REPORT_FILE, page, manifest=manifest)
    _logger.warning(
        "The earlier result in %s is kept. This incomplete one is in %s.",
        run_directory,
        INCOMPLETE_RESULT_FILE,
    )
    return result


def adopt_format_1_files(run_directory: Path) -> None:
    """Create the manifest of a run that has none, from the files that match its stored result."""
    manifest = Manifest(run_directory)
    if RESULT_FILE in manifest.list_names() or not (result := load_previous_result(run_directory)):
        return
    paths = [
        path
        for path, rows in _list_sheets(result, run_directory).items()
        if path.is_file() and _matches_sheet(path, rows)
    ]
    paths += [
        path
        for path, text in _list_texts(result, run_directory).items()
        if path.is_file() and path.read_bytes() == text.encode("utf-8", "backslashreplace")
    ]
    # These cannot be rendered again for comparison, so they are recognized by a marker.
    for name, marker in ((REPORT_FILE, b'class="voirdire"'), ("transcripts.jsonl", b"{")):
        path = run_directory / name
        is_expected = name == REPORT_FILE or result.study == "shootout"
        if is_expected and path.is_file() and marker in path.read_bytes():
            paths.append(path)
    for path in [*paths, run_directory / RESULT_FILE]:
        manifest.record(path, compute_checksum(path))


def _matches_sheet(path: Path, rows: Iterable[Row]) -> bool:
    """Return True if the CSV file `path` holds `rows`, apart from columns that were added since."""
    actual_text = path.read_bytes().decode("utf-8", "replace")
    if actual_text == (expected_text := render_csv(rows)):
        return True
    try:
        actual, expected = (
            list(csv.DictReader(io.StringIO(text, newline="")))
            for text in (actual_text, expected_text)
        )
    except csv.Error:
        return False
    return len(actual) == len(expected) and all(
        row.items() <= expected_row.items()
        for row, expected_row in zip(actual, expected, strict=True)
    )


def _list_staged_files(run_directory: Path) -> list[Path]:
    return list(run_directory.glob(f"{STAGING_DIRECTORY}/[!.]*"))


def _generate_page(result: Result, run_directory: Path) -> Iterator[str]:
    from voirdire.report.html import generate_page_chunks  # Jinja is slow to import

    return generate_page_chunks(result, run_directory)


def _count_failures(result: Result) -> int:
    return sum(result.run.failures.values()) if result.run else 0


def _list_sheets(result: Result, root: Path) -> dict[Path, Iterable[Row]]:
    return {
        resolve_output_path(root, f"{name.removesuffix('.csv')}.csv"): rows
        for name, rows in result.sheets().items()
    }


def _list_texts(result: Result, root: Path) -> dict[Path, str]:
    return {resolve_output_path(root, name): text for name, text in result.render_files().items()}


def _write_result(result: Result, path: Path, manifest: Manifest) -> None:
    with open_atomic(path, manifest=manifest) as file:
        file.writelines(generate_json_chunks(result))


def generate_json_chunks(result: Result) -> Iterator[bytes]:
    """Yield `result` as one JSON document in chunks. Long lists come last, and are streamed."""
    long_lists = {
        name: value
        for name, value in result
        if isinstance(value, list) and len(value) > CHUNK_ITEM_COUNT
    }
    head = _dump_json(result, exclude=set(long_lists))
    if len(head) <= MAX_INDENTED_BYTES:
        head = _dump_json(result, exclude=set(long_lists), indent=1)
    yield head.removesuffix(b"}").rstrip()
    for name, items in long_lists.items():
        opening = f',\n "{name}": ['.encode()
        for start in range(0, len(items), CHUNK_ITEM_COUNT):
            chunk = result.model_copy(update={name: items[start : start + CHUNK_ITEM_COUNT]})
            yield b",\n" if start else opening
            yield _dump_json(chunk, include={name}).partition(b"[")[2].removesuffix(b"]}")
        yield b"]"
    yield b"\n}\n"


def _dump_json(result: Result, indent: int | None = None, **fields: Any) -> bytes:
    try:
        return result.model_dump_json(indent=indent, **fields).encode()
    except PydanticSerializationError:  # text cut inside an emoji, which only an escape can hold
        return json.dumps(result.model_dump(mode="json", **fields), indent=indent).encode()


def locate_run_directory(run: StrPath) -> Path:
    """Return the directory of `run`, which is that directory, its result, page or graded file."""
    path = Path(run)
    directory = path.parent if path.name in (RESULT_FILE, REPORT_FILE) else path
    for candidate in (directory, Path(f"{path}.run")):
        if (candidate / RESULT_FILE).is_file():
            return candidate
    nested = sorted([*directory.glob(f"*/{RESULT_FILE}"), *directory.glob(f"*/*/{RESULT_FILE}")])
    hint = (
        f"Runs inside it: {', '.join(str(file.parent) for file in nested[:5])}"
        if nested
        else "Give the directory that holds the run's report."
    )
    raise InvalidInputError(f"not a run directory, as it has no {RESULT_FILE}. {hint}", file=run)


def load_result(run: StrPath, *, name: str = RESULT_FILE) -> Result:
    """Return the result in the file `name` of `run`, with paths resolved to its location."""
    run_directory = locate_run_directory(run)
    return _read_result(run_directory / name).relocate(run_directory)


def load_previous_result(run_directory: StrPath) -> Result | None:
    """Return the result in `run_directory`, or None if it has no readable one."""
    if Path(run_directory, RESULT_FILE).is_file():
        with suppress(InvalidInputError):
            return load_result(run_directory)
    return None


def _read_result(path: Path) -> Result:
    with open_text(path) as file:
        try:
            stored = json.load(file)
        except json.JSONDecodeError as error:
            raise InvalidInputError(
                error.msg, file=path, location=f"line {error.lineno}"
            ) from error
    match stored:
        case {"format": int(version)} if version > RESULT_FORMAT:
            cause = f"is in format {version}, and this voirdire reads up to {RESULT_FORMAT}"
            raise InvalidInputError(f"{cause}. Upgrade voirdire.", file=path)
        case {"format": int(), "study": str(study)}:
            if not (kind := RunComparison if study == "against" else find_result_type(study)):
                cause = f"this voirdire has no study called {study!r}"
                raise InvalidInputError(cause, file=path, location="study")
            return validate_input(kind, stored, file=path)
    raise InvalidInputError("is not a voirdire result: it needs 'format' and 'study'", file=path)


def resolve_output_path(root: Path, name: str) -> Path:
    """Return `root / name`. Names come from user ids and shared results, so they are checked."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise InvalidInputError(f"{name!r} would be written outside the run directory", file=root)
    return root / name
