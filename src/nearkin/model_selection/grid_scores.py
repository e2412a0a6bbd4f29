"""Scoring a grid of parameters on each split, and laying the scores out as `GridSearchCV` does.

One `SharedSearch` serves all the parameters of a split. The common scores are sums over the rows,
computed for all the parameters at once. Any other score goes through scikit-learn's scorer.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, get_tags

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.predictors import NeighborsPredictor
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.index import Neighborhoods
from nearkin.model_selection.splits.cv_splits import Split
from nearkin.predict.classes import encode_labels
from nearkin.predict.predict import PredictParams
from nearkin.predict.scoring import r2
from nearkin.predict.shared_search import SharedSearch, predict_many
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.containers import take_rows

_BLOCK_PREDICTIONS = 1 << 17
_MIN_BLOCK_QUERIES = 512

# What each score averages over the rows, from the predictions and the truth.
RowTerm = Callable[[Floats, Floats], Any]
_CLASSIFIER_TERMS: dict[str, RowTerm] = {
    "accuracy": lambda predicted, truth: (predicted == truth).all(axis=2, keepdims=True),
}
_REGRESSOR_TERMS: dict[str, RowTerm] = {
    **dict.fromkeys(
        ["r2", "neg_mean_squared_error", "neg_root_mean_squared_error"],
        lambda predicted, truth: np.square(predicted - truth),
    ),
    "neg_mean_absolute_error": lambda predicted, truth: np.abs(predicted - truth),
}


def named_scorings(scoring: Any, is_classifier: bool) -> dict[str, Any]:
    """Give `scoring` as scorers or their names, under their keys in the results."""
    if scoring is None:
        return {"score": "accuracy" if is_classifier else "r2"}
    if isinstance(scoring, Mapping):
        return dict(scoring)
    if isinstance(scoring, list | tuple | set):
        names = sorted(scoring) if isinstance(scoring, set) else scoring
        return {name: name for name in names}
    return {"score": scoring}


def _from_means(name: str, means: Floats, truth: Floats, sample_weight: Floats) -> Floats:
    """Finish a score, from its mean term for each set of parameters and each output."""
    if name == "accuracy":
        return means.mean(axis=1)
    if name == "r2":
        if len(truth) < 2:
            return np.full(len(means), np.nan)
        centered = truth - np.average(truth, axis=0, weights=sample_weight)
        return r2(means, np.average(centered**2, axis=0, weights=sample_weight)).mean(axis=1)
    if name == "neg_root_mean_squared_error":
        means = np.sqrt(means)
    return -means.mean(axis=1)


def _as_targets(training_set: TrainingSet, y: NDArray[Any]) -> Floats:
    """Give y as values or class numbers, a column for each output; an unseen class is -1."""
    columns = y.reshape(len(y), -1)
    if not training_set.classes:
        return np.asarray(columns, np.float64)
    targets = np.empty(columns.shape)
    for output, (known, _, _) in enumerate(training_set.classes):
        merged, positions = encode_labels(np.concatenate([known, columns[:, output]]))
        numbers = np.full(len(merged), -1)
        numbers[positions[: len(known)]] = np.arange(len(known))
        targets[:, output] = numbers[positions[len(known) :]]
    return targets


def _summed_scores(
    search: SharedSearch, terms: dict[str, RowTerm], y: NDArray[Any], sample_weight: Floats
) -> dict[str, Floats]:
    truth = _as_targets(search.training_set, y)
    sums: dict[int, dict[str, Floats]] = {}

    def add_up(found: Neighborhoods) -> None:
        predicted = predict_many(search.batch(found), search.all_params)
        queries = found.positions()
        sums[queries[0]] = {
            name: np.einsum(
                "qpo,q->po", term(predicted, truth[queries, None]), sample_weight[queries]
            )
            for name, term in terms.items()
        }

    max_block = max(_MIN_BLOCK_QUERIES, _BLOCK_PREDICTIONS // len(search.all_params))
    for found in search.neighborhoods():
        # The blocks are those of one thread, so that the sums do not depend on the threads.
        blocks = balanced_blocks(len(found.counts), _MIN_BLOCK_QUERIES, max_block, 1)
        n_jobs = search.training_set.index.params.n_jobs
        run_each(add_up, [found.part(block) for block in blocks], n_jobs)
    scores = {}
    for name in terms:
        means = sum(sums[first][name] for first in sorted(sums)) / sample_weight.sum()
        scores[name] = _from_means(name, means, truth, sample_weight)
    return scores


class _ScorerAdapter:
    """What a scorer gets for its estimator: `X` is predicted from the shared search.

    For leave-one-out, no fitted estimator could do that. Any other use goes to a real one.
    """

    def __init__(
        self, model: NeighborsPredictor, search: SharedSearch, params: PredictParams, X: Any
    ) -> None:
        self._model = model
        self._search = search
        self._params = params
        self._X = X

    @cached_property
    def _estimator(self) -> NeighborsPredictor:
        params = self._params
        return copy(self._model).set_params(
            n_neighbors=params.n_neighbors, weights=params.weights, aggregate=params.aggregate
        )

    predict_or_abstain = predict_or_abstain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._model)

    def predict(self, X: Any) -> NDArray[Any]:
        if X is not self._X:
            return self._estimator.predict(X)
        return self._search.training_set.as_y(self._search.values(self._params))

    def predict_proba(self, X: Any) -> Any:
        if X is not self._X or not self._search.training_set.classes:
            return self._estimator.predict_proba(X)
        probabilities = self._search.probabilities(self._params)
        return probabilities if self._search.training_set.is_2d else probabilities[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return type(self._model).score(self, X, y, sample_weight)


def score_all(
    model: NeighborsPredictor,
    search: SharedSearch,
    scorings: dict[str, Any],
    X: Any,
    y: NDArray[Any],
    sample_weight: Floats | None,
) -> dict[str, Floats]:
    """Give each scoring's score under each set of parameters; `X` holds the search's queries."""
    known = _CLASSIFIER_TERMS if search.training_set.classes else _REGRESSOR_TERMS
    if all(isinstance(name, str) and name in known for name in scorings.values()):
        terms = {name: known[name] for name in scorings.values()}
        if sample_weight is None:
            sample_weight = np.ones(len(y))
        scores = _summed_scores(search, terms, y, sample_weight)
        return {key: scores[name] for key, name in scorings.items()}
    adapters = [_ScorerAdapter(model, search, params, X) for params in search.all_params]
    options = {} if sample_weight is None else {"sample_weight": sample_weight}
    scorers = {key: check_scoring(model, scoring) for key, scoring in scorings.items()}
    return {
        key: np.array([scorer(adapter, X, y, **options) for adapter in adapters], np.float64)
        for key, scorer in scorers.items()
    }


class FitData(NamedTuple):
    """The arguments of a fit."""

    X: Any
    y: NDArray[Any]
    sample_weight: Floats | None

    def take(self, rows: Positions, columns: Positions | None = None) -> "FitData":
        """Select rows and, of precomputed distances, columns."""
        X = take_rows(self.X, rows)
        if columns is not None:
            X = take_rows(X.T, columns).T
        return FitData(X, take_rows(self.y, rows), take_rows(self.sample_weight, rows))


def score_split(
    model: NeighborsPredictor,
    all_params: list[PredictParams],
    scorings: dict[str, Any],
    data: FitData,
    split: Split | None,
) -> dict[str, Floats]:
    """Fit `model`, and score all the parameters on a split, or by leave-one-out if that is None."""
    train = test = data
    if split is not None:
        train_rows, test_rows = split
        columns = train_rows if model.metric == "precomputed" else None
        train = data.take(train_rows, columns)
        test = data.take(test_rows, columns)
    training_set = training_set_of(model.fit(*train))
    max_k = training_set.weighted_rows.n_rows - (1 if split is None else 0)
    is_possible = np.array([params.n_neighbors <= max_k for params in all_params])
    scores = {key: np.full(len(all_params), np.nan) for key in scorings}
    if is_possible.any():
        possible = list(compress(all_params, is_possible))
        search = model._shared_search(None if split is None else test.X, possible)
        for key, values in score_all(model, search, scorings, *test).items():
            scores[key][is_possible] = values
    return scores


def score_grid(
    models: list[NeighborsPredictor],
    all_params: list[PredictParams],
    n_aggregates: int,
    scorings: dict[str, Any],
    data: FitData,
    splits: Sequence[Split | None],
) -> dict[str, Floats]:
    """Give each scoring's scores as (split, candidate).

    `models` has one for each metric and its parameters. If there is only one, it is left fitted.
    """
    # Candidates are ordered by aggregate, then by metric, then by the other parameters.
    shape = (len(splits), n_aggregates, len(models), len(all_params) // n_aggregates)
    scores = {key: np.empty(shape) for key in scorings}
    for split_number, split in enumerate(splits):
        for metric_number, model in enumerate(models):
            if len(models) > 1:  # Or else each would keep its own copy of the rows.
                model = copy(model)
            for key, values in score_split(model, all_params, scorings, data, split).items():
                scores[key][split_number, :, metric_number] = values.reshape(n_aggregates, -1)
    return {key: table.reshape(len(splits), -1) for key, table in scores.items()}


def make_cv_results(candidates: list[dict[str, Any]], scores: dict[str, Floats]) -> dict[str, Any]:
    """Give `cv_results_`, from each scoring's scores as (split, candidate)."""
    results: dict[str, Any] = {
        f"param_{name}": np.fromiter((candidate[name] for candidate in candidates), object)
        for name in candidates[0]
    }
    results["param_n_neighbors"] = results["param_n_neighbors"].astype(np.int64)
    results["params"] = candidates
    for key, by_split in scores.items():
        for split_number, values in enumerate(by_split):
            results[f"split{split_number}_test_{key}"] = values
        means = by_split.mean(axis=0)
        results[f"mean_test_{key}"] = means
        results[f"std_test_{key}"] = by_split.std(axis=0)
        results[f"rank_test_{key}"] = _ranks(means)
    return results


def _ranks(scores: Floats) -> NDArray[np.int32]:
    """Rank the highest score first and NaN last. Scores that differ by rounding alone tie."""
    rounded = np.array([float(f"{score:.12g}") for score in scores])
    return rankdata(np.where(np.isnan(scores), np.inf, -rounded), "min").astype(np.int32)
