"""A result as text: a terminal summary, Markdown for a pull request, and JUnit XML.

Text goes to rich as `Text`, so none is read as markup.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from voirdire.report import summary
from voirdire.report.result import Result
from voirdire.report.shapes import (
    Cell,
    FormattedValue,
    Item,
    ItemList,
    Severity,
    TableBlock,
    View,
    build_legend,
    describe_intervals,
    escape_unprintable,
    format_cell,
    format_facts,
    infer_column_kinds,
    measure_table_width,
    truncate_line,
)

TERMINAL_LIMITS: dict[type, int] = {TableBlock: 20, ItemList: 3}  # rows or items of one block
MARKDOWN_LIMITS: dict[type, int] = {TableBlock: 30, ItemList: 5}
MAX_ANSWERS = 4  # to one question, where several studies answer it
MAX_WIDTH = 120

STYLES: dict[Severity, str] = {"good": "green", "bad": "red", "unsure": "yellow", "plain": ""}
GAP = 2
MAX_WORD_LENGTH = 24  # a longer one, such as a hash, may be folded
MAX_LENGTH = 60_000  # GitHub refuses a comment of more than 65,536 characters

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]")
# GitHub links mentions, issues and addresses even when escaped; a zero-width joiner stops that.
_LINKED = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d+(?=[.)])|(?=[-+]))")


def _select_evidence(
    view: View, limits: Mapping[type, int]
) -> Iterator[tuple[TableBlock | ItemList, list[str]]]:
    """Yield each table and item list of `view`, cut to `limits`, with its footnotes."""
    for block in view.blocks:
        limit = limits.get(type(block))
        if isinstance(block, TableBlock) and block.rows:
            notes = _list_notes(len(block.rows), limit, f"{block.note} {build_legend(block)}")
            yield replace(block, rows=block.rows[:limit]), notes
        elif isinstance(block, ItemList) and block.items:
            notes = _list_notes(len(block.items), limit, block.note)
            yield replace(block, items=block.items[:limit]), notes


def _list_notes(count: int, limit: int | None, note: str = "") -> list[str]:
    omission = f"… and {count - limit:,} more in the report." if limit and count > limit else ""
    return list(filter(None, [omission, note.strip()]))


def print_result(result: Result, console: Console | None = None) -> None:
    """Print `result` to `console`: the tables first, so that the summary stays on screen."""
    console = console or Console()
    layout_console = Console(
        file=io.StringIO(), width=min(console.width, MAX_WIDTH), force_jupyter=False
    )
    for part in _generate_renderables(result, layout_console.width):
        for segments in layout_console.render_lines(part, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)
    if result.run and result.run.folder:
        page = escape_unprintable(str(Path(result.run.folder, result.run.report_file)))
        console.print(Text.assemble(("Report: ", "bold"), page), soft_wrap=True)


def render_text(result: Result) -> str:
    """Return the terminal summary of `result` as plain text."""
    print_result(
        result,
        Console(file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False),
    )
    return text.getvalue()


def _generate_renderables(result: Result, width: int) -> Iterator[RenderableType]:
    views = result.build_views()
    answer_limit = MAX_ANSWERS if len(views) > 1 else None
    if len(views) == 1:  # the tables of several studies would push the verdict off the screen
        yield from _generate_evidence(views[0], width)
        if note := describe_intervals(views):
            yield from _generate_footer([note])
    for question, lines in summary.group_findings(result, views).items():
        visible_lines = lines[:answer_limit]
        yield Text(question, "bold")
        yield _render_bullets(
            [(line.severity, _render_summary_line(line, views)) for line in visible_lines]
        )
        yield from _generate_footer(_list_notes(len(lines), answer_limit))
    for banner in summary.list_status_banners(result):
        yield Text(banner.heading, "bold red")
        yield _render_bullets([("bad", _highlight_finding(reason)) for reason in banner.reasons])
        yield " "
    if sentence := summary.describe_passed_expectations(result):
        yield Text(f"{sentence}\n", "green")


def _render_summary_line(line: summary.SummaryLine, views: list[View]) -> Text:
    name = "" if line.view is None else views[line.view].name
    return Text.assemble(_highlight_finding(line.text), (f" [{name}]" if name else "", "dim"))


def _generate_evidence(view: View, width: int) -> Iterator[RenderableType]:
    evidence = list(_select_evidence(view, TERMINAL_LIMITS))
    if evidence:
        yield Text(f"{escape_unprintable(view.title)}\n", "bold underline")
    for block, notes in sorted(evidence, key=lambda pair: isinstance(pair[0], ItemList)):
        yield Text(escape_unprintable(block.title), "bold")
        if isinstance(block, TableBlock):
            yield build_grid(block, width)
        else:
            yield _render_bullets([(item.severity, _render_item(item)) for item in block.items])
        yield from _generate_footer(notes)


def _generate_footer(notes: list[str]) -> Iterator[RenderableType]:
    yield from (Text(escape_unprintable(note), "dim") for note in notes)
    yield " "


def _highlight_finding(text: str) -> Text:
    line = Text(escape_unprintable(text))
    for pattern, style in (
        (summary.LEAD_PATTERN, "bold"),
        (summary.INTERVAL_PATTERN, "dim"),
        (summary.CODE_PATTERN, "cyan"),
    ):
        line.highlight_regex(pattern, style)
    return line


def _render_item(item: Item) -> Text:
    title = Text(escape_unprintable(truncate_line(item.title, 150)))
    if item.facts:
        title.append("\n" + escape_unprintable(truncate_line(format_facts(item), 220)), "dim")
    return title


def _render_bullets(lines: list[tuple[Severity, Text]]) -> Grid:
    grid = Grid.grid()
    grid.add_column(width=4, no_wrap=True)
    grid.add_column(overflow="fold")
    for severity, text in lines:
        grid.add_row(Text(f"  {summary.SEVERITY_SYMBOLS[severity]}", STYLES[severity]), text)
    return grid


def build_grid(table: TableBlock, width: int) -> Grid:
    """Fit `table` to `width`: annotations go inline, else stacked, else each row is a list."""
    render_column = (
        _render_stacked if measure_table_width(table, stacked=False) > width else _render_inline
    )
    kinds = infer_column_kinds(table)
    headings = [Text(escape_unprintable(name)) for name in table.columns]
    columns = [
        render_column([format_cell(row[i]) for row in table.rows]) for i in range(len(headings))
    ]
    widths, min_widths = [], []
    for heading, cells, kind in zip(headings, columns, kinds, strict=True):
        widths.append(_measure_widest([heading, *cells], "\n"))
        unbreakable_width = (
            _measure_widest(cells, "\n")
            if kind == "ranged"
            else min(_measure_widest(cells), MAX_WORD_LENGTH)
        )
        min_widths.append(max(unbreakable_width, _measure_widest([heading])))
    available_width = width - GAP * (len(columns) - 1)
    if sum(min_widths) > available_width:
        return _build_record_list(table)
    for _ in range(sum(widths) - available_width):
        widths[max(range(len(widths)), key=lambda i: widths[i] - min_widths[i])] -= 1

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading, kind, column_width in zip(headings, kinds, widths, strict=True):
        justify: JustifyMethod = "right" if kind == "count" else "left"
        grid.add_column(heading, justify=justify, overflow="fold", max_width=column_width)
    for row in zip(*columns, strict=True):
        grid.add_row(*row)
    return grid


def _build_record_list(table: TableBlock) -> Grid:
    grid = Grid.grid()
    grid.add_column(overflow="fold")
    for first, *others in table.rows:
        grid.add_row(*_render_inline([format_cell(first)]))
        for name, cell in zip(table.columns[1:], others, strict=True):
            grid.add_row(
                Text.assemble(
                    f"  {escape_unprintable(name)}: ", *_render_inline([format_cell(cell)])
                )
            )
    return grid


def _render_inline(column: list[FormattedValue]) -> list[Text]:
    value_width = max(
        (len(formatted.main) for formatted in column if formatted.interval), default=0
    )
    return [
        _render_grid_cell(
            formatted,
            f" ({'; '.join(formatted.annotations)})" if formatted.annotations else "",
            value_width,
        )
        for formatted in column
    ]


def _render_stacked(column: list[FormattedValue]) -> list[Text]:
    annotation_lines = (
        [formatted.interval, *formatted.unscored.split(": ")] for formatted in column
    )
    return [
        _render_grid_cell(
            formatted, "\n".join([f" {formatted.counts}".rstrip(), *filter(None, lines)])
        )
        for formatted, lines in zip(column, annotation_lines, strict=True)
    ]


def _render_grid_cell(formatted: FormattedValue, annotation: str, value_width: int = 0) -> Text:
    main = escape_unprintable(truncate_line(formatted.main, 300)).rjust(value_width)
    return Text.assemble((main, STYLES[formatted.severity]), (annotation, "dim"))


def _measure_widest(cells: list[Text], separator: str | None = None) -> int:
    parts = (part for cell in cells for part in cell.plain.split(separator))
    return max([1, *map(cell_len, parts)])


def render_markdown(result: Result, *, whole: bool = False) -> str:
    """Return `result` as Markdown, truncated to fit a GitHub comment unless `whole` is set."""
    blocks, remaining_length = [], MAX_LENGTH
    for block in _generate_blocks(result, whole):
        remaining_length -= len(block) + 2
        if remaining_length < 0 and not whole:
            blocks.append("The rest does not fit in a comment. See report.html.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _generate_blocks(result: Result, whole: bool) -> Iterator[str]:
    views = result.build_views()
    yield f"## voirdire: {_escape_text(summary.get_title(result, views))}"
    for banner in summary.list_status_banners(result):
        yield f"> [!CAUTION]\n> **{banner.heading}**"
        yield _render_list(_escape_prose(reason) for reason in banner.reasons)
    if sentence := summary.describe_passed_expectations(result):
        yield sentence
    for question, lines in summary.group_findings(result, views).items():
        yield f"**{question}**"
        yield _render_list(
            ("" if line.severity == "plain" else f"{summary.SEVERITY_SYMBOLS[line.severity]} ")
            + _escape_prose(line.text)
            for line in lines
        )
    for view in views:
        evidence = list(_select_evidence(view, {} if whole else MARKDOWN_LIMITS))
        if evidence:
            yield f"### {_escape_text(view.title) if len(views) > 1 else 'The evidence'}"
        for block, notes in evidence:
            body = _render_table(block) if isinstance(block, TableBlock) else _render_items(block)
            yield f"#### {_escape_text(block.title)}\n\n{body}"
            yield from (f"<sub>{_escape_prose(note)}</sub>" for note in notes)
    if note := describe_intervals(views):
        yield f"<sub>{note}</sub>"


def _render_items(block: ItemList) -> str:
    return _render_list(
        _escape_text(f"{item.title} ({format_facts(item)})" if item.facts else item.title)
        for item in block.items
    )


def _render_table(table: TableBlock) -> str:
    rules = ["--:" if kind == "count" else "---" for kind in infer_column_kinds(table)]
    rows = [
        map(_escape_text, table.columns),
        rules,
        *(map(_render_cell, row) for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _render_cell(cell: Cell) -> str:
    formatted = format_cell(cell)
    return _escape_text(formatted.main) + "".join(
        f"<br><sub>{annotation}</sub>" for annotation in formatted.annotations
    )


def _render_list(entries: Iterable[str]) -> str:
    return "\n".join("- " + _LIST_MARKER.sub(r"\1\\", entry) for entry in entries)


def _escape_text(text: str) -> str:
    return _escape_markup(escape_unprintable(truncate_line(text, 300)))


def _escape_prose(text: str) -> str:
    """Escape a study's own sentence, in which backticks mark code."""
    parts = summary.CODE_PATTERN.split(escape_unprintable(truncate_line(text, 1000)))
    return "".join(
        f"`{part}`" if index % 2 else _escape_markup(part) for index, part in enumerate(parts)
    )


def _escape_markup(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _LINKED.sub("\u2060", text))


def render_junit(result: Result) -> str:
    """Return `result` as JUnit XML: one test for completion, and one for each expectation."""
    name = f"voirdire.{result.study}"
    totals = {
        "name": name,
        "tests": str(1 + len(result.expectations)),
        "failures": str(sum(not expectation.held for expectation in result.expectations)),
        "errors": str(int(bool(result.incomplete))),
        "time": f"{result.run.seconds if result.run else 0:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped="0")

    completion_case = SubElement(suite, "testcase", classname=name, name="the run is complete")
    if result.incomplete:
        _add_problem(completion_case, "error", "\n".join(result.incomplete))
    for expectation in result.expectations:
        case = SubElement(
            suite, "testcase", classname=name, name=escape_unprintable(expectation.name)
        )
        if not expectation.held:
            _add_problem(case, "failure", expectation.detail)

    findings = summary.group_findings(result, result.build_views())
    SubElement(suite, "system-out").text = escape_unprintable(
        "\n".join(f"{question} {line.text}" for question in findings for line in findings[question])
    )
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _add_problem(case: Element, kind: str, text: str) -> None:
    SubElement(case, kind, message=escape_unprintable(text)).text = escape_unprintable(text)
