import asyncio
import json
import socket

import aiohttp
import pytest
from yarl import URL

from voirdire.core.errors import InvalidInputError, StorageError
from voirdire.core.storage import DECISIONS_FILE
from voirdire.report.run_directory import load_result
from voirdire.review import server, store
from voirdire.review.store import read_events


def run_against_server(session, run_steps, *, port=0):
    """Run `run_steps(request_path)` on the server; `request_path` returns a status and body."""

    async def run_client():
        async with (
            server.serve_page(session, port=port) as address,
            aiohttp.ClientSession() as client,
        ):
            page_url = URL(address)
            assert page_url.host == "127.0.0.1"

            async def request_path(path, body=None, *, query=page_url.query, **headers):
                url = page_url.with_path(path).with_query(query)
                method = "GET" if body is None else "POST"
                async with client.request(method, url, json=body, headers=headers) as response:
                    return response.status, await response.text()

            await run_steps(request_path)

    asyncio.run(run_client())


def build_acceptance(session):
    return {"question": next(iter(session.load_queue().questions)), "choice": "accept"}


@pytest.mark.parametrize(
    "request_overrides",
    [
        {"query": {}},
        {"query": {"token": "wrong"}},
        {"query": {"token": "é"}},
        {"Origin": "http://elsewhere.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "elsewhere.invalid"},
    ],
    ids=str,
)
def test_a_request_from_another_origin_or_without_the_token_is_refused(
    open_session, request_overrides
):
    session = open_session()

    async def run_steps(request_path):
        for path in ("/", "/state", "/report"):
            assert (await request_path(path))[0] == 200
            assert (await request_path(path, **request_overrides))[0] == 403
        for path in ("/decide", "/undo", "/reveal"):
            assert (await request_path(path, build_acceptance(session), **request_overrides))[
                0
            ] == 403

    run_against_server(session, run_steps)
    assert not (session.run_directory / DECISIONS_FILE).exists()


def test_nothing_blind_is_sent_before_the_decision(open_session):
    session = open_session(blind=True, drafts={"a": "The mean."})

    async def run_steps(request_path):
        sent = "".join([(await request_path(path))[1] for path in ("/", "/state", "/report")])
        assert "The mean." in sent
        assert not any(secret in sent for secret in ("machine-verdict", "subject-a", '"quotes"'))
        latest = json.loads((await request_path("/decide", build_acceptance(session)))[1])["latest"]
        assert (latest["machine"], latest["subject"]) == (None, "")
        latest = json.loads((await request_path("/reveal", {"question": latest["id"]}))[1])[
            "latest"
        ]
        assert (latest["machine"], latest["subject"]) == ("machine-verdict", "subject-a")
        assert "1 accepted" in (await request_path("/report"))[1]

    run_against_server(session, run_steps)


def test_the_report_on_disk_follows_the_decisions(open_session, monkeypatch):
    monkeypatch.setattr(server, "REFRESH_DELAY", 0)
    session = open_session()

    async def run_steps(request_path):
        await request_path("/decide", build_acceptance(session))
        async with asyncio.timeout(30):
            while load_result(session.run_directory).accepted != ["a"]:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    run_against_server(session, run_steps)


@pytest.mark.parametrize("change", [{"choice": "maybe"}, {"question": "x"}, {"note": "x" * 3000}])
def test_a_bad_decision_is_refused(open_session, change):
    session = open_session()

    async def run_steps(request_path):
        assert (await request_path("/decide", build_acceptance(session) | change))[0] == 400

    run_against_server(session, run_steps)
    assert read_events(session.run_directory) == []


def test_a_decision_that_was_not_stored_is_not_confirmed(open_session, monkeypatch):
    def raise_storage_error(*_):
        raise StorageError("the disk is full")

    session = open_session()
    monkeypatch.setattr(store, "append_events", raise_storage_error)

    async def run_steps(request_path):
        assert await request_path("/decide", build_acceptance(session)) == (507, "the disk is full")

    run_against_server(session, run_steps)


def test_a_port_in_use_is_bad_input(open_session):
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
        pytest.raises(InvalidInputError, match="`port`"),
    ):
        run_against_server(open_session(), None, port=occupied_socket.getsockname()[1])
