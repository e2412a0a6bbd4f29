"""Back-propagation for predictions that weigh rows by a softmax of minus their distance.

`NeighborhoodComponentsAnalysis` and the Auto models' metric learning both use it. Points are
(coordinate, row). A `pair_gradient` is the derivative in each pair's distance, as (query,
reference).
"""

from typing import Any

from numpy.typing import NDArray


def softmax_backward(
    predictions: NDArray[Any], values: NDArray[Any], factors: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Overwrite the softmax `weights` with the `pair_gradient`, and return it.

    Each prediction is a weighted mean of `values`. `factors` holds the derivative in each one.
    """
    weights *= predictions[:, None] - values
    weights *= factors[:, None]
    return weights


def euclidean_backward(
    left: NDArray[Any], right: NDArray[Any], pair_gradient: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Back-propagate from half the pairs' squared distances to the queries and the references."""
    return (
        left * pair_gradient.sum(axis=1) - right @ pair_gradient.T,
        right * pair_gradient.sum(axis=0) - left @ pair_gradient,
    )
