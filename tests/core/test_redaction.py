"""Detecting secrets, and removing them however they are written."""

import base64
import html
import io
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.core import redaction
from voirdire.core.redaction import (
    RedactingStream,
    redact_error_message,
    redact_secrets,
    register_named_secrets,
    register_quoted_secrets,
    register_secret,
)

KEY = "f3A9c07d/Be41+77aa=="
ESCAPES = [str, repr, json.dumps, html.escape, quote_plus, lambda text: quote(text, safe="")]


@pytest.fixture(autouse=True)
def _reset_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_patterns", {})
    monkeypatch.setattr(redaction, "_scanned_environment", {})


@given(st.text('/+=&"\\<_-~', min_size=1, max_size=3), st.sampled_from(ESCAPES), st.integers(1, 2))
def test_removes_an_escaped_secret(symbols, escape, repeat_count):
    redaction._patterns = {}
    register_secret(text := f"Zx81{symbols}Qp7w33")
    for _ in range(repeat_count):
        text = escape(text)
    assert "Qp7w33" not in redact_secrets(text)


@pytest.mark.parametrize("prefix", ["", "a:", "me:", "user:"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.b16encode])
def test_removes_an_encoded_secret(prefix, encode):
    register_secret(KEY)
    redacted = redact_secrets(encode(f"{prefix}{KEY}".encode()).decode())
    assert "[key]" in redacted
    assert len(redacted) <= 15


@pytest.mark.parametrize(
    "values",
    [
        {"api_key": KEY},
        {"AZURE_OPENAI_KEY": KEY},
        {"HF_TOKEN": KEY},
        {"AWS_SECRET_ACCESS_KEY": KEY},
        {"extra_headers": {"Authorization": f"Bearer {KEY}"}},
        {"headers": [{"Ocp-Apim-Subscription-Key": KEY}]},
        {"api_base": f"https://host/v1?subscription-key={quote(KEY, safe='')}"},
        {"HTTPS_PROXY": f"http://me:{quote(KEY, safe='')}@proxy:3128"},
    ],
)
def test_detects_a_secret_by_its_name(values):
    register_named_secrets(values)
    assert redact_secrets(f"sent {KEY}.") == "sent [key]."


def test_keeps_ordinary_values_with_similar_names(tmp_path):
    values = {
        "sort_key": "criterion_name",
        "eos_token": "<|endoftext|>",
        "SSH_KEY": str(tmp_path),
        "OLLAMA_API_KEY": "ollama",
        "country_code": "netherlands",
    }
    register_named_secrets(values)
    assert redact_secrets(str(values)) == str(values)


@pytest.mark.parametrize(
    "template",
    ["401 for url: /v1?key={}&a=1", "{{'x-api-key': '{}'}}", "Bearer {} is bad", "bad key sk-{}."],
)
def test_detects_an_unregistered_secret_in_an_error_message(template):
    assert "c07dBe41" not in redact_error_message(template.format("f3A9c07dBe4177aa90"))


def test_treats_a_key_in_the_input_as_data():
    quoted = "the draft leaks sk-example0123456789abcd"
    register_quoted_secrets(quoted, ignored_text="Use sk-example0123456789abcd here.")
    assert redact_secrets(quoted) == quoted


def test_a_stream_redacts_a_variable_that_was_just_set(monkeypatch):
    stream = RedactingStream(io.StringIO())
    monkeypatch.setenv("GATEWAY_TOKEN", "correct-horse-battery")
    print("token:", "correct-horse-battery", file=stream)
    assert stream.getvalue() == "token: [key]\n"
