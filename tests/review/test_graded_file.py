"""The graded file: typed decisions, other edits, moves and failed reruns."""

import shutil
from pathlib import Path

import pytest
from openpyxl import load_workbook
from openpyxl.comments import Comment
from support.server import Status

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import write_rows
from voirdire.data.rows import read_rows

DEFERRED = "needs_manual_review"
ANSWERS = [
    {"gold": "Mark Twain", "response": "ANSWER: Samuel Clemens"},
    {"gold": "5", "response": "ANSWER: 5"},
    {"gold": "7", "response": "Who knows"},
]


@pytest.fixture(autouse=True)
def _write_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("answers.jsonl", ANSWERS)


def grade_answers(out="graded.csv", **options):
    return voirdire.grade_file("answers.jsonl", out=out, **options)


def load_rows(path):
    return [row for _, row in read_rows(path)]


def read_finals(path="graded.csv"):
    return [row["final"] for row in load_rows(path)]


def decide_first_question(choice, reviewer="ada"):
    voirdire.export_review("graded.csv", f"{reviewer}.csv", who=reviewer, second_opinion=True)
    write_rows("filled.csv", [load_rows(f"{reviewer}.csv")[0] | {"decision": choice}])
    voirdire.import_review("graded.csv", "filled.csv", who=reviewer)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "json", "jsonl.gz"])
def test_a_typed_verdict_follows_its_answer_through_sorting_and_grading(suffix):
    grade_answers(out := f"graded.{suffix}")
    first, *others = load_rows(out)
    write_rows(out, [*others, first | {"final": " Accept"}])
    write_rows("answers.jsonl", ANSWERS[::-1])
    assert grade_answers(out).tally.reviewed_accuracy.count == 2
    assert read_finals(out) == [DEFERRED, "accept", "accept"]


def test_a_typed_verdict_overrides_another_reviewer_and_reaches_an_export():
    grade_answers()
    decide_first_question("accept", "someone else")
    first, *others = load_rows("graded.csv")
    write_rows("graded.csv", [first | {"final": "reject"}, *others])
    voirdire.write_run("graded.csv", "export.csv")
    assert read_finals("export.csv") == read_finals() == ["reject", "accept", DEFERRED]


@pytest.mark.parametrize(
    ("index", "edit"),
    [(0, {"note": "mine"}), (0, {"final": "ask Ann"}), (1, {"final": "reject"}), (1, {"value": 6})],
)
def test_any_other_edit_is_refused_before_a_call(server, index, edit):
    grade_answers()
    rows = load_rows("graded.csv")
    rows[index] |= edit
    write_rows("graded.csv", rows)
    edited = Path("graded.csv").read_bytes()
    for options in ({}, server.options):
        with pytest.raises(InvalidInputError, match=r"graded.csv: was edited"):
            grade_answers(**options)
    decide_first_question("accept")
    assert (Path("graded.csv").read_bytes(), server.requests) == (edited, [])
    assert voirdire.load_run("graded.csv").rows()[0]["final"] == "accept"


def test_a_typed_verdict_with_a_new_column_is_imported_once():
    grade_answers()
    first, *others = load_rows("graded.csv")
    write_rows("graded.csv", [first | {"final": "accept", "note": "Pen name"}, *others])
    assert voirdire.load_run("graded.csv").by_people == {0: "accept"}
    for reviewer in ("bo", "cy"):
        decide_first_question("reject", reviewer)
    assert voirdire.load_run("graded.csv").by_people == {0: "reject"}
    assert load_rows("graded.csv")[0]["note"] == "Pen name"


def test_a_comment_in_a_workbook_is_not_overwritten():
    grade_answers("graded.xlsx")
    workbook = load_workbook("graded.xlsx")
    workbook.active["A2"].comment = Comment("Check this", "Ann")
    workbook.save("graded.xlsx")
    with pytest.raises(InvalidInputError, match="was edited"):
        grade_answers("graded.xlsx")


def test_the_graded_file_and_an_earlier_result_show_a_new_decision():
    result = grade_answers()
    decide_first_question("accept")
    voirdire.write_run(result, "export.csv")
    assert read_finals() == read_finals("export.csv") == ["accept", "accept", DEFERRED]


@pytest.mark.parametrize("baseline", ["baseline.csv", "run_only", "exported"])
def test_a_copied_baseline_keeps_its_grades(baseline):
    write_rows("answers.jsonl", [{"gold": n, "response": f"ANSWER: {n}"} for n in range(1, 30)])
    earlier = grade_answers()
    shutil.copy("graded.csv", "baseline.csv")
    for directory in ("baseline.csv.run", "run_only"):
        shutil.copytree("graded.csv.run", directory)
    voirdire.write_run("graded.csv", "exported")
    write_rows("answers.jsonl", [{"gold": n, "response": "ANSWER: 99"} for n in range(1, 30)])
    grade_answers()
    assert voirdire.compare_runs("graded.csv", baseline).exit_code == 1
    with pytest.raises(InvalidInputError, match="graded again"):
        earlier.rows()


def test_a_failed_rerun_leaves_the_graded_file(server):
    grade_answers()
    expected = Path("graded.csv").read_bytes()
    server.script = lambda _: Status(401)
    result = grade_answers(**server.options)
    assert (result.exit_code, result.rows()[2]["reason"]) == (3, "judge_error")
    assert Path("graded.csv").read_bytes() == expected
    [reason] = voirdire.load_run("graded.csv").incomplete
    assert reason.startswith("This is an earlier result")
