"""Locality-sensitive hash families, and fitting one to the rows.

The nearer two rows are, the more often they collide. Random draws come from NumPy's frozen legacy
generator, so a seed means the same in any release. For sparse rows, the random numbers are computed
from each column's number, and never stored.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.arrays import CheckedRows, Floats, Floats32, Int32s, widened
from nearkin._utils.threads import cached_property
from nearkin.algorithms.base import as_float64
from nearkin.algorithms.quantization.scaler import Float32Scaler, fit_scaler, make_scaler
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Hamming, Jaccard
from nearkin.metrics.cosine import Cosine
from nearkin.metrics.norms import p_norm
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import maximum, minimum
from nearkin.simd.products import TILE_ROWS, PackedMatrix
from nearkin.storage.objects import stored

# Part of the model file format: a file holds a family's name and seed, and keys made with it.
# So these constants are frozen, as are what is drawn from each stream and how a row is hashed.
FAMILY_NAMES = ("hyperplanes", "gaussian", "cauchy", "bit_sampling", "min_hash")
_SALT_STREAM = 0
_DIRECTION_STREAM = 1
_MAX_SLOT = 2.0**30
_VALUE_MULTIPLIER = 0x2545F4914F6CDD1D

Salts = NDArray[np.uint32]

# Part of the model file format: these constants, and those in `_scramble`, define the hashes
# of a stored `HashFamily`.
_NO_HASH = 2**31 - 1
# The sum of four random bytes is near enough to a Gaussian, with this mean and deviation.
_BYTES_MEAN = 510
_BYTES_DEVIATION = math.sqrt((256**2 - 1) / 3)
_MAX_TERM = 2.0**60

# Part of the model file format: a loaded LSH index fits its family again with the constants
# below, and keeps its stored calibration.
MAX_HASHES = 32
SAMPLE_ROWS = 2048

_TRIAL_TABLES = 16
_TRIAL_QUERIES = 16
_HARD_QUANTILE = 0.1
_MIN_COLLISIONS = 0.5

# A slot is this many times as wide as the distance from a sampled row to the nearest other.
_WIDTHS = {"gaussian": 3.0, "cauchy": 6.0}

# Part of the model file format: the LSH estimators store the keys that `prefix_keys` makes.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class HashValues(NamedTuple):
    """Each row's value under each hash, with what multi-probe LSH needs to perturb it."""

    values: Int32s
    alternatives: Int32s  # The value that the row came nearest to having instead,
    margins: Floats32  # and how near.


def family_name(metric: Metric) -> str:
    """Name the family that suits a metric."""
    if isinstance(metric, Hamming):
        return "bit_sampling"
    if isinstance(metric, Jaccard):
        return "min_hash"
    if metric.on_unit_rows:
        return "hyperplanes"
    return "cauchy" if metric.p == 1 else "gaussian"


def _hash_floats(values: Floats) -> Int32s:
    return (values.view(np.int64) * _VALUE_MULTIPLIER >> 32).astype(np.int32)


@stored
@dataclass(frozen=True, eq=False)
class HashFamily:
    """Independent hashes of one family.

    Under ``hyperplanes`` (SimHash), two rows collide with probability 1 - angle / pi, as seen from
    `center`. ``gaussian`` and ``cauchy`` are p-stable projections, cut into slots of `width` (Datar
    et al., 2004). ``bit_sampling`` collides with probability 1 - Hamming distance, and ``min_hash``
    (MinHash) with 1 - Jaccard distance.
    """

    name: str
    n_hashes: int
    seed: int
    n_columns: int
    center: NDArray[np.float64] | None = None  # Of dense rows.
    width: float = 1.0

    def __post_init__(self) -> None:
        is_centered = self.center is None or np.shape(self.center) == (self.n_columns,)
        if not (
            self.name in FAMILY_NAMES
            and is_centered
            and 0 < self.n_hashes < 1 << 16
            and self.width > 0
        ):
            raise ValueError("The hash functions' parameters do not fit each other.")

    def _random(self, stream: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed % 2**32, stream])

    @cached_property
    def _salts(self) -> NDArray[np.uint32]:
        return self._random(_SALT_STREAM).randint(0, 2**32, self.n_hashes, np.uint32)

    @cached_property
    def _projection(self) -> PackedMatrix:
        random = self._random(_DIRECTION_STREAM)
        draw = random.standard_cauchy if self.name == "cauchy" else random.standard_normal
        directions = draw((self.n_hashes, self.n_columns))
        return PackedMatrix(directions.T, len(self._scaler.center), self.n_hashes)

    @cached_property
    def _scaler(self) -> Float32Scaler:
        metric = Cosine() if self.name == "hyperplanes" else p_norm(2)
        center = np.zeros(self.n_columns) if self.center is None else self.center
        return make_scaler(center, 1 / self.width, metric)

    def _projected(self, rows: CheckedRows) -> Floats32:
        if sparse.issparse(rows):
            return project_sparse(
                CSRRows.of(rows), self._salts, self.name == "cauchy", 1 / self.width
            )
        scaled = self._scaler.transform(as_float64(rows), TILE_ROWS)
        return self._projection.apply(scaled)[: len(rows), : self.n_hashes]

    def hash_rows(self, rows: CheckedRows) -> HashValues:
        """Hash a block of checked rows."""
        if self.name == "min_hash":
            return HashValues(*min_hashes(CSRRows.of(sparse.csr_array(widened(rows))), self._salts))
        if self.name == "bit_sampling":
            sampled = rows.take(self._salts % self.n_columns, axis=1).astype(np.float64)
            sampled = sampled + 0.0  # Turns -0.0 into 0.0.
            margins = np.zeros(sampled.shape, np.float32)
            return HashValues(_hash_floats(sampled), _hash_floats(1 - sampled), margins)
        projected = self._projected(rows)
        if self.name == "hyperplanes":
            values = (projected > 0).astype(np.int32)
            return HashValues(values, 1 - values, np.abs(projected))
        slots = np.clip(projected + (self._salts / 2**32).astype(np.float32), -_MAX_SLOT, _MAX_SLOT)
        floors = np.floor(slots)
        slots -= floors + np.float32(0.5)
        values = floors.astype(np.int32)
        return HashValues(
            values, values + (slots > 0) - (slots <= 0), np.float32(0.5) - np.abs(slots)
        )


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


def prefix_keys(values: Int32s, n_tables: int) -> NDArray[np.uint64]:
    """Give a key for each table's first 1, 2, ... hashes, as (row, table, length - 1)."""
    words = values.astype(np.uint64).reshape(len(values), n_tables, -1)
    keys = np.broadcast_to(
        np.arange(1, n_tables + 1, dtype=np.uint64) << np.uint64(40), words.shape[:2]
    )
    for position in range(words.shape[2]):
        keys = (keys + words[:, :, position]) * _MULTIPLIER
        keys = keys ^ keys >> np.uint64(29)
        words[:, :, position] = keys
    return words


def _nearest_distance(sample: CheckedRows, p: float) -> float:
    """Give the typical distance from a row to its nearest different one."""
    unit = float(abs(sample).max()) or 1.0
    nearest = []
    for query in range(min(_TRIAL_QUERIES, sample.shape[0])):
        gaps = abs(sample - sample[np.full(sample.shape[0], query)]).astype(np.float64) / unit
        distances = np.asarray((gaps**p).sum(axis=1)) ** (1 / p)
        positive = distances[distances > 0]
        if len(positive):
            nearest.append(float(positive.min()))
    return float(np.median(nearest)) * unit if nearest else 1.0


def _length_for_bucket_share(family: HashFamily, sample: CheckedRows, share: float) -> int:
    """Give the fewest hashes in a key that leave a typical bucket at most `share` of the rows."""
    keys = prefix_keys(family.hash_rows(sample).values, _TRIAL_TABLES)
    n_rows = sample.shape[0]
    for position in range(MAX_HASHES):
        _, buckets, sizes = np.unique(
            keys[:, :, position].ravel(), return_inverse=True, return_counts=True
        )
        if np.median(sizes[buckets].reshape(n_rows, -1).mean(axis=1) - 1) <= share * (n_rows - 1):
            return position + 1
    return MAX_HASHES


def _max_length_for_recall(family: HashFamily, neighbors: tuple[Any, Any], n_tables: int) -> int:
    """Give the most hashes in a key with which most rows still meet a neighbour in some table."""
    left = family.hash_rows(neighbors[0]).values
    right = family.hash_rows(neighbors[1]).values
    rate = float(np.clip(np.quantile((left == right).mean(axis=1), _HARD_QUANTILE), 0.01, 0.99))
    return max(1, int(math.log(_MIN_COLLISIONS / n_tables, rate)))


def fit_family(
    sample: CheckedRows,
    metric: Metric,
    seed: int,
    n_tables: int,
    length: int | None,
    share: float,
    neighbors: tuple[Any, Any] | None = None,
) -> HashFamily:
    """Make `length` hashes for each table, or as many as leave `share` of the rows in a bucket.

    Keys are shortened if they would separate too many of the pairs of rows in `neighbors`.
    """
    name = family_name(metric)
    is_sparse = sparse.issparse(sample)
    family = HashFamily(name, _TRIAL_TABLES * MAX_HASHES, seed, sample.shape[1])
    if name in ("hyperplanes", *_WIDTHS) and not is_sparse:
        family = replace(family, center=fit_scaler(sample, metric).center[: sample.shape[1]].copy())
    if name in _WIDTHS:
        family = replace(family, width=_WIDTHS[name] * _nearest_distance(sample, metric.p))
    elif name == "hyperplanes" and is_sparse:
        family = replace(family, width=float(abs(sample).max()) or 1.0)
    if length is None:
        max_length = (
            _max_length_for_recall(family, neighbors, n_tables) if neighbors else MAX_HASHES
        )
        length = min(_length_for_bucket_share(family, sample, share), max_length)
    return replace(family, n_hashes=n_tables * length)
