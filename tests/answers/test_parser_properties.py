"""Seeded properties of the parsers for literals, units, choice sets, numerals and fields."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.answers import limits
from voirdire.answers.authority import decide_answer, read_answer

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)

SI_EXPONENTS = {"n": -9, "µ": -6, "m": -3, "": 0, "k": 3, "M": 6}
GOLDS = ["12", "12 V", "8.3 J/(mol K)", "'a'", "A, C", "2 m, 4 s", "x > 1", "Paris", "B"]
FRAGMENTS = [
    r"\boxed{",
    r"}",
    r"<answer>",
    r"</answer>",
    r"Answer:",
    r'{"answer":',
    r'"',
    r"'",
    r"[",
    r"]",
    r"(",
    r")",
    r",",
    r";",
    r".",
    r"=",
    r"^",
    r"/",
    r"-",
    r"1",
    r"12",
    r"0.5",
    r"mV",
    r"kJ",
    r"\mu",
    r"^{-1}",
    r"°C",
    r"x",
    r"A",
    r"C",
    r"(a)",
    r"or",
    r"not",
    r"\cup",
    r"\pm",
    r"∛",
    r"Antwort:",
    r"nicht",
    r"答案",
    r"是",
    r"十",
    r"万",
    r"。",
    r"정답",
    r"```",
    r"<think>",
]

literals = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text("aB .,'\"*_\\\n", max_size=6),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text("ab"), items, max_size=2),
    max_leaves=6,
)
separators = st.sampled_from([" ", ", ", "\n", " or ", "; ", " / "])
fields = st.sampled_from([r"\boxed{%s}", "<answer>%s</answer>", "Answer: %s"])


@seeded
@given(literals, literals)
def test_literal_is_accepted_only_for_itself(value, other):
    response = json.dumps({"reasoning": "It is 3.", "answer": repr(value)})
    assert decide_answer(response, repr(value), kind="literal").verdict == "accept"
    if json.dumps(value, sort_keys=True) != json.dumps(other, sort_keys=True) and other != repr(
        value
    ):
        assert decide_answer(response, repr(other), kind="literal").verdict != "accept"


@seeded
@given(
    st.integers(1, 999),
    st.sampled_from(["V", "J", "Pa", "mol", "J/mol"]),
    st.sampled_from(list(SI_EXPONENTS)),
    st.sampled_from(list(SI_EXPONENTS)),
)
def test_prefixes_convert_exactly(amount, unit, prefix, gold_prefix):
    gold = f"{amount} {gold_prefix}{unit}"
    exponent = SI_EXPONENTS[gold_prefix] - SI_EXPONENTS[prefix]
    assert decide_answer(f"Answer: {amount}e{exponent} {prefix}{unit}", gold).verdict == "accept"
    is_accepted = decide_answer(f"Answer: {amount} {prefix}{unit}", gold).verdict == "accept"
    assert is_accepted == (prefix == gold_prefix)


@seeded
@given(
    st.lists(st.sampled_from("ABCDE"), min_size=1, unique=True),
    st.sets(st.sampled_from("ABCDE"), min_size=2),
)
def test_choice_sets_compare_as_sets(letters, gold):
    verdict = decide_answer(f"Answer: {', '.join(letters)}", ", ".join(sorted(gold))).verdict
    assert verdict == ("accept" if set(letters) == gold else "reject")


@seeded
@given(st.lists(st.integers(1, 9), min_size=5, max_size=5))
def test_chinese_numeral_has_its_value(digits):
    scales = ["万", "千", "百", "十", ""]
    numeral = "".join("零一二三四五六七八九"[d] + s for d, s in zip(digits, scales, strict=True))
    assert read_answer(f"答案是{numeral}。").value == "".join(map(str, digits))


@seeded
@given(st.lists(st.integers(0, 99), min_size=3, max_size=10, unique=True), separators, fields)
def test_list_of_guesses_is_never_rewarded(guesses, separator, field):
    response = field % separator.join(map(str, guesses))
    for gold in guesses:
        assert decide_answer(response, str(gold), require_marker=True).verdict != "accept"


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from([*FRAGMENTS, " ", "\n"]), max_size=14), st.sampled_from(GOLDS))
def test_arbitrary_fragments_give_a_verdict_and_a_true_span(fragments, gold):
    response = "".join(fragments)
    for require_marker in (False, True):
        span = decide_answer(response, gold, require_marker=require_marker).span
        assert span is None or response[span.start : span.end] == span.text


def count_function_calls(response, gold):
    call_count = 0

    def record_call(frame, event, argument):
        nonlocal call_count
        call_count += 1

    sys.setprofile(record_call)
    try:
        decide_answer(response, gold, require_marker=True)
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("gold", ["12 V", "'a'", "A, C", "2 m, 4 s"])
@pytest.mark.parametrize(
    "unit", ["Answer: 12 mV, ", r"\boxed{'a' ", "答案是十。", "<answer>(a) 2 m", '{"answer": [']
)
def test_work_grows_at_most_linearly(unit, gold):
    repeat_count = limits.SEARCHED_CHARACTERS // len(unit) // 8
    decide_answer(unit * (repeat_count - 1), gold)  # imports and compiles
    small, large = (count_function_calls(unit * repeat_count * factor, gold) for factor in (1, 4))
    assert large <= 5 * small
