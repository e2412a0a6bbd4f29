"""Estimators that choose k, weights, metric and aggregate for the price of one search."""

from collections.abc import Iterable
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneOut
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats
from nearkin.estimators.base import Estimator, documented
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.reasons import Abstaining, Reasoning
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.explain.explanation import Explanations
from nearkin.index.validation import check_count
from nearkin.metrics import allows_nan
from nearkin.model_selection.scores import named_scorings, score_rules
from nearkin.model_selection.splits import (
    Split,
    TimeSplit,
    make_splits,
)
from nearkin.model_selection.sweep import PredictParams, Sweep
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


class GridBase(Reasoning, Estimator):
    """A plain estimator, under the best of a grid of parameters."""

    _PLAIN: Any
    cv: Any
    scoring: Any
    refit: bool | str
    metric: Any
    ridge: float
    _split_columns: list[str]

    def _plain(self, **choice: Any) -> Any:
        fixed = self.get_params(deep=False).keys() - {*_AXES, "cv", "scoring", "refit"}
        return self._PLAIN(**{name: getattr(self, name) for name in fixed} | choice)

    def _score_split(
        self,
        model: Any,
        rules: list[PredictParams],
        scorings: dict[str, Any],
        data: tuple[Any, NDArray[Any], Floats | None],
        split: Split | None,
    ) -> dict[str, Floats]:
        """Fit `model` and score every rule on a split, or on each row left out in turn."""
        learned: Any = data
        held: Any = data
        if split is not None:
            learned, held = (tuple(take_rows(part, side) for part in data) for side in split)
            if model.metric == "precomputed":
                learned, held = (
                    (take_rows(X.T, split[0]).T, *rest) for X, *rest in (learned, held)
                )
        memory = model.fit(*learned)._fitted()
        is_possible = np.array([rule.n_neighbors for rule in rules]) <= memory.voters.n_rows - (
            split is None
        )
        scores = {key: np.full(len(rules), np.nan) for key in scorings}
        possible = [rule for rule, is_kept in zip(rules, is_possible, strict=True) if is_kept]
        if possible:
            queries, selves = model._queries(memory, None if split is None else held[0])
            sweep = Sweep(model, possible, queries, selves, token=held[0])
            for key, found in score_rules(sweep, possible, scorings, *held[1:]).items():
                scores[key][is_possible] = found
        return scores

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
        axes = aggregates, metrics, ks, weightings = [
            _listed(getattr(self, axis), axis) for axis in _AXES
        ]
        ks[:] = [check_count(k, "n_neighbors") for k in ks]
        for aggregate, weights in product(aggregates, weightings):
            self._plain(aggregate=aggregate, weights=weights)._check_parameters()
        rules = [
            PredictParams(k, weights, aggregate, self.ridge)
            for aggregate, k, weights in product(aggregates, ks, weightings)
        ]
        is_classifier = isinstance(self, ClassifierMixin)
        scorings = named_scorings(self.scoring, is_classifier)
        deciding = self._deciding(scorings)

        models = [self._plain(metric=metric) for metric in metrics]
        X = X if hasattr(X, "shape") or isinstance(X, list | tuple) else np.asarray(X)
        # A column that only says how to split is no part of the distance.
        named = [name for name in (groups, getattr(self.cv, "time", None)) if isinstance(name, str)]
        table, X = X, without_columns(X, named)
        splits: list[Any] = [None]
        is_split = not (isinstance(self.cv, LeaveOneOut | None) and groups is None)
        if is_split:  # A fault is then reported by its row in X, and not in a fold.
            self._plain(metric=metrics[0], algorithm="brute", recall=1.0, device="cpu").fit(
                X, y, sample_weight
            )
        targets = models[0]._targets(y, count_rows(X))
        data = (
            X,
            targets,
            None if sample_weight is None else as_sample_weight(sample_weight, len(targets)),
        )
        if is_split:
            splits = make_splits(self.cv, table, targets, groups, is_classifier)

        shape = len(splits), len(aggregates), len(metrics), len(ks) * len(weightings)
        scores = {key: np.empty(shape) for key in scorings}
        for (place, split), (column, model) in product(enumerate(splits), enumerate(models)):
            for key, found in self._score_split(model, rules, scorings, data, split).items():
                scores[key][place, :, column] = found.reshape(len(aggregates), -1)
        candidates = [dict(zip(_AXES, values, strict=True)) for values in product(*axes)]
        results = _results(
            candidates, {key: table.reshape(len(splits), -1) for key, table in scores.items()}
        )
        best = int(results[f"rank_test_{deciding}"].argmin())
        if np.isnan(results[f"mean_test_{deciding}"][best]):
            raise ValueError(
                f"No combination has a score, with n_samples={len(targets)}: each split needs "
                f"{min(ks)} rows to train on, and enough held-out rows for the scoring."
            )

        fitted = {
            "cv_results_": results,
            "best_index_": best,
            "best_params_": candidates[best],
            "best_score_": float(results[f"mean_test_{deciding}"][best]),
            "n_splits_": len(splits),
            "_split_columns": named,
        }
        chosen = self._plain(**candidates[best])
        if isinstance(self.cv, TimeSplit) and self.cv.test:
            train, validation, test = self.cv.parts(table, groups)
            rule = PredictParams(chosen.n_neighbors, chosen.weights, chosen.aggregate, self.ridge)
            tested = self._score_split(
                chosen, [rule], scorings, data, (np.union1d(train, validation), test)
            )
            fitted["test_score_"] = float(tested[deciding][0])
        if self.refit and not is_split:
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

    def _best(self) -> Any:
        check_is_fitted(
            self, "best_estimator_", msg="This %(name)s is not fitted, or has refit=False."
        )
        return self.best_estimator_

    def _explain(self, X: Any, output: int) -> Explanations:
        return self._best().explain(self._rows(X), output)

    def _far_out(self, X: Any) -> NDArray[np.bool_]:
        return self._best().far_out(self._rows(X))

    def _training_data(self) -> tuple[Any, NDArray[Any]]:
        return self._best()._training_data()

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
        best, X = self._best(), self._rows(X)
        if self.scoring is None:
            return best.score(X, y, sample_weight)
        scorings = named_scorings(self.scoring, isinstance(self, ClassifierMixin))
        extras = {} if sample_weight is None else {"sample_weight": sample_weight}
        return check_scoring(best, scorings[self._deciding(scorings)])(best, X, y, **extras)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find neighbours with `best_estimator_`."""
        return self._best().kneighbors(self._rows(X), n_neighbors, return_distance)

    def __sklearn_tags__(self) -> Tags:
        tags, metrics = super().__sklearn_tags__(), _listed(self.metric, "metric")
        tags.target_tags.multi_output = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = all(map(allows_nan, metrics))
        tags.input_tags.pairwise = tags.input_tags.positive_only = metrics == ["precomputed"]
        return tags


@stored
@documented(grid=_PARAMETERS, fitted=_ATTRIBUTES)
class KNeighborsClassifierCV(ClassifierMixin, GridBase, Abstaining):
    """A `KNeighborsClassifier` that picks its parameters by cross-validation.

    One search for each metric and split scores every combination, exactly as refitting would.

    Parameters
    ----------
    $grid
    algorithm, p, metric_params, n_jobs, class_weight, tie_break, ridge, recall, device
        As in `KNeighborsClassifier`.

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

    def __init__(
        self,
        n_neighbors: Any = _DEFAULT_KS,
        *,
        weights: Any = ("uniform", "distance"),
        metric: Any = ("minkowski",),
        aggregate: Any = ("vote",),
        cv: Any = None,
        scoring: Any = None,
        refit: bool | str = True,
        algorithm: str = "auto",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        class_weight: Any = None,
        tie_break: str = "first",
        ridge: float = 0.3,
        recall: float = 1.0,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())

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
class KNeighborsRegressorCV(RegressorMixin, GridBase):
    """A `KNeighborsRegressor` that picks its parameters by cross-validation.

    One search for each metric and split scores every combination, exactly as refitting would.

    Parameters
    ----------
    $grid
    algorithm, p, metric_params, n_jobs, ridge, recall, device
        As in `KNeighborsRegressor`.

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

    def __init__(
        self,
        n_neighbors: Any = _DEFAULT_KS,
        *,
        weights: Any = ("uniform", "distance"),
        metric: Any = ("minkowski",),
        aggregate: Any = ("mean",),
        cv: Any = None,
        scoring: Any = None,
        refit: bool | str = True,
        algorithm: str = "auto",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ridge: float = 0.3,
        recall: float = 1.0,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())
