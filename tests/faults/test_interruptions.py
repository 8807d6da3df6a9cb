"""Real processes that are killed, interrupted, short of disk, or two in one folder."""

import asyncio
import csv
import json
import random
import resource
import signal
import threading
import time

import pytest
from support.faults import (
    create_example_project,
    generate_deterministic_reply,
    load_findings,
    start_cli,
)

from voirdire.report.run_directory import load_result
from voirdire.review import store

pytestmark = pytest.mark.slow

CONCURRENCY = 4


class Run:
    """A shootout, and what a clean one asks for and finds."""

    def __init__(self, cli, server, directory):
        self.cli, self.server, self.out = cli, server, directory / "run"
        project = create_example_project("shootout", directory / "project")
        common = ["shootout", project, *server.flags, "--concurrency", CONCURRENCY]
        cli(*common, "--out", directory / "clean")
        self.clean, self.calls = load_findings(directory / "clean"), len(server.requests)
        self.arguments = [*common, "--out", self.out]
        server.requests.clear()

    def send_signal_after(self, number, *, after):
        """Sends the signal as a call arrives, when `after` more have been asked for."""
        reached, target = threading.Event(), len(self.server.requests) + after

        async def generate_reply(chat_request):
            if len(self.server.requests) > target:
                reached.set()
            await asyncio.sleep(0.002)
            return generate_deterministic_reply(chat_request)

        self.server.script = generate_reply
        process = start_cli(*self.arguments)
        assert reached.wait(60)
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
        return process.returncode, errors

    def assert_finishes(self, *, repeating):
        assert self.cli(*self.arguments).code == 0
        assert load_findings(self.out) == self.clean
        assert self.calls <= len(self.server.requests) <= self.calls + repeating
        assert not list(self.out.glob("*.part"))

    def assert_no_partial_file(self):
        for file in self.out.glob("[!.]*"):
            if file.suffix == ".json":
                json.loads(file.read_text())
            elif file.suffix == ".jsonl":
                assert all(map(json.loads, file.read_text().splitlines()))
            elif file.suffix == ".html":
                assert file.read_text().rstrip().endswith("</html>")
            elif file.suffix == ".csv":
                with file.open(newline="") as rows:
                    assert len(set(map(len, csv.reader(rows)))) == 1


@pytest.fixture
def run(cli, server, tmp_path):
    return Run(cli, server, tmp_path)


@pytest.mark.parametrize("seed", range(2))
def test_kill_9_among_the_calls(run, seed):
    rng, kills = random.Random(seed), 4
    for _ in range(kills):
        code, _ = run.send_signal_after(
            signal.SIGKILL, after=rng.randrange(run.calls // (kills + 2))
        )
        assert code == -signal.SIGKILL
        run.assert_no_partial_file()
    run.assert_finishes(repeating=kills * CONCURRENCY)


@pytest.mark.parametrize("file", [".run.lock", "calls.sqlite", "result.json", "*.csv", ".*.part"])
def test_kill_9_as_a_file_appears(run, file):
    process = start_cli(*run.arguments)
    while process.poll() is None and not any(run.out.glob(file)):
        time.sleep(0.0002)
    process.kill()
    process.communicate()
    run.assert_no_partial_file()
    run.assert_finishes(repeating=CONCURRENCY)


def test_a_persons_decision_outlives_a_killed_run(cli, server, tmp_path):
    rows = [{"id": n, "gold": "7", "response": f"Ask the {'very ' * n}old owl."} for n in range(9)]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    grade, directory = ["grade", file, "--out", tmp_path / "out"], tmp_path / "out.run"
    cli(*grade)
    store.append_events(
        directory,
        [store.NewEvent(load_result(directory).list_questions()[0], "decide", "me", "reject")],
    )
    server.script = lambda chat_request: process.kill() or asyncio.sleep(60)
    process = start_cli(*grade, *server.flags)
    process.communicate(timeout=60)
    assert (process.returncode, cli(*grade).code) == (-signal.SIGKILL, 0)
    assert json.loads((tmp_path / "out").read_text().splitlines()[0])["final"] == "reject"


def test_ctrl_c(run):
    code, errors = run.send_signal_after(signal.SIGINT, after=run.calls // 3)
    assert code == 130
    assert "run again to resume" in errors
    assert "Traceback" not in errors
    run.assert_finishes(repeating=CONCURRENCY)


def test_ctrl_c_does_not_wait_for_a_blocked_judge(tmp_path):
    directory = create_example_project("calibrate", tmp_path / "project")
    hang = "import os, time\ndef judge(draft):\n    os.write(2, b'in\\n')\n    time.sleep(600)"
    (directory / "mine.py").write_text(hang)
    process = start_cli("calibrate", directory, "--judge", "mine.py:judge")
    assert "in\n" in iter(process.stderr.readline, "")
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    assert process.returncode == 130


def run_with_disk_limit(arguments, free_bytes):
    # To the process, a limit on the size of its files is a disk with that much room for each.
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, free_bytes))

    process = start_cli(*arguments, preexec_fn=limit_file_size)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (3, False), errors
    assert "cannot" in errors


@pytest.mark.parametrize("free_bytes", [0, 20_000, 400_000])
def test_a_full_disk_stops_further_calls(run, free_bytes):
    run_with_disk_limit(run.arguments, free_bytes)
    assert len(run.server.requests) < run.calls
    run.assert_no_partial_file()
    run.assert_finishes(repeating=CONCURRENCY)


def test_a_full_disk_leaves_the_last_report_whole(run):
    run.assert_finishes(repeating=0)
    page = (run.out / "report.html").read_bytes()
    run_with_disk_limit([*run.arguments, "--offline"], len(page) // 2)
    assert (run.out / "report.html").read_bytes() == page
    run.assert_no_partial_file()


def test_three_processes_on_one_directory_pay_once(run):
    async def reply_slowly(chat_request):
        await asyncio.sleep(0.01)
        return generate_deterministic_reply(chat_request)

    run.server.script = reply_slowly
    processes = [start_cli(*run.arguments) for _ in range(3)]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], errors
    run.assert_finishes(repeating=0)
