"""Time `agree`, `rank` and `fit` beside scripts that use pandas, scikit-learn and ppi_py.

python benchmarks/table_speed.py --peers PYTHON [--runs N] [WORD ...]

Each side is a whole process on the same simulated CSV file, and the two take turns. The figures
are medians, after one run that fills the caches. PYTHON needs pandas, scikit-learn and ppi-python.
Each WORD selects the workloads that have it in their name.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

AGREE_SCRIPT = """
import pandas as pd
from sklearn.metrics import cohen_kappa_score, confusion_matrix, recall_score

table = pd.read_csv("table.csv")
judge = (table.judge == "pass").to_numpy(float)
is_labeled = table.label.notna().to_numpy()
labels = (table.label == "pass").to_numpy(float)[is_labeled]
pair = labels, judge[is_labeled]
print(confusion_matrix(*pair), cohen_kappa_score(*pair))
print(recall_score(*pair), recall_score(*pair, pos_label=0))
"""
PPI_SCRIPT = """
from ppi_py import ppi_mean_ci

print(ppi_mean_ci(*pair, judge[~is_labeled], alpha=0.05))
"""
RANK_SCRIPT = """
from itertools import combinations
import pandas as pd
from sklearn.linear_model import LinearRegression

table = pd.read_csv("table.csv")
table[["judge", "label"]] = table[["judge", "label"]].map({"pass": 1, "fail": 0}.get)
labeled = table.dropna()
model = LinearRegression().fit(labeled[["judge"]], labeled.label)
table["predicted"] = model.predict(table[["judge"]])
table["residual"] = table.label - table.predicted
wide = table.pivot(index="item", columns="system")
for first, second in combinations(table.system.unique(), 2):
    parts = [wide[name, first] - wide[name, second] for name in ("predicted", "residual")]
    print(sum(part.mean() for part in parts), 1.96 * sum(part.sem() ** 2 for part in parts) ** 0.5)
"""
FIT_SCRIPT = """
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import cross_val_score

table = pd.read_csv("table.csv")
ratings = table.filter(regex="^j_").fillna(0.5)
model = LogisticRegressionCV(Cs=5, cv=5)
print(cross_val_score(model, ratings, table["label"], cv=10).mean())
model.fit(ratings, table["label"])
"""


def generate_verdicts(row_count, label_stride, system_count=0):
    """Yield lines with a judge that is right 85% of the time, and a label on some rows."""
    random, words = Random(0), ("fail", "pass")
    yield "system,item,judge,label" if system_count else "id,judge,label"
    for index in range(row_count):
        item, system = divmod(index, system_count or 1)
        is_good = random.random() < 0.6
        verdict = words[is_good == (random.random() < 0.85)]
        label = "" if item % label_stride else words[is_good]
        yield f"s{system}," * bool(system_count) + f"r{item},{verdict},{label}"


def generate_panel(row_count, judge_count):
    """Yield labelled lines with correlated judges of varying accuracy, which fail on 2% of rows."""
    random = Random(0)
    noises = [random.uniform(0.5, 2) for _ in range(judge_count)]
    yield ",".join(["label", *(f"j_{index}" for index in range(judge_count))])
    for _ in range(row_count):
        is_good = random.random() < 0.5
        evidence = random.gauss(is_good - 0.5, 0.5)
        verdicts = (int(random.gauss(evidence, noise / 2) > 0) for noise in noises)
        yield ",".join([str(is_good), *(str(v) * (random.random() > 0.02) for v in verdicts)])


def list_fit_arguments(judge_count):
    return ["fit", *(f"--judge-column=j_{index}" for index in range(judge_count))]


# The lines of the table, voirdire's arguments, and the peer's script.
WORKLOADS = {
    "agree, 300 rows": (generate_verdicts(300, 3), ["agree"], AGREE_SCRIPT),
    "rank, 3 systems on 200 items": (
        generate_verdicts(600, 3, system_count=3),
        ["rank", "--judge-column=judge"],
        RANK_SCRIPT,
    ),
    "fit, 200 rows and 2 judges": (generate_panel(200, 2), list_fit_arguments(2), FIT_SCRIPT),
    "fit, 200 rows and 65 judges": (generate_panel(200, 65), list_fit_arguments(65), FIT_SCRIPT),
    "agree, a million rows": (generate_verdicts(10**6, 10), ["agree"], AGREE_SCRIPT + PPI_SCRIPT),
}


def measure_process(command, directory):
    """Return the wall-clock seconds, CPU seconds and peak megabytes of one run of `command`."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--peers", metavar="PYTHON", type=os.path.abspath, required=True)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print(f"{'':30}{'voirdire':32}{'peer':32}time ratio")
    for name, (lines, arguments, script) in WORKLOADS.items():
        if options.words and not any(word in name for word in options.words):
            continue
        command = [sys.executable, "-m", "voirdire", *arguments, "table.csv", "--out"]
        with TemporaryDirectory() as directory:
            with Path(directory, "table.csv").open("w") as file:
                file.writelines(f"{line}\n" for line in lines)
            runs = [
                measure_process([*command, f"run{index}"], directory)
                + measure_process([options.peers, "-c", script], directory)
                for index in range(options.runs + 1)
            ]
        medians = list(map(median, zip(*runs[1:], strict=True)))
        first, second = (
            "{:.2f} s ({:.2f} s CPU), {:.0f} MB".format(*side)
            for side in (medians[:3], medians[3:])
        )
        print(f"{name:30}{first:32}{second:32}{medians[0] / medians[3]:.2f}", flush=True)


if __name__ == "__main__":
    main()
