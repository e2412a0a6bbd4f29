"""The fast path of small calls: kernels that are chained once, on buffers that are kept.

For a few queries, checking the input and allocating arrays take longer than the search. Like a
database's prepared statement, a `PreparedCall` does that work once. Searches and predictions both
use it, with the same kernels as a batch.

The fast path never raises an error about its input. It gives None for anything unusual, and the
caller then takes the general path, which answers or reports the error.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import MAX_EXACT_INTEGER, CheckedRows, DenseRows, RowsLike, read_only
from nearkin._utils.threads import ProcessLock, blocks, cached_property
from nearkin.algorithms.base import Step
from nearkin.algorithms.sparse_rows import canonicalize, empty_csr
from nearkin.metrics.base import Queries
from nearkin.simd.chain import Chain, ParallelChains
from nearkin.simd.compiler import kernel
from nearkin.simd.lanes import absolute

Owner = TypeVar("Owner")
Key = TypeVar("Key", bound=Hashable)

CALLS_BEFORE_PREPARING = 8  # Preparing takes about as long as this many calls save.
# A key that could not be prepared is tried again after so many calls, as a build may have ended.
_CALLS_BEFORE_RETRYING = 32
# What the calls of one pool may hold, besides as many bytes as the index that they search.
MAX_POOL_BYTES = 1 << 24
_MIN_KEY_BYTES = 1 << 18  # What a key counts for at least, which limits the number of keys.
_MIN_KEYS = 4


def bufferable(queries: RowsLike, n_columns: int, is_sparse: bool) -> CheckedRows | None:
    """Give queries as a matrix that a buffer can take, or None if their type or shape is unusual.

    This is the first half of the fast path's input check. A buffer checks the values.
    """
    if type(queries) is np.ndarray:
        if is_sparse:
            return None
    elif type(queries) is list and len(queries) == 1 and type(queries[0]) in (list, np.ndarray):
        with contextlib.suppress(ValueError):  # The list is ragged.
            return bufferable(np.array(queries), n_columns, is_sparse)
        return None
    elif not (is_sparse and type(queries) in (sparse.csr_array, sparse.csr_matrix)):
        return None
    return queries if queries.shape[1:] == (n_columns,) and queries.dtype.kind in "fiub" else None


@kernel
def _has_unusual_value(queries: Queries, allows_nan: bool, n_queries: int) -> bool:
    """Look for NaN, infinity, or a value so large that it may be a rounded integer."""
    is_unusual = False
    for query in range(n_queries):
        for column in range(np.uint64(queries.shape[1])):
            size = absolute(queries[np.uint64(query), column])
            is_unusual |= (size >= MAX_EXACT_INTEGER) | ((size != size) & (not allows_nan))
    return is_unusual


class DenseBuffer:
    """An array that dense queries are copied into, in blocks that threads can search at once."""

    def __init__(
        self, n_columns: int, allows_nan: bool, block_size: int = 1, n_blocks: int = 1
    ) -> None:
        self.block_size = block_size
        self.queries = np.zeros((block_size * n_blocks, n_columns))
        self.blocks = [
            read_only(self.queries[block]) for block in blocks(len(self.queries), block_size)
        ]
        self.checks = [partial(_has_unusual_value, block, allows_nan) for block in self.blocks]

    def load(self, queries: DenseRows) -> int:
        """Copy queries in, and give their number."""
        n_queries = len(queries)
        if n_queries == len(self.queries):  # A slice would take a tenth of a short search's time.
            self.queries[...] = queries
        else:
            self.queries[:n_queries] = queries
        return n_queries


class SparseBuffer:
    """The three arrays that a CSR matrix of queries is copied into, as one block."""

    def __init__(self, n_columns: int, n_queries: int, n_values: int) -> None:
        self.block_size = n_queries
        self.blocks = [empty_csr(n_queries, n_values)]
        self.checks = [partial(canonicalize, self.blocks[0], n_columns, empty_csr(0))]

    def load(self, matrix: Any) -> int:
        """Copy queries in, and give their number, or 0 if the matrix is malformed."""
        starts, columns, values = self.blocks[0]
        n_queries, n_values = matrix.shape[0], len(matrix.data)
        if (
            len(matrix.indptr) != n_queries + 1
            or not len(matrix.indices) == n_values == matrix.indptr[-1]
        ):
            return 0
        starts[: n_queries + 1] = matrix.indptr
        columns[:n_values], values[:n_values] = matrix.indices, matrix.data
        has_wrapped = matrix.indices.itemsize > 4 and (columns[:n_values] != matrix.indices).any()
        return 0 if has_wrapped else int(n_queries)


class PreparedCall:
    """A buffer for queries, the steps for each block of it, and a function that reads the result.

    The buffer's check of the values runs before the steps. ``read(n_queries)`` must return a copy,
    since the next call overwrites the arrays. Only one thread at a time may use a call.
    """

    def __init__(
        self,
        buffer: DenseBuffer | SparseBuffer,
        steps_by_block: Sequence[Sequence[Step]],
        read: Callable[[int], Any],
    ) -> None:
        self.chains = [
            Chain([check, *steps])
            for check, steps in zip(buffer.checks, steps_by_block, strict=True)
        ]
        is_parallel = len(self.chains) > 1
        chain = ParallelChains(self.chains, buffer.block_size) if is_parallel else self.chains[0]
        self._load, self._declines, self._read = buffer.load, chain.run, read

    def run(self, queries: Any) -> Any:
        """Answer queries that are `bufferable`, or give None to leave them to the general path."""
        n_queries = self._load(queries)
        return None if not n_queries or self._declines(n_queries) else self._read(n_queries)

    @cached_property
    def array_sizes(self) -> dict[int, int]:
        """The bytes of each array that the kernels use, by its `id`. A view counts as its base."""
        arguments = tuple(chain.arguments for chain in self.chains)
        return {id(array): array.nbytes for array in _base_arrays(arguments)}


def _base_arrays(value: Any) -> Iterator[np.ndarray[Any, Any]]:
    if isinstance(value, tuple):
        for item in value:
            yield from _base_arrays(item)
    elif isinstance(value, np.ndarray):
        yield value.base if isinstance(value.base, np.ndarray) else value


_NONE_IDLE: list[PreparedCall] = []


class PreparedCalls:
    """A pool of idle calls by key, within a budget of bytes. A copy or a pickle of it is empty.

    Any thread may use it. A thread takes a call out of its key's list and puts it back, which needs
    no lock, and prepares another call if the list is empty. Keys are added and dropped under
    `_lock`.
    """

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[PreparedCall] | None] = {}  # None: no call can be made.
        self._calls: list[tuple[Hashable, PreparedCall]] = []  # Idle or not, with their keys.
        self._lock = ProcessLock()
        self._n_misses = self._n_refused = 0
        self._has_overflowed = False

    def run(
        self,
        key: Key,
        queries: Any,
        prepare: Callable[[Owner, Key], PreparedCall | None],
        owner: Owner,
    ) -> Any:
        """Run the call that ``prepare(owner, key)`` makes, or give None.

        Nothing is prepared for the first few calls, as an index may never be asked again.
        """
        idle = self._idle.get(key, _NONE_IDLE)
        if idle is None:
            self._n_refused += 1
            if self._n_refused % _CALLS_BEFORE_RETRYING == 0:
                self._forget_refusals()
            return None
        try:
            call = idle.pop()
        except IndexError:
            self._n_misses += 1  # A count that another thread overwrites does no harm.
            if self._n_misses <= CALLS_BEFORE_PREPARING:
                return None
            prepared = prepare(owner, key)
            idle = self._admit(key, prepared)
            if prepared is None or idle is None:
                return None
            call = prepared
        result = call.run(queries)
        idle.append(call)
        return result

    def _admit(self, key: Hashable, call: PreparedCall | None) -> list[PreparedCall] | None:
        """Give the list for a new call. If the pool is then over budget, drop the other keys."""
        with self._lock():
            idle = self._idle.setdefault(key, None if call is None else [])
            if call is not None:
                self._calls.append((key, call))
            # Weighing the calls takes about as long as preparing one, so the first few are free.
            if len(self._idle) > _MIN_KEYS and self._is_over_budget():
                self._idle, self._has_overflowed = {key: idle}, True
                self._calls = [entry for entry in self._calls if entry[0] == key]
            if self._has_overflowed:  # Calls that cycle through many keys must not each prepare.
                self._n_misses = 0
        return idle

    def _forget_refusals(self) -> None:
        with self._lock():
            self._idle = {key: idle for key, idle in self._idle.items() if idle is not None}

    def _is_over_budget(self) -> bool:
        # An array that several calls use belongs to the index.
        users = Counter(item for _, call in self._calls for item in call.array_sizes.items())
        own = sum(size for (_, size), n_users in users.items() if n_users == 1)
        shared = sum(size for (_, size), n_users in users.items() if n_users > 1)
        return max(own - shared, len(self._idle) * _MIN_KEY_BYTES) > MAX_POOL_BYTES

    def successor(self) -> "PreparedCalls":
        """Give an empty pool for an edited index, which prepares at once if this one was in use."""
        pool = PreparedCalls()
        pool._n_misses = CALLS_BEFORE_PREPARING if self._calls else self._n_misses
        return pool

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedCalls, ()
