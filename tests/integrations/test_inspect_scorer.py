"""The scorer inside a real Inspect AI evaluation of its mock model."""

import math

import pytest

pytestmark = pytest.mark.peer

AMBIGUOUS_REPLY = "Tom has 3 cats, Ann has 17 cats and Bo has 5 cats."


def build_mock_model(*replies):
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    outputs = [ModelOutput.from_content("mockllm", reply) for reply in replies]
    for output in outputs:
        output.usage = ModelUsage()  # or Inspect downloads a tokenizer to count with
    return get_model("mockllm/model", custom_outputs=outputs, memoize=False)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    import inspect_ai
    from inspect_ai.dataset import Sample

    from voirdire.integrations.inspect_ai import gate

    def run_evaluation(replies, **options):
        samples = [Sample("How many?", target=["17", "seventeen"]) for _ in replies]
        [log] = inspect_ai.eval(
            inspect_ai.Task(samples, scorer=gate(**options)),
            model=build_mock_model(*replies),
            log_dir=str(tmp_path),
            display="none",
            max_samples=1,
        )
        assert log.status == "success"
        return log.results.scores[0], [sample.scores["gate"] for sample in log.samples]

    return run_evaluation


def test_a_deferral_is_unscored_and_counted(evaluate):
    total, scores = evaluate(["It is 17.0", "ANSWER: 170", "No idea"])
    assert (total.metrics["accuracy"].value, total.unscored_samples) == (0.5, 1)
    assert [score.answer for score in scores] == ["17", "170", None]
    assert scores[2].metadata["verdict"] == "needs_manual_review"


def test_a_judge_rescues_and_its_failure_is_never_a_score(evaluate):
    invented = '{"span": "No idea", "extracted": "17"}'
    judge = build_mock_model('{"span": "Ann has 17 cats", "extracted": "17"}', invented, "Correct!")
    _, (rescued, deferred, failed) = evaluate(
        [AMBIGUOUS_REPLY, "No idea", "Hm"], model=judge, deferred=0
    )
    assert (rescued.value, rescued.metadata["route"], deferred.value) == ("C", "judge", 0)
    assert math.isnan(failed.value)
    assert failed.reason == "judge_error"
