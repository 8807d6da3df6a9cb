import pytest
from support.faults import generate_deterministic_reply

from voirdire.models import targets


@pytest.fixture(autouse=True)
def _configure_server(server, monkeypatch):
    server.script = generate_deterministic_reply
    monkeypatch.setattr(targets, "INITIAL_BACKOFF", 0.0001)
