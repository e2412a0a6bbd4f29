"""Kernels that measure how much of a record's text is found in another record, from 0 to 1.

This is a form of SoftTFIDF (Cohen, Ravikumar and Fienberg, 2003). Each word gets the similarity of
its best counterpart, and the words are averaged by their weights. Edits are counted as in the
Damerau-Levenshtein distance, by the bit-parallel method of Myers (1999) and Hyyrö (2003).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin.joining.texts import MAX_TRIGRAM_WORDS, Codes, Texts
from nearkin.simd.compiler import inlined, kernel

MAX_EDITED = 64  # The characters that one machine word has bits for.
MAX_UNEQUAL = 0.988  # The highest similarity of two different texts.
_MAX_PAIRED_WORDS = 24  # Longer texts are not compared word against word.

# The next eight were chosen on the benchmark suite `linkage`.
_SWAP_COST = 0.7  # People swap two letters more often than they make any other one edit.
_WORD_SLOPE = 1.5  # The similarity that a word loses for each share of its letters that is edited.
_TEXT_SLOPE = 3.0  # The same for a whole text, where an edit may hit the one word that matters.
_MIN_EDITED = 0.35  # A lower similarity by edits is chance, and counts as 0.
_ABBREVIATION = 0.6  # The similarity of "st" and "street".
_ORDER_SHARE = 0.03  # Goes to the edit similarity, so that word order breaks ties.
# Two texts lose this share of their similarity if each has a number that the other lacks, as two
# houses of one street do. The loss falls to 0 as the numbers get as alike as one typo in 5 digits.
_CONFLICT_LOSS, _MISTYPED_NUMBER = 0.3, 0.7
_LAST_DIGIT = 9  # In the alphabet of `Texts`.


class Workspace(NamedTuple):
    """Scratch space, which belongs to one thread."""

    # (side of the pair, word or term): the number of the last record that had it, plus 1.
    word_marks: Codes
    term_marks: Codes
    masks: NDArray[np.uint64]  # For each letter, its positions in a pattern. All 0 between calls.
    spelled: Codes  # Two whole texts, each at a multiple of `MAX_EDITED`.

    @classmethod
    def of(cls, texts: Texts) -> "Workspace":
        """Make one for the given texts."""
        return cls(
            np.zeros((2, len(texts.word_weights)), np.int32),
            np.zeros((2, len(texts.term_weights)), np.int32),
            np.zeros(texts.n_letters, np.uint64),
            np.empty(2 * MAX_EDITED, np.int32),
        )


@inlined
def _count_edits(
    letters: Codes, length: int, start: int, stop: int, masks: NDArray[np.uint64], swaps: bool
) -> int:
    """Count the edits between the pattern in `masks`, of `length` letters, and a run of letters."""
    one, zero = np.uint64(1), np.uint64(0)
    last = one << np.uint64(length - 1)
    rises, falls, diagonal, previous = ~zero, zero, zero, zero
    count = length
    for at in range(start, stop):
        equal = masks[letters[at]]
        swapped = ((~diagonal & equal) << one) & previous if swaps else zero
        diagonal = (((equal & rises) + rises) ^ rises) | equal | falls | swapped
        up, down = falls | ~(diagonal | rises), diagonal & rises
        count += int((up & last) != zero) - int((down & last) != zero)
        up = up << one | one
        rises, falls, previous = down << one | ~(diagonal | up), up & diagonal, equal
    return count


@inlined
def _edited_share(
    letters: Codes, first: int, length: int, start: int, stop: int, masks: NDArray[np.uint64]
) -> float:
    """Give the cost of the edits between two runs of letters, over the longer one's length."""
    for at in range(length):
        masks[letters[first + at]] |= np.uint64(1) << np.uint64(at)
    with_swaps = _count_edits(letters, length, start, stop, masks, True)
    longest = max(length, stop - start)
    n_swaps = 0
    if 2 * with_swaps <= longest:  # Otherwise the runs are unrelated.
        n_swaps = _count_edits(letters, length, start, stop, masks, False) - with_swaps
    for at in range(length):
        masks[letters[first + at]] = 0
    return (with_swaps - (1 - _SWAP_COST) * n_swaps) / longest


@inlined
def _from_edits(share: float, slope: float) -> float:
    similarity = 1 - slope * share
    return similarity if similarity > _MIN_EDITED else 0.0


@inlined
def _word_similarity(texts: Texts, word: int, other: int, masks: NDArray[np.uint64]) -> float:
    """Compare two different words, as misspellings and as an abbreviation."""
    starts, letters = texts.word_starts, texts.letters
    if starts[word + 1] - starts[word] > starts[other + 1] - starts[other]:
        word, other = other, word
    first, length = starts[word], starts[word + 1] - starts[word]
    start, stop = starts[other], starts[other + 1]
    similarity = 0.0
    if stop - start <= min(length + 3, MAX_EDITED):
        share = _edited_share(letters, first, length, start, stop, masks)
        similarity = _from_edits(share, _WORD_SLOPE)
    if similarity < _ABBREVIATION and letters[first] == letters[start] > _LAST_DIGIT:
        n_found = 0
        for at in range(start, stop):
            n_found += n_found < length and letters[at] == letters[first + n_found]
        if n_found == length:
            return _ABBREVIATION
    return similarity


@inlined
def _spell(texts: Texts, text: int, spelled: Codes, first: int) -> int:
    """Write a text without its spaces, from `first`. Give its length, or 0 if that is too long."""
    length = 0
    for at in range(texts.text_starts[text], texts.text_starts[text + 1]):
        word = texts.words[at]
        start, stop = texts.word_starts[word], texts.word_starts[word + 1]
        if length + stop - start > MAX_EDITED:
            return 0
        for position in range(start, stop):
            spelled[first + length] = texts.letters[position]
            length += 1
    return length


@inlined
def _mark(texts: Texts, cells: Codes, record: int, side: int, workspace: Workspace) -> None:
    """Note which words and terms a record has, in any of its columns."""
    for column in range(cells.shape[1]):
        start = texts.text_starts[cells[record, column]]
        for at in range(start, texts.text_starts[cells[record, column] + 1]):
            word = texts.words[at]
            workspace.word_marks[side, word] = record + 1
            if at - start < MAX_TRIGRAM_WORDS:
                for position in range(texts.word_starts[word], texts.word_starts[word + 1]):
                    workspace.term_marks[side, texts.terms[position + word]] = record + 1


@inlined
def _found_share(
    texts: Texts,
    text: int,
    other_text: int,
    mark: int,
    other_mark: int,
    side: int,
    is_code: bool,
    workspace: Workspace,
) -> tuple[float, float]:
    """Give the share of a text's weight that the other record has. A code's words must be equal.

    Also give the lowest similarity of a word that starts with a digit. That is 1 if there is no
    such word, and for codes and long texts. A record's mark is its number plus 1.
    """
    start, stop = texts.text_starts[text], texts.text_starts[text + 1]
    other_start, other_stop = texts.text_starts[other_text], texts.text_starts[other_text + 1]
    pairs_words = max(stop - start, other_stop - other_start) <= _MAX_PAIRED_WORDS
    found = total = 0.0
    worst_number = 1.0
    for at in range(start, stop):
        word = texts.words[at]
        similarity = 0.0
        if workspace.word_marks[1 - side, word] == other_mark:
            similarity = 1.0
        elif not is_code:
            shared = whole = 0.0
            for position in range(texts.word_starts[word], texts.word_starts[word + 1]):
                term = texts.terms[position + word]
                weight = texts.term_weights[term] ** 2
                whole += weight
                shared += weight * (workspace.term_marks[1 - side, term] == other_mark)
            similarity = shared / whole
            for other_at in range(other_start, other_stop if pairs_words else other_start):
                other = texts.words[other_at]
                if workspace.word_marks[side, other] != mark:  # Else it has its counterpart.
                    alike = _word_similarity(texts, word, other, workspace.masks)
                    similarity = max(similarity, alike)
            if pairs_words and texts.letters[texts.word_starts[word]] <= _LAST_DIGIT:
                worst_number = min(worst_number, similarity)
        found += texts.word_weights[word] * similarity
        total += texts.word_weights[word]
    return found / total if total else 0.0, worst_number


@kernel
def compare_texts(
    texts: Texts,
    cells: Codes,
    is_code: NDArray[np.bool_],
    firsts: Positions,
    seconds: Positions,
    workspace: Workspace,
    similarities: Floats32,
) -> None:
    """Fill (pair, side, column) with how much of that side's cell the other record has.

    `cells` holds the number of each record's text in each column, where 0 is a blank.
    """
    for pair in range(len(firsts)):
        first, second = firsts[pair], seconds[pair]
        if pair == 0 or first != firsts[pair - 1]:
            _mark(texts, cells, first, 0, workspace)
        _mark(texts, cells, second, 1, workspace)
        for column in range(cells.shape[1]):
            a, b = cells[first, column], cells[second, column]
            if a == b:
                similarities[pair, 0, column] = similarities[pair, 1, column] = a != 0
                continue
            length = _spell(texts, a, workspace.spelled, 0)
            stop = MAX_EDITED + _spell(texts, b, workspace.spelled, MAX_EDITED)
            share = 1.0
            if length and stop > MAX_EDITED:
                spelled, masks = workspace.spelled, workspace.masks
                share = _edited_share(spelled, 0, length, MAX_EDITED, stop, masks)
            conflict = 1.0 if share else 0.0  # Otherwise only the spaces differ.
            for side in range(2):
                text, other = (b, a) if side else (a, b)
                mark, other_mark = (second + 1, first + 1) if side else (first + 1, second + 1)
                found, worst_number = _found_share(
                    texts, text, other, mark, other_mark, side, is_code[column], workspace
                )
                conflict = min(conflict, max(1 - worst_number / _MISTYPED_NUMBER, 0.0))
                found = max(found, _from_edits(share, _TEXT_SLOPE))
                similarities[pair, side, column] = found * (MAX_UNEQUAL - _ORDER_SHARE * share)
            for side in range(2):
                similarities[pair, side, column] *= 1 - _CONFLICT_LOSS * conflict


@kernel
def dot_rows(
    starts: Positions,
    columns: Codes,
    values: Floats32,
    firsts: Positions,
    seconds: Positions,
    dense: Floats32,
    products: Floats,
) -> None:
    """Multiply pairs of rows of a CSR matrix. `dense` has its width, and is 0 between calls."""
    for pair in range(len(firsts)):
        first, second = firsts[pair], seconds[pair]
        if pair == 0 or first != firsts[pair - 1]:
            for at in range(starts[first], starts[first + 1]):
                dense[columns[at]] = values[at]
        total = 0.0
        for at in range(starts[second], starts[second + 1]):
            total += dense[columns[at]] * values[at]
        products[pair] = total
        if pair + 1 == len(firsts) or first != firsts[pair + 1]:
            for at in range(starts[first], starts[first + 1]):
                dense[columns[at]] = 0.0
