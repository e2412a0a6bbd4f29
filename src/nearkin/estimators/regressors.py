"""The regressors."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin

from nearkin._utils.arrays import Floats
from nearkin.estimators.base import documented, if_rows_can_be_added
from nearkin.estimators.predictors import (
    RIDGE_PARAMETER,
    WEIGHTS_PARAMETER,
    Batch,
    NearestPredictor,
    Predictor,
    RadiusPredictor,
)
from nearkin.predict.averages import AGGREGATES
from nearkin.predict.targets import as_number_targets
from nearkin.predict.weights import Weights
from nearkin.storage.objects import stored

_AGGREGATE_PARAMETER = f"""aggregate : {{"mean", "median", "mode", "linear"}}, default="mean"
        The weighted average to take. A median that falls between two targets is their middle, and
        of several modes the lowest is taken. ``"linear"`` fits a plane to the neighbours.
    {RIDGE_PARAMETER}"""


class _Regressor(RegressorMixin, Predictor):
    _AGGREGATES = tuple(AGGREGATES)

    def _answers(self, batch: Batch, output: int) -> Floats:
        return AGGREGATES[self.aggregate](*batch.outputs[output])

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        return as_number_targets(y, n_rows, type(self).__name__)

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn rows and their targets, forgetting any earlier ones.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied.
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
        return self._fit(X, y, sample_weight, is_whole=True)

    @if_rows_can_be_added
    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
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
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Floats:
        """Give the weighted average of the neighbours' targets.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries; None predicts each fitted row from the others.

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
        if (streamed := self._streamed(X)) is not None:
            return streamed
        memory = self._fitted()
        answers = self._all_answers(memory, X)
        if isinstance(self, RadiusPredictor) and np.isnan(answers).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.",
                stacklevel=2,
            )
        return answers if memory.is_2d else answers[:, 0]


@stored
@documented(weights=WEIGHTS_PARAMETER, aggregate=_AGGREGATE_PARAMETER)
class KNeighborsRegressor(_Regressor, NearestPredictor):
    """Predict an amount from the k nearest rows.

    Rows that are equally far share their places' weight, those beyond the k-th included, so the
    order of the rows never decides a prediction.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of places, k.
    $weights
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

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        aggregate: str = "mean",
        ridge: float = 0.3,
        window: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())


@stored
@documented(weights=WEIGHTS_PARAMETER, aggregate=_AGGREGATE_PARAMETER)
class RadiusNeighborsRegressor(_Regressor, RadiusPredictor):
    """Predict an amount from the rows within a radius, or NaN, with a warning, if there are none.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at this distance or less count. It is also the width of a kernel.
    $weights
    $search
    $aggregate
    $window

    Examples
    --------
    >>> import nearkin as nk
    >>> nk.RadiusNeighborsRegressor(1).fit([[0], [1], [2], [3]], [0, 10, 20, 60]).predict([[2]])
    array([30.])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        aggregate: str = "mean",
        ridge: float = 0.3,
        window: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())
