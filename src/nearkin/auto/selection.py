"""Choosing the blend: try each distance under each rule on held-out rows, then add up the best."""

from collections import Counter
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.progress import tracked
from nearkin.algorithms.config import SearchParams
from nearkin.auto.folds import CVPlan, Fold
from nearkin.auto.members import LOCAL_VARIANCE_PARAMS, expected_targets, shared_search
from nearkin.auto.metric.embedding import Embedding
from nearkin.auto.metric.learn import Candidate
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.editing import condense, edit
from nearkin.index.frozen import FrozenIndex
from nearkin.index.index import Index
from nearkin.predict.predict import PredictParams
from nearkin.predict.training_set import TrainingSet
from nearkin.tables.schema import Features

_AVERAGE_KS = {
    "distance_squared": (1, 2, 3, 5, 8, 12, 20, 40, 80, 128),
    "tricube": (3, 8, 20, 50, 128),
}
_LINEAR_KS, _RIDGES = (16, 40, 100, 200), (0.3, 3.0)
_MAX_LINEAR_VALUES = 1 << 16  # Neighbours times coordinates.
_ROUNDS, _EDITING_K = 8, 5


class FixedParams(NamedTuple):
    """What the user has settled."""

    n_neighbors: int | None
    weights: Any
    aggregate: str | None
    blend: bool
    edit: bool = False
    condense: bool = False

    def thinned(self, rows: Any, classes: Floats, metric: str, kept: Positions) -> Positions:
        """Narrow the rows `kept` by editing and then condensing, as far as those are asked for."""
        if self.edit and len(kept) > _EDITING_K:
            kept = kept[edit(rows[kept], classes[kept], _EDITING_K, metric)]
        return kept[condense(rows[kept], classes[kept], metric)] if self.condense else kept


class TuningData(NamedTuple):
    """All the rows, with standard scores or class numbers for targets."""

    features: Features
    targets: Floats
    sample_weight: Floats
    n_classes: int  # 0 for amounts.
    n_jobs: int | None


class Selection(NamedTuple):
    """The blend, and how it did on rows whose targets shaped no distance."""

    shares: dict[int, dict[PredictParams, float]]  # By candidate, the weightiest first.
    rows: Any
    predictions: Any  # Sparse, with a row for each of `rows`.
    variances: Floats  # Around each, for amounts.


def _rules(fixed: FixedParams, is_regression: bool, rows: Any, most: int) -> list[PredictParams]:
    average = fixed.aggregate or ("mean" if is_regression else "vote")
    all_params = [
        PredictParams(k, weights, average, 1.0) for weights, ks in _AVERAGE_KS.items() for k in ks
    ]
    can_be_linear = not sparse.issparse(rows) and fixed.aggregate in (None, "linear")
    if fixed.aggregate == "linear":
        all_params = []
    ks = [k for k in _LINEAR_KS if k * rows.shape[1] <= _MAX_LINEAR_VALUES] or _LINEAR_KS[:1]
    all_params += [
        PredictParams(k, "tricube", "linear", ridge)
        for k, ridge in product(ks, _RIDGES)
        if can_be_linear
    ]
    settled = (
        rule._replace(
            n_neighbors=fixed.n_neighbors or min(rule.n_neighbors, most),
            weights=fixed.weights or rule.weights,
        )
        for rule in all_params
    )
    return list(dict.fromkeys(settled))


def _try(
    problem: TuningData, embedding: Embedding, trial: Fold, fixed: FixedParams
) -> tuple[dict[PredictParams, Any], Floats]:
    """Give each rule's predictions for a trial's rows, and the variances around them."""
    features, targets, sample_weight, n_classes, n_jobs = problem
    rows = embedding.coordinates(features)
    if fixed.edit or fixed.condense:
        others = (
            np.setdiff1d(np.flatnonzero(sample_weight), trial.scored)
            if trial.searched is None
            else trial.searched
        )
        trial = trial._replace(searched=fixed.thinned(rows, targets, embedding.metric, others))
    searched = slice(None) if trial.searched is None else trial.searched
    all_params = _rules(fixed, not n_classes, rows, int(np.count_nonzero(sample_weight)) - 1)
    standard = TargetScaler(0.0, 1.0)
    index = FrozenIndex.build(rows[searched], embedding.metric, None, SearchParams(n_jobs=n_jobs))
    y = targets[searched] if n_classes else standard.outputs(targets[searched])
    training_set = TrainingSet.of(index, y, sample_weight[searched], is_classifier=n_classes > 0)
    if n_classes:
        training_set = training_set.declaring([np.arange(n_classes)])
    left_out = None
    if trial.searched is None:
        left_out = training_set.leave_one_out_ids().part(trial.scored)
    to_search = all_params if n_classes else [*all_params, LOCAL_VARIANCE_PARAMS]
    answers = expected_targets(shared_search(training_set, rows[trial.scored], to_search, left_out))
    predictions = {
        rule: sparse.csr_array(next(answers)[:, : max(n_classes, 1)]) for rule in all_params
    }
    return predictions, np.zeros(0) if n_classes else standard.variances(next(answers))


def isolations(problem: TuningData, plan: CVPlan, candidate: Candidate) -> Floats | None:
    """Give the sorted distances of held-out rows to their nearest, if text shapes a trend.

    That trend fits its own rows so well that they bunch up, and any new row looks remote.
    """
    if not (candidate.final.has_trend and problem.features.vectors):
        return None
    found = []
    for embedding, trial in zip(candidate.by_fold, plan.trials, strict=True):
        rows, learned = embedding.coordinates(problem.features), plan.sample[trial.is_learned]
        # Rows beyond the sample shape no trend, but a query finds them too.
        others = np.setdiff1d(np.flatnonzero(problem.sample_weight), plan.sample)
        index = Index(rows[np.append(learned, others)], embedding.metric, n_jobs=problem.n_jobs)
        found.append(index.search(rows[trial.scored], 1)[0][:, 0])
    return np.sort(np.concatenate(found))


def greedy_ensemble_selection(products: Floats, n_rounds: int) -> Counter[int]:
    """Add, again and again, the model that most lowers the mean's squared error.

    `products` holds the dot products of the models' errors (Caruana et al., 2004).
    """
    chosen: list[int] = []
    errors = []
    for size in range(1, n_rounds + 1):
        earlier = products[np.ix_(chosen, chosen)].sum()
        totals = earlier + 2 * products[chosen].sum(axis=0) + products.diagonal()
        chosen.append(int(totals.argmin()))
        errors.append(totals.min() / size**2)
    # The fewest models that come within a thousandth of the best.
    return Counter(chosen[: 1 + np.argmax(np.array(errors) <= 1.001 * min(errors))])


def select_ensemble(
    problem: TuningData, plan: CVPlan, candidates: list[Candidate], fixed: FixedParams
) -> Selection:
    """Score every candidate under every rule, and blend them."""
    numbers = list(product(range(len(candidates)), range(len(plan.trials))))
    tried = {
        (one, trial): _try(problem, candidates[one].by_fold[trial], plan.trials[trial], fixed)
        for one, trial in tracked("Choosing k and the weights", numbers)
    }
    rows, trials = np.concatenate([trial.scored for trial in plan.trials]), range(len(plan.trials))
    models = [(one, rule) for one in range(len(candidates)) for rule in tried[one, 0][0]]
    predictions = [
        sparse.vstack([tried[one, trial][0][rule] for trial in trials], "csr")
        for one, rule in models
    ]

    targets, roots = (
        problem.targets[rows],
        np.sqrt(problem.sample_weight[rows] / problem.sample_weight.max()),
    )
    truth = sparse.csr_array(targets[:, None])
    if problem.n_classes:
        ones = np.ones(len(rows)), targets.astype(np.intp), np.arange(len(rows) + 1)
        truth = sparse.csr_array(ones, (len(rows), problem.n_classes))
    errors = sparse.vstack(
        [((one - truth) * roots[:, None]).reshape(1, -1) for one in predictions], "csr"
    )
    is_blended = fixed.blend and fixed.n_neighbors is None and not fixed.edit
    counts = greedy_ensemble_selection((errors @ errors.T).toarray(), _ROUNDS if is_blended else 1)

    shares: dict[int, dict[PredictParams, float]] = {}
    for number, count in counts.most_common():
        shares.setdefault(models[number][0], {})[models[number][1]] = count / counts.total()
    shares = dict(sorted(shares.items(), key=lambda item: -sum(item[1].values())))
    blended = sum(
        predictions[number] * (count / counts.total()) for number, count in counts.items()
    )
    variances = np.concatenate([tried[next(iter(shares)), trial][1] for trial in trials])
    return Selection(shares, rows, blended, variances)
