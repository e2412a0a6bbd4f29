"""Caruana's ensemble selection, among k-NN models that differ in embedding and parameters."""

from collections import Counter
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.progress import tracked
from nearkin._utils.threads import blocks
from nearkin.algorithms.config import SearchParams
from nearkin.auto.folds import CVPlan, Fold
from nearkin.auto.members import LOCAL_VARIANCE_PARAMS, shared_search
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.metric.learn import Candidate
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.editing import condense, edit
from nearkin.estimators.probabilities import rows_at_once
from nearkin.index.frozen import FrozenIndex
from nearkin.index.ties import LeaveOneOutIds
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import Weighting
from nearkin.tables.schema import Features

_KS_BY_WEIGHTING = {
    "distance_squared": (1, 2, 3, 5, 8, 12, 20, 40, 80, 128),
    "tricube": (3, 8, 20, 50, 128),
}
_LINEAR_KS = (16, 40, 100, 200)
_LINEAR_RIDGES = (0.3, 3.0)
_MAX_LINEAR_VALUES = 1 << 16  # Neighbours times coordinates.
_MAX_ENSEMBLE_SIZE = 8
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
    predictions: Any  # Sparse: for each validation row, its probabilities or its one value.
    variances: Floats  # For regression: the local variance at each validation row.


class _FoldResult(NamedTuple):
    """What one embedding gives for one fold's validation rows, in the forms of `Selection`."""

    predictions: dict[PredictParams, Any]
    variances: Floats


def _param_grid(data: TuningData, fixed: FixedParams, points: Any) -> list[PredictParams]:
    """List the sets of parameters to try on embedded rows."""
    grid = []
    if fixed.aggregate != "linear":
        aggregate = fixed.aggregate or ("mean" if data.is_regression else "vote")
        for weights, ks in _KS_BY_WEIGHTING.items():
            grid += [PredictParams(k, weights, aggregate, 1.0) for k in ks]
    if fixed.aggregate in (None, "linear") and not sparse.issparse(points):
        affordable = [k for k in _LINEAR_KS if k * points.shape[1] <= _MAX_LINEAR_VALUES]
        for k, ridge in product(affordable or [min(_LINEAR_KS)], _LINEAR_RIDGES):
            grid.append(PredictParams(k, "tricube", "linear", ridge))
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


def _predict_fold(
    data: TuningData, embedding: Embedding, fold: Fold, fixed: FixedParams, n_jobs: int | None
) -> _FoldResult:
    """Predict a fold's validation rows under every set of parameters, from one search."""
    points = embedding.transform(data.features)
    grid = _param_grid(data, fixed, points)
    if not grid:  # The user asked for a linear fit, which sparse rows cannot have.
        return _FoldResult({}, np.zeros(0))

    rows = fold.validation_rows
    training_set, all_ids = _searched_set(data, points, embedding.metric, fold, rows, fixed, n_jobs)
    left_out = None if all_ids is None else all_ids.part(rows)
    all_params = [*grid, LOCAL_VARIANCE_PARAMS] if data.is_regression else grid
    search = shared_search(training_set, points[rows], all_params, left_out)
    # One dense result is held at a time, since there may be thousands of classes.
    results = map(search.expected_targets, search.all_params)
    if data.is_regression:
        values = {params: sparse.csr_array(next(results)[:, :1]) for params in grid}
        return _FoldResult(values, _IDENTITY_SCALER.variances(next(results)))
    return _FoldResult({params: sparse.csr_array(next(results)) for params in grid}, np.zeros(0))


def _error_products(data: TuningData, rows: Positions, predictions: list[Any]) -> Floats:
    """Give the weighted dot product of the errors of each pair of models, on some rows."""
    targets = data.targets[rows]
    if data.is_regression:
        truth = sparse.csr_array(targets[:, None])
    else:
        one_hot = (np.ones(len(rows)), targets.astype(np.intp), np.arange(len(rows) + 1))
        truth = sparse.csr_array(one_hot, (len(rows), data.n_classes))
    root_weights = np.sqrt(data.sample_weight[rows] / data.sample_weight.max())[:, None]
    by_model = [((one - truth) * root_weights).reshape(1, -1) for one in predictions]
    errors = sparse.vstack(by_model, "csr")
    return (errors @ errors.T).toarray()


def greedy_ensemble_selection(error_products: Floats, max_size: int) -> Counter[int]:
    """Count how often each model is picked by forward selection with replacement.

    Each step adds the model that most lowers the squared error of the mean (Caruana et al., 2004).
    `error_products` holds the dot products of the models' errors.
    """
    chosen: list[int] = []
    errors = []
    for size in range(1, max_size + 1):
        so_far = error_products[np.ix_(chosen, chosen)].sum()
        totals = so_far + 2 * error_products[chosen].sum(axis=0) + error_products.diagonal()
        chosen.append(int(totals.argmin()))
        errors.append(totals.min() / size**2)
    # The fewest models that come within a thousandth of the best.
    best_size = 1 + np.argmax(np.array(errors) <= 1.001 * min(errors))
    return Counter(chosen[:best_size])


def _weights_by_candidate(
    models: list[tuple[int, PredictParams]], counts: Counter[int]
) -> dict[int, dict[PredictParams, float]]:
    weights: dict[int, dict[PredictParams, float]] = {}
    for model, count in counts.most_common():
        candidate, params = models[model]
        weights.setdefault(candidate, {})[params] = count / counts.total()
    return dict(sorted(weights.items(), key=lambda item: -sum(item[1].values())))


def _mean_prediction(predictions: list[Any], counts: Counter[int]) -> Any:
    return sum(predictions[model] * (count / counts.total()) for model, count in counts.items())


def _nested_predictions(
    data: TuningData, plan: CVPlan, predictions: list[Any], max_size: int
) -> Any:
    """Predict each fold's validation rows by the models that the other folds select."""
    by_fold = []
    products = []
    start = 0
    for fold in plan.folds:
        stop = start + len(fold.validation_rows)
        by_fold.append([one[start:stop] for one in predictions])
        products.append(_error_products(data, fold.validation_rows, by_fold[-1]))
        start = stop
    means = []
    for number, own in enumerate(by_fold):
        of_others = np.delete(products, number, axis=0).sum(axis=0)
        means.append(_mean_prediction(own, greedy_ensemble_selection(of_others, max_size)))
    return sparse.vstack(means, "csr")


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
    tasks = [
        (position, embedding, fold)
        for position, candidate in enumerate(candidates)
        for embedding, fold in zip(candidate.by_fold, plan.folds, strict=True)
    ]
    results: list[list[_FoldResult]] = [[] for _ in candidates]  # By candidate, and then by fold.
    for position, embedding, fold in tracked("Choosing k and the weights", tasks):
        results[position].append(_predict_fold(data, embedding, fold, fixed, n_jobs))

    models = []
    predictions = []
    for position, by_fold in enumerate(results):
        for params in by_fold[0].predictions:
            models.append((position, params))
            predictions.append(sparse.vstack([one.predictions[params] for one in by_fold], "csr"))

    rows = np.concatenate([fold.validation_rows for fold in plan.folds])
    is_one_model = not fixed.blend or fixed.n_neighbors is not None or fixed.edit
    max_size = 1 if is_one_model else _MAX_ENSEMBLE_SIZE
    counts = greedy_ensemble_selection(_error_products(data, rows, predictions), max_size)

    weights = _weights_by_candidate(models, counts)
    mean = _mean_prediction(predictions, counts)
    if is_nested and len(plan.folds) > 1:
        mean = _nested_predictions(data, plan, predictions, max_size)
    first_member = next(iter(weights))
    variances = np.concatenate([result.variances for result in results[first_member]])
    return Selection(weights, rows, mean, variances)
