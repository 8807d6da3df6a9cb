from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.answers.authority import decide_answer, read_answer

seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)

integers = st.integers(-(10**18), 10**18)
fractions = st.fractions(-1000, 1000, max_denominator=999)
templates = st.sampled_from(
    [
        "{}",
        "ANSWER: {}",
        "First 3 * 4 = 12.\n#### {}",
        "So we get $\\boxed{{{}}}$.",
        "<think>ANSWER: 7</think>The answer is **{}**.",
        '{{"why": "3 + 4", "answer": "{}"}}',
        "There are 3 rows.\nTherefore, the total is {}.",
        "Ответ: {}",
    ]
)
number_formats = st.sampled_from(
    [str, "{:,}".format, "{}.00".format, lambda n: f"{n:,}".replace(",", " "), "{}/1".format]
)
hedges = st.sampled_from(
    ["not {}", "maybe {}", "{} or {other}", "{other} or {}", "over {}", "{}?", "не {}", "около {}"]
)
leaves = st.sampled_from(["x", "y", "2", "3", "7", r"\pi", r"\sqrt{2}"])
shapes = st.sampled_from(["({} + {})", "({} - {})", r"({} \cdot {})", r"(({})^2 + {})"])
expressions = st.recursive(
    leaves, lambda inner: st.builds(str.format, shapes, inner, inner), max_leaves=5
)


@seeded
@given(integers, number_formats, templates, st.integers(1, 1000))
def test_an_integer_is_read_exactly(number, format_number, template, gap):
    reply = template.format(format_number(number))
    assert decide_answer(reply, str(number)).verdict == "accept"
    assert decide_answer(reply, str(number + gap)).verdict != "accept"
    assert read_answer(reply).value == str(number)


@seeded
@given(fractions, st.integers(1, 9), templates)
def test_a_fraction_is_read_in_any_terms(value, factor, template):
    reply = template.format(f"{value.numerator * factor}/{value.denominator * factor}")
    assert (
        decide_answer(reply, rf"\frac{{{value.numerator}}}{{{value.denominator}}}").verdict
        == "accept"
    )
    assert Fraction(read_answer(reply).value) == value


@seeded
@given(st.integers(0, 10**6), hedges, templates)
def test_hedged_value_is_never_accepted(number, hedge, template):
    reply = template.format(hedge.format(number, other=number + 1))
    assert decide_answer(reply, number).verdict != "accept"


@seeded
@given(st.lists(st.integers(0, 99), min_size=3, max_size=3))
def test_the_gold_does_not_steer_the_span(numbers):
    reply = "After {} days she has {} pens, which cost ${}.".format(*numbers)
    decisions = [decide_answer(reply, gold, question="How many pens?") for gold in {*numbers, 100}]
    assert len({(decision.span, decision.value) for decision in decisions}) == 1
    assert sum(decision.verdict == "accept" for decision in decisions) <= 1


@seeded
@given(fractions, st.fractions(0, 5, max_denominator=999), st.sampled_from([1, -1]))
def test_a_tolerance_includes_its_edge_and_nothing_past_it(gold, tolerance, side):
    edge = gold + side * tolerance
    past = edge + Fraction(side, 10**30)
    assert decide_answer(str(edge), str(gold), tolerance=tolerance).verdict == "accept"
    assert decide_answer(str(past), str(gold), tolerance=tolerance).verdict != "accept"


@seeded
@given(expressions, expressions)
def test_algebra(a, b):
    square, expanded = f"({a} + {b})^2", rf"{a}^2 + 2 \cdot {a} \cdot {b} + {b}^2"
    assert decide_answer(rf"\boxed{{{expanded}}}", square).verdict == "accept"
    assert decide_answer(rf"\boxed{{{expanded} + 1}}", square).verdict != "accept"
    vote = read_answer(rf"\boxed{{{square}}}", kind="maths").value
    assert decide_answer(rf"\boxed{{{vote}}}", square).verdict == "accept"
