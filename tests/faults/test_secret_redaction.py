"""A key reaches its server, and no log, report or message."""

import json

import pytest
from support.drafts import RUBRIC, build_drafts
from support.faults import create_example_project
from support.server import Status

from voirdire.core import redaction

KEY = "sk-live-4f9c2a7e1b6d8035"

KEY_SOURCES = {
    "config": lambda url: ({"api_key": KEY, "provider_url": url}, {}),
    "usual variable": lambda url: ({"provider_url": url}, {"OPENAI_API_KEY": KEY}),
    "own variable": lambda url: ({"provider_url": url, "api_key_env": "MINE"}, {"MINE": KEY}),
    "query": lambda url: ({"provider_url": f"{url}/v1?api-key={KEY}"}, {}),
    "password": lambda url: ({"provider_url": url.replace("//", f"//me:{KEY}@")}, {}),
    "role": lambda url: ({"models": {"judge": {"provider_url": url, "api_key": KEY}}}, {}),
}


@pytest.fixture(params=KEY_SOURCES)
def project_with_key(request, server, project, monkeypatch):
    config, variables = KEY_SOURCES[request.param](server.url)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = {"model": "openai:scripted", **config}
    return project(rubric=RUBRIC, calibration_drafts=build_drafts(1), config=config)


def read_all_output(completed, run):
    return (
        completed.out + completed.err + "".join(file.read_text("latin-1") for file in run.iterdir())
    )


def test_a_server_that_quotes_the_key(cli, server, project_with_key):
    message = f"Incorrect key {KEY}"
    echoes = [
        message,
        Status(200, message),
        Status(400, "x " * 140 + message * 40),
        Status(401, message),
    ]
    server.script = lambda chat_request: echoes[len(server.requests) % len(echoes)]
    completed = cli("calibrate", project_with_key)
    assert completed.code == 3
    written = read_all_output(completed, project_with_key / "runs" / "calibrate")
    assert "[key]" in written
    assert KEY[:12] not in written


def test_a_judge_function_that_quotes_its_config(cli, project_with_key):
    (project_with_key / "mine.py").write_text(
        "def judge(draft, config):\n"
        f"    assert {KEY[:9]!r} in str(config)\n"
        "    if draft.startswith('good'):\n"
        "        raise ValueError(config['api_key'], config['provider_url'])\n"
        "    return {'verdict': 'revise', 'issues': [f'C1: {config}']}\n"
    )
    completed = cli("calibrate", project_with_key, "--judge", "mine.py:judge")
    written = read_all_output(completed, project_with_key / "runs" / "calibrate")
    assert "ValueError" in written
    assert "AssertionError" not in written
    assert KEY[:12] not in written


@pytest.mark.parametrize(
    "config",
    [
        {"api_key": [KEY]},
        {"apikey": KEY},
        {"api_key": f"{KEY}\n{KEY}"},
        {"provider_url": f"ftp://me:{KEY}@host"},
        {"models": {"judge": {"api_key": KEY, "modle": "m"}}},
        {"models": {"jduge": {"api_key": KEY}}},
    ],
)
def test_a_message_about_a_bad_config(cli, server, tmp_path, config):
    completed = cli(
        "calibrate",
        create_example_project("calibrate", tmp_path / "project", **config),
        *server.flags,
    )
    assert completed.code == 2
    assert KEY[:12] not in completed.out + completed.err


def test_a_message_about_a_config_that_is_not_json(cli, project):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1))
    (directory / "config.json").write_text(json.dumps({"api_key": KEY}).replace("}", " oops}"))
    completed = cli("calibrate", directory)
    assert completed.code == 2
    assert KEY[:12] not in completed.err


@pytest.mark.parametrize(
    "options",
    [{"api_key": "sk-1234"}, {"extra_headers": {"X-Gateway": "gateway7Qx91LmA"}}],
)
def test_redacts_a_key_in_request_options(cli, server, project, options):
    config = {"request_options": options}
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), config=config)
    written = read_all_output(
        cli("calibrate", directory, *server.flags), directory / "runs/calibrate"
    )
    assert options.items() <= server.requests[0].body.items()
    assert "[key]" in written
    assert "sk-1234" not in written
    assert "gateway7Qx91LmA" not in written


@pytest.mark.parametrize(
    "body",
    [
        "os.environ['LATE_KEY'] = load(); raise ValueError(load())",
        "os.environ['LATE_TOKEN'] = load(); return {'verdict': 'revise', 'issues': [load()]}",
        "api_key = load(); raise ValueError(urllib.parse.quote_plus(api_key))",
        "raise ValueError(f'401 for https://host/v1?key={load()}')",
    ],
)
def test_redacts_a_key_that_a_judge_loads_late(cli, project, monkeypatch, tmp_path, body):
    monkeypatch.setattr(redaction, "_patterns", {})
    monkeypatch.setattr(redaction, "_scanned_environment", {})
    for name in ("LATE_KEY", "LATE_TOKEN"):
        monkeypatch.setenv(name, "")
    (key_file := tmp_path / "key").write_text("9fK2mQ7x/Lw4+Tz81")
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1))
    (directory / "late.py").write_text(
        "import os, pathlib, urllib.parse\n"
        f"def load(): return pathlib.Path({str(key_file)!r}).read_text()\n"
        f"def judge(draft): {body}"
    )
    completed = cli("calibrate", directory, "--judge", "late.py:judge")
    written = read_all_output(completed, directory / "runs/calibrate")
    assert "[key]" in written
    assert "9fK2mQ7x" not in written


@pytest.mark.parametrize(
    ("name", "template"),
    [(".env", "AZURE_OPENAI_API_KEY={}"), ("secrets.toml", 'token = "{}"'), ("api.key", "{}")],
)
def test_redacts_a_key_that_a_judge_reads_from_a_file(cli, project, monkeypatch, name, template):
    monkeypatch.setattr(redaction, "_patterns", {})
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1))
    (directory / name).write_text(template.format("a1b2c3d4e5f6a7b8c9d0e1f2"))
    (directory / "reader.py").write_text(
        "import pathlib\n"
        "def judge(draft):\n"
        f"    text = pathlib.Path(__file__).with_name({name!r}).read_text()\n"
        "    raise ValueError('bad ' + text.rpartition('=')[2])"
    )
    completed = cli("calibrate", directory, "--judge", "reader.py:judge")
    written = read_all_output(completed, directory / "runs/calibrate")
    assert "[key]" in written
    assert "a1b2c3d4e5f6" not in written
