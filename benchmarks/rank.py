"""Coverage, false winners, interval width and speed of `rank_systems`, beside ppi_py.

    pip install ppi-python
    python benchmarks/rank.py coverage|looks|width|speed [--data DIRECTORY] [--trials N]

DIRECTORY holds mind2web.jsonl.gz and hanna_systems.jsonl.gz (see docs/rank.md). Without it, only
simulated populations are used. Items are drawn from a population with replacement, so the true
score is the population's mean label.
"""

import argparse
import gzip
import json
import time
import tracemalloc
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import ndtri

import voirdire

Z = ndtri(0.975)


@dataclass(frozen=True)
class Population:
    labels: np.ndarray  # items by systems
    judges: np.ndarray  # items by systems by judges

    def draw_items(self, generator, count):
        indices = generator.integers(len(self.labels), size=count)
        return Population(self.labels[indices], self.judges[indices])

    def select_systems(self, indices):
        return Population(self.labels[:, indices], self.judges[:, indices])


def simulate_population(rates, error_rates, leniency=0.0, item_count=200_000):
    """Pass/fail labels with an item effect. Judges pass `leniency` of the last system's rows."""
    generator = np.random.default_rng(0)
    shape = (item_count, len(rates))
    quality = 0.8 * generator.normal(size=(item_count, 1)) + 0.6 * generator.normal(size=shape)
    labels = (quality < ndtri(rates)).astype(float)
    is_error = generator.random((*shape, len(error_rates))) < error_rates
    judges = np.abs(labels[..., None] - is_error)
    judges[generator.random(item_count) < leniency, -1] = 1
    return Population(labels, judges)


def load_population(path, item_column, label_columns):
    with gzip.open(path) as file:
        rows = sorted(map(json.loads, file), key=lambda row: (row[item_column], row["system"]))
    shape = (-1, len({row["system"] for row in rows}))
    judge_columns = [name for name in rows[0] if name.startswith("j_")]
    labels = np.array([[row[name] for name in label_columns] for row in rows]).mean(axis=1)
    judges = np.array([[row[name] for name in judge_columns] for row in rows], dtype=float)
    return Population(labels.reshape(shape), judges.reshape(*shape, len(judge_columns)))


def build_populations(data_directory):
    populations = {
        "favours one system": simulate_population([0.5, 0.5], [0.1], leniency=0.3),
        "pure noise": simulate_population([0.5, 0.55], [0.5]),
        "one good of four": simulate_population([0.5, 0.55], [0.1, 0.5, 0.5, 0.5]),
        "rare failures": simulate_population([0.95, 0.88], [0.03]),
    }
    if data_directory:
        mind2web = load_population(data_directory / "mind2web.jsonl.gz", "task_id", ["human"])
        raters = ["rater1", "rater2", "rater3"]
        hanna = load_population(data_directory / "hanna_systems.jsonl.gz", "prompt_id", raters)
        populations |= {
            "mind2web": mind2web,
            "hanna, 2 systems": hanna.select_systems([1, 4]),
            "hanna, 11 systems": hanna,
        }
    return populations


def build_table(sample):
    """Return an unlabelled table, ordered by item, and the arguments that name its columns."""
    item_count, system_count, judge_count = sample.judges.shape
    judges = {f"judge_{index}": sample.judges[..., index].ravel() for index in range(judge_count)}
    table = {
        "system": np.tile(np.arange(system_count), item_count),
        "item": np.repeat(np.arange(item_count), system_count),
        "label": np.full(sample.labels.size, np.nan),
    }
    return table | judges, {"judge_columns": list(judges)}


def add_labels(table, arguments, sample, count, design, seed):
    """Label `count` more rows: selected ones, or all the rows of the next (random) items."""
    labels = np.array(table["label"], dtype=float)
    if design == "selected":
        table = voirdire.select_rows_to_label(table, count=count, seed=seed, **arguments)
        indices = np.flatnonzero(table["selected"])
    else:
        indices = np.flatnonzero(np.isnan(labels))[:count]
    labels[indices] = sample.labels.ravel()[indices]
    return table | {"label": labels}


def rank_sample(sample, label_count, design, seed):
    table, arguments = build_table(sample)
    table = add_labels(table, arguments, sample, label_count, design, seed)
    return voirdire.rank_systems(table, **arguments)


def measure_coverage(populations, trial_count):
    print("population, labels, design: coverage of differences, of scores")
    generator = np.random.default_rng(1)
    for name, label_count, design in product(populations, (30, 200), ("random", "selected")):
        population = populations[name]
        means = population.labels.mean(axis=0)
        differences, scores = [], []
        for seed in range(trial_count):
            sample = population.draw_items(generator, 1000 // len(means))
            result = rank_sample(sample, label_count, design, seed)
            for pair in result.differences:
                expected = means[int(pair.system)] - means[int(pair.baseline)]
                differences.append(pair.difference.low <= expected <= pair.difference.high)
            for system, figures in result.systems.items():
                scores.append(figures.score.low <= means[int(system)] <= figures.score.high)
        print(f"{name}, {label_count}, {design}: {np.mean(differences):.1%}, {np.mean(scores):.1%}")


def measure_false_winners(_populations, trial_count):
    print("equal systems, 500 items, 10 looks: runs with a winner at any look")
    for system_count, design in product((2, 5), ("random", "selected")):
        generator = np.random.default_rng(2)
        population = simulate_population([0.5] * system_count, [0.1], leniency=0.3)
        winner_count = 0
        for seed in range(trial_count):
            sample = population.draw_items(generator, 500)
            table, arguments = build_table(sample)
            for _ in range(10):
                table = add_labels(table, arguments, sample, 15 * system_count, design, seed)
                differences = voirdire.rank_systems(table, **arguments).differences
                if any(pair.verdict != "undecided" for pair in differences):
                    winner_count += 1
                    break
        print(f"{system_count} systems, {design}: {winner_count / trial_count:.1%}")


def measure_width(populations, trial_count):
    from ppi_py import ppi_mean_ci

    print("2,000 items. Labels saved = (width of a z interval on labels alone / width)^2")
    print("population, labelled items: ppi_py on the best judge, random labels, selected labels")
    for name, count in product(populations, (30, 100)):
        if populations[name].labels.shape[1] != 2:
            continue
        generator, widths = np.random.default_rng(3), []
        for seed in range(trial_count):
            sample = populations[name].draw_items(generator, 2000)
            gains = (sample.labels[:, 1] - sample.labels[:, 0])[:count]
            intervals = []
            for design in ("random", "selected"):
                difference = rank_sample(sample, 2 * count, design, seed).differences[0].difference
                intervals.append((difference.low, difference.high))
            for judged in (sample.judges[:, 1] - sample.judges[:, 0]).T:
                bounds = ppi_mean_ci(gains, judged[:count], judged[count:], alpha=0.05)
                intervals.append(np.ravel(bounds))
            widths.append([2 * Z * gains.std(ddof=1) / count**0.5, *np.diff(intervals).ravel()])
        mean_widths = np.mean(widths, axis=0)
        _, random, selected, *ppi = (mean_widths[0] / mean_widths) ** 2
        print(f"{name}, {count}: {max(ppi):.2f}, {random:.2f}, {selected:.2f}")


def measure_speed(_populations, _trial_count):
    from ppi_py import ppi_mean_ci

    print("100 systems, 200 labelled items, all 4,950 pairs")
    for item_count in (100, 2500, 5000, 10_000):  # The first loads the modules.
        sample = simulate_population(np.linspace(0.3, 0.7, 100), [0.1], item_count=item_count)
        table, arguments = build_table(sample)
        table = add_labels(table, arguments, sample, 200 * 100, "random", 0)
        start = time.perf_counter()
        voirdire.rank_systems(table, **arguments)
        seconds = time.perf_counter() - start
        if item_count < 200:
            continue
        tracemalloc.start()
        voirdire.rank_systems(table, **arguments)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()

        start = time.perf_counter()
        labels, judged = sample.labels[:200].T.copy(), sample.judges[..., 0].T.copy()
        for first, second in zip(*np.tril_indices(100, -1), strict=True):
            gains = judged[first] - judged[second]
            ppi_mean_ci(labels[first] - labels[second], gains[:200], gains[200:], alpha=0.05)
        ppi_seconds = time.perf_counter() - start
        print(
            f"{item_count:,} items: {seconds:.2f} s, {megabytes:.0f} MB; ppi_py {ppi_seconds:.2f} s"
        )


MEASUREMENTS = {
    "coverage": measure_coverage,
    "looks": measure_false_winners,
    "width": measure_width,
    "speed": measure_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    options = parser.parse_args()
    MEASUREMENTS[options.measurement](build_populations(options.data), options.trials)
