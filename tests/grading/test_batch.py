import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import pytest

from voirdire.grading.batch import MIN_POOL_CHUNKS, map_chunks


def get_process_id(_chunk):
    return os.getpid()


def double_or_exit(parent, chunk):
    if chunk == 11 and os.getpid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * chunk


def test_only_a_long_stream_starts_a_pool():
    short = map_chunks(get_process_id, range(MIN_POOL_CHUNKS - 1), workers=2)
    long = map_chunks(get_process_id, range(MIN_POOL_CHUNKS), workers=2)
    assert {pid for _, pid in short} == {os.getpid()}
    assert os.getpid() not in {pid for _, pid in long}


def test_a_killed_worker_loses_and_repeats_nothing():
    done = map_chunks(partial(double_or_exit, os.getpid()), range(30), workers=2)
    assert list(done) == [(n, 2 * n) for n in range(30)]


def test_an_endless_stream_is_read_only_a_little_ahead():
    endless = count()
    with ThreadPoolExecutor(2) as threads:
        first = list(islice(map_chunks(str, endless, workers=2, executor=threads), 3))
    assert first == [(0, "0"), (1, "1"), (2, "2")]
    assert next(endless) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms spawn, and need the guard")
def test_script_without_main_guard_runs_once(tmp_path):
    row = json.dumps({"gold": "5", "response": "ANSWER: 5"})
    (tmp_path / "rows.jsonl").write_text(f"{row}\n" * 4500)
    (tmp_path / "script.py").write_text(
        "import voirdire\n"
        "print('started', flush=True)\n"
        "print(voirdire.grade_file('rows.jsonl', out='graded.jsonl', workers=2).tally.n)\n"
    )
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (process.stdout.split(), process.stderr) == (["started", "4500"], "")


def test_worker_count_is_limited_on_windows(monkeypatch):
    worker_counts = []

    def create_pool(worker_count, context, initializer):
        worker_counts.append(worker_count)
        return ThreadPoolExecutor(1)

    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", create_pool)
    monkeypatch.setattr(sys, "platform", "win32")
    list(map_chunks(str, range(MIN_POOL_CHUNKS), workers=64))
    assert worker_counts == [61]
