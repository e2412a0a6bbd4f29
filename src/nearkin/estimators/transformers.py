"""Transformers from rows to sparse graphs of their neighbours, for precomputed steps."""

from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from nearkin.estimators.base import NeighborsBase, documented
from nearkin.estimators.neighbors_mixins import KNeighborsMixin, RadiusNeighborsMixin, check_mode
from nearkin.storage.objects import stored


class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    mode: str

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_mode(self.mode)

    @property
    def _n_features_out(self) -> int:
        return len(self._fitted().index)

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
class KNeighborsTransformer(_GraphTransformer, KNeighborsMixin):
    """Turn rows into the sparse graph of their k nearest fitted rows.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the graph holds distances or ones. With distances it has one more neighbour, since
        a fitted row finds itself.
    n_neighbors : int, default=5
        The number of neighbours.
    $search

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [3]]).nnz
    6
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())

    def transform(self, X: Any) -> Any:
        """Give the graph from queries to their nearest fitted rows, each row sorted by distance.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_samples_fit_)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]]).transform([[2]]).toarray()
        array([[2., 1., 0.]])
        """
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


@stored
@documented()
class RadiusNeighborsTransformer(_GraphTransformer, RadiusNeighborsMixin):
    """Turn rows into the sparse graph of the fitted rows within a radius.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the graph holds distances or ones.
    radius : float, default=1.0
        Rows at this distance or less are linked.
    $search

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.RadiusNeighborsTransformer(radius=1).fit_transform([[0], [1], [3]]).nnz
    5
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())

    def transform(self, X: Any) -> Any:
        """Give the graph from queries to the fitted rows in their radius, sorted by distance.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_samples_fit_)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.RadiusNeighborsTransformer(radius=2).fit([[0], [1], [5]]).transform([[2]]).toarray()
        array([[2., 1., 0.]])
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)
