"""`condense` keeps the rows that 1-NN needs, and `edit` drops those with noisy labels."""

import numpy as np
import pytest
from samples import two_gaussians
from sklearn.neighbors import KNeighborsClassifier

import nearkin as nk


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_condensed_rows_classify_all_the_others(rng, metric, is_tied):
    rows = rng.integers(1, 12, (3000, 3)) if is_tied else rng.random((3000, 3))
    rows = rows + (metric == "cosine") * rng.random((3000, 3))
    labels = (rows[:, 0] > rows[:, 1]) * 1 + (rows[:, 2] > rows[:, 1])
    order = rng.permutation(3000)
    kept = nk.condense(rows, labels, metric)
    assert len(kept) < 750
    assert (
        KNeighborsClassifier(1, metric=metric).fit(rows[kept], labels[kept]).score(rows, labels)
        == 1
    )
    again = order[nk.condense(rows[order], labels[order], metric)]
    np.testing.assert_array_equal(np.unique(rows[again], axis=0), np.unique(rows[kept], axis=0))


def test_contradictory_duplicates_go_to_their_majority():
    labels = np.array(list("abbaa"))
    kept = nk.condense([[0], [0], [0], [5], [6]], labels)
    assert 0 not in kept
    assert sorted(labels[kept]) == ["a", "b"]


def test_editing_recovers_most_of_what_flipped_labels_cost(rng):
    rows, labels = two_gaussians(rng, 3000, 4)
    new = two_gaussians(rng, 3000, 4)
    noisy = labels ^ (rng.random(3000) < 0.15)
    kept = nk.edit(rows, noisy)
    clean, flipped, edited = (
        nk.KNeighborsClassifier(1).fit(*data).score(*new)
        for data in ((rows, labels), (rows, noisy), (rows[kept], noisy[kept]))
    )
    assert edited - flipped > 0.85 * (clean - flipped) > 0.1


def test_editing_keeps_a_class_that_would_vanish():
    assert 3 in nk.edit([[0], [1], [2], [1.5]], list("aaab"), k=3)
