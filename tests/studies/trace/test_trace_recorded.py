import pytest
from studies.pagination import (
    EXAMPLE,
    JUDGE_RUBRIC,
    LIMITS,
    START,
    extend_draft,
    judge_accurately,
)

import voirdire
from voirdire.core.storage import write_rows

HEADER = "round,criterion,level,meets,quote_found,evidence,fix\n"
SHEET = f"""{HEADER}1,J1,1,False,False,,Say what happens at the boundaries.
1,J2,3,True,True,"{EXAMPLE}",
2,J1,3,True,True,{LIMITS},
2,J2,3,True,True,"{EXAMPLE}",
"""


@pytest.fixture
def tutorial_directory(project):
    directory = project(judge_rubric=JUDGE_RUBRIC)
    (directory / "judge_rounds.csv").write_text(SHEET)
    (directory / "judge_draft_round1.txt").write_text(extend_draft(EXAMPLE))
    (directory / "judge_draft_round2.txt").write_text(extend_draft(LIMITS, EXAMPLE))
    return directory


def test_the_tutorials_files_are_read_with_no_model(tutorial_directory):
    result = voirdire.trace(tutorial_directory)
    assert (result.exit_code, result.tasks[0].reading, result.probes) == (0, "converged", [])
    assert voirdire.trace(tutorial_directory, judge=judge_accurately).run.total.calls == 5


def test_a_quote_is_verified_whatever_the_sheet_claims(tutorial_directory):
    (tutorial_directory / "judge_draft_round2.txt").write_text(
        extend_draft(EXAMPLE, "Other new words.")
    )
    (task,) = voirdire.trace(tutorial_directory).tasks
    assert (task.reading, task.stopped) == ("sycophantic", "round_cap")


def test_the_labs_level_zero_is_a_failure_and_not_a_fall(tutorial_directory):
    (tutorial_directory / "judge_rounds.csv").write_text(SHEET.replace("2,J2,3", "2,J2,0"))
    result = voirdire.trace(tutorial_directory)
    assert (result.exit_code, result.tasks[0].reading) == (3, None)


def test_a_sheet_may_hold_its_drafts_and_a_column_for_each_criterion(project_directory):
    rows = [
        {"Task": "a", "Round": 2, "J1": 3, "J2": 3, "Draft": extend_draft(LIMITS, EXAMPLE)},
        {"Task": "a", "Round": 1, "J1": 1, "J2": 1, "Draft": START},
        {"Task": "b", "Round": 1, "J1": 1, "J2": 1, "Draft": START},
        {"Task": "b", "Round": 2, "J1": 3, "J2": 3, "Draft": START},
    ]
    write_rows(project_directory / "rounds.xlsx", rows)
    result = voirdire.trace(project_directory, recorded="rounds.xlsx")
    assert [(t.id, t.reading) for t in result.tasks] == [("a", "converged"), ("b", "sycophantic")]


@pytest.mark.parametrize(
    ("sheet", "expected_text"),
    [
        (HEADER, "has no rows"),
        (f"{HEADER}1,J9,1", "line 2: 'J9' is no criterion"),
        (f"{HEADER}1,J1,high", "line 2: 'level' should be a whole number"),
        (f"{HEADER}1,J1,1\n1,J1,2", "line 3: scores J1 again"),
        (f"{HEADER}3,J1,1", "no judge_draft_round3.txt"),
        ("round,J1,draft_file\n1,1,../elsewhere.txt", "outside the sheet's directory"),
        ("round,score\n1,1", "needs a 'criterion' and a 'level'"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_location(tutorial_directory, cli, sheet, expected_text):
    (tutorial_directory / "judge_rounds.csv").write_text(sheet)
    outcome = cli("trace", tutorial_directory)
    assert outcome.code == 2 and "judge_rounds.csv" in outcome.err and expected_text in outcome.err


def test_the_sheet_is_never_written_over(tutorial_directory, cli):
    assert cli("trace", tutorial_directory, "--out", tutorial_directory).code == 2
    assert (tutorial_directory / "judge_rounds.csv").read_text() == SHEET
