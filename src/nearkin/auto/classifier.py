"""The Auto classifier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin

from nearkin._utils.arrays import Floats, Positions, TableLike, TargetsLike
from nearkin._utils.progress import as_job
from nearkin.auto.base import AUTO_ATTRIBUTES, AUTO_PARAMETERS, AutoBase
from nearkin.auto.ensemble import Ensemble
from nearkin.auto.missing.calibration import scores_covering
from nearkin.auto.missing.draws import Draws
from nearkin.auto.output import Output
from nearkin.auto.queries import Parts
from nearkin.auto.tuning.selection import FixedParams
from nearkin.auto.tuning.tuner import TuningTargets
from nearkin.auto.uncertainty.conformal import check_coverage
from nearkin.estimators.decisions import Costs, checked_costs, decide
from nearkin.estimators.docstrings import documented
from nearkin.estimators.neighbors.base import training_set_of
from nearkin.estimators.neighbors.classifiers import KNeighborsClassifier
from nearkin.estimators.probabilities import predict_or_abstain
from nearkin.predict.classes import encode_labels, joined_labels
from nearkin.predict.predict import CLASSIFIER_AGGREGATES
from nearkin.predict.scoring import accuracy
from nearkin.predict.targets import as_label_targets, single_output
from nearkin.storage.objects import stored
from nearkin.tables.table import FeatureRows

_MAX_CLASSES = 10_000  # Tuning and predicting cost a probability for every class.


def _blocks(parts: Parts) -> Iterator[tuple[Positions, Output, Ensemble, Draws]]:
    """Chain `Output.blocks` over the parts of a call."""
    for positions, output, queries in parts:
        for block, ensemble, draws in output.blocks(queries):
            yield positions[block], output, ensemble, draws


def _probability_blocks(parts: Parts) -> Iterator[tuple[Positions, Floats]]:
    """Yield the positions of some of a call's queries, and their class probabilities."""
    for block, _, ensemble, draws in _blocks(parts):
        yield block, draws.mean(ensemble.probabilities(draws.queries))


@stored
@documented(auto=AUTO_PARAMETERS, fitted=AUTO_ATTRIBUTES)
@dataclass(kw_only=True, eq=False, repr=False)
class AutoClassifier(ClassifierMixin, AutoBase):
    """Classify the rows of a raw table, with learned column weights and a tuned vote.

    Parameters
    ----------
    $auto
    costs : dict or "balanced", optional
        The cost of missing a row of each class, by label; 1 for a class that is not named.
        `predict` then gives the class of least expected cost, and the probabilities do not change.
        ``"balanced"`` makes each cost inverse to the class's share of the rows.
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

    costs: Any = None
    edit: bool = False
    condense: bool = False

    predict_or_abstain = predict_or_abstain

    def _member_model(self, **params: Any) -> KNeighborsClassifier:
        return KNeighborsClassifier(**params, n_jobs=self.n_jobs, tie_break="nearest")

    def _validate_y(self, y: TargetsLike, n_rows: int) -> NDArray[Any]:
        return single_output(as_label_targets(y, n_rows, "AutoClassifier"))

    def _encode_targets(self, y: NDArray[Any], sample_weight: Floats) -> TuningTargets:
        # A member fitted to dummy rows numbers the classes as the real members will.
        training_set = training_set_of(
            self._member_model().fit(np.zeros((len(y), 1)), y, sample_weight)
        )
        (n_classes,) = training_set.n_classes
        if n_classes > _MAX_CLASSES:
            raise ValueError(
                f"y has {n_classes:,} classes, and an Auto model takes up to {_MAX_CLASSES:,}; "
                "KNeighborsClassifierCV takes any number."
            )
        targets, _ = training_set.store.of_ids(np.arange(len(y)))
        return TuningTargets(targets[:, 0], sample_weight, n_classes, scaler=None)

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
        costs = None
        if self.costs is not None:
            declared = fit_params.get("classes")
            named = y if declared is None else joined_labels(y, np.ravel(declared))
            costs = checked_costs(self.costs, encode_labels(named)[0])
        output = super()._tune_output(rows, y, sample_weight, groups, time, finds_cases, fit_params)
        return replace(output, costs=costs)

    def _fitted_costs(self) -> Costs:
        return self._output().costs

    def _class_costs(self) -> Floats | None:
        return self._output().class_costs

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
        return self._output().labels

    def partial_fit(
        self,
        X: TableLike,
        y: ArrayLike,
        classes: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn more rows without tuning again; the first call is a `fit`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. New classes may appear.
        classes : array-like, optional
            Classes to keep in `classes_` even while they have no row. In the first call, list
            here any class that `costs` names and `y` lacks.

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
    def predict(self, X: TableLike, *, allow: Any = None) -> NDArray[Any]:
        """Give the most probable class or, with `costs`, the class of least expected cost.

        Parameters
        ----------
        X : data frame, Arrow table, record, list of records, array-like, sparse matrix or None
            Columns are matched by name where they have names, and read as they were in `fit`. A
            record is one row, as a dict or a pandas Series. None stands for the learned rows, each
            of which is answered from the others.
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
        output = self._output()
        n_rows, parts = self._parts(output, X, allow)
        winners = np.empty(n_rows, np.intp)
        for block, probabilities in _probability_blocks(parts):
            winners[block] = decide(probabilities, output.class_costs)
        return output.labels[winners]

    @as_job("Predicting")
    def predict_proba(self, X: TableLike, *, allow: Any = None) -> Floats:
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
        output = self._output()
        n_rows, parts = self._parts(output, X, allow)
        result = np.empty((n_rows, len(output.labels)))
        for block, probabilities in _probability_blocks(parts):
            result[block] = probabilities
        return result

    @as_job("Predicting")
    def predict_set(
        self, X: TableLike, coverage: float = 0.9, *, allow: Any = None
    ) -> list[list[Any]]:
        """Give classes among which the true one is, for about `coverage` of each class's rows.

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
        output = self._output()
        labels = output.labels
        coverage = check_coverage(coverage)
        n_rows, parts = self._parts(output, X, allow)
        sets: list[list[Any]] = [[] for _ in range(n_rows)]
        calibration = None
        for block, fitted, ensemble, draws in _blocks(parts):
            if calibration is not ensemble.conformal_scores:  # The first block of a case.
                calibration = ensemble.conformal_scores
                max_scores = calibration.max_class_scores(labels, coverage)
            of_draws = ensemble.probabilities(draws.queries)
            probabilities = draws.mean(of_draws)
            is_plausible = draws.plausible_classes(of_draws, 1 - of_draws <= max_scores + 1e-12)
            if by_column := fitted.missing_scores(draws.given):
                limits = scores_covering(by_column, draws.given, coverage)
                is_plausible |= 1 - probabilities <= limits[:, None]
            rankings = np.argsort(-probabilities, axis=1, kind="stable")
            winners = decide(probabilities, output.class_costs)
            by_row = zip(block, winners, rankings, is_plausible, strict=True)
            for position, winner, ranking, is_included in by_row:
                is_included[winner] = False  # It comes first, whether or not it is plausible.
                sets[position] = labels[[winner, *ranking[is_included[ranking]]]].tolist()
        return sets

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the share of rows that are predicted right."""
        return accuracy(self.predict(X), y, sample_weight)
