"""Rows as byte codes from which distances are estimated, with no guarantee.

Dot-product codes are 7 bits, so that any code can be either operand on any CPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks, run_each
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.quantization import codes as exact_codes
from nearkin.algorithms.quantization import dot_codes, grid_codes
from nearkin.algorithms.quantization.pca import fit_pca
from nearkin.algorithms.quantization.scaler import CLAMP, fit_scaler
from nearkin.metrics.base import Rows
from nearkin.simd.across import lane_sum
from nearkin.simd.byte_ops import add_byte_differences, add_byte_products
from nearkin.simd.compiler import record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, REGISTER_BYTES
from nearkin.simd.lanes import filled
from nearkin.simd.loads import aligned_zeros, load, prefetch
from nearkin.simd.products import TILE_ROWS

# The columns of `ApproxCodes.row_stats`. NOISE is a few deviations of what rounding does to a distance.
STEP, SQUARE, BIAS, NOISE = range(4)

OFFSET = 64
_WIDTHS = (64, 128, 192, 256)
_DEVIATIONS = 2.5
# Beyond the leading axes, near rows still point somewhat alike.
_REMAINDER_AGREEMENT = 0.6
_SUM_LANES = REGISTER_BYTES // 8


class _Arrays(NamedTuple):
    packed_codes: NDArray[Any]  # Whole cache lines for each row.
    row_stats: Floats32


@record
class ApproxCodes(_Arrays):
    """Codes of rows or of queries, for Euclidean distance."""

    __slots__ = ()

    def estimate(self, row: int, others: "ApproxCodes", other: int) -> np.float32:
        """Estimate the squared distance from one of these rows to one of `others`."""
        width = self.packed_codes.shape[1]
        dots = filled(np.int32(0), 1, FLOAT32_LANES)
        for word in range(0, width, FLOAT32_LANES):
            own = load(self.packed_codes, row * width + word, FLOAT32_LANES)
            dots = add_byte_products(
                dots, own, load(others.packed_codes, other * width + word, FLOAT32_LANES)
            )
        dot = np.float32(lane_sum(dots)) - (
            self.row_stats[row, BIAS] + others.row_stats[other, BIAS]
        )
        product = dot * self.row_stats[row, STEP] * (others.row_stats[other, STEP] * np.float32(2))
        return self.row_stats[row, SQUARE] + others.row_stats[other, SQUARE] - product

    def prefetch_row(self, row: int) -> None:
        """Start bringing a row's code into the cache."""
        size = self.packed_codes.strides[0]
        for byte in range(row * size, (row + 1) * size, CACHE_LINE):
            prefetch(self.packed_codes, byte)
        prefetch(self.row_stats, row * self.row_stats.strides[0])


@record
class ApproxGridCodes(ApproxCodes):
    """Codes for Manhattan distance."""

    __slots__ = ()

    def estimate(self, row: int, others: ApproxCodes, other: int) -> np.float32:
        width = self.packed_codes.shape[1]
        totals = filled(0, 1, _SUM_LANES)
        for word in range(0, width, _SUM_LANES):
            own = load(self.packed_codes, row * width + word, _SUM_LANES)
            totals = add_byte_differences(
                totals, own, load(others.packed_codes, other * width + word, _SUM_LANES)
            )
        distance = np.float32(lane_sum(totals))
        return distance * distance


class ApproxCodeSet(NamedTuple):
    """The codes of the same rows for three jobs; often they are one and the same."""

    routing_codes: ApproxCodes  # Euclidean, for finding cells.
    search_codes: ApproxCodes  # For the many candidates,
    rerank_codes: ApproxCodes  # and for the few that remain.


def quantize_points(points: Floats32) -> ApproxCodes:
    """Round points, whose width is a multiple of 16, to a step of their own."""
    width = points.shape[1]
    codes = exact_codes.Codes.zeros(len(points), width, np.int32)
    levels = max(1, min(OFFSET - 1, int(((2**31 - 1) / width) ** 0.5) - OFFSET))
    dot_codes.quantize(
        points, np.zeros(len(points)), levels, OFFSET, codes.packed_codes.view(np.int8), codes
    )
    row_stats = np.empty((len(points), 4), np.float32)
    row_stats[:, STEP], row_stats[:, SQUARE] = (
        codes.row_stats[:, exact_codes.STEP],
        codes.row_stats[:, exact_codes.SQUARE],
    )
    # With both operands offset, each row owes its own share of the dot product.
    row_stats[:, BIAS] = OFFSET * (codes.sums // -dot_codes.OFFSET) + OFFSET**2 * width // 2
    row_stats[:, NOISE] = codes.row_stats[:, exact_codes.ERROR] * (_DEVIATIONS / width**0.5)
    return ApproxCodes(codes.packed_codes, row_stats)


class ApproxQuantizer:
    """Encodes rows and queries alike, on leading principal axes too where those pay."""

    def __init__(self, rows: Rows, params: BuildParams) -> None:
        self.scaler = fit_scaler(rows, params.metric)
        self._n_jobs = params.n_jobs
        self._pca = fit_pca(rows, self.scaler, params, _WIDTHS)
        self._grid = grid_codes.fit_grid_scaler(rows, params) if params.metric.p == 1 else None
        self.routing_width = self._pca.width if self._pca else len(self.scaler.center)

    def _on_grid(self, rows: Rows) -> ApproxCodes:
        assert self._grid is not None
        codes = grid_codes.encode(self._grid, rows, 1)
        row_stats = np.zeros((len(rows), 4), np.float32)
        row_stats[:, NOISE] = codes.row_stats[:, exact_codes.ERROR] * (
            _DEVIATIONS / rows.shape[1] ** 0.5
        )
        return ApproxGridCodes(codes.packed_codes, row_stats)

    def encode(self, rows: Rows) -> ApproxCodeSet:
        """Encode a block of rows."""
        scaled, largest = self.scaler.transform(rows, TILE_ROWS)
        routing_codes = full = (
            None if self._pca and self._grid else quantize_points(scaled[: len(rows)])
        )
        if self._pca:
            projected = self._pca.project(scaled)[0][: len(rows)]
            remainders = projected[:, self._pca.width - 1]
            unshared = (1 - _REMAINDER_AGREEMENT) * remainders**2
            remainders *= _REMAINDER_AGREEMENT**0.5
            routing_codes = quantize_points(projected)
            routing_codes.row_stats[:, SQUARE] += unshared
        if self._grid:
            grid = self._on_grid(rows)
            return ApproxCodeSet(routing_codes, grid, grid)  # type: ignore[arg-type]
        assert routing_codes is not None and full is not None
        if (
            self.scaler.on_unit_rows and largest.max() >= CLAMP
        ):  # A zero row is at right angles to all.
            for approx_codes in {id(one): one for one in (routing_codes, full)}.values():
                approx_codes.row_stats[largest >= CLAMP, SQUARE] += (
                    min(self.scaler.scale, CLAMP) ** 2
                )
        return ApproxCodeSet(routing_codes, routing_codes, full)

    def encode_all(self, rows: Rows) -> ApproxCodeSet:
        """Encode any number of rows."""
        model = self.encode(rows[:1])
        made = {
            id(one): type(one)(
                aligned_zeros((len(rows), one.packed_codes.shape[1]), one.packed_codes.dtype),
                aligned_zeros((len(rows), 4), np.float32),
            )
            for one in model
        }
        whole = ApproxCodeSet(*(made[id(one)] for one in model))

        def encode(block: slice) -> None:
            for target, part in {
                id(one): (one, own)
                for one, own in zip(whole, self.encode(rows[block]), strict=True)
            }.values():
                target.packed_codes[block], target.row_stats[block] = part

        run_each(
            encode,
            blocks(len(rows), exact_codes.block_rows(rows.shape[1], TILE_ROWS)),
            self._n_jobs,
        )
        return whole


def picked(approx_codes: ApproxCodes, rows: NDArray[Any]) -> ApproxCodes:
    """Copy some rows' codes."""
    packed_codes = aligned_zeros(
        (len(rows), approx_codes.packed_codes.shape[1]), approx_codes.packed_codes.dtype
    )
    return type(approx_codes)(
        approx_codes.packed_codes.take(rows, 0, packed_codes, "clip"),
        approx_codes.row_stats.take(rows, 0),
    )


def all_picked(code_set: ApproxCodeSet, rows: NDArray[Any]) -> ApproxCodeSet:
    """Copy some rows' codes, keeping those that are one and the same so."""
    copies = {id(one): picked(one, rows) for one in {id(one): one for one in code_set}.values()}
    return ApproxCodeSet(*(copies[id(one)] for one in code_set))


def all_joined(parts: Sequence[ApproxCodeSet]) -> ApproxCodeSet:
    """Put the codes of several blocks together."""
    jobs = {id(one): job for job, one in enumerate(parts[0])}
    joined = {
        key: type(parts[0][job])(
            *map(np.concatenate, zip(*(part[job] for part in parts), strict=True))
        )
        for key, job in jobs.items()
    }
    return ApproxCodeSet(*(joined[id(one)] for one in parts[0]))
