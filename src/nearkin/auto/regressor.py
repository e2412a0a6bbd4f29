"""The Auto regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats, TableLike, TargetsLike
from nearkin._utils.progress import as_job
from nearkin.auto.base import AUTO_ATTRIBUTES, AUTO_PARAMETERS, AutoBase
from nearkin.auto.ensemble import TargetScaler
from nearkin.auto.output import Output
from nearkin.auto.tuning.tuner import TuningTargets
from nearkin.auto.uncertainty.conformal import check_coverage
from nearkin.auto.wild_targets import wild_factors, with_wild_targets
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.regressors import KNeighborsRegressor
from nearkin.predict.predict import REGRESSOR_AGGREGATES
from nearkin.predict.targets import as_number_targets, single_output
from nearkin.storage.objects import stored
from nearkin.tables.schema import Schema
from nearkin.tables.table import FeatureRows


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoRegressor(RegressorMixin, AutoBase):
    """Predict a number for the rows of a raw table, with learned column weights.

    Several targets are each tuned for on their own, and the attributes then describe the first.

    Parameters
    ----------
    $auto

    Attributes
    ----------
    estimators_ : list of AutoRegressor
        For each target, the model of that target alone.
    $fitted

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[size, town] for size in range(40, 100, 2) for town in ("Ayr", "Bath")]
    >>> y = [size * (3 if town == "Bath" else 2) for size, town in X]
    >>> nk.AutoRegressor().fit(X, y).predict([[61, "Bath"]]).round()
    array([183.])
    """

    _AGGREGATES = REGRESSOR_AGGREGATES

    def _member_model(self, **params: Any) -> KNeighborsRegressor:
        return KNeighborsRegressor(**params, n_jobs=self.n_jobs)

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
        targets = as_number_targets(y, n_rows, "AutoRegressor")
        return single_output(targets) if targets.shape[1:] == (1,) else targets

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        scaler = TargetScaler.of(y[sample_weight > 0])
        return TuningTargets(scaler.bounded_scores(y), sample_weight, n_classes=0, scaler=scaler)

    def _tune_output(
        self,
        rows: FeatureRows,
        y: NDArray[Any],
        sample_weight: Floats,
        groups: Any,
        time: Any,
        finds_cases: bool,
        fit_params: dict[str, Any],
    ) -> Output:
        factors = wild_factors(y, sample_weight, lambda: Schema.of(rows, self.kinds).encode(rows))
        tuned = sample_weight.copy()
        tuned[list(factors)] = 0.0
        output = super()._tune_output(rows, y, tuned, groups, time, finds_cases, fit_params)
        return with_wild_targets(output, sample_weight, factors)

    @property
    def estimators_(self) -> list[Self]:
        """For each target, the model of that target alone."""
        return [self._with_outputs([output]) for output in self._fitted()]

    def _values_and_quantiles(self, X: TableLike, levels: list[float], allow: Any) -> Floats:
        """Give each prediction and then its quantiles, along the last axis."""
        by_output = []
        for output in self._fitted():
            n_rows, parts = self._parts(output, X, allow)
            by_output.append(np.empty((n_rows, 1 + len(levels))))
            for positions, fitted, queries in parts:
                by_output[-1][positions] = fitted.values_and_quantiles(queries, levels)
        return by_output[0] if len(by_output) == 1 else np.stack(by_output, axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def partial_fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn more rows without tuning again; the first call is a `fit`.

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
        >>> nk.AutoRegressor().fit([[0], [1], [2]], [5, 6, 7]).partial_fit([[3]], [8]).ids_
        array([0, 1, 2, 3])
        """
        return self._partial_fit(X, y, sample_weight)

    @as_job("Predicting")
    def predict(self, X: TableLike, *, allow: Any = None) -> Floats:
        """Give a weighted sum of the neighbours' targets, kept within any clear bound, such as 0.

        Parameters
        ----------
        X : data frame, Arrow table, record, list of records, array-like, sparse matrix or None
            Columns are matched by name where they have names, and read as they were in `fit`. A
            record is one row, as a dict or a pandas Series. None stands for the learned rows, each
            of which is answered from the others.
        allow : array-like or sparse matrix, optional
            The only learned rows to answer from: their ids, a mask with an entry for each id, or a
            boolean matrix with such a mask for each query.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoRegressor().fit([["red"], ["blue"]] * 5, [1, 2] * 5).predict([["blue"]])
        array([2.])
        """
        return self._values_and_quantiles(X, [], allow)[..., 0]

    @as_job("Predicting")
    def predict_quantiles(self, X: TableLike, quantiles: ArrayLike, *, allow: Any = None) -> Floats:
        """Give the values that the true one stays below, for the given shares of such rows.

        A higher level never gives a lower value. Those of 0.05 and 0.95 are the bounds of the
        90% interval.

        Parameters
        ----------
        X, allow
            As in `predict`.
        quantiles : array-like of shape (n_quantiles,)
            Levels between 0 and 1, in any order.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles) or (n_rows, n_targets, n_quantiles)

        Examples
        --------
        >>> import numpy as np
        >>> import nearkin as nk
        >>> rng = np.random.default_rng(0)
        >>> model = nk.AutoRegressor().fit(rng.random((1000, 1)), rng.exponential(size=1000))
        >>> low, median, high = model.predict_quantiles([[0.5]], [0.1, 0.5, 0.9])[0]
        >>> bool(0 <= low < median and median - low < high - median)
        True
        """
        return self._values_and_quantiles(X, _checked_levels(quantiles), allow)[..., 1:]

    def predict_interval(self, X: TableLike, coverage: float = 0.9, *, allow: Any = None) -> Floats:
        """Give bounds that hold the true value, for about `coverage` of such rows.

        The true value lies below them about as often as above. They are wider where the
        neighbours' targets vary more, and the further a row lies beyond the last learned time. They
        never cross a bound that the targets clearly have. If too few rows were fitted to vouch for
        the coverage, they reach that bound, or infinity.

        Parameters
        ----------
        X, allow
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds on average over the rows of each of `cases_`.

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bound.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([["red"], ["blue"]] * 20, [0, 7, 2, 9] * 10)
        >>> low, high = model.predict_interval([["blue"]])[0]
        >>> bool(6 < low <= 7 and 9 <= high < 10)
        True
        """
        return predict_with_interval(self, X, coverage, allow)[..., 1:]


def _checked_levels(quantiles: ArrayLike) -> list[float]:
    levels = np.asarray(quantiles)
    if levels.ndim != 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            "quantiles must be a list of shares between 0 and 1, such as [0.1, 0.5, 0.9]; "
            f"got {quantiles!r}."
        )
    return levels.tolist()


@as_job("Predicting")
def predict_with_interval(
    model: AutoRegressor, X: TableLike, coverage: float, allow: Any = None
) -> Floats:
    """Give three columns from one search: the prediction, the lower bound and the upper bound."""
    tail = (1 - check_coverage(coverage)) / 2
    return model._values_and_quantiles(X, [tail, 1 - tail], allow)
