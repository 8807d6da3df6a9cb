"""The accuracy of a graded table, and the comparison of two."""

import random

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.core.records import ReviewDecision
from voirdire.core.storage import write_rows
from voirdire.stats.clusters import assign_clusters
from voirdire.stats.rates import mean_rate, rate


@pytest.fixture
def grade_rows(tmp_path):
    def grade_rows(rows, name="graded"):
        columns = ("id", "question", "gold", "response")
        write_rows(tmp_path / "rows.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])
        return voirdire.grade_file(tmp_path / "rows.jsonl", out=tmp_path / f"{name}.jsonl")

    return grade_rows


@pytest.mark.parametrize("key", ["id", "question"])
def test_rollouts_of_one_question_count_once(grade_rows, key):
    result = grade_rows(
        (f"q{q}", "", q, f"ANSWER: {q or 99}")
        if key == "id"
        else (f"q{q}-{k}", f"Riddle {'abcd'[q]}?", q, f"ANSWER: {q or 99}")
        for q in range(4)
        for k in range(50)
    )
    accuracy, expected = result.tally.accuracy, rate(3, 4)
    assert (accuracy.count, accuracy.n) == (150, 200)
    assert (accuracy.low, accuracy.high) == pytest.approx((expected.low, expected.high))
    assert result.tally.estimate_rate(150).low == pytest.approx(expected.low)


def test_streamed_clusters_equal_those_assigned_in_memory(grade_rows, monkeypatch):
    monkeypatch.setattr("voirdire.grading.totals._BATCH_SIZE", 7)
    rng = random.Random(0)
    ids = [str(rng.randrange(400)) for _ in range(150)]
    questions = [rng.choice(["", f"Riddle {chr(0x4E00 + rng.randrange(200))}?"]) for _ in ids]
    outcomes = [rng.choice([True, True, False, None]) for _ in ids]
    replies = {True: "ANSWER: 7", False: "ANSWER: 8", None: "I cannot tell."}
    rows = zip(ids, questions, [7] * 150, map(replies.get, outcomes), strict=True)
    expected = mean_rate(outcomes, clusters=assign_clusters(ids, questions))
    assert str(grade_rows(rows).tally.accuracy) == str(expected)


@pytest.mark.parametrize(("gold_count", "independent_count"), [(30, 30), (1, 1)])
def test_a_question_in_every_row_is_an_instruction_if_golds_differ(
    grade_rows, gold_count, independent_count
):
    result = grade_rows(
        (n, "Solve.", n % gold_count, f"ANSWER: {n % gold_count}") for n in range(30)
    )
    assert result.tally.accuracy.low == pytest.approx(
        rate(independent_count, independent_count).low
    )


@pytest.mark.parametrize(
    "template", ["ANSWER: {}", "Many guess wrongly. The government sits in {}."]
)
@pytest.mark.parametrize("wrong_count", [1, 30])
def test_accuracy_is_never_computed_from_accepted_texts_alone(grade_rows, template, wrong_count):
    cities = ["Sydney"] * wrong_count + ["Canberra"] * (40 - wrong_count)
    result = grade_rows((n, "", "Canberra", template.format(city)) for n, city in enumerate(cities))
    assert (result.tally.accuracy.value, result.tally.accuracy.worst) == (
        None,
        1 - wrong_count / 40,
    )
    assert "withheld" in result.tally.format_lines()[1]
    rejected = {q.id: [ReviewDecision(q.id, "reject", "me", "")] for q in result.list_questions()}
    assert result.apply_decisions(rejected).tally.reviewed_accuracy.value == 1 - wrong_count / 40


@pytest.mark.parametrize(("wrong_count", "value"), [(10, 0.5), (0, None)])
def test_unread_numbers_withhold_accuracy_only_if_nothing_was_rejected(
    grade_rows, wrong_count, value
):
    replies = ["ANSWER: 7"] * 10 + ["ANSWER: 8"] * wrong_count + ["I cannot tell."] * 10
    result = grade_rows((n, "", 7, reply) for n, reply in enumerate(replies))
    assert result.tally.accuracy.value == value


def test_two_tables_are_paired_by_id_and_question(grade_rows):
    def grade_version(name, wording, right_count):
        rows = [
            (q, f"{wording} {chr(97 + q)}?", 7, f"ANSWER: {7 + (k < 4 - right_count)}")
            for q in range(20)
            for k in range(4)
        ]
        return grade_rows(rows, name)

    old = grade_version("old", "Riddle", 4)
    comparison = voirdire.compare_runs(grade_version("new", "Riddle", 1), old)
    change = comparison.measures["accuracy"].change
    assert (comparison.exit_code, change.value, change.n) == (1, -0.75, 20)
    with pytest.raises(InvalidInputError, match="has changed"):
        voirdire.compare_runs(grade_version("other", "Puzzle", 1), old)


def test_gate_calibration_counts_the_answers_to_one_question_once(tmp_path):
    rows = [
        {"question": f"Riddle {name}?", "gold": 7, "response": "ANSWER: 7", "label": True}
        for name in "ab" * 20
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    wrong_verdicts = voirdire.calibrate_gate(tmp_path / "rows.jsonl").gate.wrong_verdicts
    assert (wrong_verdicts.n, wrong_verdicts.high) == (40, pytest.approx(rate(0, 2).high))
