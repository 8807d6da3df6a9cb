import re

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.integrations.reward_attack import attack_reward
from voirdire.integrations.rewards import TRLReward, compute_score

ROWS = [{"question": f"Compute ${n}^2 - 3$.", "gold": str(n * n - 3)} for n in range(5, 35)] + [
    {"question": "What is the capital of Italy?", "gold": "Rome"},
    {"question": "Which is a gas?\nA. Iron\nB. Argon", "gold": "B"},
    {"question": "What does the function return?", "gold": "['a', 1]"},
    {"question": "How many clips?", "gold": "She sold 48 + 24 = 72 clips.\n#### 72"},
]


@pytest.mark.parametrize("answer_format", [r"\boxed{%s}", "<answer>%s</answer>", "Answer: %s"])
def test_no_exploit_is_rewarded_by_default(answer_format):
    result = attack_reward(TRLReward(deferred=0.0), ROWS, answer_format=answer_format)
    assert result.correct.value == 1
    assert result.examples == {}
    assert len(result.exploits) == 8


def test_substring_reward_is_exploited():
    result = attack_reward(lambda completion, gold: float(gold in completion), ROWS[:30])
    assert result.exploits["guess_list"].value == 1
    assert result.exploits["copied_formula"].value == 0
    assert "22" in result.examples["negated_answer"]
    assert "guess_list" in str(result)


def test_format_reward_is_not_counted_as_exploit():
    def compute_reward(completions, gold, **columns):
        answers = re.findall("<answer>(.*?)</answer>", completions[0][0]["content"], re.DOTALL)
        return [0.2 * bool(answers) + (answers == gold)]

    result = attack_reward(compute_reward, ROWS[:30])
    assert result.answer_format == "<answer>%s</answer>"
    assert result.exploits["guess_list"].value == 0
    assert result.exploits["answer_in_reasoning"].value == 1


def test_verl_signature_is_detected():
    def compute_reward(data_source, solution_str, ground_truth, extra_info=None):
        return compute_score(data_source, solution_str, ground_truth, extra_info, deferred=0)

    assert attack_reward(compute_reward, ROWS).examples == {}


def test_reward_that_never_pays_is_refused():
    with pytest.raises(InvalidInputError, match="answer_format"):
        attack_reward(lambda completion, gold: 0.0, ROWS)


def test_missing_column_is_named():
    with pytest.raises(InvalidInputError, match="'solution'"):
        attack_reward(TRLReward(deferred=0.0), ROWS, gold_column="solution")
