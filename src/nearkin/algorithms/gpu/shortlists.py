"""The rows that the GPU has not ruled out."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nearkin.algorithms.gpu.float16_codes import STRETCH, Float16Codes

_NO_LIMIT = torch.finfo(torch.float32).max  # Finite, so that rows left out do not pass.
# The last factor covers the bits that a score gave up, and the rounding of the sums here.
_WIDEN = tl.constexpr((1 + STRETCH) ** 2 * (1 + 2.0**-14))
_SLOTS_FOR_A_WARP, _MAX_WARPS = 256, 32


def list_capacity(k: int) -> int:
    """Give how many rows a query's list can hold."""
    return triton.next_power_of_2(6 * k + 256)


@triton.jit(do_not_specialize=["k"])
def tighten_lists(  # type: ignore[no-untyped-def]
    query_gaps, row_gaps, k, limits, counts, kept_rows, kept_scores, CAPACITY: tl.constexpr
):
    """Lower one query's limit to the k-th smallest upper bound, and drop what that rules out."""
    query = tl.program_id(0)
    count = tl.load(counts + query)
    if count > CAPACITY:
        tl.store(limits + query, -1.0)
    else:
        slots = tl.arange(0, CAPACITY)
        at = query * CAPACITY + slots
        is_filled = slots < count
        rows = tl.load(kept_rows + at, mask=is_filled, other=0)
        scores = tl.load(kept_scores + at, mask=is_filled, other=float("inf"))
        bounds = (scores + tl.load(row_gaps + rows)).to(tl.int32, bitcast=True)
        # A radix select, one bit at a time: floats from 0 up order like their bits.
        kth = 0
        for bit in range(31):
            trial = kth | 0x40000000 >> bit
            kth = tl.where(tl.sum((bounds < trial).to(tl.int32)) < k, trial, kth)
        kth_bound = kth.to(tl.float32, bitcast=True)  # type: ignore[attr-defined]
        bound = (kth_bound + tl.load(query_gaps + query)) * _WIDEN
        limit = tl.minimum(bound, tl.load(limits + query))
        is_kept = (scores <= limit).to(tl.int32)
        to = query * CAPACITY + tl.cumsum(is_kept, 0) - 1
        tl.debug_barrier()  # All threads have read the list before any writes it.
        tl.store(kept_rows + to, rows, mask=is_kept > 0)
        tl.store(kept_scores + to, scores, mask=is_kept > 0)
        tl.store(counts + query, tl.sum(is_kept))
        tl.store(limits + query, limit)


class Shortlists(NamedTuple):
    """Each query's candidates, and a limit on the scores of its k nearest rows.

    A list that has overflowed keeps a count above the capacity, and gets a negative limit.
    """

    limits: Any
    counts: Any
    rows: Any
    scores: Any

    @classmethod
    def empty(cls, n_queries: int, k: int, device: Any) -> "Shortlists":
        """Make lists that let every row pass."""
        shape = n_queries, list_capacity(k)
        return cls(
            torch.full((n_queries,), _NO_LIMIT, dtype=torch.float32, device=device),
            torch.zeros(n_queries, dtype=torch.int32, device=device),
            torch.zeros(shape, dtype=torch.int32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device),
        )

    def tighten(self, queries: Float16Codes, row_stats: Float16Codes, k: int) -> None:
        """Run `tighten_lists` for every query."""
        n_queries, capacity = self.rows.shape
        n_warps = min(capacity // _SLOTS_FOR_A_WARP, _MAX_WARPS)
        tighten_lists[(n_queries,)](
            queries.gaps, row_stats.gaps, k, *self, capacity, num_warps=n_warps
        )
