"""Parse and format numbers exactly: digits, fractions, powers of ten and number words."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import count

from voirdire.answers import limits
from voirdire.answers.patterns import compile_lazily
from voirdire.answers.reading import Candidate

# What can only group digits: a space, an apostrophe, an underscore, and LaTeX's {,} ,\! and \,
_GROUPER = r"(?:[\ '_]|\{,\}|,\\!|\\,)"
NUMERAL = rf"""(?:
    [1-9]\d{{0,2}} (?:{_GROUPER}\d{{3}})+ (?![\d/]|-[a-z]) (?:[.,]\d+)?
  | \d+ (?:(?:[.,]|\{{[.,]\}})\d+)*
  | (?<![\w.]) \.\d+
)"""
_GROUPERS = re.compile(rf"{_GROUPER}(?=\d{{3}}(?!\d))")
# Threes, or India's twos before a last three.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:_\d{3})+|[1-9]\d?(?:_\d\d)+_\d{3}")


def parse_numeral(text: str, decimal_mark: str | None) -> tuple[Fraction, ...]:
    """Return the possible values of a numeral: none for `1,2,3`, two for `1.000`."""
    if len(text) > limits.DIGITS:
        raise limits.LimitExceededError
    if text.isdecimal():
        return (Fraction(int(text)),)
    text = _GROUPERS.sub("", text).replace("{,}", ",").replace("{.}", ".")
    if decimal_mark:
        value = _parse_with_mark(text, decimal_mark)
        if value is not None:
            return (value,)
    point, comma = _parse_with_mark(text, "."), _parse_with_mark(text, ",")
    if point is None or comma is None:
        return tuple(value for value in (point, comma) if value is not None)
    # `1.125` is taken as a decimal here; `compare_amounts` still keeps it from a reject on 1125.
    return (point, comma) if "." in text and text.endswith("0") else (point,)


def _parse_with_mark(text: str, mark: str) -> Fraction | None:
    integer_part, _, decimals = text.partition(mark)
    integer_part = integer_part.replace("," if mark == "." else ".", "_")
    if ("_" in integer_part and not _GROUPED.fullmatch(integer_part)) or (
        decimals and not decimals.isdecimal()
    ):
        return None
    return Fraction(int(integer_part + decimals), 10 ** len(decimals))


def count_decimal_places(value: Fraction) -> int | None:
    """Return the number of decimal places of `value`, or None if they do not terminate."""
    rest, decimal_count = value.denominator, 0
    while rest != 1:
        factor = next((factor for factor in (10, 2, 5) if rest % factor == 0), None)
        if factor is None:
            return None
        rest, decimal_count = rest // factor, decimal_count + 1
    return decimal_count


def format_number(value: Fraction, decimal_mark: str | None = None) -> str:
    """Format `value` as an integer, a short decimal, or else a fraction in lowest terms."""
    decimal_count = value.denominator > 1 and count_decimal_places(value)
    if not decimal_count or decimal_count > 12:
        return str(value)
    digits = str(abs(value.numerator) * 10**decimal_count // value.denominator).zfill(
        decimal_count + 1
    )
    integer_part, decimals = digits[:-decimal_count], digits[-decimal_count:]
    return f"{'-' * (value < 0)}{integer_part}{decimal_mark or '.'}{decimals}"


# Amounts in digits: fractions, mixed numbers and powers of ten

_VULGAR = "¼½¾⅐-⅞"
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴-⁹"
_FIRST_CHARACTER = compile_lazily(
    rf"[0-9.\\{_VULGAR}{_SUPERSCRIPT_DIGITS}]"
)  # far quicker to search for than _AMOUNT
_AMOUNT = compile_lazily(
    rf"""(?:
        (?: (?P<whole>\d+) (?:\ +and\ |\ +|-(?=\d/\d)|(?=[\\{_VULGAR}])) )?     # 1 1/2
        (?: \\[dtc]?frac \ * (?:\{{\ *(?P<top>-?\d+)\ *\}}|(?P<top_digit>\d))
                         \ * (?:\{{\ *(?P<bottom>\d+)\ *\}}|(?P<bottom_digit>\d))
          | (?P<over>\d+) (?:/|(?(whole)(?!)|\ /\ )) (?P<under>\d+) (?![\d/]|[.,]\d)
          | (?P<vulgar> [{_VULGAR}] | [{_SUPERSCRIPT_DIGITS}]+/[₀-₉]+ )
        )
      | (?P<fixed>\d*[.,]\d*) (?:\(|\\overline\{{) (?P<period>\d+) [)}}]          # 0.(3)
      | (?P<numeral>{NUMERAL})
        (?: e (?P<e>[-+]?\d+)                                                   # 1.5e3
          | \ * (?:[x×*·]|\\times|\\cdot) \ * 10                                # 1.5 × 10^3
            (?: \^ \ * [{{(]? (?P<power>[-+]?\d+) (?![\d^]|\.\d) [}})]?
              | (?P<raised>⁻?[{_SUPERSCRIPT_DIGITS}]+) )
        )?
    )"""
)


def find_amounts(lower: str, start: int, end: int, decimal_mark: str | None) -> list[Candidate]:
    amounts = []
    while first := _FIRST_CHARACTER.search(lower, start, end):
        match = _AMOUNT.match(lower, first.start(), end)
        if match:
            amounts.append(Candidate(*match.span(), _parse_amount(match, decimal_mark)))
        start = (match or first).end()
    return amounts


def _parse_amount(match: re.Match[str], decimal_mark: str | None) -> tuple[Fraction, ...]:
    if len(match[0]) > limits.DIGITS:
        raise limits.LimitExceededError
    if match[0].isdecimal():
        return (Fraction(int(match[0])),)
    if match["period"]:
        return (parse_repeating_decimal(match["fixed"].replace(",", "."), match["period"]),)
    if not match["numeral"]:
        return _parse_fraction(match)
    values = parse_numeral(match["numeral"], decimal_mark)
    if exponent := match["e"] or match["power"] or match["raised"]:
        power = int(unicodedata.normalize("NFKC", exponent).replace("−", "-"))
        if abs(power) > limits.DIGITS:
            raise limits.LimitExceededError
        return tuple(value * Fraction(10) ** power for value in values[:1])
    return values


def _parse_fraction(match: re.Match[str]) -> tuple[Fraction, ...]:
    if match["vulgar"]:
        numerator, denominator = re.split("[⁄/]", unicodedata.normalize("NFKC", match["vulgar"]))
    else:
        numerator = match["top"] or match["top_digit"] or match["over"]
        denominator = match["bottom"] or match["bottom_digit"] or match["under"]
    if not int(denominator) or (match["whole"] and not 0 < int(numerator) < int(denominator)):
        return ()
    return (int(match["whole"] or 0) + Fraction(int(numerator), int(denominator)),)


def parse_repeating_decimal(fixed: str, period: str) -> Fraction:
    """Return 0.1666... for `fixed` "0.1" and `period` "6"."""
    integer_part, _, decimals = fixed.partition(".")
    tail = Fraction(int(period), 10 ** len(period) - 1)
    return (int(integer_part + decimals or 0) + tail) / Fraction(10 ** len(decimals))


# Number words in English and Russian


def _map(values: Iterable[int], words: str) -> dict[str, int]:
    """Pair `values` with `words`, in which a slash separates the forms of one word."""
    rows = zip(values, words.split(), strict=False)
    return {form: value for value, forms in rows for form in forms.split("/")}


def _inflect(table: dict[str, int], endings: str) -> dict[str, int]:
    return {stem + end: value for stem, value in table.items() for end in endings.split("/")}


_FEMININE = "ая/ой/ую/ых/ым/ыми"  # the cases of "целая" and of "десятая"
_THOUSANDS = [1000**power for power in range(1, 12)]
_ENGLISH = (
    _map(count(), """zero/nought one two three four five six seven eight nine ten eleven twelve
        thirteen fourteen fifteen sixteen seventeen eighteen nineteen""")
    | _map(count(20, 10), "twenty thirty forty fifty sixty seventy eighty ninety")
)  # fmt: skip
_RUSSIAN = (
    _map(count(), """ноль/нуль/нуля/нулю/нулем один/одна/одно/одну/одной/одного/одному/одним
        два/две/двое/двух/двум/двумя три/трое/трех/трёх/трем/трём/тремя
        четыре/четверо/четырех/четырёх/четырем/четырём/четырьмя""")
    | _inflect(_map(count(5), """пят шест сем восем/восьм девят десят одиннадцат двенадцат
        тринадцат четырнадцат пятнадцат шестнадцат семнадцат восемнадцат девятнадцат двадцат""")
        | {"тридцат": 30}, "ь/и/ью")
    | _map(count(40, 10), """сорок/сорока пятьдесят/пятидесяти/пятьюдесятью
        шестьдесят/шестидесяти/шестьюдесятью семьдесят/семидесяти/семьюдесятью
        восемьдесят/восьмидесяти/восемьюдесятью девяносто/девяноста""")
    | _map(count(100, 100), """сто/ста двести/двухсот/двумстам/двумястами
        триста/трехсот/трёхсот/тремстам/тремястами
        четыреста/четырехсот/четырёхсот/четыремстам/четырьмястами""")
    | _inflect(_map(count(500, 100), "пят шест сем восем/восьм девят"),
        "ьсот/исот/истам/ьюстами")
)  # fmt: skip
WORD_VALUES = _ENGLISH | _RUSSIAN
SCALES = (
    {"dozen": 12, "hundred": 100, "lakh": 10**5, "crore": 10**7}
    | _map(_THOUSANDS, """thousand million billion trillion quadrillion quintillion sextillion
        septillion octillion nonillion decillion""")
    | _map(_THOUSANDS, "тыс млн млрд трлн")
    | _inflect({"тысяч": 1000}, "/а/и/у/е/ей/ам/ами/ах")
    | _inflect(_map(_THOUSANDS[1:], """миллион миллиард триллион квадриллион квинтиллион
        секстиллион септиллион октиллион нониллион дециллион"""), "/а/ов/у/е/ом/ам/ами/ах")
)  # fmt: skip
ORDINALS = _map(count(1), """first second third fourth fifth sixth seventh eighth ninth tenth
    eleventh twelfth thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth
    twentieth""") | {"thirtieth": 30, "hundredth": 100, "thousandth": 1000}  # fmt: skip
_DENOMINATORS = (
    _inflect({word: n for word, n in ORDINALS.items() if n > 2} | {"quarter": 4}, "/s")
    | _map(count(2), """half/halves/половина/половиной треть/трети/третям/третья/третьих
        четверть/четверти/четвертей/четвертям""")
    | _inflect(_map(count(4), "четверт/четвёрт пят шест седьм восьм девят"), _FEMININE)
    | _inflect({"втор": 2}, _FEMININE)
    | _inflect(_map((10**power for power in count(1)), """десят сот тысячн десятитысячн
        стотысячн миллионн"""), _FEMININE)
)  # fmt: skip
# After digits: "42 hundredths", "5 millions". Not "quarters", which are also coins.
DIGIT_SCALES: dict[str, int | Fraction] = (
    SCALES
    | {f"{word}s": size for word, size in SCALES.items() if word.isascii()}
    | {"halves": Fraction(1, 2)}
    | {f"{word}s": Fraction(1, n) for word, n in ORDINALS.items() if n > 2}
)
_STANDALONE_FRACTIONS = {"half": Fraction(1, 2), "половина": Fraction(1, 2)} | dict.fromkeys(
    ("полтора", "полторы"), Fraction(3, 2)
)
_DIGITS = {word: value for word, value in WORD_VALUES.items() if value < 10} | {"o": 0, "oh": 0}
_MIXED_NUMBER_LINKS = {"and", "и", "с", *_inflect({"цел": 0}, _FEMININE)}
NUMBER_WORDS = {*WORD_VALUES, *SCALES, *_STANDALONE_FRACTIONS, *_DENOMINATORS}
_STARTERS = {*WORD_VALUES, *SCALES, *_STANDALONE_FRACTIONS, "a", "point"}
_VOCABULARY = {*_STARTERS, *_DENOMINATORS, "first", *_DIGITS, *_MIXED_NUMBER_LINKS}
_WORD = compile_lazily(r"[^\W\d_]+")
_JOINER = compile_lazily(r"\ * -? \ *")


def find_number_words(lower: str, start: int, end: int) -> list[Candidate]:
    """Return each run of number words; one such as "five six" has no parse."""
    words = _WORD.findall(lower, start, end)
    if len(words) == 1 and words[0] in ORDINALS and lower[start:end].strip(" .") == words[0]:
        return [Candidate(start, end, (Fraction(ORDINALS[words[0]]),))]
    if NUMBER_WORDS.isdisjoint(words):
        return []
    return [
        candidate
        for run in _iter_word_runs(lower, start, end)
        for candidate in _parse_word_run(run)
    ]


def _iter_word_runs(lower: str, start: int, end: int) -> Iterator[list[re.Match[str]]]:
    run: list[re.Match[str]] = []
    for word in _WORD.finditer(lower, start, end):
        if run and not (word[0] in _VOCABULARY and _are_joined(run[-1], word)):
            yield run
            run = []
        if run or word[0] in _STARTERS:
            run.append(word)
    if run:
        yield run


def _are_joined(left: re.Match[str], right: re.Match[str]) -> bool:
    gap = left.string[left.end() : right.start()]
    return bool(_JOINER.fullmatch(gap)) or (gap == ", " and left[0] in SCALES)


def _parse_word_run(run: list[re.Match[str]]) -> Iterator[Candidate]:
    while run and run[-1][0] in ("a", "and", "и", "с", "point"):
        run = run[:-1]
    words = [word[0] for word in run]
    if not words:
        return
    if len(words) > limits.NUMBER_WORDS:
        raise limits.LimitExceededError
    value = _parse_words(words)
    if value is None and "and" in words:  # two numbers: "three and four"
        split = words.index("and")
        yield from _parse_word_run(run[:split])
        yield from _parse_word_run(run[split + 1 :])
    elif value is None and words[0] in ("a", "point"):
        yield from _parse_word_run(run[1:])
    else:
        yield Candidate(run[0].start(), run[-1].end(), () if value is None else (value,))


def _parse_words(words: list[str]) -> Fraction | None:
    if words[-1] in SCALES and _parse_cardinal(words) is None:  # "one point five million"
        before = words[:-2] if words[-2:-1] == ["a"] else words[:-1]
        amount = _parse_words(before) if before and before[-1] not in SCALES else None
        return None if amount is None else amount * SCALES[words[-1]]
    if "point" in words:
        return _parse_decimal_words(
            words[: words.index("point")], words[words.index("point") + 1 :]
        )
    if len(words) == 1 and words[0] in _STANDALONE_FRACTIONS:
        return _STANDALONE_FRACTIONS[words[0]]
    if words[-1] in ORDINALS and (tens := _parse_cardinal(words[:-1])) and tens % 10 == 0:
        return Fraction(tens + ORDINALS[words[-1]])  # "twenty-first"
    if words[-1] in _DENOMINATORS:
        return _parse_fraction_words(words[:-1], _DENOMINATORS[words[-1]])
    integer_part = _parse_cardinal(words)
    return None if integer_part is None else Fraction(integer_part)


def _parse_decimal_words(before: list[str], after: list[str]) -> Fraction | None:
    integer_part = _parse_cardinal(before) if before else 0
    if all(word in _DIGITS for word in after):
        digits = "".join(str(_DIGITS[word]) for word in after)
    else:
        digits = str(_parse_cardinal(after) or "")  # "point twenty-five"
    return Fraction(f"{integer_part}.{digits}") if integer_part is not None and digits else None


def _parse_fraction_words(words: list[str], denominator: int) -> Fraction | None:
    """Parse the words before "quarters" in "two and three quarters"."""
    links = [index for index, word in enumerate(words) if word in _MIXED_NUMBER_LINKS]
    integer_part = _parse_cardinal(words[: links[0]]) if links else 0
    parts = words[links[-1] + 1 :] if links else words
    numerator = 1 if parts in ([], ["a"]) else _parse_cardinal(parts)
    if integer_part is None or numerator is None:
        return None
    return integer_part + Fraction(numerator, denominator)


def _parse_cardinal(words: list[str]) -> int | None:
    """Split at the largest scale word: the words before it multiply, and those after it add."""
    scale, index = max(((SCALES.get(w, 0), -i) for i, w in enumerate(words)), default=(0, 0))
    if not scale:
        return _parse_below_thousand(words)
    before, after = words[:-index], words[1 - index :]
    if any(SCALES.get(word) == scale for word in after):
        return None
    multiplier = 1 if before in ([], ["a"]) else _parse_cardinal(before)
    rest = _parse_cardinal(after[after[0] == "and" :]) if after else 0
    return (
        None if multiplier is None or rest is None or rest >= scale else multiplier * scale + rest
    )


def _parse_below_thousand(words: list[str]) -> int | None:
    """Parse hundreds, tens and units in descending order, so that "nineteen eighty" is not 99."""
    total, upper_bound = 0, 1000
    for word in words:
        value = WORD_VALUES.get(word)
        if value is None or value >= upper_bound:
            return None
        total, upper_bound = total + value, 100 if value >= 100 else 10 if value >= 20 else 0
    return total if words else None
