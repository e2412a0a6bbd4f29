"""Sets that are given as packed bits: the bytes of ``np.packbits``, or wider words like hashes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.metrics.base import Metric, Queries
from nearkin.metrics.binary import Hamming, Matching, SetSpace

_WORD_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def _as_words(data: Any, name: str) -> NDArray[Any]:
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

    def infer_columns(self, data: Any) -> None:
        self.parameters.setdefault("dtype", _as_words(data, "X").dtype.name)

    def row_shape(self, n_features: int) -> tuple[int, ...]:
        n_words = n_features // self._word.itemsize
        return () if n_words == 1 and n_features > 1 else (n_words,)

    def encode(self, data: Any, name: str, is_stored: bool = False) -> Any:
        words = _as_words(data, name)
        if words.dtype == np.uint8:
            return words
        converted = words.astype(self._word, order="C")
        if words.itemsize != converted.itemsize and not np.array_equal(converted, words):
            raise ValueError(f"{name} holds an integer that is no {self.parameters['dtype']}.")
        if words.ndim == 1 and converted.itemsize > 1:
            converted = converted[:, None]
        return converted.view(np.uint8) if converted.ndim else converted

    def fit(self, rows: Any) -> None:
        if rows.shape[1] % self._word.itemsize:
            raise ValueError(
                f"{rows.shape[1]} bytes are no whole {self.parameters['dtype']} words."
            )

    def as_numbers(self, rows: Any) -> Any:
        return rows

    def as_given(self, rows: Any) -> Any:
        words = rows.view(self._word)
        return words.reshape(len(rows), *self.row_shape(rows.shape[1]))

    def coordinates(self, rows: NDArray[Any]) -> NDArray[np.float64]:
        return np.unpackbits(rows.astype(np.uint8), axis=1).astype(np.float64)

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        by_bit = self._unpacked.contributions(self.coordinates(query), self.coordinates(rows))
        return np.asarray(by_bit.reshape(*rows.shape, 8).sum(axis=2))
