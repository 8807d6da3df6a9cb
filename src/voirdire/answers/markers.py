"""The markers with which a reply points to its answer."""

import re
from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from voirdire.answers import limits
from voirdire.answers.languages import LANGUAGES, Language, build_marker_suffixes, split_table
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reply import CleanedReply, TextRange, find_sentence_end


class MarkerPriority(IntEnum):
    """A marker overrides an earlier one of lower priority."""

    PHRASE = 1  # the answer is 5
    LABEL = 2  # Answer: 5
    FINAL = 3  # \boxed{5}


class MarkerExtent(Enum):
    SENTENCE = auto()  # the rest of the sentence, which may hold the answer
    HEADING = auto()  # the same, but it may be the heading of a calculation
    BOX = auto()  # the answer, within a sentence that may still qualify it
    FIELD = auto()  # a tag or a JSON value, which is read like a reply of its own


class AnswerMarker(NamedTuple):
    start: int
    passage: TextRange
    priority: MarkerPriority
    extent: MarkerExtent


class _MarkerSyntax(NamedTuple):
    keyword: str  # a substring test is much cheaper than a search that fails
    priority: MarkerPriority
    extent: MarkerExtent
    pattern: re.Pattern[str]


def _build_syntaxes(
    priority: MarkerPriority, extent: MarkerExtent, *rows: tuple[str, str]
) -> list[_MarkerSyntax]:
    return [
        _MarkerSyntax(keyword, priority, extent, compile_lazily(source)) for keyword, source in rows
    ]


_QUESTION_REFERENCE = r"(?:\ (?:to|for)\ (?:the|this|your)\ (?:\w+\ )?(?:question|problem))?"
_TAG_CONTENT = r"([^<]{0,2000} (?:<(?![/a-z_]{5})[^<]{0,2000}){0,9}) </"
_JSON_VALUE = r"""\s*:\s* (?: "((?:[^"\\]|\\.){0,2000})" | '([^']{0,2000})'
                            | \[([^\[\]{]{0,2000})\] | ([^\s"'{}\[,]+) )"""
# Markdown headings: "#### 2. Add them", "#### B. Helium", or words with more text below.
_HEADING_TEXT = r"\(?(?:\d+|[a-j])[.):]\ +\w | step\b | \# | [^\W\d]{2}[^\n]{0,200}\n\s*\S"
_SYNTAXES = [
    *_build_syntaxes(
        MarkerPriority.FINAL,
        MarkerExtent.FIELD,
        ("answer>", rf"<(?:final_?)?answer> {_TAG_CONTENT}"),
        ("[/answer]", r"\[answer\] ((?:[^\[]|\[(?!/?answer\])){0,2000}+) \[/answer\]"),
        ('answer"', rf"""final[_\ ]?answer" {_JSON_VALUE}"""),
    ),
    *_build_syntaxes(
        MarkerPriority.LABEL,
        MarkerExtent.FIELD,
        ('answer"', rf"""["_]answer" (?<!final_answer") (?<!wrong_answer") {_JSON_VALUE}"""),
        ("answer'", rf"""['_]answer' {_JSON_VALUE}"""),
        ('"ответ"', rf""" "ответ" {_JSON_VALUE}"""),
    ),
    *_build_syntaxes(
        MarkerPriority.PHRASE,
        MarkerExtent.FIELD,
        ("<result>", rf"<result> {_TAG_CONTENT}"),
        ('"result"', rf"""\A\s*\{{ (?![\s\S]*answer") [\s\S]* "result" {_JSON_VALUE}"""),
    ),
    *_build_syntaxes(
        MarkerPriority.FINAL,
        MarkerExtent.SENTENCE,
        ("final answer", rf"final\ answer {_QUESTION_REFERENCE} \ * (?:is\b|[:=—\n])"),
    ),
    *_build_syntaxes(
        MarkerPriority.FINAL,
        MarkerExtent.HEADING,
        ("####", rf"\#{{4}} (?!\ *(?:{_HEADING_TEXT}))"),
    ),
    *_build_syntaxes(
        MarkerPriority.LABEL,
        MarkerExtent.HEADING,
        ("answer", r"answer (?<!final\ answer) \ * (?: [:=—] | -\ | \n (?<=[\n#\ ]{1}answer\n) )"),
        ("\nans", r"\nans[.:]"),
        ("<answer>", r"<answer> (?![\s\S]{0,2000}</)"),  # a stop sequence takes the closing tag
        ("ответ", r"\bответ \ * (?: [:=—] | -\ | (?=\d) )"),
        ("\na:", r"\na: (?=[^\n]*\Z)"),
    ),
    *_build_syntaxes(
        MarkerPriority.PHRASE,
        MarkerExtent.SENTENCE,
        (
            "answer",
            rf"""answer (?<!final\ answer) {_QUESTION_REFERENCE}
            \ + (?:is|(?:\w+ld|must|will)\ be)\b""",
        ),
        ("correct ", r"correct\ (?:option|choice)\ is\b"),
        ("correct ", r"correct\ (?:option|choice|answer|statement)s\ are\b"),
        ("正", r"(?<![a-z]) (?= [a-j] \ * (?: (?:是|选?项)? 正确 | が正[解し] ) )"),
        ("选", r"(?:故|应|所以|因此|应该|本题) 选择?"),
        ("ответ", r"\bответ(?:ом)? \ + (?:будет|является|равен|это)\b"),
    ),
]


def _build_translated_syntaxes(language: Language) -> Iterator[_MarkerSyntax]:
    label_suffix, phrase_suffix = build_marker_suffixes(language)
    for noun in split_table(language.answer_nouns):
        escaped = re.escape(noun)
        yield _MarkerSyntax(
            noun, MarkerPriority.LABEL, MarkerExtent.HEADING, compile_lazily(escaped + label_suffix)
        )
        yield _MarkerSyntax(
            noun,
            MarkerPriority.PHRASE,
            MarkerExtent.SENTENCE,
            compile_lazily(escaped + phrase_suffix),
        )


_SYNTAXES += [syntax for language in LANGUAGES for syntax in _build_translated_syntaxes(language)]
_GROUPS = [
    (keyword, [syntax for syntax in _SYNTAXES if syntax.keyword == keyword])
    for keyword in dict.fromkeys(syntax.keyword for syntax in _SYNTAXES)
]
_ASCII_GROUPS = [group for group in _GROUPS if group[0].isascii()]
# A dash is a bullet on a line of its own, and otherwise a minus sign.
_LEAD_IN = compile_lazily(r"(?: \n\ *-\ | [\s:] | >\ | \.\.\. )*")
# An answer that is someone else's, an earlier one, or only supposed.
_ATTRIBUTED_PREFIX = compile_lazily(
    rf"""(?: \w's |
        {build_phrase_regex("their, his, her, previous, initial, original, old, wrong, incorrect")}
           | {build_phrase_regex("example, sample")}
           | {build_phrase_regex("if, whether, suppose, assume, assuming, unless, если")}
               (?:\ \w+){{0,2}}
    ) \ +\Z"""
)
_BOX_LABEL = compile_lazily(r"\b [a-z] \ ?= \ * \Z")
_BOX_SEPARATOR = compile_lazily(r"[\ $]* (?: , | ,?[\ $]*(?:and|or) ) [\ $]* (?:[a-z]\ ?=\ *)?")
_EARLIER_ALTERNATIVE = compile_lazily(rf"\d | \w .* {build_phrase_regex('or, and, или')}")


# Without those that contain another, such as "final answer".
_KEYWORDS = [keyword for keyword, _ in _GROUPS if sum(k in keyword for k, _ in _GROUPS) == 1]
_KEYWORDS += ["\\boxed", "\\fbox"]
_ASCII_KEYWORDS = list(filter(str.isascii, _KEYWORDS))


def find_first_keyword(lower: str) -> int | None:
    """Return the offset of the first keyword of any marker, or None."""
    keywords = _ASCII_KEYWORDS if lower.isascii() else _KEYWORDS
    return min((lower.find(keyword) for keyword in keywords if keyword in lower), default=None)


def find_markers(reply: CleanedReply) -> list[AnswerMarker]:
    """Return the last markers of a reply in order, without those that only introduce another."""
    markers = _find_box_markers(reply) if reply.boxes else []
    lower = reply.lower
    for keyword, syntaxes in _ASCII_GROUPS if lower.isascii() else _GROUPS:
        if keyword in lower:
            markers += [marker for syntax in syntaxes for marker in _find_matches(syntax, reply)]
    if len(markers) < 2:
        return markers
    fields = [marker.passage for marker in markers if marker.extent is MarkerExtent.FIELD]
    markers = [m for m in markers if not any(f.start <= m.start < f.end for f in fields)]
    markers = sorted(markers, key=lambda marker: marker.start)[-limits.MARKERS :]
    if not markers:
        return markers
    followers = [*markers[1:], None]
    return [m for m, f in zip(markers, followers, strict=True) if not _is_lead_in(m, f, reply)]


def _find_box_markers(reply: CleanedReply) -> list[AnswerMarker]:
    """Return a marker for each box. Adjacent boxes are one answer with several values."""
    spans: list[tuple[int, int]] = []
    for start, end in reply.boxes:
        if spans and _BOX_SEPARATOR.fullmatch(reply.lower, spans[-1][1], start):
            first_start = spans.pop()[0]
            label = _BOX_LABEL.search(reply.lower, max(first_start - 16, 0), first_start)
            start = label.start() if label else first_start
        spans.append((start, end))
    return [
        AnswerMarker(box[0], TextRange(*box, marked=True), MarkerPriority.FINAL, MarkerExtent.BOX)
        for box in spans
    ]


def _find_matches(syntax: _MarkerSyntax, reply: CleanedReply) -> Iterator[AnswerMarker]:
    lower = reply.lower
    for match in list(syntax.pattern.finditer(lower))[-limits.MARKERS :]:
        if syntax.extent is MarkerExtent.FIELD:
            start, end = match.span(match.lastindex or 0)
        elif _ATTRIBUTED_PREFIX.search(lower, max(match.start() - 30, 0), match.start()):
            continue
        else:
            lead_in = _LEAD_IN.match(lower, match.end())
            start = lead_in.end() if lead_in else match.end()
            end = find_sentence_end(reply.text, start)
        yield AnswerMarker(
            match.start(), TextRange(start, end, marked=True), syntax.priority, syntax.extent
        )


def _is_lead_in(marker: AnswerMarker, follower: AnswerMarker | None, reply: CleanedReply) -> bool:
    """Return True for "the answer is \\boxed{5}", but not "the answer is 5, or the answer is 6"."""
    if follower is None or follower.start >= marker.passage.end:
        return False
    between = reply.lower[marker.passage.start : follower.start]
    return follower.priority > marker.priority or not _EARLIER_ALTERNATIVE.search(between)
