"""Declared kinds, golds that are worked solutions, and the marker that a reward requires."""

import subprocess
import sys
from itertools import permutations

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.integrations.rewards import TRLReward
from voirdire.patterns.problem import count_votes

DEFERRED = "needs_manual_review"


@pytest.mark.parametrize(
    ("kind", "gold", "response", "inferred_verdict", "declared_verdict"),
    [
        ("literal", "[1, 2]", "Answer: [1.0, 2.0]", "accept", "reject"),
        ("literal", "abc", "Answer: 'ABC'", "accept", "reject"),
        ("text", "007", "Answer: 7", "accept", DEFERRED),
        ("choice", "k", "Answer: (K)", DEFERRED, "accept"),
        ("choice_set", "B", "Answer: B, C", DEFERRED, "reject"),
        ("expression", "ab", r"\boxed{b \cdot a}", DEFERRED, "accept"),
    ],
)
def test_declared_kind_overrides_inference(
    kind, gold, response, inferred_verdict, declared_verdict
):
    assert voirdire.grade(response, gold).verdict == inferred_verdict
    assert voirdire.grade(response, gold, kind=kind).verdict == declared_verdict


@pytest.mark.parametrize(("kind", "message"), [("date", "not of the declared"), ("int", "Valid")])
def test_invalid_kind_is_refused(kind, message):
    with pytest.raises(InvalidInputError, match=message):
        voirdire.grade("Answer: Rome", "Rome", kind=kind)


def test_kind_column_applies_to_its_row(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "gold,response,kind\n1,Answer: 1.0,literal\n1,Answer: 1.0,\n"
    )
    result = voirdire.grade_file(tmp_path / "rows.csv", out=tmp_path / "graded.jsonl")
    assert [row["verdict"] for row in result.rows()] == ["reject", "accept"]


def test_json_string_may_be_the_literal_itself():
    assert voirdire.grade('{"answer": "123"}', "'123'").verdict == "accept"


def test_unmarked_solution_as_gold_is_reported():
    gold = "Natalia sold 48/2 = 24 clips in May.\nShe sold 48 + 24 = 72 clips altogether."
    assert voirdire.grade("Answer: 72", gold).reason == "unreadable_gold"
    with pytest.warns(UserWarning, match="worked solution"):
        TRLReward(deferred=0.0)(completions=["Answer: 72"], gold=[gold])


def test_reward_requires_marker_by_default():
    rows = {"completions": ["So she has 7 pears.", "Answer: 7", "7"], "gold": ["7"] * 3}
    assert TRLReward(deferred=-1)(**rows) == [-1, 1, 1]
    assert TRLReward(deferred=-1, require_marker=False)(**rows) == [1, 1, 1]


def test_reward_requires_prefilled_reasoning_to_end():
    rows = {"completions": [r"So \boxed{7}.", r"Sure.</think>\boxed{7}"], "gold": ["7"] * 2}
    assert TRLReward(deferred=-1, starts_in_reasoning=True)(**rows) == [-1, 1]
    assert TRLReward(deferred=-1)(prompts=["How many?\n<think>\n"] * 2, **rows) == [-1, 1]


def test_votes_pool_equal_answers_in_any_order():
    for answers in permutations(["1.5 km", "1500 m", "1500 m", "2 km", "2 km"]):
        assert count_votes(answers).counts == {"1500 m": 3, "2 km": 2}


@pytest.mark.parametrize(
    "answers", [["5", "5 km", "5 m"], ["portland", "portland, oregon", "portland, maine"]]
)
def test_votes_do_not_pool_through_an_ambiguous_answer(answers):
    assert count_votes(answers).counts == dict.fromkeys(answers, 1)


def test_pint_is_imported_only_to_convert():
    script = (
        "import sys, voirdire;"
        "assert voirdire.grade('Answer: 12.0 kPa', '12 kPa').verdict == 'accept';"
        "assert not {'pint', 'numpy', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("Answer: D. 42", "D"),
        ("The correct answer is:\n\n**D) None of the four listed values**", "D"),
        ("The answer is 12 because 3 * 4 = 12.", "12"),
    ],
)
def test_text_that_explains_a_marked_answer_keeps_its_reward(response, gold):
    assert TRLReward(deferred=-1)(completions=[response], gold=[gold]) == [1]
