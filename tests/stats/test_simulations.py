"""The benchmark's simulations at fewer trials, as a floor under every method."""

import runpy
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/coverage_and_power.py"))


def list_sections(kind):
    return [name for name in BENCHMARK["SECTIONS"] if name.startswith(kind)]


def simulate_share(section, trials):
    cells = len(BENCHMARK["SECTIONS"][section][1])
    return mean(BENCHMARK["simulate"](section, trials // cells).values())


@pytest.mark.parametrize("section", list_sections("covers"))
def test_intervals_cover_the_truth(section):
    assert simulate_share(section, 3000) >= 0.94


@pytest.mark.parametrize(
    ("pass_rate", "judge"), [(0.9, (0.9, 0.6)), (0.1, (0.98, 0.95)), (0.9, (0.98, 0.95))]
)
def test_kappa_covers_the_truth_with_a_rare_class_and_few_labels(pass_rate, judge):
    rng = np.random.default_rng(0)
    assert mean(BENCHMARK["check_kappa"](rng, pass_rate, judge, 30) for _ in range(2000)) >= 0.93


@pytest.mark.parametrize("section", list_sections("false alarm"))
def test_no_gain_is_seldom_called_significant(section):
    assert simulate_share(section, 600) <= 0.06


@pytest.mark.parametrize("section", list_sections("finds"))
def test_a_true_gain_is_found(section):
    assert simulate_share(section, 300) >= 0.75
