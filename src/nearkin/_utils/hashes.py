"""Row hashes. Samples are drawn by hash, so that they do not depend on row order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows

# Part of the model file format: models store hashes made with this multiplier and these functions.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_VALUES = 1 << 16


def mix_bits(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix the bits of each 64-bit word, by two rounds of xorshift and multiply."""
    for _ in range(2):
        words = (words ^ words >> np.uint64(31)) * _MULTIPLIER
    return words


def content_hashes(rows: CheckedRows, seed: int = 0) -> NDArray[np.uint64]:
    """Hash dense or canonical sparse rows of any real dtype."""
    # Part of the model file format: every step below decides the stored hashes.

    def terms(values: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.uint64]:
        salts = mix_bits(columns.astype(np.uint64) + np.uint64((seed << 32) % 2**63 + 1))
        return mix_bits(values.astype(np.float64).view(np.uint64) + salts)

    if not isinstance(rows, np.ndarray):
        totals = np.cumsum(terms(rows.data, rows.indices))
        return np.diff(np.concatenate([np.zeros(1, np.uint64), totals])[rows.indptr])
    hashes = np.empty(len(rows), np.uint64)
    columns = np.arange(rows.shape[1])
    size = max(1, _BLOCK_VALUES // max(len(columns), 1))
    for first in range(0, len(rows), size):
        hashes[first : first + size] = terms(rows[first : first + size], columns).sum(axis=1)
    return hashes
