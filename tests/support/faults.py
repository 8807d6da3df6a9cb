"""A model whose replies follow from the request alone, faults for it, and runs to compare."""

import asyncio
import json
import random
import subprocess
import sys
from collections import Counter

import voirdire
from support.server import Reset, Status, Truncated

WORDS = ["purpose", "returns", "example", "count", "value", "list", "refund", "order", "days"]
SERVED_EMBEDDINGS = {"embed_model": "openai:scripted", "contradictions": False}

# Each command that calls a model, with the shipped example that it runs on.
STUDIES = {
    "calibrate": "docstrings",
    "shootout": "questions",
    "attack": "support",
    "patch": "support",
    "compare": "refine",
    "trace": "refine",
    "consensus": "consensus",
    "audit": "docstrings",
}


def create_example_project(command, directory, **config):
    voirdire.init(directory, example=STUDIES[command])
    file = directory / "config.json"
    default_config = {
        **json.loads(file.read_text()),
        "max_failed_calls": 0,
        "consensus": SERVED_EMBEDDINGS,
    }
    file.write_text(json.dumps({**default_config, **config}))
    return directory


def serialize_request(chat_request):
    return json.dumps(chat_request.body, sort_keys=True)


def generate_deterministic_reply(chat_request):
    rng = random.Random(serialize_request(chat_request))
    if chat_request.schema:
        return _generate_value(chat_request.schema, rng)
    return f"{_generate_value({}, rng)}\nANSWER: {rng.choice([23, 19, 56, 9])}"


def _generate_value(schema, rng):
    if "enum" in schema:
        return rng.choice([*schema["enum"], schema["enum"][0]])
    match schema.get("type"):
        case "object":
            return {name: _generate_value(part, rng) for name, part in schema["properties"].items()}
        case "array":
            return []
        case "integer" | "number":
            return rng.randint(1, 3)
        case "boolean":
            return rng.random() < 0.5
    return " ".join(rng.choices(WORDS, k=rng.randint(3, 12)))


FAULTS = {
    "429": lambda: Status(429, headers={"Retry-After": "0"}),
    "500": lambda: Status(500),
    "503": lambda: Status(503, "<html>Service Unavailable</html>"),
    "reset": Reset,
    "stall": lambda: asyncio.sleep(3600),
    "cut off": lambda: Truncated('{"C1": "no"} ANSWER: 23'),
    "no choices": lambda: Status(200, '{"choices": [], "done": true}'),
    "half a body": lambda: Status(200, '{"choices": [{"message": {"content": "ANSWER: 23'),
}


class FaultInjector:
    """Fails a share of calls. Which ones depends on the seed, and not on the order of arrival."""

    def __init__(self, seed, share=0.3):
        self.seed, self.share = seed, share
        self.tries, self.faults, self.answered = Counter(), Counter(), Counter()

    def __call__(self, chat_request):
        self.tries[request := serialize_request(chat_request)] += 1
        rng = random.Random(f"{self.seed} {self.tries[request]} {request}")
        if rng.random() >= self.share:
            self.answered[request] += 1
            return generate_deterministic_reply(chat_request)
        self.faults[name := rng.choice(list(FAULTS))] += 1
        return FAULTS[name]()


def strip_run_metadata(result):
    """Return a result's JSON without the fields that vary between runs: `run` and timings."""
    if isinstance(result, list):
        return [strip_run_metadata(part) for part in result]
    if not isinstance(result, dict):
        return result
    return {
        k: strip_run_metadata(v) for k, v in result.items() if k != "run" and "seconds" not in k
    }


def load_findings(directory):
    return strip_run_metadata(json.loads((directory / "result.json").read_text()))


def start_cli(*arguments, **options):
    """Start `voirdire` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", "voirdire", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)
