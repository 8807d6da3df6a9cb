"""Input past a limit is refused by a process that has too little memory to hold it."""

import gzip
import subprocess
import sys

import pytest

MEMORY_LIMITED_MAIN = (
    "import resource; resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2);"
    "from voirdire.cli.quick import main; main()"
)


def build_gzip_bomb(unit):
    return gzip.compress(unit * (2**22 // len(unit)), 1) * 256


def build_nested_aliases():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 text", *levels]).encode()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.yaml", build_nested_aliases, "has aliases that expand past 32 MB"),
        ("rows.json", lambda: b"[" * 10**6, "is nested more than 100 levels deep"),
        ("rows.json.gz", lambda: build_gzip_bomb(b"1,"), "is over the limit of 128 MB"),
        ("rows.csv.gz", lambda: build_gzip_bomb(b"a"), "is over the limit of 64 MB for one row"),
    ],
)
def test_refused_under_a_memory_cap(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content())
    command = [sys.executable, "-c", MEMORY_LIMITED_MAIN, "grade", name, "--out", "graded.jsonl"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2
    assert cause in process.stderr
