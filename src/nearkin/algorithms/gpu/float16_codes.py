"""Rows as float16 points, with a bound on all that this and a tensor core lose.

As in `va_file`, a row's *code* is a point within its error of the row, so by the triangle
inequality the codes' distance bounds the rows'. A product of two halves is exact in float32, but
tensor cores may truncate as they add. Each addition is therefore allowed 2^-21 of the sum of
magnitudes, four times what a truncating float32 adder loses; that sum is at most (|q|² + |x|²) / 2.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from nearkin.algorithms.gpu.filter_kernel import TILE_COLUMNS
from nearkin.algorithms.quantization.codes import GROW, MARGIN
from nearkin.algorithms.quantization.scaler import CLAMP, Frame
from nearkin.metrics.base import Rows
from nearkin.simd.loads import round_up

_MIN_ROW, _MIN_NORMAL_HALF, _MAX_EXPONENT = 2.0**-40, 2.0**-14, 10


def square_margin(width: int) -> float:
    """Bound the error of a computed squared distance, relative to |q|² + |x|²."""
    return width * 2.0**-21 + MARGIN


class Halves(NamedTuple):
    """A row's code is its halves times its step, which is a power of two."""

    halves: Any
    steps: Any
    squares: Any  # The code's squared length, less its share of the margin.
    errors: Any
    excesses: Any  # Infinite where a distance may be understated.

    def part(self, rows: slice) -> "Halves":
        """View some rows."""
        return Halves(*(tensor[rows] for tensor in self))

    def to(self, device: Any) -> "Halves":
        """Move to a device, if not there already."""
        return Halves(*(tensor.to(device) for tensor in self))


def encode(rows: Rows, frame: Frame, device: Any) -> Halves:
    """Round rows to float16 on a device."""
    placed, largest = frame.place(rows)
    width = round_up(placed.shape[1], TILE_COLUMNS)
    points = torch.nn.functional.pad(
        torch.from_numpy(placed).to(device), (0, width - placed.shape[1])
    )
    powers = np.ldexp(1.0, np.frexp(np.maximum(largest, _MIN_ROW))[1] - _MAX_EXPONENT)
    steps = torch.from_numpy(powers).to(device)[:, None]
    scaled = points / steps.float()
    halves = torch.where(scaled.abs() < _MIN_NORMAL_HALF, 0, scaled).half()
    codes = halves.double() * steps
    lengths, losses = (
        torch.linalg.vector_norm(codes, dim=1),
        torch.linalg.vector_norm(points - codes, dim=1),
    )
    # The margin on the length covers the rounding of the row, and of its distances.
    errors = losses + MARGIN * (lengths + losses) + frame.length_noise(rows.shape[1]) + _MIN_ROW
    excesses = torch.from_numpy(np.where(largest < CLAMP, 0, np.inf)).to(device)
    squares = lengths**2 * (1 - square_margin(width))
    return Halves(
        halves,
        steps[:, 0].float(),
        squares.float(),
        (errors * float(GROW)).float(),
        excesses.float(),
    )
