"""Re-ranking: from many candidates to the few finalists that are worth measuring exactly."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.base import Step
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet, SplitCodes
from nearkin.algorithms.quantization.codes import ERROR
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum
from nearkin.simd.loads import prefetch
from nearkin.simd.selection import (
    NO_KEY,
    TAG_MASK,
    Keys,
    clear_keys,
    empty_keys,
    insert_key,
    make_key,
    score_of,
)

_PREFETCH_DISTANCE = 12
# Rounding errors point in all directions, so they move a distance by about their length over the
# root of the columns. A finalist is within so many of those standard deviations.
_DEVIATIONS = 2.5


@inlined
def _position(positions: NDArray[np.int32], key: int) -> int:
    """Give the position of a key's row. A tag beyond `positions` is a position itself."""
    tag = key & TAG_MASK
    return positions[tag] if tag < positions.shape[0] else tag


@inlined
def _keep_leading(
    keys: Keys, query: int, positions: NDArray[np.int32], id_map: NDArray[np.int64], count: int
) -> None:
    """Keep a query's first `count` keys whose rows `id_map` allows."""
    kept = 0
    for rank in range(keys.shape[1]):
        key = keys[query, rank]
        if key != NO_KEY and kept < count:
            prefetch(positions, positions.itemsize * (key & TAG_MASK))
            keys[query, kept] = key
            kept += id_map.shape[0] == 0 or id_map[_position(positions, key)] >= 0
    for spare in range(kept, keys.shape[1]):
        keys[query, spare] = NO_KEY


@kernel
def _select_finalists(
    rerank_codes: SplitCodes,
    query_codes: ApproxCodes,
    is_rescored: bool,
    max_rescored: int,
    error_share: np.float32,
    keys: Keys,
    positions: NDArray[np.int32],
    id_map: NDArray[np.int64],
    k: int,
    best: Keys,
    finalists: NDArray[np.int64],
    n_queries: int,
) -> None:
    for query in range(n_queries):
        clear_keys(best, 0)
        for later in range(query + (query > 0), minimum(query + 2, n_queries)):
            _keep_leading(keys, later, positions, id_map, max_rescored)
            for rank in range(keys.shape[1] if is_rescored else 0):
                if keys[later, rank] != NO_KEY:
                    rerank_codes.prefetch_row(keys[later, rank] & TAG_MASK)
        for rank in range(keys.shape[1]):
            key = keys[query, rank]
            row = key & TAG_MASK
            if key == NO_KEY:
                break
            if is_rescored:
                key = make_key(rerank_codes.estimate(row, query_codes, query), row)
                if key < best[0, best.shape[1] - 1]:
                    insert_key(best, 0, key)
            elif rank < best.shape[1]:
                best[0, rank] = key

        # A row after the k-th may truly be before it, if their codes are that close.
        kth_bound = math.sqrt(score_of(best[0, k - 1]))
        kth_bound += error_share * query_codes.row_stats[query, ERROR]
        taken = 0
        for rank in range(best.shape[1]):
            key = best[0, rank]
            if key != NO_KEY:
                codes, row = rerank_codes.locate(key & TAG_MASK)
                if (
                    math.sqrt(score_of(key)) - error_share * codes.row_stats[row, ERROR]
                    <= kth_bound
                ):
                    finalists[query, taken] = _position(positions, key)
                    taken += 1
        for spare in range(taken, finalists.shape[1]):
            finalists[query, spare] = NO_ROW


def _n_reranked(keys: Keys, k: int) -> int:
    return int(min(keys.shape[1], 4 * k + keys.shape[1] // 5))


def finalists_step(
    rerank_codes: SplitCodes,
    query_codes: ApproxCodeSet,
    keys: Keys,
    positions: NDArray[np.int32],
    collector: Collector,
    n_columns: int,
) -> tuple[NDArray[np.int64], Step]:
    """Give a buffer for the positions to measure, and the step that fills it.

    The buffer is padded with `NO_ROW`. `keys` are sorted by the search codes, and tagged with rows
    whose `positions` are given.
    """
    k = collector.k
    best = empty_keys(1, max(k + k // 2 + 6, keys.shape[1] // 4))
    finalists = np.empty((len(keys), best.shape[1]), np.int64)
    return finalists, partial(
        _select_finalists,
        rerank_codes,
        query_codes.rerank_codes,
        query_codes.rerank_codes is not query_codes.search_codes,
        _n_reranked(keys, k),
        np.float32(_DEVIATIONS / math.sqrt(n_columns)),
        keys,
        positions,
        collector.id_map,
        k,
        best,
        finalists,
    )


@kernel
def _list_leading(
    keys: Keys,
    positions: NDArray[np.int32],
    id_map: NDArray[np.int64],
    finalists: NDArray[np.int64],
    n_queries: int,
) -> None:
    for query in range(n_queries):
        _keep_leading(keys, query, positions, id_map, finalists.shape[1])
        for rank in range(finalists.shape[1]):
            key = keys[query, rank]
            finalists[query, rank] = NO_ROW if key == NO_KEY else _position(positions, key)


def leading_step(
    keys: Keys, positions: NDArray[np.int32], collector: Collector, count: int | None = None
) -> tuple[NDArray[np.int64], Step]:
    """Do what `finalists_step` does where there are no finer codes, so that the rows re-rank.

    The finalists are the first `count` keys, by default those that finer codes would have got.
    """
    finalists = np.empty((len(keys), count or _n_reranked(keys, collector.k)), np.int64)
    return finalists, partial(_list_leading, keys, positions, collector.id_map, finalists)


@kernel
def _rank(
    search_codes: ApproxCodes, query_codes: ApproxCodes, candidates: NDArray[np.int64], keys: Keys
) -> None:
    n_queries, count = candidates.shape
    for query in range(n_queries):
        for rank in range(count + _PREFETCH_DISTANCE):
            if rank < count and candidates[query, rank] != NO_ROW:
                search_codes.prefetch_row(candidates[query, rank])
            if rank < _PREFETCH_DISTANCE:
                continue
            row = candidates[query, rank - _PREFETCH_DISTANCE]
            if row != NO_ROW:
                key = make_key(search_codes.estimate(row, query_codes, query), row)
                if key < keys[query, keys.shape[1] - 1]:
                    insert_key(keys, query, key)


def rank_candidates(
    code_set: ApproxCodeSet, query_codes: ApproxCodeSet, candidates: NDArray[np.int64], k: int
) -> Keys:
    """Give the sorted keys of those candidates that the re-ranking codes should look at."""
    keys = empty_keys(len(candidates), 2 * k + 12 + candidates.shape[1] // 128)
    _rank(code_set.search_codes, query_codes.search_codes, candidates, keys)
    return keys
