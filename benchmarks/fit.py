"""Accuracy and honesty of `fit_judge`, beside scikit-learn's logistic regression.

    python benchmarks/fit.py accuracy|shuffled|cascade --data DIRECTORY [--trials N]

DIRECTORY holds llmbar_panel, nq301, mind2web and hanna_systems as .jsonl.gz. Each trial fits on
200 random rows (300 for a cascade), and tests on the rows of other clusters.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import voirdire


def simulate_table(generator, noises, missing_share=0.0, row_count=3000):
    """Overconfident probabilities of judges with a shared error, and their own of size `noises`."""
    quality = generator.normal(size=(row_count, 1))
    errors = 0.25 * generator.normal(size=(row_count, 1))
    errors = errors + generator.normal(size=(row_count, len(noises))) * noises
    ratings = expit(3 * (quality + errors))
    ratings[generator.random(ratings.shape) < missing_share] = np.nan
    labels = quality[:, 0] + 0.6 * generator.normal(size=row_count) > 0
    table = pd.DataFrame(ratings).add_prefix("j_")
    return table.assign(label=labels.astype(int), task_id=range(row_count))


def load_tables(directory):
    """Return tables with the columns `label` (0 or 1), `task_id` and `j_*`."""

    def read_set(name):
        return pd.read_json(directory / f"{name}.jsonl.gz", lines=True)

    panel, nq, web, hanna = map(read_set, ["llmbar_panel", "nq301", "mind2web", "hanna_systems"])
    picks = panel.filter(regex="^(j_|swap_|human)").apply(lambda c: c.map({"A": 1, "B": 0}))
    picks = picks.assign(label=picks["human"], task_id=panel["id"])
    coherent = hanna[["rater1", "rater2", "rater3"]].mean(axis=1) > 3
    tables = {
        "LLMBar, 65 judges": picks,
        "LLMBar, both orders": picks.rename(columns=lambda name: name.replace("swap_", "j_swap_")),
        "NQ301": nq.rename(columns={"gpt4": "j_gpt4", "bem": "j_bem", "group": "task_id"}),
        "Mind2Web": web.assign(label=web["human"]),
        "HANNA": hanna.assign(label=coherent, task_id=hanna["prompt_id"]),
        "Simulated, 15% missing": simulate_table(
            np.random.default_rng(0), np.linspace(0.5, 2, 12), 0.15, 1000
        ),
    }
    return {
        name: table.filter(regex="^(j_|label$|task_id$)").astype({"label": int})
        for name, table in tables.items()
    }


def split_table(table, generator, count):
    tasks = generator.permutation(table["task_id"].unique())
    is_training = table["task_id"].isin(tasks[: round(len(tasks) * count / len(table))])
    return table[is_training], table[~is_training]


def fit_table(table, **options):
    return voirdire.fit_judge(table, judge_columns=list(table.filter(regex="^j_")), **options)


def score_verdicts(table, judge):
    """Return 1 for a pass, 0 for a fail, and NaN otherwise."""
    verdicts = voirdire.score_table(table, judge=judge).to_dataframe()["verdict"]
    return verdicts.map({"pass": 1, "fail": 0})


def measure_accuracy(tables, trial_count):
    print("set: on new rows, the best judge, scikit-learn, auto; auto's reported accuracy")
    generator = np.random.default_rng(1)
    for name, table in tables.items():
        accuracies = []
        for _ in range(trial_count):
            train, test = split_table(table, generator, 200)
            result = fit_table(train)
            ratings, means = table.filter(regex="^j_"), train.filter(regex="^j_").mean()
            imputed = ratings.fillna(means)
            reference = LogisticRegression(max_iter=1000)
            reference.fit(imputed.loc[train.index], train["label"])
            best = test[result.baseline]
            best_passes = best >= (4 if ratings.max(axis=None) > 1 else 0.5)
            accuracies.append(
                [
                    ((best_passes == test["label"]) & best.notna()).mean(),
                    reference.score(imputed.loc[test.index], test["label"]),
                    (score_verdicts(test, result.judge) == test["label"]).mean(),
                    result.held_out_accuracy.value,
                ]
            )
        print(f"{name}:", *(f"{value:.1%}" for value in np.mean(accuracies, axis=0)))


def measure_false_gains(tables, trial_count):
    print("set: runs that claim a gain on shuffled labels")
    generator = np.random.default_rng(2)
    for name in ("NQ301", "HANNA", "Simulated, 15% missing"):
        samples = (split_table(tables[name], generator, 200)[0] for _ in range(trial_count))
        shuffled = (s.assign(label=generator.permutation(s["label"])) for s in samples)
        print(f"{name}: {np.mean([fit_table(s).verdict == 'better' for s in shuffled]):.1%}")


def measure_cascade(_tables, trial_count):
    print("simulated judges costing 1, 3 and 30, asked for 80% agreement at 90% confidence")
    generator, outcomes = np.random.default_rng(3), []
    for _ in range(trial_count):
        train, test = split_table(simulate_table(generator, [0.6, 0.5, 0.3]), generator, 300)
        result = fit_table(train, min_agreement=0.8, costs={"j_0": 1, "j_1": 3, "j_2": 30})
        verdicts = score_verdicts(test, result.judge).dropna()
        agreement = (verdicts == test["label"][verdicts.index]).mean()
        outcomes.append([not agreement < 0.8, len(verdicts) / len(test), result.cost_per_item])
    print("met in {:.1%} of runs; decides {:.1%}; costs {:.1f}".format(*np.mean(outcomes, axis=0)))


MEASUREMENTS = {
    "accuracy": measure_accuracy,
    "shuffled": measure_false_gains,
    "cascade": measure_cascade,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    MEASUREMENTS[options.measurement](load_tables(options.data), options.trials)
