"""What runs on the workers: one shard's neighbours, and merging those of several."""

from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions, RowsLike
from nearkin.algorithms.base import merge_nearest
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.config import SearchParams
from nearkin.index import FrozenIndex, concatenated_ranges, has_open_tie
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.training_set import TrainingSet


class ShardParams(NamedTuple):
    """How every shard is indexed."""

    metric: Any
    metric_params: Any
    search: SearchParams


class Nearest(NamedTuple):
    """Each query's nearest rows, sorted by distance and global id.

    A query with too few rows is padded with `NO_ROW` at an infinite distance.
    """

    distances: Floats
    ids: Ids
    targets: Floats
    sample_weight: Floats

    def tie_radii(self, k: int) -> Floats:
        """Give each query's k-th distance if more rows may be as far, and else NaN."""
        if self.ids.shape[1] <= k:
            return np.full(len(self.ids), np.nan)
        kth_distances = self.distances[:, k - 1]
        return np.where(
            has_open_tie(self.distances, self.ids, kth_distances), kth_distances, np.nan
        )


class Entries(NamedTuple):
    """The neighbours of many queries as one flat list.

    An entry is one row, or several rows that have the same distance and the same target.
    """

    queries: Positions
    distances: Floats
    targets: Floats
    sample_weight: Floats
    sizes: NDArray[np.int64]

    @classmethod
    def joined(cls, parts: list["Entries"]) -> "Entries":
        """Concatenate several lists."""
        no_integers, no_floats = np.empty(0, np.int64), np.empty(0)
        empty = cls(no_integers, no_floats, no_floats, no_floats, no_integers)
        return cls._make(map(np.concatenate, zip(empty, *parts, strict=True)))


class Within(NamedTuple):
    """The rows within the radii of some of a block's queries."""

    entries: Entries
    next_distances: Floats  # For every query of the block.


def _flattened(batch: NeighborBatch, queries: Positions) -> Entries:
    """List a batch's entries, with each tie set as one entry for each of its targets."""
    found = batch.neighborhoods
    is_used = (found.sizes > 0) & (np.arange(found.sizes.shape[1]) < found.counts[:, None])
    flat = Entries(
        np.repeat(queries, is_used.sum(axis=1)),
        found.distances[is_used],
        batch.targets[0][is_used],
        batch.sample_weight[is_used],
        found.sizes[is_used],
    )
    is_tie_set = found.entries[is_used] < 0
    single_rows = Entries._make(values[~is_tie_set] for values in flat)

    (totals,) = batch.set_totals
    groups = ~found.entries[is_used][is_tie_set]
    n_targets = np.diff(totals.starts)[groups]
    positions = concatenated_ranges(totals.starts[groups], n_targets)
    # Only the total size at a distance matters, so a set's first entry takes the remainder.
    sizes = np.ones(len(positions), np.int64)
    sizes[np.cumsum(n_targets) - n_targets] += flat.sizes[is_tie_set] - n_targets
    tied_rows = Entries(
        np.repeat(flat.queries[is_tie_set], n_targets),
        np.repeat(flat.distances[is_tie_set], n_targets),
        totals.targets[positions],
        totals.sample_weight[positions],
        sizes,
    )
    return Entries.joined([single_rows, tied_rows])


class Shard:
    """Consecutive rows with their targets, indexed on their worker. A shard never changes."""

    def __init__(
        self,
        rows: RowsLike,
        first_id: int,
        params: ShardParams,
        targets: Any = None,
        sample_weight: Any = None,
    ) -> None:
        try:
            # Dask never changes a block, so it needs no copy.
            index = FrozenIndex.build(rows, *params, copy=False)
            sample_weight = as_sample_weight(sample_weight, index.n_rows)
        except ValueError as error:
            raise ValueError(f"In the block that starts at row {first_id}: {error}") from None
        if targets is None:
            targets = np.zeros(index.n_rows)
        self.first_id = first_id
        self.training_set = TrainingSet.of(index, targets, sample_weight, is_classifier=False)

    @property
    def nbytes(self) -> int:
        """The shard's rough size. Told this, Dask moves the queries rather than the shard."""
        return int(1.5 * self.training_set.index.nbytes)

    def is_exact(self) -> bool:
        """Tell whether it searches exactly, as a small one does whatever the recall."""
        return self.training_set.index.is_exact

    def nearest(self, block: RowsLike, k: int, known: Nearest | None = None) -> Nearest:
        """Find the k nearest rows, but none beyond the k-th of another shard's `known` rows."""
        queries = self.training_set.index.validate(block)
        index = self.training_set.weighted_rows
        if not index.n_rows:
            nothing = np.empty((len(queries), 0))
            return Nearest(nothing, nothing.astype(np.int64), nothing, nothing)
        bounds = None if known is None or known.ids.shape[1] < k else known.distances[:, -1]
        distances, ids = index.nearest(queries, min(k, index.n_rows), bounds=bounds)
        targets, sample_weight = self.training_set.store.of_ids(ids)
        is_row = ids != NO_ROW
        global_ids = np.add(ids, self.first_id, where=is_row, out=ids.copy())
        return Nearest(
            np.where(is_row, distances, np.inf), global_ids, targets[..., 0], sample_weight
        )

    def within(self, block: RowsLike, radii: Floats, find_next: bool) -> Within:
        """List the rows within the radii that are not NaN."""
        (searched,) = np.nonzero(~np.isnan(radii))
        next_distances = np.full(len(radii), np.inf)
        parts = []
        if len(searched):
            queries = self.training_set.index.validate(block)[searched]
            index = self.training_set.weighted_rows
            for found in index.radius_neighborhoods(queries, radii[searched], find_next):
                positions = searched[found.positions()]
                next_distances[positions] = found.next_distances
                parts.append(_flattened(self.training_set.batch(found), positions))
        return Within(Entries.joined(parts), next_distances)


class Replica(Shard):
    """All the rows of a small model, which Dask is to copy to wherever the queries are."""

    nbytes = 1  # So that Dask finds it cheaper to move than any block of queries.

    @classmethod
    def of(cls, shards: list[Shard], params: ShardParams) -> "Replica":
        """Index the rows of all the shards together."""
        parts = [shard.training_set for shard in shards]
        rows = np.concatenate([part.index.stored_rows_of(part.index.ids()) for part in parts])
        # Stored rows do not show all that was inferred from them, such as the dtype of hashes.
        inferred = parts[0].index.metric_params()
        params = params._replace(metric_params={**(params.metric_params or {}), **inferred})
        stored = (part.store.of_ids(part.index.ids()) for part in parts)
        targets, sample_weight = map(np.concatenate, zip(*stored, strict=True))
        return cls(rows, 0, params, targets[:, 0], sample_weight)


sizeof.register(Shard)(lambda shard: shard.nbytes)


def merged(k: int, *parts: Nearest) -> Nearest:
    """Keep the k nearest of several shards' rows."""
    whole = Nearest._make(map(np.hstack, zip(*parts, strict=True)))
    picks = merge_nearest(whole.distances, whole.ids, k)
    return Nearest._make(values[picks] for values in whole)
