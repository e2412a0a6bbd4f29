"""A file's target column as class labels."""

import numpy as np
import pytest

import nearkin as nk
from nearkin.tables.table import Column, Table
from nearkin.workflow.targets import labeled_rows


def labeled(cells, known=None):
    table = Table([Column("x", np.arange(len(cells))), Column("y", np.array(cells, object))])
    return labeled_rows(table, "y", True, None if known is None else np.array(known))


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["3.1", "3.10", "3.0", "NA"], ["3.1", "3.10", "3.0"]),
        (["9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
        (["1", "1.0", "2", "?"], [1, 1, 2]),
        (["2", "2", "2.0", "2.5"], ["2", "2", "2", "2.5"]),
        (["cat", "?", "None", ""], ["cat", "None"]),
        (["0", 0, "1", 1], [0, 0, 1, 1]),
        (["'0'", "0", "'1'", "1"], [0, 0, 1, 1]),
    ],
)
def test_labels(cells, labels):
    rows = labeled(cells)
    assert rows.y.tolist() == labels
    assert rows.n_unlabeled == len(cells) - len(labels)
    assert rows.table.shape[0] == len(labels)


@pytest.mark.parametrize(
    ("cells", "known", "labels"),
    [
        (["3.10", "3.9"], ["3.1", "3.10", "3.9"], ["3.10", "3.9"]),
        (["3.10", "3.1"], ["3.1", "3.9"], ["3.10", "3.1"]),
        (["2.50", "1.50"], ["1.5", "2.5"], ["2.5", "1.5"]),
        (["1.0", "7"], [0, 1], [1, 7]),
        (["9007199254740993"], [2**53, 2**53 + 1], [2**53 + 1]),
        (["CAT", "fox"], ["cat", "dog"], ["cat", "fox"]),
    ],
)
def test_labels_are_spelled_as_the_models(cells, known, labels):
    assert labeled(cells, known).y.tolist() == labels


def test_one_quoted_label_among_numbers_is_of_their_class():
    cells = np.array(["0", "1"] * 30 + ["'0'"], object)
    rows = labeled_rows(Table([Column("x", np.arange(61)), Column("y", cells)]), "y", None)
    assert rows.is_classification
    assert np.bincount(rows.y).tolist() == [31, 30]


def test_an_estimator_takes_integers_and_their_text_as_one_class():
    model = nk.KNeighborsClassifier(1).fit([[0], [1], [2], [3]], ["0", 0, "1", 1])
    assert model.classes_.tolist() == [0, 1]


def test_labels_that_match_no_class_are_an_error():
    with pytest.raises(ValueError, match=r"'hi', 'lo', and the model has 'high', 'low'"):
        labeled(["lo", "hi"], ["high", "low"])
