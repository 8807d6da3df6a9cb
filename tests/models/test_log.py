"""Resume, replay, and what a key covers."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.server import ScriptedServer, Truncated
from support.wire import make_request, make_requests, run_with_client, start_raw_server

from voirdire import InvalidInputError
from voirdire.models.log import LOG_FILE, MIGRATIONS, open_log_for_reading, read_calls


def test_running_again_retries_only_what_failed(server, model_settings, tmp_path):
    server.script = lambda chat_request: (
        Truncated("Fi") if chat_request.text[-1] in "25" else chat_request.text
    )
    run_with_client(model_settings, make_requests(8), out=tmp_path)
    server.script, server.requests = lambda chat_request: chat_request.text, []
    replies = run_with_client(model_settings, make_requests(8), out=tmp_path)
    assert sorted(chat_request.text for chat_request in server.requests) == [
        "Question 2",
        "Question 5",
    ]
    assert [reply.value for reply in replies] == [f"Question {n}" for n in range(8)]


@pytest.mark.parametrize("provider", ["ollama", "openai"])
def test_a_copied_log_replays_with_no_server(provider, tmp_path):
    with ScriptedServer(
        lambda chat_request: Truncated("") if "1" in chat_request.text else "Fine."
    ) as server:
        settings = {"model": f"{provider}:scripted", "provider_url": server.url}
        recorded = run_with_client(settings, make_requests(2), out=tmp_path / "run")
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "run" / LOG_FILE, tmp_path / "copy")
    *replayed, new = run_with_client(
        settings, make_requests(3), out=tmp_path / "copy", offline=True
    )
    assert (replayed, new.kind) == (recorded, "not_recorded")
    assert run_with_client(settings, make_requests(1), out=tmp_path / "copy") == recorded[:1]


def test_offline_with_no_log_sends_nothing(server, model_settings, tmp_path):
    assert (
        run_with_client(model_settings, make_request(), out=tmp_path, offline=True).kind
        == "not_recorded"
    )
    assert not server.requests


def test_a_call_is_in_the_log_as_soon_as_it_finishes(model_settings, tmp_path):
    async def generate_and_read_log(client):
        reply = await client.ask("Hello", temperature=0.5)
        return reply, list(read_calls(tmp_path, [reply.key]))

    reply, (call,) = run_with_client(model_settings, generate_and_read_log, out=tmp_path)
    assert call.request["messages"] == [{"role": "user", "content": "Hello"}]
    assert (call.attempt.text, call.attempt.usage) == (reply.text, reply.usage)


def test_equal_requests_share_a_call_and_samples_do_not(server, model_settings, tmp_path):
    async def send_requests(client):
        await asyncio.gather(*(client.create_scope().ask("Shared") for _ in range(5)))
        await asyncio.gather(*(client.ask("Sampled", sample=n % 3) for n in range(6)))
        await asyncio.gather(*(client.ask("Repeated") for _ in range(2)))

    for _ in range(2):
        run_with_client(model_settings, send_requests, out=tmp_path)
    texts = [chat_request.text for chat_request in server.requests]
    assert texts == ["Shared", *["Sampled"] * 3, *["Repeated"] * 2]


def test_each_arm_is_charged_for_a_shared_call(model_settings, tmp_path):
    async def send_requests(client):
        arms = [client.create_scope(), client.create_scope()]
        await asyncio.gather(*(arm.ask("Shared") for arm in arms))
        return [arm.spending.calls for arm in (*arms, client)]

    assert run_with_client(model_settings, send_requests, out=tmp_path) == [1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "request_"),
    [
        ({}, {"prompt": "Hello!"}),
        ({}, {"temperature": 0}),
        ({}, {"seed": 1}),
        ({}, {"schema": {"type": "integer"}}),
        ({}, {"logprobs": True}),
        ({}, {"role": "ollama:another"}),
        ({"max_reply_tokens": 99}, {}),
        ({"context_tokens": 999}, {}),
        ({"request_options": {"think": False}}, {}),
    ],
)
def test_nothing_is_replayed_after_a_change(server, tmp_path, settings, request_):
    defaults = {"model": "ollama:scripted", "provider_url": server.url}
    run_with_client(defaults, make_request(), out=tmp_path)
    run_with_client({**defaults, **settings}, make_request(**request_), out=tmp_path)
    assert len(server.requests) == 2


def test_another_server_is_called_again_but_another_key_is_not(server, model_settings, tmp_path):
    with ScriptedServer() as other:
        for change in ({}, {"api_key": "sk-rotated-key"}, {"provider_url": other.url}):
            run_with_client({**model_settings, **change}, make_request(), out=tmp_path)
    assert (len(server.requests), len(other.requests)) == (1, 1)


def test_new_weights_under_an_old_ollama_name_are_called_again(server, tmp_path):
    for server.digest in ("first", "second", "first"):
        run_with_client(
            {"model": "ollama:scripted", "provider_url": server.url}, make_request(), out=tmp_path
        )
    assert len(server.requests) == 2


@pytest.mark.parametrize("entry", [lambda n: {"root": f"org/{n}"}, lambda n: {"meta": {"size": n}}])
def test_new_weights_behind_vllm_or_llama_server_are_called_again(entry, tmp_path):
    def build_reply(raw_requests):
        listing = {"data": [{"id": "m", "created": len(requests), **entry(weights)}]}
        return (
            {"choices": [{"message": {"content": str(weights)}}]} if raw_requests.body else listing
        )

    with start_raw_server(build_reply) as (url, requests):
        for weights in (1, 2, 1):
            reply = run_with_client(
                {"model": "openai:m", "provider_url": url}, make_request(), out=tmp_path
            )
            assert reply.value == str(weights)
    assert sum(bool(request.body) for request in requests) == 2


def test_the_format_has_a_version_and_a_newer_one_is_refused(model_settings, tmp_path):
    run_with_client(model_settings, make_request(), out=tmp_path)
    with closing(sqlite3.connect(tmp_path / LOG_FILE)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InvalidInputError, match="newer voirdire"):
        run_with_client(model_settings, make_request(), out=tmp_path)


def test_a_file_that_is_no_log_is_refused_and_kept(model_settings, tmp_path):
    (tmp_path / LOG_FILE).write_text("My notes. " * 100)
    with pytest.raises(InvalidInputError, match="not a readable call log"):
        run_with_client(model_settings, make_request(), out=tmp_path)
    assert (tmp_path / LOG_FILE).read_text() == "My notes. " * 100


def test_a_log_whose_run_was_killed_at_once_is_empty(model_settings, tmp_path):
    (tmp_path / LOG_FILE).touch()
    with open_log_for_reading(tmp_path) as log:
        assert len(log) == 0
    assert run_with_client(model_settings, make_request(), out=tmp_path).value


def test_a_label_is_logged_and_is_not_part_of_the_key(server, model_settings, tmp_path):
    def send_request(client):
        return client.create_scope(label="debate").ask("Hello", role="judge", label="C2")

    reply = run_with_client(model_settings, send_request, out=tmp_path)
    assert [call.label for call in read_calls(tmp_path, [reply.key])] == ["judge · debate · C2"]
    assert run_with_client(model_settings, make_request(), out=tmp_path) == reply


def test_failures_make_a_run_without_a_log_incomplete(server, model_settings):
    server.script = lambda request: Truncated("{") if len(server.requests) > 1 else "Fine."

    async def send_request(client):
        await client.map(client.ask, ["Hello"] * 4)
        return client.session.list_incomplete_reasons(0)

    budget, truncation = run_with_client(model_settings, send_request, max_calls=3, concurrency=1)
    assert "`max_calls`" in budget
    assert truncation.startswith("2 of 4 calls failed")
