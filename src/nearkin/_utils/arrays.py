"""The kinds of arrays that every layer passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Positions = NDArray[np.intp]


def read_only(array: Any) -> Any:
    """Mark an array of ours as read-only, which also keeps kernels to one signature for it."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array
