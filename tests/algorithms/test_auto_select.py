"""What "auto" picks follows from the data."""

import numpy as np
import pytest
from algorithm_helpers import manifold
from samples import documents

import nearkin as nk


@pytest.mark.parametrize(
    ("rank", "n_columns", "metric", "expected"),
    [
        (3, 3, "euclidean", "kd_tree"),
        (2, 30, "euclidean", "kd_tree"),
        (15, 15, "euclidean", "va_file"),
        (60, 60, "manhattan", "va_file"),
        (60, 60, "chebyshev", "brute"),
    ],
)
def test_auto_follows_the_data_and_not_its_width(rank, n_columns, metric, expected):
    rng = np.random.default_rng(8)
    axes = np.linalg.qr(rng.normal(size=(n_columns, rank)))[0].T
    assert nk.Index(rng.normal(size=(60_000, rank)) @ axes, metric).algorithm == expected


def test_auto_takes_a_graph_only_where_it_pays():
    rows = manifold(70_000, 128)
    assert nk.Index(rows, recall=0.9).algorithm == "graph"
    assert nk.Index(rows, recall=0.9999).algorithm == "va_file"
    assert nk.Index(rows[:, :3], recall=0.9).algorithm == "kd_tree"
    assert (
        nk.Index(documents(np.random.default_rng(0), 300, 50, 3), "cosine", recall=0.9).algorithm
        == "inverted"
    )
