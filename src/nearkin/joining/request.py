"""What a join is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from nearkin._utils.arrays import check_count
from nearkin._utils.messages import for_caller, option
from nearkin._utils.threads import check_n_jobs
from nearkin.auto import (
    AutoModel,
)
from nearkin.metrics import make_space
from nearkin.metrics.custom import PrecomputedSpace


class TableNames(NamedTuple):
    """What messages call the two tables."""

    data: str = "the data"
    queries: str = "the queries"


class ColumnPair(NamedTuple):
    """One column, by its name in each table."""

    data: str
    query: str


@dataclass(frozen=True, kw_only=True)
class JoinRequest:
    """The checked arguments of a join. The rows that are searched are the *data*."""

    table_names: TableNames = field(default_factory=TableNames)
    k: int
    on: tuple[ColumnPair, ...] = ()  # If empty, the columns are chosen.
    same: tuple[ColumnPair, ...] = ()
    max_distance: float | None = None
    metric: str | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)
    model: Any = None
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        limit = self.max_distance
        check_count(self.k, "k")
        check_n_jobs(self.n_jobs)
        if limit is not None:
            lowest = -float("inf") if self.metric == "inner_product" else 0
            if not isinstance(limit, Real) or not limit >= lowest:
                raise ValueError(
                    f"{option('max_distance')} must be a number, 0 or more; got {limit!r}."
                )
        if self.metric is not None and isinstance(make_space(self.metric, None), PrecomputedSpace):
            raise ValueError(f"{option('metric')} must compare rows, which precomputed does not.")
        if self.model is None:
            return
        if not isinstance(self.model, AutoModel):
            raise ValueError(
                f"{option('model')} must be an Auto model, as only those learn a distance; got a "
                f"{type(self.model).__name__}."
            )
        kinds = option("kinds") + for_caller(python="", command_line=f" and {option('ignore')}")
        given = {option("on"): self.on, option("metric"): self.metric, kinds: self.kinds}
        for name, value in given.items():
            if value:
                raise ValueError(
                    f"A model has its own columns and distance; leave out {name} or "
                    f"{option('model')}."
                )
