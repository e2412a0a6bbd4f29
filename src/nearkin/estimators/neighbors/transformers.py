"""Transformers from rows to sparse graphs of their neighbours, for precomputed steps."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import NeighborsBase
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin, check_mode
from nearkin.storage.objects import stored


@dataclass(kw_only=True, eq=False, repr=False)
class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    mode: str = "distance"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_mode(self.mode)

    @property
    def _n_features_out(self) -> int:
        return self._fitted().index.n_rows

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the rows that the graph's columns stand for.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied.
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

    def transform(self, X: Any) -> Any:
        """Give the graph from queries to their nearest fitted rows, each row sorted by distance.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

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

    def transform(self, X: Any) -> Any:
        """Give the graph from queries to the fitted rows in their radius, sorted by distance.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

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
