"""URL QUESTIONS CALLS CONCURRENCY: make, score and store that many calls; print how many pass."""

import json
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.dataset import set_eval_attribute
from pydantic_evals.evaluators import EqualsExpected
from pydantic_evals.reporting import EvaluationReportAdapter

url, file, call_count, concurrency = sys.argv[1:]
rows = json.loads(Path(file).read_text())[: int(call_count)]
agent = Agent(OpenAIChatModel("instant", provider=OpenAIProvider(base_url=url, api_key="none")))


async def answer_question(question):
    result = await agent.run(question)
    set_eval_attribute("messages", result.all_messages_json().decode())
    return result.output.rpartition("ANSWER: ")[2]


cases = [Case(name=r["id"], inputs=r["question"], expected_output=r["answer"]) for r in rows]
dataset = Dataset(name="sums", cases=cases, evaluators=[EqualsExpected()])
report = dataset.evaluate_sync(answer_question, max_concurrency=int(concurrency), progress=False)
Path(file).with_name("report.json").write_bytes(EvaluationReportAdapter.dump_json(report))
assert len(report.cases) == len(rows)
print(sum(case.assertions["EqualsExpected"].value for case in report.cases))
