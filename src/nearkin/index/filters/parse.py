"""Checking the `allow` and `tags` of a call, and making a filter of them."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import Ids, Positions
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters.base import Filter, NoFilter
from nearkin.index.filters.per_query import AllowMatrix, BooleanMatrix
from nearkin.index.filters.plan import plan_for_matrix, plan_for_tags
from nearkin.index.filters.shared import SharedFilter
from nearkin.index.labels.keys import checked_keys, checked_tags, is_one_key
from nearkin.index.labels.labeled import LabeledIndex
from nearkin.index.validation import LISTABLE, as_array

# Gives the filter of the queries at some positions of a call, for an index to search.
FilterFactory = Callable[[FrozenIndex, Positions], Filter]

_AS_MASK = "allow=mask.astype(bool)"  # The remedy for a mask that is written as 0 and 1.


def make_filter(labeled: LabeledIndex, n_queries: int, allow: Any, tags: Any) -> Filter:
    """Check the `allow` and `tags` of a call to `Index`, and give their filter."""
    frozen = labeled.frozen
    if allow is not None and _is_matrix(allow):
        if tags is not None:
            raise ValueError("Pass tags, or allow with a row for each query, and not both.")
        matrix = _checked_matrix(labeled, allow, n_queries)
        has_gaps = labeled.own_ids is not None and frozen.n_rows < frozen.next_id
        column_ids = labeled.live_ids if has_gaps else None
        return plan_for_matrix(frozen, AllowMatrix(frozen, matrix, column_ids))
    shared = None if allow is None else _shared_filter(labeled, allow)
    if tags is None:
        return shared or NoFilter(frozen)
    if labeled.tags is None:
        raise ValueError("The index has no tags; build it with tags=, one for each row.")
    codes = _for_each_query(labeled.tags.codes_of(checked_tags(tags)), tags, n_queries)
    if shared is None and n_queries == 1 and (known := labeled.tags.filters.get(int(codes[0]))):
        return known
    return plan_for_tags(frozen, labeled.tags, codes, None if shared is None else shared.ids)


def filter_factory(index: FrozenIndex, n_queries: int, allow: Any) -> FilterFactory:
    """Check `allow` once, for a call that searches several indexes, a block of queries at a time.

    Each of those must have the ids of `index`, or some of them.
    """
    unlabeled = LabeledIndex(index)
    if _is_matrix(allow):
        matrix = _checked_matrix(unlabeled, allow, n_queries)
        return lambda searched, some: plan_for_matrix(searched, AllowMatrix(searched, matrix[some]))
    ids = _shared_filter(unlabeled, allow).ids
    # Such a filter serves one search, which is too little to repay a copy or to check a recall.
    return lambda searched, _: NoFilter(searched.restricted(ids).exactly())


def _for_each_query(codes: Ids, tags: Any, n_queries: int) -> Ids:
    """Give each query the code of its tag, where `tags` may be one for all."""
    if len(codes) == n_queries:
        return codes
    if not is_one_key(tags):
        raise ValueError(
            f"tags must be one tag, or one for each of the {n_queries} queries; got {len(codes)}."
        )
    return np.repeat(codes, n_queries)


def _mask_length(labeled: LabeledIndex) -> tuple[int, str]:
    """Give the length that a mask must have, and words for what its entries stand for."""
    frozen = labeled.frozen
    if labeled.own_ids is None:
        return frozen.next_id, f"each of the {frozen.next_id} ids given out so far"
    return frozen.n_rows, f"each of the {frozen.n_rows} rows, in the order of index.ids"


def _shared_filter(labeled: LabeledIndex, allow: Any) -> SharedFilter:
    """Give the filter of a list of ids or of a mask, from the cache if it was used lately."""
    values = allow
    if not isinstance(allow, np.ndarray):
        if isinstance(allow, (list, tuple, *LISTABLE)):
            values = list(allow)
        elif sparse.issparse(allow):
            values = allow.toarray() != 0
        elif nw.dependencies.is_pandas_like_series(allow) and allow.dtype.kind == "b":
            values = _in_order_of_ids(labeled, allow)
    key: object
    if isinstance(values, list) and not (values and isinstance(values[0], bool | np.bool_)):
        key = values
    else:
        values = as_array(values)
        if values.dtype == bool or _is_mask_of_objects(values):
            return _mask_filter(labeled, values.astype(bool, copy=False))
        key = values.tolist() if values.dtype.kind in "OT" else (values.dtype, values.tobytes())
    return labeled.filters.get(key, labeled.frozen, lambda: _allowed_ids(labeled, values))


def _allowed_ids(labeled: LabeledIndex, values: Any) -> Ids:
    """Turn the user's ids into ascending live ones."""
    frozen = labeled.frozen
    if labeled.own_ids is not None:
        keys = checked_keys(values, "allow")
        if keys.dtype != object:
            frozen.validate_ids(keys, "allow", _AS_MASK)
        return np.unique(np.array(labeled.look_up(keys), np.int64))
    given = frozen.validate_ids(values, "allow", _AS_MASK)
    unknown = given[(given < 0) | (given >= frozen.next_id)]
    if len(unknown):
        raise ValueError(f"No row has the id {unknown[0]}, which was never given out.")
    return given if frozen.n_rows == frozen.next_id else given[frozen.holds(given)]


def _in_order_of_ids(labeled: LabeledIndex, mask: Any) -> Any:
    """Match a pandas mask to the rows by label, if its labels are the user's own ids."""
    labels = mask.index
    may_be_row_numbers = labels.name is None  # `set_index` and `groupby` name their labels.
    is_default = may_be_row_numbers and type(labels).__name__ == "RangeIndex"
    if labeled.own_ids is None or is_default or not labels.is_unique:
        return mask
    ids = labeled.user_ids(labeled.live_ids)
    positions = labels.get_indexer(ids)
    is_known = positions >= 0
    if np.array_equal(positions, np.arange(len(mask))) or not is_known.any():
        return mask
    may_be_row_numbers &= ids.dtype != object
    if is_known.all() and not may_be_row_numbers:
        return mask.iloc[positions]
    if may_be_row_numbers and not is_known.all():
        return mask
    raise ValueError(
        "The mask for allow is labelled with ids, but not with index.ids in their order. Pass "
        "mask.index[mask] to go by label, or mask.to_numpy() to go by position."
    )


def _is_mask_of_objects(values: NDArray[Any]) -> bool:
    """Tell whether an array of objects holds booleans, as a nullable column gives. Refuse a gap."""
    if values.dtype != object:
        return False
    first = next((one for one in values.flat if isinstance(one, str | int | np.generic)), None)
    if not isinstance(first, bool | np.bool_):
        return False
    for at, one in enumerate(values.flat):
        if not isinstance(one, bool | np.bool_):
            raise ValueError(f"The mask for allow has {one!r} at {at}; make it True or False.")
    return True


def _mask_filter(labeled: LabeledIndex, mask: NDArray[np.bool_]) -> SharedFilter:
    size, meaning = _mask_length(labeled)
    if mask.shape != (size,):
        raise ValueError(f"A mask for allow needs an entry for {meaning}; got shape {mask.shape}.")

    def ids() -> Ids:
        if labeled.frozen.n_rows == labeled.frozen.next_id:
            return np.flatnonzero(mask)
        live_ids = labeled.live_ids
        return live_ids[mask if labeled.own_ids is not None else mask[live_ids]]

    # Without its last zeros, the key stays the same when rows are added that the mask leaves out.
    key = np.packbits(mask).tobytes().rstrip(b"\0")
    return labeled.filters.get(key, labeled.frozen, ids)


def _is_matrix(allow: Any) -> bool:
    if isinstance(allow, list | tuple):
        return bool(allow) and np.ndim(allow[0]) > 0
    return len(getattr(allow, "shape", ())) == 2


def _checked_matrix(labeled: LabeledIndex, allow: Any, n_queries: int) -> BooleanMatrix:
    """Check an `allow` that has a mask for each query."""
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
    size, meaning = _mask_length(labeled)
    if matrix.shape != (n_queries, size):
        raise ValueError(
            f"A matrix for allow needs a row for each of the {n_queries} queries, and a column for "
            f"{meaning}; got shape {matrix.shape}."
        )
    return matrix
