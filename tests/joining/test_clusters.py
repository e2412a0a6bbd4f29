"""A self-join with a limit numbers its clusters, as average linkage does."""

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster, linkage

import nearkin as nk


def clusters(rows, limit, **arguments):
    found = nk.join(pd.DataFrame(rows).add_prefix("x"), max_distance=limit, **arguments)
    return found.groupby("query")["cluster"].first().tolist()


@pytest.mark.parametrize(("seed", "metric"), [(0, "euclidean"), (1, "euclidean"), (2, "cityblock")])
def test_small_clusters_are_those_of_scipy(seed, metric):
    rows = np.random.default_rng(seed).random((300, 2))
    expected = fcluster(linkage(rows, "average", metric), 0.05, "distance")
    for k in 1, 4:
        assert clusters(rows, 0.05, k=k, metric=metric) == pd.factorize(expected)[0].tolist()


def test_a_chain_of_weak_links_does_not_merge_two_clusters():
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(0, 0.05, 30), rng.normal(4, 0.05, 30), [0.8, 1.6, 2.4, 3.2]])
    labels = clusters(rows, 1.0)
    assert labels[:60] == [0] * 30 + [1] * 30


def test_sets_of_copies_that_list_only_themselves_still_merge():
    assert clusters(np.repeat([0.5, 0.6, 5.5], 200), 1.0) == [0] * 400 + [1] * 200


def test_rows_that_cannot_match_are_alone():
    table = pd.DataFrame({"x": [1.5, 1.5, None, None, 1.5], "shop": list("aaaab")})
    assert nk.join(table, same="shop", max_distance=1)["cluster"].tolist() == [0, 0, 1, 2, 3]
    assert "cluster" not in nk.join(table, same="shop")
    assert "cluster" not in nk.join(table, table, same="shop", max_distance=1)


def test_rows_with_gaps_are_clustered_too():
    rows = [[0.5, 0.1], [0.6, None], [0.7, 0.2], [9.5, None], [9.6, 0.3]]
    assert clusters(rows, 1.0) == [0, 0, 0, 1, 1]
