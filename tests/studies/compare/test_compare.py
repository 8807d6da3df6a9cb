import pytest
from studies.pagination import EXAMPLE, LIMITS, RUBRIC, START, TASK, extend_draft
from support.server import Status

import voirdire
from voirdire.core.storage import write_rows
from voirdire.data.rows import read_rows

GOOD = extend_draft(LIMITS, EXAMPLE)
TASKS = [f"{TASK} Case {number}." for number in range(12)]
BY_CODE = {
    "criteria": [
        {"id": "S1", "check": {"pattern": "ValueError"}},
        {"id": "S2", "check": {"pattern": ">>>"}},
    ]
}


def build_script(first=START, revised=GOOD, with_rubric=START, required_texts=(LIMITS, EXAMPLE)):
    """A generator, and our critic's model, which looks for one text for each criterion."""

    def generate_reply(request):
        if request.schema:
            draft = request.extract_tag("draft")
            return {f"C{n}": "yes" if p in draft else "no" for n, p in enumerate(required_texts, 1)}
        if request.extract_tag("draft") != request.text:
            return revised
        return with_rubric if RUBRIC["criteria"][0]["descriptor"] in request.text else first

    return generate_reply


def get_verdicts(result):
    return {c.baseline: c.verdict for c in result.comparisons if c.arm == "refine"}


@pytest.fixture
def self_scored_directory(project):
    return project(rubric=RUBRIC, tasks=TASKS, config={"round_budget": 3})


@pytest.fixture
def code_scored_directory(self_scored_directory, project):
    return project(scorer_rubric=BY_CODE)


def test_a_real_gain_is_earned_and_priced(server, code_scored_directory, cli):
    server.script = build_script()
    process = cli("compare", code_scored_directory, "--json", "--expect-earned", *server.flags)
    arms = process.json["arms"]
    assert (process.code, process.json["verdict"]) == (0, "earned")
    assert {name: (arm["score"]["value"], arm["calls"]) for name, arm in arms.items()}.items() >= {
        "single": (0, 1),
        "with_rubric": (0, 1),
        "best_of_n": (0, 4),
        "refine": (1, 4),
    }.items()
    assert arms["refine"]["per_point"]["calls"] == pytest.approx(3 / 100)
    assert arms["best_of_n"]["tokens"] < arms["refine"]["tokens"]
    assert arms["best_of_n_tokens"]["tokens"] == pytest.approx(arms["refine"]["tokens"], rel=0.05)
    assert (
        voirdire.load_run(code_scored_directory / "runs/compare").model_dump(mode="json")
        == process.json
    )


def test_the_first_draft_is_paid_for_once_and_the_plan_holds(server, code_scored_directory):
    server.script = build_script()
    result = voirdire.compare(code_scored_directory, **server.options)
    assert sum(a.text == TASKS[0] and a.get_setting("seed") == 0 for a in server.requests) == 1
    assert (
        len(server.requests)
        <= voirdire.plan(voirdire.compare, code_scored_directory, **server.options).calls
    )
    assert (
        voirdire.compare(code_scored_directory, offline=True, **server.options).tasks
        == result.tasks
    )


def test_self_evaluation_cannot_yield_the_verdict_earned(server, self_scored_directory):
    server.script = build_script()
    result = voirdire.compare(self_scored_directory, expect_earned=True, **server.options)
    assert set(get_verdicts(result).values()) == {"undecided"} and "own critic" in result.why
    assert (result.exit_code, result.overclaim) == (1, None)
    # Afresh, once for each distinct draft, and in no arm's cost.
    assert (result.scorer.spending.calls, result.arms["refine"].calls) == (24, 4)
    assert sum(a.schema is not None and GOOD in a.text for a in server.requests) == 24


def accept_all(draft):
    return True


def accept_pages(draft):
    return "page" in draft


@pytest.mark.parametrize(
    ("options", "independent"),
    [
        ({"roles": {"scorer": "openai:scripted"}}, False),
        ({"roles": {"scorer": "openai:another"}}, True),
        ({"scorer_rubric": "padded.json"}, False),
        ({"scorer_rubric": "other.json"}, True),
        ({"judge": accept_all}, False),
        ({"judge": accept_all, "scorer": accept_all, "scorer_rubric": "other.json"}, False),
        ({"judge": accept_all, "scorer": accept_pages}, True),
        ({"rubric": "coded.json", "roles": {"scorer": "openai:another"}}, False),
    ],
)
def test_the_critic_is_known_under_another_name(
    server, self_scored_directory, project, options, independent
):
    project(
        padded={"criteria": [*RUBRIC["criteria"], *BY_CODE["criteria"]]},
        other={"criteria": [{"id": "X", "descriptor": "A newcomer could use it."}]},
        coded=BY_CODE,
    )
    result = voirdire.compare(
        self_scored_directory, tasks=[TASK], save=False, **options, **server.options
    )
    assert result.scorer.independent is independent


def test_a_loop_that_only_pleases_its_critic_is_exposed(server, code_scored_directory):
    server.script = build_script(
        revised=extend_draft("Trust me."), required_texts=["Trust me."] * 2
    )
    result = voirdire.compare(code_scored_directory, **server.options)
    assert "earned" not in get_verdicts(result).values() and len(result.not_improved) == 12
    bias = result.overclaim
    assert (bias.critic.value, bias.scorer.value, bias.excess.value) == (1, 0, 1)
    assert bias.excess.low > 0


def test_a_loop_that_loses_to_one_informed_call_has_not_earned(server, code_scored_directory):
    server.script = build_script(revised=extend_draft(LIMITS), with_rubric=GOOD)
    result = voirdire.compare(code_scored_directory, **server.options)
    assert (get_verdicts(result)["single"], result.verdict) == ("earned", "not_earned")
    assert "with_rubric" in result.why and len(result.out_of_budget) == 12
    task = result.tasks[0]
    assert (task.arms["refine"].draft, list(task.critique)) == (extend_draft(LIMITS), ["C2"])


def test_a_loop_that_never_revised_cannot_win_and_says_what_is_needed(
    server, code_scored_directory
):
    server.script = build_script(required_texts=["page"] * 2)
    result = voirdire.compare(code_scored_directory, **server.options)
    assert (result.verdict, result.list_questions()) == ("undecided", [])
    assert f"about {result.more_needed} more tasks" in result.why
    assert result.comparisons[0].difference.value == 0


def test_the_tasks_needed_are_those_to_the_nearest_loss(server, code_scored_directory):
    server.script = build_script(
        required_texts=["page"] * 2, first=GOOD
    )  # far ahead of `with_rubric` alone
    result = voirdire.compare(code_scored_directory, tasks=TASKS[:3], **server.options)
    needed = {c.baseline: c.more_needed for c in result.comparisons}
    assert needed["with_rubric"] < result.more_needed == min(needed["single"], needed["best_of_n"])


def test_a_task_listed_many_times_counts_once(server, code_scored_directory):
    server.script = build_script()
    assert (
        voirdire.compare(code_scored_directory, tasks=[TASK] * 12, **server.options).verdict
        != "earned"
    )


@pytest.mark.parametrize(
    "should_fail", [lambda a: a.schema, lambda a: True], ids=["critic", "both"]
)
def test_a_failure_is_no_score(server, code_scored_directory, should_fail):
    server.script = lambda request: Status(400) if should_fail(request) else START
    result = voirdire.compare(code_scored_directory, **server.options)
    score = result.arms["refine"].score
    assert (result.exit_code, score.value, score.unscored) == (3, None, 12)
    assert (result.verdict, result.not_improved) == ("undecided", [])


def test_an_exhausted_budget_resumes_to_the_same_result(server, code_scored_directory):
    server.script = build_script()
    assert voirdire.compare(code_scored_directory, max_calls=30, **server.options).exit_code == 3
    result = voirdire.compare(code_scored_directory, **server.options)
    assert (result.verdict, len(server.requests)) == ("earned", result.run.total.calls)


def test_a_stopped_runs_costs_count_only_the_tasks_that_ran(server, code_scored_directory):
    server.script = build_script()
    result = voirdire.compare(code_scored_directory, max_calls=20, concurrency=1, **server.options)
    calls = {name: result.arms[name].calls for name in ("single", "with_rubric", "refine")}
    assert (result.exit_code, calls) == (3, {"single": 1, "with_rubric": 1, "refine": 4})


def test_a_users_pipeline_is_an_arm_with_a_separate_cost(server, code_scored_directory):
    async def write_from_outline(door, task):
        outline = await door.ask(f"Outline: {task}")
        return await door.ask(f"{task}\n<draft>\n{outline.text}\n</draft>")

    server.script = build_script()
    result = voirdire.compare(code_scored_directory, arms=[write_from_outline], **server.options)
    arm = result.arms["write_from_outline"]
    assert (arm.score.value, arm.calls) == (1, 2)
    assert ("write_from_outline", "single", "earned") in {
        (c.arm, c.baseline, c.verdict) for c in result.comparisons
    }


def test_blind_ranks_from_a_sheet_become_the_scorer(server, self_scored_directory, cli, tmp_path):
    server.script = build_script()
    voirdire.compare(self_scored_directory, rank_against=["all"], **server.options)
    run, sheet = self_scored_directory / "runs/compare", tmp_path / "pairs.csv"
    assert cli("review", run, "--export", sheet).code == 0
    rows = [row for _, row in read_rows(sheet)]
    assert len(rows) == 12 and "refine" not in sheet.read_text()
    assert [row["text 1"] for row in rows] != [f"Task:\n{task}" for task in TASKS]
    ranks = [row | {"decision": "A" if EXAMPLE in row["text 2"] else "B"} for row in rows]
    assert {row["decision"] for row in ranks} == {"A", "B"}

    write_rows(sheet, ranks[:3])
    cli("review", run, "--import", sheet)
    partly = voirdire.load_run(run)
    assert (partly.verdict, partly.ranked[0].difference.unscored) == ("undecided", 9)
    write_rows(sheet, ranks)
    cli("review", run, "--import", sheet)
    assert voirdire.load_run(run).verdict == "earned"


def test_a_directory_without_tasks_says_how_to_give_some(server, project, cli):
    directory = project(rubric=RUBRIC)
    process = cli("compare", directory, *server.flags)
    assert process.code == 2 and "pass --task" in process.err
    assert cli("compare", directory, "--task", TASK, *server.flags).code == 0
    assert cli("compare", directory, "--task", TASK, "--rank-against", "singel").code == 2
