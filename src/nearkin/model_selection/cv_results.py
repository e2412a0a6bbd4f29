"""Scoring a grid of parameters on each split, and laying the scores out as `GridSearchCV` does."""

from collections.abc import Sequence
from copy import copy
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from nearkin._utils.arrays import Floats, Positions
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.predictors import NeighborsPredictor
from nearkin.model_selection.scoring.scores import score_all
from nearkin.model_selection.splits.cv_splits import Split
from nearkin.predict.predict import PredictParams
from nearkin.tables.containers import take_rows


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
