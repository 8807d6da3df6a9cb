"""The review page and its server: loopback only, and only for a browser that holds its token."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from jinja2 import Template
from markupsafe import Markup
from pydantic import BaseModel, Field, ValidationError

from voirdire.core.errors import InvalidInputError, VoirdireError
from voirdire.core.records import QUEUE_NAMES
from voirdire.report import html
from voirdire.report.html import build_content_policy, load_assets, serialize_passage
from voirdire.review.apply import refresh_result
from voirdire.review.session import QueueSnapshot, ReviewSession, hide_machine_output

MAX_NOTE_LENGTH = 2000

LOOPBACK = "127.0.0.1"
REFRESH_DELAY = 0.5  # seconds, so that a burst of decisions rewrites the report once

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def render_page() -> str:
    """Return the page's HTML, which holds no question."""
    assets = files("voirdire.review") / "assets"
    style = load_assets("theme.css") + Markup((assets / "review.css").read_text("utf-8"))
    script = load_assets("passages.js") + Markup((assets / "review.js").read_text("utf-8"))
    policy = f"{build_content_policy(style, script)}; connect-src 'self'"
    template: Template = Template((assets / "review.html").read_text("utf-8"), autoescape=True)
    return template.render(style=style, script=script, policy=policy, max_note=MAX_NOTE_LENGTH)


def build_state(
    session: ReviewSession, *, at: str | None = None, after: str | None = None
) -> dict[str, Any]:
    """Return the progress, the reviewer's latest decision and the next pending question.

    Args:
        session: The run and the reviewer.
        at: Start the search for a pending question at this key.
        after: Start the search after this key.
    """
    queue = session.load_queue()
    keys = list(queue.questions)
    start = keys.index(at) if at in keys else keys.index(after) + 1 if after in keys else 0
    current_key = next((key for key in keys[start:] + keys[:start] if key in queue.pending), None)
    return {
        "who": session.reviewer,
        "total": len(keys),
        "done": len(keys) - len(queue.pending),
        "question": current_key and _describe_question(queue, current_key, session.reviewer),
        "latest": _describe_latest_decision(queue, session.reviewer),
        "blind": queue.has_pending_blind_question,
    }


def _describe_question(queue: QueueSnapshot, key: str, reviewer: str) -> dict[str, Any]:
    question, state = queue.pending[key], queue.states.get(key)
    is_revealed = state is not None and reviewer in state.votes_at_reveal
    if not is_revealed:
        question = hide_machine_output(question)
    tied_decisions = queue.ties[key].list_decisions() if key in queue.ties else []
    return {
        "id": key,
        "queue": QUEUE_NAMES[question.queue],
        "subject": question.subject,
        "prompt": question.prompt,
        "passages": [serialize_passage(passage, limit=None) for passage in question.passages],
        "choices": list(question.choices),
        "machine": question.machine,
        "blind": question.blind and not is_revealed,
        "revealed": is_revealed,
        "tie": [
            {"who": decision.who, "choice": decision.choice, "note": decision.note}
            for decision in tied_decisions
        ],
    }


def _describe_latest_decision(queue: QueueSnapshot, reviewer: str) -> dict[str, Any] | None:
    votes = {
        key: vote
        for key, state in queue.states.items()
        if (vote := state.get_latest_vote(reviewer))
    }
    if not votes:
        return None
    key = max(votes, key=lambda key: votes[key].position)
    decision, state = votes[key].decision, queue.states[key]
    is_hidden = state.question.blind and reviewer not in state.votes_at_reveal
    question = hide_machine_output(state.question) if is_hidden else state.question
    return {
        "id": key,
        "choice": decision.choice,
        "note": decision.note,
        "subject": question.subject,
        "machine": question.machine,
        "hidden": is_hidden,
        "unblinded": question.blind and not decision.blind,
    }


class _QuestionBody(BaseModel):
    question: str


class _DecisionBody(_QuestionBody):
    choice: str
    note: str = Field("", max_length=MAX_NOTE_LENGTH)
    tie_break: bool = False


@asynccontextmanager
async def serve_page(session: ReviewSession, *, port: int = 0) -> AsyncIterator[str]:
    """Serve `session` on `port` (0 for any) during the block, and yield the URL with its token."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InvalidInputError(
            f"cannot listen on it ({error})", location=f"`port` {port}"
        ) from error
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    routes = _Routes(session)
    app = web.Application(middlewares=[_create_access_check(port, token), _translate_errors])
    app.add_routes(
        [
            web.get("/", routes.get_page),
            web.get("/state", routes.get_state),
            web.post("/decide", routes.post_decision),
            web.post("/undo", routes.post_undo),
            web.post("/reveal", routes.post_reveal),
            web.get("/report", routes.get_report),
        ]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    refresher = asyncio.create_task(routes.refresh_report_forever())
    try:
        await web.SockSite(runner, listener).start()
        yield f"http://{LOOPBACK}:{port}/?token={token}"
    finally:
        refresher.cancel()
        await runner.cleanup()


def _create_access_check(port: int, token: str) -> Middleware:
    hosts = {f"{LOOPBACK}:{port}", f"localhost:{port}"}

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Another site can point its own name at loopback, but cannot forge these headers.
        host = request.headers.get("Host")
        if host not in hosts or request.headers.get("Origin") not in (None, f"http://{host}"):
            raise web.HTTPForbidden(text="This page answers only at the address that it printed.")
        supplied_token = request.query.get("token", "")
        if not (supplied_token.isascii() and secrets.compare_digest(supplied_token, token)):
            raise web.HTTPForbidden(text="Open the whole address that voirdire review printed.")
        response = await handler(request)
        response.headers.update(HEADERS)
        return response

    return check_access


@web.middleware
async def _translate_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        return web.Response(status=400, text=error.errors()[0]["msg"])
    except VoirdireError as error:
        return web.Response(
            status=400 if isinstance(error, InvalidInputError) else 507, text=str(error)
        )


class _Routes:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._is_report_stale = asyncio.Event()
        self._refresh_error = ""

    async def get_page(self, _: web.Request) -> web.Response:
        return web.Response(text=render_page(), content_type="text/html")

    async def get_state(self, request: web.Request) -> web.Response:
        return self._build_response(at=request.query.get("at"), after=request.query.get("after"))

    async def post_decision(self, request: web.Request) -> web.Response:
        body = _DecisionBody.model_validate_json(await request.read())
        self._session.decide(
            body.question, body.choice, body.note.strip(), tie_break=body.tie_break
        )
        self._is_report_stale.set()
        return self._build_response(after=body.question)

    async def post_undo(self, request: web.Request) -> web.Response:
        body = _QuestionBody.model_validate_json(await request.read())
        self._session.withdraw(body.question)
        self._is_report_stale.set()
        return self._build_response(at=body.question)

    async def post_reveal(self, request: web.Request) -> web.Response:
        body = _QuestionBody.model_validate_json(await request.read())
        self._session.reveal_verdicts([body.question])
        return self._build_response(at=request.query.get("at"))

    async def get_report(self, _: web.Request) -> web.Response:
        queue, run_directory = self._session.load_queue(), self._session.run_directory
        if queue.has_pending_blind_question:
            raise InvalidInputError(
                "The report would reveal the blind questions that are still pending."
            )
        self._session.reveal_verdicts(queue.questions)
        result = await asyncio.to_thread(refresh_result, run_directory)
        text = await asyncio.to_thread(html.render_page, result, run_directory)
        body = text.encode("utf-8", "backslashreplace")
        return web.Response(body=body, content_type="text/html", charset="utf-8")

    async def refresh_report_forever(self) -> None:
        while await self._is_report_stale.wait():
            await asyncio.sleep(REFRESH_DELAY)
            self._is_report_stale.clear()
            try:
                await asyncio.to_thread(refresh_result, self._session.run_directory)
                self._refresh_error = ""
            except VoirdireError as error:
                self._refresh_error = f"Your decisions are stored, but the report is stale: {error}"

    def _build_response(self, *, at: str | None = None, after: str | None = None) -> web.Response:
        state = build_state(self._session, at=at, after=after)
        return web.json_response(state | {"error": self._refresh_error})
