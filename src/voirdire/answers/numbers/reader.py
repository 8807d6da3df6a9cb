"""The readers of numbers and quantities. No function that selects a candidate sees the gold."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from voirdire.answers import limits
from voirdire.answers.cues import UNSOLVABLE, UNSURE
from voirdire.answers.decision import Reason
from voirdire.answers.numbers.numerals import format_number
from voirdire.answers.numbers.quantities import (
    Quantity,
    compare_quantities,
    convert_to_requested_unit,
    find_quantities,
    find_question_units,
    get_requested_unit,
    is_about_percent,
    is_number_in_question,
    requires_scientific_unit,
)
from voirdire.answers.numbers.units import DOLLAR, PERCENT, UNITS, Unit
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import (
    Candidate,
    CandidateFilter,
    Kind,
    KindReader,
    QuestionText,
    ReadingContext,
    get_reader,
    get_stems,
    is_entire_passage,
)
from voirdire.answers.reply import CleanedReply, TextRange, find_sentence_end
from voirdire.answers.search import iter_last_sentences
from voirdire.answers.selection import CandidateSelector

if TYPE_CHECKING:
    from voirdire.answers.maths.comparison import Formula

# Operands of a calculation

_SIGN = r"(?: [+*×÷·^±√] | \\(?:[pb]?mod|times|cdot|div|pm|mp|sqrt|[dt]?frac|pi|over)(?![a-z]) )"
_INFIX = build_phrase_regex(
    "plus, minus, times, (?:divided|multiplied) by, плюс, минус, умножить на"
)
_PREFIX = build_phrase_regex(
    """twice, double, triple, (?:root|power|square|cube|half|third|quarter|reciprocal|inverse) of,
    (?:multiple|factor|divisor) of,
    sqrt, log, ln, sin, cos, tan, корень из"""
)
_SUFFIX = build_phrase_regex("squared, cubed, factorial, pi, to the power, в квадрате, в кубе")
_OPERATOR_BEFORE = compile_lazily(
    rf"""(?: {_SIGN} | [/_] | \S\ *- | [\d)%]\ *x | [\w}}\]]\{{
           | {_INFIX} | {_PREFIX} | [\d%]\ (?:of|от) | [a-z]\( | [⌊⌈] | \|(?!\ )
           | \\(?!approx|sim|[lgn][et]|\w*arrow|implies|therefore|to\b)[a-z]+
         ) [\ ($]* -? \Z
       | [a-zπ] (?<!usd) (?<!\brp) (?<!approx) \Z | \d:\Z                 # x2, 3:45
    """
)
_OPERATOR_AFTER = compile_lazily(
    rf"""[\ )$]* (?: {_SIGN} \ *\S | [-/] \ * (?:[\d($\\]|\Z) | -\ [a-z]\b | x\ *[\d($] | [π²³]
                   | {_INFIX} \ + (?:\$?\d|
                       {build_phrase_regex("one, two, three, four, five, six, ten")})
                   | (?:plus|minus)\ the\b | in\ (?:binary|octal|hex|base\ (?!10))
                   | {_SUFFIX} )
       | \ (?:of\ (?:half|(?:an?|one)\ (?:half|third|quarter))\b | от\ (?:половин|трет|четверт))
       | (?<=[\d%])\ (?:of|от)\ \$?\d | \ (?:more|less|fewer)\ than\ \$?\d
       | [a-z]\b(?<!s) | \( | \\[a-z] | \ ?/[a-z]\b(?<![hs])               # 2x, 2\pi, 2/x
       | [:_][\d{{] | !\$                                                  # 3:45, 42_5, $5!$
       | (?<=\d{{3}})\.\.\.                                                # 0.333...
    """
)
_CLAUSE_END = compile_lazily(
    r"[,;:]\ | "
    + build_phrase_regex("so, because, since, which, and, then, or, but, where, using, with, при")
)
_EQUALS = compile_lazily(r"= | ≈ | \\approx | → | \bequals\b")
_RESULT_VERB = compile_lazily(
    build_phrase_regex("is, or, gets?, gives?, makes, equals?, (?:would|will) be, будет, равно")
)
_BRACKETED = compile_lazily(
    r"\( (?!(?:or|maybe|perhaps|possibly|или)\b) (?: [^()] | \([^()]*\) )* \)"
)
_PLAIN_RESULT = compile_lazily(r"\ +\$?\d[\d,.]* (?:\ +[a-z']+)* [\ $.]*")
_CLAIM_SEPARATOR = compile_lazily(
    r"""\ (?:and|or|but|where|using|with|где|при)\b
      | ,\ (?:since|because|as|at|when|так\ как|потому)\b
      | (?<![\w*/+-]) (?<![*/+-]\ ) [^\W\d]\w*\ ?=\ ?[-$]?[\d.]+ [,;]\ \w+\ *\Z   # b = 7, a = 10
    """
)
_NUMBERING = compile_lazily(r"[#*\-\ ]* (?: step\ +\d+ | \d+ (?=[.)](?:\ +\S|$)) )")


def is_operand(lower: str, candidate: Candidate, passage: TextRange) -> bool:
    is_bulleted = lower.startswith(("* ", "- "), passage.start)
    window_start = max(passage.start + is_bulleted, candidate.start - 20)
    return bool(
        _OPERATOR_AFTER.match(lower, candidate.end, passage.end)
        or _OPERATOR_BEFORE.search(lower, window_start, candidate.start)
    )


def find_last_result(lower: str, passage: TextRange) -> int:
    """Return the offset of the last result of a chain of calculations, or `passage.start`."""
    equals = lower.rfind("=", passage.start, passage.end)
    is_result = equals >= 0 and _PLAIN_RESULT.fullmatch(lower, equals + 1, passage.end)
    if not is_result or _CLAIM_SEPARATOR.search(lower, passage.start, equals):
        return passage.start
    return equals + 1


def is_followed_by_approximation(lower: str, candidate: Candidate) -> bool:
    """Return True for the 1/3 of "1/3 ≈ 0.333"."""
    return lower[candidate.end : candidate.end + 16].lstrip(" $").startswith(("≈", "\\approx"))


def remove_calculation_steps(
    lower: str, candidates: list[Candidate], passage: TextRange
) -> list[Candidate]:
    """Remove list numbers, bracketed remarks, and candidates on the left of an equals sign."""
    numbering = _NUMBERING.match(lower, passage.start)
    if numbering and not passage.marked and numbering.end() + 1 < len(lower):
        candidates = [m for m in candidates if m.start >= numbering.end()]
    text = lower[: passage.end]
    if text.find("(", passage.start) >= 0:
        bracket_spans = [match.span() for match in _BRACKETED.finditer(text, passage.start)]
        outside = [m for m in candidates if not any(a < m.start < b for a, b in bracket_spans)]
        candidates = outside or candidates
        for start, end in bracket_spans if outside else ():
            text = text[:start].ljust(end) + text[end:]
    results = [m for m in candidates if not _is_left_of_equals(text, m)]
    return results or [candidate._replace(parses=()) for candidate in candidates[-1:]]


def _is_left_of_equals(text: str, candidate: Candidate) -> bool:
    equals = _EQUALS.search(text, candidate.end)
    if equals is None or _CLAUSE_END.search(text, candidate.end, equals.start()):
        return False
    between = text[candidate.end : equals.start()]
    return between.count("(") <= between.count(")")


def find_verbal_results(
    lower: str, operands: list[Candidate], stated: list[Candidate]
) -> list[Candidate]:
    """Return the results of a calculation that is completed in words: "87 - 2, which is 85"."""
    later = [candidate for candidate in stated if candidate.start > operands[-1].end]
    result_verb = _RESULT_VERB.search(lower, operands[-1].end, later[-1].start) if later else None
    return (
        [candidate for candidate in later if candidate.start > result_verb.start()]
        if result_verb
        else []
    )


# Relevance to the question

_QUALIFIED = compile_lazily(
    r"""(?: \ + (?!and\b|or\b|which\b) [^\W\d]+ ){0,2}? \ + (?:
        (?P<compared> (?P<degree>more|less|(?!(?:rath|oth)er)\w+er) \ (?:\w+\ )? than
                    | times\ (?:more|less|as|(?!per|over|after)\w+er) | short\ of
                    | (?:больше|меньше) (?=,\ чем) )
      | (?:per|(?:in|for)\ each) \ (?P<each>\w+)
    ) \b"""
)
_ASKS_TO_COMPARE = compile_lazily(
    r"""than | more | less | differ | compar | times | extra | sav | short | (?:in|de)creas | chang
      | exceed | gain | los[est] | additional | ahead | behind | above | below | beyond | margin
      | gap | by\ how | how\ (?:much|many)\ \w+er\b | (?:на|во)\ сколько"""
)
_POSSESSOR = compile_lazily(
    r"""(?: \A | (?<=[.\n,]) ) \ * (?!S?[Hh]e\b|It\b|They|Th[ia]|Each|We\b|You\b) ([A-Z][a-z]+)
    \ (?:now\ )? (?:has|had|owns|bought|sold|ate|got|earn(?:s|ed)|spen[dt]s?|pa(?:ys|id)) \ \Z"""
)
_REQUESTED_POSSESSOR = compile_lazily(r"\b (?:does|did|will) \ ([A-Z][a-z]+) \ [a-z]")
_TRAILING_NOUN = compile_lazily(r"\ + ([a-z]{3,}s) (?= \ * (?:\.|$) )")
_REQUESTED_NOUN = compile_lazily(r"how\ many\ ([a-z]+s)\b")
_QUESTION_NOUN = compile_lazily(r"\d\ ([a-z]+s)\b")
_ASKS_FOR_RATE = compile_lazily(
    build_phrase_regex("each, every, per, apiece, one, single, average, rate, price")
)


def _is_relevant_number(candidate: Candidate, reply: CleanedReply, context: ReadingContext) -> bool:
    """Return False for a difference or rate that was not asked for: "12 fewer than Mary"."""
    question = context.question
    if not question:
        return True
    if _has_another_subject(candidate, reply, question):
        return False
    qualified = _QUALIFIED.match(reply.lower, candidate.end)
    if qualified is None:
        return not _has_other_noun(candidate, reply, question)
    if qualified["compared"]:
        is_in_question = qualified["degree"] and qualified["degree"] in question.request
        return bool(is_in_question or _ASKS_TO_COMPARE.search(question.request))
    return not _is_unrequested_rate(qualified["each"], question)


def _is_unrequested_rate(rate_noun: str, question: QuestionText) -> bool:
    """Return True for a rate per counted noun. A rate per unit, such as a speed, is relevant."""
    is_counted = rate_noun in question.lower and rate_noun not in UNITS
    return is_counted and not (
        question.has_common_words(rate_noun) or _ASKS_FOR_RATE.search(question.request)
    )


def _has_other_noun(candidate: Candidate, reply: CleanedReply, question: QuestionText) -> bool:
    """Return True for a count of boxes, if the question has boxes too but asks for apples."""
    noun = _TRAILING_NOUN.match(reply.lower, candidate.end)
    requested = _REQUESTED_NOUN.search(question.request) if noun else None
    if not (noun and requested) or noun[1] in question.request[requested.start() :]:
        return False
    return {noun[1], requested[1]} <= set(_QUESTION_NOUN.findall(question.lower))


def _has_another_subject(candidate: Candidate, reply: CleanedReply, question: QuestionText) -> bool:
    """Return True for "Mary has 12" if the question asks only what Tom has."""
    subject = _POSSESSOR.search(reply.text, max(candidate.start - 30, 0), candidate.start)
    requested = _REQUESTED_POSSESSOR.search(question.cased_request) if subject else None
    if not (subject and requested):
        return False
    sentence = reply.text[subject.start() : find_sentence_end(reply.text, candidate.end)]
    return subject[1].lower() not in question.request and requested[1] not in sentence


# Filters and tie-breakers, each true of a likely answer

_LABEL = compile_lazily(
    r"(?: \# | "
    + build_phrase_regex(
        """step, day, week, month, year, grade, level, chapter, part, round, equation, agent,
        question, option, error, http, шаг"""
    )
    + r"\ ) \Z"
)
_RATE = compile_lazily(build_phrase_regex("each, every, per") + r"\ \Z")
_ADJECTIVE_SUFFIX = compile_lazily(r"(?:st|nd|rd|th|s)\b | -[^\W\d] | \ ?[ap]\.?m\b")
_SUBORDINATE = compile_lazily(
    build_phrase_regex(
        """since, because, if, after, when, given, assuming, as there, where, using,
        at(?= [a-z] ?=), так как, если, где"""
    )
    + r"(?: [^,:] | ,\d )* \Z"
)
_INFERENCE = compile_lazily(
    r", \ + "
    + build_phrase_regex("so, therefore, thus, which, for a total of, leaving, giving, значит")
)
_PREPOSITION = compile_lazily(
    build_phrase_regex(
        """in, on, for, after, over, during, within, from, with, at, among, into, across, all, the,
        those, these, out of, by, his, her, their, first, last, next, за, из, через"""
    )
    + r"\ + \Z"
)
_VERB = build_phrase_regex(
    "do, does, did, is, are, was, were, will, would, can, could, has, have, had, must"
)
_COUNTED = compile_lazily(
    rf"how\ many\ (.{{1,60}}?) (?: {_VERB} | {build_phrase_regex('should, in, of')} | \? )"
)
_FOLLOWING_NOUN = compile_lazily(r"(?: \ + (?!and\b) [^\W\d]+ ){0,3}")
_PREDICATE = compile_lazily(
    r"(?: = | " + build_phrase_regex("total of, to get, to, left with") + r") [\s$]* \Z"
)


def _get_quantity(candidate: Candidate) -> Quantity | None:
    value = candidate.parses[0] if candidate.parses else None
    return value if isinstance(value, Quantity) else None


def _is_preceded_by(
    cue: re.Pattern[str], candidate: Candidate, reply: CleanedReply, passage: TextRange
) -> bool:
    max_distance = 200 if cue is _SUBORDINATE else 20
    return bool(
        cue.search(reply.lower, max(passage.start, candidate.start - max_distance), candidate.start)
    )


def _is_given_number(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    arguments = candidate, reply, passage, context
    return not (_is_not_label(*arguments) and _is_not_repeated(*arguments))


def _is_not_label(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False for "day 3", unless the question asks which day."""
    label = _LABEL.search(reply.lower, max(passage.start, candidate.start - 20), candidate.start)
    return not label or any(
        f"{wh} {label[0]}" in context.question.request for wh in ("what", "which")
    )


def _is_in_main_clause(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return not _is_preceded_by(_SUBORDINATE, candidate, reply, passage)


def _is_not_repeated(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False for a number of the question that is next to the same word."""
    return not is_number_in_question(context.question, reply.lower, candidate, word_for_word=True)


def _is_amount(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False for "the 5th", "a 10-pound bag" and "every 3 days"."""
    is_adjective = _ADJECTIVE_SUFFIX.match(reply.lower, candidate.end)
    return not (is_adjective or _is_preceded_by(_RATE, candidate, reply, passage))


def _is_bold(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    start = reply.offset + max(passage.start - len("**"), 0)
    return reply.original.count("**", start, reply.offset + candidate.start) % 2 == 1


def _has_requested_unit(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return True if it has the unit, or counts the noun, that the question asks for."""
    quantity, request = _get_quantity(candidate), context.question.request
    unit = quantity.unit if quantity else None
    if unit is PERCENT:
        return "percent" in request
    if unit is DOLLAR and "how much" in request:
        return True
    if unit:
        return get_requested_unit(context.question, unit) == unit
    counted, noun = _COUNTED.search(request), _FOLLOWING_NOUN.match(reply.lower, candidate.end)
    if not (counted and noun):
        return False
    # The noun may be omitted: "sells 18 rolls and keeps 30".
    verb = reply.lower[passage.start : candidate.start].split()[-1:] if not noun[0] else []
    return bool(get_stems(counted[1]) & get_stems(noun[0])) or any(
        map(context.question.has_common_words, verb)
    )


def _has_expected_unit(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    quantity = _get_quantity(candidate)
    return not (context.expects_unit and quantity) or quantity.unit is not None


def _is_in_digits(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return not reply.lower[candidate.start].isalpha()


def _is_inferred(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False before ", so" or ", which is"."""
    return not _INFERENCE.search(reply.lower, candidate.end, passage.end)


def _is_not_prepositional(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False for "in 3 days" and "for the 12 guests"."""
    return not _is_preceded_by(_PREPOSITION, candidate, reply, passage)


def _is_new(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return not is_number_in_question(context.question, reply.lower, candidate, word_for_word=False)


def _is_result(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return _is_preceded_by(_PREDICATE, candidate, reply, passage)


_FILTERS: list[CandidateFilter] = [
    _is_not_label,
    _is_in_main_clause,
    _is_not_repeated,
    _is_amount,
    _is_bold,
    _has_requested_unit,
    _has_expected_unit,
]
_TIE_BREAKERS: list[CandidateFilter] = [
    _is_in_digits,
    _is_inferred,
    _is_not_prepositional,
    _is_new,
    _is_result,
]


# Readers

type _Value = "Quantity | Formula"

_GOLD_NOUN = compile_lazily(r"\ + [a-zа-я]{3,} \.?")
# 1,3 and -2,1 may also be lists, which only the maths kind can read.
_TWO_NUMBERS = compile_lazily(r"[\s$]* -?[1-9]\d* , (?:[1-9]\d?|0) [\s$]*")
_DECIMAL = compile_lazily(r"[-$]* ( [\d,]*\.\d+ | \d+ ) (?![\d,/]|\ \d)")
_DETERMINER = compile_lazily(
    r"(?:"
    + build_phrase_regex("the, this, that, each, every, no, which, any, another, other, last")
    + r"| \b an?\ (?!total)\w+ ) \ \Z"
)
_IDIOM = compile_lazily(
    r"""one\ (?:moment|way|another|can|could|might|must|should|would|of\ the\b|thing|possible)
      | half\ (?:of|as|the)\b | \w+\ as\ """
)
_ASKS_FOR_YEAR = compile_lazily(
    build_phrase_regex("(?:what|which) year, when (?:was|were|did), каком году")
)
_YEAR = compile_lazily(r"\d{4}")
_THOUSANDS = compile_lazily(r"[\d.]+[A-Z]")  # 5K, 3M and 2N are not kelvins, molars and newtons
_UNCLEAR_SCALE = compile_lazily(r"[\d.,]+ \ ?[MB]\b")
_UNIT_SYMBOL = compile_lazily(
    r"""\d \ * (?: [a-z]?[A-Zµμ\\] | [fpnumck][a-zA-Z]{1,3}\b
    | volt | watt | joule | atm | torr | bar\b
    | milli | kilo | micro | mega )"""
)
_BOX_SUFFIX = compile_lazily(r"[\ $]*+ ( [^\s\d.,;:)] [^\n$]{0,40} )")
_IRRATIONAL_FACTOR = compile_lazily(r"\\(?:pi|sqrt) | [π√]")
_CONFIDENCE = compile_lazily(r"\ (?:sure|certain|confident)\b")
_TIME_OR_RANGE = compile_lazily(r"\d+:\d\d (?:\ ?[ap]m)? | \d+-\d+")  # a time of day, or a range


def parse_quantity(gold: CleanedReply, context: ReadingContext) -> tuple[Quantity, ...]:
    """Return the parses of a text that is exactly one quantity."""
    entire_text = TextRange(0, len(gold.text))
    candidates = find_quantities(gold.lower, 0, entire_text.end, context, gold.text)
    if len(candidates) != 1:
        return ()
    candidate = candidates[0]
    # "18 apples" is a number, and "12 Angry Men" is not.
    counts = candidate.end < entire_text.end and _GOLD_NOUN.fullmatch(gold.text, candidate.end)
    if counts and not is_operand(gold.lower, candidate, entire_text):
        entire_text = TextRange(0, candidate.end)
    if not is_entire_passage(candidate, gold, entire_text):
        return ()
    decimal = _DECIMAL.match(gold.text, candidate.start)
    digit_count = len(re.sub(r"\D", "", decimal[1]).lstrip("0")) if decimal else 0
    return tuple(value._replace(significant_digits=digit_count) for value in candidate.parses)


def _parse_number_gold(
    gold: CleanedReply, context: ReadingContext, *, with_unit: bool
) -> tuple[Quantity, ...]:
    if gold.text.isdecimal() and len(gold.text) <= limits.DIGITS:
        return () if with_unit else (Quantity(Fraction(int(gold.text))),)
    if "," in gold.text and not context.locale.decimal_mark and _TWO_NUMBERS.fullmatch(gold.text):
        return ()
    parses = parse_quantity(
        gold, context._replace(expects_unit=not _THOUSANDS.fullmatch(gold.text))
    )
    return parses if parses and bool(parses[0].unit) == with_unit else ()


def _scan_numbers(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    lower = reply.lower
    if (
        not context.expects_unit
        and context.question
        and _UNIT_SYMBOL.search(reply.text, *passage[:2])
    ):
        context = context._replace(expects_unit=requires_scientific_unit(context.question))
    start = passage.start if passage.marked else find_last_result(lower, passage)
    candidates = find_quantities(lower, start, passage.end, context, reply.text)
    candidates = [m._replace(parses=()) if _has_unclear_scale(reply, m) else m for m in candidates]
    if not candidates:
        return candidates
    if passage.marked and is_entire_passage(candidates[0], reply, passage):
        is_box = passage[:2] in reply.boxes
        return [_extend_beyond_box(reply, candidates[0], context)] if is_box else candidates
    opens_with_exact = candidates[0].start == passage.start and is_followed_by_approximation(
        lower, candidates[0]
    )
    if opens_with_exact and passage.marked and not context.question.asks_for_estimate:
        return candidates[:1]
    # In a box, "5!" is a factorial, "- 5" is no bullet, and "8:27" may be no time.
    is_maths = lower.endswith("!", 0, passage.end) or lower.startswith("- ", passage.start)
    is_maths |= lower.find(":", *passage[:2]) > 0 and "ratio" in context.question.request
    if is_maths and passage[:2] in reply.boxes:
        return get_reader(Kind.EXPRESSION).scan(reply, passage, context)
    candidates = [m for m in candidates if not _is_idiom(lower, m, passage)]
    if len(candidates) > 1 and _ASKS_FOR_YEAR.search(context.question.request):
        candidates = [m for m in candidates if _YEAR.fullmatch(lower, m.start, m.end)] or candidates
    candidates = remove_calculation_steps(lower, candidates, passage)
    operands = [m for m in candidates if is_operand(lower, m, passage)]
    if not operands:
        return candidates
    stated = [m for m in candidates if m not in operands]
    if passage.marked and stated and stated[0].start == passage.start:
        return stated
    return find_verbal_results(lower, operands, stated) or _evaluate_calculations(
        reply, passage, context, operands, stated
    )


def _extend_beyond_box(reply: CleanedReply, boxed: Candidate, context: ReadingContext) -> Candidate:
    """Apply the sign, scale or unit that is written outside a box: -\\boxed{2.5} million."""
    sign = "-" * reply.original.endswith("-\\boxed{", 0, reply.offset + boxed.start)
    suffix = _BOX_SUFFIX.match(reply.text, boxed.end)
    if not (sign or suffix):
        return boxed
    inside, after = sign + reply.text[boxed.start : boxed.end], suffix[1] if suffix else ""
    text = f"{inside} {after}".rstrip()
    extended = find_quantities(text.lower(), 0, len(text), context, text)[0]
    question, affix = context.question, text[len(inside) : extended.end].strip()
    if _IRRATIONAL_FACTOR.match(after) and not _IRRATIONAL_FACTOR.search(question.text):
        return boxed._replace(parses=())
    if not (sign or affix.isascii()) and affix in question.request:
        return boxed  # "多少万" is answered by the box alone
    amounts, boxed_amounts = ([value.amount for value in c.parses] for c in (extended, boxed))
    has_unit = all(_is_significant_unit(value.unit, context) for value in extended.parses)
    return boxed._replace(parses=extended.parses) if has_unit or amounts != boxed_amounts else boxed


def _is_significant_unit(unit: Unit | None, context: ReadingContext) -> bool:
    """Return True if the gold or the question has a unit with which to compare `unit`."""
    if unit is None or context.expects_unit:
        return unit is not None
    if unit is PERCENT:
        return "probab" in context.question.request or is_about_percent(context.question)
    return get_requested_unit(context.question, unit) is not None


def _evaluate_calculations(
    reply: CleanedReply,
    passage: TextRange,
    context: ReadingContext,
    operands: list[Candidate],
    stated: list[Candidate],
) -> list[Candidate]:
    """Replace the operands of each unevaluated calculation by its value, or by no parse."""

    def is_overlapping(formula: Candidate, candidate: Candidate) -> bool:
        return formula.start < candidate.end and candidate.start < formula.end

    calculations = []
    for formula in get_reader(Kind.EXPRESSION).scan(reply, passage, context):
        if not any(is_overlapping(formula, operand) for operand in operands):
            continue
        if _TIME_OR_RANGE.fullmatch(reply.lower, formula.start, formula.end):
            if stated:
                operands = [m for m in operands if not is_overlapping(formula, m)]
        elif not is_operand(reply.lower, formula, passage):
            calculations.append(formula)
    gaps = [
        m._replace(parses=())
        for m in operands
        if not any(is_overlapping(s, m) for s in calculations)
    ]
    stated = [m for m in stated if not any(is_overlapping(s, m) for s in calculations)]
    return sorted(stated + calculations + gaps[-1:], key=lambda candidate: candidate.start)


def _has_unclear_scale(reply: CleanedReply, candidate: Candidate) -> bool:
    """Return True for "2M", which without a currency is two million, two metres or two molar."""
    unit = candidate.parses[0].unit if candidate.parses else None
    return not (unit and unit.is_scientific) and bool(
        _UNCLEAR_SCALE.match(reply.text, candidate.start)
    )


def _is_idiom(lower: str, candidate: Candidate, passage: TextRange) -> bool:
    """Return True for a number that counts nothing: "each one", "half of it", "100% sure"."""
    if not lower[candidate.start].isalpha():
        return bool(_CONFIDENCE.match(lower, candidate.end))
    window_start = max(passage.start, candidate.start - 16)
    return bool(
        _IDIOM.match(lower, candidate.start)
        or _DETERMINER.search(lower, window_start, candidate.start)
    )


def _compare_numbers(value: _Value, gold: _Value, context: ReadingContext) -> Reason:
    if isinstance(value, Quantity) and isinstance(gold, Quantity):
        return compare_quantities(value, gold, context)
    return get_reader(Kind.EXPRESSION).compare(value, gold, context)


def _format_quantity(value: _Value, context: ReadingContext, *, with_unit: bool) -> str:
    """Format a value, with its unit only where omitting it could change a verdict."""
    if not isinstance(value, Quantity):
        return get_reader(Kind.EXPRESSION).format_value(value, context)
    amount, unit, *_ = convert_to_requested_unit(value, context)
    number = format_number(amount, context.locale.decimal_mark)
    if unit is PERCENT:
        return f"{number}%"
    if unit is None or get_requested_unit(context.question, unit):
        return number
    is_one_of_several = any(
        other is not unit for other in find_question_units(context.question, unit.dimension)
    )
    is_needed = is_one_of_several or (with_unit and unit is not DOLLAR)
    return f"{number} {unit.symbol}" if is_needed else number


def _build_reader(*, with_unit: bool) -> KindReader[_Value]:
    parse_gold, format_value = (
        partial(_parse_number_gold, with_unit=with_unit),
        partial(_format_quantity, with_unit=with_unit),
    )
    return KindReader(
        parse_gold,
        _scan_numbers,
        _compare_numbers,
        format_value,
        _FILTERS,
        _TIE_BREAKERS,
        _is_given_number,
        _is_relevant_number,
    )


NUMBERS, QUANTITIES = _build_reader(with_unit=False), _build_reader(with_unit=True)


# Rejects that hold whichever value the reply meant

_AMBIGUOUS_REASONS = (Reason.CROWDED, Reason.SEVERAL_CANDIDATES)


def find_reject_reason(
    selector: CandidateSelector, deferral_reason: Reason, differs: Callable[[Candidate], bool]
) -> Reason | None:
    """Return a reason to reject a numeric reply that has no single answer, or None.

    `differs` returns True for a candidate that differs from the gold.
    """
    reply = selector.reply
    if deferral_reason in _AMBIGUOUS_REASONS:
        reason = Reason.NONE_MATCHES
    elif UNSOLVABLE.search(reply.lower, max(len(reply.lower) - 400, 0)):
        reason = Reason.CALLED_UNSOLVABLE
    else:
        return None
    if reply.is_unfinished or UNSURE.search(reply.lower):
        return None
    for sentence in iter_last_sentences(selector, 0):
        candidates = selector.scan(sentence)
        if not all(m.parses and differs(m) for m in [*candidates, *_compute_totals(candidates)]):
            return None
    return reason


def _compute_totals(candidates: list[Candidate]) -> list[Candidate]:
    """Return the sums that a reader could take as the answer of "86 glasses and 42 plates"."""
    values = [m.parses[0] for m in candidates if m.parses]
    amounts = [value.amount for value in values if isinstance(value, Quantity)]
    totals = [sum(amounts), *map(sum, pairwise(amounts))] if amounts[1:] else []
    return [Candidate(0, 0, (Quantity(Fraction(total)),)) for total in totals]
