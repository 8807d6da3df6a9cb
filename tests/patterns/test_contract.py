"""What every pattern must do. A row in `BUILTIN_ARMS` adds a pattern to these tests."""

import asyncio

import pytest
from support.server import Status, build_default_reply

import voirdire
from voirdire.data.project import Config
from voirdire.patterns.debate import Recount
from voirdire.patterns.problem import estimate_total_calls
from voirdire.patterns.tools import calculator
from voirdire.studies.shootout.collection import (
    BUILTIN_ARMS,
    OPTIONAL_ARMS,
    ArmPlan,
    ShootoutSettings,
)

QUESTION = "What is 20 + 3?"
PLAN = ArmPlan(
    Config(), ShootoutSettings(second_model="openai:other"), OPTIONAL_ARMS, tools=[calculator]
)


def build_disagreeing_reply(request):
    """Give each seed its own answer, so that no pattern can stop early."""
    if request.schema:
        return build_default_reply(request)
    return f"{request.model}\nANSWER: {request.get_setting('seed')}"


@pytest.fixture
def run_operation(server):
    server.script = build_disagreeing_reply

    async def run(operation, **options):
        async with voirdire.open_door(**server.options, **options) as client:
            return await operation(client, voirdire.Problem(QUESTION))

    return lambda operation, **options: asyncio.run(run(operation, **options))


@pytest.fixture(params=BUILTIN_ARMS)
def generate_output(request):
    async def generate(client, problem):
        results = {}
        if isinstance(PLAN.patterns[request.param], Recount):
            results["debate"] = await PLAN.rules.generate_output(client, problem)
        return await PLAN.arms[request.param](PLAN, results).generate_output(client, problem)

    return generate


def test_failed_calls_give_a_failure_and_no_answer(generate_output, run_operation, server):
    server.script = lambda request: Status(400)
    result = run_operation(generate_output)
    assert result.answer is None
    assert result.failure.kind == "bad_request"


def test_replay_makes_no_call_and_gives_the_same_result(
    generate_output, run_operation, server, tmp_path
):
    first = run_operation(generate_output, out=tmp_path)
    request_count = len(server.requests)
    assert run_operation(generate_output, out=tmp_path, offline=True) == first
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    "name", [name for name, pattern in PLAN.patterns.items() if not isinstance(pattern, Recount)]
)
def test_the_result_counts_every_call_within_the_estimate(name, run_operation, server):
    pattern = PLAN.patterns[name]
    result = run_operation(pattern.generate_output)
    assert 0 < result.spending.calls == len(server.requests) <= pattern.estimate_calls()


def test_shared_samples_are_drawn_once(run_operation, server):
    patterns = [PLAN.patterns[name] for name in ("debate", "vote", "adaptive", "mixed_vote")]

    async def run_patterns(client, problem):
        for pattern in patterns:
            await pattern.generate_output(client, problem)

    run_operation(run_patterns)
    assert len(server.requests) == estimate_total_calls(patterns) == 40 + 3 + 2


@pytest.mark.parametrize("name", ["single", "vote", "adaptive_vote", "debate", "with_tools"])
def test_a_patterns_function_takes_a_text(name, run_operation, server):
    result = run_operation(lambda client, _: getattr(voirdire, name)(client, QUESTION))
    assert result.spending.calls == len(server.requests) > 0
    assert all(QUESTION in request.text for request in server.requests)
