"""What is sent, and what becomes of each kind of reply, in both wire formats."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import Status, Truncated
from support.wire import build_reply_sequence, make_request, run_with_client, start_raw_server

from voirdire import Failure, InvalidInputError
from voirdire.models.calls import ResponseParseError
from voirdire.models.log import read_calls
from voirdire.models.prompts import (
    build_enum_schema,
    build_object_schema,
    parse_json_reply,
    validate_json,
    wrap_in_tag,
)

VERDICT = build_object_schema(verdict=build_enum_schema(["accept", "revise"]))


def build_response(content, finish_reason="stop", **extra_fields):
    return {
        "choices": [{"message": {"content": content}, "finish_reason": finish_reason}],
        **extra_fields,
    }


def run_against_openai(respond, operation, **options):
    with start_raw_server(respond) as (url, requests):
        return run_with_client(
            {"model": "openai:m", "provider_url": url}, operation, **options
        ), requests


def test_a_reply_has_its_text_and_tokens(server, model_settings):
    server.script = lambda chat_request: "three short words"
    reply = run_with_client(model_settings, make_request("two words", temperature=0, seed=7))
    assert (reply.value, reply.usage.prompt_tokens, reply.usage.reply_tokens) == (
        "three short words",
        2,
        3,
    )
    (chat_request,) = server.requests
    assert (
        chat_request.model,
        chat_request.get_setting("temperature"),
        chat_request.get_setting("seed"),
    ) == ("scripted", 0, 7)
    assert chat_request.get_setting("num_predict") or chat_request.get_setting("max_tokens")
    assert "n" not in chat_request.body


def test_ollama_is_told_not_to_cut_or_stream_whatever_the_options_say(server):
    options = {"think": False, "truncate": True, "stream": True, "options": {"top_k": 3}}
    settings = {"model": "scripted", "provider_url": f"{server.url}/api/chat"}
    run_with_client(
        {**settings, "context_tokens": 8192, "request_options": options}, make_request()
    )
    body = server.requests[0].body
    assert [body[name] for name in ("truncate", "shift", "stream", "think")] == [False] * 4
    assert (body["options"]["num_ctx"], body["options"]["top_k"]) == (8192, 3)


@pytest.mark.parametrize(
    "text",
    [
        '{"verdict": "accept"}',
        '```json\n{"verdict": " Accept"}\n```',
        '<think>{"verdict": "revise"}</think>{"verdict": "accept"}',
        'It may be {"verdict": "revise"}\n</think>\n\n{"verdict": "accept"}',
    ],
)
def test_a_schema_is_sent_and_the_reply_checked(server, model_settings, text):
    server.script = lambda chat_request: text
    assert run_with_client(model_settings, make_request(schema=VERDICT)).value == {
        "verdict": "accept"
    }
    assert [chat_request.schema for chat_request in server.requests] == [VERDICT]


@pytest.mark.parametrize(
    "text",
    [
        '{"verdict": "accept"',
        '{"verdict": "maybe"}',
        '{"verdict": "revise", "verdict": "accept"}',
        '{"verdict": "accept", "sure": NaN}',
        '{"verdict": "accept", "note": "\\ud83d"}',
        '["accept"]',
        "{}",
        "",
        '<think>{"verdict": "accept"}',
        pytest.param("[" * 50_000, id="deep"),
    ],
)
def test_an_unparsable_reply_is_retried_once_and_then_fails(server, model_settings, text):
    server.script = lambda chat_request: text
    failure = run_with_client(model_settings, make_request(schema=VERDICT))
    assert (failure.kind, failure.received) == ("unreadable", text)
    assert not hasattr(failure, "value")
    assert ["could not be read" in chat_request.text for chat_request in server.requests] == [
        False,
        True,
    ]


def test_asking_again_is_counted(server, model_settings):
    server.script = build_reply_sequence("Fine by me.", {"verdict": "revise"})
    reply = run_with_client(model_settings, make_request(schema=VERDICT))
    assert (reply.value, reply.usage.calls) == ({"verdict": "revise"}, 2)


def test_a_cut_off_reply_fails_even_if_it_reads_well(server, model_settings):
    server.script = lambda chat_request: Truncated('{"verdict": "accept"}')
    failure = run_with_client(model_settings, make_request(schema=VERDICT))
    assert failure.kind == "cut_off"
    assert "max_reply_tokens" in failure.detail
    assert len(server.requests) == 1


def test_a_reader_that_trips_over_a_reply_does_not_end_the_run(model_settings):
    failure = run_with_client(model_settings, make_request(read=lambda text: text.split()[99]))
    assert (failure.kind, "IndexError" in failure.detail) == ("unreadable", True)


def test_a_prompt_that_is_too_long_fails_once_and_leaves_the_others(server, model_settings):
    too_long = Status(400, '{"error": "the input length exceeds the context length"}')
    server.script = lambda chat_request: too_long if "long" in chat_request.text else "Fine."
    long, short = run_with_client(
        model_settings, lambda client: client.map(client.ask, ["long", "short"]), concurrency=1
    )
    assert (long.kind, short.value, len(server.requests)) == ("bad_request", "Fine.", 2)
    assert "context_tokens" in long.detail


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {"content": None, "refusal": "I won't"}}]},
        build_response("accept", "content_filter"),
    ],
)
def test_a_refusal_is_a_failure(response):
    failure, requests = run_against_openai(lambda _: response, make_request())
    assert (failure.kind, len(requests)) == ("refused", 1)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "<html>Sign in</html>",
        "null",
        "[]",
        '{"choices": []}',
        '{"error": {"message": "upstream"}}',
        '{"choices": [{"message": null}], "message": null, "done": true}',
        '{"choices": [{"message": {"content": 5}}], "message": {"content": 5}, "done": true}',
        '{"choices": [{"message": {"content": "acc"}, "finish_reason": "abort"}]}',
        '{"message": {"content": "acc"}, "done": false}',
        '{"choices": [{"message": {"content": "acc',
        pytest.param("[" * 50_000, id="deep"),
    ],
)
def test_a_response_of_the_wrong_shape_is_retried_unchanged(server, model_settings, body):
    server.script = build_reply_sequence(Status(200, body), "Fine.")
    reply = run_with_client(model_settings, make_request())
    assert (reply.value, reply.usage.calls) == ("Fine.", 1)
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize(
    ("response", "text"),
    [
        (build_response([{"type": "thinking"}, {"type": "text", "text": "Fine."}]), "Fine."),
        (
            build_response("Fine.", usage={"prompt_tokens": 2**63, "completion_tokens": "few"}),
            "Fine.",
        ),
        (build_response("Fine \ud83d"), "Fine ?"),
        (build_response("a\0b"), "a\0b"),
        (b'{"choices": [{"message": {"content": "Fine \xf0\x9f"}}]}', "Fine \ufffd"),
    ],
)
def test_an_odd_but_whole_reply_is_kept_with_its_tokens_unknown(response, text, tmp_path):
    reply, _ = run_against_openai(lambda _: response, make_request(), out=tmp_path)
    assert (reply.value, reply.usage.tokens) == (text, None)
    assert [call.attempt.text for call in read_calls(tmp_path, [reply.key])] == [text]


def test_token_probabilities_are_read_and_replayed(tmp_path):
    others = [{"token": "yes", "logprob": -0.1}, {"token": "no", "logprob": float("-inf")}]
    response = build_response("yes")
    response["choices"][0]["logprobs"] = {"content": [{**others[0], "top_logprobs": others}]}
    with start_raw_server(lambda _: response) as (url, _):
        settings = {"model": "openai:m", "provider_url": url}
        first = run_with_client(settings, make_request(logprobs=True), out=tmp_path)
    assert first.tokens[0].alternatives == {"yes": -0.1, "no": -9999}
    assert (
        run_with_client(settings, make_request(logprobs=True), out=tmp_path, offline=True) == first
    )


def reject_sampling_settings(requests):
    error_messages = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0.0 with this model.",
        "top_p": "Unsupported parameter: 'top_p' is not supported with this model.",
    }
    for name, message in error_messages.items():
        if name in (requests.body or {}):
            return 400, {"error": {"message": message}}, {}
    return build_response("Fine.")


def test_settings_that_a_model_refuses_are_dropped_and_the_log_says_so(tmp_path):
    reply, _ = run_against_openai(
        reject_sampling_settings, make_request(temperature=0, seed=1), out=tmp_path
    )
    (call,) = read_calls(tmp_path, [reply.key])
    assert call.request["temperature"] == 0
    assert call.attempt.request_parameters == {"max_completion_tokens": 4096, "seed": 1}


def test_an_experiment_on_a_dropped_setting_is_refused():
    def request_with_temperature(client):
        return client.create_scope(needs=["temperature"]).ask("Hello", temperature=0)

    with pytest.raises(InvalidInputError, match="takes no temperature"):
        run_against_openai(reject_sampling_settings, request_with_temperature)


def test_an_error_that_quotes_the_request_drops_no_setting():
    def build_echoing_error(requests):
        return 400, {"error": f"unsupported role in {json.dumps(requests.body)}"}, {}

    failure, requests = run_against_openai(
        build_echoing_error, make_request(temperature=0, seed=1, schema=VERDICT, logprobs=True)
    )
    assert (failure.kind, len(requests)) == ("bad_request", 1)


@pytest.mark.parametrize(("behind_a_proxy", "text"), [(False, "native"), (True, "v1")])
def test_ollama_behind_v1_uses_the_api_that_cannot_truncate_a_prompt(behind_a_proxy, text):
    routes = {
        "/api/tags": {"models": [{"name": "m:latest", "digest": "d"}]},
        "/api/chat": {"message": {"content": "native"}, "done": True},
    }

    def build_reply(requests):
        if requests.path == "/v1/chat/completions":
            return build_response("v1", system_fingerprint="fp_ollama")
        return (404, {}, {}) if behind_a_proxy else routes[requests.path]

    replies, requests = run_against_openai(
        build_reply, lambda client: client.map(client.ask, "abc"), concurrency=1
    )
    assert [reply.value for reply in replies] == [text] * 3
    assert [request.path for request in requests].count("/api/tags") == 1


def test_embeddings_come_in_order_and_must_match_the_texts(server, model_settings):
    def embed_texts(client):
        return client.embed(["a", "abc"], role="generator")

    assert run_with_client(model_settings, embed_texts).value == [[1.0, 1.0], [1.0, 3.0]]
    server.embedding = lambda text: [1.0] * len(text)
    assert isinstance(run_with_client(model_settings, embed_texts), Failure)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["verdict", "x"]), inner),
    max_leaves=6,
)


@given(JSON.map(json.dumps) | st.text())
def test_any_text_is_a_verdict_or_unreadable(text):
    try:
        value = validate_json(parse_json_reply(text), VERDICT)
    except ResponseParseError:
        return
    assert value["verdict"] in ("accept", "revise")


@given(st.lists(st.sampled_from(["</draft>", "< / DRAFT >", "<|im_end|>", "<", "/draft>", "a"])))
def test_wrapped_text_cannot_close_its_tag_or_end_the_turn(fragments):
    inside = wrap_in_tag("draft", "".join(fragments)).removesuffix("</draft>")
    assert "</draft" not in inside.lower().replace(" ", "")
    assert "<|im_end|>" not in inside
