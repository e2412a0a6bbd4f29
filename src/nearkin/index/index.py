"""The public search index."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import CheckedRows, RowsLike, check_count
from nearkin._utils.progress import as_job
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.config import SearchParams
from nearkin.algorithms.recall.calibration import recall_by_query
from nearkin.index.core.frozen import FrozenIndex, IdList
from nearkin.index.filters.base import Filter
from nearkin.index.filters.parse import make_filter
from nearkin.index.labels.keys import (
    check_no_repeats,
    checked_keys,
    checked_labels,
    checked_own_ids,
    is_one_key,
)
from nearkin.index.labels.labeled import LabeledIndex
from nearkin.index.search.prepared import bufferable
from nearkin.index.search.radius import RadiusResult, Ragged
from nearkin.index.validation import (
    as_matrix,
    as_series_matrix,
    checked_column_names,
    checked_radii,
    column_names,
    select_columns,
    select_steps,
)
from nearkin.storage.objects import stored


@stored
class Index:
    """Nearest-neighbour search, exact by default, over rows which can be added and removed.

    Searches may run on many threads at once, and during an edit: each sees the rows as they were
    before it or after it.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
        The rows to search. Rows of float16, int8 or uint8 stay that small. If it is a data frame,
        the columns of later data frames are matched by name.
    metric : str or callable, default="euclidean"
        Any name that scikit-learn's neighbours accept, ``"gower"``, ``"inner_product"``
        (whose distance is minus the product), ``"dtw"`` for time series of any lengths, or a
        function of two rows.
    metric_params : dict, optional
        The metric's parameters, such as ``{"p": 3}`` for ``"minkowski"``,
        ``{"window": 0.1}`` for ``"dtw"``, or ``{"packed": True}`` for ``"hamming"`` or
        ``"jaccard"`` on packed bits or 64-bit hashes.
    algorithm : str, default="auto"
        The exact ``"brute"``, ``"va_file"``, ``"kd_tree"``, ``"ball_tree"`` and ``"inverted"`` all
        give the same distances and ids. ``"graph"`` and ``"lsh"`` need a `recall` below 1.
    recall : float, default=1.0
        The share of the true neighbours to find, on average. Below 1, the index checks some of the
        queries against exact search, and does the least work that reaches it. Reported distances
        are always the true ones.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, default=0
        Seeds the samples that tune the search. It does not affect exact answers.
    copy : bool, default=True
        With False, a C-contiguous array of floats or bytes is used in place, and must not change.
        If it is memory-mapped, it stays on disk.
    device : str, default="cpu"
        ``"cuda"`` searches exactly on a GPU, under Euclidean or cosine distance.
    ids : array-like of int or of str, of shape (n_rows,), optional
        The rows' own ids, which must all differ. By default, row ``i`` gets the id ``i``.
    tags : array-like of int or of str, of shape (n_rows,), optional
        A tag for each row, such as its shop or its language, to which a query can be confined.
    memory : int or str, optional
        What the index may hold besides its rows, in bytes or as a text such as ``"320MB"``. It
        chooses the fastest structure that fits, and refuses a budget that none does.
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
        X: RowsLike,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        n_jobs: int | None = None,
        random_state: int = 0,
        copy: bool = True,
        device: str = "cpu",
        *,
        ids: ArrayLike | None = None,
        tags: ArrayLike | None = None,
        memory: float | str | None = None,
        algorithm_params: Mapping[str, int] | None = None,
    ) -> None:
        params = SearchParams(
            algorithm=algorithm,
            recall=recall,
            memory=memory,
            algorithm_params=algorithm_params,
            n_jobs=n_jobs,
            random_state=random_state,
            device=device,
        )
        frozen = FrozenIndex.build(X, metric, metric_params, params, copy)
        labeled = LabeledIndex.of(frozen, *checked_labels(ids, tags, frozen.n_rows))
        self._start(labeled, None if frozen.is_precomputed else column_names(X))

    def _start(self, labeled: LabeledIndex, names: list[str] | None) -> None:
        self._column_names = names
        # Only an edit replaces this attribute, under `_edit_lock`. A search reads it once, and so
        # needs no lock. Nothing else in an `Index` changes.
        self._labeled = labeled
        self._edit_lock = ProcessLock()

    @property
    def _frozen(self) -> FrozenIndex:
        return self._labeled.frozen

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
    def ids(self) -> NDArray[Any]:
        """The ids of the rows, in the order in which those were first added."""
        labeled = self._labeled
        return labeled.user_ids(labeled.frozen.ids())

    @property
    def metric_params(self) -> dict[str, Any]:
        """The metric's parameters, with those estimated from the first rows."""
        return self._frozen.metric_params()

    def search(
        self, Q: RowsLike, k: int, allow: Any = None, *, tags: Any = None, ragged: bool = False
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Find the `k` nearest rows of each query.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_columns) or (n_columns,)
            The queries. One query of one dimension gives results of one dimension.
        k : int
            The number of neighbours.
        allow : array-like or sparse matrix, optional
            The only rows to consider: their ids, a boolean mask, or a boolean or sparse matrix with
            a mask for each query. A mask has an entry for every id given out so far or, if the rows
            have their own ids, for each of `ids`.
        tags : int, str or array-like of shape (n_queries,), optional
            Search among the rows of one tag, or each query among those of its own.
        ragged : bool, default=False
            Give up to `k` rows, in an array for each query. Otherwise too few rows are an error.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, k)
        ids : ndarray of shape (n_queries, k)
            Each row of the two is sorted by distance, and then by the order in which the rows were
            first added.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.Index([[0], [1], [2], [3]]).search([[0]], k=1, allow=[2, 3])
        (array([[2.]]), array([[2]]))
        >>> index = nk.Index([[0, 0], [3, 4], [6, 8]], ids=["a", "b", "c"], tags=[7, 9, 9])
        >>> index.search([0, 0], k=5, tags=9, ragged=True)
        (array([ 5., 10.]), array(['b', 'c'], dtype=object))
        """
        labeled, allowed = self._labeled, None
        frozen = labeled.frozen
        is_one_row = type(Q) is np.ndarray and Q.ndim == 1
        small = bufferable(Q[None] if is_one_row else Q, frozen.buffer_width, frozen.is_sparse)
        if small is not None and type(k) is int and not ragged:
            if allow is not None or tags is not None:
                allowed = make_filter(labeled, small.shape[0], allow, tags)
            if found := (allowed or frozen).try_nearest(small, k):
                distances, ids = found
                if labeled.own_ids is not None:
                    ids = labeled.own_ids.keys_of(ids)
                return (distances[0], ids[0]) if is_one_row else (distances, ids)
        queries, is_one_row = self._checked_queries(labeled, Q)
        allowed = allowed or make_filter(labeled, queries.shape[0], allow, tags)
        distances, ids = _nearest(labeled, allowed, queries, k, ragged)
        return (distances[0], ids[0]) if is_one_row else (distances, ids)

    def within(
        self, Q: RowsLike, radius: ArrayLike, allow: Any = None, *, tags: Any = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Find the rows at `radius` or less from each query.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_columns) or (n_columns,)
            The queries. One query of one dimension gives its two arrays directly.
        radius : float or array-like of shape (n_queries,)
            A row at exactly this distance is included.
        allow, tags
            As in `search`.

        Returns
        -------
        distances, ids : ndarray of shape (n_queries,)
            Each holds an array for every query, sorted as in `search`.

        Examples
        --------
        >>> import nearkin as nk
        >>> distances, ids = nk.Index([[0], [1], [2], [3]]).within([[2.25]], radius=1)
        >>> distances[0], ids[0]
        (array([0.25, 0.75]), array([2, 3]))
        """
        labeled = self._labeled
        queries, is_one_row = self._checked_queries(labeled, Q)
        allowed = make_filter(labeled, queries.shape[0], allow, tags)
        radii = checked_radii(radius, queries.shape[0], labeled.frozen.space.is_distance)
        distances, ids = allowed.within(queries, radii).arrays(labeled.user_ids)
        return (distances[0], ids[0]) if is_one_row else (distances, ids)

    def measure_recall(self, Q: RowsLike, k: int, allow: Any = None, *, tags: Any = None) -> float:
        """Give the share of `search`'s results that an exact search agrees with.

        A row that ties with the true k-th counts as right.

        Parameters
        ----------
        Q, k, allow, tags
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
        labeled = self._labeled
        queries, _ = self._checked_queries(labeled, Q)
        if not queries.shape[0]:
            raise ValueError("Q has no rows to measure the recall on.")

        def distances(searched: LabeledIndex) -> NDArray[Any]:
            allowed = make_filter(searched, queries.shape[0], allow, tags)
            return _nearest(searched, allowed, queries, k, is_ragged=False)[0]

        found, exact = map(distances, (labeled, labeled.with_frozen(labeled.frozen.exactly())))
        return float(recall_by_query(found, exact[:, -1]).mean())

    def calibrate(self, Q: RowsLike, k: int | None = None) -> Self:
        """Tune an approximate search for queries like these, before the real ones come.

        This finds the effort factor at which they reach the recall. The factor is saved with the
        index, and the queries are not. On an exact index it does nothing.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_columns)
            A thousand queries are enough, and up to 2,048 are used.
        k : int, optional
            The number of neighbours that will be asked for; by default, 1, 10 and 100.

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np
        >>> import nearkin as nk
        >>> rows = np.random.default_rng(0).normal(size=(6000, 16))
        >>> index = nk.Index(rows[1000:], algorithm="graph", recall=0.9)
        >>> index.calibrate(rows[:500] + 2, k=10).measure_recall(rows[500:1000] + 2, k=10) > 0.89
        True
        """
        queries, _ = self._checked_queries(self._labeled, Q)
        if not queries.shape[0]:
            raise ValueError("Q has no rows to calibrate on.")
        all_k = (1, 10, 100) if k is None else (check_count(k, "k"),)
        with self._edit_lock():
            frozen = self._frozen
            calibrated = frozen.calibrated(queries, [one for one in all_k if one <= frozen.n_rows])
            self._labeled = self._labeled.with_frozen(calibrated)
        return self

    def _as_matrix(self, frozen: FrozenIndex, data: RowsLike) -> tuple[RowsLike, bool]:
        """Give rows with the index's columns, and tell whether `data` was a single row."""
        if frozen.space.is_series:
            matrix, is_one_row = as_series_matrix(data)
            return select_steps(matrix, self._column_names), is_one_row
        matrix, is_one_row = as_matrix(data, frozen.space.row_shape(frozen.n_features))
        return select_columns(matrix, self._column_names), is_one_row

    def _checked_queries(self, labeled: LabeledIndex, Q: RowsLike) -> tuple[CheckedRows, bool]:
        matrix, is_one_row = self._as_matrix(labeled.frozen, Q)
        return labeled.frozen.validate(matrix, "Q"), is_one_row

    def _checked_rows(self, rows: RowsLike) -> CheckedRows:
        frozen = self._labeled.frozen
        is_matrix = type(rows) is np.ndarray and rows.ndim == 2 and not frozen.space.is_series
        return frozen.validate_new_rows(
            rows if is_matrix else self._as_matrix(frozen, rows)[0], "rows"
        )

    def get(self, ids: Any) -> CheckedRows:
        """Give a copy of some rows.

        Parameters
        ----------
        ids : int, str, or array-like of those
            One id gives one row, of one dimension.

        Returns
        -------
        ndarray or sparse matrix of shape (n_ids, n_columns)
            In the dtype in which the rows are stored.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.Index([[0, 1], [2, 3]], ids=["a", "b"]).get(["b"])
        array([[2., 3.]])
        """
        labeled = self._labeled
        found = np.array(labeled.look_up(checked_keys(ids, "ids")), np.int64)
        ascending, positions = np.unique(found, return_inverse=True)
        rows = labeled.frozen.space.as_given(labeled.frozen.stored_rows_of(ascending)[positions])
        return rows[0] if is_one_key(ids) else rows

    def add(self, rows: RowsLike, *, ids: Any = None, tags: Any = None) -> NDArray[Any]:
        """Add rows.

        Parameters
        ----------
        rows : array-like, data frame or sparse matrix of shape (n_new, n_columns)
            The new rows, which are copied.
        ids, tags : array-like of shape (n_new,), optional
            Needed if the index was built with them. Otherwise, rows get ids that were never used.

        Returns
        -------
        ndarray of shape (n_new,)
            Their ids.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.Index([[0], [1]]).add([[5], [6]])
        array([2, 3])
        """
        checked = self._checked_rows(rows)
        keys, tag_keys = checked_labels(ids, tags, checked.shape[0])
        with self._edit_lock():
            known = self._labeled
            self._labeled = edited = known.added(checked, keys, tag_keys)
        if keys is not None and edited.own_ids is not None:
            return keys.astype(edited.own_ids.table.columns[0].dtype)
        return np.arange(known.frozen.next_id, edited.frozen.next_id)

    def update(self, ids: Any, rows: RowsLike) -> None:
        """Replace rows. Each keeps its id, its tag, and its place in the order of ties.

        Parameters
        ----------
        ids : int, str, or array-like of those
            If one is repeated or not in the index, nothing is replaced.
        rows : array-like, data frame or sparse matrix of shape (n_ids, n_columns)
            The new rows, which are copied.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.Index([[0], [1]], ids=["a", "b"])
        >>> index.update(["b"], [[9]])
        >>> index.search([[8]], k=1)
        (array([[1.]]), array([['b']], dtype=object))
        """
        checked = self._checked_rows(rows)
        keys = checked_own_ids([] if ids is None else ids, checked.shape[0])
        with self._edit_lock():
            self._labeled.look_up(keys)
            self._labeled = self._labeled.upserted(keys, checked, None)

    def upsert(self, ids: Any, rows: RowsLike, tags: Any = None) -> None:
        """Add or replace rows, as one edit. A replaced row keeps its place in the order of ties.

        Parameters
        ----------
        ids : int, str, or array-like of those
            An id that is in the index has its row replaced, and any other is added. Only an index
            with your own ids can take new ones.
        rows : array-like, data frame or sparse matrix of shape (n_ids, n_columns)
            The new rows, which are copied.
        tags : array-like of shape (n_ids,), optional
            The rows' tags. Without them, a replaced row keeps its tag. They are needed if the index
            has tags and any id is new.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.Index([[0], [1]], ids=["a", "b"])
        >>> index.upsert(["b", "c"], [[9], [5]])
        >>> index.search([[8]], k=2)
        (array([[1., 3.]]), array([['b', 'c']], dtype=object))
        """
        checked = self._checked_rows(rows)
        keys, tag_keys = checked_labels([] if ids is None else ids, tags, checked.shape[0])
        assert keys is not None
        with self._edit_lock():
            self._labeled = self._labeled.upserted(keys, checked, tag_keys)

    def remove(self, ids: Any) -> None:
        """Remove rows. The other rows keep their ids.

        Parameters
        ----------
        ids : int, str, or array-like of those
            The ids to remove. If one is not in the index, nothing is removed.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.Index([[0], [1], [2]])
        >>> index.remove([0])
        >>> index.search([[0]], k=1)
        (array([[1.]]), array([[1]]))
        """
        with self._edit_lock():
            labeled = self._labeled
            if labeled.own_ids is None:
                found: IdList = labeled.frozen.validate_ids(ids, "ids")
                labeled.frozen.check_holds(found)
            else:
                keys = checked_keys(list(ids) if isinstance(ids, set | frozenset) else ids, "ids")
                check_no_repeats(keys)
                found = sorted(labeled.look_up(keys))
            self._labeled = labeled.removed(found)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate._start(self._labeled.forked(), self._column_names)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return self._labeled.state() | {"column_names": self._column_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        labeled = LabeledIndex.from_state(state)
        space = labeled.frozen.space
        n_columns = math.prod(space.row_shape(labeled.frozen.n_features))
        names = checked_column_names(state["column_names"], n_columns, space.is_series)
        self._start(labeled, names)


@as_job("Searching")
def _nearest(
    labeled: LabeledIndex, allowed: Filter, queries: CheckedRows, k: int, is_ragged: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Give the result of `Index.search` for checked queries."""
    k = check_count(k, "k")
    if not is_ragged:
        allowed.check_enough_rows(k)
        distances, ids = allowed.nearest(queries, k)
        return distances, labeled.user_ids(ids)
    found = [(np.arange(queries.shape[0]), _nearest_up_to(allowed, queries, k))]
    return RadiusResult.of(queries.shape[0], found).arrays(labeled.user_ids)


def _nearest_up_to(allowed: Filter, queries: CheckedRows, k: int) -> Ragged:
    counts = allowed.counts(queries.shape[0])
    k = min(k, int(counts.max(initial=1)))
    distances, ids = allowed.nearest(queries, k)
    is_row = np.arange(k) < counts[:, None]
    starts = np.concatenate([[0], np.cumsum(np.minimum(counts, k))])
    return Ragged(starts, distances[is_row], ids[is_row])


@as_job("Searching")
def search_flat(index: Index, Q: RowsLike, k: int, allow: Any = None, tags: Any = None) -> Ragged:
    """Do what `Index.search` does with ``ragged=True``, but make no array for each query."""
    labeled = index._labeled
    queries, _ = index._checked_queries(labeled, Q)
    found = _nearest_up_to(make_filter(labeled, queries.shape[0], allow, tags), queries, k)
    return found._replace(ids=labeled.user_ids(found.ids))


def freeze(index: Index) -> FrozenIndex:
    """Give an index's rows as they are now."""
    return index._frozen


def column_names_of(index: Index) -> list[str] | None:
    """Give the names of the columns that an index was built on, if they had any."""
    return index._column_names


def unfreeze(frozen: FrozenIndex, names: list[str] | None = None) -> Index:
    """Give an `Index` that starts with the rows of `frozen`, whose columns may have `names`."""
    index = object.__new__(Index)
    index._start(LabeledIndex(frozen), names)
    return index
