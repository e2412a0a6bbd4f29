"""Cross-validating k-NN models that differ in embedding and parameters, to choose among them."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.threads import blocks, map_each
from nearkin.algorithms.config import SearchParams
from nearkin.auto.ensemble import LOCAL_VARIANCE_PARAMS, shared_search
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.metric.learn import Candidate
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.target_scaler import TargetScaler
from nearkin.auto.tuning.blending import (
    HeldOutModels,
    Truth,
    costs,
    greedy_ensemble_selection,
    suits_brier_score,
)
from nearkin.auto.tuning.folds import CVPlan, Fold
from nearkin.auto.tuning.grid import param_grid
from nearkin.estimators.neighbors.editing import condense, edit
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.search.ties import LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import Weighting
from nearkin.tables.schema import Features

_MAX_ENSEMBLE_SIZE = 8
_MAX_ROWS_FOR_PARALLEL_FOLDS = 40_000
_EDITING_K = 5
_IDENTITY_SCALER = TargetScaler(0.0, 1.0)  # The targets of tuning are standard scores already.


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
        self, points: Any, classes: Floats, metric: str, kept: Positions
    ) -> Positions:
        """Narrow the rows `kept` by editing and then condensing, as far as those are asked for."""
        if self.edit and len(kept) > _EDITING_K:
            kept = kept[edit(points[kept], classes[kept], _EDITING_K, metric)]
        if self.condense:
            kept = kept[condense(points[kept], classes[kept], metric)]
        return kept


class TuningData(NamedTuple):
    """All the rows, encoded."""

    features: Features
    targets: Floats  # Standard scores or class numbers.
    sample_weight: Floats  # With the class weights multiplied in.
    n_classes: int  # 0 for regression.

    @property
    def is_regression(self) -> bool:
        """Whether the targets are standard scores."""
        return self.n_classes == 0


class Selection(NamedTuple):
    """The selected models, and their out-of-fold predictions."""

    # By the candidate's position and then by parameters, each in descending order of weight.
    weights: dict[int, dict[PredictParams, float]]
    validation_rows: Positions
    predictions: Floats  # For each validation row, its value or the vote for its own class.
    variances: Floats  # For regression: the local variance at each validation row.


class _FoldResult(NamedTuple):
    """What one embedding gives for one fold's validation rows, in the forms of `Truth`."""

    predictions: dict[PredictParams, Floats]
    variances: Floats
    costs: list[tuple[float, float]]


def _param_grid(
    data: TuningData, fixed: FixedParams, points: Any, is_network: bool
) -> list[PredictParams]:
    """List the sets of parameters to try on embedded rows, with what the user has fixed."""
    aggregate = fixed.aggregate or ("mean" if data.is_regression else "vote")
    average = None if aggregate == "linear" else aggregate
    grid = param_grid(points, is_network, average, fits=fixed.aggregate in (None, "linear"))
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
    data: TuningData, points: Any, rows: Positions | slice, metric: str, n_jobs: int | None
) -> TrainingSet:
    """Index some of the embedded rows, with their targets."""
    index = FrozenIndex.build(points[rows], metric, None, SearchParams(n_jobs=n_jobs))
    targets, sample_weight = data.targets[rows], data.sample_weight[rows]
    if data.is_regression:
        outputs = _IDENTITY_SCALER.outputs(targets)
        return TrainingSet.of(index, outputs, sample_weight, is_classifier=False)
    training_set = TrainingSet.of(index, targets, sample_weight, is_classifier=True)
    return training_set.declaring([np.arange(data.n_classes)])


def _searched_set(
    data: TuningData,
    points: Any,
    metric: str,
    fold: Fold,
    queries: Positions,
    fixed: FixedParams,
    n_jobs: int | None,
) -> tuple[TrainingSet, LeaveOneOutIds | None]:
    """Index the rows that predict some of a fold's held-out rows, and say if those are in it."""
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
                own_classes = np.arange(len(rows)), data.targets[rows].astype(np.intp)
                for params, weight in zip(search.all_params, weights.values(), strict=True):
                    votes[rows] += weight * search.expected_targets(params)[own_classes]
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
    return _FoldResult(predictions, variances, [costs(points, one, is_network) for one in grid])


def class_priors(data: TuningData) -> Floats:
    """Give each class's share of the weight."""
    order = np.argsort(data.sample_weight)  # So that rounding does not depend on row order.
    sorted_weights = data.sample_weight[order]
    totals = np.bincount(data.targets[order].astype(np.intp), sorted_weights)
    return np.asarray(totals / sorted_weights.sum())


def _truth(data: TuningData, rows: Positions, is_brier: bool) -> Truth:
    targets = data.targets[rows, None]
    if is_brier:
        targets = (targets == np.arange(data.n_classes)).astype(float)
    elif not data.is_regression:
        targets = class_priors(data)[targets.astype(np.intp)]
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
    sizes = [len(fold.validation_rows) for fold in plan.folds]
    folds = np.repeat(np.arange(len(sizes)), sizes)
    means = []
    for fold in range(len(sizes)):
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

    If `is_nested`, each fold's predictions are those of a selection made on the other folds. A few
    periods or groups cannot both choose the models and calibrate them.
    """
    rows = np.concatenate([fold.validation_rows for fold in plan.folds])
    is_brier = suits_brier_score(len(rows), data.n_classes)
    tasks = [pair for one in candidates for pair in zip(one.by_fold, plan.folds, strict=True)]
    # A thread for each task overlaps the NumPy between the searches too, but holds its own index.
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
