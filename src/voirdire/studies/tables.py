"""What `agree`, `fit`, `rank` and `score` share: finding a table, and reading its ratings."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.records import Passage, ReviewQuestion
from voirdire.core.storage import StrPath
from voirdire.data.documents import parse_structured_cell
from voirdire.data.project import Project
from voirdire.data.sheets import normalize_name
from voirdire.data.table import Table, TableSource, encode_values, is_file_source
from voirdire.judges.scales import (
    RatingFormat,
    ScaleOptions,
    TokenColumn,
    infer_rating_format,
    parse_cell,
    parse_level,
)
from voirdire.judges.scorer import create_parse_failure
from voirdire.judges.table import find_messages_error, format_messages, split_passages
from voirdire.judges.verdicts import normalize_token
from voirdire.models.calls import Failure
from voirdire.models.client import ModelClient
from voirdire.report.result import Result
from voirdire.runner.job import Job, RunOptions
from voirdire.runner.study import Study
from voirdire.stats.agreement import Floats, Mask

# The minimum training set of `fit`.
MIN_LABEL_COUNT = 20
MIN_CLASS_COUNT = 5
MIN_CLUSTER_COUNT = 8

_INTEGER = re.compile(r"-?(?:[1-9]\d{0,2}(?:[,.\s']\d{3})+|\d{1,3})")
_PROJECT_TABLE = "labels"
_PROMPT_BY_FIRST_CHOICE = {"pass": "Should this pass?", "A": "Which is better?"}


class TableStudy[O: RunOptions, R: Result](Study[O, R]):
    """A study whose positional option is a table, or a project that has one."""

    def runs_judge(self, options: O) -> bool:
        """Return False if the ratings are recorded, so that no config applies."""
        return True

    def resolve_options(self, options: O) -> O:
        source = _get_source(options)
        has_project = is_directory(source) or getattr(options, "project", None)
        if options.out or has_project or not is_file_source(source):
            return options
        return options.model_copy(update={"out": Path("runs", self.name)})

    def find_project_directory(self, options: O) -> StrPath | None:
        if is_directory(source := _get_source(options)):
            return Path(source)
        if directory := getattr(options, "project", None):
            return Path(directory)
        is_file = is_file_source(source) and Path(source).is_file()
        return Path(source).parent if is_file and self.runs_judge(options) else None

    def plan_recorded_job(self, table: Table, compute: Callable[[], R]) -> Job[R]:
        """Return the job that calls `compute`, and no judge."""

        async def run(_client: ModelClient) -> R:
            return compute()

        return Job(self.name, run, calls=0, in_memory=table.path is None, compute=compute)


def _get_source(options: RunOptions) -> Any:
    return getattr(options, options.list_field_names()[0])


def is_directory(source: object) -> bool:
    return is_file_source(source) and Path(source).is_dir()


def resolve_source(project: Project, source: TableSource) -> TableSource:
    """Return the table of labels in `project` if `source` is its directory, otherwise `source`."""
    if not is_directory(source):
        return source
    if path := project.find_file(_PROJECT_TABLE):
        return path
    cause = f"has no table called {_PROJECT_TABLE}, such as {_PROJECT_TABLE}.csv"
    raise InvalidInputError(cause, file=project.directory)


def check_distinct_columns(table: Table, judges: Iterable[str], labels: Iterable[str]) -> None:
    """Raise `InvalidInputError` if a column is in both `judges` and `labels`."""
    label_names = set(map(normalize_name, labels))
    for name in judges:
        if normalize_name(name) in label_names:
            cause = f"the column '{name}' is given both as a judge and as labels"
            raise InvalidInputError(cause, file=table.name)


def check_cost_names(costs: Mapping[str, float] | None, names: Sequence[str]) -> None:
    """Raise `InvalidInputError` if `costs` has a key that is not among the judges' `names`."""
    for name in (costs or {}).keys() - set(names):
        raise InvalidInputError(f"`costs`: there is no judge '{name}'. {suggest_name(name, names)}")


def read_number_tokens(cells: Sequence[Any]) -> TokenColumn:
    """Return the tokens of a column of any numbers, in which 2,890 beside 950 is 2890."""
    codes, values = encode_values(cells)
    numbers = [text for text in map(str.strip, map(str, values)) if text.lstrip("-")[:1].isdigit()]
    is_grouped = (
        float not in map(type, values)
        and all(map(_INTEGER.fullmatch, numbers))
        # Without hundreds, a space or millions, 3.333 may be a mean level.
        and any(re.fullmatch(r"-?\d{3}|.*[\s'].*|.{9,}", text) for text in numbers)
    )
    if is_grouped:
        values = list(map(remove_thousands_separators, values))
    return TokenColumn(codes, list(map(normalize_token, values)))


def remove_thousands_separators(cell: object) -> object:
    """Return "2890" for a `cell` such as "2,890", and any other cell unchanged."""
    is_grouped = isinstance(cell, str) and _INTEGER.fullmatch(cell.strip())
    return re.sub(r"[^-\d]", "", str(cell)) if is_grouped else cell


def record_failure_code(client: ModelClient, code: float) -> Failure:
    """Return the failure of a judge that gave `code`, such as -1, and count it in the run."""
    reason = f"the judge gave {code:g}, which is a failure code and not a score"
    return create_parse_failure(client.record_failure(reason))


def find_filled_rows(column: TokenColumn) -> Mask:
    return np.array(list(map(bool, column.tokens)))[column.codes]


def parse_labels(
    table: Table, name: str, column: TokenColumn, rating_format: RatingFormat, hint: str
) -> Floats:
    """Return the labels in `column`, with NaN for an empty cell.

    Args:
        table: The table, for the location of an invalid cell.
        name: The column's name.
        column: Its cells.
        rating_format: Gives the labels' scale.
        hint: The options that declare another scale.
    """
    scale = rating_format.label_scale
    labels = rating_format.parse_column(column, scale)
    if (is_invalid := np.isnan(labels) & find_filled_rows(column)).any():
        cause = f"is not {scale.description}. Leave the cell empty, or give {hint}"
        raise table.create_cell_error(int(is_invalid.argmax()), name, cause)
    return labels


def parse_word_ratings(column: TokenColumn) -> dict[str, float]:
    """Return the rating, from 0 to 1, of each token in `column` that is a verdict or a pick."""
    words = Counter(token for token in column.tokens if token and parse_level(token)[0] is None)
    if not words:
        return {}
    inferred = infer_rating_format(words, Counter(), ScaleOptions())
    ratings = {w: parse_cell(w, inferred.label_scale, inferred.custom_words) for w in words}
    return {word: rating for word, rating in ratings.items() if rating is not None}


def convert_to_list(ratings: Floats | None, convert: Any = float) -> list[Any]:
    """Return `convert` of each rating, and None for NaN. Equal ratings share one object."""
    if ratings is None:
        return []
    distinct = np.unique(ratings[~np.isnan(ratings)])
    values = np.array([*map(convert, distinct.tolist()), None], object)
    converted: list[Any] = values.take(np.searchsorted(distinct, ratings)).tolist()  # NaN is last
    return converted


def format_evidence(name: str, cell: object) -> str:
    """Return a `cell` of the evidence column `name` as a reviewer sees it."""
    value = parse_structured_cell(cell)
    if name == "messages" and not find_messages_error(value):
        return format_messages(value)
    return "\n\n".join(split_passages(value))


class RowLabel(NamedTuple):
    """A label that a run has, and the label column of its table lacks."""

    cell: str | float
    passages: Sequence[Passage]
    """The text that was labelled, if the run stored it."""


@dataclass(frozen=True, slots=True)
class RowText:
    """What a person reads to label a row."""

    task: str
    drafts: list[str]
    """One draft, or the two of a pair."""
    evidence: dict[str, str] = field(default_factory=dict)
    """The row's context, reference, messages and further task columns, by title."""

    def build_passages(self) -> list[Passage]:
        names = ("A", "B") if len(self.drafts) == 2 else ("Draft",)
        task = [("Task", self.task)] if self.task else []
        texts = [*task, *self.evidence.items(), *zip(names, self.drafts, strict=False)]
        return [Passage(name, text) for name, text in texts]


def build_label_question(
    subject: str, passages: Sequence[Passage], choices: Iterable[str]
) -> ReviewQuestion:
    """Return the blind question that asks a person for the label of the row `subject`."""
    names = list(choices)
    prompt = _PROMPT_BY_FIRST_CHOICE.get(names[0], "How would you rate this?")
    return ReviewQuestion("label", subject, prompt, passages, names, blind=True)
