from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering

from voirdire.models.embedding import normalize_vectors
from voirdire.patterns.consensus import (
    ClusteringState,
    Dendrogram,
    Grouping,
    compute_cosine_distances,
    compute_draft_vector,
    select_representative,
    split_passages,
)
from voirdire.patterns.contradictions import MAX_STATEMENT_LENGTH, Contradiction, split_statements

quick_settings = settings(derandomize=True, max_examples=60, deadline=None)


def generate_vectors(seed, size):
    return normalize_vectors(np.random.default_rng(seed).normal(0.5, 1, (size, 4)))


@quick_settings
@given(st.integers(0, 999), st.integers(2, 12), st.floats(0.01, 1.5))
def test_without_contradictions_it_is_plain_average_linkage(seed, size, threshold):
    vectors = generate_vectors(seed, size)
    labels = AgglomerativeClustering(
        n_clusters=None, metric="cosine", linkage="average", distance_threshold=threshold
    ).fit_predict(vectors)
    expected = [np.flatnonzero(labels == label).tolist() for label in set(labels)]
    assert sorted(
        Dendrogram.from_distances(compute_cosine_distances(vectors)).list_clusters(threshold)
    ) == sorted(expected)


@quick_settings
@given(st.integers(0, 999), st.sets(st.sampled_from(list(combinations(range(8), 2)))))
def test_only_contradictions_survive_the_loosest_threshold(seed, cannot_link):
    clusters = Dendrogram.from_distances(
        compute_cosine_distances(generate_vectors(seed, 8), cannot_link)
    ).list_clusters(100)
    assert sorted(n for cluster in clusters for n in cluster) == list(range(8))
    assert not any(cannot_link & set(combinations(cluster, 2)) for cluster in clusters)
    for one, other in combinations(clusters, 2):
        assert cannot_link & set(combinations(sorted(one + other), 2))


def test_merging_is_strictly_below_the_threshold():
    tree = Dendrogram.from_distances(np.array([[0, 0.3], [0.3, 0]]))
    assert tree.list_clusters(0.3) == [[0], [1]]
    assert tree.list_clusters(np.nextafter(0.3, 1)) == [[0, 1]]


def test_the_representative_is_nearest_the_centroid():
    vectors = normalize_vectors(np.array([[1.0, 0], [9, 9], [0, 1], [1, 1.1]]))
    assert select_representative([0, 2, 3], vectors) == 3


@pytest.mark.parametrize(
    ("drafts", "clusters", "disclosure"),
    [
        (["a"], [[0]], False),
        (["a", "a", " a\n"], [[0, 1, 2]], False),
        (["", " "], [[0, 1]], True),
        (["", "a", "\n", ""], [[1], [0, 2, 3]], True),
        (["a", "", "a"], [[0, 2], [1]], False),
    ],
)
@pytest.mark.parametrize("threshold", [1e-9, 5])
def test_one_identical_and_empty_drafts(drafts, clusters, disclosure, threshold):
    embeddings = {"a": np.array([0.1, 0.7, 0.3])} if "a" in drafts else {}
    grouping = ClusteringState.from_embeddings(drafts, embeddings).cut_at_threshold(threshold)
    assert (grouping.clusters, grouping.needs_disclosure(0.6)) == (clusters, disclosure)


def test_a_draft_between_two_opposites_does_not_bridge_them():
    embeddings = dict(zip("abc", np.array([[1, 0], [1, 0.1], [1, 0.3]]), strict=True))
    state = ClusteringState.from_embeddings(
        list("abc"), embeddings, [Contradiction((0, 2), ("a", "c"), 1)]
    )
    assert state.cut_at_threshold(2).clusters == [[0, 1], [2]]


def test_exactly_sixty_percent_needs_no_disclosure():
    assert Grouping([[0, 1, 2], [3, 4]], [], 5).format_disclosure(0.6) is None


def test_failed_samples_never_make_a_majority():
    grouping = Grouping([[0]], [], samples=6)
    assert grouping.majority is None
    assert "1 of 6, under 60%" in grouping.format_disclosure(0.6)
    assert "5 gave no draft" in grouping.format_disclosure(0.6)


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("It is 3.5 m. Ask Dr. Li, e.g. Monday!", ["It is 3.5 m.", "Ask Dr. Li, e.g. Monday!"]),
        ("# Plan\n1. **Rest**\n- Eat\n\n-5 is cold", ["Plan", "Rest", "Eat", "-5 is cold"]),
        ("The bridge is\nnot safe.", ["The bridge is not safe."]),
        ("42.\n", ["42."]),
        ("安全。不安全。", ["安全。", "不安全。"]),
        (" \n", []),
    ],
)
def test_statements(draft, expected):
    assert split_statements(draft) == expected


@quick_settings
@given(st.lists(st.text("ab.", min_size=1, max_size=600), max_size=12).map(" ".join))
def test_no_part_of_a_long_draft_is_dropped(draft):
    assert all(len(statement) <= MAX_STATEMENT_LENGTH for statement in split_statements(draft))
    for parts in (split_statements(draft), split_passages(draft)):
        assert "".join(parts).replace(" ", "") == draft.replace(" ", "")


def test_ending_has_the_highest_weight_per_character():
    parts = split_passages(" ".join(f"word{n}" for n in range(900)))
    weights = compute_draft_vector(parts, dict(zip(parts, np.eye(len(parts)), strict=True)))
    per_character = weights / [len(part) for part in parts]
    assert per_character.min() > 0
    assert per_character[-1] > 3 * per_character[:-1].max()
