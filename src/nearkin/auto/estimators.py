"""The Auto classifier and regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin

from nearkin._utils.arrays import Floats
from nearkin._utils.progress import as_job
from nearkin.auto.base import AUTO_ATTRIBUTES, AUTO_PARAMETERS, AutoBase
from nearkin.auto.conformal import check_coverage
from nearkin.auto.selection import FixedParams
from nearkin.auto.target_scaler import TargetScaler
from nearkin.auto.tuning import TuningTargets
from nearkin.estimators.base import training_set_of
from nearkin.estimators.classifiers import KNeighborsClassifier
from nearkin.estimators.docstrings import documented
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.estimators.regressors import KNeighborsRegressor
from nearkin.predict.predict import CLASSIFIER_AGGREGATES, REGRESSOR_AGGREGATES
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
        gives one model rather than an ensemble, and condensing makes it 1-NN.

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

    _AGGREGATES = CLASSIFIER_AGGREGATES

    class_weight: Any = None
    edit: bool = False
    condense: bool = False

    predict_or_abstain = predict_or_abstain

    def _plain(self, **params: Any) -> KNeighborsClassifier:
        return KNeighborsClassifier(
            **params, n_jobs=self.n_jobs, class_weight=self.class_weight, tie_break="nearest"
        )

    def _validate_y(self, y: Any, n_rows: int) -> NDArray[Any]:
        return single_output(as_label_targets(y, n_rows, "AutoClassifier"))

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        # A plain classifier on dummy rows numbers and weighs the classes just as the members will.
        training_set = training_set_of(self._plain().fit(np.zeros((len(y), 1)), y, sample_weight))
        (n_classes,) = training_set.n_classes
        if n_classes > _MAX_CLASSES:
            raise ValueError(
                f"y has {n_classes:,} classes, and an Auto model takes up to {_MAX_CLASSES:,}; "
                "KNeighborsClassifierCV takes any number."
            )
        targets, _ = training_set.store.of_ids(np.arange(len(y)))
        class_numbers = targets[:, 0]
        class_weights = training_set.class_weights[0].of(class_numbers)
        return TuningTargets(class_numbers, sample_weight * class_weights, n_classes, scaler=None)

    def _fixed_params(self) -> FixedParams:
        fixed = super()._fixed_params()._replace(edit=self.edit, condense=self.condense)
        if not self.condense:
            return fixed
        if self.n_neighbors not in (None, 1):
            raise ValueError(
                f"Condensing keeps the rows that 1-NN needs, so k cannot be {self.n_neighbors}."
            )
        return fixed._replace(n_neighbors=1)

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted labels."""
        return self._fitted().labels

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

    @as_job("Predicting")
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
        ensemble, rows = self._ensemble_and_rows(X)
        winners = np.empty(rows.shape[0], np.intp)
        for block, probabilities in ensemble.probability_blocks(rows):
            winners[block] = probabilities.argmax(axis=1)
        return ensemble.labels[winners]

    @as_job("Predicting")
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
        ensemble, rows = self._ensemble_and_rows(X)
        result = np.empty((rows.shape[0], len(ensemble.labels)))
        for block, probabilities in ensemble.probability_blocks(rows):
            result[block] = probabilities
        return result

    @as_job("Predicting")
    def predict_set(self, X: Any, coverage: float = 0.9) -> list[list[Any]]:
        """Give classes among which the true one is, for at least `coverage` of each class's rows.

        A class is in every set if too few of its rows were held out to tell, or if `partial_fit`
        added it.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds for each class, over the rows of each of `cases_`.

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
        ensemble, rows = self._ensemble_and_rows(X)
        labels = ensemble.labels
        coverage = check_coverage(coverage)
        sets: list[list[Any]] = [[] for _ in range(rows.shape[0])]
        for positions, own, own_rows in ensemble.by_case(rows):
            max_scores = own.conformal_scores.max_class_scores(labels, coverage)
            for block, probabilities in own.probability_blocks(own_rows):
                is_plausible = 1 - probabilities <= max_scores + 1e-12
                rankings = np.argsort(-probabilities, axis=1, kind="stable")
                by_row = zip(positions[block], rankings, is_plausible, strict=True)
                for position, ranking, is_included in by_row:
                    is_included[ranking[0]] = True
                    sets[position] = labels[ranking[is_included[ranking]]].tolist()
        return sets

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of rows that are predicted right."""
        return accuracy(self.predict(X), y, sample_weight)


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoRegressor(RegressorMixin, AutoBase):
    """Predict a number for the rows of a raw table, with learned column weights.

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

    _AGGREGATES = REGRESSOR_AGGREGATES

    def _plain(self, **params: Any) -> KNeighborsRegressor:
        return KNeighborsRegressor(**params, n_jobs=self.n_jobs)

    def _validate_y(self, y: Any, n_rows: int) -> NDArray[Any]:
        return single_output(as_number_targets(y, n_rows, "AutoRegressor"))

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        scaler = TargetScaler.of(y[sample_weight > 0])
        return TuningTargets(scaler.standardize(y), sample_weight, n_classes=0, scaler=scaler)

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

    @as_job("Predicting")
    def predict(self, X: Any) -> Floats:
        """Give a weighted sum of the neighbours' targets, within any bound that those plainly have.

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
        ensemble, rows = self._ensemble_and_rows(X)
        return ensemble.values_and_quantiles(rows, [])[:, 0]

    @as_job("Predicting")
    def predict_quantiles(self, X: Any, quantiles: ArrayLike) -> Floats:
        """Give the values that the true one stays below, for the given shares of such rows.

        A higher level never gives a lower value. Those of 0.05 and 0.95 are the bounds of the
        90% interval.

        Parameters
        ----------
        X
            As in `predict`.
        quantiles : array-like of shape (n_quantiles,)
            Levels between 0 and 1, in any order.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles)

        Examples
        --------
        >>> import numpy as np
        >>> import nearkin as nk
        >>> rng = np.random.default_rng(0)
        >>> model = nk.AutoRegressor().fit(rng.random((1000, 1)), rng.exponential(size=1000))
        >>> low, median, high = model.predict_quantiles([[0.5]], [0.1, 0.5, 0.9])[0]
        >>> bool(0 <= low < median and median - low < high - median)
        True
        """
        levels = _checked_levels(quantiles)
        ensemble, rows = self._ensemble_and_rows(X)
        return ensemble.values_and_quantiles(rows, levels)[:, 1:]

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats:
        """Give bounds that hold the true value, for at least `coverage` of such rows.

        The true value lies below them about as often as above. They are wider where the
        neighbours' targets vary more, and the further a row lies beyond the last learned time. They
        never cross a bound that the targets plainly have. If too few rows were fitted to vouch for
        the coverage, they reach that bound, or infinity.

        Parameters
        ----------
        X
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds on average over the rows of each of `cases_`.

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
        return predict_with_interval(self, X, coverage)[:, 1:]


def _checked_levels(quantiles: ArrayLike) -> list[float]:
    levels = np.asarray(quantiles)
    if levels.ndim != 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            "quantiles must be a list of shares between 0 and 1, such as [0.1, 0.5, 0.9]; "
            f"got {quantiles!r}."
        )
    return levels.tolist()


@as_job("Predicting")
def predict_with_interval(model: AutoRegressor, X: Any, coverage: float) -> Floats:
    """Give three columns from one search: the prediction, the lower bound and the upper bound."""
    ensemble, rows = model._ensemble_and_rows(X)
    tail = (1 - check_coverage(coverage)) / 2
    return ensemble.values_and_quantiles(rows, [tail, 1 - tail])


AutoModel = AutoClassifier | AutoRegressor
