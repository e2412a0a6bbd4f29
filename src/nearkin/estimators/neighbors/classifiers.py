"""The classifiers that vote among the k nearest rows, or among those within a radius."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats, Positions, RowsLike, TargetsLike
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import if_rows_can_be_added
from nearkin.estimators.neighbors.mixins import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.estimators.neighbors.predictors import NeighborsPredictor, checked_radius
from nearkin.estimators.probabilities import predict_or_abstain, probability_blocks
from nearkin.estimators.protocols import Predictor
from nearkin.index import FrozenIndex
from nearkin.predict.predict import (
    CLASSIFIER_AGGREGATES,
    PredictParams,
    check_predict_params,
)
from nearkin.predict.scoring import accuracy
from nearkin.predict.targets import as_label_targets
from nearkin.predict.training_set import TrainingSet
from nearkin.storage.objects import stored

_VOTE_PARAMETERS = """class_weight : "balanced", dict or list of dicts, optional
        Multiplies each class's votes; ``"balanced"`` divides them by the class's total weight.
        With several outputs, a dict for each.
    tie_break : {"first", "nearest"}, default="first"
        Which class wins a tied vote: the lowest, or the one whose rows are closer on average.
    aggregate : {"vote", "linear"}, default="vote"
        ``"linear"`` fits a plane to each class's membership among the neighbours.
    $ridge"""


@documented()
@dataclass(kw_only=True, eq=False, repr=False)
class NeighborsClassifier(ClassifierMixin, NeighborsPredictor):
    """A vote of the k nearest rows, or of those within a radius."""

    aggregate: str = "vote"
    class_weight: Any = None
    tie_break: str = "first"

    predict_or_abstain = predict_or_abstain

    def _check_predict_params(self) -> None:
        check_predict_params(self.weights, self.aggregate, CLASSIFIER_AGGREGATES, self.tie_break)

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
        return as_label_targets(y, n_rows, type(self).__name__)

    def _new_training_set(
        self, index: FrozenIndex, y: NDArray[Any], sample_weight: Floats
    ) -> TrainingSet:
        return TrainingSet.of(index, y, sample_weight, True, self.class_weight)

    def _fitted_attributes(self, training_set: TrainingSet) -> dict[str, Any]:
        labels = [classes.labels for classes in training_set.classes]
        return {
            **super()._fitted_attributes(training_set),
            "classes_": labels if training_set.is_2d else labels[0],
            "outputs_2d_": training_set.is_2d,
        }

    def fit(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn labelled rows, forgetting any earlier ones.

        Parameters
        ----------
        $rows
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Labels of any one sortable type.
        sample_weight : array-like of shape (n_rows,), optional
            Multiplies each row's vote. A row of weight 0 is no neighbour.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifier(3).fit([[0], [1], [2]], list("aab"), [1, 1, 6])
        >>> model.predict_proba([[1]])
        array([[0.25, 0.75]])
        """
        return self._fit(X, y, sample_weight, self._finish_fit)

    @if_rows_can_be_added
    def partial_fit(
        self, X: RowsLike, y: ArrayLike, classes: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn more rows, which get the next ids. New classes may appear at any time.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array-like, or a list of them for several outputs, optional
            Classes to keep in `classes_` even while they have no row.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsClassifier(1).partial_fit([[0]], ["cold"])
        >>> model.partial_fit([[30]], ["warm"]).predict([[25]])
        array(['warm'], dtype='<U4')
        """
        return self._learn(X, y, sample_weight, classes)

    def predict(self, X: RowsLike) -> NDArray[Any]:
        """Give the class with the most votes, which is always the argmax of `predict_proba`.

        Parameters
        ----------
        $queries_or_none

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(1).fit([[0], [1], [5]], [7, 8, 9]).predict(None)
        array([8, 7, 8])
        """
        if (labels := self._predict_one_row(X)) is not None:
            return labels
        training_set = self._fitted()
        (winners,) = self._predict_batch(training_set, X)
        return self._to_labels(training_set, winners)

    def _to_labels(self, training_set: TrainingSet, winners: Floats) -> NDArray[Any]:
        return training_set.as_y(winners)

    def predict_proba(self, X: RowsLike) -> Any:
        """Give each class's share of the votes, in the order of `classes_`.

        Parameters
        ----------
        $queries_or_none

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list of them for several outputs

        Examples
        --------
        Two rows tie as the second nearest, so they share one vote.

        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(2).fit([[0], [1], [2]], list("abc")).predict_proba([[1]])
        array([[0.25, 0.5 , 0.25]])
        """
        if (found := self._predict_one_row(X, as_probabilities=True)) is not None:
            return found
        training_set = self._fitted()
        probabilities = self._predict_batch(training_set, X, as_probabilities=True)
        self._fill_outliers(training_set, probabilities)
        return probabilities if training_set.is_2d else probabilities[0]

    def _fill_outliers(self, training_set: TrainingSet, probabilities: list[Floats]) -> None:
        """Give probabilities to the queries that have no neighbour."""

    def _probability_rows(self, X: RowsLike, output: int) -> Iterator[Floats]:
        for _, outputs in probability_blocks(self, X):
            yield from outputs[output]

    def score(self, X: RowsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of queries whose labels are all predicted right.

        Parameters
        ----------
        $queries_or_none
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        sample_weight : array-like of shape (n_queries,), optional
            How much each query counts.

        Returns
        -------
        float

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(1).fit([[0], [9]], ["a", "b"]).score([[1], [2]], ["a", "b"])
        0.5
        """
        return accuracy(self.predict(X), y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@stored
@documented(vote=_VOTE_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsClassifier(NeighborsClassifier, KNeighborsMixin):
    """Classify by a vote of the k nearest rows.

    $ties

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbours, k.
    $weights
    $metric
    $search
    $vote
    $window

    Attributes
    ----------
    classes_ : ndarray, or a list of them for several outputs
        The sorted labels.
    n_samples_fit_, n_features_in_, feature_names_in_, outputs_2d_
    effective_metric_, effective_metric_params_
        As in scikit-learn.

    Examples
    --------
    >>> import nearkin as nk
    >>> model = nk.KNeighborsClassifier(3).fit([[0], [1], [2], [8], [9]], list("aaabb"))
    >>> model.predict([[7.5]])
    array(['b'], dtype='<U1')
    """

    n_neighbors: int = field(default=5, kw_only=False)

    def _predict_params(self) -> PredictParams:
        return PredictParams(
            self.n_neighbors, self.weights, self.aggregate, self.ridge, self.tie_break
        )


@stored
@documented(vote=_VOTE_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class RadiusNeighborsClassifier(NeighborsClassifier, RadiusNeighborsMixin):
    """Classify by a vote of the rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at this distance or less vote. It is also the bandwidth of smooth weights.
    $weights
    $metric
    $search
    outlier_label : label, "most_frequent", or one of those for each output, optional
        The answer for a query with no row in its radius, which is otherwise an error.
    $vote
    $window

    Attributes
    ----------
    outlier_label_ : list or None
        The answer for such a query, for each output. The others are `KNeighborsClassifier`'s.

    Examples
    --------
    >>> import nearkin as nk
    >>> model = nk.RadiusNeighborsClassifier(2, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [9]], [4, 4, 7]).predict([[8], [50]])
    array([7, 4])
    """

    radius: float = field(default=1.0, kw_only=False)
    outlier_label: Any = None

    def _predict_params(self) -> PredictParams:
        radius = checked_radius(self.radius, self.metric)
        return PredictParams(0, self.weights, self.aggregate, self.ridge, self.tie_break, radius)

    def _outlier_labels(self, training_set: TrainingSet) -> list[Any] | None:
        """Give each output's label for a query with no neighbour, if one is set."""
        given = self.outlier_label
        if given is None or not all(training_set.n_classes):
            return None
        if isinstance(given, str) and given == "most_frequent":
            return _most_frequent_labels(training_set)
        n_outputs = training_set.n_outputs
        labels = list(given) if np.ndim(given) else [given] * n_outputs
        if len(labels) != n_outputs:
            raise ValueError(
                f"outlier_label has {len(labels)} labels, but y has {n_outputs} outputs."
            )
        for label, classes in zip(labels, training_set.classes, strict=True):
            known = classes.labels
            if np.ndim(label) or np.append(known, label).dtype.kind != known.dtype.kind:
                raise TypeError(
                    "outlier_label must be of the same type as the classes, such as "
                    f"{known[0]!r}; got {label!r}."
                )
        return labels

    def _fitted_attributes(self, training_set: TrainingSet) -> dict[str, Any]:
        attributes = super()._fitted_attributes(training_set)
        return attributes | {"outlier_label_": self._outlier_labels(training_set)}

    def _outlier_label(self, training_set: TrainingSet, output: int, outliers: Positions) -> Any:
        labels = self._outlier_labels(training_set)
        if labels is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}; use a larger radius, or set "
                "outlier_label to the class that they should get."
            )
        if not (training_set.classes[output].labels == labels[output]).any():
            message = (
                f"Outlier label {labels[output]} is not in training classes, so outliers get "
                "probabilities of 0."
            )
            warnings.warn(message, stacklevel=4)
        return labels[output]

    def _to_labels(self, training_set: TrainingSet, winners: Floats) -> NDArray[Any]:
        columns = []
        for output, own in enumerate(winners.T):
            labels = training_set.classes[output].labels
            outliers = np.flatnonzero(np.isnan(own))
            if len(outliers):
                labels = np.append(labels, self._outlier_label(training_set, output, outliers))
                own[outliers] = len(labels) - 1
            columns.append(labels[own.astype(np.intp)])
        return np.stack(columns, axis=1) if training_set.is_2d else columns[0]

    def _fill_outliers(self, training_set: TrainingSet, probabilities: list[Floats]) -> None:
        for output, own in enumerate(probabilities):
            outliers = np.flatnonzero(~own.any(axis=1))
            if len(outliers):
                label = self._outlier_label(training_set, output, outliers)
                own[outliers] = training_set.classes[output].labels == label


def _most_frequent_labels(training_set: TrainingSet) -> list[Any]:
    """Give each output's class with the most weight. Balancing would tie all, so it is ignored."""
    labels = []
    for output, classes in enumerate(training_set.classes):
        if training_set.class_weight == "balanced":
            totals = training_set.class_totals[output]
        else:
            totals = training_set.class_priors(output)
        labels.append(classes.labels[totals.argmax()])
    return labels


def decides_from_probabilities(model: object) -> bool:
    """Tell whether a classifier's `predict` is known to be `decide` of its `predict_proba`."""
    return isinstance(model, Predictor) and not isinstance(model, RadiusNeighborsClassifier)
