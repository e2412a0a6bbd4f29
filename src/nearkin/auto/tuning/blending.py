"""Choosing which models to average, by their held-out error and by what they cost to predict with.

Costs are rough microseconds for a query, from counted work and never from timing.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import Floats, Positions
from nearkin.predict.predict import PredictParams

_PRICE = 0.0005  # The share of the error that a microsecond for each query is worth.
_MIN_ROWS_FOR_FULL_PRICE = 3000  # With fewer, errors are less certain and averaging gains more.
# Networks are validated one by one and then joined, which lowers their error by about this share.
_BAGGING_GAIN = 0.03
_MAX_BRIER_ROWS = 1000
_MAX_BRIER_VALUES = 30_000
_PRIOR_SHARE = 0.005  # It keeps the log loss finite.


class HeldOutModels(NamedTuple):
    """The models to choose from. Each is one candidate embedding under one set of parameters."""

    candidates: Positions
    answers: Floats  # (model, row, value); see `Truth`.
    search_costs: Floats  # The models of one candidate share the costliest of their searches.
    own_costs: Floats
    is_bagged: Floats


class Truth(NamedTuple):
    """The held-out rows, as (row, value).

    Under the squared error, the values are a standard score or the one-hot class. Under the log
    loss, an answer is the vote for the row's own class, and the target is that class's prior.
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
    """Give the share of the error that a microsecond is worth, for a table of so many rows."""
    return _PRICE * min(1, n_rows / _MIN_ROWS_FOR_FULL_PRICE) ** 2


def costs(points: Any, params: PredictParams, is_compact: bool) -> tuple[float, float]:
    """Give the cost of a model's search, and of its prediction from the neighbours.

    Coordinates are compact if a few of them hold most of the variance, so that a tree finds rows
    almost whatever their number.
    """
    n_rows, n_coordinates = points.shape
    if sparse.issparse(points):
        n_coordinates = points.nnz / n_rows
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
    # The fewest models that come within a two-thousandth of the best.
    return Counter(chosen[: 1 + np.argmax(np.array(objectives) <= min(objectives) + 0.0005)])
