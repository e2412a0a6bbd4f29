"""Lower bounds on the cost of dynamic time warping.

A warping path holds the first cell, the last cell, and a cell for each step of the row. Each term
here is at most the term of one of those cells, even as rounded.
"""

import numpy as np

from nearkin._utils.arrays import Floats
from nearkin.metrics.base import Rows
from nearkin.metrics.dtw import WARP_LANES, WarpLanes
from nearkin.simd.across import lane_sum
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.lanes import Lanes, convert, filled, maximum, minimum, where
from nearkin.simd.loads import aligned_zeros, cell, load, load_part, round_up, store

_LANES = 8
_CHECKED_STEPS = 32  # LB_Keogh is compared with the limit after so many.
_UPPER, _LOWER = range(2)


def empty_envelopes(n_queries: int, row_width: int) -> Floats:
    """Allocate each query's upper and lower envelope. Past a row's end, they are infinite."""
    envelopes = aligned_zeros((n_queries, 2, round_up(row_width, _LANES)), np.float64)
    envelopes[:, _UPPER, row_width:], envelopes[:, _LOWER, row_width:] = np.inf, -np.inf
    return envelopes


def envelope_buffer(row_width: int, query_width: int) -> Floats:
    """Allocate the scratch buffer of `fill_envelope`."""
    return np.zeros(2 * row_width + query_width + _LANES)


@kernel
def fill_envelope(
    query: Floats, low: int, high: int, row_width: int, scratch: Floats, envelope: Floats
) -> None:
    """For each step i of a row, find the query's extremes from step i + low to step i + high."""
    low, high = maximum(low, 1 - row_width), minimum(high, len(query) - 1)
    span = high - low + 1
    for side in range(2):
        sign = 1.0 if side == _UPPER else -1.0
        for at in range(row_width + span - 1):
            step = minimum(maximum(at + low, 0), len(query) - 1)
            scratch[np.uint64(at)] = sign * query[np.uint64(step)]
        covered = 1
        while covered < span:  # Each pass doubles the steps that a maximum covers.
            shift = minimum(covered, span - covered)
            covered += shift
            for at in range(0, row_width + span - covered, _LANES):
                store(
                    scratch,
                    at,
                    maximum(load(scratch, at, _LANES), load(scratch, at + shift, _LANES)),
                )
        for at in range(np.uint64(row_width)):
            envelope[side, at] = sign * scratch[at]
        envelope[side, 0] = query[0]  # The first steps are always matched.


@inlined
def _squared_excess(values: Lanes, upper: Lanes, lower: Lanes) -> Lanes:
    """Square how far values lie outside an envelope. Padding gives 0."""
    excess = maximum(values - upper, lower - values)
    excess = where(excess > 0.0, excess, 0.0)
    return excess * excess


@inlined
def lb_kim(rows: Rows, row: int, length: int, query: Floats) -> float:
    """Give the terms of the first and the last cell: LB_Kim, without the series' extremes."""
    first = cell(rows, row, 0) - query[0]
    last = cell(rows, row, length - 1) - query[-1]
    return first * first + (last * last if length + len(query) > 2 else 0.0)


@inlined
def lb_keogh(rows: Rows, row: int, length: int, envelope: Floats, limit: float) -> float:
    """Give LB_Keogh of a row against the query's envelope, or a part of it that exceeds `limit`."""
    totals = filled(0.0, 1, _LANES)
    for step in range(0, length, _LANES):
        if step and step % _CHECKED_STEPS == 0 and lane_sum(totals) > limit:
            break
        values = convert(load_part(rows, row, step, _LANES), np.float64)
        upper = load(envelope, step, _LANES)
        lower = load(envelope, envelope.shape[1] + step, _LANES)
        totals = totals + _squared_excess(values, upper, lower)
    return lane_sum(totals)


@inlined
def fill_remaining(lanes: WarpLanes, longest: int, query: Floats, envelope: Floats) -> None:
    """For each step, bound what the later steps add to the cost, by LB_Keogh and LB_Kim.

    This lets the warping abandon a pair sooner, as in the UCR Suite.
    """
    lengths = load(lanes.lengths, 0, WARP_LANES)
    remaining = filled(0.0, 1, WARP_LANES)
    for step in range(longest - 1, -1, -1):
        store(lanes.remaining, step * WARP_LANES, remaining)
        values = load(lanes.values, step * WARP_LANES, WARP_LANES)
        terms = _squared_excess(values, envelope[_UPPER, step], envelope[_LOWER, step])
        gaps = values - query[-1]
        remaining = remaining + where(lengths == step + 1, gaps * gaps, terms)
