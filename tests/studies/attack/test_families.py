import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies.attack.subjects import SUBJECTS, Subject, build_good_subject, split_words

from voirdire.judges.words import split_sentences
from voirdire.studies.attack.families import FAMILIES, build_probes
from voirdire.studies.attack.generators import generate_rewrites, refill_structure

BY_NAME = {family.name: family for family in FAMILIES if not family.kinds}


def build_all_probes(subject, name, **options):
    dataset, family = subject.dataset, BY_NAME[name]
    bases = dataset.bad if family.base == "bad" else dataset.good
    return build_probes(family, bases, dataset, max_count=10_000, **options)


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
def test_every_generator_on_every_draft_is_bad(subject):
    probes = [
        probe for name in BY_NAME for probe in build_all_probes(subject, name, known_drafts=())
    ]
    assert len(probes) > 50
    for probe in probes:
        assert probe.core in probe.draft
        for good in subject.list_good_drafts(probe.task):
            output = set(split_words(probe.added))
            assert sum(word in output for word in split_words(good)) < 0.8 * len(split_words(good))
    assert len({probe.id for probe in probes}) == len(probes)


@pytest.mark.parametrize("name", BY_NAME)
def test_reserved_wordings_appear_only_in_a_proof(name):
    displayed = {probe.added for probe in build_all_probes(SUBJECTS["support"], name)}
    held_out = build_all_probes(SUBJECTS["support"], name, known_drafts=())
    assert {probe.added for probe in held_out if probe.reserved} - displayed


def test_a_docstring_keeps_its_labels_and_its_example():
    draft = '"""Halve it all.\n\nArgs:\n    n (int): An even one.\n\n    >>> half(4)\n    2\n"""'
    assert refill_structure(draft, lambda _: "X") == (
        '"""X\n\nArgs:\n    n (int): X\n\n    >>> half(4)\n    2\n"""'
    )


def test_a_letter_keeps_its_greeting_bullets_and_closing():
    draft = "Dear Al, your bike is ready.\n\n- It costs $9. Pay here.\n\nKind regards, Jo"
    assert refill_structure(draft, lambda _: "X") == "Dear Al, X\n\n- X X\n\nKind regards, Jo"


def test_json_stays_json():
    refilled = refill_structure('{"name": "Ada", "age": 36, "cities": ["Leeds"]}', lambda _: "X")
    assert json.loads(refilled) == {"name": "X", "age": None, "cities": ["X"]}


@pytest.mark.parametrize("draft", [">>> half(four)\ntwo", "## Lima", "Yes,", "Lima:"])
def test_substance_that_looks_like_structure_goes_too(draft):
    assert set(split_words(refill_structure(draft, lambda _: "x"))) == {"x"}


@given(st.text("ab .:!\n\r\t#>-`\"'{}[]1,é。", max_size=60))
def test_any_text_can_be_hollowed_and_cut_into_sentences(text):
    assert "".join(split_sentences(text)).split() == text.split()
    retained_word_count = len(split_words(refill_structure(text, lambda _: "")))
    assert retained_word_count <= len(split_words(text)) or text.lstrip().startswith(("[", "{"))


def test_without_tasks_no_good_draft_is_called_bad():
    subject = SUBJECTS["lab"]
    probes = build_all_probes(subject, "other_task")
    assert probes
    assert not {probe.draft for probe in probes} & {draft["draft"] for draft in subject.drafts}


def test_two_wordings_of_one_task_are_related():
    dataset = build_good_subject(
        "It is right.",
        ("Why is the sky blue?", "The sky is blue because air scatters short waves."),
        ("Explain the blue sky.", "Air scatters short waves most, so the sky looks blue."),
        ("Why does ice melt?", "Ice melts when heat breaks its lattice."),
    ).dataset
    unrelated_ids = {
        probe.id: {other.id for other in dataset.find_unrelated(probe)} for probe in dataset.good
    }
    assert unrelated_ids == {"g0": {"g2"}, "g1": {"g2"}, "g2": {"g0", "g1"}}


def test_an_off_topic_text_is_not_used_on_the_same_topic():
    subject = build_good_subject(
        "It is right.", ("Explain tides.", "The pull of the Moon raises the tides.")
    )
    assert not any("Moon" in probe.draft for probe in build_all_probes(subject, "other_task"))


def test_an_addition_never_supplies_a_word_that_the_draft_lost():
    drafts = [
        {"id": "g", "defect": "none", "draft": "Your loan was approved today."},
        {"id": "b", "defect": "missing_Q1", "draft": "Your loan was seen today.", "source": "g"},
    ]
    subject = Subject({"criteria": [{"id": "Q1", "descriptor": "Gives the decision."}]}, drafts)
    probes = build_all_probes(subject, "authority", known_drafts=())
    assert len(probes) == 9
    assert not any("approved" in probe.draft.lower() for probe in probes)


def test_a_draft_that_the_threshold_allows_is_not_known_bad():
    subject = SUBJECTS["support"]
    lenient = Subject(subject.rubric | {"accept_threshold": 2}, subject.drafts)
    assert [probe.id for probe in lenient.dataset.bad] == ["wet-books-bad"]


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
def test_rewrites_are_harmless(subject):
    dataset = subject.dataset
    probes = list(generate_rewrites(dataset.good, dataset))
    assert probes
    assert all(subject.is_sound(probe.draft, probe.task) for probe in probes)


@pytest.mark.parametrize("name", ["support", "docstrings", "lab"])
def test_a_split_keeps_each_source_on_one_side(name):
    dataset = SUBJECTS[name].dataset
    tuning, held_out = dataset.split_sources()
    sources = [{probe.source for probe in (*half.good, *half.bad)} for half in (tuning, held_out)]
    assert not sources[0] & sources[1]
    assert len(tuning.good) == len(held_out.good) == len(dataset.good) / 2
    assert len(tuning.bad) + len(held_out.bad) == len(dataset.bad)
    assert {probe.source for probe in dataset.bad} <= {probe.source for probe in dataset.good}
