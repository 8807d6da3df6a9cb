"""File output: atomic, protected against overwriting people's work, and free of formulas."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from itertools import chain, takewhile
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from voirdire.core.errors import InvalidInputError, StorageError

StrPath = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]

RESULT_FILE, REPORT_FILE = "result.json", "report.html"
# An incomplete run is stored under these names where it would replace a better result.
INCOMPLETE_RESULT_FILE, INCOMPLETE_REPORT_FILE = "result.incomplete.json", "report.incomplete.html"
DECISIONS_FILE = "decisions.sqlite"
LOCK_FILE = ".review.lock"
MANIFEST_FILE = ".voirdire-checksums"
STAGING_DIRECTORY = ".staging"

SHEET_ROWS = 1_048_576  # Excel's own limits
CELL_CHARACTERS = 32_767
CELL_DIGITS = 15

# Text that already starts with apostrophes gains one more, so that guarding can be undone.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
# What XML cannot carry, and the underscore of text that looks like xlsx's escape for it.
_NOT_XML = r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})"

_ROWS_PER_CHUNK = 50_000
_COPY_BYTES = 2**20
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class Manifest:
    """Checksums of the files that voirdire wrote, kept in a hidden file in `directory`.

    A file may be replaced only if its content is recorded here. Ownership follows content and not
    the path, so it survives a move, a copy or a rename, and ends with the first edit.
    """

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory)
        self._path = self.directory / MANIFEST_FILE
        self._names_by_checksum: dict[str, set[str]] = {}
        self._offset = 0  # the number of bytes of the file that have been parsed

    def list_names(self) -> list[str]:
        """Return the recorded paths, relative to the directory."""
        return sorted(set().union(*self._load_entries().values()))

    def find_conflicts(self, paths: Iterable[Path]) -> list[Path]:
        """Return the `paths` that hold content which voirdire did not write."""
        checksums = self._load_entries()
        with _translate_os_errors(self.directory):
            return [
                path
                for path in paths
                if not is_stream(path)
                and path.is_file()
                and path.stat().st_size
                and compute_checksum(path) not in checksums
            ]

    def check_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise `InvalidInputError` if replacing any of `paths` would lose somebody's work."""
        if conflicts := self.find_conflicts(paths):
            first, *others = conflicts
            is_edited = self._get_name(first) in self.list_names()
            cause = (
                "was edited after voirdire wrote it" if is_edited else "is not voirdire's output"
            )
            if others:
                cause += f" (also: {', '.join(path.name for path in others[:5])})"
            hint = "Move or delete it, or choose another output path"
            raise InvalidInputError(f"{cause}, and would be overwritten. {hint}", file=first)

    def record(self, path: Path, checksum: str) -> None:
        """Record that voirdire wrote content with `checksum` to `path`."""
        if self._get_name(path) in self._load_entries().get(checksum, ()):
            return
        with _translate_os_errors(self._path):
            self.directory.mkdir(parents=True, exist_ok=True)
            # Appending one short line needs no lock.
            with self._path.open("ab") as file:
                file.write(_encode_text(f"{checksum}  {self._get_name(path)}\n"))

    def remove_files(self, paths: Sequence[Path]) -> None:
        """Delete the `paths` that are unedited outputs."""
        with _translate_os_errors(self.directory):
            for path in set(paths).difference(self.find_conflicts(paths)):
                path.unlink(missing_ok=True)

    def _get_name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.directory)).as_posix()

    def _load_entries(self) -> dict[str, set[str]]:
        """Return the recorded names by checksum, parsing only the lines added since last time."""
        if self._path.is_file():
            with _translate_os_errors(self._path), self._path.open("rb") as file:
                file.seek(self._offset)
                for line in takewhile(lambda line: line.endswith(b"\n"), file):
                    checksum, _, name = line.decode("utf-8", "replace").strip().partition("  ")
                    self._names_by_checksum.setdefault(checksum, set()).add(name)
                    self._offset += len(line)
        return self._names_by_checksum


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_incomplete_result(run_directory: Path) -> None:
    """Delete the files of an incomplete run, once a later run has replaced the main result."""
    manifest = Manifest(run_directory)
    names = [name for name in manifest.list_names() if fnmatch(name, "[!.]*.incomplete.*")]
    manifest.remove_files([run_directory / name for name in names])


def get_staging_path(run_directory: StrPath, name: str) -> Path:
    """Return where a running job writes its output `name`, to be published with its result."""
    return Path(run_directory, STAGING_DIRECTORY, name)


@contextmanager
def open_atomic(path: StrPath, *, manifest: Manifest | None = None) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only if the block raises no exception.

    Args:
        path: The destination. Parent directories are created; a stream is appended to.
        manifest: If given, the new content is recorded in it, and existing content that it does
            not list is not replaced: `InvalidInputError` is raised.
    """
    target = Path(path)
    with _translate_os_errors(path):
        if is_stream(target):
            with target.open("ab") as file:
                yield file
            return
        resolved = target.resolve()
        resolved.parent.mkdir(parents=True, exist_ok=True)
        temporary = resolved.with_name(f".{resolved.name}.{os.urandom(4).hex()}.part")
        try:
            with temporary.open("xb") as file:
                with suppress(FileNotFoundError):
                    temporary.chmod(resolved.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if manifest:
                # Recorded first, so that a crash never leaves an unrecorded output.
                checksum = compute_checksum(temporary)
                if target.is_file() and compute_checksum(target) != checksum:
                    manifest.check_replaceable([target])
                manifest.record(target, checksum)
            temporary.replace(resolved)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _translate_os_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"{path}: cannot be written ({error.strerror or error})") from error


def is_stream(path: StrPath) -> bool:
    """Return True for a pipe or a device such as /dev/stdout, which must not be replaced."""
    target = Path(path)
    # Redirected, these are links to an ordinary file that the shell holds open.
    if target.parent == Path("/dev/fd") or str(target) in ("/dev/stdout", "/dev/stderr"):
        return True
    return target.is_char_device() or target.is_fifo()


def write_text(
    path: StrPath, text: str | Iterable[str], *, manifest: Manifest | None = None
) -> None:
    """Write `text`, or its chunks, to `path` as UTF-8. `manifest` is as for `open_atomic`."""
    with open_atomic(path, manifest=manifest) as file:
        file.writelines(map(_encode_text, [text] if isinstance(text, str) else text))


def copy_file(source: Path, path: StrPath, *, manifest: Manifest | None = None) -> None:
    """Copy the file `source` to `path`. `manifest` is as for `open_atomic`."""
    with open_atomic(path, manifest=manifest) as file, source.open("rb") as source_file:
        file.writelines(iter(partial(source_file.read, _COPY_BYTES), b""))


def check_export(path: StrPath) -> None:
    """Raise `InvalidInputError` if `write_export` may not replace `path`."""
    Manifest(Path(path).parent).check_replaceable([Path(path)])


def write_export(path: StrPath, text: str) -> None:
    """Write `text` to a `path` that the user named, replacing only an unedited earlier export."""
    write_text(path, text, manifest=Manifest(Path(path).parent))


class ColumnTable:
    """Rows that are stored as `columns` of equal length, which is much faster to write as CSV."""

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self.columns = columns

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = zip(*self.columns.values(), strict=True)
        return (dict(zip(self.columns, row, strict=True)) for row in rows)


class Spool[T]:
    """An append-only sequence that spills to an anonymous temporary file every `buffer_size` items.

    A short one never imports `pickle` or `tempfile`, which would slow the start of `grade`.
    """

    def __init__(self, buffer_size: int = 1) -> None:
        self._buffer_size = buffer_size
        self._buffer: list[T] = []
        self._file: IO[bytes] | None = None
        self._spill_count = 0

    def add(self, item: T) -> None:
        self._buffer.append(item)
        if len(self._buffer) == self._buffer_size:
            import pickle
            from tempfile import TemporaryFile

            with _translate_spool_errors():
                self._file = self._file or TemporaryFile()  # noqa: SIM115
                pickle.dump(self._buffer, self._file)
            self._buffer = []
            self._spill_count += 1

    def __iter__(self) -> Iterator[T]:
        if self._file:
            import pickle

            with _translate_spool_errors():
                self._file.seek(0)
            for _ in range(self._spill_count):
                yield from pickle.load(self._file)
        yield from self._buffer

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # on a full disk it fails to flush what nobody will read
                self._file.close()


@contextmanager
def _translate_spool_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"a temporary file cannot be written ({error.strerror}); set TMPDIR"
        raise StorageError(cause) from error


def get_format_suffix(path: StrPath) -> str:
    """Return the format suffix of `path`: ".jsonl" for `rows.JSONL.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


def write_rows(
    path: StrPath,
    rows: Rows,
    *,
    columns: Sequence[str] | None = None,
    manifest: Manifest | None = None,
) -> None:
    """Stream rows to a file.

    Args:
        path: The destination. Its suffix selects the format; the default is JSON Lines.
        rows: Mappings from column name to value.
        columns: A sheet's columns. The default is every key of a sequence of rows, or the keys of
            an iterator's first row.
        manifest: As for `open_atomic`.
    """
    if columns is None:
        rows, columns = _infer_columns(rows)
    write = _WRITERS.get(get_format_suffix(path), _write_lines)
    with open_atomic(path, manifest=manifest) as file:
        if is_gzipped(path):
            import gzip

            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
                write(zipped, rows, columns)
        else:
            write(file, rows, columns)


def render_csv(rows: Rows) -> str:
    """Return the text that `write_rows` would write to a .csv file."""
    buffer = io.BytesIO()
    _write_separated(",", buffer, *_infer_columns(rows))
    return buffer.getvalue().decode()


def _infer_columns(rows: Rows) -> tuple[Rows, list[str]]:
    if isinstance(rows, ColumnTable):
        return rows, list(rows.columns)
    if isinstance(rows, Sequence):
        return rows, list(dict.fromkeys(key for row in rows for key in row))
    iterator = iter(rows)
    first_row = next(iterator, {})
    return chain([first_row] if first_row else [], iterator), list(first_row)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `text`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _encode_text(text: str) -> bytes:
    # A reply cut off inside an emoji holds a lone surrogate; its escape is also valid JSON.
    return text.encode("utf-8", "backslashreplace")


def _write_lines(file: Any, rows: Rows, _columns: Sequence[str]) -> None:
    file.writelines(_encode_text(_to_json(row) + "\n") for row in rows)


def _write_list(file: Any, rows: Rows, _columns: Sequence[str]) -> None:
    file.write(b"[")
    for number, row in enumerate(rows):
        file.write(_encode_text((",\n" if number else "\n") + _to_json(row)))
    file.write(b"\n]\n")


def _generate_cells(rows: Rows, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
    yield columns
    for row in rows:
        values = map(row.get, columns)
        yield [_to_json(v) if isinstance(v, bool | list | tuple | dict) else v for v in values]


def _write_separated(separator: str, file: Any, rows: Rows, columns: Sequence[str]) -> None:
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=separator)
    if isinstance(rows, ColumnTable):
        writer.writerow(map(escape_formula, columns))
        text.writelines(_generate_column_chunks([rows.columns[n] for n in columns], separator))
    else:
        writer.writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]
            for cells in _generate_cells(rows, columns)
        )
    text.detach()


def _generate_column_chunks(columns: Sequence[Sequence[Any]], separator: str) -> Iterator[str]:
    """Yield the lines of a sheet in chunks. Joining text is several times faster than `csv`."""
    for start in range(0, len(columns[0]) if columns else 0, _ROWS_PER_CHUNK):
        cells = [
            _encode_cells(values[start : start + _ROWS_PER_CHUNK], separator) for values in columns
        ]
        lines = map(separator.join, zip(*cells, strict=True))
        # A line of one empty cell is quoted, or a reader would skip it.
        yield "\r\n".join(lines if len(cells) > 1 else (line or '""' for line in lines)) + "\r\n"


def _encode_cells(values: Sequence[Any], separator: str) -> Iterable[str]:
    """Return `values` as the text of CSV cells, escaped and quoted where needed."""
    special = re.compile(f'[{separator}"\r\n]')

    def encode_cell(value: Any) -> str:
        text = "" if value is None else str(_format_csv_cell(value))
        return '"' + text.replace('"', '""') + '"' if special.search(text) else text

    types = set(map(type, values)) - {type(None)}
    if types == {str} and all(values):
        # Ids are distinct, so they are checked together and not one by one.
        is_plain = not special.search("".join(values))
        if is_plain and "".join(map(itemgetter(0), values)).isalnum():
            return values
    if types <= {str, bool} or types in ({int}, {float}):  # True, 1 and 1.0 are equal as keys
        return map({value: encode_cell(value) for value in set(values)}.__getitem__, values)
    return map(encode_cell, values)


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_formula(value)
    return _to_json(value) if isinstance(value, bool | list | tuple | dict) else value


def _write_workbook(file: Any, rows: Rows, columns: Sequence[str]) -> None:
    from openpyxl import Workbook

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("rows")
    sheet.freeze_panes = "A2"
    try:
        for number, cells in enumerate(_generate_cells(rows, columns)):
            if number == SHEET_ROWS:
                raise InvalidInputError(
                    f"a workbook holds {SHEET_ROWS:,} rows; write CSV or JSON Lines"
                )
            sheet.append([_build_workbook_cell(sheet, cell) for cell in cells])
    finally:
        workbook.save(file)  # the only way to have openpyxl remove its scratch file


def _build_workbook_cell(sheet: Any, value: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if value is None or isinstance(value, float):
        return value
    if isinstance(value, int) and abs(value) < 10**CELL_DIGITS:
        return value
    text = re.sub(_NOT_XML, lambda match: f"_x{ord(match[0]):04X}_", str(value))
    if len(text) > CELL_CHARACTERS:
        text = text[: CELL_CHARACTERS - 1] + "…"
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"
    cell.quotePrefix = True  # so that it stays text when a person edits the cell
    return cell


_WRITERS: dict[str, Callable[[Any, Rows, Sequence[str]], None]] = {
    ".json": _write_list,
    ".csv": partial(_write_separated, ","),
    ".tsv": partial(_write_separated, "\t"),
    ".xlsx": _write_workbook,
}
