"""Additive ridge regressions of the targets, and of any columns, on any of the other columns.

One inverse of the Gram matrix serves them all: leaving columns out is a small correction to it (the
sweep operator; Goodnight, 1979). So each pattern of missing cells can have its own regression.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import chdtrc
from sklearn.preprocessing import normalize

from nearkin._utils.arrays import Floats, Floats32, Positions
from nearkin._utils.linear_algebra import solve_ridge
from nearkin.auto.metric.basis import PiecewiseLinearBasis
from nearkin.auto.metric.embedding import DISTINCT_LEVELS
from nearkin.auto.metric.supervised import row_products
from nearkin.tables.schema import Features

ColumnMask = NDArray[np.bool_]  # For each column, in the order of the model's column weights.

# Of the numbers, and again of the categories. It bounds the time for each pattern of missing cells.
_MAX_PREDICTORS = 600
_ROWS_PER_PREDICTOR = 10  # With fewer, donors would seem more predictable than queries are.
_MAX_TARGETS = 3  # Donors are matched on the commonest classes only.
_N_BINS = 8
_TAIL_SHARES = (0.01, 0.04, 0.96, 0.99)  # Rare extremes often mark another regime.
_N_SUMMARIZED_NUMBERS = 5  # A text, vector or many-level category is summarised by their means.
_MAX_SUMMARIZED_COLUMNS = 16
_PRIOR_ROWS = 2.0  # Shrinks the means of a rare level or word.
_N_FOLDS = 4
_PENALTY = 3.0

_MIN_TESTED_ROWS = 3
_SIGNIFICANCE = 0.001  # As for the time and group columns. The classes share it (Bonferroni).
_MAX_RESIDUAL = 4.0  # In standard deviations, so that one outlier is never significant.
_ROWS_PER_TESTED_SLOPE = 10
_MAX_TESTED_SLOPES = 16


class _Design(NamedTuple):
    """Turns features into predictors. Each number, category and vector gives a block of them."""

    numbers: Positions
    basis: PiecewiseLinearBasis
    categories: Positions
    # For each summarised vector or category, (feature, summary). See `_summarized`.
    projections: list[Floats32]
    summarized: Positions  # Among the vectors, and then the categories.

    def basis_values(self, features: Features) -> Floats32:
        """Give the numbers' predictors, without the basis functions that are only padding."""
        return self.basis.transform(features.numbers[:, self.numbers])[self.basis.highs > 0].T

    def one_hots(self, features: Features) -> list[NDArray[np.bool_]]:
        """Give the commonest levels of each category."""
        return [
            features.codes[:, at, None] == np.arange(min(features.n_levels[at], DISTINCT_LEVELS))
            for at in self.categories
        ]

    def transform(self, features: Features) -> Floats32:
        """Give the predictors of rows that were not fitted."""
        matrices = (_wide_matrix(features, at) for at in self.summarized)
        summaries = map(row_products, matrices, self.projections)
        parts = [self.basis_values(features), *self.one_hots(features), *summaries]
        return np.hstack(parts, dtype=np.float32)


def _wide_matrix(features: Features, position: int) -> Any:
    """Give a vector column's unit vectors or, past the last of those, a one-hot category."""
    if position < len(features.vectors):
        return normalize(features.vectors[position]).astype(np.float32)
    at = position - len(features.vectors)
    only = features._replace(codes=features.codes[:, [at]], n_levels=[features.n_levels[at]])
    return only.one_hot()


def _summarized(matrix: Any, values: Floats32) -> tuple[Floats32, Floats32]:
    """Give each feature's mean of centred `values`, and each row's sum of those over its features.

    For a category, that is a target encoding. The rows' sums are cross-fitted, or they would seem
    to be predicted better than any query is. The rows must be shuffled.
    """

    def means(rows: NDArray[np.bool_]) -> Floats32:
        own = matrix[rows]
        return np.asarray(own.T @ values[rows] / ((own**2).sum(axis=0)[:, None] + _PRIOR_ROWS))

    folds = np.arange(len(values)) % _N_FOLDS
    projection, summaries = means(folds >= 0), np.empty_like(values)
    for fold in range(_N_FOLDS):
        summaries[folds == fold] = matrix[folds == fold] @ means(folds != fold)
    scale = np.float32(1 / (summaries.std(axis=0).max() or 1.0))
    return projection * scale, summaries * scale


def _leading(weights: Floats, widths: Any, budget: int) -> Positions:
    """Choose the items of largest weight, until their widths add up to the budget."""
    order = np.argsort(-weights, kind="stable")
    return order[np.cumsum(np.broadcast_to(widths, len(order))[order]) <= budget]


class Regressions:
    """The regressions that some rows give. It does not change once it is made.

    Besides its predictors, each column has *scores*, which are linear in them. Those are a number's
    standardised value, a category's one-hot levels, and the summaries of a text or a vector.
    """

    def __init__(self, features: Features, targets: Floats32, weights: Mapping[str, float]) -> None:
        places = {name: place for place, name in enumerate(weights)}
        self._weights = np.array(list(weights.values()))
        of_numbers, of_categories, of_vectors = (
            np.array([places[name] for name in names], np.intp) for names in features.sources
        )
        self._category_columns = of_categories
        (varying,) = np.nonzero((features.numbers != features.numbers[0]).any(axis=0))
        numbers = varying[_leading(self._weights[of_numbers[varying]], 1, _MAX_PREDICTORS)]
        n_predictors = min(_MAX_PREDICTORS, features.n_rows // _ROWS_PER_PREDICTOR)
        n_bins = max(n_predictors // max(len(numbers), 1), 1)
        tails = _TAIL_SHARES if n_bins >= 2 * len(_TAIL_SHARES) else ()
        n_bins = min(n_bins - len(tails), _N_BINS)
        basis = PiecewiseLinearBasis.of(features.numbers[:, numbers], n_bins, tails)
        n_levels = np.array(features.n_levels, np.intp)
        widths = np.minimum(n_levels, DISTINCT_LEVELS)
        categories = _leading(self._weights[of_categories], widths, _MAX_PREDICTORS)
        design = _Design(numbers, basis, categories, [], np.empty(0, np.intp))

        # Half way between its rank and its value, a number's score is robust and still sees gaps.
        owners, _ = np.nonzero(basis.highs > 0)
        halves = (basis.rank_coefficients + basis.value_coefficients)[basis.highs > 0] / 2
        to_numbers = (owners[:, None] == np.arange(len(numbers))) * halves[:, None]
        basis_values = design.basis_values(features)
        targets = (targets - targets.mean(axis=0)) / (targets.std(axis=0).max() or 1.0)
        leading_scores = basis_values @ to_numbers[:, :_N_SUMMARIZED_NUMBERS]
        values = np.hstack([targets[:, :_MAX_TARGETS], leading_scores], dtype=np.float32)

        of_wide = np.append(of_vectors, of_categories)
        (wide,) = np.nonzero(np.append(np.ones(len(of_vectors)), n_levels > DISTINCT_LEVELS))
        wide = wide[_leading(self._weights[of_wide[wide]], 1, _MAX_SUMMARIZED_COLUMNS)]
        pairs = [_summarized(_wide_matrix(features, at), values) for at in wide.tolist()]
        self._design = design._replace(projections=[one for one, _ in pairs], summarized=wide)

        others = [*design.one_hots(features), *(summaries for _, summaries in pairs)]
        of_others = np.repeat(
            np.append(of_categories[categories], of_wide[wide]), [one.shape[1] for one in others]
        )
        self._predictor_columns = np.append(of_numbers[numbers][owners], of_others)
        self.score_columns = np.append(of_numbers[numbers], of_others)
        self._to_scores = sparse.block_diag([to_numbers, sparse.eye_array(len(of_others))], "csc")

        predictors = np.hstack([basis_values, *others], dtype=np.float32)
        self._means = predictors.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.predictors = predictors - self._means
        self.scores = self.scores_of(self.predictors)
        self.variances = self.scores.var(axis=0, dtype=np.float64)
        self._targets = targets
        exact = self.predictors.astype(np.float64)
        gram = exact.T @ exact
        self._inverse = solve_ridge(gram, np.eye(len(gram)), _PENALTY)
        self._of_targets = self._inverse @ (exact.T @ targets)
        is_one_column = self._predictor_columns[:, None] == self._predictor_columns
        self._covariances = gram / len(exact)
        self._covariances_within = sparse.csr_array(self._covariances * is_one_column)

    def predictors_of(self, features: Features) -> Floats32:
        """Give the centred predictors of queries. Those of an unseen level are 0."""
        is_unseen = np.zeros((features.n_rows, len(self._weights)), bool)
        is_unseen[:, self._category_columns] = features.codes < 0
        return (self._design.transform(features) - self._means) * ~is_unseen[
            :, self._predictor_columns
        ]

    def scores_of(self, predictors: Floats32) -> Floats32:
        """Give rows' scores from their predictors."""
        return np.ascontiguousarray(predictors @ self._to_scores, np.float32)

    def coefficients(
        self, is_missing: ColumnMask, scores: Positions, n_targets: int = _MAX_TARGETS
    ) -> Floats:
        """Regress the first targets, and then some `scores` of the missing columns, on the others.

        Each regression is shrunk by the share of its fit that generalised cross-validation bears
        out. One that has only fitted noise predicts 0.
        """
        # With every column, a score is predicted exactly from its own predictors.
        result = np.hstack([self._of_targets[:, :n_targets], self._to_scores[:, scores].toarray()])
        (dropped,) = np.nonzero(is_missing[self._predictor_columns])
        rows = self._inverse[dropped]
        result -= rows.T @ np.linalg.solve(rows[:, dropped], result[dropped])
        result[dropped] = 0.0  # Rounding would leave a trace.

        totals = np.append(self._targets[:, :n_targets].var(axis=0), self.variances[scores])
        terms = self._covariances @ result + 2 * _PENALTY / len(self._targets) * result
        explained = (result * terms).sum(axis=0)
        held_out = (totals - explained) * self.optimism(dropped) ** 2
        return result * np.clip((totals - held_out) / np.maximum(explained, 1e-12), 0, 1)

    def optimism(self, dropped: Positions | tuple[()] = ()) -> float:
        """Give the ratio of a new row's residual to a fitted row's, without some predictors."""
        freedoms = 1 - _PENALTY * self._inverse.diagonal()
        n_parameters = 1 + freedoms.sum() - freedoms[list(dropped)].sum()
        return float(1 / max(1 - n_parameters / len(self._targets), 0.1))

    def relevances(self, coefficients: Floats) -> Floats:
        """Give how much each column moves some predictions: the deviation of its terms."""
        variances = (coefficients * (self._covariances_within @ coefficients)).sum(axis=1)
        return np.sqrt(np.abs(np.bincount(self._predictor_columns, variances, len(self._weights))))

    def differs_in(self, is_marked: NDArray[np.bool_], left_out: ColumnMask) -> bool:
        """Tell whether some rows' targets differ from what the columns not `left_out` predict.

        The rows' residuals are tested for a mean of their own, and for slopes of their own. The
        second is the score test of Wooldridge (1991), which allows for unequal variances.
        """
        n_marked = int(is_marked.sum())
        if min(n_marked, len(is_marked) - n_marked) < _MIN_TESTED_ROWS:
            return False
        n_targets = self._targets.shape[1]
        coefficients = self.coefficients(left_out, np.empty(0, np.intp), n_targets)
        residuals = self._targets - self.predictors @ coefficients.astype(np.float32)
        residuals = residuals / np.maximum(residuals.std(axis=0, dtype=np.float64), 1e-6)
        residuals = residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)

        weights = (self._weights * ~left_out)[self.score_columns] * self.variances
        n_slopes = min(n_marked // _ROWS_PER_TESTED_SLOPE, _MAX_TESTED_SLOPES)
        slopes = _leading(weights, 1, min(n_slopes, int(np.count_nonzero(weights))))
        shared = np.column_stack([np.ones(len(is_marked)), self.scores[:, slopes]])
        # What all the rows have in common is taken out of both sides.
        both = np.hstack([residuals, shared * is_marked[:, None]])
        both -= shared @ np.linalg.lstsq(shared, both)[0]
        residuals, own = np.hsplit(both, [residuals.shape[1]])
        for values in residuals.T:
            variance = max(values[is_marked].var(), 1.0) * (own[:, 0] @ own[:, 0])
            of_mean = chdtrc(1, (own[:, 0] @ values) ** 2 / max(variance, 1e-9))
            products = own * values[:, None]
            statistic = products.sum(axis=0) @ np.linalg.lstsq(products, shared[:, 0])[0]
            if min(of_mean, chdtrc(1 + len(slopes), statistic)) < _SIGNIFICANCE / n_targets:
                return True
        return False
