"""Replay recorded samples through the adaptive vote and through Adaptive-Consistency's Beta rule.

python benchmarks/adaptive_vote.py [--cap 40] [--orders 300] FILE ...

Each FILE holds rows with `gold` and `samples`. Winners are counted and graded as they were
recorded, so that only the stopping rules differ.
Every rule sees the same shuffles; a tie scores a fair draw.
"""

import argparse
import random
from collections import Counter
from functools import cache, partial
from math import comb
from pathlib import Path
from statistics import fmean

from voirdire.data.records import read_recorded_samples
from voirdire.patterns.vote import should_stop


@cache
def compute_lead_probability(first, second):
    """P(p > 1/2) for p ~ Beta(first + 1, second + 1), as a binomial tail."""
    n = first + second + 1
    return sum(comb(n, k) for k in range(first + 1)) / 2**n


def should_stop_by_beta_rule(answers, cap):
    """Aggarwal and others, arXiv 2305.11860, at their default confidence."""
    counts = Counter(answer for answer in answers if answer is not None)
    first, second, *_ = *sorted(counts.values(), reverse=True), 0, 0
    return len(answers) >= cap or compute_lead_probability(first, second) >= 0.95


RULES = {
    "beta": should_stop_by_beta_rule,
    "ours": should_stop,
    "eager": partial(should_stop, eager=True),
}


def score(answers, gold):
    counts = Counter(answer for answer in answers if answer is not None)
    leaders = [answer for answer, count in counts.items() if count == max(counts.values())]
    return (gold in leaders) / len(leaders) if leaders else 0.0


def replay(row, cap, orders, rng):
    """For each rule, its mean calls and the points that it loses against the full vote."""
    samples, gold = [sample or None for sample in row.samples], row.gold[0]
    cap = min(cap, len(samples))
    seen = {name: [] for name in RULES}
    for _ in range(orders if len(set(samples)) > 1 else 1):
        drawn = rng.sample(samples, cap)
        full = score(drawn, gold)
        for name, stops in RULES.items():
            calls = next(n for n in range(1, cap + 1) if stops(drawn[:n], cap))
            seen[name].append((calls, 100 * (full - score(drawn[:calls], gold))))
    return {name: means(runs) for name, runs in seen.items()}


def means(pairs):
    return tuple(map(fmean, zip(*pairs, strict=True)))


def averaged(results):
    return {name: means([each[name] for each in results]) for name in RULES}


def show(label, result):
    cells = [
        f"{calls:5.2f} calls ({result['beta'][0] / calls:.2f}x), loses {loss:5.2f}"
        for calls, loss in result.values()
    ]
    print(f"{label:14}", *cells, sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cap", type=int, default=40)
    parser.add_argument("--orders", type=int, default=300)
    given, rng = parser.parse_args(), random.Random(0)
    print(f"{'':14}", *(f"{name:32}" for name in RULES), sep=" | ")
    sets = []
    for file in given.files:
        rows = read_recorded_samples(file)
        sets.append(averaged([replay(row, given.cap, given.orders, rng) for row in rows]))
        show(file.name.partition(".")[0], sets[-1])
    show("mean", averaged(sets))


if __name__ == "__main__":
    main()
