"""Caps hold however many calls are in flight."""

import asyncio
import random

import pytest
from support.server import Status, Truncated
from support.wire import make_request, make_requests, run_with_client, start_raw_server

from voirdire import Failure, InvalidInputError
from voirdire.data.project import RegistrySettings
from voirdire.models.registry import ModelRegistry, find_pricing


def create_variable_length_script(token_counts, seed=0):
    """Replies of any length up to the limit; `spent` gets each call's prompt and reply tokens."""
    rng = random.Random(seed)

    async def generate_reply(chat_request):
        limit, desired_length = (
            chat_request.get_setting("max_tokens") or chat_request.get_setting("num_predict"),
            rng.randint(1, 90),
        )
        token_counts.append((len(chat_request.text.split()), min(limit, desired_length)))
        text = "word " * min(limit, desired_length)
        await asyncio.sleep(rng.random() / 500)
        return Truncated(text) if desired_length > limit else text

    return generate_reply


def count_successes(replies):
    assert {reply.kind for reply in replies if isinstance(reply, Failure)} == {"budget_spent"}
    return sum(not isinstance(reply, Failure) for reply in replies)


@pytest.mark.parametrize("max_calls", [0, 1, 37])
def test_the_cap_on_calls(server, model_settings, max_calls):
    assert (
        count_successes(
            run_with_client(model_settings, make_requests(100), max_calls=max_calls, concurrency=32)
        )
        == max_calls
    )
    assert len(server.requests) == max_calls


def test_retries_count_as_calls(server, model_settings):
    server.script = lambda chat_request: Status(500)
    run_with_client(model_settings, make_requests(10), max_calls=5)
    assert len(server.requests) == 5


@pytest.mark.parametrize("seed", range(2))
def test_the_cap_on_tokens_holds_and_is_mostly_used(server, model_settings, seed):
    server.script = create_variable_length_script(token_counts := [], seed)
    assert count_successes(
        run_with_client(model_settings, make_requests(150), max_tokens=3000, concurrency=32)
    )
    assert 2500 < sum(map(sum, token_counts)) <= 3000


def test_the_cap_on_money_holds_and_is_mostly_used(server, model_settings):
    server.script = create_variable_length_script(token_counts := [])
    settings = {**model_settings, "price": {"input": 10, "output": 100}, "max_reply_tokens": 100}

    async def collect_replies_and_usage(client):
        return await make_requests(150)(client), client.spending

    replies, spending = run_with_client(
        settings, collect_replies_and_usage, max_cost=0.25, concurrency=32
    )
    compute_cost = sum(read * 10 + written * 100 for read, written in token_counts) / 1e6
    assert count_successes(replies)
    assert 0.23 < compute_cost <= 0.25
    assert spending.cost == pytest.approx(compute_cost)


def test_a_server_that_reports_no_tokens_is_charged_its_worst_case():
    with start_raw_server(lambda _: {"choices": [{"message": {"content": "Fine."}}]}) as (
        url,
        requests,
    ):
        settings = {"model": "openai:m", "provider_url": url, "max_reply_tokens": 500}
        assert count_successes(run_with_client(settings, make_requests(50), max_tokens=3000))
    assert sum(request.body["max_tokens"] for request in requests) <= 3000


def test_replayed_calls_are_free_so_a_capped_run_goes_on(server, model_settings, tmp_path):
    runs = [
        run_with_client(model_settings, make_requests(12), max_calls=5, out=tmp_path)
        for _ in range(2)
    ]
    assert [count_successes(replies) for replies in runs] == [5, 10]


def test_a_cap_on_money_needs_a_price(server):
    with pytest.raises(InvalidInputError, match=r"price of openai:scripted"):
        run_with_client(
            {"model": "openai:scripted", "provider_url": server.url}, make_request(), max_cost=1
        )
    assert not server.requests


def test_prices_are_listed_free_or_unknown():
    def compute_cost(model):
        pricing = find_pricing(ModelRegistry(RegistrySettings(model=model))["judge"])
        return pricing and pricing(10**5, 0)

    assert compute_cost("openai:gpt-5-mini") == pytest.approx(0.025)
    assert compute_cost("anthropic:claude-haiku-4-5") == pytest.approx(0.1)
    assert compute_cost("local:some/model") == 0
    assert compute_cost("openai:no-such-model") is None
