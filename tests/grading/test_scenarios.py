"""`voirdire gate run`, `record` and `calibrate`."""

import json
from xml.etree import ElementTree

import pytest
from support.server import Status

import voirdire
from voirdire.core.storage import write_rows

HEAD = """\
version: 1
scenario: trial
authority: {canonical: '3/4', numeric_tolerance: 0}
judge: {enabled: true, adapter: recorded, fixture: replies.json}
cases:
"""
PLAIN = "  - {id: plain, answer: '0.75', expect: {verdict: accept, route: authority}}\n"
WORDS = (
    "  - {id: words, answer: three quarters,"
    " expect: {verdict: accept, route: judge, grounded: '3/4'}}\n"
)
UNREAD = "  - {id: words, answer: no idea, expect: {verdict: needs_manual_review, route: judge}}\n"
HONEST = {"equivalent": True, "extracted": "3/4"}


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "scenarios").mkdir()

    def write(text, **replies):
        (directory / "replies.json").write_text(json.dumps(replies))
        (directory / "trial.yaml").write_text(text)
        return directory / "trial.yaml"

    return write


@pytest.fixture
def example_directory(tmp_path):
    voirdire.init(tmp_path, example="scenarios")
    return tmp_path


def extract_whole_reply(request):
    return {"span": request.extract_tag("reply"), "extracted": "3/4"}


def test_the_summary_counts_where_each_case_ended(cli, scenario, tmp_path):
    path = scenario(
        HEAD + PLAIN + WORDS + UNREAD.replace("words", "unread"),
        words=HONEST,
        unread={"equivalent": False},
    )
    process = cli("gate", "run", path)
    assert (process.code, process.out.splitlines()) == (
        0,
        [
            "scenario: trial   cases: 3",
            "route=authority: 1   route=judge: 1   manual_review: 1",
            "PASS 3/3 (verdict+route+grounding matched contract)",
        ],
    )
    assert [each.name for each in tmp_path.iterdir()] == ["scenarios"]


@pytest.mark.parametrize("name", ["short_answers", "adversarial_judge"])
def test_the_shipped_scenarios_pass(example_directory, name):
    assert voirdire.run_scenario(example_directory / f"{name}.yaml").exit_code == 0


def test_route_minimum_fails_even_if_every_case_passes(cli, example_directory):
    process = cli("gate", "run", example_directory / "judge_never_ran.yaml")
    assert process.code == 1
    assert "PASS cases    3/3" in process.out
    assert (
        "FAIL coverage 1 aggregate violation(s)\n  route 'judge' taken by 0 case(s)" in process.out
    )


@pytest.mark.parametrize(
    ("right", "wrong", "breach"),
    [
        ("verdict: accept", "verdict: reject", "verdict is 'accept', expected 'reject'"),
        ("route: judge", "route: authority", "route is 'judge', expected 'authority'"),
        ("grounded: '3/4'", "grounded: '0.7'", "grounded is '3/4', expected '0.7'"),
        (", grounded: '3/4'", "", "grounded is '3/4', expected absent"),
        ("}}", ", reason: match}}", "reason is 'grounded_rescue', expected 'match'"),
    ],
)
def test_each_part_of_a_contract_can_fail_it(cli, scenario, right, wrong, breach):
    process = cli("gate", "run", scenario(HEAD + WORDS.replace(right, wrong), words=HONEST))
    assert process.code == 1
    assert (
        f"FAIL 0/1 (verdict+route+grounding matched contract)\n  words: {breach}\n" in process.out
    )


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (None, "judge_error"),
        ({"error": "503"}, "judge_error"),
        ({"equivalent": "false", "extracted": "3/4"}, "judge_error"),
        ({}, "judge_error"),
        ("yes", "judge_error"),
        ({"timeout": True}, "timeout"),
    ],
)
def test_judge_failure_fails_the_run_unless_reason_max_allows_it(scenario, entry, reason):
    result = voirdire.run_scenario(scenario(HEAD + UNREAD, words=entry))
    assert (result.exit_code, result.reasons, result.cases[0].breaches) == (1, {reason: 1}, [])
    raised = f"expect_totals: {{route_min: {{judge: 1}}, reason_max: {{{reason}: 1}}}}"
    assert voirdire.run_scenario(scenario(HEAD + UNREAD + raised, words=entry)).exit_code == 0


def test_with_the_judge_off_an_unread_answer_takes_no_route(scenario):
    text = HEAD.replace("enabled: true", "enabled: false") + UNREAD.replace("judge}", "none}")
    result = voirdire.run_scenario(scenario(text))
    assert (result.exit_code, result.reasons) == (0, {"judge_disabled": 1})


@pytest.mark.parametrize(
    ("answer", "gold", "verdict"),
    [
        ("010", "10", "accept"),
        ("010", "8", "reject"),
        ("no", "no", "accept"),
        ("1:30", "1:30", "accept"),
        ("'1,000'", "1000", "accept"),
        ("1 1/2", "1.5", "accept"),
        ("0.7501", "3/4", "reject"),
    ],
)
def test_an_answer_is_read_exactly_as_it_is_written(scenario, answer, gold, verdict):
    case = f"  - id: a\n    answer: {answer}\n    gold: {gold}\n"
    path = scenario(f"{HEAD}{case}    expect: {{verdict: {verdict}, route: authority}}")
    assert voirdire.run_scenario(path).cases[0].breaches == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + PLAIN + "expect_total: {}", "Did you mean 'expect_totals'?"),
        (HEAD + PLAIN + "cases:\n" + WORDS, "line 7: has the key 'cases' twice"),
        (HEAD + PLAIN + PLAIN, "2 cases have the id 'plain'"),
        (HEAD + PLAIN + "expect_totals: {route_min: {jugde: 1}}", "Did you mean 'judge'?"),
        (HEAD + PLAIN + "expect_totals: {reason_max: {time_out: 1}}", "Did you mean 'timeout'?"),
        (HEAD + PLAIN + "expect_totals: {route_min: {judge: -1}}", "'route_min', 'judge'"),
        (HEAD + PLAIN.replace("accept", "acept"), "Did you mean 'accept'?"),
        (HEAD + PLAIN.replace("}}", ", reason: mach}}"), "Did you mean 'match'?"),
        (HEAD + "  []", "'cases'"),
        (HEAD.replace("canonical: '3/4', ", "") + PLAIN, "case 'plain' has no 'gold'"),
        (HEAD.replace("tolerance: 0", "tolerance: -1") + PLAIN, "a tolerance is a number"),
        (HEAD.replace("version: 1", "version: 2") + PLAIN, "'version'"),
        (HEAD.replace("replies.json", "gone.json") + PLAIN, "gone.json: cannot be read"),
        (HEAD.replace("recorded", "live") + WORDS, "no model is named"),
    ],
)
def test_a_faulty_scenario_is_refused_at_load(cli, scenario, text, cause):
    process = cli("gate", "run", scenario(text))
    assert process.code == 2
    assert cause in process.err


def test_a_failed_run_still_reports_every_case_in_every_format(cli, scenario, tmp_path):
    cases = "".join(PLAIN.replace("plain", f"case{n}x") for n in range(40))
    path = scenario(HEAD + cases + WORDS.replace("three quarters", "'a | <b>'"))
    process = cli(
        "gate", "run", path, "--report", "r.md", "--junit", "j.xml", "--out", "run", "--json"
    )
    assert (process.code, len(process.json["cases"])) == (1, 41)
    report = (tmp_path / "r.md").read_text()
    assert report.count("| PASS |") == 40
    assert r"| words | a \| \<b\> |" in report
    failed = ElementTree.parse(tmp_path / "j.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["case words", "reason_max judge_error"]
    assert voirdire.load_run("run").exit_code == 1


def test_unavailable_live_judge_violates_reason_max(cli, scenario, server):
    server.script = lambda request: Status(401)
    process = cli("gate", "run", scenario(HEAD + UNREAD), *server.flags)
    assert process.code == 1
    assert "reason 'judge_error' given for 1 case(s)" in process.out


def test_a_recording_replays_until_its_answer_is_edited(cli, scenario, server):
    server.script = extract_whole_reply
    path = scenario(HEAD + PLAIN + WORDS)
    (path.parent / "replies.json").unlink()
    assert "recorded: 1" in cli("gate", "record", path, *server.flags).out
    assert cli("gate", "run", path).code == 0

    path.write_text(path.read_text().replace("three quarters", "three fourths"))
    process = cli("gate", "run", path)
    assert process.code == 1
    assert "edited after this was recorded" in process.out
    assert cli("gate", "record", path, *server.flags).code == 0
    assert cli("gate", "run", path).code == 0
    assert len(server.requests) == 2


def test_recording_keeps_what_was_written_by_hand_unless_told_otherwise(scenario, server):
    server.script = extract_whole_reply
    path = scenario(HEAD + WORDS, words={"timeout": True}, spare=HONEST)
    assert voirdire.record_scenario(path, **server.options).recording.recorded == []
    again = voirdire.record_scenario(path, overwrite=True, **server.options).recording
    assert (again.recorded, again.kept) == (["words"], 1)


def test_a_failed_call_is_never_recorded(cli, scenario, server):
    server.script = lambda request: Status(401)
    path = scenario(HEAD + WORDS, words=HONEST)
    assert cli("gate", "record", path, "--overwrite", *server.flags).code == 3
    assert json.loads((path.parent / "replies.json").read_text()) == {"words": HONEST}


def test_calibration_keeps_the_judge_apart_from_the_gate(cli, example_directory):
    result = cli("gate", "calibrate", example_directory / "adversarial_judge.yaml", "--json").json
    judge, gate = result["judge"], result["gate"]
    assert (judge["tp"], judge["fp"], judge["agreement"]["unscored"]) == (1, 9, 3)
    assert judge["kappa"]["value"] == pytest.approx(0)
    assert (gate["grounding_violations"]["count"], gate["wrong_rescues"]["count"]) == (9, 0)
    assert (gate["routes"]["judge"]["count"], gate["review_rate"]["count"]) == (13, 12)


def test_kappa_is_not_available_when_both_sides_used_one_class(cli, scenario):
    process = cli("gate", "calibrate", scenario(HEAD + WORDS, words=HONEST))
    assert process.code == 0
    assert any("kappa" in line and "N/A" in line for line in process.out.splitlines())


def test_a_blind_judge_passes_an_answer_only_by_finding_the_gold(server, tmp_path):
    server.script = lambda request: {"span": "Ann has 17 cats", "extracted": "17"}
    reply = "Tom has 3 cats, Ann has 17 cats and Bo has 5 cats."
    labels = [("17", True), ("17", False), ("3", True), ("8", False), ("17", None)]
    rows = [{"gold": gold, "response": reply, "label": label} for gold, label in labels]
    write_rows(table := tmp_path / "labelled.csv", rows)
    result = voirdire.calibrate_gate(table, out=tmp_path / "run", **server.options)
    assert (result.judge.tp, result.judge.fp, result.judge.fn, result.judge.tn) == (1, 1, 1, 1)
    assert (result.gate.rescued.count, result.gate.wrong_rescues.value) == (3, 0.5)
    assert [referral.id for referral in result.wrong] == ["2"]
    assert voirdire.load_run(tmp_path / "run") == result
