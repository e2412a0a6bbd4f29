"""Hashes of sparse rows, whose random numbers are computed from each column and never stored."""

import math

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum

Salts = NDArray[np.uint32]

# Part of the model file format: these constants, and those in `_scramble`, define the hashes
# of a stored `HashFamily`.
_NO_HASH = 2**31 - 1
# The sum of four random bytes is near enough to a Gaussian, with this mean and deviation.
_BYTES_MEAN = 510
_BYTES_DEVIATION = math.sqrt((256**2 - 1) / 3)
_MAX_TERM = 2.0**60


@inlined
def _scramble(word: np.uint32) -> np.uint32:
    """Mix bits as MurmurHash3's finaliser does."""
    word = np.uint32((word ^ word >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    word = np.uint32((word ^ word >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(word ^ word >> np.uint32(16))


@kernel
def _project(
    rows: CSRRows, salts: Salts, is_cauchy: bool, scale: float, projected: Floats32
) -> None:
    for row in range(projected.shape[0]):
        for at in range(rows.starts[row], rows.starts[row + 1]):
            column = _scramble(np.uint32(rows.columns[at]))
            value = np.float32(minimum(maximum(rows.values[at] * scale, -_MAX_TERM), _MAX_TERM))
            if is_cauchy:
                for index in range(salts.shape[0]):
                    fraction = (_scramble(np.uint32(column + salts[index])) + 0.5) * 2.0**-32
                    projected[row, index] += value * np.float32(math.tan(math.pi * fraction))
                continue
            value /= np.float32(_BYTES_DEVIATION)
            for index in range(salts.shape[0]):
                word = np.int32(_scramble(np.uint32(column + salts[index])))
                total = (word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24 & 255)
                projected[row, index] += value * np.float32(np.int32(total - _BYTES_MEAN))


def project_sparse(rows: CSRRows, salts: Salts, is_cauchy: bool, scale: float) -> Floats32:
    """Project rows on a Gaussian or Cauchy direction for each salt."""
    projected = np.zeros((len(rows.starts) - 1, len(salts)), np.float32)
    _project(rows, salts, is_cauchy, scale, projected)
    return projected


@kernel
def _two_smallest(
    rows: CSRRows, salts: Salts, firsts: NDArray[np.int32], seconds: NDArray[np.int32]
) -> None:
    for row in range(firsts.shape[0]):
        for at in range(rows.starts[row], rows.starts[row + 1]):
            column = _scramble(np.uint32(rows.columns[at]))
            for index in range(salts.shape[0]):
                rank = np.int32(_scramble(np.uint32(column + salts[index])) >> np.uint32(1))
                seconds[row, index] = minimum(
                    seconds[row, index], maximum(firsts[row, index], rank)
                )
                firsts[row, index] = minimum(firsts[row, index], rank)


def min_hashes(
    rows: CSRRows, salts: Salts
) -> tuple[NDArray[np.int32], NDArray[np.int32], Floats32]:
    """Give each row's MinHash values, the second smallest hashes, and the gaps between them."""
    firsts, seconds = np.full((2, len(rows.starts) - 1, len(salts)), _NO_HASH, np.int32)
    _two_smallest(rows, salts, firsts, seconds)
    return firsts, seconds, (seconds - firsts).astype(np.float32)
