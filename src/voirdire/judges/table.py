"""From a table's rows to cases, and from their judgments to the arrays that analysis reads."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any, Self

import numpy as np

from voirdire.core.errors import InvalidInputError
from voirdire.core.storage import get_format_suffix
from voirdire.data.documents import parse_structured_cell
from voirdire.data.rows import ITEM_READERS
from voirdire.data.sheets import normalize_name
from voirdire.data.table import Table, encode_values
from voirdire.judges.scales import BINARY_SCALE, Scale, is_unknown_scale
from voirdire.judges.scorer import ABSTENTION, Case, Judgment, Score, Scorer
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.stats.agreement import Codes, Floats
from voirdire.stats.clusters import assign_clusters

# The columns that are read without being named.
LABEL_COLUMN = "label"
TASK_COLUMNS = ("task", "question", "instruction", "input", "prompt", "user_input", "query")
OUTPUT_COLUMNS = (
    *("draft", "response", "actual_output", "model_output", "model_response", "model_answer"),
    *("generated_answer", "output", "completion", "answer", "text"),
)
PAIR_COLUMNS = tuple(
    (f"{stem}_{first}", f"{stem}_{second}")
    for stem in ("output", "response", "answer", "draft")
    for first, second in ("12", "ab")
)
EVIDENCE_COLUMNS = ("context", "reference", "messages")
CLUSTER_COLUMNS = (
    *("question", "source", "item"),
    *("question_id", "task_id", "prompt_id", "source_id", "item_id"),
)

# Beside one of `_PREDICTION_COLUMNS`, these may hold the gold answer or the source text instead.
_AMBIGUOUS_OUTPUT_COLUMNS = ("output", "answer", "text")
_PREDICTION_COLUMNS = ("prediction", "pred", "generation", "generated", "candidate", "summary")
_MIN_UNIQUE_WORD_LENGTH = 20

_SHARED_SCORE_COUNT = 1024

PAIR_FIELDS = ("draft_a", "draft_b")
RUBRIC_FIELDS = ("rubric", "judge_rubric")
STANDARD_FIELDS = frozenset(
    {"draft", "task", "criteria", "config", *PAIR_FIELDS, *RUBRIC_FIELDS, *EVIDENCE_COLUMNS}
)
"""The names in `Scorer.required_fields` that are not another column of the table."""


def read_cases(
    table: Table,
    scorers: Sequence[Scorer],
    *,
    task_column: str | None = None,
    text_columns: Sequence[str] = (),
    hidden_columns: Collection[str] = (),
) -> list[Case]:
    """Return a case for each row of `table`, with everything that `scorers` read.

    Args:
        table: The rows.
        scorers: The judges that will see the cases.
        task_column: The column of tasks. By default, those of `find_task_columns`.
        text_columns: The column of drafts, or the two of a pair. By default, found by name.
        hidden_columns: Columns that no judge may see, besides `label`.

    Raises:
        InvalidInputError: A column that a judge needs is missing, or a message is malformed.
    """
    fields = {name for scorer in scorers for name in scorer.required_fields}
    is_pairwise = not fields.isdisjoint(PAIR_FIELDS)
    outputs = read_outputs(table, text_columns, is_pairwise=is_pairwise, format_cell=format_value)
    if is_pairwise and len(outputs) != 2:
        raise InvalidInputError("has no pairs. Give `text_columns` twice", file=table.name)
    if "draft" in fields and not outputs and table.find_column("messages") is None:
        cause = "has no drafts to judge. Name them with `text_columns`"
        raise InvalidInputError(cause, file=table.name)
    if "draft" in fields and not text_columns:
        _check_output_column(table, [*hidden_columns, *fields])
    for name in text_columns or find_output_columns(table, is_pairwise=is_pairwise):
        if not fields.isdisjoint(("draft", "draft_a")) and is_hidden_column(name, hidden_columns):
            cause = f"'{name}' holds labels, not drafts. Name the drafts with `text_columns`"
            raise InvalidInputError(cause, file=table.name)
    # A column that every judge takes by name would otherwise be in the prompt twice.
    named_columns = [name for name in fields if all(name in s.required_fields for s in scorers)]
    excluded_columns = [*hidden_columns, *text_columns, *named_columns]
    task_columns = [task_column] if task_column else find_task_columns(table, excluded_columns)
    ids, tasks = read_ids(table), _join_task_columns(table, task_columns)
    columns = _read_metadata(table, sorted(fields - STANDARD_FIELDS), hidden_columns)
    cases = []
    for row in range(len(table)):
        metadata = {name: cells[row] for name, cells in columns.items()}
        messages = metadata.pop("messages", None)
        if "messages" in columns and (
            message_error := find_messages_error(messages, bool(outputs))
        ):
            raise table.create_cell_error(row, "messages", message_error)
        cases.append(
            build_case(
                id=ids[row],
                task=tasks[row] if tasks else "",
                outputs=[column[row] for column in outputs],
                messages=messages,
                metadata=metadata,
            )
        )
    return cases


def find_task_columns(table: Table, excluded_columns: Collection[str] = ()) -> list[str]:
    """Return the default columns of the task, in prompt order.

    They are the first of `TASK_COLUMNS` and, unless in `excluded_columns`, `instruction` and
    `input`, which Alpaca-style tables keep apart.
    """
    if (primary := table.find_column_name(TASK_COLUMNS)) is None:
        return []
    return [
        name
        for name in dict.fromkeys(["instruction", primary, "input"])
        if name == primary
        or (table.find_column(name) and not is_hidden_column(name, excluded_columns))
    ]


def _join_task_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return each row's distinct non-empty texts in the columns `names`, as paragraphs."""
    columns = [read_texts(table, name, "`task_column`", format_value) for name in names]
    if len(columns) == 1:
        return columns[0]
    rows = zip(*columns, strict=True)
    return ["\n\n".join(dict.fromkeys(filter(str.strip, texts))) for texts in rows]


def _check_output_column(table: Table, excluded_columns: Collection[str]) -> None:
    """Raise `InvalidInputError` if two columns could each be the drafts."""
    name = table.find_column_name(OUTPUT_COLUMNS)
    others = (other for other in _PREDICTION_COLUMNS if other not in excluded_columns)
    if name in _AMBIGUOUS_OUTPUT_COLUMNS and (other := table.find_column_name(others)):
        cause = f"the drafts may be in '{name}' or in '{other}'. Name them with `text_columns`"
        raise InvalidInputError(cause, file=table.name)


def _read_metadata(
    table: Table, names: Iterable[str], hidden_columns: Collection[str]
) -> dict[str, Sequence[Any]]:
    """Return the columns `names`, and those of `EVIDENCE_COLUMNS` that are not hidden."""
    columns: dict[str, Sequence[Any]] = {}
    for name in names:
        if is_hidden_column(name, hidden_columns):
            raise InvalidInputError(f"a judge may not read the column '{name}'", file=table.name)
        columns[name] = table.get_column(name, "the judge")
    for name in EVIDENCE_COLUMNS:
        if not is_hidden_column(name, hidden_columns) and (cells := table.find_column(name)):
            columns[name] = [_parse_evidence(table, name, cell) for cell in cells]
    return columns


def _parse_evidence(table: Table, name: str, cell: object) -> Any:
    """Return the list that a text `cell` encodes, unless the text itself is the evidence."""
    value = parse_structured_cell(cell)
    if name == "messages" or value is cell:
        return value
    if name == "context":
        is_encoded = isinstance(value, list) and all(isinstance(v, str | dict) for v in value)
    else:  # a reference such as `["a"]` is an encoded list only in a file that has no lists
        has_types = table.path is None or get_format_suffix(table.path) in ITEM_READERS
        is_list = isinstance(value, list) and value and all(isinstance(v, str) for v in value)
        is_encoded = bool(is_list) and not has_types
    return value if is_encoded else cell


def build_case(
    *,
    id: str = "",
    task: str = "",
    outputs: Sequence[str] = (),
    messages: Sequence[Mapping[str, Any]] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Case:
    """Return the case of one row.

    Args:
        id: The row's id.
        task: By default, the first user message.
        outputs: By default, the last assistant message that has text.
        messages: A trajectory that `find_messages_error` accepts.
        metadata: The row's other values. `context` and `reference` are each a text or a list.
    """
    metadata, messages = metadata or {}, messages or ()
    if messages and not outputs:
        replies = (_get_text(m) for m in reversed(messages) if m["role"] == "assistant")
        outputs = [next(filter(None, replies), "")]
    return Case(
        id=id,
        input=task or _get_first_user_text(messages),
        outputs=tuple(outputs),
        context=split_passages(metadata.get("context")),
        reference="; ".join(split_passages(metadata.get("reference"))) or None,
        messages=tuple(messages),
        metadata=metadata,
    )


def is_hidden_column(name: str, hidden_columns: Collection[str]) -> bool:
    """Return True if `name` is `label`, one of `hidden_columns`, or an object that holds one."""
    prefix = f"{normalize_name(name)}."
    return any(
        f"{'.'.join(map(normalize_name, hidden.split('.')))}.".startswith(prefix)
        for hidden in (LABEL_COLUMN, *hidden_columns)
    )


def read_texts(
    table: Table, name: str, option: str | None = None, format_cell: Callable[[Any], str] = str
) -> list[str]:
    """Return the column `name` as text.

    Args:
        table: The rows.
        name: The column.
        option: Named in the error if the column is missing.
        format_cell: Converts a cell that is not text. Review decisions are stored under a hash of
            the `str` form; a prompt needs `format_value`.
    """
    cells = table.get_column(name, option)
    if set(map(type, cells)) == {str}:
        return cells
    return ["" if cell is None else format_cell(cell) for cell in cells]


def read_tasks(table: Table, task_column: str | None = None) -> list[str] | None:
    """Return each row's task, or else the first user message of its trajectory; or None."""
    if name := task_column or table.find_column_name(TASK_COLUMNS):
        return read_texts(table, name, "`task_column`")
    if (cells := table.find_column("messages")) is None:
        return None
    trajectories = map(parse_structured_cell, cells)
    return ["" if find_messages_error(m) else _get_first_user_text(m) for m in trajectories]


def read_ids(table: Table) -> list[str]:
    """Return each row's id, or its number if it has none."""
    if table.find_column("id") is None:
        return list(map(str, range(1, len(table) + 1)))
    ids = read_texts(table, "id")
    if all(map(str.strip, ids)):
        return ids
    return [id_ if id_.strip() else str(number) for number, id_ in enumerate(ids, 1)]


def read_clusters(
    table: Table,
    cluster_column: str | None = None,
    task_column: str | None = None,
    ids: Sequence[str] | None = None,
    text_columns: Sequence[str] = (),
) -> tuple[list[str], Codes | None]:
    """Return the columns that link rows, and each row's cluster; None if no rows are linked.

    Args:
        table: The rows.
        cluster_column: The only column that links rows. By default they are linked by `id`, by
            the task, by `CLUSTER_COLUMNS` and by `read_text_keys`, except a key that is constant.
        task_column: By default, the first of `TASK_COLUMNS`.
        ids: `read_ids` of `table`, if the caller has them.
        text_columns: The column of drafts, or the two of a pair. By default, found by name.
    """
    ids = read_ids(table) if ids is None else ids
    if cluster_column:
        columns = {cluster_column: read_texts(table, cluster_column, "`cluster_column`")}
        names = [cluster_column]
    else:
        task_name = task_column or table.find_column_name(TASK_COLUMNS) or "messages"
        tasks = list(map(str.strip, read_tasks(table, task_column) or ()))
        candidates = {task_name: tasks} | {
            name: read_texts(table, name) for name in CLUSTER_COLUMNS if table.find_column(name)
        }
        columns = {
            name: texts
            for name, texts in candidates.items()
            if texts and 1 < len(set(texts)) < len(table)
        }
        if not (all(tasks) and _has_distinct_texts(tasks)):  # else tasks link all copies
            keys = read_text_keys(table, task_column, text_columns)
            keys = [key if is_distinctive_text(key) else "" for key in keys]
            if has_duplicates(list(filter(None, keys))):
                columns["text"] = keys
        names = ["id"] * has_duplicates(ids) + list(columns)
    if not names:
        return [], None
    if len(names) == len(columns) == 1:  # one column's values are the clusters already
        clusters = [key or f"#{id_}" for key, id_ in zip(columns[names[0]], ids, strict=True)]
    else:
        clusters = assign_clusters(ids, *columns.values())
    codes, distinct = encode_values(clusters)
    return (names, codes) if len(distinct) < len(table) else ([], None)


def _has_distinct_texts(texts: Sequence[str]) -> bool:
    return any(text != texts[0] for text in texts)


def read_text_keys(table: Table, task_column: str | None, text_columns: Sequence[str]) -> list[str]:
    """Return each row's task, outputs and evidence as one string, which its copies share.

    Constant columns are omitted. The list is empty if there are no outputs, or can be no copies.
    """
    outputs = (
        text_columns
        or find_output_columns(table, is_pairwise=True)
        or find_output_columns(table, is_pairwise=False)
    )
    if not (outputs or table.find_column("messages")):
        return []
    tasks = [task_column] if task_column else find_task_columns(table)
    names = [*tasks, *filter(table.find_column, EVIDENCE_COLUMNS), *outputs]
    columns = [list(map(str.strip, read_texts(table, name, "`text_columns`"))) for name in names]
    if not all(map(has_duplicates, reversed(columns))):
        return []
    columns = list(filter(_has_distinct_texts, columns))
    return ["\x1f".join(texts).strip() for texts in zip(*columns, strict=True)]


def is_distinctive_text(key: str) -> bool:
    """Return False for a short answer such as "Yes" or "42", which different tasks can share."""
    return " " in key or len(key) >= _MIN_UNIQUE_WORD_LENGTH


def has_duplicates(texts: Sequence[str]) -> bool:
    """Return True if two of `texts` are equal. Sorting hashes is faster than building a set."""
    hashes = np.sort(np.fromiter(map(hash, texts), np.int64, len(texts)))
    return bool((hashes[1:] == hashes[:-1]).any()) and len(set(texts)) < len(texts)


def read_outputs(
    table: Table,
    names: Sequence[str],
    *,
    is_pairwise: bool,
    format_cell: Callable[[Any], str] = str,
) -> list[list[str]]:
    """Return the columns `names`, or else those with a default name; none if there are none."""
    if len(names) > 1 + is_pairwise:
        raise InvalidInputError("give `text_columns` once, or twice for a judge of pairs")
    names = names or find_output_columns(table, is_pairwise=is_pairwise)
    return [read_texts(table, name, "`text_columns`", format_cell) for name in names]


def find_output_columns(table: Table, *, is_pairwise: bool) -> tuple[str, ...]:
    """Return the default name of the draft column of `table`, or those of a pair; or none."""
    candidates = PAIR_COLUMNS if is_pairwise else [(name,) for name in OUTPUT_COLUMNS]
    return next((names for names in candidates if all(map(table.find_column, names))), ())


def split_passages(value: object) -> tuple[str, ...]:
    """Return the texts in a value that is one text or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(format_value(item) for item in items if item is not None and item != "")


def format_value(value: object) -> str:
    """Return a cell as text for a prompt: a list or an object as JSON, and None as empty."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def format_messages(messages: Sequence[Mapping[str, Any]]) -> str:
    """Return a trajectory as one line of JSON for each message, so that none can forge another."""
    return "\n".join(
        format_value({key: value for key, value in message.items() if value is not None})
        for message in messages
    )


def find_messages_error(messages: object, is_optional: bool = False) -> str | None:
    """Return what is wrong with a trajectory, as the end of a sentence about it, or None."""
    if is_optional and messages in (None, []):
        return None
    if not isinstance(messages, list | tuple) or not messages:
        return 'is not a list of messages such as [{"role": "user", "content": "..."}]'
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            cause = "needs a 'role'"
        elif not any(message.get(key) is not None for key in _MESSAGE_BODY_KEYS):
            cause = "needs 'content' or 'tool_calls'"
        elif not isinstance(message.get("content"), str | list | dict | None):
            cause = "needs text or a list as its 'content'"
        elif not isinstance(calls := message.get("tool_calls") or [], list) or not all(
            isinstance(call, Mapping) for call in calls
        ):
            cause = "needs a list of objects as its 'tool_calls'"
        else:
            continue
        return f"is malformed: message {number}, {format_value(message)[:120]}, {cause}"
    return None


_MESSAGE_BODY_KEYS = ("content", "tool_calls", "function_call", "tool_call_id", "refusal")


def _get_first_user_text(messages: Sequence[Mapping[str, Any]]) -> str:
    return next((_get_text(message) for message in messages if message["role"] == "user"), "")


def _get_text(message: Mapping[str, Any]) -> str:
    """Return a message's text, which may be a list of typed parts."""
    if not isinstance(content := message.get("content"), list):
        return format_value(content)
    parts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "\n".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ScoreColumn:
    """One judge's ratings of every case, for one criterion and order."""

    judge: str
    scale: Scale
    values: Floats
    """NaN where the judge failed. A swapped choice is under the outputs' original names."""
    probabilities: Floats | None = None
    """The probability of a pass, if the judge gives any."""
    failures: Mapping[int, str] = field(default_factory=dict)
    """Why a value is NaN, by row index."""
    explanations: Mapping[int, str] = field(default_factory=dict)
    """The reasons for an overall score, by row index."""
    criterion: str | None = None
    """None for the overall score."""
    is_swapped: bool = False

    def select_rows(self, indices: Codes) -> Self:
        """Return the ratings at `indices`, without `failures` and `explanations`."""
        probabilities = None if self.probabilities is None else self.probabilities[indices]
        values = self.values[indices]
        return replace(
            self, values=values, probabilities=probabilities, failures={}, explanations={}
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class JudgmentTable:
    """A row for each case, and a `ScoreColumn` for each judge, criterion and order."""

    case_ids: Sequence[str]
    columns: Sequence[ScoreColumn]
    labels: Floats
    """NaN where a case has no label."""
    label_scale: Scale = BINARY_SCALE
    raters: Mapping[str, Floats] = field(default_factory=dict)
    """Each rater's labels, on `label_scale`."""
    clusters: Codes | None = None
    """Rows with the same code are not independent. None if all rows are."""
    call_keys: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The keys in the call log, by row index."""
    judgments: Sequence[Judgment] = ()
    """Each case's judgment with its outputs in their given order, if one judge was run on them."""

    def __len__(self) -> int:
        return len(self.case_ids)

    def find_column(
        self,
        judge: str | None = None,
        *,
        criterion: str | None = None,
        is_swapped: bool = False,
    ) -> ScoreColumn | None:
        """Return the first column that matches every argument, or None.

        Args:
            judge: The judge's name. None matches any judge.
            criterion: A criterion's id, or None for the overall score.
            is_swapped: Whether the two outputs were shown in reverse order.
        """
        key = criterion, is_swapped
        for column in self.columns:
            if judge in (None, column.judge) and (column.criterion, column.is_swapped) == key:
                return column
        return None

    def get_column(self, judge: str | None = None) -> ScoreColumn:
        """Return the overall scores of `judge`, or of the first judge if `judge` is None."""
        if (column := self.find_column(judge)) is None:
            raise KeyError(judge)
        return column

    @property
    def judge_names(self) -> list[str]:
        return list(dict.fromkeys(column.judge for column in self.columns))

    def select_judge(self, judge: str) -> Self:
        """Return the table with only the columns of `judge`."""
        return replace(self, columns=[column for column in self.columns if column.judge == judge])

    def select_rows(self, indices: Codes) -> Self:
        """Return the ratings and labels at `indices`, without texts and call keys."""
        return replace(
            self,
            case_ids=list(map(self.case_ids.__getitem__, indices.tolist())),
            columns=[column.select_rows(indices) for column in self.columns],
            labels=self.labels[indices],
            raters={name: labels[indices] for name, labels in self.raters.items()},
            clusters=None if self.clusters is None else self.clusters[indices],
            call_keys={},
            judgments=(),
        )


def estimate_collection_calls(scorer: Scorer, cases: Iterable[Case]) -> int:
    """Return the most calls that `collect_judgments` makes with the same arguments."""
    return sum(map(scorer.estimate_calls, cases)) * (1 + _can_swap(scorer))


async def collect_judgments(
    client: ModelClient,
    scorer: Scorer,
    cases: Iterable[Case],
    *,
    repeat_indices: Iterable[int] = repeat(0),
) -> JudgmentTable:
    """Run `scorer` on every case. A pairwise judge sees each pair in both orders.

    Args:
        client: Makes, limits and logs the calls.
        scorer: The judge.
        cases: What to judge, consumed as calls finish. The table has their order.
        repeat_indices: Each case's `repeat_index` for `Scorer.score_case`.

    Returns:
        A table without labels. Add them with `dataclasses.replace`.
    """
    case_ids: list[str] = []
    swapped: dict[int, Judgment] = {}
    can_swap = _can_swap(scorer)

    @lru_cache(_SHARED_SCORE_COUNT)
    def share_scores(overall: Score, *criteria: tuple[str, Score | Failure]) -> Judgment:
        return Judgment(overall=overall, criteria=dict(criteria))

    async def score_row(row: tuple[Case, int]) -> Judgment:
        (case, repeat_index), index = row, len(case_ids)
        case_ids.append(case.id)
        judgment = await scorer.score_case(client, case, repeat_index=repeat_index)
        if can_swap:
            case = replace(case, outputs=case.outputs[::-1])
            swapped[index] = await scorer.score_case(client, case, repeat_index=repeat_index)
            return replace(judgment, call_keys=(*judgment.call_keys, *swapped[index].call_keys))
        if judgment.accepted is None:
            return judgment
        # Most verdicts repeat an earlier one, and a copy of its scores takes 600 bytes.
        shared = share_scores(judgment.overall, *judgment.criteria.items())
        issues = tuple(judgment.unattributed_issues)
        return replace(shared, unattributed_issues=issues, call_keys=judgment.call_keys)

    judgments = await client.map(score_row, zip(cases, repeat_indices, strict=False))
    columns = _build_columns(scorer, judgments)
    if can_swap:
        columns += [
            replace(column, values=1 - column.values, is_swapped=True)
            for column in _build_columns(scorer, [swapped[index] for index in sorted(swapped)])
        ]
    return JudgmentTable(
        case_ids=case_ids,
        columns=columns,
        labels=np.full(len(judgments), np.nan),
        label_scale=scorer.scale,
        call_keys=_RowMapping(judgments, attrgetter("call_keys")),
        judgments=judgments,
    )


def _can_swap(scorer: Scorer) -> bool:
    """Return True if `scorer` picks from a pair and reads it, so that the order can matter."""
    return scorer.scale.kind == "pick" and not scorer.required_fields.isdisjoint(PAIR_FIELDS)


@dataclass(frozen=True, eq=False)
class _RowMapping[T](Mapping[int, T]):
    """Each non-empty value of `judgments` by row index. A dict would take 90 bytes a row."""

    judgments: Sequence[Judgment]
    get_value: Callable[[Judgment], T]

    def __getitem__(self, index: int) -> T:
        if 0 <= index < len(self.judgments) and (value := self.get_value(self.judgments[index])):
            return value
        raise KeyError(index)

    def __iter__(self) -> Iterator[int]:
        return compress(count(), map(self.get_value, self.judgments))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _get_explanation(judgment: Judgment) -> str:
    score = judgment.overall
    return score.explanation if isinstance(score, Score) and score.value != ABSTENTION else ""


def _build_columns(scorer: Scorer, judgments: Sequence[Judgment]) -> list[ScoreColumn]:
    overall = _build_column(scorer.name, scorer.scale, [j.overall for j in judgments])
    columns = [replace(overall, explanations=_RowMapping(judgments, _get_explanation))]
    for criterion in dict.fromkeys(id_ for judgment in judgments for id_ in judgment.criteria):
        scores = [judgment.criteria.get(criterion) for judgment in judgments]
        column = _build_column(scorer.name, BINARY_SCALE, scores)
        columns.append(replace(column, criterion=criterion))
    return columns


def _build_column(
    judge: str, scale: Scale, scores: Sequence[Score | Failure | None]
) -> ScoreColumn:
    values, probabilities = np.full(len(scores), np.nan), np.full(len(scores), np.nan)
    failures = {}
    for index, score in enumerate(scores):
        if not isinstance(score, Score):
            failures[index] = str(score or "the judge did not score this criterion")
            continue
        if score.value == ABSTENTION:
            failures[index] = ABSTENTION
            continue
        values[index] = scale.encode_value(score.value)
        if score.probability is not None:
            probabilities[index] = score.probability
    types = {type(s.value) for s in scores if isinstance(s, Score) and s.value != ABSTENTION}
    if is_unknown_scale(scale) and types <= {bool}:
        scale = BINARY_SCALE
    return ScoreColumn(
        judge=judge,
        scale=scale,
        values=values,
        probabilities=None if np.isnan(probabilities).all() else probabilities,
        failures=failures,
    )
