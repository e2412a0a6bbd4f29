"""Predictors that keep no rows: predicting is hashing, and a look-up."""

from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import Floats
from nearkin._utils.hashes import content_hashes
from nearkin.algorithms.base import checked_build_params
from nearkin.algorithms.config import check_algorithm, check_approximate_width
from nearkin.algorithms.lsh.fitting import MAX_HASHES, SAMPLE_ROWS, fit_family
from nearkin.algorithms.rows import as_float64
from nearkin.estimators.base import Estimator, documented
from nearkin.estimators.classifiers import accuracy
from nearkin.estimators.lsh_buckets import Buckets, equal_ballots
from nearkin.estimators.reasons import Abstaining, Reasoning, chances
from nearkin.explain.explanation import Explanation, Explanations
from nearkin.index.validation import check_count, checked_queries
from nearkin.metrics import make_space
from nearkin.predict.averages import AGGREGATES
from nearkin.predict.classes import distinct
from nearkin.predict.group_totals import NO_GROUPS
from nearkin.predict.targets import (
    as_label_targets,
    as_number_targets,
    as_sample_weight,
    single_output,
)
from nearkin.storage.objects import stored

_BUCKET_ROWS = 20
_MAX_TABLES = 1024

_PARAMETERS = """n_tables : int, default=16
        The number of independent hash tables, whose answers are aggregated in turn.
    n_hashes : int, optional
        The number of hashes in a key, up to 32. More make smaller buckets, like a smaller k. By
        default, as many as leave about 20 rows in a typical row's bucket.
    metric : {"euclidean", "manhattan", "cosine", "hamming", "jaccard"}, default="euclidean"
        Chooses the family of hashes.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, default=0
        Seeds the hashes."""


class _HashPredictor(Reasoning, Estimator):
    n_tables: int
    n_hashes: int | None
    metric: str
    n_jobs: int | None
    random_state: int
    _buckets: Buckets
    _fitted_as: tuple[str, str, bool]  # The metric, the aggregate, and whether rows were sparse.

    def _learn(self, X: Any, y: Any, sample_weight: ArrayLike | None, aggregate: str) -> Self:
        space = make_space(self.metric, None)
        check_algorithm("lsh", space)
        settings = checked_build_params(space.metric, self.n_jobs, self.random_state)
        length = None if self.n_hashes is None else check_count(self.n_hashes, "n_hashes")
        if check_count(self.n_tables, "n_tables") > _MAX_TABLES or (length or 0) > MAX_HASHES:
            raise ValueError(
                f"n_tables may be up to {_MAX_TABLES}, and n_hashes up to {MAX_HASHES}."
            )
        rows = checked_queries(X, "X", space, self.n_jobs)
        check_approximate_width(rows)
        (labels, attributes), masses = (
            self._labels(y, rows.shape[0]),
            as_sample_weight(sample_weight, rows.shape[0]),
        )
        if not masses.any():
            raise ValueError(f"X has {len(masses)} sample(s), and none with a weight above zero.")
        if not masses.all():
            rows, labels, masses = rows[masses > 0], labels[masses > 0], masses[masses > 0]
        sample = rows[np.argsort(content_hashes(rows))[:: -(-len(labels) // SAMPLE_ROWS)]]
        sample = sample if sparse.issparse(sample) else as_float64(sample)
        share = min(_BUCKET_ROWS / len(labels), 0.1)
        family = fit_family(sample, space.metric, settings.seed, int(self.n_tables), length, share)
        buckets = Buckets.of(
            family, int(self.n_tables), rows, labels, masses, AGGREGATES[aggregate], self.n_jobs
        )
        validate_data(self, X, skip_check_array=True)
        self.__dict__.update(
            attributes,
            n_features_in_=rows.shape[1],
            n_hashes_=family.n_hashes // buckets.n_tables,
            _fitted_as=(self.metric, aggregate, sparse.issparse(rows)),
            _buckets=buckets,
        )
        return self

    def _labels(self, y: Any, n_rows: int) -> tuple[Floats, dict[str, Any]]:
        """Give the amounts or class numbers, and the fitted attributes that they make."""
        raise NotImplementedError

    def _by_table(self, X: Any) -> tuple[Floats, NDArray[np.bool_]]:
        check_is_fitted(self, "_buckets")
        metric, _, is_sparse = self._fitted_as
        validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)
        rows, n_columns = (
            checked_queries(X, "X", make_space(metric, None), self.n_jobs),
            self._buckets.family.n_columns,
        )
        if rows.shape[1] != n_columns:
            raise ValueError(
                f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting "
                f"{n_columns} features as input."
            )
        if sparse.issparse(rows) != is_sparse:
            rows = sparse.csr_array(rows, dtype=np.float64) if is_sparse else rows.toarray()
        return self._buckets.look_up(rows, self.n_jobs)

    def _aggregated(self, X: Any) -> Floats:
        answers, _ = self._by_table(X)
        return AGGREGATES[self._fitted_as[1]](
            equal_ballots(np.zeros(answers.shape, np.int64), answers), NO_GROUPS
        )

    def _far_out(self, X: Any) -> NDArray[np.bool_]:
        return ~self._by_table(X)[1]

    def _explain(self, X: Any, output: int) -> Explanations:
        """With no rows to show, the tables' answers stand in for neighbours."""
        (answers, is_known), classes, model = (
            self._by_table(X),
            getattr(self, "classes_", None),
            cast(Any, self),
        )
        tables, explanations = np.arange(answers.shape[1]), Explanations()
        for query, prediction in enumerate(model.predict(X).tolist()):
            targets, probabilities = answers[query], None
            if classes is not None:
                numbers = targets.astype(np.intp)
                targets, probabilities = (
                    classes[numbers],
                    chances(classes, np.bincount(numbers) / len(tables)),
                )
            parts = (
                tables,
                np.full(len(tables), np.nan),
                np.full(len(tables), 1 / len(tables)),
                targets,
            )
            marks = {
                "remoteness": float(not is_known[query]),
                "is_far_out": not is_known[query],
                "voter": "table",
            }
            explanations.append(Explanation(prediction, probabilities, *parts, **marks))  # type: ignore[arg-type]
        return explanations

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@stored
@documented(hashing=_PARAMETERS)
class LSHClassifier(ClassifierMixin, _HashPredictor, Abstaining):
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

    def __init__(
        self,
        n_tables: int = 16,
        *,
        n_hashes: int | None = None,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: int = 0,
    ) -> None:
        self._keep_arguments(locals())

    def _labels(self, y: Any, n_rows: int) -> tuple[Floats, dict[str, Any]]:
        classes, numbers = distinct(single_output(as_label_targets(y, n_rows, "LSHClassifier")))
        return numbers.astype(np.float64), {"classes_": classes}

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Give each bucket the class of the most weight among its rows, which are not kept."""
        return self._learn(X, y, sample_weight, "mode")

    def predict(self, X: Any) -> NDArray[Any]:
        """Give the class that most tables answer; of several, the lowest."""
        winners = self._aggregated(X)
        return self.classes_[winners.astype(np.intp)]

    def predict_proba(self, X: Any) -> Floats:
        """Give the share of the tables that answer each class."""
        answers = self._by_table(X)[0].astype(np.intp)
        counts = np.zeros((len(answers), len(self.classes_)))
        np.add.at(counts, (np.arange(len(answers))[:, None], answers), 1)
        return counts / answers.shape[1]

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of rows that are predicted right."""
        return accuracy(self.predict(X), y, sample_weight)


@stored
@documented(hashing=_PARAMETERS)
class LSHRegressor(RegressorMixin, _HashPredictor):
    """Predict the average amount of a row's hash buckets.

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

    aggregate: str

    def __init__(
        self,
        n_tables: int = 16,
        *,
        n_hashes: int | None = None,
        metric: str = "euclidean",
        n_jobs: int | None = None,
        random_state: int = 0,
        aggregate: str = "mean",
    ) -> None:
        self._keep_arguments(locals())

    def _labels(self, y: Any, n_rows: int) -> tuple[Floats, dict[str, Any]]:
        return single_output(as_number_targets(y, n_rows, "LSHRegressor")), {}

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Give each bucket the weighted average of its rows' amounts; the rows are not kept."""
        if self.aggregate not in ("mean", "median", "mode"):
            raise ValueError(
                f"aggregate must be one of mean, median, mode; got {self.aggregate!r}."
            )
        return self._learn(X, y, sample_weight, self.aggregate)

    def predict(self, X: Any) -> Floats:
        """Give the average of the tables' answers."""
        return self._aggregated(X)
