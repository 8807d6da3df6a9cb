"""What every kind of answer is read with: the options, the question and the reader interface."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

from voirdire.answers import limits
from voirdire.answers.decision import Reason
from voirdire.answers.patterns import compile_lazily, split_words
from voirdire.answers.reasoning import find_answer_spans
from voirdire.answers.reply import CleanedReply, TextRange, clean_markup, find_sentence_start
from voirdire.core.errors import InvalidInputError

# Tolerance and locale

ToleranceValue = str | int | float | Fraction

_AMOUNT = compile_lazily(
    r"(?:\d{1,99}\.?\d{0,99}|\.\d{1,99})(?:[eE][-+]?\d{1,3})?|\d{1,99}/0*[1-9]\d{0,99}"
)


class Tolerance(NamedTuple):
    """A value passes if it is within either bound. `relative` is a share of the gold."""

    absolute: Fraction
    relative: Fraction

    @classmethod
    def parse(
        cls, absolute: ToleranceValue | None = None, relative: ToleranceValue | None = None
    ) -> Tolerance | None:
        """Return the tolerance, or None if neither bound is given, which defers a rounded value."""
        if absolute is None and relative is None:
            return None
        return cls(_parse_amount(absolute), _parse_amount(relative))

    def allows(self, value: Fraction, gold: Fraction) -> bool:
        return abs(value - gold) <= max(self.absolute, self.relative * abs(gold))


def _parse_amount(amount: ToleranceValue | None) -> Fraction:
    # By way of its text, so that the float 0.01 is one hundredth.
    text = "0" if amount is None else str(amount).strip()
    if not _AMOUNT.fullmatch(text):
        raise InvalidInputError(
            f"a tolerance is a number that is not negative, such as 0.01, not '{text}'"
        )
    return Fraction(text)


class Locale(NamedTuple):
    """Number and date conventions. A form that depends on a None field has two parses."""

    decimal_mark: str | None = None
    day_first: bool | None = None


_POINT, _COMMA = Locale(".", day_first=True), Locale(",", day_first=True)
_LOCALE_NAMES = {
    Locale(".", day_first=False): "en_us en_ph es_us",
    Locale("."): "en en_ca ja ko zh",
    Locale(","): "en_za fr_ca hu lt",
    _POINT: "en_gb en_au en_ie en_in en_nz en_sg de_ch it_ch es_mx he hi ms th",
    _COMMA: "be bg ca cs da de el es et fi fr hr id it kk lv nb nl no pl pt ro ru sk sl sr sv tr "
    "uk vi",
}
_LOCALES = {name: locale for locale, names in _LOCALE_NAMES.items() for name in names.split()}


@lru_cache(maxsize=32)
def get_locale(name: str | None) -> Locale:
    """Return the locale for `de`, `en-GB` or `ru_RU.UTF-8`, falling back to the language."""
    if name is None:
        return Locale()
    tag = name.partition(".")[0].replace("-", "_").lower()
    for key in (tag, tag.partition("_")[0]):
        if key in _LOCALES:
            return _LOCALES[key]
    raise InvalidInputError(f"unknown locale '{name}'. Known: {', '.join(sorted(_LOCALES))}.")


# The question

_CONTENT_WORD = compile_lazily(r"[^\W\d_]{3,}")
_FUNCTION_WORDS = split_words(
    """the and for are was were has had have does did will would can could should how many much
    what which who whom whose when where why that this these those there then than with from
    his her him its she they them their you your please find calculate сколько"""
)
_ASKS_FOR_ESTIMATE = compile_lazily(
    r"\bround | nearest | approx | estimat | roughly | about\ how | decimal\ place | округл"
)
_INTERROGATIVE = compile_lazily(r"\bhow\ (?:many|much|long|old|far|big|tall|deep|fast)\b")
_ASKS_WHEN = compile_lazily(
    r"(?i) (?:[io]n\ )? (?:when|wh(?:at|ich)\ (?:year|date|day)|когда|в\ каком)\b"
)
_OPTION = compile_lazily(
    r"(?m) (?:^|\s) \(?([A-Z])[).:] \ + ([^\n]{1,300}?) (?=\s\(?[A-Z][).:]\ |$)"
)
_NUMBER_CONTINUATION = compile_lazily(r"[.,/]?\d")
_MIN_ANSWER_OVERLAP = (
    0.6  # the share of the question's words that a sentence which answers it repeats
)


@lru_cache(maxsize=16)
def get_stems(lower: str) -> frozenset[str]:
    """Return the content words of `lower`, truncated so that "costs" equals "cost"."""
    words = set(_CONTENT_WORD.findall(lower)) - _FUNCTION_WORDS
    return frozenset([word.rstrip("s")[:4] for word in words])


def contains_value(lower: str, value: str) -> bool:
    """Return True if `lower` contains `value` other than as part of a longer number."""
    return any(
        not _NUMBER_CONTINUATION.match(after) and not _NUMBER_CONTINUATION.match(before[:-3:-1])
        for before, after in pairwise(lower.split(value.strip("$ ") or value))
    )


def opens_reasoning(prompt: str | None) -> bool:
    """Return True if `prompt` ends with the opening tag of a reasoning block."""
    suffix = prompt[-40:].rstrip() if prompt else ""
    if not suffix.endswith((">", "]")):
        return False
    return find_answer_spans(suffix[max(suffix.rfind("<"), suffix.rfind("[")) :]).is_unfinished


class QuestionText:
    """A question, analyzed lazily, since most replies are decided without it."""

    def __init__(self, original: str | None) -> None:
        self.original = original or ""

    def __bool__(self) -> bool:
        return bool(self.original)

    @cached_property
    def text(self) -> str:
        return clean_markup(self.original[-limits.QUESTION_CHARACTERS :]).text

    @cached_property
    def lower(self) -> str:
        return self.text.lower()

    @cached_property
    def request(self) -> str:
        """The lower-case text from the sentence that asks to the end, such as "in cents"."""
        return self.cased_request.lower()

    @cached_property
    def cased_request(self) -> str:
        """From the sentence that asks to the end, which may say "in cents" or "to two places"."""
        if not self.original:
            return ""
        mark = self.text.rfind("?")
        return self.text[find_sentence_start(self.text, mark if mark > 0 else len(self.text) - 1) :]

    @cached_property
    def asks_for_estimate(self) -> bool:
        return bool(_ASKS_FOR_ESTIMATE.search(self.request))

    @cached_property
    def asks_for_fact(self) -> bool:
        """Whether it asks "when" and gives no number to calculate from."""
        return bool(_ASKS_WHEN.match(self.original)) and not any(map(str.isdecimal, self.original))

    @cached_property
    def options(self) -> dict[str, str]:
        """The letter of each option that it lists, by the option's text in lower case."""
        listed = _OPTION.findall(self.text)
        options = {text.lower().strip(" .,$\"'"): letter for letter, text in listed}
        return options if len(options) == len(listed) > 1 else {}

    @cached_property
    def _request_stems(self) -> frozenset[str]:
        interrogative = _INTERROGATIVE.search(self.request)
        return get_stems(
            self.request[interrogative.start() if interrogative else 0 :].partition("?")[0]
        )

    def compute_overlap(self, lower: str) -> float:
        """Return the fraction of the request's content words that `lower` repeats."""
        request_stems = self._request_stems
        return len(request_stems & get_stems(lower)) / len(request_stems) if request_stems else 0

    def is_answered_by(self, lower: str) -> bool:
        return self.compute_overlap(lower) >= _MIN_ANSWER_OVERLAP

    def has_common_words(self, lower: str) -> bool:
        return not get_stems(lower).isdisjoint(get_stems(self.request))


# Samples and rollouts of one question share its analysis.
get_question = lru_cache(maxsize=32)(QuestionText)


# Kinds and their readers

_TOKEN = compile_lazily(r"\w+")


class Kind(StrEnum):
    """What a gold is. Apart from literals, choice sets and parts, the first that parses it."""

    LITERAL = "literal"  # a Python or JSON value
    NUMBER = "number"
    QUANTITY = "quantity"  # a number with a unit
    YES_NO = "yes_no"
    CHOICE = "choice"
    CHOICE_SET = "choice_set"
    DATE = "date"
    TIME = "time"
    PARTS = "parts"  # several quantities, or enumerated answers
    EXPRESSION = "maths"  # the value is stored in debate records
    TEXT = "text"


_DECLARED_KINDS = {kind.name.lower(): kind for kind in Kind}


def parse_kind(name: str | None) -> Kind | None:
    """Return the kind that a user declared as `name`, or None if it is to be inferred."""
    if not name or isinstance(name, Kind):
        return name if isinstance(name, Kind) else None
    try:
        return _DECLARED_KINDS[name.strip().lower()]
    except KeyError:
        raise InvalidInputError(
            f"unknown kind '{name}'. Valid kinds: {', '.join(sorted(_DECLARED_KINDS))}."
        ) from None


class ReadingContext(NamedTuple):
    """The question and the options that affect how values are parsed and compared."""

    question: QuestionText
    locale: Locale
    tolerance: Tolerance | None = None
    literal: bool = False  # leave number words and estimates unread
    names: Sequence[tuple[str, ...]] = ()  # the accepted answers; given to the text kind alone
    require_marker: bool = False  # accept only a marked final answer
    expects_unit: bool = False  # read scientific units, as in "5 K"


class Candidate(NamedTuple):
    """A value in a reply: two parses if its form is ambiguous, none if it cannot be parsed."""

    start: int
    end: int
    parses: tuple[Any, ...]


CandidateFilter = Callable[[Candidate, CleanedReply, TextRange, ReadingContext], bool]
Relevance = Callable[[Candidate, CleanedReply, ReadingContext], bool]


class KindReader[Value](NamedTuple):
    """The functions that one kind of answer provides to the shared search."""

    parse_gold: Callable[
        [CleanedReply, ReadingContext], tuple[Value, ...]
    ]  # empty if of another kind
    scan: Callable[[CleanedReply, TextRange, ReadingContext], list[Candidate]]
    compare: Callable[[Value, Value, ReadingContext], Reason]  # the answer, then the gold
    format_value: Callable[[Value, ReadingContext], str]
    filters: Sequence[CandidateFilter] = ()  # applied in order to several candidates
    tie_breakers: Sequence[CandidateFilter] = ()  # applied next; cannot decide "5 and 6"
    is_given: CandidateFilter = lambda *_: (
        False
    )  # whether it only repeats the question, or numbers a step
    is_relevant: Relevance = lambda *_: True  # whether it answers the question
    is_text: bool = False  # its values are ordinary words
    is_stated_first: bool = False  # unmarked, it usually starts the reply


_READERS = {
    Kind.NUMBER: ("numbers.reader", "NUMBERS"),
    Kind.QUANTITY: ("numbers.reader", "QUANTITIES"),
    Kind.YES_NO: ("choices", "YES_NO"),
    Kind.CHOICE: ("choices", "CHOICES"),
    Kind.CHOICE_SET: ("choices", "CHOICE_SETS"),
    Kind.DATE: ("dates", "DATES"),
    Kind.TIME: ("dates", "TIMES"),
    Kind.EXPRESSION: ("maths.reader", "FORMULAS"),
    Kind.TEXT: ("text", "TEXT"),
}


@cache
def get_reader(kind: Kind) -> KindReader[Any]:
    """Return the reader of `kind`, imported on first use to keep start-up fast."""
    module, name = _READERS[kind]
    reader: KindReader[Any] = getattr(import_module(f"voirdire.answers.{module}"), name)
    return reader


def compare_by_equality(value: object, gold: object, context: ReadingContext) -> Reason:
    return Reason.MATCH if value == gold else Reason.MISMATCH


def build_gold_parser(
    scan: Callable[[CleanedReply, TextRange, ReadingContext], list[Candidate]],
) -> Callable[[CleanedReply, ReadingContext], tuple[Any, ...]]:
    """Return a `parse_gold` that accepts a text which is exactly one candidate."""

    def parse_gold(gold: CleanedReply, context: ReadingContext) -> tuple[Any, ...]:
        entire_text = TextRange(0, len(gold.text), marked=True)
        candidates = scan(gold, entire_text, context)
        return (
            candidates[0].parses
            if candidates and is_entire_passage(candidates[0], gold, entire_text)
            else ()
        )

    return parse_gold


def is_entire_passage(candidate: Candidate, reply: CleanedReply, passage: TextRange) -> bool:
    """Return True if `passage` contains only `candidate` and punctuation."""
    around = reply.text[passage.start : candidate.start] + reply.text[candidate.end : passage.end]
    return not around.strip(" \t\r\n$.\"'")


def is_isolated(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, *, max_words: int = 1
) -> bool:
    """Return True if `passage` has at most `max_words` besides `candidate`: "12 apples"."""
    around = (
        f"{reply.text[passage.start : candidate.start]} {reply.text[candidate.end : passage.end]}"
    )
    return len(_TOKEN.findall(around)) <= max_words


def compare_parses(
    reader: KindReader[Any], parses: Sequence[Any], golds: Sequence[Any], context: ReadingContext
) -> Reason:
    """Return the outcome that holds for every parse. Two ambiguous forms share one convention."""
    if len(parses) == len(golds) == 1:
        return reader.compare(parses[0], golds[0], context)
    table = [[reader.compare(value, gold, context) for gold in golds] for value in parses]
    if len(parses) == len(golds) and all(row[i] is Reason.MATCH for i, row in enumerate(table)):
        return Reason.MATCH
    outcomes = {outcome for row in table for outcome in row}
    return outcomes.pop() if len(outcomes) == 1 else Reason.AMBIGUOUS_FORM


def are_candidates_equal(
    reader: KindReader[Any], one: Candidate, other: Candidate, context: ReadingContext
) -> bool:
    if not (one.parses and other.parses):
        return False
    return one.parses == other.parses or (
        compare_parses(reader, one.parses, other.parses, context) is Reason.MATCH
    )
