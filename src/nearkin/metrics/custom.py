"""Distances that the caller supplies: as a function, or as a matrix."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaWarning
from numba.extending import typeof_impl
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, RowsLike
from nearkin.metrics.base import Metric, Queries, Rows, ScalarMetric
from nearkin.metrics.space import Space
from nearkin.simd.compiler import RecordType, record

_ROW = types.Array(types.float64, 1, "C", readonly=True)
_SIGNATURE = types.float64(_ROW, _ROW)
_NAN_MESSAGE = (
    "The metric function returned NaN; return a number, or infinity for rows that cannot be "
    "compared."
)


@record
class Compiled(ScalarMetric):
    """A user's function of a query and a float64 row, compiled by Numba and held in `data`."""

    __slots__ = ()

    def distance(self, rows: Rows, row: int, queries: Queries, query: int) -> float:
        function = self.data
        distance = function(queries[query], rows[row])
        if math.isnan(distance):
            raise ValueError(_NAN_MESSAGE)
        return float(distance)


@typeof_impl.register(Compiled)
def _type_of_compiled(value: Compiled, context: Any) -> Any:
    # One type for all functions, so that they share kernels. Unlike a bare address, a function type
    # propagates exceptions.
    return RecordType((types.float64, types.FunctionType(_SIGNATURE)), Compiled)


def _compile(function: Any, arguments: tuple[Any, ...]) -> Any:
    """Compile a function with its extra arguments bound, or return None if Numba cannot."""
    options = {"nogil": True, "boundscheck": True, "error_model": "numpy"}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NumbaWarning)
            inner = numba.njit(**options)(function) if inspect.isfunction(function) else function
            return numba.njit(_SIGNATURE, **options)(
                lambda query, row: inner(query, row, *arguments)
            )
    except Exception:
        return None


def _global_names(code: CodeType) -> set[str]:
    nested = (
        _global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)
    )
    return set(code.co_names).union(*nested)


@lru_cache(maxsize=32)
def _compile_once(function: Any, arguments: tuple[Any, ...], frozen: str) -> Any:
    """Cache `_compile`. `frozen` only extends the cache key."""
    return _compile(function, arguments)


def _compiled(function: Any, parameters: Mapping[str, Any]) -> Any:
    """Compile a function, or give None if Numba cannot.

    An earlier result is reused only if every value that the function reads is an unchanged
    constant.
    """
    source = getattr(function, "py_func", function)
    if not inspect.isfunction(source):
        return None
    bound = inspect.signature(source).bind(None, None, **parameters)
    bound.apply_defaults()
    if bound.kwargs:
        return None
    # Numba freezes the globals and closure cells that a function reads.
    frozen = [
        source.__globals__[name]
        for name in sorted(_global_names(source.__code__) & set(source.__globals__))
    ]
    frozen += [*(cell.cell_contents for cell in source.__closure__ or ()), *bound.args[2:]]
    constant = int | float | str | ModuleType | BuiltinFunctionType | np.ufunc | None
    if all(isinstance(value, constant) for value in frozen):
        return _compile_once(function, bound.args[2:], repr(frozen))
    return _compile(function, bound.args[2:])


class FunctionSpace(Space):
    """A function of two rows, or one of scikit-learn's ``DistanceMetric`` objects."""

    supports_sparse = True
    keeps_compact_rows = False
    is_true_metric = True  # Relied on only if the caller asks for `ball_tree` by name.

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, {}, metric)
        self.parameters = dict(parameters)  # Passed to the function, so any key is allowed.

    def fit(self, rows: CheckedRows) -> None:
        compiled = None if sparse.issparse(rows) else _compiled(self.name, self.parameters)
        if compiled is not None:
            self.metric = Compiled(2.0, compiled)

    def contributions(self, query: Queries, rows: Queries) -> None:
        return None

    def distances(self, queries: CheckedRows, rows: CheckedRows) -> NDArray[np.float64]:
        """Measure all pairs in Python."""
        queries, rows = queries.astype(np.float64), rows.astype(np.float64)
        if callable(self.name):
            function: Callable[..., float] = self.name
            if sparse.issparse(rows):
                queries, rows = sparse.csr_matrix(queries), sparse.csr_matrix(rows)
            each_row = list(rows)
            pairs = [
                [float(function(query, row, **self.parameters)) for row in each_row]
                for query in queries
            ]
            distances = np.array(pairs, np.float64).reshape(queries.shape[0], rows.shape[0])
        else:
            distances = np.asarray(self.name.pairwise(queries, rows), np.float64)
        if np.isnan(distances).any():
            raise ValueError(_NAN_MESSAGE)
        return distances


class PrecomputedSpace(Space):
    """Each row holds its distances to the indexed rows, by id. A sparse row may omit some."""

    supports_sparse = True
    keeps_compact_rows = False

    def encode(self, data: RowsLike, name: str, is_stored: bool = False) -> Any:
        if sparse.issparse(data) and data.format not in ("csr", "csc", "coo", "lil"):
            raise TypeError(
                f"Sparse matrix in {data.format!r} format is not supported due to its handling of "
                f"explicit zeros; build {name} in CSR format."
            )
        return data

    def check(self, rows: CheckedRows, name: str) -> None:
        values = rows if isinstance(rows, np.ndarray) else rows.data
        if values.size and values.min() < 0:
            row, column = (where[0] for where in (rows < 0).nonzero())
            raise ValueError(
                "Negative values in data passed to precomputed distance matrix. The first is in "
                f"row {row}, column {column} of {name}."
            )
