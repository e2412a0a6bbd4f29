"""The results of a search by radius, in arrays without padding."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions
from nearkin._utils.threads import run_each
from nearkin.simd.compiler import kernel

_MIN_TABLE_QUERIES = 512
_MAX_MEAN_COUNT = 32  # With longer results, making an array for each takes no time beside them.


class Ragged(NamedTuple):
    """The results of some queries, one after another."""

    starts: Ids  # Where each query's results begin, and where the last end.
    distances: Floats
    ids: Ids

    @classmethod
    def empty(cls, counts: Ids) -> "Ragged":
        """Make room for so many results of each query."""
        starts = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, out=starts[1:])
        return cls(starts, np.empty(starts[-1]), np.empty(starts[-1], np.int64))


@kernel
def _copy_part(part: Ragged, positions: Positions, whole: Ragged) -> None:
    for query in range(positions.shape[0]):
        source, target = np.uint64(part.starts[query]), np.uint64(whole.starts[positions[query]])
        for at in range(np.uint64(part.starts[query + 1]) - source):
            whole.distances[target + at] = part.distances[source + at]
            whole.ids[target + at] = part.ids[source + at]


def by_count(positions: Positions, part: Ragged) -> tuple[Positions, Ragged]:
    """Put short results of equal length side by side, for `_tables`."""
    if len(positions) < _MIN_TABLE_QUERIES or len(part.ids) > _MAX_MEAN_COUNT * len(positions):
        return positions, part
    counts = np.diff(part.starts)
    order = np.argsort(counts.astype(np.uint16), kind="stable")  # A radix sort.
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    result = Ragged.empty(counts[order])
    _copy_part(part, places, result)
    return positions[order], result


def _tables(starts: Ids, values: NDArray[Any]) -> Iterator[Iterable[NDArray[Any]]]:
    """View each run of equally long results as a table, whose rows NumPy makes quickly."""
    cuts = np.flatnonzero(np.diff(np.diff(starts), prepend=-1, append=-1))
    for (first, start), (last, stop) in pairwise(
        zip(cuts.tolist(), starts[cuts].tolist(), strict=True)
    ):
        run = values[start:stop]
        yield run.reshape(last - first, -1) if stop > start else repeat(run, last - first)


class RadiusResult(NamedTuple):
    """The results of all queries, in the parts in which they were found."""

    n_queries: int
    parts: list[tuple[Positions, Ragged]]
    n_jobs: int | None

    def distances(self) -> NDArray[np.object_]:
        """Give an array of distances for each query."""
        return self._split([part.distances for _, part in self.parts], np.float64)

    def ids(self, rename: Callable[[Ids], NDArray[Any]] = np.asarray) -> NDArray[np.object_]:
        """Give an array of ids for each query."""
        arrays = [rename(part.ids) for _, part in self.parts]
        return self._split(arrays, (arrays[0] if arrays else rename(np.empty(0, np.int64))).dtype)

    def _split(self, arrays: list[NDArray[Any]], dtype: Any) -> NDArray[np.object_]:
        result = np.empty(self.n_queries, object)
        if not self.parts:
            result.fill(np.empty(0, dtype))
        for (positions, part), values in zip(self.parts, arrays, strict=True):
            if len(positions) >= _MIN_TABLE_QUERIES:
                views = chain.from_iterable(_tables(part.starts, values))
                result[positions] = np.fromiter(views, object, len(positions))
                continue
            starts = part.starts.tolist()
            for at, position in enumerate(positions.tolist()):
                result[position] = values[starts[at] : starts[at + 1]]
        return result

    def joined(self) -> Ragged:
        """Give all the results in the order of the queries."""
        counts = np.zeros(self.n_queries, np.int64)
        for positions, part in self.parts:
            counts[positions] = np.diff(part.starts)
        whole = Ragged.empty(counts)
        run_each(lambda part: _copy_part(part[1], part[0], whole), self.parts, self.n_jobs)
        return whole
