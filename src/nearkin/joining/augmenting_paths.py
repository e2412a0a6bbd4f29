"""The least-cost matching of a sparse bipartite graph, by shortest augmenting paths.

This is the method of Jonker and Volgenant.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions
from nearkin.simd.compiler import inlined, kernel

_NONE = -1


class _Heap(NamedTuple):
    """A binary min-heap of rows, in which a row's key can fall."""

    rows: Positions
    places: Positions  # Of each row in `rows`.
    keys: Floats  # Of each row.


@inlined
def _sift_up(heap: _Heap, row: int, place: int) -> None:
    while place and heap.keys[heap.rows[(place - 1) // 2]] > heap.keys[row]:
        parent = heap.rows[(place - 1) // 2]
        heap.rows[place], heap.places[parent] = parent, place
        place = (place - 1) // 2
    heap.rows[place], heap.places[row] = row, place


@inlined
def _pop(heap: _Heap, size: int) -> None:
    """Remove the first row, which leaves `size`."""
    row, place = heap.rows[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap.keys[heap.rows[child + 1]] < heap.keys[heap.rows[child]]:
            child += 1
        if heap.keys[heap.rows[child]] >= heap.keys[row]:
            break
        heap.rows[place], heap.places[heap.rows[child]] = heap.rows[child], place
        place = child
    heap.rows[place], heap.places[row] = row, place


class _State(NamedTuple):
    """A matching with its dual prices. A *slot* is one of the matches that a query may have."""

    pairs: Positions  # Of each slot, or `_NONE`.
    costs: Floats  # Of each slot: its pair's distance plus its row's price.
    holders: Positions  # The slot of each row, or `_NONE`.
    prices: Floats  # Of each row.
    via_slots: Positions  # How the current path reaches each row,
    via_pairs: Positions
    reached: Positions  # and a list of those rows.
    is_settled: NDArray[np.bool_]


@kernel
def _augment_all(
    starts: Positions,
    rows: Positions,
    distances: Floats,
    fallbacks: Floats,
    k: int,
    state: _State,
    heap: _Heap,
) -> None:
    """Add each slot along a shortest augmenting path, as Jonker and Volgenant (1987) do."""
    for source in range(len(state.pairs)):
        slot, length, size, n_reached = source, 0.0, 0, 0
        # The best path so far ends at a free row, or else at a slot that gives up its row.
        best, last_row, last_slot = np.inf, _NONE, source
        while True:
            query = slot // k
            base = length - state.costs[slot]
            if base + fallbacks[query] < best:
                best, last_row, last_slot = base + fallbacks[query], _NONE, slot
            for pair in range(starts[query], starts[query + 1]):
                if base + distances[pair] >= best:
                    break
                row = rows[pair]
                key = base + distances[pair] + state.prices[row]
                if key >= best or key >= heap.keys[row] or state.is_settled[row]:
                    continue
                state.via_slots[row], state.via_pairs[row] = slot, pair
                if state.holders[row] == _NONE:
                    best, last_row = key, row
                    continue
                if heap.keys[row] == np.inf:
                    state.reached[n_reached], heap.places[row] = row, size
                    n_reached, size = n_reached + 1, size + 1
                heap.keys[row] = key
                _sift_up(heap, row, heap.places[row])
            if size == 0 or heap.keys[heap.rows[0]] >= best:
                break
            row = heap.rows[0]
            size -= 1
            _pop(heap, size)
            state.is_settled[row] = True
            slot, length = state.holders[row], heap.keys[row]

        state.costs[source] = best
        for at in range(n_reached):
            row = state.reached[at]
            if state.is_settled[row]:
                state.prices[row] += best - heap.keys[row]
                state.costs[state.holders[row]] += best - heap.keys[row]
            heap.keys[row], state.is_settled[row] = np.inf, False
        row = last_row
        if row == _NONE and last_slot != source:
            row, state.pairs[last_slot] = rows[state.pairs[last_slot]], _NONE
        while row != _NONE:
            slot = state.via_slots[row]
            given_up = state.pairs[slot]
            state.holders[row], state.pairs[slot] = slot, state.via_pairs[row]
            row = _NONE if slot == source else rows[given_up]


def least_matching(
    starts: Positions, rows: Positions, distances: Floats, fallbacks: Floats, k: int, n_rows: int
) -> tuple[Positions, Floats, Floats]:
    """Give the positions of the chosen pairs, and the dual values of the queries and the rows.

    Each query's pairs begin at its entry of `starts`, and are sorted by distance.
    """
    n_slots = k * len(fallbacks)
    state = _State(
        pairs=np.full(n_slots, _NONE),
        costs=np.zeros(n_slots),
        holders=np.full(n_rows, _NONE),
        prices=np.zeros(n_rows),
        via_slots=np.empty(n_rows, np.intp),
        via_pairs=np.empty(n_rows, np.intp),
        reached=np.empty(n_rows, np.intp),
        is_settled=np.zeros(n_rows, bool),
    )
    heap = _Heap(np.empty(n_rows, np.intp), np.empty(n_rows, np.intp), np.full(n_rows, np.inf))
    _augment_all(starts, rows, distances, fallbacks, k, state, heap)
    chosen = np.sort(state.pairs[state.pairs != _NONE])
    return chosen, state.costs.reshape(-1, k).max(axis=1), state.prices
