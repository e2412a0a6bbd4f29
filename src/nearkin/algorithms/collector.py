"""Where a search puts the rows that it finds: the k nearest, or all those within a radius.

An algorithm only walks its structure, adds rows, and skips whatever is provably beyond
``worst_distances[query]``. What is kept, and how that distance shrinks, is decided here.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.across import first_bits, row_bits, shift_in
from nearkin.simd.compiler import kernel, record
from nearkin.simd.lanes import filled, maximum, minimum, where
from nearkin.simd.loads import load, store

NO_ROW = np.iinfo(np.int64).max  # The id in an empty slot, which sorts after every real one.

LIST_LANES = 8
_MAX_SCALAR_MASK = 16  # So few ids are tested quicker one by one than 64 are as vectors.
# Shifting a sorted list has no unpredictable branch, which beats a heap up to about this size.
MAX_SORTED_LIST = 256
_MAX_SHORT_LIST = 2 * LIST_LANES  # Shifting all of it is quicker than finding its end.
_MIN_LONG_LIST = 8 * LIST_LANES  # From here on, finding where to start pays too.


@record
class Collector(NamedTuple):
    """The running results of a block of queries. It belongs to one thread at a time.

    Empty slots hold (inf, `NO_ROW`). By radius, those past a query's count hold anything.
    """

    distances: NDArray[np.float64]
    rows: NDArray[np.int64]
    worst_distances: NDArray[np.float64]  # A row beyond this cannot change the result.
    k: int  # 0 collects by radius.
    radii: NDArray[np.float64]
    counts: NDArray[np.int64]  # Rows within the radius, even those that did not fit.
    id_map: NDArray[np.int64]  # As in `SearchRequest`, or empty.

    def clear(self, n_queries: int) -> None:
        """Empty the k nearest rows of the first queries."""
        for at in range(0, n_queries * self.distances.shape[1], LIST_LANES):
            store(self.distances, at, filled(np.inf, 1, LIST_LANES))
            store(self.rows, at, filled(NO_ROW, 1, LIST_LANES))
        for query in range(n_queries):
            self.worst_distances[query] = np.inf

    def allowed_mask(self, first: int, count: int) -> int:
        """Give a bit for each of up to 64 consecutive rows that `id_map` does not exclude."""
        bits = first_bits(count)
        if count > _MAX_SCALAR_MASK and first + 64 <= self.id_map.shape[0]:
            bits &= row_bits(load(self.id_map, first, 64) >= 0)[0]
        elif self.id_map.shape[0]:
            for offset in range(count):
                bits &= ~((self.id_map[first + offset] < 0) << offset)
        return int(bits)

    def competitive_mask(self, query: int, distance: float, first: int) -> int:
        """Give a bit for each of 64 rows from `first` on that could still enter the result.

        The rows are known to be at `distance` or more. If that equals the worst distance, a row can
        enter only with an id below that of the worst row.
        """
        if self.k == 0 or distance != self.worst_distances[query]:
            return -1 if distance <= self.worst_distances[query] else 0
        last = self.rows[query, self.k - 1 if self.k <= MAX_SORTED_LIST else 0]
        if self.id_map.shape[0] == 0:
            return int(first_bits(maximum(last - first, 0)))
        if first + 64 <= self.id_map.shape[0]:
            return row_bits(load(self.id_map, first, 64) < last)[0]
        return -1

    def add(self, query: int, distance: float, row: int) -> None:
        """Consider one row, which must not have been added for this query before."""
        distances, rows, worst_distances, k, radii, counts, id_map = self
        if id_map.shape[0]:
            row = id_map[row]
            if row < 0:
                return
        capacity = distances.shape[1]
        if k == 0:  # By radius: append, unsorted.
            if distance > radii[query]:
                worst_distances[query] = minimum(worst_distances[query], distance)
                return
            if counts[query] < capacity:
                distances[query, counts[query]] = distance
                rows[query, counts[query]] = row
            counts[query] += 1
        elif k <= MAX_SORTED_LIST:  # Insert into a sorted list, with no branch on the distance.
            last_distances = filled(-np.inf, 1, LIST_LANES)
            last_rows = filled(-1, 1, LIST_LANES)
            width = capacity  # Less the vectors that stay empty.
            while width > _MAX_SHORT_LIST and rows[query, width - LIST_LANES - 1] == NO_ROW:
                width -= LIST_LANES
            start = 0  # After the vectors that are nearer throughout.
            if width >= _MIN_LONG_LIST:
                for last in range(LIST_LANES - 1, width - 1, LIST_LANES):
                    start += LIST_LANES * (distances[query, np.uint64(last)] < distance)
            for at in range(query * capacity + start, query * capacity + width, LIST_LANES):
                old_distances = load(distances, at, LIST_LANES)
                old_rows = load(rows, at, LIST_LANES)
                before = shift_in(last_distances, old_distances)
                rows_before = shift_in(last_rows, old_rows)
                store(distances, at, maximum(before, minimum(old_distances, distance)))
                # The same for the rows, by masks of the distances alone, which are ready sooner.
                nearer = where(old_distances == distance, minimum(old_rows, row), old_rows)
                nearer = where(old_distances > distance, row, nearer)
                nearer = where(before == distance, maximum(rows_before, nearer), nearer)
                store(rows, at, where(before > distance, rows_before, nearer))
                last_distances = old_distances
                last_rows = old_rows
            worst_distances[query] = distances[query, k - 1]
        elif distance < worst_distances[query] or (
            distance == worst_distances[query] and row < rows[query, 0]
        ):
            # A max-heap: replace the root and sift down.
            parent = 0
            child = 1
            while child < k:
                other = minimum(child + 1, k - 1)
                left, right = distances[query, child], distances[query, other]
                child += (right > left) | (
                    (right == left) & (rows[query, other] > rows[query, child])
                )
                largest = maximum(left, right)
                if largest < distance or (largest == distance and rows[query, child] < row):
                    break
                distances[query, parent], rows[query, parent] = largest, rows[query, child]
                parent = child
                child = 2 * child + 1
            distances[query, parent], rows[query, parent] = distance, row
            worst_distances[query] = distances[query, 0]


@kernel
def clear_collector(collector: Collector, n_queries: int) -> None:
    """Run `Collector.clear` as a step."""
    collector.clear(n_queries)
