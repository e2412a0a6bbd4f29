"""Matrix computations that several fitted models share: ridge regression, and NCA's gradient."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def solve_ridge(gram: NDArray[Any], products: NDArray[Any], penalty: float) -> NDArray[Any]:
    """Give the coefficients of a ridge regression, from ``gram = X.T @ X`` and ``X.T @ y``."""
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), products)


def softmax_backward(
    predictions: NDArray[Any], values: NDArray[Any], factors: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Back-propagate from predictions to the distances of their (query, reference) pairs.

    Each prediction is a mean of `values`, whose `weights` are a softmax of minus the distances.
    `factors` is the derivative of the loss in each prediction. The result overwrites `weights`.
    """
    weights *= predictions[:, None] - values
    weights *= factors[:, None]
    return weights


def euclidean_backward(
    left: NDArray[Any], right: NDArray[Any], pair_gradient: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Back-propagate from half the pairs' squared distances to the queries and the references.

    `left` and `right` hold those two as (coordinate, row). `pair_gradient` is (query, reference).
    """
    return (
        left * pair_gradient.sum(axis=1) - right @ pair_gradient.T,
        right * pair_gradient.sum(axis=0) - left @ pair_gradient,
    )
