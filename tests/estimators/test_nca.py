"""`NeighborhoodComponentsAnalysis`, against its definition and against scikit-learn's."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize, special
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.datasets import make_classification

import nearkin as nk
from nearkin.estimators.nca import expected_hits

NCA = nk.NeighborhoodComponentsAnalysis
ROWS, CLASSES = make_classification(
    333, 5, n_informative=3, n_redundant=0, n_classes=3, random_state=0
)


def test_the_objective_and_its_gradient_follow_the_definition():
    def objective(flat):
        points = ROWS @ flat.reshape(2, 5).T
        squares = cdist(points, points, "sqeuclidean") + np.diag(np.full(len(ROWS), np.inf))
        return special.softmax(-squares, axis=1)[CLASSES[:, None] == CLASSES].sum()

    components = np.random.default_rng(0).normal(size=(2, 5))
    hits, gradient = expected_hits(components, ROWS, CLASSES, None)
    assert hits == pytest.approx(objective(components), rel=1e-12)
    expected = optimize.approx_fprime(components.ravel(), objective)
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("n_components", "init"), [(None, "auto"), (2, "auto"), (3, "auto"), (2, "random")]
)
def test_it_takes_scikit_learns_steps(n_components, init):
    ours, theirs = (
        cls(n_components, init=init, max_iter=6, random_state=0).fit(ROWS, CLASSES)
        for cls in (NCA, neighbors.NeighborhoodComponentsAnalysis)
    )
    np.testing.assert_allclose(ours.components_, theirs.components_, atol=1e-7)
    assert ours.n_iter_ == theirs.n_iter_


def test_neither_threads_nor_an_offset_change_the_map():
    one, two = (NCA(max_iter=4, n_jobs=n_jobs).fit(ROWS, CLASSES).components_ for n_jobs in (1, 2))
    np.testing.assert_array_equal(one, two)
    np.testing.assert_allclose(NCA(max_iter=4).fit(ROWS + 1e8, CLASSES).components_, one, atol=1e-4)


def test_memory_is_less_than_a_byte_for_each_pair():
    rows, classes = make_classification(3000, 5, random_state=0)
    expected_hits(np.eye(5), ROWS, CLASSES, 1)
    tracemalloc.start()
    NCA(max_iter=1, n_jobs=1).fit(rows, classes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) ** 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 6}, "X has only 5"),
        ({"init": "svd"}, "init must be"),
        ({"init": np.ones((6, 5))}, "at most 5 rows"),
        ({"init": np.ones((2, 4))}, "5 columns"),
        ({"init": np.ones((2, 5)), "n_components": 3}, "3 rows"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        NCA(**arguments).fit(ROWS, CLASSES)


def test_a_warm_start_needs_the_same_columns_and_a_refusal_changes_nothing():
    model = NCA(warm_start=True, max_iter=1).fit(ROWS, CLASSES)
    with pytest.raises(ValueError, match="warm_start continues from a fit on 5"):
        model.fit(ROWS[:, :4], CLASSES)
    assert model.transform(ROWS).shape == ROWS.shape


@pytest.mark.parametrize(("n_columns", "most"), [(2001, 1999), (20_000, 200)])
def test_a_map_beyond_the_limit_is_refused_before_it_is_made(n_columns, most):
    rows, classes = np.random.default_rng(0).normal(size=(12, n_columns)), np.arange(12) % 3
    with pytest.raises(ValueError, match=f"up to 4,000,000 numbers. Pass n_components={most} or"):
        NCA().fit(rows, classes)
    assert NCA(2, max_iter=2).fit(rows, classes).components_.shape == (2, n_columns)
