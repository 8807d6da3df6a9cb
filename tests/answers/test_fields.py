from itertools import product

import pytest

from voirdire.answers import authority
from voirdire.answers.fields import find_field
from voirdire.answers.reading import Kind

OPENINGS = [
    "She has 3 * 6 = <<3*6=18>>18 pens.",
    "It isn't 18, maybe 19. So that's it",
    "I am not sure.",
    "Then we ask Dr.",
    "The answer is 19.",
    "6 * 3\n#### 18",
    "6 * 3\n#### 19",
    r"So \boxed{19}.",
    "<think>Count them.",
    "She has 19.\nQuestion: How many has Sam?",
    "[THINK]Count them",
    "ОТВЕТ: 19",
    "Svar: 19",
    '{"result": 19}',
    "Die Antwort ist 19",
    "The correct option is 19",
    "Six times three\nAns. 19",
    "<result>19</result> in total",
    "答案：19",
]
ENDINGS = [
    "\nA: 18",
    "\n#### -18\n",
    "\nANSWER: $1,800",
    "\nFinal answer: 18.",
    "\nThe answer is: 0",
    " So the answer is 18.",
    r" Answer: $\boxed{18}$",
    "\nA: $18",
    "\nA: 18.00",
    "\nA: 18.5",
    "\nThe answer is 1.50.",
    "\n<answer>\n18\n</answer>",
    '\n{"answer": "18"}',
    r" Therefore, she has \(\boxed{18}\) pens left.",
    r" It cannot be \boxed{18}.",
    r" She has 17 or \boxed{18}.",
    r" So it is \boxed{\frac{36}{2}}.",
]
REPLIES = ["18", "018", "0", *map("".join, product(OPENINGS, ENDINGS))]
GOLDS = ["18", "-18", "19", "216", "1800", "1,800", "018", "0"]
QUESTIONS = [None, "How many cents?", "How many dozens?", "In units of 10^2?", "Round 18 / 7."]
QUESTIONS += ["Round 18 / 7, in units of 10^2."]


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("3/4", "3/4"),
        ("Add them.\n**Final answer:** 18", "18"),
        ("<think>Answer: 7</think>\nSo $\\boxed{x^{2}}$ is all.", "x^{2}"),
        ('{"reasoning": "2 + 3", "answer": "5 km"}', "5 km"),
        ("Zwei plus drei.\nAntwort: 5", "5"),
    ],
)
def test_find_field_keeps_offsets_into_the_reply(reply, text):
    field = find_field(reply)
    assert field.closing.get_span(field.passage.start, field.passage.end).text == text


@pytest.mark.parametrize(
    "reply",
    [
        "Add them.\nShe has 18.",
        "<think>Answer: 18",
        r"\boxed{18} and then \boxed{}",
        "Answer: 18\nWait, no, that is wrong.",
        "Answer: 18\nQuestion: How many has Sam?\nAnswer: 18",
        "I am not sure.\nAnswer: 18",
    ],
)
def test_a_reply_that_does_not_commit_has_no_field(reply):
    assert find_field(reply) is None


def grade_all(**options):
    return [
        authority.decide_answer(reply, gold, question=question, **options)
        for reply, gold, question in product(REPLIES, GOLDS, QUESTIONS)
    ]


@pytest.mark.parametrize("require_marker", [False, True])
def test_the_field_is_graded_as_a_search_of_the_reply_would_be(monkeypatch, require_marker):
    assert sum(map(bool, map(find_field, REPLIES))) > len(REPLIES) / 3
    by_field = grade_all(require_marker=require_marker)
    monkeypatch.setattr(authority, "find_field", lambda response: None)
    assert by_field == grade_all(require_marker=require_marker)


def test_the_field_is_read_as_a_search_of_the_reply_would_be(monkeypatch):
    def read_all():
        return [
            authority.read_answer(reply, question=question, kind=Kind.NUMBER)
            for reply, question in product(REPLIES, QUESTIONS)
        ]

    by_field = read_all()
    monkeypatch.setattr(authority, "find_field", lambda response: None)
    assert by_field == read_all()


def test_a_list_may_have_one_box_for_each_item():
    reply = r"The maximum is $\boxed{5}$ and the minimum is $\boxed{-3}$."
    assert authority.decide_answer(reply, "5, -3").verdict == "accept"
    assert authority.decide_answer(reply, "5").verdict != "accept"


def test_a_gold_that_names_an_option_is_also_its_value():
    assert authority.decide_answer(r"\boxed{12}", r"\textbf{(C)}\ 12").verdict == "accept"


@pytest.mark.parametrize(
    ("reply", "is_accepted"),
    [
        ("**Answer: 12**\n\n30 - 18 = 12", True),
        ("Final answer — 12", True),
        ("\\boxed{12}\nLet me double-check: 30 - 18 = 12. Yes, correct.", True),
        (r"\boxed{-18+30}", False),
        ("Answer: 12\nThen 30 - 1", False),
    ],
)
def test_a_reward_needs_an_evaluated_and_finished_answer(reply, is_accepted):
    decision = authority.decide_answer(reply, "12", require_marker=True)
    assert (decision.verdict == "accept") == is_accepted


def test_a_gold_may_be_a_date_that_a_spreadsheet_exported_as_a_number():
    assert authority.decide_answer("It was March 4, 2021.", "44259").verdict == "accept"
    assert authority.decide_answer("2021-03-05", "44259").verdict != "accept"
