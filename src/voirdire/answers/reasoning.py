"""Separate a model's answer from its reasoning blocks, in every model family's spelling."""

import re
from typing import NamedTuple

from voirdire.answers.patterns import compile_lazily

_TAG_NAME = r"(?i: (?:\w{1,12}[:_])? (?:think(?:ing)?|thoughts?|reasoning|scratchpad) )"

# Each delimiter starts with one of three characters, which the regex engine scans for quickly.
_DELIMITER = compile_lazily(
    rf"""[<\[◁] (?:
        (?P<open>
            (?<!\[) {_TAG_NAME} [>▷]                # DeepSeek, Qwen, EXAONE, Seed, Kimi
          | (?<=\[) (?:THINK(?:ING)?|think|THOUGHT|REASONING) \]    # Mistral
          | \|begin_of_thought\|>                   # OpenThinker, Sky-T1
          | \|START_THINKING\|>                     # Cohere
          | \|inner_prefix\|>                       # Apertus
          | \|channel\|> (?:analysis|commentary)    # gpt-oss
          | \|channel>thought | unused94>thought    # Gemma, MedGemma
        )
      | (?P<close>
            / {_TAG_NAME} [>\]▷]
          | \|end_of_thought\|> | \|END_THINKING\|> | \|inner_suffix\|>
          | \|channel\|>final (?:\ ?<\|constrain\|>\ ?\w+)? (?:<\|message\|>)?
          | channel\|> | unused95>
          | BEGIN\ FINAL\ RESPONSE\]                # Apriel
        )
    )"""
)
_ANGLE_TAG_START = compile_lazily(r"< (?: [/|] | \d*+ [^\W\d] )")
_SQUARE_TAG_START = compile_lazily(r"\[ [/|a-zA-Z] \w")
# A server that drops special tokens leaves gpt-oss's channel names as text. Granite uses prose.
_PLAIN_DELIMITERS = {
    "analysis": "assistantfinal",
    "Here is my thought process:": "Here is my response:",
}
_PLAIN_OPENERS = tuple(_PLAIN_DELIMITERS)
_ANSWER_PREFIX = compile_lazily(r"<\| (?:begin_of_solution|START_RESPONSE) \|>")
_ANSWER_SUFFIXES = (
    "[END FINAL RESPONSE]",
    *(
        f"<|{name}|>"
        for name in (
            *("end_of_solution", "END_RESPONSE", "END_OF_TURN_TOKEN", "return", "end"),
            *("eot_id", "im_end", "endoftext", "end_of_text"),
        )
    ),
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
)
_INSIDE_SENTENCE = compile_lazily(r"(?<=[^\W\d_]\ ) \S+? [>\]▷] (?:\ [a-z]|[.,])")
_QUOTES = "`\"'"


class AnswerSpans(NamedTuple):
    spans: list[tuple[int, int]]
    """The (start, end) offsets of the non-blank text outside reasoning blocks, in order."""
    is_unfinished: bool
    """True if the text ends inside a reasoning block."""


def remove_reasoning(text: str) -> str:
    """Return the answer in a model's reply, without reasoning blocks and end-of-turn tokens.

    Args:
        text: The reply as the model wrote it.

    Returns:
        The stripped answer. It is empty if `text` ends inside a reasoning block, because the
        model has not given its final answer.
    """
    spans, is_unfinished = find_answer_spans(text)
    if is_unfinished:
        return ""
    answer = "".join(text[start:end] for start, end in spans).strip()
    if answer.startswith("<|") and (prefix := _ANSWER_PREFIX.match(answer)):
        answer = answer[prefix.end() :].lstrip()
    if answer.endswith(_ANSWER_SUFFIXES):
        for suffix in reversed(_ANSWER_SUFFIXES):
            answer = answer.removesuffix(suffix).rstrip()
    return answer


def find_answer_spans(text: str) -> AnswerSpans:
    """Locate the text outside reasoning blocks, in linear time.

    A closing delimiter without an opening one ends a block that the chat template opened, so
    everything before it is reasoning. A delimiter that the text only mentions is ordinary text.

    Args:
        text: The reply as the model wrote it.
    """
    start = _skip_plain_reasoning(text) if text.startswith(_PLAIN_OPENERS) else 0
    spans: list[tuple[int, int]] = []
    opener = ""
    has_mentioned_opener = False
    for delimiter in _DELIMITER.finditer(text, start) if may_have_reasoning(text) else ():
        if opener:
            if delimiter["close"] and _closes_block(delimiter, opener):
                start, opener = delimiter.end(), ""
        elif delimiter["open"]:
            has_mentioned_opener = _is_mention(delimiter)
            if not has_mentioned_opener:
                spans.append((start, delimiter.start()))
                opener = delimiter[0]
        elif has_mentioned_opener:
            has_mentioned_opener = False
        elif not _is_mention(delimiter):
            spans.clear()
            start = delimiter.end()
    if not opener:
        spans.append((start, len(text)))
    return AnswerSpans([span for span in spans if text[span[0] : span[1]].strip()], bool(opener))


def may_have_reasoning(text: str) -> bool:
    """Return False for most text, including LaTeX and "<<2*3=6>>", much faster than a search."""
    return bool(
        ("<" in text and _ANGLE_TAG_START.search(text))
        or ("[" in text and _SQUARE_TAG_START.search(text))
        or "◁" in text
        or text.startswith(_PLAIN_OPENERS)
    )


def _skip_plain_reasoning(text: str) -> int:
    for opener, closer in _PLAIN_DELIMITERS.items():
        if text.startswith(opener) and (index := text.rfind(closer)) >= 0:
            return index + len(closer)
    return 0


def _closes_block(closer: re.Match[str], opener: str) -> bool:
    """Return False for a tag in backticks, and for another tag nested in a <think> block."""
    if _get_neighbors(closer) == ("`", "`"):
        return False
    is_nested = closer[0][1] == "/" and "think" in opener.lower()
    return not is_nested or "think" in closer[0].lower()


def _is_mention(delimiter: re.Match[str]) -> bool:
    """Return True if `delimiter` is quoted, or is a word in the middle of a sentence."""
    before, after = _get_neighbors(delimiter)
    if before and before in _QUOTES and (delimiter["open"] or after == before):
        return True
    return bool(_INSIDE_SENTENCE.match(delimiter.string, delimiter.start(), delimiter.end() + 2))


def _get_neighbors(match: re.Match[str]) -> tuple[str, str]:
    start, end = match.span()
    return match.string[max(start - 1, 0) : start], match.string[end : end + 1]
