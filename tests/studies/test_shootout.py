import asyncio
import csv
import itertools
import json
import re
import shlex

import pytest
from support.server import Status, Truncated

import voirdire
from voirdire.core.records import ReviewDecision
from voirdire.report.shapes import Finding


def build_questions(count, answer="7"):
    return [{"id": f"q{n}", "question": f"Riddle #{n}?", "answer": answer} for n in range(count)]


def build_solver(opening, revising=None):
    """Each is a text of one-character answers by sample, or a function of the question's number."""

    def generate_reply(request):
        answers = revising if revising and "<position>" in request.text else opening
        if callable(answers):
            answers = answers(int(re.search(r"#(\d+)", request.text)[1]))
        answer = answers[(request.get_setting("seed") - 100) % len(answers)]
        return {"-": "I cannot tell.", "~": Truncated("So"), "!": Status(400)}.get(
            answer, f"Some working.\nANSWER: {answer}"
        )

    return generate_reply


@pytest.fixture
def run(server, project):
    def run_shootout(generate_reply, count=1, answer="7", config=None, **options):
        server.script = generate_reply
        directory = project(questions=build_questions(count, answer), config=config or {})
        return voirdire.shootout(directory, **server.options, **options)

    return run_shootout


def get_verdict(result, arm, baseline):
    (comparison,) = (c for c in result.comparisons if (c.arm, c.baseline) == (arm, baseline))
    return comparison.verdict


def test_three_arms_cost_nine_calls_with_one_prompt_and_temperature(run, server):
    result = run(build_solver("7"), skip=["token_vote"])
    calls = {name: arm.calls for name, arm in result.arms.items()}
    assert calls == {"single": 1, "vote": 6, "debate": 6, "opening_vote": 3}
    assert len(server.requests) == 9
    openings = [request for request in server.requests if "<position>" not in request.text]
    assert len(openings) == 6
    assert len({(request.text, request.get_setting("temperature")) for request in openings}) == 1


def test_the_votes_size_follows_the_debates_calls(run):
    config = {"debate": {"num_agents": 4, "num_rounds": 3}}
    assert run(build_solver("7"), config=config).arms["vote"].calls == 12


def test_the_vote_also_gets_the_judges_call(run):
    def generate_reply(request):
        return {"choice": 1} if request.schema else build_solver("778")(request)

    result = run(generate_reply, config={"debate": {"aggregate": "judge"}})
    assert result.arms["debate"].calls == result.arms["vote"].calls == 7


def test_the_token_vote_spends_the_debates_tokens_and_is_counted_apart(run, server):
    arms = run(build_solver("7")).arms
    assert abs(arms["token_vote"].tokens - arms["debate"].tokens) <= arms["single"].tokens / 2
    assert arms["token_vote"].new_calls == len(server.requests) - 9 > 0


def test_the_token_vote_is_bounded(run):
    result = run(build_solver("7"), config={"shootout": {"token_vote_limit": 1.5}})
    assert result.arms["token_vote"].calls == 9


def test_a_real_gain_is_earned_and_a_loss_is_not(run):
    result = run(build_solver(lambda n: "177777" if n % 2 else "7", revising="1"), 40)
    assert get_verdict(result, "vote", "single") == "earned"
    assert get_verdict(result, "debate", "vote") == "not_earned"
    assert [size.score.value for size in result.curve[:3]] == [0.5, 0.75, 1]
    assert len(result.flips["debate"].right_to_wrong) == 100
    assert len(result.flips["debate"].talked_out) == 40
    assert result.correlated_failures == []


def test_few_questions_are_undecided_with_the_number_needed(run):
    comparison = run(build_solver(lambda n: "177777" if n < 2 else "7"), 10).comparisons[0]
    assert comparison.verdict == "undecided"
    assert comparison.more_needed > 10


@pytest.mark.parametrize("answers", ["777111", "111777"])
def test_a_tie_scores_a_fair_draw_in_any_order(run, answers):
    vote = run(build_solver(answers)).arms["vote"]
    assert (vote.score.value, vote.endings) == (0.5, {"tied": 1})


@pytest.mark.parametrize(("answers", "ending"), [("~", "failed"), ("77777!", "failed")])
def test_a_failed_call_is_unscored_with_both_cases(run, answers, ending):
    vote = run(build_solver(lambda n: answers if n else "7"), 2).arms["vote"]
    assert (vote.score.value, vote.score.n, vote.score.worst, vote.score.best) == (1, 1, 0.5, 1)
    assert vote.endings == {"right": 1, ending: 1}


def test_an_arm_that_gives_no_answer_is_wrong(run):
    result = run(build_solver(lambda n: "-77777" if n % 2 else "7"), 40, skip=["debate"])
    single = result.arms["single"]
    assert (single.score.value, single.score.unscored) == (0.5, 0)
    assert single.endings == {"right": 20, "no_answer": 20}
    assert (result.curve[0].score.value, result.rows()[1]["single_score"]) == (0.5, 0)
    assert get_verdict(result, "vote", "single") == "earned"


def test_a_vote_over_unmarked_prose_is_right_if_most_replies_state_the_gold(run):
    def generate_reply(request):
        city = "Sydney" if request.get_setting("seed") == 105 else "Canberra"
        return f"Let me think. Many guess the largest city. But the government sits in {city}."

    result = run(generate_reply, answer="Canberra", skip=["debate"])
    assert (result.arms["vote"].score.value, result.curve[-1].score.value) == (1, 1)


def test_a_correlated_failure_shows_each_agents_line(run):
    result = run(build_solver(lambda n: ["7", "1", "123", "11-"][n]), 4)
    assert result.correlated_failures == ["q1"]
    (failure,) = result.build_views()[0].blocks[-1].items
    assert [p.text for p in failure.passages] == ["Round 1: ANSWER: 1\nRound 2: ANSWER: 1"] * 3


def test_a_person_settles_a_deferred_answer_and_can_take_it_back(run):
    result = run(lambda request: "ANSWER: Sydney", answer="Canberra")
    assert result.correlated_failures == ["q0"]
    assert result.arms["vote"].endings == {"deferred": 1}
    assert result.comparisons[0].difference.unscored == 0  # equal answers get equal grades
    (question,) = result.list_questions()
    accepted = result.apply_decisions(
        {question.id: [ReviewDecision(question.id, "accept", "me", "")]}
    )
    assert (accepted.arms["vote"].score.value, accepted.correlated_failures) == (1, [])
    assert accepted.apply_decisions({}) == result


def test_a_name_that_the_gate_accepts_in_its_reply_is_right(run):
    result = run(lambda request: "ANSWER: Dark Harbour (1992).", answer="Dark Harbour")
    assert result.arms["vote"].endings == {"right": 1}


def test_replies_with_no_answer_to_count_still_get_the_gates_verdict(run):
    result = run(lambda request: "Each guest ate 13 crackers and 15 cakes.", answer="1")
    assert result.trials[0].samples[0] is None
    assert {name for name, arm in result.arms.items() if arm.endings != {"wrong": 1}} == set()
    assert {size.score.value for size in result.curve} == {0}
    assert result.correlated_failures == []


def test_other_names_are_deferred_with_a_warning_unless_text_must_be_exact(run):
    def generate_reply(request):
        return "ANSWER: Canberra" if "<position>" in request.text else "ANSWER: Sydney"

    lenient = run(generate_reply, 12, answer="Canberra")
    assert get_verdict(lenient, "debate", "vote") == "undecided"
    assert "if all are wrong, +100.0 points" in lenient.comparisons[1].why
    assert (
        get_verdict(run(generate_reply, 12, answer="Canberra", exact_text=True), "debate", "vote")
        == "earned"
    )


def build_capital_solver(answers):
    """A solver whose samples are the gold (C) or another city, by the question's number."""

    def generate_reply(request):
        picks = answers(int(re.search(r"#(\d+)", request.text)[1]))
        pick = picks[(request.get_setting("seed") - 100) % len(picks)]
        return f"ANSWER: {'Canberra' if pick == 'C' else 'Sydney'}"

    return generate_reply


def test_text_answers_that_are_half_wrong_never_read_as_all_right(run):
    result = run(
        build_capital_solver(lambda n: ["C", "C", "S", "SC"][n % 4]), 20, answer="Canberra"
    )
    single, vote = result.arms["single"].score, result.arms["vote"].score
    assert (single.value, single.low, single.worst, single.best) == (None, None, 0.5, 1)
    assert (vote.value, vote.worst) == (None, 0.625)  # a tie with the gold is half right at worst
    assert {size.score.value for size in result.curve} == {None}
    first = result.comparisons[0]
    assert (first.verdict, first.difference.value, first.more_needed) == ("undecided", None, None)

    view = result.build_views()[0]
    assert result.list_findings()[0].code == "accuracy_withheld"
    chart = view.blocks[2]
    assert chart.y_label == "Accuracy at worst"
    assert [(p.y, p.high) for p in chart.series["single"]] == [(0.5, 1)]
    assert "50–100%" in voirdire.render_run(result, "markdown")

    rejected = {q.id: [ReviewDecision(q.id, "reject", "me", "")] for q in result.list_questions()}
    assert result.apply_decisions(rejected).arms["single"].score.value == 0.5


def test_unmarked_prose_in_which_only_the_gold_is_found_never_reads_as_all_right(run):
    def generate_reply(request):
        city = "Sydney" if int(re.search(r"#(\d+)", request.text)[1]) % 2 else "Canberra"
        return f"Let me think. Many guess the largest city. But the government sits in {city}."

    score = run(generate_reply, 12, answer="Canberra").arms["single"].score
    assert (score.value, score.worst, score.best) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(("count", "wrong", "value"), [(10, 0, 1), (10, 1, None), (200, 2, None)])
def test_accuracy_is_never_computed_from_accepted_texts_alone(run, count, wrong, value):
    generate_reply = build_capital_solver(lambda n: "S" if n < wrong else "C")
    score = run(generate_reply, count, answer="Canberra", skip=["debate"]).arms["single"].score
    assert (score.value, score.worst) == (value, pytest.approx(1 - wrong / count))


def test_a_text_that_is_not_the_gold_counts_among_the_flips(run):
    def generate_reply(request):
        return "ANSWER: Sydney" if "<position>" in request.text else "ANSWER: Canberra"

    flips = run(generate_reply, answer="Canberra").flips["debate"]
    assert (flips.right_to_wrong, flips.talked_out) == (["q0"] * 3, ["q0"])


def test_failed_calls_widen_the_chart_and_qualify_the_questions_needed(run):
    result = run(build_solver(lambda n: "7~"[n % 2]), 20)
    view = result.build_views()[0]
    assert result.list_findings()[0].code == "many_unscored"
    assert [(p.low, p.high) for p in view.blocks[2].series["single"]] == [(0.5, 1)]
    assert result.comparisons[0].why.endswith("if none stay unscored")


def test_replies_with_no_answer_lead_to_the_transcripts(run):
    assert "read_transcripts" in [
        finding.code for finding in run(build_solver("-"), 2).list_findings()
    ]


def test_questions_that_the_budget_never_reached_do_not_cheapen_an_arm(run):
    result = run(build_solver("7"), 30, skip=["token_vote"], max_calls=45, concurrency=1)
    assert result.arms["vote"].score.unscored > 20
    assert [result.arms[name].calls for name in ("single", "vote", "debate")] == [1, 6, 6]


def test_the_plan_and_the_result_count_the_nine_calls_apart(run, server, project):
    result = run(build_solver("7"), 2)
    added = result.arms["token_vote"].new_calls // 2
    assert (result.core_calls, len(server.requests)) == (9, 2 * (9 + added))
    assert f"only 9 calls; token_vote added {added}." in result.build_views()[0].blocks[0].note
    plan = voirdire.plan(voirdire.shootout, project(questions=build_questions(2)), **server.options)
    assert "9 for single, vote and debate together, and at most 12 more for token_vote" in str(plan)


def test_the_judge_is_set_against_the_vote_with_its_minority_picks(run):
    def generate_reply(request):
        if not request.schema:
            return build_solver("117")(request)
        return {"choice": int(re.search(r"(\d): 7", request.extract_tag("answers"))[1])}

    judge = run(generate_reply, 2, arms=["judge"]).judge
    assert (judge.judge.value, judge.vote.value) == (1, 0)
    assert [(p.id, p.votes, p.right) for p in judge.minority_picks] == [
        ("q0", "1 ×2, 7 ×1", True),
        ("q1", "1 ×2, 7 ×1", True),
    ]


def test_a_model_specific_error_is_followed_into_the_mixed_debate(run, server):
    def generate_reply(request):
        has_seen_correct_answer = "#1" in request.text and "ANSWER: 7" in request.text
        return build_solver("7" if request.model == "other" or has_seen_correct_answer else "1")(
            request
        )

    result = run(generate_reply, 2, second_model="openai:other", skip=["token_vote"])
    assert [(error.id, error.survives) for error in result.blind_spots] == [
        ("q0", True),
        ("q1", False),
    ]
    assert (result.arms["debate"].score.value, result.arms["debate_2"].score.value) == (0, 1)
    assert len(server.requests) == 2 * (9 + 9 + 3)


def test_a_mixed_panel_faces_a_vote_of_the_same_mix(run, server):
    run(build_solver("7"), roles={"debater2": "openai:other"}, skip=["token_vote"])
    openings = [request.model for request in server.requests if "<position>" not in request.text]
    assert sorted(openings) == ["other"] * 2 + ["scripted"] * 4


def test_a_tool_fixes_what_no_vote_can(run):
    def generate_reply(request):
        if request.schema:
            return {"tool": "calculator", "expression": "3 + 4"}
        return build_solver("7" if "3 + 4 = 7" in request.text else "1")(request)

    result = run(generate_reply, 12, tools=["calculator"])
    assert get_verdict(result, "tool", "vote") == "earned"
    assert Finding("tool_on_failures", "good", {"count": 12}) in result.list_findings()


def test_a_vote_at_another_temperature_is_a_separate_arm(run):
    result = run(
        lambda a: build_solver("1" if a.get_setting("temperature") > 1 else "7")(a),
        vote_temperatures=[1.5],
    )
    assert (result.arms["vote"].score.value, result.arms["vote_at_1.5"].score.value) == (1, 0)


def test_a_users_arm_is_metered_and_is_compared_with_a_vote_of_equal_cost(run):
    async def ask_twice(door, prompt):
        await door.ask(prompt, seed=100)
        return await door.ask(f"Check: {prompt}", seed=101)

    async def run_short_vote(door, problem):
        return await voirdire.vote(door, problem, samples=2)

    result = run(build_solver("17"), arms=[ask_twice, run_short_vote])
    assert result.arms["ask_twice"].score.value == 1
    assert result.arms["ask_twice"].calls == result.arms["vote_for_ask_twice"].calls == 2
    assert result.arms["run_short_vote"].endings == {"tied": 1}
    assert result.arms["run_short_vote"].tokens == result.arms["vote_for_run_short_vote"].tokens


def test_a_users_arm_that_raises_is_not_scored(run):
    async def raise_error(door, question):
        raise KeyError("oops")

    result = run(build_solver("7"), arms=[raise_error])
    assert (result.arms["raise_error"].endings, result.exit_code) == ({"failed": 1}, 3)


def test_a_debate_held_over_a_channel_sets_the_size_of_the_vote(run, server, project, tmp_path):
    server.script = build_solver("7")
    directory, channel = project(questions=build_questions(1)), tmp_path / "handoff"
    for agent_id in "ABAB":
        voirdire.join_debate(
            directory, channel=channel, agent=agent_id, agents=2, wait=0, **server.options
        )
    result = run(build_solver("1"), channel=channel)
    assert (result.arms["debate"].score.value, result.arms["vote"].score.value) == (1, 0)
    assert result.arms["debate"].calls == result.arms["vote"].calls == 4
    assert "single and vote together made only 4" in result.build_views()[0].blocks[0].note


def test_an_early_stop_asks_the_same_questions_at_any_concurrency(run, server):
    generate_reply = build_solver("177777", revising="1")
    result = run(generate_reply, 200, stop_early=True, concurrency=1)
    assert len(result.trials) == 10 * (len(result.trials) // 10) <= 20
    assert [c.verdict for c in result.comparisons[:2]] == ["earned", "not_earned"]
    assert "anytime-valid" in result.comparisons[0].why
    rerun = run(generate_reply, 200, stop_early=True, concurrency=64, offline=True)
    assert (rerun.trials, rerun.exit_code) == (result.trials, 0)


def test_copies_of_one_question_count_once(server, project):
    server.script = build_solver("177777")
    copies = [{"id": n, "question": "Riddle #1?" + " " * n, "answer": 7} for n in range(40)]
    result = voirdire.shootout(project(questions=copies), **server.options)
    assert get_verdict(result, "vote", "single") == "undecided"


def test_copies_of_one_question_replay_the_same_at_any_timing(server, project):
    request_numbers = itertools.count()

    async def generate_reply(request):
        number = next(request_numbers)
        await asyncio.sleep(0.1 if number == 0 else 0)  # lets the second copy overtake the first
        return f"ANSWER: {number}"

    server.script = generate_reply
    directory = project(questions=[{"question": "Riddle #1?", "answer": 7}] * 2)
    first = voirdire.shootout(directory, **server.options)
    assert voirdire.shootout(directory, offline=True, **server.options).trials == first.trials


def test_questions_linked_by_group_or_by_text_are_one_cluster(server, project):
    server.script = build_solver("7")
    keys = [("a", 1), ("b", 1), ("b", 2), ("c", 3)]
    rows = [{"group": group, "question": f"Riddle #{n}?", "answer": 7} for group, n in keys]
    result = voirdire.shootout(project(questions=rows), skip=["debate"], **server.options)
    assert [trial.group for trial in result.trials] == ["1", "1", "1", "4"]


def test_the_plan_is_an_upper_bound(server, project):
    directory = project(questions=build_questions(2))
    server.script = lambda a: {"choice": 1} if a.schema else f"{a.model}. {build_solver('123')(a)}"
    options = {"arms": ["adaptive", "judge"], "second_model": "openai:b", **server.options}
    planned = voirdire.plan(voirdire.shootout, directory, **options)
    voirdire.shootout(directory, **options)
    assert planned.calls == len(server.requests)


def test_the_command_writes_its_run_directory_and_resumes(cli, server, project):
    server.script = build_solver(lambda n: "1" if n == 2 else "7")
    directory = project(questions=build_questions(3))
    assert cli("shootout", directory, *server.flags, "--max-calls", 12).code == 3
    process = cli("shootout", directory, *server.flags, "--json")
    assert (process.code, process.json["correlated_failures"]) == (0, ["q2"])
    assert process.json["arms"]["vote"]["score"]["n"] == 3
    assert len({json.dumps(request.body) for request in server.requests}) == len(server.requests)

    run_directory = directory / "runs" / "shootout"
    assert voirdire.load_run(run_directory).model_dump(mode="json") == process.json
    rows = list(csv.DictReader((run_directory / "shootout_results.csv").read_text().splitlines()))
    assert [row["debate_result"] for row in rows] == ["right", "right", "wrong"]
    transcripts = [
        json.loads(line) for line in (run_directory / "transcripts.jsonl").read_text().splitlines()
    ]
    assert sum(len(row["replies"]) for row in transcripts) == len(server.requests)


def test_the_suggested_command_repeats_no_call(cli, server, project, tmp_path):
    server.script = build_solver(lambda n: "177777" if n < 2 else "7")
    directory, run_directory = project(questions=build_questions(10)), tmp_path / "elsewhere"
    cli("shootout", directory, *server.flags, "--arm", "adaptive", "--out", run_directory)
    request_count = len(server.requests)
    report = voirdire.render_run(voirdire.load_run(run_directory), "markdown")
    process = cli(*shlex.split(re.search(r"`voirdire (shootout [^`]+)`", report)[1]), "--json")
    assert ("adaptive" in process.json["arms"], len(server.requests)) == (True, request_count)


def test_a_model_that_is_down_gives_no_score_and_exits_3(cli, server, project):
    server.script = lambda request: Status(401)
    directory = project(questions=build_questions(3))
    process = cli("shootout", directory, *server.flags, "--json")
    assert process.code == 3
    assert {arm["score"]["value"] for arm in process.json["arms"].values()} == {None}
    assert "no arm has a graded answer" in cli("shootout", directory, *server.flags).out


def test_a_required_arm_that_does_not_earn_its_calls_exits_1(cli, server, project):
    assert (
        cli(
            "shootout", project(questions=build_questions(3)), *server.flags, "--require", "debate"
        ).code
        == 1
    )


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"question": "Why?"}], [], "has no 'answer'"),
        ([{"question": "Why?", "answer": {"a": 1}}], [], "should be an answer"),
        ([{"question": "Why?", "answer": []}], [], "should be an answer"),
        ([], [], "has no rows"),
        (build_questions(1) * 2, [], "repeats the id 'q0'"),
        (build_questions(1), ["--arm", "adaptiv"], "Did you mean 'adaptive'?"),
        (build_questions(1), ["--tool", "abacus"], "is not a tool"),
        (build_questions(1), ["--skip", "vote"], "skip"),
        (build_questions(1), ["--cap", "0"], "cap"),
        (build_questions(1), ["--require", "tool"], "is not being compared"),
        (build_questions(1), ["--arm", "judge", "--skip", "debate"], "needs a debate"),
        (build_questions(1), ["--second-model", "openai:scripted"], "same as the first"),
    ],
)
def test_bad_input_is_refused_before_any_call(cli, server, project, rows, flags, message):
    process = cli("shootout", project(questions=rows), *server.flags, *flags)
    assert (process.code, server.requests) == (2, [])
    assert message in process.err


def test_golds_may_be_numbers_lists_or_worked_solutions(server, project):
    server.script = lambda request: "ANSWER: 7"
    golds = [7, 7.0, ["seven", "7"], "3 + 4 = 7\n#### 7"]
    rows = [{"question": f"Riddle #{n}?", "answer": g, "topic": "x"} for n, g in enumerate(golds)]
    assert (
        voirdire.shootout(project(questions=rows), **server.options).arms["single"].score.count == 4
    )


def test_recorded_samples_need_no_model(cli, tmp_path):
    rows = [
        {"gold": "27", "samples": ["30", "$27", "27.00", "", "twenty-seven", "27", "27"]},
        {"gold": "5", "samples": ["10"] * 7, "tokens": [100] * 7, "model": "m"},
    ]
    file = tmp_path / "samples.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    result = cli("shootout", file, "--json").json
    scores = {name: (arm["score"]["value"], arm["calls"]) for name, arm in result["arms"].items()}
    assert scores == {"single": (0, 1), "vote": (0.5, 7), "adaptive": (0.5, 4.5)}
    assert (result["correlated_failures"], result["arms"]["vote"]["tokens"]) == (["2"], None)
    assert "Every sample gave the same wrong answer" in cli("shootout", file).out


@pytest.mark.real_model
def test_a_real_model_debates_the_shipped_questions(tmp_path):
    voirdire.init(tmp_path / "p", example="questions")
    result = voirdire.shootout(tmp_path / "p", limit=2, skip=["token_vote"], concurrency=1)
    assert result.run.total.calls == 18
    assert result.arms["vote"].score.n >= 1


def test_reordered_questions_without_ids_are_still_paired(server, project, tmp_path):
    questions = [{"question": f"Riddle #{n}?", "answer": "7"} for n in range(12)]
    for name, rows, answer in (("old", questions, "7"), ("new", questions[::-1], "8")):
        server.script = build_solver(answer)
        options = {"skip": ["debate"], "out": tmp_path / name, **server.options}
        voirdire.shootout(project(questions=rows), **options)
    comparison = voirdire.compare_runs(tmp_path / "new", tmp_path / "old")
    assert (comparison.exit_code, comparison.measures["single"].change.n) == (1, 12)
