"""Bulk operations on columns of text in Arrow. Importing this module loads pyarrow.

A cell's *shape* is its text with the digits masked, so that a long column has few shapes. The cell
parsers read one cell of each shape to decide what it means, and the functions here then convert all
the others. They work block by block, so that temporary arrays stay in the CPU's cache.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from nearkin._utils.arrays import Mask, Positions
from nearkin._utils.hashes import mix_bits

_BLOCK_ROWS = 1 << 15
_HASHED_BYTES = 48
_LOW_BYTES = np.array([(1 << 8 * n_bytes) - 1 for n_bytes in range(9)], np.uint64)


class CellBuckets(NamedTuple):
    """A partition of the rows. The cells of a bucket have the same shape, or the same text."""

    inverse: NDArray[np.integer[Any]]  # Each row's bucket.
    first_rows: Positions  # Of each bucket.
    counts: NDArray[np.int64]
    is_shape: Mask  # Whether the cells of a bucket share only a shape, and may differ in digits.

    def shape_rows(self) -> Mask:
        """Mark the rows whose bucket is defined by a shape."""
        return _by_row(self.is_shape, self.inverse)


class WordCounts(NamedTuple):
    """Counts over the non-empty cells of a column."""

    n_cells: int
    n_words: float
    min_keys: int  # A lower bound on the distinct normalised texts, and nearly always their number.


def _bytes(texts: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the UTF-8 of all cells, and the offsets at which they start and the last one ends."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _shapes(texts: Any) -> Any:
    """Give each cell's shape, in which every digit is 1 but for a leading 0: -40.05 gives -11.01.

    The digits that decide how a time is read are kept too: its hours, and a 6 to 9 after a colon.
    """
    data, offsets = _bytes(texts)
    digits = data - np.uint8(ord("0"))
    is_digit = digits < 10
    follows_digit = np.zeros(len(data) + 1, bool)
    follows_digit[1:] = is_digit
    follows_digit[offsets] = False
    becomes_one = is_digit & (follows_digit[:-1] | (digits != 0))
    is_colon = data == ord(":")
    if is_colon.any():
        becomes_one[1:] &= ~(is_colon[:-1] & (digits[1:] > 5))
        starts = offsets[:-1][np.diff(offsets) > 2]
        starts = starts[is_colon[starts + 1] | is_colon[starts + 2]]
        becomes_one[starts] = False
        becomes_one[starts + 1] = False
    shapes = data - (digits - np.uint8(1)) * becomes_one.view(np.uint8)
    return pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(shapes))


def _hashes(texts: Any) -> NDArray[np.uint64]:
    """Hash each cell's length and first bytes."""
    data, offsets = _bytes(texts)
    padded = np.append(data, np.zeros(_HASHED_BYTES + 8, np.uint8))
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # One starts at each byte.
    lengths = np.diff(offsets)
    hashes = np.zeros(len(texts), np.uint64)
    for start in range(0, min(int(lengths.max(initial=0)), _HASHED_BYTES), 8):
        word = words[offsets[:-1] + start] & _LOW_BYTES[np.clip(lengths - start, 0, 8)]
        hashes += word * mix_bits(word + np.uint64(start + 1))
    return hashes + lengths.astype(np.uint64)


def _block_keys(
    texts: Any, normalize: Callable[[str], str], count_words: Callable[[str], float]
) -> tuple[Any, float]:
    """Return the normalised non-empty cells, in any order, and their number of words.

    Most cells are printable ASCII with single spaces. Those are lower-cased in bulk, and their
    words are counted by their spaces. Only the other cells are passed to the two functions.
    """
    data, offsets = _bytes(texts)
    is_simple = offsets[1:] > offsets[:-1]
    is_space = data == ord(" ")
    is_unusual = data - np.uint8(ord(" ")) > ord("~") - ord(" ")
    is_unusual[1:] |= is_space[1:] & is_space[:-1]
    n_spaces = np.count_nonzero(is_space)
    if n_spaces:
        for edges in offsets[:-1][is_simple], offsets[1:][is_simple] - 1:
            is_unusual[edges[is_space[edges]]] = True
    is_other = np.zeros(len(texts), bool)
    is_other[np.searchsorted(offsets, np.flatnonzero(is_unusual), "right") - 1] = True
    is_simple &= ~is_other

    keys = compute.ascii_lower(texts if is_simple.all() else texts.filter(is_simple))
    n_words = float(len(keys) + n_spaces)
    if is_other.any():
        others = texts.filter(is_other).to_pylist()
        n_words += sum(count_words(text) - text.count(" ") for text in others)
        other_keys = [normalize(text) for text in others if text.strip()]
        keys = pa.concat_arrays([keys, pa.array(other_keys, pa.large_string())])
    return keys, n_words


class _Numbering:
    """Numbers the distinct texts of successive blocks, in order of appearance.

    Only the call that fills it may change it.
    """

    def __init__(self, n_rows: int) -> None:
        self.numbers: dict[str, int] = {}
        self.inverse = np.empty(n_rows, np.int32)
        self.first_rows: list[int] = []
        self.counts: list[int] = []

    def add(self, rows: slice, texts: Any) -> None:
        encoded = texts.dictionary_encode()
        indices = encoded.indices.to_numpy().astype(np.intp)
        distinct = encoded.dictionary.to_pylist()
        numbers = [self.numbers.setdefault(text, len(self.numbers)) for text in distinct]
        self.inverse[rows] = np.array(numbers, np.int32).take(indices)
        if len(self.numbers) > len(self.counts):
            first_rows = np.full(len(distinct), len(indices))
            np.minimum.at(first_rows, indices, np.arange(len(indices)))
            is_new = np.array(numbers) >= len(self.counts)
            self.first_rows += (rows.start + first_rows[is_new]).tolist()
            self.counts += [0] * int(is_new.sum())
        for number, count in zip(numbers, np.bincount(indices).tolist(), strict=True):
            self.counts[number] += count


class ArrowText:
    """A column of text that stays in Arrow's memory. It is indexed like a NumPy array.

    The text never changes. Its shapes are cached without a lock, and assigned only when complete.
    """

    def __init__(self, array: Any) -> None:
        chunked = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        is_supported = chunked.type in (pa.string(), pa.large_string())
        self._array = chunked if is_supported else chunked.cast(pa.large_string())
        self._shapes: _Numbering | None = None

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> "ArrowText":
        if isinstance(rows, slice):
            return ArrowText(self._array[rows])
        rows = np.asarray(rows)
        if rows.dtype == bool:
            return ArrowText(self._array.filter(rows))
        positions = np.where(rows < 0, rows + len(self), rows).astype(np.intp)
        if ((positions < 0) | (positions >= len(self))).any():
            raise IndexError(f"A row is out of bounds for {len(self)} rows.")
        if (np.diff(positions) < 0).any():
            return ArrowText(self._array.cast(pa.large_string()).take(positions))
        # Arrow's take would first join all the chunks.
        chunks = self._array.chunks
        starts = np.cumsum([0, *map(len, chunks)])
        cuts = np.searchsorted(positions, starts)
        parts = [
            chunks[at].take(positions[cuts[at] : cuts[at + 1]] - starts[at])
            for at in np.flatnonzero(np.diff(cuts))
        ]
        return ArrowText(pa.chunked_array(parts, self._array.type))

    def _blocks(self) -> Iterator[tuple[slice, Any]]:
        """Yield rows and their cells, with empty text for a null."""
        for start in range(0, len(self), _BLOCK_ROWS):
            block = self._array[start : start + _BLOCK_ROWS]
            texts = pa.concat_arrays(block.chunks).cast(pa.large_string())
            yield (
                slice(start, start + len(texts)),
                texts.fill_null("") if texts.null_count else texts,
            )

    def to_numpy(self) -> NDArray[np.object_]:
        """Convert to strings, with None for a null."""
        return np.array(self._array.to_numpy(), object)

    def distinct(self) -> tuple[list[str | None], Positions]:
        """Return the distinct cells in order of appearance, and each row's index among them."""
        chunks = compute.dictionary_encode(self._array, null_encoding="encode").chunks
        if not chunks:
            return [], np.empty(0, np.intp)
        # The chunks share one dictionary.
        inverse = np.concatenate([chunk.indices.to_numpy() for chunk in chunks], dtype=np.intp)
        return chunks[-1].dictionary.to_pylist(), inverse

    def _by_shape(self) -> _Numbering:
        # On Python 3.11, cached_property would let only one column be worked on at a time.
        if self._shapes is None:
            numbering = _Numbering(len(self))
            for rows, texts in self._blocks():
                numbering.add(rows, _shapes(texts))
            self._shapes = numbering
        return self._shapes

    def has_shape(self, pattern: re.Pattern[str]) -> Mask:
        """Mark the rows whose shape matches."""
        shapes = self._by_shape()
        matches = np.array([bool(pattern.fullmatch(shape)) for shape in shapes.numbers], bool)
        return _by_row(matches, shapes.inverse)

    def buckets(self, pattern: re.Pattern[str]) -> CellBuckets:
        """Bucket the rows by shape if that matches `pattern`, and otherwise by their exact text."""
        shapes = self._by_shape()
        is_shape = np.array([bool(pattern.fullmatch(shape)) for shape in shapes.numbers], bool)
        # A shape in which no digit was replaced is the text itself.
        is_text = np.array(["0" not in one and "1" not in one for one in shapes.numbers], bool)
        is_kept = is_shape | is_text
        first_rows = np.array(shapes.first_rows, np.intp)[is_kept]
        counts = np.array(shapes.counts, np.int64)[is_kept]
        if is_kept.all():
            return CellBuckets(shapes.inverse, first_rows, counts, is_shape)

        other_rows = np.flatnonzero(~is_kept[shapes.inverse])
        _, by_text = self[other_rows].distinct()
        _, firsts, other_counts = np.unique(by_text, return_index=True, return_counts=True)
        inverse = (np.cumsum(is_kept) - 1)[shapes.inverse]
        inverse[other_rows] = len(counts) + by_text
        return CellBuckets(
            inverse,
            np.append(first_rows, other_rows[firsts]),
            np.append(counts, other_counts),
            np.append(is_shape[is_kept], np.zeros(len(firsts), bool)),
        )

    def _marked_blocks(self, mask: Mask, out: NDArray[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """For each block of rows, yield its part of `out`, its marked rows, and their cells."""
        if not mask.any():
            return
        for rows, texts in self._blocks():
            if mask[rows].all():
                yield out[rows], slice(None), texts
            elif mask[rows].any():
                yield out[rows], mask[rows], texts.filter(mask[rows])

    def parse_floats(self, mask: Mask, replacements: Mapping[str, str], out: NDArray[Any]) -> None:
        """Parse the marked rows into `out`, after making the replacements in order."""
        for block, marked, texts in self._marked_blocks(mask, out):
            for old, new in replacements.items():
                texts = compute.replace_substring(texts, old, new)
            block[marked] = texts.cast(pa.float64()).to_numpy()

    def parse_clocks(self, mask: Mask, out: NDArray[Any]) -> None:
        """Parse the marked h:mm:ss rows as seconds."""
        for block, marked, texts in self._marked_blocks(mask, out):
            parts = compute.split_pattern(texts, ":").flatten().cast(pa.float64()).to_numpy()
            block[marked] = parts[0::3] * 3600 + parts[1::3] * 60 + parts[2::3]

    def parse_instants(self, mask: Mask, has_zone: bool, out: NDArray[np.datetime64]) -> None:
        """Parse the marked ISO 8601 rows as UTC. A block with an impossible date is skipped."""
        arrow_type = pa.timestamp("us", "UTC" if has_zone else None)
        for block, marked, texts in self._marked_blocks(mask, out.view(np.int64)):
            with contextlib.suppress(pa.ArrowInvalid):
                block[marked] = texts.cast(arrow_type).view(pa.int64()).to_numpy()

    def count_words(
        self, normalize: Callable[[str], str], count_words: Callable[[str], float]
    ) -> WordCounts:
        """Count cells, words and distinct texts, as the two functions define them."""
        hashes = np.empty(len(self), np.uint64)
        n_cells = 0
        n_words = 0.0
        for _, texts in self._blocks():
            keys, n_block_words = _block_keys(texts, normalize, count_words)
            hashes[n_cells : n_cells + len(keys)] = _hashes(keys)
            n_cells += len(keys)
            n_words += n_block_words
        hashes = hashes[:n_cells]
        hashes.sort()
        return WordCounts(n_cells, n_words, n_cells - int(np.sum(hashes[1:] == hashes[:-1])))

    def count_keys(self, normalize: Callable[[str], str]) -> int:
        """Count the distinct normalised texts of the non-empty cells exactly."""
        keys = [_block_keys(texts, normalize, len)[0] for _, texts in self._blocks()]
        return len(pa.chunked_array(keys).unique())


def _by_row(by_bucket: Mask, inverse: NDArray[np.integer[Any]]) -> Mask:
    """Give each row the mark of its bucket."""
    if by_bucket.all() or not by_bucket.any():
        return np.full(len(inverse), by_bucket.all())
    return by_bucket[inverse]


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
