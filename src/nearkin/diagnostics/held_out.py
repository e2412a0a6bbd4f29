"""An Auto model's distance and predictions, for rows whose targets it must not have used."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import CheckedRows, Positions, TableLike
from nearkin._utils.threads import blocks
from nearkin.auto import (
    AutoClassifier,
    AutoModel,
    LeaveOneOut,
    cross_fitted_models,
    learned_coordinates,
)
from nearkin.diagnostics.sample import Sample
from nearkin.estimators.probabilities import rows_at_once
from nearkin.tables.containers import take_rows

# Some rows in parts. Each part has its positions among those rows, the model that is to predict
# it, and the `X` to pass to that model.
ModelQueries = Iterator[tuple[Positions, Any, TableLike]]


class HeldOut(NamedTuple):
    """A model, and the rows that it can judge as if they were new. Positions are in the table."""

    model: AutoModel
    learned: Positions  # The row of each of the model's ids.
    rows: Positions  # Those that it may judge.
    points: CheckedRows  # All the rows, in the coordinates of the model's learned distance.
    metric: str

    @classmethod
    def of(
        cls, model: AutoModel, table: TableLike, learned: Positions, rows: Positions
    ) -> "HeldOut":
        """Embed a table, of which the model was fitted on the rows `learned`."""
        return cls(model, learned, rows, learned_coordinates(model, table), model.effective_metric_)

    def sample(self, y: NDArray[Any]) -> Sample:
        """Shuffle all the rows for the diagnostics, with `rows` first."""
        task = "classification" if isinstance(self.model, AutoClassifier) else "regression"
        sample = Sample.of(self.points, y, self.metric, task, max_rows=None)
        return sample.take(np.argsort(~np.isin(sample.positions, self.rows), kind="stable"))

    def model_without(self, rows: ArrayLike) -> AutoModel:
        """Give a copy of the model that has forgotten some rows, unless it has no others."""
        ids = np.intersect1d(np.flatnonzero(np.isin(self.learned, rows)), self.model.ids_)
        if len(ids) in (0, len(self.model.ids_)):
            return self.model
        return copy.copy(self.model).forget(ids)


def held_out_models(model: AutoModel, table: TableLike, y: NDArray[Any]) -> list[HeldOut]:
    """Give models that between them judge each row once. `model` was fitted on all the rows."""
    return [
        HeldOut.of(own, table, learned, rows)
        for own, learned, rows in cross_fitted_models(model, table, y)
    ]


class LeftOutModels:
    """Assigns rows of a model's table to copies of the model that do not predict from them.

    `models` are the model's `held_out_models`. The object is immutable.
    """

    def __init__(self, model: AutoModel, models: list[HeldOut], table: TableLike) -> None:
        learned = models[0].learned
        is_refitted = len(learned) < table.shape[0]
        self._models = models if is_refitted else [models[0]._replace(model=model, rows=learned)]
        self._table = table
        self._leave_one_out = None if is_refitted else LeaveOneOut(model)
        n_classes = len(model.classes_) if isinstance(model, AutoClassifier) else 1
        self._block_size = rows_at_once(n_classes)

    def _by_fold(self, rows: Positions, forgotten: Positions) -> ModelQueries:
        for held_out in self._models:
            at = np.flatnonzero(np.isin(rows, held_out.rows))
            model = held_out.model_without(forgotten) if len(at) else None
            for block in blocks(len(at), self._block_size):
                yield at[block], model, take_rows(self._table, rows[at[block]])

    def all_left_out(self, rows: Positions) -> ModelQueries:
        """Pair rows with models that hold none of them, but whose distance may have used them."""
        return self._by_fold(rows, forgotten=rows)

    def each_left_out(self, rows: Positions) -> ModelQueries:
        """Pair each row with a model that has seen neither it nor its target."""
        if self._leave_one_out is None:
            yield from self._by_fold(rows, forgotten=rows[:0])
            return
        for block in blocks(len(rows), self._block_size):
            queries = take_rows(self._table, rows[block])
            for at, model, own in self._leave_one_out.models(queries, rows[block]):
                yield block.start + at, model, own
