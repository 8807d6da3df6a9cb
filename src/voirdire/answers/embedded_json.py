"""Extract the one JSON value that a model's reply gives as its answer."""

import json
import re
from typing import Any

from voirdire.answers.patterns import build_phrase_regex, compile_lazily

RETRACTION = compile_lazily(
    r"(?im) (?:^|[.!?]\ ) \W{0,4}"
    + build_phrase_regex(
        """actually, wait, but wait, hmm+, oops, sorry, correction, edit, update, scratch that,
        on (?:further )?reflection, on (?:a )?second (?:thought|look), i meant?, i was wrong,
        ignore (?:that|the above), let me (?:reconsider|correct)"""
    )
)
"""Matches a sentence that takes back what the reply has said before it."""

_CODE_FENCE = compile_lazily(r"(?is) ```(?:json)? (.*) ```")
_OBJECT_START = compile_lazily(r"""\{ \s* (?: ["'“] | \w+\s*: )""")
QUOTE_INTRODUCTION = compile_lazily(
    r"(?i) ^\s*> | "
    + build_phrase_regex(
        """says?, said, wrote, writes, contains?, includes?, quotes?, ends with, claims?, asks?,
        example, e\\.g, template, would, if, instead of"""
    )
)
"""Matches words that introduce a quotation or an example, which is not the model's own answer."""

_OPENS_VALUE = compile_lazily(r"(?i) (?: ^ | [\n:.>] | ```(?:json)? | \bis ) [\s`*]* \Z")
_ENDS_VALUE = compile_lazily(r"[\ \t`*.]* (?: [\r\n] | \Z | </ )")
_BARE_NEGATION = compile_lazily(
    r"(?im) (?:^|[:.]\ |\bis\ ) \W{0,4} (?:no|fail|false|reject) \W{0,4}$"
)
_CONTEXT_LENGTH = 200


class InvalidJsonError(ValueError):
    """A reply has no JSON value that is unambiguously its answer."""


def extract_json(text: str) -> Any:
    """Return the JSON value that is the whole reply, or the one object set apart from its prose.

    Nothing is repaired, and nothing is chosen among objects that differ.

    Args:
        text: The reply, without reasoning blocks.

    Raises:
        InvalidJsonError: There is no such value, or the prose quotes or retracts it.
    """
    text = text.strip().removeprefix("\ufeff").strip()
    fenced = _CODE_FENCE.fullmatch(text)
    try:
        try:
            value = _DECODER.decode(fenced[1] if fenced else text)
        except json.JSONDecodeError:
            value = _extract_object(text)
        # Rejects NaN, infinities and unpaired surrogates, which cannot be stored as JSON.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except InvalidJsonError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidJsonError("the reply is not JSON") from error
    return value


def _extract_object(text: str) -> Any:
    """Every object must decode, so that a part of a malformed one is never taken for the answer."""
    values, end = [], 0
    while match := _OBJECT_START.search(text, end):
        value, end = _DECODER.raw_decode(text, match.start())
        values.append(value)
        if value != values[0]:
            raise InvalidJsonError("the reply has several JSON objects that differ")
        _check_context(text[max(match.start() - _CONTEXT_LENGTH, 0) : match.start()], text, end)
    if not values:
        raise InvalidJsonError("the reply is not JSON")
    if RETRACTION.search(text[end:]) or _BARE_NEGATION.search(text[end:]):
        raise InvalidJsonError("the text after the JSON object may contradict it")
    return values[0]


def _check_context(prefix: str, text: str, end: int) -> None:
    introduction = re.sub(r"(?i)```(json)?", "", prefix).rstrip().rpartition("\n")[2]
    is_quote = QUOTE_INTRODUCTION.search(introduction.rpartition(". ")[2])
    if is_quote and not introduction.endswith("."):
        raise InvalidJsonError("the JSON object is a quotation or an example")
    if not (_OPENS_VALUE.search(prefix) and _ENDS_VALUE.match(text, end)):
        raise InvalidJsonError("the JSON object is in the middle of a sentence")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidJsonError("the reply gives one key twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)
