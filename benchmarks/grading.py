"""`voirdire grade` beside Math-Verify on labelled files: verdicts, and rows a second.

    pip install math-verify
    python benchmarks/grading.py LABELLED... [--repeats 3] [--peer PYTHON | --without-peer] [--box]

Each file has id, gold, response and label, and may have question. Files joined by "+" count as
one. Repeated rows are dropped. Each side is a whole process on one core with its bytecode cached,
and its least CPU time counts. `--box` is for replies that are bare formulas, which Math-Verify
does not find unless they are boxed; both sides then get them boxed. Linux only.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from voirdire.core.storage import write_rows
from voirdire.data.responses import read_responses
from voirdire.data.rows import read_rows

# As its README has it: the gold is LaTeX, and the reply is searched for LaTeX and plain numbers.
MATH_VERIFY = """
import json, sys
from math_verify import parse, verify

with open(sys.argv[1], encoding="utf-8") as rows, open(sys.argv[2], "w") as out:
    for row in map(json.loads, rows):
        answer = parse(row["response"])
        right = any(verify(parse(f"${str(gold).strip('$')}$"), answer) for gold in row["gold"])
        print(json.dumps({"verdict": "accept" if right else "reject"}), file=out)
"""


def measure_seconds(command: list[str | Path], cache: Path) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def format_scores(labels: list[bool | None], graded: Path) -> str:
    counts = Counter(zip(labels, (row["verdict"] for _, row in read_rows(graded)), strict=True))
    decided = sum(n for (_, verdict), n in counts.items() if verdict in ("accept", "reject"))
    return f"{decided / len(labels):.1%} | {counts[False, 'accept']} | {counts[True, 'reject']}"


def compare_graders(names: str, scratch: Path, arguments: argparse.Namespace) -> None:
    paths = [Path(name) for name in names.split("+")]
    frame = r"\boxed{%s}" if arguments.box else "%s"
    rows = {
        json.dumps([row.gold, row.response]): row._replace(response=frame % row.response)
        for path in paths
        for row in read_responses(path, labelled=True)
    }.values()
    source = scratch / "rows.jsonl"
    sides: dict[str, list[str | Path]] = {
        "voirdire": [sys.executable, "-m", "voirdire", "grade", source, "--out"],
        **({"Math-Verify": [arguments.peer, "-c", MATH_VERIFY, source]} if arguments.peer else {}),
    }
    title = " + ".join(path.name.partition(".")[0] for path in paths)
    best = {}
    for side, prefix in sides.items():
        out = scratch / f"{side}.jsonl"
        command = [*prefix, out]
        write_rows(source, [row._asdict() for row in list(rows)[:: len(rows) // 20 + 1]])
        measure_seconds(command, scratch / "bytecode")
        write_rows(source, [row._asdict() for row in rows])
        best[side] = min(
            measure_seconds(command, scratch / "bytecode") for _ in range(arguments.repeats)
        )
        scores = format_scores([row.label for row in rows], out)
        print(
            f"| {title} | {len(rows):,} | {side} | {scores} | "
            f"{best[side]:.2f} | {len(rows) / best[side]:,.0f} | "
            f"{best[side] / best['voirdire']:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has math-verify")
    parser.add_argument("--without-peer", dest="peer", action="store_const", const=None)
    parser.add_argument("--box", action="store_true")
    arguments = parser.parse_args()

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    columns = "File,Rows,Grader,Decided,False accepts,False rejects,Seconds,Rows/s,Time ratio"
    print(f"| {columns.replace(',', ' | ')} |\n{'|---' * 9}|")
    with TemporaryDirectory() as scratch:
        for names in arguments.files:
            compare_graders(names, Path(scratch), arguments)


if __name__ == "__main__":
    main()
