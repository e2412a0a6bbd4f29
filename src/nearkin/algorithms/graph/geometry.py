"""The distances by which a graph is clustered, linked and searched.

Under a norm these are one and the same. Under the inner product all three differ.
"""

from functools import partial

import numpy as np

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.base import Step
from nearkin.algorithms.quantization.approx_codes import ApproxCodes, ApproxCodeSet, ApproxQuantizer
from nearkin.algorithms.quantization.codes import ERROR, SQUARE, STEP
from nearkin.metrics.base import Rows
from nearkin.simd.compiler import kernel

_MIN_LENGTH = 1e-6  # As a share of the longest row's.


class Geometry:
    """The geometry of a norm, in which every stage uses the codes as they are."""

    def __init__(self, quantizer: ApproxQuantizer, codes: ApproxCodeSet) -> None:
        self._quantizer = quantizer

    def for_lists(self, codes: ApproxCodeSet) -> ApproxCodeSet:
        """Give the rows' codes for clustering them into IVF lists."""
        return codes

    def for_edges(self, codes: ApproxCodeSet) -> ApproxCodeSet:
        """Give the rows' codes for choosing their edges."""
        return codes

    def for_search(self, codes: ApproxCodes) -> ApproxCodes:
        """Give codes of rows or of centroids for scoring them against queries."""
        return codes

    def query_steps(self, queries: Rows) -> tuple[ApproxCodeSet, list[Step]]:
        """Give a buffer for the codes of queries, and the steps that fill it."""
        return self._quantizer.encoding_steps(queries)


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

    def __init__(self, quantizer: ApproxQuantizer, codes: ApproxCodeSet) -> None:
        super().__init__(quantizer, codes)
        self._longest = float(np.sqrt(codes.rerank_codes.row_stats[:, SQUARE].max())) or 1.0

    def _divided_by_length(self, codes: ApproxCodeSet, power: int) -> ApproxCodeSet:
        lengths = np.sqrt(codes.rerank_codes.row_stats[:, SQUARE]) / self._longest
        factors = np.maximum(lengths, _MIN_LENGTH) ** -power / self._longest
        parts = []
        for part in codes.parts:
            stats = part.row_stats.copy()
            stats[:, [STEP, ERROR, SQUARE]] *= factors[:, None]
            stats[:, SQUARE] *= factors
            parts.append(part._replace(row_stats=stats))
        return ApproxCodeSet(parts)

    def for_lists(self, codes: ApproxCodeSet) -> ApproxCodeSet:
        return self._divided_by_length(codes, 1)

    def for_edges(self, codes: ApproxCodeSet) -> ApproxCodeSet:
        return self._divided_by_length(codes, 2)

    def for_search(self, codes: ApproxCodes) -> ApproxCodes:
        stats = codes.row_stats.copy()
        stats[:, SQUARE] = 0.0
        return codes._replace(row_stats=stats)

    def query_steps(self, queries: Rows) -> tuple[ApproxCodeSet, list[Step]]:
        codes, steps = self._quantizer.encoding_steps(queries, self._longest / 2)
        steps += [partial(_set_squares, part.row_stats, self._longest**2) for part in codes.parts]
        return codes, steps
