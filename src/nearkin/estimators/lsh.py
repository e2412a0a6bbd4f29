"""Predictors by locality-sensitive hashing (LSH), which keep no rows.

A fit stores one aggregated target for each hash bucket. A prediction hashes the query, looks its
bucket up in each table, and aggregates the tables' answers.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import (
    CheckedRows,
    Floats,
    RowsLike,
    TargetsLike,
    check_count,
    check_n_features,
    strided_sample,
)
from nearkin._utils.hashes import content_hashes
from nearkin._utils.progress import as_job
from nearkin._utils.threads import blocks, map_each, run_each
from nearkin.algorithms.base import as_float64, checked_build_params
from nearkin.algorithms.config import check_algorithm, check_approximate_width
from nearkin.algorithms.lsh.families import (
    MAX_HASHES,
    SAMPLE_ROWS,
    HashFamily,
    fit_family,
    prefix_keys,
)
from nearkin.estimators.docstrings import documented
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.explain.explanation import Explanations, build_explanation
from nearkin.explain.neighbor_weights import NeighborWeights
from nearkin.index import checked_queries
from nearkin.metrics import make_space
from nearkin.predict.averages import AVERAGES, average
from nearkin.predict.classes import encode_labels
from nearkin.predict.neighbor_targets import (
    NO_TIE_SETS,
    NeighborTargets,
    TieSetTotals,
    total_by_set,
)
from nearkin.predict.scoring import accuracy
from nearkin.predict.targets import (
    as_label_targets,
    as_number_targets,
    as_sample_weight,
    single_output,
)
from nearkin.storage.objects import stored

Keys = NDArray[np.uint64]

_BLOCK_VALUES = 1 << 17  # The hash values that one thread computes at a time.
_SHORTENING = 0.7  # From one length of key to the next. Part of the model file format.

_BUCKET_ROWS = 20  # The rows of a typical bucket, which the default length of key aims at.
_MAX_TABLES = 1024  # Memory grows with the tables times the rows.
_PARAMETERS = """n_tables : int, default=16
        The number of independent hash tables, whose answers are aggregated in turn.
    n_hashes : int, optional
        The number of hashes in a key, up to 32. More make smaller buckets, like a smaller k. By
        default, as many as leave about 20 rows in a typical row's bucket.
    metric : {"euclidean", "manhattan", "cosine", "hamming", "jaccard"}, default="euclidean"
        Chooses the family of hashes.
    $n_jobs
    random_state : int, default=0
        Seeds the hashes."""


def _key_lengths(family: HashFamily, n_tables: int) -> list[int]:
    """List the lengths of key to try, from the longest down."""
    lengths = [family.n_hashes // n_tables]
    while lengths[-1] > 1:
        lengths.append(int(lengths[-1] * _SHORTENING))
    return lengths


def _keys(family: HashFamily, n_tables: int, rows: CheckedRows) -> Keys:
    """Give each row's keys, as (row, table, length)."""
    last_hashes = np.array(_key_lengths(family, n_tables)) - 1
    return prefix_keys(family.hash_rows(rows).values, n_tables)[:, :, last_hashes]


def _blocks(family: HashFamily, n_rows: int) -> list[slice]:
    return blocks(n_rows, max(48, _BLOCK_VALUES // family.n_hashes))


def _aggregate(
    aggregate: str, entries: NDArray[np.int64], targets: Floats, groups: TieSetTotals
) -> Floats:
    ones = np.ones(entries.shape)
    counts = np.full(len(entries), entries.shape[1])
    return average(aggregate, NeighborTargets(counts, entries, ones, ones, targets, ones), groups)


def _aggregate_rows(aggregate: str, targets: Floats) -> Floats:
    """Give the mean, median or mode of each row of `targets`."""
    return _aggregate(aggregate, np.zeros(targets.shape, np.int64), targets, NO_TIE_SETS)


def _aggregate_by_key(
    aggregate: str, keys: Keys, targets: Floats, sample_weight: Floats
) -> tuple[Keys, Floats]:
    """Give the distinct keys, and the aggregate of each key's rows, taken as one tie set."""
    order = np.argsort(keys)
    distinct, starts = np.unique(keys[order], return_index=True)
    groups = total_by_set(np.append(starts, len(keys)), targets[order], sample_weight[order])
    entries = ~np.arange(len(distinct))[:, None]
    return distinct, _aggregate(aggregate, entries, np.zeros(entries.shape), groups)


@stored
@dataclass(frozen=True, eq=False)
class Buckets:
    """The buckets of all the tables and lengths of key, sorted by key."""

    family: HashFamily
    n_tables: int
    keys: Keys
    targets: Floats  # Values, or class numbers.
    overall: float  # The aggregate of all the rows.

    def __post_init__(self) -> None:
        """Refuse a damaged file's count of tables, which could make `look_up` exhaust memory."""
        if not 0 < self.n_tables <= self.family.n_hashes:
            raise ValueError("The stored tables do not fit the stored hash functions.")

    @classmethod
    def of(
        cls,
        family: HashFamily,
        n_tables: int,
        rows: CheckedRows,
        targets: Floats,
        sample_weight: Floats,
        aggregate: str,
        n_jobs: int | None,
    ) -> "Buckets":
        """Hash the rows, and aggregate each bucket's targets. All weights must be above 0."""
        n_rows = len(targets)
        all_keys = np.empty((n_tables * len(_key_lengths(family, n_tables)), n_rows), np.uint64)

        def hash_rows(block: slice) -> None:
            all_keys[:, block] = _keys(family, n_tables, rows[block]).reshape(-1, len(all_keys)).T

        def aggregate_by(keys: Keys) -> tuple[Keys, Floats]:
            return _aggregate_by_key(aggregate, keys, targets, sample_weight)

        run_each(hash_rows, _blocks(family, n_rows), n_jobs)
        found = map_each(aggregate_by, list(all_keys), n_jobs)
        keys = np.concatenate([own for own, _ in found])
        aggregates = np.concatenate([own for _, own in found])
        order = np.argsort(keys, kind="stable")
        _, (overall,) = aggregate_by(np.zeros(n_rows, np.uint64))
        return cls(family, n_tables, keys[order], aggregates[order], float(overall))

    def look_up(self, rows: CheckedRows, n_jobs: int | None) -> tuple[Floats, NDArray[np.bool_]]:
        """Give each table's target for each row, from its longest key that has a bucket.

        The second result tells which rows have a bucket at the full length in some table.
        """
        has_full_match = np.zeros(rows.shape[0], bool)
        targets = np.full((rows.shape[0], self.n_tables), self.overall)

        def fill(block: slice) -> None:
            own = targets[block].reshape(-1)
            keys_by_length = _keys(self.family, self.n_tables, rows[block]).reshape(len(own), -1).T
            pending = np.arange(len(own))
            for level, keys in enumerate(keys_by_length):
                slots = np.minimum(np.searchsorted(self.keys, keys[pending]), len(self.keys) - 1)
                is_found = self.keys[slots] == keys[pending]
                if level == 0:
                    has_full_match[block] = is_found.reshape(-1, self.n_tables).any(axis=1)
                own[pending[is_found]] = self.targets[slots[is_found]]
                pending = pending[~is_found]

        run_each(fill, _blocks(self.family, rows.shape[0]), n_jobs)
        return targets, has_full_match


@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class _LSHPredictor(BaseEstimator):
    """The base of the LSH predictors. Only `fit` changes one, and must not run beside a call."""

    n_tables: int = field(default=16, kw_only=False)
    n_hashes: int | None = None
    metric: str = "euclidean"
    n_jobs: int | None = None
    random_state: int = 0

    def _encode_y(self, y: TargetsLike, n_rows: int) -> tuple[Floats, NDArray[Any] | None]:
        """Give the values or class numbers, and a classifier's sorted labels."""
        raise NotImplementedError

    @as_job("Hashing the rows")
    def _fit(
        self, X: RowsLike, y: TargetsLike, sample_weight: ArrayLike | None, aggregate: str
    ) -> Self:
        space = make_space(self.metric, None)
        check_algorithm("lsh", space)
        seed = checked_build_params(space.metric, self.n_jobs, self.random_state).seed
        key_length = None if self.n_hashes is None else check_count(self.n_hashes, "n_hashes")
        n_tables = check_count(self.n_tables, "n_tables")
        if n_tables > _MAX_TABLES or (key_length or 0) > MAX_HASHES:
            raise ValueError(
                f"n_tables may be up to {_MAX_TABLES}, and n_hashes up to {MAX_HASHES}."
            )
        rows = checked_queries(X, "X", space, self.n_jobs)
        check_approximate_width(rows)
        targets, classes = self._encode_y(y, rows.shape[0])
        weights = as_sample_weight(sample_weight, rows.shape[0])
        if not weights.any():
            raise ValueError(f"X has {len(weights)} sample(s), and none with a weight above zero.")
        if not weights.all():
            rows, targets, weights = (values[weights > 0] for values in (rows, targets, weights))

        sample = rows[strided_sample(np.argsort(content_hashes(rows)), SAMPLE_ROWS)]
        sample = sample if sparse.issparse(sample) else as_float64(sample)
        bucket_share = min(_BUCKET_ROWS / len(targets), 0.1)
        family = fit_family(sample, space.metric, seed, n_tables, key_length, bucket_share)
        buckets = Buckets.of(family, n_tables, rows, targets, weights, aggregate, self.n_jobs)

        validate_data(self, X, skip_check_array=True)
        if classes is not None:
            self.classes_ = classes
        self.n_features_in_ = rows.shape[1]
        self.n_hashes_ = family.n_hashes // n_tables
        # Predictions use these, so that `set_params` after a fit cannot mismatch the buckets.
        self._fitted_as = (self.metric, aggregate, sparse.issparse(rows))
        self._buckets = buckets
        return self

    @as_job("Predicting")
    def _look_up(self, X: RowsLike) -> tuple[Floats, NDArray[np.bool_]]:
        check_is_fitted(self, "_buckets")
        metric, _, is_sparse = self._fitted_as
        validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)
        rows = checked_queries(X, "X", make_space(metric, None), self.n_jobs)
        check_n_features(rows.shape[1], self._buckets.family.n_columns, "X", type(self).__name__)
        if isinstance(rows, np.ndarray):
            rows = sparse.csr_array(rows, dtype=np.float64) if is_sparse else rows
        elif not is_sparse:
            rows = rows.toarray()
        return self._buckets.look_up(rows, self.n_jobs)

    def _aggregate(self, by_table: Floats) -> Floats:
        _, aggregate, _ = self._fitted_as
        return _aggregate_rows(aggregate, by_table)

    def far_out(self, X: RowsLike) -> NDArray[np.bool_]:
        """Tell which rows share a full-length bucket with no fitted row, in any table.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of bool, of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LSHRegressor().fit([[0], [1], [2]], [5, 6, 7]).far_out([[1], [1e6]])
        array([False,  True])
        """
        _, has_full_match = self._look_up(X)
        return ~has_full_match

    def explain(self, X: RowsLike, output: int = 0) -> Explanations:
        """Show what each hash table answers. No rows are kept, so the tables stand in for them.

        Parameters
        ----------
        $queries
        output : int, default=0
            Not used, as there is one output.

        Returns
        -------
        list of Explanation

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LSHRegressor(2).fit([[0], [1]], [5, 5]).explain([[1]])[0].targets
        array([5., 5.])
        """
        by_table, has_full_match = self._look_up(X)
        labels = self.classes_ if isinstance(self, LSHClassifier) else None
        n_tables = by_table.shape[1]
        explanations = Explanations()
        for query, prediction in enumerate(self.predict(X).tolist()):
            tables = NeighborWeights(
                np.arange(n_tables), np.full(n_tables, np.nan), np.full(n_tables, 1 / n_tables)
            )
            targets = by_table[query]
            probabilities = None
            if labels is not None:
                probabilities = np.bincount(targets.astype(np.intp)) / n_tables
            remote = 0.0 if has_full_match[query] else 1.0
            explanations.append(
                build_explanation(
                    prediction,
                    tables,
                    targets,
                    remote,
                    labels,
                    probabilities,
                    neighbor_kind="table",
                )
            )
        return explanations

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@stored
@documented(hashing=_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class LSHClassifier(ClassifierMixin, _LSHPredictor):
    """Classify by the commonest class of a row's hash buckets.

    An empty bucket falls back to a shorter key, and at last to all the rows.

    Parameters
    ----------
    $hashing

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels.
    n_hashes_ : int
        The length of a key.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> X, y = load_iris(return_X_y=True)
    >>> nk.LSHClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    predict_or_abstain = predict_or_abstain

    def _encode_y(self, y: TargetsLike, n_rows: int) -> tuple[Floats, NDArray[Any] | None]:
        classes, numbers = encode_labels(
            single_output(as_label_targets(y, n_rows, "LSHClassifier"))
        )
        return numbers.astype(np.float64), classes

    def fit(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Give each bucket the class with the most weight among its rows; the rows are not kept."""
        return self._fit(X, y, sample_weight, "mode")

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Give the class that most tables answer; of several, the lowest."""
        winners = self._aggregate(self._look_up(X)[0])
        return self.classes_[winners.astype(np.intp)]

    def predict_proba(self, X: RowsLike) -> Floats:
        """Give the share of the tables that answer each class."""
        by_table = self._look_up(X)[0].astype(np.intp)
        counts = np.zeros((len(by_table), len(self.classes_)))
        np.add.at(counts, (np.arange(len(by_table))[:, None], by_table), 1)
        return counts / by_table.shape[1]

    def score(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of rows that are predicted right."""
        return accuracy(self.predict(X), y, sample_weight)


@stored
@documented(hashing=_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class LSHRegressor(RegressorMixin, _LSHPredictor):
    """Predict the average target of a row's hash buckets.

    An empty bucket falls back to a shorter key, and at last to all the rows.

    Parameters
    ----------
    $hashing
    aggregate : {"mean", "median", "mode"}, default="mean"
        The average to take within a bucket, and then over the tables.

    Attributes
    ----------
    n_hashes_ : int
        The length of a key.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y = [[x] for x in range(100)], [0] * 50 + [8] * 50
    >>> nk.LSHRegressor(aggregate="median").fit(X, y).predict([[10.5], [90.5]])
    array([0., 8.])
    """

    aggregate: str = "mean"

    def _encode_y(self, y: TargetsLike, n_rows: int) -> tuple[Floats, NDArray[Any] | None]:
        return single_output(as_number_targets(y, n_rows, "LSHRegressor")), None

    def fit(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Give each bucket the weighted average of its rows' targets; the rows are not kept."""
        if self.aggregate not in AVERAGES:
            raise ValueError(
                f"aggregate must be one of mean, median, mode; got {self.aggregate!r}."
            )
        return self._fit(X, y, sample_weight, self.aggregate)

    def predict(self, X: RowsLike) -> Floats:
        """Give the average of the tables' answers."""
        return self._aggregate(self._look_up(X)[0])
