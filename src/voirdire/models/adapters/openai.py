"""The APIs of HTTP servers: OpenAI's chat completions, and Ollama's native API.

Ollama serves both, and only the native one can refuse to truncate a prompt. So the OpenAI adapter
switches to it when it finds that its server is Ollama.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from voirdire.models.adapters.http import Connection
from voirdire.models.calls import (
    CallFailedError,
    Completion,
    FailureKind,
    Request,
    Token,
    describe_truncation,
    parse_token_count,
)
from voirdire.models.registry import Model, normalize_api_root

TOP_LOGPROB_COUNT = 5
# Added to an extended reply limit. It is constant because a new context size reloads the model.
PROMPT_CONTEXT_TOKENS = 8192

# Parameters that some servers reject, and how their errors refer to each. A rejected parameter
# is omitted from then on, and the log shows what was sent.
OPTIONAL_PARAMETERS = {
    "max_tokens": r"use .?max_completion_tokens|unsupported.{0,20}max_tokens",
    "temperature": r"\btemperature\b",
    "top_p": r"\btop_p\b",
    "seed": r"\bseed\b",
    "logprobs": r"logprobs",
    "response_format": r"response_format|json_schema|structured output",
    "chat_template_kwargs": r"chat_template_kwargs",
    "reasoning_effort": r"reasoning.effort|thinking",
}
_REJECTION = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|not (allowed|permitted|enabled|available)"
    r"|unavailable|deprecated|cannot|can't|\bonly\b|must be (set to )?1(\.0)?\b|extra.forbidden"
    r"|max_completion_tokens|response_format|json_schema|reasoning.effort"
)
_ECHOED_REQUEST = re.compile(r"""\{\s*["']model["']:.*""")

# Gemini appends the cause, as in "content_filter: RECITATION"; gateways pass on native reasons.
_FILTERED_FINISH_REASON = re.compile(
    r"content_filter|safety|recitation|prohibited|blocklist|spii|refusal|sensitive|guardrail"
)
_TRUNCATED_FINISH_REASONS = ("length", "model_length", "max_tokens")
_FAILED_FINISH_REASONS = ("error", "abort", "insufficient_system_resource")


class OpenAIAdapter:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_self_hosted = model.urls[0].startswith("http://")
        self._rejected_parameters: set[str] = set()
        self._is_open_webui = False
        self._native_ollama: OllamaAdapter | None = None
        self._probed_ollama: OllamaAdapter | None = None
        self._probe_lock = asyncio.Lock()
        self._connection = Connection(
            model,
            unreachable_hint="Start the server, or correct `base_url` or `provider_url`",
            model_hint=f"Check the URL (most end in /v1), and that it serves '{model.name}'",
        )

    async def start(self) -> None:
        pass

    async def fetch_revision(self) -> str | None:
        """llama.cpp and vLLM serve any weights under any name, but list which they are."""

        def identify_weights(listing: Any) -> str | None:
            entries = listing["data"]
            matches = [entry for entry in entries if entry["id"] == self._model.name] or entries
            if len(matches) != 1:
                return None
            entry, meta = matches[0], matches[0].get("meta") or {}
            identifiers = [entry.get("root"), meta.get("n_params"), meta.get("size")]
            return repr([entry["id"], *identifiers]) if any(identifiers) else None

        if not self._is_self_hosted:
            return None
        return await self._connection.get("models", identify_weights)

    async def send_chat(self, request: Request) -> Completion:
        if self._native_ollama:
            return await self._native_ollama.send_chat(request)
        parameters = self.build_parameters(request)
        self._omit_rejected_parameters(parameters)
        if self._is_open_webui:
            parameters = _adapt_to_open_webui(parameters, request)
        body = {"model": self._model.name, "messages": request.messages, **parameters}

        def parse_response(response: Any) -> tuple[Completion, Any]:
            return _parse_completion(response, request, parameters), response

        try:
            completion, response = await self._connection.post(
                "chat/completions", body, parse_response
            )
        except CallFailedError as error:
            is_bad_request = error.kind is FailureKind.BAD_REQUEST
            if is_bad_request and (rejected := _find_rejected(error.detail, parameters)):
                self._rejected_parameters |= rejected
                raise CallFailedError(FailureKind.SERVER, error.detail, retry_after=0) from error
            raise
        if response.get("system_fingerprint") == "fp_ollama" and await self._probe_native_ollama():
            detail = "Ollama's /v1 may have truncated the prompt; retrying through its native API"
            raise CallFailedError(FailureKind.SERVER, detail, retry_after=0, maybe_billed=True)
        if _is_open_webui_ollama(response) and not (self._is_open_webui and "options" in body):
            self._is_open_webui = True
            detail = "Open WebUI ignores top-level sampling settings; retrying with `options`"
            raise CallFailedError(FailureKind.SERVER, detail, retry_after=0, maybe_billed=True)
        return completion

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        def parse_response(response: Any) -> Completion:
            rows = sorted(response["data"], key=lambda row: row["index"])
            vectors = orjson.dumps([row["embedding"] for row in rows]).decode()
            token_count = parse_token_count((response.get("usage") or {}).get("prompt_tokens"))
            served_model = str(response.get("model") or "")
            return Completion(vectors, {}, token_count, 0, served_model=served_model)

        body = {"model": self._model.name, "input": texts}
        return await self._connection.post("embeddings", body, parse_response)

    async def close(self) -> None:
        await self._connection.close()
        if self._probed_ollama:
            await self._probed_ollama.close()

    def build_parameters(self, request: Request) -> dict[str, Any]:
        """Return the body for `request`, without the model and the messages."""
        # vLLM and llama.cpp would otherwise use a top_p of their own. A null option omits it.
        options = {"top_p": 1, **self._model.request_options}
        parameters = {name: value for name, value in options.items() if value is not None}
        parameters["max_tokens"] = request.max_tokens
        if request.temperature is not None:
            parameters["temperature"] = request.temperature
        if request.seed is not None:
            parameters["seed"] = request.seed
        if request.schema:
            json_schema = {"name": "reply", "strict": True, "schema": request.schema}
            parameters["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if request.logprobs:
            parameters |= {"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT}
        if not (request.thinking or self._model.has_thinking_option):
            if self._is_self_hosted and "chat_template_kwargs" not in self._rejected_parameters:
                parameters["chat_template_kwargs"] = {"enable_thinking": False}
            else:
                parameters["reasoning_effort"] = "none"
        return parameters

    def _omit_rejected_parameters(self, parameters: dict[str, Any]) -> None:
        for name in self._rejected_parameters & parameters.keys():
            value = parameters.pop(name)
            if name == "max_tokens":
                parameters["max_completion_tokens"] = value
            elif name == "logprobs":
                parameters.pop("top_logprobs", None)

    async def _probe_native_ollama(self) -> bool:
        """Return True if Ollama's native API, which can disable truncation, is reachable."""
        async with self._probe_lock:
            if self._probed_ollama is None:
                self._probed_ollama = OllamaAdapter(_convert_to_ollama_model(self._model))
                with suppress(CallFailedError):
                    if await self._probed_ollama.fetch_revision():
                        self._native_ollama = self._probed_ollama
        return self._native_ollama is not None


class OllamaAdapter:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._connection = Connection(
            model,
            unreachable_hint="Run `ollama serve`, or correct `base_url` or `provider_url`",
            model_hint=f"Check the URL, and get the model with `ollama pull {model.name}`",
        )

    async def start(self) -> None:
        pass

    async def fetch_revision(self) -> str | None:
        def find_digest(listing: Any) -> str | None:
            digests = {entry["name"].lower(): str(entry["digest"]) for entry in listing["models"]}
            name = self._model.name.lower()  # Ollama ignores letter case
            return digests.get(name) or digests.get(f"{name}:latest")

        return await self._connection.get("api/tags", find_digest)

    async def send_chat(self, request: Request) -> Completion:
        parameters = self._build_parameters(request)

        def parse_response(response: Any) -> Completion:
            message = response["message"]
            text = message.get("content") or ""
            if response["done"] is not True or not isinstance(text, str):
                raise ValueError("not a finished message")
            is_truncated = response.get("done_reason") == "length"
            failure, detail = describe_truncation(request) if is_truncated else (None, "")
            return Completion(
                text,
                parameters,
                parse_token_count(response.get("prompt_eval_count")),
                parse_token_count(response.get("eval_count")),
                _parse_logprobs(response.get("logprobs")),
                failure,
                detail,
                served_model=str(response.get("model") or ""),
                has_reasoning=bool(message.get("thinking")),
            )

        body = {"model": self._model.name, "messages": request.messages, **parameters}
        return await self._connection.post("api/chat", body, parse_response)

    async def embed_texts(self, texts: Sequence[str]) -> Completion:
        parameters = {"truncate": False}

        def parse_response(response: Any) -> Completion:
            vectors = orjson.dumps(response["embeddings"]).decode()
            token_count = parse_token_count(response.get("prompt_eval_count"))
            served_model = str(response.get("model") or "")
            return Completion(vectors, parameters, token_count, 0, served_model=served_model)

        body = {"model": self._model.name, "input": texts, **parameters}
        return await self._connection.post("api/embed", body, parse_response)

    async def close(self) -> None:
        await self._connection.close()

    def _build_parameters(self, request: Request) -> dict[str, Any]:
        user_parameters = self._model.request_options
        overrides = {
            "temperature": request.temperature,
            "seed": request.seed,
            "num_predict": request.max_tokens,
            "num_ctx": self._model.context_tokens,
        }
        options = {
            **user_parameters.get("options", {}),
            **{name: value for name, value in overrides.items() if value is not None},
        }
        if request.max_tokens > self._model.max_reply_tokens:
            options.setdefault("num_ctx", request.max_tokens + PROMPT_CONTEXT_TOKENS)
        # By default Ollama drops the start of a prompt that is too long, which holds the rubric.
        parameters = {**user_parameters, "stream": False, "truncate": False, "shift": False}
        parameters["options"] = options
        if request.schema:
            parameters["format"] = request.schema
        if request.logprobs:
            parameters |= {"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT}
        if not request.thinking:
            parameters.setdefault("think", False)
        return parameters


def _find_rejected(error_message: str, parameters: Mapping[str, Any]) -> set[str]:
    """Return the names of the optional `parameters` that `error_message` rejects."""
    message = _ECHOED_REQUEST.sub("", error_message.lower())
    if not _REJECTION.search(message):
        return set()
    names = {
        name
        for name, pattern in OPTIONAL_PARAMETERS.items()
        if name in parameters and re.search(pattern, message)
    }
    # Some models accept only one of the two, and studies depend on the temperature.
    return names - {"temperature"} if "top_p" in names else names


def _convert_to_ollama_model(model: Model) -> Model:
    options = {"top_p": 1, **model.request_options}
    effort = options.pop("reasoning_effort", None)
    levels = {"none": False, "minimal": "low", "xhigh": "max"}  # as its /v1 translates them
    thinking = {"think": levels.get(effort, effort)} if effort else {}
    urls = tuple(normalize_api_root(url, "ollama") for url in model.urls)
    return replace(model, urls=urls, request_options={"options": options, **thinking})


def _is_open_webui_ollama(response: Any) -> bool:
    """Return True if Open WebUI converted `response` from Ollama's format."""
    return "response_token/s" in (response.get("usage") or ())


def _adapt_to_open_webui(parameters: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Move sampling settings to `options`, the only ones that Open WebUI forwards to Ollama."""
    options = {
        name: parameters[name] for name in ("temperature", "top_p", "seed") if name in parameters
    }
    ignored = {*options, "max_tokens", "logprobs", "top_logprobs", "chat_template_kwargs"}
    options = {**parameters.get("options", {}), **options, "num_predict": request.max_tokens}
    if not request.thinking:
        options.setdefault("think", False)
    forwarded = {name: value for name, value in parameters.items() if name not in ignored}
    return {**forwarded, "options": options}


def _parse_completion(response: Any, request: Request, parameters: dict[str, Any]) -> Completion:
    choice = response["choices"][0]
    finish_reason = str(choice.get("finish_reason")).lower()
    message = choice.get("message") or {}
    text = message.get("content") or ""  # null if the model only reasoned
    if isinstance(text, list):  # Mistral's reasoning models separate thinking from text
        text = "".join(part["text"] for part in text if part["type"] == "text")
    if not isinstance(text, str):
        raise TypeError("the content is not text")
    prompt_tokens, reply_tokens, reasoning_tokens = _parse_usage(response.get("usage") or {})
    # Open WebUI reports "stop" for every reply from Ollama.
    is_at_limit = _is_open_webui_ollama(response) and (reply_tokens or 0) >= request.max_tokens
    failure, detail = None, ""
    if message.get("refusal"):
        failure, detail = FailureKind.REFUSED, str(message["refusal"])
    elif _FILTERED_FINISH_REASON.match(finish_reason):
        failure, detail = FailureKind.REFUSED, f"stopped by a content filter ({finish_reason})"
    elif finish_reason in _TRUNCATED_FINISH_REASONS or is_at_limit:
        failure, detail = describe_truncation(request)
    elif finish_reason in _FAILED_FINISH_REASONS or not (message or finish_reason == "stop"):
        raise ValueError("not a finished message")
    reasoning_text = message.get("reasoning") or message.get("reasoning_content")
    return Completion(
        text,
        parameters,
        prompt_tokens,
        reply_tokens,
        _parse_logprobs((choice.get("logprobs") or {}).get("content")),
        failure,
        detail,
        served_model=str(response.get("model") or ""),
        has_reasoning=bool(reasoning_tokens or reasoning_text),
    )


def _parse_usage(usage: Any) -> tuple[int | None, int | None, int]:
    """Return the counts of prompt tokens, all reply tokens, and reasoning tokens among those."""
    prompt = parse_token_count(usage.get("prompt_tokens"))
    reply = parse_token_count(usage.get("completion_tokens"))
    total = parse_token_count(usage.get("total_tokens"))
    details = usage.get("completion_tokens_details") or {}
    reasoning = parse_token_count(details.get("reasoning_tokens")) or 0
    if prompt is not None and total is not None and total - prompt > (reply or 0):
        # Gemini and xAI count reasoning in the total only.
        return prompt, total - prompt, total - prompt - (reply or 0)
    if reply is not None and reasoning > reply:
        return prompt, reply + reasoning, reasoning
    return prompt, reply, reasoning


def _parse_logprobs(entries: Any) -> Sequence[Token]:
    """Parse token probabilities in Ollama's and OpenAI's format. Malformed ones are ignored."""
    try:
        return [
            Token(
                str(entry["token"]),
                _parse_logprob(entry),
                {str(top["token"]): _parse_logprob(top) for top in entry.get("top_logprobs") or ()},
            )
            for entry in entries or ()
        ] or ()
    except LookupError, TypeError:
        return ()


def _parse_logprob(entry: Any) -> float:
    # JSON has no minus infinity: llama.cpp writes null for it, where OpenAI writes -9999.
    return -9999.0 if entry["logprob"] is None else float(min(entry["logprob"], 0))
