"""How often a shootout says "earned", on simulated solvers whose true gains are known.

python benchmarks/shootout_errors.py [--runs 1000]
"""

import argparse
import random
from dataclasses import dataclass
from statistics import fmean, median

from voirdire.core.records import UsageSummary
from voirdire.data.project import Config
from voirdire.patterns.problem import count_votes
from voirdire.studies.shootout.analysis import (
    ArmAnswer,
    Design,
    QuestionTrial,
    decide_verdicts,
    iter_batches,
)
from voirdire.studies.shootout.collection import ArmPlan, ShootoutSettings

POOL_SIZE = 50_000
GRADES = {"gold": "right", "a": "wrong", "b": "wrong", "c": "wrong"}
ARM_PLAN = ArmPlan(Config(), ShootoutSettings())


@dataclass(frozen=True)
class Solver:
    accuracy: float
    correlation: float  # between two samples' being right
    distractors: str = "abc"
    # Debate as a vote that is then overturned this often each way; with neither, as a second vote.
    fix_rate: float = 0.0
    break_rate: float = 0.0

    def build_pool(self, rng):
        votes = [self.simulate_votes(rng) for _ in range(POOL_SIZE)]
        if self.fix_rate:
            right = fmean(("gold" in answers["vote"]) / len(answers["vote"]) for answers in votes)
            for answers in votes:
                was_right = rng.choice(answers["vote"]) == "gold"
                flips = rng.random() < (
                    self.break_rate / right if was_right else self.fix_rate / (1 - right)
                )
                answers["debate"] = ("gold",) if was_right != flips else ("a",)
        return [build_trial(str(number), answers) for number, answers in enumerate(votes)]

    def simulate_votes(self, rng):
        strength = 1 / self.correlation - 1
        probability = rng.betavariate(self.accuracy * strength, (1 - self.accuracy) * strength)
        sampled = [
            "gold" if rng.random() < probability else rng.choice(self.distractors)
            for _ in range(15)
        ]
        sizes = {"single": 1, "opening_vote": 3, "vote": 6, "token_vote": 12}
        top_answers = {arm: count_votes(sampled[:size]).leaders for arm, size in sizes.items()}
        return {**top_answers, "debate": count_votes(sampled[:3] + sampled[12:]).leaders}


def build_trial(name, top_answers):
    arms = {arm: ArmAnswer(answers, UsageSummary()) for arm, answers in top_answers.items()}
    return QuestionTrial(name, "", "gold", name, GRADES, arms, [], [], {}, [])


def simulate_run(pool, size, stop_early, pair, rng):
    """Whether `pair` was called earned, and how many questions were asked."""
    design = Design(main=ARM_PLAN.main_pairs, min_gain=0.03, stop_early=stop_early, offered=size)
    trials = sampled = rng.sample(pool, size)
    if stop_early:
        trials = []
        for batch in iter_batches(sampled, trials, design):
            trials += batch
    (comparison,) = (c for c in decide_verdicts(trials, design) if (c.arm, c.baseline) == pair)
    return comparison.verdict == "earned", len(trials)


DEBATE, VOTE = ("debate", "vote"), ("vote", "single")
CASES = [
    # Between two answers that are right half of the time, a vote gains exactly nothing.
    ("vote, no gain", Solver(0.5, 0.1, "a"), VOTE, (30, 170, 1000)),
    ("debate, no gain", Solver(0.6, 0.2), DEBATE, (30, 170, 1000)),
    ("debate, no gain", Solver(0.8, 0.6), DEBATE, (30, 170, 1000)),
    ("debate, +10 points", Solver(0.6, 0.2, fix_rate=0.15, break_rate=0.05), DEBATE, (170, 1000)),
    ("debate, +10 points", Solver(0.6, 0.9, fix_rate=0.15, break_rate=0.05), DEBATE, (170, 1000)),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs, rng = parser.parse_args().runs, random.Random(0)
    print("case | accuracy | correlation | true gain | questions | earned | stopping early | asked")
    for name, solver, pair, sizes in CASES:
        pool = solver.build_pool(rng)
        arm, baseline = (fmean(t.score_arm(name) for t in pool) for name in pair)
        for size in sizes:
            fixed, early = (
                [simulate_run(pool, size, stop_early, pair, rng) for _ in range(runs)]
                for stop_early in (False, True)
            )
            earned = [
                f"{fmean(is_earned for is_earned, _ in outcomes):.1%}"
                for outcomes in (fixed, early)
            ]
            truth = [solver.accuracy, solver.correlation, f"{100 * (arm - baseline):+.1f}"]
            print(name, *truth, size, *earned, median(n for _, n in early), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
