import ipaddress
import json
import os
import sys
from dataclasses import dataclass

import huggingface_hub.constants
import pytest
from hypothesis import settings
from pydantic import BaseModel
from support.server import ScriptedServer

from voirdire.cli.app import main

ONLINE_MARKERS = ("real_model", "peer", "slow")
OLLAMA_PORT = 11434

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class CommandOutcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class NetworkGuard:
    """An audit hook that refuses every host but loopback, and the port of a developer's Ollama."""

    def __init__(self):
        self.is_enabled = False
        self.blocked_addresses = []

    def __call__(self, event, arguments):
        if not self.is_enabled:
            return
        if event == "socket.getaddrinfo":
            self.check_address(*arguments[:2])
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            self.check_address(*arguments[1][:2])

    def check_address(self, host, port):
        if not is_loopback(host) or port == OLLAMA_PORT:
            self.blocked_addresses.append((host, port))
            raise ConnectionRefusedError(f"a test without a marker cannot reach {host}:{port}")


def is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


NETWORK_GUARD = NetworkGuard()
sys.addaudithook(NETWORK_GUARD)


@pytest.fixture(autouse=True)
def network_guard(request, monkeypatch, tmp_path_factory):
    """Keep a test from the network and from real models, unless it has one of `ONLINE_MARKERS`."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL")) or name in ("OLLAMA_HOST", "GITHUB_TOKEN"):
            monkeypatch.delenv(name)
    if any(map(request.node.get_closest_marker, ONLINE_MARKERS)):
        yield NETWORK_GUARD
        return
    # Subprocesses inherit these. The empty cache hides models that are already downloaded.
    hub_cache = str(tmp_path_factory.getbasetemp() / "empty_hub_cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", hub_cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", hub_cache)
    monkeypatch.setattr(NETWORK_GUARD, "blocked_addresses", [])
    monkeypatch.setattr(NETWORK_GUARD, "is_enabled", True)
    yield NETWORK_GUARD
    # The client turns a refused connection into a `Failure`, which the test might not notice.
    assert not NETWORK_GUARD.blocked_addresses, f"mark this test with one of {ONLINE_MARKERS}"


@pytest.fixture(autouse=True)
def _check_model_copy_keys(monkeypatch):
    """pydantic accepts any key in `model_copy(update=...)`, so a misspelt one is lost silently."""
    model_copy = BaseModel.model_copy

    def copy_with_check(model, *, update=None, deep=False):
        assert (update or {}).keys() <= type(model).model_fields.keys()
        return model_copy(model, update=update, deep=deep)

    monkeypatch.setattr(BaseModel, "model_copy", copy_with_check)


@pytest.fixture
def server():
    with ScriptedServer() as scripted_server:
        yield scripted_server


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `voirdire` with these arguments, in this process."""
    monkeypatch.setenv("COLUMNS", "200")

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_request:
            main([str(argument) for argument in arguments])
        return CommandOutcome(exit_request.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def project(tmp_path):
    """Return a function that writes `name=content` as name.json in a project directory."""

    def write_project(**files):
        directory = tmp_path / "project"
        directory.mkdir(exist_ok=True)
        for name, content in files.items():
            (directory / f"{name}.json").write_text(json.dumps(content))
        return directory

    return write_project
