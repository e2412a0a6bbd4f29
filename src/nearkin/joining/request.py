"""What a join is asked for."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import check_count
from nearkin._utils.messages import for_caller, option
from nearkin._utils.threads import check_n_jobs
from nearkin.auto import AutoModel
from nearkin.metrics import is_distance, make_space
from nearkin.metrics.custom import PrecomputedSpace

AUTO = "auto"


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
    max_distance: float | str | datetime.timedelta | np.timedelta64 | None = None
    one_to_one: bool = False
    metric: str | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)
    model: Any = None
    n_jobs: int | None = None

    @property
    def is_auto(self) -> bool:
        """Whether the limit is to be found from the tables."""
        return isinstance(self.max_distance, str) and self.max_distance == AUTO

    @property
    def is_duration(self) -> bool:
        """Whether the limit is a length of time."""
        return isinstance(self.max_distance, datetime.timedelta | np.timedelta64)

    @property
    def limit(self) -> float:
        """The given limit, with a length of time in days. It is infinite if none is given."""
        limit: Any = self.max_distance
        if self.is_duration:
            day = (
                np.timedelta64(1, "D")
                if isinstance(limit, np.timedelta64)
                else datetime.timedelta(1)
            )
            return float(limit / day)
        return np.inf if limit is None or self.is_auto else float(limit)

    def _check_limit(self) -> None:
        limit, is_signed = self.max_distance, not is_distance(self.metric)
        if self.is_auto and is_signed:
            raise ValueError(
                f"{option('max_distance', AUTO)} needs a distance, which {self.metric} is not."
            )
        is_readable = limit is None or self.is_auto or self.is_duration or isinstance(limit, Real)
        if not is_readable or not self.limit >= (-np.inf if is_signed else 0):
            raise ValueError(
                f"{option('max_distance')} must be a number or a length of time, 0 or more, or "
                f"{AUTO!r}; got {limit!r}."
            )

    def __post_init__(self) -> None:
        check_count(self.k, "k")
        check_n_jobs(self.n_jobs)
        self._check_limit()
        if not isinstance(self.one_to_one, bool | np.bool_):
            raise ValueError(f"one_to_one must be True or False; got {self.one_to_one!r}.")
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
