"""The package as users get it: from a wheel or a git URL, with no extras."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def build_wheel(tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(pip, check=True)
    return next(tmp_path.glob("voirdire-*.whl"))


def get_git_url(tmp_path):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    venv.create(directory, with_pip=True)
    return directory / "bin"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_the_core_install_audits_outside_the_checkout(source, programs, server, tmp_path):
    def run(program, *arguments):
        command = [programs / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    run("pip", "uninstall", "-y", "voirdire")
    installed = run(
        "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source(tmp_path)
    )
    assert installed.returncode == 0, installed.stderr
    assert not {"xllamacpp", "onnxruntime", "torch", "ray"} & set(run("pip", "list").stdout.split())
    assert run("voirdire", "init", "demo").returncode == 0
    assert run("voirdire", "audit", "demo", *server.flags).returncode == 0
    assert (tmp_path / "demo/runs/audit/report.html").exists()
    refused = run("voirdire", "audit", "demo", "--out", "local")
    assert refused.returncode == 2
    assert "pip install" in refused.stderr
    assert "[local]" in refused.stderr
