"""All other providers, through Pydantic AI's direct API."""

import inspect
import logging
import warnings
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from typing import Any

import orjson
from pydantic_ai import exceptions, messages
from pydantic_ai.direct import model_request
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from voirdire.core.errors import InvalidInputError, spell_options
from voirdire.models.adapters.http import classify_error
from voirdire.models.calls import (
    CallFailedError,
    Completion,
    FailureKind,
    Message,
    Request,
    describe_truncation,
    parse_token_count,
)
from voirdire.models.functions import format_exception
from voirdire.models.registry import Model

_PROMPT_FIELDS = {"model", "messages", "system", "contents", "systemInstruction", "input"}
_FAILURE_KINDS = {
    exceptions.ModelTimeoutError: FailureKind.TIMEOUT,
    exceptions.ContentFilterError: FailureKind.REFUSED,
    exceptions.ModelQuotaExceededError: FailureKind.UNAVAILABLE,
    exceptions.ModelRateLimitError: FailureKind.RATE_LIMITED,
    exceptions.ModelRequestRejectedError: FailureKind.BAD_REQUEST,
}

_sent_bodies: ContextVar[list[dict[str, Any]]] = ContextVar("sent_bodies")

logger = logging.getLogger(__name__)


class HostedAdapter:
    """Pydantic AI silently omits unsupported settings, so this adapter logs the HTTP body."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._exit_stack = AsyncExitStack()
        try:
            self._client = infer_model(str(model), self._create_provider)
        except (exceptions.UserError, ValueError) as error:
            raise CallFailedError(FailureKind.UNAVAILABLE, str(error)) from error
        self._options = self._translate_options()

    async def start(self) -> None:
        await self._exit_stack.enter_async_context(self._client)

    async def fetch_revision(self) -> str | None:
        return None

    async def send_chat(self, request: Request) -> Completion:
        parameters = ModelRequestParameters()
        if request.schema and self._client.profile.get("supports_json_schema_output"):
            output = OutputObjectDefinition(dict(request.schema), name="reply", strict=True)
            parameters = ModelRequestParameters(output_mode="native", output_object=output)
        settings = self._build_settings(request, parameters)
        bodies: list[dict[str, Any]] = []
        _sent_bodies.set(bodies)
        try:
            response = await model_request(
                self._client,
                [_convert_message(message) for message in request.messages],
                model_settings={**settings, "max_retries": 0},
                model_request_parameters=parameters,
            )
        except Exception as error:  # an SDK can raise anything for a malformed response
            raise _classify_exception(error) from error
        if response.finish_reason == "error":
            detail = "the provider ended the reply with an error"
            raise CallFailedError(FailureKind.SERVER, detail, maybe_billed=True)
        text, failure, detail = response.text or "", None, ""
        if response.finish_reason == "length":
            failure, detail = describe_truncation(request)
        elif response.finish_reason == "content_filter":
            failure, detail = FailureKind.REFUSED, "the model or its filter refused"
        # Bedrock's and xAI's SDKs use other transports: for them, log what was passed on.
        body = bodies[-1] if bodies else {**settings, "extra_headers": None}
        usage = response.usage
        reasoning_tokens = usage.details.get("thoughts_tokens") or usage.details.get(
            "reasoning_tokens"
        )
        return Completion(
            text,
            {
                name: value
                for name, value in body.items()
                if name not in _PROMPT_FIELDS and value is not None
            },
            parse_token_count(usage.input_tokens),
            parse_token_count(usage.output_tokens),
            (),
            failure,
            detail,
            served_model=response.model_name or "",
            has_reasoning=bool(reasoning_tokens or response.thinking),
        )

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        detail = "embeddings come from `ollama:` and `openai:` endpoints only"
        raise CallFailedError(FailureKind.BAD_REQUEST, detail)

    async def close(self) -> None:
        await self._exit_stack.aclose()

    def _create_provider(self, name: str) -> Provider[Any]:
        provider_type = infer_provider_class(name)
        values = {"api_key": self._model.api_key, "base_url": next(iter(self._model.urls), None)}
        arguments = {parameter: value for parameter, value in values.items() if value}
        if unknown := arguments.keys() - inspect.signature(provider_type).parameters.keys():
            raise InvalidInputError(
                f"the provider '{name}' takes no {' or '.join(sorted(unknown))}"
            )
        provider = provider_type(**arguments)
        # The provider's own client, since providers differ in the HTTP library that they accept.
        if http_client := getattr(provider, "_own_http_client", None):
            http_client.event_hooks["request"].append(_capture_body)
        return provider

    def _translate_options(self) -> dict[str, Any]:
        """Return `request_options` as Pydantic AI settings, without those that it would ignore."""
        options = dict(self._model.request_options)
        for name in {"think", "reasoning_effort"} & options.keys():
            effort = options.pop(name)
            options.setdefault("thinking", False if effort == "none" else effort)
        prefix = self._model.provider.partition("-")[0]
        for name in options.keys() - ModelSettings.__optional_keys__:
            if not name.startswith((f"{prefix}_", "openai_")):
                logger.warning("%s has no option '%s'; it is not sent.", self._model, name)
                del options[name]
        return options

    def _build_settings(
        self, request: Request, parameters: ModelRequestParameters
    ) -> ModelSettings:
        """Return the settings for `request` that the model supports."""
        settings: Any = {**self._options, "max_tokens": request.max_tokens}
        if request.temperature is not None:
            settings["temperature"] = request.temperature
        if request.seed is not None:
            settings["seed"] = request.seed
        if not request.thinking:
            settings.setdefault("thinking", False)
        with warnings.catch_warnings(action="ignore"):  # the result reports dropped settings
            prepared, _ = self._client.prepare_request(settings, parameters)
        kept = {"thinking", *(prepared or ())} - self._client.unsupported_settings
        return {name: value for name, value in settings.items() if name in kept}  # type: ignore[return-value]


async def _capture_body(request: Any) -> None:
    with suppress(LookupError, ValueError):  # not a chat request
        _sent_bodies.get().append(orjson.loads(await request.aread()))


def _convert_message(message: Message) -> messages.ModelMessage:
    text = message["content"]
    if message["role"] == "assistant":
        return messages.ModelResponse([messages.TextPart(text)])
    if message["role"] == "system":
        return messages.ModelRequest([messages.SystemPromptPart(text)])
    return messages.ModelRequest([messages.UserPromptPart(text)])


def _classify_exception(error: Exception) -> CallFailedError:
    if isinstance(error, exceptions.ModelHTTPError):
        return classify_error(error.status_code, str(error), str(error.body), error.retry_after)
    for error_type, kind in _FAILURE_KINDS.items():
        if isinstance(error, error_type):
            return CallFailedError(kind, format_exception(error), maybe_billed=True)
    if isinstance(error, exceptions.ModelConnectionError):
        hint = spell_options("Check the network and `base_url`")
        detail = f"{str(error).rstrip('.')}. {hint}"
        return CallFailedError(FailureKind.UNREACHABLE, detail)
    return CallFailedError(FailureKind.SERVER, format_exception(error), maybe_billed=True)
