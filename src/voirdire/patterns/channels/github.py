"""A repository's issues as a channel, with one issue for each question.

A comment's first line is its header, and its second may have metadata; later lines are never
parsed as either. GitHub cannot reject a comment, so races are resolved by replaying the comments
in id order, on which all readers agree.
"""

import asyncio
import logging
import os
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import aiohttp
import orjson
from pydantic import ValidationError
from yarl import URL

from voirdire.core.errors import InvalidInputError
from voirdire.core.redaction import redact_secrets, register_secret
from voirdire.models.adapters.http import parse_retry_after
from voirdire.models.registry import is_loopback
from voirdire.patterns.channels.protocol import (
    MAX_POSITION_LENGTH,
    VOTE,
    ChannelRecord,
    ChannelUnavailableError,
    Claim,
    DebateSpec,
    Post,
    Thread,
    Turn,
)

LABEL = "in-progress"
_MAX_TITLE_LENGTH = 256
_TURN = r"agent (?P<agent>[a-z])(?:['’]s|,)? round (?P<round>\d{1,3})\b"
_HEADER = re.compile(
    rf"(?P<claim>claiming this(?: for|:) )?(?:(?P<vote>the vote)\b|{_TURN})", re.IGNORECASE
)
_DETAILS = re.compile(r"<!-- voirdire (\{.*\}) -->\n*")
_FENCED = re.compile(r"(`{3,})text\n(.*)\n\1\s*", re.DOTALL)
_MAX_BODY_LENGTH = 65_536

Issue = Mapping[str, Any]

DEFAULT_API_URL = "https://api.github.com"
PAGE_SIZE = 100
MAX_ATTEMPTS = 6
_WRITE_INTERVAL = 1.0
_READ_INTERVAL = 0.1
_MAX_WRITES_PER_HOUR = 500

logger = logging.getLogger(__name__)


class GitHubChannel:
    def __init__(
        self,
        api: GitHubClient,
        repository: str,
        name: str,
        logins: Mapping[str, str],
        *,
        writes: bool,
    ) -> None:
        """`name` tells apart the debates in one repository. `logins` has one for each agent."""
        self._api, self._path, self._prefix = api, f"repos/{repository}/issues", f"[{name}] "
        self._logins = {agent_id: login.casefold() for agent_id, login in logins.items()}
        self._writes = writes
        self._issues: dict[str, list[Issue]] = {}  # by question, the first being the one in use
        self._texts: dict[str, dict[Turn, str]] = {}

    async def declare_debate(self, spec: DebateSpec) -> DebateSpec:
        if len(title := self._prefix + spec.id) > _MAX_TITLE_LENGTH:
            raise InvalidInputError(f"the id '{spec.id[:40]}…' is too long for a title")

        async def has_issue() -> bool:
            await self._list_issues()
            return spec.id in self._issues

        if spec.id not in self._issues and not await has_issue():
            body = format_comment(_format_rules(spec), spec, spec.create_problem().prompt)
            await self._api.create_resource(self._path, {"title": title, "body": body}, has_issue)
        first, *duplicates = self._issues[spec.id]
        for duplicate in duplicates:  # two agents opened it at the same moment
            is_unused = duplicate["state"] == "open" and not duplicate["comments"]
            if is_unused and _parse_spec(duplicate):
                await self._set_closed(duplicate, "not_planned")
        return _parse_spec(first) or spec

    async def list_debates(self) -> list[DebateSpec]:
        await self._list_issues()
        return [
            _parse_spec(first) or DebateSpec(id=name, declared=False)
            for name, (first, *_) in self._issues.items()
        ]

    async def read_thread(self, spec: DebateSpec) -> Thread:
        issue_comments = await self._api.list_pages(f"{self._get_issue_path(spec)}/comments")
        thread, self._texts[spec.id] = replay_comments(spec, issue_comments, self._logins)
        if self._writes and spec.vote in thread.posts:
            await self._close_issue(spec)
        return thread

    async def claim(self, spec: DebateSpec, turn: Turn, claim: Claim) -> bool:
        def find_current_claim(thread: Thread) -> Claim | None:
            current_claim = thread.claims.get(turn)
            return current_claim if current_claim and current_claim.number >= claim.number else None

        body = format_comment(format_claim_header(spec, turn), claim)
        thread = await self._post_comment(
            spec, body, lambda t: bool(find_current_claim(t)) or turn in t.posts
        )
        winner = find_current_claim(thread)
        won = winner is not None and winner.model_dump() == claim.model_dump()
        if won and min(thread.claims.values(), key=lambda other: other.order) is winner:
            await self._api.send_idempotent(
                "POST", f"{self._get_issue_path(spec)}/labels", {"labels": [LABEL]}
            )
        return won

    async def read_text(self, spec: DebateSpec, turn: Turn) -> str:
        return self._texts[spec.id][turn][-MAX_POSITION_LENGTH:]

    async def post(self, spec: DebateSpec, turn: Turn, post: Post, text: str) -> bool:
        body = format_comment(format_post_header(turn, post), post, text)
        thread = await self._post_comment(spec, body, lambda t: not t.accepts_post(turn, post))
        return turn in thread.posts and thread.posts[turn].nonce == post.nonce

    async def _post_comment(
        self, spec: DebateSpec, body: str, is_done: Callable[[Thread], bool]
    ) -> Thread:
        """Post `body` unless `is_done` holds for the thread, and return the thread once it does."""
        thread = Thread()

        async def check_thread() -> bool:
            nonlocal thread
            return is_done(thread := await self.read_thread(spec))

        if not await check_thread():
            await self._api.create_resource(
                f"{self._get_issue_path(spec)}/comments", {"body": body}, check_thread
            )
        return thread

    async def _close_issue(self, spec: DebateSpec) -> None:
        if self._issues[spec.id][0]["state"] != "open":
            return
        issue = await self._api.get(path := self._get_issue_path(spec))
        self._issues[spec.id][0] = {**issue, "state": "closed"}
        if any(label["name"] == LABEL for label in issue["labels"]):
            await self._api.send_idempotent("DELETE", f"{path}/labels/{LABEL}")
        if issue["state"] == "open":
            await self._set_closed(issue, "completed")

    async def _set_closed(self, issue: Issue, reason: str) -> None:
        body = {"state": "closed", "state_reason": reason}
        await self._api.send_idempotent("PATCH", f"{self._path}/{issue['number']}", body)

    async def _list_issues(self) -> None:
        """List only issues that an agent's login opened, since anyone can reuse a title."""
        issues: dict[int, Issue] = {}
        for login in sorted(set(self._logins.values())):
            query = {"creator": login, "state": "all", "sort": "created", "direction": "asc"}
            for issue in await self._api.list_pages(self._path, **query):
                is_by_agent = get_author(issue) == login and "pull_request" not in issue
                if is_by_agent and issue["title"].startswith(self._prefix):
                    issues[issue["number"]] = issue
        self._issues = {}
        for _, issue in sorted(issues.items()):
            self._issues.setdefault(issue["title"].removeprefix(self._prefix), []).append(issue)

    def _get_issue_path(self, spec: DebateSpec) -> str:
        return f"{self._path}/{self._issues[spec.id][0]['number']}"


def _parse_spec(issue: Issue) -> DebateSpec | None:
    return parse_comment(issue["body"], DebateSpec)[1]


def _format_rules(spec: DebateSpec) -> str:
    tie_rules = {
        "vote": "A tie is no answer.",
        "judge_ties": "A judge breaks a tie.",
        "judge": "A judge picks the answer.",
    }
    return (
        f"A debate between agents {', '.join(spec.agent_ids)} over {spec.rounds} rounds. Post "
        "round 1 before you read anything, and claim before you read. A claim is stale after "
        f"{spec.stale_after:g} s. {tie_rules[spec.aggregate]}"
    )


def format_comment(header: str, details: ChannelRecord, text: str | None = None) -> str:
    """Return a comment body. `text` is in a code block, where mentions and images are inert."""
    details_json = details.model_dump_json().replace(">", r"\u003e").replace("@", r"\u0040")
    body = f"{header}\n<!-- voirdire {details_json} -->"
    if text is None:
        return body
    text = re.sub(r"`{50,}", "`" * 50, text)
    code_fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    capacity = _MAX_BODY_LENGTH - len(body) - 200
    return f"{body}\n\n{code_fence}text\n{text[-capacity:] if capacity > 0 else ''}\n{code_fence}"


def format_claim_header(spec: DebateSpec, turn: Turn) -> str:
    return f"Claiming this for {turn}, to read {_format_turns(spec.list_answered_turns(turn))}."


def format_post_header(turn: Turn, post: Post) -> str:
    header = f"{turn}, in reply to {_format_turns(post.answers)}." if post.answers else f"{turn}."
    return header[0].upper() + header[1:]


def parse_comment[E: ChannelRecord](body: str | None, model: type[E]) -> tuple[str, E | None, str]:
    """Return the header of `body`, its metadata if a program wrote it, and its text."""
    header, _, rest = (body or "").replace("\r\n", "\n").strip().partition("\n")
    if match := _DETAILS.match(rest):
        try:
            details = model.model_validate_json(match[1])
        except ValidationError:
            return header, None, rest
        fenced = _FENCED.fullmatch(rest := rest[match.end() :])
        return header, details, fenced[2] if fenced else rest
    return header, None, rest.strip()


def replay_comments(
    spec: DebateSpec, comments: Iterable[Mapping[str, Any]], logins: Mapping[str, str]
) -> tuple[Thread, dict[Turn, str]]:
    """Return the thread and its texts, ignoring comments that are not by the agent's login."""
    thread, texts, turns = Thread(), {}, set(spec.turns)
    for comment in sorted(comments, key=lambda comment: comment["id"]):
        if not (header := _HEADER.match((comment["body"] or "").strip())):
            continue
        turn = spec.vote if header["vote"] else _parse_turn(header)
        if turn not in turns or turn in thread.posts:
            continue
        agent_ids = spec.agent_ids if turn.agent == VOTE else turn.agent
        if get_author(comment) not in {logins[agent_id] for agent_id in agent_ids}:
            continue
        if header["claim"]:
            is_applied = turn.round > 1 and _apply_claim(spec, thread, turn, comment)
        elif is_applied := (text := _apply_post(thread, turn, comment)) is not None:
            texts[turn] = text or ""
        if is_applied and comment["updated_at"] != comment["created_at"]:
            thread.violations.append(f"{comment['html_url']} was edited after it was posted")
    return thread, texts


def get_author(item: Mapping[str, Any]) -> str:
    return str((item["user"] or {}).get("login", "")).casefold()  # a deleted account has none


def _apply_claim(spec: DebateSpec, thread: Thread, turn: Turn, comment: Mapping[str, Any]) -> bool:
    current, created_at = thread.claims.get(turn), _parse_creation_time(comment)
    number = current.number + 1 if current else 1
    if (claim := parse_comment(comment["body"], Claim)[1]) is None:
        if current and created_at - current.claimed_at < spec.stale_after:
            return False
        taken_from = current.claimed_by if current else None
        claim = Claim(
            claimed_by=get_author(comment),
            claimed_at=created_at,
            number=number,
            taken_from=taken_from,
        )
    if claim.number == number:
        thread.claims[turn] = claim.model_copy(update={"order": comment["id"]})
    return claim.number == number


def _apply_post(thread: Thread, turn: Turn, comment: Mapping[str, Any]) -> str | None:
    header, post, text = parse_comment(comment["body"], Post)
    if post is None:
        answered_turns = [_parse_turn(match) for match in re.finditer(_TURN, header, re.IGNORECASE)]
        post = Post(
            posted_at=_parse_creation_time(comment),
            answers=[other for other in answered_turns if other != turn],
        )
    if not thread.accepts_post(turn, post):
        return None
    update = {"order": comment["id"], "location": comment["html_url"]}
    thread.posts[turn] = post.model_copy(update=update)
    return text


def _parse_turn(match: re.Match[str]) -> Turn:
    return Turn(match["agent"].upper(), int(match["round"]))


def _parse_creation_time(comment: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(comment["created_at"]).timestamp()


def _format_turns(turns: Iterable[Turn]) -> str:
    return " and ".join(map(str, turns))


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.time
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep


class UnknownOutcomeError(Exception):
    """The request may or may not have taken effect."""


class _Response(NamedTuple):
    data: Any
    next: URL | None
    etag: str | None


class GitHubClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, token: str, clock: Clock) -> None:
        self._clock = clock
        self._session, self._root = session, URL(url)
        if self._root.scheme != "https" and not (self._root.scheme == "http" and is_loopback(url)):
            raise InvalidInputError(
                "`github_url` should be an https:// URL, since the token goes to it"
            )
        self._headers = {
            "Accept": "application/vnd.github+json",
            "User-Agent": "voirdire",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        self._token = token
        register_secret(token)
        self._lock = asyncio.Lock()
        self._next_request_time = 0.0
        self._write_times: deque[float] = deque(maxlen=_MAX_WRITES_PER_HOUR)
        self._cache: dict[URL, _Response] = {}

    async def get(self, path: str) -> Any:
        return (await self._send_with_retries("GET", self._root / path, None)).data

    async def list_pages(self, path: str, **query: str) -> list[Any]:
        url: URL | None = (self._root / path).with_query(per_page=PAGE_SIZE, **query)
        items = []
        while url is not None:
            if url.origin() != self._root.origin():
                raise ChannelUnavailableError(
                    f"GitHub's next page is on {url.host}, which gets no token"
                )
            page = await self._send_with_retries("GET", url, None)
            # A full page can stay the same while a new page appears behind it.
            if len(page.data) < PAGE_SIZE and page.next is None and page.etag:
                self._cache[url] = page
            items += page.data
            url = page.next
        return items

    async def send_idempotent(self, method: str, path: str, body: object = None) -> None:
        """Send a write that can safely be repeated."""
        await self._send_with_retries(method, self._root / path, body)

    async def create_resource(
        self, path: str, body: object, exists: Callable[[], Awaitable[bool]]
    ) -> None:
        """GitHub has no idempotency key, so check `exists` before a retry, and until it is True."""
        created = False
        for attempt in range(MAX_ATTEMPTS):
            try:
                created = created or bool(await self._send_request("POST", self._root / path, body))
            except UnknownOutcomeError:
                await self._clock.sleep(2**attempt)
            if await exists():
                return
            await self._clock.sleep(2**attempt)
        raise ChannelUnavailableError(f"GitHub does not list what was sent to {path}")

    async def _send_with_retries(self, method: str, url: URL, body: object) -> _Response:
        for attempt in range(MAX_ATTEMPTS):
            try:
                return await self._send_request(method, url, body)
            except UnknownOutcomeError as error:
                cause = error
                await self._clock.sleep(2**attempt)
        raise ChannelUnavailableError(f"GitHub is not answering ({cause})")

    async def _send_request(self, method: str, url: URL, body: object) -> _Response:
        async with self._lock:
            for attempt in range(MAX_ATTEMPTS):
                await self._wait_for_rate_limit(writing=method != "GET")
                cached = self._cache.get(url) if method == "GET" else None
                response, content = await self._send_once(method, url, body, cached)
                delay = self._parse_delay(response.headers)
                is_rate_limited = delay is not None or b"rate limit" in content.lower()
                if response.status == 429 or (response.status == 403 and is_rate_limited):
                    delay = 60 * 2**attempt if delay is None else delay
                    logger.info("GitHub's rate limit: waiting %.0f s.", delay)
                    self._next_request_time = self._clock.now() + delay
                    continue
                self._next_request_time = self._clock.now() + (delay or _READ_INTERVAL)
                if cached and response.status == 304:
                    return cached
                return _parse_response(response, content)
        raise ChannelUnavailableError("GitHub's rate limit has not lifted")

    async def _wait_for_rate_limit(self, *, writing: bool) -> None:
        start = self._next_request_time
        if writing and self._write_times:
            is_at_limit = len(self._write_times) == _MAX_WRITES_PER_HOUR
            hourly_start = self._write_times[0] + 3600 * is_at_limit
            start = max(start, hourly_start, self._write_times[-1] + _WRITE_INTERVAL)
        await self._clock.sleep(max(0, start - self._clock.now()))

    async def _send_once(
        self, method: str, url: URL, body: object, cached: _Response | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        headers = self._headers | ({"If-None-Match": cached.etag} if cached and cached.etag else {})
        try:
            # A redirect means that the repository has moved: its new name is the user's to give.
            async with self._session.request(
                method,
                url,
                json=body,
                headers=headers,
                allow_redirects=False,
                middlewares=[self._add_token],
            ) as response:
                return response, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnknownOutcomeError(type(error).__name__) from error
        finally:
            if method != "GET":
                self._write_times.append(self._clock.now())

    async def _add_token(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Set the header last: aiohttp refuses one that conflicts with a `.netrc` entry."""
        request.headers["Authorization"] = f"Bearer {self._token}"
        return await handler(request)

    def _parse_delay(self, headers: Mapping[str, str]) -> float | None:
        delay = parse_retry_after(headers)
        if delay is None and headers.get("x-ratelimit-remaining") == "0":
            return max(0, int(headers.get("x-ratelimit-reset", 0)) - self._clock.now()) + 1
        return delay


@asynccontextmanager
async def connect_to_github(url: str | None) -> AsyncIterator[GitHubClient]:
    """Yield a client of the API at `url`, by default GitHub's, with the token in GITHUB_TOKEN."""
    if not re.fullmatch(r"[!-~]+", token := os.environ.get("GITHUB_TOKEN", "").strip()):
        raise InvalidInputError("set GITHUB_TOKEN to a token that may read and write the issues")
    url, timeout = url or DEFAULT_API_URL, aiohttp.ClientTimeout(total=60)
    async with aiohttp.ClientSession(timeout=timeout, trust_env=not is_loopback(url)) as session:
        yield GitHubClient(session, url, token, Clock())


def _parse_response(response: aiohttp.ClientResponse, content: bytes) -> _Response:
    status, method = response.status, response.method
    if status >= 500:
        raise UnknownOutcomeError(f"status {status}")
    if status >= 300 and (method, status) != ("DELETE", 404):
        raise InvalidInputError(
            f"GitHub answered {status} to {method} {response.url.path}{_format_error(content)}. "
            "Check the repository's name, and that GITHUB_TOKEN may read and write its issues"
        )
    try:
        data = orjson.loads(content or b"null")
    except orjson.JSONDecodeError:
        raise InvalidInputError(
            f"{response.url.origin()} is not GitHub's API; check `github_url`"
        ) from None
    link = response.links.get("next")
    return _Response(data, URL(link["url"]) if link else None, response.headers.get("etag"))


def _format_error(content: bytes) -> str:
    """Return GitHub's error message in parentheses, or "" if `content` has none."""
    try:
        body = orjson.loads(content)
        message = f"{body['message']} {body.get('errors') or ''}".strip()
    except ValueError, LookupError, TypeError:
        return ""
    return f" ({''.join(filter(str.isprintable, redact_secrets(message)))[:300]})"
