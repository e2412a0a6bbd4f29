"""An index whose shards live on the workers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask import delayed

from nearkin._utils.arrays import RowsLike, check_count, check_n_features
from nearkin._utils.threads import cached_property
from nearkin.algorithms.config import SearchParams, check_search_params
from nearkin.distributed.blocks import as_array, block_tasks, column_names, joined
from nearkin.distributed.runners import Runner, runner_for
from nearkin.distributed.shard import Replica, Shard, ShardParams, merged
from nearkin.metrics import make_space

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
    metric: Any, metric_params: Any, algorithm: str, recall: float
) -> ShardParams:
    """Check the parameters on the client, so that a mistake is reported once and at once."""
    space = make_space(metric, metric_params)
    # Dask's own threads run the tasks side by side.
    search = SearchParams(algorithm=algorithm, recall=recall, n_jobs=1)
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


class ShardedIndex:
    """Shards that a runner keeps, and the task graphs that search them.

    The shards never change. The replica is cached without a lock: at worst it is built twice.
    """

    def __init__(
        self,
        runner: Runner,
        rows: Any,
        names: list[Any] | None,
        params: ShardParams,
        *targets: list[Any],
    ) -> None:
        """Build the shards; `targets` are tasks for each block's targets and sample weights."""
        if not len(rows):
            raise ValueError("X has no rows.")
        self.runner = runner
        self.n_rows, self.n_features = map(int, rows.shape)
        self._names = names
        self._params = params
        self._nbytes = rows.nbytes
        sizes = rows.chunks[0]
        first_ids = np.cumsum([0, *sizes[:-1]]).tolist()
        shared_params = delayed(params, traverse=False)
        blocks = zip(sizes, block_tasks(rows), first_ids, *targets, strict=True)
        self.shards = runner.persist(
            [
                delayed(Shard)(block, first, shared_params, *own)
                for size, block, first, *own in blocks
                if size
            ]
        )
        # This waits for the shards, and raises what a worker did.
        self.is_exact = all(runner.compute(list(map(delayed(Shard.is_exact), self.shards))))

    @cached_property
    def _replica(self) -> Any:
        params = self._params
        if self.is_exact:
            params = params._replace(search=replace(params.search, algorithm="auto", recall=1.0))
        return self.runner.persist(
            [delayed(Replica.of)(self.shards, delayed(params, traverse=False))]
        )[0]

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
    shards again from their source.

    Parameters
    ----------
    X : Dask array or data frame of shape (n_rows, n_columns)
        Row ``i`` gets the id ``i``. Blocks of 100 MB to 1 GB suit best.
    metric, metric_params, algorithm, recall
        As in `nearkin.Index`.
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
        client: Any = None,
    ) -> None:
        params = checked_shard_params(metric, metric_params, algorithm, recall)
        runner = runner_for(client)
        self.client = runner.client
        rows = as_array(X, "X", 2, runner)
        self._sharded = ShardedIndex(runner, rows, column_names(X), params)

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
