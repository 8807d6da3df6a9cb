"""Parse golds: extract the answer of a worked solution, and infer or check its kind."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from voirdire.answers import limits
from voirdire.answers.markers import MarkerPriority, find_markers
from voirdire.answers.parts import split_abbreviation, split_parts
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reading import Kind, ReadingContext, get_locale, get_reader
from voirdire.answers.reply import clean_markup, clean_reply
from voirdire.core.errors import InvalidInputError

Gold = str | int | float | Sequence[str | int | float]
ParsedGolds = dict[str, tuple[Any, ...]]  # the parses of each accepted answer

_INFERRED_KINDS = tuple(
    kind for kind in Kind if kind not in (Kind.LITERAL, Kind.CHOICE_SET, Kind.PARTS)
)
_DECLARED_KINDS = {
    Kind.NUMBER: (Kind.NUMBER, Kind.QUANTITY, Kind.EXPRESSION),
    Kind.QUANTITY: (Kind.QUANTITY, Kind.NUMBER, Kind.EXPRESSION),
    Kind.EXPRESSION: (Kind.EXPRESSION,),
}
_MAY_BE_SOLUTION = compile_lazily(r"(?i) \#{4} | \\(?:boxed|fbox) | answer (?:\ is\b|:|>)")
_CALCULATION = compile_lazily(r"\d \ ? [-+*/x×] \ ? \$? [\d.]{1,20} \ ? =")
_SENTENCE_BREAK = compile_lazily(r"[.\n] \s{0,9} [A-Z][a-z]+ \ [a-z]")
_CODE_QUESTION = compile_lazily(
    r"\bdef\ \w+\( | \bassert\ | ``` | \bprint\( | (?i: \b(?:python|javascript|json)\b )"
)
_CODE_TERMS = compile_lazily(
    r"(?i) \b (?:function|string|output|return|print|code|evaluate|literal) | \w\("
)
_QUOTED_TITLE = compile_lazily(r"'[A-Z][A-Za-z\ ]+'")
# Notation that mathematics and prose do not use.
_LITERAL_SYNTAX = compile_lazily(
    r"""(?s) b?'.*' | \[\s*[^,]*\] | \{\} | \(\) | set\(\) | \(.*,\)
      | (?=[(\[{]) .* (?: ['"] | \b(?:True|False|None|true|false|null)\b | \[\] ) .* | \{.*:.*\}"""
)
_LETTER_LIST = compile_lazily(
    r"[(\[]? [A-J] (?: [A-J] | [\s,;&)(、]+ (?:and\ \(?)? [A-J] ){1,9} [)\]]? \.?"
)
_MAY_HAVE_PARTS = compile_lazily(r"\A\(?[ai1]\) | \d [^,;\d]* (?: [,;] | \band\b )")
_SPACED_UNIT = compile_lazily(r"\d \ + [^\W\d]")
_DESCRIPTION = compile_lazily(
    r"""\A [\s$]* (?: \\?[^\W\d_]++ \ ? ){1,2} (?:_\w|_\{[\w\ ]+\})? \ * (?:=|≈|\\approx) \ *
      | ,? \ \(? (?:to\ the\ |due\ )?
        (?: left | right | (?:up|down)(?:wards?)? | (?:in|out)wards? | north | south | east | west )
        \)? \.? \Z"""
)
# "(C) 12"
_OPTION = compile_lazily(
    r"""[\s$]* (?: \( (?P<bracketed>[A-H]) \) | (?P<letter>[A-J]) [.):] ) \ +
    (?P<text> (?!and\b|or\b|.*\b[A-J][.)]) \S .* )"""
)
_NUMERAL_IN_BASE = compile_lazily(r"\$? (?P<digits>\d+) _ (?: \d | \{\d+\} ) \$?")
_LETTER_UNIT = compile_lazily(r"\d \ [a-z] [\s$]* \Z")
_APPROXIMATION = compile_lazily(
    r"(?i) \A (?: [~≈∼] | \\approx | \\sim | approximately | about ) \ * (?=-?\d)"
)


class UnreadableGoldError(Exception):
    """The gold, which is the argument, is a worked solution with no single marked answer."""


def parse_value(text: str, context: ReadingContext) -> tuple[Kind, tuple[Any, ...]]:
    """Return the kind and the parses of `text`, which is a single value such as a gold."""
    return _parse_as_first_kind(text, _INFERRED_KINDS, context) or (Kind.TEXT, ())


def _parse_as_first_kind(
    text: str, kinds: Sequence[Kind], context: ReadingContext
) -> tuple[Kind, tuple[Any, ...]] | None:
    if len(text) > limits.PASSAGE_CHARACTERS:
        raise limits.LimitExceededError
    value = clean_markup(text)
    for kind in kinds:
        if parses := get_reader(kind).parse_gold(value, context):
            return kind, parses
    return None


def parse_golds(
    gold: Gold, context: ReadingContext, declared_kind: Kind | None = None
) -> dict[Kind, ParsedGolds]:
    """Return the parses of each accepted answer, grouped by kind.

    Raises:
        InvalidInputError: The gold is empty, or is not of `declared_kind`.
        UnreadableGoldError: The gold is a worked solution whose answer is not marked.
    """
    answers = [gold] if isinstance(gold, str | int | float) else gold
    golds: dict[Kind, ParsedGolds] = {}
    for answer in answers:
        if text := str(answer).strip():
            # Python writes a float with a point, whatever the locale.
            locale = get_locale("en") if isinstance(answer, float) else context.locale
            gold_context = ReadingContext(context.question, locale)
            for kind, final_text, parses in _parse_gold(text, declared_kind, gold_context):
                golds.setdefault(kind, {})[final_text] = parses
    if not golds:
        raise InvalidInputError("the gold is empty")
    return golds


@lru_cache(maxsize=1024)
def _parse_gold(
    text: str, declared_kind: Kind | None, context: ReadingContext
) -> list[tuple[Kind, str, tuple[Any, ...]]]:
    """Return each kind that the gold may have, with its text and its parses."""
    if declared_kind is Kind.LITERAL or (not declared_kind and _may_be_literal(text, context)):
        from voirdire.answers.literals import Literal, parse_literal

        literal = parse_literal(text)
        if literal or declared_kind:
            # A declared literal without quotes is a string.
            return [(Kind.LITERAL, text, (literal or Literal(text),))]
    if declared_kind is not Kind.TEXT:
        text = _APPROXIMATION.sub("", extract_solution_answer(text))
    if declared_kind is Kind.PARTS or (
        declared_kind in _DECLARED_KINDS and _has_several_parts(text, context)
    ):
        return [(Kind.PARTS, text, ())]
    if declared_kind:
        kinds = _DECLARED_KINDS.get(declared_kind, (declared_kind,))
        if parsed := _parse_declared(text, kinds, context):
            return [(parsed[0], text, parsed[1])]
        raise InvalidInputError(
            f"the gold {text[:60]!r} is not of the declared kind, {declared_kind}"
        )
    if _LETTER_LIST.fullmatch(text) and (
        letters := _parse_as_first_kind(text, [Kind.CHOICE_SET], context)
    ):
        choices = [(Kind.CHOICE_SET, text, letters[1])]
        if not text.isalpha() or set(text) <= set(context.question.options.values()):
            return choices
        if list(text) == sorted(text):  # "AC" may also be a name or a line segment
            return [*choices, (Kind.TEXT, text, parse_value(text, context)[1])]
    return _infer_gold(text, context)


def _infer_gold(text: str, context: ReadingContext) -> list[tuple[Kind, str, tuple[Any, ...]]]:
    cleaned = clean_markup(text).text
    option = _OPTION.fullmatch(cleaned)
    if option and (option["bracketed"] or option["letter"] in context.question.options.values()):
        letter = option["bracketed"] or option["letter"]
        # The reader of choices also knows the text of each option that the question lists.
        as_value = [] if context.question.options else _infer_gold(option["text"], context)
        return [(Kind.CHOICE, letter, (letter,)), *as_value]
    kind, parses = parse_value(text, context)
    if kind not in (Kind.EXPRESSION, Kind.TEXT):
        return [(kind, text, parses)]
    value = _DESCRIPTION.sub("", cleaned)  # "F = 15 N to the right"
    if _SPACED_UNIT.search(value) and (
        quantity := _parse_as_first_kind(value, [Kind.QUANTITY], context)
    ):
        as_product = [(kind, text, parses)] if _LETTER_UNIT.search(text) else []  # y = 2 m
        return [(Kind.QUANTITY, text, quantity[1]), *as_product]
    if _has_several_parts(text, context):
        return [(Kind.PARTS, text, ())]
    if (numeral := _NUMERAL_IN_BASE.fullmatch(text)) and "base" in context.question.request:
        return [(kind, text, parses), *_infer_gold(numeral["digits"], context)]
    if kind is Kind.TEXT and (names := split_abbreviation(text)):
        parse_text = get_reader(Kind.TEXT).parse_gold
        return [(kind, name, parse_text(clean_markup(name), context)) for name in (text, *names)]
    return [(kind, text, parses)]


def _has_several_parts(text: str, context: ReadingContext) -> bool:
    """Return True for values with different units, and for a gold such as "(a) 5 (b) 7"."""
    if not _MAY_HAVE_PARTS.search(text):
        return False
    parts = split_parts(clean_markup(text).text)
    kinds = [parse_value(part.text, context)[0] for part in parts]
    if len(parts) < 2 or text.startswith(("(a)", "a)", "(i)", "(1)")):
        return len(parts) > 1
    has_unit = any(
        kind is Kind.QUANTITY and _SPACED_UNIT.search(part.text)
        for part, kind in zip(parts, kinds, strict=True)
    )
    return has_unit and set(kinds) <= {Kind.NUMBER, Kind.QUANTITY, Kind.EXPRESSION}


def _parse_declared(
    text: str, kinds: Sequence[Kind], context: ReadingContext
) -> tuple[Kind, tuple[Any, ...]] | None:
    if kinds == (Kind.CHOICE,):
        text = f"({text})" if len(text) == 1 else text
    parsed = _parse_as_first_kind(text, kinds, context)
    if not parsed and Kind.EXPRESSION in kinds:
        from voirdire.answers.maths.reader import parse_declared_expression

        is_numeric = any(map(str.isdecimal, text))
        if kinds == (Kind.EXPRESSION,) or is_numeric:
            return Kind.EXPRESSION, parse_declared_expression(clean_markup(text).text, context)
    return parsed


def _may_be_literal(text: str, context: ReadingContext) -> bool:
    question = context.question.original
    if text[0] not in "'\"[({bsN":
        return "assert " in question and ("literal" in question or "== ??" in question)
    if question and _QUOTED_TITLE.fullmatch(text):
        return bool(_CODE_QUESTION.search(question) or _CODE_TERMS.search(question))
    return bool(_LITERAL_SYNTAX.fullmatch(text) or _CODE_QUESTION.search(question))


def extract_solution_answer(text: str) -> str:
    """Return the marked answer of a gold that is a worked solution, or else `text` itself.

    Raises:
        UnreadableGoldError: `text` is a worked solution with no single marked answer.
    """
    if _MAY_BE_SOLUTION.search(text):
        solution = clean_reply(text)
        markers = find_markers(solution)
        strongest = max((marker.priority for marker in markers), default=MarkerPriority.PHRASE)
        answers = {
            solution.text[marker.passage.start : marker.passage.end].strip().rstrip(" ."): marker
            for marker in markers
            if marker.priority == strongest
        }
        if len(answers) > 1 or "" in answers:
            raise UnreadableGoldError(text)
        if answers:
            return answers.popitem()[0]
    if len(text) < limits.SEARCHED_CHARACTERS and _is_unmarked_solution(text):
        raise UnreadableGoldError(text)
    return text


def _is_unmarked_solution(text: str) -> bool:
    """Return True for several sentences with a calculation among them."""
    return len(text) > 60 and bool(_CALCULATION.search(text) and _SENTENCE_BREAK.search(text))
