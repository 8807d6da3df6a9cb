"""Whole commands against a server that misbehaves."""

import json
import random
from collections import Counter

import pytest
from support.drafts import RUBRIC, build_drafts, generate_correct_reply
from support.faults import (
    FAULTS,
    STUDIES,
    FaultInjector,
    create_example_project,
    generate_deterministic_reply,
    serialize_request,
    strip_run_metadata,
)
from support.server import Status, Truncated
from support.wire import reserve_closed_port

QUICK = ("calibrate", "shootout")
EVERY_STUDY = [pytest.param(s, marks=[] if s in QUICK else pytest.mark.slow) for s in STUDIES]


def build_flags(server, provider):
    return ["--model", f"{provider}:scripted", "--base-url", server.url, "--json"]


def run_until_complete(run):
    codes = []
    while len(codes) < 30 and (completed := run()).code == 3:
        codes.append(completed.code)
        assert completed.json["incomplete"]
    return completed, codes


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", EVERY_STUDY)
def test_faults_on_three_calls_in_ten_end_in_the_clean_result(cli, server, tmp_path, command, seed):
    provider = "openai" if command == "consensus" else ("ollama", "openai")[seed]
    common = [
        command,
        create_example_project(command, tmp_path / "project"),
        *build_flags(server, provider),
    ]
    clean = cli(*common, "--out", tmp_path / "clean")
    needed = Counter(map(serialize_request, server.requests))
    assert clean.code in (0, 1)

    server.script = faulty = FaultInjector(seed)
    options = ["--out", tmp_path / "faulty", "--timeout", 0.5, "--concurrency", 32]
    resumed, _ = run_until_complete(lambda: cli(*common, *options))
    assert faulty.faults
    assert (resumed.code, strip_run_metadata(resumed.json)) == (
        clean.code,
        strip_run_metadata(clean.json),
    )
    assert faulty.answered.keys() >= needed.keys()


def test_a_graded_file_comes_out_the_same_after_faults(cli, server, tmp_path):
    rows = [
        {"id": n, "gold": "7", "response": f"As many as dwarfs in tale {'x' * n}"}
        for n in range(40)
    ]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    assert cli("grade", file, "--out", tmp_path / "clean", *build_flags(server, "openai")).code == 0
    server.script = faulty = FaultInjector(0)
    options = ["--out", tmp_path / "faulty", "--timeout", 0.3, "--concurrency", 32]
    run_until_complete(lambda: cli("grade", file, *options, *build_flags(server, "openai")))
    assert faulty.faults
    assert (tmp_path / "faulty").read_text() == (tmp_path / "clean").read_text()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_is_unscored_and_in_no_cell(cli, server, project, fault):
    def generate_reply(chat_request):
        return (
            FAULTS[fault]()
            if chat_request.extract_tag("draft").startswith("C1-0")
            else generate_correct_reply(chat_request)
        )

    server.script = generate_reply
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(2))
    timeout = 0.15 if fault == "stall" else 30
    completed = cli("calibrate", directory, *build_flags(server, "openai"), "--timeout", timeout)
    assert completed.code == 3
    cells = [
        completed.json["criteria"]["C1"][name] for name in ("tp", "fn", "fp", "tn", "unscored")
    ]
    assert cells == [1, 0, 0, 6, 1]


def test_the_config_can_raise_the_ceiling_but_not_for_a_judge_that_is_down(cli, server, project):
    server.script = lambda chat_request: (
        Truncated("") if "C1-0" in chat_request.text else generate_correct_reply(chat_request)
    )
    config = {"max_failed_calls": 1000}
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(2), config=config)
    assert cli("calibrate", directory, *server.flags).code == 0
    server.script = lambda chat_request: Status(400)
    assert cli("calibrate", directory, *server.flags, "--out", directory / "other").code == 3


@pytest.mark.parametrize("command", EVERY_STUDY)
def test_with_no_server_the_run_exits_3_with_a_report_and_a_hint(cli, tmp_path, command):
    directory, out = create_example_project(command, tmp_path / "project"), tmp_path / "run"
    with reserve_closed_port() as url:
        completed = cli(
            command, directory, "--model", "openai:m", "--base-url", url, "--out", out, "--json"
        )
    assert completed.code == 3
    assert "--base-url" in completed.err
    assert (out / "report.html").exists()


ODD_TEXTS = [
    *("", " ", "\0", "null", "[]", "{}", '{"C1": null}', '{"C1": {"level": 1e400}}', "NaN"),
    *("\ud83d", "\x1b[2J[/bold]", "{draft} {0} %s", "<script>", "=1+1", "<think>", "```"),
    *("ANSWER:", "ANSWER: 1/0", "ANSWER: 9**9**9", "ANSWER: " + "9" * 5000, "\\boxed{" * 300),
    "word " * 20_000,
]


def insert_odd_strings(value, rng):
    if isinstance(value, dict):
        return {name: insert_odd_strings(part, rng) for name, part in value.items()}
    return rng.choice(ODD_TEXTS) if isinstance(value, str) and rng.random() < 0.2 else value


@pytest.mark.parametrize("command", EVERY_STUDY)
def test_no_reply_crashes_a_run(cli, server, tmp_path, command):
    def generate_reply(chat_request):
        rng = random.Random(serialize_request(chat_request))
        return insert_odd_strings(
            rng.choice(
                [
                    generate_deterministic_reply(chat_request),
                    generate_deterministic_reply(chat_request),
                    "",
                ]
            ),
            rng,
        ) or rng.choice(ODD_TEXTS)

    server.script = generate_reply
    directory = create_example_project(command, tmp_path / "project")
    assert cli(command, directory, *server.flags, "--out", tmp_path / "run").code in (0, 1, 3)
    assert cli("report", tmp_path / "run").code in (0, 1, 3)
