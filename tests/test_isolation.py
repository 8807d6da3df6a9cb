"""The guard in conftest.py. Audit events are raised directly, so no socket is opened."""

import sys

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.models.embedding import OnnxEmbedder


@pytest.mark.parametrize("address", [("model.invalid", 443), ("localhost", 11434)])
def test_an_unmarked_test_cannot_reach_a_model_server(network_guard, address):
    with pytest.raises(ConnectionRefusedError):
        sys.audit("socket.getaddrinfo", *address)
    with pytest.raises(ConnectionRefusedError):
        sys.audit("socket.connect", None, address)
    assert network_guard.blocked_addresses == [address, address]
    network_guard.blocked_addresses.clear()


def test_an_unmarked_test_cannot_load_a_downloaded_model():
    with pytest.raises(InvalidInputError, match="MiniLM"):
        OnnxEmbedder("all-MiniLM-L6-v2")
