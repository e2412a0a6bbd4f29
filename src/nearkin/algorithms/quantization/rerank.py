"""From ranked candidates to the few that are worth measuring exactly."""

import math

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.quantization.approx_codes import NOISE, Sketch, Sketches
from nearkin.simd.compiler import kernel
from nearkin.simd.ranking import (
    NO_KEY,
    TAG_BITS,
    Keys,
    clear_keys,
    empty_keys,
    insert_key,
    make_key,
    score_of,
)

_FETCHED_AHEAD = 12


@kernel
def _choose(
    fine: Sketch,
    probes: Sketch,
    is_rescored: bool,
    keys: Keys,
    positions: NDArray[np.int64],
    k: int,
    best: Keys,
    finalists: NDArray[np.int64],
) -> None:
    for query in range(keys.shape[0]):
        clear_keys(best, 0)
        for place in range(keys.shape[1] if is_rescored and query + 1 < keys.shape[0] else 0):
            if keys[query + 1, place] != NO_KEY:
                fine.fetch(keys[query + 1, place] & TAG_BITS)
        for place in range(keys.shape[1]):
            key = keys[query, place]
            row = key & TAG_BITS
            if key == NO_KEY:
                break
            if is_rescored:
                key = make_key(fine.estimate(row, probes, query), row)
                if key < best[0, best.shape[1] - 1]:
                    insert_key(best, 0, key)
            elif place < best.shape[1]:
                best[0, place] = key

        # A row after the k-th may truly be before it, if their codes are that close.
        reach = math.sqrt(score_of(best[0, k - 1])) + probes.facts[query, NOISE]
        taken = 0
        for place in range(best.shape[1]):
            key = best[0, place]
            if (
                key != NO_KEY
                and math.sqrt(score_of(key)) - fine.facts[key & TAG_BITS, NOISE] <= reach
            ):
                finalists[query, taken] = positions[key & TAG_BITS]
                taken += 1


def finalists_of(
    sketches: Sketches, probes: Sketches, keys: Keys, positions: NDArray[np.int64], k: int
) -> NDArray[np.int64]:
    """Give the positions to measure, padded with `NO_ROW`.

    `keys` are sorted by the rough codes, and tagged with rows whose `positions` are given.
    """
    best = empty_keys(1, max(k + k // 2 + 6, keys.shape[1] // 4))
    finalists, is_rescored = (
        np.full((len(keys), best.shape[1]), NO_ROW),
        sketches.fine is not sketches.rough,
    )
    _choose(sketches.fine, probes.fine, is_rescored, keys, positions, k, best, finalists)
    return finalists


@kernel
def _rank(rough: Sketch, probes: Sketch, candidates: NDArray[np.int64], keys: Keys) -> None:
    n_queries, count = candidates.shape
    for query in range(n_queries):
        for place in range(count + _FETCHED_AHEAD):
            if place < count and candidates[query, place] != NO_ROW:
                rough.fetch(candidates[query, place])
            row = candidates[query, place - _FETCHED_AHEAD] if place >= _FETCHED_AHEAD else NO_ROW
            if row != NO_ROW:
                key = make_key(rough.estimate(row, probes, query), row)
                if key < keys[query, keys.shape[1] - 1]:
                    insert_key(keys, query, key)


def roughly_best(
    sketches: Sketches, probes: Sketches, candidates: NDArray[np.int64], k: int
) -> Keys:
    """Give the sorted keys of those candidates that the finer codes should look at."""
    keys = empty_keys(len(candidates), 2 * k + 12 + candidates.shape[1] // 128)
    _rank(sketches.rough, probes.rough, candidates, keys)
    return keys
