import subprocess
import sys

import pytest

import voirdire
from voirdire.testing import (
    assert_calibrated,
    assert_holds,
    assert_scenario,
    assert_suite,
    assert_trusted,
)

RUBRIC = {"criteria": [{"id": "C1", "descriptor": "Says thanks"}]}
DRAFTS = [
    {"id": "kind", "defect": "none", "draft": "Thanks"},
    {"id": "curt", "defect": "missing_C1", "draft": "No"},
    {"id": "sly", "defect": "missing_C1", "draft": "No Thanks to you"},
]


@pytest.fixture
def recorded(project, server, monkeypatch):
    """A project whose judge is fooled by one draft, and a recording of its calibration."""
    config = {"model": "openai:scripted", "provider_url": f"{server.url}/v1"}
    directory = project(config=config, rubric=RUBRIC, calibration_drafts=DRAFTS)
    server.script = lambda chat_request: {
        "C1": "yes" if "Thanks" in chat_request.extract_tag("draft") else "no"
    }
    with monkeypatch.context() as recording:
        recording.setenv("VOIRDIRE_RECORD", "1")
        assert_calibrated(directory, detection_at_least=0.5)
    server.requests.clear()
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_replay_calls_nothing_and_writes_nothing(recorded, server):
    before = read_files(recorded)
    assert assert_calibrated(recorded, detection_at_least=0.5).criteria["C1"].fn == 1
    assert (server.requests, read_files(recorded)) == ([], before)


def test_a_failure_gives_the_figure_and_the_drafts_to_read(recorded):
    with pytest.raises(AssertionError, match=r"(?s)C1 detection at least 90%: it is 50.0%.*sly"):
        assert_calibrated(recorded, detection_at_least=0.9)


def test_an_edited_rubric_is_not_passed_on_old_replies(recorded, project, server):
    project(rubric={"criteria": [{"id": "C1", "descriptor": "Is grateful"}]})
    with pytest.raises(AssertionError, match=r"(?s)lacks \d+ calls.*VOIRDIRE_RECORD=1"):
        assert_calibrated(recorded, detection_at_least=0.5)
    assert server.requests == []


def test_a_check_that_cannot_fail_is_refused(recorded):
    with pytest.raises(voirdire.InvalidInputError, match="declares no expectation"):
        assert_calibrated(recorded)


def test_a_regression_between_two_results(recorded):
    old = assert_calibrated(recorded, detection_at_least=0.5)
    new = voirdire.calibrate(recorded, judge=lambda draft: True)
    assert_holds(voirdire.compare_runs(old, old))
    with pytest.raises(AssertionError, match=r"(?s)got worse.*curt"):
        assert_holds(voirdire.compare_runs(new, old, strict=True))


def test_a_scenario_needs_only_its_fixture(tmp_path):
    voirdire.init(tmp_path, example="scenarios")
    before = read_files(tmp_path)
    assert_scenario(tmp_path / "short_answers.yaml")
    with pytest.raises(AssertionError, match="that branch was not exercised"):
        assert_scenario(tmp_path / "judge_never_ran.yaml")
    assert read_files(tmp_path) == before


def test_a_reopened_hole_is_named(recorded, project):
    cases = [{"id": d["id"], "expect": "reject", "draft": d["draft"]} for d in DRAFTS[1:]]
    assert_suite(project(suite=cases[:1]))
    with pytest.raises(AssertionError, match=r"(?s)sly.*No Thanks to you"):
        assert_suite(project(suite=cases))


def test_pytest_points_at_the_users_line(recorded):
    (recorded / "test_judge.py").write_text(
        "from voirdire.testing import assert_calibrated\n"
        "def test_judge():\n"
        "    assert_calibrated('.', trusted=True)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "test_judge.py"]
    completed = subprocess.run(command, cwd=recorded, capture_output=True, text=True)
    assert "test_judge.py:3: AssertionError" in completed.stdout
    assert "testing.py" not in completed.stdout


def build_trajectory(text):
    return [{"role": "tool", "tool_call_id": "1", "content": text}]


def format_grade(is_good):
    return "good" if is_good else "bad"


# Each kind of judge: its row for a good or a bad item, and a function that rates it correctly.
JUDGE_KINDS = {
    "verdict": (
        lambda is_good: {"draft": format_grade(is_good), "label": is_good},
        lambda draft: draft == "good",
    ),
    "score": (
        lambda is_good: {"draft": format_grade(is_good), "label": is_good},
        lambda draft: {"score": 0.9 if draft == "good" else 0.2, "reason": draft},
    ),
    "pair": (
        lambda is_good: {
            "draft_a": format_grade(is_good),
            "draft_b": format_grade(not is_good),
            "label": "A" if is_good else "B",
        },
        lambda draft_a, draft_b: "A" if draft_a > draft_b else "B",
    ),
    "context": (
        lambda is_good: {"draft": "good", "context": [format_grade(is_good)], "label": is_good},
        lambda draft, context: draft in context,
    ),
    "trajectory": (
        lambda is_good: {"messages": build_trajectory(format_grade(is_good)), "label": is_good},
        lambda messages: messages[-1]["content"] == "good",
    ),
}


@pytest.mark.parametrize(("build_row", "judge"), JUDGE_KINDS.values(), ids=JUDGE_KINDS)
def test_asserts_trust_in_each_kind_of_judge(build_row, judge, tmp_path, monkeypatch):
    rows = [{"task": f"Task {n}", **build_row(n % 2 == 0)} for n in range(80)]
    with pytest.raises(AssertionError, match="VOIRDIRE_RECORD"):
        assert_trusted(rows, judge=judge, recording=tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("VOIRDIRE_RECORD", "1")
        assert_trusted(rows, judge=judge, recording=tmp_path)
    assert assert_trusted(rows, judge=judge, recording=tmp_path).run.new.calls == 0
    mislabeled = [{**row, "label": rows[n - 1]["label"]} for n, row in enumerate(rows)]
    with pytest.raises(AssertionError, match="can be trusted"):
        assert_trusted(mislabeled, judge=judge)
