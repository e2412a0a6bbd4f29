"""Cross-polytope LSH for cosine: a row hashes to the nearest signed axis, once rotated.

One dense random rotation is shared. Each table adds random signs and a Hadamard transform (Andoni
et al., 2015), with a table in each SIMD lane.
"""

import numpy as np

from nearkin._utils.arrays import CheckedRows, Floats32, Int32s
from nearkin._utils.threads import single_threaded_blas
from nearkin.algorithms.base import as_float64
from nearkin.algorithms.quantization.scaler import Float32Scaler
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import filled, maximum, minimum, reinterpret
from nearkin.simd.loads import aligned_zeros, load, store
from nearkin.simd.products import TILE_ROWS, PackedMatrix

# Part of the model file format: these, and the order of the random draws in `CrossPolytope`.
# A loaded index makes its tables again from the seed, and keeps its stored calibration.
_LANES = 16
_RUNS = 16  # The probes are chosen among the best vertex of each of this many runs of axes.
_MIN_AXES, _MAX_AXES = 64, 1024


@inlined
def _hadamard(values: Floats32) -> None:
    """Apply the fast Walsh-Hadamard transform in place, two stages at a time if possible."""
    size = values.shape[0] * _LANES
    span = _LANES
    while 4 * span <= size:
        for start in range(0, size, 4 * span):
            for at in range(start, start + span, _LANES):
                first = load(values, at, _LANES)
                second = load(values, at + span, _LANES)
                third = load(values, at + 2 * span, _LANES)
                fourth = load(values, at + 3 * span, _LANES)
                first, second = first + second, first - second
                third, fourth = third + fourth, third - fourth
                store(values, at, first + third)
                store(values, at + span, second + fourth)
                store(values, at + 2 * span, first - third)
                store(values, at + 3 * span, second - fourth)
        span *= 4
    for at in range(0, size - span, _LANES):
        first = load(values, at, _LANES)
        second = load(values, at + span, _LANES)
        store(values, at, first + second)
        store(values, at + span, first - second)


@kernel
def _nearest_vertices(
    points: Floats32,
    signs: Floats32,
    n_used: int,
    n_bits: int,
    values: Floats32,
    best: Int32s,
    buckets: Int32s,
) -> None:
    n_blocks, n_axes, _ = signs.shape
    n_rows, n_tables, n_probes = buckets.shape
    run = n_used // _RUNS
    for row in range(n_rows):
        for block in range(n_blocks):
            for axis in range(n_axes):
                axis_signs = load(signs, (block * n_axes + axis) * _LANES, _LANES)
                store(values, axis * _LANES, axis_signs * points[row, axis])
            _hadamard(values)
            for probe in range(n_probes):
                store(best, probe * _LANES, filled(np.int32(-1), 1, _LANES))
            for first in range(0, n_used, run):
                # A magnitude's bits sort like it; the lowest ones are replaced by the vertex.
                top = filled(np.int32(0), 1, _LANES)
                for axis in range(first, first + run):
                    bits = reinterpret(load(values, axis * _LANES, _LANES), np.int32)
                    top = maximum(
                        top, bits & (0x7FFFFFFF & -2 * n_used) | (bits >> 31) & 1 | 2 * axis
                    )
                for probe in range(n_probes):
                    held = load(best, probe * _LANES, _LANES)
                    store(best, probe * _LANES, maximum(held, top))
                    top = minimum(held, top)
            for lane in range(minimum(_LANES, n_tables - block * _LANES)):
                side = 0
                for bit in range(n_bits):
                    side = 2 * side + (values[n_used + bit, lane] > 0)
                for probe in range(n_probes):
                    vertex = best[probe, lane] & 2 * n_used - 1
                    buckets[row, block * _LANES + lane, probe] = side * 2 * n_used + vertex


class CrossPolytope:
    """A bucket is a vertex of the cross-polytope, plus hyperplane bits if more are needed."""

    def __init__(
        self, scaler: Float32Scaler, n_columns: int, n_tables: int, n_buckets: int, seed: int
    ) -> None:
        self._scaler = scaler
        self.n_tables = n_tables
        random = np.random.RandomState(seed % 2**32)
        self.n_buckets = 1 << max(n_buckets, 2 * _RUNS).bit_length() - 1
        n_axes = min(
            max(1 << (n_columns - 1).bit_length(), self.n_buckets // 2, _MIN_AXES), _MAX_AXES
        )
        self._n_used = self.n_buckets // 2 if self.n_buckets <= 2 * n_axes else n_axes // 2
        self.values_per_row = n_axes * 2
        tall_shape = max(n_columns, n_axes), min(n_columns, n_axes)
        with single_threaded_blas():
            rotation = np.linalg.qr(random.standard_normal(tall_shape))[0]
        self._rotation = PackedMatrix(
            rotation.T if n_columns <= n_axes else rotation, len(scaler.center), n_axes
        )
        self._signs = aligned_zeros((-(-n_tables // _LANES), n_axes, _LANES), np.float32)
        self._signs[:] = 2 * random.randint(0, 2, self._signs.shape) - 1

    def buckets(self, rows: CheckedRows, n_probes: int) -> Int32s:
        """Give each row's buckets, its own first, as (row, table, probe)."""
        points = self._rotation.apply(self._scaler.transform(as_float64(rows), TILE_ROWS))
        buckets = np.empty((len(rows), self.n_tables, n_probes), np.int32)
        values = aligned_zeros(self._signs.shape[1:], np.float32)
        best = aligned_zeros((n_probes, _LANES), np.int32)
        n_bits = (self.n_buckets // (2 * self._n_used)).bit_length() - 1
        _nearest_vertices(points, self._signs, self._n_used, n_bits, values, best, buckets)
        return buckets
