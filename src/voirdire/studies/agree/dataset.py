"""Reading the labels, texts and recorded ratings of `agree` from a table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, repeat
from typing import Annotated, Any
from zlib import crc32

import numpy as np

from voirdire.core.errors import InvalidInputError
from voirdire.data.table import Table, TableSource, read_table
from voirdire.data.validation import StrictModel
from voirdire.judges.scales import (
    RatingFormat,
    Scale,
    ScaleOptions,
    TokenColumn,
    infer_rating_format,
)
from voirdire.judges.table import (
    CLUSTER_COLUMNS,
    EVIDENCE_COLUMNS,
    LABEL_COLUMN,
    OUTPUT_COLUMNS,
    PAIR_COLUMNS,
    TASK_COLUMNS,
    JudgmentTable,
    ScoreColumn,
    find_output_columns,
    find_task_columns,
    has_duplicates,
    read_clusters,
    read_ids,
    read_outputs,
    read_texts,
)
from voirdire.judges.verdicts import parse_number
from voirdire.runner.job import Flag
from voirdire.stats.agreement import Floats
from voirdire.stats.label_model import Hashes
from voirdire.studies.tables import (
    RowText,
    check_distinct_columns,
    find_filled_rows,
    format_evidence,
    parse_labels,
    read_number_tokens,
)

JUDGE_COLUMNS = ("judge", "verdict", "success")
MAX_GROUP_COUNT = 200
_MAX_TOKEN_LENGTH = 60
_EMPTY_CELL = "(empty)"
_SCALE_HINT = "`label_scale`, or `pass_values` and `fail_values`"


class TableOptions(StrictModel):
    """Which columns hold what, and how their ratings are spelled."""

    judge_column: Annotated[str | Sequence[str] | None, Flag("NAME", "repeated")] = None
    """A judge's recorded ratings. [judge]"""
    judge_columns: Sequence[str] = ()
    """Several judges' recorded ratings."""
    label_column: Annotated[str | None, Flag("NAME")] = None
    """The labels; empty where there is none. [label]"""
    rater_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """One person's ratings."""
    swapped_column: Annotated[str | None, Flag("NAME")] = None
    """The judge's picks in the other order."""
    swapped_by_position: Annotated[bool, Flag()] = False
    """In that column, A is the output shown first."""
    cluster_column: Annotated[str | None, Flag("NAME")] = None
    """Rows that share it count as one. [id, task, question, source]"""
    by: Annotated[str | None, Flag("NAME")] = None
    """Also give the metrics for each value of this column."""
    task_column: Annotated[str | None, Flag("NAME")] = None
    """What was asked. [task, question, ...]"""
    text_columns: Annotated[Sequence[str], Flag("NAME", "repeated")] = ()
    """What was judged; twice for a pair. [draft, response, ...]"""
    length_column: Annotated[str | None, Flag("NAME")] = None
    """Lengths, where there is no text."""
    scale: Annotated[str | None, Flag("1-5")] = None
    """The range of the judge's levels."""
    label_scale: Annotated[str | None, Flag("1-5")] = None
    """The range of the labels, if it is not the judge's."""
    pass_from: Annotated[float | None, Flag("LEVEL")] = None
    """The lowest rating that passes. [above the middle]"""
    pass_values: Annotated[Sequence[str], Flag("WORD", "repeated")] = ()
    """Your word for a pass."""
    fail_values: Annotated[Sequence[str], Flag("WORD", "repeated")] = ()
    """Your word for a fail."""

    def list_judge_columns(self) -> list[str]:
        names = [self.judge_column] if isinstance(self.judge_column, str) else self.judge_column
        return list(dict.fromkeys([*(names or ()), *self.judge_columns]))

    def list_label_columns(self) -> list[str]:
        return [*filter(None, [self.label_column]), *self.rater_columns]

    def extract_scale_options(self) -> ScaleOptions:
        return ScaleOptions(
            **{field.name: getattr(self, field.name) for field in fields(ScaleOptions)}
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class AgreeDataset:
    """The columns that `agree` reads. Each has one value for each row of the table."""

    table: Table
    judgments: JudgmentTable
    """It has no score column until the judge has run."""
    rating_format: RatingFormat
    label_counts: Counter[str]
    cluster_columns: list[str]
    """The columns in which rows share a value, and so are one cluster."""
    groups: list[str] | None
    tasks: list[str] | None
    """The primary task column alone: it identifies review decisions and the items of a run."""
    evidence_columns: list[str]
    """The other columns that a reviewer is shown."""
    outputs: list[list[str]]
    """No column, one, or the two of a pair."""
    text_hashes: Hashes | None
    """Of the task and the outputs; None if there are no outputs."""
    task_hashes: Hashes | None
    lengths: Floats | None
    """The output's length. For a pair, A's minus B's."""
    first_unscored_cell: str = ""
    """The location and the value of the first recorded rating that is not on the scale."""

    def get_row_text(self, row: int) -> RowText:
        task = self.tasks[row] if self.tasks else ""
        drafts = [column[row] for column in self.outputs]
        evidence = {
            name.capitalize(): text
            for name in self.evidence_columns
            if (cells := self.table.find_column(name))
            and (text := format_evidence(name, cells[row]))
            and text not in (task, *drafts)
        }
        return RowText(task, drafts, evidence)


def read_agree_table(
    source: TableSource, options: TableOptions, *, is_recorded: bool = True
) -> Table:
    """Read `source`. For recorded ratings, the columns that nothing reads are left out."""
    named = [
        *(options.swapped_column, options.by, options.cluster_column, options.task_column),
        *(options.length_column, *options.text_columns),
        *(*options.list_judge_columns(), *options.list_label_columns()),
    ]
    defaults = [*JUDGE_COLUMNS, *TASK_COLUMNS, *OUTPUT_COLUMNS, *chain(*PAIR_COLUMNS)]
    defaults += [*CLUSTER_COLUMNS, *EVIDENCE_COLUMNS]
    columns = [*filter(None, named), "id", LABEL_COLUMN, *defaults]
    return read_table(source, columns=columns, keep_other_columns=not is_recorded)


def build_dataset(table: Table, options: TableOptions, *, is_recorded: bool = True) -> AgreeDataset:
    """Parse and validate the columns of `table`.

    Args:
        table: From `read_agree_table`.
        options: The names of the columns, and the declared scales.
        is_recorded: True if `table` has the judges' ratings; False if they have yet to run.
    """
    judges = _read_judge_tokens(table, options) if is_recorded else {}
    label_columns = _read_label_tokens(table, options)
    check_distinct_columns(table, judges, label_columns)
    label_counts = sum((column.count_tokens() for column in label_columns.values()), Counter[str]())
    has_pair_columns = not is_recorded and bool(find_output_columns(table, is_pairwise=True))
    has_both_orders = any(len(orders) == 2 for orders in judges.values())
    formats = _infer_formats(
        label_counts,
        [orders[0].count_tokens() for orders in judges.values()] or [Counter()],
        options,
        is_pairwise=len(options.text_columns) == 2 or has_both_orders or has_pair_columns,
    )
    label_scale = formats[0].label_scale
    parsed = {
        name: parse_labels(table, name, column, formats[0], _SCALE_HINT)
        for name, column in label_columns.items()
    }
    raters = {name: parsed[name] for name in options.rater_columns}
    labels = parsed.get(options.label_column or LABEL_COLUMN)
    columns = [
        _parse_ratings(name, column, rating_format, options, is_swapped=index == 1)
        for (name, orders), rating_format in zip(judges.items(), formats, strict=False)
        for index, column in enumerate(orders)
    ]
    ids = read_ids(table)
    task_name = options.task_column or table.find_column_name(TASK_COLUMNS)
    tasks = read_texts(table, task_name, "`task_column`") if task_name else None
    task_columns = [] if options.task_column else find_task_columns(table, label_columns)
    outputs = read_outputs(table, options.text_columns, is_pairwise=label_scale.kind == "pick")
    if not outputs and (trajectories := table.find_column("messages")):
        outputs = [[format_evidence("messages", cell) for cell in trajectories]]
    cluster_columns, clusters = read_clusters(
        table, options.cluster_column, task_name, ids, options.text_columns
    )
    may_repeat = "id" in cluster_columns or options.cluster_column
    task_hashes = hash_texts([tasks]) if tasks else None
    return AgreeDataset(
        table=table,
        judgments=JudgmentTable(
            case_ids=_make_unique(ids) if may_repeat and has_duplicates(ids) else ids,
            columns=columns,
            labels=_combine_raters(raters, label_scale, len(table)) if labels is None else labels,
            label_scale=label_scale,
            raters=raters,
            clusters=clusters,
        ),
        rating_format=formats[0],
        label_counts=label_counts,
        cluster_columns=cluster_columns,
        groups=_read_groups(table, options.by) if options.by else None,
        tasks=tasks,
        evidence_columns=[*(name for name in task_columns if name != task_name), *EVIDENCE_COLUMNS],
        outputs=outputs,
        text_hashes=hash_texts(outputs, task_hashes) if outputs else None,
        task_hashes=task_hashes,
        lengths=_read_lengths(table, options.length_column, outputs),
        first_unscored_cell=_locate_first_failure(table, columns[0]) if columns else "",
    )


def hash_texts(columns: Sequence[Sequence[str]], initial: Hashes | None = None) -> Hashes:
    """Return the CRC-32 of each row's texts in `columns`, continuing from the hashes `initial`."""
    hashes = [0] * len(columns[0]) if initial is None else initial.tolist()
    for texts in columns:
        normalized = (text.replace("\r", "").strip() for text in texts)  # as saving may change them
        encoded = map(str.encode, normalized, repeat("utf-8"), repeat("surrogatepass"))
        hashes = list(map(crc32, encoded, hashes, strict=True))
    return np.array(hashes, dtype=np.uint64)


def _infer_formats(
    labels: Counter[str], judges: list[Counter[str]], options: TableOptions, *, is_pairwise: bool
) -> list[RatingFormat]:
    """Return each judge's format. They share one scale for the labels: the widest."""
    formats = []
    for ratings in judges:
        scale_options = options.extract_scale_options()
        if (
            len(judges) > 1
            and ratings.keys() != {"1"}
            and all((parse_number(t) or 0) <= 1 for t in ratings)
        ):
            # It gives verdicts or probabilities, so the declared range is another judge's.
            pass_from = options.pass_from if (options.pass_from or 0) <= 1 else None
            scale_options = replace(
                scale_options,
                scale="0-1" if options.scale and not labels.keys() <= {"0", "1"} else None,
                pass_from=pass_from,
            )
        formats.append(infer_rating_format(labels, ratings, scale_options, is_pairwise=is_pairwise))
    shared = max((inferred.label_scale for inferred in formats), key=lambda scale: scale.high)
    return [
        RatingFormat(
            shared
            if labels and inferred.judge_scale == inferred.label_scale
            else inferred.judge_scale,
            shared,
            inferred.custom_words,
        )
        for inferred in formats
    ]


def _read_judge_tokens(table: Table, options: TableOptions) -> dict[str, list[TokenColumn]]:
    """Return each judge's ratings, followed by those in swapped order if there are any."""
    default_name = table.find_column_name(JUDGE_COLUMNS) or JUDGE_COLUMNS[0]
    judges: dict[str, list[TokenColumn]] = {}
    for name in options.list_judge_columns() or [default_name]:
        orders: list[Sequence[Any]] = [table.get_column(name, "`judge_column`")]
        if options.swapped_column and not judges:
            orders.append(table.get_column(options.swapped_column, "`swapped_column`"))
        elif list in set(map(type, orders[0])) and any(map(_is_pair, orders[0])):
            pairs = (cell if _is_pair(cell) else (cell, None) for cell in orders[0])
            orders = list(zip(*pairs, strict=True))
        judges[name] = [TokenColumn.from_cells(cells) for cells in orders]
    return judges


def _locate_first_failure(table: Table, column: ScoreColumn) -> str:
    if (row := next(iter(column.failures), None)) is None:
        return ""
    cell = "nothing" if column.failures[row] == _EMPTY_CELL else f"'{column.failures[row]}'"
    return f"{table.get_location(row)} has {cell} in column '{column.judge}'"


def _is_pair(cell: object) -> bool:
    return isinstance(cell, list) and len(cell) == 2


def _parse_ratings(
    name: str,
    column: TokenColumn,
    rating_format: RatingFormat,
    options: TableOptions,
    *,
    is_swapped: bool,
) -> ScoreColumn:
    scale = rating_format.judge_scale
    values = rating_format.parse_column(column, scale)
    failed_rows = np.flatnonzero(np.isnan(values))
    reasons = [token[:_MAX_TOKEN_LENGTH] or _EMPTY_CELL for token in column.tokens]
    failures = map(reasons.__getitem__, column.codes[failed_rows].tolist())
    return ScoreColumn(
        judge=name,
        scale=scale,
        values=1 - values if is_swapped and options.swapped_by_position else values,
        failures=dict(zip(failed_rows.tolist(), failures, strict=True)),
        is_swapped=is_swapped,
    )


def _read_label_tokens(table: Table, options: TableOptions) -> dict[str, TokenColumn]:
    columns = {name: table.get_column(name, "`rater_columns`") for name in options.rater_columns}
    if name := options.label_column or table.find_column_name([LABEL_COLUMN]):
        columns[name] = table.get_column(name, "`label_column`")
    return {name: TokenColumn.from_cells(cells) for name, cells in columns.items()}


def _combine_raters(raters: Mapping[str, Floats], scale: Scale, row_count: int) -> Floats:
    """Return the raters' mean level, or else their most common label. A tie gives no label."""
    ratings = np.array(list(raters.values())).reshape(len(raters), row_count)
    labels = np.full(row_count, np.nan)
    if scale.kind == "level":
        counts = np.count_nonzero(~np.isnan(ratings), axis=0)
        np.divide(np.nansum(ratings, axis=0), counts, out=labels, where=counts > 0)
        return labels
    classes = np.array(list(scale.classes.values()))
    votes = (scale.classify_ratings(ratings) == classes[:, None, None]).sum(axis=1)
    has_majority = (votes == votes.max(axis=0)).sum(axis=0) == 1
    return np.where(has_majority, classes[votes.argmax(axis=0)], labels)


def _make_unique(ids: list[str]) -> list[str]:
    counts = Counter(ids)
    return [f"{id_} (row {n})" if counts[id_] > 1 else id_ for n, id_ in enumerate(ids, 1)]


def _read_groups(table: Table, name: str) -> list[str]:
    groups = read_texts(table, name, "`by`")
    if (group_count := len(set(groups))) > MAX_GROUP_COUNT:
        raise InvalidInputError(
            f"`by` would make {group_count:,} groups, and the limit is {MAX_GROUP_COUNT}. "
            "For rows about the same question, use `cluster_column`"
        )
    return groups


def _read_lengths(table: Table, name: str | None, outputs: list[list[str]]) -> Floats | None:
    if name is None:
        columns = [np.fromiter(map(len, texts), float, len(table)) for texts in outputs]
        return columns[0] - sum(columns[1:]) if columns else None
    column = read_number_tokens(table.get_column(name, "`length_column`"))
    lengths: Floats = np.array(list(map(parse_number, column.tokens)), dtype=float)[column.codes]
    if (is_invalid := ~np.isfinite(lengths) & find_filled_rows(column)).any():
        cause = "is not a plain number. For a text, use `text_columns`"
        raise table.create_cell_error(int(is_invalid.argmax()), name, cause)
    return lengths
