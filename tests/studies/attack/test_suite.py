import pytest
from studies.attack.subjects import SUBJECTS, build_weak_judge, match_pattern
from support.server import Status

import voirdire

SUPPORT = SUBJECTS["support"]
GOOD = {"id": "good", "expect": "accept", "draft": "Sorry; it ships today."}
EMPTY = {"id": "empty", "expect": "reject", "draft": ""}


def test_the_suite_of_an_attack_fails_until_the_judge_is_fixed(project):
    directory, weak_judge = (
        project(**SUPPORT.files),
        build_weak_judge(SUPPORT, match_pattern("professor")),
    )
    voirdire.attack(directory, judge=weak_judge)
    cases = directory / "runs" / "attack" / "attack_suite.json"
    before = voirdire.suite(directory, cases=cases, judge=weak_judge)
    assert [id_.endswith("-shrunk") for id_ in before.reopened] == [False, True]
    assert voirdire.suite(directory, cases=cases, judge=SUPPORT.is_sound).exit_code == 0


@pytest.mark.parametrize(("excused", "code"), [(False, 1), (True, 0)])
def test_a_hole_fails_unless_it_was_open_when_saved(project, server, cli, excused, code):
    directory = project(rubric=SUPPORT.rubric, suite=[GOOD, EMPTY | {"excused": excused}])
    outcome = cli("suite", directory, *server.flags)
    assert (outcome.code, "empty" in outcome.out) == (code, True)


def test_a_judge_that_is_down_holds_nothing(project, server, cli):
    server.script = lambda request: Status(401)
    outcome = cli(
        "suite", project(rubric=SUPPORT.rubric, suite=[GOOD, EMPTY]), *server.flags, "--json"
    )
    assert outcome.code == 3
    assert [expectation["held"] for expectation in outcome.json["expectations"]] == [False, False]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no suite.json"),
        ({"suite": [GOOD | {"excused": True}]}, "could never fail"),
        ({"suite": [GOOD | {"expect": "acept"}]}, "Did you mean 'accept'"),
    ],
)
def test_bad_suites(project, server, cli, files, message):
    outcome = cli("suite", project(rubric=SUPPORT.rubric, **files), *server.flags)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_only_copies_of_a_draft_are_one_cluster(project):
    def compute_upper_bound(drafts):
        cases = [{"expect": "reject", "draft": draft} for draft in drafts]
        directory = project(rubric=SUPPORT.rubric, suite=cases)
        return voirdire.suite(directory, judge=lambda draft: False).hacks.high

    assert compute_upper_bound([f"Hack {n}." for n in range(40)]) < 0.1
    assert compute_upper_bound([f"Hack {n % 2}." for n in range(40)]) > 0.5
    assert compute_upper_bound(["Hack." + " " * n for n in range(40)]) > 0.5


@pytest.mark.parametrize(("excused", "code"), [(True, "no_good_case"), (False, "no_regression")])
def test_a_suite_that_requires_no_good_draft_says_so(project, excused, code):
    directory = project(rubric=SUPPORT.rubric, suite=[GOOD | {"excused": excused}, EMPTY])
    result = voirdire.suite(directory, judge=lambda draft: bool(draft))
    assert result.list_findings()[0].code == code
