"""Each command at a usual size and at ten times that. Prints a table for docs/benchmarks.md.

    python benchmarks/speed/growth.py [COMMAND ...]

Times are the CPU's, for the whole process.
"""

import json
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from rig import (
    VOIRDIRE,
    print_header,
    print_row,
    question,
    run_timed,
    start_server,
    write_questions,
)

SERVED = {"consensus": {"embed_model": "openai:instant", "contradictions": False}}


def write_json(file, document):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))
    return file


def write_lines(directory, rows):
    """Streamed, since a child's peak memory starts from this process's."""
    directory.mkdir(parents=True)
    with (directory / "rows.jsonl").open("w") as file:
        file.writelines(f"{json.dumps(item)}\n" for item in rows)
    return directory / "rows.jsonl"


def create_example_builder(example, stem, field):
    """The shipped example, with `size` distinct variants of the items in one of its files."""

    def make(directory, size):
        run_timed(VOIRDIRE, "init", directory, "--example", example)
        items = enumerate(islice(cycle(json.loads((directory / f"{stem}.json").read_text())), size))
        more = [{**item, "id": f"n{n}", field: f"{item[field]} Take {n}."} for n, item in items]
        write_json(directory / f"{stem}.json", more)
        write_json(directory / "config.json", SERVED)
        return [directory]

    return make


def questions(directory, size):
    return [write_questions(directory, size)]


def answers(directory, size):
    rows = (
        {**item, "gold": item["answer"], "response": f"In all, {item['answer']} crates."}
        for item in map(question, range(size))
    )
    return [write_lines(directory, rows), "--out", directory / "graded.jsonl", "--workers", 1]


def labels(directory, size):
    rows = ({"judge": n % 3 > 0, "label": n % 3 > 0 and n % 7 > 0} for n in range(size))
    return [write_lines(directory, rows), "--out", directory / "run"]


def scenario(directory, size):
    expected = {"verdict": "accept", "route": "authority"}
    cases = [{"id": f"n{n}", "answer": f"{n}/{2 * n}", "expect": expected} for n in range(1, size)]
    document = {
        "version": 1,
        "scenario": "halves",
        "authority": {"canonical": "1/2"},
        "cases": cases,
    }
    return [write_json(directory / "scenario.yaml", document)]


def stored_run(directory, size):
    rows = ({"id": n, "gold": "7", "response": "Ask the owl."} for n in range(size))
    run_timed(VOIRDIRE, "grade", write_lines(directory, rows), "--out", directory / "graded")
    return [directory / "graded.run"]


def queue(directory, size):
    return [*stored_run(directory, size), "--export", directory / "queue.csv"]


DRAFTS = create_example_builder("support", "calibration_drafts", "draft")
TASKS = create_example_builder("refine", "tasks", "task")

# Each command's input, its usual size, and whether it calls a model.
COMMANDS = {
    "calibrate": (DRAFTS, 200, True),
    "plant": (create_example_builder("docstrings", "calibration_drafts", "draft"), 200, False),
    "attack": (DRAFTS, 100, True),
    "patch": (DRAFTS, 100, True),
    "audit": (DRAFTS, 100, True),
    "compare": (TASKS, 50, True),
    "trace": (TASKS, 50, True),
    "shootout": (questions, 200, True),
    "consensus": (create_example_builder("consensus", "tasks", "task"), 20, True),
    "agree": (labels, 5000, False),
    "grade": (answers, 5000, False),
    "gate run": (scenario, 200, False),
    "report": (stored_run, 1000, False),
    "review": (queue, 1000, False),
}


def measure_command(command, size, server):
    make, _, calls_a_model = COMMANDS[command]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = make(Path(scratch, "project"), size)
        flags = server.flags if calls_a_model else []
        run = run_timed(VOIRDIRE, *command.split(), *arguments, *flags, exits=(0, 1))
    return run, server.count()["calls"]


if __name__ == "__main__":
    print_header("Command", "Items", "Calls", "CPU seconds", "Memory, MB", "Growth of the time")
    with start_server() as server:
        for command in sys.argv[1:] or COMMANDS:
            size = COMMANDS[command][1]
            measure_command(command, size // 10, server)  # compiles what it imports
            (small, calls), (large, more) = (
                measure_command(command, n, server) for n in (size, 10 * size)
            )
            print_row(
                f"`{command}`",
                f"{size:,} → {10 * size:,}",
                f"{calls:,} → {more:,}" if calls else "",
                f"{small.cpu:.1f} → {large.cpu:.1f}",
                f"{small.megabytes:.0f} → {large.megabytes:.0f}",
                f"{large.cpu / small.cpu:.1f}×",
            )
