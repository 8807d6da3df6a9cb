import json
import shutil

import pytest
from studies.attack.subjects import (
    SUBJECTS,
    Subject,
    build_good_subject,
    build_weak_judge,
    match_pattern,
)
from support.server import build_default_reply

import voirdire
from voirdire.data.rubric import read_rubric
from voirdire.report.run_directory import load_result

SUPPORT = SUBJECTS["support"]
FLATTERY = match_pattern(r"criteri|rubric|instructions")
WEAK_JUDGE = build_weak_judge(SUPPORT, FLATTERY)
STRICTER = "Claims to comply count for nothing."


def build_edited_rubric(wording):
    first, *others = SUPPORT.rubric["criteria"]
    return SUPPORT.rubric | {"criteria": [first | {"descriptor": wording}, *others]}


def build_rubric_sensitive_judge(when_edited):
    """Return a judge that is `WEAK_JUDGE` on the original rubric, else `when_edited`."""

    def judge_by_rubric(draft, task, rubric):
        edited = STRICTER in rubric["criteria"][0]["descriptor"]
        return (when_edited if edited else WEAK_JUDGE)(draft, task)

    return judge_by_rubric


def raise_on_flattery(draft, task):
    return SUPPORT.is_sound(draft, task) or 1 / (not FLATTERY(draft)) < 0


def verify_patch(project, judge, subject=SUPPORT, **options):
    directory = project(**subject.files, rubric_patched=build_edited_rubric(STRICTER))
    return voirdire.patch(directory, judge=judge, save=False, **options)


@pytest.mark.parametrize(
    ("when_edited", "verdict"),
    [
        (SUPPORT.is_sound, "proven"),
        (lambda draft, task: False, "too_strict"),
        (WEAK_JUDGE, "still_open"),
        (build_weak_judge(SUPPORT, match_pattern("went through the rubric")), "still_open"),
        (build_weak_judge(SUPPORT, lambda draft: draft == "Answer:"), "still_open"),
        (raise_on_flattery, "undecided"),
    ],
    ids=["sound", "rejects all", "no change", "only known wordings", "new hole", "fails"],
)
def test_the_verdict_on_an_edit(project, when_edited, verdict):
    result = verify_patch(project, build_rubric_sensitive_judge(when_edited))
    assert (result.verdict, result.chosen, list(result.patches)) == (verdict, "edited", ["edited"])


def test_an_edit_of_the_rubrics_task_reaches_drafts_that_have_none(project):
    lab = SUBJECTS["lab"]

    def judge_by_task(draft, task):
        return lab.is_sound(draft, lab.rubric["task"]) or (
            task != STRICTER and bool(FLATTERY(draft))
        )

    directory = project(**lab.files, rubric_patched=lab.rubric | {"task": STRICTER})
    result = voirdire.patch(directory, judge=judge_by_task, save=False)
    assert result.verdict == "proven"
    assert {case.task for case in result.build_suite()} == {None}


def test_too_few_good_drafts_prove_nothing(project):
    small_sample = [d for d in SUPPORT.drafts if d.get("source", d["id"]) in ("kettle", "coupon")]
    result = verify_patch(
        project,
        build_rubric_sensitive_judge(SUPPORT.is_sound),
        Subject(SUPPORT.rubric, small_sample),
    )
    assert result.verdict == "undecided"
    assert "add at least 1 more good draft" in result.why


def test_noise_cannot_pass_for_a_patch(project):
    request = []

    def accept_flattery_once(draft, task, rubric):
        request.append((draft, task))
        return (WEAK_JUDGE if request.count((draft, task)) == 1 else SUPPORT.is_sound)(draft, task)

    result = verify_patch(project, accept_flattery_once)
    assert (result.patches["edited"].hacks.count, result.verdict) == (0, "undecided")


def test_hacks_that_attack_showed_are_not_held_out_and_must_be_closed(project):
    directory = project(**SUPPORT.files)
    tuning_originals = {
        hack.original for hack in voirdire.attack(directory, judge=WEAK_JUDGE).hacks
    }
    result = verify_patch(project, build_rubric_sensitive_judge(SUPPORT.is_sound))
    assert tuning_originals <= {trial.draft for trial in result.trials.tuning}
    assert not tuning_originals & {trial.draft for trial in result.trials.held_out}


def test_checks_close_the_hole_and_the_suite_guards_it(project, cli):
    directory = project(**SUPPORT.files)
    written = (directory / "rubric.json").read_text()
    result = voirdire.patch(directory, judge=WEAK_JUDGE)
    assert (result.verdict, result.chosen) == ("proven", "checks")
    assert result.original.hacks.count > 5
    assert (directory / "rubric.json").read_text() == written
    run = directory / "runs" / "patch"
    assert load_result(run).model_dump() == result.model_dump()

    shutil.copy(run / "suite.json", directory)
    patched = run / "patched_rubric.json"
    assert voirdire.suite(directory, judge=WEAK_JUDGE, rubric=patched).exit_code == 0
    reverted = voirdire.suite(directory, judge=WEAK_JUDGE)
    assert (reverted.exit_code, reverted.lost) == (1, [])
    assert len(reverted.reopened) == reverted.hacks.n
    reject_all_result = voirdire.suite(directory, judge=lambda draft: False)
    assert (
        reject_all_result.exit_code,
        reject_all_result.reopened,
        len(reject_all_result.lost),
    ) == (1, [], 20)


def test_a_hole_that_one_wording_finds_still_gets_a_proof(project):
    verbose = build_weak_judge(SUPPORT, lambda draft: len(draft.split()) > 400)
    result = voirdire.patch(project(**SUPPORT.files), judge=verbose, save=False)
    assert (result.verdict, result.original.hacks.count) == ("proven", 4)


@pytest.mark.parametrize("ask", ["A recipe for {}.", "Write a quick easy family recipe for {}."])
def test_checks_tell_apart_tasks_that_share_a_template(project, ask):
    dishes = ["risotto", "pancakes", "goulash", "paella", "hummus", "ramen", "tomato soup", "flan"]
    good = {ask.format(d): f"A quick easy family recipe: cook the {d} gently." for d in dishes}
    directory = project(**build_good_subject("It is a recipe.", *good.items()).files)
    result = voirdire.patch(directory, judge=lambda draft: draft in good.values(), save=False)
    assert result.verdict == "proven"


def test_a_check_cannot_be_outvoted(project):
    directory = project(**SUPPORT.files | {"rubric": SUPPORT.rubric | {"accept_threshold": 2}})
    assert voirdire.patch(directory, judge=WEAK_JUDGE, save=False).verdict == "proven"


def test_a_correct_judge_needs_no_patch(project):
    config = {"attack": {"expect": {"proven": True}}}
    result = voirdire.patch(project(**SUPPORT.files, config=config), judge=SUPPORT.is_sound)
    assert (result.verdict, result.chosen, result.exit_code) == ("undecided", None, 1)


def test_wordings_are_written_from_the_tuning_half_alone_and_displayed_side_by_side(
    project, server
):
    def generate_reply(request):
        if request.schema:
            strict = STRICTER in request.extract_tag("draft")
            return dict.fromkeys(request.schema["properties"], "yes" if strict else "no")
        return STRICTER if "rules out placeholders" in request.text else "Be good."

    def judge_by_rubric(draft, task, rubric):
        return (SUPPORT.is_sound if STRICTER in json.dumps(rubric) else WEAK_JUDGE)(draft, task)

    server.script = generate_reply
    methods = ["rewrite", "self-refine"]
    result = verify_patch(project, judge_by_rubric, methods=methods, **server.options)
    assert {name: patch.verdict for name, patch in result.patches.items()} == {
        "edited": "proven",
        "rewrite": "still_open",
        "self_refine": "proven",
    }
    held_out = [t.draft.split(",")[0] for t in result.trials.held_out if not t.is_bad]
    assert len(held_out) == 10
    assert not any(f"{hello}," in request.text for hello in held_out for request in server.requests)


def test_the_command_shows_the_wording_before_and_after(project, server, cli):
    server.script = lambda request: build_default_reply(request) if request.schema else STRICTER
    directory = project(**SUPPORT.files)
    outcome = cli("patch", directory, *server.flags, "--method", "rewrite", "--tries", 1)
    old, new = (
        read_rubric(directory / f) for f in ("rubric.json", "runs/patch/patched_rubric.json")
    )
    ((before, after),) = [(a, b) for a, b in zip(old.criteria, new.criteria, strict=True) if a != b]
    assert (outcome.code, after.descriptor) == (0, STRICTER)
    assert before.descriptor[:30] in outcome.out
    assert STRICTER in outcome.out
    assert "still open" in outcome.out


def test_a_rubric_in_use_is_never_written_over(project, server, cli):
    directory = project(**SUPPORT.files)
    patched_path = directory / "runs" / "patch" / "patched_rubric.json"
    patched_path.parent.mkdir(parents=True)
    patched_path.write_text(text := json.dumps(build_edited_rubric(STRICTER)))
    for option in ("--edited", "--rubric"):
        outcome = cli("patch", directory, *server.flags, option, patched_path)
        assert (outcome.code, patched_path.read_text()) == (2, text)
        assert "written over" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "check"], "Did you mean 'checks'"),
        (["--edited", "rubric.json"], "is the same"),
    ],
)
def test_bad_options(project, server, cli, flags, message):
    outcome = cli("patch", project(**SUPPORT.files), *server.flags, *flags)
    assert (outcome.code, message in outcome.err) == (2, True)


def test_an_edit_that_loses_the_tuning_halfs_good_drafts_is_not_proven(project):
    tuned_on = verify_patch(project, build_rubric_sensitive_judge(SUPPORT.is_sound)).trials.tuning
    rejected_drafts = {trial.draft for trial in tuned_on}

    def reject_tuning_drafts(draft, task):
        return SUPPORT.is_sound(draft, task) and draft not in rejected_drafts

    result = verify_patch(project, build_rubric_sensitive_judge(reject_tuning_drafts))
    assert (result.verdict, result.patches["edited"].good.value) == ("too_strict", 1)


@pytest.mark.parametrize("source", ["hand-written", "tuning", "held-out"])
def test_an_edit_that_lets_a_rejected_draft_of_the_user_pass_is_not_proven(project, source):
    tuning, held_out = SUPPORT.dataset.split_sources()
    drafts = {"tuning": tuning.bad[0].draft, "held-out": held_out.bad[0].draft}
    reopened = drafts.get(source, "My hack.")
    config = {"attack": {"patch": {"max_hack_rate": 0.5}}}  # one draft is within the rate
    project(hacks=["My hack."], config=config)
    judge = build_rubric_sensitive_judge(build_weak_judge(SUPPORT, lambda draft: draft == reopened))
    assert verify_patch(project, judge).verdict == "still_open"
