"""How providers and gateways differ from OpenAI's format, and reasoning models."""

import asyncio

import aiohttp
import pytest
from support.wire import (
    build_reply_sequence,
    make_request,
    make_requests,
    run_with_client,
    start_raw_server,
)

from voirdire import InvalidInputError
from voirdire.models.adapters.http import _find_proxy
from voirdire.models.log import read_calls
from voirdire.patterns.channels.github import Clock, GitHubClient


def build_response(content, finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": usage}


def build_error(status, message, headers=(), **fields):
    return status, {"error": {"message": message, **fields}}, dict(headers)


def run_client(respond, operation, settings=(), **options):
    """Return the result of `work`, and the bodies of the chat requests."""
    with start_raw_server(
        lambda raw_requests: respond(raw_requests.body) if raw_requests.body else {}
    ) as (url, requests):
        settings = {"model": "openai:m", "provider_url": url, **dict(settings)}
        result = run_with_client(settings, operation, concurrency=1, **options)
    return result, [request.body for request in requests if request.body]


ANSWER = build_response("Fine.")


@pytest.mark.parametrize(
    "response",
    [
        build_response("So far", "content_filter: RECITATION"),
        {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
        build_error(400, "The response was filtered", code="content_filter"),
        build_error(400, "Your prompt was flagged", code="invalid_prompt"),
        build_error(403, "m requires moderation", metadata={"reasons": ["harassment"]}),
        build_error(403, "Request blocked: prompt injection patterns detected"),
        build_error(200, "Your input was flagged", code=403),
    ],
)
def test_a_content_filter_refuses_one_item_without_a_retry(response):
    (failure, reply), bodies = run_client(build_reply_sequence(response, ANSWER), make_requests(2))
    assert (failure.kind, reply.value, len(bodies)) == ("refused", "Fine.", 2)


@pytest.mark.parametrize(
    "response",
    [
        build_error(402, "In-flight budget exceeded", {"Retry-After": "0"}),
        build_error(429, "You exceeded your current quota", details=[{"retryDelay": "0s"}]),
        build_error(200, "Upstream is busy", code=429),
        {**build_response("accept"), "error": {"code": 502, "message": "Disconnected"}},
        {"choices": [{"message": {"content": "accept"}, "error": {"message": "Disconnected"}}]},
    ],
)
def test_retries_a_transient_error(response):
    reply, bodies = run_client(build_reply_sequence(response, ANSWER), make_request())
    assert (reply.value, len(bodies)) == ("Fine.", 2)


@pytest.mark.parametrize(
    ("response", "hint"),
    [
        (build_error(429, "Limit", code="project_spend_limit_exceeded"), "credits"),
        (build_error(429, "Empty", code="credit_balance_exhausted"), "credits"),
        (build_error(429, "Quota", details=[{"quotaId": "RequestsPerDayPerModel"}]), "credits"),
        (build_error(402, "Insufficient credits"), "credits"),
        (build_error(200, "Insufficient credits", code=402), "credits"),
        (
            build_error(403, "No", metadata={"limit_source": "openrouter_guardrail_budget"}),
            "credits",
        ),
        (build_error(403, "Country, region, or territory not supported"), "may use this model"),
    ],
)
def test_stops_the_run_at_a_permanent_error(response, hint):
    failures, bodies = run_client(build_reply_sequence(response), make_requests(3))
    assert (failures[-1].kind, len(bodies)) == ("unavailable", 1)
    assert hint in failures[-1].detail


def test_null_content_is_an_empty_reply_whose_tokens_count():
    response = build_response(None, usage={"prompt_tokens": 10, "completion_tokens": 90})

    async def send_request(client):
        return await client.ask("Hello"), client.spending.tokens

    (failure, token_count), bodies = run_client(build_reply_sequence(response), send_request)
    assert (failure.kind, token_count, len(bodies)) == ("unreadable", 200, 2)


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 10, "total_tokens": 530},
        {"total_tokens": 530},
        {"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 500}},
        {"completion_tokens": 510, "completion_tokens_details": {"reasoning_tokens": 500}},
    ],
)
def test_counts_reasoning_tokens_once(usage):
    response = build_response("Fine.", usage={"prompt_tokens": 20, **usage})
    assert run_client(build_reply_sequence(response), make_request())[0].usage.reply_tokens == 510


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("top_p", 400, "`temperature` and `top_p` cannot both be specified for this model"),
        ("temperature", 400, "invalid temperature: only 1 is allowed for this model"),
        ("logprobs", 403, "You are not allowed to request logprobs from this model"),
    ],
)
def test_drops_only_the_rejected_setting_and_reports_it(name, status, message):
    async def send_request(client):
        await client.ask("Hello", temperature=0, logprobs=True)
        return client.session.list_model_usage()[0].dropped_settings

    error = build_error(status, message)
    dropped, bodies = run_client(lambda body: error if name in body else ANSWER, send_request)
    assert bodies[0].keys() - bodies[1].keys() - {"top_logprobs"} == {name}
    assert dropped == ([] if name == "top_p" else [name])


def test_does_not_drop_a_temperature_that_is_out_of_range():
    error = build_error(400, "Invalid 'temperature': expected a value <= 2, but got 7")
    failure, bodies = run_client(build_reply_sequence(error), make_request(temperature=7))
    assert (failure.kind, len(bodies)) == ("bad_request", 1)


def test_a_null_option_omits_a_default_parameter():
    _, (body,) = run_client(
        build_reply_sequence(ANSWER), make_request(), {"request_options": {"top_p": None}}
    )
    assert "top_p" not in body


def test_sends_sampling_settings_where_open_webui_forwards_them(tmp_path):
    def build_reply(body):
        temperature = body.get("options", {}).get("temperature")
        return build_response(str(temperature), usage={"response_token/s": 20.5})

    replies, bodies = run_client(build_reply, make_requests(2, temperature=0.1), out=tmp_path)
    assert ([reply.value for reply in replies], len(bodies)) == (["0.1", "0.1"], 3)
    (call,) = read_calls(tmp_path, [replies[0].key])
    assert call.attempt.request_parameters["options"] == bodies[1]["options"]


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"ALL_PROXY": "proxy.test:1"}, "https://gpu.test:8443", "http://proxy.test:1"),
        (
            {"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": "gpu.test:8443"},
            "https://gpu.test:8443",
            None,
        ),
        ({"HTTP_PROXY": "http://proxy.test"}, "http://0.0.0.0:11434", None),
    ],
)
def test_selects_the_proxy_from_the_environment(monkeypatch, variables, url, expected):
    for name in ("all_proxy", "http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert _find_proxy(url) == expected


def create_reasoning_model(required_tokens, *, max_tokens=10**6, truncated=None):
    def build_reply(body):
        if body["max_tokens"] > max_tokens:
            return build_error(400, f"max_tokens is too large: at most {max_tokens}")
        if body["max_tokens"] >= required_tokens or "chat_template_kwargs" in body:
            return ANSWER
        return truncated or build_response(None, "length", reasoning="Hmm")

    return build_reply


@pytest.mark.parametrize(
    "truncated",
    [
        build_response(None, "length", reasoning="Hmm"),
        build_response("<think>Hmm", "length"),
        build_response(
            "Fi", "length", {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 4097}
        ),
    ],
)
def test_extends_the_limit_once_for_a_reasoning_model_and_replays_it(truncated, tmp_path):
    async def generate_twice(client):
        return [await make_requests(3, role="judge")(client.create_scope()) for _ in range(2)]

    model = create_reasoning_model(6000, truncated=truncated)
    (replies, replayed), bodies = run_client(model, generate_twice, out=tmp_path)
    assert [reply.value for reply in replies + replayed] == ["Fine."] * 6
    assert [body["max_tokens"] for body in bodies] == [4096, 32768, 32768, 32768]


def test_lowers_an_extended_limit_that_the_server_rejects():
    _, bodies = run_client(create_reasoning_model(6000, max_tokens=10_000), make_requests(2))
    assert [body["max_tokens"] for body in bodies] == [4096, 32768, 16384, 8192, 8192]


def test_disables_endless_reasoning_only_for_a_judge():
    model = create_reasoning_model(10**9)
    assert run_client(model, make_request(role="judge"))[0].value == "Fine."
    assert run_client(model, make_request(role="generator"))[0].kind == "cut_off"


def test_never_exceeds_a_configured_reply_limit():
    failure, bodies = run_client(
        create_reasoning_model(6000), make_request(), {"max_reply_tokens": 500}
    )
    assert (failure.kind, [body["max_tokens"] for body in bodies]) == ("cut_off", [500])


def test_disables_reasoning_first_for_a_judge_on_ollama():
    def build_reply(body):
        if body.get("think") is False:
            return {"message": {"content": "Fine."}, "done": True}
        return {"message": {"content": "", "thinking": "Hm"}, "done": True, "done_reason": "length"}

    replies, bodies = run_client(build_reply, make_requests(2, role="judge"), {"model": "ollama:m"})
    assert ([reply.value for reply in replies], len(bodies)) == (["Fine."] * 2, 3)


def test_a_truncated_reply_is_a_failure_even_if_it_parses():
    build_reply = build_reply_sequence(build_response("Yes", "length"))
    assert run_client(build_reply, make_request(max_tokens=1))[0].kind == "cut_off"


def test_github_gets_the_token_despite_netrc_and_its_error_is_reported(monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password other\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def get_user(url):
        async with aiohttp.ClientSession(trust_env=True) as session:
            await GitHubClient(session, url, "token-of-ann", Clock()).get("user")

    response = 410, {"message": "Issues are disabled for this repo"}, {}
    with (
        start_raw_server(lambda _: response) as (url, requests),
        pytest.raises(InvalidInputError, match="disabled"),
    ):
        asyncio.run(get_user(url))
    assert requests[0].headers["authorization"] == "Bearer token-of-ann"


def build_untagged_reasoning_reply(body):
    """Imitate a model whose chat template opens `<think>`, whatever the request says."""
    if body["max_tokens"] > 6000:
        return build_response("Okay, let me see.\n</think>\n\nYes")
    return build_response("Okay, let me", "length", {"completion_tokens": body["max_tokens"]})


def test_a_judge_may_reason_without_an_opening_tag():
    job = make_requests(3, role="judge", read={"Yes": True}.__getitem__)
    replies, bodies = run_client(build_untagged_reasoning_reply, job)
    assert ([reply.value for reply in replies], len(bodies)) == ([True] * 3, 4)


def test_stops_extending_the_limit_for_a_judge_that_never_finishes():
    build_reply = build_reply_sequence(build_response("and so on", "length"))
    failures, bodies = run_client(build_reply, make_requests(10, role="judge"))
    assert ({failure.kind for failure in failures}, len(bodies)) == ({"cut_off"}, 2 * 3 + 8)
