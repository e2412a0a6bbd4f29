"""The list of algorithms. Each declares what it supports on its class: see `AlgorithmSpec`."""

from collections.abc import Mapping
from functools import partial

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows
from nearkin.algorithms.auto_select import Auto
from nearkin.algorithms.ball_tree.algorithm import BallTree
from nearkin.algorithms.base import Algorithm, AlgorithmSpec, BuildParams
from nearkin.algorithms.brute.algorithm import BruteForce
from nearkin.algorithms.graph.algorithm import Graph
from nearkin.algorithms.inverted.algorithm import InvertedIndex
from nearkin.algorithms.inverted.correlation import SparseCorrelation
from nearkin.algorithms.kd_tree.algorithm import KDTree
from nearkin.algorithms.lsh.algorithm import HashTables
from nearkin.algorithms.transformed import EmbeddedSearch, PreTransform, norm_space_of
from nearkin.algorithms.va_file.algorithm import VAFile
from nearkin.metrics.embedded import EmbeddedSpace
from nearkin.metrics.space import CorrelationSpace, Space

ALGORITHMS: list[type[AlgorithmSpec]] = [
    Auto,
    BruteForce,
    KDTree,
    VAFile,
    BallTree,
    InvertedIndex,
    Graph,
    HashTables,
]


def lookup(name: object) -> type[AlgorithmSpec]:
    """Give the algorithm of a name, refusing an unknown one."""
    if isinstance(name, str):
        for spec in ALGORITHMS:
            if spec.name == name:
                return spec
    names = ", ".join(spec.name for spec in ALGORITHMS)
    raise ValueError(f"algorithm must be one of {names}; got {name!r}.")


def accepts(spec: type[AlgorithmSpec], space: Space) -> bool:
    """Tell whether an algorithm may be asked for under a metric."""
    if spec.falls_back_to_auto or spec.supports(space):
        return True
    norm_space = norm_space_of(space)
    if norm_space is None:
        return False
    return spec.is_exact and spec.takes_dense_rows and spec.supports(norm_space)


def build_exact(
    spec: type[AlgorithmSpec],
    space: Space,
    algorithm_params: Mapping[str, int],
    rows: CheckedRows,
    params: BuildParams,
) -> Algorithm:
    """Build an exact algorithm, on transformed rows if the metric reduces to a norm."""
    norm_space = norm_space_of(space)
    if norm_space is not None:
        build_inner = partial(build_exact, spec, norm_space, algorithm_params)
        if isinstance(space, CorrelationSpace):
            if sparse.issparse(rows):
                return SparseCorrelation(rows, params)
            return PreTransform(rows, params, space.prepare, build_inner)
        if isinstance(space, EmbeddedSpace) and space.is_embeddable:
            return EmbeddedSearch(rows, params, space, build_inner)
    if not spec.supports(space):
        return Auto.build(rows, space, params)
    return spec.build(rows, space, params, **algorithm_params)
