"""Bulk operations on Arrow columns. Import it only for those, as it loads pyarrow.

Nothing here decides what a spelling means. The cell parsers do, from one cell of each shape.
"""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from nearkin._utils.arrays import Floats, Positions

Mask = NDArray[np.bool_]


class CellGroups(NamedTuple):
    """Rows in groups, each of one shape or of one text."""

    inverse: Positions  # Each row's group.
    first_rows: Positions  # Of each group.
    is_shape: Mask  # Whether the group is of one shape, so that its cells may differ in digits.


def _first_rows(inverse: Positions, n_groups: int) -> Positions:
    first_rows = np.full(n_groups, len(inverse), np.intp)
    np.minimum.at(first_rows, inverse, np.arange(len(inverse)))
    return first_rows


def _distinct(texts: Any) -> tuple[Any, Positions]:
    encoded = texts.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.intp)


class ArrowText:
    """A column of text that stays in Arrow's memory. It is indexed like a NumPy array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> "ArrowText":
        if isinstance(rows, slice) and rows.step is None:
            return ArrowText(self._array[rows])
        return ArrowText(self._texts_and_nulls.take(np.arange(len(self))[rows]))

    @cached_property
    def _texts_and_nulls(self) -> Any:
        array = self._array.cast(pa.large_string())
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    @cached_property
    def _texts(self) -> Any:
        array = self._texts_and_nulls
        return array.fill_null("") if array.null_count else array

    def _bytes(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Return the UTF-8 of all cells, and the offsets at which they start and the last ends."""
        texts = self._texts
        _, offset_buffer, data = texts.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
        return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]

    def _select(self, mask: Mask) -> Any:
        return self._texts if mask.all() else self._texts.filter(mask)

    def to_numpy(self) -> NDArray[np.object_]:
        """Convert to strings, with None for a null."""
        return np.fromiter(self._array.to_pylist(), object, len(self))

    def distinct(self) -> tuple[list[str], Positions]:
        """Return the distinct cells in order of appearance, and each row's index among them."""
        texts, inverse = _distinct(self._texts)
        return texts.to_pylist(), inverse

    @cached_property
    def shapes(self) -> tuple[list[str], Positions]:
        """The distinct shapes, and each row's index among them.

        In a cell's shape, each digit is 1, except for a 0 that starts a run of digits. So -40.05
        has the shape -11.01.
        """
        data, offsets = self._bytes()
        digits = data - np.uint8(ord("0"))
        is_digit = digits < 10
        follows_digit = np.zeros(len(data) + 1, bool)
        follows_digit[1:] = is_digit
        follows_digit[offsets] = False
        becomes_one = digits != 0
        becomes_one |= follows_digit[:-1]
        becomes_one &= is_digit
        digits -= 1
        digits *= becomes_one
        shapes = pa.LargeStringArray.from_buffers(
            len(self), pa.py_buffer(offsets), pa.py_buffer(data - digits)
        )
        distinct, inverse = _distinct(shapes)
        return distinct.to_pylist(), inverse

    def has_shape(self, pattern: re.Pattern[str]) -> Mask:
        """Mark the rows whose shape matches."""
        shapes, inverse = self.shapes
        return np.array([bool(pattern.fullmatch(shape)) for shape in shapes], bool)[inverse]

    def groups(self, pattern: re.Pattern[str]) -> CellGroups:
        """Group the rows by shape where that matches, and the others by text."""
        shapes, inverse = self.shapes
        # A shape with no digit is the text itself.
        is_text = np.array(["0" not in shape and "1" not in shape for shape in shapes], bool)
        is_shape = np.array([bool(pattern.fullmatch(shape)) for shape in shapes], bool)
        is_kept = is_shape | is_text
        if not is_kept.all():
            is_other = ~is_kept[inverse]
            others, other_inverse = _distinct(self._select(is_other))
            inverse = (np.cumsum(is_kept) - 1)[inverse]
            inverse[is_other] = is_kept.sum() + other_inverse
            is_shape = np.append(is_shape[is_kept], np.zeros(len(others), bool))
        return CellGroups(inverse, _first_rows(inverse, len(is_shape)), is_shape)

    def to_floats(self, mask: Mask, replacements: Mapping[str, str]) -> Floats:
        """Convert the marked rows, which the replacements, in order, turn into plain numbers."""
        texts = self._select(mask)
        for old, new in replacements.items():
            texts = compute.replace_substring(texts, old, new)
        return texts.cast(pa.float64()).to_numpy()

    def to_instants(self, mask: Mask, has_zone: bool) -> NDArray[np.datetime64]:
        """Convert the marked ISO 8601 rows to UTC. If one is not a real date, all are NaT."""
        try:
            instants = self._select(mask).cast(pa.timestamp("us", "UTC" if has_zone else None))
        except pa.ArrowInvalid:
            return np.full(np.count_nonzero(mask), "NaT", "datetime64[us]")
        return instants.cast(pa.int64()).to_numpy().view("datetime64[us]")

    def word_statistics(
        self, normalize: Callable[[str], str], count_words: Callable[[str], float]
    ) -> tuple[int, int, float]:
        """Count the non-empty cells, their distinct normalised texts, and their words.

        The two functions get only the cells that are not printable ASCII with single spaces.
        For the rest, normalising is lowering the case, and each space starts a word.
        """
        data, offsets = self._bytes()
        is_filled = offsets[1:] > offsets[:-1]
        is_space = data == ord(" ")
        is_unusual = data - np.uint8(ord(" ")) > ord("~") - ord(" ")
        is_unusual[1:] |= is_space[1:] & is_space[:-1]
        for edges in offsets[:-1][is_filled], offsets[1:][is_filled] - 1:
            is_unusual[edges] |= is_space[edges]
        is_other = np.zeros(len(self), bool)
        is_other[np.searchsorted(offsets, np.flatnonzero(is_unusual), "right") - 1] = True

        plain = self._select(is_filled & ~is_other)
        n_filled = len(plain)
        n_words = float(n_filled + np.count_nonzero(is_space))
        others, inverse = _distinct(self._select(is_other))
        keys = []
        for text, count in zip(others.to_pylist(), np.bincount(inverse).tolist(), strict=True):
            n_words += count * (count_words(text) - text.count(" "))
            if text.strip():
                n_filled += count
                keys.append(normalize(text))
        all_keys = pa.chunked_array([compute.ascii_lower(plain), pa.array(keys, pa.large_string())])
        return n_filled, len(all_keys.unique()), n_words


def list_matrix(array: Any) -> NDArray[Any] | None:
    """Convert equally long lists of finite floats to a matrix, in which a null is a row of NaN.

    Return None for any other lists.
    """
    item_type = array.type.value_type
    if not pa.types.is_floating(item_type):
        return None
    present = array.drop_null() if array.null_count else array
    lengths = compute.list_value_length(present).unique().to_pylist()
    if len(lengths) != 1 or not lengths[0]:
        return None
    items = compute.list_flatten(present).to_numpy(zero_copy_only=False)
    if not np.isfinite(items).all():
        return None
    if not array.null_count:
        return items.reshape(len(array), -1)
    matrix = np.full((len(array), lengths[0]), np.nan, items.dtype)
    matrix[array.is_valid().to_numpy(zero_copy_only=False)] = items.reshape(len(present), -1)
    return matrix
