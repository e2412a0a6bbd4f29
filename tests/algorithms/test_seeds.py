"""The seeds of `brute` are few, and never change an answer."""

import numpy as np
import oracle
import pytest

import nearkin as nk
from nearkin.algorithms.brute.seeds import KeptTotals, choose_seeds
from nearkin.algorithms.brute.tiles import PANEL_ROWS


@pytest.mark.parametrize("k", [1, 10, 100])
def test_a_cutoff_takes_little_more_than_k_of_the_allowed_rows(k):
    kept = KeptTotals.empty(20, 1024, k)
    n_rows = len(kept.allowed) * PANEL_ROWS
    kept.values[:] = np.random.default_rng(0).lognormal(size=kept.values.shape)
    kept.allowed[:] = 0x5555555555555555 >> (64 - PANEL_ROWS)
    totals = kept.values[:, :n_rows].copy()
    choose_seeds(kept, k, np.full(20, np.inf, np.float32), 20)
    counts = (kept.values[:, :n_rows] <= kept.cutoffs[:, None]).sum(axis=1)
    np.testing.assert_array_equal(counts, (totals[:, ::2] <= kept.cutoffs[:, None]).sum(axis=1))
    assert k <= counts.min() <= counts.max() <= 1.25 * k + 2


@pytest.mark.simd
@pytest.mark.parametrize(("n_rows", "offset"), [(150, 0), (2300, 0), (2300, 1e5)])
def test_masks_and_far_clusters_whose_products_rule_nothing_out(n_rows, offset):
    rng = np.random.default_rng(0)
    rows, queries = np.split(rng.normal(size=(n_rows + 100, 40)).astype(np.float32), [n_rows])
    rows[::2] += offset
    queries[::2] += offset
    index = nk.Index(rows, algorithm="brute")
    index.remove(np.flatnonzero(rng.random(n_rows) < 0.4))
    matrix = oracle.distances(queries, rows[index.ids])
    for k in 1, 5, 70:
        distances, ids = index.search(np.tile(queries, (16, 1)), k)  # Enough to filter few rows.
        oracle.assert_nearest((distances[-100:], ids[-100:]), matrix, k, index.ids)
