"""The evidence distance between records, from 0 to 1.

It follows the model of Fellegi and Sunter (1969): each field adds evidence, and agreement on a rare
value adds more.

1. Each cell gets a similarity from 0 to 1. That of a text is in `similarity.py`. That of a quantity
   is the log of the chance that two random values are so near, over the log of the chance that two
   are equal.
2. The dissimilarities are averaged, each weighted by its cell's rarity and its field's weight. A
   cell opposite a blank counts only as far as it is found in another field.
3. If a text is compared, a share of the distance is the cosine distance of the whole records,
   each as one bag of terms.
4. Blanks move the distance towards `_BLANK_DISTANCE`, unless the records agree on enough.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats, Floats32, Positions, SparseRows
from nearkin._utils.hashes import content_hashes
from nearkin._utils.threads import balanced_blocks, blocks, run_each
from nearkin.joining.fields import Field
from nearkin.joining.similarity import Workspace, compare_texts, dot_rows
from nearkin.joining.texts import number_cells, ones_matrix, read_texts

# Texts that differ only in case or spacing are this much further apart than identical ones. It
# breaks ties, and is rounded off in the result.
TIE_BREAK = 1e-9
DECIMALS = 6

# The constants from here on were chosen on the benchmark suite `linkage`.
_LONG_TEXT_WORDS, _LONG_TEXT_WEIGHT = 16, 0.4  # A description says less than a title.
_BAG_SHARE = 0.3  # Of the distance, for the cosine distance of the whole records.
_MAX_BAG_RATIO = 2.0  # Typos and blanks inflate that, so it counts for at most twice the fields'.
_BLANK_DISTANCE = 0.7  # Between agreement and a mismatch.
# Blanks count in full up to the first amount of agreeing evidence, and hardly from the second. The
# unit is the evidence of one word that a single record has.
_LITTLE_EVIDENCE, _ENOUGH_EVIDENCE = 1.25, 2.0
_MIN_BLANK_SHARE = 0.02  # So a complete copy is still nearer than one with a blank.
_WHOLE_RECORD_WEIGHT = 0.1  # Of the terms that make an identical record the first candidate.

_BLOCK_VALUES = 1 << 18
_MIN_BLOCK_PAIRS = 4096  # Fewer are not worth a thread.


def _rarities(values: NDArray[np.int32]) -> Floats:
    """Give each cell's self-information, from 0 for a blank to 1 for a value in one pair alone."""
    others = np.maximum(np.bincount(values)[values] - 1, 1)
    return (values > 0) * np.log1p(len(values) / others) / np.log1p(len(values))


def _one_hot(values: NDArray[np.int32]) -> SparseRows:
    starts = np.append(0, np.cumsum(values > 0))
    return ones_matrix(values[values > 0], starts, int(values.max(initial=0)) + 1)


def _repeats(hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Number the values that occur more than once from 1, and give the others 0."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return (np.cumsum(counts > 1) * (counts > 1)).astype(np.int32)[inverse]


class Records:
    """The records of both tables, ready to be compared. They do not change after construction.

    `bags` has a TF-IDF vector of all the cells of each record, in which candidates are searched.
    """

    def __init__(self, fields: list[Field], n_records: int, n_jobs: int | None) -> None:
        self._fields = fields = sorted(fields, key=lambda field: field.texts is None)
        self._n_jobs = n_jobs
        self.n_fields = len(fields)
        text_fields = [field for field in fields if field.texts is not None]
        self.has_text = bool(text_fields)
        self._is_code = np.array([field.is_code for field in text_fields], bool)
        vectors = self._read_texts(text_fields, n_records)
        own_values = [np.asarray(field.values) for field in fields[len(text_fields) :]]
        self._values = np.column_stack([self._cells, *own_values]).astype(np.int32)
        self._rarities = np.column_stack(list(map(_rarities, self._values.T))).astype(np.float32)
        self._mean_rarities = self._rarities.mean(axis=0)
        self.is_empty = np.asarray(~self._values.any(axis=1))

        n_words = np.ones(self._values.shape, np.float32)
        n_words[:, : len(text_fields)] = self._texts.n_words()[self._cells]
        self._evidence = self._rarities * (1 + np.clip(n_words - 1, 0, 2) / 2)
        is_long = n_words.sum(axis=0) > _LONG_TEXT_WORDS * (self._values > 0).sum(axis=0)
        is_long[len(text_fields) :] = False
        weights = np.array([field.weight for field in fields]) * np.where(
            is_long, _LONG_TEXT_WEIGHT, 1
        )
        self.first_weights = np.array([weights, weights])  # (side of a pair, field)
        parts = self._bag_parts(vectors)
        del vectors  # Stacking the parts is the peak of the memory.
        self.bags = sparse.hstack(parts, "csr")
        del parts
        self.bags.sort_indices()
        self.bags = normalize(self.bags, copy=False)

    def _read_texts(self, text_fields: list[Field], n_records: int) -> SparseRows:
        """Number and split the texts of all the fields together, and give their vectors."""
        columns = [cells for field in text_fields for cells in field.texts or []]
        texts, cells = number_cells([([""], np.zeros(0, np.intp)), *columns])
        counts = np.bincount(cells, minlength=len(texts))
        self._texts, vectors = read_texts(texts, counts, n_records, self._n_jobs)
        cells[self._texts.n_words()[cells] == 0] = 0  # Punctuation alone is a blank.
        self._cells = np.ascontiguousarray(cells.reshape(len(text_fields), n_records).T)
        # Python's hashes differ between runs, but only their equality is used.
        spelled = [np.array(list(map(hash, own)), np.int64)[inverse] for own, inverse in columns]
        hashes = np.concatenate([np.zeros(0, np.int64), *spelled]).reshape(
            len(text_fields), n_records
        )
        self._spellings = hashes.sum(axis=0)
        return vectors

    def _bag_parts(self, vectors: SparseRows) -> list[SparseRows]:
        """Give the blocks of columns of `bags`: the texts, each other field, and whole records."""
        weights = self._rarities * self.first_weights[0].astype(np.float32)
        n_text_fields = self._cells.shape[1]
        starts = n_text_fields * np.arange(len(weights) + 1)
        cells = ones_matrix(self._cells.ravel(), starts, vectors.shape[0])
        cells.data = weights[:, :n_text_fields].ravel()
        parts = [cells @ vectors]
        for at, field in enumerate(self._fields):
            if field.quantity is not None:
                terms = field.quantity.grid_terms()
            elif field.texts is None:
                terms = _one_hot(self._values[:, at])
            else:
                continue
            terms.data *= np.repeat(weights[:, at], np.diff(terms.indptr))
            parts.append(terms)
        # Only copies get these terms, so they do not move the other distances.
        contents = content_hashes(self._values)
        for hashes in contents, contents + self._spellings.view(np.uint64):
            copies = _one_hot(_repeats(hashes) * ~self.is_empty)
            parts.append(copies * np.float32(_WHOLE_RECORD_WEIGHT))
        return parts

    def compare(
        self, firsts: Positions, seconds: Positions, workspace: Workspace | None = None
    ) -> tuple[Floats32, Floats32]:
        """Give the similarity and the rarity of each cell of some pairs, as (pair, side, field).

        A cell opposite a blank counts only as far as it is found in another column.
        """
        similarities = np.zeros((len(firsts), 2, self.n_fields), np.float32)
        workspace = workspace or Workspace.of(self._texts)
        compare_texts(
            self._texts, self._cells, self._is_code, firsts, seconds, workspace, similarities
        )
        for at, field in enumerate(self._fields):
            if field.quantity is not None:
                near = field.quantity.similarities(firsts, seconds)[:, None]
                similarities[:, :, at] = np.maximum(similarities[:, :, at], near)
            elif field.texts is None:
                is_equal = self._values[firsts, at] == self._values[seconds, at]
                similarities[:, :, at] = is_equal[:, None]
        rarities = self._rarities[np.column_stack([firsts, seconds])]
        others = rarities[:, ::-1]
        # A misspelling is rare, but is no more evidence than the value that it stands for.
        shared = rarities - similarities * np.maximum(rarities - others, 0)
        return similarities, np.where(others > 0, shared, rarities * similarities**2)

    def _measure(
        self,
        firsts: Positions,
        seconds: Positions,
        weights: Floats,
        workspace: Workspace,
        dense: Floats32,
    ) -> Floats:
        """Measure one block of pairs. `workspace` and `dense` are the thread's scratch space."""
        similarities, rarities = self.compare(firsts, seconds, workspace)
        distances, compared = mean_distances(similarities, rarities, weights)
        is_unrelated = distances > 1 - 10.0**-DECIMALS
        if self.has_text:
            bags, cosines = self.bags, np.empty(len(firsts))
            dot_rows(bags.indptr, bags.indices, bags.data, firsts, seconds, dense, cosines)
            whole = np.clip(1 - cosines, distances / _MAX_BAG_RATIO, distances * _MAX_BAG_RATIO)
            distances += _BAG_SHARE * (np.minimum(whole, 1) - distances)

        # Blanks move a pair towards `_BLANK_DISTANCE`, unless it agrees on enough without them.
        (incomplete,) = np.nonzero((rarities == 0).any(axis=(1, 2)))
        records = np.column_stack([firsts[incomplete], seconds[incomplete]])
        own = self._rarities[records]
        complete = np.einsum("psf,sf->p", np.where(own > 0, own, self._mean_rarities), weights)
        agreeing = self._evidence[records] * similarities[incomplete]
        evidence = agreeing.sum(axis=2).mean(axis=1)
        doubt = np.interp(evidence, [_LITTLE_EVIDENCE, _ENOUGH_EVIDENCE], [1, 0])
        has_other_blanks = ((own[:, 0] > 0) != (own[:, 1] > 0)).any(axis=1)
        doubt = np.maximum(doubt, _MIN_BLANK_SHARE * has_other_blanks)
        blank_share = doubt * (1 - compared[incomplete] / np.maximum(complete, TIE_BREAK))
        distances[incomplete] += blank_share * np.maximum(
            _BLANK_DISTANCE - distances[incomplete], 0
        )

        is_respelled = self._spellings[firsts] != self._spellings[seconds]
        return np.where(is_unrelated, np.inf, distances.round(DECIMALS) + TIE_BREAK * is_respelled)

    def distances(self, firsts: Positions, seconds: Positions, weights: Floats) -> Floats:
        """Measure pairs of records. Those with nothing in common are infinitely far apart."""
        distances = np.empty(len(firsts))
        widths = [field.quantity.width for field in self._fields if field.quantity is not None]
        size = 1 + _BLOCK_VALUES // max([2 * self.n_fields, 8, *widths])

        def measure(part: slice) -> None:
            scratch = Workspace.of(self._texts), np.zeros(self.bags.shape[1], np.float32)
            ours, theirs, out = firsts[part], seconds[part], distances[part]
            for block in blocks(len(out), size):
                out[block] = self._measure(ours[block], theirs[block], weights, *scratch)

        parts = balanced_blocks(len(firsts), _MIN_BLOCK_PAIRS, 8 * size, self._n_jobs)
        run_each(measure, parts, self._n_jobs)
        return distances

    def cosines(self, firsts: Positions, seconds: Positions) -> Floats:
        """Give the cosine similarity of the bags of some pairs."""
        bags, cosines = self.bags, np.empty(len(firsts))

        def multiply(part: slice) -> None:
            dense = np.zeros(bags.shape[1], np.float32)
            pairs = firsts[part], seconds[part]
            dot_rows(bags.indptr, bags.indices, bags.data, *pairs, dense, cosines[part])

        parts = balanced_blocks(len(firsts), _MIN_BLOCK_PAIRS, _BLOCK_VALUES, self._n_jobs)
        run_each(multiply, parts, self._n_jobs)
        return cosines


def mean_distances(
    similarities: Floats32, rarities: Floats32, weights: Floats
) -> tuple[Floats, Floats]:
    """Give each pair's weighted mean dissimilarity, and the total weight of what was compared."""
    totals = np.einsum("psf,sf->p", rarities, weights)
    differing = np.einsum("psf,sf->p", rarities * (1 - similarities), weights)
    return np.divide(differing, totals, out=np.ones(len(totals)), where=totals > 0), totals
