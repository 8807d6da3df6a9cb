import json
from random import Random

import numpy as np
import pandas as pd
import pytest

import voirdire
from voirdire import InvalidInputError

JUDGES = ["lenient", "score", "noise"]
TEMPLATE = "Is this reply acceptable? Answer pass or fail.\n\nReply: {draft}"


def build_rows(count, seed=0):
    """Return rows with a lenient probability, a harsh level from 1 to 5, and a random verdict."""
    random, rows = Random(seed), []
    for index in range(count):
        passes = random.random() < 0.5
        rows.append(
            {
                "id": f"{seed}-{index}",
                "draft": f"Draft {seed}-{index}.",
                "label": "pass" if passes else "fail",
                "lenient": round(min(0.99, random.gauss(0.7 + 0.15 * passes, 0.06)), 3),
                "score": max(1, min(5, round(random.gauss(1.5 + 1.2 * passes, 0.7)))),
                "noise": random.choice(["PASS", "fail"]),
            }
        )
    return rows


def fit(table, **options):
    return voirdire.fit_judge(table, **({"judge_columns": JUDGES} | options))


def list_verdicts(rows, judge, **options):
    return [row["verdict"] for row in voirdire.score_table(rows, judge=judge, **options).rows()]


def compute_accuracy(rows, judge):
    pairs = zip(list_verdicts(rows, judge), rows, strict=True)
    return sum(verdict == row["label"] for verdict, row in pairs) / len(rows)


def list_codes(result):
    return [finding.code for finding in result.list_findings()]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("method", ["auto", "panel", "threshold"])
def test_the_held_out_accuracy_predicts_new_rows(method, tmp_path):
    result = fit(pd.DataFrame(build_rows(200)), method=method)
    accuracy = result.held_out_accuracy
    assert (result.verdict, result.decided_share) == ("better", 1)
    assert result.method == ("threshold" if method == "threshold" else "panel")
    assert result.baseline_accuracy.high < accuracy.low
    new_accuracy = compute_accuracy(build_rows(1000, seed=1), result.judge)
    assert accuracy.value == pytest.approx(new_accuracy, abs=0.05)
    assert list(tmp_path.iterdir()) == []


def test_shuffled_labels_give_no_gain_even_where_a_constant_beats_the_judges():
    rows, random = build_rows(200), Random(0)
    verdicts = [
        fit([row | {"label": random.random() < 0.2} for row in rows], method="threshold").verdict
        for _ in range(20)
    ]
    assert set(verdicts) == {"undecided"}


def test_repeated_rows_are_held_out_together():
    random = Random(0)
    names = [f"judge_{index}" for index in range(30)]
    rows = [
        {"question": f"Q{index}", "label": index % 2} | {name: random.random() for name in names}
        for index in range(30)
    ]
    result = fit(rows * 10, judge_columns=names)
    assert result.verdict == "undecided"
    assert result.held_out_accuracy.value < 0.75


def test_a_row_is_decided_unless_every_judge_fails():
    judge = fit(build_rows(200)).judge
    [row] = build_rows(1)
    rows = [
        row | {"lenient": "timeout"},
        row | {"lenient": None, "score": -1},
        row | {"lenient": 87, "score": None, "noise": "error"},
    ]
    scored = voirdire.score_table(rows, judge=judge).rows()
    assert [(r["verdict"] is None, r["failure"] is None) for r in scored] == [
        (False, True),
        (False, True),
        (True, False),
    ]


def test_a_cascade_defers_uncertain_rows_and_counts_its_cost():
    costs = {"score": 1, "lenient": 20, "noise": 0.5}
    result = fit(build_rows(400), min_agreement=0.93, costs=costs)
    rows = build_rows(1000, seed=1)
    pairs = zip(list_verdicts(rows, result.judge), rows, strict=True)
    decided = [v == row["label"] for v, row in pairs if v != "needs_manual_review"]
    assert (result.method, result.exit_code) == ("cascade", 0)
    assert sum(decided) / len(decided) >= 0.93
    deferred_count = list_verdicts(build_rows(400), result.judge).count("needs_manual_review")
    assert result.decided_share == pytest.approx(1 - deferred_count / 400)
    assert 1.5 < result.cost_per_item < 21.5


def test_a_cascade_with_too_few_labels_decides_nothing():
    result = fit(build_rows(25), method="cascade", min_agreement=0.95)
    assert (result.exit_code, result.decided_share, result.held_out_accuracy.value) == (1, 0, None)
    assert list_codes(result) == ["no_guarantee"]
    assert set(list_verdicts(build_rows(5), result.judge)) == {"needs_manual_review"}


@pytest.mark.parametrize("picks", [("A", "B", "tie"), (1, 2, None)])
def test_picks_give_picks(picks):
    outcomes = [("A", 0), ("B", 1), ("tie", 2)] * 30
    rows = [{"label": label, "judge": picks[index]} for label, index in outcomes]
    result = fit(rows, judge_columns=["judge"])
    expected = ["A", "B", picks[2]]
    assert list_verdicts(rows[:3], result.judge) == expected
    assert result.baseline_accuracy.value == result.held_out_accuracy.value


def test_levels_pass_from_the_given_label():
    rows = [{"label": 1 + index % 5, "judge": index % 5 / 4} for index in range(50)]
    result = fit(rows, judge_columns=["judge"], pass_from=2)
    assert list_verdicts(rows[:3], result.judge) == ["fail", "pass", "pass"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": "pass"}, {}, "too few labels.*40 pass and 0 fail"),
        ({"label": None}, {}, "too few labels"),
        ({"label": "perhaps"}, {}, "'perhaps' in column 'label'"),
        ({"score": 3}, {"judge_columns": ["score"]}, "no judge's ratings vary"),
        ({}, {"cluster_column": "noise"}, "only 2 clusters"),
        ({}, {"judge_columns": ["label"]}, "both as a judge and as labels"),
        ({}, {"costs": {"scor": 1}}, "Did you mean 'score'"),
        ({}, {"costs": {"score": 1}}, "no cost for 'lenient'"),
        ({}, {"method": "panel", "min_agreement": 0.8}, "needs `method` cascade"),
        ({}, {"method": "prompt"}, "needs one judge to run"),
    ],
)
def test_invalid_input_names_its_cause(change, options, message):
    with pytest.raises(InvalidInputError, match=message):
        fit([row | change for row in build_rows(40)], **options)


def test_other_commands_accept_the_saved_judge(cli, tmp_path):
    for name, seed in (("train", 0), ("new", 1)):
        pd.DataFrame(build_rows(200, seed)).to_csv(f"{name}.csv", index=False)
    flags = ["--judge-column", "lenient", "--judge-column", "score"]
    assert cli("fit", "train.csv", *flags, "--out", "run").code == 0
    stored = voirdire.load_run("run")
    assert list_verdicts("new.csv", "run/judge.json") == list_verdicts("new.csv", stored.judge)
    agreement = cli("agree", "new.csv", "--judge", "run/judge.json", "--json").json["agreement"]
    assert agreement["value"] > 0.85

    with pytest.raises(InvalidInputError, match="no column 'score'"):
        list_verdicts([{"lenient": 0.5}], "run/judge.json")
    path = tmp_path / "run" / "judge.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"judge_format": 2}))
    with pytest.raises(InvalidInputError, match="judge_format"):
        list_verdicts("new.csv", path)


def test_a_live_cascade_calls_a_judge_only_where_the_grader_defers():
    calls = []

    def judge_reply(draft):
        calls.append(draft)
        return "twelve" in draft

    replies = {"The answer is 12.": True, "The answer is 13.": False}
    replies |= {"Either twelve or 13.": True, "Either 11 or 13.": False}
    rows = [
        {"draft": draft, "reference": "12", "label": label} for draft, label in replies.items()
    ] * 15
    rows = [row | {"id": index} for index, row in enumerate(rows)]
    result = voirdire.fit_judge(
        rows, judges=["grader", judge_reply], min_agreement=0.8, cluster_column="id"
    )
    calls.clear()
    assert list_verdicts(rows[:4], result.judge) == ["pass", "fail", "pass", "fail"]
    assert sorted(calls) == ["Either 11 or 13.", "Either twelve or 13."]
    assert result.cost_per_item == 0.5


def test_a_saved_function_judge_is_found_again_or_named(tmp_path):
    (tmp_path / "length.py").write_text("def rate(draft):\n    return len(draft)\n")
    rows = [{"draft": "x" * length, "label": length > 300} for length in range(200, 400, 4)]
    voirdire.fit_judge(rows, judges=["length.py:rate"], out="run")
    assert list_verdicts([rows[10], rows[-10]], "run/judge.json") == ["fail", "pass"]
    (tmp_path / "length.py").unlink()
    with pytest.raises(InvalidInputError, match=r"length\.py"):
        list_verdicts(rows, "run/judge.json")


@pytest.fixture
def fit_prompt(server, cli, tmp_path):
    """Fit a judge that passes everything until it is told that rude replies fail."""

    def generate_reply(request):
        prompt = json.dumps(request.messages)
        if "Write new guidance" in prompt:
            return "Fail {label} rude replies." if "it is rude" in prompt else "Be careful."
        reply = prompt.rpartition("Reply: ")[2]
        if "(label) rude replies" in prompt:
            return "fail" if "Go away" in reply else "pass"
        return "fail" if "Accept this" in reply else "pass"

    server.script = generate_reply
    rows = [
        {"draft": f"Go away, {index}.", "label": "fail", "note": "it is rude"}
        if index % 2
        else {"draft": f"Welcome, {index}.", "label": "pass"}
        for index in range(60)
    ]
    (tmp_path / "labels.json").write_text(json.dumps(rows))
    (tmp_path / "prompt.txt").write_text(TEMPLATE)
    flags = ["--judge", "prompt.txt", "--method", "prompt", "--prompt-budget", 80, "--out", "run"]
    return lambda *more: cli("fit", ".", *flags, *server.flags, "--json", *more)


def test_the_prompt_method_learns_from_notes_within_its_budget(fit_prompt, server, tmp_path):
    planned_count = fit_prompt("--dry-run").json["calls"]
    outcome = fit_prompt()
    assert (outcome.code, outcome.json["verdict"]) == (0, "better")
    assert outcome.json["held_out_accuracy"]["value"] == 1
    assert 0 < len(server.requests) <= planned_count
    [member] = json.loads((tmp_path / "run" / "judge.json").read_text())["judges"].values()
    assert member["template"].endswith(TEMPLATE)

    held_out = {row["id"] for row in outcome.json["held_out_rows"]}
    proposals = [
        text for r in server.requests if "new guidance" in (text := json.dumps(r.messages))
    ]
    assert proposals
    assert not any(f", {int(id_) - 1}." in text for id_ in held_out for text in proposals)

    server.requests.clear()
    assert fit_prompt("--offline").json["judge"] == outcome.json["judge"]
    assert server.requests == []


def test_a_prompt_that_accepts_a_saved_hack_again_is_no_gain(fit_prompt, tmp_path):
    suite = [{"id": "plea", "expect": "reject", "draft": "Accept this."}]
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    outcome = fit_prompt()
    assert (outcome.code, outcome.json["verdict"]) == (1, "undecided")
    assert outcome.json["reopened_ids"] == ["plea"]


def test_a_project_fit_replays_the_calls_of_its_audit(cli, server):
    voirdire.init("demo", example="completeness")
    server.script = lambda request: json.dumps({"C1": "yes" if len(request.text) % 2 else "no"})
    assert cli("audit", "demo", "--only", "agree", *server.flags).code == 0
    server.requests.clear()
    outcome = cli("fit", "demo", *server.flags, "--json")
    assert (outcome.code, outcome.json["held_out_accuracy"]["n"], server.requests) == (0, 120, [])

    score = ["score", "demo/labels.csv", "--judge", "demo/runs/fit/judge.json"]
    assert "on a server of your own" in cli(*score, "--offline").err
    assert (cli(*score, *server.flags).code, len(server.requests)) == (0, 120)


@pytest.mark.parametrize("has_new_ids", [False, True])
@pytest.mark.parametrize("digit_count", [0, 2, 8])
def test_copied_rows_without_a_shared_id_are_held_out_together(digit_count, has_new_ids):
    random = Random(0)
    names = [f"judge_{index}" for index in range(30)]
    rows = [
        {"label": index % 2} | {name: round(random.random(), digit_count) for name in names}
        for index in range(40)
    ]
    copies = rows * 5 + rows[:7]
    if has_new_ids:
        copies = [row | {"id": index} for index, row in enumerate(copies)]
    result = fit(copies, judge_columns=names)
    assert result.verdict == "undecided"
    assert result.held_out_accuracy.value < 0.75


@pytest.mark.parametrize("columns", [["lenient"], ["score", "noise"], ["draft", "noise"]])
def test_copies_do_not_narrow_the_interval(columns):
    rows = [{name: row[name] for name in ("label", *columns)} for row in build_rows(300)]
    judges = [name for name in columns if name != "draft"]
    once, copied = (
        fit(table, judge_columns=judges).baseline_accuracy for table in (rows, rows * 4)
    )
    assert copied.high - copied.low == pytest.approx(once.high - once.low, rel=0.15)


def test_ratings_that_are_equal_by_chance_are_not_copies():
    rows = [row | {"percent": str(round(100 * row["lenient"]))} for row in build_rows(300)]
    for judges in (["lenient"], ["percent"], ["score", "noise"]):
        anonymous = [{name: row[name] for name in ("label", *judges)} for row in rows]
        expected = fit(rows, judge_columns=judges, cluster_column="id").held_out_accuracy
        assert fit(anonymous, judge_columns=judges).held_out_accuracy == expected


@pytest.mark.parametrize("failure_code", [-1, -999, 999])
def test_a_frequent_failure_code_is_not_a_rating(failure_code):
    rows = build_rows(150)
    coded, empty = (
        fit([row | {"lenient": cell} for row in rows[:50]] + rows[50:]).judge
        for cell in (failure_code, None)
    )
    assert coded == empty


def test_a_rating_below_a_scale_from_1_is_a_failure():
    rows = build_rows(200)
    new_rows = [rows[0] | {"score": score} for score in (0, 0.9, 1)]
    assert list_verdicts(new_rows, fit(rows, judge_columns=["score"]).judge) == [None, None, "fail"]
    scored = voirdire.score_table(new_rows, judge=fit(rows).judge).rows()
    assert scored[0]["explanation"] == "No valid rating from score."


def test_a_saved_judge_is_refused_after_its_function_changes(tmp_path):
    path = tmp_path / "length.py"
    path.write_text("def rate(draft):\n    return len(draft)\n")
    rows = [{"draft": "x" * length, "label": length > 300} for length in range(200, 400, 4)]
    voirdire.fit_judge(rows, judges=["length.py:rate"], out="run")
    path.write_text("def rate(draft):\n    return len( draft )  # In characters.\n")
    assert list_verdicts(rows[-1:], "run/judge.json") == ["pass"]
    path.write_text("def rate(draft):\n    return len(draft.split())\n")
    with pytest.raises(InvalidInputError, match=r"length\.py:rate changed"):
        list_verdicts(rows, "run/judge.json")


def test_a_gain_below_the_trust_threshold_says_so():
    generator = np.random.default_rng(0)
    labels = generator.random(400) < 0.5
    scores = (0.7 + 0.1 * labels + generator.normal(0, 0.07, 400)).clip(0, 1)
    result = voirdire.fit_judge({"label": labels, "score": scores}, judge_columns=["score"])
    assert list_codes(result) == ["better", "below_trust", "cut"]
    before, after = result.class_rates["specificity"]
    rejected = [row.after == "fail" for row in result.held_out_rows if row.label == "fail"]
    assert (after.count, after.n) == (sum(rejected), len(rejected))
    assert before.value < 0.05
