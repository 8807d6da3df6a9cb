"""Simulate known truths and count how often each interval and verdict is right.

python benchmarks/coverage_and_power.py [--trials 1000] [SECTION ...]
"""

import argparse
from itertools import product

import numpy as np

from voirdire.stats.agreement import ConfusionMatrix, compute_alpha, compute_kappa
from voirdire.stats.corrected import estimate_ppi_rate, estimate_rogan_gladen_rate
from voirdire.stats.paired import decide_directions, paired_difference, verdicts
from voirdire.stats.rates import mean_rate, rate
from voirdire.stats.sequential import EarlyStop

RATES = (0.05, 0.2, 0.5, 0.8, 0.95)
TRUTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
JUDGES = ((0.7, 0.7), (0.9, 0.6), (0.9, 0.9), (0.98, 0.95))  # sensitivity, specificity
LABELS = (30, 60, 100, 300)


def build_grid(*axes):
    return list(product(*axes))


def has_coverage(estimate, truth) -> bool:
    """An undefined estimate claims nothing, but it is counted as a miss."""
    return estimate.value is not None and estimate.low <= truth <= estimate.high


def simulate_judge(rng, truth, sensitivity, specificity):
    return rng.random(len(truth)) < np.where(truth, sensitivity, 1 - specificity)


def simulate_pairs(rng, n, gain, discordant):
    draw = rng.random(n)
    wins = draw < (discordant + gain) / 2
    return wins.tolist(), (~wins & (draw < discordant)).tolist()


def check_rate(rng, p, n):
    return has_coverage(rate(int(rng.binomial(n, p)), n), p)


def check_clustered_rate(rng, p, drafts, correlation):
    sizes = rng.integers(5, 21, drafts)
    strength = 1 / correlation - 1
    chances = np.repeat(rng.beta(p * strength, (1 - p) * strength, drafts), sizes)
    outcomes = rng.random(len(chances)) < chances
    clusters = np.repeat(np.arange(drafts), sizes)
    return has_coverage(mean_rate(outcomes.tolist(), clusters=clusters.tolist()), p)


def check_paired_pass_fail(rng, n, gain, discordant):
    return has_coverage(paired_difference(*simulate_pairs(rng, n, gain, discordant)), gain)


def simulate_scores(rng, n, arm, baseline):
    """The share of four criteria met."""
    return (rng.binomial(4, arm, n) / 4).tolist(), (rng.binomial(4, baseline, n) / 4).tolist()


def check_paired_scores(rng, n, arm, baseline):
    return has_coverage(paired_difference(*simulate_scores(rng, n, arm, baseline)), arm - baseline)


def check_ppi(rng, p, judge, labels, unlabelled):
    truth = rng.random(labels + unlabelled) < p
    known = np.where(np.arange(len(truth)) < labels, truth, np.nan)
    return has_coverage(estimate_ppi_rate(simulate_judge(rng, truth, *judge), known).rate, p)


def check_rogan_gladen(rng, p, judge, labels, unlabelled):
    sensitivity, specificity = judge
    passing, each = p * sensitivity + (1 - p) * (1 - specificity), labels // 2
    corrected = estimate_rogan_gladen_rate(
        rate(int(rng.binomial(unlabelled, passing)), unlabelled),
        sensitivity=rate(int(rng.binomial(each, sensitivity)), each),
        specificity=rate(int(rng.binomial(each, specificity)), each),
    )
    return has_coverage(corrected.rate, p)


def check_kappa(rng, p, judge, n):
    sensitivity, specificity = judge
    errs = p * (1 - sensitivity) + (1 - p) * (1 - specificity)
    passing = p * sensitivity + (1 - p) * (1 - specificity)
    true_kappa = 1 - errs / (p * (1 - passing) + (1 - p) * passing)
    truth = rng.random(n) < p
    return has_coverage(compute_kappa(truth, simulate_judge(rng, truth, *judge)), true_kappa)


def check_level_agreement(rng, statistic, true_value, n):
    """Three raters who each give the true level, or else a level at random."""
    sees = rng.random((n, 3)) < true_value**0.5
    levels = np.where(sees, rng.integers(1, 6, (n, 1)), rng.integers(1, 6, (n, 3)))
    if statistic == "alpha":
        return has_coverage(compute_alpha(levels, level="interval"), true_value)
    return has_coverage(compute_kappa(levels[:, 0], levels[:, 1], weights="quadratic"), true_value)


def simulate_clustered_judge(rng, cluster_count, size):
    """Half of the rows truly pass. Both the truth and the judge's error rate vary by cluster."""
    clusters = np.repeat(np.arange(cluster_count), size)
    truth = (rng.random(cluster_count) < 0.5)[clusters] ^ (rng.random(len(clusters)) < 0.1)
    is_error = rng.random(len(clusters)) < rng.beta(0.5, 4.5, cluster_count)[clusters]
    return truth, truth ^ is_error, clusters


def check_clustered_interval(rng, statistic, cluster_count, size):
    truth, judge, clusters = simulate_clustered_judge(rng, cluster_count, size)
    if statistic == "PPI++":
        labels = np.where(rng.random(len(truth)) < 0.3, truth, np.nan)
        return has_coverage(estimate_ppi_rate(judge, labels, clusters=clusters).rate, 0.5)
    matrix = ConfusionMatrix(truth, judge, positive=True, clusters=clusters)
    return has_coverage(getattr(matrix, statistic), {"sensitivity": 0.9, "kappa": 0.8}[statistic])


def check_near_perfect_kappa(rng, error_rate, n):
    """On ten levels, a judge that is one level high or low at `error_rate`."""
    labels = rng.integers(1, 11, n)
    judge = labels + (rng.random(n) < error_rate) * rng.choice([-1, 1], n)
    true_kappa = 1 - error_rate / (2 * np.arange(10).var() + error_rate)
    return has_coverage(compute_kappa(labels, judge, weights="quadratic"), true_kappa)


def check_mixed_errors(rng, n):
    """On five levels, a judge that is at most one level off, but guesses in 5% of the rows."""
    labels = rng.integers(1, 6, n)
    judge = np.where(rng.random(n) < 0.05, rng.integers(1, 6, n), labels + rng.integers(-1, 2, n))
    disagreement, chance = 0.05 * 4 + 0.95 * 2 / 3, 4 + 0.95 * 2 / 3
    return has_coverage(
        compute_kappa(labels, judge, weights="quadratic"), 1 - disagreement / chance
    )


def detect_any_direction(rng, n, comparison_count):
    family = {
        k: paired_difference(*simulate_pairs(rng, n, 0, 0.5)) for k in range(comparison_count)
    }
    return set(decide_directions(family).values()) != {"undecided"}


def is_earned(arm, baseline):
    return verdicts({0: paired_difference(arm, baseline)})[0].verdict == "earned"


def detect_pass_fail_gain(rng, n, gain, discordant):
    return is_earned(*simulate_pairs(rng, n, gain, discordant))


def detect_score_gain(rng, n, arm, baseline):
    return is_earned(*simulate_scores(rng, n, arm, baseline))


def detect_skewed_gain(rng, n, baseline):
    """No gain on average: the arm is usually perfect and sometimes worthless."""
    return is_earned((rng.random(n) < baseline).tolist(), [baseline] * n)


def detect_gain_sequentially(rng, n, gain, discordant):
    arm, baseline = simulate_pairs(rng, n, gain, discordant)
    test = EarlyStop()
    for pair in zip(arm, baseline, strict=True):
        test.add_pair(*pair)
    return test.verdict == "earned" if test.is_decided else is_earned(arm, baseline)


SECTIONS = {
    "covers: rate": (check_rate, build_grid(RATES, (5, 10, 20, 50, 200))),
    "covers: clustered rate": (
        check_clustered_rate,
        build_grid(RATES, (2, 5, 10, 30), (0.1, 0.5, 0.9)),
    ),
    "covers: paired pass/fail": (
        check_paired_pass_fail,
        build_grid((8, 20, 60, 200), (0, 0.1), (0.1, 0.2, 0.5)),
    ),
    "covers: paired scores": (
        check_paired_scores,
        build_grid((8, 20, 60), (0.5, 0.9), (0.2, 0.5, 0.9)),
    ),
    "covers: PPI++": (check_ppi, build_grid(TRUTHS, JUDGES, LABELS, (300, 3000))),
    "covers: Rogan-Gladen": (check_rogan_gladen, build_grid(TRUTHS, JUDGES, LABELS, (300, 3000))),
    "covers: kappa": (check_kappa, build_grid(TRUTHS, JUDGES, LABELS)),
    "covers: levels": (
        check_level_agreement,
        build_grid(("kappa", "alpha"), (0.1, 0.5, 0.9), LABELS),
    ),
    "covers: clustered judge": (
        check_clustered_interval,
        build_grid(("sensitivity", "kappa", "PPI++"), (10, 30, 100), (5, 20)),
    ),
    "covers: near-perfect kappa": (check_near_perfect_kappa, build_grid((0.1, 0.6), LABELS)),
    "stress: close judge with rare gross errors": (check_mixed_errors, build_grid(LABELS)),
    "false alarm: family": (detect_any_direction, build_grid((20, 60), (3, 10))),
    "false alarm: pass/fail": (
        detect_pass_fail_gain,
        build_grid((8, 20, 60, 200), [0], (0.2, 0.5, 1)),
    ),
    "false alarm: scores": (
        detect_score_gain,
        [(n, p, p) for n in (8, 20, 60) for p in (0.5, 0.9)],
    ),
    "false alarm: lopsided": (detect_skewed_gain, build_grid((8, 20, 60), (0.5, 0.75, 0.9))),
    "false alarm: peeking": (detect_gain_sequentially, build_grid((60, 600), [0], (0.2, 0.5))),
    "finds: 10 points on 170": (detect_pass_fail_gain, [(170, 0.1, 0.2)]),
    "finds: 10 points on 170, peeking": (detect_gain_sequentially, [(170, 0.1, 0.2)]),
    "finds: 5 points on 660": (detect_pass_fail_gain, [(660, 0.05, 0.2)]),
    "finds: 3 points on 1,800": (detect_pass_fail_gain, [(1800, 0.03, 0.2)]),
    "finds: 30% to 90% of criteria on 8": (detect_score_gain, [(8, 0.9, 0.3)]),
}


def simulate(section: str, trials: int) -> dict[tuple, float]:
    """The share of trials that came out true, in each cell of the section's grid."""
    trial, cells = SECTIONS[section]
    rng = np.random.default_rng(0)
    return {cell: sum(trial(rng, *cell) for _ in range(trials)) / trials for cell in cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="words from the names of sections to run")
    parser.add_argument("--trials", type=int, default=1000, help="in each cell")
    options = parser.parse_args()
    for name in SECTIONS:
        if options.sections and not any(word in name for word in options.sections):
            continue
        shares = simulate(name, options.trials)
        worst = (max if name.startswith("false") else min)(shares, key=shares.get)
        mean = sum(shares.values()) / len(shares)
        print(f"{name:36} mean {mean:6.1%}   worst {shares[worst]:6.1%} at {worst}", flush=True)


if __name__ == "__main__":
    main()
