"""Python and JSON literals, compared with case and type preserved. Nothing is executed."""

import ast
import json
import warnings
from typing import Any, NamedTuple

from voirdire.answers import limits
from voirdire.answers.decision import Answer, Reason, RuleDecision, Span
from voirdire.answers.fields import select_final_marker
from voirdire.answers.markers import AnswerMarker, MarkerExtent, find_markers
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reading import ReadingContext
from voirdire.answers.remainder import is_followed_by_reasoning
from voirdire.answers.reply import CleanedReply

_JSON_KEY_END = compile_lazily(r"""[^:>\]]{0,20} ["'] \s*:\s*""")
_JSON_CONTAINER = compile_lazily(r""" "(?:final_)?answer" \s*:\s* (?=[\[{]) """)
_TAG_CONTENT = compile_lazily(r"(?is) [<\[] \w+ [>\]] (.*?) [<\[] /(?:final_?)?(?:answer|result)")
_LABEL = compile_lazily(
    r"(?is) [^:=\n]{0,40}? (?: [:=] | \b(?:is|be)\b:? | \#{4} | (?=\n) ) (?:\*\*(?=\s))? \s*"
)
_CODE_BLOCK = compile_lazily(r"(?s) ```(?:[a-z]*\n)? (.*?) ```")
_FINAL_CODE_SPAN = compile_lazily(
    r"""(?i) (?: \b(?:returns?|is|be|prints?|outputs?) | : ) [\s*]*
    ( `[^`\n]+` | (?<=returns\ ) '[^'\n]*' ) [*.\s]* \Z"""
)
_WRAPPER = compile_lazily(r"(?s) `(.+)` | \*\*(.+)\*\* | \$(.+)\$")
_LATEX_MARKUP = compile_lazily(r"\\(?:text(?:tt)?|math(?:tt|rm)) \{ ([^{}]*) \} | \\(?=[{}_\ ])")
_ASSERTION = compile_lazily(r"(?s) (?:assert\ +)? \w+\(.*\) \ *==\ * (.+)")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class Literal(NamedTuple):
    value: Any


class LiteralField(NamedTuple):
    """The text that a reply gives as its literal, and its offsets in the original reply."""

    text: str
    start: int
    end: int
    is_json_string: bool = False
    """The quotes were JSON's, so `text` is either the string itself or a literal's source."""
    is_marked: bool = True


def parse_literal(source: str) -> Literal | None:
    """Return the value of a Python or JSON literal, or None if `source` is not one."""
    if len(source) > limits.LITERAL_CHARACTERS:
        raise limits.LimitExceededError
    source = source.strip()
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            tree = ast.parse(source, mode="eval")
        nodes = list(ast.walk(tree))
        # Python discards a comment, which could hold a second answer.
        if tree.body.end_col_offset != len(source.encode().splitlines()[-1]):
            return None
        if any(isinstance(node, ast.Name) and node.id in _JSON_CONSTANTS for node in nodes):
            return Literal(json.loads(source))
        return Literal(ast.literal_eval(tree))
    except SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError:
        return None


def find_literal_field(reply: CleanedReply) -> LiteralField | Reason:
    """Locate the literal in the original text, where markup and punctuation are significant.

    Returns:
        The field, or the reason why the reply has none.
    """
    marker = select_final_marker(reply, find_markers(reply), raw=True)
    if isinstance(marker, Reason):
        return marker
    original, end = reply.original, reply.end
    marker_end = reply.offset + (marker.passage.end if marker else 0)
    if container := _JSON_CONTAINER.search(original, marker_end, end):
        return _read_json_value(original, container.end(), end)
    if marker is not None:
        return _read_marked_field(reply, marker) or Reason.NO_ANSWER
    start = reply.offset
    blocks = list(_CODE_BLOCK.finditer(original, start, end))
    if blocks and not original[blocks[-1].end() : end].strip():
        span = blocks[-1].span(1)
    elif code_span := _FINAL_CODE_SPAN.search(original, max(start, end - 2000), end):
        span = code_span.span(1)
    else:
        return _build_field(original, start, end)._replace(
            is_marked=parse_literal(original[start:end][: limits.LITERAL_CHARACTERS]) is not None
        )
    return _build_field(original, *span)._replace(is_marked=False)


def _read_marked_field(reply: CleanedReply, marker: AnswerMarker) -> LiteralField | None:
    original, end = reply.original, reply.end
    start = reply.offset + marker.start
    if marker.extent is MarkerExtent.BOX:
        start = original.rfind("{", 0, original.find("{", original.rfind("box", 0, start)) + 1) + 1
        end = _find_box_end(original, start, end)
        text = _LATEX_MARKUP.sub(lambda markup: markup[1] or "", original[start:end])
        return LiteralField(text.strip(), start, end)
    if tag := _TAG_CONTENT.match(original, start, end):
        return _build_field(original, *tag.span(1))
    if marker.extent is MarkerExtent.FIELD and (
        key := _JSON_KEY_END.match(original, start + 1, end)
    ):
        return _read_json_value(original, key.end(), end)
    label = _LABEL.match(original, start, end)
    if label is None:
        return None
    if block := _CODE_BLOCK.match(original, label.end(), end):
        return _build_field(original, *block.span(1))
    line_end = original.find("\n", label.end(), end)
    return _build_field(original, label.end(), end if line_end < 0 else line_end)


def _find_box_end(text: str, start: int, end: int) -> int:
    depth = 1
    for index in range(start, end):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if not depth:
            return index
    return end


def _read_json_value(original: str, start: int, end: int) -> LiteralField:
    try:
        value, value_end = json.JSONDecoder(strict=False).raw_decode(original[:end], start)
    except ValueError, RecursionError:  # models also write Python literals inside JSON
        closing_brace = original.rfind("}", start, end)
        return _build_field(original, start, end if closing_brace < 0 else closing_brace)
    if isinstance(value, str):
        return LiteralField(value, start, value_end, is_json_string=True)
    return LiteralField(original[start:value_end], start, value_end)


def _build_field(original: str, start: int, end: int) -> LiteralField:
    """Strip white space, code formatting and an `assert f(x) ==` prefix from a span."""
    text = original[start:end].strip()
    if text.endswith(".") and text[-2:-1] in tuple("`*$'\")]}0123456789"):
        text = text[:-1]
    if block := _CODE_BLOCK.fullmatch(text):
        text = block[1].strip()
    for _ in range(2):
        if wrapper := _WRAPPER.fullmatch(text):
            text = wrapper[wrapper.lastindex or 0]
    if assertion := _ASSERTION.fullmatch(text):
        text = assertion[1]
    start = original.index(text, start)
    return LiteralField(text, start, start + len(text))


def compare_literal(field: LiteralField, gold: Literal) -> tuple[Reason, str | None]:
    """Compare a field with the gold.

    Returns:
        The reason for the verdict, and the field's value in canonical form if it has one.
    """
    parsed = parse_literal(field.text)
    if (
        field.is_json_string and not parsed
    ):  # JSON decoding turns an escape in quotes into a line break
        parsed = parse_literal(field.text.replace("\n", r"\n"))
    if isinstance(gold.value, str) and not (parsed and isinstance(parsed.value, str)):
        # Unquoted text is the string itself, unless it is a literal of another type.
        if field.text == gold.value or (field.text and field.text == repr(gold.value)[1:-1]):
            if field.is_json_string or (field.text and not parsed):
                return Reason.MATCH, format_literal(gold.value)
            return Reason.AMBIGUOUS_FORM, field.text
        if field.is_json_string and field.text.strip() != gold.value.strip():
            return Reason.MISMATCH, format_literal(field.text)
    if parsed is None:
        return Reason.NO_ANSWER, None
    if parsed.value != gold.value:
        is_the_string = field.is_json_string and field.text == gold.value
        if is_the_string:
            return Reason.MATCH, format_literal(gold.value)
        return Reason.MISMATCH, format_literal(parsed.value)
    # Python holds 1, 1.0 and True equal; their canonical forms differ.
    canonical = format_literal(parsed.value)
    return Reason.MATCH if canonical == format_literal(gold.value) else Reason.MISMATCH, canonical


def format_literal(value: object) -> str:
    """Return `repr(value)`, with the items of sets and dictionaries sorted."""
    match value:
        case dict():
            items = (f"{format_literal(key)}: {format_literal(value[key])}" for key in value)
            return f"{{{', '.join(sorted(items))}}}"
        case set() if value:
            return f"{{{', '.join(sorted(map(format_literal, value)))}}}"
        case list():
            return f"[{', '.join(map(format_literal, value))}]"
        case tuple():
            return f"({', '.join(map(format_literal, value))}{',' * (len(value) == 1)})"
        case int() if value.bit_length() > limits.EXACT_BITS:
            raise limits.LimitExceededError
    return repr(value)


def grade_literal(
    reply: CleanedReply, gold_text: str, gold: Literal, context: ReadingContext
) -> RuleDecision:
    """Compare the reply's literal with `gold`, which is written as `gold_text`."""
    field = find_literal_field(reply)
    if isinstance(field, Reason):
        return RuleDecision.from_reason(field)
    reason, value = compare_literal(field, gold)
    if reason is Reason.MATCH and context.require_marker:
        markers = find_markers(reply)
        if not field.is_marked:
            reason = Reason.UNMARKED
        elif markers and is_followed_by_reasoning(reply, markers[-1]):
            reason = Reason.UNFINISHED
    span = Span(field.start, field.end, reply.original[field.start : field.end])
    return RuleDecision.from_reason(reason, gold=gold_text, value=value, span=span)


def read_literal_answer(reply: CleanedReply) -> Answer | None:
    """Return the reply's literal in canonical form, or None if it has none."""
    field = find_literal_field(reply)
    if isinstance(field, Reason):
        return None
    literal = parse_literal(field.text) or (Literal(field.text) if field.is_marked else None)
    span = Span(field.start, field.end, reply.original[field.start : field.end])
    return Answer(format_literal(literal.value), span) if literal else None
