"""Which model plays each role, where it is reached, and where its key may go."""

import base64

import pytest
from support.server import ScriptedServer, Status
from support.wire import make_request, run_with_client

from voirdire import InvalidInputError
from voirdire.data.project import RegistrySettings
from voirdire.models.registry import ModelRegistry

KEY = "sk-test-0123456789abcdef"


def resolve_role(role="judge", *, typed_url=None, **settings):
    return ModelRegistry(RegistrySettings(**settings), urls=typed_url and [typed_url])[role]


@pytest.mark.parametrize(
    ("name", "url", "expected_name", "root"),
    [
        ("llama3.2:1b", None, "ollama:llama3.2:1b", "http://localhost:11434"),
        ("mistral:7b", "http://h:11434/api/chat", "ollama:mistral:7b", "http://h:11434"),
        ("ollama:m", "http://h:1/v1/", "ollama:m", "http://h:1"),
        ("m", "http://h:1/v1/chat/completions", "openai:m", "http://h:1/v1"),
        ("m", "http://h:1/api/chat/completions", "openai:m", "http://h:1/api"),
        ("openai:org/m:free", "http://h:1", "openai:org/m:free", "http://h:1/v1"),
        ("openai:m", None, "openai:m", "https://api.openai.com/v1"),
        ("pydantic-ai:mistral:large", None, "mistral:large", "mistral"),
    ],
)
def test_a_name_and_a_url_in_each_common_format(name, url, expected_name, root):
    model = resolve_role(model=name, provider_url=url)
    assert (str(model), model.endpoint) == (expected_name, root)


@pytest.mark.parametrize(
    ("configured", "typed", "expected_name"),
    [
        ("http://h/api/chat", "http://other:1", "ollama:m"),
        ("http://h/api/chat", "http://other:1/v1", "openai:m"),
        ("http://h/v1", "http://other:1", "openai:m"),
    ],
)
def test_a_typed_url_changes_the_wire_format_only_if_it_names_one(configured, typed, expected_name):
    assert str(resolve_role(model="m", provider_url=configured, typed_url=typed)) == expected_name


@pytest.mark.parametrize(
    ("host", "root"),
    [("h", "http://h:11434"), (":99", "http://localhost:99"), ("[::1]", "http://[::1]:11434")],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, root):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_role(model="m").endpoint == root


def test_a_variable_that_holds_no_url_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "h:8000")
    with pytest.raises(InvalidInputError, match="OPENAI_BASE_URL"):
        resolve_role(model="openai:m")


def test_each_role_can_have_a_separate_model_server_and_key(server):
    with ScriptedServer() as other:
        role_settings = {"model": "ollama:own", "provider_url": other.url}
        settings = {"model": "openai:main", "provider_url": server.url, "api_key": KEY}
        settings["models"] = {"judge": role_settings, "debater3": "openai:third"}
        roles = ["generator", "attacker", "judge", "debater3"]
        run_with_client(
            settings, lambda d: d.map(lambda r: d.ask("Hi", role=r), roles), concurrency=1
        )
    assert [chat_request.model for chat_request in server.requests] == ["main", "main", "third"]
    assert {chat_request.headers["Authorization"] for chat_request in server.requests} == {
        f"Bearer {KEY}"
    }
    assert [(a.model, a.headers.get("Authorization")) for a in other.requests] == [("own", None)]


def test_the_main_key_and_url_are_not_shared_with_another_provider():
    settings = {"model": "openai:m", "provider_url": "http://h/v1", "api_key": KEY}
    judge = resolve_role(**settings, models={"judge": "ollama:j"})
    assert (judge.api_key, judge.endpoint) == (None, "http://localhost:11434")


def test_a_price_stays_with_its_model_and_options_with_their_provider():
    settings = RegistrySettings(
        model="a", price={"input": 1, "output": 1}, request_options={"think": False}
    )
    models = [
        ModelRegistry(settings, model=name)["judge"] for name in ("ollama:a", "b", "openai:a")
    ]
    assert [bool(model.price) for model in models] == [True, False, False]
    assert [bool(model.request_options) for model in models] == [True, True, False]


def test_only_a_url_that_the_user_typed_gets_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    url = "https://example.invalid/v1"
    assert resolve_role(model="openai:m").api_key == KEY
    assert resolve_role(model="openai:m", typed_url=url).api_key == KEY
    assert resolve_role(model="openai:m", provider_url=url).api_key is None
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    assert resolve_role(model="anthropic:m", provider_url=url).api_key == "none"
    assert (
        resolve_role(model="openai:m", provider_url=url, api_key_env="OPENAI_API_KEY").api_key
        == KEY
    )


def test_a_login_in_the_url_is_sent_and_never_displayed(server, tmp_path):
    server.script = lambda chat_request: Status(401, f"no such password as {KEY}")
    url = server.url.replace("//", f"//me:{KEY}@")
    settings = {"model": "openai:m", "provider_url": url, "api_key": "unused"}
    failure = run_with_client(settings, make_request(), out=tmp_path)
    login = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert server.requests[0].headers["Authorization"] == f"Basic {login}"
    assert KEY not in failure.detail
    assert KEY.encode() not in (tmp_path / "calls.sqlite").read_bytes()


def test_a_placeholder_for_a_key_garbles_no_reply(server, model_settings):
    server.script = lambda chat_request: "Ask anything of ollama."
    for key in ("anything", "ollama"):
        assert (
            run_with_client({**model_settings, "api_key": key}, make_request()).value
            == "Ask anything of ollama."
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "no model is named"), ({"model": "openai:m", "api_key": "a\nb"}, "line break")],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        resolve_role(**settings)
