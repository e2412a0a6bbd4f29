"""The public search index."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin.algorithms.config import SearchParams
from nearkin.algorithms.recall.calibration import recall_by_query
from nearkin.index.column_names import checked_column_names, column_names, select_columns
from nearkin.index.frozen import FrozenIndex
from nearkin.index.validation import check_count, checked_radii
from nearkin.storage.objects import stored


@stored
class Index:
    """Nearest-neighbour search, exact by default, over rows which can be added and removed.

    Searches may run on many threads at once, and during an edit: each sees the rows as they were
    before it or after it.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
        The rows to search. Row ``i`` gets the id ``i``. If it is a data frame, the columns of later
        data frames are matched by name.
    metric : str or callable, default="euclidean"
        Any name that scikit-learn's neighbours accept, ``"gower"``, or a function of two rows.
    metric_params : dict, optional
        The metric's parameters, such as ``{"p": 3}`` for ``"minkowski"``.
    algorithm : str, default="auto"
        The exact ``"brute"``, ``"va_file"``, ``"kd_tree"``, ``"ball_tree"`` and ``"inverted"`` all
        give the same distances and ids. ``"graph"`` and ``"lsh"`` need a `recall` below 1.
    recall : float, default=1.0
        The share of the true neighbours to find, on average. Below 1, the index measures itself
        and does the least work that reaches it. Reported distances are always the true ones.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, default=0
        Seeds the samples that tune the search. It does not affect exact answers.
    copy : bool, default=True
        With False, a C-contiguous float array is used in place, and must not change afterwards.
        If it is memory-mapped, only its byte codes are kept in memory.
    device : str, default="cpu"
        ``"cuda"`` searches exactly on a GPU, under Euclidean or cosine distance.
    algorithm_params : dict, optional
        For experts: ``M`` and ``ef`` of ``"graph"``, or ``tables``, ``hashes``, ``nprobe`` and
        ``ef`` of ``"lsh"``. Giving ``ef`` replaces the calibration.

    Examples
    --------
    >>> import nearkin as nk
    >>> index = nk.Index([[0, 0], [3, 4], [6, 8]])
    >>> index.search([[3, 0]], k=2)
    (array([[3., 4.]]), array([[0, 1]]))
    >>> len(index), index.algorithm
    (3, 'brute')
    """

    def __init__(
        self,
        X: Any,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        n_jobs: int | None = None,
        random_state: int = 0,
        copy: bool = True,
        device: str = "cpu",
        *,
        algorithm_params: Mapping[str, int] | None = None,
    ) -> None:
        params = SearchParams(
            algorithm=algorithm,
            recall=recall,
            algorithm_params=algorithm_params,
            n_jobs=n_jobs,
            random_state=random_state,
            device=device,
        )
        frozen = FrozenIndex.build(X, metric, metric_params, params, copy)
        self._start(frozen, None if frozen.is_precomputed else column_names(X))

    def _start(self, frozen: FrozenIndex, names: list[str] | None) -> None:
        self._column_names = names
        # An edit replaces this attribute, and a search reads it once, so searches need no lock.
        self._frozen = frozen
        self._edit_lock = threading.Lock()

    def __len__(self) -> int:
        return self._frozen.n_rows

    def __repr__(self) -> str:
        frozen = self._frozen
        return (
            f"<Index of {frozen.n_rows} x {frozen.n_features}, metric={frozen.space.name!r}, "
            f"algorithm={frozen.algorithm!r}>"
        )

    @property
    def algorithm(self) -> str:
        """The algorithm that searches most of the rows; never ``"auto"``."""
        return self._frozen.algorithm

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return self._frozen.n_features

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are stored as a sparse matrix."""
        return self._frozen.is_sparse

    @property
    def ids(self) -> NDArray[np.int64]:
        """The ids of the rows, ascending."""
        return self._frozen.ids()

    @property
    def metric_params(self) -> dict[str, Any]:
        """The metric's parameters, with those estimated from the first rows."""
        return self._frozen.metric_params()

    def search(
        self, Q: Any, k: int, allow: ArrayLike | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Find the `k` nearest rows of each query.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_columns)
            The queries.
        k : int
            The number of neighbours, up to the number of rows.
        allow : array-like of int or of bool, optional
            The only ids to consider, or a mask with an entry for every id given out so far.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, k)
        ids : ndarray of int64, of shape (n_queries, k)
            Each row of the two is sorted by distance, and then by id.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.Index([[0], [1], [2], [3]]).search([[0]], k=1, allow=[2, 3])
        (array([[2.]]), array([[2]]))
        """
        if allow is None and (found := self._frozen.nearest_if_plain(Q, k)) is not None:
            return found
        frozen, queries = self._checked_search(Q, k, allow)
        return frozen.nearest(queries, int(k))

    def measure_recall(self, Q: Any, k: int, allow: ArrayLike | None = None) -> float:
        """Give the share of `search`'s results that an exact search agrees with.

        A row that ties with the true k-th counts as right.

        Parameters
        ----------
        Q, k, allow
            As in `search`. A thousand queries like your real ones are enough.

        Returns
        -------
        float

        Examples
        --------
        >>> import numpy as np
        >>> import nearkin as nk
        >>> rows = np.random.default_rng(0).normal(size=(5200, 16))
        >>> index = nk.Index(rows[200:], algorithm="graph", recall=0.9)
        >>> index.measure_recall(rows[:200], k=10) > 0.88
        True
        """
        frozen, queries = self._checked_search(Q, k, allow)
        if not queries.shape[0]:
            raise ValueError("Q has no rows to measure the recall on.")
        found, _ = frozen.nearest(queries, int(k))
        exact, _ = frozen.nearest(queries, int(k), is_exact=True)
        return float(recall_by_query(found, exact[:, -1]).mean())

    def _checked_search(self, Q: Any, k: int, allow: ArrayLike | None) -> tuple[FrozenIndex, Any]:
        """Give the allowed rows and the checked queries, if there are k such rows."""
        frozen = self._allowed(allow)
        queries = frozen.validate(select_columns(Q, self._column_names), "Q")
        if check_count(k, "k") > frozen.n_rows:
            which = "in the index" if allow is None else "allowed"
            raise ValueError(
                f"k={k} is more than the {frozen.n_rows} rows {which}; lower k or add rows."
            )
        return frozen, queries

    def within(
        self, Q: Any, radius: ArrayLike, allow: ArrayLike | None = None
    ) -> tuple[NDArray[np.object_], NDArray[np.object_]]:
        """Find the rows at `radius` or less from each query.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_columns)
            The queries.
        radius : float or array-like of shape (n_queries,)
            A row at exactly this distance is included.
        allow : array-like of int or of bool, optional
            As in `search`.

        Returns
        -------
        distances, ids : ndarray of shape (n_queries,)
            Each holds an array for every query, sorted by distance and then by id.

        Examples
        --------
        >>> import nearkin as nk
        >>> distances, ids = nk.Index([[0], [1], [2], [3]]).within([[2.25]], radius=1)
        >>> distances[0], ids[0]
        (array([0.25, 0.75]), array([2, 3]))
        """
        frozen = self._allowed(allow)
        queries = frozen.validate(select_columns(Q, self._column_names), "Q")
        found = frozen.within(
            queries, checked_radii(radius, queries.shape[0], frozen.space.is_distance)
        )
        return found.distances(), found.ids()

    def add(self, rows: Any) -> NDArray[np.int64]:
        """Add rows, under ids that have never been used.

        Parameters
        ----------
        rows : array-like, data frame or sparse matrix of shape (n_new, n_columns)
            The new rows, which are copied.

        Returns
        -------
        ndarray of int64, of shape (n_new,)
            Their ids.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.Index([[0], [1]]).add([[5], [6]])
        array([2, 3])
        """
        checked = self._frozen.validate_new_rows(select_columns(rows, self._column_names), "rows")
        with self._edit_lock:
            first_id = self._frozen.next_id
            self._frozen = self._frozen.added(checked)
        return np.arange(first_id, first_id + checked.shape[0])

    def remove(self, ids: ArrayLike) -> None:
        """Remove rows. The other rows keep their ids.

        Parameters
        ----------
        ids : int or array-like of int
            The ids to remove. If one is not in the index, nothing is removed.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.Index([[0], [1], [2]])
        >>> index.remove([0])
        >>> index.search([[0]], k=1)
        (array([[1.]]), array([[1]]))
        """
        checked = self._frozen.validate_ids(ids, "ids")
        with self._edit_lock:
            self._frozen = self._frozen.removed(checked)

    def _allowed(self, allow: Any) -> FrozenIndex:
        frozen = self._frozen
        if allow is None:
            return frozen
        if np.asarray(allow).dtype == bool:
            if np.shape(allow) != (frozen.next_id,):
                raise ValueError(
                    f"A mask for allow needs an entry for each of the {frozen.next_id} ids given "
                    f"out so far; got shape {np.shape(allow)}."
                )
            allow = np.flatnonzero(allow)
        return frozen.restricted(frozen.validate_ids(allow, "allow"))

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate._start(self._frozen, self._column_names)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return self._frozen.state() | {"column_names": self._column_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        frozen = FrozenIndex.from_state(state)
        self._start(frozen, checked_column_names(state["column_names"], frozen.n_features))


def freeze(index: Index) -> FrozenIndex:
    """Give an index's rows as they are now."""
    return index._frozen


def unfreeze(frozen: FrozenIndex) -> Index:
    """Give an `Index` that starts with the rows of `frozen`."""
    index = object.__new__(Index)
    index._start(frozen, None)
    return index
