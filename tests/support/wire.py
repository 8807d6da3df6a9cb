"""For tests of the model client: a server that sends any bytes, and helpers to make calls."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from voirdire.data.project import RegistrySettings
from voirdire.models.client import open_door
from voirdire.models.registry import ModelRegistry


@dataclass
class RawRequest:
    path: str
    headers: dict
    body: dict | None


@contextmanager
def start_raw_server(respond):
    """`respond` takes a `RawRequest` and returns JSON, bytes, or (status, either, headers)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_bytes = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            requests.append(
                request := RawRequest(
                    self.path, headers, json.loads(request_bytes) if request_bytes else None
                )
            )
            reply = respond(request)
            status, body, extra = reply if isinstance(reply, tuple) else (200, reply, {})
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            default_headers = {"Content-Type": "application/json", "Content-Length": len(body)}
            for name, value in {**default_headers, **extra}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@contextmanager
def reserve_closed_port():
    """The URL of a port that this test holds, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def run_with_client(settings, operation, **options):
    """Return the result of `work` on a client for `settings`, which are as in config.json."""

    async def run_operation():
        async with open_door(ModelRegistry(RegistrySettings(**settings)), **options) as client:
            return await operation(client)

    return asyncio.run(run_operation())


def make_request(prompt="Hello", **request):
    return lambda client: client.ask(prompt, **request)


def make_requests(count, **request):
    """Gives the replies to "Question 0" and so on."""

    def send_requests(client):
        return client.map(lambda n: client.ask(f"Question {n}", **request), range(count))

    return send_requests


def build_reply_sequence(*replies):
    """A script that gives these replies, and then the last one again and again."""
    pending = list(replies)
    return lambda _: pending.pop(0) if len(pending) > 1 else pending[0]
