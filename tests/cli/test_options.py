"""One options model gives the flags, the config block and the Python signature."""

import inspect
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated

import pytest
import typer
from pydantic import Field

import voirdire
from voirdire.cli.app import FlagCommand, build_app, build_study_command
from voirdire.data.validation import StrictModel
from voirdire.report.result import Result
from voirdire.report.shapes import Finding, MessageTemplate, render_findings
from voirdire.runner.job import Flag, Job, ProjectOptions
from voirdire.runner.registry import COMMANDS, Command
from voirdire.runner.study import Study, create_function


class EchoSettings(StrictModel):
    repeats: Annotated[int, Flag("N")] = Field(3, ge=1)
    """Repeats of `judge_columns`."""
    shuffle: Annotated[bool, Flag()] = True
    """Whether to shuffle."""


class EchoOptions(EchoSettings, ProjectOptions):
    judge_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """A column."""
    costs: Annotated[Mapping[str, float] | None, Flag("JUDGE=COST", "pairs")] = None
    """A cost."""


class EchoStudy(Study[EchoOptions, Result]):
    """Record the options."""

    name = "echo"
    options_type = EchoOptions
    settings_type = EchoSettings
    received = []

    def plan_job(self, project, options) -> Job[Result]:
        self.received.append(options)
        return Job(self.name, None, 0)


echo = create_function(EchoStudy(), EchoOptions)


@pytest.fixture
def parse(project, monkeypatch):
    """Return the options that the study receives from this command line and config block."""
    monkeypatch.setattr(Command, "load_target", lambda command: EchoStudy)
    monkeypatch.setattr("voirdire.runner.execution.STUDIES", [Command("echo", "", "")])
    app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(cls=FlagCommand)(build_study_command(EchoStudy()))

    def parse_command_line(flags, **block):
        directory = project(config={"echo": block})
        app([str(directory), "--dry-run", *flags.split()], standalone_mode=False)
        return EchoStudy.received.pop()

    return parse_command_line


def test_a_flag_overrides_the_config_which_overrides_the_default(parse):
    assert parse("").repeats == 3
    assert parse("", repeats=5).repeats == 5
    assert parse("--repeats 3", repeats=5).repeats == 3
    assert parse("", shuffle=False).shuffle is False
    assert parse("--shuffle", shuffle=False).shuffle is True
    assert parse("--no-shuffle").shuffle is False


def test_a_repeatable_flag_is_singular(parse):
    options = parse("--judge-column a --judge-column b --cost a=0.5 --role judge=x:y=z")
    assert (options.judge_columns, options.costs) == (["a", "b"], {"a": 0.5})
    assert options.roles == {"judge": "x:y=z"}


@pytest.mark.parametrize(
    ("flags", "block", "message"),
    [
        ("--repeats 0", {}, "^--repeats: should be greater"),
        ("--cost a", {}, "^--cost takes JUDGE=COST"),
        ("--max-cost nan", {}, "^--max-cost: "),
        ("", {"repeats": 0}, "config.json, 'echo', 'repeats': should be greater"),
        ("", {"repeets": 1}, "Did you mean 'repeats'"),
        ("", {"folder": "."}, "unknown key 'folder'"),
    ],
)
def test_an_error_names_the_flag_or_the_config_key(parse, flags, block, message):
    with pytest.raises(voirdire.InvalidInputError, match=message):
        parse(flags, **block)


def test_the_python_function_has_the_fields_as_parameters(tmp_path):
    signature = inspect.signature(echo)
    assert next(iter(signature.parameters)) == "folder"
    assert (signature.parameters["repeats"].annotation, signature.return_annotation) == (
        int,
        Result,
    )
    voirdire.plan(echo, folder=tmp_path, repeats=None)
    assert EchoStudy.received.pop().repeats == 3
    with pytest.raises(TypeError, match="Did you mean 'repeats'"):
        echo(tmp_path, repeets=1)
    with pytest.raises(TypeError, match="too many positional"):
        echo(tmp_path, 1)
    with pytest.raises(voirdire.InvalidInputError, match=r"^`repeats`: should be greater"):
        echo(tmp_path, repeats=0)


@pytest.mark.parametrize("command", ["consensus", "calibrate"])
@pytest.mark.parametrize(
    ("config", "message"),
    [({"trase": {}}, "Did you mean 'trace'"), ({"trace": {"sed": 1}}, "Did you mean 'seed'")],
)
def test_every_command_refuses_a_misspelt_block(cli, project, command, config, message):
    outcome = cli(command, project(config=config))
    assert (outcome.code, message in outcome.err) == (2, True)


def test_ollama_url_is_read_as_provider_url(cli, server, project):
    config = {"model": "scripted", "ollama_url": f"{server.url}/api/chat"}
    directory = project(config=config, questions=[{"question": "0 + 1?", "answer": "1"}])
    assert cli("shootout", directory).code == 0
    assert {request.path for request in server.requests} == {"/api/chat"}


def test_help_lists_every_command_without_importing_one():
    code = (
        "import atexit, sys; from voirdire.cli.quick import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    process = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert all(f"\n  {command.name} " in process.stdout for command in COMMANDS)
    assert {"pydantic", "numpy", "voirdire.studies"}.isdisjoint(process.stderr.split())


def test_a_key_that_a_judge_prints_is_redacted(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-printed-0123456789abcdef")
    voirdire.init(tmp_path)
    (tmp_path / "judge.py").write_text(
        "import os\ndef judge(draft):\n"
        "    print('key', os.environ['JUDGE_API_KEY'])\n    return True\n"
    )
    outcome = cli("calibrate", tmp_path, "--judge", "judge.py:judge")
    assert "key " in outcome.err
    assert "sk-printed" not in outcome.out + outcome.err


def test_grade_declares_every_run_flag():
    commands = typer.main.get_command(build_app(["grade", "suite"])).commands
    grade, suite = ({p.opts[0] for p in commands[name].params} for name in ("grade", "suite"))
    assert suite - grade == {"folder", "--judge", "--rubric", "--cases", "--scale", "--pass-from"}


def test_a_run_records_its_model_flags_without_secrets(cli, server, project):
    directory = project(questions=[{"question": "0 + 1?", "answer": "1"}])
    url = f"{server.url}/v1?api_key=secret-0123456789"
    flags = ["--model", "openai:scripted", "--base-url", url, "--role", "judge=openai:other"]
    outcome = cli("shootout", directory, *flags, "--json")
    arguments = outcome.json["run"]["arguments"]
    recorded = [*arguments["model"], *arguments["base_url"], *arguments["roles"]]
    assert recorded[:3] + recorded[4:] == flags[:3] + flags[4:]
    assert "secret-0123456789" not in outcome.out


def test_a_template_names_an_option_as_the_running_interface_does():
    templates = {"hint": MessageTemplate("next", "Raise `max_calls` for {draft}, or `plant`.")}
    findings = [Finding("hint", values={"draft": "`model`"})]
    app = typer.Typer()

    @app.command(cls=FlagCommand)
    def render(max_calls: int = 0, model: str = ""):
        return render_findings(findings, templates)[0].text

    assert app([], standalone_mode=False) == "Raise `--max-calls` for `model`, or `plant`."
    assert render() == "Raise `max_calls` for `model`, or `plant`."
