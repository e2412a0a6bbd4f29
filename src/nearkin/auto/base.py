"""What the two Auto models share: tuning on a raw table, and editing the result."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats
from nearkin._utils.blas import single_threaded_blas
from nearkin.algorithms.config import SearchParams, check_search_params
from nearkin.auto.conformal import ConformalScores
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.explain import explain_ensemble, far_out
from nearkin.auto.folds import make_cv_plan
from nearkin.auto.members import EnsembleMember
from nearkin.auto.metric.learn import learn_candidates
from nearkin.auto.raw_rows import RawRows
from nearkin.auto.selection import FixedParams, Selection, TuningData, isolations, select_ensemble
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.base import edit_lock
from nearkin.estimators.protocols import TrainingData
from nearkin.explain.explanation import Explanations
from nearkin.index.validation import check_count
from nearkin.metrics import make_space
from nearkin.metrics.space import NormSpace
from nearkin.model_selection.splits import group_numbers, time_numbers
from nearkin.predict.targets import as_sample_weight
from nearkin.tables.kinds import USED_KINDS
from nearkin.tables.schema import Features, Schema, as_rows
from nearkin.tables.table import as_column

_DESCRIBED_ROWS = 2000

AUTO_PARAMETERS = """kinds : dict, optional
        Overrides how columns are read. From a name or a position to ``"number"``, ``"category"``,
        ``"boolean"``, ``"date"``, ``"text"`` or ``"ignore"``.
    n_neighbors, metric, weights, aggregate : optional
        Settle what is otherwise chosen, with the plain estimator's values. The metric applies to
        the weighted columns. Giving `n_neighbors` gives one model rather than a blend.
    blend : bool, default=True
        Whether several neighbour models may be averaged.
    text_encoder : str or object, optional
        For text, instead of TF-IDF: the name or folder of a sentence-transformers model, which
        needs the ``text`` extra, or an object whose ``encode`` turns texts into vectors.
    n_jobs : int, optional
        The number of threads; by default, every core that the process may use.
    random_state : int, default=0
        Seeds the hash of row content from which samples and splits are drawn.
    recall : float, default=1.0
        Below 1, predictions on large tables may search approximately. Tuning is always exact."""

AUTO_ATTRIBUTES = """kinds_ : dict
        How each column was read. Those of the kinds ``"identifier"``, ``"constant"``, ``"copy"``
        (of the target) and ``"ignore"`` are left out.
    notes_ : dict
        Why a column was left out, or what else is worth knowing of it.
    column_weights_ : dict
        Each used column's share of the distance between rows, the largest first.
    models_ : list of dict
        The neighbour models that are averaged: the share, scaling, metric, k, weights, aggregate.
    ids_, n_features_in_, feature_names_in_
        As for the plain estimators."""


def _column_weights(members: list[EnsembleMember], features: Features) -> dict[str, float]:
    weights: dict[str, float] = defaultdict(
        float, {name: 0.0 for names in features.sources for name in names}
    )
    for member in members:
        spreads = member.embedding.column_spreads(features)
        scale = sum(member.shares) / (sum(spreads.values()) or 1.0)
        for name, spread in spreads.items():
            weights[name] += float(spread * scale)
    return dict(sorted(weights.items(), key=lambda item: -item[1]))


@dataclass(kw_only=True, eq=False, repr=False)
class AutoBase(BaseEstimator):
    """What the two Auto models share. A call reads the blend once, so no edit splits a call."""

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

    def _plain(self, **arguments: Any) -> Any:
        raise NotImplementedError

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        raise NotImplementedError

    def _encode_targets(
        self, y: NDArray[Any], sample_weight: Floats
    ) -> tuple[Floats, Floats, int, TargetScaler | None]:
        """Give the targets and masses to tune on, the number of classes, and amounts' scale."""
        raise NotImplementedError

    def _calibrate(self, problem: TuningData, choice: Selection) -> ConformalScores:
        raise NotImplementedError

    def _overrides(self, n_rows: int) -> FixedParams:
        settled = {name: getattr(self, name) for name in ("n_neighbors", "weights", "aggregate")}
        self._plain(
            **{name: value for name, value in settled.items() if value is not None}
        )._check_parameters()
        search = SearchParams(
            recall=self.recall, n_jobs=self.n_jobs, random_state=self.random_state
        )
        check_search_params(search, make_space("euclidean", None))
        if self.metric is not None and not isinstance(make_space(self.metric, None), NormSpace):
            raise ValueError(
                f"metric={self.metric!r} has no meaning for weighted columns; use 'euclidean', "
                "'manhattan', 'chebyshev' or 'cosine', or a plain estimator."
            )
        needed = (
            2 if self.n_neighbors is None else max(2, check_count(self.n_neighbors, "n_neighbors"))
        )
        if n_rows < needed:
            job = "Tuning" if needed == 2 else f"k={needed}"
            raise ValueError(
                f"{job} takes at least {needed} rows with some weight; got n_samples={n_rows}."
            )
        return FixedParams(**settled, blend=self.blend)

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
            The targets.
        sample_weight : array-like of shape (n_rows,), optional
            Multiplies each row's vote, and its part in the tuning.
        groups : array-like of shape (n_rows,) or str, optional
            Tune for groups not seen before, such as new patients. A column named here is left out.
        time : array-like of shape (n_rows,) or str, optional
            Tune for later rows, given each row's date or number.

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
        blend = self._tuned(X, y, sample_weight, groups, time)
        name = getattr(y, "name", None)
        self.__dict__.pop("source_rows_", None)
        self.__dict__.update(
            _ensemble=blend, target_name_=name if isinstance(name, str) and name else None
        )
        return self

    def _tuned(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, time: Any, **extras: Any
    ) -> Ensemble:
        rows = as_rows(X)
        y, sample_weight = (
            self._targets(y, rows.shape[0]),
            as_sample_weight(sample_weight, rows.shape[0]),
        )
        if len(y) and not sample_weight.any():
            raise ValueError(
                "Every row has a weight of zero; sample_weight must leave some rows a vote."
            )
        self._overrides(len(y))
        targets, votes, n_classes, amounts = self._encode_targets(y, sample_weight)
        fixed = self._overrides(int(np.count_nonzero(votes)))
        if groups is not None and time is not None:
            raise ValueError("Rows are held out by group or by time; pass only one of the two.")
        kinds = {groups: "ignore", **(self.kinds or {})} if isinstance(groups, str) else self.kinds
        groups = None if groups is None else group_numbers(groups, rows)
        times = None if time is None else time_numbers(time, rows)
        schema = Schema.of(rows, kinds, self.text_encoder, as_column(y, "y"), not n_classes)
        schema.require_columns()
        features = schema.encode(rows)

        if groups is None and times is None:  # A row must not be judged by its own copy.
            groups = features.with_number(targets).copies()
        problem = TuningData(features, targets, votes, n_classes, self.n_jobs)
        plan = make_cv_plan(
            features.hashes(self.random_state), targets, votes, not n_classes, groups, times
        )
        with single_threaded_blas():
            sample = features.take(plan.sample), targets[plan.sample], votes[plan.sample]
            candidates = learn_candidates(*sample, not n_classes, plan, self.metric, self.n_jobs)
            choice = select_ensemble(problem, plan, candidates, fixed)
        members = []
        for number, shares in choice.shares.items():
            embedding, outputs = (
                candidates[number].final,
                y if amounts is None else amounts.outputs(y),
            )
            model = self._plain(metric=embedding.metric, recall=self.recall)
            model.partial_fit(
                embedding.coordinates(features), outputs, sample_weight=sample_weight, **extras
            )
            members.append(EnsembleMember(embedding, model, list(shares), list(shares.values())))
        weights = _column_weights(members, sample[0].take(slice(_DESCRIBED_ROWS)))
        raw_rows = RawRows.of(schema).added(np.arange(len(y)), rows, schema)
        dropped = np.empty(0, np.intp)
        if fixed.edit or fixed.condense:
            rows = members[0].embedding.coordinates(features)
            kept = fixed.thinned(rows, targets, members[0].embedding.metric, np.flatnonzero(votes))
            dropped = np.setdiff1d(np.arange(len(y)), kept)
        conformal_scores = self._calibrate(problem, choice)._replace(
            isolations=isolations(problem, plan, candidates[next(iter(choice.shares))])
        )
        hashes = features.take(dropped).fingerprints()
        return Ensemble(
            schema, members, conformal_scores, amounts, raw_rows, weights, hashes
        ).without(dropped)

    def _fitted(self) -> Ensemble:
        check_is_fitted(self, "_ensemble")
        return self._ensemble

    def _read(self, X: Any) -> tuple[Ensemble, Any]:
        blend = self._fitted()
        return blend, blend.schema.align_columns(as_rows(X), type(self).__name__)

    def _partial_fit(self, X: Any, y: Any, sample_weight: ArrayLike | None, **extras: Any) -> Self:
        with edit_lock(self):
            if not hasattr(self, "_ensemble"):
                self.__dict__.update(
                    _ensemble=self._tuned(X, y, sample_weight, None, None, **extras),
                    target_name_=None,
                )
                return self
            blend, rows = self._read(X)
            y, sample_weight = (
                self._targets(y, rows.shape[0]),
                as_sample_weight(sample_weight, rows.shape[0]),
            )
            self._ensemble = blend.added(rows, y, sample_weight, **extras)
        return self

    def forget(self, ids: ArrayLike) -> Self:
        """Drop fitted rows. Vocabularies, scalings and weights keep traces of them until a refit.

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
            self._ensemble = self._fitted().without(ids)
        return self

    def explain(self, X: Any, output: int = 0) -> Explanations:
        """Show the rows behind each prediction."""
        if output:
            raise ValueError(f"An Auto model has one output, 0; got {output!r}.")
        return explain_ensemble(*self._read(X))

    def far_out(self, X: Any) -> NDArray[np.bool_]:
        """Tell which rows are unlike the fitted ones."""
        return far_out(*self._read(X))

    def _training_data(self) -> TrainingData:
        blend = self._fitted()
        y = blend.training_set.y()
        if blend.amounts is not None:  # The second output serves the intervals.
            y = y[:, 0]
        return TrainingData(
            blend.raw_rows.rows(blend.schema), y, blend.schema, blend.dropped_fingerprints
        )

    @property
    def kinds_(self) -> dict[str, str]:
        return {name: kind for name, (kind, _) in self._fitted().schema.column_types.items()}

    @property
    def notes_(self) -> dict[str, str]:
        return {
            name: note if kind in USED_KINDS else f"left out: {note or 'as asked'}"
            for name, (kind, note) in self._fitted().schema.column_types.items()
            if note or kind not in USED_KINDS
        }

    @property
    def column_weights_(self) -> dict[str, float]:
        return dict(self._fitted().column_weights)

    @property
    def models_(self) -> list[dict[str, Any]]:
        return [
            {
                "share": share,
                "scaling": embedding.scaling,
                "metric": embedding.metric,
                "trend": embedding.has_trend,
                "n_neighbors": rule.n_neighbors,
                "weights": rule.weights,
                "aggregate": rule.aggregate,
                "ridge": rule.ridge,
            }
            for embedding, _, all_params, shares in self._fitted().members
            for rule, share in zip(all_params, shares, strict=True)
        ]

    @property
    def ids_(self) -> NDArray[np.int64]:
        return self._fitted().training_set.index.ids()

    @property
    def n_features_in_(self) -> int:
        return self._fitted().schema.n_columns

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        schema = self._fitted().schema
        if not schema.has_names:
            raise AttributeError("The fitted columns had no names.")
        return np.array(list(schema.column_types), object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags
