import pytest

from voirdire.answers.authority import decide_answer, infer_kind
from voirdire.core.errors import InvalidInputError


@pytest.mark.parametrize(
    ("reply", "gold", "options", "reason"),
    [
        ("0.76", "0.75", {"tolerance": 0.01}, "within_tolerance"),
        ("0.7600001", "0.75", {"tolerance": "0.01"}, "mismatch"),
        ("0.3333", "1/3", {}, "rounded"),
        ("0.3333", "1/3", {"tolerance": "1e-3"}, "within_tolerance"),
        ("0.3333", "1/3", {"tolerance": "1e-9"}, "mismatch"),
        ("3.14", r"\pi", {"tolerance": 0.01}, "within_tolerance"),
        ("101", "100", {"relative_tolerance": "1/100"}, "within_tolerance"),
        ("102", "100", {"relative_tolerance": "1/100"}, "mismatch"),
        ("1499 m", "1.5 km", {"tolerance": 0.001}, "within_tolerance"),
        ("about 0.75", "0.75", {"tolerance": 1}, "hedged"),
        ("1.000", "1000", {"locale": "de"}, "match"),
        ("1.000", "1000", {"locale": "en-US"}, "mismatch"),
        ("7,920", "7.92", {"locale": "ru_RU.UTF-8"}, "match"),
        ("1,125", 1.125, {"locale": "de"}, "match"),
        ("03/04/2021", "2021-04-03", {"locale": "en_GB"}, "match"),
        ("03/04/2021", "2021-04-03", {"locale": "en_US"}, "mismatch"),
        ("0.0000001", 1e-7, {}, "match"),
        ("0", 0, {}, "match"),
        ("7", ["5", 6], {}, "mismatch"),
        ("7", ["5", "a handful"], {}, "text_differs"),
    ],
)
def test_options(reply, gold, options, reason):
    assert decide_answer(reply, gold, **options).reason == reason


@pytest.mark.parametrize(
    ("gold", "options", "message"),
    [
        ("", {}, "gold is empty"),
        ([" "], {}, "gold is empty"),
        ("5", {"tolerance": -1}, "not negative"),
        ("5", {"tolerance": float("nan")}, "not 'nan'"),
        ("5", {"locale": "tlh"}, "unknown locale 'tlh'"),
    ],
)
def test_bad_input_is_refused(gold, options, message):
    with pytest.raises(InvalidInputError, match=message):
        decide_answer("5", gold, **options)


@pytest.mark.parametrize(
    ("gold", "kind"),
    [
        ("1,024", "number"),
        ("twelve", "number"),
        ("1.5 km", "quantity"),
        ("No", "yes_no"),
        ("(C)", "choice"),
        ("July 20, 1969", "date"),
        ("3:30 pm", "time"),
        ("x^2 + 1", "maths"),
        ("12 Angry Men", "text"),
        ("R2-D2", "text"),
    ],
)
def test_the_kind_of_a_gold(gold, kind):
    assert infer_kind(gold) == kind


def test_a_decision_says_what_was_read_and_why():
    decision = decide_answer("<think>5?</think> So it costs **$1,200.50**.", "1200")
    assert (decision.value, decision.span.text) == ("1200.5", "$1,200.50")
    assert decision.explanation == "'1200.5' differs from the gold '1200'."
