"""Remove reasoning and markup from a reply, preserving offsets, and split it into sentences."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from voirdire.answers import limits
from voirdire.answers.decision import Span
from voirdire.answers.patterns import build_phrase_regex, compile_lazily, split_words
from voirdire.answers.reasoning import find_answer_spans, may_have_reasoning


class CleanedReply(NamedTuple):
    """A reply with its markup replaced by spaces, so that offsets into the original hold."""

    original: str
    text: str
    lower: str
    offset: int = 0  # of `text` in `original`
    end: int = 0  # of the same part of `original`, before trailing markup was stripped
    boxes: tuple[tuple[int, int], ...] = ()  # what each `\boxed{}` held
    is_unfinished: bool = False  # it ends inside a reasoning block or a box

    def get_span(self, start: int, end: int) -> Span:
        start, end = start + self.offset, end + self.offset
        return Span(start, end, self.original[start:end])

    def restrict(self, start: int, end: int) -> CleanedReply:
        """Return this reply with everything outside `start` to `end` replaced by spaces."""
        text = (" " * start + self.text[start:end]).rstrip()
        boxes = tuple(box for box in self.boxes if start <= box[0] and box[1] <= end)
        return self._replace(text=text, lower=text.lower(), boxes=boxes)


# What follows the end of the assistant's turn is not its reply.
_END_OF_TURN = compile_lazily(
    r"(?<=\S) \s*+ <\| (?:im_start|im_end|endoftext|eot_id|end_of_text|user) \|>"
)
_MENTIONS_BOX = compile_lazily(r"(?i) \b (?:in|within|inside|into|using|use|with) \W* \Z")
_BOX = compile_lazily(r"\\(?:boxed|fbox) (?: \ *\{ | \ +(?P<unbraced>[^\s{$]+) )")
_BRACE = compile_lazily(r"(?<!\\)[{}]")
_CURRENCY_SIGNS = {"pounds": "£", "textsterling": "£", "euro": "€", "yen": "¥", "textdollar": "$"}
_CURRENCY_COMMAND = compile_lazily(rf"\\({'|'.join(_CURRENCY_SIGNS)}) (?![a-z])")
_NOT_PLAIN = compile_lazily(r"[^\x00-\x7fЀ-ӿ]")
_LOOKALIKES = {
    **dict.fromkeys("−–‐‑‒﹣", "-"),
    **dict.fromkeys("⁄∕", "/"),
    **dict.fromkeys("‘’ʼ", "'"),
    **dict.fromkeys("“”«»„", '"'),
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", " "),
    "、": ";",
    "।": ".",
    "٫": ".",
    "٬": ",",
    "º": "°",
    "İ": "I",  # the one letter whose lower case is longer
}
_STYLE_COMMAND = r"""\\ (?:text(?:bf|it|rm)?|math(?:bf|rm|it)|boldsymbol|mbox|operatorname|ce) \ ?
    \{ ( (?: [^{}] | \{[^{}]*+\} )*+ ) \}"""
# Pairs of a substring that a match requires, and the pattern. A captured group is kept.
# Each begins with a plain character, which the engine finds many times faster than a lookbehind.
_MARKUP = [
    (required_text, compile_lazily(source))
    for required_text, source in [
        ("<<", r"<<[^<>\n]{0,200}>>"),  # GSM8K's calculator notes
        ("<", r"</?(?:b|i|u|p|s|em|strong|code|br)> | <\|\w{1,20}\|>"),
        ("<", r"(?i) </?(?:number|value|your\ answer|final\ answer)>"),  # a prompt's placeholder
        ("<", r"<(\$?-?\d[\d.,/]{0,30})>"),  # ...or its brackets, kept around the answer
        ("<", r"(?i) < ( answer: [^<>\n]{1,200} ) >"),
        ("<", r"(?im) < (?<=answer:\ <) (?!answer>) ( \w [^<>\n,]{0,200} ) > (?=\.?\ *$)"),
        ("<analysis>", r"<analysis> [^<]*+ </analysis> (?=\s*\S)"),
        ("~~", r"~~[^~\n]{1,200}~~"),  # struck out
        ("**", r"(?a) \*\* (?: (?<![\w)]\*\*) \** | \**(?![\w(]) )"),  # bold, but not 2**3
        ("*", r"\* (?<![\w)*]\*) ([^\s*](?:[^*\n]{0,80}[^\s*])?) \* (?![\w(])"),
        ("_", r"_ (?<![\w}]_) _? ([^\s_{][^_\n]{0,80}) __? (?![\w{])"),
        ("`", r"```\w* | `"),
        ('":', r"(?<!\\) \\ (?=\\[a-z(){}\[\]])"),  # JSON doubles LaTeX's backslashes
        ("\\\\[", r"(?<=\\\\) \[ [\d.]+ (?:pt|mm|e[mx]) \]"),  # the space after a matrix row
        ("~", r"~ (?: (?<=[{\d]~) | (?=\\[a-z]{4}) ) (?![\d~])"),  # LaTeX's space
        ("\\", _STYLE_COMMAND),
        ("\\", _STYLE_COMMAND),  # one within another
        (
            "\\",
            r"""\\ (?<!\\\\) (?:
                [()\[\];:\ ] | (?=[$%])                     # delimiters, spaces, escapes
              | [,!] (?!\d{3}(?!\d))                        # a thin space, unless it groups digits
              | (?:left|right|[bB]igg?[lr]?|q?quad|displaystyle) (?![a-zA-Z])
              | blacksquare | checkmark | qed
              | (?:begin|end) \{ (?:align|equation|gather) [a-z*]{0,3} \}
            )""",
        ),
    ]
]


_MARKUP_CHARACTER = compile_lazily(r"[<~*_`\\]")


def find_answer_range(original: str) -> tuple[int, int, bool]:
    """Return the offsets of a reply's last part outside its reasoning, and if it is unfinished."""
    if len(original) > limits.REPLY_CHARACTERS:
        raise limits.LimitExceededError
    if not may_have_reasoning(original):
        return max(len(original) - limits.SEARCHED_CHARACTERS, 0), len(original), False
    spans, is_unfinished = find_answer_spans(original)
    start, end = spans[-1] if spans else (0, 0)
    if "<|" in original and (end_of_turn := _END_OF_TURN.search(original, start, end)):
        end = end_of_turn.start()
    return max(start, end - limits.SEARCHED_CHARACTERS), end, is_unfinished


@lru_cache(maxsize=1)  # each kind of gold, and each fallback, reads the same reply
def clean_reply(original: str) -> CleanedReply:
    """Return the last part of a model's reply that is outside its reasoning, without markup."""
    start, end, is_unfinished = find_answer_range(original)
    reply = clean_markup(original, start, end)
    return reply._replace(is_unfinished=True) if is_unfinished else reply


def clean_markup(original: str, start: int = 0, end: int | None = None) -> CleanedReply:
    """Return `original[start:end]` with its markup replaced by spaces."""
    text = original[start:end]
    end = start + len(text)
    if text.isascii() and text.isdecimal():
        return CleanedReply(original, text, text, start, end)
    if not text.isascii():
        text = _NOT_PLAIN.sub(_normalize_character, text)
    for required_text, markup in _MARKUP if _MARKUP_CHARACTER.search(text) else ():
        if required_text in text:
            text = markup.sub(_replace_with_spaces, text)
    boxes: tuple[tuple[int, int], ...] = ()
    is_unfinished = False
    if "box" in text:
        text, boxes, is_unfinished = _remove_boxes(text)
    if "\\" in text:
        text = _CURRENCY_COMMAND.sub(lambda m: _CURRENCY_SIGNS[m[1]].rjust(len(m[0])), text)
    text = text.rstrip()
    return CleanedReply(original, text, text.lower(), start, end, boxes, is_unfinished)


def _remove_boxes(text: str) -> tuple[str, tuple[tuple[int, int], ...], bool]:
    """Return `text` without box commands, the boxes' spans, and whether the last is incomplete."""
    boxes: list[tuple[int, int]] = []
    is_incomplete = False
    for box in reversed(list(_BOX.finditer(text))[-limits.MARKERS :]):
        if box["unbraced"]:
            start, end = box.span("unbraced")
        elif (closer := _find_closing_brace(text, box.end())) is not None:
            start, end = box.end(), closer
            text = f"{text[:end]} {text[end + 1 :]}"
        else:
            is_incomplete |= not boxes
            continue
        text = text[: box.start()].ljust(start) + text[start:]
        contains_other_box = boxes and boxes[0][0] < end
        if not (boxes or text[start:end].strip()):  # an empty last box withdraws the others
            is_incomplete |= not _MENTIONS_BOX.search(text, max(box.start() - 16, 0), box.start())
        elif text[start:end].strip() and not contains_other_box:
            boxes.insert(0, (start, start + len(text[start:end].rstrip())))
    return text, tuple(boxes), is_incomplete


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, start + limits.PASSAGE_CHARACTERS):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


def _normalize_character(match: re.Match[str]) -> str:
    character = match[0]
    if character == "。":  # no space follows it, so only a line break can end the sentence
        return "\n" if match.string[match.end() : match.end() + 1].strip() else "."
    if character in _LOOKALIKES:
        return _LOOKALIKES[character]
    if character.isdecimal():
        return str(int(character))
    # Not all of NFKC, which would turn 2² into 22.
    if unicodedata.decomposition(character).startswith(("<wide>", "<noBreak>", "<compat>")):
        plain = unicodedata.normalize("NFKC", character)
        return plain if len(plain) == 1 else character
    return character


def _replace_with_spaces(match: re.Match[str]) -> str:
    if not match.lastindex:
        return " " * len(match[0])
    return (" " * (match.start(1) - match.start()) + match[1]).ljust(len(match[0]))


# Sentences


class TextRange(NamedTuple):
    """A range of the cleaned text. `marked` means that the reply calls it its answer."""

    start: int
    end: int
    marked: bool = False


_SENTENCE_TERMINATOR = compile_lazily(r"""[\n.!?] (?: (?<=\n) | ["')]? (?=\ (?!=)) )""")
_ABBREVIATIONS = split_words(
    """mr mrs ms dr st mt vs rs jr sq e.g i.e u.s approx ans прим тыс
    jan feb mar apr jun jul aug sep sept oct nov dec"""
)
_ENDS_OF_ABBREVIATIONS = {word[-4:] for word in _ABBREVIATIONS}
# "John F. Kennedy" and "J. K. Rowling", but not "It is B. The rest are wrong."
_INITIAL = compile_lazily(
    r"(?: \b[A-Z][a-z]+\ | \b[A-Z]\.\ ? ) (?<!Option\ ) (?<!Choice\ ) [A-Z]\.$"
)
_SENTENCE_OPENER = compile_lazily(
    r"\ +" + build_phrase_regex("The, Th(?:is|at|en|ere|erefore|us), In, So, It, S?[Hh]e")
)
_NUMBERED = compile_lazily(r"(?: \n\ * [1-9]\d? | \A 1 ) \.\ \Z")
_ABBREVIATION_CONTINUATION = compile_lazily(
    r"(?<=\b[A-Z]\.) \ [A-Z]\. | (?<=\.[a-zA-Z]\.) \ +[a-z]"
)


def _is_abbreviation_period(text: str, stop: int) -> bool:
    """Return True if the period before `stop` ends an abbreviation, an initial or a list number."""
    last = text[max(stop - 5, 0) : stop - 1]
    if len(last) == 4 and last.isalpha() and last.lower() not in _ENDS_OF_ABBREVIATIONS:
        return False  # most sentences end in a longer word than any that follows
    word = text[max(stop - 8, 0) : stop - 1].rpartition(" ")[2].rpartition("\n")[2].lstrip("(")
    is_numbering = word.isdecimal() and _NUMBERED.search(text, max(stop - 8, 0), stop + 1)
    if is_numbering or word.lower() in _ABBREVIATIONS:
        return True
    is_letter = word[-1:].isalpha() and word[-2:-1] in "."
    if not is_letter or _SENTENCE_OPENER.match(text, stop):
        return False
    return bool(
        _INITIAL.search(text, max(stop - 20, 0), stop)
        or _ABBREVIATION_CONTINUATION.match(text, stop)
    )


def find_sentence_end(text: str, position: int) -> int:
    limit = min(position + limits.PASSAGE_CHARACTERS + 1, len(text))
    for match in _SENTENCE_TERMINATOR.finditer(text, position, limit):
        if match[0] != "." or not _is_abbreviation_period(text, match.end()):
            return match.end()
    return limit


def find_sentence_start(text: str, position: int) -> int:
    line = max(text.rfind("\n", 0, position) + 1, position - limits.PASSAGE_CHARACTERS)
    return line if line == position else next(_iter_sentence_starts(text, line, position))


def _iter_sentence_starts(text: str, line: int, end: int) -> Iterator[int]:
    """Yield the offsets at which the sentences of one line start, last first."""
    for match in reversed(list(_SENTENCE_TERMINATOR.finditer(text, line, end))):
        if match[0] != "." or not _is_abbreviation_period(text, match.end()):
            yield match.end()
    yield line


def find_next_sentence(text: str, position: int) -> TextRange:
    """Return the sentence at or after `position`; an empty one at the end of `text`."""
    start = len(text) - len(text[position:].lstrip())
    return TextRange(start, find_sentence_end(text, start))


def iter_sentences_reversed(text: str, start: int, end: int) -> Iterator[TextRange]:
    """Yield the sentences of `text[start:end]`, last first, without surrounding white space."""
    while end > start:
        line = max(text.rfind("\n", start, end) + 1, start)
        for begin in _iter_sentence_starts(text, line, end):
            sentence = text[begin:end]
            if sentence.strip(" \t\r$.}#-*"):
                yield TextRange(end - len(sentence.lstrip()), begin + len(sentence.rstrip()))
            end = begin
        end = line - 1
