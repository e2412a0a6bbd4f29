"""`NearestCentroid`, against scikit-learn's."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import neighbors

import nearkin as nk

RNG = np.random.default_rng(0)
LABELS = RNG.choice(["a", "b", "c"], 90, p=[0.5, 0.3, 0.2])
ROWS = (RNG.normal(size=(90, 6)) + (LABELS == "b")[:, None]) * (RNG.random((90, 6)) < 0.6)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(
    "arguments", [{}, {"shrink_threshold": 0.4}, {"priors": "empirical"}], ids=str
)
def test_it_equals_scikit_learns(container, metric, arguments):
    ours = nk.NearestCentroid(metric, **arguments).fit(container(ROWS), LABELS)
    theirs = neighbors.NearestCentroid(metric, **arguments).fit(ROWS, LABELS)
    for name in "centroids_", "deviations_", "within_class_std_dev_", "class_prior_":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-12)
    queries = np.random.default_rng(1).normal(size=(50, 6))
    np.testing.assert_array_equal(ours.predict(container(queries)), theirs.predict(queries))
    if metric == "euclidean":
        found = ours.predict_proba(container(queries))
        np.testing.assert_allclose(found, theirs.predict_proba(queries), atol=1e-12)


def test_classes_of_one_row_and_constant_columns_give_numbers():
    model = nk.NearestCentroid(shrink_threshold=0.1).fit([[0, 5, 1], [4, 5, 1]], ["a", "b"])
    assert model.centroids_.tolist() == [[0, 5, 1], [4, 5, 1]]
    assert model.predict([[1, 0, 0], [2, 0, 0], [3, 0, 0]]).tolist() == ["a", "a", "b"]
    np.testing.assert_allclose(model.predict_proba([[2, 0, 0]]), 0.5)


@pytest.mark.parametrize(
    "arguments",
    [{"metric": "cosine"}, {"shrink_threshold": 0}, {"priors": [1, 0]}, {"priors": [0, 0, 0]}],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} must be"):
        nk.NearestCentroid(**arguments).fit(ROWS, LABELS)
