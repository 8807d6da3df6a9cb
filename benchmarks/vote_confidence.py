"""Whether token probabilities help the adaptive vote, on a shootout run with `logprobs` on.

python benchmarks/vote_confidence.py RUN/transcripts.jsonl

A weighted vote (as in CISC, arXiv 2502.06233) gives each sample a weight that grows with its
confidence, scaled to a mean of 1, and stops at the same lead as ours. Power 0 is our own rule.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

from voirdire.patterns.vote import REQUIRED_LEAD
from voirdire.stats.paired import paired_difference
from voirdire.stats.rates import mean_rate

ORDERS = 200
POWERS = (0, 1, 3, 10)


def read_samples(transcript):
    """The replies of the run's largest vote."""
    votes = (transcript["arms"].get(name) for name in ("vote", "token_vote", "adaptive"))
    places = max((vote["replies"] for vote in votes if vote), key=len)
    return [transcript["replies"][place] for place in places]


def compute_separation(samples):
    """How often a right sample is more confident than a wrong one. Chance is a half."""
    right, wrong = (
        [each["confidence"] for each in samples if each.get("grade") == grade]
        for grade in ("right", "wrong")
    )
    pairs = [(a > b) + (a == b) / 2 for a in right for b in wrong]
    return fmean(pairs) if pairs else None


def run_weighted_vote(samples, weigh):
    """Its score, where no answer is 0 and a tie is a fair draw, and its calls."""
    weights, calls = Counter(), 0
    while calls < len(samples):
        sample, calls = samples[calls], calls + 1
        if sample["answer"] is not None:
            weights[sample["answer"], sample["grade"]] += weigh(sample)
        first, second, *_ = *sorted(weights.values(), reverse=True), 0, 0
        if first - second >= REQUIRED_LEAD or first - second > len(samples) - calls:
            break
    leaders = [grade == "right" for (_, grade), weight in weights.items() if weight == first]
    return fmean(leaders or [0]), calls


def replay_votes(questions, power):
    """Each question's mean score, and the mean calls. Every power sees the same orders."""
    rng = random.Random(0)
    usual = fmean(s["confidence"] ** power for q in questions for s in q if "confidence" in s)
    runs = [
        [
            run_weighted_vote(
                rng.sample(samples, len(samples)), lambda s: s["confidence"] ** power / usual
            )
            for _ in range(ORDERS)
        ]
        for samples in questions
    ]
    scores = [fmean(score for score, _ in each) for each in runs]
    return scores, fmean(calls for each in runs for _, calls in each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcripts", type=Path)
    lines = parser.parse_args().transcripts.read_text("utf-8").split("\n")
    questions = [read_samples(json.loads(line)) for line in lines if line]
    mixed = [share for share in map(compute_separation, questions) if share is not None]
    print(f"A right sample is the more confident: {mean_rate(mixed)}")
    plain, _ = replay_votes(questions, 0)
    for power in POWERS:
        scores, calls = replay_votes(questions, power)
        gain = paired_difference(scores, plain)
        print(f"power {power:2}: {calls:.2f} calls, {fmean(scores):.1%} right, {gain}")


if __name__ == "__main__":
    main()
