"""Rows as float16 points, with a bound on all that this and a tensor core lose.

As in `va_file`, a row's *code* is a point within its error of the row, so by the triangle
inequality the codes' distance bounds the rows'. A float16 product is exact in float32, but
tensor cores may truncate as they add. Each addition is therefore allowed 2^-21 of the sum of
magnitudes, four times what a truncating float32 adder loses; that sum is at most (|q|² + |x|²) / 2.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from nearkin.algorithms.gpu.filter_kernel import TILE_COLUMNS
from nearkin.algorithms.quantization.codes import GROW, MARGIN
from nearkin.algorithms.quantization.scaler import CLAMP, Float32Scaler, scaling_step
from nearkin.metrics.base import Rows
from nearkin.simd.loads import round_up

_MIN_ROW = 2.0**-40
_MIN_NORMAL_FLOAT16 = 2.0**-14
_MAX_EXPONENT = 10


def square_margin(width: int) -> float:
    """Bound the error of a computed squared distance, relative to |q|² + |x|²."""
    return width * 2.0**-21 + MARGIN


class Float16Codes(NamedTuple):
    """A row's code is its float16 `values` times its step, which is a power of two."""

    values: Any
    steps: Any
    squares: Any  # The code's squared length, less its share of the margin.
    errors: Any
    excesses: Any  # Infinite where a distance may be understated.

    def part(self, rows: slice) -> "Float16Codes":
        """View some rows."""
        return Float16Codes(*(tensor[rows] for tensor in self))

    def to(self, device: Any) -> "Float16Codes":
        """Move to a device, if not there already."""
        return Float16Codes(*(tensor.to(device) for tensor in self))


def encode_float16(rows: Rows, scaler: Float32Scaler, device: Any) -> Float16Codes:
    """Round rows to float16 on a device."""
    (scaled, largest), scale = scaling_step(scaler, rows)
    scale(len(rows))
    width = round_up(scaled.shape[1], TILE_COLUMNS)
    points = torch.nn.functional.pad(
        torch.from_numpy(scaled).to(device), (0, width - scaled.shape[1])
    )
    powers = np.ldexp(1.0, np.frexp(np.maximum(largest, _MIN_ROW))[1] - _MAX_EXPONENT)
    steps = torch.from_numpy(powers).to(device)[:, None]
    in_steps = points / steps.float()
    values = torch.where(in_steps.abs() < _MIN_NORMAL_FLOAT16, 0, in_steps).half()
    codes = values.double() * steps
    lengths = torch.linalg.vector_norm(codes, dim=1)
    losses = torch.linalg.vector_norm(points - codes, dim=1)
    # The margin on the length covers the rounding of the row, and of its distances.
    errors = losses + MARGIN * (lengths + losses) + scaler.length_noise(rows.shape[1]) + _MIN_ROW
    excesses = torch.from_numpy(np.where(largest < CLAMP, 0, np.inf)).to(device)
    squares = lengths**2 * (1 - square_margin(width))
    return Float16Codes(
        values,
        steps[:, 0].float(),
        squares.float(),
        (errors * float(GROW)).float(),
        excesses.float(),
    )
