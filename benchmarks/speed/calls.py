"""What voirdire adds to a call, against a loopback server. Prints tables for docs/benchmarks.md.

    python benchmarks/speed/calls.py [throughput] [peers] [slots] [start] [resume]
        [--peers PYTHON] [--questions N]

PYTHON has inspect-ai, openai, pydantic-evals and pydantic-ai-slim; without it they are left out.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from rig import (
    HERE,
    VOIRDIRE,
    measure_fastest,
    print_header,
    print_row,
    run_timed,
    start_server,
    write_questions,
)

CONCURRENCY = 64
PEERS = {"pydantic-evals": "with_pydantic_evals.py", "Inspect AI": "with_inspect.py"}


def run_shootout(directory, server, concurrency=CONCURRENCY):
    return run_timed(VOIRDIRE, "shootout", directory, *server.flags, "--concurrency", concurrency)


def build_peer_command(python, script, server, directory, calls):
    questions = directory / "questions.json"
    return [python, HERE / "peers" / script, server.url, questions, calls, CONCURRENCY]


def measure_throughput(directory, options):
    """A whole shootout, against a bare loop that makes as many calls."""
    write_questions(directory, options.questions)
    print_header(
        "", "Calls", "Seconds", "Calls a second", "Memory", "Share of the bare loop's rate"
    )
    with start_server() as server:
        run_shootout(write_questions(directory / "warm", 3), server)
        server.count()
        run, calls = run_shootout(directory, server), server.count()["calls"]
        run_timed(*build_peer_command(sys.executable, "bare.py", server, directory, 1))
        baseline = run_timed(
            *build_peer_command(sys.executable, "bare.py", server, directory, calls)
        )
    print_row(
        "voirdire shootout", *_format_cells(calls, run), f"{baseline.seconds / run.seconds:.2f}"
    )
    print_row("A bare aiohttp loop", *_format_cells(calls, baseline), "")


def compare_peers(directory, options):
    """Each side sends the same questions, scores the same replies, and stores both.

    Start-up, the time of a run of one call, is shown apart, since it dominates a small run.
    """
    write_questions(directory, call_count := options.questions)
    sides = {"voirdire": (sys.executable, "with_voirdire.py")}
    sides |= {name: (options.peers, script) for name, script in PEERS.items() if options.peers}
    print_header(
        *("", "Calls", "Seconds", "Calls a second", "Memory"),
        *("Passed", "Start-up seconds", "Time over voirdire's"),
    )
    runs = {}
    with start_server() as server:
        for name, side in sides.items():
            startup = measure_fastest(2, *build_peer_command(*side, server, directory, 1))
            server.count()
            run = runs[name] = run_timed(*build_peer_command(*side, server, directory, call_count))
            assert server.count()["calls"] == call_count
            assert int(run.output) == int(runs["voirdire"].output)
            print_row(
                *(name, *_format_cells(call_count, run), f"{int(run.output):,}"),
                *(f"{startup.seconds:.1f}", f"{run.seconds / runs['voirdire'].seconds:.1f}"),
            )


def _format_cells(calls, run):
    rate = f"{calls / run.seconds:,.0f}"
    return f"{calls:,}", f"{run.seconds:.1f}", rate, f"{run.megabytes:.0f} MB"


def measure_slots(directory, options):
    print_header("Latency", "Slots", "Calls", "Busy, first call to last", "Busy, whole process")
    with start_server(latency=0.2) as server:
        run, count = (
            run_shootout(write_questions(directory, options.questions), server, 256),
            server.count(),
        )
    shares = [f"{count['busy'] / 256 / time:.1%}" for time in (count["span"], run.seconds)]
    print_row("200 ms", 256, f"{count['calls']:,}", *shares)


def measure_startup(directory, options):
    write_questions(directory, 1)
    (directory / "one.jsonl").write_text(
        json.dumps({"id": 1, "gold": "18", "response": "It is 18."})
    )
    commands = {
        "`voirdire --help`": ["--help"],
        "`voirdire grade`, one answer": [
            "grade",
            directory / "one.jsonl",
            "--out",
            directory / "out",
        ],
    }
    runs = {name: measure_fastest(6, VOIRDIRE, *arguments) for name, arguments in commands.items()}
    if peers := options.peers:
        with start_server() as server:
            one_call = measure_fastest(
                3, *build_peer_command(peers, PEERS["Inspect AI"], server, directory, 1)
            )
        runs["Inspect AI, one call"] = one_call
    print_header("", "Seconds", "Share of Inspect AI's")
    for name, run in runs.items():
        print_row(
            name, f"{run.seconds:.2f}", f"{run.seconds / one_call.seconds:.1%}" if peers else ""
        )


def measure_resume(directory, options):
    """A finished shootout, run again: every reply is read from the log and graded afresh."""
    print_header("", "New calls", "Seconds", "Memory", "Share of the first run's time")
    with start_server() as server:
        run_shootout(write_questions(directory / "warm", 3), server)
        server.count()
        write_questions(directory, options.questions)
        runs = []
        for name in (f"A shootout of {options.questions:,} questions", "The same again"):
            runs.append(run := run_shootout(directory, server))
            print_row(
                *(name, f"{server.count()['calls']:,}", f"{run.seconds:.1f}"),
                *(f"{run.megabytes:.0f} MB", f"{run.seconds / runs[0].seconds:.2f}"),
            )


if __name__ == "__main__":
    parts = {
        "throughput": measure_throughput,
        "peers": compare_peers,
        "slots": measure_slots,
        "start": measure_startup,
        "resume": measure_resume,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--questions", type=int, default=3000, metavar="N")
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments)
