"""What runs on the workers: one shard's answers, and merging those of several."""

from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.duplicates import runs
from nearkin.index.index import Index
from nearkin.index.queries import nearest
from nearkin.index.ties import radius_neighborhoods
from nearkin.predict.targets import as_sample_weight
from nearkin.predict.training_set import TrainingSet


class Nearest(NamedTuple):
    """Each query's nearest rows so far, by (distance, global id); `NO_ROW` pads at infinity."""

    distances: Floats
    ids: NDArray[np.int64]
    labels: Floats
    masses: Floats

    def edges(self, k: int) -> Floats:
        """Give each query's k-th distance where the row after it is as far, and else NaN."""
        if self.ids.shape[1] <= k:
            return np.full(len(self.ids), np.nan)
        is_tied = (self.distances[:, k] == self.distances[:, k - 1]) & (self.ids[:, k] != NO_ROW)
        return np.where(is_tied, self.distances[:, k], np.nan)


class Within(NamedTuple):
    """The rows within some queries' radii, as a flat list in which identical rows are summed."""

    queries: NDArray[np.intp]
    distances: Floats
    labels: Floats
    masses: Floats
    sizes: NDArray[np.int64]
    next_distances: Floats  # For every query of the block.


class Shard:
    """Consecutive rows with their targets, indexed on the worker that holds them."""

    def __init__(
        self,
        rows: Any,
        first_id: int,
        arguments: dict[str, Any],
        labels: Any = None,
        masses: Any = None,
    ) -> None:
        try:
            # Dask never changes a block, and its own threads run the tasks side by side.
            index = Index(rows, **arguments, n_jobs=1, copy=False)
            labels, masses = (
                np.zeros(len(index)) if labels is None else labels,
                as_sample_weight(masses, len(index)),
            )
        except ValueError as error:
            raise ValueError(f"In the block that starts at row {first_id}: {error}") from None
        self.first_id, self.memory = (
            first_id,
            TrainingSet.of(index, labels, masses, is_classifier=False),
        )

    @property
    def nbytes(self) -> int:
        """Roughly what moving the shard costs, by which Dask moves the queries instead."""
        return int(1.5 * sum(segment.rows.nbytes for segment in self.memory.snapshot.segments))

    def is_exact(self) -> bool:
        """Tell whether it searches exactly, as a small one does whatever the recall."""
        return self.memory.snapshot.is_exact

    def nearest(self, block: Any, k: int, known: Nearest | None = None) -> Nearest:
        """Search, skipping whatever is further than the k-th of the rows `known` already."""
        queries, voters = self.memory.index._checked(block, "X"), self.memory.voters
        bounds = None if known is None or known.ids.shape[1] < k else known.distances[:, -1]
        if not voters.n_rows:
            return Nearest(
                *(np.empty((len(queries), 0), kind) for kind in (float, np.int64, float, float))
            )
        distances, ids = nearest(voters, queries, min(k, voters.n_rows), bounds=bounds)
        (labels, masses), is_real = self.memory.targets.of_ids(ids), ids != NO_ROW
        global_ids = np.add(ids, self.first_id, where=is_real, out=ids.copy())
        return Nearest(np.where(is_real, distances, np.inf), global_ids, labels[..., 0], masses)

    def within(self, block: Any, radii: Floats, find_next: bool) -> Within:
        """List the rows within the radii that are not NaN."""
        memory, (asked,), next_distances = (
            self.memory,
            np.nonzero(~np.isnan(radii)),
            np.full(len(radii), np.inf),
        )
        parts: list[tuple[Any, ...]] = [
            (asked[:0], next_distances[:0], next_distances[:0], next_distances[:0], asked[:0])
        ]
        if len(asked) and memory.voters.n_rows:
            queries = memory.index._checked(block, "X")[asked]
            for found in radius_neighborhoods(
                memory.voters, queries, radii[asked], find_next=find_next
            ):
                ((ballots, tally),), is_used = (
                    memory.ballots(found, next_distances[:0]),
                    found.sizes > 0,
                )
                is_used &= np.arange(is_used.shape[1]) < found.counts[:, None]
                owners, groups = asked[found.positions()], ~found.entries[is_used]
                next_distances[owners], is_group = found.next_distances, groups >= 0
                flat = (
                    np.repeat(owners, is_used.sum(axis=1)),
                    found.distances[is_used],
                    ballots.labels[is_used],
                    ballots.masses[is_used],
                    found.sizes[is_used],
                )
                parts.append(tuple(values[~is_group] for values in flat))
                # A group comes as one line for each of its labels; only its sizes' total matters.
                starts, counts = (
                    tally.starts[groups[is_group]],
                    np.diff(tally.starts)[groups[is_group]],
                )
                sizes, lines = np.ones(counts.sum(), np.int64), runs(starts, counts)
                sizes[np.cumsum(counts) - counts] += flat[4][is_group] - counts
                own, distances = (np.repeat(values[is_group], counts) for values in flat[:2])
                parts.append((own, distances, tally.labels[lines], tally.masses[lines], sizes))
        return Within(*map(np.concatenate, zip(*parts, strict=True)), next_distances)  # type: ignore[call-arg]


class Replica(Shard):
    """All the rows of a small model, which Dask is to copy to wherever the queries are."""

    nbytes = 1

    @classmethod
    def of(cls, shards: list[Shard], arguments: dict[str, Any]) -> "Replica":
        """Join shards."""
        rows = np.concatenate([shard.memory.snapshot.rows() for shard in shards])
        targets = (shard.memory.targets.of_ids(shard.memory.index.ids) for shard in shards)
        labels, masses = map(np.concatenate, zip(*targets, strict=True))
        return cls(rows, 0, arguments, labels[:, 0], masses)


sizeof.register(Shard)(lambda shard: shard.nbytes)


def merged(k: int, *parts: Nearest) -> Nearest:
    """Keep the k nearest of several shards' rows."""
    whole = Nearest(*map(np.hstack, zip(*parts, strict=True)))
    order = np.lexsort((whole.ids, whole.distances))[:, :k]
    return Nearest(*(np.take_along_axis(values, order, 1) for values in whole))  # type: ignore[arg-type]
