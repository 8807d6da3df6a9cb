"""The benchmark's simulated loops, at fewer trials."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/loop_verdicts.py"))
simulate_runs = BENCHMARK["simulate_runs"]


@pytest.mark.parametrize("name", BENCHMARK["NO_GAIN"])
def test_a_loop_with_no_true_gain_is_seldom_called_earned(name):
    model, baselines = BENCHMARK["NO_GAIN"][name]
    assert BENCHMARK["compute_false_earned_rate"](simulate_runs(model, 20, 60), baselines) <= 0.05


@pytest.mark.parametrize(("tasks", "at_least"), [(8, 0.6), (20, 0.95)])
def test_a_large_gain_is_found(tasks, at_least):
    assert (
        BENCHMARK["compute_earned_rate"](simulate_runs(BENCHMARK["LARGE_GAIN"], tasks, 30))
        >= at_least
    )
