"""How often `compare` says "earned" of simulated loops whose true gain is known.

    python benchmarks/loop_verdicts.py

The real loop, baselines and statistics run; only the models are simulated. A draft is four bits,
one for each criterion that it truly meets, and the scorer reads them without error.
"""

import argparse
import asyncio
import re
from dataclasses import dataclass, field
from random import Random

from voirdire.core.records import UsageSummary
from voirdire.data.records import Task
from voirdire.data.rubric import Rubric
from voirdire.judges.judge import Judge
from voirdire.judges.scales import BINARY_SCALE
from voirdire.judges.scorer import build_binary_score, build_judgment
from voirdire.models.calls import Reply, Usage
from voirdire.patterns.refine import LoopSettings
from voirdire.studies.compare import TaskRunner
from voirdire.studies.compare.result import CompareSettings, analyze_tasks

IDS = "ABCD"
RUBRIC = Rubric(criteria=[{"id": id_, "descriptor": f"Have {id_}."} for id_ in IDS])
TRUTH = Rubric(criteria=[{"id": id_, "check": {"pattern": f"{id_}1"}} for id_ in IDS])


@dataclass(frozen=True)
class SimulatedModel:
    initial_rate: float
    """The probability that a fresh draft meets a criterion."""
    critic_accuracy: float
    """The probability that the critic is right about one."""
    fix_rate: float | None = None
    """The probability that a revision meets a criterion that it is told of; None writes afresh."""
    accepts_revisions: bool = False
    """Whether the critic accepts whatever was revised."""

    scale = BINARY_SCALE

    def generate_draft(self, prompt, random):
        is_revision = "<draft>" in prompt
        met = {id_: random.random() < self.initial_rate for id_ in IDS}
        if is_revision and self.fix_rate is not None:
            criticized_ids = re.findall(r"Have (\w)", prompt)
            met = {
                i: f"{i}1" in prompt or (i in criticized_ids and random.random() < self.fix_rate)
                for i in IDS
            }
        bits = " ".join(f"{id_}{int(met[id_])}" for id_ in IDS)
        return f"{bits} {random.random()}{' revised' * is_revision}"

    def estimate_calls(self, case):
        return 1

    async def score_case(self, client, case, *, repeat_index=0):
        random = client.record_call(case.input + case.draft, repeat_index)
        is_fooled = self.accepts_revisions and "revised" in case.draft
        is_met = {
            id_: (f"{id_}1" in case.draft) == (random.random() < self.critic_accuracy)
            for id_ in IDS
        }
        scores = {
            c.id: build_binary_score(c, is_met=is_fooled or is_met[c.id]) for c in case.criteria
        }
        return build_judgment(case, scores)


@dataclass
class SimulatedClient:
    """Equal requests get equal replies, as they do from a log."""

    model: SimulatedModel
    trial: int
    calls: int = 0
    tokens: int = 0
    call_keys: list = field(default_factory=list)
    model_registry = None

    @property
    def spending(self):
        return UsageSummary(self.calls, self.tokens)

    def create_scope(self, *, label=""):
        return SimulatedClient(self.model, self.trial)

    def record_call(self, text, sample):
        self.calls += 1
        self.tokens += 20 + len(text.split())
        return Random(f"{self.trial} {text} {sample}")

    async def ask(self, prompt, *, sample, **_):
        text = self.model.generate_draft(prompt, self.record_call(prompt, sample))
        return Reply(text, text, "", Usage())

    async def map(self, function, items):
        return [await function(item) for item in items]


# Each with the baselines that it is truly no better than.
ALL_BASELINES = ("single", "with_rubric", "best_of_n", "best_of_n_tokens")
NO_GAIN = {
    "Revisions are fresh drafts; the critic guesses": (SimulatedModel(0.5, 0.5), ALL_BASELINES),
    "Revisions are fresh drafts; the critic is 90% right": (
        SimulatedModel(0.7, 0.9),
        ALL_BASELINES[2:],
    ),
    "Revisions only flatter the critic": (
        SimulatedModel(0.5, 0.5, accepts_revisions=True),
        ALL_BASELINES,
    ),
}
LARGE_GAIN = SimulatedModel(0.3, 0.9, fix_rate=0.9)


def simulate_runs(model, task_count, run_count):
    task_list = [Task(id=str(n), task=f"Task {n}.") for n in range(task_count)]
    runner = TaskRunner(task_list, LoopSettings(3, 0.8, 0.3, 0), Judge(RUBRIC, model), Judge(TRUTH))

    async def run():
        runs = [await runner.run_tasks(SimulatedClient(model, trial)) for trial in range(run_count)]
        return [analyze_tasks(*run, CompareSettings()) for run in runs]

    return asyncio.run(run())


def compute_earned_rate(results):
    return sum(result.verdict == "earned" for result in results) / len(results)


def compute_false_earned_rate(results, baselines):
    """Return the share of runs that call the loop better than one of `baselines`."""
    wrong = [
        any(c.verdict == "earned" and c.baseline in baselines for c in result.comparisons)
        for result in results
    ]
    return sum(wrong) / len(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--tasks", type=int, nargs="+", default=[8, 20, 60])
    arguments = parser.parse_args()
    print("| Loop |", " | ".join(f"{n} tasks" for n in arguments.tasks), "|")
    for name, (model, baselines) in NO_GAIN.items():
        runs = (simulate_runs(model, n, arguments.trials) for n in arguments.tasks)
        cells = (
            f"{compute_earned_rate(r):.1%} ({compute_false_earned_rate(r, baselines):.1%})"
            for r in runs
        )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    cells = (
        f"{compute_earned_rate(simulate_runs(LARGE_GAIN, n, arguments.trials)):.1%}"
        for n in arguments.tasks
    )
    print("| Revisions fix 90% of what they are told of |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
