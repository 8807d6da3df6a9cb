"""SmolLM2-135M in this process, and in a real Ollama through both of its APIs."""

import pytest
from real.conftest import SMALLEST_MODEL
from support.drafts import RUBRIC, build_drafts
from support.wire import make_request, run_with_client

import voirdire
from voirdire.models.prompts import build_enum_schema, build_object_schema

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600)]

CAPITAL = "What is the capital of France?"
TOO_LONG = "The code word is heron. " + "Nothing more happened that day. " * 120 + "The code word?"


@pytest.fixture(params=["local", "ollama", "ollama /v1"])
def real(request):
    if request.param == "local":
        return {"model": f"local:{SMALLEST_MODEL}", "context_tokens": 512}
    url = request.getfixturevalue("ollama")
    provider = "ollama" if request.param == "ollama" else "openai"
    return {"model": f"{provider}:smol", "provider_url": url}


def test_it_answers_and_its_tokens_are_counted(real):
    reply = run_with_client(real, make_request(CAPITAL, temperature=0, max_tokens=200))
    assert "Paris" in reply.value
    assert reply.usage.prompt_tokens > 7
    assert reply.usage.reply_tokens > 1


def test_it_keeps_to_a_schema_and_gives_token_probabilities(real):
    schema = build_object_schema(city=build_enum_schema(["Zanzibar", "Quito"]))
    reply = run_with_client(
        real, make_request(CAPITAL, temperature=0, schema=schema, logprobs=True)
    )
    assert reply.value["city"] in ("Zanzibar", "Quito")
    assert reply.usage.calls == 1
    assert reply.value["city"] in "".join(token.text for token in reply.tokens)
    assert all(token.logprob <= 0 and token.alternatives for token in reply.tokens)


def test_seeds_give_different_samples_and_a_cut_off_one_is_a_failure(real):
    def sample_stories(client):
        def sample_story(seed):
            return client.ask("Tell a long story.", temperature=1.2, seed=seed, max_tokens=12)

        return client.map(sample_story, [1, 2, 3])

    failures = run_with_client(real, sample_stories)
    assert {failure.kind for failure in failures} == {"cut_off"}
    assert len({failure.received for failure in failures}) > 1


@pytest.mark.parametrize("as_conversation", [False, True])
def test_a_prompt_longer_than_the_context_is_refused_and_not_cut(real, as_conversation):
    turns = [("user", TOO_LONG), ("assistant", "Noted."), ("user", CAPITAL)]
    prompt = [{"role": r, "content": text} for r, text in turns] if as_conversation else TOO_LONG
    failure = run_with_client(real, make_request(prompt, temperature=0, max_tokens=8))
    assert failure.kind == "bad_request"
    assert "context_tokens" in failure.detail


def test_a_reply_that_runs_into_the_end_of_the_context_is_a_failure(real):
    endless = {"type": "array", "items": {"type": "integer"}, "minItems": 900}
    prompt = "Nothing more happened that day. " * 75 + "Count to a thousand."
    failure = run_with_client(
        real, make_request(prompt, temperature=0, schema=endless, max_tokens=150)
    )
    assert failure.kind == "cut_off"


def test_the_hint_for_a_long_prompt_works(ollama):
    settings = {"model": "ollama:smol", "provider_url": ollama, "context_tokens": 1024}
    reply = run_with_client(
        settings,
        make_request(TOO_LONG, temperature=0, schema=build_enum_schema(["heron", "crane"])),
    )
    assert reply.usage.prompt_tokens > 700


def test_a_model_that_ollama_lacks_is_named_with_the_hint(ollama):
    failure = run_with_client({"model": "ollama:absent", "provider_url": ollama}, make_request())
    assert "ollama pull absent" in failure.detail


def test_a_gguf_file_is_a_model_and_a_damaged_one_is_a_failure(gguf, tmp_path):
    assert (
        "Paris"
        in run_with_client({"model": f"local:{gguf}"}, make_request(CAPITAL, temperature=0)).value
    )
    with gguf.open("rb") as whole:
        (tmp_path / "half.gguf").write_bytes(whole.read(5_000_000))
    for name in ("half.gguf", "absent.gguf"):
        failure = run_with_client({"model": f"local:{tmp_path / name}"}, make_request())
        assert (failure.kind, name in failure.detail) == ("unavailable", True)


def test_a_llama_server_says_which_weights_it_serves(gguf):
    from voirdire.models.adapters.local import serve

    async def get_revision(client):
        return await (await client.session.get_model_target("judge")).adapter.fetch_revision()

    server = serve(gguf, "a-test-key", slots=1, context=512)
    settings = {"model": "openai:any", "provider_url": server.listening_address}
    assert "134515008" in run_with_client(
        {**settings, "api_key": "a-test-key"}, get_revision
    )  # its parameters


def test_calibrate_runs_quietly_and_replays(cli, project, real):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), config=real)
    first = cli("calibrate", directory, "--json", "--repeats", 1)
    assert first.code == 0
    assert len(first.err.splitlines()) == 1  # the plan
    replayed = cli("calibrate", directory, "--json", "--repeats", 1, "--offline")
    assert (replayed.code, replayed.json["criteria"]) == (0, first.json["criteria"])


def test_one_criterion_gets_a_probability_from_a_model_that_ignores_the_form(project):
    rubric = {"criteria": [{"id": "C1", "descriptor": "The draft names a colour."}]}
    directory = project(rubric=rubric, config={"model": f"local:{SMALLEST_MODEL}"})
    (row,) = voirdire.score_table([{"draft": "Blue."}], project=directory).rows()
    assert row["failure"] is None
    assert 0 < row["probability"] < 1
    assert row["verdict"] == ("pass" if row["probability"] > 0.5 else "fail")
