"""Held-out probabilities, written by blocks of rows and read back class by class.

A class's AUC needs its probability in every row of every split. With many classes they would not
all fit in memory, so beyond a few megabytes they go to a temporary file.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks

_MAX_BYTES_IN_MEMORY = 1 << 24
_MAX_VALUES_READ = 1 << 21
_MAX_SPARSE_PER_ROW = 32  # Probabilities that are not 0.


@contextmanager
def probability_store() -> Iterator[IO[bytes]]:
    """Open a place for the `StoredProbabilities` of one evaluation."""
    with tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as store:
        yield store


class StoredProbabilities(NamedTuple):
    """The probabilities of some rows. Those of each class lie together in the store."""

    store: IO[bytes]
    offset: int
    n_rows: int

    @classmethod
    def write(cls, store: IO[bytes], by_class: Floats) -> "StoredProbabilities":
        """Append an array of shape (class, row)."""
        offset = store.seek(0, os.SEEK_END)
        store.write(np.ascontiguousarray(by_class, np.float64).data)
        return cls(store, offset, by_class.shape[1])

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        class_bytes = self.n_rows * np.dtype(np.float64).itemsize
        self.store.seek(self.offset + classes.start * class_bytes)
        data = self.store.read((classes.stop - classes.start) * class_bytes)
        return np.frombuffer(data).reshape(-1, self.n_rows)


class ConstantProbabilities(NamedTuple):
    """Probabilities that are the same in every row."""

    priors: Floats
    n_rows: int

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        priors = self.priors[classes, None]
        return np.broadcast_to(priors, (len(priors), self.n_rows))


class SparseProbabilities(NamedTuple):
    """Probabilities that are nearly all 0, as those of a few neighbours among many classes are."""

    by_class: Any
    n_rows: int

    def read(self, classes: slice) -> Floats:
        """Give some consecutive classes, as (class, row)."""
        return self.by_class[classes].toarray()


ProbabilityBlock = StoredProbabilities | ConstantProbabilities | SparseProbabilities


def keep_probabilities(store: IO[bytes], by_class: Floats) -> ProbabilityBlock:
    """Keep an array of shape (class, row), in the store unless it is small in sparse form."""
    n_classes, n_rows = by_class.shape
    if n_classes > _MAX_SPARSE_PER_ROW >= np.count_nonzero(by_class) / n_rows:
        return SparseProbabilities(sparse.csr_array(by_class), n_rows)
    return StoredProbabilities.write(store, by_class)


def class_columns(row_blocks: Sequence[ProbabilityBlock], n_classes: int) -> Iterator[Floats]:
    """Yield each class's probability in all the rows."""
    n_rows = sum(block.n_rows for block in row_blocks)
    for classes in blocks(n_classes, max(1, _MAX_VALUES_READ // n_rows)):
        yield from np.hstack([block.read(classes) for block in row_blocks])
