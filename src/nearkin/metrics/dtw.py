"""Dynamic time warping (DTW; Sakoe and Chiba, 1978), on series of any lengths.

Cell (i, j) pairs step i of a row with step j of the query. Its *cost* is their squared difference,
plus the least cost among cells (i - 1, j), (i, j - 1) and (i - 1, j - 1). The distance is the root
of the last cell's cost. A minimum rounds nothing, so the order of the cells changes no bit.
"""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import CheckedRows, Floats, RowsLike
from nearkin.metrics.base import FLOAT64, MAX_FLOAT, MIN_SAFE_TOTAL, Metric, Queries, sum_error
from nearkin.metrics.padded_series import as_rectangle, check_padding, without_padding
from nearkin.metrics.space import Space
from nearkin.simd.across import row_bits
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import Lanes, filled, maximum, minimum, where
from nearkin.simd.loads import aligned_zeros, load, round_up, store

# The rows that are warped at once. Each cell waits for the one before it, so several registers are
# needed to keep the CPU busy.
WARP_LANES = 16
UNLIMITED = 1 << 40  # In steps.

_PRUNING_INTERVAL = 4  # Pruning at every step loses more to mispredicted branches than it saves.
# A total below `MIN_SAFE_TOTAL` is computed again from differences that are this much larger.
_RESCALE = 2.0**600
_RESCALED_LIMIT = 2 * MIN_SAFE_TOTAL * _RESCALE * _RESCALE
_FROM_BOTH, _FROM_ROW, _FROM_QUERY = range(3)


class Window(NamedTuple):
    """The radius of a Sakoe-Chiba band: a number of steps, plus a share of the longer series."""

    n_steps: int
    share: float


class WarpLanes(NamedTuple):
    """Rows that are warped to one query together. The last axis of each array is the lanes."""

    values: Floats  # For each step of the rows; anything past a row's end.
    remaining: Floats  # For each step, a lower bound on what the later steps add to the cost.
    costs: Floats  # For each step of the query.
    lengths: Floats
    lows: Floats
    highs: Floats
    totals: Floats
    distances: Floats

    @classmethod
    def empty(cls, row_width: int, query_width: int) -> "WarpLanes":
        """Allocate for series of up to these lengths."""
        values, remaining = aligned_zeros((2, round_up(row_width, 8), WARP_LANES), np.float64)
        costs = aligned_zeros((query_width, WARP_LANES), np.float64)
        return cls(values, remaining, costs, *np.zeros((5, WARP_LANES)))


@inlined
def band(window: Window, row_length: int, query_length: int) -> tuple[int, int]:
    """Give the least and the largest j - i of a pair's cells.

    The band is widened by the difference of the lengths, so that it holds the last cell.
    """
    longer = maximum(row_length, query_length)
    radius = window.n_steps + int(window.share * longer + 1e-9)  # 0.29 * 100 is just below 29.
    if radius >= longer:
        return -UNLIMITED, UNLIMITED
    return query_length - longer - radius, longer - row_length + radius


@inlined
def cost_limit(distance: float, n_steps: int) -> float:
    """Bound the cost of a pair within `distance`, whose lengths add up to at most `n_steps`.

    The margin covers the rounding of that cost and of any lower bound that sums the same terms.
    """
    margin = 1.0 + sum_error(n_steps, FLOAT64)
    return minimum(maximum(distance * distance, MIN_SAFE_TOTAL) * margin, MAX_FLOAT)


@inlined
def _terms(gaps: Lanes, offset: int, lanes: WarpLanes, scale: float, needs_no_mask: bool) -> Lanes:
    """Square the differences of a cell whose j - i is `offset`. Outside a band, give infinity."""
    if needs_no_mask:
        return gaps * gaps
    is_inside = (load(lanes.lows, 0, WARP_LANES) <= offset) & (
        load(lanes.highs, 0, WARP_LANES) >= offset
    )
    return where(is_inside, (gaps * scale) * (gaps * scale), np.inf)


@inlined
def _is_pruned(costs: Lanes, limits: Lanes) -> bool:
    return row_bits(costs <= limits)[0] == 0


@kernel
def _fill_totals(lanes: WarpLanes, query: Floats, limit: float, scale: float) -> None:
    """Find each lane's total cost if that is within `limit`, and otherwise one that is no less.

    Cells through which no lane can stay within the limit are left out from both ends, as in
    PrunedDTW (Silva and Batista, 2016). Once none is left, the pairs are abandoned.
    """
    costs = lanes.costs
    longest, low, high = 0, 0, 0
    needs_no_mask = scale == 1.0  # If all lanes have one band too, no cell needs a mask.
    for lane in range(WARP_LANES):
        longest = maximum(longest, int(lanes.lengths[lane]))
        low, high = minimum(low, int(lanes.lows[lane])), maximum(high, int(lanes.highs[lane]))
        needs_no_mask &= (lanes.lows[lane] == lanes.lows[0]) & (lanes.highs[lane] == lanes.highs[0])
    infinite = filled(np.inf, 1, WARP_LANES)
    store(lanes.totals, 0, infinite)
    diagonal = filled(0.0, 1, WARP_LANES)
    start = stop = 0  # The cells of the last step that `costs` holds.
    for i in range(longest):
        values = load(lanes.values, i * WARP_LANES, WARP_LANES)
        limits = limit - load(lanes.remaining, i * WARP_LANES, WARP_LANES)
        if start < i + low:
            diagonal = load(costs, start * WARP_LANES, WARP_LANES)
            start += 1
        cost = infinite
        for j in range(start, stop):
            above = load(costs, j * WARP_LANES, WARP_LANES)
            terms = _terms(values - query[np.uint64(j)], j - i, lanes, scale, needs_no_mask)
            cost = terms + minimum(minimum(diagonal, above), cost)
            store(costs, j * WARP_LANES, cost)
            diagonal = above
        end = minimum(i + high + 1, query.shape[0])
        while stop < end:  # These have no cell above them.
            terms = _terms(values - query[np.uint64(stop)], stop - i, lanes, scale, needs_no_mask)
            cost = terms + minimum(diagonal, cost)
            store(costs, stop * WARP_LANES, cost)
            diagonal = infinite
            stop += 1
            if stop < end and _is_pruned(cost, limits):
                break
        diagonal = infinite
        if stop == query.shape[0]:
            is_last = load(lanes.lengths, 0, WARP_LANES) == i + 1
            store(lanes.totals, 0, where(is_last, cost, load(lanes.totals, 0, WARP_LANES)))
        if i % _PRUNING_INTERVAL == 0:
            while _is_pruned(load(costs, start * WARP_LANES, WARP_LANES), limits):
                start += 1
                if start == stop:
                    return
            while _is_pruned(load(costs, (stop - 1) * WARP_LANES, WARP_LANES), limits):
                stop -= 1


@inlined
def warp(window: Window, lanes: WarpLanes, query: Floats, limit: float) -> None:
    """Fill `lanes.distances`, given its values, lengths and remaining bounds.

    A distance whose `cost_limit` is at most `limit` is exact. Any other may be too large.
    """
    for lane in range(WARP_LANES):
        lanes.lows[lane], lanes.highs[lane] = band(window, int(lanes.lengths[lane]), len(query))
    _fill_totals(lanes, query, limit, 1.0)
    is_tiny = row_bits(load(lanes.totals, 0, WARP_LANES) < MIN_SAFE_TOTAL)[0]
    for lane in range(WARP_LANES):
        lanes.distances[lane] = np.sqrt(lanes.totals[lane])
    if is_tiny:
        _fill_totals(lanes, query, _RESCALED_LIMIT, _RESCALE)
        for lane in range(WARP_LANES):
            if is_tiny >> lane & 1:
                lanes.distances[lane] = np.sqrt(lanes.totals[lane]) / _RESCALE


@kernel
def _band_width(window: Window, row_length: int, query_length: int) -> int:
    low, high = band(window, row_length, query_length)
    return minimum(high - low + 1, query_length)


@kernel
def _trace_path(
    window: Window,
    row: Floats,
    query: Floats,
    scale: float,
    costs: Floats,
    moves: NDArray[np.int8],
    path: NDArray[np.int64],
) -> tuple[int, float]:
    """Write a cheapest path from its end backwards; give its number of cells and its cost."""
    low, high = band(window, len(row), len(query))
    for i in range(len(row)):
        start = maximum(i + low, 0)
        diagonal = costs[start - 1] if start else (np.inf if i else 0.0)
        cost = np.inf
        for j in range(start, minimum(i + high + 1, len(query))):
            least = minimum(minimum(diagonal, costs[j]), cost)
            move = _FROM_ROW if least == costs[j] else _FROM_QUERY
            moves[i, j - start] = _FROM_BOTH if least == diagonal else move
            gap = (row[i] - query[j]) * scale
            cost = gap * gap + least
            diagonal, costs[j] = costs[j], cost
    i, j, count = len(row) - 1, len(query) - 1, 0
    while i >= 0:
        path[count, 0], path[count, 1] = j, i
        move = moves[i, j - maximum(i + low, 0)]
        i, j, count = i - (move != _FROM_QUERY), j - (move != _FROM_ROW), count + 1
    return count, costs[-1]


def warping_path(window: Window, query: Floats, row: Floats) -> NDArray[np.int64]:
    """Give the (query step, row step) pairs that the distance of two unpadded series sums.

    Among equally cheap paths, it prefers to advance both series at once.
    """
    moves = np.empty((len(row), _band_width(window, len(row), len(query))), np.int8)
    path = np.empty((len(row) + len(query), 2), np.int64)
    for scale in 1.0, _RESCALE:
        costs = np.full(len(query), np.inf)
        count, total = _trace_path(window, row, query, scale, costs, moves, path)
        if total >= MIN_SAFE_TOTAL:
            break
    return path[:count][::-1]


def _checked_window(window: object) -> int | float:
    if isinstance(window, Integral):
        if not isinstance(window, bool) and int(window) >= 0:
            return min(int(window), UNLIMITED)
    elif isinstance(window, Real) and 0 <= float(window) <= 1:
        return float(window)
    remedy = ""
    if isinstance(window, list | tuple | range | np.ndarray):
        remedy = " To try several, give a CV estimator a list of dicts as metric_params."
    raise ValueError(
        "metric_params['window'] must be a whole number of steps from 0 up, or a share of the "
        f"length from 0.0 to 1.0; got {window!r}.{remedy}"
    )


class DTWSpace(Space):
    """Time series under DTW. Its kernels need scratch space, so no `Metric` measures them."""

    parameter_names = ("window",)
    allows_nan = True
    is_series = True
    keeps_compact_rows = False
    max_value = 1e150

    def __init__(self, name: Any, parameters: Mapping[str, Any], metric: Metric) -> None:
        super().__init__(name, parameters, metric)
        size = _checked_window(self.parameters.get("window", 1.0))
        if self.parameters:
            self.parameters["window"] = size
        self.window = Window(size, 0.0) if isinstance(size, int) else Window(0, size)

    def as_rectangle(self, data: RowsLike, name: str) -> Any:
        return as_rectangle(data, name)

    def check(self, rows: CheckedRows, name: str) -> None:
        check_padding(rows, name)

    def contributions(self, query: Queries, rows: Queries) -> Queries:
        """Charge each step of the query with the squared differences of the steps matched to it."""
        values = without_padding(query[0])
        parts = np.zeros(rows.shape)
        for part, row in zip(parts, rows, strict=True):
            query_steps, row_steps = warping_path(self.window, values, without_padding(row)).T
            gaps = np.abs(values[query_steps] - row[row_steps])
            part[: len(values)] = np.bincount(query_steps, (gaps / (gaps.max() or 1)) ** 2)
        return parts
