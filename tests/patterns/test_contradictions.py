import asyncio
import re
import zlib

import numpy as np
import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.models.embedding import normalize_vectors
from voirdire.patterns import contradictions
from voirdire.patterns.contradictions import (
    ContradictionDetector,
    align_amount_spellings,
    compare_answers,
    differ_only_in_values,
    find_final_answer,
)

BODY = "Rain fell. Prices rose in spring. The committee met twice. " * 40


def embed_bag_of_words(texts):
    vectors = np.zeros((len(texts), 4096))
    for vector, text in zip(vectors, texts, strict=True):
        vector[[zlib.crc32(word.encode()) % 4096 for word in re.findall(r"\w+", text.lower())]] = 1
    return normalize_vectors(vectors)


def detect_contradictions(*drafts):
    """Return the contradictions, and the pairs sent to a stub that only recognizes "not"."""
    scored_pairs = []

    def predict_contradiction(pairs):
        scored_pairs.extend(pairs)
        return [float((" not " in a) != (" not " in b)) for a, b in pairs]

    return asyncio.run(
        ContradictionDetector(embed_bag_of_words, predict_contradiction)(drafts)
    ), scored_pairs


def test_only_the_differing_ends_of_long_drafts_are_read():
    ends = "The bridge is safe.", "The bridge is not safe."
    (detected,), scored_pairs = detect_contradictions(
        *(BODY + end + " Hope this helps!" for end in ends)
    )
    assert (detected.drafts, detected.statements) == ((0, 1), ends)
    assert sorted(scored_pairs) == sorted([ends, ends[::-1]])


def test_amounts_and_calculations_need_no_model():
    detected, scored_pairs = detect_contradictions(
        "6 * 7 = 42", "40 + 2 = 42, not 41.\nANSWER: 42", "6 * 7 = 48"
    )
    assert ([contradiction.drafts for contradiction in detected], scored_pairs) == (
        [(0, 2), (1, 2)],
        [],
    )
    detected, scored_pairs = detect_contradictions("Take 40 mg a day.", "Take 90 mg a day.")
    assert (len(detected), scored_pairs) == (1, [])


def test_the_same_answer_does_not_hide_another_dispute():
    detected, _ = detect_contradictions(
        *(f"The answer is yes. Take {dose} mg a day." for dose in (40, 90))
    )
    assert len(detected) == 1


def test_a_pitfall_does_not_deny_a_merit():
    merit, pitfall = "- The members are well prepared", "- The members are not well prepared"
    assert not detect_contradictions(f"Good groups:\n{merit}", f"Pitfalls to avoid:\n{pitfall}")[0]
    assert detect_contradictions(f"Findings:\n{merit}", f"Findings:\n{pitfall}")[0]


def test_too_many_comparisons_are_refused_before_any_is_made(monkeypatch):
    monkeypatch.setattr(contradictions, "MAX_COMPARISONS", 5)
    with pytest.raises(InvalidInputError, match="limit of 5 pairs"):
        detect_contradictions(*(f"The best colour is {colour}." for colour in "abcdef"))


@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        ("The answer is 40.", "the answer is ninety", True),
        ("x = 7", "x = -7", True),
        ("Use 2 cups and 3 eggs.", "Use 3 cups and 2 eggs.", True),
        ("Start at 9 am.", "Start at 9 pm.", True),
        ("It is 5 km.", "It is 5,000 metres.", False),
        ("Half left.", "50% left.", False),
        ("Start at 3 pm.", "Start at 15:00.", False),
        ("It is under 40.", "It is not 90.", False),
        ("x < 40", "x > 30", False),
        ("It is " + "9" * 2000, "It is 9", False),
    ],
)
def test_the_same_words_around_other_amounts(first, second, differ):
    assert differ_only_in_values(first, second) is differ_only_in_values(second, first) is differ


def test_equal_amounts_get_one_spelling():
    assert (
        align_amount_spellings("Wait two weeks.", "Rest 14 days, not 5.")[1]
        == "Rest two weeks, not 5."
    )


def test_only_a_marker_or_a_calculation_gives_a_final_answer():
    assert find_final_answer("Invite 4 people and meet weekly.") is None
    assert find_final_answer("2x = 14, so the width is \\boxed{7}.").value == "7"


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [("0.5", "1/2", True), ("7", "13", False), ("Paris", "Lyon", None)],
)
def test_answers_agree_only_where_code_can_tell(first, second, agree):
    assert compare_answers(first, second) is agree
