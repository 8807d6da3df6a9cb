"""CSV, TSV and xlsx files as batches of text columns, and how a header's names are matched."""

import csv
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath, unescape_formula
from voirdire.data.documents import (
    MAX_LINE_SIZE,
    MEGABYTE,
    create_read_error,
    read_blocks,
    split_lines,
)

_NAME_SEPARATORS = re.compile(r"[\s_\-\ufeff]+")

MAX_HEADER_LINE = 20
BATCH_ROW_COUNT = 500  # small enough to be freed before the garbage collector scans it
DELIMITERS = ",;\t|"
MAX_WORKBOOK_SIZE = 512 * MEGABYTE  # unpacked

_CODE_FENCE = "```"  # closes a table that was copied from Markdown
_TOTAL_LABELS = ("total", "totals", "grand total", "итого")
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_ESCAPED_FORMULA = re.compile(r"'(?:\s*[=+\-@]|[\t\r])")


class ColumnSelector:
    """Finds fields under their own or mapped column names, ignoring case and spacing."""

    def __init__(
        self,
        file: StrPath,
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
        column_by_field: Mapping[str, str] | None = None,
    ) -> None:
        mapped = dict(column_by_field or {})
        self.file = file
        self.column_by_field = {field: field for field in (*required, *optional)} | mapped
        # A column that the user named must exist, even if its field is optional.
        self.required = [*required, *(field for field, name in mapped.items() if name != field)]
        self.normalized_names = set(map(normalize_name, self.column_by_field.values()))

    def is_selected(self, name: str) -> bool:
        """Return True if the caller reads the column `name`, or named no column at all."""
        return not self.normalized_names or normalize_name(name) in self.normalized_names

    def score_header(self, cells: Iterable[str]) -> tuple[int, bool]:
        """Rank a candidate header by its selected names, then by having more cells than a title."""
        names = set(map(normalize_name, cells)) - {""}
        match_count = len(names & self.normalized_names)
        return match_count, len(names) > 1 and not match_count

    def map_indexes(self, header: Sequence[str], location: str) -> dict[str, int]:
        """Return the index in `header` of each field, and of every other named column."""
        index_by_field = {}
        normalized = list(map(normalize_name, header))
        for field, name in self.column_by_field.items():
            normalized_name = normalize_name(name)
            matches = [index for index, cell in enumerate(header) if cell == name] or [
                index for index, cell in enumerate(normalized) if cell == normalized_name
            ]
            if len(matches) > 1:
                raise InvalidInputError(
                    f"has the column '{name}' twice", file=self.file, location=location
                )
            if matches:
                index_by_field[field] = matches[0]
            elif field in self.required:
                cause = f"has no '{name}'. {suggest_column(name, header)}".strip()
                raise InvalidInputError(cause, file=self.file, location=location)
        other_columns = {
            cell.strip(): index
            for index, cell in enumerate(header)
            if cell.strip() and index not in index_by_field.values()
        }
        return dict(sorted((other_columns | index_by_field).items(), key=lambda entry: entry[1]))


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return `name` without differences of case, spaces, hyphens and underscores."""
    return _NAME_SEPARATORS.sub(" ", name).strip().casefold()


def suggest_column(name: str, header: Sequence[str]) -> str:
    """Return a hint with the column of `header` that is closest to `name`, or else the columns."""
    names = [cell.strip()[:40] for cell in header[:40] if cell.strip()]
    return suggest_name(name, names).replace("Known:", "It has:", 1) if names else ""


class _RowBlock(NamedTuple):
    """Consecutive raw rows, stored by row or, if they have equal lengths, by column."""

    numbers: Sequence[int]
    rows: list[list[str]] | None = None
    columns: Sequence[Sequence[str]] = ()

    def list_rows(self) -> list[list[str]]:
        return self.rows or list(map(list, zip(*self.columns, strict=True)))

    def list_columns(self) -> Sequence[Sequence[str]]:
        """Return the columns, or none if the rows differ in length."""
        if self.rows and len(set(map(len, self.rows))) == 1:
            return list(zip(*self.rows, strict=True))
        return self.columns


class SheetBatch(NamedTuple):
    """Consecutive data rows under one header, stored by column."""

    unit: str
    """What `row_numbers` count: "line" or "row"."""
    header: list[str]
    indexes: dict[str, int]
    """From `ColumnSelector.map_indexes`."""
    row_numbers: Sequence[int]
    columns: Sequence[Sequence[str]]
    delimiter: str | None = None


def read_delimited(selector: ColumnSelector, default_delimiter: str) -> Iterator[SheetBatch]:
    """Yield the data rows of a delimited text file, numbered by their first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_SIZE))
    blocks = read_blocks(selector.file)
    lines: list[str] = []
    for block in blocks:
        lines += split_lines(block)
        if len(lines) >= MAX_HEADER_LINE or len(block) > MEGABYTE:  # a data row follows the header
            break
    header_index, delimiter = _find_header(lines[:MAX_HEADER_LINE], default_delimiter, selector)
    parser = _DelimitedParser(
        selector.file, delimiter, "".join(lines[header_index:][:1]), header_index + 1
    )
    row_blocks = parser.parse_blocks(chain(["".join(lines[header_index:])], blocks))
    title_count = sum(bool(line.strip(f"{delimiter} \r\n")) for line in lines[:header_index])
    for batch in _split_sections(row_blocks, selector, unit="line", title_count=title_count):
        yield batch._replace(delimiter=delimiter)


class _DelimitedParser:
    def __init__(self, file: StrPath, delimiter: str, header: str, header_number: int) -> None:
        self.file, self.delimiter = file, delimiter
        self.is_padded = f"{delimiter} " in header  # in `a, b, c` the spaces are not data
        self.has_literal_quotes = delimiter == "\t" and _has_literal_quotes(file)
        self.line_number = header_number  # of the next line to parse

    def parse_blocks(self, blocks: Iterator[str]) -> Iterator[_RowBlock]:
        for block in blocks:
            if columns := self._split_plain_block(block):
                numbers = range(self.line_number, self.line_number + len(columns[0]))
                self.line_number = numbers.stop
                yield _RowBlock(numbers, columns=columns)
            else:
                yield from self._parse_block(block, blocks)

    def _split_plain_block(self, block: str) -> list[list[str]] | None:
        """Return the columns of a rectangular block with no quoting or escapes, otherwise None.

        One `str.split` is several times faster than the `csv` module, which builds a list a row.
        """
        text = block.replace("\r\n", "\n") if "\r" in block else block
        if self.is_padded or '"' in text or "\r" in text or _ESCAPED_FORMULA.search(text):
            return None
        row_count = text.count("\n")
        stride = text.partition("\n")[0].count(self.delimiter) + 2  # a row's cells and its "\n"
        cells = text.replace("\n", f"{self.delimiter}\n{self.delimiter}").split(self.delimiter)
        if cells.pop() or len(cells) != row_count * stride:
            return None
        if cells[stride - 1 :: stride].count("\n") != row_count:
            return None
        return [cells[index::stride] for index in range(stride - 1)]

    def _parse_block(self, block: str, later_blocks: Iterator[str]) -> Iterator[_RowBlock]:
        """Parse `block`, and as many of `later_blocks` as a quoted cell extends into."""
        line_count = 0
        has_escapes = False

        def load_lines(text: str) -> list[str]:
            nonlocal line_count, has_escapes
            lines = split_lines(text)
            line_count += len(lines)
            has_escapes = bool(_ESCAPED_FORMULA.search(text)) or has_escapes
            return lines

        reader = csv.reader(
            chain(load_lines(block), chain.from_iterable(map(load_lines, later_blocks))),
            delimiter=self.delimiter,
            skipinitialspace=self.is_padded,
            quoting=csv.QUOTE_NONE if self.has_literal_quotes else csv.QUOTE_MINIMAL,
            strict=True,
        )
        first_number = self.line_number
        while reader.line_num < line_count:
            numbers: list[int] = []
            rows: list[list[str]] = []
            try:
                while reader.line_num < line_count and len(rows) < BATCH_ROW_COUNT:
                    numbers.append(first_number + reader.line_num)
                    rows.append(next(reader))
            except csv.Error as error:
                cause = f"has a quote that is not closed, or not doubled inside a cell ({error})"
                location = f"line {numbers.pop()}"
                yield _RowBlock(numbers, rows)  # report errors in file order
                raise InvalidInputError(cause, file=self.file, location=location) from None
            if has_escapes:
                rows = [list(map(unescape_formula, row)) for row in rows]
            yield _RowBlock(numbers, rows)
        self.line_number += line_count


def _split_sections(
    blocks: Iterable[_RowBlock], selector: ColumnSelector, *, unit: str, title_count: int = 0
) -> Iterator[SheetBatch]:
    """Yield the data rows of a sheet whose first row is its header.

    Concatenated files repeat the header, possibly with the columns in another order, and each
    repeat applies to the rows below it.

    Args:
        blocks: The rows and their numbers.
        selector: The file and the columns that the caller reads.
        unit: What a row number counts in an error message: "line" or "row".
        title_count: The number of title rows above the first header, and so above each repeat.
    """
    section = None
    for block in blocks:
        if (
            section
            and section.is_streaming
            and section.has_only_data(columns := block.list_columns())
        ):
            yield section.create_batch(block.numbers, columns)
            continue
        for number, cells in zip(block.numbers, block.list_rows(), strict=True):
            if section is None:
                section = _Section(selector, unit, cells, number) if any(cells) else None
                continue
            if parts := section.split_joined_header(cells):
                section.add_row(number, parts[0])
                cells = parts[1]
            if section.is_header(cells):
                yield section.pop_batch(keep_count=section.count_trailing_titles(title_count))
                is_wider = len(cells) > len(section.header)
                section = _Section(selector, unit, cells, number, rejects_short_rows=is_wider)
            elif not section.is_filler(cells):
                section.add_row(number, cells)
        if section:
            yield section.pop_batch(keep_count=section.count_trailing_titles(title_count))
    if section is None:
        raise InvalidInputError("is empty", file=selector.file)
    section.reject_totals_row()
    yield section.pop_batch(keep_count=0)


class _Section:
    """A header, and the rows below it that have not been yielded yet."""

    def __init__(
        self,
        selector: ColumnSelector,
        unit: str,
        header: list[str],
        number: int,
        *,
        rejects_short_rows: bool = False,
    ) -> None:
        # A wider header may be an unterminated row followed by the same header.
        self.rejects_short_rows = rejects_short_rows
        self.file = selector.file
        self.unit = unit
        self.header = header
        self.header_number = number
        self.indexes = selector.map_indexes(header, f"{unit} {number}")
        self.names = set(map(normalize_name, header)) - {""}
        self.selected_names = self.names & selector.normalized_names or self.names
        self.numbers: list[int] = []
        self.rows: list[list[str]] = []
        self.last_row: tuple[int, list[str]] = (number, [])
        self._spellings = {
            spelling.replace(" ", separator)
            for spelling in ("", *self.names, *(cell.strip().casefold() for cell in header))
            for separator in (" ", "_", "-")
        }

    @property
    def is_streaming(self) -> bool:
        """Whether a data row has been yielded and none is pending."""
        return bool(self.last_row[1]) and not self.rows

    def is_filler(self, cells: list[str]) -> bool:
        """Return True for a blank row, a code fence, or a row of units or dashes under the header.

        A unit counts only if its column's name has it in brackets, as in "latency (ms)".
        """
        if self.rows or self.last_row[1] or len(cells) > len(self.header):
            return not any(map(str.strip, cells)) or cells == [_CODE_FENCE]
        units = (cell.strip("()[] -").casefold() for cell in cells)
        return all(
            not unit or name.strip().casefold().endswith((f"({unit})", f"[{unit}]"))
            for name, unit in zip(self.header, units, strict=False)
        )

    def has_only_data(self, columns: Sequence[Sequence[str]]) -> bool:
        """Return True if `columns` are complete, and no row can be blank, a title or a header."""
        if len(columns) != len(self.header):
            return False
        if len(self.names) > 1 and _has_one_cell([column[-1] for column in columns]):
            return False
        cells = next(column for name, column in zip(self.header, columns, strict=True) if name)
        text = "".join(cells).casefold()
        if not any(spelling in text for spelling in self._spellings if spelling):
            return all(map(str.strip, cells))
        return self._spellings.isdisjoint(map(str.casefold, map(str.strip, set(cells))))

    def is_header(self, cells: list[str]) -> bool:
        """Return True if `cells` repeat the header, give or take columns that are not selected."""
        if not any(cell.strip().casefold() in self._spellings for cell in cells if cell):
            return False
        names = set(map(normalize_name, cells)) - {""}
        # Under the columns `A,B`, the row `B,A` is data.
        has_words = any(len(name) > 1 for name in names)
        is_subset = len(names) > 1 and self.selected_names <= names <= self.names
        return has_words and (is_subset or names >= self.names)

    def split_joined_header(self, cells: list[str]) -> tuple[list[str], list[str]] | None:
        """Return a row and the header that follows it on one line, or None if `cells` are a row.

        Concatenation produces such a line if the first file does not end in a line break.
        """
        last_index = len(self.header) - 1
        if not last_index or cells[last_index + 1 :] != self.header[1:]:
            return None
        if cells[last_index] == self.header[0] or not cells[last_index].endswith(self.header[0]):
            return None
        last_cell = cells[last_index].removesuffix(self.header[0]).removesuffix("\ufeff")
        return [*cells[:last_index], last_cell], self.header

    def add_row(self, number: int, cells: list[str]) -> None:
        width = len(self.header)
        location = f"{self.unit} {number}"
        if any(map(str.strip, cells[width:])):
            cause = f"has {len(cells)} cells under {width} column names; is a quote missing?"
            raise InvalidInputError(cause, file=self.file, location=location)
        if self.rejects_short_rows and 1 < len(cells) < width:
            cause = f"has fewer cells than the header on {self.unit} {self.header_number}"
            raise InvalidInputError(
                f"{cause}; is a line break missing?", file=self.file, location=location
            )
        if len(cells) == 1 and any(self.is_header(cells[0].split(mark)) for mark in DELIMITERS):
            cause = "repeats the header with another delimiter; save all parts with one delimiter"
            raise InvalidInputError(cause, file=self.file, location=location)
        self.numbers.append(number)
        self.rows.append(cells[:width] + [""] * (width - len(cells)))

    def reject_totals_row(self) -> None:
        """Raise an error if the last row has the label "Total" and otherwise only numbers."""
        number, cells = (self.numbers[-1], self.rows[-1]) if self.rows else self.last_row
        label, *values = [cell for cell in cells if cell.strip()] or [""]
        is_numeric = not any(character.isalpha() for character in "".join(values))
        if label.strip(" :").casefold() in _TOTAL_LABELS and is_numeric and len(self.names) > 1:
            cause = "is a row of totals, not data. Delete it"
            raise InvalidInputError(cause, file=self.file, location=f"{self.unit} {number}")

    def count_trailing_titles(self, limit: int) -> int:
        """Return how many of the last `limit` rows would be titles if a header followed them."""
        count = 0
        while count < min(limit, len(self.rows)) and _has_one_cell(self.rows[-1 - count]):
            count += 1
        return count if len(self.names) > 1 else 0

    def pop_batch(self, *, keep_count: int) -> SheetBatch:
        """Remove and return the pending rows, except the last `keep_count`."""
        end = len(self.rows) - keep_count
        columns = list(zip(*self.rows[:end], strict=True)) or [()] * len(self.header)
        batch = self.create_batch(self.numbers[:end], columns)
        del self.numbers[:end], self.rows[:end]
        return batch

    def create_batch(self, numbers: Sequence[int], columns: Sequence[Sequence[str]]) -> SheetBatch:
        if numbers:
            self.last_row = numbers[-1], [column[-1] for column in columns]
        return SheetBatch(self.unit, self.header, self.indexes, numbers, columns)


def _has_one_cell(cells: list[str]) -> bool:
    return not any(map(str.strip, cells[1:]))


def _has_literal_quotes(path: StrPath) -> bool:
    """Return True if a TSV was written by joining cells with tabs, so that its quotes are text.

    All lines then have the same tab count and ending, and some cell is not quoted as CSV requires.
    """
    if not Path(path).is_file():  # a pipe cannot be read twice
        return False
    tab_counts: set[int] = set()
    line_endings: set[str] = set()
    has_stray_quote = False
    for lines in map(split_lines, read_blocks(path)):
        tab_counts.update(line.count("\t") for line in lines if not line.isspace())
        line_endings.update(line[len(line.rstrip("\r\n")) :] for line in lines)
        if len(tab_counts) > 1 or len(line_endings - {""}) > 1:
            return False
        has_stray_quote = has_stray_quote or any(
            cell.startswith('"') and not re.fullmatch(_QUOTED_CELL, cell)
            for line in lines
            if '"' in line
            for cell in line.rstrip("\r\n").split("\t")
        )
    return has_stray_quote and tab_counts != {0}


def _find_header(
    lines: list[str], default_delimiter: str, selector: ColumnSelector
) -> tuple[int, str]:
    """Return the index in `lines` and the delimiter that give the most likely header."""

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, bool]:
        index, delimiter = candidate
        with suppress(csv.Error):
            line = lines[index][:MEGABYTE]
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return selector.score_header(cells)
        return 0, False

    candidates = [
        (index, delimiter)
        for index, line in enumerate(lines)
        if line.strip(f"{DELIMITERS} \r\n")
        for delimiter in default_delimiter + DELIMITERS
    ]
    return max(candidates, key=score_candidate, default=(len(lines), default_delimiter))


def read_workbook(selector: ColumnSelector) -> Iterator[SheetBatch]:
    """Yield the data rows of the worksheet that has the selected columns."""
    from zipfile import BadZipFile

    try:
        with closing(_open_workbook(selector.file)) as workbook:
            sheet, header_number = _find_worksheet(workbook, selector)
            rows = _read_worksheet(sheet, header_number, selector)
            yield from _split_sections(rows, selector, unit="row")
    except OSError as error:
        raise create_read_error(selector.file, error) from None
    except (BadZipFile, zlib.error, KeyError, SyntaxError, ValueError) as error:
        raise InvalidInputError(
            f"is not a valid xlsx workbook ({error})", file=selector.file
        ) from None


def _open_workbook(path: StrPath) -> Any:
    from zipfile import ZipFile

    from openpyxl import load_workbook

    if not Path(path).stat().st_size:
        raise InvalidInputError("is empty", file=path)
    with ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_SIZE:
            cause = f"unpacks to over {MAX_WORKBOOK_SIZE // MEGABYTE} MB; save it as CSV"
            raise InvalidInputError(cause, file=path)
    with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
        return load_workbook(path, read_only=True, data_only=True)


def _find_worksheet(workbook: Any, selector: ColumnSelector) -> tuple[Any, int]:
    """Return the visible worksheet and the row number of the most likely header."""
    candidates = []
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs store wrong ones, which would truncate the table
        rows = ([*map(_format_cell, row)] for row in sheet.iter_rows(max_row=MAX_HEADER_LINE))
        scores = [
            (selector.score_header(row), number) for number, row in enumerate(rows, 1) if any(row)
        ]
        if scores and sheet.sheet_state == "visible":
            candidates.append((*max(scores, key=lambda entry: entry[0]), sheet))
    if not candidates:
        raise InvalidInputError("is empty", file=selector.file)
    best_score, header_number, sheet = max(candidates, key=lambda candidate: candidate[0])
    titles = [f"'{other.title}'" for score, _, other in candidates if score == best_score]
    if len(titles) > 1 and best_score[0]:
        cause = f"has the same columns on the sheets {' and '.join(titles)}; keep or show only one"
        raise InvalidInputError(cause, file=selector.file)
    return sheet, header_number


def _read_worksheet(
    sheet: Any, header_number: int, selector: ColumnSelector
) -> Iterator[_RowBlock]:
    rows = sheet.iter_rows(min_row=header_number)
    header = [*map(_format_cell, next(rows))]
    yield _RowBlock([header_number], [header])
    selected = list(map(selector.is_selected, header))

    def format_row(row: tuple[Any, ...]) -> list[str]:
        for cell, is_selected in zip(row, selected, strict=False):
            if is_selected and (cause := _find_conversion_error(cell)):
                raise InvalidInputError(
                    cause, file=selector.file, location=f"cell {cell.coordinate}"
                )
        return [*map(_format_cell, row[: len(header)])]

    for batch in batched(enumerate(rows, header_number + 1), BATCH_ROW_COUNT, strict=False):
        yield _RowBlock([number for number, _ in batch], [format_row(row) for _, row in batch])


def _find_conversion_error(cell: Any) -> str | None:
    """Return a message if the spreadsheet may have replaced what was typed into `cell`."""
    hint = "format the column as text and type it again"
    if cell.data_type == "e":
        return f"holds the error {cell.value}; {hint}"
    if isinstance(cell.value, date) and not {"d", "y"} <= set(_get_number_format(cell)):
        return f"was turned into the date {_format_cell(cell)}, as a typed 3/4 is; {hint}"
    return None


def _get_number_format(cell: Any) -> str:
    """Return the cell's number format without its literal text."""
    return re.sub(r'"[^"]*"|\\.|\[[^]]*]', "", cell.number_format or "").lower()


def _format_cell(cell: Any) -> str:
    """Return the value of an xlsx `cell` as it was typed."""
    match value := cell.value:
        case None:
            return ""
        case str() if "_x" in value:  # an escaped control character
            from openpyxl.utils.escape import unescape

            return str(unescape(value))
        case str():
            return value
        case bool():
            return str(value).lower()
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime():
            return value.isoformat(" ").removesuffix(":00")
        case date() | time():
            return value.isoformat().removesuffix(":00")
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return _format_number(value, _get_number_format(cell))


def _format_number(value: float, number_format: str) -> str:
    """Return all digits of `value`, in the notation of `number_format`."""
    from decimal import Decimal
    from fractions import Fraction

    number = Decimal(repr(value))
    if "%" in number_format:
        return f"{number.scaleb(2).normalize():f}%"
    if "?/" in number_format:
        fraction = Fraction(number).limit_denominator(1000)
        if abs(fraction - Fraction(number)) < 1e-12:
            return str(fraction)
    text = f"{number.normalize():f}"
    return text.zfill(len(number_format)) if set(number_format) == {"0"} else text
