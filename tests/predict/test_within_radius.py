"""Many predictions by radius from a tree, against the oracle and against small batches."""

import numpy as np
import oracle
import pytest

import nearkin as nk
from nearkin.predict.training_set import TrainingSet

RADIUS = 0.3


def fitted(model, has_duplicates):
    """Give a model with several segments, gaps in its ids, and rows of weight 0."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3100, 2)).round(1 if has_duplicates else 9)
    y, sample_weight = rng.integers(0, 5, 3100), rng.integers(0, 4, 3100)
    model.fit(rows[:3000], y[:3000], sample_weight[:3000]).forget(np.arange(0, 3000, 7))
    model.partial_fit(rows[3000:], y[3000:], sample_weight[3000:])
    kept = model.ids_[sample_weight[model.ids_] > 0]
    queries = np.vstack([rows[:300], 2 * rng.normal(size=(900, 2))])
    return model, queries, (rows[kept], y[kept], sample_weight[kept])


@pytest.mark.filterwarnings("ignore:One or more samples")
@pytest.mark.parametrize(
    "has_duplicates", [pytest.param(False, marks=pytest.mark.boundscheck), True]
)
@pytest.mark.parametrize(("weights", "aggregate"), [("distance", "mean"), ("uniform", "median")])
def test_averages(weights, aggregate, has_duplicates, monkeypatch):
    model = nk.RadiusNeighborsRegressor(RADIUS, weights=weights, aggregate=aggregate)
    model, queries, (rows, y, sample_weight) = fitted(model, has_duplicates)
    in_tables = np.concatenate([model.predict(part) for part in np.split(queries, 6)])
    monkeypatch.setattr(TrainingSet, "search", None)
    found = model.predict(queries)
    np.testing.assert_array_equal(found, in_tables)
    assert 0 < np.isnan(found).mean() < 0.5
    for distances, value in zip(oracle.distances(queries[::40], rows), found[::40], strict=True):
        row_weights = oracle.row_weights(distances, weights, radius=RADIUS)
        totals = oracle.label_totals(row_weights, y, sample_weight)
        assert value == pytest.approx(oracle.average(totals, aggregate), rel=1e-12, nan_ok=True)


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_votes(has_duplicates, monkeypatch):
    model = nk.RadiusNeighborsClassifier(RADIUS, outlier_label=2, class_weight="balanced")
    model, queries, _ = fitted(model, has_duplicates)
    methods = model.predict, model.predict_proba
    in_tables = [np.concatenate(list(map(method, np.split(queries, 6)))) for method in methods]
    monkeypatch.setattr(TrainingSet, "search", None)
    for method, expected in zip(methods, in_tables, strict=True):
        np.testing.assert_array_equal(method(queries), expected)


def test_tables_of_very_unequal_counts():
    """Smooth weights take the tables, which are cut by width."""
    rng = np.random.default_rng(1)
    rows, queries = np.split(rng.standard_cauchy((5000, 2)), [4000])
    y = rng.normal(size=4000)
    model = nk.RadiusNeighborsRegressor(0.5, weights="triangular").fit(rows, y)
    weights = np.maximum(1 - oracle.distances(queries, rows) / 0.5, 0)
    has_rows = weights.any(axis=1)
    expected = (weights @ y)[has_rows] / weights.sum(axis=1)[has_rows]
    np.testing.assert_allclose(model.predict(queries[has_rows]), expected, rtol=1e-9)
