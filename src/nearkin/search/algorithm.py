"""The interface between `Index` and the search algorithms."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from nearkin.kernels.collector import Found, Request
from nearkin.metrics.base import Metric


class Settings(NamedTuple):
    """What every algorithm is built with, besides the rows."""

    metric: Metric
    n_jobs: int | None
    seed: int  # For samples, which affect speed only.

    def rng(self) -> np.random.Generator:
        """Start the seeded random stream afresh."""
        return np.random.default_rng(self.seed)


class Algorithm(Protocol):
    """An immutable structure over a fixed block of rows, which it knows by position."""

    name: str  # As `Index.algorithm` reports it.

    def find(self, queries: Any, request: Request) -> Found:
        """Answer `request` for checked queries of any real dtype."""
