"""scikit-learn's methods that list neighbours, as arrays and as sparse graphs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config

from nearkin._utils.arrays import Floats, Ids, RowsLike
from nearkin.estimators.neighbors.base import NeighborsBase, check_optional_count, checked_k
from nearkin.index import FrozenIndex, RadiusResult, Ragged, checked_radii
from nearkin.metrics import is_distance
from nearkin.predict.training_set import TrainingSet


def check_mode(mode: object) -> None:
    """Refuse an unknown kind of graph."""
    if mode not in ("connectivity", "distance"):
        raise ValueError(
            'Unsupported mode, must be one of "connectivity", or "distance" '
            f'but got "{mode}" instead'
        )


def _graph(found: Ragged, mode: str, index: FrozenIndex) -> Any:
    values = found.distances if mode == "distance" else np.ones(len(found.ids))
    wants_array = get_config().get("sparse_interface") == "sparray"
    matrix_type = sparse.csr_array if wants_array else sparse.csr_matrix
    return matrix_type((values, found.ids, found.starts), (len(found.starts) - 1, index.next_id))


class KNeighborsMixin(NeighborsBase):
    """Listing the k nearest rows."""

    n_neighbors: int

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_optional_count(self.n_neighbors, "n_neighbors")

    def _nearest(
        self, training_set: TrainingSet, X: RowsLike, n_neighbors: int | None
    ) -> tuple[Floats, Ids]:
        queries, left_out = self._validate_queries(training_set, X)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        k = checked_k(k, training_set, queries.shape[0], left_out is not None)
        if left_out is None:
            return training_set.weighted_rows.nearest(queries, k)
        return training_set.weighted_rows.nearest_others(queries, left_out.ids, k)

    def kneighbors(
        self, X: RowsLike = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the nearest fitted rows of each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), optional
            The queries; by default, each fitted row, which is then not its own neighbour.
        n_neighbors : int, optional
            The number of neighbours; by default, the estimator's.
        return_distance : bool, default=True
            With False, only the ids are returned.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, n_neighbors)
        ids : ndarray of int64, of shape (n_queries, n_neighbors)
            Each row of the two is sorted by distance, and then by id.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors(n_neighbors=1).fit([[0], [1], [3]]).kneighbors([[2.5]])
        (array([[0.5]]), array([[2]]))
        """
        distances, ids = self._nearest(self._fitted(), X, n_neighbors)
        return (distances, ids) if return_distance else ids

    def kneighbors_graph(
        self, X: RowsLike = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Give the result of `kneighbors` as a sparse matrix, with a column for each id.

        Parameters
        ----------
        X, n_neighbors
            As in `kneighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the matrix holds ones or distances.

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_ids)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors(n_neighbors=1).fit([[0], [1], [3]]).kneighbors_graph().toarray()
        array([[0., 1., 0.],
               [1., 0., 0.],
               [0., 1., 0.]])
        """
        training_set = self._fitted()
        check_mode(mode)
        distances, ids = self._nearest(training_set, X, n_neighbors)
        starts = np.arange(len(ids) + 1) * ids.shape[1]
        return _graph(Ragged(starts, distances.ravel(), ids.ravel()), mode, training_set.index)


class RadiusNeighborsMixin(NeighborsBase):
    """Listing the rows within a radius."""

    radius: float

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None:
            checked_radii(self.radius, 1, is_distance(self.metric))

    def _within(
        self, training_set: TrainingSet, X: RowsLike, radius: ArrayLike | None, sort_results: bool
    ) -> RadiusResult:
        queries, left_out = self._validate_queries(training_set, X)
        radius = self.radius if radius is None else radius
        radii = checked_radii(radius, queries.shape[0], training_set.index.space.is_distance)
        own_ids = None if left_out is None else left_out.ids
        index = training_set.weighted_rows
        return index.within(queries, radii, by_id=not sort_results, own_ids=own_ids)

    def radius_neighbors(
        self,
        X: RowsLike = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the fitted rows at `radius` or less from each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), optional
            The queries; by default, each fitted row, which is then not its own neighbour.
        radius : float or array-like of shape (n_queries,), optional
            By default, the estimator's.
        return_distance : bool, default=True
            With False, only the ids are returned.
        sort_results : bool, default=False
            Sort by distance and then by id, rather than by id alone.

        Returns
        -------
        distances, ids : ndarray of shape (n_queries,)
            Each holds an array for every query.

        Examples
        --------
        >>> import nearkin as nk
        >>> distances, ids = nk.NearestNeighbors().fit([[0], [1], [3]]).radius_neighbors([[0.75]])
        >>> distances[0], ids[0]
        (array([0.75, 0.25]), array([0, 1]))
        """
        training_set = self._fitted()
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self._within(training_set, X, radius, sort_results)
        distances, ids = found.arrays(with_distances=return_distance)
        return (distances, ids) if return_distance else ids

    def radius_neighbors_graph(
        self,
        X: RowsLike = None,
        radius: ArrayLike | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Give the result of `radius_neighbors` as a sparse matrix, with a column for each id.

        Parameters
        ----------
        X, radius, sort_results
            As in `radius_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the matrix holds ones or distances.

        Returns
        -------
        sparse CSR matrix of shape (n_queries, n_ids)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors().fit([[0], [1], [3]]).radius_neighbors_graph([[0.5]]).toarray()
        array([[1., 1., 0.]])
        """
        training_set = self._fitted()
        check_mode(mode)
        found = self._within(training_set, X, radius, sort_results).joined()
        return _graph(found, mode, training_set.index)
