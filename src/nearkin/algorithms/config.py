"""An index's search parameters: checking them, and building the algorithm that they ask for."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, widened
from nearkin._utils.threads import cached_property
from nearkin.algorithms import costs, registry
from nearkin.algorithms.auto_select import MAX_BRUTE_ROWS, Auto, graph_may_pay
from nearkin.algorithms.base import USUAL_K, Algorithm, AlgorithmSpec, checked_build_params
from nearkin.algorithms.budget import (
    EDIT_BYTES,
    ID_BYTES,
    checked_memory,
    exact_within,
    limits_exact_search,
    release_freed_memory,
    size_text,
)
from nearkin.algorithms.devices import check_device, resolved_device
from nearkin.algorithms.graph.algorithm import Graph
from nearkin.algorithms.graph.layout import smallest_layout
from nearkin.algorithms.recall.tuned_search import (
    USE_EXACT,
    ApproximateAlgorithm,
    Calibrator,
    RecallTunedSearch,
)
from nearkin.algorithms.va_file.algorithm import VAFile, max_code_bytes
from nearkin.metrics.custom import FunctionSpace, PrecomputedSpace
from nearkin.metrics.space import CorrelationSpace, NormSpace, Space
from nearkin.storage.stored_names import SEGMENT_KEYS

# The projections and samples grow with the square of the columns.
_MAX_APPROXIMATE_COLUMNS = 16_384
_SINGLE_QUERY_PENALTY = 8  # A lone query scans so many times slower: see the `edits` benchmarks.
_FLOAT_SCAN_PENALTY = 8  # Without byte codes, an exact search is about so many times slower.
_MIN_APPROXIMATE_ROWS = 256  # Fewer leave too few to hold out.


class RecallTarget(NamedTuple):
    """A checked recall, and checked `algorithm_params`."""

    recall: float = 1.0
    parameters: Mapping[str, int] = {}


def checked_recall_target(algorithm: Any, recall: Any, parameters: Any) -> RecallTarget:
    """Refuse a recall or parameters that do not go with the algorithm."""
    if not isinstance(recall, Real) or isinstance(recall, bool) or not 0 < float(recall) <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.95; got {recall!r}.")
    spec = registry.lookup(algorithm)
    if not spec.is_exact and float(recall) == 1:
        raise ValueError(
            f"algorithm={algorithm!r} is approximate; pass the recall that you need, such as "
            "recall=0.95, or algorithm='auto' for an exact search."
        )
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"algorithm_params must be a dict or None; got {parameters!r}.")
    limits = spec.parameter_limits
    for name, value in (parameters or {}).items():
        if name not in limits:
            tunable = [repr(other.name) for other in registry.ALGORITHMS if other.parameter_limits]
            takes = ", ".join(limits) or f"none; name {' or '.join(tunable)}"
            raise ValueError(
                f"algorithm_params has {name!r}, but algorithm={algorithm!r} takes {takes}."
            )
        low, high = limits[name]
        if not (isinstance(value, Integral) and low <= int(value) <= high):
            raise ValueError(
                f"algorithm_params[{name!r}] must be an integer from {low} to {high}; got "
                f"{value!r}."
            )
    return RecallTarget(
        float(recall), {name: int(value) for name, value in (parameters or {}).items()}
    )


def check_algorithm(algorithm: object, space: Space) -> None:
    """Refuse an unknown algorithm, or one that cannot serve the metric."""
    if not registry.accepts(registry.lookup(algorithm), space):
        raise ValueError(
            f"algorithm={algorithm!r} cannot search under the metric {space.name!r}; use 'auto'."
        )


def check_approximate_width(rows: CheckedRows) -> None:
    """Refuse dense rows so wide that an approximate index would cost more than it saves."""
    if not sparse.issparse(rows) and rows.shape[1] > _MAX_APPROXIMATE_COLUMNS:
        raise ValueError(
            f"Hashing and the graph take up to {_MAX_APPROXIMATE_COLUMNS:,} dense columns; got "
            f"{rows.shape[1]:,}. Search exactly, with algorithm='auto', or reduce the columns."
        )


@dataclass(kw_only=True, eq=False, repr=False)
class SearchParams:
    """How to search, as the user gave it. `Index` takes these, and the estimators inherit them."""

    algorithm: str = "auto"
    recall: float = 1.0
    memory: float | str | None = None
    algorithm_params: Mapping[str, int] | None = None
    n_jobs: int | None = None
    random_state: int = 0
    device: str = "cpu"


SEARCH_PARAM_NAMES = tuple(field.name for field in fields(SearchParams))


def search_params_of(owner: SearchParams) -> SearchParams:
    """Copy the search parameters out of an estimator, with its seed as an integer."""
    params = SearchParams(**{name: getattr(owner, name) for name in SEARCH_PARAM_NAMES})
    seed: object = params.random_state
    if seed is None:
        return replace(params, random_state=0)
    if isinstance(seed, np.random.RandomState):
        return replace(params, random_state=int(copy.deepcopy(seed).randint(2**31)))
    return params


def check_search_params(params: SearchParams, space: Space, is_sparse: bool = False) -> None:
    """Refuse parameters that are invalid, or that do not suit the metric or the kind of rows."""
    checked_build_params(space.metric, params.n_jobs, params.random_state)
    check_algorithm(params.algorithm, space)
    checked_recall_target(params.algorithm, params.recall, params.algorithm_params)
    if math.isfinite(checked_memory(params.memory)) and not (
        params.algorithm in (Auto.name, Graph.name)
        and Graph.supports(space)
        and params.device == "cpu"
        and not is_sparse
    ):
        raise ValueError(
            "memory= needs dense rows on the CPU, algorithm='auto' or 'graph', and the metric "
            "'euclidean', 'cosine', 'manhattan' or 'inner_product'. Leave it out otherwise."
        )
    is_dense_l2 = isinstance(space, NormSpace) and space.metric.p == 2 and not is_sparse
    check_device(params.device, is_dense_l2 and registry.lookup(params.algorithm).runs_on_gpu)


class IndexConfig:
    """All that is needed to build on a block of an index's rows. It never changes."""

    _exact_penalty = 1  # A factor on the cost of exact search, which is counted for a batch.

    def __init__(self, space: Space, params: SearchParams, empty_rows: CheckedRows) -> None:
        self.space = space
        self.empty_rows = empty_rows  # Zero rows, of the stored rows' width, dtype and format.
        self.n_features = int(empty_rows.shape[1])
        self.is_sparse = not isinstance(empty_rows, np.ndarray)
        self.is_precomputed = isinstance(space, PrecomputedSpace)
        # The width of an array that needs no checks but those of the fast path, or -1 if none does.
        # The scan of series checks their padding itself.
        self.buffer_width = (
            self.n_features if space.takes_arrays_unchanged or space.is_series else -1
        )
        # Whether `Metric.measure` on the stored rows, as they are, gives the distances.
        self.measures_rows_directly = not (
            self.is_sparse
            or space.is_series
            or params.device != "cpu"
            or isinstance(space, CorrelationSpace | FunctionSpace | PrecomputedSpace)
        )
        self._spec = registry.lookup(params.algorithm)
        self.takes_sparse_queries = self._spec.takes_sparse_queries
        self.build_params = checked_build_params(space.metric, params.n_jobs, params.random_state)
        target = checked_recall_target(params.algorithm, params.recall, params.algorithm_params)
        self._algorithm_params = target.parameters
        self.max_bytes = checked_memory(params.memory)
        self.has_budget = math.isfinite(self.max_bytes)
        self._device = resolved_device(params.device)
        self.params = replace(
            params,
            recall=target.recall,
            algorithm_params=target.parameters,
            random_state=self.build_params.seed,
        )
        self.may_be_approximate = (
            params.device == "cpu"
            and params.recall < 1
            and (self._spec is Auto or not self._spec.is_exact)
        )
        # Whether the recall is measured. It is not if the user gives an ef.
        self.is_calibrated = self.may_be_approximate and "ef" not in target.parameters

    @cached_property
    def brute_force(self) -> "IndexConfig":
        """The configuration for a few rows, which are not worth a structure."""
        return self.using("brute")

    @cached_property
    def for_small_calls(self) -> "IndexConfig":
        """The configuration for an index that is edited, and so likely searched, row by row."""
        config = copy.copy(self)
        config._exact_penalty = _SINGLE_QUERY_PENALTY
        return config

    def using(self, algorithm: str, recall: float = 1.0) -> "IndexConfig":
        """Give the configuration of another algorithm on the CPU, for the same rows."""
        params = replace(
            self.params, algorithm=algorithm, recall=recall, algorithm_params=None, device="cpu"
        )
        return IndexConfig(self.space, params, self.empty_rows)

    def _least_graph_bytes(self, n_rows: int) -> int:
        """Give what the smallest graph on so many rows holds, or 0 if they would get none."""
        most_exact = MAX_BRUTE_ROWS if self._spec is Auto else _MIN_APPROXIMATE_ROWS - 1
        if not self.may_be_approximate or n_rows <= most_exact:
            return 0
        layout = smallest_layout(self.n_features)
        return layout.n_bytes((n_rows, self.n_features), self.build_params.metric)

    def least_bytes(self, n_rows: int) -> int:
        """Give the least budget under which so many rows can be indexed and edited."""
        return n_rows * (EDIT_BYTES + ID_BYTES) + self._least_graph_bytes(n_rows)

    def check_budget(self, n_rows: int) -> None:
        """Refuse more rows than the budget can serve."""
        if self.has_budget and self.least_bytes(n_rows) > self.max_bytes:
            raise ValueError(
                f"memory={self.params.memory!r} is too little for {n_rows:,} rows of "
                f"{self.n_features:,} columns. The least that would do is "
                f"memory={size_text(self.least_bytes(n_rows))!r}."
            )

    def build(
        self, rows: CheckedRows, state: dict[str, Any] | None = None, max_bytes: float = math.inf
    ) -> Algorithm:
        """Build what was asked for within `max_bytes`, or restore it from its `state`."""
        if self.params.device != "cpu":
            from nearkin.algorithms.gpu.algorithm import GpuScan

            build_on_cpu = partial(self._build_exact, self._spec, rows, math.inf)
            return GpuScan(rows, self.build_params, self._device, build_on_cpu)
        if state is not None and state.keys().isdisjoint(SEGMENT_KEYS):
            if sparse.issparse(rows) or not VAFile.supports(self.space):
                raise ValueError("The stored VA-file does not fit the stored metric.")
            restored = VAFile.restored(rows, self.build_params, state)
            spec = self._spec if self._spec.is_exact else Auto
            return restored or self._build_exact(spec, rows, max_bytes)
        if state is None and self._least_graph_bytes(rows.shape[0]) > max_bytes:
            return self._build_exact(Auto, rows, max_bytes)  # Until a merge makes space.
        if issubclass(self._spec, ApproximateAlgorithm):
            check_approximate_width(rows)
            return self._build_approximate(self._spec, rows, state, max_bytes)
        if self.may_be_approximate and self._auto_tries_graph(rows, state, max_bytes):
            return self._build_approximate(Graph, rows, state, max_bytes)
        return self._build_exact(self._spec, rows, max_bytes)

    def _build_exact(
        self, spec: type[AlgorithmSpec], rows: CheckedRows, max_bytes: float
    ) -> Algorithm:
        if self.has_budget:
            max_bytes = max_bytes if spec is Auto else 0  # Any other is brute force.
            return exact_within(rows, self.space, self.build_params, max_bytes)
        algorithm_params = self._algorithm_params if spec is self._spec else {}
        return registry.build_exact(spec, self.space, algorithm_params, rows, self.build_params)

    def _auto_tries_graph(
        self, rows: CheckedRows, state: dict[str, Any] | None, max_bytes: float
    ) -> bool:
        if sparse.issparse(rows) or rows.shape[1] > _MAX_APPROXIMATE_COLUMNS:
            return False
        return Graph.supports(self.space) and (
            state is not None
            or (len(rows) > MAX_BRUTE_ROWS and limits_exact_search(rows, max_bytes))
            or graph_may_pay(rows, self.space, self.build_params, self._exact_penalty)
        )

    def _build_approximate(
        self,
        spec: type[ApproximateAlgorithm],
        rows: CheckedRows,
        state: dict[str, Any] | None,
        max_bytes: float,
    ) -> Algorithm:
        """Build and calibrate. Under "auto", the result must also be cheaper than exact search."""
        is_auto = self._spec is Auto
        build_exact = partial(self._build_exact, Auto, rows)
        if rows.shape[0] < _MIN_APPROXIMATE_ROWS:
            return build_exact(max_bytes)

        def max_cycles(k: int) -> float:
            if not is_auto:
                return math.inf
            has_codes = max_code_bytes(rows, may_project=False) <= max_bytes
            penalty = self._exact_penalty * (1 if has_codes else _FLOAT_SCAN_PENALTY)
            return penalty * costs.exact_cycles(
                self.build_params.metric, len(rows), rows.shape[1], k
            )

        inner_state, ef_by_k = RecallTunedSearch.read_state(state)
        approximate = spec(
            rows, self.build_params, self._algorithm_params, build_exact, inner_state, max_bytes
        )
        calibrator = Calibrator(
            rows,
            approximate,
            recall=self.params.recall,
            fixed_ef=self._algorithm_params.get("ef"),
            max_cycles=max_cycles,
            ef_by_k=ef_by_k,
        )
        # Any other k is calibrated when it is first asked for.
        if calibrator.ef(USUAL_K) == USE_EXACT and is_auto:
            return build_exact(max_bytes)
        if self.has_budget:
            release_freed_memory()
        return RecallTunedSearch(calibrator, approximate, approximate.exact)


def configure(space: Space, params: SearchParams, rows: CheckedRows) -> tuple[IndexConfig, Any]:
    """Fit the space to an index's first rows, and give its configuration.

    Also give the rows, in the form that the algorithm takes: dense or sparse.
    """
    spec = registry.lookup(params.algorithm)
    if not spec.takes_dense_rows:
        rows = sparse.csr_array(widened(rows))
    space.fit(rows)
    if sparse.issparse(rows) and not spec.takes_sparse_rows:
        warnings.warn(
            f"algorithm={params.algorithm!r} cannot search sparse rows; using 'auto'.", stacklevel=4
        )
        params = replace(params, algorithm="auto", algorithm_params=None)
    config = IndexConfig(space, params, rows[:0].copy())
    config.check_budget(rows.shape[0])
    return config, rows
