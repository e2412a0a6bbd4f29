"""`one_to_one` gives the total of SciPy's dense assignment."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import nearkin as nk
from nearkin.joining import assignment


def tables(n_left, n_right, seed, is_tied=False):
    """The left rows lie off centre, so that they compete for the same right rows."""
    rng = np.random.default_rng(seed)
    rows = np.vstack([rng.normal(1.5, 0.5, (n_left, 2)), rng.normal(size=(n_right, 2))])
    table = pd.DataFrame(rows.round() if is_tied else rows, columns=["a", "b"])
    table["shop"] = rng.choice(["x", "y", "z"], len(table), p=[0.6, 0.3, 0.1])
    return table[:n_left], table[n_left:]


def matched(left, right, **arguments):
    found = nk.join(left, right, one_to_one=True, **arguments)
    assert found["query"].is_monotonic_increasing and found["query"].nunique() == len(left)
    found = found.dropna(subset="row")
    assert found["row"].is_unique
    return found


@pytest.mark.boundscheck
@pytest.mark.parametrize("sizes", [(60, 200), (120, 120), (200, 60), (1, 1)])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("same", [None, "shop"])
@pytest.mark.parametrize(("k", "limit"), [(1, None), (1, 1.0), (3, 50.0)])
@pytest.mark.parametrize("generates_columns", [False, True])
def test_the_total_is_the_least(sizes, is_tied, same, k, limit, generates_columns, monkeypatch):
    if generates_columns:
        monkeypatch.setattr(assignment, "_MAX_PAIRS", 0)
        monkeypatch.setattr(assignment, "_MAX_PAIRS_PER_QUERY", 0)
    left, right = tables(*sizes, seed=sum(sizes), is_tied=is_tied)
    matrix = cdist(left[["a", "b"]], right[["a", "b"]])
    found = matched(left, right, on=["a", "b"], same=same, k=k, max_distance=limit)
    np.testing.assert_allclose(found["distance"], matrix[found["query"], found["row"]])
    penalty = limit or 1e4
    if same:
        matrix[left["shop"].to_numpy()[:, None] != right["shop"].to_numpy()] = np.inf
    gains = np.repeat(np.maximum(penalty - matrix, 0), k, axis=0)
    best = gains[linear_sum_assignment(gains, maximize=True)].sum()
    assert (penalty - found["distance"]).sum() == pytest.approx(best, abs=1e-6)


def test_mixed_columns_get_the_least_total_of_their_own_distances():
    left, right = tables(70, 150, seed=0)
    every = nk.join(left, right, k=150)
    matrix = np.ones((70, 150))
    matrix[every["query"], every["row"]] = every["distance"]
    found = matched(left, right)
    assert len(found) == 70
    assert found["distance"].sum() == pytest.approx(matrix[linear_sum_assignment(matrix)].sum())


def test_negative_values_of_a_metric_are_summed_too():
    left, right = (one[["a", "b"]] for one in tables(30, 50, seed=1))
    matrix = -left.to_numpy() @ right.to_numpy().T
    total = matched(left, right, metric="inner_product")["distance"].sum()
    assert total == pytest.approx(matrix[linear_sum_assignment(matrix)].sum())


def test_past_the_limit_on_work_every_query_is_still_matched(monkeypatch, caplog):
    monkeypatch.setattr(assignment, "_MAX_PAIRS", 0)
    monkeypatch.setattr(assignment, "_MAX_SCANNED", 0)
    left, right = (one[["a", "b"]] for one in tables(300, 400, seed=2))
    matrix = cdist(left, right)
    found = matched(left, right, on=["a", "b"])
    assert len(found) == 300
    assert found["distance"].sum() < 1.15 * matrix[linear_sum_assignment(matrix)].sum()
    assert "may not be the least" in caplog.text
