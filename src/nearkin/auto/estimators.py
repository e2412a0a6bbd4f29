"""The Auto classifier and regressor."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.progress import as_job
from nearkin.auto.base import Parts
from nearkin.auto.conformal import check_coverage
from nearkin.auto.docstrings import AUTO_ATTRIBUTES, AUTO_PARAMETERS
from nearkin.auto.selection import FixedParams
from nearkin.auto.similarity import AutoWithDistance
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


def _by_case(parts: Parts) -> Parts:
    for positions, ensemble, queries in parts:
        for own_positions, own, own_queries in ensemble.by_case(queries):
            yield positions[own_positions], own, own_queries


def _probability_blocks(parts: Parts) -> Iterator[tuple[Positions, Floats]]:
    for positions, ensemble, queries in parts:
        for block, probabilities in ensemble.probability_blocks(queries):
            yield positions[block], probabilities


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoClassifier(ClassifierMixin, AutoWithDistance):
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
    def predict(self, X: Any, *, allow: Any = None) -> NDArray[Any]:
        """Give the most probable class.

        Parameters
        ----------
        X : data frame, Arrow table, array-like, sparse matrix or None
            Columns are matched by name where they have names, and read as they were in `fit`. None
            stands for the learned rows, each of which is answered from the others.
        allow : array-like or sparse matrix, optional
            The only learned rows to answer from: their ids, a mask with an entry for each id, or a
            boolean matrix with such a mask for each query.

        Returns
        -------
        ndarray of shape (n_rows,)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoClassifier().fit([["red"], ["blue"]] * 5, [1, 2] * 5).predict([["Blue "]])
        array([2])
        """
        ensemble = self._fitted()
        n_rows, parts = self._parts(ensemble, X, allow)
        winners = np.empty(n_rows, np.intp)
        for block, probabilities in _probability_blocks(parts):
            winners[block] = probabilities.argmax(axis=1)
        return ensemble.labels[winners]

    @as_job("Predicting")
    def predict_proba(self, X: Any, *, allow: Any = None) -> Floats:
        """Give each class's probability: its share of the vote, smoothed towards its prior.

        Parameters
        ----------
        X, allow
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
        ensemble = self._fitted()
        n_rows, parts = self._parts(ensemble, X, allow)
        result = np.empty((n_rows, len(ensemble.labels)))
        for block, probabilities in _probability_blocks(parts):
            result[block] = probabilities
        return result

    @as_job("Predicting")
    def predict_set(self, X: Any, coverage: float = 0.9, *, allow: Any = None) -> list[list[Any]]:
        """Give classes among which the true one is, for at least `coverage` of each class's rows.

        A class is in every set if too few of its rows were held out to tell, or if `partial_fit`
        added it.

        Parameters
        ----------
        X, allow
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
        ensemble = self._fitted()
        labels = ensemble.labels
        coverage = check_coverage(coverage)
        n_rows, parts = self._parts(ensemble, X, allow)
        sets: list[list[Any]] = [[] for _ in range(n_rows)]
        for positions, own, queries in _by_case(parts):
            max_scores = own.conformal_scores.max_class_scores(labels, coverage)
            for block, probabilities in own.probability_blocks(queries):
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
class AutoRegressor(RegressorMixin, AutoWithDistance):
    """Predict a number for the rows of a raw table, with learned column weights.

    Several targets are each tuned for on their own, and the attributes then describe the first.

    Parameters
    ----------
    $auto

    Attributes
    ----------
    estimators_ : list of AutoRegressor
        For each target, the model of that target alone.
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
        targets = as_number_targets(y, n_rows, "AutoRegressor")
        return single_output(targets) if targets.shape[1:] == (1,) else targets

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        scaler = TargetScaler.of(y[sample_weight > 0])
        return TuningTargets(scaler.standardize(y), sample_weight, n_classes=0, scaler=scaler)

    @property
    def estimators_(self) -> list[Self]:
        """For each target, the model of that target alone."""
        models = []
        for ensemble in self._fitted().outputs:
            models.append(copy.copy(self))
            models[-1]._ensemble = replace(ensemble, further_outputs=())
        return models

    def _values_and_quantiles(self, X: Any, levels: list[float], allow: Any) -> Floats:
        """Give each prediction and then its quantiles, along the last axis."""
        by_output = []
        for output in self._fitted().outputs:
            n_rows, parts = self._parts(output, X, allow)
            by_output.append(np.empty((n_rows, 1 + len(levels))))
            for positions, ensemble, queries in parts:
                by_output[-1][positions] = ensemble.values_and_quantiles(queries, levels)
        return by_output[0] if len(by_output) == 1 else np.stack(by_output, axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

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
    def predict(self, X: Any, *, allow: Any = None) -> Floats:
        """Give a weighted sum of the neighbours' targets, within any bound that those plainly have.

        Parameters
        ----------
        X : data frame, Arrow table, array-like, sparse matrix or None
            Columns are matched by name where they have names, and read as they were in `fit`. None
            stands for the learned rows, each of which is answered from the others.
        allow : array-like or sparse matrix, optional
            The only learned rows to answer from: their ids, a mask with an entry for each id, or a
            boolean matrix with such a mask for each query.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.AutoRegressor().fit([["red"], ["blue"]] * 5, [1, 2] * 5).predict([["blue"]])
        array([2.])
        """
        return self._values_and_quantiles(X, [], allow)[..., 0]

    @as_job("Predicting")
    def predict_quantiles(self, X: Any, quantiles: ArrayLike, *, allow: Any = None) -> Floats:
        """Give the values that the true one stays below, for the given shares of such rows.

        A higher level never gives a lower value. Those of 0.05 and 0.95 are the bounds of the
        90% interval.

        Parameters
        ----------
        X, allow
            As in `predict`.
        quantiles : array-like of shape (n_quantiles,)
            Levels between 0 and 1, in any order.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles) or (n_rows, n_targets, n_quantiles)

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
        return self._values_and_quantiles(X, _checked_levels(quantiles), allow)[..., 1:]

    def predict_interval(self, X: Any, coverage: float = 0.9, *, allow: Any = None) -> Floats:
        """Give bounds that hold the true value, for at least `coverage` of such rows.

        The true value lies below them about as often as above. They are wider where the
        neighbours' targets vary more, and the further a row lies beyond the last learned time. They
        never cross a bound that the targets plainly have. If too few rows were fitted to vouch for
        the coverage, they reach that bound, or infinity.

        Parameters
        ----------
        X, allow
            As in `predict`.
        coverage : float, default=0.9
            The conformal level. It holds on average over the rows of each of `cases_`.

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bound.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.AutoRegressor().fit([["red"], ["blue"]] * 20, [0, 7, 2, 9] * 10)
        >>> low, high = model.predict_interval([["blue"]])[0]
        >>> bool(6 < low <= 7 and 9 <= high < 10)
        True
        """
        return predict_with_interval(self, X, coverage, allow)[..., 1:]


def _checked_levels(quantiles: ArrayLike) -> list[float]:
    levels = np.asarray(quantiles)
    if levels.ndim != 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            "quantiles must be a list of shares between 0 and 1, such as [0.1, 0.5, 0.9]; "
            f"got {quantiles!r}."
        )
    return levels.tolist()


@as_job("Predicting")
def predict_with_interval(
    model: AutoRegressor, X: Any, coverage: float, allow: Any = None
) -> Floats:
    """Give three columns from one search: the prediction, the lower bound and the upper bound."""
    tail = (1 - check_coverage(coverage)) / 2
    return model._values_and_quantiles(X, [tail, 1 - tail], allow)


AutoModel = AutoClassifier | AutoRegressor
