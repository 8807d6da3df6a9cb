"""The time and peak memory of `voirdire grade` as a file grows. Linux only.

    python benchmarks/grading_scale.py [--rows 1 100000 1000000] [--workers N]

The rows are made up and all differ; one in ten is deferred. Memory is that of the largest process.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from voirdire.core.storage import write_rows


def made_up(count: int) -> Iterator[dict[str, object]]:
    for n in range(1, count + 1):
        worked = f"One box holds {n} pens, so 3 hold 3 * {n}.\nThe answer is {3 * n + n % 2}."
        yield {
            "id": n,
            "question": f"A box holds {n} pens. How many pens are in 3 boxes?",
            "gold": str(3 * n),
            "response": worked if n % 10 else "That depends on the boxes.",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 100_000, 1_000_000])
    parser.add_argument("--workers")
    given = parser.parse_args()

    print("| Rows | Seconds | Rows/s | Peak memory |\n|--:|--:|--:|--:|")
    with TemporaryDirectory() as scratch:
        source, out = Path(scratch, "rows.jsonl"), Path(scratch, "graded.jsonl")
        command = [sys.executable, "-m", "voirdire", "grade", source, "--out", out]
        command += ["--workers", given.workers] if given.workers else []
        caching = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": scratch}
        write_rows(source, made_up(10))
        subprocess.run(command, env=caching, check=True, capture_output=True)
        for count in given.rows:
            write_rows(source, made_up(count))
            began = time.perf_counter()
            process = subprocess.Popen(command, env=caching, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
            if status:
                sys.exit("grading failed")
            megabytes = usage.ru_maxrss / 1024
            print(f"| {count:,} | {seconds:.2f} | {count / seconds:,.0f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
