"""The shards' merged rows as `NeighborBatch`es, which are then predicted as on one machine."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats, Positions, TargetsLike
from nearkin.algorithms.collector import NO_ROW
from nearkin.distributed.shard import Entries, Nearest, Within
from nearkin.index import Neighborhoods
from nearkin.predict.classes import NO_CLASS_WEIGHTS, ClassWeights
from nearkin.predict.neighbor_targets import NO_TIE_SETS
from nearkin.predict.neighbors import NeighborBatch
from nearkin.predict.predict import PredictParams, predict_probabilities, predict_values
from nearkin.predict.scoring import are_correct
from nearkin.predict.shared_search import predict_many
from nearkin.predict.targets import as_number_targets


class Output(NamedTuple):
    """What all the shards know of y: for a classifier, the sorted labels and the class weights."""

    labels: NDArray[Any] | None = None
    class_weights: ClassWeights = NO_CLASS_WEIGHTS

    def batch(self, found: Neighborhoods, targets: Floats, sample_weight: Floats) -> NeighborBatch:
        """Make a batch from neighbourhoods and the targets of their entries."""
        n_classes = () if self.labels is None else (len(self.labels),)
        return NeighborBatch(
            found, None, [targets], sample_weight, [NO_TIE_SETS], [self.class_weights], n_classes
        )


def _of_nearest(output: Output, found: Nearest, queries: Positions) -> NeighborBatch:
    distances, ids, targets, sample_weight = Nearest._make(values[queries] for values in found)
    sizes = (ids != NO_ROW).astype(np.int64)
    no_next = np.full(len(ids), np.inf)
    neighborhoods = Neighborhoods(queries, distances, ids, sizes, sizes.sum(axis=1), no_next)
    return output.batch(neighborhoods, targets, sample_weight)


def _of_ties(output: Output, parts: tuple[Within, ...]) -> list[NeighborBatch]:
    """Turn the shards' flat lists into padded batches.

    A batch holds the queries whose lengths are within one power of 2, which limits the padding.
    """
    flat = Entries.joined([part.entries for part in parts])
    next_distances = np.min([part.next_distances for part in parts], axis=0)
    order = np.lexsort((flat.distances, flat.queries))
    queries, starts, counts = np.unique(flat.queries[order], return_index=True, return_counts=True)
    _, exponents = np.frexp(counts)
    batches = []
    for exponent in np.unique(exponents):
        some = exponents == exponent
        columns = np.arange(counts[some].max())
        is_used = columns < counts[some, None]
        entries = order.take(starts[some, None] + columns, mode="clip")
        neighborhoods = Neighborhoods(
            queries[some],
            np.where(is_used, flat.distances[entries], np.inf),
            entries,
            np.where(is_used, flat.sizes[entries], 0),
            counts[some],
            next_distances[queries[some]],
        )
        batches.append(
            output.batch(neighborhoods, flat.targets[entries], flat.sample_weight[entries])
        )
    return batches


def neighbor_batches(
    output: Output, found: Nearest, tie_radii: Floats, *ties: Within
) -> list[NeighborBatch]:
    """Give a block's batches, which hold each query once.

    A query with a tie at the k-th distance gets all the rows within that distance. Any other gets
    its nearest rows.
    """
    untied = np.flatnonzero(np.isnan(tie_radii)) if ties else np.arange(len(tie_radii))
    batches = [_of_nearest(output, found, untied)] if len(untied) else []
    return batches + _of_ties(output, ties) if ties else batches


def _count_queries(batches: list[NeighborBatch]) -> int:
    return sum(len(batch.neighborhoods.counts) for batch in batches)


def block_predictions(output: Output, batches: list[NeighborBatch], params: PredictParams) -> Any:
    """Give a block's values or labels."""
    values = predict_values(batches, params, _count_queries(batches), 1)[:, 0]
    return values if output.labels is None else output.labels[values.astype(np.intp)]


def block_probabilities(
    n_classes: int, batches: list[NeighborBatch], params: PredictParams
) -> Floats:
    """Give a block's probabilities."""
    return predict_probabilities(batches, params, _count_queries(batches), [n_classes])[0]


def block_losses(
    output: Output, batches: list[NeighborBatch], y: TargetsLike, all_params: list[PredictParams]
) -> Floats:
    """Give a block's summed 0/1 loss or squared error under each set of parameters."""
    values = np.empty((len(all_params), _count_queries(batches)))
    for batch in batches:
        values[:, batch.neighborhoods.queries] = predict_many(batch, all_params)[:, :, 0].T
    if output.labels is None:
        return np.square(values - as_number_targets(y, len(y), "score")).sum(axis=1)
    predictions = output.labels[values.astype(np.intp)]
    return np.array([np.sum(~are_correct(own, y)) for own in predictions], np.float64)
