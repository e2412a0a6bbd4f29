"""Using an index in every way that it can be used, so that all the kernels it needs are loaded.

Which kernels run depends on the metric, the rows, the size of a call and what came before it. No
list of them is kept. The searches and edits are simply made, and their results thrown away.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, float_dtype, read_only
from nearkin.algorithms import registry
from nearkin.algorithms.auto_select import MAX_BRUTE_ROWS
from nearkin.algorithms.collector import MAX_SORTED_LIST
from nearkin.algorithms.config import IndexConfig
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.index import Index, freeze, unfreeze
from nearkin.index.ordinary_values import MIN_VALUES, passes_in_one_pass
from nearkin.index.search.prepared import CALLS_BEFORE_PREPARING
from nearkin.metrics.space import NormSpace

# Each size of call is made this often. The later ones take the fast path.
REPEATS = CALLS_BEFORE_PREPARING + 2
SMALL_CALLS = 1, 3, 40
LARGE_CALL = MAX_BRUTE_ROWS + 256  # Added at once, so many rows get a structure of their own.
_PARALLEL_CALL = 256  # The fast path spreads this over threads.
_MAX_CALL_WORK = 1 << 34  # Queries times stored values. A large index gets smaller calls.
_MAX_PAIRS = 1 << 24  # Of a query and a row, in a search by radius.
_SIMILAR_ROWS = 10_000  # Enough for every part of a structure, such as a projection.
_MAX_ADDED_ROWS = 2 * LARGE_CALL  # By all the edits of one index.
_FEW_ROWS = 48  # So few are measured in exact tiles, and a large call goes through them in runs.
_AUTO_CHOICES = "brute", "kd_tree", "va_file"


class _Search(NamedTuple):
    """How a part or a later version of an index may be searched."""

    algorithm: str
    recall: float
    is_short_of_memory: bool = False  # A graph then has lists of few-bit codes, and no edges.


def _kind_of_rows(index: FrozenIndex) -> tuple[Any, ...]:
    """Give what two indexes must share for one algorithm to run the same kernels on both."""
    space, dtype = index.space, index._config.empty_rows.dtype
    return type(space), type(space.metric), dtype, index.is_sparse, index.n_features.bit_length()


@contextlib.contextmanager
def recording_indexes() -> Iterator[dict[Hashable, FrozenIndex]]:
    """Collect the first index of each kind that this process makes meanwhile."""
    found: dict[Hashable, FrozenIndex] = {}

    def record(index: FrozenIndex) -> None:
        kind = _kind_of_rows(index), index.params.algorithm
        if kind not in found or not found[kind].n_rows:
            found[kind] = index

    FrozenIndex.listeners.append(record)
    try:
        yield found
    finally:
        FrozenIndex.listeners.remove(record)


def _random_rows(index: FrozenIndex, count: int, rng: np.random.Generator) -> CheckedRows:
    """Make up rows for an index that has none. Every metric takes zeros and ones."""
    shape, dtype = (count, index.n_features), index._config.empty_rows.dtype
    if index.is_sparse:
        return sparse.random_array(shape, density=1 / shape[1], format="csr", dtype=dtype, rng=rng)
    highest = 100 if isinstance(index.space, NormSpace) else 1
    return read_only(rng.integers(0, highest, shape, endpoint=True).astype(dtype))


def similar_rows(index: FrozenIndex, count: int) -> CheckedRows:
    """Give stored rows in a random order, and make up more if the index has too few."""
    rng = np.random.default_rng(0)
    if not index.n_rows:
        return _random_rows(index, count, rng)
    ids = np.sort(rng.choice(index.ids(), min(count, index.n_rows), replace=False))
    rows: Any = index.stored_rows_of(ids)[np.resize(rng.permutation(len(ids)), count)]
    if index.is_sparse:
        repeated = rows.data[rows.indptr[len(ids)] :]
        repeated *= rng.uniform(0.5, 1, len(repeated))
    elif index.space.is_series:  # Shuffling would move the padding into the series.
        rows[len(ids) :] += rng.normal(size=rows[len(ids) :].shape).astype(rows.dtype)
    elif isinstance(index.space, NormSpace):  # Rows between others keep the columns' correlations.
        shares = rng.random((count - len(ids), 1))
        others = rng.choice(rows if len(ids) > 1 else _random_rows(index, count, rng), len(shares))
        rows[len(ids) :] = shares * rows[len(ids) :] + (1 - shares) * others
    else:
        rows[len(ids) :] = rng.permuted(rows[len(ids) :], axis=0)
    return read_only(rows)


def in_each_form(rows: Any) -> Iterator[Any]:
    """Yield rows in each dtype and memory layout for which Numba may compile a kernel again."""
    yield rows
    if not (sparse.issparse(rows) or isinstance(rows, np.ndarray)) or rows.dtype == object:
        return
    for dtype in np.float32, np.float64:
        converted = rows.astype(dtype)
        yield converted
        if isinstance(rows, np.ndarray):
            yield from (read_only(converted.copy()), np.asfortranarray(converted), converted[::-1])
        else:
            unsorted = rows.shape[1] - 1 - converted.indices  # As a vectoriser's columns are.
            for columns, width in product((converted.indices, unsorted), (np.int32, np.int64)):
                arrays = columns.astype(width), converted.indptr.astype(width)
                yield sparse.csr_array((converted.data.copy(), *arrays), converted.shape)


def _for_radius(index: Index, queries: Any) -> Any:
    """Keep so few queries that the result fits in memory, even if all the rows tie."""
    return queries[: max(1, _MAX_PAIRS // len(index))]


def _search(index: Index, queries: Any, radius: float, k: int, allow: Any = None) -> None:
    index.search(queries, k, allow)
    index.within(_for_radius(index, queries), radius, allow)


def _search_in_every_way(index: Index, rows: Any) -> None:
    k = min(10, len(index))
    radius = float(np.median(index.search(rows[: SMALL_CALLS[-1]], k)[0][:, -1]))
    for size in (*SMALL_CALLS, _PARALLEL_CALL):
        for _ in range(REPEATS if size == 1 else 2):
            _search(index, rows[:size], radius, k)
    _search(index, rows, radius, k)
    _search(index, rows, radius, 1)
    for size in SMALL_CALLS:
        for other_k in 1, MAX_SORTED_LIST // 2, 4 * MAX_SORTED_LIST:
            distances, _ = index.search(rows[:size], min(other_k, len(index)))
            index.within(_for_radius(index, rows[:size]), _for_radius(index, distances[:, -1]))


def _filter_in_every_way(index: Index, rows: Any, n_ids: int) -> None:
    ids, queries = index.ids, _for_radius(index, rows[: SMALL_CALLS[-1]])
    radius = float(index.search(rows[:1], min(10, len(ids)))[0].max())
    for step in 2, 8, 50, len(ids):
        allowed = ids[::step]
        k = min(10, len(allowed))
        for size in SMALL_CALLS * 2:
            _search(index, rows[:size], radius, k, allowed)
        masks = np.zeros((queries.shape[0], n_ids), bool)
        for query, mask in enumerate(masks):
            mask[ids[query % step :: step]] = True
        for matrix in masks, sparse.csr_array(masks):
            index.search(queries, k, matrix, ragged=True)
            index.within(queries, radius, matrix)


def has_room_for(index: FrozenIndex, n_rows: int) -> bool:
    """Tell whether an index's memory budget, if it has one, allows so many more rows."""
    return index._config.least_bytes(index.n_rows + n_rows) <= index._config.max_bytes


def _use(frozen: FrozenIndex, rows: CheckedRows, may_edit_much: bool) -> None:
    """Search, filter and edit a copy of an index, with stored rows as the queries and new rows."""
    index, given = unfreeze(frozen), frozen.space.as_given(rows)
    if len(index):
        _search_in_every_way(index, given)
        for queries in in_each_form(given):
            with contextlib.suppress(ValueError):  # Packed bits, for one, cannot be floats.
                index.search(queries, 1)
                index.search(queries[:1], 1)
        _filter_in_every_way(index, given, frozen.next_id)
        index.measure_recall(given[:_PARALLEL_CALL], 1)
    if frozen.is_precomputed:
        return
    many = [given[:_PARALLEL_CALL], given[np.arange(LARGE_CALL) % 3]] if may_edit_much else []
    for new in [given[:1], given[: SMALL_CALLS[-1]], *many]:
        for _ in range(REPEATS if new.shape[0] == 1 else 1):
            if has_room_for(freeze(index), new.shape[0]):
                index.add(new)
        if len(index) > 1:
            index.update(index.ids[-1:], given[1:2])
            index.remove(index.ids[:1])
            _search_in_every_way(index, given[:_PARALLEL_CALL])
        if may_edit_much:
            freeze(index).state()  # As saving does.


def _possible_searches(index: FrozenIndex) -> set[_Search]:
    """List the ways in which a part or a later version of an index may be searched."""
    params = index.params
    found = {_Search(params.algorithm, params.recall), _Search("auto", 1.0)}
    if index.has_budget and params.recall < 1:
        found.add(_Search("graph", params.recall, is_short_of_memory=True))
    names = [] if index.is_sparse else [*_AUTO_CHOICES]
    if names and params.algorithm == "auto" and params.recall < 1:
        names.append("graph")
    for spec in map(registry.lookup, names):
        if registry.accepts(spec, index.space):
            found.add(_Search(spec.name, 1.0 if spec.is_exact else params.recall))
    return found


def _empty_index(like: FrozenIndex, search: _Search) -> FrozenIndex:
    """Make an index for similar rows. The budget of `like` was not meant for their number."""
    config = like._config.using(search.algorithm, search.recall)
    least = config.least_bytes(_SIMILAR_ROWS + _MAX_ADDED_ROWS)
    params = replace(config.params, memory=least if search.is_short_of_memory else None)
    empty = FrozenIndex(Snapshot(IndexConfig(config.space, params, config.empty_rows)))
    return empty.copy_of(empty.ids(), search.algorithm, search.recall)


def use_index(index: FrozenIndex) -> None:
    """Search and filter an index, and make small edits to a copy of it."""
    rows = similar_rows(index, LARGE_CALL)
    for dtype in np.float32, np.float64:
        passes_in_one_pass(np.zeros((1, MIN_VALUES), dtype), None, index.params.n_jobs)
    for segment in index._snapshot.segments:
        segment.algorithm.finish_building()
    n_values = max(index.n_rows * rows.size // LARGE_CALL, 1)
    _use(index, rows[: max(SMALL_CALLS[-1], _MAX_CALL_WORK // n_values)], may_edit_much=False)


def use_similar_indexes(indexes: Iterable[FrozenIndex], takes_any_dtype: bool) -> None:
    """Build and use a small index of each kind that edits, filters or many queries could call for.

    With `takes_any_dtype`, new rows may be of a wider dtype than those that an index has.
    """
    kinds = {
        (_kind_of_rows(index), search): index
        for index in sorted(indexes, key=lambda index: index.n_rows)
        for search in sorted(_possible_searches(index))
        if not index.is_precomputed
    }
    for (_, search), index in kinds.items():
        rows = similar_rows(index, _SIMILAR_ROWS)
        dtypes = {rows.dtype}
        if takes_any_dtype and (rows.dtype.kind == "f" or index.space.takes_arrays_unchanged):
            dtypes |= {float_dtype(rows.dtype), np.dtype(np.float64)}
        empty = _empty_index(index, search)
        for dtype in sorted(dtypes):
            # The factor keeps wider rows from being stored in the narrower dtype.
            own = rows if dtype == rows.dtype else read_only(rows.astype(dtype) * 0.999)
            _use(empty.added(own), own[:LARGE_CALL], may_edit_much=True)
            if search.algorithm == "brute":
                _use(empty.added(own[:_FEW_ROWS]), own[:LARGE_CALL], may_edit_much=False)
