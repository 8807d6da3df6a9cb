"""Answers that are not one value: several parts, or notation that is compared as it is written.

Parts look like "(a) 6 (b) 15" or "speed: 12 m/s; time: 4 s".
"""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from voirdire.answers import cues
from voirdire.answers.decision import Answer, Reason, Verdict
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reading import QuestionText, get_stems
from voirdire.answers.reply import CleanedReply, find_sentence_start

_PART_SEPARATOR = compile_lazily(
    r"""(?P<open>[(\[{]) (?!(?:[a-h]|[ivx]{1,3}|\d)\)\ ) | (?P<close>[)\]}])
      | [,;]? \s+ and \s+ | [;\n] | ,(?!\d)
      | (?: \A | (?<=\s) ) (?: \(? (?:[a-h]|[ivx]{1,3}) \) | \(\d\) | \A-\ ) (?=\s)"""
)
_LABEL = compile_lazily(r"[-*\ ]* (?P<label> [^\W\d][\w\ ']{0,30}? ) \ * [:=] \ *")
_PROPER_NAME = compile_lazily(r"\b[A-Z][a-z]+\b")
_NAMED_SUBJECT = compile_lazily(
    r"(?P<name>[A-Z][a-z]+) \ (?!and\b|or\b) (?P<predicate>[a-z\ ]+) \.?"
)
_ASKS_WHO = compile_lazily(r"\b(?:who|which)\b")
_NOTATION_NOISE = compile_lazily(r"\\[,!;] | [\s$_~] | \\(?:mathrm|text)(?![a-z])")
_LIST_ITEM = r"[\ ]* (?: - | • | \*(?=\ ) | \(?[a-h]\) | \d\. ) \ .*"
_LIST = compile_lazily(
    rf"(?m) (?P<heading> answers? \W*? )? ^ (?P<items> {_LIST_ITEM} (?:\n+{_LIST_ITEM})+ ) \Z"
)
_BULLET = compile_lazily(r"(?m) ^ \ * (?:[-•*]|\d\.) \ ")
_ASKS_FOR_NAMES = compile_lazily(r"\A (?!.*(?:order|respectively)) (?:name|list|what\ are) \b")
_PARENTHESIZED_NAME = compile_lazily(
    r"([A-Za-z][A-Za-z\ -]{1,60}) \ \( ([A-Za-z][A-Za-z\ -]{1,60}) \)"
)
_MAX_PARTS = 12
_MAX_LIST_CHARACTERS = 500
_MAX_NEGATION_DISTANCE = 24
_DIFFERENT = (Reason.MISMATCH, Reason.UNCLEAR_UNIT)


class Part(NamedTuple):
    label: str
    text: str


def normalize_notation(text: str) -> str:
    """Return `text` without the differences in spacing and markup that never change a value."""
    text = re.sub(r"(?<=\d) +(?=\d)", "|", text)
    text = re.sub("[⁰¹²³⁴-⁹⁻⁺]+", r"^\g<0>", text)
    text = re.sub(r"\\[dt](?=frac|binom)", r"\\", unicodedata.normalize("NFKC", text))
    text = re.sub(r"\\(?:long)?rightarrow|\\to\b|[→⟶]|-+>", ">>", text)
    text = re.sub(
        r"\(? *(?:\\[pb]?mod|mod\b) *\{?(\w+)\}? *\)?", r"%\1", text.replace("≡", r"\equiv")
    )
    text = re.sub(r"\A *[a-z] *\\equiv(?=.*%)|\^\{?(\d?[-+−])\}?\Z", r"\1", text.strip())
    text = re.sub(r"\\[lc]?dots", "...", text)
    text = re.sub(r"\\times|\\cdot|[×·]", "*", text.replace("**", "^"))
    text = re.sub(r"\{(\w)\}|(?<=[_^])\{(\w+)\}(?!\w)", lambda group: group[1] or group[2], text)
    return _NOTATION_NOISE.sub("", text).rstrip(".")


def join_parts(reply: CleanedReply, *, require_marker: bool) -> Answer | None:
    """Return the parts of an answer that `reply` boxes one by one, or lists in its last lines."""
    if reply.is_unfinished:
        return None
    spans = list(reply.boxes)
    if len(spans) < 2:
        lines = _LIST.search(reply.lower, len(reply.lower) - _MAX_LIST_CHARACTERS)
        if not lines or (require_marker and not lines["heading"]):
            return None
        spans = [lines.span("items")]
    start, end = spans[0][0], spans[-1][1]
    passage = reply.lower[find_sentence_start(reply.text, start) :]
    doubts = (cues.RETRACTION, cues.REVISION, cues.DELIBERATION, cues.HEDGE, cues.NEXT_PROBLEM)
    is_negated = any(
        cues.NEGATION.search(reply.lower, max(begin - _MAX_NEGATION_DISTANCE, 0), begin)
        for begin, _ in spans
    )
    if is_negated or any(cue.search(passage) for cue in doubts):
        return None
    text = _BULLET.sub("", "\n".join(reply.text[begin:stop] for begin, stop in spans))
    parts = [" ".join(words) for line in text.splitlines() if (words := line.split())]
    half = len(parts) // 2
    is_repeated = half > 1 and parts[:half] == parts[half:]  # in a closing summary
    return Answer("; ".join(parts[:half] if is_repeated else parts), reply.get_span(start, end))


def has_labels_out_of_order(gold: str, text: str) -> bool:
    """Return True if lower-case `text` mentions the labels of `gold` in another order."""
    labels = [part.label for part in split_parts(gold) if part.label]
    mentions = [
        re.search(rf"\b{re.escape(label)}" + r"\b" * (len(label) < 3), text) for label in labels
    ]
    offsets = [mention.start() for mention in mentions if mention]
    return offsets != sorted(offsets)


def split_parts(text: str) -> list[Part]:
    """Split `text` at enumerators, and at commas, semicolons and "and" outside brackets."""
    pieces, start, depth = [], 0, 0
    for separator in _PART_SEPARATOR.finditer(text):
        depth += bool(separator["open"]) - bool(separator["close"])
        if not (depth or separator["open"] or separator["close"]):
            pieces.append(text[start : separator.start()])
            start = separator.end()
    parts = []
    for piece in filter(
        None, (piece.lstrip(" $\r").rstrip(" .$\r") for piece in [*pieces, text[start:]])
    ):
        label = _LABEL.match(piece)
        parts.append(
            Part(label["label"].lower(), piece[label.end() :]) if label else Part("", piece)
        )
    return parts


def split_abbreviation(text: str) -> tuple[str, ...]:
    """Return both names of "adenosine triphosphate (ATP)", or an empty tuple for other text."""
    match = _PARENTHESIZED_NAME.fullmatch(text.strip(" .\n"))
    if match is None:
        return ()
    abbreviation, name = sorted(match.groups(), key=len)
    letters = iter(name.upper())
    is_abbreviation = abbreviation.isupper() and abbreviation[0] == name[0].upper()
    is_subsequence = all(letter in letters for letter in abbreviation)
    return (name, abbreviation) if is_abbreviation and is_subsequence else ()


def compare_parts(text: str, gold: str, compare: Callable[[str, str], Reason]) -> Reason | None:
    """Compare an answer with a gold of several parts, by label if both have the same labels.

    Args:
        text: The answer field.
        gold: The gold.
        compare: Compares one part with the gold's.

    Returns:
        The reason for an accept or a reject, or None if the parts do not decide it.
    """
    gold_parts = split_parts(gold)
    parts = split_parts(text) if 1 < len(gold_parts) <= _MAX_PARTS else []
    if not parts or len(parts) != len(gold_parts):
        return None
    labels, gold_labels = ({part.label for part in side} for side in (parts, gold_parts))
    is_aligned = labels == gold_labels and len(labels) == len(parts)
    if is_aligned:
        parts, gold_parts = sorted(parts), sorted(gold_parts)
    elif "" not in labels | gold_labels and labels != gold_labels:
        return None
    reasons = [compare(a.text, b.text) for a, b in zip(parts, gold_parts, strict=True)]
    if all(reason.verdict is Verdict.ACCEPT for reason in reasons):
        return max(reasons, key=lambda reason: reason is not Reason.MATCH)
    if is_aligned:
        return Reason.MISMATCH if Reason.MISMATCH in reasons else None
    # Without labels the order is uncertain, so a part is wrong only if it matches no gold part.
    is_wrong = any(
        reason is Reason.MISMATCH
        and all(compare(part.text, other.text) in _DIFFERENT for other in gold_parts)
        for part, reason in zip(parts, reasons, strict=True)
    )
    return Reason.MISMATCH if is_wrong else None


def compare_notation(
    text: str, gold: str, question: QuestionText, compare: Callable[[str, str], Reason]
) -> Reason:
    """Compare a complete answer field with a gold that is not one value of a known kind.

    Args:
        text: The answer field.
        gold: The gold.
        question: The question.
        compare: Compares one part with the gold's, for a gold of several parts.
    """
    if text and normalize_notation(text) == normalize_notation(gold):
        return Reason.MATCH
    return (
        compare_parts(text, gold, compare)
        or _compare_unordered_names(text, gold, question)
        or _compare_with_subject(text.strip(" ."), gold, question)
        or Reason.UNPROVEN
    )


def _compare_unordered_names(text: str, gold: str, question: QuestionText) -> Reason | None:
    """Accept the gold's names in another order, if the question asks only to name them."""
    names, gold_names = (sorted(p.text.lower() for p in split_parts(side)) for side in (text, gold))
    return Reason.MATCH if names == gold_names and _ASKS_FOR_NAMES.match(question.request) else None


def _compare_with_subject(name: str, gold: str, question: QuestionText) -> Reason | None:
    """Compare a name with a gold such as "Anna wins the game", if the question names both."""
    sentence = _NAMED_SUBJECT.fullmatch(gold.strip())
    if not (sentence and _ASKS_WHO.search(question.request)) or cues.NEGATION.search(gold):
        return None
    names = set(_PROPER_NAME.findall(question.text))
    if not (
        names >= {name, sentence["name"]}
        and get_stems(sentence["predicate"]) & get_stems(question.request)
    ):
        return None
    return Reason.MATCH if name == sentence["name"] else Reason.MISMATCH
