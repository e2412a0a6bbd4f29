"""What a join is asked for, and what the caller's messages call its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from nearkin._utils.threads import check_n_jobs
from nearkin.auto.similarity import AutoWithDistance
from nearkin.index.validation import check_count
from nearkin.metrics import make_space
from nearkin.metrics.custom import PrecomputedSpace


class Wording(NamedTuple):
    """The names of the tables and the arguments, which differ in Python and on the command line."""

    data: str
    queries: str
    on: str
    same: str
    k: str  # This and the next two are formats.
    kind: str
    pair: str  # How to name a column that the two tables call differently.
    max_distance: str
    metric: str
    kinds: str
    model: str


class ColumnPair(NamedTuple):
    """One column, by its name in each table."""

    data: str
    query: str


@dataclass(frozen=True, kw_only=True)
class JoinRequest:
    """The checked arguments of a join. The rows that are searched are the *data*."""

    wording: Wording
    k: int
    on: tuple[ColumnPair, ...] = ()  # If empty, the columns are chosen.
    same: tuple[ColumnPair, ...] = ()
    max_distance: float | None = None
    metric: str | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)
    model: Any = None
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        say, limit = self.wording, self.max_distance
        check_count(self.k, "k")
        check_n_jobs(self.n_jobs)
        if limit is not None:
            lowest = -float("inf") if self.metric == "inner_product" else 0
            if not isinstance(limit, Real) or not limit >= lowest:
                raise ValueError(f"{say.max_distance} must be a number, 0 or more; got {limit!r}.")
        if self.metric is not None and isinstance(make_space(self.metric, None), PrecomputedSpace):
            raise ValueError(f"{say.metric} must compare rows, which precomputed does not.")
        if self.model is None:
            return
        if not isinstance(self.model, AutoWithDistance):
            raise ValueError(
                f"{say.model} must be an Auto model, as only those learn a distance; got a "
                f"{type(self.model).__name__}."
            )
        for name, value in (say.on, self.on), (say.metric, self.metric), (say.kinds, self.kinds):
            if value:
                raise ValueError(
                    f"A model has its own columns and distance; leave out {name} or {say.model}."
                )
