"""Which rows count as one independent unit, and the pairing of two runs' rows by item."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from math import fsum
from operator import attrgetter
from typing import NamedTuple
from zlib import adler32, crc32


def assign_clusters(
    ids: Sequence[str],
    *key_columns: Sequence[Hashable] | None,
    parent_ids: Sequence[str | None] | None = None,
    ignore_constant: bool = True,
) -> list[str]:
    """Return each row's cluster, named after the id of the cluster's first row.

    Two rows are in one cluster if they share an id, share a value in any key column, or are
    linked through other rows that do.

    Args:
        ids: Each row's id. Ids may repeat.
        *key_columns: Columns such as the question, task or source. None and "" match nothing, and
            a column that is None is skipped.
        parent_ids: For each row, the id of the row that it is a variant of, or None. The parent
            need not be present.
        ignore_constant: Skip a key column with one value in every row, such as a shared
            instruction. The whole sample is then conditional on that value. Pass False where the
            key is the item itself, so that N copies of one question are one cluster.
    """
    row_count = len(ids)
    roots = list(range(row_count))

    def find_root(row: int) -> int:
        while roots[row] != row:
            roots[row] = roots[roots[row]]
            row = roots[row]
        return row

    def merge_rows(keys: Sequence[Hashable], first_rows: dict[Hashable, int]) -> None:
        for row, key in zip(range(row_count), keys, strict=True):
            if key is None or key == "" or (first_row := first_rows.setdefault(key, row)) == row:
                continue
            first_root, root = find_root(first_row), find_root(row)
            roots[max(first_root, root)] = min(first_root, root)

    min_key_count = 2 if ignore_constant else 1
    columns = [keys for keys in key_columns if keys and min_key_count <= len(set(keys)) < row_count]
    if not columns and parent_ids is None:
        return list(ids)
    first_rows_by_id: dict[Hashable, int] = {}
    merge_rows(ids, first_rows_by_id)
    if parent_ids is not None:
        merge_rows(parent_ids, first_rows_by_id)
    for keys in columns:
        merge_rows(keys, {})
    return [ids[find_root(row)] for row in range(row_count)]


class Observation(NamedTuple):
    """One row's score on one measure."""

    id: str
    """Rows with the same id and digest are repeats of one item."""
    score: float | None
    """From 0 to 1, where higher is better. None is unscored."""
    digest: int | None = None
    """`compute_digest` of the item's input, without the output under test. None is unknown."""
    cluster: str | None = None
    text_digest: int | None = None
    """Of the input and the output. If given, it overrides `id`, which may be only a row number."""


class ItemScore(NamedTuple):
    """An item's score in one run, averaged over its repeats."""

    mean: float | None
    """Over the scored repeats; None if there are none."""
    unscored_share: float

    @property
    def worst(self) -> float:
        """The mean with unscored repeats imputed as 0."""
        return (self.mean or 0.0) * (1 - self.unscored_share)


class PairedItem(NamedTuple):
    id: str
    cluster: str
    old: ItemScore
    new: ItemScore


class Pairing(NamedTuple):
    items: list[PairedItem]
    unpaired_count: int
    """Items, in either run, whose id the other run lacks."""
    changed_count: int
    """Ids that both runs have, with an input that differs."""
    old_ids: dict[str, str]
    """For rows that were paired by text, the id in the old run by the id in the new one."""


def compute_digest(*texts: str) -> int:
    """Return a 64-bit checksum of `texts` that is stable across runs and line endings."""
    data = "\0".join(map(str.strip, texts)).replace("\r", "").encode(errors="surrogatepass")
    return crc32(data) << 32 | adler32(data)


def pair_observations(
    old: Sequence[Observation], new: Sequence[Observation], *, use_digests: bool = True
) -> Pairing:
    """Pair the items of two runs by id and input, averaging the repeats of each item.

    Args:
        old: The earlier run's rows, in any order.
        new: The later run's rows. Items are in one cluster if they are in either run.
        use_digests: False to pair by id alone, as for any id that has a row with no digest.
    """
    old_ids: dict[str, str] = {}
    if use_digests and all(row.text_digest is not None for row in chain(old, new)):
        old, old_ids = _renumber_rows(old, new)
    unchecked_ids = {row.id for row in chain(old, new) if row.digest is None or not use_digests}
    old_items, new_items = _group_repeats(old, unchecked_ids), _group_repeats(new, unchecked_ids)
    keys = [key for key in new_items if key in old_items]
    ids = [id_ for id_, _ in keys]
    cluster_columns = ([items[key][0].cluster for key in keys] for items in (old_items, new_items))
    clusters = assign_clusters(ids, *cluster_columns, ignore_constant=False)
    paired_items = [
        PairedItem(
            name, cluster, _average_repeats(old_items[key]), _average_repeats(new_items[key])
        )
        for key, name, cluster in zip(keys, _disambiguate_ids(ids), clusters, strict=True)
    ]
    old_only = [key[0] for key in old_items if key not in new_items]
    new_only = [key[0] for key in new_items if key not in old_items]
    changed_ids = set(old_only) & set(new_only)
    unpaired_count = sum(id_ not in changed_ids for id_ in old_only + new_only)
    return Pairing(paired_items, unpaired_count, len(changed_ids), old_ids)


def _renumber_rows(
    old: Sequence[Observation], new: Sequence[Observation]
) -> tuple[list[Observation], dict[str, str]]:
    """Give each row of `old` the number that its text, or else its input, has in `new`.

    Returns:
        The rows, and each matched row's previous id by its new one.
    """
    old_rows, new_rows = dict(enumerate(old)), dict(enumerate(new))
    renumbered, old_ids = [], {}
    for names in (["id", "text_digest"], ["text_digest"], ["id", "digest"], ["digest"]):
        get_key = attrgetter(*names)
        candidates = defaultdict(list)
        for index, row in reversed(new_rows.items()):
            candidates[get_key(row)].append(index)
        for index, row in list(old_rows.items()):
            if indices := candidates.get(get_key(row)):
                new_id = new_rows.pop(indices.pop()).id
                renumbered.append(old_rows.pop(index)._replace(id=new_id))
                old_ids[new_id] = row.id
    renumbered += [
        row._replace(id=f"{row.id} (removed)") if row.id in old_ids else row
        for row in old_rows.values()
    ]
    return renumbered, old_ids


def _group_repeats(
    rows: Iterable[Observation], unchecked_ids: set[str]
) -> dict[tuple[str, int | None], list[Observation]]:
    items = defaultdict(list)
    for row in rows:
        items[row.id, None if row.id in unchecked_ids else row.digest].append(row)
    return items


def _average_repeats(rows: Sequence[Observation]) -> ItemScore:
    scores = [row.score for row in rows if row.score is not None]
    return ItemScore(fsum(scores) / len(scores) if scores else None, 1 - len(scores) / len(rows))


def _disambiguate_ids(ids: Iterable[str]) -> Iterable[str]:
    """Number the second and later items that use one id for different inputs."""
    counts: defaultdict[str, int] = defaultdict(int)
    for id_ in ids:
        counts[id_] += 1
        yield id_ if counts[id_] == 1 else f"{id_} ({counts[id_]})"
