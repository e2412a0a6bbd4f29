"""From a batch of neighbours to predictions. Every estimator's `predict` ends here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Ids
from nearkin._utils.messages import option
from nearkin._utils.progress import as_job
from nearkin.predict.averages import AVERAGES, average
from nearkin.predict.local_linear import check_ridge, local_linear_weights
from nearkin.predict.neighbor_targets import NeighborTargets
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.vote import NO_PROBABILITIES, vote
from nearkin.predict.weights import Weighting, check_weighting, nearest_weights, radius_weights
from nearkin.storage.objects import stored

CLASSIFIER_AGGREGATES = ("vote", "linear")
REGRESSOR_AGGREGATES = (*AVERAGES, "linear")


@stored
class PredictParams(NamedTuple):
    """The parameters that turn neighbours into a prediction, under the estimators' names."""

    n_neighbors: int  # Not used with a radius.
    weights: Weighting
    aggregate: str
    ridge: float = 1.0
    tie_break: str = "first"
    radius: float | None = None

    @property
    def needs_sorted_rows(self) -> bool:
        """Whether the order of the rows within a radius could change the prediction."""
        return callable(self.weights) or self.weights == "rank" or self.aggregate == "linear"


def check_predict_params(
    weights: object, aggregate: object, aggregates: Sequence[str], tie_break: object = "first"
) -> None:
    """Refuse an unknown weighting, aggregate or way to break a tie."""
    check_weighting(weights)
    if not isinstance(aggregate, str) or aggregate not in aggregates:
        raise ValueError(
            f"{option('aggregate')} must be one of {', '.join(aggregates)}; got {aggregate!r}."
        )
    if tie_break not in ("first", "nearest"):
        raise ValueError(f"tie_break must be 'first' or 'nearest'; got {tie_break!r}.")


def weigh(batch: NeighborBatch, params: PredictParams) -> list[NeighborTargets]:
    """Weigh the neighbours that `params` use, which may be fewer than the batch holds."""
    used = batch
    if params.radius is not None:
        weights = radius_weights(params.weights, batch.neighborhoods, params.radius)
    else:
        if batch.k != params.n_neighbors:
            used = batch.nearest(params.n_neighbors)
        weights = nearest_weights(params.weights, used.neighborhoods, params.n_neighbors)
    if params.aggregate == "linear":
        ridge = check_ridge(params.ridge)
        weights = local_linear_weights(batch.points, weights, batch.entry_weights, ridge)
    return with_weights(used, used.neighborhoods.counts, weights)


def with_weights(batch: NeighborBatch, counts: Ids, weights: Floats) -> list[NeighborTargets]:
    """Give each output's targets, with the weights of each query's first `counts` entries."""
    found = batch.neighborhoods
    return [
        NeighborTargets(counts, found.entries, found.distances, weights, own, batch.sample_weight)
        for own in batch.targets
    ]


def predict(
    batch: NeighborBatch, params: PredictParams, probabilities: Sequence[Floats] = ()
) -> list[Floats]:
    """Give, for each output, each query's value or class number; NaN if it has no neighbour.

    `probabilities`, if given, has a zeroed array for each output, with a row for each of all the
    queries. The batch's rows of it are filled in.
    """
    return vote_or_average(batch, weigh(batch, params), params, probabilities)


def vote_or_average(
    batch: NeighborBatch,
    by_output: list[NeighborTargets],
    params: PredictParams,
    probabilities: Sequence[Floats] = (),
) -> list[Floats]:
    """Finish `predict`, from a batch's weighed neighbours."""
    predictions = []
    for output, neighbors in enumerate(by_output):
        sets = batch.set_totals[output]
        if not batch.n_classes:
            predictions.append(average(params.aggregate, neighbors, sets))
            continue
        queries = batch.neighborhoods.queries
        own = probabilities[output][queries] if probabilities else NO_PROBABILITIES
        class_weights = batch.class_weights[output]
        predictions.append(vote(neighbors, sets, params.tie_break, class_weights, own))
        if probabilities and not isinstance(queries, slice):  # Then `own` is a copy.
            probabilities[output][queries] = own
    return predictions


@as_job("Predicting")
def predict_values(
    batches: Iterable[NeighborBatch], params: PredictParams, n_queries: int, n_outputs: int
) -> Floats:
    """Gather the results of `predict` for all the queries, with a column for each output."""
    values = np.empty((n_queries, n_outputs))
    values[:] = np.nan
    for batch in batches:
        for output, own in enumerate(predict(batch, params)):
            values[batch.neighborhoods.queries, output] = own
    return values


@as_job("Predicting")
def predict_probabilities(
    batches: Iterable[NeighborBatch],
    params: PredictParams,
    n_queries: int,
    n_classes: Sequence[int],
) -> list[Floats]:
    """Give each output's probabilities for all the queries; all 0 for one with no neighbour."""
    probabilities = [np.zeros((n_queries, count)) for count in n_classes]
    for batch in batches:
        predict(batch, params, probabilities)
    return probabilities
