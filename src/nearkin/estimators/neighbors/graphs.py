"""Sorting a sparse graph of distances."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import EfficiencyWarning

_KEEP_STORED_ZEROS = ("csr", "csc", "coo", "lil")


def _is_sorted(graph: Any) -> bool:
    falls = np.flatnonzero(graph.data[1:] < graph.data[:-1]) + 1
    return len(falls) < len(graph.indptr) and bool(np.isin(falls, graph.indptr).all())


def sort_graph_by_row_values(
    graph: Any, copy: bool = False, warn_when_not_sorted: bool = True
) -> Any:
    """Store each row of a sparse graph in ascending order of its values.

    scikit-learn's estimators want a precomputed graph in that order. nearkin's take any order.

    Parameters
    ----------
    graph : sparse matrix of shape (n_queries, n_rows)
        The distances. Equal ones keep their order, and stored zeros stay.
    copy : bool, default=False
        Whether to sort a copy. Any format but CSR needs that.
    warn_when_not_sorted : bool, default=True
        Whether to give an ``EfficiencyWarning`` if the graph needs sorting.

    Returns
    -------
    sparse CSR matrix of shape (n_queries, n_rows)

    Examples
    --------
    >>> from scipy import sparse
    >>> import nearkin as nk
    >>> graph = sparse.csr_array([[0, 3, 1], [3, 0, 2], [1, 2, 0]])
    >>> nk.sort_graph_by_row_values(graph, warn_when_not_sorted=False).data
    array([1, 3, 2, 3, 1, 2])
    """
    if not sparse.issparse(graph) or graph.ndim != 2:
        raise TypeError(f"graph must be a 2D sparse matrix; got a {type(graph).__name__}.")
    if graph.format not in _KEEP_STORED_ZEROS:
        raise TypeError(
            f"Sparse matrix in {graph.format!r} format is not supported due to its handling of "
            "explicit zeros; build graph in CSR format."
        )
    if graph.format != "csr" and not copy:
        raise ValueError("graph is not in CSR format. Use copy=True to allow the conversion.")
    graph = graph.tocsr(copy=copy)
    if _is_sorted(graph):
        return graph
    if warn_when_not_sorted:
        message = "The graph was not sorted by row values; warn_when_not_sorted=False hides this."
        warnings.warn(message, EfficiencyWarning, stacklevel=2)

    # Rows of one length are sorted together, as a matrix.
    lengths = np.diff(graph.indptr)
    by_length = np.argsort(lengths, kind="stable")
    order = np.arange(len(graph.data))
    for rows in np.split(by_length, np.flatnonzero(np.diff(lengths[by_length])) + 1):
        starts = graph.indptr[rows, None]
        places = starts + np.arange(lengths[rows[0]])
        order[places] = starts + np.argsort(graph.data[places], axis=1, kind="stable")
    graph.data, graph.indices = graph.data[order], graph.indices[order]
    graph.has_sorted_indices = graph.has_canonical_format = False  # SciPy remembers these.
    return graph
