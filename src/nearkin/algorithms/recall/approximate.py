"""The interface between `RecallTunedSearch` and the approximate algorithms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.algorithms.base import (
    Algorithm,
    AlgorithmSpec,
    BuildParams,
    SearchRequest,
    SearchResult,
    Step,
)
from nearkin.algorithms.collector import Collector
from nearkin.metrics.base import Queries


class ApproximateResult(NamedTuple):
    """An approximate answer, padded with `NO_ROW` where too few candidates turned up."""

    result: SearchResult
    cycles: float  # The counted work of an average query.


class ApproximateAlgorithm(AlgorithmSpec):
    """A structure whose recall grows with *ef*, the number of candidates kept for a query.

    It only finds nearest rows. `RecallTunedSearch` chooses the ef, and handles everything else.
    """

    is_exact = False

    held_out: NDArray[np.int64]  # The rows that calibrate it, in random order.
    max_ef: int
    max_raised_ef = 0  # Raising the calibrated ef beyond this costs more than an exact search.
    min_block = 1  # As in `Algorithm`.

    def __init__(
        self,
        rows: Any,
        params: BuildParams,
        algorithm_params: Mapping[str, int],
        exact: Algorithm,
        state: dict[str, Any] | None,
    ) -> None:
        """Build, or restore from a stored `state`. `exact` searches the same rows."""
        self._rows = rows
        self._params = params

    def min_ef(self, k: int) -> int:
        """Give the smallest ef that is worth trying for a k."""
        raise NotImplementedError

    def search(
        self, queries: Any, request: SearchRequest, ef: int, exclude_held_out: bool = False
    ) -> ApproximateResult:
        """Answer a request for the nearest rows."""
        raise NotImplementedError

    def steps(self, queries: Queries, collector: Collector, ef: int) -> list[Step] | None:
        """Give steps that do what `search` does, as in `Algorithm.steps`, on an empty collector."""
        return None

    def state(self) -> dict[str, Any]:
        """Give what a model file must hold for the structure not to be built again."""
        raise NotImplementedError
