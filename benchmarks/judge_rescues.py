"""What a live judge rescues from the rows that code cannot read, and how often it is wrong.

    python benchmarks/judge_rescues.py LABELLED... --model MODEL --out RUN [--each 25]

Each file has id, question, gold, response and label. Up to `--each` of a file's unread rows are
drawn, by a hash of their id, so that a second run replays the first from its log.
"""

import argparse
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path

import voirdire
from voirdire.core.storage import write_rows
from voirdire.data.responses import Response, read_responses
from voirdire.grading.batch import build_grading_case
from voirdire.grading.records import GradingOptions
from voirdire.grading.rules import grade_by_rules, needs_extraction
from voirdire.report.text import print_result


def unread(path: Path, rules: GradingOptions) -> list[Response]:
    rows = [
        row
        for row in read_responses(path, labelled=True)
        if needs_extraction(case := build_grading_case(row), grade_by_rules(case, rules), rules)
    ]
    return sorted(rows, key=lambda row: sha256(str(row.id).encode()).digest())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--each", type=int, default=25)
    parser.add_argument("--literal", action="store_true", help="leave number words to the judge")
    parser.add_argument("--offline", action="store_true")
    given = parser.parse_args()

    drawn = []
    for path in given.files:
        rows = unread(path, GradingOptions(literal=given.literal))
        drawn.append(rows[: given.each])
        print(f"{path.name}: {len(drawn[-1])} of {len(rows)} unread rows")
    sample = given.out / "sample.jsonl"
    # The files take turns, so that a run that is cut short has still seen all of them.
    write_rows(sample, [row._asdict() for turn in zip_longest(*drawn) for row in turn if row])
    print_result(
        voirdire.calibrate_gate(
            sample,
            model=given.model,
            out=given.out,
            literal=given.literal,
            concurrency=1,
            offline=given.offline,
        )
    )


if __name__ == "__main__":
    main()
