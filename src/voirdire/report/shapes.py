"""The views in which studies describe results, and the text of their cells in every format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import Literal, NamedTuple

from voirdire.core.errors import spell_options
from voirdire.core.formatting import (
    format_count,
    format_list,
    format_number,
    format_percent,
    format_points,
    format_rate_counts,
)
from voirdire.core.records import Passage
from voirdire.stats.paired import Difference
from voirdire.stats.rates import Estimate, Rate

Severity = Literal["good", "bad", "unsure", "plain"]

# The questions that a report's first screen answers: can the judge be trusted, how does it
# break, did the pattern earn its calls, and what should be done next.
Topic = Literal["ranking", "trust", "breaks", "earned", "answers", "change", "next"]

Value = str | int | float | bool | Rate | Difference | Estimate | None

MISSING = "–"

IntervalValue = Rate | Difference | Estimate
ColumnKind = Literal["text", "count", "ranged"]

_NUMERAL = re.compile(r"\$?[\d,]+(\.\d+)?(%| s)?")
# Control codes, lone surrogates, non-characters, and the marks that reverse text on screen.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


@dataclass(frozen=True, slots=True)
class RenderedFinding:
    """One sentence of the summary."""

    topic: Topic
    text: str
    severity: Severity = "plain"
    items: Sequence[str] = ()  # the ids of the view's items that are its evidence


@dataclass(frozen=True, slots=True)
class AnnotatedCell:
    """A table cell with a severity, or with the ids of the items that it counts."""

    value: Value
    items: Sequence[str] = ()
    severity: Severity = "plain"


Cell = Value | AnnotatedCell


@dataclass(frozen=True, slots=True)
class TableBlock:
    """A titled table with an optional footnote."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True, slots=True)
class IntervalChart:
    """A forest plot: series name -> row label -> value with its interval."""

    title: str
    series: Mapping[str, Mapping[str, Rate | Estimate]]
    bars: Mapping[str, float] = field(default_factory=dict)  # series name -> the threshold
    axis: tuple[float, float] | None = None  # a range of plain numbers; None is 0% to 100%


@dataclass(frozen=True, slots=True)
class Point:
    """A point of a line chart, with an optional interval for `y`."""

    x: float
    y: float
    low: float | None = None
    high: float | None = None
    note: str = ""  # added to the tooltip, such as a bin's size


@dataclass(frozen=True, slots=True)
class LineChart:
    """Named series of points. A series of one point is drawn as a labelled marker."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Point]]
    percent: bool = False  # of the y axis
    log_x: bool = False  # for costs; an x of 0 is drawn at the left edge
    diagonal: bool = False  # a calibration plot: both axes 0% to 100%, with the line y = x


@dataclass(frozen=True, slots=True)
class DendrogramChart:
    """Merges as (left, right, height); as in SciPy, merge i makes node len(leaves) + i.

    Leaves that never merge stay separate trees.
    """

    title: str
    leaves: Sequence[str]
    merges: Sequence[tuple[int, int, float]]
    cuts: Sequence[float] = ()


@dataclass(frozen=True, slots=True)
class Item:
    """One draft, question or task. Its passages are shown side by side."""

    id: str  # unique within its view
    title: str
    severity: Severity = "plain"
    facts: Mapping[str, Value] = field(default_factory=dict)
    passages: Sequence[Passage] = ()
    calls: Sequence[str] = ()  # keys in the call log


@dataclass(frozen=True, slots=True)
class ItemList:
    """A titled list of items with an optional note."""

    title: str
    items: Sequence[Item]
    note: str = ""


Block = TableBlock | IntervalChart | LineChart | DendrogramChart | ItemList


@dataclass(frozen=True, slots=True)
class View:
    """One study, ready for any format. Short formats show `blocks`; the page adds `details`."""

    title: str
    findings: Sequence[RenderedFinding]
    blocks: Sequence[Block] = ()
    details: Sequence[Block] = ()
    name: str = ""  # one word that tells it from the other views of its result


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    """The key of its template in the study's `MESSAGES`."""
    severity: Severity = "plain"
    values: Mapping[str, object] = field(default_factory=dict)
    items: Sequence[str] = ()
    """The ids of the view's items that are its evidence, which the page links to."""


class MessageTemplate(NamedTuple):
    topic: Topic
    text: str
    """A `str.format` template. `{n:count draft}` gives "2 drafts", and a list gives "a and b"."""


class _MessageFormatter(Formatter):
    def format_field(self, value: object, format_spec: str) -> str:
        if isinstance(value, int) and format_spec.startswith("count "):
            return format_count(value, *format_spec.removeprefix("count ").split("/"))
        if isinstance(value, list | tuple):
            return format_list(format(item, format_spec) for item in value)
        return format(value, format_spec)


def render_findings(
    findings: Iterable[Finding], templates: Mapping[str, MessageTemplate]
) -> list[RenderedFinding]:
    """Return the sentence of each finding, for a `View`."""
    formatter, rendered = _MessageFormatter(), []
    for finding in findings:
        topic, template = templates[finding.code]
        text = formatter.vformat(spell_options(template, keep_backticks=True), (), finding.values)
        rendered.append(RenderedFinding(topic, text, finding.severity, finding.items))
    return rendered


@dataclass(frozen=True, slots=True)
class FormattedValue:
    """A formatted value with its interval, its counts and its unscored range."""

    main: str
    interval: str = ""
    counts: str = ""
    unscored: str = ""
    severity: Severity = "plain"

    @property
    def annotations(self) -> list[str]:
        precision = ", ".join(filter(None, [self.interval, self.counts]))
        return [annotation for annotation in (precision, self.unscored) if annotation]

    def __str__(self) -> str:
        return f"{self.main} ({'; '.join(self.annotations)})" if self.annotations else self.main


def format_cell(cell: Cell) -> FormattedValue:
    """Return the text of `cell`, split into the value and its annotations."""
    match cell:
        case str():
            return FormattedValue(cell)
        case None:
            return FormattedValue(MISSING)
        case bool():
            return FormattedValue("yes" if cell else "no")
        case AnnotatedCell():
            return replace(format_cell(cell.value), severity=cell.severity)
        case Rate():
            return _format_rate_cell(cell)
        case Difference():
            return _format_difference_cell(cell)
        case Estimate(value=None):
            return FormattedValue("undefined")
        case Estimate():
            return FormattedValue(f"{cell.value:z.2f}", f"{cell.low:z.2f} to {cell.high:z.2f}")
    return FormattedValue(format_number(cell))


def _format_rate_cell(rate: Rate) -> FormattedValue:
    unscored = f"{rate.unscored:,} unscored" if rate.unscored else ""
    if rate.value is None or rate.low is None or rate.high is None:
        if unscored and rate.n and rate.worst is not None and rate.best is not None:
            return FormattedValue(_format_range(rate.worst, rate.best), unscored=unscored)
        return FormattedValue("undefined", unscored=unscored)
    if unscored and rate.worst is not None and rate.best is not None:
        unscored += f": {_format_range(rate.worst, rate.best)}"
    counts = format_rate_counts(rate)
    return FormattedValue(
        format_compact_percent(rate.value), _format_range(rate.low, rate.high), counts, unscored
    )


def _format_difference_cell(difference: Difference) -> FormattedValue:
    unscored = f"{difference.unscored:,} unscored" if difference.unscored else ""
    if difference.value is None or difference.low is None or difference.high is None:
        return FormattedValue("undefined", unscored=unscored)
    interval = f"{format_points(difference.low)} to {format_points(difference.high)}"
    return FormattedValue(
        f"{format_points(difference.value)} points", interval, f"n={difference.n:,}", unscored
    )


def build_legend(table: TableBlock) -> str:
    """Return sentences that explain the annotations and undefined values in `table`."""
    interval_values, sentences = _list_interval_values(table), []
    if any(
        isinstance(value, Rate) and value.unscored and value.value is not None
        for value in interval_values
    ):
        sentences.append("After 'unscored' is the span of rates that those items could give.")
    reasons = dict.fromkeys(
        value.reason for value in interval_values if value.value is None and value.reason
    )
    if reasons:
        sentences.append(f"Undefined: {truncate_line('; '.join(reasons), 400).rstrip('.')}.")
    return " ".join(sentences)


def describe_intervals(views: Iterable[View]) -> str:
    """Return the sentence on confidence levels, if any table in `views` has an interval."""
    blocks = (block for view in views for block in view.blocks)
    has_intervals = any(
        _list_interval_values(block) for block in blocks if isinstance(block, TableBlock)
    )
    return "Ranges are 95% confidence intervals." if has_intervals else ""


def _list_interval_values(table: TableBlock) -> list[IntervalValue]:
    values = (_unwrap_cell(cell) for row in table.rows for cell in row)
    return [value for value in values if isinstance(value, IntervalValue)]


def infer_column_kinds(table: TableBlock) -> list[ColumnKind]:
    """Return the kind of each column of `table`. Counts are right-aligned."""

    def infer_kind(index: int) -> ColumnKind:
        values = [_unwrap_cell(row[index]) for row in table.rows]
        if any(isinstance(value, IntervalValue) for value in values):
            return "ranged"
        is_numeric = {int, float} & {*map(type, values)} or all(
            map(_NUMERAL.fullmatch, map(str, values))
        )
        return "count" if index and is_numeric else "text"

    return [infer_kind(index) for index in range(len(table.columns))]


def measure_table_width(table: TableBlock, *, stacked: bool) -> int:
    """Return the width of `table` in characters, with annotations `stacked` or inline."""

    def measure_cell(cell: Cell) -> int:
        formatted = format_cell(cell)
        lines = [formatted.main, *formatted.annotations] if stacked else [str(formatted)]
        return max(map(len, lines))

    columns = zip(table.columns, *table.rows, strict=False)
    return sum(max(map(measure_cell, cells)) + 3 for cells in columns)


def _unwrap_cell(cell: Cell) -> Cell:
    return cell.value if isinstance(cell, AnnotatedCell) else cell


def format_facts(item: Item) -> str:
    """Return the facts of `item` as one line."""
    return "; ".join(f"{name}: {format_cell(value)}" for name, value in item.facts.items())


def format_compact_percent(fraction: float) -> str:
    """Return `fraction` as a percentage for a table or an axis."""
    return format_percent(fraction, compact=True)


def _format_range(low: float, high: float) -> str:
    return f"{format_compact_percent(low).removesuffix('%')}–{format_compact_percent(high)}"


def truncate_line(text: str, limit: int) -> str:
    """Return `text` as one line of at most `limit` characters."""
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def escape_unprintable(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret or XML cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
