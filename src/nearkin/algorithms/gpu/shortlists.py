"""The rows that the GPU has not ruled out."""

from typing import Any

import torch

from nearkin.algorithms.gpu.float16_codes import Float16Codes, square_margin
from nearkin.algorithms.quantization.codes import GROW, SHRINK


class Shortlists:
    """Each query's candidates, and a bound within which k rows are known to lie."""

    def __init__(
        self, queries: Float16Codes, row_stats: Float16Codes, k: int, capacity: int
    ) -> None:
        self._queries = queries
        self._row_stats = row_stats
        self._k = k
        n_queries = len(queries.steps)
        device = queries.steps.device
        self.counts = torch.zeros(n_queries, dtype=torch.int32, device=device)
        self.rows = torch.zeros((n_queries, capacity), dtype=torch.int32, device=device)
        self.squares = torch.zeros((n_queries, capacity), device=device)
        self.norm_bounds = torch.full((n_queries,), torch.inf, device=device)
        self.overflowed = torch.zeros(n_queries, dtype=torch.bool, device=device)
        self._slots = torch.arange(capacity, device=device)

    def thresholds(self) -> Any:
        """Give each query's bound, widened by its code's error; NaN lets nothing through."""
        widened = (self.norm_bounds + self._queries.errors) * float(GROW)
        return torch.where(self.overflowed, torch.nan, widened)

    def tighten(self) -> None:
        """Take the k-th smallest upper bound as the query's bound, and drop what that rules out."""
        queries = self._queries
        row_stats = self._row_stats
        rows = self.rows.long()
        self.overflowed |= self.counts > len(self._slots)
        is_filled = self._slots < self.counts[:, None]

        errors = queries.errors[:, None] + row_stats.errors[rows]
        both_squares = queries.squares[:, None] + row_stats.squares[rows]
        slack = 2.5 * square_margin(queries.values.shape[1]) * both_squares
        upper_bounds = ((self.squares + slack).clamp(min=0).sqrt() + errors) * float(GROW)
        upper_bounds = upper_bounds + queries.excesses[:, None] + row_stats.excesses[rows]
        upper_bounds = torch.where(is_filled, upper_bounds, torch.inf)
        kth_bounds = upper_bounds.topk(self._k, largest=False, sorted=False).values.amax(dim=1)
        self.norm_bounds = torch.minimum(self.norm_bounds, kth_bounds)

        lower_bounds = self.squares.clamp(min=0).sqrt() * float(SHRINK) - errors
        is_kept = is_filled & (lower_bounds <= self.norm_bounds[:, None])
        order = (~is_kept).to(torch.uint8).argsort(dim=1, stable=True)
        self.rows = self.rows.gather(1, order)
        self.squares = self.squares.gather(1, order)
        self.counts = is_kept.sum(dim=1, dtype=torch.int32)
