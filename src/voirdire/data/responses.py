"""A table of responses to grade. Validated without pydantic, which is slow to import."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from voirdire.answers.patterns import compile_lazily
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import StrPath
from voirdire.data.documents import parse_structured_cell
from voirdire.data.rows import SHEET_READERS, detect_format, is_blank, read_rows
from voirdire.data.sheets import ColumnSelector

# Only a list of quoted strings, because [1, 2] is an interval.
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_STRING_LIST = compile_lazily(rf"\s*\[\s*{_STRING}(?:\s*,\s*{_STRING})*+\s*]\s*")

# One number, with a sign, currency or unit at most.
_SINGLE_NUMBER = compile_lazily(r"([^\d,.(\[{]{0,5})(\d[\d.,\s]*\d)([^\d,]{0,20})")
_AMBIGUOUS_NUMBER = compile_lazily(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA_NUMBER = compile_lazily(r"(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
_DECIMAL_POINT_NUMBER = compile_lazily(r"(?:\d+|\d{1,3}(?:,\d{3})+)\.\d+|\d{1,3}(?:,\d{3}){2,}")


class Response(NamedTuple):
    id: str | int | float
    response: str
    gold: list[str | float]
    question: str | None
    label: bool | None = None
    kind: str | None = None


def read_responses(
    path: StrPath,
    *,
    columns: Mapping[str, str] | None = None,
    labelled: bool = False,
    locale: str | None = None,
    kind: str | None = None,
) -> Iterator[Response]:
    """Yield each row of a table of responses.

    Args:
        path: A table file; JSON Lines if its suffix names no format.
        columns: The column name in the file, by field, where the two differ.
        labelled: Whether to require and read a `label` column.
        locale: The locale that the user declared. With none, the gold column's own values decide
            whether its commas are decimal marks.
        kind: The kind that the user declared for rows that name none.
    """
    columns = columns or {}
    required = ["gold", "response", *(["label"] if labelled else [])]
    optional = ["id", "question", "kind"]
    table_format = detect_format(path, ".jsonl")
    rows = read_rows(
        path, required=required, optional=optional, columns=columns, default_format=table_format
    )
    gold_column = GoldColumn(path, columns.get("gold", "gold"))
    number = 0
    for number, (location, row) in enumerate(rows, 1):
        try:
            row_kind = _parse_kind_cell(row.get("kind"), is_strict="kind" in columns)
            gold = row["gold"]
            if table_format in SHEET_READERS and (row_kind or kind) not in ("literal", "text"):
                gold = gold if locale else gold_column.disambiguate_number(gold)
            if table_format in SHEET_READERS and (row_kind or kind) != "literal":
                gold = parse_string_list(gold) if isinstance(gold, str) else gold
            response = Response(
                number if is_blank(row.get("id")) else row["id"],
                _convert_to_text(_get_final_content(row["response"]), "response"),
                parse_gold_answers(gold),
                _convert_to_text(row.get("question"), "question") or None,
                _parse_label(row["label"]) if labelled else None,
                row_kind,
            )
        except ValueError as error:
            raise InvalidInputError(str(error), file=path, location=location) from None
        yield response
    if not number:
        raise InvalidInputError("has no rows", file=path)


class GoldColumn:
    """A sheet's column of gold answers, whose other values show what `1,125` means in it."""

    def __init__(self, path: StrPath, name: str) -> None:
        self._path = path
        self._name = name

    def disambiguate_number(self, cell: str) -> str | float:
        """Return `cell`, in a form with one reading if the column has decimal commas.

        Raises:
            ValueError: If the file gives reasons for both parses.
        """
        match = _SINGLE_NUMBER.fullmatch(cell.strip())
        if not match or not _AMBIGUOUS_NUMBER.fullmatch(match[2]):
            return cell
        prefix, number, suffix = match.groups()
        comma_role, has_semicolons = self._conventions
        if "." in number:
            is_grouped = comma_role == "decimal" and has_semicolons
            return cell.replace(number, number.replace(".", "")) if is_grouped else cell
        match comma_role:
            case "thousands":
                return cell
            case "decimal" if prefix in ("", "-") and not suffix:
                return float(prefix + number.replace(",", "."))
            case "decimal":
                return f"{prefix}{number}0{suffix}"  # four digits are never a group of thousands
        raise ValueError(
            f"'{number}' in column '{self._name}' is ambiguous: in a file separated by semicolons "
            f"its comma may be a decimal mark. Write it as {number.replace(',', '')} or {number}0"
        )

    @cached_property
    def _conventions(self) -> tuple[Literal["thousands", "decimal", "unknown"], bool]:
        """The role of a comma in the column, and whether semicolons separate the file's cells."""
        table_format = detect_format(self._path, ".jsonl")
        if table_format not in (".csv", ".tsv") or not Path(self._path).is_file():
            return "thousands", False
        selector = ColumnSelector(self._path, required=[self._name])
        has_decimal_comma = has_decimal_point = has_semicolons = False
        for batch in SHEET_READERS[table_format](selector):
            has_semicolons = batch.delimiter == ";"
            cells = batch.columns[batch.indexes[self._name]]
            for match in filter(None, map(_SINGLE_NUMBER.fullmatch, map(str.strip, cells))):
                if not _AMBIGUOUS_NUMBER.fullmatch(match[2]):
                    has_decimal_comma |= bool(_DECIMAL_COMMA_NUMBER.fullmatch(match[2]))
                    has_decimal_point |= bool(_DECIMAL_POINT_NUMBER.fullmatch(match[2]))
        if has_decimal_comma != has_decimal_point:
            return "decimal" if has_decimal_comma else "thousands", has_semicolons
        # Spreadsheets write semicolons in the locales that have decimal commas.
        return "unknown" if has_semicolons else "thousands", has_semicolons


def parse_gold_answers(gold: object) -> list[str | float]:
    """Return the accepted answers in `gold`, which is one value or a list."""
    if isinstance(gold, str) and gold.strip():
        return [gold]
    # A float stays a float, because its point is a decimal mark in every locale.
    accepted = [
        value if isinstance(value, float) else _convert_to_text(value, "gold")
        for value in (gold if isinstance(gold, list) else [gold])
        if not is_blank(value)
    ]
    if not accepted:
        raise ValueError("'gold' is empty")
    return accepted


def parse_string_list(cell: str) -> object:
    """Return the list of strings that JSON or pandas wrote into `cell`, or else `cell`."""
    return parse_structured_cell(cell) if _STRING_LIST.fullmatch(cell) else cell


def _get_final_content(response: object) -> object:
    """Return the last assistant message's content if `response` is a list of chat messages."""
    match response:
        case [*_, {"role": "assistant", "content": content}]:
            return content
    return response


def _convert_to_text(value: object, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise ValueError(f"'{field}' should be text, not a list or an object")
    return "" if value is None else json.dumps(value)


def _parse_kind_cell(value: object, *, is_strict: bool) -> str | None:
    """Return a declared kind. Unless `is_strict`, a `kind` column may mean something else."""
    if is_blank(value):
        return None
    from voirdire.answers.reading import parse_kind  # too slow to import for the other readers

    name = str(value).strip().lower()
    try:
        parse_kind(name)
    except InvalidInputError as error:
        if is_strict:
            raise ValueError(str(error)) from None
        return None
    return name


def _parse_label(value: object) -> bool | None:
    match text := _convert_to_text(value, "label").strip().lower():
        case "":
            return None
        case "true" | "1" | "1.0" | "1,0" | "yes" | "accept":
            return True
        case "false" | "0" | "0.0" | "0,0" | "no" | "reject":
            return False
    raise ValueError(f"'label' should be true, false or empty, not '{text[:40]}'")
