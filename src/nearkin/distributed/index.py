"""An index whose shards live on the workers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from dask import delayed

from nearkin._utils.arrays import RowsLike, check_count, check_n_features
from nearkin._utils.threads import cached_property
from nearkin.algorithms.config import IndexConfig, SearchParams, check_search_params
from nearkin.distributed.blocks import as_array, block_tasks, column_names, joined
from nearkin.distributed.runners import Runner, runner_for
from nearkin.distributed.shard import Replica, Shard, ShardParams, merged
from nearkin.metrics import make_space
from nearkin.storage.documents import checking
from nearkin.storage.folders import ShardFile, new_fit_id
from nearkin.storage.objects import check_keys
from nearkin.storage.stored_names import SHARDED_INDEX_KEYS

# The user must give these, or each shard would estimate its own and so measure differently.
_REQUIRED_METRIC_PARAMS = {"seuclidean": ["V"], "mahalanobis": ["VI", "V"], "gower": ["ranges"]}
# A block of queries must outweigh the cost of its tasks, and its results must stay small.
_MIN_QUERIES, _MAX_QUERIES = 256, 8192
_BLOCK_RESULTS = 1 << 20
_MERGED_AT_ONCE = 16
# A model up to this size is copied to the queries' workers, if the queries are this many times
# larger than it.
_SMALL_MODEL_BYTES = 1 << 26
_MIN_QUERY_RATIO = 4


def checked_shard_params(
    metric: Any, metric_params: Any, algorithm: str, recall: float, memory: float | str | None
) -> ShardParams:
    """Check the parameters on the client, so that a mistake is reported once and at once."""
    space = make_space(metric, metric_params)
    # Dask's own threads run the tasks side by side.
    search = SearchParams(algorithm=algorithm, recall=recall, memory=memory, n_jobs=1)
    check_search_params(search, space)
    if space.name == "precomputed":
        raise ValueError("A cluster searches rows, and not precomputed distances.")
    keys = _REQUIRED_METRIC_PARAMS.get(space.name)
    if keys and not space.parameters.keys() & keys:
        raise ValueError(
            f"On a cluster, {space.name} needs metric_params[{keys[0]!r}], computed from all the "
            "rows."
        )
    return ShardParams(metric, metric_params, search)


class SearchPlan(NamedTuple):
    """The tasks into which a search is divided."""

    queries: Any  # The Dask array, in the blocks that are searched.
    shards: list[Any]
    blocks: list[Any]  # A task for each block of queries.


class _Layout(NamedTuple):
    """How rows are divided into shards, and indexed."""

    fit_id: str
    sizes: list[int]  # The rows of each shard, of which none is empty.
    n_features: int
    names: list[Any] | None
    params: ShardParams

    def first_ids(self) -> list[int]:
        """Give the id of each shard's first row."""
        return [0, *accumulate(self.sizes[:-1])]

    def files(self, folder: Path) -> list[ShardFile]:
        """Name each shard's file."""
        return [ShardFile(folder, self.fit_id, number) for number in range(len(self.sizes))]

    def check_budget(self) -> None:
        """Refuse a budget that the largest shard cannot meet, before any is built."""
        metric, metric_params, search = self.params
        if search.memory is not None:
            no_rows = np.empty((0, self.n_features), np.float32)
            config = IndexConfig(make_space(metric, metric_params), search, no_rows)
            config.check_budget(max(self.sizes))


def _stored_layout(state: dict[str, Any]) -> _Layout:
    """Check what `ShardedIndex.state` gave."""
    check_keys("index", state, SHARDED_INDEX_KEYS)
    if not (isinstance(state["fit_id"], str) and len(state["sizes"])):
        raise ValueError("The stored index has no shards.")
    names = state["column_names"]
    return _Layout(
        state["fit_id"],
        [check_count(size, "sizes") for size in state["sizes"]],
        check_count(state["n_features"], "n_features"),
        None if names is None else list(names),
        checked_shard_params(
            *(state[key] for key in ("metric", "metric_params", "algorithm", "recall", "memory"))
        ),
    )


def _as_is(value: Any) -> Any:
    """Wrap a task's argument, so that Dask does not search it for other tasks."""
    return delayed(value, traverse=False)


class ShardedIndex:
    """Shards that a runner keeps, and the task graphs that search them.

    The shards never change. The replica is cached without a lock: at worst it is built twice.
    """

    def __init__(self, runner: Runner, layout: _Layout, tasks: list[Any]) -> None:
        """Run the task that makes each shard. It runs again if the shard's worker is lost."""
        self.runner = runner
        self.n_rows, self.n_features = sum(layout.sizes), layout.n_features
        self._layout = layout
        self._names, self._params = layout.names, layout.params
        self.shards = runner.persist(tasks)
        # This waits for the shards, and raises what a worker did.
        summaries = runner.compute(list(map(delayed(Shard.summary), self.shards)))
        self.is_exact = all(one.is_exact for one in summaries)
        self.n_weighted_rows = sum(one.n_weighted_rows for one in summaries)
        self._nbytes = sum(one.row_bytes for one in summaries)

    @classmethod
    def build(
        cls,
        runner: Runner,
        rows: Any,
        names: list[Any] | None,
        params: ShardParams,
        *targets: list[Any],
    ) -> Self:
        """Build the shards; `targets` are tasks for each block's targets and sample weights."""
        if not len(rows):
            raise ValueError("X has no rows.")
        sizes = [int(size) for size in rows.chunks[0]]
        layout = _Layout(new_fit_id(), list(filter(None, sizes)), int(rows.shape[1]), names, params)
        layout.check_budget()
        shared_params = _as_is(params)
        blocks = compress(zip(block_tasks(rows), *targets, strict=True), sizes)
        tasks = [
            delayed(Shard)(block, first, shared_params, *own)
            for first, (block, *own) in zip(layout.first_ids(), blocks, strict=True)
        ]
        return cls(runner, layout, tasks)

    def state(self) -> dict[str, Any]:
        """Give what a folder's manifest holds of the index."""
        metric, metric_params, search = self._params
        return {
            "fit_id": self._layout.fit_id,
            "sizes": self._layout.sizes,
            "n_features": self.n_features,
            "column_names": self._names,
            "metric": metric,
            "metric_params": metric_params,
            "algorithm": search.algorithm,
            "recall": search.recall,
            "memory": search.memory,
            "needs_client": self.runner.client is not None,
        }

    def write(self, folder: Path) -> list[Path]:
        """Have each shard written by its worker, and give the files."""
        files = self._layout.files(folder)
        self.runner.compute(list(map(delayed(Shard.write), self.shards, map(_as_is, files))))
        return [file.path for file in files]

    @classmethod
    def read(
        cls,
        state: dict[str, Any],
        folder: Path,
        mmap: bool,
        has_targets: bool = False,
        n_classes: int | None = None,
    ) -> Self:
        """Have the current client's workers read the shards that `write` wrote."""
        with checking(folder):
            layout = _stored_layout(state)
            needs_client = bool(state["needs_client"])
        files = layout.files(folder)
        for file in files:
            file.check_exists()
        runner = runner_for(None)
        if needs_client and runner.client is None:  # It may well be too large for this machine.
            raise ValueError(
                f"{folder} holds a cluster's model, and there is no Dask client. Connect first, "
                "with distributed.Client(address), or Client() for this machine."
            )
        read = delayed(partial(Shard.read, has_targets=has_targets, n_classes=n_classes, mmap=mmap))
        tasks = [
            read(_as_is(file), first, size)
            for file, first, size in zip(files, layout.first_ids(), layout.sizes, strict=True)
        ]
        return cls(runner, layout, tasks)

    @cached_property
    def _replica(self) -> Any:
        params = self._params
        if self.is_exact:
            params = params._replace(search=replace(params.search, algorithm="auto", recall=1.0))
        return self.runner.persist([delayed(Replica.of)(self.shards, _as_is(params))])[0]

    def plan(self, Q: RowsLike, k: int, with_sizes: bool = False) -> SearchPlan:
        """Check queries, and cut them into blocks."""
        given_names = column_names(Q)
        if self._names is not None and given_names is not None:
            missing = [name for name in self._names if name not in given_names]
            if missing:
                raise ValueError(f"The column {missing[0]!r} is missing.")
            Q = Q[self._names]
        queries = as_array(Q, "X", 2, self.runner if with_sizes else None)
        if self._params.metric != "dtw":  # Series may be of any length.
            check_n_features(queries.shape[1], self.n_features, "X", "Index")
        shards = [self._replica] if self._prefers_replica(queries) else self.shards
        queries = self._rechunked(queries, len(shards), k)
        return SearchPlan(queries, shards, block_tasks(queries, for_later=True))

    def _rechunked(self, queries: Any, n_shards: int, k: int) -> Any:
        """Cut queries into blocks that keep every thread busy."""
        if np.isnan(queries.shape[0]) or not len(queries):
            return queries
        n_threads = self.runner.n_threads()
        # Each block is a task for each shard, so cut finely only where `nearest` can then use the
        # first shard's results as bounds.
        uses_bounds = len(queries) >= _MIN_QUERIES * min(n_shards, n_threads)
        n_blocks = 2 * n_threads if uses_bounds else math.ceil(2 * n_threads / n_shards)
        size = max(math.ceil(len(queries) / n_blocks), _MIN_QUERIES)
        size = min(size, _MAX_QUERIES, max(1, _BLOCK_RESULTS // k))
        return queries.rechunk({0: size}) if max(queries.chunks[0]) > size else queries

    def _prefers_replica(self, queries: Any) -> bool:
        """Tell whether copying the rows to the queries moves less data than the reverse."""
        if self._params.search.memory is not None:  # A copy of all the rows would break it.
            return False
        if np.isnan(queries.shape[0]):
            query_bytes = queries.numblocks[0] * _SMALL_MODEL_BYTES // 4
        else:
            query_bytes = queries.nbytes
        is_small = self._nbytes <= _SMALL_MODEL_BYTES
        return bool(is_small and query_bytes > _MIN_QUERY_RATIO * self._nbytes)

    def nearest(self, plan: SearchPlan, k: int) -> list[Any]:
        """Give a task for each block's k nearest rows."""
        _, shards, blocks = plan
        # The first shard's results let the others skip rows, but they must then wait for it. That
        # pays only if there are enough blocks to keep the threads busy meanwhile.
        uses_bounds = len(shards) > 1 and len(blocks) >= min(len(shards), self.runner.n_threads())
        results = []
        for number, block in enumerate(blocks):
            start = number % len(shards)
            first, *others = shards[start:] + shards[:start]
            parts = [delayed(Shard.nearest)(first, block, k)]
            known = parts[0] if uses_bounds else None
            parts += [delayed(Shard.nearest)(shard, block, k, known) for shard in others]
            while len(parts) > 1:
                parts = [
                    delayed(merged)(k, *parts[at : at + _MERGED_AT_ONCE])
                    for at in range(0, len(parts), _MERGED_AT_ONCE)
                ]
            results.append(parts[0])
        return results


class Index:
    """Search over a Dask array or data frame, with the answers of `nearkin.Index`.

    Each block of rows is indexed on a worker and stays there. If a worker is lost, Dask builds its
    shards again from their source. `nearkin.save` writes the index to a folder.

    Parameters
    ----------
    X : Dask array or data frame of shape (n_rows, n_columns)
        Row ``i`` gets the id ``i``. Blocks of 100 MB to 1 GB suit best.
    metric, metric_params, algorithm, recall
        As in `nearkin.Index`.
    memory : int or str, optional
        What each shard may hold besides its rows, as in `nearkin.Index`.
    client : distributed.Client, optional
        By default the current one, or else this process's threads do the work.

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin as nk
    >>> index = nk.distributed.Index(da.arange(10, chunks=4)[:, None])
    >>> distances, ids = index.search([[3.9]], k=2)
    >>> ids.compute()
    array([[4, 3]])
    """

    def __init__(
        self,
        X: RowsLike,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        *,
        memory: float | str | None = None,
        client: Any = None,
    ) -> None:
        params = checked_shard_params(metric, metric_params, algorithm, recall, memory)
        runner = runner_for(client)
        self.client = runner.client
        rows = as_array(X, "X", 2, runner)
        self._sharded = ShardedIndex.build(runner, rows, column_names(X), params)

    def _manifest_state(self) -> dict[str, Any]:
        return {"shards": self._sharded.state()}

    def _write_shards(self, folder: Path) -> list[Path]:
        return self._sharded.write(folder)

    @classmethod
    def _from_folder(cls, state: dict[str, Any], folder: Path, mmap: bool) -> Self:
        index = cls.__new__(cls)
        index._sharded = ShardedIndex.read(state["shards"], folder, mmap)
        index.client = index._sharded.runner.client
        return index

    def __len__(self) -> int:
        return self._sharded.n_rows

    def search(self, Q: RowsLike, k: int) -> tuple[Any, Any]:
        """Find the `k` nearest rows of each query, lazily.

        Parameters
        ----------
        Q : Dask array or data frame, or array-like, of shape (n_queries, n_columns)
        k : int

        Returns
        -------
        distances, ids : Dask arrays of shape (n_queries, k)
            Compute them together, by ``dask.compute(distances, ids)``, to search once.
        """
        if check_count(k, "k") > len(self):
            raise ValueError(f"k={k} is more than the {len(self)} rows in the index; lower k.")
        plan = self._sharded.plan(Q, k)
        found = self._sharded.runner.for_any_scheduler(self._sharded.nearest(plan, int(k)))
        distances = joined([one.distances for one in found], plan.queries, (k,), np.float64)
        return distances, joined([one.ids for one in found], plan.queries, (k,), np.int64)
