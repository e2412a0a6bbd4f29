"""Locality-sensitive hash families: the nearer two rows are, the more often they collide.

Random draws come from NumPy's frozen legacy generator, so a seed means the same in any release.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats, Floats32, widened
from nearkin.algorithms.base import as_float64
from nearkin.algorithms.lsh.sparse_hashes import min_hashes, project_sparse
from nearkin.algorithms.quantization.scaler import Float32Scaler, make_scaler
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Hamming, Jaccard
from nearkin.metrics.cosine import Cosine
from nearkin.metrics.norms import p_norm
from nearkin.simd.products import TILE_ROWS, PackedMatrix
from nearkin.storage.objects import stored

Int32s = NDArray[np.int32]

# Part of the model file format: a file holds a family's name and seed, and keys made with it.
# So these constants are frozen, as are what is drawn from each stream and how a row is hashed.
FAMILY_NAMES = ("hyperplanes", "gaussian", "cauchy", "bit_sampling", "min_hash")
_SALT_STREAM = 0
_DIRECTION_STREAM = 1
_MAX_SLOT = 2.0**30
_VALUE_MULTIPLIER = 0x2545F4914F6CDD1D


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

    def _projected(self, rows: Any) -> Floats32:
        if sparse.issparse(rows):
            return project_sparse(
                CSRRows.of(rows), self._salts, self.name == "cauchy", 1 / self.width
            )
        scaled = self._scaler.transform(as_float64(rows), TILE_ROWS)
        return self._projection.apply(scaled)[: len(rows), : self.n_hashes]

    def hash_rows(self, rows: Any) -> HashValues:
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
