"""The searches of an `Index`, from the user's arguments to results in the user's ids."""

from collections.abc import Callable, Iterator, KeysView, ValuesView
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Ids, check_count
from nearkin._utils.progress import as_job, job
from nearkin.index.filters.per_query import QueryFilters
from nearkin.index.filters.plan import Plan, plan_for_matrix, plan_for_tags
from nearkin.index.filters.shared import Filter
from nearkin.index.labels import Keys, LabeledIndex, checked_keys, is_one_key
from nearkin.index.validation import checked_radii

Arrays = NDArray[np.object_]  # An array for each query.
# From the user's own ids to the ids of some contents.
LookUp = Callable[[LabeledIndex, Keys], Ids]


def _n_columns(contents: LabeledIndex) -> tuple[int, str]:
    """Give the length of a mask, and what its entries stand for."""
    frozen = contents.frozen
    if contents.own_ids is None:
        return frozen.next_id, f"each of the {frozen.next_id} ids given out so far"
    return frozen.n_rows, f"each of the {frozen.n_rows} rows, in the order of index.ids"


def _shared_filter(contents: LabeledIndex, allow: Any, look_up: LookUp) -> Filter:
    """Give the filter of a list of ids, or of a mask."""
    frozen = contents.frozen
    values: Any = allow
    if nw.dependencies.is_pandas_like_series(allow) and allow.dtype.kind == "b":
        values = _in_order_of_ids(contents, allow)
    content: object
    if not isinstance(allow, np.ndarray):
        if isinstance(allow, list | tuple | set | frozenset | KeysView | ValuesView | Iterator):
            values = list(allow)
        elif sparse.issparse(allow):
            values = allow.toarray() != 0
    if isinstance(values, list) and not (values and isinstance(values[0], bool | np.bool_)):
        content = values
    else:
        values = np.asarray(values)
        if values.dtype == bool or _is_mask_of_objects(values):
            return _mask_filter(contents, values.astype(bool, copy=False))
        is_text = values.dtype.kind in "OT"
        content = values.tolist() if is_text else (values.dtype, values.tobytes())

    def ids() -> Ids:
        if contents.own_ids is not None:
            keys = checked_keys(values, "allow")
            if keys.dtype != object:
                frozen.validate_ids(keys, "allow")
            return np.unique(look_up(contents, keys))
        given = frozen.validate_ids(values, "allow")
        unknown = given[(given < 0) | (given >= frozen.next_id)]
        if len(unknown):
            raise ValueError(f"No row has the id {unknown[0]}, which was never given out.")
        return given if frozen.n_rows == frozen.next_id else given[frozen.holds(given)]

    return contents.filters.get(content, ids)


def _in_order_of_ids(contents: LabeledIndex, mask: Any) -> Any:
    """Match a pandas mask to the rows by label, if its labels are the user's own ids."""
    labels = mask.index
    if contents.own_ids is None or type(labels).__name__ == "RangeIndex" or not labels.is_unique:
        return mask
    ids = contents.reported(contents.live_ids)
    positions = labels.get_indexer(ids)
    is_known = positions >= 0
    if np.array_equal(positions, np.arange(len(mask))) or not is_known.any():
        return mask
    if ids.dtype == object and is_known.all():
        return mask.iloc[positions]
    if ids.dtype != object and not is_known.all():  # These number the rows of a data frame.
        return mask
    raise ValueError(
        "The mask for allow is labelled with ids, but not with index.ids in their order. Pass "
        "mask.index[mask] to go by label, or mask.to_numpy() to go by position."
    )


def _is_mask_of_objects(values: NDArray[Any]) -> bool:
    """Tell whether objects are booleans, as those of a data frame's column that may have gaps."""
    if values.dtype != object:
        return False
    first = next((one for one in values.flat if isinstance(one, str | int | np.generic)), None)
    if not isinstance(first, bool | np.bool_):
        return False
    for at, one in enumerate(values.flat):
        if not isinstance(one, bool | np.bool_):
            raise ValueError(f"The mask for allow has {one!r} at {at}; make it True or False.")
    return True


def _mask_filter(contents: LabeledIndex, mask: NDArray[np.bool_]) -> Filter:
    size, meaning = _n_columns(contents)
    if mask.shape != (size,):
        raise ValueError(f"A mask for allow needs an entry for {meaning}; got shape {mask.shape}.")

    def ids() -> Ids:
        if contents.frozen.n_rows == contents.frozen.next_id:
            return np.flatnonzero(mask)
        live_ids = contents.live_ids
        return live_ids[mask if contents.own_ids is not None else mask[live_ids]]

    return contents.filters.get(np.packbits(mask).tobytes(), ids)


def _is_matrix(allow: Any) -> bool:
    if isinstance(allow, list | tuple):
        return bool(allow) and np.ndim(allow[0]) > 0
    return len(getattr(allow, "shape", ())) == 2


def _query_filters(contents: LabeledIndex, allow: Any, n_queries: int) -> QueryFilters:
    if sparse.issparse(allow):
        matrix = sparse.csr_array(allow, copy=True)
        matrix.check_format(full_check=True)
        matrix = matrix != 0
        matrix.sum_duplicates()
    else:
        is_even = not isinstance(allow, list | tuple) or len(set(map(np.shape, allow))) == 1
        matrix = np.asarray(allow) if is_even else np.empty(0)
        if matrix.dtype != bool:
            raise ValueError(
                "allow with a row for each query must be a matrix of booleans, or a sparse one."
            )
    size, meaning = _n_columns(contents)
    if matrix.shape != (n_queries, size):
        raise ValueError(
            f"A matrix for allow needs a row for each of the {n_queries} queries, and a column for "
            f"{meaning}; got shape {matrix.shape}."
        )
    has_gaps = contents.own_ids is not None and size < contents.frozen.next_id
    return QueryFilters(contents.frozen, matrix, contents.live_ids if has_gaps else None)


def _tag_codes(contents: LabeledIndex, tags: Any, n_queries: int) -> Ids:
    if contents.tags is None:
        raise ValueError("The index has no tags; build it with tags=, one for each row.")
    codes = contents.tags.codes_of(checked_keys(tags, "tags"))
    if len(codes) != n_queries and not is_one_key(tags):
        raise ValueError(
            f"tags must be one tag, or one for each of the {n_queries} queries; got {len(codes)}."
        )
    return codes if len(codes) == n_queries else np.repeat(codes, n_queries)


def resolve_filters(
    contents: LabeledIndex, n_queries: int, allow: Any, tags: Any, look_up: LookUp
) -> Filter | Plan | None:
    """Check `allow` and `tags`. Give the filter that all the queries share, or a plan."""
    if allow is not None and _is_matrix(allow):
        if tags is not None:
            raise ValueError("Pass tags, or allow with a row for each query, and not both.")
        return plan_for_matrix(contents.frozen, _query_filters(contents, allow, n_queries))
    shared = None if allow is None else _shared_filter(contents, allow, look_up)
    if tags is None:
        return shared
    codes = _tag_codes(contents, tags, n_queries)
    assert contents.tags is not None
    if shared is None and n_queries == 1 and (known := contents.tags.filters.get(int(codes[0]))):
        return known
    allowed = None if shared is None else shared.ids
    return plan_for_tags(contents.frozen, contents.tags, codes, allowed)


@as_job("Searching")
def nearest(
    contents: LabeledIndex, queries: Any, k: Any, filters: Filter | Plan | None, is_ragged: bool
) -> tuple[Any, Any]:
    """Give what `Index.search` does for checked queries."""
    k = check_count(k, "k")
    frozen, n_queries = contents.frozen, queries.shape[0]
    if isinstance(filters, Plan):
        counts = filters.counts()
        if not is_ragged and n_queries and int(counts.min()) < k:
            raise _too_few(k, counts.min(), f"allowed for query {counts.argmin()}")
        count = min(k, int(counts.max(initial=1))) if is_ragged else k
        distances, ids = filters.nearest(frozen, queries, max(count, 1))
    else:
        searched = frozen if filters is None else filters
        count = min(k, searched.n_rows)
        if not is_ragged and count < k:
            raise _too_few(k, count, "in the index" if filters is None else "allowed")
        distances, ids = np.empty((n_queries, 0)), np.empty((n_queries, 0), np.int64)
        if count:
            distances, ids = searched.nearest(queries, count)
    if not is_ragged:
        return distances, contents.reported(ids)
    sizes = np.minimum(counts, count) if isinstance(filters, Plan) else np.full(n_queries, count)
    is_row = np.arange(ids.shape[1]) < sizes[:, None]
    return _split(distances[is_row], sizes), _split(contents.reported(ids[is_row]), sizes)


def _too_few(k: int, count: int, which: str) -> ValueError:
    return ValueError(f"k={k} is more than the {count} rows {which}; lower k, or pass ragged=True.")


def _split(values: NDArray[Any], sizes: Ids) -> Arrays:
    stops = np.cumsum(sizes).tolist()
    parts = (values[stop - size : stop] for size, stop in zip(sizes.tolist(), stops, strict=True))
    return np.fromiter(parts, object, len(sizes))


def within(
    contents: LabeledIndex, queries: Any, radius: Any, filters: Filter | Plan | None
) -> tuple[Arrays, Arrays]:
    """Give what `Index.within` does for checked queries."""
    frozen, n_queries = contents.frozen, queries.shape[0]
    radii: Floats = checked_radii(radius, n_queries, frozen.space.is_distance)
    if not isinstance(filters, Plan):
        searched = frozen if filters is None else filters.allowed_rows(n_queries)
        found = searched.within(queries, radii)
        return found.distances(), found.ids(contents.reported)
    distances, ids = np.empty((2, n_queries), object)
    with job("Searching"):
        for positions, index in filters.indexes(frozen):
            found = index.within(queries[positions], radii[positions])
            distances[positions], ids[positions] = found.distances(), found.ids(contents.reported)
    return distances, ids
