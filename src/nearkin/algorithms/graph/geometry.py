"""The distances by which a graph is clustered, linked and searched.

Under a norm these are one and the same. Under the inner product all three differ.
"""

from functools import partial

import numpy as np

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.approx_codes import (
    ApproxCodes,
    ApproxCodeSet,
    ApproxProductCodes,
    ApproxQuantizer,
)
from nearkin.algorithms.quantization.codes import SQUARE, STEP
from nearkin.metrics.base import Metric, Rows
from nearkin.simd.compiler import kernel

_MIN_LENGTH = 1e-6  # As a share of the longest row's.


class Geometry:
    """The geometry of a norm, in which every stage uses the codes as they are."""

    def __init__(self, quantizer: ApproxQuantizer, longest: float = 0.0) -> None:
        self.quantizer = quantizer
        self.longest = longest  # Of the rows' codes. Only the inner product needs it.

    def for_lists(self, codes: ApproxCodes) -> ApproxCodes:
        """Give the rows' codes for clustering them into IVF lists."""
        return codes

    def for_edges(self, codes: ApproxCodes) -> ApproxCodes:
        """Give the rows' codes for choosing their edges."""
        return codes

    def for_search(self, codes: ApproxCodes) -> ApproxCodes:
        """Give codes of rows or of centroids for scoring them against queries."""
        return codes

    def query_steps(self, queries: Rows) -> tuple[ApproxCodeSet, list[Step]]:
        """Give a buffer for the codes of queries, and the steps that fill it."""
        return self.quantizer.encoding_steps(queries)


@kernel
def _set_squares(row_stats: Floats32, square: float, n_rows: int) -> None:
    for row in range(n_rows):
        row_stats[row, SQUARE] = square


class InnerProductGeometry(Geometry):
    """The inner product.

    Lists hold rows of a like direction. Edges join rows that are near after the Möbius
    transformation x / |x|^2, and so lead to long rows (Zhou et al., 2019). With the longest row's
    length M, a query is scaled to M / 2 and scores M^2 - 2 q.x, which is never negative.
    """

    def _divided_by_length(self, codes: ApproxCodes, power: int) -> ApproxCodes:
        lengths = np.sqrt(codes.row_stats[:, SQUARE]) / self.longest
        factors = np.maximum(lengths, _MIN_LENGTH) ** -power / self.longest
        stats = codes.row_stats.copy()
        stats[:, [STEP, SQUARE]] *= factors[:, None]
        stats[:, SQUARE] *= factors
        return codes._replace(row_stats=stats)

    def for_lists(self, codes: ApproxCodes) -> ApproxCodes:
        return self._divided_by_length(codes, 1)

    def for_edges(self, codes: ApproxCodes) -> ApproxCodes:
        return self._divided_by_length(codes, 2)

    def for_search(self, codes: ApproxCodes) -> ApproxCodes:
        return ApproxProductCodes(*codes)

    def query_steps(self, queries: Rows) -> tuple[ApproxCodeSet, list[Step]]:
        codes, steps = self.quantizer.encoding_steps(queries, self.longest / 2)
        steps += [partial(_set_squares, part.row_stats, self.longest**2) for part in codes.parts]
        return codes, steps


def fit_geometry(rows: Rows, quantizer: ApproxQuantizer, metric: Metric) -> Geometry:
    """Give the geometry of a metric, on some rows."""
    if not metric.is_inner_product():
        return Geometry(quantizer)
    squares = quantizer.map_blocks(
        lambda _, codes: codes.rerank_codes.row_stats[:, SQUARE].max(), rows
    )
    return InnerProductGeometry(quantizer, float(np.sqrt(max(squares))) or 1.0)
