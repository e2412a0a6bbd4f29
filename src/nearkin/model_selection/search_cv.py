"""Estimators that choose k, weights, metric and aggregate with one search for each split."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneOut
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import RowsLike, check_count
from nearkin._utils.progress import as_job
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.estimators.neighbors.predictors import NeighborsPredictor
from nearkin.estimators.neighbors.regressors import KNeighborsRegressor
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.estimators.protocols import TrainingData, training_data_of
from nearkin.estimators.trees import BinaryTree
from nearkin.explain.explanation import Explanations
from nearkin.metrics import allows_nan, is_distance
from nearkin.model_selection.grid_scores import (
    FitData,
    make_cv_results,
    named_scorings,
    score_grid,
    score_split,
)
from nearkin.model_selection.splits.cv_splits import (
    Split,
    TimeSplit,
    fit_and_test_rows,
    make_splits,
    split_column_names,
)
from nearkin.predict.predict import PredictParams
from nearkin.predict.targets import as_sample_weight
from nearkin.storage.objects import stored
from nearkin.tables.containers import count_rows, without_columns

# The searched parameters, in the order in which `GridSearchCV` combines them.
_SEARCHED = ("aggregate", "metric", "metric_params", "n_neighbors", "weights")
_DEFAULT_KS = tuple(range(1, 31))

_PARAMETERS = """n_neighbors : sequence of int, default=1 to 30
        A k that is more than a split's training rows scores NaN.
    weights : sequence, default=("uniform", "distance")
    metric : sequence, default=("minkowski",)
    aggregate : sequence
        Each of the four takes one value too. The values are those of the estimator without CV.
    metric_params : dict or list of dict, optional
        The metric's other parameters. Each dict of a list is tried, such as
        ``[{"window": 0.05}, {"window": 0.1}]`` for ``"dtw"``.
    cv : int, float, splitter or list of splits, optional
        A number of folds, a share of the rows to hold out, `TimeSplit` or any of scikit-learn's
        splitters. By default each row is left out in turn, and all are scored together.
    scoring : str, callable, list or dict, optional
        As in `GridSearchCV`; by default, the estimator's `score`.
    refit : bool or str, default=True
        Whether to fit the best parameters on all rows, or which of several scorings decides."""

_ATTRIBUTES = """best_params_ : dict
    best_score_ : float
        The highest of many scores, and so optimistic: `evaluate` gives an honest one.
    best_index_, best_estimator_, cv_results_, n_splits_
        As in `GridSearchCV`.
    test_score_ : float
        With a `TimeSplit`: the best parameters' score on the newest rows, fitted on the others."""


def _as_list(values: Any, name: str) -> list[Any]:
    """Give the values to try for one parameter, which may be given as a single value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    listed = list(values.tolist() if isinstance(values, np.ndarray) else values)
    if not listed:
        raise ValueError(f"{name} is empty; give at least one value to try.")
    return listed


def _best_candidate(results: dict[str, Any], key: str, n_rows: int) -> tuple[int, float]:
    """Give the position and the mean score of the first candidate with the best rank."""
    best = int(results[f"rank_test_{key}"].argmin())
    score = float(results[f"mean_test_{key}"][best])
    if np.isnan(score):
        raise ValueError(
            f"No combination has a score, with n_samples={n_rows}: each split needs "
            f"{results['param_n_neighbors'].min()} rows to train on, and enough held-out rows for "
            "the scoring."
        )
    return best, score


@dataclass(kw_only=True, eq=False, repr=False)
class GridBase(SearchParams, BaseEstimator):
    """A `KNeighbors*` estimator that is fitted with the best of a grid of parameters.

    Only `fit` changes it, and must not run beside another call.
    """

    _ESTIMATOR: ClassVar[type[NeighborsPredictor]]

    n_neighbors: Any = field(default=_DEFAULT_KS, kw_only=False)
    weights: Any = ("uniform", "distance")
    metric: Any = ("minkowski",)
    aggregate: Any
    cv: Any = None
    scoring: Any = None
    refit: bool | str = True
    p: float | None = 2
    metric_params: Any = None
    ridge: float = 0.3

    def _make_estimator(self, **overrides: Any) -> NeighborsPredictor:
        """Make an unfitted `KNeighbors*` estimator, with the parameters that are not searched."""
        fixed = self.get_params(deep=False).keys() - {*_SEARCHED, "cv", "scoring", "refit"}
        fixed.add("metric_params")  # If it is a list, any model that is fitted overrides it.
        return self._ESTIMATOR(**{name: getattr(self, name) for name in fixed} | overrides)

    def _checked_grid(self) -> tuple[dict[str, list[Any]], list[PredictParams]]:
        """Give the values of each searched parameter, and their combinations under one metric."""
        is_listed = isinstance(self.metric_params, list | tuple)
        names = [name for name in _SEARCHED if name != "metric_params" or is_listed]
        grid = {name: _as_list(getattr(self, name), name) for name in names}
        grid["n_neighbors"] = [check_count(k, "n_neighbors") for k in grid["n_neighbors"]]
        all_params = []
        # A similarity allows fewer weightings than a distance, so check against one, if any.
        metric = min(grid["metric"], key=is_distance)
        for aggregate in grid["aggregate"]:
            models = [
                self._make_estimator(aggregate=aggregate, weights=one, metric=metric)
                for one in grid["weights"]
            ]
            by_weights = [model._checked_predict_params() for model in models]
            for k, params in product(grid["n_neighbors"], by_weights):
                all_params.append(params._replace(n_neighbors=k))
        return grid, all_params

    def _refit_key(self, scorings: dict[str, Any]) -> str:
        """Give the key of the scoring that picks the best candidate."""
        key = self.refit if isinstance(self.refit, str) else next(iter(scorings), "")
        if key not in scorings or callable(self.refit):
            raise ValueError(
                f"refit must be True, False or one of {list(scorings)}; got {self.refit!r}."
            )
        return key

    @as_job("Choosing k")
    def fit(
        self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Score every combination, and fit the best on all the rows.

        Parameters
        ----------
        X, y, sample_weight
            As for the estimator without CV. Sample weights count in the scores too.
        groups : array-like of shape (n_rows,) or str, optional
            Rows of one group are held out together, in 5 folds unless `cv` says otherwise. A
            column that is named here, or by a `TimeSplit`, is left out of the distance.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[0], [1], [2], [3]], [0, 1, 2, 3]
        >>> nk.KNeighborsRegressorCV([1, 2]).fit(X, y, groups=[0, 1, 0, 1]).n_splits_
        2
        """
        if isinstance(X, BinaryTree):
            raise TypeError(
                f"{type(self).__name__} searches each split under its own metrics, so it cannot "
                "use a tree. Pass tree.data as X, and the tree's metric as metric=."
            )
        grid, all_params = self._checked_grid()
        scorings = named_scorings(self.scoring, is_classifier(self))
        refit_key = self._refit_key(scorings)
        table = X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)
        split_columns = split_column_names(self.cv, groups)
        X = without_columns(table, split_columns)

        models = [
            self._make_estimator(metric=metric, metric_params=parameters)
            for metric in grid["metric"]
            for parameters in grid.get("metric_params", [self.metric_params])
        ]
        leaves_one_out = isinstance(self.cv, LeaveOneOut | None) and groups is None
        if not leaves_one_out:
            self._check_all_rows(models[0], X, y, sample_weight)
        y = models[0]._validate_y(y, count_rows(X))
        if sample_weight is not None:
            sample_weight = as_sample_weight(sample_weight, len(y))
        data = FitData(X, y, sample_weight)
        splits: Sequence[Split | None] = [None]
        if not leaves_one_out:
            splits = make_splits(self.cv, table, y, groups, is_classifier(self))

        scores = score_grid(models, all_params, len(grid["aggregate"]), scorings, data, splits)
        candidates = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        results = make_cv_results(candidates, scores)
        best_index, best_score = _best_candidate(results, refit_key, len(y))
        best_params = candidates[best_index]
        attributes = {
            "cv_results_": results,
            "best_index_": best_index,
            "best_params_": best_params,
            "best_score_": best_score,
            "n_splits_": len(splits),
            "_split_columns": split_columns,
        }

        best = self._make_estimator(**best_params)
        if isinstance(self.cv, TimeSplit) and self.cv.test:
            split = fit_and_test_rows(self.cv, table, groups)
            test_scores = score_split(best, [best._checked_predict_params()], scorings, data, split)
            attributes["test_score_"] = float(test_scores[refit_key][0])
        if self.refit and leaves_one_out and len(models) == 1:  # It is fitted on all rows already.
            attributes["best_estimator_"] = models[0].set_params(**best_params)
        elif self.refit:
            attributes["best_estimator_"] = best.fit(*data)
        return self._replace_fitted_attributes(attributes)

    def _check_all_rows(
        self, model: NeighborsPredictor, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> None:
        """Fit cheaply, so that a bad cell is reported by its row in X and not its row in a fold."""
        cheapest = SearchParams(algorithm="brute", n_jobs=self.n_jobs)
        copy(model).set_params(**vars(cheapest)).fit(X, y, sample_weight)

    def _replace_fitted_attributes(self, attributes: dict[str, Any]) -> Self:
        for stale in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, stale)
        for name, value in attributes.items():
            setattr(self, name, value)
        return self

    def _without_split_columns(self, X: RowsLike) -> Any:
        return without_columns(X, self._split_columns)

    def _best(self) -> NeighborsPredictor:
        check_is_fitted(
            self, "best_estimator_", msg="This %(name)s is not fitted, or has refit=False."
        )
        return self.best_estimator_

    def explain(self, X: RowsLike, output: int = 0) -> Explanations:
        """Explain the predictions of `best_estimator_`."""
        return self._best().explain(self._without_split_columns(X), output)

    def far_out(self, X: RowsLike) -> NDArray[np.bool_]:
        """Tell which rows are far out for `best_estimator_`."""
        return self._best().far_out(self._without_split_columns(X))

    def _training_data(self) -> TrainingData:
        return training_data_of(self._best())

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self._best().n_features_in_

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The names of the columns, if they had names."""
        return self._best().feature_names_in_

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Predict with `best_estimator_`."""
        return self._best().predict(self._without_split_columns(X))

    def score(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score `best_estimator_` by the `scoring` that chose it."""
        best = self._best()
        X = self._without_split_columns(X)
        if self.scoring is None:
            return best.score(X, y, sample_weight)
        scorings = named_scorings(self.scoring, is_classifier(self))
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return check_scoring(best, scorings[self._refit_key(scorings)])(best, X, y, **options)

    def kneighbors(
        self, X: RowsLike = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find neighbours with `best_estimator_`."""
        return self._best().kneighbors(self._without_split_columns(X), n_neighbors, return_distance)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        metrics = _as_list(self.metric, "metric")
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = all(map(allows_nan, metrics))
        tags.input_tags.pairwise = tags.input_tags.positive_only = metrics == ["precomputed"]
        return tags


@stored
@documented(grid=_PARAMETERS, fitted=_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsClassifierCV(ClassifierMixin, GridBase):
    """A `KNeighborsClassifier` that picks its parameters by cross-validation.

    One search for each metric and split scores every combination, exactly as refitting would.

    Parameters
    ----------
    $grid
    p, class_weight, tie_break, ridge
        As in `KNeighborsClassifier`.
    $search

    Attributes
    ----------
    $fitted

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> model = nk.KNeighborsClassifierCV().fit(*load_iris(return_X_y=True))
    >>> model.best_params_["n_neighbors"], round(model.best_score_, 2)
    (19, 0.98)
    """

    _ESTIMATOR = KNeighborsClassifier
    score = GridBase.score

    aggregate: Any = ("vote",)
    class_weight: Any = None
    tie_break: str = "first"

    predict_or_abstain = predict_or_abstain

    @property
    def classes_(self) -> Any:
        """The sorted labels."""
        return self._best().classes_

    def predict_proba(self, X: RowsLike) -> Any:
        """Give the class probabilities of `best_estimator_`."""
        return self._best().predict_proba(self._without_split_columns(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@stored
@documented(grid=_PARAMETERS, fitted=_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsRegressorCV(RegressorMixin, GridBase):
    """A `KNeighborsRegressor` that picks its parameters by cross-validation.

    One search for each metric and split scores every combination, exactly as refitting would.

    Parameters
    ----------
    $grid
    p, ridge
        As in `KNeighborsRegressor`.
    $search

    Attributes
    ----------
    $fitted

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y = [[x * x] for x in range(20)], [2 * x * x for x in range(20)]
    >>> model = nk.KNeighborsRegressorCV(aggregate=["mean", "linear"]).fit(X, y)
    >>> model.best_params_["aggregate"]
    'linear'
    """

    _ESTIMATOR = KNeighborsRegressor
    score = GridBase.score

    aggregate: Any = ("mean",)
