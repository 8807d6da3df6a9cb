"""Find quantities in text, each a sign, an amount, a scale and a unit, and compare them exactly."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import ROUND_HALF_UP
from decimal import Context as DecimalContext
from fractions import Fraction
from functools import lru_cache
from math import log10
from typing import NamedTuple

from voirdire.answers.decision import Reason, Verdict
from voirdire.answers.languages import (
    OTHER_SCALE_WORDS,
    SCALE_WORDS,
    SPACED_WORD_CHARACTER,
    find_cjk_numerals,
    find_latin_numerals,
)
from voirdire.answers.numbers.numerals import (
    DIGIT_SCALES,
    SCALES,
    WORD_VALUES,
    count_decimal_places,
    find_amounts,
    find_number_words,
    format_number,
)
from voirdire.answers.numbers.units import (
    CURRENCY_SIGNS,
    DEGREE,
    PERCENT,
    UNIT_OPENERS,
    UNITS,
    Unit,
    convert_amount,
    get_units_of_dimension,
    is_physical,
    read_cjk_unit,
    scan_physical_unit,
)
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import Candidate, QuestionText, ReadingContext


class Quantity(NamedTuple):
    amount: Fraction
    unit: Unit | None = None
    counted_noun: str = ""  # what it counts, when that is not a unit: "apples"
    significant_digits: int = 0  # as written; set for a decimal gold only

    def convert_to(self, unit: Unit) -> Fraction:
        return self.amount * self.unit.size / unit.size if self.unit else self.amount


_PREFIX = compile_lazily(
    rf"""(?: (?: (?<=approx) | (?<!{SPACED_WORD_CHARACTER}|[)\]}}%-]) ) (?<![\d)]\ )
             (?P<minus>-|minus\ |negative\ |минус\ )
           | (?: (?<==\ ) | (?<![^=]) ) \+
           | (?P<spaced_minus>
                 (?: (?<=is\ ) | (?<=[:=]\ ) ) -\ |
                 (?: (?<!正)[负負] | 零下 | マイナス | 마이너스 | 영하 ) \ ?
               | (?: (?<=\best\ ) | (?<=\bes\ ) | (?<=:\ ) ) (?:moins|menos)\ ) )?
    (?: (?:\bus|\br(?=\$))? (?P<currency>[{CURRENCY_SIGNS}]) \ * (?P<inner_minus>-)? )? \Z"""
)
_PREFIX_ENDS = (
    *("-", "+", "minus", "negative", "минус", "moins", "menos", "负", "負", "零下", "マイナス"),
    *("마이너스", "영하"),
    *CURRENCY_SIGNS,
)
_CLOSING_DOLLAR = compile_lazily(r"[^$\n]{0,80} \$ (?!\ ?\.?\d)")
_SCALE = compile_lazily(r"(k|к|bn|mln)\b | \ +([^\W\d]+)")
_SCALES: dict[str, int | Fraction] = (
    DIGIT_SCALES
    | SCALE_WORDS
    | OTHER_SCALE_WORDS
    | {
        "k": 1000,
        "к": 1000,
        "mln": 10**6,
        "bn": 10**9,
    }
)
_MAX_SCALE = 10**40
_UNIT_NAME = compile_lazily(
    r"""\$?\ * (?:
        (?P<degree> (?:\{\ *\})? \^\ *\{?\ *\\circ\ *\}? | ° ) (?:\ *(?P<scale>[cf])\b)?
      | (?P<sign> [%‰¢€₽℃℉] )
      | (?P<words> (?P<first>[^\W\d_]+) (?:[./]?\ ?[^\W\d_]+){0,2} (?:\ *\^(?:[23]|\{[23]\}))? )
    )"""
)
_WORD_END = compile_lazily(r"[^\W_]\b\}?")
_PER = compile_lazily(r"/[^\W\d_]+ (?:\^\d)?")
_UNKNOWN_SUFFIX = compile_lazily(r"\ */\ *[^\W\d_]+ | \^\S+")
_TABLE_SPELLINGS = {
    "m",
    "mm",
    "nm",
    "ms",
    "mg",
    "ml",
    "mL",
    "mi",
    "min",
    "m/s",
    "m^2",
    "m^3",
    "m²",
    "m³",
}
_FRACTION_ARTICLE = compile_lazily(r"(?:\ of)?\ an?(?=\ )")  # half an hour
_COUNTED_NOUN = compile_lazily(
    r"\ + (?!plus|times|does|was|has) ([a-z]{2,}[^\Wsiu]s\b | [a-z](?=\.?$))"
)
# Where a unit is expected, any word but a function word may be an unknown one.
_ANY_NOUN = compile_lazily(
    r"\ +"
    + "(?!{})".format(
        build_phrase_regex(
            """in, on, at, of, for, to, by, and, or, is, are, was, as, so, because, since, when,
            which, with, from, after, each, total, left, more, now, altogether, plus, times"""
        )
    )
    + r"([^\W\d_]+)"
)
_COINS = compile_lazily(r"quarter | coin")
_ONE_UNIT_AND = compile_lazily(r"\b an?\ ([a-z]+)\ and\ \Z")  # an hour and 20 minutes
_OUT_OF = compile_lazily(r"(?:\ (?:chances?|шанс\w*))? \ (?:out\ of|из|over|in)\ ")
_BELOW_ZERO = compile_lazily(
    r"\ (?:gra\w+\ |degrés\ )? (?:below\ zero|bajo\ cero|unter\ null|sous\ zéro|sotto\ zero)"
)
# "She sold 3 out of 4" and "3 out of 4 apples" count something, and give no share.
_COUNTS_BEFORE = compile_lazily(r"[^\W\d]{2} (?<!\bis) (?<!\bbe) (?<!\bof) (?<!\bor) \ \Z")
_COUNTS_AFTER = compile_lazily(r"\ + (?!chance|probab) [^\W\d]")
_AND = compile_lazily(r",? \ + (?:and\ +|и\ +)?")


def find_quantities(
    lower: str, start: int, end: int, context: ReadingContext, text: str = ""
) -> list[Candidate]:
    """Return the quantities in `lower[start:end]`. `text` has the case that tells mW from MW."""
    amounts = find_amounts(lower, start, end, context.locale.decimal_mark)
    if len(amounts) == 1 and amounts[0][:2] == (start, end):
        return [Candidate(start, end, tuple(map(Quantity, amounts[0].parses)))]
    if not context.literal:
        amounts += find_number_words(lower, start, end)
        amounts += _find_translated_numerals(lower, start, end)
        amounts.sort(key=lambda amount: (amount.start, -amount.end))
    candidates: list[Candidate] = []
    for amount in amounts:
        min_offset = candidates[-1].end if candidates else start
        if amount.start < min_offset:
            continue  # the "million" of "3 million"
        candidate = _apply_affixes(lower, text or lower, amount, min_offset, end, context)
        previous = _find_implicit_one(lower, min_offset, candidate) or (
            candidates[-1] if candidates else None
        )
        joined = _join_quantities(lower, previous, candidate, context) if previous else None
        if joined and candidates and previous is candidates[-1]:
            candidates.pop()
        candidates.append(joined or candidate)
    return candidates


def _find_translated_numerals(lower: str, start: int, end: int) -> list[Candidate]:
    passage = lower[start:end]
    numerals = [] if passage.isascii() else find_cjk_numerals(lower, start, end)
    if any(map(str.isdecimal, passage)):  # beside digits, 两年 and 三箱 are not the answer
        numerals = [n for n in numerals if any(map(str.isdecimal, lower[n[0] : n[1]]))]
    numerals += find_latin_numerals(lower, start, end)
    return [
        Candidate(left, right, () if value is None else (value,)) for left, right, value in numerals
    ]


def _apply_affixes(
    lower: str,
    text: str,
    amount: Candidate,
    min_offset: int,
    max_offset: int,
    context: ReadingContext,
) -> Candidate:
    """Extend `amount` with its sign, currency, scale word, unit or counted noun."""
    start, end, values = amount
    factor: int | Fraction = 1
    unit = None
    if lower[max(min_offset, start - 12) : start].rstrip().endswith(_PREFIX_ENDS) and (
        prefix := _PREFIX.search(lower, max(min_offset, start - 12), start)
    ):
        start = prefix.start()
        factor = -1 if prefix["minus"] or prefix["spaced_minus"] or prefix["inner_minus"] else 1
        # In $5 m$ the signs are LaTeX's.
        if prefix["currency"] and not _CLOSING_DOLLAR.match(lower, end, max_offset):
            unit = UNITS[prefix["currency"]]
    while (scale := _SCALE.match(lower, end, max_offset)) and -_MAX_SCALE < factor < _MAX_SCALE:
        word = scale[1] or scale[2]
        is_kelvin = text[scale.end() - 1] == "K" and (scale[2] or context.expects_unit)
        if word not in _SCALES or (word == "k" and is_kelvin and not unit):
            break
        # "How many dozens?" is answered by the 2 of "2 dozen".
        phrases = f"how many {word.rstrip('s')}", f"in {word.rstrip('s')}s"
        is_requested = any(phrase in context.question.request for phrase in phrases)
        factor, end = factor * (1 if is_requested else _SCALES[word]), scale.end()
    article = (
        _FRACTION_ARTICLE.match(lower, end, max_offset)
        if values and values[0].denominator > 1
        else None
    )
    named = read_unit(lower, article.end() if article else end, max_offset)
    if context.expects_unit and not unit:
        named = select_unit(named, text, end, max_offset) or read_cjk_unit(lower, end, max_offset)
    if named:
        if unit and lower[end : named[1]].strip() == "m":  # $5m
            factor, end = factor * 10**6, named[1]
        elif not unit or named[0].dimension == unit.dimension or unit.symbol == "usd":
            unit, end = named
    if below_zero := _BELOW_ZERO.match(lower, end, max_offset):
        factor, end = -factor, below_zero.end()
    noun_pattern = _ANY_NOUN if context.expects_unit else _COUNTED_NOUN
    counted_noun = None if unit else noun_pattern.match(lower, end, max_offset)
    amounts = values if factor == 1 else [value * factor for value in values]
    if counted_noun and counted_noun[1] == "quarters" and not _COINS.search(context.question.lower):
        amounts = [*amounts, *(amount / 4 for amount in amounts)]  # three coins, or 3/4
    return Candidate(
        start,
        end,
        tuple(Quantity(a, unit, counted_noun[1] if counted_noun else "") for a in amounts),
    )


def read_unit(lower: str, start: int, end: int) -> tuple[Unit, int] | None:
    """Return the longest unit of the table at `start`, and the offset after it."""
    name = _UNIT_NAME.match(lower, start, end)
    if name is None:
        return None
    if name["degree"]:
        return (UNITS[f"°{name['scale']}"] if name["scale"] else DEGREE), name.end()
    if name["sign"]:
        return UNITS[name["sign"]], name.end()
    begin = name.start("words")
    if name["first"] not in UNIT_OPENERS:
        return None
    for word in reversed(list(_WORD_END.finditer(lower, begin, name.end()))):
        if unit := UNITS.get(lower[begin : word.end()].replace("  ", "").replace(" ^", "^")):
            if per := _PER.match(lower, word.end(), end):  # a rate that the table lacks
                symbol = unit.symbol + per[0]
                return Unit(symbol, symbol, Fraction(1)), per.end()
            return unit, word.end()
    return None


def select_unit(
    named: tuple[Unit, int] | None, text: str, start: int, end: int
) -> tuple[Unit, int] | None:
    """Return the scientific unit at `start`, unless `named`, from the table, is the same unit."""
    start += text.startswith("$", start)
    scanned = scan_physical_unit(text, start, end)
    if scanned is None:
        return named
    symbol, unit_end = scanned
    written = text[start:unit_end].strip()
    if named and named[1] >= unit_end and named[0].dimension != named[0].symbol:
        # The table ignores case, which is wrong only for a prefix: mS, Mg, mHz.
        is_prefixed = len(written) <= 3 and written[0] in "mMn" and written not in _TABLE_SPELLINGS
        if named[1] > unit_end or not (is_prefixed or written in ("M", "S", "H", "G", "Nm")):
            return named
    if unit_end - start == 1 and written.islower():
        return named  # a variable, as in 2u
    if suffix := _UNKNOWN_SUFFIX.match(text, unit_end, end):
        return Unit(symbol + suffix[0], symbol + suffix[0], Fraction(1)), suffix.end()
    return Unit(symbol, symbol, Fraction(1), is_scientific=True), unit_end


def _find_implicit_one(lower: str, min_offset: int, candidate: Candidate) -> Candidate | None:
    if not lower.endswith(" and ", min_offset, candidate.start):
        return None
    one = _ONE_UNIT_AND.search(lower, max(min_offset, candidate.start - 20), candidate.start)
    if one is None or one[1] not in UNITS:
        return None
    return Candidate(one.start(), one.end(1), (Quantity(Fraction(1), UNITS[one[1]]),))


def _join_quantities(
    lower: str, left: Candidate, right: Candidate, context: ReadingContext
) -> Candidate | None:
    """Join two parts of one quantity: "3 out of 4", "2 hours and 30 minutes", "2 and a half"."""
    if len(left.parses) != 1 or len(right.parses) != 1:
        return None
    first: Quantity = left.parses[0]
    second: Quantity = right.parses[0]
    between = lower[left.end : right.start]
    if _OUT_OF.fullmatch(between) and not first.unit and not second.unit and second.amount:
        is_count = _COUNTS_AFTER.match(lower, right.end) or (
            between != " over " and _COUNTS_BEFORE.search(lower, max(left.start - 9, 0), left.start)
        )
        is_year = between == " in " and second.amount > 1000
        share = () if context.literal else (Quantity(first.amount / second.amount),)
        return None if is_count or is_year else Candidate(left.start, right.end, share)
    if not _AND.fullmatch(between) or first.amount < 1:
        return None
    if first.unit and second.unit:
        is_finer = first.unit.dimension == second.unit.dimension and second.unit != first.unit
        part = second.convert_to(first.unit) if is_finer else 0
    else:
        part = second.amount if between == " and " and lower[right.start].isalpha() else 0
    total = Quantity(first.amount + part, first.unit or second.unit)
    return Candidate(left.start, right.end, (total,)) if 0 < part < 1 else None


# The numbers that a question gives, and the unit that it requests

_UNIT_REQUEST = compile_lazily(
    build_phrase_regex(
        "how many(?: more| fewer| total)?, number of, (?:in )?units? of, answer is, in, сколько, в"
    )
    + r"\ [\ $]* (?=[^\W\d]|\\)"
)
_PERCENT_WORD = compile_lazily(
    r"""% | p(?:er\ ?|or\ ?|our\ ?)ci?ent | prozent | процент | persen | asilimia | 百分
      | パーセント | 퍼센트 | ร้อยละ | เปอร์เซ็น | শতাংশ | শতকরা | प्रतिशत | శాతం | مئوية"""
)
_MEASUREMENT = compile_lazily(
    r"""\d [\ $]{1,12} (?: [kmMG]? (?:mol|J|eV|Hz|Pa|[NVWΩ]) | atm | K | kg | nm | m/s | °C )
    (?![\w-])"""
)
_UNIT_WORD = compile_lazily(r"[a-zа-яё]{2,}|[$¢]")
# A numeral with the word on each side of it. The second is left for the next match to begin with.
_NUMERAL_IN_CONTEXT = compile_lazily(
    r"""(?: \b([a-zа-яё]++) \ ++ )? \$? \ *+
    ( \d [\d,/]*+ (?:\.\d+)? (?<!,) | \b(?:two|three|four|five|six|seven|eight|nine|ten|twelve)\b )
    (?= [\ -]* ([a-zа-яё%]{0,4}) )"""
)


def get_requested_unit(question: QuestionText, unit: Unit) -> Unit | None:
    """Return the one unit convertible to `unit` that the question asks for: "how many minutes"."""
    units = [
        requested
        for requested in _find_requested_units(question.cased_request)
        if convert_amount(Fraction(1), unit, requested) is not None
    ]
    return units[0] if units and all(requested == units[0] for requested in units) else None


def requires_scientific_unit(question: QuestionText) -> bool:
    """Return True if the question asks for its answer in a unit such as volts or kJ/mol."""
    return any(
        unit.is_scientific or unit.dimension in ("energy", "voltage", "power", "frequency")
        for unit in _find_requested_units(question.cased_request)
    )


@lru_cache(maxsize=8)
def _find_requested_units(text: str) -> list[Unit]:
    lower, units = text.lower(), []
    for prefix in _UNIT_REQUEST.finditer(lower):
        named = read_unit(lower, prefix.end(), len(lower))
        if not text[prefix.end() :].startswith("A "):
            named = select_unit(named, text, prefix.end() - 1, len(text))
        units += [named[0]] if named else []
    return units


def find_question_units(question: QuestionText, dimension: str) -> list[Unit]:
    """Return the units of `dimension` that the question contains."""
    words = _find_unit_names(question.lower)
    return [UNITS[word] for word in words if UNITS[word].dimension == dimension]


@lru_cache(maxsize=8)
def _find_unit_names(question: str) -> set[str]:
    return UNITS.keys() & _UNIT_WORD.findall(question)


def is_about_percent(question: QuestionText) -> bool:
    return bool(_PERCENT_WORD.search(question.lower))


def is_number_in_question(
    question: QuestionText, lower: str, candidate: Candidate, *, word_for_word: bool
) -> bool:
    """Return True if the question has this number; if `word_for_word`, next to the same word."""
    numerals = _iter_numerals_with_neighbors(lower, max(candidate.start - 20, 0), candidate.end + 6)
    numeral = next((entry for entry in numerals if entry[0] > candidate.start), None)
    if numeral is None or numeral[0] > candidate.end:
        return False
    neighbors = _index_question_numerals(question.lower).get(numeral[1])
    return neighbors is not None and not (word_for_word and neighbors.isdisjoint(numeral[2]))


def _iter_numerals_with_neighbors(
    lower: str, start: int, end: int
) -> Iterator[tuple[int, str, set[str]]]:
    """Yield each numeral's end offset, its digits, and the adjacent words."""
    for match in _NUMERAL_IN_CONTEXT.finditer(lower, start, end):
        before, numeral, after = match.groups("")
        digits = str(WORD_VALUES.get(numeral, numeral)).replace(",", "").removesuffix(".00")
        yield match.end(), digits, {f"<{before}", f">{after.rstrip('s')}"} - {"<", ">"}


@lru_cache(maxsize=8)
def _index_question_numerals(question: str) -> dict[str, set[str]]:
    numerals: dict[str, set[str]] = defaultdict(set)
    for _, digits, words in _iter_numerals_with_neighbors(question, 0, len(question)):
        numerals[digits] |= words
    return numerals


# Comparison

_MAX_ROUNDING_ERROR = Fraction(1, 20)  # 0.33 is a rounding of 1/3; 0.3 is another number
_SCALE_SIZES = frozenset(SCALES.values())
_MAX_EXACT_INTEGER = 10**9  # a larger one is usually written with a power of ten
# "in units of 10^-19 J"
_SCALED_UNIT = compile_lazily(
    r"""\b (?: in | units?\ of | units?: | answer\ (?:is|should\ be) ) \W*
    10\ ?\^ (?: \{?\ *(?P<exponent>-?\d\d?) (?!\d) )?"""
)
_ASKS_FOR_CHANGE = compile_lazily(
    r"""by\ how | (?:change|rise|difference|increase|decrease|drop) \ (?:in|of) \ (?:\w+\ )? temp
      | temperature \ (?:change|rise|difference|increase|decrease|drop) \b"""
)
_MIN_EXACT = Fraction(1, 10**4)
_MAX_WRITTEN_DECIMALS = 13


def compare_amounts(value: Fraction, gold: Fraction, context: ReadingContext) -> Reason:
    if value == gold:
        return Reason.MATCH
    if context.tolerance:
        return Reason.WITHIN_TOLERANCE if context.tolerance.allows(value, gold) else Reason.MISMATCH
    if value.denominator == gold.denominator == 1:
        return Reason.MISMATCH
    if _is_rounding(gold, to=value):
        return Reason.ROUNDED
    # A whole-number gold is exact unless the question says otherwise.
    if _is_rounding(value, to=gold) and (
        gold.denominator > 1 or context.question.asks_for_estimate
    ):
        return Reason.ROUNDED
    if _is_within_rounding_error(value, gold):
        return Reason.ROUNDED
    if not context.locale.decimal_mark and (_is_grouped(value, gold) or _is_grouped(gold, value)):
        return Reason.AMBIGUOUS_FORM
    return Reason.MISMATCH


def _is_rounding(exact: Fraction, *, to: Fraction) -> bool:
    """Return True if `to` is `exact` rounded or, from two decimal places, truncated."""
    decimal_count = count_decimal_places(to)
    error = abs(exact - to)
    if decimal_count is None or error > _MAX_ROUNDING_ERROR * abs(exact):
        return False
    step = Fraction(1, 10**decimal_count)
    return error <= step / 2 or (decimal_count >= 2 and error < step and abs(to) < abs(exact))


def _is_within_rounding_error(value: Fraction, gold: Fraction) -> bool:
    """Return True if a more precise value is within 0.1% of a gold that may use rounded inputs."""
    decimal_count, value_decimal_count = count_decimal_places(gold), count_decimal_places(value)
    is_finer = value_decimal_count is None or value_decimal_count > (decimal_count or 0)
    return bool(decimal_count and 2 <= decimal_count <= 6 and is_finer) and abs(
        value - gold
    ) * 1000 < abs(gold)


def _is_grouped(decimal: Fraction, integer: Fraction) -> bool:
    """Return True if `decimal`, such as 1.125, is `integer` with a point as thousands separator."""
    return (
        decimal * 1000 == integer
        and 1 <= abs(decimal) < 1000
        and count_decimal_places(decimal) == 3
    )


def convert_to_requested_unit(quantity: Quantity, context: ReadingContext) -> Quantity:
    """Convert to the unit that the question asks for, which a unitless number is taken to be in."""
    unit = quantity.unit
    requested = get_requested_unit(context.question, unit) if unit and context.question else None
    amount = convert_amount(quantity.amount, unit, requested) if unit and requested else None
    if amount is None or requested == unit:
        return quantity
    return quantity._replace(amount=amount, unit=requested)


def compare_quantities(value: Quantity, gold: Quantity, context: ReadingContext) -> Reason:
    if value.unit and gold.unit:
        return _compare_converted(value.amount, value.unit, gold, gold.unit, context)
    if value.counted_noun and gold.unit:
        return Reason.UNCLEAR_UNIT  # "50 basis points" may be 0.5%
    if value.unit is PERCENT or gold.unit is PERCENT:
        return _compare_with_percent(value, gold, context)
    value, gold = (
        convert_to_requested_unit(value, context),
        convert_to_requested_unit(gold, context),
    )
    outcome = compare_with_precision(value.amount, gold, context)
    if outcome is Reason.MISMATCH and (scale := _find_requested_scale(context.question)):
        scaled = compare_with_precision(value.amount / scale, gold, context)
        outcome = scaled if scaled.verdict is Verdict.ACCEPT else outcome
    if outcome is Reason.MISMATCH and _may_be_in_another_unit(value, gold, context):
        return Reason.UNCLEAR_UNIT
    if outcome.verdict is Verdict.ACCEPT and _has_different_noun(value, gold):
        return Reason.UNCLEAR_UNIT
    return outcome


def _find_scaled_unit(question: QuestionText) -> re.Match[str] | None:
    return _SCALED_UNIT.search(question.request) if "^" in question.original else None


def _find_requested_scale(question: QuestionText) -> Fraction | None:
    scaled = _find_scaled_unit(question)
    return Fraction(10) ** int(scaled["exponent"]) if scaled and scaled["exponent"] else None


def compare_with_precision(amount: Fraction, gold: Quantity, context: ReadingContext) -> Reason:
    """Compare `amount`, in the gold's unit, with a gold that may be a rounded value."""
    outcome = compare_amounts(amount, gold.amount, context)
    digit_count = gold.significant_digits
    are_integers = amount.denominator == gold.amount.denominator == 1
    is_rounded_integer = abs(gold.amount.numerator) >= 10**digit_count  # 5.93 × 10^6
    is_exact = are_integers and not is_rounded_integer
    if outcome is Reason.MATCH or context.tolerance or is_exact or not digit_count:
        return outcome
    error = abs(amount - gold.amount)
    if error * 50 > abs(gold.amount):
        return outcome
    is_extreme = not _MIN_EXACT <= abs(gold.amount) < _MAX_EXACT_INTEGER
    has_physical_unit = is_physical(gold.unit) if gold.unit else _is_about_measurements(context)
    is_measured = is_extreme or has_physical_unit
    if is_measured:
        is_precise = digit_count >= 2
    else:
        # 1/3 may be a wrong answer to a question whose answer is exactly 0.333.
        is_exact_form = count_decimal_places(amount) not in range(_MAX_WRITTEN_DECIMALS)
        min_digit_count = 3 if amount.denominator >= 10 else 4
        is_precise = (
            gold.amount.denominator > 1 and is_exact_form and digit_count >= min_digit_count
        )
    rounding = DecimalContext(prec=digit_count, rounding=ROUND_HALF_UP)
    rounded = Fraction(rounding.divide(amount.numerator, amount.denominator))
    if is_precise and rounded == gold.amount and error * 100 <= abs(gold.amount):
        return Reason.ROUNDS_TO_GOLD
    # Measured values differ slightly with the constants and intermediate rounding used.
    return Reason.ROUNDED if is_measured and outcome is Reason.MISMATCH else outcome


def _is_about_measurements(context: ReadingContext) -> bool:
    """Return True if the question gives measured values, and asks for no particular rounding."""
    question = context.question
    return bool(_MEASUREMENT.search(question.text)) and not question.asks_for_estimate


def _compare_converted(
    amount: Fraction, unit: Unit, gold: Quantity, gold_unit: Unit, context: ReadingContext
) -> Reason:
    converted = convert_amount(amount, unit, gold_unit)
    if converted is None:
        return Reason.UNCLEAR_UNIT
    offset = convert_amount(Fraction(0), unit, gold_unit)
    if offset and _ASKS_FOR_CHANGE.search(context.question.request):
        converted -= offset
    outcome = compare_with_precision(converted, gold, context)
    if outcome is not Reason.MISMATCH or unit == gold_unit:
        return outcome
    if amount == gold.amount and convert_amount(amount + 1, unit, gold_unit) == converted + 1:
        return Reason.UNCLEAR_UNIT  # a rise of 10 K is a rise of 10 °C
    # Miles are seldom a round number of kilometres, so either side may have been rounded.
    converted_gold = convert_amount(gold.amount, gold_unit, unit) or Fraction(0)
    is_rounded = not context.tolerance and _is_rounding(converted_gold, to=amount)
    return Reason.ROUNDED if is_rounded else outcome


def _compare_with_percent(value: Quantity, gold: Quantity, context: ReadingContext) -> Reason:
    """Compare 25% with 0.25, and with 25 only if the question is about percentages."""
    shares = [side.amount / 100 if side.unit else side.amount for side in (value, gold)]
    as_share = compare_with_precision(shares[0], gold._replace(amount=shares[1]), context)
    as_written = compare_amounts(value.amount, gold.amount, context)
    if as_share.verdict is Verdict.ACCEPT or as_written is Reason.MISMATCH:
        return as_share
    return as_written if is_about_percent(context.question) else Reason.UNCLEAR_UNIT


def _may_be_in_another_unit(value: Quantity, gold: Quantity, context: ReadingContext) -> bool:
    measured, unitless = (value, gold) if value.unit else (gold, value)
    question = context.question
    if measured.unit and not get_requested_unit(question, measured.unit):
        dimension = measured.unit.dimension
        if measured.unit.is_scientific and _is_power_of_ten(measured.amount, unitless.amount):
            return True  # with another SI prefix
        units = find_question_units(question, dimension) or get_units_of_dimension(dimension)
        if any(
            unit is not measured.unit and measured.convert_to(unit) == unitless.amount
            for unit in units
        ):
            return True
    may_be_scaled = _has_different_noun(value, gold) or _find_scaled_unit(question)
    if may_be_scaled and _is_power_of_ten(value.amount, gold.amount):
        return True
    # "How many millions...?" may be answered by 3 or by 3 million, and a percentage by its share.
    one, other = value.amount, gold.amount
    small, large = sorted(
        (abs(one.numerator) * other.denominator, abs(other.numerator) * one.denominator)
    )
    if not small or large % small:
        return False
    ratio = large // small
    if ratio == 100 and min(abs(one), abs(other)) < 1 and is_about_percent(question):
        return True
    return ratio in _SCALE_SIZES and any(
        size == ratio and word in question.request for word, size in SCALES.items()
    )


def _is_power_of_ten(numerator: Fraction, denominator: Fraction) -> bool:
    """Return True if the ratio is a power of ten, within 1%."""
    if numerator * denominator <= 0:
        return False
    ratio = numerator / denominator
    exponent = log10(ratio.numerator) - log10(ratio.denominator)
    return abs(exponent - round(exponent)) < log10(1.01)


def _has_different_noun(value: Quantity, gold: Quantity) -> bool:
    """Return True for 5 oranges against 5 apples."""
    return bool(value.counted_noun and gold.counted_noun not in ("", value.counted_noun))


def is_measured(value: object, *, allow_integer: bool) -> bool:
    """Return True if `value` has a physical unit, or is a decimal that states its precision."""
    if not isinstance(value, Quantity):
        return getattr(value, "unit", None) is not None  # a formula such as 10^-4 eV
    is_decimal = value.amount.denominator > 1
    if value.unit and is_physical(value.unit):
        return is_decimal or allow_integer or value.unit.is_scientific
    if abs(value.amount) >= _MAX_EXACT_INTEGER**2:
        return True
    digits = format_number(abs(value.amount)).replace(".", "").lstrip("0")
    return is_decimal and (
        abs(value.amount) < _MIN_EXACT or (digits.isdecimal() and len(digits) >= 3)
    )
