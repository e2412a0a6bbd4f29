"""Choosing which k-NN models to average, by their cross-validated error and their cost.

A *model* is one candidate embedding under one set of parameters. Its cost is a rough number of
microseconds for a query, which comes from counted work and never from timing.
"""

import math
from collections import Counter
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin._utils.threads import blocks, map_each
from nearkin.algorithms.config import SearchParams
from nearkin.auto.ensemble import LOCAL_VARIANCE_PARAMS, TargetScaler, shared_search
from nearkin.auto.metric.embedding import Embedding, Softmax
from nearkin.auto.metric.learn import Candidate
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.tuning.folds import CVPlan, Fold, TuningData
from nearkin.estimators.neighbors.editing import condense, edit
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index import FrozenIndex, LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import Weighting

# The benchmark suite `boosting` shows the effect of the constants in this module.

_MAX_ENSEMBLE_SIZE = 8  # Steps of the greedy selection. A model may be picked more than once.
# Each task holds an index, so larger tables take them in turn.
_MAX_ROWS_FOR_PARALLEL_FOLDS = 40_000
_EDITING_K = 5
_IDENTITY_SCALER = TargetScaler(0.0, 1.0)  # The targets of tuning are standard scores already.

_KS: dict[Weighting, tuple[int, ...]] = {
    "distance_squared": (1, 2, 3, 5, 8, 12, 20, 40, 80, 128),
    "tricube": (3, 8, 20, 50, 128),
}
_NETWORK_KS: dict[Weighting, tuple[int, ...]] = {
    "distance_squared": (3, 8, 20, 48, 128),
    **{Softmax(sharpness): (20, 48, 128) for sharpness in (1.0, 2.0, 3.5)},
}
# The noise in a mean of 128 targets adds 0.4% to the error. In a large table, more neighbours are
# near enough to average over.
_WIDE_K, _MIN_ROWS_FOR_WIDE_K = 400, 20_000
_LINEAR_FITS = [
    PredictParams(k, "tricube", "linear", ridge)
    for k, ridge in product((16, 40, 100, 200), (0.3, 3.0))
]
_NETWORK_LINEAR_FITS = [
    PredictParams(20, "tricube", "linear", 0.3),
    PredictParams(48, Softmax(2.0), "linear", 1.0),
    PredictParams(128, Softmax(1.0), "linear", 1.0),
]
_MAX_LINEAR_VALUES = 1 << 16  # Neighbours times coordinates. It bounds the work of one linear fit.
_MAX_LINEAR_PRICE = 0.01  # A costlier fit would seldom be chosen, and takes long to try.

_PRICE = 0.0005  # The share of the error that a microsecond for each query is worth.
_MIN_ROWS_FOR_FULL_PRICE = 3000  # With fewer, errors are less certain and averaging gains more.
# Networks are validated one by one and then joined, which lowers their error by about this share.
_BAGGING_GAIN = 0.03
_MAX_BRIER_ROWS = 1000  # See `suits_brier_score`.
_MAX_BRIER_VALUES = 30_000  # Rows times classes. The Brier score needs every vote of every model.
_PRIOR_SHARE = 0.005  # It keeps the log loss finite.


class HeldOutModels(NamedTuple):
    """The models to choose from. Each is one candidate embedding under one set of parameters."""

    candidates: Positions
    answers: Floats  # (model, row, value); see `Truth`.
    search_costs: Floats  # The models of a candidate share one search, for the largest k.
    own_costs: Floats  # Of making a prediction from the neighbours.
    is_bagged: Floats  # 1 for a network embedding, and otherwise 0.


class Truth(NamedTuple):
    """What the held-out answers are compared with, as (row, value).

    Under the squared error, `targets` holds a standard score or the one-hot class. Under the log
    loss, an answer is the vote for the row's own class, and `targets` holds that class's prior,
    towards which the vote is smoothed.
    """

    targets: Floats
    sample_weight: Floats
    is_squared: bool

    def take(self, rows: Any) -> "Truth":
        """Select rows."""
        return Truth(self.targets[rows], self.sample_weight[rows], self.is_squared)

    def log_errors(self, answers: Floats) -> Floats:
        """Give the log of each model's root mean squared error, or of its log loss."""
        if self.is_squared:
            losses = np.square(answers - self.targets)
        else:
            losses = -np.log((1 - _PRIOR_SHARE) * answers + _PRIOR_SHARE * self.targets)
        weights = self.sample_weight / self.sample_weight.max()
        means = np.average(losses.sum(axis=2), axis=1, weights=weights)
        return np.asarray(np.log(means + 1e-12) / (2 if self.is_squared else 1))


def suits_brier_score(n_rows: int, n_classes: int) -> bool:
    """Tell whether classes are to be judged by the squared error, and not by the log loss.

    On few held-out rows, the log loss depends on the one or two that are the most surprising.
    """
    return n_rows <= _MAX_BRIER_ROWS and 0 < n_rows * n_classes <= _MAX_BRIER_VALUES


def price_of_time(n_rows: int) -> float:
    """Give the share by which a model must lower the error, to be worth a microsecond a query."""
    return _PRICE * min(1, n_rows / _MIN_ROWS_FOR_FULL_PRICE) ** 2


def _query_costs(
    points: CheckedRows, params: PredictParams, is_compact: bool
) -> tuple[float, float]:
    """Give the cost of a model's search, and of its prediction from the neighbours.

    Coordinates are compact if a few of them hold most of the variance, so that a tree finds rows
    almost whatever their number.
    """
    n_rows, n_coordinates = points.shape
    if sparse.issparse(points):
        n_coordinates = points.size / n_rows  # The size counts only stored values.
    k = params.n_neighbors
    width = 4 if is_compact else math.sqrt(n_coordinates) * 2
    search = 6 + width * (0.3 + 0.018 * k) * (n_rows / 10_000) ** 0.3
    fit = k * (0.1 + 0.006 * n_coordinates) if params.aggregate == "linear" else 0.0
    return search, 2.5 + 0.015 * k + fit


def greedy_ensemble_selection(
    models: HeldOutModels, truth: Truth, max_size: int, n_rows: int
) -> Counter[int]:
    """Count how often each model is picked by forward selection with replacement.

    Each step adds the model that most lowers the error of the mean (Caruana et al., 2004), plus the
    price of its cost for a table of `n_rows`. The best of the steps is kept.
    """
    price = price_of_time(n_rows)
    chosen: list[int] = []
    objectives = []
    total = np.zeros(models.answers.shape[1:])
    paid = 0.0
    # What each model would add to the cost.
    searches, own_costs = models.search_costs.copy(), models.own_costs.copy()
    for size in range(1, max_size + 1):
        bagged_shares = (models.is_bagged[chosen].sum() + models.is_bagged) / size
        objective = truth.log_errors((total + models.answers) / size)
        objective += price * (paid + searches + own_costs) - _BAGGING_GAIN * bagged_shares
        best = int(objective.argmin())
        chosen.append(best)
        objectives.append(objective[best])
        total += models.answers[best]
        paid += searches[best] + own_costs[best]
        own_costs[best] = 0.0
        is_alike = models.candidates == models.candidates[best]
        searches[is_alike] = np.maximum(searches[is_alike] - searches[best], 0)
    # Keep the fewest models whose objective is within 0.05% of the best.
    return Counter(chosen[: 1 + np.argmax(np.array(objectives) <= min(objectives) + 0.0005)])


class FixedParams(NamedTuple):
    """The parameters that the user gave. Those that are None are tuned."""

    n_neighbors: int | None
    weights: Weighting | None
    aggregate: str | None
    blend: bool
    edit: bool = False
    condense: bool = False

    @property
    def drops_rows(self) -> bool:
        """Whether only some of the training rows are kept."""
        return self.edit or self.condense

    def select_prototypes(
        self, points: CheckedRows, classes: Floats, metric: str, kept: Positions
    ) -> Positions:
        """Narrow the rows `kept` by editing and then condensing, as far as those are asked for."""
        if self.edit and len(kept) > _EDITING_K:
            kept = kept[edit(points[kept], classes[kept], _EDITING_K, metric)]
        if self.condense:
            kept = kept[condense(points[kept], classes[kept], metric)]
        return kept


class Selection(NamedTuple):
    """The selected models, and their out-of-fold predictions."""

    # By the candidate's position and then by parameters, each in descending order of weight.
    weights: dict[int, dict[PredictParams, float]]
    validation_rows: Positions
    predictions: Floats  # For each validation row, its value or the vote for its own class.
    variances: Floats  # For regression: the local variance at each validation row.


class _FoldResult(NamedTuple):
    """One embedding's answers for one fold's validation rows. `Truth` describes their form."""

    predictions: dict[PredictParams, Floats]
    variances: Floats
    costs: list[tuple[float, float]]


def _param_grid(
    data: TuningData, fixed: FixedParams, points: CheckedRows, is_network: bool
) -> list[PredictParams]:
    """List the sets of parameters to try on embedded rows, with what the user has fixed."""
    grid = []
    if fixed.aggregate != "linear":
        average = fixed.aggregate or ("mean" if data.is_regression else "vote")
        for weights, ks in (_NETWORK_KS if is_network else _KS).items():
            grid += [PredictParams(k, weights, average, 1.0) for k in ks]
        if is_network and points.shape[0] >= _MIN_ROWS_FOR_WIDE_K:
            grid += [PredictParams(_WIDE_K, Softmax(one), average, 1.0) for one in (1.0, 3.5)]
    if fixed.aggregate in (None, "linear") and not sparse.issparse(points):
        linear = _NETWORK_LINEAR_FITS if is_network else _LINEAR_FITS
        price = price_of_time(points.shape[0])
        grid += [
            params
            for params in linear
            if params.n_neighbors == linear[0].n_neighbors  # The smallest k is always tried.
            or (
                params.n_neighbors * points.shape[1] <= _MAX_LINEAR_VALUES
                and price * _query_costs(points, params, is_network)[1] <= _MAX_LINEAR_PRICE
            )
        ]
    max_k = int(np.count_nonzero(data.sample_weight)) - 1
    grid = [
        params._replace(
            n_neighbors=fixed.n_neighbors or min(params.n_neighbors, max_k),
            weights=fixed.weights or params.weights,
        )
        for params in grid
    ]
    return list(dict.fromkeys(grid))


def _training_set(
    data: TuningData, points: CheckedRows, rows: Positions | slice, metric: str, n_jobs: int | None
) -> TrainingSet:
    """Index some of the embedded rows, with their targets."""
    index = FrozenIndex.build(points[rows], metric, None, SearchParams(n_jobs=n_jobs))
    targets, sample_weight = data.targets[rows], data.sample_weight[rows]
    if data.is_regression:
        columns = _IDENTITY_SCALER.with_squares(targets)
        return TrainingSet.of(index, columns, sample_weight, is_classifier=False)
    training_set = TrainingSet.of(index, targets, sample_weight, is_classifier=True)
    return training_set.declaring([np.arange(data.n_classes)])


def _searched_set(
    data: TuningData,
    points: CheckedRows,
    metric: str,
    fold: Fold,
    queries: Positions,
    fixed: FixedParams,
    n_jobs: int | None,
) -> tuple[TrainingSet, LeaveOneOutIds | None]:
    """Index the rows from which some of a fold's held-out rows, the `queries`, are predicted.

    If the index holds the queries too, also give the ids by which each is left out of its own
    search.
    """
    searched = fold.searched_rows
    if fixed.drops_rows:
        if searched is None:
            searched = np.setdiff1d(np.flatnonzero(data.sample_weight), queries)
        searched = fixed.select_prototypes(points, data.targets, metric, searched)
    if searched is None:
        training_set = _training_set(data, points, slice(None), metric, n_jobs)
        return training_set, training_set.leave_one_out_ids()
    return _training_set(data, points, searched, metric, n_jobs), None


def calibration_votes(
    data: TuningData,
    plan: CVPlan,
    candidates: list[Candidate],
    selection: Selection,
    fixed: FixedParams,
    n_jobs: int | None,
) -> tuple[Positions, Floats]:
    """Give the folds' calibration rows, and the selected models' vote for each one's own class."""
    votes = np.zeros(len(data.targets))
    for position, weights in selection.weights.items():
        for embedding, fold in zip(candidates[position].by_fold, plan.folds, strict=True):
            if not len(fold.calibration_rows):
                continue
            points = embedding.transform(data.features)
            training_set, all_ids = _searched_set(
                data, points, embedding.metric, fold, fold.calibration_rows, fixed, n_jobs
            )
            for block in blocks(len(fold.calibration_rows), rows_at_once(data.n_classes)):
                rows = fold.calibration_rows[block]
                left_out = None if all_ids is None else all_ids.part(rows)
                search = shared_search(training_set, points[rows], list(weights), left_out)
                for params, weight in zip(search.all_params, weights.values(), strict=True):
                    votes[rows] += weight * _own_values(data, rows, search.expected_targets(params))
    rows = np.concatenate([fold.calibration_rows for fold in plan.folds])
    return rows, votes[rows]


def _own_values(data: TuningData, rows: Positions, expected: Floats) -> Floats:
    """Pick each row's predicted target, or the vote for its own class."""
    columns = 0 if data.is_regression else data.targets[rows].astype(np.intp)
    return expected[np.arange(len(rows)), columns]


def _predict_fold(
    data: TuningData,
    embedding: Embedding,
    fold: Fold,
    fixed: FixedParams,
    is_brier: bool,
    n_jobs: int | None,
) -> _FoldResult:
    """Predict a fold's validation rows under every set of parameters, from one search."""
    points = embedding.transform(data.features)
    is_network = isinstance(embedding, NetworkEmbedding)
    grid = _param_grid(data, fixed, points, is_network)
    if not grid:  # The user asked for a linear fit, which sparse rows cannot have.
        return _FoldResult({}, np.zeros(0), [])

    rows = fold.validation_rows
    training_set, all_ids = _searched_set(data, points, embedding.metric, fold, rows, fixed, n_jobs)
    left_out = None if all_ids is None else all_ids.part(rows)
    all_params = [*grid, LOCAL_VARIANCE_PARAMS] if data.is_regression else grid
    search = shared_search(training_set, points[rows], all_params, left_out)
    # One dense result is held at a time, since there may be thousands of classes.
    results = map(search.expected_targets, search.all_params)
    predictions = {
        params: next(results) if is_brier else _own_values(data, rows, next(results))[:, None]
        for params in grid
    }
    variances = _IDENTITY_SCALER.variances(next(results)) if data.is_regression else np.zeros(0)
    costs = [_query_costs(points, one, is_network) for one in grid]
    return _FoldResult(predictions, variances, costs)


def _truth(data: TuningData, rows: Positions, is_brier: bool) -> Truth:
    targets = data.targets[rows, None]
    if is_brier:
        targets = (targets == np.arange(data.n_classes)).astype(float)
    elif not data.is_regression:
        targets = data.class_priors()[targets.astype(np.intp)]
    return Truth(targets, data.sample_weight[rows], data.is_regression or is_brier)


def _weights_by_candidate(
    models: list[tuple[int, PredictParams]], counts: Counter[int]
) -> dict[int, dict[PredictParams, float]]:
    weights: dict[int, dict[PredictParams, float]] = {}
    for model, count in counts.most_common():
        candidate, params = models[model]
        weights.setdefault(candidate, {})[params] = count / counts.total()
    return dict(sorted(weights.items(), key=lambda item: -sum(item[1].values())))


def _mean_prediction(answers: Floats, counts: Counter[int]) -> Any:
    return sum(answers[model] * (count / counts.total()) for model, count in counts.items())


def _nested_predictions(
    plan: CVPlan, models: HeldOutModels, truth: Truth, max_size: int, n_rows: int
) -> Floats:
    """Predict each fold's validation rows by the models that the other folds select."""
    folds = plan.validation_folds()
    means = []
    for fold in range(len(plan.folds)):
        of_others = models._replace(answers=models.answers[:, folds != fold])
        counts = greedy_ensemble_selection(of_others, truth.take(folds != fold), max_size, n_rows)
        means.append(_mean_prediction(models.answers[:, folds == fold], counts))
    return np.concatenate(means)


def select_ensemble(
    data: TuningData,
    plan: CVPlan,
    candidates: list[Candidate],
    fixed: FixedParams,
    n_jobs: int | None,
    is_nested: bool,
) -> Selection:
    """Cross-validate every candidate under every set of parameters, and select among them.

    If `is_nested`, each fold's predictions are those of a selection made on the other folds. With
    few periods or groups, errors on the rows that chose the models are too low to calibrate with.
    """
    rows = np.concatenate([fold.validation_rows for fold in plan.folds])
    is_brier = suits_brier_score(len(rows), data.n_classes)
    tasks = [pair for one in candidates for pair in zip(one.by_fold, plan.folds, strict=True)]
    # Running tasks side by side also spreads the NumPy work between searches over the threads.
    is_small = data.features.n_rows <= _MAX_ROWS_FOR_PARALLEL_FOLDS
    outer_jobs, inner_jobs = (n_jobs, 1) if is_small else (1, n_jobs)
    by_task = map_each(
        lambda task: _predict_fold(data, *task, fixed, is_brier, inner_jobs),
        tasks,
        outer_jobs,
        "Choosing k and the weights",
    )
    results = [by_task[own] for own in blocks(len(tasks), len(plan.folds))]  # By candidate.

    keys = [(at, params) for at, by_fold in enumerate(results) for params in by_fold[0].predictions]
    answers = [
        np.concatenate([one.predictions[params] for one in results[at]]) for at, params in keys
    ]
    search_costs, own_costs = np.array([pair for own in results for pair in own[0].costs]).T
    models = HeldOutModels(
        np.array([at for at, _ in keys]),
        np.array(answers),
        search_costs,
        own_costs,
        np.array([isinstance(candidates[at].final, NetworkEmbedding) for at, _ in keys], float),
    )
    truth = _truth(data, rows, is_brier)

    is_one_model = not fixed.blend or fixed.n_neighbors is not None or fixed.edit
    max_size = 1 if is_one_model else _MAX_ENSEMBLE_SIZE
    counts = greedy_ensemble_selection(models, truth, max_size, len(plan.sample))
    weights = _weights_by_candidate(keys, counts)
    mean = _mean_prediction(models.answers, counts)
    if is_nested and len(plan.folds) > 1:
        mean = _nested_predictions(plan, models, truth, max_size, len(plan.sample))
    mean = _own_values(data, rows, mean) if is_brier else mean[:, 0]
    first_member = next(iter(weights))
    variances = np.concatenate([result.variances for result in results[first_member]])
    return Selection(weights, rows, mean, variances)
