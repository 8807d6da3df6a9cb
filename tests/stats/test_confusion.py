from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from voirdire.stats.agreement import ConfusionMatrix
from voirdire.stats.rates import mean_rate

LABELS = [1] * 6 + [0] * 9
PREDICTIONS = [1, 1, 1, 1, 0, 0] + [1] + [0] * 8


@pytest.mark.parametrize("positive", [True, False])
def test_counts_and_kappa_match_scikit_learn_for_either_positive_class(positive):
    matrix = ConfusionMatrix(LABELS, PREDICTIONS, positive=positive)
    expected = confusion_matrix(LABELS, PREDICTIONS, labels=[int(positive), int(not positive)])
    assert [[matrix.tp, matrix.fn], [matrix.fp, matrix.tn]] == expected.tolist()
    assert matrix.kappa.value == pytest.approx(cohen_kappa_score(LABELS, PREDICTIONS))


def test_unscored_rows_are_counted_by_class_and_unlabelled_rows_are_excluded():
    matrix = ConfusionMatrix([1, 1, 0, 0, None], [1, None, None, None, 1], positive=True)
    assert (matrix.n, matrix.unscored_positive, matrix.unscored_negative) == (1, 1, 2)
    assert matrix.specificity.reason == "no scored row is labelled negative"


def test_an_empty_matrix_has_undefined_rates():
    matrix = ConfusionMatrix([], [], positive=True, positive_name="defective")
    assert matrix.sensitivity.reason == "no row is defective"
    assert matrix.accuracy.value is matrix.kappa.value is None


def test_columns_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="2 labels and 1 predictions"):
        ConfusionMatrix([1, 0], [1], positive=True)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.none() | st.booleans(), st.sampled_from("abcde"))))
def test_rates_equal_the_row_by_row_computation(rows):
    labels, predictions, clusters = ([row[i] for row in rows] for i in range(3))
    matrix = ConfusionMatrix(labels, predictions, positive=True, clusters=clusters)
    for label, actual in ((True, matrix.sensitivity), (False, matrix.false_positive_rate)):
        subset = [row for row in rows if row[0] == label]
        expected = mean_rate(
            [row[1] for row in subset], clusters=[row[2] for row in subset], undefined=actual.reason
        )
        assert asdict(actual) == pytest.approx(asdict(expected))
