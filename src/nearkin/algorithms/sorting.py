"""A counting sort, which groups queries by k-d tree leaf and rows by LSH bucket."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.simd.compiler import kernel


@kernel
def _distribute(keys: NDArray[Any], cursors: NDArray[Any], order: NDArray[Any]) -> None:
    for position in range(keys.shape[0]):
        order[cursors[keys[position]]] = position
        cursors[keys[position]] += 1


def counting_sort(keys: NDArray[Any], n_keys: int, order: NDArray[Any]) -> NDArray[Any]:
    """Write the stable sorting order of keys in ``range(n_keys)`` to `order`.

    Give where each key's positions start in `order`, and where the last ones end.
    """
    starts = np.zeros(n_keys + 1, order.dtype)
    starts[1:] = np.cumsum(np.bincount(keys, minlength=n_keys))
    _distribute(keys, starts.copy(), order)
    return starts
