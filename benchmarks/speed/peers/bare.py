"""URL QUESTIONS CALLS CONCURRENCY: that many calls, with nothing logged or graded."""

import asyncio
import json
import sys
from itertools import cycle, islice
from pathlib import Path

import aiohttp

url, file, call_count, concurrency = sys.argv[1:]
pending = islice(cycle(json.loads(Path(file).read_text())), int(call_count))


async def send_requests(session):
    for row in pending:
        body = {"model": "instant", "messages": [{"role": "user", "content": row["question"]}]}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            assert (await response.json())["choices"][0]["message"]["content"]


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(send_requests(session) for _ in range(int(concurrency))))


asyncio.run(main())
