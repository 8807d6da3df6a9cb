"""JSON over HTTP to one or several servers, with every error classified as a kind of failure."""

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from yarl import URL

from voirdire.core.errors import spell_options
from voirdire.models.calls import CallFailedError, FailureKind
from voirdire.models.registry import Model, is_loopback, strip_credentials

CONNECT_TIMEOUT = 4
MAX_COOLDOWN = 60
MAX_RESPONSE_SIZE = 64 * 2**20
MAX_ERROR_SIZE = 2**16

# A server may listen on these addresses, but Windows cannot connect to them.
_WILDCARD_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_QUOTA_EXHAUSTED = re.compile(
    r"insufficient_quota|(spend|usage|billing_hard)_limit_(exceeded|reached)"  # OpenAI, Anthropic
    r"|credit.balance|specified .{0,20}usage limits"
    r"|(budget|key) limit exceeded|openrouter_(guardrail_budget|workspace_budget|key_limit)"
    r"|quotaId\W+\w*PerDay",  # Gemini, whose per-minute limits have the same message
    re.IGNORECASE,
)
_CONTENT_BLOCKED = re.compile(
    r"content.(filter|policy|management|exists risk)|ResponsibleAIPolicy|prohibited_content"
    r"|moderation|flagged|guardrail|request blocked|safety system|data_inspection_failed",
    re.IGNORECASE,
)
_CONTEXT_EXCEEDED = re.compile(
    r"context[ _](length|size|window)|(prompt|input) (is )?too long|input token count", re.I
)
_INVALID_KEY = re.compile(r"(invalid|incorrect).api.key|api.key.(not valid|invalid)", re.I)
_INVALID_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|not a valid) model|model\b.{0,80} does not exist", re.I
)
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")  # Gemini sends no Retry-After

_KEY_HINT = "Check the API key: `api_key`, `api_key_env` or the provider's usual variable"
_ACCESS_HINT = "Check that the API key's account may use this model, from this region"
_CONTEXT_HINT = (
    "The prompt was not cut to fit: give the model a longer context (`context_tokens` for Ollama "
    "and `local:`), or lower `max_reply_tokens`"
)


@dataclass(slots=True)
class _Server:
    root: URL
    proxy: str | None
    urls_by_route: dict[str, URL] = field(default_factory=dict)
    in_flight_count: int = 0
    cooldown: float = 0.0
    """The seconds for which other servers are preferred. It doubles with each failure."""
    cooldown_deadline: float = 0.0

    def __str__(self) -> str:
        return strip_credentials(str(self.root))

    def record_failure(self) -> None:
        self.cooldown = min(2 * self.cooldown or 1, MAX_COOLDOWN)
        self.cooldown_deadline = time.monotonic() + self.cooldown


class Connection:
    """Balances requests over the servers of `model`.

    Args:
        model: Gives the URLs and the API key.
        unreachable_hint: The hint for a server that cannot be reached.
        model_hint: The hint for a server that does not have the model.
    """

    def __init__(self, model: Model, *, unreachable_hint: str, model_hint: str) -> None:
        self._servers = [_Server(_parse_url(url), _find_proxy(url)) for url in model.urls]
        self._unreachable_hint, self._model_hint = unreachable_hint, model_hint
        headers = {"Content-Type": "application/json"}
        has_login = any(server.root.user for server in self._servers)  # it needs the same header
        if model.api_key and not has_login:
            headers["Authorization"] = f"Bearer {model.api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the dispatcher limits concurrency
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post[T](self, route: str, body: object, parse: Callable[[Any], T]) -> T:
        """Send `body` to the least busy server that has not just failed."""
        server = self._select_server()
        server.in_flight_count += 1
        try:
            result = await self._request(server, route, body, parse)
        except CallFailedError as error:
            if error.kind in (FailureKind.BAD_REQUEST, FailureKind.REFUSED):
                raise
            server.record_failure()
            if self._select_server().cooldown_deadline < time.monotonic():  # retry elsewhere
                raise CallFailedError(
                    FailureKind.SERVER, error.detail, 0, error.maybe_billed
                ) from error
            raise
        except BaseException:  # a timeout arrives here as a cancellation
            server.record_failure()
            raise
        finally:
            server.in_flight_count -= 1
        server.cooldown = 0
        return result

    async def get[T](self, route: str, parse: Callable[[Any], T]) -> T:
        """Return the response of the first server that gives one."""
        *others, last = sorted(self._servers, key=str)
        for server in others:
            try:
                return await self._request(server, route, None, parse)
            except CallFailedError:
                continue
        return await self._request(last, route, None, parse)

    async def close(self) -> None:
        await self._session.close()

    def _select_server(self) -> _Server:
        if len(self._servers) == 1:
            return self._servers[0]
        now = time.monotonic()
        selected = min(
            self._servers,
            key=lambda server: (max(server.cooldown_deadline, now), server.in_flight_count),
        )
        self._servers.sort(key=lambda server: server is selected)  # round-robin among ties
        return selected

    async def _request[T](
        self, server: _Server, route: str, body: object, parse: Callable[[Any], T]
    ) -> T:
        status, headers, content = await self._send(server, route, body)
        payload = _decode_json(content)
        error = _find_error(payload)
        if status != 200 or error:
            raise self._classify_response(server, status, headers, content, error)
        try:
            return parse(payload)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
            excerpt = _format_message(content[:MAX_ERROR_SIZE].decode(errors="replace"))
            detail = f"{server} sent no {route} response: {excerpt}. Check the URL"
            raise CallFailedError(FailureKind.SERVER, detail, maybe_billed=True) from cause

    def _classify_response(
        self, server: _Server, status: int, headers: Mapping[str, str], content: bytes, error: Any
    ) -> CallFailedError:
        # A 200 response may also contain the model's text, which must not be read as error codes.
        body = json.dumps(error) if status == 200 else content.decode(errors="replace")
        body, fields = (
            body[:MAX_ERROR_SIZE],
            error if isinstance(error, dict) else {"message": error},
        )
        code = str(fields.get("code"))
        is_status_code = status == 200 and len(code) == 3 and code.isdecimal()
        error_status = int(code) if is_status_code else status
        message = _format_message(str(fields.get("message") or body))
        outcome = "with an error" if error_status == 200 else error_status
        failure = classify_error(
            error_status,
            f"{server} answered {outcome}: {message}",
            body,
            parse_retry_after(headers),
            model_hint=self._model_hint,
        )
        return CallFailedError(failure.kind, failure.detail, failure.retry_after, status == 200)

    async def _send(
        self, server: _Server, route: str, body: object
    ) -> tuple[int, Mapping[str, str], bytes]:
        if (url := server.urls_by_route.get(route)) is None:
            url = server.urls_by_route[route] = (server.root / route).with_query(server.root.query)
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            # A redirect could send the key and the drafts to a host that the user did not name.
            async with self._session.request(
                method, url, data=data, proxy=server.proxy, allow_redirects=False
            ) as response:
                return response.status, response.headers, await _read_content(response.content)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            detail = f"cannot reach {server} ({cause}). {spell_options(self._unreachable_hint)}"
            raise CallFailedError(FailureKind.UNREACHABLE, detail) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError) as error:
            detail = f"the connection to {server} broke ({type(error).__name__})"
            raise CallFailedError(FailureKind.SERVER, detail) from error


def classify_error(
    status: int,
    message: str,
    body: str,
    retry_after: float | None,
    *,
    model_hint: str = "Check the URL and the model's name",
) -> CallFailedError:
    """Convert an error response to a failure.

    Args:
        status: The HTTP status, or the code of an error inside a 200 response.
        message: The description to show to the user.
        body: The whole response, including the error's code and metadata.
        retry_after: The seconds that the response's headers ask to wait.
        model_hint: The hint for an unknown model or route.
    """

    def fail(
        kind: FailureKind, hint: str = "", retry_after: float | None = None
    ) -> CallFailedError:
        detail = f"{message}. {spell_options(hint)}" if hint else message
        return CallFailedError(kind, detail, retry_after)

    if status == 402 and (retry_after is not None or "in_flight_budget" in body):  # OpenRouter
        return fail(FailureKind.RATE_LIMITED, "Lower `concurrency`, or add credits", retry_after)
    if status == 402 or _QUOTA_EXHAUSTED.search(body):
        hint = "The account has no quota left: add credits, or raise its spending limit"
        return fail(FailureKind.UNAVAILABLE, hint)
    if status == 429 or (status == 200 and "rate_limit" in body):
        if retry_after is None and (delay := _RETRY_DELAY.search(body)):
            retry_after = float(delay[1])
        return fail(FailureKind.RATE_LIMITED, "Lower `concurrency`", retry_after)
    if status == 401 or (status < 500 and _INVALID_KEY.search(body)):  # Google sends 400
        return fail(FailureKind.UNAVAILABLE, _KEY_HINT)
    if status in (200, 400, 403, 422, 451) and _CONTENT_BLOCKED.search(body):
        return fail(FailureKind.REFUSED)
    if status == 403 and "logprobs" not in message:  # OpenAI rejects that setting with a 403
        return fail(FailureKind.UNAVAILABLE, _ACCESS_HINT)
    if status in (404, 405, 501) or 300 <= status < 400 or _INVALID_MODEL.search(body):
        return fail(FailureKind.UNAVAILABLE, model_hint)
    if _CONTEXT_EXCEEDED.search(body):
        return fail(FailureKind.BAD_REQUEST, _CONTEXT_HINT)
    if status in (408, 409) or status >= 500 or status < 300:
        return fail(FailureKind.SERVER, retry_after=retry_after)
    return fail(FailureKind.BAD_REQUEST)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that `headers` ask to wait, in milliseconds, seconds or as a date."""
    parsers: list[tuple[str, Callable[[str], float]]] = [
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ]
    for name, parse in parsers:
        try:
            return max(0.0, parse(headers[name]))
        except KeyError, ValueError, OverflowError:
            continue
    return None


def _parse_url(url: str) -> URL:
    parsed = URL(url)
    loopback_host = _WILDCARD_HOSTS.get(parsed.host or "")
    return parsed.with_host(loopback_host) if loopback_host else parsed


def _find_proxy(url: str) -> str | None:
    """Return the proxy for `url`. aiohttp's `trust_env` would look it up on every request."""
    parsed = URL(url)
    if is_loopback(url) or proxy_bypass(f"{parsed.host}:{parsed.port}"):
        return None
    proxies = getproxies()
    proxy = proxies.get(parsed.scheme) or proxies.get("all")
    if not proxy or proxy.startswith("socks"):  # aiohttp supports only HTTP proxies
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _read_content(stream: aiohttp.StreamReader) -> bytes:
    chunks, size = [], 0
    while chunk := await stream.readany():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_RESPONSE_SIZE:
            detail = f"the response is larger than {MAX_RESPONSE_SIZE >> 20} MiB"
            raise CallFailedError(FailureKind.BAD_REQUEST, detail, maybe_billed=True)
    return b"".join(chunks)


def _decode_json(content: bytes) -> Any:
    """Return the JSON value of `content`, or None if it has none."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:  # a token can end inside a character, and servers pass it on
        pass
    try:
        value = json.loads(content.decode(errors="replace"), parse_constant=lambda _: None)
        return orjson.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except ValueError, RecursionError:
        return None


def _find_error(payload: Any) -> Any:
    """Return the error in a response, which OpenRouter and others also send with status 200."""
    match payload:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} | [{"error": error}, *_]:
            return error
        case {"object": "error"}:  # older vLLM
            return payload
    return None


def _format_message(message: str) -> str:
    """Put a server's `message` on one line. The dispatcher redacts and then shortens it."""
    printable = "".join(character if character.isprintable() else " " for character in message)
    return " ".join(printable.split()).rstrip(".") or "(nothing)"
