"""Studies and `grade` on a real Ray cluster of two nodes on loopback."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from support.drafts import RUBRIC, build_drafts
from support.faults import (
    create_example_project,
    generate_deterministic_reply,
    start_cli,
    strip_run_metadata,
)
from support.wire import reserve_closed_port

pytestmark = [pytest.mark.peer, pytest.mark.timeout(300)]  # includes starting the cluster

CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 2, "object_store_memory": 80 * 2**20, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=node)
cluster.add_node(**node)
print("ready", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

# It leaves a mark with its process id; the first call to find `victim` removes it and dies.
JUDGE = """
import os, threading
from pathlib import Path
from words import WORDS

HERE, LOCK = Path(__file__).parent, threading.Lock()

def judge(draft):
    with LOCK:
        (HERE / f"{os.getpid()}.pid").touch()
    try:
        (HERE / "victim").unlink()
        os.kill(os.getpid(), 9)
    except FileNotFoundError:
        issues = [f"{id_} is missing" for id_, word in WORDS.items() if word not in draft]
        return {"verdict": "revise" if issues else "accept", "issues": issues}
"""

# It runs in a subprocess: Ray reads RAY_AUTH_MODE once, and an earlier test may have imported it.
KILLED_CHUNK_DRIVER = """
import os, sys
from pathlib import Path
from voirdire.models.cluster import open_ray_executor

address, marker = sys.argv[1], Path(sys.argv[2])

def compute_square(number):
    if number == 3 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 9)
    return number * number

with open_ray_executor(address) as executor:
    print(executor.workers, list(executor.map(compute_square, range(5))))
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    home_directory = tmp_path_factory.mktemp("home")
    # Without this file, a head node asks the clouds' metadata services where it is running.
    (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on any system
        patch.setenv("RAY_worker_niceness", "0")  # at the default 15, a loaded machine starves them
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        cache = os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")
        environment = {**os.environ, "HOME": str(home_directory), "HF_HOME": str(cache)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], env=environment, **pipes) as head:
            yield next(line for line in head.stdout if line.startswith("ready")).split()[1]


def run_command(*arguments):
    with start_cli(*arguments, "--json") as process:
        try:
            out, errors = process.communicate(timeout=180)
        finally:
            process.kill()  # after a timeout it would keep the cluster's CPUs
    assert out, errors
    return process.returncode, json.loads(out)


def test_a_shootout_has_one_budget_one_log_and_the_same_result(cli, server, address, tmp_path):
    common = ["shootout", create_example_project("shootout", tmp_path / "project"), *server.flags]
    alone = cli(*common, "--out", tmp_path / "alone", "--json").json
    calls, server.requests = len(server.requests), []

    async def reply_slowly(chat_request):
        await asyncio.sleep(0.005 if server.max_in_flight > 4 else 0.5)
        return generate_deterministic_reply(chat_request)

    server.script = reply_slowly
    spread = [*common, "--ray", address, "--concurrency", 8]
    assert (run_command(*spread, "--max-calls", 50)[0], len(server.requests)) == (3, 50)
    code, result = run_command(*spread)
    assert (code, strip_run_metadata(result), len(server.requests)) == (
        0,
        strip_run_metadata(alone),
        calls,
    )
    assert 4 < server.max_in_flight <= 8


def test_a_judge_function_runs_on_several_workers_and_one_is_killed(cli, project, address):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(6))
    (directory / "words.py").write_text("WORDS = {'C1': 'purpose', 'C2': 'arguments'}")
    (directory / "mine.py").write_text(JUDGE)
    common = ["calibrate", directory, "--judge", "mine.py:judge"]
    _, alone = run_command(*common, "--out", directory / "alone")
    (directory / "victim").touch()
    code, result = run_command(*common, "--ray", address)
    assert not (directory / "victim").exists()
    assert (code, strip_run_metadata(result)) == (0, strip_run_metadata(alone))
    assert len(list(directory.glob("*.pid"))) >= 1 + 4


def test_a_worker_without_the_judges_folder_gets_its_code(tmp_path):
    from voirdire.models.cluster import FunctionSource
    from voirdire.models.functions import load_function

    (tmp_path / "far_words.py").write_text("WORD = 'sent'")
    code = "def judge():\n    import far_words\n    return far_words.WORD"
    (tmp_path / "far.py").write_text(code)
    function = load_function("far.py:judge", directory=tmp_path)
    source = FunctionSource.from_function(function, function.file)
    for file in tmp_path.glob("*.py"):
        file.unlink()
    assert source.load().function() == "sent"


def test_grade_gives_the_same_file(cli, address, tmp_path):
    rows = ({"id": n, "gold": str(n), "response": f"So it is {n + n % 3}."} for n in range(6_000))
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli("grade", file, "--out", tmp_path / "alone", "--workers", 1).code == 0
    assert run_command("grade", file, "--out", tmp_path / "spread", "--ray", address)[0] == 0
    assert (tmp_path / "spread").read_text() == (tmp_path / "alone").read_text()


def test_a_chunk_whose_worker_is_killed_is_done_again(address, tmp_path):
    marker = tmp_path / "died"
    command = [sys.executable, "-c", KILLED_CHUNK_DRIVER, address, marker]
    process = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True)
    assert process.stdout.splitlines()[-1] == "4 [0, 1, 4, 9, 16]"
    assert marker.exists()


@pytest.mark.real_model
def test_a_local_model_runs_on_the_workers(project, address):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1))
    model = ["--model", "local:HuggingFaceTB/SmolLM2-135M-Instruct", "--concurrency", 2]
    code, result = run_command("calibrate", directory, *model, "--repeats", 1, "--ray", address)
    assert (code, result["run"]["new"]["calls"]) == (0, 4)
    assert (
        run_command("calibrate", directory, *model, "--repeats", 1)[1]["run"]["new"]["calls"] == 0
    )


def test_a_wrong_address_is_bad_input(cli, server, tmp_path):
    directory = create_example_project("calibrate", tmp_path / "project")
    with reserve_closed_port() as url:
        for wrong in (url.removeprefix("http://"), "no-port"):
            refused = cli("calibrate", directory, *server.flags, "--ray", wrong)
            assert (refused.code, wrong in refused.err) == (2, True)
    assert not server.requests
