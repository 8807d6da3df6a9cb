from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.stats.clusters import assign_clusters


def test_rows_that_share_an_id_or_a_key_are_one_cluster():
    assert assign_clusters(["a", "b", "a"]) == ["a", "b", "a"]
    assert assign_clusters(list("abcd"), ["q1", "q2", "q1", "q2"]) == list("abab")


def test_links_are_transitive_across_columns():
    questions, sources = ["q1", "q1", "q2", "q2", "q3"], ["s1", "s2", "s2", "s3", "s4"]
    assert assign_clusters(list("abcde"), questions, sources) == list("aaaae")


def test_equal_values_in_different_columns_do_not_link_rows():
    assert assign_clusters(list("1234"), list("3311")) == list("1133")


def test_empty_values_and_absent_columns_link_nothing():
    assert assign_clusters(list("abcd"), ["", "", None, None], None) == list("abcd")
    assert assign_clusters([], []) == []


def test_a_constant_column_is_ignored():
    assert assign_clusters(list("abc"), ["Write a docstring."] * 3) == list("abc")


def test_variants_join_their_parent_through_any_number_of_steps():
    parent_ids = ["b", "c", None, "absent", "absent"]
    assert assign_clusters(list("abcde"), parent_ids=parent_ids) == list("aaadd")
    assert assign_clusters(list("ab"), parent_ids=["x", "x"]) == list("aa")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=12))
def test_the_partition_does_not_depend_on_row_order(keys):
    def build_partition(rows):
        ids, first, second = ([row[i] for row in rows] for i in range(3))
        clusters = dict(zip(ids, assign_clusters(ids, first, second), strict=True))
        return {(a, b) for a in ids for b in ids if clusters[a] == clusters[b]}

    rows = [(str(index), *pair) for index, pair in enumerate(keys)]
    assert build_partition(rows) == build_partition(rows[::-1])
