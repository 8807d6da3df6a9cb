"""One table gives the same columns from every source, and goes back in the type that came in."""

import numpy as np
import pandas as pd
import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import write_rows
from voirdire.data.table import encode_values, parse_structured_cell, read_table

MESSAGES = [{"role": "user", "content": "Hi"}]
ROWS = [
    {"id": "a", "Judge Score": 0.5, "messages": MESSAGES, "metadata": {"human": "pass"}},
    {"id": "b", "Judge Score": None, "messages": MESSAGES * 2, "metadata": {"human": None}},
]


def create_polars_frame(rows):
    return pytest.importorskip("polars").DataFrame(rows)


@pytest.fixture(
    params=["list", "iterator", "columns", "pandas", "polars", "lazy", ".jsonl", ".json"]
)
def source(request, tmp_path):
    if request.param.startswith("."):
        write_rows(path := tmp_path / f"rows{request.param}", ROWS)
        return path
    return {
        "list": list,
        "iterator": iter,
        "columns": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        "pandas": pd.DataFrame,
        "polars": create_polars_frame,
        "lazy": lambda rows: create_polars_frame(rows).lazy(),
    }[request.param](ROWS)


def test_every_source_keeps_value_types(source):
    table = read_table(source)
    assert list(table.iter_rows()) == ROWS
    assert table.get_column("judge_score") == [0.5, None]
    assert table.get_column("metadata.human") == ["pass", None]
    assert table.find_column_name(["label", "ID"]) == "ID"


def test_added_columns_round_trip(source):
    result = read_table(source).with_columns({"selected": np.array([True, False]), "id": [1, 2]})
    assert list(read_table(result).iter_rows()) == [
        ROWS[0] | {"selected": True, "id": 1},
        ROWS[1] | {"selected": False, "id": 2},
    ]
    assert "selected" not in ROWS[0]


def test_pandas_index_is_preserved_and_readable():
    table = read_table(pd.DataFrame({"id": [7, 7, 3], 0: [1, 2, 3]}).set_index("id"))
    assert table.get_column("id") == [7, 7, 3]
    assert table.get_column("0") == [1, 2, 3]
    for result in (table.with_columns({"x": "abc"}), table.create_dataframe({"x": "abc"})):
        assert list(result["x"].items()) == [(7, "a"), (7, "b"), (3, "c")]


def test_polars_output_accepts_mixed_types():
    frame = create_polars_frame(ROWS)
    result = read_table(frame).create_dataframe({"number": [1, 0.5], "value": [1, "tie"]})
    assert isinstance(result, type(frame))
    assert result.rows() == [(1.0, "1"), (0.5, "tie")]


@pytest.mark.parametrize("missing", [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT])
def test_missing_values_become_none(missing):
    rows = [{"label": missing}, {"label": np.int64(1)}]
    for source in (rows, pd.DataFrame(rows, dtype=object)):
        assert read_table(source).get_column("label") == [None, 1]


def test_arrays_in_cells_become_lists():
    frame = pd.DataFrame({"messages": [np.array([{"calls": np.array([1, 2])}])]})
    assert read_table(frame).get_column("messages") == [[{"calls": [1, 2]}]]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_sheet_cells_are_text_and_can_be_parsed(tmp_path, suffix):
    write_rows(path := tmp_path / f"rows{suffix}", ROWS)
    table = read_table(path)
    assert table.get_column("judge_score") == ["0.5", None]
    assert table.get_column("metadata.human") == ["pass", None]
    assert parse_structured_cell(table.get_column("messages")[0]) == MESSAGES


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (str(MESSAGES), MESSAGES),
        ("[1] Paris", "[1] Paris"),
        ("['a' 'b'\n {'c': 'd'}]", ["a", "b", {"c": "d"}]),
        (3, 3),
    ],
)
def test_parse_structured_cell(cell, expected):
    assert parse_structured_cell(cell) == expected


def test_columns_stay_aligned_across_batches(tmp_path):
    rows = [
        {"id": index} | ({"label": 1} if index in (4000, 4001) else {}) for index in range(9000)
    ]
    write_rows(path := tmp_path / "rows.jsonl", rows)
    table = read_table(path)
    assert table.get_column("label") == [row.get("label") for row in rows]
    assert table.get_location(8999) == "line 9000"


def test_spellings_of_one_column_are_merged():
    assert read_table([{"label": 1}, {"Label": 0}]).get_column("label") == [1, 0]


def test_unselected_columns_are_named_in_errors_but_not_loaded(tmp_path):
    (path := tmp_path / "rows.csv").write_text("id,labels,judge\n1,yes,no\n")
    table = read_table(path, columns=["label", "judge"], keep_other_columns=False)
    assert table.get_row(0) == {"judge": "no"}
    with pytest.raises(
        InvalidInputError, match=r"no column 'label' for --label-column\. Did you mean 'labels"
    ):
        table.get_column("label", "--label-column")


def test_cell_error_names_row_column_and_value():
    error = read_table(ROWS).create_cell_error(1, "id", "is not a number")
    assert str(error) == "table, row 2: 'b' in column 'id' is not a number"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "has no rows"),
        (pd.DataFrame({"a": []}), "has no rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "duplicate column names"),
        ([{"a": 1}, "b"], "row 2: should be a dict, not str"),
        ({"a": [1], "b": [1, 2]}, "different lengths"),
        ({"a": "text"}, "column 'a' should be a list"),
        (None, "should be a path"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(InvalidInputError, match=message):
        read_table(source)


def test_encode_values():
    for values in (["b", None, "b"], [["A", "B"], None, ["A", "B"]]):
        codes, distinct = encode_values(values)
        assert (codes.tolist(), distinct) == ([0, 1, 0], values[:2])
