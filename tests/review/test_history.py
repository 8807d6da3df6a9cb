"""Decisions follow content; ties and reveals."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.core.records import Passage, ReviewQuestion, get_majority_choice
from voirdire.core.storage import write_rows
from voirdire.data.rows import read_rows
from voirdire.review.apply import find_decisions, refresh_result
from voirdire.review.session import export_questions, import_decisions
from voirdire.review.store import History, NewEvent


def build_numbered_questions(texts):
    return [
        ReviewQuestion("label", str(number), "Good?", [Passage("Draft", text)], ["yes", "no"])
        for number, text in enumerate(texts)
    ]


def get_choices(questions, run_directory):
    decisions = find_decisions(questions, run_directory)
    return [get_majority_choice(decisions.get(question.id, ())) for question in questions]


def get_first_key(session):
    return next(iter(session.load_queue().questions))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(["yes", "no"]))), st.randoms())
def test_adding_and_reordering_rows_loses_and_moves_no_label(labels, random):
    with TemporaryDirectory() as directory:
        questions = build_numbered_questions([text for text, _ in labels])
        History(Path(directory), questions).append_events(
            NewEvent(question, "decide", "ada", choice)
            for question, (_, choice) in zip(questions, labels, strict=True)
        )
        texts = [text for text, _ in labels] + ["a", "new"]
        random.shuffle(texts)
        choices = get_choices(build_numbered_questions(texts), directory)
    assert sorted(pair for pair in zip(texts, choices, strict=True) if pair[1]) == sorted(labels)


def test_a_renumbered_row_keeps_its_earlier_votes_when_it_gains_another(tmp_path):
    for reviewer, texts in [("ada", "ab"), ("bo", "ba"), ("cy", "xya")]:
        questions = build_numbered_questions(texts)
        event = NewEvent(questions[texts.index("a")], "decide", reviewer, "yes")
        History(tmp_path, questions).append_events([event])
    (decisions,) = find_decisions(build_numbered_questions("a"), tmp_path).values()
    assert [decision.who for decision in decisions] == ["ada", "bo", "cy"]


def test_a_label_survives_changed_line_endings(tmp_path):
    questions = build_numbered_questions(["one\ntwo"])
    History(tmp_path, questions).append_events([NewEvent(questions[0], "decide", "ada", "yes")])
    assert get_choices(build_numbered_questions(["one\r\ntwo "]), tmp_path) == ["yes"]


def test_a_preference_follows_the_draft_when_the_sides_are_exchanged(tmp_path):
    passages = [Passage("Task", "Greet"), Passage("A", "Hello"), Passage("B", "Go away")]
    pair = ReviewQuestion("pair", "1", "Which?", passages, ["A", "B", "tie"])
    History(tmp_path, [pair]).append_events([NewEvent(pair, "decide", "ada", "A")])
    assert get_choices([replace(pair.swap_sides(), subject="2")], tmp_path) == ["B"]


def test_a_sheet_is_imported_after_its_rows_were_renamed(open_session, tmp_path):
    export_questions(open_session(drafts={"a": "one", "b": "two"}), tmp_path / "sheet.csv")
    _, second = (row for _, row in read_rows(tmp_path / "sheet.csv"))
    write_rows(tmp_path / "filled.csv", [second | {"decision": "accept"}])
    import_decisions(open_session(drafts={"a": "two", "b": "one"}), tmp_path / "filled.csv")
    assert refresh_result(tmp_path).accepted == ["a"]


@pytest.fixture
def tied(open_session):
    ada = open_session(drafts={"a": "text"})
    ada.decide(key := get_first_key(ada), "accept")
    open_session("bo", drafts={"a": "text"}).decide(key, "not_right", "Too short")
    return ada, key


def test_a_third_reviewer_receives_a_tied_question_without_seeing_the_votes(tied, open_session):
    _, key = tied
    queue = open_session("cy", drafts={"a": "text"}).load_queue()
    assert (list(queue.pending), queue.ties) == ([key], {})


def test_a_tie_break_keeps_both_votes_and_can_be_undone(tied, tmp_path):
    ada, key = tied
    ada.decide(key, "accept", tie_break=True)
    result = refresh_result(tmp_path)
    assert result.accepted == ["a"]
    assert [record.decision.tie_break for record in result.rulings] == [False, False, True]
    ada.withdraw(key)
    assert list(ada.load_queue().ties) == [key]


def test_a_tie_is_resolved_in_a_sheet(tied, tmp_path):
    ada, _ = tied
    export_questions(ada, tmp_path / "ties.csv")
    ((_, row),) = read_rows(tmp_path / "ties.csv")
    assert row["tie"] == "ada: accept\nbo: not_right (Too short)"
    write_rows(tmp_path / "filled.csv", [row | {"decision": "accept"}])
    assert [import_decisions(ada, tmp_path / "filled.csv") for _ in range(2)] == [1, 0]
    assert refresh_result(tmp_path).accepted == ["a"]


@pytest.mark.parametrize(
    ("reveals", "accepted", "blindness"), [(False, ["a"], [True]), (True, [], [True, False])]
)
def test_a_correction_counts_only_before_a_reveal(open_session, reveals, accepted, blindness):
    session = open_session(blind=True)
    session.decide(key := get_first_key(session), "not_right")
    if reveals:
        session.reveal_verdicts([key])
    session.withdraw(key)
    session.decide(key, "accept")
    result = refresh_result(session.run_directory)
    assert result.accepted == accepted
    assert [record.decision.blind for record in result.rulings] == blindness
