import csv
import json
from random import Random

import pandas as pd
import polars as pl
import pytest

import voirdire
from voirdire import InvalidInputError
from voirdire.testing import assert_no_regression

COLUMNS = {
    "system_column": "system",
    "item_column": "item",
    "judge_columns": ["judge"],
    "label_column": "label",
}
FLAGS = ["--system-column", "system", "--item-column", "item", "--judge-column", "judge"]


def build_rows(rates, *, item_count=600, labelled_count=200, favoured=None):
    """Return rows whose judge errs 5% of the time, and passes most rows of `favoured`."""
    random, rows = Random(0), []
    for item in range(item_count):
        for system, rate in rates.items():
            truth = random.random() < rate
            judge = truth != (random.random() < 0.05)
            rows.append(
                {
                    "system": system,
                    "item": item,
                    "judge": int(judge or (system == favoured and random.random() < 0.7)),
                    "label": int(truth) if item < labelled_count else None,
                    "truth": int(truth),
                    "response": f"Output {len(rows)}.",
                }
            )
    return rows


def rank(table, **options):
    return voirdire.rank_systems(table, **(COLUMNS | options))


def select(table, **options):
    return voirdire.select_rows_to_label(table, **(COLUMNS | options))


def label_selected(rows):
    return [row | {"label": row["truth"]} if row["selected"] else row for row in rows]


def list_codes(result):
    return [finding.code for finding in result.list_findings()]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_labels_reverse_the_order_of_a_biased_judge(tmp_path):
    result = rank(build_rows({"old": 0.6, "new": 0.35}, favoured="new"), baseline="old")
    old, new = result.systems["old"], result.systems["new"]
    [pair] = result.differences
    assert (pair.system, pair.baseline, pair.verdict) == ("new", "old", "worse")
    assert pair.difference.low < -0.25 < pair.difference.high < 0
    assert (old.rank_low, old.rank_high, new.rank_low, new.raw_rank) == (1, 1, 2, 1)
    assert new.bias.low > 0.3
    assert list_codes(result) == ["decided", "raw_order_differs", "bias"]
    assert list(tmp_path.iterdir()) == []


def test_every_pair_is_compared_without_a_baseline():
    result = rank(build_rows({"a": 0.8, "b": 0.5, "c": 0.5, "d": 0.2}))
    assert len(result.differences) == 6
    ranks = {name: (system.rank_low, system.rank_high) for name, system in result.systems.items()}
    assert ranks == {"a": (1, 1), "b": (2, 3), "c": (2, 3), "d": (4, 4)}


def test_an_undecided_pair_estimates_the_labels_that_it_needs():
    rows = build_rows({"a": 0.5, "b": 0.62}, item_count=3000, labelled_count=20)
    result = rank(rows)
    assert result.differences[0].verdict == "undecided"
    assert result.differences[0].additional_labels >= 10
    assert "needs_labels" in list_codes(result)
    assert rank(rows, max_looks=1).differences[0].additional_labels < (
        result.differences[0].additional_labels
    )


def test_no_labels_give_no_score_and_no_verdict():
    result = rank(build_rows({"a": 0.1, "b": 0.9}, labelled_count=0))
    assert list(result.systems) == ["b", "a"]
    assert {(s.score.value, s.rank_low, s.rank_high) for s in result.systems.values()} == {
        (None, 1, 2)
    }
    assert result.differences[0].verdict == "undecided"
    assert list_codes(result) == ["no_labels"]


def test_a_system_without_labels_leaves_the_other_pairs_decided():
    rows = build_rows({"a": 0.2, "b": 0.8, "c": 0.99})
    result = rank([row | {"label": None} if row["system"] == "c" else row for row in rows])
    assert [pair.verdict for pair in result.differences] == ["better", "undecided", "undecided"]
    assert result.systems["c"].score.value is None
    assert (result.systems["c"].rank_low, result.systems["c"].rank_high) == (1, 3)
    assert "too_few_labels" in list_codes(result)


def test_a_judge_that_fails_on_bad_rows_does_not_raise_the_score():
    rows = build_rows({"a": 0.5, "b": 0.5})
    is_failed = [row["system"] == "b" and not row["truth"] for row in rows]
    result = rank(
        [r | {"judge": "timeout"} if f else r for r, f in zip(rows, is_failed, strict=True)]
    )
    assert result.systems["b"].score.low < 0.5 < result.systems["b"].score.high
    assert result.systems["b"].failed_count == sum(is_failed)
    assert result.differences[0].verdict == "undecided"


def test_levels_keep_their_scale_and_a_judge_may_have_another():
    rows = [
        row | {"label": None if row["label"] is None else 2 + 2 * row["label"]}
        for row in build_rows({"a": 0.25, "b": 0.75})
    ]
    result = rank(rows)
    assert result.systems["b"].score.low < 3.5 < result.systems["b"].score.high
    assert result.systems["b"].bias.value is None
    assert "Judge alone" in voirdire.render_run(result, "html")


def test_head_to_head_judgments_ignore_a_preference_for_the_first_position():
    random, rows = Random(1), []
    for item in range(500):
        first, second = random.sample(["strong", "weak"], 2)
        winner = "strong" if random.random() < 0.7 else "weak"
        label = "A" if winner == first else "B"
        judge = "A" if random.random() < 0.3 else label
        row = {"system": first, "opponent": second, "item": item, "judge": judge}
        rows.append(row | {"label": label if item < 150 else None})
    result = rank(rows, opponent_column="opponent", baseline="weak")
    [pair] = result.differences
    assert (pair.system, pair.verdict) == ("strong", "better")
    assert pair.difference.low < 0.4 < pair.difference.high
    assert result.systems["strong"].score.value == pytest.approx(0.7, abs=0.07)
    assert sum(row["selected"] for row in select(rows, opponent_column="opponent", count=9)) == 9


def test_words_in_a_shuffled_file_give_the_same_result(tmp_path):
    rows = build_rows({"a": 0.4, "b": 0.6})
    words = {1: "PASS", 0: " fail", None: ""}
    rewritten = [row | {"judge": words[row["judge"]], "label": words[row["label"]]} for row in rows]
    Random(0).shuffle(rewritten)
    actual = rank(write_csv(tmp_path / "rows.csv", rewritten)).differences[0].difference
    expected = rank(rows).differences[0].difference
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("table_type", [list, pd.DataFrame, pl.DataFrame])
def test_selection_returns_the_type_given(table_type):
    rows = build_rows({"a": 0.4, "b": 0.6}, item_count=100, labelled_count=20)
    table = select(table_type(rows), count=30)
    assert type(table) is table_type
    flags = [row["selected"] for row in table] if table_type is list else list(table["selected"])
    assert (sum(flags), any(flags[:40])) == (30, False)
    # Before the batch is labelled, the earlier labels are still a random sample.
    assert rank(table).systems["a"].score.value == pytest.approx(
        rank(rows).systems["a"].score.value
    )
    assert rank(table).pending_count == 30


def test_batches_end_at_the_mean_of_all_labels(tmp_path):
    rows = build_rows({"a": 0.4, "b": 0.6}, item_count=50, labelled_count=0)
    counts = []
    for _ in range(4):
        rows = label_selected(select(rows, count=40))
        counts.append(sum(row["selected"] for row in rows))
    assert counts == [40, 40, 20, 0]
    expected = sum(row["truth"] for row in rows[::2]) / 50
    score = rank(write_csv(tmp_path / "rows.csv", rows)).systems["a"].score
    assert score.value == pytest.approx(expected)


def test_a_selection_is_refused_once_rows_are_removed_or_added():
    rows = label_selected(select(build_rows({"a": 0.4, "b": 0.6}, labelled_count=0)))
    with pytest.raises(InvalidInputError, match="Keep the unlabelled rows"):
        rank([row for row in rows if row["selected"]])
    extended = [*rows, {"system": "a", "item": "new", "judge": 1, "truth": 1}]
    with pytest.raises(InvalidInputError, match=r"row 1201.*added after the selection"):
        rank(extended)
    assert rank(label_selected(select(extended))).label_count == 200


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": "perhaps"}, {}, "row 1.*'perhaps' in column 'label'"),
        ({"label": -1}, {}, "'-1' in column 'label' may mean that the label is missing"),
        ({"label": 99}, {}, "'99' in column 'label' may mean that the label is missing"),
        ({"label": -999}, {}, "'-999' in column 'label' may mean that the label is missing"),
        ({"label": 9}, {}, "'9' in column 'label' may mean that the label is missing"),
        ({"notes": None}, {"judge_columns": ["notes"]}, "every cell is empty"),
        ({"label": 7}, {"label_scale": "0-5"}, "outside `label_scale`"),
        ({"system": None}, {}, "row 1.*empty cell in column 'system'"),
        ({"item": " "}, {}, "row 1.*column 'item'"),
        ({"system": "A"}, {}, "spelled in two ways"),
        ({"system": "a."}, {}, "spelled in two ways"),
        ({}, {"baseline": "c"}, "'c' is not a system"),
        ({"notes": "Slow."}, {"judge_columns": ["notes"]}, "not a verdict or a number"),
        ({}, {"judge_columns": ["label"]}, "both as a judge and as labels"),
        ({}, {"judge_columns": []}, "judge_columns"),
        ({}, {"expect_no_regression": True}, "needs `baseline`"),
        ({}, {"opponent_column": "system"}, "equals the row's value"),
    ],
)
def test_invalid_input_names_its_cause(change, options, message):
    rows = build_rows({"a": 0.4, "b": 0.6}, item_count=10)
    with pytest.raises(InvalidInputError, match=message):
        rank([rows[0] | change, *rows[1:]], **options)


@pytest.mark.parametrize(
    ("new_rate", "labelled_count", "flags", "expected_code"),
    [
        (0.35, 200, [], 1),
        (0.6, 200, [], 0),
        (0.6, 0, [], 1),
        (0.6, 200, ["--margin", "0.01"], 1),
        (0.6, 200, ["--margin", "0.2"], 0),
    ],
)
def test_regression_gate(cli, tmp_path, new_rate, labelled_count, flags, expected_code):
    rows = build_rows({"old": 0.6, "new": new_rate}, labelled_count=labelled_count, favoured="new")
    path = write_csv(tmp_path / "rows.csv", rows)
    gate = ["--baseline", "old", "--expect-no-regression"]
    assert cli("rank", path, *FLAGS, *gate, *flags).code == expected_code


def test_review_labels_accumulate_over_batches_and_stay_blind(tmp_path):
    rows = build_rows({"apollo": 0.2, "zeus": 0.8}, labelled_count=0)
    path = write_csv(tmp_path / "rows.csv", rows)
    answers = {row["response"]: "pass" if row["truth"] else "fail" for row in rows}
    for sample in (40, 120):
        rank(path, out="run", sample=sample)
        sheet = tmp_path / f"sheet{sample}.csv"
        voirdire.export_review("run", sheet)
        assert "zeus" not in sheet.read_text()
        with sheet.open(encoding="utf-8-sig") as file:
            questions = list(csv.DictReader(file))
        for question in questions:
            [answer] = [answers[text] for text in answers if text in json.dumps(question)]
            question["decision"] = answer
        voirdire.import_review("run", write_csv(sheet, questions), who="ada")
        assert voirdire.load_run("run").label_count == sample
    result = rank(path, out="run", sample=120)
    assert result.differences[0].verdict == "better"
    assert result.systems["zeus"].score.low < 0.8 < result.systems["zeus"].score.high


def test_a_live_judge_equals_its_recorded_column():
    rows = build_rows({"a": 0.3, "b": 0.7}, item_count=60, labelled_count=30)
    verdicts = {row["response"]: bool(row["judge"]) for row in rows}
    result = rank(rows, judge_columns=[], judge=lambda draft: verdicts[draft])
    assert result.differences == rank(rows).differences


@pytest.mark.parametrize("failure_code", [-1, -999, 99])
def test_a_judges_failure_code_is_not_a_rating(failure_code):
    rows = build_rows({"a": 0.4, "b": 0.6})
    coded, empty = ([rows[0] | {"judge": code}, *rows[1:]] for code in (failure_code, None))
    assert rank(coded).systems == rank(empty).systems


def test_negative_levels_are_ratings_where_the_judge_uses_them_too():
    rows = [
        {"system": system, "item": item, "judge": item % 3 - 1, "label": item % 3 - 1}
        for item in range(30)
        for system in "ab"
    ]
    assert rank(rows).systems["a"].score.value == pytest.approx(0, abs=1e-9)


def test_the_selected_column_may_be_dropped_once_the_batch_is_labelled():
    table = pd.DataFrame(label_selected(select(build_rows({"a": 0.4, "b": 0.6}, labelled_count=0))))
    assert rank(table.drop(columns="selected")).differences == rank(table).differences


def test_the_gate_fails_for_a_system_that_never_faces_the_baseline():
    rows = [row | {"opponent": "c"} for row in build_rows({"a": 0.2, "b": 0.6})]
    result = rank(rows, opponent_column="opponent", baseline="a", expect_no_regression=True)
    assert [e.name for e in result.expectations if not e.held] == ["b is compared"]


def test_the_pytest_helper_fails_only_on_a_regression():
    rows = build_rows({"old": 0.6, "new": 0.35}, favoured="new")
    assert assert_no_regression(rows, baseline="new", **COLUMNS).exit_code == 0
    with pytest.raises(AssertionError, match="new shows no regression from old"):
        assert_no_regression(rows, baseline="old", **COLUMNS)


def test_an_edited_table_keeps_most_of_its_review_queue(tmp_path):
    rows = build_rows({"a": 0.4, "b": 0.6}, labelled_count=20)
    edited = [*rows[:10], *rows[12:-1], rows[-1] | {"label": 1}]
    before, after = (
        {question.id for question in rank(table, out=tmp_path / "run").list_questions()}
        for table in (rows, edited[::-1])
    )
    assert len(before & after) >= 90


def test_a_fitted_judge_can_rank():
    rows = build_rows({"a": 0.3, "b": 0.7}, item_count=100, labelled_count=60)
    judge = voirdire.fit_judge(rows, judge_columns=["judge"]).judge
    assert rank(rows, judge_columns=[], judge=judge).differences == rank(rows).differences


@pytest.mark.parametrize("is_every_repeat_labelled", [False, True])
def test_unequal_repeat_counts_do_not_bias_the_score(is_every_repeat_labelled):
    rows = [row | {"judge": 1} for row in build_rows({"a": 0.5, "b": 0.5})]
    repeats = [
        row if is_every_repeat_labelled else row | {"label": None}
        for row in rows
        if row["system"] == "a" and not row["truth"]
    ]
    result = rank(rows + repeats * 4)
    assert result.systems["a"].score.value == pytest.approx(rank(rows).systems["a"].score.value)
    assert result.differences[0].verdict == "undecided"


@pytest.mark.parametrize(("low", "high", "label_step"), [(2, 9, 1), (0.2, 0.9, 5)])
def test_a_judge_function_may_use_another_scale_than_the_labels(low, high, label_step):
    rows = [
        row | {"judge": high if row["judge"] else low, "label": row["truth"] * label_step}
        for row in build_rows({"a": 0.3, "b": 0.7}, item_count=30)
    ]
    rows[40:] = [row | {"label": None} for row in rows[40:]]
    ratings = {row["response"]: row["judge"] for row in rows}
    result = rank(rows, judge_columns=[], judge=lambda draft: ratings[draft])
    assert (result.exit_code, result.differences) == (0, rank(rows).differences)


def test_labels_of_1_and_2_need_a_scale():
    rows = [row | {"label": 2 - row["truth"]} for row in build_rows({"a": 0.3, "b": 0.7})]
    with pytest.raises(InvalidInputError, match="may be a pick"):
        rank(rows)
    assert rank(rows, label_scale="1-2").differences[0].verdict == "worse"


def test_verdicts_and_levels_in_one_column_are_not_averaged():
    rows = build_rows({"a": 0.4, "b": 0.6}, item_count=40)
    levels = [row | {"label": 1 + 4 * row["truth"]} for row in rows]
    with pytest.raises(InvalidInputError, match="'pass' in column 'label'"):
        rank([levels[0] | {"label": "pass"}, *levels[1:]])
    words = [row | {"judge": "pass" if row["judge"] else "fail"} for row in rows]
    coded, empty = ([words[0] | {"judge": cell}, *words[1:]] for cell in ("503", None))
    assert rank(coded).systems == rank(empty).systems


def test_one_of_several_judges_may_fail_on_every_row():
    rows = [row | {"offline": None} for row in build_rows({"a": 0.4, "b": 0.6})]
    [pair] = rank(rows, judge_columns=["judge", "offline"]).differences
    [expected] = rank(rows).differences
    assert pair.difference.value == pytest.approx(expected.difference.value, abs=0.01)


def test_a_reviewer_sees_the_instruction_and_its_input():
    task = {"instruction": "Translate.", "input": "Bonjour."}
    rows = [row | task for row in build_rows({"a": 0.4, "b": 0.6}, item_count=9, labelled_count=0)]
    question = rank(rows, out="run").list_questions()[0]
    assert [passage.text for passage in question.passages[:2]] == list(task.values())


@pytest.mark.parametrize("item_count", [7, 10, 30])
def test_a_judge_that_passes_every_row_has_an_interval_of_nonzero_width(item_count):
    rows = [
        {"system": system, "item": item, "judge": system == "a" or item < 2, "label": item > 0}
        for item in range(item_count)
        for system in "ab"
    ]
    raw_score = voirdire.rank_systems(rows, **COLUMNS).systems["a"].raw_score
    assert raw_score.low < 1 - 2 / item_count
