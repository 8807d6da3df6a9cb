"""Requests to a model, the interface of the adapters that send them, and what results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

import orjson

from voirdire.core.errors import InvalidInputError
from voirdire.core.records import UsageSummary

JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS

# Records that every call creates are named tuples: a frozen dataclass takes twice as long to build.


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class Request(NamedTuple):
    """A chat request. `ModelClient.ask` documents the fields."""

    messages: Sequence[Message]
    max_tokens: int
    temperature: float | None = None
    seed: int | None = None
    schema: Mapping[str, Any] | None = None
    logprobs: bool = False
    choices: Sequence[str] = ()
    thinking: bool = True

    def serialize(self) -> bytes:
        """Return the JSON that the call key hashes.

        Fields added since log format 1 appear only when set, so recorded keys stay valid.
        """
        fields: dict[str, Any] = {
            "messages": self.messages,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.seed,
            "schema": self.schema,
            "logprobs": self.logprobs,
        }
        if self.choices:
            fields["choices"] = self.choices
        if not self.thinking:
            fields["thinking"] = False
        return serialize_request(fields)


def serialize_request(fields: Mapping[str, Any]) -> bytes:
    """Return `fields` as JSON, in which a value of another type is represented by its repr."""
    try:
        return orjson.dumps(fields, default=_describe_object, option=JSON_OPTIONS)
    except orjson.JSONEncodeError as error:
        raise InvalidInputError(f"a request cannot be written as JSON ({error})") from error


def _describe_object(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


@dataclass(frozen=True, slots=True)
class Token:
    """A token of the reply, with the log-probabilities of the top candidates at its position."""

    text: str
    logprob: float
    alternatives: Mapping[str, float]


class Usage(NamedTuple):
    """The requests, tokens and time of one call. Token counts are None if not reported."""

    calls: int = 0
    prompt_tokens: int | None = 0
    reply_tokens: int | None = 0
    """Includes reasoning tokens."""
    seconds: float = 0.0

    @property
    def tokens(self) -> int | None:
        return add_optional(self.prompt_tokens, self.reply_tokens)

    def add(self, other: Usage) -> Usage:
        return Usage(
            self.calls + other.calls,
            add_optional(self.prompt_tokens, other.prompt_tokens),
            add_optional(self.reply_tokens, other.reply_tokens),
            self.seconds + other.seconds,
        )


def add_optional[Number: (int, float)](
    first: Number | None, second: Number | None
) -> Number | None:
    """Return the sum, or None if either operand is None."""
    return None if first is None or second is None else first + second


type Pricing = Callable[[int, int], float]
"""Maps prompt tokens and reply tokens to US dollars."""


class UsageCounter:
    """Accumulates calls, tokens, seconds and cost."""

    def __init__(self) -> None:
        self._call_count, self._seconds = 0, 0.0
        self._token_count: int | None = 0
        self._cost: float | None = 0.0

    def add(self, usage: Usage, pricing: Pricing | None) -> None:
        call_count, prompt, reply, seconds = usage
        if not call_count:
            return
        self._call_count += call_count
        self._seconds += seconds
        if prompt is None or reply is None:
            self._token_count = self._cost = None
        elif self._token_count is not None:
            self._token_count += prompt + reply
            self._cost = add_optional(self._cost, pricing(prompt, reply)) if pricing else None

    @property
    def spending(self) -> UsageSummary:
        return UsageSummary(self._call_count, self._token_count, self._seconds, self._cost)


class FailureKind(StrEnum):
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    SERVER = "server_error"
    RATE_LIMITED = "rate_limited"
    UNAVAILABLE = "unavailable"  # invalid key or model name, or no quota: no call can succeed
    BAD_REQUEST = "bad_request"
    TRUNCATED = "cut_off"
    REFUSED = "refused"  # by the model, a content filter or moderation
    PARSE_ERROR = "unreadable"
    RAISED = "raised"  # by a user's function
    BUDGET = "budget_spent"
    NOT_RECORDED = "not_recorded"


@dataclass(frozen=True, slots=True)
class Reply[T]:
    """A successful call."""

    value: T
    """The result of the caller's parser; without a parser, the text."""
    text: str
    key: str
    usage: Usage
    tokens: Sequence[Token] = ()


@dataclass(frozen=True, slots=True)
class Failure:
    """A failed call. It has no `value`, so it cannot become a score."""

    kind: FailureKind
    detail: str
    key: str = ""
    received: str = ""
    """The unusable response text, if there was any."""

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.detail}"


class ResponseParseError(Exception):
    """Raised by a parser for a reply that has the wrong format. The message gives the reason."""


class Completion(NamedTuple):
    """A complete response. It was billed even if it has a `failure`."""

    text: str
    request_parameters: Mapping[str, Any]
    """The request body as it was sent, without the messages."""
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    """Includes reasoning tokens."""
    tokens: Sequence[Token] = ()
    failure: FailureKind | None = None
    detail: str = ""
    served_model: str = ""
    """The model name that the response reports."""
    has_reasoning: bool = False


class CallFailedError(Exception):
    """A request got no usable response.

    Args:
        kind: Determines whether the request is retried.
        detail: The cause, followed by a hint.
        retry_after: The seconds that the server asks the client to wait.
        maybe_billed: Whether the server may have processed the request nevertheless.
    """

    def __init__(
        self,
        kind: FailureKind,
        detail: str,
        retry_after: float | None = None,
        maybe_billed: bool = False,
    ) -> None:
        super().__init__(kind, detail, retry_after, maybe_billed)
        self.kind, self.detail = kind, detail
        self.retry_after, self.maybe_billed = retry_after, maybe_billed


class Adapter(Protocol):
    """Sends one request for each method call. The dispatcher does all retries."""

    async def start(self) -> None:
        """Do slow initialization, such as loading weights."""

    async def fetch_revision(self) -> str | None:
        """Return an identifier of the model's weights, or None if the server gives none."""

    async def send_chat(self, request: Request) -> Completion: ...

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        """Return a completion whose text is a JSON list of vectors."""

    async def close(self) -> None: ...


def describe_truncation(request: Request) -> tuple[FailureKind, str]:
    """Return the failure and its detail for a reply that reached the token limit."""
    return FailureKind.TRUNCATED, (
        f"the reply reached its limit of {request.max_tokens:,} tokens or the end of the context. "
        "Raise `max_reply_tokens` or `context_tokens` if it needs more"
    )


def parse_token_count(value: object) -> int | None:
    """Return `value` if it is a plausible token count, and otherwise None."""
    return value if type(value) is int and 0 <= value < 2**32 else None
