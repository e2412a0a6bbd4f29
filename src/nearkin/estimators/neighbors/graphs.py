"""Sparse neighbour graphs: the transformers and functions that build one, and sorting one."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import EfficiencyWarning

from nearkin._utils.arrays import RowsLike, TargetsLike
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import NeighborsBase, training_set_of
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin, check_mode
from nearkin.estimators.neighbors.unsupervised import NearestNeighbors
from nearkin.estimators.trees import BinaryTree
from nearkin.storage.objects import stored

# The sparse formats that keep an explicit 0, which in a graph is a distance.
_KEEP_STORED_ZEROS = ("csr", "csc", "coo", "lil")


@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    mode: str = "distance"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_mode(self.mode)

    @property
    def _n_features_out(self) -> int:
        return self._fitted().index.n_rows

    def fit(self, X: RowsLike, y: TargetsLike = None) -> Self:
        """Learn the rows that the graph's columns stand for.

        Parameters
        ----------
        $rows
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsTransformer().fit([[0], [1]]).n_samples_fit_
        2
        """
        return self._fit(X)


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsTransformer(_GraphTransformer, KNeighborsMixin):
    """Turn rows into the sparse graph of their k nearest fitted rows.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the graph holds distances or ones. With distances it has one more neighbour, since
        a fitted row finds itself.
    n_neighbors : int, default=5
        The number of neighbours.
    $metric
    $search

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [3]]).nnz
    6
    """

    n_neighbors: int = 5

    def transform(self, X: RowsLike) -> Any:
        """Give the graph from queries to their nearest fitted rows, each row sorted by distance.

        Parameters
        ----------
        $queries

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_samples_fit)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]]).transform([[2]]).toarray()
        array([[2., 1., 0.]])
        """
        k = self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors
        return self.kneighbors_graph(X, k, self.mode)


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class RadiusNeighborsTransformer(_GraphTransformer, RadiusNeighborsMixin):
    """Turn rows into the sparse graph of the fitted rows within a radius.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the graph holds distances or ones.
    radius : float, default=1.0
        Rows at this distance or less are linked.
    $metric
    $search

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.RadiusNeighborsTransformer(radius=1).fit_transform([[0], [1], [3]]).nnz
    5
    """

    radius: float = 1.0

    def transform(self, X: RowsLike) -> Any:
        """Give the graph from queries to the fitted rows in their radius, sorted by distance.

        Parameters
        ----------
        $queries

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_samples_fit)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.RadiusNeighborsTransformer(radius=2).fit([[0], [1], [5]]).transform([[2]]).toarray()
        array([[2., 1., 0.]])
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)


def _model_and_queries(
    X: RowsLike,
    include_self: bool | str,
    mode: str,
    n_jobs: int | None,
    recall: float,
    **metric: Any,
) -> tuple[Any, RowsLike]:
    """Give a fitted estimator and its queries. None as queries leaves each row's own id out."""
    if include_self not in (True, False, "auto"):
        raise ValueError(f"include_self must be True, False or 'auto'; got {include_self!r}.")
    if isinstance(X, NeighborsBase):
        for name, value in metric.items():
            if value is not getattr(X, name) and value != getattr(X, name):
                raise ValueError(
                    f"Got {value} for {name}, while the estimator has {getattr(X, name)}; pass "
                    "the same."
                )
        model = X
        X = training_set_of(model).index.rows()
    else:
        model = NearestNeighbors(n_jobs=n_jobs, recall=recall, **metric).fit(X)
        X = training_set_of(model).index.rows() if isinstance(X, BinaryTree) else X
    if include_self == "auto":
        include_self = mode == "connectivity"
    return model, X if include_self else None


def kneighbors_graph(
    X: RowsLike,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    recall: float = 1.0,
) -> Any:
    """Link each row to its k nearest.

    Parameters
    ----------
    X : array-like, data frame, sparse matrix, tree, or a fitted estimator
        The rows.
    n_neighbors : int
        The number of links from each row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the matrix holds ones or distances.
    metric, p, metric_params, n_jobs, recall
        As in `NearestNeighbors`.
    include_self : bool or "auto", default=False
        Whether a row may be its own neighbour; ``"auto"`` means so for connectivity only.

    Returns
    -------
    sparse CSR matrix of shape (n_rows, n_rows)

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.kneighbors_graph([[0], [1], [3]], 1, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """
    model, queries = _model_and_queries(
        X, include_self, mode, n_jobs, recall, metric=metric, p=p, metric_params=metric_params
    )
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: RowsLike,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    recall: float = 1.0,
) -> Any:
    """Link each row to those within a radius.

    Parameters
    ----------
    X, mode, metric, p, metric_params, include_self, n_jobs, recall
        As in `kneighbors_graph`.
    radius : float
        Rows at this distance or less are linked.

    Returns
    -------
    sparse CSR matrix of shape (n_rows, n_rows)

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.radius_neighbors_graph([[0], [1], [3]], 1.5).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    model, queries = _model_and_queries(
        X, include_self, mode, n_jobs, recall, metric=metric, p=p, metric_params=metric_params
    )
    return model.radius_neighbors_graph(queries, radius, mode)


def _is_sorted(graph: sparse.csr_array) -> bool:
    """Tell whether the stored values fall only where a new row starts."""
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
