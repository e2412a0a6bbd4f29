"""Predicting each missing cell from the nearest *donors*: the fitted rows that have its column.

Each query is searched for once, for more than k neighbours. For each column that it lacks, k of
those are nearly always donors. If they are not, a second search covers only that column's donors.

A k-d tree rules out few rows for a query that lacks some of its columns. So where many queries have
one *pattern* of gaps, they search a *projected* index, of just the columns that they have. A narrow
table has few patterns, so its time grows about as its rows do.

Where tables with different columns were stacked, a query may share only a few low-cardinality
columns with the donors. Such a query is *coarse*: it would tie with most rows in the first search,
so it goes straight to the second.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Mask, Positions
from nearkin._utils.progress import report
from nearkin._utils.threads import cached_property
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.config import SearchParams
from nearkin.index import FrozenIndex, Neighborhoods
from nearkin.predict.predict import PredictParams, predict, predict_values
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import Weighting
from nearkin.storage.objects import stored

_MIN_DONOR_SHARE = 0.1  # A column with fewer donors is quicker to search alone.
# These three decide when a projected index pays; see the benchmark suite `imputing_growth`.
_MIN_PATTERN_QUERIES = 80  # Building one takes as long as this many scans of all the rows.
_INDEX_OVERHEAD_ROWS = 7500  # Its fixed costs are those of indexing this many more rows.
# A visited row costs less under Gower's distance. That index has no gaps, so it measures few rows.
_GOWER_VISIT_COST = 0.03
# Marks a donor in a column that a projected index does not compare, so that identical rows are
# donors of the same columns. It is too small for a tree to split on.
_DONOR_MARK = 2.0**-200
_OTHER_CATEGORY = -2.0  # No level has this code, nor has an unseen one.


@dataclass(frozen=True)
class _FunctionOfGaps:
    """Calls a user's metric as scikit-learn does, with a marker in place of each gap.

    An index refuses NaN under a custom metric, so each row is its values followed by a mask of its
    gaps.
    """

    function: Callable[..., float]
    marker: float

    def __call__(self, query: Floats, row: Floats) -> float:
        width = len(row) // 2
        pair = (np.where(one[width:], self.marker, one[:width]) for one in (query, row))
        distance = float(self.function(*pair, missing_values=self.marker))
        return math.inf if math.isnan(distance) else distance


def _distinct(rows: NDArray[Any]) -> tuple[NDArray[Any], Positions]:
    """Give the distinct rows, and each row's position among them."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize)))[:, 0]
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[firsts], inverse


def _keeping(found: Neighborhoods, is_kept: Mask) -> Neighborhoods:
    """Drop the entries that are not `is_kept`, and move each query's others to the front."""
    order = np.arange(len(is_kept))[:, None], np.argsort(~is_kept, axis=1, kind="stable")
    return found._replace(
        distances=np.where(is_kept, found.distances, np.inf)[order],
        entries=np.where(is_kept, found.entries, NO_ROW)[order],
        sizes=(found.sizes * is_kept)[order],
        counts=is_kept.sum(axis=1),
    )


@stored
@dataclass(frozen=True, eq=False)
class Donors:
    """The fitted rows, with NaN for a missing value.

    They never change. The cached properties need no lock, as threads that race compute equal
    values.
    """

    rows: NDArray[Any]
    metric: Any  # "nan_euclidean", "gower" or a function.
    n_jobs: int | None
    categories: tuple[int, ...] = ()  # The columns that hold codes from 0, under "gower".
    marker: float = math.nan  # What a function gets for a missing value.
    ordinals: tuple[int, ...] = ()  # The columns that hold the ranks of ordered levels.

    def __post_init__(self) -> None:
        _ = self._index  # Building it checks the rows.

    @cached_property
    def is_present(self) -> Mask:
        """Which cells have a value."""
        return ~np.isnan(self.rows)

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """The number of donors of each column."""
        return np.asarray(self.is_present.sum(axis=0))

    @cached_property
    def _shared_columns(self) -> dict[int, Mask]:
        """Map a column to a mask of the columns that any of its donors has, unless that is all."""
        n_rows, n_columns = self.rows.shape
        if callable(self.metric) or n_rows <= n_columns:  # Then no query is coarse.
            return {}
        bits, shared = np.packbits(self.is_present, axis=1), {}
        for column in np.flatnonzero((self.counts > 0) & (self.counts < n_rows)).tolist():
            union = np.bitwise_or.reduce(bits[self.is_present[:, column]])
            is_shared = np.unpackbits(union, count=n_columns).view(bool)
            if not is_shared[self.counts > 0].all():
                shared[column] = is_shared
        return shared

    @cached_property
    def _log_n_values(self) -> Floats:
        return np.log([len(np.unique(values)) for values in self.rows.T])

    def _as_searched(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.hstack([np.nan_to_num(rows), np.isnan(rows)]) if callable(self.metric) else rows

    @cached_property
    def _without_gaps(self) -> tuple[Floats, dict[str, Any]]:
        """Give the rows and the parameters of a Gower index, in which no row has a gap.

        Skipping gaps would favour the rows that have the fewest columns to differ in. So a missing
        category differs from all, and a missing number is its column's mean.
        """
        rows = self.rows.astype(np.float64)
        ranges = np.ones(rows.shape[1])
        for column, is_present in enumerate(self.is_present.T):
            present = np.sort(rows[is_present, column])  # Sums then ignore the row order.
            filler = _OTHER_CATEGORY
            if column not in self.categories and len(present):
                size = np.abs(present).max() or 1.0  # Dividing by it keeps squares finite.
                scaled = present / size
                # Two standard deviations put a number on a par with a category (Gelman, 2008).
                ranges[column] = 2 * size * scaled.std() or 1.0
                filler = size * scaled.mean()
                while filler in present:  # Identical rows must have the same gaps.
                    filler = np.nextafter(filler, np.inf)
            rows[~is_present, column] = filler
        return rows, {"categorical": list(self.categories), "ranges": ranges}

    @cached_property
    def _index(self) -> FrozenIndex:
        metric = _FunctionOfGaps(self.metric, self.marker) if callable(self.metric) else self.metric
        rows, parameters = (
            self._without_gaps if metric == "gower" else (self._as_searched(self.rows), None)
        )
        params = SearchParams(n_jobs=self.n_jobs)
        return FrozenIndex.build(rows, metric, parameters, params, copy=False)

    def _training_set(self, column: int) -> TrainingSet:
        """Make a column the target. Rows that lack it get 0, and must not be among neighbours."""
        targets = np.nan_to_num(self.rows[:, column].astype(np.float64))
        return TrainingSet.of(
            self._index, targets, np.ones(len(targets)), column in self.categories
        )

    def _params(self, column: int, k: int, weights: Weighting) -> PredictParams:
        average = "median" if column in self.ordinals else "mean"
        aggregate = "vote" if column in self.categories else average
        return PredictParams(min(k, int(self.counts[column])), weights, aggregate, 0.0, "nearest")

    def _n_candidates(self, is_wanted: Mask, k: int) -> int:
        """Give how many neighbours to search for, so that k are nearly always donors.

        The number of donors among them is binomial, and the margin is three standard deviations.
        """
        n_rows = len(self.rows)
        n_gaps = is_wanted.sum(axis=0)
        # The more columns a query lacks, the rarer is the rarest of them.
        quantile = 0.5 * len(is_wanted) / n_gaps.sum()
        n_donors = np.quantile(self.counts, quantile, weights=n_gaps, method="inverted_cdf")
        share = max(float(n_donors / n_rows), _MIN_DONOR_SHARE)
        n_needed = (k + 3 * math.sqrt(k * (1 - share))) / share
        return min(math.ceil(n_needed) + 2, n_rows)  # The query may be a fitted row itself.

    def _with_donors(
        self, index: FrozenIndex, found: Neighborhoods, is_wanted: Mask, k: int
    ) -> Iterator[tuple[int, Neighborhoods]]:
        """Yield each column, with the donors found for the queries that lack it and have enough."""
        sets = index.duplicate_sets
        is_used = np.arange(found.entries.shape[1]) < found.counts[:, None]
        ids = np.where(is_used, found.entries, 0)
        if sets is not None:
            ids[ids < 0] = sets.representatives[~ids[ids < 0]]
        for column in np.flatnonzero(is_wanted.any(axis=0)).tolist():
            lacks = is_wanted[:, column]
            own = _keeping(found.part(lacks), is_used[lacks] & self.is_present[ids[lacks], column])
            is_enough = own.sizes.sum(axis=1) >= min(k, self.counts[column])
            if is_enough.any():
                yield column, own.part(is_enough)

    def _from_coarse_queries(
        self, queries: Floats, is_wanted: Mask, k: int, weights: Weighting
    ) -> Iterator[tuple[Positions, int, Floats]]:
        """Yield the positions of coarse queries, a column that they lack, and its predictions.

        A query's value in a column that no donor has changes no donor's rank. Blanking it makes
        many queries equal, and those are searched for once. Blanking can change how ties round, so
        whether a query is coarse must not depend on the other queries.
        """
        # Under Gower's distance, blanking changes the ratios of unequal distances.
        must_all_tie = self.metric == "gower" and weights not in (None, "uniform")
        for column, is_shared in self._shared_columns.items():
            (asked,) = np.nonzero(is_wanted[:, column])
            blanked = np.where(is_shared, queries[asked], np.nan)
            has_value = ~np.isnan(blanked)
            # With so few combinations, a search for each column beats one for each query.
            log_combinations = (has_value * self._log_n_values).sum(axis=1)
            is_coarse = log_combinations < math.log(len(self.rows) / len(is_shared))
            if must_all_tie:
                is_coarse &= ~has_value.any(axis=1)
            if is_coarse.any():
                coarse, params = blanked[is_coarse], self._params(column, k, weights)
                yield asked[is_coarse], column, self._from_own_search(coarse, column, params)

    def _projected_index(self, is_compared: Mask, is_wanted: Mask) -> FrozenIndex:
        """Index the donors of the wanted columns, for queries that have only the compared ones.

        The rows keep their ids and their width, so such a query finds the same distances.
        """
        is_donor = self.is_present[:, is_wanted].any(axis=1)
        if self.metric == "gower":
            rows, parameters = self._without_gaps
            categorical = [column for column in self.categories if is_compared[column]]
            parameters = parameters | {"categorical": categorical, "w": is_compared}
        else:
            rows, parameters = self.rows, {}
            is_donor &= self.is_present[:, is_compared].any(axis=1)  # The rest are infinitely far.
        (ids,) = np.nonzero(is_donor)
        marks = (self.is_present[ids] & is_wanted) * _DONOR_MARK
        projected = np.where(is_compared, rows[ids], marks)
        empty = FrozenIndex.build(projected[:0], self.metric, parameters, self._index.params)
        return empty.edited((), empty.validate_new_rows(projected), ids)

    def _by_pattern(
        self, queries: Floats, is_wanted: Mask, k: int
    ) -> Iterator[tuple[Positions, FrozenIndex]]:
        """Yield the queries that want any column, in parts, each with the index to search.

        The queries of a common pattern get a projected index. All others come last.
        """
        (asked,) = np.nonzero(is_wanted.any(axis=1))
        is_left = np.ones(len(asked), bool)
        if len(asked) >= _MIN_PATTERN_QUERIES and not callable(self.metric):
            has_value = ~np.isnan(queries[asked])
            _, patterns = _distinct(np.packbits(has_value, axis=1))
            counts = np.bincount(patterns)
            for pattern in np.flatnonzero(counts >= _MIN_PATTERN_QUERIES).tolist():
                (some,) = np.nonzero(patterns == pattern)
                is_compared = has_value[some[0]]
                if not self._is_worth_projecting(is_compared, len(some)):
                    continue
                index = self._projected_index(
                    is_compared, np.asarray(is_wanted[asked[some]].any(axis=0))
                )
                if index.n_rows >= k:
                    is_left[some] = False
                    yield asked[some], index
        if is_left.any():
            yield asked[is_left], self._index

    def _is_worth_projecting(self, is_compared: Mask, n_queries: int) -> bool:
        """Tell whether a projected index costs less than it saves some queries.

        With s of d columns to go by, a k-d tree visits about n ** (1 - s / d) rows (Bentley, 1975).
        """
        n_rows = len(self.rows)
        if self.metric == "gower":
            cost = _GOWER_VISIT_COST * n_rows ** (1 - is_compared.mean())
        else:  # A row's own gaps leave fewer columns to go by.
            cost = n_rows ** (1 - (is_compared * self.counts).mean() / n_rows)
        return bool(n_queries * cost >= n_rows + _INDEX_OVERHEAD_ROWS)

    def _from_own_search(self, queries: Floats, column: int, params: PredictParams) -> Floats:
        """Predict one column, searching among its donors alone."""
        (donors,) = np.nonzero(self.is_present[:, column])
        if self.metric == "nan_euclidean":  # Queries that share nothing with them become one.
            queries = np.where(self.is_present[donors].any(axis=0), queries, np.nan)
        distinct, inverse = _distinct(queries)
        is_wanted = np.broadcast_to(np.arange(queries.shape[1]) == column, distinct.shape)
        values = np.empty(len(distinct))
        of_all_rows = self._training_set(column)
        for some, index in self._by_pattern(distinct, is_wanted, params.n_neighbors):
            index = index.restricted(donors) if index is self._index else index
            training_set = of_all_rows.narrowed_to(index)
            batches = training_set.search(self._as_searched(distinct[some]), params)
            values[some] = training_set.as_y(predict_values(batches, params, len(some), 1))
        return values[inverse]

    def _from_one_search(
        self, queries: Floats, is_wanted: Mask, k: int, weights: Weighting
    ) -> Iterator[tuple[Positions, int, Floats]]:
        """Yield queries, a column and its predictions, wherever one search finds enough donors."""
        n_done, n_asked = 0, int(is_wanted.any(axis=1).sum())
        training_set_of = cache(self._training_set)
        for asked, index in self._by_pattern(queries, is_wanted, k):
            wanted = is_wanted[asked]
            searched = index.validate(self._as_searched(queries[asked]))
            # Where one column is wanted, a projected index holds its donors alone.
            are_all_donors = index is not self._index and wanted.any(axis=0).sum() == 1
            n_candidates = k if are_all_donors else min(self._n_candidates(wanted, k), index.n_rows)
            for found in index.neighborhoods(searched, n_candidates):
                report("Filling gaps", n_done, n_asked)
                n_done += len(found.counts)
                for column, own in self._with_donors(index, found, wanted[found.queries], k):
                    training_set = training_set_of(column).narrowed_to(index)
                    params = self._params(column, k, weights)
                    (predicted,) = predict(training_set.batch(own), params)
                    yield asked[own.queries], column, training_set.as_y(predicted[:, None])

    def predict_gaps(self, rows: NDArray[Any], k: int, weights: Weighting) -> Floats:
        """Give the value of each NaN that has donors, in the order of the rows and then columns."""
        is_gap = np.isnan(rows) & (self.counts > 0)
        if not is_gap.any():
            return np.empty(0)
        if self.metric == "nan_euclidean":
            self._index.validate(rows)  # So that an error names the user's own row.
        # Queries with few values are slow, as they tie with many rows. Equal ones share a search.
        has_gap = is_gap.any(axis=1)
        queries, inverse = _distinct(rows[has_gap].astype(np.float64))
        is_pending = np.isnan(queries) & (self.counts > 0)
        values = np.empty(queries.shape)
        for search in self._from_coarse_queries, self._from_one_search:
            for filled, column, predicted in search(queries, is_pending.copy(), k, weights):
                values[filled, column] = predicted
                is_pending[filled, column] = False
        for column in np.flatnonzero(is_pending.any(axis=0)).tolist():
            some, params = is_pending[:, column], self._params(column, k, weights)
            values[some, column] = self._from_own_search(queries[some], column, params)
        report("Filling gaps", len(queries), len(queries))
        return values[inverse][is_gap[has_gap]]
