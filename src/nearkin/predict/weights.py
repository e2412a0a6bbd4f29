"""How much each neighbour counts.

Each of the k *ranks* gets a weight. Rows at one distance share the weight of their ranks equally.
That includes rows which tie with the k-th, so the order of the rows decides nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.messages import for_caller, option
from nearkin._utils.threads import blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.index import Neighborhoods
from nearkin.metrics import is_distance
from nearkin.metrics.base import MAX_FLOAT
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import minimum

# The estimators' `weights` argument.
Weighting = str | Callable[[Any], ArrayLike] | None


def _cube(values: Floats) -> Floats:
    return values * values * values  # NumPy's power is several times slower.


# Smoothing kernels, as functions of the distance over the bandwidth, which is from 0 to 1.
SMOOTHING_KERNELS: dict[str, Callable[[Floats], Floats]] = {
    "triangular": lambda scaled: 1 - scaled,
    "epanechnikov": lambda scaled: 1 - scaled**2,
    "tricube": lambda scaled: _cube(1 - _cube(scaled)),
    "gaussian": lambda scaled: np.exp(-0.5 * scaled**2),
}
# The weightings that are a power of 1/d, and so do not depend on k.
DISTANCE_POWERS: dict[Any, int] = {None: 0, "uniform": 0, "distance": 1, "distance_squared": 2}
WEIGHT_NAMES = (*filter(None, DISTANCE_POWERS), *SMOOTHING_KERNELS, "rank")


def check_weighting(weighting: object) -> None:
    """Refuse an unknown weighting."""
    is_name = isinstance(weighting, str) and weighting in WEIGHT_NAMES
    if not (is_name or weighting is None or callable(weighting)):
        choices = for_caller(python="a callable or one of", command_line="one of")
        raise ValueError(
            f"{option('weights')} must be {choices} {', '.join(WEIGHT_NAMES)}; got {weighting!r}."
        )


def needs_bandwidth(weighting: Weighting) -> bool:
    """Tell whether a weighting has a bandwidth, which is the next distance after the k-th."""
    return isinstance(weighting, str) and weighting in SMOOTHING_KERNELS


def check_weighting_suits(weighting: Weighting, metric: Any) -> None:
    """Refuse weights that need true distances under a metric that has none."""
    if (needs_bandwidth(weighting) or distance_power(weighting)) and not is_distance(metric):
        raise ValueError(
            f"{option('weights', weighting)} needs a true distance, and {option('metric', metric)} "
            f"is none; use 'uniform', 'rank' or a function, or {option('metric', 'cosine')}."
        )


def distance_power(weighting: Weighting) -> int | None:
    """Give p if the weights are 1/d to the power p, and otherwise None."""
    return None if callable(weighting) else DISTANCE_POWERS.get(weighting)


@inlined
def inverse_distance(distance: float, nearest: float, power: int) -> float:
    """Give 1/d to the power 0, 1 or 2, relative to the nearest neighbour's.

    A ratio cannot overflow, and it gives all the weight to any rows at distance 0.
    """
    ratio = nearest / distance if power and distance != nearest else 1.0
    return ratio * ratio if power == 2 else ratio


@kernel
def fill_inverse_distances(distances: Floats, power: int, weights: Floats, n_queries: int) -> None:
    """Apply `inverse_distance` to the sorted distances of the first queries."""
    for query in range(n_queries):
        nearest = distances[query, 0]
        for rank in range(weights.shape[1]):
            weights[query, rank] = inverse_distance(distances[query, rank], nearest, power)


def _check_distances(name: str, nearest: float) -> None:
    if nearest < 0:
        raise ValueError(
            f"weights={name!r} needs distances of 0 or more, but the metric gave {nearest}."
        )


def _named_weights(name: str, distances: Floats, bandwidths: Floats) -> Floats:
    """Weigh sorted distances, a row of them for each query."""
    if name == "uniform":
        return np.ones(distances.shape)
    if name == "rank":
        return np.zeros(distances.shape) + np.arange(distances.shape[1], 0, -1)
    _check_distances(name, distances[:, 0].min())
    if name in DISTANCE_POWERS:
        weights = np.empty(distances.shape)
        power = DISTANCE_POWERS[name]
        fill_inverse_distances(np.ascontiguousarray(distances), power, weights, len(weights))
        return weights
    with np.errstate(divide="ignore", invalid="ignore"):
        scaled = np.where(distances == 0, 0.0, distances / bandwidths[:, None])
        return SMOOTHING_KERNELS[name](scaled)


def _checked_custom_weights(result: ArrayLike, distances: Floats) -> Floats:
    """Check a callable's weights and scale them to at most 1; infinite ones take all the weight."""
    weights = np.asarray(result, np.float64)
    if weights.shape != distances.shape:
        raise ValueError(
            "The weights function must return one weight for each distance, in an array shaped "
            f"like its argument; got shape {weights.shape} for {distances.shape}."
        )
    weights = np.where(np.isfinite(distances), weights, 0.0)
    if not (weights >= 0).all():
        raise ValueError(
            "The weights function returned a negative weight or NaN; return 0 or more."
        )
    largest = weights.max(axis=-1, keepdims=True, initial=0.0)
    if ((largest == 0) & (distances != distances[..., :1])).any():
        raise ValueError(
            "All neighbors of some sample is getting zero weights. Please modify 'weights' to "
            "avoid this case if you are using a user-defined function."
        )
    with np.errstate(invalid="ignore"):
        return np.where(weights == largest, 1.0, weights / largest)


def _without_infinite_distances(weights: Floats, distances: Floats) -> Floats:
    """Give an infinitely far row no weight, and equal weights where no row would have any."""
    is_finite = np.isfinite(distances)
    weights = np.where(is_finite, weights, 0.0)
    all_zero = ~weights.any(axis=1)
    weights[all_zero] = is_finite[all_zero] | ~is_finite[all_zero, :1]
    return weights


@kernel
def share_rank_weights(
    distances: Floats,
    sizes: NDArray[np.int64],
    counts: NDArray[np.int64],
    rank_weights: Floats,
    weights: Floats,
    n_queries: int,
) -> None:
    """Divide the weight of the ranks at each distance equally among all the rows there."""
    k = rank_weights.shape[1]
    for query in range(n_queries):
        first = rank = 0
        while first < counts[query]:
            stop = first
            n_rows = 0
            while stop < counts[query] and distances[query, stop] == distances[query, first]:
                n_rows += sizes[query, stop]
                stop += 1
            total = 0.0
            last_rank = rank + n_rows if rank + n_rows < k else k
            while rank < last_rank:
                total += rank_weights[query, rank]
                rank += 1
            while first < stop:
                sign = (sizes[query, first] > 0) - (sizes[query, first] < 0)
                weights[query, first] = total / n_rows * sign if n_rows else 0.0
                first += 1


def _by_entry(neighborhoods: Neighborhoods, rank_weights: Floats) -> Floats:
    distances, sizes = neighborhoods.distances, neighborhoods.sizes
    weights = np.zeros(sizes.shape)
    share_rank_weights(distances, sizes, neighborhoods.counts, rank_weights, weights, len(sizes))
    return weights


def nearest_weights(weighting: Weighting, neighborhoods: Neighborhoods, k: int) -> Floats:
    """Give the weight of each row of each entry, among a query's k nearest."""
    distances = neighborhoods.ranked_distances(k)
    if callable(weighting):
        rank_weights = _checked_custom_weights(weighting(distances.copy()), distances)
    else:
        bandwidths = neighborhoods.next_distances
        if needs_bandwidth(weighting):  # With no row further off, extrapolate by one rank.
            furthest = np.where(np.isfinite(distances), distances, 0.0).max(axis=1)
            bandwidths = np.where(np.isinf(bandwidths), furthest * ((k + 1) / k), bandwidths)
        rank_weights = _named_weights(weighting or "uniform", distances, bandwidths)
    if distances[:, -1].max() == np.inf:
        rank_weights = _without_infinite_distances(rank_weights, distances)
    return _by_entry(neighborhoods, np.ascontiguousarray(rank_weights))


def _mean_ranks(distances: Floats, row_counts: NDArray[np.int64]) -> Floats:
    """Give each entry the mean rank, from 0, of all the rows at its distance."""
    through = np.cumsum(row_counts, axis=1)
    is_step = np.pad(distances[:, 1:] != distances[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    first = np.maximum.accumulate(np.where(is_step[:, :-1], through - row_counts, 0), axis=1)
    stops = np.where(is_step[:, 1:], through, through[:, -1:])
    return np.asarray((first + np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1] - 1) / 2)


@kernel
def fill_radius_weights(
    distances: Floats,
    sizes: NDArray[np.int64],
    counts: NDArray[np.int64],
    power: int,
    weights: Floats,
    n_queries: int,
) -> None:
    """Give each entry `inverse_distance`, with the sign of its size.

    An infinitely far row gets no weight, unless all are. Nor do entries that cancel out before the
    nearest row.
    """
    for query in range(np.uint64(n_queries)):
        nearest = np.inf
        n_rows = most_rows = 0
        for entry in range(np.uint64(counts[query])):
            n_rows += sizes[query, entry]
            if n_rows > most_rows:
                nearest, most_rows = minimum(nearest, distances[query, entry]), n_rows
        farthest = (np.inf if nearest == np.inf else MAX_FLOAT) if most_rows else -np.inf
        for entry in range(np.uint64(counts[query])):
            distance, size = distances[query, entry], sizes[query, entry]
            sign = ((size > 0) - (size < 0)) * (nearest <= distance <= farthest)
            weights[query, entry] = (
                sign * inverse_distance(distance, nearest, power) if sign else 0.0
            )


def _named_radius_weights(name: str, neighborhoods: Neighborhoods, radius: float) -> Floats:
    """Weigh each entry once, so that a tie set costs no more than a row."""
    distances, sizes = neighborhoods.distances, neighborhoods.sizes
    if name not in ("uniform", "rank"):
        _check_distances(name, distances.min())
    weights = np.zeros(sizes.shape)
    power = DISTANCE_POWERS.get(name, 0)
    fill_radius_weights(distances, sizes, neighborhoods.counts, power, weights, len(sizes))
    if name == "rank":
        row_counts = neighborhoods.row_counts()
        return weights * (
            row_counts.sum(axis=1, keepdims=True) - _mean_ranks(distances, row_counts)
        )
    if name in DISTANCE_POWERS:
        return weights
    is_scaled = (distances > 0) & (distances < np.inf)
    scaled = np.divide(distances, radius, out=np.zeros(sizes.shape), where=is_scaled)
    smooth = weights * SMOOTHING_KERNELS[name](scaled)
    return np.where(smooth.any(axis=1, keepdims=True), smooth, weights)


def radius_weights(weighting: Weighting, neighborhoods: Neighborhoods, radius: float) -> Floats:
    """Give the weight of each row of each entry within a radius, which is also the bandwidth."""
    if not callable(weighting):
        return _named_radius_weights(weighting or "uniform", neighborhoods, radius)
    row_counts = neighborhoods.row_counts()
    n_rows = row_counts.sum(axis=1)
    weights = np.zeros(row_counts.shape)
    for block in blocks(len(n_rows), max(1, BATCH_RESULTS // max(1, n_rows.max()))):
        some = neighborhoods.part(block)
        counts = n_rows[block]
        is_used = np.arange(max(1, counts.max())) < counts[:, None]
        distances = np.full(is_used.shape, np.inf)
        distances[is_used] = np.repeat(some.distances.ravel(), row_counts[block].ravel())
        # As in scikit-learn, the function gets an array of arrays.
        ragged = (row[:count] for row, count in zip(distances.copy(), counts, strict=True))
        results = np.asarray(weighting(np.fromiter(ragged, object)))
        rank_weights = np.zeros(is_used.shape)
        for query, (result, count) in enumerate(zip(results, counts, strict=True)):
            rank_weights[query, :count] = _checked_custom_weights(result, distances[query, :count])
        weights[block] = _by_entry(some, _without_infinite_distances(rank_weights, distances))
    return weights
