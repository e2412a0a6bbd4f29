"""An Auto model's distance and predictions, for rows whose targets it must not have used."""

import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import CheckedRows, Positions, TableLike
from nearkin.auto import (
    AutoClassifier,
    AutoModel,
    cross_fitted_models,
    learned_coordinates,
)
from nearkin.diagnostics.sample import Sample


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
