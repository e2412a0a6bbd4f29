"""The k-nearest predictors on a cluster. Labels stay on the workers with their rows."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from dask import delayed
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._utils.arrays import Floats, RowsLike, TargetsLike, check_count
from nearkin.distributed.batches import (
    Output,
    block_losses,
    block_predictions,
    block_probabilities,
    neighbor_batches,
)
from nearkin.distributed.blocks import aligned, as_array, block_tasks, column_names, joined
from nearkin.distributed.index import ShardedIndex, checked_shard_params
from nearkin.distributed.runners import Runner, runner_for
from nearkin.distributed.shard import Nearest, Shard
from nearkin.estimators.docstrings import documented
from nearkin.predict.averages import AVERAGES
from nearkin.predict.classes import (
    ClassWeights,
    check_weighted_labels,
    checked_class_weight,
    encode_labels,
    make_class_weights,
)
from nearkin.predict.predict import PredictParams, check_predict_params
from nearkin.predict.scoring import r2
from nearkin.predict.targets import as_label_targets, as_number_targets, as_sample_weight
from nearkin.predict.weights import Weighting, check_weighting_suits, needs_bandwidth
from nearkin.storage.documents import checking
from nearkin.storage.objects import check_attributes, checked_array

_FITTED = ("_index", "_output", "n_samples_fit_", "n_features_in_")
_PARAMETERS = """n_neighbors, weights
        As for the estimator of this name in `nearkin`.
    metric, metric_params, algorithm, recall, memory, client
        As in `nearkin.distributed.Index`."""


class _Targets(NamedTuple):
    """What a fit learns about y, and the tasks for each block's targets and sample weights."""

    output: Output
    targets: list[Any]
    sample_weight: list[Any]


def _stored_output(state: dict[str, Any]) -> Output:
    """Check a manifest's labels and class weights, if it is a classifier's."""
    if "labels" not in state:
        return Output()
    labels, weights = state["labels"], state["class_weights"]
    (n_classes,) = labels.shape
    weights = checked_array("class_weights", weights, np.float64, n_classes if len(weights) else 0)
    return Output(labels, ClassWeights(weights.copy()))


@dataclass(kw_only=True, eq=False, repr=False)
class _Predictor(BaseEstimator):
    """The base of the two predictors. `fit` and `choose` change one, and must run alone."""

    n_neighbors: int = field(default=5, kw_only=False)
    weights: Weighting = "uniform"
    metric: Any = "euclidean"
    metric_params: dict[str, Any] | None = None
    algorithm: str = "auto"
    recall: float = 1.0
    memory: float | str | None = None
    client: Any = None

    def __sklearn_clone__(self) -> Self:
        """Share the client, which cannot be copied."""
        without_client = copy.copy(self)
        without_client.client = None
        return BaseEstimator.__sklearn_clone__(without_client).set_params(client=self.client)

    def _predict_params(self, n_neighbors: Any, weights: Weighting) -> PredictParams:
        """Check a k and a weighting, and give them with the estimator's other parameters."""
        raise NotImplementedError

    def _read_targets(self, runner: Runner, ys: list[Any], sample_weights: list[Any]) -> _Targets:
        raise NotImplementedError

    def fit(self, X: RowsLike, y: TargetsLike, sample_weight: Any = None) -> Self:
        """Index each block of rows on a worker.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_rows, n_columns)
        y, sample_weight : Dask array or series of shape (n_rows,)

        Returns
        -------
        self
        """
        self._predict_params(self.n_neighbors, self.weights)
        params = checked_shard_params(
            self.metric, self.metric_params, self.algorithm, self.recall, self.memory
        )
        runner = runner_for(self.client)
        rows = as_array(X, "X", 2, runner)
        ys = block_tasks(aligned(y, "y", rows, runner))
        sample_weights: list[Any] = [None] * len(ys)
        if sample_weight is not None:
            sample_weights = block_tasks(aligned(sample_weight, "sample_weight", rows, runner))
        read = self._read_targets(runner, ys, sample_weights)
        index = ShardedIndex.build(
            runner, rows, column_names(X), params, read.targets, read.sample_weight
        )
        return self._adopt(index, read.output)

    def _adopt(self, index: ShardedIndex, output: Output) -> Self:
        self._index, self._output = index, output
        self.n_samples_fit_, self.n_features_in_ = index.n_rows, index.n_features
        return self

    def _manifest_state(self) -> dict[str, Any]:
        state = self.get_params(deep=False)
        check_attributes(self, vars(self), [*state, *_FITTED])
        del state["client"]
        if hasattr(self, "_index"):
            state["shards"] = self._index.state()
            if self._output.labels is not None:
                state["labels"] = self._output.labels
                state["class_weights"] = self._output.class_weights.by_class
        return state

    def _write_shards(self, folder: Path) -> list[Path]:
        return self._index.write(folder) if hasattr(self, "_index") else []

    @classmethod
    def _from_folder(cls, state: dict[str, Any], folder: Path, mmap: bool) -> Self:
        model = cls(**{name: state[name] for name in cls._get_param_names() if name != "client"})
        if "shards" not in state:
            return model
        with checking(folder):
            output = _stored_output(state)
        n_classes = None if output.labels is None else len(output.labels)
        index = ShardedIndex.read(state["shards"], folder, mmap, True, n_classes)
        return model._adopt(index, output)

    def _search(
        self, X: RowsLike, all_params: list[PredictParams], with_sizes: bool = False
    ) -> tuple[Any, list[Any]]:
        """Give the queries as a Dask array, and a task for the neighbours of each of its blocks."""
        check_is_fitted(self, "_index")
        k = max(params.n_neighbors for params in all_params)
        if k > self._index.n_weighted_rows:
            raise ValueError(
                f"n_neighbors={k} is more than the {self._index.n_weighted_rows} rows that have a "
                "vote; lower it."
            )
        find_next = any(needs_bandwidth(params.weights) for params in all_params)
        plan = self._index.plan(X, k, with_sizes)
        # As on one machine, one more row shows which queries must be searched again for ties.
        nearest = self._index.nearest(plan, k + 1)
        tie_shards = plan.shards if self._index.is_exact else []
        tasks = []
        for block, found in zip(plan.blocks, nearest, strict=True):
            radii = delayed(Nearest.tie_radii)(found, k)
            ties = [delayed(Shard.within)(shard, block, radii, find_next) for shard in tie_shards]
            tasks.append(delayed(partial(neighbor_batches, self._output))(found, radii, *ties))
        return plan.queries, tasks

    def _lazily(
        self, X: RowsLike, of_block: Callable[..., Any], tail: tuple[int, ...], dtype: Any
    ) -> Any:
        """Make a Dask array of what `of_block` gives for each block's neighbours."""
        params = self._predict_params(self.n_neighbors, self.weights)
        queries, tasks = self._search(X, [params])
        results = list(map(delayed(partial(of_block, params=params)), tasks))
        return joined(self._index.runner.for_any_scheduler(results), queries, tail, dtype)

    def predict(self, X: RowsLike) -> Any:
        """Give a lazy Dask array of the predictions for a Dask array, data frame or array-like."""
        check_is_fitted(self, "_index")
        labels = self._output.labels
        dtype = np.float64 if labels is None else labels.dtype
        return self._lazily(X, partial(block_predictions, self._output), (), dtype)

    def _scores(self, X: RowsLike, y: TargetsLike, all_params: list[PredictParams]) -> Floats:
        """Give the accuracy or R² under each set of parameters, from one search."""
        queries, tasks = self._search(X, all_params, with_sizes=True)
        runner = self._index.runner
        y = aligned(y, "y", queries, runner)
        losses_of = delayed(partial(block_losses, self._output, all_params=all_params))
        total = delayed(sum)(list(map(losses_of, tasks, block_tasks(y))))
        if self._output.labels is not None:
            return 1 - runner.compute([total])[0] / len(queries)
        losses, variance = runner.compute([total, y.var()])
        return r2(losses / len(queries), variance)

    def score(self, X: RowsLike, y: TargetsLike) -> float:
        """Give the accuracy, or R²."""
        return float(self._scores(X, y, [self._predict_params(self.n_neighbors, self.weights)])[0])

    def choose(
        self,
        X: RowsLike,
        y: TargetsLike,
        n_neighbors: Iterable[int] = range(1, 31),
        weights: Iterable[Weighting] = ("uniform", "distance"),
    ) -> dict[tuple[int, Weighting], float]:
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
        weightings = [weights] if isinstance(weights, str) else weights
        all_params = [self._predict_params(*pair) for pair in product(n_neighbors, weightings)]
        scores = self._scores(X, y, all_params)
        choices = [(params.n_neighbors, params.weights) for params in all_params]
        self.n_neighbors, self.weights = choices[scores.argmax()]
        return dict(zip(choices, scores.tolist(), strict=True))


def _class_totals(y: TargetsLike, sample_weight: Any) -> tuple[NDArray[Any], ...]:
    """Give a block's labels, and each one's total weight."""
    labels, numbers = encode_labels(as_label_targets(y, len(y), "fit"))
    weights = as_sample_weight(sample_weight, len(y))
    return labels, np.bincount(numbers, weights, len(labels))


def _class_numbers(labels: NDArray[Any], y: TargetsLike) -> Floats:
    return np.asarray(np.searchsorted(labels, y), np.float64)


def _without_weightless_classes(
    numbers: Floats, sample_weight: Any, class_weights: ClassWeights
) -> Floats:
    weights = as_sample_weight(sample_weight, len(numbers))
    return np.where(class_weights.of(numbers) > 0, weights, 0.0)


@documented(cluster=_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsClassifier(ClassifierMixin, _Predictor):
    """Classify Dask arrays or data frames, with the answers of `nearkin.KNeighborsClassifier`.

    Parameters
    ----------
    $cluster
    class_weight, tie_break
        As for the estimator of this name in `nearkin`.

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin as nk
    >>> X = da.arange(10, chunks=4)[:, None]
    >>> nk.distributed.KNeighborsClassifier(3).fit(X, X[:, 0] > 4).predict([[1], [8]]).compute()
    array([False,  True])
    """

    class_weight: Any = None
    tie_break: str = "first"

    score = _Predictor.score  # The mixin's would bring all the predictions to the client.

    def _predict_params(self, n_neighbors: Any, weights: Weighting) -> PredictParams:
        k = check_count(n_neighbors, "n_neighbors")
        check_predict_params(weights, "vote", ["vote"], self.tie_break)
        check_weighting_suits(weights, self.metric)
        return PredictParams(k, weights, "vote", tie_break=self.tie_break)

    def _read_targets(self, runner: Runner, ys: list[Any], sample_weights: list[Any]) -> _Targets:
        setting = checked_class_weight(self.class_weight, 1)
        found = runner.compute(list(map(delayed(_class_totals), ys, sample_weights)))
        found = [one for one in found if len(one[0])]  # An empty block's labels have no type.
        block_labels, totals = map(np.concatenate, zip(*found, strict=True))
        labels, numbers = encode_labels(block_labels)
        check_weighted_labels(setting, [labels])
        class_weights = make_class_weights(setting, 0, labels, np.bincount(numbers, totals))
        targets = [delayed(_class_numbers)(labels, y) for y in ys]
        weights = [
            delayed(_without_weightless_classes)(own, sample_weight, class_weights)
            for own, sample_weight in zip(targets, sample_weights, strict=True)
        ]
        return _Targets(Output(labels, class_weights), targets, weights)

    @property
    def classes_(self) -> Any:
        """The sorted labels."""
        return self._output.labels

    def predict_proba(self, X: RowsLike) -> Any:
        """Give a lazy Dask array of each class's share of the votes."""
        check_is_fitted(self, "_index")
        n_classes = len(self.classes_)
        return self._lazily(X, partial(block_probabilities, n_classes), (n_classes,), np.float64)


def _as_values(y: TargetsLike) -> Floats:
    return as_number_targets(y, len(y), "fit")


@documented(cluster=_PARAMETERS)
@dataclass(kw_only=True, eq=False, repr=False)
class KNeighborsRegressor(RegressorMixin, _Predictor):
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

    aggregate: str = "mean"

    score = _Predictor.score

    def _predict_params(self, n_neighbors: Any, weights: Weighting) -> PredictParams:
        k = check_count(n_neighbors, "n_neighbors")
        if self.aggregate not in AVERAGES:
            raise ValueError(
                f"On a cluster, aggregate must be mean, median or mode; got {self.aggregate!r}."
            )
        check_predict_params(weights, self.aggregate, AVERAGES)
        check_weighting_suits(weights, self.metric)
        return PredictParams(k, weights, self.aggregate)

    def _read_targets(self, runner: Runner, ys: list[Any], sample_weights: list[Any]) -> _Targets:
        return _Targets(Output(), list(map(delayed(_as_values), ys)), sample_weights)
