"""Maps roles to models: each one's provider, URLs, API key and price."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.redaction import (
    is_secret,
    register_environment_secrets,
    register_file_secrets,
    register_named_secrets,
    register_secret,
)
from voirdire.data.project import (
    ROLES,
    ModelSettings,
    Price,
    Project,
    RegistrySettings,
    is_role,
    validate_url,
)
from voirdire.models.calls import Pricing

OLLAMA_URL = "http://localhost:11434"
OPENAI_URL = "https://api.openai.com/v1"
NATIVE_PROVIDERS = ("ollama", "openai", "local")

# Reached through Pydantic AI. Any other of its providers is `pydantic-ai:PROVIDER:NAME`;
# `mistral` is left to that spelling because `mistral:7b` is an Ollama tag.
HOSTED_PROVIDERS = ("anthropic", "google", "groq", "cohere", "bedrock", "xai", "openrouter")

# A small local model that exceeds its limit is usually repeating itself.
REPLY_TOKENS = 4096
LOCAL_REPLY_TOKENS = 1024
REASONING_REPLY_TOKENS = 32_768

_THINKING_OPTIONS = {"think", "thinking", "reasoning", "reasoning_effort", "chat_template_kwargs"}


@dataclass(frozen=True, eq=False)
class Model:
    provider: str
    name: str
    urls: tuple[str, ...] = field(default=(), repr=False)
    api_key: str | None = field(default=None, repr=False)
    max_reply_tokens: int = REPLY_TOKENS
    context_tokens: int | None = None
    price: Price | None = None
    request_options: dict[str, Any] = field(default_factory=dict, repr=False)
    max_reasoning_tokens: int = REASONING_REPLY_TOKENS
    """The reply limit after the model has used up `max_reply_tokens` on reasoning."""

    def __str__(self) -> str:
        return f"{self.provider}:{self.name}"

    @cached_property
    def endpoint(self) -> str:
        """The URLs without credentials or query, safe to display and store."""
        return " ".join(sorted(map(strip_credentials, self.urls))) or self.provider

    @cached_property
    def query(self) -> str:
        """The URLs' query parameters except credentials. They may select a deployment."""
        pairs = [pair for url in self.urls for pair in parse_qsl(urlsplit(url).query, True)]
        query = urlencode(sorted({pair for pair in pairs if not is_secret(*pair)}))
        return query and f"?{query}"

    @cached_property
    def has_thinking_option(self) -> bool:
        """Whether `request_options` configure reasoning, which then is never overridden."""
        return not _THINKING_OPTIONS.isdisjoint(self.request_options)


class ModelRegistry:
    """Models by role. A role without its own model uses the main one."""

    def __init__(
        self,
        settings: RegistrySettings,
        *,
        directory: Path = Path(),
        model: str | None = None,
        urls: list[str] | None = None,
    ) -> None:
        """`model` and `urls` come from the command line and replace those of `settings`."""
        if urls and settings.model and not model and not urlsplit(urls[0]).path.strip("/"):
            # A server's root does not determine its wire format, so the config's is kept.
            provider, name = _split_name(settings.model, settings.urls)
            if provider == "ollama":
                settings = settings.model_copy(update={"model": f"ollama:{name}"})
        self._settings = settings.model_copy(update={"provider_url": urls}) if urls else settings
        self._override_urls = urls or []
        self._directory = directory
        self._main_name = model or settings.model or ""
        self._served_name = model if urls and model else settings.model or ""
        self._by_role: dict[str, Model] = {}
        self._by_settings: dict[str, Model] = {}
        register_environment_secrets()
        for parent in (Path(), directory):  # a judge may have read it before it was loaded
            register_file_secrets(parent / ".env")
        for role_settings in (settings, self._settings, *settings.models.values()):
            if isinstance(role_settings, ModelSettings):
                _register_secrets(role_settings)

    @classmethod
    def from_project(cls, project: Project) -> ModelRegistry:
        return cls(
            project.config, directory=project.directory, model=project.model, urls=project.urls
        )

    def __getitem__(self, role: str) -> Model:
        """Return the model for a role, or for a name such as `ollama:llama3.2`."""
        if role not in self._by_role:
            settings = self.get_settings(role)
            is_trusted = settings.urls == self._override_urls
            model = _resolve_model(settings, directory=self._directory, is_trusted_url=is_trusted)
            # Roles with equal settings share one model, its engine and its circuit breaker.
            identity = repr((model, model.urls, model.api_key, model.request_options))
            self._by_role[role] = self._by_settings.setdefault(identity, model)
        return self._by_role[role]

    def get_settings(self, role: str) -> ModelSettings:
        if not is_role(role) and ":" not in role:
            raise InvalidInputError(
                f"'{role}' is no role, nor PROVIDER:NAME. {suggest_name(role, ROLES)}"
            )
        role_model = self._settings.models.get(role, self._main_name) if is_role(role) else role
        overrides = {} if isinstance(role_model, str) else role_model.model_dump(exclude_unset=True)
        name = role_model if isinstance(role_model, str) else role_model.model or self._main_name
        inherited = {"max_reply_tokens", "context_tokens"}
        if "provider_url" not in overrides and self._is_on_main_server(name):
            inherited |= {"provider_url", "api_key", "api_key_env"}
        requested = _split_name(name, self._settings.urls)
        configured = _split_name(self._settings.model or self._main_name, self._settings.urls)
        if requested == configured:
            inherited |= {"price", "request_options"}
        elif name == self._main_name and requested[0] == configured[0]:
            # The `model` option names another model of the same provider.
            inherited |= {"request_options"}
        shared = self._settings.model_dump(include=inherited)
        return ModelSettings.model_validate({**shared, **overrides, "model": name})

    def _is_on_main_server(self, name: str) -> bool:
        """Return True if the main URL and key apply to the model `name`."""
        urls = self._settings.urls
        provider, _ = _split_name(name, urls)
        if not self._served_name:
            return (
                not urls
                or (provider == "ollama") == _is_ollama_url(urls[0])
                or bool(self._override_urls)
            )
        return provider == _split_name(self._served_name, urls)[0]


def _register_secrets(settings: ModelSettings) -> None:
    """Register every key in `settings`, even an unused one: a user's function may quote it."""
    register_secret(settings.api_key.get_secret_value() if settings.api_key else "")
    register_secret(os.environ.get(settings.api_key_env or "", ""))
    register_named_secrets({"urls": settings.urls, **settings.request_options})


def _resolve_model(settings: ModelSettings, *, directory: Path, is_trusted_url: bool) -> Model:
    """Build the model that `settings` describe.

    Args:
        settings: The model's name, URLs and options.
        directory: The base for a relative `local:` path.
        is_trusted_url: Whether the user passed the URL, as opposed to a project's config file.
    """
    provider, name = _split_name(settings.model or "", settings.urls)
    if not name:
        raise InvalidInputError(
            "no model is named. Pass `model` (ollama:NAME, openai:NAME or local:HUB_ID_OR_PATH), "
            "or set it in config.json"
        )
    if provider == "local" and (directory / name).exists() and not Path(name).exists():
        name = str(directory / name)
    urls = tuple(
        normalize_api_root(url, provider) for url in settings.urls or _get_default_urls(provider)
    )
    default_tokens = LOCAL_REPLY_TOKENS if provider == "local" else REPLY_TOKENS
    return Model(
        provider,
        name,
        urls if provider != "local" else (),
        _find_api_key(settings, provider, urls, is_trusted=is_trusted_url or not settings.urls),
        settings.max_reply_tokens or default_tokens,
        settings.context_tokens,
        settings.price,
        settings.request_options,
        settings.max_reply_tokens or REASONING_REPLY_TOKENS,
    )


def _split_name(full_name: str, urls: list[str]) -> tuple[str, str]:
    """Return the provider and name. Without a prefix, as in `llama3.2:1b`, `urls` decide."""
    prefix, colon, rest = full_name.partition(":")
    if colon and prefix == "pydantic-ai":
        prefix, _, rest = rest.partition(":")
        return prefix, rest
    if colon and prefix in NATIVE_PROVIDERS + HOSTED_PROVIDERS:
        return prefix, rest
    return ("ollama" if not urls or _is_ollama_url(urls[0]) else "openai"), full_name


def _is_ollama_url(url: str) -> bool:
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    return path.endswith(("/api/chat", "/api")) or (not path and parts.port == 11434)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def strip_credentials(url: str) -> str:
    """Remove the user, password and query from `url`, since each may contain a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _get_default_urls(provider: str) -> list[str]:
    if provider == "openai":
        variable, url = "OPENAI_BASE_URL", os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
    elif provider == "ollama":
        variable, url = "OLLAMA_HOST", os.environ.get("OLLAMA_HOST") or OLLAMA_URL
        if "://" not in url:  # Ollama lets this variable leave out the scheme, host and port
            host = f"localhost{url}" if url.startswith(":") else url
            url = f"http://{host}" if re.search(r":\d+(/|$)", host) else f"http://{host}:11434"
    else:
        return []
    try:
        return [validate_url(url)]
    except ValueError as error:
        raise InvalidInputError(f"the variable {variable} {error}") from error


def normalize_api_root(url: str, provider: str) -> str:
    """Return the API root for `url`, which may be the server's root or its chat route."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    if provider == "ollama":
        path = re.sub(r"/(api(/chat)?|v1)$", "", path)
    elif provider == "openai":
        path = path.removesuffix("/chat/completions") if path else "/v1"
    return parts._replace(path=path).geturl()


def _find_api_key(
    settings: ModelSettings, provider: str, urls: tuple[str, ...], *, is_trusted: bool
) -> str | None:
    if settings.api_key:
        key = settings.api_key.get_secret_value()
    elif settings.api_key_env:
        key = os.environ.get(settings.api_key_env, "")
    elif is_trusted or all(is_loopback(url) or url == OPENAI_URL for url in urls):
        key = os.environ.get(f"{provider.upper()}_API_KEY", "")
    else:
        # A URL in someone else's config file must not collect the key from the environment,
        # where a provider's SDK would look if it were given none.
        return None if provider in NATIVE_PROVIDERS else "none"
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidInputError(
            f"the API key for {provider} has a line break or other stray character"
        )
    return key or None


def find_pricing(model: Model) -> Pricing | None:
    """Return the pricing of `model`, or None if it is unknown, which is not the same as free."""
    if price := model.price:
        return lambda prompt, reply: (prompt * price.input + reply * price.output) / 1e6
    if model.provider == "local" or (model.provider == "ollama" and not model.api_key):
        return lambda prompt, reply: 0.0
    if model.provider not in ("openai", "ollama"):
        return _find_list_price(model.name, provider_id=model.provider)
    if not is_loopback(model.urls[0]):
        return _find_list_price(model.name, provider_api_url=model.urls[0])
    if re.match(r"gpt-\d|o\d", model.name):  # a local proxy in front of OpenAI
        return _find_list_price(model.name, provider_id="openai")
    return None


def _find_list_price(model_name: str, **provider: str) -> Pricing | None:
    import genai_prices

    calculate_price = partial(genai_prices.calc_price, model_ref=model_name, **provider)

    @lru_cache  # several counters price each call
    def compute_cost(prompt_tokens: int, reply_tokens: int) -> float:
        usage = genai_prices.Usage(input_tokens=prompt_tokens, output_tokens=reply_tokens)
        return float(calculate_price(usage).total_price)

    try:
        compute_cost(1, 1)
    except LookupError:
        return None
    return compute_cost
