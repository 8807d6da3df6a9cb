"""Plans, caps and replays, through whole commands."""

import json

import pytest
from support.drafts import RUBRIC, build_drafts
from support.faults import STUDIES, create_example_project, strip_run_metadata

EVERY_STUDY = [pytest.param(s, marks=[] if s == "shootout" else pytest.mark.slow) for s in STUDIES]


@pytest.mark.parametrize("command", EVERY_STUDY)
def test_plan_cap_resume_and_replay(cli, server, tmp_path, command):
    common = [
        command,
        create_example_project(command, tmp_path / "project"),
        *server.flags,
        "--json",
    ]
    run = [*common, "--out", tmp_path / "run", "--concurrency", 64]
    planned = cli(*run, "--dry-run").json
    assert not server.requests
    assert not (tmp_path / "run").exists()

    capped = cli(*run, "--max-calls", 5)
    assert (capped.code, len(server.requests)) == (3, 5)
    assert "--max-calls" in capped.err
    assert (tmp_path / "run" / "report.html").exists()

    resumed = cli(*run)
    assert f"{planned['calls']:,} calls" in resumed.err
    assert resumed.json["run"]["total"]["calls"] <= planned["calls"]

    server.requests.clear()
    rerun, offline = cli(*run), cli(*run, "--offline")
    assert not server.requests
    clean = cli(*common, "--out", tmp_path / "clean")
    for completed in (resumed, rerun, offline):
        assert (completed.code, strip_run_metadata(completed.json)) == (
            clean.code,
            strip_run_metadata(clean.json),
        )


@pytest.mark.parametrize(
    ("limit_value", "limit", "field"), [("tokens", 3000, "tokens"), ("cost", 3, "cost")]
)
def test_caps_on_tokens_and_money_hold_at_64_calls_at_a_time(
    cli, server, tmp_path, limit_value, limit, field
):
    expensive_config = {"price": {"input": 1000, "output": 1000}, "max_reply_tokens": 100}
    directory = create_example_project(
        "shootout", tmp_path / "project", model="openai:scripted", **expensive_config
    )
    completed = cli(
        "shootout",
        directory,
        *server.flags,
        "--json",
        "--concurrency",
        64,
        f"--max-{limit_value}",
        limit,
    )
    assert completed.code == 3
    assert completed.json["run"]["new"]["calls"] == len(server.requests)
    assert limit / 2 < completed.json["run"]["new"][field] <= limit


def replace_descriptor(rubric):
    first, *others = rubric["criteria"]
    return {**rubric, "criteria": [{**first, "descriptor": "It says what for."}, *others]}


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        ({"config": {"model": "openai:another"}}, False),
        ({"config": {"critic_temp": 0.1}}, False),
        ({"config": {"critic_seed": 1}}, False),
        ({"config": {"max_reply_tokens": 500}}, False),
        ({"rubric": replace_descriptor(RUBRIC)}, False),
        ({"rubric": {**RUBRIC, "task": "Describe a class."}}, False),
        ({"config": {"concurrency": 1, "timeout": 9, "max_failed_calls": 2}}, True),
    ],
)
@pytest.mark.parametrize("is_custom_judge", [False, True])
def test_only_what_cannot_change_a_reply_may_change(
    cli, server, project, change, replays, is_custom_judge
):
    config = {"model": "openai:scripted", "provider_url": server.url}
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), config=config)
    (directory / "mine.py").write_text("def judge(draft, rubric, config): return True")
    command = ["calibrate", directory, "--json", *["--judge", "mine.py:judge"] * is_custom_judge]
    calls = cli(*command).json["run"]["new"]["calls"]
    project(**{**change, "config": {**config, **change.get("config", {})}})
    assert cli(*command, "--offline").code == (0 if replays else 3)
    assert cli(*command).json["run"]["new"]["calls"] == (
        0 if replays and not is_custom_judge else calls
    )


def test_an_edited_judge_is_called_again(cli, project):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1))
    results = []
    for verdict in (True, False):
        (directory / "mine.py").write_text(f"def judge(draft): return {verdict}")
        results.append(cli("calibrate", directory, "--json", "--judge", "mine.py:judge").json)
    assert results[1]["run"]["new"]["calls"] == results[0]["run"]["new"]["calls"] > 0
    assert json.dumps(results[0]["criteria"]) != json.dumps(results[1]["criteria"])
