"""A scripted model on loopback that speaks Ollama's and OpenAI's wire formats."""

import asyncio
import inspect
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class ChatRequest:
    """One chat request, the same whichever format it came in."""

    body: dict
    headers: dict
    path: str

    @property
    def model(self):
        return self.body["model"]

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def text(self):
        return "\n".join(message["content"] for message in self.messages)

    @property
    def schema(self):
        strict = self.body.get("response_format", {}).get("json_schema", {})
        return self.body.get("format") or strict.get("schema")

    def get_setting(self, name):
        return {**self.body, **self.body.get("options", {})}.get(name)

    def extract_tag(self, tag):
        """What the prompt holds between <tag> and </tag>."""
        return self.text.rpartition(f"<{tag}>\n")[2].partition(f"\n</{tag}>")[0]


@dataclass
class Status:
    """A reply of any status and body, such as an error or something that is not a completion."""

    code: int
    body: str = '{"error": {"message": "scripted failure"}}'
    headers: dict = field(default_factory=dict)


@dataclass
class Truncated:
    text: str


class Reset:
    """The connection closes with no reply."""


def build_example_value(schema):
    """The plainest value that a schema allows."""
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: build_example_value(part) for name, part in schema["properties"].items()}
    plain = {"array": [], "integer": 1, "number": 1, "boolean": True}
    return plain.get(str(schema.get("type")), "Some scripted text.")


def build_default_reply(chat_request):
    return (
        build_example_value(chat_request.schema)
        if chat_request.schema
        else "A scripted reply.\nANSWER: 1"
    )


class ScriptedServer:
    """Set `script` to a function, plain or async, from `Asked` to text, JSON or a fault."""

    def __init__(self, script=build_default_reply):
        self.script = script
        self.embedding = lambda text: [1.0, float(len(text))]
        self.digest = "first-weights"
        self.requests = []
        self.in_flight = self.max_in_flight = 0

    @property
    def options(self):
        """Keyword arguments for a command's function."""
        return {"model": "openai:scripted", "base_url": f"{self.url}/v1"}

    @property
    def flags(self):
        return ["--model", "openai:scripted", "--base-url", f"{self.url}/v1"]

    def __enter__(self):
        app = web.Application(client_max_size=2**26)
        app.add_routes(
            [web.post(p, self._handle_chat) for p in ("/api/chat", "/v1/chat/completions")]
        )
        app.add_routes([web.post(p, self._handle_embed) for p in ("/api/embed", "/v1/embeddings")])
        app.add_routes([web.get("/api/tags", self._handle_tags)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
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

    async def _handle_chat(self, request):
        self.requests.append(
            chat_request := ChatRequest(await request.json(), dict(request.headers), request.path)
        )
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            reply = self.script(chat_request)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        if isinstance(reply, Reset):
            request.transport.abort()
            return web.Response()
        if isinstance(reply, Status):
            return web.Response(status=reply.code, text=reply.body, headers=reply.headers)
        return web.json_response(_build_completion(chat_request, reply))

    async def _handle_embed(self, request):
        vectors = [self.embedding(text) for text in (await request.json())["input"]]
        rows = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return web.json_response({"embeddings": vectors, "data": rows})

    async def _handle_tags(self, request):
        return web.json_response({"models": [{"name": "scripted:latest", "digest": self.digest}]})


def _build_completion(chat_request, reply):
    finish_reason = "length" if isinstance(reply, Truncated) else "stop"
    reply = reply.text if isinstance(reply, Truncated) else reply
    text = reply if isinstance(reply, str) else json.dumps(reply)
    message = {"role": "assistant", "content": text}
    read, written = len(chat_request.text.split()), len(text.split())
    if chat_request.path == "/api/chat":
        counts = {"prompt_eval_count": read, "eval_count": written}
        return {"message": message, "done": True, "done_reason": finish_reason, **counts}
    usage = {"prompt_tokens": read, "completion_tokens": written}
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}
