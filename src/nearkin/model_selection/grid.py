"""Estimators that choose k, weights, metric and aggregate for the price of one search."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, product
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneOut
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats, Positions
from nearkin.algorithms.config import SearchParams
from nearkin.estimators.base import training_set_of
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.docstrings import documented
from nearkin.estimators.predictors import NeighborsPredictor
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.estimators.protocols import TrainingData, training_data_of
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.explain.explanation import Explanations
from nearkin.index.validation import check_count
from nearkin.metrics import allows_nan
from nearkin.model_selection.scores import named_scorings, score_all
from nearkin.model_selection.splits import Split, TimeSplit, make_splits
from nearkin.predict.predict import PredictParams
from nearkin.predict.targets import as_sample_weight
from nearkin.storage.objects import stored
from nearkin.tables.containers import count_rows, take_rows, without_columns

_AXES = ("aggregate", "metric", "n_neighbors", "weights")  # In `GridSearchCV`'s order.
_DEFAULT_KS = tuple(range(1, 31))

_PARAMETERS = """n_neighbors : sequence of int, default=1 to 30
        A k that is more than a split's training rows scores NaN.
    weights : sequence, default=("uniform", "distance")
    metric : sequence, default=("minkowski",)
    aggregate : sequence
        Each of the four takes one value too. The values are those of the plain estimator.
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


def _listed(values: Any, name: str) -> list[Any]:
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    listed = (
        list(values.tolist() if isinstance(values, np.ndarray) else values) if is_many else [values]
    )
    if not listed:
        raise ValueError(f"{name} is empty; give at least one value to try.")
    return listed


def _results(candidates: list[dict[str, Any]], scores: dict[str, Floats]) -> dict[str, Any]:
    results: dict[str, Any] = {
        f"param_{axis}": np.fromiter((one[axis] for one in candidates), object) for axis in _AXES
    }
    results["param_n_neighbors"] = results["param_n_neighbors"].astype(np.int64)
    results["params"] = candidates
    for key, by_split in scores.items():
        results |= {f"split{split}_test_{key}": row for split, row in enumerate(by_split)}
        means = by_split.mean(axis=0)
        results[f"mean_test_{key}"], results[f"std_test_{key}"] = means, by_split.std(axis=0)
        # Scores that differ by rounding alone are equal, and then the first is the best.
        rounded = np.array([float(f"{mean:.12g}") for mean in means])
        ranks = rankdata(np.where(np.isnan(means), np.inf, -rounded), "min")
        results[f"rank_test_{key}"] = ranks.astype(np.int32)
    return results


class _Data(NamedTuple):
    """The arguments of a fit."""

    X: Any
    y: NDArray[Any]
    sample_weight: Floats | None

    def take(self, rows: Positions, columns: Positions | None = None) -> "_Data":
        """Pick rows and, of precomputed distances, columns."""
        X, y, sample_weight = (take_rows(values, rows) for values in self)
        return _Data(X if columns is None else take_rows(X.T, columns).T, y, sample_weight)


def _score_split(
    model: NeighborsPredictor,
    all_params: list[PredictParams],
    scorings: dict[str, Any],
    data: _Data,
    split: Split | None,
) -> dict[str, Floats]:
    """Fit `model`, and score all the parameters on a split or on each row left out in turn."""
    train = test = data
    if split is not None:
        columns = split[0] if model.metric == "precomputed" else None
        train, test = (data.take(rows, columns) for rows in split)
    training_set = training_set_of(model.fit(*train))
    max_k = training_set.weighted_rows.n_rows - (1 if split is None else 0)
    is_possible = np.array([params.n_neighbors <= max_k for params in all_params])
    scores = {key: np.full(len(all_params), np.nan) for key in scorings}
    if is_possible.any():
        possible = list(compress(all_params, is_possible))
        search = model._shared_search(None if split is None else test.X, possible)
        for key, found in score_all(model, search, scorings, *test).items():
            scores[key][is_possible] = found
    return scores


def _score_grid(
    models: list[NeighborsPredictor],
    all_params: list[PredictParams],
    n_aggregates: int,
    scorings: dict[str, Any],
    data: _Data,
    splits: Sequence[Split | None],
) -> dict[str, Floats]:
    """Give each scoring's scores as (split, candidate); `models` has one for each metric."""
    shape = len(splits), n_aggregates, len(models), len(all_params) // n_aggregates
    scores = {key: np.empty(shape) for key in scorings}
    for (row, split), (column, model) in product(enumerate(splits), enumerate(models)):
        for key, found in _score_split(model, all_params, scorings, data, split).items():
            scores[key][row, :, column] = found.reshape(n_aggregates, -1)
    return {key: table.reshape(len(splits), -1) for key, table in scores.items()}


@dataclass(kw_only=True, eq=False, repr=False)
class GridBase(SearchParams, BaseEstimator):
    """A plain estimator, under the best of a grid of parameters."""

    _PLAIN: ClassVar[type[NeighborsPredictor]]

    n_neighbors: Any = field(default=_DEFAULT_KS, kw_only=False)
    weights: Any = ("uniform", "distance")
    metric: Any = ("minkowski",)
    aggregate: Any
    cv: Any = None
    scoring: Any = None
    refit: bool | str = True
    p: float | None = 2
    metric_params: dict[str, Any] | None = None
    ridge: float = 0.3

    def _plain(self, **choice: Any) -> NeighborsPredictor:
        fixed = self.get_params(deep=False).keys() - {*_AXES, "cv", "scoring", "refit"}
        return self._PLAIN(**{name: getattr(self, name) for name in fixed} | choice)

    def _checked_grid(self) -> tuple[dict[str, list[Any]], list[PredictParams]]:
        """Give the values of each axis, and their combinations under one metric."""
        axes = {axis: _listed(getattr(self, axis), axis) for axis in _AXES}
        axes["n_neighbors"] = [check_count(k, "n_neighbors") for k in axes["n_neighbors"]]
        all_params = []
        for aggregate in axes["aggregate"]:
            models = [self._plain(aggregate=aggregate, weights=one) for one in axes["weights"]]
            by_weights = [model._checked_predict_params() for model in models]
            for k, params in product(axes["n_neighbors"], by_weights):
                all_params.append(params._replace(n_neighbors=k))
        return axes, all_params

    def _deciding(self, scorings: dict[str, Any]) -> str:
        deciding = self.refit if isinstance(self.refit, str) else next(iter(scorings), "")
        if deciding not in scorings or callable(self.refit):
            raise ValueError(
                f"refit must be True, False or one of {list(scorings)}; got {self.refit!r}."
            )
        return deciding

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: Any = None
    ) -> Self:
        """Score every combination, and fit the best on all the rows.

        Parameters
        ----------
        X, y, sample_weight
            As for the plain estimator. Sample weights count in the scores too.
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
        axes, all_params = self._checked_grid()
        scorings = named_scorings(self.scoring, is_classifier(self))
        deciding = self._deciding(scorings)
        table = X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)
        # A column that only says how to split is no part of the distance.
        time = self.cv.time if isinstance(self.cv, TimeSplit) else None
        split_columns = [name for name in (groups, time) if isinstance(name, str)]
        X = without_columns(table, split_columns)

        models = [self._plain(metric=metric) for metric in axes["metric"]]
        leaves_one_out = isinstance(self.cv, LeaveOneOut | None) and groups is None
        if not leaves_one_out:  # So that a bad cell is reported by its row in X, and not in a fold.
            cheapest = SearchParams(algorithm="brute", n_jobs=self.n_jobs)
            self._plain(metric=models[0].metric, **vars(cheapest)).fit(X, y, sample_weight)
        y = models[0]._validate_y(y, count_rows(X))
        data = _Data(
            X, y, None if sample_weight is None else as_sample_weight(sample_weight, len(y))
        )
        splits: Sequence[Split | None] = [None]
        if not leaves_one_out:
            splits = make_splits(self.cv, table, y, groups, is_classifier(self))

        scores = _score_grid(models, all_params, len(axes["aggregate"]), scorings, data, splits)
        candidates = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        results = _results(candidates, scores)
        best = int(results[f"rank_test_{deciding}"].argmin())
        best_score = float(results[f"mean_test_{deciding}"][best])
        if np.isnan(best_score):
            raise ValueError(
                f"No combination has a score, with n_samples={len(y)}: each split needs "
                f"{min(axes['n_neighbors'])} rows to train on, and enough held-out rows for the "
                "scoring."
            )
        fitted = {
            "cv_results_": results,
            "best_index_": best,
            "best_params_": candidates[best],
            "best_score_": best_score,
            "n_splits_": len(splits),
            "_split_columns": split_columns,
        }

        chosen = self._plain(**candidates[best])
        if isinstance(self.cv, TimeSplit) and self.cv.test:
            train, validation, test = self.cv.parts(table, groups)
            split = np.union1d(train, validation), test
            tested = _score_split(chosen, [chosen._checked_predict_params()], scorings, data, split)
            fitted["test_score_"] = float(tested[deciding][0])
        if self.refit and leaves_one_out:  # That model is fitted on all the rows already.
            model = next(model for model in models if model.metric is chosen.metric)
            fitted["best_estimator_"] = model.set_params(**candidates[best])
        elif self.refit:
            fitted["best_estimator_"] = chosen.fit(*data)
        for stale in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, stale)
        self.__dict__.update(fitted)
        return self

    def _rows(self, X: Any) -> Any:
        return without_columns(X, self._split_columns)

    def _best(self) -> NeighborsPredictor:
        check_is_fitted(
            self, "best_estimator_", msg="This %(name)s is not fitted, or has refit=False."
        )
        return self.best_estimator_

    def explain(self, X: Any, output: int = 0) -> Explanations:
        """Explain the predictions of `best_estimator_`."""
        return self._best().explain(self._rows(X), output)

    def far_out(self, X: Any) -> NDArray[np.bool_]:
        """Tell which rows are far out for `best_estimator_`."""
        return self._best().far_out(self._rows(X))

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

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict with `best_estimator_`."""
        return self._best().predict(self._rows(X))

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score `best_estimator_` by the `scoring` that chose it."""
        best = self._best()
        X = self._rows(X)
        if self.scoring is None:
            return best.score(X, y, sample_weight)
        scorings = named_scorings(self.scoring, is_classifier(self))
        extras = {} if sample_weight is None else {"sample_weight": sample_weight}
        return check_scoring(best, scorings[self._deciding(scorings)])(best, X, y, **extras)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find neighbours with `best_estimator_`."""
        return self._best().kneighbors(self._rows(X), n_neighbors, return_distance)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        metrics = _listed(self.metric, "metric")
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
    p, metric_params, class_weight, tie_break, ridge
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

    _PLAIN = KNeighborsClassifier
    score = GridBase.score

    aggregate: Any = ("vote",)
    class_weight: Any = None
    tie_break: str = "first"

    predict_or_abstain = predict_or_abstain

    @property
    def classes_(self) -> Any:
        """The sorted labels."""
        return self._best().classes_

    def predict_proba(self, X: Any) -> Any:
        """Give the shares of the vote of `best_estimator_`."""
        return self._best().predict_proba(self._rows(X))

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
    p, metric_params, ridge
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

    _PLAIN = KNeighborsRegressor
    score = GridBase.score

    aggregate: Any = ("mean",)
