"""Texts for matching: their words, the words' character trigrams, and TF-IDF weights.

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
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats32, Positions, SparseRows
from nearkin._utils.hashes import mix_bits
from nearkin._utils.threads import blocks, map_each
from nearkin.tables.kinds import IDEOGRAPH

Codes = NDArray[np.int32]

# Only this many words of a text give trigrams. Further ones are nearly all common, and cost time.
MAX_TRIGRAM_WORDS = 64
_DIGIT_WEIGHT = 1.5  # Of a word with a digit: house and model numbers tell like things apart.
_BLOCK_CHARACTERS = 1 << 18

_END, _SPACE, _DROPPED, _HYPHEN = 0, ord(" "), -1, -2
_APOSTROPHES = "'`\u00b4\u2018\u2019\u02bb\u02bc"
# Latin letters that Unicode does not derive from others, as they are typed without them.
_RESPELLED = {"æ": "ae", "œ": "oe", "þ": "th", "ð": "d", "\u0131": "i", "ə": "e"}
_MARKED_LETTER = re.compile(r"LATIN SMALL LETTER ([A-Z]) WITH ")  # Such as ø, ł and đ.
_CODE_BITS = sys.maxunicode.bit_length()


def _mapped(codes: Codes, function: Callable[[str], Any]) -> Codes:
    """Apply a function to each character, calling it once for those that are equal."""
    counts = np.bincount(codes)
    (present,) = np.nonzero(counts)
    table = np.zeros(len(counts), np.int32)
    table[present] = [function(chr(code)) for code in present.tolist()]
    return table[codes]


def _simplified(character: str) -> int:
    """Give a character's code point without its accent, or what takes punctuation's place."""
    category = unicodedata.category(character)
    if character in _APOSTROPHES or category == "Cf" or "\u0300" <= character <= "\u036f":
        return _DROPPED
    if marked := _MARKED_LETTER.match(unicodedata.name(character, "")):
        return ord(marked[1].lower())
    if category == "Pd":
        return _HYPHEN
    is_gap = category[0] in "PZ" or (category == "Cc" and ord(character) != _END)
    return _SPACE if is_gap else ord(character)


def _is_digit(codes: Codes) -> NDArray[np.bool_]:
    return (codes >= ord("0")) & (codes <= ord("9"))


def _cleaned(texts: list[str]) -> Codes:
    """Take out case, accents and punctuation. Each text is between spaces, followed by `_END`."""
    joined = " " + " \0 ".join([text.replace("\0", " ") for text in texts]) + " \0"
    joined = unicodedata.normalize("NFKD", joined.replace("\u00b4", "'")).casefold()
    for letter, spelling in _RESPELLED.items():
        joined = joined.replace(letter, spelling)
    codes = _mapped(np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<i4"), _simplified)
    codes = codes[codes != _DROPPED]
    # A hyphen by a digit is part of a code, such as TH-42PZ, which others write without it.
    (hyphens,) = np.nonzero(codes == _HYPHEN)
    is_in_code = _is_digit(codes[hyphens - 1]) | _is_digit(codes[hyphens + 1])
    codes[hyphens] = np.where(is_in_code, _DROPPED, _SPACE)
    codes = codes[codes != _DROPPED]
    is_space = codes == _SPACE
    codes = codes[~(is_space & np.roll(is_space, 1))]
    # Initials are one word, as in "i b m".
    is_space = codes == _SPACE
    is_initial = np.roll(is_space, 1) & np.roll(is_space, -1) & (_mapped(codes, str.isalpha) > 0)
    return codes[~(np.roll(is_initial, 1) & np.roll(is_initial, -1))]


def _starts(lengths: NDArray[Any]) -> Positions:
    return np.concatenate([np.zeros(1, np.intp), np.cumsum(lengths, dtype=np.intp)])


def _split(texts: list[str]) -> tuple[Any, Positions]:
    """Give the texts' words, as an Arrow array of their code points, and each text's count."""
    codes = _cleaned(texts)
    is_letter = codes > _SPACE
    # Chinese and Japanese put no spaces between words, so each of their characters is one.
    is_alone = _mapped(codes, lambda one: bool(IDEOGRAPH.match(one))) > 0
    is_first = is_letter & (is_alone | np.roll(is_alone | ~is_letter, 1))
    letters = codes[is_letter]
    offsets = letters.itemsize * np.append(np.flatnonzero(is_first[is_letter]), len(letters))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(letters)]
    words = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    n_before_end = np.searchsorted(np.flatnonzero(is_first), np.flatnonzero(codes == _END))
    return words, np.diff(n_before_end, prepend=0)


def _terms(letters: Codes, starts: Positions) -> NDArray[np.int64]:
    """Give each word's terms in turn: a trigram around each letter, and then an anagram hash.

    The hash is the same for any order of the letters, so it survives a swap of two. Such a swap can
    change every trigram of a short word.
    """
    before, after = np.roll(letters, 1).astype(np.int64), np.roll(letters, -1)
    before[starts[:-1]] = after[starts[1:] - 1] = _SPACE
    trigrams = (before << _CODE_BITS | letters) << _CODE_BITS | after
    hashes = np.add.reduceat(mix_bits(letters.astype(np.uint64)), starts[:-1])
    return np.insert(trigrams, starts[1:], (hashes | np.uint64(1 << 63)).view(np.int64))


def _idf(counts: NDArray[Any], n_rows: int) -> Floats32:
    """Give inverse document frequencies. A term in every row keeps a small weight."""
    return (0.3 + np.log((n_rows + 1) / (np.minimum(counts, n_rows) + 0.5))).astype(np.float32)


class Texts(NamedTuple):
    """Numbered texts, in arrays that kernels read. Each `starts` ends with the total length."""

    words: Codes  # The words of each text in turn, by their numbers.
    text_starts: Positions
    letters: Codes  # The characters of each distinct word in turn, numbered within the alphabet.
    word_starts: Positions
    terms: Codes  # Those of the word w start at ``word_starts[w] + w``; see `_terms`.
    word_weights: Floats32
    term_weights: Floats32
    n_letters: int  # Of the alphabet, in which 0 to 9 are the digits.

    def n_words(self) -> Positions:
        """Count each text's words."""
        return np.diff(self.text_starts)


def _term_counts(texts: Texts) -> SparseRows:
    """Count the terms of each text."""
    n_words = len(texts.word_starts) - 1
    starts = texts.word_starts + np.arange(n_words + 1)
    terms, words = texts.terms, texts.words
    if texts.n_words().max() > MAX_TRIGRAM_WORDS:  # Later words point to rows of their hash alone.
        ranks = np.arange(len(words)) - np.repeat(texts.text_starts[:-1], texts.n_words())
        words = np.where(ranks < MAX_TRIGRAM_WORDS, words, words + n_words)
        terms = np.append(terms, terms[starts[1:] - 1])
        starts = np.append(starts, starts[-1] + np.arange(1, n_words + 1))
    shape = len(texts.text_starts) - 1, len(starts) - 1, len(texts.term_weights)
    by_text = ones_matrix(words, texts.text_starts, shape[1])
    return by_text @ ones_matrix(terms, starts, shape[2])


def ones_matrix(columns: NDArray[Any], starts: Positions, width: int) -> SparseRows:
    """Make a CSR matrix with a 1 at each of `columns`. Its indices are as narrow as they can be."""
    dtype = sparse.get_index_dtype(maxval=max(len(columns), width))
    entries = np.ones(len(columns), np.float32), columns.astype(dtype), starts.astype(dtype)
    return sparse.csr_array(entries, (len(starts) - 1, width))


def number_cells(columns: list[tuple[list[str], Positions]]) -> tuple[list[str], Codes]:
    """Give the distinct texts of some `Column.cells`, and the number of each cell's text in turn.

    Case and spacing do not count, and the text 0 is empty.
    """
    numbers = {"": 0}
    cells = []
    for texts, inverse in columns:
        keys = [" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts]
        own = [numbers.setdefault(key, len(numbers)) for key in keys]
        cells.append(np.array(own, np.int32)[inverse])
    return list(numbers), np.concatenate(cells)


def read_texts(
    texts: list[str], counts: NDArray[Any], n_rows: int, n_jobs: int | None
) -> tuple[Texts, SparseRows]:
    """Split distinct texts, and give their sublinear TF-IDF vectors of length 1.

    `counts` says how often each text occurs in the `n_rows` rows.
    """
    size = 1 + _BLOCK_CHARACTERS * len(texts) // (len(texts) + sum(map(len, texts)))
    parts = map_each(lambda block: _split(texts[block]), blocks(len(texts), size), n_jobs)
    coded = pa.concat_arrays([words for words, _ in parts]).dictionary_encode()
    text_starts = _starts(np.concatenate([n_words for _, n_words in parts]))
    del parts
    _, offsets, data = coded.dictionary.buffers()
    starts = np.frombuffer(offsets, np.int64, len(coded.dictionary) + 1) // 4
    letters = np.frombuffer(data, np.int32, starts[-1])

    def terms_of(block: slice) -> Any:
        own = starts[block.start : block.stop + 1]
        return pa.array(_terms(letters[own[0] : own[-1]], own - own[0]))

    runs = map_each(terms_of, blocks(len(starts) - 1, _BLOCK_CHARACTERS // 8), n_jobs)
    terms = pa.concat_arrays([pa.array([], pa.int64()), *runs]).dictionary_encode()
    del runs
    alphabet = {digit: value for value, digit in enumerate("0123456789")}
    numbered = _mapped(letters, lambda one: alphabet.setdefault(one, len(alphabet)))
    words = coded.indices.to_numpy().copy()
    word_counts = np.bincount(words, np.repeat(counts, np.diff(text_starts)), len(starts) - 1)
    has_digit = np.diff(_starts(_is_digit(letters))[starts]) > 0
    word_weights = _idf(word_counts, n_rows) * np.sqrt(np.diff(starts))
    word_weights[has_digit] *= _DIGIT_WEIGHT
    result = Texts(
        words=words,
        text_starts=text_starts,
        letters=numbered,
        word_starts=starts,
        terms=terms.indices.to_numpy().copy(),
        word_weights=word_weights.astype(np.float32),
        term_weights=np.empty(len(terms.dictionary), np.float32),
        n_letters=len(alphabet),
    )
    vectors = _term_counts(result)
    is_present = sparse.csr_array(
        (np.ones_like(vectors.data), vectors.indices, vectors.indptr), vectors.shape
    )
    result.term_weights[:] = _idf(counts.astype(np.float32) @ is_present, n_rows)
    del is_present
    np.log(vectors.data, out=vectors.data)
    vectors.data += 1
    vectors.data *= result.term_weights[vectors.indices]
    return result, normalize(vectors, copy=False) if vectors.nnz else vectors
