"""Which algorithm serves which metric and kind of rows."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import read_only
from nearkin.algorithms import costs
from nearkin.algorithms.auto_select import choose_algorithm, graph_may_pay
from nearkin.algorithms.ball_tree import BallTree
from nearkin.algorithms.base import Algorithm, BuildParams, checked_build_params
from nearkin.algorithms.brute.bit_scan import BitScan
from nearkin.algorithms.brute.precomputed import Precomputed, PythonScan
from nearkin.algorithms.brute.scan import Brute
from nearkin.algorithms.brute.unfiltered import Direct
from nearkin.algorithms.devices import check_device
from nearkin.algorithms.graph import Graph
from nearkin.algorithms.inverted import Inverted
from nearkin.algorithms.kd_tree import KDTree
from nearkin.algorithms.lsh import HashTables
from nearkin.algorithms.recall.target import APPROXIMATE_NAMES, RecallTarget, checked_recall_target
from nearkin.algorithms.recall.tuned_search import (
    CALIBRATED_AT_BUILD,
    EXACTLY,
    RecallTunedSearch,
    Searcher,
)
from nearkin.algorithms.transformed import Prepared, Refined
from nearkin.algorithms.va_file import VAFile
from nearkin.index.validation import (
    stored_rows,
)
from nearkin.metrics import make_space
from nearkin.metrics.base import Rows
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.custom import Compiled, FunctionSpace, PrecomputedSpace
from nearkin.metrics.reduced import ReducedSpace
from nearkin.metrics.space import CorrelationSpace, NormSpace, Space

_FOR_NORMS: dict[str, Callable[[Rows, BuildParams], Algorithm]] = {
    "brute": Brute,
    "kd_tree": KDTree,
    "va_file": VAFile,
    "ball_tree": BallTree,
}
TREES = ("kd_tree", "ball_tree")
ALGORITHM_NAMES = ("auto", *_FOR_NORMS, "inverted", *APPROXIMATE_NAMES)

_MAX_APPROXIMATE_COLUMNS = 16_384
_MIN_APPROXIMATE_ROWS = 256  # Fewer leave too few to hold out.


def _has_codes(space: Space) -> bool:
    return isinstance(space, NormSpace) and space.metric.p in (1, 2)


def check_algorithm(algorithm: object, space: Space) -> None:
    """Refuse an unknown algorithm, or one that cannot serve the metric."""
    if not isinstance(algorithm, str) or algorithm not in ALGORITHM_NAMES:
        raise ValueError(
            f"algorithm must be one of {', '.join(ALGORITHM_NAMES)}; got {algorithm!r}."
        )
    has_norm = isinstance(space, NormSpace | CorrelationSpace | ReducedSpace)
    can_serve = {
        "kd_tree": has_norm,
        "va_file": has_norm,
        "inverted": space.takes_sparse and isinstance(space, NormSpace | SetSpace),
        "graph": _has_codes(space),
        "lsh": _has_codes(space) or space.name in ("hamming", "jaccard"),
    }
    if not can_serve.get(algorithm, True):
        raise ValueError(
            f"algorithm={algorithm!r} cannot search under the metric {space.name!r}; use 'auto'."
        )


def check_approximate_width(rows: Any) -> None:
    """Refuse dense rows whose projections and samples would outweigh any gain."""
    if not sparse.issparse(rows) and rows.shape[1] > _MAX_APPROXIMATE_COLUMNS:
        raise ValueError(
            f"Hashing and the graph take up to {_MAX_APPROXIMATE_COLUMNS:,} dense columns; got "
            f"{rows.shape[1]:,}. Search exactly, with algorithm='auto', or reduce the columns."
        )


def _as_float64_rows(rows: Any) -> Rows:
    return read_only(np.ascontiguousarray(rows, np.float64))


class IndexConfig(NamedTuple):
    """All that is needed to build on a block of an index's rows."""

    space: Space
    algorithm: str  # As asked for.
    goal: RecallTarget
    settings: BuildParams
    no_rows: Any  # An empty block, which shows the rows' width and whether they are sparse.
    device: str = "cpu"

    @property
    def is_precomputed(self) -> bool:
        """Whether rows hold distances."""
        return isinstance(self.space, PrecomputedSpace)

    def exactly(self, algorithm: str) -> "IndexConfig":
        """Give the recipe of an exact algorithm on the CPU, for the same rows."""
        return self._replace(algorithm=algorithm, goal=RecallTarget(), device="cpu")

    def build(self, rows: Any, state: dict[str, Any] | None = None) -> Algorithm:
        """Build what was asked for, or restore an approximate search from its `state`."""
        if self.device != "cpu":
            from nearkin.algorithms.gpu import GpuScan

            return GpuScan(rows, self.settings, self.device, partial(self._build_exact, rows))
        is_named = self.algorithm in APPROXIMATE_NAMES
        if is_named:
            check_approximate_width(rows)
        is_wanted = is_named or (
            self.algorithm == "auto"
            and self.goal.recall < 1
            and _has_codes(self.space)
            and not sparse.issparse(rows)
            and rows.shape[1] <= _MAX_APPROXIMATE_COLUMNS
            and (state is not None or graph_may_pay(rows, self.settings))
        )
        exact = self.exactly("auto" if is_named else self.algorithm)._build_exact(rows)
        if not is_wanted or rows.shape[0] < _MIN_APPROXIMATE_ROWS:
            return exact

        def most_cycles(k: int) -> float:
            return (
                math.inf
                if is_named
                else costs.exact_cycles(self.settings.metric, len(rows), rows.shape[1], k)
            )

        searcher: Searcher
        if self.algorithm == "lsh":
            searcher = HashTables(rows, self.settings, self.goal, exact)
        else:
            searcher = Graph(rows, self.settings, self.goal, state and state["searcher"])
        search = RecallTunedSearch(
            rows, searcher, self.goal, exact, most_cycles, state["efforts"] if state else None
        )
        if search.effort(10) == EXACTLY and not is_named:
            return exact
        for k in CALIBRATED_AT_BUILD:
            search.effort(k)
        return search

    def _build_exact(self, rows: Any) -> Algorithm:
        """Build the algorithm asked for, or brute force where that one could not be exact."""
        space, settings = self.space, self.settings
        if self.is_precomputed:
            return Precomputed(rows.shape[0])
        if isinstance(space, FunctionSpace):
            if isinstance(space.metric, Compiled):
                return self._build_general(_as_float64_rows(rows))
            return PythonScan(rows, space)
        if sparse.issparse(rows):
            return Inverted(rows, settings)
        if isinstance(space, NormSpace):
            return _build_for_norm(self.algorithm, rows, settings)
        if isinstance(space, CorrelationSpace):
            return Prepared(rows, settings, space.prepare, partial(_build_for_norm, self.algorithm))
        if isinstance(space, ReducedSpace) and space.is_reducible:
            return Refined(rows, settings, space, partial(_build_for_norm, self.algorithm))
        return self._build_general(rows)

    def _build_general(self, rows: Rows) -> Algorithm:
        if self.algorithm == "ball_tree" and self.space.is_true_metric:
            return BallTree(rows, self.settings)
        return (BitScan if isinstance(self.space, SetSpace) else Direct)(rows, self.settings)


def _build_for_norm(algorithm: str, rows: Rows, settings: BuildParams) -> Algorithm:
    if algorithm == "auto" or (algorithm == "ball_tree" and settings.metric.p < 1):
        algorithm = choose_algorithm(rows, settings)
    return _FOR_NORMS[algorithm](rows, settings)


def recipe_and_rows(
    X: Any,
    metric: Any,
    metric_params: Any,
    algorithm: str,
    recall: float,
    algorithm_params: Any,
    n_jobs: int | None,
    random_state: int,
    copy: bool,
    device: str,
) -> tuple[IndexConfig, Any]:
    """Check all that `Index` is given."""
    space = make_space(metric, metric_params)
    settings = checked_build_params(space.metric, n_jobs, random_state)
    check_algorithm(algorithm, space)
    goal = checked_recall_target(algorithm, recall, algorithm_params)
    is_plain = isinstance(space, NormSpace) and space.metric.p == 2 and not sparse.issparse(X)
    check_device(device, is_plain and algorithm in ("auto", "brute"))
    space.read_columns(X)
    rows = stored_rows(X, "X", space, n_jobs, copy)
    if algorithm == "inverted":
        rows = sparse.csr_array(rows)
    space.fit(rows)
    if sparse.issparse(rows) and algorithm in (*TREES, "va_file", "graph"):
        warnings.warn(
            f"algorithm={algorithm!r} cannot search sparse rows; using 'auto'.", stacklevel=3
        )
        algorithm, goal = "auto", RecallTarget(goal.recall)
    return IndexConfig(
        space, algorithm, goal, settings._replace(metric=space.metric), rows[:0].copy(), device
    ), rows
