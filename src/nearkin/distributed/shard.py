"""What runs on the workers: one shard's neighbours, and merging those of several."""

from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Ids, Positions, RowsLike
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.config import SearchParams
from nearkin.index import FrozenIndex, Index, concatenated_ranges, freeze, has_open_tie, unfreeze
from nearkin.metrics.padded_series import padded_to
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.container import ModelFileError
from nearkin.storage.folders import ShardFile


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


class ShardSummary(NamedTuple):
    """What the client needs to know of a shard."""

    is_exact: bool  # A small shard is, whatever the recall.
    n_weighted_rows: int
    row_bytes: int


def _are_targets_of(training_set: TrainingSet, n_classes: int | None) -> bool:
    """Tell whether a loaded shard has one value or class number for each row."""
    targets = training_set.store.all_targets
    is_plain = training_set.n_outputs == 1 and not training_set.classes
    return is_plain and (n_classes is None or bool(np.isin(targets, np.arange(n_classes)).all()))


class Shard:
    """Consecutive rows, indexed on their worker, with any targets. A shard never changes."""

    def __init__(
        self,
        rows: RowsLike,
        first_id: int,
        params: ShardParams,
        targets: Any = None,
        sample_weight: Any = None,
    ) -> None:
        self.first_id = first_id
        self.training_set = None
        try:
            # Dask never changes a block, so it needs no copy.
            self.index = FrozenIndex.build(rows, *params, copy=False)
            if targets is not None:
                weights = as_sample_weight(sample_weight, self.index.n_rows)
                self.training_set = TrainingSet.of(self.index, targets, weights, False)
        except ValueError as error:
            raise ValueError(f"In the block that starts at row {first_id}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {"first_id": self.first_id, "rows": self.training_set or unfreeze(self.index)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, self.first_id = state["rows"], state["first_id"]
        self.training_set = rows if isinstance(rows, TrainingSet) else None
        self.index = rows.index if isinstance(rows, TrainingSet) else freeze(rows)

    def write(self, file: ShardFile) -> None:
        """Write the rows and their targets, with what is slow to build."""
        file.write(self.__getstate__()["rows"])

    @classmethod
    def read(
        cls,
        file: ShardFile,
        first_id: int,
        n_rows: int,
        *,
        has_targets: bool,
        n_classes: int | None,
        mmap: bool,
    ) -> "Shard":
        """Read what `write` wrote, and check it against what the manifest says."""
        rows, shard = file.read(mmap), cls.__new__(cls)
        if isinstance(rows, TrainingSet if has_targets else Index):
            shard.__setstate__({"first_id": first_id, "rows": rows})
            has_all_rows = shard.index.n_rows == shard.index.next_id == n_rows
            targets = shard.training_set
            if has_all_rows and (targets is None or _are_targets_of(targets, n_classes)):
                return shard
        raise ModelFileError(f"{file.path} does not fit the manifest of its folder.")

    @property
    def nbytes(self) -> int:
        """The shard's rough size. Told this, Dask moves the queries rather than the shard."""
        return int(1.5 * self.index.nbytes)

    @property
    def _weighted_rows(self) -> FrozenIndex:
        return self.index if self.training_set is None else self.training_set.weighted_rows

    def summary(self) -> ShardSummary:
        """Describe the shard to the client."""
        return ShardSummary(self.index.is_exact, self._weighted_rows.n_rows, self.index.nbytes)

    def targets_of(self, ids: Ids) -> tuple[Floats, Floats]:
        """Give the targets and sample weights of the shard's own ids, or zeros if it has none."""
        if self.training_set is None:
            return np.zeros(ids.shape), np.zeros(ids.shape)
        targets, sample_weight = self.training_set.store.of_ids(ids)
        return targets[..., 0], sample_weight

    def nearest(self, block: RowsLike, k: int, known: Nearest | None = None) -> Nearest:
        """Find the k nearest rows, but none beyond the k-th of another shard's `known` rows."""
        queries = self.index.validate(block)
        index = self._weighted_rows
        if not index.n_rows:
            nothing = np.empty((len(queries), 0))
            return Nearest(nothing, nothing.astype(np.int64), nothing, nothing)
        bounds = None if known is None or known.ids.shape[1] < k else known.distances[:, -1]
        distances, ids = index.nearest(queries, min(k, index.n_rows), bounds=bounds)
        is_row = ids != NO_ROW
        global_ids = np.add(ids, self.first_id, where=is_row, out=ids.copy())
        return Nearest(np.where(is_row, distances, np.inf), global_ids, *self.targets_of(ids))

    def within(self, block: RowsLike, radii: Floats, find_next: bool) -> Within:
        """List the rows within the radii that are not NaN."""
        assert self.training_set is not None
        (searched,) = np.nonzero(~np.isnan(radii))
        next_distances = np.full(len(radii), np.inf)
        parts = []
        if len(searched):
            queries = self.index.validate(block)[searched]
            for found in self._weighted_rows.radius_neighborhoods(
                queries, radii[searched], find_next
            ):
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
        blocks = [one.index.stored_rows_of(one.index.ids()) for one in shards]
        # A shard of series that was moved or saved is only as wide as its own longest.
        width = max(block.shape[1] for block in blocks)
        rows = np.concatenate([padded_to(block, width) for block in blocks])
        # Stored rows do not show all that was inferred from them, such as the dtype of hashes.
        inferred = shards[0].index.metric_params()
        params = params._replace(metric_params={**(params.metric_params or {}), **inferred})
        if shards[0].training_set is None:
            return cls(rows, 0, params)
        stored = (one.targets_of(one.index.ids()) for one in shards)
        targets, sample_weight = map(np.concatenate, zip(*stored, strict=True))
        return cls(rows, 0, params, targets, sample_weight)


sizeof.register(Shard)(lambda shard: shard.nbytes)


def merged(k: int, *parts: Nearest) -> Nearest:
    """Keep the k nearest of several shards' rows."""
    whole = Nearest._make(map(np.hstack, zip(*parts, strict=True)))
    order = np.lexsort((whole.ids, whole.distances))[:, :k]
    return Nearest._make(values[np.arange(len(order))[:, None], order] for values in whole)
