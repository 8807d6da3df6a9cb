import asyncio
import csv
import json
import subprocess
import sys

import pytest
from support.drafts import (
    RUBRIC,
    WORDS,
    build_draft,
    build_drafts,
    generate_correct_reply,
    list_missing_criteria,
)
from support.server import Truncated

import voirdire

# Shaped like the tutorial's lab: it reads its own config, prints, and hides a failure as "revise".
LAB = """
import json, urllib.request

def critique_draft(draft, rubric, config):
    print("critiquing against", rubric["accept_threshold"])
    body = {"model": config["model"], "messages": [{"role": "user", "content": draft}]}
    request = urllib.request.Request(config["provider_url"], json.dumps(body).encode())
    raw = json.load(urllib.request.urlopen(request))["message"]["content"]
    try:
        return json.loads(raw)
    except ValueError:
        return {"verdict": "revise", "issues": [f"[JSON parse failure] Raw output: {raw}"]}

def judge_score(draft, judge_rubric, config):
    level = 3 if "purpose" in draft else 1
    scores = {c["id"]: {"level": level, "evidence": draft} for c in judge_rubric["criteria"]}
    return {"scores": scores}
"""


@pytest.fixture
def directory(project):
    return project(rubric=RUBRIC, calibration_drafts=build_drafts(2))


def test_the_builtin_critic_end_to_end(cli, server, directory):
    server.script = generate_correct_reply
    process = cli("calibrate", directory, *server.flags, "--json")
    assert process.code == 0
    assert "plans 14 calls" in process.err
    assert len(server.requests) == 14
    assert process.json["criteria"]["C10"]["detection"]["value"] == 1
    assert all("Describe a function." in request.text for request in server.requests)
    run = directory / "runs" / "calibrate"
    assert "<svg" in (run / "report.html").read_text()
    with (run / "calibration.csv").open(encoding="utf-8-sig") as sheet:
        assert [row["tp"] for row in csv.DictReader(sheet)] == ["2", "2", "2", "6"]
    replay = cli("calibrate", directory, *server.flags, "--json", "--offline")
    assert (replay.json["criteria"], len(server.requests)) == (process.json["criteria"], 14)


def test_a_dry_run_spends_and_writes_nothing(cli, server, directory):
    process = cli("calibrate", directory, *server.flags, "--dry-run", "--json")
    assert (process.code, process.json["calls"], server.requests) == (0, 14, [])
    assert not (directory / "runs").exists()


def test_a_cut_off_reply_is_unscored_and_the_only_one_retried(cli, server, directory):
    server.script = lambda a: (
        Truncated('{"C1": "yes"') if "C2-1" in a.text else generate_correct_reply(a)
    )
    process = cli("calibrate", directory, *server.flags, "--json")
    assert (process.code, process.json["criteria"]["C2"]["unscored"]) == (3, 1)
    server.script, server.requests = generate_correct_reply, []
    assert (cli("calibrate", directory, *server.flags).code, len(server.requests)) == (0, 1)


def test_criteria_with_checks_need_no_model(cli, project):
    criteria = [{"id": id_, "check": {"pattern": word}} for id_, word in WORDS.items()]
    directory = project(rubric={"criteria": criteria}, calibration_drafts=build_drafts(2))
    process = cli("calibrate", directory, "--json")
    assert (
        process.code,
        process.json["criteria"]["C2"]["tp"],
        process.json["run"]["total"]["calls"],
    ) == (
        0,
        2,
        0,
    )


def test_a_lab_directory_and_its_critic_work_unchanged(cli, server, project):
    def generate_reply(request):
        if "C10-1" in request.text:
            return "C1 looks wrong, and this is not JSON"
        issues = [
            f"{WORDS[id_].capitalize()}: absent" for id_ in list_missing_criteria(request.text)
        ]
        return (
            {"verdict": "revise", "issues": [*issues, "Too terse"]}
            if issues
            else {"verdict": "accept"}
        )

    server.script = generate_reply
    config = {"model": "llama3.2", "provider_url": f"{server.url}/api/chat", "api_key": None}
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(2), config=config)
    (directory / "critique_refine.py").write_text(LAB)
    process = cli("calibrate", directory, "--judge", "critique_refine.py:critique_draft", "--json")
    assert process.code == 3
    assert [process.json["criteria"]["C1"][cell] for cell in ("tp", "fp", "unscored")] == [2, 0, 1]
    assert "Too terse" in (directory / "runs/calibrate/report.html").read_text()


def test_a_function_that_takes_judge_rubric_receives_that_file(cli, project):
    levels = {"criteria": [{"id": "C1", "levels": {"1": "no", "3": "yes"}, "meets_level": 3}]}
    directory = project(
        rubric=RUBRIC,
        judge_rubric=levels,
        calibration_drafts=[build_draft("a"), build_draft("b", "C1")],
    )
    (directory / "lab.py").write_text(LAB)
    criteria = cli("calibrate", directory, "--judge", "lab.py:judge_score", "--json").json[
        "criteria"
    ]
    assert {id_: (c["tp"], c["tn"]) for id_, c in criteria.items()} == {"C1": (1, 1)}


def test_a_prompt_template_is_a_judge(cli, server, directory):
    server.script = lambda a: (
        "\n".join(["REVISE", *list_missing_criteria(a.text)])
        if list_missing_criteria(a.text)
        else "Accept."
    )
    (directory / "prompt.txt").write_text('Review {draft}. Say {"verdict": ...}')
    criteria = cli("calibrate", directory, "--judge", "prompt.txt", *server.flags, "--json").json[
        "criteria"
    ]
    assert [criteria["C1"][cell] for cell in ("tp", "fn", "fp", "tn")] == [2, 0, 0, 6]


def test_a_table_of_verdicts_is_a_judge(cli, project):
    directory = project(
        rubric=RUBRIC, calibration_drafts=[build_draft("a"), build_draft("b", "C1", "C2")]
    )
    (directory / "seen.csv").write_text(
        "ID;Verdict;Issues\na;Accept;\nb;revise;C2 absent\nb;accept;\n"
    )
    result = cli("calibrate", directory, "--judge", "seen.csv", "--json").json
    assert (result["criteria"]["C1"]["fn"], result["criteria"]["C2"]["tp"]) == (1, 1)
    assert [draft["stable"] for draft in result["repeatability"]["drafts"]] == [False]


def test_a_table_may_hold_what_the_tutorials_script_records(cli, project):
    directory = project(rubric=RUBRIC, calibration_drafts=[build_draft("b", "C2")])
    (directory / "seen.csv").write_text(
        "id,critic_verdict,critic_issues\nb,revise,\"['C1 is fine', 'C2 is absent']\"\n"
    )
    criteria = cli("calibrate", directory, "--judge", "seen.csv", "--json").json["criteria"]
    assert (criteria["C1"]["tn"], criteria["C2"]["tp"]) == (1, 1)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config", {"critic_tmp": 0}, "Did you mean 'critic_temp'?"),
        ("config", {"calibrate": {"expect": {"trusted": ["C3"]}}}, "'C3' is not a criterion id"),
        ("rubric", {"criteria": [RUBRIC["criteria"][0]] * 2}, "share the id 'C1'"),
        ("calibration_drafts", [build_draft("a"), build_draft("a")], "repeats the id 'a'"),
        ("calibration_drafts", [build_draft("a", defect="missing_C1_and_C9")], "names C9"),
        ("calibration_drafts", [build_draft("a", defect="sloppy")], "names no criterion"),
        ("calibration_drafts", [build_draft("a"), {"defect": "C1"}], "item 2: has no 'draft'"),
        (
            "calibration_drafts",
            [build_draft("a"), {"defect": "none", "draft": None}],
            "and no text",
        ),
        ("calibration_drafts", [], "has no rows"),
    ],
)
def test_bad_input_gets_one_message(cli, server, directory, file, content, message):
    (directory / f"{file}.json").write_text(json.dumps(content))
    process = cli("calibrate", directory, *server.flags)
    assert (process.code, process.out, server.requests) == (2, "", [])
    assert f"{file}.json" in process.err
    assert message in process.err
    assert len(process.err.splitlines()) == 1


def test_of_two_rubrics_the_defects_choose(cli, server, project):
    levels = {"criteria": [{"id": "J1", "levels": {"1": "no", "3": "yes"}}]}
    rows = [build_draft("a"), build_draft("b", defect="missing_J1")]
    directory = project(rubric=RUBRIC, judge_rubric=levels, calibration_drafts=rows)
    assert list(cli("calibrate", directory, *server.flags, "--json").json["criteria"]) == ["J1"]
    project(calibration_drafts=build_drafts(1))
    (directory / "lab.py").write_text(LAB)
    audited = cli("audit", directory, "--judge", "lab.py:judge_score", "--json").json
    assert (list(audited["studies"]), list(audited["left_out"])) == (["attack"], ["calibrate"])


def test_a_program_that_the_judge_starts_stays_out_of_the_json(directory):
    (directory / "loud.py").write_text(
        "import os\ndef judge(draft): return not os.system('echo hi')"
    )
    command = ["calibrate", directory, "--judge", "loud.py:judge", "--json"]
    process = subprocess.run([sys.executable, "-m", "voirdire", *command], capture_output=True)
    assert json.loads(process.stdout)["overall"]["fn"] == 6


def test_a_cancellation_inside_the_judge_is_a_failed_call(directory):
    async def judge(draft):
        raise asyncio.CancelledError

    result = voirdire.calibrate(directory, judge=judge, save=False)
    assert (result.exit_code, result.overall.detection.value) == (3, None)


def test_a_judge_may_give_its_issues_as_a_set(project):
    directory = project(rubric=RUBRIC, calibration_drafts=[build_draft("b", "C2")])
    message = {"verdict": "revise", "issues": {"C2 is absent"}}
    assert (
        voirdire.calibrate(directory, judge=lambda draft: message, save=False).criteria["C2"].tp
        == 1
    )
