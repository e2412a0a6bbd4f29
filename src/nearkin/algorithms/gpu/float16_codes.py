"""Rows as float16 points, with a bound on all that this and a tensor core lose.

As in `va_file`, a row's *code* is a point within its error e of the row. For two rows at distance
d whose codes are at distance c, the triangle inequality and Young's inequality give, for any t > 0,

    c² <= (1 + t) d² + 2 (1 + 1/t) (e_q² + e_x²), and the same with c and d swapped.

A float16 product is exact in float32, but tensor cores may truncate as they add. Each addition is
therefore allowed 2^-21 of the sum of magnitudes, four times what a truncating float32 adder loses;
that sum is at most (|q|² + |x|²) / 2.

Both losses are a term for each row, its *margin*. A pair's *score* is the computed c² less the two
margins. So score / (1 + t) <= d² <= (1 + t) (score + twice the two margins).
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import balanced_blocks, blocks, run_each
from nearkin.algorithms.gpu.filter_kernel import TILE_COLUMNS
from nearkin.algorithms.quantization.codes import MARGIN
from nearkin.algorithms.quantization.scaler import CLAMP, Float32Scaler, ScaledRows, scale_rows
from nearkin.algorithms.rows import like_rows, pick_rows
from nearkin.metrics.base import Rows
from nearkin.simd.loads import kernel_rows, round_up

STRETCH = 2.0**-10  # The t above. It suits distances that are about as large as the rows' lengths.

_MIN_ROW = tl.constexpr(2.0**-40)
_MAX_NOISE = 2.0**45  # More than the distance of any two clamped rows, and its margin is finite.
_MIN_NORMAL_FLOAT16 = tl.constexpr(2.0**-14)
_ERROR_FACTOR = tl.constexpr(2 * (1 + 1 / STRETCH))
_MARGIN, _CLAMP = tl.constexpr(MARGIN), tl.constexpr(CLAMP)
_STAGED_VALUES = 1 << 23
_MIN_TASK_VALUES, _MAX_TASK_VALUES = 1 << 18, 1 << 19


class Float16Codes(NamedTuple):
    """A row's code is its float16 `values` times its step, which is a power of two."""

    values: Any
    steps: Any
    squares: Any  # The code's squared length, less its margin.
    gaps: Any  # Twice the margin, or infinity where a distance may be understated.


@triton.jit(do_not_specialize=["first", "n_columns", "stride"])
def round_rows(  # type: ignore[no-untyped-def]
    points,
    largest,
    n_columns,
    stride,
    noise,
    first,
    values,
    steps,
    squares,
    gaps,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Encode one scaled row, in steps that put its largest value between 2^9 and 2^10."""
    source = tl.program_id(0)
    row = first + source
    magnitude = tl.load(largest + source).to(tl.float32)
    exponent = tl.maximum(magnitude, _MIN_ROW).to(tl.int32, bitcast=True) & 0x7F800000
    step = exponent.to(tl.float32, bitcast=True) * 2.0**-9
    lengths = tl.zeros((COLUMNS,), tl.float64)
    losses = tl.zeros((COLUMNS,), tl.float64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        point = tl.load(points + source * stride + column, mask=column < n_columns, other=0.0)
        value = point / step
        value = tl.where(tl.abs(value) < _MIN_NORMAL_FLOAT16, 0.0, value).to(tl.float16)
        tl.store(values + row * WIDTH + column, value)
        code = (value.to(tl.float32) * step).to(tl.float64)
        lengths += code * code
        losses += (point - code) * (point - code)
    square = tl.sum(lengths)
    loss = tl.sqrt(tl.sum(losses))
    # The term in the length covers the rounding of the row, and of its distances.
    error = (loss + _MARGIN * (tl.sqrt(square) + loss) + noise + _MIN_ROW) * (1 + _MARGIN)
    margin = _ERROR_FACTOR * error * error + (WIDTH * 2.0**-21 + _MARGIN) * square
    tl.store(steps + row, step)
    tl.store(squares + row, (square - margin).to(tl.float32))
    tl.store(gaps + row, tl.where(magnitude < _CLAMP, (2 * margin).to(tl.float32), float("inf")))


def _scale_on_host(
    rows: Rows, positions: Positions, scaler: Float32Scaler, pin: bool, n_jobs: int | None
) -> tuple[Any, Any]:
    """Give some rows as the tensors of `ScaledRows`. Pinned memory is copied asynchronously."""
    n_rows, width = len(positions), len(scaler.center)
    points = torch.empty((n_rows, width), dtype=torch.float32, pin_memory=pin)
    largest = torch.empty(n_rows, dtype=torch.float64, pin_memory=pin)
    scaled = ScaledRows(points.numpy(), largest.numpy())

    def scale(block: slice) -> None:
        part = pick_rows(rows, positions[block])
        into = ScaledRows(scaled.values[block], scaled.largest[block])
        scale_rows(scaler, kernel_rows(like_rows(part, rows)), into, len(part))

    sizes = max(1, _MIN_TASK_VALUES // width), max(1, _MAX_TASK_VALUES // width)
    run_each(scale, balanced_blocks(n_rows, *sizes, n_jobs), n_jobs)
    return points, largest


def encode_float16(
    rows: Rows, positions: Positions, scaler: Float32Scaler, device: Any, n_jobs: int | None
) -> Float16Codes:
    """Round the rows at some positions to float16, on the current device."""
    n_rows, n_columns = len(positions), rows.shape[1]
    width = round_up(n_columns, TILE_COLUMNS)
    codes = Float16Codes(
        torch.empty((n_rows, width), dtype=torch.float16, device=device),
        *(torch.empty(n_rows, dtype=torch.float32, device=device) for _ in range(3)),
    )
    noise = min(scaler.length_noise(n_columns), _MAX_NOISE)
    for block in blocks(n_rows, max(1, _STAGED_VALUES // width)):
        staged = _scale_on_host(rows, positions[block], scaler, device.type == "cuda", n_jobs)
        points, largest = (tensor.to(device, non_blocking=True) for tensor in staged)
        round_rows[(len(points),)](
            points,
            largest,
            n_columns,
            points.shape[1],
            noise,
            block.start,
            *codes,
            width,
            TILE_COLUMNS,
            num_warps=1,
        )
    return codes
