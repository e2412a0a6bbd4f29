"""The local linear fit equals a ridge regression solved directly."""

import numpy as np
import oracle
import pytest
from scipy import sparse

import nearkin as nk


def ridge_intercept(query, rows, weights, targets, ridge):
    rows = rows[weights > 0] - query
    targets = targets[weights > 0]
    weights = weights[weights > 0] / weights.sum()
    _, inverse = np.unique(rows, axis=0, return_inverse=True)
    penalty = ridge * (np.bincount(inverse, weights) ** 2).sum() * weights @ (rows**2).sum(axis=1)
    design = np.column_stack([np.ones(len(rows)), rows]) * np.sqrt(weights)[:, None]
    shrinkage = np.sqrt(penalty) * np.eye(design.shape[1])[1:]
    responses = np.vstack(
        [targets * np.sqrt(weights)[:, None], np.zeros((len(shrinkage), targets.shape[1]))]
    )
    return np.linalg.lstsq(np.vstack([design, shrinkage]), responses)[0][0]


SHAPES = {
    "narrow": lambda rng: rng.normal(size=(150, 3)),
    "wide": lambda rng: rng.normal(size=(90, 70)),
    "tied": lambda rng: rng.integers(0, 4, (150, 3)).astype(float),
    "duplicates": lambda rng: rng.integers(0, 6, (2300, 3)).astype(float),
}


@pytest.mark.parametrize("leave_out", [False, True])
@pytest.mark.parametrize("weights", ["uniform", "tricube", "distance"])
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_a_direct_solution(shape, weights, leave_out):
    rng = np.random.default_rng(3)
    rows = SHAPES[shape](rng)
    labels = rng.integers(0, 3, len(rows))
    sample_weight = rng.choice([0.5, 1, 2], len(rows))
    queries = rows[:8] if leave_out else rows[:8] + rng.integers(-1, 2, (8, rows.shape[1])) / 2
    matrix = oracle.distances(queries, rows)
    if leave_out:
        np.fill_diagonal(matrix, np.nan)
    for k, ridge in (1, 1.0), (7, 0.01), (45, 1.0):
        row_weights = [
            np.array(oracle.row_weights(row.tolist(), weights, k), float) for row in matrix
        ]
        expected = np.array(
            [
                ridge_intercept(q, rows, w * sample_weight, np.eye(3)[labels], ridge)
                for q, w in zip(queries, row_weights, strict=True)
            ]
        )
        arguments = {"weights": weights, "aggregate": "linear", "ridge": ridge}
        X = None if leave_out else queries
        regressor = nk.KNeighborsRegressor(k, **arguments).fit(rows, labels, sample_weight)
        np.testing.assert_allclose(regressor.predict(X)[:8], expected @ [0, 1, 2], atol=1e-8)
        model = nk.KNeighborsClassifier(k, **arguments, tie_break="nearest").fit(
            rows, labels, sample_weight
        )
        clipped = np.maximum(expected, 0)
        probabilities = model.predict_proba(X)
        np.testing.assert_allclose(
            probabilities[:8], clipped / clipped.sum(axis=1, keepdims=True), atol=1e-8
        )
        np.testing.assert_array_equal(model.predict(X), probabilities.argmax(axis=1))


@pytest.mark.simd
@pytest.mark.parametrize("scale", [1, 1e-170, 1e160])
def test_a_light_penalty_recovers_a_plane_at_any_scale(scale):
    rows = np.random.default_rng(0).normal(size=(200, 4))
    model = nk.KNeighborsRegressor(40, aggregate="linear", ridge=1e-6).fit(
        rows[20:] * scale, rows[20:] @ [1, -2, 3, 0]
    )
    np.testing.assert_allclose(
        model.predict(rows[:20] * scale), rows[:20] @ [1, -2, 3, 0], atol=1e-4
    )


def test_neither_row_order_nor_batch_changes_a_bit():
    rng = np.random.default_rng(1)
    rows = rng.integers(0, 5, (400, 4))
    targets = rng.normal(size=400)
    queries = rng.integers(0, 9, (50, 4)) / 2
    order = rng.permutation(400)
    model = nk.KNeighborsRegressor(20, aggregate="linear")
    expected = model.fit(rows, targets).predict(queries)
    np.testing.assert_array_equal(model.fit(rows[order], targets[order]).predict(queries), expected)
    np.testing.assert_array_equal([model.predict([query])[0] for query in queries], expected)


def test_a_far_query_does_not_blow_up():
    model = nk.KNeighborsRegressor(3, aggregate="linear").fit([[0], [1e-9], [2e-9]], [0, 1, 2])
    assert 0 <= model.predict([[1000]])[0] <= 2


@pytest.mark.parametrize(
    "metric",
    ["cosine", "correlation", "seuclidean", "mahalanobis", "gower", "nan_euclidean", "canberra"],
)
def test_it_beats_the_mean_on_a_smooth_target(metric):
    rows = np.random.default_rng(2).normal(size=(600, 4))
    rows -= rows.mean(axis=1, keepdims=True) * (metric == "correlation")
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    targets = rows @ [3, -1, 2, 0]
    rows[::50, 3] = np.nan if metric in ("gower", "nan_euclidean") else rows[::50, 3]
    errors = [
        np.std(
            nk.KNeighborsRegressor(30, metric=metric, aggregate=one)
            .fit(rows, targets)
            .predict(None)
            - targets
        )
        for one in ("linear", "mean")
    ]
    assert errors[0] < 0.7 * errors[1]


def test_within_a_radius_and_after_edits():
    rows = np.arange(3000.0)[:, None]
    model = nk.RadiusNeighborsRegressor(3, aggregate="linear", ridge=1e-6).fit(rows, 2 * rows[:, 0])
    model.partial_fit([[3000], [3001]], [6000, 6002]).forget([2999])
    with pytest.warns(UserWarning, match="no neighbors"):
        np.testing.assert_allclose(
            model.predict([[3001], [-1], [9999]]), [6002, -2, np.nan], atol=1e-3
        )


def test_sparse_rows_are_refused():
    with pytest.raises(ValueError, match="sparse or precomputed"):
        nk.KNeighborsRegressor(1, aggregate="linear").fit(sparse.eye_array(3), [1, 2, 3])


def test_a_ridge_of_zero_is_refused():
    with pytest.raises(ValueError, match="ridge must be"):
        nk.KNeighborsRegressor(1, aggregate="linear", ridge=0).fit(np.eye(3), [1, 2, 3])
