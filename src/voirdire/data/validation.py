"""Validation of input with pydantic, with errors that name the file, location and cause."""

import logging
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath
from voirdire.data.responses import GoldColumn
from voirdire.data.rows import is_blank, read_rows

logger = logging.getLogger(__name__)

_SECRET_NAME = re.compile(r"key|token$|secret|password|auth(?!ority)|header|url", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"^sk-|^(?=.*\d).{16}|[^\W_]{20}|.{41}", re.DOTALL)
_MESSAGE_BY_ERROR_TYPE = {
    "model_type": "should be an object with named fields",
    "dict_type": "should be an object with named fields",
    "list_type": "should be a list",
    "tuple_type": "should be a list",
    "string_type": "should be text",
}


class StrictModel(BaseModel):
    """A record read from a user's file. An unknown key is refused, never ignored."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )


def validate_input[Model: BaseModel](
    model: type[Model], data: object, *, file: StrPath | None, place: str | None = None
) -> Model:
    """Return `data` as a `model`, or raise `InvalidInputError` with the most relevant error."""
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path, cause = _describe_error(error, model)
    full_location = ", ".join(filter(None, [place, *_format_path(path, data)]))
    raise InvalidInputError(cause, file=file, location=full_location)


def read_records[Model: BaseModel](
    path: StrPath,
    model: type[Model],
    *,
    default_field: str | None = None,
    may_be_blank: Sequence[str] = (),
    gold_field: str = "",
) -> list[Model]:
    """Read every row of a table file as a `model`.

    A missing `id` becomes the row number. An unknown column is ignored with a warning, unless its
    name is close enough to a field's to be a typo.

    Args:
        path: The table file.
        model: The record type.
        default_field: The field that a list item fills if it is a string and not an object.
        may_be_blank: Fields with a default whose column must still exist.
        gold_field: The field of gold answers, whose column may be written with decimal commas.
    """
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    required = [name for name, field in fields.items() if field.is_required() and name != "id"]
    required += may_be_blank
    rows = read_rows(path, required=required, optional=list(fields), default_field=default_field)
    records = []
    gold_column = GoldColumn(path, gold_field)
    field_sets: dict[frozenset[str], set[str]] = {}
    location_by_id: dict[str, str] = {}
    is_strict = model.model_config.get("extra") == "forbid"

    @cache
    def is_read(key: str) -> bool:
        if key in fields or not is_strict or get_close_matches(key.casefold(), fields, cutoff=0.7):
            return True
        logger.warning(
            "%s: ignoring the column%s. Known: %s.",
            path,
            _format_safe_value(key),
            ", ".join(fields),
        )
        return False

    for number, (location, row) in enumerate(rows, 1):
        filled = {key: value for key, value in row.items() if not is_blank(value) and is_read(key)}
        if "id" in fields:
            record_id = filled.setdefault("id", str(number))
            filled["id"] = record_id.strip() if isinstance(record_id, str) else record_id
            if (first := location_by_id.setdefault(str(filled["id"]), location)) != location:
                raise InvalidInputError(
                    f"repeats the id '{filled['id']}' of {first}", file=path, location=location
                )
        if isinstance(gold := filled.get(gold_field), str):
            try:
                filled[gold_field] = gold_column.disambiguate_number(gold)
            except ValueError as error:
                raise InvalidInputError(str(error), file=path, location=location) from None
        record = validate_input(model, filled, file=path, place=location)
        # A set of field names takes 700 bytes, so frozen records share equal ones.
        names = field_sets.setdefault(frozenset(filled), record.model_fields_set)
        object.__setattr__(record, "__pydantic_fields_set__", names)
        records.append(record)
    if not records:
        raise InvalidInputError("has no rows", file=path)
    return records


def _describe_error(error: ErrorDetails, model: type[BaseModel]) -> tuple[Sequence[str | int], str]:
    """Return the path of the invalid value, and the cause."""
    path, kind, value = error["loc"], error["type"], error["input"]
    if kind == "extra_forbidden":
        key = str(path[-1])
        hint = suggest_name(key, _list_valid_keys(model, path[:-1]))
        return path[:-1], f"has an unknown key{_format_safe_value(key)}. {hint}"
    if kind == "missing":
        return path[:-1], f"has no '{path[-1]}'"
    if value is None and kind.endswith("_type"):
        return path, "has no value"
    is_secret = any(_SECRET_NAME.search(str(step)) for step in path)
    formatted = "" if is_secret else _format_safe_value(value)
    if kind in ("literal_error", "enum") and isinstance(value, str):
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        if choices:
            return path, f"has the unknown name{formatted}. {suggest_name(value, choices)}"
    if kind in ("value_error", "assertion_error"):
        return path, str(error["ctx"]["error"])
    cause = _MESSAGE_BY_ERROR_TYPE.get(kind) or re.sub(
        r"^\w+ (?=should)|, unable to .*", "", error["msg"]
    )
    return path, f"{cause}, not{formatted}" if formatted else cause


def _format_safe_value(value: object) -> str:
    """Return a space and the quoted `value`, or nothing if it could be an API key."""
    is_printable = isinstance(value, str | int | float) and not _SECRET_VALUE.search(str(value))
    return f" {value!r}" if is_printable else ""


def _format_path(path: Sequence[str | int], data: Any) -> Iterator[str]:
    """Yield the steps of `path`, without those that pydantic adds for union members."""
    for step in path:
        if isinstance(data, dict) and step in data:
            yield "a key" if _SECRET_VALUE.search(str(step)) else f"'{step}'"
            data = data[step]
        elif isinstance(data, list | tuple) and isinstance(step, int) and step < len(data):
            yield f"item {step + 1}"
            data = data[step]


def _list_valid_keys(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """Return the valid keys of the record at `path`."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    for depth, step in enumerate(path, 1):
        if step in fields:
            inner = _find_models(fields[str(step)].annotation)
            return [key for record in inner for key in _list_valid_keys(record, path[depth:])]
    return list(fields)


def _find_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_models(argument)
