"""``max_distance="auto"``: the distance that parts matches from rows that are only alike.

It is the valley between the two in the histogram of distances, if there is one. Otherwise it comes
from a target-decoy estimate: a query's second nearest row is no match, so those distances show how
near a false match comes. Storey's (2002) estimator gives the share of queries without a match.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nearkin._utils.arrays import Floats
from nearkin.joining.assignment import solve
from nearkin.joining.search import Matches, Search

_GRID = np.arange(101) / 100  # The limits that are tried, on a scale from 0 to 1.

# The constants from here on were chosen on the benchmark suite `linkage`.
_LOWEST, _HIGHEST = 0.15, 0.6  # The limit is kept between these.
_SMOOTHING = 3.5  # In steps of the grid.
# A valley counts if its height is below a share of the lower peak's. That is the first share in a
# self-join, or if the valley lies before the limit that the decoys give. A valley beyond that limit
# would mean that the data holds duplicates, so it must be deeper.
_SHALLOW, _DEEP = 0.75, 0.4
_MIN_VALLEY_ERRORS = 2.0  # It is also this many standard errors below that peak.
# The nearest row of a query without a match is nearer than its decoy. This is allowed for by moving
# the decoys by so many median gaps, and by a power of their distribution function.
_DECOY_GAPS, _DECOY_POWER = 1.5, 0.8
# Few pairs say little, so a prior favours the usual limit, by so many pairs for each step.
_USUAL, _PRIOR_PAIRS = 0.36, 0.1
_WORTHLESS = 0.72  # A pair counts in full up to the usual limit, and less and less up to this one.
_UNASSIGNED = 0.9  # The cost of no match, in the assignment that the limit is found from.
_TYPICAL_RANK, _TYPICAL_SCALED = 8, 0.8  # A metric is scaled so that this rank lands here.


def _histogram(distances: Floats, weights: Floats | None = None) -> Floats:
    steps = np.searchsorted(_GRID, np.minimum(distances, 1))
    return np.bincount(steps, weights, len(_GRID)).astype(np.float64)


def _valley(found: Matches) -> tuple[float, float]:
    """Give the deepest valley's place, and its height as a share of the lower peak beside it."""
    counts = _histogram(found.distances, 1 / np.sqrt(found.ranks()))  # Tames big clusters.
    counts[:2] = np.minimum(counts[:2], counts[2:30].max() + 1)  # Copies are a peak of their own.
    density = gaussian_filter1d(counts, _SMOOTHING)
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    errors = np.sqrt((peaks + density) / (2 * np.sqrt(np.pi) * _SMOOTHING))
    is_valley = (density <= np.roll(density, 1)) & (density <= np.roll(density, -1))
    is_valley &= (peaks - density > _MIN_VALLEY_ERRORS * errors) & (_GRID >= _LOWEST)
    is_valley &= _GRID <= _WORTHLESS
    # Rows that share one value, such as a surname, can make a peak too, but a further one.
    is_valley &= np.cumsum(counts) < 2 * counts[_GRID <= _USUAL].sum()
    heights = np.where(is_valley, (density + 0.5) / (peaks + 0.5), 1)
    return min(float(_GRID[heights.argmin()]), _HIGHEST), float(heights.min())


def _by_decoys(distances: Floats, decoys: Floats, gap: float) -> float:
    """Give the limit up to which a pair is more likely true than false.

    `decoys` are the distances of the same queries' second nearest rows. `gap` is the median step
    from the second to the third nearest, as a share of the third's distance.
    """
    unmatched = 1.0  # The share of the pairs that are false.
    for _ in range(4):
        moved = decoys * (1 - _DECOY_GAPS * unmatched * gap)
        below = (np.cumsum(_histogram(moved)) / len(moved)) ** (1 - (1 - _DECOY_POWER) * unmatched)
        middle = max(int(np.searchsorted(below, 0.5)) - 1, 0)
        n_beyond = (distances > _GRID[middle]).sum()
        unmatched = min(1.0, (n_beyond + 1) / (len(moved) * (1 - below[middle]) + 1))
    density = gaussian_filter1d(_histogram(distances), _SMOOTHING)
    false = gaussian_filter1d(unmatched * len(distances) * np.diff(below, prepend=0), _SMOOTHING)
    # Matches thin out at greater distances, so any rise there is of false pairs.
    late = _GRID >= _USUAL
    rise = density[late] - np.minimum.accumulate(density[late])
    false[late] = np.maximum(false[late], unmatched * rise)
    worth = np.minimum((_WORTHLESS - _GRID) / (_WORTHLESS - _USUAL), 1)
    gains = density * worth - 2 * false + _PRIOR_PAIRS * np.sign(_USUAL - _GRID)
    return float(np.clip(_GRID[np.cumsum(gains).argmax()], _LOWEST, _HIGHEST))


def _scaled_limit(found: Matches, search: Search, is_one_to_one: bool) -> float:
    """Find the limit for distances from 0 to 1."""
    n_queries = search.n_queries
    if is_one_to_one:
        kept = solve(found, np.full(n_queries, _UNASSIGNED), 1, search.n_rows).matches
    else:
        kept = found.take(found.ranks() == 1)
    if not len(kept.rows):
        return _LOWEST
    decoys, thirds = (found.at_rank(rank, n_queries, 1.0)[kept.queries] for rank in (2, 3))
    gap = float(np.median((thirds - decoys) / np.maximum(thirds, 1e-9)))
    if is_one_to_one and 2 * search.n_rows < n_queries:  # Then it is the rows that choose.
        by_row = Matches.sorted(found.rows, found.queries, found.distances)
        decoys = np.minimum(decoys, by_row.at_rank(2, search.n_rows, 1.0)[kept.rows])
    limit = _by_decoys(kept.distances, decoys, gap)
    valley, height = _valley(found)
    max_height = _SHALLOW if valley < limit or search.is_self_join else _DEEP
    return valley if height < max_height else limit


def find_limit(search: Search, is_one_to_one: bool) -> float:
    """Give the distance up to which two rows are likely the same thing."""
    found = search.few_nearest
    if search.farthest == 1:
        return _scaled_limit(found, search, is_one_to_one)
    ranks = found.ranks()
    typical = found.distances[
        (ranks == min(_TYPICAL_RANK, ranks.max(initial=0))) & (found.distances > 0)
    ]
    if not len(typical):
        return 0.0
    scale = float(np.median(typical)) * (1 / _TYPICAL_SCALED - 1)
    scaled = found._replace(distances=found.distances / (found.distances + scale))
    limit = _scaled_limit(scaled, search, is_one_to_one)
    return float(f"{scale * limit / (1 - limit):.3g}")
