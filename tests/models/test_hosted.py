"""Providers reached through Pydantic AI, against their own wire formats on loopback."""

import pytest
from support.wire import (
    build_reply_sequence,
    make_request,
    make_requests,
    reserve_closed_port,
    run_with_client,
    start_raw_server,
)

from voirdire import InvalidInputError
from voirdire.models.log import read_calls
from voirdire.models.prompts import build_enum_schema, build_object_schema

pytestmark = pytest.mark.peer  # the providers' SDKs take seconds to import

KEY = "sk-test-0123456789abcdef"
VERDICT = build_object_schema(verdict=build_enum_schema(["accept", "revise"]))


class Anthropic:
    model = "anthropic:claude-haiku-4-5"
    cut_off, refused = "max_tokens", "refusal"

    def build_reply(text, finish_reason="end_turn"):
        return {
            **{"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-haiku-4-5"},
            "content": [{"type": "text", "text": text}],
            "stop_reason": finish_reason,
            "usage": {"input_tokens": 11, "output_tokens": 5},
        }


class Google:
    model = "google:gemini-3.5-flash"
    cut_off, refused = "MAX_TOKENS", "SAFETY"

    def build_reply(text, finish_reason="STOP"):
        content = {"role": "model", "parts": [{"text": text}]}
        return {
            "candidates": [{"content": content, "finishReason": finish_reason}],
            "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 5},
        }


@pytest.fixture(params=[Anthropic, Google])
def provider(request):
    return request.param


def run_against_provider(provider, respond, operation, *, settings=(), **options):
    with start_raw_server(respond) as (url, requests):
        defaults = {"model": provider.model, "provider_url": url, "api_key": KEY}
        return run_with_client({**defaults, **dict(settings)}, operation, **options), requests


def build_error(status, message="scripted", headers=()):
    return status, {"error": {"type": "error", "code": status, "message": message}}, dict(headers)


def test_a_schema_is_sent_and_the_reply_checked(provider):
    replies = build_reply_sequence(
        provider.build_reply("Fine by me."), provider.build_reply('{"verdict": "accept"}')
    )
    reply, requests = run_against_provider(provider, replies, make_request(schema=VERDICT))
    assert (reply.value, reply.usage.calls, reply.usage.tokens) == ({"verdict": "accept"}, 2, 32)
    assert {KEY, f"Bearer {KEY}"} & set(requests[0].headers.values())
    assert "revise" in str(requests[0].body)


def test_a_conversation_keeps_its_roles(provider):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"turn{n}"} for n, role in enumerate(roles)]
    _, (request,) = run_against_provider(
        provider, lambda _: provider.build_reply("Fine."), make_request(messages)
    )
    turns = request.body.get("messages") or request.body["contents"]
    assert [f"turn{n}" in str(turn) for n, turn in enumerate(turns, 1)] == [True] * 3
    assert "turn0" in str(request.body.get("system") or request.body["systemInstruction"])


def test_cut_off_and_refused_replies_are_failures(provider):
    for finish_reason, kind in [(provider.cut_off, "cut_off"), (provider.refused, "refused")]:
        failure, requests = run_against_provider(
            provider,
            build_reply_sequence(provider.build_reply("accept", finish_reason)),
            make_request(),
        )
        assert (failure.kind, len(requests)) == (kind, 1)


@pytest.mark.parametrize(
    "fault",
    [
        build_error(429, headers={"Retry-After": "0"}),
        build_error(500),
        build_error(529),
        b"<html>",
        b"[]",
        {"a": 1},
    ],
)
def test_a_transient_fault_is_retried(provider, fault):
    reply, requests = run_against_provider(
        provider, build_reply_sequence(fault, provider.build_reply("Fine.")), make_request()
    )
    assert (reply.value, len(requests)) == ("Fine.", 2)


def test_the_sdk_does_not_retry_behind_the_budget(provider):
    _, requests = run_against_provider(
        provider, lambda _: build_error(500), make_request(), max_calls=2
    )
    assert len(requests) == 2


def test_retry_after_is_read(provider):
    failure, _ = run_against_provider(
        provider, lambda _: build_error(429, headers={"Retry-After": "7200"}), make_request()
    )
    assert "7,200 s" in failure.detail


@pytest.mark.parametrize(("status", "hint"), [(401, "API key"), (404, "model's name")])
def test_a_wrong_key_or_name_stops_the_run(provider, status, hint):
    failures, requests = run_against_provider(
        provider, lambda _: build_error(status, KEY), make_requests(30), concurrency=1
    )
    assert len(requests) == 1
    assert hint in failures[-1].detail
    assert KEY not in failures[-1].detail


def test_a_wrong_url_is_unreachable(provider):
    with reserve_closed_port() as url:
        failure = run_with_client(
            {"model": provider.model, "provider_url": url, "api_key": KEY}, make_request()
        )
    assert failure.kind == "unreachable"


def test_a_missing_key_names_its_variable(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with reserve_closed_port() as url:
        failure = run_with_client({"model": Anthropic.model, "provider_url": url}, make_request())
    assert "ANTHROPIC_API_KEY" in failure.detail


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "claude-opus-4-7"])
def test_the_log_says_what_was_really_sent(name, tmp_path):
    options = {"extra_headers": {"x-gateway": "a-gateway-key"}}
    settings = {"model": f"anthropic:{name}", "request_options": options}
    operation = make_request(temperature=0.5, seed=3)
    reply, requests = run_against_provider(
        Anthropic, lambda _: Anthropic.build_reply("Hi"), operation, settings=settings, out=tmp_path
    )
    (call,) = read_calls(tmp_path, [reply.key])
    assert (call.request["temperature"], call.request["seed"]) == (0.5, 3)
    for setting in ("temperature", "seed"):
        assert call.attempt.request_parameters.get(setting) == requests[0].body.get(setting)
    assert b"a-gateway-key" not in (tmp_path / "calls.sqlite").read_bytes()


def test_an_experiment_on_the_seed_is_refused_where_there_is_none():
    with pytest.raises(InvalidInputError, match="takes no seed"):
        run_against_provider(
            Anthropic,
            lambda _: Anthropic.build_reply("Hi"),
            lambda client: client.create_scope(needs=["seed"]).ask("Hello", seed=1),
        )


def test_refuses_to_vary_a_temperature_that_the_library_omits():
    def request_with_temperature(client):
        return client.create_scope(needs=["temperature"]).ask("Hello", temperature=0.1)

    settings = {"model": "google:gemini-3.8-flash"}
    with pytest.raises(InvalidInputError, match="takes no temperature"):
        run_against_provider(
            Google, lambda _: Google.build_reply("Hi"), request_with_temperature, settings=settings
        )


def test_logs_the_translated_options_and_counts_thinking_tokens(tmp_path):
    response = Google.build_reply("Hi")
    response["usageMetadata"]["thoughtsTokenCount"] = 100
    settings = {"request_options": {"reasoning_effort": "low", "mirostat": 1}}
    reply, (request,) = run_against_provider(
        Google, lambda _: response, make_request(), settings=settings, out=tmp_path
    )
    (call,) = read_calls(tmp_path, [reply.key])
    assert call.attempt.request_parameters == {"generationConfig": request.body["generationConfig"]}
    assert "low" in str(call.attempt.request_parameters).lower()
    assert reply.usage.reply_tokens == 105


def test_extends_the_limit_when_thinking_leaves_no_text():
    usage = {"promptTokenCount": 11, "thoughtsTokenCount": 4096}
    truncated = {"candidates": [{"finishReason": "MAX_TOKENS"}], "usageMetadata": usage}
    reply, requests = run_against_provider(
        Google, build_reply_sequence(truncated, Google.build_reply("Fine.")), make_request()
    )
    assert reply.value == "Fine."
    assert [request.body["generationConfig"]["maxOutputTokens"] for request in requests] == [
        4096,
        32768,
    ]
