"""The rubric of rubric.json and judge_rubric.json: the criteria that a draft must meet."""

import hashlib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from voirdire.core.storage import StrPath
from voirdire.data.documents import read_document
from voirdire.data.validation import StrictModel, validate_input

MAX_CRITERIA = 200
_NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_COUNTS = {word: count for count, word in enumerate(_NUMBER_WORDS, 1)}
_COUNT = rf"(\d+|{'|'.join(_COUNTS)})"
_COUNT_PHRASE = re.compile(rf"\bat least {_COUNT}\b(?! ?%)|\b{_COUNT} (?:out of|of|or more)\b")
_VAGUE_QUANTIFIER = re.compile(r"\b(most|majority|half|except|average|percent)\b|%")


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error})") from error
    return pattern


RegexText = Annotated[str, AfterValidator(_validate_pattern)]


class Check(StrictModel):
    """A test in code. Every part that is given must hold."""

    pattern: RegexText | None = None
    """Must match somewhere; ^ and $ match at every line."""
    forbid: RegexText | None = None
    """Must match nowhere."""
    min_words: NonNegativeInt | None = None
    max_words: NonNegativeInt | None = None
    min_chars: NonNegativeInt | None = None
    max_chars: NonNegativeInt | None = None
    function: str | None = None
    """FILE.py:FUNCTION, which takes `draft` and optionally `task`, and returns a bool."""
    then_ask: bool = False
    """Passing is not enough: the judge rules as well."""

    @model_validator(mode="after")
    def _validate_has_condition(self) -> Self:
        if not self.model_dump(exclude_none=True, exclude={"then_ask"}):
            raise ValueError("tests nothing. Give a pattern, a length or a function")
        return self


class Defect(StrictModel):
    """How to break a criterion in a good draft."""

    operator: Literal["drop", "hollow", "truncate", "corrupt", "replace"]
    section: str | None = None
    """The heading of the part to change, such as `Returns`."""
    paragraph: int | None = None
    """The paragraph to change: 1 is the first, -1 the last."""
    pattern: RegexText | None = None
    """The text to change; within the section or paragraph, if one is named."""
    by: str | None = None
    """What `replace` writes; it may use the pattern's groups."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if not (self.section or self.paragraph or self.pattern):
            raise ValueError("needs a `section`, a `paragraph` or a `pattern` to work on")
        if (self.operator == "replace") != (self.by is not None):
            raise ValueError("`by` goes with the operator `replace`, which needs it")
        if self.pattern and self.by:
            try:
                re.sub(self.pattern, self.by, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"`by` does not fit the `pattern` ({error})") from error
        return self


class Criterion(StrictModel):
    id: str = Field(pattern=r"^\S(.*\S)?$")
    name: str = ""
    descriptor: str = ""
    levels: dict[int, str] = {}
    meets_level: int | None = None
    """The lowest level that meets the bar; by default the highest."""
    meets: str = ""
    weight: PositiveFloat = 1.0
    required: bool = False
    """It must be met whatever `accept_threshold` says, which counts only the others."""
    check: Check | None = None
    defects: list[Defect] = []

    @model_validator(mode="after")
    def _validate_requirement(self) -> Self:
        if not (self.descriptor or self.levels or self.check):
            raise ValueError("needs a `descriptor`, `levels` or a `check`")
        if self.meets_level is not None and self.meets_level not in self.levels:
            raise ValueError(f"has `meets_level` {self.meets_level}, which is not in its `levels`")
        return self

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})" if self.name else self.id

    @property
    def passing_level(self) -> int:
        """The minimum passing level. Without `levels`, 0 is unmet and 1 is met."""
        return max(self.levels, default=1) if self.meets_level is None else self.meets_level

    @property
    def requirement(self) -> str:
        return self.descriptor or self.meets or self.levels.get(self.passing_level, self.name)

    @property
    def decided_by_code(self) -> bool:
        return self.check is not None and not self.check.then_ask


class Rubric(StrictModel):
    schema_file: str | None = Field(None, alias="$schema")
    task: str = ""
    criteria: list[Criterion] = Field(min_length=1, max_length=MAX_CRITERIA)
    accept_threshold: int | float | str = "All criteria must be met."
    """All of them; or a count, as 3 or "at least 3"; or below 1, a share of the weight."""

    @model_validator(mode="after")
    def _validate_ids_and_threshold(self) -> Self:
        ids = [criterion.id.casefold() for criterion in self.criteria]
        for number, criterion in enumerate(self.criteria, 1):
            if (first := ids.index(criterion.id.casefold()) + 1) != number:
                raise ValueError(f"criteria {first} and {number} share the id '{criterion.id}'")
        optional_count = len(self._optional_criteria)
        if optional_count and (
            not 0 < self.threshold <= optional_count or (self.threshold > 1 and self.threshold % 1)
        ):
            raise ValueError(
                f"`accept_threshold` should be a count up to {optional_count}, or a share"
            )
        return self

    @property
    def ids(self) -> list[str]:
        return [criterion.id for criterion in self.criteria]

    @property
    def has_levels(self) -> bool:
        return any(criterion.levels for criterion in self.criteria)

    @property
    def threshold(self) -> float:
        """The number of criteria that must be met, or if below 1 the share of their weight."""
        text = str(self.accept_threshold).casefold()
        if re.fullmatch(r"-?[\d.]+", text):
            return len(self._optional_criteria) if text == "1.0" else float(text)
        if match := _COUNT_PHRASE.search(text):
            count = match[1] or match[2]
            return _COUNTS.get(count) or int(count)
        if _VAGUE_QUANTIFIER.search(text):
            raise ValueError(
                "`accept_threshold` is unclear. Say all, a count such as 3, or a share"
            )
        return len(self._optional_criteria)

    @property
    def needs_all(self) -> bool:
        return not self._optional_criteria or self.threshold == len(self._optional_criteria)

    @property
    def _optional_criteria(self) -> list[Criterion]:
        return [criterion for criterion in self.criteria if not criterion.required]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def accepts(self, met: set[str]) -> bool:
        """Return True if the criterion ids in `met` satisfy the rubric."""
        if any(criterion.required and criterion.id not in met for criterion in self.criteria):
            return False
        if not (optional_criteria := self._optional_criteria):
            return True
        if (needed := self.threshold) < 1:
            return _compute_weight_share(optional_criteria, met) >= needed
        return sum(criterion.id in met for criterion in optional_criteria) >= needed

    def compute_weight_share(self, met: set[str]) -> float:
        """Return the share of the total weight that the criterion ids in `met` have."""
        return _compute_weight_share(self.criteria, met)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that the user set, with `task` and `accept_threshold`."""
        fields = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return {"task": self.task, **fields, "accept_threshold": self.accept_threshold}


def _compute_weight_share(criteria: list[Criterion], met: set[str]) -> float:
    return sum(c.weight for c in criteria if c.id in met) / sum(c.weight for c in criteria)


def read_rubric(path: StrPath) -> Rubric:
    """Read and validate a rubric.

    Args:
        path: A JSON or YAML file.

    Raises:
        InvalidInputError: If the file is unreadable or is not a valid rubric.
    """
    return validate_input(Rubric, read_document(path), file=path)
