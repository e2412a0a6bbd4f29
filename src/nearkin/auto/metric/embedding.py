"""An *embedding* turns features into the coordinates that a k-NN model searches."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, Floats32
from nearkin._utils.threads import blocks, cached_property
from nearkin.auto.metric.basis import PiecewiseLinearBasis, combine_basis
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.metric.supervised import SupervisedFeatures, trend_parts
from nearkin.auto.metric.train_weights import MetricWeights
from nearkin.storage.objects import stored
from nearkin.tables.encodings import UNSEEN
from nearkin.tables.schema import Features

# This many of a category's commonest levels are one-hot encoded. All levels are target-encoded.
# Part of the model file format: it decides the columns of the stored, embedded rows.
DISTINCT_LEVELS = 24

_LEVEL_CODES = np.arange(DISTINCT_LEVELS, dtype=np.int32)
_BLOCK_VALUES = 1 << 20  # Rows times basis functions. It bounds the memory of `transform`.


def capped_codes(features: Features) -> Floats32:
    """Give the codes as (category, row), with one code for all past `DISTINCT_LEVELS`."""
    return np.ascontiguousarray(np.minimum(features.codes, DISTINCT_LEVELS).T, np.float32)


def with_offsets(points: CheckedRows, offsets: list[Floats32]) -> CheckedRows:
    """Append coordinates to dense or sparse rows."""
    if not any(one.shape[1] for one in offsets):
        return points
    if sparse.issparse(points):
        return sparse.hstack([points, sparse.csr_array(np.hstack(offsets))], "csr")
    return np.hstack([points, *offsets])


@stored
@dataclass(frozen=True)
class Softmax:
    """Neighbour weights of exp(−sharpness × distance), the form that metric learning uses."""

    sharpness: float

    def __call__(self, distances: Floats) -> Floats:
        return np.exp((distances[:, :1] - distances) * self.sharpness)

    def __str__(self) -> str:
        return f"softmax({self.sharpness:g})"


class _LearnedFields(NamedTuple):
    """The fields of `LearnedEmbedding`. A named tuple itself can hold no cached property."""

    metric: str  # The metric that the coordinates are searched with.
    p: int  # The exponent of the norm for which the weights were learned.
    scaling: str  # How the numbers were scaled at the start: "rank" or "standard".
    basis: PiecewiseLinearBasis
    supervised: SupervisedFeatures
    weights: MetricWeights
    offset_scale: float = 0.0  # Multiplies `Features.offsets`, which are the last coordinates.


@stored
class LearnedEmbedding(_LearnedFields):
    """An embedding with learned weights for each column.

    Its coordinates are a monotone piecewise-linear function of each number, the one-hot and the
    target encoding of each category, and the trend.
    """

    @property
    def has_trend(self) -> bool:
        """Whether the trend is among the coordinates."""
        return bool(self.weights.supervised[-1])

    def _one_hot(self, category: int, n_levels: int) -> Floats32:
        """Give coordinates in which two levels are the category's mismatch weight apart."""
        codes = np.append(np.arange(n_levels), UNSEEN)[:, None]
        mismatch = float(self.weights.mismatches[category])
        if n_levels <= 2:  # One coordinate is enough. An unseen level lies half way.
            return np.array([-0.5 * mismatch, 0.5 * mismatch, 0], np.float32)[codes]
        is_level = codes == _LEVEL_CODES[:n_levels]
        return is_level * np.float32(mismatch / 2 ** (1 / self.p))

    @cached_property
    def _level_coordinates(self) -> list[Floats32]:
        """For each category, the coordinates of each level, and last those of an unseen one.

        Threads that race to compute them get equal results.
        """
        weights = self.weights.supervised.astype(np.float32)
        return [
            np.hstack([self._one_hot(category, len(encoding) - 1), encoding * weights[category]])
            for category, encoding in enumerate(self.supervised.target_encodings)
        ]

    def _parts(self, features: Features) -> tuple[Floats32, list[tuple[str | None, Floats32]]]:
        """Give the numbers' coordinates, and then the others as `by_column` does."""
        # Part of the model file format: the stored rows have these coordinates, in this order.
        basis_values = self.basis.transform(features.numbers)
        numbers = combine_basis(basis_values, self.weights.basis_coefficients).T
        categories = zip(
            features.sources[1], self._level_coordinates, features.codes.T, strict=True
        )
        others: list[tuple[str | None, Floats32]] = [
            (name, by_level.take(codes, axis=0)) for name, by_level, codes in categories
        ]
        if self.has_trend:
            trend = self.supervised.trend_of(features, self.basis, basis_values)
            others.append((None, trend * np.float32(self.weights.supervised[-1])))
        others += [(name, one * self.offset_scale) for name, one in features.offsets.items()]
        return numbers, others

    def by_column(self, features: Features) -> list[tuple[str | None, Floats32]]:
        """Give the coordinates in parts, each with its source column, or None for the trend."""
        numbers, others = self._parts(features)
        return [*zip(features.sources[0], numbers.T[:, :, None], strict=True), *others]

    def transform(self, features: Features) -> Floats32:
        """Give the coordinates, as (row, coordinate)."""
        block_rows = max(256, _BLOCK_VALUES // (1 + self.basis.starts.size))
        if features.n_rows > block_rows:
            by_block = (features.take(block) for block in blocks(features.n_rows, block_rows))
            return np.concatenate(list(map(self.transform, by_block)))
        numbers, others = self._parts(features)
        parts = [numbers, *(part for _, part in others)]
        return np.ascontiguousarray(np.concatenate(parts, axis=1))

    def trend_terms(self, features: Features) -> dict[str, Any]:
        """Give what each column adds to the trend, as (row, target)."""
        parts = trend_parts(features, self.basis, self.basis.transform(features.numbers))
        numbers, _, *vectors = parts
        number_names, category_names, vector_names = features.sources
        # For each part, its source columns in order, each with its number of features.
        layouts = [
            [(name, numbers.shape[1] // len(number_names)) for name in number_names],
            list(zip(category_names, features.n_levels, strict=True)),
        ]
        for name, matrix in zip(vector_names, vectors, strict=True):
            layouts.append([(name, matrix.shape[1])])

        terms: dict[str, Any] = defaultdict(float)
        all_coefficients = self.supervised.ridge_coefficients
        for part, coefficients, layout in zip(parts, all_coefficients, layouts, strict=True):
            start = 0
            for name, width in layout:
                terms[name] += part[:, start : start + width] @ coefficients[start : start + width]
                start += width
        return terms

    def _dispersion(self, coordinates: Any) -> float:
        """Give the mean p-th power of the distance from a row to the rows' centre."""
        deviations = np.abs(coordinates - coordinates.mean(axis=0))
        return float((deviations**self.p).sum(axis=1).mean())

    def column_dispersions(self, features: Features) -> dict[str, float]:
        """Give how much each column adds to the distances among some rows, in any one unit."""
        dispersions: dict[str, float] = defaultdict(float)
        for name, coordinates in self.by_column(features):
            if name is not None:
                dispersions[name] += self._dispersion(coordinates)
                continue
            # The trend's part is shared among the columns, by the dispersions of their terms.
            terms = self.trend_terms(features)
            of_terms = {column: self._dispersion(term) for column, term in terms.items()}
            scale = self._dispersion(coordinates) / (sum(of_terms.values()) or 1.0)
            for column, dispersion in of_terms.items():
                dispersions[column] += scale * dispersion
        return dispersions


@stored
class IdentityEmbedding(NamedTuple):
    """One vector column, or all the numbers, just as they are."""

    metric: str
    vector_column: int | None  # Its position in `Features.vectors`; None for the numbers.
    scaling: str = "none"
    has_trend: bool = False
    offset_scale: float = 0.0  # As in `LearnedEmbedding`.

    def transform(self, features: Features) -> CheckedRows:
        """Give the coordinates, as (row, coordinate)."""
        column = self.vector_column
        points = features.numbers if column is None else features.vectors[column]
        return with_offsets(points, [one * self.offset_scale for one in features.offsets.values()])

    def column_dispersions(self, features: Features) -> dict[str, float]:
        """Give how much each column adds to the distances among some rows, in any one unit."""
        number_names, _, vector_names = features.sources
        if self.vector_column is not None:
            return {vector_names[self.vector_column]: 1.0}
        magnitude = np.abs(features.numbers).max() or 1.0
        return dict(zip(number_names, (features.numbers / magnitude).var(axis=0), strict=True))


Embedding = LearnedEmbedding | IdentityEmbedding | NetworkEmbedding
