"""The regressors that average the k nearest rows, or those within a radius."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin

from nearkin._utils.arrays import Floats, RowsLike, TargetsLike
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import if_rows_can_be_added
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.estimators.neighbors.predictors import NeighborsPredictor, checked_radius
from nearkin.predict.predict import (
    REGRESSOR_AGGREGATES,
    PredictParams,
    check_predict_params,
)
from nearkin.predict.targets import as_number_targets
from nearkin.storage.objects import stored

_AGGREGATE_PARAMETER = """aggregate : {"mean", "median", "mode", "linear"}, default="mean"
        The weighted average to take. A median that falls between two targets is their middle, and
        of several modes the lowest is taken. ``"linear"`` fits a plane to the neighbours.
    $ridge"""


@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class NeighborsRegressor(RegressorMixin, NeighborsPredictor):
    """An average of the k nearest rows' targets, or of those within a radius."""

    aggregate: str = "mean"

    def _check_predict_params(self) -> None:
        check_predict_params(self.weights, self.aggregate, REGRESSOR_AGGREGATES)

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
        return as_number_targets(y, n_rows, type(self).__name__)

    def fit(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn rows and their targets, forgetting any earlier ones.

        Parameters
        ----------
        $rows
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The targets.
        sample_weight : array-like of shape (n_rows,), optional
            Multiplies each row's weight in an average. A row of weight 0 is no neighbour.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsRegressor(2).fit([[0], [1]], [0, 8], sample_weight=[3, 1]).predict([[0]])
        array([2.])
        """
        return self._fit(X, y, sample_weight, self._finish_fit)

    @if_rows_can_be_added
    def partial_fit(
        self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn more rows, which get the next ids.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsRegressor(2, window=2).partial_fit([[0], [1]], [100, 2])
        >>> model.partial_fit([[2]], [4]).predict([[0]])
        array([3.])
        """
        return self._learn(X, y, sample_weight)

    def predict(self, X: RowsLike) -> Floats:
        """Give the weighted average of the neighbours' targets.

        Parameters
        ----------
        $queries_or_none

        Returns
        -------
        ndarray of float64, of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsRegressor(3, aggregate="median")
        >>> model.fit([[0], [1], [2]], [1, 2, 90]).predict([[1]])
        array([2.])
        """
        if (value := self._predict_one_row(X)) is not None:
            return value
        training_set = self._fitted()
        (values,) = self._predict_batch(training_set, X)
        if self._predict_params().radius is not None and np.isnan(values).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.",
                stacklevel=2,
            )
        return training_set.as_y(values)


@stored
@documented(aggregate=_AGGREGATE_PARAMETER)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsRegressor(NeighborsRegressor, KNeighborsMixin):
    """Predict a number from the k nearest rows.

    $ties

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbours, k.
    $weights
    $metric
    $search
    $aggregate
    $window

    Attributes
    ----------
    n_samples_fit_, n_features_in_, feature_names_in_, effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 10, 20, 30]).predict([[2.4]])
    array([25.])
    """

    n_neighbors: int = field(default=5, kw_only=False)

    def _predict_params(self) -> PredictParams:
        return PredictParams(self.n_neighbors, self.weights, self.aggregate, self.ridge)


@stored
@documented(aggregate=_AGGREGATE_PARAMETER)
@dataclass(kw_only=True, eq=False, repr=False)
class RadiusNeighborsRegressor(NeighborsRegressor, RadiusNeighborsMixin):
    """Predict a number from the rows within a radius, or NaN, with a warning, if there are none.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at this distance or less count. It is also the bandwidth of smooth weights.
    $weights
    $metric
    $search
    $aggregate
    $window

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.RadiusNeighborsRegressor(1).fit([[0], [1], [2], [3]], [0, 10, 20, 60]).predict([[2]])
    array([30.])
    """

    radius: float = field(default=1.0, kw_only=False)

    def _predict_params(self) -> PredictParams:
        radius = checked_radius(self.radius, self.metric)
        return PredictParams(0, self.weights, self.aggregate, self.ridge, radius=radius)
