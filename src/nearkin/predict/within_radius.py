"""Predicting from the rows within a radius a query at a time, by one chain of kernels.

The queries of a batch may differ a thousandfold in their number of neighbours. Padded tables for
them then take several times as long as a tree's search. Here each query uses the same short
buffers, which stay in cache. The `one_off` benchmark bears on the constants.
"""

from functools import partial

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats, Positions
from nearkin._utils.progress import job
from nearkin._utils.threads import balanced_blocks, map_each
from nearkin.algorithms.base import as_float64
from nearkin.index import DenseBuffer
from nearkin.metrics.base import Queries
from nearkin.predict.predict import PredictParams
from nearkin.predict.prepared import aggregate_step, look_up_step, target_buffers
from nearkin.predict.training_set import TrainingSet
from nearkin.predict.weights import distance_power, fill_radius_weights
from nearkin.simd.chain import Chain, run_chain_at
from nearkin.simd.compiler import kernel

_MIN_BLOCK, _MAX_BLOCK = 512, 4096  # The queries that a thread takes at a time.


@kernel
def _run_for_each(
    chain: int, queries: Queries, order: Positions, buffer: Floats, output: Floats, results: Floats
) -> bool:
    """Run a chain on each query, and move its `output` to `results`; tell whether it always ran."""
    for query in order:
        for column in range(queries.shape[1]):
            buffer[0, column] = queries[query, column]
        if run_chain_at(chain, 1):
            return False
        for column in range(output.shape[0]):
            results[query, column], output[column] = output[column], 0.0
    return True


def predict_within_radius(
    training_set: TrainingSet, queries: CheckedRows, params: PredictParams, as_probabilities: bool
) -> Floats | None:
    """Give each query's prediction as a row, or None if this is a job for `predict`."""
    index, radius = training_set.weighted_rows, params.radius
    if radius is None or training_set.n_outputs > 1 or params.aggregate in ("linear", "mode"):
        return None
    power = distance_power(params.weights)
    if power is None or not index.suits_solo(queries.shape[0]):
        return None
    width = training_set.n_classes[0] if as_probabilities else 1
    results = np.empty((len(queries), width))

    def predict_block(block: slice) -> bool:
        buffer = DenseBuffer(index.n_features, index.space.allows_nan)
        search = index.radius_steps(buffer.blocks[0], radius)
        if search is None:
            return False
        found, steps = search
        neighbors = target_buffers(found)
        weigh = partial(
            fill_radius_weights,
            found.distances,
            found.sizes,
            found.counts,
            power,
            neighbors.weights,
        )
        output, aggregate = aggregate_step(
            neighbors,
            training_set,
            params.aggregate,
            params.tie_break,
            as_probabilities,
            sum(training_set.n_classes),
        )
        chain = Chain([*steps, look_up_step(training_set, neighbors), weigh, aggregate])
        own = as_float64(queries[block])
        order = index.query_order(own)
        return _run_for_each(chain.address, own, order, buffer.queries, output, results[block])

    n_jobs = index.params.n_jobs
    slices = balanced_blocks(len(queries), _MIN_BLOCK, _MAX_BLOCK, n_jobs)
    with job("Predicting"):
        return results if all(map_each(predict_block, slices, n_jobs)) else None
