import pytest
from openpyxl import load_workbook

from voirdire.core.errors import InvalidInputError
from voirdire.core.records import ReviewQuestion
from voirdire.core.storage import write_rows
from voirdire.data.rows import read_rows
from voirdire.review.apply import refresh_result
from voirdire.review.session import FORMATS, export_questions, import_decisions
from voirdire.review.store import match_choice, read_events


def export_rows(session, name="queue.csv"):
    export_questions(session, session.run_directory / name)
    return [row for _, row in read_rows(session.run_directory / name)]


def import_rows(session, rows, name="filled.csv"):
    write_rows(session.run_directory / name, rows)
    return import_decisions(session, session.run_directory / name)


@pytest.mark.parametrize("suffix", FORMATS)
def test_round_trip(open_session, suffix):
    session = open_session()
    a, b, c = export_rows(session, f"queue{suffix}")
    rows = [
        c,
        b | {"decision": " Not right ", "who": "bo"},
        a | {"decision": "ACCEPT", "note": "=1"},
    ]
    assert import_rows(session, rows, f"filled{suffix}") == 2
    assert [(e.choice, e.reviewer, e.note) for e in read_events(session.run_directory)] == [
        ("not_right", "bo", ""),
        ("accept", "ada", "=1"),
    ]
    assert refresh_result(session.run_directory).accepted == ["a"]
    assert import_rows(session, rows, f"filled{suffix}") == 0
    assert [row["subject"] for row in export_rows(session, "rest.csv")] == ["subject-c"]


def test_a_decomposed_name_is_the_same_reviewer(open_session):
    session = open_session()
    row = export_rows(session)[0] | {"decision": "accept"}
    assert import_rows(session, [row | {"who": "Zo\u00eb"}, row | {"who": "Zoe\u0308"}]) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4.0", "4"), ("4E+00", "4"), ("\uff14", "4"), ("4.5", None), ("NaN", None), ("0_4", None)],
)
def test_a_level_matches_in_any_number_format(text, expected):
    question = ReviewQuestion("spot_check", "a", "How good?", [], ["3", "4", "5"])
    assert match_choice(text, question) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"decision": "acept"}, "'acept' is not a choice here. Did you mean 'accept'"),
        ({"id": "q-0000"}, "this run asks no such question"),
        ({"decision": "not_right"}, "ada decides this question differently"),
    ],
)
def test_one_bad_row_names_its_location_and_stores_nothing(open_session, change, cause):
    session = open_session()
    good = {"id": export_rows(session)[0]["id"], "decision": "accept"}
    with pytest.raises(InvalidInputError, match=f"filled.csv, line 3: {cause}"):
        import_rows(session, [good, good | change])
    assert read_events(session.run_directory) == []


def test_a_sheet_that_was_not_saved_is_noticed(open_session):
    session = open_session()
    with pytest.raises(InvalidInputError, match="nothing in its 'decision' column"):
        import_rows(session, export_rows(session))


def test_an_export_never_overwrites_someones_work(open_session):
    session = open_session()
    export_rows(session)
    with pytest.raises(InvalidInputError, match="already exists"):
        export_rows(session)


def test_a_blind_sheet_gives_nothing_away(open_session):
    assert "machine-verdict" in str(export_rows(open_session(), "open.csv"))
    blind = str(export_rows(open_session(blind=True)))
    assert "machine-verdict" not in blind
    assert "subject-" not in blind


def test_a_workbook_holds_no_formula(open_session):
    session = open_session(drafts={"=a": "=1+1"})
    export_rows(session, "queue.xlsx")
    cells = [
        cell for row in load_workbook(session.run_directory / "queue.xlsx").active for cell in row
    ]
    assert "Draft:\n=1+1" in [cell.value for cell in cells]
    assert "f" not in {cell.data_type for cell in cells}
