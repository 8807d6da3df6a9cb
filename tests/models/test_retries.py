"""Concurrency, timeouts, retries, and servers that are wrong, down or several."""

import asyncio
import time
from email.utils import formatdate

import pytest
from support.server import Reset, ScriptedServer, Status
from support.wire import (
    build_reply_sequence,
    make_request,
    make_requests,
    reserve_closed_port,
    run_with_client,
    start_raw_server,
)

from voirdire.models import targets
from voirdire.models.adapters.http import parse_retry_after


async def echo_slowly(chat_request):
    await asyncio.sleep(0.02)
    return chat_request.text


def add_incomplete_reasons(operation):
    async def run_operation(client):
        return await operation(client), " ".join(client.session.list_incomplete_reasons(0))

    return run_operation


def test_concurrency_is_reached_and_never_passed(server, model_settings):
    server.script = echo_slowly

    def map_nested_requests(client):
        return client.map(
            lambda n: asyncio.gather(client.ask(f"a{n}"), client.ask(f"b{n}")), range(9)
        )

    pairs = run_with_client(model_settings, map_nested_requests, concurrency=3)
    assert [first.value for first, _ in pairs] == [f"a{n}" for n in range(9)]
    assert server.max_in_flight == 3


def test_more_calls_at_a_time_than_an_http_pool_allows(server, model_settings):
    async def wait_until_all_arrive(chat_request):
        while server.max_in_flight < 120:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return "Fine."

    server.script = wait_until_all_arrive
    replies = run_with_client(model_settings, make_requests(120), concurrency=120, timeout=20)
    assert {reply.value for reply in replies} == {"Fine."}


@pytest.mark.parametrize("fault", [*map(Status, (408, 409, 429, 500, 502, 503, 529)), Reset()])
def test_a_transient_fault_is_retried(server, model_settings, fault):
    server.script = build_reply_sequence(fault, fault, "Fine.")
    assert run_with_client(model_settings, make_request()).value == "Fine."
    assert len(server.requests) == 3


def test_a_stalled_call_times_out_and_says_what_to_change(server, model_settings):
    server.script = lambda chat_request: asyncio.sleep(60)
    failure = run_with_client(model_settings, make_request(), timeout=0.03)
    assert (failure.kind, "`timeout`" in failure.detail) == ("timeout", True)


def test_a_body_that_ends_early_is_retried():
    complete = {"choices": [{"message": {"content": "Fine."}}]}
    with start_raw_server(build_reply_sequence((200, b"{", {"Content-Length": 99}), complete)) as (
        url,
        _,
    ):
        assert (
            run_with_client({"model": "openai:m", "provider_url": url}, make_request()).value
            == "Fine."
        )


def test_retry_after_is_obeyed(server, model_settings):
    arrivals, script = (
        [],
        build_reply_sequence(Status(429, headers={"Retry-After": "0.2"}), "Fine."),
    )
    server.script = lambda chat_request: arrivals.append(time.monotonic()) or script(chat_request)
    assert run_with_client(model_settings, make_request()).value == "Fine."
    assert arrivals[1] - arrivals[0] >= 0.2


def test_retry_after_in_each_spelling():
    assert parse_retry_after({"retry-after-ms": "1500", "retry-after": "9"}) == 1.5
    assert parse_retry_after({"retry-after": "9"}) == 9
    assert (
        90 < parse_retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    )
    assert parse_retry_after({"retry-after": "-3"}) == 0
    assert parse_retry_after({"retry-after": "soon"}) is None


@pytest.mark.parametrize(
    ("fault", "hint"),
    [
        (Status(401), "API key"),
        (Status(400, '{"error": {"message": "API key not valid"}}'), "API key"),
        (Status(404, '{"error": "model not found"}'), "scripted"),
        (Status(400, '{"error": "scripted is not a valid model ID"}'), "Check the URL"),
        (Status(429, '{"error": {"message": "No", "code": "insufficient_quota"}}'), "quota"),
        (Status(429, headers={"Retry-After": "86400"}), "86,400 s"),
        (Status(307, headers={"Location": "/elsewhere"}), "Check the URL"),
    ],
)
def test_a_permanent_error_stops_the_run_with_a_hint(server, model_settings, fault, hint):
    server.script = lambda chat_request: fault
    failures, reasons = run_with_client(
        model_settings, add_incomplete_reasons(make_requests(200)), concurrency=2
    )
    assert {failure.kind for failure in failures} == {"unavailable"}
    assert len(server.requests) <= 2
    assert hint in reasons


@pytest.mark.parametrize(("provider", "hint"), [("ollama", "ollama serve"), ("openai", "Start")])
def test_a_wrong_url_is_named_with_a_hint(provider, hint, tmp_path):
    with reserve_closed_port() as url:
        settings = {"model": f"{provider}:m", "provider_url": url}
        failures, reasons = run_with_client(
            settings, add_incomplete_reasons(make_requests(500)), out=tmp_path
        )
    assert {failure.kind for failure in failures} == {"unreachable"}
    assert url in reasons
    assert hint in reasons


def test_one_forbidden_request_does_not_stop_a_model_that_answers(server, model_settings):
    server.script = lambda chat_request: (
        Status(403) if chat_request.text.endswith(" 3") else "Fine."
    )
    replies = run_with_client(model_settings, make_requests(8), concurrency=1)
    assert [hasattr(reply, "value") for reply in replies].count(False) == 1


def test_a_server_that_keeps_failing_opens_the_circuit_until_the_cooldown_ends(
    server, model_settings
):
    server.script = lambda chat_request: Status(500)

    async def fail_then_recover(client):
        await make_requests(500)(client)
        sent, server.script = len(server.requests), lambda chat_request: "Fine."
        rejected = await client.ask("Now?")
        with pytest.MonkeyPatch.context() as patch:
            later = time.monotonic() + targets.COOLDOWN_SECONDS
            patch.setattr(targets, "time", type("Clock", (), {"monotonic": lambda: later}))
            return sent, rejected, await client.ask("And now?")

    sent, rejected, recovered = run_with_client(model_settings, fail_then_recover, concurrency=2)
    assert sent < 60
    assert (rejected.kind, recovered.value) == ("server_error", "Fine.")


def test_several_endpoints_share_one_model(server, model_settings):
    with ScriptedServer(echo_slowly) as second:
        server.script = echo_slowly
        settings = {**model_settings, "provider_url": [server.url, second.url]}
        replies = run_with_client(settings, make_requests(24), concurrency=4)
    assert [reply.value for reply in replies] == [f"Question {n}" for n in range(24)]
    assert len(server.requests) + len(second.requests) == 24
    assert (server.max_in_flight, second.max_in_flight) == (2, 2)


@pytest.mark.parametrize("fault", [Status(500), Status(404), Status(401), Reset(), "stall"])
def test_a_bad_endpoint_is_skipped(server, model_settings, fault):
    script = (
        (lambda chat_request: asyncio.sleep(60)) if fault == "stall" else lambda chat_request: fault
    )
    with ScriptedServer(script) as bad, reserve_closed_port() as closed_url:
        settings = {**model_settings, "provider_url": [closed_url, bad.url, server.url]}
        replies = run_with_client(settings, make_requests(40), concurrency=3, timeout=0.3)
    assert all(hasattr(reply, "value") for reply in replies)
    assert len(bad.requests) <= 8


def test_the_order_of_endpoints_is_no_part_of_the_key(server, model_settings, tmp_path):
    with ScriptedServer() as second:
        for urls in ([server.url, second.url], [second.url, server.url]):
            run_with_client(
                {**model_settings, "provider_url": urls}, make_requests(4), out=tmp_path
            )
    assert len(server.requests) + len(second.requests) == 4
