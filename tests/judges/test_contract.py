"""What every kind of scorer must do. A new entry in `SCORER_KINDS` needs an example here."""

import asyncio
import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.server import Status

import voirdire
from voirdire.data.project import Project
from voirdire.data.records import Draft
from voirdire.data.rubric import Rubric
from voirdire.judges.builtin import CriteriaScorer
from voirdire.judges.custom import ColumnScorer
from voirdire.judges.judge import SCORER_KINDS, Judge, ScorerContext, find_scorer_kind, load_scorer
from voirdire.judges.scales import BINARY_SCALE, CHOICE_SCALE, NumericScale
from voirdire.judges.scorer import Case, Scorer
from voirdire.judges.table import collect_judgments, estimate_collection_calls

ONE_TO_FIVE = NumericScale.from_range(1, 5)
RUBRIC = Rubric(criteria=[{"id": "C1", "descriptor": "It is good."}])
TWO_CRITERIA = Rubric(criteria=[*RUBRIC.criteria, {"id": "C2", "descriptor": "It is kind."}])
DRAFTS = ("good", "bad", "broken")
PAIRS = (("good", "bad"), ("bad", "good"), ("broken", "broken"))


@dataclass(frozen=True)
class Example:
    """A judge that rates "good" highest and "bad" lowest, and fails on "broken"."""

    source: object
    replies: tuple = ()
    """The model's replies for "good" and for "bad"."""
    scale: object = BINARY_SCALE
    rubric: object = None
    files: dict = field(default_factory=dict)


def create_function(good, bad):
    return lambda draft: {"good": good, "bad": bad}[draft]


EXAMPLES = {
    "one word": Example(CriteriaScorer(design="narrow"), ("Yes", "No"), rubric=RUBRIC),
    "one call": Example(
        None, ({"C1": "yes", "C2": "yes"}, {"C1": "no", "C2": "yes"}), rubric=TWO_CRITERIA
    ),
    "pairwise": Example(None, ({"better": "A"}, {"better": "B"}), CHOICE_SCALE),
    "prompt": Example("p.txt", ("Kind.\nPASS", "Rude.\nFAIL"), files={"p.txt": "{draft}"}),
    "prompt with a rubric": Example(
        "p.txt", ("Kind.\nPASS", "Rude.\nFAIL"), rubric=TWO_CRITERIA, files={"p.txt": "{draft}"}
    ),
    "scoring prompt": Example(
        "p.txt", ("5", "Score: 1/5"), ONE_TO_FIVE, files={"p.txt": "{draft}"}
    ),
    "pairwise prompt": Example(
        "p.txt", ("[[A]]", "[[B]]"), CHOICE_SCALE, files={"p.txt": "{draft_a} {draft_b}"}
    ),
    "function": Example(create_function(True, {"verdict": "revise", "issues": ["rude"]})),
    "function with a rubric": Example(create_function(True, False), rubric=RUBRIC),
    "scoring function": Example(
        create_function(5, {"score": 1, "reason": "rude"}), (), ONE_TO_FIVE
    ),
    "pairwise function": Example(
        lambda draft_a: {"good": "A", "bad": "B"}[draft_a], scale=CHOICE_SCALE
    ),
    "column": Example(ColumnScorer(name="rating")),
    "verdict table": Example(
        "v.csv", rubric=RUBRIC, files={"v.csv": "id,verdict\ngood,accept\nbad,revise\n"}
    ),
}


@pytest.fixture(params=EXAMPLES.values(), ids=EXAMPLES)
def example(request):
    return request.param


@pytest.fixture
def scorer(example, tmp_path):
    for name, text in example.files.items():
        (tmp_path / name).write_text(text)
    drafts = [Draft(id=text, draft=text, defect="none") for text in DRAFTS]
    context = ScorerContext(
        project=Project(tmp_path), scale=example.scale, rubric=example.rubric, drafts=drafts
    )
    scorer = load_scorer(example.source, context)
    return Judge(example.rubric, scorer) if example.rubric else scorer


@pytest.fixture
def cases(example):
    outputs = PAIRS if example.scale == CHOICE_SCALE else [(text,) for text in DRAFTS]
    return [
        Case(id=str(index), outputs=texts, metadata={"rating": rating})
        for index, (texts, rating) in enumerate(
            zip(outputs, ["pass", "fail", "error"], strict=True)
        )
    ]


@pytest.fixture
def collect_table(example, server, tmp_path):
    def create_response(request):
        first_output = (request.extract_tag("A") if "<A>" in request.text else "") or (
            request.extract_tag("draft") if "<draft>" in request.text else request.text.split()[0]
        )
        if first_output == "broken":
            return "I cannot judge this."
        return example.replies[DRAFTS.index(first_output)]

    server.script = create_response

    async def run(scorer, cases, **options):
        async with voirdire.open_door(**server.options, out=tmp_path / "run", **options) as client:
            return await collect_judgments(client, scorer, cases), client.spending.calls

    return lambda *arguments, **options: asyncio.run(run(*arguments, **options))


def test_every_registered_kind_has_an_example():
    # The other two kinds are built in higher layers, and tested there.
    assert {find_scorer_kind(example.source) for example in EXAMPLES.values()} == set(
        SCORER_KINDS
    ) - {"library metric", "fitted"}


def test_it_is_a_scorer_that_can_be_copied(scorer, example):
    assert isinstance(scorer, Scorer)
    assert (copy.replace(scorer), scorer.scale) == (scorer, example.scale)


def test_ratings_are_on_the_scale_and_a_failure_is_unscored(scorer, cases, collect_table):
    table, _ = collect_table(scorer, cases)
    for column in (column for column in table.columns if column.criterion is None):
        np.testing.assert_equal(column.values, [scorer.scale.high, scorer.scale.low, np.nan])
        assert list(column.failures) == [2]


def test_the_estimate_holds_and_a_replay_makes_no_call(scorer, cases, collect_table, server):
    first, call_count = collect_table(scorer, cases[:2])
    estimate = estimate_collection_calls(scorer, cases[:2])
    assert estimate / 2 <= call_count <= estimate  # the two pairs, swapped, share their calls
    assert bool(server.requests) == bool(scorer.roles)
    server.script = lambda request: Status(500)
    replayed, _ = collect_table(scorer, cases[:2], offline=True)
    np.testing.assert_equal(replayed.get_column().values, first.get_column().values)
    assert replayed.call_keys == first.call_keys


def test_a_spent_budget_gives_no_score(scorer, cases, collect_table):
    table, _ = collect_table(scorer, cases[:2], max_calls=0)
    makes_calls = estimate_collection_calls(scorer, cases) > 0
    assert np.isnan(table.get_column().values).tolist() == [makes_calls] * 2
