import inspect
import shlex
import shutil
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import write_rows
from voirdire.report.summary import complete_commands
from voirdire.review.apply import refresh_result
from voirdire.review.store import NewEvent, append_events


def simulate_rows():
    random = Random(0)
    return [
        {
            "system": "ab"[index % 2],
            "item": index // 2,
            "my judge": ["fail", "pass"][is_good == (random.random() < 0.75)],
            "label": is_good,
            "length": random.randint(900, 3000),
        }
        for index, is_good in enumerate(random.random() < 0.5 for _ in range(80))
    ]


@pytest.mark.parametrize("study", [voirdire.agree, voirdire.fit_judge, voirdire.rank_systems])
def test_the_labels_cannot_be_a_judge_in_another_spelling(study):
    with pytest.raises(InvalidInputError, match="both as a judge and as labels"):
        study(simulate_rows(), judge_columns=["Label"], label_column="label")


@pytest.mark.parametrize("separator", [",", ".", "\N{NO-BREAK SPACE}"])
def test_lengths_may_have_thousands_separators(separator):
    agree = partial(voirdire.agree, judge_column="my judge", length_column="length")
    rows = simulate_rows()
    grouped = [row | {"length": f"{row['length']:_}".replace("_", separator)} for row in rows]
    assert agree(grouped).length_bias == agree(rows).length_bias


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["950", "2,890"], 1920),
        (["950", "2.890"], 1920),
        (["10", "1 000"], 505),
        (["4", "3,500"], 3.75),
        (["950", "2.890", "0.110", "7"], 240),
    ],
)
def test_the_other_labels_decide_whether_a_separator_groups_thousands(labels, expected):
    rows = [
        {"system": system, "item": item, "judge": item % 3, "label": label}
        for system in "ab"
        for item, label in enumerate(labels * 10)
    ]
    result = voirdire.rank_systems(rows, judge_columns=["judge"])
    assert result.systems["a"].score.value == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("command", ["agree", "fit", "rank", "score"])
def test_the_suggested_command_runs(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    write_rows("my rows.csv", simulate_rows())
    assert cli(command, "my rows.csv", "--judge-column", "my judge").code == 0
    assert cli(*get_next_command(f"runs/{command}")).code == 0


def simulate_drafts(count=200):
    """Return labelled rows whose draft starts with a noisy score, in tenths."""
    random = Random(0)
    labels = [random.random() < 0.5 for _ in range(count)]
    return [
        {
            "id": index,
            "system": "ab"[index % 2],
            "task_id": index // 2,
            "draft": f"{min(10, round(random.gauss(5.5 + 2 * label, 1.2)))} draft {index}",
            "reference": f"Reference {index // 2}",
            "label": label,
        }
        for index, label in enumerate(labels)
    ]


def read_score(draft):
    return int(draft.split()[0]) / 10


@pytest.fixture
def judge_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judge.py").write_text(inspect.getsource(read_score))
    return "judge.py:read_score"


def get_next_command(run_directory):
    result = voirdire.load_run(run_directory)
    [text] = [f.text for f in result.build_views()[0].findings if "`voirdire" in f.text]
    return shlex.split(complete_commands(text, result).split("`")[-2])[1:]


def import_labels(run_directory, get_label):
    """Label every question in `run_directory` with `get_label` of its last passage."""
    events = [
        NewEvent(question, "decide", "ann", get_label(question.passages[-1].text))
        for question in voirdire.load_run(run_directory).list_questions()
    ]
    append_events(Path(run_directory), events)
    return refresh_result(Path(run_directory))


def review_regression(judge_source):
    """Rank a table whose few labels miss a regression, then show it with labels from review."""
    rows = [
        row | {"label": row["id"] % 3 > 0 if row["id"] < 12 else None} for row in simulate_drafts()
    ]
    write_rows("rows.csv", rows)
    voirdire.rank_systems(
        "rows.csv", judge=judge_source, baseline="a", sample=60, seed=3, out="release"
    )
    result = import_labels("release", lambda text: "fail" if int(text.split()[-1]) % 2 else "pass")
    assert result.differences[0].verdict == "worse"
    return rows


def test_the_suggested_gate_keeps_the_labels_from_review(cli, judge_source):
    review_regression(judge_source)
    arguments = get_next_command("release")
    Path("release").rename("original")
    Path("release").mkdir()
    shutil.copy("original/decisions.sqlite", "release")
    assert cli(*arguments).code == 1
    assert voirdire.load_run("release").label_count == 72


def test_the_gate_fails_without_labels():
    rows = [row | {"label": None} for row in simulate_drafts()]
    result = voirdire.rank_systems(rows, judge=read_score, baseline="a", expect_no_regression=True)
    assert result.exit_code == 1


def test_rank_discards_labels_whose_reference_changed(judge_source):
    rows = review_regression(judge_source)
    question = voirdire.load_run("release").list_questions()[0]
    assert [passage.label for passage in question.passages] == ["Reference", "Output"]
    edited = [row | {"reference": f"New {row['task_id']}"} for row in rows]
    result = voirdire.rank_systems(edited, judge=judge_source, sample=60, seed=3, out="release")
    assert result.label_count == 12


def test_rank_keeps_labels_that_were_given_without_evidence(judge_source):
    rank = partial(voirdire.rank_systems, judge=judge_source, out="run")
    rows = [row | {"label": None} for row in simulate_drafts()]
    rank([{name: row[name] for name in row.keys() - {"reference"}} for row in rows])
    import_labels("run", lambda _: "pass")
    assert rank(rows).label_count == 100


def test_an_undecided_ranking_suggests_a_larger_sample(cli, judge_source):
    write_rows("rows.csv", [row | {"label": None} for row in simulate_drafts()])
    voirdire.rank_systems("rows.csv", judge=judge_source, sample=20, out="run")
    import_labels("run", lambda _: "pass")
    assert cli(*get_next_command("run")).code == 0
    result = voirdire.load_run("run")
    assert (result.label_count, len(result.queued_rows)) == (20, 40)


def test_fit_reads_the_labels_of_a_rank_run(judge_source):
    review_regression(judge_source)
    result = voirdire.fit_judge("rows.csv", judges=judge_source, labels_from="release")
    assert len(result.held_out_rows) == 72


def test_the_suggested_fit_uses_the_labels_from_review(cli, judge_source):
    rows = simulate_drafts()
    labels = {row["draft"]: "pass" if row.pop("label") else "fail" for row in rows}
    write_rows("rows.csv", rows)
    voirdire.agree("rows.csv", judge=judge_source, out="run")
    agreement = import_labels("run", labels.get).agreement
    arguments = get_next_command("run")
    assert cli(*arguments).code == 0
    baseline = voirdire.load_run("runs/fit").baseline_accuracy
    assert (baseline.n, baseline.value) == (100, agreement.value)
    with pytest.raises(InvalidInputError, match="no labels for the current rows"):
        voirdire.fit_judge(rows[::-1], judges=judge_source, labels_from="run")


@pytest.mark.parametrize("options", [[], ["--pass-from", "0.8"]])
def test_the_suggested_fit_has_the_threshold_of_agree(cli, judge_source, options):
    write_rows("rows.csv", simulate_drafts())
    cli("agree", "rows.csv", "--judge", judge_source, *options)
    assert cli(*get_next_command("runs/agree")).code == 0
    expected = voirdire.load_run("runs/agree").agreement.value
    assert voirdire.load_run("runs/fit").baseline_accuracy.value == expected


def test_the_suggested_fit_has_the_verdict_words_of_agree(cli, judge_source):
    rows = [
        {
            "judge": ["hold", "ship"][row["my judge"] == "pass"],
            "label": ["hold", "ship"][row["label"]],
        }
        for row in simulate_rows()
    ]
    write_rows("rows.csv", rows)
    cli("agree", "rows.csv", "--pass-value", "ship", "--fail-value", "hold")
    assert cli(*get_next_command("runs/agree")).code == 0
    expected = voirdire.load_run("runs/agree").agreement.value
    assert voirdire.load_run("runs/fit").baseline_accuracy.value == expected


def test_a_fitted_judge_can_be_fitted_again_into_its_own_directory(judge_source):
    rows, path = simulate_drafts(), "runs/fit/judge.json"
    voirdire.fit_judge(rows, judges=judge_source, out="runs/fit")
    before = voirdire.score_table(rows, judge=path).verdicts
    voirdire.fit_judge(rows, judges=path, out="runs/fit")
    assert voirdire.score_table(rows, judge=path).verdicts == before


def test_a_fitted_judge_that_refers_to_itself_is_refused(judge_source):
    voirdire.fit_judge(simulate_drafts(), judges=judge_source, out="run")
    path = Path("run/judge.json")
    path.write_text(path.read_text().replace(judge_source, path.as_posix()))
    with pytest.raises(InvalidInputError, match="has itself as a source"):
        voirdire.score_table(simulate_drafts(), judge=path)


@pytest.mark.parametrize("code", [-1, 999])
@pytest.mark.parametrize("read_rating", [read_score, lambda draft: int(read_score(draft) > 0.6)])
def test_a_failure_code_is_never_a_score(code, read_rating):
    def score_draft(draft):
        return code if int(draft.split()[-1]) % 2 else read_rating(draft)

    rows = simulate_drafts()
    recorded = [row | {"judge": score_draft(row["draft"])} for row in rows]
    assert voirdire.fit_judge(rows, judges=score_draft).exit_code == 3
    for judge in (
        score_draft,
        "judge",
        voirdire.fit_judge(rows[::2], judges=score_draft).judge,
        voirdire.fit_judge(recorded, judge_columns=["judge"]).judge,
    ):
        assert voirdire.score_table(recorded, judge=judge).unscored == 100


def test_a_declared_scale_makes_a_failure_code_a_score():
    rows = [{"judge": rating} for rating in (-1, 0, 1)]
    assert voirdire.score_table(rows, judge_column="judge", scale="-1..1").unscored == 0


@pytest.mark.parametrize(
    ("study", "get_rate"),
    [
        (partial(voirdire.agree, judge=read_score), lambda result: result.agreement),
        (partial(voirdire.fit_judge, judges=read_score), lambda result: result.held_out_accuracy),
        (partial(voirdire.rank_systems, judge=read_score), lambda r: r.differences[0].difference),
        (
            partial(voirdire.score_table, judge=read_score),
            lambda r: next(iter(r._compute_rates().values())),
        ),
    ],
)
def test_copies_with_new_ids_do_not_narrow_an_interval(study, get_rate):
    rows = simulate_drafts(60)
    copies = [row | {"id": index, "task_id": index // 2} for index, row in enumerate(rows * 10)]
    expected, actual = (get_rate(study(table)) for table in (rows, copies))
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.3)


@pytest.mark.parametrize("column", ["task", "draft"])
def test_copies_may_differ_in_trailing_whitespace(column):
    rows = [{column: f"Text {n % 2}{' ' * n}", "judge": 1, "label": 1} for n in range(4)]
    assert voirdire.agree(rows).table.clusters == [0, 1, 0, 1]


def test_items_with_equal_text_keep_their_weight():
    rows = [
        row | {"draft": "0 refused", "reference": "", "label": row["system"] == "a"}
        if row["id"] >= 100
        else row
        for row in simulate_drafts()
    ]
    result = voirdire.rank_systems(rows, judge=read_score, baseline="b")
    a, b = (fmean(row["label"] for row in rows if row["system"] == name) for name in "ab")
    assert result.systems["a"].score.value == pytest.approx(a)
    assert result.differences[0].difference.value == pytest.approx(a - b)
    assert result.differences[0].difference.n == 51


def record_scores(factor):
    return [
        row | {"judge": round(read_score(row["draft"]) * factor, 2)} for row in simulate_drafts()
    ]


@pytest.mark.parametrize(("fitted_factor", "factor"), [(100, 1), (100, 10), (5, 10)])
def test_a_fitted_judge_refuses_another_scale(fitted_factor, factor):
    judge = voirdire.fit_judge(record_scores(fitted_factor), judge_columns=["judge"]).judge
    with pytest.raises(InvalidInputError, match="Convert it to that scale"):
        voirdire.score_table(record_scores(factor), judge=judge)


def test_the_baseline_does_not_depend_on_the_scale():
    results = (voirdire.fit_judge(record_scores(f), judge_columns=["judge"]) for f in (1, 10, 100))
    assert len({result.baseline_accuracy.value for result in results}) == 1


def test_the_scale_hint_fits_the_ratings():
    with pytest.raises(InvalidInputError, match="`scale` 0-100 `pass_from` 51"):
        voirdire.agree(record_scores(100))


@pytest.mark.parametrize(
    "body",
    [
        "K = read_factor()\ndef rate(draft): return K * len(draft)",
        "def rate(draft): return read_factor() * len(draft)",
    ],
)
def test_a_fitted_judge_is_refused_after_its_data_file_changes(judge_source, body):
    header = "import pathlib\ndef read_factor(): return int(pathlib.Path('k.txt').read_text())\n"
    Path("keywords.py").write_text(header + body)
    Path("k.txt").write_text("10")
    rows = simulate_drafts()
    voirdire.fit_judge(rows, judges="keywords.py:rate", out="run")
    assert voirdire.score_table(rows, judge="run/judge.json").unscored == 0
    Path("k.txt").write_text("5")
    with pytest.raises(InvalidInputError, match=r"run/judge\.json: the file k\.txt"):
        voirdire.score_table(rows, judge="run/judge.json")


def test_fit_and_score_read_thousands_separators():
    rows = [row | {"label": row["length"] > 2000} for row in simulate_rows()]
    grouped = [row | {"length": f"{row['length']:,}"} for row in rows]
    judge, expected = (
        voirdire.fit_judge(t, judge_columns=["length"]).judge for t in (grouped, rows)
    )
    assert judge == expected
    for source in (judge, "length"):
        assert (
            voirdire.score_table(grouped, judge=source).rows()
            == voirdire.score_table(rows, judge=source).rows()
        )


def test_a_better_judge_that_is_not_trusted_has_no_check_mark():
    result = voirdire.fit_judge(simulate_drafts(), judges=read_score, judge_pass_from=0.3)
    [headline, *_] = result.list_findings()
    assert (headline.code, headline.severity) == ("better", "unsure")
