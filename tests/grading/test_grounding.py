import pytest

from voirdire.answers.authority import decide_answer
from voirdire.grading.rules import find_grounding

CROWDED = "Ann keeps 7 while Bo takes 9"


@pytest.mark.parametrize(
    ("answer", "value", "quote", "read"),
    [
        ("three quarters", "3/4", None, "three quarters"),
        ("Три четверти.", "0.75", "три четверти", "Три четверти"),
        ("It is **three  quarters**", "3/4", "three quarters", "three  quarters"),
        ("Forty percent of them.", "2/5", None, "Forty percent"),
        (CROWDED, "7", "keeps 7", "7"),
        (CROWDED, "9", "9", "9"),
        ("The capital is Canberra.", "Canberra", "Canberra", "Canberra"),
    ],
)
def test_a_true_claim_is_grounded(answer, value, quote, read):
    assert find_grounding(answer, value, span=quote).text == read


@pytest.mark.parametrize(
    ("answer", "value", "quote"),
    [
        ("I do not know", "3/4", None),
        ("I do not know", "3/4", "3/4"),
        ("I do not know", "3/4", "I do not know"),
        ("three quarters", "3/4", "six eighths"),
        ("It is three quarters", "3/4", "It is"),
        ("three quarters", "3/4", " "),
        ("two thirds", "3/4", "two thirds"),
        ("twenty-three quarters", "3/4", "three quarters"),
        ("not three quarters", "3/4", "three quarters"),
        ("about three quarters", "3/4", "three quarters"),
        ("maybe three quarters", "3/4", None),
        ("less than three quarters", "3/4", "three quarters"),
        ("a half or three quarters", "3/4", "three quarters"),
        ("three quarters. No wait, a half.", "3/4", "three quarters"),
        ("<think>three quarters</think>No idea.", "3/4", "three quarters"),
        ("ANSWER: 12\nANSWER: 13", "13", "13"),
        ("- 12\n- 13", "12", "12"),
        ("6 * 7 = 42.\nANSWER: unknown", "42", "42"),
        ("ANSWER: 142", "42", "42"),
        (CROWDED, "7", None),
        (CROWDED, "7", "takes 9"),
        (f"They began with 16. {CROWDED}", "16", "16"),
        (f"{CROWDED}. That is wrong.", "7", "7"),
        ("Sydney, not Canberra", "Canberra", "Canberra"),
        ("three quarters", "", None),
        ("three quarters", "9^9^9^9", None),
    ],
)
def test_false_claim_is_not_grounded(answer, value, quote):
    assert find_grounding(answer, value, span=quote) is None


@pytest.mark.parametrize("reply", [CROWDED, "three quarters", "about 0.7", "три четверти"])
def test_what_a_literal_reading_leaves_goes_to_a_judge(reply):
    assert decide_answer(reply, "3/4", literal=True).is_unreadable


@pytest.mark.parametrize("reply", ["0.7", "0.75", "0.750"])
def test_parsed_answer_is_not_sent_to_a_judge(reply):
    assert not decide_answer(reply, "3/4", literal=True).is_unreadable
