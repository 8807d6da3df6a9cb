import json
import signal
import sys
from pathlib import Path

import pytest
from support.reviewing import send_request, start_review

import voirdire


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("judge,draft\n" + "".join(f"pass,text {n}\n" for n in range(6)))
    voirdire.agree("rows.csv", out="run")
    return "run"


def test_a_spreadsheet_round_trip(cli, run):
    assert "6 of 6 questions waiting" in cli("review", run, "--export", "sheet.csv").out
    sheet = Path("sheet.csv")
    sheet.write_text(sheet.read_text().replace("pass | fail,", "pass | fail,Fail", 4))
    imported = cli("review", run, "--import", sheet, "--who", "ada", "--json").json
    assert (imported["fp"], {r["decision"]["who"] for r in imported["rulings"]}) == (4, {"ada"})
    assert cli("review", run, "--export", "rest.xlsx", "--json").json["by_queue"] == {"label": 2}


def test_a_run_that_asks_nothing_is_not_served(cli, run):
    voirdire.agree("rows.csv", out=run, sample=0)
    outcome = cli("review", run)
    assert (outcome.code, outcome.out) == (0, "This run has nothing for a person to decide.\n")


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_two_processes_share_a_run_and_a_kill_loses_nothing(run):
    def decide_next_question(address):
        send_request(
            address,
            "decide",
            question=send_request(address, "state")["question"]["id"],
            choice="fail",
        )

    with (
        start_review(run, "--who", "ada") as (ada, ada_address),
        start_review(run, "--who", "bo") as (bo, bo_address),
    ):
        for address in (ada_address, bo_address, ada_address):
            decide_next_question(address)
        ada.kill()
        assert voirdire.load_run(run).fp == 3
        decide_next_question(bo_address)
        bo.terminate()
        assert (bo.wait(), bo.stdout.read()) == (0, "")
    stored = json.loads(Path(run, "result.json").read_text())
    assert [record["decision"]["who"] for record in stored["rulings"]] == ["ada", "bo", "ada", "bo"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_sigterm_stops_the_server_when_sigint_is_ignored(run):
    def ignore_sigint():  # as a shell does for a background job
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    with start_review(run, preexec_fn=ignore_sigint) as (process, url):
        question_id = send_request(url, "state")["question"]["id"]
        send_request(url, "decide", question=question_id, choice="fail")
        process.terminate()
        assert process.wait(timeout=60) == 0
    assert len(json.loads(Path(run, "result.json").read_text())["rulings"]) == 1
