import csv
import json
from datetime import date, datetime, time
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from voirdire.core.errors import InvalidInputError
from voirdire.data import documents, sheets
from voirdire.data.rows import read_rows
from voirdire.data.table import read_table

FIELDS = {"required": ["gold", "response"], "optional": ["id"]}
CLEAN = [{"gold": "1,5", "response": "two\nlines"}, {"gold": "007", "response": ""}]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write_file


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(*sheets, formats=()):
        workbook = Workbook()
        for rows in sheets:
            sheet = workbook.create_sheet()
            for row in rows:
                sheet.append(row)
        for coordinate, number_format in formats:
            sheet[coordinate].number_format = number_format
        workbook.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return write_workbook


def read_values(path, **options):
    return [row for _, row in read_rows(path, **FIELDS | options)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'gold,response\n"1,5","two\nlines"\n007,\n'),
        ("a.csv", '\ufeff Gold ;RESPONSE\r\n1,5;"two\nlines"\r\n;\r\n\r\n007\r\n'),
        ("a.csv", 'Results, week 3\n\ngold,response,,\n"1,5","two\nlines",,\n007,,,\n'),
        ("a.csv", 'sep=|\ngold|response\n1,5|"two\nlines"\ngold|response\n007|\n'),
        ("a.csv", 'gold, response\n"1,5", "two\nlines"\n007, \n'),
        ("a.TSV", 'gold\tresponse\r1,5\t"two\nlines"\r007\t'),
        ("a.jsonl", '{"gold":"1,5","response":"two\\nlines"}\n\n{"Gold":"007","response":""}'),
        ("a.json", '{"gold":"1,5","response":"two\\nlines"}\n{"gold":"007","response":""}'),
        ("a.json", '[{"gold":"1,5","response":"two\\nlines"},{"gold":"007","response":""}]'),
        ("a.json", '{"gold":{"0":"1,5","1":"007"},"response":{"0":"two\\nlines","1":""}}'),
        ("a.json", '{"gold":["1,5","007"],"response":["two\\nlines",""]}'),
        ("a.txt", 'gold\tresponse\r\n1,5\t"two\nlines"\r\n007\t\r\n'),
        ("a.txt", '{"gold":"1,5","response":"two\\nlines"}\n{"gold":"007","response":""}'),
        ("a.json", '{"columns":["gold","response"],"data":[["1,5","two\\nlines"],["007",""]]}'),
        ("a.csv", '```csv\ngold,response\n"1,5","two\nlines"\n007,\n```\n'),
        ("a.jsonl", '[\n{"gold":"1,5","response":"two\\nlines"},{"gold":"007","response":""}]'),
        ("a.csv", 'gold,response\n-,\n"1,5","two\nlines"\n007,\n'),
        ("a.yaml", 'rows:\n- gold: 1,5\n  response: "two\\nlines"\n- {gold: 007, response: ""}'),
    ],
)
def test_format_variants_give_the_same_rows(write_file, name, text):
    assert read_values(write_file(name, text)) == CLEAN


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("a.csv", "\ufeffgold,response\n1,a\n", '\ufeff"gold","response"\n2,b\n'),
        ("a.csv", "gold,response\n1,a\n", "Response, GOLD\nb,2\n"),
        ("a.csv", "gold,response\n1,a\n", "note,gold,response\nx,2,b\n"),
        ("a.csv", "note,gold,response\nx,1,a\n", "gold,response\n2,b\n"),
        ("a.csv", "gold,response\n1,a", "\ufeffgold,response\n2,b"),
        ("a.csv", "Week 1,\ngold,response\n1,a\n", "Week 2,\n\ngold,response\n2,b\n"),
        ("a.jsonl", '{"gold":"1","response":"a"}', '\ufeff{"gold":"2","response":"b"}'),
        ("a.json", '[{"gold":"1","response":"a"}]\n', '\ufeff[{"gold":"2","response":"b"}]'),
        ("a.json", '{\n"gold":"1",\n"response":"a"\n}\n', '{\n"gold":"2",\n"response":"b"\n}'),
    ],
)
@pytest.mark.parametrize("batch_row_count", [1, 2, 3, 500])
def test_concatenated_files_give_the_rows_of_both(
    write_file, monkeypatch, batch_row_count, name, first, second
):
    monkeypatch.setattr(sheets, "BATCH_ROW_COUNT", batch_row_count)
    monkeypatch.setattr(sheets, "MAX_HEADER_LINE", 2)
    monkeypatch.setattr(documents, "_BLOCK_SIZE", batch_row_count)
    rows = read_values(write_file(name, first + second))
    assert [(row["gold"], row["response"]) for row in rows] == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize("block_size", [1, 2, 3, 7])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_block_boundaries_do_not_change_lines(write_file, monkeypatch, block_size, newline):
    monkeypatch.setattr(documents, "_BLOCK_SIZE", block_size)
    path = write_file("a.csv", newline.join(["gold,response", "1,a", "", "\ufeff2,b\u2028c"]))
    assert list(read_rows(path, **FIELDS)) == [
        ("line 2", {"gold": "1", "response": "a"}),
        ("line 4", {"gold": "2", "response": "b\u2028c"}),
    ]


def test_units_row_is_skipped_only_under_the_header(write_file):
    rows = read_values(write_file("a.csv", "gold,response,time (ms)\n-,,ms\n1,a,5\n-,,ms\n"))
    assert [row["gold"] for row in rows] == ["1", "-"]


def test_json_lines_keep_every_digit(write_file):
    numbers = ["12345678901234567890123", "0.1234567890123456789012", "0.50", "1e-05"]
    path = write_file(
        "a.jsonl", "\n".join(f'{{"gold": {number}, "response": 1}}' for number in numbers)
    )
    assert [row["gold"] for row in read_values(path)] == [int(numbers[0]), numbers[1], 0.5, 0.00001]


def test_locations_are_physical_line_numbers(write_file):
    path = write_file("a.csv", 'Title\ngold,response\n1,"two\nlines"\n\n2,x\n')
    assert [location for location, _ in read_rows(path, **FIELDS)] == ["line 3", "line 6"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "Target,gold,response\n1,2,3"), ("a.yaml", "- {target: 1, gold: 2, response: 3}")],
)
def test_mapped_column_overrides_the_default_name(write_file, name, text):
    assert read_values(write_file(name, text), columns={"gold": "target"}) == [
        {"gold": "1", "response": "3"}
    ]


def test_string_items_fill_the_default_field(write_file):
    path = write_file("a.json", '["one", {"id": 2, "task": "two"}]')
    assert list(read_rows(path, required=["task"], default_field="task")) == [
        ("item 1", {"task": "one"}),
        ("item 2", {"id": 2, "task": "two"}),
    ]


def test_rows_arrive_before_the_file_has_been_read(write_file):
    rows = read_rows(write_file("a.jsonl", '{"a": 1}\nnot JSON'))
    assert next(rows) == ("line 1", {"a": 1})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "gold,responce\n1,2", "line 1: has no 'response'. Did you mean 'responce'"),
        ("a.csv", "x;y\n1;2", "has no 'gold'. It has: x, y"),
        ("a.csv", "gold,response,gold\n1,2,3", "has the column 'gold' twice"),
        ("a.csv", "gold,response\n1,000,2", "line 2: has 3 cells under 2 column names"),
        ("a.csv", 'gold,response\n1,"open\n2,3\n', "line 2: has a quote that is not closed"),
        ("a.csv", "gold,response\n1,2\ngold;response\n3;4", "line 3: .* another delimiter"),
        ("a.jsonl", '{"gold": 1, "response": 1, "gold": 2}', "line 1: has the key 'gold' twice"),
        ("a.json", '[{"gold": 1} // TODO\n]', "JSON has no comments"),
        ("a.csv", "gold,response\n1,gold,response\n2,b", "line 3: .* line break missing"),
        ("a.csv", "id,gold,response\n1,2,x\nTotal:,2,\n,,\n", "line 3: is a row of totals"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"gold": 1, "response": 1}\n{"gold": 1}', "line 2: has no 'response'"),
        ("a.jsonl", '\n{"gold": 1, "resp', "line 2: is not valid JSON"),
        ("a.jsonl", '"text"', "line 1: should be an object"),
        ("a.json", "3", "should hold a list"),
        ("a.xlsx", "gold,response", "is not a valid xlsx workbook"),
        ("a.pdf", "", "names no table format"),
    ],
)
def test_error_message_names_the_cause(write_file, name, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_values(write_file(name, text))


def test_a_column_that_the_user_named_must_exist(write_file):
    with pytest.raises(InvalidInputError, match="has no 'uid'"):
        read_values(write_file("a.csv", "gold,response\n1,2"), columns={"id": "uid"})


def test_a_row_past_the_limit_is_refused(write_file, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_SIZE", 100)
    with pytest.raises(InvalidInputError, match="line 1: is over the limit"):
        read_values(write_file("a.jsonl", "x" * 100_000))


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (27.0, "General", "27"),
        (1200, "#,##0.00", "1200"),
        (0.00001, "General", "0.00001"),
        (0.07, "0%", "7%"),
        (0.1234, "0%", "12.34%"),
        (5, '0"%"', "5"),
        (1 / 3, "# ?/?", "1/3"),
        (7, "000", "007"),
        (True, "General", "true"),
        (date(2021, 3, 4), "dd/mm/yyyy", "2021-03-04"),
        (datetime(2021, 3, 4, 9, 30), "yyyy-mm-dd hh:mm", "2021-03-04 09:30"),
        (time(1, 30), "h:mm", "01:30"),
    ],
)
def test_a_spreadsheet_cell_reads_as_it_was_typed(write_workbook, value, number_format, text):
    path = write_workbook([["gold", "response"], [value, "x"]], formats=[("A2", number_format)])
    assert read_values(path) == [{"gold": text, "response": "x"}]


def test_the_table_is_found_under_a_title_on_a_later_sheet(write_workbook):
    table = [["Week 3"], [], [None, "Gold", "Response"], [None, 1, 2, "a note"]]
    path = write_workbook([["Read me", "first"]], table)
    assert list(read_rows(path, **FIELDS)) == [("row 4", {"gold": "1", "response": "2"})]


def test_a_fraction_that_the_spreadsheet_made_a_date_is_refused(write_workbook):
    path = write_workbook(
        [["gold", "response"], [date(2026, 3, 4), "x"]], formats=[("A2", "d-mmm")]
    )
    with pytest.raises(InvalidInputError, match="cell A2: was turned into the date"):
        read_values(path)


def test_error_cell_is_rejected_only_in_a_selected_column(write_workbook):
    assert len(read_values(write_workbook([["gold", "response", "x"], [1, 2, "#N/A"]]))) == 1
    with pytest.raises(InvalidInputError, match="cell B2: holds the error #N/A"):
        read_values(write_workbook([["gold", "response"], [1, "#N/A"]]))


def test_two_sheets_with_the_table_are_ambiguous(write_workbook):
    table = [["gold", "response"], [1, 2]]
    with pytest.raises(InvalidInputError, match="same columns on the sheets"):
        read_values(write_workbook(table, table))


def test_an_object_may_be_keyed_by_id(write_file):
    path = write_file("a.json", '{"q1": {"gold": "5", "response": "five"}}')
    assert read_values(path) == [{"id": "q1", "gold": "5", "response": "five"}]


def test_literal_quotes_in_a_tsv_do_not_merge_rows(write_file):
    path = write_file("a.tsv", 'gold\tresponse\n5\t"it is 5\n6\t6"\n7\t"7" it is\n')
    assert [row["response"] for row in read_values(path)] == ['"it is 5', '6"', '"7" it is']


CELLS = st.text(st.sampled_from('ab1 ,;\t"\r\n\u2028é'), max_size=6)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=4),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(CELLS, values, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 30),
)
def test_delimited_cells_round_trip(tmp_path_factory, rows, delimiter, block_size):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    expected = [{"id": str(index), "gold": a, "response": b} for index, (a, b) in enumerate(rows)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(expected[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(expected)
    with (
        patch.object(documents, "_BLOCK_SIZE", block_size),
        patch.object(sheets, "MAX_HEADER_LINE", 1),
    ):
        assert read_values(path) == expected
    assert read_table(path, columns=["gold"]).get_column("gold") == [a or None for a, _ in rows]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(JSON_VALUES, min_size=1, max_size=5), st.booleans())
def test_json_lines_round_trip(tmp_path_factory, values, ensure_ascii):
    path = tmp_path_factory.getbasetemp() / "round_trip.jsonl"
    lines = (json.dumps({"value": value}, ensure_ascii=ensure_ascii) for value in values)
    path.write_text("\n".join(lines), encoding="utf-8")
    assert repr(read_table(path).get_column("value")) == repr(values)


def test_an_empty_workbook_is_reported_as_empty(tmp_path):
    (path := tmp_path / "rows.xlsx").touch()
    with pytest.raises(InvalidInputError, match="is empty"):
        list(read_rows(path))
