"""The base of the two Auto models: checking parameters, fitting and editing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from nearkin._utils.arrays import (
    CheckedRows,
    Floats,
    Positions,
    TableLike,
    TargetsLike,
    check_count,
)
from nearkin._utils.messages import for_caller, option
from nearkin.algorithms.config import SearchParams, check_search_params
from nearkin.auto.ensemble import MemberModel
from nearkin.auto.output import Output
from nearkin.auto.queries import AutoQueries
from nearkin.auto.stored_form import from_stored_form, to_stored_form
from nearkin.auto.tuning.selection import FixedParams
from nearkin.auto.tuning.tuner import Tuner, TuningTargets
from nearkin.auto.updates.edits import add_rows, remove_rows
from nearkin.estimators.neighbors.base import check_optional_count, edit_lock
from nearkin.metrics import make_space
from nearkin.metrics.space import NormSpace
from nearkin.predict.predict import check_predict_params
from nearkin.predict.targets import as_sample_weight
from nearkin.tables.schema import as_rows
from nearkin.tables.table import FeatureRows

AUTO_PARAMETERS = """kinds : dict, optional
        Overrides how columns are read. From a name or a position to ``"number"``, ``"category"``,
        ``"boolean"``, ``"date"``, ``"text"``, ``"vector"`` or ``"ignore"``.
    n_neighbors, metric, weights, aggregate : optional
        Fix what is otherwise tuned, with a `KNeighbors*` estimator's values. The metric applies
        to the weighted columns. Giving `n_neighbors` gives one model rather than an ensemble.
    blend : bool, default=True
        Whether several neighbour models may be averaged.
    text_encoder : str or object, optional
        For text, instead of TF-IDF: the name or folder of a sentence-transformers model, which
        needs the ``text`` extra, or an object whose ``encode`` turns texts into vectors.
    $n_jobs
    random_state : int, default=0
        Seeds the hash of row content from which samples and splits are drawn.
    recall : float, default=1.0
        Below 1, predictions on large tables may search approximately. Tuning is always exact."""

AUTO_ATTRIBUTES = """kinds_ : dict
        How each column was read. Those of the kinds ``"identifier"``, ``"constant"``, ``"copy"``
        (of the target) and ``"ignore"`` are left out.
    notes_ : dict
        Why a column was left out, or what else is worth knowing of it. It also names the rows
        whose targets are far beyond all the others.
    column_weights_ : dict
        Each used column's share of the distance between rows, the largest first.
    models_ : list of dict
        The neighbour models that are averaged: the share, scaling, metric, k, weights, aggregate.
    time_column_, group_column_ : str or None
        The columns by which a row is later than the fitted ones, or of a new group.
    cases_ : dict
        The `models_` for each case that the model tells apart: ``"familiar rows"``, ``"later
        rows"``, ``"new groups"`` and ``"later rows of new groups"``. It is empty if there is one.
    effective_metric_ : str
        The metric of `kneighbors`, by which the rows of `transform` are to be compared.
    ids_, n_features_in_, feature_names_in_
        As for the `KNeighbors*` estimators."""


@dataclass(kw_only=True, eq=False, repr=False)
class AutoBase(AutoQueries, BaseEstimator):
    """An estimator that holds an immutable `Output` for each target.

    A fit or an edit replaces them all in one assignment, so queries take no lock. `partial_fit` and
    `forget` hold the estimator's edit lock. `fit` must not run beside an edit.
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

    _outputs: tuple[Output, ...] | None = field(default=None, init=False)
    target_name_: str | None = field(init=False)
    # For a model that was fitted on a file: each id's row in that file, and how it was written.
    source_rows_: Positions | None = field(default=None, init=False)
    _file_format: Mapping[str, Any] | None = field(default=None, init=False)

    # What subclasses override.

    def _member_model(self, **params: Any) -> MemberModel:
        """Make the `KNeighbors*` estimator that holds a member's rows."""
        raise NotImplementedError

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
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
            others = for_caller(
                python=", or a KNeighbors estimator",
                command_line=". The commands neighbors and diagnose take other metrics",
            )
            raise ValueError(
                f"{option('metric', self.metric)} has no meaning for weighted columns; use "
                f"'euclidean', 'manhattan', 'chebyshev' or 'cosine'{others}."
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
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Read the columns, learn their weights, choose the models, and learn all the rows.

        Parameters
        ----------
        X : data frame, Arrow table, list of dicts, array-like or sparse matrix
            The rows, gaps and all, as (n_rows, n_columns).
        y : array-like of shape (n_rows,)
            The targets. A regressor takes several, as (n_rows, n_targets).
        sample_weight : array-like of shape (n_rows,), optional
            Multiplies each row's vote, and its part in the tuning.
        groups : array-like of shape (n_rows,) or str, optional
            Tune only for groups not seen before, such as new patients. A column named here is left
            out.
        time : array-like of shape (n_rows,) or str, optional
            Tune only for later rows, given each row's date or number. With neither this nor
            `groups`, such columns are looked for, and each of `cases_` is tuned for. If both name
            columns, all four cases are tuned for. If both are given and either is an array or is
            left out of the model, only the later rows of new groups are.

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
        outputs = self._tune(X, y, sample_weight, groups, time)
        return self._set_fitted(outputs, _series_name(y))

    def _fit_for_familiar_rows(self, X: TableLike, y: TargetsLike) -> Self:
        """Fit as `fit` does, but without the ensembles for later rows and new groups."""
        outputs = self._tune(X, y, None, groups=None, time=None, finds_cases=False)
        return self._set_fitted(outputs, target_name=None)

    def _tune(
        self,
        X: TableLike,
        y: TargetsLike,
        sample_weight: Any,
        groups: Any,
        time: Any,
        *,
        finds_cases: bool = True,
        **fit_params: Any,
    ) -> tuple[Output, ...]:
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
        return tuple(
            self._tune_output(rows, own, sample_weight, groups, time, finds_cases, fit_params)
            for own in _by_output(y)
        )

    def _tune_output(
        self,
        rows: FeatureRows,
        y: NDArray[Any],
        sample_weight: Floats,
        groups: Any,
        time: Any,
        finds_cases: bool,
        fit_params: dict[str, Any],
    ) -> Output:
        fixed = self._fixed_params()
        encoded = self._encode_targets(y, sample_weight)
        self._check_enough_rows(int(np.count_nonzero(encoded.sample_weight)))

        def fit_model(metric: str, points: CheckedRows) -> MemberModel:
            targets = y if encoded.scaler is None else encoded.scaler.with_squares(y)
            model = self._member_model(metric=metric, recall=self.recall)
            return model.partial_fit(points, targets, sample_weight=sample_weight, **fit_params)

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

    def _set_fitted(self, outputs: tuple[Output, ...], target_name: str | None) -> Self:
        self._outputs = outputs
        self._set_source(target_name, source_rows=None, file_format=None)
        return self

    def _set_source(
        self,
        target_name: str | None,
        source_rows: Positions | None,
        file_format: Mapping[str, Any] | None,
    ) -> None:
        self.target_name_ = target_name
        self.source_rows_ = source_rows
        self._file_format = file_format

    def _partial_fit(
        self, X: TableLike, y: TargetsLike, sample_weight: ArrayLike | None, **fit_params: Any
    ) -> Self:
        with edit_lock(self):
            if self._outputs is None:
                outputs = self._tune(X, y, sample_weight, groups=None, time=None, **fit_params)
                return self._set_fitted(outputs, _series_name(y))
            outputs = self._outputs
            all_rows = [self._aligned(one, X) for one in outputs]
            n_rows = all_rows[0].shape[0]
            by_output = _by_output(self._validate_y([y] if np.isscalar(y) else y, n_rows))
            if len(by_output) != len(outputs):
                raise ValueError(
                    f"y has {len(by_output)} targets, but the model was fitted with {len(outputs)}."
                )
            sample_weight = as_sample_weight(sample_weight, n_rows)
            self._outputs = tuple(
                add_rows(one, rows, own, sample_weight, **fit_params)
                for one, rows, own in zip(outputs, all_rows, by_output, strict=True)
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
            self._outputs = tuple(remove_rows(one, ids) for one in self._fitted())
        return self

    def __copy__(self) -> Self:
        # A copy shares the outputs and their caches, so it skips the stored form.
        result = object.__new__(type(self))
        BaseEstimator.__setstate__(result, dict(BaseEstimator.__getstate__(self)))
        return result

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        for name in "source_rows_", "_file_format":  # The file format has no None for these.
            if state.get(name) is None:
                state.pop(name, None)
        if "_outputs" in state:
            state["_outputs"] = to_stored_form(state["_outputs"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_outputs" in state:
            state = state | {"_outputs": from_stored_form(state["_outputs"])}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _series_name(y: TargetsLike) -> str | None:
    """Give the name of a pandas or Polars series, if it has one."""
    name = getattr(y, "name", None)
    return name if isinstance(name, str) and name else None


def _by_output(y: NDArray[Any]) -> list[NDArray[Any]]:
    return [y] if y.ndim == 1 else list(np.ascontiguousarray(y.T))
