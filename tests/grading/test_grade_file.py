"""`voirdire grade`."""

import csv
import json
import subprocess
import sys
import tracemalloc

import pytest
from support.server import Status

import voirdire
from voirdire.cli import quick
from voirdire.core.storage import write_rows
from voirdire.data.rows import read_rows
from voirdire.grading import batch
from voirdire.stats.clusters import pair_observations
from voirdire.studies.grade.study import run_grading

CROWDED = "Tom has 3 cats, Ann has 17 cats and Bo has 5 cats."
ROWS = [
    {"id": "right", "gold": "17", "response": "ANSWER: 17", "model": "ignored"},
    {"id": "wrong", "gold": "17", "response": "ANSWER: 71"},
    {"id": "crowded", "gold": "17", "response": CROWDED},
    {"id": "unknown", "gold": "4242", "response": "I do not know"},
]
DEFERRED = "needs_manual_review"


@pytest.fixture
def table(tmp_path):
    write_rows(tmp_path / "answers.jsonl", ROWS)
    return tmp_path / "answers.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "graded.jsonl"


def read_column(path, name):
    return [row[name] for _, row in read_rows(path)]


def extract_answer(request):
    """A judge that has somehow learnt the golds."""
    if request.extract_tag("reply") == CROWDED:
        return {"span": "Ann has 17 cats", "extracted": "17"}
    return {"span": "know", "extracted": "4242"}


def test_each_row_gets_one_row_in_order(cli, table, out):
    process = cli("grade", table, "--out", out)
    assert process.code == 0
    assert "4 graded: 1 accepted, 1 rejected, 2 deferred" in process.out
    assert read_column(out, "id") == [row["id"] for row in ROWS]
    assert read_column(out, "verdict") == ["accept", "reject", DEFERRED, DEFERRED]
    assert read_column(out, "route") == ["authority", "authority", "none", "none"]
    assert read_column(out, "value") == ["17", "71", None, None]


def test_accuracy_reports_deferred_answers_as_unscored(cli, table, out):
    tally = cli("grade", table, "--out", out, "--json").json["tally"]
    accuracy = {
        name: tally["accuracy"][name] for name in ("value", "n", "unscored", "worst", "best")
    }
    assert accuracy == {"value": 0.5, "n": 2, "unscored": 2, "worst": 0.25, "best": 0.75}


def test_the_function_gives_the_typed_result_that_the_command_stored(table, out):
    result = voirdire.grade_file(table, out=out)
    assert result == voirdire.load_run(out)
    assert [referral.id for referral in result.referrals] == ["crowded", "unknown"]
    assert [row["verdict"] for row in result.rows()] == read_column(out, "verdict")
    scores = {row.id: row.score for row in result.list_observations()["accuracy"]}
    assert scores == {"right": 1, "wrong": 0, "crowded": None, "unknown": None}


@pytest.mark.parametrize("suffix", ["jsonl.gz", "json", "csv", "tsv", "xlsx"])
def test_every_format_goes_in_and_comes_out_under_mapped_columns(cli, tmp_path, suffix):
    source, out = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    write_rows(source, [{"Key": ["Bombay", "Mumbai"], "Said": "Mumbai"}, {"Key": 5, "Said": "15"}])
    process = cli(
        "grade", source, "--out", out, "--gold-column", "key", "--response-column", "said"
    )
    assert process.code == 0
    assert read_column(out, "verdict") == ["accept", "reject"]
    assert list(map(str, read_column(out, "id"))) == ["1", "2"]


def test_options_reach_the_rules(cli, tmp_path, out):
    write_rows(source := tmp_path / "in.csv", [{"gold": "1001", "response": "1.000"}])
    cli("grade", source, "--out", out, "--locale", "de", "--tolerance", "1")
    assert read_column(out, "reason") == ["within_tolerance"]


def test_a_bad_row_is_named_and_leaves_the_old_grades_and_spends_nothing(cli, server, table, out):
    out.write_text("earlier")
    write_rows(table, [*ROWS, {"gold": "", "response": "1"}])
    for flags in ([], server.flags):
        process = cli("grade", table, "--out", out, *flags)
        assert process.code == 2
        assert "answers.jsonl, line 5: 'gold' is empty" in process.err
    assert (out.read_text(), server.requests) == ("earlier", [])


def test_the_input_is_never_overwritten(cli, table):
    assert cli("grade", table, "--out", table).code == 2
    assert read_column(table, "response")[0] == "ANSWER: 17"


def test_a_dry_run_writes_and_spends_nothing(cli, server, table, out):
    assert cli("grade", table, "--out", out, "--dry-run", "--json").json["calls"] == 0
    assert (
        cli("grade", table, "--out", out, "--dry-run", "--json", *server.flags).json["calls"] == 2
    )
    assert not out.exists()
    assert not server.requests


def test_several_processes_write_the_same_file_as_one(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_ROWS", 7)
    rows = [{"gold": n % 3, "response": f"It is {n % 5}" if n % 4 else "?"} for n in range(200)]
    write_rows(source := tmp_path / "in.jsonl", rows)
    for workers in ("1", "2"):
        assert cli("grade", source, "--out", tmp_path / workers, "--workers", workers).code == 0
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_memory_does_not_grow_with_the_rows_even_when_all_are_deferred(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_ROWS", 10)

    def measure_peak_memory(rows):
        write_rows(source := tmp_path / "in.jsonl", [{"gold": 1, "response": "hm" * 500}] * rows)
        tracemalloc.start()
        run_grading(path=source, workers=1, out=tmp_path / "out.jsonl")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    measure_peak_memory(1)
    assert measure_peak_memory(500) < 1.5 * measure_peak_memory(50)


def test_with_no_model_nothing_heavy_is_imported(table, out):
    script = (
        "import atexit, sys; from voirdire.cli.quick import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", script, "grade", table, "--out", out]
    imported = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert "voirdire.grading.rules" in imported
    assert not imported & {"pydantic", "typer", "numpy", "aiohttp", "jinja2", "rich", "asyncio"}


@pytest.mark.parametrize("name", ["answers.jsonl", "missing.jsonl", "--help"])
def test_fast_path_matches_full_command(cli, capsys, monkeypatch, table, name):
    monkeypatch.chdir(table.parent)
    full = cli(*(arguments := ["grade", name, "--out", "graded.csv"]))
    monkeypatch.setattr(sys, "argv", ["voirdire", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        quick.main()
    assert (exit_info.value.code, *capsys.readouterr()) == (full.code, full.out, full.err)


@pytest.mark.skipif(sys.platform == "win32", reason="has no /dev/stdout")
def test_grading_to_standard_output_adds_to_a_file_that_it_is_redirected_to(table, out):
    write_rows(out, [{"id": "earlier"}])
    command = [sys.executable, "-m", "voirdire", "grade", table, "--out", "/dev/stdout"]
    with out.open("a") as file:
        subprocess.run(command, cwd=out.parent, stdout=file, check=True)
    assert read_column(out, "id") == ["earlier", "right", "wrong", "crowded", "unknown"]


def test_a_live_judge_rescues_only_what_the_answer_says_and_never_sees_the_gold(
    cli, server, table, out
):
    server.script = extract_answer
    assert cli("grade", table, "--out", out, *server.flags).code == 0
    assert read_column(out, "verdict") == ["accept", "reject", "accept", DEFERRED]
    assert read_column(out, "reason")[2:] == ["grounded_rescue", "ungrounded_rescue"]
    assert len(server.requests) == 2
    assert not any("4242" in json.dumps(request.body) for request in server.requests)
    assert "Ann has" in out.with_name("graded.jsonl.run").joinpath("report.html").read_text()


def test_a_repeated_reply_is_one_call_and_is_checked_against_each_gold(server, table, out):
    server.script = extract_answer
    write_rows(table, [{"gold": gold, "response": CROWDED} for gold in (17, 5, 17)])
    voirdire.grade_file(table, out=out, **server.options)
    assert read_column(out, "verdict") == ["accept", DEFERRED, "accept"]
    assert len(server.requests) == 1


def test_a_capped_run_writes_every_row_exits_3_and_resumes(cli, server, table, out):
    server.script = extract_answer
    process = cli("grade", table, "--out", out, "--max-calls", 1, "--concurrency", 1, *server.flags)
    assert (process.code, read_column(out, "reason")[2:]) == (3, ["grounded_rescue", "judge_error"])
    assert "Out of budget" in process.err
    assert cli("grade", table, "--out", out, *server.flags).code == 0
    assert cli("grade", table, "--out", out, "--offline", *server.flags).code == 0
    assert len(server.requests) == 2


@pytest.mark.parametrize("reply", [Status(401), "Looks right to me!", {"extracted": "17"}])
def test_a_failing_judge_is_no_verdict(cli, server, table, out, reply):
    server.script = lambda request: reply
    assert cli("grade", table, "--out", out, *server.flags).code == 3
    assert read_column(out, "verdict")[2:] == [DEFERRED, DEFERRED]
    assert read_column(out, "reason")[2:] == ["judge_error", "judge_error"]


def test_the_queue_is_exported_filled_in_and_merged_back(cli, table, out, tmp_path):
    cli("grade", table, "--out", out)
    cli("review", out, "--export", sheet := tmp_path / "queue.csv")
    with sheet.open(encoding="utf-8-sig") as file:
        crowded, unknown = csv.DictReader(file)
    write_rows(sheet, [crowded | {"decision": "accept"}, unknown])
    assert cli("review", out, "--import", sheet, "--who", "reviewer").code == 0
    assert voirdire.load_run(out).tally.reviewed_accuracy.count == 2

    process = cli("grade", table, "--out", out)
    assert "With the 1 that people decided: 66.7%" in process.out
    assert read_column(out, "final") == ["accept", "reject", "accept", DEFERRED]
    assert read_column(out, "verdict")[2] == DEFERRED

    write_rows(table, [row | {"gold": "5"} for row in ROWS])
    cli("grade", table, "--out", out)
    assert read_column(out, "final")[2] == DEFERRED, "a decision must not move to another gold"


def test_odd_text_survives_the_queue_and_the_page(cli, table, out):
    replies = ["cut off \ud83d", "<script>alert(1)</script>", "hm " * 400_000, None]
    write_rows(table, [{"id": "\ud83d", "gold": "=1+x", "response": reply} for reply in replies])
    assert cli("grade", table, "--out", out).code == 0
    assert cli("report", out).code == 0
    assert len(voirdire.load_run(out).list_questions()) == 4
    assert (
        "<script>alert" not in out.with_name("graded.jsonl.run").joinpath("report.html").read_text()
    )


def test_a_response_may_be_a_chat(tmp_path, out):
    chat = [{"role": "user", "content": "Is it 6?"}, {"role": "assistant", "content": "ANSWER: 5"}]
    write_rows(tmp_path / "chats.jsonl", [{"gold": "5", "response": chat}])
    run_grading(path=tmp_path / "chats.jsonl", out=out)
    assert read_column(out, "verdict") == ["accept"]


def test_first_run_writes_a_page_with_escaped_examples(tmp_path, out):
    source, page_path = tmp_path / "rows.jsonl", tmp_path / f"{out.name}.run" / "report.html"
    write_rows(source, [{"gold": "5", "response": "<script>x</script>\nANSWER: 6"}] * 12)
    run_grading(path=source, out=out)
    page = page_path.read_text()
    assert "Rejected, mismatch: 12 of 12" in page
    assert page.count("<details>") == 10
    assert "&lt;script&gt;" in page
    assert "<script>" not in page

    write_rows(source, [{"gold": "5", "response": "5 or 6"}])
    run_grading(path=source, out=out)
    assert "Deferred, several candidates: 1 of 1" in page_path.read_text()
    assert "mismatch" not in page_path.read_text()


def test_fast_path_passes_its_flags(cli, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_rows("rows.jsonl", [{"answer": "5", "response": "ANSWER: 5.1"}])
    flags = ["--gold-column", "answer", "--out", "graded.csv", "--tolerance", "0.2"]
    full = cli("grade", "rows.jsonl", *flags)
    monkeypatch.setattr(sys, "argv", ["voirdire", "grade", "rows.jsonl", *flags])
    with pytest.raises(SystemExit):
        quick.main()
    assert "1 accepted" in full.out
    assert capsys.readouterr().out == full.out


def test_reordered_rows_without_ids_pair_by_question(tmp_path):
    rows = [{"question": f"What is {n} + 0?", "gold": n, "response": "ANSWER: 1"} for n in range(4)]
    observations = []
    for name, ordered_rows in (("old", rows), ("new", rows[::-1])):
        write_rows(tmp_path / "rows.jsonl", ordered_rows)
        result = voirdire.grade_file(tmp_path / "rows.jsonl", out=tmp_path / f"{name}.jsonl")
        observations.append(result.list_observations()["accuracy"])
    items = pair_observations(*observations).items
    assert [(item.old.mean, item.new.mean) for item in items] == [(0, 0), (0, 0), (1, 1), (0, 0)]
