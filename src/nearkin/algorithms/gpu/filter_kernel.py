"""The fused kernel: a tensor-core product whose tile is tested at once, and never stored."""

from typing import Any

import torch
import triton
import triton.language as tl

TILE_QUERIES = 128
TILE_ROWS = 128  # A score's last seven bits are replaced by its row's number within the tile.
TILE_COLUMNS = 64


def launch_options(capability: int) -> dict[str, Any]:
    """Give the compiler's options for cards of a major compute capability."""
    # On an H100, four warps are a quarter faster than eight. On other cards they spill registers.
    return {"num_warps": 4 if capability == 9 else 8, "num_stages": 3, "enable_fp_fusion": True}


# Triton would compile again for each integer that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["n_queries", "n_rows", "first_row", "capacity"])
def filter_tiles(  # type: ignore[no-untyped-def]
    queries,
    query_steps,
    query_squares,
    n_queries,
    rows,
    row_steps,
    row_squares,
    n_rows,
    first_row,
    limits,
    counts,
    kept_rows,
    kept_scores,
    capacity,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Append to each query's list the rows whose score is within its limit, and count them all."""
    # Neighbouring programs share their rows, and the queries fit in the cache.
    n_tiles = tl.cdiv(n_queries, QUERIES)
    query = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    tile_start = tl.program_id(0) // n_tiles * ROWS
    offsets = tl.arange(0, ROWS)
    is_query, is_row = query < n_queries, tile_start + offsets < n_rows
    row = tl.where(is_row, tile_start + offsets, 0)  # So the loop needs no mask.
    column = tl.arange(0, COLUMNS)
    left = queries + query[:, None] * WIDTH + column[None, :]
    right = rows + row[None, :] * WIDTH + column[:, None]
    dots = tl.zeros((QUERIES, ROWS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        some_columns = tl.load(left + first, mask=is_query[:, None], other=0.0)
        dots = tl.dot(some_columns, tl.load(right + first), dots)

    squares = tl.load(row_squares + first_row + row, mask=is_row, other=float("inf"))
    products = dots * tl.load(row_steps + first_row + row)[None, :]
    factors = 2 * tl.load(query_steps + query, mask=is_query, other=0.0)
    scores = squares[None, :] - products * factors[:, None]
    scores += tl.load(query_squares + query, mask=is_query, other=0.0)[:, None]
    # Non-negative floats order like their bits. A key is a score with its row in the last bits, so
    # one minimum finds both the best score and its row.
    keys = tl.maximum(scores, 0.0).to(tl.int32, bitcast=True) & -ROWS | offsets[None, :]
    limit = tl.load(limits + query, mask=is_query, other=-1.0).to(tl.int32, bitcast=True)
    limit |= ROWS - 1
    key = tl.min(keys, axis=1)
    # Each round appends one row for each query. An address for every pair would spill registers.
    while tl.max((key <= limit).to(tl.int32)) > 0:
        passes = key <= limit
        slot = tl.atomic_add(counts + query, 1, mask=passes, sem="relaxed")
        fits = passes & (slot < capacity)
        at = query * capacity + slot
        tl.store(kept_rows + at, first_row + tile_start + (key & (ROWS - 1)), mask=fits)
        tl.store(kept_scores + at, (key & -ROWS).to(tl.float32, bitcast=True), mask=fits)
        # The keys so far wrap around, and so are larger than any other.
        above = (keys - (key + 1)[:, None]).to(tl.uint32, bitcast=True)
        later = tl.min(above, axis=1).to(tl.int32, bitcast=True)
        limit = tl.where(later < 0, -1, limit)
        key = tl.where(later < 0, key, key + 1 + later)


def launch_filter(queries: Any, values: Any, row_stats: Any, first_row: int, lists: Any) -> None:
    """Filter a run of rows for all the queries; a row whose square is infinite never passes."""
    n_queries, width = queries.values.shape
    n_rows = len(values)
    grid = (triton.cdiv(n_queries, TILE_QUERIES) * triton.cdiv(n_rows, TILE_ROWS),)
    filter_tiles[grid](
        queries.values,
        queries.steps,
        queries.squares,
        n_queries,
        values,
        row_stats.steps,
        row_stats.squares,
        n_rows,
        first_row,
        *lists,
        lists.rows.shape[1],
        width,
        TILE_QUERIES,
        TILE_ROWS,
        TILE_COLUMNS,
        **launch_options(torch.cuda.get_device_capability()[0] if values.is_cuda else 0),
    )
