"""Votes count by `read_answer(...).value`, so equal values must be written alike."""

import pytest

from voirdire.answers.authority import decide_answer, read_answer
from voirdire.answers.reading import Kind

# Each row is one value, and no two rows are the same value.
VALUES = [
    ["27", "$27", "27.00", "twenty-seven", "54/2", "So she has 27 pens.", r"\boxed{3^3}"],
    ["51", "76 - 25 = 51", "Paco has 76 - 25 = 51 cookies left.", "x = 51"],
    ["2, 3", "3, 2", "x = 3 or x = 2"],
    ["x > 2", "(2, \\infty)"],
    ["1/2", "0.5", "0,5", "½", "a half", r"\frac{2}{4}", r"\sin(\pi/6)"],
    ["1/3", "2/6", r"0.\overline{3}"],
    ["1200", "1,200", "1 200", "1.2e3", "1.2 thousand"],
    [r"\sqrt{18}", r"3\sqrt{2}", "6/sqrt(2)", r"\sqrt{2} + \sqrt{8}", r"\sqrt{3}\sqrt{6}"],
    [r"\frac{\pi}{2}", "pi/2", "0.5π"],
    ["(x+1)^2", "x^2 + 2x + 1", "1 + x(x + 2)"],
    ["6/x", r"6x^{-1}", r"\frac{12}{2x}"],
    ["(1+i)^2", "2i"],
    [r"\sqrt{x^2}"],
    ["(1, 1/2)", r"\left(1, 0.5\right)"],
    ["(1/2, 1)"],
    [r"\{1, 2\}", r"\{2, 1\}"],
    ["B", "(b)", "The answer is (B)."],
    ["yes", "Yes, it is.", "True", "да"],
    ["2021-03-04", "March 4, 2021", "4 марта 2021"],
    ["15:30", "3:30 pm"],
    ["Zürich", "ANSWER: zurich.", "The answer is Zurich"],
]


@pytest.mark.parametrize("forms", VALUES, ids=lambda forms: forms[0])
def test_forms_of_one_value_are_one_vote(forms):
    [value] = {read_answer(form).value for form in forms}
    assert decide_answer(value, forms[0]).verdict == "accept"


def test_different_values_are_different_votes():
    assert len({read_answer(forms[0]).value for forms in VALUES}) == len(VALUES)


def test_the_unit_that_the_question_asks_for_is_the_canonical_one():
    replies = ["90", "90 minutes", "1.5 hours", "1 hour and 30 minutes"]
    assert {read_answer(r, question="How many minutes?").value for r in replies} == {"90"}


@pytest.mark.parametrize("reply", ["", "I do not know.", "5 or 6", "not 5", "<think>5"])
def test_no_answer_is_no_vote(reply):
    assert read_answer(reply) is None


def read_capital(reply):
    found = read_answer(reply, question="What is the capital of Australia?", kind=Kind.TEXT)
    return found and found.value


@pytest.mark.parametrize(
    "reply",
    [
        "Australia's capital is Canberra.",
        "Canberra is the capital of Australia.",
        "The capital of Australia is Canberra, which lies inland.",
        "The capital of Australia is often confused.\n\nThe capital of Australia is Canberra.",
        "<answer: Canberra>",
        "ANSWER: <Canberra>",
    ],
)
def test_a_name_is_one_vote_however_the_sentence_runs(reply):
    assert read_capital(reply) == "canberra"


@pytest.mark.parametrize(
    "reply",
    [
        "Sydney is not the capital of Australia.",
        "What is not the capital of Australia is Sydney.",
        "Sydney was the capital of Australia. Now it is another city.",
        "The capital of Australia is Sydney or Canberra.",
        "The largest city is Sydney.\n\nI do not know the capital.",
        "ANSWER: <your answer>",
    ],
)
def test_unasserted_name_gets_no_vote(reply):
    assert read_capital(reply) not in ("sydney", "answer")
