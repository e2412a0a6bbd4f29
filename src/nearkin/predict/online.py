"""A ring buffer for predicting and learning one row at a time, on few enough rows to scan.

Making a new `TrainingSet` costs far more than such a scan. So new rows go into the ring buffer, and
the training set is brought up to date only when something else asks for it.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_VALUE, DenseRows, Floats, Ids, TargetsLike
from nearkin._utils.threads import ProcessLock
from nearkin.algorithms.base import empty_pairs
from nearkin.index import DenseBuffer, PreparedCall
from nearkin.metrics.base import Metric, Pairs, Queries
from nearkin.metrics.space import NormSpace
from nearkin.predict.neighbor_targets import NO_TIE_SETS, NeighborTargets
from nearkin.predict.prepared import FastPathParams, aggregate_step, suits_fast_path
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import inverse_distance, share_rank_weights
from nearkin.simd.compiler import kernel

_MAX_CELLS = 1 << 17
_TARGET, _SAMPLE_WEIGHT = range(2)


@kernel
def _find_neighbors(
    metric: Metric,
    rows: Floats,
    row_targets: Floats,
    size: Ids,
    query: Queries,
    pairs: Pairs,
    power: int,
    rank_weights: Floats,
    neighbors: NeighborTargets,
    _: int,
) -> bool:
    """Fill `neighbors` with the rows no further than the k-th; tell whether that is infinite."""
    n_rows = size[0]
    counts, ones, distances, weights, targets, sample_weight = neighbors
    for row in range(n_rows):
        pairs.queries[row] = 0
        pairs.rows[row] = row
    metric.measure(rows, query, pairs, n_rows)
    k = rank_weights.shape[1]
    count = 0
    kth_distance = np.inf
    for row in range(n_rows):  # An insertion sort, which keeps the ties of the k-th.
        distance = pairs.distances[row]
        if distance <= kth_distance:
            rank = count
            while rank and distances[0, rank - 1] > distance:
                distances[0, rank] = distances[0, rank - 1]
                targets[0, rank] = targets[0, rank - 1]
                sample_weight[0, rank] = sample_weight[0, rank - 1]
                rank -= 1
            distances[0, rank] = distance
            targets[0, rank] = row_targets[row, _TARGET]
            sample_weight[0, rank] = row_targets[row, _SAMPLE_WEIGHT]
            count += 1
            if count >= k:
                kth_distance = distances[0, k - 1]
                count = k if distances[0, count - 1] > kth_distance else count
    for rank in range(k):
        rank_weights[0, rank] = inverse_distance(distances[0, rank], distances[0, 0], power)
    counts[0] = count
    share_rank_weights(distances, ones, counts, rank_weights, weights, 1)
    return kth_distance == np.inf


def can_buffer(training_set: TrainingSet, params: FastPathParams) -> bool:
    """Tell whether an `OnlineBuffer` can predict for a training set."""
    index = training_set.index
    return (
        suits_fast_path(training_set, params)
        and isinstance(index.space, NormSpace)
        and index.params.recall == 1
        and not index.is_sparse
        and 2 * index.n_rows * index.n_features <= _MAX_CELLS
        and not (training_set.has_zero_weight or training_set.class_weight)
    )


class OnlineBuffer:
    """The rows of a training set, and those learned since. Every use of them holds `_lock`."""

    def __init__(
        self, training_set: TrainingSet, params: FastPathParams, window: int | None
    ) -> None:
        index = training_set.index
        self.n_rows = index.n_rows
        self._size = np.array([self.n_rows])  # The same, where the kernel reads it.
        self._training_set = training_set
        self.params = params
        self.window = window
        self._lock = ProcessLock()

        self._capacity = min(window or _MAX_CELLS, 2 * self.n_rows + 256)
        self._rows = np.zeros((self._capacity, index.n_features))
        self._rows[: self.n_rows] = index.rows()
        self._targets = np.zeros((self._capacity, 2))
        self._targets[: self.n_rows] = np.column_stack(training_set.store.of_ids(index.ids()))
        self._next_slot = self.n_rows % self._capacity
        self._n_pending = 0  # The newest rows, which the training set lacks.

        self._labels: NDArray[Any] | None = None
        if training_set.classes:
            labels, counts, is_declared = training_set.classes[0]
            self._labels = labels
            self._class_numbers = {label: number for number, label in enumerate(labels)}
            self._counts = (counts + is_declared).tolist()  # A declared class never runs out.
            self._declared = set(labels[is_declared])
        self._prepare(index.space.metric, params)

    def _prepare(self, metric: Metric, params: FastPathParams) -> None:
        capacity = self._capacity
        buffer = DenseBuffer(self._rows.shape[1], allows_nan=False)
        # Every entry is one row, so `entries` can double as the sizes.
        neighbors = NeighborTargets(
            np.zeros(1, np.int64), np.ones((1, capacity), np.int64), *np.zeros((4, 1, capacity))
        )
        find = partial(
            _find_neighbors,
            metric,
            self._rows,
            self._targets,
            self._size,
            buffer.blocks[0],
            empty_pairs(capacity),
            params.power,
            np.zeros((1, params.k)),
            neighbors,
        )
        self._checked_row = PreparedCall(buffer, [[]], lambda _: buffer.queries)
        self._predictions = {}
        for as_probabilities in (False, True) if self._labels is not None else (False,):
            step, read = aggregate_step(
                neighbors, self._training_set, params, as_probabilities, NO_TIE_SETS
            )
            self._predictions[as_probabilities] = PreparedCall(buffer, [[find, step]], read)

    def predict(self, row: DenseRows, as_probabilities: bool = False) -> NDArray[Any] | None:
        """Predict one `bufferable` row, or give None to leave it to the general path."""
        with self._lock():
            return self._predictions[as_probabilities].run(row)

    def has_declared(self, classes: Any) -> bool:
        """Tell whether declaring these classes would change nothing."""
        return np.ndim(classes) == 1 and self._declared.issuperset(classes)

    def _as_target(self, y: TargetsLike) -> float | None:
        if type(y) not in (list, np.ndarray) or getattr(y, "ndim", 1) != 1 or len(y) != 1:
            return None
        value = y[0]
        if self._labels is not None:
            is_label = isinstance(value, str | int | np.generic)
            return self._class_numbers.get(value) if is_label else None
        is_number = isinstance(value, float | int | np.floating | np.integer)
        return float(value) + 0.0 if is_number and abs(value) <= MAX_VALUE else None

    def learn(self, row: DenseRows, y: TargetsLike) -> bool:
        """Learn one `bufferable` row, unless it is unusual, does not fit, or changes a class."""
        with self._lock():
            target = self._as_target(y)
            checked = None if target is None else self._checked_row.run(row)
            slot = self._next_slot
            is_full = self.n_rows == self._capacity
            if target is None or checked is None or (is_full and self._capacity != self.window):
                return False
            if self._n_pending == self._capacity:
                self._flush()
            if self._labels is not None:
                newest, oldest = int(target), int(self._targets[slot, _TARGET])
                if is_full and self._counts[oldest] == 1 and oldest != newest:
                    return False
                self._counts[oldest] -= is_full
                self._counts[newest] += 1
            # No call stands between these writes, so a fork or Ctrl-C cannot split them.
            self._rows[slot] = checked
            self._targets[slot, _TARGET] = target
            self._targets[slot, _SAMPLE_WEIGHT] = 1.0
            self._next_slot = (slot + 1) % self._capacity
            self._n_pending += 1
            if not is_full:
                self.n_rows = self._size[0] = self.n_rows + 1
            return True

    def _flush(self) -> None:
        slots = np.arange(self._next_slot - self._n_pending, self._next_slot)
        known = self._training_set
        rows = known.index.validate_new_rows(self._rows[slots])
        y = known.as_y(self._targets[slots, _TARGET, None])
        self._training_set = known.added(rows, y, np.ones(len(slots))).newest(self.window)
        self._n_pending = 0

    def training_set(self) -> TrainingSet:
        """Give the training set with every row learned so far."""
        with self._lock():
            if self._n_pending:
                self._flush()
            return self._training_set
