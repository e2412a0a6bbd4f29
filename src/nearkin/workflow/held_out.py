"""An Auto model's distance and predictions, for rows whose targets it must not have used."""

import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from nearkin._utils.arrays import Positions
from nearkin._utils.progress import tracked
from nearkin.auto.classifier import AutoClassifier
from nearkin.auto.cross_fitting import CrossFitted
from nearkin.auto.internals import AutoModel, ensemble_of, fit_for_familiar_rows
from nearkin.auto.metric.embedding import LearnedEmbedding
from nearkin.auto.metric.network import NetworkEmbedding
from nearkin.auto.tuning.folds import MAX_SAMPLE_ROWS
from nearkin.diagnostics.sample import Sample
from nearkin.tables.containers import take_rows

_N_FOLDS = 3
_MIN_ROWS_FOR_FOLDS = 15
_MIN_ROWS_PER_COEFFICIENT = 10


class HeldOut(NamedTuple):
    """A model, and the rows that it can judge as if they were new. Positions are in the table."""

    model: AutoModel
    learned: Positions  # The row of each of the model's ids.
    rows: Positions
    points: Any  # All the rows, in the coordinates of the neighbour model of largest share.
    metric: str

    @classmethod
    def of(cls, model: AutoModel, table: Any, learned: Positions, rows: Positions) -> "HeldOut":
        """Embed a table, of which the model was fitted on the rows `learned`."""
        ensemble = ensemble_of(model)
        embedding = ensemble.members[0].embedding
        points = embedding.transform(ensemble.schema.encode(table))
        return cls(model, learned, rows, points, embedding.metric)

    def sample(self, y: NDArray[Any]) -> Sample:
        """Shuffle all the rows for the diagnostics, with `rows` first."""
        task = "classification" if isinstance(self.model, AutoClassifier) else "regression"
        sample = Sample.of(self.points, y, self.metric, task, max_rows=None)
        return sample.take(np.argsort(~np.isin(sample.positions, self.rows), kind="stable"))

    def model_without(self, rows: Any) -> AutoModel:
        """Give a copy of the model that has forgotten some rows, unless it has no others."""
        ids = np.intersect1d(np.flatnonzero(np.isin(self.learned, rows)), self.model.ids_)
        if len(ids) in (0, len(self.model.ids_)):
            return self.model
        return copy.copy(self.model).forget(ids)


def _can_memorize(model: AutoModel, table: Any) -> bool:
    """Tell whether the distance has so many coefficients that it can fit single rows' targets."""
    ensemble = ensemble_of(model)
    if not any(isinstance(member.embedding, LearnedEmbedding) for member in ensemble.members):
        return False
    features = ensemble.schema.encode(take_rows(table, np.arange(1)))
    widths = [matrix.shape[1] for matrix in (features.numbers, *features.vectors)]
    n_coefficients = sum(widths) + sum(features.n_levels)
    return bool(_MIN_ROWS_PER_COEFFICIENT * n_coefficients > min(table.shape[0], MAX_SAMPLE_ROWS))


def held_out_models(model: AutoModel, table: Any, y: NDArray[Any]) -> list[HeldOut]:
    """Give models that between them judge each row once. `model` was fitted on all the rows.

    Usually that is the model itself. But a distance learned from words or rare levels puts each
    training row among others of its target, even a wrong one. It is then cross-fitted: learned
    again without each fold of the rows. Networks do so too, and have their folds already.
    """
    everyone = np.arange(len(y))
    if len(y) < _MIN_ROWS_FOR_FOLDS or not _can_memorize(model, table):
        ensemble = ensemble_of(model)
        if any(isinstance(member.embedding, NetworkEmbedding) for member in ensemble.members):
            by_fold = CrossFitted(ensemble).fold_models(model)
            return [HeldOut.of(own, table, everyone, rows) for rows, own in by_fold]
        return [HeldOut.of(model, table, everyone, everyone)]
    order = np.lexsort((ensemble_of(model).schema.encode(table).hashes(), y))
    models = []
    for fold in tracked("Learning the distance without each fold", range(_N_FOLDS)):
        rows = np.sort(order[fold::_N_FOLDS])
        learned = np.setdiff1d(everyone, rows)
        k = model.n_neighbors and min(model.n_neighbors, len(learned) - 1)
        refitted = clone(model).set_params(kinds=model.kinds_, n_neighbors=k)
        fit_for_familiar_rows(refitted, take_rows(table, learned), y[learned])
        models.append(HeldOut.of(refitted, table, learned, rows))
    return models
