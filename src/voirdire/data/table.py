"""A table stored by column: from a file, a list of dicts or a DataFrame, and back again."""

import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain, count, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

from voirdire.core.errors import InvalidInputError, MissingExtraError
from voirdire.core.storage import StrPath
from voirdire.data.documents import parse_structured_cell
from voirdire.data.eval_logs import is_log, read_log
from voirdire.data.rows import ITEM_READERS, SHEET_READERS, detect_format
from voirdire.data.sheets import ColumnSelector, normalize_name, suggest_column

if TYPE_CHECKING:
    import numpy as np
    from narwhals.typing import IntoFrame
    from numpy.typing import NDArray

type TableSource = StrPath | Table | Iterable[Mapping[str, Any]] | Mapping[str, Any] | IntoFrame
type ColumnValues = Sequence[Any] | NDArray[Any]

_ABSENT = object()
_PLAIN_TYPES = {str, int, bool, type(None)}
_MAX_DISPLAYED_LENGTH = 60


class Table:
    """Columns of equal length, in which None is an empty cell.

    Values keep their type, except that every cell of a CSV, TSV, xlsx or YAML file is text. The
    returned lists are shared, and must not be modified.

    Attributes:
        name: The file name, or "table", for messages.
        path: The file that was read, or None for a table in memory.
    """

    def __init__(
        self,
        columns: Mapping[str, list[Any]],
        row_numbers: Sequence[object],
        *,
        unit: str = "row",
        path: StrPath | None = None,
        original: Any = None,
        skipped_names: Iterable[str] = (),
    ) -> None:
        self.name = "table" if path is None else os.fspath(path)
        self.path = None if path is None else Path(path)
        self._columns = columns
        self._spellings: dict[str, list[str]] = {}
        for name in columns:
            self._spellings.setdefault(normalize_name(name), []).append(name)
        self._row_numbers = row_numbers
        self._unit = unit
        self._original = original
        self._skipped_names = list(skipped_names)

    def __len__(self) -> int:
        return len(self._row_numbers)

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def find_column(self, name: str) -> list[Any] | None:
        """Return the column `name`, ignoring case and spacing, or None if there is none.

        A dotted name such as `metadata.human` selects a key of a column of objects.
        """
        if not (matches := self._spellings.get(normalize_name(name))):
            return self._find_nested_column(name)
        if len(matches) == 1:
            return self._columns[matches[0]]
        # Concatenated files may each spell the name in their own way.
        rows = zip(*(self._columns[key] for key in matches), strict=True)
        filled = [[value for value in row if value is not None] for row in rows]
        if all(len(values) <= 1 for values in filled):
            return [values[0] if values else None for values in filled]
        if name in matches:
            return self._columns[name]
        raise InvalidInputError(
            f"has the column '{name}' twice: {', '.join(matches)}", file=self.name
        )

    def find_column_name(self, candidates: Iterable[str]) -> str | None:
        """Return the first of `candidates` that names a column, or None."""
        return next((name for name in candidates if self.find_column(name) is not None), None)

    def get_column(self, name: str, option: str | None = None) -> list[Any]:
        """Return the column `name`, or raise an error that names the user's `option`."""
        values = self.find_column(name)
        if values is None:
            rows = (self.get_row(index) for index in range(min(len(self), 20)))
            names = list(dict.fromkeys(chain.from_iterable(map(_list_paths, rows))))
            purpose = f" for {option}" if option else ""
            hint = suggest_column(name, names + self._skipped_names)
            raise InvalidInputError(f"has no column '{name}'{purpose}. {hint}", file=self.name)
        return values

    def get_row(self, index: int) -> dict[str, Any]:
        """Return the row at the zero-based `index`."""
        return {name: values[index] for name, values in self._columns.items()}

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield each row as a new dict that has every column."""
        return map(self.get_row, range(len(self)))

    def get_location(self, index: int) -> str:
        """Return the location of the row at `index` for a message, such as "line 7"."""
        return f"{self._unit} {self._row_numbers[index]}"

    def create_cell_error(self, index: int, column: str, cause: str) -> InvalidInputError:
        """Return an error that reads "'VALUE' in column 'COLUMN' CAUSE", with the location."""
        value = self.get_column(column)[index]
        text = "the empty cell" if value is None else f"'{str(value)[:_MAX_DISPLAYED_LENGTH]}'"
        message = f"{text} in column '{column}' {cause}"
        return InvalidInputError(message, file=self.name, location=self.get_location(index))

    def with_columns(self, columns: Mapping[str, ColumnValues]) -> Any:
        """Return a copy of the source with `columns` added or replaced, in the source's type.

        A file gives a list of dicts. A pandas DataFrame keeps its index.
        """
        spellings = {normalize_name(name): name for name in self._columns}
        added = {
            name if name in self._columns else spellings.get(normalize_name(name), name): (
                _normalize_values(values)
            )
            for name, values in columns.items()
        }
        if isinstance(self._columns, _FrameColumns):
            frame = self._columns.frame
            series = (_create_series(*item, frame.implementation) for item in added.items())
            return frame.with_columns(*series).to_native()
        if isinstance(self._original, Mapping):
            return {**self._original, **added}
        rows = zip(self._original or self.iter_rows(), *added.values(), strict=True)
        return [{**row, **dict(zip(added, values, strict=True))} for row, *values in rows]

    def create_dataframe(self, columns: Mapping[str, ColumnValues]) -> Any:
        """Return `columns` as a DataFrame of the source's library, or of an installed one.

        With one value for each row of a pandas DataFrame, the result has the same index.
        """
        if not isinstance(self._columns, _FrameColumns):
            return create_dataframe(columns)
        frame = self._columns.frame
        result = create_dataframe(columns, frame.implementation)
        if frame.implementation.is_pandas_like() and len(result) == len(self):
            result.index = frame.to_native().index
        return result

    def _find_nested_column(self, path: str) -> list[Any] | None:
        for name in self._columns:
            if path.startswith(f"{name}."):
                values = [_get_nested(cell, path[len(name) + 1 :]) for cell in self._columns[name]]
                if any(value is not _ABSENT for value in values):
                    return [None if value is _ABSENT else value for value in values]
        return None


def read_table(
    source: TableSource, *, columns: Iterable[str] = (), keep_other_columns: bool = True
) -> Table:
    """Read a table from a file or from memory.

    Args:
        source: A table file, an Inspect AI log, a promptfoo results file, a list of dicts, a dict
            of columns, or a DataFrame of any library that narwhals supports.
        columns: Names that the caller may look up. They identify the header row of a sheet; none
            has to exist.
        keep_other_columns: If False, a file's other columns may be left out, to save memory.

    Raises:
        InvalidInputError: If `source` cannot be read, has no rows or ends in a row of totals.
    """
    if isinstance(source, Table):
        return source
    if is_file_source(source):
        table = _read_file(source, list(dict.fromkeys(columns)), keep_other_columns)
    else:
        table = _convert_object(source)
    if not len(table):
        raise InvalidInputError("has no rows", file=table.name)
    return table


def is_file_source(source: object) -> TypeIs[StrPath]:
    """Return True if `source` is a path, and False if it is a table in memory."""
    return isinstance(source, str | os.PathLike)


def encode_values(values: Sequence[Any]) -> tuple[NDArray[np.intp], list[Any]]:
    """Return a code for each of `values`, and the distinct values in order of first occurrence.

    A caller can then parse each distinct value once, and index the results with the codes.
    """
    import numpy as np

    code_by_value: dict[Any, int] = defaultdict(count().__next__)
    try:
        codes = np.fromiter(map(code_by_value.__getitem__, values), np.intp, len(values))
    except TypeError:  # lists and dicts are not hashable
        codes = encode_values(list(map(repr, values)))[0]
        return codes, list(dict(zip(codes.tolist(), values, strict=True)).values())
    return codes, list(code_by_value)


def create_dataframe(columns: Mapping[str, ColumnValues], backend: Any = None) -> Any:
    """Return `columns` as a DataFrame of `backend`: by default pandas, or else Polars."""
    import narwhals as nw

    libraries = sorted(("pandas", "polars"), key=lambda name: name not in sys.modules)
    backend = backend or next(filter(find_spec, libraries), None)
    if backend is None:
        raise MissingExtraError("A DataFrame needs pandas or Polars. Run: pip install pandas")
    series = {
        name: _create_series(name, _normalize_values(values), backend).to_native()
        for name, values in columns.items()
    }
    return nw.from_dict(series, backend=backend).to_native()


class _ColumnBuilder:
    """Accumulates batches of rows by column. A column that a batch lacks is empty there."""

    def __init__(self, selected_names: Iterable[str] | None = None) -> None:
        self.columns: dict[str, list[Any]] = {}
        self.row_numbers = array("q")
        self._selected = (
            None if selected_names is None else set(map(normalize_name, selected_names))
        )
        self.skipped_names: dict[str, None] = {}

    def add_column(self, name: str, values: Iterable[Any], *, is_text: bool = False) -> None:
        """Append the values of one column of a batch; `finish_batch` follows the last."""
        if name not in self.columns:
            if name in self.skipped_names or not self._is_selected(name):
                self.skipped_names[name] = None
                return
            self.columns[name] = [None] * len(self.row_numbers)
        values = values if isinstance(values, list) else list(values)
        has_only_text = is_text or set(map(type, values)) <= {str, type(None)}
        if has_only_text and not (len(set(values[:100])) == 100 and all(values)):
            # Equal strings share one object, so a column of verdicts takes 8 bytes a row.
            # A column of distinct values, such as ids, gains nothing from that.
            interned: dict[Any, Any] = {"": None} if is_text else {}
            values = map(interned.setdefault, values, values, strict=True)
        self.columns[name].extend(values)

    def add_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        for name in dict.fromkeys(chain.from_iterable(rows)):
            self.add_column(name, map(dict.get, rows, repeat(name)))

    def finish_batch(self, row_numbers: Iterable[int]) -> None:
        self.row_numbers.fromlist(list(row_numbers))
        for values in self.columns.values():
            values.extend(repeat(None, len(self.row_numbers) - len(values)))

    def _is_selected(self, name: str) -> bool:
        if self._selected is None:
            return True
        normalized = normalize_name(name)
        return any(f"{selected}.".startswith(f"{normalized}.") for selected in self._selected)


def _read_file(path: StrPath, names: list[str], keep_other_columns: bool) -> Table:
    if is_log(path):
        builder = _ColumnBuilder()
        rows = read_log(path).list_rows()
        builder.add_rows(rows)
        builder.finish_batch(range(len(rows)))
        return Table(builder.columns, [row["id"] for row in rows], unit="sample", path=path)

    builder = _ColumnBuilder(None if keep_other_columns else names)
    selector = ColumnSelector(path, optional=names)
    table_format = detect_format(path)
    unit = "row"
    if table_format in SHEET_READERS:
        for sheet in SHEET_READERS[table_format](selector):
            for index in sheet.indexes.values():
                builder.add_column(sheet.header[index].strip(), sheet.columns[index], is_text=True)
            builder.finish_batch(sheet.row_numbers)
            unit = sheet.unit
    else:
        for unit, row_numbers, items in ITEM_READERS[table_format](selector):
            if set(map(type, items)) - {dict}:
                index = next(index for index, item in enumerate(items) if type(item) is not dict)
                location = f"{unit} {row_numbers[index]}"
                raise InvalidInputError(
                    "should be an object with named fields", file=path, location=location
                )
            builder.add_rows(items)
            builder.finish_batch(row_numbers)
    return Table(
        builder.columns,
        builder.row_numbers,
        unit=unit,
        path=path,
        skipped_names=builder.skipped_names,
    )


def _convert_object(source: Any) -> Table:
    if isinstance(source, Mapping):
        return _convert_columns(source)
    if not isinstance(source, list | tuple):
        import narwhals as nw

        try:
            frame = nw.from_native(source, pass_through=True)
        except nw.exceptions.DuplicateError as error:
            raise InvalidInputError(f"has duplicate column names ({error})", file="table") from None
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        if isinstance(frame, nw.DataFrame):
            return Table(_FrameColumns(frame), range(1, len(frame) + 1))
        if not isinstance(source, Iterable):
            expected = "a path, a list of dicts or a DataFrame"
            raise InvalidInputError(
                f"should be {expected}, not {type(source).__name__}", file="table"
            )
    rows = list(source)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            cause = f"should be a dict, not {type(row).__name__}"
            raise InvalidInputError(cause, file="table", location=f"row {number}")
    columns = {
        str(name): _normalize_values([row.get(name) for row in rows])
        for name in dict.fromkeys(chain.from_iterable(rows))
    }
    return Table(columns, range(1, len(rows) + 1), original=rows)


def _convert_columns(source: Mapping[str, Any]) -> Table:
    for name, values in source.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            cause = f"column '{name}' should be a list, not {type(values).__name__}"
            raise InvalidInputError(cause, file="table")
    columns = {str(name): _normalize_values(values) for name, values in source.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InvalidInputError(f"has columns of different lengths: {lengths}", file="table")
    return Table(columns, range(1, max(lengths.values(), default=0) + 1), original=source)


class _FrameColumns(Mapping[str, list[Any]]):
    """The columns of a narwhals DataFrame, each converted on first use."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self._series = {str(series.name): series.to_native() for series in frame.iter_columns()}
        if frame.implementation.is_pandas_like():  # after `set_index("id")`, `id` is still a column
            index = frame.to_native().index
            levels = {str(name): index.get_level_values(name) for name in index.names if name}
            self._series = levels | self._series
        self._cache: dict[str, list[Any]] = {}

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._cache:
            self._cache[name] = _normalize_values(self._series[name])
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)


def _normalize_values(values: Any) -> list[Any]:
    """Return a list, array or series as a list of Python values, with None for missing ones."""
    methods = (getattr(values, name, None) for name in ("tolist", "to_list", "to_pylist"))
    convert = next(filter(None, methods), None)
    items: list[Any] = convert() if convert else list(values)
    types = set(map(type, items))
    if types <= _PLAIN_TYPES:
        return items
    if types <= {*_PLAIN_TYPES, float}:
        return [item if item == item else None for item in items]
    return list(map(_normalize_value, items))


def _normalize_value(value: Any) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_normalize_value, value))
    if hasattr(value, "tolist"):  # a NumPy scalar, or the array that pandas makes of a list
        return _normalize_value(value.tolist())
    is_missing = type(value).__name__ in ("NAType", "NaTType")  # pandas.NA and pandas.NaT
    return None if is_missing or (isinstance(value, float) and value != value) else value


def _create_series(name: str, values: list[Any], backend: Any) -> Any:
    import narwhals as nw

    types = set(map(type, values)) - {type(None)}
    if types == {int, float}:
        values = [None if value is None else float(value) for value in values]
    elif len(types) > 1 and not nw.Implementation.from_backend(backend).is_pandas_like():
        # A Polars or Arrow column has one type.
        convert = float if types <= {bool, int, float} else str
        values = [None if value is None else convert(value) for value in values]
    return nw.new_series(name, values, backend=backend)


def _get_nested(value: object, path: str) -> object:
    """Return the value at the dotted `path`, whose keys may contain dots, or `_ABSENT`."""
    if not isinstance(value := parse_structured_cell(value), dict):
        return _ABSENT
    if path in value:
        return value[path]
    for key, child in value.items():
        if path.startswith(f"{key}."):
            match = _get_nested(child, path.removeprefix(f"{key}."))
            if match is not _ABSENT:
                return match
    return _ABSENT


def _list_paths(row: Mapping[str, Any]) -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from (f"{key}.{path}" for path in _list_paths(value))
        else:
            yield key
