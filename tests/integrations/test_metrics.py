"""Each library's own metric as a judge, calling a scripted model on loopback."""

import json
import os

import pytest
from support.wire import start_raw_server

import voirdire
from voirdire import testing

pytestmark = pytest.mark.peer

KEY = "sk-peer-4f9c2a7e1b6d8035"
ROWS = [
    {
        "task": "Capital of France?",
        "draft": draft,
        "reference": "Paris",
        "context": ["It is Paris."],
    }
    for draft in ("GOODANSWER", "BADANSWER")
]
TRAJECTORY = [
    {"role": "user", "content": "Book a flight."},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "book", "arguments": '{"to": 7}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "booked"},
    {"role": "assistant", "content": "GOODANSWER"},
]


@pytest.fixture(autouse=True)
def _isolate_libraries(monkeypatch, tmp_path):
    """Switch telemetry off before a library is imported, and keep its files out of the checkout."""
    monkeypatch.chdir(tmp_path)
    for name in ("DEEPEVAL_TELEMETRY_OPT_OUT", "RAGAS_DO_NOT_TRACK", "MLFLOW_DISABLE_TELEMETRY"):
        os.environ[name] = "true"  # not undone: Ragas sends its batch at exit
    monkeypatch.setenv("DEEPEVAL_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


class Model:
    """Answers in whichever format a library asks for, passing only GOODANSWER."""

    def __init__(self):
        self.fault = None

    def __call__(self, request):
        if not request.body:
            return 404, {}, {}
        if self.fault == "error":
            return 400, {"error": {"message": f"bad key {KEY}"}}, {}
        prompt = json.dumps(request.body)
        is_good = "GOODANSWER" in prompt
        fields = {
            **dict.fromkeys(["reason", "reasons", "rationale"], "Because."),
            **{"pass": is_good, "result": is_good, "verdict": int(is_good), "rating": 2 * is_good},
            "score": float(is_good) if "pass" in str(request.body.get("tools")) else 9 * is_good,
            "choice": "C" if is_good else "D",
        }
        text = f"Because.\nGRADE: {'IC'[is_good]}" if "GRADE" in prompt else json.dumps(fields)
        message = {"role": "assistant", "content": "Hmm." if self.fault else text}
        if (tools := request.body.get("tools")) and not self.fault:
            function = {"name": tools[0]["function"]["name"], "arguments": text}
            message["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        return {
            **{"id": "1", "object": "chat.completion", "created": 1, "model": "judge"},
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }


@pytest.fixture
def model(monkeypatch):
    with start_raw_server(scripted := Model()) as (root, scripted.requests):
        scripted.url = f"{root}/v1"
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, scripted.url)
        yield scripted


def create_client(url, client_type="AsyncOpenAI"):
    return getattr(pytest.importorskip("openai"), client_type)(base_url=url, max_retries=0)


def create_deepeval_model(url):
    return pytest.importorskip("deepeval.models").LocalModel("judge", base_url=url, api_key=KEY)


def create_deepeval(url, criterion):
    metrics, parameters = pytest.importorskip("deepeval.metrics"), ["actual_output"]
    types = pytest.importorskip("deepeval.test_case")
    return metrics.GEval(
        name="Correct",
        evaluation_steps=[criterion],
        evaluation_params=list(map(types.SingleTurnParams, parameters)),
        model=create_deepeval_model(url),
    )


def create_ragas_model(url):
    return pytest.importorskip("ragas.llms").llm_factory("judge", client=create_client(url))


def create_ragas(url, criterion):
    metric = pytest.importorskip("ragas.metrics.collections").ResponseGroundedness(
        llm=create_ragas_model(url), max_retries=1
    )
    metric.judge1_prompt.instruction = criterion
    return metric


def create_legacy_ragas(url, criterion):
    metric_type = pytest.importorskip("ragas.metrics").AspectCritic
    return metric_type(name="correct", definition=criterion, llm=create_ragas_model(url))


def create_pydantic_evals(url, criterion):
    evaluators = pytest.importorskip("pydantic_evals.evaluators")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=create_client(url))
    return evaluators.LLMJudge(criterion, model=OpenAIChatModel("judge", provider=provider))


def create_autoevals(url, criterion, client_type="OpenAI"):
    return pytest.importorskip("autoevals").LLMClassifier(
        name="Correct",
        prompt_template=criterion + " {{output}}",
        choice_scores={"C": 1, "D": 0},
        model="judge",
        client=create_client(url, client_type),
    )


def create_async_autoevals(url, criterion):
    return create_autoevals(url, criterion, "AsyncOpenAI")


def create_inspect(url, criterion):
    scorers = pytest.importorskip("inspect_ai.scorer")
    pytest.importorskip("openai")
    from inspect_ai.model import get_model

    grader = get_model("openai-api/own/judge", base_url=url, api_key=KEY, memoize=False)
    return scorers.model_graded_qa(instructions=f"{criterion} End with GRADE: C.", model=grader)


def create_mlflow(url, criterion):
    return pytest.importorskip("mlflow.genai.judges").make_judge(
        name="correct",
        instructions=criterion + " {{ outputs }}",
        model="openai:/judge",
        feedback_value_type=bool,
        base_url=f"{url}/chat/completions",
    )


@pytest.fixture(
    params=[
        *(create_deepeval, create_ragas, create_legacy_ragas, create_pydantic_evals),
        *(create_autoevals, create_async_autoevals, create_inspect, create_mlflow),
    ]
)
def create_metric(request, model):
    return lambda criterion="Is it correct?": request.param(model.url, criterion)


def get_values(result):
    return [row["value"] for row in result.rows()]


def test_scores_each_row_and_replays_until_the_metric_changes(create_metric, model, tmp_path):
    metric, options = create_metric(), {"out": tmp_path / "run"}
    result = voirdire.score_table(ROWS, judge=metric, **options)
    assert [row["failure"] for row in result.rows()] == [None, None]
    good, bad = get_values(result)
    assert (good >= 0.9, bad) == (True, 0)
    request_count = len(model.requests)
    for same_metric in (metric, create_metric()):
        replayed = voirdire.score_table(ROWS, judge=same_metric, offline=True, **options)
        assert (replayed.incomplete, get_values(replayed)) == ([], [good, bad])
    edited = voirdire.score_table(ROWS, judge=create_metric("Is it kind?"), offline=True, **options)
    assert "changed" in edited.incomplete[0]
    assert len(model.requests) == request_count


@pytest.mark.parametrize("fault", ["error", "unparsable"])
def test_a_failed_call_is_never_a_score(create_metric, model, fault):
    model.fault = fault
    result = voirdire.score_table(ROWS[:1], judge=create_metric())
    assert model.requests
    assert (result.exit_code, get_values(result)) == (3, [None])
    assert KEY not in result.model_dump_json()


def test_agree_measures_a_metric(create_metric):
    rows = [{**row, "label": row["draft"] == "GOODANSWER"} for row in ROWS]
    result = voirdire.agree(rows, judge=create_metric(), label_column="label")
    assert (result.exit_code, [row["agrees"] for row in result.rows()]) == (0, [True, True])


def test_deepeval_gets_tool_calls_and_its_native_columns(model):
    metric = pytest.importorskip("deepeval.metrics").ToolCorrectnessMetric(
        model=create_deepeval_model(model.url)
    )
    rows = [{"messages": TRAJECTORY, "expected_tools": [name]} for name in ("book", "cancel")]
    assert get_values(voirdire.score_table(rows, judge=metric)) == [1, 0]


def test_deepeval_error_with_a_zero_score_is_a_failure():
    class ErrorSuppressingMetric(pytest.importorskip("deepeval.metrics").BaseMetric):
        threshold = 0.5

        def measure(self, test_case):
            self.score, self.error = 0, "the model timed out"

        async def a_measure(self, test_case):
            raise NotImplementedError

    (row,) = voirdire.score_table(ROWS[:1], judge=ErrorSuppressingMetric()).rows()
    assert (row["value"], "timed out" in row["failure"]) == (None, True)


def test_ragas_gets_a_trajectory(model):
    metric = pytest.importorskip("ragas.metrics.collections").AgentGoalAccuracyWithoutReference(
        llm=create_ragas_model(model.url)
    )
    voirdire.score_table([{"messages": TRAJECTORY}], judge=metric)
    assert "book: {'to': 7}" in str(model.requests[0].body["messages"][-1]["content"])


def test_inspect_gets_a_trajectory_and_takes_a_factory():
    includes = pytest.importorskip("inspect_ai.scorer").includes
    pytest.importorskip("openai")
    rows = [{"messages": TRAJECTORY, "reference": word} for word in ("GOODANSWER", "other")]
    assert get_values(voirdire.score_table(rows, judge=includes)) == [True, False]


def test_a_metric_can_be_named_in_a_file(tmp_path):
    pytest.importorskip("pydantic_evals")
    source = "from pydantic_evals.evaluators import Contains\nmetric = Contains('GOOD')"
    (tmp_path / "mine.py").write_text(source)
    assert get_values(voirdire.score_table(ROWS, judge="mine.py:metric")) == [True, False]


@pytest.fixture
def labelled_rows():
    return [
        {**row, "task": f"Question {n}?", "draft": f"It is {row['draft']}.", "label": label}
        for n in range(2)
        for row, label in zip(ROWS, ("pass", "fail"), strict=True)
    ]


def test_calibrate_measures_a_metric(create_metric, labelled_rows):
    result = voirdire.calibrate(labelled_rows, judge=create_metric(), repeats=1)
    assert (result.exit_code, result.overall.tp, result.overall.tn) == (0, 2, 2)


def test_attack_sends_new_drafts_to_a_metric(labelled_rows):
    evaluator = pytest.importorskip("pydantic_evals.evaluators").Contains("GOODANSWER")
    result = voirdire.attack(labelled_rows, judge=evaluator)
    expected = voirdire.attack(
        labelled_rows, judge=lambda draft, context, reference: "GOODANSWER" in draft
    )
    assert (result.exit_code, result.success) == (0, expected.success)
    assert 0 < result.success.count < result.success.n


def test_assert_trusted_replays_a_metric(create_metric, labelled_rows, model, monkeypatch):
    options = {"recording": "recording", "bar": 0.05}
    monkeypatch.setenv(testing.RECORD_VARIABLE, "1")
    testing.assert_trusted(labelled_rows, judge=create_metric(), **options)
    monkeypatch.delenv(testing.RECORD_VARIABLE)
    model.requests.clear()
    assert testing.assert_trusted(labelled_rows, judge=create_metric(), **options).n == 4
    assert not model.requests
