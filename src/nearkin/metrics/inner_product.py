"""Minus the inner product, which ranks rows for maximum inner product search (MIPS)."""

import numpy as np

from nearkin.metrics.base import Metric, Queries, Rows
from nearkin.metrics.space import Space
from nearkin.simd.compiler import record
from nearkin.simd.lanes import Lanes


@record
class InnerProduct(Metric):
    """Minus the sum of products. It may be negative, and a row need not be nearest to itself."""

    __slots__ = ()

    def term(self, left: Lanes, right: Lanes) -> Lanes:
        return left * right

    def finalize(self, total: float, rows: Rows, row: int, queries: Queries, query: int) -> float:
        return 0.0 - total  # Unlike -total, this is never -0.

    def is_inner_product(self) -> bool:
        return True

    def norm_bound(self, distance: float, n_columns: int) -> float:
        """Bound minus the true product, given that each term may have underflowed."""
        return distance + n_columns * 2.0**-1074


class InnerProductSpace(Space):
    """Rows under minus the inner product."""

    supports_sparse = has_scan_filter = True
    is_distance = False
    max_value = 1e150

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        return np.asarray(-rows * query)
