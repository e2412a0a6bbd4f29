"""Outlier scores: the mean distance to the nearest rows of a sample of ordinary rows.

The mean over a fixed share of the rows is the *distance to measure* (Chazal, Cohen-Steiner and
Mérigot, 2011). Unlike the distance to a few neighbours, it also finds outliers that form a small
cluster. A sample estimates it well, which makes the time linear in the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, Ids, Positions
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks, cached_property
from nearkin.algorithms.config import SearchParams
from nearkin.index import FrozenIndex
from nearkin.storage.objects import stored

# The benchmark suite `outliers` bears on these four.
_MAX_SAMPLE_ROWS = 2000  # Half as many take half the time, and rank a little worse.
_NEIGHBOR_SHARE = 0.075  # Shares from 0.05 to 0.1 do about as well.
_MIN_NEIGHBORS = 10  # In a small table, that share is too few to reach beyond a small cluster.
_MAX_OUTLIER_SHARE = 0.1  # So much of the sample is dropped, so that outliers hide no others.

_FENCE = 2.0  # For normal scores, this is about four standard deviations above their mean.
_SAME_ROW_DISTANCE = 1e-9  # More than rounding.
_BLOCK_ROWS = 16_384


@stored
@dataclass(frozen=True, eq=False)
class Reference:
    """A sample of ordinary rows, against which any row is scored. It is immutable."""

    points: CheckedRows
    rows: Positions  # Of the points, among the fitted rows.
    metric: Any
    k: int
    n_jobs: int | None

    @classmethod
    def of(
        cls,
        hashes: NDArray[np.uint64],
        points_of: Callable[[Positions], CheckedRows],
        metric: Any,
        k: int | None,
        n_jobs: int | None,
    ) -> "Reference":
        """Draw a sample by the rows' hashes, and drop those of its rows that lie furthest out."""

        def of_rows(rows: Positions, share: float) -> "Reference":
            wanted = k or max(min(_MIN_NEIGHBORS, len(rows) // 2), int(share * len(rows)))
            return cls(points_of(rows), rows, metric, min(wanted, len(rows) - 1), n_jobs)

        # Even steps through the sorted hashes give identical rows their due share of the sample.
        size = min(len(hashes), _MAX_SAMPLE_ROWS)
        rows = np.argsort(hashes, kind="stable")[np.arange(size) * len(hashes) // size]
        # With so many neighbours, half of them are ordinary even if all the outliers lie together.
        sample = of_rows(rows, 2 * _MAX_OUTLIER_SHARE)
        order = np.argsort(sample.scores(size, sample.points.__getitem__), kind="stable")
        n_kept = size - int(_MAX_OUTLIER_SHARE * size)
        return of_rows(rows[np.sort(order[:n_kept])], _NEIGHBOR_SHARE)

    @cached_property
    def _index(self) -> FrozenIndex:
        return FrozenIndex.build(self.points, self.metric, None, SearchParams(n_jobs=self.n_jobs))

    def nearest(self, queries: CheckedRows, offsets: Floats) -> tuple[Floats, Ids]:
        """Give the distances to each query's k nearest points, and their positions.

        One point that equals the query is skipped, as it may be the query itself. So a row has the
        same score whether it was sampled or not, and whether it is fitted or new. Each query lies
        its offset away from the points, at a right angle to their coordinates.
        """
        distances, ids = self._index.nearest(self._index.validate(queries), self.k + 1)
        is_own = distances[:, :1] < _SAME_ROW_DISTANCE
        distances = np.where(is_own, distances[:, 1:], distances[:, :-1])
        at = np.flatnonzero(offsets)
        distances[at] = np.hypot(distances[at], offsets[at, None])
        return distances, np.where(is_own, ids[:, 1:], ids[:, :-1])

    def scores(
        self, n_rows: int, points_of: Callable[[slice], CheckedRows], offsets: Floats | None = None
    ) -> Floats:
        """Score rows, whose coordinates are asked for one block at a time."""
        scores = np.empty(n_rows)
        offsets = np.zeros(n_rows) if offsets is None else offsets
        for block in tracked("Scoring rows", blocks(n_rows, _BLOCK_ROWS)):
            scores[block] = self.nearest(points_of(block), offsets[block])[0].mean(axis=1)
        return scores


def outlier_threshold(scores: Floats, least: float = 0.0) -> float:
    """Give the score above which a row is an outlier, which is above `least`.

    It is a fence like Tukey's, but measured from the median to the highest ordinary score. Scores
    are so skewed that a fence from the quartiles would mark many rows of a clean table.
    """
    median, highest = np.quantile(scores, [0.5, 1 - _MAX_OUTLIER_SHARE], method="lower")
    return max(float(highest + _FENCE * (highest - median)), least) + _SAME_ROW_DISTANCE
