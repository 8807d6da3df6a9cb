"""One answer through the gate."""

import asyncio
import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voirdire
from voirdire.grading.fallback import grade_with_fallback
from voirdire.grading.records import ExtractedAnswer, GradingCase, GradingOptions

SAID = st.none() | st.text("0123456789/.,\\{}^e- twohirds\ud83d")
LITERAL = GradingOptions(literal=True)


def grade_with_extraction(answer, extraction, gold="3/4", options=LITERAL):
    """The grade, and what the judge was shown."""
    judge_inputs = []

    async def judge(*arguments):
        judge_inputs.append(arguments)
        return extraction

    return asyncio.run(
        grade_with_fallback(GradingCase(answer, gold, "How much?"), options, judge)
    ).graded, judge_inputs


@pytest.mark.parametrize(
    ("response", "verdict", "route", "reason"),
    [
        ("So it is 0.75.", "accept", "authority", "match"),
        ("three quarters", "accept", "authority", "match"),
        ("0.7", "reject", "authority", "mismatch"),
        ("I do not know", "needs_manual_review", "none", "judge_disabled"),
        (None, "needs_manual_review", "none", "judge_disabled"),
        (float("nan"), "needs_manual_review", "none", "judge_disabled"),
    ],
)
def test_grade_names_its_verdict_route_and_reason(response, verdict, route, reason):
    graded = voirdire.grade(response, "3/4")
    assert (graded.verdict, graded.route, graded.reason) == (verdict, route, reason)


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("7", np.int64(7)),
        ("0", 0),
        ("0.75", Fraction(3, 4)),
        ("3/4", Decimal("0.75")),
        ("Mumbai", np.array(["Bombay", "Mumbai"])),
        ("Mumbai", ("Bombay", None, "Mumbai")),
        ("4 March 2021", datetime.date(2021, 3, 4)),
    ],
)
def test_a_gold_may_come_straight_from_a_data_frame(response, gold):
    assert voirdire.grade(response, gold, question=float("nan")).verdict == "accept"


@pytest.mark.parametrize("gold", [None, "", " ", [], float("nan"), {"target": "1"}])
def test_a_missing_gold_is_refused_and_not_graded_against(gold):
    with pytest.raises(voirdire.InvalidInputError, match="gold"):
        voirdire.grade("None", gold)


def test_a_tolerance_is_exact():
    assert voirdire.grade("0.76", "0.75", tolerance=0.01).verdict == "accept"
    assert voirdire.grade("0.7601", "0.75", tolerance=0.01).verdict == "reject"


def test_the_judge_sees_the_answer_and_the_question_and_nothing_else():
    graded, judge_inputs = grade_with_extraction(
        "three quarters", ExtractedAnswer(True, "3/4", "three quarters")
    )
    assert judge_inputs == [("three quarters", "How much?")]
    assert (graded.verdict, graded.route, graded.span.text) == ("accept", "judge", "three quarters")


@pytest.mark.parametrize("answer", ["0.75", "0.7"])
def test_answer_read_by_rules_never_reaches_the_judge(answer):
    graded, judge_inputs = grade_with_extraction(answer, ExtractedAnswer(True, "3/4"))
    assert (graded.route, judge_inputs) == ("authority", [])


@pytest.mark.parametrize("answer", ["", "maybe 3/4", "not 3/4"])
def test_no_call_for_unverifiable_reply(answer):
    graded, judge_inputs = grade_with_extraction(
        answer, ExtractedAnswer(True, "3/4"), options=GradingOptions()
    )
    assert (graded.verdict, judge_inputs) == ("needs_manual_review", [])


UNSAFE = [
    "I do not know",
    "не знаю",
    "not three quarters",
    "about three quarters",
    "perhaps three quarters",
    "three quarters or one half",
    "one and three quarters",
    "minus three quarters",
    "more than three quarters",
    "three quarters. No wait, that is wrong.",
    "two thirds",
]


@given(answer=st.sampled_from(UNSAFE), value=st.sampled_from(["3/4", "0.75"]), data=st.data())
def test_no_quotation_grounds_a_value_that_the_answer_does_not_commit_to(answer, value, data):
    quote = answer[data.draw(st.slices(len(answer)))] or None
    graded, _ = grade_with_extraction(answer, ExtractedAnswer(True, value, quote))
    assert (graded.verdict, graded.reason) == ("needs_manual_review", "ungrounded_rescue")


@given(claimed=st.booleans(), value=SAID, quote=SAID)
def test_whatever_a_judge_says_it_cannot_reject_or_crash_the_gate(claimed, value, quote):
    graded, _ = grade_with_extraction("two thirds", ExtractedAnswer(claimed, value, quote))
    assert (graded.verdict, graded.route) == ("needs_manual_review", "judge")
