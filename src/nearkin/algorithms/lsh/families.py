"""Locality-sensitive hash functions: the nearer two rows are, the likelier they hash alike.

Random draws come from NumPy's frozen legacy generator, so a seed means the same in any release.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats32
from nearkin.algorithms.lsh.sparse_hashes import min_hashes, project_sparse
from nearkin.algorithms.quantization.scaler import make_scaler
from nearkin.algorithms.rows import as_float64
from nearkin.algorithms.sparse_rows import CSRRows
from nearkin.metrics.base import Metric
from nearkin.metrics.binary import Hamming, Jaccard
from nearkin.metrics.cosine import Cosine
from nearkin.metrics.norms import p_norm
from nearkin.simd.products import TILE_ROWS, Multiplier
from nearkin.storage.objects import stored

Int32s = NDArray[np.int32]

FAMILY_NAMES = ("hyperplanes", "gaussian", "cauchy", "bit_sampling", "min_hash")

_MAX_SLOT = 2.0**30


class HashValues(NamedTuple):
    """Each row's value under each hash, the value that it came nearest to having, and how near."""

    values: Int32s
    alternatives: Int32s
    margins: Floats32


def family_name(metric: Metric) -> str:
    """Name the family that suits a metric."""
    if isinstance(metric, Hamming | Jaccard):
        return "bit_sampling" if isinstance(metric, Hamming) else "min_hash"
    return "hyperplanes" if metric.on_unit_rows else "cauchy" if metric.p == 1 else "gaussian"


@stored
@dataclass(frozen=True, eq=False)
class HashFamily:
    """Independent hashes of one family.

    Under ``hyperplanes``, two rows collide with probability 1 - angle / pi, as seen from `centre`.
    ``gaussian`` and ``cauchy`` are p-stable projections, cut into slots of `width` (Datar et al.,
    2004). ``bit_sampling`` collides with 1 - Hamming distance, and ``min_hash`` with 1 - Jaccard's.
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
        return self._random(0).randint(0, 2**32, self.n_hashes, np.uint32)

    @cached_property
    def _projection(self) -> Multiplier:
        random, shape = self._random(1), (self.n_hashes, self.n_columns)
        directions = (
            random.standard_cauchy(shape)
            if self.name == "cauchy"
            else random.standard_normal(shape)
        )
        return Multiplier(directions.T, len(self._scaler.center), self.n_hashes)

    @cached_property
    def _scaler(self) -> Any:
        metric = Cosine() if self.name == "hyperplanes" else p_norm(2)
        return make_scaler(
            np.zeros(self.n_columns) if self.center is None else self.center, 1 / self.width, metric
        )

    def _projected(self, rows: Any) -> Floats32:
        if sparse.issparse(rows):
            return project_sparse(
                CSRRows.of(rows), self._salts, self.name == "cauchy", 1 / self.width
            )
        scaled, _ = self._scaler.transform(as_float64(rows), TILE_ROWS)
        return self._projection.apply(scaled)[: len(rows), : self.n_hashes]

    def digits(self, rows: Any) -> HashValues:
        """Hash a block of checked rows."""
        if self.name == "min_hash":
            return HashValues(*min_hashes(CSRRows.of(sparse.csr_array(rows)), self._salts))
        if self.name == "bit_sampling":
            cells = rows.take(self._salts % self.n_columns, axis=1).astype(np.float64) + 0.0
            values, alternatives = (
                (index.view(np.int64) * 0x2545F4914F6CDD1D >> 32).astype(np.int32)
                for index in (cells, 1 - cells)
            )
            return HashValues(values, alternatives, np.zeros(cells.shape, np.float32))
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
