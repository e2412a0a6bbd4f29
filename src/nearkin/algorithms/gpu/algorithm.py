"""Exact search on a GPU: it rules rows out, and the CPU's one routine measures the rest."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nearkin._utils.threads import balanced_blocks, blocks, map_each, run_each
from nearkin.algorithms.base import Algorithm, BuildParams, SearchRequest, SearchResult
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.devices import is_interpreted
from nearkin.algorithms.gpu.filter_kernel import launch_filter
from nearkin.algorithms.gpu.float16_codes import Float16Codes, encode_float16
from nearkin.algorithms.gpu.shortlists import Shortlists
from nearkin.algorithms.quantization.scaler import fit_scaler
from nearkin.algorithms.rows import like_rows, pick_rows
from nearkin.metrics.base import Rows

_BLOCK_VALUES = 1 << 27
_ENCODED_VALUES = 1 << 21
_BATCH_SLOTS = 1 << 24  # Queries times the room in their lists.
_MAX_K = 4096
_MAX_COLUMNS = 1 << 16
_RESIDENT_SHARE = 0.6


def _resident_bytes(device: Any) -> float:
    """Give how much of the codes may stay on the card; the rest is streamed for each batch."""
    return np.inf if device.type == "cpu" else _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


class GpuScan:
    """Euclidean or cosine search. Radius requests, and lists that overflow, go to the CPU."""

    name = "brute"

    def __init__(
        self, rows: Rows, params: BuildParams, device: str, build_on_cpu: Callable[[], Algorithm]
    ) -> None:
        self._rows = rows
        self._params = params
        self._build_on_cpu = build_on_cpu
        self._device = torch.device("cpu" if is_interpreted() else device)
        self._scaler = fit_scaler(rows, params.metric)
        # In random order, each doubling of the rows seen brings about k more candidates.
        self._order = params.rng().permutation(len(rows))
        self._blocks = []
        room = _resident_bytes(self._device)
        for block in blocks(len(rows), max(1, _BLOCK_VALUES // max(rows.shape[1], 64))):
            codes = self._encode(rows, self._order[block])
            room -= codes.values.nbytes
            self._blocks.append(codes if room >= 0 else codes._replace(values=codes.values.cpu()))
        self._row_stats = Float16Codes(
            None, *(torch.cat(parts) for parts in list(zip(*self._blocks, strict=True))[1:])
        )

    @cached_property
    def _on_cpu(self) -> Algorithm:
        return self._build_on_cpu()

    def _encode(self, rows: Any, positions: NDArray[np.intp]) -> Float16Codes:
        def encode_part(part: slice) -> Float16Codes:
            return encode_float16(
                like_rows(pick_rows(rows, positions[part]), self._rows), self._scaler, self._device
            )

        parts = map_each(
            encode_part,
            blocks(len(positions), max(1, _ENCODED_VALUES // rows.shape[1])),
            self._params.n_jobs,
        )
        return Float16Codes(*map(torch.cat, zip(*parts, strict=True)))

    def _runs(self, first_size: int) -> Iterator[tuple[int, Float16Codes]]:
        """Yield runs of codes on the device, each about as long as all those before."""
        seen = 0
        for block in self._blocks:
            block = block.to(self._device)
            start = 0
            while start < len(block.steps):
                run = block.part(slice(start, start + max(seen, first_size)))
                yield seen, run
                seen, start = seen + len(run.steps), start + len(run.steps)

    def shortlist(
        self, queries: Any, request: SearchRequest, capacity: int
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Give the positions that each query must measure, and whose lists overflowed."""
        codes = self._encode(queries, np.arange(len(queries)))
        squares = self._row_stats.squares
        if len(request.id_map):
            squares = torch.where(
                torch.from_numpy(request.id_map[self._order] < 0).to(self._device),
                torch.nan,
                squares,
            )
        lists = Shortlists(codes, self._row_stats, request.capacity, capacity)
        with (
            contextlib.nullcontext()
            if self._device.type == "cpu"
            else torch.cuda.device(self._device)
        ):
            for first, run in self._runs(capacity // 2):
                launch_filter(
                    codes,
                    lists.thresholds(),
                    run,
                    squares[first:],
                    first,
                    (lists.counts, lists.rows, lists.squares),
                )
                lists.tighten()
        counts = torch.where(lists.overflowed, 0, lists.counts).cpu().numpy()
        kept = lists.rows[:, : max(int(counts.max()), 1)].cpu().numpy()
        return np.where(
            np.arange(kept.shape[1]) < counts[:, None], self._order[kept], NO_ROW
        ), lists.overflowed.cpu().numpy()

    def _find_batch(
        self, queries: Any, request: SearchRequest, capacity: int, result: SearchResult
    ) -> None:
        (candidates, overflowed) = self.shortlist(queries, request, capacity)
        (metric, n_jobs, _) = self._params

        def measure(block: slice) -> None:
            result.put(
                block,
                measure_candidates(
                    metric, self._rows, queries[block], candidates[block], request.part(block)
                ),
            )

        run_each(measure, balanced_blocks(len(queries), 32, 256, n_jobs), n_jobs)
        if len(crowded := np.flatnonzero(overflowed)):
            result.fill(crowded, self._on_cpu.find(queries[crowded], request.part(crowded)))

    def find(self, queries: NDArray[Any], request: SearchRequest) -> SearchResult:
        """Answer `request` for each query."""
        if (
            request.radii is not None
            or request.capacity > _MAX_K
            or queries.shape[1] > _MAX_COLUMNS
        ):
            return self._on_cpu.find(queries, request)
        result = SearchResult.empty(len(queries), request.capacity)
        capacity = 6 * request.capacity + 256
        for batch in blocks(len(queries), _BATCH_SLOTS // max(capacity, queries.shape[1])):
            self._find_batch(queries[batch], request.part(batch), capacity, result.part(batch))
        return result
