"""`data/promptfoo_results.json` is promptfoo 0.126's output, less its config and token counts.

It ran two prompts on the echo provider. The grader was down for Lima and unreadable for Oslo, and
Rome's transform threw.
"""

import json
import zipfile
from pathlib import Path

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.data.eval_logs import is_log, read_log
from voirdire.data.table import read_table

PROMPTFOO = Path(__file__).parent / "data/promptfoo_results.json"


def read_outcomes(source):
    """Return each item's score by measure; the last repeat's if there are several."""
    return {
        name: {observation.id: observation.score for observation in observations}
        for name, observations in read_log(source).list_observations().items()
    }


def test_promptfoos_failed_graders_are_unscored_not_failures():
    polite, plain = read_outcomes(f"{PROMPTFOO}#polite"), read_outcomes(f"{PROMPTFOO}#echo + plain")
    assert list(polite["success"].values()) == [1, None, None, None]
    assert list(polite["llm-rubric"].values()) == [1, None, None, None]
    assert list(polite["manners"].values()) == [1, 1, 1, None]
    assert list(plain["manners"].values()) == [0, 0, 0, None]
    assert polite["manners"].keys() == plain["manners"].keys()


def test_a_promptfoo_file_is_a_table_of_labels():
    table = read_table(f"{PROMPTFOO}#polite")
    assert table.get_column("success") == [True, None, None, None]
    assert table.get_column("metadata.human") == ["yes", "no", None, "no"]
    assert table.get_column("output")[0] == "Gladly: Paris"


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("", r"Name one: .*#echo \+ plain"), ("#echo", "Name one"), ("#polit", "mean 'polite'")],
)
def test_outcomes_need_one_arm(suffix, message):
    with pytest.raises(InvalidInputError, match=message):
        read_outcomes(f"{PROMPTFOO}{suffix}")


def build_sample(id, value, epoch=1, **score):
    scores = {"qa": {"value": value, **score}, "length": {"value": 40}}
    return {"id": id, "epoch": epoch, "input": "Why?", "output": {}, "scores": scores}


def test_a_stopped_run_in_an_older_archive(tmp_path):
    samples = [
        build_sample(1, "C"),
        build_sample(1, "P", epoch=2),
        build_sample(2, "I", explanation="Grade not found in model output: hm"),
        build_sample(3, "I"),
    ]
    header = {"eval": {"model": "m", "dataset": {"sample_ids": [1, 2, 3, 4]}}}
    with zipfile.ZipFile(tmp_path / "run.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_journal/start.json", json.dumps(header))
        for s in samples:
            archive.writestr(f"samples/{s['id']}_epoch_{s['epoch']}.json", json.dumps(s))
    observations = read_log(tmp_path / "run.eval").list_observations()
    assert list(observations) == ["qa"]
    assert [row[:2] for row in observations["qa"]] == [
        ("1", 1),
        ("2", None),
        ("3", 0),
        ("1", 0.5),
        ("4", None),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.eval", "not a zip", "not a complete Inspect AI log"),
        ("run.json", '{"version": 2, "status": "error", "eval": {"model": "m"}}', "no samples"),
        ("run.json", '{"evalId": "x", "results": []}', "has no 'results'"),
    ],
)
def test_a_broken_log_is_bad_input(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert is_log(tmp_path / name)
    with pytest.raises(InvalidInputError, match=message):
        read_log(tmp_path / name)


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), ("0.25", 0.25), ("Yes", 1), ("N", 0), ("nan", None)]
)
def test_inspect_values_are_converted_as_inspect_does(tmp_path, value, expected):
    invalidated = build_sample(2, "C") | {"invalidation": {"author": "ann"}}
    write_log = {"version": 2, "status": "success", "eval": {"model": "m"}}
    (tmp_path / "log.json").write_text(
        json.dumps(write_log | {"samples": [build_sample(1, value), invalidated]})
    )
    assert read_outcomes(tmp_path / "log.json") == {"qa": {"1": expected, "2": None}}


def read_promptfoo_scores(directory, **fields):
    result = {"provider": {"id": "p"}, "prompt": {"label": "l", "raw": "q"}}
    result |= {"success": False, "score": 0, **fields}
    path = directory / "results.json"
    path.write_text(json.dumps({"results": {"version": 2, "results": [result]}}))
    return read_log(path).samples[0].scores


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("No output", None),
        ("API error: 500 Internal Server Error", None),
        ("API call error: TypeError: fetch failed", None),
        ("Could not extract JSON from llm-rubric response", None),
        ("Model grader produced a malformed response:\nMaybe", None),
        ("LLM-proposed evaluation result is not in JSON format: 7", None),
        ("Custom function threw error: x is not defined", None),
        ("No output format is described.", False),
        ("The API error is not handled.", False),
    ],
)
def test_promptfoo_grader_failure_is_detected_from_its_reason(tmp_path, reason, expected):
    grade = {"pass": False, "reason": reason, "assertion": {"type": "llm-rubric"}}
    grade_set = {"pass": False, "assertion": {"type": "assert-set"}, "componentResults": [grade]}
    scores = read_promptfoo_scores(tmp_path, gradingResult={"componentResults": [grade_set, grade]})
    assert [scores[name] for name in ("success", "assert-set", "llm-rubric")] == [expected] * 3


def test_promptfoo_provider_error_without_failure_reason_is_unscored(tmp_path):
    assert read_promptfoo_scores(tmp_path, error="timeout") == {"success": None, "score": None}


def test_promptfoo_assertion_of_weight_zero_gives_its_score(tmp_path):
    grade = {"pass": True, "score": 0, "assertion": {"type": "llm-rubric", "weight": 0}}
    scores = read_promptfoo_scores(tmp_path, gradingResult={"componentResults": [grade]})
    assert scores["llm-rubric"] == 0


def test_tables_and_runs_are_not_logs(tmp_path):
    (tmp_path / "table.json").write_text('{"results": [{"judge": 1, "label": 1}]}')
    assert not is_log(tmp_path / "table.json")
    assert not is_log(tmp_path)


@pytest.mark.peer
@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_logs_that_the_real_inspect_ai_writes(tmp_path, log_format):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes, model_graded_qa
    from inspect_ai.solver import solver

    @solver
    def fail_third_sample():
        async def solve(state, generate):
            if state.sample_id == 3:
                raise RuntimeError("no reply")
            return await generate(state)

        return solve

    dataset = [
        Sample(id=n, input=f"Question {n}", target=target, metadata={"human": n == 1})
        for n, target in enumerate(["mockllm", "absent", "mockllm"], 1)
    ]
    task = Task(dataset, solver=fail_third_sample(), scorer=[includes(), model_graded_qa()])
    [write_log] = eval(
        task,
        model="mockllm/model",
        epochs=2,
        log_dir=str(tmp_path),
        log_format=log_format,
        fail_on_error=False,
        display="none",
    )
    assert read_outcomes(write_log.location) == {
        "includes": {"1": 1, "2": 0, "3": None},
        "model_graded_qa": dict.fromkeys("123"),  # the mock gives no grade
    }
    table = read_table(write_log.location)
    columns = map(table.get_column, ["id", "input", "includes", "metadata.human"])
    assert set(zip(*columns, strict=True)) == {
        ("1", "Question 1", 1, True),
        ("2", "Question 2", 0, False),
        ("3", "Question 3", None, False),
    }


@pytest.mark.peer
def test_two_real_inspect_logs_are_paired_by_item(tmp_path, cli):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes

    def write_log(correct_count, log_format):
        targets = ["mockllm"] * correct_count + ["absent"] * (12 - correct_count)
        dataset = [Sample(id=n, input=f"Q{n}", target=t) for n, t in enumerate(targets, 1)]
        log_options = {"log_dir": str(tmp_path), "log_format": log_format, "display": "none"}
        return eval(Task(dataset, scorer=includes()), model="mockllm/model", **log_options)[
            0
        ].location

    old, new = write_log(12, "json"), write_log(3, "eval")
    result = cli("report", new, "--against", old, "--json")
    assert (result.code, len(result.json["measures"]["includes"]["worse"])) == (1, 9)
    assert result.json["passages"]["12"][0]["text"] == "Q12"
    assert cli("report", old, "--against", new).code == 0
