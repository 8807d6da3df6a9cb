"""`voirdire review` in a process of its own."""

import json
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener


@contextmanager
def start_review(run, *flags, **popen_options):
    """Yield the process and the URL that it printed."""
    command = [sys.executable, "-m", "voirdire", "review", str(run), "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            yield process, json.loads(process.stdout.readline())["where"]
        finally:
            process.kill()


def send_request(address, path, **body):
    data = json.dumps(body).encode() if body else None
    with build_opener(ProxyHandler({})).open(address.replace("/?", f"/{path}?"), data) as reply:
        return json.load(reply)
