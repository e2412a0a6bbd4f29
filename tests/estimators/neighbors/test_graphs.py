"""Sorting a graph's rows by their values."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import EfficiencyWarning

import nearkin as nk


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_rows_are_sorted_stably_and_the_matrix_is_the_same(dtype):
    graph = sparse.random_array((60, 30), density=0.1, format="csr", rng=0)
    graph.data = (graph.data * 3).astype(dtype)  # With ties and stored zeros.
    assert graph.has_canonical_format
    before = graph.copy()
    with pytest.warns(EfficiencyWarning):
        assert nk.sort_graph_by_row_values(graph) is graph
    for start, stop in zip(graph.indptr, graph.indptr[1:], strict=False):
        found, given = (
            zip(one.data[start:stop], one.indices[start:stop], strict=True)
            for one in (graph, before)
        )
        assert list(found) == sorted(given)
    assert not graph.has_sorted_indices
    assert (graph != before).nnz == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows", [np.zeros((0, 3)), np.zeros((2, 3)), [[0, 5, 6], [0, 0, 0], [1, 0, 2]]]
)
def test_a_sorted_graph_gives_no_warning_and_a_copy_is_a_copy(rows):
    graph = sparse.csr_array(rows)
    copy = nk.sort_graph_by_row_values(graph, copy=True)
    assert not np.shares_memory(copy.data, graph.data)
    np.testing.assert_array_equal(copy.toarray(), rows)
