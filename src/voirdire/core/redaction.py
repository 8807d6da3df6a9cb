"""Process-wide detection of API keys, and their removal from text.

A secret is registered when it is first seen: in the settings, a URL, the environment or an
exception. From then on `redact_secrets` removes it, also where it is escaped or encoded.
"""

import base64
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

REDACTED = "[key]"

# Shorter values are placeholders such as "ollama"; redacting them would corrupt replies.
MIN_SECRET_LENGTH = 8
MIN_INFERRED_SECRET_LENGTH = 12
MAX_SETTINGS_FILE_SIZE = 2**16
PLACEHOLDERS = frozenset(
    {"anything", "whatever", "placeholder", "password", "required", "optional"}
)

_CREDENTIAL_NAME = re.compile(r"(?:api_?key|authorization|cookie|password|passwd)$")
_POSSIBLE_CREDENTIAL_NAME = re.compile(
    r"(?:key|token|secret|credentials?|signature|(?:^|_)(?:auth|pat|pass|pwd|sig|code|keys|jwt))"
    r"(?:_?\d+)?$|(?:^|_)(?:secret|api_?key)_"
)
_PASSPHRASE = re.compile(r"(?=.*[-0-9])[^\s/\\]{12,}")
_AUTH_SCHEME = re.compile(r"^(?:bearer|basic|token|api-?key|key)\s+", re.IGNORECASE)
_URL_LOGIN = re.compile(r"://(?:[^/:@\s]*:)?([^/\s]+)@")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,60})\\?["']?(?:=|: ?)b?\\?["']?"""
    r"""(?=((?:(?:Bearer|Basic) )?[\w.~+/%=-]+))"""
)
_SETTINGS_FILE = re.compile(r"(?i)(^|\.)env\b|secret|key|token|credential|config|settings")
_SETTING = re.compile(r"""(?<![\w-])([\w-]{1,60})["']? *[=:] *["']?((?:Bearer )?[^\s"',]+)""")
_PROVIDER_KEY = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|xai|pplx|nvapi|csk)-|(?:sk|gsk|hf|gh[pousr]|github_pat|r8|fw)_"
    r"|AIza|A[KS]IA|eyJ)[\w.-]{15,}\w|(?<=Bearer )[\w.~+/=-]{16,}",
    re.ASCII,
)

# Each secret's patterns, longest secret first because one may contain another. A pattern is
# paired with a substring of all of its matches, which is much cheaper to search for.
_patterns: dict[str, list[tuple[str, re.Pattern[str]]]] = {}
_lock = threading.Lock()
_scanned_environment: dict[str, str] = {}


def redact_secrets(text: str) -> str:
    """Return `text` with every registered secret replaced by `[key]`."""
    for patterns in _patterns.values():
        for substring, pattern in patterns:
            if substring in text:
                text = pattern.sub(REDACTED, text)
    return text


def redact_error_message(message: str) -> str:
    """Redact `message`, which may quote a secret that has not been registered yet."""
    register_environment_secrets()
    register_quoted_secrets(message)
    return redact_secrets(message)


def redact_values(value: Any) -> Any:
    """Return a copy of the JSON-like `value` without secrets, or credentials of any length."""
    if isinstance(value, str):
        return redact_secrets(value)
    if isinstance(value, Mapping):
        return {
            name: REDACTED
            if _CREDENTIAL_NAME.search(_normalize_name(name))
            else redact_values(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return value


class RedactingStream:
    """Wraps a text stream such as `sys.stderr`, to which a user's function may print a key."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        register_environment_secrets()
        self._stream.write(redact_secrets(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def has_secrets() -> bool:
    """Return True if any secret is registered."""
    return bool(_patterns)


def register_secret(secret: str) -> None:
    """Redact `secret` from now on, unless it is a placeholder."""
    global _patterns
    secret = _AUTH_SCHEME.sub("", secret.strip())
    if len(secret) < MIN_SECRET_LENGTH or secret in PLACEHOLDERS or secret in _patterns:
        return
    with _lock:  # replaced, not mutated: other threads may be iterating
        patterns = {**_patterns, secret: list(_compile_patterns(secret))}
        _patterns = dict(sorted(patterns.items(), key=lambda item: -len(item[0])))


def register_named_secrets(values: Mapping[Any, Any], *, max_depth: int = 6) -> None:
    """Register the credentials among `values`, such as request options, headers or variables."""
    for name, value in list(values.items()):
        for item in value if isinstance(value, list | tuple) and len(value) < 100 else [value]:
            if isinstance(item, dict) and max_depth:
                if str(name).lower().endswith("headers"):  # a gateway's header can have any name
                    for header in filter(_resembles_key, map(str, item.values())):
                        register_secret(header)
                register_named_secrets(item, max_depth=max_depth - 1)
            elif isinstance(item, str) and is_secret(str(name), item):
                register_secret(item)
            elif isinstance(item, str) and re.match(r"[\w+]+://\S+$", item):
                register_url_secrets(item)


def register_environment_secrets() -> None:
    """Register the credentials in the current environment variables."""
    global _scanned_environment
    if (environment := os.environ.copy()) == _scanned_environment:
        return
    register_named_secrets(environment)
    for name, value in environment.items():  # here, a passphrase is a credential too
        if is_secret_name(name) and _PASSPHRASE.fullmatch(value):
            register_secret(value)
    _scanned_environment = environment


def register_file_secrets(file: Path) -> None:
    """Register the credentials in `file` if its name suggests any, as `.env` or `secrets.toml`."""
    with suppress(OSError):
        if not (_SETTINGS_FILE.search(file.name) and file.is_file()):
            return
        with file.open(errors="replace") as stream:
            text = stream.read(MAX_SETTINGS_FILE_SIZE)
        for name, value in _SETTING.findall(text):
            register_named_secrets({name: value})
        if _resembles_key(text):  # the file holds nothing else
            register_secret(text)


def register_url_secrets(url: str) -> None:
    """Register the credentials in the login, path and query of `url`."""
    passwords = _URL_LOGIN.findall(url)
    parameters = re.findall(r"[?&]([^=&#]+)=([^&#]+)", url)
    values = [value for name, value in parameters if is_secret_name(name)]
    for secret in (*passwords, *values, *_PROVIDER_KEY.findall(url)):
        register_secret(unquote(secret))


def register_quoted_secrets(text: str, *, ignored_text: str = "") -> None:
    """Register what has the format of a provider's key in `text`, or is assigned to a key's name.

    Args:
        text: Output of a user's function, or an error message.
        ignored_text: The input that `text` responds to. What occurs there is data.
    """
    assignments = _ASSIGNMENT.findall(text)
    candidates = [value for name, value in assignments if is_secret_name(name)]
    for candidate in (*_PROVIDER_KEY.findall(text), *candidates, *_URL_LOGIN.findall(text)):
        if _resembles_key(secret := candidate.rstrip(".")) and secret not in ignored_text:
            register_secret(unquote(secret))


def is_secret_name(name: str) -> bool:
    """Return True if a variable, header or parameter called `name` may hold a credential."""
    name = _normalize_name(name)
    return bool(_CREDENTIAL_NAME.search(name) or _POSSIBLE_CREDENTIAL_NAME.search(name))


def is_secret(name: str, value: str) -> bool:
    """Return True if `value` is a credential, judging by its `name` and its format."""
    if _CREDENTIAL_NAME.search(_normalize_name(name)):
        return True
    return bool(is_secret_name(name) or _PROVIDER_KEY.fullmatch(value)) and _resembles_key(value)


def _normalize_name(name: object) -> str:
    return str(name).lower().replace("-", "_")


def _resembles_key(value: str) -> bool:
    """Tell a generated key from a word, identifier or path that has a name such as `sort_key`."""
    value = _AUTH_SCHEME.sub("", value.strip())
    if len(value) < MIN_INFERRED_SECRET_LENGTH or not re.fullmatch(r"[!-~]+", value):
        return False
    if value.startswith(os.sep) and os.access(value, os.F_OK):
        return False
    runs = re.findall(r"[A-Za-z0-9]+", value)
    has_mixed_run = any(len(run) >= 6 and not (run.isalpha() or run.isdigit()) for run in runs)
    return has_mixed_run or any(len(run) >= 16 for run in runs) or value.startswith("sk-")


def _compile_patterns(secret: str) -> Iterator[tuple[str, re.Pattern[str]]]:
    longest_run = max(re.findall(r"[A-Za-z0-9]*", secret), key=len)
    yield longest_run, re.compile("".join(map(_build_character_pattern, secret)))
    for encoded in _list_encodings(secret.encode(errors="replace")):
        yield encoded, re.compile(re.escape(encoded))


def _build_character_pattern(character: str) -> str:
    """Match `character` as it is, or escaped any number of times for a URL, JSON or HTML."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    percent_encoded = "".join(f"%(?:25)*{byte:02x}" for byte in character.encode(errors="replace"))
    return (
        rf"(?i:{percent_encoded}|\\+(?:u{code:04x}|x{code:02x})"
        rf"|&(?:amp;)*(?:#0*{code}|#x0*{code:x}|amp|lt|gt|quot|apos);|\\*{re.escape(character)})"
    )


def _list_encodings(secret: bytes) -> set[str]:
    encodings = {secret.hex(), secret.hex().upper()}
    for template in ("%{:02x}", "%{:02X}", "\\u{:04x}", "\\x{:02x}"):
        encodings.add("".join(map(template.format, secret)))
    # Inside a longer base64 text, such as a Basic header, the secret has one of three alignments.
    for offset in range(3):
        start, end = -(-offset * 4 // 3), (offset + len(secret)) * 4 // 3
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            encodings.add(encode(bytes(offset) + secret).decode()[start:end])
    return encodings
