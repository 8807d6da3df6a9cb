"""URL QUESTIONS CALLS CONCURRENCY: make, score and store that many calls; print how many pass."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import voirdire

url, file, call_count, concurrency = sys.argv[1:]
rows = json.loads(Path(file).read_text())[: int(call_count)]
run_directory = Path(tempfile.mkdtemp(dir=Path(file).parent))


async def grade_questions():
    options = {"base_url": url, "out": run_directory, "concurrency": int(concurrency)}
    async with voirdire.open_door("openai:instant", **options) as client:

        async def grade_question(row):
            reply = await client.ask(row["question"])
            grade = voirdire.grade(reply.text, row["answer"], row["question"])
            return {"id": row["id"], "key": reply.key, "verdict": grade.verdict}

        return await client.map(grade_question, rows)


grades = asyncio.run(grade_questions())
(run_directory / "grades.json").write_text(json.dumps(grades))
assert len(grades) == len(rows)
print(sum(grade["verdict"] == "accept" for grade in grades))
