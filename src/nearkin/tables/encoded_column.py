"""What every encoding gives for a column."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats


class EncodedColumn(NamedTuple):
    """The features that one column is encoded as."""

    numbers: list[Floats]
    codes: list[tuple[NDArray[np.int32], int]]  # Each with its number of levels.
    vectors: list[Any]  # Each a sparse or dense matrix.
