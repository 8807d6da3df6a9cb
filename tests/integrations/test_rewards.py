"""The calls are shaped as TRL 1.21 and verl 0.10 make them."""

import pickle

import numpy as np
import pytest

from voirdire import InvalidInputError
from voirdire.integrations.rewards import TRLReward, compute_score

REPLIES = [r"\boxed{0.5}", "ANSWER: 2", "I give up"]


def call_like_trl(reward, completions, **columns):
    prompts = [[{"role": "user", "content": "What is one half?"}]] * len(completions)
    ids = [[0]] * len(completions)
    return reward(
        prompts=prompts, completions=completions, completion_ids=ids, trainer_state=None, **columns
    )


@pytest.mark.parametrize("deferred", [None, 0.0, -0.5])
def test_deferral_gets_the_configured_reward(deferred):
    assert call_like_trl(TRLReward(deferred=deferred), REPLIES, gold=["1/2"] * 3) == [
        1,
        0,
        deferred,
    ]


def test_deferred_reward_has_no_default():
    with pytest.raises(TypeError, match="deferred"):
        TRLReward()
    with pytest.raises(TypeError, match="deferred"):
        compute_score("set", "1", "1")
    with pytest.raises(InvalidInputError, match="cannot be None"):
        compute_score("set", "1", "1", deferred=None)


def test_in_a_conversation_the_last_words_of_the_assistant_count():
    call = {"role": "assistant", "tool_calls": [{}]}
    tool = {"role": "tool", "content": "0.5"}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Answer: 0.5"}]}
    completions = [[call, tool, answer], [call, tool]]
    assert call_like_trl(TRLReward(deferred=-1), completions, gold=["1/2"] * 2) == [1, -1]


def test_a_row_of_another_task_is_left_alone_and_deferrals_are_logged():
    logged = {}
    reward = TRLReward(deferred=0, gold_column="solution")
    golds = ["1/2", None, "1/2"]
    assert call_like_trl(reward, REPLIES, solution=golds, log_metric=logged.__setitem__) == [
        1,
        None,
        0,
    ]
    assert logged == {"voirdire/deferred": 1 / 3}


def test_a_missing_column_is_named():
    with pytest.raises(InvalidInputError, match=r"no column 'gold'\. Did you mean 'golds'"):
        call_like_trl(TRLReward(deferred=0), REPLIES, golds=["1"] * 3)


def test_the_reward_has_a_name_and_travels_to_workers():
    reward = pickle.loads(pickle.dumps(TRLReward(deferred=0, tolerance="0.1")))
    assert reward.__name__ == "voirdire"
    assert reward(completions=["0.55"], gold=["1/2"]) == [1]


def test_verl_gets_a_score_and_figures_to_log():
    scores = [
        compute_score(
            data_source="set",
            solution_str=reply,
            ground_truth=np.array(["1/2"]),
            extra_info={"question": "What is one half?", "num_turns": None},
            deferred=0.25,
            rejected=-1,
        )
        for reply in REPLIES
    ]
    assert scores == [
        {"score": 1, "acc": 1, "deferred": 0},
        {"score": -1, "acc": 0, "deferred": 0},
        {"score": 0.25, "acc": 0, "deferred": 1},
    ]


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("B and also D", "B"),
        ("B, plus option D", "B"),
        ("Paris, Rome", "Paris"),
        ("12 less than the total", "12"),
        ("12...", "12"),
    ],
)
def test_an_answer_that_continues_past_the_gold_is_not_rewarded(answer, gold):
    completions = [f"<answer>{answer}</answer>", f"<answer>{gold}</answer>"]
    assert call_like_trl(TRLReward(deferred=0.0), completions, gold=[gold] * 2) == [0, 1]
