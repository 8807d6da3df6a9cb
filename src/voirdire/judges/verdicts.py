"""The verdict parser: the rating in a table cell, a function's return value or a model's reply."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from voirdire.answers.embedded_json import (
    QUOTE_INTRODUCTION,
    RETRACTION,
    InvalidJsonError,
    extract_json,
)
from voirdire.answers.patterns import build_phrase_regex, compile_lazily, split_words
from voirdire.models.calls import ResponseParseError
from voirdire.models.prompts import parse_json_reply

_PASS_WORDS = split_words(
    "true yes pass passed accept accepted correct met approved да ✓ ✔ ✅ 👍",
)
_FAIL_WORDS = split_words(
    """false no fail failed reject rejected revise incorrect unmet not_met not_correct not_passed
    not_accepted not_approved нет ✗ ✘ ❌ 👎"""
)
# These also answer other questions than the judge's, so they need a label or a line of their own.
_WEAK_WORDS = split_words("true false yes no correct incorrect met да нет a b 1 2")
_MISSING = frozenset({"", "na", "n/a", "nan", "null", "none", "<na>", "#n/a", "-", "—", "?"})
_NUMBER = compile_lazily(r"[-+]? (\d{1,15}\.?\d{0,30} | \.\d{1,30}) (e[-+]?\d{1,2})?")

_VERDICT_KEYS = (
    *("verdict", "final_verdict", "pass", "passed", "result", "decision", "judgment", "label"),
    *("grade", "correct", "answer", "better", "winner", "choice"),
)
_SCORE_KEYS = ("score", "rating")
_EXPLANATION_KEYS = ("reason", "reasoning", "explanation", "rationale", "critique", "feedback")

_INVISIBLE = compile_lazily(r"[\u200b-\u200f\u2060\ufeff\ufe0f]")
_MARKUP = compile_lazily(r"[*`\#] | (?<!\w)_+ | (?<!_)_+(?!\w)")
_LABEL_NOUN = build_phrase_regex(
    """verdict, result, decision, judge?ment, conclusion, grade, assessment, evaluation, outcome,
    ruling, rating, score, winner, answer, overall, therefore, вердикт"""
)
_LABEL = compile_lazily(
    rf"""(?i) (?:^|[.!]\ ) (?:(?:so|therefore|thus),?\ )? (?:here(?:'s|\ is)\ )?
        (?:(?:my|the|our)\ )? (?:(?:final|overall)\ )? {_LABEL_NOUN}
        (?:\ is\b\ ?:? | \ ?[:=] | \ [-–—] | $) \ ?"""
)
_ENCLOSED = compile_lazily(
    r"""(?i) \[\[ ([^\[\]]{1,30}) \]\] | \\boxed\{ (?:\\text\{)? ([^{}]{1,30}) \}
      | <(?:verdict|result|answer|decision|score|rating)> \s* ([^<>]{1,30}?) \s* </"""
)
_BEFORE_EXPLANATION = compile_lazily(r"[.!:;]\ | \ [-–—]\ | — | \ \( | ,?\ (?:as|because|since)\ ")
_QUALIFICATION = compile_lazily(
    r"(?i) ^\W* "
    + build_phrase_regex(
        "but, however, if, unless, only, except, partly, partially, mostly, maybe, not, none"
    )
)
_NEGATIVE_VERDICT = compile_lazily(
    r"""\b(?:FAIL(?:ED|S)?|REJECT(?:ED)?|REVISE|NOT\ MET|INCORRECT)\b | [✗✘❌👎]
      | (?i: \b(?:should|must|would|have\ to)\ (?:be\ )?(?:fail|reject|revise|sent\ back)
           | (?:\bnot|n't|\bcannot)\ (?:be\ |fully\ )?(?:pass|accept|approve|meet|met\b|correct\b)
           | \b(?:it|this|draft|response|answer|output)\ fails\b )"""
)
_LEADING_YES_OR_NO = compile_lazily(r"(?i) (yes|no) (?: [,.!;] | \ ?[-–—:]\ ) \s* ")
_MAX_RATING_LENGTH = 40

type RatingParser = Callable[[str], float | None]
"""Converts a normalized token to a rating, or to None if the token is not on the scale."""


@dataclass(frozen=True, slots=True)
class ParsedReply:
    rating: float
    explanation: str = ""


def normalize_token(value: object) -> str:
    """Return one spelling of a rating, whatever its type, letter case or decoration.

    Args:
        value: A table cell, a JSON value or a part of a reply.

    Returns:
        The token, such as `not_met` or `4.5`; an empty string for a missing value such as `N/A`.
    """
    text = _INVISIBLE.sub("", normalize("NFKC", str(value))).strip().casefold()
    if text in _MISSING:
        return ""
    token = text.rstrip(".!").strip("*`'\"[] ").rstrip(".!") or text
    if _NUMBER.fullmatch(decimal := token.replace(",", ".").replace("−", "-")):
        return repr(float(decimal) + 0.0).removesuffix(".0")
    return re.sub(r"[\s_-]+", "_", token)


def parse_number(token: str) -> float | None:
    """Return the number that a normalized `token` spells, or None."""
    return float(token) if _NUMBER.fullmatch(token) else None


def parse_verdict_token(token: str) -> float | None:
    """Return 1 for a normalized `token` that means pass, 0 for fail, and otherwise None."""
    return 1.0 if token in _PASS_WORDS else 0.0 if token in _FAIL_WORDS else None


def parse_verdict_word(value: object) -> bool | None:
    """Return whether `value` is a word for pass or for fail; None if it is neither."""
    rating = parse_verdict_token(normalize_token(value))
    return None if rating is None else bool(rating)


def parse_reply(text: str, parse_rating: RatingParser = parse_verdict_token) -> ParsedReply:
    """Return the one rating that a model's reply gives, as JSON or in prose.

    In prose, a rating follows a label such as `Verdict:`, is enclosed as in `[[4]]`, or opens or
    ends the reply. Every rating in the reply must be the same.

    Args:
        text: The reply, without reasoning blocks.
        parse_rating: Reads a token on the judge's scale. The default reads pass and fail.

    Raises:
        ResponseParseError: The reply has no rating, several that differ, or a contradicted pass.
    """
    document = find_json_object(text)
    if document is not None:
        return parse_value(document, parse_rating)
    lines = [line for line in map(_clean_line, text.splitlines()) if line]
    candidates = list(_find_candidates(lines, parse_rating))
    decisive = [candidate for candidate in candidates if candidate.is_decisive]
    if not decisive:
        raise ResponseParseError(
            "the reply has no rating after a label, or on its first or last line"
        )
    rating = decisive[0].rating
    if any(candidate.rating != rating for candidate in candidates):
        raise ResponseParseError("the reply gives several ratings that differ")
    if RETRACTION.search("\n".join(lines[decisive[-1].line_index :])):
        raise ResponseParseError("the reply retracts its rating")
    is_pass = rating == parse_rating("pass")
    if is_pass and _NEGATIVE_VERDICT.search("\n".join(lines)):
        raise ResponseParseError("the reply says both pass and fail")
    rating_lines = {c.line_index for c in candidates if c.is_whole_line}
    originals = [line.strip() for line in text.splitlines() if _clean_line(line)]
    explanation = [line for index, line in enumerate(originals) if index not in rating_lines]
    return ParsedReply(rating, "\n".join(explanation))


def parse_yes_or_no(text: str, json_keys: Sequence[str]) -> ParsedReply:
    """Return 1 or 0 for the reply to a prompt that asks for the one word Yes or No.

    Args:
        text: The reply, without reasoning blocks.
        json_keys: The keys under which a reply in JSON may give the word.

    Raises:
        ResponseParseError: The reply gives no answer, or one that it qualifies or contradicts.
    """
    if re.search(r"""\{\s*["']""", text) and not _LEADING_YES_OR_NO.match(text):
        document = parse_json_reply(text)
        if isinstance(document, dict) and (keys := [key for key in json_keys if key in document]):
            return parse_value({**document, "verdict": document[keys[0]]}, parse_verdict_token)
    first_line, _, rest = text.strip().partition("\n")
    if leading := _LEADING_YES_OR_NO.match(first_line := _clean_line(first_line)):
        text = f"Verdict: {leading[1]}. {first_line[leading.end() :]}\n{rest}"
    return parse_reply(text)


def parse_value(value: object, parse_rating: RatingParser) -> ParsedReply:
    """Return the rating in a scalar, or in an object such as `{"score": 4, "reason": "..."}`.

    Args:
        value: A function's return value, or the JSON of a reply.
        parse_rating: Reads a token on the judge's scale.

    Raises:
        ResponseParseError: `value` has no rating on the scale, several that differ, or an `error`.
    """
    mapping = value if isinstance(value, Mapping) else {"score": value}
    fields = {normalize_token(key): field for key, field in mapping.items()}
    if fields.get("error"):
        raise ResponseParseError(f"the judge reported the error {str(fields['error'])[:200]!r}")

    def parse_fields(keys: tuple[str, ...]) -> set[float]:
        ratings = (parse_rating(normalize_token(fields[key])) for key in keys if key in fields)
        return {rating for rating in ratings if rating is not None}

    distinct = parse_fields(_VERDICT_KEYS)
    # On a numeric scale, a valid verdict may stand beside the score. An invalid one is a failure.
    if not distinct and parse_verdict_word(fields.get("verdict", True)) is not None:
        distinct = parse_fields(_SCORE_KEYS)
    if len(distinct) != 1:
        raise ResponseParseError(
            f"the judge gave {str(value)[:200]!r}, which is not one valid rating"
        )
    explanation = next((fields[key] for key in _EXPLANATION_KEYS if fields.get(key)), "")
    return ParsedReply(distinct.pop(), str(explanation))


def find_json_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that a reply gives as its answer; None for a reply in prose.

    Raises:
        ResponseParseError: `text` has a rating in a malformed, quoted or ambiguous JSON object.
    """
    try:
        document = extract_json(text)
    except InvalidJsonError as error:
        if re.search(r"""["'](?:verdict|scores?)["']\s*:""", text):
            raise ResponseParseError(str(error)) from error
        return None
    if not isinstance(document, dict):
        return None
    if not {normalize_token(key) for key in document} & {*_VERDICT_KEYS, *_SCORE_KEYS, "scores"}:
        return None  # prose may quote an object from the draft
    lines = [_clean_line(line) for line in text.splitlines()]
    in_prose = {c.rating for c in _find_candidates(lines, parse_verdict_token) if c.is_decisive}
    in_json = {parse_verdict_token(normalize_token(field)) for field in document.values()}
    if in_prose - in_json:
        raise ResponseParseError("the reply gives one verdict as JSON and another in prose")
    return document


@dataclass(frozen=True, slots=True)
class _Candidate:
    rating: float
    line_index: int
    is_decisive: bool
    """False for a rating that only counts as a conflict with another."""
    is_whole_line: bool = False


def _clean_line(line: str) -> str:
    return " ".join(_MARKUP.sub("", _INVISIBLE.sub("", normalize("NFKC", line))).split())


def _find_candidates(lines: list[str], parse_rating: RatingParser) -> Iterator[_Candidate]:
    for index, line in enumerate(lines):
        previous = lines[index - 1] if index else ""
        has_label = any(label.end() == len(previous) for label in _LABEL.finditer(previous))
        has_label |= bool(re.fullmatch(r"<\w+>", previous))
        if line.startswith(">"):
            continue
        is_unquoted = has_label or not (
            previous.endswith(":") and QUOTE_INTRODUCTION.search(previous)
        )
        for match in _ENCLOSED.finditer(line):
            if (rating := _parse_phrase(match[match.lastindex or 0], parse_rating)) is not None:
                is_at_end = index in (0, len(lines) - 1) or match[0] == line
                yield _Candidate(rating, index, is_unquoted and is_at_end, match[0] == line)
        for label in _LABEL.finditer(line):
            phrase = line[label.end() : label.end() + 5 * _MAX_RATING_LENGTH]
            if leading := _parse_leading_rating(phrase, parse_rating):
                rating, token = leading
                is_whole_line = not label.start() and _parse_phrase(phrase, parse_rating) == rating
                answers_question = previous.endswith("?") and token in _WEAK_WORDS
                yield _Candidate(rating, index, is_unquoted and not answers_question, is_whole_line)
        yield from _find_unlabeled(
            lines, index, parse_rating, has_label=has_label, is_unquoted=is_unquoted
        )


def _find_unlabeled(
    lines: list[str], index: int, parse_rating: RatingParser, *, has_label: bool, is_unquoted: bool
) -> Iterator[_Candidate]:
    """Yield a rating that is a whole line, opens a line, or is the reply's last sentence."""
    line, is_last = lines[index], index == len(lines) - 1
    if (rating := _parse_phrase(line, parse_rating)) is not None:
        if has_label or normalize_token(line) not in _WEAK_WORDS:
            yield _Candidate(
                rating, index, has_label or (is_unquoted and (is_last or not index)), True
            )
        elif not index:
            is_wrapped_sentence = not is_last and lines[1][:1].islower()
            yield _Candidate(rating, index, not is_wrapped_sentence, True)
        elif is_last:
            yield _Candidate(rating, index, not lines[index - 1].endswith((":", "?")), True)
        return
    leading = _parse_leading_rating(line, parse_rating)
    if leading and (has_label or _is_strong_token(leading[1])):
        yield _Candidate(leading[0], index, has_label or (is_unquoted and (is_last or not index)))
    last_sentence = line.rpartition(". ")[2]
    rating = _parse_phrase(last_sentence, parse_rating) if is_last else None
    if rating is not None and _is_strong_token(normalize_token(last_sentence)):
        yield _Candidate(rating, index, is_unquoted)


def _is_strong_token(token: str) -> bool:
    """Return False for a word such as `yes`, and for a number, which may be a list item's."""
    return token not in _WEAK_WORDS and parse_number(token) is None


def _parse_leading_rating(text: str, parse_rating: RatingParser) -> tuple[float, str] | None:
    """Return the rating that opens `text` and its token, unless the rest qualifies it."""
    if (rating := _parse_phrase(text, parse_rating)) is not None:
        return rating, normalize_token(text)
    head, *rest = _BEFORE_EXPLANATION.split(text, maxsplit=1)
    if not rest or (rating := _parse_phrase(head, parse_rating)) is None:
        return None
    # "Pass: ❌" and "Failed: 0" are fields with a value, not a verdict with a reason.
    is_field_value = text[len(head)] == ":" and len(rest[0].split()) < 2
    if is_field_value or (rating != parse_rating("fail") and _QUALIFICATION.match(rest[0])):
        return None
    return rating, normalize_token(head)


def _parse_phrase(phrase: str, parse_rating: RatingParser) -> float | None:
    """Return the rating that is all of `phrase`, apart from a check mark or cross that agrees."""
    if len(phrase) > _MAX_RATING_LENGTH:
        return None
    parts = [part for part in re.split(r"([✓✔✅✗✘❌])", phrase) if part.strip(" .!")]
    ratings = {parse_rating(normalize_token(part)) for part in parts}
    return ratings.pop() if len(ratings) == 1 else None
