import csv
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from voirdire.core.errors import StorageError
from voirdire.core.storage import ColumnTable, open_atomic, render_csv, write_rows, write_text
from voirdire.data.rows import read_rows

FORMULAS = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " =1", "#N/A"]
SPECIAL_CHARACTER_TEXT = st.text("'=+-@ \t\r\n\",;1a_x0я\x01", max_size=8)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "json", "jsonl", "jsonl.gz", "csv.gz"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(texts=st.lists(SPECIAL_CHARACTER_TEXT, min_size=1, max_size=20))
@example(texts=[*FORMULAS, "'=1", "-5", "'-5", "007", "_x0041_", "a\r\nb"])
def test_text_comes_back_unchanged(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.mktemp("rows") / f"a.{suffix}"
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    write_rows(path, iter(rows))
    assert [row for _, row in read_rows(path, required=["id", "text"])] == rows


def test_csv_holds_no_formula_and_negative_numbers_stay_numbers(tmp_path):
    write_rows(tmp_path / "a.csv", [{"=name": value} for value in [*FORMULAS[:-1], -3, "-0.5"]])
    with (tmp_path / "a.csv").open(newline="") as file:
        *guarded, three, half = (cell for (cell,) in csv.reader(file))
    assert all(cell.startswith("'") for cell in guarded)
    assert (three, half) == ("-3", "-0.5")


def test_a_workbook_holds_no_formula_and_loses_no_digit(tmp_path):
    write_rows(tmp_path / "a.xlsx", [{"a": value} for value in [*FORMULAS, 10**17 + 1, -3]])
    *texts, negative = load_workbook(tmp_path / "a.xlsx").active["A"]
    assert {cell.data_type for cell in texts} == {"s"}
    assert (texts[-1].value, negative.value) == ("100000000000000001", -3)


def test_columns_cover_every_row_of_a_list(tmp_path):
    write_rows(tmp_path / "a.csv", [{"a": True}, {"b": ["x"]}])
    assert (tmp_path / "a.csv").read_text() == 'a,b\ntrue,\n,"[""x""]"\n'


def test_half_an_emoji_survives_in_json_lines(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"a": "cut \ud83d"}])
    assert (tmp_path / "a.jsonl").read_text() == '{"a": "cut \\ud83d"}\n'


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), open_atomic(tmp_path / "a.txt") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_refused_write_names_the_file(tmp_path):
    write_text(tmp_path / "a", "a file, not a folder")
    with pytest.raises(StorageError, match=r"b\.txt: cannot be written"):
        write_text(tmp_path / "a" / "b.txt", "")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(pipe.read_text)
        write_text(pipe, "text")
    assert received.result() == "text"
    assert pipe.is_fifo()


CELL_STRATEGIES = [
    st.text("a1=-@' ,\"\r\n\t"),
    st.text("ab", min_size=1),
    st.integers() | st.none(),
    st.sampled_from([True, 1, 1.0, 0.25, None, "", [2]]),
]


@given(st.lists(st.sampled_from(CELL_STRATEGIES), min_size=1, max_size=3), st.data())
def test_columns_and_rows_are_written_alike(strategies, data):
    table = ColumnTable(
        {
            f"={index}": data.draw(st.lists(cells, min_size=3, max_size=3))
            for index, cells in enumerate(strategies)
        }
    )
    assert render_csv(table) == render_csv(list(table))
