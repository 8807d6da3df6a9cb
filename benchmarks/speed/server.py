"""An OpenAI-compatible server that costs next to nothing, and counts what it serves.

    python server.py LATENCY_SECONDS

It prints its URL. GET /count gives the calls since the last time, and how long they spanned.
"""

import asyncio
import re
import sys
import time
import zlib

import orjson

SUM = re.compile(rb"holds (\d+) crates and (\d+) more")
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
WORKING = (
    "Let us work through this step by step. The depot starts with {0} crates. Then {1} more "
    "crates arrive, and none leave, so the two amounts must be added together.\n"
    "{0} + {1} = {2}\nSo there are {2} crates in the depot at the end of day {3}.\nANSWER: {2}"
)


def fill_schema(schema, checksum):
    if "enum" in schema:
        return schema["enum"][checksum % 5 == 0 and len(schema["enum"]) - 1]
    if schema.get("type") == "object":
        parts = enumerate(schema["properties"].items())
        return {name: fill_schema(part, checksum >> n) for n, (name, part) in parts}
    return {"array": [], "integer": 1, "boolean": True}.get(str(schema.get("type")), "crates")


def build_reply(route, body):
    """Right two times in three. With a seed, no two replies are alike.

    Without one, the reply depends only on the question, so that every library gets the same.
    """
    match = SUM.search(body)
    checksum = zlib.crc32(match[0] if match and b'"seed"' not in body else body)
    if route.endswith(b"/embeddings"):
        texts = enumerate(orjson.loads(body)["input"])
        return {"data": [{"index": n, "embedding": [1, len(text) % 7]} for n, text in texts]}
    if b'"json_schema"' in body:
        schema = orjson.loads(body)["response_format"]["json_schema"]["schema"]
        text = orjson.dumps(fill_schema(schema, checksum)).decode()
    else:
        first, second = map(int, match.groups()) if match else (1, 2)
        text = WORKING.format(first, second, first + second + max(0, checksum % 6 - 3), checksum)
    prompt_tokens, reply_tokens = len(body) // 4, len(text) // 4
    message = {"role": "assistant", "content": text}
    return {
        **{"id": "reply", "object": "chat.completion", "created": 1, "model": "instant"},
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
        },
    }


class CallCounter:
    def __init__(self):
        self.calls, self.busy, self.first, self.last = 0, 0.0, None, None

    def record_call(self, arrival_time):
        self.last = time.monotonic()
        self.calls += 1
        self.busy += self.last - arrival_time
        self.first = self.first or arrival_time

    def pop_totals(self):
        span = self.last - self.first if self.calls else 0
        totals = {"calls": self.calls, "busy": self.busy, "span": span}
        self.__init__()
        return totals


class Connection(asyncio.Protocol):
    def __init__(self, counter, latency):
        self.counter, self.latency, self.received = counter, latency, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        head, blank, body = self.received.partition(b"\r\n\r\n")
        if not blank or len(body) < (int(size[1]) if (size := LENGTH.search(head)) else 0):
            return
        self.received = b""
        method, route, _ = head.split(b" ", 2)
        if method == b"GET":
            self.send_json(self.counter.pop_totals() if route == b"/count" else {"data": []})
        elif self.latency:
            loop = asyncio.get_running_loop()
            loop.call_later(self.latency, self.send_reply, route, body, time.monotonic())
        else:
            self.send_reply(route, body, time.monotonic())

    def send_reply(self, route, body, arrival_time):
        self.send_json(build_reply(route, body))
        self.counter.record_call(arrival_time)

    def send_json(self, value):
        body = orjson.dumps(value)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self.transport.write(head % len(body) + body)


async def serve(latency):
    counter, loop = CallCounter(), asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Connection(counter, latency), "127.0.0.1", 0, backlog=1024
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))
