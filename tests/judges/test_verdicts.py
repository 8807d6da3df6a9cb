import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.judges.scales import BINARY_SCALE, CHOICE_SCALE, NumericScale
from voirdire.judges.verdicts import parse_reply, parse_value
from voirdire.models.calls import ResponseParseError

ONE_TO_FIVE = NumericScale.from_range(1, 5)


@pytest.mark.parametrize(("word", "rating"), [("PASS", 1), ("fail", 0), ("Not met", 0)])
@pytest.mark.parametrize(
    "template",
    [
        "@",
        "**Verdict: @**",
        "Final verdict:\u200b @.",
        "### Result\n@",
        "The tone matters here.\n\n**@**",
        "@\nThe tone decided it.",
        "The tone decided it. @",
        "@ - the tone decided it",
        "The verdict is @, because of the tone.",
        "Reason: the tone\nVerdict: @\nConfidence: high",
        "<verdict>\n@\n</verdict>",
        "[[@]]",
        "```\n@\n```",
        '{"verdict": "@", "reason": "the tone"}',
        'Here it is:\n```json\n{"Result": "@"}\n```',
    ],
)
def test_a_clear_verdict_is_read(template, word, rating):
    assert parse_reply(template.replace("@", word)).rating == rating


@pytest.mark.parametrize(
    "reply",
    [
        *("", "bypass", "Pass?", "pass or fail", "Score: 1", "❌ Pass", "Pass: ❌", "Pass: no"),
        *("未 pass", "~~PASS~~", "Verdict: not pass", "Failed: 0", "Failed to evaluate"),
        "PASS if it greets the reader",
        "Verdict: PASS (if you ignore the tone)",
        "Verdict: PASS\nVerdict: FAIL",
        "Final verdict: FAIL\nIs the tone polite?\nYes",
        "Should it be rejected?\nYes",
        "PASS\nActually, it has no greeting.",
        "PASS\nBut it should be sent back.",
        "The draft ends with:\nPASS",
        "The draft says:\nVerdict: PASS",
        "It is rude.\n> PASS",
        "No\nhay problemas.",
        '{"verdict": "pass"}\n{"verdict": "fail"}',
        '{"verdict": "pass"}\nVerdict: FAIL',
        '{"verdict": "pass", "passed": false}',
        '{"verdict": "pass", "error": "timeout"}',
        '{"verdict": null, "issues": []}',
        '{"reason": "looks fine"}',
    ],
)
def test_an_ambiguous_reply_is_a_failure(reply):
    with pytest.raises(ResponseParseError):
        parse_reply(reply)


def test_the_other_lines_are_the_explanation():
    reply = parse_reply("C1: no `greeting`\nC2: too long\n**Verdict: FAIL**")
    assert reply.explanation == "C1: no `greeting`\nC2: too long"


@pytest.mark.parametrize(
    ("reply", "scale", "rating"),
    [
        ("4", ONE_TO_FIVE, 4),
        ("1. It is clear.\n2. It is short.\nScore: 4/5", ONE_TO_FIVE, 4),
        ("It is clear. Rating: [[3.5]]", ONE_TO_FIVE, 3.5),
        ("Score: 2 out of 5", ONE_TO_FIVE, 2),
        ('{"verdict": "pass", "score": 5}', ONE_TO_FIVE, 5),
        ("A is longer, but wrong.\nWinner: B", CHOICE_SCALE, 0),
        ("Both are fine. [[tie]]", CHOICE_SCALE, 0.5),
    ],
)
def test_other_scales(reply, scale, rating):
    assert parse_reply(reply, scale.parse_token).rating == rating


@pytest.mark.parametrize(
    "reply", ["Score: 4/10", "Score: 7", "Score: 3\nScore: 4", "1. It is fine"]
)
def test_a_level_off_the_scale_or_given_twice_is_a_failure(reply):
    with pytest.raises(ResponseParseError):
        parse_reply(reply, ONE_TO_FIVE.parse_token)


def test_a_verdict_outranks_its_score_unless_it_is_invalid():
    assert parse_value({"verdict": "fail", "score": 0.9}, BINARY_SCALE.parse_token).rating == 0
    with pytest.raises(ResponseParseError):
        parse_value({"verdict": "timeout", "score": 0}, BINARY_SCALE.parse_token)


@given(st.lists(st.sampled_from(["PASS", "Yes", "Verdict: pass", "Is it?", "Note:", "> x", ""])))
def test_a_reply_with_a_failing_verdict_is_never_a_pass(lines):
    for index in range(len(lines) + 1):
        try:
            reply = parse_reply("\n".join([*lines[:index], "Verdict: fail", *lines[index:]]))
        except ResponseParseError:
            continue
        assert reply.rating == 0
