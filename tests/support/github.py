"""One repository's issues on loopback, with the paging and limits that GitHub documents.

Time is simulated, so an hour's wait takes none.
"""

import asyncio
import hashlib
import json
import math
import threading
import time
from datetime import UTC, datetime

from aiohttp import web

from voirdire.patterns.channels.github import Clock

WRITE_LIMITS = {60: 80, 3600: 500}  # seconds: writes


class LoopbackGitHub:
    """The token `token-of-NAME` belongs to the login NAME. The repository is `lab/debates`."""

    def __init__(self):
        self.time = time.time()
        self.clock = Clock(lambda: self.time, self._sleep)
        self.issues = []
        self.comments = {}
        self.hourly_limit = 5000
        self.requests = []  # (time, login, method, path, status)
        self.impatient = []  # requests from a client that had been told to wait
        self.trouble = lambda request: None  # gives a response to send instead
        self.lose_reply = lambda request: False  # a 502, after the write has taken effect
        self._ids = iter(range(9_000_001, 10_000_000))
        self._used, self._resets, self._blocked_until = {}, {}, {}

    @property
    def writes(self):
        return [request for request in self.requests if request[2] != "GET" and request[4] < 400]

    def open_issue(self, login, title, body, **extra_fields):
        number = len(self.issues) + 1
        issue = {"number": number, "title": title, "body": body, "user": {"login": login}}
        self.issues.append({**issue, "state": "open", "labels": [], "comments": 0, **extra_fields})
        self.comments[number] = []
        return self.issues[-1]

    def add_comment(self, number, login, body):
        at = datetime.fromtimestamp(self.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        comment = {"id": (key := next(self._ids)), "user": login and {"login": login}, "body": body}
        comment |= {"created_at": at, "updated_at": at, "html_url": f"#issuecomment-{key}"}
        self.comments[number].append(comment)
        self.issues[number - 1]["comments"] += 1
        return comment

    def __enter__(self):
        app = web.Application(middlewares=[self._enforce_limits])
        app.router.add_get("/user", self._get_user)
        for issues in ("/repos/lab/debates/issues", "/repositories/7/issues"):
            app.router.add_route("*", issues, self._handle_issues)
            app.router.add_route("*", issues + "/{number}", self._handle_issue)
            app.router.add_route("*", issues + "/{number}/comments", self._handle_comments)
            app.router.add_post(issues + "/{number}/labels", self._add_label)
            app.router.add_delete(issues + "/{number}/labels/{name}", self._remove_label)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _sleep(self, seconds):
        self.time += seconds
        await asyncio.sleep(0)

    @web.middleware
    async def _enforce_limits(self, request, handler):
        token = request.headers.get("Authorization", "")
        if not token.startswith("Bearer token-of-"):
            return web.json_response({"message": "Bad credentials"}, status=401)
        login = token.removeprefix("Bearer token-of-")
        if self.time < self._blocked_until.get(login, 0):
            self.impatient.append(request.path)
        if self.time >= self._resets.get(login, 0):
            self._used[login], self._resets[login] = 0, math.ceil(self.time) + 3600
        response = self._build_rejection(request, login)
        if response is None:
            response = await handler(request)
            self._used[login] += response.status != 304
        response.headers["x-ratelimit-remaining"] = str(self.hourly_limit - self._used[login])
        response.headers["x-ratelimit-reset"] = str(self._resets[login])
        if "retry-after" in response.headers:
            self._blocked_until[login] = self.time + int(response.headers["retry-after"])
        elif self._used[login] >= self.hourly_limit:
            self._blocked_until[login] = self._resets[login]
        self.requests.append((self.time, login, request.method, request.path, response.status))
        return web.Response(status=502) if self.lose_reply(request) else response

    def _build_rejection(self, request, login):
        if self._used[login] >= self.hourly_limit:
            return web.json_response({"message": "API rate limit exceeded"}, status=403)
        for span, max_count in WRITE_LIMITS.items() if request.method != "GET" else ():
            recent = [
                at for at, writer, *_ in self.writes if writer == login and at > self.time - span
            ]
            if len(recent) >= max_count:
                wait = {"retry-after": str(math.ceil(recent[0] + span - self.time))}
                message = {"message": "You have exceeded a secondary rate limit."}
                return web.json_response(message, status=403, headers=wait)
        return self.trouble(request)

    async def _get_user(self, request):
        return web.json_response({"login": _get_login(request)})

    async def _handle_issues(self, request):
        if request.method == "POST":
            return await self._create_item(request, self.open_issue, _get_login(request))
        query = {"state": "open", "direction": "desc", **request.query}
        listed = [
            issue
            for issue in self.issues
            if query["state"] in ("all", issue["state"])
            and query.get("creator") in (None, issue["user"]["login"])
        ]
        return self._paginate(request, listed[:: 1 if query["direction"] == "asc" else -1])

    async def _handle_issue(self, request):
        if request.method == "PATCH":
            self._find_issue(request).update(await request.json())
        return web.json_response(self._find_issue(request))

    async def _handle_comments(self, request):
        number = self._find_issue(request)["number"]
        if request.method == "POST":
            return await self._create_item(request, self.add_comment, number, _get_login(request))
        return self._paginate(request, self.comments[number])

    async def _add_label(self, request):
        self._find_issue(request)["labels"] = [
            {"name": n} for n in (await request.json())["labels"]
        ]
        return web.json_response(self._find_issue(request)["labels"])

    async def _remove_label(self, request):
        labels, self._find_issue(request)["labels"] = self._find_issue(request)["labels"], []
        return web.json_response([], status=200 if labels else 404)

    async def _create_item(self, request, create_item, *arguments):
        fields = await request.json()
        if len(fields["body"]) > 65_536:
            return web.json_response({"message": "Validation Failed"}, status=422)
        return web.json_response(create_item(*arguments, **fields), status=201)

    def _find_issue(self, request):
        return self.issues[int(request.match_info["number"]) - 1]

    def _paginate(self, request, items):
        size = min(int(request.query.get("per_page", 30)), 100)
        page = int(request.query.get("page", 1))
        text = json.dumps(items[(page - 1) * size : page * size])
        etag = f'"{hashlib.sha256(text.encode()).hexdigest()}"'
        if request.headers.get("If-None-Match") == etag:
            return web.Response(status=304)
        headers = {"ETag": etag}
        if page * size < len(items):
            path = request.path.replace("/repos/lab/debates", "/repositories/7")
            following = request.url.with_path(path).with_query({**request.query, "page": page + 1})
            headers["Link"] = f'<{following}>; rel="next"'
        return web.json_response(text=text, headers=headers)


def _get_login(request):
    return request.headers["Authorization"].removeprefix("Bearer token-of-")
