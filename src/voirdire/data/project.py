"""A project: its directory, its files, and the models and options in its config.json."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath, get_format_suffix
from voirdire.data.documents import read_document
from voirdire.data.records import Draft, read_drafts
from voirdire.data.rows import TABLE_FORMATS
from voirdire.data.rubric import Rubric, read_rubric
from voirdire.data.validation import StrictModel, validate_input
from voirdire.inputs.settings.consensus import ConsensusSettings

ROLES = ("generator", "judge", "attacker", "scorer", "synthesizer", "debater1", "debater2")

CriticDesign = Literal["auto", "narrow", "together", "apart"]


def is_role(name: str) -> bool:
    return name in ROLES or bool(re.fullmatch(r"debater[1-9]\d*", name))


def validate_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("should be an http:// or https:// URL, such as http://localhost:11434")
    return url.strip()


class Price(StrictModel):
    """US dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat


class ModelSettings(StrictModel):
    model: str | None = None
    """`ollama:NAME`, `openai:NAME`, `local:HUB_ID_OR_PATH`, `anthropic:NAME`, ..."""
    provider_url: str | list[str] | None = None
    """The server; several serve one model between them."""
    api_key: SecretStr | None = None
    """The key itself. Prefer `api_key_env`."""
    api_key_env: str | None = None
    """The environment variable that holds the key."""
    max_reply_tokens: PositiveInt | None = None
    """The token limit of one reply."""
    context_tokens: PositiveInt | None = None
    """The context to ask Ollama or a `local:` model for."""
    price: Price | None = None
    """US dollars for a million `input` and `output` tokens."""
    request_options: dict[str, Any] = {}
    """Sent with every request, such as `{"think": false}` or `{"reasoning_effort": "low"}`."""

    @field_validator("provider_url")
    @classmethod
    def _validate_urls(cls, value: str | list[str] | None) -> str | list[str] | None:
        if isinstance(value, list):
            return [validate_url(url) for url in value]
        return validate_url(value) if value else None

    @property
    def urls(self) -> list[str]:
        value = self.provider_url
        return [value] if isinstance(value, str) else value or []

    @property
    def secrets(self) -> list[str]:
        return [self.api_key.get_secret_value().strip()] if self.api_key else []


class RegistrySettings(ModelSettings):
    models: dict[str, ModelSettings | str] = Field(default_factory=dict)
    """Roles that have a model of their own."""

    @field_validator("models")
    @classmethod
    def _validate_roles(cls, value: dict[str, Any]) -> dict[str, Any]:
        for role in value:
            if not is_role(role):
                raise ValueError(f"has the unknown role '{role}'. {suggest_name(role, ROLES)}")
        return value


class DebateSettings(StrictModel):
    num_agents: int = Field(3, ge=1, le=100)
    """The number of agents."""
    num_rounds: int = Field(2, ge=1, le=100)
    """The number of rounds, including the independent first one."""
    temperature_schedule: list[NonNegativeFloat] = Field([0.7, 0.4], min_length=1)
    """One temperature for each round; the last repeats."""
    seed_base: int = 100
    """Sample n has this seed plus n."""
    aggregate: Literal["vote", "judge", "judge_ties"] = "vote"
    """What decides the answer: the vote, a judge, or the vote with a judge for ties."""


class Config(RegistrySettings):
    schema_file: str | None = Field(None, alias="$schema")
    ollama_url: str | None = Field(None, exclude_if=lambda url: url is None)
    """The name of `provider_url` in earlier revisions of the tutorial."""
    concurrency: int | None = Field(None, ge=1, le=10_000)
    """Concurrent calls. By default 1 for `local:`, 4 for `ollama:`, otherwise 16."""
    timeout: PositiveFloat | None = None
    """Seconds for one call, a server's queue included."""
    max_failed_calls: NonNegativeFloat = 0
    """Failed calls that a run may end with and not exit 3: a count, or below 1 a share."""

    rubric_file: str | None = None
    """A file to use instead of rubric.json."""
    judge_rubric_file: str | None = None
    """A file to use instead of judge_rubric.json."""
    judge: str | None = None
    """Your own judge, as for the option of that name."""
    critic_design: CriticDesign = "auto"
    """How the built-in critic divides the criteria among calls. "auto" chooses by model."""
    critic_temp: NonNegativeFloat = 0.0
    """The judge's temperature."""
    critic_seed: int | None = 42
    """The judge's seed; null sends none."""

    generator_temp_first: NonNegativeFloat = 0.8
    """The temperature of a loop's first draft."""
    generator_temp_revise: NonNegativeFloat = 0.3
    """The temperature of a loop's revisions."""
    round_budget: int = Field(5, ge=1, le=100)
    """The maximum number of drafts in a loop on a rubric without levels."""
    judge_max_rounds: int = Field(3, ge=1, le=100)
    """The maximum number of drafts in a loop on a rubric with levels."""

    debate: DebateSettings = Field(default_factory=DebateSettings)
    consensus: ConsensusSettings = Field(default_factory=ConsensusSettings)

    @classmethod
    def get_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _default_to_ollama_url(cls, document: Any) -> Any:
        if isinstance(document, dict) and document.get("ollama_url"):
            return document | {
                "provider_url": document.get("provider_url") or document["ollama_url"]
            }
        return document


@dataclass(frozen=True)
class Project:
    directory: Path = Path()
    config: Config = field(default_factory=Config)
    model: str | None = None
    """From the command line, like `urls`: they replace the config's."""
    urls: list[str] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each rubric that was read, by file name."""
    document: Mapping[str, object] = field(default_factory=dict, repr=False)
    """config.json as parsed, with the studies' blocks that `config` omits."""

    @classmethod
    def load(cls, directory: StrPath) -> Self:
        path = Path(directory)
        if not path.is_dir():
            cause = "is a file, not a project folder" if path.exists() else "no such folder"
            raise InvalidInputError(f"{cause}. `voirdire init DIR` writes a project", file=path)
        if not (file := cls(path).find_file("config")):
            return cls(path)
        document: Any = read_document(file)
        return cls(
            path, validate_input(Config, _remove_blocks(document), file=file), document=document
        )

    def load_settings[S: BaseModel](self, key: str, settings_type: type[S]) -> S:
        """Validate the block `key` of config.json. An absent block gives the defaults."""
        if key not in self.document:
            return settings_type()
        file = self.find_file("config")
        return validate_input(settings_type, self.document[key], file=file, place=f"'{key}'")

    def find_file(self, stem: str) -> Path | None:
        """Return the project's file named `stem`, in any supported format."""
        matches = sorted(
            path
            for path in self.directory.iterdir()
            if get_format_suffix(path) in TABLE_FORMATS
            and path.name.lower().removesuffix(".gz").removesuffix(get_format_suffix(path)) == stem
        )
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise InvalidInputError(f"has both {names}. Keep one", file=self.directory)
        return matches[0] if matches else None

    def resolve_path(self, stem: str, override: StrPath | None = None) -> Path:
        """Return `override`, relative to the working or project directory, or the file `stem`."""
        if override is not None:
            in_project = self.directory / override
            is_in_project = in_project.exists() and not Path(override).exists()
            return in_project if is_in_project else Path(override)
        if path := self.find_file(stem):
            return path
        raise InvalidInputError(f"has no {stem}.json", file=self.directory)

    def find_rubric_path(self, *, levels: bool = False) -> Path | None:
        """Return the path of rubric.json or, with `levels`, of judge_rubric.json."""
        if name := self.config.judge_rubric_file if levels else self.config.rubric_file:
            return self.directory / name
        return self.find_file("judge_rubric" if levels else "rubric")

    def load_rubric(self, override: StrPath | None = None, *, levels: bool = False) -> Rubric:
        """Load `override` or the project's rubric, preferring the kind that `levels` selects."""
        path = self.find_rubric_path(levels=levels) or self.find_rubric_path(levels=not levels)
        if path is None or override is not None:
            path = self.resolve_path("rubric", override)
        rubric = read_rubric(path)
        self.hashes[path.name] = rubric.digest
        return rubric

    def load_drafts(self, rubric: Rubric, override: StrPath | None = None) -> list[Draft]:
        """Load `override`, or else the project's calibration drafts and planted drafts."""
        drafts = read_drafts(self.resolve_path("calibration_drafts", override), rubric)
        if override is None and (file := self.find_file("planted_drafts")):
            planted = read_drafts(file, rubric)
            if duplicate_ids := {draft.id for draft in drafts} & {draft.id for draft in planted}:
                raise InvalidInputError(
                    f"repeats the id '{min(duplicate_ids)}' of the calibration drafts", file=file
                )
            return drafts + planted
        return drafts


def _remove_blocks(document: object) -> object:
    """Drop the objects that `Config` has no field for: the runner validates them as blocks."""
    if not isinstance(document, dict):
        return document
    keys = Config.get_keys()
    return {k: v for k, v in document.items() if k in keys or not isinstance(v, dict)}
