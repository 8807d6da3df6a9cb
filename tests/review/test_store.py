import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime, timedelta

import pytest
from report.sample import Sample

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import DECISIONS_FILE
from voirdire.report.run_directory import load_result
from voirdire.review import store
from voirdire.review.apply import apply_decisions, refresh_result

WRITER = """
import sys
from pathlib import Path
from voirdire.core.records import ReviewQuestion
from voirdire.review.store import NewEvent, append_events

folder, who, count = sys.argv[1:]
for number in range(int(count)):
    question = ReviewQuestion("label", str(number), "", [], ["yes"])
    append_events(Path(folder), [NewEvent(question, "decide", who, "yes", "note " * 200)])
    print(number, flush=True)
"""


def start_writer(run_directory, reviewer, count, *, prelude=""):
    command = [sys.executable, "-c", prelude + WRITER, run_directory, reviewer, str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_history(run_directory):
    with closing(sqlite3.connect(run_directory / DECISIONS_FILE)) as database:
        return database.execute("SELECT choice, who, machine FROM decisions").fetchall()


def test_a_run_without_decisions_is_left_alone(tmp_path):
    result = Sample()
    assert apply_decisions(result, tmp_path) is result
    assert not list(tmp_path.iterdir())


def test_a_decision_changes_the_metrics_and_keeps_the_automatic_verdict(open_session):
    session = open_session()
    session.decide(next(iter(session.load_queue().questions)), "accept", "plainly so")
    refresh_result(session.run_directory)
    result = load_result(session.run_directory)
    (decided,) = result.rulings
    assert (result.accepted, decided.machine) == (["a"], "machine-verdict")
    assert (decided.decision.who, decided.decision.note) == ("ada", "plainly so")
    assert datetime.fromisoformat(decided.decision.when).utcoffset() == timedelta(0)
    page = (session.run_directory / "report.html").read_text()
    assert "1 accepted" in page
    assert "plainly so" in page


def test_undo_restores_the_figures_and_erases_nothing(open_session):
    session = open_session()
    key = next(iter(session.load_queue().questions))
    session.decide(key, "accept")
    refresh_result(session.run_directory)
    session.withdraw(key)
    assert refresh_result(session.run_directory) == Sample()
    assert read_history(session.run_directory) == [
        (choice, "ada", "machine-verdict") for choice in ("accept", None)
    ]


def test_several_people_settle_a_question_by_majority(open_session):
    ada = open_session()
    key = next(iter(ada.load_queue().questions))
    accepted = []
    for reviewer, choice in [("ada", "accept"), ("bo", "not_right"), ("cy", "accept")]:
        open_session(reviewer).decide(key, choice)
        accepted.append(refresh_result(ada.run_directory).accepted)
    assert accepted == [["a"], [], ["a"]]
    assert key not in open_session("di").load_queue().pending
    assert key in open_session("di", second_opinion=True).load_queue().pending
    assert key not in open_session("bo", second_opinion=True).load_queue().pending


def test_a_decision_never_moves_to_a_text_that_nobody_saw(open_session):
    session = open_session(drafts={"a": "first"})
    session.decide(*session.load_queue().questions, "accept")
    assert apply_decisions(Sample(drafts={"a": "second"}), session.run_directory).accepted == []
    assert apply_decisions(Sample(drafts={"a": "first"}), session.run_directory).accepted == ["a"]


def test_two_processes_lose_nothing(tmp_path):
    for process in [start_writer(tmp_path, reviewer, 25) for reviewer in ("ada", "bo")]:
        assert process.communicate()[1] == ""
    assert len(store.read_events(tmp_path)) == 50


def test_a_killed_process_keeps_all_that_it_confirmed(tmp_path):
    with start_writer(tmp_path, "ada", 10**6) as process:
        confirmed = [process.stdout.readline() for _ in range(10)]
        process.kill()
        confirmed += process.stdout.readlines()
    assert len(store.read_events(tmp_path)) - len(confirmed) in (0, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files with setrlimit")
def test_a_full_disk_is_reported_and_keeps_earlier_decisions(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    confirmed, error = start_writer(tmp_path, "ada", 100, prelude=limit).communicate()
    assert "StorageError" in error
    assert 0 < len(store.read_events(tmp_path)) == len(confirmed.split())


def test_a_newer_or_damaged_store_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / DECISIONS_FILE)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InvalidInputError, match=r"format 99.*Upgrade"):
        store.append_events(tmp_path, [])
    (tmp_path / DECISIONS_FILE).write_text("not a database" * 20)
    with pytest.raises(InvalidInputError, match="damaged"):
        store.read_events(tmp_path)
