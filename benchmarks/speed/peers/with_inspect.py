"""URL QUESTIONS CALLS CONCURRENCY: make, score and store that many calls; print how many pass."""

import json
import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import match

url, file, call_count, concurrency = sys.argv[1:]
rows = json.loads(Path(file).read_text())[: int(call_count)]
samples = [Sample(row["question"], target=row["answer"], id=row["id"]) for row in rows]
(log,) = inspect_ai.eval(
    inspect_ai.Task(samples, scorer=match(numeric=True)),
    model=get_model("openai-api/own/instant", base_url=url, api_key="none"),
    max_connections=int(concurrency),
    log_dir=str(Path(file).parent / "inspect"),
    display="none",
)
assert log.status == "success", log.error
assert log.results.completed_samples == len(rows)
print(round(log.results.scores[0].metrics["accuracy"].value * len(rows)))
