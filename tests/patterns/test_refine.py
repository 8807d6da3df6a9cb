import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies.pagination import (
    EXAMPLE,
    FIXES,
    JUDGE_RUBRIC,
    LIMITS,
    RUBRIC,
    START,
    TASK,
    build_draft_script,
    build_reply,
    extend_draft,
    judge_accurately,
)
from support.server import Status, Truncated

import voirdire
from voirdire.data.project import Project
from voirdire.data.rubric import Rubric
from voirdire.judges.judge import load_judge
from voirdire.judges.scorer import Case, Score, build_judgment
from voirdire.patterns.refine import Round, summarize_rounds


def run_refinement(server, judge=None, rubric=JUDGE_RUBRIC, **settings):
    async def run_loop():
        async with voirdire.open_door(**server.options) as client:
            loaded_judge = load_judge(Project(), Rubric.model_validate(rubric), judge)
            return await voirdire.refine(client, TASK, loaded_judge, **{"seed": 0, **settings})

    return asyncio.run(run_loop())


def test_only_the_unmet_criteria_go_back_to_the_generator(server):
    server.script = build_draft_script(extend_draft(LIMITS), extend_draft(LIMITS, EXAMPLE))
    refined = run_refinement(
        server, judge_accurately, first_temperature=0.9, revise_temperature=0.1
    )
    first, second = server.requests
    assert (first.text, first.get_setting("temperature")) == (TASK, 0.9)
    assert (second.extract_tag("draft"), second.get_setting("temperature")) == (
        extend_draft(LIMITS),
        0.1,
    )
    assert TASK in second.text and FIXES["J2"] in second.text and "boundar" not in second.text
    assert (refined.stopped, refined.accepted, refined.critique) == ("all_meet", True, {})


def test_builtin_critic_receives_the_task_and_no_history(server):
    drafts = build_draft_script("An opening attempt.", "A second go.")
    server.script = lambda request: {"C1": "yes", "C2": "no"} if request.schema else drafts(request)
    refined = run_refinement(server, rubric=RUBRIC, rounds=2)
    last = server.requests[-1]
    assert TASK in last.text and "second go" in last.text and "opening" not in last.text
    assert (refined.stopped, refined.draft) == ("budget_exhausted", "A second go.")


def test_best_draft_is_returned_with_its_critique(server):
    server.script = build_draft_script(START, extend_draft(LIMITS), "A worse draft than before.")
    refined = run_refinement(server, judge_accurately, rounds=3)
    assert (refined.draft, refined.critique) == (extend_draft(LIMITS), {"J2": FIXES["J2"]})
    assert (refined.stopped, refined.accepted, len(server.requests)) == ("round_cap", False, 3)


def raise_connection_error(draft):
    raise ConnectionError("secret stack trace")


@pytest.mark.parametrize(
    "judge",
    [
        raise_connection_error,
        lambda draft: {"verdict": "revise", "issues": ["[JSON parse failure] Raw output: J1 ..."]},
        lambda draft: build_reply(draft, J1=0, J2=0),
        lambda draft: build_reply(draft, J1=99, J2=99),
    ],
)
def test_a_failed_judge_ends_the_loop_unaccepted(server, judge):
    server.script = build_draft_script(START)
    refined = run_refinement(server, judge)
    assert (refined.stopped, refined.accepted, refined.draft) == ("judge_failed", False, START)
    assert refined.failure and not refined.critique and len(server.requests) == 1


def test_a_criterion_that_the_judge_failed_on_gives_no_feedback(server):
    def judge_with_one_failure(draft):
        output = judge_accurately(draft)
        output["scores"]["J1"] = {"level": 0, "evidence": "", "fix": "HTTP 503 upstream"}
        return output

    server.script = build_draft_script(START, extend_draft(EXAMPLE))
    assert run_refinement(server, judge_with_one_failure).stopped == "judge_failed"
    assert FIXES["J2"] in server.requests[1].text and "503" not in server.requests[1].text


@pytest.mark.parametrize("quote", ["An invented sentence entirely.", " "])
def test_a_level_without_a_real_quote_does_not_end_the_loop(server, quote):
    server.script = build_draft_script(START)
    refined = run_refinement(
        server, lambda draft: build_reply(draft, J1=(3, quote), J2=(3, quote)), rounds=2
    )
    assert refined.stopped == "round_cap"


@pytest.mark.parametrize("fault", [Status(400), Truncated(extend_draft(LIMITS, EXAMPLE))])
def test_a_failed_generator_leaves_the_best_draft_so_far(server, fault):
    server.script = build_draft_script(START, fault)
    refined = run_refinement(server, judge_accurately)
    assert (refined.stopped, refined.draft, refined.critique) == ("generator_failed", START, FIXES)
    server.script = build_draft_script(fault)
    assert run_refinement(server, judge_accurately).draft is None


def test_a_judge_that_only_says_no_sends_back_the_requirements(server):
    server.script = build_draft_script(START, extend_draft(EXAMPLE))
    assert run_refinement(server, lambda draft: EXAMPLE in draft, RUBRIC).stopped == "accepted"
    assert all(c["descriptor"] in server.requests[1].text for c in RUBRIC["criteria"])


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_no_draft_meets_more_than_the_one_returned(met_pairs):
    rubric = Rubric.model_validate(RUBRIC)
    scores = [{"C1": Score(value=first), "C2": Score(value=second)} for first, second in met_pairs]
    rounds = [Round(str(n), build_judgment(Case(rubric=rubric), s)) for n, s in enumerate(scores)]
    assert sum(met_pairs[int(summarize_rounds(rounds, rubric).draft)]) == max(map(sum, met_pairs))
