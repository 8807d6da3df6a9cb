"""The readers of dates, in digits or with an English or Russian month, and of times of day."""

import re
from datetime import date, time
from typing import NamedTuple

from voirdire.answers.decision import Reason
from voirdire.answers.numbers.numerals import ORDINALS, WORD_VALUES
from voirdire.answers.patterns import build_phrase_regex, compile_lazily
from voirdire.answers.reading import (
    Candidate,
    KindReader,
    ReadingContext,
    build_gold_parser,
    compare_by_equality,
)
from voirdire.answers.reply import CleanedReply, TextRange


class Date(NamedTuple):
    """A date whose year or day may be missing, as in "July 4" and "July 1969"."""

    year: int | None
    month: int
    day: int | None


_MONTH_NAMES = [
    "jan(?:uary)?|январ[ья]",
    "feb(?:ruary)?|феврал[ья]",
    "mar(?:ch)?|марта?",
    "apr(?:il)?|апрел[ья]",
    "may|ма[йя]",
    "june?|июн[ья]",
    "july?|июл[ья]",
    "aug(?:ust)?|августа?",
    "sep(?:t|tember)?|сентябр[ья]",
    "oct(?:ober)?|октябр[ья]",
    "nov(?:ember)?|ноябр[ья]",
    "dec(?:ember)?|декабр[ья]",
]
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NAMES)})\b\.?"
_DAY = (
    rf"(?P<day> \d\d? | (?:twenty[-\ ]|thirty[-\ ])?(?:{'|'.join(ORDINALS)}) ) (?:st|nd|rd|th)?\b"
)
_YEAR = r"(?P<year>\d{4})\b"
_FORMS = [
    compile_lazily(rf"(?<![\w/.-]) {form} (?![/-]?\d|t\d|\ bc)")
    for form in (
        r"(?P<year>\d{4}) ([-/.]) (?P<month>\d\d?) \2 (?P<day>\d\d?)",
        r"(?P<first>\d\d?) ([-/.]) (?P<second>\d\d?) \2 (?P<year>\d{4}|(?<=/)\d\d)",
        rf"(?:the\ )? {_DAY} (?:\ of\ |[\ -]) {_MONTH} (?:,?[\ -]{_YEAR}(?:\ года|\ г\b)?)?",
        rf"{_MONTH}\ (?:the\ )? {_DAY} (?: (?:,\ ?|\ |\ of\ ) {_YEAR} )?",
        rf"(?<!\d\ ) {_MONTH} ,?\ (?:of\ )? {_YEAR}",
    )
]
_RELATIVE = compile_lazily(
    build_phrase_regex("before, after, since, until, than, counting from, до, после") + r"\ +\Z"
)
_REFERENCE_PREFIX = compile_lazily(
    rf"(?: {build_phrase_regex('from, to, of, if today is, which (?:is|was)')}\ | \( )\Z"
)
_REQUESTED_ORDER = compile_lazily(
    r"\b (?: (?P<day_first>dd|дд)[-/.](?:mm|мм) | mm[-/.]dd ) [-/.][yг]"
)
_LEAP_YEAR = 2000


def _scan_dates(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    candidates: list[Candidate] = []
    for form in _FORMS:
        for match in form.finditer(reply.lower, passage.start, passage.end):
            if not any(m.start < match.end() and match.start() < m.end for m in candidates):
                parses = _parse_date(match.groupdict(), context)
                is_stated = not is_relative(reply, match.start())
                candidates.append(Candidate(*match.span(), parses if is_stated else ()))
    return sorted(candidates, key=lambda candidate: candidate.start)


def is_relative(reply: CleanedReply, start: int) -> bool:
    """Return True if a date or time is a reference point: "the day after May 1"."""
    return bool(_RELATIVE.search(reply.lower, max(start - 16, 0), start))


def _parse_date(parts: dict[str, str | None], context: ReadingContext) -> tuple[Date, ...]:
    year, month, day = parts["year"], parts.get("month"), parts.get("day")
    years = [int(year) if year else None]
    if year and len(year) == 2:
        years = [1900 + int(year), 2000 + int(year)]
    if month:
        return _filter_valid(
            [Date(y, _parse_month(month), _parse_day(day) if day else None) for y in years]
        )
    first, second = int(parts["first"] or 0), int(parts["second"] or 0)
    month_first = _filter_valid([Date(y, first, second) for y in years])
    day_first = _filter_valid([Date(y, second, first) for y in years])
    convention = _is_day_first(context)
    if convention is None:
        return tuple(dict.fromkeys(month_first + day_first))
    return (day_first or month_first) if convention else (month_first or day_first)


def _parse_day(day: str) -> int:
    parts = re.split("[- ]", day)
    return sum(ORDINALS.get(part) or WORD_VALUES.get(part) or int(part) for part in parts)


def _parse_month(month: str) -> int:
    if month.isdecimal():
        return int(month)
    return next(n for n, names in enumerate(_MONTH_NAMES, 1) if re.fullmatch(names, month))


def _filter_valid(dates: list[Date]) -> tuple[Date, ...]:
    return tuple(filter(_is_valid, dates))


def _is_valid(date_parts: Date) -> bool:
    year, month, day = date_parts
    try:
        date(_LEAP_YEAR if year is None else year, month, 1 if day is None else day)
    except ValueError:
        return False
    return True


def _is_day_first(context: ReadingContext) -> bool | None:
    requested_order = _REQUESTED_ORDER.search(context.question.lower)
    return bool(requested_order["day_first"]) if requested_order else context.locale.day_first


def _compare_dates(value: Date, gold: Date, context: ReadingContext) -> Reason:
    pairs = list(zip(value, gold, strict=True))
    if any(part != expected for part, expected in pairs if None not in (part, expected)):
        return Reason.MISMATCH
    is_complete = all(part is not None for part, expected in pairs if expected is not None)
    return Reason.MATCH if is_complete else Reason.UNPROVEN


def _format_date(value: Date, context: ReadingContext) -> str:
    if value.year and value.day:
        return date(value.year, value.month, value.day).isoformat()
    return f"{_MONTH_NAMES[value.month - 1][:3].title()} {value.day or f'{value.year:04}'}"


def _is_not_reference_date(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    """Return False for the first date of "a week from May 1 is May 8"."""
    before = reply.lower[max(passage.start, candidate.start - 30) : candidate.start]
    return bool(candidate.parses) and not _REFERENCE_PREFIX.search(before)


def _is_complete(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return all(None not in parse for parse in candidate.parses)


def _is_predicate(
    candidate: Candidate, reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> bool:
    return reply.lower.endswith((" is ", " be "), passage.start, candidate.start)


DATES = KindReader[Date](
    build_gold_parser(_scan_dates),
    _scan_dates,
    _compare_dates,
    _format_date,
    [_is_not_reference_date, _is_complete],
    [_is_predicate],
)


# Times of day, on the 12-hour or the 24-hour clock

_OFFSETS = {"half past": 30, "quarter past": 15, "quarter to": -15}
_HOUR_WORD = build_phrase_regex(
    "one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve"
)
_HALF = r"(?: [ap]\.?m\b | in\ the\ (?:morning|afternoon|evening) | утра | вечера )"
_TIME = compile_lazily(
    rf"""(?<![\w:.]) (?:
        (?P<named>noon|midday|midnight|полдень|полночь) \b
      | (?: (?P<offset>{build_phrase_regex(", ".join(_OFFSETS))}) \  )?
        (?P<hour> [01]?\d | 2[0-3] | {_HOUR_WORD} ) (?(offset)|(?=:\d|\ *(?:{_HALF}|o'clock)))
        (?: :(?P<minute>[0-5]\d) (?::(?P<second>[0-5]\d))? )? (?!:?\d) (?:\ o'clock)?
        (?: \ * (?P<half>{_HALF}) )?
    )"""
)
_BEFORE_NOON = ("am", "a.m", "in the morning", "утра")


def _scan_times(
    reply: CleanedReply, passage: TextRange, context: ReadingContext
) -> list[Candidate]:
    return [
        Candidate(*match.span(), () if is_relative(reply, match.start()) else _parse_time(match))
        for match in _TIME.finditer(reply.lower, passage.start, passage.end)
    ]


def _parse_time(match: re.Match[str]) -> tuple[time, ...]:
    if match["named"]:
        return (time(0 if match["named"] in ("midnight", "полночь") else 12),)
    hour = WORD_VALUES.get(match["hour"]) or int(match["hour"])
    if hour > 12 or (match["hour"].startswith("0") and not match["half"]):
        hours = [hour]
    elif match["half"]:
        hours = [hour % 12 + (0 if match["half"] in _BEFORE_NOON else 12)]
    else:
        hours = [hour % 12, hour % 12 + 12]
    minute = int(match["minute"] or 0) + _OFFSETS.get(" ".join((match["offset"] or "").split()), 0)
    clock = (divmod((hour * 60 + minute) % (24 * 60), 60) for hour in hours)
    return tuple(time(hour, minute, int(match["second"] or 0)) for hour, minute in clock)


def _format_time(value: time, context: ReadingContext) -> str:
    clock = value.isoformat("seconds" if value.second else "minutes")
    # From 10:00 to 12:59 the two clocks look alike.
    return clock + {10: " am", 11: " am", 12: " pm"}.get(value.hour, "")


TIMES = KindReader[time](
    build_gold_parser(_scan_times), _scan_times, compare_by_equality, _format_time
)
