"""An Inspect AI log or promptfoo results file, as table rows or as outcomes to compare.

`results.json#NAME` selects one provider or prompt in a file that has several.
"""

import json
import math
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from compression.zstd import ZstdError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath, get_format_suffix
from voirdire.data.documents import (
    MAX_JSON_SIZE,
    MEGABYTE,
    create_read_error,
    open_text,
    parse_json,
    read_document,
)
from voirdire.data.validation import validate_input
from voirdire.stats.clusters import Observation, compute_digest

_LOG_PREFIX = re.compile(
    r"""\s*\{\s*(?:
        "evalId" | "results"\s*:\s*\{\s*"version"                            # promptfoo
        | (?:(?:"version"|"status")\s*:\s*"?\w+"?\s*,\s*)+"eval"\s*:\s*\{    # Inspect AI
    )""",
    re.VERBOSE,
)
_ARM_SUFFIX = re.compile(r"(.*?\.(?:json|json\.gz|eval))#(.+)", re.DOTALL | re.IGNORECASE)


# As in Inspect's `value_to_float`. N means that the model under test gave no answer.
_INSPECT_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_INSPECT_BOOLEANS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_INSPECT_UNSCORED_REASONS = ("grader_failed", "scoring_failed", "excluded")

_PROMPTFOO_ERROR = 2  # its ResultFailureReason; 1 is a failed assertion
# Only recent versions of some graders set `graderError`. The others report a failure as a failed
# assertion, whose reason is the provider's error or one of the matchers' own messages.
_PROMPTFOO_FAILURE_REASON = re.compile(
    r"""
    (?:No\ output|Embedding\ not\ found|No\ embedding)$
    | (?:[\w.-]+\ ){0,3}API\ (?:call\ |response\ )?error\b\s*[:(\d]
    | (?:Error:\ )?(?:Rate\ limit\ exceeded|Rate\ limited|Request\ (?:failed|timed\ out)\ after)\b
    | Could\ not\ (?:extract\ JSON\ from|perform\ remote\ grading)
    | (?:[\w-]+|Model\ grader)\ produced\ (?:a\ )?malformed\ response
    | Factuality\ checker\ output\ did\ not\ match | Invalid\ category\ value:
    | Error\ parsing\ (?:output|response): | Unknown\ error\ fetching
    | LLM\ does\ not\ propose\ any | LLM-proposed\ evaluation
    | Custom\ function\ threw\ error | (?:Python|Ruby)\ code\ execution\ failed
    | (?:Webhook|Moderation\ API)\ error:
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class LoggedSample:
    """One scored output, in the same form for every tool."""

    item_id: str
    """The same for repeats of a question, and across arms and runs."""
    arm: tuple[str, ...]
    """What produced the output, such as a provider and a prompt."""
    input: str = ""
    output: str = ""
    scores: dict[str, Any] = field(default_factory=dict)
    """By scorer; None where the call or its grader failed."""
    extra_columns: dict[str, Any] = field(default_factory=dict)
    """Fields that can hold the user's labels, such as `metadata`."""
    input_digest: int | None = None
    """None if `input` depends on the arm or was not logged."""


def is_log(source: StrPath) -> bool:
    """Return True if `source` names another tool's log. Only the start of the file is read."""
    path, _ = _split_source(source)
    if get_format_suffix(path) != ".json" or not path.is_file():
        return path.suffix.lower() == ".eval"
    with open_text(path) as file:
        return bool(_LOG_PREFIX.match(file.read(2000)))


@dataclass(frozen=True)
class EvaluationLog:
    source: StrPath
    samples: list[LoggedSample]

    def list_rows(self) -> list[dict[str, Any]]:
        """Return a row for each sample, with a column for each score.

        Repeats and arms of one item share an `id`.
        """
        empty_scores = dict.fromkeys(self._list_score_names())
        return [
            {"id": sample.item_id, "arm": _format_arm(sample.arm)}
            | {"input": sample.input, "output": sample.output}
            | sample.extra_columns
            | empty_scores
            | sample.scores
            for sample in self.samples
        ]

    def list_observations(self) -> dict[str, list[Observation]]:
        """Return an observation for each sample, by the name of each score between 0 and 1."""
        arms = list(dict.fromkeys(sample.arm for sample in self.samples))
        if len(arms) > 1:
            path, _ = _split_source(self.source)
            choices = ", ".join(f"'{path}#{_format_arm(arm)}'" for arm in arms)
            cause = f"holds several providers or prompts. Name one: {choices}"
            raise InvalidInputError(cause, file=self.source)
        observations = {
            name: [
                Observation(sample.item_id, sample.scores.get(name), sample.input_digest)
                for sample in self.samples
            ]
            for name in self._list_score_names()
            if all(_is_outcome(sample.scores.get(name)) for sample in self.samples)
        }
        if not observations:
            raise InvalidInputError("has no score between 0 and 1", file=self.source)
        return observations

    def _list_score_names(self) -> list[str]:
        return list(dict.fromkeys(name for sample in self.samples for name in sample.scores))


def read_log(source: StrPath) -> EvaluationLog:
    """Read the log at `source`, a path that may end in `#NAME`."""
    path, arm_name = _split_source(source)
    samples = _read_samples(path)
    if not samples:
        raise InvalidInputError("holds no samples", file=path)
    if arm_name is None:
        return EvaluationLog(source, samples)
    selected = [sample for sample in samples if arm_name in (*sample.arm, _format_arm(sample.arm))]
    if not selected:
        hint = suggest_name(
            arm_name, dict.fromkeys(name for sample in samples for name in sample.arm)
        )
        raise InvalidInputError(f"has no provider or prompt '{arm_name}'. {hint}", file=path)
    return EvaluationLog(source, selected)


def _split_source(source: StrPath) -> tuple[Path, str | None]:
    match = _ARM_SUFFIX.fullmatch(os.fspath(source))
    return (Path(match[1]), match[2]) if match else (Path(source), None)


def _format_arm(arm: tuple[str, ...]) -> str:
    return " + ".join(arm)


def _is_outcome(score: object) -> bool:
    return score is None or (isinstance(score, int | float) and 0 <= score <= 1)


def _read_samples(path: Path) -> list[LoggedSample]:
    """Read an Inspect AI `.eval` archive or JSON log, or a promptfoo results file."""
    if path.suffix.lower() == ".eval":
        return _read_inspect_archive(path)
    document = read_document(path)
    if isinstance(document, dict) and "eval" in document:
        log = validate_input(_InspectLog, document, file=path)
        return _convert_inspect_samples(log, log.samples or [])
    results = validate_input(_PromptfooFile, document, file=path).results
    results.sort(key=lambda result: (result.test_idx, result.prompt_idx))
    return [result.to_sample() for result in results]


def _select_field(key: str, *path: str | int, default: Any = ...) -> Any:
    """Declare a field that is read from `path` within the value of `key`."""
    return Field(default, validation_alias=AliasPath(key, *path))


class _InspectModel(BaseModel):
    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True)


class _InspectContent(_InspectModel):
    """A message, or one part of a message's content."""

    content: str | list[_InspectContent] = ""
    text: str = ""


class _InspectScore(_InspectModel):
    value: Any
    explanation: str | None = None
    reason: str | None = None
    history: list[Any] | None = None

    @property
    def is_failure(self) -> bool:
        # Older versions score an unparsable grade as incorrect, and say so only here.
        is_unparsable = (self.explanation or "").startswith("Grade not found in model")
        return self.reason in _INSPECT_UNSCORED_REASONS or (is_unparsable and not self.history)


class _InspectSample(_InspectModel):
    id: str
    epoch: int = 1
    input: str | list[_InspectContent]
    target: Any = None
    reply: str | list[_InspectContent] = _select_field(
        "output", "choices", 0, "message", "content", default=""
    )
    scores: dict[str, _InspectScore] | None = None
    metadata: dict[str, Any] | None = None
    error: Any = None
    invalidation: Any = None

    def to_sample(self, arm: tuple[str, ...]) -> LoggedSample:
        scores = {}
        for name, score in (self.scores or {}).items():
            is_unscored = self.error or self.invalidation or score.is_failure
            values = score.value if isinstance(score.value, dict) else {"": score.value}
            for key, value in values.items():
                column = f"{name}.{key}" if key else name
                scores[column] = None if is_unscored else _convert_inspect_value(value)
        return LoggedSample(
            item_id=self.id,
            arm=arm,
            input=_join_text(self.input),
            output=_join_text(self.reply),
            scores=scores,
            extra_columns={"target": self.target, "metadata": self.metadata or {}},
            input_digest=compute_digest(_join_text(self.input)),
        )


class _InspectLog(_InspectModel):
    model: str = _select_field("eval", "model")
    sample_ids: list[str] | None = _select_field("eval", "dataset", "sample_ids", default=None)
    samples: list[_InspectSample] | None = None


def _read_inspect_archive(path: Path) -> list[LoggedSample]:
    def read_member[Model: BaseModel](model: type[Model], name: str) -> Model:
        if archive.getinfo(name).file_size > MAX_JSON_SIZE:
            cause = f"is over the limit of {MAX_JSON_SIZE // MEGABYTE} MB"
            raise InvalidInputError(cause, file=path, location=name)
        document = parse_json(archive.read(name).decode(), file=path, location=name)
        return validate_input(model, document, file=path, place=name)

    try:
        with zipfile.ZipFile(path) as archive:
            names = dict.fromkeys(archive.namelist())  # a retried sample is written twice
            header_name = "header.json" if "header.json" in names else "_journal/start.json"
            samples = (
                read_member(_InspectSample, name)
                for name in names
                if name.startswith("samples/") and name.endswith(".json")
            )
            return _convert_inspect_samples(read_member(_InspectLog, header_name), samples)
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, KeyError, UnicodeError) as error:
        raise InvalidInputError(f"is not a complete Inspect AI log ({error})", file=path) from None
    except OSError as error:
        raise create_read_error(path, error) from None


def _convert_inspect_samples(
    log: _InspectLog, samples: Iterable[_InspectSample]
) -> list[LoggedSample]:
    arm = (log.model,)
    converted = [sample.to_sample(arm) for sample in sorted(samples, key=lambda s: s.epoch)]
    # An interrupted run omits samples, which must count as unscored and not as absent.
    logged_ids = {sample.item_id for sample in converted}
    missing_ids = [name for name in log.sample_ids or [] if name not in logged_ids]
    return converted + [LoggedSample(name, arm) for name in missing_ids] if converted else []


def _convert_inspect_value(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        number = float(value)
        return number if math.isfinite(number) else None
    return _INSPECT_GRADES.get(value, _INSPECT_BOOLEANS.get(value.lower(), value))


def _join_text(content: str | list[_InspectContent]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(filter(None, (part.text or _join_text(part.content) for part in content)))


class _PromptfooModel(BaseModel):
    model_config = ConfigDict(defer_build=True, alias_generator=to_camel)


class _PromptfooGrade(_PromptfooModel):
    is_pass: bool | None = Field(None, alias="pass")
    score: Any = None
    reason: Any = None
    type: str | None = _select_field("assertion", "type", default=None)
    metric: str | None = _select_field("assertion", "metric", default=None)
    weight: float | None = _select_field("assertion", "weight", default=None)
    metadata: dict[str, Any] | None = None
    component_results: list[_PromptfooGrade] | None = None

    @property
    def is_failure(self) -> bool:
        if self.component_results:
            return any(component.is_failure for component in self.component_results)
        is_tagged = (self.metadata or {}).get("graderError")
        return bool(is_tagged or _PROMPTFOO_FAILURE_REASON.match(str(self.reason)))


class _PromptfooResult(_PromptfooModel):
    test_idx: int = 0
    prompt_idx: int = 0
    provider_id: str = _select_field("provider", "id")
    provider_label: str | None = _select_field("provider", "label", default=None)
    prompt_text: str = _select_field("prompt", "raw")
    prompt_label: str = _select_field("prompt", "label")
    description: str | None = _select_field("testCase", "description", default=None)
    test_vars: dict[str, Any] | None = _select_field("testCase", "vars", default=None)
    metadata: dict[str, Any] | None = _select_field("testCase", "metadata", default=None)
    vars: dict[str, Any] | None = None
    output: Any = _select_field("response", "output", default="")
    response_error: Any = _select_field("response", "error", default=None)
    success: bool
    score: Any
    error: Any = None
    failure_reason: int | None = None
    grading_result: _PromptfooGrade | None = None

    def to_sample(self) -> LoggedSample:
        variables, output = self.test_vars or self.vars or {}, self.output
        # A test's index changes when another is added, so its content identifies it.
        id_parts = (self.description, json.dumps(variables, sort_keys=True, ensure_ascii=False))
        return LoggedSample(
            item_id=" ".join(filter(None, id_parts)),
            arm=(self.provider_label or self.provider_id, self.prompt_label),
            input=self.prompt_text,
            output=output if isinstance(output, str) else json.dumps(output, ensure_ascii=False),
            scores=dict(self._iter_scores()),
            extra_columns={"vars": variables, "metadata": self.metadata or {}},
        )

    def _iter_scores(self) -> Iterator[tuple[str, Any]]:
        grade = self.grading_result
        is_failure = (
            self.failure_reason == _PROMPTFOO_ERROR
            or self.response_error
            # `error` also holds the reason of a failed assertion, which comes with a grade.
            or (grade.is_failure if grade else self.error)
        )
        yield "success", None if is_failure else self.success
        yield "score", None if is_failure else self.score
        counts: Counter[str] = Counter()
        for component in (grade and grade.component_results) or []:
            if not (name := component.metric or component.type):
                continue
            counts[name] += 1
            if counts[name] > 1 or name in ("success", "score"):
                name = f"{name}-{counts[name]}"
            # An assertion of weight 0 always passes; only its score has the grader's result.
            value = component.score if component.weight == 0 else component.is_pass
            yield name, None if component.is_failure else value


class _PromptfooFile(_PromptfooModel):
    results: list[_PromptfooResult] = _select_field("results", "results")
