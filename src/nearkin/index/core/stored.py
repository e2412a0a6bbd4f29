"""A snapshot in a model file: its live rows, and the structures that are slow to build or large.

Those are a graph, and the byte codes of a large exact index. Processes that map the file share
them. Without any, the file holds the rows in the order of their ids, to load as one segment.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, DenseRows, Ids, Positions, read_only
from nearkin._utils.lazy_rows import LazyRows
from nearkin.algorithms.auto_select import MAX_BRUTE_ROWS
from nearkin.algorithms.config import SEARCH_PARAM_NAMES, SearchParams
from nearkin.algorithms.devices import why_unusable
from nearkin.algorithms.rows import keep_columns, stack_rows
from nearkin.index.core.segment import Segment
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.validation import checked_ids
from nearkin.metrics.padded_series import trimmed

# Rows that were inserted into a graph are saved as a segment beside it, up to one in so many.
_SAVED_INSERTS_RATIO = 16
_MIN_LAZY_VALUES = 1 << 22  # Fewer rows than this are simply copied.


class _Part(NamedTuple):
    """Some live ids of a segment, which a file holds as one segment."""

    segment: Segment
    ids: Ids
    state: dict[str, Any] | None


def _kept_rows(segment: Segment, stored: Positions) -> Positions | None:
    """Give the built rows in the order that loading will store them, or None if nothing changes."""
    if segment.is_deduplicated:
        stored = stored[np.sort(np.unique(stored, return_index=True)[1])]
    is_same = len(stored) == segment.rows.shape[0] and (stored[1:] > stored[:-1]).all()
    return None if is_same else stored


def _built_part(snapshot: Snapshot, segment: Segment, ids: Ids, older: list[_Part]) -> _Part:
    rows = read_only(segment.rows_of(ids))
    built = snapshot.built(rows, ids, [part.segment for part in older])
    return _Part(built, ids, built.algorithm.state())


def _parts(snapshot: Snapshot) -> list[_Part]:
    """Give the states of the segments, with nothing of a removed row in them."""
    parts: list[_Part] = []
    for segment in snapshot.segments:
        ids, state = segment.live_ids(), segment.algorithm.state()
        if state is None or (segment.live is None and segment.inserted_rows is None):
            parts.append(_Part(segment, ids, state))
            continue
        stored = segment.live_stored()
        is_built = stored < segment.rows.shape[0]
        n_built = int(np.count_nonzero(is_built))
        fits = n_built and len(ids) - n_built <= max(
            MAX_BRUTE_ROWS, n_built // _SAVED_INSERTS_RATIO
        )
        state = segment.algorithm.state(_kept_rows(segment, stored[is_built])) if fits else None
        if state is None:
            parts.append(_built_part(snapshot, segment, ids, parts))
            continue
        parts.append(_Part(segment, ids[is_built], state))
        if n_built < len(ids):
            parts.append(_built_part(snapshot, segment, ids[~is_built], parts))
    return parts


def _rows_of(parts: list[_Part], empty_rows: CheckedRows) -> Any:
    """Give the rows of the parts, one part after another, with no copy of them if they are many."""
    starts = np.cumsum([0, *(len(part.ids) for part in parts)])
    segment = parts[0].segment
    if starts[-1] == segment.n_ever == segment.rows.shape[0] == segment.n_live:
        return segment.rows
    if sparse.issparse(empty_rows) or starts[-1] * empty_rows.shape[1] < _MIN_LAZY_VALUES:
        return stack_rows([part.segment.rows_of(part.ids) for part in parts], empty_rows)

    def fetch(positions: Positions) -> DenseRows:
        # Each part gives a block, even an empty one, so that all the blocks get the same dtype.
        by_part = np.split(positions, np.searchsorted(positions, starts[1:-1]))
        own = zip(parts, by_part, starts, strict=False)
        blocks = [part.segment.rows_of(part.ids[some - start]) for part, some, start in own]
        return stack_rows(blocks, empty_rows)

    return LazyRows(int(starts[-1]), fetch)


def state_of(snapshot: Snapshot) -> dict[str, Any]:
    """Give the live rows and what is needed to search them, with no trace of removed rows."""
    config = snapshot.config
    space = config.space
    parts = _parts(snapshot)
    segments: list[tuple[Any, ...]] | None = None
    if any(part.state for part in parts):
        segments = [(len(one.ids), one.state, one.segment.is_deduplicated) for one in parts]
        rows, ids = _rows_of(parts, config.empty_rows), np.concatenate([one.ids for one in parts])
    else:
        rows, ids = snapshot.rows(), snapshot.ids()
        if config.may_be_approximate and len(ids):  # So that loading tries no graph.
            segments = [(len(ids), None, None)]
    if config.is_precomputed and len(ids) < snapshot.next_id:
        rows = keep_columns(rows, ids)
    used_words = (
        np.intersect1d(list(space.category_texts), rows).tolist() if space.category_texts else []
    )
    return {
        "rows": trimmed(rows) if space.is_series else rows,
        "ids": ids,
        "next_id": snapshot.next_id,
        "metric": space.name,
        "metric_params": space.parameters,
        "spellings": {number: space.category_texts[number] for number in used_words},
        "segments": segments,
        **vars(config.params),
    }


def search_params(state: dict[str, Any]) -> SearchParams:
    """Give the stored parameters. A model from a GPU is searched on the CPU where there is none."""
    params = SearchParams(**{name: state[name] for name in SEARCH_PARAM_NAMES})
    if params.device != "cpu" and why_unusable(params.device):
        return replace(params, device="cpu")
    return params


def _was_deduplicated(rows: CheckedRows, state: Any) -> bool | None:
    """Tell whether a segment of format 1 or 2 stored identical rows once, or give None if unknown.

    Those formats do not record it, but a graph then has fewer nodes than the segment has rows.
    """
    positions = state and state["searcher"].get("positions")
    if isinstance(positions, np.ndarray):
        return len(positions) < rows.shape[0]
    return None


def _restored_segments(empty: Snapshot, rows: CheckedRows, ids: Ids, parts: Any) -> Snapshot:
    """Fill an empty snapshot with segments of the sizes and states given."""
    config = empty.config
    sizes = [part[0] for part in parts]
    if not all(type(size) is int and size > 0 for size in sizes) or sum(sizes) != len(ids):
        raise ValueError("The stored segments do not fit the stored rows.")
    exact = config.using("auto") if config.may_be_approximate else config
    segments: list[Segment] = []
    for (size, state, *recorded), stop in zip(parts, accumulate(sizes), strict=True):
        own = slice(stop - size, stop)
        _check_ascending(ids[own])
        is_deduplicated = recorded[0] if recorded else _was_deduplicated(rows[own], state)
        own_config, max_bytes = config if state else exact, empty.bytes_beside(segments)
        is_deduplicated = is_deduplicated if state else None
        segments.append(
            Segment.build(rows[own], ids[own], own_config, state, max_bytes, is_deduplicated)
        )
    return empty.with_segments(segments)


def _check_ascending(ids: Ids) -> None:
    if (ids[1:] <= ids[:-1]).any():
        raise ValueError("The stored ids do not fit the stored rows.")


def restored(empty: Snapshot, rows: CheckedRows, state: dict[str, Any]) -> Snapshot:
    """Fill an empty snapshot with the checked rows of a state, under their stored ids."""
    ids = state["ids"]
    if not (isinstance(ids, np.ndarray) and ids.dtype == np.int64 and ids.ndim == 1):
        ids = checked_ids(ids, "ids")  # Otherwise a mapped file's ids stay where they are.
    next_id = int(state["next_id"])
    if len(ids) != rows.shape[0] or ids.min(initial=0) < 0 or ids.max(initial=-1) >= next_id:
        raise ValueError("The stored ids do not fit the stored rows.")
    if empty.config.is_precomputed and next_id != rows.shape[1]:
        raise ValueError("The stored ids do not fit the stored distances.")
    empty.config.space.category_texts.update(state["spellings"])
    if state["segments"] is None:
        _check_ascending(ids)
        snapshot = empty.added(rows, ids)
    else:
        snapshot = _restored_segments(empty, rows, ids, state["segments"])
        if not snapshot.is_ascending:
            _check_ascending(snapshot.ids())
    snapshot = replace(snapshot, next_id=next_id)
    return snapshot.narrowed() if empty.config.space.is_series else snapshot
