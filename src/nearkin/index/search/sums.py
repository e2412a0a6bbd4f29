"""Counts and weighted sums over the rows within a radius, without listing them all at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import CheckedRows, DenseRows, Floats, Ids, Positions, read_only, widened
from nearkin._utils.threads import balanced_blocks, cached_property, map_each, run_each
from nearkin.algorithms.base import SearchRequest, SearchResult, as_float64
from nearkin.algorithms.batches import radius_batches
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.kd_tree.build import KDTreeArrays, build_tree
from nearkin.algorithms.radius_sums import (
    LISTED_LANES,
    MAX_RADIUS,
    MIN_RADIUS,
    NORMS,
    TOPHAT,
    Profile,
    TreeWeights,
    sum_in_tree,
    sum_listed,
)
from nearkin.index.core.frozen import FrozenIndex
from nearkin.metrics.embedded import EmbeddedSpace
from nearkin.metrics.norms import p_norm

_COUNT = Profile()
# The work that a thread takes at a time: pairs of a query and a row in a tree, or else queries.
_MIN_BLOCK_PAIRS, _MAX_BLOCK_PAIRS = 1 << 19, 1 << 28
_MIN_BLOCK, _MAX_BLOCK = 64, 4096
_SAMPLED_QUERIES = 8  # Of a block, to size its buffer of results.
_EMBEDDING_MARGIN = 2.0**-24  # Far more than the relative rounding errors of a norm and a distance.


class _WeightedTree(NamedTuple):
    arrays: KDTreeArrays
    weights: TreeWeights
    error: float  # The most that rounding in the embedding of a row can change a norm.


class RadiusSums:
    """Sums over an index that was never edited, with a weight for each id.

    The Euclidean, Manhattan and Chebyshev norms are summed in a k-d tree, and the metrics that
    embed in those are counted in one. All else is searched by radius, a batch at a time. Queries
    come from the index's `validate`. Any thread may use it: only its tree is built on first use.
    """

    def __init__(self, index: FrozenIndex, weights: Floats | None = None) -> None:
        self._snapshot = index._snapshot
        (self._segment,) = self._snapshot.segments
        space = index.space
        self._embedding = (
            space if isinstance(space, EmbeddedSpace) and space.is_embeddable else None
        )
        self._norm = p_norm(space.metric.p) if self._embedding else space.metric
        self._has_tree = type(self._norm) in NORMS
        self._n_jobs = index.params.n_jobs
        self._counts_distinct_rows = weights is None and index.duplicate_sets is None
        # A search finds identical rows once, so their representative gets all their weight.
        totals = np.bincount(self._snapshot.representatives(), weights, index.next_id)
        self._weights = totals.astype(np.float64)

    @cached_property
    def _tree(self) -> _WeightedTree:
        algorithm = self._segment.algorithm.for_queries(0)  # The one in use.
        points, error = widened(self._segment.rows), 0.0
        if self._embedding:
            points, errors = self._embedding.embed(points)
            points, error = read_only(np.ascontiguousarray(points)), float(errors.max())
        if isinstance(algorithm, KDTree):
            tree = algorithm.arrays
        else:
            tree = build_tree(
                points, self._snapshot.config.build_params._replace(metric=self._norm)
            )
        return _WeightedTree(tree, TreeWeights.of(tree, self._weights[self._segment.id_map]), error)

    def within(
        self,
        queries: CheckedRows,
        radii: Floats,
        profile: Profile = _COUNT,
        nearest: Floats | None = None,
    ) -> Floats:
        """Sum the weights times the profile, over the rows within each query's radius.

        `nearest` is as in `profile_terms`.
        """
        nearest = np.zeros(len(radii)) if nearest is None else nearest
        sums = np.full(len(radii), np.nan)
        if self._has_tree and self._embedding and profile.shape == TOPHAT:
            sums = self._count_embedded(self._embedding, queries, radii)
        elif self._has_tree and not self._embedding and profile.bandwidth >= MIN_RADIUS:
            sums = self._sum_in_tree(queries, radii, profile, nearest)
        (rest,) = np.nonzero(np.isnan(sums))
        if len(rest) and profile.shape == TOPHAT and self._counts_distinct_rows:
            sums[rest] = self._count_distinct(queries[rest], radii[rest])
        elif len(rest):
            sums[rest] = self._sum_listed(queries[rest], radii[rest], profile, nearest[rest])
        return sums

    def pair_counts(self, queries: CheckedRows, radii: Floats) -> Ids:
        """Count the pairs of a query and a row that are within each of some ascending radii."""
        n_queries = len(queries)
        if not (n_queries and len(radii)):
            return np.zeros(len(radii), np.int64)
        if self._has_tree:
            counts = (self.within(queries, np.full(n_queries, radius)) for radius in radii)
            return np.array([one.astype(np.int64).sum() for one in counts])
        largest = np.full(n_queries, radii[-1])

        def count(block: slice) -> Ids:
            by_bin = np.zeros(len(radii), np.int64)
            for _, found in self._listed(queries[block], largest[block]):
                is_found = np.arange(found.rows.shape[1]) < found.counts[:, None]
                bins = np.searchsorted(radii, found.distances[is_found])
                sizes = self._weights[found.rows[is_found]]
                by_bin += np.bincount(bins, sizes, len(radii)).astype(np.int64)
            return by_bin

        return np.cumsum(np.sum(map_each(count, self._blocks(n_queries), self._n_jobs), axis=0))

    def _sum_in_tree(
        self, points: DenseRows, radii: Floats, profile: Profile, nearest: Floats
    ) -> Floats:
        """Give the sums, with NaN for a radius that is too small or too large for the tree."""
        tree, weights, _ = self._tree
        n_rows = len(tree.order)
        sizes = max(1, _MIN_BLOCK_PAIRS // n_rows), max(_MIN_BLOCK, _MAX_BLOCK_PAIRS // n_rows)
        sums = np.empty(len(radii))

        def add_up(block: slice) -> None:
            pending = np.empty(len(tree.level_starts), np.int64)
            own = as_float64(points[block]), radii[block], nearest[block]
            sum_in_tree(self._norm, tree, weights, profile, *own, pending, sums[block])

        run_each(add_up, balanced_blocks(len(radii), *sizes, self._n_jobs), self._n_jobs)
        return np.where((radii >= MIN_RADIUS) & (radii <= MAX_RADIUS), sums, np.nan)

    def _count_embedded(self, space: EmbeddedSpace, queries: CheckedRows, radii: Floats) -> Floats:
        """Count in the embedding, once with a slightly smaller radius and once with a larger.

        Where the two counts differ, rounding could decide the answer, and the result is NaN.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            points, errors = space.embed(queries)
            norms = space.norm_at(radii)
            margins = 2 * (errors + self._tree.error) + _EMBEDDING_MARGIN * norms
            bounds = norms - margins, norms + margins
        least, most = (self._sum_in_tree(points, own, _COUNT, own) for own in bounds)
        return np.where(least == most, least, np.nan)

    def _sum_listed(
        self, queries: CheckedRows, radii: Floats, profile: Profile, nearest: Floats
    ) -> Floats:
        sums = np.empty(len(radii))

        def add_up(block: slice) -> None:
            scratch = np.empty((2, LISTED_LANES))
            for some, found in self._listed(queries[block], radii[block]):
                own = np.empty(len(some))
                sum_listed(profile, found, self._weights, nearest[block][some], scratch, own)
                sums[block][some] = own

        run_each(add_up, self._blocks(len(radii)), self._n_jobs)
        return sums

    def _blocks(self, n_queries: int) -> list[slice]:
        return balanced_blocks(n_queries, _MIN_BLOCK, _MAX_BLOCK, self._n_jobs)

    def _count_distinct(self, queries: CheckedRows, radii: Floats) -> Ids:
        """Count the distinct rows. A radius search counts them all, even if it keeps only one."""
        return self._snapshot.find(queries, SearchRequest(1, radii, is_sorted=False)).counts

    def _listed(
        self, queries: CheckedRows, radii: Floats
    ) -> Iterator[tuple[Positions, SearchResult]]:
        """Yield the rows within each query's radius, unsorted, a batch of queries at a time."""
        # A query that overflows the buffer is searched again, so a sample sets the buffer's size.
        sample = slice(None, None, -(-len(radii) // _SAMPLED_QUERIES))
        most = int(self._count_distinct(queries[sample], radii[sample].copy()).max())
        request = SearchRequest(most + most // 4 + 8, radii, is_sorted=False)
        return radius_batches(self._snapshot.find, self._snapshot.n_distinct, queries, request)
