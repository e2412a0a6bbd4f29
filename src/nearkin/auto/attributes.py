"""The fitted attributes of an Auto model, which are all read from its `Ensemble`."""

import copy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from nearkin.auto.ensemble import Softmax
from nearkin.auto.output import Ensemble
from nearkin.auto.tuning.cases import CASE_NAMES, FAMILIAR, cases_of
from nearkin.estimators.protocols import TrainingData
from nearkin.tables.kinds import USED_KINDS


class AutoAttributes:
    """What a fitted Auto model shows of its columns, rows and neighbour models."""

    _ensemble: Ensemble | None

    def _fitted(self) -> Ensemble:
        ensemble = self._ensemble
        if ensemble is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )
        return ensemble

    def _training_data(self) -> TrainingData:
        ensemble = self._fitted()
        y = ensemble.training_set.y()
        if ensemble.target_scaler is not None:  # The second output only serves the intervals.
            by_output = [one.training_set.y()[:, 0] for one in ensemble.outputs]
            y = np.column_stack(by_output) if ensemble.further_outputs else by_output[0]
        rows = ensemble.raw_rows.rows(ensemble.schema)
        return TrainingData(rows, y, ensemble.schema, ensemble.dropped_fingerprints)

    @property
    def kinds_(self) -> dict[str, str]:
        """How each column was read, by name."""
        return {name: kind for name, (kind, _) in self._fitted().schema.column_types.items()}

    @property
    def notes_(self) -> dict[str, str]:
        """Why a column was left out, or what else is worth knowing of it, by name."""
        notes = {}
        for name, (kind, note) in self._fitted().schema.column_types.items():
            if kind not in USED_KINDS:
                notes[name] = f"left out: {note or 'as asked'}"
            elif note:
                notes[name] = note
        return notes

    @property
    def column_weights_(self) -> dict[str, float]:
        """Each used column's share of the distance between rows, the largest first."""
        return dict(self._fitted().column_weights)

    @property
    def models_(self) -> list[dict[str, Any]]:
        """The neighbour models that are averaged, each with its share and its parameters."""
        return _described_models(self._fitted(), FAMILIAR)

    @property
    def cases_(self) -> dict[str, list[dict[str, Any]]]:
        """The `models_` for each case, if later rows or new groups have their own."""
        ensemble = self._fitted()
        cases = cases_of(ensemble.structure) if ensemble.conformal_scores.by_case else []
        return {CASE_NAMES[case]: _described_models(ensemble, case) for case in cases}

    @property
    def time_column_(self) -> str | None:
        """The column by which a row is later than the fitted ones, if there is one."""
        return self._fitted().time_column

    @property
    def group_column_(self) -> str | None:
        """The column by which a row is of a new group, if one was found."""
        return self._fitted().group_column

    @property
    def ids_(self) -> NDArray[np.int64]:
        """The ids of the fitted rows, ascending: their positions, until some are dropped."""
        return self._fitted().training_set.index.ids()

    @property
    def n_features_in_(self) -> int:
        """The number of columns, used or not."""
        return self._fitted().schema.n_columns

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of the columns, if they had names."""
        schema = self._fitted().schema
        if not schema.has_names:
            raise AttributeError("The fitted columns had no names.")
        return np.array(list(schema.column_types), object)


Model = TypeVar("Model", bound=AutoAttributes)


def with_ensemble(model: Model, ensemble: Ensemble) -> Model:
    """Give a copy of a model that answers from another ensemble."""
    result = copy.copy(model)
    result._ensemble = ensemble
    return result


def _described_models(ensemble: Ensemble, case: int) -> list[dict[str, Any]]:
    return [
        {
            "share": weight,
            "scaling": member.embedding.scaling,
            "metric": member.embedding.metric,
            "trend": member.embedding.has_trend,
            "n_neighbors": params.n_neighbors,
            "weights": str(params.weights)
            if isinstance(params.weights, Softmax)
            else params.weights,
            "aggregate": params.aggregate,
            "ridge": params.ridge,
        }
        for member in ensemble.members
        if member.case == case
        for params, weight in zip(member.all_params, member.weights, strict=True)
    ]
