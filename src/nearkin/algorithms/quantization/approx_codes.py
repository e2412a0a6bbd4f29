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
from nearkin.algorithms.quantization import codes as sieve
from nearkin.algorithms.quantization import dot_codes, grid_codes
from nearkin.algorithms.quantization.pca import choose_axes
from nearkin.algorithms.quantization.scaler import CLAMP, centred_frame
from nearkin.metrics.base import Rows
from nearkin.simd.across import lane_sum
from nearkin.simd.byte_ops import add_byte_differences, add_byte_products
from nearkin.simd.compiler import record
from nearkin.simd.cpu import CACHE_LINE, FLOAT32_LANES, REGISTER_BYTES
from nearkin.simd.lanes import filled
from nearkin.simd.loads import aligned_zeros, load, prefetch
from nearkin.simd.products import TILE_ROWS

# The columns of `Sketch.facts`. NOISE is a few deviations of what rounding does to a distance.
STEP, SQUARE, BIAS, NOISE = range(4)

OFFSET = 64
_WIDTHS = (64, 128, 192, 256)
_DEVIATIONS = 2.5
# Beyond the leading axes, near rows still point somewhat alike.
_REMAINDER_AGREEMENT = 0.6
_SUM_LANES = REGISTER_BYTES // 8


class _Arrays(NamedTuple):
    words: NDArray[Any]  # Whole cache lines for each row.
    facts: Floats32


@record
class Sketch(_Arrays):
    """Codes of rows or of queries, for Euclidean distance."""

    __slots__ = ()

    def estimate(self, row: int, others: "Sketch", other: int) -> np.float32:
        """Estimate the squared distance from one of these rows to one of `others`."""
        width, dots = self.words.shape[1], filled(np.int32(0), 1, FLOAT32_LANES)
        for word in range(0, width, FLOAT32_LANES):
            own = load(self.words, row * width + word, FLOAT32_LANES)
            dots = add_byte_products(
                dots, own, load(others.words, other * width + word, FLOAT32_LANES)
            )
        dot = np.float32(lane_sum(dots)) - (self.facts[row, BIAS] + others.facts[other, BIAS])
        product = dot * self.facts[row, STEP] * (others.facts[other, STEP] * np.float32(2))
        return self.facts[row, SQUARE] + others.facts[other, SQUARE] - product

    def fetch(self, row: int) -> None:
        """Start bringing a row's code into the cache."""
        size = self.words.strides[0]
        for byte in range(row * size, (row + 1) * size, CACHE_LINE):
            prefetch(self.words, byte)
        prefetch(self.facts, row * self.facts.strides[0])


@record
class GridSketch(Sketch):
    """Codes for Manhattan distance."""

    __slots__ = ()

    def estimate(self, row: int, others: Sketch, other: int) -> np.float32:
        width, totals = self.words.shape[1], filled(0, 1, _SUM_LANES)
        for word in range(0, width, _SUM_LANES):
            own = load(self.words, row * width + word, _SUM_LANES)
            totals = add_byte_differences(
                totals, own, load(others.words, other * width + word, _SUM_LANES)
            )
        distance = np.float32(lane_sum(totals))
        return distance * distance


class Sketches(NamedTuple):
    """The codes of the same rows for three jobs; often they are one and the same."""

    routing: Sketch  # Euclidean, for finding cells.
    rough: Sketch  # For the many candidates,
    fine: Sketch  # and for the few that remain.


def dot_sketch(points: Floats32) -> Sketch:
    """Round points, whose width is a multiple of 16, to a step of their own."""
    width = points.shape[1]
    codes = sieve.Codes.zeros(len(points), width, np.int32)
    levels = max(1, min(OFFSET - 1, int(((2**31 - 1) / width) ** 0.5) - OFFSET))
    dot_codes.quantise(
        points, np.zeros(len(points)), levels, OFFSET, codes.words.view(np.int8), codes
    )
    facts = np.empty((len(points), 4), np.float32)
    facts[:, STEP], facts[:, SQUARE] = codes.facts[:, sieve.STEP], codes.facts[:, sieve.SQUARE]
    # With both operands offset, each row owes its own share of the dot product.
    facts[:, BIAS] = OFFSET * (codes.sums // -dot_codes.OFFSET) + OFFSET**2 * width // 2
    facts[:, NOISE] = codes.facts[:, sieve.ERROR] * (_DEVIATIONS / width**0.5)
    return Sketch(codes.words, facts)


class Sketcher:
    """Encodes rows and queries alike, on leading principal axes too where those pay."""

    def __init__(self, rows: Rows, settings: BuildParams) -> None:
        self.frame, self._n_jobs = centred_frame(rows, settings.metric), settings.n_jobs
        self._axes = choose_axes(rows, self.frame, settings, _WIDTHS)
        self._grid = grid_codes.grid_frame(rows, settings) if settings.metric.p == 1 else None
        self.routing_width = self._axes.width if self._axes else len(self.frame.center)

    def _on_grid(self, rows: Rows) -> Sketch:
        assert self._grid is not None
        codes, facts = grid_codes.encode(self._grid, rows, 1), np.zeros((len(rows), 4), np.float32)
        facts[:, NOISE] = codes.facts[:, sieve.ERROR] * (_DEVIATIONS / rows.shape[1] ** 0.5)
        return GridSketch(codes.words, facts)

    def encode(self, rows: Rows) -> Sketches:
        """Encode a block of rows."""
        placed, largest = self.frame.place(rows, TILE_ROWS)
        routing = full = None if self._axes and self._grid else dot_sketch(placed[: len(rows)])
        if self._axes:
            projected = self._axes.project(placed)[0][: len(rows)]
            remainders = projected[:, self._axes.width - 1]
            unshared = (1 - _REMAINDER_AGREEMENT) * remainders**2
            remainders *= _REMAINDER_AGREEMENT**0.5
            routing = dot_sketch(projected)
            routing.facts[:, SQUARE] += unshared
        if self._grid:
            grid = self._on_grid(rows)
            return Sketches(routing, grid, grid)  # type: ignore[arg-type]
        assert routing is not None and full is not None
        if (
            self.frame.on_unit_rows and largest.max() >= CLAMP
        ):  # A zero row is at right angles to all.
            for sketch in {id(one): one for one in (routing, full)}.values():
                sketch.facts[largest >= CLAMP, SQUARE] += min(self.frame.scale, CLAMP) ** 2
        return Sketches(routing, routing, full)

    def encode_all(self, rows: Rows) -> Sketches:
        """Encode any number of rows."""
        model = self.encode(rows[:1])
        made = {
            id(one): type(one)(
                aligned_zeros((len(rows), one.words.shape[1]), one.words.dtype),
                aligned_zeros((len(rows), 4), np.float32),
            )
            for one in model
        }
        whole = Sketches(*(made[id(one)] for one in model))

        def encode(block: slice) -> None:
            for target, part in {
                id(one): (one, own)
                for one, own in zip(whole, self.encode(rows[block]), strict=True)
            }.values():
                target.words[block], target.facts[block] = part

        run_each(
            encode, blocks(len(rows), sieve.block_rows(rows.shape[1], TILE_ROWS)), self._n_jobs
        )
        return whole


def picked(sketch: Sketch, rows: NDArray[Any]) -> Sketch:
    """Copy some rows' codes."""
    words = aligned_zeros((len(rows), sketch.words.shape[1]), sketch.words.dtype)
    return type(sketch)(sketch.words.take(rows, 0, words, "clip"), sketch.facts.take(rows, 0))


def all_picked(sketches: Sketches, rows: NDArray[Any]) -> Sketches:
    """Copy some rows' codes, keeping those that are one and the same so."""
    copies = {id(one): picked(one, rows) for one in {id(one): one for one in sketches}.values()}
    return Sketches(*(copies[id(one)] for one in sketches))


def all_joined(parts: Sequence[Sketches]) -> Sketches:
    """Put the codes of several blocks together."""
    jobs = {id(one): job for job, one in enumerate(parts[0])}
    joined = {
        key: type(parts[0][job])(
            *map(np.concatenate, zip(*(part[job] for part in parts), strict=True))
        )
        for key, job in jobs.items()
    }
    return Sketches(*(joined[id(one)] for one in parts[0]))
