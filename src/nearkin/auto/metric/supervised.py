"""Features that are fitted to the target: the target encoding of each category, and the trend.

The *trend* is an additive ridge model's score. It is never used as a prediction. It only brings
rows with similar scores nearer to each other, by as much as its learned weight says.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin.auto.metric.basis import PiecewiseLinearBasis, combine_basis
from nearkin.auto.metric.ridge import fit_ridges, ridge_scores
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

Masks = NDArray[np.bool_]  # (fit, row)

_PRIOR_ROWS = 5  # A level's encoding is shrunk as if it had so many more rows of average target.
_MAX_ENCODED_TARGETS = 8  # Each adds a coordinate for every category.
_PENALTIES = 10.0 ** np.arange(0, 4.1, 0.5)
_MAX_TARGETS_FOR_PENALTY = 3  # Each is fitted under every penalty, so a few stand for all.
_MAX_SPARSE_COLUMNS = 1 << 17  # A wider sparse matrix is narrowed to the columns in use.

# These scale the trend's features, and so set their penalties relative to a standardised number's.
# Part of the model file format: the stored ridge coefficients are for features of these scales.
_BASIS_SCALE = 1.5
_ONE_HOT_SCALE = 1.5
_VECTOR_SCALE = 4.0


def _number_part(basis: PiecewiseLinearBasis, basis_values: Floats32) -> Floats32:
    """Give each number's standard score and, with more than two bins, its rank and basis values."""
    numbers = combine_basis(basis_values, basis.value_coefficients)[:, None]
    if basis_values.shape[1] > 2:
        ranks = combine_basis(basis_values, basis.rank_coefficients)[:, None]
        bin_scales = (_BASIS_SCALE * basis.rank_coefficients[:, :, None]).astype(np.float32)
        numbers = np.concatenate([numbers, ranks, basis_values * bin_scales], axis=1)
    return np.ascontiguousarray(numbers.reshape(-1, basis_values.shape[2]).T)


def _vector_parts(features: Features) -> list[Any]:
    scale = np.float32(_VECTOR_SCALE)
    return [normalize(matrix).astype(np.float32) * scale for matrix in features.vectors]


def trend_parts(
    features: Features, basis: PiecewiseLinearBasis, basis_values: Floats32
) -> list[Any]:
    """Give the trend's design matrix: the numbers, the one-hot categories, then any vectors."""
    # Part of the model file format: the order of the parts, and of the features within each.
    one_hot = features.one_hot() * np.float32(_ONE_HOT_SCALE)
    return [_number_part(basis, basis_values), one_hot, *_vector_parts(features)]


def row_products(part: Any, coefficients: Floats32) -> Any:
    """Multiply without BLAS, so that a row gets the same bits in any batch."""
    if isinstance(part, np.ndarray):
        return np.einsum("ij,jk->ik", part, coefficients)
    return part @ coefficients


@stored
class SupervisedFeatures(NamedTuple):
    """The fitted target encodings and trend."""

    # For each category, (level, target).
    # Part of the model file format: the last row is for unseen levels, whose code is -1.
    target_encodings: list[Floats32]
    ridge_coefficients: list[Floats32]  # For each of `trend_parts`, (feature, target).

    def coordinate_sources(self) -> Positions:
        """Give the category of each coordinate. The trend counts as one more, after the last."""
        widths = [encoding.shape[1] for encoding in self.target_encodings]
        widths.append(self.ridge_coefficients[0].shape[1])
        return np.repeat(np.arange(len(widths)), widths)

    def encode_categories(self, codes: NDArray[np.int32]) -> list[Floats32]:
        """Give each category's coordinates, as (row, target)."""
        return [encoding[own] for encoding, own in zip(self.target_encodings, codes.T, strict=True)]

    def trend(self, parts: list[Any]) -> Any:
        """Give the trend's coordinates, as (row, target)."""
        return sum(map(row_products, parts, self.ridge_coefficients))

    def trend_of(
        self, features: Features, basis: PiecewiseLinearBasis, basis_values: Floats32
    ) -> Any:
        """Give `trend(trend_parts(...))`, without the cost of making a sparse one-hot matrix."""
        of_numbers, of_levels, *of_vectors = self.ridge_coefficients
        total = row_products(_number_part(basis, basis_values), of_numbers)
        if starts := list(accumulate(features.n_levels, initial=0))[:-1]:
            scales = (features.codes >= 0)[:, :, None] * np.float32(_ONE_HOT_SCALE)
            terms = of_levels[features.codes + starts] * scales
            total = total + terms.cumsum(axis=1)[:, -1]  # Unlike `sum`, this adds in order.
        return sum(map(row_products, _vector_parts(features), of_vectors), total)

    def transform(self, codes: NDArray[np.int32], parts: list[Any]) -> Floats32:
        """Give all the coordinates, as (coordinate, row)."""
        coordinates = np.hstack([*self.encode_categories(codes), self.trend(parts)])
        return np.ascontiguousarray(coordinates.T)


def _fit_target_encoding(codes: NDArray[np.int32], n_levels: int, targets: Floats32) -> Floats32:
    """Give each level's mean of the centred targets, shrunk towards 0."""
    # With two levels, an encoding would say no more than whether two rows match.
    n_targets = min(targets.shape[1], _MAX_ENCODED_TARGETS) if n_levels > 2 else 0
    encoding = np.zeros((n_levels + 1, n_targets), np.float32)
    if not len(codes):
        return encoding
    is_seen = codes >= 0  # A level that `partial_fit` brought has no code.
    counts = np.bincount(codes[is_seen], minlength=n_levels + 1) + _PRIOR_ROWS
    for target in range(n_targets):
        centered = targets[:, target] - targets[:, target].mean()
        encoding[:, target] = np.bincount(codes[is_seen], centered[is_seen], n_levels + 1) / counts
    return encoding


def _used_columns(part: Any) -> Positions | None:
    """Give the columns in use, for a sparse matrix that may have many empty ones; else None.

    Hashed features are such a matrix. Leaving the empty columns out makes its fit far smaller.
    """
    is_wide = (
        not isinstance(part, np.ndarray)
        and part.shape[1] > min(2 * part.nnz, _MAX_SPARSE_COLUMNS) > 0
    )
    return np.unique(part.indices) if is_wide else None


def _narrowed(part: Any, used: Positions | None) -> Any:
    if used is None:
        return part
    columns = np.searchsorted(used, part.indices)
    return sparse.csr_array((part.data, columns, part.indptr), (part.shape[0], len(used)))


def _widened(coefficients: Floats32, used: Positions | None, n_columns: int) -> Floats32:
    if used is None:
        return np.ascontiguousarray(coefficients)
    whole = np.zeros((n_columns, coefficients.shape[1]), np.float32)
    whole[used] = coefficients
    return whole


def _fit_trends(
    parts: list[Any], targets: Floats32, masks: Masks, penalties: Floats
) -> list[Floats32]:
    """Fit a trend for each mask and its penalty. Give each part's coefficients, side by side."""
    n_targets = targets.shape[1]
    all_targets = np.tile(targets, len(masks))
    all_masks = np.repeat(masks.T, n_targets, axis=1).astype(np.float32)
    return fit_ridges(parts, all_targets, all_masks, np.repeat(penalties, n_targets))


def choose_penalty(parts: list[Any], targets: Floats32, train_masks: Masks) -> float:
    """Give the trend's ridge penalty with the least cross-validated squared error."""
    targets = targets[:, :_MAX_TARGETS_FOR_PENALTY]
    parts = [_narrowed(part, _used_columns(part)) for part in parts]
    errors = np.zeros(len(_PENALTIES))
    for is_train in train_masks:
        masks = np.tile(is_train, (len(_PENALTIES), 1))
        coefficients = _fit_trends(parts, targets, masks, _PENALTIES)
        residuals = ridge_scores(parts, coefficients) - np.tile(targets, len(_PENALTIES))
        squares = np.square(residuals[~is_train] - residuals[is_train].mean(axis=0))
        errors += squares.sum(axis=0).reshape(len(_PENALTIES), -1).sum(axis=1)
    return float(_PENALTIES[errors.argmin()])


def fit_supervised_features(
    features: Features, parts: list[Any], targets: Floats32, masks: Masks, penalty: float
) -> list[SupervisedFeatures]:
    """Fit the target encodings and the trend to the rows of each mask."""
    used, widths = list(map(_used_columns, parts)), [part.shape[1] for part in parts]
    side_by_side = _fit_trends(
        list(map(_narrowed, parts, used)), targets, masks, np.full(len(masks), penalty)
    )
    by_part = [np.split(coefficients, len(masks), axis=1) for coefficients in side_by_side]
    fitted = []
    for fit, mask in enumerate(masks):
        encodings = [
            _fit_target_encoding(codes[mask], n_levels, targets[mask])
            for codes, n_levels in zip(features.codes.T, features.n_levels, strict=True)
        ]
        coefficients = list(map(_widened, (by_fit[fit] for by_fit in by_part), used, widths))
        fitted.append(SupervisedFeatures(encodings, coefficients))
    return fitted
