"""Time `agree` on 100,000 rows, and the opening of a report of 10,000 items in Chromium.

python benchmarks/large_tables.py
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

import voirdire


def write_lines(path: Path, rows) -> Path:
    path.write_text("".join(f"{json.dumps(build_row)}\n" for build_row in rows))
    return path


def measure_median_seconds(work) -> float:
    def measure_once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return median(measure_once() for _ in range(3))


def time_agree(directory: Path, random: Random) -> float:
    def build_row(n: int) -> dict:
        good = random.random() < 0.6
        judge = good == (random.random() < 0.85)
        text = "word " * random.randint(5, 60)
        return {"id": n, "response": text, "judge": judge, "label": good if n % 2 else None}

    table = write_lines(directory / "table.jsonl", map(build_row, range(100_000)))
    command = [sys.executable, "-m", "voirdire", "agree", table, "--out", directory / "agree"]
    return measure_median_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def time_report_page(directory: Path, random: Random) -> float:
    rubric = {"criteria": [{"id": "C1", "check": {"max_words": 80}}]}
    (directory / "rubric.json").write_text(json.dumps(rubric))
    drafts = (
        {
            "defect": random.choice(["none", "C1"]),
            "draft": f"{n} " + "word " * random.randint(20, 140),
        }
        for n in range(10_000)
    )
    write_lines(directory / "calibration_drafts.jsonl", drafts)
    report = Path(voirdire.calibrate(directory).run.folder, "report.html")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        tab = browser.new_page()
        return measure_median_seconds(
            lambda: (tab.goto(report.as_uri()), tab.wait_for_selector(".item"))
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(f"agree on 100,000 rows: {time_agree(Path(scratch), Random(0)):.1f} s")
        print(f"a page of 10,000 items opens: {time_report_page(Path(scratch), Random(0)):.2f} s")
