"""The fitted attributes of an Auto model, which are all read from its first `Output`."""

import copy
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.metric.embedding import Softmax
from nearkin.auto.output import Output
from nearkin.auto.tuning.cases import CASE_NAMES, FAMILIAR
from nearkin.estimators.protocols import TrainingData, not_fitted_error
from nearkin.tables.kinds import USED_KINDS

_MAX_NAMED_ROWS = 10


class AutoAttributes:
    """What a fitted Auto model shows of its columns, rows and neighbour models."""

    _outputs: tuple[Output, ...] | None  # One for each target, once the model is fitted.
    target_name_: str | None
    source_rows_: Positions | None

    def _fitted(self) -> tuple[Output, ...]:
        outputs = self._outputs
        if outputs is None:
            raise not_fitted_error(self)
        return outputs

    def _output(self, number: int = 0) -> Output:
        """Give one output, by the number that the user passed as `output`."""
        outputs = self._fitted()
        if not isinstance(number, int | Integral) or number not in range(len(outputs)):
            raise ValueError(f"output must be from 0 to {len(outputs) - 1}; got {number!r}.")
        return outputs[number]

    def _with_outputs(self, outputs: Iterable[Output]) -> Self:
        """Give a copy of the model that answers from other outputs."""
        result = copy.copy(self)
        result._outputs = tuple(outputs)
        return result

    def _training_data(self) -> TrainingData:
        outputs = self._fitted()
        first = outputs[0]
        if first.target_scaler is None:
            y = first.training_set.y()
        else:  # A regressor's members also hold the squares, which only serve the intervals.
            columns = [output.training_set.y()[:, 0] for output in outputs]
            y = columns[0] if len(columns) == 1 else np.column_stack(columns)
        rows = first.raw_rows.rows(first.schema)
        return TrainingData(rows, y, first.schema, first.dropped_fingerprints)

    @property
    def kinds_(self) -> dict[str, str]:
        """How each column was read, by name."""
        return self._output().schema.kinds

    @property
    def notes_(self) -> dict[str, str]:
        """Why a column was left out, or what else is worth knowing of it, by name.

        A note on wild targets is under the target's name, or else under ``"target"``.
        """
        notes = {}
        for name, (kind, note) in self._output().schema.column_types.items():
            if kind not in USED_KINDS:
                notes[name] = f"left out: {note or 'as asked'}"
            elif note:
                notes[name] = note
        outputs = self._fitted()
        for number, output in enumerate(outputs):
            if output.wild_weights:
                name = self.target_name_ or ("target" if len(outputs) == 1 else f"target {number}")
                is_taken = name in output.schema.column_types
                notes[f"{name} (the target)" if is_taken else name] = self._wild_note(output)
        return notes

    def _wild_note(self, output: Output) -> str:
        """Name the rows with wild targets: by their place in the file, if there was one."""
        ids = np.array(list(output.wild_weights))
        targets, _ = output.training_set.store.of_ids(ids)
        if self.source_rows_ is not None and ids.max() < len(self.source_rows_):
            ids = self.source_rows_[ids]
        pairs = zip(ids[:_MAX_NAMED_ROWS], targets[:, 0], strict=False)
        rows = ", ".join(f"{target:g} in row {row}" for row, target in pairs)
        if len(ids) > _MAX_NAMED_ROWS:
            rows += f", and {len(ids) - _MAX_NAMED_ROWS:,} more"
        return f"far beyond all the other targets, and given almost no weight: {rows}"

    @property
    def column_weights_(self) -> dict[str, float]:
        """Each used column's share of the distance between rows, the largest first."""
        return dict(self._output().column_weights)

    @property
    def models_(self) -> list[dict[str, Any]]:
        """The neighbour models that are averaged, each with its share and its parameters."""
        return _described_models(self._output().cases[FAMILIAR])

    @property
    def cases_(self) -> dict[str, list[dict[str, Any]]]:
        """The `models_` for each case, if later rows or new groups have their own."""
        cases = self._output().cases
        if len(cases) == 1:
            return {}
        return {CASE_NAMES[case]: _described_models(ensemble) for case, ensemble in cases.items()}

    @property
    def time_column_(self) -> str | None:
        """The column by which a row is later than the fitted ones, if there is one."""
        return self._output().time_column

    @property
    def group_column_(self) -> str | None:
        """The column by which a row is of a new group, if one was found."""
        return self._output().group_column

    @property
    def ids_(self) -> NDArray[np.int64]:
        """The ids of the fitted rows, ascending: their positions, until some are dropped."""
        return self._output().training_set.index.ids()

    @property
    def n_features_in_(self) -> int:
        """The number of columns, used or not."""
        return self._output().schema.n_columns

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of the columns, if they had names."""
        return self._output().schema.feature_names()


def _described_models(ensemble: Ensemble) -> list[dict[str, Any]]:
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
        for params, weight in zip(member.all_params, member.weights, strict=True)
    ]
