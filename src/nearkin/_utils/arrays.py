"""Array type aliases and limits that every layer shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Positions = NDArray[np.intp]
Ids = NDArray[np.int64]

# The largest magnitude allowed in data, which leaves room to add and subtract without overflow.
MAX_VALUE = 1e300


def read_only(array: Any) -> Any:
    """Mark an array as read-only, so that Numba compiles one signature for it and not two."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array
