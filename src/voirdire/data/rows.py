"""A table file in any supported format, as a stream of rows with their locations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath, get_format_suffix
from voirdire.data.documents import (
    MEGABYTE,
    open_text,
    parse_json_values,
    parse_plain_json_lines,
    read_blocks,
    read_documents,
    split_lines,
)
from voirdire.data.sheets import (
    BATCH_ROW_COUNT,
    ColumnSelector,
    SheetBatch,
    normalize_name,
    read_delimited,
    read_workbook,
)

type LocatedRow = tuple[str, dict[str, Any]]


class ItemBatch(NamedTuple):
    """Consecutive values of a JSON or YAML list."""

    unit: str
    """What `row_numbers` count: "line" or "item"."""
    row_numbers: Sequence[int]
    items: list[Any]


def read_rows(
    path: StrPath,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    default_field: str | None = None,
    default_format: str = "",
) -> Iterator[LocatedRow]:
    """Yield each row of a table file with its location, such as "line 7".

    Args:
        path: The file.
        required: Fields that every row must have. They appear under exactly these keys, however
            the file spells them. Other columns keep their own names.
        optional: Fields that are renamed in the same way, but may be absent.
        columns: The column name in the file, by field, where the two differ.
        default_field: The field that a list item fills if it is a string.
        default_format: The format to assume, such as ".jsonl", if the suffix names none.
    """
    selector = ColumnSelector(path, required, optional, columns)
    table_format = detect_format(path, default_format)
    if table_format in SHEET_READERS:
        return _convert_sheet(SHEET_READERS[table_format](selector))
    return _convert_items(ITEM_READERS[table_format](selector), selector, default_field)


def detect_format(path: StrPath, default_format: str = "") -> str:
    """Return the suffix of the table format of `path`.

    A `.txt` file is JSON if it starts with a bracket, and otherwise delimited text, which is what
    spreadsheets export under that suffix.
    """
    suffix = get_format_suffix(path)
    if suffix in TABLE_FORMATS:
        return suffix
    if suffix in (".txt", ".tab") and Path(path).is_file():
        with open_text(path) as file:
            first_character = file.read(1000).lstrip()[:1]
        return {"[": ".json", "{": default_format or ".json"}.get(first_character, ".tsv")
    if default_format:
        return default_format
    formats = ", ".join([*TABLE_FORMATS, ".txt"])
    raise InvalidInputError(
        f"has a suffix that names no table format. Use one of {formats}", file=path
    )


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _convert_sheet(batches: Iterator[SheetBatch]) -> Iterator[LocatedRow]:
    for batch in batches:
        columns = [batch.columns[index] for index in batch.indexes.values()]
        for number, *cells in zip(batch.row_numbers, *columns, strict=True):
            yield f"{batch.unit} {number}", dict(zip(batch.indexes, cells, strict=True))


def _convert_items(
    batches: Iterator[ItemBatch], selector: ColumnSelector, default_field: str | None
) -> Iterator[LocatedRow]:
    @lru_cache(maxsize=256)
    def map_keys(keys: tuple[str, ...]) -> dict[str, str] | None:
        """Return the source key of each field, or None if no key needs renaming."""
        sources = {key: keys[index] for key, index in selector.map_indexes(keys, location).items()}
        return None if tuple(sources) == keys == tuple(sources.values()) else sources

    for batch in batches:
        for number, item in zip(batch.row_numbers, batch.items, strict=True):
            location = f"{batch.unit} {number}"
            if default_field and isinstance(item, str):
                item = {selector.column_by_field.get(default_field, default_field): item}
            if not isinstance(item, dict):
                expected = "a text or an object" if default_field else "an object with named fields"
                raise InvalidInputError(
                    f"should be {expected}", file=selector.file, location=location
                )
            sources = map_keys(tuple(item))
            yield location, {key: item[name] for key, name in sources.items()} if sources else item


def _read_json_lines(selector: ColumnSelector) -> Iterator[ItemBatch]:
    path = selector.file
    next_number = 1
    for lines in map(split_lines, read_blocks(path)):
        first_number, next_number = next_number, next_number + len(lines)
        if first_number == 1 and lines and lines[0].strip() == "[":
            if not Path(path).is_file():
                raise InvalidInputError(
                    "holds one JSON list; a pipe must hold JSON Lines", file=path
                )
            yield from _read_list_document(selector)
            return
        numbers: Sequence[int] = range(first_number, first_number + len(lines))
        if any(map(str.isspace, lines)):
            numbers = [number for number in numbers if not lines[number - first_number].isspace()]
            lines = [line for line in lines if not line.isspace()]
        items = parse_plain_json_lines(lines)
        if None not in items:
            yield ItemBatch("line", numbers, items)
            continue
        batch_numbers: list[int] = []
        batch_items: list[Any] = []
        for number, line, item in zip(numbers, lines, items, strict=True):
            try:
                values = [item] if item is not None else _parse_line(line, path, number)
            except InvalidInputError:
                yield ItemBatch("line", batch_numbers, batch_items)  # report errors in file order
                raise
            batch_numbers += [number] * len(values)
            batch_items += values
        yield ItemBatch("line", batch_numbers, batch_items)


def _parse_line(line: str, path: StrPath, number: int) -> list[Any]:
    """Return the values on a line: two where a file without a final line break was concatenated."""
    return parse_json_values(line.rstrip("\r\n"), file=path, location=f"line {number}")


def _read_json(selector: ColumnSelector) -> Iterator[ItemBatch]:
    """Read a JSON document, or the JSON Lines that pandas and `datasets` save as `.json`."""
    with open_text(selector.file) as file:
        first, second = (file.readline(MEGABYTE).lstrip("\ufeff") for _ in range(2))
    is_lines = first.startswith("{") and first.rstrip().endswith("}") and second.startswith("{")
    return _read_json_lines(selector) if is_lines else _read_list_document(selector)


def _read_list_document(selector: ColumnSelector) -> Iterator[ItemBatch]:
    items = _list_document_rows(selector)
    for start in range(0, len(items), BATCH_ROW_COUNT):
        batch = items[start : start + BATCH_ROW_COUNT]
        items[start : start + len(batch)] = [None] * len(batch)  # frees the rows once converted
        yield ItemBatch("item", range(start + 1, start + len(batch) + 1), batch)


def _list_document_rows(selector: ColumnSelector) -> list[Any]:
    documents = read_documents(selector.file)
    items = []
    for document in documents:
        if isinstance(document, list):
            items += document
        elif not isinstance(document, dict):
            raise InvalidInputError("should hold a list", file=selector.file)
        elif len(documents) > 1 and any(map(selector.is_selected, document)):
            items.append(document)  # a sequence of indented rows, as jq prints them
        else:
            items += _extract_rows(document, selector)
    return items


def _extract_rows(document: dict[str, Any], selector: ColumnSelector) -> list[Any]:
    """Return the rows of an object that wraps a list, is keyed by id, has columns or is one row."""
    lists = [value for value in document.values() if isinstance(value, list)]
    objects = [value for value in document.values() if isinstance(value, dict)]
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:  # pandas's "split"
        with suppress(TypeError, ValueError):
            names = list(map(str, document["columns"]))
            return [dict(zip(names, cells, strict=True)) for cells in document["data"]]
    # A single row can have a list of objects too, such as chat messages.
    required_names = set(map(normalize_name, selector.required))
    is_row = len(required_names) > 1 and required_names <= set(map(normalize_name, document))
    has_objects = len(lists) == 1 and any(isinstance(item, dict) for item in lists[0])
    if (has_objects and not is_row) or len(lists) == len(document) == 1:
        return lists[0]
    has_column_keys = any(map(selector.is_selected, document))
    if len(objects) == len(document):
        if not has_column_keys:
            return [{"id": key, **row} for key, row in document.items()]
        row_keys = dict.fromkeys(chain(*objects))
        return [{name: column.get(key) for name, column in document.items()} for key in row_keys]
    if has_column_keys and len(lists) == len(document) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return [document]


ITEM_READERS: dict[str, Callable[[ColumnSelector], Iterator[ItemBatch]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".yaml": _read_list_document,
    ".yml": _read_list_document,
}
SHEET_READERS: dict[str, Callable[[ColumnSelector], Iterator[SheetBatch]]] = {
    ".csv": partial(read_delimited, default_delimiter=","),
    ".tsv": partial(read_delimited, default_delimiter="\t"),
    ".xlsx": read_workbook,
}
TABLE_FORMATS = (*ITEM_READERS, *SHEET_READERS)
