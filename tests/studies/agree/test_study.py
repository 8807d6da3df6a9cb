import csv
import json
import random
from pathlib import Path

import pytest
from support.server import Status

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.runner.stored_runs import export_review, import_review

PROMPTFOO = Path(__file__).parents[2] / "data/data/promptfoo_results.json"
LEVELS = {"1": "rude", "2": "curt", "3": "civil", "4": "warm"}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(rows, name="labels.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def create_rows(tp=0, fn=0, fp=0, tn=0, passed=0, failed=0):
    """Labelled rows by cell of the confusion matrix, then unlabelled ones by verdict."""
    counts = [(1, 1, tp), (1, 0, fn), (0, 1, fp), (0, 0, tn), (None, 1, passed), (None, 0, failed)]
    return [{"label": a, "judge": b} for a, b, count in counts for _ in range(count)]


def join_findings(result):
    return " ".join(finding.text for finding in result.build_views()[0].findings)


def test_the_published_table_through_the_command_line(cli):
    rows = [{"human": r["label"], "gpt": r["judge"]} for r in create_rows(tp=40, fn=9, fp=6, tn=45)]
    rows += [{"human": 1, "gpt": "ERROR"}]
    outcome = cli(
        "agree", write_table(rows), "--judge-column", "gpt", "--label-column", "human", "--json"
    )
    output = outcome.json
    assert (outcome.code, output["n"], output["unscored"]) == (0, 100, 1)
    assert output["kappa"] == pytest.approx(0.70, abs=0.005)
    assert (output["sensitivity"]["value"], output["specificity"]["value"]) == (40 / 49, 45 / 51)
    assert output["pass_rate"]["value"] == 50 / 101
    assert voirdire.load_run("runs/agree").kappa == output["kappa"]


def test_kappa_is_null_when_chance_explains_everything(cli):
    output = cli("agree", write_table(create_rows(tp=5)), "--json").json
    assert output["kappa"] is output["specificity"]["value"] is None


def test_levels_match_scikit_learn():
    from sklearn.metrics import cohen_kappa_score

    generator = random.Random(0)
    labels = [generator.randint(1, 5) for _ in range(200)]
    judge = [min(5, max(1, label + generator.randint(-2, 1))) for label in labels]
    result = voirdire.agree(
        write_table({"label": a, "judge": b} for a, b in zip(labels, judge, strict=True))
    )
    kappas = {
        None: result.kappa_interval,
        "linear": result.linear_kappa,
        "quadratic": result.weighted_kappa,
    }
    for weights, kappa in kappas.items():
        assert kappa.value == pytest.approx(cohen_kappa_score(labels, judge, weights=weights))


def test_the_correction_follows_how_the_labels_were_drawn():
    # The judge passes 90% of good rows and 20% of bad ones, and 30% of all rows are good.
    rest = {"passed": 410, "failed": 590}
    at_random = voirdire.agree(write_table(create_rows(tp=27, fn=3, fp=14, tn=56, **rest)))
    assert (at_random.method, at_random.pass_rate.value) == ("PPI++", pytest.approx(0.3))
    corrected, alone = at_random.pass_rate, at_random.label_pass_rate
    assert corrected.high - corrected.low < alone.high - alone.low
    assert f"About {at_random.more_labels} more labels" in join_findings(at_random)

    balanced = write_table(create_rows(tp=180, fn=20, fp=40, tn=160, **rest))
    assert voirdire.agree(balanced, drawn="by-class").pass_rate.value == pytest.approx(0.3)
    assert "do not look like a random sample" in join_findings(voirdire.agree(balanced))
    planted = voirdire.agree(balanced, drawn="planted")
    assert planted.pass_rate.value is None
    assert "no correction is valid" in join_findings(planted)


@pytest.mark.parametrize(
    ("counts", "verdict", "code"),
    [
        ((50, 0, 0, 50), "trust", 0),
        ((5, 0, 0, 5), "undecided", 1),
        ((50, 0, 40, 10), "do_not_trust", 1),
    ],
)
def test_a_poor_judge_fails_only_an_expectation(cli, counts, verdict, code):
    file = write_table(create_rows(*counts))
    assert cli("agree", file).code == 0
    outcome = cli("agree", file, "--expect-trust", "--json")
    assert (outcome.json["verdict"], outcome.code) == (verdict, code)


@pytest.mark.parametrize("unlabelled", [0, 20, 5000])
def test_the_labels_that_it_asks_for_give_the_precision(unlabelled):
    def run(labels, rest):
        half = {"tp": labels * 2 // 5, "fn": labels // 10, "passed": rest // 2}
        rows = create_rows(**half, tn=half["tp"], fp=half["fn"], failed=half["passed"])
        return voirdire.agree(write_table(rows), save=False)

    first = run(50, unlabelled)
    assert first.needs_more_rows == (unlabelled < 5000)
    labels = 50 + first.more_labels
    rate = run(labels, unlabelled * labels // 50 if first.needs_more_rows else unlabelled).pass_rate
    assert (rate.high - rate.low) / 2 == pytest.approx(0.05, abs=0.008)


def test_a_judge_that_never_answered_cannot_exit_0(cli):
    outcome = cli(
        "agree", write_table([{"label": 1, "judge": "timeout"}, {"label": 0, "judge": None}])
    )
    assert outcome.code == 3
    assert "timeout" in outcome.out


def test_a_judge_that_favours_length_is_named():
    generator = random.Random(0)
    sizes = [generator.randint(1, 100) for _ in range(80)]
    rows = [
        {"label": n % 2, "judge": size > 50, "draft": "x" * size} for n, size in enumerate(sizes)
    ]
    assert "favours longer text" in join_findings(voirdire.agree(write_table(rows)))


def test_another_tools_log(cli):
    output = cli("agree", f"{PROMPTFOO}#polite", "--label-column", "metadata.human", "--json").json
    assert (output["tp"], output["n"], output["unscored"]) == (1, 1, 3)


def test_labels_from_review_correct_the_pass_rate():
    rows = [{"id": n, "judge": n < 150, "draft": "good" if n < 60 else "bad"} for n in range(200)]
    before = voirdire.agree(write_table(rows), sample=80, out="run")
    assert before.pass_rate.value is None
    export_review("run", "sheet.csv")
    with Path("sheet.csv").open(newline="") as file:
        sheet = list(csv.DictReader(file))
    assert (len(sheet), {row["machine"] for row in sheet}) == (80, {""})
    filled = [{**row, "decision": "pass" if "good" in row["text 1"] else "fail"} for row in sheet]
    after = import_review("run", write_table(filled, "filled.jsonl"))
    assert after.labelled == 80
    assert after.pass_rate.low < 0.3 < after.pass_rate.high < 0.5
    assert voirdire.agree(write_table(rows), sample=80, out="run").pass_rate == after.pass_rate


DRAFTS = [
    {"label": "pass", "draft": "Thank you", "task": "Greet"},
    {"label": "fail", "draft": "Thank you, idiot"},
    {"label": "fail", "draft": "No"},
    {"label": "", "draft": "Thank you again"},
]


def test_a_function_needs_no_rubric_and_its_failure_is_unscored():
    def judge(draft):
        return {"No": None}.get(draft, "Thank" in draft)

    result = voirdire.agree(write_table(DRAFTS), judge=judge)
    assert (result.tp, result.fp, result.tn, result.unscored) == (1, 1, 0, 1)
    assert result.exit_code == 3
    assert result.table.calls[1][0] in Path("runs/agree/report.html").read_text()


def test_our_judge_over_a_projects_labels_and_a_replay(cli, project, server):
    criteria = [{"id": "C1", "descriptor": "Thanks"}, {"id": "C2", "check": {"forbid": "idiot"}}]
    directory = project(rubric={"criteria": criteria}, labels=DRAFTS)
    server.script = lambda request: {
        "C1": "yes" if "Thank" in request.extract_tag("draft") else "no"
    }
    overall = cli("agree", directory, *server.flags, "--json").json
    assert (overall["tp"], overall["fp"], overall["tn"]) == (1, 0, 2)
    assert "Greet" in server.requests[0].text

    server.script = lambda request: Status(500)
    one = cli("agree", directory, *server.flags, "--criterion", "C1", "--offline", "--json").json
    assert (one["tp"], one["fp"], one["tn"], one["run"]["new"]["calls"]) == (1, 1, 1, 0)
    assert voirdire.plan(voirdire.audit, directory, **server.options).calls == 4


def test_levels_are_on_the_rubrics_scale_and_pass_from_its_bar(project):
    def judge(draft):
        return {"scores": {"tone": {"level": int(draft[-1]), "evidence": draft, "fix": ""}}}

    directory = project(
        judge_rubric={"criteria": [{"id": "tone", "levels": LEVELS, "meets_level": 3}]}
    )
    rows = [{"label": a, "draft": f"worth {b}"} for a, b in ((1, 1), (3, 3), (4, 2))]
    result = voirdire.agree(write_table(rows), judge=judge, project=directory)
    assert list(result.confusion) == list(LEVELS)
    assert (result.tp, result.fn, result.tn) == (1, 1, 1)
    without_rubric = voirdire.agree(write_table(rows), judge=lambda draft: int(draft[-1]))
    assert without_rubric.table.judge == [1, 3, 2]


def test_a_pairwise_judge_is_asked_in_both_orders(server):
    pairs = write_table({"label": "B", "output_a": f"no {n}", "output_b": "yes"} for n in range(12))
    server.script = lambda request: {"better": "A"}
    biased = voirdire.agree(pairs, **server.options)
    assert (len(server.requests), biased.order.consistent.value) == (24, 0)
    assert "the one shown first" in join_findings(biased)
    unbiased = voirdire.agree(pairs, judge=lambda draft_a: "A" if draft_a == "yes" else "B")
    assert unbiased.order.right_both_ways.value == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--margin", "5"], "--margin"),
        (["--judge-column", "judge", "--judge", "j.py:f"], "not both"),
        (["--model", "ollama:x"], "has no drafts to judge"),
        (["--judge-column", "jugde"], "Did you mean 'judge'"),
    ],
)
def test_bad_input(cli, flags, message):
    outcome = cli("agree", write_table(create_rows(tp=1, tn=1)), *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert not Path("runs").exists()


def get_codes(result):
    return {finding.code for finding in result.list_findings()}


def test_unscored_rows_count_against_trust():
    result = voirdire.agree(create_rows(tp=200, tn=20) + [{"label": 0, "judge": "timeout"}] * 180)
    assert (result.specificity.value, result.verdict) == (1, "undecided")
    assert "too_many_unscored" in get_codes(result)
    assert not Path("runs").exists()


def test_tied_raters_give_no_label_and_widen_the_pass_rate():
    rows = [{"judge": n % 2, "a": n % 2, "b": n % 2 if n >= 40 else 1 - n % 2} for n in range(100)]
    first, second = (voirdire.agree(rows, rater_columns=list(names)) for names in ("ab", "ba"))
    assert (first.labelled, first.missing_labels) == (60, 40)
    assert first.pass_rate == second.pass_rate
    assert first.pass_rate.low < 0.3 < 0.7 < first.pass_rate.high


def test_the_pass_rate_covers_when_replies_share_a_question():
    generator, covered_count = random.Random(1), 0
    for _ in range(100):
        rows = []
        for question in range(10):
            is_easy = generator.random() < 0.5
            labels = [is_easy ^ (generator.random() < 0.1) for _ in range(20)]
            rows += [{"question": question, "label": label, "judge": label} for label in labels]
        rate = voirdire.agree(rows).pass_rate
        covered_count += rate.low <= 0.5 <= rate.high
    assert covered_count >= 90


def test_a_live_judge_on_another_scale_is_refused():
    rows = [{"label": n % 10 + 1, "draft": f"{n % 10 // 2 + 1} of row {n}"} for n in range(40)]
    with pytest.raises(voirdire.VoirdireError, match="scales may differ"):
        voirdire.agree(rows, judge=lambda draft: int(draft[0]))


def test_each_group_has_its_own_metrics():
    rows = [row | {"task": "easy"} for row in create_rows(tp=30, tn=30)]
    rows += [row | {"task": "hard"} for row in create_rows(fn=30, tn=30)]
    groups = voirdire.agree(rows, by="task").groups
    assert groups["easy"].sensitivity.low > 0.8 > 0.2 > groups["hard"].sensitivity.high


def test_a_regression_shows_after_rows_without_ids_are_reordered():
    rows = [{"draft": f"d{n}", "label": n % 2, "judge": n % 2} for n in range(60)]
    reordered = [row | {"judge": 1} for row in reversed(rows)]
    comparison = voirdire.compare_runs(voirdire.agree(reordered), voirdire.agree(rows))
    assert (comparison.exit_code, comparison.measures["agreement"].change.value) == (1, -0.5)


def test_the_before_text_follows_a_renumbered_row():
    rows = [{"task": f"t{n}", "draft": f"d{n}", "label": 1, "judge": 1} for n in range(4)]
    reordered = [rows[3] | {"judge": 0}, rows[2] | {"draft": "edited", "label": 0}, *rows[:2]]
    passages = voirdire.compare_runs(voirdire.agree(reordered), voirdire.agree(rows)).passages
    assert {id_: [(p.text, p.before) for p in items] for id_, items in passages.items()} == {
        "1": [("t3", None), ("d3", None)],
        "2": [("t2", None), ("edited", "d2")],
    }


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"tp": 60, "tn": 60}, False),
        ({"tp": 3, "tn": 3}, False),
        ({"tp": 10, "tn": 10}, True),
        ({"tp": 60, "fp": 60}, True),
    ],
)
def test_fit_is_suggested_for_an_untrusted_judge_with_enough_labels(counts, expected):
    findings = voirdire.agree(create_rows(**counts)).list_findings()
    assert ("try_fit" in {finding.code for finding in findings}) == expected


@pytest.mark.parametrize("name", ["item", "item_id"])
def test_rows_of_one_item_are_a_cluster(name):
    rows = [{name: n // 2, "label": n % 2, "judge": n % 2} for n in range(6)]
    assert voirdire.agree(rows).table.clusters == [0, 0, 1, 1, 2, 2]


def test_percentages_are_levels_from_0_to_100():
    rows = [{"label": "pass", "judge": "90%"}, {"label": "fail", "judge": "1%"}]
    result = voirdire.agree(rows)
    assert (result.tp, result.tn, result.table.judge) == (1, 1, [90, 1])


def test_labels_from_review_survive_a_judge_on_another_scale():
    voirdire.agree([{"draft": f"d{n}", "judge": n % 2} for n in range(10)], out="run")
    export_review("run", "questions.csv")
    with Path("questions.csv").open(newline="", encoding="utf-8-sig") as file:
        decisions = [{"id": row["id"], "decision": "pass"} for row in csv.DictReader(file)]
    import_review("run", write_table(decisions, "decisions.jsonl"))
    result = voirdire.agree([{"draft": f"d{n}", "judge": 1 + n % 5} for n in range(10)], out="run")
    assert (result.tp, result.fn) == (4, 6)


def test_repeated_trajectory_tasks_and_drafts_are_clusters():
    rows = create_rows(tp=40, tn=40)
    asked = [r | {"messages": [{"role": "user", "content": str(r["label"])}]} for r in rows]
    copied = [r | {"draft": f"A reply that was copied: {r['label']}"} for r in rows]
    short = [r | {"draft": str(r["label"])} for r in rows]
    verdicts = [voirdire.agree(table).verdict for table in (asked, copied, short)]
    assert verdicts == ["undecided", "undecided", "trust"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge_column": "Answer"}, "both as a judge and as labels"),
        ({"judge": lambda draft: draft}, "holds labels, not drafts"),
        ({"judge_column": "cosine"}, "run from -0.5 to 0.4"),
    ],
)
def test_misleading_columns_are_refused(options, message):
    rows = [{"answer": n % 2, "cosine": (n - 5) / 10} for n in range(10)]
    with pytest.raises(InvalidInputError, match=message):
        voirdire.agree(rows, label_column="answer", **options)


def test_the_review_sample_ignores_line_endings_and_trailing_space():
    samples = [
        voirdire.agree([{"draft": text.format(n), "judge": 1} for n in range(50)], sample=5)
        for text in ("a\n{}", "a\r\n{} ")
    ]
    assert samples[0].to_label == samples[1].to_label
