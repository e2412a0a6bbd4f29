"""Nearest centroids, with shrinkage (Tibshirani, Hastie, Narasimhan and Chu, 2002)."""

import warnings
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._utils.arrays import CheckedRows, Floats, RowsLike
from nearkin._utils.threads import check_n_jobs
from nearkin.algorithms.sparse_rows import canonical_csr
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.predict.targets import as_label_targets, single_output
from nearkin.storage.objects import stored


def _center(rows: CheckedRows, metric: str) -> Floats:
    """Give the point that is closest to some rows: their mean, or under Manhattan their median."""
    if metric == "euclidean":
        return np.asarray(rows.sum(axis=0) / rows.shape[0])
    if isinstance(rows, np.ndarray):
        return np.asarray(np.median(rows, axis=0))
    center = np.zeros(rows.shape[1])  # The median of a column that is mostly zeros.
    is_dense = 2 * np.bincount(rows.indices, minlength=rows.shape[1]) >= rows.shape[0]
    center[is_dense] = np.median(rows[:, is_dense].toarray(), axis=0)
    return center


def _squared_errors(rows: CheckedRows, center: Floats) -> Floats:
    """Sum each column's squared differences from a centre, without making sparse rows dense."""
    if isinstance(rows, np.ndarray):
        return np.asarray(np.square(rows - center).sum(axis=0))
    n_rows, n_columns = rows.shape
    of_stored = np.bincount(rows.indices, np.square(rows.data - center[rows.indices]), n_columns)
    return np.asarray(of_stored + (n_rows - np.bincount(rows.indices, None, n_columns)) * center**2)


def _is_euclidean(estimator: "NearestCentroid") -> bool:
    return estimator.metric == "euclidean"


@stored
@documented()
@dataclass(eq=False, repr=False)
class NearestCentroid(ClassifierMixin, BaseEstimator):
    """Predict the class whose centre is the nearest.

    Parameters
    ----------
    metric : {"euclidean", "manhattan"}, default="euclidean"
        A centre is the mean of a class's rows under the first, and the median under the second.
    shrink_threshold : float, optional
        Move each centre towards that of all the rows, by this many standard errors in each column.
    priors : "uniform", "empirical" or array-like of shape (n_classes,), default="uniform"
        The probability of each class. Unless they are equal, `predict` goes by the scores of
        `decision_function`, which scale the columns.
    $n_jobs

    Attributes
    ----------
    centroids_ : ndarray of shape (n_classes, n_features)
        The centres.
    deviations_ : ndarray of shape (n_classes, n_features)
        Their distances from the centre of all the rows, in standard errors.
    within_class_std_dev_ : ndarray of shape (n_features,)
        The pooled standard deviation of each column.
    classes_, class_prior_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.NearestCentroid().fit([[0], [2], [8], [10]], list("aabb")).predict([[4]])
    array(['a'], dtype='<U1')
    """

    metric: str = "euclidean"
    _: KW_ONLY
    shrink_threshold: float | None = None
    priors: Any = "uniform"
    n_jobs: int | None = None

    def _check_parameters(self) -> None:
        if not (isinstance(self.metric, str) and self.metric in ("euclidean", "manhattan")):
            raise ValueError(f"metric must be 'euclidean' or 'manhattan'; got {self.metric!r}.")
        threshold = self.shrink_threshold
        if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < np.inf):
            raise ValueError(f"shrink_threshold must be None or above 0; got {threshold!r}.")
        check_n_jobs(self.n_jobs)

    def _class_priors(self, counts: NDArray[np.intp]) -> Floats:
        if isinstance(self.priors, str) and self.priors in ("uniform", "empirical"):
            sizes = counts if self.priors == "empirical" else np.ones(len(counts))
            return np.asarray(sizes / sizes.sum())
        priors = np.asarray(self.priors)
        if priors.dtype.kind not in "fiu" or priors.shape != counts.shape:
            raise ValueError(
                f"priors must be 'uniform', 'empirical', or a number for each of the {len(counts)} "
                f"classes; got {self.priors!r}."
            )
        if not ((priors >= 0).all() and 0 < priors.sum() < np.inf):
            raise ValueError(f"priors must be non-negative, and not all 0; got {self.priors!r}.")
        if not np.isclose(priors.sum(), 1):
            message = "The priors do not sum to 1. Normalizing such that it sums to one."
            warnings.warn(message, stacklevel=3)
        return np.asarray(priors / priors.sum(dtype=np.float64))

    def fit(self, X: RowsLike, y: ArrayLike) -> Self:
        """Find the centre of each class.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows. Sparse ones stay sparse.
        y : array-like of shape (n_rows,)
            The labels.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestCentroid().fit([[0], [2], [8], [10]], list("aabb")).centroids_
        array([[1.],
               [9.]])
        """
        self._check_parameters()
        rows = check_array(X, accept_sparse="csr", dtype=np.float64, estimator=self, input_name="X")
        if sparse.issparse(rows):
            rows = canonical_csr(sparse.csr_array(rows, copy=True), self.n_jobs)
        n_rows = rows.shape[0]
        labels = single_output(as_label_targets(y, n_rows, type(self).__name__))
        classes, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if len(classes) < 2:
            raise ValueError("y has only one class, and NearestCentroid needs two or more.")
        priors = self._class_priors(counts)
        if not abs(rows.max(axis=0) - rows.min(axis=0)).sum():
            raise ValueError("All features have zero variance, so no class can be told apart.")

        centroids = np.empty((len(classes), rows.shape[1]))
        squared_errors = np.zeros(rows.shape[1])
        members = np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1])
        for number, positions in enumerate(members):
            own = rows[positions]
            centroids[number] = _center(own, self.metric)
            squared_errors += _squared_errors(own, centroids[number])
        spreads = np.sqrt(squared_errors / max(n_rows - len(classes), 1))

        overall = _center(rows, "euclidean")
        offsets = centroids - overall
        errors = np.sqrt(1 / counts - 1 / n_rows)[:, None] * (spreads + np.median(spreads))
        if self.shrink_threshold:
            offsets = np.sign(offsets) * np.maximum(
                abs(offsets) - self.shrink_threshold * errors, 0
            )
            centroids = overall + offsets
        with np.errstate(divide="ignore"):
            deviations = np.divide(offsets, errors, out=np.zeros_like(offsets), where=offsets != 0)

        validate_data(self, X, skip_check_array=True)
        self.classes_, self.class_prior_ = classes, priors
        self.centroids_, self.deviations_ = centroids, deviations
        self.within_class_std_dev_ = spreads
        return self

    def _checked_queries(self, X: RowsLike) -> CheckedRows:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, accept_sparse="csr")

    def _searcher(self, centroids: Floats, queries: CheckedRows) -> KNeighborsClassifier:
        """Fit 1-NN to the centres. They are made sparse if the queries are, to keep those so."""
        rows = sparse.csr_array(centroids) if sparse.issparse(queries) else centroids
        model = KNeighborsClassifier(1, metric=self.metric, n_jobs=self.n_jobs)
        return model.fit(rows, np.arange(len(centroids)))

    def _scores(self, queries: CheckedRows) -> Floats:
        """Give the discriminant score of each class."""
        scales = 1 / np.where(self.within_class_std_dev_ > 0, self.within_class_std_dev_, 1)
        scaled = (sparse.csr_array(queries) if sparse.issparse(queries) else queries) * scales
        searcher = self._searcher(self.centroids_ * scales, scaled)
        by_rank, numbers = searcher.kneighbors(scaled, len(self.classes_))
        distances = np.empty_like(by_rank)
        np.put_along_axis(distances, numbers, by_rank, axis=1)
        with np.errstate(divide="ignore"):
            return np.asarray(2 * np.log(self.class_prior_) - distances**2)

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Give the class of the nearest centre, or the lowest class if several are as near.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestCentroid().fit([[0], [2], [8], [10]], [0, 0, 1, 1]).predict([[4], [6]])
        array([0, 1])
        """
        queries = self._checked_queries(X)
        if np.allclose(self.class_prior_, 1 / len(self.classes_)):
            return np.asarray(
                self.classes_[self._searcher(self.centroids_, queries).predict(queries)]
            )
        return np.asarray(self.classes_[self._scores(queries).argmax(axis=1)])

    @available_if(_is_euclidean)
    def decision_function(self, X: RowsLike) -> Floats:
        """Give each class's discriminant score: twice its log prior, minus the squared distance.

        The distance to the class's centre is in units of `within_class_std_dev_`.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries, n_classes) or (n_queries,)
            With two classes, the second's score minus the first's.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.NearestCentroid().fit([[0], [2], [8], [10]], [0, 0, 1, 1])
        >>> model.decision_function([[4], [6]]).round(6)
        array([-8.,  8.])
        """
        scores = self._scores(self._checked_queries(X))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @available_if(_is_euclidean)
    def predict_log_proba(self, X: RowsLike) -> Floats:
        """Give the logarithm of `predict_proba`.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries, n_classes)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.NearestCentroid().fit([[0], [2], [8], [10]], [0, 0, 1, 1])
        >>> model.predict_log_proba([[5]]).round(3)
        array([[-0.693, -0.693]])
        """
        return np.asarray(log_softmax(self._scores(self._checked_queries(X)), axis=1))

    @available_if(_is_euclidean)
    def predict_proba(self, X: RowsLike) -> Floats:
        """Give the softmax of the classes' scores.

        The scores scale the columns. Under equal priors `predict` does not, so the two can differ.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries, n_classes)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestCentroid().fit([[0], [2], [8], [10]], [0, 0, 1, 1]).predict_proba([[5]])
        array([[0.5, 0.5]])
        """
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
