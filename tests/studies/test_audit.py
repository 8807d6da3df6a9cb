import pytest
from support.drafts import RUBRIC, build_drafts

import voirdire
from voirdire.studies.scaffolding import EXAMPLES

# Planning a consensus loads its real models.
PROJECTS = [
    pytest.param(path.name, marks=[pytest.mark.real_model] * (path / "tasks.json").exists())
    for path in sorted(EXAMPLES.iterdir())
    if path.name != "scenarios"
]


@pytest.mark.parametrize("example", PROJECTS)
def test_every_example_plans_an_audit(tmp_path, example):
    voirdire.init(tmp_path, example=example)
    assert voirdire.plan(voirdire.audit, tmp_path).calls > 0


def test_the_studies_of_an_audit_share_one_log(cli, server, tmp_path):
    cli("init", tmp_path)
    outcome = cli("audit", tmp_path, *server.flags, "--json")
    assert (outcome.code, list(outcome.json["studies"])) == (0, ["calibrate", "attack"])
    calls = len(server.requests)
    assert calls == outcome.json["run"]["total"]["calls"]
    run = tmp_path / "runs" / "audit"
    assert voirdire.load_run(run).studies["calibrate"].overall.fn == 8
    for study in ("calibrate", "attack"):
        assert cli(study, tmp_path, *server.flags, "--out", run).code == 0
    assert len(server.requests) == calls


def test_trace_knows_the_hacks_of_the_same_audit(server, project):
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), tasks=["Describe it."])
    studies = voirdire.audit(directory, only=["attack", "trace"], **server.options).studies
    assert studies["trace"].hacks_known > 0


def test_a_failed_expectation_fails_the_audit(project):
    config = {"calibrate": {"expect": {"trusted": True}}}
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), config=config)
    assert voirdire.audit(directory, judge=lambda draft: True, only=["calibrate"]).exit_code == 1


def test_a_judge_function_is_audited_without_the_studies_that_need_a_model(project):
    questions = [{"question": "1 + 1?", "answer": "2"}]
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), questions=questions)
    result = voirdire.audit(directory, judge=lambda draft: True)
    assert list(result.studies) == ["calibrate", "attack"]
    assert "needs a model" in result.left_out["shootout"]


def test_a_table_of_verdicts_is_calibrated_and_the_attack_left_out(project):
    verdicts = [{"id": row["id"], "verdict": "accept"} for row in build_drafts(1)]
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(1), verdicts=verdicts)
    result = voirdire.audit(directory, judge="verdicts.json")
    assert (list(result.studies), list(result.left_out)) == (["calibrate"], ["attack"])


def test_an_empty_directory_reports_the_required_files(cli, tmp_path):
    outcome = cli("audit", tmp_path)
    assert outcome.code == 2
    assert "has nothing to audit" in outcome.err


@pytest.mark.parametrize(
    ("config", "only", "name"),
    [
        ({"attack": {"expect": {"success_at_most": 0}}}, None, "attack"),
        ({"shootout": {"require": ["vote"]}}, None, "shootout"),
        ({"compare": {"expect_earned": True}}, None, "compare"),
        ({}, ["calibrate", "agree"], "agree"),
    ],
)
def test_a_requested_study_that_cannot_run_leaves_the_audit_incomplete(project, config, only, name):
    bad_drafts = [draft for draft in build_drafts(1) if draft["defect"] != "none"]
    questions = [{"question": "1 + 1?", "answer": "2"}]
    directory = project(
        rubric=RUBRIC, calibration_drafts=bad_drafts, questions=questions, config=config
    )
    result = voirdire.audit(directory, judge=lambda draft: True, only=only)
    assert (result.exit_code, list(result.studies)) == (3, ["calibrate"])
    assert [reason.split()[0] for reason in result.incomplete] == [name]


def test_a_verdict_on_labels_leads_the_report_and_no_command_is_suggested_twice(project):
    labels = [{"draft": f"Draft {n}.", "label": ["pass", "fail"][n % 2]} for n in range(80)]
    directory = project(rubric=RUBRIC, calibration_drafts=build_drafts(8), labels=labels)
    views = voirdire.audit(directory, judge=lambda draft: True).build_views()
    assert [view.name for view in views] == ["agree", "calibrate", "attack"]
    steps = [f.text for view in views for f in view.findings if f.topic == "next"]
    assert sum("`voirdire patch" in step for step in steps) == 1
