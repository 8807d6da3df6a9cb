"""Hold `agree` against other libraries, and its corrected rate against hidden labels.

python benchmarks/coverage_on_labels.py DIRECTORY

DIRECTORY holds three tables, whose sources docs/agree.md names: nq301.jsonl.gz (label, gpt4, bem),
llmbar.jsonl.gz (label, and under judges each model's picks in both orders) and hanna.jsonl.gz
(id, rater1, rater2, chatgpt).
"""

import argparse
from math import floor
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

from sklearn.metrics import cohen_kappa_score, recall_score
from statsmodels.stats.proportion import proportion_confint

import voirdire

SETS = [
    ("nq301", {"judge_column": "gpt4"}),
    ("nq301", {"judge_column": "bem"}),
    ("llmbar", {"judge_column": "judges.GPT-4"}),
    ("llmbar", {"judge_column": "judges.ChatGPT"}),
    ("hanna", {"judge_column": "chatgpt", "label_column": "rater1"}),
    ("hanna", {"judge_column": "rater2", "label_column": "rater1"}),
]


def compute_largest_gap(ours) -> float:
    table = ours.table
    both = [pair for pair in zip(table.labels, table.judge, strict=True) if None not in pair]
    nearest = [[floor(rating + 0.5) for rating in column] for column in zip(*both, strict=True)]
    passed = [
        [rating >= table.scale.pass_from for rating in column] for column in zip(*both, strict=True)
    ]
    pairs = [
        (ours.kappa, cohen_kappa_score(*nearest)),
        (ours.sensitivity.value, recall_score(*passed, pos_label=True)),
        (ours.specificity.value, recall_score(*passed, pos_label=False)),
    ]
    if ours.weighted_kappa and all(rating == int(rating) for pair in both for rating in pair):
        pairs += [
            (ours.weighted_kappa.value, cohen_kappa_score(*nearest, weights="quadratic")),
            (ours.linear_kappa.value, cohen_kappa_score(*nearest, weights="linear")),
        ]
    if table.clusters is None:  # statsmodels takes rows to be independent
        for rate in (ours.sensitivity, ours.specificity):
            theirs = proportion_confint(rate.count, rate.n, method="wilson")
            pairs += zip((rate.low, rate.high), theirs, strict=True)
    return max(abs(mine - other) for mine, other in pairs)


def measure_coverage(table, labels: int, draws: int) -> str:
    truth, rng, results = fmean(table.labels), Random(0), []
    for _ in range(draws):
        kept = set(rng.sample(range(len(table.ids)), labels))
        few = [label if row in kept else None for row, label in enumerate(table.labels)]
        result = voirdire.agree({"judge": table.judge, "label": few})
        results.append((result.pass_rate, result.label_pass_rate))
    widths = [(c.high - c.low, alone.high - alone.low) for c, alone in results]
    corrected, alone = map(fmean, zip(*widths, strict=True))
    return (
        f"width {corrected:.3f} against {alone:.3f} from {labels} labels alone; "
        f"narrower in {fmean(a < b for a, b in widths):.1%} of draws; "
        f"holds the rate of all labels in {fmean(c.low <= truth <= c.high for c, _ in results):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    for name, columns in SETS:
        with TemporaryDirectory() as output_directory:
            path = options.directory / f"{name}.jsonl.gz"
            ours = voirdire.agree(path, **columns, out=output_directory, save=False)
        print(f"{name} {columns['judge_column']}: n {ours.n}, unscored {ours.unscored}, ", end="")
        print(f"kappa {ours.kappa_interval}, largest gap {compute_largest_gap(ours):.0e}")
        if name == "nq301":
            print(" ", measure_coverage(ours.table, 100, options.draws))


if __name__ == "__main__":
    main()
