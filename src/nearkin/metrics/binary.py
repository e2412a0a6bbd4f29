"""Metrics on sets: a column is in a row's set if it is not zero.

Sets may also be given as packed bits: the bytes of ``np.packbits``, or wider words such as hashes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, DenseRows, RowsLike, read_only
from nearkin.metrics.base import FLOAT64, Metric, Queries, Rows, ScalarMetric
from nearkin.metrics.space import Space, level_coordinates
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes, count_bits, where
from nearkin.simd.loads import cell

_WORD_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@record
class SetMetric(ScalarMetric):
    """A ratio of counts, in which 0 / 0 is 0. With any `data`, a column is a byte of 8 bits."""

    __slots__ = ()

    cycles_per_column = 0.5

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        """Return the numerator and denominator, from the sizes of the intersection and the sets."""
        raise NotImplementedError

    def from_counts(self, both: float, left: float, right: float, n_columns: float) -> float:
        """Return the distance of a pair from its counts."""
        numerator, denominator = self.ratio(both, left, right, n_columns)
        return float(numerator / denominator) if numerator else 0.0

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        has_bytes = self.data is not None
        both = left = right = 0
        for column in range(rows.shape[1]):
            value, query_value = cell(rows, row, column), queries[query, column]
            in_left = np.int64(value) if has_bytes else np.int64(value != 0)
            in_right = np.int64(query_value) if has_bytes else np.int64(query_value != 0)
            both += count_bits(in_left & in_right)
            left += count_bits(in_left)
            right += count_bits(in_right)
        n_bits = np.float64(8 * rows.shape[1] if has_bytes else rows.shape[1])
        return self.from_counts(np.float64(both), np.float64(left), np.float64(right), n_bits)


@record
class Matching(SetMetric):
    """Hamming distance on rows of zeros and ones."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, n_columns


@record
class Jaccard(SetMetric):
    """The size of the symmetric difference over that of the union."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, left + right - both


@record
class Dice(SetMetric):
    """The size of the symmetric difference over the sum of the sizes of the sets."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return left + right - both * 2.0, left + right


@record
class RogersTanimoto(SetMetric):
    """Hamming distance in which a difference counts twice."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        different = left + right - both * 2.0
        return different * 2.0, different + n_columns


@record
class SokalSneath(SetMetric):
    """Jaccard distance in which a difference counts twice."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        twice_different = (left + right - both * 2.0) * 2.0
        return twice_different, twice_different + both


@record
class RussellRao(SetMetric):
    """The fraction of columns that are not in both sets."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        return n_columns - both, n_columns


@record
class Yule(SetMetric):
    """Twice the discordant pairs of columns, over the discordant and the concordant ones."""

    __slots__ = ()

    def ratio(self, both: Lanes, left: Lanes, right: Lanes, n_columns: Any) -> tuple[Lanes, Lanes]:
        discordant = (left - both) * (right - both)
        return discordant * 2.0, discordant + both * (n_columns - left - right + both)


@record
class Hamming(Metric):
    """The fraction of columns that differ, whatever their values."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return where(left == right, left * 0.0, 1.0)

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        return total / rows.shape[1]

    def box_threshold(self, distance: float, size: float, slack: float, n_columns: int) -> float:
        return distance * n_columns * self.error_factor(1, FLOAT64)


class SetSpace(Space):
    """A metric that can be computed by popcounts on bit-packed rows."""

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        self.is_true_metric = not isinstance(metric, Dice | Yule)
        self.supports_sparse = isinstance(metric, Jaccard)  # The only one that `inverted` searches.
        self.has_box_bounds = isinstance(metric, Hamming)

    def split_coordinates(self, rows: Rows) -> Rows:
        return read_only(np.column_stack([level_coordinates(column) for column in rows.T]))

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        if isinstance(self.metric, Hamming):
            return np.asarray(rows != query, np.float64)
        if isinstance(self.metric, RussellRao):
            return np.asarray((rows == 0) | (query == 0), np.float64)
        return np.asarray((rows == 0) != (query == 0), np.float64)


def _as_words(data: RowsLike, name: str) -> NDArray[Any]:
    words = np.asarray(data)
    if not isinstance(data, np.ndarray) and words.dtype.kind in "fO":
        # NumPy makes floats of Python's integers on both sides of 2**63.
        cells = np.array(data, object)
        if all(isinstance(one, int | np.integer) and 0 <= one < 2**64 for one in cells.flat):
            words = cells.astype(np.uint64)
    if words.dtype.kind not in "iu":
        raise ValueError(
            f"Packed rows are integers, such as np.packbits gives; {name} holds {words.dtype}."
        )
    return words


class PackedSpace(SetSpace):
    """Rows are stored as bytes. ``dtype`` remembers the integers that they were given as."""

    parameter_names = ("packed", "dtype")

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        kind = Matching if isinstance(metric, Hamming) else type(metric)
        super().__init__(name, parameters, kind(data=True))
        self._unpacked = SetSpace(name, {}, metric)
        self.supports_sparse = False
        if self.parameters.get("dtype", "uint8") not in _WORD_TYPES:
            raise ValueError(f"metric_params['dtype'] must be one of {', '.join(_WORD_TYPES)}.")

    @property
    def _word(self) -> np.dtype[Any]:
        return np.dtype(self.parameters["dtype"]).newbyteorder("<")

    def infer_columns(self, data: RowsLike) -> None:
        self.parameters.setdefault("dtype", _as_words(data, "X").dtype.name)

    def row_shape(self, n_features: int) -> tuple[int, ...]:
        n_words = n_features // self._word.itemsize
        return () if n_words == 1 and n_features > 1 else (n_words,)

    def encode(self, data: RowsLike, name: str, is_stored: bool = False) -> Any:
        words = _as_words(data, name)
        if words.dtype == np.uint8:
            return words
        converted = words.astype(self._word, order="C")
        if words.itemsize != converted.itemsize and not np.array_equal(converted, words):
            raise ValueError(f"{name} holds an integer that is no {self.parameters['dtype']}.")
        if words.ndim == 1 and converted.itemsize > 1:
            converted = converted[:, None]
        return converted.view(np.uint8) if converted.ndim else converted

    def fit(self, rows: CheckedRows) -> None:
        if rows.shape[1] % self._word.itemsize:
            raise ValueError(
                f"{rows.shape[1]} bytes are no whole {self.parameters['dtype']} words."
            )

    def as_numbers(self, rows: CheckedRows) -> Any:
        return rows

    def as_given(self, rows: CheckedRows) -> Any:
        words = rows.view(self._word)
        return words.reshape(len(rows), *self.row_shape(rows.shape[1]))

    def coordinates(self, rows: DenseRows) -> NDArray[np.float64]:
        return np.unpackbits(rows.astype(np.uint8), axis=1).astype(np.float64)

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        by_bit = self._unpacked.contributions(self.coordinates(query), self.coordinates(rows))
        return np.asarray(by_bit.reshape(*rows.shape, 8).sum(axis=2))
