import subprocess
import sys

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.data.records import read_questions, read_recorded_samples
from voirdire.data.responses import read_responses


def write_golds(directory, delimiter, golds):
    lines = [f"gold{delimiter}response", *(f'"{gold}"{delimiter}x' for gold in golds)]
    (path := directory / "rows.csv").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("delimiter", "golds", "expected"),
    [
        (";", ["1,125", "2,5"], 1.125),
        ("\t", ["-1,125", "1.234,5"], -1.125),
        (",", ["1,125 kg", "0,750 kg"], "1,1250 kg"),
        (";", ["7.920", "2,5"], "7920"),
        (";", ["1,125", "2.5"], "1,125"),
        (";", ["1,125", "1,000,000"], "1,125"),
        (",", ["1,125", "(2,5)", "3, 4"], "1,125"),
    ],
)
def test_other_golds_decide_the_role_of_a_comma(tmp_path, delimiter, golds, expected):
    assert next(read_responses(write_golds(tmp_path, delimiter, golds))).gold == [expected]


def test_ambiguous_comma_requires_a_locale(tmp_path):
    path = write_golds(tmp_path, ";", ["7", "1,125"])
    with pytest.raises(InvalidInputError, match="line 3: '1,125' in column 'gold' is ambiguous"):
        list(read_responses(path))
    assert list(read_responses(path, locale="en"))[1].gold == ["1,125"]


def test_questions_use_decimal_commas_too(tmp_path):
    (path := tmp_path / "questions.csv").write_text("question;answer\n9/8?;1,125\n5/2?;2,5\n")
    assert read_questions(path)[0].answer == [1.125]


def test_kind_column(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "gold;response;kind\n['a', 'b'];x;Literal\n['a', 'b'];x;geography\n"
    )
    assert [(row.kind, row.gold) for row in read_responses(path)] == [
        ("literal", ["['a', 'b']"]),
        (None, ["a", "b"]),
    ]
    with pytest.raises(InvalidInputError, match="line 3: unknown kind 'geography'"):
        list(read_responses(path, columns={"kind": "kind"}))


def test_recorded_samples_may_be_a_list_as_pandas_writes_it(tmp_path):
    (path := tmp_path / "samples.csv").write_text("gold;samples\n7;['7', '8', None]\n")
    assert read_recorded_samples(path)[0].samples == ["7", "8", None]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "gold,response\n1,1\n"), ("a.jsonl", '{"gold":1,"response":"1"}')]
)
def test_reading_responses_imports_no_slow_module(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    script = (
        "import sys, voirdire.stats.rates, voirdire.data.responses as responses;"
        "list(responses.read_responses(sys.argv[1])); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"pydantic", "numpy", "openpyxl", "zipfile", "decimal", "statistics"} & set(modules)
