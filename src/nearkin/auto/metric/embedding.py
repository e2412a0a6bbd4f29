"""A *view* turns features into the coordinates that one neighbour model searches."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import blocks
from nearkin.auto.metric.basis import PiecewiseLinearBasis, heights_at
from nearkin.auto.metric.optimize import MetricWeights
from nearkin.auto.metric.supervised import SupervisedFeatures, trend_parts
from nearkin.storage.objects import stored
from nearkin.tables.schema import Features

# So many of a category's commonest levels are told apart as such, the rest by their effects only.
DISTINCT_LEVELS = 24

_BLOCK_VALUES = 1 << 20


def level_codes(features: Features) -> Floats32:
    """Give the codes that a distance compares, as (category, row)."""
    return np.ascontiguousarray(np.minimum(features.codes, DISTINCT_LEVELS).T, np.float32)


@stored
class LearnedEmbedding(NamedTuple):
    """Stretched numbers, weighted categories and guides, learned for the norm of exponent `p`."""

    metric: str
    p: int
    scaling: str
    ramps: PiecewiseLinearBasis
    guides: SupervisedFeatures
    scales: MetricWeights

    @property
    def has_trend(self) -> bool:
        """Whether the trend is among the coordinates."""
        return bool(self.scales.guides[-1])

    def _levels(self, features: Features, category: int) -> Floats32:
        codes, n_levels = features.codes[:, category, None], features.n_levels[category]
        apart = self.scales.mismatches[category]
        if n_levels <= 2:
            return (np.where(codes < 0, 0, codes - 0.5) * apart).astype(np.float32)
        is_level = codes == np.arange(min(n_levels, DISTINCT_LEVELS))
        return is_level * np.float32(apart / 2 ** (1 / self.p))

    def pieces(self, features: Features) -> list[tuple[str | None, Floats32]]:
        """Give the coordinates in runs, each with its column, or None for the trend."""
        rises, weights = self.ramps.rises(features.numbers), self.scales.guides.astype(np.float32)
        numbers = heights_at(rises, self.scales.heights)[:, :, None]
        pieces: list[tuple[str | None, Floats32]] = list(
            zip(features.sources[0], numbers, strict=True)
        )
        for category, effects in enumerate(self.guides.of_categories(features.codes)):
            both = [self._levels(features, category), effects * weights[category]]
            pieces.append((features.sources[1][category], np.hstack(both)))
        if self.has_trend:
            parts = trend_parts(features, self.ramps, rises)
            pieces.append((None, self.guides.trend(parts) * weights[-1]))
        return pieces

    def coordinates(self, features: Features) -> Floats32:
        """Give the rows to search."""
        size = max(256, _BLOCK_VALUES // (1 + self.ramps.starts.size))
        parts = (features.take(block) for block in blocks(features.n_rows, size))
        return np.concatenate([np.hstack([run for _, run in self.pieces(part)]) for part in parts])

    def trend_terms(self, features: Features) -> dict[str, Any]:
        """Give what each column adds to the trend, as (row, target)."""
        parts = trend_parts(features, self.ramps, self.ramps.rises(features.numbers))
        n_numbers = len(features.sources[0])
        widths = [[parts[0].shape[1] // max(n_numbers, 1)] * n_numbers, features.n_levels]
        widths += [[part.shape[1]] for part in parts[2:]]
        owners = [*features.sources[:2], *([name] for name in features.sources[2])]
        terms: dict[str, Any] = defaultdict(float)
        for part, slopes, names, sizes in zip(
            parts, self.guides.slopes, owners, widths, strict=True
        ):
            for name, size, stop in zip(names, sizes, np.cumsum(sizes), strict=True):
                terms[name] += part[:, stop - size : stop] @ slopes[stop - size : stop]
        return terms

    def column_spreads(self, features: Features) -> dict[str, float]:
        """Give how much each column adds to the distances among some rows."""

        def spread(run: Any) -> float:
            return float((np.abs(run - run.mean(axis=0)) ** self.p).sum(axis=1).mean())

        spreads: dict[str, float] = defaultdict(float)
        for name, run in self.pieces(features):
            parts = (
                {name: 1.0}
                if name is not None
                else {column: spread(term) for column, term in self.trend_terms(features).items()}
            )
            whole = spread(run) / (sum(parts.values()) or 1.0)
            for column, part in parts.items():
                spreads[column] += whole * part
        return spreads


@stored
class IdentityEmbedding(NamedTuple):
    """One block of vectors, or all the numbers, just as they are."""

    metric: str
    block: int | None
    scaling: str = "none"
    has_trend: bool = False

    def coordinates(self, features: Features) -> Any:
        """Give the rows to search."""
        return features.numbers if self.block is None else features.vectors[self.block]

    def column_spreads(self, features: Features) -> dict[str, float]:
        """Give how much each column adds to the distances among some rows."""
        if self.block is not None:
            return {features.sources[2][self.block]: 1.0}
        largest = np.abs(features.numbers).max() or 1.0
        return dict(zip(features.sources[0], (features.numbers / largest).var(axis=0), strict=True))


Embedding = LearnedEmbedding | IdentityEmbedding
