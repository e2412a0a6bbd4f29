"""`NearestNeighbors`: the estimator that finds neighbours, and has no targets."""

from dataclasses import dataclass
from typing import Self

from numpy.typing import ArrayLike

from nearkin._utils.arrays import RowsLike, TargetsLike
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import check_optional_count, edit_lock, if_rows_can_be_added
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored


@stored
@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Find nearest rows, behind scikit-learn's interface.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default for `kneighbors`.
    radius : float, default=1.0
        The default for `radius_neighbors`.
    $metric
    $search
    $window

    Attributes
    ----------
    n_samples_fit_, n_features_in_, feature_names_in_, effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]]).kneighbors([[4]])
    (array([[1., 3.]]), array([[2, 1]]))
    """

    n_neighbors: int = 5
    radius: float = 1.0
    window: int | None = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_optional_count(self.window, "window")

    def _in_window(self, training_set: TrainingSet) -> TrainingSet:
        return training_set.newest(self.window)

    def fit(self, X: RowsLike, y: TargetsLike = None) -> Self:
        """Learn rows, forgetting any earlier ones.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied. A `KDTree` or `BallTree` gives its rows and its metric.
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors().fit([[0], [1]]).n_samples_fit_
        2
        """
        return self._fit(X, finish=self._in_window)

    @if_rows_can_be_added
    def partial_fit(self, X: RowsLike, y: TargetsLike = None) -> Self:
        """Learn more rows, which get the next ids.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors(window=2).fit([[0], [1]]).partial_fit([[2]]).ids_
        array([1, 2])
        """
        with edit_lock(self):
            return self._partial_fit(X, None, None, self._in_window)

    def forget(self, ids: ArrayLike) -> Self:
        """Drop fitted rows. The other rows keep their ids.

        Parameters
        ----------
        ids : int or array-like of int
            As `kneighbors` reports them: rows are numbered from 0 in the order they were learned.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.NearestNeighbors().fit([[0], [1], [2]]).forget([0]).ids_
        array([1, 2])
        """
        return self._forget(ids)
