"""The reader of formulas."""

import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from math import gcd

from voirdire.answers import limits
from voirdire.answers.decision import Reason
from voirdire.answers.maths.comparison import (
    Formula,
    canonicalize_structure,
    compare_scalars,
    compare_trees,
    evaluate_constant,
    is_solved,
    remove_label,
    simplify_to_rational,
)
from voirdire.answers.maths.evaluation import normalize_formula
from voirdire.answers.maths.syntax import (
    FormulaSyntaxError,
    Node,
    build_node,
    build_number,
    format_formula,
    is_prose,
    parse_formula,
    tokenize,
)
from voirdire.answers.numbers.quantities import (
    Quantity,
    compare_quantities,
    read_unit,
    select_unit,
)
from voirdire.answers.numbers.reader import QUANTITIES, parse_quantity
from voirdire.answers.numbers.units import DEGREE, PERCENT, convert_amount
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import Candidate, KindReader, ReadingContext
from voirdire.answers.reply import CleanedReply, TextRange, clean_markup, iter_sentences_reversed

_WORD = re.compile(r"(?<![\\a-zA-Z])(?<!\\begin\{)(?<!\\end\{)[^\W\d_²³π]{2,}|: ")
_LOOKS_LIKE_MATHS = re.compile(
    r"[\d\\=+^<>π√∞∅≤≥≠]|\bpi\b|\b[a-z] ?[-*/] ?[a-z]\b|\w\*\w|[∛∜ħℏ①-⑨]|\btg\b|\|[a-z]\|"
)
# R2-D2, 3M, C++, 1707-1778
_LOOKS_LIKE_NAME = re.compile(
    r"#?[nN]/[aA]|[A-Z][A-Za-z]*[ -]?\d[\w-]*|"
    r"\d+[A-Z]\w*|\w+\+\+|\d[\d.]* ?- ?\d[\d.]*(?: +[^\W\d]+|%)?"
)
_LATEX = re.compile(r"\\[a-zA-Z]{2}|[=^]|<sup>")
_LAST_WORDS = re.compile(r"(?<! ) ++(?:(?:square|cubic) +)?[^\W\d_]{2,}+(?: *\^\{?[23]\}?)?\Z")
_EDGE = " \t\r\n$.,:;?\"'"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_UNSPACED_LIST = re.compile(r"-?\d+(?:,(?!0\d)\d+)+")
_ORDINAL = re.compile(r"(\d+)(?:st|nd|rd|th)(?: +[A-Za-z]+)?")
_EMPTY_SET = re.compile(r"(?i)no (?:real )?solutions?|(?:the )?empty set|all real numbers")
_UNIT_GAP = re.compile(r"(?<=\S) {4,}+(?=\S)")  # left by \text or \mathrm
_POWER_OF_TEN = re.compile(r"[-\d. *]*?(?:10 ?(?:\^|\*\*) ?[{(]?|1e)-?\d+[})]?(?= )")
_SPACED_SYMBOL = re.compile(r"\d +[a-zA-Z]{2}")
_ASKS_TO_REWRITE = re.compile(r"convert|decimal|reduce|simplif|lowest|percent")
_QUALIFIED = re.compile(
    r"""\bfor\ +all\ +[a-z] (?:\ *\\in\ *\\mathbb\ *\{?[A-Z]\}?)? (?![a-z])
      | [,(] \ * n \ *=\ * (?:\d\ *,\ *){2,4} (?:\\[lc]?dots|\.{3}|…) \ *\)? \ *\Z
      | (?:,\ *+)?
        (?: \bfor\ +(?:all|any|some|every) | \bwhere\ +\$?[a-zC]\$?\ +is\ +(?:an?y?|some) )
        \ + (?:positive\ +|arbitrary\ +)? (?:integer|real\ +number|real|constant)s?
        (?:\ +\$?[a-z]\$?)? \ *\Z
      | (?: [,(] | \b(?:for|where) ) \ * [a-cCkmn] \ * (?:\\in|∈)
        \ * (?:\\mathbb\ *(?:\{[ZR]\}|[ZR])|[ZRℤℝ]) \ *\)? \ *\Z""",
    re.VERBOSE,
)


def _parse_expression(text: str, context: ReadingContext) -> Formula | Quantity | None:
    text = _QUALIFIED.sub("", text)
    unit_context = context._replace(expects_unit=bool(_SPACED_SYMBOL.search(text)))
    quantities = parse_quantity(clean_markup(text), unit_context)
    if quantities and _UNSPACED_LIST.fullmatch(text):
        return Formula(parse_formula(text.replace(",", ", ")), as_decimal=quantities[0])
    if quantities and not re.search(r"\d *[a-z]\Z", text):  # 4s and 2m are products here
        return quantities[0]
    unit = None
    if (last := _LAST_WORDS.search(text)) and (
        named := read_unit(last[0].lower(), 0, len(last[0]))
    ):
        text, unit = text[: last.start()], named[0]
    elif "{" not in text[(gap := _find_unit_gap(text)) :].partition("^")[0] and gap:
        named = select_unit(read_unit(text.lower(), gap, len(text)), text, gap, len(text))
        if named and not text[named[1] :].strip():
            text, unit = text[:gap], named[0]
    try:
        return Formula(parse_formula(text), unit)
    except FormulaSyntaxError:
        return None


def _find_unit_gap(text: str) -> int:
    if power := _POWER_OF_TEN.match(text):
        return power.end()
    gap = _UNIT_GAP.search(text)
    return gap.start() if gap else 0


def parse_declared_expression(text: str, context: ReadingContext) -> tuple[Formula | Quantity, ...]:
    """Parse a gold that is declared to be an expression, whatever it looks like."""
    return (_parse_expression(text, context) or _build_unparsed(text),)


def _build_unparsed(text: str) -> Formula:
    """Wrap notation that the parser does not support, so that it still matches itself."""
    plain = re.sub(r"\\[dt]frac", r"\\frac", text).replace("$", " ")
    return Formula(Node("text", text=" ".join(plain.split())))


def _parse_expression_gold(
    gold: CleanedReply, context: ReadingContext
) -> tuple[Formula | Quantity, ...]:
    start, end = _trim_span(gold.text, 0, len(gold.text))
    text = gold.text[start:end]
    if _DECIMAL_COMMA.fullmatch(text):
        return (
            Formula(
                parse_formula(text), as_decimal=next(iter(parse_quantity(gold, context)), None)
            ),
        )
    if _ORDINAL.fullmatch(text) and "which" in context.question.request:
        text = _ORDINAL.sub(r"\1", text)
    is_maths = (
        _LOOKS_LIKE_MATHS.search(text) or _EMPTY_SET.fullmatch(text) or re.fullmatch("[a-z]", text)
    )
    if not is_maths or _LOOKS_LIKE_NAME.fullmatch(text):
        return ()
    if value := _parse_expression(text, context):
        return (value,)
    return (_build_unparsed(text),) if _LATEX.search(text) else ()


def _scan_expressions(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    """Return the passage if it is one formula, or else the formulas between its words."""
    start, end = _trim_span(reply.text, passage.start, passage.end)
    if start == end:
        return []
    is_entire_field = passage.marked or passage.end - passage.start >= len(reply.text.strip())
    if is_entire_field and (value := _parse_expression(reply.text[start:end], context)):
        return [Candidate(start, end, (value,))]
    candidates = []
    for begin, stop in _split_expressions(reply.text, TextRange(start, end)):
        text = reply.text[begin:stop]
        is_complete = (begin, stop) == (start, end) and _LATEX.search(text)
        value = _parse_expression(text, context) or (_build_unparsed(text) if is_complete else None)
        candidates.append(Candidate(begin, stop, (value,) if value else ()))
    return candidates


def _split_expressions(text: str, passage: TextRange) -> list[tuple[int, int]]:
    """Return the spans of mathematical notation between the words of a passage."""
    start, end, _ = passage
    words = [w for w in _WORD.finditer(text, start, end) if w[0] == ": " or is_prose(w[0])]
    edges = [start, *(edge for word in words for edge in word.span()), end]
    spans = (_trim_span(text, *span) for span in zip(edges[::2], edges[1::2], strict=True))
    return [span for span in spans if _LOOKS_LIKE_MATHS.search(text[span[0] : span[1]])]


def _trim_span(text: str, start: int, end: int) -> tuple[int, int]:
    inner = text[start:end]
    start += len(inner) - len(inner.lstrip(_EDGE.replace(".", "")))
    return start, max(start, end - len(inner) + len(inner.rstrip(_EDGE)))


def _convert_to_formula(value: Formula | Quantity) -> Formula:
    if isinstance(value, Formula):
        return value
    if value.unit in (DEGREE, PERCENT):
        return Formula(build_node(value.unit.symbol, build_number(value.amount)))
    return Formula(build_number(value.amount), value.unit)


def _compare_expressions(
    value: Formula | Quantity, gold: Formula | Quantity, context: ReadingContext
) -> Reason:
    is_gold_list = isinstance(gold, Formula) and gold.tree.op in ("list", "or", "set")
    if isinstance(value, Formula) and value.as_decimal and not is_gold_list:
        value = value.as_decimal
    if (
        isinstance(value, Formula)
        and isinstance(gold, Quantity)
        and value.tree.op not in ("°", "%")
    ):
        amount = evaluate_constant(remove_label(value.tree))
        reason = amount and compare_quantities(Quantity(amount, value.unit), gold, context)
        if reason is Reason.ROUNDS_TO_GOLD:
            return reason
    if isinstance(value, Quantity) and isinstance(gold, Formula) and gold.as_decimal:
        as_list = compare_trees(_convert_to_formula(value).tree, gold.tree, context)
        as_number = compare_quantities(value, gold.as_decimal, context)
        return as_list if as_number is Reason.MISMATCH else as_number
    if isinstance(value, Quantity) and isinstance(gold, Quantity):
        return compare_quantities(value, gold, context)
    value, gold = _convert_to_formula(value), _convert_to_formula(gold)
    if value.unit and gold.unit:
        value, gold = (side._replace(tree=remove_label(side.tree)) for side in (value, gold))
    if value.unit and gold.unit and value.unit != gold.unit:
        scale = convert_amount(Fraction(1), value.unit, gold.unit)
        has_offset = convert_amount(Fraction(0), value.unit, gold.unit) != 0
        if scale is None or has_offset or not value.tree.is_scalar:
            return Reason.UNCLEAR_UNIT
        value = Formula(build_node("*", build_number(scale), value.tree), gold.unit)
    if "text" in (value.tree.op, gold.tree.op):
        is_same = value.tree.text.replace(" ", "") == gold.tree.text.replace(" ", "")
        return Reason.MATCH if is_same and value.tree.op == gold.tree.op else Reason.UNPROVEN
    reason = compare_trees(value.tree, gold.tree, context)
    # The other side's letters may be a unit that was parsed as variables.
    has_unparsed_unit = (value.unit and gold.has_variables) or (gold.unit and value.has_variables)
    is_unclear = reason is Reason.MISMATCH and has_unparsed_unit and value.unit != gold.unit
    return Reason.UNCLEAR_UNIT if is_unclear else reason


def _format_expression(value: Formula | Quantity, context: ReadingContext) -> str:
    if isinstance(value, Formula) and value.as_decimal:
        return re.sub(", ", ",", format_formula(value.tree))
    if isinstance(value, Quantity):
        return QUANTITIES.format_value(value, context)
    tree = normalize_formula(canonicalize_structure(value.tree, context))
    if tree.op != "number" and tree.is_scalar and not tree.variables:
        tree = simplify_to_rational(tree) or tree
    symbol = value.unit.symbol if value.unit else ""
    is_word = len(symbol) > 1 and symbol.isalpha() and symbol.islower()
    return format_formula(tree) + (symbol and (f" {symbol}" if is_word else rf" \text{{{symbol}}}"))


def _is_not_in_question(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    notation = reply.lower[candidate.start : candidate.end].replace(" ", "")
    return notation not in context.question.lower.replace(" ", "")


def _is_predicate(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return bool(
        re.search(
            r"\b(?:is|are|equals|be|gives|yields|get|obtain|find)[\s:$]*\Z",
            reply.lower[passage.start : candidate.start],
        )
    )


def is_valid_derivation(left_sides: str, result: str, context: ReadingContext) -> bool:
    """Return False if `left_sides = result` is false, or is an equation that is not yet solved."""
    for side in left_sides.split("="):
        try:
            tree, result_tree = parse_formula(side), parse_formula(result)
        except FormulaSyntaxError:
            continue
        if not tree.variables:
            is_comparable = tree.is_scalar and result_tree.is_scalar and not result_tree.variables
            if is_comparable and compare_scalars(tree, result_tree, context) is Reason.MISMATCH:
                return False
        elif tree.op in ("+", "^") or (tree.op == "*" and tree.args[0].op == "number"):
            requested = re.escape("".join(side.split()).strip("$").lower()) + "(?![=+-])"
            if not re.search(requested, "".join(context.question.request.split())):
                return False
    return True


_OPERATOR_SIGNS = {"plus": "+", "minus": "-", "times": "*", "multiplied by": "*", "divided by": "/"}
_OPERATOR_WORD = compile_lazily(
    rf"(?<=\d\ ) {build_phrase_regex(', '.join(_OPERATOR_SIGNS))} (?=\ \d)"
)


def is_question_restated(text: str, gold_texts: Sequence[str], context: ReadingContext) -> bool:
    """Return True if `text` is closer to an expression of the question than to the gold's form.

    A question that contains an expression equal to its gold asks to evaluate or rewrite it.
    """
    try:
        return _is_closer_to_question(text, gold_texts, context)
    except limits.LimitExceededError:
        return False


def _is_closer_to_question(text: str, gold_texts: Sequence[str], context: ReadingContext) -> bool:
    tokens = _count_tokens(text)
    gold_distance = min(_get_distance(tokens, _count_tokens(gold)) for gold in gold_texts)
    value = _parse_expression(text, context)
    if not (value and gold_distance):
        return False
    if isinstance(value, Formula) and value.tree.op == "chain" and is_solved(value.tree):
        return False
    if isinstance(value, Quantity):
        terms = [int(token) for token in tokens.elements() if token.isdecimal()]
        is_reduced = len(terms) != 2 or gcd(*terms) == 1
        if is_reduced and not _ASKS_TO_REWRITE.search(context.question.lower):
            return False
    question = clean_markup(
        _OPERATOR_WORD.sub(
            lambda word: _OPERATOR_SIGNS[" ".join(word[0].split())], context.question.text
        )
    )
    for sentence in islice(
        iter_sentences_reversed(question.text, 0, len(question.text)), limits.SENTENCES
    ):
        if sentence.end - sentence.start > limits.PASSAGE_CHARACTERS:
            continue
        for start, end in _split_expressions(question.text, sentence):
            source = question.text[start:end]
            source_tokens = _count_tokens(source)
            distance = _get_distance(tokens, source_tokens)
            is_closer = distance < gold_distance and distance <= source_tokens.total()
            if source_tokens.total() > 1 and is_closer:
                expression = _parse_expression(source, context)
                if expression and _compare_expressions(expression, value, context) is Reason.MATCH:
                    return True
    return False


def _count_tokens(text: str) -> Counter[str]:
    try:
        tokens = tokenize(re.sub(r"(?<=frac)(\d)(\d)", r"{\1}{\2}", text))
    except FormulaSyntaxError:
        return Counter()
    return Counter("/" if token == "frac" else token for token in tokens if token not in "{}()*.")


def _get_distance(first: Counter[str], second: Counter[str]) -> int:
    return (first - second).total() + (second - first).total()


FORMULAS = KindReader[Formula | Quantity](
    _parse_expression_gold,
    _scan_expressions,
    _compare_expressions,
    _format_expression,
    [_is_predicate, _is_not_in_question],
)
