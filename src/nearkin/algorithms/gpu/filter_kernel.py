"""The fused kernel: a tensor-core product whose tile is tested at once, and never stored."""

from typing import Any

import triton
import triton.language as tl

TILE_QUERIES = 128
TILE_ROWS = 64  # Twice as many would spill registers on a B200.
TILE_COLUMNS = 64
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}


# Triton would compile again for each integer that is 1 or a multiple of 16, and each slice's start.
@triton.jit(
    do_not_specialize=["n_queries", "n_rows", "first_row", "capacity"],
    do_not_specialize_on_alignment=["row_steps", "row_squares", "row_errors"],
)
def filter_tiles(  # type: ignore[no-untyped-def]
    queries,
    query_steps,
    query_squares,
    norm_bounds,
    n_queries,
    rows,
    row_steps,
    row_squares,
    row_errors,
    n_rows,
    first_row,
    counts,
    kept_rows,
    kept_squares,
    capacity,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Append to each query's list the rows that may be within its bound, and count them all."""
    # Neighbouring programs share their rows, and the queries fit in the cache.
    n_tiles = tl.cdiv(n_queries, QUERIES)
    query = tl.program_id(0) % n_tiles * QUERIES + tl.arange(0, QUERIES)
    tile_start = tl.program_id(0) // n_tiles * ROWS
    row = tile_start + tl.arange(0, ROWS)
    is_query, is_row = query < n_queries, row < n_rows
    # Past the end, the first ones are loaded again, which spares the loop its masks.
    query, row = tl.where(is_query, query, 0), tl.where(is_row, row, 0)
    column = tl.arange(0, COLUMNS)
    left = queries + query[:, None] * WIDTH + column[None, :]
    right = rows + row[None, :] * WIDTH + column[:, None]
    dots = tl.zeros((QUERIES, ROWS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        dots = tl.dot(tl.load(left + first), tl.load(right + first), dots)

    products = (
        dots * tl.load(row_steps + row)[None, :] * (2 * tl.load(query_steps + query))[:, None]
    )
    squares = (
        tl.load(query_squares + query)[:, None] + tl.load(row_squares + row)[None, :] - products
    )
    radii = tl.load(norm_bounds + query)[:, None] + tl.load(row_errors + row)[None, :]
    passes = (squares <= radii * radii) & is_query[:, None] & is_row[None, :]
    # Each round appends one row for each query. An address for every pair would spill registers.
    n_passing = tl.sum(passes.to(tl.int32), axis=1)
    n_rounds = tl.max(n_passing)
    if n_rounds > 0:
        slots = tl.atomic_add(counts + query, n_passing, mask=n_passing > 0, sem="relaxed")
        waiting = tl.where(passes, squares, float("inf"))  # Clamped rows' squares are finite.
        offsets = tl.arange(0, ROWS)[None, :]
        for done in range(n_rounds):
            square = tl.min(waiting, axis=1)
            offset = tl.min(tl.where(waiting == square[:, None], offsets, ROWS), axis=1)
            fits = (done < n_passing) & (slots + done < capacity)
            at = query * capacity + slots + done
            tl.store(kept_rows + at, first_row + tile_start + offset, mask=fits)
            tl.store(kept_squares + at, square, mask=fits)
            waiting = tl.where(offsets == offset[:, None], float("inf"), waiting)


def launch_filter(
    queries: Any,
    norm_bounds: Any,
    rows: Any,
    row_squares: Any,
    first_row: int,
    lists: tuple[Any, Any, Any],
) -> None:
    """Filter a run of rows for all the queries; a row whose square is NaN never passes."""
    counts, kept_rows, kept_squares = lists
    n_queries, width = queries.values.shape
    n_rows = len(rows.values)
    grid = (triton.cdiv(n_queries, TILE_QUERIES) * triton.cdiv(n_rows, TILE_ROWS),)
    filter_tiles[grid](
        queries.values,
        queries.steps,
        queries.squares,
        norm_bounds,
        n_queries,
        rows.values,
        rows.steps,
        row_squares,
        rows.errors,
        n_rows,
        first_row,
        counts,
        kept_rows,
        kept_squares,
        kept_rows.shape[1],
        width,
        TILE_QUERIES,
        TILE_ROWS,
        TILE_COLUMNS,
        **LAUNCH_OPTIONS,
    )
