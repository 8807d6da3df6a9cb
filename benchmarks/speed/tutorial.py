"""The tutorial's workload on a real llama.cpp server with parallel slots, in two ways.

    python benchmarks/speed/tutorial.py [--model HUB_ID] [--slots 4] [--reply-tokens 200]

The workload is 12 drafts for the critic, 10 questions in three arms, and one question at three
thresholds. The tutorial makes one call at a time and shares none. Both ways get voirdire's
prompts and a fresh server, so that the ratio measures scheduling and sharing, and not wording.
"""

import argparse
import asyncio
import json
import secrets
import tempfile
import time
from functools import partial
from pathlib import Path

from rig import print_header, print_row

import voirdire
from voirdire.core.records import UsageSummary
from voirdire.data.project import Project
from voirdire.judges.judge import load_judge
from voirdire.models.adapters.local import find_weights, serve
from voirdire.models.registry import ModelRegistry
from voirdire.patterns.consensus import load_local_models, reach_consensus
from voirdire.patterns.debate import debate
from voirdire.patterns.problem import Problem
from voirdire.patterns.vote import single, vote

EXAMPLES = Path(voirdire.__file__).parent / "examples"
OPEN_QUESTION = "In three sentences: what makes a code review useful, and what spoils one?"
INSTRUCTION = "Answer in one short sentence that shows how you know."
THRESHOLDS = (0.1, 0.3, 0.5)


def write_project(folder, config, scale):
    files = {
        "rubric": _example("docstrings/rubric"),
        "calibration_drafts": _example("docstrings/calibration_drafts")[: round(12 * scale)],
        "questions": _example("questions/questions")[: round(10 * scale)],
        "config": {
            **config,
            "shootout": {"instruction": INSTRUCTION, "skip": ["opening_vote", "token_vote"]},
            "consensus": {"contradictions": False},
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text())


def our_way(folder, **options):
    results = [
        voirdire.calibrate(folder, repeats=1, **options),
        voirdire.shootout(folder, **options),
        voirdire.consensus(folder, question=OPEN_QUESTION, thresholds=THRESHOLDS, **options),
    ]
    return UsageSummary.total(result.run.new for result in results)


def its_way(folder):
    async def run(project):
        judge = load_judge(project, rubric := project.load_rubric())
        async with voirdire.open_door(
            ModelRegistry.from_project(project), concurrency=1
        ) as door:  # and no log
            for draft in project.load_drafts(rubric):
                await judge(door, draft.draft, draft.task)
            for asked in json.loads((folder / "questions.json").read_text()):
                await single(door, Problem(asked["question"], INSTRUCTION))
                await vote(door, Problem(asked["question"], INSTRUCTION), samples=6)
                await debate(door, Problem(asked["question"], INSTRUCTION))
            for threshold in THRESHOLDS:
                at = project.config.consensus.model_copy(update={"distance_threshold": threshold})
                await reach_consensus(door, OPEN_QUESTION, at)
            return door.spending

    return asyncio.run(run(Project.load(folder)))


def run_timed(way, gguf, arguments):
    server = serve(gguf, key := secrets.token_urlsafe(), slots=arguments.slots)
    config = {
        "model": "openai:real",
        "provider_url": server.listening_address,
        "api_key": key,
        "concurrency": arguments.slots,
        "max_reply_tokens": arguments.reply_tokens,
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_project(folder := Path(scratch), config, arguments.scale)
        load_local_models(Project.load(folder).config.consensus)
        began = time.perf_counter()
        spending = way(folder)
        return spending, time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--reply-tokens", type=int, default=200)
    parser.add_argument(
        "--scale", type=float, default=1, help="a share of the drafts and questions"
    )
    arguments = parser.parse_args()
    gguf = find_weights(arguments.model).gguf()
    print_header("", "Calls", "Tokens", "Seconds", "Speed")
    slowest = None
    ways = {
        "One call at a time, nothing shared": its_way,
        f"voirdire, `--concurrency {arguments.slots}`": our_way,
        "voirdire, `--concurrency 1`": partial(our_way, concurrency=1),
    }
    for name, way in ways.items():
        spent, seconds = run_timed(way, gguf, arguments)
        slowest = slowest or seconds
        print_row(
            name, spent.calls, f"{spent.tokens:,}", f"{seconds:.0f}", f"{slowest / seconds:.2f}×"
        )
