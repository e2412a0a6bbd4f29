"""Texts as TF-IDF vectors for matching: short ones by character trigrams, long ones by words.

Unlike the encoding that a model learns from, this keeps the terms that occur once, since those tell
rows apart. It works on many texts at once, as one array of code points.
"""

import re
import sys
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions, SparseRows
from nearkin._utils.threads import blocks
from nearkin.tables.kinds import IDEOGRAPH
from nearkin.tables.table import Column

Codes = NDArray[np.int32]

_MAX_SHORT_LENGTH = 100  # Of the median text, in characters.
# Different texts can have the same terms, as "Walla" and "Walla Walla" do. So this share of a
# vector goes to a term that stands for the whole text, and keeps them at least that far apart.
_WHOLE_TEXT_SHARE = 0.01
_BLOCK_CHARACTERS = 1 << 18

_END, _SPACE, _DROPPED = 0, ord(" "), -1
_APOSTROPHES = "'`\u00b4\u2018\u2019\u02bb\u02bc"
_ACCENTS = re.compile("[\u0300-\u036f]")
_CODE_BITS = sys.maxunicode.bit_length()


def _codes(texts: list[str]) -> Codes:
    """Give the code points of texts, each between spaces and followed by `_END`."""
    joined = " " + " \0 ".join(texts) + " \0"
    return np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<i4")


def _texts(codes: Codes) -> list[str]:
    return codes.astype("<i4").tobytes().decode("utf-32-le").split("\0")[:-1]


def _mapped(codes: Codes, function: Callable[[str], Any]) -> Codes:
    """Apply a function to each character, calling it once for those that are equal."""
    counts = np.bincount(codes)
    (present,) = np.nonzero(counts)
    table = np.zeros(len(counts), np.int32)
    table[present] = [function(chr(code)) for code in present.tolist()]
    return table[codes]


def _without_punctuation(character: str) -> int:
    category = unicodedata.category(character)
    if character in _APOSTROPHES or category == "Cf":
        return _DROPPED
    if category == "Cs":  # Half a character, which Arrow cannot hold.
        return ord("\ufffd")
    is_gap = category[0] in "PZ" or (category == "Cc" and ord(character) != _END)
    return _SPACE if is_gap else ord(character)


def _with_initials_joined(codes: Codes) -> Codes:
    """Turn each run of spaces into one, and drop those between single letters, as in "i b m"."""
    is_space = codes == _SPACE
    codes = codes[~(is_space & np.roll(is_space, 1))]
    is_space = codes == _SPACE
    is_initial = np.roll(is_space, 1) & np.roll(is_space, -1) & (_mapped(codes, str.isalpha) > 0)
    return codes[~(np.roll(is_initial, 1) & np.roll(is_initial, -1))]


def _cleaned(texts: list[str]) -> list[str]:
    """Take case, punctuation and extra spaces out of texts."""
    folded = [unicodedata.normalize("NFC", text.replace("\0", " ").casefold()) for text in texts]
    codes = _mapped(_codes(folded), _without_punctuation)
    return _texts(_with_initials_joined(codes[codes != _DROPPED]))


def _without_accents(text: str) -> str:
    """Strip accents, and replace ligatures and full-width letters with ordinary ones."""
    if text.isascii():
        return text
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return bare.casefold() if bare.strip() else text


def _trigrams(texts: list[str]) -> tuple[Positions, Any]:
    """Give each term's text number, and the terms: trigrams of padded words, and ideographs."""
    codes = _codes(texts)
    owners = np.cumsum(codes == _END, dtype=np.intp)
    (middles,) = np.nonzero(codes > _SPACE)
    terms = codes[middles - 1].astype(np.int64)
    for offset in 0, 1:
        terms = terms << _CODE_BITS | codes[middles + offset]
    # One or two ideographs make a word, and words have no spaces between them.
    (singles,) = np.nonzero(_mapped(codes, lambda one: bool(IDEOGRAPH.match(one))))
    return owners[np.append(middles, singles)], pa.array(np.append(terms, codes[singles]))


def _words(texts: list[str]) -> tuple[Positions, Any]:
    """Give each word's text number, and the words. Each ideograph is a word."""
    spaced = pa.array([IDEOGRAPH.sub(r" \g<0> ", text) for text in texts], pa.large_string())
    lists = compute.split_pattern(spaced, " ")
    words = lists.flatten()
    is_word = compute.not_equal(words, "")
    return compute.list_parent_indices(lists).filter(is_word).to_numpy(), words.filter(is_word)


class _Counts(NamedTuple):
    """How often each of a block of texts has each term."""

    matrix: SparseRows  # With a column for each of `terms`.
    terms: Any  # An Arrow array of the block's distinct terms.
    wholes: Any  # An Arrow array of each text's words in sorted order.


def _counted(texts: list[str], is_short: bool) -> _Counts:
    cleaned = _cleaned(texts)
    owners, terms = (_trigrams if is_short else _words)(list(map(_without_accents, cleaned)))
    coded = terms.dictionary_encode()
    entries = np.ones(len(owners), np.int32), (owners.astype(np.int32), coded.indices.to_numpy())
    matrix = sparse.csr_array(entries, (len(texts), len(coded.dictionary)))
    keys = [" ".join(sorted(text.split())) for text in cleaned]
    return _Counts(matrix, coded.dictionary, pa.array(keys, pa.large_string()))


def _positions(parts: list[Any], known: Any) -> list[Codes]:
    """Find Arrow arrays' values among distinct ones. Any other gets the position after the last."""
    found = compute.index_in(pa.chunked_array(parts), known).fill_null(len(known)).to_numpy()
    return np.split(found, np.cumsum(list(map(len, parts)))[:-1])


def _repeated(matrix: SparseRows, rows: Positions) -> SparseRows:
    """Select rows of a CSR matrix, which may add up to more values than int32 can count."""
    if np.diff(matrix.indptr)[rows].sum(dtype=np.int64) > np.iinfo(np.int32).max:
        matrix.indptr = matrix.indptr.astype(np.int64)
        matrix.indices = matrix.indices.astype(np.int64)
    return matrix[rows]


class TextVectorizer:
    """Turns texts into sparse vectors that have length 1 under the p-norm. A gap is all zeros.

    There is a column for each fitted term, and one for all unseen terms. Then there is a column for
    each fitted text as a whole, and one for all unseen texts. So a term that only a query has still
    adds to its distances.

    Texts are counted and weighted a block at a time, which bounds the memory of those steps. It
    does not change after construction.
    """

    def __init__(self, column: Column, p: int) -> None:
        texts, inverse = column.cells
        lengths = [len(text) for text in texts if text]
        self.is_short = not lengths or bool(np.median(lengths) <= _MAX_SHORT_LENGTH)
        self._p = p
        parts = self._count(texts)
        self._terms = pa.chunked_array([part.terms for part in parts]).unique().sort()
        self._wholes = pa.chunked_array([part.wholes for part in parts]).unique()
        n_texts_with_term = np.zeros(len(self._terms) + 1, np.int64)
        for part, columns in zip(parts, self._columns(parts), strict=True):
            n_texts_with_term[columns] += np.bincount(part.matrix.indices)
        self._idf: Floats = 1 + np.log((1 + len(texts)) / (1 + n_texts_with_term))
        self.fitted_vectors = _repeated(self._vectors(parts), inverse)

    def _count(self, texts: list[str]) -> list[_Counts]:
        size = 1 + _BLOCK_CHARACTERS * len(texts) // (len(texts) + sum(map(len, texts)))
        return [_counted(texts[block], self.is_short) for block in blocks(len(texts), size)]

    def _columns(self, parts: list[_Counts]) -> list[Codes]:
        return _positions([part.terms for part in parts], self._terms)

    def _vectors(self, parts: list[_Counts]) -> SparseRows:
        """Weigh blocks of counts. The list is emptied on the way, which frees their memory."""
        wholes = _positions([part.wholes for part in parts], self._wholes)
        vectors = [
            self._weighted(parts.pop(0).matrix, *positions)
            for positions in zip(self._columns(parts), wholes, strict=True)
        ]
        return sparse.vstack(vectors, "csr")

    def _weighted(self, block: SparseRows, columns: Codes, wholes: Codes) -> SparseRows:
        n_texts, p = block.shape[0], self._p
        entries = block.data.astype(np.float64), columns[block.indices], block.indptr
        counts = sparse.csr_array(entries, (n_texts, len(self._terms) + 1))
        counts.sum_duplicates()
        frequencies = counts.data if self.is_short else 1 + np.log(counts.data)
        is_unseen = counts.indices == len(self._terms)  # Each counts as a term of its own.
        powers = np.where(is_unseen, counts.data, frequencies**p) * self._idf[counts.indices] ** p
        owners = np.repeat(np.arange(n_texts), np.diff(counts.indptr))
        totals = np.bincount(owners, powers, n_texts)
        counts.data = ((1 - _WHOLE_TEXT_SHARE) * powers / totals[owners]) ** (1 / p)
        filled = np.flatnonzero(totals).astype(np.int32)
        weights = np.full(len(filled), _WHOLE_TEXT_SHARE ** (1 / p))
        shape = n_texts, len(self._wholes) + 1
        whole_texts = sparse.csr_array((weights, (filled, wholes[filled])), shape)
        return sparse.hstack([counts, whole_texts], "csr")

    def transform(self, column: Column) -> SparseRows:
        """Give a vector for each row."""
        texts, inverse = column.cells
        return _repeated(self._vectors(self._count(texts)), inverse)
