"""The k-nearest predictors on a cluster. Labels stay on the workers with their rows."""

from collections.abc import Iterable
from itertools import product
from typing import Any, Self

import numpy as np
from dask import delayed
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats
from nearkin.distributed.blocks import aligned, as_array, client_for, column_names, joined, pieces
from nearkin.distributed.index import Index, checked_arguments
from nearkin.distributed.shard import Nearest, Shard
from nearkin.distributed.voting import Poll, electorates
from nearkin.estimators.base import Estimator, documented
from nearkin.index.validation import check_count
from nearkin.predict.classes import (
    balancing_factors,
    check_named_classes,
    checked_class_weight,
    distinct,
    given_factors,
)
from nearkin.predict.targets import as_label_targets, as_number_targets, as_sample_weight
from nearkin.predict.vote import NO_FACTORS, ClassWeights, check_tie_break
from nearkin.predict.weights import Weights, check_weights, needs_width

_PARAMETERS = """n_neighbors, weights
        As for the plain estimator.
    metric, metric_params, algorithm, recall, client
        As in `nearkin.distributed.Index`."""


def _census(y: Any, sample_weight: Any) -> tuple[NDArray[Any], ...]:
    """Give a block's classes, with the weight of each and its number of rows that have any."""
    (names, numbers), masses = (
        distinct(as_label_targets(y, len(y), "fit")),
        as_sample_weight(sample_weight, len(y)),
    )
    return (
        names,
        np.bincount(numbers, masses, len(names)),
        np.bincount(numbers[masses > 0], minlength=len(names)),
    )


def _voting_masses(numbers: Floats, sample_weight: Any, factors: ClassWeights) -> Floats:
    return as_sample_weight(sample_weight, len(numbers)) * (factors.of(numbers) > 0)


def _class_numbers(classes: NDArray[Any], y: Any) -> Floats:
    return np.searchsorted(classes, y).astype(np.float64)


class _Predictor(Estimator):
    n_neighbors: int
    weights: Weights
    metric: Any
    metric_params: Any
    algorithm: str
    recall: float
    client: Any
    _index: Index
    _poll: Poll
    _n_voters: int

    def _read_targets(
        self, client: Any, ys: list[Any], weights: list[Any]
    ) -> tuple[Poll, int, list[Any], list[Any]]:
        """Give the poll, the number of voters, and tasks for each block's labels and masses."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Index each block of rows on a worker.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_rows, n_columns)
        y, sample_weight : Dask array or series of shape (n_rows,)

        Returns
        -------
        self
        """
        check_count(self.n_neighbors, "n_neighbors")
        check_weights(self.weights)
        arguments, index = (
            checked_arguments(self.metric, self.metric_params, self.algorithm, self.recall),
            object.__new__(Index),
        )
        index.client = client_for(self.client)
        rows = as_array(X, "X", 2, with_sizes=True)
        ys = pieces(aligned(y, "y", rows))
        weights = (
            [None] * len(ys)
            if sample_weight is None
            else pieces(aligned(sample_weight, "sample_weight", rows))
        )
        poll, n_voters, labels, masses = self._read_targets(index.client, ys, weights)
        index._build(rows, column_names(X), arguments, labels, masses)
        self.__dict__.update(
            _index=index,
            _poll=poll,
            _n_voters=n_voters,
            n_features_in_=rows.shape[1],
            n_samples_fit_=len(rows),
        )
        return self

    def _electorates(
        self, X: Any, k: int, find_next: bool, with_sizes: bool = False
    ) -> tuple[Any, list[Any]]:
        """Give the queries as they were cut, and a task for each block's neighbourhoods."""
        check_is_fitted(self, "_index")
        if check_count(k, "n_neighbors") > self._n_voters:
            raise ValueError(
                f"n_neighbors={k} is more than the {self._n_voters} rows that have a vote; lower "
                "it."
            )
        index, tasks = self._index, []
        queries, shards, blocks = index._plan(X, k, with_sizes)
        # As on one machine, one more row shows which queries must be searched again for ties.
        for block, found in zip(blocks, index._nearest(shards, blocks, k + 1), strict=True):
            edges, asked = (
                delayed(Nearest.edges)(found, k),
                shards if index._is_exact else [],
            )
            ties = (delayed(Shard.within)(shard, block, edges, find_next) for shard in asked)
            tasks.append(delayed(electorates)(found, edges, *ties))
        return queries, tasks

    def _predicted(self, X: Any, with_probabilities: bool) -> Any:
        check_weights(self.weights)
        queries, voters = self._electorates(X, self.n_neighbors, needs_width(self.weights))
        answer, classes = delayed(self._poll.answers), self._poll.classes
        parts = [answer(one, self.n_neighbors, self.weights, with_probabilities) for one in voters]
        if classes is None or with_probabilities:
            return joined(parts, queries, () if classes is None else (len(classes),), np.float64)
        return joined(parts, queries, (), classes.dtype)

    def predict(self, X: Any) -> Any:
        """Give a lazy Dask array of the predictions for a Dask array, data frame or array-like."""
        return self._predicted(X, with_probabilities=False)

    def _scores(self, X: Any, y: Any, rules: list[tuple[int, Weights]]) -> Floats:
        """Give the accuracy or R² of each (k, weights), from one search."""
        find_next = any(needs_width(weights) for _, weights in rules)
        queries, voters = self._electorates(X, max(k for k, _ in rules), find_next, with_sizes=True)
        truth, poll = aligned(y, "y", queries), self._poll
        losses = [
            delayed(poll.losses)(one, own, rules)
            for one, own in zip(voters, pieces(truth), strict=True)
        ]
        losses, scale = self._index.client.compute(
            [delayed(sum)(losses), truth.var() if poll.classes is None else 1.0], sync=True
        )
        return np.asarray(1 - losses / len(queries) / scale if scale else losses == 0, np.float64)

    def score(self, X: Any, y: Any) -> float:
        """Give the accuracy, or R²."""
        return float(self._scores(X, y, [(self.n_neighbors, self.weights)])[0])

    def choose(
        self,
        X: Any,
        y: Any,
        n_neighbors: Iterable[int] = range(1, 31),
        weights: Iterable[Weights] = ("uniform", "distance"),
    ) -> dict[tuple[int, Weights], float]:
        """Score every k and weighting on validation rows with one search, and adopt the best.

        Parameters
        ----------
        X, y : Dask arrays or data frames
            Rows that were not fitted.
        n_neighbors : sequence of int, default=1 to 30
        weights : sequence, default=("uniform", "distance")

        Returns
        -------
        dict
            The accuracy or R² of each ``(n_neighbors, weights)``.
        """
        rules = list(
            product(
                [check_count(k, "n_neighbors") for k in n_neighbors],
                [weights] if isinstance(weights, str) else weights,
            )
        )
        for _, weighting in rules:
            check_weights(weighting)
        scores = self._scores(X, y, rules)
        self.n_neighbors, self.weights = rules[scores.argmax()]
        return dict(zip(rules, scores.tolist(), strict=True))


@documented(cluster=_PARAMETERS)
class KNeighborsClassifier(_Predictor, ClassifierMixin):
    """Classify Dask arrays or data frames, with the answers of `nearkin.KNeighborsClassifier`.

    Parameters
    ----------
    $cluster
    class_weight, tie_break
        As for the plain estimator.

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin as nk
    >>> X = da.arange(10, chunks=4)[:, None]
    >>> nk.distributed.KNeighborsClassifier(3).fit(X, X[:, 0] > 4).predict([[1], [8]]).compute()
    array([False,  True])
    """

    class_weight: Any
    tie_break: str

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        class_weight: Any = None,
        tie_break: str = "first",
        client: Any = None,
    ) -> None:
        self._keep_arguments(locals())

    def _read_targets(
        self, client: Any, ys: list[Any], weights: list[Any]
    ) -> tuple[Poll, int, list[Any], list[Any]]:
        check_tie_break(self.tie_break)
        class_weight, factors = checked_class_weight(self.class_weight, 1), NO_FACTORS
        found = client.compute(list(map(delayed(_census), ys, weights)), sync=True)
        names, masses, counts = (
            np.concatenate(parts)
            for parts in zip(*(one for one in found if len(one[0])), strict=True)
        )
        classes, numbers = distinct(names)
        if class_weight == "balanced":
            factors = ClassWeights(balancing_factors(np.bincount(numbers, masses)))
        elif isinstance(class_weight, list):
            check_named_classes(classes, class_weight[0])
            factors = ClassWeights(given_factors(classes, class_weight[0]))
        n_voters = counts[factors.of(numbers) > 0].sum()
        labels = [delayed(_class_numbers)(classes, y) for y in ys]
        voting = [
            delayed(_voting_masses)(*pair, factors) for pair in zip(labels, weights, strict=True)
        ]
        return Poll("vote", classes, factors, self.tie_break), int(n_voters), labels, voting

    @property
    def classes_(self) -> Any:
        """The sorted labels."""
        return self._poll.classes

    def predict_proba(self, X: Any) -> Any:
        """Give a lazy Dask array of each class's share of the votes."""
        return self._predicted(X, with_probabilities=True)


def _amounts(y: Any) -> Floats:
    return as_number_targets(y, len(y), "fit")


def _count_voters(y: Any, sample_weight: Any) -> int:
    return int(np.count_nonzero(as_sample_weight(sample_weight, len(y))))


@documented(cluster=_PARAMETERS)
class KNeighborsRegressor(_Predictor, RegressorMixin):
    """Regress Dask arrays or data frames, with the answers of `nearkin.KNeighborsRegressor`.

    Parameters
    ----------
    $cluster
    aggregate : {"mean", "median", "mode"}, default="mean"

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin as nk
    >>> X = da.arange(10, chunks=4)[:, None]
    >>> nk.distributed.KNeighborsRegressor(2).fit(X, 2 * X[:, 0]).predict([[3.4]]).compute()
    array([7.])
    """

    aggregate: str

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        recall: float = 1.0,
        aggregate: str = "mean",
        client: Any = None,
    ) -> None:
        self._keep_arguments(locals())

    def _read_targets(
        self, client: Any, ys: list[Any], weights: list[Any]
    ) -> tuple[Poll, int, list[Any], list[Any]]:
        if self.aggregate not in ("mean", "median", "mode"):
            raise ValueError(
                f"On a cluster, aggregate must be mean, median or mode; got {self.aggregate!r}."
            )
        n_voters = sum(client.compute(list(map(delayed(_count_voters), ys, weights)), sync=True))
        return (
            Poll(self.aggregate, None, NO_FACTORS, "first"),
            n_voters,
            list(map(delayed(_amounts), ys)),
            weights,
        )
