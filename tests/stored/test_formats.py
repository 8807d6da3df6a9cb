"""What a release stored must open in every later one. The folders here are never rewritten."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    project_directory = shutil.copytree(request.param, tmp_path / "project")
    for dump in project_directory.glob("*/*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".sqlite"))) as database:
            database.executescript(dump.read_text())
    return project_directory


def test_a_stored_result_opens_with_its_decisions(stored):
    result = voirdire.load_run(stored / "run")
    assert result.studies["calibrate"].criteria["C2"].tp == 1
    assert [record.decision.choice for record in result.rulings] == ["accept"]


def test_a_stored_log_replays(stored):
    studies = ["calibrate", "shootout"]
    result = voirdire.audit(stored, only=studies, out=stored / "run", offline=True)
    assert (result.exit_code, result.run.total.calls) == (0, 8)
    assert result.studies["shootout"].arms["vote"].score.value == 1


def test_a_stored_graded_file_gains_its_decisions_wherever_it_is_moved(stored):
    expected = ["accept", "accept", "needs_manual_review"]
    assert [row["final"] for row in voirdire.load_run(stored / "graded.csv").rows()] == expected


def test_stored_decisions_follow_their_rows_when_the_rows_are_renumbered(stored):
    header, *rows = (stored / "answers.csv").read_text().splitlines()
    (stored / "answers.csv").write_text("\n".join([header, *reversed(rows)]))
    result = voirdire.grade_file(stored / "answers.csv", out=stored / "graded.csv")
    assert [row["final"] for row in result.rows()] == ["needs_manual_review", "accept", "accept"]
    assert [(record.subject, record.decision.who) for record in result.rulings] == [("3", "script")]


def test_a_stored_graded_file_with_an_added_column_is_not_overwritten(stored):
    header, *rows = (stored / "graded.csv").read_text().splitlines()
    edited = "\n".join([f"{header},note", *(f"{row},checked" for row in rows)])
    (stored / "graded.csv").write_text(edited)
    with pytest.raises(InvalidInputError, match="would be overwritten"):
        voirdire.grade_file(stored / "answers.csv", out=stored / "graded.csv")
    assert (stored / "graded.csv").read_text() == edited
