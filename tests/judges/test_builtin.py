import asyncio
import json
from math import log
from types import SimpleNamespace

import pytest
from support.server import Status

import voirdire
from voirdire.data.rubric import Rubric
from voirdire.judges.builtin import compute_yes_probability
from voirdire.judges.verdicts import parse_yes_or_no
from voirdire.models.calls import Failure, FailureKind, ResponseParseError, Token


def create_token(text, **alternatives):
    logprobs = {spelling: log(probability) for spelling, probability in alternatives.items()}
    return Token(text, logprobs.get(text, 0.0), logprobs)


def test_the_probability_sums_spellings_after_the_reasoning():
    reasoning = map(create_token, ["<think>", "No", "</think>", "\n", "**"])
    tokens = [*reasoning, create_token("Yes", Yes=0.4, yes=0.2, No=0.2, The=0.2)]
    assert compute_yes_probability(tokens, "yes") == pytest.approx(0.75)


@pytest.mark.parametrize("texts", [[], ["The", " answer", " is", " yes"], ["No"], ["{", "yes"]])
def test_there_is_no_probability_unless_the_answer_is_the_first_word(texts):
    tokens = [create_token(text, Yes=0.5, No=0.1) for text in texts]
    assert compute_yes_probability(tokens, "yes") is None


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        *((reply, 1) for reply in ("Yes", "**Yes.**", "Yes, because it greets.", '{"met": true}')),
        *((reply, 0) for reply in ("no", "No, but it is close.", '{"C1": "no", "reason": "x"}')),
        ("It has no greeting.\nAnswer: No", 0),
    ],
)
def test_a_one_word_answer_in_other_forms(reply, rating):
    assert parse_yes_or_no(reply, ["C1", "met"]).rating == rating


@pytest.mark.parametrize(
    "reply",
    [
        *("Yes or No", "Yes, but only in part", "Yes, I looked, and it is not correct."),
        *("No problem here", "Yes.\nActually, no.", "Yes\nNo", '{"C2": "yes"}', '{"C1": "ye'),
    ],
)
def test_an_ambiguous_one_word_answer_is_a_failure(reply):
    with pytest.raises(ResponseParseError):
        parse_yes_or_no(reply, ["C1", "met"])


def test_agree_shows_the_evidence_and_keeps_the_probability(server, project):
    def create_response(request):
        logprobs = [{"token": word, "logprob": log(p)} for word, p in (("Yes", 0.6), ("No", 0.2))]
        choice = {
            "message": {"content": "Yes"},
            "finish_reason": "stop",
            "logprobs": {"content": [logprobs[0] | {"top_logprobs": logprobs}]},
        }
        return Status(200, json.dumps({"choices": [choice]}))

    server.script = create_response
    row = {"question": "Q", "reference": ["R1", "R2"], "context": "C", "response": "A", "label": 1}
    rubric = {"criteria": [{"id": "C1", "descriptor": "It is correct."}]}
    directory = project(rubric=rubric, labels=[row], config={"critic_design": "narrow"})
    result = voirdire.agree(directory, model="openai:scripted", base_url=f"{server.url}/v1")
    (request,) = server.requests
    assert [request.extract_tag(tag) for tag in ("reference", "context")] == ["R1; R2", "C"]
    assert result.rows()[0]["probability"] == pytest.approx(0.75)
    assert voirdire.load_run(result.run.folder).table.probabilities == result.table.probabilities


def test_a_served_model_answers_one_criterion_in_json_by_default(server, project):
    server.script = lambda request: {"C1": "yes"}
    rubric = {"criteria": [{"id": "C1", "descriptor": "It is correct."}]}
    result = voirdire.agree(
        project(rubric=rubric, labels=[{"draft": "A", "label": 1}]), **server.options
    )
    assert (result.tp, server.requests[0].schema["required"]) == (1, ["C1"])


@pytest.mark.parametrize(
    ("provider", "criterion_count", "is_one_word"),
    [("local", 1, True), ("local", 2, False), ("ollama", 1, False)],
)
def test_auto_asks_for_one_word_only_on_a_local_model(provider, criterion_count, is_one_word):
    requests = []

    async def ask(messages, **request):
        requests.append(request)
        return Failure(FailureKind.TIMEOUT, "")

    client = SimpleNamespace(ask=ask, model_registry={"judge": SimpleNamespace(provider=provider)})
    criteria = [{"id": f"C{n}", "descriptor": "It is kind."} for n in range(criterion_count)]
    asyncio.run(voirdire.Judge(Rubric(criteria=criteria))(client, "Hello."))
    assert ["choices" in request for request in requests] == [is_one_word]


@pytest.mark.parametrize("criterion", [None, "C1"])
def test_one_word_answers_give_an_auc_and_no_invented_reason(server, project, criterion):
    def create_response(request):
        yes = 0.4 if "good" in request.extract_tag("draft") else 0.1
        logprobs = [{"token": w, "logprob": log(p)} for w, p in (("No", 1 - yes), ("Yes", yes))]
        choice = {
            "message": {"content": "No"},
            "finish_reason": "stop",
            "logprobs": {"content": [logprobs[0] | {"top_logprobs": logprobs}]},
        }
        return Status(200, json.dumps({"choices": [choice]}))

    server.script = create_response
    rows = [{"draft": "good", "label": 1}, {"draft": "bad", "label": 0}]
    rubric = {"criteria": [{"id": "C1", "descriptor": "It is correct."}]}
    directory = project(rubric=rubric, labels=rows, config={"critic_design": "narrow"})
    result = voirdire.agree(
        directory, criterion=criterion, model="openai:scripted", base_url=f"{server.url}/v1"
    )
    assert (result.auc, set(result.table.explanations.values())) == (1, {"C1 is not met."})
