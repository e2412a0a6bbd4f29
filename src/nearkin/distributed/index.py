"""An index whose shards live on the workers."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from dask import delayed

from nearkin.algorithms.config import check_algorithm
from nearkin.algorithms.recall.target import checked_recall_target
from nearkin.distributed.blocks import as_array, client_for, column_names, joined, pieces
from nearkin.distributed.shard import Replica, Shard, merged
from nearkin.index.validation import check_count
from nearkin.metrics import make_space

# Shards would each estimate their own, and so measure differently.
_NEEDED = {"seuclidean": ["V"], "mahalanobis": ["VI", "V"], "gower": ["ranges"]}
_MIN_QUERIES, _MAX_QUERIES, _BLOCK_RESULTS = 256, 8192, 1 << 20
_MERGED_AT_ONCE = 16
_SMALL_MODEL_BYTES, _HUGE_QUERIES = 1 << 26, 4


def checked_arguments(
    metric: Any, metric_params: Any, algorithm: str, recall: float
) -> dict[str, Any]:
    """Refuse on the client what every worker would."""
    space = make_space(metric, metric_params)
    check_algorithm(algorithm, space)
    checked_recall_target(algorithm, recall, None)
    if space.name == "precomputed":
        raise ValueError("A cluster searches rows, and not precomputed distances.")
    if (keys := _NEEDED.get(space.name)) and not space.parameters.keys() & keys:
        raise ValueError(
            f"On a cluster, {space.name} needs metric_params[{keys[0]!r}], computed from all the "
            "rows."
        )
    return {
        "metric": metric,
        "metric_params": metric_params,
        "algorithm": algorithm,
        "recall": recall,
    }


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
        By default the current one, or else a local cluster is started.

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
        X: Any,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: Mapping[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        *,
        client: Any = None,
    ) -> None:
        arguments, self.client = (
            checked_arguments(metric, metric_params, algorithm, recall),
            client_for(client),
        )
        self._build(as_array(X, "X", 2, with_sizes=True), column_names(X), arguments)

    def _build(self, rows: Any, names: Any, arguments: dict[str, Any], *targets: list[Any]) -> None:
        self._arguments, self._names, self._shape, self._nbytes = (
            arguments,
            names,
            rows.shape,
            rows.nbytes,
        )
        if not len(rows):
            raise ValueError("X has no rows.")
        sizes = rows.chunks[0]
        blocks = zip(sizes, pieces(rows), np.cumsum([0, *sizes]).tolist(), *targets, strict=False)
        settings = delayed(arguments, traverse=False)
        self._shards = self.client.compute(
            [
                delayed(Shard)(block, first, settings, *own)
                for size, block, first, *own in blocks
                if size
            ]
        )
        # This waits for the shards, and raises what a worker did.
        self._is_exact = all(self.client.gather(self.client.map(Shard.is_exact, self._shards)))

    def __len__(self) -> int:
        return int(self._shape[0])

    @cached_property
    def _replica(self) -> Any:
        exactly = {"algorithm": "auto", "recall": 1.0} if self._is_exact else {}
        return self.client.submit(Replica.of, self._shards, self._arguments | exactly, pure=False)

    def _plan(self, Q: Any, k: int, with_sizes: bool = False) -> tuple[Any, list[Any], list[Any]]:
        """Check queries; give them as cut, the shards to ask, and a task for each block."""
        if self._names is not None and (names := column_names(Q)) is not None:
            for missing in [name for name in self._names if name not in names][:1]:
                raise ValueError(f"The column {missing!r} is missing.")
            Q = Q[self._names]
        queries = as_array(Q, "X", 2, with_sizes)
        if queries.shape[1] != self._shape[1]:
            raise ValueError(
                f"X has {queries.shape[1]} features, but the index has {self._shape[1]}."
            )
        shards = self._searched(queries)
        queries = self._cut(queries, len(shards), k)
        return queries, shards, pieces(queries, for_later=True)

    def _cut(self, queries: Any, n_shards: int, k: int) -> Any:
        """Cut queries into blocks that keep every thread busy."""
        if np.isnan(queries.shape[0]) or not len(queries):
            return queries
        n_threads = self._n_threads()
        # Each block is a task for each shard, so cut finely only where that lets them be staged.
        can_stage = len(queries) >= _MIN_QUERIES * min(n_shards, n_threads)
        share = math.ceil(len(queries) / math.ceil(2 * n_threads / (1 if can_stage else n_shards)))
        size = min(max(share, _MIN_QUERIES), _MAX_QUERIES, max(1, _BLOCK_RESULTS // k))
        return queries.rechunk({0: size}) if max(queries.chunks[0]) > size else queries

    def _n_threads(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def _searched(self, queries: Any) -> list[Any]:
        """Give the shards to ask, or a single copy of them all where queries outweigh the rows."""
        size = (
            queries.numblocks[0] * _SMALL_MODEL_BYTES // 4
            if np.isnan(queries.shape[0])
            else queries.nbytes
        )
        is_small = self._nbytes <= _SMALL_MODEL_BYTES and size > _HUGE_QUERIES * self._nbytes
        return [self._replica] if is_small else self._shards

    def _nearest(self, shards: list[Any], blocks: list[Any], k: int) -> list[Any]:
        """Give a task for each block's k nearest rows."""
        # Asking one shard first spares the others work, but needs other blocks to fill the wait.
        is_staged, results = (
            len(shards) > 1 and len(blocks) >= min(len(shards), self._n_threads()),
            [],
        )
        for number, block in enumerate(blocks):
            first, *others = shards[number % len(shards) :] + shards[: number % len(shards)]
            known = delayed(Shard.nearest)(first, block, k)
            parts = [
                known,
                *(
                    delayed(Shard.nearest)(shard, block, k, known if is_staged else None)
                    for shard in others
                ),
            ]
            while len(parts) > 1:
                parts = [
                    delayed(merged)(k, *parts[at : at + _MERGED_AT_ONCE])
                    for at in range(0, len(parts), _MERGED_AT_ONCE)
                ]
            results.append(parts[0])
        return results

    def search(self, Q: Any, k: int) -> tuple[Any, Any]:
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
        queries, shards, blocks = self._plan(Q, k)
        found = self._nearest(shards, blocks, int(k))
        distances, ids = [one.distances for one in found], [one.ids for one in found]
        return joined(distances, queries, (k,), np.float64), joined(ids, queries, (k,), np.int64)
