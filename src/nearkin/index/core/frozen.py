"""An index that never changes. Everything outside this package searches through it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import (
    CheckedRows,
    DenseRows,
    Floats,
    Ids,
    Positions,
    RowsLike,
    check_n_features,
    read_only,
    stored_dtype,
)
from nearkin._utils.threads import cached_property
from nearkin.algorithms.base import Step
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.config import IndexConfig, SearchParams, check_search_params, configure
from nearkin.algorithms.recall.calibration import EXACT_EFFORT_FACTOR
from nearkin.index.core.duplicates import DuplicateSets
from nearkin.index.core.edits import (
    MAX_SMALL_EDIT,
    MIN_JOURNAL_ROWS,
    Journal,
    Merge,
    applied_at_once,
)
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.core.stored import restored, search_params, state_of
from nearkin.index.search.monitored import MonitoredSearches, Monitors
from nearkin.index.search.nearest import nearest, without_own_rows
from nearkin.index.search.prepared import PreparedCalls, bufferable
from nearkin.index.search.radius import RadiusResult, suits_solo
from nearkin.index.search.searches import Searches, neighborhood_steps, radius_steps
from nearkin.index.search.ties import (
    LeaveOneOutIds,
    Neighborhoods,
    nearest_neighborhoods,
    radius_neighborhoods,
)
from nearkin.index.validation import checked_ids, checked_queries, like_stored, stored_rows
from nearkin.metrics import make_space
from nearkin.metrics.base import Queries
from nearkin.metrics.padded_series import padded_to

Result = TypeVar("Result")
IdList = Ids | Sequence[int]  # For a few ids, a list is quicker than an array.

_MAX_VIEW_QUERIES = 256  # A longer search is likely to meet an edit, and can afford a snapshot.


class FrozenIndex:
    """Rows under ascending ids. An edit gives a new index, which shares most of its storage.

    The search methods trust their arguments: queries come from `validate`, and k is in range.

    Any thread may use it, and its rows never change. Only its caches of prepared searches and its
    recall monitors do, and those guard themselves. No module outside this package reads
    `_snapshot`.

    After a small edit it is a version of a `Journal`. Small searches then run on the journal's view
    while that shows this version, and `_snapshot` is made only if something else needs it.
    """

    # Each is told of every new index. Only `nearkin compile` adds one, while nothing else runs.
    listeners: ClassVar[list[Callable[["FrozenIndex"], None]]] = []

    _journal: Journal | None = None
    _version = 0
    _small_searches: Searches  # Those of the journal's view, or else `_searches`.

    def __init__(
        self, snapshot: Snapshot, monitors: Monitors | None = None, merge: Merge | None = None
    ) -> None:
        self._set_up(snapshot.config, snapshot.n_rows, snapshot.next_id, monitors)
        self._snapshot, self._merge = snapshot, merge
        self._small_searches = self._searches = _searches_of(snapshot, monitors)
        for listener in self.listeners:
            listener(self)

    def _set_up(
        self, config: IndexConfig, n_rows: int, next_id: int, monitors: Monitors | None
    ) -> None:
        self._config = config
        self.space = config.space
        self.n_features = config.n_features
        self.buffer_width = config.buffer_width
        self.is_sparse = config.is_sparse
        self.n_rows = n_rows
        self.next_id = next_id  # The lowest id that has never been used.
        self._monitors = monitors  # None if the recall is not checked on the queries.

    @cached_property
    def _snapshot(self) -> Snapshot:
        assert self._journal is not None
        return self._journal.snapshot(self._version)

    @cached_property
    def _searches(self) -> Searches:
        return _searches_of(self._snapshot, self._monitors)

    @property
    def params(self) -> SearchParams:
        """How the index searches."""
        return self._config.params

    @property
    def is_precomputed(self) -> bool:
        """Whether the rows are distances."""
        return self._config.is_precomputed

    @property
    def has_budget(self) -> bool:
        """Whether `memory` limits what the index may hold."""
        return self._config.has_budget

    @property
    def is_newest(self) -> bool:
        """Whether the steps of small searches find this index's rows, and not a later edit's."""
        return self._journal is None or self._version in self._journal.newest

    @property
    def is_journaled(self) -> bool:
        """Whether the last edit was a small one, so that prepared calls may outlast the next."""
        return self._journal is not None

    def shares_steps_with(self, other: "FrozenIndex") -> bool:
        """Tell whether the calls that were prepared on another index serve this one too."""
        return self._small_searches is other._small_searches

    @classmethod
    def build(
        cls, X: RowsLike, metric: Any, metric_params: Any, params: SearchParams, copy: bool = True
    ) -> Self:
        """Check the arguments of `Index`, and index the rows of `X` under the ids 0, 1, ..."""
        empty, rows = _configured(X, metric, metric_params, params, copy)
        if empty.config.is_precomputed and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                f"Precomputed matrix must be square. Input is a {rows.shape[0]}x{rows.shape[1]} "
                "matrix."
            )
        return cls(empty.added(rows, np.arange(rows.shape[0])), _new_monitors(empty))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Check what `state` gave, and build the index again."""
        params = search_params(state)
        empty, rows = _configured(
            state["rows"], state["metric"], state["metric_params"], params, copy=False
        )
        return cls(restored(empty, rows, state), _new_monitors(empty, state["effort_factors"]))

    def moved_to(self, rows: CheckedRows) -> "FrozenIndex":
        """Build the index again with other rows, of any width, for its ids."""
        space = self.space
        empty, rows = _configured(rows, space.name, space.parameters, self.params, copy=False)
        snapshot = empty.added(rows, self.ids())
        return FrozenIndex(
            snapshot.with_segments(snapshot.segments, self.next_id), _new_monitors(empty)
        )

    def state(self) -> dict[str, Any]:
        """Give what a model file holds of the index."""
        effort_factors = dict(self._monitors.least_factors) if self._monitors else None
        return state_of(self._snapshot) | {"effort_factors": effort_factors or None}

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that searches most of the rows."""
        segments = self._snapshot.segments
        if not segments:
            return "brute"
        return max(segments, key=lambda segment: segment.n_live).algorithm.name

    @property
    def is_exact(self) -> bool:
        """Whether every row is searched exactly. A small index is, whatever its recall."""
        return self._small_searches.snapshot.is_exact

    @property
    def nbytes(self) -> int:
        """The size of the stored dense rows."""
        segments = self._snapshot.segments
        parts = [rows for one in segments for rows in (one.rows, one.inserted_rows)]
        return sum(rows.nbytes for rows in parts if rows is not None)

    @property
    def duplicate_sets(self) -> DuplicateSets | None:
        """The sets of identical rows that `Neighborhoods` refer to, if there are any."""
        return self._small_searches.snapshot.duplicate_sets

    def metric_params(self) -> dict[str, Any]:
        """Give a copy of the metric's parameters, with those estimated from the first rows."""
        return {
            key: value.copy() if isinstance(value, np.ndarray | list) else value
            for key, value in self.space.parameters.items()
        }

    def ids(self) -> Ids:
        """Give the ids, ascending."""
        return self._snapshot.ids()

    def oldest_ids(self, count: int) -> Ids:
        """Give the `count` lowest ids."""
        return self._snapshot.oldest(count)

    def leave_one_out_ids(self, ids: Ids) -> LeaveOneOutIds:
        """Describe rows as queries that must not find themselves. They need not be in the index."""
        live_ids = np.append(self.ids(), NO_ROW)  # The last entry is for ids beyond all the others.
        representatives = np.append(self._snapshot.representatives(), -1)
        slots = np.searchsorted(live_ids, ids)
        return LeaveOneOutIds(ids, np.where(live_ids[slots] == ids, representatives[slots], -1))

    def rows(self) -> CheckedRows:
        """Give the row of each id, in a dtype that is safe for arithmetic."""
        return self.space.as_numbers(self._snapshot.rows())

    def rows_of(self, ids: Ids) -> CheckedRows:
        """Give the rows of ascending ids, as `rows` does."""
        return self.space.as_numbers(self.stored_rows_of(ids))

    def stored_rows_of(self, ids: Ids) -> CheckedRows:
        """Give the rows of ascending ids, in their stored dtype."""
        return self._snapshot.rows_of(ids)

    def check_has_rows(self) -> None:
        """Refuse an empty index, in scikit-learn's words."""
        if not self.n_rows:
            raise ValueError(
                f"Found array with 0 sample(s) (shape={(0, self.n_features)}) while a minimum of 1 "
                "is required."
            )

    def validate(self, queries: RowsLike, name: str = "X", owner: str = "Index") -> CheckedRows:
        """Give queries as a checked matrix. An error calls them `name`, and the index `owner`."""
        matrix = checked_queries(queries, name, self.space, self.params.n_jobs)
        return self._like_own_rows(matrix, name, owner)

    def validate_new_rows(
        self, rows: RowsLike, name: str = "X", owner: str = "Index"
    ) -> CheckedRows:
        """Give a checked copy of rows, for `added`."""
        if self.is_precomputed:
            raise ValueError(
                "Rows cannot be added under metric='precomputed'; fit again on the larger matrix."
            )
        if (row := self.one_checked_row(rows)) is not None:
            return row
        matrix = stored_rows(rows, name, self.space, self.params.n_jobs)
        matrix = self._like_own_rows(matrix, name, owner)
        return read_only(like_stored(matrix, self._config.empty_rows.dtype))

    def one_checked_row(self, rows: RowsLike) -> DenseRows | None:
        """Do what `validate_new_rows` does for one row by the fast path, or give None."""
        row = bufferable(rows, self.buffer_width, self.is_sparse)
        if type(row) is not np.ndarray or len(row) != 1 or self._journal is None:
            return None
        if not self._small_searches.passes_check(row):
            return None
        dtype = self._config.empty_rows.dtype
        return (
            row.copy()
            if row.dtype == dtype
            else like_stored(row.astype(stored_dtype(row.dtype)), dtype)
        )

    def validate_ids(self, ids: Any, name: str, remedy: str = "np.flatnonzero(mask)") -> Ids:
        """Give ids sorted and without repeats.

        A mask that is written as 0 and 1 is refused, with the advice to pass `remedy`.
        """
        given = checked_ids(ids, name)
        if len(given) < 2 or (given[1:] > given[:-1]).all():
            return given
        checked = np.unique(given)
        could_be_mask = len(given) > len(checked) and len(given) in (self.n_rows, self.next_id)
        if could_be_mask and checked[0] >= 0 and checked[-1] <= 1:
            raise ValueError(
                f"{name} holds a 0 or a 1 for each row, which would be read as the ids 0 and 1. "
                f"If it is a mask of booleans, pass {remedy}."
            )
        return checked

    def _like_own_rows(self, matrix: CheckedRows, name: str, owner: str) -> CheckedRows:
        """Check a matrix's width, and make it dense or sparse as the index's rows are."""
        if matrix.shape[1] != self.n_features:
            if self.space.is_series:
                return padded_to(matrix, self.n_features)
            check_n_features(matrix.shape[1], self.n_features, name, owner)
        is_sparse = not isinstance(matrix, np.ndarray)
        if is_sparse == self.is_sparse or self.is_precomputed:
            return matrix
        if isinstance(matrix, np.ndarray):
            dtype = np.result_type(matrix.dtype, np.float32)
            return sparse.csr_array(matrix.astype(dtype, copy=False))
        if not self._config.takes_sparse_queries:
            raise ValueError(
                f"{self.params.algorithm} does not work with sparse matrices; pass "
                f"{name}.toarray(), or use 'auto'."
            )
        return matrix.toarray()

    def nearest(
        self, queries: CheckedRows, k: int, *, bounds: Floats | None = None
    ) -> tuple[Floats, Ids]:
        """Give the distances and ids of each query's k nearest rows, sorted by both.

        Rows beyond a query's entry in `bounds` may be left out, with `NO_ROW` in their place.
        """
        if bounds is not None and self.is_exact:
            return nearest(self._snapshot, queries, k, bounds)
        return self._on_searches(queries, lambda searches: searches.nearest(queries, k))

    def _on_searches(self, queries: CheckedRows, search: Callable[[Searches], Result]) -> Result:
        """Run a search of few queries on the journal's view, and again if an edit came between."""
        if self._journal is not None and queries.shape[0] <= _MAX_VIEW_QUERIES and self.is_newest:
            result = search(self._small_searches)
            if self.is_newest:
                return result
        return search(self._searches)

    def try_nearest(self, queries: CheckedRows, k: int) -> tuple[Floats, Ids] | None:
        """Take the fast path of `nearest`, for `bufferable` queries and any k, or give None."""
        journal = self._journal
        if journal is None:
            return self._searches.try_nearest(queries, k)
        if k > self.n_rows or self._version not in journal.newest:
            return None
        found = self._small_searches.try_nearest(queries, k)
        return found if self._version in journal.newest else None

    def bufferable(self, queries: RowsLike) -> CheckedRows | None:
        """Give unchecked queries as a matrix for the fast path, or None if they do not suit it."""
        return bufferable(queries, self.buffer_width, self.is_sparse)

    def nearest_others(self, rows: CheckedRows, own_ids: Ids, k: int) -> tuple[Floats, Ids]:
        """Give the k nearest other rows of some of the index's own rows, whose ids are given."""
        return without_own_rows(*self._searches.for_own_rows().nearest(rows, k + 1), own_ids)

    def within(
        self,
        queries: CheckedRows,
        radii: Floats,
        *,
        by_id: bool = False,
        own_ids: Ids | None = None,
    ) -> RadiusResult:
        """Give the rows within each query's radius, sorted by (distance, id) or by id alone.

        A query does not find the row of its entry in `own_ids`.
        """

        def search(searches: Searches) -> RadiusResult:
            tuned = searches if own_ids is not None else searches.for_radius(queries)
            return tuned.within(queries, radii, by_id, own_ids)

        return self._on_searches(queries, search) if self.is_exact else search(self._searches)

    def neighborhoods(
        self,
        queries: CheckedRows,
        k: int,
        find_next: bool = False,
        left_out: LeaveOneOutIds | None = None,
    ) -> Iterator[Neighborhoods]:
        """Yield every query once, with all the rows that are no further than its k-th."""
        searches = self._searches if left_out is None else self._searches.for_own_rows()
        return nearest_neighborhoods(self._snapshot, searches.find, queries, k, find_next, left_out)

    def neighborhood_steps(
        self, queries: Queries, k: int, n_spare: int
    ) -> tuple[Neighborhoods, Floats, list[Step]] | None:
        """Give the steps of `neighborhoods` for a buffer of queries, and the arrays they fill.

        They find this index's rows for as long as it `is_newest`.
        """
        return neighborhood_steps(self._small_searches, queries, k, n_spare)

    def steps_key(self, k: int) -> object:
        """Give what changes whenever `neighborhood_steps` would give other steps for this k."""
        if self._monitors is None or self.is_exact:
            return None
        searches = self._small_searches
        return searches.for_steps(min(k + 1, searches.snapshot.n_distinct))

    def radius_neighborhoods(
        self,
        queries: CheckedRows,
        radii: Floats,
        find_next: bool = False,
        left_out: LeaveOneOutIds | None = None,
        is_sorted: bool = True,
    ) -> Iterator[Neighborhoods]:
        """Yield every query once, with the rows within its radius; an empty index yields none."""
        if self.n_rows:
            snapshot = self._snapshot if left_out else self._searches.for_radius(queries).snapshot
            yield from radius_neighborhoods(
                snapshot, queries, radii, find_next, left_out, is_sorted=is_sorted
            )

    def suits_solo(self, n_queries: int) -> bool:
        """Tell whether so many queries are best searched by radius one at a time, by steps."""
        return suits_solo(self._snapshot, n_queries)

    def query_order(self, queries: CheckedRows) -> Positions:
        """Give an order in which to search for queries one at a time."""
        return self._snapshot.segments[0].algorithm.query_order(queries)

    def radius_steps(
        self, query: Queries, radius: float
    ) -> tuple[Neighborhoods, list[Step]] | None:
        """Give the steps of `radius_neighborhoods` for one query, and what they fill."""
        return radius_steps(self._snapshot, query, radius)

    def added(self, rows: CheckedRows) -> "FrozenIndex":
        """Add rows from `validate_new_rows`, under the next ids."""
        return self.edited((), rows, self.next_ids(rows.shape[0]))

    def next_ids(self, count: int) -> IdList:
        """Give the ids of so many new rows. NumPy is slow to read a long `range`."""
        start = self.next_id
        if count > MIN_JOURNAL_ROWS:
            return np.arange(start, start + count)
        return range(start, start + count)

    def removed(self, ids: Ids) -> "FrozenIndex":
        """Remove ascending ids, refusing any that is not in the index."""
        self.check_holds(ids)
        return self.edited(ids, None, ())

    def edited(self, removed: IdList, rows: CheckedRows | None, ids: IdList) -> "FrozenIndex":
        """Remove some live ids, and add checked rows under ids that are then free, as one edit.

        Both lists of ids must ascend.
        """
        n_removed, n_added = len(removed), len(ids)
        if not (n_removed or n_added):
            return self
        if self._config.has_budget and n_added > n_removed:
            self._config.check_budget(self.n_rows + n_added - n_removed)
        is_few = n_removed <= MAX_SMALL_EDIT and n_added <= MIN_JOURNAL_ROWS
        is_small = is_few and self._config.measures_rows_directly
        if is_small:
            removed = removed.tolist() if type(removed) is np.ndarray else removed
            ids = ids.tolist() if type(ids) is np.ndarray else ids
            if self._journal and (edited := self._recorded(self._journal, removed, rows, ids)):
                return edited
        snapshot, merge = (
            self._journal.applied(self._version) if self._journal else (self._snapshot, self._merge)
        )
        no_rows = snapshot.config.empty_rows
        if is_small:
            journal = Journal(snapshot, merge, (no_rows if rows is None else rows).dtype)
            if edited := self._recorded(journal, removed, rows, ids):
                calls = self._small_searches.calls.successor()
                edited._small_searches = _searches_of(journal.view, self._monitors, calls, journal)
                self._release_replaced_rows(snapshot)
                return edited
        removed, ids = (np.asarray(one, np.int64) for one in (removed, ids))
        rows = no_rows if rows is None else rows
        snapshot, merge = applied_at_once(snapshot, merge, removed, rows, ids)
        self._release_replaced_rows(snapshot)
        return FrozenIndex(snapshot, self._monitors, merge)

    def _release_replaced_rows(self, edited: Snapshot) -> None:
        """If an edit has rebuilt the largest segment, make the monitors let go of the old one."""
        old, new = self._small_searches.snapshot.segments, edited.segments
        if self._monitors and old and not (new and new[0].rows is old[0].rows):
            for monitor in self._monitors.by_k.copy().values():
                monitor.release_searches()

    def release_snapshot(self) -> None:
        """Free the masks that were made for this version of a journal, until they are needed."""
        if self._journal is not None:
            for name in "_snapshot", "_searches":
                vars(self).pop(name, None)

    def _recorded(
        self, journal: Journal, removed: Any, rows: Any, ids: Any
    ) -> "FrozenIndex | None":
        """Give the next version of this index's journal, or the first of a new one."""
        version = journal.record(
            self._version if journal is self._journal else 0, removed, rows, ids
        )
        if not version:
            return None
        next_id = ids[-1] + 1 if ids and ids[-1] >= self.next_id else self.next_id
        edited = object.__new__(FrozenIndex)
        edited._set_up(self._config, self.n_rows + len(ids) - len(removed), next_id, self._monitors)
        edited._journal, edited._version = journal, version
        edited._small_searches = self._small_searches
        return edited

    def holds(self, ids: IdList) -> list[bool] | NDArray[np.bool_]:
        """Tell which ids are in the index, as a list if they are few."""
        journal = self._journal
        if journal is not None and len(ids) <= MAX_SMALL_EDIT and self._version in journal.newest:
            few = ids.tolist() if isinstance(ids, np.ndarray) else ids
            is_held = [journal.place_of(row_id) is not None for row_id in few]
            if self._version in journal.newest:
                return is_held
        return self._snapshot.holds(np.asarray(ids, np.int64))

    def check_holds(self, ids: IdList) -> None:
        """Refuse an id that is not in the index."""
        if (at := first_false(self.holds(ids))) is not None:
            reason = "was removed" if 0 <= ids[at] < self.next_id else "was never given out"
            raise ValueError(f"No row has the id {ids[at]}, which {reason}; pass current ids only.")

    def restricted(self, ids: Ids) -> "FrozenIndex":
        """Keep only some ascending ids, by masking the others. An id that was removed stays out."""
        return FrozenIndex(self._snapshot.restricted(ids), self._monitors)

    def copy_of(self, ids: Ids, algorithm: str, recall: float) -> "FrozenIndex":
        """Build a new index on a copy of the rows of some ascending ids."""
        empty = Snapshot(self._config.using(algorithm, recall), next_id=self.next_id)
        return FrozenIndex(empty.added(self.stored_rows_of(ids), ids), _new_monitors(empty))

    def with_fresh_monitors(self) -> "FrozenIndex":
        """Give the same rows, with recall monitors of their own that have seen no query."""
        return FrozenIndex(self._snapshot, self._monitors and self._monitors.fresh())

    def exactly(self) -> "FrozenIndex":
        """Give the same rows, searched exactly."""
        return (
            self
            if self.is_exact
            else FrozenIndex(self._snapshot.with_effort_factor(EXACT_EFFORT_FACTOR))
        )

    def calibrated(self, queries: CheckedRows, all_k: list[int]) -> "FrozenIndex":
        """Find the effort factor of each k for queries like these, if the recall is monitored."""
        if not isinstance(self._searches, MonitoredSearches):
            return self
        return FrozenIndex(self._snapshot, self._searches.calibrated(queries, all_k))


def first_false(flags: list[bool] | NDArray[np.bool_]) -> int | None:
    """Give the position of the first flag that is not set, if there is one."""
    if isinstance(flags, list):
        return None if all(flags) else flags.index(False)
    return None if flags.all() else int(flags.argmin())


def _searches_of(
    snapshot: Snapshot,
    monitors: Monitors | None,
    calls: PreparedCalls | None = None,
    journal: Journal | None = None,
) -> Searches:
    if monitors is None or snapshot.is_exact:
        return Searches(snapshot, calls=calls)
    return MonitoredSearches(snapshot, monitors, calls, journal.snapshot if journal else None)


def _new_monitors(snapshot: Snapshot, effort_factors: Any = None) -> Monitors | None:
    config = snapshot.config
    return Monitors(config.params.recall, effort_factors) if config.is_calibrated else None


def _configured(
    X: RowsLike, metric: Any, metric_params: Any, params: SearchParams, copy: bool
) -> tuple[Snapshot, CheckedRows]:
    """Give an empty snapshot that is set up for the rows of `X`, and those rows, checked."""
    space = make_space(metric, metric_params)
    check_search_params(params, space, sparse.issparse(X))
    space.infer_columns(X)
    config, rows = configure(space, params, stored_rows(X, "X", space, params.n_jobs, copy))
    return Snapshot(config), rows
