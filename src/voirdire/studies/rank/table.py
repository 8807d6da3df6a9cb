"""A table of judged outputs as arrays, with its selection of rows and its queue for review."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Self
from unicodedata import normalize

import numpy as np

from voirdire.core.errors import InvalidInputError
from voirdire.core.records import Passage
from voirdire.data.table import Table, encode_values
from voirdire.judges.scales import ScaleOptions, TokenColumn, infer_rating_format, parse_level
from voirdire.judges.table import has_duplicates, is_distinctive_text
from voirdire.report.result import Record
from voirdire.stats.agreement import Floats, Indices
from voirdire.stats.label_model import (
    Batch,
    SystemRows,
    compute_label_probabilities,
    find_missing_codes,
)
from voirdire.stats.ranking import Pairs
from voirdire.studies.tables import (
    check_distinct_columns,
    convert_to_list,
    find_filled_rows,
    parse_word_ratings,
    read_number_tokens,
)

MAX_SYSTEM_COUNT = 500
_MAX_MAGNITUDE = 1e15
MIN_DISAGREEMENT = 0.5  # Half a level, or half the distance from fail to pass.

SELECTED_COLUMN = "selected"
PROBABILITY_COLUMN = "selection_probability"
PREVIOUS_PROBABILITY_COLUMN = "previous_selection_probability"


@dataclass(frozen=True, kw_only=True)
class RankTable:
    """One row for each row of the user's table. Ratings are NaN where there is none."""

    system_names: list[str]
    systems: Indices
    opponents: Indices | None
    """For head-to-head judgments, the other system. A rating of 1 is a win for `systems`."""
    items: Indices
    judge_names: list[str]
    judge_values: Floats
    labels: Floats
    batch: Batch | None = None
    """The latest selection of rows to label; None if the labels are a random sample."""
    clusters: Indices | None = None
    """`items`, with one index for the copies of an item. None if there are no copies."""

    def add_judge(self, name: str, values: Floats) -> Self:
        """Return the table with one more judge."""
        values = _clear_failure_codes(values, self.labels)
        return replace(
            self,
            judge_names=[*self.judge_names, name],
            judge_values=np.column_stack([self.judge_values, values]),
        )

    def cluster_copies(self, text_keys: Sequence[str]) -> Self:
        """Return the table with a cluster for the items on which each system has the same text.

        Args:
            text_keys: From `read_text_keys`.
        """
        if not has_duplicates(text_keys):
            return self
        rows_by_item = defaultdict[int, set[tuple[int, int, str]]](set)
        opponents = self.systems if self.opponents is None else self.opponents
        rows = zip(self.systems.tolist(), opponents.tolist(), text_keys, strict=True)
        for item, row in zip(self.items.tolist(), rows, strict=True):
            rows_by_item[item].add(row)
        signatures = [
            frozenset(item_rows) if any(is_distinctive_text(row[2]) for row in item_rows) else item
            for item, item_rows in sorted(rows_by_item.items())
        ]
        codes, distinct = encode_values(signatures)
        return replace(self, clusters=codes[self.items]) if len(distinct) < len(codes) else self

    def describe_systems(self, index: int) -> str:
        """Return the name of the system in row `index`, and of its opponent."""
        columns = [self.systems] if self.opponents is None else [self.systems, self.opponents]
        return " against ".join(self.system_names[column[index]] for column in columns)

    def find_matchups(self) -> tuple[Indices, Pairs]:
        """Return each row's matchup, and each matchup's two systems, the higher index first."""
        assert self.opponents is not None
        count = len(self.system_names)
        first = np.maximum(self.systems, self.opponents)
        second = np.minimum(self.systems, self.opponents)
        keys, matchups = np.unique(first * count + second, return_inverse=True)
        return matchups, (keys // count, keys % count)

    def build_rows(self) -> SystemRows:
        """Return the rows grouped as labels are sampled: by system, or by matchup."""
        groups, judge_values, labels = self.systems, self.judge_values, self.labels
        if self.opponents is not None:
            groups = self.find_matchups()[0]
            is_reversed = self.systems < self.opponents
            judge_values = np.where(is_reversed[:, None], 1 - judge_values, judge_values)
            labels = np.where(is_reversed, 1 - labels, labels)
        return SystemRows(
            systems=groups,
            items=self.items if self.clusters is None else self.clusters,
            original_items=None if self.clusters is None else self.items,
            judge_values=judge_values,
            labels=labels,
            probabilities=compute_label_probabilities(
                groups, self.items, ~np.isnan(labels), self.batch
            ),
        )

    def build_win_rows(self, probabilities: Floats) -> SystemRows:
        """Return each head-to-head row twice, once from the side of each system."""
        assert self.opponents is not None
        return SystemRows(
            systems=np.concatenate([self.systems, self.opponents]),
            items=np.tile(self.items if self.clusters is None else self.clusters, 2),
            original_items=None if self.clusters is None else np.tile(self.items, 2),
            judge_values=np.concatenate([self.judge_values, 1 - self.judge_values]),
            labels=np.concatenate([self.labels, 1 - self.labels]),
            probabilities=np.tile(probabilities, 2),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class DisplayedRow:
    """A row of the table, as a reader or a reviewer sees it."""

    index: int
    title: str
    label: float | None
    judge_value: float | None
    """The mean of the judges."""
    passages: Sequence[Passage]

    @property
    def is_disagreement(self) -> bool:
        if self.label is None or self.judge_value is None:
            return False
        return abs(self.label - self.judge_value) >= MIN_DISAGREEMENT


class ReviewQueue(Record):
    """Selected rows in random order, and all that is needed to analyze the table again."""

    rows: list[DisplayedRow]
    choices: dict[str, float]
    """The label that each answer stands for."""
    system_names: list[str]
    systems: list[int]
    opponents: list[int] | None
    items: list[int]
    judge_values: list[list[float | None]]
    labels: list[float | None]
    previous_probabilities: list[float]
    probabilities: list[float]
    clusters: list[int] | None = None

    @classmethod
    def from_table(
        cls, table: RankTable, batch: Batch, rows: list[DisplayedRow], choices: dict[str, float]
    ) -> Self:
        return cls(
            rows=rows,
            choices=choices,
            system_names=table.system_names,
            systems=table.systems.tolist(),
            opponents=None if table.opponents is None else table.opponents.tolist(),
            items=table.items.tolist(),
            clusters=None if table.clusters is None else table.clusters.tolist(),
            judge_values=convert_to_list(table.judge_values),
            labels=convert_to_list(table.labels),
            previous_probabilities=batch.previous_probabilities.tolist(),
            probabilities=batch.probabilities.tolist(),
        )

    def build_table(self, judge_names: list[str], new_labels: Mapping[int, float]) -> RankTable:
        """Return the table with `new_labels`, which maps row indices to labels, filled in."""
        labels = np.array(self.labels, dtype=float)
        labels[list(new_labels)] = list(new_labels.values())
        is_selected = np.zeros(len(labels), dtype=bool)
        is_selected[[row.index for row in self.rows]] = True
        return RankTable(
            system_names=self.system_names,
            systems=np.array(self.systems),
            opponents=None if self.opponents is None else np.array(self.opponents),
            items=np.array(self.items),
            clusters=None if self.clusters is None else np.array(self.clusters),
            judge_names=judge_names,
            judge_values=np.array(self.judge_values, dtype=float),
            labels=labels,
            batch=Batch(
                is_selected=is_selected,
                previous_probabilities=np.array(self.previous_probabilities),
                probabilities=np.array(self.probabilities),
            ),
        )


def parse_rank_table(
    table: Table,
    *,
    system_column: str,
    item_column: str,
    judge_columns: Sequence[str],
    label_column: str | None,
    opponent_column: str | None,
    label_scale: str | None,
) -> RankTable:
    """Parse the named columns of `table`, and the selection columns if it has them."""
    check_distinct_columns(table, judge_columns, filter(None, [label_column]))
    is_pairwise = opponent_column is not None
    names, systems, opponents = _parse_systems(table, system_column, opponent_column)
    judge_names = list(dict.fromkeys(judge_columns))
    judge_values = np.empty((len(table), len(judge_names)))
    for index, name in enumerate(judge_names):
        judge_values[:, index] = _parse_judge(table, name, is_pairwise)
    if judge_names and np.isnan(judge_values).all():
        cause = f"has no rating in `judge_columns` {judge_names}: every cell is empty"
        raise InvalidInputError(cause, file=table.name)
    labels = _parse_labels(table, label_column, is_pairwise)
    if label_column is not None:
        _check_label_range(table, label_column, labels, judge_values, label_scale)
    for column in judge_values.T:
        column[:] = _clear_failure_codes(column, labels)
    return RankTable(
        system_names=names,
        systems=systems,
        opponents=opponents,
        items=parse_keys(table, item_column, "`item_column`")[0],
        judge_names=judge_names,
        judge_values=judge_values,
        labels=labels,
        batch=_parse_batch(table),
    )


def format_batch_columns(batch: Batch) -> dict[str, np.ndarray]:
    """Return the columns from which `parse_rank_table` restores `batch`."""
    return {
        SELECTED_COLUMN: batch.is_selected,
        PROBABILITY_COLUMN: batch.probabilities,
        PREVIOUS_PROBABILITY_COLUMN: batch.previous_probabilities,
    }


def check_batch_coverage(table: Table, rank_table: RankTable) -> None:
    """Raise `InvalidInputError` if only some of a system's rows could have been selected."""
    if rank_table.batch is None:
        return
    groups = rank_table.systems if rank_table.opponents is None else rank_table.find_matchups()[0]
    is_absent = rank_table.batch.probabilities == 0
    is_added = is_absent & (np.bincount(groups, ~is_absent) > 0)[groups]
    if is_added.any():
        cause = (
            "means that this row was added after the selection, so the labels do not represent "
            "it. Pass the table to select_rows_to_label again, and label that batch"
        )
        raise table.create_cell_error(int(is_added.argmax()), PROBABILITY_COLUMN, cause)


def parse_keys(table: Table, column: str, option: str) -> tuple[Indices, list[str]]:
    """Return each row's index into the sorted distinct keys, in which 7, 7.0 and " 7" are one."""
    codes, values = encode_values(table.get_column(column, option))
    keys = [_format_key(value) for value in values]
    if "" in keys:
        index = int(np.argmax(codes == keys.index("")))
        raise table.create_cell_error(index, column, f"is not allowed: {option} needs every row")
    distinct = sorted(set(keys))
    return _index_keys(keys, distinct)[codes], distinct


def _format_key(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else normalize("NFKC", str(value)).strip()


def _index_keys(keys: Sequence[str], distinct: Sequence[str]) -> Indices:
    index_by_key = {key: index for index, key in enumerate(distinct)}
    return np.array([index_by_key[key] for key in keys], dtype=np.intp)


def _parse_systems(
    table: Table, system_column: str, opponent_column: str | None
) -> tuple[list[str], Indices, Indices | None]:
    systems, names = parse_keys(table, system_column, "`system_column`")
    opponents = None
    if opponent_column is not None:
        opponents, opponent_names = parse_keys(table, opponent_column, "`opponent_column`")
        all_names = sorted({*names, *opponent_names})
        systems = _index_keys(names, all_names)[systems]
        opponents, names = _index_keys(opponent_names, all_names)[opponents], all_names
        if (is_same := systems == opponents).any():
            cause = f"equals the row's value in column '{system_column}'"
            raise table.create_cell_error(int(is_same.argmax()), opponent_column, cause)
    if not 2 <= len(names) <= MAX_SYSTEM_COUNT:
        cause = (
            f"`system_column` '{system_column}' must have 2 to {MAX_SYSTEM_COUNT} distinct values, "
            f"but has {len(names):,}"
        )
        raise InvalidInputError(cause, file=table.name)
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            cause = (
                f"the systems '{other}' and '{name}' may be one, spelled in two ways. Rename one"
            )
            raise InvalidInputError(cause, file=table.name)
    return names, systems, opponents


def _parse_column(
    table: Table, column: str, option: str, *, is_fraction: bool
) -> tuple[Floats, int | None]:
    """Return a column's ratings, and the index of the first non-empty cell that is not one.

    Args:
        table: The table.
        column: The column's name.
        option: The option that named the column, for an error message.
        is_fraction: True if only ratings from 0 to 1 are valid.
    """
    cells = table.get_column(column, option)
    if set(map(type, cells)) <= {bool, int, float, type(None)}:
        ratings = np.array(cells, dtype=float)
        is_filled = ~np.isnan(ratings)
    else:
        tokens = read_number_tokens(cells)
        ratings = _parse_tokens(tokens)
        is_filled = find_filled_rows(tokens)
    is_valid = (ratings >= 0) & (ratings <= 1) if is_fraction else np.abs(ratings) < _MAX_MAGNITUDE
    invalid_indices = np.flatnonzero(is_filled & ~is_valid).tolist()
    return np.where(is_valid, ratings, nan), next(iter(invalid_indices), None)


def _parse_tokens(column: TokenColumn) -> Floats:
    """Return numbers as they are, since any scale can be ranked, and words as verdicts or picks."""
    levels = list(map(parse_level, column.tokens))
    numbers, denominators = np.array(levels, dtype=float).T
    if len({denominator for _, denominator in levels if denominator}) > 1:
        numbers = numbers / denominators
    ratings: Floats = numbers[column.codes]
    if words := parse_word_ratings(column):
        word_ratings = np.array([words.get(token, nan) for token in column.tokens])[column.codes]
        is_word = ~np.isnan(word_ratings)
        # Words are from 0 to 1. Where numbers exceed that range, the less common kind is invalid.
        is_level = (ratings < 0) | (ratings > 1)
        if not is_level.any() or is_word.sum() >= np.count_nonzero(~np.isnan(ratings)):
            ratings = np.where(is_word, word_ratings, np.where(is_level, nan, ratings))
    return ratings


def _parse_labels(table: Table, column: str | None, is_pairwise: bool) -> Floats:
    if column is None:
        return np.full(len(table), nan)
    labels, invalid_index = _parse_column(table, column, "`label_column`", is_fraction=is_pairwise)
    if invalid_index is not None:
        expected = "A, B, tie or a number from 0 to 1" if is_pairwise else "a verdict or a number"
        cause = f"should be {expected} on the other labels' scale, or empty for an unlabelled row"
        raise table.create_cell_error(invalid_index, column, cause)
    return labels


def _clear_failure_codes(ratings: Floats, labels: Floats) -> Floats:
    """Return a judge's `ratings` with NaN for failure codes. -1 is a level if `labels` has it."""
    is_code = find_missing_codes(ratings)
    if (labels < 0).any():
        is_code &= ratings != -1
    return np.where(is_code, nan, ratings)


def _check_label_range(
    table: Table, column: str, labels: Floats, judge_values: Floats, label_scale: str | None
) -> None:
    """Raise an error for a label outside `label_scale`, or one that seems to mean "missing"."""
    if label_scale is not None:
        options = ScaleOptions(label_scale=label_scale)
        scale = infer_rating_format(Counter(), Counter(), options).label_scale
        is_invalid = (labels < scale.low) | (labels > scale.high)
        cause = f"is outside `label_scale` {label_scale}"
    elif set(np.unique(labels[~np.isnan(labels)])) == {1, 2} and not (judge_values > 2).any():
        is_invalid = labels == 2
        cause = (
            "may be a pick of the second output, or a level above 1. Write picks as A and B, or "
            "give `label_scale`"
        )
    else:
        is_invalid = find_missing_codes(labels)
        # Where a judge often gives -1 too, it is a level, such as a loss.
        if (judge_values < 0).sum() > judge_values.size / 10:
            is_invalid &= labels != -1
        cause = "may mean that the label is missing. Empty the cell, or give `label_scale`"
    if is_invalid.any():
        raise table.create_cell_error(int(is_invalid.argmax()), column, cause)


def _parse_judge(table: Table, column: str, is_pairwise: bool) -> Floats:
    """Return a judge's ratings, in which any cell that is not a rating is a failed judgment."""
    values, invalid_index = _parse_column(table, column, "`judge_columns`", is_fraction=is_pairwise)
    if invalid_index is not None and np.isnan(values).all():
        cause = "is not a verdict or a number, and neither is any other cell of that column"
        raise table.create_cell_error(invalid_index, column, cause)
    return values


def _parse_batch(table: Table) -> Batch | None:
    if table.find_column(PROBABILITY_COLUMN) is None:
        return None

    def parse_fractions(name: str) -> Floats:
        values, invalid_index = _parse_column(table, name, "the selection", is_fraction=True)
        if invalid_index is not None:
            raise table.create_cell_error(invalid_index, name, "should be from 0 to 1")
        return np.nan_to_num(values)

    previous, probabilities = map(
        parse_fractions, (PREVIOUS_PROBABILITY_COLUMN, PROBABILITY_COLUMN)
    )
    has_flags = table.find_column(SELECTED_COLUMN) is not None
    selected = parse_fractions(SELECTED_COLUMN) if has_flags else np.zeros(len(table))
    # In a complete table the increments sum to the batch size.
    expected_count = (probabilities - previous).sum()
    if selected.sum() > expected_count + 4 * np.sqrt(max(expected_count, 1)):
        cause = "lacks rows that select_rows_to_label returned. Keep the unlabelled rows too"
        raise InvalidInputError(cause, file=table.name)
    return Batch(
        is_selected=selected > 0, previous_probabilities=previous, probabilities=probabilities
    )
