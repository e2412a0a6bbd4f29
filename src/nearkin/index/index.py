"""The public search index."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from nearkin._utils.arrays import read_only
from nearkin.algorithms.config import (
    SEARCH_PARAM_NAMES,
    TREES,
    SearchParams,
    check_search_params,
    configure,
)
from nearkin.algorithms.devices import why_unusable
from nearkin.algorithms.recall.calibration import recalls
from nearkin.algorithms.recall.target import APPROXIMATE_NAMES
from nearkin.algorithms.rows import keep_columns
from nearkin.index.queries import nearest, within
from nearkin.index.snapshot import Snapshot
from nearkin.index.validation import (
    check_count,
    checked_ids,
    checked_queries,
    checked_radii,
    stored_rows,
)
from nearkin.metrics import make_space
from nearkin.storage.objects import stored


def _configured(X: Any, metric: Any, metric_params: Any, params: SearchParams, copy: bool) -> Any:
    space = make_space(metric, metric_params)
    check_search_params(params, space, sparse.issparse(X))
    space.read_columns(X)
    return configure(space, params, stored_rows(X, "X", space, params.n_jobs, copy))


@stored
class Index:
    """Nearest-neighbour search, exact by default, over rows which can be added and removed.

    Searches may run on many threads at once, and during an edit: each sees the rows as they were
    before it or after it.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_columns)
        The rows to search. Row ``i`` gets the id ``i``.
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
        config, rows = _configured(X, metric, metric_params, params, copy)
        if config.is_precomputed and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                f"Precomputed matrix must be square. Input is a {rows.shape[0]}x{rows.shape[1]} "
                "matrix."
            )
        self._start(Snapshot(config).added(rows, np.arange(rows.shape[0])))

    def _start(self, snapshot: Snapshot) -> None:
        self._snapshot, self._editing = snapshot, threading.Lock()

    def __len__(self) -> int:
        return self._snapshot.n_rows

    def __repr__(self) -> str:
        config = self._snapshot.config
        return (
            f"<Index of {len(self)} x {config.empty_rows.shape[1]}, metric={config.space.name!r}, "
            f"algorithm={self.algorithm!r}>"
        )

    @property
    def algorithm(self) -> str:
        """The algorithm that searches most of the rows; never ``"auto"``."""
        segments = self._snapshot.segments
        return (
            max(segments, key=lambda segment: segment.n_live).algorithm.name
            if segments
            else "brute"
        )

    @property
    def ids(self) -> NDArray[np.int64]:
        """The ids of the rows, ascending."""
        return self._snapshot.ids()

    @property
    def metric_params(self) -> dict[str, Any]:
        """The metric's parameters, with those estimated from the first rows."""
        parameters = self._snapshot.config.space.parameters
        return {
            key: value.copy() if isinstance(value, np.ndarray | list) else value
            for key, value in parameters.items()
        }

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
        return nearest(*self._asked(Q, k, allow))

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
        asked = self._asked(Q, k, allow)
        if not asked[1].shape[0]:
            raise ValueError("Q has no rows to measure the recall on.")
        return float(recalls(nearest(*asked)[0], nearest(*asked, is_exact=True)[0][:, -1]).mean())

    def _asked(self, Q: Any, k: int, allow: ArrayLike | None) -> tuple[Snapshot, Any, int]:
        snapshot, queries = self._allowing(allow), self._checked(Q, "Q")
        if check_count(k, "k") > snapshot.n_rows:
            which = "in the index" if allow is None else "allowed"
            raise ValueError(
                f"k={k} is more than the {snapshot.n_rows} rows {which}; lower k or add rows."
            )
        return snapshot, queries, int(k)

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
        snapshot, queries = self._allowing(allow), self._checked(Q, "Q")
        found = within(snapshot, queries, checked_radii(radius, queries.shape[0]), by_id=False)
        return found.split(found.distances), found.split(found.ids)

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
        return self._add_checked(self._checked_rows(rows, "rows"))

    def _checked_rows(self, rows: Any, name: str, owner: str = "Index") -> Any:
        config = self._snapshot.config
        if config.is_precomputed:
            raise ValueError(
                "Rows cannot be added under metric='precomputed'; fit again on the larger matrix."
            )
        return read_only(
            self._conformed(
                stored_rows(rows, name, config.space, config.settings.n_jobs), name, owner
            )
        )

    def _add_checked(self, rows: Any) -> NDArray[np.int64]:
        with self._editing:
            ids = np.arange(self._snapshot.next_id, self._snapshot.next_id + rows.shape[0])
            self._snapshot = self._snapshot.added(rows, ids.copy())
        return ids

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
        checked = checked_ids(ids, "ids")
        with self._editing:
            self._snapshot = self._snapshot.removed(checked)

    def _allowing(self, allow: Any) -> Snapshot:
        snapshot = self._snapshot
        if allow is None:
            return snapshot
        if np.asarray(allow).dtype == bool:
            if np.shape(allow) != (snapshot.next_id,):
                raise ValueError(
                    f"A mask for allow needs an entry for each of the {snapshot.next_id} ids given "
                    f"out so far; got shape {np.shape(allow)}."
                )
            allow = np.flatnonzero(allow)
        return snapshot.restricted(checked_ids(allow, "allow"))

    def _checked(self, queries: Any, name: str, owner: str = "Index") -> Any:
        config = self._snapshot.config
        return self._conformed(
            checked_queries(queries, name, config.space, config.settings.n_jobs), name, owner
        )

    def _conformed(self, matrix: Any, name: str, owner: str = "Index") -> Any:
        """Give checked rows the width and the storage of the index's own."""
        config = self._snapshot.config
        if matrix.shape[1] != config.empty_rows.shape[1]:
            raise ValueError(
                f"{name} has {matrix.shape[1]} features, but {owner} is expecting "
                f"{config.empty_rows.shape[1]} features as input."
            )
        is_dense = isinstance(matrix, np.ndarray)
        if is_dense == isinstance(config.empty_rows, np.ndarray) or config.is_precomputed:
            return matrix
        if is_dense:
            return sparse.csr_array(
                matrix.astype(np.result_type(matrix.dtype, np.float32), copy=False)
            )
        if config.algorithm in TREES:
            raise ValueError(
                f"{config.algorithm} does not work with sparse matrices; pass {name}.toarray(), "
                "or use 'auto'."
            )
        return matrix.toarray()

    def __copy__(self) -> "Index":
        twin = object.__new__(type(self))
        twin._start(self._snapshot)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Exact structures depend on the CPU and are quickly made again, so they are left out.
        with self._editing:
            self._snapshot = snapshot = self._snapshot.compacted()
        config = snapshot.config
        space, algorithm, goal, (_, n_jobs, seed), device = (
            config.space,
            config.algorithm,
            config.goal,
            config.settings,
            config.device,
        )
        segments = [(segment.n_live, segment.state()) for segment in snapshot.segments]
        rows, ids = snapshot.rows(), snapshot.ids()
        if snapshot.config.is_precomputed and len(ids) < snapshot.next_id:
            rows = keep_columns(rows, ids)
        return {
            "rows": rows,
            "ids": ids,
            "next_id": snapshot.next_id,
            "metric": space.name,
            "metric_params": space.parameters,
            "spellings": {
                key: space.spellings[key]
                for key in np.intersect1d(list(space.spellings), rows).tolist()
            }
            if space.spellings
            else {},
            "algorithm": algorithm,
            "recall": goal.recall,
            "algorithm_params": goal.parameters,
            "segments": segments
            if device == "cpu" and goal.recall < 1 and algorithm in ("auto", *APPROXIMATE_NAMES)
            else None,
            "n_jobs": n_jobs,
            "random_state": seed,
            "device": device,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A file opens anywhere, and the answers are the same without the GPU.
        device = (
            "cpu" if state["device"] == "cpu" or why_unusable(state["device"]) else state["device"]
        )
        params = SearchParams(
            **{name: state[name] for name in SEARCH_PARAM_NAMES} | {"device": device}
        )
        config, rows = _configured(
            state["rows"], state["metric"], state["metric_params"], params, False
        )
        ids, next_id = checked_ids(state["ids"], "ids"), int(state["next_id"])
        if (
            not np.array_equal(ids, state["ids"])
            or len(ids) != rows.shape[0]
            or ids.min(initial=0) < 0
            or ids.max(initial=-1) >= next_id
        ):
            raise ValueError("The stored ids do not fit the stored rows.")
        if config.is_precomputed and next_id != rows.shape[1]:
            raise ValueError("The stored ids do not fit the stored distances.")
        config.space.spellings.update(state["spellings"])
        empty, segments = Snapshot(config), state["segments"]
        snapshot = (
            empty.added(rows, ids) if segments is None else empty.restored(rows, ids, segments)
        )
        self._start(replace(snapshot, next_id=next_id))
