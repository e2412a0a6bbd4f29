"""Exact search on a GPU: it rules rows out, and the CPU's one routine measures the rest."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nearkin._utils.arrays import Positions
from nearkin._utils.threads import blocks, map_each
from nearkin.algorithms.base import (
    Algorithm,
    Block,
    BuildParams,
    SearchRequest,
    SearchResult,
    run_query_blocks,
)
from nearkin.algorithms.batches import find_in_batches
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW, Collector
from nearkin.algorithms.gpu.filter_kernel import launch_filter
from nearkin.algorithms.gpu.float16_codes import Float16Codes, encode_float16
from nearkin.algorithms.gpu.shortlists import Shortlists
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.algorithms.rows import like_rows, pick_rows
from nearkin.metrics.base import Rows

_BLOCK_VALUES = 1 << 27
_ENCODED_VALUES = 1 << 21
_BATCH_SLOTS = 1 << 24  # Queries times the capacity of their shortlists.
_MIN_BLOCK, _MAX_BLOCK = 32, 256
_MAX_K = 4096
_MAX_COLUMNS = 1 << 16
_RESIDENT_SHARE = 0.6


def _resident_bytes(device: Any) -> float:
    """Give how much of the codes may stay on the card; the rest is streamed for each batch."""
    return np.inf if device.type == "cpu" else _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def _shortlist_capacity(k: int) -> int:
    return 6 * k + 256


class GpuScan(Algorithm):
    """Euclidean or cosine search. Radius requests, and shortlists that overflow, go to the CPU."""

    name = "brute"

    def __init__(
        self, rows: Rows, params: BuildParams, device: str, build_on_cpu: Callable[[], Algorithm]
    ) -> None:
        super().__init__(rows, params)
        self._build_on_cpu = build_on_cpu
        self._device = torch.device(device)
        self._scaler = fit_scaler(rows, params.metric)
        # In random order, each doubling of the rows seen brings about k more candidates.
        self._order = params.rng().permutation(len(rows))
        self._blocks: list[Float16Codes] = []
        free_bytes = _resident_bytes(self._device)
        for block in blocks(len(rows), max(1, _BLOCK_VALUES // max(rows.shape[1], 64))):
            codes = self._encode(rows, self._order[block])
            free_bytes -= codes.values.nbytes
            if free_bytes < 0:
                codes = codes._replace(values=codes.values.cpu())
            self._blocks.append(codes)
        # All but the codes' values stay on the card.
        _, *stats = zip(*self._blocks, strict=True)
        self._row_stats = Float16Codes(None, *map(torch.cat, stats))

    @cached_property
    def _on_cpu(self) -> Algorithm:
        return self._build_on_cpu()

    def _encode(self, rows: Any, positions: Positions) -> Float16Codes:
        def encode(block: slice) -> Float16Codes:
            picked = like_rows(pick_rows(rows, positions[block]), self._rows)
            return encode_float16(picked, self._scaler, self._device)

        slices = blocks(len(positions), max(1, _ENCODED_VALUES // rows.shape[1]))
        parts = map_each(encode, slices, self._params.n_jobs)
        return Float16Codes(*map(torch.cat, zip(*parts, strict=True)))

    def _runs(self, first_size: int) -> Iterator[tuple[int, Float16Codes]]:
        """Yield runs of codes on the device, each about as long as all those before."""
        n_seen = 0
        for block in self._blocks:
            block = block.to(self._device)
            start = 0
            while start < len(block.steps):
                run = block.part(slice(start, start + max(n_seen, first_size)))
                yield n_seen, run
                n_seen += len(run.steps)
                start += len(run.steps)

    def shortlist(
        self, queries: Any, request: SearchRequest, capacity: int
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Give the positions that each query must measure, and whose shortlists overflowed."""
        codes = self._encode(queries, np.arange(len(queries)))
        squares = self._row_stats.squares
        if len(request.id_map):
            is_excluded = torch.from_numpy(request.id_map[self._order] < 0).to(self._device)
            squares = torch.where(is_excluded, torch.nan, squares)
        lists = Shortlists(codes, self._row_stats, request.capacity, capacity)
        is_on_cpu = self._device.type == "cpu"
        with contextlib.nullcontext() if is_on_cpu else torch.cuda.device(self._device):
            for first, run in self._runs(capacity // 2):
                outputs = lists.counts, lists.rows, lists.squares
                launch_filter(codes, lists.thresholds(), run, squares[first:], first, outputs)
                lists.tighten()
        counts = torch.where(lists.overflowed, 0, lists.counts).cpu().numpy()
        kept = lists.rows[:, : max(int(counts.max()), 1)].cpu().numpy()
        is_filled = np.arange(kept.shape[1]) < counts[:, None]
        return np.where(is_filled, self._order[kept], NO_ROW), lists.overflowed.cpu().numpy()

    def _find_batch(self, queries: Any, request: SearchRequest) -> SearchResult:
        candidates, is_overflowed = self.shortlist(
            queries, request, _shortlist_capacity(request.capacity)
        )

        def search_block(block: Block, collector: Collector) -> None:
            measure_candidates(
                self._params.metric, self._rows, queries[block], candidates[block], collector
            )

        result = run_query_blocks(
            search_block, len(queries), request, _MIN_BLOCK, _MAX_BLOCK, self._params.n_jobs
        )
        overflowed = np.flatnonzero(is_overflowed)
        if len(overflowed):
            result.fill(
                overflowed, self._on_cpu.find(queries[overflowed], request.part(overflowed))
            )
        return result

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        n_columns = queries.shape[1]
        if request.radii is not None or request.capacity > _MAX_K or n_columns > _MAX_COLUMNS:
            return self._on_cpu.find(queries, request)
        size = _BATCH_SLOTS // max(_shortlist_capacity(request.capacity), n_columns)
        return find_in_batches(self._find_batch, queries, request, size)
