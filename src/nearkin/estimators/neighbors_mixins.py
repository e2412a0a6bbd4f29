"""scikit-learn's methods that list neighbours, as arrays and as sparse graphs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn import get_config

from nearkin.estimators.base import NeighborsBase
from nearkin.index.queries import Ragged, nearest, within
from nearkin.index.snapshot import Snapshot
from nearkin.index.validation import check_count, checked_radii
from nearkin.predict.training_set import TrainingSet


def check_mode(mode: object) -> None:
    """Refuse an unknown kind of graph."""
    if mode not in ("connectivity", "distance"):
        raise ValueError(
            'Unsupported mode, must be one of "connectivity", or "distance" '
            f'but got "{mode}" instead'
        )


def _graph(found: Ragged, mode: str, memory: TrainingSet) -> Any:
    values = found.distances if mode == "distance" else np.ones(len(found.ids))
    kind = (
        sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
    )
    return kind(
        (values, found.ids, found.starts), shape=(len(found.starts) - 1, memory.snapshot.next_id)
    )


def checked_k(k: Any, memory: TrainingSet, n_queries: int, leaves_one_out: bool) -> int:
    """Refuse a number of neighbours that the fitted rows cannot supply."""
    count, n_rows = check_count(k, "n_neighbors"), memory.voters.n_rows
    if count + leaves_one_out > n_rows:
        weightless = len(memory.index) - n_rows
        raise ValueError(
            f"Expected n_neighbors {'<' if leaves_one_out else '<='} n_samples_fit, but "
            f"n_neighbors = {k}, n_samples_fit = {n_rows}, n_samples = {n_queries}. Lower "
            "n_neighbors or fit more rows"
            + (f" ({weightless} rows of weight 0 do not count)." if weightless else ".")
        )
    return count


def nearest_others(
    snapshot: Snapshot, rows: Any, own_ids: NDArray[np.int64], k: int
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Give the k nearest rows of fitted rows, other than themselves."""
    distances, ids = nearest(snapshot, rows, k + 1)
    others = ids != own_ids[:, None]
    others[others.all(axis=1), -1] = False
    return distances[others].reshape(-1, k), ids[others].reshape(-1, k)


class KNeighborsMixin(NeighborsBase):
    """Listing the k nearest rows."""

    n_neighbors: int

    def _nearest(
        self, memory: TrainingSet, X: Any, n_neighbors: int | None
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        queries, selves = self._queries(memory, X)
        k = checked_k(
            self.n_neighbors if n_neighbors is None else n_neighbors,
            memory,
            queries.shape[0],
            X is None,
        )
        return (
            nearest(memory.voters, queries, k)
            if selves is None
            else nearest_others(memory.voters, queries, selves.ids, k)
        )

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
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
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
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
        memory = self._fitted()
        check_mode(mode)
        distances, ids = self._nearest(memory, X, n_neighbors)
        starts = np.arange(len(ids) + 1) * ids.shape[1]
        return _graph(Ragged(starts, distances.ravel(), ids.ravel()), mode, memory)


class RadiusNeighborsMixin(NeighborsBase):
    """Listing the rows within a radius."""

    radius: float

    def _within(
        self, memory: TrainingSet, X: Any, radius: ArrayLike | None, sort_results: bool
    ) -> Ragged:
        queries, selves = self._queries(memory, X)
        radii = checked_radii(self.radius if radius is None else radius, queries.shape[0])
        found = within(memory.voters, queries, radii, by_id=not sort_results)
        return found if selves is None else found.keeping(found.ids != selves.ids[found.owners()])

    def radius_neighbors(
        self,
        X: Any = None,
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
        memory = self._fitted()
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self._within(memory, X, radius, sort_results)
        return (
            (found.split(found.distances), found.split(found.ids))
            if return_distance
            else found.split(found.ids)
        )

    def radius_neighbors_graph(
        self,
        X: Any = None,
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
        memory = self._fitted()
        check_mode(mode)
        return _graph(self._within(memory, X, radius, sort_results), mode, memory)
