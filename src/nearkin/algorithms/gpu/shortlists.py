"""The rows that the GPU has not ruled out."""

from typing import Any

import torch

from nearkin.algorithms.gpu.float16_codes import Float16Codes, square_margin
from nearkin.algorithms.quantization.codes import GROW, SHRINK


class Shortlists:
    """Each query's candidates, and the reach within which k rows are known to lie."""

    def __init__(
        self, queries: Float16Codes, row_stats: Float16Codes, k: int, capacity: int
    ) -> None:
        self._queries, self._row_stats, self._k = queries, row_stats, k
        shape, device = (len(queries.steps), capacity), queries.steps.device
        self.counts = torch.zeros(shape[0], dtype=torch.int32, device=device)
        self.rows, self.squares = (
            torch.zeros(shape, dtype=torch.int32, device=device),
            torch.zeros(shape, device=device),
        )
        self.norm_bounds = torch.full(shape[:1], torch.inf, device=device)
        self.overflowed = torch.zeros(shape[0], dtype=torch.bool, device=device)
        self._slots = torch.arange(capacity, device=device)

    def thresholds(self) -> Any:
        """Give the reach of each query's code; NaN lets nothing through."""
        return torch.where(
            self.overflowed, torch.nan, (self.norm_bounds + self._queries.errors) * float(GROW)
        )

    def tighten(self) -> None:
        """Take the k-th smallest upper bound as the reach, and drop what that rules out."""
        queries, row_stats, rows = self._queries, self._row_stats, self.rows.long()
        self.overflowed |= self.counts > len(self._slots)
        is_filled, errors = (
            self._slots < self.counts[:, None],
            queries.errors[:, None] + row_stats.errors[rows],
        )
        slack = (
            2.5
            * square_margin(queries.codes16.shape[1])
            * (queries.squares[:, None] + row_stats.squares[rows])
        )
        uppers = (
            ((self.squares + slack).clamp(min=0).sqrt() + errors) * float(GROW)
            + queries.excesses[:, None]
            + row_stats.excesses[rows]
        )
        known = (
            torch.where(is_filled, uppers, torch.inf)
            .topk(self._k, largest=False, sorted=False)
            .values.amax(dim=1)
        )
        self.norm_bounds = torch.minimum(self.norm_bounds, known)
        is_kept = is_filled & (
            self.squares.clamp(min=0).sqrt() * float(SHRINK) - errors <= self.norm_bounds[:, None]
        )
        order = (~is_kept).to(torch.uint8).argsort(dim=1, stable=True)
        self.rows, self.squares = self.rows.gather(1, order), self.squares.gather(1, order)
        self.counts = is_kept.sum(dim=1, dtype=torch.int32)
