"""The classifiers."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats
from nearkin.estimators.base import documented, if_rows_can_be_added
from nearkin.estimators.predictors import (
    RIDGE_PARAMETER,
    WEIGHTS_PARAMETER,
    Batch,
    NearestPredictor,
    Predictor,
    RadiusPredictor,
)
from nearkin.estimators.reasons import Abstaining
from nearkin.index.index import Index
from nearkin.predict.classes import check_named_classes
from nearkin.predict.targets import as_label_targets, as_sample_weight, as_targets
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.vote import check_tie_break, vote
from nearkin.predict.weights import Weights
from nearkin.storage.objects import stored

_VOTE_PARAMETERS = f"""class_weight : "balanced", dict or list of dicts, optional
        Multiplies each class's votes; ``"balanced"`` divides them by the class's total weight.
        With several outputs, a dict for each.
    tie_break : {{"first", "nearest"}}, default="first"
        Who wins a drawn vote: the lowest class, or the one whose voters are closer on average.
    aggregate : {{"vote", "linear"}}, default="vote"
        ``"linear"`` fits a plane to each class's membership among the neighbours.
    {RIDGE_PARAMETER}"""


def are_right(predicted: NDArray[Any], y: ArrayLike) -> NDArray[np.bool_]:
    """Tell which rows have all their labels right, refusing labels of another type."""
    if not len(predicted):
        return np.empty(0, bool)
    truth = as_targets(y, len(predicted), "score").reshape(len(predicted), -1)
    predicted = predicted.reshape(len(truth), -1)
    is_alike = isinstance(truth[0, 0], str) == isinstance(predicted[0, 0], str)
    if truth.shape != predicted.shape or not is_alike:
        raise ValueError(
            f"y, with rows such as {truth[0]}, is not like the fitted labels, such as "
            f"{predicted[0]}."
        )
    return np.asarray((predicted == truth).all(axis=1))


def accuracy(predicted: NDArray[Any], y: ArrayLike, sample_weight: ArrayLike | None) -> float:
    """Score any labels; scikit-learn refuses dates, bytes and several multi-class outputs."""
    if not len(predicted):
        raise ValueError("X has no rows to score.")
    masses = as_sample_weight(sample_weight, len(predicted))
    return float(np.average(are_right(predicted, y), weights=masses))


class _Classifier(ClassifierMixin, Predictor, Abstaining):
    class_weight: Any
    tie_break: str
    _AGGREGATES = ("vote", "linear")

    def _check_rule(self) -> None:
        super()._check_rule()
        check_tie_break(self.tie_break)

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        return as_label_targets(y, n_rows, type(self).__name__)

    def _first_memory(self, index: Index, y: NDArray[Any], masses: Floats) -> TrainingSet:
        return TrainingSet.of(index, y, masses, is_classifier=True, class_weight=self.class_weight)

    def _declared(self, memory: TrainingSet, classes: Any) -> TrainingSet:
        if classes is None:
            return memory
        columns = list(classes) if memory.is_2d else [classes]
        if len(columns) != memory.n_outputs or any(np.ndim(column) != 1 for column in columns):
            raise ValueError(
                "classes must list the labels, in a list for each output if y has several; got "
                f"{classes!r}."
            )
        return memory.declaring(
            [as_label_targets(column, len(column), "classes") for column in columns]
        )

    def _attributes(self, memory: TrainingSet) -> dict[str, Any]:
        names = [classes.names for classes in memory.classes]
        return {
            **super()._attributes(memory),
            "classes_": names if memory.is_2d else names[0],
            "outputs_2d_": memory.is_2d,
        }

    def _check_fit(self, memory: TrainingSet) -> None:
        super()._check_fit(memory)
        given = memory.class_weight if isinstance(memory.class_weight, list) else ()
        for classes, weights in zip(memory.classes, given, strict=False):
            check_named_classes(classes.names, weights)

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn labelled rows, forgetting any earlier ones.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows, which are copied.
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
        return self._fit(X, y, sample_weight, is_whole=True)

    @if_rows_can_be_added
    def partial_fit(
        self, X: Any, y: ArrayLike, classes: Any = None, sample_weight: ArrayLike | None = None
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
        return self._partial_fit(X, y, sample_weight, classes)

    def _answers(self, batch: Batch, output: int) -> Floats:
        return vote(*batch.outputs[output], self.tie_break, batch.class_factors[output])

    def _probabilities(self, memory: TrainingSet, X: Any) -> list[Floats]:
        n_queries, batches = self._batches(memory, X)
        results = [np.zeros((n_queries, len(classes.names))) for classes in memory.classes]
        for queries, outputs, class_factors in batches:
            for result, factors, output in zip(results, class_factors, outputs, strict=True):
                part = result[queries]
                vote(*output, self.tie_break, factors, part)
                if not isinstance(queries, slice):  # It was a copy.
                    result[queries] = part
        return results

    def _labels(self, memory: TrainingSet, output: int, winners: Floats) -> NDArray[Any]:
        return memory.classes[output].names[winners.astype(np.intp)]

    def predict(self, X: Any) -> NDArray[Any]:
        """Give the class with the most votes, which is always the argmax of `predict_proba`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries; None predicts each fitted row from the others.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(1).fit([[0], [1], [5]], [7, 8, 9]).predict(None)
        array([8, 7, 8])
        """
        if (streamed := self._streamed(X)) is not None:
            return streamed
        memory = self._fitted()
        columns = [
            self._labels(memory, output, winners)
            for output, winners in enumerate(self._all_answers(memory, X).T)
        ]
        return np.stack(columns, axis=1) if memory.is_2d else columns[0]

    def predict_proba(self, X: Any) -> Any:
        """Give each class's share of the votes, in the order of `classes_`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list of them for several outputs

        Examples
        --------
        Two rows are equally far for the second place, so they split its vote.

        >>> import nearkin as nk
        >>> nk.KNeighborsClassifier(2).fit([[0], [1], [2]], list("abc")).predict_proba([[1]])
        array([[0.25, 0.5 , 0.25]])
        """
        if (streamed := self._streamed(X, as_probabilities=True)) is not None:
            return streamed
        memory = self._fitted()
        results = self._probabilities(memory, X)
        return results if memory.is_2d else results[0]

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of queries whose labels are all predicted right.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            As in `predict`.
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
@documented(weights=WEIGHTS_PARAMETER, vote=_VOTE_PARAMETERS)
class KNeighborsClassifier(_Classifier, NearestPredictor):
    """Classify by a vote of the k nearest rows.

    Rows that are equally far share their places' weight, those beyond the k-th included, so the
    order of the rows never decides a prediction.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of places, k.
    $weights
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

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        class_weight: Any = None,
        tie_break: str = "first",
        aggregate: str = "vote",
        ridge: float = 0.3,
        window: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())


@stored
@documented(weights=WEIGHTS_PARAMETER, vote=_VOTE_PARAMETERS)
class RadiusNeighborsClassifier(_Classifier, RadiusPredictor):
    """Classify by a vote of the rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at this distance or less vote. It is also the width of a kernel.
    $weights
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

    outlier_label: Any

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        class_weight: Any = None,
        tie_break: str = "first",
        aggregate: str = "vote",
        ridge: float = 0.3,
        window: int | None = None,
        recall: float = 1.0,
        algorithm_params: dict[str, int] | None = None,
        device: str = "cpu",
    ) -> None:
        self._keep_arguments(locals())

    def _outlier_labels(self, memory: TrainingSet) -> list[Any] | None:
        given = self.outlier_label
        if given is None or not all(len(classes.names) for classes in memory.classes):
            return None
        if isinstance(given, str) and given == "most_frequent":
            return memory.heaviest_classes()
        labels = list(given) if np.ndim(given) else [given] * memory.n_outputs
        if len(labels) != memory.n_outputs:
            raise ValueError(
                f"outlier_label has {len(labels)} labels, but y has {memory.n_outputs} outputs."
            )
        for label, classes in zip(labels, memory.classes, strict=True):
            if (
                np.ndim(label)
                or np.append(classes.names, label).dtype.kind != classes.names.dtype.kind
            ):
                raise TypeError(
                    "outlier_label must be of the same type as the classes, such as "
                    f"{classes.names[0]!r}; got {label!r}."
                )
        return labels

    def _attributes(self, memory: TrainingSet) -> dict[str, Any]:
        return {**super()._attributes(memory), "outlier_label_": self._outlier_labels(memory)}

    def _outlier_label(self, memory: TrainingSet, output: int, outliers: NDArray[np.intp]) -> Any:
        labels = self._outlier_labels(memory)
        if labels is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}; use a larger radius, or set "
                "outlier_label to the class that they should get."
            )
        if not (memory.classes[output].names == labels[output]).any():
            message = (
                f"Outlier label {labels[output]} is not in training classes, so outliers get "
                "probabilities of 0."
            )
            warnings.warn(message, stacklevel=4)
        return labels[output]

    def _labels(self, memory: TrainingSet, output: int, winners: Floats) -> NDArray[Any]:
        names, outliers = memory.classes[output].names, np.isnan(winners)
        if outliers.any():
            names = np.append(names, self._outlier_label(memory, output, np.flatnonzero(outliers)))
        return names[np.where(outliers, -1, winners).astype(np.intp)]

    def _probabilities(self, memory: TrainingSet, X: Any) -> list[Floats]:
        results = super()._probabilities(memory, X)
        for output, result in enumerate(results):
            outliers = np.flatnonzero(~result.any(axis=1))
            if len(outliers):
                result[outliers] = memory.classes[output].names == self._outlier_label(
                    memory, output, outliers
                )
        return results
