"""What the neighbours classifiers and regressors share: searching, explaining, online learning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags

from nearkin._utils.arrays import CheckedRows, Floats, RowsLike, TargetsLike
from nearkin._utils.progress import as_job
from nearkin.estimators.neighbors.base import (
    NeighborsBase,
    check_optional_count,
    checked_k,
    edit_lock,
)
from nearkin.estimators.protocols import TrainingData
from nearkin.explain.attribution import column_details
from nearkin.explain.explanation import Explanations, build_explanation
from nearkin.explain.neighbor_weights import neighbor_weights
from nearkin.explain.novelty import FAR_OUT, remoteness
from nearkin.index import LeaveOneOutIds, PreparedCall, checked_radii
from nearkin.metrics import is_distance
from nearkin.predict.classes import check_weighted_labels
from nearkin.predict.local_linear import check_has_coordinates, check_ridge
from nearkin.predict.predict import PredictParams, predict_probabilities, predict_values
from nearkin.predict.prepared import (
    SPARE_ROWS_FOR_TIES,
    FastPathParams,
    fast_path_key,
    prepare_prediction,
)
from nearkin.predict.shared_search import SharedSearch
from nearkin.predict.targets import as_label_targets
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import Weighting, check_weighting_suits
from nearkin.predict.within_radius import predict_within_radius


@dataclass(kw_only=True, eq=False, repr=False)
class NeighborsPredictor(NeighborsBase):
    """An estimator whose prediction is made from its neighbours' targets."""

    weights: Weighting = "uniform"
    aggregate: str
    ridge: float = 0.3
    window: int | None = None

    def fit(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        raise NotImplementedError

    def predict(self, X: RowsLike) -> NDArray[Any]:
        raise NotImplementedError

    def _predict_params(self) -> PredictParams:
        """Give the parameters as they are now, since they may be changed after a fit."""
        raise NotImplementedError

    def _check_predict_params(self) -> None:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_optional_count(self.window, "window")
        self._check_predict_params()
        check_weighting_suits(self.weights, self.metric)

    def _fitted_attributes(self, training_set: TrainingSet) -> dict[str, Any]:
        if self.aggregate == "linear":
            check_ridge(self.ridge)
            check_has_coordinates(training_set.index)
        return super()._fitted_attributes(training_set)

    def _finish_fit(self, training_set: TrainingSet) -> TrainingSet:
        """Make the checks that `partial_fit` skips, since later rows could satisfy them."""
        if not training_set.weighted_rows.n_rows:
            raise ValueError(
                "Every row has a weight of zero; sample_weight and class_weight must leave some "
                "row a vote."
            )
        labels = [classes.labels for classes in training_set.classes]
        check_weighted_labels(training_set.class_weight, labels)
        return training_set.newest(self.window)

    def _checked_call(
        self, training_set: TrainingSet, X: RowsLike
    ) -> tuple[CheckedRows, PredictParams, LeaveOneOutIds | None]:
        """Give the checked arguments of `TrainingSet.search`."""
        self._check_predict_params()
        check_weighting_suits(self.weights, self.metric)
        params = self._predict_params()
        queries, left_out = self._validate_queries(training_set, X)
        n_queries = queries.shape[0]
        if params.radius is None:
            k = checked_k(params.n_neighbors, training_set, n_queries, left_out is not None)
            if type(params.n_neighbors) is not int:  # A small NumPy integer could overflow.
                params = params._replace(n_neighbors=k)
        return queries, params, left_out

    def _predict_batch(
        self, training_set: TrainingSet, X: RowsLike, as_probabilities: bool = False
    ) -> list[Floats]:
        """Give each output's probabilities, or else one array of values with a column for each."""
        queries, params, left_out = self._checked_call(training_set, X)
        if left_out is None:
            found = predict_within_radius(training_set, queries, params, as_probabilities)
            if found is not None:
                return [found]
        search = training_set.search(queries, params, left_out), params, queries.shape[0]
        if as_probabilities:
            return predict_probabilities(*search, training_set.n_classes)
        return [predict_values(*search, training_set.n_outputs)]

    def _checked_predict_params(self) -> PredictParams:
        self._check_parameters()
        return self._predict_params()

    def _shared_search(self, X: RowsLike, all_params: Sequence[PredictParams]) -> SharedSearch:
        """Search for `X`, as `predict` takes it, once for several sets of parameters."""
        training_set = self._fitted()
        queries, left_out = self._validate_queries(training_set, X)
        return SharedSearch(training_set, queries, all_params, left_out)

    # The fast path, for one row.

    def _predict_one_row(self, X: RowsLike, as_probabilities: bool = False) -> NDArray[Any] | None:
        """Predict by the fast path, or give None to take the general path."""
        training_set = self._training_set
        if training_set is None or hasattr(self, "feature_names_in_"):
            return None
        index = training_set.weighted_rows
        row = index.bufferable(X)
        if type(row) is not np.ndarray or len(row) != 1:
            return None
        params = fast_path_key(self._predict_params())
        if params is None:
            return None
        result = training_set.run_prepared((*params, as_probabilities, 1), row, self._prepare)
        if result is None and index.is_exact:
            key = *params, as_probabilities, SPARE_ROWS_FOR_TIES
            result = training_set.run_prepared(key, row, self._prepare)
        return result

    def _prepare(self, training_set: TrainingSet, key: tuple[Any, ...]) -> PreparedCall | None:
        self._check_predict_params()
        return prepare_prediction(training_set, FastPathParams(*key[:4]), *key[4:6])

    def _learn_one_row(self, X: RowsLike, y: TargetsLike, classes: Any) -> bool:
        """Learn by the fast path, which changes no class, or tell the caller to take the other."""
        known = self._training_set
        if known is None or hasattr(self, "feature_names_in_") or hasattr(self, "outlier_label_"):
            return False
        row = known.index.one_checked_row(X)
        if row is None or not (classes is None or known.classes[0].has_declared(classes)):
            return False
        self._check_parameters()
        edited = None if self.aggregate == "linear" else known.with_row(row, y, self.window)
        if edited is not None:
            self._training_set, self.n_samples_fit_ = edited, edited.index.n_rows
        return edited is not None

    def _learn(
        self, X: RowsLike, y: TargetsLike, sample_weight: ArrayLike | None, classes: Any = None
    ) -> Self:
        with edit_lock(self):
            if sample_weight is None and self._learn_one_row(X, y, classes):
                return self

            def finish(training_set: TrainingSet) -> TrainingSet:
                return _declaring(training_set, classes).newest(self.window)

            return self._partial_fit(X, y, sample_weight, finish)

    def forget(self, ids: ArrayLike) -> Self:
        """Drop fitted rows. The other rows keep their ids.

        Parameters
        ----------
        ids : int or array-like of int
            As `kneighbors` reports them: rows are numbered from 0 in the order they were learned.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsRegressor(1).fit([[0], [1], [2]], [10, 20, 30])
        >>> model.forget([0]).predict([[0]]), model.ids_
        (array([20.]), array([1, 2]))
        """
        return self._forget(ids)

    @as_job("Explaining")
    def explain(self, X: RowsLike, output: int = 0) -> Explanations:
        """Show the rows behind each prediction, their shares, and what sets them apart.

        Parameters
        ----------
        X : rows, as for `predict`
        output : int, default=0
            Which column of y to explain, if there are several.

        Returns
        -------
        list of Explanation
            It prints as tables, and has ``to_frame()``.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(2).fit([[0], [1], [2]], list("aab")).explain([[1]])
        Predicted a, with probability 0.75, from 3 rows. 2 rows tie at 1, and split the last place.
        id     share  distance  target  x0  differs most in
        query                           1
        1      50.0%  0         a       1
        0      25.0%  1         a       0   x0 100%
        2      25.0%  1         b       2   x0 100%
        """
        training_set = self._fitted()
        n_outputs = training_set.n_outputs
        if X is None or output not in range(n_outputs):
            raise ValueError(f"explain takes rows, and an output from 0 to {n_outputs - 1}.")
        queries, params, left_out = self._checked_call(training_set, X)
        predictions = self.predict(X).reshape(queries.shape[0], n_outputs)[:, output].tolist()
        labels = training_set.classes[output].labels if training_set.classes else None
        probabilities = self._probability_rows(X, output)
        batches = training_set.search(queries, params, left_out)
        all_weights = neighbor_weights(training_set, batches, params, queries.shape[0], output)
        all_remoteness = remoteness(training_set.weighted_rows, queries)
        names = list(getattr(self, "feature_names_in_", []))

        explanations = Explanations()
        for query, weights in enumerate(all_weights):
            neighbors = weights.heaviest_first()
            targets, _ = training_set.store.of_ids(neighbors.ids)
            explanation = build_explanation(
                predictions[query],
                neighbors,
                targets[:, output],
                all_remoteness[query],
                labels,
                next(probabilities, None),
                **column_details(training_set.index, names, queries[[query]], neighbors),
            )
            explanations.append(explanation)
        return explanations

    def _probability_rows(self, X: RowsLike, output: int) -> Iterator[Floats]:
        """Yield each query's probabilities, of which a regressor has none."""
        return iter(())

    def far_out(self, X: RowsLike) -> NDArray[np.bool_]:
        """Tell which rows lie further from the fitted rows than 99% of those do from each other.

        Parameters
        ----------
        X : rows, as for `predict`

        Returns
        -------
        ndarray of bool, of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsRegressor(1).fit([[0], [1], [2]], [5, 6, 7]).far_out([[1.5], [40]])
        array([False,  True])
        """
        if X is None:
            raise ValueError("This takes rows to compare with the fitted ones, and not None.")
        training_set = self._fitted()
        queries, left_out = self._validate_queries(training_set, X)
        own_ids = None if left_out is None else left_out.ids
        return remoteness(training_set.weighted_rows, queries, own_ids) > FAR_OUT

    def _training_data(self) -> TrainingData:
        training_set = self._fitted()
        return TrainingData(training_set.index.rows(), training_set.y())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = self.aggregate != "linear"
        return tags


def _declaring(training_set: TrainingSet, classes: Any) -> TrainingSet:
    """Apply the `classes` argument of a classifier's `partial_fit`."""
    if classes is None:
        return training_set
    columns = list(classes) if training_set.is_2d else [classes]
    if len(columns) != training_set.n_outputs or any(np.ndim(column) != 1 for column in columns):
        raise ValueError(
            "classes must list the labels, in a list for each output if y has several; got "
            f"{classes!r}."
        )
    return training_set.declaring([as_label_targets(one, len(one), "classes") for one in columns])


def checked_radius(radius: Any, metric: Any) -> float:
    """Refuse anything but one number that the metric can give."""
    return float(checked_radii(radius, 1, is_distance(metric))[0])
