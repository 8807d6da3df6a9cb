import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, spearmanr, ttest_1samp
from sklearn.metrics import roc_auc_score

import voirdire
from voirdire.stats.agreement import compute_auc, compute_spearman


def simulate_levels(generator, count, noise=0.8, rater_count=3):
    quality = generator.normal(3, 1, count)

    def simulate_ratings(deviation):
        return np.clip(np.round(quality + generator.normal(0, deviation, count)), 1, 5)

    return {"judge": simulate_ratings(noise)} | {
        f"r{index}": simulate_ratings(0.8) for index in range(rater_count)
    }


def list_codes(result):
    return [finding.code for finding in result.list_findings()]


def test_auc_and_spearman_match_scikit_learn_and_scipy():
    table = simulate_levels(np.random.default_rng(0), 300)
    result = voirdire.agree(table, label_column="r0")
    assert result.auc == pytest.approx(roc_auc_score(table["r0"] >= 4, table["judge"]))
    assert result.spearman == pytest.approx(spearmanr(table["r0"], table["judge"]).statistic)
    assert result.mean_score.value == pytest.approx(table["r0"].mean())
    assert [item.prediction for item in result.calibration] == [0, 0.25, 0.5, 0.75, 1]
    assert "Calibration" in result._repr_html_()


def test_they_are_null_with_one_class():
    result = voirdire.agree({"judge": [0.2, 0.9], "label": [1, 1]})
    assert result.auc is result.spearman is result.advantage_probability is None


@pytest.mark.parametrize("cluster_size", [1, 5])
def test_their_intervals_cover(cluster_size):
    generator = np.random.default_rng(1)

    def simulate(count):
        quality, noise = generator.normal(size=(2, count)).repeat(cluster_size, axis=1)
        clusters = np.arange(count).repeat(cluster_size)
        ratings = quality + noise
        return (
            compute_auc((quality > 0.5).astype(float), ratings, clusters),
            compute_spearman(np.round(quality), ratings, clusters),
        )

    truths = [estimate.value for estimate in simulate(50_000)]
    is_covered = [
        [e.low <= truth <= e.high for e, truth in zip(simulate(50), truths, strict=True)]
        for _ in range(400)
    ]
    assert np.mean(is_covered, axis=0).min() >= 0.93


def test_the_mean_score_removes_the_judges_bias():
    generator, covered_count = np.random.default_rng(2), 0
    for _ in range(100):
        labels = generator.integers(1, 6, 1000).astype(float)
        judge = np.minimum(labels + generator.integers(0, 2, 1000), 5)
        labels[60:] = np.nan
        score = voirdire.agree({"judge": judge, "label": labels}, scale="1-5").mean_score
        covered_count += score.low <= 3 <= score.high
    assert covered_count >= 93
    assert score.high - score.low < 0.5  # 0.72 from the labels alone


def test_the_mean_score_matches_ppi_py():
    table = simulate_levels(np.random.default_rng(3), 5000)
    judge, labels = table["judge"], table["r0"].copy()
    labels[500:] = np.nan
    score = voirdire.agree({"judge": judge, "label": labels}).mean_score
    # From ppi_py 0.2.3: `ppi_mean_pointestimate` and `ppi_mean_ci(alpha=0.05)` on this data.
    assert score.value == pytest.approx(3.04158, abs=0.005)
    assert (score.low, score.high) == pytest.approx((2.95421, 3.12894), abs=0.01)


@pytest.mark.parametrize(("noise", "can_replace"), [(0.3, True), (2.0, False)])
@pytest.mark.parametrize("is_level", [True, False])
def test_the_alt_test_matches_its_definition(noise, can_replace, is_level):
    table = simulate_levels(np.random.default_rng(4), 200, noise, rater_count=4)
    if not is_level:
        table = {name: (ratings > 3).astype(float) for name, ratings in table.items()}
    table["r0"][:50] = np.nan
    raters = [name for name in table if name != "judge"]

    def compute_closeness(rating, others):
        return -np.sqrt(np.mean((others - rating) ** 2)) if is_level else np.mean(others == rating)

    advantages, p_values = [], []
    for rater in raters:
        wins = []
        for _, row in pd.DataFrame(table).dropna(subset=rater).iterrows():
            others = row[raters].drop(rater).dropna().to_numpy()
            judge, person = (compute_closeness(row[name], others) for name in ("judge", rater))
            wins.append((float(judge >= person), float(person >= judge)))
        judge_wins, rater_wins = np.transpose(wins)
        advantages.append(judge_wins.mean())
        p_values.append(ttest_1samp(rater_wins - judge_wins, 0.1, alternative="less").pvalue)
    result = voirdire.agree(table, rater_columns=raters)
    assert result.advantage_probability == pytest.approx(np.mean(advantages))
    expected_rate = np.mean(false_discovery_control(p_values, method="by") <= 0.05)
    assert (result.alt_test.winning_rate, result.alt_test.can_replace) == (
        expected_rate,
        can_replace,
    )


def test_failures_cannot_win_the_alt_test():
    table = simulate_levels(np.random.default_rng(5), 200, 0.1)
    table["judge"][:100] = np.nan
    assert "cannot_replace_rater" in list_codes(
        voirdire.agree(table, rater_columns=["r0", "r1", "r2"])
    )


def test_several_recorded_judges(cli, tmp_path):
    lines = [f"{n % 2},{n % 2 if n % 3 else 1},{n % 2},{0.9 if n % 2 else 0.2}" for n in range(120)]
    (tmp_path / "t.csv").write_text("\n".join(["label,weak,strong,scorer", *lines]))
    flags = [f"--judge-column={name}" for name in ("weak", "strong", "scorer")]
    costs = ["--cost=weak=0.1", "--cost=strong=2"]
    output = cli(
        "agree", tmp_path / "t.csv", *flags, *costs, "--out", tmp_path / "run", "--json"
    ).json
    judges = output["judges"]
    assert [judge["comparison"] for judge in judges.values()] == [None, "better", "better"]
    assert (judges["weak"]["auc"], judges["scorer"]["auc"]) == (output["auc"], 1)
    assert judges["strong"]["difference"]["value"] == pytest.approx(1 / 6)
    assert "Agreement against cost" in (tmp_path / "run/report.html").read_text()
    assert voirdire.load_run(tmp_path / "run").rows()[1]["judge scorer"] == 0.9


def test_several_live_judges_of_context_and_trajectories():
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Q{n}"},
                {"role": "assistant", "content": "A"},
            ],
            "context": ["A" if n % 2 else "B"],
            "label": n % 2,
        }
        for n in range(20)
    ]
    judges = [
        lambda draft, context: draft in context,
        lambda messages: len(messages) / 4,
    ]
    result = voirdire.agree(rows, judge=judges)
    assert {name: judge.auc for name, judge in result.judges.items()} == {
        "<lambda>": 1,
        "<lambda> (2)": 0.5,
    }
    assert [passage.label for passage in result.table.shown[0].build_passages()] == [
        "Context",
        "Draft",
    ]


def test_a_judge_cannot_read_a_label():
    rows = [{"draft": "x", "meta": {"human": 1}}]
    with pytest.raises(voirdire.VoirdireError, match="may not read the column 'meta'"):
        voirdire.agree(rows, judge=lambda meta: meta["human"], label_column="meta.human")


def test_position_bias_over_both_orders():
    rows = [{"label": "A", "judge": ["A", "B" if n % 2 else "A"]} for n in range(40)]
    assert voirdire.agree(rows).order.picks_first.value == 0.75


@pytest.mark.parametrize("labels", [[0, 1], ["fail", "pass"]])
def test_a_declared_range_applies_only_to_the_judges_that_give_levels(labels):
    judges = {"levels": [3, 9], "bits": [0, 1], "words": ["no", "yes"], "probability": [0.1, 0.8]}
    table = {name: cells * 30 for name, cells in (judges | {"label": labels}).items()}
    result = voirdire.agree(table, judge_columns=list(judges), scale="1-10", pass_from=7)
    assert {judge.verdict for judge in result.judges.values()} == {"trust"}
