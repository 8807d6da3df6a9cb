import json
import re

import pytest
from report.sample import Sample, build_run_record

from voirdire.core.errors import InvalidInputError
from voirdire.models.calls import FailureKind, Usage
from voirdire.models.log import LOG_FILE, Attempt, CallLog
from voirdire.report import html
from voirdire.report.run_directory import load_result, save_result


@pytest.mark.parametrize("text", ["Привет 🙂", "cut inside an emoji \ud83d"])
def test_a_saved_result_loads_as_it_was(tmp_path, text):
    result = Sample(drafts={"a": text}, run=build_run_record(folder=str(tmp_path)))
    save_result(result, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "result.json",
        "report.html",
        "drafts.csv",
        ".voirdire-checksums",
    }
    assert load_result(tmp_path) == load_result(tmp_path / "report.html") == result


def test_sheets_hold_no_formula(tmp_path):
    save_result(Sample(drafts={"a": "=1+1"}), tmp_path)
    assert "a,'=1+1" in (tmp_path / "drafts.csv").read_text()


def test_nothing_is_written_outside_the_run_directory(tmp_path):
    class PathTraversalSample(Sample):
        def render_files(self):
            return {"../outside.txt": "x"}

    with pytest.raises(InvalidInputError, match="outside the run directory"):
        save_result(PathTraversalSample(), tmp_path / "run")
    assert not (tmp_path / "outside.txt").exists()


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ('{"format": 99, "study": "later"}', "is in format 99.*Upgrade"),
        ('{"format": 1, "study": "nothing"}', "no study called 'nothing'"),
        ('{"format": 1, "study": "..os"}', "no study called '..os'"),
        ('{"format": 1, "study": "sample", "drafts": {"a": 1}}', "'drafts', 'a': should be text"),
        ('{"format": 1,\n', "line 2"),
        ("[]", "not a voirdire result"),
    ],
)
def test_a_result_that_cannot_be_read_reports_the_reason(tmp_path, stored, cause):
    (tmp_path / "result.json").write_text(stored)
    with pytest.raises(InvalidInputError, match=f"result.json.*{cause}"):
        load_result(tmp_path)


def test_a_project_directory_points_to_its_runs(tmp_path):
    save_result(Sample(), tmp_path / "runs" / "first")
    with pytest.raises(InvalidInputError, match=r"Runs inside it: .*first"):
        load_result(tmp_path)


def test_items_lead_to_as_many_calls_as_fit(tmp_path, monkeypatch):
    log = CallLog(tmp_path)
    request_bytes = json.dumps({"messages": [{"role": "user", "content": "Judge this"}]}).encode()
    for key in "abc":
        attempt = Attempt(f"reply {key}", {"seed": 1}, Usage(1, 5, 5), (), FailureKind.TRUNCATED)
        log.add(f"call-{key}", "small", "here", request_bytes, attempt)
    log.commit()
    log.close()
    monkeypatch.setattr(html, "MAX_CALLS", 2)
    save_result(Sample(), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert re.findall("reply [abc]", page) == ["reply a", "reply b"]
    assert "small · failed: cut off · 10 tokens" in page
    assert "holds 2 of the 3 calls" in page


def test_a_damaged_log_does_not_cost_the_report(tmp_path):
    (tmp_path / LOG_FILE).write_text("not a database" * 20)
    save_result(Sample(), tmp_path)
    assert "holds 0 of the 3 calls" in (tmp_path / "report.html").read_text()
