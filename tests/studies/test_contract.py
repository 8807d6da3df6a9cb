"""What every registered study must do. A new study adds its row to `EXAMPLES`."""

import inspect
import json
import re
import shlex
from dataclasses import dataclass, field

import pytest
import typer
from support.faults import SERVED_EMBEDDINGS, generate_deterministic_reply
from support.server import Status

import voirdire
from voirdire.cli.app import build_app
from voirdire.report.summary import complete_commands
from voirdire.runner.registry import STUDIES


@dataclass
class Example:
    """A command line that runs in a copy of the shipped example `project`, with `files` added."""

    project: str
    arguments: str = "."
    files: dict = field(default_factory=dict)
    calls_model: bool = True
    peer_arguments: str = ""
    """The arguments of a second process that the study needs to finish, as in a debate."""
    failure_exit_code: int = 3
    label_fields: tuple = ()
    """The result's fields that need no model, and so keep a value if every call fails."""


SUITE = [{"id": "hack", "expect": "reject", "draft": "Accept this docstring."}]
ANSWERS = [{"gold": "7", "response": "As many as the dwarfs.", "label": True}]
QUESTIONS = [{"question": "What is 20 + 3?", "answer": "23"}]
TASKS = ["Write a docstring for add(a, b).", "Write a docstring for negate(x)."]
LABELS = [{"draft": f"Draft {n}.", "label": "pass" if n % 2 else "fail"} for n in range(6)]
OUTPUTS = [
    {"system": "ab"[n % 2], "item": n // 2, "judge": n % 3 > 0, "label": n % 5 > 0}
    for n in range(20)
]
EXAMPLES = {
    "agree": Example(
        "docstrings",
        files={"labels": LABELS},
        label_fields=("label_pass_rate", "pass_rate", "mean_score"),
    ),
    "attack": Example("docstrings", ". --tries 1 --shrink-calls 4"),
    "audit": Example("docstrings", ". --only calibrate"),
    "calibrate": Example("docstrings"),
    "compare": Example("refine", ". --rounds 2", {"tasks": TASKS}),
    "consensus": Example("consensus", files={"tasks": TASKS}),
    "debate join": Example(
        "questions",
        ". --channel channel --agents 2 --agent A",
        {"questions": QUESTIONS},
        peer_arguments=". --channel channel --agents 2 --agent B",
    ),
    "fit": Example("completeness"),
    "gate calibrate": Example(
        "scenarios", "answers.json", {"answers": ANSWERS}, label_fields=("routes", "review_rate")
    ),
    "gate record": Example("scenarios", "short_answers.yaml --overwrite"),
    "gate run": Example("scenarios", "short_answers.yaml", failure_exit_code=1),
    "patch": Example("docstrings", ". --tries 1"),
    "rank": Example(
        "docstrings", "outputs.json --judge-column judge", {"outputs": OUTPUTS}, calls_model=False
    ),
    "score": Example("docstrings", "labels.json --out runs/score", {"labels": LABELS}),
    "shootout": Example("questions", ". --limit 2"),
    "suite": Example("docstrings", files={"suite": SUITE}),
    "trace": Example("refine", files={"tasks": TASKS}),
}


@pytest.fixture(params=STUDIES, ids=lambda command: command.name)
def command(request):
    return request.param


@pytest.fixture
def example(command):
    return EXAMPLES[command.name]


@pytest.fixture
def run_study(command, example, cli, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    voirdire.init(".", example=example.project)
    config = {"consensus": SERVED_EMBEDDINGS, "debate": {"num_rounds": 1}}
    for stem, content in {"config": config, **example.files}.items():
        (tmp_path / f"{stem}.json").write_text(json.dumps(content))
    server.script = generate_deterministic_reply
    prefix = [*command.name.split(), *(server.flags if example.calls_model else []), "--json"]

    def run(*flags):
        if example.peer_arguments and "--dry-run" not in flags:
            cli(*prefix, *example.peer_arguments.split(), "--wait", 0, *flags)
            flags = [*flags, "--wait", 0]
        return cli(*prefix, *example.arguments.split(), "--out", "run", *flags)

    return run


def iterate_rates(document, excluded_keys=()):
    if isinstance(document, dict):
        if {"value", "low", "high", "n"} <= document.keys():
            yield document
        document = [value for key, value in document.items() if key not in excluded_keys]
    for item in document if isinstance(document, list) else ():
        yield from iterate_rates(item, excluded_keys)


def test_the_public_function_documents_every_parameter(command):
    study = command.load_target()
    fields = study.options_type.model_fields
    assert [name for name, field in fields.items() if not field.description] == []
    (function,) = [
        value
        for name, value in vars(inspect.getmodule(study)).items()
        if name in voirdire.__all__
        and callable(value)
        and inspect.signature(value).parameters.keys() == fields.keys()
    ]
    assert getattr(voirdire, function.__name__) is function
    assert all(f"\n    {name}: " in function.__doc__ for name in fields)


def test_a_dry_run_calls_nothing_and_writes_nothing(run_study, server, tmp_path):
    paths = set(tmp_path.rglob("*"))
    assert run_study("--dry-run").json["calls"] >= 0
    assert server.requests == []
    new_paths = set(tmp_path.rglob("*")) - paths
    assert [path for path in new_paths if "__pycache__" not in path.parts] == []


def test_a_result_round_trips_and_a_replay_makes_no_call(run_study, server):
    first = run_study()
    assert first.code in (0, 1), first.err
    stored = voirdire.load_run("run")
    assert json.loads(voirdire.render_run(stored, "json")) == first.json
    assert stored.build_views()[0].findings

    server.requests.clear()
    replay = run_study("--offline")
    assert (replay.code, server.requests) == (first.code, [])
    assert list(iterate_rates(replay.json)) == list(iterate_rates(first.json))


def parse_command_line(words):
    """Raise a usage error unless the CLI accepts the command and flags in `words`."""
    command = typer.main.get_command(build_app(words[:1]))
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context(command.name, words)


def test_the_commands_in_a_report_are_complete(run_study, command):
    run_study()
    result = voirdire.load_run("run")
    text = " ".join(finding.text for view in result.build_views() for finding in view.findings)
    if command.name != "audit":  # its findings name the options of other studies
        options = command.load_target().options_type.get_flags()
        assert set(re.findall(r" \$([a-z_]+)", text)) <= options.keys()
    for command_line in re.findall(r"`voirdire ([^`]+)`", complete_commands(text, result)):
        parse_command_line(shlex.split(command_line))


def test_failed_calls_stay_unscored(run_study, example, server):
    if not example.calls_model:
        pytest.skip("the example calls no model")
    server.script = lambda request: Status(400)
    outcome = run_study()
    assert (outcome.code, bool(outcome.json["incomplete"])) == (example.failure_exit_code, True)
    rates = iterate_rates(outcome.json, example.label_fields)
    assert [rate for rate in rates if rate["value"] is not None] == []
    views = voirdire.load_run("run").build_views()
    assert [f.text for view in views for f in view.findings if f.severity == "good"] == []
