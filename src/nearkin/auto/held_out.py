"""Copies of an Auto model that can judge its own rows as if they were new."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from nearkin._utils.arrays import Ids, Positions, TableLike
from nearkin._utils.progress import tracked
from nearkin.auto.allowed import EVERY_ROW
from nearkin.auto.base import AutoBase
from nearkin.auto.cross_fitting import CrossFitted
from nearkin.auto.ensemble import Queries
from nearkin.auto.metric.embedding import LearnedEmbedding
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.output import Output
from nearkin.auto.tuning.folds import sample_size
from nearkin.estimators.decisions import DecidesByCost, costs_among
from nearkin.tables.containers import take_rows

Model = TypeVar("Model", bound=AutoBase)

_N_FOLDS = 3  # Few, because each costs a whole fit.
_MIN_ROWS_FOR_FOLDS = 15  # With fewer, a fit on two thirds of them would learn no distance.
_MIN_ROWS_PER_COEFFICIENT = 10  # The usual rule of thumb against overfitting a linear model.


class LeaveOneOut:
    """Predicts some of a model's learned rows from the others, as `X=None` does for all of them.

    It is costly to make, and then serves any number of calls. It is immutable.
    """

    def __init__(self, model: AutoBase) -> None:
        self._model = model
        self._cross_fitted = CrossFitted(model._fitted())

    def models(self, X: TableLike, ids: Ids) -> Iterator[tuple[Positions, Any, Queries]]:
        """Split rows `X`, which are the learned rows `ids`, among copies of the model.

        Yields positions in `X`, a copy, and what to pass as `X` to that copy's `predict` methods.
        """
        model = self._model
        queries = Queries(model._aligned(model._output(), X), EVERY_ROW, ids)
        for positions, outputs, of_fold in self._cross_fitted.by_fold(queries):
            yield positions, model._with_outputs(outputs), of_fold


def _can_memorize(output: Output, table: TableLike) -> bool:
    """Tell whether the distance has so many coefficients that it can fit single rows' targets."""
    if not any(isinstance(member.embedding, LearnedEmbedding) for member in output.members):
        return False
    features = output.schema.encode(take_rows(table, np.arange(1)))
    widths = [matrix.shape[1] for matrix in (features.numbers, *features.vectors)]
    n_coefficients = sum(widths) + sum(features.n_levels)
    n_rows = min(table.shape[0], sample_size(features))
    return bool(_MIN_ROWS_PER_COEFFICIENT * n_coefficients > n_rows)


def fitted_on_subset(model: Model, table: TableLike, y: NDArray[Any], rows: Positions) -> Model:
    """Fit a copy of a fitted model on some of its `rows`, for familiar rows only."""
    subset = take_rows(table, rows)
    kinds = model.kinds_
    for name, kind in model.kinds_.items():
        if kind == "vector" and subset.column(name).missing_mask().all():
            kinds[name] = "ignore"  # No cell is left to give the vectors' length.
    k = model.n_neighbors and min(model.n_neighbors, len(rows) - 1)
    refitted = clone(model).set_params(kinds=kinds, n_neighbors=k)
    if isinstance(refitted, DecidesByCost):
        refitted.costs = costs_among(refitted.costs, y[rows])
    return refitted._fit_for_familiar_rows(subset, y[rows])


def cross_fitted_models(
    model: Model, table: TableLike, y: NDArray[Any]
) -> list[tuple[Model, Positions, Positions]]:
    """Give models that between them judge each row once. `model` was fitted on `table` and `y`.

    Each comes with the rows that it holds, by id, and the rows that it may judge. Its distance was
    not shaped by the targets of the latter.

    Usually the model itself serves for all the rows. But a distance learned from words or rare
    levels puts each training row among others of its target, even if that target is wrong. Such a
    model is fitted again without each fold of the rows. Networks overfit in the same way, but each
    was already trained without one fold.
    """
    output = model._output()
    all_rows = np.arange(len(y))
    if len(y) < _MIN_ROWS_FOR_FOLDS or not _can_memorize(output, table):
        if not any(isinstance(member.embedding, NetworkEmbedding) for member in output.members):
            return [(model, all_rows, all_rows)]
        by_fold = CrossFitted([output]).first_output()
        return [(model._with_outputs([own]), all_rows, rows) for rows, own in by_fold]
    order = np.lexsort((output.schema.encode(table).hashes(), y))
    models = []
    for fold in tracked("Learning the distance without each fold", range(_N_FOLDS)):
        rows = np.sort(order[fold::_N_FOLDS])
        learned = np.setdiff1d(all_rows, rows)
        models.append((fitted_on_subset(model, table, y, learned), learned, rows))
    return models
