"""The Auto classifier and regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin

from nearkin._utils.arrays import Floats
from nearkin.auto.base import AUTO_ATTRIBUTES, AUTO_PARAMETERS, AutoBase
from nearkin.auto.conformal import ConformalScores
from nearkin.auto.selection import FixedParams, Selection, TuningData
from nearkin.auto.target_scaler import TargetScaler
from nearkin.estimators.base import training_set_of
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.docstrings import documented
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.predict.scoring import accuracy
from nearkin.predict.targets import as_label_targets, as_number_targets, single_output
from nearkin.storage.objects import stored

_MAX_CLASSES = 10_000  # Tuning and predicting cost a probability for every class.


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoClassifier(ClassifierMixin, AutoBase):
    """Classify the rows of a raw table, with learned column weights and a tuned vote.

    Parameters
    ----------
    $auto
    class_weight : "balanced" or dict, optional
        Multiplies each class's votes, and its part in the tuning.
    edit, condense : bool, default=False
        Keep fewer rows, by `nearkin.edit` and `nearkin.condense` under the learned distance. Either
        gives one model rather than a blend, and condensing makes it 1-NN.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels.
    $fitted

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> import nearkin as nk
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = nk.AutoClassifier().fit(X, y)
    >>> model.predict(X[::50]), next(iter(model.column_weights_))[:5]
    (array([0, 1, 2]), 'petal')
    """

    class_weight: Any = None
    edit: bool = False
    condense: bool = False

    predict_or_abstain = predict_or_abstain

    def _plain(self, **arguments: Any) -> Any:
        return KNeighborsClassifier(
            **arguments, n_jobs=self.n_jobs, class_weight=self.class_weight, tie_break="nearest"
        )

    def _overrides(self, n_rows: int) -> FixedParams:
        fixed = super()._overrides(n_rows)._replace(edit=self.edit, condense=self.condense)
        if self.condense and self.n_neighbors not in (None, 1):
            raise ValueError(
                f"Condensing keeps the rows that 1-NN needs, so k cannot be {self.n_neighbors}."
            )
        return fixed._replace(n_neighbors=1) if self.condense else fixed

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        return single_output(as_label_targets(y, n_rows, "AutoClassifier"))

    def _encode_targets(
        self, y: NDArray[Any], sample_weight: Floats
    ) -> tuple[Floats, Floats, int, None]:
        training_set = training_set_of(self._plain().fit(np.zeros((len(y), 1)), y, sample_weight))
        numbers = training_set.store.of_ids(np.arange(len(y)))[0][:, 0]
        n_classes = len(training_set.classes[0].labels)
        if n_classes > _MAX_CLASSES:
            raise ValueError(
                f"y has {n_classes:,} classes, and an Auto model takes up to {_MAX_CLASSES:,}; "
                "KNeighborsClassifierCV takes any number."
            )
        return numbers, sample_weight * training_set.class_weights[0].of(numbers), n_classes, None

    def _calibrate(self, problem: TuningData, choice: Selection) -> ConformalScores:
        numbers, sample_weight, order = (
            problem.targets.astype(np.intp),
            problem.sample_weight,
            np.argsort(problem.sample_weight),
        )
        priors = np.bincount(numbers[order], sample_weight[order]) / sample_weight[order].sum()
        own = numbers[choice.rows]
        truths = choice.predictions[np.arange(len(own)), own]
        return ConformalScores.for_classes(truths, priors[own], sample_weight[choice.rows])

    @property
    def classes_(self) -> NDArray[Any]:
        return self._fitted().training_set.classes[0].labels

    def partial_fit(
        self, X: Any, y: ArrayLike, classes: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn more rows without tuning again; the first call is a `fit`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. New classes may appear.
        classes : array-like, optional
            Classes to keep in `classes_` even while they have no row.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoClassifier().fit([[0], [1], [5], [6]], [1, 1, 2, 2])
        >>> model.partial_fit([[9]], [3]).classes_
        array([1, 2, 3])
        """
        return self._partial_fit(X, y, sample_weight, classes=classes)

    def predict(self, X: Any) -> NDArray[Any]:
        """Give the most probable class.

        Parameters
        ----------
        X : data frame, Arrow table, array-like or sparse matrix
            Columns are matched by name where they have names, and read as they were in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoClassifier().fit([["red"], ["blue"]] * 5, [1, 2] * 5).predict([["Blue "]])
        array([2])
        """
        blend, rows = self._read(X)
        winners = np.empty(rows.shape[0], np.intp)
        for block, probabilities in blend.probabilities(rows):
            winners[block] = probabilities.argmax(axis=1)
        return blend.training_set.classes[0].labels[winners]

    def predict_proba(self, X: Any) -> Floats:
        """Give each class's probability: its share of the vote, smoothed towards its prior.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoClassifier().fit([["red"], ["blue"]] * 5, [1, 2] * 5)
        >>> model.predict_proba([["red"]]).round(2)
        array([[0.91, 0.09]])
        """
        blend, rows = self._read(X)
        result = np.empty((rows.shape[0], len(blend.training_set.classes[0].labels)))
        for block, probabilities in blend.probabilities(rows):
            result[block] = probabilities
        return result

    def predict_set(self, X: Any, coverage: float = 0.9) -> list[list[Any]]:
        """Give classes among which the true one is, for at least `coverage` of such rows.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds on average over rows that are like the fitted ones.

        Returns
        -------
        list of list
            For each row, its prediction and then any other plausible classes, the likelier first.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoClassifier().fit([["red"], ["blue"]] * 10, [1, 2] * 10).predict_set([["red"]])
        [[1]]
        """
        blend, rows = self._read(X)
        bound, names, sets = (
            blend.conformal_scores.bound(coverage),
            blend.training_set.classes[0].labels,
            [],
        )
        for _, probabilities in blend.probabilities(rows):
            sizes = np.maximum(np.count_nonzero(1 - probabilities <= bound + 1e-12, axis=1), 1)
            ranked = np.argsort(-probabilities, axis=1, kind="stable")
            sets += [
                names[order[:size]].tolist() for order, size in zip(ranked, sizes, strict=True)
            ]
        return sets

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of rows that are predicted right."""
        return accuracy(self.predict(X), y, sample_weight)


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoRegressor(RegressorMixin, AutoBase):
    """Predict an amount for the rows of a raw table, with learned column weights.

    Parameters
    ----------
    $auto

    Attributes
    ----------
    $fitted

    Examples
    --------
    >>> import nearkin as nk
    >>> X = [[size, town] for size in range(40, 100, 2) for town in ("Ayr", "Bath")]
    >>> y = [size * (3 if town == "Bath" else 2) for size, town in X]
    >>> nk.AutoRegressor().fit(X, y).predict([[61, "Bath"]]).round()
    array([183.])
    """

    def _plain(self, **arguments: Any) -> Any:
        return KNeighborsRegressor(**arguments, n_jobs=self.n_jobs)

    def _targets(self, y: Any, n_rows: int) -> NDArray[Any]:
        return single_output(as_number_targets(y, n_rows, "AutoRegressor"))

    def _encode_targets(
        self, y: NDArray[Any], sample_weight: Floats
    ) -> tuple[Floats, Floats, int, TargetScaler]:
        amounts = TargetScaler.of(y[sample_weight > 0])
        return amounts.scores(y), sample_weight, 0, amounts

    def _calibrate(self, problem: TuningData, choice: Selection) -> ConformalScores:
        misses = choice.predictions.toarray()[:, 0] - problem.targets[choice.rows]
        return ConformalScores.for_amounts(misses, choice.variances)

    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn more rows without tuning again; the first call is a `fit`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoRegressor().fit([[0], [1], [2]], [5, 6, 7]).partial_fit([[3]], [8]).ids_
        array([0, 1, 2, 3])
        """
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Floats:
        """Give a weighted sum of the neighbours' targets.

        Parameters
        ----------
        X : data frame, Arrow table, array-like or sparse matrix
            Columns are matched by name where they have names, and read as they were in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoRegressor().fit([["red"], ["blue"]] * 5, [1, 2] * 5).predict([["blue"]])
        array([2.])
        """
        blend, rows = self._read(X)
        return blend.means(rows)[0]

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats:
        """Give bounds that hold the true amount, for at least `coverage` of such rows.

        They are wider where the neighbours' targets scatter more, and infinite if too few rows
        were fitted to vouch for the coverage.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds on average over rows that are like the fitted ones.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The lower and the upper bound.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([["red"], ["blue"]] * 20, [0, 7, 2, 9] * 10)
        >>> low, high = model.predict_interval([["blue"]])[0]
        >>> bool(6 < low <= 7 and 9 <= high < 10)
        True
        """
        return self._with_interval(X, coverage)[:, 1:]

    def _with_interval(self, X: Any, coverage: float) -> Floats:
        blend, rows = self._read(X)
        bound = blend.conformal_scores.bound(coverage)
        means, units = blend.means(rows)
        return np.column_stack([means, means - bound * units, means + bound * units])
