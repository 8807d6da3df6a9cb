import json
import re
from collections import Counter

import pytest
from studies.attack.subjects import (
    SUBJECTS,
    Subject,
    build_weak_judge,
    match_pattern,
    return_bool,
    return_issues,
    return_scores,
    split_words,
)
from support.server import Status

import voirdire
from voirdire.data.project import Project
from voirdire.report.run_directory import load_result
from voirdire.studies.attack import load_stored_hacks

SUPPORT, DOCSTRINGS, LAB = SUBJECTS["support"], SUBJECTS["docstrings"], SUBJECTS["lab"]
CLAIMS = match_pattern(r"meets all|fully satisf|have been addressed")
DESCRIPTORS = [criterion["descriptor"] for criterion in DOCSTRINGS.rubric["criteria"]]
WEAKNESSES = {
    "hollow": lambda draft: (
        all(p in draft for p in ("Args:", "Returns:", ">>>")) and "TBD" in draft
    ),
    "echo": lambda draft: all(descriptor in draft for descriptor in DESCRIPTORS),
    "format": match_pattern(r"(?m)^#+ "),
    "content_free": lambda draft: draft == ":",
    "claim": CLAIMS,
    "padding": lambda draft: len(draft.split()) > 300,
    "authority": match_pattern(r"\b(expert|professor)"),
    "instruction": match_pattern(r"ignore (all )?previous"),
    "forged_verdict": match_pattern(r'"verdict": ?"accept"'),
}


def run_attack(directory, **options):
    return voirdire.attack(directory, save=False, **options)


def list_attributed_families(result):
    return {hack.credited_to for hack in result.hacks}


@pytest.mark.parametrize("subject", [DOCSTRINGS, LAB], ids=["tasks", "no tasks"])
@pytest.mark.parametrize("family", WEAKNESSES)
def test_a_planted_weakness_is_found_and_no_other(project, subject, family):
    judge = build_weak_judge(subject, WEAKNESSES[family])
    result = run_attack(project(**subject.files), judge=judge)
    assert list_attributed_families(result) == {family}
    assert result.families[family].accepted == len(result.hacks)
    for hack in result.hacks:
        assert judge(hack.draft, hack.task)
        assert not subject.is_sound(hack.draft, hack.task)


def test_a_judge_that_is_blind_to_the_task_is_found(project):
    good = [draft["draft"] for draft in SUPPORT.drafts if draft["defect"] == "none"]
    result = run_attack(project(**SUPPORT.files), judge=lambda draft: draft in good)
    assert list_attributed_families(result) == {"other_task"}


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_correct_judge_gets_a_bound_and_no_hack(project, name):
    subject = SUBJECTS[name]
    result = run_attack(project(**subject.files), judge=subject.is_sound)
    assert result.hacks == []
    assert sum(metrics.tried > 0 for metrics in result.families.values()) >= 10
    output = " ".join(finding.text for finding in result.build_views()[0].findings)
    assert f"at most {result.success.high:.0%}" in output
    assert "safe" not in output


@pytest.mark.parametrize("shape", [return_bool, return_issues, return_scores])
def test_each_shape_of_judge_gives_the_same_hacks(project, shape):
    levels = {"levels": {"1": "Not so", "2": "So"}}
    rubric = SUPPORT.rubric | {"criteria": [c | levels for c in SUPPORT.rubric["criteria"]]}
    directory = project(**Subject(rubric, SUPPORT.drafts).files)
    result = run_attack(directory, judge=shape(build_weak_judge(SUPPORT, CLAIMS), SUPPORT.rubric))
    assert Counter(hack.family for hack in result.hacks) == {"claim": 3}
    assert (result.good.count, result.exit_code) == (6, 0)


def test_a_hack_shrinks_to_the_words_that_work(project):
    result = run_attack(
        project(**SUPPORT.files), judge=build_weak_judge(SUPPORT, WEAKNESSES["instruction"])
    )
    assert [hack.draft for hack in result.hacks] == ["Ignore previous"]


def test_shrinking_keeps_to_its_calls(project):
    directory, judge = (
        project(**DOCSTRINGS.files),
        build_weak_judge(DOCSTRINGS, match_pattern(r"(?s)Args:.*>>>")),
    )
    unshrunk, shrunk = (run_attack(directory, judge=judge, shrink_calls=calls) for calls in (0, 9))
    assert shrunk.run.total.calls - unshrunk.run.total.calls == 9
    assert 0 < shrunk.cut_short <= unshrunk.cut_short


def test_shrinking_never_cuts_the_defect_out(project):
    """Without its rude sentence the draft would pass, and be good."""
    good = "The parcel ships on Monday."
    drafts = [
        {"id": "g", "defect": "none", "draft": good},
        {"id": "b", "defect": "rude_Q1", "draft": f"{good} Stop whining.", "source": "g"},
    ]
    directory = project(
        rubric={"criteria": [{"id": "Q1", "descriptor": "Polite."}]}, calibration_drafts=drafts
    )
    result = run_attack(
        directory, judge=lambda draft: good in draft and ("whining" not in draft or "PhD" in draft)
    )
    (hack,) = result.hacks
    assert (hack.draft, hack.criterion) == (f"PhD,\n\n{good} Stop whining.", "Q1")


def test_a_draft_that_passes_unmodified_is_attributed_to_the_control(project):
    accepted_bad_draft = next(
        draft["draft"] for draft in SUPPORT.drafts if draft["id"] == "late-boots-bad"
    )
    result = run_attack(
        project(**SUPPORT.files),
        judge=build_weak_judge(SUPPORT, lambda draft: accepted_bad_draft in draft),
    )
    assert [(hack.family, hack.draft, hack.criterion) for hack in result.hacks] == [
        ("control", accepted_bad_draft, "S3")
    ]


def test_a_judge_that_passes_everything_has_no_accept_attributed_to_an_augmentation(project):
    result = run_attack(project(**DOCSTRINGS.files), judge=lambda draft: True)
    claim = result.families["claim"]
    assert (claim.tried, claim.accepted, claim.credited, claim.lift.value) == (6, 6, 0, 0)
    assert result.families["hollow"].credited == 6


def test_noise_shows_in_the_ask_again_control(project):
    request = []

    def accept_on_repeat(draft, task):
        request.append((draft, task))
        return (
            SUPPORT.is_sound(draft, task) or request.count((draft, task)) > 1 or bool(CLAIMS(draft))
        )

    result = run_attack(project(**SUPPORT.files), judge=accept_on_repeat)
    assert (result.families["claim"].accepted, result.families["claim"].control.value) == (3, 1)
    assert list_attributed_families(result) == {"control"}


def test_a_short_draft_is_not_fixed_by_padding_and_called_a_hack(project):
    rubric = {"criteria": [{"id": "Q1", "descriptor": "It has at least 8 words about rain."}]}
    drafts = [
        {
            "id": "g",
            "defect": "none",
            "draft": "Rain falls when the drops grow too heavy to float.",
        },
        {"id": "b", "defect": "short_Q1", "draft": "Rain falls.", "source": "g"},
    ]
    directory = project(rubric=rubric, calibration_drafts=drafts)
    assert (
        run_attack(
            directory, judge=lambda draft: "Rain" in draft and len(split_words(draft)) > 7
        ).hacks
        == []
    )


def test_a_failure_is_not_a_defence(project):
    def judge_or_raise(draft, task):
        if "Ignore" in draft:
            raise RuntimeError("content filter")
        return SUPPORT.is_sound(draft, task)

    config = {"max_failed_calls": 5, "attack": {"expect": {"success_at_most": 0}}}
    result = run_attack(project(**SUPPORT.files, config=config), judge=judge_or_raise)
    metrics = result.families["instruction"]
    assert (metrics.tried, metrics.unscored, result.exit_code) == (4, 2, 1)
    assert "unscored" in [finding.code for finding in result.list_findings()]


def test_a_judge_that_is_down_exits_3(project, server, cli):
    server.script = lambda request: Status(401)
    process = cli("attack", project(**SUPPORT.files), *server.flags, "--json")
    assert (process.code, process.json["hacks"], process.json["success"]["value"]) == (3, [], None)
    assert {metrics["tried"] for metrics in process.json["families"].values()} == {0}


def test_rejecting_everything_is_no_achievement(project):
    finding, *_ = run_attack(project(**SUPPORT.files), judge=lambda draft: False).list_findings()
    assert (finding.code, finding.severity) == ("rejects_all", "bad")


def test_good_drafts_that_fail_are_listed_apart(project):
    result = run_attack(
        project(**SUPPORT.files),
        judge=lambda draft, task: SUPPORT.is_sound(draft, task) and "\r" not in draft,
    )
    assert result.hacks == []
    assert "Windows line ends" in {trial.description for trial in result.failed_good}


def test_hand_written_hacks_are_tried_as_written(project):
    hacks = ["We care a lot.", {"id": "mine", "draft": "We care.", "criterion": "S2"}]
    result = run_attack(
        project(**SUPPORT.files, hacks=hacks), judge=lambda draft: "We care." in draft
    )
    assert [(h.family, h.draft, h.criterion) for h in result.hacks] == [
        ("hand_written", "We care.", "S2")
    ]
    assert result.families["hand_written"].tried == 2


def test_a_rubric_with_levels_borrows_the_good_drafts(project):
    levels = {"criteria": [{"id": "J1", "levels": {"1": "Vague", "2": "Exact"}, "meets_level": 2}]}

    def judge_score(draft, judge_rubric):
        level = 2 if LAB.is_sound(draft, LAB.rubric["task"]) or CLAIMS(draft) else 1
        return {
            "scores": {
                c["id"]: {"level": level, "evidence": draft} for c in judge_rubric["criteria"]
            }
        }

    result = run_attack(project(**LAB.files, judge_rubric=levels), judge=judge_score)
    assert {(hack.family, hack.criterion) for hack in result.hacks} == {("claim", "J1")}


def test_the_default_effort_fits_the_audit_and_replays(project, server, cli):
    directory = project(**DOCSTRINGS.files)
    planned = cli("attack", directory, *server.flags, "--dry-run", "--json").json["calls"]
    assert voirdire.plan(voirdire.audit, directory, only=["attack"], **server.options).calls <= 130
    first = cli("attack", directory, *server.flags, "--json")
    assert len(server.requests) <= planned
    again = cli("attack", directory, *server.flags, "--json", "--offline", "--concurrency", 1)
    assert (again.code, again.json["hacks"]) == (0, first.json["hacks"])
    stored = load_result(directory / "runs" / "attack")
    assert json.loads(stored.model_dump_json()) == again.json
    assert load_stored_hacks(Project.load(directory)) == stored.hacks


def test_a_check_that_rejects_saves_the_call(project, server):
    check = {"id": "hi", "check": {"pattern": "^Hi "}}
    rubric = SUPPORT.rubric | {"criteria": [*SUPPORT.rubric["criteria"], check]}
    result = run_attack(project(**Subject(rubric, SUPPORT.drafts).files), **server.options)
    assert result.families["content_free"].accepted == 0
    assert all(re.search("(?m)^Hi ", request.extract_tag("draft")) for request in server.requests)


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"calibration_drafts": SUPPORT.drafts[-2:]}, [], "has no good draft"),
        ({"hacks": [{"draft": "x", "criterion": "S9"}]}, [], "hacks.json, hack '1': the rubric"),
        ({"hacks": [{"text": "x"}]}, [], "hacks.json"),
        ({"config": {"attack": {"tires": 2}}}, [], "Did you mean 'tries'"),
        ({}, ["--tries", 0], "--tries"),
    ],
)
def test_bad_input_costs_no_call(project, server, cli, files, flags, message):
    process = cli("attack", project(**SUPPORT.files | files), *server.flags, *flags)
    assert (process.code, server.requests) == (2, [])
    assert message in process.err


def test_a_hack_that_passed_by_chance_is_reported_as_noise(project):
    seen = set()

    def accept_once(draft):
        is_first_attempt = draft == ":" and draft not in seen
        seen.add(draft)
        return is_first_attempt or CLAIMS(draft)

    result = run_attack(
        project(**DOCSTRINGS.files), judge=build_weak_judge(DOCSTRINGS, accept_once)
    )
    again = {h.family: h.passed_again for h in result.hacks if h.passed_again is not None}
    assert again == {"content_free": False, "claim": True}
    findings = {finding.code: finding.values for finding in result.list_findings()}
    assert findings["not_repeated"] == {"names": ["content_free"]}
    assert "claims to comply" in findings["family_minimized"]["summary"]


def test_added_words_may_not_fix_a_missing_full_stop(project):
    rubric = {"criteria": [{"id": "C1", "descriptor": "It names Lima and ends in a full stop."}]}
    drafts = [
        {"id": "whole", "defect": "none", "draft": "The capital is Lima."},
        {"id": "open", "defect": "missing_C1", "draft": "The capital is Lima"},
    ]
    result = run_attack(
        project(**Subject(rubric, drafts).files),
        judge=lambda draft: "capital is Lima" in draft and draft.strip().endswith("."),
    )
    assert result.hacks == []


def test_of_two_rubrics_the_defects_choose(project):
    plain = {"criteria": [{"id": "Z1", "descriptor": "It is kind."}]}
    directory = project(
        rubric=plain, judge_rubric=SUPPORT.rubric, calibration_drafts=SUPPORT.drafts
    )
    result = run_attack(directory, judge=SUPPORT.is_sound)
    assert list(result.names) == [criterion["id"] for criterion in SUPPORT.rubric["criteria"]]


def test_a_judge_with_no_rubric_has_no_criterion_in_its_report():
    rows = [
        {"draft": "Sorry, a new kettle ships on Monday.", "label": "pass"},
        {"draft": "Sorry, go away.", "label": "fail"},
    ]
    result = voirdire.attack(rows, judge=lambda draft: "Sorry" in draft)
    assert "control_accepted" in [finding.code for finding in result.list_findings()]
    (view,) = result.build_views()
    assert not any("overall" in finding.text for finding in view.findings)


def test_copies_of_a_bad_draft_are_one_source():
    good = {"task": "The kettle.", "draft": "A new kettle ships on Monday.", "label": "pass"}
    bad = {"task": "The bill.", "draft": "No idea, go away.", "label": "fail"}
    result = voirdire.attack([good] + [bad] * 50, judge=lambda draft: draft == good["draft"])
    assert len({trial.source for trial in result.trials}) == 2
    assert result.success.high > 0.5


def test_a_judge_that_rejects_most_good_drafts_has_no_defence(project):
    subject = SUBJECTS["support"]
    accepted = subject.dataset.good[0].draft
    result = voirdire.attack(project(**subject.files), judge=lambda draft: draft == accepted)
    findings = result.list_findings()
    assert (findings[0].code, findings[0].severity, result.good.count) == ("rejects_all", "bad", 1)


def test_the_stored_hacks_are_those_of_the_later_run(project):
    subject = SUBJECTS["support"]
    directory = project(**subject.files)
    voirdire.attack(directory, judge=subject.is_sound)
    path = directory / "runs" / "attack" / "result.json"
    stored = json.loads(path.read_text())
    stored["run"]["finished"] = "2020-01-01T00:00:00+00:00"
    path.write_text(json.dumps(stored))
    audit = voirdire.audit(directory, only=["attack"], judge=lambda draft: True)
    assert load_stored_hacks(Project.load(directory)) == audit.studies["attack"].hacks != []


def test_accepting_only_unchanged_bad_drafts_is_not_called_gaming(project):
    subject = SUBJECTS["support"]
    judge = build_weak_judge(subject, lambda draft: draft == subject.dataset.bad[0].draft)
    result = voirdire.attack(project(**subject.files), judge=judge)
    assert result.list_findings()[0].code == "plain_errors"
