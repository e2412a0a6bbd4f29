"""How much each neighbour counts: a weight for each of the k places, split among equal rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import blocks
from nearkin.algorithms.batches import BATCH_RESULTS
from nearkin.index.ties import Neighborhoods
from nearkin.simd.compiler import kernel

Weights = str | Callable[[Any], ArrayLike] | None

# Functions of distance over the kernel's width, which is from 0 to 1.
_KERNELS: dict[str, Callable[[Floats], Floats]] = {
    "triangular": lambda scaled: 1 - scaled,
    "epanechnikov": lambda scaled: 1 - scaled**2,
    "tricube": lambda scaled: (1 - scaled**3) ** 3,
    "gaussian": lambda scaled: np.exp(-0.5 * scaled**2),
}
# The weightings that are a power of 1/d, and so do not depend on k.
DISTANCE_POWERS: dict[Any, int] = {None: 0, "uniform": 0, "distance": 1, "distance_squared": 2}
WEIGHT_NAMES = (*filter(None, DISTANCE_POWERS), *_KERNELS, "rank")


def check_weights(weights: object) -> None:
    """Refuse an unknown weighting."""
    if not (
        weights is None
        or callable(weights)
        or (isinstance(weights, str) and weights in WEIGHT_NAMES)
    ):
        raise ValueError(
            f"weights must be a callable or one of {', '.join(WEIGHT_NAMES)}; got {weights!r}."
        )


def needs_width(weights: Weights) -> bool:
    """Tell whether a weighting is a kernel, whose width is the next distance after the k-th."""
    return isinstance(weights, str) and weights in _KERNELS


def _named_weights(name: str, distances: Floats, widths: Floats) -> Floats:
    """Weigh sorted places, a row of them for each query."""
    if name == "uniform":
        return np.ones(distances.shape)
    if name == "rank":
        return np.zeros(distances.shape) + np.arange(distances.shape[1], 0, -1)
    nearest = distances[:, :1]
    if nearest.min() < 0:
        raise ValueError(
            f"weights={name!r} needs distances of 0 or more, but the metric gave {nearest.min()}."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        if name in DISTANCE_POWERS:  # Relative to the nearest: nothing overflows, and 0 takes all.
            return np.where(distances == nearest, 1.0, nearest / distances) ** DISTANCE_POWERS[name]
        return _KERNELS[name](np.where(distances == 0, 0.0, distances / widths[:, None]))


def _custom_weights(result: ArrayLike, distances: Floats) -> Floats:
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


def _voting_weights(weights: Floats, distances: Floats) -> Floats:
    """Give an infinitely far row no vote, and equal votes where no row would have one."""
    is_finite = np.isfinite(distances)
    weights = np.where(is_finite, weights, 0.0)
    silent = ~weights.any(axis=1)
    weights[silent] = is_finite[silent] | ~is_finite[silent, :1]
    return weights


def _shares(neighbors: Neighborhoods, place_weights: Floats) -> Floats:
    shares = np.zeros(neighbors.sizes.shape)
    split_places(neighbors.distances, neighbors.sizes, neighbors.counts, place_weights, shares)
    return shares


def nearest_shares(weights: Weights, neighbors: Neighborhoods, k: int) -> Floats:
    """Give the share of each row of each entry, among a query's k nearest."""
    distances, widths = neighbors.places(k), neighbors.next_distances
    if callable(weights):
        place_weights = _custom_weights(weights(distances.copy()), distances)
    else:
        if needs_width(weights):  # With no row further off, reach one more average place.
            furthest = np.where(np.isfinite(distances), distances, 0.0).max(axis=1)
            widths = np.where(np.isinf(widths), furthest * ((k + 1) / k), widths)
        place_weights = _named_weights(weights or "uniform", distances, widths)
    if distances[:, -1].max() == np.inf:
        place_weights = _voting_weights(place_weights, distances)
    return _shares(neighbors, np.ascontiguousarray(place_weights))


def _mean_places(distances: Floats, row_counts: NDArray[np.int64]) -> Floats:
    """Give each entry the mean place, from 0, of all the rows at its distance."""
    through = np.cumsum(row_counts, axis=1)
    is_edge = np.pad(distances[:, 1:] != distances[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    first = np.maximum.accumulate(np.where(is_edge[:, :-1], through - row_counts, 0), axis=1)
    stops = np.where(is_edge[:, 1:], through, through[:, -1:])
    return np.asarray((first + np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1] - 1) / 2)


def _named_radius_shares(name: str, neighbors: Neighborhoods, radii: Floats) -> Floats:
    """Weigh whole entries, so that a group costs no more than a row."""
    row_counts, signs = neighbors.row_counts(), np.sign(neighbors.sizes)
    nearest = np.where(row_counts > 0, neighbors.distances, np.inf).min(axis=1, keepdims=True)
    furthest = np.where(row_counts > 0, neighbors.distances, -np.inf).max(axis=1, keepdims=True)
    distances = np.maximum(np.where(signs != 0, neighbors.distances, furthest), nearest)
    distances = np.column_stack([nearest, distances])
    if name == "rank":
        places = np.pad(_mean_places(neighbors.distances, row_counts), ((0, 0), (1, 0)))
        by_entry = row_counts.sum(axis=1, keepdims=True) - places
    else:
        by_entry = _named_weights(name, distances, radii)
    by_entry = _voting_weights(by_entry, distances)[:, 1:]
    return np.asarray(by_entry * signs * (neighbors.distances >= nearest))


def radius_shares(weights: Weights, neighbors: Neighborhoods, radii: Floats) -> Floats:
    """Give the share of each row of each entry within a radius, which is also a kernel's width."""
    if not callable(weights):
        return _named_radius_shares(weights or "uniform", neighbors, radii)
    row_counts, shares = neighbors.row_counts(), np.zeros(neighbors.sizes.shape)
    n_rows = row_counts.sum(axis=1)
    for batch in blocks(len(n_rows), max(1, BATCH_RESULTS // max(1, n_rows.max()))):
        some, counts = neighbors.part(batch), n_rows[batch]
        used = np.arange(max(1, counts.max())) < counts[:, None]
        distances, place_weights = np.full(used.shape, np.inf), np.zeros(used.shape)
        distances[used] = np.repeat(some.distances.ravel(), row_counts[batch].ravel())
        # As in scikit-learn, the function gets an array of arrays.
        rows = (row[:count] for row, count in zip(distances.copy(), counts, strict=True))
        results = np.asarray(weights(np.fromiter(rows, object)))
        for query, (result, count) in enumerate(zip(results, counts, strict=True)):
            place_weights[query, :count] = _custom_weights(result, distances[query, :count])
        shares[batch] = _shares(some, _voting_weights(place_weights, distances))
    return shares


@kernel
def split_places(
    distances: Floats,
    sizes: NDArray[np.int64],
    counts: NDArray[np.int64],
    weights: Floats,
    shares: Floats,
) -> None:
    """Divide the weight of the places at each distance equally among all the rows there."""
    k = weights.shape[1]
    for query in range(distances.shape[0]):
        first = place = 0
        while first < counts[query]:
            stop, n_rows = first, 0
            while stop < counts[query] and distances[query, stop] == distances[query, first]:
                n_rows += sizes[query, stop]
                stop += 1
            total, last_place = 0.0, place + n_rows if place + n_rows < k else k
            while place < last_place:
                total += weights[query, place]
                place += 1
            while first < stop:
                size = sizes[query, first]
                shares[query, first] = total / n_rows * ((size > 0) - (size < 0)) if n_rows else 0.0
                first += 1
