"""The local outlier factor (Breunig, Kriegel, Ng and Sander, 2000)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from nearkin._utils.arrays import Floats, Ids, RowsLike, TargetsLike
from nearkin._utils.messages import option
from nearkin._utils.threads import blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import checked_k
from nearkin.estimators.neighbors.mixins import KNeighborsMixin
from nearkin.index import FrozenIndex
from nearkin.metrics import require_distance
from nearkin.metrics.base import MAX_FLOAT
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored

_AUTO_OFFSET = -1.5  # As in scikit-learn.
_FURTHEST = MAX_FLOAT**0.5  # Stands for an infinite distance, so that ratios stay numbers.


def check_contamination(share: float | str) -> None:
    """Refuse a share of outliers that scikit-learn's detectors would refuse."""
    if not (0 < float(share) <= 0.5 if isinstance(share, Real) else share == "auto"):
        raise ValueError(
            f"{option('contamination')} must be 'auto', or above 0 and at most 0.5; got {share!r}."
        )


def _when_novelty(wanted: bool, method: str) -> Callable[[Any], bool]:
    def check(estimator: Any) -> bool:
        if bool(estimator.novelty) != wanted:
            use = "new rows" if wanted else "the fitted rows"
            raise AttributeError(
                f"{method} is not available when novelty={not wanted}. Use novelty={wanted} to "
                f"judge {use}."
            )
        return True

    return check


def _k_distances(index: FrozenIndex, distances: Floats, ids: Ids) -> Floats:
    """Give each row's distance to its k-th neighbour, given its k nearest other rows.

    A row with k duplicates would be infinitely dense. It takes the k-th distance that is above 0
    instead, which puts it on the scale of its surroundings.
    """
    k = distances.shape[1]
    k_distances = distances[:, -1].copy()
    (duplicated,) = np.nonzero(k_distances == 0)
    if not len(duplicated):
        return k_distances
    # A duplicate set is named by its lowest id: either the row's own, or its first neighbour's.
    firsts, set_numbers = np.unique(np.minimum(ids[duplicated, 0], duplicated), return_inverse=True)
    rows = index.rows()[firsts]
    sizes = np.empty(len(firsts), np.int64)
    for found in index.neighborhoods(rows, 1):
        sizes[found.queries] = np.where(found.distances == 0, found.sizes, 0).sum(axis=1)
    by_set = np.empty(len(firsts))
    for size in np.unique(sizes).tolist():
        (some,) = np.nonzero(sizes == size)
        rank = min(size + k, index.n_rows)
        for block in blocks(len(some), max(1, BATCH_RESULTS // rank)):
            by_set[some[block]] = index.nearest(rows[some[block]], rank)[0][:, -1]
    k_distances[duplicated] = by_set[set_numbers]
    return k_distances


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class LocalOutlierFactor(OutlierMixin, KNeighborsMixin):
    """Find the rows that lie in a region of lower density than their neighbours do.

    Parameters
    ----------
    n_neighbors : int, default=20
        The size of a neighbourhood; at most one less than the number of rows.
    $metric
    $search
    contamination : "auto" or float, default="auto"
        The share of the fitted rows to call outliers, up to 0.5; ``"auto"`` is a factor above 1.5.
    novelty : bool, default=False
        Whether to judge new rows, with `predict`, rather than the fitted ones, with `fit_predict`.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_rows,)
        Near -1 for an ordinary fitted row, and far below for an outlier.
    offset_ : float
        Scores below this mark outliers.
    n_neighbors_ : int
        The size of a neighbourhood in use.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.LocalOutlierFactor(2).fit_predict([[0], [1], [2], [3], [40]])
    array([ 1,  1,  1,  1, -1])
    """

    n_neighbors: int = field(default=20, kw_only=False)
    contamination: float | str = "auto"
    novelty: bool = False

    def _check_parameters(self) -> None:
        super()._check_parameters()
        require_distance(self.metric, "A density")
        check_contamination(self.contamination)

    def _fitted_attributes(self, training_set: TrainingSet) -> dict[str, Any]:
        index = training_set.index
        n_rows = index.n_rows
        if self.n_neighbors > n_rows:
            message = (
                f"n_neighbors ({self.n_neighbors}) is more than the {n_rows} rows; n_neighbors "
                "will be set to (n_samples - 1)."
            )
            warnings.warn(message, stacklevel=4)
        k = max(1, min(self.n_neighbors, n_rows - 1))
        k = checked_k(k, training_set, n_rows, leaves_one_out=True)
        rows = index.rows()
        distances, ids = index.nearest_others(rows, index.ids(), k)
        k_distances = _k_distances(index, distances, ids)
        reachability = _mean_reachability(distances, ids, k_distances)
        scores = _scores(reachability, reachability[ids], rows.dtype)
        offset = _AUTO_OFFSET
        if self.contamination != "auto":
            offset = float(np.percentile(scores, 100 * float(self.contamination)))
        return super()._fitted_attributes(training_set) | {
            "n_neighbors_": k,
            "negative_outlier_factor_": scores,
            "offset_": offset,
            "_k_distances": k_distances,
            "_mean_reachability": reachability,
        }

    def fit(self, X: RowsLike, y: TargetsLike = None) -> Self:
        """Learn rows, and score each against its neighbours.

        Parameters
        ----------
        $rows
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1).fit([[0], [1], [5]]).negative_outlier_factor_
        array([-1., -1., -4.])
        """
        return self._fit(X)

    @available_if(_when_novelty(False, "fit_predict"))
    def fit_predict(self, X: RowsLike, y: TargetsLike = None) -> NDArray[np.int64]:
        """Learn rows, and give -1 for each outlier and 1 for the others. Needs ``novelty=False``.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1).fit_predict([[0], [1], [5]])
        array([ 1,  1, -1])
        """
        return self.fit(X)._predict()

    def _predict(self, X: RowsLike = None) -> NDArray[np.int64]:
        self._fitted()
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    @available_if(_when_novelty(True, "predict"))
    def predict(self, X: RowsLike = None) -> NDArray[np.int64]:
        """Give -1 for each new row that is an outlier and 1 for the others. Needs ``novelty=True``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), optional
            The new rows; by default, the fitted ones are judged.

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).predict([[0.5], [9]])
        array([ 1, -1])
        """
        return self._predict(X)

    @available_if(_when_novelty(True, "decision_function"))
    def decision_function(self, X: RowsLike) -> Floats:
        """Give `score_samples` minus `offset_`: negative for outliers. Needs ``novelty=True``.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).decision_function([[0.5], [9]])
        array([ 0.5, -6.5])
        """
        scores: Floats = self.score_samples(X)
        return scores - float(self.offset_)

    @available_if(_when_novelty(True, "score_samples"))
    def score_samples(self, X: RowsLike) -> Floats:
        """Give minus the outlier factor of each new row. Needs ``novelty=True``.

        Parameters
        ----------
        $queries

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).score_samples([[0.5], [9]])
        array([-1., -8.])
        """
        training_set = self._fitted()
        queries, _ = self._validate_queries(training_set, X)
        k = checked_k(self.n_neighbors_, training_set, queries.shape[0], leaves_one_out=False)
        distances, ids = training_set.index.nearest(queries, k)
        reachability = _mean_reachability(distances, ids, self._k_distances)
        return _scores(reachability, self._mean_reachability[ids], queries.dtype)


def _mean_reachability(distances: Floats, ids: Ids, k_distances: Floats) -> Floats:
    """Give the mean reachability distance, whose inverse is the local density."""
    reachability = np.minimum(np.maximum(distances, k_distances[ids]), _FURTHEST)
    return np.asarray(reachability.mean(axis=1))


def _scores(own: Floats, of_neighbors: Floats, dtype: Any) -> Floats:
    """Give minus the outlier factor: the mean ratio of the neighbours' densities to a row's own.

    `own` and `of_neighbors` are mean reachability distances, the inverses of the densities.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(own[:, None] == of_neighbors, 1.0, own[:, None] / of_neighbors)
    dtype = np.float32 if dtype == np.float32 else np.float64
    return np.asarray(-np.minimum(ratios, np.finfo(np.float32).max / 2).mean(axis=1), dtype)
