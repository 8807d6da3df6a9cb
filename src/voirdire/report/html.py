"""A result as one offline page with its items and calls, or as a fragment for a notebook."""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import (
    BytecodeCache,
    Environment,
    FileSystemBytecodeCache,
    PackageLoader,
    StrictUndefined,
)
from jinja2.bccache import Bucket
from markupsafe import Markup, escape

from voirdire.core.errors import InvalidInputError
from voirdire.core.formatting import format_count, format_duration, format_number
from voirdire.core.records import Passage
from voirdire.models.log import LoggedCall, read_calls
from voirdire.report import charts, shapes, summary
from voirdire.report.result import Result
from voirdire.report.shapes import (
    Block,
    IntervalChart,
    Item,
    ItemList,
    LineChart,
    TableBlock,
    View,
    format_cell,
)
from voirdire.report.summary import build_provenance_view

MAX_ROWS = 500
MAX_CHART_ROWS = 60
FIRST_LINES = 14  # summary lines that are shown before the rest is collapsed
HEADLINE_CHART_ROWS = 8
FIRST_REASONS = 3
PHONE_WIDTH, HALF_WIDTH, FULL_WIDTH = 50, 68, 160  # characters of a table
HALF_WIDTH_INLINE = 64  # inline annotations have their own margin
CARD_COLUMNS, CARD_COLUMN_WIDTH = 6, 7  # a phone's grid for one table row, in characters
SMALL_TEXT_SCALE = 0.8  # of headings and annotations
MAX_HALF_WIDTH_ROWS, MAX_HALF_WIDTH_SERIES = 12, 7

MAX_PASSAGE = 20_000
MAX_ITEM_CHARACTERS = 10_000_000  # in one page; past this, items keep their title and facts
OMITTED_TEXT = "Left out to keep this page small. It is in result.json."

MAX_CALLS = 2_000
MAX_CALL_CHARACTERS = 4_000_000


def render_page(result: Result, run_directory: Path | None = None) -> str:
    """Return the report on `result`. With its `run_directory`, items link to their calls."""
    return "".join(generate_page_chunks(result, run_directory))


def generate_page_chunks(result: Result, run_directory: Path | None) -> Iterator[str]:
    """Yield the text of `render_page(result, run_directory)` in chunks."""
    views, provenance_view = result.build_views(), build_provenance_view(result)
    registry = ItemRegistry(views)
    body = _render_template(
        "report.html",
        result=result,
        views=views,
        sections=[*views, provenance_view] if provenance_view.details else views,
        registry=registry,
    )
    keys = registry.list_call_keys()
    calls = load_embedded_calls(run_directory, keys) if run_directory and keys else {}
    style, script = load_assets("theme.css", "report.css"), load_assets("passages.js", "report.js")
    return (
        _get_environment()
        .get_template("page.html")
        .generate(
            title=summary.get_title(result, views),
            body=Markup(body),
            style=style,
            script=script,
            policy=build_content_policy(style, script),
            entries=registry.serialize_items(),
            data={"groups": registry.groups, "calls": calls, "signs": summary.SEVERITY_SYMBOLS},
            calls_shown=len(calls),
            calls_cited=len(keys),
        )
    )


def render_fragment(result: Result) -> str:
    """Return the summary, tables and charts of `result` for a notebook, with scoped styles."""
    views = result.build_views()
    body = _render_template(
        "report.html", result=result, views=views, sections=views, registry=None
    )
    return (
        f'<style>{load_assets("theme.css", "report.css")}</style><div class="voirdire">{body}</div>'
    )


def load_assets(*names: str) -> Markup:
    """Return the concatenated text of the asset files `names`."""
    directory = files("voirdire.report") / "assets"
    return Markup("\n".join((directory / name).read_text("utf-8") for name in names))


def build_content_policy(style: str, script: str) -> str:
    """Return a Content-Security-Policy that allows only `style` and `script`."""
    style_hash, script_hash = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (style, script)
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "base-uri 'none'; form-action 'none'"
    )


def _render_template(template: str, **context: Any) -> str:
    return _get_environment().get_template(template).render(context)


class _OptionalBytecodeCache(FileSystemBytecodeCache):
    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


def _create_bytecode_cache() -> BytecodeCache | None:
    """Return Jinja's per-user cache, if usable. Compiling the templates is 15% of a small run."""
    with suppress(OSError, RuntimeError):
        return _OptionalBytecodeCache()
    return None


@cache
def _get_environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("voirdire.report", "assets"),
        bytecode_cache=_create_bytecode_cache(),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        prose=_render_prose,
        finding=_render_finding,
        shorten_chart=_shorten_chart,
        layout=_select_layout,
        card_spans=_compute_card_spans,
        in_page_order=_order_blocks,
        script_json=_encode_script_json,
        day=_format_timestamp,
    )
    templates.globals.update(
        charts=charts,
        shapes=shapes,
        summary=summary,
        format_number=format_number,
        format_count=format_count,
        partial=partial,
        MAX_ROWS=MAX_ROWS,
        MAX_CHART_ROWS=MAX_CHART_ROWS,
        FIRST_LINES=FIRST_LINES,
        FIRST_REASONS=FIRST_REASONS,
    )
    return templates


def _order_blocks(view: View) -> list[tuple[Block, bool]]:
    """Return each block of `view` with whether it is a detail, the first chart first."""
    blocks = [(block, False) for block in view.blocks] + [(block, True) for block in view.details]
    chart = next(
        (block for block, _ in blocks if not isinstance(block, TableBlock | ItemList)), None
    )
    return sorted(blocks, key=lambda entry: entry[0] is not chart)


def _shorten_chart(chart: Block) -> Block:
    """Return `chart` with `HEADLINE_CHART_ROWS` rows at most: if cut, from its first two panels."""
    if not isinstance(chart, IntervalChart):
        return chart
    panels = [(name, rows) for name, rows in chart.series.items() if rows]
    if len(panels) <= 3 and sum(len(rows) for _, rows in panels) <= HEADLINE_CHART_ROWS:
        return chart
    panels = panels[:2]
    row_count = HEADLINE_CHART_ROWS // len(panels)
    series = {name: dict(list(rows.items())[:row_count]) for name, rows in panels}
    total = max(len(rows) for _, rows in panels)
    suffix = f" (first {row_count} of {total})" if total > row_count else ""
    return replace(chart, title=chart.title + suffix, series=series)


def _compute_card_spans(table: TableBlock) -> list[int]:
    """Return how many of a card's `CARD_COLUMNS` each column of `table` takes on a phone."""
    spans = []
    for name, *cells in zip(table.columns, *table.rows[:MAX_ROWS], strict=False):
        values = [format_cell(cell) for cell in cells]
        small_texts = [str(name), *(text for value in values for text in value.annotations)]
        width = max(
            max(len(value.main) + 1 for value in values),
            SMALL_TEXT_SCALE * max(map(len, small_texts)),
        )
        spans.append(min(math.ceil(width / CARD_COLUMN_WIDTH), CARD_COLUMNS))
    return spans


def _select_layout(block: Block) -> str:
    """Return the CSS classes of `block`: half width, inline annotations, cards on a phone."""
    if isinstance(block, LineChart) and len(block.series) <= MAX_HALF_WIDTH_SERIES:
        return "half"
    if not isinstance(block, TableBlock):
        return ""
    visible = replace(block, rows=block.rows[:MAX_ROWS])
    inline_width, stacked_width = (
        shapes.measure_table_width(visible, stacked=is_stacked) for is_stacked in (False, True)
    )
    is_half = stacked_width <= HALF_WIDTH and len(block.rows) <= MAX_HALF_WIDTH_ROWS
    classes = {
        "half": is_half,
        "beside": inline_width <= (HALF_WIDTH_INLINE if is_half else FULL_WIDTH),
        "cards": stacked_width > PHONE_WIDTH and len(block.columns) > 2,
    }
    return " ".join(name for name, applies in classes.items() if applies)


def _render_prose(text: str) -> Markup:
    return Markup(summary.CODE_PATTERN.sub(r"<code>\1</code>", str(escape(text))))


def _render_finding(text: str) -> Markup:
    marked = summary.LEAD_PATTERN.sub(r"<b>\g<0></b>", str(_render_prose(text)))
    return Markup(summary.INTERVAL_PATTERN.sub(r'<span class="aside">\g<0></span>', marked))


def _encode_script_json(data: object) -> Markup:
    # Only "<" can end a script element early, or start a comment that hides its end.
    return Markup(
        json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", r"\u003c")
    )


def _format_timestamp(timestamp: str) -> str:
    try:
        moment = datetime.fromisoformat(timestamp)
    except ValueError:
        return timestamp
    return f"{moment.day} {moment:%b %Y, %H:%M %Z}".strip()


class ItemRegistry:
    """The distinct items of a page, and the groups of them that lists and cells link to."""

    def __init__(self, views: Sequence[View]) -> None:
        self.items: list[Item] = []
        self.groups: list[list[int]] = []
        # By view index and item id, since ids are unique only within a view.
        self._indexes: dict[tuple[int, str], int] = {}
        for view_index, view in enumerate(views):
            for block in (*view.blocks, *view.details):
                for item in block.items if isinstance(block, ItemList) else ():
                    if (view_index, item.id) not in self._indexes:
                        self._indexes[view_index, item.id] = self._add_item(item)

    def add_group(self, view_index: int, members: Iterable[Item | str]) -> int:
        """Register `members`, which are items or ids in view `view_index`; return the index."""
        self.groups.append([self._get_index(view_index, member) for member in members])
        return len(self.groups) - 1

    def list_call_keys(self) -> list[str]:
        """Return the keys of the calls behind the items, those of failed items first."""
        ranked = sorted(self.items, key=lambda item: summary.SEVERITY_ORDER[item.severity])
        return list(dict.fromkeys(key for item in ranked for key in item.calls))

    def serialize_items(self) -> Iterator[dict[str, Any]]:
        """Yield each item as JSON data, omitting passages past the size limit."""
        remaining_length = MAX_ITEM_CHARACTERS
        for item in self.items:
            passages = item.passages if remaining_length > 0 else [Passage("Text", OMITTED_TEXT)]
            remaining_length -= sum(
                min(len(p.text) + len(p.before or ""), MAX_PASSAGE) for p in passages
            )
            yield _serialize_item(item, passages)

    def _get_index(self, view_index: int, member: Item | str) -> int:
        if isinstance(member, str):
            index = self._indexes.get((view_index, member))
            return self._add_item(Item(member, member)) if index is None else index
        index = self._indexes[view_index, member.id]
        return index if self.items[index] == member else self._add_item(member)

    def _add_item(self, item: Item) -> int:
        self.items.append(item)
        return len(self.items) - 1


def _serialize_item(item: Item, passages: Sequence[Passage]) -> dict[str, Any]:
    return {
        "id": item.id,
        "title": item.title,
        "tone": item.severity,
        "facts": [(name, str(format_cell(value))) for name, value in item.facts.items()],
        "passages": [serialize_passage(passage) for passage in passages],
        "calls": list(item.calls),
    }


def serialize_passage(passage: Passage, *, limit: int | None = MAX_PASSAGE) -> dict[str, Any]:
    """Return `passage` as the data for `renderPassage`, truncated to `limit` characters."""
    data: dict[str, Any] = {"label": passage.label, "text": passage.text[:limit]}
    if passage.quotes:
        data["quotes"] = list(passage.quotes)
    if passage.before is not None:
        data["before"] = passage.before[:limit]
    if limit is not None and max(len(passage.text), len(passage.before or "")) > limit:
        data["label"] += f" (only its first {limit:,} characters)"
    return data


def load_embedded_calls(run_directory: Path, keys: Sequence[str]) -> dict[str, Any]:
    """Return as many of the calls `keys` from the log in `run_directory` as fit, in order."""
    calls: dict[str, Any] = {}
    remaining_length = MAX_CALL_CHARACTERS
    try:
        for call in read_calls(run_directory, keys[:MAX_CALLS]):
            passages = [serialize_passage(passage) for passage in _generate_call_passages(call)]
            remaining_length -= sum(len(passage["text"]) for passage in passages)
            if remaining_length < 0:
                break
            calls[call.key] = {"title": _format_call_title(call), "passages": passages}
    except InvalidInputError:  # the rest of the report does not depend on the log
        return calls
    return calls


def _format_call_title(call: LoggedCall) -> str:
    usage, failure = call.attempt.usage, call.attempt.failure
    parts = [
        call.label,
        call.model,
        failure and f"failed: {failure.replace('_', ' ')}",
        usage.tokens and format_count(usage.tokens, "token"),
        format_duration(usage.seconds),
    ]
    return " · ".join(part for part in parts if part)


def _generate_call_passages(call: LoggedCall) -> Iterator[Passage]:
    if messages := call.request.get("messages"):
        turns = (f"[{message['role']}]\n{message['content']}" for message in messages)
        yield Passage("Prompt", "\n\n".join(turns))
    else:
        yield Passage("Prompt", json.dumps(call.request, ensure_ascii=False, indent=1))
    yield Passage("Reply", call.attempt.text)
    if call.attempt.failure:
        yield Passage("Why it failed", call.attempt.detail)
    if call.attempt.request_parameters:
        yield Passage(
            "Settings sent", json.dumps(call.attempt.request_parameters, ensure_ascii=False)
        )
