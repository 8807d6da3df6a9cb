import os
import subprocess
import sys

import pytest

QUICK_GRADE = ["grade", "answers.csv", "--out", "оценки.csv"]
COMMANDS = [
    (QUICK_GRADE, 0),
    ([*QUICK_GRADE, "--json"], 0),
    (["init", "проект"], 0),
    (["agree", "labels.csv", "--out", "прогон"], 0),
    (["agree", "labels.csv", "--json", "--expect-trust"], 1),
    (["grade", "нет.csv", "--out", "grades.csv"], 2),
]


@pytest.fixture
def run_command(tmp_path):
    (tmp_path / "answers.csv").write_text("gold,response\n5,ANSWER: 5\n")
    (tmp_path / "labels.csv").write_text("id,judge,label\n1,pass,pass\n2,fail,fail\n")
    return lambda arguments, **options: subprocess.run(
        [sys.executable, "-m", "voirdire", *arguments], cwd=tmp_path, **options
    )


@pytest.mark.parametrize(("arguments", "exit_code"), COMMANDS)
def test_a_closed_pipe_does_not_change_the_exit_code(run_command, arguments, exit_code):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert run_command(arguments, stdout=pipe, stderr=pipe).returncode == exit_code


@pytest.mark.parametrize(("arguments", "exit_code"), COMMANDS)
def test_a_legacy_encoding_does_not_change_the_exit_code(run_command, arguments, exit_code):
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    process = run_command(arguments, env=environment, capture_output=True)
    assert (process.returncode, b"Traceback" in process.stderr) == (exit_code, False)
    assert rb"\u2500" not in process.stdout
