"""A job, which has validated inputs and has made no call, and the options that it is planned from.

An option is a keyword of the study's Python function, and its docstring is the help text. One
annotated with `Flag` is also on the command line.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    SkipValidation,
)
from pydantic_core import PydanticUndefined

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.formatting import format_count
from voirdire.core.storage import StrPath
from voirdire.data.validation import StrictModel, validate_input

if TYPE_CHECKING:
    from voirdire.data.project import Project
    from voirdire.models.client import ModelClient
    from voirdire.report.result import Result

_SCALAR = (str, int, float, PathLike)


@dataclass(frozen=True)
class Job[R: "Result"]:
    name: str
    run: Callable[[ModelClient], Awaitable[R]]
    calls: int
    """The planned number of calls, including replayed ones."""
    roles: Sequence[str] = ()
    """The roles that it calls, so that a missing model is reported before the first call."""
    at_most: bool = False
    """Whether `calls` is an upper bound."""
    note: str = ""
    """A sentence that breaks down the calls."""
    earlier_run: Path | None = None
    """A run directory whose calls are replayed too, if the job's own has no call log yet."""
    in_memory: bool = False
    """The input is a table in memory, so nothing is written unless `out` is given."""
    compute: Callable[[], R] | None = None
    """A synchronous equivalent of `run`, for a job that needs no model client."""
    output_patterns: Sequence[str] = ()
    """Globs of the files that it writes, besides those that its study declares."""


@dataclass(frozen=True)
class Plan:
    study: str
    calls: int
    at_most: bool
    models: Mapping[str, str]
    folder: str
    logged: int
    """The number of replayable calls in the run directory's log."""
    note: str = ""

    def __str__(self) -> str:
        models = " and ".join(dict.fromkeys(self.models.values()))
        calls = f"{'at most ' * self.at_most}{format_count(self.calls, 'call')}"
        sentences = [f"{self.study} plans {calls}{models and f' to {models}'}.", self.note]
        if self.logged:
            sentences.append(f"Calls already in the log ({self.logged:,}) are replayed for free.")
        return " ".join(filter(None, sentences))


class ProgressListener(Protocol):
    """Receives a run's plan and progress events."""

    def planned(self, plan: Plan) -> None: ...

    def called(self) -> None: ...


@dataclass(frozen=True)
class Flag:
    """Puts a field on the command line."""

    metavar: str | None = None
    """The placeholder for the value; None for a boolean switch."""
    form: Literal["single", "repeated", "pairs", "comma"] = "single"
    """How values are given: once; once for each item; once for each KEY=VALUE; or as A,B,C."""
    default: str | None = None
    """The default on the command line, if it differs from the field's."""

    def format_name(self, field_name: str) -> str:
        """Return the flag's spelling. A repeatable flag is singular: `arms` gives `--arm`."""
        name = field_name.removesuffix("s") if self.form in ("repeated", "pairs") else field_name
        return f"--{name.replace('_', '-')}"

    def format_words(self, field_name: str, value: object) -> list[str]:
        """Return the words that pass `value`. An object such as a function has none."""
        name = self.format_name(field_name)
        if self.metavar is None:
            return [name if value else name.replace("--", "--no-")]
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        texts = [str(item) for item in items if isinstance(item, _SCALAR)]
        if texts and self.form == "comma":
            texts = [",".join(texts)]
        return [word for text in texts for word in (name, text)]


def positional(default: object = PydanticUndefined) -> Any:
    """Declare the field that is passed by position, in Python and on the command line."""
    return Field(default, kw_only=False)


class RunOptions(StrictModel):
    """The options of every study."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    model: Annotated[str | None, Flag("PROVIDER:NAME")] = None
    """ollama:NAME, openai:NAME, local:HUB_ID_OR_PATH, ..."""
    base_url: Annotated[str | Sequence[str] | None, Flag("URL", "repeated")] = None
    """The server, or several that serve one model."""
    roles: Annotated[Mapping[str, str] | None, Flag("ROLE=MODEL", "pairs")] = None
    """A model for one role, as in judge=ollama:qwen3."""
    out: Annotated[StrPath | None, Flag("RUN")] = None
    """The run directory. [DIR/runs/COMMAND]"""
    concurrency: Annotated[int | None, Flag("N")] = Field(None, ge=1, le=10_000)
    """Concurrent calls. [local: 1, ollama: 4, else 16]"""
    timeout: Annotated[PositiveFloat | None, Flag("SECONDS")] = None
    """The timeout of one call. [300]"""
    max_calls: Annotated[NonNegativeInt | None, Flag("N")] = None
    """Stop after this many new calls."""
    max_tokens: Annotated[NonNegativeInt | None, Flag("N")] = None
    """Stop before spending more tokens."""
    max_cost: Annotated[NonNegativeFloat | None, Flag("DOLLARS")] = None
    """Stop before spending more money."""
    offline: Annotated[bool, Flag()] = False
    """Replay from the log only."""
    ray: Annotated[str | None, Flag("ADDRESS")] = None
    """Make the calls on this Ray cluster: HOST:PORT, or auto."""
    save: bool = True
    """False leaves result.json and the report in `out` unchanged."""
    watcher: SkipValidation[ProgressListener | None] = None
    """Receives the plan and the progress of the run."""

    @classmethod
    def parse_arguments(cls, arguments: Mapping[str, object]) -> Self:
        """Validate a call's arguments. None is the same as omitting one."""
        for name in arguments.keys() - cls.model_fields.keys():
            raise TypeError(f"unknown option '{name}'. {suggest_name(name, cls.model_fields)}")
        provided = {name: value for name, value in arguments.items() if value is not None}
        try:
            return validate_input(cls, provided, file=None)
        except InvalidInputError as error:
            # `cli` replaces a name in backticks with its flag.
            raise InvalidInputError(re.sub(r"^'(\w+)'", r"`\1`", str(error))) from None

    @classmethod
    def list_field_names(cls) -> list[str]:
        """Return the positional field, then the study's own, then the run options."""
        fields = cls.model_fields
        return sorted(
            fields, key=lambda n: (fields[n].kw_only is not False, n in RunOptions.model_fields)
        )

    @classmethod
    def get_flags(cls) -> dict[str, Flag]:
        """Return the `Flag` of each field that has one, in the order of `list_field_names`."""
        return {
            name: flag
            for name in cls.list_field_names()
            for flag in cls.model_fields[name].metadata
            if isinstance(flag, Flag)
        }

    def format_arguments(self) -> dict[str, list[str]]:
        """Return the command-line words of each option that was given, for follow-up commands."""
        arguments = {}
        for name, flag in self.get_flags().items():
            value = getattr(self, name)
            if type(self).model_fields[name].kw_only is False:
                arguments[name] = [str(value if isinstance(value, _SCALAR) else flag.metavar)]
            elif name in self.model_fields_set and (words := flag.format_words(name, value)):
                arguments[name] = words
        return arguments

    def get_run_directory(self, project: Project, study_name: str) -> Path:
        return Path(self.out or project.directory / "runs" / study_name)

    def extract_settings[S: BaseModel](self, settings_type: type[S]) -> S:
        """Return only the fields inherited from `settings_type`, as a result stores them."""
        values = {name: getattr(self, name) for name in settings_type.model_fields}
        return settings_type.model_construct(self.model_fields_set & values.keys(), **values)


class ProjectOptions(RunOptions):
    """The options of a study that reads a project directory."""

    folder: Annotated[StrPath, Flag("DIR")] = positional()
    """The project directory."""


class JudgeOptions(ProjectOptions):
    """The options of a study that runs a project's judge."""

    judge: Annotated[StrPath | Callable[..., Any] | None, Flag("FILE.py:FUNCTION")] = None
    """Your own judge instead of the built-in one: a function, or a prompt template."""
    rubric: Annotated[StrPath | None, Flag("FILE")] = None
    """A rubric to use instead of the project's."""
