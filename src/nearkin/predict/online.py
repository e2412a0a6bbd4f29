"""A shortcut for predicting and learning one row at a time, on few enough rows to scan.

Making a new `TrainingSet` costs far more than such a scan. A stream keeps the rows in a ring instead,
and brings the memory up to date only when something else asks for it. It answers through the same
kernels, and declines whatever it is not sure of, which then takes the usual way.
"""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats
from nearkin.algorithms.rows import MAX_VALUE
from nearkin.metrics.base import Metric, Pairs
from nearkin.metrics.space import NormSpace
from nearkin.predict.averages import AVERAGE_KERNELS
from nearkin.predict.group_totals import NO_GROUPS, NeighborTargets
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import NO_FACTORS, NO_PROBABILITIES, Candidates, count_ballots
from nearkin.predict.weights import DISTANCE_POWERS, split_places
from nearkin.simd.compiler import bound, kernel

_MAX_VALUES = 1 << 17
_LABEL, _MASS = range(2)


@kernel
def _is_in_range(row: Floats) -> bool:
    is_good = True
    for column in range(row.shape[1]):
        is_good &= -MAX_VALUE <= row[0, column] <= MAX_VALUE
    return is_good


@kernel
def _fill_ballots(
    metric: Metric,
    rows: Floats,
    targets: Floats,
    query: Floats,
    pairs: Pairs,
    power: int,
    place_weights: Floats,
    ballots: NeighborTargets,
    n_rows: int,
) -> bool:
    """Enter the rows no further than the k-th, with their shares, unless some value is unusual."""
    counts, ones, distances, shares, labels, masses = ballots
    if not _is_in_range(query):
        return False
    for row in range(n_rows):
        pairs.queries[row], pairs.rows[row] = 0, row
    metric.measure(rows, query, pairs, n_rows)
    k, count, edge = place_weights.shape[1], 0, np.inf
    for row in range(n_rows):
        distance = pairs.distances[row]
        if distance <= edge:
            place = count
            while place and distances[0, place - 1] > distance:
                distances[0, place] = distances[0, place - 1]
                labels[0, place], masses[0, place] = labels[0, place - 1], masses[0, place - 1]
                place -= 1
            distances[0, place] = distance
            labels[0, place], masses[0, place] = targets[row, _LABEL], targets[row, _MASS]
            count += 1
            if count >= k:
                edge = distances[0, k - 1]
                count = k if distances[0, count - 1] > edge else count
    for place in range(k):
        ratio = (
            distances[0, 0] / distances[0, place] if distances[0, place] != distances[0, 0] else 1.0
        )
        place_weights[0, place] = 1.0 if power == 0 else ratio if power == 1 else ratio * ratio
    counts[0] = count
    split_places(distances, ones, counts, place_weights, shares)
    return edge < np.inf


class OnlineBuffer:
    """The live rows of a memory, and those learned since."""

    @staticmethod
    def suits(memory: TrainingSet, rule: tuple[Any, ...]) -> bool:
        """Tell whether a stream can serve under (k, weights, aggregate, tie_break, window)."""
        config, (_, weights, aggregate, _, _) = memory.snapshot.config, rule
        return (
            isinstance(config.space, NormSpace)
            and config.goal.recall == 1
            and isinstance(config.empty_rows, np.ndarray)
            and 2 * len(memory.index) * config.empty_rows.shape[1] <= _MAX_VALUES
            and not (
                memory.is_2d or memory.has_zero_mass or memory.class_weight or callable(weights)
            )
            and weights in DISTANCE_POWERS
            and aggregate != "linear"
            and rule[0] <= len(memory.index)
        )

    def __init__(self, memory: TrainingSet, rule: tuple[Any, ...]) -> None:
        self.rule, self._memory, self._lock = rule, memory, threading.Lock()
        k, weights, aggregate, tie_break, self._window = rule
        self.n_rows, n_columns = len(memory.index), memory.snapshot.config.empty_rows.shape[1]
        self._capacity = capacity = min(self._window or _MAX_VALUES, 2 * self.n_rows + 256)
        self._rows, self._targets = np.zeros((capacity, n_columns)), np.zeros((capacity, 2))
        self._rows[: self.n_rows] = memory.snapshot.rows()
        self._targets[: self.n_rows] = np.column_stack(memory.targets.of_ids(memory.index.ids))
        self._next, self._n_pending = self.n_rows % capacity, 0
        self.classes = memory.classes[0].names if memory.classes else None
        if memory.classes:
            names, counts, declared = memory.classes[0]
            self._numbers = {name: number for number, name in enumerate(names)}
            self._counts, self._declared = (counts + declared).tolist(), set(names[declared])

        self._query, self._answer = np.zeros((1, n_columns)), np.zeros(1)
        self._probabilities = np.zeros((1, 0 if self.classes is None else len(self.classes)))
        ballots = NeighborTargets(
            np.zeros(1, np.int64), np.ones((1, capacity), np.int64), *np.zeros((4, 1, capacity))
        )
        scan = memory.snapshot.config.space.metric, self._rows, self._targets, self._query
        weighing = Pairs.empty(capacity), DISTANCE_POWERS[weights], np.zeros((1, k)), ballots
        self._fill = bound(_fill_ballots, *scan, *weighing, then=(0,))
        self._is_in_range = bound(_is_in_range, self._query)
        if aggregate in AVERAGE_KERNELS:
            self._aggregate = bound(AVERAGE_KERNELS[aggregate], ballots, NO_GROUPS, self._answer)
        else:
            vote = NO_FACTORS, tie_break == "nearest", Candidates.empty(capacity), self._answer
            shares = NO_PROBABILITIES if self.classes is None else self._probabilities
            self._aggregate = bound(count_ballots, ballots, NO_GROUPS, *vote, shares)

    def _takes(self, X: Any) -> bool:
        """Put one row of plain numbers in place."""
        if type(X) is list and len(X) == 1 and type(X[0]) in (list, np.ndarray):
            X = np.array(X) if all(isinstance(cell, int | float) for cell in X[0]) else None
        if type(X) is not np.ndarray or X.shape != self._query.shape or X.dtype.kind not in "fiub":
            return False
        self._query[...] = X
        return True

    def answer(self, X: Any, as_probabilities: bool = False) -> Any:
        """Predict one row, or give None."""
        with self._lock:
            if not (self._takes(X) and self._fill(self.n_rows)):
                return None
            self._probabilities.fill(0.0)
            self._aggregate()
            if self.classes is None:
                return self._answer.copy()
            if as_probabilities:
                return self._probabilities.copy()
            winner = int(self._answer[0])
            return self.classes[winner : winner + 1].copy()

    def has_declared(self, classes: Any) -> bool:
        """Tell whether declaring these classes would change nothing."""
        return np.ndim(classes) == 1 and self._declared.issuperset(classes)

    def _label(self, y: Any) -> float | None:
        if type(y) not in (list, np.ndarray) or getattr(y, "ndim", 1) != 1 or len(y) != 1:
            return None
        value = y[0]
        if self.classes is not None:
            return self._numbers.get(value) if isinstance(value, str | int | np.generic) else None
        is_number = isinstance(value, float | int | np.floating | np.integer)
        return float(value) + 0.0 if is_number and abs(value) <= MAX_VALUE else None

    def learn(self, X: Any, y: Any) -> bool:
        """Learn one row, unless it is unusual, finds no room, or changes the set of classes."""
        with self._lock:
            label, slot, is_full = self._label(y), self._next, self.n_rows == self._capacity
            if label is None or not (self._takes(X) and self._is_in_range()):
                return False
            if is_full and self._capacity != self._window:
                return False
            if self.classes is not None:
                if is_full:
                    oldest = int(self._targets[slot, _LABEL])
                    if self._counts[oldest] == 1 and oldest != label:
                        return False
                    self._counts[oldest] -= 1
                self._counts[int(label)] += 1
            if self._n_pending == self._capacity:
                self._catch_up()
            self._rows[slot] = self._query
            self._targets[slot, _LABEL], self._targets[slot, _MASS] = label, 1.0
            self._next, self._n_pending = (slot + 1) % self._capacity, self._n_pending + 1
            self.n_rows += not is_full
            return True

    def _catch_up(self) -> None:
        slots = np.arange(self._next - self._n_pending, self._next)
        labels: NDArray[Any] = self._targets[slots, _LABEL]
        y = labels if self.classes is None else self.classes[labels.astype(np.intp)]
        rows = self._memory.index._checked_rows(self._rows[slots], "X")
        self._memory = self._memory.added(rows, y, np.ones(len(slots))).newest(self._window)
        self._n_pending = 0

    def memory(self) -> TrainingSet:
        """Give the memory with every row learned so far."""
        with self._lock:
            if self._n_pending:
                self._catch_up()
            return self._memory
