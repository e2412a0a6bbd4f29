"""Scoring a grid of parameters on each split, and laying the scores out as `GridSearchCV` does.

One `SharedSearch` serves all the parameters of a split. The common scores are sums over the rows,
computed for all the parameters at once. Any other score goes through scikit-learn's scorer.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, get_tags

from nearkin._utils.arrays import Floats, RowsLike
from nearkin._utils.threads import balanced_blocks, cached_property, run_each
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.predictors import NeighborsPredictor
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.index import Neighborhoods
from nearkin.model_selection.scoring.scores import (
    CLASSIFICATION_SCORES,
    REGRESSION_SCORES,
    SKLEARN_NAMES,
    MeanScore,
)
from nearkin.model_selection.splits.cv_splits import Split, take_split
from nearkin.predict.classes import encode_labels
from nearkin.predict.predict import PredictParams
from nearkin.predict.shared_search import SharedSearch, predict_many
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.containers import take_rows

# A block of queries is about this many predictions, so that its arrays stay small. It has at least
# this many queries, to outweigh the cost of a call.
_BLOCK_PREDICTIONS = 1 << 17
_MIN_BLOCK_QUERIES = 512


def named_scorings(scoring: Any, is_classifier: bool) -> dict[str, Any]:
    """Map each score's key in `cv_results_` to its scorer, or to the scorer's name."""
    if scoring is None:
        return {"score": "accuracy" if is_classifier else "r2"}
    if isinstance(scoring, Mapping):
        return dict(scoring)
    if isinstance(scoring, list | tuple | set):
        names = sorted(scoring) if isinstance(scoring, set) else scoring
        return {name: name for name in names}
    return {"score": scoring}


def _as_mean_score(scoring: Any, is_classifier: bool) -> tuple[MeanScore, int] | None:
    """Give the formula and the sign of a scoring, if it names a score that is a mean over rows."""
    if not isinstance(scoring, str) or scoring not in SKLEARN_NAMES:
        return None
    name, sign = SKLEARN_NAMES[scoring]
    known = CLASSIFICATION_SCORES if is_classifier else REGRESSION_SCORES
    return (known[name], sign) if name in known else None


def _as_targets(training_set: TrainingSet, y: NDArray[Any]) -> Floats:
    """Give y as values or class numbers, a column for each output; an unseen class is -1."""
    columns = y.reshape(len(y), -1)
    if not training_set.classes:
        return np.asarray(columns, np.float64)
    targets = np.empty(columns.shape)
    for output, known in enumerate(classes.labels for classes in training_set.classes):
        merged, positions = encode_labels(np.concatenate([known, columns[:, output]]))
        numbers = np.full(len(merged), -1)
        numbers[positions[: len(known)]] = np.arange(len(known))
        targets[:, output] = numbers[positions[len(known) :]]
    return targets


def _mean_scores(
    search: SharedSearch, formulas: dict[str, MeanScore], y: NDArray[Any], sample_weight: Floats
) -> dict[str, Floats]:
    """Give each score under each set of parameters, averaged over the outputs."""
    truth = _as_targets(search.training_set, y)
    sums: dict[int, dict[str, Floats]] = {}

    def add_up(found: Neighborhoods) -> None:
        predicted = predict_many(search.batch(found), search.all_params)
        queries = found.positions()
        sums[queries[0]] = {
            name: np.einsum(
                "qpo,q->po", formula.terms(predicted, truth[queries, None]), sample_weight[queries]
            )
            for name, formula in formulas.items()
        }

    max_block = max(_MIN_BLOCK_QUERIES, _BLOCK_PREDICTIONS // len(search.all_params))
    for found in search.neighborhoods():
        # The blocks are cut as for one thread, so that rounding does not depend on `n_jobs`.
        blocks = balanced_blocks(len(found.counts), _MIN_BLOCK_QUERIES, max_block, 1)
        n_jobs = search.training_set.index.params.n_jobs
        run_each(add_up, [found.part(block) for block in blocks], n_jobs)
    scores = {}
    for name, formula in formulas.items():
        means = sum(sums[first][name] for first in sorted(sums)) / sample_weight.sum()
        variances: Floats | float = np.nan
        if formula is REGRESSION_SCORES["r2"]:
            if len(truth) < 2:  # As in scikit-learn, one row has no R².
                scores[name] = np.full(len(means), np.nan)
                continue
            centered = truth - np.average(truth, axis=0, weights=sample_weight)
            variances = np.average(centered**2, axis=0, weights=sample_weight)
        scores[name] = formula.from_mean(means, variances).mean(axis=1)
    return scores


class _ScorerAdapter:
    """Stands in for a fitted estimator in a call of a scorer, which may be the user's own.

    It predicts the held-out rows `X` from the shared search. Under leave-one-out, no fitted
    estimator could do that. Anything else that the scorer asks for is passed on to a real
    estimator with these parameters. An adapter belongs to one call.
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


def _score_search(
    model: NeighborsPredictor,
    search: SharedSearch,
    scorings: dict[str, Any],
    X: Any,
    y: NDArray[Any],
    sample_weight: Floats | None,
) -> dict[str, Floats]:
    """Give each scoring's score under each set of parameters; `X` holds the search's queries."""
    is_classifier = bool(search.training_set.classes)
    signed = {
        key: found for key, one in scorings.items() if (found := _as_mean_score(one, is_classifier))
    }
    if len(signed) == len(scorings):
        formulas = {key: formula for key, (formula, _) in signed.items()}
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        scores = _mean_scores(search, formulas, y, weights)
        return {key: sign * scores[key] for key, (_, sign) in signed.items()}
    adapters = [_ScorerAdapter(model, search, params, X) for params in search.all_params]
    options = {} if sample_weight is None else {"sample_weight": sample_weight}
    scorers = {key: check_scoring(model, scoring) for key, scoring in scorings.items()}
    return {
        key: np.array([scorer(adapter, X, y, **options) for adapter in adapters], np.float64)
        for key, scorer in scorers.items()
    }


class FitData(NamedTuple):
    """The arguments of a fit."""

    X: RowsLike
    y: NDArray[Any]
    sample_weight: Floats | None

    def split(self, split: Split, is_pairwise: bool) -> tuple["FitData", ...]:
        """Give the training part and the test part."""
        return tuple(
            FitData(X, take_rows(self.y, rows), take_rows(self.sample_weight, rows))
            for X, rows in zip(take_split(self.X, split, is_pairwise), split, strict=True)
        )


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
        train, test = data.split(split, is_pairwise=model.metric == "precomputed")
    training_set = training_set_of(model.fit(*train))
    max_k = training_set.weighted_rows.n_rows - (1 if split is None else 0)
    is_possible = np.array([params.n_neighbors <= max_k for params in all_params])
    scores = {key: np.full(len(all_params), np.nan) for key in scorings}
    if is_possible.any():
        possible = list(compress(all_params, is_possible))
        search = model._shared_search(None if split is None else test.X, possible)
        for key, values in _score_search(model, search, scorings, *test).items():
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

    `models` has an estimator for each metric and each set of the metric's parameters. If there is
    only one, it is left fitted on the last split.
    """
    # Candidates are ordered by aggregate, then by metric, then by the other parameters.
    shape = (len(splits), n_aggregates, len(models), len(all_params) // n_aggregates)
    scores = {key: np.empty(shape) for key in scorings}
    for split_number, split in enumerate(splits):
        for metric_number, model in enumerate(models):
            if len(models) > 1:  # A copy frees its index afterwards, so only one is held.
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
