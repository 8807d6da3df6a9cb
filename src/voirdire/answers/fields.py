"""The answer field: the text that a reply marks as its final answer, or else all of a short reply.

Only the closing of a reply is read, from the sentence of its first marker.
"""

from functools import lru_cache
from typing import NamedTuple

from voirdire.answers import cues
from voirdire.answers.decision import Reason
from voirdire.answers.markers import (
    AnswerMarker,
    MarkerExtent,
    find_first_keyword,
    find_markers,
)
from voirdire.answers.parts import normalize_notation
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reply import (
    CleanedReply,
    TextRange,
    clean_markup,
    find_answer_range,
    find_sentence_start,
)

_MAX_FIELD_CHARACTERS = 500
_MAX_CACHED_CHARACTERS = 200
_MAX_LABEL_CHARACTERS = 20
_PUNCTUATION = " \t\r\n."
# What may surround a field without qualifying it: a marker's own words, and punctuation.
_NEUTRAL_PREFIX = compile_lazily(
    r"""(?: [\s$#:,.] | \b (?: so | thus | therefore | hence | the | final | correct | answer | is
                             | (?<=\n) a (?=:) ) \b )*+"""
)
_PLAIN_WORDS = compile_lazily(r"[\s$]* (?: [^\W\d]++ \ *+ )+ [\s$.]*")
_CLOSING_DELIMITERS = compile_lazily(r"""(?: [\s$.'"}] | \[/answer\] | </\w+> )*+""")


class AnswerField(NamedTuple):
    closing: CleanedReply
    passage: TextRange
    marker: AnswerMarker | None
    is_undisputed: bool
    """Whether no other marker of its priority has other text, and no other sentence follows."""
    is_bare: bool
    """Whether its sentence has no words that could qualify it."""

    @property
    def text(self) -> str:
        return self.closing.text[self.passage.start : self.passage.end]


def find_field(response: str) -> AnswerField | None:
    """Return the answer field of `response`, or None if it has none or withdraws it."""
    start, end, is_unfinished = find_answer_range(response)
    text = response[start:end]
    lower = text.lower()
    if is_unfinished or len(lower) != len(text):
        return None
    keyword = find_first_keyword(lower)
    if keyword is None and not _is_short_line(text):
        return None
    # Some markers include the line break before them.
    offset = max(find_sentence_start(text, keyword + 1) - 1, 0) if keyword else 0
    is_short = len(text) - offset < _MAX_CACHED_CHARACTERS
    field = (_parse_short_closing if is_short else _parse_closing)(text[offset:])
    if field is None or (offset and not field.marker) or _is_in_doubt(lower, offset):
        return None
    _, cleaned, lower, _, _, boxes, _ = field.closing
    closing = CleanedReply(response, cleaned, lower, start + offset, end, boxes)
    return AnswerField(closing, *field[1:])


def _is_short_line(text: str) -> bool:
    return len(text) <= _MAX_FIELD_CHARACTERS and "\n" not in text.strip()


def _is_in_doubt(lower: str, offset: int) -> bool:
    """Return True if a doubt precedes the closing at `offset`, or the reply poses a new problem."""
    has_heading = lower.count(":") > lower.count(":", offset, offset + _MAX_LABEL_CHARACTERS)
    if (has_heading or "?" in lower or "]" in lower) and cues.NEXT_PROBLEM.search(lower):
        return True
    return bool(cues.UNSURE.search(lower, max(offset - cues.MAX_DOUBT_DISTANCE, 0), offset + 1))


def _parse_closing(text: str) -> AnswerField | None:
    closing = clean_markup(text)
    markers = find_markers(closing)
    marker = select_final_marker(closing, markers)
    if isinstance(marker, Reason) or not (marker or _is_short_line(closing.text)):
        return None
    passage = marker.passage if marker else TextRange(0, len(closing.text))
    if not 0 < passage.end - passage.start <= _MAX_FIELD_CHARACTERS:
        return None
    if marker is None:
        return AnswerField(closing, passage, None, is_undisputed=True, is_bare=True)
    lower = closing.lower
    is_sole = all(
        lower[other.passage.start : other.passage.end].strip(_PUNCTUATION)
        == lower[passage.start : passage.end].strip(_PUNCTUATION)
        for other in markers[:-1]
        if other.priority >= marker.priority
    )
    is_last = bool(_CLOSING_DELIMITERS.fullmatch(lower, passage.end))
    sentence_start = find_sentence_start(closing.text, marker.start)
    if is_last and (
        marker.extent is MarkerExtent.FIELD
        or _NEUTRAL_PREFIX.fullmatch(lower, sentence_start, passage.start)
    ):
        return AnswerField(closing, passage, marker, is_sole, is_bare=True)
    is_last |= marker.extent is MarkerExtent.BOX and bool(
        _PLAIN_WORDS.fullmatch(lower, passage.end)
    )
    has_alternative = cues.OR_WORD.search(lower, max(passage.start - 24, sentence_start))
    is_undisputed = is_sole and is_last and not has_alternative
    return AnswerField(closing, passage, marker, is_undisputed, is_bare=False)


# Rollouts on one question, and numeric answers in general, often end in the same words.
_parse_short_closing = lru_cache(maxsize=4096)(_parse_closing)


def select_final_marker(
    reply: CleanedReply, markers: list[AnswerMarker], *, raw: bool = False
) -> AnswerMarker | Reason | None:
    """Return the marker of the final answer.

    Args:
        reply: The reply.
        markers: All of its markers.
        raw: Compare fields by their original text, in which markup is significant.

    Returns:
        The last marker; None if there is none; or the reason why the last one is not final.
    """
    if reply.is_unfinished:
        return Reason.UNFINISHED
    if not markers:
        return None
    *earlier_markers, last = markers
    if last.passage.end < len(reply.lower) and cues.RETRACTION.search(
        reply.lower, last.passage.end
    ):
        return Reason.RETRACTED
    lead_in = find_sentence_start(reply.text, last.start)
    has_lead_in = (
        last.extent is not MarkerExtent.FIELD and reply.lower[lead_in : last.start].strip()
    )
    if has_lead_in and cues.HEDGE.search(reply.lower, lead_in, last.start):
        return Reason.HEDGED

    def get_text(marker: AnswerMarker) -> str:
        start, end, _ = marker.passage
        return reply.get_span(start, end).text if raw else normalize_notation(reply.text[start:end])

    for earlier in reversed(earlier_markers):
        between = reply.lower[earlier.passage.end : last.start]
        if cues.RETRACTION.search(between) or cues.REVISION.search(between):
            break
        is_peer = earlier.priority >= last.priority and earlier.extent is last.extent
        if is_peer and get_text(earlier).rstrip(" .\n") != get_text(last).rstrip(" .\n"):
            return Reason.SEVERAL_CANDIDATES
    return last
