"""The interface between `Index` and the search algorithms."""

from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from nearkin._utils.threads import check_n_jobs
from nearkin.algorithms.collector import SearchRequest, SearchResult
from nearkin.metrics.base import Metric


class BuildParams(NamedTuple):
    """What every algorithm is built with, besides the rows."""

    metric: Metric
    n_jobs: int | None
    seed: int  # For samples, which never affect an exact answer.

    def rng(self) -> np.random.Generator:
        """Start the seeded random stream afresh."""
        return np.random.default_rng(self.seed)


def checked_build_params(metric: Metric, n_jobs: Any, random_state: Any) -> BuildParams:
    """Refuse what is no number of threads, or no seed."""
    check_n_jobs(n_jobs)
    if not isinstance(random_state, Integral) or random_state < 0:
        raise ValueError(f"random_state must be an integer from 0 up; got {random_state!r}.")
    return BuildParams(metric, n_jobs, int(random_state))


class Algorithm(Protocol):
    """An immutable structure over a fixed block of rows, which it knows by position."""

    name: str  # As `Index.algorithm` reports it.

    def find(self, queries: Any, request: SearchRequest) -> SearchResult:
        """Answer `request` for checked queries of any real dtype."""
