import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.answers.reasoning import find_answer_spans, remove_reasoning

DELIMITERS = [
    ("<think>", "</think>"),
    ("<Thinking>", "</Thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<unused94>thought\n", "<unused95>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("opener", "closer"), DELIMITERS)
def test_complete_close_only_and_unclosed_blocks(opener, closer):
    assert remove_reasoning(f"{opener}Is it 41? No.{closer}\n42") == "42"
    assert remove_reasoning(f"Is it 41? No.{closer}42") == "42"
    assert remove_reasoning(f"{opener}It is 41.") == ""
    assert find_answer_spans(f"42\n{opener}Or 41") == ([(0, 3)], True)


@pytest.mark.parametrize(
    "reply",
    [
        "analysisIs it 41? No.assistantfinal42",
        "Here is my thought process: 41? Here is my response: 42",
        "Here are my reasoning steps: 41?\n[BEGIN FINAL RESPONSE]\n42\n[END FINAL RESPONSE]<|end|>",
        "<|START_THINKING|>41<|END_THINKING|><|START_RESPONSE|>42<|END_RESPONSE|>",
        "<|start|>assistant<|channel|>final<|message|>42<|return|>",
        "<think>I end with `</think>`. <reasoning>41</reasoning> 40</think>42",
        "<think>40</think>41</think>42",
        "<think>40</think>4<think>41</think>2",
        '"41"</think>42<|eot_id|>',
    ],
)
def test_only_the_answer_remains(reply):
    assert remove_reasoning(reply) == "42"


@pytest.mark.parametrize(
    "text",
    [
        "Remove the <think> and </think> tags.",
        "Removes <think>...</think> blocks.",
        "Everything up to `</think>` is dropped.",
        'answer = text.split("</think>")[-1]',
        '>>> strip("<think>a</think>b")',
        "analysis of variance is a test.",
        "[thinking] I wonder, she said.",
    ],
)
def test_a_mentioned_delimiter_is_text(text):
    assert remove_reasoning(text) == text


@given(st.lists(st.sampled_from([*sum(DELIMITERS, ()), "a", " ", "\n", "`", '"'])))
def test_spans_are_ordered_and_not_blank(pieces):
    text = "".join(pieces)
    spans = find_answer_spans(text).spans
    offsets = [offset for span in spans for offset in span]
    assert offsets == sorted(offsets)
    assert all(text[start:end].strip() for start, end in spans)
