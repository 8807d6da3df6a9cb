import asyncio
import csv
import json

import pandas as pd
import polars as pl
import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.data.table import read_table
from voirdire.studies.score import score_table

MESSAGES = [
    {"role": "user", "content": "Refund order 7."},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "pay"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "error"},
    {"role": "assistant", "content": [{"type": "text", "text": "Refunded."}]},
]


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_column(result, name):
    return [row[name] for row in result.rows()]


@pytest.mark.parametrize(
    ("answer", "value", "verdict"),
    [
        (True, True, "pass"),
        ("FAIL", False, "fail"),
        ({"verdict": "revise", "issues": ["rude"]}, False, "fail"),
        (0, 0, None),
        (7.5, 7.5, None),
        ({"score": 1, "reason": "rude"}, 1, None),
        ("needs_manual_review", None, "needs_manual_review"),
    ],
)
def test_what_a_function_returns(answer, value, verdict, tmp_path):
    result = score_table([{"id": 5, "draft": "x"}], judge=lambda draft: answer)
    (row,) = result.rows()
    assert (row["id"], row["value"], row["verdict"], row["failure"]) == (5, value, verdict, None)
    assert (result.exit_code, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("answer", [None, float("nan"), "timeout", 11, {"score": 3, "error": "x"}])
def test_a_failure_stays_a_failure(answer):
    result = score_table(
        [{"draft": "x"}], judge=lambda draft: answer, scale="1-10", pass_from=5, out="run"
    )
    (row,) = result.rows()
    assert (row["value"], row["verdict"], bool(row["failure"])) == (None, None, True)
    assert result.exit_code == 3


def test_a_threshold_gives_verdicts():
    rows = [{"draft": "ab"}, {"draft": "abcd"}]
    result = score_table(rows, judge=lambda draft: len(draft), pass_from=3)
    assert list_column(result, "verdict") == ["fail", "pass"]
    assert "Mean of 2 scores" in str(result)


def test_arguments_keep_their_types():
    async def judge(draft, task, context, reference, messages, weight):
        return {
            "score": 1,
            "reason": json.dumps([draft, task, context, reference, messages, weight]),
        }

    row = {"messages": MESSAGES, "context": "C", "reference": ["R"], "Weight": 2}
    (explanation,) = list_column(score_table([row], judge=judge), "explanation")
    assert json.loads(explanation) == ["Refunded.", "Refund order 7.", "C", ["R"], MESSAGES, 2]


def test_a_pairwise_function():
    rows = [{"output_a": "long", "output_b": "x"}, {"output_a": "", "output_b": "x"}]
    result = score_table(rows, judge=lambda draft_a, draft_b: "AB"[len(draft_b) > len(draft_a)])
    assert list_column(result, "verdict") == ["A", "B"]


def test_a_prompt_takes_the_same_names(server):
    server.script = lambda request: "It is grounded.\nScore: 4/5"
    row = {"response": "{topic}", "context": ["P1", "P2"], "topic": "tax", "label": "secret"}
    template = "Rate {draft} on {topic} by {context}. {label} {other}"
    result = score_table([row], judge=template, **server.options)
    assert server.requests[0].text == "Rate {topic} on tax by P1\n\nP2. {label} {other}"
    assert (result.scores[0].value, result.scores[0].explanation) == (4, "It is grounded.")


def test_a_number_is_no_answer_to_a_request_for_a_verdict(server):
    server.script = lambda request: "Score: 4/5"
    result = score_table([{"draft": "x"}], judge="{draft} End with pass or fail.", **server.options)
    assert result.unscored == 1


def test_a_recorded_column():
    result = score_table({"gpt": ["Yes", "no", "timeout"]}, judge_column="gpt")
    assert (list_column(result, "verdict"), result.unscored) == (["pass", "fail", None], 1)


def test_a_dataframe_in_a_running_event_loop():
    frame = pd.DataFrame({"draft": ["ab", "c"]}, index=[10, 20])

    async def run_cell():
        return score_table(frame, judge=lambda draft: len(draft))

    result = asyncio.run(run_cell())
    assert result.to_dataframe()["value"].to_dict() == {10: 2, 20: 1}
    assert "<table" in result._repr_html_()


def test_a_stopped_run_resumes_into_the_same_file(tmp_path):
    (tmp_path / "t.csv").write_text("id,draft\na,x\nb,yy\nc,zzz\n")
    options = {"judge": lambda draft: len(draft), "out": "scores.csv", "concurrency": 1}
    assert score_table("t.csv", max_calls=1, **options).unscored == 2
    assert score_table("t.csv", **options).run.new.calls == 2
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == [1, 2, 3]
    assert voirdire.load_run("scores.csv").total == 3
    with pytest.raises(InvalidInputError):
        score_table("t.csv", **options | {"out": "t.csv"})


@pytest.mark.parametrize(
    ("row", "judge", "message"),
    [
        ({"draft": "x", "label": 1}, lambda draft, label: label, "may not read the column 'label'"),
        ({"draft": "x"}, lambda draft, context: 1, "no column 'context'"),
        ({"draft": "x"}, "{draft} {reference}", "no column 'reference'"),
        ({"body": "x"}, lambda draft: 1, "has no drafts"),
        ({"draft": "x"}, lambda draft_a, draft_b: "A", "has no pairs"),
        ({"messages": "hi"}, lambda messages: 1, "row 1: 'hi' in column 'messages' is not a list"),
        ({"messages": [{"content": "hi"}]}, lambda messages: 1, "message 1, .* needs a 'role'"),
    ],
)
def test_invalid_input_is_refused_before_any_call(row, judge, message):
    with pytest.raises(InvalidInputError, match=message):
        score_table([row], judge=judge)


@pytest.mark.parametrize(
    ("row", "judge", "message"),
    [
        ({"answer": "gold", "prediction": "x"}, lambda draft: 1, "'answer' or in 'prediction'"),
        ({"draft": "x", "question": "q"}, "{draft} {qestion}", "Did you mean 'question'"),
        ({"draft": "x"}, "{draft} {ground_truth}", "no column for {ground_truth}"),
        ({"draft": "x", "ask": "q"}, "{task} {draft}", "no column for {task}"),
    ],
)
def test_a_judge_is_not_run_on_missing_or_ambiguous_text(row, judge, message):
    with pytest.raises(InvalidInputError, match=message):
        score_table([row], judge=judge)


def test_a_model_output_takes_precedence_over_a_gold_answer():
    row = {"answer": "gold", "actual_output": "guess"}
    assert score_table([row], judge=lambda draft: draft == "guess").verdicts == {"pass": 1}


@pytest.mark.parametrize("text", ["[1, 2]", '{"a": 1}', '["a"]'])
def test_a_reference_that_is_json_text_stays_text(text):
    row = {"draft": text, "reference": text}
    assert score_table([row], judge=lambda draft, reference: draft == reference).scores[0].value


def test_a_sheet_encodes_lists_of_texts(tmp_path):
    frame = pd.DataFrame({"draft": ["x"], "context": [["a"]], "reference": [["a"]]})
    frame.to_csv("t.csv", index=False)
    result = score_table("t.csv", judge=lambda context, reference: context == reference == ["a"])
    assert result.verdicts == {"pass": 1}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["passed", "failed"], [True, False]),
        (["safe", "unsafe"], [True, False]),
        ([-3.5, 0.5, 140], [-3.5, 0.5, 140]),
        ([1, 2], [1, 2]),
    ],
)
def test_a_recorded_column_keeps_its_values(cells, values):
    assert list_column(score_table({"gpt": cells}, judge_column="gpt"), "value") == values


def test_a_score_may_come_with_issues(server):
    server.script = lambda request: '{"score": 8, "issues": []}'
    prompted = score_table([{"draft": "x"}], judge="Rate {draft}", **server.options)
    called = score_table([{"draft": "x"}], judge=lambda draft: {"score": 8, "issues": []})
    assert (prompted.scores[0].value, called.scores[0].value) == (8, 8)


def test_a_failed_rerun_keeps_the_table(tmp_path):
    rows = [{"draft": "x"}]
    score_table(rows, judge=lambda draft: True, out="scores.csv")
    expected = (tmp_path / "scores.csv").read_bytes()
    assert score_table(rows, judge=lambda draft: 1 / 0, out="scores.csv").exit_code == 3
    assert (tmp_path / "scores.csv").read_bytes() == expected


def test_runs_without_ids_are_paired_by_text():
    def score_rows(rows):
        return score_table(rows, judge=lambda draft: len(draft), scale="0-10")

    rows = [{"question": f"q{n}", "draft": "x" * (5 + n % 5)} for n in range(30)]
    before = score_rows(rows)
    assert voirdire.compare_runs(score_rows(rows[:0:-1]), before, strict=True).exit_code == 0
    worse = score_rows([row | {"draft": row["draft"][3:]} for row in reversed(rows)])
    (measure,) = voirdire.compare_runs(worse, before).measures.values()
    assert (measure.regressed, measure.change.value) == (True, pytest.approx(-0.3))


def test_an_unsupported_table_format_is_not_taken_for_a_directory():
    with pytest.raises(InvalidInputError, match="cannot be written"):
        score_table([{"draft": "x"}], judge=lambda draft: True, out="scores.parquet")


def test_calibrate_reads_a_recorded_column_as_score_does():
    rows = [
        {"draft": f"d{n}", "label": n % 2, "gpt": ("failed", "passed")[n % 2]} for n in range(4)
    ]
    assert voirdire.calibrate(rows, judge="gpt").exit_code == 0


ALPACA_ROWS = [
    {"instruction": "Translate.", "input": "Hola", "output": "Hello"},
    {"instruction": "Name a fruit.", "input": "", "output": "Fig"},
]


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("{task}|{draft}", {}, ["Translate.\n\nHola|Hello", "Name a fruit.|Fig"]),
        ("{task}|{input}|{draft}", {}, ["Translate.|Hola|Hello", "Name a fruit.||Fig"]),
        (
            "{task}|{draft}",
            {"task_column": "instruction"},
            ["Translate.|Hello", "Name a fruit.|Fig"],
        ),
        ("{task}|{draft}", {"text_columns": ["input"]}, ["Translate.|Hola", "Name a fruit.|"]),
    ],
)
def test_instruction_and_input_reach_the_judge_once(server, template, options, expected):
    server.script = lambda request: "PASS"
    score_table(ALPACA_ROWS, judge=template, **options, **server.options)
    assert {request.text for request in server.requests} == set(expected)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"question": "Q", "Instruction": "I"}, "I\n\nQ"),
        ({"task": "T", "input": {"x": None}}, 'T\n\n{"x": null}'),
        ({"question": "Q", "input": "Q"}, "Q"),
        ({"input": "X", "prompt": "P"}, "X"),
    ],
)
def test_the_task_joins_its_columns(columns, expected):
    result = score_table([{"draft": "x", **columns}], judge=lambda task: task == expected)
    assert list_column(result, "value") == [True]


@pytest.mark.parametrize("create_table", [list, pd.DataFrame, pl.DataFrame])
def test_lists_and_objects_reach_a_prompt_as_json(server, create_table):
    server.script = lambda request: "PASS"
    table = create_table([{"task": ["é", "b"], "draft": {"ok": True, "name": "it's"}}])
    score_table(table, judge="{task} {draft}", **server.options)
    assert server.requests[0].text == """["é", "b"] {"ok": true, "name": "it's"}"""


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (None, [90, 12.5, 120]),
        ("0-100", [90, 12.5, None]),
        ("0-1", [0.9, 0.125, None]),
        ("1-5", [None, None, None]),
    ],
)
def test_percentages_are_scores(scale, expected):
    table = dict.fromkeys(["draft", "rating"], ("90%", "12,5 %", "120%"))
    for options in ({"judge_column": "rating"}, {"judge": lambda draft: draft}):
        assert list_column(score_table(table, scale=scale, **options), "value") == expected


@pytest.mark.parametrize(
    "answers", [(True, False), (1, 2.5), (True, 2.5), ("abstain", 2.5), (None, True), (None, None)]
)
def test_a_polars_input_gives_a_polars_output(answers):
    frame = pl.DataFrame({"id": [7, None], "draft": ["0", "1"]})
    result = score_table(frame, judge=lambda draft: answers[int(draft)])
    output = result.to_dataframe()
    assert isinstance(output, pl.DataFrame)
    assert output["id"].cast(pl.String).to_list() == ["7", "2"]
    assert output.drop("id").to_dicts() == [
        {name: value for name, value in row.items() if name != "id"} for row in result.rows()
    ]


@pytest.mark.parametrize("file_name", ["scores.csv", "scores.jsonl", "scores.xlsx"])
def test_the_output_file_keeps_the_input_columns(file_name):
    frame = pd.DataFrame({"ID": ["a", "b"], "draft": ["x", "yy"], "label": [0, 1]}).assign(
        Verdict="old", context=[["p"], ["q"]], created=pd.Timestamp("2020-01-02")
    )
    score_table(frame, judge=lambda draft: len(draft) > 1, out=file_name)
    assert read_table(file_name).column_names[5:] == [
        *("failure", "draft", "label", "input_Verdict", "context", "created")
    ]
    result = voirdire.agree(file_name, judge_column="value")
    assert (result.tp, result.tn) == (1, 1)
