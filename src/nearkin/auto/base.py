"""The base of the two Auto models: checking parameters, fitting, editing, and fitted attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.progress import as_job
from nearkin.algorithms.config import SearchParams, check_search_params
from nearkin.auto.allowed import Allowed
from nearkin.auto.cases import CASE_NAMES, FAMILIAR, cases_of
from nearkin.auto.edits import add_rows, remove_rows
from nearkin.auto.ensemble import Ensemble, Queries
from nearkin.auto.explain import explain_ensemble
from nearkin.auto.leave_one_out import CrossFitted
from nearkin.auto.members import PlainModel, Softmax
from nearkin.auto.novelty import far_out
from nearkin.auto.selection import FixedParams
from nearkin.auto.tuning import Tuner, TuningTargets
from nearkin.estimators.base import check_optional_count, edit_lock
from nearkin.estimators.protocols import TrainingData
from nearkin.explain.explanation import Explanations
from nearkin.index.validation import check_count
from nearkin.metrics import make_space
from nearkin.metrics.space import NormSpace
from nearkin.predict.predict import check_predict_params
from nearkin.predict.targets import as_sample_weight
from nearkin.tables.kinds import USED_KINDS
from nearkin.tables.schema import as_rows

# The positions of some queries of a call, the ensemble that answers them, and those queries.
Parts = Iterator[tuple[Positions, Ensemble, Queries]]


@dataclass(kw_only=True, eq=False, repr=False)
class AutoBase(BaseEstimator):
    """An estimator that holds an `Ensemble`.

    A call reads the ensemble once, so an edit on another thread never splits a call.
    """

    _AGGREGATES: ClassVar[tuple[str, ...]]

    kinds: Mapping[Any, str] | None = None
    n_neighbors: int | None = None
    metric: str | None = None
    weights: Any = None
    aggregate: str | None = None
    blend: bool = True
    text_encoder: Any = None
    n_jobs: int | None = None
    random_state: int = 0
    recall: float = 1.0

    _ensemble: Ensemble | None = field(default=None, init=False)
    target_name_: str | None = field(init=False)

    # What subclasses override.

    def _plain(self, **params: Any) -> PlainModel:
        """Make the plain estimator that holds a member's rows."""
        raise NotImplementedError

    def _validate_y(self, y: Any, n_rows: int) -> NDArray[Any]:
        raise NotImplementedError

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        raise NotImplementedError

    def _fixed_params(self) -> FixedParams:
        return FixedParams(self.n_neighbors, self.weights, self.aggregate, self.blend)

    # Fitting and editing.

    def _check_parameters(self) -> None:
        check_optional_count(self.n_neighbors, "n_neighbors")
        weights = "uniform" if self.weights is None else self.weights
        aggregate = self._AGGREGATES[0] if self.aggregate is None else self.aggregate
        check_predict_params(weights, aggregate, self._AGGREGATES)
        search = SearchParams(
            recall=self.recall, n_jobs=self.n_jobs, random_state=self.random_state
        )
        check_search_params(search, make_space("euclidean", None))
        if self.metric is not None and not isinstance(make_space(self.metric, None), NormSpace):
            raise ValueError(
                f"metric={self.metric!r} has no meaning for weighted columns; use 'euclidean', "
                "'manhattan', 'chebyshev' or 'cosine', or a plain estimator."
            )

    def _check_enough_rows(self, n_rows: int) -> None:
        needed = 2
        if self.n_neighbors is not None:
            needed = max(needed, check_count(self.n_neighbors, "n_neighbors"))
        if n_rows < needed:
            subject = "Tuning" if needed == 2 else f"k={needed}"
            raise ValueError(
                f"{subject} takes at least {needed} rows with some weight; got n_samples={n_rows}."
            )

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Read the columns, learn their weights, choose the models, and learn all the rows.

        Parameters
        ----------
        X : data frame, Arrow table, array-like or sparse matrix of shape (n_rows, n_columns)
            The rows, gaps and all.
        y : array-like of shape (n_rows,)
            The targets. A regressor takes several, as (n_rows, n_targets).
        sample_weight : array-like of shape (n_rows,), optional
            Multiplies each row's vote, and its part in the tuning.
        groups : array-like of shape (n_rows,) or str, optional
            Tune only for groups not seen before, such as new patients. A column named here is left
            out.
        time : array-like of shape (n_rows,) or str, optional
            Tune only for later rows, given each row's date or number. With neither this nor
            `groups`, such columns are looked for, and each of `cases_` is tuned for.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> X = [[1, "north", 7], [2, "south", 7], [None, "north", 7], [9, "south", 7]]
        >>> nk.AutoRegressor().fit(X, [10, 20, 10, 90]).kinds_
        {'x0': 'number', 'x1': 'category', 'x2': 'constant'}
        """
        ensemble = self._tune(X, y, sample_weight, groups, time)
        name = getattr(y, "name", None)  # That of a pandas or Polars series.
        return self._set_fitted(ensemble, name if isinstance(name, str) and name else None)

    def _fit_for_familiar_rows(self, X: Any, y: Any) -> Self:
        """Fit as `fit` does, less the models for later rows and new groups."""
        ensemble = self._tune(X, y, None, groups=None, time=None, finds_cases=False)
        return self._set_fitted(ensemble, target_name=None)

    def _tune(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        time: Any,
        *,
        finds_cases: bool = True,
        **fit_params: Any,
    ) -> Ensemble:
        """Check the arguments and tune. `fit_params` go to each member's `partial_fit`."""
        rows = as_rows(X)
        y = self._validate_y(y, rows.shape[0])
        sample_weight = as_sample_weight(sample_weight, rows.shape[0])
        if len(y) and not sample_weight.any():
            raise ValueError(
                "Every row has a weight of zero; sample_weight must leave some rows a vote."
            )
        self._check_parameters()
        self._check_enough_rows(len(y))
        return _joined(
            [
                self._tune_output(rows, own, sample_weight, groups, time, finds_cases, fit_params)
                for own in _by_output(y)
            ]
        )

    def _tune_output(
        self,
        rows: Any,
        y: NDArray[Any],
        sample_weight: Floats,
        groups: Any,
        time: Any,
        finds_cases: bool,
        fit_params: dict[str, Any],
    ) -> Ensemble:
        fixed = self._fixed_params()
        encoded = self._encode_targets(y, sample_weight)
        self._check_enough_rows(int(np.count_nonzero(encoded.sample_weight)))

        def fit_model(metric: str, points: Any) -> PlainModel:
            outputs = y if encoded.scaler is None else encoded.scaler.outputs(y)
            model = self._plain(metric=metric, recall=self.recall)
            return model.partial_fit(points, outputs, sample_weight=sample_weight, **fit_params)

        tuner = Tuner(
            fixed=fixed,
            kinds=self.kinds,
            metric=self.metric,
            text_encoder=self.text_encoder,
            n_jobs=self.n_jobs,
            random_state=self.random_state,
            finds_cases=finds_cases,
            fit_model=fit_model,
        )
        return tuner.tune(rows, y, encoded, groups, time)

    def _set_fitted(self, ensemble: Ensemble, target_name: str | None) -> Self:
        for name in "source_rows_", "_file_format":  # They were those of an earlier fit.
            self.__dict__.pop(name, None)
        self.__dict__.update(_ensemble=ensemble, target_name_=target_name)
        return self

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: ArrayLike | None, **fit_params: Any
    ) -> Self:
        with edit_lock(self):
            if self._ensemble is None:
                ensemble = self._tune(X, y, sample_weight, groups=None, time=None, **fit_params)
                return self._set_fitted(ensemble, target_name=None)
            outputs = self._ensemble.outputs
            given = as_rows(X)
            by_output = _by_output(self._validate_y(y, given.shape[0]))
            if len(by_output) != len(outputs):
                raise ValueError(
                    f"y has {len(by_output)} targets, but the model was fitted with {len(outputs)}."
                )
            sample_weight = as_sample_weight(sample_weight, given.shape[0])
            self._ensemble = _joined(
                [
                    add_rows(one, self._aligned(one, given), own, sample_weight, **fit_params)
                    for one, own in zip(outputs, by_output, strict=True)
                ]
            )
        return self

    def forget(self, ids: ArrayLike) -> Self:
        """Drop fitted rows, and erase the levels and words that only they had.

        Scalings, weights and the calibration stay as `fit` made them.

        Parameters
        ----------
        ids : int or array-like of int
            Rows are numbered from 0 in the order they were learned.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoRegressor().fit([[0], [1], [2], [3]], [5, 6, 7, 8]).forget([1]).ids_
        array([0, 2, 3])
        """
        with edit_lock(self):
            self._ensemble = _joined([remove_rows(one, ids) for one in self._fitted().outputs])
        return self

    # Querying.

    def _fitted(self) -> Ensemble:
        ensemble = self._ensemble
        if ensemble is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )
        return ensemble

    def _aligned(self, ensemble: Ensemble, X: Any) -> Any:
        """Give `X` with its columns aligned to the fitted ones."""
        return ensemble.schema.align_columns(as_rows(X), type(self).__name__)

    def _parts(self, ensemble: Ensemble, X: Any, allow: Any) -> tuple[int, Parts]:
        """Count a call's queries for one output, and split them by the ensemble that answers."""
        index = ensemble.training_set.index
        rows = ensemble.raw_rows.rows(ensemble.schema) if X is None else self._aligned(ensemble, X)
        queries = Queries(rows, Allowed.of(allow, index, rows.shape[0]))
        if X is not None:
            return queries.n_rows, iter([(np.arange(queries.n_rows), ensemble, queries)])
        cross_fitted = CrossFitted(replace(ensemble, further_outputs=()))
        return queries.n_rows, cross_fitted.ensembles(queries, index.ids())

    @as_job("Explaining")
    def explain(self, X: Any, output: int = 0, *, allow: Any = None) -> Explanations:
        """Show the rows behind each prediction, their shares, and what sets them apart.

        A row's share is summed over the models of the query's case. Its distance is that of the
        first of them.

        Parameters
        ----------
        X, allow
            As in `predict`.
        output : int, default=0
            Which target to explain, if there are several.

        Returns
        -------
        list of Explanation
            It prints as tables, and has ``to_frame()``.

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y = [[1, "north"], [2, "south"], [8, "north"], [9, "south"]], [10, 20, 80, 90]
        >>> (why,) = nk.AutoRegressor(n_neighbors=1).fit(X, y).explain([[8, "north"]])
        >>> why.prediction, why.ids, why.shares, why.rows["x1"]
        (80.0, array([2]), array([1.]), array(['north'], dtype=object))
        """
        n_rows, parts = self._parts(self._fitted().of_output(output), X, allow)
        found = {
            positions[position]: explanation
            for positions, ensemble, queries in parts
            for position, explanation in explain_ensemble(ensemble, queries)
        }
        return Explanations(found[position] for position in range(n_rows))

    @as_job("Looking for far-out rows")
    def far_out(self, X: Any) -> NDArray[np.bool_]:
        """Tell which rows are unlike the fitted ones.

        A row is far out if it lies further from the fitted rows than 99% of those do from each
        other. It is also if a column with at least 5% of the weight has an unfamiliar value: a
        number well beyond the fitted range, a new level of a category that had up to 24, or a text
        with no known word.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of bool, of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([[0], [1], [2], [3]], [5, 6, 7, 9])
        >>> model.far_out([[1.5], [40]])
        array([False,  True])
        """
        by_output = []
        for output in self._fitted().outputs:
            n_rows, parts = self._parts(output, X, None)
            by_output.append(np.empty(n_rows, bool))
            for positions, ensemble, queries in parts:
                by_output[-1][positions] = far_out(ensemble, queries)
        return np.asarray(np.any(by_output, axis=0))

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _by_output(y: NDArray[Any]) -> list[NDArray[Any]]:
    return [y] if y.ndim == 1 else list(np.ascontiguousarray(y.T))


def _joined(outputs: list[Ensemble]) -> Ensemble:
    """Give the first output's ensemble, with the others as its further ones."""
    first, *others = outputs
    return replace(first, further_outputs=tuple(others)) if others else first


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
