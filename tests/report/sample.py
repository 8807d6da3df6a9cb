"""A small study that uses every shape and asks questions, for the tests of formats and review."""

import sys
from types import SimpleNamespace

from voirdire.core.records import (
    ModelUse,
    Passage,
    ReviewQuestion,
    UsageSummary,
    get_majority_choice,
)
from voirdire.report.result import Result, RunRecord
from voirdire.report.shapes import (
    AnnotatedCell,
    DendrogramChart,
    IntervalChart,
    Item,
    ItemList,
    LineChart,
    Point,
    RenderedFinding,
    TableBlock,
    View,
)
from voirdire.stats.clusters import Observation
from voirdire.stats.rates import rate

SPECIAL_CHARACTER_TEXT = (
    '=1+1 </script><img src=x onerror="document.title=1"><!-- [red]x[/] \x1b[2J '
    "| **b** [a](http://example.invalid) @team #12 {{7*7}}"
)


class Sample(Result):
    study: str = "sample"
    drafts: dict[str, str] = {"a": "The mean\n   of prices.", "b": "No summary.", "c": "Fine."}
    label: str = "Summary"
    blind: bool = False
    accepted: list[str] = []

    def build_views(self):
        accepted = rate(len(self.accepted), len(self.drafts))
        items = [
            Item(
                key,
                f"{self.label} {key}",
                "bad",
                {self.label: self.label},
                [
                    Passage(self.label, text, quotes=["mean of prices", "never said"]),
                    Passage("Revised", text.replace("mean", "sum"), before=text),
                ],
                calls=[f"call-{key}"],
            )
            for key, text in self.drafts.items()
        ]
        row = [self.label, accepted, AnnotatedCell(2, ["a", "b"], "bad")]
        points = {self.label: [Point(1, 0.5, 0.4, 0.6), Point(3, 0.7)], "one": [Point(2, 0.6)]}
        blocks = [
            TableBlock("By criterion", ["Criterion", "Accepted", "Missed"], [row], note=self.label),
            IntervalChart(self.label, {self.label: {self.label: accepted}}, {self.label: 0.8}),
            LineChart(self.label, self.label, self.label, points, percent=True),
            DendrogramChart(self.label, [self.label, "b", "c"], [(0, 2, 0.2)], [0.3]),
            ItemList("Drafts", items),
        ]
        findings = [
            RenderedFinding("trust", f"{len(self.accepted)} accepted on {self.label}.", "unsure"),
            RenderedFinding("next", "Run `voirdire review RUN`."),
        ]
        return [View(self.label, findings, blocks)]

    def sheets(self):
        return {"drafts.csv": [{"id": key, "draft": text} for key, text in self.drafts.items()]}

    def list_observations(self):
        return {"accepted": [Observation(key, float(key in self.accepted)) for key in self.drafts]}

    def list_questions(self):
        return [
            ReviewQuestion(
                "spot_check" if self.blind else "deferred",
                f"subject-{key}",
                "Is it right?",
                [Passage("Draft", text, quotes=["mean"])],
                ["accept", "not_right"],
                machine="machine-verdict",
                blind=self.blind,
            )
            for key, text in self.drafts.items()
        ]

    def apply_decisions(self, decisions):
        draft_questions = zip(self.drafts, self.list_questions(), strict=True)
        accepted = [
            key
            for key, q in draft_questions
            if get_majority_choice(decisions.get(q.id, ())) == "accept"
        ]
        return self.model_copy(update={"accepted": accepted})


sys.modules["voirdire.studies.sample"] = SimpleNamespace(RESULT=Sample, __spec__=True)


def build_run_record(**changes):
    usage = UsageSummary(calls=12, tokens=3400, seconds=8, cost=0.0125)
    use = ModelUse(
        model="openai:small", endpoint="http://127.0.0.1:1", settings=[{"seed": 42}], spending=usage
    )
    fields = {
        "folder": "runs/sample",
        "finished": "2026-05-04T10:30:00+00:00",
        "seconds": 75,
        "versions": {"voirdire": "0.1.0"},
        "hashes": {"rubric.json": "ab" * 32},
        "models": [use],
        "total": usage,
        "new": usage,
        "failures": {},
    }
    return RunRecord(**fields | changes)
