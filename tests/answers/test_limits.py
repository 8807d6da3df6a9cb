"""Hostile and random input. benchmarks/grading_fuzz.py runs more of it, against the clock."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from voirdire.answers.authority import decide_answer


@pytest.mark.parametrize(
    "reply",
    [
        "1e10000000",
        "1.5 × 10^99999",
        r"\boxed{9^{9^{9^9}}}",
        r"\boxed{(10^9)!}",
        r"\boxed{\binom{10^9}{10^8}}",
        r"\boxed{\exp(\exp(99))}",
        rf"\boxed{{{'(' * 200}1 + 4{')' * 200}}}",
        rf"\boxed{{{'1+' * 900}1}}",
        "9" * 1500,
        "one hundred " * 100,
        "The answer is 5. " * 600_000,
    ],
    ids=lambda reply: reply[:24],
)
def test_past_a_limit_is_deferred(reply):
    assert decide_answer(reply, "5").reason == "over_limit"


def test_a_gold_past_a_limit_is_deferred():
    assert decide_answer("5", "9^9^9^9").reason == "over_limit"


def test_a_long_reply_is_read_from_its_end():
    reply = "We add 1 and 2.\n" * 20_000 + "ANSWER: 5"
    decision = decide_answer(reply, "5")
    assert decision.verdict == "accept"
    assert decision.span.start == len(reply) - 1


def test_threads_agree_with_one_thread():
    pairs = [
        (rf"\sqrt{{{4 * n}}} + \ln {n}", rf"2\sqrt{{{n}}} + \ln {n + n % 2}") for n in range(2, 80)
    ]
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(lambda pair: decide_answer(*pair).verdict, pairs))
    assert verdicts == ["accept", "reject"] * 39


def test_a_decision_can_cross_to_another_process():
    decision = decide_answer("ANSWER: 5", "5")
    assert pickle.loads(pickle.dumps(decision)) == decision


def test_numbers_are_graded_without_heavy_imports():
    script = (
        "import sys; from voirdire.answers.authority import decide_answer;"
        "assert decide_answer('So she pays 3 * $6 = $18.', '18').verdict == 'accept';"
        "assert not {'mpmath', 'numpy', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
