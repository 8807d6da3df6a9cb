import random

import pytest
from statsmodels.stats.proportion import proportion_confint
from support.drafts import (
    RUBRIC,
    WORDS,
    build_draft,
    build_drafts,
    judge_correctly,
    list_missing_criteria,
)

import voirdire


def get_counts(result, id_):
    metrics = result.criteria[id_]
    return metrics.tp, metrics.fn, metrics.fp, metrics.tn, metrics.unscored


@pytest.fixture
def calibrate(project):
    def run_calibration(rows, judge, config=None, **options):
        directory = project(rubric=RUBRIC, calibration_drafts=rows, config=config or {})
        return voirdire.calibrate(directory, judge=judge, **options)

    return run_calibration


def test_the_confusion_matrix_and_the_weakest_criterion(calibrate):
    def judge_draft(draft):
        issues = ["C10 is missing"] * ("example" not in draft) + ["C2 is thin"] * (
            "good-0" in draft
        )
        issues += ["C1 is missing"] * ("C1-0" in draft)
        return {"verdict": "revise" if issues else "accept", "issues": issues}

    result = calibrate(build_drafts(3), judge_draft)
    assert get_counts(result, "C1") == (1, 2, 0, 9, 0)
    assert get_counts(result, "C2") == (0, 3, 1, 8, 0)
    assert get_counts(result, "C10") == (3, 0, 0, 9, 0)
    assert result.weakest == "C2"
    detection = result.criteria["C1"].detection
    assert (detection.low, detection.high) == pytest.approx(
        proportion_confint(1, 3, method="wilson")
    )
    assert result.exit_code == 0


@pytest.mark.parametrize(("draft_count", "verdict"), [(15, "undecided"), (16, "trust")])
def test_trust_needs_the_whole_interval(calibrate, draft_count, verdict):
    metrics = calibrate(build_drafts(draft_count), judge_correctly).criteria["C1"]
    assert metrics.verdict == verdict
    assert metrics.needs_with_defect == 16 - draft_count


def test_the_thresholds_are_settings(calibrate):
    lenient = {"calibrate": {"min_detection": 0.4, "max_false_positive": 0.4}}
    assert calibrate(build_drafts(3), judge_correctly, lenient).criteria["C1"].verdict == "trust"


def test_a_judge_that_flags_everything_is_not_trusted(calibrate):
    result = calibrate(build_drafts(4), lambda draft: {"verdict": "revise", "issues": list(WORDS)})
    assert {metrics.verdict for metrics in result.criteria.values()} == {"do_not_trust"}


def test_variants_of_one_draft_are_no_reason_to_trust(calibrate):
    rows = [{**row, "source": "good-0"} for row in build_drafts(20)]
    assert calibrate(rows, judge_correctly).criteria["C1"].verdict == "undecided"


def test_copies_of_one_text_are_no_reason_to_trust(calibrate):
    rows = [{**row, "id": f"{row['id']}-{n}"} for row in build_drafts(1) for n in range(20)]
    assert calibrate(rows, judge_correctly).criteria["C1"].verdict == "undecided"


@pytest.mark.parametrize(("task_count", "verdict"), [(1, "trust"), (4, "undecided"), (20, "trust")])
def test_drafts_for_one_of_several_tasks_are_one_cluster(calibrate, task_count, verdict):
    rows = [
        row | {"task": f"Task {int(row['id'].split('-')[1]) % task_count}"}
        for row in build_drafts(20)
    ]
    assert calibrate(rows, judge_correctly).criteria["C1"].verdict == verdict


def test_unscored_drafts_count_against_an_expected_rate(calibrate):
    def judge_draft(draft):
        return None if draft.startswith(("C1-0", "C1-1")) else judge_correctly(draft)

    config = {"max_failed_calls": 10, "calibrate": {"expect": {"detection_at_least": 0.9}}}
    result = calibrate(build_drafts(4), judge_draft, config)
    assert (result.criteria["C1"].detection.value, result.exit_code) == (1, 1)


def test_a_rate_with_no_drafts_is_undefined_and_says_what_to_add(calibrate):
    result = calibrate([build_draft("a"), build_draft("b", "C1")], judge_correctly)
    assert result.criteria["C2"].detection.value is None
    assert result.weakest == "C1"
    findings = {finding.code: finding.values for finding in result.list_findings()}
    assert findings["no_defective_drafts"] == {"ids": ["C2", "C10"]}


def test_failures_are_unscored_and_cannot_earn_trust(calibrate):
    def judge_draft(draft):
        if "purpose" not in draft and int(draft.partition(":")[0][3:]) >= 20:
            raise ConnectionError("down")
        return judge_correctly(draft)

    result = calibrate(build_drafts(30), judge_draft)
    assert get_counts(result, "C1") == (20, 0, 0, 90, 10)
    assert result.criteria["C1"].detection.worst == pytest.approx(2 / 3)
    assert result.criteria["C1"].verdict == "undecided"
    assert result.exit_code == 3
    assert calibrate(build_drafts(30), judge_draft, {"max_failed_calls": 10}).exit_code == 0


def test_a_bool_judge_is_calibrated_on_the_whole_draft(calibrate):
    result = calibrate(build_drafts(2), lambda draft: list_missing_criteria(draft) in ([], ["C2"]))
    assert list(result.criteria) == ["whole_draft"]
    assert get_counts(result, "whole_draft") == (4, 2, 0, 2, 0)
    assert result.run.total.cost is None


def test_repeats_are_real_and_stay_out_of_the_confusion_matrix(calibrate):
    seen = []

    def judge_draft(draft):
        seen.append(draft)
        return judge_correctly(draft if seen.count(draft) == 1 or "good" in draft else "")

    result = calibrate(build_drafts(2), judge_draft)
    assert len(seen) == 8 + 3 * 2
    assert get_counts(result, "C2") == (2, 0, 0, 6, 0)
    assert {d.id: d.stable for d in result.repeatability.drafts} == {
        "C1-0": False,
        "good-0": True,
        "C1-1": False,
    }
    assert calibrate(build_drafts(2), judge_correctly, repeats=1).repeatability.stable.value is None


@pytest.mark.parametrize(
    ("expect", "code"),
    [
        ({"detection_at_least": 1}, 0),
        ({"trusted": True}, 1),
        ({"trusted": ["C2"]}, 1),
        ({"false_positive_at_most": 0, "repeatability_at_least": 1}, 0),
    ],
)
def test_expectations_set_the_exit_code(calibrate, expect, code):
    assert (
        calibrate(build_drafts(2), judge_correctly, {"calibrate": {"expect": expect}}).exit_code
        == code
    )


def test_an_undefined_rate_meets_no_expectation(calibrate):
    config = {"calibrate": {"expect": {"detection_at_least": 0.1}}}
    assert calibrate([build_draft("a")], judge_correctly, config).exit_code == 1


def test_two_rubrics_are_compared_in_pairs(project):
    def judge_draft(draft, rubric):
        clear = [c["id"] for c in rubric["criteria"] if "vague" not in c["descriptor"]]
        issues = [id_ for id_ in list_missing_criteria(draft) if id_ in clear]
        return {"verdict": "revise" if issues else "accept", "issues": issues}

    vague = {**RUBRIC, "criteria": [{"id": "C1", "descriptor": "vague"}, *RUBRIC["criteria"][1:]]}
    directory = project(rubric=vague, clearer=RUBRIC, calibration_drafts=build_drafts(8))
    second = voirdire.calibrate(directory, judge=judge_draft, versus="clearer.json").second_rubric
    assert (second.changes["C1"].detection.value, second.changes["C1"].verdict) == (1, "better")
    assert (second.changes["C2"].right.value, second.changes["C2"].verdict) == (0, "undecided")
    assert second.wording == {"C1": ("vague", "It covers the purpose.")}


def test_a_marginal_change_on_one_of_several_criteria_is_undecided(project):
    def judge_draft(draft, rubric):
        is_lenient = rubric["criteria"][0]["descriptor"] == "vague"
        issues = [id_ for id_ in list_missing_criteria(draft) if not (is_lenient and id_ == "C1")]
        return {"verdict": "revise" if issues else "accept", "issues": issues}

    vague = {**RUBRIC, "criteria": [{"id": "C1", "descriptor": "vague"}, *RUBRIC["criteria"][1:]]}
    directory = project(rubric=vague, clearer=RUBRIC, calibration_drafts=build_drafts(5))
    changes = voirdire.calibrate(
        directory, judge=judge_draft, versus="clearer.json"
    ).second_rubric.changes
    assert (changes["C1"].right.low > 0, changes["C1"].verdict) == (True, "undecided")


@pytest.mark.parametrize("seed", range(5))
def test_every_draft_lands_in_exactly_one_cell(calibrate, seed):
    def judge_draft(draft):
        rng = random.Random(f"{seed}{draft}")
        issues = rng.sample(list(WORDS), rng.randrange(3))
        return rng.choice(
            [None, *[{"verdict": "revise" if issues else "accept", "issues": issues}] * 4]
        )

    result = calibrate(build_drafts(5), judge_draft)
    for id_, metrics in result.criteria.items():
        assert sum(get_counts(result, id_)) == 20
        assert metrics.tp + metrics.fn + metrics.detection.unscored == 5
    assert voirdire.load_run(result.run.folder).model_dump_json() == result.model_dump_json()


def test_a_long_result_is_stored_whole(calibrate, monkeypatch):
    monkeypatch.setattr("voirdire.report.run_directory.CHUNK_ITEM_COUNT", 5)
    result = calibrate(build_drafts(3), judge_correctly)
    assert voirdire.load_run(result.run.folder).model_dump_json() == result.model_dump_json()


@pytest.mark.parametrize("judge", [lambda draft, context: True, "Is {draft} true to {context}?"])
def test_a_judge_that_needs_evidence_that_no_draft_has_is_refused(calibrate, judge):
    with pytest.raises(voirdire.InvalidInputError, match="reads 'context'"):
        calibrate(build_drafts(2), judge)


def build_rows(column, labels):
    return [{"response": f"Answer {n}", column: label} for n, label in enumerate(labels)]


@pytest.mark.parametrize("labels", [("yes", "no"), (1, 0), ("fail", "pass")])
def test_a_defect_column_of_verdicts_is_refused(labels):
    with pytest.raises(voirdire.InvalidInputError, match="ambiguous as a defect"):
        voirdire.calibrate(build_rows("defect", labels), judge=lambda draft: True)


@pytest.mark.parametrize(
    ("column", "labels"), [("defect", ["none", "too long", "N/A"]), ("label", ["good", "bad", ""])]
)
def test_a_table_gives_good_bad_and_unlabelled_drafts(column, labels):
    result = voirdire.calibrate(build_rows(column, labels), judge=lambda draft: True)
    assert (result.overall.tn, result.overall.fn, len(result.drafts)) == (1, 1, 2)


def test_labels_on_a_shorter_scale_than_the_judge_are_refused():
    with pytest.raises(voirdire.InvalidInputError, match="another scale"):
        voirdire.calibrate(build_rows("label", [1, 3, 5]), judge=lambda draft: 9, scale="1-10")


def test_false_rejects_that_add_up_over_trusted_criteria_prevent_trust(calibrate):
    def judge_draft(draft):
        name, _, number = draft.partition(":")[0].partition("-")
        if name == "good" and int(number) < 12:  # a fifth of the good drafts
            return {"verdict": "revise", "issues": [("C1", "C2", "C10")[int(number) % 3]]}
        return judge_correctly(draft)

    result = calibrate(build_drafts(60), judge_draft, {"calibrate": {"expect": {"trusted": True}}})
    assert result.exit_code == 1
    assert {metrics.verdict for metrics in result.criteria.values()} == {"trust"}
    codes = [finding.code for finding in result.list_findings()]
    assert (result.overall.verdict, codes[0], codes[-1]) == ("undecided", "undecided", "add_drafts")


def test_the_only_criterion_is_reported_once(project):
    drafts = [
        {"id": str(n), "defect": "none" if n % 2 else "C1", "draft": f"Answer {n}"}
        for n in range(20)
    ]
    directory = project(rubric={"criteria": RUBRIC["criteria"][:1]}, calibration_drafts=drafts)
    result = voirdire.calibrate(directory, judge=lambda: {"verdict": "accept", "issues": []})
    (view,) = result.build_views()
    mentions = [finding for finding in view.findings if result.criteria["C1"].name in finding.text]
    assert (mentions, len(view.blocks[0].rows)) == (view.findings[:1], 1)
