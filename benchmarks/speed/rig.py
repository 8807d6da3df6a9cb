"""What the speed benchmarks share: the server, questions for it, and a timed process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

HERE = Path(__file__).parent
VOIRDIRE = Path(sys.executable).with_name("voirdire")
BYTECODE = Path(tempfile.gettempdir(), "voirdire-benchmark-bytecode")
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@dataclass
class Server:
    root: str

    @property
    def url(self):
        return f"{self.root}/v1"

    @property
    def flags(self):
        return ["--model", "openai:instant", "--base-url", self.url]

    def count(self):
        with build_opener(ProxyHandler({})).open(f"{self.root}/count") as response:
            return json.load(response)


@contextmanager
def start_server(latency=0.0):
    command = [sys.executable, HERE / "server.py", str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process.stdout.readline().strip())
        finally:
            process.kill()


@dataclass
class Measurement:
    seconds: float
    cpu: float
    megabytes: float
    output: str


def run_timed(*command, exits=(0,)):
    """The whole process, with its bytecode cached as after an ordinary install."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(BYTECODE), **NO_TELEMETRY}
    for name in ("PYTHONDONTWRITEBYTECODE", "INSPECT_TELEMETRY"):
        environment.pop(name, None)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        assert process.returncode in exits, (command, errors.read())
        output.seek(0)
        text = output.read()
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, peak, text)


def measure_fastest(runs, *command):
    return min((run_timed(*command) for _ in range(runs)), key=lambda run: run.seconds)


def question(n):
    first, second = 10 + n * 7 % 991, 3 + n
    text = (
        f"On Monday morning a depot holds {first} crates and {second} more arrive by lorry during "
        "the day. No crate leaves the depot before closing time. How many crates are there then?"
    )
    return {"id": f"q{n}", "question": text, "answer": str(first + second)}


def write_questions(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "questions.json").write_text(json.dumps([question(n) for n in range(count)]))
    return directory


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))
