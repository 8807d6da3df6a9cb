import pytest

from voirdire.models import targets


@pytest.fixture(autouse=True)
def _reduce_backoff(monkeypatch):
    monkeypatch.setattr(targets, "INITIAL_BACKOFF", 0.0001)


@pytest.fixture(params=["ollama", "openai"])
def model_settings(request, server):
    """The settings for the scripted server, in each wire format."""
    return {"model": f"{request.param}:scripted", "provider_url": server.url}
