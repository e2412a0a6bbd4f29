"""Which algorithm serves which metric and kind of rows."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import read_only
from nearkin.algorithms import costs
from nearkin.algorithms.auto_select import choose_algorithm, graph_may_pay
from nearkin.algorithms.ball_tree.algorithm import BallTree
from nearkin.algorithms.base import Algorithm, BuildParams, checked_build_params
from nearkin.algorithms.brute.bit_scan import BitScan
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.brute.precomputed import Precomputed, PythonScan
from nearkin.algorithms.brute.unfiltered import UnfilteredScan
from nearkin.algorithms.devices import check_device
from nearkin.algorithms.graph.algorithm import Graph
from nearkin.algorithms.inverted.algorithm import InvertedIndex
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.lsh.algorithm import HashTables
from nearkin.algorithms.recall.target import APPROXIMATE_NAMES, checked_recall_target
from nearkin.algorithms.recall.tuned_search import (
    CALIBRATED_AT_BUILD,
    USE_EXACT,
    ApproximateAlgorithm,
    RecallTunedSearch,
)
from nearkin.algorithms.transformed import FilterAndRefine, PreTransform
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.base import Rows
from nearkin.metrics.binary import SetSpace
from nearkin.metrics.custom import Compiled, FunctionSpace, PrecomputedSpace
from nearkin.metrics.reduced import ReducedSpace
from nearkin.metrics.space import CorrelationSpace, NormSpace, Space

_FOR_NORMS: dict[str, Callable[[Rows, BuildParams], Algorithm]] = {
    "brute": FilteredScan,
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


@dataclass(kw_only=True, eq=False, repr=False)
class SearchParams:
    """How to search, as the user gave it. `Index` takes these, and the estimators inherit them."""

    algorithm: str = "auto"
    recall: float = 1.0
    algorithm_params: Mapping[str, int] | None = None
    n_jobs: int | None = None
    random_state: int = 0
    device: str = "cpu"


SEARCH_PARAM_NAMES = tuple(field.name for field in fields(SearchParams))


def search_params_of(owner: SearchParams) -> SearchParams:
    """Copy the search parameters out of an estimator."""
    return SearchParams(**{name: getattr(owner, name) for name in SEARCH_PARAM_NAMES})


def check_search_params(params: SearchParams, space: Space, is_sparse: bool = False) -> None:
    """Refuse parameters that are invalid, or that do not suit the metric or the kind of rows."""
    checked_build_params(space.metric, params.n_jobs, params.random_state)
    check_algorithm(params.algorithm, space)
    checked_recall_target(params.algorithm, params.recall, params.algorithm_params)
    is_plain = isinstance(space, NormSpace) and space.metric.p == 2 and not is_sparse
    check_device(params.device, is_plain and params.algorithm in ("auto", "brute"))


class IndexConfig:
    """All that is needed to build on a block of an index's rows. It never changes."""

    def __init__(self, space: Space, params: SearchParams, empty_rows: Any) -> None:
        self.space = space
        self.empty_rows = empty_rows  # No rows, in the stored rows' width, dtype and storage.
        self.n_features = int(empty_rows.shape[1])
        self.is_sparse = not isinstance(empty_rows, np.ndarray)
        self.is_precomputed = isinstance(space, PrecomputedSpace)
        self.takes_sparse_queries = params.algorithm not in TREES
        self.build_params = checked_build_params(space.metric, params.n_jobs, params.random_state)
        self.goal = checked_recall_target(params.algorithm, params.recall, params.algorithm_params)
        self.params = replace(
            params,
            recall=self.goal.recall,
            algorithm_params=self.goal.parameters,
            random_state=self.build_params.seed,
        )
        self.may_be_approximate = (
            params.device == "cpu"
            and params.recall < 1
            and params.algorithm in ("auto", *APPROXIMATE_NAMES)
        )
        self.algorithm = params.algorithm
        self.device = params.device
        self.settings = self.build_params

    def exactly(self, algorithm: str) -> "IndexConfig":
        """Give the configuration of an exact algorithm on the CPU, for the same rows."""
        params = replace(
            self.params, algorithm=algorithm, recall=1.0, algorithm_params=None, device="cpu"
        )
        return IndexConfig(self.space, params, self.empty_rows)

    def build(self, rows: Any, state: dict[str, Any] | None = None) -> Algorithm:
        """Build what was asked for, or restore an approximate search from its `state`."""
        if self.device != "cpu":
            from nearkin.algorithms.gpu.algorithm import GpuScan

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

        def max_cycles(k: int) -> float:
            return (
                math.inf
                if is_named
                else costs.exact_cycles(self.settings.metric, len(rows), rows.shape[1], k)
            )

        approximate: ApproximateAlgorithm
        if self.algorithm == "lsh":
            approximate = HashTables(rows, self.settings, self.goal, exact)
        else:
            approximate = Graph(rows, self.settings, self.goal, state and state["searcher"])
        search = RecallTunedSearch(
            rows, approximate, self.goal, exact, max_cycles, state["efforts"] if state else None
        )
        if search.ef(10) == USE_EXACT and not is_named:
            return exact
        for k in CALIBRATED_AT_BUILD:
            search.ef(k)
        return search

    def _build_exact(self, rows: Any) -> Algorithm:
        """Build the algorithm asked for, or brute force where that one could not be exact."""
        space, params = self.space, self.settings
        if self.is_precomputed:
            return Precomputed(rows.shape[0])
        if isinstance(space, FunctionSpace):
            if isinstance(space.metric, Compiled):
                return self._build_general(_as_float64_rows(rows))
            return PythonScan(rows, space)
        if sparse.issparse(rows):
            return InvertedIndex(rows, params)
        if isinstance(space, NormSpace):
            return _build_for_norm(self.algorithm, rows, params)
        if isinstance(space, CorrelationSpace):
            return PreTransform(
                rows, params, space.prepare, partial(_build_for_norm, self.algorithm)
            )
        if isinstance(space, ReducedSpace) and space.is_reducible:
            return FilterAndRefine(rows, params, space, partial(_build_for_norm, self.algorithm))
        return self._build_general(rows)

    def _build_general(self, rows: Rows) -> Algorithm:
        if self.algorithm == "ball_tree" and self.space.is_true_metric:
            return BallTree(rows, self.settings)
        return (BitScan if isinstance(self.space, SetSpace) else UnfilteredScan)(
            rows, self.settings
        )


def _build_for_norm(algorithm: str, rows: Rows, params: BuildParams) -> Algorithm:
    if algorithm == "auto" or (algorithm == "ball_tree" and params.metric.p < 1):
        algorithm = choose_algorithm(rows, params)
    return _FOR_NORMS[algorithm](rows, params)


def configure(space: Space, params: SearchParams, rows: Any) -> tuple[IndexConfig, Any]:
    """Fit the space to an index's first rows; give those in the storage that the algorithm takes."""
    if params.algorithm == "inverted":
        rows = sparse.csr_array(rows)
    space.fit(rows)
    if sparse.issparse(rows) and params.algorithm in (*TREES, "va_file", "graph"):
        warnings.warn(
            f"algorithm={params.algorithm!r} cannot search sparse rows; using 'auto'.", stacklevel=4
        )
        params = replace(params, algorithm="auto", algorithm_params=None)
    return IndexConfig(space, params, rows[:0].copy()), rows
