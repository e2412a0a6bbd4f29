"""Completing queries with the cells of donors, by predictive mean matching (Little, 1988).

A donor is near the query in the cells that the query has, and in what those cells predict of the
missing ones and of the target. A donor's number is then moved along the local linear trend among
the donors, from its row to the query (Beaumont et al., 2002).
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Floats32, Ids, Positions
from nearkin._utils.hashes import mix_bits
from nearkin._utils.threads import single_threaded_blas
from nearkin.algorithms.config import SearchParams
from nearkin.auto.metric.learn import target_matrix
from nearkin.auto.missing.regression import ColumnMask, Regressions
from nearkin.index import FrozenIndex
from nearkin.tables.cells import is_missing as is_missing_cell
from nearkin.tables.schema import Features, Schema
from nearkin.tables.table import Table

N_DRAWS = 16

_MAX_DONORS = 64  # For one query. The draws are a systematic sample of them.
_MIN_DONORS = 4
_DONORS_PER_ROOT = 2.5  # Within those limits, a query has this many times √(pool size) donors.
_KERNEL_MARGIN = 0.05  # It keeps a donor's weight finite and above 0.
# The pool of donors is a sample, as every pattern of missing cells costs a pass over it.
_MAX_POOL_ROWS, _MIN_POOL_ROWS = 20_000, 2000
_MAX_POOL_CELLS = 200_000
_MAX_POOL_ROWS_WITH_TEXT = 4000  # Their texts are encoded again.
_MAX_CACHED_PATTERNS = 8  # Each holds a copy of the pool.
_MAX_PREDICTED_SCORES = 8
_MAX_MATCHED_SCORES = 24
_RIDGE = 0.1  # Of the local linear trend, relative to the mean variance of the donors' coordinates.
_INCOMPLETE_DONOR_WEIGHT = 0.05  # In that trend, of a donor that lacks one of the numbers too.
_MIN_INCOMPLETE_SHARE = 0.2  # Of its weight, that such a donor keeps in the draws.
_MAX_OPTIMISM = 1.3  # A regression that overfits more than this is mostly shrunk away.
_MIN_CORRELATION = 0.5  # From this on, two columns count as missing together.
_BRUTE_FORCE = SearchParams(algorithm="brute", n_jobs=1)  # An index serves only one pattern.


def _survey(
    schema: Schema, rows: Table, targets: Floats, sample_weight: Floats
) -> tuple[Positions, frozenset[str]]:
    """Sample the pool, and name the columns that any row lacks, without encoding any text.

    The sample goes by a hash of each row's content, so the order of the rows has no effect.
    """
    texts = [name for name, encoding in schema.encodings.items() if encoding.is_text]
    others = {name: one for name, one in schema.encodings.items() if name not in texts}
    features = replace(schema, encodings=others).encode(rows)
    hashes = features.with_number(targets).hashes()
    incomplete = set(features.missing)
    for name in texts:
        cells, inverse = rows.column(name).cells
        checksums = [zlib.crc32(cell.encode(errors="replace")) for cell in cells]
        hashes = mix_bits(hashes + np.array(checksums, np.uint64)[inverse])
        if any(map(is_missing_cell, cells)):
            incomplete.add(name)
    width = features.numbers.shape[1] + features.codes.shape[1] + 1
    most = _MAX_POOL_ROWS_WITH_TEXT if texts else _MAX_POOL_ROWS
    size = np.clip(_MAX_POOL_CELLS // width, _MIN_POOL_ROWS, most)
    # Equal rows lie together in the order of the hashes, so it is shuffled.
    order = np.random.default_rng(0).permutation(np.lexsort((sample_weight, hashes)))
    return order[:size], frozenset(incomplete)


def missing_weights(features: Features, column_weights: Mapping[str, float]) -> Floats:
    """Give the total weight of the columns that each row lacks."""
    lost = np.zeros(features.n_rows)
    for name, weight in column_weights.items():
        lost += weight * features.missing.get(name, False)
    return lost


class _Matcher(NamedTuple):
    """Coordinates in which near rows make good donors, for one pattern of missing cells."""

    slopes: Floats32  # From the predictors to the predicted targets and missing scores.
    matched: Positions  # The scores of the query's own cells that are compared.
    scales: Floats32  # Of those.
    points: Floats32  # The pool.
    search: FrozenIndex  # Of the pool.

    def place(self, predictors: Floats32, scores: Floats32) -> Floats32:
        """Give the coordinates of queries."""
        # One product for each query gives it the same bits in any batch.
        predictions = (predictors[:, None] @ self.slopes)[:, 0]
        return np.hstack([predictions, scores[:, self.matched] * self.scales])


class Donors:
    """A pool of learned rows that lend their cells to queries.

    It does not change, but for a cache of the latest patterns. Threads share that without a lock:
    it only gains entries, and a full one is replaced whole.

    Attributes
    ----------
    incomplete : frozenset of str
        The columns that some learned row lacks.
    informative : frozenset of str
        Those whose being missing says something of the target. They stay missing in a query,
        which then finds the learned rows that lack them too.
    missing_weights : ndarray
        The `missing_weights` of the pool.
    optimism : float
        How many times as large as the spread of its draws a query's real error is.
    """

    def __init__(
        self,
        schema: Schema,
        rows: Table,
        ids: Ids,
        targets: Floats,
        sample_weight: Floats,
        is_regression: bool,
        column_weights: Mapping[str, float],
    ) -> None:
        pool, self.incomplete = _survey(schema, rows, targets, sample_weight)
        self._features = features = schema.encode(rows.take(pool))
        self._ids, self._targets = ids[pool], targets[pool]
        self._sample_weight = np.maximum(sample_weight[pool] / sample_weight[pool].max(), 1e-100)
        self._names = list(column_weights)
        # Columns of no weight may still be all that a query has, or all that it lacks.
        self._weights = np.array(list(column_weights.values())) + 1e-3 / len(column_weights)
        self._sorted_numbers = np.sort(features.numbers.T, axis=1)
        self._is_missing = features.missing_matrix(self._names)
        self.missing_weights = missing_weights(features, column_weights)
        # Only the classes of the pool are numbered, so later classes have no effect.
        numbered: NDArray[Any] = (
            targets[pool] if is_regression else np.unique(targets[pool], return_inverse=True)[1]
        )
        matrix = target_matrix(numbered, is_regression)
        with single_threaded_blas():
            self._regressions = Regressions(features, matrix, column_weights)
            self.informative = self._informative_columns()
        self._matchers: dict[bytes, _Matcher] = {}
        self.optimism = min(self._regressions.optimism(), _MAX_OPTIMISM)

    def _informative_columns(self) -> frozenset[str]:
        (partial,) = np.nonzero(self._is_missing.any(axis=0) & ~self._is_missing.all(axis=0))
        masks = self._is_missing[:, partial]
        scores = (masks - masks.mean(axis=0)) / masks.std(axis=0)
        names = []
        for column, correlations in zip(partial, scores.T @ scores / len(scores), strict=True):
            # A column that is missing in the same rows would hide the effect.
            left_out = np.isin(
                np.arange(len(self._names)), partial[correlations > _MIN_CORRELATION]
            )
            if self._regressions.differs_in(self._is_missing[:, column], left_out):
                names.append(self._names[column])
        return frozenset(names)

    def rows_lacking(self, name: str, most: int) -> tuple[Features, Ids]:
        """Give a sample of the rows in which a column is missing, and their ids."""
        rows = np.flatnonzero(self._features.missing[name])[:most]
        return self._features.take(rows), self._ids[rows]

    def draws(self, queries: Features, own_ids: Ids | None) -> Features:
        """Give `N_DRAWS` rows for each query in turn, which have the cells that it lacks.

        A query with an entry in `own_ids` is not its own donor. A cell that the donor lacks too
        stays missing. So one that is always missing in such rows, because it does not apply to
        them, is never filled.
        """
        patterns, pattern_of = np.unique(
            queries.missing_matrix(self._names), axis=0, return_inverse=True
        )
        predictors = self._regressions.predictors_of(queries)
        scores = self._regressions.scores_of(predictors)
        places = {name: place for place, name in enumerate(self._names)}
        number_columns = np.array([places[name] for name in queries.sources[0]], np.intp)
        chosen = np.empty((queries.n_rows, N_DRAWS), np.intp)
        numbers = np.repeat(queries.numbers[:, None], N_DRAWS, axis=1)
        with single_threaded_blas():
            for number, is_missing in enumerate(patterns):
                (own,) = np.nonzero(pattern_of == number)
                matcher = self._matcher(is_missing)
                of_queries = matcher.place(predictors[own], scores[own])
                donors, weights = self._nearest(
                    matcher.search, of_queries, None if own_ids is None else own_ids[own]
                )
                weights = self._favoring_complete(donors, weights, is_missing)
                picks = _systematic_sample(weights)
                chosen[own] = np.take_along_axis(donors, picks, axis=1)
                (needed,) = np.nonzero(is_missing[number_columns])
                if len(needed):
                    cells = donors[:, :, None]
                    moved = _moved_to_query(
                        self._features.numbers[cells, needed],
                        self._is_missing[cells, number_columns[needed]],
                        np.subtract(matcher.points[donors], of_queries[:, None], dtype=np.float64),
                        weights,
                    )
                    drawn = np.take_along_axis(moved, picks[:, :, None], axis=1)
                    numbers[np.ix_(own, np.arange(N_DRAWS), needed)] = drawn

        of_donors = self._features.take(chosen.ravel())
        values = np.array(of_donors.numbers)
        for at, name in enumerate(queries.sources[0]):
            if name in queries.missing:
                nearest = _nearest_values(self._sorted_numbers[at], numbers[:, :, at].ravel())
                values[:, at] = np.where(of_donors.missing.get(name, False), values[:, at], nearest)
        return of_donors._replace(numbers=values)

    def _matcher(self, is_missing: ColumnMask) -> _Matcher:
        key, cache = is_missing.tobytes(), self._matchers
        if key not in cache:
            if len(cache) >= _MAX_CACHED_PATTERNS:
                self._matchers = cache = {}
            cache[key] = self._fit_matcher(is_missing)
        return cache[key]

    def _fit_matcher(self, is_missing: ColumnMask) -> _Matcher:
        regressions = self._regressions
        columns, variances = regressions.score_columns, regressions.variances
        weights = self._weights
        predicted, shares = _leading_shares(
            (weights * is_missing)[columns], variances, _MAX_PREDICTED_SCORES
        )
        coefficients = regressions.coefficients(is_missing, predicted)
        coefficients[:, coefficients.shape[1] - len(predicted) :] *= np.sqrt(shares)

        # A column that the query has counts by its weight, and by what it tells of the others.
        relevances = regressions.relevances(coefficients)
        of_present = weights * ~is_missing
        of_present = of_present / (of_present.sum() or 1) + relevances / (relevances.sum() or 1)
        matched, shares = _leading_shares(of_present[columns], variances, _MAX_MATCHED_SCORES)
        scales, slopes = np.sqrt(2 * shares, dtype=np.float32), coefficients.astype(np.float32)
        points = np.hstack(
            [regressions.predictors @ slopes, regressions.scores[:, matched] * scales]
        )
        index = FrozenIndex.build(points, "euclidean", None, _BRUTE_FORCE, copy=False)
        return _Matcher(slopes, matched, scales, points, index)

    def _nearest(
        self, index: FrozenIndex, queries: Floats32, own_ids: Ids | None
    ) -> tuple[Positions, Floats]:
        """Give each query's donors in the order of their targets, and their weights."""
        k = int(np.clip(_DONORS_PER_ROOT * index.n_rows**0.5, _MIN_DONORS, _MAX_DONORS))
        distances, donors = index.nearest(index.validate(queries), min(k, index.n_rows))
        squares = np.square(distances / np.maximum(distances[:, -1:], 1e-6))
        # Epanechnikov's kernel, with a peak for the rows that all but equal the query.
        weights = (1 + _KERNEL_MARGIN - squares) / (squares + _KERNEL_MARGIN)
        weights *= self._sample_weight[donors]
        if own_ids is not None:
            weights[self._ids[donors] == own_ids[:, None]] = 0.0
        order = np.argsort(self._targets[donors], axis=1, kind="stable")
        return np.take_along_axis(donors, order, axis=1), np.take_along_axis(weights, order, axis=1)

    def _favoring_complete(
        self, donors: Positions, weights: Floats, is_missing: ColumnMask
    ) -> Floats:
        """Lower the weights of donors that lack the query's cells too, and make each row sum to 1.

        Gaps that are no commoner among the donors than elsewhere are accidents. Any excess is kept,
        because those cells do not apply to such rows.
        """
        (columns,) = np.nonzero(is_missing & self._is_missing.any(axis=0))
        if len(columns):
            shares = self._weights[columns] / self._weights[is_missing].sum()
            lacking = self._is_missing[:, columns] @ shares
            nearby = np.average(lacking[donors], axis=1, weights=weights)[:, None]
            excess = 1 - lacking.mean() / np.maximum(nearby, 1e-12)
            weights = weights * np.maximum(excess, _MIN_INCOMPLETE_SHARE) ** lacking[donors]
        return weights / weights.sum(axis=1, keepdims=True)


def _leading_shares(weights: Floats, variances: Floats, most: int) -> tuple[Positions, Floats]:
    """Choose the scores of most weighted variance, and scale their weights so that it sums to 1."""
    spreads = weights * variances
    chosen = np.argsort(-spreads, kind="stable")[: min(most, np.count_nonzero(spreads))]
    # A rare level has little variance, and must not be scaled up without limit.
    total = max(spreads[chosen].sum(), 0.1 * weights[chosen].max(initial=0))
    return chosen, weights[chosen] / total


def _systematic_sample(weights: Floats) -> Positions:
    """Pick `N_DRAWS` entries of each row, at even steps of their cumulative weight."""
    steps = (np.arange(N_DRAWS) + 0.5) / N_DRAWS
    return (weights.cumsum(axis=1)[:, None] < steps[:, None]).sum(axis=2)


def _moved_to_query(
    values: Floats, is_missing: NDArray[np.bool_], offsets: Floats, weights: Floats
) -> Floats:
    """Remove the local linear trend from (query, donor, number) values, where it predicts them.

    `offsets` are the donors' coordinates less the query's. A number's trend is used only if it
    beats the donors' median in leave-one-out error. It does not for codes, or beside an outlier.
    """
    magnitudes = np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-300)
    scaled = values / magnitudes  # So that nothing overflows.
    weights = weights[:, :, None]
    present = weights * ~is_missing
    means = _totals(present * scaled) / np.maximum(_totals(present), 1e-300)
    scaled = np.where(is_missing, means, scaled)
    weights = weights * np.where(is_missing.any(axis=2, keepdims=True), _INCOMPLETE_DONOR_WEIGHT, 1)
    weights /= _totals(weights)

    center = _totals(weights * offsets)
    centered = offsets - center
    weighted = (weights * centered).transpose(0, 2, 1)
    covariances = weighted @ centered
    width = offsets.shape[2]
    penalties = _RIDGE / width * _totals(np.diagonal(covariances, 0, 1, 2)[:, :, None]) + 1e-12
    solver = np.linalg.inv(covariances + penalties * np.eye(width)) @ weighted
    slopes = solver @ scaled
    mean = _totals(weights * scaled)
    leverages = weights + (centered * solver.transpose(0, 2, 1)).cumsum(axis=2)[:, :, -1:]
    residuals = (scaled - mean - centered @ slopes) / np.maximum(1 - leverages, 0.1)

    deviations = scaled - np.median(scaled, axis=1, keepdims=True)
    is_better = _totals(weights * np.abs(residuals)) < _totals(weights * np.abs(deviations))
    # Beyond the donors' own range, a value may belong to quite another kind of row.
    least, most = scaled.min(axis=1, keepdims=True), scaled.max(axis=1, keepdims=True)
    moved = (mean - center @ slopes + residuals).clip(least, most)
    return np.where(is_better, moved, scaled) * magnitudes


def _totals(values: Floats) -> Floats:
    """Sum over the second axis. Unlike `sum`, this adds in the same order in any batch."""
    return values.cumsum(axis=1)[:, -1:]


def _nearest_values(ordered: Floats, values: Floats) -> Floats:
    """Round values to the nearest of some sorted ones, so that each is a real cell."""
    above = np.searchsorted(ordered, values).clip(1, len(ordered) - 1)
    low, high = ordered[above - 1], ordered[above]
    return np.where(values < low / 2 + high / 2, low, high)
