"""The local outlier factor (Breunig, Kriegel, Ng and Sander, 2000)."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.estimators.base import documented
from nearkin.estimators.neighbors_mixins import KNeighborsMixin, checked_k, nearest_others
from nearkin.index.queries import nearest
from nearkin.index.ties import nearest_neighborhoods
from nearkin.metrics.base import MAX_FLOAT
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored

_AUTO_OFFSET = -1.5
_FURTHEST = MAX_FLOAT**0.5  # Stands for an infinite distance, so that ratios stay numbers.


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


def _radii(memory: TrainingSet, distances: Floats, ids: NDArray[np.int64]) -> Floats:
    """Give each row's distance to its k-th neighbour, with identical rows counted as one place.

    A row with k copies would otherwise be infinitely dense. It takes the k-th distance that is
    above 0 instead, which puts it on the scale of its surroundings.
    """
    radii, k = distances[:, -1].copy(), distances.shape[1]
    (crowded,) = np.nonzero(radii == 0)
    if not len(crowded):
        return radii
    # Copies all list the lowest of them first, or are that one.
    firsts, kinds = np.unique(np.minimum(ids[crowded, 0], crowded), return_inverse=True)
    rows, snapshot = memory.snapshot.rows()[firsts], memory.snapshot
    n_copies, found = np.empty(len(firsts), np.int64), np.empty(len(firsts))
    for copies in nearest_neighborhoods(snapshot, rows, 1, find_next=False):
        n_copies[copies.queries] = (copies.sizes * (copies.distances == 0)).sum(axis=1)
    for count in np.unique(n_copies).tolist():
        (some,) = np.nonzero(n_copies == count)
        place = min(count + k, snapshot.n_rows)
        for batch in blocks(len(some), max(1, BATCH_RESULTS // place)):
            found[some[batch]] = nearest(snapshot, rows[some[batch]], place)[0][:, -1]
    radii[crowded] = found[kinds]
    return radii


@stored
@documented()
class LocalOutlierFactor(OutlierMixin, KNeighborsMixin):
    """Find the rows that lie in a thinner region than their neighbours do.

    Parameters
    ----------
    n_neighbors : int, default=20
        The size of a neighbourhood; at most one less than the number of rows.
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

    contamination: float | str
    novelty: bool

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())

    def _check_parameters(self) -> None:
        super()._check_parameters()
        share = self.contamination
        if not (0 < float(share) <= 0.5 if isinstance(share, Real) else share == "auto"):
            raise ValueError(
                f"contamination must be 'auto', or above 0 and at most 0.5; got {share!r}."
            )

    def _attributes(self, memory: TrainingSet) -> dict[str, Any]:
        n_rows = len(memory.index)
        if self.n_neighbors > n_rows:
            message = (
                f"n_neighbors ({self.n_neighbors}) is more than the {n_rows} rows; n_neighbors "
                "will be set to (n_samples - 1)."
            )
            warnings.warn(message, stacklevel=4)
        k = checked_k(
            max(1, min(self.n_neighbors, n_rows - 1)), memory, n_rows, leaves_one_out=True
        )
        rows = memory.snapshot.rows()
        distances, ids = nearest_others(memory.voters, rows, memory.index.ids, k)
        radii = _radii(memory, distances, ids)
        spreads = _spreads(distances, ids, radii)
        scores = _scores(spreads, spreads[ids], rows.dtype)
        offset = (
            _AUTO_OFFSET
            if self.contamination == "auto"
            else float(np.percentile(scores, 100 * float(self.contamination)))
        )
        fitted = {"n_neighbors_": k, "negative_outlier_factor_": scores, "offset_": offset}
        return {**super()._attributes(memory), **fitted, "_radii": radii, "_spreads": spreads}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn rows, and score each against its neighbours.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied.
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
    def fit_predict(self, X: Any, y: Any = None) -> NDArray[np.int64]:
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

    def _predict(self, X: Any = None) -> NDArray[np.int64]:
        self._fitted()
        scores = self.negative_outlier_factor_ if X is None else self.score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    @available_if(_when_novelty(True, "predict"))
    def predict(self, X: Any = None) -> NDArray[np.int64]:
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
    def decision_function(self, X: Any) -> Floats:
        """Give `score_samples` less `offset_`: negative for outliers. Needs ``novelty=True``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The new rows.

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
    def score_samples(self, X: Any) -> Floats:
        """Give minus the outlier factor of each new row. Needs ``novelty=True``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The new rows.

        Returns
        -------
        ndarray of shape (n_queries,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.LocalOutlierFactor(1, novelty=True).fit([[0], [1]]).score_samples([[0.5], [9]])
        array([-1., -8.])
        """
        memory = self._fitted()
        queries, _ = self._queries(memory, X)
        distances, ids = nearest(
            memory.snapshot, queries, checked_k(self.n_neighbors_, memory, queries.shape[0], False)
        )
        return _scores(_spreads(distances, ids, self._radii), self._spreads[ids], queries.dtype)


def _spreads(distances: Floats, ids: NDArray[np.int64], radii: Floats) -> Floats:
    """Give the mean reachability distance, whose inverse is the local density."""
    return np.asarray(np.minimum(np.maximum(distances, radii[ids]), _FURTHEST).mean(axis=1))


def _scores(spreads: Floats, neighbours_spreads: Floats, dtype: Any) -> Floats:
    """Give minus the mean ratio of the neighbours' densities to a row's own."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(
            spreads[:, None] == neighbours_spreads, 1.0, spreads[:, None] / neighbours_spreads
        )
    dtype = np.float32 if dtype == np.float32 else np.float64
    return np.asarray(-np.minimum(ratios, np.finfo(np.float32).max / 2).mean(axis=1), dtype)
